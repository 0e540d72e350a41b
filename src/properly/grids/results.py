"""A table of mean scores, or maps of them, from gridded files."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xarray as xr

from properly import text
from properly.arrays.validation import LeftOutWarning
from properly.grids import pairing
from properly.grids.fields import ASKED, COUNT, Choices, Field, means
from properly.grids.files import open_grids
from properly.grids.labels import Conditions, as_column, by_plain_name
from properly.grids.missing import has_valid_range
from properly.labelled import conventions
from properly.tables.filters import check_columns
from properly.tables.names import plain

Compute = Callable[[list[xr.Dataset]], Sequence[xr.Dataset]]

MOST_ROWS, MOST_POINTS = 20_000_000, 500_000_000
_VARIABLE = "variable"


class Grids:
    """The variables that two sets of files share."""

    def __init__(
        self,
        paths: tuple[Sequence[Path], Sequence[Path]],
        choices: Choices,
        member_dim: str | None,
        variables: Sequence[str],
        time_is: str | None,
    ) -> None:
        if choices.threshold is not None and math.isnan(choices.threshold):
            raise ValueError("--threshold must be a number; got nan")
        self.notes, self.choices = list[str](), choices
        forecasts = open_grids(
            paths[0], member_dim, valid_range=choices.valid_range, threshold=choices.threshold
        )
        observed = open_grids(
            paths[1], None, valid_range=choices.valid_range, threshold=choices.threshold
        )
        forecasts = pairing.with_time_as(forecasts, time_is)
        dim = pairing.member_dim(forecasts, observed, member_dim)
        observed = pairing.with_forecast_names(observed, forecasts, dim)
        pairs = pairing.paired_variables(forecasts, observed, dim, variables, self.notes)
        ranged = [
            f"the {side} {name}"
            for side, own, names in (
                ("forecast's", forecasts, pairs),
                ("observed", observed, pairs.values()),
            )
            for name in names
            if choices.valid_range and has_valid_range(own[name].attrs)
        ]
        self._range_note = (
            f"Values outside the valid range of {' and '.join(ranged)} count as missing; "
            "--no-valid-range scores them."
        ) * bool(ranged)
        self.notes += filter(None, [self._range_note])
        conditions = Conditions(choices.options.where, forecasts, observed)
        forecasts = conditions.selected(forecasts, observed=False)
        observed = conditions.selected(observed, observed=True)
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", LeftOutWarning)
            self.fields = {
                ours: Field(forecasts[ours], observed[theirs], dim, choices, conditions)
                for ours, theirs in pairs.items()
            }
        self.notes += conditions.notes()
        for warning in raised:
            if warning.category is LeftOutWarning:
                counts, _, reason = (
                    str(warning.message).removeprefix("left out ").partition(" cases: ")
                )
                self.notes.append(f"For {counts} forecast times, {reason}.")
        estimator = f", by the {text.format_estimator(choices.options.fair)}" * (
            not choices.rank_histogram
        )
        self.notes.append(
            f"Scored {text.format_count(forecasts.sizes[dim], 'member')} along {dim!r}{estimator}."
        )

    def _groups(self, by: Sequence[str] | None) -> dict[str, dict[str, Hashable]]:
        """Return each variable's grouping coordinates. None stands for every dimension."""
        known = {name: by_plain_name(field.main) for name, field in self.fields.items()}
        check_columns(
            by or (),
            [*dict.fromkeys(n for names in known.values() for n in names), _VARIABLE],
            "group by",
        )
        return {
            name: {key: known[name][key] for key in by or () if key in known[name]}
            | {plain(str(dim)): dim for dim in (field.main.dims if by is None else field.apart)}
            for name, field in self.fields.items()
        }

    def _summed(self, kept: dict[str, list[Hashable]], compute: Compute) -> dict[str, xr.Dataset]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LeftOutWarning)
            lazy = [field.sums(kept[name]) for name, field in self.fields.items()]
        found = dict(zip(self.fields, compute(lazy), strict=True))
        if not any(sums[COUNT].any() for sums in found.values()):
            whole = " at every point that --joint joins" * bool(self.choices.options.joint)
            raise ValueError(
                f"no case has both members and an observation{whole}; check the fill values and "
                f"--where. {self._range_note}".strip()
            )
        for name, sums in found.items():
            if lacking := (asked := int(sums[ASKED].sum())) - int(sums[COUNT].sum()):
                self.notes.append(
                    f"Left out {lacking:,} of {asked:,} cases of {name}: "
                    "no observation, or no member."
                )
        return found

    def _rows(self, name: str, sums: xr.Dataset, groups: dict[str, Hashable]) -> pl.DataFrame:
        if self.choices.rank_histogram:
            sums, groups = sums[["count"]], groups | {"rank": "rank"}
        model = next(iter(sums.data_vars.values()))
        rows = pl.DataFrame(
            [
                *(as_column(key, sums[coordinate], model) for key, coordinate in groups.items()),
                *(
                    pl.Series(str(key), one.transpose(*model.dims).values.ravel())
                    for key, one in sums.items()
                ),
            ]
        )
        if groups:
            rows = rows.group_by(*groups, maintain_order=True).sum()
        if not self.choices.rank_histogram:
            rows = rows.filter(pl.col(COUNT) > 0)
            scores = means(rows, [*self.fields[name].scores])
            rows = rows.select(
                *groups,
                pl.col(COUNT).cast(pl.Int64),
                **{k: v.fill_nan(None) for k, v in scores.items()},
            )
        return (
            rows.select(pl.lit(name).alias(_VARIABLE), pl.exclude(_VARIABLE))
            if _VARIABLE not in groups
            else rows.rename({_VARIABLE: "variable_label"}).select(
                pl.lit(name).alias(_VARIABLE), pl.all()
            )
        )

    def table(self, by: Sequence[str] | None, compute: Compute) -> pl.DataFrame:
        """Return the mean scores of each group, or with None of each case."""
        groups, kept = self._groups(by), {}
        for name, field in self.fields.items():
            spanned = {
                dim for coordinate in groups[name].values() for dim in field.main[coordinate].dims
            }
            kept[name] = [dim for dim in field.main.dims if dim in spanned]
            if (rows := field.size_along(kept[name])) > MOST_ROWS:
                raise ValueError(
                    f"the table would have {rows:,} rows, and the limit is {MOST_ROWS:,}; use "
                    "fewer groups, or write maps with -o scores.nc"
                )
            if isinstance(field.weights, str):
                self.notes += filter(None, [field.weights])
            elif {*field.weights.dims} - spanned:
                self.notes.append("Means are weighted by area; --no-area-weights turns that off.")
        parts = [
            self._rows(name, sums, groups[name])
            for name, sums in self._summed(kept, compute).items()
        ]
        table = pl.concat(parts, how="diagonal_relaxed")
        keys = [*dict.fromkeys([_VARIABLE, *(k for own in groups.values() for k in own)])]
        return table.select(*keys, pl.exclude(keys))

    def maps(self, by: Sequence[str] | None, compute: Compute) -> xr.Dataset:
        """Return the mean scores at each place, for each group."""
        kept = {}
        for name, groups in self._groups(by).items():
            field = self.fields[name]
            if odd := [key for key in groups.values() if key not in field.main.dims]:
                raise ValueError(f"maps are kept by dimensions, and {odd[0]!r} is not one")
            kept[name] = [
                dim for dim in field.main.dims if dim in (*groups.values(), *field.horizontal)
            ]
        points = sum(field.size_along(kept[name]) for name, field in self.fields.items())
        if points > MOST_POINTS:
            raise ValueError(
                f"the maps would have {points:,} points, and the limit is {MOST_POINTS:,}; use "
                "fewer groups, or choose some with --variable or --where"
            )
        found: dict[str, Any] = {}
        for name, sums in self._summed(kept, compute).items():
            field, prefix = self.fields[name], f"{name}_" * (len(self.fields) > 1)
            scores = {"count": sums["count"]} if "count" in sums else means(sums, [*field.scores])
            for key, values in (scores | {COUNT: sums[COUNT].astype(np.int64)}).items():
                own = field.main if key in ("spread", "rmse") else field.scores.get(key)
                stated = (
                    {"units": "1"}
                    if own is None
                    else conventions.build_unit_attributes(own.attrs.get("units"), 1)
                )
                found[prefix + key] = values.drop_attrs(deep=False).assign_attrs(
                    long_name=f"{key} of {name}", **stated
                )
        return xr.Dataset(found).drop_encoding()
