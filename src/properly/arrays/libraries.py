"""Detection of array libraries, and the operations that need different code for each library.

PyTorch and JAX are looked up in `sys.modules`, since a library that is not loaded has no arrays.
"""

import sys
from typing import Any

import numpy as np

from properly.arrays.torch_compat import is_traced_tensor

type Array = Any
"""An array of NumPy, PyTorch, JAX or another library that follows the array API standard."""

type Namespace = Any

# Predicates such as `is_tensor` test for these types first, to avoid a `sys.modules` lookup.
_COMMON_TYPES = (np.ndarray, type(None), float)
_MAX_UNROLLED_LENGTH = 16


def is_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor."""
    if type(value) in _COMMON_TYPES:
        return False
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    """Whether `value` is a JAX array, concrete or traced."""
    if type(value) in _COMMON_TYPES:
        return False
    # `isinstance(value, jax.Array)` would call a C++ metaclass that `torch.compile` cannot trace.
    is_concrete = issubclass(type(value), getattr(sys.modules.get("jax"), "Array", ()))
    return is_concrete or isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_masked(value: object) -> bool:
    """Whether `value` is a NumPy masked array."""
    if type(value) in _COMMON_TYPES:
        return False
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def get_namespace(array: Array) -> Namespace:
    """Return the array API namespace of an array."""
    if isinstance(array, np.ndarray):
        return np
    if is_tensor(array):
        import array_api_compat.torch

        return array_api_compat.torch
    return array.__array_namespace__()


def get_device(array: Array) -> Any:
    """Return the device of `array`, or None for JAX, which chooses devices itself."""
    return None if is_jax(array) else array.device


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing, in which case Python numbers may be symbolic too."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def is_traced(array: Array) -> bool:
    """Whether `array` is a placeholder without readable values, as under `jit` or `vmap`."""
    if is_tensor(array):
        return is_traced_tensor(array)
    return isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_dense_tensor(tensor: Array) -> bool:
    """Whether `tensor` is a plain strided `Tensor` or `Parameter` that compiled code can read.

    Other subclasses, which may override operations, and 8-bit float dtypes give False.
    """
    torch, cls = sys.modules["torch"], type(tensor)
    is_dense = (cls is torch.Tensor or cls is torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(is_dense and not (tensor.itemsize == 1 and tensor.is_floating_point()))


def is_dense_cpu_tensor(tensor: Array) -> bool:
    """Whether `tensor` is on the CPU and satisfies `is_dense_tensor`."""
    return bool(is_dense_tensor(tensor) and tensor.is_cpu)


def is_on_host(array: Array) -> bool:
    """Whether `array` is in CPU memory and not traced, so that NumPy can view it."""
    if type(array) is np.ndarray:
        return True
    if is_tensor(array):
        return not is_traced_tensor(array) and is_dense_cpu_tensor(array)
    if not is_jax(array):
        return isinstance(array, (np.ndarray, np.generic))
    return not is_traced(array) and [device.platform for device in array.devices()] == ["cpu"]


def stop_gradient(array: Array) -> Array:
    """Return `array` detached from automatic differentiation."""
    if type(array) in _COMMON_TYPES:
        return array
    if is_tensor(array):
        return array.detach()
    return sys.modules["jax"].lax.stop_gradient(array) if is_jax(array) else array


def take_along_axis(xp: Namespace, array: Array, indices: Array, axis: int = -1) -> Array:
    """Return `xp.take_along_axis(array, indices, axis)`, for non-negative `indices`."""
    if not is_tensor(array):
        return xp.take_along_axis(array, indices, axis=axis)
    # `torch.take_along_dim` would turn symbolic sizes into constants under `torch.export`.
    array, indices = array.movedim(axis, -1), indices.movedim(axis, -1)
    shape = xp.broadcast_arrays(array[..., :1], indices[..., :1])[0].shape[:-1]
    return array.expand(*shape, -1).gather(-1, indices.expand(*shape, -1)).movedim(-1, axis)


def should_unroll(values: Array) -> bool:
    """Whether `values` is a JAX array whose last axis is short enough for an unrolled loop."""
    return is_jax(values) and 0 < values.shape[-1] <= _MAX_UNROLLED_LENGTH


def _compute_cumsum_with_initial(xp: Namespace, values: Array) -> Array:
    if is_tensor(values):  # array_api_compat's `cumulative_sum` makes `torch.compile` warn.
        return xp.nn.functional.pad(values.cumsum(-1), (1, 0))
    return xp.cumulative_sum(values, axis=-1, include_initial=True)


def exclusive_cumsum(xp: Namespace, values: Array) -> Array:
    """Return `result[..., i] = sum(values[..., :i])`.

    The rounding error of each addition is summed separately and added back, so the error of the
    result does not grow with the length of the axis.
    """
    sums = _compute_cumsum_with_initial(xp, values)
    rounding_errors = values - (sums[..., 1:] - sums[..., :-1])
    return (sums + _compute_cumsum_with_initial(xp, rounding_errors))[..., :-1]


def cumulative_max(xp: Namespace, values: Array) -> Array:
    """Return `result[..., i] = max(values[..., : i + 1])`, which the array API standard lacks."""
    if xp is np:
        return np.maximum.accumulate(values, axis=-1)
    if is_tensor(values):
        return values.cummax(-1).values
    offset = 1
    while offset < values.shape[-1]:
        shifted = xp.concat([values[..., :offset], values[..., :-offset]], axis=-1)
        values = xp.maximum(values, shifted)
        offset *= 2
    return values


def exclusive_cumsum_reversed(xp: Namespace, values: Array) -> Array:
    """Return `result[..., i] = sum(values[..., i + 1 :])`."""
    return xp.flip(exclusive_cumsum(xp, xp.flip(values, axis=-1)), axis=-1)


def sum_last_axis(xp: Namespace, values: Array, unrolled: bool) -> Array:
    """Return `sum(values, axis=-1, keepdims=True)`; if `unrolled`, by adding slices in a loop."""
    if unrolled:
        # XLA, the compiler of JAX, fuses elementwise additions with adjacent operations, but does
        # not fuse a reduction.
        return xp.expand_dims(sum(xp.unstack(values, axis=-1)), axis=-1)
    if xp is np:  # NumPy uses accurate pairwise summation only along a contiguous axis.
        values = np.ascontiguousarray(values)
    return xp.sum(values, axis=-1, keepdims=True)
