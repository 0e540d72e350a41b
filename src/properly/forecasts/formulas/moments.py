"""Weighted means and moments of the members of an ensemble, and the scores based on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import override

from properly.engines.ir import Operations, Value
from properly.forecasts.formulas import ensemble_ranks
from properly.forecasts.formulas.regions import is_valid_region


class Members:
    """An ensemble's member `values` and their `weight`, with weighted reductions over the members.

    Weights are scaled to a maximum of 1, and a missing member has weight 0.
    """

    def __init__(
        self, ops: Operations, values: Value, weight: Value, *, has_equal_weights: bool
    ) -> None:
        self.ops, self.values, self.weight = ops, values, weight
        self.total_weight, self.has_equal_weights = ops.sum(weight), has_equal_weights

    def mean(self, terms: Value) -> Value:
        """Return the weighted mean of `terms`, which must be finite even where `weight` is 0."""
        return self.ops.sum(self.weight * terms) / self.total_weight

    def min(self, terms: Value) -> Value:
        """Return the minimum of `terms` over the members with positive weight."""
        return self.ops.min(self.ops.where(self.weight > 0, terms, math.inf))

    def max(self, terms: Value, *, only_max_weight: bool = False) -> Value:
        """Return the maximum of `terms` over the members with positive weight.

        If `only_max_weight` is true, only the members with the largest weight, 1, are included.
        """
        is_restricted = only_max_weight and not self.has_equal_weights
        mask = self.weight == 1 if is_restricted else self.weight > 0
        return self.ops.max(self.ops.where(mask, terms, -math.inf))

    def subtract(self, origin: Value) -> Value:
        """Return each member minus `origin`, or 0 for a missing member."""
        return self.ops.where(self.ops.isnan(self.values), 0.0, self.values - origin)

    def compute_repeat_probability(self) -> Value:
        """Return the probability that two weighted draws select the same member.

        For member weights w, it is Σw² / (Σw)².
        """
        return (1 if self.has_equal_weights else self.mean(self.weight)) / self.total_weight

    def compute_distinct_pair_probability(self) -> Value:
        """Return the probability that two independent weighted draws select different members."""
        if self.has_equal_weights:
            return (self.total_weight - 1) / self.total_weight
        return 2 * self.mean(self.ops.exclusive_cumsum(self.weight)) / self.total_weight

    def compute_distinct_triple_probability(self) -> Value:
        """Return the probability that three independent weighted draws select distinct members."""
        ops, total = self.ops, self.total_weight
        if self.has_equal_weights:
            return self.compute_distinct_pair_probability() * (total - 2) / total
        products = ops.exclusive_cumsum(self.weight) * ops.exclusive_cumsum_reversed(self.weight)
        return 6 * self.mean(products) / (total * total)


class _CompleteMembers(Members):
    """Equally weighted members whose reductions do not skip NaN, for use when `omit` is false."""

    def __init__(self, ops: Operations, values: Value, count: Value) -> None:
        self.ops, self.values, self.total_weight, self.has_equal_weights = ops, values, count, True

    @override
    def mean(self, terms: Value) -> Value:
        return self.ops.sum(terms) / self.total_weight

    @override
    def min(self, terms: Value) -> Value:
        return self.ops.min(terms)

    @override
    def max(self, terms: Value, *, only_max_weight: bool = False) -> Value:
        return self.ops.max(terms)

    @override
    def subtract(self, origin: Value) -> Value:
        return self.values - origin


class Moments:
    """The mean and the central moments of `Members`.

    Deviations are divided by `scale`, the range of the members, so their powers cannot overflow.
    """

    def __init__(self, members: Members) -> None:
        self._members, ops, values = members, members.ops, members.values
        # `origin` is a member's value. Subtracting it avoids cancellation for data far from zero.
        self.origin = ops.stop_gradient(members.max(values, only_max_weight=True))
        high, low = members.max(values), members.min(values)
        self.has_spread = high > low
        self.scale = ops.stop_gradient(ops.where(self.has_spread, high - low, 1.0))
        offsets = members.subtract(self.origin) * (1 / self.scale)
        mean = members.mean(offsets)
        self.mean_offset, self._deviations = mean * self.scale, offsets - mean

    def compute_error(self, observed: Value) -> Value:
        """Return the mean minus `observed`, in the units of the data."""
        return (self.origin - observed) + self.mean_offset

    def _correct_bias(self, powers: Value, distinct_probability: Value, ddof: Value) -> Value:
        where, divisor = self._members.ops.where, (1 - ddof) + ddof * distinct_probability
        return self._members.mean(powers) / where(divisor > 0, divisor, 1.0)

    def compute_variance(self, ddof: Value) -> Value:
        """Return variance / `scale`², unbiased if `ddof` is 1, or 1 if all members are equal."""
        members, squares = self._members, self._deviations * self._deviations
        variance = self._correct_bias(squares, members.compute_distinct_pair_probability(), ddof)
        return members.ops.where(self.has_spread, variance, 1.0)

    def compute_third_moment(self, ddof: Value) -> Value:
        """Return the third central moment divided by `scale`³, unbiased if `ddof` is 1."""
        cubes = self._deviations * self._deviations * self._deviations
        return self._correct_bias(cubes, self._members.compute_distinct_triple_probability(), ddof)


@dataclass(frozen=True)
class MaskedFormula:
    """Wraps `formula(members, observed, **options)`, where `members` is a `Members`.

    Missing or invalid input gives NaN, and infinite input gives inf, both with zero gradient.
    """

    formula: Callable[..., Value]
    omit: bool

    def __call__(
        self,
        ops: Operations,
        observed: Value,
        members: Value,
        min_count: Value,
        weights: Value = None,
        **options: Value,
    ) -> Value:
        """Return `self.formula` for each case, or NaN if it has fewer than `min_count` members."""
        is_complete = weights is None and not self.omit
        if is_complete:
            has_members = ops.all(~ops.isnan(members))
            is_finite = (ops.max(members) < math.inf) & (ops.min(members) > -math.inf)
        else:
            weight, has_members = ensemble_ranks.normalise_weights(ops, members, weights, min_count)
            is_finite = ops.all(~(abs(members) == math.inf))
        is_valid = has_members & ~ops.isnan(observed)
        if "bandwidth" in options:
            is_valid = is_valid & (options["bandwidth"] > 0)
        if "lower" in options or "upper" in options:
            is_valid = is_valid & is_valid_region(options.get("lower"), options.get("upper"))
        is_finite = is_finite & (abs(observed) < math.inf)
        mask = partial(ops.mask_gradient, is_valid & is_finite)
        masked = (
            _CompleteMembers(ops, mask(members), min_count)
            if is_complete
            else Members(ops, mask(members), mask(weight), has_equal_weights=weights is None)
        )
        value = self.formula(masked, mask(observed), **{n: mask(a) for n, a in options.items()})
        # For valid input, a NaN can only come from overflow.
        value = ops.where(is_finite & ~ops.isnan(value), value, math.inf)
        return ops.where(is_valid, value, math.nan)


def compute_point_mass_score(ops: Operations, error: Value) -> Value:
    """Return the limit of a log score as the spread tends to 0: -inf if `error` is 0, else inf."""
    return (0.5 - ops.to_float(error == 0)) * math.inf


def compute_dawid_sebastiani(members: Members, observed: Value, ddof: Value) -> Value:
    """Return (mean - observed)² / variance + log(variance)."""
    ops, moments = members.ops, Moments(members)
    error, variance = moments.compute_error(observed), moments.compute_variance(ddof)
    scaled_error = error / moments.scale
    log_variance = ops.log(variance) + 2 * ops.log(moments.scale)
    score = scaled_error * scaled_error / variance + log_variance
    return ops.where(moments.has_spread, score, compute_point_mass_score(ops, error))


def compute_error_spread(members: Members, observed: Value, ddof: Value) -> Value:
    """Return (variance - error² - error · std · skewness)², where error = mean - observed."""
    moments = Moments(members)
    error, variance = moments.compute_error(observed), moments.compute_variance(ddof)
    skew_term = error * (moments.compute_third_moment(ddof) / variance)
    expected = moments.scale * (moments.scale * variance - skew_term)
    residual = members.ops.where(moments.has_spread, expected, 0.0) - error * error
    return residual * residual


def compute_mean(members: Members, _: Value) -> Value:
    """Return the weighted mean of the members."""
    moments = Moments(members)
    return moments.origin + moments.mean_offset
