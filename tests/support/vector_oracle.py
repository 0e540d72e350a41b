"""The energy and variogram scores from their definitions, in extended precision."""

import numpy as np
from array_api_compat import array_namespace


def draw_vectors(case_count, member_count, variable_count, dtype="f8", offset=0.0):
    """Return members and observations, with an exact and a near duplicate among the members."""
    rng = np.random.default_rng([member_count, variable_count])
    x = rng.normal(offset, 3, (case_count, member_count, variable_count)).astype(dtype)
    y = rng.normal(offset, 3, (case_count, variable_count)).astype(dtype)
    if member_count > 3:
        x[:, 1], x[:, 2] = x[:, 0], np.nextafter(x[:, 0], np.inf)
    return x, y


def broadcast_over_variables(weights, members):
    return array_namespace(weights).broadcast_to(weights[..., None], members.shape)


def _iterate_cases(members, observed, weights):
    weights = np.ones(members.shape[:2]) if weights is None else weights
    for x, y, w in zip(members, observed, np.broadcast_to(weights, members.shape[:2]), strict=True):
        is_present = ~np.isnan(x).any(1)
        x, y, w = (a.astype(np.longdouble) for a in (x[is_present], y, w[is_present]))
        yield x, y, w / w.sum()


def compute_energy_score(members, observed, weights=None, beta=1.0, fair=1.0):
    """Return (scores, scales), omitting NaN members.

    Each scale is the magnitude of the terms of its score, for use in a rounding error tolerance.
    """
    rows = []
    for x, y, w in _iterate_cases(members, observed, weights):
        errors = ((x - y) ** 2).sum(1) ** (beta / 2)
        spread = w @ np.array([((x - member) ** 2).sum(1) ** (beta / 2) @ w for member in x]) / 2
        unbiased = ((w * (1 - w)) @ errors - spread) / (1 - w @ w) if len(x) > 1 else errors[0]
        rows.append((fair * unbiased + (1 - fair) * (w @ errors - spread), w @ errors + spread))
    return np.transpose(rows)


def compute_variogram_score(members, observed, weights=None, p=0.5, pair_weights=1.0):
    """Return (scores, scales), omitting NaN members.

    Each scale is the magnitude of the terms of its score, for use in a rounding error tolerance.
    """
    rows = []
    for x, y, w in _iterate_cases(members, observed, weights):
        expected = np.array([w @ abs(x - x[:, [n]]) ** p for n in range(len(y))])
        actual = abs(y - y[:, None]) ** p
        terms = (expected - actual) ** 2, np.maximum(expected, actual) ** 2
        rows.append([(pair_weights * term).sum() for term in terms])
    return np.transpose(rows)
