"""Alignment of a function's pandas arguments by their labels. pandas is never imported here."""

import reprlib
import sys
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import Array
from properly.arrays.operands import as_array, from_pandas, is_pandas

type Index = Any
"""A pandas Index, or None for an axis without labels."""
type Indexers = dict[int, NDArray[np.intp]]
"""Maps each axis of an argument that must be reordered to the indices to take along it."""

_SCALAR_TYPES = (float, int, str, np.generic, type(None))
_LIST_TYPES = frozenset((list, tuple))


class Operand(NamedTuple):
    """A function argument as unlabelled values, with a pandas index or None for each axis."""

    name: str
    value: Any
    shape: tuple[int, ...]
    indexes: tuple[Index, ...]
    keys: tuple[Hashable, ...]
    """An identifier for each axis. Axes of different operands are aligned if their keys match."""


def get_case_keys(ndim: int) -> tuple[int, ...]:
    """Return the axis identifiers (-ndim, ..., -1), which match axes as broadcasting does."""
    return tuple(range(-ndim, 0))


def should_scan_items(value: object) -> bool:
    """Whether a value is a list or tuple that may hold pandas objects, at any depth."""
    if not isinstance(value, (list, tuple)) or not value or isinstance(value[0], _SCALAR_TYPES):
        return False
    # For a list of rows of scalars, checking the rows' types is faster than scanning each row.
    is_list_of_lists = _LIST_TYPES.issuperset(map(type, value))
    return not (is_list_of_lists and value[0] and isinstance(value[0][0], _SCALAR_TYPES))


def has_pandas_object(value: Any) -> bool:
    """Whether a value is a Series or a DataFrame, or a nested list with one at any position."""
    if should_scan_items(value):
        return True in [has_pandas_object(item) for item in value]
    return is_pandas(value)


def get_nested_shape(value: object) -> tuple[int, ...]:
    """Return the shape of an array, or of a nested list without converting it."""
    if isinstance(value, (list, tuple, range)):
        return (len(value), *(get_nested_shape(value[0]) if len(value) else ()))
    return tuple(getattr(value, "shape", ()))


def read_operand(name: str, value: Any) -> Operand:
    """Return an `Operand` with the values of `value`, and any pandas indexes that it contains."""
    if is_pandas(value):
        indexes = [*value.axes]
        if value.shape[1:] == (1,):  # A single column's name is not a label to align.
            indexes[1] = None
        keys = get_case_keys(value.ndim)
        return Operand(name, from_pandas(value), value.shape, tuple(indexes), keys)
    if has_pandas_object(value):
        items = [read_operand(f"{name}[{position}]", item) for position, item in enumerate(value)]
        values, labels = align_operands(items)
        array = as_array(values, name)  # Raises if the items differ in shape.
        indexes = [None, *map(labels.get, items[0].keys)]
        return Operand(name, array, tuple(array.shape), tuple(indexes), get_case_keys(array.ndim))
    shape = get_nested_shape(value)
    return Operand(name, value, shape, (None,) * len(shape), get_case_keys(len(shape)))


def is_labelled_index(index: Index) -> bool:
    """Whether `index` is neither None nor pandas' default, an unnamed RangeIndex from 0."""
    if index is None:
        return False
    is_range = isinstance(index, sys.modules["pandas"].RangeIndex)
    return not (is_range and index.start == 0 and index.step == 1 and index.name is None)


def find_permutation(index: Index, target: Index) -> NDArray[np.intp] | None:
    """Return `positions` such that `index[positions]` equals `target`, or None if impossible."""
    if len(index) != len(target) or index.nlevels != target.nlevels:
        return None
    if not (index.is_unique and target.is_unique):
        return None
    if getattr(index, "is_overlapping", False):  # `get_indexer` rejects overlapping intervals.
        index, target = index.astype(object), target.astype(object)
    positions: NDArray[np.intp] = index.get_indexer(target)
    # `IntervalIndex.get_indexer` matches points to intervals, so it may repeat a position.
    if (positions < 0).any() or not np.bincount(positions, minlength=len(index)).all():
        return None
    return positions


def _describe_labels(operand: Operand, axis: int) -> str:
    labels = [str(label) for label in operand.indexes[axis][:4]]
    count = operand.shape[axis]
    label_text = ", ".join([*labels, "..."] if count > len(labels) else labels)
    axis_text = f" along axis {axis}" if len(operand.shape) > 1 else ""
    return f"{operand.name} has the labels [{label_text}]{axis_text}"


def _find_indexer(
    operand: Operand, axis: int, reference: Operand, reference_axis: int
) -> NDArray[np.intp] | None:
    """Return the indices that reorder `axis` of `operand` to match the labels of `reference`.

    Return None if no reordering is needed. Raise `ValueError` if the labels cannot be matched.
    """
    index, target = operand.indexes[axis], reference.indexes[reference_axis]
    if index.nlevels > 1 and None not in index.names and set(index.names) == set(target.names):
        index = index if index.names == target.names else index.reorder_levels(target.names)
    if index.equals(target):
        return None
    positions = find_permutation(index, target)
    if positions is not None and (positions == np.arange(len(positions))).all():
        return None
    is_labelled = is_labelled_index(index)
    if positions is not None and is_labelled:
        return positions
    if positions is None and not is_labelled:
        return None
    if not is_labelled:
        cause = (
            "a default RangeIndex may hold labels or only positions, so call .sort_index() on "
            f"{reference.name} to match by label"
        )
    elif index.is_unique and target.is_unique:
        unmatched = set(index.tolist()).symmetric_difference(target.tolist())
        cause = (
            f"only one of them has {reprlib.repr(sorted(map(str, unmatched)))}, so select the same "
            "labels from both with .loc or .reindex"
        )
    else:
        cause = "duplicate labels match only in identical order, so make the labels unique"
    raise ValueError(
        f"{_describe_labels(reference, reference_axis)}, but {_describe_labels(operand, axis)}; "
        f"{cause}, or pass .to_numpy() to match by position"
    )


def _check_no_transposed_axes(operands: Sequence[Operand]) -> None:
    """Raise if two operands have the same labels on axes that broadcasting would not pair."""
    labelled = [
        (operand, axis, operand.keys[axis])
        for operand in operands
        for axis, index in enumerate(operand.indexes)
        if is_labelled_index(index)
    ]
    keys = [key for _, _, key in labelled]
    for operand, axis, key in labelled:
        for other, other_axis, other_key in labelled if keys.count(key) == 1 else ():
            if other is operand or key not in other.keys or other_key in operand.keys:
                continue
            if find_permutation(operand.indexes[axis], other.indexes[other_axis]) is not None:
                raise ValueError(
                    f"{_describe_labels(operand, axis)}, which {other.name} has along axis "
                    f"{other_axis}, but broadcasting matches them with its axis "
                    f"{other.keys.index(key)}; "
                    'transpose one, select a single column as a Series (df["y"]), or make a Series '
                    "a column with .to_frame()"
                )


def find_indexers(
    operands: Sequence[Operand], positional: Collection[str] = ()
) -> tuple[list[Indexers], dict[Hashable, Index]]:
    """Return each operand's {axis: indices that align it}, and {axis key: aligned pandas index}.

    Axes with equal entries in `Operand.keys` are aligned, in the label order of the first operand
    that has labels there. If labelled operands differ in order, an unlabelled operand is ambiguous,
    and raises `ValueError` unless its name is in `positional`.
    """
    axes = [(operand, axis, key) for operand in operands for axis, key in enumerate(operand.keys)]
    references: dict[Hashable, tuple[Operand, int]] = {}
    for operand, axis, key in sorted(axes, key=lambda a: not is_labelled_index(a[0].indexes[a[1]])):
        if operand.indexes[axis] is not None:
            references.setdefault(key, (operand, axis))
    _check_no_transposed_axes(operands)
    indexers: list[Indexers] = [{} for _ in operands]
    reordered = {}
    for operand, operand_indexers in zip(operands, indexers, strict=True):
        for axis, key in enumerate(operand.keys):
            if operand.indexes[axis] is None:
                continue
            if (positions := _find_indexer(operand, axis, *references[key])) is not None:
                operand_indexers[axis], reordered[key] = positions, operand.name
    for operand, axis, key in axes if reordered else ():
        is_unlabelled = operand.shape[axis] > 1 and not is_labelled_index(operand.indexes[axis])
        if key in reordered and is_unlabelled and operand.name not in positional:
            raise ValueError(
                f"{references[key][0].name} and {reordered[key]} have their labels in different "
                f"orders, and {operand.name} has no labels to say which it follows; give it an "
                "index, or put the others in one order with .reindex"
            )
    return indexers, {key: operand.indexes[axis] for key, (operand, axis) in references.items()}


def apply_indexers(array: Array, indexers: Indexers) -> Array:
    """Take the indices `indexers[axis]` along each axis of `array`, which may be a nested list."""
    for axis, positions in indexers.items():
        array = array if hasattr(array, "shape") else np.asarray(array)
        array = array[(*[slice(None)] * axis, positions)]
    return array


def align_operands(operands: Sequence[Operand]) -> tuple[list[Any], dict[Hashable, Index]]:
    """Return the values of `operands`, reordered so that their pandas labels match.

    The second result maps each axis identifier in `Operand.keys` to its aligned pandas index.
    """
    indexers, indexes = find_indexers(operands)
    pairs = zip(operands, indexers, strict=True)
    return [apply_indexers(operand.value, indexer) for operand, indexer in pairs], indexes


def _parse_dates(level: Index) -> Index:
    """Return the pandas index `level` as dates if it holds dates or ISO 8601 text, else None."""
    if level.dtype.kind == "M" or level.inferred_type in ("period", "date", "datetime"):
        return level
    if level.dropna().inferred_type != "string":
        return None
    try:  # Other formats are ambiguous: 01/02/2020 may be in January or in February.
        return sys.modules["pandas"].to_datetime(level, format="ISO8601", utc=True)
    except ValueError:
        return None


def _find_time_level(index: Index) -> Index:
    """Return the only level of `index` with dates, or else the only numeric level, or else None."""
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    for position, level in enumerate(levels):
        if level.inferred_type == "categorical" or level.dtype == object:
            levels[position] = sys.modules["pandas"].Index(level.tolist(), tupleize_cols=False)
    candidates = [dates for dates in map(_parse_dates, levels) if dates is not None]
    if len(candidates) > 1:  # Prefer date dtypes to date-like text, such as the ID "1001".
        candidates = [level for level in levels if any(level is dates for dates in candidates)]
    elif not candidates:
        candidates = [level for level in levels if level.dtype.kind in "iufm"]
    return candidates[0] if len(candidates) == 1 else None


def rank_dates(indexes: Sequence[Index], shape: tuple[int, ...], axis: int) -> NDArray[np.intp]:
    """Return the dense rank of each label in `indexes[axis]`, broadcastable to `shape`.

    Dates and numbers rank in sorted order, and other labels by first occurrence. An unsorted,
    unnamed integer index holds old row numbers, as after `sort_values`, so it ranks by position.
    """
    positions = np.indices(shape, sparse=True)[axis]
    index = indexes[axis] if axis < len(indexes) else None
    if index is None or len(index) != shape[axis]:
        return positions
    if index.dtype.kind in "iu" and index.name is None and not index.is_monotonic_increasing:
        return positions
    times = _find_time_level(index)
    ranks: NDArray[np.intp] = (
        index.factorize(use_na_sentinel=False) if times is None else times.factorize(sort=True)
    )[0]
    if (ranks < 0).any():
        raise ValueError(
            "the index along time_axis has a missing date (NaT or NaN); drop those cases"
        )
    return ranks.reshape(positions.shape)
