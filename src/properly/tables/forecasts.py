"""All the forecasts of one call, read a batch at a time."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import polars as pl

from properly import text
from properly.engines.cpu.threads import get_num_threads
from properly.tables import keys, names, sources
from properly.tables.filters import Filter
from properly.tables.layouts import Layout, recognise
from properly.tables.names import FAULT, FILE, MODEL, TYPE
from properly.tables.notes import Note
from properly.tables.options import OUTPUT_TYPES, Options
from properly.tables.runs import Runs, concatenate, read_runs
from properly.tables.sources import Source, sources_of

Progress = Callable[[int, int], None]
"""Takes the bytes read so far and in all."""

_BATCHES_AHEAD = 3  # Keeps the readers busy while a batch is scored, or a kernel is loaded.
_MANY_RUNS = 1 << 16  # In one chunk: enough for a batch.
_AHEAD = r"^(-?\d+) (wk|week|day)s? ahead (.+)$"


def _has_horizon_in_target(layout: Layout) -> bool:
    return layout.name == "older hub" and "target" in layout.keys and "horizon" not in layout.keys


def _keys_of(source: Source, layout: Layout) -> list[str]:
    found = [MODEL, *layout.keys, *source.implied, *["horizon"] * _has_horizon_in_target(layout)]
    return [*dict.fromkeys(name for name in found if name != TYPE), TYPE]


def _all_of(chunks: Iterator[Runs]) -> list[Runs]:
    return list(chunks)


class Forecasts:
    """Sources that all have the same keys."""

    def __init__(self, given: Any, options: Options) -> None:
        self.sources, self._options = sources_of(given, "forecasts"), options
        if options.ignore:
            self.sources = [source.without(options.ignore) for source in self.sources]
        self.layouts = [recognise(source, options) for source in self.sources]
        self.size = sum(source.size for source in self.sources)
        self.keys = _keys_of(self.sources[0], self.layouts[0])
        for source, layout in zip(self.sources, self.layouts, strict=True):
            if odd := {*_keys_of(source, layout)} ^ {*self.keys}:
                raise ValueError(
                    f"{source.name} and {self.sources[0].name} differ in the columns "
                    f"{text.format_list(sorted(odd))}; give them the same header, or name those in "
                    "--ignore if they do not tell cases apart"
                )
        self.are_points = all(layout.name == "point" for layout in self.layouts)
        conditions, has_paths = [*options.where], bool(options.joint) and not self.are_points
        if kinds := options.output_type or ["sample"] * has_paths:
            conditions.append(f"{TYPE}={','.join(kinds)}")
        self._filters = [Filter(condition, self.keys) for condition in conditions]

    def _read(self) -> Iterator[tuple[Source, Iterable[Runs]]]:
        """Yield each source's chunks, while threads read the small sources that come next."""

        def ready(source: Source, chunks: Any) -> tuple[Source, Iterable[Runs]]:
            return source, chunks.result() if isinstance(chunks, Future) else chunks

        ahead, held = deque[tuple[Source, Any]](), 0
        pool = ThreadPoolExecutor(get_num_threads() + 1)  # Each also waits for the GIL at times.
        try:
            for file, (source, layout) in enumerate(zip(self.sources, self.layouts, strict=True)):
                chunks = read_runs(source, layout, file)
                is_aside = source.is_small and len(self.sources) > 1
                ahead.append((source, pool.submit(_all_of, chunks) if is_aside else chunks))
                held += source.size
                while held > _BATCHES_AHEAD * sources.CHUNK_BYTES:
                    held -= ahead[0][0].size
                    yield ready(*ahead.popleft())
            while ahead:
                yield ready(*ahead.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _unfiltered(self, progress: Progress) -> Iterator[Runs]:
        parts, held, done = list[Runs](), 0, 0
        for source, chunks in self._read():
            for number, runs in enumerate(chunks, 1):
                parts += [runs] * bool(len(runs.heads))
                is_full = number % sources.CHUNKS_A_BATCH == 0 or len(runs.heads) > _MANY_RUNS
                if not source.is_small and parts and is_full:
                    # The last run may go on in the next chunk.
                    runs = concatenate(parts)
                    yield runs._replace(heads=runs.heads[:-1])
                    parts = [runs._replace(heads=runs.heads[-1:]).compact()]
                    read = number * sources.CHUNK_BYTES // sources.CHUNKS_A_BATCH
                    progress(done + min(read, source.size), self.size)
            held, done = held + source.size, done + source.size
            progress(done, self.size)
            if held > sources.CHUNK_BYTES and parts:
                yield concatenate(parts)
                parts, held = [], 0
        if parts:
            yield concatenate(parts)

    def _with_horizons(self, heads: pl.DataFrame) -> pl.DataFrame:
        """Split the older hubs' "1 wk ahead inc death". A day's deaths are another target."""
        files = [n for n, layout in enumerate(self.layouts) if _has_horizon_in_target(layout)]
        if not files:
            return heads
        parts = pl.col("target").str.strip_chars().str.extract_groups(_AHEAD).struct
        splits = pl.col(FILE).is_in(files) & parts[0].is_not_null()
        target = pl.when(parts[1] == "day").then("daily " + parts[2]).otherwise(parts[2])
        given = pl.col("horizon") if "horizon" in heads else None
        return heads.with_columns(
            horizon=pl.when(splits).then(parts[0]).otherwise(given),
            target=pl.when(splits).then(target).otherwise("target"),
        )

    def _check(self, heads: pl.DataFrame) -> None:
        if FAULT in heads and len(faults := heads[FAULT].drop_nulls()):
            raise ValueError(faults[0])
        if heads[MODEL].has_nulls():
            place = keys.place(heads.filter(heads[MODEL].is_null()), self.sources)
            raise ValueError(f"{place} has a forecast but no model; fill it in")

    def _check_totals(self, heads: pl.DataFrame) -> None:
        """Refuse a spreadsheet's last row, which would pass for one more case."""
        given = [key for key in self.layouts[0].keys if key != TYPE]
        if len(given) > 1 and sum(heads[key].has_nulls() for key in given) >= len(given) - 1:
            label = pl.concat_str(given, ignore_nulls=True).str.to_lowercase()
            if len(
                odd := heads.filter(
                    label.is_in(["total", "totals", "grand total", "sum", "mean", "average"])
                )
            ):
                raise ValueError(f"{keys.place(odd, self.sources)} is a row of totals; remove it")

    def _check_types(self, heads: pl.DataFrame) -> None:
        if not {*keys.distinct(heads[TYPE])} <= {*OUTPUT_TYPES}:
            odd = heads.filter(~heads[TYPE].is_in(OUTPUT_TYPES).fill_null(False))
            raise ValueError(
                f"{keys.place(odd, self.sources)} has the output type {odd[TYPE][0]!r}; it must "
                f"be one of {text.format_list(OUTPUT_TYPES)}"
            )

    def batches(self, progress: Progress) -> Iterator[Runs]:
        """Yield the runs that meet the conditions, with their keys in one spelling."""
        for runs in self._unfiltered(progress):
            heads = self._with_horizons(runs.heads)
            heads = keys.in_one_spelling(heads, self.keys, self._options.date_order, self.sources)
            self._check_types(heads)
            for condition in self._filters:
                heads = condition.apply(heads)
            if len(heads):
                self._check_totals(heads)
                self._check(heads)
                yield runs._replace(heads=heads.drop(FAULT, strict=False))

    def notes(self, *, found_any: bool) -> list[Note]:
        """Report conditions that named absent values. Raise if nothing was left."""
        unused = [condition.unused() for condition in self._filters]
        if not found_any:
            met = "; ".join(filter(None, [condition.summary() for condition in self._filters]))
            problem = f"no forecast meets the conditions: {met}"
            raise ValueError(problem if met else f"{self.sources[0].name} holds no forecasts")
        return [Note(note, UserWarning) for note in unused if note]

    def integer_keys(self) -> list[str]:
        """Return the keys that the first source holds as whole numbers, not as text."""
        if self.sources[0].dialect:
            return []
        types = self.sources[0].scan({}).collect_schema().dtypes()
        return [name for name, at in self.layouts[0].keys.items() if types[at].is_integer()]

    def has_observations(self) -> bool:
        """Whether every source has its own."""
        return all(layout.observed is not None for layout in self.layouts)

    def target_keys(self, configured: set[str]) -> list[str]:
        """Return the keys that say what is forecast."""
        return [key for key in self.keys if key in names.TARGETS or key in configured]

    def take_as_binary(self) -> None:
        """Read single values as the probabilities of events."""
        options = dataclasses.replace(self._options, output_type=("binary",))
        self.layouts = [recognise(source, options) for source in self.sources]
