"""The public `compare`: align and score several forecasts, then test their differences."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from properly.arrays.host import to_float, to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.arrays.pandas_alignment import rank_dates
from properly.arrays.random import FIXED_SEED, Rng, as_numpy_generator
from properly.arrays.validation import as_number
from properly.comparison.inference import Floats
from properly.comparison.paired import check_models, compare_scores
from properly.comparison.results import Comparison
from properly.forecasts.base import Forecast
from properly.forecasts.categorical import check_category_orders
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.external import is_external_distribution
from properly.forecasts.labelled import LabelledForecastBase, check_no_dims, is_labelled
from properly.labelled.indexed import IndexedForecast, align_forecasts
from properly.scores.crps import crps


def as_confidence_level(level: object) -> float:
    """Return `level` as a float, or raise an error unless it is strictly between 0 and 1."""
    return as_number(level, "level", lambda x: 0 < x < 1, "between 0 and 1, such as 0.95 for 95%")


def compare(
    forecasts: Mapping[str, Any],
    observed: Array | None = None,
    *,
    score: Callable[..., Array] = crps,
    time_axis: int | None = None,
    time_dim: Hashable | None = None,
    baseline: str | None = None,
    level: float = 0.95,
    rng: Rng = None,
    **options: Any,
) -> Comparison:
    """Rank models, and test each difference between them.

    Parameters
    ----------
    forecasts
        A dict from model name to forecast, all for the same cases. If `observed` is None, the dict
        holds per-case scores instead. A case with a NaN score is omitted from that model's tests.
    observed
        As for `crps`.
    score
        Called as ``score(forecast, observed, **options)``. Lower must be better.
    time_axis
        The axis of the scores along which the dates increase. Tests then allow for any correlation
        within a date, and for correlation between nearby dates. If None, the cases are assumed
        independent. If pandas objects label that axis with dates, ISO 8601 text or numbers, the
        labels set the order, and cases with equal labels share a date.
    time_dim
        For DataArrays, the time dimension, instead of `time_axis`. The scores are loaded in memory.
    baseline
        The name of a model. If given, the other models are tested only against that model.
    level
        The confidence level of the intervals and of the model confidence set.
    rng
        As for `pit`, but the default is a fixed seed. Only the confidence set is randomised.

    Returns
    -------
    Comparison
        With fewer than 12 dates, the result has score differences but no intervals or p-values.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=(60, 10))
    >>> result = pr.compare({"right": pr.Normal(0, 1), "wide": pr.Normal(0, 2)}, y, time_axis=0)
    >>> result.models[0].model, result.pairs[0].p_value < 0.001
    ('right', True)
    """
    if not isinstance(forecasts, Mapping):
        raise TypeError(
            f"forecasts must be a dict from each model's name to its forecast, not a "
            f'{type(forecasts).__name__}; write pr.compare({{"a": first, "b": second}}, observed)'
        )
    names, level = [str(name) for name in forecasts], as_confidence_level(level)
    baseline = None if baseline is None else str(baseline)
    check_models(names, baseline)
    models, indexes = [*forecasts.values()], cast("tuple[Any, ...]", ())
    if observed is None and (options or any(map(_is_forecast, models))):
        raise TypeError("forecasts need their observations; write pr.compare(forecasts, observed)")
    if not any(map(is_labelled, (*models, observed))):
        by_name = {f"the model {name!r}": model for name, model in zip(names, models, strict=True)}
        bound_options = score.keywords if isinstance(score, functools.partial) else {}
        one_hot = (bound_options | options).get("one_hot")
        models, observed, aligned_options, indexes = align_forecasts(
            by_name, observed, options | {"one_hot": one_hot}
        )
        options = {name: aligned_options[name] for name in options}
        check_category_orders(dict(zip(names, models, strict=True)), observed, one_hot)
    results = [f if observed is None else score(f, observed, **options) for f in models]
    if any(map(is_labelled, results)):
        from properly.labelled.apply import align_scores  # Imports xarray.

        if time_axis is not None:
            raise TypeError('xarray objects need time_dim instead of time_axis, as time_dim="time"')
        results, time_axis = align_scores(dict(zip(names, results, strict=True)), time_dim)
    else:
        check_no_dims(time_dim, "time_dim")
    scores, shape = _stack_scores(names, results)
    dates = None
    if time_axis is not None:
        axis = normalize_axis_index(time_axis, len(shape), "time_axis")
        dates = np.broadcast_to(rank_dates(indexes, shape, axis), shape).ravel()
    generator = as_numpy_generator(FIXED_SEED if rng is None else rng)
    result = compare_scores(names, scores, dates, baseline=baseline, level=level, rng=generator)
    if observed is None:
        return result
    has_ensemble = any(getattr(f, "forecast_type", type(f)) is Ensemble for f in models)
    note = f"The score is {_describe_score(score, options, has_ensemble)}."
    return dataclasses.replace(result, notes=[note, *result.notes])


def _is_forecast(value: object) -> bool:
    forecast_types = (Forecast, LabelledForecastBase, IndexedForecast)
    return isinstance(value, forecast_types) or is_external_distribution(value)


def _stack_scores(names: list[str], results: list[Array]) -> tuple[Floats, tuple[int, ...]]:
    """Return `results` as a float64 matrix with one flattened row each, and their common shape."""
    rows = []
    for name, result in zip(names, results, strict=True):
        rows.append(to_float(to_host(as_array(result, f"the scores of {name!r}")), np.dtype(float)))
        if rows[-1].shape != rows[0].shape or not rows[0].size:
            raise ValueError(
                f"{name!r} has scores of shape {rows[-1].shape}, and {names[0]!r} of shape "
                f"{rows[0].shape}; give all models the same cases, at least one, with NaN for "
                "missing scores"
            )
    return np.stack(rows).reshape(len(rows), -1), rows[0].shape


def _describe_score(
    score: Callable[..., Array], options: dict[str, object], has_ensemble: bool
) -> str:
    """Format `score` and its scalar `options` as a call, such as "crps(fair=True)".

    If `has_ensemble`, the option `fair` is shown even if it has its default value.
    """
    fair = inspect.signature(score).parameters.get("fair")
    if has_ensemble and fair is not None:
        options = {"fair": True if fair.default is None else fair.default} | options
    name = getattr(getattr(score, "func", score), "__name__", type(score).__name__)
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items() if np.isscalar(value))
    return f"{name}({keywords})" if keywords else name
