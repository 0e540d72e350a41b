"""Results carry the coordinates that xarray's own reductions would give them."""

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st
from support.small_grid import GRID, analysis, forecast, verifying

import properly as pr
from properly.labelled.coordinates import as_indexer, get_coordinates

X, Y = forecast(), verifying()
STACK = {"point": ["lat", "lon"]}
AREA = X.lat * X.lon
PAIRS = {
    "indexed": (X, Y),
    "stacked": (X.stack(STACK), Y.stack(STACK)),
    "stacked members": (
        X.rename(member="run").expand_dims("model").stack(member=["model", "run"]),
        Y,
    ),
    "without indexes": (X.assign_coords(xr.Coordinates(GRID, indexes={})), Y),
    "an index on no dimension": (X.assign_coords(code=("lat", [*"abc"])).set_xindex("code"), Y),
    "scalar and 2-D": (X.assign_coords(level=500, area=AREA), Y.assign_coords(area=AREA)),
    "along members and cases": (X.assign_coords(lag=X.member * X.lat), Y),
    "a missing label": tuple(a.assign_coords(lon=[0, np.nan, 2, 3]) for a in (X, Y)),
}


def assert_same_coordinates(actual, expected):
    xr.testing.assert_identical(actual.coords, expected.coords)
    assert actual.xindexes.keys() == expected.xindexes.keys()
    # The result was built with xarray's `fastpath=True`, which skips these consistency checks.
    xr.testing.assertions._assert_internal_invariants(actual, check_default_indexes=False)


@pytest.mark.parametrize("kind", PAIRS)
def test_fastpath_matches_public_constructor(kind):
    array = PAIRS[kind][0]
    actual = get_coordinates(array).to_data_array(array.variable, "name")
    expected = xr.DataArray(array.data, array.coords, array.dims, "name", array.attrs)
    xr.testing.assert_identical(actual, expected)
    assert_same_coordinates(actual, expected)
    assert actual.variable is array.variable
    assert all(actual.xindexes[name] is array.xindexes[name] for name in array.xindexes)


@pytest.mark.parametrize("kind", PAIRS)
def test_coordinates_match_xarray_mean(kind):
    x, y = PAIRS[kind]
    ensemble, cases = pr.Ensemble(x, dim="member"), x.mean("member")
    assert_same_coordinates(pr.crps(ensemble, y), cases)
    last = cases.dims[-1]
    reduced = cases.mean(cases.dims[:-1])
    assert_same_coordinates(
        pr.spread_skill(ensemble, y, keep=last).ratio.drop_vars("left_out"), reduced
    )
    ranks = pr.rank_histogram(ensemble, y, keep=last).drop_vars("left_out")
    assert_same_coordinates(ranks, reduced.expand_dims(rank=np.arange(x.sizes["member"] + 1) + 1))


def test_climatology_result_inherits_observation_coordinates():
    x, y = X.isel(init=0, lead=0, drop=True).stack(STACK), Y.stack(STACK)
    assert_same_coordinates(pr.crps(pr.Ensemble(x, dim="member"), y[..., ::-1]), y)


def test_mutating_result_does_not_affect_forecast():
    x = X.copy(deep=True)
    actual = pr.crps(pr.Ensemble(x, dim="member"), Y)
    actual.lat.attrs["note"], actual.attrs["note"], actual.coords["height"] = "new", "new", 2
    del actual.coords["lon"]
    xr.testing.assert_identical(x, X)
    assert x.xindexes.keys() == X.xindexes.keys()


def test_variables_with_different_coordinates_are_joined_by_label():
    x = xr.Dataset({"a": X, "b": X.isel(lat=0, drop=True), "c": X})
    y = Y.isel(lat=slice(None, None, -1))
    actual = pr.crps(pr.Ensemble(x, dim="member"), xr.Dataset(dict.fromkeys("abc", y)))
    for name in "abc":
        expected = pr.crps(pr.Ensemble(x[name], dim="member"), y)
        np.testing.assert_array_equal(actual[name].sel(lat=expected.lat), expected)


def test_valid_time_does_not_inherit_start_attributes():
    x = X.assign_coords(init=X.init.assign_attrs(standard_name="forecast_reference_time"))
    actual = pr.crps(pr.Ensemble(x, dim="member"), analysis())
    assert actual.valid_time.attrs == {}
    np.testing.assert_array_equal(actual.valid_time, X.init + X.lead)


def test_spread_and_skill_stay_lazy_when_cases_are_omitted():
    def fail_on_compute(*_, **__):
        raise AssertionError("computed")

    ensemble = pr.Ensemble(X.chunk(init=1), dim="member")
    weights = pr.area_weights(X).chunk()
    with dask.config.set(scheduler=fail_on_compute):
        actual = pr.spread_skill(ensemble, Y, weights=weights, keep="lead", nan_policy="omit")
        negative = pr.spread_skill(ensemble, Y, weights=-weights)
    expected = pr.spread_skill(
        pr.Ensemble(X, dim="member"), Y, weights=weights.compute(), keep="lead"
    )
    np.testing.assert_allclose(actual.ratio, expected.ratio)
    with pytest.raises(ValueError, match="weights must be finite and not negative"):
        negative.ratio.compute()


@given(st.lists(st.integers(0, 5), max_size=4))
@example([4, 2, 0])
@example([5, 3, 1])
def test_as_indexer_selects_same_indices(indices):
    indices = np.array(indices, np.intp)
    np.testing.assert_array_equal(np.arange(6)[as_indexer(indices)], indices)
