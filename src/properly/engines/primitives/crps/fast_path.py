"""NumPy algorithms for two special cases of the ensemble CRPS.

Small input: on a few hundred values, run time is proportional to the number of NumPy calls. The
`compute_small_*` functions save most calls of `reference.compute_crps` by not handling weights or
missing values. They return None for input that they do not support.

Climatology, or one large ensemble for many observations: the score is piecewise linear in the
observation, with a knot at each member. `compute_crps_by_lookup` sorts and sums the members once,
and then needs only a binary search per observation.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import to_float
from properly.arrays.libraries import exclusive_cumsum, exclusive_cumsum_reversed
from properly.arrays.operands import loses_precision
from properly.arrays.shapes import split_into_chunks
from properly.engines.primitives.crps import reference
from properly.engines.primitives.crps.reference import compute_member_gradient, get_rank_gradients

type _Numbers = NDArray[np.number]
type _Float64Array = NDArray[np.float64]

_FLOAT64 = np.dtype(np.float64)
_FLOAT_DTYPES = (np.dtype(np.float32), _FLOAT64)
# For more members use `sum`, whose pairwise summation is more accurate than a dot product.
_MAX_DOT_PRODUCT_MEMBERS = 128
_CHUNK_ELEMENTS = 1 << 16


def _supports_small_path(members: _Numbers, observed: _Numbers) -> bool:
    return (
        type(members) is np.ndarray is type(observed)
        and members.dtype in _FLOAT_DTYPES
        and observed.dtype == members.dtype
    )


@np.errstate(all="ignore")
def compute_small_crps(members: _Numbers, observed: _Numbers, fair: float) -> _Numbers | None:
    """Return the unweighted CRPS along the last axis, or None for non-finite or non-float input."""
    if not _supports_small_path(members, observed):
        return None
    size = members.shape[-1]
    errors = np.subtract(members, observed[..., None], order="C")
    errors.sort()
    rank_gradients = get_rank_gradients(size, size, fair, errors.dtype)
    gradients = np.where(np.signbit(errors), rank_gradients[1], rank_gradients[0])
    is_short = size <= _MAX_DOT_PRODUCT_MEMBERS
    score = np.vecdot(errors, gradients) if is_short else (errors * gradients).sum(-1)
    # A dot product is the fastest test for NaN and infinity.
    return np.asarray(score) if math.isfinite(np.vdot(score, score)) else None


@np.errstate(all="ignore")
def compute_small_gradient(
    members: _Numbers, observed: _Numbers, grad_output: _Numbers, fair: float
) -> _Numbers | None:
    """Return the gradient of the unweighted CRPS for `members`, times `grad_output`.

    Return None if the input is non-finite, is not floating point, or needs broadcasting.
    """
    if not _supports_small_path(members, observed) or members.shape[:-1] != observed.shape:
        return None
    size = members.shape[-1]
    rows = members.reshape(-1, size)
    errors = rows - observed.reshape(-1, 1)
    if not math.isfinite(np.vdot(errors, errors)):
        return None
    order = rows.argsort() + np.arange(0, rows.size, size)[:, None]
    sorted_rows, signed_ranks = rows.take(order), np.empty(rows.shape, rows.dtype)
    if (sorted_rows[:, 1:] == sorted_rows[:, :-1]).any():
        signed_ranks.put(order, np.subtract(*reference.count_below_and_above(np, sorted_rows)))
    else:
        # `put` repeats the `arange` values for each row of `order`.
        signed_ranks.put(order, np.arange(1 - size, size, 2))
    coefficients = reference.compute_unweighted_coefficients(size, fair)
    gradients = compute_member_gradient(coefficients, np.sign(errors), 1, size - 1, signed_ranks)
    return np.reshape(gradients * grad_output.reshape(-1, 1), members.shape)


def is_ensemble_reused(members: _Numbers, case_count: int) -> bool:
    """Return whether many observations share each large ensemble, so sorting once is faster."""
    size = members.shape[-1]
    if size < 256 or not case_count:
        return False
    cases_per_ensemble = case_count // (members.size // size)
    return bool(cases_per_ensemble >= 64 and cases_per_ensemble * size >= 1 << 18)


def supports_lookup(members: _Numbers, observed: _Numbers) -> bool:
    """Return whether float64 represents all values exactly, as `compute_crps_by_lookup` needs."""
    return not (loses_precision(members, _FLOAT64) or loses_precision(observed, _FLOAT64))


def _make_hinge_sum(
    knots: _Float64Array, factors: _Float64Array
) -> Callable[[_Float64Array, NDArray[np.intp]], _Float64Array]:
    """Return the function f(y, k) = sum_{i<k} factors[i] (y - knots[i]).

    `knots` must be sorted. f uses precomputed partial sums, arranged to avoid cancellation.
    """
    slopes = exclusive_cumsum(np, np.append(factors, 0))
    left_knots = np.append(knots[0], knots)
    left_values = exclusive_cumsum(np, np.append(slopes[:-1] * np.diff(left_knots), 0))
    return lambda y, k: left_values[k] + slopes[k] * (y - left_knots[k])


def _make_lookup_function(
    members: _Float64Array, weights: _Float64Array, fair: float, omit: bool
) -> Callable[[_Float64Array], _Float64Array]:
    """Return the CRPS of one ensemble as a function of finite observations."""
    present = ~(np.isnan(members) | np.isnan(weights))
    is_invalid = ((weights < 0) | np.isinf(weights)).any()
    if is_invalid or not weights[present].any() or not (omit or present.all()):
        return lambda y: np.full_like(y, np.nan)
    if np.isinf(members[present]).any():
        return lambda y: np.full_like(y, np.inf)
    order = np.flatnonzero(present)[members[present].argsort()]
    # Values are halved so that their differences cannot overflow.
    knots, weights = 0.5 * members[order], weights[order] / weights[present].max()
    before, after = exclusive_cumsum(np, weights), exclusive_cumsum_reversed(np, weights)
    pair_weight, inverse_squared_weight = (weights * before).sum(), 1 / weights.sum() ** 2
    if pair_weight >= np.finfo(_FLOAT64).smallest_normal:
        coefficients = reference.blend_estimators(fair, 1 / pair_weight, inverse_squared_weight)
    else:
        coefficients = reference.blend_estimators(0, 0, inverse_squared_weight)
    gradients_below, gradients_above = (
        compute_member_gradient(coefficients, sign, weights, before + after, before - after)
        for sign in (-1, 1)
    )
    sum_below = _make_hinge_sum(knots, -gradients_below)
    sum_above = _make_hinge_sum(-knots[::-1], gradients_above[::-1])

    def look_up_scores(observed: _Float64Array) -> _Float64Array:
        halves = 0.5 * observed
        ranks = knots.searchsorted(halves)
        return 2 * (sum_below(halves, ranks) + sum_above(-halves, len(knots) - ranks))

    return look_up_scores


@np.errstate(all="ignore")
def compute_crps_by_lookup(
    score: _Numbers,
    members: _Numbers,
    observed: _Numbers,
    weights: _Numbers | None,
    fair: float,
    omit: bool,
) -> None:
    """Store the CRPS in `score`, sorting each ensemble once and searching it per observation.

    `score` must have the shape of `observed`.
    """
    extra_ndim = score.ndim + 1 - members.ndim
    shape = (1,) * extra_ndim + members.shape[:-1]
    for position in np.ndindex(shape):
        index = position[extra_ndim:]
        if weights is None:
            member_weights = np.ones(members.shape[-1])
        else:
            member_weights = to_float(weights if weights.ndim == 1 else weights[index], _FLOAT64)
        ensemble = to_float(members[index], _FLOAT64)
        look_up_scores = _make_lookup_function(ensemble, member_weights, fair, omit)
        cases = tuple(slice(None) if n == 1 else i for i, n in zip(position, shape, strict=True))
        for chunk in split_into_chunks(score[cases].shape, _CHUNK_ELEMENTS):
            values = to_float(observed[cases][chunk], _FLOAT64)
            is_finite = np.isfinite(values)
            scores = look_up_scores(np.where(is_finite, values, 0))
            score[cases][chunk] = np.where(is_finite, scores, scores + np.abs(values))
