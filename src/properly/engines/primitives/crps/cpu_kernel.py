"""Generates ("emits") the SIMD code of the CPU kernels for the ensemble CRPS and its gradients.

`reference.py` states the formula. A tile is a group of cases (forecasts), one per SIMD lane. A row
is a SIMD vector that holds one member of each case, and a column is storage for one row per member.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import cast

import numpy as np

from properly.engines.cpu import simd, tiles
from properly.engines.cpu.simd import Index, Operand, Value
from properly.engines.cpu.tiles import CompensatedSum, Rows, ScratchRows, TileView
from properly.engines.primitives.crps import cpu_plan, reference
from properly.engines.primitives.crps.cpu_plan import PADDING_MULTIPLE, CrpsPlan, LaneMode
from properly.engines.primitives.crps.reference import CrpsCoefficients, compute_member_gradient
from properly.engines.primitives.sort.cpu_kernel import emit_sort, pad_keys
from properly.engines.primitives.sort.cpu_plan import MAX_EXACT_SIZE

type _Views = dict[str, TileView]
type _RowValues = Iterator[tuple[Index, Value]]
type _AscendingRows = Iterator[tuple[Index, Value, Operand, Value, Value]]
type _DescendingRows = Iterator[tuple[Index, Value, Operand, Value]]


class _Workspace:
    """Allocates columns, each of which stores one SIMD vector per ensemble member.

    Columns are in registers if the member loops are unrolled, and otherwise in `scratch`.
    """

    def __init__(self, plan: CrpsPlan, scratch: simd.Array, member_count: Value) -> None:
        self.lane_mode, self.is_presorted = plan.lane_mode, plan.is_presorted
        self.size: Index = plan.unrolled_size or member_count
        self._member_count = member_count
        self._scratch, self._free_columns = scratch, list(range(plan.scratch_column_count))
        if not self.is_presorted:
            self.keys = self.allocate_column()
            if plan.unrolled_size is None:
                pad_keys(self.keys, member_count, scratch.shape[1])

    def read_rows(
        self, members: TileView, first: Index, count: int, fill_value: Operand
    ) -> list[Value]:
        """Load one SIMD vector for each of `count` members, starting at member `first`.

        If `self.size` is padded beyond the member count, the extra vectors hold `fill_value`.
        """
        if not isinstance(self.size, int) or self.size <= MAX_EXACT_SIZE:
            return members.read_rows(first, count)
        # Loading `self.size` members could read out of bounds. Load the last `PADDING_MULTIPLE`
        # members separately, and replace those loaded twice by `fill_value`.
        head_count, tail_start = self.size - PADDING_MULTIPLE, self._member_count - PADDING_MULTIPLE
        overlap = simd.from_index(head_count - tail_start)
        *tail, last = members.read_rows(tail_start, PADDING_MULTIPLE)
        tail = [simd.where(overlap > row, fill_value, value) for row, value in enumerate(tail)]
        return [*members.read_rows(0, head_count), *tail, last]

    def allocate_column(self) -> Rows:
        if isinstance(self.size, int):
            return cast("Rows", [None] * self.size)
        offset = self._free_columns.pop() * self._scratch.strides[0]
        return ScratchRows(self._scratch.address + offset)


class _EnsembleTile:
    """Generates code for a group of ensembles that are processed together in SIMD lanes.

    A missing member is replaced by the observation and gets weight 0. That member then has error 0
    and does not change the term of any other member, so the sums need no masks.
    """

    def __init__(self, workspace: _Workspace, views: _Views, min_member_count: Value) -> None:
        self.workspace, self.size = workspace, workspace.size
        [self.observed] = views["observed"].read_rows(0, 1)
        self.centre = simd.where(simd.isfinite(self.observed), self.observed, 0)

        def get_column(name: str) -> Rows:
            if workspace.is_presorted:
                return ScratchRows(views[name].address)
            return workspace.keys if name == "members" else workspace.allocate_column()

        self.values = get_column("members")
        self.weights = get_column("weights") if "weights" in views else None
        self.present = workspace.allocate_column() if "grad_output" in views else None
        """For each member in input order, 1 if it is present and 0 if it is missing (NaN)."""
        self._load_members(views, min_member_count)

    def _load_members(self, views: _Views, min_member_count: Value) -> None:
        count = CompensatedSum(exact=True)
        max_magnitude, min_weight, max_weight = (simd.Variable(simd.as_vector(0)) for _ in range(3))
        for first, length in tiles.iterate_row_groups(self.size, count):
            values = self.workspace.read_rows(views["members"], first, length, math.nan)
            weights = views["weights"].read_rows(first, length) if self.weights is not None else []
            for offset, value in enumerate(values):
                row, is_missing = first + offset, simd.isnan(value)
                should_replace = is_missing
                if self.weights is not None:
                    weight = weights[offset]
                    is_missing |= simd.isnan(weight)
                    # Keep a finite member with a NaN weight, so that presorted input stays sorted.
                    should_replace = is_missing & ~simd.isfinite(value)
                    self.weights[row] = simd.where(is_missing, 0, weight)
                    min_weight.value = simd.minimum(weight, min_weight.value)
                    max_weight.value = simd.maximum(self.weights[row], max_weight.value)
                self.values[row] = filled = simd.where(should_replace, self.centre, value)
                max_magnitude.value = simd.maximum(abs(filled), max_magnitude.value)
                count.add_term(simd.where(is_missing, 0, 1))
                if self.present is not None:
                    self.present[row] = simd.where(is_missing, 0, 1)
        lane_mode = self.workspace.lane_mode
        self.count = simd.sum_lanes(count.value) if lane_mode is LaneMode.RANKS else count.value
        self.max_weight = max_weight.value
        self.is_finite = simd.isfinite(max_magnitude.value) & simd.isfinite(self.observed)
        self.is_defined = (self.count >= min_member_count) & ~simd.isnan(self.observed)
        if self.weights is not None:
            are_weights_valid = (min_weight.value >= 0) & (self.max_weight > 0)
            self.is_defined &= are_weights_valid & simd.isfinite(self.max_weight)
        elif lane_mode is LaneMode.ONE_CASE:
            # The caller's sort put the missing (NaN) members last, so end the loops before them.
            self.size = simd.extract_index(self.count, 0)
        # sum_i w_i and sum_{i<j} w_i w_j, for member weights w_i = 1. `sort_members` recomputes
        # both if the members are weighted.
        self.total_weight, self.pair_weight = self.count, self.count * (self.count - 1) * 0.5

    def sort_members(self, payload: Rows | None = None) -> None:
        """Sort the members, and permute their weights and the per-member `payload` to match."""
        if not self.workspace.is_presorted:
            columns = self.values, self.weights, payload
            emit_sort([column for column in columns if column is not None], self.size)
        if self.weights is not None:
            self._accumulate_weights(self.weights)

    def _accumulate_weights(self, weights: Rows) -> None:
        self._weight_after = self.workspace.allocate_column()
        suffix_sum, pair_sum = CompensatedSum(), CompensatedSum()
        for row in tiles.iterate_rows_reversed(self.size, suffix_sum, pair_sum):
            # Dividing by the largest weight keeps sums and products from overflow and underflow.
            weights[row] = weight = weights[row] / self.max_weight
            self._weight_after[row] = suffix_sum.value
            pair_sum.add_term(weight * suffix_sum.value)
            suffix_sum.add_term(weight)
        self.total_weight, self.pair_weight = suffix_sum.value, pair_sum.value

    def iterate_rows_ascending(self, *sums: CompensatedSum) -> _AscendingRows:
        """Generate a loop over the sorted members, from the smallest to the largest.

        Yield (index, value, weight, total weight of earlier members, total of later members).
        """
        before = CompensatedSum(exact=self.weights is None)
        last_rank, rank_step = simd.from_index(self.size - 1), 1
        if self.workspace.lane_mode is LaneMode.RANKS:
            before = CompensatedSum(exact=True, start=simd.get_lane_indices())
            last_rank, rank_step = self.count - 1, simd.get_target().lanes
        for row in tiles.iterate_rows(self.size, before, *sums):
            value = self.values[row]
            if self.weights is None:
                yield row, value, 1, before.value, last_rank - before.value
                before.add_term(rank_step)
            else:
                weight = self.weights[row]
                yield row, value, weight, before.value, self._weight_after[row]
                before.add_term(weight)

    def iterate_rows_descending(self, *sums: CompensatedSum) -> _DescendingRows:
        """Generate a loop over the sorted members, from the largest to the smallest.

        Yield (index, value, weight, total weight of the members with a higher index).
        """
        count_after = CompensatedSum(exact=True)
        for row in tiles.iterate_rows_reversed(self.size, count_after, *sums):
            if self.weights is None:
                yield row, self.values[row], 1, count_after.value
            else:
                yield row, self.values[row], self.weights[row], self._weight_after[row]
            count_after.add_term(1)

    @property
    def has_pairs(self) -> Value:
        """A mask of the ensembles that have at least two members with non-negligible weight."""
        return self.pair_weight >= float(np.finfo(f"f{simd.get_target().itemsize}").smallest_normal)


def _emit_coefficients(tile: _EnsembleTile, fair: Operand) -> CrpsCoefficients:
    """Return the `CrpsCoefficients` of each ensemble in `tile`.

    With fewer than two members of non-negligible weight, they make the CRPS the absolute error.
    """
    has_pairs = tile.has_pairs
    inverse_pair_weight = simd.where(has_pairs, 1 / tile.pair_weight, 0)
    fair = simd.where(has_pairs, fair, 0)
    inverse_squared_weight = 1 / (tile.total_weight * tile.total_weight)
    return reference.blend_estimators(fair, inverse_pair_weight, inverse_squared_weight)


def _sum_sorted_terms(tile: _EnsembleTile, coefficients: CrpsCoefficients) -> Value:
    half_score, (pair, diagonal) = CompensatedSum(), coefficients
    for _, value, weight, weight_before, weight_after in tile.iterate_rows_ascending(half_score):
        half_error = 0.5 * value - 0.5 * tile.centre  # Halving prevents overflow.
        outer_weight = simd.where(half_error > 0, weight_after, weight_before)
        half_score.add_term(abs(half_error) * (weight * (pair * outer_weight + diagonal * weight)))
    return 2 * half_score.value


def _emit_checked_score(tile: _EnsembleTile, fair: Value) -> Value:
    """Return the CRPS of any input, including weights and missing or infinite values."""
    tile.sort_members()
    score = _sum_sorted_terms(tile, _emit_coefficients(tile, fair))
    # The sum is NaN if an infinite member has a zero coefficient; the score is then infinite.
    is_infinite = simd.isnan(score) | ~simd.isfinite(tile.observed)
    return simd.where(tile.is_defined, simd.where(is_infinite, math.inf, score), math.nan)


def _emit_unchecked_score(
    workspace: _Workspace, members: TileView, observed: Value, rank_gradients: simd.Array
) -> Value:
    """Return the unweighted CRPS. The result is NaN or infinite if any input value is."""
    for first, count in tiles.iterate_row_groups(workspace.size):
        for offset, value in enumerate(workspace.read_rows(members, first, count, observed)):
            workspace.keys[first + offset] = value
    emit_sort([workspace.keys], workspace.size)
    score = CompensatedSum()
    for row in tiles.iterate_rows(workspace.size, score):
        error = workspace.keys[row] - observed
        above = rank_gradients.address + row * simd.get_target().itemsize
        below = above + rank_gradients.strides[1]
        score.add_term(
            error
            * simd.where(simd.signbit(error), below.broadcast_scalar(), above.broadcast_scalar())
        )
    return abs(score.value)  # Turns -0.0 into 0.0.


def _emit_score(
    workspace: _Workspace,
    views: _Views,
    fair: Value,
    min_member_count: Value,
    rank_gradients: simd.Array,
) -> Value:
    """Return the CRPS of a group of ensembles, one per SIMD lane.

    Use the slower `_emit_checked_score` only for weighted, presorted or non-finite input.
    """
    if workspace.is_presorted or "weights" in views:
        return _emit_checked_score(_EnsembleTile(workspace, views, min_member_count), fair)
    score = simd.Variable(simd.as_vector(math.nan))
    [observed] = views["observed"].read_rows(0, 1)
    # If missing (NaN) members are allowed and every ensemble in `views` has one, skip
    # `_emit_unchecked_score`, which would return only NaN.
    member_sum = simd.Variable(simd.as_vector(0))
    with simd.when(simd.has_true_lane(min_member_count < 2)):
        for first, count in tiles.iterate_row_groups(workspace.size):
            for value in workspace.read_rows(views["members"], first, count, observed):
                member_sum.value += value
    with simd.when(simd.has_true_lane(~simd.isnan(member_sum.value))):
        score.value = _emit_unchecked_score(workspace, views["members"], observed, rank_gradients)
    is_final = simd.isfinite(score.value) | simd.isnan(observed)
    with simd.when(simd.has_true_lane(~is_final)):
        checked_score = _emit_checked_score(_EnsembleTile(workspace, views, min_member_count), fair)
        score.value = simd.where(is_final, score.value, checked_score)
    return score.value


def _compare_values(value: Value, origin: Value) -> Value:
    return simd.where(value > origin, 1, 0) - simd.where(value < origin, 1, 0)


def _iterate_sorted_gradients(tile: _EnsembleTile, fair: Value) -> _RowValues:
    """Yield (index, derivative of the CRPS) for each member. `tile` must be sorted."""
    coefficients, weight_above = _emit_coefficients(tile, fair), tile.workspace.allocate_column()
    previous, run_weight = simd.Variable(simd.as_vector(math.nan)), simd.Variable(simd.as_vector(0))

    def exclude_ties(value: Value, cumulative_weight: Value) -> Value:
        """Return `cumulative_weight` as it was at the start of the current run of equal values."""
        is_tied = value.equals(previous.value)
        run_weight.value = simd.where(is_tied, run_weight.value, cumulative_weight)
        previous.value = value
        return run_weight.value

    for row, value, _, after in tile.iterate_rows_descending():
        weight_above[row] = exclude_ties(value, after)
    previous.value = simd.as_vector(math.nan)
    for row, value, weight, before, after in tile.iterate_rows_ascending():
        rank_weight = exclude_ties(value, before) - weight_above[row]
        other_weight, sign = before + after, _compare_values(value, tile.centre)
        yield row, compute_member_gradient(coefficients, sign, weight, other_weight, rank_weight)


def _iterate_pairwise_gradients(tile: _EnsembleTile, fair: Value, size: int) -> _RowValues:
    """Yield (index, derivative of the CRPS) for unweighted members, ranked without sorting."""
    coefficients, values = _emit_coefficients(tile, fair), tile.values
    signed_ranks = [simd.as_vector(0)] * size
    for i, j in combinations(range(size), 2):
        sign = _compare_values(values[i], values[j])
        signed_ranks[i], signed_ranks[j] = signed_ranks[i] + sign, signed_ranks[j] - sign
    for row in range(size):
        sign = _compare_values(values[row], tile.centre)
        yield row, compute_member_gradient(coefficients, sign, 1, size - 1, signed_ranks[row])


def _iterate_weight_gradients(tile: _EnsembleTile, fair: Value) -> _RowValues:
    """Yield (index, derivative of the CRPS with respect to the weight) for each sorted member.

    The score blends the fair and the empirical estimator, and each is a ratio of weighted sums. Two
    members on the same side of the observation add w_i w_j min(|e_i|, |e_j|) to the numerators,
    where w is the weight and e = member - observation. The quotient rule adds one term for each
    denominator.
    """
    pair, diagonal = _emit_coefficients(tile, fair)
    unbiased, empirical = (_sum_sorted_terms(tile, _emit_coefficients(tile, f)) for f in (1, 0))
    fair_term = fair * unbiased
    empirical_term = 2 * diagonal * tile.total_weight * empirical
    inverse_pair_weight = simd.where(tile.has_pairs, 1 / tile.pair_weight, 0)
    # For member i, `inner_sum` is the sum of weight * |member - observation| over the members
    # between i and the observation. The first loop handles those below the observation.
    lower_inner_sums, inner_sum = tile.workspace.allocate_column(), CompensatedSum()
    for row, value, weight, _ in tile.iterate_rows_descending(inner_sum):
        lower_inner_sums[row] = inner_sum.value
        inner_sum.add_term(weight * simd.maximum(tile.centre - value, 0))
    inner_sum = CompensatedSum()
    for row, value, weight, before, after in tile.iterate_rows_ascending(inner_sum):
        error = value - tile.centre
        pair_sum = simd.where(
            error > 0, error * after + inner_sum.value, lower_inner_sums[row] - error * before
        )
        numerator_term = pair * pair_sum + 2 * diagonal * weight * abs(error)
        gradient = numerator_term - fair_term * (inverse_pair_weight * (before + after))
        yield row, (gradient - empirical_term) / tile.max_weight
        inner_sum.add_term(weight * simd.maximum(error, 0))


def _write_gradients(tile: _EnsembleTile, views: _Views, fair: Value) -> None:
    """Store each of the member, observation and weight gradients that has an entry in `views`."""
    has_gradient = tile.is_defined & tile.is_finite
    workspace, present = tile.workspace, tile.present
    assert present is not None
    [grad_output] = views["grad_output"].read_rows(0, 1)
    input_rows = None
    if isinstance(workspace.size, int):
        member_gradients = _iterate_pairwise_gradients(tile, fair, workspace.size)
    else:
        if not workspace.is_presorted:
            input_rows, position = workspace.allocate_column(), CompensatedSum(exact=True)
            for row in tiles.iterate_rows(workspace.size, position):
                input_rows[row] = position.value
                position.add_term(1)
        tile.sort_members(input_rows)
        member_gradients = _iterate_sorted_gradients(tile, fair)

    def write_gradient(name: str, derivatives: _RowValues) -> Value:
        """Store `derivatives * grad_output` in `views[name]`, if present, and return the sum."""
        if workspace.is_presorted:
            unsorted: Rows = ScratchRows(views[name].address)
        else:
            unsorted = workspace.allocate_column()
        for row, value in derivatives:
            if input_rows is not None and isinstance(unsorted, ScratchRows):
                unsorted.scatter_lanes(input_rows[row], value)
            else:
                unsorted[row] = value
        total = CompensatedSum()
        for first, count in tiles.iterate_row_groups(workspace.size, total):
            gradients = [
                simd.where(has_gradient & (present[row] > 0), unsorted[row] * grad_output, 0)
                for row in [first + offset for offset in range(count)]
            ]
            for value in gradients:
                total.add_term(value)
            if name in views:
                views[name].write_rows(first, gradients)
        return total.value

    gradient_sum = write_gradient("member_gradient", member_gradients)
    if "observed_gradient" in views:
        # Adding one constant to the members and the observation leaves the CRPS unchanged, so their
        # derivatives sum to 0.
        views["observed_gradient"].write_rows(0, [-gradient_sum])
    if "weight_gradient" in views:
        write_gradient("weight_gradient", _iterate_weight_gradients(tile, fair))


def emit_kernel(
    plan: CrpsPlan,
    options: simd.Array,
    rank_gradients: simd.Array,
    scratch: simd.Array,
    packing_buffers: simd.Array,
    **arrays: simd.Array,
) -> None:
    """Generate a kernel that fills "score" or, if `arrays` has "grad_output", the gradients.

    `options` holds `fair` and `min_member_count`. `rank_gradients` is the result of
    `reference.get_rank_gradients`, or empty if `plan.is_presorted`.
    """
    fair, min_member_count = (
        (options.address + i * plan.itemsize).broadcast_scalar() for i in range(2)
    )
    workspace, layouts = _Workspace(plan, scratch, arrays["members"].shape[2]), dict(plan.layouts)
    outputs, packed_operands = cpu_plan.OUTPUT_NAMES, plan.packed_operands
    for views in tiles.iterate_tiles(arrays, layouts, outputs, packed_operands, packing_buffers):
        if "grad_output" in views:
            _write_gradients(_EnsembleTile(workspace, views, min_member_count), views, fair)
        else:
            score = _emit_score(workspace, views, fair, min_member_count, rank_gradients)
            views["score"].write_rows(0, [score])
