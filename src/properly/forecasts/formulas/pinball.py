"""Formulas of a quantile forecast: pinball loss sums and the probability integral transform.

Each quantile level has two loss coefficients. The loss is `under * (observed - value)` if the
forecast value is below the observation, and otherwise `over * (value - observed)`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from properly.arrays.libraries import Array, cumulative_max, get_device, get_namespace, is_masked
from properly.arrays.operands import promote_operands
from properly.engines.ir import Operations, Value
from properly.forecasts.formulas.ensemble_ranks import count_non_nan_values
from properly.forecasts.levels import MIN_LEVEL_SPACING, Levels, argsort_levels, find_level

type Coefficients = dict[str, list[float]]


def compute_coefficients(levels: Levels, weights: Sequence[float]) -> Coefficients:
    """Return pinball loss slopes for each level t of weight w: under = w t, over = w (1 - t)."""
    pairs = list(zip(levels, weights, strict=True))
    return {"under": [w * t for t, w in pairs], "over": [w * (1 - t) for t, w in pairs]}


def compute_uniform_coefficients(levels: Levels, factor: float) -> Coefficients:
    """Return the pinball loss coefficients that give each of `levels` the weight `factor`."""
    return compute_coefficients(levels, [factor] * len(levels))


def compute_trapezoid_weights(levels: Levels) -> list[float]:
    """Return (next level - previous level) / 2 for each level, with `levels` padded by 0 and 1."""
    order = argsort_levels(levels)
    knots, weights = [0.0, *[levels[index] for index in order], 1.0], [0.0] * len(levels)
    for rank, index in enumerate(order):
        weights[index] = (knots[rank + 2] - knots[rank]) / 2
    return weights


def compute_crps_coefficients(levels: Levels) -> Coefficients:
    """Return the coefficients of CRPS = 2 ∫ pinball loss d(level), by the trapezoid rule."""
    return compute_coefficients(levels, [2 * w for w in compute_trapezoid_weights(levels)])


def compute_case_crps_coefficients(values: Array, levels: Levels) -> dict[str, Array]:
    """Return the pinball loss coefficients whose losses sum to the CRPS, shaped like `values`.

    The trapezoid rule of each case uses only the `levels` whose `values` are not missing.
    """
    is_present = np.ma.filled(values == values, False) if is_masked(values) else values == values
    xp, order = get_namespace(is_present), argsort_levels(levels)
    taus = promote_operands({"present": is_present, "levels": levels}, ["levels"]).arrays["levels"]

    def permute_levels(array: Array, positions: Sequence[int]) -> Array:
        return xp.take(array, xp.asarray(positions, device=get_device(is_present)), axis=-1)

    def find_previous_knots(knots: Array, positions: Sequence[int]) -> Array:
        maxima = cumulative_max(xp, permute_levels(xp.where(is_present, knots, 0.0), positions))
        shifted = xp.concat([xp.zeros_like(maxima[..., :1]), maxima[..., :-1]], axis=-1)
        return permute_levels(shifted, argsort_levels(positions))

    weights = 1 - find_previous_knots(1 - taus, order[::-1]) - find_previous_knots(taus, order)
    return {"under": weights * taus, "over": weights * (1 - taus)}


def _compute_raw_loss(ops: Operations, error: Value, under: Value, over: Value) -> Value:
    # At error == 0 the gradient is the mean of the two one-sided derivatives.
    return error * ops.where(error > 0, over, ops.where(error < 0, -under, 0.5 * (over - under)))


def compute_loss(ops: Operations, error: Value, under: Value, over: Value) -> Value:
    """Return the pinball loss for `error` = value - observed, or 0 if `error` is NaN."""
    loss = _compute_raw_loss(ops, error, under, over)
    return ops.where(loss >= 0, loss, 0.0)


@dataclass(frozen=True)
class ColumnLossSum:
    """A formula that sums pinball losses, with each level's quantile as a separate operand."""

    under: tuple[float, ...]
    over: tuple[float, ...]

    def __call__(self, ops: Operations, observed: Value, **columns: Value) -> Value:
        """Sum the pinball losses of the quantiles in `columns`. NaN and infinity propagate."""
        one = ops.to_float(~ops.isnan(observed))
        terms = zip(columns.values(), self.under, self.over, strict=True)
        return sum(
            _compute_raw_loss(ops, value - observed, a * one, b * one) for value, a, b in terms
        )


def _mask_score(ops: Operations, score: Value, is_valid: Value) -> Value:
    """Return `score`, or NaN where not `is_valid`. In a valid case, NaN (inf - inf) becomes inf."""
    return ops.where(is_valid, ops.where(abs(score) < math.inf, score, math.inf), math.nan)


def sum_losses(
    ops: Operations, observed: Value, values: Value, under: Value, over: Value, min_count: Value
) -> Value:
    """Sum the pinball losses over levels. Return NaN if under `min_count` values are non-NaN."""
    score = ops.sum(compute_loss(ops, values - observed, under, over))
    is_valid = (count_non_nan_values(ops, values) >= min_count) & ~ops.isnan(observed)
    return _mask_score(ops, score, is_valid)


def average_losses(
    ops: Operations, observed: Value, values: Value, under: Value, over: Value, min_count: Value
) -> Value:
    """Return the mean pinball loss over the levels whose `values` are not NaN."""
    count = count_non_nan_values(ops, values)
    total = sum_losses(ops, observed, values, under, over, min_count)
    return total / ops.where(count > 0, count, 1.0)


def compute_wis_part_coefficients(levels: Levels) -> Coefficients:
    """Return each level's coefficients in the decomposition of the weighted interval score (WIS).

    Overprediction sums `over * max(value - observed, 0)`. Dispersion sums `width * value`, where
    `width` is negative at the lower end of a central interval and positive at the upper end.
    """
    for level in levels:
        if find_level(1 - level, levels) is None:
            raise ValueError(
                f"the parts of the WIS need central intervals, but level {level:.10g} has no "
                f"symmetric level {1 - level:.10g}; drop that level, or use pr.wis"
            )
    sides = [0 if abs(t - 0.5) < MIN_LEVEL_SPACING else math.copysign(1, t - 0.5) for t in levels]
    widths = [2 * side * min(t, 1 - t) for side, t in zip(sides, levels, strict=True)]
    return {"over": [1.0 - side for side in sides], "width": widths}


def compute_wis_parts(
    ops: Operations, observed: Value, values: Value, over: Value, width: Value, min_count: Value
) -> tuple[Value, ...]:
    """Return the weighted interval score's overprediction, underprediction and dispersion."""
    is_present, error = ~ops.isnan(values), values - observed
    count, has_width = count_non_nan_values(ops, values), is_present & (abs(width) > 0)
    # Measure the dispersion from one of `values`, not from `observed`, to avoid cancellation.
    origin = ops.max(ops.where(has_width, values, -math.inf))
    sums = (
        ops.sum(compute_loss(ops, error, 0 * over, over)),
        ops.sum(compute_loss(ops, error, 2 - over, 0 * over)),
        ops.sum(ops.where(has_width, width * (values - origin), 0.0)),
    )
    # `width` has opposite signs at the two ends of a central interval, so it sums to 0 over the
    # non-NaN `values` unless some interval has exactly one NaN end.
    is_paired = abs(ops.sum(ops.where(is_present, width, 0.0))) < 1e-5
    is_valid = (count >= min_count) & ~ops.isnan(observed) & is_paired
    return tuple(
        _mask_score(ops, part, is_valid) / ops.where(is_valid, count, 1.0) for part in sums
    )


def _find_adjacent_levels(
    ops: Operations, observed: Value, values: Value, levels: Value
) -> tuple[Value, ...]:
    """Return the levels (low, first, last, high) around `observed`.

    `low` is the highest level with a value below `observed`, and `high` the lowest with a value
    above. The levels from `first` to `last` have values equal to `observed`; if none do, both are
    `low`.
    """
    low = ops.max(ops.where(values < observed, levels, 0.0))
    high = ops.min(ops.where(values > observed, levels, 1.0))
    first = ops.min(ops.where(values == observed, levels, 2.0))
    last = ops.max(ops.where(values == observed, levels, -1.0))
    return low, ops.where(last < 0, low, first), ops.where(last < 0, low, last), high


def is_crossed(ops: Operations, observed: Value, values: Value, levels: Value) -> Value:
    """Return 1 if the quantiles cross `observed` out of order, else 0.

    In order of `levels`, all `values` below `observed` must come first, then all equal to it.
    """
    low, first, last, high = _find_adjacent_levels(ops, observed, values, levels)
    return ops.to_float((first < low) | (last > high))


def compute_pit(
    ops: Operations, observed: Value, values: Value, levels: Value, uniform: Value, min_count: Value
) -> Value:
    """Return a probability integral transform drawn between the levels that bracket `observed`.

    `uniform` is a random number in [0, 1]. The result is NaN if the quantiles cross `observed` out
    of order. Values equal to `observed` indicate a point mass. The mass spans their levels and, on
    average, half of each adjacent level interval, so those two intervals are sampled with half
    weight. If two or more such values include the lowest or highest level, the mass is assumed to
    be at the end of the support, and the interval out to 0 or 1 gets full weight.
    """
    low, first, last, high = _find_adjacent_levels(ops, observed, values, levels)
    is_atom = last > first
    lower_divisor = 2 - ops.to_float(is_atom & (low == 0))
    upper_divisor = 2 - ops.to_float(is_atom & (high == 1))
    below, within = (first - low) / lower_divisor, last - first
    above = (high - last) / upper_divisor
    offset = uniform * (below + within + above) - below
    outer = ops.where(
        offset < 0, first + offset * lower_divisor, last + (offset - within) * upper_divisor
    )
    pit = ops.where((offset >= 0) & (offset <= within), first + offset, outer)
    pit = ops.where(pit < low, low, ops.where(pit > high, high, pit))  # Clamps rounding error.
    is_valid = (count_non_nan_values(ops, values) >= min_count) & ~ops.isnan(observed)
    return ops.where(is_valid & (first >= low) & (last <= high), pit, math.nan)
