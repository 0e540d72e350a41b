"""Parsing and lookup of the levels of a quantile forecast."""

import bisect
import itertools
import reprlib
from collections.abc import Sequence

import numpy as np

from properly.arrays.libraries import Array, is_compiling, is_tensor
from properly.forecasts.memoize import call_memoized

type Levels = Sequence[float]

MIN_LEVEL_SPACING = 1e-7
"""Levels closer than this are treated as equal, since they differ only by rounding."""

_MAX_LINEAR_SEARCH_LENGTH = 1000


def read_levels(levels: Array) -> tuple[float, ...]:
    """Validate `levels`, which may be numbers or strings, and return them as Python floats."""
    if is_tensor(levels):
        levels = levels.detach().cpu()
        levels = (levels.float() if levels.itemsize < 4 else levels).numpy()
    is_vector = not is_compiling() and type(levels) is np.ndarray and levels.ndim == 1
    if is_vector and levels.dtype.kind == "f":
        return call_memoized(_parse_level_bytes, levels.tobytes(), levels.dtype)
    return call_memoized(_validate_levels, _as_floats(levels))


def _parse_level_bytes(data: bytes, dtype: np.dtype[np.floating]) -> tuple[float, ...]:
    return _validate_levels(_as_floats(np.frombuffer(data, dtype)))


def _as_floats(levels: Array) -> tuple[float, ...]:
    try:
        items = levels
        if not isinstance(levels, (list, tuple)):
            array = np.asarray(levels)
            items = array.tolist() if array.dtype == float and array.ndim == 1 else list(array)
        # Converting through `str` turns a float32 0.1 into 0.1, not into 0.10000000149.
        return tuple([x if type(x) is float else float(str(np.asarray(x))) for x in items])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"levels must be a 1-D sequence of numbers; got {reprlib.repr(levels)}"
        ) from error


def _validate_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    ordered = sorted(levels)
    for level in ordered:
        if not 0 <= level <= 1:
            raise ValueError(
                f"levels must be from 0 to 1, but one is {level}; divide percentages by 100"
            )
    for lower, upper in itertools.pairwise(ordered):
        if upper - lower < MIN_LEVEL_SPACING:
            raise ValueError(f"levels has {lower} twice; pass one value for each level")
    return levels


def find_level(level: float, levels: Levels) -> int | None:
    """Return the index of `level` in `levels`, within `MIN_LEVEL_SPACING`, or None."""
    if len(levels) > _MAX_LINEAR_SEARCH_LENGTH:  # Try binary search: `levels` is usually sorted.
        index = bisect.bisect(levels, level - MIN_LEVEL_SPACING, hi=len(levels) - 1)
        if abs(levels[index] - level) < MIN_LEVEL_SPACING:
            return index
    for index, other in enumerate(levels):
        if abs(other - level) < MIN_LEVEL_SPACING:
            return index
    return None


def argsort_levels(levels: Levels) -> list[int]:
    """Return the indices that sort `levels` in increasing order."""
    return [index for _, index in sorted(zip(levels, range(len(levels)), strict=True))]
