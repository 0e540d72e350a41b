"""pandas, Polars and Arrow frames, on the way in and on the way out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl


def library_of(given: Any) -> str | None:
    """Return "pandas", "polars" or "pyarrow" for a frame or a subclass of one."""
    for kind in type(given).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "polars", "pyarrow"):
            return (
                library
                if kind.__name__ in ("DataFrame", "LazyFrame", "Table", "RecordBatch")
                else None
            )
    return None


def _from_pandas(column: Any) -> pl.Series:
    """Convert without pyarrow, which pandas users need not have."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return pl.Series(column.to_numpy())
    if column.dtype.kind == "m":
        return pl.Series(column.to_numpy("timedelta64[us]"))
    if column.dtype.kind == "f":
        return pl.Series(column.to_numpy(float, na_value=np.nan))
    codes, values = column.factorize()
    labels = pl.Series([*map(str, values), None], dtype=pl.String)
    return labels.gather(np.where(codes < 0, len(values), codes))


def to_polars(frame: Any) -> tuple[tuple[str, ...], pl.LazyFrame]:
    """Return a frame's header, and its columns named "C0", "C1" and so on."""
    library = library_of(frame)
    if library == "pandas":
        index = [name for name in frame.index.names if name is not None and name not in frame]
        columns = [(name, frame.index.get_level_values(name)) for name in index] + [*frame.items()]
        found = pl.DataFrame({f"C{n}": _from_pandas(data) for n, (_, data) in enumerate(columns)})
        return tuple(str(name) for name, _ in columns), found.lazy()
    lazy = frame.lazy() if library == "polars" else pl.DataFrame(frame).lazy()
    return by_position(lazy)


def by_position(frame: pl.LazyFrame) -> tuple[tuple[str, ...], pl.LazyFrame]:
    """As `to_polars`, for a lazy frame."""
    header = tuple(frame.collect_schema())
    return header, frame.rename({name: f"C{number}" for number, name in enumerate(header)})


def like(result: pl.DataFrame, given: Any) -> Any:
    """Return a result as the kind of frame that was given, or as it is for files."""
    if isinstance(given, (Mapping, list, tuple)):
        given = next(iter(given.values() if isinstance(given, Mapping) else given))
    library = library_of(given)
    if library == "pandas":
        import pandas as pd

        return pd.DataFrame({column.name: column.to_numpy(writable=True) for column in result})
    if library == "pyarrow":
        return result.to_arrow(compat_level=pl.CompatLevel.oldest())
    return result.lazy() if isinstance(given, pl.LazyFrame) else result
