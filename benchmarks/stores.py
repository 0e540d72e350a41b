"""Time the command `properly score` on a Zarr store of 51 ensemble members on a 0.25° grid.

Run as `stores.py FORECASTS OBSERVATIONS`, this file is the baseline: it only sums the two stores.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

_STARTS, _LEADS = 4, 10
_GRID = {"lat": np.linspace(90, -90, 721), "lon": np.arange(1440) / 4}


def _generate_field(coords: dict[str, Any], seed: int) -> xr.DataArray:
    shape = tuple(map(len, coords.values()))
    chunks = [-1 if dim in (*_GRID, "member") else 1 for dim in coords]
    noise = da.random.default_rng(seed).standard_normal(shape, chunks=chunks, dtype="f4")
    return xr.DataArray(280 + noise, coords, name="t2m", attrs={"units": "K"})


def write_stores(directory: Path) -> tuple[Path, Path]:
    """Write Zarr stores of forecasts (8.5 GB) and observations, with one lat-lon grid per chunk."""
    days = np.datetime64("2026-01-01", "ns") + np.arange(_STARTS + _LEADS).astype("m8[D]")
    runs = {"init": days[:_STARTS], "lead": days[1 : _LEADS + 1] - days[0], "member": range(51)}
    paths = directory / "forecast.zarr", directory / "analysis.zarr"
    for seed, (coords, path) in enumerate(zip([runs, {"time": days}], paths, strict=True)):
        encoding = {"t2m": {"chunks": (*[1] * len(coords), 721, 1440)}}
        _generate_field(coords | _GRID, seed).to_zarr(path, encoding=encoding, consolidated=False)
    return paths


def measure_all_rows() -> dict[str, Any]:
    """Time `properly score`, and xarray's reading alone, on Zarr stores. Needs 8 GB of disk."""
    from benchmarks.processes import measure_commands

    with tempfile.TemporaryDirectory() as directory:
        paths = write_stores(Path(directory))
        commands = {
            "properly score": ["properly", "score", *paths, "--by=lead", "--format=csv"],
            "xarray, only reading and summing": [__file__, *paths],
        }
        runs = measure_commands(commands, 3)
    # If members and observations are independent with unit-variance normal noise, the expected
    # unbiased CRPS is 1 / √π.
    scores = [float(row.split(",")[3]) for row in runs["properly score"].stdout.split()[1:]]
    np.testing.assert_allclose(scores, np.pi**-0.5, rtol=2e-3)
    return {f"{_STARTS} starts x {_LEADS} leads x 51 members, 8.5 GB": runs}


if __name__ == "__main__":
    opened = (xr.open_zarr(path, consolidated=False).t2m for path in sys.argv[1:])
    dask.compute(*(array.data.sum() for array in opened))
