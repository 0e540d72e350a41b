"""Calibration diagnostics for each forecast.

These are the probability integral transform (PIT), which is the CDF at the observation; interval
coverage; the highest posterior density (HPD) level; and bias.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from properly.arrays.host import to_host
from properly.arrays.libraries import Array, stop_gradient
from properly.arrays.operands import as_array
from properly.arrays.random import Rng
from properly.arrays.validation import NanPolicy, as_level
from properly.engines.ir import Operations, Value
from properly.forecasts.base import Forecast
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas import ensemble_ranks
from properly.forecasts.levels import MIN_LEVEL_SPACING
from properly.forecasts.memoize import get_memoized_tables
from properly.forecasts.quantiles import Quantiles
from properly.scores.decorator import score_function
from properly.scores.quantiles import compute_interval_errors, indicate_coverage


@score_function(lower_is_better=False)
def pit(
    forecast: Forecast,
    observed: Array,
    *,
    rng: Rng = None,
    one_hot: bool | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    """Return the probability integral transform of each case: the forecast's CDF at the outcome.

    The PIT is uniform on [0, 1] for a calibrated forecast. Where the CDF jumps or is unknown, the
    PIT is randomised. For an `Ensemble` it is the observation's randomised rank. For `Quantiles` it
    is drawn between the levels of the two sorted values that bracket the observation.

    Parameters
    ----------
    forecast, observed, nan_policy
        As for `crps`.
    rng
        A seed, a NumPy or PyTorch generator, or a JAX key. By default each call uses fresh entropy.
        Under ``jax.jit``, ``scan`` and ``vmap``, a randomised PIT requires a JAX key.
    one_hot
        For a `Categorical`, as for `rps`.

    References
    ----------
    Gneiting, Balabdaoui and Raftery (2007), https://doi.org/10.1111/j.1467-9868.2007.00587.x.

    Examples
    --------
    >>> pr.pit(pr.Normal(0, 1), [0.0, 1.96]).round(3)
    array([0.5  , 0.975])
    >>> bool(0.5 <= pr.pit(pr.Ensemble([0, 2, 7]), 3) <= 0.75)
    True
    """
    return forecast.compute_pit(observed, rng, omit=nan_policy == "omit")


@score_function(lower_is_better=False)
def coverage(
    forecast: Forecast, observed: Array, *, level: float, nan_policy: NanPolicy = None
) -> Array:
    """Return 1 for each case whose central interval holds the observation, and 0 for the others.

    Intervals include both ends. The mean over the cases of a calibrated forecast is `level`.

    For an ensemble, the result is the probability that the observation's randomised rank lies in
    the interval, which may be a fraction. The mean is then `level` for any number of members, and
    with ties. Likewise, for discrete and censored distributions, an observation on a bound that has
    a point mass counts as partly covered.

    Parameters
    ----------
    forecast
        Any forecast. `Quantiles` must include the levels of both bounds of the interval.
    level
        The interval's probability mass: 0.9 for a 90% interval.
    observed, nan_policy
        As for `crps`.

    Examples
    --------
    >>> pr.coverage(pr.Normal(0, 1), [1.6, 1.7], level=0.9)
    array([1., 0.])
    >>> pr.coverage(pr.Ensemble([0, 2, 7]), [3, 9], level=0.75)
    array([1. , 0.5])
    """
    omit = nan_policy == "omit"
    if isinstance(forecast, Ensemble):
        return forecast.compute_coverage(observed, as_level(level), omit=omit)
    if isinstance(forecast, Distribution) and not isinstance(forecast, SymmetricFamily):
        return forecast.compute_coverage(observed, as_level(level))
    lower, upper = compute_interval_errors(forecast, observed, level, omit=omit)
    return indicate_coverage(lower, upper, 0)


@score_function(joint=True, example_type=Normal, lower_is_better=False)
def hpd_level(
    forecast: Forecast,
    observed: Array,
    *,
    densities: bool = False,
    rng: Rng = None,
    nan_policy: NanPolicy = None,
) -> Array:
    """Return the mass of the smallest region of highest density that holds each observation.

    This highest posterior density (HPD) level is uniform on [0, 1] for a calibrated forecast. Where
    the density is constant, the level is randomised.

    Parameters
    ----------
    forecast
        A parametric distribution, which may be truncated but not censored or zero-inflated; a
        `MultivariateNormal`, `Binned` or `Gridded`; or an `Ensemble` of densities.
    densities
        True if the members are the forecast's (log) density at draws from the forecast, and
        `observed` is the (log) density at the outcome. This tests any number of variables jointly.
    observed, rng, nan_policy
        As for `pit`.

    Examples
    --------
    >>> pr.hpd_level(pr.Normal(0, 1), [-1.0, 2.0]).round(3)
    array([0.683, 0.954])
    >>> bool(pr.hpd_level(pr.Ensemble([-1.2, -0.9, -3.0]), -8.5, densities=True) >= 0.75)
    True
    """
    if isinstance(forecast, Ensemble) != bool(densities):
        raise TypeError(
            "densities=True is required for an Ensemble, and only for one: write pr.hpd_level("
            "pr.Ensemble(log_density_of_draws, axis=...), log_density_of_observed, densities=True)"
        )
    if densities:
        return 1 - forecast.compute_pit(observed, rng, omit=nan_policy == "omit")
    if isinstance(forecast, Distribution) and not isinstance(forecast, SymmetricFamily):
        from properly.forecasts.distributions.unimodal_hpd import compute_unimodal_hpd_level

        return compute_unimodal_hpd_level(forecast, observed, rng)
    return forecast.compute_hpd_level(observed, rng)


@score_function(example_type=Quantiles, lower_is_better=False)
def bias(forecast: Quantiles | Ensemble, observed: Array, *, nan_policy: NanPolicy = None) -> Array:
    """Return each case's bias, from -1 (all mass below the observation) to 1 (all mass above).

    For an ensemble it is the fraction of members above the observation minus the fraction below,
    which suits counts as well as continuous values.

    For quantiles it is 0 if the observation equals the median, and otherwise 1 - 2t. For an
    observation below the median, t is the highest level whose value is <= the observation (0 if
    none). Above the median, t is the lowest level whose value is >= the observation (1 if none).

    Parameters
    ----------
    forecast
        An `Ensemble`, or `Quantiles` that have the level 0.5.
    observed
        As for `crps`.
    nan_policy
        As for `crps`. Under ``"omit"`` a case that lacks its median is NaN.

    References
    ----------
    Bosse, Gruson, Cori, van Leeuwen, Funk and Abbott (2022), https://arxiv.org/abs/2205.07090.

    Examples
    --------
    >>> pr.bias(pr.Quantiles([2, 4, 8], [0.25, 0.5, 0.75]), [3, 4, 9])
    array([ 0.5,  0. , -1. ])
    >>> pr.bias(pr.Ensemble([0, 2, 7, 9]), [1, 7])
    array([ 0.5 , -0.25])
    """
    omit = nan_policy == "omit"
    if isinstance(forecast, Ensemble):
        return forecast.evaluate_rank_formula(_compute_ensemble_bias, observed, omit=omit)
    if not isinstance(forecast, Quantiles):
        raise TypeError(
            f"bias takes Ensemble or Quantiles forecasts, not {type(forecast).__name__}; "
            "write 1 - 2 * pr.pit(forecast, observed)"
        )
    if not forecast.has_level(0.5):
        raise ValueError("the bias of quantiles needs the median, but levels lacks 0.5; add it")
    operands = forecast.get_operands(**get_memoized_tables(_build_level_tables, forecast.levels))
    operands.arrays["values"] = stop_gradient(operands.arrays["values"])
    min_count = forecast.get_min_count(omit=omit)
    y = stop_gradient(observed)
    return forecast.evaluate_formula(_compute_quantile_bias, y, operands, min_count=min_count)


def _build_level_tables(levels: Sequence[float]) -> dict[str, Sequence[float]]:
    is_median = [float(abs(level - 0.5) < MIN_LEVEL_SPACING) for level in levels]
    return {"levels": levels, "is_median": is_median}


def _compute_ensemble_bias(ops: Operations, **operands: Value) -> Value:
    below, tied, total = ensemble_ranks.count_ranks(ops, **operands)
    return (total - tied - 2 * below) / total


def _compute_quantile_bias(
    ops: Operations, observed: Value, values: Value, min_count: Value, **tables: Value
) -> Value:
    levels, is_median = tables["levels"], tables["is_median"]
    present = ~ops.isnan(values)
    median = ops.max(ops.where(present & (is_median > 0), values, -math.inf))
    under = ops.max(ops.where(values <= observed, levels, 0.0))
    over = ops.min(ops.where(values >= observed, levels, 1.0))
    level = ops.where(observed < median, under, ops.where(observed > median, over, 0.5))
    is_defined = (ops.sum(ops.to_float(present)) >= min_count) & ops.all(present | (is_median == 0))
    return ops.where(is_defined & ~ops.isnan(observed), 1 - 2 * level, math.nan)


class CaseDiagnostics(NamedTuple):
    """The NumPy arrays, with a value per forecast, from which `pr.report` assesses calibration."""

    pit: Array
    outcome: Array
    """The observation, or the index of its category."""
    error: Array
    """The forecast's mean or median, minus the outcome."""
    centre: Array
    spread: Array
    """The forecast's standard deviation or interquartile range, or NaN if unavailable.

    For a calibrated forecast, `pit` is independent of `spread` and `centre`.
    """


def _compute_pooled_moments(ops: Operations, observed: Value, members: Value) -> tuple[Value, ...]:
    """Return mean(members) - observed, and the mean and standard deviation of the pooled sample.

    The pooled sample is the members plus `observed`: a calibrated observation's rank is independent
    only of statistics that treat the observation like a member.
    """
    present = ~ops.isnan(members)
    errors, count = ops.where(present, members - observed, 0.0), ops.sum(ops.to_float(present))
    shift = ops.sum(errors) / (count + 1)
    deviations = ops.where(present, errors - shift, 0.0)
    spread = ops.sqrt((ops.sum(deviations * deviations) + shift * shift) / count)
    return ops.sum(errors) / count, observed + shift, spread


def _compute_category_indices(
    forecast: Bernoulli | Categorical, observed: Array
) -> tuple[Array, Array]:
    """Return the index of the observed category, and the expected index under the forecast."""
    outcome = to_host(as_array(forecast.encode_observed(observed), "observed"))
    if isinstance(forecast, Bernoulli):
        return outcome, to_host(as_array(forecast.parameters["p"], "p"))
    codes = np.array(forecast.codes)
    probabilities = np.moveaxis(to_host(forecast.probabilities), forecast.axis, -1)
    order = np.argsort(codes)
    indices = order[codes[order].searchsorted(outcome).clip(max=len(codes) - 1)]
    return np.where(np.isnan(outcome), np.nan, indices), probabilities @ np.arange(len(codes))


@score_function(public_name="report", lower_is_better=False)
@np.errstate(invalid="ignore", over="ignore")
def compute_diagnostics(
    forecast: Forecast, observed: Array, *, rng: Rng = None, one_hot: bool | None = False
) -> CaseDiagnostics:
    """Return each forecast's `CaseDiagnostics`, ignoring NaN ensemble members and quantiles."""
    if isinstance(forecast, Quantiles):
        values = to_host(forecast.values)
        forecast = Quantiles(values, forecast.levels, axis=forecast.axis).sort_values()
    pit_values = to_host(pit(forecast, observed, rng=rng, one_hot=False, nan_policy="omit"))
    spread: Array = math.nan
    if isinstance(forecast, (Bernoulli, Categorical)):
        outcome, centre = _compute_category_indices(forecast, observed)
        error = centre - outcome
    else:
        outcome = to_host(as_array(observed, "observed"))
        if isinstance(forecast, Ensemble) and forecast.weights is None:
            members = stop_gradient(forecast.get_members_and_weights()[0])
            operands, y = forecast.as_operands(members, None), stop_gradient(observed)
            moments = forecast.evaluate_formula(_compute_pooled_moments, y, operands)
            error, centre, spread = map(to_host, moments)
        else:
            levels = [0.25, 0.5, 0.75]
            if isinstance(forecast, Quantiles):
                levels = [min(forecast.levels, key=lambda p: abs(p - level)) for level in levels]
            low, centre, high = map(to_host, forecast.compute_quantiles(levels, 0, omit=True))
            error, spread = centre - outcome, high - low
            # To be independent of the PIT, an ensemble's `centre` and `spread` must treat the
            # observation as a member. That is undefined for weighted members, so use NaN.
            if isinstance(forecast, Ensemble):
                centre = spread = math.nan
    fields = (np.broadcast_to(a, pit_values.shape) for a in (outcome, error, centre, spread))
    return CaseDiagnostics(pit_values, *fields)
