"""The score of a forecast made only from the observations themselves."""

import numpy as np

from properly.forecasts.categorical import Categorical
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.quantiles import Quantiles
from properly.reports.evidence import Evidence, Flat
from properly.scores.categories import brier_score
from properly.scores.crps import crps
from properly.scores.quantiles import wis

_FEWEST_DATES, _MEMBERS = 10, 63


def _by_place(evidence: Evidence) -> tuple[Flat, tuple[Flat, Flat]] | None:
    """Return the outcomes as (place, date), and where each case lies, if there are enough dates."""
    outcome, places, dates = evidence.diagnosis.outcome, evidence.places, evidence.dates
    if places is None or dates is None:
        return None
    shape = int(places.max()) + 1, int(dates.max()) + 1
    if shape[1] < _FEWEST_DATES or shape[0] * shape[1] > 8 * len(outcome) + 100_000:
        return None
    table = np.full(shape, np.nan, outcome.dtype)
    table[places, dates] = outcome
    return table, (places, dates)


def _order_statistics(table: Flat, levels: Flat) -> Flat:
    counts = (~np.isnan(table)).sum(1, keepdims=True)
    ranks = (np.ceil(levels * counts) - 1).clip(0).astype(int)
    return np.take_along_axis(np.sort(table), ranks, 1)[:, None]


def reference_scores(evidence: Evidence) -> tuple[Flat, str]:
    """Return climatology's main score for each case, and what climatology is."""
    outcome, form = evidence.diagnosis.outcome, evidence.form
    if form.categories:
        shares = np.bincount(outcome.astype(int), evidence.weights, form.categories)
        scores = brier_score(Categorical(shares / shares.sum()), outcome, one_hot=False)
        return scores, "the frequencies of all outcomes"
    found = _by_place(evidence)
    table, at = found or (outcome[None], (0, slice(None)))
    if form.levels:
        scores = wis(
            Quantiles(_order_statistics(table, np.array(form.levels)), form.levels, axis=2),
            table,
        )
    elif table.shape[1] > _MEMBERS:
        members = _order_statistics(table, (np.arange(_MEMBERS) + 0.5) / _MEMBERS)
        scores = crps(Ensemble(members, axis=2), table, fair=False)
    else:
        # An outcome's pairs with itself add nothing, so this factor leaves it out of its forecast.
        counts = (~np.isnan(table)).sum(1, keepdims=True)
        scores = crps(Ensemble(table[:, None], axis=2), table, nan_policy="omit")
        scores = scores * counts / np.maximum(counts - 2, 1)
    return scores[at], "each place's own outcomes" if found else "all outcomes pooled"
