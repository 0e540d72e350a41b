"""The one set of levels, or thresholds, on which the forecasts of a target are compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from properly.tables.cases import Rectangle

Levels = tuple[float, ...]
Scope = tuple[Any, ...]
"""An output type, and then a target."""

_MOST_COUNTED = 50  # In one batch. A rarer set could not be the commonest of all.


def _counted(rectangles: Sequence[Rectangle]) -> Counter[Levels]:
    counts = Counter[Levels]()
    for _, ids, values in rectangles:
        present = ~np.isnan(values)
        if len(ids) == 1 and present.all():
            counts[tuple(ids[0].tolist())] += len(values)
            continue
        rows = np.sort(np.where(present, ids, np.inf), axis=1)
        as_bytes = rows.view(f"V{rows[0].nbytes}").ravel()
        _, firsts, repeats = np.unique(as_bytes, return_index=True, return_counts=True)
        for at in np.argsort(-repeats)[:_MOST_COUNTED]:
            row = rows[firsts[at]]
            counts[tuple(row[row < np.inf].tolist())] += int(repeats[at])
    return counts


def _commonest(counts: Counter[Levels]) -> Levels:
    return max(counts, key=lambda levels: (bool(levels), counts[levels], len(levels), levels))


class LevelSets:
    """The commonest set is guessed from the first batch, and checked when all have been seen."""

    def __init__(self) -> None:
        self.chosen: dict[Scope, tuple[Levels, str]] = {}
        """Each set, and where it came from."""
        self._counts: dict[Scope, Counter[Levels]] = defaultdict(Counter)

    def choose(
        self, scope: Scope, rectangles: Sequence[Rectangle], fixed: Levels, origin: str
    ) -> Levels:
        """Return the set for a scope: `fixed` unless that is empty."""
        if fixed:
            return self.chosen.setdefault(scope, (fixed, origin))[0]
        self._counts[scope] += _counted(rectangles)
        return self.chosen.setdefault(scope, (_commonest(self._counts[scope]), "the commonest"))[0]

    def settle(self) -> bool:
        """Correct the guesses, for another pass. Return whether all were right."""
        right = True
        for scope, counts in self._counts.items():
            guess, origin = self.chosen[scope]
            self.chosen[scope] = _commonest(counts), origin
            right &= guess == _commonest(counts)
        self._counts.clear()
        return right


def at_levels(rectangles: Sequence[Rectangle], levels: Levels) -> NDArray[Any]:
    """Return (cases, levels), with NaN for the cases that lack any."""
    if len(rectangles) == 1 and np.array_equal(rectangles[0].ids, [levels]):
        return rectangles[0].values
    found = np.full((sum(len(part.cases) for part in rectangles), len(levels)), np.nan)
    for cases, ids, values in rectangles:
        wanted = np.broadcast_to(np.isin(ids, levels), values.shape)
        whole = wanted.sum(1) == len(levels)
        found[cases[whole]] = values[wanted & whole[:, None]].reshape(-1, len(levels))
    return found
