"""Threshold-weighted, outcome-weighted and rescaled scores by definition, in long double."""

import numpy as np


def compute_euclidean_distance(a, b):
    return np.sqrt(((a - b) ** 2).sum(-1))


def make_gaussian_distance(bandwidth):
    return lambda a, b: -np.expm1(-(((a - b) / bandwidth) ** 2).sum(-1) / 2)


def compute_variogram_distance(a, b):
    first, second = (np.sqrt(abs(v[..., None] - v[..., None, :])) for v in (a, b))
    return ((first - second) ** 2).sum((-2, -1))


def _average_over_pairs(terms, weights, fair):
    """Average `terms` over distinct pairs of members if `fair`, and otherwise over all pairs."""
    pairs = np.outer(weights, weights) / weights.sum() ** 2
    distinct = pairs * (1 - np.eye(len(pairs)))
    distinct = distinct / distinct.sum() if distinct.any() else pairs
    return ((fair * distinct + (1 - fair) * pairs) * terms).sum()


def _compute_unweighted_score(distance, x, y, weights, fair):
    errors = distance(x, y)
    return _average_over_pairs(
        (errors + errors[:, None] - distance(x, x[:, None])) / 2, weights, fair
    )


def _compute_rescaled_score(distance, x, y, weights, fair, weight, centre):
    def evaluate_kernel(a, b):
        ends = 1 if centre is None else distance(a, centre) + distance(b, centre)
        return weight(a) * weight(b) * (ends - distance(a, b)) / 2

    terms = (
        evaluate_kernel(x, x[:, None])
        - evaluate_kernel(x, y)
        - evaluate_kernel(x, y)[:, None]
        + evaluate_kernel(y, y)
    )
    return _average_over_pairs(terms, weights, fair)


def compute_scores(
    distance, members, observed, weights=None, fair=0.0, method=None, function=None, centre=0.0
):
    """Score `members` of shape (case, member, variable), omitting missing members.

    `function` weights each point if `method` is "outcome" or "rescaled", and else transforms it.
    """
    weights, scores = np.ones(members.shape[:2]) if weights is None else weights, []
    for case in zip(members, observed, weights, strict=True):
        x, y, w = (array.astype(np.longdouble) for array in case)
        x, w = (array[~np.isnan(x).any(1)] for array in (x, w))
        if np.isnan(y).any():
            scores.append(np.nan)
        elif method == "rescaled":
            point = None if centre is None else centre + 0 * y
            scores.append(_compute_rescaled_score(distance, x, y, w, fair, function, point))
        elif method == "outcome":
            score = (
                _compute_unweighted_score(distance, x, y, w * function(x), fair)
                if (w * function(x)).any()
                else np.nan
            )
            scores.append(function(y) * score if function(y) else 0)
        else:
            scores.append(
                _compute_unweighted_score(
                    distance, *((function(x), function(y)) if function else (x, y)), w, fair
                )
            )
    return np.array(scores, np.longdouble)
