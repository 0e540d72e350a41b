"""Run the benchmarks. Each table that is measured in full is updated in results/README.md."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from benchmarks import (
    calibration_rows,
    crps_rows,
    families,
    forecast_rows,
    labelled_rows,
    report,
    report_rows,
    startup,
    stores,
    tables,
    vector_rows,
    weighted_rows,
    wide,
)
from benchmarks.measure import Result, Row, measure_row

_TABLES_PATH = Path(__file__).with_name("results") / "README.md"
_CHART_PATH = Path(__file__).parents[1] / "docs" / "performance.png"
_WIDE, _FAMILIES, _STARTUP = "Random input", "Families", "Start-up"
_ROW_MODULES = (
    crps_rows,
    vector_rows,
    forecast_rows,
    weighted_rows,
    calibration_rows,
    labelled_rows,
    report_rows,
)
_PROCESSES = {"Tables": tables.measure_all_rows, "Zarr": stores.measure_all_rows}


def _measure_and_print_row(row: Row) -> Result:
    result = measure_row(row)
    print(row.table, *filter(None, report.format_cells(result).values()), sep=" | ", flush=True)
    return result


def main() -> None:
    """Run the benchmarks that match the command-line pattern, and print and save the results."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help='a regular expression, such as "first: 51 float32"'
    )
    only = re.compile(parser.parse_args().only)
    by_title = defaultdict(list)
    for module in _ROW_MODULES:
        for row in module.generate_rows():
            by_title[row.table].append(row)
    selected = {
        title: [row for row in rows if only.search(f"{title}: {row.label} {row.dtype}")]
        for title, rows in by_title.items()
    }
    if not any(selected.values()) and not any(
        map(only.search, (_WIDE, _FAMILIES, *_PROCESSES, _STARTUP))
    ):
        parser.error(f"no row matches {only.pattern!r}")
    page, order = _TABLES_PATH, [_WIDE, *by_title, _FAMILIES, *_PROCESSES, _STARTUP]
    for title, rows in selected.items():
        results = [_measure_and_print_row(row) for row in rows]
        if rows == by_title[title]:
            report.write_section(page, title, report.format_results_table(results), order)
            if title == crps_rows.HEADLINE:
                float32_results = [result for result in results if result.row.dtype == "float32"]
                report.draw_chart(_CHART_PATH, float32_results)
    if only.search(_WIDE):
        report.write_section(page, _WIDE, wide.measure_all_rows(), order)
    if only.search(_FAMILIES):
        report.write_section(page, _FAMILIES, families.measure_all_rows(), order)
    for title in filter(only.search, _PROCESSES):
        text = report.format_process_table(_PROCESSES[title]())
        print(text)
        report.write_section(page, title, text, order)
    if only.search(_STARTUP):
        text = report.format_startup_tables(
            startup.measure_import_times(), startup.measure_first_call_times()
        )
        print(text)
        report.write_section(page, _STARTUP, text, order)


if __name__ == "__main__":
    main()
