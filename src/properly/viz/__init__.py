"""Plots. Each function accepts `ax=` to draw on, and leaves Matplotlib's rcParams unchanged."""

from properly.viz.calibration import (
    coverage_curve,
    hpd_curve,
    pit_ecdf,
    pit_histogram,
    plot_pit_histogram,
    rank_histogram,
    tarp_curve,
)
from properly.viz.forecasts import fan_chart, murphy_diagram, reliability_diagram, spread_skill
from properly.viz.scores import score_by_lead, score_map, score_parts, skill_heatmap

__all__ = [
    "coverage_curve",
    "fan_chart",
    "hpd_curve",
    "murphy_diagram",
    "pit_ecdf",
    "pit_histogram",
    "plot_pit_histogram",
    "rank_histogram",
    "reliability_diagram",
    "score_by_lead",
    "score_map",
    "score_parts",
    "skill_heatmap",
    "spread_skill",
    "tarp_curve",
]
