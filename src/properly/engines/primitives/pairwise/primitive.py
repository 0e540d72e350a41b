"""Connects the implementations of the energy, Gaussian and variogram scores to the dispatcher.

A member with weight 0 may contain NaN. Any other non-finite value makes the score of its case
non-finite, and the caller must pass a `grad_output` of 0 for that case.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from properly.arrays.host import to_float
from properly.arrays.libraries import Array, Namespace
from properly.arrays.operands import get_score_dtype
from properly.arrays.shapes import Shape
from properly.engines import primitive
from properly.engines.cpu.launch_cache import wrap_with_output_allocation
from properly.engines.primitive import ComputeFunction, Engine, EnsembleScore, HostArrays, Launch
from properly.engines.primitives.pairwise import cpu, reference
from properly.engines.primitives.pairwise.plan import PairwiseSpec

# Fewer forecasts leave SIMD lanes idle, so the kernel needs a larger input to be faster than JAX.
_MIN_VECTORISED_CASES = 8


@dataclass(frozen=True)
class _PairwiseScore(EnsembleScore):
    """A score whose first operands are members (..., m, D) and observations (..., D).

    m is the member count and D the variable count.
    """

    parameter: float
    """The energy score's `beta`, the Gaussian `bandwidth`, or the variogram score's `p`."""
    return_float32: bool = False
    """Whether to return float32 even if an operand makes the computation float64."""

    _compute_score: ClassVar[Callable[..., Array]]
    """The function in `reference.py` that computes this score."""

    @abstractmethod
    def _get_spec(self) -> PairwiseSpec: ...

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        dtype = get_score_dtype(xp, operands)
        if xp is np:
            floats = [None if a is None else to_float(a, np.dtype(dtype)) for a in operands]
            score = self._compute_score(np, floats, self.parameter)
            return [np.array(score, np.float32 if self.return_float32 else dtype)]
        floats = [None if a is None else xp.astype(a, dtype, copy=False) for a in operands]
        score = self._compute_score(xp, floats, self.parameter)
        return [xp.astype(score, xp.float32, copy=False) if self.return_float32 else score]

    @override
    def estimate_cost(self, operands: Sequence[Array]) -> int:
        point_count = operands[0].shape[-2 if self._get_spec().is_energy else -1]
        return super().estimate_cost(operands) * int(point_count)

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        spec, shape = self._get_spec(), self.get_case_shape(operands)
        dtype = np.dtype(np.float32 if self.return_float32 else get_score_dtype(np, operands))
        launch = cpu.prepare_launch(spec, operands, score=np.empty(shape, dtype))
        if not spec.is_energy or spec.exponent > 0.5:
            return wrap_with_output_allocation(launch, shape, dtype)

        # For an energy score with beta <= 1 (`spec.exponent` is beta / 2), the exact value is
        # non-negative, but rounding can make 0 slightly negative.
        def fill_non_negative_score(arrays: HostArrays) -> None:
            launch(arrays)
            np.abs(arrays[-1], out=arrays[-1])

        return wrap_with_output_allocation(fill_non_negative_score, shape, dtype)

    @override
    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> Launch:
        return cpu.prepare_launch(self._get_spec(), operands, grad_outputs, gradients)

    @override
    def is_faster_than_xla(self, operands: HostArrays, needs_grad: Sequence[bool]) -> bool:
        factor = 4 if math.prod(self.get_case_shape(operands)) < _MIN_VECTORISED_CASES else 1
        return self.estimate_cost(operands) > primitive.MIN_CALLBACK_COST * factor

    @override
    def get_gpu_residual_shapes(self, operands: Sequence[Array]) -> list[Shape]:
        from properly.engines.primitives.pairwise import triton

        shape = self.get_case_shape(operands)
        return triton.get_residual_shapes(self._get_spec(), shape, operands[0])

    @override
    def fill_gpu_outputs(self, outputs: Sequence[Array], operands: Sequence[Array]) -> None:
        from properly.engines.primitives.pairwise import triton

        triton.fill_outputs(self._get_spec(), outputs, operands)

    @override
    def fill_gpu_gradients(
        self,
        gradients: Sequence[Array],
        grad_output: Array,
        operands: Sequence[Array],
        residuals: Sequence[Array],
    ) -> None:
        from properly.engines.primitives.pairwise import triton

        triton.fill_gradients(self._get_spec(), gradients, grad_output, operands, residuals)

    @override
    def serialise(self, engine: Engine) -> tuple[float, list[bool]]:
        return self.parameter, [engine == "numba" and self.return_float32]


@dataclass(frozen=True)
class Energy(_PairwiseScore):
    """The energy score Σ_i a_i ‖x_i - y‖^beta - Σ_{i<j} b_i b_j ‖x_i - x_j‖^beta.

    The operands are members x, observations y, `error_weights` a and `pair_weights_sqrt` b.
    """

    core_ndims = (2, 1, 1, 1)
    operator_kinds: ClassVar = {"numba": "Energy", "triton": "energy"}
    _compute_score = staticmethod(reference.compute_energy_score)

    @override
    def _get_spec(self) -> PairwiseSpec:
        return PairwiseSpec(True, self.parameter / 2)


@dataclass(frozen=True)
class GaussianKernel(_PairwiseScore):
    """The Gaussian kernel score, with the same operands as `Energy`."""

    core_ndims = (2, 1, 1, 1)
    _compute_score = staticmethod(reference.compute_gaussian_score)

    @override
    def _get_spec(self) -> PairwiseSpec:
        return PairwiseSpec(True, 1, bandwidth=self.parameter)

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if engine == "triton":
            return primitive.NO_GPU_KERNEL
        return super().get_unsupported_reason(engine, operands, needs_grad)


@dataclass(frozen=True)
class Variogram(_PairwiseScore):
    """The variogram score of order `parameter`.

    The operands are members, observations, normalised member weights, and either None or a weight
    for each pair of variables.
    """

    core_ndims = (2, 1, 1, 2)
    operator_kinds: ClassVar = {"numba": "Variogram", "triton": "variogram"}
    _compute_score = staticmethod(reference.compute_variogram_score)

    @override
    def _get_spec(self) -> PairwiseSpec:
        return PairwiseSpec(False, self.parameter)

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if any(needs_grad[3:]):
            return "the kernels have no gradients by pair weights"
        # A single variable has no pairs, so the CPU kernel would not propagate a NaN to the score.
        if engine == "numba" and not any(needs_grad) and operands[0].shape[-1] == 1:
            return primitive.NO_CPU_KERNEL
        return super().get_unsupported_reason(engine, operands, needs_grad)
