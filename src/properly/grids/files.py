"""Opening gridded files lazily, in chunks that suit scoring."""

import itertools
import math
from collections.abc import Hashable, Sequence
from pathlib import Path

import numcodecs
import numpy as np
import xarray as xr

from properly.grids.missing import masked
from properly.grids.packing import snap_to_threshold
from properly.grids.paths import is_store
from properly.labelled import conventions
from properly.labelled.conventions import get_common_units

CHUNK_BYTES = 64 << 20

_MOST_JOINED = 512 << 20
_STACKED = (
    conventions.MEMBERS,
    conventions.STARTS,
    conventions.LEADS,
    conventions.LEVELS,
    conventions.TIMES,
)


def _chunks(variable: xr.DataArray, member_dim: Hashable | None) -> dict[Hashable, int]:
    """Join stored chunks, members first, so that none is read twice."""
    stored = variable.encoding.get("preferred_chunks", {})
    chunks = {dim: max(1, min(stored.get(dim, 1), size)) for dim, size in variable.sizes.items()}
    for dim in sorted(variable.dims, key=lambda dim: dim == member_dim)[::-1]:
        size, held = (
            max(1, variable.sizes[dim]),
            math.prod(chunks.values()) * variable.dtype.itemsize,
        )
        room = _MOST_JOINED if dim == member_dim else CHUNK_BYTES
        chunks[dim] = min(size, chunks[dim] * max(1, room // held))
    return chunks


def _open(
    path: Path, member_dim: str | None, valid_range: bool, threshold: float | None
) -> xr.Dataset:
    # A store names its own codecs, and this one would run whatever the store holds.
    numcodecs.registry.codec_registry.pop("pickle", None)
    options = {"engine": "zarr", "consolidated": False} if is_store(path) else {}
    try:
        # An absolute path is never taken for a URL.
        stored = xr.open_dataset(path.absolute(), decode_cf=False, cache=False, **options)  # type: ignore[arg-type]
        dataset = xr.decode_cf(stored, decode_timedelta=False)  # Leads keep the file's own units.
    except (ValueError, OSError, KeyError, TypeError, IndexError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"{path} cannot be read as NetCDF or Zarr: {reason}") from None
    members = member_dim or conventions.find_by_role(dataset, conventions.MEMBERS, dataset.dims)
    for name, array in list(dataset.data_vars.items()):
        lazy = array.variable.chunk(_chunks(array, members))
        values = masked(lazy, stored.variables[name], netcdf=not options, valid_range=valid_range)
        if threshold is not None:
            values = snap_to_threshold(values, stored.variables[name].attrs, threshold)
        dataset[name] = values
    return dataset


def _stackable(parts: Sequence[xr.Dataset], member_dim: str | None) -> list[Hashable]:
    """Return the scalar coordinates that tell the files apart, such as one member in each."""
    first = parts[0]
    names = [
        name
        for name, coordinate in first.coords.items()
        if not coordinate.ndim
        and (
            name == member_dim or any(conventions.has_role(first, name, role) for role in _STACKED)
        )
        and all(name in part.coords for part in parts)
        and any(not np.array_equal(part[name], coordinate) for part in parts)
    ]
    if conventions.find_by_role(first, conventions.STARTS) not in (
        None,
        "time",
    ) and conventions.find_by_role(first, conventions.LEADS):
        names = [name for name in names if name != "time"]  # It is the valid time.
    follows = any(
        name == "time"
        or conventions.find_by_role(first, conventions.STARTS, [name])
        or conventions.find_by_role(first, conventions.LEADS, [name])
        for name in names
    )
    return [name for name in names if name != "valid_time" or not follows]


def _joined(parts: Sequence[xr.Dataset], member_dim: str | None) -> xr.Dataset:
    """Join files that hold the same variables."""
    stacked = _stackable(parts, member_dim)
    joined = xr.combine_by_coords(
        [part.expand_dims(stacked) for part in parts],
        data_vars="minimal",
        coords="different",
        compat="equals",
        join="exact",
        combine_attrs="override",
    )
    assert isinstance(joined, xr.Dataset)
    return joined


def _merged(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    """Merge different variables. Each may have a height of its own, which a dataset cannot hold."""
    heights = {
        name
        for one, other in itertools.combinations(parts, 2)
        for name, own in one.coords.variables.items()
        if not own.ndim
        and (str(name).lower() in conventions.LEVELS or "positive" in own.attrs)
        and not own.equals(other.coords.variables.get(name, own))
        and not other[name].ndim
    }
    parts = [part.drop_vars(heights - {*part.dims}, errors="ignore") for part in parts]
    return xr.merge(parts, compat="equals", join="exact", combine_attrs="override")


def open_grids(
    paths: Sequence[Path],
    member_dim: str | None,
    *,
    valid_range: bool,
    threshold: float | None = None,
) -> xr.Dataset:
    """Return the files as one dataset, joined by their coordinates.

    Each file may have its own packing, so values are matched with `threshold` before the join.
    """
    parts = [_open(path, member_dim, valid_range, threshold) for path in paths]
    if not any(part.data_vars for part in parts):
        raise ValueError(
            f"{paths[0]} has no variables outside groups; pass the folder of one group of a Zarr "
            "store, or save the group as a file of its own"
        )
    if len(parts) == 1:
        return parts[0]
    variables = {name for part in parts for name in part.data_vars}
    leads = [
        name for name in parts[0].coords if conventions.has_role(parts[0], name, conventions.LEADS)
    ]
    for name in (*variables, *leads):
        get_common_units(
            {
                f"{name} in {p}": part[name]
                for p, part in zip(paths, parts, strict=True)
                if name in part
            }
        )
    alike: dict[frozenset[Hashable], list[xr.Dataset]] = {}
    for part in parts:
        alike.setdefault(frozenset(part.data_vars), []).append(part)
    try:
        return _merged([_joined(group, member_dim) for group in alike.values()])
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{paths[0]} and the files after it do not join by their coordinates ({error}); pass "
            "the files of one model, on one grid, without overlaps"
        ) from None
