"""The marks of missing values that xarray leaves as numbers.

The rules are the NetCDF User's Guide's attribute conventions, which CF adopts. They are about the
values as stored, before any scale and offset.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from properly.labelled.coordinates import Variable

# What NetCDF holds where nothing was written, if a variable names no fill value. Bytes have none.
_NEVER_WRITTEN = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


class _Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


def _stated_range(attributes: Mapping[Any, Any]) -> _Range:
    both = np.ravel(attributes.get("valid_range", ()))
    ends = both if both.size == 2 else [attributes.get(f"valid_{end}") for end in ("min", "max")]
    given = dict(zip(_Range._fields, map(np.ravel, ends), strict=True))  # type: ignore[arg-type]
    return _Range(
        **{
            name: end.item()
            for name, end in given.items()
            if end.size == 1 and end.dtype.kind in "fiu" and not np.isnan(end[0])
        }
    )


def has_valid_range(attributes: Mapping[Any, Any]) -> bool:
    """Whether a variable states its lowest or highest valid value."""
    return _stated_range(attributes) != _Range()


def _meant_type(stored: Variable, stated: _Range) -> np.dtype[Any]:
    """Classic files have no unsigned types, and mark them by an attribute or a byte's range."""
    own = stored.dtype
    is_byte = own == np.int8 and stated.low >= 0 and 127 < stated.high <= 255
    marked = {"true": "u", "false": "i"}.get(str(stored.attrs.get("_Unsigned")))
    kind = own.kind if own.kind == "f" else marked or ("u" if is_byte else own.kind)
    return np.dtype(f"{kind}{own.itemsize}")


def _as_stored(stated: _Range, stored: Variable, meant: np.dtype[Any]) -> _Range:
    """Return a range as it applies to the stored values, in the type that they are meant as."""
    if meant.kind == "f":
        with np.errstate(over="ignore"):  # In float32, 0.1 is above a valid_max of 0.1.
            return _Range(*map(meant.type, stated))
    if not any(isinstance(end, float) and math.isfinite(end) for end in stated):
        held, wrap = np.iinfo(stored.dtype), 1 << 8 * meant.itemsize
        lowest = np.iinfo(meant).min
        return _Range(
            *((x - lowest) % wrap + lowest if held.min <= x <= held.max else x for x in stated)
        )
    # Against the rules, many packed files give floats in the unpacked units.
    scale, offset = (
        np.ravel(stored.attrs.get(name, default)).item()
        for name, default in (("scale_factor", 1), ("add_offset", 0))
    )
    ends = [(end - offset) / scale for end in stated]
    is_packed = (scale, offset) != (1, 0)
    return _Range(*(np.round(sorted(ends)) if is_packed else ends))


def masked(decoded: Variable, stored: Variable, *, netcdf: bool, valid_range: bool) -> Variable:
    """Return a chunked variable with NaN for the values never written, or marked as invalid.

    `decoded` is xarray's reading of `stored`, and has the chunks to use.
    """
    if decoded.dtype.kind not in "fiu":
        return decoded
    stated = _stated_range(stored.attrs)
    meant, has_range = _meant_type(stored, stated), valid_range and stated != _Range()
    is_recast = meant.kind != stored.dtype.kind
    # Read as unsigned, the default fill would lie amid the real values.
    has_default = netcdf and "_FillValue" not in stored.attrs and not is_recast
    never_written = _NEVER_WRITTEN.get(stored.dtype.str[1:]) if has_default else None
    if never_written is None and not has_range and not is_recast:
        return decoded
    # Decoding these same chunks reads each once.
    stored = stored.chunk(dict(decoded.chunksizes))
    stored.attrs = stored.attrs | (
        {"_Unsigned": str(meant.kind == "u").lower()} if is_recast else {}
    )
    alone = xr.Dataset({"values": stored})
    found = xr.decode_cf(alone, decode_coords=False, decode_timedelta=False)["values"].variable
    if never_written is not None:
        found = found.where(stored != stored.dtype.type(never_written))
    if has_range:
        low, high = _as_stored(stated, stored, meant)
        values = stored.astype(meant)
        found = found.where((values >= low) & (values <= high))
    return xr.Variable(decoded.dims, found.data, decoded.attrs)
