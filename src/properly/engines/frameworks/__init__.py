"""Adapters to PyTorch and JAX, imported only when a call receives that library's arrays."""

from collections.abc import Iterable, Sequence
from typing import Any


def select_by_mask[Item](items: Iterable[Item], mask: Iterable[bool]) -> list[Item]:
    """Return the items at which `mask` is true."""
    return [item for item, is_selected in zip(items, mask, strict=True) if is_selected]


def scatter_by_mask(
    items: Iterable[object], mask: Sequence[bool], defaults: Sequence[object] | None = None
) -> list[Any]:
    """Return a list with `items` where `mask` is true, and `defaults` (or None) elsewhere."""
    remaining, defaults = iter(items), defaults or [None] * len(mask)
    pairs = zip(defaults, mask, strict=True)
    return [next(remaining) if is_selected else default for default, is_selected in pairs]
