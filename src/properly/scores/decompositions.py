"""Decompositions of a mean score into miscalibration, discrimination and uncertainty."""

import contextvars
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.arrays.shapes import get_score_shape, split_into_chunks
from properly.arrays.validation import NanPolicy, warn_omitted_cases
from properly.engines.cpu.threads import disable_threading, get_num_threads, run_tasks
from properly.engines.primitives.sort.primitive import sort_members
from properly.forecasts.base import Forecast
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import check_has_cases, is_labelled
from properly.labelled.indexed import align_arguments
from properly.scores.categories import brier_score, compute_exceedance
from properly.scores.crps import crps
from properly.scores.decorator import score_function, strip_labels
from properly.scores.estimators import resolve_fair_fraction
from properly.scores.quantiles import quantile_score

type Floats = NDArray[np.float64]

_CHUNK_ELEMENTS = 1 << 16


class Hersbach(NamedTuple):
    """A mean CRPS, split as `score = reliability - resolution + uncertainty + ensemble_size`."""

    score: float
    reliability: float
    resolution: float
    uncertainty: float
    ensemble_size: float
    """The unbiased (``fair=True``) mean CRPS minus the empirical one; 0 with ``fair=False``."""


class Decomposition(NamedTuple):
    """The terms of `score = miscalibration - discrimination + uncertainty + ensemble_size`."""

    score: float
    miscalibration: float
    discrimination: float
    uncertainty: float
    ensemble_size: float


@score_function(forecast_type=Ensemble, reduces_cases=True)
def crps_decomposition(
    forecast: Ensemble,
    observed: Array,
    *,
    fair: bool | float | None = None,
    nan_policy: NanPolicy = None,
) -> Hersbach:
    """Split an ensemble's mean CRPS into reliability, resolution and uncertainty.

    Parameters
    ----------
    forecast
        An `Ensemble` without member weights.
    observed, fair
        As for `crps`.
    nan_policy
        ``"omit"`` leaves out each case with a missing value, and issues a `LeftOutWarning`. The
        default is as for `crps`.

    References
    ----------
    Hersbach (2000), https://doi.org/10.1175/1520-0434(2000)015<0559:DOTCRP>2.0.CO;2.

    Examples
    --------
    >>> pr.crps_decomposition(pr.Ensemble([[0, 2], [4, 6]], axis=1), [1, 5], fair=False)
    Hersbach(score=0.5, reliability=0.0, resolution=0.5, uncertainty=1.0, ensemble_size=0.0)
    """
    forecast, observed = strip_labels(forecast, observed)
    omit = nan_policy == "omit"
    if forecast.weights is not None:
        raise ValueError("the decomposition takes members of equal weight; resample them first")
    fair = resolve_fair_fraction(fair, weighted=False)
    members = forecast.get_members_and_weights()[0]
    y = _to_numpy(observed)
    forecast.check_observed_shape(y.shape)
    shape, member_count = get_score_shape(forecast.shape, y.shape) or (1,), members.shape[-1]
    members = np.broadcast_to(_to_numpy(members), (*shape, member_count))
    y = np.broadcast_to(y.astype(float, copy=False), shape)
    check_has_cases(y, "the input")
    below, above, outliers = _compute_bin_lengths(members, y)
    if not np.isfinite(below + above).all():
        scores = crps(forecast, observed, nan_policy="propagate" if omit else nan_policy)
        if (is_valid := _select_valid_cases(np.atleast_1d(_to_numpy(scores)), omit=omit)) is None:
            return Hersbach(*[math.nan] * 5)
        y = y[is_valid]
        below, above, outliers = _compute_bin_lengths(members[is_valid], y)
    # For each bin between sorted members, `widths` is its mean width and `frequency` is the
    # fraction of that width above the observation (g and o in Hersbach, 2000). In the two unbounded
    # outer bins, both are derived from `outliers`, the fractions of observations below and above
    # all members.
    with np.errstate(invalid="ignore"):
        widths = below + above
        frequency = np.nan_to_num(above / widths)
        widths[[0, -1]] = np.nan_to_num(widths[[0, -1]] / outliers)
        frequency[[0, -1]] = abs([0, 1] - outliers)
    p = np.arange(member_count + 1) / member_count
    reliability = widths @ (frequency - p) ** 2
    potential = widths @ (frequency * (1 - frequency))
    size_term = -fair * (below + above) @ (p * (1 - p)) / max(member_count - 1, 1)
    ranks = np.arange(1, y.size) / y.size
    uncertainty = np.diff(np.sort(y, axis=None)) @ (ranks * (1 - ranks))
    score = max(below @ p**2 + above @ (1 - p) ** 2 + size_term, 0)
    parts = score, reliability, uncertainty - potential, uncertainty, size_term
    return Hersbach(*(float(part) + 0.0 for part in parts))


@score_function(reduces_cases=True, example_type=Bernoulli)
def decomposition(
    forecast: Forecast,
    observed: Array,
    *,
    threshold: Array | None = None,
    level: float | None = None,
    fair: bool | float = False,
    nan_policy: NanPolicy = None,
) -> Decomposition:
    """Split a mean Brier or quantile score by isotonic regression, which needs no bins.

    Miscalibration is the score's decrease under the best non-decreasing transformation of the
    forecasts. Uncertainty is the score of the best constant forecast. Discrimination is the
    uncertainty minus the score of the transformed forecasts.

    Parameters
    ----------
    forecast, observed, nan_policy
        As for `quantile_score` if `level` is given, and otherwise as for `brier_score`.
    threshold, fair
        As for `brier_score`. A `Bernoulli` needs no threshold.
    level
        As for `quantile_score`.

    References
    ----------
    Dimitriadis, Gneiting and Jordan (2021), https://doi.org/10.1073/pnas.2016191118.

    Examples
    --------
    >>> pr.decomposition(pr.Bernoulli([0.25, 0.25, 0.75, 0.75]), [0, 0, 1, 1])[:4]
    (0.0625, 0.0625, 0.25, 0.25)
    """
    forecast, observed, threshold = strip_threshold_labels(forecast, observed, threshold)
    predicted, y, scores = compute_point_forecasts(forecast, observed, threshold, level, nan_policy)
    check_has_cases(scores, "the input")
    if (is_valid := _select_valid_cases(scores, omit=nan_policy == "omit")) is None:
        return Decomposition(*[math.nan] * 5)
    if not is_valid.all():
        predicted, y, scores = predicted[is_valid], y[is_valid], scores[is_valid]
    total = empirical = scores.mean()
    if level is None:
        recalibrated, constant = _compute_recalibrated_brier_scores(predicted, y)
        if fair:
            score = partial(brier_score, threshold=threshold, fair=fair, nan_policy=nan_policy)
            total = np.ravel(_to_numpy(score(forecast, observed)))[is_valid].mean(dtype=float)
    else:
        fitted = fit_isotonic_quantiles(predicted, y, level)
        recalibrated = quantile_score(Normal(fitted, 0), y, level=level).mean()
        best_constant = np.quantile(y, level, method="inverted_cdf")
        constant = quantile_score(Normal(best_constant, 0), y, level=level).mean()
    parts = total, empirical - recalibrated, constant - recalibrated, constant, total - empirical
    return Decomposition(*map(float, parts))


def strip_threshold_labels(
    forecast: object, observed: Array, threshold: Array
) -> tuple[Forecast, Array, Array]:
    """Return the three arguments aligned by their pandas or xarray labels, and without labels."""
    if not (is_labelled(forecast) or is_labelled(observed)):
        forecast, observed, options = align_arguments(forecast, observed, {"threshold": threshold})
        threshold = options["threshold"]
    if is_labelled(threshold) and is_labelled(observed):
        from properly.labelled.alignment import align_array
        from properly.labelled.apply import get_single_variable

        forecast, observed = get_single_variable(forecast, observed)
        threshold = threshold[observed.name] if hasattr(threshold, "data_vars") else threshold
        if {*threshold.dims} - {*observed.dims}:
            raise ValueError(f"threshold.dims must be a subset of observed.dims, {observed.dims}")
        variable = align_array(observed, threshold, "threshold").variable
        data = variable.set_dims(dict(observed.sizes)).data
        threshold = strip_labels(forecast, observed.copy(data=data))[1]
    return (*strip_labels(forecast, observed), threshold)


def compute_point_forecasts(
    forecast: Forecast,
    observed: Array,
    threshold: Array | None,
    level: float | None,
    nan_policy: NanPolicy,
) -> list[Floats]:
    """Return three 1-D arrays with one value per observation: prediction, outcome and score.

    If `level` is given, these are the forecast's quantile, `observed` and the quantile score.
    Otherwise they are the event's probability, its 0/1 indicator and the Brier score.
    """
    if level is not None:
        if threshold is not None:
            raise TypeError("pass threshold for the Brier score or level for a quantile, not both")
        scores = quantile_score(forecast, observed, level=level, nan_policy=nan_policy)
        [predicted], y = forecast.compute_quantiles([level], 0, omit=nan_policy == "omit"), observed
    elif threshold is None and not isinstance(forecast, Bernoulli):
        raise TypeError("no score is selected; pass threshold= (Brier) or level= (quantile)")
    else:
        score = partial(brier_score, forecast, threshold=threshold, nan_policy=nan_policy)
        scores = score(observed)
        if isinstance(forecast, Bernoulli):
            predicted, y = forecast.parameters["p"], observed
        else:  # The Brier score of an observation of -inf is the event's probability squared.
            predicted, y = score(-math.inf) ** 0.5, compute_exceedance(observed, threshold)
    arrays = np.broadcast_arrays(*map(_to_numpy, (predicted, y, scores)))
    return [np.ravel(array).astype(float, copy=False) for array in arrays]


def _to_numpy(array: Array) -> NDArray[Any]:
    return to_host(as_array(array, "observed"))


def _select_valid_cases(scores: NDArray[Any], *, omit: bool) -> NDArray[np.bool_] | None:
    """Return a mask of the non-NaN `scores`, or None if all are NaN or, without `omit`, any is."""
    is_valid = ~np.isnan(scores)
    if omit:
        warn_omitted_cases(int((~is_valid).sum()), is_valid.size, "they have a missing value")
    if np.isinf(scores).any():
        raise ValueError("a score is infinite, so the mean cannot be decomposed; drop that case")
    return is_valid if is_valid.any() and (omit or is_valid.all()) else None


def _compute_bin_lengths(members: NDArray[Any], y: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean length below `y` and above `y` of each bin that the sorted `members` define.

    m members split the real line into m + 1 bins. The two arrays are alpha and beta in Hersbach
    (2000). A third array holds the fractions of `y` below all members and above all members.
    """
    member_count, context = members.shape[-1], contextvars.copy_context()
    chunks = split_into_chunks(y.shape, max(1, _CHUNK_ELEMENTS // member_count))
    sums = np.zeros(2 * member_count + 2)

    def process_chunk(index: int) -> Floats:
        return context.copy().run(_sum_rank_errors, members[chunks[index]], y[chunks[index]])

    with np.errstate(invalid="ignore"):
        run_tasks(process_chunk, len(chunks), get_num_threads(), sums.__iadd__)
        means = sums / y.size
        below, above = np.zeros((2, member_count + 1))
        below[1:], above[:-1] = -means[:member_count], means[member_count:-2]
        below[1:-1] += means[1:member_count]
        above[1:-1] -= means[member_count:-3]
    return below, above, means[-2:]


def _sum_rank_errors(members: NDArray[Any], y: Floats) -> Floats:
    """Return 2m + 2 sums over all observations `y`, for ensembles of m `members`.

    With e = sorted members - y, the summed values are min(e, 0) for each rank, max(e, 0) for each
    rank, whether y is below all members, and whether y is above all members.
    """
    with disable_threading(), np.errstate(invalid="ignore"):
        errors = sort_members(members, None)[0].astype(float, copy=False)
        errors -= y[..., None]
        errors = errors.reshape(-1, members.shape[-1])
        outliers = np.count_nonzero(errors[:, 0] > 0), np.count_nonzero(errors[:, -1] < 0)
        negative = np.minimum(errors, 0)
        errors -= negative
        return np.concatenate([np.einsum("ij->j", negative), np.einsum("ij->j", errors), outliers])


def fit_isotonic_means(predicted: Floats, observed: Floats) -> Floats:
    """Return the isotonic regression of `observed` on `predicted`: one fitted value per case."""
    _, groups, counts = np.unique(predicted, return_inverse=True, return_counts=True)
    return _fit_isotonic_regression(np.bincount(groups, observed), counts)[groups]


def fit_isotonic_quantiles(predicted: Floats, observed: Floats, level: float) -> Floats:
    """Return the isotonic regression of `observed` on `predicted` under the pinball loss.

    A fitted quantile exceeds t exactly where the isotonic regression of `observed > t` exceeds
    `1 - level`. So a bisection over t, among the unique observations, fits all cases together.
    """
    _, groups, counts = np.unique(predicted, return_inverse=True, return_counts=True)
    values = np.unique(observed)
    low, high = np.zeros(len(counts), int), np.full(len(counts), len(values) - 1)
    while (active := low < high).any():
        middle = (low + high) // 2
        # Each group of equal `predicted` values has its own search range, `low` to `high`. The
        # offset grows by 2 wherever the range changes, so the isotonic fit cannot pool different
        # ranges.
        offsets = 2.0 * np.append(0, np.diff(low) > 0).cumsum()
        exceeding = np.bincount(groups, observed > values[middle[groups]])
        is_above = (
            _fit_isotonic_regression(exceeding + offsets * counts, counts) - offsets > 1 - level
        )
        low = np.where(active & is_above, middle + 1, low)
        high = np.where(active & ~is_above, middle, high)
    return np.asarray(values[low[groups]])


def _compute_recalibrated_brier_scores(predicted: Floats, outcomes: Floats) -> tuple[float, float]:
    """Return the mean Brier scores of two forecasts of the 0/1 `outcomes`.

    The first is the isotonic regression of `outcomes` on `predicted`. The second is the constant
    `outcomes.mean()`.
    """
    # Non-negative floats sort like their bit patterns, so each key drops the sign bit of
    # `predicted` and stores `outcomes == 0` in its lowest bit. Outcomes of 1 then sort first among
    # equal `predicted` values, which forces the isotonic regression to fit one value to all of
    # them.
    keys = predicted.view(np.uint64) << 1
    keys |= outcomes == 0
    keys.sort()
    is_non_event = keys.astype(np.uint8) & 1
    # The isotonic fit can increase only where an outcome of 0 is followed by an outcome of 1.
    starts = np.append(0, np.flatnonzero(is_non_event[:-1] > is_non_event[1:]) + 1)
    counts = np.diff(starts, append=len(keys))
    event_counts = counts - np.add.reduceat(is_non_event, starts, dtype=np.int64)
    fitted, base_rate = (
        _fit_isotonic_regression(event_counts, counts),
        event_counts.sum() / len(keys),
    )
    return float(counts @ (fitted * (1 - fitted)) / len(keys)), float(base_rate * (1 - base_rate))


def _fit_isotonic_regression(sums: NDArray[np.number], counts: NDArray[np.integer]) -> Floats:
    from scipy.optimize import isotonic_regression

    return np.asarray(isotonic_regression(sums / counts, weights=counts).x)
