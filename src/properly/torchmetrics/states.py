"""The types of metric state (`Sum`, `Count` and `Kept`), and the JSON form of a metric's options.

Pickled metrics refer to the names of these classes, and checkpoints contain the JSON text, so
neither may change between releases.

A running sum is a 0-d float64 tensor. On a device without float64 it is a compensated sum: a
float32 tensor ``[high, low]`` whose value is ``high + low``. A batch's sum may be a Python float.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Protocol, override

import numpy as np
import torch
from torch import Tensor

from properly.arrays.operands import get_widest_float
from properly.arrays.torch_compat import is_functorch_or_forward_ad_active

_MAX_PYTHON_SUM_SIZE = 100  # Up to this size, `sum(tensor.tolist())` is faster than `tensor.sum()`.


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """Return float64 if `device` supports it, and otherwise float32."""
    dtype: torch.dtype = get_widest_float(torch, torch.empty(0, device=device))
    return dtype


def sum_to_tensor(values: Tensor) -> Tensor:
    """Return the sum of `values` in float64, or as ``[sum, 0]`` on a device without float64."""
    dtype = get_widest_float(torch, values)
    total = values.sum(dtype=dtype)
    return total if dtype is torch.float64 else torch.stack([total, torch.zeros_like(total)])


def _can_read_values(values: Tensor) -> bool:
    """Return whether `.item()` would neither synchronise a device nor break autograd or tracing."""
    is_host_tensor = type(values) is Tensor and values.is_cpu and not values.requires_grad
    return is_host_tensor and not (
        torch.compiler.is_compiling() or is_functorch_or_forward_ad_active()
    )


def sum_batch(values: Tensor) -> Tensor | float:
    """Return the sum of `values`: a Python float for an untraced CPU tensor without gradients.

    For any other tensor, the result is that of `sum_to_tensor`.
    """
    if not _can_read_values(values):
        return sum_to_tensor(values)
    if values.ndim == 1 and values.numel() <= _MAX_PYTHON_SUM_SIZE:
        return sum(values.tolist(), 0.0)
    return values.sum(dtype=torch.float64).item()


def _add_sums(state: Tensor, batch: Tensor | float) -> Tensor:
    """Return `state + batch`, where a tensor is a float64 scalar or a float32 pair [high, low].

    A pair represents high + low. Tensors must be on the same device.
    """
    if not state.ndim:
        return state + batch
    if not isinstance(batch, Tensor):
        batch = _move_sum(torch.tensor(batch, dtype=torch.float64, device="cpu"), state.device)
    high, error = _two_sum(state[0], batch[0])
    return torch.stack(_two_sum(high, error + state[1] + batch[1]))


def _two_sum(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rounded sum and its rounding error, by Knuth's two-sum."""
    total = first + second
    rounded_second = total - first
    error = (first - (total - rounded_second)) + (second - rounded_second)
    return total, torch.where(total.isfinite(), error, 0.0)


def collapse_sum(total: Tensor) -> Tensor:
    """Return `total`, a scalar or a compensated sum [high, low], as a 0-d tensor on its device."""
    return total.sum() if total.ndim else total


def _move_sum_to_host(state: Tensor) -> Tensor:
    return state.cpu().sum(dtype=torch.float64)


def _move_sum(state: Tensor, device: torch.device) -> Tensor:
    """Move the sum `state` to `device`: as float64 if supported, else as float32 [high, low]."""
    if get_widest_dtype(device) is torch.float64:
        return (_move_sum_to_host(state) if state.ndim else state.double()).to(device)
    exact = _move_sum_to_host(state)
    high = exact.float()
    return torch.stack([high, torch.where(high.isfinite(), exact - high, 0.0).float()]).to(device)


class State(Protocol):
    """The operations on one type of metric state, whose dtype `Module.to` must not change."""

    reduction: Any
    """The `dist_reduce_fx` with which torchmetrics combines the states of several processes."""

    def create_empty(self, device: torch.device) -> Any:
        """Return the initial state."""

    def add(self, state: Any, batch: Any) -> Any:
        """Return `state` with the contribution of one batch added."""

    def merge(self, first: Any, second: Any) -> Any:
        """Return a new state that combines two states."""
        return self.add(first, second)

    def to_device(self, state: Any, device: torch.device) -> Any:
        """Return `state` on `device`."""

    def to_checkpoint(self, state: Any) -> Tensor:
        """Return `state` as a new CPU tensor, whose layout does not depend on the device."""

    def from_checkpoint(self, saved: Any, device: torch.device) -> Any:
        """Return a new state from a checkpoint entry, or from the state of another metric."""


def _add_all(stacked: Tensor) -> Tensor:  # Do not rename: pickled metrics refer to this function.
    return functools.reduce(_add_sums, stacked.unbind())


class Sum(State):
    """A running sum of floats."""

    reduction = staticmethod(_add_all)
    add = staticmethod(_add_sums)
    to_device = staticmethod(_move_sum)
    to_checkpoint = staticmethod(_move_sum_to_host)

    @override
    def create_empty(self, device: torch.device) -> Tensor:
        return sum_to_tensor(torch.empty(0, device=device))

    @override
    def from_checkpoint(self, saved: Tensor | float, device: torch.device) -> Tensor:
        total = saved if isinstance(saved, Tensor) else torch.tensor(saved, dtype=torch.float64)
        return _move_sum(_move_sum_to_host(total.detach()), device)


class Count(State):
    """An int64 count."""

    reduction = "sum"

    @override
    def create_empty(self, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=device)

    @override
    def add(self, state: Tensor, batch: Tensor | int) -> Tensor:
        # Not in place: a tensor created in inference mode cannot be modified outside it.
        return state + batch

    @override
    def to_device(self, state: Tensor, device: torch.device) -> Tensor:
        return state.to(device)

    @override
    def to_checkpoint(self, state: Tensor) -> Tensor:
        return state.to("cpu", copy=True)

    @override
    def from_checkpoint(self, saved: Tensor | float, device: torch.device) -> Tensor:
        return self.create_empty(device) + int(saved)  # torchmetrics saves counts as float32.


class Kept(State):
    """All values seen so far, as a list of 1-D tensors that may differ in dtype and device.

    The tensors are cast to `dtype` when they are saved or sent to another process.
    """

    reduction = "cat"

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @override
    def create_empty(self, device: torch.device) -> list[Tensor]:
        return []

    @override
    def add(self, state: list[Tensor], batch: Tensor) -> list[Tensor]:
        state.append(batch.flatten().clone())  # The caller may overwrite `batch` later.
        return state

    @override
    def merge(self, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        return first + second

    @override
    def to_device(self, state: list[Tensor], device: torch.device) -> list[Tensor]:
        # float64 values stay on the CPU if `device` does not support that dtype.
        float64_device = device if get_widest_dtype(device) is torch.float64 else "cpu"
        return [x.to(float64_device if x.dtype is torch.float64 else device) for x in state]

    @override
    def to_checkpoint(self, state: list[Tensor] | Tensor) -> Tensor:
        return concatenate_values(state).cpu().to(self.dtype)

    @override
    def from_checkpoint(self, saved: list[Tensor] | Tensor, device: torch.device) -> list[Tensor]:
        values = concatenate_values(saved).detach()
        return self.to_device([values], device) if values.numel() else []


def concatenate_values(values: list[Tensor] | Tensor) -> Tensor:
    """Concatenate `values`, a list of 1-D tensors or (after a distributed sync) a single tensor."""
    parts = [values] if isinstance(values, Tensor) else values
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    return torch.cat(parts) if parts else torch.empty(0)


def get_function_name(function: object) -> str:
    """Return "properly.<name>" for this package's functions, and the bare name for any other.

    The module path is omitted because it may change between releases.
    """
    name: str = getattr(function, "__name__", type(function).__name__)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return f"properly.{name}" if package == "properly" else name


def _to_json_value(option: object) -> object:
    """Convert an option that `json` cannot serialise. A numeric array becomes a shape and hash."""
    if isinstance(option, Tensor):
        option = option.detach().cpu().double().numpy()
    if isinstance(option, (np.ndarray, np.generic)):
        if not option.ndim or option.dtype.kind not in "biuf":
            return option.tolist()
        digest = hashlib.sha256(np.ascontiguousarray(option, "<f8").tobytes()).hexdigest()
        return {"shape": option.shape, "sha256": digest[:16]}
    # The default repr contains a memory address, which differs between runs.
    has_repr = type(option).__repr__ is not object.__repr__
    return repr(option) if has_repr and not callable(option) else get_function_name(option)


def _to_json(settings: Mapping[str, object]) -> str:
    return json.dumps(settings, sort_keys=True, default=_to_json_value)


def encode_settings(settings: Mapping[str, object]) -> Tensor:
    """Return `settings` as JSON in a uint8 tensor: many checkpoint formats store only tensors."""
    return torch.tensor(list(_to_json(settings).encode()), dtype=torch.uint8, device="cpu")


def check_settings_match(saved: Tensor, settings: Mapping[str, object]) -> None:
    """Raise a ValueError unless `saved`, from `encode_settings`, matches `settings`."""
    # A trainer may have cast `saved` to a float dtype. ASCII codes survive that cast exactly.
    saved_json, expected_json = bytes(saved.to(torch.uint8).tolist()).decode(), _to_json(settings)
    if json.loads(saved_json) != json.loads(expected_json):
        raise ValueError(
            f"the state has the settings {saved_json}, but this metric has {expected_json}; "
            "build the metric with the same score and options"
        )
