"""Student's t distribution."""

import dataclasses
import math
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, when
from properly.forecasts.distributions import special
from properly.forecasts.distributions.constraints import LOC_AND_SCALE, Domain
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.impl.location_scale import LocationScale
from properly.forecasts.distributions.impl.truncatable import TruncatableSymmetric
from properly.forecasts.distributions.special import LOG_2, apply_where, clamp_max

_LOG_SQRT_PI = 0.5 * math.log(math.pi)
# For `df` below this, the closed form in `StudentImpl.integrate_sf` diverges or loses precision.
_MIN_CLOSED_FORM_DF = 1.1
# `StudentImpl.integrate_sf(a)` is inaccurate if both a² and `df` exceed this.
_MAX_CLOSED_FORM_Z_SQUARED = 400.0


def _compute_log_two_sided_tail(ops: Operations, df: Value, a: Value) -> Value:
    """Return log P(|Z| > a), where Z has Student's t distribution with `df` degrees of freedom.

    It equals the log CDF of Beta(df / 2, 1/2) at df / (df + a²).
    """
    total = df + a * a
    return special.log_incomplete_beta(ops, df / 2, ops.constant(0.5), df / total, a * a / total)[0]


class StudentImpl(TruncatableSymmetric):
    """`loc + scale * Z`, where Z has the density f(z) = f(0) (1 + z² / df)^(-(df + 1) / 2)."""

    df: Value

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return 1 / self.df

    def _compute_log_peak(self, ops: Operations) -> Value:
        """Return the log density at z = 0: log(Γ((df + 1) / 2) / (√(π df) Γ(df / 2)))."""
        half_step = special.log_gamma_slope(ops, self.df / 2, ops.constant(0.5))
        return 0.5 * (half_step - ops.log(self.df)) - _LOG_SQRT_PI

    def _compute_log_kernel_base(self, ops: Operations, z: Value) -> Value:
        """Return log(1 + z² / df), also where z² would overflow."""
        is_huge = abs(z) > ops.select_by_dtype(1e18, 1e140)
        masked_z = ops.mask_gradient(~is_huge, z)
        regular = ops.log1p(masked_z * masked_z / self.df)
        return apply_where(
            ops, is_huge, lambda z: 2 * ops.log(abs(z)) - ops.log(self.df), z, otherwise=regular
        )

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        log_peak = self._compute_log_peak(ops)
        return log_peak - 0.5 * (self.df + 1) * self._compute_log_kernel_base(ops, z)

    @override
    def log_sf(self, ops: Operations, a: Value) -> Value:
        is_central = a * a < ops.select_by_dtype(1e-4, 1e-8) * clamp_max(ops, self.df, 1.0)
        is_huge = a > ops.select_by_dtype(1e18, 1e140)
        two_sided = when(ops, ~(is_central | is_huge), _compute_log_two_sided_tail, self.df, a)

        def evaluate_taylor_series(impl: StudentImpl, a: Value) -> Value:
            correction = 1 - (1 + 1 / impl.df) * a * a / 6
            return ops.log1p(-2 * ops.exp(impl._compute_log_peak(ops)) * a * correction)

        def evaluate_asymptotic_tail(impl: StudentImpl, a: Value) -> Value:
            return impl.standard_log_density(ops, a) + ops.log(a) - ops.log(impl.df)

        regular = (
            apply_where(ops, is_central, evaluate_taylor_series, self, a, otherwise=two_sided)
            - LOG_2
        )
        return apply_where(ops, is_huge, evaluate_asymptotic_tail, self, a, otherwise=regular)

    def _compute_log_gini_rate(self, ops: Operations) -> Value:
        """Return log(R) / (df - 1), or its limit at df = 1.

        R = B(1/2, df - 1/2) / B(1/2, df / 2), where B is the beta function.
        """
        df, half = self.df, ops.constant(0.5)
        is_small = df < 2
        small_df, large_df = ops.mask_gradient(is_small, df), ops.mask_gradient(~is_small, df)
        # log(B(1/2, df - 1/2) / B(1/2, df / 2)) is a signed sum of four log-gammas, computed as two
        # `log_gamma_slope` terms. They are paired so that `step` is min((df - 1) / 2, 1/2).
        step = ops.where(is_small, (small_df - 1) / 2, half)
        start = ops.where(is_small, (small_df + 1) / 2, large_df - 0.5)
        upper = special.log_gamma_slope(ops, start, step)
        lower = special.log_gamma_slope(ops, df / 2, step)
        return (lower - upper) / ops.where(is_small, 2.0, 2 * (large_df - 1))

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return z (2 F(z) - 1) + 2 f(0) df ((1 + z² / df)^((1 - df) / 2) - R) / (df - 1).

        F is the CDF, f is the density, and R = B(1/2, df - 1/2) / B(1/2, df / 2) for the beta
        function B (Jordan, Krüger and Lerch, 2019). `expm1_ratio` removes the singularity at df =
        1, and the formula then holds for all df > 1/2.
        """
        a, df_minus_one = abs(z), self.df - 1
        kernel_rate = -0.5 * self._compute_log_kernel_base(ops, z)
        gini_rate = self._compute_log_gini_rate(ops)
        difference = kernel_rate * special.expm1_ratio(ops, df_minus_one * kernel_rate)
        difference = difference - gini_rate * special.expm1_ratio(ops, df_minus_one * gini_rate)
        central_mass = -ops.expm1(self.log_sf(ops, a) + LOG_2)
        remainder = 2 * ops.exp(self._compute_log_peak(ops)) * self.df * difference
        # At z = 0, `a * central_mass` would get a second derivative of 0 through `abs`, so use its
        # Taylor expansion, 2 z² times the density at 0.
        first = ops.where(a > 0, a * central_mass, 2 * ops.exp(self._compute_log_peak(ops)) * z * z)
        return first + remainder

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Bypass `SymmetricImpl.crps`, which assumes exponentially decaying tails."""
        return LocationScale.crps(self, ops, y)

    @override
    def integrate_sf(self, ops: Operations, a: Value) -> Pair:
        """Return ∫ S / S(a) and ∫ S² / S(a)² over [a, ∞), for the survival function S.

        They equal m - a and 2 m - a - g T(a √(2 - 1 / df)) / S(a)². For independent draws Z and Z'
        at unit scale, m = E[Z | Z > a] and g = E|Z - Z'| / 2. T is the survival function for 2 df -
        1 degrees of freedom.
        """
        df, df_minus_one, log_tail = self.df, self.df - 1, self.log_sf(ops, a)
        log_factor = self._compute_log_peak(ops) + ops.log(df / df_minus_one)
        log_decay = 0.5 * df_minus_one * self._compute_log_kernel_base(ops, a)
        tail_mean = ops.exp(log_factor - log_decay - log_tail)
        doubled = dataclasses.replace(self, df=df + df_minus_one)
        log_doubled = doubled.log_sf(ops, a * ops.sqrt(1 + df_minus_one / df))
        log_gini = LOG_2 + log_factor + df_minus_one * self._compute_log_gini_rate(ops)
        return tail_mean - a, 2 * tail_mean - a - ops.exp(log_gini + log_doubled - 2 * log_tail)

    @override
    def should_use_quadrature(self, ops: Operations, start: Value) -> Value:
        is_heavy = self.df < _MIN_CLOSED_FORM_DF
        return is_heavy | (clamp_max(ops, start * start, self.df) > _MAX_CLOSED_FORM_Z_SQUARED)

    @override
    def invert_log_sf(self, ops: Operations, log_tail: Value) -> Value:
        a = LocationScale.standard_quantile(self, ops, special.log1mexp(ops, log_tail), log_tail)
        # At the median (`log_tail` = -log 2), return exactly 0, but with the derivative of `a`.
        return ops.where(log_tail < -LOG_2, a, a - ops.stop_gradient(a))

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        return 0.0, self.df / (self.df - 2)


def _is_valid_df(df: Value) -> Value:
    return df > 0


class StudentT(SymmetricFamily):
    """Student's t distribution for each case, with a location and a scale.

    Parameters
    ----------
    df
        The degrees of freedom. 1 is the Cauchy distribution and infinity the normal. The CRPS is
        finite for `df` above 1/2.
    loc, scale
        The median and the scale. The standard deviation is `scale` √(df / (df - 2)) for `df` > 2.

    Examples
    --------
    >>> pr.crps(pr.StudentT([0.5, 1, 5, np.inf], 0, 1), 0).round(4)
    array([   inf, 0.4413, 0.257 , 0.2337])
    """

    domains = (("df", Domain(_is_valid_df, "positive")), *LOC_AND_SCALE)
    full_precision_operands = ("df", "loc", "scale", "log_p", "log_q")
    float32_safe_ranges = None

    def __init__(self, df: Array, loc: Array = 0.0, scale: Array = 1.0) -> None:
        super().__init__(df=df, loc=loc, scale=scale)

    @staticmethod
    @override
    def build_impl(ops: Operations, df: Value, loc: Value, scale: Value) -> StudentImpl:
        """Cap `df` at a value for which the distribution is normal to within rounding error."""
        return StudentImpl(loc, scale, clamp_max(ops, df, ops.select_by_dtype(1e12, 1e30)))
