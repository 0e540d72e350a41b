"""Testing the differences between the models in a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from properly import text
from properly.arrays.random import FIXED_SEED, as_numpy_generator
from properly.comparison.paired import check_models, compare_scores
from properly.comparison.results import Comparison, Model, Pair
from properly.tables import keys, names
from properly.tables.filters import check_columns
from properly.tables.names import MODEL, SCORE, TASK
from properly.tables.notes import Note
from properly.tables.scored import Scored
from properly.tables.summary import telling

MOST_GROUPS, MOST_CELLS = 1_000, 1 << 28


class Compared(NamedTuple):
    """The comparison within one group."""

    group: dict[str, Any]
    comparison: Comparison


def time_column(scored: Scored, given: str | None) -> str | None:
    """Return the column of dates: the one given, or else the first with a usual name."""
    if given is not None:
        check_columns([given], scored.keys, "take dates from")
        return given
    usual = (*names.VALID_DATES, *names.ORIGINS, *filter(names.holds_dates, scored.keys))
    return names.first_of([name for name in usual if name not in names.HORIZONS], scored.keys)


def in_order(dates: pl.Series) -> Any:
    """Return each date's place in time, from 0. Text must start with the year."""
    numbers = dates.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        numbers = keys.in_time_order(dates)
    if len(odd := dates.filter(numbers.is_null())):
        raise ValueError(
            f"the {dates.name} {odd[0]!r} has no place in time; choose another column with --time, "
            "or pass --independent"
        )
    return numbers.rank("dense").to_numpy().astype(np.intp) - 1


def as_matrix(rows: pl.DataFrame, time: str | None) -> tuple[list[str], Any, Any]:
    """Return the models, their SCORE as (model, task), and each task's date."""
    models = rows[MODEL].unique().cast(pl.String).sort()
    _, firsts, task = np.unique(rows[TASK].to_numpy(), return_index=True, return_inverse=True)
    if len(models) * len(firsts) > MOST_CELLS:
        raise ValueError(
            f"{len(models):,} models by {len(firsts):,} cases is past the limit of "
            f"{MOST_CELLS:,} for one comparison; split it with --by or --where"
        )
    scores = np.full((len(models), len(firsts)), np.nan)
    scores[rows[MODEL].cast(pl.Enum(models)).to_physical().to_numpy(), task] = rows[
        SCORE
    ].to_numpy()
    dates = None if time is None else in_order(rows[time].gather(firsts).cast(pl.String))
    return models.to_list(), scores, dates


def _compare(
    rows: pl.DataFrame, time: str | None, baseline: str | None, level: float
) -> Comparison:
    rng = as_numpy_generator(FIXED_SEED)
    return compare_scores(*as_matrix(rows, time), baseline=baseline, level=level, rng=rng)


def compare_groups(
    scored: Scored,
    by: Sequence[str],
    *,
    baseline: str | None,
    rank_by: str | None,
    time: str | None,
    independent: bool,
    level: float,
) -> list[Compared]:
    """Compare the models within each group, target and output type."""
    by = [key for key in by if key != MODEL]
    check_columns(by, scored.keys, "group by")
    time = None if independent else time_column(scored, time)
    rows = pl.concat(scored.ranked_parts(rank_by, *by, *scored.apart, MODEL, TASK, time or TASK))
    rows = rows.filter(pl.col(SCORE).is_not_nan())
    check_models(rows[MODEL].unique().sort().to_list(), baseline)
    groups = telling(scored, rows, by)
    if clash := {*groups} & {*Pair._fields, *Model._fields}:
        raise ValueError(
            f"the column {text.format_list(clash)} has the name of a result; rename it "
            "with --column"
        )
    if groups and rows.n_unique(groups) > MOST_GROUPS:
        raise ValueError(f"a comparison takes at most {MOST_GROUPS:,} groups; use fewer in --by")
    parts = rows.partition_by(groups) if groups else [rows]
    usable = [
        p for p in parts if p[MODEL].n_unique() > 1 and (baseline is None or baseline in p[MODEL])
    ]
    if len(usable) < len(parts):
        problem = (
            f"{text.format_count(len(parts) - len(usable), 'group')} with one model, or no baseline"
        )
        if not usable:
            raise ValueError(f"there is nothing to compare: {problem}")
        scored.notes.append(Note(f"Left out {problem}."))
    ranked = " or ".join(dict.fromkeys(scored.ranked_by(rank_by).values())).lower()
    scored.notes.append(
        Note(f"The score is {ranked}{f', and the date is {time}' if time else ''}.")
    )
    labels = (
        [{}]
        if not groups
        else pl.DataFrame(
            [keys.typed(c) for c in pl.concat(p[:1, groups] for p in usable)]
        ).to_dicts()
    )
    found = [
        Compared(label, _compare(part, time, baseline, level))
        for label, part in zip(labels, usable, strict=True)
    ]
    scored.notes += map(Note, dict.fromkeys(note for _, one in found for note in one.notes))
    return sorted(found, key=lambda one: [(value is None, value) for value in one.group.values()])
