"""Selects and launches the CPU kernels of the pairwise scores.

The package docstring defines each score's points and coordinates. There are three strategies:

- Low-dimensional: each SIMD lane holds one case (forecast).
- High-dimensional (`cpu_high_dim`): the lanes hold coordinates of one case.
- Tiled, for cases with many points: the points are split into groups. A "part" covers the pairs of
  points within one group, or across two groups. Parts are scored as separate cases, which fills the
  lanes and threads and bounds the memory.

Arrays have the axes (case, member, variable), with length 1 where they do not vary. Their names are
"members", "observed", "weights" and "error_weights" (see the classes in `primitive.py`),
"grad_output", "score" and "<input>_gradient". "pair_weights" has axes (case, variable, variable).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from properly.arrays.operands import get_score_dtype
from properly.engines.cpu import launch_cache, scheduler
from properly.engines.cpu.plans import KernelSource, Layout, get_layout, load_source
from properly.engines.cpu.scheduler import Arrays, ChunkWorker
from properly.engines.cpu.threads import get_num_threads, run_tasks
from properly.engines.primitive import HostArrays, Launch
from properly.engines.primitives.pairwise.cpu_high_dim import run_high_dim_kernel
from properly.engines.primitives.pairwise.plan import (
    REGISTER_BLOCK,
    PairwisePlan,
    PairwiseSpec,
    is_output,
)

_MAX_UNROLLED_COORDINATES = 8
# With more coordinates, the low-dimensional kernel's uncompensated float32 sums are inaccurate.
_MAX_LOW_DIM_COORDINATES = 256
_MAX_LOW_DIM_POINTS, _MAX_HIGH_DIM_POINTS = 512, 1024
# The `*_WORK` constants count operations: a squared difference is 1, and a square root 10.
_TILED_CHUNK_WORK = 1 << 27
# With fewer forecasts than SIMD lanes, use `_run_tiled_kernel` for forecasts above this much work.
_MIN_TILED_CASE_WORK = 1 << 18
_MIN_GROUP_COUNT, _MAX_GROUP_SIZE, _MIN_GROUP_SIZE = 8, 256, 32
_BATCH_BYTES, _BATCH_WORK = 4 << 20, 1 << 25

type _Indices = NDArray[np.intp]
type _Batch = tuple[str, int, int]
"""(kind, start, stop): a range of equally sized subproblems of a sum over pairs of points.

Each covers the pairs "across" two groups of points or "within" one, as `kind` says. `kind` has the
suffix "_remainder" if the last, shorter group is involved.
"""


@load_source.register
def _load_source(plan: PairwisePlan) -> KernelSource:
    from properly.engines.primitives.pairwise import cpu_kernel

    emit = cpu_kernel.emit_high_dim_kernel if plan.is_high_dim else cpu_kernel.emit_low_dim_kernel
    names = [name for name, _ in plan.layouts]
    inputs = ["options", *(name for name in names if not is_output(name))]
    return KernelSource(partial(emit, plan), inputs, [*filter(is_output, names), "scratch"])


def _select_layout(name: str, array: NDArray[np.generic]) -> Layout:
    layout = get_layout(array, case_axis=0)
    # Arrays other than "members" are small, so using one strided layout for them costs little and
    # compiles fewer kernel variants.
    return layout if name.startswith("members") or layout is Layout.SHARED else Layout.STRIDED


def _build_low_dim_plan(arrays: Arrays, spec: PairwiseSpec, split: int, lanes: int) -> PairwisePlan:
    """Return the kernel's compile-time parameters. Raise if it would overrun one of `arrays`."""
    members = arrays["members"]
    case_count, member_count, variable_count = members.shape
    shapes = {"members": (member_count, variable_count), "observed": (1, variable_count)}
    shapes |= dict.fromkeys(("weights", "error_weights"), (member_count, 1))
    shapes["pair_weights"] = variable_count, variable_count
    launch_cache.check_kernel_arguments(
        case_count >= lanes
        and (split < members.shape[spec.point_axis] and not split % REGISTER_BLOCK)
        and all(
            array.shape == (case_count, *shapes.get(name.removesuffix("_gradient"), (1, 1)))
            and array.dtype == members.dtype
            for name, array in arrays.items()
        )
    )
    is_unrolled = spec.is_energy and variable_count <= _MAX_UNROLLED_COORDINATES
    return PairwisePlan(
        is_high_dim=False,
        itemsize=members.itemsize,
        lanes=lanes,
        is_energy=spec.is_energy,
        static_exponent=spec.static_exponent,
        unrolled_coordinate_count=variable_count if is_unrolled else None,
        layouts=tuple((n, _select_layout(n, arrays[n])) for n in sorted(arrays, key=is_output)),
        is_gaussian=spec.bandwidth is not None,
    )


def _prepare_padded_launch(arrays: Arrays, spec: PairwiseSpec, split: int, lanes: int) -> Launch:
    """Return a function that runs the kernel on fewer than `lanes` cases, by repeating cases."""
    names, indices = tuple(arrays), np.arange(lanes) % len(arrays["members"])

    def launch_kernel(arrays: Sequence[NDArray[np.generic]]) -> None:
        padded = {name: array[indices] for name, array in zip(names, arrays, strict=True)}
        _run_low_dim_kernel(spec, padded, split)
        for name, array in zip(names, arrays, strict=True):
            if is_output(name):
                array[...] = padded[name][: len(array)]

    return launch_kernel


def _prepare_low_dim_launch(arrays: Arrays, spec: PairwiseSpec, split: int) -> Launch:
    case_count, member_count, variable_count = arrays["members"].shape
    dtype = arrays["members"].dtype
    lanes = launch_cache.get_vector_bytes() // dtype.itemsize
    if case_count < lanes:
        return _prepare_padded_launch(arrays, spec, split, lanes)
    plan, options = _build_low_dim_plan(arrays, spec, split, lanes), spec.pack_options(dtype, split)
    get_arguments = launch_cache.make_argument_getter(arrays, [name for name, _ in plan.layouts])
    # `scratch[0]` holds copies of the members and observation, then the weights; `scratch[1]` holds
    # their gradients. `| 1` avoids power-of-two strides, which would map all points to the same
    # cache sets.
    row_count = (member_count + 2 | 1) * (variable_count | 1) + 2 * member_count + 2
    plane_count = 2 if "grad_output" in arrays else 1
    pool = launch_cache.get_workspace_pool(dtype, (plane_count, row_count, lanes))

    def launch_kernel(arrays: Sequence[NDArray[np.generic]]) -> None:
        workspace = pool.acquire_buffers()
        launch_cache.get_kernel(plan)((options, *get_arguments(arrays), *workspace))
        pool.release_buffers(workspace)

    return launch_kernel


def _run_low_dim_kernel(spec: PairwiseSpec, arrays: Arrays, split: int = 0) -> None:
    """Fill the outputs in `arrays`, computing one forecast per SIMD lane.

    If `split > 0`, sum only over the pairs of points (i, j) with i < split <= j.
    """
    launch_cache.CachedLauncher(_prepare_low_dim_launch, (spec, split))(arrays)


def _split_into_batches(group_count: int, has_remainder: bool, batch_size: int) -> list[_Batch]:
    counts = {"across": group_count * (group_count - 1) // 2, "within": group_count}
    counts |= {"across_remainder": group_count, "within_remainder": 1} if has_remainder else {}
    return [
        (kind, start, min(count, start + batch_size))
        for kind, count in counts.items()
        for start in range(0, count, batch_size)
    ]


def _get_group_spans(batch: _Batch, size: int, point_count: int) -> list[tuple[_Indices, int]]:
    """Return the point ranges that `batch` covers, as (start indices, length) tuples.

    The points are split into groups of `size`. Each item of `batch` covers one group or two, so the
    list has one or two tuples, each with a start index per item.
    """
    kind, start, stop = batch
    indices, remainder = np.arange(start, stop), point_count % size
    # Invert `index = j (j - 1) / 2 + i`, which numbers the pairs of groups i < j.
    if kind == "across":
        j = ((1 + np.sqrt(1 + 8 * indices)) / 2).astype(np.intp)
        i = indices - j * (j - 1) // 2
        return [(i * size, size), (j * size, size)]
    first = indices * size, size
    last = np.full_like(indices, point_count - remainder), remainder
    return {"within": [first], "across_remainder": [first, last], "within_remainder": [last]}[kind]


def _gather_points(array: NDArray[np.generic], indices: _Indices) -> NDArray[np.generic]:
    """Return `array[:, indices]`. `take` is faster, but would copy a non-contiguous `array`."""
    return array.take(indices, 1) if array.flags.c_contiguous else array[:, indices]


def _gather_parts(spec: PairwiseSpec, cases: Arrays, indices: _Indices) -> Arrays:
    """Return copies of `cases` restricted to the subset of points in each row of `indices`.

    The first axis of each result has length `case_count * len(indices)`. Outputs are uninitialised.
    """
    parts = {}
    for name, array in cases.items():
        if name == "pair_weights":
            part = array[:, indices[:, :, None], indices[:, None]]
        elif not _has_point_axis(spec, name):
            part = np.broadcast_to(array[:, None], (len(array), len(indices), *array.shape[1:]))
        elif spec.is_energy:
            part = _gather_points(array, indices)
        else:
            part = _gather_points(array.mT, indices).mT
        part = part.reshape(-1, *part.shape[2:])
        if is_output(name):
            part = np.empty_like(part, order="K" if _has_point_axis(spec, name) else "C")
        parts[name] = part
    return parts


def _has_point_axis(spec: PairwiseSpec, name: str) -> bool:
    others = ("error_weights", "weights") if spec.is_energy else ("observed",)
    return name.startswith(("members", *others))


def _run_tiled_kernel(
    spec: PairwiseSpec,
    score_parts: Callable[[Arrays, int], None],
    lanes: int,
    thread_count: int,
    cases: Arrays,
) -> None:
    """Fill the outputs in `cases`, splitting the sum over pairs of points into parts.

    The points are divided into groups, and a part covers the pairs within one group or across two.
    `score_parts(parts, split)` scores a batch of parts. A full batch has a multiple of `lanes`
    parts.
    """
    members = cases["members"]
    point_count = members.shape[spec.point_axis]
    coordinate_count = members[0].size // point_count
    point_bytes = coordinate_count * members.itemsize
    max_points = max(_MIN_GROUP_SIZE, _BATCH_BYTES // (2 * lanes * point_bytes))
    group_size = min(_MAX_GROUP_SIZE, max_points, math.ceil(point_count / _MIN_GROUP_COUNT))
    group_size += -group_size % REGISTER_BLOCK
    part_work = group_size * group_size * spec.estimate_pair_work(coordinate_count)
    tile_count = max(1, min(_BATCH_WORK // (lanes * part_work), max_points // group_size))
    group_count, remainder = divmod(point_count, group_size)
    batches = _split_into_batches(group_count, remainder > 0, tile_count * lanes)
    totals = {
        name: array if _has_point_axis(spec, name) else np.empty(array.shape)
        for name, array in cases.items()
        if is_output(name)
    }
    for total in totals.values():
        total.fill(0)

    def score_batch(batch_index: int) -> tuple[_Indices, Arrays]:
        spans = _get_group_spans(batches[batch_index], group_size, point_count)
        indices = np.hstack([starts[:, None] + np.arange(count) for starts, count in spans])
        parts = _gather_parts(spec, cases, indices)
        score_parts(parts, group_size if len(spans) > 1 else 0)
        return indices, parts

    def add_batch(result: tuple[_Indices, Arrays]) -> None:
        indices, parts = result
        for name, total in totals.items():
            values = parts[name].reshape(len(total), len(indices), *parts[name].shape[1:])
            if not _has_point_axis(spec, name):
                total += values.sum(1, float)
                continue
            total, values = (total, values) if spec.is_energy else (total.mT, values.mT)
            for point_indices, part in zip(indices, values.swapaxes(0, 1), strict=True):
                for start in range(0, len(point_indices), group_size):
                    group = part[:, start : start + group_size]
                    total[:, point_indices[start] : point_indices[start] + group.shape[1]] += group

    run_tasks(score_batch, len(batches), thread_count, np.errstate(all="ignore")(add_batch))
    for name, total in totals.items():
        if total is not cases[name]:
            cases[name][...] = total


def _expand_axes(name: str, array: NDArray[np.generic]) -> NDArray[np.generic]:
    """Insert axes of length 1, so that `array` ends with a member axis and a variable axis."""
    name = name.removesuffix("_gradient")
    if name in ("members", "pair_weights"):
        return array
    if name == "observed":
        return array[..., None, :]
    return array[..., None] if name in ("error_weights", "weights") else array[..., None, None]


def _select_worker(
    spec: PairwiseSpec, shape: tuple[int, int], case_count: int, itemsize: int
) -> ChunkWorker:
    point_count, coordinate_count = shape if spec.is_energy else shape[::-1]
    lanes, thread_count = launch_cache.get_vector_bytes() // itemsize, get_num_threads()
    work = point_count * (point_count + 1) // 2 * spec.estimate_pair_work(coordinate_count)
    cost = max(work // 16, point_count * coordinate_count)
    threads_per_case = max(1, thread_count // case_count)
    make_worker = partial(ChunkWorker, core_ndim=2, case_cost=cost, supports_broadcast_scalars=True)
    if coordinate_count > _MAX_LOW_DIM_COORDINATES:
        run = partial(run_high_dim_kernel, spec, thread_count=threads_per_case)
        if point_count > _MAX_HIGH_DIM_POINTS:
            run = partial(
                _run_tiled_kernel, spec, partial(run_high_dim_kernel, spec), 1, threads_per_case
            )
        return make_worker(run, copy_count=1 + 4 * point_count // coordinate_count)
    if point_count > _MAX_LOW_DIM_POINTS or (case_count < lanes and work > _MIN_TILED_CASE_WORK):
        run = partial(
            _run_tiled_kernel, spec, partial(_run_low_dim_kernel, spec), lanes, threads_per_case
        )
        chunk_cases = max(1, min(_TILED_CHUNK_WORK // work, -(-case_count // thread_count)))
        return make_worker(run, case_multiple=chunk_cases, copy_count=16)
    workspace_bytes = 2 * (point_count + 1) * (coordinate_count + 1) * lanes * itemsize
    launcher = launch_cache.CachedLauncher(_prepare_low_dim_launch, (spec, 0))
    return make_worker(launcher, case_multiple=lanes, workspace_bytes=workspace_bytes)


def prepare_launch(
    spec: PairwiseSpec,
    operands: HostArrays,
    grad_outputs: HostArrays = (),
    gradients: HostArrays = (),
    score: NDArray[np.generic] | None = None,
) -> Launch:
    """Return a function that fills `score` or, if `grad_outputs` is given, `gradients`.

    The function takes one list: the arrays that are not None, in the order of these parameters. It
    can be reused for any arrays with the same shapes, strides and dtypes.
    """
    weight_names = ["error_weights", "weights"] if spec.is_energy else ["weights", "pair_weights"]
    names = ["members", "observed", *weight_names]
    inputs = dict(zip(names, operands, strict=True))
    inputs["grad_output"] = grad_outputs[0] if grad_outputs else None
    inputs |= {f"{name}_gradient": array for name, array in zip(names, gradients, strict=False)}
    inputs["score"] = score
    arrays: Arrays = {n: _expand_axes(n, a) for n, a in inputs.items() if a is not None}
    shape = arrays["grad_output" if grad_outputs else "score"].shape[:-2]
    dtype, names = np.dtype(get_score_dtype(np, operands)), [*arrays]
    output_names, case_count = [*filter(is_output, names)], max(1, math.prod(shape))
    worker_arguments = spec, operands[0].shape[-2:], case_count, dtype.itemsize
    worker = _select_worker(*worker_arguments)
    # A `CachedLauncher` does not depend on the thread count, so it can be prepared once. Other
    # workers are selected again on each call, because the thread count can change.
    if isinstance(worker.process, launch_cache.CachedLauncher):
        return scheduler.prepare_chunked_launch(arrays, output_names, shape, dtype, worker)

    def select_and_run_worker(inputs: HostArrays) -> None:
        arrays = {name: _expand_axes(name, a) for name, a in zip(names, inputs, strict=True)}
        worker = _select_worker(*worker_arguments)
        scheduler.run_in_chunks(arrays, output_names, shape, dtype, worker)

    return select_and_run_worker
