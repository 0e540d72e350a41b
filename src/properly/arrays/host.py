"""NumPy views of arrays in host (CPU) memory, float conversion, and seeding of generators."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from properly.arrays.libraries import Array, get_device, get_namespace, is_masked, is_tensor
from properly.arrays.torch_compat import materialise_tensor, to_numpy_view

_CACHE_LINE_BYTES = 64
_MIN_ALIGNED_BYTES = 1024
_MAX_ARGMIN_ELEMENTS = 4096
# Combined with each seed, so that draws are independent of data generated from the same seed.
_STREAM_ID = int.from_bytes(b"properly")

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""A structured dtype for bfloat16, which NumPy lacks: the upper 16 bits of a float32."""


def allocate_aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialised array, aligned to a cache line if it has `_MIN_ALIGNED_BYTES`.

    Smaller arrays are not aligned. Aligned SIMD loads and stores are faster, and JAX can use
    aligned memory without a copy.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    # This is faster than `buffer.ctypes.data`.
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return np.ndarray(shape, dtype, buffer, -address % _CACHE_LINE_BYTES)


def as_host_view(array: Array) -> NDArray[Any]:
    """Return a NumPy array that shares memory with the CPU array `array`, if possible."""
    if type(array) is np.ndarray:
        return array
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):  # `is_tensor`, inlined for speed.
        return cast("NDArray[Any]", np.asanyarray(array))
    tensor = materialise_tensor(array.detach() if array.requires_grad else array)
    if tensor.dtype is torch.bfloat16:
        return to_numpy_view(tensor.view(torch.int16)).view(BFLOAT16)
    return to_numpy_view(tensor)


def as_host_views(arrays: Iterable[Array]) -> list[Any]:
    """Return `as_host_view` of each of `arrays`. An item that is None stays None."""
    return [None if array is None else as_host_view(array) for array in arrays]


def compute_min_max(array: NDArray[Any]) -> tuple[float, float]:
    """Return the minimum and maximum of `array` as Python numbers, or NaNs if it has a NaN.

    `array` must not be a masked array.
    """
    if array.size <= _MAX_ARGMIN_ELEMENTS:  # The call overhead of `min` is 5x that of `argmin`.
        return array.item(array.argmin()), array.item(array.argmax())
    return array.min().item(), array.max().item()


def to_float(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert `array` to the float `dtype`, with NaN for masked values. Copy only if necessary."""
    if type(array) is np.ndarray and array.dtype == dtype:
        return array
    if array.dtype == BFLOAT16:
        array = np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    values = np.asarray(array, dtype)
    return np.where(np.ma.getmask(array), np.nan, values) if is_masked(array) else values


def store_floats(destination: NDArray[Any], values: NDArray[Any]) -> None:
    """Write `values` to `destination`, of any float dtype, rounding half to even."""
    if destination.dtype == BFLOAT16:
        rounded = np.where(np.isnan(values), np.nan, values).astype(np.float32, copy=False)
        bits = rounded.view(np.uint32)
        destination.view(np.uint16)[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:
        destination[...] = values


def to_host(array: Array) -> NDArray[Any]:
    """Return the values of `array` as NumPy floats, copying them from its device if necessary."""
    view = as_host_view(array.detach().cpu() if is_tensor(array) else array)
    is_single_or_wider = view.dtype.kind == "f" and view.itemsize > 2
    return to_float(view, view.dtype if is_single_or_wider else np.dtype(float))


def from_host(values: NDArray[Any], like: Array) -> Array:
    """Convert `values` to the library and device of `like`, as float32 on Apple's MPS devices."""
    if isinstance(like, (np.ndarray, np.generic)):
        return values
    needs_float32 = is_tensor(like) and like.device.type == "mps"
    values = values.astype(np.float32) if needs_float32 else values
    return get_namespace(like).asarray(values, device=get_device(like))


@functools.cache  # The class is defined lazily, so `import properly` does not load `numpy.random`.
def _make_entropy_source() -> Any:
    class SystemEntropy(np.random.bit_generator.ISeedSequence):
        """Supplies seeds from the operating system, avoiding the slow hashing of `SeedSequence`."""

        def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[Any]:
            return np.frombuffer(os.urandom(n_words * np.dtype(dtype).itemsize), dtype)

    return SystemEntropy()


def create_generator(seed: int | None) -> "np.random.Generator":
    """Return a NumPy generator for `seed`. If `seed` is None, the operating system seeds it."""
    if seed is None:
        return np.random.Generator(np.random.PCG64(_make_entropy_source()))
    return np.random.default_rng([_STREAM_ID, seed])
