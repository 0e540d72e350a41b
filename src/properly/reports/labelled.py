"""The report on a forecast of DataArrays."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from properly.calibration.pit import CaseDiagnostics, compute_diagnostics
from properly.labelled import conventions
from properly.labelled.alignment import align_array
from properly.reports import arrays
from properly.reports.assessment import assess
from properly.reports.crossings import mark_crossings
from properly.reports.evidence import Evidence, Flat
from properly.reports.results import Report
from properly.scores.decorator import strip_labels

MOST_CASES = 50_000_000
_MOST_LOADED = 20_000_000


def _flat(values: Any, model: xr.DataArray, name: str) -> Flat:
    if not isinstance(values, xr.DataArray) or {*values.dims} - {*model.dims}:
        raise ValueError(f"{name} must be a DataArray over some of the dimensions {model.dims}")
    return np.ravel(align_array(model, values, name).variable.set_dims(dict(model.sizes)).values)


def _time_of(model: xr.DataArray, given: Hashable | None) -> Hashable | None:
    if given is not None:
        return conventions.as_dims(
            [given], [*dict.fromkeys([*model.dims, *model.coords])], "time_dim"
        )[0]
    names = [name for name in (*model.coords, *model.dims) if model[name].ndim]
    return (
        "valid_time"
        if "valid_time" in names
        else conventions.find_by_role(model, conventions.TIMES, names)
        or conventions.find_by_role(model, conventions.STARTS, names)
    )


def _dates_and_places(
    model: xr.DataArray, time: Hashable | None
) -> tuple[Flat | None, Flat | None]:
    if time is None:
        return None, None
    times = model[time].variable
    codes = np.unique(times.values, return_inverse=True)[1].reshape(times.shape)
    others = {dim: size for dim, size in model.sizes.items() if dim not in times.dims}
    numbers = np.arange(math.prod(others.values())).reshape(*others.values() or [()])
    return _flat(xr.DataArray(codes, dims=times.dims), model, ""), _flat(
        xr.DataArray(numbers, dims=[*others]), model, ""
    )


def _add_drawings(report: Report, name: str, scores: xr.DataArray, weights: Any) -> None:
    place = [
        conventions.find_by_role(scores, role, scores.dims)
        for role in (conventions.LATITUDES, conventions.LONGITUDES)
    ]
    if None not in place and min(scores.sizes[dim] for dim in place) > 1:
        report.drawn["map"] = scores.mean(
            [d for d in scores.dims if d not in place], keep_attrs=True
        ).rename(name)
    if (
        lead := conventions.find_by_role(scores, conventions.LEADS, scores.dims)
    ) is not None and scores.sizes[lead] > 1:
        averaged = (
            scores
            if weights is None
            else scores.weighted(xr.DataArray(align_array(scores, weights, "weights").variable))
        )
        report.drawn["by_lead"] = averaged.mean(
            [d for d in scores.dims if d != lead], keep_attrs=True
        )


def report_on_labelled(
    forecast: Any,
    observed: Any,
    *,
    by: Any,
    time_dim: Hashable | None,
    weights: Any,
    fair: bool | float | None,
    rng: Any,
    one_hot: bool | None,
) -> Report:
    """See `report`."""
    diagnosis, form = (
        compute_diagnostics(forecast, observed, rng=rng, one_hot=one_hot),
        arrays.form_of(forecast),
    )
    if diagnosis.pit.size > MOST_CASES:
        raise ValueError(
            f"a report holds some numbers for each case, and takes at most {MOST_CASES:,} cases, "
            f"but there are {diagnosis.pit.size:,}; select some leads or a region"
        )
    scores = arrays.scores_of(forecast, observed, form, fair, one_hot)
    crossings = {"crossed": mark_crossings(forecast, observed)} if form.levels else {}
    loaded = xr.Dataset({**scores, **diagnosis._asdict(), **crossings}).compute()
    main = next(iter(scores))
    model, time = loaded[main], _time_of(loaded[main], time_dim)
    if by is None or isinstance(by, (str, list, tuple)):
        usual = [
            conventions.find_by_role(model, role, model.dims)
            for role in (conventions.LEADS, conventions.LATITUDES, conventions.LONGITUDES)
        ]
        names = conventions.as_dims(
            filter(None, usual) if by is None else by, [*model.dims, *model.coords], "by"
        )
        by = {name: model[name] for name in names}

    def name_of(at: int) -> str:
        place = zip(model.dims, np.unravel_index(at, model.shape), strict=True)
        return f"[{', '.join(f'{dim}={model[dim].to_index()[index]}' for dim, index in place)}]"

    units = "" if form.categories else model.attrs.get("units", "")
    report = assess(
        Evidence(
            form,
            {name: loaded[name].values.ravel() for name in scores},
            CaseDiagnostics(*(loaded[name].values.ravel() for name in CaseDiagnostics._fields)),
            name_of,
            {
                name: _flat(values, model, f"by[{name!r}]")
                for name, values in arrays.named_covariates(by).items()
            },
            *_dates_and_places(model, time),
            None if weights is None else arrays.check_weights(_flat(weights, model, "weights")),
            "" if units == "1" else units,
            loaded["crossed"].values.ravel() if crossings else None,
        )
    )
    report.notes += [f"The dates are those of {time}."] * (
        time is not None
    ) + arrays.estimator_note(form, fair)
    if (form.members or form.is_event) and model.size * max(form.members, 1) <= _MOST_LOADED:
        arrays.add_details(report, *strip_labels(forecast, observed), fair)
    _add_drawings(report, main, model, weights)
    return report
