"""The gamma distribution, and its censored and shifted version."""

import math
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, cond, mask_gradients
from properly.forecasts.distributions import constraints, special
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import NON_NEGATIVE, POSITIVE, REAL
from properly.forecasts.distributions.impl.location_scale import LocationScale
from properly.forecasts.distributions.impl.modifiers import CensoredImpl
from properly.forecasts.distributions.parametric import require_exactly_one_option
from properly.forecasts.distributions.special import clamp, clamp_min, is_finite

TINY_SHAPE = 1e-2
"""Below this shape, the CRPS's terms mean and E|Z - Z'| / 2 (independent draws) nearly cancel."""


def compute_log_gini_rate(ops: Operations, shape: Value) -> Value:
    """Return log(E|Z - Z'| / (2 E[Z])) / shape, for independent Z, Z' ~ Gamma(`shape`)."""
    numerator_rate = special.log_gamma_slope(ops, ops.constant(0.5), shape)
    return numerator_rate - special.log_gamma_slope(ops, ops.constant(1), shape)


def _compute_half_gini(ops: Operations, shape: Value) -> Value:
    """Return E|Z - Z'| / 2 = Γ(shape + 1/2) / (√π Γ(shape)), for i.i.d. Z, Z' ~ Gamma(shape)."""
    log_ratio = 0.5 * special.log_gamma_slope(ops, shape, ops.constant(0.5))
    return ops.exp(log_ratio) / math.sqrt(math.pi)


def _compute_crps_terms(ops: Operations, shape: Value, z: Value) -> tuple[Value, Value, Value]:
    """Return cdf(z), 1 - cdf(z) and z * density(z) of Gamma(`shape`), for finite `z`."""
    shape, masked_z = mask_gradients(ops, z > 0, (shape, z))
    below, above = special.log_incomplete_gamma(ops, shape, masked_z)
    below, above = ops.where(z > 0, ops.exp(below), 0.0), ops.where(z > 0, ops.exp(above), 1.0)
    kernel = ops.exp(special.log_gamma_kernel(ops, shape, masked_z))
    return below, above, ops.where(z > 0, kernel, 0.0)


def _compute_crps(ops: Operations, a: Value, z: Value, cdf: Value, kernel: Value) -> Value:
    """Return the CRPS of Gamma(`a`) at `z`, given `cdf` there and `kernel` = z * density(z)."""
    return (z - a) * (2 * cdf - 1) + 2 * kernel - _compute_half_gini(ops, a)


def _compute_small_shape_crps(
    ops: Operations, a: Value, z: Value, cdf: Value, kernel: Value
) -> Value:
    """Return the CRPS of Gamma(`a`) at `z` for `a` near 0. `kernel` is z * density(z).

    The mean and E|Z - Z'| / 2, for independent draws Z and Z', are then nearly equal, so their
    difference, `crps_at_zero`, is computed with `expm1`.
    """
    crps_at_zero = -a * ops.expm1(a * compute_log_gini_rate(ops, a))
    return z * (2 * cdf - 1) + 2 * (kernel - a * cdf) + crps_at_zero


class GammaImpl(LocationScale):
    """A gamma distribution whose support starts at `loc`."""

    shape: Value

    standard_support = 0.0, math.inf

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.loc + self.scale * self.shape

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        return special.log_incomplete_gamma(ops, self.shape, z)

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        at_zero = special.log_density_at_zero(ops, self.shape, 0.0)
        shape, x = mask_gradients(ops, z > 0, (self.shape, z))
        return ops.where(z > 0, special.log_gamma_kernel(ops, shape, x) - ops.log(x), at_zero)

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        below, _, kernel = _compute_crps_terms(ops, self.shape, z)
        branches = _compute_small_shape_crps, _compute_crps
        return cond(ops, self.shape < TINY_SHAPE, *branches, self.shape, z, below, kernel)

    def _integrate_sf(self, ops: Operations, z: Value) -> Pair:
        """Return the integrals of the survival function S and of S², from `z` >= 0 to infinity.

        With S and the density f of Gamma(shape) evaluated at `z` on the right-hand sides,
        ∫ S = (shape - z) S + z f, and ∫ S² = (∫ S + z f) S + (z f)² / shape - g Q,
        where g = Γ(shape + 1/2) / (√π Γ(shape)), and Q = P(Y > 2 z) for Y ~ Gamma(2 shape + 1).
        """
        a, masked_z = mask_gradients(ops, is_finite(z), (self.shape, z))
        _, above, kernel = _compute_crps_terms(ops, a, masked_z)
        doubled = _compute_crps_terms(ops, 2 * a + 1, 2 * masked_z)[1]
        integral = (a - masked_z) * above + kernel
        squared = (integral + kernel) * above + kernel * kernel / a
        squared = squared - _compute_half_gini(ops, a) * doubled
        return ops.where(is_finite(z), integral, 0.0), ops.where(is_finite(z), squared, 0.0)

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        """Return the CRPS integral over [`lower`, `upper`], which must contain `y`.

        In terms of the survival function S, the integrand is 1 - 2 S + S² below `y` and S² above.
        """
        clamped_loc = clamp(ops, self.loc, lower, upper)  # The CDF is 0 below `loc`.
        start, z = (
            clamp_min(ops, self.divide_by_scale(ops, x - self.loc), 0.0) for x in (clamped_loc, y)
        )
        at_start = self._integrate_sf(ops, start)
        total = at_start[1] - 2 * (at_start[0] - self._integrate_sf(ops, z)[0])
        if upper is not None:
            end = clamp_min(ops, self.divide_by_scale(ops, upper - self.loc), 0.0)
            total = total - self._integrate_sf(ops, end)[1]
        return ops.where(y < clamped_loc, clamped_loc - y, y - clamped_loc) + self.scale * total

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        return self.shape, self.shape


class Gamma(Distribution):
    """A gamma distribution for each case, whose mean is `shape` times `scale`.

    Parameters
    ----------
    shape
        The shape parameter, which must be positive.
    scale, rate
        Pass exactly one. `rate` is 1 / `scale`.
    loc
        The lower end of the support.

    Examples
    --------
    >>> print(pr.crps(pr.Gamma(2, rate=0.5), 3).round(4))
    0.6238
    """

    domains = (("shape", POSITIVE), *constraints.SCALE_OR_RATE, ("loc", REAL))
    float32_safe_ranges = (("shape", 0.2, 200), ("loc", 0, 0))

    def __init__(
        self, shape: Array, *, scale: Array = None, rate: Array = None, loc: Array = 0.0
    ) -> None:
        scale_or_rate = require_exactly_one_option("Gamma", scale=scale, rate=rate)
        super().__init__(shape=shape, **scale_or_rate, loc=loc)

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, shape: Value, loc: Value, scale: Value = None, rate: Value = None
    ) -> GammaImpl:
        return GammaImpl(loc, 1 / rate if scale is None else scale, shape)


class CensoredShiftedGamma(Distribution):
    """A gamma distribution that is shifted down by `shift` and censored at 0, as for precipitation.

    Parameters
    ----------
    shape, scale, rate
        As for `Gamma`.
    shift
        Non-negative. The gamma's probability below `shift` becomes a point mass at 0.

    References
    ----------
    Scheuerer and Hamill (2015), https://doi.org/10.1175/MWR-D-15-0061.1.

    Examples
    --------
    >>> print(pr.CensoredShiftedGamma(1, scale=2, shift=1).cdf(0).round(4))
    0.3935
    """

    domains = (("shape", POSITIVE), *constraints.SCALE_OR_RATE, ("shift", NON_NEGATIVE))

    def __init__(
        self, shape: Array, *, scale: Array = None, rate: Array = None, shift: Array
    ) -> None:
        scale_or_rate = require_exactly_one_option("CensoredShiftedGamma", scale=scale, rate=rate)
        super().__init__(shape=shape, **scale_or_rate, shift=shift)

    @staticmethod
    @override
    def build_impl(ops: Operations, shift: Value, **parameters: Value) -> CensoredImpl:
        return CensoredImpl(Gamma.build_impl(ops, loc=-shift, **parameters), ops.constant(0), None)
