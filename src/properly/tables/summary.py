"""Mean scores by group, or the score of each case."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from properly import text
from properly.comparison.paired import check_baseline
from properly.tables.filters import check_columns
from properly.tables.names import FILE, GROUP, MODEL, RIVAL, ROW, SCORE, SIZE, TASK, TYPE
from properly.tables.notes import Note
from properly.tables.relative import MOST_PAIRS, PairTotals
from properly.tables.scored import Scored

_COUNT, _SKILL = "N", "RELATIVE_SKILL"


def telling(scored: Scored, rows: pl.DataFrame, asked: Sequence[str]) -> list[str]:
    """Return the keys that were asked for, and those that keep unlike scores apart."""
    return [*asked, *(key for key in scored.apart if key not in asked and rows[key].n_unique() > 1)]


def per_case(scored: Scored) -> pl.DataFrame:
    """Return a row for each forecast, in the order of the input."""
    rows = pl.concat(scored.parts(*scored.keys, *scored.scores, FILE, ROW))
    rows = rows.sort(FILE, ROW, MODEL, TYPE)
    names = telling(scored, rows, [key for key in scored.keys if key != TYPE])
    return scored.shown(rows.select(*names, *scored.scores), names)


def _with_skill(
    scored: Scored,
    means: pl.DataFrame,
    groups: list[str],
    baseline: str | None,
    rank_by: str | None,
) -> pl.DataFrame:
    models, others = (
        means[MODEL].unique().cast(pl.String).sort(),
        [key for key in groups if key != MODEL],
    )
    check_baseline(models.to_list(), baseline)
    index = means.select(others).unique().with_row_index(GROUP)
    if len(models) < 2 and baseline is None:
        return means
    if len(index) * len(models) ** 2 > MOST_PAIRS:
        size = f"{len(models):,} models in {text.format_count(len(index), 'group')}"
        scored.notes.append(Note(f"No relative skill for {size}: use fewer groups.", UserWarning))
        return means

    def numbered(rows: pl.DataFrame) -> pl.DataFrame:
        rival = pl.col(MODEL).cast(pl.Enum(models)).to_physical().alias(RIVAL)
        if len(index) == 1:
            return rows.with_columns(rival, pl.lit(0).alias(GROUP))
        return rows.join(index, on=others, nulls_equal=True, maintain_order="left").with_columns(
            rival
        )

    totals = PairTotals(len(index), len(models))
    for part in scored.ranked_parts(rank_by, *groups, TASK):
        totals.add(numbered(part).select(GROUP, RIVAL, TASK, SCORE))
    skill, places = totals.skill(), numbered(means)
    columns = {_SKILL: skill}
    if baseline is not None:
        with np.errstate(invalid="ignore", divide="ignore"):
            columns[f"SCALED_{_SKILL}"] = skill / skill[:, [models.to_list().index(baseline)]]
    ranked = " or ".join(dict.fromkeys(scored.ranked_by(rank_by).values())).lower()
    if scored.ranked_by(rank_by).get("sample") in ("DAWID_SEBASTIANI", "LOG_SCORE"):
        note = f"Ratios of the samples' {ranked}, and so their relative skill, depend on the units."
        scored.notes.append(Note(note, UserWarning))
    if totals.are_uneven():
        note = (
            f"The models cover different cases, so their means do not compare. They are ranked by "
            f"relative skill, from each pair's {ranked} on the cases that it shares."
        )
        scored.notes.append(Note(note, UserWarning))
    if means.select(scored.ranking(rank_by).is_infinite().any()).item():
        note = (
            f"Models that share a case with an infinite {ranked} have no relative skill, and are "
            "in the order of their means."
        )
        scored.notes.append(Note(note, UserWarning))
    at = places[GROUP].to_numpy(), places[RIVAL].to_numpy()
    return means.with_columns(pl.Series(name, values[at]) for name, values in columns.items())


def _scaled_loss(scored: Scored, totals: pl.DataFrame) -> pl.Series:
    if not (losses := [name for name in ("WIS", "CRPS") if name in totals]):
        raise ValueError("the scaled quantile loss needs quantiles or samples")
    if zeros := (totals[SIZE] == 0).sum():
        note = (
            f"No scaled loss for {text.format_count(int(zeros), 'group')} whose "
            "observations are all 0."
        )
        scored.notes.append(Note(note, UserWarning))
    loss = pl.when(pl.col(SIZE) > 0).then(pl.coalesce(pl.col(losses).fill_nan(None)) / pl.col(SIZE))
    return totals.select(loss.alias("SCALED_QUANTILE_LOSS")).to_series()


def summarise(
    scored: Scored,
    by: Sequence[str],
    *,
    baseline: str | None = None,
    rank_by: str | None = None,
    scaled_loss: bool = False,
) -> pl.DataFrame:
    """Return the mean scores of each group, with the best model first."""
    check_columns(by, scored.keys, "group by")
    if baseline is not None and MODEL not in by:
        raise ValueError("a baseline needs a row for each model; add model to --by")
    groups, sums = list(dict.fromkeys([*by, *scored.apart])), pl.col(*scored.scores, SIZE).sum()
    totals = None
    for part in scored.parts(*groups, *scored.scores, SIZE):
        found = part.group_by(groups).agg(pl.len().cast(pl.Int64).alias(_COUNT), sums)
        totals = found if totals is None else pl.concat([totals, found]).group_by(groups).sum()
    assert totals is not None
    means = totals.select(*groups, _COUNT, pl.col(scored.scores) / pl.col(_COUNT))
    if scaled_loss:
        means = means.with_columns(_scaled_loss(scored, totals))
    rank = means.select(scored.ranking(rank_by)).to_series()
    if MODEL in by:
        means = _with_skill(scored, means, groups, baseline, rank_by)
    names = telling(scored, means, by)
    shown = scored.shown(means.drop(key for key in groups if key not in names), names)
    order = [*(shown[key] for key in names if key != MODEL)]
    if MODEL in by:
        order += [
            *(means[name].fill_nan(None) for name in [_SKILL] if name in means),
            rank,
            shown[MODEL],
        ]
    return (
        shown.sort(
            [pl.lit(column).alias(str(n)) for n, column in enumerate(order)], nulls_last=True
        )
        if order
        else shown
    )
