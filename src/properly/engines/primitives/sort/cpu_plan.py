"""The compile-time parameters of the sort and selection kernels."""

from typing import NamedTuple

from properly.engines.cpu.plans import Layout

MAX_EXACT_SIZE = 16
"""The largest member count that has its own unrolled kernel, which sorts entirely in registers."""

BLOCK_ROWS = 16
"""The number of members sorted in registers at a time, by a kernel that is not unrolled."""


class SortPlan(NamedTuple):
    """The compile-time parameters of a kernel that sorts members or selects order statistics."""

    itemsize: int
    lanes: int
    unrolled_size: int | None
    """The member count that the kernel is unrolled for, or None if it accepts any count."""
    layouts: tuple[tuple[str, Layout], ...]
    """(name, stride pattern) of the input "members", then of "sorted" or of each rank's output."""

    @property
    def is_selection(self) -> bool:
        """Whether the kernel outputs selected order statistics instead of all sorted members."""
        return self.layouts[1][0] != "sorted"

    @property
    def packed_operands(self) -> list[str]:
        """The names of the arrays that the kernel may access through a contiguous buffer.

        They have a contiguous case axis, so their large member stride can cause cache conflicts.
        """
        if self.unrolled_size is not None:
            return []
        per_member = self.layouts[:1] if self.is_selection else self.layouts
        return [name for name, layout in per_member if layout is Layout.CASES]


def count_padded_rows(member_count: int) -> int:
    """Round `member_count` up to a power of two, at least `BLOCK_ROWS`, for the bitonic merges."""
    return max(BLOCK_ROWS, 1 << (member_count - 1).bit_length())
