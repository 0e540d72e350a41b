"""`evaluate_formula`, which runs a formula (see `engines.ir`) on arrays or as a compiled kernel."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self, override

import numpy as np

from properly.arrays.host import to_float
from properly.arrays.libraries import Array, Namespace, is_jax, stop_gradient
from properly.arrays.operands import PromotedOperands, get_float_dtype, get_widest_float
from properly.arrays.shapes import Shape, get_broadcast_shape
from properly.engines import dispatch, primitive
from properly.engines.cpu.launch_cache import make_allocator
from properly.engines.cpu.scheduler import Arrays, ChunkWorker, prepare_chunked_launch
from properly.engines.ir.array_evaluator import ArrayEvaluator
from properly.engines.ir.ops import Kind, Operations, Value
from properly.engines.policy import JIT_MIN_ELEMENTS
from properly.engines.primitive import ComputeFunction, Engine, HostArrays, HostResult, Primitive
from properly.engines.primitives.formula import cpu

# Up to these sizes, JAX's compiler (XLA) unrolls the members and vectorises across forecasts.
_MAX_XLA_UNROLLED_MEMBERS, _MAX_XLA_UNROLLED_INSTRUCTIONS = 8, 40
_DTYPES = {bits: np.dtype(f"float{bits}") for bits in (32, 64)}


@dataclass(frozen=True)
class Formula(Primitive):
    """Calls `formula(ops, **operands)`. The operands in `per_member` end with a member axis."""

    formula: Callable[..., Value]
    operand_names: tuple[str, ...]
    per_member: tuple[str, ...]
    compute_bits: int
    result_bits: int

    is_auxiliary = True  # `engine_of` reports a formula only if no other `Primitive` runs.

    @property
    @override
    def core_ndims(self) -> tuple[int, ...]:
        return tuple([int(name in self.per_member) for name in self.operand_names])

    @cached_property
    def _traced(self) -> cpu.TracedFormula | None:
        """The formula's instruction list, or None if it cannot compile. Caching skips a hash."""
        return cpu.trace_formula(self.formula, self.operand_names, self.per_member)

    def _trace_gradients(self, needs_grad: Sequence[bool]) -> cpu.TracedFormula | None:
        """Trace the gradients flagged in `needs_grad`, or the formula itself if none is flagged."""
        names = [name for name, need in zip(self.operand_names, needs_grad, strict=False) if need]
        if not names:
            return self._traced
        return cpu.trace_formula(self.formula, self.operand_names, self.per_member, tuple(names))

    def _get_shape_and_member_count(self, operands: Sequence[Array]) -> tuple[Shape, int]:
        """Return the broadcast shape without the member axis, and that axis's length (or 1)."""
        shapes, member_count = [], 1
        for name, operand in zip(self.operand_names, operands, strict=True):
            shape = operand.shape
            if name in self.per_member:
                shape, member_count = shape[:-1], shape[-1]
            shapes.append(tuple(shape))
        return get_broadcast_shape(shapes), member_count

    def _add_member_axes(self, operands: Sequence[Array]) -> dict[str, Array]:
        pairs = zip(self.operand_names, operands, strict=True)
        return {name: a if name in self.per_member else a[..., None] for name, a in pairs}

    def _apply_formula(self, xp: Namespace, arrays: dict[str, Array]) -> list[Array]:
        template = arrays[self.operand_names[0]]
        traced = self._traced if self.per_member and is_jax(template) else None
        ops = ArrayEvaluator(xp, template, may_unroll=traced is not None and traced.can_unroll)
        result = self.formula(ops, **arrays)
        return [*result] if isinstance(result, tuple) else [result]

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        shape, _ = self._get_shape_and_member_count(operands)
        compute_dtype = get_float_dtype(xp, self.compute_bits)
        result_dtype = get_float_dtype(xp, self.result_bits)
        arrays = [a if a.dtype == compute_dtype else xp.astype(a, compute_dtype) for a in operands]
        if self.per_member:
            outputs = [a[..., 0] for a in self._apply_formula(xp, self._add_member_axes(arrays))]
        else:
            outputs = self._apply_formula(xp, dict(zip(self.operand_names, arrays, strict=True)))
        return [
            a
            if a.dtype == result_dtype and a.ndim == len(shape) and tuple(a.shape) == shape
            else xp.astype(xp.broadcast_to(a, shape), result_dtype)
            for a in outputs
        ]

    @override
    def estimate_case_elements(self, operands: Sequence[Array]) -> int:
        member_count = self._get_shape_and_member_count(operands)[1]
        return self._traced.estimate_case_cost(member_count) if self._traced else member_count

    @override
    def estimate_cost(self, operands: Sequence[Array]) -> int:
        shape, member_count = self._get_shape_and_member_count(operands)
        workload = self._traced.estimate_workload(member_count) if self._traced else member_count
        return math.prod(shape) * workload

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if engine == "triton":
            return primitive.NO_GPU_KERNEL
        if self._trace_gradients(needs_grad) is None:
            return "no CPU kernel exists for this formula, which runs only on arrays"
        return (
            primitive.NO_CPU_KERNEL if 0 in self._get_shape_and_member_count(operands)[0] else None
        )

    def _prepare_outputs(
        self, operands: HostArrays, output_names: Sequence[str], worker: ChunkWorker
    ) -> ComputeFunction:
        """Return a function that allocates the outputs and has `worker` fill them in chunks."""
        shape, _ = self._get_shape_and_member_count(operands)
        result_dtype = np.dtype(get_float_dtype(np, self.result_bits))
        allocators = [make_allocator(shape, result_dtype)] * len(output_names)
        arrays = self._add_member_axes(operands)
        arrays |= dict.fromkeys(output_names, np.empty((*shape, 1), result_dtype))
        launch = prepare_chunked_launch(
            arrays, output_names, shape, _DTYPES[self.compute_bits], worker
        )

        def compute_outputs(operands: HostArrays) -> HostResult:
            outputs = [*map(operator.call, allocators)]
            return outputs, bool(launch([*operands, *outputs]))

        return compute_outputs

    @override
    def compute_with_numpy(self, operands: HostArrays) -> HostResult:
        if self.estimate_cost(operands) <= JIT_MIN_ELEMENTS:
            dtype = _DTYPES[self.compute_bits]
            with np.errstate(all="ignore"):
                outputs = self.compute_reference(np, [to_float(a, dtype) for a in operands])
                has_nan = any([np.isnan(output).any() for output in outputs])  # noqa: C419
            return [np.asarray(output, order="C") for output in outputs], has_nan
        output_names = self._traced.outputs if self._traced else ["result"]

        def fill_chunk(chunk: Arrays) -> bool:
            outputs = self._apply_formula(np, {name: chunk[name] for name in self.operand_names})
            for name, output in zip(output_names, outputs, strict=True):
                chunk[name][...] = output
            return any(np.isnan(output).any() for output in outputs)

        worker = ChunkWorker(fill_chunk, copy_count=24)
        return self._prepare_outputs(operands, output_names, worker)(operands)

    def _make_worker(self, traced: cpu.TracedFormula, operands: HostArrays) -> ChunkWorker:
        shape, member_count = self._get_shape_and_member_count(operands)
        return traced.make_worker(math.prod(shape), member_count, self.compute_bits // 8)

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        assert self._traced is not None
        worker = self._make_worker(self._traced, operands)
        return self._prepare_outputs(operands, self._traced.outputs, worker)

    @override
    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> primitive.Launch:
        traced = self._trace_gradients([gradient is not None for gradient in gradients])
        assert traced is not None
        arrays = self._add_member_axes(operands)
        arrays |= {f"grad_output_{index}": a[..., None] for index, a in enumerate(grad_outputs)}
        for name, array in zip(self.operand_names, gradients, strict=True):
            if array is not None:
                arrays[f"gradient_{name}"] = array if name in self.per_member else array[..., None]
        shape, worker = (
            self._get_shape_and_member_count(operands)[0],
            self._make_worker(traced, operands),
        )
        return prepare_chunked_launch(
            arrays, traced.outputs, shape, _DTYPES[self.compute_bits], worker
        )

    def _is_cheap_in_xla(self) -> bool:
        """Return whether JAX's compiler, XLA, makes this formula as fast as a CPU kernel.

        That needs no cumulative sum, conditional or loop, and at most one exp, log or erf in
        float32. In float64, XLA is slow at those functions, so none is allowed.
        """
        kinds = self._traced.kinds if self._traced else []
        max_transcendental_count = 1 if self.compute_bits == 32 else 0
        has_loop = Kind.SCAN in kinds or Kind.REGION in kinds
        return not has_loop and kinds.count(Kind.TRANSCENDENTAL) <= max_transcendental_count

    @override
    def should_inline_in_xla(self) -> bool:
        return not self.per_member and self._is_cheap_in_xla()

    @override
    def is_faster_than_xla(self, operands: HostArrays, needs_grad: Sequence[bool]) -> bool:
        shape, member_count = self._get_shape_and_member_count(operands)
        case_count, traced = math.prod(shape), self._trace_gradients(needs_grad)
        assert traced is not None
        fills_lanes = member_count >= cpu.MIN_VECTORISED_MEMBERS or traced.can_fill_tiles(
            case_count, member_count, self.compute_bits // 8
        )
        is_unrolled = (
            not any(needs_grad)
            and member_count <= _MAX_XLA_UNROLLED_MEMBERS
            and len(traced.kinds) <= _MAX_XLA_UNROLLED_INSTRUCTIONS
        )
        if not fills_lanes or (is_unrolled and self._is_cheap_in_xla()):
            return False
        return case_count * self.estimate_case_elements(operands) > primitive.MIN_CALLBACK_COST


def evaluate_formula(
    formula: Callable[..., Value],
    operands: PromotedOperands,
    per_member: tuple[str, ...] = (),
    validate_inputs: Callable[[], None] | None = None,
    needs_float64: bool = False,
) -> Array:
    """Return `formula(ops, **operands.arrays)`: an array with a value per forecast, or a tuple.

    Kernels are cached by `formula`, so it must be hashable and compare equal between calls. The
    operands named in `per_member` have a last axis of ensemble members, of equal length; all other
    axes must broadcast. `validate_inputs` should raise for invalid input, and is called only if an
    output may contain NaN. If `needs_float64`, float32 input is computed in float64 where the
    library and device support it.
    """
    xp, arrays, compute_bits, result_bits = operands
    if compute_bits == 32 and needs_float64:
        is_numpy = xp is np
        compute_bits = 64 if is_numpy else xp.finfo(get_widest_float(xp, operands.template)).bits
    # Long double is computed in float64, the precision of the special functions.
    computation = Formula(formula, tuple(arrays), per_member, min(compute_bits, 64), result_bits)
    outputs, may_have_nan = dispatch.run_with_nan_flag(computation, xp, [*arrays.values()])
    if may_have_nan and validate_inputs is not None:
        validate_inputs()
    if xp is np and not outputs[0].ndim:
        outputs = [output[()] for output in outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _classify_vector(ops: Operations, vectors: Value) -> Value:
    zero_or_inf = ops.where(ops.all(abs(vectors) < math.inf), 0.0, ops.max(abs(vectors)))
    return ops.where(ops.all(~ops.isnan(vectors)), zero_or_inf, math.nan)


class _VectorStates(Formula):
    """Maps each vector to NaN, inf or 0 (see `compute_vector_states`), also on the GPU."""

    operator_kinds: ClassVar = {"triton": "states"}

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        if engine == "triton" and self.result_bits == 32:
            return None
        return super().get_unsupported_reason(engine, operands, needs_grad)

    @override
    def fill_gpu_outputs(self, outputs: Sequence[Array], operands: Sequence[Array]) -> None:
        from properly.engines.gpu import triton_max_abs

        triton_max_abs.fill_max_abs(outputs[0], operands[0])
        outputs[0].masked_fill_(outputs[0] < math.inf, 0)

    @override
    def serialise(self, engine: Engine) -> tuple[float, list[bool]]:
        return 0.0, [False]

    @classmethod
    @override
    def deserialise(cls, number: float, flags: Sequence[bool]) -> Self:
        return cls(_classify_vector, ("vectors",), ("vectors",), 32, 32)


def compute_vector_states(xp: Namespace, vectors: Array, bits: int) -> Array:
    """Return, for each vector, NaN if it contains NaN, inf if it contains ±inf, and else 0.

    The vectors are along the last axis, and the result is a float of `bits` bits.
    """
    states = _VectorStates(_classify_vector, ("vectors",), ("vectors",), min(bits, 64), bits)
    return dispatch.run_primitive(states, xp, [stop_gradient(vectors)])[0]
