"""Confidence intervals for means over correlated cases, from the time series of per-date sums."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.comparison import inference
from properly.comparison.inference import Floats, Integers

_BATCH_COUNT = 199
"""The group count for undated data: a prime, so that any periodic subset spans all groups."""


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. The bounds are NaN if there are too few dates."""

    value: float
    lower: float
    upper: float


class DateGroups:
    """A grouping of cases (forecast-observation pairs) by date.

    `index` holds each case's group, and `sizes` each group's total case weight. If `dates` is None,
    case i is in group `i % _BATCH_COUNT` instead.
    """

    def __init__(
        self, case_count: int, dates: Integers | None, weights: Floats | None = None
    ) -> None:
        self.independent, self.weights = dates is None, weights
        if dates is None:
            self.index = np.resize(np.arange(min(case_count, _BATCH_COUNT)), case_count)
        else:
            self.index = ((np.bincount(dates) > 0).cumsum() - 1)[dates]
        self.sizes = np.bincount(self.index, weights).astype(float)

    def sum_by_date(
        self, values: Floats | None, groups: Integers | None = None, group_count: int = 1
    ) -> NDArray[Any]:
        """Return the sums of `values * self.weights` by group and date, as (group_count, dates).

        `groups` holds each element's row in the result, by default 0. If `values` or `self.weights`
        is None, it counts as ones.
        """
        if self.weights is not None:
            values = self.weights if values is None else values * self.weights
        index = self.index if groups is None else groups * len(self.sizes) + self.index
        return np.bincount(index, values, group_count * len(self.sizes)).reshape(group_count, -1)

    def to_series(self, values: Floats) -> Floats:
        """Return a per-date series with the same mean and standard error as the weighted `values`.

        That mean is ``sum(totals) / sum(self.sizes)``, where `totals` are the per-date sums of
        `values`. The series linearises this ratio (the delta method), so dates may differ in size.
        """
        [totals] = self.sum_by_date(values)
        mean = totals.sum() / self.sizes.sum()
        if not math.isfinite(mean):
            return np.full(len(totals), mean)
        return np.asarray(mean + (totals - mean * self.sizes) / self.sizes.mean())

    def run_mean_test(self, series: Floats) -> inference.MeanTest:
        """Run a t test of whether `series`, which has one value per date, has mean zero."""
        return inference.run_mean_test(series, 0.95, independent=self.independent)

    def estimate_mean(self, series: Floats) -> Estimate:
        """Return the mean of `series`, which has one value per date, with its 95% interval."""
        return Estimate(float(series.mean()), *self.run_mean_test(series)[:2])

    def estimate_effective_size(self, pit: Floats) -> float:
        """Return the effective sample size, var(pit) / var(mean(pit)), of correlated values.

        `pit` holds each forecast's CDF at its observation. The size is also estimated for `abs(pit
        - 0.5)`, which reflects errors in spread, and the smaller size is returned.
        """
        effective_size = float(len(pit))
        if self.independent:
            return effective_size
        for values in pit, abs(pit - 0.5):
            _, lower, upper = self.estimate_mean(self.to_series(values))
            if math.isnan(lower):
                return float(len(self.sizes))
            if upper > lower:
                # A 95% interval is 2 * 1.96 standard errors wide.
                standard_error = (upper - lower) / 3.92
                effective_size = min(effective_size, float(values.var()) / standard_error**2)
        return max(effective_size, 1.0)
