"""`DistributionImpl`, the base class for the CDF, density and scores of a distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform

from properly.engines.ir import Operations, Pair, Value, mask_gradients
from properly.forecasts.distributions.impl import quadrature, root_finding
from properly.forecasts.distributions.special import is_finite


def is_always_infinite(end: Value) -> bool:
    """Whether the support end `end` is the Python float ±inf, and so infinite in every case."""
    return type(end) is float and math.isinf(end)


def extend_outside_support(ops: Operations, inside: Value, tails: Pair, is_above: Value) -> Pair:
    """Return `tails`, a (log CDF, log survival function) pair, where the mask `inside` is true.

    Elsewhere, return the values outside the support: (0, -∞) where `is_above`, else (-∞, 0).
    """
    below = ops.where(inside, tails[0], ops.where(is_above, 0.0, -math.inf))
    return below, ops.where(inside, tails[1], ops.where(is_above, -math.inf, 0.0))


@dataclass_transform(frozen_default=True, eq_default=False)
class DistributionImpl:
    """The formulas of a distribution. Fields are validated parameters or nested distributions.

    Every subclass is a frozen dataclass, and must define `log_cdf_and_sf`, `log_density` and
    `get_centre`. The other methods default to quadrature, summation and root finding; override any
    that have closed forms. The arguments `lower` and `upper` may be infinite, or None if unbounded.
    """

    origin: ClassVar[Value] = None
    """The location parameter, or None. Numerical methods shift it to 0 to avoid cancellation."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def from_parameters(cls, _ops: Operations, *arguments: Value, **parameters: Value) -> Self:
        """Call the constructor, ignoring `_ops`, to match the signature of `build_impl`."""
        return cls(*arguments, **parameters)

    @property
    def is_discrete(self) -> bool:
        """Whether the distribution is integer-valued."""
        return False

    @property
    def has_atoms(self) -> bool:
        """Whether the distribution can have point masses (atoms) other than from a scale of 0."""
        return self.is_discrete

    @property
    def may_have_gaps(self) -> bool:
        """Whether the density may be 0 on an interval whose ends are not in `get_breakpoints`."""
        return any([impl.may_have_gaps for impl in self._get_nested_impls()])  # noqa: C419

    @property
    def cdf_error(self) -> float:
        """The absolute rounding error of a user-defined CDF, or 0 for a built-in family."""
        return max([0.0, *[impl.cdf_error for impl in self._get_nested_impls()]])

    def _get_nested_impls(self) -> list["DistributionImpl"]:
        return [field for field in vars(self).values() if isinstance(field, DistributionImpl)]

    def shift(self, offset: Value) -> "DistributionImpl":
        """Return the distribution of X + offset. Subclasses with an `origin` must define this."""
        raise NotImplementedError

    def to_smooth(self) -> "DistributionImpl":
        """Return a copy whose step CDF is replaced by a smooth CDF, equal at half-integers."""
        raise NotImplementedError

    def get_validity_mask(self, ops: Operations) -> Value:
        """Return a mask of the cases with positive total probability, or None if all are valid."""
        return None

    def support(self, ops: Operations) -> Pair:
        """Return the lower and upper ends of the support."""
        return -math.inf, math.inf

    def get_centre(self, ops: Operations) -> Value:
        """Return a point near the median or mode. If the density has a cusp, return the cusp."""
        raise NotImplementedError

    def get_breakpoints(self, ops: Operations) -> list[Value]:
        """Return the points at which to split numerical integrals.

        They are the discontinuities of the density and of its derivative, then `get_centre` last.
        """
        ends = [end for end in self.support(ops) if not is_always_infinite(end)]
        return [*ends, ops.stop_gradient(self.get_centre(ops))]

    def extreme_value_index(self, ops: Operations) -> Value:
        """Return ξ such that the tail probability decays like |x|^(-1/ξ), or 0 for light tails."""
        return 0.0

    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        """Return log P(X <= x) and log P(X > x)."""
        raise NotImplementedError

    def cdf(self, ops: Operations, x: Value) -> Value:
        """Return P(X <= x)."""
        return ops.exp(self.log_cdf_and_sf(ops, x)[0])

    def log_density(self, ops: Operations, x: Value) -> Value:
        """Return the log density of the continuous part, or the log mass if `is_discrete`."""
        raise NotImplementedError

    def log_mass(self, ops: Operations, x: Value) -> Value:
        """Return log P(X = x)."""
        return self.log_density(ops, x) if self.is_discrete else ops.constant(-math.inf)

    def log_likelihood(self, ops: Operations, x: Value) -> Value:
        """Return `log_mass` at a point mass, and `log_density` elsewhere."""
        if self.is_discrete:
            return self.log_mass(ops, x)
        if not self.has_atoms:
            return self.log_density(ops, x)
        mass = self.log_mass(ops, x)
        is_atom = mass > -math.inf
        impl, x = mask_gradients(ops, ~is_atom, (self, x))
        return ops.where(is_atom, mass, impl.log_density(ops, x))

    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS at a finite `y`."""
        return self.crps_between(ops, y, None, None)

    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        """Return the CRPS integral restricted to [lower, upper], which must contain `y`."""
        return quadrature.integrate_crps(ops, (self,), y, lower, upper)

    def quantile(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        """Return the quantile at level p, minus `origin`, given log(p) and `log_q` = log(1 - p)."""
        inside = is_finite(log_p) & is_finite(log_q)
        impl, p, q = mask_gradients(ops, inside, (self, log_p, log_q))
        p, q = (ops.where(inside, level, math.log(0.5)) for level in (p, q))
        low, high = self.support(ops)
        end = ops.where(log_p < log_q, low, high) - origin
        interior = impl._invert_cdf(ops, p, q, ops.mask_gradient(inside, origin))
        return ops.where(inside, interior, end)

    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        """Return the quantile at level p, minus `origin`, for 0 < p < 1.

        `log_p` is log(p), and `log_q` is log(1 - p).
        """
        return root_finding.find_quantile(ops, self, log_p, log_q) - origin

    def moments(self, ops: Operations, origin: Value) -> Pair:
        """Return (mean - `origin`, variance). Where the variance is ∞, the mean is arbitrary."""
        return quadrature.integrate_moments(ops, self, origin)

    def mean_absolute_error(self, ops: Operations, y: Value) -> Value:
        """Return E|X - y|."""
        return quadrature.integrate_absolute_error(ops, self, y)

    def try_truncate(
        self, ops: Operations, lower: Value, upper: Value
    ) -> "DistributionImpl | None":
        """Return this distribution truncated to [lower, upper], or None to use `TruncatedImpl`.

        Only `truncate_distribution` calls this. The result must have a `log_retained_mass` field.
        """
        return None

    def map_components(self, function: Callable[[Any], "DistributionImpl"]) -> "DistributionImpl":
        """Return `function(self)`. A mixture applies `function` to its components instead."""
        return function(self)
