"""Sorting networks, and the code generators of the sort and selection kernels.

Row i is a SIMD vector that holds member i of several ensembles. A sorting network has no
data-dependent branches, so it sorts all those ensembles at once. Blocks of rows are sorted in
registers, and then combined by bitonic merges, with three merge levels per pass over memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from properly.engines.cpu import simd, tiles
from properly.engines.cpu.simd import Index, Value
from properly.engines.cpu.tiles import Rows, ScratchRows, iterate_row_groups, iterate_tiles
from properly.engines.primitives.sort.cpu_plan import BLOCK_ROWS, SortPlan

type Comparator = tuple[int, int]
"""A sorting network's compare-and-swap of rows (low, high). Row `low` gets the smaller value."""

# A merge pass of 3 levels accesses 2**3 rows at once. More rows could overflow one set of an 8-way
# associative cache.
_LEVELS_PER_PASS = 3


def generate_sorting_network(size: int) -> Iterator[Comparator]:
    """Yield the comparators of Batcher's odd-even merge sort for `size` rows.

    The order is depth-first, so that consecutive comparators reuse rows that are in registers.
    """

    def merge_rows(rows: range) -> Iterator[Comparator]:
        if len(rows) == 2:
            yield rows[0], rows[1]
        else:
            yield from merge_rows(rows[::2])
            yield from merge_rows(rows[1::2])
            yield from zip(rows[1:-1:2], rows[2::2], strict=True)

    def sort_rows(rows: range) -> Iterator[Comparator]:
        if len(rows) > 1:
            yield from sort_rows(rows[: len(rows) // 2])
            yield from sort_rows(rows[len(rows) // 2 :])
            yield from merge_rows(rows)

    padded_network = sort_rows(range(1 << (size - 1).bit_length()))
    return ((low, high) for low, high in padded_network if high < size)


def generate_bitonic_network(rows: range, *, mirrored: bool = False) -> Iterator[Comparator]:
    """Yield comparators that sort a bitonic sequence or, if `mirrored`, merge two sorted halves."""
    if len(rows) > 1:
        low, high = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        yield from zip(low, high[::-1] if mirrored else high, strict=True)
        yield from generate_bitonic_network(low)
        yield from generate_bitonic_network(high)


def _apply_network(
    network: Iterable[Comparator], columns: Sequence[Rows], rows: Sequence[Index]
) -> None:
    """Emit the compare-and-swaps of `network`, whose pairs are indices into `rows`.

    `columns[0]` holds the sort keys. The other `columns` get the same swaps as the keys.
    """
    registers = [[column[row] for row in rows] for column in columns]
    keys, *payloads = registers
    for low, high in network:
        swap = keys[high] < keys[low]
        for payload in payloads:
            a, b = payload[low], payload[high]
            payload[low], payload[high] = simd.where(swap, b, a), simd.where(swap, a, b)
        a, b = keys[low], keys[high]
        keys[low], keys[high] = simd.minimum(b, a), simd.maximum(a, b)
    for column, vectors in zip(columns, registers, strict=True):
        for row, values in zip(rows, vectors, strict=True):
            column[row] = values


def _sort_blocks(columns: Sequence[Rows], start: Index, stop: Value, *, bitonic: bool) -> None:
    """Emit code that sorts rows `start` to `stop` in independent blocks of `BLOCK_ROWS` rows.

    If `bitonic`, each block is already a bitonic sequence, and needs only a merge. A short last
    block uses a network of half or a quarter of the size.
    """

    def sort_block(first: Value, size: int) -> None:
        rows = range(size)
        network = generate_bitonic_network(rows) if bitonic else generate_sorting_network(size)
        _apply_network(network, columns, [first + row for row in rows])

    for first in simd.loop_range(start, stop, BLOCK_ROWS):
        remaining = stop - first
        with simd.when(remaining > BLOCK_ROWS // 2):
            sort_block(first, BLOCK_ROWS)
        with simd.when((remaining <= BLOCK_ROWS // 2) & (remaining > BLOCK_ROWS // 4)):
            sort_block(first, BLOCK_ROWS // 2)
        with simd.when(remaining <= BLOCK_ROWS // 4):
            sort_block(first, BLOCK_ROWS // 4)


def _emit_merge_pass(
    columns: Sequence[Rows], first: Value, span: Value, levels: int, *, mirrored: bool
) -> None:
    """Emit the first `levels` levels of a bitonic merge of the `span` rows from row `first`."""
    part_count, stride = 1 << levels, span >> levels
    for offset in simd.loop_range(0, stride):
        upper_offset = stride - 1 - offset if mirrored else offset
        rows = [
            first + part * stride + (offset if part < part_count // 2 else upper_offset)
            for part in range(part_count)
        ]
        network = generate_bitonic_network(range(part_count), mirrored=mirrored)
        _apply_network(network, columns, rows)


def emit_sort(columns: Sequence[Rows], size: Index) -> None:
    """Emit code that sorts the first `size` rows of `columns` by the keys in `columns[0]`.

    Each row is a SIMD vector, and each vector element (lane) is sorted independently. A lane with a
    NaN key keeps a NaN, but its order is unspecified. If `size` is a run-time value, `pad_keys`
    must first pad `columns[0]` with +inf to a power of two. Larger values move only to higher rows,
    so the padding never moves, and blocks that hold only padding are skipped.
    """
    if isinstance(size, int):
        _apply_network(generate_sorting_network(size), columns, range(size))
        return
    _sort_blocks(columns, 0, size, bitonic=False)
    run_length = simd.Variable(simd.as_index(BLOCK_ROWS))
    first_levels = simd.Variable(simd.as_index(1))
    with simd.loop_while(lambda: run_length.value < size):
        merged_length = 2 * run_length.value
        for start in simd.loop_range(0, size - run_length.value, merged_length):
            stop = simd.minimum(start + merged_length, size)
            # The first pass does 1 to 3 merge levels, so that each later pass does exactly 3.
            for levels in range(1, _LEVELS_PER_PASS + 1):
                with simd.when(first_levels.value.equals(levels)):
                    _emit_merge_pass(columns, start, merged_length, levels, mirrored=True)
            span = simd.Variable(merged_length >> first_levels.value)
            with simd.loop_while(lambda span=span: span.value > BLOCK_ROWS):  # type: ignore[misc]
                for first in simd.loop_range(start, stop, span.value):
                    _emit_merge_pass(columns, first, span.value, _LEVELS_PER_PASS, mirrored=False)
                span.value >>= _LEVELS_PER_PASS
            _sort_blocks(columns, start, stop, bitonic=True)
        run_length.value = merged_length
        can_grow = first_levels.value < _LEVELS_PER_PASS
        first_levels.value = simd.where(can_grow, first_levels.value + 1, 1)


def pad_keys(keys: Rows, start: Index, stop: Index) -> None:
    """Fill rows `start` to `stop` of `keys` with +inf."""
    for row in simd.loop_range(start, stop):
        keys[row] = simd.as_vector(math.inf)


def emit_sort_kernel(
    plan: SortPlan, scratch: simd.Array, packing_buffers: simd.Array, **arrays: simd.Array
) -> None:
    """Emit the kernel that sorts `arrays["members"]` along axis 2 into `arrays["sorted"]`.

    NaN is replaced by +inf for the sort, and then restored at the end of each ensemble.
    """
    size: Index = plan.unrolled_size or arrays["members"].shape[2]
    if isinstance(size, int):
        keys = cast("Rows", [None] * size)
    else:
        pad_keys(keys := ScratchRows(scratch.address), size, scratch.shape[1])
    layouts = dict(plan.layouts)
    for tile in iterate_tiles(arrays, layouts, ["sorted"], plan.packed_operands, packing_buffers):
        valid_count = tiles.CompensatedSum(exact=True)
        for first, count in iterate_row_groups(size, valid_count):
            for offset, value in enumerate(tile["members"].read_rows(first, count)):
                keys[first + offset] = simd.where(simd.isnan(value), math.inf, value)
                valid_count.add_term(simd.where(simd.isnan(value), 0, 1))
        emit_sort([keys], size)
        for first, count in iterate_row_groups(size):
            remaining = valid_count.value - simd.from_index(first)
            rows = [simd.where(remaining > i, keys[first + i], math.nan) for i in range(count)]
            tile["sorted"].write_rows(first, rows)


def emit_selection_kernel(
    plan: SortPlan,
    ranks: simd.Array,
    scratch: simd.Array,
    packing_buffers: simd.Array,
    **arrays: simd.Array,
) -> None:
    """Emit the kernel that stores `sort(arrays["members"])[..., ranks[i]]` in output array i.

    `plan.layouts[1:]` names the outputs. They are NaN for an ensemble that has a NaN member.
    """
    size, keys = arrays["members"].shape[2], ScratchRows(scratch.address)
    output_rows = {
        name: simd.extract_index((ranks.address + index * plan.itemsize).broadcast_scalar(), 0)
        for index, (name, _) in enumerate(plan.layouts[1:])
    }
    pad_keys(keys, size, scratch.shape[1])
    layouts = dict(plan.layouts)
    for tile in iterate_tiles(arrays, layouts, output_rows, plan.packed_operands, packing_buffers):
        has_nan = simd.Variable(simd.isnan(simd.as_vector(0)))
        for first, count in iterate_row_groups(size, group_size=4):
            tile["members"].prefetch_next_cases(first, count)
            for offset, values in enumerate(tile["members"].read_rows(first, count)):
                keys[first + offset] = values
                has_nan.value |= simd.isnan(values)
        emit_sort([keys], size)
        for name, row in output_rows.items():
            tile[name].write_rows(0, [simd.where(has_nan.value, math.nan, keys[row])])
