"""The steps that all Triton kernel calls share: support checks, allocation and gradient sums.

No Triton kernel uses atomics or a matrix product, so results are deterministic and never rounded to
the reduced-precision TF32 format. No value is read back to the host, so every call can be captured
in a CUDA graph.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from properly.arrays.libraries import Array
from properly.arrays.torch_compat import materialise_tensor
from properly.engines.primitive import Primitive

MAX_OPERANDS = 4
"""The number of tensors that the PyTorch operators take: members, observed and two weights."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def get_unsupported_reason(primitive: Primitive, operands: Sequence[Array]) -> str | None:
    """Return why the Triton kernels cannot compute a call and its gradients, or None."""
    if reason := primitive.get_unsupported_reason("triton", operands):
        return reason
    if len(operands) > MAX_OPERANDS:
        return f"the kernels take at most {MAX_OPERANDS} operands"
    if any(operand is not None and operand.dtype not in _DTYPES for operand in operands):
        return "the kernels take only float16, bfloat16 and float32"
    if not torch.is_grad_enabled():
        return None
    if any(weights is not None and weights.requires_grad for weights in operands[2:]):
        return "the kernels have no gradients by weights"
    if operands[0].requires_grad:
        ensemble_count = math.prod(operands[0].shape[: operands[0].ndim - primitive.core_ndims[0]])
        if ensemble_count != math.prod(primitive.get_case_shape(operands)):
            return "the kernels have no gradients by members that several cases share"
    return None


def _materialise_tensors(tensors: Sequence[Tensor | None]) -> list[Array]:
    return [None if tensor is None else materialise_tensor(tensor) for tensor in tensors]


def allocate_outputs(primitive: Primitive, operands: Sequence[Array]) -> list[Tensor]:
    """Allocate the output, followed by the tensors that are saved for the backward pass."""
    shapes = [primitive.get_case_shape(operands), *primitive.get_gpu_residual_shapes(operands)]
    return [operands[0].new_empty(shape, dtype=torch.float32) for shape in shapes]


def compute_outputs(primitive: Primitive, operands: Sequence[Array]) -> list[Tensor]:
    """Run the Triton kernel. Return its output, then the tensors saved for the backward pass.

    Items of `operands` after the first `len(primitive.core_ndims)` are ignored.
    """
    operands = operands[: len(primitive.core_ndims)]
    outputs = allocate_outputs(primitive, operands)
    if outputs[0].numel():
        primitive.fill_gpu_outputs(outputs, _materialise_tensors(operands))
    return outputs


def compute_gradients(
    primitive: Primitive,
    residuals: Sequence[Tensor],
    operands: Sequence[Array],
    grad_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each operand where `needs_grad`, and None elsewhere.

    A gradient has the strides of its operand. `residuals` are the tensors that `compute_outputs`
    saved.
    """
    gradients = [
        torch.empty_like(operands[i]) if need else None for i, need in enumerate(needs_grad)
    ]
    if not grad_outputs[0].numel():
        return [None if gradient is None else gradient.zero_() for gradient in gradients]
    grad_output, *operands = _materialise_tensors([grad_outputs[0], *operands])
    # The kernels write the gradient of the observations (operand 1) in float32, once per forecast.
    # If that operand is broadcast or has another dtype, write to a temporary tensor first.
    observed_gradient = per_case = gradients[1]
    if observed_gradient is not None:
        core_shape = observed_gradient.shape[observed_gradient.ndim - primitive.core_ndims[1] :]
        shape = (*grad_output.shape, *core_shape)
        if observed_gradient.shape != shape or observed_gradient.dtype != torch.float32:
            per_case = grad_output.new_empty(shape)
    primitive.fill_gpu_gradients([gradients[0], per_case], grad_output, operands, residuals)
    if observed_gradient is not None and per_case is not None and per_case is not observed_gradient:
        observed_gradient.copy_(per_case.sum_to_size(observed_gradient.shape))
    return gradients
