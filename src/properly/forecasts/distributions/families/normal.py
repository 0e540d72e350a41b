"""The normal distribution."""

import math
from collections.abc import Sequence
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl
from properly.forecasts.distributions.impl.truncatable import TruncatableSymmetric
from properly.forecasts.distributions.special import (
    LOG_2,
    LOG_SQRT_2PI,
    apply_where,
    evaluate_polynomial,
    multiply_no_nan,
    safe_abs,
)

_MAX_ABS_Z = 40.0  # For |z| above this, the standard normal CDF at z rounds to 0 or 1.
_LINEAR_ERROR_THRESHOLD = 9.0  # Beyond this |z|, E|Z - z| rounds to |z| for a standard normal Z.
# For `a` >= `_ASYMPTOTIC_THRESHOLD`, `NormalImpl.integrate_sf(a)` computes both of its results as
# polynomial(1 / a²) / a. The threshold and the coefficients below are (float32, float64) pairs. The
# float32 coefficients are least-squares fits, and the float64 ones are the asymptotic series.
_ASYMPTOTIC_THRESHOLD = 2.2, 30.0
_SF_INTEGRAL_SERIES = (
    (0.9999978, -1.9988676, 9.8579177, -66.037502, 448.69419, -2473.0001, 9412.8174, -21171.054,
     20899.065),
    (1, -2, 10, -74, 706, -8162, 110410, 0, 0),
)  # fmt: skip
_SQUARED_SF_INTEGRAL_SERIES = (
    (0.49999968, -0.7498365, 2.8548694, -15.465903, 90.893323, -459.20703, 1661.0508, -3622.0656,
     3504.954),
    (1 / 2, -3 / 4, 23 / 8, -265 / 16, 3993 / 32, -74027 / 64, 1632871 / 128, 0, 0),
)  # fmt: skip
_SQRT_HALF, _SQRT_PI = math.sqrt(0.5), math.sqrt(math.pi)


def _compute_folded_mean(ops: Operations, error: Value, scale: Value) -> Value:
    """Return E|error + scale Z| for a standard normal Z: the mean of a folded normal."""
    in_range = abs(error) < _LINEAR_ERROR_THRESHOLD * scale
    unit = ops.mask_gradient(in_range, scale) * math.sqrt(2)
    folded_mean = unit * ops.erf_integral(ops.mask_gradient(in_range, error) / unit)
    return ops.where(in_range, folded_mean, safe_abs(ops, error))


class NormalImpl(TruncatableSymmetric):
    """`loc + scale * Z`, where Z has the survival function S(z) = erfc(z / √2) / 2."""

    standard_variance = 1.0
    half_gini = 1 / _SQRT_PI
    has_mean_distance = True

    @override
    def log_sf(self, ops: Operations, a: Value) -> Value:
        return ops.log(ops.erfcx(_SQRT_HALF * a)) - (0.5 * a * a + LOG_2)

    @override
    def relative_log_sf(self, ops: Operations, start: Value, offset: Value) -> Value:
        scaled = ops.log(ops.erfcx(_SQRT_HALF * (start + offset)))
        return scaled - (offset * (start + 0.5 * offset) + LOG_2)

    @override
    def compute_sf_ratio(self, ops: Operations, start: Value, offset: Value) -> Value:
        ratio = ops.erfcx(_SQRT_HALF * (start + offset)) * (1 / ops.erfcx(_SQRT_HALF * start))
        return ratio * ops.exp(-offset * (start + 0.5 * offset))

    @override
    def relative_log_density(self, ops: Operations, start: Value, offset: Value) -> Value:
        return -offset * (start + 0.5 * offset) - LOG_SQRT_2PI

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return -LOG_SQRT_2PI - 0.5 * z * z

    @override
    def twice_expected_excess(self, ops: Operations, a: Value) -> Value:
        return math.sqrt(2) * ops.erf_integral(_SQRT_HALF * a) - a

    @override
    def integrate_sf(self, ops: Operations, a: Value) -> Pair:
        """Return ∫ S / S(a) and ∫ S² / S(a)² over [a, ∞), for the survival function S.

        They equal h - a and 2 h - a - S(√2 a) / (√π S(a)²), where h = density(a) / S(a).
        """
        in_range = a < ops.select_by_dtype(*_ASYMPTOTIC_THRESHOLD)
        masked_a = ops.mask_gradient(in_range, a)
        hazard = math.sqrt(2 / math.pi) / ops.erfcx(_SQRT_HALF * masked_a)
        squared_integral = hazard * (2 - _SQRT_PI * hazard * ops.erfcx(masked_a)) - masked_a
        inverse = 1 / ops.mask_gradient(~in_range, a)
        u = inverse * inverse

        def evaluate_series(series: Sequence[Sequence[float]]) -> Value:
            return inverse * evaluate_polynomial(u, [*map(ops.select_by_dtype, *series)])

        return (
            ops.where(in_range, hazard - masked_a, evaluate_series(_SF_INTEGRAL_SERIES)),
            ops.where(in_range, squared_integral, evaluate_series(_SQUARED_SF_INTEGRAL_SERIES)),
        )

    @override
    def invert_log_sf(self, ops: Operations, log_tail: Value) -> Value:
        """Return the `a` >= 0 at which `log_sf(a)` equals `log_tail`.

        Three Newton steps refine formula 26.2.22 of Abramowitz and Stegun.
        """
        root = ops.sqrt(-2 * ops.stop_gradient(log_tail))
        a = root - (2.30753 + 0.27061 * root) / evaluate_polynomial(root, (1, 0.99229, 0.04481))
        for _ in range(3):
            mills_ratio = math.sqrt(math.pi / 2) * ops.erfcx(_SQRT_HALF * a)
            a = a + (self.log_sf(ops, a) - log_tail) * mills_ratio
        # At the median (`log_tail` = -log 2), return exactly 0, but with the derivative of `a`.
        return ops.where(log_tail < -LOG_2, a, a - ops.stop_gradient(a))

    def _to_erf_argument(self, ops: Operations, x: Value) -> Value:
        """Return z / √2, where z = (x - loc) / scale is clipped to ±`_MAX_ABS_Z`."""
        error = x - self.loc
        in_range = abs(error) < _MAX_ABS_Z * self.scale
        limit = ops.where(error < 0, -_MAX_ABS_Z, _MAX_ABS_Z)
        z = apply_where(ops, in_range, lambda a, b: a / b, error, self.scale, otherwise=limit)
        return _SQRT_HALF * z

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        return 0.5 * ops.erfc(-self._to_erf_argument(ops, x))

    @override
    def hpd_level(self, ops: Operations, y: Value) -> Value:
        return abs(ops.erf(self._to_erf_argument(ops, y)))

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS, E|X - y| - E|X - X'| / 2, for independent draws X and X'."""
        return _compute_folded_mean(ops, y - self.loc, self.scale) - self.scale * self.half_gini

    @override
    def mean_absolute_error(self, ops: Operations, y: Value) -> Value:
        return _compute_folded_mean(ops, y - self.loc, self.scale)

    @override
    def compute_mean_distance(self, ops: Operations, other: SymmetricImpl) -> Value:
        """Return E|X - Y| for independent X from `self` and Y from `other`. X - Y is normal."""
        variance = self.scale * self.scale + other.scale * other.scale
        error, variance = self.loc - other.loc, ops.mask_gradient(variance > 0, variance)
        return _compute_folded_mean(ops, error, ops.sqrt(variance))


def _rescale_quantile(ops: Operations, impl: NormalImpl, origin: Value, z: Value) -> Value:
    return (impl.loc - origin) + multiply_no_nan(ops, impl.scale, z)


def _compute_standard_quantile(level: float) -> float:
    from statistics import NormalDist  # A slow import: it loads `decimal` and `fractions`.

    return NormalDist().inv_cdf(level) if 0 < level < 1 else math.copysign(math.inf, level - 0.5)


class Normal(SymmetricFamily):
    r"""A normal distribution for each case.

    Its CRPS is :math:`\sigma [z (2 \Phi(z) - 1) + 2 \phi(z) - 1 / \sqrt\pi]`, where
    :math:`z = (y - \mu) / \sigma`.

    Parameters
    ----------
    loc
        The mean. NaN marks a missing forecast.
    scale
        The standard deviation, not the variance. Zero makes a point mass. One of `loc` and `scale`
        must broadcast to the other's shape.

    Examples
    --------
    >>> pr.crps(pr.Normal([0.0, 1.0], [1.0, 0.0]), [0.0, 3.0])
    array([0.23369498, 2.        ])
    """

    build_impl = NormalImpl.from_parameters

    def __init__(self, loc: Array, scale: Array) -> None:
        super().__init__(loc=loc, scale=scale)

    @override
    def compute_quantiles(
        self, levels: Sequence[float], origin: Array, *, omit: bool
    ) -> Sequence[Array]:
        return [
            self.evaluate_impl(_rescale_quantile, origin, z=_compute_standard_quantile(level))
            for level in levels
        ]
