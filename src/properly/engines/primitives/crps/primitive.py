"""`EnsembleCrps`, which exposes the NumPy, CPU kernel and GPU implementations of the CRPS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import allocate_aligned_array
from properly.arrays.libraries import Array, Namespace
from properly.arrays.operands import get_score_dtype
from properly.engines import policy, primitive
from properly.engines.cpu.launch_cache import wrap_with_output_allocation
from properly.engines.cpu.scheduler import Arrays
from properly.engines.primitive import ComputeFunction, Engine, EnsembleScore, HostArrays, Launch
from properly.engines.primitives.crps import cpu, fast_path, reference

_OPERAND_NAMES = ("members", "observed", "weights")
_GRADIENT_NAMES = ("member_gradient", "observed_gradient", "weight_gradient")

# `compute_small_crps` is faster than a kernel for at most `_MAX_FAST_PATH_ELEMENTS` elements, or
# fewer than `_MIN_KERNEL_CASES` forecasts.
_MAX_FAST_PATH_ELEMENTS, _MIN_KERNEL_CASES = 1024, 16
# Up to this many unweighted members, JAX's XLA compiler unrolls the CRPS and is about 4x as fast.
_MAX_XLA_UNROLLED_MEMBERS = 16
_MAX_GPU_MEMBERS = 4096  # A whole ensemble must fit in the registers of one GPU thread block.


def _to_array_dict(names: Sequence[str], arrays: HostArrays) -> Arrays:
    return {name: array for name, array in zip(names, arrays, strict=False) if array is not None}


@dataclass(frozen=True)
class EnsembleCrps(EnsembleScore):
    """The CRPS of m members: takes members (..., m), observed (...), weights (..., m) or None."""

    fair: float
    omit_missing: bool
    return_float32: bool = False
    """Whether to return float32 even if an operand makes the computation float64."""

    core_ndims = (1, 0, 1)
    operator_kinds: ClassVar = {"numba": "EnsembleCrps", "triton": "crps"}

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        members, observed, weights = operands[:3]
        score = reference.compute_crps(xp, members, observed, weights, self.fair, self.omit_missing)
        return [xp.astype(score, xp.float32) if self.return_float32 else score]

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if engine == "triton" and operands[2] is not None:
            return "the CRPS kernels take no member weights"
        if engine == "triton" and operands[0].shape[-1] > _MAX_GPU_MEMBERS:
            return "the CRPS kernels take at most 4,096 members"
        return super().get_unsupported_reason(engine, operands, needs_grad)

    def _supports_fast_path(self, operands: HostArrays) -> bool:
        members, observed, weights = operands[:3]
        if weights is not None or members.size > policy.JIT_MIN_ELEMENTS:
            return False
        is_one_to_one = members.shape[:-1] == observed.shape
        return is_one_to_one or self.estimate_cost(operands) <= policy.JIT_MIN_ELEMENTS

    def _allocate_score(self, operands: HostArrays) -> NDArray[np.floating]:
        dtype = np.dtype(np.float32 if self.return_float32 else get_score_dtype(np, operands))
        return allocate_aligned_array(self.get_case_shape(operands), dtype)

    @override
    def compute_with_numpy(self, operands: HostArrays) -> primitive.HostResult:
        if self._supports_fast_path(operands):
            score = fast_path.compute_small_crps(operands[0], operands[1], self.fair)
            if score is not None:
                return [score.astype(np.float32) if self.return_float32 else score], False

        def fill_chunk(chunk: Arrays) -> None:
            inputs = chunk["members"], chunk["observed"][..., 0], chunk.get("weights")
            options = self.fair, self.omit_missing
            chunk["score"][..., 0] = reference.compute_crps(np, *inputs, *options)

        score, dtype = self._allocate_score(operands), np.dtype(get_score_dtype(np, operands))
        arrays = _to_array_dict(_OPERAND_NAMES, operands) | {"score": score}
        cpu.run_numpy_worker(arrays, score.shape, dtype, fill_chunk, copy_count=24)
        return [score], True

    @override
    def fill_gradients_with_numpy(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> bool:
        members, observed, weights = operands[:3]
        if weights is not None:
            return False
        gradient = fast_path.compute_small_gradient(members, observed, grad_outputs[0], self.fair)
        if gradient is None:
            return False
        if gradients[0] is not None:
            gradients[0][...] = gradient
        if gradients[1] is not None:
            gradients[1][...] = -gradient.sum(-1)
        return True

    def _prepare_score_launch(self, operands: HostArrays) -> ComputeFunction:
        score, dtype = self._allocate_score(operands), np.dtype(get_score_dtype(np, operands))
        arrays = _to_array_dict(_OPERAND_NAMES, operands) | {"score": score}
        launch = cpu.prepare_launch(arrays, score.shape, dtype, self.fair, self.omit_missing)
        return wrap_with_output_allocation(launch, score.shape, score.dtype)

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        # `compute_small_crps` and `compute_crps_by_lookup` are faster than the kernel for some
        # shapes, but do not support all values. `compute_score` therefore tries them on each call,
        # and records its choice for `engine_of`.
        case_count = math.prod(self.get_case_shape(operands))
        is_reused = fast_path.is_ensemble_reused(operands[0], case_count)
        is_tiny = self._supports_fast_path(operands) and (
            operands[0].size <= _MAX_FAST_PATH_ELEMENTS or operands[1].size < _MIN_KERNEL_CASES
        )
        if not is_tiny and not is_reused:
            return self._prepare_score_launch(operands)
        run_kernel: ComputeFunction | None = None  # Prepared lazily, to avoid importing Numba.

        def compute_score(operands: HostArrays) -> primitive.HostResult:
            nonlocal run_kernel
            members, observed, weights = operands[:3]
            if is_tiny and not policy.get_forced_engine():
                score = fast_path.compute_small_crps(members, observed, self.fair)
                if score is not None:
                    policy.record_dispatch(self, operands, "reference", policy.SMALL_CALL_REASON)
                    return [score.astype(np.float32) if self.return_float32 else score], False
            if is_reused and fast_path.supports_lookup(members, observed):
                reason = "each ensemble is sorted once for many observations"
                policy.record_dispatch(self, operands, "numpy", reason)
                score, options = self._allocate_score(operands), (self.fair, self.omit_missing)
                fast_path.compute_crps_by_lookup(score, members, observed, weights, *options)
                return [score], True
            run_kernel = run_kernel or self._prepare_score_launch(operands)
            return run_kernel(operands)

        return compute_score

    @override
    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> Launch:
        arrays = _to_array_dict(_OPERAND_NAMES, operands) | {"grad_output": grad_outputs[0]}
        arrays |= _to_array_dict(_GRADIENT_NAMES, gradients)
        shape, dtype = grad_outputs[0].shape, np.dtype(get_score_dtype(np, operands))
        return cpu.prepare_launch(arrays, shape, dtype, self.fair, self.omit_missing)

    @override
    def is_faster_than_xla(self, operands: HostArrays, needs_grad: Sequence[bool]) -> bool:
        is_unrolled = operands[0].shape[-1] <= _MAX_XLA_UNROLLED_MEMBERS and operands[2] is None
        return self.estimate_cost(operands) > primitive.MIN_CALLBACK_COST * (
            4 if is_unrolled else 1
        )

    @override
    def fill_gpu_outputs(self, outputs: Sequence[Array], operands: Sequence[Array]) -> None:
        from properly.engines.primitives.crps import triton

        triton.run_kernel([*operands[:2], outputs[0]], self.fair, self.omit_missing)

    @override
    def fill_gpu_gradients(
        self,
        gradients: Sequence[Array],
        grad_output: Array,
        operands: Sequence[Array],
        residuals: Sequence[Array],
    ) -> None:
        from properly.engines.primitives.crps import triton

        triton.run_kernel([*operands[:2], grad_output, *gradients], self.fair, self.omit_missing)

    @override
    def serialise(self, engine: Engine) -> tuple[float, list[bool]]:
        if engine == "triton":
            return self.fair, [self.omit_missing]
        return self.fair, [self.omit_missing, self.return_float32]
