"""Scoring every case, in memory that does not grow with their number.

A batch of files is scored on its own, on three assumptions: no case goes on in another batch, the
first batch has the commonest levels, and single values are not probabilities. Each is checked at
the end, and if one was wrong the files are read again.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import polars as pl

from properly.engines.policy import defer_compilation
from properly.tables import keys, names, sources
from properly.tables.cases import Cases
from properly.tables.forecasts import Forecasts, Progress
from properly.tables.hub import Hub
from properly.tables.joining import Join
from properly.tables.level_sets import LevelSets
from properly.tables.names import (
    LABEL,
    LENGTH,
    MODEL,
    OBSERVED,
    OBSERVED_BITS,
    START,
    STEP,
    TASK,
    TYPE,
)
from properly.tables.observations import Observations
from properly.tables.options import Options
from properly.tables.paths import path_keys, scored_paths
from properly.tables.regrouping import is_jumbled, regrouped, starts_jumbled
from properly.tables.runs import Runs
from properly.tables.scored import Scored
from properly.tables.scoring import Scorer
from properly.tables.spill import Spill

_BATCHES_A_PART = 16  # A case's scores take far less room than its rows.


def _check_renames(options: Options, tables: list[sources.Source]) -> None:
    """Refuse a misspelt column, in whose place another would be scored."""
    for theirs in options.columns.values():
        if not any(names.plain(theirs) in map(names.plain, table.header) for table in tables):
            raise ValueError(f"no table has the column {theirs!r}; check its spelling in --column")


class _Job:
    def __init__(
        self, forecasts: Any, observations: Any, options: Options, progress: Progress
    ) -> None:
        self._options, self._progress = options, progress
        self._forecasts = found = Forecasts(forecasts, options)
        self._hub = Hub(options.hub_config, found.sources)
        self._targets = found.target_keys(self._hub.target_keys)
        self._keys = path_keys(found.keys, options.joint) if options.joint else found.keys
        if observations is None and not found.has_observations():
            raise ValueError(
                "the forecasts have no column of observations; pass a table of observations, or "
                "name the column with --column observed=NAME"
            )
        self._observations = (
            None
            if observations is None
            else Join(Observations(observations, found.keys, options), found.keys)
        )
        _check_renames(options, found.sources + getattr(self._observations, "sources", []))
        self._sets, self._batches = LevelSets(), -(-found.size // sources.CHUNK_BYTES)
        self._may_be_binary = found.are_points and not (options.output_type or options.joint)

    def _score(self, runs: Runs) -> pl.DataFrame:
        forecasts, options = self._forecasts, self._options
        cases = Cases(runs, forecasts.keys, forecasts.sources)
        if self._observations is not None:
            cases.rows = self._observations.joined(cases.rows, forecasts.sources)
        elif (wanted := LABEL if cases.rows[TYPE][0] == "pmf" else OBSERVED) not in cases.rows:
            raise ValueError(
                f"pmf forecasts need a table of observations, not a column of {wanted.lower()}s"
            )
        if self._may_be_binary:
            outside = (cases.values < 0) | (cases.values > 1)
            self._may_be_binary = not outside.any() and cases.rows[OBSERVED].is_in([0.0, 1.0]).all()
        target = {key: cases.rows[key][0] for key in self._targets}
        scorer = Scorer(cases, target, options, self._hub, self._sets)
        if options.joint:
            rows = scored_paths(scorer, self._keys)
        else:
            # For one batch, loading Numba would take longer than its kernels save.
            with defer_compilation(self._batches < 2):
                rows = scorer.scored()
        task = rows[[key for key in self._keys if key != MODEL]].hash_rows().alias(TASK)
        return rows.drop(
            START, LENGTH, STEP, OBSERVED, OBSERVED_BITS, LABEL, strict=False
        ).with_columns(task)

    def _pass(
        self, batches: Iterator[Runs], cleanup: ExitStack, *, may_split: bool
    ) -> Scored | None:
        """Score the batches. Return None if a case turns out to be split between them."""
        spill = Spill(-(-self._batches // _BATCHES_A_PART), cleanup)
        targets = [key for key in self._targets if key in self._keys]
        scored = Scored(spill, self._keys, targets, self._forecasts, self._options)
        for number, runs in enumerate(batches):
            varying = [key for key in (TYPE, *targets) if not keys.is_constant(runs.heads[key])]
            for heads in runs.heads.partition_by(varying) if varying else [runs.heads]:
                scored.add(self._score(runs._replace(heads=heads)))
            # Rows in no order are soon found out. Looking at powers of two keeps that cheap.
            is_due = may_split and number.bit_count() == 1 and is_jumbled(runs)
            if is_due and scored.has_split_cases():
                return None
        if may_split and scored.has_split_cases():
            return None
        scored.notes += self._forecasts.notes(found_any=scored.account.count > 0)
        return scored

    def run(self, cleanup: ExitStack) -> Scored:
        scattered = False
        while True:
            cleanup.close()
            batches = self._forecasts.batches(self._progress)
            if not (scattered or self._forecasts.sources[0].is_small):
                scattered, batches = starts_jumbled(batches)
            if scattered:
                batches = regrouped(batches, self._keys, self._batches, cleanup)
            scored = self._pass(batches, cleanup, may_split=self._batches > 1 and not scattered)
            del batches  # An unfinished reader holds much that it has read ahead.
            if scored is None:
                scattered, self._sets = True, LevelSets()
            elif self._may_be_binary:
                self._may_be_binary = False
                self._forecasts.take_as_binary()
            elif self._sets.settle():
                scored.finish(self._sets, self._observations)
                return scored


@functools.cache
def _first_process() -> int:
    return os.getpid()


@contextlib.contextmanager
def scored_cases(
    forecasts: Any, observations: Any, options: Options, progress: Progress = lambda *_: None
) -> Iterator[Scored]:
    """Score every case. The scores may be in a temporary file, which lasts until the exit."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had scored a table, and Polars would hang in "
            'it; start workers with multiprocessing.get_context("spawn")'
        )
    with ExitStack() as cleanup:
        yield _Job(forecasts, observations, options, progress).run(cleanup)
