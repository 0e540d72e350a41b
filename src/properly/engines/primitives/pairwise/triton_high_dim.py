"""Triton kernels of the energy and variogram scores, for points with many coordinates.

`fill_pair_sums` fills a (case, row, column) table with each pair's sum over the coordinates. The
rows are a range of the points and the columns are all points. `fill_table_entries` converts the
sums into terms of the score, or into the coefficients that `fill_point_gradients` reads. Only the
energy score passes `scales`, a multiplier per case, and its table has an extra column for the
observation.
"""

import triton
import triton.language as tl

from properly.engines.gpu.triton_addressing import (
    get_lane_indices,
    get_stride,
    locate_cases,
    locate_elements,
)
from properly.engines.primitives.pairwise.triton_low_dim import (
    PARTIAL_SUM_LENGTH,
    add_scaled_terms,
    compute_power,
    differentiate_abs_power,
    differentiate_power,
    load_pair_weight,
    load_symmetric_weight,
)

_MAX_SCALED_MAGNITUDE = tl.constexpr(2.0**100)


@triton.jit
def _load_scaled_coordinates(pointers: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if scale is not None:
        # `scale` makes differences between points small, so a scaled value beyond this limit is
        # non-finite or equal in all points. Replacing it by 0 avoids inf - inf.
        values = tl.where(tl.abs(values * scale) < _MAX_SCALED_MAGNITUDE, values * scale, 0.0)
    return values


@triton.jit
def _load_group(starts: tl.tuple, offset: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tuple:
    values = ()
    for index in tl.static_range(len(starts)):
        values += (_load_scaled_coordinates(starts[index] + offset, mask, scale),)
    return values


@triton.jit
def _locate_group(
    operand: tl.tuple,
    shape: tl.tuple,
    case: tl.tensor,
    first: tl.tensor,
    point_count: tl.tensor,
    group_size: tl.constexpr,
) -> tl.tuple:
    """Return pointers to `group_size` points from index `first`, clamped to `point_count - 1`."""
    start, starts = locate_cases(operand, shape, case), ()
    for index in tl.static_range(group_size):
        starts += (start + tl.minimum(first + index, point_count - 1) * get_stride(operand, -2),)
    return starts


@triton.jit
def _add_pair_terms(
    sums: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    weight: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    is_single_tile: tl.constexpr,
) -> tl.tuple:
    """Return `sums` plus a term for each difference d between one of `rows` and of `columns`.

    The term is `d**2` if `weight` is None, and otherwise `weight * abs(d)**exponent`. If
    `is_single_tile`, `rows` and `columns` are the same points, so the lower triangle is skipped.
    """
    result = ()
    for row in tl.static_range(len(rows)):
        for column in tl.static_range(len(columns)):
            total = sums[row * len(columns) + column]
            if column >= row or not is_single_tile:
                difference = rows[row] - columns[column]
                if weight is None:
                    total += difference * difference
                else:
                    total += weight * compute_power(tl.abs(difference), exponent, static_exponent)
            result += (total,)
    return result


@triton.jit
def _sum_task_lanes(values: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Sum each `width` consecutive elements of `values`, and broadcast each sum back to them."""
    if width > 1:
        tasks = values.reshape(values.shape[0] // width, width)
        values = tl.sum(tasks, 1, keep_dims=True).broadcast_to(tasks.shape).reshape(values.shape)
    return values


@triton.jit(do_not_specialize=["first_case", "case_count", "row_count", "tile_count"])
def fill_pair_sums(
    row_points: tl.tuple,
    points: tl.tuple,
    observed: tl.tuple,
    scales: tl.tuple,
    weights: tl.tuple,
    table: tl.tensor,
    shape: tl.tuple,
    first_case: tl.tensor,
    case_count: tl.tensor,
    row_count: tl.tensor,
    point_count: tl.tensor,
    coordinate_count: tl.tensor,
    tile_count: tl.tensor,
    chunk_count: tl.tensor,
    step_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    group_size: tl.constexpr,
    is_single_tile: tl.constexpr,
    is_symmetric: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `table` with each pair of points' partial sum over each chunk of the coordinates.

    `table` has the axes (chunk, forecast, point in `row_points`, point in `points`). A task is
    `width` threads that sum a tile of `group_size` rows and columns over one chunk. If
    `is_symmetric`, the rows are all the points, so each tile is also stored transposed and only
    half the tiles are computed. `is_single_tile` means that one tile covers all pairs.
    """
    lane = get_lane_indices(block)
    task = lane // width
    tile = task % tile_count
    chunk = task // tile_count % chunk_count
    index = task // tile_count // chunk_count
    in_bounds, case = index < case_count, first_case + tl.minimum(index, case_count - 1)
    # A tile is a `group_size` by `group_size` block of `table`. Tiles are ordered by `diagonal`,
    # which is (block column - block row) modulo `group_count`.
    row_group_count = (row_count + group_size - 1) // group_size
    group_count = (point_count + group_size - 1) // group_size
    diagonal = tile // row_group_count
    top_row = tile % row_group_count * group_size
    left_column = (tile % row_group_count + diagonal) % group_count * group_size
    if is_single_tile:
        top_row, left_column = 0 * top_row, 0 * left_column
    row_starts = _locate_group(
        row_points, shape, case, top_row, group_size if is_single_tile else row_count, group_size
    )
    column_starts = _locate_group(points, shape, case, left_column, point_count, group_size)
    scale: tl.constexpr = None
    if scales is not None:
        scale = tl.load(locate_cases(scales, shape, case))
        observed_pointer = locate_cases(observed, shape, case)
    else:
        weight_pointers = locate_cases(weights, shape, case)
    column_count: tl.constexpr = group_size + (scales is not None)
    sums = (tl.full([block], 0, tl.float32),) * (group_size * column_count)
    coordinate = chunk * step_count * width + lane % width
    for _ in range(step_count):
        mask, offset = coordinate < coordinate_count, coordinate * get_stride(points, -1)
        if scales is None:
            weight = tl.load(weight_pointers + coordinate * get_stride(weights, -1), mask, 0.0)
            mask = weight != 0
        rows = _load_group(row_starts, offset, mask, scale)
        columns = rows if is_single_tile else _load_group(column_starts, offset, mask, scale)
        if scales is None:
            sums = _add_pair_terms(
                sums, rows, columns, weight, exponent, static_exponent, is_single_tile
            )
        else:
            pointers = observed_pointer + coordinate * get_stride(observed, -1)
            columns += (_load_scaled_coordinates(pointers, mask, scale),)
            sums = _add_pair_terms(
                sums, rows, columns, None, exponent, static_exponent, is_single_tile
            )
        coordinate += width

    pitch = tl.cast(point_count + (column_count - group_size), tl.int64)
    start = table + (chunk * case_count + index) * row_count * pitch
    should_store = in_bounds & (lane % width == 0)
    for row in tl.static_range(group_size):
        has_row = should_store & (top_row + row < row_count)
        row_pointer = start + pitch * (top_row + row)
        for column in tl.static_range(row if is_single_tile else 0, group_size):
            total = _sum_task_lanes(sums[row * column_count + column], width)
            has_column = left_column + column < point_count
            tl.store(row_pointer + left_column + column, total, has_row & has_column)
            if is_symmetric:
                transposed = start + pitch * (left_column + column) + top_row + row
                tl.store(transposed, total, has_row & has_column)
        if scales is not None:
            total = _sum_task_lanes(sums[row * column_count + group_size], width)
            tl.store(row_pointer + point_count, total, has_row & (diagonal == 0))


@triton.jit(do_not_specialize=["first_case", "first_row", "count", "row_count"])
def fill_table_entries(
    sums: tl.tuple,
    error_weights: tl.tuple,
    pair_weights_sqrt: tl.tuple,
    observed: tl.tuple,
    pair_weights: tl.tuple,
    table: tl.tensor,
    shape: tl.tuple,
    first_case: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    row_count: tl.tensor,
    point_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    backward: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Convert `sums`, each pair of points' sum over the coordinates, to score terms in `table`.

    If `backward`, store instead the coefficients that `fill_point_gradients` multiplies by. `table`
    may alias `sums`. The energy score passes `error_weights` and `pair_weights_sqrt`. The variogram
    score passes `observed` and, optionally, `pair_weights`.
    """
    column_count = point_count + 1 if observed is None else point_count
    # Indices within a table fit in int32, whose division is several times as fast as int64's.
    entry = tl.minimum(get_lane_indices(block).to(tl.int32), count - 1)
    flat_row, column = entry // column_count, (entry % column_count).to(tl.int64)
    case = first_case + (flat_row // row_count).to(tl.int64)
    row = first_row + (flat_row % row_count).to(tl.int64)
    in_bounds = get_lane_indices(block) < count
    pair_sum = tl.load(sums[0] + entry, in_bounds)
    if observed is None:
        weights = locate_cases(pair_weights_sqrt, shape, case)
        stride, is_member = get_stride(pair_weights_sqrt, -1), column < point_count
        column_weight = tl.load(weights + column * stride, is_member, 0.0)
        pair_weight = tl.load(weights + row * stride) * column_weight
        error_weight = tl.load(locate_elements(error_weights, shape, case, row))
        # The score visits each pair of members as both (i, j) and (j, i), hence the factor 0.5. The
        # gradient of member i visits only (i, j).
        factor = tl.where(is_member, pair_weight * (-1.0 if backward else -0.5), error_weight)
        if backward:
            value = differentiate_power(pair_sum, exponent, static_exponent)
        else:
            value = compute_power(pair_sum, exponent, static_exponent)
        value = tl.where(factor != 0, factor * value, 0.0)
    else:
        start, stride = locate_cases(observed, shape, case), get_stride(observed, -1)
        row_observation = tl.load(start + row * stride).to(tl.float32)
        difference = row_observation - tl.load(start + column * stride).to(tl.float32)
        residual = pair_sum - compute_power(tl.abs(difference), exponent, static_exponent)
        if backward:
            value = residual * load_symmetric_weight(pair_weights, shape, case, row, column)
        else:
            value = residual * residual
            if pair_weights is not None:
                value *= load_pair_weight(pair_weights, shape, case, row, column)
    tl.store(table + entry, value, in_bounds)


@triton.jit
def _add_column_gradient(
    sums: tl.tuple,
    rows: tl.tuple,
    other: tl.tensor,
    table_rows: tl.tuple,
    offset: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    is_energy: tl.constexpr,
) -> tl.tuple:
    """Return `sums` plus, for each point in `rows`, the gradient from its pair with `other`."""
    result = ()
    for row in tl.static_range(len(rows)):
        derivative = rows[row] - other
        if not is_energy:
            derivative = differentiate_abs_power(derivative, exponent, static_exponent)
        result += (sums[row] + tl.load(table_rows[row] + offset) * derivative,)
    return result


@triton.jit(do_not_specialize=["first_case", "row_count", "point_count"])
def fill_point_gradients(
    row_points: tl.tuple,
    points: tl.tuple,
    observed: tl.tuple,
    scales: tl.tuple,
    weights: tl.tuple,
    grad_output: tl.tuple,
    gradient: tl.tuple,
    table: tl.tuple,
    shape: tl.tuple,
    first_case: tl.tensor,
    row_count: tl.tensor,
    point_count: tl.tensor,
    coordinate_count: tl.tensor,
    exponent: tl.tensor,
    static_exponent: tl.constexpr,
    group_size: tl.constexpr,
    accumulate: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `gradient` for `group_size` points and `block` coordinates per thread block."""
    program, group_count = tl.program_id(0).to(tl.int64), (row_count + group_size - 1) // group_size
    block_count = (coordinate_count - 1) // block + 1
    top_row, index = program % group_count * group_size, program // group_count // block_count
    case = first_case + index
    coordinate = program // group_count % block_count * block + tl.arange(0, block)
    in_bounds = coordinate < coordinate_count
    mask, factor = in_bounds, 2 * tl.load(locate_cases(grad_output, shape, case))
    is_energy: tl.constexpr = scales is not None
    scale: tl.constexpr = None
    if is_energy:
        scale = tl.load(locate_cases(scales, shape, case))
    if weights is not None:
        weight = tl.load(locate_elements(weights, shape, case, coordinate), in_bounds, 0.0)
        mask, factor = weight != 0, factor * weight
    starts = _locate_group(row_points, shape, case, top_row, row_count, group_size)
    rows = _load_group(starts, coordinate * get_stride(row_points, -1), mask, scale)
    table_rows = _locate_group(table, (1,), index, top_row, row_count, group_size)
    other = locate_elements(points, shape, case, coordinate)
    zeros = (tl.full([block], 0, tl.float32),) * group_size
    sums = zeros
    for first in range(0, point_count, PARTIAL_SUM_LENGTH):
        partial_sum = zeros
        for column in range(first, tl.minimum(first + PARTIAL_SUM_LENGTH, point_count)):
            values, offset = (
                _load_scaled_coordinates(other, mask, scale),
                get_stride(table, -1) * column,
            )
            partial_sum = _add_column_gradient(
                partial_sum, rows, values, table_rows, offset, exponent, static_exponent, is_energy
            )
            other += get_stride(points, -2)
        sums = add_scaled_terms(sums, 1.0, partial_sum)
    if observed is not None:
        values = _load_scaled_coordinates(
            locate_elements(observed, shape, case, coordinate), mask, scale
        )
        sums = _add_column_gradient(
            sums, rows, values, table_rows, point_count, exponent, static_exponent, True
        )
    start = locate_elements(gradient, shape, case, coordinate)
    for row in tl.static_range(group_size):
        pointers = start + (top_row + row) * get_stride(gradient, -2)
        should_store = coordinate < tl.where(top_row + row < row_count, coordinate_count, 0)
        result = tl.where(factor != 0, factor * sums[row], 0.0)
        if accumulate:
            result += tl.load(pointers, should_store)
        tl.store(pointers, result, should_store)
