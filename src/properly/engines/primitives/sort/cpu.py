"""Sorts each ensemble's members on the CPU, or selects their order statistics.

Small ensembles use a compiled sorting network, one ensemble per SIMD lane. Large ones use NumPy.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import allocate_aligned_array
from properly.engines.cpu import launch_cache, plans
from properly.engines.cpu.scheduler import Arrays, ChunkWorker, prepare_chunked_launch
from properly.engines.primitive import ComputeFunction, HostArrays, HostResult, Launch
from properly.engines.primitives.sort import cpu_numpy
from properly.engines.primitives.sort.cpu_plan import MAX_EXACT_SIZE, SortPlan, count_padded_rows

# If the kernel needs more scratch memory than this, NumPy finds order statistics faster.
_MAX_TILE_BYTES = 1 << 20
_MAX_NETWORK_SORT_MEMBERS = 4096  # NumPy is faster at a full sort of more members.
_MIN_PARTITION_MEMBERS = 1 << 12  # With fewer members, NumPy sorts faster than it partitions.


@plans.load_source.register
def _load_source(plan: SortPlan) -> plans.KernelSource:
    from properly.engines.primitives.sort import cpu_kernel

    outputs = [*(name for name, _ in plan.layouts[1:]), "scratch", "packing_buffers"]
    emit = cpu_kernel.emit_selection_kernel if plan.is_selection else cpu_kernel.emit_sort_kernel
    inputs = ["ranks", "members"] if plan.is_selection else ["members"]
    return plans.KernelSource(partial(emit, plan), inputs, outputs)


def prepare_kernel_launch(chunk: Arrays, ranks: tuple[int, ...] | None) -> Launch:
    """Return a function that selects the order statistics `ranks`, or sorts if `ranks` is None.

    `chunk` holds arrays with axes (outer batch, forecast, member): the input "members", and the
    outputs "sorted" or "rank_0", "rank_1", ...
    """
    members = chunk["members"]
    dtype, (outer_count, case_count, size) = members.dtype, members.shape
    lanes = launch_cache.get_vector_bytes() // dtype.itemsize
    outputs = ["sorted"] if ranks is None else [f"rank_{index}" for index in range(len(ranks))]
    output_shape = outer_count, case_count, size if ranks is None else 1
    launch_cache.check_kernel_arguments(
        case_count >= lanes
        and all(0 <= rank < size for rank in ranks or ())
        and all((chunk[name].shape, chunk[name].dtype) == (output_shape, dtype) for name in outputs)
    )
    layouts = {name: plans.get_layout(chunk[name]) for name in ("members", *outputs)}
    unrolled_size = size if ranks is None and size <= MAX_EXACT_SIZE else None
    plan = SortPlan(dtype.itemsize, lanes, unrolled_size, tuple(layouts.items()))
    constants = () if ranks is None else (np.array([[ranks]], dtype),)
    get_arguments = launch_cache.make_argument_getter(chunk, layouts)
    buffers = plans.get_packing_buffer_shape(len(plan.packed_operands), size, dtype.itemsize, lanes)
    pool = launch_cache.get_workspace_pool(dtype, (1, count_padded_rows(size), lanes), buffers)

    def launch_kernel(arrays: Sequence[NDArray[np.floating]]) -> None:
        workspace = pool.acquire_buffers()
        launch_cache.get_kernel(plan)((*constants, *get_arguments(arrays), *workspace))
        pool.release_buffers(workspace)

    return launch_kernel


def _make_kernel_worker(size: int, itemsize: int, ranks: tuple[int, ...] | None) -> ChunkWorker:
    vector_bytes = launch_cache.get_vector_bytes()
    packing_bytes = (2 if ranks is None else 1) * size * plans.get_packed_row_bytes(size)
    return ChunkWorker(
        launch_cache.CachedLauncher(prepare_kernel_launch, (ranks,)),
        lanes=vector_bytes // itemsize,
        case_cost=size * max(1, size.bit_length() // 3) * itemsize // 4 if ranks is None else size,
        workspace_bytes=count_padded_rows(size) * vector_bytes + packing_bytes,
    )


def _sort_with_numpy(chunk: Arrays) -> None:
    chunk["sorted"][...] = chunk["members"]
    chunk["sorted"].sort()


def prepare_sort(members: NDArray[np.floating]) -> ComputeFunction:
    """Return a function that sorts a copy of float arrays like `members`, with NaN last."""
    shape, size = members.shape[:-1], members.shape[-1]
    lanes = launch_cache.get_vector_bytes() // members.itemsize
    order: Literal["C", "K"]
    if math.prod(shape) >= lanes and size <= _MAX_NETWORK_SORT_MEMBERS:
        order, worker = "K", _make_kernel_worker(size, members.itemsize, None)
    else:
        order, worker = "C", ChunkWorker(_sort_with_numpy, copy_count=1)
    arrays = {"members": members, "sorted": np.empty_like(members, order=order)}
    launch = prepare_chunked_launch(arrays, ["sorted"], shape, members.dtype, worker)

    def sort_copy(operands: HostArrays) -> HostResult:
        values = np.asarray(operands[0])
        result = np.empty_like(values, order=order)
        launch([values, result])
        return [result], True

    return sort_copy


def _prepare_selection(arrays: Arrays, ranks: tuple[int, ...]) -> Launch:
    members, vector_bytes = arrays["members"], launch_cache.get_vector_bytes()
    shape, size = members.shape[:-1], members.shape[-1]
    fills_tile = math.prod(shape) >= vector_bytes // members.itemsize
    if fills_tile and size * vector_bytes <= _MAX_TILE_BYTES:
        worker = _make_kernel_worker(size, members.itemsize, ranks)
    else:
        worker = ChunkWorker(partial(cpu_numpy.select_ranks, ranks), copy_count=1)
    return prepare_chunked_launch(arrays, [*arrays][1:], shape, members.dtype, worker)


def should_use_selection(members: NDArray[np.floating]) -> bool:
    """Return whether `select_ranks` beats a sort: ensembles are large or fill all SIMD lanes."""
    size: int = members.shape[-1]
    return (
        size >= _MIN_PARTITION_MEMBERS or members.nbytes >= size * launch_cache.get_vector_bytes()
    )


def select_ranks(
    members: NDArray[np.floating], ranks: tuple[int, ...]
) -> list[NDArray[np.floating]]:
    """Return `np.sort(members)[..., rank]` for each rank, with NaN for cases that contain NaN."""
    results = [allocate_aligned_array(members.shape[:-1], members.dtype) for _ in ranks]
    outputs = {f"rank_{index}": result[..., None] for index, result in enumerate(results)}
    launch_cache.CachedLauncher(_prepare_selection, (ranks,))({"members": members} | outputs)
    return results
