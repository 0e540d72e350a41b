"""Selects and launches the CPU kernels of the ensemble CRPS. A case is one forecast to score.

`arrays` maps names, such as those in `cpu_plan.py`, to inputs and outputs. If it has "grad_output",
the gradient of the loss with respect to the score, the outputs are gradients instead of "score".
A case with fewer than `min_member_count` non-missing members scores NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from properly.arrays.operands import loses_precision, to_shifted_floats
from properly.arrays.shapes import Shape
from properly.engines.cpu import launch_cache, plans, scheduler
from properly.engines.cpu.launch_cache import CachedLauncher
from properly.engines.cpu.scheduler import Arrays, ChunkWorker
from properly.engines.cpu.threads import get_num_threads, run_tasks
from properly.engines.primitive import Launch
from properly.engines.primitives.crps import cpu_plan
from properly.engines.primitives.crps.cpu_plan import OUTPUT_NAMES, PER_MEMBER_NAMES, LaneMode
from properly.engines.primitives.crps.reference import get_rank_gradients
from properly.engines.primitives.sort.cpu_numpy import argsort_rows, sort_rows

# The kernel stores one SIMD vector per ensemble member. Above this many bytes, they overflow the
# cache and NumPy's sort is faster.
_MAX_TILE_BYTES = 1 << 20
_MAX_SERIAL_COPY_MEMBERS = 1 << 20


@plans.load_source.register
def _load_source(plan: cpu_plan.CrpsPlan) -> plans.KernelSource:
    from properly.engines.primitives.crps.cpu_kernel import emit_kernel

    names = [name for name, _ in plan.layouts]
    inputs = ["options", "rank_gradients", *(name for name in names if name not in OUTPUT_NAMES)]
    outputs = [*(name for name in names if name in OUTPUT_NAMES), "scratch", "packing_buffers"]
    return plans.KernelSource(partial(emit_kernel, plan), inputs, outputs)


def build_plan(arrays: Arrays, lane_mode: LaneMode) -> cpu_plan.CrpsPlan:
    """Return the compile-time kernel parameters for `arrays`, with axes (outer, case, member)."""
    itemsize, size = arrays["members"].itemsize, arrays["members"].shape[2]
    lanes = 1 if lane_mode is LaneMode.ONE_CASE else launch_cache.get_vector_bytes() // itemsize
    names = sorted(arrays, key=OUTPUT_NAMES.__contains__)
    if lane_mode is not LaneMode.CASES:
        layouts = tuple((name, plans.Layout.CASES) for name in names)
        return cpu_plan.CrpsPlan(itemsize, lanes, lane_mode, None, layouts)
    layouts = tuple((name, plans.get_layout(arrays[name])) for name in names)
    unrolled_size = cpu_plan.get_unrolled_size(arrays, size)
    return cpu_plan.CrpsPlan(itemsize, lanes, lane_mode, unrolled_size, layouts)


def _has_valid_arguments(arrays: Arrays, plan: cpu_plan.CrpsPlan) -> bool:
    members = arrays["members"]
    outer_count, case_count, size = members.shape
    return case_count >= plan.lanes and all(
        array.shape == (outer_count, case_count, size if name in PER_MEMBER_NAMES else 1)
        and array.dtype == members.dtype
        and (not plan.is_presorted or array.swapaxes(1, 2).flags.c_contiguous)
        for name, array in arrays.items()
    )


def _prepare_kernel_launch(
    arrays: Arrays, lane_mode: LaneMode, fair: float, min_member_count: int
) -> Launch:
    """Return a function that runs the kernel on arrays with these shapes, strides and dtypes."""
    plan = build_plan(arrays, lane_mode)
    dtype, size = arrays["members"].dtype, arrays["members"].shape[2]
    launch_cache.check_kernel_arguments(_has_valid_arguments(arrays, plan))
    options, row_count = np.array([[[fair, min_member_count]]], dtype), plan.unrolled_size or size
    get_arguments = launch_cache.make_argument_getter(arrays, dict(plan.layouts))
    packed_count = len(plan.packed_operands)
    buffer_shape = plans.get_packing_buffer_shape(packed_count, size, plan.itemsize, plan.lanes)
    pool = launch_cache.get_workspace_pool(dtype, plan.get_scratch_shape(size), buffer_shape)

    def launch_kernel(arrays: Sequence[NDArray[np.generic]]) -> None:
        if plan.is_presorted:
            rank_gradients = options[..., :0]
        else:
            rank_gradients = get_rank_gradients(size, row_count, fair, dtype)[None]
        workspace = pool.acquire_buffers()
        launch_cache.get_kernel(plan)((options, rank_gradients, *get_arguments(arrays), *workspace))
        pool.release_buffers(workspace)

    return launch_kernel


def _score_sorted_members(
    chunk: Arrays, fair: float, min_member_count: int, thread_count: int
) -> None:
    """Fill `chunk["score"]` with the unweighted CRPS: sort with NumPy, then sum in a kernel."""
    members = chunk["members"]
    size, lanes = members.shape[-1], launch_cache.get_vector_bytes() // members.itemsize
    padded = np.empty((*members.shape[:-1], size + -size % lanes), members.dtype)
    # Copy long ensembles in parallel, because writing to new memory is dominated by page faults.
    part_count = thread_count if size > _MAX_SERIAL_COPY_MEMBERS else 1

    def copy_part(index: int) -> None:
        part = slice(size * index // part_count, size * (index + 1) // part_count)
        padded[..., part] = members[..., part]

    run_tasks(copy_part, part_count, thread_count)
    padded[..., size:] = np.nan
    rows = padded.reshape(-1, padded.shape[-1])
    sort_rows(rows[:, :size], thread_count)
    observed = np.repeat(chunk["observed"].reshape(-1, 1, 1), lanes, axis=1)
    by_lane = rows.reshape(len(rows), -1, lanes).swapaxes(1, 2)
    arrays = {"members": by_lane, "observed": observed, "score": np.empty_like(observed)}
    CachedLauncher(_prepare_kernel_launch, (LaneMode.RANKS, fair, min_member_count))(arrays)
    chunk["score"][...] = arrays["score"].sum(axis=1).reshape(chunk["score"].shape)


def _run_scalar_kernel(
    chunk: Arrays, fair: float, min_member_count: int, thread_count: int
) -> None:
    """Fill the CRPS or its gradients in `chunk`, using NumPy's sort and a scalar kernel."""

    def flatten_cases(array: NDArray[np.floating]) -> NDArray[np.floating]:
        return array.reshape(-1, 1, array.shape[-1])

    members = np.ascontiguousarray(flatten_cases(chunk["members"]))
    order = argsort_rows(members[:, 0], thread_count).reshape(members.shape)
    arrays = {"members": members.take(order)}
    for name, array in chunk.items():
        if name in OUTPUT_NAMES:
            arrays[name] = np.empty((len(members), 1, array.shape[-1]), array.dtype)
        elif name != "members":
            rows = flatten_cases(array)
            arrays[name] = rows.take(order) if name in PER_MEMBER_NAMES else rows
    if "grad_output" in chunk:  # The kernel needs "member_gradient" even if the caller does not.
        arrays.setdefault("member_gradient", np.empty_like(members))
    CachedLauncher(_prepare_kernel_launch, (LaneMode.ONE_CASE, fair, min_member_count))(arrays)
    for name in (name for name in chunk if name in OUTPUT_NAMES):
        result = arrays[name]
        if name in PER_MEMBER_NAMES:
            result = arrays["members"]  # The sorted copy is no longer needed; reuse its memory.
            result.reshape(-1)[order] = arrays[name]
        chunk[name][...] = result.reshape(chunk[name].shape)


def _convert_to_shifted_floats(arrays: Arrays, dtype: np.dtype[np.floating]) -> Arrays:
    """Convert `arrays` to the float `dtype`.

    If that would round integer members or observations, first subtract the observation from both,
    which leaves the CRPS unchanged.
    """
    floats = scheduler.convert_to_floats(arrays, dtype)
    originals = arrays["members"], arrays["observed"]
    if any(loses_precision(array, dtype) for array in originals):
        rounded = floats["members"], floats["observed"]
        members, observed = (
            np.asarray(original) if original.dtype.kind in "iu" else converted
            for original, converted in zip(originals, rounded, strict=True)
        )
        shifted = to_shifted_floats(np, members, observed, dtype)
        floats["members"], floats["observed"] = (
            np.where(np.isnan(old), old, new) for old, new in zip(rounded, shifted, strict=True)
        )
    return floats


def _prepare_worker_launch(
    arrays: Arrays, shape: Shape, dtype: np.dtype[np.floating], worker: ChunkWorker
) -> Launch:
    arrays = {name: a if name in PER_MEMBER_NAMES else a[..., None] for name, a in arrays.items()}
    return scheduler.prepare_chunked_launch(arrays, OUTPUT_NAMES, shape, dtype, worker)


def run_numpy_worker(
    arrays: Arrays,
    shape: Shape,
    dtype: np.dtype[np.floating],
    process: Callable[[Arrays], None],
    copy_count: int,
) -> None:
    """Call `process` on chunks of `arrays`, converted to `dtype`, to fill the outputs.

    `copy_count` is the number of chunk-sized temporaries that `process` allocates.
    """
    worker = ChunkWorker(process, copy_count=copy_count, convert=_convert_to_shifted_floats)
    _prepare_worker_launch(arrays, shape, dtype, worker)([*arrays.values()])


def prepare_launch(
    arrays: Arrays, shape: Shape, dtype: np.dtype[np.floating], fair: float, omit: bool
) -> Launch:
    """Return a reusable function that fills the outputs in `arrays`, for a score of `shape`."""
    size, case_count, names = arrays["members"].shape[-1], math.prod(shape), tuple(arrays)
    vector_bytes, min_member_count = launch_cache.get_vector_bytes(), 1 if omit else size
    lanes = vector_bytes // dtype.itemsize
    has_weights, is_gradient = "weights" in names, "grad_output" in names
    if case_count >= lanes and size * vector_bytes <= _MAX_TILE_BYTES:
        pass_count = max(1, size.bit_length() // 3) + has_weights + 2 * is_gradient
        worker = ChunkWorker(
            CachedLauncher(_prepare_kernel_launch, (LaneMode.CASES, fair, min_member_count)),
            lanes=lanes,
            case_cost=size * pass_count * dtype.itemsize // 4,
            workspace_bytes=cpu_plan.estimate_workspace_bytes(names, size, vector_bytes),
            convert=_convert_to_shifted_floats,
        )
        return _prepare_worker_launch(arrays, shape, dtype, worker)
    needs_order = has_weights or is_gradient
    function, copy_count = (_run_scalar_kernel, 12) if needs_order else (_score_sorted_members, 1)

    def launch_presorted_kernel(operands: Sequence[NDArray[np.generic]]) -> None:
        # If threads outnumber forecasts (`case_count`), several threads sort each ensemble.
        thread_count = max(1, get_num_threads() // max(case_count, 1))
        options = fair, min_member_count, thread_count
        named = dict(zip(names, operands, strict=True))
        run_numpy_worker(named, shape, dtype, lambda chunk: function(chunk, *options), copy_count)

    return launch_presorted_kernel
