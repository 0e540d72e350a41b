"""Real gridded forecasts, by the library and by the command."""

import numpy as np
import pytest
import xarray as xr

import properly as pr

CRPS = {1: 0.05208, 2: 0.05009, 3: 0.05489, 9: 0.1083, 10: 0.1176}
BRIER = {1: 0.115, 2: 0.1121, 3: 0.1363, 8: 0.1654, 9: 0.1675, 10: 0.1873}


@pytest.fixture
def cesm(shared_data):
    hindcast, analysis = (
        xr.load_dataset(shared_data / "cesm_sst" / name).SST.astype(float)
        for name in ("CESM-DP-LE.SST.global.nc", "ERSSTv4.global.mean.nc")
    )
    hindcast = hindcast - hindcast.sel(init=slice(1964, 2014)).mean("init")
    return hindcast, analysis - analysis.sel(time=slice(1964, 2014)).mean()


def check_cesm(crps, brier, ranks):
    """Figures from the documentation of climpred (Brady and Spring 2021)."""
    for found, published in (crps, CRPS), (brier, BRIER):
        assert {lead: float(f"{found[lead - 1]:.4g}") for lead in published} == published
    assert ranks[0, :10].tolist() == [12, 3, 2, 1, 1, 3, 1, 2, 6, 5]
    assert ranks[9, 2:].tolist() == [1, 0, 0, 3, 0, 2, 6, 6, 34]


@pytest.mark.filterwarnings("ignore::properly.LeftOutWarning")
def test_cesm_by_the_library(cesm):
    forecast, observed = pr.Ensemble(cesm[0], dim="member"), cesm[1].sel(time=slice(1964, 2015))
    check_cesm(
        pr.crps(forecast, observed, fair=False).mean("init").values,
        pr.brier_score(forecast, observed, threshold=0).mean("init").values,
        pr.rank_histogram(forecast, observed, keep="lead", nan_policy="omit").values,
    )


def test_cesm_by_the_command(properly, cesm, tmp_path):
    files = tmp_path / "hindcast.nc", tmp_path / "analysis.nc"
    for array, path in zip(cesm, files, strict=True):
        array.to_netcdf(path)
    options = "--by=lead", "--where=valid_time>=1964"
    found = properly("score", *files, *options, "--no-fair", "--threshold=0")
    assert set(found.n) == {52}
    ranks = properly("score", *files, *options, "--rank-histogram")
    check_cesm(
        found.crps, found.brier, ranks.pivot(index="lead", columns="rank", values="count").values
    )


def test_seas5(properly, shared_data):
    """No score is published for these. The figures come from a separate NumPy calculation."""
    expected = [1.0516607, 1.3212223, 1.1702411]
    files = [
        shared_data / f"seas5_era5/{name}.nc"
        for name in ("seas5_tas_forecast", "era5_tas_analysis")
    ]
    found = properly("score", *files, "--by=lead", "--no-fair", "--no-area-weights")
    np.testing.assert_allclose(found.crps, expected, atol=1e-7, rtol=0)
    members, analysis = map(xr.load_dataset, files)
    found = pr.crps(pr.Ensemble(members, dim="member"), analysis.sortby("lat"), fair=False).tas
    np.testing.assert_allclose(found.mean(["init", "lat", "lon"]), expected, atol=1e-7, rtol=0)
