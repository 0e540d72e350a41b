"""Checking that a command's options suit each other and its input, and running it."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Sequence

from properly import text
from properly.cli import output, table_command
from properly.comparison.compare import as_confidence_level
from properly.grids.paths import grid_paths
from properly.tables.options import MAIN, Options, read_options

_ONLY_GRIDS = (
    "member_dim",
    "time_is",
    "variable",
    "threshold",
    "rank_histogram",
    "no_area_weights",
    "no_valid_range",
    "scheduler",
)
_ONLY_TABLES = (
    "output_type",
    "column",
    "ignore",
    "date_order",
    "hub_config",
    "scores",
    "levels",
    "categories",
    "pool_targets",
    "baseline",
    "rank_by",
    "scaled_loss",
)


def _refuse_options(given: Namespace, names: Sequence[str], kind: str) -> None:
    for name in names:
        if getattr(given, name, None) is not None and getattr(given, name) is not False:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind}; leave it out")


def _on_tables(given: Namespace, options: Options) -> list[str]:
    _refuse_options(given, _ONLY_GRIDS, "tables")
    if given.format == "nc":
        raise ValueError("only gridded forecasts give maps; write .csv, .json or .parquet")
    return table_command.run(given, options)


def _on_grids(given: Namespace, options: Options) -> list[str]:
    if given.command == "compare":
        raise ValueError("properly compare takes tables; for grids, call pr.compare from Python")
    _refuse_options(given, _ONLY_TABLES, "gridded forecasts")
    if not (observations := grid_paths(given.observations) if given.observations else []):
        raise ValueError(
            f"gridded forecasts need observations in NetCDF or Zarr; got {given.observations}"
        )
    try:
        from properly.cli import grid_command
    except ModuleNotFoundError as error:
        raise ValueError(
            f"gridded files need {error.name}; {text.format_install_hint('xarray')}"
        ) from None
    if given.command == "report" and options.joint:
        raise ValueError("a report on grids judges each point; leave out --joint")
    options = dataclasses.replace(
        options, coverage=options.coverage if getattr(given, "coverage", None) else ()
    )
    run = grid_command.report if given.command == "report" else grid_command.score
    return run(given, options, (grid_paths(given.forecasts), observations))


def run(given: Namespace) -> None:
    """Print or write the result, and then the notes."""
    is_report = given.command == "report"
    given.format = (
        output.format_of(given.output, None, ["html"])
        if is_report
        else output.format_of(given.output, given.format)
    )
    if is_report:
        given.diagnose = True
    elif given.command == "compare":
        as_confidence_level(given.level)
        given.scores = None if given.rank_by else [MAIN]
    elif given.per_case and (given.by or given.baseline or given.rank_by or given.scaled_loss):
        raise ValueError(
            "--per-case gives no groups; drop --by, --baseline, --rank-by and --scaled-loss"
        )
    chosen = {field.name: getattr(given, field.name, None) for field in dataclasses.fields(Options)}
    options = read_options(**chosen | {"columns": dict(given.column or ())})
    run_on = _on_grids if grid_paths(given.forecasts) else _on_tables
    for note in run_on(given, options):
        print(text.escape_control_characters(note), file=sys.stderr)
