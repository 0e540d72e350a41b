"""Numerical integration of tail probabilities: the CRPS, mean absolute error and moments.

Each integral runs outwards from a point y in both directions, so the tail probability decreases and
no terms cancel. The range is split at the points from `get_breakpoints`. Each subinterval uses the
double exponential method (Takahasi and Mori, 1974), or a sum if the CDF is a step function.
"""

import functools
import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.engines import ir
from properly.engines.ir import Operations, Pair, Value, map_values, mask_gradients, sum_over_nodes
from properly.engines.ir.control_flow import RELATIVE_TOLERANCE, integrate_unit_interval, while_loop
from properly.forecasts.distributions.special import (
    apply_where,
    clamp,
    clamp_max,
    clamp_min,
    is_finite,
    make_node_table,
)

if TYPE_CHECKING:
    from properly.forecasts.distributions.impl.base import DistributionImpl

LOG_CUTOFF = 36.0
"""An integral is cut off where the logarithm of its integrand has decreased by this much."""

# The power-law exponent assigned to tails that decay faster than any power of x.
_LIGHT_TAIL_EXPONENT = 1e3
_END_CELL_COUNT, _GREGORY_ORDER = 32, 8


class _Integrand(NamedTuple):
    """The function |x - y|^moment Π T(x)^power, with one factor T for each of `impls`.

    T is the tail probability: P(X > x) above `y` (where `upwards` is true), and P(X <= x) below.
    """

    impls: tuple["DistributionImpl", ...]
    y: Value
    power: int
    moment: int = 0

    def evaluate_log_tails(self, ops: Operations, x: Value, upwards: Value) -> Value:
        """Return `power` times Σ log P(X > x) over `impls`, or of P(X <= x) unless `upwards`."""
        tails = [ops.where(upwards, *impl.log_cdf_and_sf(ops, x)[::-1]) for impl in self.impls]
        return self.power * functools.reduce(operator.add, tails)

    def evaluate_weight(self, x: Value) -> Value:
        return abs(x - self.y) if self.moment else 1.0

    def get_decay_exponent(self, ops: Operations) -> Value:
        """Return r such that the integrand decays like |x|^(-1 - r) as |x| grows."""
        indices = [impl.extreme_value_index(ops) + ops.constant(0) for impl in self.impls]
        exponents = [1 / clamp_min(ops, index, 1 / _LIGHT_TAIL_EXPONENT) for index in indices]
        return self.power * functools.reduce(operator.add, exponents) - 1 - self.moment

    def estimate_hazard_rate(self, ops: Operations, x: Value, upwards: Value) -> Value:
        """Return `power` times the sum over `impls` of density / tail probability at `x`.

        The tail probability is P(X > x) where `upwards` is true, and P(X <= x) elsewhere.
        """
        total = 0.0
        for impl in self.impls:
            tail = ops.where(upwards, *impl.log_cdf_and_sf(ops, x)[::-1])
            rate = ops.exp(impl.log_density(ops, x) - tail)
            # If the integration has not yet passed the centre, cap `rate` at 1 / `to_centre`: the
            # tail probability stays large up to the centre, even if the density is infinite.
            to_centre = ops.where(upwards, 1.0, -1.0) * (impl.get_centre(ops) - x)
            is_capped = (to_centre > 0) & ~(rate * to_centre < 1)
            total = total + ops.where(is_capped, 1 / to_centre, rate)
        return ops.stop_gradient(self.power * total)


class _Subinterval(NamedTuple):
    start: Value
    direction: Value
    length: Value


def _asinh(ops: Operations, x: Value) -> Value:
    return ops.log(x + ops.sqrt(x * x + 1))


def _evaluate_integrand(
    ops: Operations, t: Value, integrand: _Integrand, subinterval: _Subinterval, *invariants: Value
) -> Value:
    """Return the integrand at x(t) times |dx/dt|, for t in [0, 1].

    This is the double exponential substitution x = start + direction * d / (1 + d / length), where
    d = scale * exp(u) and u = sinh(t * span - asinh(LOG_CUTOFF)).
    """
    (start, direction, length), (scale, span, max_u, decay_exponent) = subinterval, invariants
    exponential = ops.exp(t * span - math.asinh(LOG_CUTOFF))
    u, cosh = (exponential - 1 / exponential) / 2, (exponential + 1 / exponential) / 2
    # Beyond `max_u`, x could overflow, so the tail is extrapolated as an exact power law.
    excess_u = clamp_min(ops, u - max_u, 0.0)
    u = clamp_max(ops, u, max_u)
    distance = scale * ops.exp(u)
    shrinkage = 1 / (1 + distance / length)
    x = start + direction * (distance * shrinkage)
    log_value = integrand.evaluate_log_tails(ops, x, direction > 0) - decay_exponent * excess_u
    value = ops.exp(log_value + u) * shrinkage * (shrinkage * scale) * (cosh * span)
    return value * integrand.evaluate_weight(x)


def _evaluate_offset_integrand(ops: Operations, t: Value, offset: Value, *arguments: Any) -> Value:
    return _evaluate_integrand(ops, t, *arguments) + offset


def _estimate_noise_offset(
    ops: Operations, integrand: _Integrand, subinterval: _Subinterval, scale: Value, error: float
) -> Value:
    """Return a constant to add to the integrand, so that quadrature ignores rounding noise.

    `error` is the CDF's absolute rounding error. The constant is the resulting noise in the
    integral divided by `RELATIVE_TOLERANCE`, with an upper limit. The caller subtracts it again.
    """
    start, direction, _ = subinterval
    log_at_start = integrand.evaluate_log_tails(ops, start, direction > 0)
    noise = error * (ops.exp(-log_at_start / integrand.power) + abs(start) / scale)
    tolerance = ops.select_by_dtype(RELATIVE_TOLERANCE[32], RELATIVE_TOLERANCE[64])
    ratio = clamp_max(ops, noise / tolerance, ops.select_by_dtype(1e3, 1e6))
    offset = ratio * ops.exp(log_at_start) * scale
    offset = offset * integrand.evaluate_weight(start + direction * scale)
    return ops.stop_gradient(ops.where(is_finite(offset), offset, 0.0))


class _ScaleSearch(NamedTuple):
    length: Value


def _shrink_scale(
    ops: Operations,
    scale: _ScaleSearch,
    integrand: _Integrand,
    subinterval: _Subinterval,
    log_at_start: Value,
) -> tuple[Value, _ScaleSearch]:
    """Divide `scale` by 1,024 where the integrand is negligible that far into `subinterval`.

    Return a mask of those cases, and the new scale. Repeating this corrects `_estimate_scale`,
    whose result is too large if the density is 0 at `subinterval.start`.
    """
    start, direction, length = subinterval
    x = start + direction * clamp_max(ops, scale.length, length / 2)
    has_decayed = (
        integrand.evaluate_log_tails(ops, x, direction > 0) < log_at_start - LOG_CUTOFF / 4
    )
    has_decayed = has_decayed & ~(x == start)
    return has_decayed, _ScaleSearch(ops.where(has_decayed, scale.length / 1024, scale.length))


def _estimate_scale(ops: Operations, integrand: _Integrand, subinterval: _Subinterval) -> Value:
    """Return the distance from `subinterval.start` over which the integrand starts to decay."""
    start, direction, length = subinterval
    rate = integrand.estimate_hazard_rate(ops, start, direction > 0)
    scale = ops.stop_gradient(1 / (rate + 1 / length))
    is_valid = (scale > 0) & (scale < math.inf)
    return ops.where(is_valid, scale, clamp_max(ops, ops.stop_gradient(length), 1.0))


def _integrate_continuous_tail(
    ops: Operations, integrand: _Integrand, subinterval: _Subinterval, is_needed: Value
) -> Value:
    start, direction, length = subinterval
    is_bounded, decay_exponent = length < math.inf, integrand.get_decay_exponent(ops)
    scale, first_point = _estimate_scale(ops, integrand, subinterval), start
    if cdf_error := max([impl.cdf_error for impl in integrand.impls]):
        # Estimate `scale` just past `start`, since a point mass at `start` would distort it.
        step = clamp_max(ops, cdf_error * (abs(start) + scale), length / 2)
        first_point = start + direction * step
        scale = _estimate_scale(ops, integrand, _Subinterval(first_point, direction, length))
    initial_scale = scale
    if any([impl.may_have_gaps for impl in integrand.impls]):  # noqa: C419
        log_at_start = integrand.evaluate_log_tails(ops, first_point, direction > 0)
        inputs = integrand, subinterval, ops.where(is_needed, log_at_start, -math.inf)
        [scale] = while_loop(ops, _shrink_scale, _ScaleSearch(scale), *inputs, max_iterations=256)
    # The integration variable is u = log(|x - start| / scale) for an unbounded subinterval. It runs
    # up to `upper_u`, and the integrand is extrapolated as a power law beyond `max_u`.
    log_length = clamp_max(ops, ops.log(length / scale), ops.select_by_dtype(40, 600))
    upper_u = ops.stop_gradient(log_length + LOG_CUTOFF)
    overflow_u = ops.select_by_dtype(70, 680) - clamp_min(ops, ops.log(scale), 0.0)
    is_power_law = decay_exponent < _LIGHT_TAIL_EXPONENT / 2
    max_u = ops.where(is_power_law, ops.select_by_dtype(30, 138), overflow_u)
    max_u = ops.where(is_bounded, upper_u, max_u)
    cutoff_u = clamp_min(ops, ops.stop_gradient(LOG_CUTOFF / decay_exponent), max_u)
    upper_u = ops.where(is_bounded, upper_u, cutoff_u)
    span = _asinh(ops, upper_u) + math.asinh(LOG_CUTOFF)
    converges = is_bounded | (decay_exponent > 0)
    invariants = scale, span, max_u, clamp_min(ops, decay_exponent, 0.0)
    arguments = integrand, subinterval, *invariants
    mask = is_needed & converges
    if cdf_error:
        # `_shrink_scale` divides `scale` by 1,024 per iteration. Undo the last division, if any.
        max_scale = clamp_max(ops, initial_scale, 1024 * scale)
        offset = _estimate_noise_offset(ops, integrand, subinterval, max_scale, cdf_error)
        area = integrate_unit_interval(
            ops, _evaluate_offset_integrand, offset, *arguments, where=mask
        )
        area = clamp_min(ops, area - offset, 0.0)
    else:
        area = integrate_unit_interval(ops, _evaluate_integrand, *arguments, where=mask)
    return ops.where(is_needed & ~converges, math.inf, area)


def _compute_gregory_weights() -> NDArray[np.float64]:
    """Return corrections to the weights of the first `_END_CELL_COUNT` terms of a long sum.

    They compensate for replacing the middle terms by an integral. They are the Euler-Maclaurin end
    corrections, with the derivatives replaced by finite differences (Gregory's method).
    """
    bernoulli_at_half = {2: -1 / 12, 4: 7 / 240, 6: -31 / 1344, 8: 127 / 3840}
    corrections = [-bernoulli_at_half.get(n + 1, 0) / (n + 1) for n in range(_GREGORY_ORDER)]
    midpoints = np.arange(-_GREGORY_ORDER, 0) + 0.5
    weights = np.linalg.solve(np.vander(midpoints, increasing=True).T, corrections)
    return np.concatenate([np.zeros(_END_CELL_COUNT - _GREGORY_ORDER), weights])


_END_WEIGHTS = _compute_gregory_weights()
_END_CELLS = make_node_table(range(2 * _END_CELL_COUNT), [*_END_WEIGHTS, *_END_WEIGHTS[::-1]])


def _compute_cell_area(
    ops: Operations, index: Value, correction: Value, integrand: _Integrand, *invariants: Value
) -> Value:
    """Return the integral between two consecutive integers, where a discrete CDF is constant."""
    (start, direction, length), first_width, skipped = invariants
    is_far = index >= _END_CELL_COUNT
    end = first_width + index + ops.where(is_far & is_finite(skipped), skipped, 0.0)
    near, far = (clamp(ops, offset, 0.0, length) for offset in (end - 1, end))
    near = ops.where(index == 0, 0.0, near)
    x = start + direction * (near + far) / 2
    log_value = integrand.evaluate_log_tails(ops, ops.stop_gradient(x), direction > 0)
    value = ops.exp(log_value) * integrand.evaluate_weight(x)
    width = far - near + ops.where(skipped > 0, correction, 0.0)
    return ops.where(is_far & ~is_finite(skipped), 0.0, width * value)


def _sum_discrete_tail(
    ops: Operations, integrand: _Integrand, subinterval: _Subinterval, is_needed: Value
) -> Value:
    """Integrate `integrand` over `subinterval`, for a distribution on the integers.

    `_END_CELL_COUNT` unit intervals are summed at each end. The rest is approximated by quadrature
    of a smoothly interpolated CDF.
    """
    start, direction, length = subinterval
    first_width = ops.where(direction > 0, ops.floor(start) + 1 - start, start - ops.floor(start))
    skipped = clamp_min(ops, ops.floor(length - first_width) + 2 - 2 * _END_CELL_COUNT, 0.0)
    arguments = integrand, subinterval, first_width, skipped
    ends = sum_over_nodes(ops, _END_CELLS, _compute_cell_area, *arguments, where=is_needed)
    middle_start = ops.stop_gradient(start + direction * (first_width + (_END_CELL_COUNT - 1)))
    middle = _Subinterval(middle_start, direction, skipped)
    smooth = integrand._replace(impls=tuple(impl.to_smooth() for impl in integrand.impls))
    return ends + _integrate_continuous_tail(ops, smooth, middle, is_needed & (skipped > 0))


def _linearise_empty_subinterval(
    ops: Operations, integrand: _Integrand, direction: Value, start: Value, end: Value
) -> Value:
    """Return the integral where `end` == `start`: 0, but with gradients for `start` and `end`."""
    constant, x = map_values(ops.stop_gradient, (integrand, start))
    area = direction * (end - start) * ops.exp(constant.evaluate_log_tails(ops, x, direction > 0))
    return area * constant.evaluate_weight(x)


def _integrate_subinterval(
    ops: Operations, index: Value, integrand: _Integrand, limits: Pair, *breakpoints: Value
) -> Pair:
    """Return the integral over subinterval `index`, as (area, 0) if below y and else (0, area).

    Subintervals 0 and 1 run down and up from y. Subinterval 2 + k starts at `breakpoints[k]`, or is
    skipped if that is a duplicate. Each runs away from y, to the next of `breakpoints` or `limits`.
    """
    start, is_needed = integrand.y, index >= 0
    for position, point in enumerate(breakpoints, 2):
        start = ops.where(index == position, point, start)
    upwards = (index == 1) | (start > integrand.y)
    direction = ops.where(upwards, 1.0, -1.0)
    end = ops.where(upwards, limits[1], limits[0])
    for position, point in enumerate([integrand.y, *breakpoints], 1):
        is_needed = is_needed & ~((index > position) & (point == start))
        is_nearer = (direction * (point - start) > 0) & (direction * (end - point) > 0)
        end = ops.where(is_nearer, point, end)
    is_empty = (index < 2) & (end == start) & is_finite(start)
    edge = ir.when(ops, is_empty, _linearise_empty_subinterval, integrand, direction, start, end)
    is_needed = is_needed & (direction * (end - start) > 0)
    start, end = mask_gradients(ops, is_needed, (start, end))
    is_bounded = is_finite(end)
    length = apply_where(ops, is_bounded, lambda a, b: abs(a - b), end, start, otherwise=math.inf)
    compute_area = (
        _sum_discrete_tail if integrand.impls[0].is_discrete else _integrate_continuous_tail
    )
    masked = mask_gradients(ops, is_needed, integrand)
    area = edge + compute_area(ops, masked, _Subinterval(start, direction, length), is_needed)
    return ops.where(upwards, 0.0, area), ops.where(upwards, area, 0.0)


def _integrate_both_sides(
    ops: Operations, integrand: _Integrand, lower: Value = None, upper: Value = None
) -> Pair:
    """Return the integrals of `integrand` over [lower, y] and [y, upper], for y = `integrand.y`."""
    impls, origin = integrand.impls, integrand.impls[0].origin
    if origin is not None:
        offset = -ops.stop_gradient(origin)
        impls = tuple(impl.shift(offset) for impl in impls)
        integrand = integrand._replace(impls=impls, y=integrand.y + offset)
        lower, upper = (None if bound is None else bound + offset for bound in (lower, upper))
    low, high = ops.constant(-math.inf), ops.constant(math.inf)
    for ends in [(lower, upper), *[impl.support(ops) for impl in impls]]:
        low, high = clamp_min(ops, low, ends[0]), clamp_max(ops, high, ends[1])
    per_impl = [impl.get_breakpoints(ops) for impl in impls]
    kinks = [point for points in per_impl for point in points[:-1]]
    centres = [points[-1] for points in per_impl]
    breakpoints = [ops.stop_gradient(x) if type(x) is float else x for x in kinks + centres]
    indices = make_node_table(range(2 + len(breakpoints)))
    areas: Pair = sum_over_nodes(
        ops, indices, _integrate_subinterval, integrand, (low, high), *breakpoints, result_count=2
    )
    return areas


def integrate_crps(
    ops: Operations, impls: tuple["DistributionImpl", ...], y: Value, lower: Value, upper: Value
) -> Value:
    """Return ∫ (F - H)² over [lower, upper], or ∫ (F - H)(G - H) if `impls` has two entries.

    F and G are the CDFs of `impls`. H is the step function that is 0 below `y` and 1 above it.
    """
    below, above = _integrate_both_sides(ops, _Integrand(impls, y, 2 // len(impls)), lower, upper)
    return below + above


def integrate_absolute_error(ops: Operations, impl: "DistributionImpl", y: Value) -> Value:
    """Return E|X - y|: the integral of the CDF below `y` plus the integral of 1 - CDF above `y`."""
    return operator.add(*_integrate_both_sides(ops, _Integrand((impl,), y, 1)))


def integrate_moments(ops: Operations, impl: "DistributionImpl", origin: Value) -> Pair:
    """Return the mean of `impl` minus `origin`, and its variance, by quadrature.

    Let F be the CDF, c be `impl.get_centre`, and H step from 0 to 1 at c. Then E[X - c] = ∫ (H - F)
    and E[(X - c)²] = 2 ∫ |x - c| |H - F|.
    """
    centre = impl.get_centre(ops) + ops.constant(0)
    below, above = _integrate_both_sides(ops, _Integrand((impl,), centre, 1))
    square = 2 * operator.add(*_integrate_both_sides(ops, _Integrand((impl,), centre, 1, 1)))
    offset = apply_where(ops, is_finite(square), operator.sub, above, below, otherwise=0.0)
    return (centre - origin) + offset, clamp_min(ops, square - offset * offset, 0.0)
