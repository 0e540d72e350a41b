"""Forecasts as runs: neighbouring values that share their keys.

Keys are held, respelt, filtered and joined once for each run, not once for each row.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from properly.tables import keys
from properly.tables.blocks import Block
from properly.tables.layouts import Layout
from properly.tables.names import (
    FAULT,
    FILE,
    ID,
    LABEL,
    LENGTH,
    MODEL,
    OBSERVED,
    OBSERVED_BITS,
    ROW,
    START,
    STEP,
    TYPE,
)
from properly.tables.numbers import get_float_bits, not_a_number, read_numbers
from properly.tables.sources import Numbers, Source


class Runs(NamedTuple):
    """Heads, and the values that they point into by START and LENGTH.

    A head has the keys, the FILE and ROW of its first value, the STEP in rows to each next value,
    any OBSERVED number or LABEL, and any FAULT to raise unless a filter drops the run.
    """

    heads: pl.DataFrame
    ids: pl.Series
    """Each value's level, sample or category: text, or a frame's own floats or integers."""
    values: NDArray[np.float64]

    def positions(self) -> tuple[NDArray[Any], NDArray[Any] | slice]:
        """Return the length of each run, and where their values are, one run after another."""
        starts, lengths = self.heads[START].to_numpy(), self.heads[LENGTH].to_numpy()
        if (starts[1:] == (starts + lengths)[:-1]).all():
            return lengths, slice(starts[0], starts[-1] + lengths[-1])
        if lengths.max() == 1:
            return lengths, starts
        shifts = starts - (lengths.cumsum() - lengths)
        return lengths, np.repeat(shifts, lengths) + np.arange(lengths.sum())

    def compact(self) -> Runs:
        """Drop the values that no head points to."""
        lengths, at = self.positions()
        starts = lengths.cumsum(dtype=lengths.dtype) - lengths
        heads = self.heads.with_columns(pl.Series(START, starts))
        ids = self.ids[at] if isinstance(at, slice) else self.ids.rechunk().gather(at)
        return Runs(heads, ids, self.values[at])


def concatenate(parts: Sequence[Runs]) -> Runs:
    """Join runs end to end."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(len(part.values) for part in parts[:-1])], dtype=np.int32)
    heads = pl.concat([part.heads for part in parts], how="diagonal", rechunk=True)
    heads = heads.with_columns(heads[START] + np.repeat(offsets, [len(p.heads) for p in parts]))
    same = len({part.ids.dtype for part in parts}) == 1
    ids = pl.concat([part.ids if same else keys.as_text(part.ids) for part in parts])
    return Runs(heads, ids, np.concatenate([part.values for part in parts]))


def _opens_run(rows: pl.DataFrame, columns: Sequence[int]) -> pl.Series:
    """Mark the rows that differ from the one before."""
    varying = [c for c in map(rows.to_series, columns) if not keys.is_constant(c)]
    changes = (column[1:].ne_missing(column[:-1]) for column in varying)
    none = pl.Series([False]).new_from_index(0, len(rows) - 1)
    return pl.Series([True]).append(functools.reduce(operator.or_, changes, none)).rechunk()


class _Chunk:
    """Some rows of one source."""

    def __init__(
        self, source: Source, layout: Layout, file: int, first: int, rows: pl.DataFrame
    ) -> None:
        self._source, self._layout, self._rows, self._first = source, layout, rows, first
        grouped = [*layout.keys.values(), *([] if layout.observed is None else [layout.observed])]
        opens = None if layout.id is None else _opens_run(rows, grouped)
        # Among shuffled rows, the few runs of two are not worth a copy of the keys.
        self._opens = None if opens is None or opens.sum() > 0.9 * len(rows) else opens
        starts = np.arange(len(rows)) if self._opens is None else self._opens.arg_true().to_numpy()
        self._starts = starts.astype(np.int32)
        self._file, self._count = file, len(self._starts)

    def _numbers(self, at: int, cells: pl.Series, faults: dict[int, str]) -> pl.Series:
        dialect, cells = self._source.dialect, cells.alias(self._source.header[at])
        values, unreadable = read_numbers(cells, dialect.separator if dialect else ",")
        if unreadable is not None:
            rows = unreadable.arg_true().to_numpy()
            runs, firsts = np.unique(
                self._starts.searchsorted(rows, "right") - 1, return_index=True
            )
            for run, row, cell in zip(
                runs.tolist(), rows[firsts], cells.gather(rows[firsts]), strict=True
            ):
                problem = not_a_number(cell, self._source.header[at])
                faults.setdefault(run, f"{self._source.name} row {self._first + row} {problem}")
        return values

    def _of_heads(self, cells: pl.Series) -> pl.Series:
        return (cells if self._opens is None else cells.filter(self._opens)).rechunk()

    def runs(self, block: Block) -> Runs:
        """Return the forecasts in one block of columns."""
        layout, rows, starts = self._layout, self._rows, self._starts
        faults: dict[int, str] = {}
        columns = [self._numbers(at, rows.to_series(at), faults).to_numpy() for at in block.values]
        values = columns[0] if len(columns) == 1 else np.stack(columns, axis=1).ravel()
        if layout.id is None:
            ids = pl.Series(np.tile(np.array(block.ids or [0], float), len(rows)))
        elif (ids := rows.to_series(layout.id)).dtype != pl.Float64 and (
            not ids.dtype.is_integer()
        ):
            ids = keys.as_text(ids)
        heads: dict[str, Any] = {
            name: keys.as_text(self._of_heads(rows.to_series(at)).alias(name))
            for name, at in layout.keys.items()
        }
        for name, value in (self._source.implied | dict(block.fixed)).items():
            if name not in heads:
                heads[name] = pl.Series([value]).new_from_index(0, self._count)
        if layout.observed is not None:
            cells = rows.to_series(layout.observed)
            if (TYPE, "pmf") in block.fixed:
                heads[LABEL] = keys.tidied(keys.as_text(self._of_heads(cells))).replace("NA", None)
            else:
                observed = self._numbers(layout.observed, cells, faults)
                heads[OBSERVED] = self._of_heads(observed).fill_nan(None)
                heads[OBSERVED_BITS] = np.full(self._count, get_float_bits(cells), np.int8)
        if faults:
            heads[FAULT] = pl.Series(
                [faults.get(run) for run in range(self._count)], dtype=pl.String
            )
        heads |= {
            FILE: np.full(self._count, self._file, np.int32),
            ROW: starts + np.int64(self._first),
            STEP: np.full(self._count, int(layout.id is not None), np.int8),
            START: starts * len(columns),
            LENGTH: np.diff(starts, append=np.int32(len(rows))) * len(columns),
        }
        return Runs(
            _without_blanks(pl.DataFrame(heads), values, [*layout.keys]), ids.alias(ID), values
        )


def _without_blanks(heads: pl.DataFrame, values: NDArray[Any], given: list[str]) -> pl.DataFrame:
    """Drop empty rows, footnotes, and rows that hold only an observation."""
    if not (missing := np.isnan(values)).any():
        return heads
    empty = np.logical_and.reduceat(missing, heads[START].to_numpy())
    if not empty.any():
        return heads
    odd = heads.filter(empty)
    absent = {name: keys.tidied(odd[name]).is_null().to_numpy() for name in {*given, MODEL, TYPE}}
    named = sum(~absent[name] for name in given)
    unowned = absent[MODEL] | absent[TYPE] | (odd[MODEL] == "NA").fill_null(True).to_numpy()
    empty[empty.copy()] = unowned | (named < min(2, len(given)))
    return heads.filter(~empty)


def read_runs(source: Source, layout: Layout, file: int) -> Iterator[Runs]:
    """Yield the runs of each chunk of a source."""
    numbers: Numbers = {at: None for block in layout.blocks for at in block.values}
    if layout.observed is not None and (TYPE, "pmf") not in layout.blocks[0].fixed:
        numbers[layout.observed] = "NA"
    for first, rows in source.chunks(numbers):
        chunk = _Chunk(source, layout, file, first, rows)
        yield concatenate([chunk.runs(block) for block in layout.blocks])
