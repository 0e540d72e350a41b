"""Validation of a user-defined CDF, and detection of its breakpoints: jumps and kinks.

A kink is a discontinuity of the derivative. Quadrature converges slowly across a breakpoint. A jump
is a point mass ("atom"), which also changes quantiles, log scores and calibration checks. A "case"
is one distribution of a batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from properly.arrays.host import to_host
from properly.arrays.libraries import get_device
from properly.engines.ir import ArrayEvaluator, Value
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.special import clamp, clamp_max, is_finite

type _Cdf = Callable[[Value], Value]

_CDF_TOLERANCE = 1e-3
_MAGNITUDES = (0.3, 1.1, 3.0, 30.0, 1e3, 1e6, 1e12, 1e18)
CHECK_POINTS = (*[-x for x in reversed(_MAGNITUDES)], 0.0, *_MAGNITUDES)
"""Test points for a CDF of unknown location and scale. Their squares fit in float32."""
_OUTER_POINT_COUNT = 2
"""The number of `CHECK_POINTS` at each end at which even a correct CDF may be inaccurate."""
_SEARCH_GRID = np.sinh(np.linspace(-6.5, 6.5, 105) + 0.013)
"""Grid of (x - median) / spread to search for CDF jumps and kinks. 0.013 avoids round numbers."""
_SUBDIVISION_GRID = np.arange(-6, 11) / 4
"""Points that split the grid cell [0, 1] into quarters, extended 1.5 cells to either side."""
_SUBDIVISION_COUNT, _MAX_BISECTIONS, _MAX_SEARCHES = 3, 64, 24
_MAX_SNAP_BISECTIONS = 48  # Enough to narrow one bfloat16 ulp to one float64 ulp.


def _make_element_getter(ops: ArrayEvaluator, mask: Value) -> Callable[[Value], float]:
    """Return a function that reads an array at the index of the first true element of `mask`."""
    index = np.unravel_index(to_host(mask).argmax(), mask.shape)
    return lambda array: float(to_host(ops.xp.broadcast_to(array, mask.shape))[index])


def _check_monotonic(ops: ArrayEvaluator, name: str, points: Value, values: Value) -> None:
    values = clamp(ops, values, 0.0, 1.0)
    if (decreases := values[:-1] - values[1:] > _CDF_TOLERANCE).any():
        get = _make_element_getter(ops, decreases)
        raise ValueError(
            f"the cdf of this {name} decreases from {get(values[:-1]):.4g} at "
            f"{get(points[:-1]):.6g} to {get(values[1:]):.4g} at {get(points[1:]):.6g}; it must "
            "return P(X <= value). If its formula holds only on an interval, declare that support"
        )


def check_cdf_values(ops: ArrayEvaluator, name: str, points: Value, values: Value) -> None:
    """Raise if the CDF `values` at `points` decrease, or tend to limits other than 0 and 1.

    NaN values are accepted, as is a tail too heavy to have converged at the outermost points.
    """
    near = slice(_OUTER_POINT_COUNT, -_OUTER_POINT_COUNT)
    _check_monotonic(ops, name, points[near], values[near])
    is_flat = abs(values[near][-1] - values[near][0]) <= _CDF_TOLERANCE
    _check_monotonic(ops, name, points, ops.where(is_flat, values, 0.0))
    is_increasing = values[-_OUTER_POINT_COUNT] - values[_OUTER_POINT_COUNT - 1] > _CDF_TOLERANCE
    for limit, side, last, step in (0, "-inf", 0, 1), (1, "+inf", -1, -1):
        has_converged = abs(values[last] - values[last + step]) < 1e-9
        indices = last, last + step * _OUTER_POINT_COUNT
        errors = [abs(values[index] - limit) > _CDF_TOLERANCE for index in indices]
        if (is_wrong := is_increasing & has_converged & errors[0] & errors[1]).any():
            raise ValueError(
                f"the cdf of this {name} tends to "
                f"{_make_element_getter(ops, is_wrong)(values[last]):.4g} "
                f"at {side}, but must tend to {limit}; normalise it, and include every atom"
            )


class Precision(NamedTuple):
    """The resolution of the float type in which a CDF is computed."""

    epsilon: float
    min_width: float
    """A CDF argument within this distance of 0 is treated as equal to 0."""
    min_mass: float
    """The smallest jump of the CDF that can be distinguished from rounding error."""


FLOAT32 = Precision(2.0**-23, 1e-30, 4e-6)
FLOAT64 = Precision(2.0**-52, 1e-290, 1e-10)


class Jump(NamedTuple):
    """A CDF's `left` and `right` limits at `position`, which differ only at a point mass."""

    position: Value
    width: Value
    """A CDF argument within this distance of `position` differs from it only by rounding error."""
    left: Value
    right: Value


def as_column(ops: ArrayEvaluator, values: ArrayLike, template: Value) -> Value:
    """Return `values` along a new first axis, with the dtype and device of `template`."""
    column = ops.xp.asarray(values, dtype=template.dtype, device=get_device(template))
    return column.reshape(-1, *[1] * template.ndim)


class CdfProbe(NamedTuple):
    """Finds discontinuities of `cdf` and its slope. `cdf` must broadcast over leading axes."""

    ops: ArrayEvaluator
    cdf: _Cdf
    precision: Precision
    location: Value
    """The location parameter. Rounding in x - location limits how finely `cdf` resolves x."""
    name: str
    """The name of the distribution, for error messages."""

    def measure_jump(self, x: Value) -> Jump:
        """Return both one-sided limits of `self.cdf` at `x`, whether left- or right-continuous."""
        ops, precision, x = self.ops, self.precision, self.ops.stop_gradient(x)
        width = 2 * precision.epsilon * (abs(x) + abs(self.location))
        width = ops.where(x == 0, width, clamp_max(ops, width, abs(x) / 1024)) + precision.min_width
        width = ops.where(is_finite(x), width, 0.0)
        before, left, right, after = (self.cdf(x + step * width) for step in (-2, -1, 1, 2))
        # For a continuous CDF, `right - left` is comparable to `left - before` and `after - right`,
        # so a much larger increase indicates a point mass.
        is_atom = right - left > 4 * (abs(left - before) + abs(after - right)) + precision.min_mass
        value = self.cdf(x)
        return Jump(x, width, ops.where(is_atom, left, value), ops.where(is_atom, right, value))

    def find_breakpoints(self, median: Value, spread: Value, candidates: list[Value]) -> list[Jump]:
        """Return the `candidates` at which the CDF jumps, then its largest other breakpoints.

        A breakpoint is a discontinuity of the CDF or of its derivative. The search grid is centred
        on `median` and scaled by `spread`. Each `Jump` holds one breakpoint per distribution of the
        batch, with a NaN `position` for a distribution that has no more.
        """
        ops, xp = self.ops, self.ops.xp
        zeros = xp.zeros_like(ops.stop_gradient(self.cdf(median)) + spread)
        breakpoints: list[Jump] = []

        def append_new_breakpoint(x: Value, is_kink: Value, min_distance: Value) -> Value:
            jump = Jump(*map(ops.stop_gradient, self.measure_jump(x + zeros)))
            is_atom = jump.right > jump.left
            is_new = is_atom | is_kink
            for previous in breakpoints:
                distance = ops.where(is_atom, 2 * jump.width, min_distance)
                is_new = is_new & ~(abs(x - previous.position) <= distance)
            pending = is_new
            # For each batch element, store `jump` in the first of `breakpoints` whose `position` is
            # NaN there.
            for index, previous in enumerate(breakpoints):
                is_filled = pending & ops.isnan(previous.position)
                pairs = zip(jump, previous, strict=True)
                breakpoints[index] = Jump(*[ops.where(is_filled, *pair) for pair in pairs])
                pending = pending & ~is_filled
            if pending.any():
                breakpoints.append(jump._replace(position=ops.where(pending, x + zeros, math.nan)))
            return is_new & is_atom

        def subtract_atoms(x: Value, values: Value) -> Value:
            for jump in breakpoints:
                values = values - ops.where(x >= jump.position, jump.right - jump.left, 0.0)
            return values

        def evaluate_cdf_without_atoms(x: Value) -> Value:
            return subtract_atoms(x, ops.stop_gradient(self.cdf(x)))

        for candidate in candidates:
            append_new_breakpoint(candidate, zeros > 0, zeros)
        grid = median + spread * as_column(ops, _SEARCH_GRID, zeros) + zeros
        grid_values = ops.stop_gradient(self.cdf(grid))
        _check_monotonic(ops, self.name, grid, grid_values)
        cell_indices = as_column(ops, np.arange(len(_SEARCH_GRID) - 5), zeros)
        is_excluded, active = cell_indices + zeros < 0, is_finite(median + zeros)
        # Grid cells are searched in decreasing order of `roughness`, the absolute fifth difference
        # of the CDF. That would miss a small point mass at an end of the support, so cells where
        # the CDF leaves 0 or reaches 1 (`is_boundary`) come first.
        starts, stops = grid_values[2:-3], grid_values[3:-2]
        is_boundary = ((starts <= 0) | (stops >= 1)) & (stops - starts > self.precision.min_mass)
        for _ in range(_MAX_SEARCHES):
            roughness = _compute_fifth_differences(subtract_atoms(grid, grid_values))
            roughness = ops.where(is_excluded, 0.0, ops.where(is_boundary, math.inf, roughness))
            index = xp.argmax(roughness, axis=0, keepdims=True)
            points, values, is_rough = self._subdivide_cell(evaluate_cdf_without_atoms, grid, index)
            is_rough = is_rough & active
            active = is_rough | xp.take_along_axis(is_boundary & ~is_excluded, index, axis=0)[0]
            if not active.any():
                break
            is_boundary, is_atom = is_boundary & (cell_indices != index), is_rough
            if is_rough.any():
                position = self._bisect_interval(
                    evaluate_cdf_without_atoms, points, values, is_rough
                )
                position = ops.where(is_rough, position, math.nan)
                is_atom = append_new_breakpoint(position, is_rough, points[2] - points[1])
            # Exclude the cells around a discontinuity of the density, so that it is not found
            # again. A point mass needs no exclusion, since `subtract_atoms` removes it.
            is_excluded = is_excluded | (is_rough & ~is_atom & (abs(cell_indices - index) <= 3))
        return breakpoints

    def _subdivide_cell(
        self, cdf: _Cdf, grid: Value, index: Value
    ) -> tuple[list[Value], list[Value], Value]:
        """Subdivide `grid[index + 2]` to `grid[index + 3]` repeatedly, keeping the roughest part.

        Roughness is the absolute fifth difference of `cdf`. Return four points around the final
        part, their `cdf` values, and a mask of where it contains a discontinuity of `cdf` or its
        slope.
        """
        xp = self.ops.xp

        def gather_row(array: Value, offset: int) -> Value:
            return xp.take_along_axis(array, index + offset, axis=0)[0]

        history = []
        for _ in range(_SUBDIVISION_COUNT):
            start, stop = gather_row(grid, 2), gather_row(grid, 3)
            grid = start + (stop - start) * as_column(self.ops, _SUBDIVISION_GRID, start)
            values = cdf(grid)
            roughness = _compute_fifth_differences(values)
            index = xp.argmax(roughness, axis=0, keepdims=True)
            history.append(gather_row(roughness, 0))
        # The fifth difference peaks next to a slope discontinuity, not on it, so `points[1]` and
        # `points[2]` enclose the adjacent cells too.
        points, values = ([gather_row(array, i) for i in (0, 1, 4, 5)] for array in (grid, values))
        slope = (values[1] - values[0] + values[3] - values[2]) / (points[1] - points[0])
        rounding = self.precision.epsilon * (abs(points[1]) + abs(self.location))
        noise = 2 * self.precision.min_mass + 8 * rounding * abs(slope)
        # Each subdivision divides `roughness` by about 1 at a CDF jump, 4 at a slope discontinuity,
        # and 1024 where the CDF is smooth. The threshold of 32 separates the last from the others.
        return points, values, (history[-1] > noise) & (history[-1] > history[-2] / 32)

    def _bisect_interval(
        self, cdf: _Cdf, points: list[Value], values: list[Value], active: Value
    ) -> Value:
        """Locate a discontinuity of `cdf` or its slope between `points[1]` and `points[2]`.

        `values` is `cdf` at the four `points`. Bisection assigns each midpoint to the side whose
        linear extrapolation better predicts its `cdf` value.
        """
        ops, (_, low, high, _), (_, low_value, high_value, _) = self.ops, points, values
        low_slope = (values[1] - values[0]) / (points[1] - points[0])
        high_slope = (values[3] - values[2]) / (points[3] - points[2])
        for _ in range(_MAX_BISECTIONS):
            x = ops.where((low < 0) & (high > 0), 0.0, (low + high) / 2)
            active = active & (x > low) & (x < high)
            if not active.any():
                break
            value = cdf(x)
            low_error = abs(value - low_value - low_slope * (x - low))
            high_error = abs(value - high_value - high_slope * (x - high))
            is_left = ops.where(low_slope == 0, value == low_value, low_error < high_error)
            is_left = ops.where((high_slope == 0) & (low_slope != 0), value != high_value, is_left)
            moves_low, moves_high = active & is_left, active & ~is_left
            low, low_value = ops.where(moves_low, x, low), ops.where(moves_low, value, low_value)
            high = ops.where(moves_high, x, high)
            high_value = ops.where(moves_high, value, high_value)
        return ops.where(low == 0, low, high)


def _compute_fifth_differences(values: Value) -> Value:
    """Return absolute fifth differences along axis 0. Row i is centred on rows i + 2 and i + 3."""
    for _ in range(5):
        values = values[1:] - values[:-1]
    return abs(values)


def _snap_to_atom(ops: ArrayEvaluator, impl: DistributionImpl, y: Value, rounding: float) -> Value:
    """Return the location of a point mass of `impl` that rounds to `y`, or `y` if there is none.

    `rounding` is the unit roundoff of the dtype in which `y` was given.
    """

    def evaluate_cdf(x: Value) -> Value:
        # Avoid `impl.cdf`: it allows for rounding in `x`, so it jumps just before a point mass.
        return ops.stop_gradient(ops.exp(impl.log_cdf_and_sf(ops, x)[0]))

    is_regular = is_finite(y) & (y != 0)
    value = ops.where(is_regular, ops.stop_gradient(y), 1.0)
    # Numbers in [low, high] round to `value`. Floats are twice as dense just below a power of 2.
    power = 2.0 ** ops.floor(ops.xp.log2(abs(value)))
    outward = rounding * power
    inward = ops.where(abs(value) == power, outward / 2, outward)
    low = value - ops.where(value > 0, inward, outward)
    high = value + ops.where(value > 0, outward, inward)
    points = 2 * low - value, low, high, 2 * high - value
    before, left, right, after = map(evaluate_cdf, points)
    # Detect a jump if the CDF increase over [low, high] is 4 times that over either adjacent
    # interval. Requiring both would miss it if one of them contains a second point mass.
    increase = right - left - FLOAT64.min_mass
    exceeds_left = increase > 4 * abs(left - before)
    has_jump = is_regular & (exceeds_left | (increase > 4 * abs(after - right)))
    if has_jump.any():
        has_jump = has_jump & (impl.log_mass(ops, value) == -math.inf)
    if not has_jump.any():
        return y
    for _ in range(_MAX_SNAP_BISECTIONS):
        middle = (low + high) / 2
        if not (has_jump & (middle > low) & (middle < high)).any():
            break
        level = evaluate_cdf(middle)
        is_below = level - left > right - level
        low, left = ops.where(is_below, low, middle), ops.where(is_below, left, level)
        high, right = ops.where(is_below, middle, high), ops.where(is_below, level, right)
    is_atom = has_jump & (impl.log_mass(ops, high) > -math.inf)
    return y + ops.where(is_atom, high - value, 0.0)  # The gradient flows only through `y`.


@dataclass(frozen=True)
class SnappedToAtoms:
    """Wraps `function(ops, impl, y, *extras)` to correct rounding in the observations `y`.

    `y` is replaced by the location of a point mass of `impl`, if that location rounds to `y`.
    `rounding` is the unit roundoff of the dtype in which `y` was given.
    """

    function: Callable[..., Value]
    rounding: float

    def __call__(
        self, ops: ArrayEvaluator, impl: DistributionImpl, y: Value, *extras: Value
    ) -> Value:
        """Call `self.function`, with `y` moved to any point mass of `impl` that rounds to `y`."""
        return self.function(ops, impl, _snap_to_atom(ops, impl, y, self.rounding), *extras)
