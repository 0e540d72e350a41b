"""Coordinates as columns: for conditions, and for the groups of a table."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from numpy.typing import NDArray

from properly.labelled import conventions, coordinates
from properly.labelled.coordinates import Variable
from properly.tables import keys
from properly.tables.filters import Filter
from properly.tables.names import plain

_INDEX = "INDEX"


def as_text(name: str, values: NDArray[Any]) -> pl.Series:
    """Return labels in the spelling that tables have."""
    items = pd.Index(values.ravel()) if values.dtype.kind == "M" else values.ravel()
    spelt = [
        (x.decode() if isinstance(x, bytes) else str(x)).removesuffix(" 00:00:00") for x in items
    ]
    return keys.tidied(pl.Series(name, spelt, dtype=pl.String))


def as_column(name: str, coordinate: xr.DataArray, model: xr.DataArray) -> pl.Series:
    """Return a coordinate's label for each value of `model`."""
    column = as_text(name, coordinate.values)
    column = keys.typed(column, [name] * (coordinate.dtype.kind in "fiu"))
    if coordinate.dtype.kind == "f" and column.dtype == pl.String:
        column = column.cast(pl.Float64, strict=False)
    places = xr.Variable(coordinate.dims, np.arange(coordinate.size).reshape(coordinate.shape))
    return column.gather(places.set_dims(dict(model.sizes)).values.ravel())


def by_plain_name(array: xr.DataArray | xr.Dataset) -> dict[str, Hashable]:
    """Return the dimensions and coordinates, under the names that options use."""
    return {plain(str(name)): name for name in (*array.dims, *array.coords)}


class Conditions:
    """Conditions on coordinates. Those on a dimension select from it, and the others mask."""

    def __init__(
        self, conditions: Sequence[str], forecasts: xr.Dataset, observed: xr.Dataset
    ) -> None:
        # Along these, such as the levels of an analysis, the forecast is repeated.
        others = [
            plain(str(dim))
            for dim in observed.dims
            if dim not in forecasts.coords
            and not conventions.has_role(observed, dim, conventions.TIMES)
        ]
        names = [*by_plain_name(forecasts), "valid_time", *others]
        self._filters = [Filter(condition, [*dict.fromkeys(names)]) for condition in conditions]
        self._forecasts = forecasts
        self._dims = {*(plain(str(dim)) for dim in forecasts.dims), *others}

    @staticmethod
    def _marks(condition: Filter, coordinate: xr.DataArray) -> Variable:
        rows = pl.DataFrame(as_text(condition.column, coordinate.values)).with_row_index(_INDEX)
        marks = np.zeros(coordinate.size, bool)
        marks[condition.apply(rows)[_INDEX].to_numpy()] = True
        if not marks.any():
            raise ValueError(f"no forecast meets the conditions: {condition.summary()}")
        return xr.Variable(coordinate.dims, marks.reshape(coordinate.shape))

    def selected(self, dataset: xr.Dataset, *, observed: bool) -> xr.Dataset:
        """Return the labels of each dimension that meet the conditions."""
        for condition in self._filters:
            name = by_plain_name(dataset).get(condition.column)
            # A forecast's times need not be those that it is valid for.
            if (
                name is None
                or name not in dataset.dims
                or (observed and conventions.has_role(dataset, name, conventions.TIMES))
            ):
                continue
            if condition.column in self._dims:
                labels = self._as_forecast(dataset[name]) if observed else dataset[name]
                dataset = dataset.isel({name: self._marks(condition, labels).values})
        return dataset

    def _as_forecast(self, labels: xr.DataArray) -> xr.DataArray:
        """Spell labels as the forecast does, so that 350 and -10 degrees east fare alike."""
        if (name := labels.name) not in self._forecasts.xindexes:
            return labels
        ours, circular = (
            self._forecasts[name],
            conventions.has_role(labels, name, conventions.LONGITUDES),
        )
        places = coordinates.find_labels(labels.values, ours.values, name, circular=circular)
        return labels if (places < 0).any() else ours[places]

    def mask(self, scores: xr.DataArray) -> Variable:
        """Mark the cases that meet the other conditions."""
        found = xr.Variable((), True)
        for condition in self._filters:
            if condition.column not in self._dims:
                if (name := by_plain_name(scores).get(condition.column)) is None:
                    raise ValueError(f"cannot filter on {condition.column!r}, which the cases lack")
                found = found & self._marks(condition, scores[name])
        return found

    def notes(self) -> list[str]:
        """Report the values that were named but are absent."""
        return list(filter(None, [condition.unused() for condition in self._filters]))
