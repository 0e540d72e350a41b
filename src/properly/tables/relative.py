"""Relative skill within each group, from cases that come a part at a time."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from properly.comparison.paired import compute_pairwise_sums, compute_relative_skill
from properly.tables.grouping import order_of_counts, stable_order
from properly.tables.names import GROUP, RIVAL, SCORE, TASK

MOST_PAIRS = 1 << 25
"""Of models, in all groups together."""

_AT_ONCE = 1 << 20


class PairTotals:
    """Each model's total over the tasks that it shares with each other model, by group."""

    def __init__(self, groups: int, models: int) -> None:
        self._sums, self._counts = np.zeros((2, groups, models, models))

    def add(self, rows: pl.DataFrame) -> None:
        """Add rows of GROUP, RIVAL, TASK and SCORE. They must hold all the models of a task."""
        models, order = self._sums.shape[1], stable_order(rows[TASK].to_numpy())
        if len(self._sums) > 1:
            order = order[order_of_counts(rows[GROUP].to_numpy()[order])]
        task, rival, score = (rows[name].to_numpy().take(order) for name in (TASK, RIVAL, SCORE))
        starts = np.flatnonzero(np.concatenate([[True], task[1:] != task[:-1], [True]]))
        group, counts = rows[GROUP].to_numpy().take(order[starts[:-1]]), np.diff(starts)
        opens, number = np.append(True, group[1:] != group[:-1]), np.arange(len(group))
        # Groups are cut into stripes of one width, so that one product serves many small groups.
        width = max(1, min(len(group) // opens.sum(), _AT_ONCE // models))
        place = (number - np.maximum.accumulate(number * opens)) % width
        stripe, firsts = (
            (place == 0).cumsum() - 1,
            np.append(np.flatnonzero(place == 0), len(group)),
        )
        cells = (stripe * models * width + place).repeat(counts) + rival.astype(int) * width
        step = max(1, _AT_ONCE // (models * max(models, width)))
        for first in range(0, len(firsts) - 1, step):
            bounds = firsts[first : first + step + 1]
            at = slice(starts[bounds[0]], starts[bounds[-1]])
            dense = np.full((len(bounds) - 1, models, width), np.nan)
            dense.ravel()[cells[at] - first * models * width] = score[at]
            for total, part in zip(
                (self._sums, self._counts), compute_pairwise_sums(dense), strict=True
            ):
                np.add.at(total, group[bounds[:-1]], part)

    def skill(self) -> NDArray[np.float64]:
        """Return (groups, models). It is NaN for a model that shares no task with its rivals."""
        found = compute_relative_skill(self._sums, self._counts)
        met = (self._counts > 0).sum(-1)
        return np.where((met == 1) & ((met > 0).sum(-1, keepdims=True) > 1), np.nan, found)

    def are_uneven(self) -> bool:
        """Whether the models of some group were scored on different tasks."""
        own = self._counts.diagonal(0, 1, 2)
        return bool(((self._counts < own[:, :, None]) & (own[:, None] > 0)).any())
