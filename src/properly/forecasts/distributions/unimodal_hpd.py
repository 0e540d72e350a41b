"""The highest-density (HPD) level of a unimodal distribution: P(density(X) > density(observed)).

The values with a higher density form an interval with the observation at one end, and bisection
finds the other end. For a U-shaped beta density, they form the complement of such an interval.
"""

import math
from typing import NamedTuple

from properly.arrays.libraries import Array, stop_gradient
from properly.arrays.random import Rng
from properly.engines.ir import Operations, Value, map_values, sum_over_nodes, while_loop
from properly.forecasts.distributions.adapters.affine import Affine, Shifted
from properly.forecasts.distributions.adapters.integrated import IntegratedDistribution
from properly.forecasts.distributions.base import DerivedDistribution, Distribution
from properly.forecasts.distributions.families.bounded import Beta, Uniform
from properly.forecasts.distributions.families.gamma import CensoredShiftedGamma
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.modifiers import Truncated
from properly.forecasts.distributions.special import clamp, make_node_table

_MAX_BISECTIONS, _SEARCH_TAIL_MASS = 150, 1e-13
# The `direction` and `strict` arguments of the four calls to `_compute_one_sided_mass`: search down
# (-1) or up (1), and include (-1) or exclude (1) densities equal to the observed one.
_SEARCHES = make_node_table([-1, 1, -1, 1], [-1, -1, 1, 1])


def _is_unimodal(forecast: Distribution) -> bool:
    """Whether the density is known to be unimodal, or is that of an untruncated beta."""
    if any(name.endswith("mass") for name in forecast.parameters):
        return False
    if not isinstance(forecast, DerivedDistribution):
        return not isinstance(forecast, (IntegratedDistribution, CensoredShiftedGamma))
    if isinstance(forecast, Truncated) and _has_family(forecast, Beta):
        return False
    return isinstance(forecast, (Truncated, Affine, Shifted)) and _is_unimodal(forecast._bases[0])


def _has_family(forecast: Distribution, family: type) -> bool:
    return isinstance(forecast, family) or any(_has_family(b, family) for b in forecast._bases)


class _Bracket(NamedTuple):
    """A bisection interval around the point where the density crosses a threshold.

    `inner` is the end nearer the observation, and `outer` is the end beyond the crossing.
    """

    inner: Value
    outer: Value
    remaining_steps: Value


def _compute_signed_log_density(
    ops: Operations, impl: DistributionImpl, x: Value, sign: Value
) -> Value:
    return sign * impl.log_density(ops, ops.floor(x + 0.5) if impl.is_discrete else x)


def _bisect_bracket(
    ops: Operations, bracket: _Bracket, impl: DistributionImpl, sign: Value, threshold: Value
) -> tuple[Value, _Bracket]:
    inner, outer, remaining_steps = bracket
    middle = (inner + outer) / 2
    is_higher = _compute_signed_log_density(ops, impl, middle, sign) > threshold
    tolerance = 0.01 if impl.is_discrete else 0.0
    is_active = (middle - inner) * (outer - middle) > tolerance
    inner, outer = ops.where(is_higher, middle, inner), ops.where(is_higher, outer, middle)
    return is_active & (remaining_steps > 1), _Bracket(inner, outer, remaining_steps - 1)


def _compute_one_sided_mass(
    ops: Operations, direction: Value, strict: Value, impl: DistributionImpl, *operands: Value
) -> Value:
    """Return w times the probability of the values beyond `y` with a higher `sign` * log density.

    The values are above `y` if `direction` is 1, and below it if -1. If `strict` > 0, equal
    densities are excluded and w = 1 - `draw`. Otherwise they are included and w = `draw`.
    """
    y, sign, draw, low, high = operands
    observed_density = _compute_signed_log_density(ops, impl, y, sign)
    threshold = observed_density + strict * ops.select_by_dtype(1e-5, 1e-10)
    limit = ops.where(direction > 0, high, low)
    limit = ops.where(direction * (limit - y) > 0, limit + direction * impl.is_discrete, y)
    start = _Bracket(y, limit, float(_MAX_BISECTIONS))
    bracket = while_loop(
        ops, _bisect_bracket, start, impl, sign, threshold, max_iterations=_MAX_BISECTIONS + 1
    )
    # If the search reached `limit`, include the whole tail: next to an infinite density, much of
    # the mass can be between the end of the support and the adjacent float.
    end = ops.where((bracket.outer == limit) & ~(limit == y), direction * math.inf, bracket.inner)
    if impl.is_discrete:
        end, y = ops.floor(bracket.inner + 0.5) + direction / 2, y + direction / 2
    return abs(impl.cdf(ops, end) - impl.cdf(ops, y)) * ops.where(strict > 0, 1 - draw, draw)


def _compute_hpd_level(ops: Operations, impl: DistributionImpl, y: Value, draw: Value) -> Value:
    impl, y = map_values(ops.stop_gradient, (impl, y))
    logs = ops.constant(math.log(_SEARCH_TAIL_MASS)), ops.constant(math.log1p(-_SEARCH_TAIL_MASS))
    ends = [impl.quantile(ops, *pair, ops.constant(0)) for pair in (logs, logs[::-1])]
    low, high = (impl.log_density(ops, end + ops.constant(0)) for end in impl.support(ops))
    is_u_shaped = (low == math.inf) & (high == math.inf) & (ends[0] < ends[1])
    sign = ops.where(is_u_shaped, -1.0, 1.0)
    atom = ops.exp(impl.log_mass(ops, y))
    # `draw`, the random tie-breaker, is NaN under JAX tracing if no `rng` was passed. Use 0.5 where
    # it has no effect, which is everywhere except at a point mass or a constant density.
    is_flat = (low == high) & (low == impl.log_density(ops, y)) & (abs(low) < math.inf)
    draw = ops.where(ops.isnan(draw) & ~(is_flat | (atom > 0)), 0.5, draw)
    mass = sum_over_nodes(ops, _SEARCHES, _compute_one_sided_mass, impl, y, sign, draw, *ends)
    mass = mass + draw * atom
    level = clamp(ops, ops.where(is_u_shaped, 1 - mass, mass), 0.0, 1.0)
    log_likelihood = impl.log_likelihood(ops, y)
    level = ops.where((log_likelihood == math.inf) & (ends[0] < ends[1]), 0.0, level)
    return ops.where(log_likelihood > -math.inf, level, 1.0)


def compute_unimodal_hpd_level(forecast: Distribution, observed: Array, rng: Rng) -> Array:
    """Return P(density above the observed one), plus a random fraction of P(equal density)."""
    if not _is_unimodal(forecast):
        return forecast.compute_hpd_level(observed, rng)
    draw = forecast.draw_uniform if _has_family(forecast, Uniform) else forecast._draw_tie_breakers
    return stop_gradient(
        forecast.evaluate_impl(_compute_hpd_level, observed, draw=draw(observed, rng))
    )
