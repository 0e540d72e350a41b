"""HTML rendering of reports. The templates escape all text that comes from users' data."""

import base64
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from properly import text, viz
from properly.viz.style import create_figure

if TYPE_CHECKING:
    from properly.reports.results import Report, Reports, Section

_WIS_PARTS = ("dispersion", "overprediction", "underprediction")
_MAX_PLOTTED_MODELS = 6


class _Figure(NamedTuple):
    data_url: str
    caption: str
    is_wide: bool


def _render_figure(
    plot: Callable[..., object], caption: str, size: tuple[float, float] = (4.6, 3.2)
) -> _Figure:
    """Call `plot(ax=...)` on a figure of `size` inches, and encode the result as SVG."""
    figure, svg = create_figure(size), io.BytesIO()
    plot(ax=figure.subplots())
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    data_url = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return _Figure(data_url, caption, is_wide=size[0] > 6)


def _draw_model_figures(report: Report, *, brief: bool) -> Iterator[_Figure]:
    pit, effective = report.drawn["pit"], report.drawn["effective"]
    yield _render_figure(
        partial(viz.pit_histogram, pit, bins=10, effective=effective),
        "Where outcomes fall in their forecasts. A U is too narrow; a slope is a bias.",
    )
    if not brief:
        yield _render_figure(
            partial(viz.pit_ecdf, pit, effective=effective),
            "A calibrated forecast's whole line stays in the band.",
        )
        yield _render_figure(
            partial(viz.coverage_curve, pit, effective=effective),
            "Below the diagonal, intervals are too narrow.",
        )
    if "by_lead" in report.drawn:
        score_name = next(iter(report.figures))
        yield _render_figure(
            partial(viz.score_by_lead, {score_name: report.drawn["by_lead"]}, label=score_name),
            "The mean score at each lead.",
        )
    if "map" in report.drawn:
        plot = partial(viz.score_map, report.drawn["map"])
        yield _render_figure(plot, "The mean score at each place.", (7.5, 3.6))


def _draw_comparison_figures(section: Section) -> Iterator[_Figure]:
    leaderboard = section.board
    models = [str(name) for name in leaderboard["model"]]
    if section.by_lead:
        best = dict(list(section.by_lead.items())[:_MAX_PLOTTED_MODELS])
        yield _render_figure(
            partial(viz.score_by_lead, best, label=section.score),
            f"The first {len(best)} models, each over its own cases.",
            (7.5, 3.4),
        )
    if all(part in leaderboard for part in _WIS_PARTS):
        parts = {
            name: [leaderboard[part][row] for part in _WIS_PARTS] for row, name in enumerate(models)
        }
        yield _render_figure(
            partial(viz.score_parts, parts, names=_WIS_PARTS, label=section.score),
            "The parts of each model's mean score, over its own cases.",
            (7.5, 1.4 + 0.2 * len(models)),
        )
    if section.ratios is not None:
        side = 0.15 * len(models)
        yield _render_figure(
            partial(viz.skill_heatmap, section.ratios, models),
            "Each row's score over each column's, on shared cases. Blue is better.",
            (max(7.5, side + 4), max(3.4, side + 1.2)),
        )


def _format_rows(columns: Mapping[str, Sequence[object]]) -> Iterator[Sequence[tuple[object, str]]]:
    """Return the rows of a table, with each cell as (value, formatted value)."""
    cells = [zip(values, text.format_cells(values), strict=True) for values in columns.values()]
    return zip(*cells, strict=True)


def _to_sort_key(value: object) -> str | None:
    """Return a finite number that page.js can subtract, or None for text and missing values."""
    if isinstance(value, (int, float)) and not math.isnan(value):
        return repr(max(min(value, 1e308), -1e308))
    return None


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("properly.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {
    "printable": lambda value: text.escape_control_characters(str(value)),
    "format_rows": _format_rows,
    "sort_key": _to_sort_key,
}


def render_summary(reports: Reports) -> str:
    """Return the verdicts, tables and notes as an HTML fragment for notebooks."""
    return _TEMPLATES.get_template("summary.html").render(reports=reports)


def render_page(reports: Reports) -> str:
    """Return a self-contained HTML page."""
    directory = files("properly.reports") / "templates"
    style, script = ((directory / name).read_text("utf-8") for name in ("page.css", "page.js"))
    return _TEMPLATES.get_template("page.html").render(
        reports=reports,
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        draw_model_figures=_draw_model_figures,
        draw_comparison_figures=_draw_comparison_figures,
    )
