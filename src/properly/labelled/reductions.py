"""Reductions over the cases of xarray objects, and area weights for those reductions.

`keep` names the dimensions that are not reduced. `reason` is the text of the warning about omitted
NaN cases. If `reason` is None, NaN cases are not omitted and make the result NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from properly.arrays.libraries import Array
from properly.arrays.validation import warn_omitted_cases
from properly.forecasts.labelled import Dims as DimNames
from properly.labelled import conventions
from properly.labelled.alignment import Arguments, align_array, map_variables
from properly.labelled.chunks import Dims, is_any_lazy, map_chunks, to_broadcastable_array
from properly.labelled.coordinates import CoordinateSet, get_coordinates

_MAX_GAUSSIAN_ROWS = 20_000
_LATITUDE_TOLERANCE = 2e-3  # GRIB files round latitudes to 0.001 degrees.
_MAX_STEP_RATIO = 1.9  # A larger ratio of adjacent latitude steps indicates a missing row.


def _split_dims(template: xr.DataArray, keep: DimNames) -> tuple[Dims, Dims]:
    keep_dims = conventions.as_dims(keep, template.dims, "keep")
    return keep_dims, tuple(dim for dim in template.dims if dim not in keep_dims)


def _add_omitted_count(
    coords: CoordinateSet, keep_dims: Dims, left_out: Array, total: int, reason: str
) -> CoordinateSet:
    """Add the omitted-case count `left_out` to `coords`, and warn unless it is a dask array."""
    if not is_any_lazy([left_out]):
        warn_omitted_cases(int(left_out.sum()), total, reason)
    return coords.add_coordinate("left_out", xr.Variable(keep_dims, left_out.astype(int)))


def _compute_chunk_histogram(
    count_bins: Callable[..., Array],
    keep_ndim: int,
    width: int,
    strict: bool,
    chunks: dict[str, Array],
) -> Array:
    """Return `width - 1` bin counts followed by the number of NaN cases, along a new last axis.

    The first `keep_ndim` axes of `chunks` are kept, and their other axes are reduced to length 1.
    """
    arrays = list(chunks.values())
    result = np.empty((*arrays[0].shape[:keep_ndim], width))
    for index in np.ndindex(result.shape[:-1]):
        parts = [np.ravel(array[index]) for array in arrays]
        if (missing := np.isnan(parts[0])).any() and not strict:
            parts = [part[~missing] for part in parts]
        counts = count_bins(*parts) if parts[0].size else np.zeros(width - 1)
        result[index] = *counts, missing.sum()
    return result[(slice(None),) * keep_ndim + (None,) * (arrays[0].ndim - keep_ndim)]


def compute_histogram(
    count_bins: Callable[..., Array],
    parts: Sequence[Array],
    keep: DimNames,
    labels: tuple[str, Array],
    reason: str | None,
    *,
    strict: bool = False,
) -> Any:
    """Sum the histogram `count_bins(*parts)` over all dimensions of `parts` except `keep`.

    `labels` is the bin dimension's (name, coordinate). Cases where `parts[0]` is NaN are omitted
    with the warning text `reason`, or make the result NaN if `reason` is None. If `strict`, they
    are passed to `count_bins`, which may reject them.
    """
    dim, bins = labels

    def reduce_variable(arguments: Arguments) -> xr.DataArray:
        template, width = arguments["0"], len(bins) + 1
        keep_dims, reduce_dims = _split_dims(template, keep)
        if dim in keep_dims:
            raise ValueError(f"keep has {dim!r}, the name of the histogram's bins; .rename it")
        dims, axes = (*keep_dims, *reduce_dims), tuple(range(len(keep_dims), template.ndim))
        arrays = {name: to_broadcastable_array(a.variable, dims) for name, a in arguments.items()}
        task = functools.partial(
            _compute_chunk_histogram, count_bins, len(keep_dims), width, strict
        )
        if is_any_lazy(arrays.values()):
            result = map_chunks(task, arrays, len(dims), np.empty((0, width)), "histogram", axes)
        else:
            result = task(arrays)
        result = result.sum(axes)
        coords = get_coordinates(template).drop_dims(reduce_dims).add_dim(dim, bins)
        totals = result[..., :-1]
        if reason is None:
            totals = np.where(result[..., -1:] == 0, totals, np.nan)
        else:
            coords = _add_omitted_count(coords, keep_dims, result[..., -1], template.size, reason)
        variable = xr.Variable((*keep_dims, dim), totals, {"units": "1"})
        return coords.to_data_array(variable, f"{dim}_histogram")

    return map_variables(reduce_variable, {str(index): part for index, part in enumerate(parts)})


def compute_statistic(
    function: Callable[[Array], Array], values: xr.DataArray | xr.Dataset, keep: DimNames, name: str
) -> Any:
    """Reduce `values` over the dimensions not in `keep`, passing each whole slice to `function`."""

    def reduce_variable(arguments: Arguments) -> xr.DataArray:
        array = arguments["pit"]
        _, reduce_dims = _split_dims(array, keep)
        array = array if array.chunks is None else array.chunk(dict.fromkeys(reduce_dims, -1))
        result: xr.DataArray = xr.apply_ufunc(
            function,
            array,
            input_core_dims=[reduce_dims],
            vectorize=True,
            dask="parallelized",
            output_dtypes=[float],
            keep_attrs=False,
        )
        return result.rename(name).assign_attrs(units="1")

    return map_variables(reduce_variable, {"pit": values})


def _validate_weights(weights: Array) -> Array:
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("weights must be finite and not negative; use .fillna(0) for a mask")
    return weights


def _align_weights(weights: xr.DataArray, template: xr.DataArray) -> Array:
    conventions.as_dims(weights.dims, template.dims, "weights")
    weights = align_array(template, weights, "weights")
    array = to_broadcastable_array(weights.variable, template.dims).astype(float)
    if is_any_lazy([array]):
        return array.map_blocks(_validate_weights, meta=array)
    return _validate_weights(array)


def compute_means(terms: Any, weights: object, keep: DimNames, reason: str | None) -> Any:
    """Average each field of the named tuple `terms` over all dimensions except `keep`.

    All fields must be NaN in the same cases. Those cases are omitted with the warning text
    `reason`, or make the mean NaN if `reason` is None.
    """
    if weights is not None and not isinstance(weights, xr.DataArray):
        raise TypeError("weights must be a DataArray, such as pr.area_weights(observed)")

    def reduce_variable(arguments: Arguments) -> Any:
        template = arguments[terms._fields[0]]
        _, reduce_dims = _split_dims(template, keep)
        keep_dims = tuple(dim for dim in template.dims if dim not in reduce_dims)
        axes = template.get_axis_num(reduce_dims)
        coords = get_coordinates(template).drop_dims(reduce_dims)
        case_weights = None if weights is None else _align_weights(weights, template)
        missing = np.isnan(template.data)

        def sum_weighted_values(values: Array) -> Array:
            values = np.where(missing, 0, values)
            values = values if case_weights is None else values * case_weights
            return values.sum(axes, dtype=float)

        total_weight, left_out = sum_weighted_values(np.float32(1)), missing.sum(axes)
        is_defined = total_weight > 0
        if reason is None:
            is_defined &= left_out == 0
        else:
            coords = _add_omitted_count(coords, keep_dims, left_out, template.size, reason)
        total_weight = np.where(is_defined, total_weight, np.nan)
        means = (sum_weighted_values(term.data) / total_weight for term in arguments.values())
        return type(terms)(*(coords.to_data_array(xr.Variable(keep_dims, mean)) for mean in means))

    return map_variables(reduce_variable, terms._asdict())


def set_name_and_units(result: Any, source: Any, name: str, exponent: float) -> Any:
    """Return `result` named `name`, with the units of `source` raised to `exponent`."""
    if isinstance(result, xr.Dataset):
        arrays = {k: set_name_and_units(result[k], source[k], name, exponent) for k in result}
        return result.assign(arrays)
    units = conventions.build_unit_attributes(source.attrs.get("units"), exponent)
    variable = xr.Variable(result.dims, result.data, {"long_name": name, **units})
    return get_coordinates(result).to_data_array(variable, name)


def _compute_gaussian_weights(latitudes: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return Gauss-Legendre weights if sorted `latitudes` form a Gaussian grid, else None."""
    from scipy.special import roots_legendre

    count = len(latitudes)
    # A Gaussian grid ends about 137.8° / (count + 1/2) from the pole (Bessel J0's first zero).
    last_latitude = 90 - 137.8 / (count + 0.5)
    if not 2 <= count <= _MAX_GAUSSIAN_ROWS or abs(latitudes[-1] - last_latitude) > 10 / count:
        return None
    nodes, weights = roots_legendre(count)
    max_error = np.abs(np.degrees(np.arcsin(nodes)) - latitudes).max()
    return weights if max_error < _LATITUDE_TOLERANCE else None


def _compute_band_areas(latitudes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the area of each latitude band, which extends halfway to each neighbouring row."""
    if len(latitudes) == 1:
        return np.ones(1)
    steps = np.pad(np.diff(latitudes), 1, "edge")
    below, above = steps[:-1], steps[1:]
    # Beside a gap in `latitudes`, use the step on the other side so the band does not span the gap.
    south = latitudes - np.where(below > _MAX_STEP_RATIO * above, above, below) / 2
    north = latitudes + np.where(above > _MAX_STEP_RATIO * below, below, above) / 2
    south, north = (np.sin(np.radians(edges.clip(-90, 90))) for edges in (south, north))
    return np.asarray(north - south)


def area_weights(grid: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Return the area of a grid cell at each latitude of `grid`, scaled to a mean of 1.

    Parameters
    ----------
    grid
        A DataArray or Dataset with a latitude in degrees, or that coordinate itself. The grid may
        be regular, Gaussian, or reduced Gaussian. Unlike the cosine of the latitude, the weights
        are right at the poles.

    Examples
    --------
    >>> import xarray as xr
    >>> pr.area_weights(xr.Dataset(coords={"lat": [90, 30, -30, -90]})).values.round(3)
    array([0.268, 1.732, 1.732, 0.268])
    """
    is_xarray = hasattr(grid, "coords")
    name = conventions.find_by_role(grid, conventions.LATITUDES) if is_xarray else None
    if name is None:
        raise ValueError("area_weights needs an xarray object with a coordinate lat or latitude")
    latitude = grid[name]
    values = latitude.values.astype(float)
    if not (abs(values) <= 90 + _LATITUDE_TOLERANCE).all():
        raise ValueError(f"{name!r} must be in degrees, from -90 to 90")
    rows, row_indices, cell_counts = np.unique(values, return_inverse=True, return_counts=True)
    weights = _compute_gaussian_weights(rows) if latitude.ndim == 1 else None
    if weights is None:
        if latitude.dims != (name,) and latitude.ndim:
            raise ValueError(
                f"{name!r} is not a dimension, nor that of a reduced Gaussian grid, so it does "
                "not give the cells' areas; weight by the grid's own cell areas"
            )
        weights = _compute_band_areas(rows)
    result = (weights / cell_counts)[row_indices].reshape(values.shape)
    coords = {dim: latitude[dim].variable for dim in latitude.dims if dim in latitude.coords}
    result = result / result.mean()
    return xr.DataArray(result, coords, latitude.dims, "area_weights", {"units": "1"})
