"""The operations of the formula language: the `Operations` interface and the `Opcode` table.

A case is one forecast with its observation, and its members are the values on its last axis, such
as ensemble members. A region is the separately traced body of a conditional or loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Self

type Value = Any
"""An array, a symbolic `Tracer` or a Python number.

It holds one float or boolean per forecast, or one per ensemble member.
"""

type Pair = tuple[Value, Value]

type FlatBody = Callable[[Operations, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""The body of a conditional or loop, called as `body(ops, loop_values, invariants)`.

Only `loop_values` vary between iterations.
"""


class NodeTable(NamedTuple):
    """Columns of constants, such as quadrature nodes and weights. A loop body runs once per row."""

    columns: tuple[tuple[float, ...], ...]
    initial_count: int = 0
    """If 0, the loop sums over all rows. Otherwise it averages over the first `initial_count` rows.

    That number of rows is then doubled until the average converges.
    """


class RegionOptions(NamedTuple):
    """The static arguments of `Operations.run_region`."""

    table: NodeTable | None
    result_count: int
    is_expensive: bool = False
    """Whether to skip the body for an all-false mask, even if testing the mask waits for a GPU."""


class Operations:
    """The functions that a formula can call. Reductions and cumulative sums run over members.

    The members are the values on the last axis, such as those of an ensemble forecast.
    """

    def where(self, mask: Value, if_true: Value, if_false: Value) -> Value:
        """Return `if_true` where `mask` is true and `if_false` elsewhere."""

    def to_float(self, mask: Value) -> Value:
        """Return 1 where `mask` is true and 0 elsewhere."""

    def mask_gradient(self, mask: Value, values: Value) -> Value:
        """Return `values` unchanged, but set their gradient to 0 where `mask` is false.

        Apply it to the inputs of a branch of `where`. The gradient of the discarded branch is
        multiplied by 0, which gives NaN if that gradient is infinite or NaN.
        """

    def stop_gradient(self, values: Value) -> Value:
        """Return `values`, which may be a Python number, with no gradient."""

    def constant(self, number: float) -> Value:
        """Convert a Python number to the dtype of the computation."""

    def select_by_dtype(self, for_float32: float, for_float64: float) -> Value:
        """Return `for_float32` if the computation is in float32, and `for_float64` otherwise."""

    def floor(self, values: Value) -> Value:
        """Round down. The gradient is 0."""

    def isnan(self, values: Value) -> Value:
        """Return a mask of the NaN values."""

    def sign(self, values: Value) -> Value:
        """Return 1, 0 or -1 for positive, zero or negative `values`. The gradient is 0."""

    def exp(self, values: Value) -> Value:
        """Return the exponential."""

    def log(self, values: Value) -> Value:
        """Return the natural logarithm."""

    def expm1(self, values: Value) -> Value:
        """Return `exp(values) - 1`."""

    def log1p(self, values: Value) -> Value:
        """Return `log(1 + values)`."""

    def sqrt(self, values: Value) -> Value:
        """Return the square root."""

    def erf(self, values: Value) -> Value:
        """Return the error function. Its absolute error is small; its relative error may not be."""

    def erf_integral(self, values: Value) -> Value:
        """Return x erf(x) + exp(-x²) / √π, an antiderivative of erf, at x = `values`."""

    def erfc(self, values: Value) -> Value:
        """Return the complementary error function, with a small relative error."""

    def erfcx(self, values: Value) -> Value:
        """Return exp(x²) erfc(x) at x = `values`, which must not be negative."""

    def sum(self, values: Value) -> Value:
        """Sum over the last axis. Kernels use Kahan summation, so an infinite term may give NaN."""

    def max(self, values: Value) -> Value:
        """Return the maximum over the last axis. NaN may be either ignored or propagated."""

    def min(self, values: Value) -> Value:
        """Return the minimum over the last axis. NaN may be either ignored or propagated."""

    def all(self, mask: Value) -> Value:
        """Return whether `mask` is true for every element along the last axis."""

    def materialise(self, values: Value) -> Value:
        """Return `values`, which a kernel then stores instead of recomputing them in each loop."""

    def exclusive_cumsum(self, values: Value) -> Value:
        """Return, at index i of the last axis, the sum of `values[..., :i]`."""

    def exclusive_cumsum_reversed(self, values: Value) -> Value:
        """Return, at index i of the last axis, the sum of `values[..., i + 1:]`."""

    # Formulas call the remaining methods through the functions in `control_flow`.

    def run_region(
        self, mask: Value, options: RegionOptions, body: FlatBody, invariants: Sequence[Value]
    ) -> Sequence[Value]:
        """Run `body` once if `options.table` is None, and otherwise sum it over the table's rows.

        The results are 0 where `mask` is false.
        """
        raise NotImplementedError

    def run_while_loop(
        self, limit: int, body: FlatBody, state: Sequence[Value], invariants: Sequence[Value]
    ) -> Sequence[Value]:
        """Repeat `active, *state = body(ops, state, invariants)`, at most `limit` times."""
        raise NotImplementedError

    def run_pair_sum(self, body: FlatBody, values: Sequence[Value]) -> Value:
        """Sum `body(ops, [], [*values_i, *values_j])` over all pairs i < j on the last axis.

        `values_i` is `[value[..., i] for value in values]`, and likewise `values_j`.
        """


class Kind(Enum):
    """A category of opcodes that the compiler treats alike."""

    ELEMENTWISE = auto()
    TRANSCENDENTAL = auto()
    """Elementwise, and several times as costly as arithmetic."""
    REDUCTION = auto()
    """Loops once over the ensemble members, and gives one value per forecast."""
    SCAN = auto()
    """Loops once over the ensemble members, and stores one value per member in scratch memory."""
    GRADIENT_ONLY = auto()
    """Affects only gradients and returns its last argument, so `simplify_program` removes it."""
    REGION = auto()
    """Runs the conditional or loop body in `Instruction.region`, and has several results."""
    ACCESS = auto()
    """Reads an input, a parameter, a constant, or one result of a conditional or loop."""


type Derivative = Callable[..., tuple[Value | None, ...]]
"""A vector-Jacobian product, called as `derivative(ops, g, y, *arguments)`.

`y` is the operation's result, and `g` is the gradient of the loss with respect to `y`. The function
returns the gradient with respect to each of `arguments`, with None for a boolean argument.
"""

_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)


def _differentiate_extremum(ops: Operations, g: Value, y: Value, x: Value) -> tuple[Value]:
    """Divide the gradient `g` equally among the members of `x` that equal the extremum `y`."""
    is_extremum = x == y
    return (ops.where(is_extremum, g / ops.sum(ops.to_float(is_extremum)), 0),)


def _differentiate_where(ops: Operations, g: Value, _y: Value, mask: Value, *_: Value) -> Value:
    return None, ops.where(mask, g, 0), ops.where(mask, 0, g)


def _differentiate_mask_gradient(
    ops: Operations, g: Value, _y: Value, mask: Value, _x: Value
) -> Value:
    return None, ops.where(mask, g, 0)


def _differentiate_erfcx(_ops: Operations, g: Value, y: Value, x: Value) -> tuple[Value]:
    return (g * (2 * x * y - _TWO_OVER_SQRT_PI),)


def _make_gaussian_derivative(factor: float) -> Derivative:
    """Return the vector-Jacobian product of a function f with f'(x) = `factor * exp(-x²)`."""
    return lambda ops, g, _y, x: (g * (factor * ops.exp(-(x * x))),)


class Opcode(StrEnum):
    """The operations that a traced formula can contain, each as `name, kind, arity, derivative`.

    An operation without a derivative has a zero gradient. Opcodes of the kinds `REGION` and
    `ACCESS` list no arity or derivative, because `Trace` and `autodiff` handle them specially.

    A new elementwise function needs an opcode, a method of that name in `Operations` and in
    `ArrayEvaluator`, and an entry in `ELEMENTWISE_EMITTERS`. `Trace`'s method is generated.
    """

    kind: Kind
    arity: int | None
    derivative: Derivative | None

    def __new__(  # noqa: D102
        cls, name: str, kind: Kind, arity: int | None = None, derivative: Derivative | None = None
    ) -> Self:
        opcode = str.__new__(cls, name)
        opcode._value_, opcode.kind, opcode.arity, opcode.derivative = name, kind, arity, derivative
        return opcode

    ADD = "add", Kind.ELEMENTWISE, 2, lambda _ops, g, *_: (g, g)
    SUBTRACT = "subtract", Kind.ELEMENTWISE, 2, lambda _ops, g, *_: (g, -g)
    MULTIPLY = "multiply", Kind.ELEMENTWISE, 2, lambda _ops, g, _y, a, b: (g * b, g * a)
    DIVIDE = "divide", Kind.ELEMENTWISE, 2, lambda _ops, g, y, _a, b: (g / b, -(g / b) * y)
    NEGATE = "negate", Kind.ELEMENTWISE, 1, lambda _ops, g, *_: (-g,)
    ABS = "abs", Kind.ELEMENTWISE, 1, lambda ops, g, _y, x: (g * ops.sign(x),)
    SQRT = "sqrt", Kind.ELEMENTWISE, 1, lambda _ops, g, y, _x: (0.5 * g / y,)
    WHERE = "where", Kind.ELEMENTWISE, 3, _differentiate_where
    FLOOR = "floor", Kind.ELEMENTWISE, 1
    SIGN = "sign", Kind.ELEMENTWISE, 1
    TO_FLOAT = "to_float", Kind.ELEMENTWISE, 1

    LESS = "less", Kind.ELEMENTWISE, 2
    LESS_EQUAL = "less_equal", Kind.ELEMENTWISE, 2
    EQUAL = "equal", Kind.ELEMENTWISE, 2
    ISNAN = "isnan", Kind.ELEMENTWISE, 1
    AND = "and", Kind.ELEMENTWISE, 2
    OR = "or", Kind.ELEMENTWISE, 2
    NOT = "not", Kind.ELEMENTWISE, 1

    EXP = "exp", Kind.TRANSCENDENTAL, 1, lambda _ops, g, y, _x: (g * y,)
    EXPM1 = "expm1", Kind.TRANSCENDENTAL, 1, lambda ops, g, _y, x: (g * ops.exp(x),)
    LOG = "log", Kind.TRANSCENDENTAL, 1, lambda _ops, g, _y, x: (g / x,)
    LOG1P = "log1p", Kind.TRANSCENDENTAL, 1, lambda _ops, g, _y, x: (g / (1 + x),)
    ERF = "erf", Kind.TRANSCENDENTAL, 1, _make_gaussian_derivative(_TWO_OVER_SQRT_PI)
    ERFC = "erfc", Kind.TRANSCENDENTAL, 1, _make_gaussian_derivative(-_TWO_OVER_SQRT_PI)
    ERFCX = "erfcx", Kind.TRANSCENDENTAL, 1, _differentiate_erfcx
    ERF_INTEGRAL = "erf_integral", Kind.TRANSCENDENTAL, 1, lambda ops, g, _y, x: (g * ops.erf(x),)

    SUM = "sum", Kind.REDUCTION, 1, lambda _ops, g, *_: (g,)
    MAX = "max", Kind.REDUCTION, 1, _differentiate_extremum
    MIN = "min", Kind.REDUCTION, 1, _differentiate_extremum
    ALL = "all", Kind.REDUCTION, 1

    MATERIALISE = "materialise", Kind.SCAN, 1, lambda _ops, g, *_: (g,)
    PREFIX_SUM = "prefix_sum", Kind.SCAN, 1, lambda ops, g, *_: (ops.exclusive_cumsum_reversed(g),)
    SUFFIX_SUM = "suffix_sum", Kind.SCAN, 1, lambda ops, g, *_: (ops.exclusive_cumsum(g),)

    MASK_GRADIENT = "mask_gradient", Kind.GRADIENT_ONLY, 2, _differentiate_mask_gradient
    STOP_GRADIENT = "stop_gradient", Kind.GRADIENT_ONLY, 1

    MASKED_REGION = "masked_region", Kind.REGION
    """Records `Operations.run_region`. Its arguments are `mask`, followed by `invariants`."""
    WHILE_LOOP = "while_loop", Kind.REGION
    """Records `Operations.run_while_loop`, with the arguments `(*state, *invariants)`.

    Result 0 is unused, and the other results are the final `state`.
    """
    PAIR_SUM = "pair_sum", Kind.REGION
    """Records `Operations.run_pair_sum`. Each argument must be the result of a `MATERIALISE`."""
    PAIR_GRADIENT = "pair_gradient", Kind.REGION
    """Gives the gradient of a `PAIR_SUM` with respect to each ensemble member.

    Its arguments are those of the `PAIR_SUM`, followed by the gradient of that sum's result.
    """

    INPUT = "input", Kind.ACCESS
    """Reads the input array called `Instruction.name`."""
    PARAMETER = "parameter", Kind.ACCESS
    """Reads parameter `Instruction.position` of the enclosing conditional or loop body."""
    CONSTANT = "constant", Kind.ACCESS
    """Gives the number stored in `Instruction.constant`."""
    GET_RESULT = "get_result", Kind.ACCESS
    """Reads result `Instruction.position` of its argument, which is a conditional or loop."""
