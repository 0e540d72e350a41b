"""The labels, data and confidence bands of the plots in `properly.viz`."""

import io

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from support.small_grid import verifying

import properly as pr
from properly import viz
from properly.viz import calibration

RNG = np.random.default_rng(0)
CENTRE = RNG.normal(size=500)
X, Y = RNG.normal(CENTRE[:, None], 0.7, (500, 9)), RNG.normal(CENTRE)
ENSEMBLE, NORMAL = pr.Ensemble(X, axis=1), pr.Normal(CENTRE, 1)
MODELS, PIT = {r"$\bad{$": ENSEMBLE, "_normal": NORMAL}, pr.pit(ENSEMBLE, Y, rng=0)
FIELD = verifying().mean(["init", "lead"], keep_attrs=True)
FIGURES = {
    viz.pit_histogram: ([PIT], {}),
    viz.rank_histogram: ([ENSEMBLE, Y], {}),
    viz.pit_ecdf: ([PIT.reshape(50, 10)], {"time": 0}),
    viz.coverage_curve: ([PIT], {}),
    viz.hpd_curve: ([pr.hpd_level(NORMAL, Y)], {}),
    viz.tarp_curve: ([pr.tarp(pr.Ensemble(X[..., None], axis=1), Y[:, None], rng=0)], {}),
    viz.reliability_diagram: ([ENSEMBLE, Y], {"threshold": 0}),
    viz.murphy_diagram: ([MODELS, Y], {"level": 0.9}),
    viz.spread_skill: ([ENSEMBLE, Y], {}),
    viz.score_by_lead: ([{name: ([1, 2, 3], [n + 1, 3, 4]) for n, name in enumerate(MODELS)}], {}),
    viz.score_parts: (
        [{name: pr.crps_parts(ENSEMBLE, Y + n) for n, name in enumerate(MODELS)}],
        {},
    ),
    viz.skill_heatmap: ([{name: pr.crps(one, Y) for name, one in MODELS.items()}], {}),
    viz.fan_chart: ([pr.Normal(CENTRE[:30], 1), Y[:30]], {}),
    viz.score_map: ([FIELD], {}),
}


def draw_figure(function, *arguments, **options):
    ax = Figure().subplots()
    assert function(*arguments, **options, ax=ax) is ax
    return ax


@pytest.mark.parametrize("function", FIGURES)
@pytest.mark.slow
def test_figures_are_labelled_and_leave_matplotlib_settings_unchanged(function):
    before, (arguments, options) = dict.copy(mpl.rcParams), FIGURES[function]
    ax = draw_figure(function, *arguments, **options)
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert ax.get_xlabel()
    assert ax.has_data()
    assert dict.copy(mpl.rcParams) == before


@pytest.mark.parametrize(
    ("score", "options"), [(pr.brier_score, {"threshold": 0}), (pr.quantile_score, {"level": 0.9})]
)
def test_area_under_murphy_curve_equals_score(score, options):
    points, losses = (
        draw_figure(viz.murphy_diagram, {"a": NORMAL}, Y, **options).lines[0].get_data()
    )
    assert np.trapezoid(losses, points) == pytest.approx(
        score(NORMAL, Y, **options).mean(), rel=0.01
    )


def test_coverage_curve_matches_coverage():
    levels, coverages = draw_figure(viz.coverage_curve, pr.pit(NORMAL, Y)).lines[1].get_data()
    assert (levels[45], coverages[45]) == pytest.approx(
        (0.9, pr.coverage(NORMAL, Y, level=0.9).mean())
    )


def test_simultaneous_band_has_95_percent_coverage():
    levels = np.linspace(0, 1, 51)
    lower, upper = calibration.compute_simultaneous_band(levels, 300)
    curves = (np.random.default_rng(1).random((2000, 300, 1)) <= levels).mean(1)
    assert 0.93 < ((lower <= curves) & (curves <= upper)).all(1).mean() < 0.975


def test_bands_widen_for_correlated_cases():
    pit = np.repeat(PIT[:100, None], 50, axis=1)
    assert calibration.read_pit_values(pit, None, None)[1] == 5000
    assert 30 < calibration.read_pit_values(pit, 0, None)[1] < 200
