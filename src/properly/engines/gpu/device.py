"""Checks whether Triton can run on a device."""

import functools
import warnings
from collections.abc import Sequence

import torch

DEVICE_TYPE = "cuda"
"""The `torch.device.type` on which Triton kernels run. Tests set "cpu" for Triton's interpreter."""

_MIN_TRITON_VERSION, _MIN_COMPUTE_CAPABILITY = (3, 6), (8, 0)


def is_on_device(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether any of `tensors` is off the CPU. Always true if `DEVICE_TYPE` is "cpu"."""
    for tensor in tensors:  # This loop is twice as fast as `all` over a generator.
        if not tensor.is_cpu:
            return True
    return DEVICE_TYPE == "cpu"


@functools.cache
def get_unsupported_reason(device: torch.device) -> str | None:
    """Return why the Triton kernels cannot run on `device`, or None if they can."""
    if device.type != DEVICE_TYPE or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _MIN_TRITON_VERSION:
        return "the kernels need Triton 3.6 or newer"
    if device.type != "cuda":
        return None
    if torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return "the kernels need compute capability 8.0 or newer"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton needs a C compiler, which container images often lack.
        reason = f"Triton cannot start ({error})"
        warnings.warn(f"{reason}, so properly scores on the slower reference", stacklevel=2)
        return reason
    return None
