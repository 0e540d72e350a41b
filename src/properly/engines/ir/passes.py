"""Compiler passes that trace a formula, simplify its `Program`, and schedule its loops."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from properly.engines.ir.autodiff import compute_gradients
from properly.engines.ir.ops import Kind, Opcode, Value
from properly.engines.ir.tracing import Output, Program, Region, Trace, Tracer, UnfusableError

_TYPICAL_ITERATION_COUNT = 8


def build_program(
    formula: Callable[..., Value],
    operand_names: Sequence[str],
    per_member_names: Collection[str],
    gradient_names: Sequence[str] = (),
) -> Program | None:
    """Trace and simplify `formula`. Return None if it can only be evaluated on arrays.

    The outputs are "result_0", "result_1" and so on. If `gradient_names` is not empty, the outputs
    are instead "gradient_<name>", and the input "grad_output_<i>" is the gradient of result i.
    """
    trace = Trace()
    inputs = {n: trace.add_input(n, per_member=n in per_member_names) for n in operand_names}
    try:
        returned = formula(trace, **inputs)
    except UnfusableError:
        return None
    results: Sequence[Tracer] = returned if isinstance(returned, tuple) else [returned]
    if gradient_names:
        seeds = [
            (result, trace.add_input(f"grad_output_{n}", per_member=False))
            for n, result in enumerate(results)
        ]
        gradients = compute_gradients(trace, seeds, [inputs[name] for name in gradient_names])
        outputs = [
            Output(f"gradient_{name}", gradient.index, name in per_member_names)
            for name, gradient in zip(gradient_names, gradients, strict=True)
        ]
    else:
        outputs = [Output(f"result_{n}", result.index, False) for n, result in enumerate(results)]
    return simplify_program(Program(tuple(trace.instructions), tuple(outputs)))


@functools.lru_cache(256)
def _simplify_region(region: Region) -> Region:
    return dataclasses.replace(region, program=simplify_program(region.program))


def simplify_program(program: Program) -> Program:
    """Remove unused and `GRADIENT_ONLY` instructions, and merge duplicate instructions."""
    live = {output.instruction for output in program.outputs}
    for index, (opcode, indices, *_) in reversed(list(enumerate(program.instructions))):
        if index in live:
            live.update(indices[-1:] if opcode.kind is Kind.GRADIENT_ONLY else indices)
    trace, new_indices = Trace(), dict[int, int]()
    for index in sorted(live):
        instruction = program.instructions[index]
        if instruction.opcode.kind is Kind.GRADIENT_ONLY:
            new_indices[index] = new_indices[instruction.arguments[-1]]
            continue
        # `add_instruction` recomputes the flag `per_member`, which may have been true only because
        # of the mask of a removed `MASK_GRADIENT` instruction.
        instruction = instruction._replace(
            arguments=tuple(new_indices[argument] for argument in instruction.arguments),
            region=instruction.region and _simplify_region(instruction.region),
        )
        new_indices[index] = trace.add_instruction(instruction).index
    outputs = [old._replace(instruction=new_indices[old.instruction]) for old in program.outputs]
    return Program(tuple(trace.instructions), tuple(outputs))


class Stage(NamedTuple):
    """Mutually independent reductions and cumulative sums, which can share a loop over members."""

    available: list[int]
    """The indices of the instructions that need no loop from this stage or a later one."""
    forward: list[int]
    """The indices of the instructions that loop from the first ensemble member to the last."""
    backward: list[int]
    """The indices of the suffix sums, which loop from the last ensemble member to the first."""


def schedule_stages(program: Program) -> list[Stage]:
    """Group the instructions that loop over ensemble members into stages, by dependency depth.

    A stage depends only on earlier stages. The last stage has no loop.
    """
    stages, depths = [Stage([], [], [])], list[int]()
    for index, (opcode, arguments, *_) in enumerate(program.instructions):
        depth = max((depths[argument] for argument in arguments), default=0)
        if opcode.kind in (Kind.REDUCTION, Kind.SCAN):
            stage, depth = stages[depth], depth + 1
            (stage.backward if opcode is Opcode.SUFFIX_SUM else stage.forward).append(index)
            if depth == len(stages):
                stages.append(Stage([], [], []))
        depths.append(depth)
    for stage_index, stage in enumerate(stages):
        stage.available.extend(n for n, depth in enumerate(depths) if depth <= stage_index)
    return stages


def count_region_instructions(program: Program) -> int:
    """Estimate how many instructions run per forecast inside loops and conditionals.

    The seldom-needed bodies passed to `when_cold` are not counted.
    """
    count = 0
    for instruction in program.instructions:
        if (region := instruction.region) and not region.is_cold:
            if region.table:
                iterations = 4 * region.table.initial_count or len(region.table.columns[0])
            else:
                iterations = _TYPICAL_ITERATION_COUNT if region.max_iterations else 1
            body = region.program
            count += iterations * (len(body.instructions) + count_region_instructions(body))
    return count
