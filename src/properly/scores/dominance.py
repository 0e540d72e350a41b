"""`dominant_cases`, which finds the observations that contribute most to a mean score."""

import math
from typing import NamedTuple

import numpy as np

from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.forecasts.labelled import is_labelled


class Dominance(NamedTuple):
    """The result of `dominant_cases`."""

    cases: list[tuple[int, ...]]
    """The indices of the highest scores in the input array, highest first."""
    scores: list[float]
    share: float
    """The fraction of the sum of max(score - median, 0) due to `cases`; 1 if a score is inf."""
    mean: float
    mean_without: float


def dominant_cases(scores: Array, *, count: int = 5) -> Dominance:
    """Return the `count` cases with the highest scores, and their share of the total.

    A log score has no natural zero, so the total sums each score's excess over the median score.

    Parameters
    ----------
    scores
        Per-case scores in any shape, such as the result of `log_score`. NaN is ignored.
    count
        The maximum number of cases to return.

    Examples
    --------
    >>> result = pr.dominant_cases(pr.log_score(pr.Normal(0, 1), [0, 1, -1, 2, 10]), count=1)
    >>> result.cases, round(result.share, 2)
    ([(4,)], 0.97)
    """
    values = to_host(as_array(scores.values if is_labelled(scores) else scores, "scores"))
    indices = np.flatnonzero(~np.isnan(values))
    if count < 1 or not len(indices):
        raise ValueError("dominant_cases needs a count of 1 or more, and a score that is not NaN")
    present = values.ravel()[indices].astype(float)
    first = max(len(present) - count, 0)
    worst = np.argpartition(present, first)[first:]
    worst = worst[np.argsort(-present[worst], kind="stable")]
    with np.errstate(invalid="ignore"):
        excess = np.fmax(present - np.median(present), 0)
        others = np.delete(present, worst)
        is_infinite = present[worst[0]] == math.inf
        share = 1.0 if is_infinite else excess[worst].sum() / (excess.sum() or 1.0)
        means = (float(present.mean()), float(others.mean()) if len(others) else math.nan)
    cases = [tuple(map(int, np.unravel_index(index, values.shape))) for index in indices[worst]]
    return Dominance(cases, present[worst].tolist(), float(share), *means)
