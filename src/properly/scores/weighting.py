"""Scores that emphasise a region of outcomes, by transforming an unweighted score's input.

The "threshold" method clips values to the region, or applies a `chain` function to them. The
"outcome" method multiplies the weight of each member x by w(x), and the score of an observation y
by w(y). The "rescaled" method multiplies each distance d(a, b) by w(a) w(b). Here w is the `weight`
function, or the region's indicator. See Allen, Ginsbourger and Ziegel (2023),
https://doi.org/10.1137/22M1532184.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from properly.arrays.libraries import Array, get_namespace, is_on_host, stop_gradient
from properly.arrays.operands import (
    PromotedOperands,
    as_array,
    as_operand,
    create_full_array,
    get_float_bits,
    get_operand_shape,
)
from properly.arrays.shapes import can_broadcast_to
from properly.arrays.validation import check_values
from properly.engines import dispatch
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.distributions.special import safe_abs
from properly.forecasts.ensemble import Ensemble, to_single_variable_operands, to_vector_operands
from properly.forecasts.formulas import ensemble_ranks, regions
from properly.forecasts.formulas.moments import Members
from properly.scores import vectors
from properly.scores.estimators import resolve_fair_fraction
from properly.scores.vectors import evaluate_pointwise, to_compute_dtype

type WeightingMethod = Literal["threshold", "outcome", "rescaled"]
type OutcomeFunction = Callable[[Array], Array]
type BaseScore = Callable[[PromotedOperands, float, bool], Array]
"""A score function of (arrays, weight of the unbiased estimator, whether to omit NaN members)."""

WEIGHTING_ARRAYS = ("lower", "upper", "centre")
"""The options of a weighted score that may be arrays, with one value per observation."""
_PER_VARIABLE_OPTIONS = ("lower", "upper", "centre", "bandwidth")
_PER_MEMBER_OPERANDS = ("members", "errors", "weights", "outcome_weights", "centre_distances")


class Weighting(NamedTuple):
    """A score's weighting options, as documented in `crps`. `method` is its `weighting` option."""

    lower: Array | None = None
    upper: Array | None = None
    chain: OutcomeFunction | None = None
    weight: OutcomeFunction | None = None
    method: WeightingMethod = "threshold"
    centre: Array | None = None
    multivariate: bool = False
    is_bounded: bool = False
    """True if the score's distance is bounded, as in `kernel_score`, so `centre` is not used."""

    def is_active(self) -> bool:
        """Return whether the options select any weighting. Raise if they are incompatible."""
        method = self.method
        if not isinstance(method, str) or method not in ("threshold", "outcome", "rescaled"):
            raise ValueError(
                f'weighting must be "threshold", "outcome" or "rescaled"; got {method!r}'
            )
        if self.centre is not None and method != "rescaled":
            raise TypeError('centre requires weighting="rescaled"; leave it out')
        has_bounds = self.lower is not None or self.upper is not None
        is_threshold = method == "threshold"
        name, function = ("chain", self.chain) if is_threshold else ("weight", self.weight)
        if is_threshold and self.weight is not None:
            raise TypeError(
                'weight requires weighting="outcome" or "rescaled"; for threshold weighting, pass '
                "its integral as chain="
            )
        if not is_threshold and self.chain is not None:
            raise TypeError(f'weighting="{method}" takes weight=, not chain=')
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} must be a function of the outcomes; got a {type(function).__name__}. "
                "Weights of members go in pr.Ensemble(members, weights=...)"
            )
        if has_bounds and function is not None:
            raise TypeError(f"pass either {name} or the bounds lower and upper, not both")
        if not (has_bounds or function is not None or is_threshold):
            raise TypeError(f'weighting="{method}" needs lower=, upper= or weight=')
        return has_bounds or function is not None

    def compute_score(
        self,
        base_score: BaseScore,
        forecast: Ensemble,
        observed: Array,
        fair: bool | float | None,
        omit: bool,
        **extra_operands: Array | None,
    ) -> Array:
        """Validate the options and `fair`, and apply `base_score` with this weighting, if any."""
        is_weighted = self.is_active()
        if fair is None and self.method == "outcome" and self.weight is not None:
            raise ValueError(
                'with weight= and weighting="outcome" no estimator is unbiased, so fair must be '
                "stated: fair=False scores the weighted members' own distribution"
            )
        fair = resolve_fair_fraction(fair, weighted=forecast.weights is not None)
        options = {"lower": self.lower, "upper": self.upper, "centre": self.centre} | extra_operands
        if self.method == "rescaled" and not self.is_bounded and self.centre is None:
            options["centre"] = 0.0
        promoted = _build_operands(forecast, observed, options, self.multivariate)
        if not is_weighted:
            return dispatch.run_composite(lambda arrays: base_score(arrays, fair, omit), promoted)
        regions.check_bounds(self.lower, self.upper)
        compute = partial(_apply_weighting, self, base_score, fair, omit)
        # `run_composite` may convert tensors to NumPy arrays, but the user's `chain` and `weight`
        # functions must receive arrays of the user's library.
        has_function = self.chain is not None or self.weight is not None
        return compute(promoted) if has_function else dispatch.run_composite(compute, promoted)

    def compute_rescaled_score(
        self, base_score: BaseScore, promoted: PromotedOperands, fair: float, omit: bool
    ) -> Array:
        """Return the score in which each distance is scaled by the weights of its two points.

        For the outcome weight function w, the distance d of `base_score`, the centre c, the
        observation y and independent members X and X', this is

            w(y) E[w(X) d(X, y)] - E[w(X) w(X') d(X, X')] / 2
            + E[(w(X) d(X, c) - w(y) d(y, c)) (w(X') - w(y))].

        w = 1 unless `self.method` is "rescaled". If neither `self.multivariate` nor
        `self.is_bounded` is set, `base_score` must be the CRPS. It is called only with `fair=0`.
        """
        arrays, terms = promoted.arrays, {}
        if is_weighted := self.method == "rescaled":
            terms["outcome_weights"] = _compute_outcome_weights(promoted, "members", self)
            terms["observed_weight"] = _compute_outcome_weights(promoted, "observed", self)
        if is_crps := not (self.multivariate or self.is_bounded):
            terms |= {name: arrays[name][..., 0] for name in ("members", "observed", "centre")}
        else:
            terms |= _compute_distance_terms(base_score, promoted, is_weighted)
        if "weights" in arrays:
            terms["weights"] = to_compute_dtype(promoted, arrays["weights"])
        if is_weighted:
            arrays = _reweight_members(promoted, terms["outcome_weights"]).arrays
        reweighted = vectors.as_intermediate(promoted, **arrays)
        terms["reweighted_score"] = base_score(reweighted, 0.0, omit)[...]
        terms["fair"] = create_full_array(promoted, (), fair)[...]
        min_count = 1 if omit else arrays["members"].shape[-2]
        terms["min_count"] = create_full_array(promoted, (), min_count)[...]
        per_member = tuple(name for name in _PER_MEMBER_OPERANDS if name in terms)
        formula = _compute_rescaled_crps if is_crps else _combine_rescaled_terms
        return evaluate_formula(formula, promoted.with_arrays(terms), per_member)


def _apply_weighting(
    weighting: Weighting, base_score: BaseScore, fair: float, omit: bool, promoted: PromotedOperands
) -> Array:
    if weighting.method == "rescaled" and (weighting.weight is not None or weighting.is_bounded):
        return weighting.compute_rescaled_score(base_score, promoted, fair, omit)
    if weighting.method != "outcome":
        return base_score(_apply_chain(promoted, weighting), fair, omit)
    member_weights = _compute_outcome_weights(promoted, "members", weighting)
    observed_weight = _compute_outcome_weights(promoted, "observed", weighting)
    promoted = _reweight_members(promoted, member_weights)
    min_count = create_full_array(promoted, (), 1 if omit else member_weights.shape[-1])
    terms = {"score": base_score(promoted, fair, omit)[...], "observed_weight": observed_weight}
    terms |= {"weights": stop_gradient(promoted.arrays["weights"]), "min_count": min_count[...]}
    return evaluate_formula(_scale_by_observed_weight, promoted.with_arrays(terms), ("weights",))


def _scale_by_observed_weight(
    ops: Operations, score: Value, observed_weight: Value, weights: Value, min_count: Value
) -> Value:
    is_defined = (ops.sum(ops.to_float(~ops.isnan(weights))) >= min_count) & ops.all(~(weights < 0))
    is_smooth = (abs(score) < math.inf) & (observed_weight >= 0)
    product = ops.where(is_smooth, observed_weight, 0.0) * ops.where(is_smooth, score, 0.0)
    product = ops.where(is_smooth | (observed_weight == 0), product, score)
    return ops.where(is_defined & (observed_weight >= 0), product, math.nan)


def _build_operands(
    forecast: Ensemble, observed: Array, inputs: dict[str, Array], multivariate: bool
) -> PromotedOperands:
    """Return the members, observations and `inputs` as operands with compatible case shapes."""
    converted, options = {}, {}
    for name, value in inputs.items():
        if value is not None:
            converted[name] = as_operand(value, name, forecast.members)
            if name in _PER_VARIABLE_OPTIONS:
                options[name] = converted[name][0]
    to_operands = to_vector_operands if multivariate else to_single_variable_operands
    promoted, _ = to_operands(forecast, observed, **converted)
    if not options:
        return promoted
    arrays = dict(promoted.arrays)
    arrays |= {name: arrays[name][None] for name in options if not arrays[name].ndim}
    if not any(map(get_operand_shape, options.values())):  # Scalars need no shape check.
        return promoted.with_arrays(arrays)
    joint = regions.check_option_shapes(forecast.shape, observed, **options)
    if multivariate and joint[-1] != forecast.shape[-1]:
        raise ValueError(f"{' or '.join(options)} has {joint[-1]} variables, but there is only one")
    case_shape = joint[:-1] if multivariate else joint
    option_shapes = [tuple(arrays[name].shape[:-1]) for name in options]
    for name, core_ndim in ("members", 2), ("observed", 1):
        shape = tuple(arrays[name].shape)
        if not all(can_broadcast_to(other, shape[:-core_ndim]) for other in option_shapes):
            shape = (*case_shape, *shape[-core_ndim:])
            arrays[name] = vectors.broadcast_operand(promoted, arrays[name], shape)
    return promoted.with_arrays(arrays)


def _align_options(promoted: PromotedOperands, name: str, *keys: str) -> dict[str, Array]:
    """Return the operands in `keys` that exist, shaped to broadcast against the operand `name`."""
    result = {}
    for key in keys:
        if (array := promoted.arrays.get(key)) is not None:
            result[key] = array[..., None, :] if name == "members" and array.ndim > 1 else array
    return result


def _indicate_interval(
    ops: Operations, values: Value, lower: Value = None, upper: Value = None
) -> Value:
    is_defined = ~ops.isnan(values) & regions.is_valid_region(lower, upper)
    return ops.where(is_defined, ops.to_float(regions.is_in_region(values, lower, upper)), math.nan)


def _indicate_box(
    ops: Operations, values: Value, lower: Value = None, upper: Value = None
) -> Value:
    is_defined = ops.all(~ops.isnan(values) & regions.is_valid_region(lower, upper))
    is_inside = ops.all(regions.is_in_region(values, lower, upper))
    return ops.where(is_defined, ops.to_float(is_inside), math.nan)


def _move_to_centre(
    ops: Operations, values: Value, centre: Value, inside: Value = None, **bounds: Value
) -> Value:
    """Replace `values` outside the interval `bounds`, or where `inside` is 0, by `centre`.

    Scoring the result is equivalent to ``weighting="rescaled"`` with weights of 0 and 1.
    """
    inside = _indicate_interval(ops, values, **bounds) if inside is None else inside
    moved = ops.where(inside == 0, centre, values)
    return ops.where(ops.isnan(inside) | ops.isnan(centre), math.nan, moved)


def _apply_chain(promoted: PromotedOperands, weighting: Weighting) -> PromotedOperands:
    """Return `promoted` with its members and observations transformed as `weighting` specifies.

    If `weighting.chain` is set, that function is applied. Otherwise values outside the bounds are
    clipped (method "threshold") or replaced by the centre (method "rescaled").
    """
    arrays = dict(promoted.arrays)
    for name in "members", "observed":
        values, bounds = arrays[name], _align_options(promoted, name, "lower", "upper")
        if weighting.chain is not None:
            arrays[name] = _call_outcome_function(weighting.chain, promoted, values, weighting)
        elif weighting.method == "threshold":
            arrays[name] = evaluate_pointwise(regions.clip_to_region, promoted, values, **bounds)
        else:
            if values.shape[-1] > 1:
                bounds = {"inside": _compute_outcome_weights(promoted, name, weighting)[..., None]}
            centre = _align_options(promoted, name, "centre")
            arrays[name] = evaluate_pointwise(_move_to_centre, promoted, values, **centre, **bounds)
    if arrays["members"].shape[-1] != arrays["observed"].shape[-1]:
        raise ValueError("chain must return as many variables for members as for observations")
    return promoted.with_arrays(arrays)


def _compute_outcome_weights(promoted: PromotedOperands, name: str, weighting: Weighting) -> Array:
    """Return the weight of each last-axis vector of `promoted.arrays[name]`, or NaN if it has NaN.

    The weight is the result of `weighting.weight` if that is set, and otherwise 1 within the bounds
    and 0 outside them.
    """
    values = promoted.arrays[name]
    if weighting.weight is not None:
        result = _call_outcome_function(weighting.weight, promoted, values, weighting)[..., 0]
        problem = "must return values that are finite and not negative, but one is {value}"
        if not vectors.is_finite_on_host(result, -math.ulp(0)):
            check_values(result, "weight", lambda w: (w < 0) | (w == math.inf), problem)
        return result
    bounds = _align_options(promoted, name, "lower", "upper")
    values, bounds = stop_gradient(values), {key: stop_gradient(a) for key, a in bounds.items()}
    if values.shape[-1] == 1:
        return evaluate_pointwise(_indicate_interval, promoted, values, **bounds)[..., 0]
    return evaluate_pointwise(_indicate_box, promoted, values, vectors=True, **bounds)


def _call_outcome_function(
    function: OutcomeFunction, promoted: PromotedOperands, values: Array, weighting: Weighting
) -> Array:
    """Apply the user's `chain` or `weight` function to `values`, and validate its result.

    The last axis of `values` and of the result holds the variables. The result is NaN where an
    input vector has a NaN.
    """
    name = "weight" if weighting.chain is None else "chain"
    xp, values = promoted.xp, to_compute_dtype(promoted, values)
    missing = xp.isnan(values)
    may_have_missing = not is_on_host(missing) or bool(xp.any(missing))
    if xp is np:
        values = values.view()
        values.flags.writeable = False
    elif may_have_missing:
        values = xp.where(xp.any(missing, axis=-1, keepdims=True), stop_gradient(values), values)
    argument = values if weighting.multivariate else values[..., 0]
    result = as_array(function(argument), f"the result of {name}")
    get_float_bits(result, f"the result of {name}")
    returns_vectors = weighting.multivariate and name == "chain"
    shape, expected_shape = tuple(result.shape), tuple(values.shape[:-1])
    if returns_vectors:  # `chain` may change the number of variables, but not to 0.
        expected_shape += (max(shape[-1], 1) if shape else 1,)
    if shape != expected_shape or get_namespace(result) is not xp:
        item_name = "vector along the last axis" if weighting.multivariate else "value"
        raise ValueError(
            f"{name} must return a {'vector' if returns_vectors else 'number'} for each "
            f"{item_name}, in the library of its input, but for shape {tuple(argument.shape)} it "
            f"returned a {type(result).__name__} of shape {shape}"
        )
    result = to_compute_dtype(promoted, result if returns_vectors else result[..., None])
    if may_have_missing:
        return xp.where(xp.any(missing, axis=-1, keepdims=True), math.nan, result)
    return result


def _reweight_members(promoted: PromotedOperands, factors: Array) -> PromotedOperands:
    if (weights := promoted.arrays.get("weights")) is not None:
        factors = evaluate_pointwise(_multiply_weights, promoted, factors, weights=weights)
    return promoted.with_arrays(promoted.arrays | {"weights": factors})


def _multiply_weights(ops: Operations, values: Value, weights: Value) -> Value:
    is_present = ~ops.isnan(values) & ~ops.isnan(weights)
    return ops.mask_gradient(is_present, values) * ops.mask_gradient(is_present, weights)


def _compute_distance_terms(
    base_score: BaseScore, promoted: PromotedOperands, is_weighted: bool
) -> dict[str, Array]:
    """Return the distance from each member to the observation, under the key "errors".

    If `is_weighted` and `promoted` has a "centre", also return the distances from the members and
    the observation to that centre. Each distance is `base_score` of a one-member ensemble.
    """

    def compute_distances(points: Array, origin: Array) -> Array:
        arrays = {"members": points[..., None, :], "observed": origin[..., None, :]}
        if "pair_weights" in promoted.arrays:
            arrays["pair_weights"] = promoted.arrays["pair_weights"][..., None, :, :]
        if "bandwidth" in promoted.arrays:
            arrays["bandwidth"] = promoted.arrays["bandwidth"][..., None, :]
        return base_score(vectors.as_intermediate(promoted, **arrays), 0.0, False)

    members, observed = vectors.broadcast_cases(promoted)
    terms = {"errors": compute_distances(members, promoted.arrays["observed"])}
    if is_weighted and (centre := promoted.arrays.get("centre")) is not None:
        shape = (*centre.shape[:-1], members.shape[-1])
        centre = vectors.broadcast_operand(promoted, centre, shape)
        terms["centre_distances"] = compute_distances(members, centre)
        distances = compute_distances(observed[..., None, :], centre)
        terms["observed_centre_distance"] = distances[..., 0]
    return terms


def _compute_rescaled_crps(
    ops: Operations, members: Value, observed: Value, centre: Value, **terms: Value
) -> Value:
    """Return the CRPS for ``weighting="rescaled"``, given the other `terms` of its formula.

    The absolute differences between `members`, `observed` and `centre` are computed here, which is
    faster than storing them in arrays.
    """

    def compute_distance(first: Value, second: Value) -> Value:
        difference = first - second
        result = ops.where(abs(difference) < math.inf, safe_abs(ops, difference), math.inf)
        return ops.where(ops.isnan(first) | ops.isnan(second), math.nan, result)

    terms["centre_distances"] = compute_distance(members, centre)
    terms["observed_centre_distance"] = compute_distance(observed, centre)
    return _combine_rescaled_terms(ops, compute_distance(members, observed), **terms)


def _combine_rescaled_terms(
    ops: Operations,
    errors: Value,
    reweighted_score: Value,
    fair: Value,
    min_count: Value,
    weights: Value = None,
    outcome_weights: Value = None,
    observed_weight: Value = None,
    centre_distances: Value = None,
    observed_centre_distance: Value = None,
) -> Value:
    """Evaluate the formula in `Weighting.compute_rescaled_score` from precomputed terms.

    Let X and X' be members, y the observation, c the centre, d the distance and w the outcome
    weight function. `errors` is d(X, y), `centre_distances` is d(X, c) and
    `observed_centre_distance` is d(y, c); the last two default to 1/2, their value for a bounded
    distance. `outcome_weights` is w(X) and `observed_weight` is w(y); both default to 1.
    `reweighted_score` is the empirical score of the members weighted by w(X), from which E[w(X)
    w(X') d(X, X')] is recovered.
    """
    weight, is_defined = ensemble_ranks.normalise_weights(ops, errors, weights, min_count)
    is_finite = ops.all(~(errors == math.inf)) & ~(reweighted_score == math.inf)
    if outcome_weights is not None:
        weight, is_valid = ensemble_ranks.normalise_weights(ops, outcome_weights, weight, min_count)
        is_defined = is_defined & is_valid & ops.all(~(outcome_weights < 0))
        is_defined = is_defined & (observed_weight >= 0)
    if centre_distances is not None:
        is_defined = is_defined & ~ops.isnan(observed_centre_distance)
        is_finite = is_finite & ops.all(~(centre_distances == math.inf))
        is_finite = is_finite & (observed_centre_distance < math.inf)
    is_smooth = is_defined & is_finite
    weight = ops.mask_gradient(is_smooth, weight)
    members = Members(ops, errors, weight, has_equal_weights=weights is None)

    def mask_operand(values: Value, default: float) -> Value:
        if values is None:
            return default
        return ops.mask_gradient(is_smooth, ops.where(abs(values) < math.inf, values, 0.0))

    p_distinct = members.compute_distinct_pair_probability()
    fair = fair * ops.to_float(p_distinct > 0)
    fair_factor = fair / ops.where(p_distinct > 0, p_distinct, 1.0)

    def average_over_pairs(first: Value, second: Value) -> Value:
        """Return the weighted mean of `first[i] * second[j]` over pairs of members (i, j).

        Pairs with i = j are included if `fair` is 0 and excluded if it is 1. Other values of `fair`
        interpolate linearly.
        """
        diagonal = members.mean(members.weight * first * second) / members.total_weight
        pair_factor = fair_factor + (1 - fair)
        return pair_factor * members.mean(first) * members.mean(second) - fair_factor * diagonal

    w, w_observed = mask_operand(outcome_weights, 1.0), mask_operand(observed_weight, 1.0)
    weighted_errors, w_mean = w * mask_operand(errors, 0.0), members.mean(w)
    spread = w_mean * (members.mean(weighted_errors) - w_mean * mask_operand(reweighted_score, 0.0))
    score = w_observed * average_over_pairs(weighted_errors, 1.0)
    score = score - (fair_factor + (1 - fair)) * spread
    if outcome_weights is not None:
        member_term = w * mask_operand(centre_distances, 0.5)
        observed_term = w_observed * mask_operand(observed_centre_distance, 0.5)
        score += average_over_pairs(member_term - observed_term, w - w_observed)
    score = ops.where(is_finite & ~ops.isnan(score), score, math.inf)
    return ops.where(is_defined, score, math.nan)
