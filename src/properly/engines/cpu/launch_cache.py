"""Per-process caches of compiled kernels, prepared launches and scratch memory.

A *launch* is a function that runs a kernel on arrays of fixed dtypes, shapes and strides. Preparing
a launch takes longer than running it on a few thousand elements, so launches are cached by the
computation (a `Primitive`) and by each array's dtype, shape and strides.
"""

from __future__ import annotations

import functools
import logging  # noqa: F401
import math
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import allocate_aligned_array
from properly.arrays.shapes import Shape
from properly.engines.cpu.plans import Kernel, KernelPlan
from properly.engines.cpu.threads import run_with_deferred_interrupts
from properly.engines.primitive import ComputeFunction, HostArrays, HostResult, Launch, Primitive

_MAX_ENTRIES = 2048
_MIN_ALIGNED_BYTES = 1 << 15  # Aligning a smaller output costs more time than it saves.
_MAX_POOLED_BYTES = 1 << 15

_kernels: dict[KernelPlan, Kernel] = {}
_compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked during compilation would inherit Numba's locks with no thread to release them,
    # so a fork waits for `_compile_lock`. The compiler writes log messages, so that wait must
    # precede the fork hook of `logging`, which takes the logging lock. Hooks run in reverse order
    # of registration, so this module imports `logging` before it registers this hook.
    os.register_at_fork(
        before=_compile_lock.acquire,
        after_in_parent=_compile_lock.release,
        after_in_child=_compile_lock.release,
    )


def _call_compiler[Result](function: Callable[[ModuleType], Result]) -> Result:
    """Import `cpu.compiler` and return `function(compiler)`, both while holding `_compile_lock`."""

    def call_with_lock() -> Result:
        with _compile_lock:
            from properly.engines.cpu import compiler

            return function(compiler)

    # Defer Ctrl-C: LLVM calls back into Python, where KeyboardInterrupt is printed and ignored.
    return run_with_deferred_interrupts(call_with_lock)


@functools.cache
def get_vector_bytes() -> int:
    """Return the size in bytes of the SIMD vectors that kernels use on this CPU."""
    return int(_call_compiler(lambda compiler: compiler.detect_vector_bytes()))


def get_kernel(plan: KernelPlan) -> Kernel:
    """Return the kernel with the compile-time parameters `plan`, built or loaded on first use."""

    def load_kernel(compiler: ModuleType) -> Kernel:
        return _kernels.get(plan) or _kernels.setdefault(plan, compiler.compile_kernel(plan))

    return _kernels.get(plan) or _call_compiler(load_kernel)


def has_loaded_kernel() -> bool:
    """Return whether this process has compiled a kernel or loaded one from disk."""
    return bool(_kernels)


class LaunchCacheEntry:
    """The cached cost estimate and kernel call for one `Primitive` and one layout of its arrays.

    A layout is each array's dtype, shape and strides. An entry must not reference the arrays
    themselves, which would keep them alive.
    """

    cost: int | None = None
    warmup_key = 0
    launch: Any = None
    """The function that runs the kernel, or None until it has been prepared.

    If set by `run_cpu_kernel`, it maps operands to `(outputs, may_have_nan)`. Otherwise it takes
    one list of inputs and outputs, and fills the outputs in place.
    """


@functools.lru_cache(_MAX_ENTRIES)
def _get_entry(*_signature: Hashable) -> LaunchCacheEntry:
    return LaunchCacheEntry()


def get_launch_cache_entry(
    key: Hashable, arrays: Iterable[NDArray[Any] | None]
) -> LaunchCacheEntry:
    """Return the cache entry for `key` and each array's type, dtype, shape and strides."""
    signature: tuple[Any, ...] = (key,)
    for array in arrays:
        signature += (
            (None,) if array is None else (type(array), array.dtype, array.shape, array.strides)
        )
    return _get_entry(*signature)


def run_cpu_kernel(primitive: Primitive, operands: HostArrays) -> HostResult:
    """Return `(outputs, may_have_nan)` from the CPU kernel, or from NumPy if none applies."""
    entry = get_launch_cache_entry(primitive, operands)
    if entry.launch is None:
        if primitive.get_unsupported_reason("numba", operands):
            return primitive.compute_with_numpy(operands)
        entry.launch = primitive.prepare_cpu_kernel(operands)
    return entry.launch(operands)  # type: ignore[no-any-return]


def run_cpu_gradients(
    primitive: Primitive, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
) -> bool:
    """Fill the `gradients` that are not None. Return False if no CPU kernel supports the call."""
    arrays = [*operands, *grad_outputs, *gradients]
    entry = get_launch_cache_entry(primitive, arrays)
    if entry.launch is None:
        needs_grad = [gradient is not None for gradient in gradients]
        if primitive.get_unsupported_reason("numba", operands, needs_grad):
            return False
        entry.launch = primitive.prepare_cpu_gradients(operands, grad_outputs, gradients)
    entry.launch([array for array in arrays if array is not None])
    return True


@dataclass(frozen=True)
class CachedLauncher:
    """Runs a kernel on a `chunk`, which is a dict of named input and output arrays.

    `prepare(chunk, *options)` must return the function that runs the kernel. It is called once for
    each combination of dtypes, shapes and strides.
    """

    prepare: Callable[..., Launch]
    options: tuple[Hashable, ...]

    def __call__(self, chunk: dict[str, NDArray[Any]]) -> bool | None:
        """Fill the output arrays in `chunk`. A result of True means that an output contains NaN."""
        entry = get_launch_cache_entry((self.prepare, self.options, *chunk), chunk.values())
        if entry.launch is None:
            entry.launch = self.prepare(chunk, *self.options)
        return entry.launch([*chunk.values()])  # type: ignore[no-any-return]


def make_allocator(shape: Shape, dtype: np.dtype[Any]) -> Callable[[], NDArray[Any]]:
    """Return a function that allocates an output array, aligned to a cache line if it is large."""
    is_small = math.prod(shape) * dtype.itemsize < _MIN_ALIGNED_BYTES
    return functools.partial(np.empty if is_small else allocate_aligned_array, shape, dtype)


def wrap_with_output_allocation(
    launch: Launch, shape: Shape, dtype: np.dtype[Any]
) -> ComputeFunction:
    """Return a function that allocates an output array and calls `launch([*operands, output])`."""
    allocate = make_allocator(shape, dtype)

    def compute_output(operands: HostArrays) -> HostResult:
        output = allocate()
        launch([array for array in (*operands, output) if array is not None])
        return [output], True

    return compute_output


class WorkspacePool:
    """Thread-safe allocator of scratch arrays, one for each of `shapes`.

    One released list of arrays is kept for reuse, if its total size is at most `_MAX_POOLED_BYTES`.
    """

    def __init__(self, dtype: np.dtype[Any], *shapes: Shape) -> None:
        self._dtype, self._shapes = dtype, shapes
        is_small = sum(map(math.prod, shapes)) * dtype.itemsize <= _MAX_POOLED_BYTES
        self._idle: deque[list[NDArray[Any]]] = deque(maxlen=int(is_small))
        self.release_buffers = self._idle.append

    def acquire_buffers(self) -> list[NDArray[Any]]:
        """Return one array per shape, for exclusive use until passed to `release_buffers`."""
        try:
            return self._idle.pop()
        except IndexError:
            return [allocate_aligned_array(shape, self._dtype) for shape in self._shapes]


get_workspace_pool = functools.lru_cache(256)(WorkspacePool)
"""Return the cached `WorkspacePool` for the arguments `(dtype, *shapes)`."""


def make_argument_getter(
    chunk_names: Iterable[str], names: Iterable[str]
) -> Callable[[Sequence[Any]], Any]:
    """Return a function that maps `items` to `[items[chunk_names.index(n)] for n in names]`.

    For several `names`, the function returns a tuple.
    """
    first, *others = map([*chunk_names].index, names)
    return operator.itemgetter(first if others else slice(first, first + 1), *others)


def check_kernel_arguments(are_valid: bool) -> None:
    """Raise unless `are_valid`. Use it to validate shapes, since kernels have no bounds checks."""
    if not are_valid:
        raise RuntimeError("inconsistent kernel arguments; this is a bug in properly")
