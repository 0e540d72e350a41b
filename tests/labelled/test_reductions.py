"""Tests of `spread_skill` and `area_weights`."""

import numpy as np
import pytest
import xarray as xr
from support.engines import ENGINES, run_on_engine
from support.small_grid import forecast, verifying

import properly as pr


@pytest.mark.parametrize("engine", ENGINES)
def test_spread_skill_is_accurate_with_large_offset(engine):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(101325, 0.5, shape).astype("f4") for shape in [(37, 9), 37])
    weights = rng.random(37)
    actual = run_on_engine(
        engine, lambda x, y: pr.spread_skill(pr.Ensemble(x, axis=1), y, weights=weights), x, y
    )
    variance = np.average(x.astype(float).var(1, ddof=1), weights=weights)
    squared = np.average((x.astype(float).mean(1) - y) ** 2, weights=weights)
    np.testing.assert_allclose(
        actual, np.sqrt([variance, squared, 10 / 9 * variance / squared]), rtol=1e-5
    )


def test_calibrated_ratio_is_one_with_missing_members():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(100_000, 5)) * rng.uniform(1, 3, (100_000, 1))
    draws[::2, 3:], draws[0, 2] = np.nan, np.nan
    with pytest.warns(pr.LeftOutWarning, match="1 of 100,000"):
        actual = pr.spread_skill(pr.Ensemble(draws[:, 1:], axis=1), draws[:, 0], nan_policy="omit")
    assert actual.ratio == pytest.approx(1, abs=0.01)


def test_labelled_weights_are_aligned():
    x, y = forecast(), verifying()
    actual = pr.spread_skill(pr.Ensemble(x, dim="member"), y, weights=pr.area_weights(y)[::-1])
    expected = ((x.mean("member") - y) ** 2).weighted(pr.area_weights(y)).mean() ** 0.5
    assert actual.rmse.item() == pytest.approx(expected.item())


def test_regular_grid_weights_match_latitude_band_areas():
    weights = pr.area_weights(xr.Dataset(coords={"latitude": np.linspace(90, -90, 721)}))
    assert weights[0] / weights.sum() == pytest.approx((1 - np.cos(np.radians(0.125))) / 2)
    cosine = np.cos(np.radians(weights.latitude))
    np.testing.assert_allclose((weights / weights[360])[1:-1], cosine[1:-1])


def test_missing_rows_do_not_change_adjacent_areas():
    full = pr.area_weights(xr.Dataset(coords={"lat": np.arange(-90, 91, 2)}))
    for part in full[abs(full.lat) >= 30], full[full.lat != 0]:
        np.testing.assert_allclose(pr.area_weights(part), part / part.mean())


@pytest.mark.parametrize("reduced", [False, True])
def test_gaussian_grids_integrate_polynomials_exactly(reduced):
    nodes = np.polynomial.legendre.leggauss(32)[0][::-1]
    nodes = np.repeat(nodes, 20 + np.arange(32) % 5) if reduced else nodes
    latitude = ("values" if reduced else "lat"), np.degrees(np.arcsin(nodes)).round(3)
    weights = pr.area_weights(xr.Dataset(coords={"lat": latitude}))
    assert (weights * nodes**40).mean() == pytest.approx(1 / 41, rel=1e-12)


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ({"y": [1]}, "lat or latitude"),
        ({"lat": [0, 120]}, "degrees"),
        ({"lat": ("station", [1, 50])}, "cell areas"),
    ],
)
def test_unsupported_grids_raise(coords, message):
    with pytest.raises(ValueError, match=message):
        pr.area_weights(xr.Dataset(coords=coords))
