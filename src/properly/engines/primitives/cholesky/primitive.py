"""The squared Mahalanobis distance and log determinant: array API version and CPU kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from properly.arrays.host import allocate_aligned_array
from properly.arrays.libraries import Array, Namespace
from properly.engines import primitive
from properly.engines.primitive import ComputeFunction, Engine, HostArrays, HostResult, Primitive
from properly.engines.primitives.cholesky import cpu, reference

_MAX_VARIABLES = 96  # For larger matrices, the kernel overflows the cache and LAPACK is faster.
_OPERAND_NAMES, _RESULT_NAMES = ("observed", "loc", "matrix"), ("distance", "log_determinant")


@dataclass(frozen=True)
class QuadraticForm(Primitive):
    """Computes the squared Mahalanobis distance and the log determinant of the covariance.

    The operands are observations (..., D), means (..., D) and matrices (..., D, D), of one dtype.
    """

    is_factor: bool
    """Whether the matrices are Cholesky factors instead of covariances."""

    core_ndims = (1, 1, 2)
    # If the batch were split into chunks, each would factorise a broadcast matrix again.
    supports_chunking = False

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        return reference.compute_quadratic_form(xp, *operands, is_factor=self.is_factor)

    @override
    def estimate_case_elements(self, operands: Sequence[Array]) -> int:
        return int(operands[0].shape[-1] ** 2)

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if engine == "triton":
            return primitive.NO_GPU_KERNEL
        return primitive.NO_CPU_KERNEL if operands[0].shape[-1] > _MAX_VARIABLES else None

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        shape, dtype = self.get_case_shape(operands), operands[0].dtype

        def compute_outputs(operands: HostArrays) -> HostResult:
            outputs = {name: allocate_aligned_array(shape, dtype) for name in _RESULT_NAMES}
            inputs = dict(zip(_OPERAND_NAMES, operands, strict=True))
            cpu.run_kernel(self.is_factor, inputs | outputs, shape)
            return [*outputs.values()], True

        return compute_outputs

    @override
    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> primitive.Launch:
        shape, pairs = self.get_case_shape(operands), zip(_OPERAND_NAMES, gradients, strict=True)
        names = [*_OPERAND_NAMES, *(f"{name}_grad" for name in _RESULT_NAMES)]
        names += [f"{name}_gradient" for name, gradient in pairs if gradient is not None]

        def fill_gradients(arrays: HostArrays) -> None:
            cpu.run_kernel(self.is_factor, dict(zip(names, arrays, strict=True)), shape)

        return fill_gradients
