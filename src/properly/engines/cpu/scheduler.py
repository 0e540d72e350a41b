"""Splits NumPy arrays into chunks of cases, and processes the chunks on several threads.

A *case* is one forecast with its observation. A `ChunkWorker` receives each chunk as 3-D float
arrays, which are views where dtype and strides allow. Otherwise (another dtype, a mask, irregular
strides) the chunks are *staged*: copied one at a time, so that no large input is copied in full.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import store_floats, to_float
from properly.arrays.libraries import is_masked
from properly.arrays.operands import can_lose_precision
from properly.arrays.shapes import Shape, split_into_chunks
from properly.engines.cpu.launch_cache import CachedLauncher
from properly.engines.cpu.threads import get_num_threads, run_tasks
from properly.engines.primitive import Launch

type Arrays = dict[str, NDArray[Any]]
type _ViewFunction = Callable[[NDArray[Any]], NDArray[Any]]
type _PartialSums = list[tuple[NDArray[Any], NDArray[Any]]]
"""Pairs of (running total of an output, one chunk's contribution to that total)."""

# The `_COST` constants are run times, in units of the time to read one float32.
_MIN_CHUNK_COST = 1 << 16  # A smaller chunk would be dominated by its set-up time.
_MIN_THREADED_CHUNK_COST = 1 << 18  # A smaller chunk is not worth passing to another thread.
_MAX_CHUNK_COST = 1 << 21  # Limits the delay of Ctrl-C, which is handled between chunks.
# A call that costs at most this many times `_MIN_THREADED_CHUNK_COST` runs on one thread, because
# waking and joining another thread takes 80 µs.
_MAX_SERIAL_CHUNKS = 5
_MEMORY_BUDGET_BYTES = 40 << 20  # The temporary memory of all threads together.
_THREAD_CACHE_BYTES = 4 << 20  # Temporary arrays up to this total size fit in one core's cache.
_MIN_LONG_CASE_ELEMENTS = 8
# Up to this many forecasts, an input with one value per forecast may be copied whole, instead of
# one chunk at a time.
_MAX_GATHERED_CASES = 1 << 15


def convert_to_floats(arrays: Arrays, dtype: np.dtype[np.floating]) -> Arrays:
    """Convert each of `arrays` to `dtype`, with NaN for masked values."""
    return {name: to_float(array, dtype) for name, array in arrays.items()}


class ChunkWorker(NamedTuple):
    """A function that fills the outputs for one chunk of cases, and settings for the chunk size.

    A case is one forecast with its observation.
    """

    process: Callable[[Arrays], bool | None]
    """Takes a dict of a chunk's inputs and outputs, and fills the outputs. True reports NaN."""
    core_ndim: int = 1
    """The number of trailing axes that belong to one forecast.

    If 1, arrays have the axes (outer, forecast, member); if 2, (forecast, member, variable).
    """
    lanes: int = 1
    """The number of forecasts that the kernel processes at once, one per SIMD vector element."""
    case_multiple: int = 1
    """A chunk is most efficient when its number of forecasts is a multiple of this."""
    case_cost: int = 0
    """The time per forecast, in float32 reads. If 0, the number of values per forecast is used."""
    copy_count: int = 0
    """The number of temporary arrays that `process` allocates, each as big as its largest input."""
    workspace_bytes: int = 0
    """The temporary memory that `process` needs regardless of the chunk size."""
    supports_broadcast_scalars: bool = False
    """Whether an input with one value per forecast may have stride 0, or must be contiguous."""
    convert: Callable[[Arrays, np.dtype[np.floating]], Arrays] = convert_to_floats
    """Converts a chunk's inputs to the given float dtype, if they cannot be passed as views."""


def run_in_chunks(
    arrays: Arrays,
    output_names: Collection[str],
    shape: Shape,
    dtype: np.dtype[np.floating],
    worker: ChunkWorker,
) -> None:
    """Fill the `arrays` in `output_names`, by running `worker` on chunks of floats of `dtype`.

    Each array broadcasts to `shape`, followed by `worker.core_ndim` more axes. An output that is
    broadcast along axes of `shape` receives the sum over those axes, in a deterministic order.
    """
    prepare_chunked_launch(arrays, output_names, shape, dtype, worker)([*arrays.values()])


def prepare_chunked_launch(
    arrays: Arrays,
    output_names: Collection[str],
    shape: Shape,
    dtype: np.dtype[np.floating],
    worker: ChunkWorker,
) -> Launch:
    """Return a reusable `run_in_chunks` for arrays with the shapes, strides and dtypes of `arrays`.

    The returned function takes a list in the order of `arrays`. Length-1 axes may be omitted.
    """
    if view_plan := _plan_zero_copy_views(arrays, output_names, shape, dtype, worker):
        return _prepare_zero_copy_launch(arrays, view_plan, dtype, worker)
    shapes, outputs = {name: array.shape for name, array in arrays.items()}, frozenset(output_names)

    def launch_staged_chunks(operands: Sequence[NDArray[Any]]) -> bool:
        named = {name: a.reshape(shapes[name]) for name, a in zip(shapes, operands, strict=True)}
        return _run_staged_chunks(named, outputs, shape, dtype, worker)

    return launch_staged_chunks


def _schedule_chunks(
    case_count: int, case_cost: int, case_bytes: int, worker: ChunkWorker
) -> tuple[int, int]:
    """Return (maximum forecasts per chunk, thread count), within `_MEMORY_BUDGET_BYTES`.

    Each of the `case_count` forecasts takes as long as reading `case_cost` float32 values, and
    needs `case_bytes` of temporary memory.
    """
    if case_count * (case_cost + case_bytes // 4) <= _MAX_SERIAL_CHUNKS * _MIN_THREADED_CHUNK_COST:
        thread_count, chunk_size = 1, case_count
    else:
        thread_count = get_num_threads()
        chunk_size = max(case_count // (4 * thread_count), _MIN_THREADED_CHUNK_COST // case_cost)
    thread_bytes = min(_THREAD_CACHE_BYTES, _MEMORY_BUDGET_BYTES // thread_count)
    chunk_size = min(chunk_size, _MAX_CHUNK_COST // case_cost, thread_bytes // case_bytes)
    min_chunk_size = 4 * worker.lanes if worker.lanes > 1 else worker.case_multiple
    chunk_size = max(chunk_size, _MIN_CHUNK_COST // case_cost, min_chunk_size)
    # Allow two threads even if they exceed `_MEMORY_BUDGET_BYTES`, since `chunk_size` is then
    # small.
    max_threads = max(2, _MEMORY_BUDGET_BYTES // (chunk_size * case_bytes + worker.workspace_bytes))
    return chunk_size, min(thread_count, max_threads)


def _count_evenly_strided_cases(array: NDArray[Any], ndim: int) -> int:
    """Return the size of the longest run of axes, ending at `ndim - 1`, that one stride spans.

    Those axes of `array` can be merged without a copy.
    """
    count, expected_stride = 1, None
    for axis in reversed(range(ndim)):
        length, stride = array.shape[axis], array.strides[axis]
        if length > 1:
            if expected_stride not in (None, stride):
                break
            count, expected_stride = count * length, stride * length
    return count


def _get_grid_shape(
    inputs: Collection[NDArray[Any]], case_shape: Shape, worker: ChunkWorker
) -> Shape:
    """Collapse `case_shape` to (outer, inner), so that the largest `inputs` reshape as views.

    `case_shape` is the shape of the leading axes, which index forecasts. If `worker.core_ndim` is
    2, it is collapsed to one axis instead.
    """
    case_count = math.prod(case_shape)
    if worker.core_ndim == 2:
        return (case_count,)
    if len(case_shape) < 2:
        return 1, case_count
    size = max(array.shape[-1] for array in inputs)
    runs = [_count_evenly_strided_cases(a, len(case_shape)) for a in inputs if a.shape[-1] == size]
    # A short inner axis wastes work, because its last SIMD vector overlaps the previous one. Accept
    # a shorter axis if each forecast has many elements (`size`), since a copy then costs more.
    min_run = worker.lanes * (1 if size >= _MIN_LONG_CASE_ELEMENTS else 4)
    inner = min(runs) if min(runs) >= min_run else runs[0]
    return (case_count // inner, inner) if inner >= worker.lanes else (1, case_count)


def _try_create_view(
    array: NDArray[Any], shape: Shape, dtype: np.dtype[np.floating]
) -> NDArray[Any] | None:
    """Return a view of `array` with `shape` and `dtype`, or None if that needs a copy."""
    if array.dtype != dtype or array.size != math.prod(shape):
        return None
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


class _ViewPlan(NamedTuple):
    """How to pass arrays of fixed dtypes, shapes and strides to a `ChunkWorker` as views."""

    grid_shape: Shape
    view_functions: list[_ViewFunction]
    """For each array, a function that reshapes or broadcasts its leading axes to `grid_shape`."""
    copied_indices: list[int]
    """Indices of the inputs to copy to contiguous floats. Each has one value per forecast."""


def _make_broadcaster(
    shape: Shape, strides: list[int], dtype: np.dtype[np.floating]
) -> _ViewFunction:
    return lambda array: np.ndarray(shape, dtype, np.asarray(array, dtype), 0, strides)


def _make_gatherer(input_shape: Shape, broadcast_shape: Shape, shape: Shape) -> _ViewFunction:
    def gather_values(array: NDArray[Any]) -> NDArray[Any]:
        copy = np.empty(broadcast_shape, array.dtype)
        copy[...] = array.reshape(input_shape)
        return copy.reshape(shape)

    return gather_values


def _has_long_inner_axis(view: NDArray[Any], lanes: int) -> bool:
    """Return whether axis 1 has a length of at least `4 * lanes`, and a stride <= axis 0's."""
    return bool(view.shape[1] >= 4 * lanes and abs(view.strides[0]) >= abs(view.strides[1]))


def _plan_zero_copy_views(
    arrays: Arrays,
    output_names: Collection[str],
    case_shape: Shape,
    dtype: np.dtype[np.floating],
    worker: ChunkWorker,
) -> _ViewPlan | None:
    """Return how to pass `arrays` to `worker` as views, or None if a large one needs a copy.

    An input with only one value per element of `case_shape` may be copied.
    """
    core_ndim, case_count, uncopied = worker.core_ndim, math.prod(case_shape), []
    can_gather = case_count <= _MAX_GATHERED_CASES
    for name, array in arrays.items():
        if type(array) is not np.ndarray or array.ndim < core_ndim:
            return None
        needs_view = array.size > case_count or name in output_names or not can_gather
        if needs_view and array.shape[:-core_ndim] == case_shape:
            uncopied.append(array)
    if not uncopied or not case_count:
        return None
    grid_shape, copied_indices = _get_grid_shape(uncopied, case_shape, worker), []
    is_flat = grid_shape[-1] == case_count
    functions: list[_ViewFunction] = []
    for index, (name, array) in enumerate(arrays.items()):
        core_shape, is_input = array.shape[-core_ndim:], name not in output_names
        shape, is_per_case = grid_shape + core_shape, core_shape == (1,) * core_ndim
        if needs_copy := array.dtype != dtype:
            is_simple_cast = worker.convert is convert_to_floats or array.dtype.kind in "bf"
            if not (is_per_case and is_simple_cast and np.can_cast(array.dtype, float)):
                return None
        has_all_cases = array.shape[:-core_ndim] == case_shape
        view = _try_create_view(array, shape, array.dtype) if has_all_cases else None
        if view is not None and (is_flat or _has_long_inner_axis(view, worker.lanes)):
            functions.append(operator.methodcaller("reshape", shape))
            if is_per_case and not array.flags.c_contiguous:
                needs_copy |= any(array.strides) or not worker.supports_broadcast_scalars
        elif is_input and array.size == math.prod(core_shape) and array.flags.c_contiguous:
            core_axes = zip(array.strides[-core_ndim:], core_shape, strict=True)
            strides = [0] * len(grid_shape) + [stride if n > 1 else 0 for stride, n in core_axes]
            functions.append(_make_broadcaster(shape, strides, dtype))
            needs_copy = is_per_case and not worker.supports_broadcast_scalars
        elif is_input and is_per_case and can_gather:
            functions.append(_make_gatherer(array.shape, case_shape + core_shape, shape))
        else:
            return None
        if needs_copy and not is_input:
            return None
        if needs_copy:
            copied_indices.append(index)
    return _ViewPlan(grid_shape, functions, copied_indices)


def _prepare_zero_copy_launch(
    arrays: Arrays, view_plan: _ViewPlan, dtype: np.dtype[np.floating], worker: ChunkWorker
) -> Launch:
    """Return a function that runs `worker` on slices of the views that `view_plan` describes."""
    names, process, (grid_shape, view_functions, copied) = tuple(arrays), worker.process, view_plan
    size = max([math.prod(array.shape[-worker.core_ndim :]) for array in arrays.values()])
    case_count, case_cost = math.prod(grid_shape), worker.case_cost or size
    total_cost = case_count * (case_cost + len(copied) * dtype.itemsize // 4)
    case_bytes = 1 + (worker.copy_count * size + len(copied)) * dtype.itemsize
    launches: dict[Shape, Launch] = {}

    def launch_without_cache(parts: Sequence[NDArray[Any]]) -> bool | None:
        return process(dict(zip(names, parts, strict=True)))

    def run_chunk(parts: list[NDArray[Any]]) -> bool | None:
        for index in copied:
            parts[index] = parts[index].astype(dtype, "C")
        if (launch := launches.get(parts[0].shape)) is None:
            launch = launch_without_cache
            if isinstance(process, CachedLauncher):
                launch = process.prepare(dict(zip(names, parts, strict=True)), *process.options)
            launches[parts[0].shape] = launch
        return launch(parts)

    # Suppress warnings from NumPy arithmetic in `worker.process`, and from casting a signalling
    # NaN.
    casts_floats = any([a.dtype != dtype and a.dtype.kind == "f" for a in arrays.values()])  # noqa: C419
    if worker.copy_count or casts_floats:
        run_chunk = np.errstate(all="ignore")(run_chunk)

    def launch_chunks(operands: Sequence[NDArray[Any]]) -> bool | None:
        views = [*map(operator.call, view_functions, operands)]
        max_serial_cost = _MAX_SERIAL_CHUNKS * _MIN_THREADED_CHUNK_COST
        if total_cost <= (_MIN_CHUNK_COST if worker.copy_count else max_serial_cost):
            return run_chunk(views)
        chunk_size, thread_count = _schedule_chunks(case_count, case_cost, case_bytes, worker)
        chunks = split_into_chunks(grid_shape, chunk_size, worker.case_multiple)
        nan_flags: set[bool | None] = set()
        run_tasks(
            lambda index: run_chunk([view[chunks[index]] for view in views]),
            len(chunks),
            thread_count,
            nan_flags.add,
        )
        return any(nan_flags)

    return launch_chunks


def _broadcast_to_cases(array: NDArray[Any], case_shape: Shape) -> NDArray[Any]:
    if array.shape[: len(case_shape)] == case_shape:
        return array
    shape = (*case_shape, *array.shape[len(case_shape) :])
    if type(array) is not np.ndarray or not array.flags.c_contiguous:
        return np.broadcast_to(array, shape, subok=True)
    # Equivalent to `np.broadcast_to`, and five times as fast.
    strides = [stride if n > 1 else 0 for stride, n in zip(array.strides, array.shape, strict=True)]
    return np.ndarray(shape, array.dtype, array, 0, strides)


def _order_case_axes(arrays: Arrays, shape: Shape, core_ndim: int) -> tuple[Arrays, Shape]:
    """Sort the leading axes, of shape `shape`, into the memory order of the largest array.

    First prepend length-1 axes, so that each array has `len(shape) + core_ndim` axes. Return the
    transposed arrays and the permuted `shape`.
    """
    ndim = len(shape) + core_ndim
    arrays = {
        name: array if array.ndim == ndim else array[(None,) * (ndim - array.ndim)]
        for name, array in arrays.items()
    }
    if len(shape) < 2:
        return arrays, shape
    largest = max(arrays.values(), key=np.size)
    strides = [abs(s) if n > 1 else 0 for s, n in zip(largest.strides, largest.shape, strict=True)]
    order = sorted(range(len(shape)), key=lambda axis: -(strides[axis] or math.inf))
    arrays = {name: a.transpose(*order, *range(len(shape), ndim)) for name, a in arrays.items()}
    return arrays, tuple(shape[axis] for axis in order)


def _slice_chunk(arrays: Arrays, chunk: tuple[slice, ...]) -> Arrays:
    """Index each array with `chunk`, except along its axes of length 1, which broadcast."""

    def get_index(shape: Shape) -> tuple[slice, ...]:
        return tuple([slice(None) if n == 1 else s for s, n in zip(chunk, shape, strict=False)])

    return {name: array[get_index(array.shape)] for name, array in arrays.items()}


def _schedule_staged_chunks(
    inputs: Arrays, outputs: Arrays, shape: Shape, dtype: np.dtype[np.floating], worker: ChunkWorker
) -> tuple[int, int]:
    """Return (forecasts per chunk, thread count), counting the memory of each chunk's copies."""
    size = max([math.prod(array.shape[len(shape) :]) for array in inputs.values()])
    inputs = {name: _broadcast_to_cases(array, shape) for name, array in inputs.items()}
    grid_shape = _get_grid_shape(inputs.values(), shape, worker)
    case_bytes = 1 + worker.copy_count * size * dtype.itemsize
    for name, array in (inputs | outputs).items():
        core_shape = array.shape[len(shape) :]
        core_size = math.prod(core_shape)
        if not any(array.strides[: len(shape)]) and core_size > 1 and name in inputs:
            continue
        if is_masked(array) or _try_create_view(array, (*grid_shape, *core_shape), dtype) is None:
            element_bytes = 64 if can_lose_precision(np, array, dtype) else 4 * dtype.itemsize
            case_bytes += core_size * element_bytes
        elif core_size == 1 and not array.flags.c_contiguous:
            case_bytes += dtype.itemsize
    return _schedule_chunks(math.prod(shape), worker.case_cost or size, case_bytes, worker)


@np.errstate(all="ignore")
def _run_staged_chunk(
    inputs: Arrays,
    outputs: Arrays,
    totals: Arrays,
    *,
    case_shape: Shape,
    dtype: np.dtype[np.floating],
    worker: ChunkWorker,
) -> tuple[_PartialSums, bool | None]:
    """Convert one chunk's `inputs` to `dtype`, run `worker`, and store its results in `outputs`.

    An output named in `totals` is not stored, but summed over its broadcast axes. Return a list of
    (array in `totals`, sum to add to it), and whether `worker` reported NaN.
    """
    ndim, inputs = len(case_shape), worker.convert(inputs, dtype)
    inputs = {name: _broadcast_to_cases(array, case_shape) for name, array in inputs.items()}
    grid_shape = _get_grid_shape(inputs.values(), case_shape, worker)
    staged = {}
    for name, array in inputs.items():
        core_shape = array.shape[ndim:]
        # Copying one value per forecast is cheap, and avoids compiling a kernel per stride pattern.
        if math.prod(core_shape) == 1 and (
            any(array.strides[:ndim]) or not worker.supports_broadcast_scalars
        ):
            array = np.ascontiguousarray(array)
        staged[name] = array.reshape(*grid_shape, *core_shape)
    buffered_names = []
    for name, array in outputs.items():
        shape = (*grid_shape, *array.shape[ndim:])
        view = None if name in totals else _try_create_view(array, shape, dtype)
        if view is None:
            like = next((a for a in staged.values() if a.shape == shape and all(a.strides)), None)
            view = np.empty(shape, dtype) if like is None else np.empty_like(like)
            buffered_names.append(name)
        staged[name] = view
    has_nan = worker.process(staged)
    partial_sums = []
    for name in buffered_names:
        result = staged[name].reshape(*case_shape, *outputs[name].shape[ndim:])
        if name in totals:
            axes = tuple(axis for axis in range(ndim) if totals[name].shape[axis] == 1)
            partial_sums.append((totals[name], result.sum(axes, np.float64, keepdims=True)))
        else:
            store_floats(outputs[name], result)
    return partial_sums, has_nan


def _run_staged_chunks(
    arrays: Arrays,
    output_names: Collection[str],
    shape: Shape,
    dtype: np.dtype[np.floating],
    worker: ChunkWorker,
) -> bool:
    """Run `worker` on chunks copied as needed to `dtype`. Return whether it reported NaN."""
    case_count, nan_flags = math.prod(shape), set()
    arrays, shape = _order_case_axes(arrays, shape, worker.core_ndim)
    inputs = {name: array for name, array in arrays.items() if name not in output_names}
    outputs = {name: array for name, array in arrays.items() if name in output_names}
    totals = {}  # Accumulators for the outputs that are summed over some axes of `shape`.
    for name, array in outputs.items():
        if array.shape[: len(shape)] != shape:
            totals[name] = array if array.dtype == dtype else np.empty_like(array, dtype)
            totals[name].fill(0)

    def run_chunk(index: int) -> tuple[_PartialSums, bool | None]:
        chunk = chunks[index]
        case_shape = tuple(len(range(n)[s]) for s, n in zip(chunk, shape, strict=True))
        parts = (_slice_chunk(group, chunk) for group in (inputs, outputs, totals))
        return _run_staged_chunk(*parts, case_shape=case_shape, dtype=dtype, worker=worker)

    def collect_result(result: tuple[_PartialSums, bool | None]) -> None:
        partial_sums, has_nan = result
        nan_flags.add(has_nan)
        for total, partial_sum in partial_sums:
            total += partial_sum

    case_cost = worker.case_cost or max([math.prod(a.shape[len(shape) :]) for a in inputs.values()])
    if 0 < case_count * case_cost <= _MIN_CHUNK_COST:
        collect_result(
            _run_staged_chunk(inputs, outputs, totals, case_shape=shape, dtype=dtype, worker=worker)
        )
    elif case_count:
        chunk_size, thread_count = _schedule_staged_chunks(inputs, outputs, shape, dtype, worker)
        chunks = split_into_chunks(shape, chunk_size, worker.case_multiple)
        run_tasks(run_chunk, len(chunks), thread_count, collect_result)
    for name, total in totals.items():
        if total is not outputs[name]:
            for chunk in split_into_chunks(total.shape, _MAX_CHUNK_COST):
                store_floats(outputs[name][chunk], total[chunk])
    return any(nan_flags)
