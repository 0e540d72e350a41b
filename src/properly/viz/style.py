"""Colours, axes and labels shared by all plots. Matplotlib is imported only when one is drawn."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from properly import text
from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.forecasts.labelled import is_labelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
else:  # `inspect.signature` evaluates annotations, so the names must exist at run time.
    Axes = Figure = Any

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The Okabe-Ito palette, which is distinguishable with colour vision deficiency."""
MARKERS = "osD^vP*X"
BAND_COLOUR, GUIDE_COLOUR = "#c9ced6", "#4a5565"
_MAX_LABEL_LENGTH = 34


def import_matplotlib(module: str) -> ModuleType:
    """Return a submodule of Matplotlib, or raise an error that says how to install it."""
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"figures need Matplotlib; {text.format_install_hint('plot')}", name="matplotlib"
        ) from error


def create_figure(size: tuple[float, float]) -> Any:
    """Return a figure of `size` inches that is not registered with pyplot."""
    return import_matplotlib("figure").Figure(size, layout="constrained")


def prepare_axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    """Label and return `ax`, or the axes of a new pyplot figure if `ax` is None."""
    ax = import_matplotlib("pyplot").subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=escape_label(x_label, shorten=False), ylabel=escape_label(y_label, shorten=False))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_label(name: object, *, shorten: bool = True) -> str:
    """Escape `name`: Matplotlib parses ``$`` as math, and hides labels that start with ``_``."""
    label = text.escape_control_characters(str(name))
    if shorten and len(label) > _MAX_LABEL_LENGTH:
        label = f"{label[: _MAX_LABEL_LENGTH - 12]}…{label[-11:]}"
    label = label.replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def draw_reference_line(ax: Axes, x: ArrayLike, y: ArrayLike, label: str | None = None) -> None:
    """Draw the dashed line that a calibrated forecast would follow."""
    ax.plot(x, y, color=GUIDE_COLOUR, linestyle="--", linewidth=1, label=label)


def to_numpy(array: Array) -> NDArray[Any]:
    """Convert an array of any library, or a DataArray, to an ndarray."""
    return np.asarray(to_host(as_array(array.values if is_labelled(array) else array, "values")))
