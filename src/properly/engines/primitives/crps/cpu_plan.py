"""The compile-time parameters of the CRPS kernels, and the sizes of their scratch buffers."""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from properly.engines.cpu.plans import Layout, get_packed_row_bytes
from properly.engines.primitives.sort.cpu_plan import MAX_EXACT_SIZE, count_padded_rows

# For unweighted scores, member counts above `MAX_EXACT_SIZE` and up to `MAX_PADDED_SIZE` are padded
# to a multiple of `PADDING_MULTIPLE`, so that four member counts share one compiled kernel.
MAX_PADDED_SIZE, PADDING_MULTIPLE = 56, 4

PER_MEMBER_NAMES = ("members", "weights", "member_gradient", "weight_gradient")
"""The kernel arguments with one value per ensemble member. The others have one per forecast."""

OUTPUT_NAMES = ("score", "member_gradient", "observed_gradient", "weight_gradient")

# The number of scratch columns (one SIMD vector per ensemble member) that each kernel argument
# needs, as (count if the kernel sorts the members, count if the caller sorts them).
_SCRATCH_COLUMN_COUNTS = {
    "members": (1, 0),
    "weights": (2, 1),
    "grad_output": (4, 2),
    "weight_gradient": (2, 1),
}
# Padding for the scratch array. It avoids a power-of-two stride, which would cause cache conflicts.
_EXTRA_ROWS = 6


class LaneMode(StrEnum):
    """What the SIMD lanes hold. With `ONE_CASE` or `RANKS`, the kernel may overwrite its input."""

    CASES = "cases"  # Each SIMD lane holds one ensemble, whose members the kernel sorts.
    # Scalar code processes one ensemble at a time, whose members the caller sorts.
    ONE_CASE = "one case"
    # The SIMD lanes hold consecutive sorted members of one ensemble, and yield partial scores.
    RANKS = "ranks"


class CrpsPlan(NamedTuple):
    """The compile-time parameters of a CRPS kernel."""

    itemsize: int
    lanes: int
    lane_mode: LaneMode
    unrolled_size: int | None
    """The padded member count if loops over members are unrolled, and otherwise None."""
    layouts: tuple[tuple[str, Layout], ...]
    """The name and layout of each array argument, inputs first."""

    @property
    def is_presorted(self) -> bool:
        """Whether the caller sorts the members."""
        return self.lane_mode is not LaneMode.CASES

    @property
    def packed_operands(self) -> list[str]:
        """The names of the per-member arrays that the kernel may copy to a compact buffer.

        It does so when an array's stride would map the members to the same cache sets.
        """
        if self.unrolled_size is not None or self.is_presorted:
            return []
        return [n for n, layout in self.layouts if layout is Layout.CASES and n in PER_MEMBER_NAMES]

    @property
    def scratch_column_count(self) -> int:
        """The number of scratch columns (one SIMD vector per member) that the kernel may use.

        Allocating more raises an error during code generation.
        """
        if self.unrolled_size is not None:
            return 0
        counts = [_SCRATCH_COLUMN_COUNTS.get(name, (0, 0)) for name, _ in self.layouts]
        return sum(count[self.is_presorted] for count in counts)

    def get_scratch_shape(self, size: int) -> tuple[int, int, int]:
        """Return the scratch array's shape, (columns, rows, lanes), for `size` members."""
        row_count = size if self.is_presorted else count_padded_rows(size) + _EXTRA_ROWS
        return self.scratch_column_count, row_count, self.lanes


def get_unrolled_size(names: Collection[str], size: int) -> int | None:
    """Return the member count, possibly padded, to unroll loops to, or None not to unroll.

    `names` are the kernel's array arguments, and `size` is the actual member count.
    """
    has_weights, is_gradient = "weights" in names, "grad_output" in names
    if size <= MAX_EXACT_SIZE and not (has_weights and is_gradient):
        return size
    if size <= MAX_PADDED_SIZE and not (has_weights or is_gradient):
        return size + -size % PADDING_MULTIPLE
    return None


def estimate_workspace_bytes(names: Collection[str], size: int, vector_bytes: int) -> int:
    """Return an upper bound on a kernel's temporary memory, given its argument `names`."""
    column_count = sum(_SCRATCH_COLUMN_COUNTS.get(name, (0, 0))[0] for name in names)
    scratch_bytes = column_count * (count_padded_rows(size) + _EXTRA_ROWS) * vector_bytes
    buffer_count = sum(name in PER_MEMBER_NAMES for name in names)
    return scratch_bytes + buffer_count * size * get_packed_row_bytes(size)
