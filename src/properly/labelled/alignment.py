"""Alignment of xarray objects: by coordinate, by valid time, and by the variables of a Dataset.

A forecast's valid time is its start time plus its lead (how far ahead it predicts). Labels that
cannot be matched cause an error or a warning, and are never dropped silently.
"""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from properly.arrays.libraries import Array
from properly.arrays.validation import warn_omitted_cases
from properly.forecasts.labelled import LabelledForecastBase
from properly.labelled import conventions, coordinates
from properly.labelled.chunks import Dims, is_any_lazy, to_broadcastable_array
from properly.labelled.conventions import LEADS, STARTS, TIMES, find_by_role, has_role
from properly.labelled.coordinates import Variable, format_labels, has_dates, has_equal_indexes
from properly.text import format_count, format_list

type Arguments = dict[str, Any]

VALID_TIME = "valid_time"

_MONTHS_PER_UNIT = {"month": 1, "year": 12}
_SECONDS_PER_UNIT = {
    "second": 1,
    "s": 1,
    "minute": 60,
    "min": 60,
    "hour": 3600,
    "h": 3600,
    "hr": 3600,
    "day": 86400,
    "d": 86400,
    "week": 604800,
}
_RUN_SPECIFIC_ROLES = (conventions.MEMBERS, LEADS, STARTS)
"""Name groups of coordinates that may differ between a forecast and its observation."""


def _build_mismatch_error(
    name: Hashable, expected: Array, actual: Array, argument: str, advice: str
) -> ValueError:
    expected, actual = np.asarray(expected), np.asarray(actual)
    return ValueError(
        f"along {name!r} the forecast has {format_labels(expected)}, but {argument} has "
        f"{format_labels(actual)}{coordinates.format_type_mismatch(expected, actual)}; {advice}"
    )


def _find_indexer(
    template: xr.DataArray, array: xr.DataArray, dim: Hashable, argument: str
) -> NDArray[np.intp] | slice | int | None:
    """Return the `isel` indexer that orders `dim` of `array` like `template`. None if in order."""
    expected, actual = template.coords.variables[dim].values, array.coords.variables[dim].values
    if expected.dtype.kind == actual.dtype.kind and coordinates.has_equal_labels(expected, actual):
        return None
    is_circular = has_role(template, dim, conventions.LONGITUDES)
    indices = coordinates.find_labels(np.atleast_1d(expected), actual, dim, circular=is_circular)
    if not expected.ndim and indices[0] >= 0:
        return int(indices[0])
    is_time = has_dates(expected) or has_role(template, dim, STARTS)  # `array` may have more times.
    if (indices < 0).any() or (len(expected) != len(actual) and not is_time):
        advice = "select the same labels from both with .sel, or regrid one"
        raise _build_mismatch_error(dim, expected, actual, argument, advice)
    return coordinates.as_indexer(indices)


def _check_non_dimension_coordinates(
    template: xr.DataArray, array: xr.DataArray, argument: str
) -> None:
    """Raise if a non-dimension coordinate differs, such as a pressure level or a 2-D latitude."""
    template_coords, array_coords = template.coords.variables, array.coords.variables
    dims = array.dims
    for name in array_coords:
        # "expver", the experiment version in ECMWF data, may differ between matching arrays.
        if name in dims or name not in template_coords or name == "expver":
            continue
        if name == "time" and VALID_TIME in template_coords:  # "time" is the initialisation time.
            continue
        if any(has_role(array, name, role) for role in _RUN_SPECIFIC_ROLES):
            continue
        expected, actual = template_coords[name], array_coords[name]
        is_circular = has_role(template, name, conventions.LONGITUDES)
        is_lazy = is_any_lazy([expected.data, actual.data])
        if is_lazy and not (is_circular or has_role(template, name, conventions.LATITUDES)):
            continue  # Lazy coordinates are loaded only if they are latitudes or longitudes.
        if name in template.dims and not actual.ndim and expected.size > 1:
            advice = f"select it with .sel, or to broadcast {argument}, .drop_vars({name!r})"
            raise _build_mismatch_error(name, expected, actual, argument, advice)
        expected, actual = coordinates.broadcast_coordinates(expected, actual)
        if not coordinates.has_close_labels(expected.values, actual.values, circular=is_circular):
            advice = f"pass matching data, or if they do match, .drop_vars({name!r})"
            raise _build_mismatch_error(name, expected, actual, argument, advice)


def align_array(template: xr.DataArray, array: xr.DataArray, argument: str) -> xr.DataArray:
    """Reorder `array` to match `template` along their shared dimensions, or raise a ValueError.

    `argument` is the name of `array` in error messages.
    """
    indexers, expected, actual = {}, template.xindexes, array.xindexes
    for dim, size in zip(array.dims, array.shape, strict=True):
        if dim in expected and dim in actual and has_equal_indexes(expected[dim], actual[dim]):
            continue
        labels = template.coords.variables.get(dim)
        if labels is not None and labels.dims in ((), (dim,)) and dim in array.coords.variables:
            if (indexer := _find_indexer(template, array, dim, argument)) is not None:
                indexers[dim] = indexer
        elif template.sizes.get(dim, size) != size:
            raise ValueError(
                f"along {dim!r} the forecast has {template.sizes[dim]:,} values, but {argument} "
                f"has {size:,}; give both a coordinate to match them by"
            )
    array = array.isel(indexers) if indexers else array
    _check_non_dimension_coordinates(template, array, argument)
    return array


def get_case_dims(dims: Mapping[str, Dims]) -> Dims:
    """Return the tuple in `dims` that contains the dimensions of all the others.

    `dims` maps each argument name to its dimensions. Raise a ValueError if there is no such tuple.
    """
    if len(distinct := {*dims.values()}) == 1:
        return distinct.pop()
    largest = max(dims, key=lambda name: len(dims[name]))
    for name, argument_dims in dims.items():
        if extra := [dim for dim in argument_dims if dim not in dims[largest]]:
            missing = [dim for dim in dims[largest] if dim not in argument_dims]
            raise ValueError(
                f"{name} has the dimensions {extra}, which {largest} lacks, and {largest} has "
                f"{missing}, which {name} lacks; if they mean the same, .rename one. To score "
                "every combination, .broadcast_like first"
            )
    return dims[largest]


def _add_lead_to_date(start: Any, lead: float, unit: str) -> Any:
    """Return the date `start` plus `lead` times `unit`, such as "hour" or "month".

    When adding months or years, the day is clipped to the length of the resulting month.
    """
    if unit not in _MONTHS_PER_UNIT:
        return start + pd.Timedelta(seconds=float(lead) * _SECONDS_PER_UNIT[unit]).to_pytimedelta()
    year, month = divmod(12 * start.year + start.month - 1 + int(lead) * _MONTHS_PER_UNIT[unit], 12)
    first = start.replace(year=year, month=month + 1, day=1)
    day_count = getattr(first, "days_in_month", None) or first.daysinmonth
    return first.replace(day=min(start.day, day_count))


def _get_lead_unit(lead: Variable) -> str:
    unit = str(lead.attrs.get("units", "")).strip().lower()
    return unit.removesuffix("s") or unit


def _add_lead_times(start: Variable, lead: Variable, name: Hashable) -> Variable:
    """Return the initialisation times `start` plus the lead times `lead` (coordinate `name`)."""
    unit, dims = _get_lead_unit(lead), tuple(dict.fromkeys((*start.dims, *lead.dims)))
    if name == "forecastMonth":  # In Copernicus data, a lead time of 0 months is numbered 1.
        lead, unit = lead.to_base_variable() - 1, "month"
    if lead.dtype.kind == "m":
        if start.dtype.kind == "M":
            starts, leads = (to_broadcastable_array(a, dims) for a in (start, lead))
            return xr.Variable(dims, starts + leads)
        lead, unit = lead / np.timedelta64(1, "s"), "s"
    if not has_dates(start.values):
        start_unit = str(start.attrs.get("units", "year")).lower().removesuffix("s")
        if unit in ("", start_unit):
            return start.astype(float) + lead
    elif unit in _SECONDS_PER_UNIT or (unit in _MONTHS_PER_UNIT and not (lead.values % 1).any()):
        starts, leads = (a.values for a in coordinates.broadcast_coordinates(start, lead))
        pairs = zip(pd.Index(starts.ravel()), leads.flat, strict=True)
        times = pd.Index([_add_lead_to_date(*pair, unit) for pair in pairs])
        return xr.Variable(dims, times.to_numpy().reshape(starts.shape))
    raise ValueError(
        f"the lead {name!r} has the units {unit!r}, which cannot be added to the starts; set its "
        'attrs["units"] to "hours", "days", "months" or "years", or add a valid_time coordinate'
    )


def _infer_lead_dim(forecast: xr.DataArray, observed: xr.DataArray) -> Hashable | None:
    """Return a dimension of `forecast`, absent from `observed`, whose labels are durations."""
    shared = observed.dims
    for dim in forecast.dims:
        if dim in shared or dim in TIMES or dim in STARTS:
            continue
        if (lead := forecast.coords.variables.get(dim)) is None:
            if dim in LEADS:
                raise ValueError(f"the lead {dim!r} has no coordinate; give it one, with units")
        elif lead.dtype.kind == "m" or _get_lead_unit(lead) in (*_SECONDS_PER_UNIT, "month"):
            return dim
    return None


def _get_valid_times(forecast: xr.DataArray, observed: xr.DataArray) -> Variable | None:
    """Return the times that `forecast` predicts, or None if they are unknown.

    They come from a time coordinate, or else are the initialisation time plus the lead time.
    """
    coords: Mapping[Hashable, Variable] = forecast.coords.variables
    if VALID_TIME in coords:
        return coords[VALID_TIME]
    start, lead = find_by_role(forecast, STARTS), find_by_role(forecast, LEADS)
    time = find_by_role(forecast, TIMES)
    if (lead := lead or _infer_lead_dim(forecast, observed)) is None:
        return None if time in (None, start) else coords[time]
    # WeatherBench 2 data has this lead time name, and calls the initialisation time "time".
    if start is None and lead == "prediction_timedelta":
        start = time
    if start is not None:
        time_dims = set() if time in (None, start) else {*coords[time].dims}
        if time not in (None, start) and {*coords[lead].dims} <= time_dims:
            return coords[time]
        if time_dims <= {*coords[start].dims, *coords[lead].dims}:
            return _add_lead_times(coords[start], coords[lead], lead)
    if time is not None:
        raise ValueError(
            f"the forecast has {time!r} and {lead!r}, and {time!r} could be its start or the time "
            f'that it is valid for; rename it, as .rename({time}="init_time") or "valid_time", '
            "or give the command --time-is start or --time-is valid"
        )
    return None


def _expand_scalar_time(forecast: xr.DataArray, observed: xr.DataArray) -> xr.DataArray:
    """Make a scalar time coordinate of `observed` a dimension, if `forecast` has other times.

    Otherwise the one observation would be broadcast to every lead time of `forecast`.
    """
    coords = observed.coords.variables
    names = [name for name in TIMES if name in coords]
    if not names or any(coords[name].ndim for name in names):
        return observed
    if VALID_TIME not in coords and find_by_role(observed, LEADS) is not None:
        return observed  # With a lead time coordinate, "time" may be the initialisation time.
    valid = _get_valid_times(forecast, observed)
    if valid is None or valid.dims == (names[0],) or {*valid.dims} & {*observed.dims}:
        return observed
    return observed.drop_vars(names[1:]).expand_dims(names[0])


def _gather_observations(
    observed: xr.DataArray, dim: Hashable, indices: Variable, *, lazy: bool
) -> xr.DataArray:
    """Return `observed` at `indices` along `dim`, with NaN where an index is -1."""
    coords = coordinates.get_coordinates(observed).drop_dims([dim]).drop_coordinates(indices.dims)
    values = observed.variable
    # If `lazy`, convert to dask first, because `indices` may repeat each observation many times.
    values = values.chunk({dim: 1}) if lazy and values.chunks is None else values
    values = values if values.dims[0] == dim else values.transpose(dim, ...)
    if indices.ndim == 2 and values.chunks is not None:  # Fancy indexing would merge chunks.
        data = np.stack([values[row].to_base_variable().data for row in indices.values.clip(0)])
    else:
        rows = values[coordinates.as_indexer(indices.values.clip(0).ravel())]
        data = rows.data.reshape((*indices.shape, *values.shape[1:]))
    gathered = xr.Variable((*indices.dims, *values.dims[1:]), data, observed.attrs)
    if (indices.values < 0).any():
        gathered = gathered.where(indices >= 0)
    return coords.to_data_array(gathered, observed.name)


def match_valid_times(
    forecast: xr.DataArray, observed: xr.DataArray, name: str
) -> tuple[xr.DataArray, Variable | None]:
    """Select from the time series `observed` the value at each time that `forecast` predicts.

    Return the selection and those times, or `observed` and None if no selection is needed.
    """
    dim = find_by_role(observed, TIMES, observed.dims)
    if dim is None and name == "observed":
        series = _expand_scalar_time(forecast, observed)
        return (observed, None) if series is observed else match_valid_times(forecast, series, name)
    coords = observed.coords.variables
    if dim not in coords or find_by_role(observed, LEADS, observed.dims) is not None:
        return observed, None
    if (valid := _get_valid_times(forecast, observed)) is None:
        return observed, None
    time_name = VALID_TIME if VALID_TIME in coords and coords[VALID_TIME].dims == (dim,) else dim
    is_same_dim = time_name == dim and valid is forecast.coords.variables.get(dim)
    if is_same_dim and has_equal_indexes(forecast.xindexes.get(dim), observed.xindexes.get(dim)):
        return observed, None
    available, requested = coords[time_name].values, valid.values
    if valid.dims == (dim,) and coordinates.has_equal_labels(requested, available):
        return observed, None
    indices = coordinates.find_labels(requested.ravel(), available, dim, circular=False)
    if (indices < 0).all():
        raise ValueError(
            f"the forecast is valid at {format_labels(requested)}, but {name} has none "
            f"of those times: it has {format_labels(available)}"
            f"{coordinates.format_type_mismatch(requested, available)}; use the same timestamps"
        )
    reason = f"{name} lacks the valid time of that {' x '.join(map(str, valid.dims))}"
    warn_omitted_cases(int((indices < 0).sum()), indices.size, f"{reason}, so they score NaN")
    indexer = xr.Variable(valid.dims, indices.reshape(valid.shape))
    return _gather_observations(observed, dim, indexer, lazy=forecast.chunks is not None), valid


def from_datatree(value: Any, name: str) -> Any:
    """Return `value`, converted to a Dataset with inherited coordinates if it is a DataTree."""
    if not isinstance(value, xr.DataTree):
        return value
    if value.children and not value.data_vars:
        raise ValueError(
            f"{name} is a DataTree node with no variables, only the groups "
            f"{format_list(value.children)}; select one, as tree[{next(iter(value.children))!r}]"
        )
    return value.to_dataset()


def list_variables(dataset: xr.Dataset, dim: Hashable | None) -> list[Hashable]:
    """Return the names of the data variables that have `dim`, or of all if `dim` is None.

    Variables that another references in its `bounds` or `grid_mapping` attribute are excluded.
    """
    auxiliary = {
        variable.attrs.get(key) or variable.encoding.get(key)
        for variable in dataset.variables.values()
        for key in ("bounds", "grid_mapping")
    }
    return [
        name
        for name in dataset.data_vars
        if name not in auxiliary and (dim is None or dim in dataset.variables[name].dims)
    ]


def _split_arguments(arguments: Arguments, dim: Hashable | None) -> dict[Hashable, Arguments]:
    """Map each variable name to `arguments` with every Dataset replaced by that variable.

    The first xarray argument determines the names. If it is not a Dataset, the only key is None.
    """
    arguments = {name: from_datatree(value, name) for name, value in arguments.items()}
    datasets = {name: value for name, value in arguments.items() if isinstance(value, xr.Dataset)}
    if not datasets:
        return {None: arguments}
    first = next(n for n, v in arguments.items() if isinstance(v, (xr.DataArray, xr.Dataset)))
    names = list_variables(datasets[first], dim) if first in datasets else [arguments[first].name]
    if names == [None]:
        raise ValueError(
            f"{first} has no name to find it by in a Dataset; .rename it, or select one variable"
        )
    for argument, dataset in datasets.items():
        if missing := [name for name in names if name not in dataset.data_vars]:
            raise ValueError(
                f"{first} has {format_list(missing)}, but {argument} has only "
                f"{format_list(dataset.data_vars)}; select the variables of both, or .rename them"
            )
    observed = arguments.get("observed")
    if not names or (len(names) > 1 and isinstance(observed, xr.DataArray)):
        raise ValueError(
            f"{first} has {format_count(len(names), 'variable')} to score ({format_list(names)}); "
            "pass observations of each in a Dataset, or select one"
        )
    parts = {name: arguments | {key: ds[name] for key, ds in datasets.items()} for name in names}
    return parts if first in datasets else {None: parts[names[0]]}


def get_labelled_arguments(forecast: object) -> tuple[Arguments, Hashable | None]:
    """Return the `arguments` and `dim` of a labelled forecast, or ({}, None) for anything else."""
    if isinstance(forecast, LabelledForecastBase):
        return forecast.arguments, forecast.dim
    return {}, None


def split_variables(forecast: Any, observed: Any) -> dict[Hashable, tuple[Any, Any]]:
    """Map each Dataset variable name, or None for a DataArray, to its (forecast, observed)."""
    (arguments, dim), pairs = get_labelled_arguments(forecast), {}
    for name, values in _split_arguments({**arguments, "observed": observed}, dim).items():
        variable_forecast = copy.copy(forecast)
        if arguments:
            variable_forecast.arguments = {key: values[key] for key in arguments}
        pairs[name] = variable_forecast, values["observed"]
    return pairs


def map_variables(
    function: Callable[[Arguments], Any], arguments: Arguments, dim: Hashable | None = None
) -> Any:
    """Return `function(arguments)`. For Datasets, call it per variable and merge the results."""
    parts = _split_arguments(arguments, dim)
    if None in parts:
        return function(parts[None])
    results = {name: function(part) for name, part in parts.items()}
    first = next(iter(results.values()))
    if not isinstance(first, tuple):
        return _merge_results(results)
    fields = ({name: result[i] for name, result in results.items()} for i in range(len(first)))
    return type(first)(*map(_merge_results, fields))


def _merge_results(results: dict[Hashable, xr.DataArray]) -> xr.Dataset:
    """Merge `results` into a Dataset. Omitted-case counts `left_out` become `<name>_left_out`."""
    parts: dict[Hashable, xr.DataArray | Variable] = {}
    seen = set()
    for name, result in results.items():
        variables, indexes = coordinates.get_coordinates(result)
        labels = (*variables, *map(id, indexes.values()))
        if "left_out" in variables:
            parts[name] = result.rename(left_out=f"{name}_left_out")
        else:  # If an earlier result has the same coordinates, a bare Variable avoids realignment.
            parts[name] = result.variable if labels in seen else result
            seen.add(labels)
    return xr.Dataset(parts)
