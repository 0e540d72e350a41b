"""The uniform and beta distributions."""

import math
import operator
from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, cond, mask_gradients
from properly.forecasts.distributions import constraints, special
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import POSITIVE, PROBABILITY, REAL
from properly.forecasts.distributions.families.gamma import TINY_SHAPE, compute_log_gini_rate
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.location_scale import LocationScale
from properly.forecasts.distributions.impl.modifiers import add_atoms
from properly.forecasts.distributions.parametric import drop_none_values
from properly.forecasts.distributions.special import clamp, swap_where

_ENDPOINT_DOMAINS = (("low", REAL), ("high", REAL))
_ORDERED = constraints.JointConstraint(("low", "high"), operator.le, "low must not exceed high")


class UniformImpl(LocationScale):
    """The uniform distribution on [loc, loc + scale]."""

    standard_support = 0.0, 1.0
    standard_centre = 0.5

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        return ops.log(z), ops.log1p(-z)

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return ops.constant(0)

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        return clamp(ops, self.divide_by_scale(ops, x - self.loc), 0.0, 1.0)

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        inside = clamp(ops, z, 0.0, 1.0)
        return abs(z - inside) + inside * (inside - 1) + 1 / 3

    @override
    def standard_quantile(self, ops: Operations, log_p: Value, log_q: Value) -> Value:
        return ops.exp(log_p)

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        return 0.5, 1 / 12


class Uniform(Distribution):
    """A uniform distribution for each case, optionally with point masses at its ends.

    Parameters
    ----------
    low, high
        The ends of the support, inclusive.
    low_mass, high_mass
        The probabilities of exactly `low` and `high`.

    Examples
    --------
    >>> print(pr.crps(pr.Uniform(0, 1), 3).round(4))
    2.3333
    """

    domains = (*_ENDPOINT_DOMAINS, ("low_mass", PROBABILITY), ("high_mass", PROBABILITY))
    joint_constraints = (_ORDERED, *constraints.make_mass_constraints("low", "high"))
    full_precision_operands = ("low", "high")
    jump_parameters = ("low", "high")

    def __init__(
        self, low: Array, high: Array, *, low_mass: Array = None, high_mass: Array = None
    ) -> None:
        masses = drop_none_values(low_mass=low_mass, high_mass=high_mass)
        self.float32_safe_ranges = None if masses else ()
        super().__init__(low=low, high=high, **masses)

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, low: Value, high: Value, low_mass: Value = None, high_mass: Value = None
    ) -> DistributionImpl:
        return add_atoms(UniformImpl(low, high - low), (low, low_mass), (high, high_mass))


def _compute_crps(
    ops: Operations, a: Value, b: Value, z: Value, cdf: Value, kernel: Value
) -> Value:
    """Return the CRPS of Beta(`a`, `b`) at `z`, given `cdf` and `kernel` = z (1 - z) density(z).

    It is (z - mean) (2 cdf - 1) + 2 kernel / (a + b) - E|Z - Z'| / 2, for independent draws Z, Z'.
    """
    n = a + b
    first, second, both = (special.log_gamma_slope(ops, x, ops.constant(0.5)) for x in (a, b, n))
    n_half_gini = ops.exp(0.5 * (first + second - both)) / math.sqrt(math.pi)
    return (z - a / n) * (2 * cdf - 1) + (2 * kernel - n_half_gini) / n


def _compute_small_shape_crps(
    ops: Operations, a: Value, b: Value, z: Value, cdf: Value, kernel: Value
) -> Value:
    """Return the CRPS of Beta(`a`, `b`) at `z` for `a` near 0. `kernel` is z (1 - z) density(z).

    The mean and E|Z - Z'| / 2, for independent draws Z and Z', are then nearly equal, so their
    difference is computed with `expm1`.
    """
    rate = compute_log_gini_rate(ops, a) + special.log_gamma_slope(ops, b, a)
    rate = rate - special.log_gamma_slope(ops, b + 0.5, a)
    return z * (2 * cdf - 1) + (2 * (kernel - a * cdf) - a * ops.expm1(a * rate)) / (a + b)


class BetaImpl(LocationScale):
    """`loc + scale * Z`, where Z has the density z^(a - 1) (1 - z)^(b - 1) / B(a, b)."""

    a: Value
    b: Value

    standard_support = 0.0, 1.0

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.loc + self.scale * (self.a / (self.a + self.b))

    @override
    def standard_log_cdf_and_sf(self, ops: Operations, z: Value) -> Pair:
        return special.log_incomplete_beta(ops, self.a, self.b, z, 1 - z)

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        near_shape, far_shape = swap_where(ops, z > 0.5, self.a, self.b)
        at_end = special.log_density_at_zero(ops, near_shape, ops.log(far_shape))
        inside = (z > 0) & (z < 1)
        a, b, z = mask_gradients(ops, inside, (self.a, self.b, z))
        interior = special.log_beta_kernel(ops, a, b, z, 1 - z) - ops.log(z * (1 - z))
        return ops.where(inside, interior, at_end)

    @override
    def standard_crps(self, ops: Operations, z: Value) -> Value:
        """Return the CRPS of Beta(a, b) at `z`.

        If a > b, score Beta(b, a) at 1 - z instead, since a mean near 1 would cause cancellation.
        """
        mirrored = self.a > self.b
        a, b = swap_where(ops, mirrored, self.a, self.b)
        z, complement = swap_where(ops, mirrored, z, 1 - z)
        inside = (z > 0) & (complement > 0)
        masked = mask_gradients(ops, inside, (a, b, z, complement))
        log_cdf = special.log_incomplete_beta(ops, *masked)[0]
        cdf = ops.where(inside, ops.exp(log_cdf), ops.to_float(z > 0))
        kernel = ops.where(inside, ops.exp(special.log_beta_kernel(ops, *masked)), 0.0)
        branches = _compute_small_shape_crps, _compute_crps
        return cond(ops, a < TINY_SHAPE, *branches, a, b, z, cdf, kernel)

    @override
    def standard_moments(self, ops: Operations) -> Pair:
        n = self.a + self.b
        return self.a / n, (self.a / n) * (self.b / n) / (n + 1)


class Beta(Distribution):
    """A beta distribution for each case, with the mean low + (high - low) a / (a + b).

    Parameters
    ----------
    a, b
        The shapes, which must be positive.
    low, high
        The ends of the support.

    Examples
    --------
    >>> print(pr.crps(pr.Beta(2, 3), 0.5).round(4))
    0.0732
    """

    domains = (("a", POSITIVE), ("b", POSITIVE), *_ENDPOINT_DOMAINS)
    joint_constraints = (_ORDERED,)

    def __init__(self, a: Array, b: Array, *, low: Array = 0.0, high: Array = 1.0) -> None:
        super().__init__(a=a, b=b, low=low, high=high)

    @staticmethod
    @override
    def build_impl(_ops: Operations, a: Value, b: Value, low: Value, high: Value) -> BetaImpl:
        return BetaImpl(low, high - low, a, b)
