"""Convert results to torchregress's return types. PyTorch is imported only to return a tensor."""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from properly.arrays.libraries import Array, is_tensor
from properly.metrics.inputs import to_numpy
from properly.text import format_install_hint

REDUCTIONS = ("mean", "sum", "none")


def try_import_torch() -> ModuleType | None:
    """Return the `torch` module, or None if it is not installed."""
    try:
        import torch
    except ImportError:
        return None
    return torch


def to_tensor(array: Array) -> Array:
    """Convert `array` to a tensor, which shares an ndarray's memory where possible."""
    if is_tensor(array):
        return array
    torch = try_import_torch()
    if torch is None:
        raise ModuleNotFoundError(
            f"this call returns a tensor, which needs PyTorch; {format_install_hint('torch')}, or "
            "use properly's top-level functions, which return NumPy arrays",
            name="torch",
        )
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def to_numpy_or_float(array: Array) -> Any:
    """Convert a 0-d array to a float, and any other array to an ndarray."""
    values = to_numpy(array)
    return values if values.ndim else float(values)


def check_reduction(reduction: object, allowed: tuple[str, ...] = REDUCTIONS) -> None:
    """Raise a ValueError unless `reduction` is in `allowed`."""
    if not isinstance(reduction, str) or reduction not in allowed:
        raise ValueError(f"reduction must be one of {allowed}; got {reduction!r}")


def compute_sum(values: Array) -> float:
    """Return the sum of all elements as a Python float."""
    return float(values.sum().item())


def compute_mean(values: Array) -> float:
    """Return the mean of all elements as a Python float, or NaN if `values` is empty."""
    count = math.prod(values.shape)
    return compute_sum(values) / count if count else math.nan


def call_without_gradients(function: Callable[..., Any], *arguments: object) -> Any:
    """Return ``function(*arguments)`` with PyTorch's autograd disabled, if PyTorch is loaded."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return function(*arguments)
    with torch.set_grad_enabled(False):  # 1 µs faster than `no_grad`.
        return function(*arguments)


def reduce_scores(reduction: str, score_cases: Callable[..., Array], *arguments: object) -> Any:
    """Return ``score_cases(*arguments)`` as a tensor for "none", or its mean or sum as a float."""
    check_reduction(reduction)
    if reduction == "none":
        return to_tensor(score_cases(*arguments))
    scores = call_without_gradients(score_cases, *arguments)
    return compute_mean(scores) if reduction == "mean" else compute_sum(scores)
