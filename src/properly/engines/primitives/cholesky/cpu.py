"""Runs the CPU kernel for the Mahalanobis distance and log determinant of a batch of matrices."""

import functools
from typing import NamedTuple

import numpy as np

from properly.arrays.host import allocate_aligned_array
from properly.arrays.shapes import Shape
from properly.engines.cpu import launch_cache
from properly.engines.cpu.plans import KernelSource, Layout, get_layout, load_source
from properly.engines.cpu.scheduler import Arrays, ChunkWorker, run_in_chunks

_CORE_NDIMS = {"matrix": 2, "observed": 1, "loc": 1}


class CholeskyPlan(NamedTuple):
    """The compile-time parameters of the kernel. If `is_factor`, its input is a Cholesky factor."""

    itemsize: int
    lanes: int
    is_factor: bool
    layouts: tuple[tuple[str, Layout], ...]
    """The name and layout of each array argument, inputs first."""


@load_source.register
def _load_source(plan: CholeskyPlan) -> KernelSource:
    from properly.engines.primitives.cholesky.cpu_kernel import emit_kernel

    layouts = dict(plan.layouts)
    inputs = [name for name in layouts if not _is_output(name)]
    outputs = [*filter(_is_output, layouts), "scratch"]
    return KernelSource(functools.partial(emit_kernel, plan.is_factor, layouts), inputs, outputs)


def _is_output(name: str) -> bool:
    return name in ("distance", "log_determinant") or name.endswith("_gradient")


def _get_core_shape(name: str, variable_count: int) -> Shape:
    """Return the shape of one batch element of the array `name`, left-padded with 1s to 2-D."""
    ndim = _CORE_NDIMS.get(name.removesuffix("_gradient"), 0)
    return (1,) * (2 - ndim) + (variable_count,) * ndim


def _launch_kernel(is_factor: bool, arrays: Arrays) -> None:
    (case_count, _, size), dtype = arrays["matrix"].shape, arrays["matrix"].dtype
    lanes = launch_cache.get_vector_bytes() // dtype.itemsize
    if case_count < lanes:
        padded = {name: array[np.arange(lanes) % case_count] for name, array in arrays.items()}
        _launch_kernel(is_factor, padded)
        for name in filter(_is_output, arrays):
            arrays[name][...] = padded[name][:case_count]
        return
    launch_cache.check_kernel_arguments(
        all(
            array.shape == (case_count, *_get_core_shape(name, size)) and array.dtype == dtype
            for name, array in arrays.items()
        )
    )
    names = sorted(arrays, key=_is_output)
    layouts = tuple((name, get_layout(arrays[name], case_axis=0)) for name in names)
    # `scratch` holds the Cholesky factor and the inverse matrix, each with two extra rows for
    # temporary vectors.
    scratch = allocate_aligned_array((2, size + 2, (size | 1) * lanes), dtype)
    kernel = launch_cache.get_kernel(CholeskyPlan(dtype.itemsize, lanes, is_factor, layouts))
    kernel((*(arrays[name] for name in names), scratch))


def run_kernel(is_factor: bool, arrays: Arrays, shape: Shape) -> None:
    """Fill the outputs in `arrays`, whose leading axes broadcast to the batch shape `shape`.

    The inputs are "observed", "loc" and "matrix", and the outputs "distance" and "log_determinant".
    For gradients, add the inputs "distance_grad" and "log_determinant_grad"; the outputs are then
    any of "observed_gradient", "loc_gradient" and "matrix_gradient".
    """
    size, dtype = arrays["observed"].shape[-1], arrays["observed"].dtype
    worker = ChunkWorker(
        functools.partial(_launch_kernel, is_factor),
        core_ndim=2,
        case_multiple=launch_cache.get_vector_bytes() // dtype.itemsize,
        case_cost=size * (size + 8) // (4 if arrays["matrix"].ndim == 2 else 1),
        supports_broadcast_scalars=True,
    )
    expanded = {
        name: array[(..., *(None if n == 1 else slice(None) for n in _get_core_shape(name, 2)))]
        for name, array in arrays.items()
    }
    run_in_chunks(expanded, [*filter(_is_output, arrays)], shape, dtype, worker)
