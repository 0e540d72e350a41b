"""The report on a forecast of plain or labelled arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from properly import text
from properly.arrays.host import to_host
from properly.arrays.libraries import is_tensor
from properly.arrays.operands import as_array
from properly.arrays.pandas_alignment import Index, rank_dates
from properly.arrays.shapes import Shape, can_broadcast_to
from properly.calibration.pit import CaseDiagnostics, compute_diagnostics
from properly.engines.ir import Operations, Value
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import LabelledForecastBase, get_member_count
from properly.forecasts.levels import read_levels
from properly.forecasts.quantiles import Quantiles
from properly.reports.assessment import assess
from properly.reports.crossings import mark_crossings
from properly.reports.evidence import Evidence, Flat, Form
from properly.reports.findings import amount
from properly.reports.results import Report
from properly.scores.categories import brier_score
from properly.scores.crps import crps
from properly.scores.decompositions import crps_decomposition, decomposition
from properly.scores.decorator import score_function
from properly.scores.density import log_score
from properly.scores.monte_carlo import monte_carlo_error
from properly.scores.quantiles import wis

DETAILED_VALUES = 500_000
"""Past this many members in all, the slower details rest on a sample of the cases."""


def form_of(forecast: Any) -> Form:
    """Describe a plain or labelled forecast."""
    labelled = isinstance(forecast, LabelledForecastBase)
    kind = forecast.forecast_type if labelled else type(forecast)
    if kind is Ensemble:
        return Form(members=get_member_count(forecast))
    if kind is Quantiles:
        return Form(
            levels=tuple(
                sorted(read_levels(forecast.arguments["levels"] if labelled else forecast.levels))
            )
        )
    if issubclass(kind, Categorical):
        size = (
            forecast.arguments["probabilities"].sizes[forecast.dim]
            if labelled
            else len(forecast.categories)
        )
        return Form(categories=size)
    return Form(categories=2, is_event=True) if issubclass(kind, Bernoulli) else Form()


def _error_of_mean(ops: Operations, law: DistributionImpl, y: Value) -> Value:
    error, variance = law.moments(ops, y)
    return ops.where(variance < math.inf, error, math.nan)


@score_function(unit_exponent=1, lower_is_better=False)
def mean_error(forecast: Distribution, observed: Any) -> Any:
    """Return the mean less the outcome. A skewed forecast's median errs even if it is perfect."""
    return forecast.evaluate_impl(_error_of_mean, observed)


def scores_of(
    forecast: Any, observed: Any, form: Form, fair: bool | float | None, one_hot: bool | None
) -> dict[str, Any]:
    """Return the scores that suit a form, the main one first, and any better mean error."""
    if form.levels:
        return {"wis": wis(forecast, observed)}
    if form.categories:
        return {
            "brier": brier_score(forecast, observed, one_hot=one_hot),
            "log_score": log_score(forecast, observed, one_hot=one_hot),
        }
    found = {"crps": crps(forecast, observed, fair=fair, nan_policy="omit")}
    if not form.members and getattr(forecast, "has_density", True):
        found["log_score"] = log_score(forecast, observed)
    kind = forecast.forecast_type if isinstance(forecast, LabelledForecastBase) else type(forecast)
    if issubclass(kind, Distribution) and not issubclass(kind, SymmetricFamily):
        found["mean_error"] = mean_error(forecast, observed)
    return found


def add_details(report: Report, forecast: Any, observed: Any, fair: bool | float | None) -> None:
    """Add an ensemble's Monte Carlo error and decomposition, or an event's decomposition."""
    if isinstance(forecast, Bernoulli):
        report.details["decomposition"] = parts = decomposition(
            forecast, observed, nan_policy="omit"
        )
        report.notes.append(
            f"The Brier score is miscalibration {parts[1]:.3g}, less discrimination "
            f"{parts[2]:.3g}, plus uncertainty {parts[3]:.3g}."
        )
    if not isinstance(forecast, Ensemble) or forecast.weights is not None:
        return
    members, y = (
        to_host(forecast.get_members_and_weights()[0]),
        to_host(as_array(observed, "observed")),
    )
    size, shape = members.shape[-1], np.broadcast_shapes((1,), members.shape[:-1], y.shape)
    cases = math.prod(shape)
    count = min(cases, max(1, DETAILED_VALUES // size))
    picks = (
        np.arange(cases)
        if count == cases
        else np.random.default_rng(0).choice(cases, count, replace=False)
    )
    at = np.unravel_index(np.sort(picks), shape)
    members, y = np.broadcast_to(members, (*shape, size))[at], np.broadcast_to(y, shape)[at]
    whole = np.isfinite(members).all(1) & np.isfinite(y)
    if size < 3 or not whole.any():
        return
    sample = Ensemble(members[whole], axis=1), y[whole]
    report.details["monte_carlo"] = noise = monte_carlo_error(*sample, fair=fair)
    report.details["decomposition"] = split = crps_decomposition(*sample, fair=fair)
    is_whole, needed = count == cases, ""
    basis = "the CRPS" if whole.all() and is_whole else f"the CRPS of {whole.sum():,} of the cases"
    if is_whole and noise.standard_error > noise.score / 100 > 0:
        needed = f"; {noise.members_needed(noise.score / 100):,} members would make that 1%"
    report.notes += [
        f"Other draws would move {basis} by about {amount(noise.standard_error)}{needed}.",
        f"With cases weighted alike, {basis} is reliability {split[1]:.3g}, less resolution "
        f"{split[2]:.3g}, plus uncertainty {split[3]:.3g}, less {abs(split[4]):.3g} for its size.",
    ]


def estimator_note(form: Form, fair: bool | float | None) -> list[str]:
    """Name an ensemble's estimator."""
    note = f"The CRPS of {form.members:,} members is by the {text.format_estimator(fair)}."
    return [note] * bool(form.members)


def check_weights(weights: Flat) -> Flat:
    """Return case weights, which must be usable."""
    if not ((weights >= 0) & (weights < math.inf)).all():
        raise ValueError("weights must be finite and not negative")
    return weights


def _flat(values: Any, shape: Shape, name: str) -> Flat:
    array = to_host(values) if is_tensor(values) else np.asarray(values)
    if not can_broadcast_to(array.shape, shape):
        raise ValueError(
            f"{name} has shape {array.shape}; pass a value for each case, in shape {shape}"
        )
    return np.broadcast_to(array, shape).ravel()


def named_covariates(by: Any) -> dict[str, Any]:
    """Return one array, a dict of them, or a frame's columns, by name."""
    if by is None or isinstance(by, Mapping):
        return {str(name): values for name, values in (by or {}).items()}
    if hasattr(by, "columns"):
        return {str(name): by[name] for name in by.columns}
    return {str(getattr(by, "name", None) or "group"): by}


def report_on_arrays(
    forecast: Any,
    observed: Any,
    *,
    by: Any,
    time_axis: int | None,
    weights: Any,
    fair: bool | float | None,
    rng: Any,
    one_hot: bool | None,
    indexes: Sequence[Index] = (),
) -> Report:
    """See `report`. `indexes` has the pandas labels of the case axes."""
    diagnosis, form = (
        compute_diagnostics(forecast, observed, rng=rng, one_hot=one_hot),
        form_of(forecast),
    )
    shape, dates, places = diagnosis.pit.shape, None, None
    if time_axis is not None:
        axis = normalize_axis_index(time_axis, len(shape), "time_axis")
        ranks = rank_dates(indexes, shape, axis)
        dates = _flat(ranks, shape, "")
        others = (*shape[:axis], 1, *shape[axis + 1 :])
        if ranks.max(initial=-1) + 1 == ranks.size:  # Repeated dates leave the locations unknown.
            places = _flat(np.arange(math.prod(others)).reshape(others), shape, "")
    evidence = Evidence(
        form,
        {
            name: to_host(values).ravel()
            for name, values in scores_of(forecast, observed, form, fair, one_hot).items()
        },
        CaseDiagnostics(*(part.ravel() for part in diagnosis)),
        lambda at: str([*map(int, np.unravel_index(at, shape))]),
        {
            name: _flat(values, shape, f"by[{name!r}]")
            for name, values in named_covariates(by).items()
        },
        dates,
        places,
        None if weights is None else check_weights(_flat(weights, shape, "weights").astype(float)),
        crossed=mark_crossings(forecast, observed).ravel() if form.levels else None,
    )
    report = assess(evidence)
    report.notes += estimator_note(form, fair)
    add_details(report, forecast, observed, fair)
    return report
