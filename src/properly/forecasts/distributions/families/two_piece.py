"""Distributions made of two halves of a symmetric density, with different scales."""

import math
from typing import ClassVar, Self, override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value
from properly.forecasts.distributions import special
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import NON_NEGATIVE, REAL
from properly.forecasts.distributions.families.laplace import LaplaceImpl
from properly.forecasts.distributions.families.normal import NormalImpl
from properly.forecasts.distributions.impl.location_scale import LocationScale, SymmetricImpl
from properly.forecasts.distributions.special import LOG_2, apply_where, swap_where


class TwoPieceImpl(LocationScale):
    """Two halves of a symmetric density, joined at `loc`.

    `scale` is the sum of the halves' scales. A half's fraction of that sum is also its probability.
    """

    lower_fraction: Value
    upper_fraction: Value

    symmetric: ClassVar[SymmetricImpl]
    """The symmetric distribution, with `loc` 0 and `scale` 1, whose density is split in two."""
    mean_abs: ClassVar[float]
    """The mean absolute value of a draw from `symmetric`."""

    @classmethod
    def join_halves(
        cls, ops: Operations, loc: Value, scale_below: Value, scale_above: Value
    ) -> Self:
        """Construct from the two halves' scales, stored as their sum and their fractions of it."""
        scale = scale_below + scale_above
        lower, upper = (
            apply_where(ops, scale > 0, lambda a, b: a / b, part, scale, otherwise=0.5)
            for part in (scale_below, scale_above)
        )
        return cls(loc, scale, lower, upper)

    def _select_half(self, ops: Operations, z: Value) -> tuple[Value, Value, Value]:
        """Return (whether `z` is in the lower half, the probability p of its half, |z| / p)."""
        is_lower = (z < 0) | (self.upper_fraction == 0)
        fraction = ops.where(is_lower, self.lower_fraction, self.upper_fraction)
        abs_z = ops.where(is_lower, -z, z)
        in_range = (abs_z >= 0) & (abs_z < ops.select_by_dtype(1e18, 1e150) * fraction)
        limit = ops.select_by_dtype(1e18, 1e150)
        a = apply_where(ops, in_range, lambda a, b: a / b, abs_z, fraction, otherwise=limit)
        return is_lower, fraction, a

    @override
    def get_standard_support(self, ops: Operations) -> Pair:
        low = ops.where(self.lower_fraction > 0, -math.inf, 0.0)
        return low, ops.where(self.upper_fraction > 0, math.inf, 0.0)

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        is_lower, fraction, a = self._select_half(ops, z)
        log_tail = ops.log(2 * fraction) + self.symmetric.log_sf(ops, a)
        return swap_where(ops, is_lower, special.log1mexp(ops, log_tail), log_tail)

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return LOG_2 + self.symmetric.standard_log_density(ops, self._select_half(ops, z)[2])

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return |z| + 2 p² (e(|z| / p) - m) + 2 (m - g) (p³ + (1 - p)³), the CRPS at scale 1.

        p is the probability of the half that contains `z`, m is `mean_abs`, e is
        `symmetric.twice_expected_excess`, and g is `symmetric.half_gini`.
        """
        is_lower = z < 0
        fraction = ops.where(is_lower, self.lower_fraction, self.upper_fraction)
        abs_z = ops.where(is_lower, -z, z)
        in_range = abs_z < self.symmetric.linear_crps_threshold * fraction
        a = ops.mask_gradient(in_range, abs_z) / ops.mask_gradient(in_range, fraction)
        excess = ops.where(in_range, self.symmetric.twice_expected_excess(ops, a), 0.0)
        cubes = 1 - 3 * self.lower_fraction * self.upper_fraction
        crps_at_mode = 2 * (self.mean_abs - self.symmetric.half_gini) * cubes
        return abs_z + 2 * fraction * fraction * (excess - self.mean_abs) + crps_at_mode

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        is_lower = (log_p < special.safe_log(ops, self.lower_fraction)) | (self.upper_fraction == 0)
        fraction = ops.where(is_lower, self.lower_fraction, self.upper_fraction)
        log_tail = ops.where(is_lower, log_p, log_q) - ops.log(2 * fraction)
        a = self.symmetric.invert_log_sf(ops, log_tail)
        return ops.where(is_lower, -fraction, fraction) * a

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        mean = self.mean_abs * (self.upper_fraction - self.lower_fraction)
        cubes = 1 - 3 * self.lower_fraction * self.upper_fraction
        return mean, self.symmetric.standard_variance * cubes - mean * mean


class _TwoPieceNormalImpl(TwoPieceImpl):
    symmetric = NormalImpl(0.0, 1.0)
    mean_abs = math.sqrt(2 / math.pi)


class _TwoPieceExponentialImpl(TwoPieceImpl):
    symmetric = LaplaceImpl(0.0, 1.0)
    mean_abs = 1.0


class _TwoPiece(Distribution):
    domains = (("loc", REAL), ("scale_below", NON_NEGATIVE), ("scale_above", NON_NEGATIVE))
    full_precision_operands = ("loc",)
    float32_safe_ranges = ()

    def __init__(self, loc: Array, scale_below: Array, scale_above: Array) -> None:
        super().__init__(loc=loc, scale_below=scale_below, scale_above=scale_above)


class TwoPieceNormal(_TwoPiece):
    """Halves of two normal densities, joined at their mode, as in a central bank's fan chart.

    Parameters
    ----------
    loc
        The mode.
    scale_below, scale_above
        The standard deviations of the normals on either side. If one is 0, the distribution is
        half-normal.

    Examples
    --------
    >>> print(pr.TwoPieceNormal(0, 1, 3).cdf(0).round(4))
    0.25
    """

    build_impl = _TwoPieceNormalImpl.join_halves


class TwoPieceExponential(_TwoPiece):
    """Two exponential densities, back to back: the asymmetric Laplace distribution.

    Parameters
    ----------
    loc
        The mode.
    scale_below, scale_above
        The mean distance from the mode, for a value on that side.

    Examples
    --------
    >>> print(pr.crps(pr.TwoPieceExponential(0, 1, 1), 0))
    0.25
    """

    build_impl = _TwoPieceExponentialImpl.join_halves
