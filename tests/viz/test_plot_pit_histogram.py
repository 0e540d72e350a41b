"""The PIT histogram figure."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import properly as pr
from properly.viz import plot_pit_histogram

Y = np.random.default_rng(0).normal(size=500)


@pytest.fixture(autouse=True)
def show_calls(monkeypatch):
    """Yield a list that records the open figure numbers at each call of `plt.show`."""
    matplotlib.use("agg")
    calls = []
    monkeypatch.setattr(plt, "show", lambda: calls.append(plt.get_fignums()))
    yield calls
    plt.close("all")


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_bars_and_uniformity_test_match_scipy_in_any_unit(unit, show_calls):
    std = torch.full((500, 1), 0.9 * unit, dtype=torch.float64, requires_grad=True)
    figure = plot_pit_histogram(np.zeros((250, 2)), std, Y * unit, 8, (4, 3), "Mine", "red", True)
    (axes,), pit = figure.axes, stats.norm.cdf(Y / 0.9)
    heights = np.histogram(pit, 8, (0, 1), density=True)[0]
    assert_allclose([bar.get_height() for bar in axes.patches], heights)
    test = stats.kstest(pit, "uniform")
    assert axes.texts[0].get_text() == f"KS = {test.statistic:.3f}, p = {test.pvalue:.3g}, n = 500"
    assert (axes.lines[0].get_ydata(), axes.lines[0].get_linestyle()) == ([1, 1], "--")
    assert (axes.get_title(), figure.get_size_inches().tolist(), show_calls) == ("Mine", [4, 3], [])


def test_only_new_figure_is_shown_and_closed(show_calls):
    figure, axes = plt.subplots()
    assert plot_pit_histogram(0.0, 1.0, Y, ax=axes) is None
    assert plot_pit_histogram(0.0, 1.0, Y, return_figure=True, ax=axes) is figure
    assert not show_calls
    assert plot_pit_histogram(0.0, 1.0, Y) is None
    assert (show_calls, plt.get_fignums()) == ([[1, 2]], [1])


def test_missing_cases_are_omitted_with_warning():
    with pytest.warns(pr.LeftOutWarning, match="1 of 501"):
        figure = plot_pit_histogram(0.0, 1.0, np.r_[Y, np.nan], return_figure=True)
    assert figure.axes[0].texts[0].get_text().endswith("n = 500")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0], 1, Y), "y_pred has 2 values, but y_true has 500"),
        ((0, -1, Y), "y_pred_std must not be negative"),
        ((0, 1, []), "y_true is empty"),
        ((0, 1, Y, 0), "bins must be a whole number"),
    ],
)
def test_invalid_input_opens_no_figure(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot_pit_histogram(*arguments)
    assert not plt.get_fignums()
