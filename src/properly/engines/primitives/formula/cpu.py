"""Chooses the compile-time parameters (the plan) of a formula's CPU kernel, and runs the kernel.

A case is one forecast with its observation. A tile is a group of cases, one per SIMD lane.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from properly.engines.cpu import launch_cache, plans
from properly.engines.cpu.plans import KernelSource, Layout
from properly.engines.cpu.scheduler import Arrays, ChunkWorker
from properly.engines.ir.ops import Kind, Opcode, Value
from properly.engines.ir.passes import build_program, count_region_instructions
from properly.engines.ir.tracing import Program
from properly.engines.primitive import Launch
from properly.engines.primitives.formula.plan import FormulaPlan

MIN_VECTORISED_MEMBERS = 64
"""With fewer forecasts than SIMD lanes, vectorise over members if there are at least this many."""

# From this many contiguous members, vectorising over members is faster than transposing the data to
# hold one forecast per SIMD lane.
_MIN_CONTIGUOUS_MEMBERS = 1024
# With more members, one SIMD vector per member does not fit in the cache.
_MAX_TILED_MEMBERS = 1 << 16
# With more members, strided reads defeat the prefetcher, so the kernel may copy them to a buffer.
_MAX_UNPACKED_MEMBERS = 16
# JAX compiles a formula of more instructions slowly if its loop over members is unrolled.
_MAX_UNROLLED_INSTRUCTIONS = 200
# Cost model: this many instructions inside conditionals and loops take as long as evaluating a
# branch-free formula on one array element.
_INSTRUCTIONS_PER_ELEMENT = 128
# Conditionals and loops compile slowly, so this many times more work is needed to justify a kernel.
_REGION_COMPILE_COST_FACTOR = 16


@plans.load_source.register
def _load_source(plan: FormulaPlan) -> KernelSource:
    from properly.engines.primitives.formula.cpu_kernel import emit_kernel

    names, count = [name for name, _ in plan.layouts], len(plan.program.outputs)
    outputs = [*names[-count:], "status_flags", "scratch", "packing_buffers"]
    return KernelSource(functools.partial(emit_kernel, plan), names[:-count], outputs)


class TracedFormula:
    """The instruction list (`Program`) of a formula or its gradients, and its CPU kernels."""

    def __init__(self, program: Program) -> None:
        self.program, instructions = program, program.instructions
        inputs = [op for op in instructions if op.opcode is Opcode.INPUT]
        self.outputs = [output.name for output in program.outputs]
        self._names = [*(op.name for op in inputs), *self.outputs]
        self._per_member_names = [op.name for op in inputs if op.per_member]
        self._per_member_names += [output.name for output in program.outputs if output.per_member]
        self.kinds = kinds = [op.opcode.kind for op in instructions]
        self._scan_count = kinds.count(Kind.SCAN)
        self._element_cost = 1 + count_region_instructions(program) // _INSTRUCTIONS_PER_ELEMENT
        inner_loop = [op for op in instructions if op.per_member or not self._per_member_names]
        self._transcendental_count = sum(op.opcode.kind is Kind.TRANSCENDENTAL for op in inner_loop)
        pair_opcodes = Opcode.PAIR_SUM, Opcode.PAIR_GRADIENT
        self._has_pair_sum = any(op.opcode in pair_opcodes for op in instructions)
        self.can_unroll = len(kinds) <= _MAX_UNROLLED_INSTRUCTIONS and Kind.REGION not in kinds
        self._plans: dict[Hashable, list[FormulaPlan]] = {}

    def estimate_case_cost(self, member_count: int) -> int:
        """Return the cost of one forecast, where a branch-free formula costs 1 per element."""
        pair_factor = 1 + member_count // 4 if self._has_pair_sum else 1
        return self._element_cost * member_count * pair_factor

    def estimate_workload(self, member_count: int) -> int:
        """Return the cost per forecast that counts towards the threshold for compiling a kernel.

        It is reduced for formulas with long conditionals or loops, which compile slowly.
        """
        discount = _REGION_COMPILE_COST_FACTOR if self._element_cost > 1 else 1
        return max(member_count, self.estimate_case_cost(member_count) // discount)

    def _get_lane_count(self, itemsize: int) -> int:
        """Return how many forecasts the kernel processes at once, one per SIMD lane.

        Formulas without a member axis use two registers (at most 64 bytes) to hide latency.
        """
        width = launch_cache.get_vector_bytes()
        return (width if self._per_member_names else min(2 * width, 64)) // itemsize

    def can_fill_tiles(self, case_count: int, member_count: int, itemsize: int) -> bool:
        """Whether `case_count` forecasts fill all SIMD lanes, and their members fit in cache."""
        return case_count >= self._get_lane_count(itemsize) and member_count <= _MAX_TILED_MEMBERS

    def _get_plans(self, chunk: Arrays, member_count: int, is_tiled: bool) -> list[FormulaPlan]:
        """Validate `chunk`, and return the compile-time parameters of two kernels.

        The first omits the rarely taken `when_cold` branches, and the second includes them.
        """
        arrays, per_member = {name: chunk[name] for name in self._names}, self._per_member_names
        first = arrays[self._names[0]]
        itemsize, lanes = first.itemsize, self._get_lane_count(first.itemsize)
        is_contiguous = all(arrays[name].strides[2] == itemsize for name in per_member)
        is_long = member_count >= _MIN_CONTIGUOUS_MEMBERS and is_contiguous and not self._scan_count
        vectorised = per_member if is_long or not is_tiled else []
        packed = []
        if vectorised or not is_tiled:
            if not vectorised or member_count < MIN_VECTORISED_MEMBERS or self._scan_count:
                lanes = 1
            layouts = dict.fromkeys(arrays, Layout.SHARED)
            layouts |= dict.fromkeys(vectorised, Layout.CASES if is_contiguous else Layout.STRIDED)
        else:
            layouts = {name: plans.get_layout(array) for name, array in arrays.items()}
            if member_count > _MAX_UNPACKED_MEMBERS:
                packed = [name for name in per_member if layouts[name] is Layout.CASES]
        launch_cache.check_kernel_arguments(
            (member_count if vectorised else first.shape[1]) >= lanes
            and all(
                array.shape == (*first.shape[:2], member_count if name in per_member else 1)
                and array.dtype == first.dtype
                for name, array in arrays.items()
            )
        )
        key = itemsize, lanes, tuple(layouts.items()), tuple(packed), tuple(vectorised)
        return self._plans.get(key) or self._plans.setdefault(
            key, [FormulaPlan(self.program, *key, omit) for omit in (True, False)]
        )

    def _prepare_launch(self, chunk: Arrays, member_count: int, is_tiled: bool) -> Launch:
        """Return a function that runs the kernel on arrays laid out like `chunk`.

        The function returns whether any output without a member axis contains NaN.
        """
        plan, full_plan = self._get_plans(chunk, member_count, is_tiled)
        dtype, lanes = chunk[self._names[0]].dtype, plan.lanes
        packed_count = len(plan.packed_operands)
        pool = launch_cache.get_workspace_pool(
            dtype,
            (self._scan_count, member_count, lanes),
            plans.get_packing_buffer_shape(packed_count, member_count, plan.itemsize, lanes),
        )
        get_arguments = launch_cache.make_argument_getter(chunk, self._names)
        # The kernel sets row 0 if an output is NaN, and row 1 if the input needs a branch that only
        # the kernel of `full_plan` includes.
        flags_shape = 1, 2, lanes
        cleared_flags = np.zeros(flags_shape, dtype).tobytes()

        def launch_kernel(arrays: Sequence[NDArray[np.floating]]) -> bool:
            status_flags, workspace = np.zeros(flags_shape, dtype), pool.acquire_buffers()
            arguments = (*get_arguments(arrays), status_flags, *workspace)
            launch_cache.get_kernel(plan)(arguments)
            is_flagged = status_flags.tobytes() != cleared_flags
            if is_flagged and status_flags[0, 1, 0]:
                launch_cache.get_kernel(full_plan)(arguments)
            pool.release_buffers(workspace)
            return is_flagged and bool(np.count_nonzero(status_flags[0, 0]))

        return launch_kernel

    def make_worker(self, case_count: int, member_count: int, itemsize: int) -> ChunkWorker:
        """Return the `ChunkWorker` that runs the kernel on each chunk of `case_count` forecasts."""
        is_tiled = self.can_fill_tiles(case_count, member_count, itemsize)
        lanes = self._get_lane_count(itemsize) if is_tiled else 1
        buffer_count = self._scan_count + (2 * len(self._per_member_names) if is_tiled else 0)
        slowdown = 1 + 2 * min(self._transcendental_count, 2)
        return ChunkWorker(
            launch_cache.CachedLauncher(self._prepare_launch, (member_count, is_tiled)),
            lanes=lanes,
            case_cost=self.estimate_case_cost(member_count) * slowdown * itemsize // 4,
            workspace_bytes=buffer_count * member_count * lanes * itemsize,
            supports_broadcast_scalars=True,
        )


@functools.cache
def trace_formula(
    formula: Callable[..., Value],
    operand_names: tuple[str, ...],
    per_member_names: tuple[str, ...],
    gradient_names: tuple[str, ...] = (),
) -> TracedFormula | None:
    """Return the result of `build_program` as a `TracedFormula`, cached by the arguments."""
    program = build_program(formula, operand_names, per_member_names, gradient_names)
    return None if program is None else TracedFormula(program)
