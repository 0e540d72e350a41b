"""The scores of all cases, and how they were made."""

import math
from collections.abc import Iterator, Sequence

import polars as pl

from properly import text
from properly.tables import grouping, keys, sources
from properly.tables.account import FLAGS, Account
from properly.tables.filters import check_columns
from properly.tables.forecasts import Forecasts
from properly.tables.joining import Join
from properly.tables.level_sets import LevelSets
from properly.tables.names import (
    COMPONENTS,
    CROSSED,
    DIAGNOSIS,
    FILE,
    GRAIN,
    LEFT_OUT,
    MODEL,
    PARTS,
    ROW,
    SCORE,
    SCORES,
    SIZE,
    TASK,
    TYPE,
)
from properly.tables.notes import Note
from properly.tables.options import MAIN, Options
from properly.tables.scoring import OTHER_COMPONENTS
from properly.tables.spill import Spill

_MAIN = {
    "quantile": "WIS",
    "sample": "CRPS",
    "pmf": "RPS",
    "cdf": "RPS",
    "mean": "SE_MEAN",
    "median": "AE_MEDIAN",
    "point": "AE_POINT",
    "binary": "BRIER",
}
_UNRANKED = ("BIAS", "COVERAGE", *PARTS)


def _family(score: str) -> str:
    return "COVERAGE" if score.startswith("COVERAGE") else score


class Scored:
    """A row for each forecast of a case, with its keys, its TASK and its scores."""

    def __init__(
        self,
        spill: Spill,
        names: list[str],
        targets: list[str],
        forecasts: Forecasts,
        options: Options,
    ) -> None:
        self.keys, self.notes = names, list[Note]()
        self.sources, self._integers = forecasts.sources, forecasts.integer_keys()
        self.paths = [source.path for source in self.sources if source.path]
        self._spill, self._options, self._targets = spill, options, targets
        # As text, a key would keep alive the whole chunk that it was read from.
        self._coded = names if forecasts.size > sources.CHUNK_BYTES else []
        self._fallback = "ENERGY_SCORE" if options.joint else "BRIER"
        self._by_type: dict[str, set[str]] = {}
        self._scores: dict[str, None] = {}
        self.account = Account(self.sources)
        self._shapes: list[pl.DataFrame] = []
        self._usual: pl.DataFrame | None = None

    @property
    def scores(self) -> list[str]:
        """The columns of scores, in the order in which they are shown."""
        return sorted(self._scores, key=lambda name: SCORES.index(_family(name)))

    @property
    def apart(self) -> list[str]:
        """The keys across which scores are never averaged."""
        return [*([] if self._options.pool_targets else self._targets), TYPE]

    def add(self, rows: pl.DataFrame) -> None:
        """Keep the cases of one output type and target."""
        # Which of these ranks the models depends on the other targets too.
        main = _MAIN[rows[TYPE][0]], self._fallback
        found = [name for name in rows.columns if _family(name) in SCORES]
        scores = [name for name in found if name in main or self._options.wants(_family(name))]
        counting = self.account.add(rows)
        if len(counting):
            self._scores |= dict.fromkeys(scores)
            self._by_type.setdefault(rows[TYPE][0], {*scores}).intersection_update(scores)
            if COMPONENTS in rows:
                self._shapes.append(counting.group_by(*self.apart, COMPONENTS).len(SIZE))
        kept = rows.drop(*FLAGS, *{*found} - {*scores}, strict=False)
        if self._options.diagnose and CROSSED in rows:
            kept = kept.with_columns(rows[CROSSED].cast(pl.Float64))
        self._spill.add(kept.cast(dict.fromkeys(self._coded, pl.Categorical)), rows[TASK])

    def has_split_cases(self) -> bool:
        """Whether some forecast came in more than one piece."""
        parts = self._spill.parts([TASK, MODEL])
        return not all(grouping.are_distinct(part.hash_rows().to_numpy()) for part in parts)

    def _with_components(self, rows: pl.DataFrame, *, usual: bool) -> pl.DataFrame:
        assert self._usual is not None
        on = [*self.apart, COMPONENTS]
        return rows.join(
            self._usual,
            on=on,
            how="semi" if usual else "anti",
            nulls_equal=True,
            maintain_order="left",
        )

    def _counting(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        for part in self._spill.parts({*wanted, *self.apart, COMPONENTS, LEFT_OUT}):
            yield part.filter(pl.col(LEFT_OUT) == 0) if part[LEFT_OUT].max() else part

    def parts(self, *wanted: str) -> Iterator[pl.DataFrame]:
        """Yield some columns of the cases that count, each task in one part.

        A score that does not apply is NaN, so that no sum passes over it.
        """
        for part in self._counting(wanted):
            if self._usual is not None:
                part = self._with_components(part, usual=True)
            if len(part):
                yield part.with_columns(
                    part[name].fill_null(math.nan) if name in part else pl.lit(math.nan).alias(name)
                    for name in (*self._scores, SIZE, GRAIN, CROSSED, *DIAGNOSIS)
                    if name in wanted and (name not in part or part[name].has_nulls())
                )[[*dict.fromkeys(wanted)]]

    def ranked_parts(self, asked: str | None, *wanted: str) -> Iterator[pl.DataFrame]:
        """As `parts`, with the SCORE that ranks the models."""
        for part in self.parts(*wanted, TYPE, *self.ranked_by(asked).values()):
            yield part.select(*dict.fromkeys(wanted), self.ranking(asked).alias(SCORE))

    def _settle_components(self) -> None:
        """Keep the paths over the commonest components, since a score grows with their number."""
        counts = pl.concat(self._shapes).group_by(*self.apart, COMPONENTS).sum()
        counts = counts.sort(SIZE, pl.col(COMPONENTS).str.len_bytes(), COMPONENTS, descending=True)
        self._usual = counts.unique(self.apart, keep="first", maintain_order=True)
        self._usual = self._usual.cast({k: pl.Categorical for k in self.apart if k in self._coded})
        for part in self._counting([MODEL, FILE, ROW]):
            self.account.tally(OTHER_COMPONENTS, self._with_components(part, usual=False))
        for components in self._usual[COMPONENTS].unique(maintain_order=True):
            shown = text.format_list(components.split(", "))
            self.notes.append(Note(f"Paths run over the {'/'.join(self._options.joint)} {shown}."))

    def _note_method(self, sets: LevelSets) -> None:
        described = {(scope[0], *chosen): None for scope, chosen in sets.chosen.items()}
        for kind, levels, origin in described:
            if levels and kind in self._by_type:
                noun, ends = (
                    "level" if kind == "quantile" else "threshold",
                    f"{levels[0]:.10g} to {levels[-1]:.10g}",
                )
                self.notes.append(
                    Note(
                        f"Compared on {text.format_count(len(levels), noun)} from "
                        f"{ends} ({origin})."
                    )
                )
        if "sample" in self._by_type:
            estimator = text.format_estimator(self._options.fair)
            self.notes.append(Note(f"Samples were scored by the {estimator}."))
        if "RPS" not in self._by_type.get("pmf", {"RPS"}):
            self.notes.append(Note("The RPS needs the order of the categories: pass --categories."))
        if self._options.transform:
            self.notes.append(Note(f"Scores are of the {self._options.transform} of the values."))
        found = {MAIN, *(_family(name).lower() for name in self._scores)}
        if absent := {*self._options.scores} - found:
            note = f"These forecasts have no {text.format_list(sorted(absent))}."
            self.notes.append(Note(note, UserWarning))
        covered = self._options.wants("COVERAGE") and self._by_type.get("quantile")
        lacking = [
            x for x in self._options.coverage if covered and f"COVERAGE_{100 * x:g}" not in covered
        ]
        if lacking and self._options.coverage != Options.coverage:
            note = f"The levels lack the intervals for the coverage of {text.format_list(lacking)}."
            self.notes.append(Note(note, UserWarning))

    def finish(self, sets: LevelSets, observations: Join | None) -> None:
        """Write the notes. Raise if no case counts."""
        if not self._scores:
            self.account.refuse(observations)
        main = self.ranked_by(None).values()
        self._scores = {
            s: None for s in self._scores if s in main or self._options.wants(_family(s))
        }
        if observations is not None:
            self.notes += observations.notes()
            self.paths += [source.path for source in observations.sources if source.path]
        self._sets = sets
        self._note_method(sets)
        if self._shapes:
            self._settle_components()
        self.notes += self.account.notes()

    def levels_of(self, rows: pl.DataFrame) -> tuple[float, ...]:
        """Return the levels on which the first of some cases was scored."""
        return self._sets.chosen[rows[TYPE][0], *(rows[key][0] for key in self.apart[:-1])][0]

    def ranked_by(self, asked: str | None) -> dict[str, str]:
        """Return the score that ranks the models, for each output type."""
        if asked is not None:
            allowed = [name.lower() for name in self.scores if _family(name) not in _UNRANKED]
            check_columns([asked], allowed, "rank by")
            return dict.fromkeys(self._by_type, asked.upper())
        return {
            kind: _MAIN[kind] if _MAIN[kind] in has else self._fallback
            for kind, has in self._by_type.items()
        }

    def ranking(self, asked: str | None) -> pl.Expr:
        """Return each row's value of that score."""
        choices = self.ranked_by(asked).items()
        return pl.coalesce(
            pl.when(pl.col(TYPE) == kind).then(pl.col(name)) for kind, name in choices
        )

    def shown(self, rows: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
        """Return keys in their natural types, and other columns in lower case with null for NaN."""
        others = [name for name in rows.columns if name not in names and name not in (FILE, ROW)]
        if clash := {*names} & {name.lower() for name in others}:
            raise ValueError(
                f"the column {text.format_list(clash)} has the name of a result; rename "
                "it with --column"
            )
        scores = rows[others].fill_nan(None).rename(str.lower)
        return pl.DataFrame([*(keys.typed(rows[name], self._integers) for name in names), *scores])
