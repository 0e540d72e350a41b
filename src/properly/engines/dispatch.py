"""Runs a computation (`Primitive`) on any library's arrays, by a kernel or array API calls."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from properly.arrays.host import as_host_views
from properly.arrays.libraries import Array, Namespace, is_jax, is_on_host, is_tensor
from properly.arrays.operands import PromotedOperands
from properly.engines.cpu.launch_cache import get_launch_cache_entry, run_cpu_kernel
from properly.engines.policy import get_forced_engine, select_engine
from properly.engines.primitive import Engine, HostArrays, HostResult, Primitive

type _Result = tuple[Sequence[Array], bool]


def run_primitive(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array]
) -> Sequence[Array]:
    """Return the outputs of `primitive`. Each operand is an array of the library `xp`, or None.

    With eager CPU tensors, operands that need no gradient may also be NumPy arrays.
    """
    if xp is np:
        return _dispatch_numpy_arrays(primitive, operands)[0][0]
    return run_with_nan_flag(primitive, xp, operands)[0]


def run_with_nan_flag(primitive: Primitive, xp: Namespace, operands: Sequence[Array]) -> _Result:
    """Return `(outputs, may_have_nan)`, where `outputs` is the result of `run_primitive`."""
    if xp is np:
        return _dispatch_numpy_arrays(primitive, operands)[0]
    arrays = [array for array in operands if array is not None and type(array) is not np.ndarray]
    if is_tensor(arrays[0]):
        if xp.compiler.is_compiling():
            return _dispatch_compiled_tensors(primitive, xp, operands, arrays), True
        return _dispatch_eager_tensors(primitive, xp, operands, arrays)
    if is_jax(arrays[0]):
        return _dispatch_jax_arrays(primitive, xp, operands, arrays)
    select_engine(primitive, operands, "host", "this array library has no kernels")
    return primitive.compute_reference(xp, operands), True


def run_composite(
    function: Callable[[PromotedOperands], Array], operands: PromotedOperands
) -> Array:
    """Return `function(operands)`, where `function` combines several `run_primitive` calls.

    If the operands are eager CPU tensors that need no gradient, `function` receives NumPy views of
    them, because NumPy has less overhead per operation than PyTorch.
    """
    xp, arrays, *bits = operands
    if xp is np or not is_tensor(operands.template) or xp.compiler.is_compiling():
        return function(operands)
    tensors = [*arrays.values()]
    if not _import_torch_autograd().can_run_in_numpy(tensors) or get_forced_engine() == "reference":
        return function(operands)
    views = dict(zip(arrays, as_host_views(tensors), strict=True))
    return xp.from_numpy(np.asarray(function(PromotedOperands(np, views, *bits))))


def _dispatch_numpy_arrays(primitive: Primitive, operands: HostArrays) -> tuple[HostResult, Engine]:
    entry = get_launch_cache_entry(primitive, operands)
    engine, _ = select_engine(primitive, operands, "host", None, entry)
    if engine == "reference":
        return primitive.compute_with_numpy(operands), engine
    if entry.launch is None:
        return run_cpu_kernel(primitive, operands), engine
    return entry.launch(operands), engine


@functools.cache  # Caching saves the microsecond that an import statement costs per call.
def _import_torch_autograd() -> ModuleType:
    from properly.engines.frameworks import torch_autograd

    return torch_autograd


def _dispatch_eager_tensors(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array], tensors: Sequence[Array]
) -> _Result:
    autograd, reason = _import_torch_autograd(), None
    if not autograd.is_eager(tensors):
        reason = "the tensors are traced, sparse, float8 or of a subclass"
    elif autograd.device.is_on_device(tensors):
        return _dispatch_device_tensors(primitive, autograd.to_tensors(operands)), True
    elif get_forced_engine() != "reference":
        (arrays, may_have_nan), engine = _dispatch_numpy_arrays(primitive, as_host_views(operands))
        outputs, backward = [*map(xp.from_numpy, arrays)], autograd.compute_host_gradients
        outputs = autograd.attach_to_graph(outputs, primitive, operands, backward, engine)
        return outputs, may_have_nan
    select_engine(primitive, operands, "host", reason)
    return primitive.compute_reference(xp, autograd.to_tensors(operands)), True


def _dispatch_device_tensors(primitive: Primitive, operands: Sequence[Array]) -> Sequence[Array]:
    from properly.engines.frameworks import torch_autograd
    from properly.engines.gpu import device, launch

    reason = launch.get_unsupported_reason(primitive, operands)
    reason = reason or device.get_unsupported_reason(operands[0].device)
    if select_engine(primitive, operands, "gpu", reason)[0] == "triton":
        return torch_autograd.run_gpu_kernel(primitive, operands)
    # `torch.utils.checkpoint` reruns the call on a thread that ignores the engine forced by
    # `use_engine`, so the rerun may use a Triton kernel. Both runs must save the same tensors for
    # the backward pass, and `must_chunk` makes this run save only the operands, as a kernel does.
    return torch_autograd.run_device_reference(primitive, operands, must_chunk=reason is None)


def _dispatch_compiled_tensors(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array], tensors: Sequence[Array]
) -> Sequence[Array]:
    # `torch.compile` can trace this form of import even if the module is not yet loaded.
    import properly.engines.frameworks.torch_ops as torch_ops
    import properly.engines.gpu.device as device

    # Do not call `select_engine`: `torch.compile` cannot trace the context variables that it reads.
    engine: Engine = "triton" if device.is_on_device(tensors) else "numba"
    if torch_ops.has_operator(primitive, operands, engine):
        return [torch_ops.call_operator(primitive, operands, engine)]
    return primitive.compute_reference(xp, operands)


def _dispatch_jax_arrays(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array], arrays: Sequence[Array]
) -> _Result:
    if get_forced_engine() != "reference" and all(is_on_host(array) for array in arrays):
        (outputs, may_have_nan), _ = _dispatch_numpy_arrays(primitive, as_host_views(operands))
        device = next((array.device for array in arrays if array.committed), None)
        return [sys.modules["jax"].device_put(output, device) for output in outputs], may_have_nan
    from properly.engines.frameworks import jax

    engine, _ = select_engine(primitive, operands, "jax", jax.get_unsupported_reason(arrays))
    run = jax.run_reference if engine == "reference" else jax.bind_primitive
    return run(primitive, xp, operands), True
