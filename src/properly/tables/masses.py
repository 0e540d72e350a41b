"""Probabilities of categories, of which a forecast may list only a few."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Listed(NamedTuple):
    """The categories that each case lists, and then its outcome, in their order.

    The others have no mass, and so add nothing to the log and Brier scores.
    """

    places: NDArray[Any]
    """The position of each among all the categories."""
    masses: Floats
    outcome: Floats
    """The observed column, or NaN."""

    def ranked_probability_score(self, categories: int) -> Floats:
        """Return the RPS. Each column's term also holds for the unlisted categories after it."""
        reached = np.arange(self.masses.shape[1]) >= self.outcome[:, None]
        repeats = np.diff(self.places, append=categories)
        score = np.vecdot(np.square(self.masses.cumsum(1) - reached), repeats)
        return np.where(np.isnan(self.outcome), np.nan, score)


def listed(places: NDArray[Any], masses: Floats, observed: Floats) -> Listed:
    """Give each case's outcome a column. If it has one already, the second has no mass."""
    places = np.column_stack([np.broadcast_to(places, masses.shape), np.nan_to_num(observed)])
    order = places.argsort(kind="stable")
    outcome = np.where(np.isnan(observed), np.nan, (places < observed[:, None]).sum(1))
    padded = np.pad(masses, [(0, 0), (0, 1)])
    places, padded = (np.take_along_axis(array, order, 1) for array in (places, padded))
    return Listed(places, padded, outcome)
