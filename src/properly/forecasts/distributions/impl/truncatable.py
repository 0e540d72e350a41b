"""The closed-form CRPS and density of a censored or truncated symmetric distribution.

S is the survival function of Z = (X - loc) / scale. Distances are measured from `clamped_loc`,
which is `loc` clipped to [lower, upper]. On each side of it the CDF is a constant plus a multiple
of S, so the CRPS needs only the integrals of S and S². S is divided by its value at `clamped_loc`
to avoid underflow. In narrow intervals the integrals cancel, so the CDF is fitted by a polynomial.
"""

import math
from typing import NamedTuple, override

import numpy as np

from properly.engines.ir import Operations, Pair, Value, mask_gradients, when, when_cold
from properly.forecasts.distributions.impl import quadrature
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl, get_nonzero_sign
from properly.forecasts.distributions.impl.modifiers import InflatedImpl, TruncatedImpl
from properly.forecasts.distributions.special import (
    abs_difference,
    clamp,
    clamp_max,
    compute_gauss_legendre,
    evaluate_polynomial,
    is_finite,
    multiply_no_nan,
)

# Minimum `_Interval.compute_relative_mass`, for (float32, float64), at which the closed forms of
# the CRPS and of the truncated density are accurate.
_MIN_RETAINED_MASS_FOR_CRPS = 0.55, 0.1
_MIN_RETAINED_MASS = 0.05, 1e-3
_NODES = 2 * compute_gauss_legendre(7)[0] - 1
# Maps the values at `_NODES` of a polynomial f to the coefficients of (∫ f from 0 to t) / t.
_ANTIDERIVATIVE = (np.linalg.inv(np.vander(_NODES, increasing=True)).T / np.arange(1, 8)).T.tolist()
_CRPS_NODES = np.transpose(compute_gauss_legendre(5)).tolist()


class _TailTerms(NamedTuple):
    """The survival function S at `position`, and the integrals of S and S² from there to ∞."""

    position: Value
    value: Value
    integral: Value
    squared_integral: Value


def _integrate_segment(
    ops: Operations, constant: Value, factor: Value, start: _TailTerms, end: _TailTerms
) -> Value:
    """Integrate (constant + factor S)² from `start` to `end`, for the survival function S."""
    linear = 2 * constant * (start.integral - end.integral)
    tail_terms = linear + factor * (start.squared_integral - end.squared_integral)
    flat = multiply_no_nan(ops, constant * constant, end.position - start.position)
    return flat + factor * tail_terms


class TruncatableSymmetric(SymmetricImpl):
    """A symmetric distribution whose survival function S has closed-form integrals."""

    def relative_log_sf(self, ops: Operations, start: Value, offset: Value) -> Value:
        """Return `log_sf(start + offset) + c`, where c depends only on `start`.

        Here c is 0; subclasses choose it to avoid cancellation.
        """
        return self.log_sf(ops, start + offset)

    def compute_sf_ratio(self, ops: Operations, start: Value, offset: Value) -> Value:
        """Return S(start + offset) / S(start), for the survival function S = exp(`log_sf`)."""
        return ops.exp(self.log_sf(ops, start + offset) - self.log_sf(ops, start))

    def relative_log_density(self, ops: Operations, start: Value, offset: Value) -> Value:
        """Return `standard_log_density(start + offset) + c`, where c depends only on `start`.

        Here c is 0. A subclass must add the same c here as in `relative_log_sf`.
        """
        return self.standard_log_density(ops, start + offset)

    def integrate_sf(self, ops: Operations, a: Value) -> Pair:
        """Return ∫ S / S(a) and ∫ S² / S(a)² over [a, ∞), for the survival function S."""
        raise NotImplementedError

    def should_use_quadrature(self, ops: Operations, start: Value) -> Value:
        """Return a mask of where `integrate_sf(a)` is inaccurate for a >= `start`.

        None means that it is accurate everywhere.
        """
        return None

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        return _compute_interval_crps(ops, self, _Interval(self, lower, upper), y, None)

    @override
    def try_truncate(self, ops: Operations, lower: Value, upper: Value) -> DistributionImpl:
        return _TruncatedSymmetric.from_base(ops, self, lower, upper)


class _Interval(NamedTuple):
    impl: TruncatableSymmetric
    lower: Value
    upper: Value

    def clamp_loc(self, ops: Operations) -> Pair:
        """Return `loc` clipped to the bounds, and its distance from `loc` in units of `scale`."""
        clamped_loc = clamp(ops, self.impl.loc, self.lower, self.upper)
        return clamped_loc, abs_difference(ops, clamped_loc, self.impl.loc) * (1 / self.impl.scale)

    def compute_tail_terms(self, ops: Operations, x: Value, side: Value) -> _TailTerms:
        """Return the survival function S and its integrals at `x`, or zeros if `x` is None.

        `side` is -1 if `x` is below c and 1 if above, where c is `loc` clipped to the bounds. S is
        divided by its value at c, and the result's `position` is |x - c| / scale.
        """
        if x is None:
            return _TailTerms(math.inf, 0.0, 0.0, 0.0)
        clamped_loc, start = self.clamp_loc(ops)
        distance = side * (x - clamped_loc)
        in_range = distance < ops.select_by_dtype(1e18, 1e150) * self.impl.scale
        impl, start, distance = mask_gradients(ops, in_range, (self.impl, start, distance))
        offset = distance * (1 / impl.scale)
        value = impl.compute_sf_ratio(ops, start, offset)
        integral, squared_integral = impl.integrate_sf(ops, start + offset)
        parts = value, value * integral, value * value * squared_integral
        position = ops.where(in_range, offset, math.inf)
        return _TailTerms(position, *[ops.where(in_range, part, 0.0) for part in parts])

    def compute_relative_mass(self, ops: Operations) -> Value:
        """Return P(lower <= X <= upper) / P(X - loc > d).

        d is the distance from `loc` to [lower, upper], which is 0 if `loc` is inside it.
        """
        above_lower = 2 - self.compute_tail_terms(ops, self.lower, -1.0).value
        return above_lower - self.compute_tail_terms(ops, self.upper, 1.0).value

    def compute_log_mass(self, ops: Operations) -> Value:
        """Return log(scale * P(lower <= X <= upper)) + c.

        c is the term that `impl.relative_log_density` adds to the log density, so it cancels in the
        difference of the two.
        """
        is_narrow = self.is_mass_below(ops, ops.select_by_dtype(*_MIN_RETAINED_MASS))
        masked = self if is_narrow is None else mask_gradients(ops, ~is_narrow, self)
        log_mass = masked.impl.relative_log_sf(ops, masked.clamp_loc(ops)[1], ops.constant(0))
        log_mass = log_mass + ops.log(masked.compute_relative_mass(ops) * masked.impl.scale)
        if is_narrow is None:
            return log_mass
        return ops.where(is_narrow, when(ops, is_narrow, _compute_narrow_log_mass, self), log_mass)

    def is_mass_below(self, ops: Operations, threshold: Value) -> Value:
        """Return `compute_relative_mass` < `threshold`, or None if either bound is None."""
        if self.lower is None or self.upper is None:
            return None
        return self.compute_relative_mass(ops) < threshold

    def fit_cdf_polynomial(self, ops: Operations) -> tuple[list[Value], Value]:
        """Fit a polynomial f(t) to the density divided by its maximum on [lower, upper].

        t is -1 at `lower` and 1 at `upper`. Return the coefficients of (∫ f from 0 to t) / t, and
        the mean of f over [-1, 1].
        """
        (clamped_loc, start), impl = self.clamp_loc(ops), self.impl
        side = get_nonzero_sign(ops, clamped_loc - impl.loc)
        half_width = (self.upper - self.lower) / (2 * impl.scale)
        middle = (self.lower - clamped_loc) / impl.scale + half_width
        log_peak = impl.relative_log_density(ops, start, ops.constant(0))
        deviations = []
        for node in map(float, _NODES):
            log_density = impl.relative_log_density(ops, start, side * (middle + half_width * node))
            deviations.append(ops.expm1(log_density - log_peak))
        coefficients = [
            sum(w * deviation for w, deviation in zip(row, deviations, strict=True))
            for row in _ANTIDERIVATIVE
        ]
        return [1 + coefficients[0], *coefficients[1:]], 1 + sum(coefficients[::2])


def _compute_narrow_log_mass(ops: Operations, interval: _Interval) -> Value:
    log_peak = interval.impl.relative_log_density(ops, interval.clamp_loc(ops)[1], ops.constant(0))
    mean_density = interval.fit_cdf_polynomial(ops)[1]
    return log_peak + ops.log(mean_density * (interval.upper - interval.lower))


def _compute_closed_form_crps(
    ops: Operations, interval: _Interval, y: Value, masses: Pair | None
) -> Value:
    """Return the CRPS at `y` of `interval.impl`, truncated or censored to the interval.

    `masses` are the point masses at the two bounds if truncated, or None if censored.
    """
    impl, start = interval.impl, interval.clamp_loc(ops)[1]
    upwards, origin = y >= impl.loc, _TailTerms(0.0, 1.0, *impl.integrate_sf(ops, start))
    observed = interval.compute_tail_terms(ops, y, ops.where(upwards, 1.0, -1.0))
    lower_end = interval.compute_tail_terms(ops, interval.lower, -1.0)
    ends = lower_end, interval.compute_tail_terms(ops, interval.upper, 1.0)
    if masses is None:
        factor, constants = ops.exp(impl.log_sf(ops, start)), [ops.constant(0)] * 2
    else:
        factor = (1 - masses[0] - masses[1]) / (2 - ends[0].value - ends[1].value)
        constants = [mass - factor * end.value for mass, end in zip(masses, ends, strict=True)]
    total = 0.0
    for end, constant, has_y in zip(ends, constants, (~upwards, upwards), strict=True):
        split = _TailTerms(*[ops.where(has_y, a, b) for a, b in zip(observed, origin, strict=True)])
        total = total + _integrate_segment(ops, 1 - constant, -factor, origin, split)
        total = total + _integrate_segment(ops, constant, factor, split, end)
    return impl.scale * total


def _compute_narrow_crps(ops: Operations, interval: _Interval, y: Value, masses: Pair) -> Value:
    """Integrate F² below `y` and (1 - F)² above it, for the CDF F from `fit_cdf_polynomial`."""
    (coefficients, mean), (_, lower, upper) = interval.fit_cdf_polynomial(ops), interval
    jacobian = 2 / (upper - lower)
    factor, total = (1 - masses[0] - masses[1]) / (2 * mean), 0.0
    for side, length, mass in (-1, y - lower, masses[0]), (1, upper - y, masses[1]):
        at_bound = evaluate_polynomial(side, coefficients)
        for node, weight in _CRPS_NODES:
            t = 1 - node * length * jacobian
            tail = mass + factor * (at_bound - t * evaluate_polynomial(side * t, coefficients))
            total = total + weight * length * tail * tail
    return total


def _compute_interval_crps(
    ops: Operations, modified: DistributionImpl, interval: _Interval, y: Value, masses: Pair | None
) -> Value:
    """Return the CRPS at `y` in `interval`, by closed form, polynomial fit or quadrature.

    `masses` are the point masses at the bounds if `interval.impl` is truncated, or None if it is
    censored. Quadrature integrates `modified`: the truncated distribution, or `interval.impl`.
    """
    impl, (clamped_loc, start) = interval.impl, interval.clamp_loc(ops)
    extent = abs(y - clamped_loc) + abs(clamped_loc - impl.loc)
    has_spread = extent < ops.select_by_dtype(1e18, 1e100) * impl.scale
    needs_quadrature = impl.should_use_quadrature(ops, start)
    has_closed_form = has_spread if needs_quadrature is None else has_spread & ~needs_quadrature
    # In float32, `NormalImpl.integrate_sf` loses accuracy as `start` grows, until it switches to
    # polynomials near 2.25. So `min_mass`, below which the closed form is not used, grows too.
    min_mass = ops.select_by_dtype(*_MIN_RETAINED_MASS_FOR_CRPS)
    min_mass = min_mass + ops.select_by_dtype(0.12, 0) * clamp_max(ops, start, 2.25)
    is_narrow = None if masses is None else interval.is_mass_below(ops, min_mass)
    arguments = interval, y, masses
    is_regular = has_closed_form if is_narrow is None else has_closed_form & ~is_narrow
    score = _compute_closed_form_crps(ops, *mask_gradients(ops, is_regular, arguments))
    if is_narrow is not None:
        narrow_score = when(ops, has_closed_form & is_narrow, _compute_narrow_crps, *arguments)
        score = ops.where(is_narrow, narrow_score, score)
    if needs_quadrature is not None:
        bounds = (interval.lower, interval.upper) if masses is None else (None, None)
        is_needed = has_spread & needs_quadrature
        integral = when_cold(ops, is_needed, quadrature.integrate_crps, (modified,), y, *bounds)
        score = ops.where(needs_quadrature, integral, score)
    return ops.where(has_spread, score, _compute_degenerate_crps(ops, interval, y, masses))


def _compute_degenerate_crps(
    ops: Operations, interval: _Interval, y: Value, masses: Pair | None
) -> Value:
    """Return the limit of the CRPS at `y` as `interval.impl.scale` tends to 0.

    The limiting distribution has the probabilities `masses` at `interval.lower` and
    `interval.upper`, and the remaining probability at clip(loc, lower, upper).
    """
    clamped_loc = interval.clamp_loc(ops)[0]
    total = abs_difference(ops, y, clamped_loc)
    for bound, mass in zip((interval.lower, interval.upper), masses or (), strict=False):
        if type(mass) is not float:
            to_bound = abs_difference(ops, bound, clamped_loc)
            to_observed = abs_difference(ops, y, clamped_loc)
            same_side = (y - clamped_loc) * (bound - clamped_loc) > 0
            total = total + multiply_no_nan(ops, mass * mass, to_bound)
            total = total - ops.where(same_side, 2 * mass * to_observed, 0.0)
    return total


class _TruncatedSymmetric(TruncatedImpl):
    base: TruncatableSymmetric

    @override
    def get_validity_mask(self, ops: Operations) -> Value:
        """Return a mask of the cases with positive probability in [lower, upper].

        It avoids `log_retained_mass`, so that compiled kernels can skip computing that field.
        """
        has_spread = self.base.scale > 0
        contains_point_mass = ~has_spread & self._is_within_bounds(ops, self.base.loc)
        if self.lower is None or self.upper is None:
            return has_spread | contains_point_mass
        return (has_spread & (self.lower < self.upper)) | contains_point_mass

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        """Return log(base density at `x` / P(lower <= X <= upper)), even if both underflow."""
        inside = self._is_within_bounds(ops, x)
        inside = inside & is_finite(self.base.divide_by_scale(ops, x - self.base.loc))
        interval = _Interval(self.base, self.lower, self.upper)
        interval, masked_x = mask_gradients(ops, inside, (interval, x))
        (clamped_loc, start), impl = interval.clamp_loc(ops), interval.impl
        offset = get_nonzero_sign(ops, masked_x - impl.loc) * (masked_x - clamped_loc) / impl.scale
        density = impl.relative_log_density(ops, start, offset) - interval.compute_log_mass(ops)
        outside = ops.where(self.base.log_mass(ops, x) == 0, math.inf, -math.inf)
        return ops.where(inside, density, outside)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        return self.compute_crps_with_masses(ops, self, y, (0.0, 0.0))

    def compute_crps_with_masses(
        self, ops: Operations, modified: DistributionImpl, y: Value, masses: Pair
    ) -> Value:
        inside = clamp(ops, y, self.lower, self.upper)
        interval = _Interval(self.base, self.lower, self.upper)
        distance = abs_difference(ops, y, inside)
        return distance + _compute_interval_crps(ops, modified, interval, inside, masses)

    @override
    def add_bound_masses(self, lower_mass: Value, upper_mass: Value) -> DistributionImpl:
        generic = super().add_bound_masses(lower_mass, upper_mass)
        if not isinstance(generic, InflatedImpl):
            return generic
        ends = 0.0 if lower_mass is None else lower_mass, 0.0 if upper_mass is None else upper_mass
        return _InflatedTruncatedSymmetric(self, generic.points, generic.masses, ends)


class _InflatedTruncatedSymmetric(InflatedImpl):
    base: _TruncatedSymmetric
    bound_masses: Pair

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        return self.base.compute_crps_with_masses(ops, self, y, self.bound_masses)
