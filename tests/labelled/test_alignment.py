"""Alignment of coordinates and valid times, and the errors for labels that do not match."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.small_grid import analysis, forecast, verifying

import properly as pr

X, Y, SERIES = forecast(), verifying(), analysis()
EXPECTED = pr.crps(pr.Ensemble(X.values, axis=1), Y.values)
HOURS = xr.Variable("lead", [24, 48], {"units": "hours"})


def compute_crps(x, y):
    return pr.crps(pr.Ensemble(x, dim="member"), y)


def convert_calendar(array, dim, calendar):
    return array.convert_calendar(calendar, dim, align_on="date", use_cftime=True)


MATCHING = {
    "descending": (X, Y[:, :, ::-1]),
    "shuffled": (X, Y.isel(lon=[2, 0, 3, 1], init=[4, 2, 0, 1, 3])),
    "float32": (X, Y.assign_coords(lat=Y.lat.astype("f4"))[:, :, ::-1]),
    "west longitudes": (X, Y.assign_coords(lon=(Y.lon + 180) % 360 - 180).sortby("lon")),
    "no labels": (X, Y.drop_vars(["lat", "lon"])),
    "spelt units": (X, Y.assign_attrs(units="kelvin")),
    "one of the levels": (
        X.assign_coords(level=500),
        xr.concat([Y + 9, Y], pd.Index([850, 500], name="level")),
    ),
    "valid time": (X, SERIES),
    "reversed time": (X, SERIES[::-1].rename(time="valid_time")),
    "lead in hours": (X.assign_coords(lead=HOURS), SERIES),
    "standard names": (
        X.assign_coords(init=X.init.assign_attrs(standard_name="forecast_reference_time")).rename(
            init="time"
        ),
        SERIES,
    ),
    "GRIB": (
        X.assign_coords(valid_time=X.init + X.lead).rename(init="time", lead="step"),
        SERIES.assign_coords(step=pd.Timedelta(0), number=0, valid_time=SERIES.time),
    ),
    "WeatherBench 2": (X.rename(init="time", lead="prediction_timedelta"), SERIES),
    "a lead of another name": (X.rename(lead="ahead"), SERIES),
    "a second label for the starts": (X.assign_coords(date=X.init), SERIES),
    "Copernicus months": (
        X.assign_coords(init=pd.date_range("2025-10", periods=5, freq="MS"), lead=[2, 3]).rename(
            init="forecast_reference_time", lead="forecastMonth"
        ),
        SERIES.assign_coords(time=pd.date_range("2025-10", periods=8, freq="MS")),
    ),
    "360-day": (
        convert_calendar(X, "init", "360_day"),
        convert_calendar(SERIES, "time", "360_day"),
    ),
    "cftime beside NumPy": (convert_calendar(X, "init", "standard"), SERIES),
    "months": (
        X.assign_coords(
            init=pd.date_range("2025-10", periods=5, freq="MS"),
            lead=("lead", [1, 2], {"units": "months"}),
        ),
        SERIES.assign_coords(time=pd.date_range("2025-10", periods=8, freq="MS")),
    ),
    "years as numbers": (
        X.assign_coords(init=np.arange(1990, 1995, dtype="f4"), lead=[1, 2]),
        SERIES.assign_coords(time=np.arange(1990, 1998)),
    ),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("change", MATCHING)
@pytest.mark.slow
def test_equivalent_coordinates_are_aligned(change, lazy):
    x, y = MATCHING[change]
    actual = compute_crps(x.chunk(2) if lazy else x, y)
    np.testing.assert_allclose(actual, EXPECTED)
    assert all(actual.indexes[dim].equals(x.indexes[dim]) for dim in actual.dims)


MISMATCHED = {
    r"\['latitude'\].*\['lat'\]": (X, Y.rename(lat="latitude")),
    "units 'K', but observed has 'degC'": (X, Y.assign_attrs(units="degC")),
    "along 'lat' the forecast has": (X, Y.assign_coords(lat=Y.lat + 0.01)),
    "along 'lon'.*regrid": (X.isel(lon=[0, 1]), Y),
    "along 'lon' the forecast has 4 values, but observed has 1": (X, Y[..., :1].drop_vars("lon")),
    "'lon' has .* twice": (X, Y.assign_coords(lon=[0, 90, 180, 360])),
    r"along 'level' the forecast has \[500\], but observed has \[850\]": (
        X.assign_coords(level=500),
        Y.assign_coords(level=850),
    ),
    "along 'level'.*select it": (X.expand_dims(level=[500, 850]), Y.assign_coords(level=850)),
    "along 'height'": (
        X.assign_coords(height=X.lat * X.lon),
        Y.assign_coords(height=Y.lat + Y.lon),
    ),
    "own dimension 'member'": (X, X),
    "could be its start": (X.rename(init="time"), SERIES),
    "'time' and 'ahead'": (X.assign_coords(lead=HOURS).rename(init="time", lead="ahead"), SERIES),
    "'lead' has no coordinate": (X.drop_vars("lead").rename(init="time"), SERIES),
    "along 'latitude'": (
        X.assign_coords(latitude=X.lat + 0 * X.lon).chunk(2),
        Y.assign_coords(latitude=X.lat + 0.1 * X.lon).chunk(2),
    ),
    "cannot be added to the starts": (X.assign_coords(lead=[1, 2]), SERIES),
    "none of those times": (X, SERIES.assign_coords(time=SERIES.time + pd.Timedelta("12h"))),
    "convert_calendar": (convert_calendar(X, "init", "noleap"), SERIES),
    "no named dimensions": (X, Y.values),
    "text against numbers": (X.assign_coords(lon=[*"0123"]), Y.assign_coords(lon=range(4))),
    "dates against text": (X, SERIES.assign_coords(time=SERIES.time.dt.strftime("%Y-%m-%d"))),
    "observed has the forecast's own": (X, Y.expand_dims(member=[0])),
    "has no name": (X.rename(None), Y.to_dataset()),
}


@pytest.mark.parametrize("message", MISMATCHED)
def test_coordinate_mismatch_raises_descriptive_error(message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_crps(*MISMATCHED[message])


def test_single_case_is_matched_by_valid_time():
    actual = compute_crps(X[1, :, 1, 2, 3], SERIES[:, 2, 3])
    assert actual.item() == pytest.approx(EXPECTED[1, 1, 2, 3])


def test_misnamed_dimension_is_not_broadcast():
    x, y = xr.DataArray([[0, 2], [1, 5]], dims=["t", "member"]), xr.DataArray([0, 4], dims="time")
    with pytest.raises(ValueError, match=r"\['time'\].*\['t'\]"):
        compute_crps(x, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pr.Ensemble(X), "dim='member'"),
        (lambda: pr.Ensemble(X, dim="number"), "the dimensions are"),
        (lambda: pr.Ensemble(X.values, dim="member"), "use axis="),
        (lambda: pr.crps(X, Y), "bare DataArray.*dim='member'"),
        (lambda: pr.crps(Y, Y), "bare DataArray"),
        (lambda: pr.crps(Y, pr.Ensemble(X, dim="member")), "the forecast comes first"),
        (lambda: pr.Ensemble(X, "member"), r"Ensemble\(\): too many.*dim=\.\.\."),
        (lambda: pr.Quantiles(X, dim=["member", "init"]), "one name.*stack"),
        (lambda: pr.Quantiles(X, X.member[:6] / 7, dim="member"), r"levels lacks \[6\]"),
        (lambda: pr.pit_histogram(0 * Y.rename(lat="pit"), keep="pit"), "histogram's bins"),
        (lambda: pr.crps(pr.Ensemble(X.values, axis=1), Y), "the forecast is not"),
        (lambda: pr.crps(pr.Normal(Y, np.ones(4)), Y), "scale has no named dimensions"),
        (lambda: pr.crps(pr.Normal(Y, Y.assign_attrs(units="K2")), Y), "scale has 'K2'"),
        (lambda: pr.rank_histogram(pr.Ensemble([1, 2]), 0, keep="lead"), "needs xarray"),
    ],
)
def test_invalid_call_raises_descriptive_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("m/s", "m s**-1", True),
        ("degrees C", "°C", True),
        ("kg m-2 s-1", "kg/m^2/s", True),
        ("m", "mm", False),
        ("Pa", "hPa", False),
        ("1", "%", False),
        ("1e-3 m", "m", False),
    ],
)
def test_equivalent_unit_strings_match(first, second, same):
    x, y = X.assign_attrs(units=first), Y.assign_attrs(units=second)
    if same:
        assert compute_crps(x, y).attrs["units"] == first
    else:
        with pytest.raises(ValueError, match="convert one"):
            compute_crps(x, y)


@pytest.mark.parametrize("lazy", [False, True])
def test_unmatched_times_are_counted(lazy):
    with pytest.warns(pr.LeftOutWarning, match="3 of 10") as raised:
        actual = compute_crps(X, SERIES[:5].chunk(time=2) if lazy else SERIES[:5])
    assert raised[0].filename == __file__
    late = actual.valid_time > SERIES.time[4]
    np.testing.assert_allclose(actual, np.where(late.values[..., None, None], np.nan, EXPECTED))


def test_one_observed_time_is_not_repeated_for_every_lead():
    with pytest.warns(pr.LeftOutWarning, match="8 of 10"):
        actual = compute_crps(X, SERIES[2])
    valid = (X.init + X.lead == SERIES.time[2]).values[..., None, None]
    np.testing.assert_allclose(actual, np.where(valid, EXPECTED, np.nan))
    x, y = (a.rename(init="time")[0] for a in (X, Y))
    np.testing.assert_allclose(compute_crps(x, y), EXPECTED[0])


def test_forecast_or_observed_can_be_broadcast():
    models = xr.concat([X, X + 1], pd.Index(["a", "b"], name="model"))
    np.testing.assert_allclose(compute_crps(models, SERIES).sel(model="a"), EXPECTED)
    climate = X.isel(init=0, lead=0, drop=True)
    expected = pr.crps(pr.Ensemble(climate.values, axis=0), SERIES.values)
    xr.testing.assert_allclose(
        compute_crps(climate.chunk(lat=1), SERIES), SERIES.copy(data=expected)
    )
    single_case = compute_crps(X.isel(init=2, lead=1), SERIES)
    np.testing.assert_allclose(single_case, EXPECTED[2, 1])


@pytest.mark.parametrize("dim", ["time", "day"])
def test_equal_length_dates_in_different_calendars_raise(dim):
    x, y = (
        convert_calendar(SERIES, "time", name).rename(time=dim) for name in ("noleap", "julian")
    )
    with pytest.raises(ValueError, match="convert_calendar"):
        pr.crps(pr.Ensemble(x.expand_dims(member=2), dim="member"), y)
