"""Wrappers of PyTorch's private API, which no other module uses.

A private function is used only if it has no public equivalent, or if a comment states how much time
it saves. PyTorch is not imported here, so functions that take no tensor check whether it is loaded.
tests/arrays/test_torch_compat.py tests these wrappers.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributions import Categorical, Multinomial, MultivariateNormal, OneHotCategorical

TRANSFORM_METHODS = ("_call", "_inverse")
"""The methods in which a `torch.distributions.Transform` defines its mapping and the inverse."""


def is_dynamo_compiling() -> bool:
    """Whether `torch.compile` is tracing bytecode, during which JAX must not be called."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def is_functorch_active() -> bool:
    """Whether the caller is inside a `torch.func` transform, such as `grad` or `vmap`."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch._C._are_functorch_transforms_active())


def is_functorch_or_forward_ad_active() -> bool:
    """Whether the caller is inside a `torch.func` transform or `forward_ad.dual_level`."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_traced_tensor(tensor: "Tensor") -> bool:
    """Whether `tensor` has no readable values, or PyTorch is tracing or transforming the caller."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()  # 0.3 µs faster than `torch.jit.is_tracing`.
        or tensor.is_meta
    )


def is_batched_or_dual(*tensors: "Tensor") -> bool:
    """Whether any of `tensors` has a forward-mode derivative or a hidden batch dimension.

    `torch.autograd.grad(..., is_grads_batched=True)` adds such a dimension.
    """
    torch = sys.modules["torch"]
    forward_ad = torch.autograd.forward_ad
    for tensor in tensors:
        if torch._C._functorch.is_legacy_batchedtensor(tensor) or (
            forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
        ):
            return True
    return False


def is_torch_reusing_constants() -> bool:
    """Whether the caller runs under `torch.vmap`, `export`, `jit.trace` or `make_fx`.

    These run the Python code once, so a NumPy random draw would be reused as a constant. The result
    is False under `torch.compile`, which calls a NumPy generator outside its compiled graph.
    """
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_dynamo_compiling():
        return False
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True
    native = torch._C
    proxy_key = native._TorchDispatchModeKey.PROXY  # `make_fx` traces in this dispatch mode.
    if native._len_torch_dispatch_stack() and native._get_dispatch_mode(proxy_key):
        return True
    transforms = native._functorch.get_interpreter_stack() or ()
    return any(entry.key() == native._functorch.TransformType.Vmap for entry in transforms)


def is_graph_retained() -> bool:
    """Whether the running backward pass was started with `retain_graph=True`."""
    return bool(sys.modules["torch"]._C._autograd._get_current_graph_task_keep_graph())


def break_graph(message: str) -> None:
    """End the graph that `torch.compile` is tracing, or raise `message` if `fullgraph=True`."""
    sys.modules["torch"]._dynamo.graph_break(msg=message)


def materialise_tensor(tensor: "Tensor") -> "Tensor":
    """Return `tensor`, or a copy if PyTorch has not written its values to memory.

    PyTorch omits the write for lazily negated views, and for the zero gradients of some operations.
    """
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


class _DLPackExporter:
    """An adapter through which `np.from_dlpack` reads `capsule`, an exported tensor's memory."""

    __slots__ = ("capsule",)
    capsule: object

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def to_numpy_view(tensor: "Tensor") -> NDArray[Any]:
    """Return a writable NumPy view of a detached CPU tensor from `materialise_tensor`.

    This takes 1.6 µs, whereas `np.from_dlpack(tensor)` takes 6.2 µs. `tensor.numpy()` would make
    the tensor permanently non-resizable, and `torch.utils.dlpack.to_dlpack` gives a read-only view.
    """
    exporter = _DLPackExporter()
    exporter.capsule = sys.modules["torch"]._C._to_dlpack_versioned(tensor)
    return np.from_dlpack(exporter)


def get_inner_categorical(distribution: "Multinomial | OneHotCategorical") -> "Categorical":
    """Return the `Categorical` inside `distribution`.

    Only that object records whether the constructor received `probs` or `logits`.
    """
    return distribution._categorical


def get_unbroadcast_cholesky(distribution: "MultivariateNormal") -> "Tensor":
    """Return `distribution.scale_tril` without broadcasting it to the batch shape."""
    return distribution._unbroadcasted_scale_tril
