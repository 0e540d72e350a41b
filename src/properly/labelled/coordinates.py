"""Sets of coordinates without data, and the comparison and lookup of coordinate labels."""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from xarray.indexes import PandasIndex

type Variable = xr.Variable[Any, Any, Any]
type Labels = NDArray[Any]

_RELATIVE_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
_MAX_BYTEWISE_LENGTH = 4096  # Up to this length, comparing bytes is faster than `Index.equals`.
_GREGORIAN_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


class CoordinateSet(NamedTuple):
    """Mutually aligned xarray coordinate variables and their indexes, keyed by name."""

    variables: dict[Hashable, Variable]
    indexes: dict[Hashable, xr.Index]

    def drop_coordinates(self, names: Collection[Hashable]) -> "CoordinateSet":
        """Drop the coordinates `names`, and any MultiIndex that includes one of them."""
        if not names:
            return self
        variables, indexes = self.variables.copy(), self.indexes.copy()
        for name in names:
            variables.pop(name, None)
            if (dropped_index := indexes.pop(name, None)) is not None:
                for other in [other for other, index in indexes.items() if index is dropped_index]:
                    del indexes[other]
                    variables[other] = variables[other].to_base_variable()
        return CoordinateSet(variables, indexes)

    def drop_dims(self, dims: Collection[Hashable]) -> "CoordinateSet":
        """Drop the coordinates that have any of `dims`, as a reduction over `dims` does."""
        dropped = {*dims}
        names = [name for name, c in self.variables.items() if not dropped.isdisjoint(c.dims)]
        return self.drop_coordinates(names)

    def merge_coordinates(self, other: "CoordinateSet") -> "CoordinateSet":
        """Add the coordinates of `other`, replacing any with the same names."""
        variables, indexes = self.drop_coordinates(other.variables)
        return CoordinateSet(variables | other.variables, indexes | other.indexes)

    def add_dim(self, dim: Hashable, labels: Labels) -> "CoordinateSet":
        """Add the dimension `dim`, indexed by `labels`."""
        index = PandasIndex(labels, dim)
        return self.merge_coordinates(CoordinateSet({**index.create_variables()}, {dim: index}))

    def add_coordinate(self, name: Hashable, variable: Variable) -> "CoordinateSet":
        """Add a coordinate that has no index."""
        return self.merge_coordinates(CoordinateSet({name: variable}, {}))

    def to_data_array(self, variable: Variable, name: Hashable = None) -> xr.DataArray:
        """Return `variable` as a DataArray with shallow copies of these coordinates."""
        coords = {key: coordinate.copy(deep=False) for key, coordinate in self.variables.items()}
        # `fastpath` is private to xarray, and used only here. The public constructor validates and
        # re-indexes every coordinate, which takes 5 to 15 times as long.
        return xr.DataArray(variable, coords, name=name, indexes=self.indexes, fastpath=True)


def get_coordinates(array: xr.DataArray) -> CoordinateSet:
    """Return the coordinate variables and indexes of `array`."""
    variables, indexes = array.coords.variables, array.xindexes
    return CoordinateSet({n: variables[n] for n in variables}, {n: indexes[n] for n in indexes})


def _get_calendar(values: Labels) -> str | None:
    if values.dtype.kind == "M":
        return "standard"
    calendar = getattr(values.flat[0], "calendar", None) if values.size else None
    return "standard" if calendar in _GREGORIAN_CALENDARS else calendar


def has_dates(values: Labels) -> bool:
    """Whether `values` holds NumPy or cftime dates."""
    return _get_calendar(values) is not None


def _should_use_tolerance(first: Labels, second: Labels) -> bool:
    kinds = {first.dtype.kind, second.dtype.kind}
    return "f" in kinds and kinds <= {*"fiu"}


def _compute_tolerance(values: Labels) -> float:
    return _RELATIVE_TOLERANCE * float(np.abs(values[np.isfinite(values)]).max(initial=0))


def has_equal_indexes(first: xr.Index | None, second: xr.Index | None) -> bool:
    """Whether `first` and `second` are both pandas-backed indexes with equal labels and dtypes."""
    if not isinstance(first, PandasIndex) or type(second) is not type(first):
        return False
    left, right = first.to_pandas_index(), second.to_pandas_index()
    if (dtype := left.dtype) != right.dtype:
        return False
    if isinstance(dtype, np.dtype) and dtype.kind != "O" and len(left) <= _MAX_BYTEWISE_LENGTH:
        return bool(left.values.tobytes() == right.values.tobytes())
    return bool(left.equals(right))


def has_equal_labels(first: Labels, second: Labels) -> bool:
    """Like `np.array_equal`, but returns False instead of raising for different calendars."""
    return _get_calendar(first) == _get_calendar(second) and np.array_equal(first, second)


def has_close_labels(first: Labels, second: Labels, *, circular: bool) -> bool:
    """Whether labels are elementwise equal up to float32 rounding, modulo 360 if `circular`."""
    if (is_equal := first == second).all():
        return True
    if not _should_use_tolerance(first, second):
        return bool((is_equal | (pd.isna(first) & pd.isna(second))).all())
    differences = np.subtract(first, second, dtype=float)
    differences = (differences + 180) % 360 - 180 if circular else differences
    is_close = abs(differences) <= max(_compute_tolerance(first), _compute_tolerance(second))
    return bool((is_close | (np.isnan(first) & np.isnan(second))).all())


def find_labels(
    requested: Labels, available: Labels, name: Hashable, *, circular: bool
) -> NDArray[np.intp]:
    """Return the index in `available` of each `requested` label, or -1 if it is absent.

    Floats match up to float32 rounding, and modulo 360 if `circular`.
    """
    calendars = _get_calendar(requested), _get_calendar(available)
    if None not in calendars and calendars[0] != calendars[1]:
        raise ValueError(
            f"the dates are in the calendars {calendars[0]!r} and {calendars[1]!r}; bring them "
            "into one with convert_calendar"
        )
    if None not in calendars and "O" in (requested.dtype.kind, available.dtype.kind):
        requested = np.array([time.isoformat() for time in pd.Index(requested)])
        available = np.array([time.isoformat() for time in pd.Index(available)])
    needs_tolerance, tolerance = _should_use_tolerance(requested, available), 0.0
    if needs_tolerance:
        tolerance = max(_compute_tolerance(requested), _compute_tolerance(available))
        requested, available = requested.astype(float), available.astype(float)
    if circular and {requested.dtype.kind, available.dtype.kind} <= {*"fiu"}:
        requested, available = (requested + tolerance) % 360, (available + tolerance) % 360
    index = pd.Index(available)
    if not index.is_unique:
        raise ValueError(
            f"the coordinate {name!r} has {index[index.duplicated()][0]} twice, so its labels "
            "cannot be matched; drop the repeats with drop_duplicates"
        )
    if not needs_tolerance or not len(available):
        return np.asarray(index.get_indexer(requested))
    order = np.argsort(available)
    # Cap the tolerance for large labels that are close together, such as seconds since 1970.
    tolerance = min(tolerance, np.diff(available[order]).min(initial=np.inf) / 8)
    nearest = index[order].get_indexer(requested, method="nearest", tolerance=tolerance)
    return np.where(nearest < 0, -1, order[nearest])


def as_indexer(indices: NDArray[np.intp]) -> NDArray[np.intp] | slice:
    """Return `indices`, as a slice if evenly spaced. A slice avoids a copy and dask rechunking."""
    if not len(indices):
        return indices
    first, last = int(indices[0]), int(indices[-1])
    step = int(indices[1]) - first if len(indices) > 1 else 1
    if not step or (indices[1:] - indices[:-1] != step).any():
        return indices
    return slice(first, last + step if last + step >= 0 else None, step)


def broadcast_coordinates(first: Variable, second: Variable) -> tuple[Variable, Variable]:
    """Broadcast two coordinates against each other, with the dimensions of `first` leading."""
    if first.dims == second.dims and first.shape == second.shape:
        return first, second
    sizes = {**first.sizes, **second.sizes}
    return first.set_dims(sizes), second.set_dims(sizes)


def _get_type_name(values: Labels) -> str:
    if values.dtype.kind in "fiu":
        return "numbers"
    if has_dates(values):
        return "dates"
    return "text" if isinstance(values.flat[0], str) else f"{type(values.flat[0]).__name__} values"


def format_type_mismatch(first: Labels, second: Labels) -> str:
    """Return an error message suffix naming both label types if they differ, as for "7" and 7."""
    if not (first.size and second.size) or _get_type_name(first) == _get_type_name(second):
        return ""
    return f" ({_get_type_name(first)} against {_get_type_name(second)})"


def format_labels(values: Labels) -> str:
    """Format `values` for an error message. Of four or more, show the first two and the last."""
    labels = pd.Index(values.ravel())
    if len(labels) < 4:
        return f"[{', '.join(map(str, labels))}]"
    return f"{len(labels):,} values [{labels[0]}, {labels[1]}, ..., {labels[-1]}]"
