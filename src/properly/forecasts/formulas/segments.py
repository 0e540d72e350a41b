"""Formulas for a piecewise linear density. A histogram is the piecewise constant special case.

Each segment includes its lower end, and the last includes both ends. Masses need not sum to 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from properly.engines.ir import Operations, Value
from properly.forecasts.formulas import regions
from properly.forecasts.formulas.ensemble_ranks import clamp_to_one

_MIN_UNSCALED_MASS = 2.0**-60


class Segments:
    """The intervals [lower, upper) of a piecewise linear density on [bottom, top].

    For a histogram, pass `masses`. Otherwise pass `left` and `right`, the densities at `lower` and
    `upper`.
    """

    def __init__(
        self,
        ops: Operations,
        *,
        lower: Value,
        upper: Value,
        bottom: Value,
        top: Value,
        masses: Value = None,
        left: Value = None,
        right: Value = None,
    ) -> None:
        self.ops, self.lower, self.upper, self.bottom, self.top = ops, lower, upper, bottom, top
        self.width, self.is_histogram = upper - lower, masses is not None
        self._values = (masses,) if self.is_histogram else (left, right)
        # `start_mass` and `end_mass` are `width` times the density at `lower` and at `upper`.
        self.start_mass = masses if self.is_histogram else left * self.width
        self.end_mass = masses if self.is_histogram else right * self.width
        self.mass = masses if self.is_histogram else 0.5 * (self.start_mass + self.end_mass)
        self.total_mass = ops.sum(self.mass)

    def is_valid(self) -> Value:
        """Return a mask of the cases with positive, finite widths and total mass, and no NaN."""
        is_valid = (self.width > 0) & (self.width < math.inf)
        for value in self._values:
            is_valid = is_valid & (value >= 0)
        return self.ops.all(is_valid) & (self.total_mass > 0) & (self.total_mass < math.inf)

    def normalise_mass(self, mass: Value) -> Value:
        """Return mass / total_mass. A tiny total is scaled up so that its reciprocal is finite."""
        scale = 1 + self.ops.to_float(self.total_mass < _MIN_UNSCALED_MASS) / _MIN_UNSCALED_MASS
        return (mass * scale) * (1 / (self.total_mass * scale))

    def compute_half_masses(self) -> tuple[Value, Value]:
        """Return `width * density / (2 * total_mass)` at each segment's lower and upper end."""
        return self.normalise_mass(0.5 * self.start_mass), self.normalise_mass(0.5 * self.end_mass)

    def compute_outer_masses(self) -> tuple[Value, Value]:
        """Return the probabilities below and above each segment."""
        below = self.normalise_mass(self.ops.exclusive_cumsum(self.mass))
        return below, self.normalise_mass(self.ops.exclusive_cumsum_reversed(self.mass))

    def get_end_densities(self) -> tuple[Value, Value]:
        """Return the unnormalised density at the two ends of each segment."""
        if self.is_histogram:
            density = self.mass / self.width
            return density, density
        return self._values[0], self._values[-1]

    def split_widths(self, observed: Value) -> tuple[Value, Value]:
        """Return the fractions of each segment's width that are below and above `observed`."""
        where, inverse_width = self.ops.where, 1 / self.width
        is_below, is_above = observed < self.lower, observed >= self.upper
        below = where(is_below, 0.0, where(is_above, 1.0, (observed - self.lower) * inverse_width))
        above = where(is_below, 1.0, where(is_above, 0.0, (self.upper - observed) * inverse_width))
        return below, above

    def clamp_value(self, value: Value) -> Value:
        """Return `value` clamped to each segment."""
        where = self.ops.where
        return where(value < self.lower, self.lower, where(value >= self.upper, self.upper, value))

    def integrate_density(self, first: Value, last: Value) -> Value:
        """Return the total probability of the intervals [first, last], one within each segment."""
        mean = self.start_mass
        if not self.is_histogram:
            below = (first - self.lower) + (last - self.lower)
            above = (self.upper - first) + (self.upper - last)
            mean = (above * self.start_mass + below * self.end_mass) / (2 * self.width)
        return self.ops.sum((last - first) / self.width * self.normalise_mass(mean))

    def interpolate_density(self, observed: Value) -> Value:
        """Return the unnormalised density at `observed`, by linear interpolation.

        There is no interpolation error at a segment's ends or within a constant segment.
        """
        ops, (density, right) = self.ops, self.get_end_densities()
        below, above = observed - self.lower, self.upper - observed
        if not self.is_histogram:
            slope = (right - density) / self.width
            density = ops.where(below < above, density + below * slope, right - above * slope)
        is_inside = (below >= 0) & ((above > 0) | (self.upper >= self.top)) & (observed <= self.top)
        return ops.max(ops.where(is_inside, density, 0.0))


@dataclass(frozen=True)
class MaskedFormula:
    """Wraps `formula(segments, observed, ...)` to give NaN, and no gradient, for invalid input."""

    formula: Callable[..., Value]

    def __call__(
        self,
        ops: Operations,
        observed: Value,
        probability: Value = None,
        region_lower: Value = None,
        region_upper: Value = None,
        **arrays: Value,
    ) -> Value:
        """Call `self.formula`, also passing `probability` and the region bounds if not None."""
        is_valid = Segments(ops, **arrays).is_valid() & ~ops.isnan(observed)
        if region_lower is not None:
            is_valid = is_valid & regions.is_valid_region(region_lower, region_upper)
        mask = partial(ops.mask_gradient, is_valid & (abs(observed) < math.inf))
        segments = Segments(ops, **{name: mask(array) for name, array in arrays.items()})
        extras = [] if probability is None else [probability]
        if region_lower is not None:
            extras += [mask(region_lower), mask(region_upper)]
        return ops.where(is_valid, self.formula(segments, mask(observed), *extras), math.nan)


def _integrate_square(first: Value, middle: Value, last: Value) -> Value:
    """Return ∫ q(t)² dt over [0, 1], given the Bernstein coefficients of the quadratic q."""
    outer = first + last
    return (3 * outer * (outer + middle) - 5 * first * last + 2 * middle * middle) * (1 / 15)


def compute_crps(segments: Segments, observed: Value) -> Value:
    """Return ∫ F² below `observed` plus ∫ (1 - F)² above it, for the piecewise quadratic CDF F."""
    ops, (below, above) = segments.ops, segments.split_widths(observed)
    start, end = segments.compute_half_masses()
    middle = start if segments.is_histogram else above * start + below * end

    def integrate_side(fraction: Value, outer_mass: Value, half_mass: Value) -> Value:
        second = outer_mass + fraction * half_mass
        return fraction * _integrate_square(outer_mass, second, second + fraction * middle)

    mass_below, mass_above = segments.compute_outer_masses()
    left, right = integrate_side(below, mass_below, start), integrate_side(above, mass_above, end)
    below_support = ops.where(observed < segments.bottom, segments.bottom - observed, 0.0)
    above_support = ops.where(observed >= segments.top, observed - segments.top, 0.0)
    return ops.sum(segments.width * (left + right)) + (below_support + above_support)


def compute_crps_between(segments: Segments, observed: Value, low: Value, high: Value) -> Value:
    """Return the part of the CRPS integral from `low` to `high`."""
    ops, lower, upper = segments.ops, segments.lower, segments.upper
    y, inverse_width = regions.clip_to_region(ops, observed, low, high), 1 / segments.width
    start, end = segments.compute_half_masses()
    first, middle, last = map(segments.clamp_value, (low, y, high))

    def average_square(near: Value, far: Value, outer: Value, head: Value, tail: Value) -> Value:
        # At the fraction t of a segment, the tail probability is the quadratic F(t) = outer + head
        # * (2t - t²) + tail * t². Its three Bernstein coefficients on [a, b] are its polar form
        # (blossom) evaluated at `pairs`.
        a, b = near * inverse_width, far * inverse_width
        pairs = (a, a), (a, b), (b, b)
        return _integrate_square(*(outer + head * (s + t - s * t) + tail * s * t for s, t in pairs))

    mass_below, mass_above = segments.compute_outer_masses()
    left = average_square(first - lower, middle - lower, mass_below, start, end)
    right = average_square(upper - last, upper - middle, mass_above, end, start)
    top, bottom = segments.top, segments.bottom
    above_support = ops.where(y >= top, y - ops.where(low >= top, low, top), 0.0)
    below_support = ops.where(y < bottom, ops.where(high < bottom, high, bottom) - y, 0.0)
    in_support = ops.sum((middle - first) * left + (last - middle) * right)
    return in_support + (below_support + above_support)


def compute_mean_difference(segments: Segments, _: Value) -> Value:
    """Return E|X - X'| = 2 ∫ F (1 - F) dx, for independent draws X and X' from the CDF F."""
    (start, end), (below, above) = segments.compute_half_masses(), segments.compute_outer_masses()
    # On each segment, (a, b, c) are the Bernstein coefficients of F, and (d, e, f) those of 1 - F.
    a, b, c = below, below + start, below + start + end
    d, e, f = above + end + start, above + end, above
    product = a * (6 * d + 3 * e + f) + b * (3 * (d + f) + 4 * e) + c * (d + 3 * e + 6 * f)
    return segments.ops.sum(segments.width * product) * (1 / 15)


def compute_dawid_sebastiani(segments: Segments, observed: Value) -> Value:
    """Return (observed - mean)² / variance + log(variance)."""
    ops = segments.ops
    start, end = map(segments.normalise_mass, (segments.start_mass, segments.end_mass))
    # Measuring from the segment with the most mass avoids cancellation for a narrow peak.
    origin = ops.max(ops.where(segments.mass == ops.max(segments.mass), segments.lower, -math.inf))
    low, high = segments.lower - origin, segments.upper - origin
    mean = ops.sum(start * (2 * low + high) + end * (low + 2 * high)) * (1 / 6)
    low, high, error = low - mean, high - mean, (observed - origin) - mean
    common = (low + high) * (low + high)
    variance = ops.sum(start * (common + 2 * low * low) + end * (common + 2 * high * high)) / 12
    return error * error / variance + ops.log(variance)


def compute_cdf(segments: Segments, observed: Value) -> Value:
    """Return the probability of a value up to `observed`."""
    ops, (below, _), start = segments.ops, segments.split_widths(observed), segments.start_mass
    mean = start if segments.is_histogram else start + 0.5 * below * (segments.end_mass - start)
    probability = ops.sum(below * mean) / segments.total_mass
    return ops.where((observed >= segments.top) | (probability > 1), 1.0, probability)


def compute_log_density(segments: Segments, observed: Value) -> Value:
    """Return the logarithm of the normalised density at `observed`."""
    density = segments.interpolate_density(observed) / segments.total_mass
    return regions.compute_masked_log(segments.ops, density)


def compute_log_score(segments: Segments, observed: Value) -> Value:
    """Return minus the logarithm of the normalised density at `observed`."""
    return 0 - compute_log_density(segments, observed)


def compute_censored_log_score(segments: Segments, y: Value, low: Value, high: Value) -> Value:
    """Return the log score at `y`, with all outcomes outside [low, high] merged into one."""
    ops, is_inside = segments.ops, regions.is_in_region(y, low, high)
    below = segments.integrate_density(segments.lower, segments.clamp_value(low))
    above = segments.integrate_density(segments.clamp_value(high), segments.upper)
    log_mass = regions.compute_masked_log(ops, below + above)
    log_density = compute_log_density(segments, y)
    return regions.compute_censored_score(ops, is_inside, log_density, log_mass)


def compute_conditional_log_score(segments: Segments, y: Value, low: Value, high: Value) -> Value:
    """Return the log score of the density truncated to [low, high], or 0 if `y` is outside."""
    ops, is_inside = segments.ops, regions.is_in_region(y, low, high)
    mass = segments.integrate_density(*map(segments.clamp_value, (low, high)))
    log_mass, log_density = regions.compute_masked_log(ops, mass), compute_log_density(segments, y)
    return regions.compute_conditional_score(ops, is_inside, log_density, log_mass)


def compute_quantile(segments: Segments, origin: Value, level: Value) -> Value:
    """Return the lowest value at which the CDF reaches `level`, minus `origin`."""
    ops, masses = segments.ops, (segments.mass, segments.start_mass, segments.end_mass)
    mass, start, end = map(segments.normalise_mass, masses)
    # `target` is `level` minus the CDF at the start of each segment. Summing masses from the nearer
    # end of the support avoids cancellation in the tails.
    from_top = mass - ((1 - level) - ops.exclusive_cumsum_reversed(mass))
    target = ops.where(level < 0.5, level - ops.exclusive_cumsum(mass), from_top)
    is_reached = (target <= mass) & (mass > 0)
    is_interior, is_past_end = is_reached & (target > 0) & (target < mass), target >= mass
    target, start, end = (ops.mask_gradient(is_interior, term) for term in (target, start, end))
    # Solve start * t + (end - start) * t² / 2 = target for the fraction t of the segment.
    discriminant = start * start + 2 * (end - start) * target
    root = ops.sqrt(ops.where(discriminant > 0, discriminant, 0.0))
    fraction = ops.where(is_interior, 2 * target / (start + root), ops.to_float(is_past_end))
    quantile = (segments.lower - origin) + fraction * segments.width
    return ops.min(ops.where(is_reached, quantile, math.inf))


def compute_hpd_level(segments: Segments, observed: Value, uniform: Value) -> Value:
    """Return P(f(X) > f(observed)) + uniform * P(f(X) = f(observed)), where X has density f."""
    ops, (left, right) = segments.ops, segments.get_end_densities()
    density = segments.interpolate_density(observed)
    high, low = ops.where(left > right, left, right), ops.where(left > right, right, left)
    is_tied = (low == density) & (segments.mass > 0)
    mass = ops.where(low > density, 1.0, ops.where(is_tied, uniform, 0.0)) * segments.mass
    if not segments.is_histogram:
        is_crossing = (high > density) & (low <= density)
        fraction = (high - density) / ops.where(is_crossing, high - low, 1.0)
        mass = ops.where(is_crossing, fraction * (0.5 * segments.width) * (high + density), mass)
    return clamp_to_one(ops, ops.sum(mass) / segments.total_mass)


def compute_node_hpd_level(segments: Segments, observed: Value) -> Value:
    """Sum the trapezoid-rule masses of the grid nodes with density >= the density at `observed`."""
    ops, (left, right) = segments.ops, segments.get_end_densities()
    density = segments.interpolate_density(observed)
    mass = ops.where(left >= density, segments.start_mass, 0.0)
    mass = mass + ops.where(right >= density, segments.end_mass, 0.0)
    return clamp_to_one(ops, ops.sum(0.5 * mass) / segments.total_mass)


def compute_squared_norm(segments: Segments, _: Value) -> Value:
    """Return the integral of the squared density, by the trapezoid rule."""
    left, right = map(segments.normalise_mass, segments.get_end_densities())
    return 0.5 * segments.ops.sum(segments.width * (left * left + right * right))
