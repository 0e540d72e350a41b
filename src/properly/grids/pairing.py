"""Finding the members, and which observed variable goes with each forecast one."""

from collections.abc import Hashable, Sequence

import xarray as xr

from properly import text
from properly.labelled import conventions
from properly.labelled.alignment import list_variables


def member_dim(forecasts: xr.Dataset, observed: xr.Dataset, given: str | None) -> Hashable:
    """Return the dimension of the members."""
    usual = [
        dim for dim in forecasts.dims if conventions.has_role(forecasts, dim, conventions.MEMBERS)
    ]
    if given in forecasts.dims or (given is None and len(usual) == 1):
        return given or usual[0]
    theirs = given or conventions.find_by_role(observed, conventions.MEMBERS, observed.dims)
    if not usual and observed.sizes.get(theirs, 0) > 1:
        raise ValueError(
            f"only the observations have members, along {theirs!r}; name the forecast first"
        )
    raise ValueError(
        f"the forecast has the dimensions {text.format_list(forecasts.dims)}; name the "
        "one that holds "
        "the members with --member-dim"
    )


def with_time_as(forecasts: xr.Dataset, meaning: str | None) -> xr.Dataset:
    """Mark the forecast's `time` as its "start", or as the time that it is "valid" for."""
    if meaning is None:
        return forecasts
    name = next((name for name in ("time", "date") if name in forecasts.coords), None)
    if name is None or "valid_time" in forecasts.coords:
        raise ValueError("--time-is needs a forecast with a time and no valid_time; leave it out")
    time = forecasts[name].variable.to_base_variable()
    if meaning == "valid":
        return forecasts.assign_coords(valid_time=time)
    time.attrs = time.attrs | {"standard_name": "forecast_reference_time"}
    return forecasts.assign_coords({name: time})


def with_forecast_names(observed: xr.Dataset, forecasts: xr.Dataset, dim: Hashable) -> xr.Dataset:
    """Rename "latitude" to "lat" and the like, and drop a lone member."""
    for role in (
        conventions.LATITUDES,
        conventions.LONGITUDES,
        conventions.PRESSURES,
        conventions.LEVELS,
    ):
        # A scalar height may belong to another variable than the other side's levels do.
        ours, theirs = (
            conventions.find_by_role(
                one, role, one.dims if role is conventions.LEVELS else (*one.dims, *one.coords)
            )
            for one in (forecasts, observed)
        )
        if ours is not None and theirs is not None and ours not in observed.variables:
            observed = observed.rename({theirs: ours})
    members = (
        dim
        if dim in observed.dims
        else conventions.find_by_role(observed, conventions.MEMBERS, observed.dims)
    )
    if members is not None and observed.sizes[members] == 1:
        return observed.isel({members: 0}, drop=True)
    if members is not None and members not in {*forecasts.dims} - {dim}:
        raise ValueError(
            f"the observations have {observed.sizes[members]} members along {members!r}; pass one"
        )
    return observed


def paired_variables(
    forecasts: xr.Dataset,
    observed: xr.Dataset,
    dim: Hashable,
    asked: Sequence[str],
    notes: list[str],
) -> dict[str, str]:
    """Return the observed variable for each forecast one. `asked` holds "tas" or "tas=t2m"."""
    ours, theirs = (
        [
            str(name)
            for name in list_variables(one, along)
            if one[name].dtype.kind in "fiub" and one[name].ndim
        ]
        for one, along in ((forecasts, dim), (observed, None))
    )
    pairs = {one.partition("=")[0]: one.rpartition("=")[2] for one in asked}
    if not asked:
        pairs = {name: name for name in ours if name in theirs}
        if not pairs and len(ours) == len(theirs) == 1:
            pairs = {ours[0]: theirs[0]}
            notes.append(
                f"The forecast's {ours[0]!r} was scored against the observed {theirs[0]!r}."
            )
        if unpaired := [name for name in ours if name not in pairs]:
            notes.append(f"Left out {text.format_list(unpaired)}, which the observations lack.")
    if not pairs or pairs.keys() - {*ours} or {*pairs.values()} - {*theirs}:
        raise ValueError(
            f"the forecast has the variables [{text.format_list(ours)}] along {dim!r}, and the "
            f"observations have [{text.format_list(theirs)}]; pair some as --variable "
            "FORECAST=OBSERVED"
        )
    return pairs
