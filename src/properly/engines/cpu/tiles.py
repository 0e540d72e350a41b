"""Loading, storing and iterating over tiles of (outer, case, member) arrays.

A case is one ensemble, and a *tile* is a group of consecutive cases, one per SIMD lane. *Row* r of
a tile is the vector that holds member r of each case. To keep every access in bounds, the last tile
overlaps the previous one, so the case axis must be at least as long as a vector.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol, override

from properly.engines.cpu import simd
from properly.engines.cpu.plans import Layout
from properly.engines.cpu.simd import Address, Index, Operand, Value

_SHUFFLE_BYTES = 16  # SIMD shuffles are fastest within a 128-bit part of a register.
_CACHE_LINE_BYTES, _CACHE_LINE_COUNT = 64, 4096
_MAX_PREFETCHED_CASE_BYTES = 1 << 17
# Prefetch distances: in ensemble members, tiles (groups of one ensemble per SIMD vector element),
# cache lines and bytes. `_PREFETCH_BYTES` is added to `_PREFETCH_TILES`, because a few small tiles
# take less time to process than a cache miss.
_PREFETCH_ROWS, _PREFETCH_TILES, _PREFETCH_LINES, _PREFETCH_BYTES = 4, 2, 3, 4096


class Rows(Protocol):
    """A mutable sequence of SIMD vectors.

    It is a list if all indices are compile-time constants, and otherwise a `ScratchRows` in memory.
    """

    def __getitem__(self, row: Index, /) -> Value: ...
    def __setitem__(self, row: Index, values: Value, /) -> None: ...


class ScratchRows:
    """An array of SIMD vectors, stored contiguously from `address`."""

    def __init__(self, address: Address) -> None:
        self.address = address

    def __getitem__(self, row: Index) -> Value:
        return (self.address + row * simd.get_target().vector_bytes).load_vector()

    def __setitem__(self, row: Index, values: Value) -> None:
        (self.address + row * simd.get_target().vector_bytes).store_vector(values)

    def scatter_lanes(self, rows: Value, values: Value) -> None:
        """Set `self[rows[i]][i] = values[i]`, for each element i of the vectors."""
        target = simd.get_target()
        for lane in range(target.lanes):
            offset = simd.extract_index(rows, lane) * target.vector_bytes + lane * target.itemsize
            (self.address + offset).store_vector(simd.shuffle_lanes(values, values, [lane]))


def _transpose_blocks(vectors: list[Value]) -> list[Value]:
    """Transpose each n-by-n block of the matrix whose rows are `vectors`, for n = len(vectors)."""
    side, half = len(vectors), len(vectors) // 2
    lanes = simd.get_target().lanes
    interleavings = [
        [lane // side * side + lane % side // 2 + start + lane % 2 * lanes for lane in range(lanes)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [
            simd.shuffle_lanes(vectors[row], vectors[row + half], indices)
            for row in range(half)
            for indices in interleavings
        ]
    return vectors


def _concatenate_vectors(vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        indices = range(2 * vectors[0].node.type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [simd.shuffle_lanes(first, second, indices) for first, second in pairs]
    return vectors[0]


class TileView:
    """Reads and writes consecutive ensembles (cases), one per element (lane) of a SIMD vector.

    Row r is the vector that holds member r of each ensemble. `strides` is (ensemble stride, member
    stride), in bytes.
    """

    def __init__(self, address: Address, layout: Layout, strides: Sequence[Index]) -> None:
        itemsize = simd.get_target().itemsize
        self.address, self._layout = address, layout
        self._case_stride = itemsize if layout is Layout.CASES else strides[0]
        self._member_stride = itemsize if layout is Layout.MEMBERS else strides[1]

    def get_address(self, row: Index, lane: int = 0) -> Address:
        """Return the address of member `row` of this view's ensemble number `lane`."""
        return self.address + row * self._member_stride + lane * self._case_stride

    def prefetch_next_cases(self, first: Index, count: int) -> None:
        """Prefetch `count` vectors from the ensembles after this view, if members are contiguous.

        `first` is an offset in vectors. The hardware would prefetch this memory too late.
        """
        if self._layout is Layout.MEMBERS:
            target = simd.get_target()
            later_tile = self.get_address(0, _PREFETCH_TILES * target.lanes)
            start = later_tile + first * target.vector_bytes + _PREFETCH_BYTES
            for offset in range(0, count * target.vector_bytes, _CACHE_LINE_BYTES):
                (start + offset).prefetch_line()

    def _split_rows(self, count: int) -> tuple[int, list[int]]:
        """Cover `count` members with equal, possibly overlapping segments: (length, starts).

        If members are contiguous, a segment is read with one load per ensemble and then transposed.
        In other layouts a segment is one member.
        """
        length = 1
        if self._layout is Layout.MEMBERS:
            target = simd.get_target()
            max_length = min(_SHUFFLE_BYTES // target.itemsize, target.lanes)
            length = min(max_length, 1 << (count.bit_length() - 1))
        return length, [min(start, count - length) for start in range(0, count, length)]

    def _read_segment(self, row: Index, length: int) -> list[Value]:
        if self._layout is Layout.CASES:
            return [self.get_address(row).load_vector()]
        if self._layout is Layout.SHARED:
            return [self.get_address(row).broadcast_scalar()]
        lanes = simd.get_target().lanes
        parts = [self.get_address(row, lane).load_vector(length) for lane in range(lanes)]
        return _transpose_blocks([_concatenate_vectors(parts[i::length]) for i in range(length)])

    def _write_segment(self, row: Index, rows: list[Value]) -> None:
        if self._layout is Layout.CASES:
            self.get_address(row).store_vector(rows[0])
        elif self._layout is Layout.SHARED:
            self.get_address(row).store_vector(simd.shuffle_lanes(rows[0], rows[0], [0]))
        else:
            vectors, length = _transpose_blocks(rows), len(rows)
            for lane in range(simd.get_target().lanes):
                source, start = vectors[lane % length], lane - lane % length
                indices = range(start, start + length)
                self.get_address(row, lane).store_vector(
                    simd.shuffle_lanes(source, source, indices)
                )

    def read_rows(self, first: Index, count: int) -> list[Value]:
        """Load members `first` to `first + count - 1`, each as a vector over the ensembles."""
        rows: list[Value] = []
        length, starts = self._split_rows(count)
        for start in starts:
            rows[start:] = self._read_segment(first + start, length)
        return rows

    def write_rows(self, first: Index, rows: list[Value]) -> None:
        """Store the vector `rows[i]` as member `first + i` of the ensembles, for each i."""
        length, starts = self._split_rows(len(rows))
        for start in starts:
            self._write_segment(first + start, rows[start : start + length])


class _PrefetchingTileView(TileView):
    """A `TileView` that prefetches `_PREFETCH_LINES` cache lines ahead of each load and store.

    Each ensemble member is a separate memory stream, and the hardware cannot track that many
    streams.
    """

    @override
    def _read_segment(self, row: Index, length: int) -> list[Value]:
        (self.get_address(row) + _PREFETCH_LINES * _CACHE_LINE_BYTES).prefetch_line()
        return super()._read_segment(row, length)

    @override
    def _write_segment(self, row: Index, rows: list[Value]) -> None:
        (self.get_address(row) + _PREFETCH_LINES * _CACHE_LINE_BYTES).prefetch_line()
        super()._write_segment(row, rows)


class CaseView:
    """Reads and writes one ensemble as SIMD vectors of consecutive members.

    It replaces `TileView` if there are too few ensembles to fill a vector, or very many members.
    """

    def __init__(
        self, address: Address, layout: Layout, strides: Sequence[Value], member_count: Value
    ) -> None:
        itemsize = simd.get_target().itemsize
        self._address, self._layout = address, layout
        self._stride = itemsize if layout is Layout.CASES else strides[1]
        fits_cache = member_count < _MAX_PREFETCHED_CASE_BYTES // itemsize
        self._prefetch_offset = simd.where(fits_cache, strides[0], 0)

    def _iterate_row_views(self, first: Index, count: int) -> Iterator[TileView]:
        for offset in range(count):
            start = self._address + (first + offset * simd.get_target().lanes) * self._stride
            yield TileView(start, self._layout, (self._stride, 0))

    def prefetch_next_cases(self, first: Index, count: int) -> None:
        """Prefetch `count` vectors of the next ensemble, starting at member `first`."""
        if self._layout is Layout.CASES and simd.get_target().lanes > 1:
            for offset in range(0, count * simd.get_target().vector_bytes, _CACHE_LINE_BYTES):
                address = self._address + first * self._stride + self._prefetch_offset + offset
                address.prefetch_line()

    def read_rows(self, first: Index, count: int) -> list[Value]:
        """Load `count` consecutive vectors, starting at member `first`."""
        return [view.read_rows(0, 1)[0] for view in self._iterate_row_views(first, count)]

    def write_rows(self, first: Index, rows: list[Value]) -> None:
        """Store the vectors in `rows` consecutively, starting at member `first`."""
        for view, values in zip(self._iterate_row_views(first, len(rows)), rows, strict=True):
            view.write_rows(0, [values])


def iterate_cases(
    arrays: dict[str, simd.Array], layouts: dict[str, Layout], per_member_names: Collection[str]
) -> Iterator[dict[str, TileView | CaseView]]:
    """Emit a loop over single ensembles, yielding a view of each array named in `layouts`.

    An array not in `per_member_names` has one value per ensemble, which is read as a constant
    vector.
    """
    outer_count, case_count, _ = next(iter(arrays.values())).shape

    def get_view(name: str, outer: Value, case: Value) -> TileView | CaseView:
        address, shape, strides = arrays[name]
        address = address + outer * strides[0] + case * strides[1]
        if name in per_member_names:
            return CaseView(address, layouts[name], strides[1:], shape[2])
        return TileView(address, Layout.SHARED, (0, 0))

    for outer in simd.loop_range(0, outer_count):
        for case in simd.loop_range(0, case_count):
            yield {name: get_view(name, outer, case) for name in layouts}


def _has_cache_conflicts(array: simd.Array) -> Value:
    """Return whether the elements along axis 2 of `array` would evict each other from the cache.

    With a stride that is a multiple of 2**k cache lines, only 1 / 2**k of the cache sets are used.
    """
    lines = (array.strides[2] + _CACHE_LINE_BYTES // 2) // _CACHE_LINE_BYTES | _CACHE_LINE_COUNT
    return (lines & -lines) * array.shape[2] > _CACHE_LINE_COUNT


def iterate_tiles(
    arrays: dict[str, simd.Array],
    layouts: dict[str, Layout],
    outputs: Collection[str],
    packed_operands: Sequence[str],
    packing_buffers: simd.Array,
) -> Iterator[dict[str, TileView]]:
    """Emit a loop over tiles, yielding a view of each array named in `layouts`.

    A tile is a group of consecutive ensembles, one per element of a SIMD vector. If the member
    stride of an array in `packed_operands` causes cache conflicts at run time, the array is copied
    through `packing_buffers`, several tiles at a time.
    """
    lanes, vector_bytes = simd.get_target().lanes, simd.get_target().vector_bytes
    outer_count, case_count, _ = next(iter(arrays.values())).shape
    is_packed = {name: _has_cache_conflicts(arrays[name]) for name in packed_operands}

    def get_array_view(name: str, outer: Value, case: Value) -> TileView:
        address, _, strides = arrays[name]
        start = address + outer * strides[0] + case * strides[1]
        return TileView(start, layouts[name], strides[1:])

    def get_buffer_view(name: str, tile: Value) -> TileView:
        address, _, strides = packing_buffers
        offset = packed_operands.index(name) * strides[0] + tile * strides[1]
        return TileView(address + offset, Layout.CASES, (0, vector_bytes))

    def select_view(name: str, outer: Value, tile: Value, case: Value) -> TileView:
        view = get_array_view(name, outer, case)
        if name not in packed_operands:
            return view
        address = view.address.replace_if(is_packed[name], get_buffer_view(name, tile).address)
        stride = simd.where(is_packed[name], vector_bytes, arrays[name].strides[2])
        return _PrefetchingTileView(address, Layout.CASES, (0, stride))

    def iterate_tile_starts(first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        for tile in simd.loop_range(0, (stop - first + (lanes - 1)) // lanes):
            yield tile, simd.minimum(first + tile * lanes, case_count - lanes)

    def copy_tiles(names: list[str], outer: Value, first: Value, stop: Value) -> None:
        for name in names:
            for row in simd.loop_range(0, simd.where(is_packed[name], arrays[name].shape[2], 0)):
                for tile, case in iterate_tile_starts(first, stop):
                    array, buffer = get_array_view(name, outer, case), get_buffer_view(name, tile)
                    array.get_address(row + _PREFETCH_ROWS).prefetch_line()
                    source, destination = (buffer, array) if name in outputs else (array, buffer)
                    destination.write_rows(row, source.read_rows(row, 1))

    batch_size = packing_buffers.shape[1] * lanes if packed_operands else case_count
    for outer in simd.loop_range(0, outer_count):
        for first in simd.loop_range(0, case_count, batch_size):
            stop = simd.minimum(first + batch_size, case_count)
            copy_tiles([n for n in packed_operands if n not in outputs], outer, first, stop)
            for tile, case in iterate_tile_starts(first, stop):
                yield {name: select_view(name, outer, tile, case) for name in layouts}
            copy_tiles([n for n in packed_operands if n in outputs], outer, first, stop)


class CompensatedSum:
    """A running sum whose rounding error does not grow with the number of terms.

    Pass the sum to `iterate_rows` or `iterate_row_groups`, which unroll a loop into groups of
    iterations and call `finish_group` after each group. Terms are added directly within a group,
    and with Kahan compensation between groups. `exact=True` skips the compensation, for integer
    terms.
    """

    def __init__(self, *, exact: bool = False, start: Operand = 0) -> None:
        self._exact = exact
        self._total = simd.Variable(simd.as_vector(start))
        self._compensation = simd.Variable(simd.as_vector(0))
        self._group_sum: Operand = 0

    def add_term(self, term: Operand) -> None:
        """Add `term` to the sum."""
        self._group_sum = self._group_sum + term

    @property
    def value(self) -> Value:
        """The sum of the terms added so far."""
        return self._total.value + (self._compensation.value + self._group_sum)

    def finish_group(self, *, compensate: bool) -> None:
        """Move the terms added since the last call into variables that persist across iterations.

        With `compensate`, perform one step of Kahan summation. Otherwise keep the terms in the
        compensation variable. An exact sum always adds them directly to the total.
        """
        total, increment = self._total.value, self._compensation.value + self._group_sum
        self._group_sum = 0
        if self._exact:
            self._total.value = total + increment
        elif compensate:
            self._total.value = total + increment
            self._compensation.value = increment - (self._total.value - total)
        else:
            self._compensation.value = increment


def iterate_row_groups(
    row_count: Index,
    *sums: CompensatedSum,
    group_size: int = 8,
    max_grouped_rows: Value | None = None,
) -> Iterator[tuple[Index, int]]:
    """Emit loops over `range(row_count)` in groups, yielding each group's (start, length).

    If `row_count` is a Python integer, all indices form one group. Otherwise one loop covers groups
    of `group_size` within the first `max_grouped_rows` indices, and a second loop covers the
    remaining indices one at a time. `finish_group` is called on each of `sums` after every run-time
    group.
    """
    if isinstance(row_count, int):
        yield 0, row_count
        return
    split = (row_count if max_grouped_rows is None else max_grouped_rows) // group_size * group_size
    loops = (0, split, group_size), (split, row_count, 1)
    for start, stop, count in loops if group_size > 1 else loops[:1]:
        for first in simd.loop_range(start, stop, count):
            yield first, count
            for total in sums:
                total.finish_group(compensate=count > 1)


def iterate_rows(row_count: Index, *sums: CompensatedSum) -> Iterator[Index]:
    """Emit a partly unrolled loop over `range(row_count)`, whose body may add to `sums`."""
    for first, count in iterate_row_groups(row_count, *sums):
        for offset in range(count):
            yield first + offset


def iterate_rows_reversed(row_count: Index, *sums: CompensatedSum) -> Iterator[Index]:
    """Like `iterate_rows`, but yield the indices from `row_count - 1` down to 0."""
    for row in iterate_rows(row_count, *sums):
        yield row_count - 1 - row
