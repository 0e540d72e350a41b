"""The CPU and GPU kernels as PyTorch custom operators, which `torch.compile` does not trace into.

Eager calls bypass the operators, which add overhead and import PyTorch's compiler on first use.
Elementwise formulas have no operator, so that `torch.compile` can fuse them with surrounding code.

Exported programs store the operators' schemas, so parameter names must not change. `upstream` is
the gradient of the output, `wanted` masks the operands that need a gradient, and `kept` holds the
tensors saved by the forward pass. `kind` names a `Primitive` subclass, and `number` and `flags` (on
a GPU, the one flag `omit`) are its options, as returned by `Primitive.serialise`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from properly.arrays.host import as_host_views
from properly.arrays.libraries import Array, is_dense_tensor
from properly.arrays.operands import get_score_dtype
from properly.arrays.torch_compat import is_functorch_or_forward_ad_active
from properly.engines.cpu.launch_cache import run_cpu_kernel
from properly.engines.frameworks import scatter_by_mask, select_by_mask, torch_autograd
from properly.engines.gpu import device, launch
from properly.engines.gpu.launch import MAX_OPERANDS
from properly.engines.primitive import Engine, Primitive, deserialise_primitive


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _supports_device(target: torch.device) -> bool:
    return device.get_unsupported_reason(target) is None


def has_operator(primitive: Primitive, operands: Sequence[Array], engine: Engine) -> bool:
    """Return whether `engine` has a PyTorch custom operator that supports this call."""
    if engine not in primitive.operator_kinds or is_functorch_or_forward_ad_active():
        return False
    if not all(operand is None or is_dense_tensor(operand) for operand in operands):
        return False
    if engine == "triton":
        is_supported = launch.get_unsupported_reason(primitive, operands) is None
        return is_supported and bool(_supports_device(operands[0].device))
    needs_grad = [operand is not None and operand.requires_grad for operand in operands]
    return primitive.get_unsupported_reason("numba", operands, needs_grad) is None


def call_operator(
    primitive: Primitive, operands: Sequence[Tensor | None], engine: Engine
) -> Tensor:
    """Return the output of `primitive`, computed by the PyTorch custom operator for `engine`."""
    kind, (number, flags) = primitive.operator_kinds[engine], primitive.serialise(engine)
    padded = [*operands, None, None, None][:MAX_OPERANDS]
    # On a GPU, pass `number` as a float: a CPU tensor would prevent CUDA graph capture.
    if engine == "triton":
        return compute_gpu_score(*padded, kind, number, flags[0])[0]  # type: ignore[no-any-return]
    # On the CPU, pass `number` as a tensor, so that `torch.compile` does not recompile for each
    # value.
    boxed = torch.ones((), dtype=torch.float64, device="cpu") * number
    return compute_score(*padded, boxed, kind, flags)  # type: ignore[no-any-return]


def _register_autograd(
    operator: Any,
    gradient_operator: Any,
    tensor_count: int,
    deserialise: Callable[..., Primitive],
    call_gradient_operator: Callable[..., list[Tensor]],
) -> None:
    """Register `gradient_operator` as the backward pass of `operator`.

    `operator` takes `tensor_count` tensors and then constants. `options` are all its arguments
    after the first `MAX_OPERANDS`, and `residuals` are all its outputs after the first. The
    backward pass calls `deserialise(*options)` and `call_gradient_operator(operands, options,
    residuals, grad_output, needs_grad)`.
    """

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor | list[Tensor]) -> None:
        residuals = output[1:] if isinstance(output, list) else []
        ctx.constants = inputs[tensor_count:]
        ctx.mark_non_differentiable(*residuals)
        ctx.save_for_backward(*inputs[:tensor_count], *residuals)

    def run_backward(ctx: Any, grads: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
        saved, needs_grad = ctx.saved_tensors, list(ctx.needs_input_grad[:MAX_OPERANDS])
        operands, residuals = saved[:MAX_OPERANDS], list(saved[tensor_count:])
        options = *saved[MAX_OPERANDS:tensor_count], *ctx.constants
        grad_output = grads[0] if isinstance(grads, list) else grads
        if torch.is_grad_enabled():  # Kernels have no second derivatives.
            gradients = torch_autograd.compute_reference_gradients(
                deserialise(*options), operands, [grad_output], needs_grad
            )
        else:
            needed = call_gradient_operator(operands, options, residuals, grad_output, needs_grad)
            gradients = scatter_by_mask(needed, needs_grad)
        return *gradients, *[None] * len(options)

    def allocate_gradients(*arguments: Any) -> list[Tensor]:
        needs_grad = arguments[-1]
        needed = select_by_mask(arguments[: len(needs_grad)], needs_grad)
        return [torch.empty_like(operand) for operand in needed]

    operator.register_autograd(run_backward, setup_context=save_inputs)
    gradient_operator.register_fake(allocate_gradients)


def _deserialise_cpu(number: Tensor, kind: str, flags: list[bool]) -> Primitive:
    return deserialise_primitive("numba", kind, number.item(), flags)


@torch.library.custom_op("properly::score", mutates_args=(), device_types="cpu")
def compute_score(
    members: Tensor,
    observed: Tensor,
    weights: Tensor | None,
    more_weights: Tensor | None,
    number: Tensor,
    kind: str,
    flags: list[bool],
) -> Tensor:
    """Run the CPU kernel of the `Primitive` named `kind`, with the options `number` and `flags`."""
    views = as_host_views([members, observed, weights, more_weights])
    outputs, _ = run_cpu_kernel(_deserialise_cpu(number, kind, flags), views)
    return torch.from_numpy(outputs[0])


@compute_score.register_fake
def _allocate_score(*arguments: Any) -> Tensor:
    *operands, _number, kind, flags = arguments
    # During tracing `_number` is a tensor with no data. It does not affect the shape, so pass 1.0.
    shape = deserialise_primitive("numba", kind, 1.0, flags).get_case_shape(operands)
    dtype = torch.float32 if flags[-1] else get_score_dtype(xp, operands)
    return operands[0].new_empty(shape, dtype=dtype)  # type: ignore[no-any-return]


@torch.library.custom_op("properly::score_backward", mutates_args=(), device_types="cpu")
def _compute_gradients(
    members: Tensor,
    observed: Tensor,
    weights: Tensor | None,
    more_weights: Tensor | None,
    number: Tensor,
    upstream: Tensor,
    kind: str,
    flags: list[bool],
    wanted: list[bool],
) -> list[Tensor]:
    primitive = _deserialise_cpu(number, kind, flags)
    operands = members, observed, weights, more_weights
    gradients = torch_autograd.compute_host_gradients(
        primitive, "numba", operands, [upstream], wanted
    )
    return [gradient for gradient in gradients or () if gradient is not None]


_register_autograd(
    compute_score,
    _compute_gradients,
    MAX_OPERANDS + 1,
    _deserialise_cpu,
    lambda operands, options, _, grad_output, needs_grad: _compute_gradients(
        *operands, options[0], grad_output, *options[1:], needs_grad
    ),
)


def _deserialise_gpu(kind: str, number: float, omit: bool) -> Primitive:
    return deserialise_primitive("triton", kind, number, [omit])


@torch.library.custom_op("properly::gpu_score", mutates_args=())
def compute_gpu_score(
    members: Tensor,
    observed: Tensor | None,
    weights: Tensor | None,
    more_weights: Tensor | None,
    kind: str,
    number: float,
    omit: bool,
) -> list[Tensor]:
    """Return the output of the GPU kernel, followed by the tensors saved for the backward pass."""
    operands = members, observed, weights, more_weights
    return launch.compute_outputs(_deserialise_gpu(kind, number, omit), operands)


@compute_gpu_score.register_fake
def _allocate_gpu_outputs(*arguments: Any) -> list[Tensor]:
    primitive = _deserialise_gpu(*arguments[MAX_OPERANDS:])
    return launch.allocate_outputs(primitive, arguments[: len(primitive.core_ndims)])


@torch.library.custom_op("properly::gpu_score_backward", mutates_args=())
def _compute_gpu_gradients(
    members: Tensor,
    observed: Tensor,
    weights: Tensor | None,
    more_weights: Tensor | None,
    kind: str,
    number: float,
    omit: bool,
    kept: list[Tensor],
    upstream: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    primitive = _deserialise_gpu(kind, number, omit)
    operands = members, observed, weights, more_weights
    gradients = launch.compute_gradients(primitive, kept, operands, [upstream], wanted)
    return [gradient for gradient in gradients if gradient is not None]


_register_autograd(
    compute_gpu_score,
    _compute_gpu_gradients,
    MAX_OPERANDS,
    _deserialise_gpu,
    lambda operands, options, residuals, grad_output, needs_grad: _compute_gpu_gradients(
        *operands, *options, residuals, grad_output, needs_grad[:2]
    ),
)
