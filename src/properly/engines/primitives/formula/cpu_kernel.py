"""Generates ("emits") the code of a traced formula's `Program` as one fused SIMD loop.

Each lane holds one case (a forecast with its observation) or, if `plan.vectorised_over_members` is
set, one ensemble member of a single case. Each reduction or scan is a loop over the members. A
region is the body of a conditional or loop, and a cold region is a seldom-needed `when_cold` body.
"""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from properly.engines.cpu import simd, special, tiles
from properly.engines.cpu.simd import Index, Value, Variable
from properly.engines.cpu.tiles import CaseView, CompensatedSum, ScratchRows, TileView
from properly.engines.ir.control_flow import RELATIVE_TOLERANCE
from properly.engines.ir.ops import Kind, NodeTable, Opcode
from properly.engines.ir.passes import schedule_stages
from properly.engines.ir.tracing import Instruction, Output, Program, Region
from properly.engines.primitives.formula.plan import FormulaPlan

type Emitted = dict[int, Any]
"""Maps an instruction's index to its generated `Value`, or a list for a conditional or loop."""

type BodyEmitter = Callable[[Sequence[Value]], list[Value]]

# Members per loop iteration. This many are loaded together and transposed in registers.
_GROUP_ROW_COUNT = 4
_MAX_GROUPED_INSTRUCTIONS = 200  # Longer loop bodies are not unrolled, to limit compile time.
_MEMBER_INDEX_KEY = -1  # The key of the current ensemble member's index in an `Emitted` dict.

_cold_flag: ContextVar[simd.Address | None] = ContextVar("cold_flag", default=None)


class _Reduction(Variable):
    """An accumulator for a maximum, minimum or conjunction."""

    def __init__(self, identity: Value, combine: Callable[[Value, Value], Value]) -> None:
        super().__init__(identity)
        self._combine = combine

    def add_term(self, term: Value) -> None:
        self.value = self._combine(term, self.value)

    def reduce_lanes(self) -> Value:
        """Combine all lanes, and return the result in every lane."""
        result, lanes = self.value, simd.get_target().lanes
        for level in range(lanes.bit_length() - 1):
            partners = [lane ^ (1 << level) for lane in range(lanes)]
            result = self._combine(result, simd.shuffle_lanes(result, result, partners))
        return result


type Accumulator = CompensatedSum | _Reduction

ELEMENTWISE_EMITTERS: dict[Opcode, Callable[..., Value]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.truediv,
    Opcode.NEGATE: operator.neg,
    Opcode.ABS: operator.abs,
    Opcode.SQRT: simd.sqrt,
    Opcode.WHERE: simd.where,
    Opcode.FLOOR: simd.floor,
    Opcode.SIGN: simd.sign,
    Opcode.TO_FLOAT: lambda mask: simd.where(mask, 1, 0),
    Opcode.LESS: operator.lt,
    Opcode.LESS_EQUAL: operator.le,
    Opcode.EQUAL: Value.equals,
    Opcode.ISNAN: simd.isnan,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.NOT: operator.invert,
    Opcode.EXP: special.exp,
    Opcode.EXPM1: special.expm1,
    Opcode.LOG: special.log,
    Opcode.LOG1P: special.log1p,
    Opcode.ERF: special.erf,
    Opcode.ERFC: special.erfc,
    Opcode.ERFCX: special.erfcx,
    Opcode.ERF_INTEGRAL: special.erf_integral,
}


def _emit_instruction(instruction: Instruction, arguments: list[Any]) -> Any:
    """Generate an instruction that accesses no array. A conditional or loop returns a list."""
    if instruction.constant:
        return simd.as_vector(instruction.constant.get_value(simd.get_target().itemsize))
    if instruction.region:
        return _emit_region_call(instruction.opcode, instruction.region, arguments)
    if instruction.opcode is Opcode.GET_RESULT:
        return arguments[0][instruction.position]
    return ELEMENTWISE_EMITTERS[instruction.opcode](*arguments)


@contextmanager
def _omit_cold_regions(flag: simd.Address | None) -> Iterator[None]:
    """Within this context, compile each rarely taken `when_cold` branch as a store of 1 to `flag`.

    If `flag` is None, compile those branches in full.
    """
    token = _cold_flag.set(flag)
    try:
        yield
    finally:
        _cold_flag.reset(token)


def _emit_region_call(opcode: Opcode, region: Region, arguments: list[Value]) -> list[Value]:
    """Generate the conditional or loop `region` as a subroutine, so equal ones compile once."""
    flag, result_count = _cold_flag.get(), len(region.program.outputs)
    if region.is_cold and flag is not None:
        with simd.when(simd.has_true_lane(arguments[0])):
            flag.store_vector(simd.as_vector(1))
        return [simd.as_vector(0)] * result_count

    def emit_subroutine(*parameters: Value) -> list[Value]:
        emit = _emit_while_loop if opcode is Opcode.WHILE_LOOP else _emit_masked_region
        with _omit_cold_regions(flag and simd.Address(parameters[-1].node)):
            return emit(region, parameters[: len(arguments)])

    flag_argument = [] if flag is None else [Value(flag.node)]
    return simd.call_subroutine(region, emit_subroutine, arguments + flag_argument, result_count)


def _emit_ready_ops(program: Program, parameters: dict[int, Value], emitted: Emitted) -> Emitted:
    """Generate each instruction of `program` whose inputs are in `parameters` or `emitted`.

    Return a copy of `emitted` (instruction index to value) with the new values added.
    """
    emitted = dict(emitted)
    for index, instruction in enumerate(program.instructions):
        if instruction.opcode is Opcode.PARAMETER:
            if instruction.position in parameters:
                emitted[index] = parameters[instruction.position]
        elif index not in emitted and all(n in emitted for n in instruction.arguments):
            arguments = [emitted[n] for n in instruction.arguments]
            emitted[index] = _emit_instruction(instruction, arguments)
    return emitted


def _hoist_invariants(program: Program, invariants: Sequence[Value], start: int) -> BodyEmitter:
    """Generate the instructions of the loop body `program` that depend only on `invariants`.

    `invariants` are the body's parameters from index `start` onwards. Return a function that takes
    parameters 0 to `start - 1` and generates the rest of the body.
    """
    hoisted = _emit_ready_ops(program, dict(enumerate(invariants, start)), {})

    def emit_body(loop_values: Sequence[Value]) -> list[Value]:
        emitted = _emit_ready_ops(program, dict(enumerate(loop_values)), hoisted)
        return [emitted[output.instruction] for output in program.outputs]

    return emit_body


def _allocate_sums(program: Program) -> list[Variable]:
    return [Variable(simd.as_vector(0)) for _ in program.outputs]


def _load_values(variables: list[Variable]) -> list[Value]:
    return [variable.value for variable in variables]


def _add_terms(sums: list[Variable], terms: list[Value]) -> None:
    for total, term in zip(sums, terms, strict=True):
        total.value += term


def _assign_masked_values(mask: Value, variables: list[Variable], values: list[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = simd.where(mask, value, variable.value)


def _emit_masked_region(region: Region, arguments: Sequence[Value]) -> list[Value]:
    program, table, (mask, *invariants) = region.program, region.table, arguments
    results = _allocate_sums(program)
    with simd.when(simd.has_true_lane(mask)):
        emit_body = _hoist_invariants(program, invariants, len(table.columns) if table else 0)
        if table is None:
            _assign_masked_values(mask, results, emit_body([]))
        else:
            _emit_node_sum(program, table, emit_body, mask, results)
    return _load_values(results)


def _emit_node_sum(
    program: Program, table: NodeTable, emit_body: BodyEmitter, mask: Value, results: list[Variable]
) -> None:
    """Set `results`, where `mask` is true, to the sum of `emit_body` over the rows of `table`.

    If `table.initial_count` is set, use the mean over that many rows instead, and double the row
    count until the mean converges or the rows run out.
    """
    itemsize, row_count = simd.get_target().itemsize, len(table.columns[0])
    sums, columns = _allocate_sums(program), [*map(simd.emit_constant_table, table.columns)]

    def add_rows(start: Index, stop: Index) -> list[Value]:
        for row in simd.loop_range(start, stop):
            nodes = [(column + row * itemsize).broadcast_scalar() for column in columns]
            _add_terms(sums, emit_body(nodes))
        return _load_values(sums)

    if not table.initial_count:
        _assign_masked_values(mask, results, add_rows(0, row_count))
        return
    active, tolerance = Variable(mask), RELATIVE_TOLERANCE[8 * itemsize]
    start, stop = Variable(simd.as_index(0)), Variable(simd.as_index(table.initial_count))
    with simd.loop_while(lambda: simd.has_true_lane(active.value) & (stop.value <= row_count)):
        count = stop.value
        means = [total / simd.from_index(count) for total in add_rows(start.value, count)]
        has_changed = abs(means[0] - results[0].value) > tolerance * abs(means[0])
        _assign_masked_values(active.value, results, means)
        active.value &= has_changed
        start.value, stop.value = count, count * 2


def _emit_while_loop(region: Region, arguments: Sequence[Value]) -> list[Value]:
    state_size, limit = len(region.program.outputs) - 1, region.max_iterations
    emit_body = _hoist_invariants(region.program, arguments[state_size:], state_size)
    state = [Variable(value) for value in arguments[:state_size]]
    active, iteration = Variable(simd.as_vector(0).equals(0)), Variable(simd.as_index(0))
    with simd.loop_while(lambda: simd.has_true_lane(active.value) & (iteration.value < limit)):
        continues, *updates = emit_body(_load_values(state))
        _assign_masked_values(active.value, state, updates)
        active.value &= continues > 0
        iteration.value += 1
    _assign_masked_values(active.value, state, [simd.as_vector(math.nan)] * state_size)
    return [simd.as_vector(0), *_load_values(state)]


def _emit_pair_sum(program: Program, stored: list[ScratchRows], member_count: Value) -> list[Value]:
    """Sum `program` over the pairs of members i < j, whose values are in `stored`."""
    totals = _allocate_sums(program)
    for j in simd.loop_range(1, member_count):
        emit_body = _hoist_invariants(program, [rows[j] for rows in stored], len(stored))
        row_sums = _allocate_sums(program)
        for i in simd.loop_range(0, j):
            _add_terms(row_sums, emit_body([rows[i] for rows in stored]))
        _add_terms(totals, _load_values(row_sums))
    return _load_values(totals)


def _emit_pair_gradient(
    program: Program, stored: list[ScratchRows], size: Value, member: Index, cotangents: list[Value]
) -> list[Value]:
    """Sum the gradients with respect to member `member` over its pairs with the other members.

    `size` is the member count. `program` returns a pair's value, its gradients for the first
    member, then those for the second. The sums are returned at the first member's positions.
    """
    totals, values = _allocate_sums(program), [rows[member] for rows in stored]
    emit_body, count = _hoist_invariants(program, cotangents, 2 * len(stored)), len(totals) // 2
    first, second = slice(1, 1 + count), slice(1 + count, None)
    for other in simd.loop_range(0, member):
        _add_terms(totals[first], emit_body([rows[other] for rows in stored] + values)[second])
    for other in simd.loop_range(member + 1, size):
        _add_terms(totals[first], emit_body(values + [rows[other] for rows in stored])[first])
    return _load_values(totals)


class _TileEmitter:
    """Generates `plan.program` for a group of forecasts, one per SIMD lane.

    A row is the SIMD vector that holds one ensemble member of each forecast. If
    `plan.vectorised_over_members` is set, there is one forecast and each row holds consecutive
    members. The last row then overlaps the previous row to stay in bounds, and a program with a
    scan must have `plan.lanes == 1`.
    """

    def __init__(
        self, plan: FormulaPlan, views: Mapping[str, TileView | CaseView], scratch: simd.Array
    ) -> None:
        self._instructions, self._views = plan.program.instructions, views
        self._lanes, self._is_one_case = plan.lanes, bool(plan.vectorised_over_members)
        self._member_count = scratch.shape[1]
        self._per_case: Emitted = {}
        loop_body = [op for op in self._instructions if op.per_member]
        is_long = len(loop_body) > _MAX_GROUPED_INSTRUCTIONS or any(op.region for op in loop_body)
        self._group_size = 1 if is_long else _GROUP_ROW_COUNT
        scans = [n for n, op in enumerate(self._instructions) if op.opcode.kind is Kind.SCAN]
        self._scan_rows = {
            index: ScratchRows(scratch.address + position * scratch.strides[0])
            for position, index in enumerate(scans)
        }

    def emit_value(self, index: int, row: Emitted | None = None) -> Any:
        """Generate instruction `index` and its dependencies, and return its value.

        `row` caches the values already generated for the current ensemble member.
        """
        emitted = ChainMap(row or {}, self._per_case)
        missing, pending = set(), [index]
        while pending:
            if (n := pending.pop()) not in emitted and n not in missing:
                missing.add(n)
                # PAIR_SUM reads its arguments from scratch memory, so they need not be generated.
                if self._instructions[n].opcode is not Opcode.PAIR_SUM:
                    pending += self._instructions[n].arguments
        for n in sorted(missing):
            op = self._instructions[n]
            emitted.maps[0 if op.per_member else 1][n] = self._emit_op(op, emitted)
        return emitted[index]

    def _emit_op(self, instruction: Instruction, emitted: Mapping[int, Any]) -> Any:
        opcode, arguments, region = instruction.opcode, instruction.arguments, instruction.region
        if opcode is Opcode.INPUT:
            return self._views[instruction.name].read_rows(0, 1)[0]
        if not (region and opcode in (Opcode.PAIR_SUM, Opcode.PAIR_GRADIENT)):
            return _emit_instruction(instruction, [emitted[n] for n in arguments])
        stored = [self._scan_rows[n] for n in arguments if n in self._scan_rows]
        if opcode is Opcode.PAIR_SUM:
            return _emit_pair_sum(region.program, stored, self._member_count)
        cotangents = [emitted[n] for n in arguments[len(stored) :]]
        member = emitted[_MEMBER_INDEX_KEY]
        return _emit_pair_gradient(region.program, stored, self._member_count, member, cotangents)

    def _load_rows(self, first: Index, count: int, available: Sequence[int]) -> list[Emitted]:
        """Return a dict of loaded values for each of `count` member-loop indices from `first`.

        The keys are the instructions in `available` that are per-member inputs or are stored in
        scratch memory. LLVM removes unused loads.
        """
        rows: list[Emitted] = [{_MEMBER_INDEX_KEY: first + offset} for offset in range(count)]
        for index in available:
            instruction = self._instructions[index]
            if index in self._scan_rows:
                values = [self._scan_rows[index][first + offset] for offset in range(count)]
            elif instruction.opcode is Opcode.INPUT and instruction.per_member:
                view = self._views[instruction.name]
                view.prefetch_next_cases(self._get_first_member(first, count), count)
                values = view.read_rows(self._get_first_member(first, count), count)
            else:
                continue
            for row, value in zip(rows, values, strict=True):
                row[index] = value
        return rows

    def _create_accumulator(self, index: int) -> Accumulator:
        opcode, [argument], *_ = self._instructions[index]
        if opcode in (Opcode.SUM, Opcode.PREFIX_SUM, Opcode.SUFFIX_SUM):
            # A sum of zeros and ones has no rounding error to compensate.
            return CompensatedSum(exact=self._instructions[argument].opcode is Opcode.TO_FLOAT)
        reductions: dict[Opcode, tuple[Value, Callable[[Value, Value], Value]]] = {
            Opcode.MAX: (simd.as_vector(-math.inf), simd.maximum),
            Opcode.MIN: (simd.as_vector(math.inf), simd.minimum),
            Opcode.ALL: (simd.as_vector(0).equals(0), operator.and_),
        }
        return _Reduction(*reductions[opcode])

    def emit_pass(self, indices: list[int], available: list[int], *, reverse: bool) -> None:
        """Generate one loop over the members that computes the instructions in `indices`.

        Each is a reduction, a cumulative sum, or a store of per-member values to scratch memory.
        """
        if not indices:
            return
        stored = [n for n in indices if self._instructions[n].opcode is Opcode.MATERIALISE]
        accumulators = {n: self._create_accumulator(n) for n in indices if n not in stored}
        sums = [total for total in accumulators.values() if isinstance(total, CompensatedSum)]
        for start, count in self._iterate_row_groups(*sums):
            first = self._member_count - start - count if reverse else start
            rows = list(enumerate(self._load_rows(first, count, available)))
            for offset, row in reversed(rows) if reverse else rows:
                for index in stored:
                    [argument] = self._instructions[index].arguments
                    self._scan_rows[index][first + offset] = self.emit_value(argument, row)
                for index, accumulator in accumulators.items():
                    if index in self._scan_rows:
                        self._scan_rows[index][first + offset] = accumulator.value
                    term = self.emit_value(self._instructions[index].arguments[0], row)
                    is_sum = accumulator in sums
                    accumulator.add_term(self._mask_overlap(term, first, count) if is_sum else term)
        for index, accumulator in accumulators.items():
            if index not in self._scan_rows:
                self._per_case[index] = self._finish_reduction(accumulator)

    def write_members(self, outputs: list[Output]) -> None:
        """Emit one loop over the members that fills the per-member `outputs`."""
        for first, count in self._iterate_row_groups():
            rows = self._load_rows(first, count, range(len(self._instructions)))
            for name, index, _ in outputs:
                values = [self.emit_value(index, row) for row in rows]
                self._views[name].write_rows(self._get_first_member(first, count), values)

    def _iterate_row_groups(self, *sums: CompensatedSum) -> Iterator[tuple[Index, int]]:
        lanes, size = self._lanes, self._group_size
        if not self._is_one_case:
            return tiles.iterate_row_groups(self._member_count, *sums, group_size=size)
        rows, full_rows = (self._member_count + (lanes - 1)) // lanes, self._member_count // lanes
        limit = full_rows if size > 1 else rows
        return tiles.iterate_row_groups(rows, *sums, group_size=size, max_grouped_rows=limit)

    def _get_first_member(self, first_row: Index, row_count: int) -> Index:
        if not self._is_one_case:
            return first_row
        start = first_row * self._lanes
        return start if row_count > 1 else simd.minimum(self._member_count - self._lanes, start)

    def _mask_overlap(self, term: Value, first_row: Index, row_count: int) -> Value:
        """Return `term` with 0 in the SIMD lanes whose members have already been summed.

        Only the last vector has such lanes: it overlaps the previous one to stay in bounds.
        """
        if not self._is_one_case or self._lanes == 1 or row_count > 1:
            return term
        overlap = simd.from_index((first_row + 1) * self._lanes - self._member_count)
        return simd.where(simd.get_lane_indices() >= overlap, term, 0)

    def _finish_reduction(self, accumulator: Accumulator) -> Value:
        if not self._is_one_case:
            return accumulator.value
        if isinstance(accumulator, CompensatedSum):
            return simd.sum_lanes(accumulator.value)
        return accumulator.reduce_lanes()


def emit_kernel(
    plan: FormulaPlan,
    status_flags: simd.Array,
    scratch: simd.Array,
    packing_buffers: simd.Array,
    **arrays: simd.Array,
) -> None:
    """Generate the kernel that evaluates `plan.program` on `arrays`.

    The kernel sets row 0 of `status_flags` if an output without a member axis is NaN, and row 1 if
    the input needs a `when_cold` branch that `plan.omit_cold_branches` left out.
    """
    program, layouts, vectorised = plan.program, dict(plan.layouts), plan.vectorised_over_members
    outputs = [output.name for output in program.outputs]
    cold_flag = status_flags.address + status_flags.strides[1] if plan.omit_cold_branches else None
    has_nan = Variable(simd.isnan(simd.as_vector(0)))
    tile_views = (
        tiles.iterate_cases(arrays, layouts, vectorised)
        if vectorised
        else tiles.iterate_tiles(arrays, layouts, outputs, plan.packed_operands, packing_buffers)
    )
    with _omit_cold_regions(cold_flag):
        for views in tile_views:
            emitter = _TileEmitter(plan, views, scratch)
            for available, forward, backward in schedule_stages(program):
                # Generate the member-independent values before the loops over members: a value
                # defined inside a loop cannot be used after it.
                for index in available:
                    if not program.instructions[index].per_member:
                        emitter.emit_value(index)
                emitter.emit_pass(forward, available, reverse=False)
                emitter.emit_pass(backward, available, reverse=True)
            for name, index, per_member in program.outputs:
                if not per_member:
                    views[name].write_rows(0, [emitter.emit_value(index)])
                    has_nan.value |= simd.isnan(emitter.emit_value(index))
            if member_outputs := [output for output in program.outputs if output.per_member]:
                emitter.write_members(member_outputs)
    status_flags.address.store_vector(simd.where(has_nan.value, 1, 0))
