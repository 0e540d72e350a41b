"""Formatting of benchmark results as Markdown tables and as a chart."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name
from matplotlib.figure import Figure

import properly as pr
from benchmarks.measure import Result
from benchmarks.processes import Run

_GENERATED_MARKER = "<!-- `make bench` writes everything below. -->"
_PACKAGES = (
    "numpy",
    "numba",
    "torch",
    "jax",
    "properscoring",
    "scoringrules",
    "torch-crps",
    "torchmetrics",
    "scores",
    "tarp",
    "polars",
    "pandas",
    "xarray",
    "xskillscore",
    "dask",
    "zarr",
)
_NEAR_FLOOR_FACTOR = 1.5


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in µs or ms, or return "" for None."""
    if seconds is None:
        return ""
    amount, unit = (1e6 * seconds, "µs") if seconds < 1e-3 else (1e3 * seconds, "ms")
    return f"{amount:,.{int(amount < 100)}f} {unit}"


def _format_megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.0f}"


def _format_ratio(result: Result, seconds: float) -> str:
    ratio = f"**{result.peer_seconds / seconds:.1f}x**"
    if result.peer_seconds / seconds >= result.row.target:
        return ratio
    near_floor = result.floor is not None and seconds <= _NEAR_FLOOR_FACTOR * result.floor
    return f"{ratio} ({'at the floor' if near_floor else 'short'})"


def format_cells(result: Result) -> dict[str, str]:
    """Format `result` as one table row: a dict from column heading to cell text."""
    row, drop_in, jitted = result.row, result.drop_in, result.jitted
    memory = map(_format_megabytes, (result.memory, result.peer_memory))
    return {
        row.heading: row.label,
        "Type": row.dtype,
        "properly": format_duration(result.seconds),
        "Floor": format_duration(result.floor),
        "Fastest peer": result.peer_name,
        "Its time": format_duration(result.peer_seconds),
        "Target": f"{row.target}x",
        "Ratio": _format_ratio(result, result.seconds),
        "As `metrics`": _format_ratio(result, drop_in) if drop_in else "",
        "Time over NumPy's": f"{result.seconds / result.unlabelled:.2f}"
        if result.unlabelled
        else "",
        "To jitted JAX": f"{jitted / result.seconds:.1f}x" if jitted else "",
        "MB, ours / peer": " / ".join(memory),
    }


def format_table(lines: Sequence[dict[str, str]]) -> str:
    """Return a Markdown table with a row per dict in `lines`, omitting all-empty columns."""
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_results_table(results: Sequence[Result]) -> str:
    """Return a Markdown table with a row per result."""
    return format_table([format_cells(result) for result in results])


def format_startup_tables(
    imports: dict[str, float], first_calls: dict[str, tuple[float, float]]
) -> str:
    """Return Markdown tables of import times and first-call times."""
    by_package = [
        {"Package": name, "Import": format_duration(time)} for name, time in imports.items()
    ]
    by_call = [
        {
            "First large call": name,
            "Empty cache": format_duration(cold),
            "A later process": format_duration(cached),
        }
        for name, (cold, cached) in first_calls.items()
    ]
    return f"{format_table(by_package)}\n{format_table(by_call)}"


def format_process_table(runs_by_input: dict[str, dict[str, Run]]) -> str:
    """Return a Markdown table of `runs_by_input[input name][command name]`.

    The first command of each input must be properly's, with which the others are compared.
    """
    lines = []
    for input_name, runs in runs_by_input.items():
        properly_result = next(iter(runs.values()))
        for name, run in runs.items():
            lines.append(
                {
                    "Input": input_name if run is properly_result else "",
                    "Process": name,
                    "Time": f"{run.seconds:.2f} s",
                    "Ours / its": ""
                    if run is properly_result
                    else f"**{properly_result.seconds / run.seconds:.2f}**",
                    "Peak MB": _format_megabytes(run.memory),
                }
            )
    return format_table(lines)


def write_section(page: Path, title: str, text: str, order: Sequence[str]) -> None:
    """In the Markdown file `page`, replace the body of the section `title` with `text`.

    Only the part after `_GENERATED_MARKER` is rewritten. It keeps the sections whose titles are in
    `order`, in that order.
    """
    prose, _, measured = page.read_text().partition(_GENERATED_MARKER)
    sections = dict(part.split("\n\n", 1) for part in measured.split("\n### ")[1:]) | {title: text}
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    machine = (
        f"Measured with {pr.get_num_threads()} threads on {platform.machine()} "
        f"({get_host_cpu_name()}), {platform.system()}, Python {platform.python_version()}, "
        f"{versions}.\n"
    )
    parts = [f"### {name}\n\n{sections[name]}" for name in order if name in sections]
    page.write_text("\n".join([f"{prose}{_GENERATED_MARKER}\n", machine, *parts]))


def draw_chart(path: Path, results: Sequence[Result]) -> None:
    """Save to `path` a bar chart of the times of properly and the fastest other library."""
    figure = Figure(figsize=(8.6, 4), layout="constrained")
    axes, positions = figure.subplots(), range(len(results))
    peers = [1e3 * result.peer_seconds for result in results]
    axes.bar(
        [position - 0.2 for position in positions],
        peers,
        0.4,
        color="#b8bec6",
        label="fastest peer",
    )
    properly_times = [1e3 * result.seconds for result in results]
    bars = axes.bar(
        [position + 0.2 for position in positions],
        properly_times,
        0.4,
        color="#0b63ce",
        label="properly",
    )
    labels = [f" {result.ratio:.{int(result.ratio < 10)}f}x" for result in results]
    axes.bar_label(bars, labels, color="#0b63ce", weight="bold", fontsize=8, padding=2)
    axes.set_xticks(positions, [result.row.label for result in results], fontsize=7.5)
    axes.set(xlabel="members", ylabel="milliseconds (lower is better)")
    axes.set_title(f"Ensemble CRPS of 10 million float32 values, {pr.get_num_threads()} threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=130)
