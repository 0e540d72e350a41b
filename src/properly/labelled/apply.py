"""Calling `function(forecast, observed)` on xarray input, eagerly or on each dask chunk."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from properly.arrays.libraries import Array
from properly.arrays.random import CounterBasedRng, Rng, as_numpy_generator, as_stateless_rng
from properly.forecasts.base import Forecast
from properly.forecasts.labelled import Dims as DimNames
from properly.forecasts.labelled import LabelledForecastBase, resolve_nan_policy
from properly.labelled import alignment, conventions
from properly.labelled.alignment import Arguments
from properly.labelled.chunks import Task, is_any_lazy, map_chunks
from properly.labelled.operands import OBSERVED, AlignedOperands, AnyForecast, Function


@functools.cache
def _get_parameter_names(function: Function) -> set[str]:
    return {*inspect.signature(function).parameters}


def _draw_seed(rng: Rng) -> int:
    return int(as_numpy_generator(rng).integers(1 << 63))


def _stack_results(task: Task, dtype: np.dtype[np.generic], chunks: dict[str, Array]) -> Array:
    """Return `task(chunks)` as one array. A tuple is stacked along a new last axis."""
    result = task(chunks)
    if isinstance(result, tuple):
        return np.moveaxis(np.stack(result, dtype=dtype), 0, -1)
    return np.asarray(result, dtype)


def _apply_to_chunks(
    function: Function, operands: AlignedOperands, seed: int | None, name: str
) -> Any:
    """Call `function` on the arrays of `operands`. For dask input, call it lazily per chunk."""
    task, ndim = operands.build_chunk_function(function, seed), len(operands.dims)
    arrays = operands.get_arrays(with_offsets=seed is not None)
    if not is_any_lazy(arrays.values()):
        return task(arrays)
    # Calling `task` on empty arrays validates the options and reveals the result's type and dtype.
    empty = task({key: np.empty((0, *a.shape[ndim:]), a.dtype) for key, a in arrays.items()})
    is_tuple = isinstance(empty, tuple)
    stacked = np.empty((0, len(empty)), empty[0].dtype) if is_tuple else np.asarray(empty)
    stack = functools.partial(_stack_results, task, stacked.dtype)
    result = map_chunks(stack, arrays, ndim, stacked, name)
    return type(empty)(*(result[..., i] for i in range(len(empty)))) if is_tuple else result


def _pop_variable_dims(function: Function, forecast: AnyForecast, options: Arguments) -> DimNames:
    """Remove `variable_dims` from `options` and return it, or return None for a univariate call.

    If `function` has a `multivariate` option, `variable_dims` is optional and turns that option on.
    """
    parameters = _get_parameter_names(function)
    if "variable_dims" not in parameters:
        return None
    variable_dims: DimNames = options.pop("variable_dims", None)
    if "multivariate" in parameters:
        is_vector = not isinstance(forecast, Forecast) and forecast.forecast_type.is_multivariate
        if variable_dims is None and (is_vector or not options.get("multivariate")):
            return None
        options["multivariate"] = True
    if not variable_dims or isinstance(forecast, Forecast):
        raise TypeError(
            f"{function.__name__} needs an Ensemble of xarray objects, and the dimensions of its "
            'vectors, as variable_dims=["lat", "lon"]'
        )
    return variable_dims


def _map_aligned_operands(
    function: Function,
    forecast: AnyForecast,
    observed: object,
    options: Arguments,
    compute: Callable[[AlignedOperands], Any],
) -> Any:
    """Validate `options`, and call `compute` on the aligned input, once per Dataset variable."""
    options, parameters = dict(options), _get_parameter_names(function)
    variable_dims = _pop_variable_dims(function, forecast, options)
    if unknown := options.keys() - parameters:
        name = function.__name__
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
    if "nan_policy" in parameters:
        options["nan_policy"] = resolve_nan_policy(options.get("nan_policy"), forecast, observed)
    if "one_hot" in parameters and options.get("one_hot") is None:
        # xarray `observed` holds category labels by default. Disable the detection of one-hot
        # input, which could mistake a chunk's shape for one-hot.
        options["one_hot"] = False

    def compute_variable(arguments: Arguments) -> Any:
        return compute(AlignedOperands(forecast, arguments, variable_dims))

    arguments, dim = alignment.get_labelled_arguments(forecast)
    arguments = {**arguments, OBSERVED: observed, **options}
    return alignment.map_variables(compute_variable, arguments, dim)


def apply_per_case(
    function: Function,
    forecast: AnyForecast,
    observed: object,
    options: Arguments,
    name: str,
    unit_exponent: float | Callable[[Arguments], float],
) -> Any:
    """Call `function(forecast, observed, **options)` on aligned xarray input.

    Return a DataArray called `name`, or a Dataset or named tuple of DataArrays. Its `units`
    attribute is that of the input raised to the power `unit_exponent`.
    """
    seed = None
    if "rng" in _get_parameter_names(function):
        options = dict(options)
        seed = _draw_seed(options.pop("rng", None))

    def compute_result(operands: AlignedOperands) -> Any:
        result = _apply_to_chunks(function, operands, seed, name)
        exponent = unit_exponent(options) if callable(unit_exponent) else unit_exponent
        attributes = conventions.build_unit_attributes(operands.units, exponent)
        if not isinstance(result, tuple):
            return operands.label_result(result, name, attributes)
        fields = zip(result, result._fields, strict=True)  # type: ignore[attr-defined]
        return type(result)(*(operands.label_result(*field, attributes) for field in fields))

    return _map_aligned_operands(function, forecast, observed, options, compute_result)


def _sample_chunk(count: int, forecast: Forecast, _: Array, rng: CounterBasedRng) -> Array:
    """Return `count` draws along a new last axis. Each draw uses two numbers of `rng`'s stream."""
    case_indices = np.broadcast_to(rng.positions, forecast.shape)
    offsets = np.arange(2 * count, dtype=np.uint64).reshape(2, count, *[1] * case_indices.ndim)
    draw_rng = CounterBasedRng(rng.seed, case_indices * np.uint64(2 * count) + offsets)
    return np.moveaxis(forecast.sample(count, rng=draw_rng), 0, -1)


def sample_forecast(forecast: LabelledForecastBase, count: int, rng: Rng, dim: Hashable) -> Any:
    """Return `count` draws along a new first dimension `dim`, independent of the dask chunking."""
    if forecast.spec is None:
        raise TypeError(
            f"a labelled {forecast.forecast_type.__name__} forecast has no sampler; use a family "
            "of distributions, such as pr.Normal, or unlabelled arrays"
        )
    if operator.index(count) < 0:
        raise ValueError(f"count must be 0 or more; got {count}")
    seed = _draw_seed(rng)

    def sample_variable(operands: AlignedOperands) -> xr.DataArray:
        if dim in operands.dims:
            raise ValueError(f"the cases already have a dimension {dim!r}; choose another as dim=")
        draws = _apply_to_chunks(functools.partial(_sample_chunk, count), operands, seed, "sample")
        attributes = {"long_name": "sample", **conventions.build_unit_attributes(operands.units, 1)}
        variable = xr.Variable((dim, *operands.dims), np.moveaxis(draws, -1, 0), attributes)
        return operands.coordinates.to_data_array(variable, operands.template.name)

    return _map_aligned_operands(sample_forecast, forecast, 0, {}, sample_variable)


def apply_tarp(
    function: Function,
    result_type: Any,
    levels: Array,
    forecast: AnyForecast,
    observed: object,
    **options: object,
) -> Any:
    """Apply `function`, TARP (tests of accuracy with random points), to aligned xarray input.

    Dask input is processed as a single task. The first two fields of the named tuple `result_type`
    have a value per case, and the last two a value for each of `levels`.
    """

    def compute_result(operands: AlignedOperands) -> Any:
        arrays, compute = operands.get_arrays(), operands.build_chunk_function(function)
        if is_any_lazy(arrays.values()):
            import dask.array as da
            from dask.delayed import delayed

            # The task may be computed more than once, and must make the same draws each time.
            compute.unlabelled = compute.unlabelled | {"rng": as_stateless_rng(options["rng"])}
            task = delayed(lambda chunks: [np.asarray(a, float) for a in compute(chunks)])(arrays)
            shapes = operands.shape, operands.shape, levels.shape, levels.shape
            values = [da.from_delayed(task[i], shape, float) for i, shape in enumerate(shapes)]
        else:
            values = compute(arrays)
        fields, attributes = list(zip(values, result_type._fields, strict=True)), {"units": "1"}
        coords = {"credibility_level": levels}
        return result_type(
            *(operands.label_result(data, name, attributes) for data, name in fields[:2]),
            *(xr.DataArray(data, coords, name=name, attrs=attributes) for data, name in fields[2:]),
        )

    return _map_aligned_operands(function, forecast, observed, options, compute_result)


def get_single_variable(forecast: Any, observed: Array) -> tuple[Any, Array]:
    """Return `forecast` and `observed` with each Dataset replaced by its single variable."""
    (name, pair), *others = alignment.split_variables(forecast, observed).items()
    if others:
        raise TypeError(f"this takes one variable; select it, as dataset[{name!r}]")
    return pair


def load_arrays(
    forecast: AnyForecast, observed: Array, variable_dims: DimNames
) -> tuple[Forecast, Array]:
    """Return one variable's forecast and observations, aligned and loaded as NumPy arrays."""
    forecast, observed = get_single_variable(forecast, observed)
    arguments = {**alignment.get_labelled_arguments(forecast)[0], OBSERVED: observed}
    operands = AlignedOperands(forecast, arguments, variable_dims)
    arrays = {name: np.asarray(array) for name, array in operands.get_arrays().items()}
    return operands.build_chunk_function(lambda *pair: pair)(arrays)  # type: ignore[no-any-return]


def align_scores(scores: Mapping[str, Any], time_dim: DimNames) -> tuple[list[Array], int | None]:
    """Return the `scores` as aligned NumPy arrays sorted along `time_dim`, and the time axis."""
    first_name, first = next(iter(scores.items()))
    for name, array in scores.items():
        if not isinstance(array, xr.DataArray) or {*array.dims} != {*getattr(first, "dims", ())}:
            raise ValueError(
                f"the scores of {name!r} and {first_name!r} must be DataArrays with the same "
                "dimensions; select one variable, and give all models the same cases"
            )
    [dim] = conventions.as_dims(time_dim, first.dims, "time_dim") or [None]
    first = first.sortby(dim) if dim in first.coords else first
    aligned = [alignment.align_array(first, array, repr(name)) for name, array in scores.items()]
    axis = None if dim is None else first.dims.index(dim)
    return [array.transpose(*first.dims).values for array in aligned], axis
