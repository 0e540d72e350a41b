"""Each `Opcode` gives the same result on arrays and in a CPU kernel, and a correct gradient."""

import inspect
from typing import NamedTuple

import numpy as np
import pytest

from properly.engines import ir
from properly.engines.ir.ops import Kind, Opcode
from properly.engines.ir.passes import build_program
from properly.engines.ir.tracing import Trace
from properly.engines.primitives.formula import cpu_kernel
from properly.engines.primitives.formula.cpu import trace_formula

CASE_COUNT, MEMBER_COUNT = 19, 5
TABLE = ir.NodeTable(((0.2, 0.5, 0.9), (1.0, 2.0, 3.0)))


class State(NamedTuple):
    value: ir.Value


def double_until_large(ops, x, y):
    def double_value(_ops, state):
        return state.value < 20, State(2 * state.value)

    return x * ir.while_loop(ops, double_value, State(ops.floor(y) + 2), max_iterations=9).value


def combine_regions(ops, x, y):
    branch = ir.cond(ops, x < y, lambda _, x, y: x * y, lambda _, x, y: x / y, x, y)
    cold = ir.when_cold(ops, x > 1, lambda _, x: x * x, x)
    nodes = ir.sum_over_nodes(ops, TABLE, lambda _, t, w, x: w / (t + x), x)
    integral = ir.integrate_unit_interval(ops, compute_bump, y, where=y > 0)
    return branch + cold + nodes + integral


def compute_bump(ops, t, y):
    return ops.exp(-400 * y * (t - 0.5) * (t - 0.5))


def sum_pair_terms(ops, x, y):
    return ir.sum_over_pairs(ops, lambda _, a, b: a * a * b, x * y)


# Maps each opcode to a formula that uses it. In each formula, `x` has shape (cases, members) and
# `y` has shape (cases, 1).
EXAMPLES = {
    Opcode.ADD: lambda _, x, y: x + y,
    Opcode.SUBTRACT: lambda _, x, y: x - y,
    Opcode.MULTIPLY: lambda _, x, y: x * y,
    Opcode.DIVIDE: lambda _, x, y: x / y,
    Opcode.NEGATE: lambda _, x, _y: -x,
    Opcode.ABS: lambda _, x, y: abs(x - y),
    Opcode.SQRT: lambda ops, x, _: ops.sqrt(x),
    Opcode.WHERE: lambda ops, x, y: ops.where(x < y, x, y),
    Opcode.FLOOR: lambda ops, x, _: ops.floor(3 * x),
    Opcode.SIGN: lambda ops, x, y: ops.sign(x - y),
    Opcode.TO_FLOAT: lambda ops, x, y: ops.to_float(x < y),
    Opcode.LESS: lambda ops, x, _: ops.to_float(x < ops.max(x)),
    Opcode.LESS_EQUAL: lambda ops, x, _: ops.to_float(x <= ops.min(x)),
    Opcode.EQUAL: lambda ops, x, _: ops.to_float(x == ops.max(x)),
    Opcode.ISNAN: lambda ops, x, y: ops.to_float(ops.isnan(ops.where(x < y, np.nan, x))),
    Opcode.AND: lambda ops, x, y: ops.to_float((x < y) & (x < 1)),
    Opcode.OR: lambda ops, x, y: ops.to_float((x < y) | (x < 1)),
    Opcode.NOT: lambda ops, x, y: ops.to_float(~(x < y)),
    Opcode.EXP: lambda ops, x, _: ops.exp(x),
    Opcode.EXPM1: lambda ops, x, _: ops.expm1(x),
    Opcode.LOG: lambda ops, x, _: ops.log(x),
    Opcode.LOG1P: lambda ops, x, _: ops.log1p(x),
    Opcode.ERF: lambda ops, x, y: ops.erf(x - y),
    Opcode.ERFC: lambda ops, x, y: ops.erfc(x - y),
    Opcode.ERFCX: lambda ops, x, _: ops.erfcx(x),
    Opcode.ERF_INTEGRAL: lambda ops, x, y: ops.erf_integral(x - y),
    Opcode.SUM: lambda ops, x, _: ops.sum(x),
    Opcode.MAX: lambda ops, x, _: ops.max(x),
    Opcode.MIN: lambda ops, x, _: ops.min(x),
    Opcode.ALL: lambda ops, x, y: ops.to_float(ops.all(x > y)),
    Opcode.MATERIALISE: lambda ops, x, y: ops.materialise(x * y),
    Opcode.PREFIX_SUM: lambda ops, x, _: ops.exclusive_cumsum(x),
    Opcode.SUFFIX_SUM: lambda ops, x, _: ops.exclusive_cumsum_reversed(x),
    # Without `mask_gradient`, the discarded square root of a negative number gives a NaN gradient.
    Opcode.MASK_GRADIENT: lambda ops, x, y: ops.where(
        x > y, ops.sqrt(ops.mask_gradient(x > y, x - y)), 0.0
    ),
    Opcode.MASKED_REGION: combine_regions,
    Opcode.WHILE_LOOP: double_until_large,
    Opcode.PAIR_SUM: sum_pair_terms,
}
# These opcodes need no example: tracing the examples generates them, or they have their own test.
INDIRECT = {Opcode.PAIR_GRADIENT, Opcode.STOP_GRADIENT}
INDIRECT |= {opcode for opcode in Opcode if opcode.kind is Kind.ACCESS}


def make_formula(example):
    # Multiplying by `x` gives each member's term a different weight in the gradient.
    return lambda ops, x, y: ops.sum(example(ops, x, y) * x)


def draw_operands():
    rng = np.random.default_rng(0)
    return {n: rng.uniform(0.3, 2, (CASE_COUNT, k)) for n, k in (("x", MEMBER_COUNT), ("y", 1))}


def evaluate_formula_on_arrays(formula, operands):
    with np.errstate(invalid="ignore"):
        return formula(ir.ArrayEvaluator(np, operands["x"]), **operands)


def run_kernel(formula, operands, gradient_names=()):
    """Run `formula` as a CPU kernel.

    Return its results, or the gradients for the operands in `gradient_names` if that is not empty.
    """
    traced = trace_formula(formula, ("x", "y"), ("x",), gradient_names)
    templates = [operands[name] for name in gradient_names or "y"]
    outputs = dict(zip(traced.outputs, map(np.empty_like, templates), strict=True))
    arrays = operands | {"grad_output_0": np.ones((CASE_COUNT, 1))} | outputs
    worker = traced.make_worker(CASE_COUNT, MEMBER_COUNT, 8)
    worker.process({name: array[None] for name, array in arrays.items()})
    return [*outputs.values()]


def compute_central_differences(formula, operands, name, step=1e-6):
    """Return central differences of `formula`, per row, with respect to `operands[name]`."""
    columns = []
    for offset in step * np.eye(operands[name].shape[1]):
        upper = evaluate_formula_on_arrays(formula, operands | {name: operands[name] + offset})
        lower = evaluate_formula_on_arrays(formula, operands | {name: operands[name] - offset})
        columns.append((upper - lower) / (2 * step))
    return np.hstack(columns)


def collect_opcodes(instructions):
    opcodes = {instruction.opcode for instruction in instructions}
    for instruction in instructions:
        if instruction.region:
            opcodes |= collect_opcodes(instruction.region.program.instructions)
    return opcodes


def test_every_opcode_has_example():
    assert set(EXAMPLES) | INDIRECT == set(Opcode)
    for opcode, example in EXAMPLES.items():
        trace = Trace()
        example(
            trace, trace.add_input("x", per_member=True), trace.add_input("y", per_member=False)
        )
        assert opcode in collect_opcodes(trace.instructions)


def test_examples_cover_every_cpu_target_opcode():
    emitted = set()
    for example in EXAMPLES.values():
        program = build_program(make_formula(example), ("x", "y"), ("x",), ("x", "y"))
        emitted |= collect_opcodes(program.instructions)
    assert emitted == {opcode for opcode in Opcode if opcode.kind is not Kind.GRADIENT_ONLY}


def test_cpu_target_lists_exactly_elementwise_opcodes():
    kinds = Kind.ELEMENTWISE, Kind.TRANSCENDENTAL
    assert set(cpu_kernel.ELEMENTWISE_EMITTERS) == {op for op in Opcode if op.kind in kinds}


@pytest.mark.parametrize("implementation", [Trace, ir.ArrayEvaluator])
def test_every_protocol_method_is_implemented(implementation):
    functions = [name for name, value in vars(ir.Operations).items() if inspect.isfunction(value)]
    assert {name for name in functions if not name.startswith("_")} <= set(vars(implementation))


@pytest.mark.parametrize("opcode", EXAMPLES)
@pytest.mark.unoptimised
def test_kernel_matches_arrays_and_finite_differences(opcode):
    formula, operands = make_formula(EXAMPLES[opcode]), draw_operands()
    [result] = run_kernel(formula, operands)
    np.testing.assert_allclose(result, evaluate_formula_on_arrays(formula, operands), 1e-9, 1e-12)
    for name, gradient in zip("xy", run_kernel(formula, operands, ("x", "y")), strict=True):
        expected = compute_central_differences(formula, operands, name)
        np.testing.assert_allclose(gradient, expected, 1e-6, 1e-6, equal_nan=False)


@pytest.mark.unoptimised
def test_stop_gradient_treats_argument_as_constant():
    operands = draw_operands()
    formula = make_formula(lambda ops, x, y: ops.stop_gradient(x * y))
    x_gradient, y_gradient = run_kernel(formula, operands, ("x", "y"))
    np.testing.assert_allclose(x_gradient, operands["x"] * operands["y"])
    assert not y_gradient.any()


@pytest.mark.unoptimised
def test_tied_maxima_share_gradient_equally():
    operands = draw_operands()
    operands["x"][:, :2] = 3
    [gradient] = run_kernel(lambda ops, x, y: ops.max(x) + y, operands, ("x",))
    np.testing.assert_array_equal(gradient, [[0.5, 0.5, 0, 0, 0]] * CASE_COUNT)


@pytest.mark.parametrize("max_iterations", [1, 3])
@pytest.mark.unoptimised
def test_while_loop_gives_nan_for_cases_that_exceed_max_iterations(max_iterations):
    def increment_count(_ops, state, target):
        return state.value + 1 < target, State(state.value + 1)

    def compute_iteration_count(ops, x, y):
        [count] = ir.while_loop(ops, increment_count, State(0.0), y, max_iterations=max_iterations)
        return count + 0 * ops.sum(x)

    targets = 1.0 + np.arange(CASE_COUNT)[:, None] % 6
    operands = draw_operands() | {"y": targets}
    expected = np.where(targets <= max_iterations, targets, np.nan)
    np.testing.assert_array_equal(run_kernel(compute_iteration_count, operands)[0], expected)
    np.testing.assert_array_equal(
        evaluate_formula_on_arrays(compute_iteration_count, operands), expected
    )
