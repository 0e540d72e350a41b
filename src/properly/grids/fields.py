"""One variable's scores, lazily, and their sums over whatever is not kept."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from properly.calibration.pit import coverage
from properly.calibration.ranks import rank_histogram
from properly.calibration.spread import SpreadTerms, compute_spread_terms, to_spread_skill
from properly.forecasts.ensemble import Ensemble
from properly.grids.labels import Conditions, by_plain_name
from properly.labelled import conventions
from properly.labelled.conventions import get_common_units
from properly.labelled.coordinates import Variable
from properly.labelled.reductions import area_weights
from properly.scores.categories import brier_score
from properly.scores.crps import crps
from properly.scores.energy import energy_score
from properly.scores.variogram import variogram_score
from properly.tables.filters import check_columns
from properly.tables.options import TRANSFORMS, Options

COUNT, WEIGHT, ASKED = "n", "WEIGHT", "ASKED"

_UNLIKE = (
    "model",
    "source",
    "source_id",
    "experiment",
    "system",
    "variable",
    "channel",
    "expver",
    "param",
)
_PRESSURES = ("pa", "hpa", "millibar", "millibars", "mb", "mbar")


class Choices(NamedTuple):
    """What to compute."""

    options: Options
    threshold: float | None = None
    rank_histogram: bool = False
    area_weights: bool = True
    variogram: bool = False
    """Its pairs grow with the square of a field's size, so it is given only on request."""
    valid_range: bool = True
    """Whether values outside a variable's valid range are missing."""


def _transform(name: str, values: Any) -> Any:
    with np.errstate(all="ignore"):
        found = TRANSFORMS[name](values.astype(np.result_type(values, np.float32), copy=False))
    if (bad := np.isfinite(values) & ~np.isfinite(found)).any():
        raise ValueError(f"the data hold the value {values[bad][0]}, which has no {name}")
    return found


def _transformed(array: xr.DataArray, name: str) -> xr.DataArray:
    dtype = np.result_type(array.dtype, np.float32)
    data = array.data.map_blocks(functools.partial(_transform, name), dtype=dtype)
    return array.copy(deep=False, data=data).drop_attrs(deep=False)


def _is_apart(array: xr.DataArray, dim: Hashable) -> bool:
    attributes = array[dim].attrs
    return (
        conventions.has_role(array, dim, (*conventions.LEVELS, *_UNLIKE))
        or attributes.get("axis") == "Z"
        or "positive" in attributes
        or str(attributes.get("units")).lower() in _PRESSURES
    )


class Field:
    """The scores of each case of one variable."""

    def __init__(
        self,
        members: xr.DataArray,
        observed: xr.DataArray,
        dim: Hashable,
        choices: Choices,
        conditions: Conditions,
    ) -> None:
        self._choices, self._dim, options = choices, dim, choices.options
        self._members, self._observed = members, observed
        get_common_units(
            {f"the forecast's {members.name}": members, f"the observed {observed.name}": observed}
        )
        x, y = members, observed
        if options.transform:
            x, y = (_transformed(array, options.transform) for array in (x, y))
        forecast = Ensemble(x, dim=dim)
        self.scores = self._joint(forecast, y) if options.joint else self._marginal(forecast, y)
        self.main = next(iter(self.scores.values()))
        self._mask, self._scored = conditions.mask(self.main), (x, y)

    def _joint(self, forecast: Any, y: xr.DataArray) -> dict[str, xr.DataArray]:
        options, names = self._choices.options, by_plain_name(self._members)
        check_columns(
            options.joint,
            [n for n, dim in names.items() if dim in self._members.dims and dim != self._dim],
            "join along",
        )
        shared: dict[str, Any] = {
            "variable_dims": [names[name] for name in options.joint],
            "nan_policy": "omit",
        }
        found = {"energy_score": energy_score(forecast, y, fair=options.fair, **shared)}
        if self._choices.variogram:
            found["variogram_score"] = variogram_score(forecast, y, p=options.variogram_p, **shared)
        return found

    def _marginal(self, forecast: Any, y: xr.DataArray) -> dict[str, xr.DataArray]:
        options = self._choices.options
        found = {"crps": crps(forecast, y, fair=options.fair, nan_policy="omit")}
        found |= compute_spread_terms(forecast, y, nan_policy="omit")._asdict()
        for level in options.coverage:
            found[f"coverage_{100 * level:g}"] = coverage(
                forecast, y, level=level, nan_policy="omit"
            )
        if (threshold := self._choices.threshold) is not None:
            found["brier"] = brier_score(
                Ensemble(self._members, dim=self._dim),
                self._observed,
                threshold=threshold,
                fair=options.fair,
                nan_policy="omit",
            )
        return found

    def size_along(self, dims: Sequence[Hashable]) -> int:
        """Return the number of positions along some dimensions."""
        return math.prod(self.main.sizes[dim] for dim in dims)

    @property
    def apart(self) -> list[Hashable]:
        """The dimensions across which scores are never averaged."""
        return [dim for dim in self.main.dims if _is_apart(self.main, dim)]

    @property
    def horizontal(self) -> list[Hashable]:
        """The dimensions of a map."""
        names = [
            conventions.find_by_role(self.main, role)
            for role in (conventions.LATITUDES, conventions.LONGITUDES)
        ]
        spanned = {dim for name in names if name is not None for dim in self.main[name].dims}
        return [dim for dim in self.main.dims if dim in spanned or dim in ("x", "y", "station")]

    @functools.cached_property
    def weights(self) -> Variable | str:
        """The area weights, or else why there are none."""
        name = conventions.find_by_role(self.main, conventions.LATITUDES)
        if (
            not self._choices.area_weights
            or self._choices.rank_histogram
            or name is None
            or not self.main[name].ndim
        ):
            return ""
        try:
            return area_weights(self.main).variable
        except ValueError:
            return "Means are not weighted by area: the grid is neither regular nor Gaussian."

    def _wanted(self, members: xr.DataArray) -> xr.DataArray:
        """Return the members, missing in the cases that the conditions leave out."""
        return members.where(xr.DataArray(self._mask)) if self._mask.ndim else members

    def part(self, labels: dict[Hashable, int]) -> tuple[Any, xr.DataArray]:
        """Return the forecast and observations at some positions of the dimensions `apart`."""
        members, y = self._scored
        members = self._wanted(members).isel(labels, missing_dims="ignore")
        # The forecast's scalar labels pick their own observations. The rest go by position.
        y = y.isel(
            {d: n for d, n in labels.items() if d not in members.coords or d not in y.coords},
            missing_dims="ignore",
        )
        return Ensemble(members, dim=self._dim), y

    def _histogram(self, kept: Sequence[Hashable]) -> xr.Dataset:
        members = self._wanted(self._members)
        counts = rank_histogram(
            Ensemble(members, dim=self._dim), self._observed, keep=kept, nan_policy="omit"
        )
        return xr.Dataset({"count": counts.drop_vars("left_out")})

    def sums(self, kept: Sequence[Hashable]) -> xr.Dataset:
        """Return the weighted sum of each score, the sum of the WEIGHT, and the counts of cases."""
        pooled = [dim for dim in self.main.dims if dim not in kept]
        asked = self._mask.set_dims(dict(self.main.sizes)).sum(pooled)
        if self._choices.rank_histogram:
            found = self._histogram(kept)
            return found.assign({COUNT: found["count"].sum("rank").round(), ASKED: asked})
        weights = xr.Variable((), 1.0) if isinstance(self.weights, str) else self.weights
        counted = (
            self.main.variable.notnull() & self._mask
            if self._mask.ndim
            else self.main.variable.notnull()
        )

        def total(values: Variable, factor: Variable = weights) -> Variable:
            # Weights go on after the sums that they do not affect, when little is left.
            partial = values.sum(
                [d for d in pooled if d not in weights.dims], skipna=False, dtype=float
            )
            return (partial * factor).sum([d for d in pooled if d in weights.dims], skipna=False)

        totals = {
            name: total(score.variable.where(counted, 0)) for name, score in self.scores.items()
        }
        totals |= {
            WEIGHT: total(counted),
            COUNT: total(counted, xr.Variable((), 1.0)),
            ASKED: asked,
        }
        gone = [name for name, one in self.main.coords.items() if {*one.dims} & {*pooled}]
        coords = self.main.drop_vars(gone).coords
        if taken := [name for name in totals if name in coords or name in kept]:
            raise ValueError(f"{taken[0]!r} names both a coordinate and a result; rename it")
        return xr.Dataset(totals, coords)


def means(sums: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return the scores to show, given their sums in a Dataset or a frame."""
    found: dict[str, Any] = {}
    for name in names:
        if name == SpreadTerms._fields[0]:
            spread = to_spread_skill(
                SpreadTerms(*(sums[term] / sums[WEIGHT] for term in SpreadTerms._fields))
            )
            found |= dict(zip(("spread", "rmse", "spread_skill"), spread, strict=True))
        elif name not in SpreadTerms._fields:
            found[name] = sums[name] / sums[WEIGHT]
    return found
