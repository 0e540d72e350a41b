"""Plots of forecasts against their observations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from properly.arrays.libraries import Array
from properly.calibration.spread import compute_spread_terms
from properly.comparison.inference import Floats, Integers
from properly.forecasts.external import as_forecast
from properly.forecasts.labelled import has_index, is_labelled
from properly.labelled.indexed import align_arguments
from properly.scores import decompositions
from properly.scores.decorator import strip_labels
from properly.viz import style
from properly.viz.style import COLOURS, Axes, prepare_axes, to_numpy

_LINE_STYLES = ("-", "--", "-.", ":")
_THRESHOLD_COUNT = 400


def _read_point_forecasts(
    forecast: object, observed: Array, threshold: Array, level: float | None
) -> tuple[Floats, Floats]:
    arguments = decompositions.strip_threshold_labels(forecast, observed, threshold)
    predicted, y, scores = decompositions.compute_point_forecasts(*arguments, level, "omit")
    if not (valid := np.isfinite(scores)).any():
        raise ValueError("no case has both a forecast and an observation; there is nothing to draw")
    return predicted[valid], y[valid]


def reliability_diagram(
    forecast: object,
    observed: Array,
    *,
    threshold: Array = None,
    level: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the isotonic regression of the observations on the forecast probability or quantile.

    The arguments are those of `properly.decomposition`. A histogram of the forecast values is drawn
    along the x axis.
    """
    predicted, y = _read_point_forecasts(forecast, observed, threshold, level)
    if level is None:
        fitted, bounds = decompositions.fit_isotonic_means(predicted, y), (0.0, 1.0)
        ax = prepare_axes(ax, "forecast probability", "observed frequency")
    else:
        fitted = decompositions.fit_isotonic_quantiles(predicted, y, level)
        bounds = predicted.min(), predicted.max()
        ax = prepare_axes(ax, f"forecast {level:g} quantile", f"observed {level:g} quantile")
    counts, edges = np.histogram(predicted, 20, bounds)
    ax.stairs(
        0.15 * counts / counts.max(),
        edges,
        fill=True,
        color=style.GUIDE_COLOUR,
        alpha=0.25,
        transform=ax.get_xaxis_transform(),
        label="cases",
    )
    style.draw_reference_line(ax, bounds, bounds, "calibrated")
    values, first_indices = np.unique(predicted, return_index=True)
    marker = "o" if len(values) < 30 else ""
    ax.plot(values, fitted[first_indices], color=COLOURS[0], linewidth=2, marker=marker)
    ax.legend(frameon=False, loc="upper left")
    return ax


def _count_spanning_intervals(lower: Floats, upper: Floats, thresholds: Floats) -> Integers:
    """Return, for each threshold t, the number of cases with ``lower <= t < upper``."""
    started = np.sort(lower).searchsorted(thresholds, "right")
    return started - np.sort(upper).searchsorted(thresholds, "right")


def murphy_diagram(
    forecasts: Mapping[str, object],
    observed: Array,
    *,
    threshold: Array = None,
    level: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each model's mean elementary score against the decision threshold.

    An elementary score is the loss of a yes/no decision made by comparing the forecast with one
    threshold. The area under a curve is the mean Brier or quantile score. `forecasts` maps model
    names to forecasts, and the other arguments are those of `properly.decomposition`.
    """
    pairs = {
        name: _read_point_forecasts(forecast, observed, threshold, level)
        for name, forecast in forecasts.items()
    }
    if level is None:
        thresholds, x_label = np.linspace(0, 1, _THRESHOLD_COUNT), "cost over loss"
    else:
        arrays = [array for pair in pairs.values() for array in pair]
        low, high = min(map(np.min, arrays)), max(map(np.max, arrays))
        thresholds, x_label = np.linspace(low, high, _THRESHOLD_COUNT), "decision threshold"
    ax = prepare_axes(ax, x_label, "mean elementary score")
    for index, (name, (predicted, y)) in enumerate(pairs.items()):
        # A case contributes to the loss only at `thresholds` between its `predicted` and its `y`.
        is_over = predicted > y
        over = _count_spanning_intervals(y[is_over], predicted[is_over], thresholds) / len(y)
        under = _count_spanning_intervals(predicted[~is_over], y[~is_over], thresholds) / len(y)
        if level is None:
            loss = 2 * (thresholds * over + (1 - thresholds) * under)
        else:
            loss = (1 - level) * over + level * under
        line_style, colour = _LINE_STYLES[index % len(_LINE_STYLES)], COLOURS[index % len(COLOURS)]
        ax.plot(thresholds, loss, line_style, color=colour, label=style.escape_label(name))
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return ax


def spread_skill(forecast: Any, observed: Array, *, bins: int = 10, ax: Axes | None = None) -> Axes:
    """Draw the RMSE of an ensemble's mean against its spread, in equal-count bins of spread.

    The spread is corrected for the number of members. A small ensemble's line is flatter than the
    diagonal even if it is calibrated, since its spread is itself noisy.
    """
    terms = compute_spread_terms(forecast, observed, nan_policy="omit")
    _, squared, expected = (to_numpy(term).ravel() for term in terms)
    valid = np.flatnonzero(np.isfinite(squared + expected))
    if not len(valid):
        raise ValueError("no case has two members and an observation; there is nothing to draw")
    groups = np.array_split(valid[np.argsort(expected[valid])], min(bins, len(valid)))
    x, y = ([np.sqrt(term[group].mean()) for group in groups] for term in (expected, squared))
    ax, limit = prepare_axes(ax, "spread", "RMSE of the mean"), 1.08 * max(*x, *y) or 1
    style.draw_reference_line(ax, [0, limit], [0, limit], "calibrated")
    ax.plot(x, y, "o-", color=COLOURS[0])
    ax.set(xlim=(0, limit), ylim=(0, limit))
    ax.legend(frameon=False, loc="lower right")
    return ax


def fan_chart(
    forecast: Any,
    observed: Array = None,
    *,
    x: Array = None,
    levels: Sequence[float] = (0.5, 0.9),
    ax: Axes | None = None,
) -> Axes:
    """Draw the median and central intervals of one series of cases, and any observations.

    `x` holds the cases' x coordinates, which default to their xarray coordinate or to 0, 1, 2, ...
    If `x` is a pandas Series, it is aligned with the cases by label.
    """
    x_name = getattr(x, "name", None)
    if has_index(x) and not is_labelled(observed):
        forecast, observed, options = align_arguments(forecast, observed, {"x": x})
        x = options["x"]
    forecast = as_forecast(forecast)
    median = forecast.quantile(0.5)
    if median.ndim != 1:
        raise ValueError(
            f"a fan chart takes one series, but the cases have shape {tuple(median.shape)}"
        )
    label, units = "case", ""
    if is_labelled(median):
        label, units = median.dims[0], median.attrs.get("units", "")
    if x is None:
        x = median[label].values if is_labelled(median) else np.arange(len(median))
    ax = prepare_axes(ax, x_name or label, units or "value")
    for index, level in enumerate(sorted(levels, reverse=True), 1):
        lower, upper = (to_numpy(forecast.quantile((1 + side * level) / 2)) for side in (-1, 1))
        alpha, label = 0.45 * index / len(levels), f"{100 * level:g}%"
        ax.fill_between(x, lower, upper, color=COLOURS[0], alpha=alpha, linewidth=0, label=label)
    ax.plot(x, to_numpy(median), color=COLOURS[0], label="median")
    if observed is not None:
        y = strip_labels(forecast, observed)[1]
        ax.plot(x, to_numpy(y), "o", color="black", markersize=3.5, label="observed")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
