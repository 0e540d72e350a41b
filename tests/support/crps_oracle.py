"""The CRPS and its derivatives from the pairwise definition, in exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np


def to_fraction(value):
    return (
        Fraction(*value.as_integer_ratio())
        if hasattr(value, "as_integer_ratio")
        else Fraction(int(value))
    )


def compute_exact_crps(x, y, w, fair):
    """Return (CRPS, its mean absolute error term) for members x, observation y and weights w."""
    w = [weight / sum(w) for weight in w]
    error = sum(wi * abs(xi - y) for xi, wi in zip(x, w, strict=True))
    pairs = [(w[i] * w[j], x[i], x[j]) for i in range(len(x)) for j in range(i)]
    empirical = error - sum(p * abs(a - b) for p, a, b in pairs)
    pair_total = sum(p for p, _, _ in pairs)
    if not pair_total:
        return error, error
    paired_error = sum(p * (abs(a - y) + abs(b - y)) for p, a, b in pairs) / (2 * pair_total)
    unbiased = paired_error - sum(p * abs(a - b) for p, a, b in pairs) / (2 * pair_total)
    fair = Fraction(float(fair))
    return fair * unbiased + (1 - fair) * empirical, fair * paired_error + (1 - fair) * error


def _drop_missing(x, w):
    w = [1] * len(x) if w is None else w
    indices = [i for i in range(len(x)) if x[i] == x[i] and w[i] == w[i]]
    return indices, [to_fraction(x[i]) for i in indices], [to_fraction(w[i]) for i in indices]


def crps(x, y, w=None, fair=True):
    """Return the CRPS of one case and its mean absolute error term, omitting missing members."""
    _, x, w = _drop_missing(x, w)
    if y != y or not any(w):
        return math.nan, math.nan
    return tuple(map(float, compute_exact_crps(x, to_fraction(y), w, fair)))


def compute_gradients(x, y, w=None, fair=True):
    """Return the CRPS gradients for members `x`, observation `y` and weights `w`.

    They are central differences, so at a tie they average the two one-sided derivatives.
    """
    member_gradient, weight_gradient = np.zeros(len(x)), np.zeros(len(x))
    indices, x, w = _drop_missing(x, w)
    if y != y or not any(w):
        return member_gradient, 0.0, weight_gradient
    y, step = to_fraction(y), Fraction(1, 2**200)

    def compute_central_difference(score):
        return float((score(step)[0] - score(-step)[0]) / (2 * step))

    def perturb_element(values, i, h):
        return [value + h * (j == i) for j, value in enumerate(values)]

    for i, position in enumerate(indices):
        member_gradient[position] = compute_central_difference(
            lambda h, i=i: compute_exact_crps(perturb_element(x, i, h), y, w, fair)
        )
        weight_gradient[position] = compute_central_difference(
            lambda h, i=i: compute_exact_crps(x, y, perturb_element(w, i, h), fair)
        )
    return (
        member_gradient,
        compute_central_difference(lambda h: compute_exact_crps(x, y + h, w, fair)),
        weight_gradient,
    )


def integrate_crps(x, y, w=None, fair=True):
    """Return the CRPS of large input without NaN, integrating over thresholds in long double.

    Between two sorted values the integrand is constant: the probability that the threshold lies
    between the observation `y` and both of two members drawn from `x` with weights `w`. The two
    members are distinct if `fair`.
    """
    x, y = np.asarray(x, np.longdouble), np.asarray(y, np.longdouble)[..., None]
    w = np.broadcast_to(np.asarray(1 if w is None else w, np.longdouble), x.shape)
    order = np.argsort(x)
    errors, w = np.take_along_axis(x, order, -1) - y, np.take_along_axis(w, order, -1)
    w = np.ascontiguousarray(w / w.max(-1, keepdims=True))
    total, squares = w.sum(-1), (w * w).sum(-1)
    all_pairs = diagonal = 0
    for e, weight in (errors, w), (-errors[..., ::-1], w[..., ::-1]):
        widths = np.diff(np.minimum(e, 0), append=0)
        all_pairs = all_pairs + np.ascontiguousarray(widths * np.cumsum(weight, -1) ** 2).sum(-1)
        diagonal = diagonal + np.ascontiguousarray(widths * np.cumsum(weight**2, -1)).sum(-1)
    if x.shape[-1] == 1:
        return all_pairs.astype(float)
    return (
        fair * (all_pairs - diagonal) / (total**2 - squares) + (1 - fair) * all_pairs / total**2
    ).astype(float)
