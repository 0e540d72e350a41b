"""Conversion of xarray variables to broadcastable arrays, and mapping over their dask chunks."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from properly.arrays.libraries import Array
from properly.engines.cpu.threads import disable_threading
from properly.labelled.coordinates import Variable

type Dims = tuple[Hashable, ...]
type Axes = tuple[int, ...]
type Task = Callable[[dict[str, Array]], Array]

_MAX_CHUNK_BYTES = 256 << 20


def to_broadcastable_array(variable: Variable, dims: Dims, core_dims: Dims = ()) -> Array:
    """Return `variable.data` with axes (*dims, *core_dims). Absent `dims` get length 1."""
    data, variable_dims, target_dims = variable.data, variable.dims, dims + core_dims
    if variable_dims == target_dims:
        return data
    order = [variable_dims.index(dim) for dim in target_dims if dim in variable_dims]
    data = data if order == sorted(order) else data.transpose(order)
    if len(order) == len(target_dims):
        return data
    return data[(*(slice(None) if dim in variable_dims else None for dim in dims), ...)]


def is_any_lazy(arrays: Iterable[Array]) -> bool:
    """Whether any of `arrays` is a dask array. This is much faster than `Variable.chunks`."""
    return any(hasattr(array, "chunks") for array in arrays)


def _unwrap_chunk(chunk: object) -> Array:
    """Return `chunk` as an array, without the nested lists that `da.blockwise` wraps it in."""
    while isinstance(chunk, list):
        [chunk] = chunk
    return np.asanyarray(chunk)


def _run_task(*chunks: object, task: Task, names: Sequence[str]) -> Array:
    with disable_threading():  # Dask already runs a thread on each CPU.
        return task(dict(zip(names, map(_unwrap_chunk, chunks), strict=True)))


def _unify_chunks(arrays: dict[str, Array], ndim: int) -> dict[str, Array]:
    """Return `arrays` as dask arrays whose first `ndim` axes are chunked like the largest array.

    Each later axis, such as the member axis, becomes a single chunk.
    """
    import dask.array as da

    largest = max(arrays.values(), key=lambda array: (isinstance(array, da.Array), array.size))
    core_chunks = dict.fromkeys(range(ndim, largest.ndim), -1)
    if any(len(largest.chunks[axis]) > 1 for axis in core_chunks):
        # Merging the chunks along the axes from `ndim` on enlarges each chunk, so the first `ndim`
        # axes may need smaller chunks.
        joined = largest.rechunk(core_chunks)
        if np.prod(joined.chunksize) * joined.itemsize > _MAX_CHUNK_BYTES:
            joined = largest.rechunk(dict.fromkeys(range(ndim), "auto") | core_chunks)
        largest = joined
    rechunked = {}
    for name, array in arrays.items():
        default = -1 if array.dtype == object else "auto"  # Dask cannot size chunks of objects.
        chunks = tuple(
            largest.chunks[axis] if largest.shape[axis] == size else default
            for axis, size in enumerate(array.shape[:ndim])
        ) + (-1,) * (array.ndim - ndim)
        if isinstance(array, da.Array):
            rechunked[name] = array.rechunk(chunks)
        else:
            rechunked[name] = da.from_array(array, chunks, name=False)
    return rechunked


def map_chunks(
    task: Task, arrays: dict[str, Array], ndim: int, empty: Array, name: str, reduce_axes: Axes = ()
) -> Array:
    """Return a dask array that applies `task` to each chunk of the first `ndim` axes of `arrays`.

    `task` must return those axes, with length 1 along `reduce_axes`, followed by `empty.shape[1:]`.
    `empty` is a zero-length array of the result's dtype. `name` prefixes the dask task names.
    """
    import dask.array as da

    pairs, next_axis = [], ndim + 1
    for array in _unify_chunks(arrays, ndim).values():
        core_axes = range(next_axis, next_axis := next_axis + array.ndim - ndim)
        pairs += [array, (*range(ndim), *core_axes)]
    axes = tuple(range(ndim + empty.ndim - 1))
    return da.blockwise(
        _run_task,
        axes,
        *pairs,
        token=name,
        new_axes=dict(enumerate(empty.shape[1:], ndim)),
        adjust_chunks=dict.fromkeys(reduce_axes, 1),
        meta=np.empty((0,) * len(axes), empty.dtype),
        task=task,
        names=list(arrays),
    )
