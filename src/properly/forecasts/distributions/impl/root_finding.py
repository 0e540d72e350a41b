"""Quantiles by Newton's method on the log tail probability, safeguarded by bisection."""

import math
from typing import TYPE_CHECKING, NamedTuple

from properly.engines.ir import Operations, Pair, Value, map_values, mask_gradients, while_loop
from properly.forecasts.distributions.special import clamp, is_finite

if TYPE_CHECKING:
    from properly.forecasts.distributions.impl.base import DistributionImpl

_MAX_ITERATIONS = 150


class _CoordinateTransform(NamedTuple):
    """A map from any real v to an x in the support [low, high]. v = 0 maps to near `centre`.

    As |v| grows, x approaches `low` or `high` exponentially if that end is finite, and otherwise
    grows like `spread` exp(|v|).
    """

    low: Value
    high: Value
    centre: Value
    spread: Value

    def map_to_support(self, ops: Operations, v: Value) -> Pair:
        """Return x(v), a weighted mean of `centre`, `low` and `high`, and its derivative dx/dv."""
        centre_weight = ops.exp(-abs(v))
        weights, total, ends = centre_weight, centre_weight * self.centre, []
        for side, end in (-1, self.low), (1, self.high):
            decay = ops.where(side * v > 0, 1.0, centre_weight * centre_weight)
            scaled_weight = self.spread * decay
            distance = side * (end - self.centre)
            weight = scaled_weight / ops.where(distance > 0, distance, self.spread)
            weights = weights + weight
            total = total + ops.where(is_finite(end), weight * end, side * scaled_weight)
            ends.append((end, weight, scaled_weight))
        x = total / weights
        below, above = (
            ops.where(is_finite(end), w * abs(end - x), scaled_weight)
            for end, w, scaled_weight in ends
        )
        return clamp(ops, x, self.low, self.high), (below + above) / weights


class _SearchState(NamedTuple):
    """Root-finding state: the estimate `v`, the bounds [below, above] and the previous `step`."""

    v: Value
    below: Value
    above: Value
    step: Value


def _compute_residual(
    ops: Operations, impl: "DistributionImpl", x: Value, log_p: Value, log_q: Value
) -> Pair:
    """Return a residual that increases through 0 at the quantile, and its derivative in `x`.

    The residual is log P(X <= x) - `log_p`, or `log_q` - log P(X > x) if `log_q` < `log_p`.
    """
    (below, above), is_upper = impl.log_cdf_and_sf(ops, x), log_q < log_p
    residual = ops.where(is_upper, log_q - above, below - log_p)
    # Add a tolerance, so a CDF that rounds to just below exp(`log_p`) counts as reaching it.
    if impl.is_discrete:
        return residual + ops.select_by_dtype(1e-5, 1e-11), ops.constant(0)
    return residual, ops.exp(impl.log_density(ops, x) - ops.where(is_upper, above, below))


def _take_newton_step(
    ops: Operations,
    state: _SearchState,
    impl: "DistributionImpl",
    transform: _CoordinateTransform,
    log_p: Value,
    log_q: Value,
) -> tuple[Value, _SearchState]:
    """Take one step of the quantile search. Return a mask of unconverged cases, and the new state.

    A Newton step must stay in [`state.below`, `state.above`] and be at most half of `state.step`.
    Otherwise that interval is bisected, or searched outwards if it is still unbounded.
    """
    v, max_v = state.v, ops.select_by_dtype(80, 700)
    x, jacobian = transform.map_to_support(ops, v)
    residual, derivative = _compute_residual(ops, impl, x, log_p, log_q)
    below, above = ops.where(residual < 0, v, state.below), ops.where(residual < 0, state.above, v)
    step, stride = -residual / (derivative * jacobian), 1 + abs(v)
    is_accepted = (v + step >= below) & (v + step <= above) & (abs(step) <= abs(state.step) / 2)
    is_accepted = is_accepted & (abs(step) < 2 * stride) & is_finite(derivative)
    expanded = ops.where(residual < 0, v + stride, v - stride)
    fallback = ops.where(is_finite(above - below), (below + above) / 2, expanded)
    next_v = clamp(ops, ops.where(is_accepted, v + step, fallback), -max_v, max_v)
    has_converged = is_accepted & (abs(residual) < ops.select_by_dtype(1e-3, 1e-7))
    is_active = ~has_converged & (abs(next_v - v) > ops.select_by_dtype(1e-6, 1e-15) * stride)
    if impl.is_discrete:
        first, last = (ops.floor(transform.map_to_support(ops, end)[0]) for end in (below, above))
        is_active = is_active & ~((last - first <= 1) & is_finite(above - below))
    # The next Newton step is limited to half of `recorded_step`. Unless `is_accepted`, record twice
    # the actual step, so that the next one may be equally large.
    recorded_step = 2 * (next_v - v) - ops.where(is_accepted, next_v - v, 0.0)
    return is_active, _SearchState(next_v, below, above, recorded_step)


def estimate_spread(ops: Operations, impl: "DistributionImpl", x: Value) -> Value:
    """Return 1 / density at `x` as a length scale, or 1 if that is 0 or not finite."""
    spread = ops.exp(-impl.log_density(ops, ops.floor(x) if impl.is_discrete else x))
    return ops.where((spread > 0) & (spread < math.inf), spread, 1.0)


def find_quantile(
    ops: Operations, impl: "DistributionImpl", log_p: Value, log_q: Value, start: Pair | None = None
) -> Value:
    """Return the smallest x with CDF(x) >= p, given log(p) and `log_q` = log(1 - p), for 0 < p < 1.

    `start` is an initial point and length scale, by default `get_centre` and `estimate_spread`.
    """
    low, high = (end + ops.constant(0) for end in impl.support(ops))
    if start is None:
        start = impl.get_centre(ops), estimate_spread(ops, impl, impl.get_centre(ops))
    transform = map_values(ops.stop_gradient, _CoordinateTransform(low, high, *start))
    state = _SearchState(0.0, -math.inf, math.inf, math.inf)
    final = while_loop(
        ops, _take_newton_step, state, impl, transform, log_p, log_q, max_iterations=_MAX_ITERATIONS
    )
    # `final.below` is NaN only if the search has not converged. Return NaN there, not `low`.
    low = ops.where(ops.isnan(final.below), math.nan, low)
    x, jacobian = transform.map_to_support(ops, final.v)
    if impl.is_discrete:
        count = ops.floor(transform.map_to_support(ops, final.above)[0])
        count = ops.where(final.above < math.inf, count, high)
        return ops.where(final.below > -math.inf, clamp(ops, count, low, high), low)
    at_low = ~(final.v > -ops.select_by_dtype(80, 700))
    at_high = ~(final.v < ops.select_by_dtype(80, 700)) | (x == high)
    # `while_loop` has no gradient. Two more Newton steps leave the root's value unchanged, but give
    # it the correct first and second derivatives (implicit differentiation).
    constant = map_values(ops.stop_gradient, impl)
    p, q = ops.stop_gradient(log_p), ops.stop_gradient(log_q)
    residual, derivative = _compute_residual(ops, constant, x, p, q)
    is_root = abs(residual) < ops.select_by_dtype(1e-2, 1e-6) * derivative * jacobian
    is_smooth = is_root & is_finite(derivative)
    masked, p, q = mask_gradients(ops, is_smooth, (impl, log_p, log_q))
    root = x
    for _ in range(2):
        residual, derivative = _compute_residual(ops, masked, root, p, q)
        root = root - residual / derivative
    x = ops.where(is_smooth & is_finite(root), root, x)
    return ops.where(at_low, low, ops.where(at_high, high, x))
