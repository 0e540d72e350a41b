"""Running the commands on tables."""

from argparse import Namespace

import polars as pl

from properly import text
from properly.cli import output
from properly.cli.progress import progress_bar
from properly.tables import summary
from properly.tables.comparing import compare_groups
from properly.tables.job import scored_cases
from properly.tables.names import MODEL
from properly.tables.options import Options, column_names
from properly.tables.scored import Scored


def _score(scored: Scored, given: Namespace) -> pl.DataFrame:
    if given.per_case:
        return summary.per_case(scored)
    return summary.summarise(
        scored,
        column_names(MODEL if given.by is None else given.by),
        baseline=given.baseline,
        rank_by=given.rank_by,
        scaled_loss=given.scaled_loss,
    )


def _compare(scored: Scored, given: Namespace) -> pl.DataFrame | str:
    found = compare_groups(
        scored,
        column_names(given.by),
        baseline=given.baseline,
        rank_by=given.rank_by,
        time=given.time and column_names([given.time])[0],
        independent=given.independent,
        level=given.level,
    )
    if given.format == "table":
        titles = [
            text.escape_control_characters(", ".join(f"{k}={v}" for k, v in one.group.items()))
            for one in found
        ]
        return "\n\n".join(
            f"{title}\n\n{one.comparison.tables()}".lstrip()
            for title, one in zip(titles, found, strict=True)
        )
    rows = [
        group | row._asdict()
        for group, one in found
        for row in (one.models if given.models else one.pairs)
    ]
    return pl.DataFrame(rows, infer_schema_length=None).fill_nan(None)


def run(given: Namespace, options: Options) -> list[str]:
    """Print or write the result, and return the notes."""
    with (
        progress_bar() as bar,
        scored_cases(given.forecasts, given.observations, options, bar) as scored,
    ):
        if given.command == "report":
            from properly.reports.hubs import report_on_table

            by = None if given.by is None else column_names(given.by)
            reports = report_on_table(scored, by, given.baseline)
            return output.deliver_report(reports, given.output, scored.paths)
        result = (_score if given.command == "score" else _compare)(scored, given)
    if isinstance(result, str):
        print(result, flush=True)
    else:
        output.deliver(result, given.format, given.output, scored.paths)
    return [note.text for note in scored.notes]
