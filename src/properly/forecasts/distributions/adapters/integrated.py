"""Distributions that are scored by numerical integration of a PyTorch or SciPy CDF.

In names, "atom" means a point mass: a value with positive probability, at which the CDF jumps.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, override

from properly.arrays.libraries import Array
from properly.engines.ir import ArrayEvaluator, Operations, Pair, UnfusableError, Value
from properly.forecasts.distributions.base import DerivedDistribution, Distribution, ImplFunction
from properly.forecasts.distributions.constraints import BOUND
from properly.forecasts.distributions.formulas import compute_log_likelihood
from properly.forecasts.distributions.impl import cdf_probe
from properly.forecasts.distributions.impl.base import DistributionImpl, extend_outside_support
from properly.forecasts.distributions.special import (
    apply_where,
    clamp,
    clamp_max,
    clamp_min,
    is_finite,
    log1mexp,
)

_QUARTILES = (0.25, 0.5, 0.75)
_MAX_BRACKET_STEPS, _MAX_RADIUS_EXTENSIONS = 200, 12
_NEGLIGIBLE_TAIL_MASS = 1e-4

type Operands = tuple[Value, ...]


class CdfSource:
    """The CDF, density and support of a PyTorch or SciPy distribution.

    Methods receive the parameter arrays in `self.operands` as the tuple `operands`, possibly
    chunked or broadcast. `safe_x` is a point in the support, to be evaluated instead of any `x` at
    which the gradient would not be finite.
    """

    name: str
    operands: dict[str, Array]
    is_discrete = False
    needs_float64 = True
    has_density = True
    derives_density = False
    """Whether to differentiate the CDF numerically here, because SciPy has no density formula."""
    inherits_density = False
    """Whether the distribution's class overrides the CDF and inherits the density."""
    inherits_sampler = False
    """Whether the class overrides the CDF but inherits the sampler, whose draws may not match."""
    may_have_atoms = False
    """Whether the CDF may jump at any point, since it is user-defined and not declared discrete."""
    needs_cdf_check = False
    """Whether the CDF has yet to be checked to be non-decreasing and to run from 0 to 1."""
    precision = cdf_probe.FLOAT64
    trusted_radius = 1e6
    """How far from the median, in interquartile ranges, the CDF is initially assumed accurate."""
    is_slow = False
    """Whether the CDF is a numerical integral or sum, and so too slow to call in the far tails."""

    def get_support(self, operands: Operands) -> Pair:
        """Return the lower and upper bound of the support."""
        raise NotImplementedError

    def cdf(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        """Return P(X <= x), for `x` in the support."""
        raise NotImplementedError

    def get_location(self, operands: Operands) -> Value:
        """Return the location parameter that the CDF subtracts from its argument, or 0."""
        return 0.0

    def log_tail(self, operands: Operands, x: Value, is_upper: Value, safe_x: Value) -> Value:
        """Return log P(X > x) where `is_upper` is true, and log P(X <= x) elsewhere."""
        raise NotImplementedError

    def log_density(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        """Return the log density or log mass, for `x` in the support."""
        raise NotImplementedError

    def get_search_start(self, operands: Operands) -> Value:
        """Return the initial point of the quantile search, for an unbounded support."""
        return 0.0

    def quantile(self, operands: Operands, level: float) -> Value | None:
        """Return the `level` quantile, or None if PyTorch or SciPy has no formula for it."""
        return None

    def __call__(
        self, ops: Operations, *, skip_statistics: bool = False, **operands: Value
    ) -> "CdfSourceImpl":
        """Return a `CdfSourceImpl` that evaluates this distribution for the parameters `operands`.

        Its median, spread and tail index are estimated numerically, unless `skip_statistics`.
        """
        if not isinstance(ops, ArrayEvaluator):
            raise UnfusableError
        values = tuple(operands[name] for name in self.operands)
        low, high = (end + ops.constant(0) for end in self.get_support(values))
        first, last = ops.stop_gradient(low), ops.stop_gradient(high)
        safe_x = ops.where(is_finite(last), last - 1 - abs(last), self.get_search_start(values))
        safe_x = ops.where(is_finite(first), first + 1 + abs(first), safe_x)
        safe_x = ops.where(is_finite(last - first), (first + last) / 2, safe_x)
        safe_x = ops.floor(safe_x) if self.is_discrete else safe_x
        unknown = ops.constant(math.inf)
        impl = CdfSourceImpl(self, values, low, high, safe_x, unknown, unknown, ops.constant(0))
        return impl if skip_statistics else impl.estimate_shape_statistics(ops)

    def __eq__(self, other: object) -> bool:
        # A `CdfSource` is part of a key in the cache of compiled formulas. None can be compiled, so
        # all compare equal and share one cache entry.
        return isinstance(other, CdfSource)

    def __hash__(self) -> int:
        return 0


class CdfSourceImpl(DistributionImpl):
    """The tail probabilities, density and quantiles of a PyTorch or SciPy distribution, `source`.

    `low` and `high` bound the support, and `spread` is the interquartile range. Further than
    `trusted_radius` from `median`, the tail probability from `source` is compared with a power law
    fitted to the density. The power law is used if the two logarithms differ by 1 or more.
    """

    source: CdfSource
    operands: Operands
    low: Value
    high: Value
    median: Value
    spread: Value
    trusted_radius: Value
    estimated_tail_index: Value
    is_interpolated: bool = False
    jumps: tuple[cdf_probe.Jump, ...] = ()

    may_have_gaps = True

    def estimate_shape_statistics(self, ops: Operations) -> "CdfSourceImpl":
        """Return a copy with `median`, `spread`, `trusted_radius` and `estimated_tail_index` set.

        `spread` is the interquartile range. The CDF is assumed accurate within `trusted_radius` of
        `median`. The tail index is 1 / a if the heavier tail decays as |x|^-a, and otherwise 0.
        """
        exact = [self.source.quantile(self.operands, level) for level in _QUARTILES]
        quartiles = [
            self._estimate_quantile(ops, level) if value is None else ops.stop_gradient(value)
            for level, value in zip(_QUARTILES, exact, strict=True)
        ]
        spread = clamp_min(ops, quartiles[2] - quartiles[0], 1.0 if self.is_discrete else 1e-37)
        impl = replace(self, median=quartiles[1], spread=spread)
        if self.source.may_have_atoms:
            impl = impl._locate_breakpoints(ops)
        impl = replace(impl, trusted_radius=impl._extend_trusted_radius(ops))
        # A median from bisection is approximate. Refine it, since integrals are split at the
        # median, where the density may not be differentiable.
        if exact[1] is None and not self.is_discrete:
            half = ops.constant(math.log(0.5))
            median = ops.stop_gradient(impl.quantile(ops, half, half, ops.constant(0)))
            impl = replace(impl, median=median)
        tail_index = ops.constant(0)
        for side in -1, 1:
            if self.source.has_density:
                factor = 1e8 if self.is_discrete else ops.select_by_dtype(1e8, 1e20)
                distance = side * impl.spread * factor
                estimate = ops.floor(1e4 / impl._fit_power_tail(ops, distance)[1] + 0.5) / 1e4
            else:
                estimate = impl._estimate_extreme_value_index(ops, side)
            is_heavier = (estimate > tail_index) & is_finite(estimate)
            tail_index = ops.where(is_heavier, estimate, tail_index)
        return replace(impl, estimated_tail_index=tail_index)

    def _evaluate_cdf(self, ops: Operations, x: Value) -> Value:
        """Return `self.source.cdf` at `x`, with 0 or 1 outside the support and in place of NaN."""
        inside = (x >= self.low) & (x < self.high) & is_finite(x)
        values = self.source.cdf(self.operands, ops.where(inside, x, self.median), self.median)
        is_above = ops.where(inside, x > self.median, x >= self.high)
        return ops.where(inside & ~ops.isnan(values), values, ops.to_float(is_above))

    def _make_cdf_probe(self, ops: Operations) -> cdf_probe.CdfProbe:
        cdf, source = functools.partial(self._evaluate_cdf, ops), self.source
        location = ops.stop_gradient(source.get_location(self.operands))
        assert isinstance(ops, ArrayEvaluator)  # `CdfSource.__call__` raises for other `ops`.
        return cdf_probe.CdfProbe(ops, cdf, source.precision, location, source.name)

    def _locate_breakpoints(self, ops: Operations) -> "CdfSourceImpl":
        """Return a copy whose `jumps` lists the points where the CDF or its slope is discontinuous.

        `low` and `high` move inwards to any such point beyond which the CDF is 0 or 1.
        """
        probe, spread = self._make_cdf_probe(ops), self.spread
        *_, left, right = map(ops.stop_gradient, probe.measure_jump(self.median))
        # If the CDF jumps at the median, the interquartile range may be 0. Measure `spread` instead
        # between the medians of the probability below and above the jump.
        if (right > left).any():
            lower = self._estimate_quantile(ops, left / 2, left / 8)
            upper = self._estimate_quantile(ops, (1 + right) / 2, (1 - right) / 8)
            distance = ops.where(left > 0, self.median - lower, 0.0)
            distance = distance + ops.where(right < 1, upper - self.median, 0.0)
            spread = ops.where(right > left, ops.where(distance > 0, distance, 1.0), spread)
        low, high = self.low, self.high
        candidates = [x for x in map(ops.stop_gradient, (low, high, 0.0)) if is_finite(x).any()]
        jumps = tuple(probe.find_breakpoints(self.median, spread, candidates))
        rounding = 4 * self.source.precision.epsilon
        for position, _, left, right in jumps:
            # `left` and `right` are the CDF's limits at `position`. The support starts at
            # `position` if `left` is 0, and ends there if `right` is 1.
            is_first = ops.where(right > left, left <= 0, left <= rounding)
            low = ops.where(is_first & (position > low), position, low)
            high = ops.where((right >= 1 - rounding) & (position < high), position, high)
        median = clamp(ops, self.median, ops.stop_gradient(low), ops.stop_gradient(high))
        return replace(self, low=low, high=high, median=median, spread=spread, jumps=jumps)

    def _estimate_extreme_value_index(self, ops: Operations, side: int) -> Value:
        """Return 1 / a if the lower (`side` = -1) or upper tail decays as |x|^-a, or else 0."""
        min_log_tail = 0.65 * math.log(self.source.precision.epsilon)
        index = previous_tail = previous_drop = ops.constant(0)
        for exponent in range(64):
            x = self.median + side * self.spread * 2.0**exponent
            tail = ops.stop_gradient(self.log_cdf_and_sf(ops, x)[side > 0])
            if not (is_resolved := tail > min_log_tail).any():
                break
            drop = previous_tail - tail
            estimate = ops.floor(50 * math.log(2) / drop + 0.5) / 50
            is_power = abs(drop - previous_drop) < 0.02 * drop
            index = ops.where(is_resolved, ops.where(is_power, estimate, 0.0), index)
            previous_tail, previous_drop = tail, drop
        return index

    def _extend_trusted_radius(self, ops: Operations) -> Value:
        radius = self.source.trusted_radius * self.spread
        for _ in range(0 if self.source.is_slow else _MAX_RADIUS_EXTENSIONS):
            below = ops.stop_gradient(self.log_cdf_and_sf(ops, self.median - radius)[0])
            above = ops.stop_gradient(self.log_cdf_and_sf(ops, self.median + radius)[1])
            tail_mass = ops.exp(clamp_min(ops, above, below))
            is_too_small = (tail_mass > _NEGLIGIBLE_TAIL_MASS) & (tail_mass <= _QUARTILES[0])
            if not is_too_small.any():
                break
            radius = ops.where(is_too_small, 1e3 * radius, radius)
        return radius

    def _estimate_quantile(self, ops: Operations, level: Value, tolerance: Value = 0.01) -> Value:
        """Return the `level` quantile, found by bisection to within `tolerance` in probability."""
        start, step = self.median, 1.0
        cdf, is_at_zero = functools.partial(self.cdf, ops), ops.constant(0) > 0
        # Test for a point mass at 0 directly: bisection would need a thousand steps to reach 0.
        if self.source.may_have_atoms:
            cdf = functools.partial(self._evaluate_cdf, ops)
            zero = self._make_cdf_probe(ops).measure_jump(ops.constant(0))
            is_at_zero = (zero.left < level) & (level <= zero.right)
        low_cdf = high_cdf = ops.stop_gradient(cdf(start))
        low = high = start + 0 * low_cdf
        for _ in range(_MAX_BRACKET_STEPS):
            is_above_bracket, is_below_bracket = high_cdf < level, low_cdf >= level
            active = ~(high_cdf - low_cdf < tolerance) & ~((high - low <= 1) & self.is_discrete)
            active = active & ((low + high) / 2 > low) & ((low + high) / 2 < high)
            active = active | is_above_bracket | is_below_bracket
            active = active & ~ops.isnan(high) & ~is_at_zero & (tolerance > 0)
            if not active.any():
                break
            x = self._floor_discrete_argument(ops, (low + high) / 2)
            x = ops.where(is_below_bracket, start - step, x)
            x = ops.where(is_above_bracket, start + step, x)
            value, step = ops.stop_gradient(cdf(x)), min(4 * step, 1e36)
            moves_low = active & (is_below_bracket | (~is_above_bracket & (value < level)))
            moves_high = active & ~moves_low
            low, low_cdf = ops.where(moves_low, x, low), ops.where(moves_low, value, low_cdf)
            high, high_cdf = ops.where(moves_high, x, high), ops.where(moves_high, value, high_cdf)
        high = ops.where(is_at_zero, 0.0, high)
        return clamp(ops, high, ops.stop_gradient(self.low), ops.stop_gradient(self.high))

    def _fit_power_tail(self, ops: Operations, distance: Value) -> Pair:
        """Return the log tail probability beyond `median + distance`, and the tail's exponent a.

        The tail probability is assumed proportional to |x - median|^-a, and is fitted to the
        density at two points.
        """
        points = [self._floor_discrete_argument(ops, self.median + distance * k) for k in (1, 1.25)]
        near, far = (ops.stop_gradient(self.log_density(ops, x)) for x in points)
        power = (near - far) / math.log(1.25) - 1
        tail = near + ops.log(abs(distance) / power)
        return ops.where(tail < 0, tail, -math.inf), power

    def _floor_discrete_argument(self, ops: Operations, x: Value) -> Value:
        return ops.floor(x) if self.is_discrete else x

    @property
    @override
    def is_discrete(self) -> bool:
        return self.source.is_discrete

    @property
    @override
    def has_atoms(self) -> bool:
        return self.is_discrete or self.source.may_have_atoms

    @property
    @override
    def cdf_error(self) -> float:
        return 16 * self.source.precision.epsilon if self.source.may_have_atoms else 0.0

    @override
    def to_smooth(self) -> DistributionImpl:
        return replace(self, is_interpolated=True)

    @override
    def support(self, ops: Operations) -> Pair:
        return self.low, self.high

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self.median

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        """Return the points at which to split integrals.

        They are the finite support bounds, the discontinuities in `self.jumps`, and the median. A
        point that no batch element has is omitted, since it would add a subinterval for them all.
        """
        points = [end for end in (self.low, self.high) if is_finite(end).any()]
        for position, *_ in self.jumps:
            if (is_inside := self._is_interior(position)).any():
                points.append(ops.where(is_inside, position, self.median))
        return [*points, ops.stop_gradient(self.median)]

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self.estimated_tail_index

    def _compute_log_tail(self, ops: Operations, x: Value, is_upper: Value) -> Value:
        source, distance = self.source, ops.stop_gradient(x - self.median)
        inside = (x >= self.low) & (x < self.high) if self.is_discrete else self._is_interior(x)
        is_untrusted = inside & (abs(distance) > self.trusted_radius) & source.has_density
        is_evaluated = inside & ~is_untrusted if source.is_slow else inside
        x = ops.where(is_evaluated, x, self.median)
        tail = source.log_tail(self.operands, x, is_upper, self.median)
        if is_untrusted.any():
            distance = ops.where(is_untrusted, distance, self.spread)
            extrapolated = self._fit_power_tail(ops, distance)[0]
            is_confirmed = is_evaluated & (abs(tail - extrapolated) < 1)
            tail = ops.where(is_untrusted & ~is_confirmed, extrapolated, tail)
        return ops.where(inside, clamp_max(ops, tail, 0.0), -math.inf)

    def _is_interior(self, x: Value) -> Value:
        return (x > self.low) & (x < self.high)

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        """Return log P(X <= x) and log P(X > x).

        If `is_interpolated`, a discrete CDF is smoothed by a cubic through four adjacent integers.
        """
        x = x + ops.constant(0)
        # If `x` is at a jump up to rounding, move `x` past the jump to get the right-hand limit.
        for position, width, left, right in self.jumps:
            start = position - self.source.precision.epsilon * abs(position)
            stop = position + width
            x = ops.where((x >= start) & (x <= stop) & (right > left), stop, x)
        k = ops.floor(x - 0.5 * self.is_interpolated) if self.is_discrete else x
        is_upper = k >= self.median
        tail = self._compute_log_tail(ops, k, is_upper)
        if self.is_interpolated:
            t, second = x - 0.5 - k, tail
            first, third, last = (self._compute_log_tail(ops, k + i, is_upper) for i in (-1, 1, 2))
            left, right = first - 2 * second + third, second - 2 * third + last
            curvature = (2 - t) * left + (1 + t) * right
            cubic = second + t * (third - second) - t * (1 - t) * curvature / 6
            tail = ops.where(cubic < 0, cubic, ops.where(t < 0.5, second, third))
        log_complement = log1mexp(ops, tail)
        tails = ops.where(is_upper, log_complement, tail), ops.where(is_upper, tail, log_complement)
        return extend_outside_support(ops, (k >= self.low) & (k < self.high), tails, k >= self.high)

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        """Return P(X <= x), including a point mass at `x` even if `source.cdf` excludes it."""
        if not self.source.may_have_atoms:
            return DistributionImpl.cdf(self, ops, x)
        jump = self._make_cdf_probe(ops).measure_jump(x)
        values = ops.where(jump.right > jump.left, jump.right, self._evaluate_cdf(ops, x))
        return clamp(ops, values, 0.0, 1.0)

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        """Return the quantile at level exp(`log_p`), minus `origin`.

        If the level falls within a jump of the CDF, the exact position is read from `self.jumps`.
        """
        level, atom = ops.stop_gradient(ops.exp(log_p)), ops.constant(math.nan)
        for position, _, left, right in self.jumps:
            is_selected = (left < level) & (level <= right) & ~ops.isnan(position)
            atom = ops.where(is_selected, position, atom)
        for end in self.support(ops) if self.jumps else ():
            # At a support bound use `end`, which has the same value but may have a gradient.
            atom = ops.where(atom == end, end, atom)
        if not (is_continuous := ops.isnan(atom)).any():
            return atom - origin
        root = DistributionImpl._invert_cdf(self, ops, log_p, log_q, origin)
        return ops.where(is_continuous, root, atom - origin)

    def evaluate_log_density(self, ops: Operations, x: Value) -> Value:
        """Return `self.source.log_density` at `x`, or -inf outside the support."""
        inside = (x >= self.low) & (x <= self.high) & is_finite(x)
        x = ops.where(inside, x, self.median)
        log_density = self.source.log_density(self.operands, x, self.median)
        return ops.where(inside & ~ops.isnan(log_density), log_density, -math.inf)

    def estimate_log_density(self, ops: Operations, x: Value) -> Value:
        """Return the log of the CDF's central difference quotient at `x`.

        For a discrete distribution, return log(cdf(x) - cdf(x - 1)).
        """
        start, stop = x - 1, x
        if not self.is_discrete:
            epsilon, x = self.source.precision.epsilon, ops.stop_gradient(x)
            scale = self.spread + abs(x - self.median)
            for point in [self.low, self.high, *[jump.position for jump in self.jumps]]:
                distance = ops.stop_gradient(abs(x - point))
                scale = ops.where((distance < scale) & (distance > 0), distance, scale)
            step = clamp_min(ops, scale * epsilon ** (1 / 3), 2 * epsilon * abs(x))
            start, stop = x - step, x + step
            if epsilon > cdf_probe.FLOAT64.epsilon:  # A float32 CDF rounds `start` and `stop`.
                xp = ops.xp  # type: ignore[attr-defined]
                start, stop = (xp.astype(xp.astype(a, xp.float32), x.dtype) for a in (start, stop))
        start_cdf, start_sf = map(ops.exp, self.log_cdf_and_sf(ops, start))
        stop_cdf, stop_sf = map(ops.exp, self.log_cdf_and_sf(ops, stop))
        mass = ops.where(x > self.median, start_sf - stop_sf, stop_cdf - start_cdf)
        return _compute_safe_log(ops, mass if self.is_discrete else mass / (stop - start))

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        x = self._floor_discrete_argument(ops, x + ops.constant(0))
        if self.source.has_density:
            return self.evaluate_log_density(ops, x)
        return self.estimate_log_density(ops, x)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        if self.is_discrete:
            return ops.where(x == ops.floor(x), self.log_density(ops, x), -math.inf)
        if not self.source.may_have_atoms:
            return ops.constant(-math.inf)
        jump = self._make_cdf_probe(ops).measure_jump(x)
        return _compute_safe_log(ops, jump.right - jump.left)

    @override
    def log_likelihood(self, ops: Operations, x: Value) -> Value:
        if not self.source.may_have_atoms:
            return DistributionImpl.log_likelihood(self, ops, x)
        jump, log_density = self._make_cdf_probe(ops).measure_jump(x), self.log_density(ops, x)
        mass = ops.stop_gradient(jump.right - jump.left)
        density = ops.stop_gradient(ops.exp(log_density))
        # Where the CDF jumps by `mass`, keep `log_density` if `density` equals `mass` (and is more
        # precise), or if `density` is so high that the jump is only a steep continuous rise.
        is_explained = abs(density - mass) < self.source.precision.min_mass
        is_explained = is_explained | ((8 * density * jump.width > mass) & self.source.has_density)
        log_mass = _compute_safe_log(ops, jump.right - jump.left)
        return ops.where((mass > 0) & ~is_explained, log_mass, log_density)


def _compute_safe_log(ops: Operations, x: Value) -> Value:
    return apply_where(ops, x > 0, ops.log, x, otherwise=-math.inf)


class IntegratedDistribution(Distribution):
    """A distribution whose CRPS, quantiles and moments are computed from a `CdfSource`."""

    build_impl = CdfSource.__call__

    def __init__(self, source: CdfSource) -> None:
        self.source, self.is_discrete = source, source.is_discrete
        self.float32_safe_ranges = None if source.needs_float64 else ()
        self.has_density = source.has_density or source.derives_density or source.is_discrete
        self.domains = tuple([(name, BOUND) for name in source.operands])
        self._set_parameters(source.operands)
        self._spec = self._spec._replace(build=source)
        self._atom_resolution = source.precision.epsilon if source.may_have_atoms else math.inf
        if source.needs_cdf_check:
            self._evaluate_impl_without_statistics(_check_cdf, 0.0)
            source.needs_cdf_check = False

    def _evaluate_impl_without_statistics(
        self, function: ImplFunction, observed: Array, **extras: Array
    ) -> Array:
        function = self._add_rounding_to_jumps(function, observed)
        spec = self._spec._replace(build=_BuilderWithoutStatistics(self.source))
        return self.evaluate_impl(function, observed, spec=spec, **extras)

    @override
    def _evaluate_impl_with_rounding(
        self, function: ImplFunction, observed: Array, **extras: Any
    ) -> Array:
        """Evaluate `function` at `observed`, rounded to a CDF jump within its rounding error.

        For a user-defined CDF, skip the costly `estimate_shape_statistics`.
        """
        if self.source.may_have_atoms:
            return self._evaluate_impl_without_statistics(function, observed, **extras)
        return super()._evaluate_impl_with_rounding(function, observed, **extras)

    @override
    def log_density(self, observed: Array) -> Array:
        self._check_density()
        if self.source.inherits_density or not self.source.has_density:
            function = self._add_rounding_to_jumps(compute_log_likelihood, observed)
            return self.evaluate_impl(function, observed)
        return self._evaluate_impl_without_statistics(compute_log_likelihood, observed)

    @override
    def compute_log_score(self, observed: Array) -> Array:
        return 0 - self.log_density(observed)

    @override
    def _check_density(self) -> None:
        if not self.has_density:
            raise TypeError(
                f"this {self.source.name} defines a CDF but no density that matches it; define "
                "its log_prob or pdf, or use a score that needs only the CDF, such as pr.crps"
            )

    @override
    def _can_have_atoms(self) -> bool:
        return self.is_discrete or self.source.may_have_atoms

    def __repr__(self) -> str:
        return f"<{self.source.name} forecast for cases of shape {self.shape}>"


def _check_cdf(ops: ArrayEvaluator, impl: CdfSourceImpl, origin: Value) -> Value:
    low, high, median = map(ops.stop_gradient, (impl.low, impl.high, impl.median))
    for operand in impl.operands:  # Broadcast `median` against every operand.
        median = median + ops.to_float(operand != operand) * 0
    count = len(cdf_probe.CHECK_POINTS)
    fractions = cdf_probe.as_column(ops, [i / (count - 3) for i in range(-1, count - 1)], median)
    points = cdf_probe.as_column(ops, cdf_probe.CHECK_POINTS, median)
    points = ops.where(is_finite(high - low), low + (high - low) * fractions, points)
    inside = (points > low) & (points < high)
    values = impl.source.cdf(impl.operands, ops.where(inside, points, median), median)
    values = ops.where(inside, ops.stop_gradient(values), ops.to_float(points >= high))
    cdf_probe.check_cdf_values(ops, impl.source.name, points, values)
    return origin + median


def get_sources(forecast: object) -> list[CdfSource]:
    """Return the `CdfSource` of `forecast`, or those of the distributions that it wraps."""
    if isinstance(forecast, IntegratedDistribution):
        return [forecast.source]
    bases = forecast._bases if isinstance(forecast, DerivedDistribution) else ()
    return [source for base in bases for source in get_sources(base)]


@dataclass(frozen=True)
class _BuilderWithoutStatistics:
    source: CdfSource

    def __call__(self, ops: Operations, **operands: Value) -> DistributionImpl:
        return self.source(ops, skip_statistics=True, **operands)
