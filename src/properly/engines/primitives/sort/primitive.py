"""`sort_members` and `compute_order_statistics`, for NumPy, PyTorch and JAX arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import NDArray

from properly.arrays import libraries
from properly.arrays.host import as_host_view, from_host, to_float
from properly.arrays.libraries import Array, Namespace, is_masked, is_tensor, take_along_axis
from properly.arrays.operands import get_float_bits, to_common_namespace
from properly.engines import dispatch
from properly.engines.cpu.scheduler import Arrays, ChunkWorker, run_in_chunks
from properly.engines.primitive import (
    ComputeFunction,
    Engine,
    HostArrays,
    HostResult,
    Launch,
    Primitive,
)
from properly.engines.primitives.sort import cpu
from properly.engines.primitives.sort.cpu_numpy import argsort_rows

_KERNEL_DTYPES = (np.float32, np.float64)


def _scatter_gradient_to_original_order(chunk: Arrays) -> None:
    members = np.ascontiguousarray(chunk["members"])
    order = argsort_rows(members.reshape(-1, members.shape[-1]), 1)
    gradient = np.empty_like(members)
    gradient.reshape(-1)[order] = chunk["grad_output"].reshape(order.shape)
    chunk["gradient"][...] = gradient


def _fill_sort_gradient(arrays: Sequence[NDArray[np.floating]]) -> None:
    named = dict(zip(("members", "grad_output", "gradient"), arrays, strict=True))
    worker = ChunkWorker(_scatter_gradient_to_original_order, copy_count=6)
    run_in_chunks(named, ["gradient"], arrays[0].shape[:-1], arrays[0].dtype, worker)


@dataclass(frozen=True)
class Sort(Primitive):
    """Sorts an array along the last axis, with NaN last.

    On a CPU, this avoids PyTorch's and JAX's sorts, about 10 and 100 times slower than NumPy's.
    """

    core_ndims = (1,)
    is_auxiliary = True
    supports_chunking = False

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        return [xp.sort(operands[0], axis=-1, stable=False)]

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        is_supported = engine == "numba" and operands[0].dtype in _KERNEL_DTYPES
        return None if is_supported else super().get_unsupported_reason(engine, operands)

    @override
    def compute_with_numpy(self, operands: HostArrays) -> HostResult:
        result = np.array(operands[0], order="C")  # NumPy sorts strided rows several times slower.
        result.sort()
        return [result], True

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        return cpu.prepare_sort(np.asarray(operands[0]))

    @override
    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> Launch:
        return _fill_sort_gradient


@dataclass(frozen=True)
class OrderStatistics(Primitive):
    """Computes `sort(members)[..., rank]` for each of `ranks`, with no gradient."""

    ranks: tuple[int, ...]

    core_ndims = (1,)
    is_auxiliary = True

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        ordered = sort_members(operands[0], None)[0]
        if not get_float_bits(ordered):
            return [ordered[..., rank] for rank in self.ranks]
        last = ordered[..., -1]
        return [xp.where(xp.isnan(last), last, ordered[..., rank]) for rank in self.ranks]

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        is_supported = engine == "numba" and operands[0].dtype in _KERNEL_DTYPES
        if is_supported and not any(needs_grad) and cpu.should_use_selection(operands[0]):
            return None
        return super().get_unsupported_reason(engine, operands)

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        return lambda operands: (cpu.select_ranks(np.asarray(operands[0]), self.ranks), True)


_SORT = Sort()


def has_derivatives(array: Array) -> bool:
    """Return whether reverse-mode or forward-mode derivatives may flow through `array`."""
    if not is_tensor(array):
        return not isinstance(array, np.ndarray)
    from properly.engines.frameworks.torch_autograd import is_eager

    return bool(array.requires_grad) or not is_eager([array])


def _fill_masked_with_nan(array: Array) -> Array:
    if not is_masked(array):
        return array
    return to_float(array, array.dtype if get_float_bits(array) else np.dtype(float))


def sort_members(members: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """Sort `members` along the last axis with missing values last, and reorder `weights` alike."""
    members = _fill_masked_with_nan(members)
    if weights is not None:
        xp, arrays = to_common_namespace({"members": members, "weights": weights})
        members, weights = arrays["members"], _fill_masked_with_nan(arrays["weights"])
        order = xp.argsort(members, axis=-1, stable=False)
        weights = xp.broadcast_to(weights, members.shape)
        return take_along_axis(xp, members, order), take_along_axis(xp, weights, order)
    xp = libraries.get_namespace(members)
    # Bypass `dispatch.run_primitive` for 16-bit floats, which it would widen, and for tensors with
    # derivatives: `torch.sort` saves the permutation, so its own gradient is already cheap.
    if is_tensor(members):
        use_native_sort = members.itemsize <= 2 or has_derivatives(members)
    else:
        use_native_sort = libraries.is_jax(members) and get_float_bits(members) < 32
    if use_native_sort:
        return _SORT.compute_reference(xp, [members])[0], None
    return dispatch.run_primitive(_SORT, xp, [members])[0], None


def compute_order_statistics(members: Array, ranks: Sequence[int]) -> Sequence[Array]:
    """Return `sort(members)[..., rank]` for each of `ranks`, with no gradient.

    Every result is NaN for an ensemble that has a NaN or masked member.
    """
    primitive, members = OrderStatistics(tuple(ranks)), libraries.stop_gradient(members)
    is_host_float = libraries.is_on_host(members) and get_float_bits(members) in (32, 64)
    if is_host_float and not is_masked(members):
        outputs = dispatch.run_primitive(primitive, np, [as_host_view(members)])
        return [from_host(output, members) for output in outputs]
    return primitive.compute_reference(libraries.get_namespace(members), [members])
