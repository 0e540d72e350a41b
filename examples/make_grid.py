"""Write a small simulated ensemble and its analysis: `python examples/make_grid.py DIRECTORY`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

STARTS, LEADS, MEMBERS = 40, [1, 3, 5], 11
GRID = {"lat": np.arange(-80.0, 81, 20), "lon": np.arange(0.0, 360, 30)}

output_directory, rng = Path(sys.argv[1]), np.random.default_rng(0)
days = pd.date_range("2026-01-01", periods=STARTS + max(LEADS))


def draw_noise(**coords: object) -> xr.DataArray:
    """Return standard normal values on the grid."""
    sizes = [np.size(labels) for labels in (coords | GRID).values()]
    return xr.DataArray(rng.standard_normal(sizes, np.float32), coords | GRID)


weather = draw_noise(time=days)
analysis = 4 * weather + 255 + 40 * np.cos(np.deg2rad(weather.lat))

# The error grows with the lead but the spread does not, so only the first lead is calibrated.
runs = {"init": days[:STARTS], "lead": LEADS}
error = draw_noise(**runs)
valid = error.init + error.lead * np.timedelta64(1, "D")
centre = analysis.sel(time=valid).drop_vars("time") + error * error.lead**0.25
forecast = centre + draw_noise(**runs, member=range(MEMBERS))
forecast.lead.attrs["units"] = "days"

output_directory.mkdir(parents=True, exist_ok=True)
for name, field in ("forecast", forecast), ("analysis", analysis):
    field.astype("f4").assign_attrs(units="K").rename("tas").to_netcdf(
        output_directory / f"{name}.nc"
    )
