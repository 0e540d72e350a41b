"""Wrappers that censor or truncate a `DistributionImpl`, or add point masses (atoms) to it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self, cast, override

from properly.engines.ir import Operations, Pair, Value, cond, mask_gradients
from properly.forecasts.distributions.impl.base import DistributionImpl, extend_outside_support
from properly.forecasts.distributions.special import (
    abs_difference,
    clamp,
    clamp_max,
    clamp_min,
    is_finite,
    log1mexp,
    log_quotient,
    logaddexp,
    multiply_no_nan,
    safe_log,
)

_GAUSS_NODES = 0.5 - 0.5 / math.sqrt(3), 0.5 + 0.5 / math.sqrt(3)  # Gauss-Legendre, on [0, 1].


class _ModifiedImpl(DistributionImpl):
    base: DistributionImpl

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
        return self.base.origin

    @override
    def to_smooth(self) -> DistributionImpl:
        return dataclasses.replace(self, base=self.base.to_smooth())

    @override
    def get_validity_mask(self, ops: Operations) -> Value:
        return self.base.get_validity_mask(ops)

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self.base.extreme_value_index(ops)


class _BoundedImpl(_ModifiedImpl):
    lower: Value
    upper: Value

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        lower, upper = (None if end is None else end + offset for end in (self.lower, self.upper))
        return dataclasses.replace(self, base=self.base.shift(offset), lower=lower, upper=upper)

    @override
    def get_centre(self, ops: Operations) -> Value:
        # Unlike `clamp`, select the bound where `x` equals it, so the bound receives the gradient.
        x, lower, upper = self.base.get_centre(ops), self.lower, self.upper
        x = x if lower is None else ops.where(x <= lower, lower, x)
        return x if upper is None else ops.where(x >= upper, upper, x)

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        bounds = [bound for bound in (self.lower, self.upper) if bound is not None]
        kinks = self.base.get_breakpoints(ops)[:-1]
        return [*bounds, *kinks, ops.stop_gradient(self.get_centre(ops))]

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        quantile = self.base.quantile(ops, log_p, log_q, origin)
        bounds = [None if bound is None else bound - origin for bound in (self.lower, self.upper)]
        return clamp(ops, quantile, *bounds)


class CensoredImpl(_BoundedImpl):
    """The distribution of X clipped to [lower, upper], where X is drawn from `base`."""

    has_atoms = True

    def _clamp_to_bounds(self, ops: Operations, x: Value) -> Value:
        return clamp(ops, x + ops.constant(0), self.lower, self.upper)

    @override
    def support(self, ops: Operations) -> Pair:
        low, high = self.base.support(ops)
        return self._clamp_to_bounds(ops, low), self._clamp_to_bounds(ops, high)

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        is_above = x >= (math.inf if self.upper is None else self.upper)
        inside = (self._clamp_to_bounds(ops, x) == x) & ~is_above
        return extend_outside_support(ops, inside, self.base.log_cdf_and_sf(ops, x), is_above)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        inside = self._clamp_to_bounds(ops, x) == x
        base, x = mask_gradients(ops, inside, (self.base, x))
        return ops.where(inside, base.log_density(ops, x), -math.inf)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        log_base_mass, (below, above) = self.base.log_mass(ops, x), self.base.log_cdf_and_sf(ops, x)
        mass = ops.where(self._clamp_to_bounds(ops, x) == x, log_base_mass, -math.inf)
        if self.upper is not None:
            # Unless `base.has_atoms`, the base's P(X = x) is 0 or 1, so the cheaper maximum of
            # `above` and `log_base_mass` equals their `logaddexp`.
            add = logaddexp if self.base.has_atoms else clamp_min
            above = add(ops, above, log_base_mass)
            mass = ops.where(x == self.upper, above, mass)
            below = ops.where(x == self.upper, 0.0, below)
        return mass if self.lower is None else ops.where(x == self.lower, below, mass)

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        start = lower if self.lower is None else clamp(ops, self.lower, lower, upper)
        end = upper if self.upper is None else clamp(ops, self.upper, lower, upper)
        inside = clamp(ops, y, start, end)
        return abs_difference(ops, y, inside) + self.base.crps_between(ops, inside, start, end)


class InflatedImpl(_ModifiedImpl):
    """A mixture of `base` with point masses `masses` at `points`, which are in increasing order."""

    points: tuple[Value, ...]
    masses: tuple[Value, ...]
    has_atoms = True

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        points = tuple(point + offset for point in self.points)
        return InflatedImpl(self.base.shift(offset), points, self.masses)

    def _get_base_mass(self, ops: Operations) -> Value:
        return clamp_min(ops, 1 - sum(self.masses), 0.0)

    def _get_atoms(self) -> list[tuple[Value, Value]]:
        return list(zip(self.points, self.masses, strict=True))

    @override
    def support(self, ops: Operations) -> Pair:
        low, high = self.base.support(ops)
        for point, mass in self._get_atoms():
            low = ops.where((point < low) & (mass > 0), point, low)
            high = ops.where((point > high) & (mass > 0), point, high)
        return low, high

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.base.get_centre(ops)

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        return [*self.points, *self.base.get_breakpoints(ops)]

    def _add_atom_masses(self, ops: Operations, log_base: Value, masks: list[Value]) -> Value:
        """Return log((1 - Σ masses) exp(`log_base`) + Σ masses[i] where `masks[i]` is true)."""
        parts = [ops.where(mask, mass, 0.0) for mask, mass in zip(masks, self.masses, strict=True)]
        base_mass, atom_mass = self._get_base_mass(ops), sum(parts)
        log_total = logaddexp(ops, ops.log(base_mass) + log_base, ops.log(atom_mass))
        log_total, limit = ops.stop_gradient(log_total), ops.select_by_dtype(60, 600)
        # Recompute exp(`log_total`) without taking logs of `base_mass` and `atom_mass`, so that
        # they get a gradient even where they are 0.
        is_regular = is_finite(log_total) & ((atom_mass == 0) | (log_total > -limit))
        terms = log_base, base_mass, atom_mass
        log_base, base_mass, atom_mass = mask_gradients(ops, is_regular, terms)
        log_scaled, log_unit = (clamp_max(ops, a - log_total, limit) for a in (log_base, 0.0))
        total = base_mass * ops.exp(log_scaled) + atom_mass * ops.exp(log_unit)
        return ops.where(is_regular, log_total + ops.log(total), log_total)

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        below, above = self.base.log_cdf_and_sf(ops, x)
        below = self._add_atom_masses(ops, below, [x >= point for point in self.points])
        return below, self._add_atom_masses(ops, above, [x < point for point in self.points])

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        """Return P(X <= x) from the smaller tail, since a sum of masses may round above 1."""
        below, above = self.log_cdf_and_sf(ops, x)
        return ops.where(below < above, ops.exp(below), -ops.expm1(above))

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        mass = self._get_base_mass(ops)
        return ops.where(mass > 0, safe_log(ops, mass) + self.base.log_density(ops, x), -math.inf)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        log_base = self.base.log_mass(ops, x)
        return self._add_atom_masses(ops, log_base, [x == point for point in self.points])

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        """Return w (S(y) - Σ mᵢ S(xᵢ)) + Σ mᵢ |y - xᵢ| - Σ_{i < j} mᵢ mⱼ |xᵢ - xⱼ|.

        mᵢ is `masses[i]`, w is 1 - Σ mᵢ, and xᵢ is `points[i]` clipped to [lower, upper]. S is the
        CRPS integral of `base` over [lower, upper].
        """

        def compute_base_crps(x: Value) -> Value:
            if lower is None and upper is None:
                return self.base.crps(ops, x)
            return self.base.crps_between(ops, x, lower, upper)

        points = [clamp(ops, point, lower, upper) for point in self.points]
        # An infinite point has a mass of 0, so any finite value may replace it.
        points = [ops.where(is_finite(point), point, y) for point in points]
        base_crps, base_mass, atom_terms = compute_base_crps(y), self._get_base_mass(ops), 0.0
        exists, base_terms = is_finite(base_crps), base_crps
        for index, (point, mass) in enumerate(zip(points, self.masses, strict=True)):
            atom_terms = atom_terms + mass * abs_difference(ops, y, point)
            base_terms = base_terms - multiply_no_nan(ops, mass, compute_base_crps(point))
            for other, other_mass in zip(points[:index], self.masses, strict=False):
                atom_terms = atom_terms - mass * other_mass * abs_difference(ops, point, other)
        return atom_terms + multiply_no_nan(ops, base_mass, ops.where(exists, base_terms, math.inf))

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        base_mass, p, q = self._get_base_mass(ops), ops.exp(log_p), ops.exp(log_q)

        def compute_base_quantile(atoms_below: int) -> Value:
            """Return the quantile minus `origin`, assuming `atoms_below` point masses below it."""
            below, above = p - sum(self.masses[:atoms_below]), q - sum(self.masses[atoms_below:])
            inside = (below > 0) & (above >= 0) & (base_mass > 0)
            impl, *masses = mask_gradients(ops, inside, (self.base, below, above, base_mass))
            levels = [safe_log(ops, mass / masses[2]) for mass in masses[:2]]
            result = impl.quantile(ops, *[ops.where(inside, a, -1.0) for a in levels], origin)
            return ops.where(inside, result, ops.where(below > 0, math.inf, -math.inf))

        result = compute_base_quantile(len(self.points))
        for index, point in reversed(list(enumerate(self.points))):
            result = clamp(ops, point - origin, result, compute_base_quantile(index))
        return result

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        (base_mean, variance), base_mass = self.base.moments(ops, origin), self._get_base_mass(ops)
        parts = [(base_mean, base_mass), *[(x - origin, mass) for x, mass in self._get_atoms()]]
        parts = [(ops.where(is_finite(value), value, 0.0), mass) for value, mass in parts]
        mean = sum([mass * value for value, mass in parts])
        between = sum([mass * (value - mean) * (value - mean) for value, mass in parts])
        return mean, between + multiply_no_nan(ops, base_mass, variance)


def add_atoms(impl: DistributionImpl, *atoms: tuple[Value, Value]) -> DistributionImpl:
    """Add point masses to `impl`. `atoms` are (point, mass) pairs, in increasing order of point.

    A pair whose mass is None is skipped.
    """
    points = tuple([point for point, mass in atoms if mass is not None])
    masses = tuple([mass for _, mass in atoms if mass is not None])
    if not masses:
        return impl
    return impl.map_components(lambda component: InflatedImpl(component, points, masses))


def _subtract_in_log_space(ops: Operations, large: Value, small: Value) -> Pair:
    """Return log(a - b) and log(b / a), from `large` = log(a) and `small` = log(b)."""
    log_ratio = log_quotient(ops, small, large)
    return large + log1mexp(ops, log_ratio), log_ratio


def _integrate_narrow_interval(
    ops: Operations, impl: DistributionImpl, start: Value, end: Value, _: Value
) -> Value:
    """Return log P(start < X <= end), by two-point Gauss-Legendre quadrature of the density."""
    width = end - start
    first, second = (impl.log_density(ops, start + width * node) for node in _GAUSS_NODES)
    return ops.log(width / 2) + logaddexp(ops, first, second)


def _compute_log_mass(
    ops: Operations, impl: DistributionImpl, start: Value, end: Value, at_start: Pair, at_end: Pair
) -> Value:
    """Return log P(start < X <= end), for X drawn from `impl`. A bound of None is infinite.

    `at_start` and `at_end` are the results of `impl.log_cdf_and_sf` at `start` and `end`.
    """
    if start is None or end is None:
        return at_end[0] if start is None else at_start[1]
    use_sf = at_start[1] < at_end[0]
    large = ops.where(use_sf, at_start[1], at_end[0])
    small = ops.where(use_sf, at_end[1], at_start[0])
    result, log_ratio = _subtract_in_log_space(ops, large, small)
    if impl.has_atoms:
        return result
    # `result` loses precision where `large` and `small` are nearly equal. If [start, end] is far
    # from the ends of the support, the density is then almost constant on it, so integrate that.
    (low, high), width = impl.support(ops), end - start
    is_interior = (width > 0) & (100 * width < start - low) & (100 * width < high - end)
    is_narrow = (log_ratio > -ops.select_by_dtype(1e-2, 1e-5)) & is_interior
    branches = _integrate_narrow_interval, lambda *arguments: arguments[-1]
    return cond(ops, is_narrow, *branches, impl, start, end, result)


def _to_half_integers(ops: Operations, impl: DistributionImpl, lower: Value, upper: Value) -> Pair:
    """Return ceil(lower) - 0.5 and floor(upper) + 0.5 if `impl` is discrete, else the bounds.

    At half-integers, the CDF of `impl.to_smooth()` equals that of `impl`. None stays None.
    """
    if not impl.is_discrete:
        return lower, upper
    start = None if lower is None else -ops.floor(-lower) - 0.5
    return start, None if upper is None else ops.floor(upper) + 0.5


def _compute_log_tails(
    ops: Operations, impl: DistributionImpl, bound: Value, is_lower: bool
) -> Pair:
    """Return log P(X <= bound) and log P(X > bound), or with < and >= if `is_lower`."""
    if bound is None:
        ends = ops.constant(-math.inf), ops.constant(0)
        return ends if is_lower else ends[::-1]
    below, above = impl.log_cdf_and_sf(ops, bound)
    if not is_lower or impl.is_discrete:
        return below, above
    mass = impl.log_mass(ops, bound)
    if not impl.has_atoms:  # Only a scale of 0 gives a point mass, and then `mass` is log 1.
        return ops.where(mass == 0, -math.inf, below), ops.where(mass == 0, 0.0, above)
    return _subtract_in_log_space(ops, below, mass)[0], logaddexp(ops, above, mass)


class TruncatedImpl(_BoundedImpl):
    """`base` conditioned on [lower, upper]. It is undefined if that interval has no mass."""

    lower_log_tails: Pair
    upper_log_tails: Pair
    log_retained_mass: Value
    """The log probability that `base` gives to [lower, upper]."""

    @classmethod
    def from_base(cls, ops: Operations, base: DistributionImpl, lower: Value, upper: Value) -> Self:
        """Truncate `base`, and store its `log_cdf_and_sf` at each bound for reuse."""
        start, end = _to_half_integers(ops, base, lower, upper)
        at_start = _compute_log_tails(ops, base, start, is_lower=True)
        at_end = _compute_log_tails(ops, base, end, is_lower=False)
        log_mass = _compute_log_mass(ops, base, start, end, at_start, at_end)
        if base.is_discrete:
            lower = None if start is None else start + 0.5
            upper = None if end is None else end - 0.5
        return cls(base, lower, upper, at_start, at_end, log_mass)

    @override
    def support(self, ops: Operations) -> Pair:
        low, high = (end + ops.constant(0) for end in self.base.support(ops))
        return clamp_min(ops, low, self.lower), clamp_max(ops, high, self.upper)

    @override
    def get_validity_mask(self, ops: Operations) -> Value:
        return self.log_retained_mass > -math.inf

    def add_bound_masses(self, lower_mass: Value, upper_mass: Value) -> DistributionImpl:
        """Add point masses at `self.lower` and `self.upper`. A mass of None is skipped."""
        return add_atoms(self, (self.lower, lower_mass), (self.upper, upper_mass))

    def _is_within_bounds(self, ops: Operations, x: Value) -> Value:
        return clamp(ops, x, self.lower, self.upper) == x

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        is_above = x >= (math.inf if self.upper is None else self.upper)
        inside = self._is_within_bounds(ops, x) & ~is_above
        impl, x = mask_gradients(ops, inside, (self, x))
        base, tails = impl.base, impl.base.log_cdf_and_sf(ops, x)
        below = _compute_log_mass(ops, base, impl.lower, x, impl.lower_log_tails, tails)
        below = below - impl.log_retained_mass
        above = _compute_log_mass(ops, base, x, impl.upper, tails, impl.upper_log_tails)
        above = above - impl.log_retained_mass
        tails = clamp_max(ops, below, 0.0), clamp_max(ops, above, 0.0)
        return extend_outside_support(ops, inside, tails, is_above)

    def _renormalise(self, ops: Operations, x: Value, evaluate_log: Callable[..., Value]) -> Value:
        """Return `evaluate_log(base, x) - log_retained_mass` within the bounds, and else -∞."""
        inside = self._is_within_bounds(ops, x)
        impl, x = mask_gradients(ops, inside, (self, x))
        return ops.where(inside, evaluate_log(impl.base, x) - impl.log_retained_mass, -math.inf)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        return self._renormalise(ops, x, lambda base, x: base.log_density(ops, x))

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return self._renormalise(ops, x, lambda base, x: base.log_mass(ops, x))

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        below = logaddexp(ops, self.lower_log_tails[0], log_p + self.log_retained_mass)
        above = logaddexp(ops, self.upper_log_tails[1], log_q + self.log_retained_mass)
        return super()._invert_cdf(ops, below, above, origin)


def truncate_distribution(
    ops: Operations, impl: DistributionImpl, lower: Value, upper: Value
) -> TruncatedImpl:
    """Return `impl` conditioned on [lower, upper]. A mixture has each component truncated."""
    specialised = impl.try_truncate(ops, lower, upper)
    if specialised is None:
        return TruncatedImpl.from_base(ops, impl, lower, upper)
    return cast("TruncatedImpl", specialised)


def compute_log_outside_mass(
    ops: Operations, impl: DistributionImpl, lower: Value, upper: Value
) -> Value:
    """Return log P(X < lower or X > upper)."""
    start, end = _to_half_integers(ops, impl, lower, upper)
    below = _compute_log_tails(ops, impl, start, is_lower=True)[0]
    return logaddexp(ops, below, _compute_log_tails(ops, impl, end, is_lower=False)[1])
