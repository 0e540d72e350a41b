"""Selects the Triton CRPS kernel by the number of members, and launches it."""

from collections.abc import Sequence

from torch import Tensor

from properly.engines.gpu.triton_addressing import (
    THREADS_PER_PROGRAM,
    ceil_div,
    describe_operands,
    launch_kernel,
    next_power_of_two,
)
from properly.engines.primitives.crps import triton_registers, triton_sorted

_MAX_REGISTER_MEMBERS = 64
_SORT_TILE_ELEMENTS = 1024
_SORT_ELEMENTS_PER_WARP = 256


def _select_layout(strides: Sequence[tuple[int, ...]], member_count: int) -> int:
    """Return STRIDED, UNIT_STRIDE or CONTIGUOUS for the `strides` of the per-member tensors."""
    if member_count == 1 or strides[0][-1] != 1:
        return int(triton_registers.STRIDED.value)
    if all(operand_strides == (member_count, 1) for operand_strides in strides):
        return int(triton_registers.CONTIGUOUS.value)
    return int(triton_registers.UNIT_STRIDE.value)


def run_kernel(tensors: Sequence[Tensor], fair: float, omit: bool) -> None:
    """Fill the outputs in `tensors`, by launching the score kernel or the gradient kernel.

    `tensors` is (members, observed, score), or (members, observed, grad_output, member_gradient,
    observed_gradient). A gradient that is not needed is None.
    """
    member_count, case_count = tensors[0].shape[-1], tensors[2].numel()
    with_core_ndims = list(zip(tensors, (1, 0, 0, 1, 0), strict=False))
    shape, operands = describe_operands(tensors[2].shape, with_core_ndims, reorder=True)
    module = triton_registers if member_count <= _MAX_REGISTER_MEMBERS else triton_sorted
    kernel = module.fill_scores if len(tensors) == 3 else module.fill_gradients
    width = next_power_of_two(member_count)
    shared = *operands, shape, case_count, fair, member_count
    if module is triton_registers:
        # With few members, each thread scores up to four forecasts, so that its loads overlap and
        # hide memory latency.
        block = THREADS_PER_PROGRAM * min(4, max(1, 16 // width))
        per_member = operands[0], *operands[3:4]
        layout = _select_layout([operand[1:] for operand in per_member if operand], member_count)
        launch_kernel(kernel, ceil_div(case_count, block), *shared, omit, layout, block)
    else:
        block = max(1, _SORT_TILE_ELEMENTS // width)
        arguments = *shared, 1 if omit else member_count, width, block
        warp_count = block * width // _SORT_ELEMENTS_PER_WARP
        launch_kernel(kernel, ceil_div(case_count, block), *arguments, num_warps=warp_count)
