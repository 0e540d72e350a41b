"""Validation of options and array values, and the policies for missing values."""

import os
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import as_host_view, to_float
from properly.arrays.libraries import Array, get_namespace, is_masked, is_on_host, is_traced
from properly.arrays.shapes import split_into_chunks

type NanPolicy = Literal["propagate", "omit", "raise"] | None
"""None selects the default: ``"omit"`` for xarray input, and ``"propagate"`` for any other."""

_CHECK_CHUNK_ELEMENTS = 1 << 17
_SEARCH_CHUNK_ELEMENTS = 1 << 22
_PACKAGE_PREFIXES = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def as_number(value: Any, name: str, is_valid: Callable[[float], bool], description: str) -> float:
    """Return `value` as a float if `is_valid(value)`, or raise "<name> must be <description>"."""
    # `torch.compile` presents a NumPy scalar as an array.
    is_scalar = isinstance(value, (np.bool_, np.ndarray)) and not value.ndim
    is_number = isinstance(value, (float, int, Real)) or is_scalar
    if is_number and is_valid(value):
        return value if type(value) is float else float(value)
    raise (ValueError if is_number else TypeError)(f"{name} must be {description}; got {value!r}")


def as_level(level: object) -> float:
    """Return `level` as a float from 0 to 1, or raise."""
    description = "a number from 0 to 1, such as 0.9 for 90%"
    return as_number(level, "level", lambda value: 0 <= value <= 1, description)


def check_values(
    array: Array,
    name: str,
    is_invalid: Callable[[NDArray[Any]], Any],
    message: str,
    *,
    by_row: bool = False,
) -> None:
    """Raise ValueError("<name> <message>") if the mask `is_invalid(array)` has a true element.

    {value} in `message` is replaced by the first invalid element. `is_invalid` is called on chunks.
    With `by_row`, chunks span the whole last axis, and the mask may be shorter along that axis. GPU
    and traced arrays are not checked, since that would synchronise the GPU or break the trace.
    """
    if type(array) is not np.ndarray:
        if not (isinstance(array, (float, int)) or is_on_host(array)):
            return
        array = np.asarray(array, float) if isinstance(array, (float, int)) else as_host_view(array)
    dtype = array.dtype if array.dtype.kind == "f" and array.itemsize > 2 else np.dtype(float)
    chunks = [array]
    if array.size > _CHECK_CHUNK_ELEMENTS:
        shape, width = (array.shape[:-1], array.shape[-1]) if by_row else (array.shape, 1)
        indices = split_into_chunks(shape, max(1, _CHECK_CHUNK_ELEMENTS // width))
        chunks = [array[(*index, ...)] for index in indices]
    for chunk in chunks:
        values = to_float(chunk, dtype)
        invalid = is_invalid(values)
        if np.count_nonzero(invalid):
            value = values[np.unravel_index(np.argmax(invalid), np.shape(invalid))]
            raise ValueError(f"{name} {message.format(value=value)}")


class LeftOutWarning(UserWarning):
    """Reports how many forecast cases were omitted under ``nan_policy="omit"``, and why."""


def warn_omitted_cases(count: int, total: int, reason: str) -> None:
    """Warn that `count` of `total` cases were omitted, unless `count` is 0."""
    if count:
        message = f"left out {count:,} of {total:,} cases: {reason}"
        warnings.warn(message, LeftOutWarning, skip_file_prefixes=_PACKAGE_PREFIXES)


def check_nan_policy(nan_policy: object) -> None:
    """Raise unless `nan_policy` is a valid `NanPolicy`."""
    if nan_policy is None:
        return
    if not isinstance(nan_policy, str) or nan_policy not in ("propagate", "omit", "raise"):
        raise ValueError(f'nan_policy must be "propagate", "omit" or "raise"; got {nan_policy!r}')


def is_known_nan_free(array: Array) -> bool:
    """Whether an array is in host memory and has no NaN or masked value."""
    if is_masked(array) or not is_on_host(array):
        return False
    view = as_host_view(array)
    return view.dtype.kind in "fbiu" and not np.isnan(view.min(initial=0))


def check_no_missing_values(score: Array, arrays: dict[str, Array]) -> None:
    """If `score` has a NaN, raise an error with the index of the first missing value in `arrays`.

    Testing `score` first avoids a pass over the larger inputs when nothing is missing.
    """
    xp = get_namespace(score)
    if is_traced(score) or not xp.any(xp.isnan(score)):
        return
    for name, array in arrays.items():
        if isinstance(array, (float, int)):
            array = np.asarray(array)
        index = None if array is None else _find_first_missing_index(array)
        if index is not None:
            raise ValueError(
                f"{name} has a missing (NaN or masked) value at index {index}, and "
                'nan_policy="raise"; fill them in, or pass nan_policy="omit" to leave them out'
            )


def _find_first_missing_index(array: Array) -> list[int] | None:
    xp = get_namespace(array)
    for slices in split_into_chunks(tuple(array.shape), _SEARCH_CHUNK_ELEMENTS):
        chunk = array[(*slices, ...)]
        missing = np.ma.filled(chunk != chunk, True) if is_masked(array) else chunk != chunk
        if xp.any(missing):
            first = int(xp.argmax(xp.astype(xp.reshape(missing, (-1,)), xp.uint8)))
            offsets = np.unravel_index(first, tuple(chunk.shape))
            return [(s.start or 0) + int(i) for s, i in zip(slices, offsets, strict=True)]
    return None
