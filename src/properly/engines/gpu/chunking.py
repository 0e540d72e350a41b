"""Runs `Primitive.compute_reference` on a GPU in chunks of forecasts, to bound temporary memory.

The backward pass recomputes each chunk, so the forward pass saves only the operands.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from properly.arrays.shapes import split_into_chunks
from properly.engines.primitive import Primitive

type _Operands = Sequence[Tensor | None]
type _Index = tuple[slice | EllipsisType, ...]

_CHUNK_ELEMENTS = 1 << 22


def should_chunk(primitive: Primitive, operands: _Operands) -> bool:
    """Return whether `primitive` supports chunking and the call is larger than one chunk."""
    if not primitive.supports_chunking:
        return False
    case_count = math.prod(primitive.get_case_shape(operands))
    return case_count * primitive.estimate_case_elements(operands) > _CHUNK_ELEMENTS


def _iterate_chunks(
    primitive: Primitive, operands: _Operands
) -> Iterator[tuple[_Index, list[_Index]]]:
    """For each chunk, yield (index into the outputs, list of indices into the operands)."""
    max_cases = max(1, _CHUNK_ELEMENTS // primitive.estimate_case_elements(operands))
    for chunk in split_into_chunks(primitive.get_case_shape(operands), max_cases):
        indices: list[_Index] = []
        for operand, core_ndim in zip(operands, primitive.core_ndims, strict=True):
            lengths = () if operand is None else operand.shape[: operand.ndim - core_ndim]
            axes = zip(chunk[len(chunk) - len(lengths) :], lengths, strict=True)
            indices.append((*[slice(None) if length == 1 else span for span, length in axes], ...))
        yield (*chunk, ...), indices


def _slice_operands(operands: _Operands, indices: Sequence[_Index]) -> list[Any]:
    pairs = zip(operands, indices, strict=True)
    return [None if operand is None else operand.detach()[index] for operand, index in pairs]


def compute_outputs(primitive: Primitive, operands: _Operands) -> list[Tensor]:
    """Return the outputs of `primitive.compute_reference`, run in chunks and without autograd."""
    outputs: list[Tensor] = []
    for chunk, indices in _iterate_chunks(primitive, operands):
        parts = primitive.compute_reference(xp, _slice_operands(operands, indices))
        outputs = outputs or [part.new_empty(primitive.get_case_shape(operands)) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[chunk] = part
    return outputs


def compute_gradients(
    primitive: Primitive,
    differentiate: Callable[..., _Operands],
    operands: _Operands,
    grad_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> _Operands:
    """Accumulate `differentiate(primitive, operands, grad_outputs, needs_grad)` over the chunks."""
    case_count = math.prod(primitive.get_case_shape(operands))
    totals: dict[int, Tensor] = {}
    for position, operand in enumerate(operands):
        if operand is not None and needs_grad[position]:
            # A broadcast operand's gradient is summed over chunks, so use at least float32.
            case_shape = operand.shape[: operand.ndim - primitive.core_ndims[position]]
            is_broadcast = math.prod(case_shape) < case_count
            dtype = torch.promote_types(operand.dtype, torch.float32) if is_broadcast else None
            totals[position] = torch.zeros_like(operand, dtype=dtype)
    for chunk, indices in _iterate_chunks(primitive, operands):
        inputs = _slice_operands(operands, indices)
        for position, total in totals.items():
            inputs[position] = inputs[position].to(total.dtype).requires_grad_()
        parts = differentiate(primitive, inputs, [grad[chunk] for grad in grad_outputs], needs_grad)
        for position, total in totals.items():
            total[indices[position]].add_(parts[position])  # type: ignore[arg-type]
    return [totals.get(position) for position in range(len(operands))]
