"""The formula language, and its intermediate representation (IR).

A formula is a function `formula(ops, **operands)` that uses arithmetic, comparisons, `abs`, the
mask operators `&`, `|` and `~`, the methods of `Operations`, and the control flow exported here. It
returns one value per case (one forecast with its observation), or a tuple of such values.

If `ops` is an `ArrayEvaluator`, the formula computes on arrays. If `ops` is a `tracing.Trace`, its
operations are recorded as a `Program`, which `autodiff` differentiates, `passes` simplifies and
schedules, and `engines.primitives.formula` compiles to a kernel.
"""

from properly.engines.ir.array_evaluator import ArrayEvaluator
from properly.engines.ir.control_flow import (
    cond,
    integrate_unit_interval,
    map_values,
    mask_gradients,
    sum_over_nodes,
    sum_over_pairs,
    when,
    when_cold,
    while_loop,
)
from properly.engines.ir.ops import NodeTable, Operations, Pair, Value
from properly.engines.ir.tracing import UnfusableError

__all__ = [
    "ArrayEvaluator",
    "NodeTable",
    "Operations",
    "Pair",
    "UnfusableError",
    "Value",
    "cond",
    "integrate_unit_interval",
    "map_values",
    "mask_gradients",
    "sum_over_nodes",
    "sum_over_pairs",
    "when",
    "when_cold",
    "while_loop",
]
