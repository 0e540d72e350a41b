"""The files and frames behind an argument, and reading them a chunk at a time."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from properly.labelled.indexed import is_forecast
from properly.tables import dialects, frames, names

CHUNK_BYTES = 48 << 20
"""About this much text is scored at once."""

CHUNKS_A_BATCH = 4
"""A larger source is read in this many steps for each batch, since its text outweighs its runs."""

MOST_COLUMNS = 100_000

_TABLE = re.compile(r"\.(parquet|pq|(csv|tsv)(\.gz|\.bz2|\.xz)?)$", re.IGNORECASE)
_UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".zst", ".json", ".nc", ".arrow", ".feather")
_UNREADABLE_DATA = (pl.exceptions.PolarsError, pl.exceptions.PanicException, *dialects.DAMAGE)
_BYTES_A_CELL, _COMPRESSION = 8, 8

Numbers = dict[int, str | None]
"""Columns of numbers, each with any word for a gap that is usual enough to be worth looking for."""


@dataclass(frozen=True)
class Source:
    """One file or frame."""

    name: str
    header: tuple[str, ...]
    scan: Callable[[Numbers], pl.LazyFrame]
    """Gives the columns as "C0", "C1" and so on. In CSV, all but those named are text."""
    size: int
    """About the bytes that it would take as text."""
    first_row: int
    """What its user calls the first row of values."""
    implied: dict[str, str] = field(default_factory=dict)
    """Columns that its path or name stands for."""
    path: Path | None = None
    dialect: dialects.Dialect | None = None

    def __post_init__(self) -> None:
        if (count := len(self.header)) > MOST_COLUMNS:
            raise ValueError(f"{self.name} has {count:,} columns; the limit is {MOST_COLUMNS:,}")

    @property
    def is_small(self) -> bool:
        """Whether it is read whole."""
        return self.size <= CHUNK_BYTES

    def without(self, ignored: Iterable[str]) -> Source:
        """Return it without some of the columns that its path stands for."""
        unwanted = {names.plain(name) for name in ignored} - {names.MODEL}
        return replace(self, implied={k: v for k, v in self.implied.items() if k not in unwanted})

    def _whole(self, numbers: Numbers) -> pl.DataFrame:
        if numbers and self.dialect and self.dialect.separator != ";":  # There 1.234 is not plain.
            with contextlib.suppress(pl.exceptions.ComputeError):
                return self.scan(numbers).collect()
        return self.scan({}).collect()

    def chunks(self, numbers: Numbers | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield (the number of the first row, rows).

        In a small CSV file, the columns of `numbers` are floats if every cell is plainly one. A
        large one is always text: Polars skips a block that it cannot parse, and raises only later.
        """
        row = self.first_row
        most = CHUNK_BYTES // (CHUNKS_A_BATCH * _BYTES_A_CELL * len(self.header)) + 1
        try:
            for chunk in (
                [self._whole(numbers or {})]
                if self.is_small
                else self.scan({}).collect_batches(chunk_size=most)
            ):
                if chunk.height:
                    yield row, chunk
                row += chunk.height
        except _UNREADABLE_DATA as error:
            fault = self.path and self.dialect and dialects.find_fault(self.path, self.dialect)
            raise ValueError(fault or _unreadable(self.name, error)) from None


def _unreadable(name: str, error: Exception) -> str:
    return f"{name} cannot be read: {str(error).partition(chr(10))[0]}"


def _implied_by(path: Path) -> dict[str, str]:
    """Return the columns of hive folders, such as "year=2026", and the model."""
    folders = [part.partition("=") for part in path.parent.parts]
    implied = {names.plain(name): unquote(value) for name, equals, value in folders if equals}
    stem, folder = _TABLE.sub("", path.name), path.absolute().parent.name
    if key := names.first_of(names.MODELS, implied):
        model = implied.pop(key)
    elif dated := re.fullmatch(r"\d{4}-\d\d-\d\d[-_](.+)", stem):
        model = dated[1]
    elif re.fullmatch(r"(part|data)[-_.]?\d.*|[\d-]+", stem) or stem.endswith(f"-{folder}"):
        model = next(p.name for p in path.absolute().parents if "=" not in p.name)
    else:
        model = stem
    return implied | {names.MODEL: model}


def _from_frame(name: str, header: tuple[str, ...], frame: pl.LazyFrame, first_row: int) -> Source:
    size = frame.select(pl.len()).collect().item() * len(header) * _BYTES_A_CELL
    return Source(name, header, lambda _: frame, size, first_row, {names.MODEL: "forecast"})


def _from_file(path: Path) -> Source:
    # An absolute path is never taken for a URL or for "~".
    suffix, absolute = path.suffix.lower(), path.absolute()
    if suffix in _UNREADABLE:
        raise ValueError(f"{path} is not CSV or Parquet; save it as one of those")
    if suffix in (".parquet", ".pq"):
        try:
            scanned = frames.by_position(pl.scan_parquet(absolute, glob=False))
            source = _from_frame(str(path), *scanned, first_row=1)
        except _UNREADABLE_DATA as error:
            raise ValueError(_unreadable(str(path), error)) from None
        return replace(source, implied=_implied_by(path), path=path)
    dialect = dialects.sniff(path)

    def scan(floats: Numbers) -> pl.LazyFrame:
        data: Path | bytes = absolute
        if suffix in (".bz2", ".xz"):  # Polars itself streams only gzip.
            with dialects.OPENERS[suffix](path) as file:
                data = file.read()
        return pl.scan_csv(
            data,
            has_header=False,
            skip_lines=dialect.header_line,
            separator=dialect.separator,
            eol_char=dialect.line_end,
            schema={
                f"C{at}": pl.Float64 if at in floats else pl.String
                for at in range(len(dialect.header))
            },
            null_values={f"C{at}": gap for at, gap in floats.items() if gap} or None,
            missing_columns="insert",
            glob=False,
        )

    size = path.stat().st_size * (_COMPRESSION if suffix in dialects.OPENERS else 1)
    first_row = dialect.header_line + 1
    return Source(
        str(path), dialect.header, scan, size, first_row, _implied_by(path), path, dialect
    )


def _files(given: str) -> list[Path]:
    path = Path(given)
    if path.is_file():
        return [path]
    if (path / "hub-config").is_dir() and (path / "model-output").is_dir():
        raise ValueError(
            f"{given} is a whole hub; pass its model-output folder as the forecasts, and a file "
            "of its target-data as the observations"
        )
    if path.is_dir():
        found = []
        for folder, folders, files in os.walk(path, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            above = Path(folder).relative_to(path).parents
            if any((path / up).samefile(folder) for up in above):
                raise ValueError(f"{folder} links back to a folder above it; remove the link")
            found += [Path(folder, n) for n in files if _TABLE.search(n) and not n.startswith(".")]
        if not found:
            raise ValueError(f"the folder {given} holds no CSV or Parquet file")
        return sorted(found)
    if path.exists():
        raise ValueError(f"{given} is not a regular file; save the table to one first")
    matches = sorted(glob.glob(given, recursive=True))
    if not (
        found := [f for m in matches if _TABLE.search(m) or Path(m).is_dir() for f in _files(m)]
    ):
        raise FileNotFoundError(f"no file, folder or pattern of tables matches {given}")
    return found


def sources_of(given: Any, argument: str) -> list[Source]:
    """Return the sources of a path, pattern or frame, of a list of them, or of a dict by model."""
    if isinstance(given, (str, os.PathLike)):
        return [_from_file(path) for path in dict.fromkeys(_files(os.fspath(given)))]
    if frames.library_of(given):
        return [_from_frame(argument, *frames.to_polars(given), first_row=0)]
    if isinstance(given, Mapping) and given:
        return [
            replace(source, implied=source.implied | {names.MODEL: str(model)})
            for model, part in given.items()
            for source in sources_of(part, f"{argument}[{model!r}]")
        ]
    if isinstance(given, (list, tuple)) and given:
        return [s for n, part in enumerate(given) for s in sources_of(part, f"{argument}[{n}]")]
    if is_forecast(given):
        raise TypeError(
            f"{argument} is a forecast, not a table; call pr.report(forecast, observed) on each "
            "forecast, or pr.compare(forecasts, observed) on a dict of them"
        )
    raise TypeError(
        f"{argument} must be a path, a pattern, a pandas, Polars or Arrow frame, or a list or dict "
        f"of some; got {type(given).__name__}"
    )
