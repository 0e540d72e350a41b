"""Bringing equal rows together, by sorting their hashes with NumPy's vector instructions."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray


def stable_order(labels: NDArray[np.uint64]) -> NDArray[np.intp]:
    """As a stable `argsort`, and ten times as fast if the labels differ in their high bits."""
    low = np.uint64((1 << len(labels).bit_length()) - 1)
    packed = labels & ~low
    packed |= np.arange(len(labels), dtype=np.uint64)
    packed.sort()
    packed &= low
    order = packed.view(np.int64)
    ordered = labels[order]
    return order[ordered.argsort(kind="stable")] if (ordered[1:] < ordered[:-1]).any() else order


def order_of_counts(counts: NDArray[Any]) -> NDArray[np.intp]:
    """As `stable_order`, for numbers under 2**32."""
    return stable_order(counts.astype(np.uint64) << np.uint64(32))


def are_distinct(hashes: NDArray[np.uint64]) -> bool:
    """Whether no two are equal."""
    ordered = np.sort(hashes)
    return not (ordered[1:] == ordered[:-1]).any()


def first_alike(rows: pl.DataFrame) -> NDArray[Any] | None:
    """Return the first row that equals each row, or None in the usual case that all differ."""
    hashes = rows.hash_rows().to_numpy()
    if are_distinct(hashes):
        return None
    order = stable_order(hashes)
    ordered, first = hashes[order], np.empty(len(rows), np.uint32)
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    first[order] = order[starts].repeat(np.diff(starts, append=len(rows)))
    if rows[first].equals(rows):
        return first
    # Different rows share a hash.
    exact = pl.int_range(pl.len()).alias("ROW")
    return rows.with_columns(exact).select(pl.first("ROW").over(rows.columns))["ROW"].to_numpy()
