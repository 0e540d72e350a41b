"""Scores of events and categories: the Brier score, and the ranked scores."""

import math
from collections.abc import Callable

from properly.arrays.libraries import Array, stop_gradient
from properly.arrays.operands import as_operand, get_operand_shape, promote_operands
from properly.arrays.validation import NanPolicy
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.base import Forecast, Operands
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas import ensemble_ranks, regions
from properly.scores.decorator import score_function
from properly.scores.estimators import resolve_fair_fraction

_THRESHOLD_NAMES = ("threshold",)


@score_function(array_options=("threshold",), example_type=Bernoulli)
def brier_score(
    forecast: Forecast,
    observed: Array,
    *,
    threshold: Array | None = None,
    fair: bool | float = False,
    one_hot: bool | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the Brier score :math:`(p - 1\{\text{event}\})^2` of each case. Lower is better.

    For a `Categorical`, this term is summed over the categories, so the score is from 0 to 2.

    Parameters
    ----------
    forecast
        A `Bernoulli` or `Categorical`, or with `threshold` an `Ensemble` or a forecast with a CDF.
    threshold
        The event is an outcome above `threshold`: a number, or one per case. `threshold` is rounded
        to the dtype of the values compared with it, so a float32 0.1 is not above 0.1.
    fair
        For an `Ensemble`. False scores the fraction of members above `threshold`. True estimates
        the score of the members' underlying distribution without bias. A fraction blends the two.
    one_hot
        For a `Categorical`, as for `rps`.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Brier (1950), https://doi.org/10.1175/1520-0493(1950)078<0001:VOFEIT>2.0.CO;2.
    Ferro (2014), https://doi.org/10.1002/qj.2270, for the fair score.

    Examples
    --------
    >>> pr.brier_score(pr.Bernoulli(0.8), [1, 0])
    array([0.04, 0.64])
    >>> pr.brier_score(pr.Ensemble([0, 2, 7, 9]), [3, 0], threshold=1)
    array([0.0625, 0.5625])
    """
    fair, type_name = resolve_fair_fraction(fair, weighted=False), type(forecast).__name__
    if isinstance(forecast, (Bernoulli, Categorical)):
        if threshold is not None:
            raise TypeError(f"a {type_name} forecast defines its events; leave out threshold")
        return forecast.compute_brier_score(observed)
    if threshold is None:
        raise TypeError(
            f"brier_score of {type_name} needs an event; pass threshold=0.5 for a value above 0.5"
        )
    return _score_exceedance(forecast, observed, threshold, fair, nan_policy == "omit")


@score_function(forecast_type=Categorical)
def rps(
    forecast: Categorical,
    observed: Array,
    *,
    one_hot: bool | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the ranked probability score of each case. Lower is better.

    The score is :math:`\sum_k (F_k - 1\{y \le k\})^2`, where :math:`F_k` is the probability of the
    first :math:`k` categories. The sum is not divided by the number of categories.

    Parameters
    ----------
    forecast
        A `Categorical` whose categories are in their natural order.
    one_hot
        True if `observed` has a category axis, with 1 at the observed category and 0 elsewhere.
        False if `observed` holds category labels. None means False, but raises an error if the
        shape and values of `observed` are also valid as one-hot.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Epstein (1969), https://doi.org/10.1175/1520-0450(1969)008<0985:ASSFPF>2.0.CO;2.

    Examples
    --------
    >>> pr.rps(pr.Categorical([0.5, 0.3, 0.2]), [0, 2])
    array([0.29, 0.89])
    >>> pr.rps(pr.Categorical([0.5, 0.3, 0.2]), [[1, 0, 0], [0, 0, 1]], one_hot=True)
    array([0.29, 0.89])
    """
    return forecast.compute_rps(observed)


@score_function(forecast_type=Categorical)
def ranked_log_score(
    forecast: Categorical,
    observed: Array,
    *,
    one_hot: bool | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the ranked logarithmic score of each case. Lower is better.

    Each boundary between adjacent categories defines an event. The score is the sum of their log
    scores: minus the logarithm of the probability on the observed side of the boundary.

    Parameters
    ----------
    forecast, observed, one_hot, nan_policy
        As for `rps`.

    References
    ----------
    Tödter and Ahrens (2012), https://doi.org/10.1175/MWR-D-11-00266.1.

    Examples
    --------
    >>> pr.ranked_log_score(pr.Categorical([0.5, 0.3, 0.2]), [0, 2]).round(4)
    array([0.9163, 2.3026])
    """
    return forecast.compute_ranked_log_score(observed)


def _score_exceedance(
    forecast: Forecast, observed: Array, raw_threshold: Array, fair: float, omit: bool
) -> Array:
    """Return the Brier score of the event `observed > threshold`."""
    threshold, is_weak_threshold = as_operand(raw_threshold, "threshold")
    outcome, is_weak_outcome = as_operand(observed, "observed")
    forecast.check_observed_shape(get_operand_shape(outcome))
    for other in 0.0, outcome:
        regions.check_option_shapes(forecast.shape, other, threshold=threshold)
    weak_names: tuple[str, ...] = _THRESHOLD_NAMES if is_weak_threshold else ()
    if isinstance(forecast, Ensemble):
        members, weights = forecast.get_members_and_weights()
        arrays, per_member, weak_operands = forecast.as_operands(stop_gradient(members), weights)
        arrays["threshold"] = stop_gradient(threshold)
        operands = Operands(arrays, per_member, weak_operands + weak_names)
        scalars: dict[str, Value] = {"fair": fair} if fair else {}
        scalars["min_count"] = forecast.get_min_count(omit=omit)
        y = observed if is_weak_outcome else stop_gradient(outcome)
        return forecast.evaluate_formula(
            _compute_ensemble_brier, y, operands, _THRESHOLD_NAMES, **scalars
        )
    cdf = forecast.compute_cdf_at_threshold(raw_threshold)
    arrays, _, weak_operands = forecast.get_operands()
    if is_weak_outcome:
        weak_names += ("observed",)
    if is_weak_threshold and {*arrays} <= {*weak_operands}:
        weak_names += ("cdf",)
    terms = {"cdf": cdf, "observed": outcome, "threshold": threshold}
    return _evaluate_event(_compute_cdf_brier, terms, weak_names)


def compute_exceedance(observed: Array, threshold: Array) -> Array:
    """Return 1 where `observed > threshold`, else 0, with `threshold` in `observed`'s dtype."""
    operands = Operands({}).add_arguments(observed=observed, threshold=threshold)
    return _evaluate_event(_indicate_exceedance, operands.arrays, operands.weakly_typed)


def _evaluate_event(
    formula: Callable[..., Value], operands: dict[str, Array], weak_names: tuple[str, ...]
) -> Array:
    """Evaluate `formula` on `operands`, with "threshold" rounded to the dtype of "observed".

    `weak_names` lists the operands that were Python numbers, and so have no dtype of their own.
    """
    is_exact = regions.should_use_exact_thresholds(operands, weak_names)
    promoted = promote_operands(operands, weak_names, ("observed", "threshold") if is_exact else ())
    snapped = regions.snap_to_thresholds(formula, promoted, _THRESHOLD_NAMES, {"observed": None})
    return evaluate_formula(*snapped)


def _indicate_exceedance(ops: Operations, observed: Value, threshold: Value) -> Value:
    return ops.to_float(observed > threshold)


def _compute_cdf_brier(ops: Operations, cdf: Value, observed: Value, threshold: Value) -> Value:
    is_defined = ~ops.isnan(cdf) & ~ops.isnan(observed)
    error = ops.mask_gradient(is_defined, cdf) - ops.to_float(observed <= threshold)
    return ops.where(is_defined, error * error, math.nan)


def _compute_ensemble_brier(
    ops: Operations,
    observed: Value,
    members: Value,
    threshold: Value,
    min_count: Value,
    weights: Value = None,
    fair: Value = None,
) -> Value:
    """Return `fair` * (fair Brier score) + (1 - `fair`) * (empirical Brier score) of an ensemble.

    A member is wrong if `threshold` separates it from `observed`. The empirical score is the
    squared fraction of wrong members. The fair (unbiased) score is the probability that two
    distinct members are both wrong. `fair=None` means 0.
    """
    weight, is_valid = ensemble_ranks.normalise_weights(ops, members, weights, min_count)
    is_error = (members > threshold) & (observed <= threshold)
    is_error = is_error | ((members <= threshold) & (observed > threshold))
    error_weight = ops.to_float(is_error) if weights is None else ops.where(is_error, weight, 0.0)
    is_defined = is_valid & ~ops.isnan(observed) & ~ops.isnan(threshold)
    if fair is None:
        error = ops.sum(error_weight) / ops.where(is_defined, ops.sum(weight), 1.0)
        return ops.where(is_defined, error * error, math.nan)

    def sum_pair_weights(values: Value) -> Value:
        if weights is None:
            return 0.5 * ops.sum(values) * (ops.sum(values) - 1)
        return ops.sum(values * ops.exclusive_cumsum(values))

    pair_total = sum_pair_weights(weight)
    has_pairs = is_defined & (pair_total > 0)
    fair_score = sum_pair_weights(error_weight) / ops.where(has_pairs, pair_total, 1.0)
    empirical = _compute_ensemble_brier(ops, observed, members, threshold, min_count, weights)
    empirical = ops.mask_gradient(is_defined, empirical)
    return ops.where(has_pairs, fair * fair_score + (1 - fair) * empirical, empirical)
