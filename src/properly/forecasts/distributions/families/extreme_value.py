"""The exponential, generalised Pareto, generalised extreme value (GEV) and Weibull families.

The Pareto and GEV CRPS formulas follow Jordan, Krüger and Lerch (2019).
"""

import math
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, cond, mask_gradients, sum_over_nodes
from properly.forecasts.distributions import constraints, formulas, special
from properly.forecasts.distributions.base import Distribution, ImplFunction
from properly.forecasts.distributions.constraints import LOC_AND_SCALE, POSITIVE, PROBABILITY, REAL
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.location_scale import LocationScale
from properly.forecasts.distributions.impl.modifiers import InflatedImpl, add_atoms
from properly.forecasts.distributions.parametric import drop_none_values, require_exactly_one_option
from properly.forecasts.distributions.special import LOG_2, apply_where, clamp, clamp_max, clamp_min


class ExponentialImpl(LocationScale):
    """The exponential distribution: P(Z > z) = exp(-z) for z >= 0."""

    standard_support = 0.0, math.inf
    standard_centre = 1.0

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        return special.log1mexp(ops, -z), -z

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return -z

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        return ops.where(z < 0, -z, z) + 2 * ops.expm1(-clamp_min(ops, z, 0.0)) + 0.5

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        return -log_q

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        return 1.0, 1.0


class _ExponentialWithMass(InflatedImpl):
    base: ExponentialImpl

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS |y - loc| + scale w (w / 2 - 2 F), where F is `base.cdf(y)`.

        w is 1 minus the point mass at `loc`. This needs fewer exponentials than
        `InflatedImpl.crps`, and has no cancellation for any w.
        """
        impl, base_mass = self.base, self._get_base_mass(ops)
        below = -ops.expm1(-clamp_min(ops, impl.divide_by_scale(ops, y - impl.loc), 0.0))
        abs_error = ops.where(y < impl.loc, impl.loc - y, y - impl.loc)
        return abs_error + impl.scale * base_mass * (0.5 * base_mass - 2 * below)


class _ExtremeValueImpl(LocationScale):
    """The base of the generalised Pareto and generalised extreme value distributions.

    Both are defined through t(z) = (1 + shape z)^(-1 / shape), which is exp(-z) for `shape` 0.
    """

    shape: Value

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self.shape

    def get_endpoint(self, ops: Operations, side: int) -> Value:
        """Return the lower (`side` = -1) or upper (1) bound of the z with 1 + shape z > 0."""
        is_bounded = side * self.shape < 0
        return apply_where(ops, is_bounded, lambda a: -1 / a, self.shape, otherwise=side * math.inf)

    def to_log_power(self, ops: Operations, z: Value) -> Value:
        """Return log((1 + shape z)^(-1 / shape)), or ±∞ where 1 + shape z <= 0."""
        limit = ops.where(z > 0, -math.inf, math.inf)
        inside = self.shape * z > -1
        shape, z = mask_gradients(ops, inside, (self.shape, z))
        return ops.where(inside, -z * special.log1p_ratio(ops, shape * z), limit)

    def from_log_power(self, ops: Operations, log_power: Value) -> Value:
        """Return the z at which log((1 + shape z)^(-1 / shape)) equals `log_power`."""
        return -log_power * special.expm1_ratio(ops, -self.shape * log_power)


class ParetoImpl(_ExtremeValueImpl):
    """The generalised Pareto distribution: P(Z > z) = (1 + shape z)^(-1 / shape) for z >= 0."""

    @override
    def get_standard_support(self, ops: Operations) -> Pair:
        return 0.0, self.get_endpoint(ops, 1)

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.loc + self.scale * self.from_log_power(ops, ops.constant(-1))

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        above = self.to_log_power(ops, z)
        return special.log1mexp(ops, above), above

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return special.multiply_no_nan(ops, 1 + self.shape, self.to_log_power(ops, z))

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return the CRPS |z| - 2 (1 - S^(1 - shape)) / (1 - shape) + 1 / (2 - shape).

        S is the survival function at `z`. The formula holds for all `shape` < 2.
        """
        above, exponent = self.to_log_power(ops, clamp_min(ops, z, 0.0)), 1 - self.shape
        is_past_end = above == -math.inf
        mean = apply_where(ops, is_past_end, lambda exponent: 1 / exponent, exponent, otherwise=0.0)
        log_sf, power = mask_gradients(ops, ~is_past_end, (above, exponent))
        sf_integral = -log_sf * special.expm1_ratio(ops, log_sf * power)
        sf_integral = ops.where(~is_past_end, sf_integral, mean)
        return ops.where(z < 0, -z, z) - 2 * sf_integral + 1 / (1 + exponent)

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        return self.from_log_power(ops, log_q)

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        mean = 1 / (1 - self.shape)
        return mean, mean * mean / (1 - 2 * self.shape)


class Exponential(Distribution):
    """An exponential distribution for each case, with an optional shift and point mass.

    Parameters
    ----------
    scale, rate
        Pass exactly one. `scale` is the mean distance from `loc`, and `rate` is 1 / `scale`.
    loc
        The lower end of the support.
    mass
        The probability of exactly `loc`.

    Examples
    --------
    >>> print(pr.crps(pr.Exponential(rate=2), 0), pr.crps(pr.Exponential(scale=1, mass=0.5), 0))
    0.25 0.125
    """

    domains = (*constraints.SCALE_OR_RATE, ("loc", REAL), ("mass", PROBABILITY))
    full_precision_operands = ("loc",)
    jump_parameters = ("loc",)

    def __init__(
        self, *, scale: Array = None, rate: Array = None, loc: Array = 0.0, mass: Array = None
    ) -> None:
        self.float32_safe_ranges = () if mass is None else (("mass", 0, 0.8),)
        scale_or_rate = require_exactly_one_option("Exponential", scale=scale, rate=rate)
        super().__init__(**scale_or_rate, loc=loc, **drop_none_values(mass=mass))

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, loc: Value, scale: Value = None, rate: Value = None, mass: Value = None
    ) -> DistributionImpl:
        impl = ExponentialImpl(loc, 1 / rate if scale is None else scale)
        return impl if mass is None else _ExponentialWithMass(impl, (loc,), (mass,))

    @override
    def _should_use_float64(self, function: ImplFunction) -> bool:
        return function is not formulas.compute_crps and super()._should_use_float64(function)


class GeneralizedPareto(Distribution):
    r"""A generalised Pareto distribution for each case, which models excesses over a threshold.

    It exceeds y with probability :math:`(1 + \xi z)^{-1/\xi}`, where :math:`z = (y - loc) / scale`.

    Parameters
    ----------
    shape
        :math:`\xi`. The upper tail is heavy for a positive `shape`, and bounded for a negative
        `shape`. The CRPS is finite for `shape` below 2.
    loc, scale
        The lower end of the support, and the scale.
    mass
        The probability of exactly `loc`.

    Examples
    --------
    >>> pr.crps(pr.GeneralizedPareto([0, 1, 2], 0, 1), 0)
    array([0.5, 1. , inf])
    """

    domains = (("shape", REAL), *LOC_AND_SCALE, ("mass", PROBABILITY))
    jump_parameters = ("loc",)

    def __init__(
        self, shape: Array, loc: Array = 0.0, scale: Array = 1.0, *, mass: Array = None
    ) -> None:
        super().__init__(shape=shape, loc=loc, scale=scale, **drop_none_values(mass=mass))

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, shape: Value, loc: Value, scale: Value, mass: Value = None
    ) -> DistributionImpl:
        return add_atoms(ParetoImpl(loc, scale, shape), (loc, mass))


# `_compute_upper_incomplete_gamma` integrates by a Taylor series below this argument.
_SERIES_THRESHOLD = 2.0
_SERIES = special.make_node_table(
    range(22), [(-_SERIES_THRESHOLD) ** k / math.factorial(k) for k in range(22)]
)


def _evaluate_series_term(
    ops: Operations, k: Value, factor: Value, order: Value, span: Value
) -> Value:
    return factor * special.expm1_ratio(ops, -(order + k) * span)


def _compute_upper_incomplete_gamma(ops: Operations, order: Value, log_t: Value) -> Value:
    """Return the unregularised upper incomplete gamma Γ(order, t), for t = exp(`log_t`).

    -2 < order <= 1/2 is allowed, including the poles of Γ(order). For t < 2, the part of the
    integral from t to 2 is computed term by term from the Taylor series of exp(-x).
    """
    log_start = clamp_min(ops, log_t, math.log(_SERIES_THRESHOLD))
    start, span = ops.exp(log_start), log_start - log_t
    tail = ops.exp(order * log_start - start) * special.scaled_incomplete_gamma(ops, order, start)
    series = sum_over_nodes(ops, _SERIES, _evaluate_series_term, order, span, where=span > 0)
    return tail + ops.exp(order * math.log(_SERIES_THRESHOLD)) * span * series


def _compute_gev_crps(ops: Operations, shape: Value, z: Value, log_t: Value) -> Value:
    """Return the standard generalised extreme value (GEV) CRPS at `z`, for ξ = `shape` >= -1/2.

    It is c - z + 2 Γ(-ξ, t), where t = exp(`log_t`) = -log(cdf(z)), Γ(·, t) is the upper incomplete
    gamma function, and c = Γ(-ξ) (2^ξ - 2) - 1 / ξ. The singularities of c at ξ = 0 and ξ = 1 are
    removed analytically.
    """
    rate = -special.log_gamma_slope(ops, ops.constant(2), -shape)
    ratio = 2 * LOG_2 * special.expm1_ratio(ops, (shape - 1) * LOG_2)

    def compute_small_shape_term(shape: Value) -> Value:
        return (1 - LOG_2 * special.expm1_ratio(ops, shape * LOG_2)) / (1 - shape)

    high = apply_where(ops, shape >= 0.5, lambda a, b: (a - 1) / b, ratio, shape, otherwise=0.0)
    constant = ratio * rate * special.expm1_ratio(ops, rate * shape)
    constant = constant + apply_where(
        ops, shape < 0.5, compute_small_shape_term, shape, otherwise=high
    )
    return constant - z + 2 * _compute_upper_incomplete_gamma(ops, -shape, log_t)


def _compute_short_tailed_gev_crps(ops: Operations, shape: Value, z: Value, log_t: Value) -> Value:
    """Return the standard generalised extreme value (GEV) CRPS at `z`, for `shape` < -1/2.

    It is 1 / a - z + Γ(a) (2^(-a) - 2 P(a, t)), where a = -shape, t = exp(`log_t`) = -log(cdf(z)),
    and P is the regularised lower incomplete gamma function.
    """
    order = -shape
    log_gamma = special.log_factorial(ops, order) - ops.log(order)
    log_lower = special.log_incomplete_gamma(ops, order, ops.exp(log_t), log_t)[0]
    return 1 / order - z + ops.exp(log_gamma - order * LOG_2) - 2 * ops.exp(log_gamma + log_lower)


class GevImpl(_ExtremeValueImpl):
    """The generalised extreme value distribution: P(Z <= z) = exp(-t).

    t = (1 + shape z)^(-1 / shape). Where log(t) < -40, log P(Z > z) rounds to log(t).
    """

    @override
    def get_standard_support(self, ops: Operations) -> Pair:
        return self.get_endpoint(ops, -1), self.get_endpoint(ops, 1)

    def _compute_log_t(self, ops: Operations, z: Value) -> Value:
        return clamp_max(ops, self.to_log_power(ops, z), ops.select_by_dtype(80, 700))

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        log_t = self._compute_log_t(ops, z)
        below = -ops.exp(log_t)
        return below, ops.where(log_t < -40, log_t, special.log1mexp(ops, below))

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        log_t = self.to_log_power(ops, z)
        in_range = log_t < ops.select_by_dtype(88, 709)
        shape, log_t = mask_gradients(ops, in_range, (self.shape, log_t))
        interior = special.multiply_no_nan(ops, 1 + shape, log_t) - ops.exp(log_t)
        return ops.where(in_range, interior, -math.inf)

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        end = self.get_endpoint(ops, 1)
        inside = ops.where(z < end, z, end)
        log_t = ops.where(z < end, self.to_log_power(ops, z), -math.inf)
        log_t = clamp(ops, log_t, -ops.select_by_dtype(1e18, 1e120), ops.select_by_dtype(5, 7))
        branches = _compute_short_tailed_gev_crps, _compute_gev_crps
        return (z - inside) + cond(ops, self.shape < -0.5, *branches, self.shape, inside, log_t)

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        log_t = apply_where(ops, log_q > -40, lambda a: ops.log(-a), log_p, otherwise=log_q)
        return self.from_log_power(ops, log_t)

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        """Return the mean (Γ(1 - ξ) - 1) / ξ and the variance (Γ(1 - 2 ξ) - Γ(1 - ξ)²) / ξ².

        ξ is `shape`. Both are computed without cancellation near ξ = 0.
        """
        shape, one = self.shape, ops.constant(1)
        rate = -special.log_gamma_slope(ops, one, -shape)
        # `curvature` is (log Γ(1 - 2 shape) - 2 log Γ(1 - shape)) / shape², and `series` is its
        # Taylor expansion at `shape` = 0.
        series = math.pi**2 / 6 + shape * (2.4041138063191885 + shape * 3.788131317988984)
        is_regular = abs(shape) > 1e-4
        xi, masked_rate = mask_gradients(ops, is_regular, (shape, rate))
        curvature = -(special.log_gamma_slope(ops, 1 - xi, -xi) + masked_rate) / xi
        curvature = ops.where(is_regular, curvature, series)
        variance = ops.exp(2 * rate * shape) * curvature
        variance = variance * special.expm1_ratio(ops, curvature * shape * shape)
        return rate * special.expm1_ratio(ops, rate * shape), variance


class GEV(Distribution):
    r"""A generalised extreme value distribution for each case, which models maxima of many values.

    Its CDF at :math:`z = (y - loc) / scale` is :math:`\exp(-(1 + \xi z)^{-1/\xi})`.

    Parameters
    ----------
    shape
        :math:`\xi`, which is minus SciPy's ``c``. 0 is the Gumbel distribution. The upper tail is
        heavy for `shape` > 0, and bounded for `shape` < 0. The CRPS is finite for `shape` < 2.
    loc, scale
        The location and the scale.

    Examples
    --------
    >>> pr.crps(pr.GEV([0, 1, 2], 0, 1), 0).round(4)
    array([0.3228, 0.6833,    inf])
    """

    domains = (("shape", REAL), *LOC_AND_SCALE)
    build_impl = GevImpl.from_parameters

    def __init__(self, shape: Array, loc: Array = 0.0, scale: Array = 1.0) -> None:
        super().__init__(shape=shape, loc=loc, scale=scale)


class WeibullImpl(LocationScale):
    """The Weibull distribution: P(Z > z) = exp(-t), where t = z^shape.

    Where log(t) < -40, log P(Z <= z) rounds to log(t).
    """

    shape: Value

    standard_support = 0.0, math.inf
    standard_centre = 1.0

    def _compute_log_t(self, ops: Operations, z: Value) -> Value:
        return clamp_max(ops, self.shape * ops.log(z), ops.select_by_dtype(80, 700))

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        log_t = self._compute_log_t(ops, z)
        above = -ops.exp(log_t)
        return ops.where(log_t < -40, log_t, special.log1mexp(ops, above)), above

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        in_range = (z > 0) & (self.shape * ops.log(z) < ops.select_by_dtype(88, 709))
        limit = ops.where(z > 0, -math.inf, special.log_density_at_zero(ops, self.shape, 0.0))
        shape, z = mask_gradients(ops, in_range, (self.shape, z))
        interior = ops.log(shape) + (shape - 1) * ops.log(z) - ops.exp(shape * ops.log(z))
        return ops.where(in_range, interior, limit)

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return the CRPS z (2 cdf(z) - 1) + mean (2^(-1 / shape) - 2 P(1 + 1 / shape, z^shape)).

        P is the regularised lower incomplete gamma function.
        """
        inverse = 1 / self.shape
        log_mean = special.log_factorial(ops, inverse)
        impl, masked_z, order = mask_gradients(ops, z > 0, (self, z, 1 + inverse))
        log_t = impl._compute_log_t(ops, masked_z)
        below = ops.where(z > 0, -ops.expm1(-ops.exp(log_t)), 0.0)
        log_lower = special.log_incomplete_gamma(ops, order, ops.exp(log_t), log_t)[0]
        log_partial_mean = ops.where(z > 0, log_lower, -math.inf)
        crps_at_zero = ops.exp(log_mean - inverse * LOG_2)
        return z * (2 * below - 1) - 2 * ops.exp(log_mean + log_partial_mean) + crps_at_zero

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        log_t = apply_where(ops, log_p > -40, lambda a: ops.log(-a), log_q, otherwise=log_p)
        return ops.exp(log_t / self.shape)

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        """Return the mean Γ(1 + 1 / shape) and the variance Γ(1 + 2 / shape) - mean².

        The variance is computed with `expm1`, to avoid cancellation for a large `shape`.
        """
        step = 1 / self.shape
        upper_rate = special.log_gamma_slope(ops, 1 + step, step)
        second_difference = upper_rate - special.log_gamma_slope(ops, ops.constant(1), step)
        mean = ops.exp(special.log_factorial(ops, step))
        return mean, mean * mean * ops.expm1(step * second_difference)


class Weibull(Distribution):
    r"""A Weibull distribution for each case, with the CDF :math:`1 - \exp(-z^{shape})`.

    Parameters
    ----------
    shape
        Positive. 1 is the exponential distribution and 2 the Rayleigh.
    scale, loc
        The scale and location, with :math:`z = (y - loc) / scale`.

    Examples
    --------
    >>> print(pr.crps(pr.Weibull(1, scale=2), 0).round(4))
    1.0
    """

    domains = (("shape", POSITIVE), *LOC_AND_SCALE)
    build_impl = WeibullImpl.from_parameters

    def __init__(self, shape: Array, scale: Array, *, loc: Array = 0.0) -> None:
        super().__init__(shape=shape, scale=scale, loc=loc)
