"""A cache for constants derived from quantile levels or categories, which rarely change.

Processing one level in Python takes longer than scoring a thousand cases in a compiled kernel.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from properly.arrays.libraries import Array, is_compiling

type TableBuilder = Callable[..., dict[str, Array]]

_MAX_CACHED_ITEMS = 1 << 14


@functools.lru_cache(32)
def _call_with_cache(function: Callable[..., Any], *arguments: Hashable) -> Any:
    return function(*arguments)


def call_memoized[Result](
    function: Callable[..., Result], items: Sequence[object], *options: Hashable
) -> Result:
    """Return `function(items, *options)`, cached. The caller must not modify the result."""
    if is_compiling() or len(items) > _MAX_CACHED_ITEMS:
        return function(items, *options)
    return _call_with_cache(function, items, *options)  # type: ignore[no-any-return]


def _build_arrays(
    items: Sequence[object], function: TableBuilder, *options: Hashable
) -> dict[str, Array]:
    tables = function(items, *options)
    if is_compiling():
        return tables
    return {name: np.array(row, float) for name, row in tables.items()}


def get_memoized_tables(
    function: TableBuilder, items: Sequence[object], *options: Hashable
) -> dict[str, Array]:
    """Return the cached `function(items, *options)`, a dict of lists, as a dict of float arrays.

    Under `torch.compile`, the lists are returned unconverted and nothing is cached.
    """
    return call_memoized(_build_arrays, items, function, *options)
