"""Quantiles of an ensemble, interpolated linearly between the two nearest order statistics.

The order statistics come from selection (as in `np.partition`) or from sorting. Both give the same
quantiles, because both use `_compute_rank` and `interpolate_quantiles`.
"""

import math

import numpy as np

from properly.arrays import libraries
from properly.arrays.host import from_host
from properly.arrays.libraries import Array, get_namespace
from properly.arrays.operands import get_widest_float, promote_operands
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.engines.primitives.sort.primitive import compute_order_statistics, sort_members
from properly.forecasts.formulas import ensemble_ranks
from properly.forecasts.levels import Levels

type OrderStatistics = dict[str, Array]
"""Arrays "low_i", "high_i" and "fraction_i": quantile i is low + fraction * (high - low)."""

_LEVEL_TOLERANCE = 2.0**-51
"""Rounding error allowed in a quantile level, so (1 - 0.9) / 2 selects the 2nd of 21 members."""
_FLOAT32_LEVEL_TOLERANCE = 2.0**-23


def _compute_rank(level: float, last_index: Array) -> tuple[Array, Array]:
    """Return the integer and fractional parts of `level * last_index`, allowing for rounding.

    `last_index` is the member count minus 1, as a Python number or a float64 array.
    """
    rank, tolerance = level * last_index, _LEVEL_TOLERANCE * last_index
    index = (rank + tolerance) // 1
    fraction = rank - index
    return index, fraction * (fraction > tolerance)


def select_order_statistics(
    members: Array, levels: Levels, *, omit: bool
) -> OrderStatistics | None:
    """Return the two members around each quantile in `levels`, and the interpolation fraction.

    It uses selection, as in `np.partition`, instead of a full sort. It returns None under
    `torch.compile`, or if `omit` is true and some member may be NaN.
    """
    if libraries.is_compiling() or (omit and not libraries.is_on_host(members)):
        return None
    indices, fractions = dict[str, int](), {}
    for i, level in enumerate(levels):
        index, fraction = _compute_rank(level, members.shape[-1] - 1)
        indices |= {f"low_{i}": int(index), f"high_{i}": int(index) + bool(fraction)}
        fractions[f"fraction_{i}"] = float(fraction)
    selected = compute_order_statistics(members, [*indices.values()])
    if omit and get_namespace(selected[0]).any(selected[0] != selected[0]):
        return None
    return dict(zip(indices, selected, strict=True)) | fractions


def _compute_case_ranks(level: float, last_indices: Array, size: int) -> tuple[Array, Array]:
    """Apply `_compute_rank` to an integer array of `last_indices`, each below `size`."""
    xp = get_namespace(last_indices)
    is_table_faster = xp is np and size < last_indices.size
    if not is_table_faster and get_widest_float(xp, last_indices) == xp.float64:
        return _compute_rank(level, xp.astype(last_indices, xp.float64))
    # A lookup table computed on the host also works on devices without float64.
    indices, fractions = _compute_rank(level, np.arange(size, dtype=float))
    indices, fractions = from_host(indices, last_indices), from_host(fractions, last_indices)
    return indices[last_indices], fractions[last_indices]


def _compute_last_index(ops: Operations, members: Value) -> Value:
    count = ensemble_ranks.count_non_nan_values(ops, members)
    return ops.where(count > 0, count - 1, 0.0)


def _take_members(members: Array, indices: Array) -> Array:
    """Return `take_along_axis(members, indices, -1)`, for `indices` of shape (..., 1)."""
    if type(members) is np.ndarray and members.flags.c_contiguous:  # Flat indexing is much faster.
        offsets = np.arange(0, members.size, members.shape[-1]).reshape(indices.shape)
        return members.take(offsets + indices)
    return get_namespace(members).take_along_axis(members, indices, axis=-1)


def gather_order_statistics(members: Array, levels: Levels, *, omit: bool) -> OrderStatistics:
    """Sort `members`, and return the two that bracket each quantile in `levels`.

    For level i, the keys are "low_i", "high_i" and the interpolation weight "fraction_i". NaN
    members are ignored if `omit` is true, and otherwise make "low_i" and "high_i" NaN.
    """
    members = sort_members(libraries.stop_gradient(members), None)[0]
    xp, last, statistics = get_namespace(members), members[..., -1:], {}
    index_dtype = xp.int32 if libraries.is_jax(members) else xp.int64
    operands = promote_operands({"members": members})
    last_indices = evaluate_formula(_compute_last_index, operands, ("members",))
    last_indices = xp.astype(last_indices[..., None], index_dtype)
    for i, level in enumerate(levels):
        index, fraction = _compute_case_ranks(level, last_indices, members.shape[-1])
        low = xp.astype(index, index_dtype)
        for name, indices in ("low", low), ("high", low + xp.astype(fraction > 0, index_dtype)):
            value = _take_members(members, indices)
            value = value if omit else xp.where(last == last, value, last)  # Any NaN sorts last.
            statistics[f"{name}_{i}"] = value[..., 0]
        statistics[f"fraction_{i}"] = fraction[..., 0]
    return statistics


def find_order_statistics(members: Array, levels: Levels, *, omit: bool) -> OrderStatistics:
    """Return the two members around each quantile in `levels`, and the interpolation fraction.

    It uses selection, as in `np.partition`, if possible, and otherwise sorts. If `omit` is true and
    at most half the cases of a NumPy array have NaN members, only those cases are sorted.
    """
    if omit and type(members) is np.ndarray and members.ndim > 1:
        if statistics := select_order_statistics(members, levels, omit=False):
            is_incomplete = statistics["low_0"] != statistics["low_0"]
            incomplete_count = np.count_nonzero(is_incomplete)
            if 0 < 2 * incomplete_count <= is_incomplete.size:
                gathered = gather_order_statistics(members[is_incomplete], levels, omit=True)
                for name, values in gathered.items():
                    statistics[name] = np.full(is_incomplete.shape, statistics[name], values.dtype)
                    statistics[name][is_incomplete] = values
            if 2 * incomplete_count <= is_incomplete.size:
                return statistics
    elif statistics := select_order_statistics(members, levels, omit=omit):
        return statistics
    return gather_order_statistics(members, levels, omit=omit)


def _interpolate_members(
    ops: Operations, is_valid: Value, origin: Value, low: Value, high: Value, fraction: Value
) -> Value:
    """Return (low - origin) + fraction * (high - low), or NaN where `is_valid` is false."""
    difference = ops.where(is_valid & (high > low) & (low > -math.inf), high - low, 0.0)
    return ops.where(is_valid, (low - origin) + fraction * difference, math.nan)


def interpolate_quantiles(
    ops: Operations, observed: Value, members: Value = None, **statistics: Value
) -> tuple[Value, ...]:
    """Return each quantile minus `observed`. `members` is needed only for gradients.

    Quantile i is interpolated from "low_i", "high_i" and "fraction_i" in `statistics`.
    """
    quantiles = []
    for i in range(len(statistics) // 3):
        low, high, fraction = (statistics[f"{name}_{i}"] for name in ("low", "high", "fraction"))
        is_valid = ~ops.isnan(low)
        if members is not None:
            low, high = (
                ensemble_ranks.select_member_with_gradient(ops, members, x) for x in (low, high)
            )
        quantiles.append(_interpolate_members(ops, is_valid, observed, low, high, fraction))
    return tuple(quantiles)


def _compute_level_range(
    ops: Operations, value: Value, members: Value, weight: Value
) -> tuple[Value, Value]:
    """Return the lowest and the highest quantile level of the members that equal `value`."""
    is_tied = (members == value) & (weight > 0)
    masks = members < value, is_tied, members > value
    below, tied, above = (ops.sum(ops.where(mask, weight, 0.0)) for mask in masks)
    count = ops.sum(ops.to_float(is_tied))
    # `other_tied` and `total` exclude the average weight of one tied member.
    other_tied = tied * (count - 1) / ops.where(count > 0, count, 1.0)
    total = below + above + other_tied
    total, is_only_member = ops.where(total > 0, total, 1.0), total == 0
    return below / total, ops.where(is_only_member, 1.0, (below + other_tied) / total)


def _find_weighted_neighbours(
    ops: Operations, members: Value, weight: Value, level: Value
) -> list[Value]:
    """Return [low, high, level of low, level of high] for the two members that bracket `level`."""
    has_weight, preceding_weight = weight > 0, ops.exclusive_cumsum(weight)
    is_candidate = has_weight & (preceding_weight <= level * ops.sum(weight))
    pivot = ops.max(ops.where(is_candidate, members, -math.inf))
    previous = ops.max(ops.where(has_weight & (members < pivot), members, -math.inf))
    following = ops.min(ops.where(has_weight & (members > pivot), members, math.inf))
    first, last = _compute_level_range(ops, pivot, members, weight)
    is_below, is_above = level < first, level > last
    other = ops.where(is_below, previous, ops.where(is_above, following, pivot))
    other_first, other_last = _compute_level_range(ops, other, members, weight)
    return [
        ops.where(is_below, other, pivot),
        ops.where(is_below, pivot, other),
        ops.where(is_below, other_last, last),
        ops.where(is_below, first, other_first),
    ]


def compute_weighted_quantile(
    ops: Operations, observed: Value, members: Value, min_count: Value, level: Value, weights: Value
) -> Value:
    """Return the quantile of sorted, weighted members at `level`, minus `observed`.

    A member's level is the fraction of the other members' weight that is below it, where tied
    members split their weight equally. With equal weights this matches `interpolate_quantiles`.
    """
    weight, is_valid = ensemble_ranks.normalise_weights(ops, members, weights, min_count)
    low, high, start, stop = _find_weighted_neighbours(ops, members, weight, level)
    tolerance = ops.select_by_dtype(_FLOAT32_LEVEL_TOLERANCE, _LEVEL_TOLERANCE)
    is_between = is_valid & (stop > start)
    is_nearer_high = stop - level < level - start
    is_on_member = ops.where(is_nearer_high, stop - level, level - start) <= tolerance
    low = ops.where(is_between & is_on_member & is_nearer_high, high, low)
    is_between = is_between & ~is_on_member
    fraction = (level - start) / ops.where(is_between, stop - start, 1.0)
    high = ops.where(is_between, high, low)
    return _interpolate_members(ops, is_valid, observed, low, high, fraction)
