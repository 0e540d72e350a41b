"""`properly score` on NetCDF files and Zarr stores."""

import json
import os
import pickle
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
import xarray as xr
from support.small_grid import analysis, forecast, verifying

import properly as pr
from properly.grids import files as grid_files

X, Y, SERIES = forecast(), verifying(), analysis()
MEMBERS = pr.Ensemble(X, dim="member")
CRPS = pr.crps(MEMBERS, Y)
BY_LEAD = CRPS.weighted(pr.area_weights(Y)).mean(["init", "lat", "lon"]).values


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, array, **options):
        if name.endswith(".zarr"):
            xr.merge([array]).to_zarr(name, mode="w", consolidated=False, **options)
        else:
            array.to_netcdf(name, **{"engine": "h5netcdf"} | options)
        return name

    return save


@pytest.fixture
def files(save):
    return save("f.nc", X), save("a.nc", SERIES)


def test_means_are_weighted_by_area_and_say_so(properly, files):
    found = properly("score", *files, "--by=lead")
    assert list(found) == ["variable", "lead", "n", "crps", "spread", "rmse", "spread_skill"]
    assert found.iloc[:, :3].values.tolist() == [["tas", 1, 60], ["tas", 2, 60]]
    expected = pr.spread_skill(MEMBERS, Y, weights=pr.area_weights(Y), keep="lead")
    np.testing.assert_allclose(found.iloc[:, 3:].T, [BY_LEAD, *expected])
    assert "weighted by area" in properly.err
    assert properly("score", *files, "--no-area-weights").crps[0] == pytest.approx(CRPS.mean())
    assert "weighted" not in properly.err


@pytest.mark.slow
def test_stores_patterns_and_other_names(properly, save, monkeypatch):
    monkeypatch.setattr(grid_files, "CHUNK_BYTES", 500)
    renamed = SERIES.rename("t2m").rename(lat="latitude", lon="longitude")[:, ::-1]
    for day in range(8):
        save(f"day{day}.nc", renamed[day], engine="scipy")
    Path("members").mkdir()
    for number in range(7):
        save(f"members/{number}.nc", X.rename(member="number").isel(number=number))
    for version in 2, 3:
        save(
            f"{version}.zarr",
            X.rename(member="realization").chunk(realization=1),
            zarr_format=version,
        )
    for given in "members", "2.zarr", "3.zarr":
        np.testing.assert_allclose(properly("score", given, "day*.nc", "--by=lead").crps, BY_LEAD)
        assert "'tas' was scored against the observed 't2m'" in properly.err


def test_packing_fill_values_and_calendars(properly, save):
    x, y = (
        a.convert_calendar("noleap", dim, use_cftime=True)
        for a, dim in [(X, "init"), (SERIES, "time")]
    )
    packed = {
        "tas": {"dtype": "i2", "scale_factor": 1e-3, "add_offset": 280.0, "_FillValue": -32768}
    }
    y = y.where(y.lat > 0, 9.969209968386869e36)
    files = (
        save("f.nc", x.where(x.member > 0), encoding=packed),
        save("a.nc", y, encoding={"tas": {"_FillValue": None}}),
    )
    found = properly("score", *files, "--by=init", "--no-area-weights")
    expected = pr.crps(pr.Ensemble(X[:, 1:], dim="member"), Y)[:, :, 1:].mean(
        ["lead", "lat", "lon"]
    )
    np.testing.assert_allclose(found.crps, expected, atol=1e-3)
    assert found.init[0] == "2026-01-01"
    assert "Left out 40 of 120 cases of tas" in properly.err


@pytest.mark.parametrize(
    ("mark", "attributes"),
    [
        (-32767, {}),
        (30001, {"valid_range": np.array([-30000, 30000], "i2")}),
        (-30001, {"valid_min": np.int16(-30000)}),
    ],
)
def test_packed_values_never_written_or_out_of_range_are_missing(properly, save, mark, attributes):
    packed = ((SERIES - 280) * 1000).round().where(SERIES.lat > 0, mark).astype("i2")
    packed.attrs = SERIES.attrs | attributes | {"scale_factor": 1e-3, "add_offset": 280.0}
    found = properly("score", save("f.nc", X), save("a.nc", packed), "--no-area-weights")
    assert found.crps[0] == pytest.approx(CRPS.where(Y.lat > 0).mean().item(), abs=1e-3)
    assert "Left out 40 of 120 cases of tas" in properly.err


NAN, PACKED = np.nan, {"scale_factor": 0.5, "add_offset": 100.0}


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "expected"),
    [
        ("f8", [-999, 0, 5, 6], {"valid_range": [0.0, 5.0]}, [NAN, 0, 5, NAN]),
        ("f4", [-1e30, 0.1, 0.2], {"valid_max": 0.1}, [-1e30, 0.1, NAN]),
        ("f4", [-1, 1, 3e38], {"valid_range": [0, 1e300]}, [NAN, 1, 3e38]),
        ("f4", [0, 4, 6], PACKED | {"valid_range": [0.0, 5.0]}, [100, 102, NAN]),
        ("i2", [0, 4, 6], PACKED | {"valid_range": [0, 5]}, [100, 102, NAN]),
        ("i2", [-1, 0, 4, 5], PACKED | {"valid_range": [100.0, 102.0]}, [NAN, 100, 102, NAN]),
        ("i2", [-5, 0, 1], {"scale_factor": -1.0, "valid_range": [0.0, 4.0]}, [NAN, 0, NAN]),
        ("i2", [0, 1], {"valid_min": 0.5}, [NAN, 1]),
        ("i2", [1, -6, -5], {"_Unsigned": "true", "valid_range": [0, -6]}, [1, 65530, NAN]),
        ("i2", [1, -6, -5], {"_Unsigned": "true", "valid_max": 65530}, [1, 65530, NAN]),
        ("i2", [-32767], {"_Unsigned": "true"}, [32769]),
        ("u1", [255, 250, 6], {"_Unsigned": "false", "valid_range": [251, 5]}, [-1, NAN, NAN]),
        ("i1", [1, -56, -1], {"valid_range": [0, 200]}, [1, 200, NAN]),
        ("i1", [-127, 1], {}, [-127, 1]),
        ("i2", [1, 2, 9], {"missing_value": 2, "valid_max": 5}, [1, NAN, NAN]),
        ("f8", [1, 9], {"valid_range": "0 to 5", "valid_max": "n/a"}, [1, 9]),
    ],
)
@pytest.mark.slow
def test_the_valid_range_is_of_the_stored_values(save, name, dtype, stored, attributes, expected):
    array = xr.DataArray(np.array(stored, dtype), name="tas", attrs=attributes)
    found = grid_files.open_grids([Path(save(name, array))], None, valid_range=True)
    np.testing.assert_allclose(found.tas, expected, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "mark"), [("u2", 65535), ("i8", 2 - 2**63), ("f4", 9.969209968386869e36)]
)
def test_netcdf_marks_what_was_never_written(save, dtype, mark):
    array = xr.DataArray(np.array([mark, 1], dtype), name="tas")
    path = Path(save("a.nc", array, encoding={"tas": {"_FillValue": None}}))
    found = grid_files.open_grids([path], None, valid_range=False)
    np.testing.assert_array_equal(found.tas, [NAN, 1])


@pytest.mark.slow
def test_a_valid_range_is_announced_and_can_be_ignored(properly, save):
    files = save("f.nc", X), save("a.nc", SERIES.assign_attrs(valid_max=280.0))
    assert properly("score", *files).n[0] == (Y <= 280).sum()
    assert "valid range of the observed tas count as missing" in properly.err
    assert properly("score", *files, "--no-valid-range").n[0] == Y.size
    assert "valid range" not in properly.err
    stale = save("stale.nc", X.assign_attrs(valid_range=[-50.0, 50.0]))
    assert "--no-valid-range" in properly.refused("score", stale, files[1])


def test_variables_and_levels_are_never_averaged_together(properly, save):
    factor = xr.DataArray([2.0, 3.0], {"plev": [500.0, 850.0]})
    files = (
        save(f"{n}.nc", xr.Dataset({"tas": a, "ta": a * factor, f"only_{n}": a}))
        for n, a in [("f", X), ("a", SERIES)]
    )
    found = properly("score", *files)
    assert found.variable.tolist() == ["tas", "ta", "ta"]
    np.testing.assert_allclose(
        found[["plev", "crps"]].T, [[np.nan, 500, 850], BY_LEAD.mean() * np.array([1, 2, 3])]
    )
    assert "Left out 'only_f'" in properly.err
    assert properly("score", "f.nc", "a.nc", "--variable=ta", "--where=plev=850").plev.tolist() == [
        850
    ]


def test_conditions_groups_and_other_scores(properly, files):
    options = (
        "--where=lat>0",
        "--where=valid_time<=2026-01-03",
        "--by=valid_time",
        "--no-area-weights",
    )
    found = properly(
        "score", *files, *options, "--threshold=281", "--coverage=0.5", "--transform=sqrt"
    )
    assert found[["valid_time", "n"]].values.tolist() == [["2026-01-02", 8], ["2026-01-03", 16]]
    x, y = X.values[0, :, 0, 1:], Y.values[0, 0, 1:]
    expected = [
        pr.crps(pr.Ensemble(np.sqrt(x), axis=0), np.sqrt(y)),
        pr.coverage(pr.Ensemble(x, axis=0), y, level=0.5),
        pr.brier_score(pr.Ensemble(x, axis=0), y, threshold=281, fair=True),
    ]
    np.testing.assert_allclose(
        found.loc[0, ["crps", "coverage_50", "brier"]].astype(float), np.mean(expected, (1, 2))
    )
    assert "Left out" not in properly.err
    np.testing.assert_allclose(properly("score", *files, "--per-case").crps, CRPS.values.ravel())
    energy = pr.energy_score(MEMBERS, Y, variable_dims=["lat", "lon"])
    assert properly("score", *files, "--joint=lat,lon").energy_score[0] == pytest.approx(
        energy.mean()
    )


def test_time_beside_a_lead_is_explained_by_an_option(properly, save):
    files = save("f.nc", X.rename(init="time")), save("a.nc", SERIES)
    assert "--time-is" in properly.refused("score", *files)
    found = properly("score", *files, "--by=lead", "--time-is=start")
    np.testing.assert_allclose(found.crps, BY_LEAD)
    valid = X[:, :, :1].assign_coords(init=X.init + X.lead.values[0]).rename(init="time")
    found = properly("score", save("v.nc", valid), "a.nc", "--time-is=valid")
    np.testing.assert_allclose(found.crps, BY_LEAD[:1])


@pytest.mark.slow
def test_a_file_for_each_variable_and_start(properly, save):
    for name, height in ("tas", 2.0), ("uas", 10.0):
        save(f"a_{name}.nc", SERIES.rename(name).assign_coords(height=height))
        for at in range(5):
            save(f"f_{name}{at}.nc", X[at].rename(name).assign_coords(height=height))
    found = properly("score", "f_*.nc", "a_*.nc", "--by=lead")
    np.testing.assert_allclose(found.crps, [*BY_LEAD, *BY_LEAD])


@pytest.mark.slow
def test_a_file_for_each_start_and_lead_with_its_valid_time(properly, save, files):
    x = X.assign_coords(time=X.init + X.lead)
    for start, lead in np.ndindex(5, 2):
        save(f"f_{start}{lead}.nc", x.isel(init=start, lead=lead))
    np.testing.assert_allclose(properly("score", "f_*.nc", files[1], "--by=lead").crps, BY_LEAD)


def test_conditions_use_the_longitudes_of_the_forecast(properly, save, files):
    west = save("w.nc", SERIES.assign_coords(lon=(SERIES.lon + 180) % 360 - 180))
    found = properly("score", files[0], west, "--where=lon>100", "--no-area-weights")
    assert found.crps[0] == pytest.approx(CRPS[..., 2:].mean())


def test_maps(properly, save):
    files = save("f.nc", X), save("a.nc", SERIES[:6])
    assert properly.run("score", *files, "--by=lead", "-o", "scores.nc") == 0
    assert "For 1 of 10 forecast times" in properly.err
    found = xr.load_dataset("scores.nc", decode_timedelta=True)
    np.testing.assert_allclose(found.crps, [CRPS[:, 0].mean("init"), CRPS[:4, 1].mean("init")])
    assert (found.crps.dims, found.rmse.units, found.n.values[:, 0, 0].tolist()) == (
        ("lead", "lat", "lon"),
        "K",
        [5, 4],
    )
    assert "one of the inputs" in properly.refused("score", *files, "-o", "a.nc")


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X.rename(member="run"), SERIES, [], "--member-dim"),
        (X, SERIES.assign_attrs(units="degC"), [], "has 'degC'"),
        (X, SERIES[..., :2], [], "regrid"),
        (X.assign_coords(level=500), SERIES.assign_coords(pressure_level=850), [], "[850]"),
        (X, SERIES.expand_dims(number=[0, 1]), [], "2 members along 'number'"),
        (X, SERIES.where(SERIES.lon > 0), ["--joint=lat,lon"], "at every point"),
        (X, SERIES, ["--scheduler=tpc://127.0.0.1"], "tcp://HOST:PORT"),
        (X, SERIES * np.nan, [], "no case has both"),
        (X - 280, SERIES, ["--transform=sqrt"], "which has no sqrt"),
        (X, SERIES, ["--variable=pr"], "--variable FORECAST=OBSERVED"),
        (X, SERIES, ["--by=step"], "cannot group by 'step'"),
        (X, SERIES, ["--where=lead>5"], "no forecast meets"),
        (X, SERIES, ["--levels=0.5"], "does not apply"),
    ],
)
@pytest.mark.slow
def test_errors_name_the_cause(properly, save, x, y, options, message):
    assert message in properly.refused("score", save("f.nc", x), save("a.nc", y), *options)


def test_conditions_choose_among_levels_that_only_the_observations_have(properly, save, files):
    levels = xr.concat([SERIES + 9, SERIES], xr.Variable("level", [850, 500]))
    found = properly("score", files[0], save("levels.nc", levels), "--where=level=500")
    assert found.level.tolist() == [500]
    assert found.crps[0] == pytest.approx(properly("score", *files).crps[0])


def test_files_that_hold_no_ensemble_to_score(properly, save, files):
    Path("f.grib2").write_bytes(b"GRIB")
    for given, message in [
        (("f.grib2", files[1]), "is GRIB"),
        ((save("groups.zarr", X, group="a"), files[1]), "no variables outside groups"),
        (files[::-1], "name the forecast first"),
        ((files[0], files[0]), "the observations have 7 members"),
        ((*files, "--threshold=nan"), "--threshold must be a number"),
        ((save("n.nc", X.assign_coords(n=X.lat)), files[1], "--by=n"), "'n' names both"),
    ]:
        assert message in properly.refused("score", *given)


def test_damaged_files(properly, save, files):
    Path("f.nc").write_bytes(Path("f.nc").read_bytes()[:500])
    assert "f.nc cannot be read" in properly.refused("score", *files)
    next(Path(save("f.zarr", X), "tas/c").rglob("0/0/0/0/0")).write_bytes(b"junk")
    assert "a chunk cannot be read" in properly.refused("score", "f.zarr", "a.nc")


def test_a_store_is_never_unpickled(properly, save, files):
    folder = Path(save("f.zarr", X, zarr_format=2), "tas")
    described = json.loads((folder / ".zarray").read_text()) | {"compressor": {"id": "pickle"}}
    (folder / ".zarray").write_text(json.dumps(described))
    (folder / "0.0.0.0.0").write_bytes(pickle.dumps(X.values))
    assert "pickle" in properly.refused("score", "f.zarr", files[1])


def _dies_once(block, marker, block_id=None):
    time.sleep(0.05)
    if block_id[0] == 3 and not os.path.exists(marker):
        Path(marker).touch()
        os._exit(1)
    return block


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.slow
def test_a_cluster_gives_the_same_answer_even_if_a_worker_dies(properly, save, tmp_path):
    files = save("f.zarr", X.chunk(init=1, member=2)), save("a.nc", SERIES)
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "local_directory": str(tmp_path),
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        found = properly("score", *files, "--by=lead", "--scheduler", cluster.scheduler_address)
        np.testing.assert_allclose(found.crps, BY_LEAD)
        assert cluster.scheduler.n_tasks > 0
        x, marker = X.chunk(init=1, member=2), tmp_path / "died"
        x = x.copy(data=x.data.map_blocks(_dies_once, str(marker), dtype=float))
        members = pr.Ensemble(x, dim="member")
        with distributed.Client(cluster) as client:
            crps, pit = client.compute([pr.crps(members, Y), pr.pit(members, Y, rng=0)], sync=True)
    assert marker.exists()
    xr.testing.assert_allclose(crps, CRPS, rtol=1e-12)
    xr.testing.assert_allclose(pit, pr.pit(MEMBERS, Y, rng=0), rtol=1e-12)
