"""Scores of quantiles and intervals: the pinball loss, and the (weighted) interval score."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from properly.arrays.libraries import Array
from properly.arrays.operands import as_operand, promote_operands
from properly.arrays.validation import NanPolicy, as_level, as_number
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.base import Forecast
from properly.forecasts.formulas import pinball
from properly.forecasts.quantiles import Quantiles
from properly.scores.decorator import score_function


class Parts(NamedTuple):
    """The result of `crps_parts` or `wis_parts`: three arrays whose sum is the score."""

    overprediction: Array
    underprediction: Array
    dispersion: Array


@score_function(unit_exponent=1, example_type=Quantiles)
def quantile_score(
    forecast: Forecast, observed: Array, *, level: float | None = None, nan_policy: NanPolicy = None
) -> Array:
    r"""Return the pinball loss :math:`(1\{y < q\} - \tau)(q - y)` of each case. Lower is better.

    Parameters
    ----------
    forecast
        Any forecast. An ensemble's quantiles are interpolated between its members.
    level
        The level :math:`\tau` of the quantile :math:`q`. If None, the forecast must be `Quantiles`,
        and the result is the mean loss over its levels, which is half of `wis`.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.

    Examples
    --------
    >>> pr.quantile_score(pr.Quantiles([2, 4], [0.25, 0.75]), [0, 8], level=0.75)
    array([1., 3.])
    """
    omit = nan_policy == "omit"
    if level is not None:
        level = as_level(level)
        [error] = forecast.compute_quantiles([level], observed, omit=omit)
        operands = {"error": error, "under": level, "over": 1 - level}
        promoted = promote_operands(operands, ("under", "over"))
        return evaluate_formula(_compute_pinball_loss, promoted)
    if isinstance(forecast, Quantiles):
        return forecast.compute_mean_loss(observed, 1.0, omit=omit)
    raise TypeError(f"quantile_score of {type(forecast).__name__} needs a level, as level=0.9")


@score_function(forecast_type=Quantiles, unit_exponent=1)
def wis(forecast: Quantiles, observed: Array, *, nan_policy: NanPolicy = None) -> Array:
    """Return the weighted interval score of each case. Lower is better.

    The score is twice the mean pinball loss over the levels, so it depends on the set of levels.

    Parameters
    ----------
    forecast
        `Quantiles`, at any levels.
    observed
        As for `crps`.
    nan_policy
        As for `crps`. ``"omit"`` averages over the levels whose values are not NaN.

    References
    ----------
    Bracher, Ray, Gneiting and Reich (2021), https://doi.org/10.1371/journal.pcbi.1008618.

    Examples
    --------
    >>> pr.wis(pr.Quantiles([2, 4, 8], [0.25, 0.5, 0.75]), [4, 10])
    array([1.        , 4.33333333])
    """
    return forecast.compute_mean_loss(observed, 2.0, omit=nan_policy == "omit")


@score_function(forecast_type=Quantiles, unit_exponent=1)
def wis_parts(forecast: Quantiles, observed: Array, *, nan_policy: NanPolicy = None) -> Parts:
    """Split the `wis` of each case into overprediction, underprediction and dispersion.

    Dispersion is the weighted width of the central intervals. Overprediction is the penalty for
    intervals above the observation, and underprediction the penalty for intervals below it.

    Parameters
    ----------
    forecast
        `Quantiles` whose levels are symmetric about 0.5, with or without the median.
    observed
        As for `crps`.
    nan_policy
        As for `crps`. Under ``"omit"``, a case is NaN if an interval lacks exactly one bound.

    Examples
    --------
    >>> parts = pr.wis_parts(pr.Quantiles([2, 4, 8], [0.25, 0.5, 0.75]), [4, 11])
    >>> parts.underprediction, parts.dispersion
    (array([0.        , 4.33333333]), array([1., 1.]))
    """
    return Parts(*forecast.compute_wis_parts(observed, omit=nan_policy == "omit"))


@score_function(unit_exponent=1, example_type=Quantiles)
def interval_score(
    forecast: Forecast, observed: Array, *, level: float, nan_policy: NanPolicy = None
) -> Array:
    """Return the interval score of each case's central interval. Lower is better.

    The score is the width, plus ``2 / (1 - level)`` times the observation's distance outside it.

    Parameters
    ----------
    forecast
        Any forecast. `Quantiles` must include the levels ``(1 - level) / 2`` and
        ``(1 + level) / 2``. An ensemble's bounds are interpolated between its members.
    level
        The interval's probability mass: 0.9 for a 90% interval.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.

    Examples
    --------
    >>> pr.interval_score(pr.Quantiles([2, 8], [0.25, 0.75]), [4, 9], level=0.5)
    array([ 6., 10.])
    """
    lower, upper = compute_interval_errors(forecast, observed, level, omit=nan_policy == "omit")
    return score_interval(lower, upper, 0, level=level)


def compute_interval_errors(
    forecast: Forecast, observed: Array, level: float, *, omit: bool
) -> Sequence[Array]:
    """Return the bounds of the central interval of mass `level`, minus `observed`."""
    level = as_level(level)
    return forecast.compute_quantiles([(1 - level) / 2, (1 + level) / 2], observed, omit=omit)


def score_interval(lower: Array, upper: Array, observed: Array, *, level: float) -> Array:
    """Return the interval score of [`lower`, `upper`], a central interval of probability `level`.

    `lower`, `upper` and `observed` must be broadcastable.
    """
    description = "at least 0 and less than 1, such as 0.9 for 90%"
    level = as_number(level, "level", lambda value: 0 <= value < 1, description)
    penalty = 2 / (1 - level)
    return _evaluate_on_bounds(_compute_interval_score, lower, upper, observed, penalty=penalty)


def indicate_coverage(lower: Array, upper: Array, observed: Array) -> Array:
    """Return 1 where `lower <= observed <= upper`, NaN where any argument is NaN, and else 0."""
    return _evaluate_on_bounds(_indicate_coverage, lower, upper, observed)


def _evaluate_on_bounds(formula: Callable[..., Value], *arrays: Array, **scalars: float) -> Array:
    names = ("lower", "upper", "observed")
    operands: dict[str, Array] = dict(scalars)
    weak_names = list(scalars)
    for name, array in zip(names, arrays, strict=True):
        operands[name], is_weak = as_operand(array, name, arrays[0])
        if is_weak:
            weak_names.append(name)
    return evaluate_formula(formula, promote_operands(operands, weak_names, names))


def _compute_pinball_loss(ops: Operations, error: Value, under: Value, over: Value) -> Value:
    loss = pinball.compute_loss(ops, error, under, over)
    return ops.where(ops.isnan(error), math.nan, ops.where(loss < math.inf, loss, math.inf))


def _compute_interval_score(
    ops: Operations, lower: Value, upper: Value, observed: Value, penalty: Value
) -> Value:
    """Return `upper - lower + penalty * (distance from observed to [lower, upper])`.

    This is computed as the sum of one pinball loss for each bound.
    """
    one = 0 * penalty + 1
    score = pinball.compute_loss(ops, lower - observed, one, penalty - 1)
    score = score + pinball.compute_loss(ops, upper - observed, penalty - 1, one)
    score = ops.where(score < math.inf, score, math.inf)
    return ops.where(_is_missing(ops, lower, upper, observed), math.nan, score)


def _indicate_coverage(ops: Operations, lower: Value, upper: Value, observed: Value) -> Value:
    inside = ops.to_float((lower <= observed) & (observed <= upper))
    return ops.where(_is_missing(ops, lower, upper, observed), math.nan, inside)


def _is_missing(ops: Operations, lower: Value, upper: Value, observed: Value) -> Value:
    return ops.isnan(lower) | ops.isnan(upper) | ops.isnan(observed)
