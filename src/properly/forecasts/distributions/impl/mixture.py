"""Mixture distributions. Components are stored along the axis that `ops.sum` reduces."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, override

from properly.engines import ir
from properly.engines.ir import Operations, Pair, Value, map_values, mask_gradients, sum_over_pairs
from properly.forecasts.distributions import special
from properly.forecasts.distributions.impl import quadrature, root_finding
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl
from properly.forecasts.distributions.impl.modifiers import truncate_distribution
from properly.forecasts.distributions.special import apply_where, clamp_max, clamp_min, is_finite

type _Member = tuple[Value, ...]  # A component, its weight, and any further operands.


def _logsumexp(ops: Operations, logs: Value) -> Value:
    maximum = ops.stop_gradient(ops.max(logs))
    is_regular = is_finite(maximum)
    total = ops.sum(ops.exp(ops.mask_gradient(is_regular, logs) - maximum))
    return ops.where(is_regular, maximum + ops.log(total), maximum)


class MixtureImpl(DistributionImpl):
    """A mixture. `component` and `weight` hold one entry per component. Weights sum to about 1."""

    component: DistributionImpl
    weight: Value
    log_retained_mass: Value = 0.0
    """log P(lower <= X <= upper) before truncation, or the Python float 0.0 if not truncated."""

    @property
    @override
    def is_discrete(self) -> bool:
        return self.component.is_discrete

    @property
    @override
    def has_atoms(self) -> bool:
        return self.component.has_atoms

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        return self.map_components(lambda component: component.shift(offset))

    @override
    def map_components(self, function: Callable[[Any], DistributionImpl]) -> DistributionImpl:
        return replace(self, component=function(self.component))

    @override
    def try_truncate(self, ops: Operations, lower: Value, upper: Value) -> DistributionImpl:
        """Truncate each component, and multiply its weight by its probability within the bounds."""
        component = truncate_distribution(ops, self._get_components(ops), lower, upper)
        logs = special.safe_log(ops, self.weight) + component.log_retained_mass
        logs = ops.where(self.weight == 0, -math.inf, logs)
        log_mass = _logsumexp(ops, logs)
        weight = apply_where(
            ops, is_finite(log_mass), lambda a, b: ops.exp(a - b), logs, log_mass, otherwise=0.0
        )
        return MixtureImpl(component, weight, log_mass - ops.log(ops.sum(self.weight)))

    @override
    def get_validity_mask(self, ops: Operations) -> Value:
        is_untruncated = type(self.log_retained_mass) is float
        return ops.sum(self.weight) > 0 if is_untruncated else self.log_retained_mass > -math.inf

    def _get_components(self, ops: Operations) -> DistributionImpl:
        """Return `self.component`, with zero gradients where truncation gave a weight of 0."""
        if type(self.log_retained_mass) is float:
            return self.component
        result: DistributionImpl = mask_gradients(ops, self.weight > 0, self.component)
        return result

    def _average_components(self, ops: Operations, values: Value) -> Value:
        terms = special.multiply_no_nan(ops, self.weight, values)
        total = ops.sum(ops.where(is_finite(terms), terms, 0.0)) / ops.sum(self.weight)
        return ops.where(ops.all(~(terms == math.inf)), total, math.inf)

    def _average_in_log_space(self, ops: Operations, logs: Value) -> Value:
        maximum = ops.stop_gradient(ops.max(ops.where(self.weight == 0, -math.inf, logs)))
        weight, logs = mask_gradients(ops, is_finite(maximum), (self.weight, ops.materialise(logs)))
        # `logs` may exceed `maximum` where the weight is 0. `limit` keeps that gradient finite.
        limit = ops.select_by_dtype(60, 600)
        log_ratio = ops.where(ops.isnan(logs), -math.inf, clamp_max(ops, logs - maximum, limit))
        total = ops.sum(weight * ops.exp(log_ratio)) / ops.sum(weight)
        total = ops.mask_gradient(total > ops.select_by_dtype(1e-30, 1e-290), total)
        return ops.where(is_finite(maximum), maximum + ops.log(total), maximum)

    @override
    def support(self, ops: Operations) -> Pair:
        (low, high), has_weight = self.component.support(ops), self.weight > 0
        lowest = ops.min(ops.where(has_weight, low, math.inf))
        return lowest, ops.max(ops.where(has_weight, high, -math.inf))

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self._average_components(ops, self.component.get_centre(ops))

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        below, above = self._get_components(ops).log_cdf_and_sf(ops, x)
        return self._average_in_log_space(ops, below), self._average_in_log_space(ops, above)

    @override
    def cdf(self, ops: Operations, x: Value) -> Value:
        return self._average_components(ops, self._get_components(ops).cdf(ops, x))

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        return self._average_in_log_space(ops, self._get_components(ops).log_density(ops, x))

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return self._average_in_log_space(ops, self._get_components(ops).log_mass(ops, x))

    @override
    def log_likelihood(self, ops: Operations, x: Value) -> Value:
        """Return log P(X = x) if positive, else the log density. A scale of 0 is a point mass."""
        if self.has_atoms:
            return super().log_likelihood(ops, x)
        mass = ops.sum(ops.where(self._get_components(ops).log_mass(ops, x) == 0, self.weight, 0.0))
        return apply_where(ops, mass > 0, ops.log, mass, otherwise=self.log_density(ops, x))

    @override
    def _invert_cdf(self, ops: Operations, log_p: Value, log_q: Value, origin: Value) -> Value:
        """Return the quantile at level exp(`log_p`), minus `origin`, by root finding.

        The search starts between the components' quantiles, which bracket the mixture's.
        """
        if self.component.origin is not None and type(origin) is not float:
            offset = ops.where(is_finite(origin), origin, 0.0)
            quantile = self.shift(-offset)._invert_cdf(ops, log_p, log_q, 0.0)
            return quantile - (origin - offset)
        components, has_weight = map_values(ops.stop_gradient, self.component), self.weight > 0
        quantiles = components.quantile(ops, *map(ops.stop_gradient, (log_p, log_q)), 0.0)
        lowest = ops.min(ops.where(has_weight, quantiles, math.inf))
        half_range = (ops.max(ops.where(has_weight, quantiles, -math.inf)) - lowest) / 2
        spreads = root_finding.estimate_spread(ops, components, components.get_centre(ops))
        min_spread = ops.min(ops.where(has_weight, spreads, math.inf))
        start = lowest + half_range, clamp_min(ops, half_range, min_spread)
        result = root_finding.find_quantile(ops, self, log_p, log_q, start)
        # Root finding does not converge exactly to a CDF jump, so replace `result` by the location
        # of any point mass within `tolerance` of it.
        tolerance = ops.select_by_dtype(1e-5, 1e-13) * (start[1] + abs(result))
        for point in () if self.is_discrete else self.component.get_breakpoints(ops):
            point = point + ops.constant(0)
            is_near = abs(point - result) < tolerance
            is_step = is_near & (components.log_mass(ops, point) > -math.inf)
            step = ops.max(ops.where(has_weight & is_step, point, -math.inf))
            result = ops.where(step > -math.inf, step, result)
        return result - origin

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return Σ wᵢ E|Xᵢ - y| - Σ wᵢ wⱼ E|Xᵢ - Xⱼ'| / 2, in closed form or by quadrature.

        Xᵢ and Xᵢ' are independent draws from component i, and wᵢ is its normalised weight.
        """
        components, total = self._get_components(ops), ops.sum(self.weight)
        if not (isinstance(components, SymmetricImpl) and components.has_mean_distance):
            return self._integrate_crps_pairwise(ops, components.crps(ops, y), y, None, None)

        def compute_pair_term(ops: Operations, first: _Member, second: _Member) -> Value:
            return first[1] * second[1] * first[0].compute_mean_distance(ops, second[0])

        half_gini = components.scale * components.half_gini
        error = ops.sum(self.weight * components.mean_absolute_error(ops, y))
        diagonal = ops.sum(self.weight * self.weight * half_gini)
        off_diagonal = sum_over_pairs(ops, compute_pair_term, (components, self.weight))
        return (error - (diagonal + off_diagonal) / total) / total

    @override
    def crps_between(self, ops: Operations, y: Value, lower: Value, upper: Value) -> Value:
        scores = self._get_components(ops).crps_between(ops, y, lower, upper)
        return self._integrate_crps_pairwise(ops, scores, y, lower, upper)

    def _integrate_crps_pairwise(
        self, ops: Operations, scores: Value, y: Value, lower: Value, upper: Value
    ) -> Value:
        """Return Σ wᵢ² scoresᵢ + 2 Σ wᵢ wⱼ ∫ (Fᵢ - H)(Fⱼ - H), with the second sum over i < j.

        Component i has the weight wᵢ, the CRPS scoresᵢ and the CDF Fᵢ. H(x) is 1 if x >= y, else 0.
        """

        def compute_pair_term(ops: Operations, first: _Member, second: _Member) -> Value:
            integral = quadrature.integrate_crps(ops, (first[0], second[0]), *first[2:])
            return special.multiply_no_nan(ops, first[1] * second[1], integral)

        weight = self.weight / ops.sum(self.weight)
        diagonal = self._average_components(ops, special.multiply_no_nan(ops, weight, scores))
        exists = is_finite(diagonal)
        member = mask_gradients(ops, exists, (self._get_components(ops), weight, y, lower, upper))
        total = diagonal + 2 * sum_over_pairs(ops, compute_pair_term, member)
        return ops.where(exists, total, diagonal)

    @override
    def mean_absolute_error(self, ops: Operations, y: Value) -> Value:
        return self._average_components(ops, self._get_components(ops).mean_absolute_error(ops, y))

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        means, variances = self._get_components(ops).moments(ops, origin)
        mean = self._average_components(ops, means)
        return mean, self._average_components(ops, variances + (means - mean) * (means - mean))


class ComponentSwitch(DistributionImpl):
    """Delegates to `first` where the component index `position` is `first_position`, else `rest`.

    Nesting instances in `rest` lets the components of one mixture belong to different families.
    """

    position: Value
    first_position: int
    first: DistributionImpl
    rest: DistributionImpl

    @property
    @override
    def is_discrete(self) -> bool:
        return self.first.is_discrete

    @property
    @override
    def has_atoms(self) -> bool:
        return self.first.has_atoms or self.rest.has_atoms

    @property
    @override
    def origin(self) -> Value:
        return None if self.rest.origin is None else self.first.origin

    @override
    def shift(self, offset: Value) -> DistributionImpl:
        return replace(self, first=self.first.shift(offset), rest=self.rest.shift(offset))

    @override
    def to_smooth(self) -> DistributionImpl:
        return replace(self, first=self.first.to_smooth(), rest=self.rest.to_smooth())

    def _evaluate_selected_impl(
        self, ops: Operations, function: Callable[..., Value], *arguments: Value, count: int = 1
    ) -> Value:
        """Return `function(ops, impl, *arguments)`, which has `count` results.

        `impl` is `self.first` where `position` equals `first_position`, and `self.rest` elsewhere.
        """
        return ir.cond(
            ops,
            self.position == self.first_position,
            lambda ops, first, _, *arguments: function(ops, first, *arguments),
            lambda ops, _, rest, *arguments: function(ops, rest, *arguments),
            *(self.first, self.rest, *arguments),
            result_count=count,
        )

    def _select_pair(self, ops: Operations, function: Callable[..., Pair], *values: Value) -> Pair:
        first, second = self._evaluate_selected_impl(ops, function, *values, count=2)
        return first, second

    @override
    def support(self, ops: Operations) -> Pair:
        return self._select_pair(ops, lambda ops, impl: impl.support(ops))

    @override
    def get_centre(self, ops: Operations) -> Value:
        return self._evaluate_selected_impl(ops, lambda ops, impl: impl.get_centre(ops))

    @override
    def get_breakpoints(self, ops: Operations) -> list[Value]:
        """Return the integration split points of `first` where it is selected, else of `rest`.

        The shorter list is padded at the front, since the last entry must be the centre.
        """
        lists = self.first.get_breakpoints(ops), self.rest.get_breakpoints(ops)
        longest = max(map(len, lists))
        first, rest = ([points[0]] * (longest - len(points)) + points for points in lists)
        is_first = self.position == self.first_position
        return [ops.where(is_first, *pair) for pair in zip(first, rest, strict=True)]

    @override
    def extreme_value_index(self, ops: Operations) -> Value:
        return self._evaluate_selected_impl(ops, lambda ops, impl: impl.extreme_value_index(ops))

    @override
    def log_cdf_and_sf(self, ops: Operations, x: Value) -> Pair:
        return self._select_pair(ops, lambda ops, impl, x: impl.log_cdf_and_sf(ops, x), x)

    @override
    def log_density(self, ops: Operations, x: Value) -> Value:
        return self._evaluate_selected_impl(ops, lambda ops, impl, x: impl.log_density(ops, x), x)

    @override
    def log_mass(self, ops: Operations, x: Value) -> Value:
        return self._evaluate_selected_impl(ops, lambda ops, impl, x: impl.log_mass(ops, x), x)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        return self._evaluate_selected_impl(ops, lambda ops, impl, y: impl.crps(ops, y), y)

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        return self._select_pair(ops, lambda ops, impl, x: impl.moments(ops, x), origin)
