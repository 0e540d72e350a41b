"""Validate, convert and align arguments as torchregress does.

Tensors and NumPy arrays keep their dtype, Python numbers and lists become float32, and an argument
of shape ``[N, 1]`` is paired row by row with one of shape ``[N]``.
"""

import math
import operator
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import as_host_view, to_float
from properly.arrays.libraries import Array, get_namespace, is_masked, is_tensor, stop_gradient
from properly.arrays.operands import (
    as_array,
    get_float_bits,
    is_pandas,
    is_python_data,
    to_common_namespace,
)
from properly.arrays.pandas_alignment import align_operands, read_operand
from properly.arrays.shapes import Shape, can_broadcast_to

type QuantileDict = Mapping[float, Array]


def check_elements(is_invalid: Array, array: Array, name: str, requirement: str) -> None:
    """If any of `is_invalid` is True, raise a ValueError showing the first such `array` element."""
    if is_invalid.any():
        flat_index = int(is_invalid.reshape(-1).nonzero()[0][0])
        index = tuple(map(int, np.unravel_index(flat_index, tuple(is_invalid.shape))))
        location = f" at index {list(index)}" if index else ""
        raise ValueError(f"{name} is {array[index].item()}{location}; {requirement}") from None


def has_finite_sum(array: Array) -> bool:
    """Return whether `array.sum()` is finite, which shows that all elements are, without a mask.

    False does not imply a non-finite element, because a sum of finite elements can overflow.
    """
    if is_tensor(array):
        return math.isfinite(stop_gradient(array).sum())
    with np.errstate(over="ignore", invalid="ignore"):
        return math.isfinite(array.sum())


def check_finite(arrays: dict[str, Array]) -> None:
    """Raise a ValueError if any of the named arrays contains NaN or an infinity."""
    for name, array in arrays.items():
        if not has_finite_sum(array):
            requirement = "it must be finite, so drop or fill in such rows"
            check_elements(~get_namespace(array).isfinite(array), array, name, requirement)


def check_not_nan(arrays: dict[str, Array]) -> None:
    """Raise a ValueError if any of the named arrays contains NaN."""
    for name, array in arrays.items():
        if not has_finite_sum(array):
            requirement = "drop or fill in the rows with missing values"
            check_elements(array != array, array, name, requirement)


def check_not_empty(array: Array, name: str) -> None:
    """Raise a ValueError if `array` has no elements."""
    if 0 in array.shape:
        raise ValueError(f"{name} is empty, with shape {tuple(array.shape)}; pass some values")


def check_shape(array: Array, name: str, is_valid: bool, expected: str) -> None:
    """Unless `is_valid`, raise a ValueError that shows `array.shape` and the `expected` text."""
    if not is_valid:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; pass {expected}")


def _read_array(value: object, name: str) -> Array:
    array = as_array(value, name)
    bits = get_float_bits(array, name)
    if is_masked(array):
        return to_float(array, array.dtype if bits else np.dtype(float))
    return array if is_tensor(array) else np.asarray(array)


def _has_only_float_arrays(values: Collection[Array]) -> bool:
    """Return whether `values` are all floating-point ndarrays or all floating-point CPU tensors."""
    # On this hot path, list comprehensions are faster than generators.
    cls = type(next(iter(values)))
    if cls is np.ndarray:
        return all([type(x) is cls and x.dtype.kind == "f" for x in values])  # noqa: C419
    return cls is getattr(sys.modules.get("torch"), "Tensor", None) and all(
        [type(x) is cls and x.is_cpu and x.dtype.is_floating_point for x in values]  # noqa: C419
    )


def align_by_label(arguments: dict[str, Array]) -> dict[str, Array]:
    """Convert pandas arguments to arrays, reordered to match the target's index and columns."""
    if not any([is_pandas(value) for value in arguments.values()]):  # noqa: C419
        return arguments
    labelled = []
    target_names = ("y_true", "target", "log_prob_target")
    for name in sorted(arguments, key=lambda name: name not in target_names):
        operand = read_operand(name, arguments[name])
        # Each axis gets a key. Axes of different operands with equal keys are aligned by label.
        keys = [*range(len(operand.shape))]
        if name in ("y_samples", "y_pred_samples"):  # Axis 0 holds the draws.
            keys = [key - 1 for key in keys]
        elif name in ("support", "bin_edges") and keys:
            keys[-1] = 1  # Align the last axis with axis 1 of `density` or `cdf`.
        elif name in ("true_values", "reference_values", "posterior_samples") and keys:
            keys[-1] = -1  # These arguments have their variables along the last axis.
            if name == "posterior_samples" and len(keys) > 1:
                keys[-2] = -2  # This axis holds the draws, and is aligned with no other argument.
        labelled.append(operand._replace(keys=tuple(keys)))
    values = align_operands(labelled)[0]
    return arguments | dict(zip([operand.name for operand in labelled], values, strict=True))


def read_operands(**arguments: Array) -> dict[str, Array]:
    """Convert all arguments to tensors if any of them is a tensor, and otherwise to ndarrays."""
    if _has_only_float_arrays(arguments.values()):
        return arguments
    arguments = align_by_label(arguments)
    arrays = {name: _read_array(value, name) for name, value in arguments.items()}
    python_names = [name for name, value in arguments.items() if is_python_data(value)]
    if python_names:
        # If another operand is float64, so is the result, and float32 would only lose precision.
        has_float64 = any(
            get_float_bits(arrays[name]) > 32 for name in arrays if name not in python_names
        )
        for name in python_names:
            arrays[name] = arrays[name].astype(np.float64 if has_float64 else np.float32)
    return to_common_namespace(arrays)[1]


def to_numpy(array: Array) -> NDArray[Any]:
    """Convert an array or tensor to an ndarray, without a copy where possible."""
    if not is_tensor(array):
        return np.asarray(array)
    return as_host_view((array.float() if 0 < get_float_bits(array) < 32 else array).detach().cpu())


def as_numpy_array(value: object, name: str) -> NDArray[Any]:
    """Convert an array-like argument to an ndarray. `name` identifies it in errors."""
    return to_numpy(_read_array(value, name))


def as_float64_array(value: object, name: str) -> NDArray[np.float64]:
    """Convert an array-like argument to a float64 ndarray. `name` identifies it in errors."""
    return as_numpy_array(value, name).astype(np.float64, copy=False)


def read_quantile_dict(
    y_pred_quantiles: object, min_level_count: int, name: str = "y_pred_quantiles"
) -> tuple[list[float], dict[str, Array]]:
    """Return the sorted levels of ``{level: values}``, and ``{"name[level]": values}`` in order."""
    if not isinstance(y_pred_quantiles, Mapping):
        raise TypeError(
            f"{name} must be a dict from level to predictions, such as "
            f"{{0.05: lower, 0.95: upper}}; got a {type(y_pred_quantiles).__name__}"
        )
    values = {float(level): value for level, value in y_pred_quantiles.items()}
    levels = sorted(values)
    if len(levels) < len(y_pred_quantiles):
        raise ValueError(f"{name} repeats a level in {list(y_pred_quantiles)}; drop one")
    if len(levels) < min_level_count:
        raise ValueError(f"{name} has the levels {levels}; pass at least {min_level_count}")
    for level in levels:
        if not 0 <= level <= 1:
            raise ValueError(
                f"{name} has the level {level}; levels must be from 0 to 1, so write 0.95 for 95%"
            )
    return levels, {f"{name}[{level}]": values[level] for level in levels}


def as_positive_integer(value: Any, name: str) -> int:
    """Return `value` as an int, or raise a ValueError unless it is an integer of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1; got {value!r}")
    return operator.index(value)


def squeeze_shape(shape: Shape) -> Shape:
    """Return a shape without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def _strip_trailing_ones(shape: Shape) -> Shape:
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _get_broadcast_size(shape: Shape) -> float:
    # A zero-size shape counts as the largest: a scalar broadcasts to it, but not the reverse.
    return math.prod(shape) or math.inf


def align_shapes(arrays: dict[str, Array]) -> list[Array]:
    """Broadcast all `arrays` to the shape of the largest.

    Shapes that differ only by trailing axes of length 1, such as ``[N]`` and ``[N, 1]``, count as
    equal. Of such shapes, the one that comes first in `arrays` is used.
    """
    if len({array.shape for array in arrays.values()}) == 1:
        return list(arrays.values())
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    largest = max(shapes.values(), key=_get_broadcast_size)
    for name, shape in shapes.items():
        if _strip_trailing_ones(shape) == _strip_trailing_ones(largest):
            shapes[name] = largest
    target_name = max(shapes, key=lambda key: (_get_broadcast_size(shapes[key]), len(shapes[key])))
    target_shape, aligned = shapes[target_name], []
    for name, array in arrays.items():
        if not can_broadcast_to(shapes[name], target_shape):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {target_name} has shape "
                f"{tuple(arrays[target_name].shape)}; pass one value of each for every target"
            )
        if array.shape != target_shape:
            array = get_namespace(array).broadcast_to(array.reshape(shapes[name]), target_shape)
        aligned.append(array)
    return aligned


def align_rows(arrays: dict[str, Array]) -> list[Array]:
    """Apply `align_shapes` after checking that axis 0 exists and has one length in all arrays."""
    first_name, first_array = next(iter(arrays.items()))
    for name, array in arrays.items():
        if not array.ndim:
            raise ValueError(f"{name} is a single number; pass an array with a row for each target")
        if array.shape[0] != first_array.shape[0]:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {first_name} has shape "
                f"{tuple(first_array.shape)}; pass the same number of rows"
            )
    return align_shapes(arrays)


def has_draws_shape(samples: Array, y_true: Array) -> bool:
    """Return whether ``samples.shape[1:]`` equals ``y_true.shape``, ignoring axes of length 1."""
    return bool(samples.ndim) and squeeze_shape(samples.shape[1:]) == squeeze_shape(y_true.shape)


def align_draws(samples: Array, y_true: Array, name: str) -> Array:
    """Reshape `samples` to ``[draw count, *y_true.shape]``, changing only axes of length 1."""
    shape = samples.shape
    if shape and shape[0] and shape[1:] == y_true.shape:
        return samples
    if not has_draws_shape(samples, y_true) or not shape[0]:
        expected_shape = ", ".join(map(str, ("S", *y_true.shape)))
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but y_true has shape {tuple(y_true.shape)}; "
            f"pass shape ({expected_shape}), with S >= 1 draws along the first axis"
        )
    return samples.reshape((shape[0], *y_true.shape))
