"""Tracing rejects invalid formulas, and traced programs are simplified and scheduled correctly."""

import math

import pytest

from properly.engines import ir
from properly.engines.ir.ops import Opcode
from properly.engines.ir.passes import build_program, schedule_stages
from properly.engines.ir.tracing import Trace


def trace_members(formula):
    return build_program(formula, ("x",), ("x",))


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda ops, x: ops.tanh(x), AttributeError, "tanh"),
        (lambda ops, x: ops.add_operation("tanh", x), TypeError, "unknown operation 'tanh'"),
        (lambda ops, x: ops.exp(x, x), TypeError, "exp has arity 1; got 2"),
        (lambda ops, x: ops.where(x < 0, x), TypeError, "where has arity 3; got 2"),
        (lambda _ops, x: x**2, TypeError, "unsupported operand"),
        (lambda _ops, x: x if x > 0 else -x, TypeError, "use ops.where"),
        (lambda ops, x: ir.when(ops, x > 0, lambda _: x), TypeError, "not among its arguments"),
    ],
)
def test_invalid_operations_are_rejected_when_traced(formula, error, message):
    with pytest.raises(error, match=message):
        trace_members(formula)


def test_reduction_inside_nested_region_yields_no_program():
    assert trace_members(lambda ops, x: ir.when(ops, x > 0, lambda ops, x: ops.sum(x), x)) is None


def test_constants_are_merged_by_bit_pattern():
    trace = Trace()
    assert trace.constant(math.nan).index == trace.constant(float("nan")).index
    assert trace.constant(1).index == trace.constant(1.0).index
    assert trace.constant(0.0).index != trace.constant(-0.0).index


def test_simplification_removes_dead_and_duplicate_instructions():
    def compute_redundant_sum(ops, x):
        ops.log(x)
        return ops.sum(ops.exp(ops.mask_gradient(x > 0, x)) + ops.exp(ops.stop_gradient(x)))

    opcodes = [
        instruction.opcode for instruction in trace_members(compute_redundant_sum).instructions
    ]
    assert opcodes == [Opcode.INPUT, Opcode.EXP, Opcode.ADD, Opcode.SUM]


def test_independent_reductions_share_stage():
    program = trace_members(
        lambda ops, x: ops.min(ops.exclusive_cumsum_reversed(x) - ops.max(x) * ops.sum(x))
    )
    stages = [
        [[program.instructions[index].opcode for index in indices] for indices in stage[1:]]
        for stage in schedule_stages(program)
    ]
    assert stages == [[[Opcode.MAX, Opcode.SUM], [Opcode.SUFFIX_SUM]], [[Opcode.MIN], []], [[], []]]
