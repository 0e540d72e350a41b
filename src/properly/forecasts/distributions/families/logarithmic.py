"""Distributions whose logarithm is normal, logistic or Laplace."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self, override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, mask_gradients, when, when_cold
from properly.forecasts.base import ArgumentSpec
from properly.forecasts.distributions import special
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import LOC_AND_SCALE
from properly.forecasts.distributions.families.laplace import LaplaceImpl
from properly.forecasts.distributions.families.logistic import LogisticImpl
from properly.forecasts.distributions.families.normal import NormalImpl
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl, get_nonzero_sign
from properly.forecasts.distributions.impl.quadrature import integrate_crps
from properly.forecasts.distributions.special import clamp, clamp_min, is_finite


class _ExponentiatedImpl(DistributionImpl):
    """The distribution of exp(X), where X is drawn from `inner`.

    The CRPS formulas are rearranged from Jordan, Krüger and Lerch (2019).
    """

    inner: SymmetricImpl
    inner_type: ClassVar[type[SymmetricImpl]]

    @classmethod
    def from_log_parameters(cls, _ops: Operations, loc: Value, scale: Value) -> Self:
        return cls(cls.inner_type(loc, scale))

    def _to_log_scale(self, ops: Operations, x: Value) -> Value:
        return special.safe_log(ops, clamp_min(ops, x, 0.0))

    @override
    def support(self, ops: Operations) -> Pair:
        has_spread, median = self.inner.scale > 0, self.get_centre(ops)
        return ops.where(has_spread, 0.0, median), ops.where(has_spread, math.inf, median)

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        return [ops.constant(0), ops.stop_gradient(self.get_centre(ops))]

    @override
    def get_centre(self, ops: Operations) -> Value:
        return ops.exp(self.inner.loc)

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self.inner.scale

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        return self.inner.log_cdf_and_sf(ops, self._to_log_scale(ops, x))

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        return self.inner.cdf(ops, self._to_log_scale(ops, x))

    def _compute_log_density_at_zero(self, ops: Operations) -> Value:
        return special.log_density_at_zero(ops, 1 / self.inner.scale, -self.inner.loc)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        masked = mask_gradients(ops, (x == 0) & (self.inner.scale == 1), self)
        outside = ops.where(x == 0, masked._compute_log_density_at_zero(ops), -math.inf)
        inside = (x > 0) & is_finite(x)
        inner, x = mask_gradients(ops, inside, (self.inner, x))
        return ops.where(inside, inner.log_density(ops, ops.log(x)) - ops.log(x), outside)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return self.inner.log_mass(ops, self._to_log_scale(ops, x))

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        return ops.exp(self.inner.quantile(ops, log_p, log_q, 0.0)) - origin

    def _compute_nondegenerate_crps(self, ops: Operations, y: Value, z: Value) -> Value:
        """Return the CRPS for a positive scale. `z` is (log(y) - loc) / scale, clipped if huge."""
        raise NotImplementedError

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        has_spread = self.inner.scale > 0
        exists = self.extreme_value_index(ops) + ops.constant(0) < 2
        impl, masked_y = mask_gradients(ops, has_spread & exists, (self, y))
        z = impl.inner.divide_by_scale(ops, impl._to_log_scale(ops, masked_y) - impl.inner.loc)
        max_z = ops.select_by_dtype(1e15, 1e100)
        score = impl._compute_nondegenerate_crps(ops, masked_y, clamp(ops, z, -max_z, max_z))
        score = ops.where(exists, score, math.inf)
        return ops.where(has_spread, score, special.abs_difference(ops, y, self.get_centre(ops)))

    def _compute_relative_moments(self, ops: Operations) -> Pair:
        """Return mean / median and variance / mean²."""
        raise NotImplementedError

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        exists = self.extreme_value_index(ops) + ops.constant(0) < 0.5
        ratio, relative = mask_gradients(ops, exists, self)._compute_relative_moments(ops)
        mean = self.get_centre(ops) * ops.where(exists, ratio, 1.0)
        error, variance = mean - origin, mean * mean * ops.where(exists, relative, 0.0)
        return error, ops.where(exists, variance, math.inf)


def _compute_large_scale_crps(ops: Operations, normal: NormalImpl, y: Value, z: Value) -> Value:
    """Return the log-normal CRPS at `y` for a large scale, with `z` = (log(y) - loc) / scale.

    `erfcx` avoids cancellation, and overflow of the mean exp(loc + scale² / 2).
    """
    loc, scale, sqrt_half = normal.loc, normal.scale, math.sqrt(0.5)
    gaussian, side = ops.exp(-0.5 * z * z), get_nonzero_sign(ops, z)
    derivative = side * (1 - gaussian * ops.erfcx(sqrt_half * side * z))
    is_above = z > scale
    tail_term = y * gaussian * ops.erfcx(sqrt_half * ops.where(is_above, z - scale, scale - z))
    masked = mask_gradients(ops, is_above, normal)
    mean = ops.where(is_above, ops.exp(masked.loc + 0.5 * masked.scale * masked.scale), 0.0)
    crps_at_zero = ops.exp(loc + 0.25 * scale * scale) * ops.erfcx(0.5 * scale)
    return y * derivative - ops.where(is_above, 2 * mean - tail_term, tail_term) + crps_at_zero


class _LogNormalImpl(_ExponentiatedImpl):
    inner_type = NormalImpl

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return 0.0

    @override
    def _compute_log_density_at_zero(self, ops: Operations) -> Value:
        return -math.inf

    @override
    def _compute_nondegenerate_crps(self, ops: Operations, y: Value, z: Value) -> Value:
        """Return the CRPS y erf(z / √2) - mean (erf((z - scale) / √2) + erf(scale / 2)).

        `z` is (log(y) - loc) / scale, and mean = exp(loc + scale² / 2).
        """
        is_large = self.inner.scale > 2
        impl, masked_y, masked_z = mask_gradients(ops, ~is_large, (self, y, z))
        loc, scale, sqrt_half = impl.inner.loc, impl.inner.scale, math.sqrt(0.5)
        partial_mean = ops.erf(sqrt_half * (masked_z - scale)) + ops.erf(0.5 * scale)
        first_term = masked_y * ops.erf(sqrt_half * masked_z)
        small_scale_crps = first_term - ops.exp(loc + 0.5 * scale * scale) * partial_mean
        large_scale_crps = when(ops, is_large, _compute_large_scale_crps, self.inner, y, z)
        return ops.where(is_large, large_scale_crps, small_scale_crps)

    @override
    def _compute_relative_moments(self, ops: Operations) -> Pair:
        square = self.inner.scale * self.inner.scale
        return ops.exp(square / 2), ops.expm1(square)


class _LogLogisticImpl(_ExponentiatedImpl):
    inner_type = LogisticImpl

    def _compute_log_mean_ratio(self, ops: Operations, scale: Value) -> Value:
        """Return log(mean / median) = log(Γ(1 + scale) Γ(1 - scale))."""
        return special.log_factorial(ops, scale) + special.log_factorial(ops, -scale)

    @override
    def _compute_nondegenerate_crps(self, ops: Operations, y: Value, z: Value) -> Value:
        """Return the CRPS y (2 F - 1) + mean (1 - scale - 2 I_F(1 + scale, 1 - scale)).

        F is the CDF at `y`, and I is the regularised incomplete beta function.
        """
        needs_quadrature = self.inner.scale > 0.999  # The mean is infinite for scale >= 1.
        impl, masked_y, z = mask_gradients(ops, ~needs_quadrature, (self, y, z))
        scale, max_z = impl.inner.scale, ops.select_by_dtype(80, 700)
        z = clamp(ops, z, -max_z, max_z)
        below, above = map(ops.exp, impl.inner.standard_log_cdf_and_sf(ops, z))
        log_partial_mean = special.log_incomplete_beta(ops, 1 + scale, 1 - scale, below, above)[0]
        partial_mean = ops.exp(log_partial_mean)
        mean = ops.exp(impl.inner.loc + impl._compute_log_mean_ratio(ops, scale))
        closed = masked_y * (below - above) + mean * ((1 - scale) - 2 * partial_mean)
        integral = when_cold(ops, needs_quadrature, integrate_crps, (self,), y, None, None)
        return ops.where(needs_quadrature, integral, closed)

    @override
    def _compute_relative_moments(self, ops: Operations) -> Pair:
        scale = self.inner.scale
        log_first, log_second = (self._compute_log_mean_ratio(ops, x) for x in (scale, 2 * scale))
        # variance / mean² is tan(π scale) / (π scale) - 1, which needs a series at small scales.
        square = math.pi**2 * scale * scale
        series = square * special.evaluate_polynomial(square, (1 / 3, 2 / 15, 17 / 315))
        mean_ratio = ops.exp(log_first)
        return mean_ratio, ops.where(scale < 1e-3, series, ops.expm1(log_second - 2 * log_first))


class _LogLaplaceImpl(_ExponentiatedImpl):
    inner_type = LaplaceImpl

    @override
    def _compute_log_density_at_zero(self, ops: Operations) -> Value:
        return super()._compute_log_density_at_zero(ops) - special.LOG_2

    @override
    def _compute_nondegenerate_crps(self, ops: Operations, y: Value, z: Value) -> Value:
        """Return the CRPS |y - median| + median (s / (4 - s²) - area), where s is the scale.

        area = s k (exp((s - k) z) - 1) / (s - k), where k is the sign of z = (log(y) - loc) / s.
        """
        scale, median, side = self.inner.scale, self.get_centre(ops), get_nonzero_sign(ops, z)
        area = scale * side * z * special.expm1_ratio(ops, (scale - side) * z)
        return side * (y - median) + median * (scale / ((2 - scale) * (2 + scale)) - area)

    @override
    def _compute_relative_moments(self, ops: Operations) -> Pair:
        square = self.inner.scale * self.inner.scale
        return 1 / (1 - square), square * (2 + square) / (1 - 4 * square)


class _LogarithmicFamily(Distribution):
    domains = LOC_AND_SCALE
    # `loc` and `scale` describe the logarithm, so neither has the units of the observations.
    argument_specs: ClassVar[Mapping[str, ArgumentSpec]] = {}
    float32_safe_ranges = (("loc", -8, 8), ("scale", 0.1, 0.9))

    def __init__(self, loc: Array, scale: Array) -> None:
        super().__init__(loc=loc, scale=scale)


class LogNormal(_LogarithmicFamily):
    """A distribution for each case whose logarithm is normal.

    Parameters
    ----------
    loc, scale
        The mean and the standard deviation of the natural logarithm.

    Examples
    --------
    >>> print(pr.crps(pr.LogNormal(0, 1), 1).round(4))
    0.2674
    """

    build_impl = _LogNormalImpl.from_log_parameters


class LogLogistic(_LogarithmicFamily):
    """A distribution for each case whose logarithm is logistic: the Fisk distribution.

    Parameters
    ----------
    loc, scale
        The location and scale of the natural logarithm. The CRPS is finite for `scale` below 2.

    Examples
    --------
    >>> print(pr.crps(pr.LogLogistic(0, 1), 0).round(4))
    1.0
    """

    build_impl = _LogLogisticImpl.from_log_parameters


class LogLaplace(_LogarithmicFamily):
    """A distribution for each case whose logarithm is Laplace.

    Parameters
    ----------
    loc, scale
        The location and scale of the natural logarithm. The CRPS is finite for `scale` below 2.

    Examples
    --------
    >>> print(pr.crps(pr.LogLaplace(0, 1), 1).round(4))
    0.3333
    """

    build_impl = _LogLaplaceImpl.from_log_parameters
