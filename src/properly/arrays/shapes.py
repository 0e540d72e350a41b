"""Axes, broadcasting, and splitting large arrays into chunks.

A "case" is one forecast with its observation. Shapes are compared by length before their items,
because under `torch.export` comparing a symbolic size constrains that size, and `==` on tuples
compares items even if the lengths differ.
"""

import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any

from properly.arrays.libraries import Array, get_namespace, is_tensor

type Shape = tuple[int, ...]


def normalise_axis(axis: Any, shape: Shape, name: str = "members", noun: str = "member") -> int:
    """Return `axis` as a non-negative index into `shape`. None is valid only for a 1-D shape.

    Error messages call the array `name`, and an element along `axis` a `noun`.
    """
    ndim = len(shape)
    if not ndim:
        raise ValueError(f"{name} is a single number; for one {noun}, pass [value]")
    if axis is None:
        if ndim == 1:
            return 0
        raise ValueError(
            f"axis is required for {name} of shape {shape}: pass axis=0 if there are {shape[0]} "
            f"{noun}s, axis=-1 if there are {shape[-1]}, or the position of the {noun} axis"
        )
    if type(axis) is not int:
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise TypeError(
                f"axis must be one integer, the position of the {noun} axis; got {axis!r}"
            )
        axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"axis={axis} is out of range for {name} of shape {shape}; "
            f"pass an axis from {-ndim} to {ndim - 1}"
        )
    return int(axis % ndim)


def drop_axis(shape: Shape, axis: int) -> Shape:
    """Return `shape` without the non-negative `axis`."""
    return shape[:axis] + shape[axis + 1 :]


def move_axis_last(array: Array, axis: int) -> Array:
    """Return a view of `array` with the non-negative `axis` moved to the end."""
    if axis == array.ndim - 1:
        return array
    if axis == array.ndim - 2:
        return array.mT
    order = (*range(axis), *range(axis + 1, array.ndim), axis)
    if is_tensor(array):
        return array.permute(order)
    return get_namespace(array).permute_dims(array, order)


def squeeze_last_axis(array: Array) -> Array:
    """Return `array` without its last axis, which must have length 1.

    Tensors use `squeeze`, because the backward pass of indexing copies the gradient.
    """
    return array.squeeze(-1) if is_tensor(array) else array[..., 0]


def estimate_size(size: int) -> int:
    """Return `size` as an int, for a decision that affects only speed or memory use.

    Under `torch.export`, a symbolic `size` gives its value in the example input, and stays dynamic.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_exporting():
        return size
    return int(torch.fx.experimental.symbolic_shapes.optimization_hint(size))


def can_broadcast_to(shape: Shape, target: Shape) -> bool:
    """Whether `np.broadcast_to` accepts an array of this `shape` for the shape `target`."""
    if not shape or len(shape) > len(target):
        return not shape
    for axis in range(-len(shape), 0):
        if shape[axis] != target[axis] and shape[axis] != 1:
            return False
    return True


def get_score_shape(case_shape: Shape, observed_shape: Shape) -> Shape:
    """Return the broadcast of two shapes, one of which must be broadcastable to the other."""
    if len(case_shape) == len(observed_shape) and case_shape == observed_shape:
        return case_shape
    return case_shape if can_broadcast_to(observed_shape, case_shape) else observed_shape


def get_broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    """Return the broadcast shape of `shapes`, without checking that they are compatible."""
    result: Shape = ()
    for shape in shapes:
        if shape and (len(shape) != len(result) or shape != result):
            result = get_score_shape(result, shape) if result else shape
    return result


def can_broadcast_together(shape: Shape, other: Shape) -> bool:
    """Whether one shape can be broadcast to the other. (3, 1) and (1, 3) do not qualify."""
    if len(shape) == len(other) and shape == other:
        return True
    return can_broadcast_to(shape, other) or can_broadcast_to(other, shape)


def format_reshape_advice(name: str, shape: Shape, expected_shape: Shape) -> str:
    """Return the advice for an error about the argument `name`, whose `shape` is wrong."""
    if [size for size in expected_shape if size != 1] == [size for size in shape if size != 1]:
        return f"pass {name}.reshape({expected_shape})"
    noun = "observation" if name == "observed" else "value"
    return f"pass one {noun} for each case, in shape {expected_shape}"


def check_observed_shape(
    shape: Shape, axis: int, observed_shape: Shape, name: str = "members", noun: str = "member"
) -> None:
    """Raise `ValueError` unless `observed_shape` broadcasts to or from `shape` without `axis`."""
    case_shape = shape[:axis] + shape[axis + 1 :]
    if can_broadcast_together(case_shape, observed_shape):
        return
    advice = format_reshape_advice("observed", observed_shape, case_shape)
    for other, size in enumerate(shape):
        if drop_axis(shape, other) == observed_shape:
            advice = f"if there are {size} {noun}s, pass axis={other}"
            break
    raise ValueError(
        f"observed has shape {observed_shape}, but {name} of shape {shape} with "
        f"axis={axis} have cases of shape {case_shape}; one must be broadcastable to the other; "
        f"{advice}"
    )


def split_into_chunks(shape: Shape, max_elements: int, step: int = 1) -> list[tuple[slice, ...]]:
    """Return the indices that split an array of this `shape` into chunks of up to `max_elements`.

    Each chunk spans as many trailing axes as possible, and has over `max_elements / 4` elements
    unless the array has fewer. The last axis is split only at multiples of `step`, which can make a
    chunk slightly larger than `max_elements`.
    """
    outer_ndim, inner_size = len(shape), 1
    while outer_ndim and inner_size * shape[outer_ndim - 1] <= max_elements:
        outer_ndim -= 1
        inner_size *= shape[outer_ndim]
    if not outer_ndim:
        return [(slice(None),) * len(shape)]
    length = shape[outer_ndim - 1]
    chunk_count = -(-length // (max_elements // inner_size))
    step = step if outer_ndim == len(shape) else 1
    step_count = -(-length // step)
    first_steps = [step_count * chunk // chunk_count for chunk in range(chunk_count + 1)]
    edges = sorted({min(length, first_step * step) for first_step in first_steps})
    slices = [[slice(i, i + 1) for i in range(size)] for size in shape[: outer_ndim - 1]]
    slices.append(list(itertools.starmap(slice, itertools.pairwise(edges))))
    return list(itertools.product(*slices, *[[slice(None)]] * (len(shape) - outer_ndim)))
