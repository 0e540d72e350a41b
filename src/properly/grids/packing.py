"""Comparing values that are stored with `scale_factor` and `add_offset` with a threshold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from properly.labelled.coordinates import Variable


def _has_single_precision(number: np.generic) -> bool:
    """Whether `number` is a float32, or a widened one such as 0.10000000149011612."""
    if number.dtype.kind != "f":
        return False
    with np.errstate(over="ignore"):
        narrow = np.float32(number.item())
    return number.itemsize < 8 or float(str(narrow)) != float(narrow) == number.item()


def snap_to_threshold(
    decoded: Variable, attributes: Mapping[Any, Any], threshold: float
) -> Variable:
    """Return `decoded`, with `threshold` for the values that equal it up to unpacking's rounding.

    `attributes` are those of the stored variable. For example, 3 * 0.1 exceeds 0.3 in float64.
    """
    is_packed = "scale_factor" in attributes or "add_offset" in attributes
    if not (is_packed and decoded.dtype.kind == "f" and math.isfinite(threshold)):
        return decoded
    scale = np.ravel(attributes.get("scale_factor", 1))[0]
    offset = np.ravel(attributes.get("add_offset", 0))[0]
    is_single = decoded.dtype.itemsize < 8 or any(map(_has_single_precision, (scale, offset)))
    magnitude = abs(threshold - float(offset)) + abs(float(offset))
    # The limit of half a step keeps adjacent stored integers distinct.
    tolerance = min(magnitude * 2.0 ** (-22 if is_single else -51), abs(float(scale)) / 2)
    is_equal = abs(decoded.astype(float) - threshold) < tolerance
    return decoded.copy(deep=False, data=decoded.where(~is_equal, threshold).data)
