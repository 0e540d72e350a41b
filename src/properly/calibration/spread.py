"""The spread-skill ratio: an ensemble's spread relative to the error of its mean."""

import math
from typing import NamedTuple

import numpy as np

from properly.arrays.libraries import Array, get_namespace, is_on_host
from properly.arrays.operands import as_array, to_common_namespace
from properly.arrays.shapes import can_broadcast_to
from properly.arrays.validation import NanPolicy, check_values, warn_omitted_cases
from properly.engines.ir import Operations, Value
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import Dims, check_has_cases, is_labelled
from properly.scores.decorator import score_function

_EXCLUSION_REASON = "they have no observation, or fewer than two members"


class SpreadTerms(NamedTuple):
    """The values for each forecast that `spread_skill` averages.

    `variance` is the sample variance of the m members, `squared_error` the squared error of their
    mean, and `expected_error` is `variance * (1 + 1 / m)`.
    """

    variance: Array
    squared_error: Array
    expected_error: Array


class SpreadSkill(NamedTuple):
    """The result of `spread_skill`."""

    spread: Array
    """The square root of the members' sample variance, after averaging that over all forecasts."""
    rmse: Array
    """The root mean squared error of the members' mean."""
    ratio: Array
    """`spread / rmse * sqrt(1 + 1 / m)` for m members: below 1 for an underdispersed ensemble."""


def _compute_variance_and_error_terms(
    ops: Operations, observed: Value, members: Value, min_count: Value
) -> tuple[Value, ...]:
    present = ~ops.isnan(members)
    count = ops.sum(ops.to_float(present))
    is_defined = (count >= min_count) & (count > 1) & ~ops.isnan(observed)
    count = ops.where(is_defined, count, 2.0)
    # Subtract the largest member first, which avoids cancellation for data with a large offset.
    origin = ops.where(is_defined, ops.max(ops.where(present, members, -math.inf)), 0.0)
    offsets = ops.where(present & is_defined, members - origin, 0.0)
    mean = ops.sum(offsets) / count
    deviations = ops.where(present, offsets - mean, 0.0)
    variance = ops.sum(deviations * deviations) / (count - 1)
    error = ops.where(is_defined, origin - observed, 0.0) + mean
    terms = variance, error * error, variance * (1 + 1 / count)
    return tuple(
        ops.where(is_defined, ops.where(t < math.inf, t, math.inf), math.nan) for t in terms
    )


@score_function(
    forecast_type=Ensemble, unit_exponent=2, public_name="spread_skill", lower_is_better=False
)
def compute_spread_terms(
    forecast: Ensemble, observed: Array, *, nan_policy: NanPolicy = None
) -> SpreadTerms:
    """Return each ensemble's variance and squared error, or NaN if it has under two members."""
    if forecast.weights is not None:
        raise ValueError("spread_skill takes members of equal weight; resample them first")
    min_count = forecast.get_min_count(omit=nan_policy == "omit")
    return SpreadTerms(
        *forecast.evaluate_formula(_compute_variance_and_error_terms, observed, min_count=min_count)
    )


def to_spread_skill(means: SpreadTerms) -> SpreadSkill:
    """Return the spread, RMSE and their ratio from `means`, the terms averaged over forecasts."""
    variance, squared, expected = means
    return SpreadSkill(variance**0.5, squared**0.5, (expected / squared) ** 0.5)


def _average_terms(terms: SpreadTerms, weights: Array | None, *, omit: bool) -> SpreadTerms:
    xp, shape = get_namespace(terms.variance), tuple(terms.variance.shape)
    if weights is None and not omit:
        return SpreadTerms(*(xp.sum(term) / math.prod(shape) for term in terms))
    case_weights = xp.ones_like(terms.variance)
    if weights is not None:
        arrays = {"members": case_weights, "weights": as_array(weights, "weights", case_weights)}
        weights = to_common_namespace(arrays)[1]["weights"]
        if not can_broadcast_to(weight_shape := tuple(weights.shape), shape):
            raise ValueError(f"weights has shape {weight_shape}; pass one for each case: {shape}")
        problem = "must be finite and not negative, but one is {value}"
        check_values(weights, "weights", lambda w: ~((w >= 0) & (w < math.inf)), problem)
        case_weights = case_weights * xp.astype(weights, case_weights.dtype)
    if omit:
        missing = xp.isnan(terms.variance)
        if is_on_host(missing):
            warn_omitted_cases(int(xp.sum(missing)), math.prod(shape), _EXCLUSION_REASON)
        case_weights = xp.where(missing, 0.0, case_weights)
        terms = SpreadTerms(*(xp.where(missing, 0.0, term) for term in terms))
    with np.errstate(invalid="ignore"):  # If all case weights are 0, the means are NaN.
        return SpreadTerms(*(xp.sum(term * case_weights) / xp.sum(case_weights) for term in terms))


@score_function(forecast_type=Ensemble, reduces_cases=True, lower_is_better=False)
def spread_skill(
    forecast: Ensemble,
    observed: Array,
    *,
    weights: Array | None = None,
    keep: Dims = None,
    nan_policy: NanPolicy = None,
) -> SpreadSkill:
    r"""Return an ensemble's spread, the RMSE of its mean, and their ratio, over all cases.

    Variances are averaged before the root is taken. The ratio is multiplied by
    :math:`\sqrt{(m + 1) / m}`, so that it is 1 for a calibrated ensemble of any size m.

    Parameters
    ----------
    forecast
        An `Ensemble` of two or more members, without member weights.
    observed
        As for `crps`.
    weights
        A weight for each case, such as `area_weights`.
    keep, nan_policy
        As for `rank_histogram`.

    References
    ----------
    Fortin, Abaza, Anctil and Turcotte (2014), https://doi.org/10.1175/JHM-D-14-0008.1.

    Examples
    --------
    >>> result = pr.spread_skill(pr.Ensemble([[-1, 0, 1], [-7, 0, 7]], axis=1), [10, -10])
    >>> print(result.spread, result.rmse, result.ratio.round(4))
    5.0 10.0 0.5774
    """
    terms = compute_spread_terms(forecast, observed, nan_policy=nan_policy)
    check_has_cases(terms.variance, "the input")
    omit = nan_policy == "omit"
    if is_labelled(terms.variance):
        from properly.labelled.reductions import compute_means, set_name_and_units

        means = compute_means(terms, weights, keep, _EXCLUSION_REASON if omit else None)
        spread, rmse, ratio = to_spread_skill(SpreadTerms(*means))
        return SpreadSkill(
            set_name_and_units(spread, terms.variance, "spread", 0.5),
            set_name_and_units(rmse, terms.variance, "rmse", 0.5),
            set_name_and_units(ratio, terms.variance, "spread_skill", 0),
        )
    return to_spread_skill(_average_terms(terms, weights, omit=omit))
