"""Handing the cases of one output type and target to the core's scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from properly import text
from properly.calibration.pit import bias, compute_diagnostics, coverage
from properly.forecasts.categorical import SUM_TOLERANCE, Categorical
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.quantiles import Quantiles
from properly.scores.categories import brier_score, compute_exceedance
from properly.scores.crps import crps, crps_parts
from properly.scores.density import log_score
from properly.scores.moments import dawid_sebastiani
from properly.scores.quantiles import quantile_score, wis, wis_parts
from properly.tables import keys
from properly.tables.cases import Cases, Rectangle
from properly.tables.hub import Hub
from properly.tables.level_sets import Levels, LevelSets, at_levels
from properly.tables.masses import Listed, listed
from properly.tables.names import (
    CROSSED,
    DIAGNOSIS,
    FILE,
    GAPS,
    GRAIN,
    LABEL,
    LEFT_OUT,
    OBSERVED,
    OBSERVED_BITS,
    PARTS,
    ROW,
    SIZE,
    TIED,
    TYPE,
)
from properly.tables.numbers import read_points
from properly.tables.options import TRANSFORMS, Options

Floats = NDArray[np.float64]
Scores = dict[str, Any]
"""A column for each score, under its name in upper case."""

REASONS = (
    "",
    "no observation",
    "no value",
    "some of the levels or thresholds missing",
    "probabilities that do not sum to 1",
    "sample ids that differ within a path",
    "other components than most paths",
)
"""Why a case is left out, by the number in LEFT_OUT."""
UNOBSERVED, EMPTY, INCOMPLETE, BAD_SUM, UNMATCHED_SAMPLES, OTHER_COMPONENTS = range(1, 7)

MOST_CATEGORIES = 10_000
_LEVEL_DIGITS = 7
_ROUNDING = 1e-9  # A sum of probabilities may pass 1 by this much.


def _parts(parts: Any) -> Scores:
    return {name.upper(): part for name, part in parts._asdict().items()}


def _read_levels(ids: pl.Series) -> pl.Series:
    return read_points(ids).round(_LEVEL_DIGITS)


def _read_draws(ids: pl.Series) -> pl.Series:
    """Return a number for each id, which only has to tell it from the others."""
    if ids.dtype == pl.Float64:
        return ids.fill_nan(None).fill_null(np.inf)
    return (ids.cast(pl.String) if ids.dtype == pl.Categorical else ids).hash()


def _any_in_row(marks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """NumPy is slow along short rows, and usually there is no mark at all."""
    return np.asarray(marks.any(1)) if marks.any() else np.zeros(len(marks), bool)


def _place(scores: Scores, found: Scores, cases: NDArray[Any], count: int) -> None:
    """Put the scores of some cases among those of all."""
    if len(cases) == count:
        scores |= found
        return
    for name, column in found.items():
        if name not in scores:
            scores[name] = np.empty(count, column.dtype)
        scores[name][cases] = column


class Scorer:
    """Scores some cases, and says in LEFT_OUT which of them do not count."""

    def __init__(
        self, cases: Cases, target: Mapping[str, Any], options: Options, hub: Hub, sets: LevelSets
    ) -> None:
        self.cases, self.options, self._target, self._hub, self._sets = (
            cases,
            options,
            target,
            hub,
            sets,
        )
        self._kind = cases.rows[TYPE][0]

    def _transformed(self, values: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        if self.options.transform is None or self._kind in ("cdf", "binary"):
            return values, np.zeros(0, bool)
        with np.errstate(all="ignore"):
            found = TRANSFORMS[self.options.transform](values)
        return found, np.isfinite(values) & ~np.isfinite(found)

    def values(self) -> Floats:
        """Return the value of each cell, transformed."""
        found, bad = self._transformed(self.cases.values)
        self.cases.refuse(bad, f"has the value {{value}}, which has no {self.options.transform}")
        return found

    def observed(self) -> Floats:
        """Return the observation of each case, transformed."""
        given = self.cases.rows[OBSERVED]
        found, bad = self._transformed(given.to_numpy())
        problem = f"has the observation {{value}}, which has no {self.options.transform}"
        self.cases.refuse_cases(bad, problem, given)
        return found

    def _probabilities(self) -> Floats:
        values = self.cases.values
        bad = (values < -_ROUNDING) | (values > 1 + _ROUNDING)
        self.cases.refuse(bad, "has the probability {value}, which must be from 0 to 1")
        return values.clip(0, 1)

    def _on_one_set(self, ids: Floats, values: Floats, given: Levels) -> tuple[Levels, Floats]:
        rectangles = list(self.cases.rectangles(ids, values))
        target = {} if self.options.pool_targets else self._target
        fixed = given or self._hub.ids(self._kind, target)[0]
        if fixed:
            read = _read_levels if self._kind == "quantile" else read_points
            fixed = tuple(read(pl.Series([*map(str, fixed)])).drop_nulls().sort())
        scope = self._kind, *target.values()
        levels = self._sets.choose(scope, rectangles, fixed, "as asked" if given else "the hub's")
        levels = levels or (0.5,)
        return levels, at_levels(rectangles, levels)

    def _coverages(self, forecast: Any, y: Floats, has: Callable[[float], bool]) -> Scores:
        return {
            f"COVERAGE_{100 * level:g}": coverage(forecast, y, level=level, nan_policy="omit")
            for level in self.options.coverage
            if self.options.wants("COVERAGE") and has((1 - level) / 2) and has((1 + level) / 2)
        }

    def _of_median(self, forecast: Any, y: Floats, **policy: Any) -> Scores:
        scores = Scores()
        if self.options.wants("BIAS"):
            scores["BIAS"] = bias(forecast, y, **policy)
        if self.options.wants("AE_MEDIAN"):
            scores["AE_MEDIAN"] = 2 * quantile_score(forecast, y, level=0.5, **policy)
        return scores

    def _diagnosis(self, forecast: Any, y: Floats, grain: int) -> Scores:
        if not self.options.diagnose:
            return {}
        # Seeded by the rows, so that each batch draws afresh, and each run alike.
        seed = [int(self.cases.rows[name][0]) for name in (FILE, ROW)]
        found = compute_diagnostics(forecast, y, rng=np.random.default_rng([*seed, grain, len(y)]))
        columns = (np.ascontiguousarray(part) for part in found)
        return dict(zip(DIAGNOSIS, columns, strict=True)) | {GRAIN: np.full(len(y), float(grain))}

    def _quantile(self) -> Scores:
        ids = self.cases.read_ids(lambda ids: keys.by_value(ids, _read_levels))
        problem = "has the quantile level {id}, which must be a number from 0 to 1"
        self.cases.refuse(~((ids >= 0) & (ids <= 1)), problem)
        levels, values = self._on_one_set(ids, self.values(), self.options.levels)
        forecast, y = Quantiles(values, levels, axis=1), self.observed()
        scores = {"WIS": wis(forecast, y), **self._diagnosis(forecast, y, len(levels))}
        if self.options.wants(*PARTS) and all(forecast.has_level(1 - level) for level in levels):
            scores |= _parts(wis_parts(forecast, y))
        if forecast.has_level(0.5):
            scores |= self._of_median(forecast, y)
        return (
            scores
            | self._coverages(forecast, y, forecast.has_level)
            | {
                SIZE: abs(y),
                CROSSED: _any_in_row(values[:, 1:] < values[:, :-1]),
                LEFT_OUT: INCOMPLETE * np.isnan(scores["WIS"]),
            }
        )

    def samples(self) -> list[Rectangle]:
        """Return the draws, in an order that depends only on their ids."""
        ids = self.cases.read_ids(_read_draws)
        return list(self.cases.rectangles(ids, self.values()))

    def _logarithmic(self, forecast: Ensemble, y: Floats) -> Scores:
        """Leave out what needs a spread that the draws lack: minus infinity would win any mean."""
        bandwidth = forecast.compute_default_bandwidth(y, omit=True)
        tied, infinite = bandwidth <= 0, bandwidth == np.inf
        bandwidth = np.where(tied, np.nan, np.where(infinite, 1, bandwidth))
        moments = dawid_sebastiani(forecast, y, ddof=self.options.fair, nan_policy="omit")
        return {
            "DAWID_SEBASTIANI": np.where(tied & np.isinf(moments), np.nan, moments),
            "LOG_SCORE": log_score(forecast, y, bandwidth=bandwidth, nan_policy="omit"),
            TIED: tied,
        }

    def _sample(self) -> Scores:
        scores, observed = Scores(), self.observed()
        for cases, _, values in self.samples():
            forecast, y, fair = Ensemble(values, axis=1), observed[cases], self.options.fair
            found = {
                "CRPS": crps(forecast, y, fair=fair, nan_policy="omit"),
                **self._of_median(forecast, y, nan_policy="omit"),
                **self._coverages(forecast, y, lambda _: True),
                **self._diagnosis(forecast, y, values.shape[1]),
                GAPS: _any_in_row(np.isnan(values)),
            }
            if self.options.wants(*PARTS):
                found |= _parts(crps_parts(forecast, y, fair=fair, nan_policy="omit"))
            if self.options.wants("DAWID_SEBASTIANI", "LOG_SCORE"):
                found |= self._logarithmic(forecast, y)
            _place(scores, found, cases, len(observed))
        return scores | {SIZE: abs(observed), LEFT_OUT: EMPTY * np.isnan(scores["CRPS"])}

    def _compute_exceedances(self, thresholds: Levels) -> NDArray[np.bool_]:
        """Compare each observation with each threshold, in the dtype of its source column."""
        observed, rows = self.observed(), self.cases.rows
        exceedances = observed[:, None] > thresholds
        if OBSERVED_BITS in rows:
            for bits in {16, 32} & {*rows[OBSERVED_BITS].unique()}:
                mask = rows[OBSERVED_BITS].to_numpy() == bits
                narrow = observed[mask, None].astype(f"float{bits}")
                narrow = np.broadcast_to(narrow, (len(narrow), len(thresholds)))
                exceedances[mask] = compute_exceedance(narrow, np.array(thresholds))
        return exceedances

    def _cdf(self) -> Scores:
        ids = self.cases.read_ids(lambda ids: keys.by_value(ids, read_points))
        problem = (
            "has the threshold {id}, which must be a number, a date or a week such as EW202601"
        )
        self.cases.refuse(np.isnan(ids), problem)
        thresholds, below = self._on_one_set(ids, self._probabilities(), ())
        rps = brier_score(Bernoulli(below), ~self._compute_exceedances(thresholds)).sum(1)
        crossed = _any_in_row(below[:, 1:] < below[:, :-1] - _ROUNDING)
        return {"RPS": rps, CROSSED: crossed, LEFT_OUT: INCOMPLETE * np.isnan(rps)}

    def _categories(self, labels: pl.Series) -> tuple[pl.Series, bool]:
        given, ordered = self.options.categories, True
        if not given:
            given, ordered = self._hub.ids("pmf", self._target)
        categories = keys.tidied(pl.Series([*map(str, given)], dtype=pl.String))
        categories = categories if given else labels.unique().drop_nulls().sort()
        if len(categories) > MOST_CATEGORIES or categories.is_duplicated().any():
            raise ValueError(
                f"the categories must be distinct, and at most {MOST_CATEGORIES:,}; "
                f"got {text.format_list(categories)}"
            )
        return categories, ordered

    def _pmf(self) -> Scores:
        labels, outcomes = (
            keys.by_value(self.cases.ids, lambda ids: keys.tidied(keys.as_text(ids))),
            self.cases.rows[LABEL],
        )
        categories, ordered = self._categories(labels)
        ids, y = (
            column.cast(pl.Enum(categories), strict=False).to_physical().cast(pl.Float64).to_numpy()
            for column in (labels, outcomes)
        )
        known = f"which is not among {text.format_list(categories)}".replace("{", "{{").replace(
            "}", "}}"
        )
        self.cases.refuse(np.isnan(ids), f"has the category {{id}}, {known}")
        unknown = np.isnan(y) & outcomes.is_not_null().to_numpy()
        self.cases.refuse_cases(unknown, f"has the observed category {{value}}, {known}", outcomes)
        scores = Scores()
        for cases, places, values in self.cases.rectangles(ids, self._probabilities()):
            found = self._of_masses(listed(places, values, y[cases]), y[cases], len(categories))
            _place(scores, found, cases, len(y))
        return {name: column for name, column in scores.items() if ordered or name != "RPS"}

    def _of_masses(self, own: Listed, y: Floats, categories: int) -> Scores:
        bad = ~(abs(own.masses.sum(1) - 1) <= SUM_TOLERANCE - _ROUNDING)
        own.masses[bad] = np.nan
        forecast = Categorical(own.masses, axis=1)
        scores = {
            "LOG_SCORE": log_score(forecast, own.outcome),
            "BRIER": brier_score(forecast, own.outcome),
            **self._diagnosis(forecast, own.outcome, categories),
        }
        if self.options.diagnose:  # It has counted columns, not categories.
            centre = np.vecdot(own.masses, own.places)
            scores |= dict(zip(DIAGNOSIS[1:4], (y, centre - y, centre), strict=True))
        return scores | {"RPS": own.ranked_probability_score(categories), LEFT_OUT: BAD_SUM * bad}

    def _only(self, values: Floats) -> Floats:
        [rectangle] = self.cases.rectangles(np.zeros(len(values)), values)
        return rectangle.values[:, 0]

    def _binary(self) -> Scores:
        p, y = self._only(self._probabilities()), self.observed()
        problem = "has the observation {value}, but a binary one must be 0 or 1"
        self.cases.refuse_cases((y != 0) & (y != 1) & (y == y), problem, self.cases.rows[OBSERVED])
        forecast = Bernoulli(p)
        scores = {"LOG_SCORE": log_score(forecast, y), "BRIER": brier_score(forecast, y)}
        return scores | self._diagnosis(forecast, y, 2) | {LEFT_OUT: EMPTY * np.isnan(p)}

    def _point(self) -> Scores:
        values, y = self._only(self.values()), self.observed()
        error = crps(Ensemble(values[:, None], axis=1), y)
        absolute, squared = (
            {f"AE_{self._kind.upper()}": error},
            {f"SE_{self._kind.upper()}": error**2},
        )
        scores = {"mean": squared, "median": absolute}.get(self._kind, absolute | squared)
        return scores | {LEFT_OUT: EMPTY * np.isnan(values)}

    @np.errstate(over="ignore", invalid="ignore")
    def scored(self) -> pl.DataFrame:
        """Return the cases with their scores."""
        by_type = {
            "quantile": self._quantile,
            "sample": self._sample,
            "pmf": self._pmf,
            "cdf": self._cdf,
            "binary": self._binary,
        }
        scores, rows = by_type.get(self._kind, self._point)(), self.cases.rows
        unobserved = rows[LABEL if self._kind == "pmf" else OBSERVED].is_null().to_numpy()
        scores[LEFT_OUT] = np.where(unobserved, UNOBSERVED, scores[LEFT_OUT]).astype(np.int8)
        return rows.hstack(pl.DataFrame(scores))
