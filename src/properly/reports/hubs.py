"""Reports on all the models in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from properly import text
from properly.calibration.pit import CaseDiagnostics
from properly.comparison.paired import MAX_MODEL_COUNT, compute_pairwise_sums
from properly.reports.assessment import assess
from properly.reports.evidence import Evidence, Form
from properly.reports.results import MOST_SECTIONS, Report, Reports, Section
from properly.tables import comparing, keys, names, summary
from properly.tables.filters import check_columns
from properly.tables.names import CROSSED, DIAGNOSIS, GRAIN, MODEL, SCORE, TASK, TYPE
from properly.tables.scored import Scored

_MAIN = {
    "quantile": ["WIS"],
    "sample": ["CRPS"],
    "pmf": ["BRIER", "LOG_SCORE"],
    "binary": ["BRIER", "LOG_SCORE"],
}


def _form(rows: pl.DataFrame, scored: Scored) -> Form:
    kind, grain = rows[TYPE][0], rows[GRAIN].to_numpy()
    if kind == "quantile":
        return Form(levels=scored.levels_of(rows))
    if kind == "sample":
        return Form(members=int(np.median(grain)))
    return Form(categories=int(grain.max()), is_event=kind == "binary")


def _report(rows: pl.DataFrame, scored: Scored, by: Sequence[str], time: str | None) -> Report:
    unlike = (MODEL, *names.HORIZONS)
    place = [key for key in scored.keys if key not in unlike and not names.holds_dates(key)]
    own = [key for key in scored.keys if key not in (MODEL, *scored.apart)]
    return assess(
        Evidence(
            _form(rows, scored),
            {name.lower(): rows[name].to_numpy() for name in _MAIN[rows[TYPE][0]]},
            CaseDiagnostics(*(rows[name].to_numpy() for name in DIAGNOSIS)),
            lambda at: f"[{keys.described(rows, own, at)}]",
            {key: keys.typed(rows[key]).to_numpy() for key in by},
            None if time is None else comparing.in_order(rows[time].cast(pl.String)),
            np.unique(rows.select(place).hash_rows().to_numpy(), return_inverse=True)[1],
            crossed=rows[CROSSED].to_numpy() if rows[TYPE][0] == "quantile" else None,
        )
    )


def _section(
    rows: pl.DataFrame,
    board: pl.DataFrame,
    title: str,
    scored: Scored,
    by: Sequence[str],
    time: str | None,
) -> Section:
    order = board[MODEL].cast(pl.String).to_list()
    if len(order) > MAX_MODEL_COUNT:
        raise ValueError(
            f"a report takes at most {MAX_MODEL_COUNT} models; choose some with --where"
        )
    parts = {part[MODEL][0]: part for part in rows.partition_by(MODEL)}
    has_pit = rows[TYPE][0] in _MAIN and rows[DIAGNOSIS[0]].is_not_nan().any()
    section = Section(
        title, {name: _report(parts[name], scored, by, time) for name in order} if has_pit else {}
    )
    section.score = scored.ranked_by(None)[rows[TYPE][0]].lower()
    section.board = {
        c.name: c.to_list()
        for c in board.drop(scored.apart, strict=False)
        if c.null_count() < len(c)
    }
    if len(order) > 1:
        models, scores, dates = comparing.as_matrix(rows, time)
        sums, counts = compute_pairwise_sums(scores[[models.index(name) for name in order]])
        with np.errstate(invalid="ignore", divide="ignore"):
            section.ratios = np.where(counts > 0, sums / sums.T, np.nan)
        section.note_lead(models, scores, dates)
    if (lead := names.first_of(names.HORIZONS, scored.keys)) and rows[lead].n_unique() > 1:
        means = rows.group_by(MODEL, lead).agg(pl.col(SCORE).mean())
        means = means.with_columns(keys.typed(means[lead])).drop_nulls(lead).sort(lead)
        own = {name: means.filter(pl.col(MODEL) == name) for name in order}
        section.by_lead = {
            name: (part[lead].to_list(), part[SCORE].to_list()) for name, part in own.items()
        }
    return section


def report_on_table(
    scored: Scored, by: Sequence[str] | None, baseline: str | None = None
) -> Reports:
    """Return a section for each target and output type. `by` are the columns to search."""
    if by is None:
        by = [
            k for k in scored.keys if k not in (MODEL, *scored.apart) and not names.holds_dates(k)
        ]
        by += [key for key in scored.keys if key in names.HORIZONS and key not in by]
    check_columns(by, scored.keys, "search by")
    board = summary.summarise(scored, [MODEL, *scored.apart], baseline=baseline)
    time = comparing.time_column(scored, None)
    rows = pl.concat(
        scored.ranked_parts(None, *scored.keys, *scored.scores, *DIAGNOSIS, GRAIN, TASK, CROSSED)
    )
    boards = board.partition_by(scored.apart)
    if len(boards) > MOST_SECTIONS:
        raise ValueError(
            f"a report takes at most {MOST_SECTIONS} targets and output types; "
            "choose some with --where"
        )
    sections = []
    for own in boards:
        labels: dict[str, Any] = {key: own[key].cast(pl.String)[0] for key in scored.apart}
        chosen = rows.filter(
            *(pl.col(key).cast(pl.String).eq_missing(label) for key, label in labels.items())
        )
        title = ", ".join(text.escape_control_characters(str(label)) for label in labels.values())
        sections.append(
            _section(chosen, own, title, scored, [key for key in by if key != MODEL], time)
        )
    return Reports(sections, [note.text for note in scored.notes])
