"""Missing values, member weights and elementwise formulas for the scores of vector ensembles.

The operands are "members" (..., m, D), "observed" (..., D) and optionally "weights" (..., m), for
m members and D variables.
"""

import math
from collections.abc import Callable

import numpy as np

from properly.arrays.host import as_host_view, compute_min_max, to_float
from properly.arrays.libraries import Array, Namespace, is_masked, is_on_host, is_tensor
from properly.arrays.operands import (
    PromotedOperands,
    create_full_array,
    get_float_bits,
    get_float_dtype,
)
from properly.arrays.shapes import Shape, get_broadcast_shape
from properly.engines import dispatch
from properly.engines.ir import Operations, Value
from properly.engines.primitive import Primitive
from properly.engines.primitives.crps import reference as crps
from properly.engines.primitives.formula import compute_vector_states, evaluate_formula
from properly.forecasts.formulas.regions import snap_to_thresholds

MAX_POINT_COUNT = 1_000_000
"""The maximum number of members or variables in a sum over all their pairs (5e11 terms)."""


def check_point_count(count: int, point_name: str, score_name: str) -> None:
    """Raise if `count` exceeds `MAX_POINT_COUNT`, above which a sum over pairs can take hours."""
    if count > MAX_POINT_COUNT:
        raise ValueError(
            f"the {score_name} sums over all pairs of {point_name}, and takes at most "
            f"{MAX_POINT_COUNT:,} of them, but there are {count:,}; check the axis, or subsample"
        )


def to_compute_dtype(promoted: PromotedOperands, array: Array) -> Array:
    """Cast `array` to a float of `promoted.compute_bits` (at most 64). Masked values become NaN."""
    xp, dtype = promoted.xp, get_float_dtype(promoted.xp, min(promoted.compute_bits, 64))
    if xp is np:
        return to_float(np.asanyarray(array), np.dtype(dtype))
    return xp.astype(array, dtype, copy=False)


def as_intermediate(promoted: PromotedOperands, **arrays: Array) -> PromotedOperands:
    """Bundle `arrays` like `promoted`, but with results kept at `promoted.compute_bits` bits."""
    return PromotedOperands(promoted.xp, arrays, promoted.compute_bits, promoted.compute_bits)


def _sum_values(ops: Operations, values: Value) -> Value:
    return ops.sum(values)


def _sum_last_axis(promoted: PromotedOperands, values: Array) -> Array:
    """Return `values.sum(-1, keepdims=True)`, ten times faster than NumPy for a short axis."""
    operands = as_intermediate(promoted, values=values)
    return evaluate_formula(_sum_values, operands, ("values",))[..., None]


def is_finite_on_host(array: Array, lower_bound: float = -math.inf) -> bool:
    """Return whether `array` is in host memory, with all values finite and over `lower_bound`."""
    if not is_on_host(array):
        return False
    view = as_host_view(array)
    if type(view) is not np.ndarray or view.dtype.kind not in "biuf" or not view.size:
        return False
    minimum, maximum = compute_min_max(view)
    return bool(lower_bound < float(minimum) and float(maximum) < math.inf)


def _normalise_weights(promoted: PromotedOperands, weights: Array) -> tuple[Array, Array]:
    """Return `weights` divided by their sum over the last axis, and that sum."""
    total = _sum_last_axis(promoted, weights)
    return weights / promoted.xp.where(total > 0, total, 1.0), total[..., 0]


def score_with_missing(
    promoted: PromotedOperands, omit: bool, compute_score: Callable[[Array | None], Array]
) -> Array:
    """Return `compute_score(weights)`, with NaN for missing input and infinity for infinite input.

    The member `weights` passed to `compute_score` are None if all are equal, and otherwise sum to
    1. If `omit` is true, members that contain NaN get weight 0 and do not make the score NaN. For
    non-finite input, `compute_score` may return any non-finite value.
    """
    xp, weights, score = promoted.xp, promoted.arrays.get("weights"), None
    if weights is None and not omit:
        score = compute_score(None)
        if is_finite_on_host(score):
            return _unwrap_scalar(xp, score)
    weights = None if weights is None else to_compute_dtype(promoted, weights)
    members, observed = promoted.arrays["members"], promoted.arrays["observed"]
    if score is None and is_finite_on_host(members) and is_finite_on_host(observed):
        if weights is None:
            return _unwrap_scalar(xp, _replace_nan_with_inf(xp, compute_score(None)))
        if is_finite_on_host(weights, -math.ulp(0)):
            normalised_weights, total = _normalise_weights(promoted, weights)
            if is_finite_on_host(total):
                score = _replace_nan_with_inf(xp, compute_score(normalised_weights))
                return _unwrap_scalar(xp, xp.where(total > 0, score, math.nan))
    # Reduce each vector to one "state": NaN if it has a NaN, else inf if it has an inf, else 0.
    member_states = compute_vector_states(xp, members, promoted.compute_bits)
    observed_states = compute_vector_states(xp, observed, promoted.compute_bits)
    missing = xp.isnan(member_states)
    missing = missing if weights is None else missing | xp.isnan(weights)
    is_defined = xp.any(~missing, axis=-1) if omit else ~xp.any(missing, axis=-1)
    if weights is not None:
        weights, has_valid_weights = crps.rescale_weights(xp, weights, missing)
        is_defined = is_defined & has_valid_weights[..., 0]
    elif score is None and not (is_on_host(missing) and not xp.any(missing)):
        weights = to_compute_dtype(promoted, ~missing)
    if score is None:
        score = compute_score(None if weights is None else _normalise_weights(promoted, weights)[0])
    is_infinite = xp.isinf(observed_states) | xp.any(xp.isinf(member_states) & ~missing, axis=-1)
    score = xp.where(is_infinite, math.inf, _replace_nan_with_inf(xp, score))
    return _unwrap_scalar(xp, xp.where(is_defined & ~xp.isnan(observed_states), score, math.nan))


def _replace_nan_with_inf(xp: Namespace, score: Array) -> Array:
    """Replace non-finite scores by infinity: for finite input, a NaN score means overflow."""
    return xp.where(xp.isfinite(score), score, math.inf)


def _unwrap_scalar(xp: Namespace, score: Array) -> Array:
    return score[()] if xp is np and not score.ndim else score


def compute_pair_weights(
    promoted: PromotedOperands, weights: Array | None, fair: float
) -> tuple[Array, Array]:
    """Return a and b in the score sum_i a_i d(x_i, y) - sum_{i<j} b_i b_j d(x_i, x_j).

    Here x_i are the members, y is the observation and d is any distance. The member `weights` sum
    to 1, or are None if equal.
    """
    xp, member_count = promoted.xp, promoted.arrays["members"].shape[-2]
    if weights is None:
        factor = math.sqrt(0.5 * crps.compute_unweighted_coefficients(member_count, fair).pair)
        error_weights = create_full_array(promoted, (member_count,), 1 / member_count)
        return error_weights, create_full_array(promoted, (member_count,), factor)
    if not fair:
        return weights, weights
    # `other_weight` is the sum of the other members' weights. `total - weights` suffers
    # cancellation for a weight near 1, so for that member the other weights are summed directly.
    total, is_dominant = _sum_last_axis(promoted, weights), weights > 0.75
    minor_total = _sum_last_axis(promoted, xp.where(is_dominant, 0.0, weights))
    other_weight = xp.where(is_dominant, minor_total, total - weights)
    pair_total = 0.5 * _sum_last_axis(promoted, weights * other_weight)
    coefficients = crps.compute_coefficients(xp, fair, total, pair_total)
    error_weights = crps.compute_member_gradient(coefficients, 1, weights, other_weight, 0)
    return error_weights, weights * xp.sqrt(0.5 * coefficients.pair)


def run_pairwise(
    primitive: Primitive, promoted: PromotedOperands, fair: float, weights: Array | None
) -> Array:
    """Return sum_i a_i d(x_i, y) - sum_{i<j} b_i b_j d(x_i, x_j) for members x and observation y.

    `primitive` implements these sums for a distance d, and `compute_pair_weights` gives a and b.
    """
    points = promoted.arrays["members"], promoted.arrays["observed"]
    operands = [*points, *compute_pair_weights(promoted, weights, fair)]
    return dispatch.run_primitive(primitive, promoted.xp, operands)[0]


def broadcast_cases(promoted: PromotedOperands) -> tuple[Array, Array]:
    """Return "members" (..., m, D) and "observed" (..., D) with their leading axes broadcast.

    Both are arrays of `promoted`, with m members and D variables.
    """
    members, observed = promoted.arrays["members"], promoted.arrays["observed"]
    case_shape = get_broadcast_shape([tuple(members.shape[:-2]), tuple(observed.shape[:-1])])
    members = broadcast_operand(promoted, members, (*case_shape, *members.shape[-2:]))
    return members, broadcast_operand(promoted, observed, (*case_shape, members.shape[-1]))


def broadcast_operand(promoted: PromotedOperands, array: Array, shape: Shape) -> Array:
    """Broadcast `array` to `shape`. Masked values become NaN, as broadcasting drops the mask."""
    if array.ndim == len(shape) and tuple(array.shape) == shape:
        return array
    # A float array keeps its dtype, because `lower` and `upper` bounds are rounded to that dtype
    # before they are compared with it.
    if is_masked(array):
        is_float = get_float_bits(array)
        array = to_float(array, array.dtype) if is_float else to_compute_dtype(promoted, array)
    return promoted.xp.broadcast_to(array, shape)


def _permute_axes(promoted: PromotedOperands, array: Array, order: list[int]) -> Array:
    array = array[(*[None] * (len(order) - array.ndim), ...)]
    return array.permute(order) if is_tensor(array) else promoted.xp.permute_dims(array, order)


def _get_stride_order(values: Array, ndim: int) -> list[int] | None:
    """Return axes 0 to `ndim - 1` by decreasing stride, or None for a C-order or device array."""
    if not is_on_host(values) or (view := as_host_view(values)).flags.c_contiguous:
        return None
    shape, strides = view.shape, view.strides
    return sorted(range(ndim), key=lambda axis: (shape[axis] > 1, -abs(strides[axis] or 1 << 62)))


def evaluate_pointwise(
    formula: Callable[..., Value],
    promoted: PromotedOperands,
    values: Array,
    *,
    vectors: bool = False,
    **others: Array,
) -> Array:
    """Evaluate `formula` on each element of `values`, or with `vectors` on each last-axis vector.

    The `others` must be broadcastable to `values`. The result has the memory layout of `values`.
    Any `lower` and `upper` in `others` are rounded to the dtype of `values` for comparisons.
    """
    operands = as_intermediate(promoted, values=values, **others)
    formula, operands = snap_to_thresholds(formula, operands, ("lower", "upper"), {"values": None})
    arrays, core_names = operands.arrays, []
    if order := _get_stride_order(values, values.ndim - vectors):
        full_order = [*order, len(order)] if vectors else order
        arrays = {name: _permute_axes(promoted, a, full_order) for name, a in arrays.items()}
    if vectors:
        arrays = {name: a if a.ndim else a[None] for name, a in arrays.items()}
        core_names = [name for name, array in arrays.items() if array.shape[-1] == values.shape[-1]]
        arrays = {name: a if name in core_names else a[..., 0] for name, a in arrays.items()}
    result = evaluate_formula(formula, as_intermediate(promoted, **arrays), tuple(core_names))
    if order:
        return _permute_axes(promoted, result, [order.index(axis) for axis in range(len(order))])
    return result if result.ndim else result[...]
