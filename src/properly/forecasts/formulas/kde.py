"""Log scores of an ensemble, from a Gaussian kernel density estimate or from member counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from properly.engines.ir import Operations, Value
from properly.forecasts.formulas import regions
from properly.forecasts.formulas.ensemble_quantiles import (
    compute_weighted_quantile,
    interpolate_quantiles,
)
from properly.forecasts.formulas.moments import Members, Moments

QUARTILES = (0.25, 0.75)

_SQRT_HALF = math.sqrt(0.5)
_INFINITE_DISTANCE = 1e18  # Replaces an infinite distance. Its square is finite in float32.


def compute_bandwidth(members: Members, _: Value, **statistics: Value) -> Value:
    """Return the rule-of-thumb kernel bandwidth, 1.06 min(std, IQR / 1.34) m^(-1/5).

    m is the effective sample size, (Σw)² / Σw², for member weights w. If they are equal,
    `statistics` must be the `OrderStatistics` for `QUARTILES`. Otherwise `members` must be sorted.
    """
    ops, values, moments = members.ops, members.values, Moments(members)
    if members.has_equal_weights:
        low, high = interpolate_quantiles(ops, moments.origin, values, **statistics)
    else:
        low, high = (
            compute_weighted_quantile(ops, moments.origin, values, 1.0, level, members.weight)
            for level in QUARTILES
        )
    std, robust_std = moments.scale * ops.sqrt(moments.compute_variance(1.0)), (high - low) / 1.34
    spread = ops.where(robust_std < std, robust_std, std)
    return 1.06 * spread * ops.exp(0.2 * ops.log(members.compute_repeat_probability()))


def _compute_scaled_erfc(ops: Operations, x: Value, shift: Value) -> Value:
    """Return erfc(x) exp(shift²). `shift` must be 0, or positive and at most `x`."""
    magnitude = ops.where(x < 0, -x, x)
    tail = ops.erfcx(magnitude) * ops.exp((shift - magnitude) * (shift + magnitude))
    return ops.where(x < 0, 2 - tail, tail)


class _KernelDensity:
    """A mixture of normal distributions, one centred on each member, with std `bandwidth`.

    As in logsumexp, sums factor out the nearest member's term, so they do not underflow in a tail.
    """

    def __init__(self, members: Members, bandwidth: Value) -> None:
        self._members, self._bandwidth, self._ops = members, bandwidth, members.ops

    def _standardise_point(self, point: Value) -> Value:
        """Return (point - member) / (√2 bandwidth) for each member."""
        ops, is_finite = self._ops, abs(point) < math.inf
        differences = self._members.subtract(ops.where(is_finite, point, 0.0))
        limit = _INFINITE_DISTANCE * (2 * ops.to_float(point > 0) - 1)
        return ops.where(is_finite, differences * (-_SQRT_HALF / self._bandwidth), limit)

    def log_density(self, observed: Value) -> Value:
        ops, z = self._ops, self._members.subtract(observed) * (1 / self._bandwidth)
        exponents = 0.5 * z * z
        minimum = ops.stop_gradient(self._members.min(exponents))
        # `minimum` ignores members of weight 0, whose exp could overflow without the cap of 60.
        densities = ops.exp(ops.where(minimum - exponents < 60, minimum - exponents, 60.0))
        log_normaliser = ops.log(self._bandwidth) + 0.5 * math.log(2 * math.pi)
        return ops.log(self._members.mean(densities)) - minimum - log_normaliser

    def _compute_log_tail_mass(self, near: Value, far: Value | None, sign: float) -> Value:
        """Return log(mean(erfc(near) + sign * erfc(far)) / 2), a weighted mean over the members.

        If `far` is None, its term is omitted.
        """
        ops = self._ops
        minimum = ops.stop_gradient(self._members.min(near))
        shift = ops.where(minimum > 0, minimum, 0.0)

        def compute_scaled_tail_mass(x: Value) -> Value:
            return _compute_scaled_erfc(ops, ops.where((shift > 0) & (x < shift), shift, x), shift)

        masses = compute_scaled_tail_mass(near)
        if far is not None:
            masses = masses + sign * compute_scaled_tail_mass(far)
        log_mass = regions.compute_masked_log(ops, 0.5 * self._members.mean(masses)) - shift * shift
        return ops.where(shift < _INFINITE_DISTANCE, log_mass, -math.inf)

    def compute_log_mass(self, lower: Value, upper: Value, *, inside: bool) -> Value:
        """Return the log probability of [lower, upper] if `inside`, else of its complement."""
        where, sign = self._ops.where, 1.0 if inside else -1.0
        standardise = self._standardise_point
        if lower is None or upper is None:
            distance = standardise(lower) if upper is None else -standardise(upper)
            return self._compute_log_tail_mass(sign * distance, None, 0.0)
        below, above = standardise(lower), -standardise(upper)
        # `below` and `above` are positive for a member below `lower` or above `upper`. To avoid
        # cancellation, measure both tail masses in the direction of the larger distance.
        larger, smaller = where(below > above, below, above), where(below > above, above, below)
        return self._compute_log_tail_mass(sign * larger, -smaller, -sign)


class _EmpiricalDistribution:
    """The discrete distribution that gives each member a probability proportional to its weight."""

    def __init__(self, members: Members) -> None:
        self._members = members

    def _compute_log_fraction(self, mask: Value) -> Value:
        ops = self._members.ops
        return regions.compute_masked_log(ops, self._members.mean(ops.to_float(mask)))

    def log_density(self, observed: Value) -> Value:
        return self._compute_log_fraction(self._members.values == observed)

    def compute_log_mass(self, lower: Value, upper: Value, *, inside: bool) -> Value:
        mask = regions.is_in_region(self._members.values, lower, upper)
        return self._compute_log_fraction(mask if inside else ~mask)


@dataclass(frozen=True)
class LogScore:
    """The log score of an ensemble, as a formula for `Ensemble.evaluate_member_formula`."""

    region_score: Callable[..., Value] | None = None
    """`compute_censored_score` or `compute_conditional_score`, or None if there are no bounds."""

    def __call__(
        self,
        members: Members,
        observed: Value,
        bandwidth: Value = None,
        lower: Value = None,
        upper: Value = None,
    ) -> Value:
        """Score the kernel density, or the empirical distribution if `bandwidth` is None."""
        distribution = (
            _EmpiricalDistribution(members)
            if bandwidth is None
            else _KernelDensity(members, bandwidth)
        )
        log_density = distribution.log_density(observed)
        if self.region_score is None:
            return 0 - log_density
        is_conditional = self.region_score is regions.compute_conditional_score
        log_mass = distribution.compute_log_mass(lower, upper, inside=is_conditional)
        is_inside = regions.is_in_region(observed, lower, upper)
        return self.region_score(members.ops, is_inside, log_density, log_mass)
