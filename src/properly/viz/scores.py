"""Plots of mean scores."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from properly.arrays.libraries import Array
from properly.comparison.paired import compute_pairwise_sums
from properly.forecasts.labelled import is_labelled
from properly.labelled import conventions
from properly.viz.style import COLOURS, MARKERS, Axes, escape_label, prepare_axes, to_numpy


def _append_units(label: object, array: object) -> str:
    units = getattr(array, "attrs", {}).get("units", "1")
    return str(label) if units == "1" else f"{label} ({units})"


def score_by_lead(
    scores: Mapping[str, Array], *, label: str = "score", ax: Axes | None = None
) -> Axes:
    """Draw mean score by lead time. `scores` maps names to 1-D DataArrays or (leads, values)."""
    ax = prepare_axes(ax, "lead", _append_units(label, next(iter(scores.values()))))
    for index, (name, series) in enumerate(scores.items()):
        leads, values = (series[series.dims[0]], series) if is_labelled(series) else series
        ax.set_xlabel(escape_label(_append_units(getattr(leads, "name", "lead"), leads)))
        if (leads := np.asarray(leads)).dtype.kind == "m":
            leads = leads / np.timedelta64(1, "D")
            ax.set_xlabel("lead (days)")
        if leads.dtype.kind in "iu":
            ax.locator_params("x", integer=True)
        leads = [*map(escape_label, leads)] if leads.dtype.kind in "UO" else leads
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
        values, name = to_numpy(values), escape_label(name)
        ax.plot(leads, values, color=colour, marker=marker, markersize=4, label=name)
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]), top=1.08 * ax.get_ylim()[1])
    if len(scores) > 1:
        ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def score_parts(
    parts: Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    label: str = "score",
    ax: Axes | None = None,
) -> Axes:
    """Draw a stacked bar of the mean parts of each model's score.

    `parts` maps model names to results of `wis_parts` or `crps_parts`, or to sequences of means
    whose labels are `names`.
    """
    names = names or next(iter(parts.values()))._fields
    rows = [[0 if x is None else np.nanmean(to_numpy(x)) for x in row] for row in parts.values()]
    means = np.nan_to_num(rows, posinf=0, neginf=0)
    ax = prepare_axes(ax, label, "")
    for index, name in enumerate(names):
        left = means[:, :index].sum(1)
        ax.barh(
            range(len(parts)),
            means[:, index],
            left=left,
            color=COLOURS[(0, 4, 2)[index % 3]],
            edgecolor="white",
            linewidth=0.5,
            label=escape_label(name),
        )
    ax.set_yticks(range(len(parts)), [escape_label(name) for name in parts], fontsize="small")
    ax.set_ylim(len(parts) - 0.4, -0.6)
    ax.legend(
        frameon=False,
        fontsize="small",
        ncols=len(names),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        columnspacing=1,
        handlelength=1,
    )
    return ax


def skill_heatmap(
    ratios: Any, models: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a matrix whose cell (i, j) is model i's mean score divided by model j's.

    `ratios` is a dict from model name to per-case scores, with NaN where missing. Each cell uses
    the cases that both models have. Alternatively, `ratios` is the square matrix itself, and
    `models` names its rows.
    """
    from matplotlib.colors import LogNorm

    if isinstance(ratios, Mapping):
        models = list(ratios)
        sums, _ = compute_pairwise_sums(np.stack([to_numpy(x).ravel() for x in ratios.values()]))
        with np.errstate(invalid="ignore", divide="ignore"):
            ratios = sums / sums.T
    if models is None or np.shape(ratios) != (len(models),) * 2:
        raise ValueError("pass a dict of scores, or a square array and a name for each of its rows")
    ax, positions = prepare_axes(ax, "against (by number)", ""), np.arange(len(models))
    ax.set_facecolor("#b9bec6")
    clipped, norm = np.clip(ratios, 0.5, 2), LogNorm(0.5, 2)
    image = ax.imshow(clipped, cmap="RdBu_r", norm=norm, interpolation="nearest", aspect="auto")
    labels = [f"{escape_label(name)}  {number}" for number, name in enumerate(models, 1)]
    ax.set_yticks(positions, labels, fontsize=8)
    x_ticks = positions[:: math.ceil(len(models) / 30)]
    ax.set_xticks(x_ticks, x_ticks + 1, fontsize=8)
    bar = ax.figure.colorbar(
        image, ax=ax, extend="both", aspect=30, label="score ratio (grey: no shared case)"
    )
    bar.set_ticks([0.5, 0.7, 1, 1.4, 2], labels=["0.5", "0.7", "1", "1.4", "2"])
    bar.minorticks_off()
    return ax


def score_map(scores: Array, *, ax: Axes | None = None) -> Axes:
    """Draw a DataArray of mean scores over latitude and longitude, or over any two dimensions."""
    if not is_labelled(scores) or scores.ndim != 2:
        raise ValueError("a map takes a DataArray of two dimensions; average over the others first")
    x = conventions.find_by_role(scores, conventions.LONGITUDES, scores.dims) or scores.dims[1]
    [y] = (dim for dim in scores.dims if dim != x)
    longitudes = np.sort(scores[x].values)
    # With longitudes in [0, 360), a region that crosses longitude 0 has a gap in its sorted
    # longitudes. Subtract 360 from those after the gap, so that the region is contiguous.
    if (
        conventions.has_role(scores, x, conventions.LONGITUDES)
        and np.diff(longitudes).max(initial=0) > 1.5 * (360 - np.ptp(longitudes)) > 0
    ):
        start = longitudes[np.diff(longitudes).argmax() + 1]
        scores = scores.assign_coords({x: np.where(scores[x] >= start, scores[x] - 360, scores[x])})
    scores, ax = scores.sortby([x, y]).transpose(y, x), prepare_axes(ax, str(x), str(y))
    mesh = ax.pcolormesh(
        scores[x].values, scores[y].values, scores.values, cmap="viridis", rasterized=True
    )
    label = escape_label(_append_units(scores.name or "score", scores))
    ax.figure.colorbar(mesh, ax=ax, label=label)
    return ax
