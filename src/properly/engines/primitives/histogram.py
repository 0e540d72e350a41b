"""Counts floats in equal-width bins, in one pass over a NumPy array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import Array, Namespace
from properly.arrays.shapes import split_into_chunks
from properly.engines import dispatch
from properly.engines.cpu import launch_cache
from properly.engines.cpu.plans import KernelSource, load_source
from properly.engines.cpu.threads import get_num_threads, run_tasks
from properly.engines.policy import select_engine
from properly.engines.primitive import ComputeFunction, Engine, HostArrays, HostResult, Primitive

if TYPE_CHECKING:
    from properly.engines.cpu import simd

_CHUNK_ELEMENTS = 1 << 18
_MAX_BIN_COUNT = 1 << 24  # The kernel holds bin indices in floats; float32 is exact up to this.


class HistogramPlan(NamedTuple):
    """The compile-time parameters of the kernel."""

    itemsize: int
    has_extrema: bool
    lanes: int = 1


@load_source.register
def _load_source(plan: HistogramPlan) -> KernelSource:
    outputs = ["counts", "extrema"] if plan.has_extrema else ["counts"]
    return KernelSource(_emit_histogram, ["values"], outputs)


def _emit_histogram(
    values: "simd.Array", counts: "simd.Array", extrema: "simd.Array | None" = None
) -> None:
    """Generate a kernel that increments `counts` at the bin of each of `values`.

    `counts` is an int64 array viewed as floats. `extrema`, if given, holds (min, max) per bin.
    """
    from properly.engines.cpu import simd

    itemsize = simd.get_target().itemsize
    last_bin = simd.from_index(counts.shape[2] * itemsize // 8 - 1)
    for position in simd.loop_range(0, values.shape[2]):
        value = abs((values.address + position * itemsize).load_vector())
        scaled = value if extrema is None else value * last_bin
        bin_index = simd.extract_index(simd.minimum(scaled, last_bin), 0)
        (counts.address + bin_index * 8).increment_counter()
        if extrema is not None:
            # Non-negative floats have the same order as their bits. Integer min and max have lower
            # latency, which matters when consecutive values update the same bin.
            for side, combine in enumerate([simd.minimum, simd.maximum]):
                address = extrema.address + (2 * bin_index + side) * itemsize
                address.store_vector(
                    combine(simd.to_bits(value), simd.to_bits(address.load_vector()))
                )


@dataclass(frozen=True)
class Histogram(Primitive):
    """Counts a 1-D NumPy array's values by integer part, clipped to at most `bin_count`."""

    bin_count: int
    has_extrema: bool = False
    """Whether to bin `values * bin_count`, and also return each bin's minimum and maximum.

    Only the compiled kernel supports this option; `compute_reference` ignores it.
    """

    core_ndims = (1,)
    is_auxiliary = True
    supports_chunking = False

    @override
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        indices = np.fmin(operands[0], self.bin_count).astype(np.intp)
        return [np.bincount(indices, minlength=self.bin_count + 1)]

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        is_supported = engine == "numba" and operands[0].dtype in (np.float32, np.float64)
        return None if is_supported else super().get_unsupported_reason(engine, operands)

    def _reduce_chunks(
        self, process: Callable[[HostArrays], Sequence[NDArray[np.number]]], operands: HostArrays
    ) -> HostResult:
        """Run `process` on chunks of the values in parallel, and merge the outputs."""
        [values], max_elements = operands, max(_CHUNK_ELEMENTS, 16 * self.bin_count)
        if values.size <= max_elements:
            return process(operands), True
        parts = [values[chunk] for chunk in split_into_chunks(values.shape, max_elements)]
        totals: list[NDArray[np.number]] = []

        def merge_outputs(outputs: Sequence[NDArray[np.number]]) -> None:
            ufuncs = np.add, np.minimum, np.maximum
            for combine, total, output in zip(ufuncs, totals, outputs, strict=False):
                combine(total, output, out=total)
            totals[:] = totals or outputs

        run_tasks(lambda i: process([parts[i]]), len(parts), get_num_threads(), merge_outputs)
        return totals, True

    def _run_kernel(self, operands: HostArrays) -> list[NDArray[np.number]]:
        [values], counts = operands, np.zeros(self.bin_count + 1, np.int64)
        arrays = values[None, None], counts.view(values.dtype)[None, None]
        kernel = launch_cache.get_kernel(HistogramPlan(values.itemsize, self.has_extrema))
        if not self.has_extrema:
            kernel(arrays)
            return [counts]
        extrema = np.zeros((1, self.bin_count + 1, 2), values.dtype)
        extrema[..., 0] = 1
        kernel((*arrays, extrema))
        return [counts, *extrema[0].T]

    @override
    def compute_with_numpy(self, operands: HostArrays) -> HostResult:
        return self._reduce_chunks(partial(self.compute_reference, np), operands)

    @override
    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        launch_cache.check_kernel_arguments(0 <= self.bin_count <= _MAX_BIN_COUNT)
        return partial(self._reduce_chunks, self._run_kernel)


def count_bins(values: NDArray[np.floating], bin_count: int) -> NDArray[np.int64]:
    """Count the `values` equal to 0, 1, ..., `bin_count - 1`. A last bin counts the rest, and NaN.

    `values` must be non-negative integers or NaN, and `bin_count` at most 2**24.
    """
    return dispatch.run_primitive(Histogram(bin_count), np, [values.ravel("K")])[0]  # type: ignore[no-any-return]


def compute_bin_statistics(
    values: NDArray[np.floating], bin_count: int
) -> Sequence[NDArray[np.number]] | None:
    """Return each bin's count, minimum and maximum, for `bin_count` bins on [0, 1) and one for 1.

    `bin_count` must be a power of two. Return None if the compiled kernel is not selected for this
    input, in which case the caller should sort `values` instead.
    """
    primitive, operands = Histogram(bin_count, has_extrema=True), [values.ravel("K")]
    if select_engine(primitive, operands, "host")[0] == "reference":
        return None
    return launch_cache.run_cpu_kernel(primitive, operands)[0]
