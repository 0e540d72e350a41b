"""Telling gridded input from tables, without importing xarray."""

import glob
from pathlib import Path

_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_GRIB = (".grib", ".grib1", ".grib2", ".grb", ".grb2")


def is_store(path: Path) -> bool:
    """Whether a path is a Zarr store, of either version."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def grid_paths(given: str) -> list[Path]:
    """Return the NetCDF files and Zarr stores that a path, folder or pattern names, if any."""
    path = Path(given)
    if path.suffix.lower() in _GRIB and path.is_file():
        raise ValueError(f"{path} is GRIB; convert it to NetCDF or Zarr, as cfgrib and ecCodes do")
    if is_store(path) or path.is_file():
        found = [path]
    else:
        found = sorted(
            path.iterdir() if path.is_dir() else map(Path, glob.glob(given, recursive=True))
        )
    return [one for one in found if one.suffix.lower() in _SUFFIXES or is_store(one)]
