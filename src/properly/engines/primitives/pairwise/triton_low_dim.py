"""Triton energy and variogram kernels for few coordinates, and helpers for `triton_high_dim`.

Each thread holds one point (a member, or a variable in the variogram score) in registers, and loops
over all points of its case. Adjacent threads thus read the same address, and no pair is stored.
"""

import triton
import triton.language as tl

from properly.engines.gpu.triton_addressing import (
    get_lane_indices,
    get_stride,
    locate_cases,
    locate_elements,
)

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)
PARTIAL_SUM_LENGTH = tl.constexpr(64)
"""Long sums are accumulated in partial sums of this many terms, to limit rounding error."""


@triton.jit
def compute_power(base: tl.tensor, exponent: tl.tensor, static_exponent: tl.constexpr) -> tl.tensor:
    """Return `base ** exponent` for `base >= 0`."""
    if static_exponent == 0.5:
        result = tl.sqrt(base)
    elif static_exponent == 1:
        result = base
    elif static_exponent == 2:
        result = base * base
    else:
        result = tl.exp2(exponent * tl.log2(base))
    return result


@triton.jit
def differentiate_power(
    base: tl.tensor, exponent: tl.tensor, static_exponent: tl.constexpr
) -> tl.tensor:
    """Return the derivative of `base ** exponent`, or 0 where `base` is 0 or subnormal."""
    if static_exponent == 0.5:
        derivative = 0.5 * tl.rsqrt(base)
    elif static_exponent == 1:
        derivative = 1.0
    elif static_exponent == 2:
        derivative = 2 * base
    else:
        derivative = exponent * tl.exp2((exponent - 1) * tl.log2(base))
    # The GPU's approximate `rsqrt` and `log2` flush subnormal numbers to 0.
    return tl.where(base >= _SMALLEST_NORMAL, derivative, 0.0)


@triton.jit
def differentiate_abs_power(
    difference: tl.tensor, exponent: tl.tensor, static_exponent: tl.constexpr
) -> tl.tensor:
    """Return the derivative of `|difference| ** exponent`, or 0 where `difference` is 0."""
    derivative = differentiate_power(tl.abs(difference), exponent, static_exponent)
    return tl.where(difference < 0, -derivative, derivative)


@triton.jit
def _assign_lanes(lane_count: tl.tensor, row_count: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """Return each thread's forecast index, point index and in-bounds mask.

    Threads from `lane_count` onwards repeat the last point.
    """
    lane = get_lane_indices(block)
    item = tl.minimum(lane, lane_count - 1)
    return item // row_count, item % row_count, lane < lane_count


@triton.jit
def _load_vector(start: tl.tensor, stride: tl.tensor, coordinate_count: tl.constexpr) -> tl.tuple:
    values = ()
    for index in tl.static_range(coordinate_count):
        values += (tl.load(start + stride * index).to(tl.float32),)
    return values


@triton.jit
def _compute_differences(
    point: tl.tuple, other: tl.tensor, stride: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """Return the scaled difference of `point` and the point at `other`, and its squared norm."""
    differences, squares = (), tl.full(scale.shape, 0, tl.float32)
    for index in tl.static_range(len(point)):
        difference = (point[index] - tl.load(other + stride * index).to(tl.float32)) * scale
        differences += (difference,)
        squares += difference * difference
    return differences, squares


@triton.jit
def add_scaled_terms(sums: tl.tuple, factor: tl.tensor, terms: tl.tuple) -> tl.tuple:
    """Return `sums + factor * terms`, element by element."""
    result = ()
    for index in tl.static_range(len(sums)):
        result += (sums[index] + factor * terms[index],)
    return result


@triton.jit
def fill_energy_scores(
    members: tl.tuple,
    observed: tl.tuple,
    error_weights: tl.tuple,
    pair_weights_sqrt: tl.tuple,
    scales: tl.tuple,
    partial_scores: tl.tuple,
    shape: tl.tuple,
    lane_count: tl.tensor,
    point_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    coordinate_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write each member's term of the energy score, for the points multiplied by `scales`."""
    case, row, in_bounds = _assign_lanes(lane_count, point_count, block)
    scale, stride = tl.load(locate_cases(scales, shape, case)), get_stride(members, -1)
    other = locate_cases(members, shape, case)
    weights = locate_cases(pair_weights_sqrt, shape, case)
    point = _load_vector(other + row * get_stride(members, -2), stride, coordinate_count)
    weight = tl.load(weights + row * get_stride(pair_weights_sqrt, -1))
    total = tl.full([block], 0, tl.float64)
    for first in range(0, point_count, PARTIAL_SUM_LENGTH):
        partial_sum = tl.full([block], 0, tl.float32)
        for _ in range(tl.minimum(point_count - first, PARTIAL_SUM_LENGTH)):
            other_weight = tl.load(weights)
            squares = _compute_differences(point, other, stride, scale)[1]
            distance = compute_power(squares, exponent, static_exponent)
            partial_sum += tl.where(other_weight != 0, other_weight * distance, 0.0)
            other += get_stride(members, -2)
            weights += get_stride(pair_weights_sqrt, -1)
        total += partial_sum.to(tl.float64)
    observation = locate_cases(observed, shape, case)
    squares = _compute_differences(point, observation, get_stride(observed, -1), scale)[1]
    factor = tl.load(locate_elements(error_weights, shape, case, row))
    error_term = factor * compute_power(squares, exponent, static_exponent)
    partial_score = error_term - 0.5 * weight * total.to(tl.float32)
    pointers = locate_elements(partial_scores, shape, case, row)
    tl.store(pointers, tl.where(factor != 0, partial_score, 0.0), in_bounds)


@triton.jit
def fill_energy_gradients(
    points: tl.tuple,
    members: tl.tuple,
    observed: tl.tuple,
    error_weights: tl.tuple,
    pair_weights_sqrt: tl.tuple,
    scales: tl.tuple,
    grad_output: tl.tuple,
    gradient: tl.tuple,
    shape: tl.tuple,
    lane_count: tl.tensor,
    row_count: tl.tensor,
    point_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    coordinate_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill the gradient with respect to `points`, which are the members or the observation.

    If `points` is the observation, `observed` is None and `pair_weights_sqrt` is the error weights.
    """
    case, row, in_bounds = _assign_lanes(lane_count, row_count, block)
    scale, stride = tl.load(locate_cases(scales, shape, case)), get_stride(members, -1)
    other = locate_cases(members, shape, case)
    weights = locate_cases(pair_weights_sqrt, shape, case)
    start = locate_cases(points, shape, case) + row * get_stride(points, -2)
    point = _load_vector(start, get_stride(points, -1), coordinate_count)
    zero = tl.full([block], 0, tl.float32)
    sums = (zero,) * coordinate_count
    for first in range(0, point_count, PARTIAL_SUM_LENGTH):
        partial_sum = (zero,) * coordinate_count
        for _ in range(tl.minimum(point_count - first, PARTIAL_SUM_LENGTH)):
            other_weight = tl.load(weights)
            differences, squares = _compute_differences(point, other, stride, scale)
            differences = [tl.where(other_weight != 0, value, 0.0) for value in differences]
            derivative = differentiate_power(squares, exponent, static_exponent)
            partial_sum = add_scaled_terms(partial_sum, other_weight * derivative, differences)
            other += get_stride(members, -2)
            weights += get_stride(pair_weights_sqrt, -1)
        sums = add_scaled_terms(sums, 1.0, partial_sum)
    factor = 2 * tl.load(locate_cases(grad_output, shape, case))
    if observed is not None:
        weight = tl.load(locate_elements(pair_weights_sqrt, shape, case, row))
        error_weight = tl.load(locate_elements(error_weights, shape, case, row))
        observation, stride = locate_cases(observed, shape, case), get_stride(observed, -1)
        differences, squares = _compute_differences(point, observation, stride, scale)
        sums = [-weight * value for value in sums]
        derivative = differentiate_power(squares, exponent, static_exponent)
        sums = add_scaled_terms(sums, error_weight * derivative, differences)
        factor = tl.where(error_weight != 0, factor, 0.0)
    start = locate_cases(gradient, shape, case) + row * get_stride(gradient, -2)
    for index in tl.static_range(coordinate_count):
        result = tl.where(factor != 0, factor * sums[index], 0.0)
        tl.store(start + get_stride(gradient, -1) * index, result, in_bounds)


@triton.jit
def load_pair_weight(
    weights: tl.tuple, shape: tl.tuple, case: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Return `weights[case, row, column]` in float32."""
    offset = get_stride(weights, -2) * row + get_stride(weights, -1) * column
    return tl.load(locate_cases(weights, shape, case) + offset).to(tl.float32)


@triton.jit
def load_symmetric_weight(
    weights: tl.tuple, shape: tl.tuple, case: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Return `weights[case, row, column] + weights[case, column, row]`, or 2 without weights."""
    if weights is None:
        total = 2.0
    else:
        total = load_pair_weight(weights, shape, case, row, column)
        total += load_pair_weight(weights, shape, case, column, row)
    return total


@triton.jit
def _compute_residual(
    point: tl.tuple,
    other: tl.tensor,
    stride: tl.tensor,
    member_weights: tl.tuple,
    observed_difference: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
) -> tl.tuple:
    """Return the differences X_i - X_j, and the residual E|X_i - X_j|^p - |y_i - y_j|^p.

    X_i is `point`, the members' values of one variable, and X_j is loaded from `other`. E is the
    mean under `member_weights`, p is `exponent`, and y_i - y_j is `observed_difference`.
    """
    differences, expected = (), tl.full(observed_difference.shape, 0, tl.float32)
    for index in tl.static_range(len(point)):
        difference = point[index] - tl.load(other + stride * index).to(tl.float32)
        difference = tl.where(member_weights[index] != 0, difference, 0.0)
        differences += (difference,)
        term = compute_power(tl.abs(difference), exponent, static_exponent)
        expected += member_weights[index] * term
    observed_term = compute_power(tl.abs(observed_difference), exponent, static_exponent)
    return differences, expected - observed_term


@triton.jit
def fill_variogram_scores(
    points: tl.tuple,
    observed: tl.tuple,
    weights: tl.tuple,
    pair_weights: tl.tuple,
    partial_scores: tl.tuple,
    shape: tl.tuple,
    lane_count: tl.tensor,
    point_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    coordinate_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write to `partial_scores[i]` the sum of the variogram terms of variable pairs (i, j)."""
    case, row, in_bounds = _assign_lanes(lane_count, point_count, block)
    other, stride = locate_cases(points, shape, case), get_stride(points, -1)
    observed_pointers = locate_cases(observed, shape, case)
    point = _load_vector(other + row * get_stride(points, -2), stride, coordinate_count)
    observation = tl.load(observed_pointers + row * get_stride(observed, -1)).to(tl.float32)
    weight_pointers = locate_cases(weights, shape, case)
    member_weights = _load_vector(weight_pointers, get_stride(weights, -1), coordinate_count)
    total = tl.full([block], 0, tl.float64)
    for first in range(0, point_count, PARTIAL_SUM_LENGTH):
        partial_sum = tl.full([block], 0, tl.float32)
        for column in range(first, tl.minimum(first + PARTIAL_SUM_LENGTH, point_count)):
            difference = observation - tl.load(observed_pointers).to(tl.float32)
            residual = _compute_residual(
                point, other, stride, member_weights, difference, exponent, static_exponent
            )[1]
            square = residual * residual
            if pair_weights is not None:
                square *= load_pair_weight(pair_weights, shape, case, row, column)
            partial_sum += square
            other += get_stride(points, -2)
            observed_pointers += get_stride(observed, -1)
        total += partial_sum.to(tl.float64)
    tl.store(locate_elements(partial_scores, shape, case, row), total.to(tl.float32), in_bounds)


@triton.jit
def fill_variogram_gradients(
    points: tl.tuple,
    observed: tl.tuple,
    weights: tl.tuple,
    pair_weights: tl.tuple,
    grad_output: tl.tuple,
    gradient: tl.tuple,
    observed_gradient: tl.tuple,
    shape: tl.tuple,
    lane_count: tl.tensor,
    point_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    coordinate_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `gradient` (of the members) and `observed_gradient`, with one thread per variable."""
    case, row, in_bounds = _assign_lanes(lane_count, point_count, block)
    other, stride = locate_cases(points, shape, case), get_stride(points, -1)
    observed_pointers = locate_cases(observed, shape, case)
    point = _load_vector(other + row * get_stride(points, -2), stride, coordinate_count)
    observation = tl.load(observed_pointers + row * get_stride(observed, -1)).to(tl.float32)
    weight_pointers = locate_cases(weights, shape, case)
    member_weights = _load_vector(weight_pointers, get_stride(weights, -1), coordinate_count)
    zero = tl.full([block], 0, tl.float32)
    sums = (zero,) * (coordinate_count + 1)  # The last entry is for the observation.
    for first in range(0, point_count, PARTIAL_SUM_LENGTH):
        partial_sum = (zero,) * (coordinate_count + 1)
        for column in range(first, tl.minimum(first + PARTIAL_SUM_LENGTH, point_count)):
            difference = observation - tl.load(observed_pointers).to(tl.float32)
            differences, residual = _compute_residual(
                point, other, stride, member_weights, difference, exponent, static_exponent
            )
            differences += (difference,)
            residual *= load_symmetric_weight(pair_weights, shape, case, row, column)
            terms = [differentiate_abs_power(d, exponent, static_exponent) for d in differences]
            partial_sum = add_scaled_terms(partial_sum, residual, terms)
            other += get_stride(points, -2)
            observed_pointers += get_stride(observed, -1)
        sums = add_scaled_terms(sums, 1.0, partial_sum)
    factor = 2 * tl.load(locate_cases(grad_output, shape, case))
    if gradient is not None:
        start = locate_cases(gradient, shape, case) + row * get_stride(gradient, -2)
        for index in tl.static_range(coordinate_count):
            result = tl.where(factor != 0, factor * member_weights[index] * sums[index], 0.0)
            tl.store(start + get_stride(gradient, -1) * index, result, in_bounds)
    if observed_gradient is not None:
        pointers = locate_elements(observed_gradient, shape, case, row)
        tl.store(pointers, tl.where(factor != 0, -factor * sums[coordinate_count], 0.0), in_bounds)
