"""Generates ("emits") the SIMD kernels of the energy, Gaussian kernel and variogram scores.

Points are members, or variables in the variogram score. Both kernels copy them to scratch memory.
The low-dimensional kernel holds one case (forecast) per lane and computes the whole score. The
high-dimensional kernel holds consecutive coordinates in the lanes, and computes only each pair's
sum over the coordinates. A cotangent is the derivative of the score with respect to such a sum.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from properly.engines.cpu import simd, special
from properly.engines.cpu.simd import Address, Index, Value
from properly.engines.cpu.tiles import CompensatedSum, ScratchRows, TileView, iterate_row_groups
from properly.engines.primitives.pairwise.plan import REGISTER_BLOCK, PairwisePlan

_MAX_BASE2_EXPONENT = 60  # For t above this, 1 - 2^-t rounds to 1 even in float64.

type _Arrays = dict[str, simd.Array]


def _load_option(options: simd.Array, index: int) -> Value:
    """Broadcast one entry of the array that `PairwiseSpec.pack_options` returns."""
    return (options.address + index * simd.get_target().itemsize).broadcast_scalar()


class _PairGroup(NamedTuple):
    """Points to load together. Each (later, earlier) entry of `pairs` indexes into `points`."""

    points: list[Value]
    pairs: list[tuple[int, int]]


def _build_cross_group(later: Value, earlier: Value, counts: tuple[int, int]) -> _PairGroup:
    """Pair `counts[0]` points from index `later` with `counts[1]` points from index `earlier`."""
    points = [later + n for n in range(counts[0])] + [earlier + n for n in range(counts[1])]
    pairs = [(a, counts[0] + b) for a in range(counts[0]) for b in range(counts[1])]
    return _PairGroup(points, pairs)


def _iterate_pair_rows(
    point_count: Value, blockable_count: Value, split: Value
) -> Iterator[Iterator[_PairGroup]]:
    """Generate loops over all pairs of points i < j, and yield iterators of `_PairGroup`.

    Each iterator covers all i for one j, or for a block of `REGISTER_BLOCK` consecutive j. Only the
    first `blockable_count` points may form blocks. If `split > 0`, visit only i < split <= j;
    `split` must be a multiple of `REGISTER_BLOCK`.
    """
    has_split, blocked_count = split > 0, blockable_count // REGISTER_BLOCK * REGISTER_BLOCK

    def iterate_block_row(first: Value) -> Iterator[_PairGroup]:
        with simd.when(~has_split):
            inner = [(b, a) for a, b in itertools.combinations(range(REGISTER_BLOCK), 2)]
            yield _PairGroup([first + offset for offset in range(REGISTER_BLOCK)], inner)
        for other in simd.loop_range(0, simd.where(has_split, split, first), 2):
            yield _build_cross_group(first, other, (REGISTER_BLOCK, 2))

    def iterate_single_row(point: Value) -> Iterator[_PairGroup]:
        stop = simd.where(has_split, split, blocked_count)
        for other in simd.loop_range(0, stop, REGISTER_BLOCK):
            yield _build_cross_group(point, other, (1, REGISTER_BLOCK))
        for other in simd.loop_range(blocked_count, simd.where(has_split, blocked_count, point)):
            yield _build_cross_group(point, other, (1, 1))

    for first in simd.loop_range(split, blocked_count, REGISTER_BLOCK):
        yield iterate_block_row(first)
    for point in simd.loop_range(blocked_count, point_count):
        yield iterate_single_row(point)


class _Power:
    """Emits `base ** exponent` for `base >= 0`, with the exponent from `plan` or `options`."""

    def __init__(self, plan: PairwisePlan, options: simd.Array) -> None:
        self._static_exponent = plan.static_exponent
        self._exponent_parts = _load_option(options, 0), _load_option(options, 1)
        self.exponent = self._exponent_parts[0] + self._exponent_parts[1]
        self._min_base = 64 * float(np.finfo(f"f{plan.itemsize}").smallest_normal)

    def __call__(self, base: Value) -> Value:
        if self._static_exponent is None:
            return special.power(base, *self._exponent_parts)
        if self._static_exponent == 0.5:
            return simd.sqrt(base)
        return base * base if self._static_exponent == 2 else base

    def compute_derivative(self, base: Value, power: Value) -> Value:
        """Return the derivative of `power = |base| ** exponent`, or 0 where `base` is 0."""
        if self._static_exponent == 2:
            return 2 * base
        if self._static_exponent == 1:
            return simd.sign(base)
        return simd.where(abs(base) > self._min_base, self.exponent * (power / base), 0)


class _PackedPoints:
    """Points in scratch memory, each stored as `width` SIMD vectors of coordinates.

    The values start at `addresses[0]` and their gradients at `addresses[1]`. Consecutive points are
    `pitch` vectors apart.
    """

    def __init__(
        self, power: _Power, addresses: Sequence[Address], pitch: Index, width: Index
    ) -> None:
        self._power, self._addresses = power, addresses
        self._pitch, self.width = pitch * simd.get_target().vector_bytes, width
        self.factors: ScratchRows | None = None
        """Each coordinate's weight in `compute_pair_sums`. Only the variogram score has these."""
        self.factor_gradients: ScratchRows | None = None

    def get_values(self, point: Index) -> ScratchRows:
        return ScratchRows(self._addresses[0] + point * self._pitch)

    def get_gradients(self, point: Index) -> ScratchRows:
        return ScratchRows(self._addresses[1] + point * self._pitch)

    def iterate_coordinates(self) -> Iterator[Index]:
        """Emit a loop over the coordinates, unrolled if `width` is a Python integer."""
        width = self.width
        return iter(range(width)) if isinstance(width, int) else simd.loop_range(0, width)

    def _compute_differences(self, group: _PairGroup, index: Index) -> list[Value]:
        values = [self.get_values(point)[index] for point in group.points]
        return [values[later] - values[earlier] for later, earlier in group.pairs]

    def compute_pair_sums(self, group: _PairGroup) -> list[Value]:
        """Return a sum over the coordinate differences d for each pair of points in `group`.

        Each term is `d**2` if `self.factors` is None, and otherwise `factors * abs(d)**exponent`.
        """
        totals = [simd.Variable(simd.as_vector(0)) for _ in group.pairs]
        for index in self.iterate_coordinates():
            differences = self._compute_differences(group, index)
            for total, difference in zip(totals, differences, strict=True):
                if self.factors is None:
                    total.value += difference * difference
                else:
                    total.value += self.factors[index] * self._power(abs(difference))
        return [total.value for total in totals]

    def accumulate_gradients(self, group: _PairGroup, cotangents: list[Value]) -> None:
        """Add the contribution of each pair in `group` to the gradients of its two points.

        `cotangents` are the score's derivatives with respect to the results of `compute_pair_sums`.
        """
        if self.factors is None:
            cotangents = [2 * cotangent for cotangent in cotangents]
        for index in self.iterate_coordinates():
            totals = [self.get_gradients(point)[index] for point in group.points]
            factor = None if self.factors is None else self.factors[index]
            factor_gradient = simd.as_vector(0)
            differences = self._compute_differences(group, index)
            pairs = zip(group.pairs, cotangents, differences, strict=True)
            for (later, earlier), cotangent, difference in pairs:
                derivative = difference
                if factor is not None:
                    term = self._power(abs(difference))
                    factor_gradient += cotangent * term
                    derivative = factor * self._power.compute_derivative(difference, term)
                totals[later] += cotangent * derivative
                totals[earlier] -= cotangent * derivative
            for point, total in zip(group.points, totals, strict=True):
                self.get_gradients(point)[index] = total
            if self.factor_gradients is not None:
                self.factor_gradients[index] += factor_gradient


class _GaussianKernelComplement:
    """Emits 1 - exp(-d² / 2h²) for distance d and bandwidth h, without cancellation for d ≪ h."""

    def __init__(self, plan: PairwisePlan, options: simd.Array) -> None:
        self.scale, self._rate = _load_option(options, 0), _load_option(options, 1)
        self._info = np.finfo(f"f{plan.itemsize}")
        self._term_count = 6 if plan.itemsize == 4 else 11

    def __call__(self, squared: Value) -> Value:
        """Return 1 - 2^-t = (1 - 2^-n) + 2^-n (1 - 2^(n - t)), where n = round(t).

        t is `squared * self._rate`, where `squared` is the squared distance of two scaled points.
        """
        t = simd.minimum(simd.as_vector(_MAX_BASE2_EXPONENT), squared * self._rate)
        # In floating point, `rounding_offset - t` rounds t to the nearest integer n, and its low
        # bits hold the biased exponent of 2^-n.
        rounding_offset = 1.5 * 2**self._info.nmant + (self._info.maxexp - 1)
        shifted = rounding_offset - t
        power_of_two = simd.from_bits(simd.to_bits(shifted) << self._info.nmant)
        fraction, series = (shifted - rounding_offset) + t, simd.as_vector(0)
        for n in range(self._term_count, 0, -1):
            term = -((-math.log(2)) ** n) / math.factorial(n)
            series = simd.as_vector(term) if n == self._term_count else series * fraction + term
        value: Value = (power_of_two * fraction) * series + (1 - power_of_two)
        return value

    def compute_derivative(self, _squared: Value, value: Value) -> Value:
        """Return the derivative of `value = self(_squared)` with respect to `_squared`."""
        return (self._rate * math.log(2)) * (1 - value)


class _LowDimTile:
    """Generates code that scores one forecast per SIMD lane.

    The observation is treated as an extra member of weight -1.

    In the energy score, the pair (i, j) has weight `-weights[i] * weights[j]`. `self.weights` holds
    "weights", then -1, then "error_weights", which replace "weights" in pairs with the observation.
    """

    def __init__(
        self, plan: PairwisePlan, options: simd.Array, arrays: _Arrays, scratch: simd.Array
    ) -> None:
        self._plan, self._arrays, power = plan, arrays, _Power(plan, options)
        self._power = _GaussianKernelComplement(plan, options) if plan.is_gaussian else power
        self._layouts, self.case = dict(plan.layouts), simd.as_index(0)
        self._member_count = arrays["members"].shape[1]
        self._variable_count: Index = plan.unrolled_coordinate_count or arrays["members"].shape[2]
        width = self._variable_count if plan.is_energy else self._member_count + 1
        addresses = [scratch.address, scratch.address + scratch.strides[0]]
        weight_addresses = [
            address + (scratch.strides[0] - (2 * self._member_count + 2) * scratch.strides[1])
            for address in addresses
        ]
        self.weights, self._weight_gradients = map(ScratchRows, weight_addresses)
        self.points = _PackedPoints(power, addresses, width | 1, width)
        self._needs_weight_gradients = any(name.endswith("weights_gradient") for name in arrays)
        if not plan.is_energy:
            self.points.factors = self.weights
            if self._needs_weight_gradients:
                self.points.factor_gradients = self._weight_gradients
        self._scale = self._scale_root = simd.as_vector(1)

    def get_view(self, name: str, member: Index = 0) -> TileView:
        """Return a view of the variables of `member` in the array called `name`."""
        address, _, strides = self._arrays[name]
        start = address + self.case * strides[0] + member * strides[1]
        return TileView(start, self._layouts[name], (strides[0], strides[2]))

    def _locate_element(self, member: Index, variable: Index) -> tuple[Index, Index]:
        """Return the (point, coordinate) at which `member`'s `variable` is stored in scratch."""
        return (member, variable) if self._plan.is_energy else (variable, member)

    def _iterate_members(self, names: tuple[str, str]) -> Iterator[tuple[str, Index, Index]]:
        """Generate loops over the members in array `names[0]`, then the observation `names[1]`.

        Yield (array name, member index in that array, member index in scratch memory).
        """
        if names[0] in self._arrays:
            for member in simd.loop_range(0, self._member_count):
                yield names[0], member, member
        if names[1] in self._arrays:
            yield names[1], 0, self._member_count

    def _iterate_weight_rows(self, suffix: str) -> Iterator[tuple[TileView, Value]]:
        for name, start in ("weights", 0), ("error_weights", self._member_count + 1):
            if name + suffix in self._arrays:
                for member in simd.loop_range(0, self._member_count):
                    yield self.get_view(name + suffix, member), member + start

    def pack_inputs(self) -> None:
        """Copy the inputs to scratch memory, replacing NaN by 0 in members of weight 0.

        For the energy and Gaussian kernel scores, also multiply the points by `self._scale`.
        """
        for view, weight_index in self._iterate_weight_rows(""):
            [self.weights[weight_index]] = view.read_rows(0, 1)
        self.weights[self._member_count] = simd.as_vector(-1)
        max_magnitude = simd.Variable(simd.as_vector(0))
        for name, row, member in self._iterate_members(("members", "observed")):
            view, has_zero_weight = self.get_view(name, row), self.weights[member].equals(0)
            for first, count in iterate_row_groups(self._variable_count, group_size=4):
                view.get_address(first, self._plan.lanes).prefetch_line()
                for offset, value in enumerate(view.read_rows(first, count)):
                    value = simd.where(has_zero_weight & simd.isnan(value), 0, value)
                    point, coordinate = self._locate_element(member, first + offset)
                    self.points.get_values(point)[coordinate] = value
                    max_magnitude.value = simd.maximum(abs(value), max_magnitude.value)
        if isinstance(self._power, _GaussianKernelComplement):
            self._scale = self._power.scale
            self._scale_root = simd.where(simd.isfinite(max_magnitude.value), 1, math.nan)
        elif self._plan.is_energy:
            self._scale = special.compute_safe_scale(max_magnitude.value)
            self._scale_root = self._power(1 / self._scale)
        if self._plan.is_energy:
            for point in simd.loop_range(0, self._member_count + 1):
                for index in self.points.iterate_coordinates():
                    self.points.get_values(point)[index] *= self._scale

    def _get_weight_indices(self, group: _PairGroup) -> list[tuple[Value, Value]]:
        """Return the indices into `self.weights` of the two factors of each pair's weight."""
        shift: Index = 0
        # The observation, at index `_member_count`, occurs only in groups whose pairs all have the
        # same later point. Its pairs use the error weights, which are stored `shift` further on.
        if len({later for later, _ in group.pairs}) == 1:
            is_observation = group.points[0].equals(self._member_count)
            shift = simd.where(is_observation, self._member_count + 1, 0)
        return [(group.points[a], group.points[b] + shift) for a, b in group.pairs]

    def _compute_pair_weights(self, group: _PairGroup) -> list[Value]:
        if self._plan.is_energy:
            return [-self.weights[a] * self.weights[b] for a, b in self._get_weight_indices(group)]
        if "pair_weights" not in self._arrays:
            return [simd.as_vector(2)] * len(group.pairs)

        def read_weight(a: int, b: int) -> Value:
            return self.get_view("pair_weights", group.points[a]).read_rows(group.points[b], 1)[0]

        return [read_weight(a, b) + read_weight(b, a) for a, b in group.pairs]

    def _iterate_rows(self, split: Value) -> Iterator[Iterator[_PairGroup]]:
        if not self._plan.is_energy:
            count = simd.as_index(self._variable_count)
            return _iterate_pair_rows(count, count, split)
        # Point `count` is the observation. A call with `split > 0` sums only pairs across two
        # groups of members, so it skips the observation, which the calls with `split == 0` include.
        count = self._member_count
        return _iterate_pair_rows(simd.where(split > 0, count, count + 1), count, split)

    def compute_score(self, split: Value) -> Value:
        total = CompensatedSum()
        for row in self._iterate_rows(split):
            row_sum = simd.Variable(simd.as_vector(0))
            for group in row:
                weights = self._compute_pair_weights(group)
                sums = self.points.compute_pair_sums(group)
                values = (self._power(s) if self._plan.is_energy else s * s for s in sums)
                row_sum.value += sum(w * value for w, value in zip(weights, values, strict=True))
            total.add_term(row_sum.value)
            total.finish_group(compensate=True)
        return total.value * self._scale_root * self._scale_root

    def accumulate_gradients(self, split: Value) -> None:
        """Accumulate the gradients of the score with respect to the scaled points and weights."""
        for row in self._iterate_rows(split):
            for group in row:
                sums = self.points.compute_pair_sums(group)
                weights = self._compute_pair_weights(group)
                if not self._plan.is_energy:
                    cotangents = [2 * pair_sum for pair_sum in sums]
                else:
                    values = [self._power(pair_sum) for pair_sum in sums]
                    cotangents = list(map(self._power.compute_derivative, sums, values))
                    pairs = self._get_weight_indices(group) if self._needs_weight_gradients else []
                    for (a, b), value in zip(pairs, values, strict=False):
                        self._weight_gradients[a] -= value * self.weights[b]
                        self._weight_gradients[b] -= value * self.weights[a]
                cotangents = [w * g for w, g in zip(weights, cotangents, strict=True)]
                self.points.accumulate_gradients(group, cotangents)

    def unpack_gradients(self) -> None:
        """Write the requested gradients. They are 0, never NaN, where "grad_output" is 0."""
        [grad_output] = self.get_view("grad_output").read_rows(0, 1)

        def scale_gradient(gradient: Value, factor: Value) -> Value:
            is_unused = grad_output.equals(0)
            return simd.where(is_unused, 0, gradient * factor * self._scale_root * grad_output)

        for name, row, member in self._iterate_members(("members_gradient", "observed_gradient")):
            for first, count in iterate_row_groups(self._variable_count, group_size=4):
                elements = [self._locate_element(member, first + n) for n in range(count)]
                slots = [(self.points.get_gradients(point), index) for point, index in elements]
                gradients = [
                    scale_gradient(rows[index], self._scale * self._scale_root)
                    for rows, index in slots
                ]
                self.get_view(name, row).write_rows(first, gradients)
        for view, row in self._iterate_weight_rows("_gradient"):
            view.write_rows(0, [scale_gradient(self._weight_gradients[row], self._scale_root)])


def emit_low_dim_kernel(
    plan: PairwisePlan, options: simd.Array, scratch: simd.Array, **arrays: simd.Array
) -> None:
    """Emit a kernel that fills "score" or, if `arrays` has "grad_output", the gradients."""
    split = simd.extract_index(_load_option(options, 2), 0)
    tile, case_count = _LowDimTile(plan, options, arrays, scratch), arrays["members"].shape[0]
    for first in simd.loop_range(0, case_count, plan.lanes):
        tile.case = simd.minimum(first, case_count - plan.lanes)
        tile.pack_inputs()
        if "grad_output" in arrays:
            for row in simd.loop_range(0, scratch.shape[1]):
                ScratchRows(scratch.address + scratch.strides[0])[row] = simd.as_vector(0)
            tile.accumulate_gradients(split)
            tile.unpack_gradients()
        else:
            tile.get_view("score").write_rows(0, [tile.compute_score(split)])


class _Segment(NamedTuple):
    """A range of coordinates of forecast `case`: `width` SIMD vectors from coordinate `first`."""

    plan: PairwisePlan
    arrays: _Arrays
    case: Value
    first: Value
    width: Value

    def get_view(self, name: str, vector: Value) -> tuple[TileView, Value]:
        """Return a view of SIMD vector number `vector` of the array `name`, and a mask.

        The mask is true in the lanes that repeat coordinates of the previous vector.
        """
        address, shape, strides = self.arrays[name]
        unclamped_start = self.first + vector * self.plan.lanes
        # To stay in bounds, the last vector is moved back to overlap the previous vector.
        start = simd.minimum(unclamped_start, shape[2] - self.plan.lanes)
        view_address = address + self.case * strides[0] + start * strides[2]
        view = TileView(view_address, dict(self.plan.layouts)[name], (strides[2], strides[1]))
        return view, simd.get_lane_indices() < simd.from_index(unclamped_start - start)

    def iterate_row_groups(self, suffix: str) -> Iterator[tuple[str, Value, Index, int, Index]]:
        """Generate loops over the arrays "points" and "origin", with `suffix` on their names.

        Yield (array name, SIMD vector index, first point, point count, first point in scratch).
        """
        point_count = self.arrays["points"].shape[1]
        if "points" + suffix in self.arrays:
            for first, count in iterate_row_groups(point_count, group_size=4):
                for vector in simd.loop_range(0, self.width):
                    yield "points" + suffix, vector, first, count, first
        if "origin" + suffix in self.arrays:
            for vector in simd.loop_range(0, self.width):
                yield "origin" + suffix, vector, 0, 1, point_count


def _pack_segment(segment: _Segment, points: _PackedPoints, scale: Value, backward: bool) -> None:
    """Copy `segment` to `points`, multiplied by `scale`.

    The last vector can overlap the previous one. The forward pass zeroes the overlap, so that no
    coordinate is summed twice. The backward pass keeps it, and writes the same gradient twice.
    """
    if points.factors is not None:
        for vector in points.iterate_coordinates():
            view, _ = segment.get_view("factors", simd.as_index(vector))
            [points.factors[vector]] = view.read_rows(0, 1)
            if points.factor_gradients is not None:
                points.factor_gradients[vector] = simd.as_vector(0)
    for name, vector, first, count, point in segment.iterate_row_groups(""):
        view, is_overlap = segment.get_view(name, vector)
        for offset, value in enumerate(view.read_rows(first, count)):
            if backward:
                is_masked = ~simd.isfinite(value)
                points.get_gradients(point + offset)[vector] = simd.as_vector(0)
            elif points.factors is not None:
                is_masked = is_overlap | points.factors[vector].equals(0)
            else:
                is_masked = is_overlap
            points.get_values(point + offset)[vector] = simd.where(is_masked, 0, value * scale)


def _unpack_segment(segment: _Segment, points: _PackedPoints, factor: Value) -> None:
    for name, index, first, count, point in segment.iterate_row_groups("_gradient"):
        gradients = [points.get_gradients(point + row)[index] * factor for row in range(count)]
        segment.get_view(name, index)[0].write_rows(first, gradients)
    if points.factor_gradients is not None:
        for vector in points.iterate_coordinates():
            view, _ = segment.get_view("factors_gradient", simd.as_index(vector))
            view.write_rows(0, [points.factor_gradients[vector] * factor])


def emit_high_dim_kernel(
    plan: PairwisePlan, options: simd.Array, scratch: simd.Array, **arrays: simd.Array
) -> None:
    """Emit a kernel that adds to "sums" or, if `arrays` has "cotangents", fills the gradients.

    "points", "origin" (one extra point) and "factors" (a weight per coordinate) have the axes
    (case, point, coordinate). "sums" and "cotangents" have (case, later point, earlier point).
    "scales" holds two multipliers per case: one for the points and one for their gradients.
    """
    split = simd.extract_index(_load_option(options, 2), 0)
    backward, power = "cotangents" in arrays, _Power(plan, options)
    matrix, scales = arrays["cotangents" if backward else "sums"], arrays["scales"]
    case_count, _, coordinate_count = arrays["points"].shape
    point_count, pitch = matrix.shape[1], scratch.shape[2] // plan.lanes
    addresses = [scratch.address, scratch.address + scratch.strides[0]]
    segment_length = (pitch - 1) * plan.lanes
    for case in simd.loop_range(0, case_count):
        scale, factor = (
            (scales.address + case * scales.strides[0] + n * scales.strides[2]).broadcast_scalar()
            for n in range(2)
        )
        for first in simd.loop_range(0, coordinate_count, segment_length):
            length = simd.minimum(coordinate_count - first, segment_length)
            width = (length + (plan.lanes - 1)) // plan.lanes
            segment = _Segment(plan, arrays, case, first, width)
            points = _PackedPoints(power, addresses, pitch, width)
            if "factors" in arrays:
                points.factors = points.get_values(point_count)
                if "factors_gradient" in arrays:
                    points.factor_gradients = points.get_gradients(point_count)
            _pack_segment(segment, points, scale, backward=backward)
            for row in _iterate_pair_rows(point_count, point_count, split):
                for group in row:
                    start = matrix.address + case * matrix.strides[0]
                    pairs = [(group.points[a], group.points[b]) for a, b in group.pairs]
                    entries = [start + i * matrix.strides[1] + j * plan.itemsize for i, j in pairs]
                    if backward:
                        points.accumulate_gradients(
                            group, [entry.broadcast_scalar() for entry in entries]
                        )
                        continue
                    pair_sums = points.compute_pair_sums(group)
                    for entry, pair_sum in zip(entries, pair_sums, strict=True):
                        total = simd.sum_lanes(pair_sum) + entry.broadcast_scalar()
                        entry.store_vector(simd.shuffle_lanes(total, total, [0]))
            if backward:
                _unpack_segment(segment, points, factor)
