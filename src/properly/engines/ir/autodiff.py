"""Reverse-mode differentiation of a `Trace`, by appending instructions that compute gradients.

The cotangent of a value is the gradient of the final loss with respect to that value. A region is
the separately traced body of a conditional or loop.
"""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from properly.engines.ir.ops import Kind, Opcode
from properly.engines.ir.tracing import Instruction, Trace, Tracer

# These opcodes have no `Opcode.derivative`; `compute_gradients` handles them specially.
_DIFFERENTIABLE_CONTROL_FLOW = (Opcode.MASKED_REGION, Opcode.PAIR_SUM, Opcode.GET_RESULT)


def _find_differentiable_instructions(trace: Trace, inputs: Sequence[Tracer]) -> set[int]:
    """Return the indices of the instructions that depend differentiably on `inputs`."""
    differentiable = {tracer.index for tracer in inputs}
    for index, (opcode, arguments, *_) in enumerate(trace.instructions):
        has_rule = opcode.derivative is not None or opcode in _DIFFERENTIABLE_CONTROL_FLOW
        if has_rule and differentiable.intersection(arguments):
            differentiable.add(index)
    return differentiable


def _differentiate_region(
    trace: Trace, instruction: Instruction, cotangents: dict[int, Tracer], differentiable: set[int]
) -> list[Tracer | None]:
    """Record the gradient of a conditional or loop, as another with the same mask and iterations.

    `cotangents[n]` is the gradient of the loss with respect to result n of `instruction`. Return
    the gradient with respect to each of its arguments, or None for an argument whose index is not
    in `differentiable`.
    """
    assert instruction.region is not None
    program = instruction.region.program
    arguments = [Tracer(trace, index) for index in instruction.arguments]
    body = Trace(is_region=True)
    results = body.replay_program(program)
    parameter_count = sum(inner.opcode is Opcode.PARAMETER for inner in program.instructions)
    seeds = [
        (results[result_position], body.add_parameter(position))
        for position, result_position in enumerate(cotangents, parameter_count)
    ]
    # For each of `offsets`, `arguments[n]` is parameter `offset + n` of `body`. A `MASKED_REGION`
    # passes `arguments[1:]` as the last parameters (argument 0 is its mask). A `PAIR_SUM` passes
    # `arguments` twice, once for each ensemble member of a pair.
    if instruction.opcode is Opcode.MASKED_REGION:
        opcode, offsets = Opcode.MASKED_REGION, [parameter_count - len(arguments)]
    else:
        opcode, offsets = Opcode.PAIR_GRADIENT, [0, len(arguments)]
    positions = [n for n, argument in enumerate(arguments) if argument.index in differentiable]
    inputs = [body.add_parameter(offset + n) for offset in offsets for n in positions]
    # Keep `results[0]` as the first output, because an integral tests that output for convergence.
    backward = body.build_region_program([results[0], *compute_gradients(body, seeds, inputs)])
    region = dataclasses.replace(instruction.region, program=backward)
    _, *gradients = trace.add_region(opcode, region, [*arguments, *cotangents.values()])
    by_position = dict(zip(positions, gradients, strict=False))
    return [by_position.get(position) for position in range(len(arguments))]


def compute_gradients(
    trace: Trace, seeds: Iterable[tuple[Tracer, Tracer]], inputs: Sequence[Tracer]
) -> list[Tracer]:
    """Record and return the gradients of a loss with respect to `inputs`.

    `seeds` holds pairs of (result, gradient of the loss with respect to that result).
    """
    # `contributions[index]` holds two lists of terms of the gradient with respect to instruction
    # `index`: terms with the shape of its result, and terms that must be summed over ensemble
    # members because that result was broadcast along them.
    contributions: dict[int, tuple[list[Tracer], list[Tracer]]] = defaultdict(lambda: ([], []))
    for result, cotangent in seeds:
        contributions[result.index][0].append(cotangent)

    def sum_contributions(index: int) -> Tracer:
        terms, broadcast_terms = contributions[index]
        if broadcast_terms:
            terms = [*terms, trace.sum(functools.reduce(operator.add, broadcast_terms))]
        return functools.reduce(operator.add, terms) if terms else trace.constant(0)

    differentiable = _find_differentiable_instructions(trace, inputs)
    region_cotangents: dict[int, dict[int, Tracer]] = defaultdict(dict)
    for index, instruction in reversed(list(enumerate(trace.instructions))):
        opcode = instruction.opcode
        has_cotangent = index in contributions or index in region_cotangents
        if not (index in differentiable and instruction.arguments and has_cotangent):
            continue
        if opcode is Opcode.GET_RESULT:
            [call] = instruction.arguments
            region_cotangents[call][instruction.position] = sum_contributions(index)
            continue
        arguments = [Tracer(trace, argument) for argument in instruction.arguments]
        gradients: Sequence[Tracer | None] = (
            opcode.derivative(trace, sum_contributions(index), Tracer(trace, index), *arguments)
            if opcode.derivative
            else _differentiate_region(trace, instruction, region_cotangents[index], differentiable)
        )
        spans_members = instruction.per_member or opcode.kind is Kind.REDUCTION
        for argument, gradient in zip(arguments, gradients, strict=True):
            if gradient is not None:
                is_broadcast = spans_members and not trace.instructions[argument.index].per_member
                contributions[argument.index][is_broadcast].append(gradient)
    return [sum_contributions(tracer.index) for tracer in inputs]
