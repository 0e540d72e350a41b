"""The base class of integer-valued distributions."""

import dataclasses
import math
from typing import override

from properly.engines.ir import Operations, Pair, Value, mask_gradients
from properly.forecasts.distributions.impl.base import DistributionImpl, extend_outside_support


class DiscreteImpl(DistributionImpl):
    """A distribution on the non-negative integers.

    If `is_smooth`, the CDF is interpolated between integers, so that integrals can approximate long
    sums. The `interior_*` methods must therefore be smooth functions of a non-integer `k`.
    """

    is_smooth: bool
    is_discrete = True

    def interior_log_cdf_and_sf(self, ops: Operations, k: Value) -> Pair:
        """Return log P(X <= k) and log P(X > k), for `k` in the support but below its upper end."""
        raise NotImplementedError

    def interior_log_mass(self, ops: Operations, k: Value) -> Value:
        """Return log P(X = k), for `k` in the support."""
        raise NotImplementedError

    def compute_shortfall_ratio(self, ops: Operations, k: Value) -> Value:
        """Return Σ (mean - j) P(X = j) over the integers j <= `k`, divided by P(X = k)."""
        raise NotImplementedError

    def compute_gini_terms(self, ops: Operations) -> Pair:
        """Return g = E|X - X'| / 2 for independent draws, and mean - g without cancellation."""
        raise NotImplementedError

    @override
    def to_smooth(self) -> DistributionImpl:
        return dataclasses.replace(self, is_smooth=True)

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.moments(ops, 0.0)[0]

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        k, (low, high) = x - 0.5 if self.is_smooth else ops.floor(x), self.support(ops)
        inside = (k >= low) & (k < high)
        impl, masked_k = mask_gradients(ops, inside, (self, k))
        tails = impl.interior_log_cdf_and_sf(ops, masked_k)
        return extend_outside_support(ops, inside, tails, k >= high)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        """Return log P(X = x), interpolated smoothly between integer values of `x`."""
        low, high = self.support(ops)
        inside = (x >= low) & (x <= high) & (x < math.inf)
        impl = mask_gradients(ops, inside, self)
        return ops.where(inside, impl.interior_log_mass(ops, ops.stop_gradient(x)), -math.inf)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return ops.where(x == ops.floor(x), self.log_density(ops, x), -math.inf)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return (y - mean) (2 CDF(y) - 1) + 2 Σ (mean - j) P(X = j) - E|X - X'| / 2.

        The sum is over the integers j <= y, and X and X' are independent draws.
        """
        k, mean = ops.floor(y), self.get_centre(ops)
        half_gini, crps_at_zero = self.compute_gini_terms(ops)
        derivative = 2 * self.cdf(ops, y) - 1
        shortfall = ops.exp(self.log_density(ops, k)) * self.compute_shortfall_ratio(ops, k)
        # For y < 1 the terms with `mean` cancel, so they are removed analytically.
        below_one = y * derivative + crps_at_zero
        return ops.where(y < 1, below_one, (y - mean) * derivative + 2 * shortfall - half_gini)
