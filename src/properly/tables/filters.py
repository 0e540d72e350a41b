"""Conditions such as "horizon>=0". They are compared as data, and never run as code."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from properly import text
from properly.tables import dates, keys
from properly.tables.options import column_names

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(r"([^=!<>]+)(==?|!=|[<>]=?)(.*)", re.DOTALL)
# A month, a week or the like, or else a day in any calendar.
_PERIOD = re.compile(r"\d{4}-((?!\d+-)\w|(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])\b)")
_MOST_REMEMBERED = 1000


def check_columns(wanted: Sequence[str], present: Sequence[str], purpose: str) -> None:
    """Refuse a column that the forecasts do not have."""
    for name in wanted:
        if name not in present:
            raise ValueError(
                f"cannot {purpose} {name!r}; the columns are {text.format_list(present)}"
            )


class Filter:
    """One condition, which remembers enough to explain why it matched nothing."""

    def __init__(self, condition: str, columns: Sequence[str]) -> None:
        if not (match := isinstance(condition, str) and _CONDITION.fullmatch(condition)):
            raise ValueError(
                f"the condition {condition!r} needs a column, one of = != < <= > >= and a value, "
                'such as "horizon>=0"; in a shell, put quotes around it'
            )
        if condition != condition.encode(errors="replace").decode():
            raise ValueError(f"the condition {condition!r} is not UTF-8 text")
        self._condition, self._symbol = condition, match[2]
        self.column = column_names([match[1]])[0]
        check_columns([self.column], columns, "filter on")
        self._whole, *parts = self._spelt([match[3], *match[3].split(",")])
        self._values = {*parts}
        self._seen: set[str | None] = set()
        self._met: set[str | None] = set()

    def _spelt(self, values: list[str]) -> list[str | None]:
        """Spell values as `keys` has spelt those of the column."""
        bare = [re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for value in values]
        tidy = keys.tidied(pl.Series(self.column, bare))
        found = {value: dates.readings(value) for value in keys.maybe_dates(tidy)}
        if any(len(ways) > 1 for ways in found.values()):
            raise ValueError(
                f"the date in {self._condition!r} is ambiguous; write it as 2026-01-31"
            )
        return [next(iter(found.get(value, {}).values()), value) for value in tidy]

    def _ordered(self, values: pl.Series) -> pl.Series:
        """Compare numbers as numbers, and dates, which are in ISO form, as text."""
        given = pl.Series([self._whole], dtype=pl.String)
        bound, comparable = (one.cast(pl.Float64, strict=False) for one in (given, values))
        if bound.fill_nan(None).has_nulls():
            if not _PERIOD.match(self._whole or ""):
                raise ValueError(f"{self._condition!r} must compare with a number or a date")
            dashed = values.str.extract(r"^(\d{4}-.*)")
            bound, comparable = keys.in_time_order(given), keys.in_time_order(dashed)
        if len(odd := values.filter(comparable.is_null()).drop_nulls()):
            raise ValueError(
                f"{self._condition!r} cannot be applied to the {self.column} {odd[0]!r}; "
                "leave that out with an earlier condition, or use = or !="
            )
        if comparable.dtype.is_float():  # To Polars, NaN is above every number.
            comparable = comparable.fill_nan(None)
        return _ORDERS[self._symbol](comparable, bound[0])  # type: ignore[no-any-return]

    def apply(self, heads: pl.DataFrame) -> pl.DataFrame:
        """Return the rows that meet the condition."""
        column = heads[self.column]
        values = keys.distinct(column)
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.update(values.head(_MOST_REMEMBERED))
        if self._symbol in _ORDERS:
            kept = values.filter(self._ordered(values))
        else:
            named = values.is_in([self._whole, *self._values], nulls_equal=True)
            self._met.update(values.filter(named))
            kept = values.filter(~named if self._symbol == "!=" else named)
        if len(kept) == len(values):
            return heads
        return heads.filter(column.is_in(kept.implode(), nulls_equal=True))

    def summary(self) -> str:
        """Say what the condition was applied to."""
        seen = sorted(self._seen, key=lambda value: value or "")
        return f"{self._condition!r} met the values {text.format_list(seen)}" if seen else ""

    def unused(self) -> str | None:
        """Describe the named values that no row had. Raise if one looks misspelt."""
        if self._symbol in _ORDERS or self._whole in self._met or not self._seen:
            return None
        absent = pl.Series(sorted(filter(None, self._values - self._met)), dtype=pl.String)
        seen = pl.Series(list(self._seen), dtype=pl.String)
        if len(near := seen.filter(keys.folded(seen).is_in(keys.folded(absent).implode()))):
            raise ValueError(
                f"in {self._condition!r}, write the value as the table does: {near[0]!r}"
            )
        return (
            f"No forecast has the {self.column} {text.format_list(absent)}."
            if len(absent)
            else None
        )
