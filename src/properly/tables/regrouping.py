"""Making batches that hold whole cases out of rows in any order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import polars as pl

from properly.tables import keys
from properly.tables.names import ID, LENGTH, START, STEP, TYPE, VALUE
from properly.tables.runs import Runs
from properly.tables.spill import Spill

_MOST_CODED_IDS = 1 << 15


def is_jumbled(runs: Runs) -> bool:
    """Whether most forecasts that take several rows seem to have them apart."""
    if runs.heads[LENGTH].sum() >= 2 * len(runs.heads):
        return False
    several = (pl.col(STEP) > 0) & pl.col(TYPE).is_in(["quantile", "sample", "pmf", "cdf"])
    lengths = runs.heads.select(pl.col(LENGTH).filter(several)).to_series()
    return lengths.sum() < 2 * len(lengths)


def starts_jumbled(batches: Iterator[Runs]) -> tuple[bool, Iterator[Runs]]:
    """Return whether the first batch is jumbled, and all the batches."""
    first = [*itertools.islice(batches, 1)]
    return any(map(is_jumbled, first)), itertools.chain(iter(first), batches)


def regrouped(
    batches: Iterable[Runs], names: Sequence[str], parts: int, cleanup: ExitStack
) -> Iterator[Runs]:
    """Yield the same runs, with those that agree in some keys in one batch. Keys become codes."""
    all_heads, all_cells, id_type = Spill(parts, cleanup), Spill(parts, cleanup), None
    for runs in batches:
        heads, ids, values = runs.compact()
        hashes = heads[[*names]].hash_rows()
        all_heads.add(heads.drop(START).cast({pl.String: pl.Categorical}), hashes)
        # Codes are quicker, but all their meanings stay in memory.
        id_type = id_type or (pl.Categorical if ids.n_unique() < _MOST_CODED_IDS else pl.String)
        cells = pl.DataFrame({ID: keys.as_text(ids).cast(id_type), VALUE: values})
        all_cells.add(cells, pl.Series(hashes.to_numpy().repeat(heads[LENGTH].to_numpy())))
    starts = (pl.col(LENGTH).cum_sum() - pl.col(LENGTH)).alias(START)
    for heads, cells in zip(all_heads.parts(), all_cells.parts(), strict=True):
        yield Runs(heads.rechunk().with_columns(starts), cells[ID], cells[VALUE].to_numpy())
