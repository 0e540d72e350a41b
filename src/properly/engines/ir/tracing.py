"""The intermediate representation of a formula, `Program`, and the `Trace` that records it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, override

from properly.engines.ir.ops import FlatBody, Kind, NodeTable, Opcode, Operations, RegionOptions


class UnfusableError(Exception):
    """Raised while tracing a formula that cannot be compiled, and must be evaluated on arrays."""


class Constant(NamedTuple):
    """A constant's value in float32 and in float64.

    Each is stored as `float.hex` text, so that NaN equals NaN, and 0.0 differs from -0.0.
    """

    float32_hex: str
    float64_hex: str

    def get_value(self, itemsize: int) -> float:
        """Return the number for floats of `itemsize` bytes."""
        return float.fromhex(self.float32_hex if itemsize == 4 else self.float64_hex)


class Instruction(NamedTuple):
    """One operation of a traced formula.

    `Opcode` documents which operations use `name`, `position`, `constant` and `region`.
    """

    opcode: Opcode
    arguments: tuple[int, ...] = ()
    """The indices of the earlier instructions whose results are this operation's inputs."""
    per_member: bool = False
    """Whether the result has one value per ensemble member, instead of one per forecast."""
    name: str = ""
    position: int = 0
    constant: Constant | None = None
    region: Region | None = None


class Output(NamedTuple):
    """The output array `name`, and the index of the instruction whose result it receives."""

    name: str
    instruction: int
    per_member: bool


class Program(NamedTuple):
    """Instructions in topological order, and the outputs that they compute."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]


@dataclasses.dataclass(frozen=True)
class Region:
    """The body of a conditional or loop. Its parameters that vary by iteration come first."""

    program: Program
    table: NodeTable | None = None
    max_iterations: int = 0
    is_cold: bool = False
    """Whether this is a seldom-needed body passed to `when_cold`, which a kernel may omit."""

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.program, self.table))

    def __hash__(self) -> int:
        return self._hash


def _make_operator(opcode: Opcode, *, reflected: bool = False) -> Callable[..., Tracer]:
    def apply_operator(self: Tracer, *others: Tracer | float) -> Tracer:
        return self.trace.add_operation(opcode, *(self, *others)[:: -1 if reflected else 1])

    return apply_operator


def _make_method(opcode: Opcode) -> Callable[..., Tracer]:
    return lambda self, *arguments: self.add_operation(opcode, *arguments)


class Tracer:
    """A symbolic value: the result of the instruction `trace.instructions[index]`."""

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self.index = trace, index

    __add__ = __radd__ = _make_operator(Opcode.ADD)
    __mul__ = __rmul__ = _make_operator(Opcode.MULTIPLY)
    __sub__ = _make_operator(Opcode.SUBTRACT)
    __rsub__ = _make_operator(Opcode.SUBTRACT, reflected=True)
    __truediv__ = _make_operator(Opcode.DIVIDE)
    __rtruediv__ = _make_operator(Opcode.DIVIDE, reflected=True)
    __lt__ = _make_operator(Opcode.LESS)
    __gt__ = _make_operator(Opcode.LESS, reflected=True)
    __le__ = _make_operator(Opcode.LESS_EQUAL)
    __ge__ = _make_operator(Opcode.LESS_EQUAL, reflected=True)
    __eq__ = _make_operator(Opcode.EQUAL)  # type: ignore[assignment]
    __and__ = _make_operator(Opcode.AND)
    __or__ = _make_operator(Opcode.OR)
    __invert__ = _make_operator(Opcode.NOT)
    __neg__ = _make_operator(Opcode.NEGATE)
    __abs__ = _make_operator(Opcode.ABS)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use ops.where")


class Trace(Operations):
    """Records the operations of a formula. Equal instructions are recorded only once.

    Methods named after an opcode, such as `exp`, are added by the loop that follows this class.
    """

    def __init__(self, *, is_region: bool = False) -> None:
        self._is_region = is_region
        self.instructions: list[Instruction] = []
        self._indices: dict[Instruction, int] = {}

    def add_instruction(self, instruction: Instruction) -> Tracer:
        """Record `instruction`, unless an equal one exists, and return its result.

        If it has arguments, its `per_member` flag is recomputed from them and from its opcode.
        """
        if arguments := instruction.arguments:
            opcode = instruction.opcode
            is_reduction = opcode.kind is Kind.REDUCTION or opcode is Opcode.PAIR_SUM
            has_members = any(self.instructions[index].per_member for index in arguments)
            per_member = opcode.kind is Kind.SCAN or (has_members and not is_reduction)
            if per_member != instruction.per_member:
                instruction = instruction._replace(per_member=per_member)
        if instruction not in self._indices:
            self._indices[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return Tracer(self, self._indices[instruction])

    def as_tracer(self, value: Tracer | float) -> Tracer:
        """Return a tracer unchanged, or record a Python number as a constant."""
        if not isinstance(value, Tracer):
            return self.constant(value)
        if value.trace is not self:
            raise TypeError("a control-flow body uses a value that is not among its arguments")
        return value

    def add_input(self, name: str, *, per_member: bool) -> Tracer:
        """Record a read of the array called `name`."""
        return self.add_instruction(Instruction(Opcode.INPUT, (), per_member, name))

    def add_parameter(self, position: int) -> Tracer:
        """Record a read of parameter `position` of the conditional or loop body being traced."""
        return self.add_instruction(Instruction(Opcode.PARAMETER, position=position))

    def add_operation(self, opcode: Opcode, *arguments: Tracer | float) -> Tracer:
        """Record `opcode(*arguments)`. Raise `TypeError` for an unknown opcode or wrong arity."""
        if not isinstance(opcode, Opcode):
            raise TypeError(f"unknown operation {opcode!r}; opcode must be a member of Opcode")
        if len(arguments) != opcode.arity:
            raise TypeError(f"{opcode} has arity {opcode.arity}; got {len(arguments)} arguments")
        if self._is_region and opcode.kind in (Kind.REDUCTION, Kind.SCAN):
            raise UnfusableError
        indices = tuple(self.as_tracer(argument).index for argument in arguments)
        return self.add_instruction(Instruction(opcode, indices))

    def add_region(self, opcode: Opcode, region: Region, inputs: Sequence[Tracer]) -> list[Tracer]:
        """Record a conditional or loop that runs `region` on `inputs`, and return its results."""
        indices = tuple(self.as_tracer(value).index for value in inputs)
        call = self.add_instruction(Instruction(opcode, indices, region=region))
        return [
            self.add_instruction(Instruction(Opcode.GET_RESULT, (call.index,), position=position))
            for position in range(len(region.program.outputs))
        ]

    def replay_program(self, program: Program) -> list[Tracer]:
        """Copy the instructions of `program` into this trace, and return its outputs."""
        indices: list[int] = []
        for instruction in program.instructions:
            arguments = tuple(indices[argument] for argument in instruction.arguments)
            indices.append(self.add_instruction(instruction._replace(arguments=arguments)).index)
        return [Tracer(self, indices[output.instruction]) for output in program.outputs]

    def build_region_program(self, results: Sequence[Tracer | float]) -> Program:
        """Return a `Program` of `results`, unsimplified so that it can still be differentiated."""
        outputs = tuple(Output("", self.as_tracer(result).index, False) for result in results)
        return Program(tuple(self.instructions), outputs)

    exclusive_cumsum = _make_method(Opcode.PREFIX_SUM)
    exclusive_cumsum_reversed = _make_method(Opcode.SUFFIX_SUM)

    @override
    def constant(self, number: float) -> Tracer:
        return self.select_by_dtype(number, number)

    @override
    def select_by_dtype(self, for_float32: float, for_float64: float) -> Tracer:
        constant = Constant(float(for_float32).hex(), float(for_float64).hex())
        return self.add_instruction(Instruction(Opcode.CONSTANT, constant=constant))

    @override
    def run_region(
        self,
        mask: Tracer | None,
        options: RegionOptions,
        body: FlatBody,
        invariants: Sequence[Tracer],
    ) -> list[Tracer]:
        table = options.table
        program = _trace_body(body, len(table.columns) if table else 0, len(invariants))
        region = Region(program, table, is_cold=options.is_expensive and not table)
        mask = self.constant(0) == 0 if mask is None else mask
        return self.add_region(Opcode.MASKED_REGION, region, [mask, *invariants])

    @override
    def run_while_loop(
        self, limit: int, body: FlatBody, state: Sequence[Tracer], invariants: Sequence[Tracer]
    ) -> list[Tracer]:
        region = Region(_trace_body(body, len(state), len(invariants)), max_iterations=limit)
        return self.add_region(Opcode.WHILE_LOOP, region, [*state, *invariants])[1:]

    @override
    def run_pair_sum(self, body: FlatBody, values: Sequence[Tracer]) -> Tracer:
        region = Region(_trace_body(body, 0, 2 * len(values)))
        return self.add_region(Opcode.PAIR_SUM, region, [*map(self.materialise, values)])[0]


for _opcode in Opcode:
    if _opcode.arity and _opcode.value in vars(Operations):
        setattr(Trace, _opcode.value, _make_method(_opcode))


def _trace_body(body: FlatBody, loop_value_count: int, invariant_count: int) -> Program:
    trace = Trace(is_region=True)
    parameters = [*map(trace.add_parameter, range(loop_value_count + invariant_count))]
    results = body(trace, parameters[:loop_value_count], parameters[loop_value_count:])
    return trace.build_region_program(results)
