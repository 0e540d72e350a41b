"""Plots of probability integral transform (PIT) values, with 95% bands for perfect calibration."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array, get_float_bits
from properly.arrays.random import FIXED_SEED
from properly.calibration import ranks, uniformity
from properly.calibration.pit import pit as compute_pit
from properly.calibration.tarp import Tarp
from properly.comparison.dates import DateGroups
from properly.comparison.inference import Floats, Integers
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.labelled import is_labelled
from properly.viz import style
from properly.viz.style import COLOURS, Axes, Figure, prepare_axes

_SIMULATION_COUNT = 2000
_ECDF_LEVELS = np.linspace(0, 1, 51)


def read_pit_values(pit: Array, time: Any, effective: float | None) -> tuple[Floats, int]:
    """Return the non-NaN values of `pit`, and their effective sample size.

    That size is `effective` if given. Otherwise it is estimated, allowing for correlation along the
    axis or xarray dimension `time` unless that is None.
    """
    array = style.to_numpy(pit)
    is_present = ~np.isnan(array)
    values = array[is_present]
    if not values.size or not ((values >= 0) & (values <= 1)).all():
        raise ValueError("there must be some values, all from 0 to 1; pass the result of pr.pit")
    if effective is None:
        dates: Integers | None = None
        if time is not None:
            axis = pit.get_axis_num(time) if is_labelled(pit) else time
            date_indices: Integers = np.indices(array.shape, sparse=True)[axis]
            dates = np.broadcast_to(date_indices, array.shape)[is_present]
        effective = DateGroups(values.size, dates).estimate_effective_size(values)
    return values, max(round(effective), 1)


def _compute_pointwise_band(
    probabilities: Floats | float, case_count: int, alpha: float = 0.05
) -> tuple[Array, Array]:
    """Return the central ``1 - alpha`` interval of a binomial proportion at each probability."""
    from scipy.stats import binom

    lower = binom.ppf(alpha / 2, case_count, probabilities)
    return lower / case_count, binom.isf(alpha / 2, case_count, probabilities) / case_count


def compute_simultaneous_band(levels: Floats, case_count: int) -> tuple[Floats, Floats]:
    """Return bounds that contain a uniform sample's empirical CDF at all `levels` 95% of the time.

    `levels` must increase from 0 to 1. The bounds are `_compute_pointwise_band` with a smaller
    alpha: twice the 5% quantile, over simulated samples, of the smallest binomial tail probability
    at any level.
    """
    from scipy.special import bdtr, bdtrc

    rng = np.random.default_rng(0)
    bin_counts = rng.multinomial(case_count, np.diff(levels), _SIMULATION_COUNT)
    counts, interior = bin_counts.cumsum(1)[:, :-1], levels[1:-1]
    upper_tails = np.where(counts, bdtrc(np.maximum(counts - 1, 0), case_count, interior), 1)
    tails = np.minimum(bdtr(counts, case_count, interior), upper_tails)
    alpha = 2 * float(np.quantile(tails.min(1), 0.05, method="lower"))
    lower, upper = _compute_pointwise_band(interior, case_count, alpha)
    return np.concatenate([[0], lower, [1]]), np.concatenate([[0], upper, [1]])


def _draw_histogram(ax: Axes, edges: Array, fractions: Floats, case_count: int) -> Axes:
    bins = len(fractions)
    lower, upper = (bins * bound for bound in _compute_pointwise_band(1 / bins, case_count))
    ax.axhspan(lower, upper, color=style.BAND_COLOUR, linewidth=0, label="95% band")
    ax.stairs(bins * fractions, edges, fill=True, color=COLOURS[0], alpha=0.55)
    ax.stairs(bins * fractions, edges, color=COLOURS[0])
    ax.axhline(1, color=style.GUIDE_COLOUR, linestyle="--", linewidth=1)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, 1.22 * max(bins * fractions.max(), upper)))
    ax.legend(frameon=False, loc="upper center")
    return ax


def pit_histogram(
    pit: Array,
    *,
    bins: int = 20,
    time: Hashable = None,
    effective: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the histogram of PIT values, with a pointwise 95% band for a calibrated forecast.

    Parameters
    ----------
    pit
        The result of `properly.pit`, in any shape. NaN is ignored.
    bins
        The number of equal bins.
    time
        The time axis of `pit`, or its xarray dimension. If given, the band allows for correlation.
    effective
        The effective number of independent cases, as an alternative to `time`.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    values, case_count = read_pit_values(pit, time, effective)
    fractions = uniformity.pit_histogram(values, bins=bins) / len(values)
    ax = prepare_axes(ax, "PIT", "density")
    return _draw_histogram(ax, np.linspace(0, 1, bins + 1), fractions, case_count)


def rank_histogram(
    forecast: Any, observed: Array, *, time: Hashable = None, ax: Axes | None = None
) -> Axes:
    """Draw the histogram of the observation's rank among the members. See `pit_histogram`."""
    pit = compute_pit(forecast, observed, rng=FIXED_SEED, nan_policy="omit")
    _, case_count = read_pit_values(pit, time, None)
    counts = ranks.rank_histogram(forecast, observed, nan_policy="omit")
    counts = np.array(counts.values.tolist() if is_labelled(counts) else counts.tolist())
    ax = prepare_axes(ax, "rank of the observation", "frequency, relative to even")
    ax.locator_params("x", integer=True)
    return _draw_histogram(ax, np.arange(len(counts) + 1) + 0.5, counts / counts.sum(), case_count)


def _draw_ecdf(
    ax: Axes, values: Floats, case_count: int, *, subtract_diagonal: bool = False
) -> Axes:
    levels = _ECDF_LEVELS
    ecdf = np.sort(values).searchsorted(levels, "right") / len(values)
    offset = levels if subtract_diagonal else 0
    lower, upper = (bound - offset for bound in compute_simultaneous_band(levels, case_count))
    ax.fill_between(levels, lower, upper, color=style.BAND_COLOUR, linewidth=0, label="95% band")
    style.draw_reference_line(ax, levels, levels - offset)
    ax.plot(levels, ecdf - offset, color=COLOURS[0], linewidth=2)
    ax.set_xlim(0, 1)
    ax.legend(frameon=False, loc="best")
    return ax


def pit_ecdf(
    pit: Array, *, time: Hashable = None, effective: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the empirical CDF of `pit` minus the diagonal, with a 95% band. See `pit_histogram`."""
    ax = prepare_axes(ax, "PIT", "ECDF less diagonal")
    return _draw_ecdf(ax, *read_pit_values(pit, time, effective), subtract_diagonal=True)


def coverage_curve(
    pit: Array, *, time: Hashable = None, effective: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw observed against nominal coverage of central intervals, from `properly.pit` values.

    The arguments are those of `pit_histogram`.
    """
    values, case_count = read_pit_values(pit, time, effective)
    ax = prepare_axes(ax, "level of the central interval", "coverage")
    return _draw_ecdf(ax, abs(2 * values - 1), case_count)


def hpd_curve(
    levels: Array, *, time: Hashable = None, effective: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the coverage of highest-density regions, given `levels` from `properly.hpd_level`."""
    ax = prepare_axes(ax, "mass of the HPD region", "coverage")
    return _draw_ecdf(ax, *read_pit_values(levels, time, effective))


def tarp_curve(
    result: Tarp, *, time: Hashable = None, effective: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw coverage against credibility level, for the `result` of the `properly.tarp` test."""
    ax = prepare_axes(ax, "credibility", "coverage")
    return _draw_ecdf(ax, *read_pit_values(result.pit, time, effective))


def plot_pit_histogram(
    y_pred: Array,
    y_pred_std: Array,
    y_true: Array,
    n_bins: int = 20,
    figsize: tuple[float, float] = (8, 5),
    title: str = "PIT Histogram",
    color: Any = "steelblue",
    return_figure: bool = False,
    ax: Axes | None = None,
) -> Figure | None:
    """Draw the PIT histogram of normal forecasts, with a Kolmogorov-Smirnov test of uniformity.

    Too narrow forecasts give a U shape, too wide ones a central peak, and biased ones a slope.

    Parameters
    ----------
    y_pred, y_pred_std, y_true
        The means, standard deviations and targets, which are flattened. `y_pred` and `y_pred_std`
        may be scalars. Cases with a NaN are left out, with a `properly.LeftOutWarning`.
    n_bins
        The number of equal bins.
    figsize, title, color
        The size in inches of a new figure, the title, and the colour of the bars.
    return_figure
        If True, return the figure. If False and `ax` is None, show and close the new figure.
    ax
        Axes to draw on. Their figure is neither shown nor closed.
    """
    pit = _compute_normal_pit(y_pred, y_pred_std, y_true)
    counts = uniformity.pit_histogram(pit, bins=n_bins, nan_policy="omit")
    pit = pit[~np.isnan(pit)]
    if not pit.size:
        raise ValueError("y_true has no case without a missing value; there is nothing to draw")
    plt = style.import_matplotlib("pyplot")

    axes = plt.subplots(figsize=figsize, layout="constrained")[1] if ax is None else ax
    _draw_bars(axes, counts, float(uniformity.ks_statistic(pit)), color)
    axes.set_title(title)
    figure: Figure = axes.figure.figure  # The outermost figure, if the axes are in a subfigure.
    if return_figure:
        return figure
    if ax is None:
        plt.show()
        plt.close(figure)
    return None


def _flatten_values(value: object, name: str) -> Floats:
    array = as_array(value, name)
    get_float_bits(array, name)  # Raises for a dtype that is not real-valued.
    return to_host(array).astype(float, copy=False).ravel()


def _compute_normal_pit(y_pred: Array, y_pred_std: Array, y_true: Array) -> Array:
    observed = _flatten_values(y_true, "y_true")
    if not observed.size:
        raise ValueError("y_true is empty; pass some values")
    mean, std = _flatten_values(y_pred, "y_pred"), _flatten_values(y_pred_std, "y_pred_std")
    for name, values in (("y_pred", mean), ("y_pred_std", std)):
        if values.size not in (1, observed.size):
            raise ValueError(
                f"{name} has {values.size} values, but y_true has {observed.size}; "
                "pass one for each target"
            )
    if (std < 0).any():
        raise ValueError(f"y_pred_std must not be negative, but one is {std[std < 0][0]}")
    return compute_pit(Normal(mean, std), observed, rng=FIXED_SEED)


def _draw_bars(axes: Axes, counts: Integers, ks: float, color: Any) -> None:
    from scipy.stats import kstwo

    bins, size = len(counts), int(counts.sum())
    heights = counts * bins / size
    axes.bar(np.arange(bins) / bins, heights, 1 / bins, align="edge", color=color, edgecolor="w")
    axes.axhline(1, color="black", linestyle="--", linewidth=1.2, label="Calibrated")
    axes.text(
        0.02,
        0.97,
        f"KS = {ks:.3f}, p = {kstwo.sf(ks, size):.3g}, n = {size:,}",
        transform=axes.transAxes,
        verticalalignment="top",
    )
    axes.legend(loc="upper right", frameon=False)
    # The extra 20% of height prevents the text and the legend from overlapping the bars.
    axes.set(xlim=(0, 1), ylim=(0, 1.2 * heights.max()), xlabel="PIT value", ylabel="Density")
