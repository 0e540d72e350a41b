"""The continuous ranked probability score (CRPS), its parts, and its scale-invariant version."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from properly.arrays.libraries import Array, get_namespace, stop_gradient
from properly.arrays.operands import (
    PromotedOperands,
    as_array,
    as_operand,
    get_float_bits,
    get_operand_shape,
    is_python_data,
    promote_operands,
    promote_weak_scalars,
    to_common_namespace,
)
from properly.arrays.shapes import squeeze_last_axis
from properly.arrays.validation import NanPolicy
from properly.engines import dispatch
from properly.engines.ir import Operations, Value
from properly.engines.primitives.crps.primitive import EnsembleCrps
from properly.engines.primitives.formula import evaluate_formula
from properly.engines.primitives.sort.primitive import sort_members
from properly.forecasts.base import Forecast, Operands
from properly.forecasts.distributions.special import safe_abs
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas import ensemble_ranks, regions
from properly.forecasts.formulas.ensemble_quantiles import select_order_statistics
from properly.forecasts.formulas.moments import Members, compute_mean, compute_point_mass_score
from properly.forecasts.quantiles import Quantiles
from properly.scores.decorator import score_function
from properly.scores.estimators import resolve_fair_fraction
from properly.scores.quantiles import Parts
from properly.scores.weighting import WEIGHTING_ARRAYS, OutcomeFunction, Weighting, WeightingMethod

# Reusing `EnsembleCrps` objects saves about 1 µs per call. The cache is used only for NumPy input,
# because `torch.compile` warns about `lru_cache`.
_get_cached_crps = lru_cache(EnsembleCrps)


@score_function(unit_exponent=1, array_options=WEIGHTING_ARRAYS)
def crps(
    forecast: Forecast,
    observed: Array,
    *,
    fair: bool | float | None = None,
    lower: Array | None = None,
    upper: Array | None = None,
    chain: OutcomeFunction | None = None,
    weight: OutcomeFunction | None = None,
    weighting: WeightingMethod = "threshold",
    centre: Array | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the continuous ranked probability score of each case. Lower is better.

    The CRPS is the integral of :math:`(F(z) - 1\{y \le z\})^2` over all :math:`z`, for the
    forecast's CDF :math:`F`. It is exact, except that `Quantiles` use the trapezoid rule.

    For members :math:`x_1, \dots, x_m` and an observation :math:`y` the fair score is

    .. math::
        \frac{1}{m} \sum_i |x_i - y| - \frac{1}{2m(m - 1)} \sum_{i \ne j} |x_i - x_j|.

    With ``fair=False`` the second divisor is :math:`2m^2`. The score has the units of the data, is
    never negative, and for one member is the absolute error.

    Parameters
    ----------
    forecast
        Any forecast.
    observed
        One value per case, in the shape `forecast.shape`. Either `observed` or the forecast may be
        broadcast to the other's shape, but not both to a third shape.
    fair
        For an `Ensemble`. True, the default, estimates the score of the members' underlying
        distribution without bias. False scores their empirical distribution, as most published
        tables do. A fraction blends the two. With member weights, `fair` must be given.
    lower, upper
        The bounds of a region of interest: numbers, or one per case. With the default `weighting`,
        the score is the part of the integral from `lower` to `upper`.
    chain
        Instead of bounds, a function applied to all values before scoring. Its derivative weights
        the integral. It requires an `Ensemble`, or `Quantiles` if the function is non-decreasing.
    weighting
        ``"threshold"`` applies `chain` or the bounds. For an `Ensemble`, ``"outcome"`` scores only
        the members in the region, and gives 0 if the observation is outside the region.
        ``"rescaled"`` multiplies each distance :math:`|a - b|` by the weights of its two points.
    weight
        For ``"outcome"`` and ``"rescaled"``, instead of bounds: maps each value to a weight >= 0.
    centre
        The point to which ``"rescaled"`` maps outcomes of weight 0. The default is 0.
    nan_policy
        ``"propagate"`` scores a case with any missing value as NaN. ``"omit"`` scores it on its
        remaining members or levels. ``"raise"`` raises an error. The default is ``"omit"`` for
        xarray objects, whose means would skip a NaN score, and ``"propagate"`` for other input.

    Returns
    -------
    array
        The scores, with the input's array library, device and promoted float dtype (at least
        float32). They are differentiable with respect to the forecast and the observations. A case
        with an infinite value scores infinity. A non-finite score has zero gradient.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.
    Ferro (2014), https://doi.org/10.1002/qj.2270, for the fair score.
    Allen, Ginsbourger and Ziegel (2023), https://doi.org/10.1137/22M1532184, for weighting.

    Examples
    --------
    >>> forecast = pr.Ensemble([[0.0, 2.0, 7.0], [1.0, np.nan, 5.0]], axis=1)
    >>> pr.crps(forecast, [3.0, 6.0])
    array([0.33333333,        nan])
    >>> pr.crps(forecast, [3.0, 6.0], fair=False, nan_policy="omit")
    array([1.11111111, 2.        ])
    >>> pr.crps(forecast, [3.0, 6.0], fair=False, lower=4, nan_policy="omit")
    array([0.33333333, 1.25      ])
    """
    omit = nan_policy == "omit"
    options = Weighting(lower, upper, chain, weight, weighting, centre)
    if options.is_active():
        return _compute_weighted_crps(forecast, observed, options, fair, omit)
    if isinstance(forecast, Ensemble):
        fair = resolve_fair_fraction(fair, weighted=forecast.weights is not None)
        return _compute_ensemble_crps(forecast, observed, fair, omit)
    resolve_fair_fraction(fair, weighted=False)
    return forecast.compute_crps(observed, omit=omit)


def _compute_weighted_crps(
    forecast: Forecast, observed: Array, weighting: Weighting, fair: bool | float | None, omit: bool
) -> Array:
    if isinstance(forecast, Ensemble):
        return weighting.compute_score(score_crps_operands, forecast, observed, fair, omit)
    resolve_fair_fraction(fair, weighted=False)
    forecast.check_observed_shape(get_operand_shape(as_operand(observed, "observed")[0]))
    if weighting.method == "threshold" and isinstance(forecast, Quantiles):
        values = Ensemble(forecast.values, axis=forecast.axis)
        base_score = partial(_score_quantile_operands, forecast.levels)
        return weighting.compute_score(base_score, values, observed, False, omit)
    if weighting.method != "threshold" or weighting.chain is not None:
        option = "chain" if weighting.method == "threshold" else f'weighting="{weighting.method}"'
        raise TypeError(
            f"{option} does not apply to a {type(forecast).__name__} forecast; pass only lower= "
            "and upper=, or a pr.Ensemble of its draws"
        )
    lower, upper = weighting.lower, weighting.upper
    regions.check_option_shapes(forecast.shape, observed, lower=lower, upper=upper)
    regions.check_bounds(lower, upper)
    return forecast.compute_crps_between(observed, lower, upper)


def _score_quantile_operands(
    levels: Sequence[float], promoted: PromotedOperands, _: float, omit: bool
) -> Array:
    values, observed = promoted.arrays["members"][..., 0], promoted.arrays["observed"][..., 0]
    score = Quantiles(values, levels, axis=-1).compute_crps(observed, omit=omit)
    xp = promoted.xp
    return xp.astype(score, xp.float32) if promoted.result_bits < promoted.compute_bits else score


def score_crps_operands(promoted: PromotedOperands, fair: float, omit: bool) -> Array:
    """Return the CRPS of the arrays "members" (..., m, 1) and "observed" (..., 1) in `promoted`.

    m is the number of members. `fair` is the weight, from 0 to 1, of the unbiased estimator. If
    `omit` is true, NaN members are ignored.
    """
    xp, arrays = promoted.xp, promoted.arrays
    members, observed = squeeze_last_axis(arrays["members"]), squeeze_last_axis(arrays["observed"])
    primitive = EnsembleCrps(fair, omit, promoted.result_bits == 32)
    [score] = dispatch.run_primitive(primitive, xp, [members, observed, arrays.get("weights")])
    return score[()] if xp is np and not score.ndim else score


def _compute_ensemble_crps(forecast: Ensemble, observed: Array, fair: float, omit: bool) -> Array:
    """Return an ensemble's CRPS, where `fair` in [0, 1] is the unbiased estimator's weight."""
    outcomes = as_array(observed, "observed", forecast.members)
    weak_names: tuple[str, ...] = forecast.weakly_typed_operands
    if outcomes is not observed and is_python_data(observed):
        weak_names += ("observed",)
    get_float_bits(outcomes, "observed")
    forecast.check_observed_shape(tuple(outcomes.shape))
    members, weights = forecast.get_members_and_weights()
    xp, arrays = to_common_namespace({"members": members, "observed": outcomes, "weights": weights})
    is_float32 = bool(weak_names) and promote_weak_scalars(xp, arrays, weak_names) == xp.float32
    primitive = (_get_cached_crps if xp is np else EnsembleCrps)(fair, omit, is_float32)
    [score] = dispatch.run_primitive(primitive, xp, [*arrays.values()])
    return score[()] if xp is np and not score.ndim else score


@score_function(forecast_type=Ensemble, unit_exponent=1)
def crps_parts(
    forecast: Ensemble,
    observed: Array,
    *,
    fair: bool | float | None = None,
    nan_policy: NanPolicy = None,
) -> Parts:
    """Split the `crps` of each case into overprediction, underprediction and dispersion.

    Dispersion is the ensemble's minimum score, reached when its median is observed. The remainder
    is overprediction if the median is above `observed`, and underprediction if it is below. Without
    member weights, only dispersion depends on `fair`.

    Parameters
    ----------
    forecast
        An `Ensemble`.
    observed, fair, nan_policy
        As for `crps`.

    Examples
    --------
    >>> parts = pr.crps_parts(pr.Ensemble([0, 2, 7, 9]), [1, 5, 10], fair=False)
    >>> parts.overprediction, parts.underprediction, parts.dispersion
    (array([0.5, 0. , 0. ]), array([0., 0., 2.]), array([1.5, 1.5, 1.5]))
    """
    omit = nan_policy == "omit"
    fair = resolve_fair_fraction(fair, weighted=forecast.weights is not None)
    members, weights = forecast.get_members_and_weights()
    # Integer members skip the fast path below, which selects the median without sorting, because
    # the score's float dtype could round their median.
    can_select = weights is None and get_float_bits(members)
    if can_select and (middle := select_order_statistics(members, [0.5], omit=omit)):
        terms = {"low": middle["low_0"], "high": middle["high_0"]}
        terms["count"] = forecast.get_min_count(omit=False)
        over, under, median = forecast.evaluate_formula(_split_unweighted_crps, observed, **terms)
        return Parts(over, under, crps(forecast, median, fair=fair))
    total = crps(forecast, observed, fair=fair, nan_policy=nan_policy)
    operands = forecast.as_operands(*sort_members(members, weights))
    terms = {"min_count": forecast.get_min_count(omit=omit), "fair": fair}
    low, high = forecast.evaluate_formula(_find_median_range, 0, operands, **terms)
    xp = get_namespace(total)
    if get_namespace(low) is xp:  # `observed` may have made `total` a wider float than `low`.
        low = xp.astype(low, total.dtype, copy=False)
    minimum = crps(forecast, low, fair=fair, nan_policy="omit" if omit else "propagate")
    operands = Operands({"total": total, "minimum": minimum, "low": low, "high": high})
    return Parts(*forecast.evaluate_formula(_split_crps_excess, observed, operands))


def _split_unweighted_crps(
    ops: Operations, observed: Value, members: Value, low: Value, high: Value, count: Value
) -> tuple[Value, ...]:
    """Return the CRPS's overprediction and underprediction parts, and the median of `members`.

    There are `count` members of equal weight, and `low` and `high` are the two middle ones. The sum
    over pairs of members cancels in crps(observed) - crps(median), so `members` need not be sorted.
    """
    is_defined = ~ops.isnan(low) & ~ops.isnan(observed)
    is_finite = ops.all(abs(members) < math.inf)
    is_smooth = is_defined & is_finite & (abs(observed) < math.inf)
    # The gradient of `median` is split equally among the members that equal `low`.
    median = ensemble_ranks.select_member_with_gradient(ops, members, low)
    x, y, x_median = (ops.mask_gradient(is_smooth, v) for v in (members, observed, median))
    excess = ops.sum(safe_abs(ops, x - y) - safe_abs(ops, x - x_median)) / count
    excess = ops.where(is_finite, ops.where(abs(excess) < math.inf, excess, math.inf), 0.0)
    over = ops.where((observed < low) & (excess > 0), excess, 0.0)
    under = ops.where((observed > high) & (excess > 0), excess, 0.0)
    return tuple(ops.where(is_defined, part, math.nan) for part in (over, under, median))


def _find_median_range(
    ops: Operations, members: Value, fair: Value, weights: Value = None, **others: Value
) -> tuple[Value, Value]:
    """Return the smallest and largest member m that minimises crps(members, observed=m).

    `members` must be sorted. `fair` is the weight, from 0 to 1, of the unbiased estimator.
    """
    weight, is_valid = ensemble_ranks.normalise_weights(ops, members, weights, others["min_count"])
    if weights is not None:
        # The unbiased (fair) CRPS multiplies |members[i] - observed| by a factor proportional to
        # weight[i] * (the sum of the other members' weights).
        other_weight = ops.exclusive_cumsum(weight) + ops.exclusive_cumsum_reversed(weight)
        pair_weights = weight * other_weight
        pair_total = ops.sum(pair_weights)
        blend = fair * pair_weights / pair_total + (1 - fair) * weight / ops.sum(weight)
        weight = ops.where(pair_total > 0, blend, weight)
    before, after = ops.exclusive_cumsum(weight), ops.exclusive_cumsum_reversed(weight)
    low = ops.min(ops.where((weight > 0) & (before + weight >= after), members, math.inf))
    high = ops.max(ops.where((weight > 0) & (after + weight >= before), members, -math.inf))
    # Recompute `low` over all members equal to it, so that tied members receive equal gradients.
    low = ops.min(ops.where((weight > 0) & (members >= low), members, math.inf))
    return ops.where(is_valid, low, math.nan), high


def _split_crps_excess(
    ops: Operations, observed: Value, total: Value, minimum: Value, low: Value, high: Value
) -> tuple[Value, ...]:
    # `excess` is 0 if rounding makes `total - minimum` negative, or if both are infinite.
    excess = ops.where(total > minimum, total - minimum, 0.0)
    over, under = (ops.where(side, excess, 0.0) for side in (observed < low, observed > high))
    return tuple(ops.where(ops.isnan(total), math.nan, part) for part in (over, under, minimum))


@score_function()
def scale_invariant_crps(
    forecast: Forecast,
    observed: Array,
    *,
    fair: bool | float | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the scaled CRPS of each case, which does not emphasise cases with a large spread.

    For independent draws :math:`X` and :math:`X'` from the forecast, the score is

    .. math::
        \frac{E|X - y|}{E|X - X'|} + \frac{1}{2} \ln E|X - X'|.

    Lower is better. A change of units adds the same number to every score. A forecast with zero
    spread scores minus infinity if it equals the observation, and infinity otherwise.

    Parameters
    ----------
    forecast
        An `Ensemble`, `Binned` or `Gridded`, or a distribution.
    fair
        As for `crps`. True makes the estimate of :math:`E|X - X'|` unbiased, but not the score.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Bolin and Wallin (2023), https://doi.org/10.1214/22-STS864.

    Examples
    --------
    >>> print(pr.scale_invariant_crps(pr.Ensemble([0, 2, 7]), 3).round(4))
    1.3417
    """
    omit = nan_policy == "omit"
    if isinstance(forecast, Ensemble):
        fair = resolve_fair_fraction(fair, weighted=forecast.weights is not None)
        # For independent members X and X', E|X - X'| = 2 (E|X - c| - crps(forecast, c)) at any
        # point c. Taking the ensemble mean as c avoids cancellation.
        mean = stop_gradient(forecast.evaluate_member_formula(compute_mean, observed, omit))
        crps_at_mean = _compute_ensemble_crps(forecast, mean, 0.0, omit)
        terms = {"mean": mean, "crps_at_mean": crps_at_mean, "fair": fair}
        return forecast.evaluate_member_formula(_scale_ensemble_crps, observed, omit, **terms)
    resolve_fair_fraction(fair, weighted=False)
    spread = as_array(forecast.compute_mean_difference(observed), "spread")
    score = as_array(forecast.compute_crps(observed, omit=omit), "crps")
    return evaluate_formula(_scale_crps, promote_operands({"spread": spread, "crps": score}))


def _compute_scaled_crps(ops: Operations, error: Value, spread: Value) -> Value:
    """Return the scaled CRPS, `error / spread + ln(spread) / 2`.

    For independent draws X and X' from the forecast, `error` is E|X - observed| and `spread` is E|X
    - X'|.
    """
    is_smooth = (spread > 0) & (spread < math.inf) & (error < math.inf)
    unit = ops.where(is_smooth, spread, 1.0)
    score = ops.where(is_smooth, error, 0.0) / unit + 0.5 * ops.log(unit)
    return ops.where(is_smooth, score, compute_point_mass_score(ops, error))


def _scale_crps(ops: Operations, crps: Value, spread: Value) -> Value:
    error = crps + 0.5 * spread
    return ops.where(ops.isnan(error), math.nan, _compute_scaled_crps(ops, error, spread))


def _scale_ensemble_crps(
    members: Members, observed: Value, mean: Value, crps_at_mean: Value, fair: Value
) -> Value:
    ops, p_distinct = members.ops, members.compute_distinct_pair_probability()

    def compute_mean_distance(point: Value) -> Value:
        return members.mean(safe_abs(ops, members.subtract(point)))

    spread = 2 * (compute_mean_distance(mean) - crps_at_mean)
    correction = (1 - fair) + fair / ops.where(p_distinct > 0, p_distinct, 1.0)
    return _compute_scaled_crps(ops, compute_mean_distance(observed), spread * correction)
