"""The columns that identify a case. Each is held as text, in one spelling."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import polars as pl

from properly.tables import dates, names
from properly.tables.names import FILE, ROW
from properly.tables.sources import Source

_ISO_DATE = r"^\d{4}-\d\d-\d\d$"
_LIKE_A_DATE = r"^(\d{4}[-/]\d\d?[-/]\d|\d\d?[-/.]\d\d?[-/.]\d{4}\b)"
_NOT_APPLICABLE = ["NA", "N/A", "NaN", "NaT", "nan", "null", "None"]
_UNTIDY = rf"[^ -~]|^ | $|[.,]0+$|^(|{'|'.join(_NOT_APPLICABLE)})$"
_ALWAYS_DATES = ("target_end_date", "reference_date")


def place(rows: pl.DataFrame, sources: Sequence[Source], at: int = 0) -> str:
    """Name the file and row that one of some rows came from."""
    return f"{sources[rows[FILE][at]].name} row {rows[ROW][at]}"


def described(rows: pl.DataFrame, keys: Sequence[str], at: int = 0) -> str:
    """Show the keys of one row."""
    return ", ".join(f"{key}={rows[key][at]!r}" for key in keys)


def is_constant(column: pl.Series) -> bool:
    """Whether a column holds one value throughout."""
    first = column[:1]
    return first.equals(column[-1:]) and column.eq_missing(first).all()


def distinct(column: pl.Series) -> pl.Series:
    """As `unique`, but quick for the many keys that are constant in a batch."""
    return column[:1] if is_constant(column) else column.unique()


def by_value(column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert each distinct value once."""
    values = distinct(column)
    if len(values) == len(column):
        return convert(column)
    return column.replace_strict(values, convert(values))


def as_text(column: pl.Series) -> pl.Series:
    """Return a column of any simple type as text."""
    if column.dtype == pl.String:
        return column
    if column.dtype == pl.Duration:
        return column.dt.to_string("polars")
    if not (column.dtype.is_nested() or column.dtype == pl.Object):
        with contextlib.suppress(pl.exceptions.ComputeError):  # Bytes that are not text.
            return (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)
    raise ValueError(
        f"the column {column.name!r} holds {column.dtype}; give each cell one number or text, or "
        "name the column in --ignore"
    )


def tidied(values: pl.Series) -> pl.Series:
    """Strip text, write whole numbers without ".0", and make what is missing null."""
    if values.str.contains(_UNTIDY).any():
        values = values.str.normalize("NFC").str.strip_chars()
        values = values.str.replace(r"^(-?\d+)[.,]0+$", "$1")
        # Elsewhere "NA" may be Namibia.
        may_be_na = values.name in names.HORIZONS or names.holds_dates(values.name)
        values = values.set(values.is_in(["", *_NOT_APPLICABLE * may_be_na]).fill_null(False), None)
    return values.str.to_lowercase() if values.name == names.TYPE else values


def folded(values: pl.Series) -> pl.Series:
    """Remove the differences that a spreadsheet or a slip of the hand makes."""
    return values.str.to_lowercase().str.replace(r"^0+(\d)", "$1")


def in_time_order(values: pl.Series) -> pl.Series:
    """Return text that sorts by time, such as 2026-W02 for 2026-W2, if it starts with a year."""
    return values.str.extract(r"^(\d{4}\D.*)").str.replace(r"^(\d{4}\D+)(\d)\b", "${1}0${2}")


def maybe_dates(values: pl.Series) -> list[str]:
    """Return the tidied values that may be dates in another spelling than ours."""
    if not names.holds_dates(values.name):
        if not (likely := values.str.contains(_LIKE_A_DATE)).any():
            return []
        values = values.filter(likely)
    return values.filter(~values.str.contains(_ISO_DATE)).to_list()


def _tidy(column: pl.Series) -> tuple[pl.Series, list[str]]:
    values = distinct(column)
    tidy = tidied(values)
    return column if tidy.equals(values) else column.replace(values, tidy), maybe_dates(tidy)


def _respelt(
    rows: pl.DataFrame, odd: dict[str, list[str]], order: str | None, sources: Sequence[Source]
) -> pl.DataFrame:
    """Rewrite dates. Any one that can be read only one way settles the order for all these rows."""
    found = {
        (key, value): dates.readings(value)
        for key, values in odd.items()
        for value in rows[key].filter(rows[key].is_in(values)).unique(maintain_order=True)
    }
    shown = [next(iter(ways)) for ways in found.values() if len(ways) == 1 and None not in ways]
    order = order or next(iter(shown), None)
    spellings: dict[str, dict[str, str]] = {key: {} for key in odd}
    for (key, value), ways in found.items():
        if date := ways.get(None) or ways.get(order):
            spellings[key][value] = date
        elif ways or key in _ALWAYS_DATES:
            problem = f"is not a {order} date like the others" if ways else "is not a date"
            if len(ways) > 1:
                problem = f"could be {' or '.join(ways.values())}"
            raise ValueError(
                f"{place(rows.filter(rows[key] == value), sources)} has {key} {value!r}, which "
                f"{problem}; write dates as 2026-01-31"
                + ", or pass --date-order day-first or month-first"
                * (len(ways) > 1)
            )
    return rows.with_columns(rows[key].replace(new) for key, new in spellings.items() if new)


def in_one_spelling(
    rows: pl.DataFrame, keys: Sequence[str], order: str | None, sources: Sequence[Source]
) -> pl.DataFrame:
    """Return rows, which are in the order of their files, with the keys respelt."""
    tidy = {key: _tidy(rows[key]) for key in keys}
    rows = rows.with_columns(column for column, _ in tidy.values())
    if not (odd := {key: values for key, (_, values) in tidy.items() if values}):
        return rows
    by_file = any(None not in dates.readings(value) for values in odd.values() for value in values)
    parts = rows.partition_by(FILE) if by_file else [rows]
    return pl.concat(_respelt(part, odd, order, sources) for part in parts)


def typed(column: pl.Series, integers: Collection[str] = ()) -> pl.Series:
    """Return a key as dates, times or whole numbers if it is that throughout. Codes stay text."""
    return by_value(column, lambda values: _typed(values, integers))


def _typed(column: pl.Series, integers: Collection[str]) -> pl.Series:
    column = column.cast(pl.String)

    def all_match(pattern: str) -> bool:
        return column.null_count() < len(column) and column.str.contains(pattern).all()

    is_code = column.name in (*names.PLACES, *names.SERIES, *names.TARGETS, names.MODEL)
    if (column.name in integers or not is_code) and all_match(r"^(0|-?[1-9]\d{0,17})$"):
        return column.cast(pl.Int64)
    converted = column
    if all_match(_ISO_DATE):
        converted = column.str.to_date("%F", strict=False)
    elif all_match(r"^\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?$"):
        whole = column.str.replace(r"^(.{10})$", "$1 00:00:00")
        converted = whole.str.to_datetime("%F %T%.f", time_unit="us", strict=False)
    return converted if converted.null_count() == column.null_count() else column
