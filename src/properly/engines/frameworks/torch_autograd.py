"""Runs kernels on eager PyTorch tensors, and connects their outputs to the autograd graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor, strided

from properly.arrays.host import as_host_views
from properly.arrays.libraries import Array, is_dense_tensor
from properly.arrays.torch_compat import is_batched_or_dual, is_graph_retained, is_traced_tensor
from properly.engines.cpu.launch_cache import run_cpu_gradients
from properly.engines.frameworks import scatter_by_mask, select_by_mask
from properly.engines.gpu import chunking, device, launch
from properly.engines.primitive import Engine, Primitive

type Operands = Sequence[Tensor | None]

_HUGE_PAGE_BYTES = 1 << 21
_HOST_FLOAT_DTYPES = (torch.float32, torch.float64)


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Return whether all `tensors` are dense and not under tracing, `vmap` or forward autodiff."""
    if is_traced_tensor(tensors[0]):
        return False
    for tensor in tensors:
        # Skip the call to `is_dense_tensor` for an ordinary tensor, which saves about 1 µs.
        is_common = type(tensor) is Tensor and tensor.itemsize > 1 and tensor.layout is strided
        if not is_common and not is_dense_tensor(tensor):
            return False
    return not is_batched_or_dual(*tensors)


def can_run_in_numpy(tensors: Sequence[Tensor]) -> bool:
    """Return whether all `tensors` are eager float32/float64 CPU tensors needing no gradient."""
    is_grad_enabled = torch.is_grad_enabled()
    for tensor in tensors:
        if (is_grad_enabled and tensor.requires_grad) or tensor.dtype not in _HOST_FLOAT_DTYPES:
            return False
    return is_eager(tensors) and not device.is_on_device(tensors)


def to_tensors(operands: Sequence[Array]) -> Operands:
    """Return `operands` with any NumPy arrays copied to CPU tensors."""
    return [torch.tensor(a, device="cpu") if type(a) is np.ndarray else a for a in operands]


def _allocate_tensor_like(tensor: Tensor) -> Tensor:
    """Like `torch.empty_like`, but large tensors use NumPy's huge pages, for fewer page faults."""
    if tensor.nbytes < _HUGE_PAGE_BYTES:
        return torch.empty_like(tensor)
    storage = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).untyped_storage()
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides)


def compute_host_gradients(
    primitive: Primitive,
    engine: Engine,
    operands: Operands,
    grad_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> Operands | None:
    """Return the gradients of CPU `operands` where `needs_grad`, computed without autograd.

    Return None if `engine` has no gradient implementation for `primitive`.
    """
    gradients = [
        _allocate_tensor_like(operand) if is_needed and operand is not None else None
        for operand, is_needed in zip(operands, needs_grad, strict=True)
    ]
    views = as_host_views(operands), as_host_views(grad_outputs), as_host_views(gradients)
    if engine == "numba":
        return gradients if run_cpu_gradients(primitive, *views) else None
    return gradients if primitive.fill_gradients_with_numpy(*views) else None


def compute_reference_gradients(
    primitive: Primitive,
    operands: Operands,
    grad_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> Operands:
    """Return the gradients of `primitive.compute_reference` where `needs_grad`, using autograd.

    If `torch.is_grad_enabled()`, the gradients are themselves differentiable.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating by new views gives partial derivatives, even if one operand was computed
        # from another.
        views = [None if operand is None else operand.view_as(operand) for operand in operands]
        outputs = primitive.compute_reference(xp, views)
    is_differentiable = [output.requires_grad for output in outputs]
    gradients = torch.autograd.grad(
        select_by_mask(outputs, is_differentiable),
        [view for view in select_by_mask(views, needs_grad) if view is not None],
        select_by_mask(grad_outputs, is_differentiable),
        create_graph=create_graph,
        materialize_grads=True,
    )
    return scatter_by_mask(gradients, needs_grad)


class _PrimitiveFunction(torch.autograd.Function):
    """An autograd node whose `forward` returns precomputed outputs. See `attach_to_graph`."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        # Save only the operands: `torch.utils.checkpoint` requires a rerun to save the same
        # tensors, even if only one of the two runs uses a kernel.
        ctx.save_for_backward(*tensors)
        outputs, ctx.primitive, ctx.differentiate, ctx.constants = call
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs_grad, gradients = [*ctx.saved_tensors], ctx.needs_input_grad[1:], None
        for index, constant in ctx.constants:
            operands[index] = constant
        if not torch.is_grad_enabled() and is_eager(grad_outputs):
            gradients = ctx.differentiate(operands, grad_outputs, needs_grad)
        # Free the GPU tensors that `ctx.differentiate` references. Otherwise they would stay
        # allocated for as long as the caller keeps the loss, for example for logging.
        if not is_graph_retained():
            ctx.differentiate = None
        gradients = gradients or compute_reference_gradients(
            ctx.primitive, to_tensors(operands), grad_outputs, needs_grad
        )
        return None, *gradients


def attach_to_graph(
    outputs: Sequence[Tensor],
    primitive: Primitive,
    operands: Sequence[Array],
    compute_gradients: Callable[..., Operands | None],
    state: object,
) -> Sequence[Tensor]:
    """Give `outputs` a `grad_fn` if an operand needs a gradient. NumPy operands are constants.

    The backward pass calls `compute_gradients(primitive, state, operands, grad_outputs,
    needs_grad)`, and falls back to `compute_reference_gradients` if the result is None.
    """
    tensors, constants, needs_grad = [*operands], [], False
    for index, operand in enumerate(operands if torch.is_grad_enabled() else ()):
        if type(operand) is np.ndarray:
            constants.append((index, operand))
            tensors[index] = None
        elif operand is not None and operand.requires_grad:
            needs_grad = True
    if not needs_grad:
        return outputs
    differentiate = partial(compute_gradients, primitive, state)
    return _PrimitiveFunction.apply((outputs, primitive, differentiate, constants), *tensors)  # type: ignore[no-any-return]


def run_gpu_kernel(primitive: Primitive, operands: Operands) -> Sequence[Tensor]:
    """Run the Triton kernel of `primitive`, and attach its output to the autograd graph."""
    with torch.no_grad():
        output, *residuals = launch.compute_outputs(primitive, operands)
    return attach_to_graph([output], primitive, operands, launch.compute_gradients, residuals)


def run_device_reference(
    primitive: Primitive, operands: Operands, must_chunk: bool
) -> Sequence[Tensor]:
    """Return the outputs of `compute_reference`, in chunks if `must_chunk` or the call is large."""
    if not must_chunk and not chunking.should_chunk(primitive, operands):
        return primitive.compute_reference(xp, operands)
    with torch.no_grad():
        outputs = chunking.compute_outputs(primitive, operands)
    return attach_to_graph(
        outputs, primitive, operands, chunking.compute_gradients, compute_reference_gradients
    )
