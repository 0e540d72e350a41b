"""A table of observations, with one for each case."""

import math
from collections.abc import Sequence
from typing import Any

import polars as pl

from properly import text
from properly.tables import keys, names
from properly.tables.layouts import positions
from properly.tables.names import FAULT, FILE, ID, LABEL, OBSERVED, OBSERVED_BITS, ROW, TYPE
from properly.tables.numbers import get_float_bits, not_a_number, read_numbers, read_points
from properly.tables.options import Options
from properly.tables.sources import Source, sources_of

_FAMILIES = (names.VALID_DATES, names.SERIES, names.TARGETS)
VERSION, _ORACLE_ID = "as_of", "output_type_id"
_NOT_VALUES = (*names.PLACES, *names.SERIES, *names.VALID_DATES, TYPE, _ORACLE_ID, VERSION)


def _value_column(columns: Sequence[str], forecast_keys: Sequence[str], source: Source) -> str:
    spare = [name for name in columns if name not in forecast_keys and name not in _NOT_VALUES]
    found = names.first_of([*names.OUTCOMES, "value"], spare)
    if found == "y" and "x" in forecast_keys and len(spare) > 1:
        found = None  # It may well be a coordinate.
    elif found is None and (len(spare) == 1 or ("target" in spare and "y" not in spare)):
        found = "target" if "target" in spare else spare[0]
    if found is None:
        raise ValueError(
            f"{source.name} has the columns {text.format_list(source.header)}, and none is plainly "
            "the observation; name it with --column observed=NAME"
        )
    return found


def _columns(source: Source, forecast_keys: Sequence[str], options: Options) -> dict[str, int]:
    """Return the columns under the names that the forecasts use, and the values as OBSERVED."""
    columns = positions(names.usable(source.header, options.columns, options.ignore), source)
    columns[OBSERVED] = columns.pop(_value_column([*columns], forecast_keys, source))
    for family in _FAMILIES:
        ours, theirs = names.first_of(family, forecast_keys), names.first_of(family, columns)
        if ours and theirs and not {*family} & {*forecast_keys} & {*columns}:
            columns[ours] = columns.pop(theirs)
    # Beside a target's date, the forecasts' own "date" may be the day on which they were made.
    ours = names.first_of(names.TARGET_DATES, forecast_keys)
    if ours and "date" in columns and not {ours, *names.HORIZONS} & {*columns}:
        columns[ours] = columns.pop("date")
    return columns


def _read(source: Source, columns: dict[str, int], file: int) -> list[pl.DataFrame]:
    parts = []
    for first, rows in source.chunks():
        cells = rows.to_series(columns[OBSERVED]).alias(source.header[columns[OBSERVED]])
        values, unreadable = read_numbers(
            cells, source.dialect.separator if source.dialect else ","
        )
        found = {name: keys.as_text(rows.to_series(at).alias(name)) for name, at in columns.items()}
        found |= {LABEL: found[OBSERVED], OBSERVED: values.fill_nan(None)}
        parts.append(
            pl.DataFrame(found).with_columns(
                pl.lit(file).alias(FILE),
                pl.lit(get_float_bits(cells), pl.Int8).alias(OBSERVED_BITS),
                (pl.int_range(pl.len()) + first).alias(ROW),
                pl.lit(False if unreadable is None else unreadable).alias(FAULT),
                *(
                    pl.lit(v).alias(k)
                    for k, v in source.implied.items()
                    if k not in (*found, names.MODEL)
                ),
            )
        )
    return parts


class Observations:
    """Observations, by the keys that they share with the forecasts."""

    def __init__(self, given: Any, forecast_keys: Sequence[str], options: Options) -> None:
        self.sources = sources_of(given, "observations")
        self._columns = [_columns(source, forecast_keys, options) for source in self.sources]
        self.name, parts = self.sources[0].name, []
        for file, (source, columns) in enumerate(zip(self.sources, self._columns, strict=True)):
            if columns.keys() != self._columns[0].keys():
                raise ValueError(
                    f"{source.name} and {self.name} have different columns; pass one table of "
                    "observations, or several with the same header"
                )
            parts += _read(source, columns, file)
        if not parts:
            raise ValueError(f"{self.name} holds no observations")
        rows = pl.concat(parts, how="diagonal")
        self.keys = [key for key in forecast_keys if key in rows and key != TYPE]
        if "location" in self.keys and "location_name" in self.keys:
            self.keys.remove("location_name")
        if not self.keys:
            raise ValueError(
                f"{self.name} shares no column with the forecasts, which have "
                f"{text.format_list(forecast_keys)}; match them with --column, such as "
                "location=fips"
            )
        rows = rows.filter(pl.col(LABEL).is_not_null() | pl.col(self.keys[-1]).is_not_null())
        if rows.is_empty():
            raise ValueError(f"{self.name} holds no observations")
        extra = [name for name in (TYPE, _ORACLE_ID) if name in rows]
        respelt = [*self.keys, *extra, *[VERSION] * (VERSION in rows)]
        rows = keys.in_one_spelling(rows, respelt, options.date_order, self.sources)
        if VERSION in rows:
            version = pl.col(VERSION).fill_null("")
            rows = rows.filter(version == version.max().over(*self.keys, *extra))
        self.rows = rows

    def _of_type(self, kind: str) -> pl.DataFrame:
        """Return an oracle's rows for an output type. Those of any plain number serve another."""
        rows = self.rows
        if TYPE not in rows:
            return rows
        own = rows.filter(pl.col(TYPE) == kind)
        return (
            own if len(own) else rows.filter(~pl.col(TYPE).is_in(["pmf", "cdf"]).fill_null(False))
        )

    def _refuse_text(self, rows: pl.DataFrame) -> None:
        if len(odd := rows.filter(FAULT)):
            file = odd[FILE][0]
            column = self.sources[file].header[self._columns[file][OBSERVED]]
            raise ValueError(
                f"{keys.place(odd, self.sources)} {not_a_number(odd[LABEL][0], column)}"
            )

    def _refuse_repeats(self, rows: pl.DataFrame, unique: Sequence[str], value: str) -> None:
        repeated = rows.filter(pl.len().over(unique) > 1)
        internal = FILE, ROW, FAULT, LABEL, OBSERVED, OBSERVED_BITS
        others = [name for name in rows.columns if name not in internal]
        clashing = repeated.filter(pl.col(value).n_unique().over(unique) > 1)
        if len(clashing):
            pair = clashing.join(
                clashing[:1], on=unique, how="semi", nulls_equal=True, maintain_order="left"
            )
            pair = pair.unique(value, keep="first", maintain_order=True)
            differing = [name for name in others if pair[name][0] != pair[name][1]]
            problem = "give different observations"
            fix = "remove one"
            if differing:
                fix = (
                    f"they differ in {text.format_list(differing)}, which the forecasts "
                    "lack, so keep "
                    "one kind of row, or match that column with --column"
                )
        elif len(twins := repeated.filter(pl.len().over(others) > 1)):
            pair = twins.join(
                twins[:1], on=others, how="semi", nulls_equal=True, maintain_order="left"
            )
            problem, fix = "are duplicate rows", "remove one"
        else:
            return
        raise ValueError(
            f"{keys.place(pair, self.sources)} and {keys.place(pair, self.sources, 1)} {problem} "
            f"for {keys.described(pair, self.keys)}; {fix}"
        )

    def _from_indicators(self, rows: pl.DataFrame, kind: str) -> pl.DataFrame:
        """Read an oracle's 1 for the observed category, or for each threshold not below it."""
        self._refuse_text(rows)
        self._refuse_repeats(rows, [*self.keys, _ORACLE_ID], OBSERVED)
        if len(odd := rows.filter(~pl.col(OBSERVED).is_in([0.0, 1.0]))):
            place = keys.place(odd, self.sources)
            raise ValueError(f"{place} has {odd[LABEL][0]}, but a {kind} oracle holds only 0 and 1")
        if kind == "pmf":
            rows = rows.filter(pl.col(OBSERVED) == 1).drop(LABEL).rename({_ORACLE_ID: LABEL})
            self._refuse_repeats(rows, self.keys, LABEL)
            return rows.select(*self.keys, LABEL)
        rows = rows.with_columns(read_points(rows[_ORACLE_ID]).alias(ID)).drop_nulls(OBSERVED)
        first = pl.col(ID).filter(pl.col(OBSERVED) == 1).min().fill_null(math.inf)
        return rows.group_by(self.keys).agg(first.alias(OBSERVED))

    def lookup(self, kind: str, cases: pl.DataFrame) -> pl.DataFrame:
        """Return the keys and the OBSERVED number or LABEL, for the target of some cases."""
        rows = self._of_type(kind)
        if (
            kind in ("pmf", "cdf")
            and _ORACLE_ID in rows
            and (TYPE not in rows or (rows[TYPE] == kind).any())
        ):
            return self._from_indicators(rows, kind)
        # Another target's observations may well be text.
        if targets := [key for key in self.keys if key in names.TARGETS]:
            rows = rows.join(
                cases[:1], on=targets, how="semi", nulls_equal=True, maintain_order="left"
            )
        value = LABEL if kind == "pmf" else OBSERVED
        if kind == "pmf":
            rows = rows.with_columns(keys.tidied(rows[LABEL]).replace("NA", None))
        else:
            self._refuse_text(rows)
        self._refuse_repeats(rows, self.keys, value)
        return rows.select(*self.keys, *[OBSERVED_BITS] * (kind == "cdf"), value).unique(self.keys)
