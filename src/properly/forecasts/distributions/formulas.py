"""The formulas that every distribution shares, as functions of its `DistributionImpl`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from properly.engines.ir import Operations, Value, mask_gradients
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.modifiers import (
    compute_log_outside_mass,
    truncate_distribution,
)
from properly.forecasts.distributions.parametric import MaskedFormula
from properly.forecasts.distributions.special import clamp, clamp_min, is_finite
from properly.forecasts.formulas.moments import compute_point_mass_score
from properly.forecasts.formulas.regions import is_in_region

_UNIFORM_SPACING = 2.0**-24  # `Forecast.draw_uniform` returns random multiples of this.


class DistributionSpec(NamedTuple):
    """A hashable description of `build(ops, *bases, **arguments)`, which returns a distribution."""

    build: Callable[..., "DistributionImpl | BoundedRegion"]
    arguments: tuple[tuple[str, str], ...]
    """(keyword, operand name) pairs: `build` receives each named operand under that keyword."""
    bases: tuple["DistributionSpec", ...] = ()

    def build_impl(self, ops: Operations, operands: dict[str, Value], masks: list[Value]) -> Any:
        """Return the result of `self.build`, with arguments from `operands` and `self.bases`.

        Each distribution that is built appends its `get_validity_mask` to `masks`, unless None.
        """
        bases = [base.build_impl(ops, operands, masks) for base in self.bases]
        impl = self.build(ops, *bases, **{name: operands[key] for name, key in self.arguments})
        if isinstance(impl, DistributionImpl) and (mask := impl.get_validity_mask(ops)) is not None:
            masks.append(mask)
        return impl

    def add_prefix(self, prefix: str) -> "DistributionSpec":
        """Return a copy in which every operand name starts with `prefix`."""
        arguments = tuple([(name, prefix + key) for name, key in self.arguments])
        bases = tuple([base.add_prefix(prefix) for base in self.bases])
        return DistributionSpec(self.build, arguments, bases)


@dataclass(frozen=True)
class DistributionFormula(MaskedFormula):
    """Evaluates `function(ops, impl, observed, *extras)`, with NaN for invalid input.

    `impl` is the `DistributionImpl` that `spec` builds, and `extras` are the operands named in
    `extra_names`.
    """

    spec: DistributionSpec
    extra_names: tuple[str, ...]
    snap_tolerances: tuple[tuple[str, float], ...]
    """(name, rtol) pairs: `observed` is replaced by operand `name` if within `rtol` of it."""
    with_indicator: bool
    """Whether `function` also receives 1.0 where `lower` <= `observed` <= `upper`, else 0.0."""

    @override
    def __call__(self, ops: Operations, observed: Value, **operands: Value) -> Value:
        is_defined, observed, operands = self._mask_inputs(ops, observed, operands)
        extras = [operands[name] for name in self.extra_names]
        if self.with_indicator:
            is_inside = is_in_region(observed, operands.get("lower"), operands.get("upper"))
            extras.append(ops.to_float(is_inside))
        for name, tolerance in self.snap_tolerances:
            jump = operands[name]
            observed = ops.where(abs(observed - jump) < tolerance * abs(jump), jump, observed)
        masks: list[Value] = []
        impl = self.spec.build_impl(ops, operands, masks)
        value = self.function(ops, impl, observed, *extras)
        for mask in masks:
            is_defined = is_defined & (ops.all(mask) if self.has_members else mask)
        return self._mask_result(ops, is_defined, value)


def _finalise_crps(ops: Operations, score: Value, y: Value) -> Value:
    """Return max(`score`, 0), which corrects rounding error, or infinity if `y` is infinite."""
    return ops.where(is_finite(y), clamp_min(ops, score, 0.0), math.inf)


def compute_crps(ops: Operations, impl: DistributionImpl, y: Value) -> Value:
    """Return the CRPS at `y`, or infinity if `y` is infinite."""
    return _finalise_crps(ops, impl.crps(ops, y), y)


def compute_cdf(ops: Operations, impl: DistributionImpl, y: Value) -> Value:
    """Return P(X <= y)."""
    return impl.cdf(ops, y)


def compute_log_likelihood(ops: Operations, impl: DistributionImpl, y: Value) -> Value:
    """Return log P(X = y) if that probability is positive, and otherwise the log density."""
    return impl.log_likelihood(ops, y)


def compute_log_score(ops: Operations, impl: DistributionImpl, y: Value) -> Value:
    """Return minus the log likelihood. Subtracting from 0 avoids a score of -0.0."""
    return 0 - impl.log_likelihood(ops, y)


CRPS_AND_LOG_SCORE = compute_crps, compute_log_score


def compute_pit(ops: Operations, impl: DistributionImpl, y: Value, draw: Value) -> Value:
    """Return the probability integral transform P(X < y) + draw P(X = y), for a uniform `draw`."""
    mass = ops.exp(impl.log_mass(ops, y))
    return clamp(ops, impl.cdf(ops, y) - ops.where(mass > 0, 1 - draw, 0.0) * mass, 0.0, 1.0)


def compute_quantile(
    ops: Operations, impl: DistributionImpl, origin: Value, log_p: Value, log_q: Value
) -> Value:
    """Return the quantile at level p, minus `origin`. `log_p` is log(p), `log_q` is log(1 - p)."""
    return impl.quantile(ops, log_p, log_q, origin)


def compute_coverage(
    ops: Operations, impl: DistributionImpl, y: Value, log_p: Value, log_q: Value
) -> Value:
    """Return the probability that `y` is covered by the interval between levels p and 1 - p.

    That is P(p < P(X < y) + U P(X = y) < 1 - p), for X drawn from `impl` and U uniform on [0, 1].
    `log_p` is log(p), and `log_q` is log(1 - p).
    """
    if not impl.has_atoms:  # `lower` and `upper` are quantiles minus `y`.
        lower, upper = impl.quantile(ops, log_p, log_q, y), impl.quantile(ops, log_q, log_p, y)
        return ops.to_float((lower <= 0) & (upper >= 0))
    (log_cdf, log_sf), mass = impl.log_cdf_and_sf(ops, y), ops.exp(impl.log_mass(ops, y))
    cdf, sf, tail = ops.exp(log_cdf), ops.exp(log_sf), ops.exp(log_p)
    # The randomised CDF value at `y` is uniform on [cdf - mass, cdf]. `above` is the probability
    # that it exceeds `tail`, and `below` the probability that it is less than 1 - `tail`.
    above, below = (clamp(ops, (p - tail) / mass, 0.0, 1.0) for p in (cdf, sf + mass))
    low, high = impl.support(ops)
    is_inside = ops.to_float((cdf >= tail) & (sf >= tail) & (y >= low) & (y <= high))
    return ops.stop_gradient(ops.where(mass > 0, clamp_min(ops, above + below - 1, 0.0), is_inside))


def draw_sample(
    ops: Operations, impl: DistributionImpl, origin: Value, coarse: Value, fine: Value
) -> Value:
    """Return a random quantile minus `origin`, from the 24-bit uniform draws `coarse` and `fine`.

    Together they give min(level, 1 - level) to 48 bits, so that quantile levels near 1 are as
    precise as levels near 0.
    """
    is_upper = coarse >= 0.5
    tail = ops.where(is_upper, coarse - 0.5, coarse)
    tail = tail + (fine + _UNIFORM_SPACING / 2) * _UNIFORM_SPACING
    small, large = ops.log(tail), ops.log1p(-tail)
    log_p, log_q = ops.where(is_upper, large, small), ops.where(is_upper, small, large)
    return impl.quantile(ops, log_p, log_q, origin)


def compute_dawid_sebastiani(ops: Operations, impl: DistributionImpl, y: Value) -> Value:
    """Return log(variance) + (mean - y)² / variance, or its limit at a variance of 0 or ∞."""
    error, variance = impl.moments(ops, y)
    limit = ops.where(variance == 0, compute_point_mass_score(ops, error), math.inf)
    is_regular = (variance > 0) & is_finite(variance) & is_finite(y)
    error, variance = mask_gradients(ops, is_regular, (error, variance))
    return ops.where(is_regular, ops.log(variance) + error * error / variance, limit)


def compute_mean_difference(ops: Operations, impl: DistributionImpl, _: Value) -> Value:
    """Return E|X - X'| for independent draws, which is 2 (E|X - c| - CRPS(c)) at any point c."""
    centre = impl.get_centre(ops) + ops.constant(0)
    error = impl.mean_absolute_error(ops, centre)
    exists = is_finite(error)
    half_difference = error - mask_gradients(ops, exists, impl).crps(ops, centre)
    return ops.where(exists, 2 * clamp_min(ops, half_difference, 0.0), math.inf)


class BoundedRegion(NamedTuple):
    """A distribution and the closed interval of outcomes to score. A None bound is infinite."""

    impl: DistributionImpl
    lower: Value
    upper: Value


def build_region(
    _ops: Operations, base: DistributionImpl, lower: Value = None, upper: Value = None, **_: Value
) -> BoundedRegion:
    """Bundle `base` with its bounds. Other keyword arguments are ignored."""
    return BoundedRegion(base, lower, upper)


def compute_crps_between(ops: Operations, region: BoundedRegion, y: Value) -> Value:
    """Return the CRPS integral at `y`, restricted to [`region.lower`, `region.upper`]."""
    impl, lower, upper = region
    y = clamp(ops, y, lower, upper)
    return _finalise_crps(ops, impl.crps_between(ops, y, lower, upper), y)


def compute_censored_log_score(
    ops: Operations, region: BoundedRegion, y: Value, indicator: Value
) -> Value:
    """Return the log score where `indicator` is 1, else -log P(X outside the `region` bounds)."""
    is_inside = indicator == 1
    impl, masked_y = mask_gradients(ops, is_inside, (region.impl, y))
    log_outside = compute_log_outside_mass(ops, *mask_gradients(ops, ~is_inside, region))
    return 0 - ops.where(is_inside, impl.log_likelihood(ops, masked_y), log_outside)


def compute_conditional_log_score(
    ops: Operations, region: BoundedRegion, y: Value, indicator: Value
) -> Value:
    """Return the log score of `region.impl` truncated to its bounds, or 0 if `indicator` is 0."""
    is_inside = indicator == 1
    (impl, lower, upper), y = mask_gradients(ops, is_inside, (region, y))
    truncated = truncate_distribution(ops, impl, lower, upper)
    is_empty = truncated.log_retained_mass == -math.inf
    score = ops.where(is_empty, math.inf, 0 - truncated.log_likelihood(ops, y))
    return ops.where(is_inside, score, 0.0)
