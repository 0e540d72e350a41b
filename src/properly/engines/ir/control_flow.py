"""Conditionals, loops and sums for formulas, which cannot use Python's `if` on traced values.

Each takes a function `body(ops, *arguments)`, which is traced separately and so must receive every
`Value` as an argument, not from an enclosing scope. An argument may be a `Tree`: a `Value`, or
nested tuples and dataclasses of them. A case is one forecast with its observation.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from properly.engines.ir.ops import FlatBody, NodeTable, Operations, RegionOptions, Value

type Body = Callable[..., Value]
type Tree = Any

RELATIVE_TOLERANCE = {32: 3e-4, 64: 1e-9}
"""The relative change at which `integrate_unit_interval` has converged, keyed by float width.

Each doubling of the nodes roughly squares the error, so the final error is far below the tolerance.
"""


def _build_trapezoid_table(initial_count: int = 32, max_count: int = 2048) -> NodeTable:
    """Return nodes in [0, 1), ordered so that the first `initial_count * 2**k` are equispaced."""
    nodes = [k / initial_count for k in range(initial_count)]
    while len(nodes) < max_count:
        nodes += [(k + 0.5) / len(nodes) for k in range(len(nodes))]
    return NodeTable((tuple(nodes),), initial_count)


_TRAPEZOID_TABLE = _build_trapezoid_table()


def map_values(function: Callable[[Value], Value], tree: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, which may nest tuples and dataclasses.

    None, Python numbers, strings and callables are left unchanged.
    """
    if tree is None or type(tree) in (float, int, bool, str) or callable(tree):
        return tree
    if isinstance(tree, tuple):
        children = [map_values(function, child) for child in tree]
        return tuple(children) if type(tree) is tuple else type(tree)(*children)
    if hasattr(type(tree), "__dataclass_fields__"):
        fields = dataclasses.fields(tree)
        return type(tree)(*[map_values(function, getattr(tree, field.name)) for field in fields])
    return function(tree)


def mask_gradients(ops: Operations, mask: Value, tree: Tree) -> Tree:
    """Apply `ops.mask_gradient` to each leaf of `tree`, which may nest tuples and dataclasses."""
    return map_values(lambda value: ops.mask_gradient(mask, value), tree)


def _flatten_arguments(body: Body, arguments: Tree) -> tuple[FlatBody, list[Value]]:
    """Return `body` adapted to take a flat list of the values in `arguments`, and that list."""
    leaves: list[Value] = []
    map_values(leaves.append, arguments)

    def call_body(
        ops: Operations, loop_values: Sequence[Value], invariants: Sequence[Value]
    ) -> tuple[Value, ...]:
        remaining = list(invariants)[::-1]
        results = body(ops, *loop_values, *map_values(lambda _: remaining.pop(), arguments))
        return results if isinstance(results, tuple) else (results,)

    return call_body, leaves


def _run_region(
    ops: Operations, mask: Value, options: RegionOptions, body: Body, arguments: Tree
) -> Value:
    results = ops.run_region(mask, options, *_flatten_arguments(body, arguments))
    return results[0] if options.result_count == 1 else tuple(results)


def when(ops: Operations, mask: Value, body: Body, *arguments: Tree) -> Value:
    """Return `body(ops, *arguments)` where `mask` is true, and 0 elsewhere.

    On the CPU, `body` is skipped if `mask` is false everywhere.
    """
    return _run_region(ops, mask, RegionOptions(None, 1), body, arguments)


def when_cold(ops: Operations, mask: Value, body: Body, *arguments: Tree) -> Value:
    """Return the same as `when`, for a `body` that is expensive and seldom needed ("cold").

    On a GPU, `mask` is copied to the host so that `body` can be skipped. A CPU kernel is compiled
    without `body` until some element of `mask` is true.
    """
    return _run_region(ops, mask, RegionOptions(None, 1, is_expensive=True), body, arguments)


def cond(
    ops: Operations,
    mask: Value,
    if_true: Body,
    if_false: Body,
    *arguments: Tree,
    result_count: int = 1,
) -> Value:
    """Return `if_true(ops, *arguments)` where `mask` is true, and `if_false(...)` elsewhere.

    On the CPU, a branch that no element of `mask` selects is skipped.
    """
    options = RegionOptions(None, result_count)
    true_results = ops.run_region(mask, options, *_flatten_arguments(if_true, arguments))
    false_results = ops.run_region(~mask, options, *_flatten_arguments(if_false, arguments))
    results = [a + b for a, b in zip(true_results, false_results, strict=True)]
    return results[0] if result_count == 1 else tuple(results)


def sum_over_nodes(
    ops: Operations,
    table: NodeTable,
    body: Body,
    *arguments: Tree,
    where: Value = None,
    result_count: int = 1,
) -> Value:
    """Sum `body(ops, *row, *arguments)` over `table`'s rows. The sum is 0 outside mask `where`."""
    return _run_region(ops, where, RegionOptions(table, result_count), body, arguments)


def integrate_unit_interval(ops: Operations, body: Body, *arguments: Tree, where: Value) -> Value:
    """Integrate `body(ops, t, *arguments)` over t in [0, 1], giving 0 outside the mask `where`.

    The integrand must decay to 0 at both ends. The step of the trapezoid rule is halved, for each
    element of the result, until the relative change is below `RELATIVE_TOLERANCE`.
    """
    options = RegionOptions(_TRAPEZOID_TABLE, 1, is_expensive=True)
    return _run_region(ops, where, options, body, arguments)


def while_loop(
    ops: Operations, body: Body, state: Tree, *arguments: Tree, max_iterations: int
) -> Tree:
    """Repeat `active, state = body(ops, state, *arguments)` elementwise until `active` is false.

    `state` is a named tuple of values. Return the final state, which has no gradient, and is NaN
    where `active` is still true after `max_iterations`.
    """
    state_type = type(state)

    def run_iteration(ops: Operations, *values: Tree) -> tuple[Value, ...]:
        active, new_state = body(ops, state_type(*values[: len(state)]), *values[len(state) :])
        return ops.to_float(active), *new_state

    flat_body, leaves = _flatten_arguments(run_iteration, arguments)
    initial_state = [ops.stop_gradient(value) for value in state]
    invariants = [ops.stop_gradient(leaf) for leaf in leaves]
    return state_type(*ops.run_while_loop(max_iterations, flat_body, initial_state, invariants))


def sum_over_pairs(ops: Operations, body: Body, member: Tree) -> Value:
    """Sum `body(ops, member[i], member[j])` over all pairs of ensemble members i < j.

    `member[i]` stands for `member` with each array in it indexed by i on its last axis.
    """
    leaves = _flatten_arguments(body, (member,))[1]
    return ops.run_pair_sum(_flatten_arguments(body, (member, member))[0], leaves)
