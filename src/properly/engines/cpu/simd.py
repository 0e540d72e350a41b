"""An embedded language for writing SIMD kernels in Python.

A function written in this language runs once, at compile time, and each operation on a `Value`
appends an LLVM instruction. Python's `for` and `if` therefore unroll and specialise the kernel,
while `loop_range` and `when` emit run-time control flow. The vector types are LLVM's, so they
compile for any CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from properly.engines.cpu.threads import override_context_variable

INDEX = ir.IntType(64)
_INT32 = ir.IntType(32)
_BYTE_POINTER = ir.IntType(8).as_pointer()
# Allow fused multiply-add, but not reassociation, which would optimise away Kahan summation.
_FLOAT_FLAGS = ("contract", "nsz")


@dataclass(frozen=True)
class Target:
    """The state of code generation: the LLVM `builder` and the vector type.

    A vector holds `lanes` floats of `itemsize` bytes each.
    """

    builder: ir.IRBuilder
    itemsize: int
    lanes: int
    subroutines: dict[Hashable, ir.Function] = field(default_factory=dict)
    constants: dict[str, ir.Constant] = field(default_factory=dict)
    """Constant vectors keyed by `float.hex`, cached because llvmlite builds them slowly."""

    @property
    def element_type(self) -> ir.Type:
        """The LLVM type of one vector element."""
        return ir.FloatType() if self.itemsize == 4 else ir.DoubleType()

    @property
    def vector_bytes(self) -> int:
        """The size of one vector in bytes."""
        return self.itemsize * self.lanes


_target: ContextVar[Target] = ContextVar("target")
get_target = _target.get
use_target = partial(override_context_variable, _target)
"""Takes a `Target`, and returns a context in which instructions are appended to its builder."""


def _make_operator(
    float_opcode: str | None, integer_opcode: str | None, *, reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_operation(self: Value, other: Operand) -> Value:
        builder = get_target().builder
        nodes = [self.node, self.coerce_operand(other).node][:: -1 if reflected else 1]
        if self.is_float:
            return Value(getattr(builder, str(float_opcode))(*nodes, flags=_FLOAT_FLAGS))
        return Value(getattr(builder, str(integer_opcode))(*nodes))

    return emit_operation


def _make_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit_comparison(self: Value, other: Operand) -> Value:
        builder = get_target().builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(compare(symbol, self.node, self.coerce_operand(other).node))

    return emit_comparison


class Value:
    """A run-time value: an integer index, a vector of floats or integers, or a boolean mask."""

    def __init__(self, node: ir.Value) -> None:
        self.node = node

    @property
    def is_float(self) -> bool:
        """Whether the elements are floats."""
        return not isinstance(getattr(self.node.type, "element", self.node.type), ir.IntType)

    def coerce_operand(self, other: Operand) -> Value:
        """Convert a Python number to a constant of this value's type; pass a `Value` through."""
        if isinstance(other, Value):
            return other
        return as_vector(other) if self.is_float else Value(self.node.type(other))

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", reflected=True)
    __truediv__ = _make_operator("fdiv", None)
    __rtruediv__ = _make_operator("fdiv", None, reflected=True)
    __floordiv__ = _make_operator(None, "udiv")
    __lshift__ = _make_operator(None, "shl")
    __rshift__ = _make_operator(None, "lshr")
    __and__ = _make_operator(None, "and_")
    __or__ = _make_operator(None, "or_")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    equals = _make_comparison("==")

    def __invert__(self) -> Value:
        return Value(get_target().builder.not_(self.node))

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        return _call_unary_intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a simd.Value has no truth value at compile time; use simd.where or when")


type Operand = Value | float
type Index = Value | int


def _call_intrinsic(name: str, return_type: ir.Type, *arguments: Value) -> Value:
    builder, nodes = get_target().builder, [argument.node for argument in arguments]
    if name not in builder.module.globals:
        ir.Function(builder.module, ir.FunctionType(return_type, [n.type for n in nodes]), name)
    return Value(builder.call(builder.module.globals[name], nodes))


def _call_unary_intrinsic(name: str, values: Value) -> Value:
    suffix = f"v{get_target().lanes}f{8 * get_target().itemsize}"
    return _call_intrinsic(f"llvm.{name}.{suffix}", values.node.type, values)


def sqrt(values: Value) -> Value:
    """Return the square root of each element."""
    return _call_unary_intrinsic("sqrt", values)


def floor(values: Value) -> Value:
    """Round each element down to an integer."""
    return _call_unary_intrinsic("floor", values)


def as_vector(value: Operand) -> Value:
    """Broadcast a Python number to a constant float vector; pass a `Value` through."""
    if isinstance(value, Value):
        return value
    target, number = get_target(), float(value)
    if (key := number.hex()) not in target.constants:
        vector_type = ir.VectorType(target.element_type, target.lanes)
        target.constants[key] = vector_type([target.element_type(number)] * target.lanes)
    return Value(target.constants[key])


def as_index(value: Index) -> Value:
    """Convert a Python integer to a constant index; pass a `Value` through."""
    return value if isinstance(value, Value) else Value(INDEX(value))


def from_index(value: Index) -> Value:
    """Return a float vector with every element equal to the integer `value`."""
    if isinstance(value, int):
        return as_vector(value)
    builder = get_target().builder
    scalar = builder.sitofp(value.node, get_target().element_type)
    vector = Value(builder.insert_element(as_vector(0).node, scalar, _INT32(0)))
    return shuffle_lanes(vector, vector, [0] * get_target().lanes)


def extract_index(values: Value, lane: int) -> Value:
    """Return `int(values[lane])` as a scalar index. The value must not be negative."""
    builder = get_target().builder
    integers = builder.fptosi(values.node, ir.VectorType(_INT32, get_target().lanes))
    return Value(builder.zext(builder.extract_element(integers, _INT32(lane)), INDEX))


def where(mask: Value, if_true: Operand, if_false: Operand) -> Value:
    """Like `np.where`. The operands are float vectors if `mask` is a vector, else integers."""
    template = as_vector(0) if isinstance(mask.node.type, ir.VectorType) else as_index(0)
    nodes = template.coerce_operand(if_true).node, template.coerce_operand(if_false).node
    return Value(get_target().builder.select(mask.node, *nodes))


def isnan(values: Value) -> Value:
    """Return a mask of the elements that are NaN."""
    return Value(get_target().builder.fcmp_unordered("uno", values.node, values.node))


def isfinite(values: Value) -> Value:
    """Return a mask of the elements that are neither NaN nor infinite."""
    return abs(values) < float("inf")


def to_bits(values: Value) -> Value:
    """Reinterpret floats as integers of the same width."""
    integer_type = ir.VectorType(ir.IntType(8 * get_target().itemsize), get_target().lanes)
    return Value(get_target().builder.bitcast(values.node, integer_type))


def from_bits(integers: Value) -> Value:
    """Reinterpret integers as floats of the same width."""
    return Value(get_target().builder.bitcast(integers.node, as_vector(0).node.type))


def signbit(values: Value) -> Value:
    """Return a mask of the elements whose sign bit is set. On x86 this needs no comparison."""
    return to_bits(values) < 0


def sign(values: Value) -> Value:
    """Return 1 for positive elements, -1 for negative elements, and 0 for zero and NaN."""
    return where(values > 0, 1, where(values < 0, -1, 0))


def has_true_lane(mask: Value) -> Value:
    """Return a scalar that is true if any element of the vector `mask` is true, like `np.any`."""
    return ~Value(get_target().builder.bitcast(mask.node, ir.IntType(get_target().lanes))).equals(0)


def sum_lanes(values: Value) -> Value:
    """Return a vector in which every element is the sum of all elements of `values`."""
    lanes = get_target().lanes
    for level in range(lanes.bit_length() - 1):
        values += shuffle_lanes(values, values, [lane ^ (1 << level) for lane in range(lanes)])
    return values


def get_lane_indices() -> Value:
    """Return the float vector (0, 1, ..., n - 1), where n is the SIMD vector length."""
    target = get_target()
    indices = [target.element_type(float(lane)) for lane in range(target.lanes)]
    return Value(as_vector(0).node.type(indices))


def minimum(first: Value, second: Operand) -> Value:
    """Return the elementwise minimum, or `second` where either argument is NaN."""
    return where(first < second, first, second)


def maximum(first: Value, second: Operand) -> Value:
    """Return the elementwise maximum, or `second` where either argument is NaN."""
    return where(first > second, first, second)


def shuffle_lanes(first: Value, second: Value, indices: Sequence[int]) -> Value:
    """Return the equivalent of `np.concatenate([first, second])[indices]`."""
    mask = ir.VectorType(_INT32, len(indices))([_INT32(index) for index in indices])
    return Value(get_target().builder.shuffle_vector(first.node, second.node, mask))


class Address:
    """A pointer. Offsets are in bytes, and loads and stores need no alignment."""

    def __init__(self, node: ir.Value) -> None:
        self.node = get_target().builder.bitcast(node, _BYTE_POINTER)

    def __add__(self, offset: Index) -> Address:
        return Address(get_target().builder.gep(self.node, [as_index(offset).node]))

    def replace_if(self, condition: Value, other: Address) -> Address:
        """Return `other` if the scalar `condition` is true, else this address."""
        return Address(get_target().builder.select(condition.node, other.node, self.node))

    def _as_pointer(self, pointee_type: ir.Type) -> ir.Value:
        return get_target().builder.bitcast(self.node, pointee_type.as_pointer())

    def load_vector(self, lanes: int | None = None) -> Value:
        """Load `lanes` consecutive floats, by default a full vector."""
        vector_type = ir.VectorType(get_target().element_type, lanes or get_target().lanes)
        return Value(get_target().builder.load(self._as_pointer(vector_type), align=1))

    def broadcast_scalar(self) -> Value:
        """Return a vector with every element equal to the float at this address."""
        scalar = self.load_vector(1)
        return shuffle_lanes(scalar, scalar, [0] * get_target().lanes)

    def store_vector(self, values: Value) -> None:
        """Store the vector `values`, of any length, at this address."""
        get_target().builder.store(values.node, self._as_pointer(values.node.type), align=1)

    def increment_counter(self) -> None:
        """Add 1 to the 64-bit integer at this address."""
        self.store_vector(Value(get_target().builder.load(self._as_pointer(INDEX), align=1)) + 1)

    def prefetch_line(self) -> None:
        """Prefetch the cache line at this address. This is safe even if the address is invalid."""
        for_read, into_l2, as_data = (Value(_INT32(flag)) for flag in (0, 2, 1))
        arguments = Value(self.node), for_read, into_l2, as_data
        _call_intrinsic("llvm.prefetch.p0", ir.VoidType(), *arguments)


def emit_constant_table(values: Sequence[float]) -> Address:
    """Embed `values` in the kernel as a constant float array, and return its address."""
    element_type, module = get_target().element_type, get_target().builder.module
    array_type = ir.ArrayType(element_type, len(values))
    table = ir.GlobalVariable(module, array_type, module.get_unique_name("table"))
    table.linkage, table.global_constant = "internal", True
    table.initializer = array_type([element_type(value) for value in values])
    return Address(table)


class Array(NamedTuple):
    """A three-dimensional array argument of a kernel. Strides are in bytes."""

    address: Address
    shape: list[Value]
    strides: list[Value]


class Variable:
    """A mutable stack variable, for values that are assigned inside a run-time loop or branch."""

    def __init__(self, initial: Value) -> None:
        builder = get_target().builder
        # LLVM keeps a stack variable in a register only if it is allocated in the entry block.
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.node.type)
            builder.store(initial.node.type(None), self._slot)
        self.value = initial

    @property
    def value(self) -> Value:
        """The current value. Reading it emits a load, and assigning to it emits a store."""
        return Value(get_target().builder.load(self._slot))

    @value.setter
    def value(self, new_value: Value) -> None:
        get_target().builder.store(new_value.node, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit the `with` block as the body of a run-time `if` on the scalar `condition`."""
    with get_target().builder.if_then(condition.node):
        yield


@contextmanager
def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit the `with` block as the body of a run-time `while` on the scalar `condition()`."""
    builder = get_target().builder
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().node, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop_range(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Emit a run-time loop over `range(start, stop, step)`, with a positive `step`.

    The counter is yielded once, so the body of the caller's `for` is emitted once. That body must
    not `break`, which would leave the loop unterminated.
    """
    counter = Variable(as_index(start))
    with loop_while(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def call_subroutine(
    key: Hashable, emit: Callable[..., list[Value]], arguments: Sequence[Value], result_count: int
) -> list[Value]:
    """Emit a call with `arguments` to an LLVM function, and return its `result_count` vectors.

    `emit(*parameters)` generates the body of that function, once per `key`.
    """
    target, nodes = get_target(), [argument.node for argument in arguments]
    if key not in target.subroutines:
        return_type = ir.LiteralStructType([as_vector(0).node.type] * result_count)
        signature = ir.FunctionType(return_type, [node.type for node in nodes])
        module = target.builder.module
        function = ir.Function(module, signature, module.get_unique_name("subroutine"))
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        with use_target(replace(target, builder=builder)):
            results = return_type(ir.Undefined)
            for index, value in enumerate(emit(*map(Value, function.args))):
                results = builder.insert_value(results, value.node, index)
        builder.ret(results)
        target.subroutines[key] = function
    results = target.builder.call(target.subroutines[key], nodes)
    return [Value(target.builder.extract_value(results, index)) for index in range(result_count)]
