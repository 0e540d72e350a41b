"""Descriptions of kernels, which can be built without importing llvmlite.

A *plan* is a hashable value that holds a kernel's compile-time parameters. An *emitter* is a
function that generates the kernel's code with `simd`. An emitter's module imports its plan's
module, so the reverse import would be a cycle. Instead, the module that runs the kernel links the
two with `load_source.register`.
"""

import functools
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

type Kernel = Callable[[tuple[NDArray[Any], ...]], None]
"""A compiled kernel. It takes a tuple of 3-D float arrays of any strides: inputs, then outputs."""


class KernelPlan(Protocol):
    """The compile-time parameters of a kernel. Its `repr` is a key of the disk cache."""

    @property
    def itemsize(self) -> int:
        """The size of one float in bytes."""

    @property
    def lanes(self) -> int:
        """The number of floats in one SIMD vector."""


class KernelSource(NamedTuple):
    """The function that generates a kernel, and the names of the kernel's arrays, in order.

    `emit` receives each array as a keyword argument.
    """

    emit: Callable[..., None]
    inputs: Sequence[str]
    outputs: Sequence[str]


@functools.singledispatch
def load_source(plan: KernelPlan) -> KernelSource:
    """Return the code generator and array names of the kernel with the parameters `plan`.

    Each type of `plan` registers an implementation. That must import its code generator inside its
    body, so that llvmlite is not imported until a kernel is compiled. Generators must be defined
    under `properly.engines`, whose files are hashed to invalidate the disk cache.
    """
    raise NotImplementedError(f"no function is registered with load_source for {type(plan)}")


class Layout(StrEnum):
    """The stride pattern of a 3-D array with the axes (outer, case, member).

    A case is one forecast, and its members are its values, such as those of an ensemble.
    """

    CASES = "cases"  # The case axis is contiguous.
    MEMBERS = "members"  # The member axis is contiguous.
    SHARED = "shared"  # The case axis is broadcast: its stride is 0.
    STRIDED = "strided"


def get_layout(array: NDArray[Any], case_axis: int = 1, member_axis: int = 2) -> Layout:
    """Return which of `case_axis` and `member_axis` is contiguous or broadcast in `array`."""
    if array.strides[case_axis] == array.itemsize:
        return Layout.CASES
    if array.strides[case_axis] == 0:
        return Layout.SHARED
    return Layout.MEMBERS if array.strides[member_axis] == array.itemsize else Layout.STRIDED


def get_packed_row_bytes(member_count: int) -> int:
    """Return how many contiguous bytes `tiles.iterate_tiles` buffers for each ensemble member.

    The result is 1 kB, or less if the buffers of all `member_count` members would not fit in cache.
    """
    return min(1024, max(128 if member_count <= 4096 else 64, (128 << 10) // member_count))


def get_packing_buffer_shape(
    operand_count: int, member_count: int, itemsize: int, lanes: int
) -> tuple[int, int, int]:
    """Return the shape of the scratch array through which `tiles.iterate_tiles` copies operands.

    Its axes are (operand, tile, element), where a tile holds all members of `lanes` ensembles.
    """
    tile_count = get_packed_row_bytes(member_count) // (itemsize * lanes)
    return operand_count, tile_count, (member_count | 1) * lanes
