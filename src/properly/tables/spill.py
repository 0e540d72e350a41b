"""Rows sorted into parts by a hash, on disk when there are too many to hold."""

import io
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import IO, NamedTuple

import polars as pl

HELD_BYTES = 64 << 20

_PART = "PART"


class _Piece(NamedTuple):
    start: int
    length: int
    columns: list[str]


class Spill:
    """Rows with equal hashes come back in one part, in the order in which they were added."""

    def __init__(self, parts: int, cleanup: ExitStack) -> None:
        self._cleanup, self._held_bytes = cleanup, 0
        self._held = list[pl.DataFrame]()
        self._pieces: list[list[_Piece]] = [[] for _ in range(parts)]
        self._file: IO[bytes] | None = None
        self._coded: dict[str, pl.Series] = {}
        """Categories are written as codes, which Polars forgets once no column has their type."""

    def add(self, rows: pl.DataFrame, hashes: pl.Series) -> None:
        """Keep some rows."""
        if len(self._pieces) > 1:
            rows = rows.hstack([(hashes % len(self._pieces)).cast(pl.UInt32).alias(_PART)])
        self._held.append(rows)
        self._held_bytes += int(rows.estimated_size())
        if self._held_bytes > HELD_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._file is None:
            # It has no name, so others cannot read it, and it goes even if the process is killed.
            self._file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        rows, self._held, self._held_bytes = pl.concat(self._held, how="diagonal"), [], 0
        for part in rows.partition_by(_PART) if _PART in rows else [rows]:
            number = part[_PART][0] if _PART in part else 0
            self._pieces[number].append(self._written(part.drop(_PART, strict=False), self._file))

    def _written(self, rows: pl.DataFrame, file: IO[bytes]) -> _Piece:
        coded = {column.name: column.clear() for column in rows if column.dtype == pl.Categorical}
        self._coded |= coded
        start, codes = file.seek(0, io.SEEK_END), rows.with_columns(pl.col(coded).to_physical())
        try:
            codes.write_ipc_stream(file, compat_level=pl.CompatLevel.oldest())
        except OSError as error:
            raise OSError(
                f"cannot keep temporary data in {tempfile.gettempdir()}: {error}; make room "
                "there, or set TMPDIR to another folder"
            ) from None
        return _Piece(start, file.seek(0, io.SEEK_END) - start, rows.columns)

    def _read(self, piece: _Piece, columns: list[str]) -> pl.DataFrame:
        assert self._file is not None
        self._file.seek(piece.start)
        codes = pl.read_ipc_stream(self._file.read(piece.length), columns=columns)
        return codes.with_columns(pl.col(self._coded.keys() & columns).cat.to(pl.Categorical))

    def parts(self, wanted: Collection[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield each part that has rows, with those of the `wanted` columns that it has."""

        def among(columns: list[str]) -> list[str]:
            return [name for name in columns if wanted is None or name in wanted]

        if self._held and len(self._pieces) > 1:
            self._flush()
        for pieces in self._pieces:
            found = [self._read(piece, among(piece.columns)) for piece in pieces]
            if found := found + [rows[among(rows.columns)] for rows in self._held]:
                yield pl.concat(found, how="diagonal")
