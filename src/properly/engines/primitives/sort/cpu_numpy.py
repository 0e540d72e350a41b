"""Sorting and selection with NumPy, for rows too long or too few for the SIMD sorting network."""

import functools
import math
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from properly.engines.cpu.scheduler import Arrays
from properly.engines.cpu.threads import run_tasks

_MIN_PARALLEL_SORT_ELEMENTS = 1 << 18
# From this row length, `_select_ranks_by_sampling` is faster than `np.partition` even without ties.
_MIN_SAMPLING_MEMBERS = 1 << 19


def has_many_ties(rows: NDArray[np.number]) -> bool:
    """Estimate from a sample whether `rows` has many ties, which slow `np.partition` up to 20x."""
    sample = np.sort(rows[..., :: rows.shape[-1] // 64 | 1])
    return bool((sample[..., 4:] == sample[..., :-4]).any())


def sort_rows(rows: NDArray[np.number], thread_count: int) -> None:
    """Sort each row in place, NaN last. The halves of long rows are sorted in parallel."""
    middle = rows.shape[1] // 2
    if thread_count < 2 or middle < _MIN_PARALLEL_SORT_ELEMENTS or has_many_ties(rows):
        rows.sort()
        return
    rows.partition(middle)
    halves = rows[:, :middle], rows[:, middle:]
    run_tasks(lambda half: sort_rows(halves[half], thread_count // 2), 2, 2)


def argsort_rows(rows: NDArray[np.floating], thread_count: int) -> NDArray[np.intp]:
    """Return the indices into `rows.ravel()` that sort each row of a C-contiguous float array."""
    if rows.itemsize == 8:
        order = rows.argsort()
        order += np.arange(0, rows.size, rows.shape[1])[:, None]
        return order
    # Pack each float32 with its index into an int64, since `sort` is much faster than `argsort`.
    packed = np.arange(rows.size, dtype=np.int64).reshape(rows.shape)
    bits = rows.view(np.int32)
    keys = bits >> 31
    keys &= 0x7FFFFFFF
    keys ^= bits  # Inverts the magnitude bits of negative floats, so the keys sort like the floats.
    keys[np.isnan(rows)] = 0x7FFFFFFF
    packed.view(np.int32)[:, int(sys.byteorder == "little") :: 2] = keys
    sort_rows(packed, thread_count)
    packed &= 0xFFFFFFFF
    return packed


def select_ranks(ranks: tuple[int, ...], chunk: Arrays) -> None:
    """Store `np.sort(chunk["members"])[..., ranks[i]]` in `chunk[f"rank_{i}"]`, for each i."""
    members = chunk["members"]
    should_sample = members.shape[-1] >= _MIN_SAMPLING_MEMBERS or has_many_ties(members)
    (_select_ranks_by_sampling if should_sample else _select_ranks_by_partitioning)(ranks, chunk)


def _select_ranks_by_partitioning(ranks: tuple[int, ...], chunk: Arrays) -> None:
    """Implement `select_ranks` with one `np.partition` call per rank, highest rank first.

    Passing all `ranks` at once would be slower, since NumPy uses SIMD only for a single rank.
    """
    remaining, statistics = np.array(chunk["members"], order="C"), {}
    has_nan = np.isnan(remaining.max(-1, keepdims=True))
    for rank in sorted({*ranks}, reverse=True):
        if rank == remaining.shape[-1] - 1:
            statistics[rank] = remaining.max(-1, keepdims=True)
        else:
            remaining.partition(rank)
            statistics[rank], remaining = remaining[..., rank, None], remaining[..., :rank]
    for index, rank in enumerate(ranks):
        chunk[f"rank_{index}"][...] = np.where(has_nan, np.nan, statistics[rank])


def _select_ranks_by_sampling(ranks: tuple[int, ...], chunk: Arrays) -> None:
    for case in np.ndindex(chunk["members"].shape[:2]):
        row, statistics = np.ascontiguousarray(chunk["members"][case]), {}
        if not np.isnan(row.max()):
            sample = np.sort(row[:: int(len(row) ** 0.4) | 1])
            for rank in sorted({*ranks}):
                if rank - 1 not in statistics:
                    select_rank = _make_rank_selector(row, sample, rank)
                statistics[rank] = select_rank(rank)
        for index, rank in enumerate(ranks):
            chunk[f"rank_{index}"][case] = statistics.get(rank, np.nan)


def _make_rank_selector(
    row: NDArray[np.floating], sample: NDArray[np.floating], centre_rank: int
) -> Callable[[int], float]:
    """Return a function that computes `np.sort(row)[rank]`, quickly for ranks near `centre_rank`.

    `sample` is a sorted subset of `row`. Its values `low` and `high`, four binomial standard
    deviations either side of the rank's expected position, almost always enclose the result. Only
    the values of `row` between `low` and `high` are sorted.
    """
    level = centre_rank / len(row)
    position, margin = level * len(sample), 3 + 4 * math.sqrt(len(sample) * level * (1 - level))
    low = sample[int(position - margin)] if position >= margin else -np.inf
    high = sample[int(position + margin)] if position + margin < len(sample) else np.inf
    mask = row > low
    start = len(row) - np.count_nonzero(mask)
    mask &= row < high
    between = np.sort(row[mask])
    count_below_low = functools.cache(lambda: np.count_nonzero(row < low))
    count_up_to_high = functools.cache(lambda: np.count_nonzero(row <= high))

    def select_rank(rank: int) -> float:
        if start <= rank < start + len(between):
            return float(between[rank - start])
        if rank < start and rank >= count_below_low():
            return float(low)
        if start <= rank < count_up_to_high():
            return float(high)
        return float(np.partition(row, rank)[rank])  # The result is outside [`low`, `high`].

    return select_rank
