"""The logistic distribution."""

import math
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, mask_gradients
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.impl.location_scale import get_nonzero_sign
from properly.forecasts.distributions.impl.truncatable import TruncatableSymmetric
from properly.forecasts.distributions.special import evaluate_polynomial, log1mexp

# Tail probabilities, for (float32, float64), below which `LogisticImpl.integrate_sf` uses a power
# series to avoid cancellation.
_SERIES_THRESHOLD = 0.2, 0.02


class LogisticImpl(TruncatableSymmetric):
    """`loc + scale * Z`, where Z has the survival function S(z) = 1 / (1 + exp(z))."""

    standard_variance = math.pi**2 / 3
    half_gini = 1.0

    @override
    def log_sf(self, ops: Operations, a: Value) -> Value:
        return -a - ops.log1p(ops.exp(-a))

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        shared = ops.log1p(ops.exp(-get_nonzero_sign(ops, z) * z))
        return ops.where(z < 0, z, 0.0) - shared, ops.where(z < 0, 0.0, -z) - shared

    @override
    def compute_sf_ratio(self, ops: Operations, start: Value, offset: Value) -> Value:
        return ops.exp(-offset) * (1 + ops.exp(-start)) / (1 + ops.exp(-(start + offset)))

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        a = get_nonzero_sign(ops, z) * z
        return -a - self.twice_expected_excess(ops, a)

    @override
    def twice_expected_excess(self, ops: Operations, a: Value) -> Value:
        return 2 * ops.log1p(ops.exp(-a))

    @override
    def integrate_sf(self, ops: Operations, a: Value) -> Pair:
        """Return ∫ S / S(a) and ∫ S² / S(a)² over [a, ∞), for the survival function S.

        ∫ S = -log(1 - S(a)), and ∫ S² = -log(1 - S(a)) - S(a) = Σ S(a)^k / k over k >= 2.
        """
        odds = ops.exp(-a)
        tail = odds / (1 + odds)
        series = evaluate_polynomial(tail, [1 / (k + 2) for k in range(9)])
        is_large = tail > ops.select_by_dtype(*_SERIES_THRESHOLD)
        odds, sf = mask_gradients(ops, is_large, (odds, tail))
        squared = ops.where(is_large, (ops.log1p(odds) - sf) / (sf * sf), series)
        return 1 + tail * squared, squared

    @override
    def invert_log_sf(self, ops: Operations, log_tail: Value) -> Value:
        return log1mexp(ops, log_tail) - log_tail


class Logistic(SymmetricFamily):
    r"""A logistic distribution for each case, with the CDF :math:`1 / (1 + e^{-z})`.

    Parameters
    ----------
    loc, scale
        The location and scale, with :math:`z = (y - loc) / scale`. The standard deviation is 1.81
        times `scale`.

    Examples
    --------
    >>> print(pr.crps(pr.Logistic(0, 1), 0).round(4))
    0.3863
    """

    build_impl = LogisticImpl.from_parameters

    def __init__(self, loc: Array, scale: Array) -> None:
        super().__init__(loc=loc, scale=scale)
