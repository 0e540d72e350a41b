"""Reading columns of numbers as people and spreadsheets write them."""

import polars as pl

from properly.tables.keys import as_text

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]

_GROUPED = r"^[+-]?[1-9]\d{0,2}(%s\d{3})+(%s\d*)?$"
_BY_COMMAS, _BY_POINTS = _GROUPED % (",", r"\."), _GROUPED % (r"\.", ",")


def _only_where(cells: pl.Series, keep: pl.Series) -> pl.Series:
    return cells.set(~keep.fill_null(False), None)


def _with_points(cells: pl.Series, separator: str) -> pl.Series:
    """Rewrite numbers with a decimal point and no grouping. What could be two numbers is null."""
    commas, points = (cells.str.contains(mark, literal=True) for mark in ",.")
    by_commas, by_points = cells.str.contains(_BY_COMMAS), cells.str.contains(_BY_POINTS)
    numeric = cells.str.contains(r"^[+-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?$")
    decimal_comma = (numeric & commas & ~by_commas) | (by_points & cells.str.contains(r"\..*\."))
    decimal_point = (numeric & points & ~by_points) | (by_commas & cells.str.contains(",.*,"))
    if decimal_comma.any() and not decimal_point.any():
        return cells.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    if decimal_point.any():
        return _only_where(cells, ~commas | by_commas).str.replace_all(",", "", literal=True)
    # Nothing tells whether 1,234 is a thousand. Beside semicolons the same goes for 1.234.
    return _only_where(cells, ~commas & ~by_points if separator == ";" else ~commas)


def read_numbers(cells: pl.Series, separator: str = ",") -> tuple[pl.Series, pl.Series | None]:
    """Return floats, null or NaN where there is none, and mark any that are unreadable."""
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64), None
    cells = as_text(cells)
    values = cells.cast(pl.Float64, strict=False)
    if separator != ";" and (
        values.null_count() == cells.null_count()
        or cells.filter(values.is_null()).str.to_lowercase().is_in(MISSING).all()
    ):
        return values, None
    cells = cells.str.strip_chars().str.to_lowercase().str.replace("\u2212", "-", literal=True)
    spelt = cells.replace({"true": "1", "false": "0"})
    spelt = spelt.zip_with(
        ~spelt.str.contains(_GROUPED % (r"[\s']", "[.,]")).fill_null(False),
        spelt.str.replace_all(r"[\s']", ""),
    )
    values = _with_points(spelt, separator).cast(pl.Float64, strict=False).fill_nan(None)
    unreadable = values.is_null() & ~cells.is_in(MISSING).fill_null(True)
    return values, unreadable if unreadable.any() else None


def get_float_bits(cells: pl.Series) -> int:
    """Return the width of a column's float dtype. Text and integers are read as 64-bit floats."""
    return {"Float16": 16, "Float32": 32}.get(str(cells.dtype), 64)


def not_a_number(cell: object, column: str) -> str:
    """Say what is wrong with a cell."""
    return (
        f"has {cell!r} in the number column {column!r}; write a number with a decimal point and no "
        "thousands separators, or leave the cell empty"
    )


def read_points(ids: pl.Series) -> pl.Series:
    """Return levels or thresholds as floats, or null. Dates and epidemic weeks keep their order."""
    ids = ids if ids.dtype == pl.Float64 else as_text(ids)
    points = ids.cast(pl.Float64, strict=False)
    if points.null_count() > ids.null_count():
        spelt = ids.str.strip_chars().str.replace(",", ".", literal=True)
        spelt = spelt.str.replace(r"^(?:(\d{4})-(\d\d)-(\d\d)|EW(\d{6}))$", "$1$2$3$4")
        points = spelt.cast(pl.Float64, strict=False)
    return points.fill_nan(None)
