"""Bounds and thresholds: validation, and comparisons that do not depend on the compute dtype.

A region is the closed interval [lower, upper] of outcomes. A bound of None means no bound.

A value is compared with the threshold rounded to the value's dtype, so a float32 0.1 equals the
threshold 0.1. Rounding is monotonic, so this differs from a comparison in a wider dtype only if the
value equals the rounded threshold. `snap_to_thresholds` replaces such values by the threshold.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from properly.arrays import libraries
from properly.arrays.host import to_float, to_host
from properly.arrays.libraries import Array, is_compiling, is_on_host
from properly.arrays.operands import (
    PromotedOperands,
    as_operand,
    get_float_bits,
    get_operand_shape,
    is_inexact_in_float32,
    to_common_namespace,
)
from properly.arrays.shapes import (
    Shape,
    can_broadcast_together,
    format_reshape_advice,
    get_score_shape,
)
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value

type Bound = Array | None


def check_option_shapes(forecast_shape: Shape, observed: Array, **options: Array | None) -> Shape:
    """Return the broadcast shape of the forecast, `observed` and `options`. Raise on a mismatch."""
    observed_shape = get_operand_shape(as_operand(observed, "observed")[0])
    case_shape = get_score_shape(forecast_shape, observed_shape)
    for name, value in options.items():
        shape = () if value is None else get_operand_shape(as_operand(value, name, observed)[0])
        if not can_broadcast_together(case_shape, shape):
            raise ValueError(
                f"{name} has shape {shape}, but the cases have shape {case_shape}; one must be "
                f"broadcastable to the other; {format_reshape_advice(name, shape, case_shape)}"
            )
        case_shape = get_score_shape(case_shape, shape)
    return case_shape


def check_bounds(lower: Bound, upper: Bound) -> None:
    """Raise if [lower, upper] contains no finite number. GPU or traced bounds are not checked."""
    if is_compiling():
        return
    bounds = []
    for name, value, invalid_value in ("lower", lower, math.inf), ("upper", upper, -math.inf):
        bound = None if value is None else as_operand(value, name)[0]
        if isinstance(bound, (float, int)) or (bound is not None and is_on_host(bound)):
            bounds.append(bound)
            if type(bound) is not float or bound == invalid_value:
                is_invalid = np.isposinf if invalid_value > 0 else np.isneginf
                problem = "is {value}, which leaves no outcome to score; leave it out for no bound"
                check_values(bound, name, is_invalid, problem)
    if len(bounds) == 2:
        low, high = (b if isinstance(b, (float, int)) else to_host(b) for b in bounds)
        if np.any(is_reversed := np.greater(low, high)):
            low, high = (np.broadcast_to(b, is_reversed.shape)[is_reversed][0] for b in (low, high))
            raise ValueError(f"lower must be at most upper, but one is {low} where upper is {high}")


def is_valid_region(lower: Value, upper: Value) -> Value:
    """Return True where [lower, upper] contains a finite number. One bound may be None."""
    if lower is None or upper is None:
        return lower < math.inf if upper is None else upper > -math.inf
    return (lower <= upper) & (lower < math.inf) & (upper > -math.inf)


def is_in_region(values: Value, lower: Value, upper: Value) -> Value:
    """Return a mask of the `values` in [lower, upper]. One bound may be None."""
    if lower is None or upper is None:
        return values >= lower if upper is None else values <= upper
    return (values >= lower) & (values <= upper)


def clip_to_region(
    ops: Operations, values: Value, lower: Value = None, upper: Value = None
) -> Value:
    """Clip `values` to [lower, upper], or return NaN where those bounds are invalid."""
    if lower is not None:
        values = ops.where(values < lower, lower, values)
    if upper is not None:
        values = ops.where(values > upper, upper, values)
    return ops.where(is_valid_region(lower, upper), values, math.nan)


def compute_masked_log(ops: Operations, mass: Value) -> Value:
    """Return log(mass), with a gradient of 0 where `mass` is 0."""
    return ops.log(ops.mask_gradient(mass > 0, mass))


def compute_censored_score(
    ops: Operations, is_inside: Value, log_density: Value, log_mass_outside: Value
) -> Value:
    """Return `-log_density` where `is_inside`, and `-log_mass_outside` elsewhere."""
    return 0 - ops.where(is_inside, log_density, log_mass_outside)


def compute_conditional_score(
    ops: Operations, is_inside: Value, log_density: Value, log_mass_inside: Value
) -> Value:
    """Return `log_mass_inside - log_density` (inf for density 0) where `is_inside`, else 0."""
    score = ops.where(log_density > -math.inf, log_mass_inside - log_density, math.inf)
    return ops.where(is_inside, score, 0.0)


class _Tie(NamedTuple):
    """The operand names of a value, a threshold, and that threshold in the value's dtype."""

    value: str
    threshold: str
    rounded: str
    scale: str | None
    """The name of the scale operand if `value` is a distribution's location, else None.

    A location is replaced by the threshold only where the scale is 0 (a point mass).
    """


@dataclass(frozen=True)
class _SnappedFormula:
    """Calls `formula` after setting each value that equals a rounded threshold to the exact one."""

    formula: Callable[..., Value]
    ties: tuple[_Tie, ...]

    def __call__(self, ops: Operations, **operands: Value) -> Value:
        for tie in self.ties:
            value = operands[tie.value]
            is_tied = value == operands.pop(tie.rounded)
            if tie.scale is not None:
                is_tied = is_tied & (operands[tie.scale] == 0)
            # Add `offset` instead of selecting the threshold, so that `value` keeps its gradient.
            offset = ops.stop_gradient(operands[tie.threshold] - value)
            operands[tie.value] = value + ops.where(is_tied, offset, 0.0)
        return self.formula(ops, **operands)


def _round_threshold(threshold: Array, values: Array) -> Array:
    """Return `threshold` rounded to the dtype of `values`, or NaN where the result is not finite.

    For half precision, round to float32 first, as a call that computes in float32 would.
    """
    xp, bits = libraries.get_namespace(values), get_float_bits(values)
    if isinstance(threshold, np.ndarray) and (bits == 32 or xp is np):
        with np.errstate(over="ignore"):
            rounded = to_float(threshold, np.dtype(np.float32))
            if bits < 32:
                rounded = rounded.astype(values.dtype).astype(np.float32)
        return np.where(np.isfinite(rounded), rounded, np.float32(math.nan))
    _, arrays = to_common_namespace({"values": values, "threshold": threshold})
    threshold = libraries.stop_gradient(arrays["threshold"])
    if libraries.is_jax(values) and get_float_bits(threshold):
        # XLA may optimise away a narrowing cast followed by a widening cast, so round explicitly.
        reduce_precision = sys.modules["jax"].lax.reduce_precision
        for mantissa_bits in 23, xp.finfo(values.dtype).nmant:
            threshold = reduce_precision(threshold, 8, mantissa_bits)
    rounded = xp.astype(xp.astype(xp.astype(threshold, xp.float32), values.dtype), xp.float32)
    return xp.where(xp.isfinite(rounded), rounded, math.nan)


def _can_rounding_change_threshold(threshold: Array, values: Array) -> bool:
    """Whether rounding to the dtype of `values` may change `threshold`."""
    if type(threshold) is np.ndarray and threshold.size == 1 and get_float_bits(values) == 32:
        return is_inexact_in_float32(threshold.item())
    return str(threshold.dtype) != str(values.dtype)


def should_use_exact_thresholds(
    operands: Mapping[str, Array], weakly_typed: Collection[str]
) -> bool:
    """Whether the operand "observed" or "members" holds integers or Python numbers.

    Such an operand has no float dtype to round a threshold to, so thresholds keep full precision.
    """
    for name in "observed", "members":
        if name in operands and (name in weakly_typed or not get_float_bits(operands[name])):
            return True
    return False


def snap_to_thresholds(
    formula: Callable[..., Value],
    operands: PromotedOperands,
    thresholds: Iterable[str],
    compared: Mapping[str, str | None],
) -> tuple[Callable[..., Value], PromotedOperands]:
    """Return `formula` and `operands`, adapted to round `thresholds` to each value's dtype.

    The keys of `compared` name the operands that are compared with `thresholds`. A distribution's
    location maps to the name of its scale operand, and other keys map to None. Names missing from
    `operands` are skipped. Only values with a narrower dtype than the computation are affected.
    """
    arrays, ties, rounded = operands.arrays, [], {}
    for name, scale in compared.items():
        if name in arrays and 0 < get_float_bits(arrays[name]) < min(operands.compute_bits, 64):
            for threshold in thresholds:
                if threshold in arrays and _can_rounding_change_threshold(
                    arrays[threshold], arrays[name]
                ):
                    tie = _Tie(name, threshold, f"{threshold}_rounded_for_{name}", scale)
                    ties.append(tie)
                    rounded[tie.rounded] = _round_threshold(arrays[threshold], arrays[name])
    if not ties:
        return formula, operands
    return _SnappedFormula(formula, tuple(ties)), operands.with_arrays(arrays | rounded)
