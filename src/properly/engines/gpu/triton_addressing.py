"""Addressing and launch helpers for Triton kernels on tensors of any shape and strides.

As in a NumPy gufunc, a tensor has leading *case* axes, which index forecasts, and trailing *core*
axes. A kernel identifies a case by a flat index, and receives the case axes' lengths as `shape`,
fastest-varying first. It receives each tensor as an *operand*: the tuple (pointer, *case strides,
*core strides).

Triton passes an integer as int32 if it fits, and as a constant if it is 1. To avoid overflow, every
product in an offset must therefore have a factor that is already int64.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from properly.arrays.shapes import Shape

type Operand = tuple[Any, ...] | None

THREADS_PER_PROGRAM = 128
"""The GPU threads per Triton program (thread block): the default of 4 warps of 32 threads."""


def describe_operands(
    case_shape: Shape, tensors: Sequence[tuple[Tensor | None, int]], *, reorder: bool = False
) -> tuple[Shape, list[Operand]]:
    """Return kernel arguments: the merged `case_shape`, and `(tensor, *strides)` for each tensor.

    `tensors` holds pairs (tensor, n), where all but the last n axes of the tensor broadcast to
    `case_shape`. The axes of `case_shape` are listed fastest-varying first: in reversed C order or,
    with `reorder`, in the memory order of the first tensor. Adjacent axes are merged if every
    tensor's strides allow it.
    """
    strides = [
        tensor.expand((*case_shape, *tensor.shape[tensor.ndim - core_ndim :])).stride()
        for tensor, core_ndim in tensors
        if tensor is not None
    ]
    axes = [axis for axis in reversed(range(len(case_shape))) if case_shape[axis] != 1]
    if reorder:
        axes.sort(key=lambda axis: strides[0][axis] or math.inf)
    lengths: list[int] = []
    merged_axes: list[int] = []
    for axis in axes:
        if merged_axes and all(s[axis] == s[merged_axes[-1]] * lengths[-1] for s in strides):
            lengths[-1] *= case_shape[axis]
        else:
            lengths.append(case_shape[axis])
            merged_axes.append(axis)
    merged = ((*([s[axis] for axis in merged_axes] or [0]), *s[len(case_shape) :]) for s in strides)
    operands = [None if tensor is None else (tensor, *next(merged)) for tensor, _ in tensors]
    return tuple(lengths) or (1,), operands


def launch_kernel(kernel: Any, program_count: int, *arguments: Any, **constants: object) -> None:
    """Run `program_count` instances of `kernel` on the device of the tensor `arguments[0][0]`.

    The kernel runs on that device's current stream. The grid is one-dimensional, because CUDA
    limits the other axes to 65,535 instances. Triton 3.9 warns unless `enable_fp_fusion` is passed
    explicitly.
    """
    with torch.cuda.device_of(arguments[0][0]):
        kernel[(program_count,)](*arguments, **constants, enable_fp_fusion=True)


def ceil_div(length: int, block: int) -> int:
    """Return `length / block`, rounded up."""
    return -(-length // block)


def next_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


@triton.jit
def get_lane_indices(block: tl.constexpr) -> tl.tensor:
    """Return the int64 indices of the `block` items that this kernel instance processes."""
    return tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)


@triton.jit
def locate_cases(operand: tl.tuple, shape: tl.tuple, case: tl.tensor) -> tl.tensor:
    """Return the pointer into `operand` for each flat index in `case`.

    `operand` is (pointer, *strides), and `shape` lists its leading axes, fastest-varying first.
    """
    pointers = operand[0]
    for axis in tl.static_range(len(shape) - 1):
        pointers += case % shape[axis] * operand[axis + 1]
        case = case // shape[axis]
    return pointers + case * operand[len(shape)]


@triton.jit
def get_stride(operand: tl.tuple, axis: tl.constexpr) -> tl.tensor:
    """Return the stride along the negative `axis`, from `operand`, a tuple (pointer, *strides)."""
    return tl.cast(operand[len(operand) + axis], tl.int64)


@triton.jit
def locate_elements(
    operand: tl.tuple, shape: tl.tuple, case: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """Return pointers to `operand[case, index]`, where `case` is a flat index into `shape`."""
    return locate_cases(operand, shape, case) + index * get_stride(operand, -1)
