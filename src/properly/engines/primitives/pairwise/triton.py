"""Selects and launches the Triton kernels of the energy and variogram scores.

Points are members, or variables in the variogram score. With many coordinates, a "table" holds each
pair of points' sum over the coordinates, and is processed in slices to bound its memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from properly.arrays.shapes import Shape
from properly.engines.gpu import triton_max_abs
from properly.engines.gpu.triton_addressing import (
    THREADS_PER_PROGRAM,
    ceil_div,
    describe_operands,
    launch_kernel,
    next_power_of_two,
)
from properly.engines.primitives.pairwise import triton_high_dim, triton_low_dim
from properly.engines.primitives.pairwise.plan import PairwiseSpec

_MIN_TABLE_ENTRIES, _MAX_TABLE_ENTRIES = 1 << 22, 1 << 28
"""The number of pairwise sums stored at once is 1/64 of the input size, clamped to this range."""

_MAX_LOW_DIM_COORDINATES = 32
_MAX_GROUP_SIZE = 8
_MAX_STEPS = 128  # Terms summed per thread. Longer uncompensated float32 sums are too inaccurate.
_ENTRY_BLOCK, _GRADIENT_BLOCK = 512, 512
_EXPONENT_BITS = 0x7F800000  # The exponent field of a float32.


class _Inputs(NamedTuple):
    """The operands of one call. `points` has the axes (..., point, coordinate).

    The energy score sets `error_weights`, `pair_weights_sqrt` and `scales`. The variogram score
    sets `normalised_weights` and, optionally, `pair_weights`.
    """

    spec: PairwiseSpec
    cases: Shape
    points: Tensor
    observed: Tensor
    error_weights: Tensor | None = None
    pair_weights_sqrt: Tensor | None = None
    scales: Tensor | None = None
    normalised_weights: Tensor | None = None
    pair_weights: Tensor | None = None

    @property
    def exponents(self) -> tuple[float, float]:
        """(`exponent`, `static_exponent`) for a kernel. The latter is 0 for a general exponent."""
        return self.spec.exponent, self.spec.static_exponent or 0.0


class _TableSlice(NamedTuple):
    cases: slice
    rows: slice


def _select_group_size(point_count: int) -> int:
    """Return the smallest size that gives the fewest groups of at most `_MAX_GROUP_SIZE` points."""
    return ceil_div(point_count, ceil_div(point_count, _MAX_GROUP_SIZE))


def _plan_chunks(points: Tensor) -> tuple[int, int, int]:
    """Return how to split the sum over the last axis of `points` into chunks for the GPU.

    The result is (threads per chunk, terms per thread, chunk count).
    """
    point_count, coordinate_count = points.shape[-2:]
    is_multi_lane = points.stride(-1) == 1 or coordinate_count > 8 * _MAX_STEPS
    width = min(32, max(1, next_power_of_two(coordinate_count) // 16)) if is_multi_lane else 1
    # With at most `_MAX_GROUP_SIZE` points, one set of threads handles all pairs, so shorter chunks
    # are needed for enough threads to fill the GPU.
    step_count = _MAX_STEPS // 4 if width == 32 and point_count <= _MAX_GROUP_SIZE else _MAX_STEPS
    chunk_count = ceil_div(coordinate_count, width * step_count)
    return width, ceil_div(coordinate_count, width * chunk_count), chunk_count


def _split_table(inputs: _Inputs) -> Iterator[_TableSlice]:
    case_count, point_count = math.prod(inputs.cases), inputs.points.shape[-2]
    entries = min(max(_MIN_TABLE_ENTRIES, inputs.points.numel() // 64), _MAX_TABLE_ENTRIES)
    max_rows = entries // (_plan_chunks(inputs.points)[2] * (point_count + 1))
    case_step, row_step = max(1, max_rows // point_count), point_count
    if max_rows < point_count:
        row_step = max(1, max_rows // _MAX_GROUP_SIZE) * _MAX_GROUP_SIZE
    for case in range(0, case_count, case_step):
        cases = slice(case, min(case + case_step, case_count))
        for row in range(0, point_count, row_step):
            yield _TableSlice(cases, slice(row, min(row + row_step, point_count)))


def _compute_pair_sums(inputs: _Inputs, table_slice: _TableSlice) -> Tensor:
    points, (point_count, coordinate_count) = inputs.points, inputs.points.shape[-2:]
    case_count, row_count = (span.stop - span.start for span in table_slice)
    width, step_count, chunk_count = _plan_chunks(points)
    group_size, is_symmetric = _select_group_size(point_count), row_count == point_count
    group_count = ceil_div(point_count, group_size)
    tile_count = ceil_div(row_count, group_size) * group_count
    if is_symmetric:
        tile_count = group_count * (group_count + 1) // 2
    table_shape = chunk_count, case_count, row_count, point_count + inputs.spec.is_energy
    table = points.new_empty(table_shape, dtype=torch.float32)
    observed = inputs.observed if inputs.spec.is_energy else None
    tensors = [(points[..., table_slice.rows, :], 2), (points, 2), (observed, 1)]
    tensors += [(inputs.scales, 0), (inputs.normalised_weights, 1)]
    shape, operands = describe_operands(inputs.cases, tensors)
    launch_kernel(
        triton_high_dim.fill_pair_sums,
        ceil_div(case_count * chunk_count * tile_count * width, THREADS_PER_PROGRAM),
        *(*operands, table, shape, table_slice.cases.start, case_count, row_count, point_count),
        *(coordinate_count, tile_count, chunk_count, step_count, *inputs.exponents, group_size),
        *(group_count == 1, is_symmetric, width, THREADS_PER_PROGRAM),
    )
    return table.sum(0) if chunk_count > 1 else table[0]


def _launch_table_kernel(
    table: Tensor, sums: Tensor, inputs: _Inputs, table_slice: _TableSlice, backward: bool
) -> None:
    tensors = [(inputs.error_weights, 1), (inputs.pair_weights_sqrt, 1)]
    tensors += [(None if inputs.spec.is_energy else inputs.observed, 1), (inputs.pair_weights, 2)]
    shape, operands = describe_operands(inputs.cases, tensors)
    launch_kernel(
        triton_high_dim.fill_table_entries,
        ceil_div(table.numel(), _ENTRY_BLOCK),
        (sums,),  # This operand is first because `launch_kernel` reads the device from it.
        *(*operands, table, shape, table_slice.cases.start, table_slice.rows.start),
        *(table.numel(), table.shape[1], inputs.points.shape[-2], *inputs.exponents),
        *(backward, _ENTRY_BLOCK),
    )


def _compute_high_dim_scores(inputs: _Inputs, saved_table: Tensor) -> Tensor:
    """Return the scores, from each pair of points' sum over the coordinates.

    Unless `saved_table` is empty, store those sums in it for the backward pass.
    """
    scores = inputs.points.new_zeros(math.prod(inputs.cases), dtype=torch.float64)
    for table_slice in _split_table(inputs):
        table = _compute_pair_sums(inputs, table_slice)
        if len(saved_table):
            saved_table[table_slice].copy_(table)
        _launch_table_kernel(table, table, inputs, table_slice, backward=False)
        scores[table_slice.cases].add_(table.sum((1, 2)))
        del table  # Free this slice before the next is allocated.
    return scores.view(inputs.cases)


def _fill_row_gradients(
    gradient: Tensor,
    grad_output: Tensor,
    rows: Tensor,
    inputs: _Inputs,
    table: Tensor,
    first_case: int,
    *,
    to_observed: bool = False,
    add: bool = False,
) -> None:
    """Store the gradient of the points `rows` in `gradient`. If `add`, add to it instead."""
    tensors = [(rows, 2), (inputs.points, 2), (inputs.observed if to_observed else None, 1)]
    tensors += [(inputs.scales, 0), (inputs.normalised_weights, 1), (grad_output, 0), (gradient, 2)]
    shape, operands = describe_operands(inputs.cases, tensors)
    (row_count, coordinate_count), point_count = rows.shape[-2:], inputs.points.shape[-2]
    group_size = _select_group_size(row_count)
    block = min(_GRADIENT_BLOCK, max(32, next_power_of_two(coordinate_count)))
    launch_kernel(
        triton_high_dim.fill_point_gradients,
        len(table) * ceil_div(row_count, group_size) * ceil_div(coordinate_count, block),
        *(*operands, (table, *table.stride()), shape, first_case, row_count, point_count),
        *(coordinate_count, *inputs.exponents, group_size, add, block),
        num_warps=ceil_div(block, THREADS_PER_PROGRAM),
    )


def _fill_high_dim_gradients(
    gradients: Sequence[Tensor | None], grad_output: Tensor, inputs: _Inputs, saved_table: Tensor
) -> None:
    """Fill `gradients`, (point_gradient, float32 observed_gradient), skipping any that is None."""
    point_gradient, observed_gradient = gradients
    points, observed, is_energy = inputs.points, inputs.observed, inputs.spec.is_energy
    for table_slice in _split_table(inputs):
        if len(saved_table):
            sums = saved_table[table_slice]
            table = torch.empty_like(sums)
        else:
            table = sums = _compute_pair_sums(inputs, table_slice)
        _launch_table_kernel(table, sums, inputs, table_slice, backward=True)
        rows, first = (..., table_slice.rows, slice(None)), table_slice.cases.start
        if point_gradient is not None:
            gradient = point_gradient[rows]
            _fill_row_gradients(
                gradient, grad_output, points[rows], inputs, table, first, to_observed=is_energy
            )
        # In the energy score, treat the observation as one more point, paired with each member.
        if observed_gradient is not None and is_energy:
            gradient, row = observed_gradient[..., None, :], observed[..., None, :]
            columns, add = inputs._replace(points=points[rows]), table_slice.rows.start > 0
            _fill_row_gradients(
                gradient, grad_output, row, columns, table[..., -1:].mT, first, add=add
            )
        elif observed_gradient is not None:
            # In the variogram score, treat the observation as one more member, of weight -1.
            gradient, weight = observed_gradient[..., None][rows], grad_output.new_full((1,), -1)
            member = inputs._replace(points=observed[..., None], normalised_weights=weight)
            _fill_row_gradients(gradient, grad_output, member.points[rows], member, table, first)
        del sums, table


def get_residual_shapes(spec: PairwiseSpec, cases: Shape, members: Tensor) -> list[Shape]:
    """Return the shapes of the tensors that the forward pass saves for the backward pass.

    The first holds each pair of points' sum over the coordinates, and is empty if it would be too
    large. The energy score also saves a scale per forecast: see `_fill_error_scales`.
    """
    point_count, coordinate_count = (members if spec.is_energy else members.mT).shape[-2:]
    # Save the table of pairwise sums only if it is at most 1/64 of the input's size. That implies
    # over `_MAX_LOW_DIM_COORDINATES` coordinates, so the forward pass does compute it.
    is_small = coordinate_count >= 64 * (point_count + 1)
    table_shape = math.prod(cases) if is_small else 0, point_count, point_count + spec.is_energy
    return [table_shape, cases] if spec.is_energy else [table_shape]


def _fill_error_scales(
    units: Tensor, members: Tensor, observed: Tensor, error_weights: Tensor
) -> None:
    """Set `units` to each forecast's max |member - observed|, rounded down to a power of two.

    Dividing by `units` keeps squares from overflow and underflow. A non-finite error gives inf.
    """
    errors = units.new_empty((*units.shape, members.shape[-2]))
    triton_max_abs.fill_max_abs(errors, members, observed[..., None, :])
    max_error = errors.masked_fill_(error_weights == 0, 0).amax(-1)
    exponents = max_error.view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    torch.clamp_min(exponents.view(torch.float32), 2.0**-126, out=units)


def _build_inputs(
    spec: PairwiseSpec, cases: Shape, operands: Sequence[Tensor], residuals: Sequence[Tensor]
) -> _Inputs:
    members, observed, weights, pair_weights = operands
    if spec.is_energy:
        scales = residuals[1].reciprocal()
        return _Inputs(spec, cases, members, observed, weights, pair_weights, scales)
    return _Inputs(
        spec, cases, members.mT, observed, normalised_weights=weights, pair_weights=pair_weights
    )


def _multiply_by_power(values: Tensor, units: Tensor, exponent: float) -> Tensor:
    # A float32 power would round `exponent`, which alone could make the result too inaccurate.
    return values * (units if exponent == 1 else units.double() ** exponent)


def _launch_low_dim_kernel(
    kernel: JITFunction, inputs: _Inputs, tensors: Sequence[tuple[Tensor | None, int]], *sizes: int
) -> None:
    """Launch `kernel` with `sizes[0]` threads per forecast, passing `sizes` on as arguments."""
    shape, operands = describe_operands(inputs.cases, tensors)
    lane_count, coordinate_count = math.prod(inputs.cases) * sizes[0], inputs.points.shape[-1]
    arguments = *operands, shape, lane_count, *sizes, *inputs.exponents, coordinate_count
    program_count = ceil_div(lane_count, THREADS_PER_PROGRAM)
    launch_kernel(kernel, program_count, *arguments, THREADS_PER_PROGRAM)


def _list_input_tensors(inputs: _Inputs) -> list[tuple[Tensor | None, int]]:
    tensors = [(inputs.normalised_weights, 1), (inputs.pair_weights, 2)]
    if inputs.spec.is_energy:
        tensors = [(inputs.error_weights, 1), (inputs.pair_weights_sqrt, 1), (inputs.scales, 0)]
    return [(inputs.points, 2), (inputs.observed, 1), *tensors]


def _compute_scores(inputs: _Inputs, saved_table: Tensor) -> Tensor:
    """Return the scores. The energy score is computed on points multiplied by `inputs.scales`."""
    point_count, coordinate_count = inputs.points.shape[-2:]
    if coordinate_count > _MAX_LOW_DIM_COORDINATES:
        return _compute_high_dim_scores(inputs, saved_table)
    partial_scores = inputs.points.new_empty((*inputs.cases, point_count), dtype=torch.float32)
    is_energy = inputs.spec.is_energy
    kernel = (
        triton_low_dim.fill_energy_scores if is_energy else triton_low_dim.fill_variogram_scores
    )
    _launch_low_dim_kernel(
        kernel, inputs, [*_list_input_tensors(inputs), (partial_scores, 1)], point_count
    )
    return partial_scores.sum(-1)


def fill_outputs(spec: PairwiseSpec, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    """Fill `outputs`: the score, followed by the tensors of `get_residual_shapes`."""
    score, *residuals = outputs
    if spec.is_energy:
        _fill_error_scales(residuals[1], *operands[:3])
    scores = _compute_scores(_build_inputs(spec, score.shape, operands, residuals), residuals[0])
    beta = 2 * spec.exponent
    score.copy_(_multiply_by_power(scores, residuals[1], beta) if spec.is_energy else scores)
    if spec.is_energy and beta <= 1:  # Rounding can make a score of 0 slightly negative.
        score.abs_()


def fill_gradients(
    spec: PairwiseSpec,
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    operands: Sequence[Tensor],
    residuals: Sequence[Tensor],
) -> None:
    """Fill `gradients`, those of (members, observation) per forecast, skipping any that is None."""
    inputs = _build_inputs(spec, grad_output.shape, operands, residuals)
    point_gradient, observed_gradient = gradients
    if point_gradient is not None and not spec.is_energy:
        point_gradient = point_gradient.mT
    if spec.is_energy and (beta := 2 * spec.exponent) != 1:
        scaled = _multiply_by_power(grad_output, residuals[1], beta - 1)
        # A non-finite forecast has a scale (`residuals[1]`) of inf and a `grad_output` of 0.
        # Replace their product, NaN, by 0.
        grad_output = scaled.masked_fill_(grad_output == 0, 0).float()
    point_count, coordinate_count = inputs.points.shape[-2:]
    if coordinate_count > _MAX_LOW_DIM_COORDINATES:
        gradients = point_gradient, observed_gradient
        _fill_high_dim_gradients(gradients, grad_output, inputs, residuals[0])
        return
    tensors = [*_list_input_tensors(inputs), (grad_output, 0), (point_gradient, 2)]
    if not spec.is_energy:
        kernel = triton_low_dim.fill_variogram_gradients
        _launch_low_dim_kernel(kernel, inputs, [*tensors, (observed_gradient, 1)], point_count)
        return
    kernel = triton_low_dim.fill_energy_gradients
    if point_gradient is not None:
        _launch_low_dim_kernel(
            kernel, inputs, [(inputs.points, 2), *tensors], point_count, point_count
        )
    if observed_gradient is not None:
        tensors = [(inputs.observed[..., None, :], 2), (inputs.points, 2), (None, 1), (None, 1)]
        tensors += [(inputs.error_weights, 1), (inputs.scales, 0), (grad_output, 0)]
        tensors += [(observed_gradient[..., None, :], 2)]
        _launch_low_dim_kernel(kernel, inputs, tensors, 1, point_count)
