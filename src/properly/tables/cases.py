"""Runs gathered into cases, and their values arranged as arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from properly.tables import grouping, keys
from properly.tables.names import FILE, LABEL, LENGTH, OBSERVED, ROW, START, STEP
from properly.tables.runs import Runs
from properly.tables.sources import Source


class Rectangle(NamedTuple):
    """Cases that have equally many values, each in the order of its ids."""

    cases: NDArray[Any]
    ids: NDArray[Any]
    """A row for each case, or one row for all."""
    values: NDArray[np.float64]


def _once(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:1] if (rows[1:] == rows[:-1]).all() else rows


def _in_order(rows: NDArray[Any], ranks: NDArray[Any]) -> NDArray[Any]:
    """As `take_along_axis`, and several times as fast."""
    if len(ranks) == 1:
        return np.asarray(rows.take(ranks[0], axis=1))
    return np.asarray(rows.take(ranks + np.arange(0, rows.size, rows.shape[1])[:, None]))


class Cases:
    """One row for each forecast of a case. Its cells lie together in `ids` and `values`."""

    def __init__(self, runs: Runs, names: Sequence[str], sources: Sequence[Source]) -> None:
        self._keys, self._sources = names, sources
        heads = self._heads = rows = runs.heads
        self.sizes, self._order = heads[LENGTH].to_numpy(), None
        places = heads[[START, LENGTH]]
        if (first := grouping.first_alike(heads[[*names]])) is not None:
            self._check_observed(heads, first)
            self._order = grouping.order_of_counts(first)
            firsts = np.flatnonzero(first == np.arange(len(heads)))
            rows, places = heads[firsts], places[self._order]
            self.sizes = np.bincount(first, self.sizes, len(heads))[firsts].astype(int)
        self.rows = rows.cast({pl.Categorical: pl.String})
        places, self.ids, self.values = runs._replace(heads=places).compact()
        self._starts = places[START].to_numpy()
        self._are_even = bool(self.sizes.min() == self.sizes.max())

    def _check_observed(self, heads: pl.DataFrame, first: NDArray[Any]) -> None:
        for name in {OBSERVED, LABEL} & {*heads.columns}:
            if len(odd := heads[name].ne_missing(heads[name].gather(first)).arg_true()):
                pair = heads[[int(first[odd[0]]), odd[0]]]
                raise ValueError(
                    f"{keys.place(pair, self._sources)} and {keys.place(pair, self._sources, 1)} "
                    f"give different observations for {keys.described(pair, self._keys)}; "
                    "correct one"
                )

    def read_ids(self, read: Callable[[pl.Series], pl.Series]) -> NDArray[Any]:
        """Return what `read` makes of each id, or of the first case's if all others repeat them."""
        ids, size = self.ids, int(self.sizes[0])
        repeat = self._are_even and ids[size:].equals(ids[:-size])
        return read(ids[:size] if repeat else ids).to_numpy()

    def _id_of(self, cell: int) -> Any:
        return self.ids[cell] if self.ids.dtype == pl.Float64 else keys.as_text(self.ids[[cell]])[0]

    def _head_of(self, cell: int) -> pl.DataFrame:
        run = int(self._starts.searchsorted(cell, "right")) - 1
        head = self._heads[run if self._order is None else int(self._order[run])]
        return head.with_columns(pl.col(ROW) + (cell - int(self._starts[run])) * pl.col(STEP))

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first cell marked bad. `problem` may show its {id} and {value}."""
        if bad.any():
            cell = int(bad.argmax())
            problem = problem.format(id=repr(self._id_of(cell)), value=self.values[cell])
            raise ValueError(f"{keys.place(self._head_of(cell), self._sources)} {problem}")

    def refuse_cases(self, bad: NDArray[np.bool_], problem: str, shown: pl.Series) -> None:
        """Raise for the first case marked bad. `problem` may show its {value}."""
        if bad.any():
            at = int(bad.argmax())
            place = keys.place(self.rows, self._sources, at)
            raise ValueError(f"the forecast at {place} {problem.format(value=repr(shown[at]))}")

    def _refuse_twins(self, first: int, second: int) -> None:
        pair = pl.concat([self._head_of(first), self._head_of(second)])
        places = [keys.place(pair, self._sources, at) for at in range(2)]
        case, id_ = keys.described(pair, self._keys), self._id_of(first)
        if pair[FILE].n_unique() == pair[ROW].n_unique() == 1:
            raise ValueError(f"{places[0]} has two columns for {id_!r}; remove one")
        which = f", id {id_!r}" * bool(pair[STEP][0] and id_ is not None)
        raise ValueError(
            f"{places[0]} and {places[1]} are duplicates: both forecast {case}{which}; remove one, "
            "or add the column that tells them apart"
        )

    def _of_each_size(self) -> Iterator[tuple[NDArray[Any], NDArray[Any] | slice]]:
        """Yield the cases that have equally many values, and their cells."""
        if self._are_even:
            yield np.arange(len(self.sizes)), slice(None)
            return
        starts, order = self.sizes.cumsum() - self.sizes, grouping.order_of_counts(self.sizes)
        for cases in np.split(order, np.flatnonzero(np.diff(self.sizes[order])) + 1):
            yield cases, starts[cases, None] + np.arange(self.sizes[cases[0]])

    def rectangles(self, ids: NDArray[Any], values: NDArray[np.float64]) -> Iterator[Rectangle]:
        """Yield all cases, given ids as from `read_ids`, and each cell's value."""
        for cases, cells in self._of_each_size():
            size = self.sizes[cases[0]]
            own, found = _once(ids[cells].reshape(-1, size)), values[cells].reshape(-1, size)
            if not (own[:, 1:] > own[:, :-1]).all():
                ranks = own.argsort(1)
                own, found = _once(_in_order(own, ranks)), _in_order(found, ranks)
                if (twins := own[:, 1:] == own[:, :-1]).any():
                    case, at = np.unravel_index(twins.argmax(), twins.shape)
                    pair = self.sizes[: cases[case]].sum() + np.sort(ranks[case, at : at + 2])
                    self._refuse_twins(*pair.tolist())
            yield Rectangle(cases, own, found)
