"""`properly score --threshold` on values stored with `scale_factor` and `add_offset`."""

import numpy as np
import pytest
import xarray as xr


@pytest.mark.parametrize(
    ("scale", "offset", "stored", "threshold"),
    [
        (0.1, 0.0, 3, 0.3),
        (0.1, -100.0, 1007, 0.7),
        (np.float32(0.1), np.float32(0), 9, 0.9),
        (np.float32(0.1), 0.0, 3, 0.3),
        (np.float32(0.01), np.float32(-273.15), 27345, 0.3),
    ],
)
def test_packed_value_equals_threshold(properly, tmp_path, scale, offset, stored, threshold):
    def write_packed(name, values, dims):
        attributes = {"scale_factor": scale, "add_offset": offset}
        array = xr.DataArray(np.int16(values), dims=dims, name="rain", attrs=attributes)
        array.to_netcdf(tmp_path / name, engine="h5netcdf")
        return tmp_path / name

    members = write_packed("f.nc", stored + np.array([[-1, 0, 0]] * 2), ["member", "station"])
    observed = write_packed("o.nc", stored + np.array([0, -1, 1]), ["station"])
    scores = properly("score", members, observed, "--threshold", threshold, "--per-case")
    assert scores["brier"].tolist() == [0, 0, 1]
