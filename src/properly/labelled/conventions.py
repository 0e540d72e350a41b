"""Conventional names of dimensions and coordinates, and `units` attributes.

A role, such as `MEMBERS`, is the tuple of lower-case names that such a dimension commonly has.
Units are compared but never converted. This module does not import xarray.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

MEMBERS = (
    "member",
    "number",
    "realization",
    "realisation",
    "ensemble",
    "ensemble_member",
    "ens",
    "member_id",
    "sample",
    "draw",
)
STARTS = (
    "init",
    "init_time",
    "start",
    "start_date",
    "sdate",
    "forecast_reference_time",
    "reference_time",
    "reftime",
)
LEADS = (
    "lead",
    "lead_time",
    "leadtime",
    "step",
    "prediction_timedelta",
    "forecast_period",
    "forecastmonth",
    "forecast_hour",
    "horizon",
)
TIMES = ("valid_time", "time", "date")
LATITUDES, LONGITUDES = ("lat", "latitude"), ("lon", "longitude")
PRESSURES = ("level", "lev", "plev", "pressure", "pressure_level", "isobaricinhpa")
LEVELS = (*PRESSURES, "model_level", "hybrid", "height", "altitude", "depth", "z")

_ROLE_BY_STANDARD_NAME = {
    "realization": MEMBERS,
    "forecast_reference_time": STARTS,
    "forecast_period": LEADS,
    "latitude": LATITUDES,
    "longitude": LONGITUDES,
}
_UNIT_ALIASES = {
    r"kelvins?|deg(rees?)?_?k": "K",
    r"(deg(rees?)?_?|°)c(elsius)?|celsius": "degC",
    r"met(er|re)s?": "m",
    r"seconds?|sec": "s",
    r"days?": "d",
    r"percent": "%",
    r"millibars?|mbar|mb": "hPa",
}
_UNIT_FACTOR = re.compile(r"(/?)\s*([^\s\d/*^.()-]+)(?:\*\*|\^)?(-?\d+)?")


def has_role(array: Any, name: Hashable, role: Collection[str]) -> bool:
    """Whether the name `name`, or its `standard_name` attribute, is in the name group `role`."""
    return find_by_role(array, role, [name]) is not None


def find_by_role(
    array: Any, role: Collection[str], candidates: Iterable[Hashable] | None = None
) -> Hashable | None:
    """Return the first of `candidates` (default: all coordinates) that matches `role`, or None.

    `role` is a tuple of conventional names, such as `LATITUDES`. A candidate matches by its
    lower-case name or by its `standard_name` attribute.
    """
    coordinates = array.coords.variables
    for name in coordinates if candidates is None else candidates:
        if str(name).lower() in role:
            return name
        standard = coordinates[name].attrs.get("standard_name") if name in coordinates else None
        if standard is not None and _ROLE_BY_STANDARD_NAME.get(str(standard)) is role:
            return name
    return None


def as_dims(requested: Any, available: Collection[Hashable], argument: str) -> tuple[Hashable, ...]:
    """Convert `requested` (None, a name or several) to a tuple. Raise if one is not `available`."""
    if requested is None:
        return ()
    names = (requested,) if isinstance(requested, str) else tuple(requested)
    for name in names:
        if name not in available:
            raise ValueError(f"{argument} has {name!r}, but the dimensions are {tuple(available)}")
    return tuple(dict.fromkeys(names))


def _parse_units(units: str) -> dict[str, int] | str:
    """Return the exponent of each symbol, so that "m/s", "m s-1" and "m s**-1" compare equal.

    A string that cannot be parsed is returned as it is.
    """
    powers: dict[str, int] = {}
    units = re.sub(r"(?i)(deg(?:rees?)?) ", r"\1_", units.strip())
    if "(" in units or _UNIT_FACTOR.sub("", units).strip(" .*"):
        return units
    for slash, symbol, power in _UNIT_FACTOR.findall(units):
        aliases = (s for pattern, s in _UNIT_ALIASES.items() if re.fullmatch(pattern, symbol, re.I))
        symbol = next(aliases, symbol)
        powers[symbol] = powers.get(symbol, 0) + int(power or 1) * (-1 if slash else 1)
    return powers


def get_common_units(arrays: Mapping[str, Any]) -> str | None:
    """Return the `units` attribute of `arrays`, or None if none has it. Raise on a mismatch."""
    declared = [(name, str(a.attrs["units"])) for name, a in arrays.items() if a.attrs.get("units")]
    for name, units in declared[1:]:
        if units != declared[0][1] and _parse_units(units) != _parse_units(declared[0][1]):
            raise ValueError(
                f"{declared[0][0]} has units {declared[0][1]!r}, but {name} has {units!r}; convert "
                'one of them, and set its attrs["units"]'
            )
    return declared[0][1] if declared else None


def build_unit_attributes(units: str | None, exponent: float) -> dict[str, str]:
    """Return the attributes of a result whose units are `units` to the power `exponent`."""
    if not exponent or units == "1":
        return {"units": "1"}
    if units is None:
        return {}
    if match := re.fullmatch(r"\((.*)\)\^([\d.]+)", units):
        units, exponent = match[1], exponent * float(match[2])
    return {"units": units if exponent == 1 else f"({units})^{exponent:g}"}
