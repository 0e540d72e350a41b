"""A value is compared with a threshold in the value's own dtype, whatever the other dtypes are."""

import itertools

import jax
import numpy as np
import polars as pl
import pytest
import torch
import xarray as xr
from scipy import stats
from support.engines import ENGINES, compute_gradients, run_on_engine

import properly as pr

FLOATS = [np.float16, np.float32, np.float64]
THRESHOLDS = [0.3, 0.7]
"""In float32, 0.3 rounds up and 0.7 rounds down."""

FORECASTS = {
    "ensemble": lambda dtype: pr.Ensemble(dtype([-1, 0, 0.125, 2])),
    "normal": lambda dtype: pr.Normal(dtype(0), dtype(1)),
    "gamma": lambda dtype: pr.Gamma(dtype(2), scale=dtype(1)),
    "binned": lambda dtype: pr.Binned(dtype([-1, 0, 2]), dtype([1, 1])),
    "scipy": lambda dtype: stats.norm(dtype(0), dtype(1)),
}


@pytest.fixture(autouse=True)
def use_reference_engine():
    with pr.use_engine("reference"):
        yield


def make_adjacent_floats(threshold, dtype):
    """Return `threshold` rounded to `dtype`, preceded and followed by its adjacent floats."""
    value = dtype(threshold)
    return np.array([np.nextafter(value, dtype(-9)), value, np.nextafter(value, dtype(9))])


def generate_threshold_dtype_cases():
    for threshold, forecast_dtype, dtype in itertools.product(THRESHOLDS, FLOATS, FLOATS):
        yield threshold, forecast_dtype, make_adjacent_floats(threshold, dtype)


@pytest.mark.parametrize("name", FORECASTS)
def test_event_is_independent_of_forecast_dtype(name):
    for threshold, dtype, observed in generate_threshold_dtype_cases():
        probability = {
            "ensemble": 0.25,
            "gamma": stats.gamma(2).sf(threshold),
            "binned": (2 - threshold) / 4,
        }.get(name, stats.norm.sf(threshold))
        for value in threshold, np.full(3, threshold):
            score = pr.brier_score(FORECASTS[name](dtype), observed, threshold=value)
            np.testing.assert_allclose(score, (probability - np.array([0, 0, 1])) ** 2, 1e-4)


@pytest.mark.parametrize("name", FORECASTS)
def test_region_is_independent_of_forecast_dtype(name):
    for threshold, dtype, observed in generate_threshold_dtype_cases():
        forecast = FORECASTS[name](dtype)
        for bound, inside in ("lower", [False, True, True]), ("upper", [True, True, False]):
            conditional = pr.conditional_log_score(forecast, observed, **{bound: threshold})
            assert (conditional != 0).tolist() == inside
            censored = pr.censored_log_score(forecast, observed, **{bound: threshold})
            assert np.isclose(censored, pr.log_score(forecast, observed), 1e-3).tolist() == inside


def test_weighting_is_independent_of_forecast_dtype():
    for threshold, dtype, observed in generate_threshold_dtype_cases():
        members = dtype([-2, 3])
        outcome = pr.crps(pr.Ensemble(members), observed, lower=threshold, weighting="outcome")
        np.testing.assert_allclose(outcome, np.array([0, 1, 1]) * (3 - threshold), 1e-3)
        rescaled = pr.crps(
            pr.Ensemble(members[:1]), observed, lower=threshold, weighting="rescaled"
        )
        np.testing.assert_allclose(rescaled, np.array([0, 1, 1]) * threshold, 2e-3)
        vectors = pr.Ensemble(np.stack([members] * 2, 1), axis=0), np.stack([observed] * 2, 1)
        for score in pr.energy_score, pr.kernel_score:
            options = {"multivariate": True} if score is pr.kernel_score else {}
            actual = score(*vectors, upper=threshold, weighting="outcome", **options)
            assert (actual != 0).tolist() == [True, True, False]


def test_perfect_forecast_at_threshold_scores_zero():
    for threshold, dtype, neighbours in generate_threshold_dtype_cases():
        forecast = pr.Ensemble(np.full(3, threshold, dtype))
        for observed in neighbours[1], threshold:
            for point_mass in forecast, pr.Normal(dtype(threshold), 0):
                assert pr.brier_score(point_mass, observed, threshold=threshold) == 0
            for bound in {"lower": threshold}, {"upper": threshold}:
                assert pr.censored_log_score(forecast, observed, counts=True, **bound) == 0
                assert pr.crps(forecast, observed, **bound) == 0


def test_integers_and_python_numbers_are_compared_exactly():
    forecast, threshold = pr.Ensemble(np.float32([0, 1])), 3 - 1e-9
    for observed in 3, 3.0, [3.0], np.int16([3]):
        assert pr.brier_score(forecast, observed, threshold=threshold) == 1
        assert pr.brier_score(pr.Normal(np.float32(-99), 1), observed, threshold=threshold) == 1
        assert pr.crps(forecast, observed, upper=threshold, weighting="outcome") == 0
        assert pr.conditional_log_score(forecast, observed, upper=threshold) == 0
    assert pr.brier_score(pr.Ensemble([3, 3]), np.float32(5), threshold=threshold) == 0


def test_float32_support_bound_does_not_round_region_bound():
    forecast, observed = pr.Uniform(np.float32(0.7), 4.7), make_adjacent_floats(0.7, np.float64)
    score = pr.conditional_log_score(forecast, observed, lower=0.7)
    np.testing.assert_allclose(score, [0, np.log(4), np.log(4)], 1e-6)


def test_threshold_above_float16_range_remains_finite():
    observed = np.float16([6e4, np.inf])
    assert pr.brier_score(pr.Ensemble([0.0]), observed, threshold=1e5).tolist() == [0, 1]


@pytest.mark.parametrize("engine", ENGINES)
def test_threshold_rounding_is_identical_across_engines(engine):
    observed = np.tile(make_adjacent_floats(0.3, np.float16), 13)
    members = np.full((39, 2), 0.3, np.float32)

    def compute_scores(members, observed):
        forecast = pr.Ensemble(members, axis=1)
        return pr.brier_score(forecast, observed, threshold=0.3)

    assert run_on_engine(engine, compute_scores, members, observed).tolist() == [0, 0, 1] * 13


def test_threshold_is_rounded_to_bfloat16():
    for library, convert in (torch, torch.tensor), (jax.numpy, jax.numpy.asarray):
        observed = convert([0.3, 0.31], dtype=library.bfloat16)
        forecast = pr.Ensemble(convert([0.0], dtype=library.float32))
        assert pr.brier_score(forecast, observed, threshold=0.3).tolist() == [0, 1]


def test_observation_at_threshold_preserves_gradient():
    def compute_score(loc, observed):
        return pr.censored_log_score(pr.Normal(loc, 1), observed, lower=0.7)

    actual = compute_gradients("torch", compute_score, np.zeros(1), np.float32([0.7]))
    np.testing.assert_allclose(actual, [[-0.7], [0.7]], 1e-6)


def test_threshold_rounding_applies_to_masked_and_xarray_observations():
    observed = make_adjacent_floats(0.7, np.float32)
    masked = np.ma.array(observed, mask=[False, False, True])
    forecast = pr.Ensemble(np.ones((2, 3, 1)), axis=2)
    score = pr.crps(forecast, masked, lower=np.full((2, 3), 0.7), weighting="outcome")
    np.testing.assert_allclose(score, [[0, 0.3, np.nan]] * 2, 1e-6)
    forecast = pr.Ensemble(xr.DataArray(np.zeros((3, 2)), dims=("time", "member")), dim="member")
    labelled = xr.DataArray(make_adjacent_floats(0.3, np.float32), dims="time").chunk(1)
    assert pr.brier_score(forecast, labelled, threshold=0.3).values.tolist() == [0, 0, 1]


def test_decomposition_rounds_threshold_like_brier_score():
    for threshold, dtype, observed in generate_threshold_dtype_cases():
        forecast = pr.Ensemble(np.full((3, 2), threshold, dtype), axis=1)
        parts = pr.decomposition(forecast, observed, threshold=threshold)
        np.testing.assert_allclose(parts[:4], [1 / 3, 1 / 9, 0, 2 / 9], atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_inline", [False, True])
def test_cdf_table_thresholds_are_rounded_to_observation_dtype(dtype, is_inline):
    keys = {"location": ["a", "b", "c"]}
    observed = pl.DataFrame(keys | {"observation": make_adjacent_floats(0.3, dtype)})
    columns = {"model": "m", "output_type": "cdf", "output_type_id": "0.3", "value": 1.0}
    forecasts = pl.DataFrame(keys | columns)
    tables = [forecasts.join(observed, on="location")] if is_inline else [forecasts, observed]
    assert pr.score_table(*tables, by="location").sort("location")["rps"].to_list() == [0, 0, 1]


def test_cli_threshold_is_rounded_to_observation_dtype(properly, tmp_path):
    members = xr.DataArray(np.zeros((3, 2)), {"station": [1, 2, 3]}, ("station", "member"))
    observed = members.isel(member=0).copy(data=make_adjacent_floats(0.3, np.float32))
    for name, array in ("forecast", members), ("observed", observed):
        array.to_dataset(name="rain").to_netcdf(tmp_path / f"{name}.nc")
    paths = [tmp_path / name for name in ("forecast.nc", "observed.nc")]
    scores = properly("score", *paths, "--threshold", "0.3")
    assert scores["brier"].tolist() == [pytest.approx(1 / 3)]
