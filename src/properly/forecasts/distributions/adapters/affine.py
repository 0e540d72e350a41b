"""Affine and exponential transforms of distributions."""

import dataclasses
import math
from collections.abc import Callable
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, mask_gradients
from properly.forecasts.distributions import special
from properly.forecasts.distributions.base import DerivedDistribution, Distribution
from properly.forecasts.distributions.constraints import REAL, Domain
from properly.forecasts.distributions.families.laplace import Laplace
from properly.forecasts.distributions.families.logarithmic import LogLaplace, LogLogistic, LogNormal
from properly.forecasts.distributions.families.logistic import Logistic
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.impl.base import DistributionImpl


class AffineImpl(DistributionImpl):
    """The formulas of the distribution of `loc + scale * X`, where X follows `base`.

    If `base` is discrete, `scale` must be 1 and `loc` must be an integer.
    """

    base: DistributionImpl
    loc: Value
    scale: Value

    @property
    @override
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    @override
    def has_atoms(self) -> bool:
        return self.base.has_atoms

    @property
    @override
    def origin(self) -> Value:
        return None if self.is_discrete else self.loc

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        return dataclasses.replace(self, loc=self.loc + offset)

    @override
    def to_smooth(self) -> DistributionImpl:
        return dataclasses.replace(self, base=self.base.to_smooth())

    def _invert_transform(self, ops: Operations, x: Value) -> Value:
        limit, mask = ops.stop_gradient(x * self.scale), special.is_finite(x)
        x, loc, scale = mask_gradients(ops, mask, (x, self.loc, self.scale))
        return ops.where(mask, (x - loc) / scale, limit)

    def _apply_scale(self, ops: Operations, z: Value) -> Value:
        return special.multiply_no_nan(ops, abs(self.scale), ops.sign(self.scale) * z)

    def _order_tails(self, ops: Operations, first: Value, second: Value) -> Pair:
        is_increasing = self.scale > 0
        return ops.where(is_increasing, first, second), ops.where(is_increasing, second, first)

    @override
    def support(self, ops: Operations) -> Pair:
        bounds = [self.loc + self._apply_scale(ops, bound) for bound in self.base.support(ops)]
        return self._order_tails(ops, *bounds)

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.loc + self.scale * self.base.get_centre(ops)

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        points = [self.loc + self._apply_scale(ops, z) for z in self.base.get_breakpoints(ops)]
        return [*points[:-1], ops.stop_gradient(points[-1])]

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self.base.extreme_value_index(ops)

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        z = self._invert_transform(ops, x)
        below, above = self.base.log_cdf_and_sf(ops, z)
        if self.has_atoms and not self.is_discrete:
            # A negative `scale` swaps the tails, so a point mass of X ~ `base` at `z` changes
            # sides: P(loc + scale * X <= x) = P(X > z) + P(X = z).
            mass = ops.where(self.scale < 0, self.base.log_mass(ops, z), -math.inf)
            is_atom, above = mass > -math.inf, special.logaddexp(ops, above, mass)
            safe_above = ops.where(is_atom, special.clamp_max(ops, above, 0.0), -1.0)
            below = ops.where(is_atom, special.log1mexp(ops, safe_above), below)
        return self._order_tails(ops, below, above)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        return self.base.log_density(ops, self._invert_transform(ops, x)) - ops.log(abs(self.scale))

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return self.base.log_mass(ops, self._invert_transform(ops, x))

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        z = self._invert_transform(ops, y)
        return special.multiply_no_nan(ops, abs(self.scale), self.base.crps(ops, z))

    @override
    def mean_absolute_error(self, ops: Operations, y: Value) -> Value:
        z = self._invert_transform(ops, y)
        return special.multiply_no_nan(ops, abs(self.scale), self.base.mean_absolute_error(ops, z))

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        bounds = [
            self._invert_transform(ops, ops.stop_gradient(default) if bound is None else bound)
            for bound, default in ((lower, -math.inf), (upper, math.inf))
        ]
        z = self._invert_transform(ops, y)
        base_crps = self.base.crps_between(ops, z, *self._order_tails(ops, *bounds))
        return special.multiply_no_nan(ops, abs(self.scale), base_crps)

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        z = self.base.quantile(ops, *self._order_tails(ops, log_p, log_q), ops.constant(0))
        return (self.loc - origin) + self._apply_scale(ops, z)

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        mean, variance = self.base.moments(ops, ops.constant(0))
        square = self.scale * self.scale
        mean = (self.loc - origin) + self.scale * mean
        return mean, special.multiply_no_nan(ops, square, variance)

    @override
    def map_components(
        self, function: Callable[[DistributionImpl], DistributionImpl]
    ) -> DistributionImpl:
        return self.base.map_components(lambda x: function(AffineImpl(x, self.loc, self.scale)))

    @override
    def try_truncate(self, ops: Operations, lower: Value, upper: Value) -> DistributionImpl | None:
        """If `base` is a mixture, transform and truncate each component. Otherwise return None."""
        impl = self.map_components(lambda component: component)
        if isinstance(impl, AffineImpl):
            return None
        return impl.try_truncate(ops, lower, upper)


def _is_finite_nonzero(scale: Value) -> Value:
    return special.is_finite(scale) & ~(scale == 0)


class Affine(DerivedDistribution):
    """The distribution of `loc + scale * X`, where X follows the continuous `base`."""

    domains = (("loc", REAL), ("scale", Domain(_is_finite_nonzero, "finite and not 0")))

    def __init__(self, base: Distribution, loc: Array, scale: Array) -> None:
        self._init_from_base(base, loc=loc, scale=scale)

    @staticmethod
    @override
    def build_impl(_: Operations, base: DistributionImpl, loc: Value, scale: Value) -> AffineImpl:
        return AffineImpl(base, loc, scale)


class Shifted(DerivedDistribution):
    """The distribution of `loc + X`, where X follows the discrete `base` and `loc` is integer."""

    domains = (("loc", Domain(REAL.check, "an integer", is_integer=True)),)

    def __init__(self, base: Distribution, loc: Array) -> None:
        self._init_from_base(base, loc=loc)

    @staticmethod
    @override
    def build_impl(ops: Operations, base: DistributionImpl, loc: Value) -> DistributionImpl:
        return AffineImpl(base, ops.stop_gradient(loc), ops.constant(1))


_LOG_FAMILIES: dict[type, Callable[..., Distribution]] = {
    Normal: LogNormal,
    Logistic: LogLogistic,
    Laplace: LogLaplace,
}


def exponentiate_distribution(base: Distribution) -> Distribution | None:
    """Return the distribution of exp(X) for X ~ `base`, or None if no class implements it."""
    loc: Array = None
    scale: Array = None
    while type(base) is Affine or type(base) in _LOG_FAMILIES:
        shift, factor = base.parameters["loc"], base.parameters["scale"]
        loc, scale = (shift, factor) if loc is None else (loc + scale * shift, scale * factor)
        if not isinstance(base, Affine):
            return _LOG_FAMILIES[type(base)](loc, abs(scale))
        [base] = base._bases
    return None
