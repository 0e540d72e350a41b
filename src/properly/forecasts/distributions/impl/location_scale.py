"""Base classes for continuous location-scale families, and for the symmetric ones."""

import dataclasses
import math
from typing import ClassVar, override

from properly.engines.ir import Operations, Pair, Value, mask_gradients
from properly.forecasts.distributions.impl import quadrature, root_finding
from properly.forecasts.distributions.impl.base import (
    DistributionImpl,
    extend_outside_support,
    is_always_infinite,
)
from properly.forecasts.distributions.special import (
    LOG_2,
    abs_difference,
    apply_where,
    is_finite,
    multiply_no_nan,
    swap_where,
)


class LocationScale(DistributionImpl):
    """The distribution of `loc + scale * Z`, which is a point mass where `scale` is 0.

    A subclass's `standard_*` methods describe Z. This class handles a scale of 0, infinite values
    and values outside the support, so the subclass's methods only see finite `z`.
    """

    loc: Value
    scale: Value

    standard_support: ClassVar[Pair] = -math.inf, math.inf
    standard_centre: ClassVar[float] = 0.0
    """A point near the mode for `loc` 0 and `scale` 1. Override `get_centre` if not constant."""

    def get_standard_support(self, ops: Operations) -> Pair:
        """Return the support's ends for `loc` 0 and `scale` 1. Override if not constant."""
        return self.standard_support

    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        """Return log P(Z <= z) and log P(Z > z), for Z = (X - loc) / scale.

        `z` must be strictly inside the support of Z.
        """
        raise NotImplementedError

    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        """Return the log density of (X - loc) / scale at `z` in its support, ends included."""
        raise NotImplementedError

    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return the CRPS of (X - loc) / scale at `z`. Used only if `extreme_value_index` < 2."""
        return quadrature.integrate_crps(ops, (self.to_standard(ops),), z, None, None)

    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        """Return the quantile of (X - loc) / scale at level 0 < p < 1.

        `log_p` is log(p), and `log_q` is log(1 - p).
        """
        return root_finding.find_quantile(ops, self.to_standard(ops), log_p, log_q)

    def standard_moments(self, ops: Operations) -> Pair:
        """Return the mean and variance of (X - loc) / scale. Used only where both are finite."""
        return quadrature.integrate_moments(ops, self.to_standard(ops), 0.0)

    def to_standard(self, ops: Operations) -> "LocationScale":
        """Return a copy with `loc` 0 and `scale` 1."""
        return dataclasses.replace(self, loc=ops.constant(0), scale=ops.constant(1))

    @property
    @override
    def origin(self) -> Value:
        return self.loc

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        return dataclasses.replace(self, loc=self.loc + offset)

    def divide_by_scale(self, ops: Operations, error: Value) -> Value:
        """Return `error / scale`, or ±∞ where that would overflow. 0 / 0 gives +∞."""
        in_range = abs(error) < ops.select_by_dtype(1e30, 1e300) * self.scale
        limit = ops.where(error < 0, -math.inf, math.inf)
        return apply_where(ops, in_range, lambda a, b: a / b, error, self.scale, otherwise=limit)

    @override
    def support(self, ops: Operations) -> Pair:
        ends = (end + ops.constant(0) for end in self.get_standard_support(ops))
        low, high = (self.loc + multiply_no_nan(ops, self.scale, end) for end in ends)
        return low, high

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        ends = zip(self.support(ops), self.get_standard_support(ops), strict=True)
        finite_ends = [end for end, standard_end in ends if not is_always_infinite(standard_end)]
        return [*finite_ends, ops.stop_gradient(self.get_centre(ops))]

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.loc + self.scale * self.standard_centre

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        z, (low, high) = self.divide_by_scale(ops, x - self.loc), self.get_standard_support(ops)
        inside = (z > low) & (z < high)
        impl, masked_z = mask_gradients(ops, inside, (self, z))
        tails = impl.standard_log_cdf_and_sf(ops, masked_z)
        return extend_outside_support(ops, inside, tails, z >= high)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        """Return the log density, which is +∞ at `loc` where `scale` is 0."""
        z, (low, high) = self.divide_by_scale(ops, x - self.loc), self.get_standard_support(ops)
        inside = is_finite(z)
        if not is_always_infinite(low):
            inside = inside & (z >= low)
        if not is_always_infinite(high):
            inside = inside & (z <= high)
        impl, z = mask_gradients(ops, inside, (self, z))
        density = impl.standard_log_density(ops, z) - ops.log(impl.scale)
        return ops.where(inside, density, ops.where(self._is_point_mass_at(x), math.inf, -math.inf))

    def _is_point_mass_at(self, x: Value) -> Value:
        return (self.scale == 0) & (x == self.loc)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return ops.where(self._is_point_mass_at(x), 0.0, -math.inf)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        error = y - self.loc
        in_range = abs(error) < ops.select_by_dtype(1e18, 1e100) * self.scale
        exists = self.extreme_value_index(ops) + ops.constant(0) < 2
        impl, masked_error = mask_gradients(ops, in_range & exists, (self, error))
        score = impl.scale * impl.standard_crps(ops, masked_error / impl.scale)
        score = ops.where(in_range, score, abs_difference(ops, y, self.loc))
        return ops.where(exists | (self.scale == 0), score, math.inf)

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        z = self.standard_quantile(ops, log_p, log_q)
        return (self.loc - origin) + multiply_no_nan(ops, self.scale, z)

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        exists = self.extreme_value_index(ops) + ops.constant(0) < 0.5
        mean, variance = mask_gradients(ops, exists, self).standard_moments(ops)
        mean, variance = ops.where(exists, mean, 0.0), ops.where(exists, variance, math.inf)
        error = (self.loc - origin) + self.scale * mean
        return error, multiply_no_nan(ops, self.scale * self.scale, variance)


def get_nonzero_sign(ops: Operations, z: Value) -> Value:
    """Return the sign of `z`, with 1 at 0. Unlike |z|, sign * z has the derivative 1 at 0."""
    return ops.where(z < 0, -1.0, 1.0)


class SymmetricImpl(LocationScale):
    """A distribution that is symmetric about `loc`. In its methods, `a` is |x - loc| / scale."""

    standard_variance: ClassVar[float]
    half_gini: ClassVar[float]
    """E|X - X'| / 2 for independent draws at `scale` 1. Not needed if `crps` is overridden."""
    linear_crps_threshold: ClassVar[float] = 1e3
    """Where |y - loc| / scale exceeds this, E|X - y| rounds to |y - loc| if the tails are light."""
    has_mean_distance: ClassVar[bool] = False
    """Whether `compute_mean_distance` is defined, which gives mixtures a closed-form CRPS."""

    def compute_mean_distance(self, ops: Operations, other: "SymmetricImpl") -> Value:
        """Return E|X - Y| for independent X from `self` and Y from `other`, of the same family."""
        raise NotImplementedError

    def log_sf(self, ops: Operations, a: Value) -> Value:
        """Return log P((X - loc) / scale > a), for `a` >= 0."""
        raise NotImplementedError

    def twice_expected_excess(self, ops: Operations, a: Value) -> Value:
        """Return 2 E[max(Z - a, 0)] = E|Z - a| - a, for Z = (X - loc) / scale and `a` >= 0."""
        raise NotImplementedError

    def invert_log_sf(self, ops: Operations, log_tail: Value) -> Value:
        """Return the `a` at which `log_sf` equals `log_tail`."""
        raise NotImplementedError

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        log_tail = self.log_sf(ops, get_nonzero_sign(ops, z) * z)
        return swap_where(ops, z < 0, ops.log1p(-ops.exp(log_tail)), log_tail)

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        is_lower = log_p < log_q
        sign = ops.where(is_lower, -1.0, 1.0)
        return sign * self.invert_log_sf(ops, ops.where(is_lower, log_p, log_q))

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        return 0.0, self.standard_variance

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS, E|X - y| - E|X - X'| / 2, for independent draws X and X'.

        |y - loc| is added directly: dividing it by `scale` and multiplying again would cause
        cancellation in the gradient for `scale`.
        """
        error = y - self.loc
        in_range = abs(error) < self.linear_crps_threshold * self.scale
        abs_error = get_nonzero_sign(ops, error) * error
        impl, abs_error = mask_gradients(ops, in_range, (self, abs_error))
        excess = impl.scale * impl.twice_expected_excess(ops, abs_error / impl.scale)
        mean_abs_error = ops.where(in_range, abs_error + excess, abs_difference(ops, y, self.loc))
        return mean_abs_error - self.scale * self.half_gini

    def hpd_level(self, ops: Operations, y: Value) -> Value:
        """Return P(|X - loc| < |y - loc|), the probability of a density higher than at `y`."""
        a = abs(self.divide_by_scale(ops, y - self.loc))
        impl, masked_a = mask_gradients(ops, a < math.inf, (self, a))
        return ops.where(a < math.inf, abs(ops.expm1(impl.log_sf(ops, masked_a) + LOG_2)), 1.0)
