"""Alignment of the DataArray arguments of a score, and the function that scores each chunk.

Core dimensions, such as members, belong to a single forecast. All others are case dimensions, which
index separate forecasts.
"""

import math
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from properly.arrays.libraries import Array
from properly.arrays.random import CounterBasedRng
from properly.forecasts.base import ArgumentSpec, ArgumentSpecs, CoreAxes, Forecast
from properly.forecasts.categorical import Categorical
from properly.forecasts.labelled import Dims as DimNames
from properly.forecasts.labelled import LabelledForecastBase
from properly.labelled import alignment, conventions
from properly.labelled.alignment import Arguments, align_array
from properly.labelled.chunks import Dims, to_broadcastable_array
from properly.labelled.coordinates import CoordinateSet, Variable, get_coordinates

type Function = Callable[..., Any]
type DataArrays = dict[str, xr.DataArray]
type AnyForecast = Forecast | LabelledForecastBase

OBSERVED = "observed"

_PER_VARIABLE_OPTIONS = ("lower", "upper", "centre", "bandwidth")
"""Score options with a value for each case, or in a multivariate score for each variable."""
_PER_CASE_ARGUMENTS = (OBSERVED, "threshold", *_PER_VARIABLE_OPTIONS)
"""Score arguments that may be time series, selected at the times that the forecast is valid for."""
_DATA_UNIT_ARGUMENTS = (*_PER_CASE_ARGUMENTS, "references")
_OFFSET_PREFIX = "position along "
_DEFAULT_SPEC = ArgumentSpec()


@dataclass
class ChunkFunction:
    """Builds a forecast from one chunk of each operand, and calls `function` on it.

    It holds no large array, because dask serialises it with every task.
    """

    function: Function
    forecast: Any
    """The constructor to call for each chunk, or a `Forecast` that all cases share."""
    forecast_arguments: tuple[str, ...]
    """The names of the constructor's arguments, starting with its `main_argument` if it has one."""
    unlabelled: Arguments
    """The arguments that are passed unchanged with every chunk."""
    has_axis: bool
    """Whether the constructor needs `axis=`."""
    variable_ndim: int
    """The number of trailing axes that hold the variables of a multivariate score."""
    seed: int | None

    def _flatten_variables(self, name: str, array: Array) -> Array:
        if name not in (self.forecast_arguments[0], OBSERVED, "references", *_PER_VARIABLE_OPTIONS):
            return array
        split = -self.variable_ndim
        return array.reshape(*array.shape[:split], math.prod(array.shape[split:]))

    def _broadcast_arguments(self, arguments: Arguments, names: list[str]) -> None:
        """Broadcast `arguments[name]` for `names` along the axes before the member axis, in place.

        In a univariate score, an argument such as weights that all cases share becomes 1-D instead.
        """
        main, core_ndim = self.forecast_arguments[0], 2 if self.variable_ndim else 1
        for name in names[1:] if self.variable_ndim else ():  # Weights lack the variable axis.
            shape = (*arguments[name].shape, arguments[main].shape[-1])
            arguments[name] = np.broadcast_to(arguments[name][..., None], shape)
        shape = np.broadcast_shapes(*(arguments[name].shape[:-core_ndim] for name in names))
        for name in names:
            array = arguments[name]
            if name != main and array.size == array.shape[-1] and core_ndim == 1:
                arguments[name] = array.reshape(-1)
            elif array.shape[:-core_ndim] != shape:
                arguments[name] = np.broadcast_to(array, (*shape, *array.shape[-core_ndim:]))

    def __call__(self, chunks: dict[str, Array]) -> Array:
        """Return the result of `function` for `chunks`, a NumPy array for each operand name."""
        if self.variable_ndim:
            chunks = {name: self._flatten_variables(name, chunk) for name, chunk in chunks.items()}
        options = self.unlabelled | chunks
        if self.seed is not None:
            offsets = [options.pop(name) for name in chunks if name.startswith(_OFFSET_PREFIX)]
            options["rng"] = CounterBasedRng(self.seed, sum(offsets, np.uint64(0)))
        arguments = {name: options.pop(name) for name in self.forecast_arguments}
        if self.has_axis:
            if len(names := [name for name in self.forecast_arguments if name in chunks]) > 1:
                self._broadcast_arguments(arguments, names)
            arguments["axis"] = -2 if self.variable_ndim else -1
        forecast = self.forecast(**arguments) if self.forecast_arguments else self.forecast
        return self.function(forecast, options.pop(OBSERVED), **options)


def align_matrix(
    template: xr.DataArray, matrix: xr.DataArray, dim: Hashable, name: str
) -> xr.DataArray:
    """Return `matrix` with its column dimension last, in the label order of `template[dim]`."""
    extra_dims = [other for other in matrix.dims if other not in template.dims]
    if len(extra_dims) != 1 or matrix.sizes[extra_dims[0]] != matrix.sizes.get(dim):
        raise ValueError(
            f"{name} has the dimensions {dict(matrix.sizes)}; it needs {dim!r} for its rows, and "
            "a separate dimension of the same length for its columns"
        )
    [column_dim] = extra_dims
    if dim in template.xindexes and (column_dim in matrix.xindexes or dim in matrix.xindexes):
        if column_dim not in matrix.xindexes:
            matrix = matrix.assign_coords({column_dim: matrix[dim].values})
        labels = template[dim].values
        matrix = align_array(xr.DataArray(labels, {column_dim: labels}), matrix, name)
    return matrix.transpose(..., column_dim)


class AlignedOperands:
    """The DataArrays of one call, aligned with the coordinates of the forecast."""

    template: xr.DataArray
    """The array that the other arguments are aligned with, such as an ensemble's members."""
    dims: Dims
    """The case dimensions, which index separate forecasts and are those of the result."""
    coordinates: CoordinateSet
    """The coordinates of the result. If arguments share a coordinate, `template` supplies it."""
    units: str | None
    """The units of the data, if any argument declares them."""

    def __init__(
        self, forecast: AnyForecast, arguments: Arguments, variable_dims: DimNames
    ) -> None:
        """Align `arguments`: those of the forecast, `observed`, and the score's options."""
        self._forecast = forecast
        if isinstance(forecast, LabelledForecastBase):
            self._type: type[Forecast] = forecast.forecast_type
            self._dim, self._spec = forecast.dim, forecast.spec
            self._forecast_arguments = tuple(forecast.arguments)
            self._member_dims: Dims = (forecast.dim, *forecast.stacked_dims)
        elif forecast.shape:
            raise TypeError(
                "observed is labelled, but the forecast is not, so their cases cannot be matched; "
                "make the forecast from DataArrays, with dim="
            )
        else:
            self._type, self._dim, self._spec = Forecast, None, None
            self._forecast_arguments = self._member_dims = ()
        self._specs: ArgumentSpecs = (self._spec or self._type).argument_specs
        self._component_arguments = self._spec.component_arguments if self._spec else ()
        arrays = {name: a for name, a in arguments.items() if isinstance(a, xr.DataArray)}
        self._unlabelled = {name: a for name, a in arguments.items() if name not in arrays}
        self._check_unlabelled_arguments()
        self._one_hot = bool(arguments.get("one_hot"))
        if self._one_hot and not issubclass(self._type, Categorical):
            raise TypeError(
                "with xarray objects, one_hot=True needs pr.Categorical(probabilities, dim=...)"
            )
        if self._component_arguments:
            arrays = self._align_components(arrays)
        names = [name for name in self._forecast_arguments if name in arrays] or [OBSERVED]
        main = names[0]
        if self._dim is None:  # For a distribution, pick the parameter with the most dimensions.
            main = max(names, key=lambda n: arrays[n].ndim - (n in self._component_arguments))
        self.template = arrays[main]
        self._variable_dims: Dims = ()
        if variable_dims is not None:
            available = [dim for dim in self.template.dims if dim != self._dim]
            self._variable_dims = conventions.as_dims(variable_dims, available, "variable_dims")
        with_units = {name: a for name, a in arrays.items() if self._has_data_units(name)}
        self.units = conventions.get_common_units(with_units)
        if arguments.get("chain") is not None:  # The `chain` function transforms the data's units.
            self.units = None
        valid_times = None
        for name in arrays:
            if name != main:
                arrays[name], times = self._align_operand(name, arrays[name])
                valid_times = valid_times if times is None else times
        self._set_case_dims_and_coordinates(arrays, main, names, valid_times)

    def _has_data_units(self, name: str) -> bool:
        return name in _DATA_UNIT_ARGUMENTS or self._specs.get(name, _DEFAULT_SPEC).has_data_units

    def _get_core_axes(self, name: str) -> CoreAxes:
        return self._specs.get(name, _DEFAULT_SPEC).core_axes

    def _align_operand(
        self, name: str, array: xr.DataArray
    ) -> tuple[xr.DataArray, Variable | None]:
        """Return `array` aligned with `self.template`, and the times at which it was selected.

        The times are None unless `array` is a time series matched to the times the forecast
        predicts.
        """
        template, valid_times = self.template, None
        if self._get_core_axes(name) is CoreAxes.MATRIX:
            array = align_matrix(template, array, self._dim, name)
        if name not in self._forecast_arguments:
            shared_dims = [dim for dim in self._member_dims if dim in array.dims]
            may_share_dims = self._type.is_multivariate or (self._one_hot and name == OBSERVED)
            if shared_dims and not may_share_dims:
                is_categorical = issubclass(self._type, Categorical)
                advice = ", or pass one_hot=True if it is one-hot" if is_categorical else ""
                raise ValueError(
                    f"{name} has the forecast's own dimension {shared_dims[0]!r}; select one with "
                    f".isel, or .rename it{advice}"
                )
            if name in _PER_CASE_ARGUMENTS:
                array, valid_times = alignment.match_valid_times(template, array, name)
        array = align_array(template, array, name)
        if name in _PER_VARIABLE_OPTIONS and self._variable_dims:
            missing = [dim for dim in self._variable_dims if dim not in array.dims]
            array = array.expand_dims({dim: template.sizes[dim] for dim in missing})
        return array, valid_times

    def _set_case_dims_and_coordinates(
        self, arrays: DataArrays, main: str, forecast_names: list[str], valid_times: Variable | None
    ) -> None:
        self._arrays, self._core_dims, case_dims = arrays, {}, {}
        for name, array in arrays.items():
            self._core_dims[name] = core_dims = self._get_core_dims(name, array)
            case_dims[name] = tuple([dim for dim in array.dims if dim not in core_dims])
        if len(forecast_names) > 1:  # Raise unless one has the case dimensions of all the others.
            alignment.get_case_dims({name: case_dims[name] for name in forecast_names})
        self.dims = alignment.get_case_dims({main: case_dims[main]} | case_dims)
        self._full_array = self.template
        coords = get_coordinates(self.template).drop_dims(self._core_dims[main])
        if case_dims[main] != self.dims:
            name = next(name for name in case_dims if case_dims[name] == self.dims)
            self._full_array = arrays[name]
            coords = coords.drop_coordinates([d for d in self.dims if d not in case_dims[main]])
            full_coords = get_coordinates(arrays[name]).drop_dims(self._core_dims[name])
            coords = full_coords.merge_coordinates(coords)
        if valid_times is not None and {*valid_times.dims} <= {*self.dims}:
            is_new = all(valid_times is not c for c in self.template.coords.variables.values())
            coords = coords.add_coordinate(alignment.VALID_TIME, valid_times) if is_new else coords
        self.coordinates = coords

    def _align_components(self, arrays: DataArrays) -> DataArrays:
        """Return `arrays` with all mixture parameters aligned along the component dimension."""
        dim = self._spec.dim
        for name, array in arrays.items():
            if dim in array.dims and name not in self._component_arguments:
                raise ValueError(
                    f"{name} has the mixture's own dimension {dim!r}; select one with .isel, or "
                    ".rename it"
                )
        with_dim = [arrays[name] for name in self._component_arguments if dim in arrays[name].dims]
        first = next((array for array in with_dim if dim in array.coords), with_dim[0])
        coords = {dim: first.coords.variables[dim].values} if dim in first.coords else {}
        labels = xr.DataArray(np.empty(first.sizes[dim]), coords, (dim,))
        return arrays | {
            name: align_array(labels, arrays[name], name)
            if dim in arrays[name].dims
            else arrays[name].drop_vars(dim, errors="ignore").expand_dims({dim: labels.size}, -1)
            for name in self._component_arguments
        }

    def _check_unlabelled_arguments(self) -> None:
        """Raise if an unlabelled argument has axes that would need aligning with the cases."""
        for name, value in self._unlabelled.items():
            core_axes = self._get_core_axes(name)
            if name == "pair_weights":
                if np.ndim(value) > 2:
                    raise TypeError("with labelled arguments, pair_weights must be one matrix")
            elif name != "rng" and core_axes is not CoreAxes.SHARED:
                is_parameter = self._spec and name in self._forecast_arguments
                is_per_case = name in _PER_CASE_ARGUMENTS or is_parameter
                if np.ndim(value) > (0 if is_per_case and core_axes is not CoreAxes.MEMBER else 1):
                    raise TypeError(
                        f"{name} has no named dimensions, so it cannot be matched with the "
                        "labelled arguments; make it a DataArray"
                    )

    def _get_core_dims(self, name: str, array: xr.DataArray) -> Dims:
        """Return the dimensions of argument `name` that belong to one forecast, such as members."""
        if name in self._component_arguments:
            return (self._spec.dim,)
        if self._get_core_axes(name) is CoreAxes.EDGE:
            extra_dims = tuple(dim for dim in array.dims if dim not in self.template.dims)
            if len(extra_dims) != 1 or self._dim in array.dims:
                raise ValueError(
                    f"{name} has the dimensions {array.dims}; it needs one of its own, "
                    f"one longer than {self._dim!r}"
                )
            return extra_dims
        if name == "pair_weights":
            raise TypeError(
                "pair_weights must be an unlabelled array, in the order of the variables"
            )
        core_dims = self._variable_dims
        if self._get_core_axes(name) is CoreAxes.MATRIX:
            core_dims = (self._dim, array.dims[-1])
        elif self._type.is_multivariate or (self._one_hot and name == OBSERVED):
            core_dims = (self._dim,)
        elif name in self._forecast_arguments and self._dim is not None:
            core_dims = (self._dim, *(core_dims if name == self._type.main_argument else ()))
        if missing := [dim for dim in core_dims if dim not in array.dims]:
            raise ValueError(f"{name} has the dimensions {array.dims}, and needs {missing} too")
        if name == "weights" and {*self._variable_dims} & {*array.dims}:
            raise ValueError(
                "a multivariate score weighs whole members; drop variable_dims from weights"
            )
        return core_dims

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each of `self.dims`, the dimensions that index separate forecasts."""
        sizes = self._full_array.sizes
        return tuple(sizes[dim] for dim in self.dims)

    def get_arrays(self, *, with_offsets: bool = False) -> dict[str, Array]:
        """Return the NumPy or dask array of each argument, with the axes of `self.dims` first.

        `with_offsets` adds arrays whose sum is each case's index in the random number stream.
        """
        arrays = {
            name: to_broadcastable_array(array.variable, self.dims, self._core_dims[name])
            for name, array in self._arrays.items()
        }
        return arrays | self._build_offsets() if with_offsets else arrays

    def build_chunk_function(self, function: Function, seed: int | None = None) -> ChunkFunction:
        """Wrap `function` to take chunks of the arrays from `get_arrays()`.

        `template.name` is hashed into `seed`, so each variable of a Dataset gets its own draws.
        """
        is_multivariate = self._type.is_multivariate
        return ChunkFunction(
            function,
            (self._spec or self._type) if self._forecast_arguments else self._forecast,
            self._forecast_arguments,
            self._unlabelled,
            self._dim is not None and not is_multivariate,
            0 if is_multivariate else len(self._variable_dims),
            None if seed is None else seed ^ zlib.crc32(str(self.template.name).encode()) << 31,
        )

    def _build_offsets(self) -> dict[str, Array]:
        """Return one array per dimension. Their sum is each case's index in the random stream.

        Dimensions are sorted by name, so that transposing the input does not change the index.
        """
        offsets, stride = {}, 1
        for dim, size in sorted(zip(self.dims, self.shape, strict=True), key=lambda d: str(d[0])):
            steps = np.arange(size, dtype=np.uint64) * np.uint64(stride)
            shape = [size if other == dim else 1 for other in self.dims]
            offsets[f"{_OFFSET_PREFIX}{dim}"] = steps.reshape(shape)
            stride *= size
        return offsets

    def label_result(self, data: Array, name: str, attributes: dict[str, str]) -> xr.DataArray:
        """Wrap `data`, one value per case, in a DataArray with the coordinates of the cases."""
        variable = xr.Variable(self.dims, data, {"long_name": name, **attributes})
        return self.coordinates.to_data_array(variable, name)
