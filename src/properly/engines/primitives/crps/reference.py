"""The formula of the ensemble CRPS, and its array API implementation for any device.

With members x_i, observation y, errors e_i = x_i - y and weights w_i (default 1), the score is

    sum_i |e_i| w_i (pair * outer_i + diagonal * w_i)

where outer_i is the total weight of the members beyond x_i, as seen from y, and `pair` and
`diagonal` are the `CrpsCoefficients`. No term is negative, so there is no cancellation however far
the data are from zero. `blend_estimators` and `compute_member_gradient` use only arithmetic, so
that every engine can call them: on Python numbers, arrays or SIMD values.

`compute_crps` does not branch on values, so it can be traced and differentiated to any order. Its
memory use is proportional to the size of `members`.
"""

import itertools
import math
import operator
import sys
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import (
    Array,
    Namespace,
    cumulative_max,
    exclusive_cumsum,
    exclusive_cumsum_reversed,
    get_device,
    is_jax,
    should_unroll,
    stop_gradient,
    sum_last_axis,
    take_along_axis,
)
from properly.arrays.operands import get_score_dtype, to_shifted_floats

# Up to these member counts, JAX ranks members in an unrolled loop instead of sorting. The limit
# with weights is lower, because their gradient stores an array per iteration.
_MAX_UNROLLED_MEMBERS, _MAX_UNROLLED_WEIGHTED_MEMBERS = 128, 16

type _RankedMembers = tuple[Array, Array | None, Array]
"""(members, weights, weight below each member minus weight above), in the same member order."""


class CrpsCoefficients(NamedTuple):
    """The coefficients in CRPS = sum_i |e_i| w_i (pair * outer_i + diagonal * w_i).

    Member i has error e_i and weight w_i. outer_i is the total weight of the members on the same
    side of the observation and further from it.
    """

    pair: Array
    diagonal: Array


def blend_estimators(
    fair: Array, inverse_pair_weight: Array, inverse_squared_weight: Array
) -> CrpsCoefficients:
    """Return the coefficients of `fair * unbiased CRPS + (1 - fair) * empirical CRPS`.

    For member weights w, `inverse_pair_weight` is 1 / sum_{i<j} w_i w_j, and
    `inverse_squared_weight` is 1 / (sum_i w_i)².
    """
    diagonal = (1 - fair) * inverse_squared_weight
    return CrpsCoefficients(fair * inverse_pair_weight + 2 * diagonal, diagonal)


def compute_member_gradient(
    coefficients: CrpsCoefficients,
    error_sign: Array,
    weight: Array,
    other_weight: Array,
    signed_rank_weight: Array,
) -> Array:
    """Return the derivative g_i of the CRPS with respect to member i.

    The CRPS is sum_i e_i g_i, where e_i = member i - observation has the sign `error_sign`.

    `other_weight` is the total weight of all other members. `signed_rank_weight` is the weight
    strictly below the member minus the weight strictly above, so tied members get their mid-rank.
    """
    pair_term = 0.5 * coefficients.pair * (error_sign * other_weight - signed_rank_weight)
    return weight * (pair_term + coefficients.diagonal * error_sign * weight)


def compute_unweighted_coefficients(member_count: int, fair: float) -> CrpsCoefficients:
    """Return the `CrpsCoefficients` for members of weight 1. A single member ignores `fair`."""
    if member_count <= 1:
        return blend_estimators(0, 0, 1)
    return blend_estimators(fair, 2 / (member_count * (member_count - 1)), 1 / member_count**2)


@lru_cache(maxsize=32)
def get_rank_gradients(
    member_count: int, row_count: int, fair: float, dtype: np.dtype[np.floating]
) -> NDArray[np.floating]:
    """Return a (2, `row_count`) table of the CRPS's derivative for each sorted member.

    Row 0 applies to a member above the observation, and row 1 to one below. Ties change the
    derivatives of tied members but not their sum, so sum((member - observation) * derivative) is
    the CRPS of any input. The caller must pad the members to `row_count` with the observation.
    """
    coefficients = compute_unweighted_coefficients(member_count, fair)
    signs, signed_ranks = np.array([[1], [-1]]), 2 * np.arange(row_count) - (row_count - 1)
    gradients = compute_member_gradient(coefficients, signs, 1, row_count - 1, signed_ranks)
    return np.asarray(gradients, dtype)


def _compare_values(xp: Namespace, values: Array, origin: Array) -> Array:
    """Return the sign of `values - origin`, without a subtraction that could overflow."""
    return xp.astype(values > origin, values.dtype) - xp.astype(values < origin, values.dtype)


def count_below_and_above(xp: Namespace, sorted_members: Array) -> tuple[Array, Array]:
    """Return, for each member, how many members are strictly smaller and strictly larger."""
    ranks = xp.arange(sorted_members.shape[-1], device=get_device(sorted_members))

    def find_run_starts(values: Array) -> Array:
        return cumulative_max(xp, xp.where(values != xp.roll(values, 1, axis=-1), ranks, 0))

    below = find_run_starts(sorted_members)
    return below, xp.flip(find_run_starts(xp.flip(sorted_members, axis=-1)), axis=-1)


def _rank_by_sorting(xp: Namespace, members: Array, weights: Array | None) -> _RankedMembers:
    if weights is None:
        members = xp.sort(members, axis=-1, stable=False)
        below, above = count_below_and_above(xp, members)
        return members, None, xp.astype(below - above, members.dtype)
    order = xp.argsort(members, axis=-1, stable=False)
    members, weights = (take_along_axis(xp, array, order) for array in (members, weights))
    below, above = count_below_and_above(xp, members)
    weight_below = take_along_axis(xp, exclusive_cumsum(xp, weights), below)
    weight_above = take_along_axis(xp, exclusive_cumsum(xp, xp.flip(weights, axis=-1)), above)
    return members, weights, weight_below - weight_above


def _compute_signed_rank_weights(
    xp: Namespace, columns: Sequence[Array], weights: Sequence[Array]
) -> list[Array]:
    """Return, per member, the weight below minus the weight above. `columns[i]` holds member i."""
    # With one array per member, JAX's compiler vectorises the comparisons across forecasts.
    results = [xp.zeros_like(column) for column in columns]
    for i, j in itertools.combinations(range(len(columns)), 2):
        sign = _compare_values(xp, columns[i], columns[j])
        results[i] = results[i] + sign * weights[j]
        results[j] = results[j] - sign * weights[i]
    return results


def _rank_by_comparison(xp: Namespace, members: Array, weights: Array | None) -> _RankedMembers:
    if weights is not None:
        columns, weight_columns = xp.unstack(members, axis=-1), xp.unstack(weights, axis=-1)
        rank_weights = _compute_signed_rank_weights(xp, columns, weight_columns)
        return members, weights, xp.stack(rank_weights, axis=-1)
    signed_ranks = xp.zeros_like(members)
    for index in range(members.shape[-1]):
        signed_ranks = signed_ranks + _compare_values(xp, members, members[..., index : index + 1])
    return members, None, signed_ranks


def _rank_by_binary_search(xp: Namespace, members: Array) -> _RankedMembers:
    """Return (members, None, count of smaller minus larger members), for JAX arrays.

    The floats are mapped to order-preserving integers, which JAX sorts four times as fast.
    """
    integer_dtype = xp.int32 if members.dtype == xp.float32 else xp.int64
    magnitudes = xp.abs(stop_gradient(members)).view(integer_dtype)
    keys = xp.where(members < 0, -magnitudes, magnitudes)
    sorted_keys = xp.sort(keys, axis=-1, stable=False)
    search = xp.vectorize(xp.searchsorted, signature="(m),(m)->(m)")
    signed_ranks = search(sorted_keys, keys) + search(sorted_keys, keys + 1) - members.shape[-1]
    return members, None, xp.astype(signed_ranks, members.dtype)


def _should_unroll(members: Array, weights: Array | None) -> bool:
    """Return whether to rank members in a Python loop, which JAX compiles to beat a sort."""
    limit = _MAX_UNROLLED_MEMBERS if weights is None else _MAX_UNROLLED_WEIGHTED_MEMBERS
    return is_jax(members) and members.shape[-1] <= limit


def _rank_members(xp: Namespace, members: Array, weights: Array | None) -> _RankedMembers:
    if _should_unroll(members, weights):
        return _rank_by_comparison(xp, members, weights)
    # JAX cannot vectorise `searchsorted` over an axis that is explicitly sharded across devices.
    is_unsharded_jax = is_jax(members) and not any(sys.modules["jax"].typeof(members).sharding.spec)
    if is_unsharded_jax and weights is None:
        return _rank_by_binary_search(xp, members)
    return _rank_by_sorting(xp, members, weights)


def _has_any_member(xp: Namespace, mask: Array) -> Array:
    return xp.any(mask, axis=-1, keepdims=True)


def rescale_weights(xp: Namespace, weights: Array, missing: Array) -> tuple[Array, Array]:
    """Return `weights` divided by their last-axis maximum, and a mask of valid weight vectors.

    Dividing by the maximum keeps products of weights from overflowing or underflowing.
    """
    is_invalid = _has_any_member(xp, (weights < 0) | xp.isinf(weights))
    weights = xp.where(missing | is_invalid, 0.0, weights)
    # The score is invariant to the scale of the weights, so the scale needs no gradient.
    max_weight = stop_gradient(xp.max(weights, axis=-1, keepdims=True))
    # JAX's compiler divides by multiplying with the reciprocal, so cap `scale` to keep `1 / scale`
    # from being subnormal.
    max_scale = float(xp.finfo(weights.dtype).max) / 16
    scale = xp.where(max_weight > max_scale, max_scale, xp.where(max_weight > 0, max_weight, 1.0))
    return weights / scale, max_weight > 0


def compute_coefficients(
    xp: Namespace, fair: float, total_weight: Array, pair_weight: Array
) -> CrpsCoefficients:
    """Return the `CrpsCoefficients` of each ensemble.

    For member weights w, `total_weight` is sum_i w_i and `pair_weight` is sum_{i<j} w_i w_j.
    """
    has_pairs = pair_weight >= xp.finfo(pair_weight.dtype).smallest_normal
    pair_weight = xp.where(has_pairs, pair_weight, 1.0)
    total_weight = xp.where(total_weight > 0, total_weight, 1.0)
    # `inverse_pair_weight` equals 1 / pair_weight, but its automatic derivative avoids computing
    # pair_weight², which can underflow.
    reciprocal = 1 / stop_gradient(pair_weight)
    inverse_pair_weight = reciprocal / (pair_weight * reciprocal)
    case_fair = fair * xp.astype(has_pairs, pair_weight.dtype)
    return blend_estimators(case_fair, inverse_pair_weight, 1 / (total_weight * total_weight))


def _compute_unrolled_crps(
    xp: Namespace, columns: Sequence[Array], observed: Array, fair: float, omit: bool
) -> Array:
    """Return the unweighted CRPS. `columns[i]` holds member i, so that JAX compiles one loop."""
    size, dtype = len(columns), columns[0].dtype
    count = sum(xp.astype(~xp.isnan(column), dtype) for column in columns)
    is_infinite = reduce(operator.or_, map(xp.isinf, columns), xp.isinf(observed))
    centre = xp.where(xp.isfinite(observed), observed, 0.0)
    columns = [xp.where(xp.isfinite(column), column, centre) for column in columns]
    coefficients = compute_coefficients(xp, fair, count, 0.5 * count * (count - 1))
    signed_ranks = _compute_signed_rank_weights(xp, columns, [1] * size)
    half_score = 0
    for column, rank in zip(columns, signed_ranks, strict=True):
        half_error, sign = 0.5 * column - 0.5 * centre, _compare_values(xp, column, centre)
        gradient = compute_member_gradient(coefficients, sign, 1.0, size - 1.0, rank)
        half_score = half_score + half_error * gradient
    score = 2 * half_score
    score = score - stop_gradient(xp.where(score < 0, score, 0.0))
    is_defined = ~xp.isnan(observed) & (count >= (1 if omit else size))
    return xp.where(is_defined, xp.where(is_infinite, math.inf, score), math.nan)


def compute_crps(
    xp: Namespace, members: Array, observed: Array, weights: Array | None, fair: float, omit: bool
) -> Array:
    """Return the CRPS of `members` along the last axis. `weights` must broadcast to `members`."""
    dtype = get_score_dtype(xp, (members, observed, weights))
    members, observed = to_shifted_floats(xp, members, observed[..., None], dtype)
    size = members.shape[-1]
    if weights is None and should_unroll(members):
        columns = xp.unstack(members, axis=-1)
        return _compute_unrolled_crps(xp, columns, observed[..., 0], fair, omit)
    missing = xp.isnan(members)
    if weights is not None:
        weights = xp.astype(weights, dtype, copy=False)
        missing = missing | xp.isnan(weights)
    has_members = _has_any_member(xp, ~missing) if omit else ~_has_any_member(xp, missing)
    is_defined = ~xp.isnan(observed) & has_members
    is_infinite = xp.isinf(observed) | _has_any_member(xp, xp.isinf(members) & ~missing)

    # Replace non-finite members by the observation, so that they add nothing to any term.
    centre = xp.where(xp.isfinite(observed), observed, 0.0)
    members = xp.where(xp.isfinite(members), members, centre)
    if weights is not None:
        weights, has_valid_weights = rescale_weights(xp, weights, missing)
        weights = xp.broadcast_to(weights, members.shape)
        is_defined = is_defined & has_valid_weights
    sum_members = partial(sum_last_axis, xp, unrolled=_should_unroll(members, weights))
    members, weights, rank_weights = _rank_members(xp, members, weights)
    if weights is None:
        total_weight = sum_members(xp.astype(~missing, dtype))
        weight, other_weight = 1.0, size - 1.0
        pair_weight = 0.5 * total_weight * (total_weight - 1)
    else:
        weight = weights
        other_weight = exclusive_cumsum(xp, weights) + exclusive_cumsum_reversed(xp, weights)
        total_weight, pair_weight = sum_members(weights), 0.5 * sum_members(weights * other_weight)

    coefficients = compute_coefficients(xp, fair, total_weight, pair_weight)
    signs = _compare_values(xp, members, centre)
    half_errors = 0.5 * members - 0.5 * centre  # Halving prevents overflow.
    gradients = compute_member_gradient(coefficients, signs, weight, other_weight, rank_weights)
    score = 2 * sum_members(half_errors * gradients)
    # Rounding can make a zero score slightly negative. Clamp it without changing its gradient.
    score = score - stop_gradient(xp.where(score < 0, score, 0.0))
    return xp.where(is_defined, xp.where(is_infinite, math.inf, score), math.nan)[..., 0]
