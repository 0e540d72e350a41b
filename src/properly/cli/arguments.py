"""The command's arguments and help."""

import argparse
from typing import Any

import properly

_SCORE = """\
examples:
  properly score model-output/ target-data/oracle-output.csv --baseline hub-baseline
  properly score model-output/ truth.csv --where "horizon>=0" --by model,horizon -o scores.csv
  properly score samples.parquet truth.csv --joint horizon
  properly score wide.csv --column observed=sales --per-case --format csv
  properly score forecast.nc analysis.nc --by lead
  properly score forecast.zarr "analysis/*.nc" --by lead -o scores.nc
"""
_COMPARE = """\
examples:
  properly compare model-output/ target-data/oracle-output.csv --baseline hub-baseline
  properly compare cross_validation.parquet --output-type quantile --time cutoff
"""
_REPORT = """\
examples:
  properly report model-output/ target-data/oracle-output.csv -o report.html
  properly report forecast.nc analysis.nc
"""


def _renaming(given: str) -> tuple[str, str]:
    name, equals, theirs = given.partition("=")
    if not (name and equals and theirs):
        raise argparse.ArgumentTypeError(f"write NAME=YOURS, such as observed=sales; got {given!r}")
    return name, theirs


def _commas(given: str) -> list[str]:
    return [item.strip() for item in given.split(",") if item.strip()]


_LIST: dict[str, Any] = {"type": _commas, "action": "extend"}


def _command(commands: Any, name: str, summary: str, examples: str) -> Any:
    """Add a command, and return it with its group of options for the result."""
    command = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}. Lower scores are better.",
        usage=f"properly {name} FORECASTS [OBSERVATIONS] [options]",
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument(
        "forecasts",
        metavar="FORECASTS",
        help="a CSV, Parquet or NetCDF file, a Zarr store, a folder, or a pattern in quotes",
    )
    command.add_argument(
        "observations",
        metavar="OBSERVATIONS",
        nargs="?",
        help="the same, unless the forecasts have a column of them",
    )

    add = command.add_argument_group("reading").add_argument
    add(
        "--where",
        action="append",
        metavar="CONDITION",
        help='keep rows such as "horizon>=0" or "location!=US,72"; may be repeated',
    )
    add(
        "--output-type",
        **_LIST,
        metavar="TYPES",
        help="keep quantile, sample, pmf, cdf, mean, median, point or binary forecasts",
    )
    add(
        "--column",
        action="append",
        type=_renaming,
        metavar="NAME=YOURS",
        help="read your column as model, observed, predicted, quantile_level, location, ...",
    )
    add("--ignore", **_LIST, metavar="COLUMNS", help="columns that do not identify a case")
    add("--date-order", choices=("day-first", "month-first"), help="how to read 01/02/2026")
    add("--hub-config", metavar="PATH", help="a hub's tasks.json, if it is not above the forecasts")

    add = command.add_argument_group("scoring").add_argument
    add(
        "--levels",
        **_LIST,
        help="quantile levels to compare on (default: the hub's, or the commonest)",
    )
    add(
        "--categories",
        **_LIST,
        help="the categories of pmf forecasts, in order (default: the hub's)",
    )
    add("--transform", choices=("log1p", "sqrt"), help="apply to forecasts and observations")
    add(
        "--no-fair",
        dest="fair",
        action="store_false",
        help="score the samples' own distribution, as most published tables do",
    )
    add(
        "--joint",
        **_LIST,
        metavar="COLUMNS",
        help="score sample paths along these columns, by the energy and variogram scores",
    )
    add("--variogram-p", type=float, metavar="P", help="the variogram score's order (default: 0.5)")
    add("--pool-targets", action="store_true", help="average over different targets")

    result = command.add_argument_group("result")
    add = result.add_argument
    add("--baseline", metavar="MODEL", help="the model that the others are measured against")
    return command, result


def _add_table_output(result: Any) -> None:
    add = result.add_argument
    add("--format", choices=("table", "csv", "json"), help="of what is printed (default: table)")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="write a .csv, .json or .parquet file instead, or maps as .nc",
    )
    add(
        "--rank-by",
        metavar="SCORE",
        help="such as ae_median (default: each output type's main score)",
    )


def _add_grid_options(command: Any, *, scores: bool = True) -> None:
    add = command.add_argument_group("NetCDF and Zarr").add_argument
    add("--member-dim", metavar="NAME", help="if it is not member, number, realization, ...")
    add("--time-is", choices=("start", "valid"), help="what the forecast's time is, beside a lead")
    add("--variable", **_LIST, metavar="NAMES", help="score only these; tas=t2m pairs two names")
    if scores:
        add("--threshold", type=float, help="add the Brier score for a value above this")
        add("--rank-histogram", action="store_true", help="count ranks instead of scoring")
    add("--no-area-weights", action="store_true", help="let every grid point count alike")
    add("--no-valid-range", action="store_true", help="score values outside a file's valid_range")
    add("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")


def parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    main = argparse.ArgumentParser(
        prog="properly",
        description="Score and compare probabilistic forecasts.",
        epilog=_SCORE.partition("\n  properly score model-output/ truth")[0]
        + "\n  properly compare --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    main.add_argument("--version", action="version", version=f"properly {properly.__version__}")
    commands = main.add_subparsers(dest="command", required=True, prog="properly")

    score, result = _command(commands, "score", "score forecasts, and rank their models", _SCORE)
    _add_grid_options(score)
    _add_table_output(result)
    add = result.add_argument
    add("--by", **_LIST, metavar="COLUMNS", help="group by these (default: model)")
    add(
        "--scores",
        **_LIST,
        metavar="NAMES",
        help="find only these and the main score, such as bias,coverage or main (default: all)",
    )
    add("--per-case", action="store_true", help="give a row for each forecast")
    add(
        "--coverage",
        **_LIST,
        metavar="LEVELS",
        help="the intervals to check (default: 0.5,0.9,0.95)",
    )
    add(
        "--scaled-loss",
        action="store_true",
        help="add total WIS or CRPS over total absolute observation",
    )

    _, group = _command(commands, "compare", "test the differences between models", _COMPARE)
    _add_table_output(group)
    group.add_argument(
        "--by", **_LIST, metavar="COLUMNS", help="compare within each of these groups"
    )
    group.add_argument(
        "--level",
        type=float,
        default=0.95,
        help="of intervals and the confidence set (default: 0.95)",
    )
    group.add_argument(
        "--models",
        action="store_true",
        help="write the table of models, not of pairs, as CSV, JSON or Parquet",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--time", metavar="COLUMN", help="the dates (default: those that are forecast)")
    add("--independent", action="store_true", help="take all cases as independent")

    report, group = _command(commands, "report", "write a page that says what is wrong", _REPORT)
    _add_grid_options(report, scores=False)
    group.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="(default: report.html)"
    )
    group.add_argument(
        "--by",
        **_LIST,
        metavar="COLUMNS",
        help="search these for flawed subgroups (default: lead and place)",
    )
    return main
