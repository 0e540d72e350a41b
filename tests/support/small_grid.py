"""A small ensemble over starts and leads, and an analysis over time."""

import numpy as np
import pandas as pd
import xarray as xr

GRID = {"lat": [-60.1, 0.1, 30.1], "lon": [0.0, 90.0, 180.0, 270.0]}


def forecast(dtype="f8", seed=0):
    coords = {
        "init": pd.date_range("2026-01-01", periods=5),
        "member": np.arange(7),
        "lead": pd.to_timedelta([1, 2], "D"),
        **GRID,
    }
    values = np.random.default_rng(seed).normal(280, 2, (5, 7, 2, 3, 4)).astype(dtype)
    return xr.DataArray(values, coords, tuple(coords), "tas", {"units": "K", "long_name": "heat"})


def analysis(dtype="f8"):
    coords = {"time": pd.date_range("2026-01-01", periods=8), **GRID}
    values = np.random.default_rng(99).normal(280, 2, (8, 3, 4)).astype(dtype)
    return xr.DataArray(values, coords, tuple(coords), "tas", {"units": "K"})


def verifying(dtype="f8"):
    """Return the analysis over (init, lead, lat, lon), matched by hand."""
    values = analysis(dtype).values[np.arange(5)[:, None] + [1, 2]]
    return forecast(dtype).isel(member=0, drop=True).copy(data=values)
