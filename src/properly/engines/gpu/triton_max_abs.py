"""A Triton kernel for each vector's maximum magnitude, used to detect NaN and scale distances."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from properly.engines.gpu.triton_addressing import (
    ceil_div,
    describe_operands,
    get_stride,
    launch_kernel,
    locate_cases,
    locate_elements,
    next_power_of_two,
)

_TILE_ELEMENTS, _MAX_STEPS = 1024, 16


@triton.jit
def _reduce_max_abs(
    vectors: tl.tuple,
    centres: tl.tuple,
    output: tl.tuple,
    shape: tl.tuple,
    vector_count: tl.tensor,
    length: tl.tensor,
    chunk_count: tl.tensor,
    step_count: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    chunk = program % chunk_count
    vector = program // chunk_count * block + tl.arange(0, block)[:, None]
    in_bounds, start = vector < vector_count, locate_cases(vectors, shape, vector)
    # For a float x, the bits of |x| as an integer sort like |x|, with NaN above infinity. So an
    # integer maximum propagates NaN.
    bits = tl.full([block, width], 0, tl.int32)
    for step in range(step_count):
        index = (chunk * step_count + step) * width + tl.arange(0, width)[None, :]
        mask = in_bounds & (index < length)
        values = tl.load(start + index * get_stride(vectors, -1), mask, 0.0).to(tl.float32)
        if centres is not None:
            pointers = locate_elements(centres, shape, vector, index)
            values -= tl.load(pointers, mask, 0.0).to(tl.float32)
        bits = tl.maximum(bits, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    maxima = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)
    tl.store(locate_elements(output, shape, vector, chunk), maxima, in_bounds)


def fill_max_abs(output: Tensor, vectors: Tensor, centres: Tensor | None = None) -> None:
    """Set `output` to max |vectors - centres| over the last axis. NaN propagates."""
    shape, vector_count, length = output.shape, output.numel(), vectors.shape[-1]
    # `locate_cases` costs more than a load, so each thread loads several elements per call to it.
    max_width = _TILE_ELEMENTS if vectors.stride(-1) == 1 else 32
    width = min(next_power_of_two(ceil_div(length, 4)), max_width)
    block, step_count = _TILE_ELEMENTS // width, min(_MAX_STEPS, ceil_div(length, width))
    chunk_count = ceil_div(length, width * step_count)
    maxima = output.new_empty((*shape, chunk_count)) if chunk_count > 1 else output[..., None]
    tensors = [(vectors, 1), (centres, 1), (maxima, 1)]
    axes, operands = describe_operands(shape, tensors, reorder=True)
    sizes = vector_count, length, chunk_count, step_count, width, block
    program_count = ceil_div(vector_count, block) * chunk_count
    launch_kernel(_reduce_max_abs, program_count, *operands, axes, *sizes)
    if chunk_count > 1:
        torch.amax(maxima, -1, out=output)
