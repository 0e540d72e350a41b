"""`pr.pit` of non-monotonic (crossing) quantiles equals `pr.pit` of their sorted values."""

import numpy as np
import pytest
import xarray as xr
from support.engines import ENGINES, run_on_engine

import properly as pr
from properly.calibration.pit import compute_diagnostics

LEVELS = np.array([0.5, 0.1, 0.9, 0.7, 0.3])


def make_crossing_cases():
    rng = np.random.default_rng(0)
    values, observed = rng.normal(size=(80, 5)), rng.normal(size=80)
    values[:30, 4], values[20:40, 2] = np.nan, np.nan
    return values, observed


def compute_pit(values, observed):
    return pr.pit(pr.Quantiles(values, LEVELS, axis=1), observed, rng=0, nan_policy="omit")


@pytest.mark.parametrize("engine", ENGINES)
def test_pit_interval_is_indexed_by_count_of_lower_quantiles(engine):
    values, observed = make_crossing_cases()
    draws = pr.pit(pr.Normal(0, 0), np.zeros(80), rng=0)
    expected = []
    for row, y, draw in zip(values, observed, draws, strict=True):
        knots, count = [0, *sorted(LEVELS[~np.isnan(row)]), 1], (row < y).sum()
        expected.append(knots[count] + draw * (knots[count + 1] - knots[count]))
    np.testing.assert_allclose(run_on_engine(engine, compute_pit, values, observed), expected)


def test_pit_accepts_masked_tied_integer_quantiles():
    values = np.ma.array([[2, 5, 0, 2, 9]] * 3, mask=[[0, 0, 0, 0, 1]] * 3)
    expected = compute_pit([[2, 0, 5, 2, np.nan]] * 3, [1, 2, 3])
    np.testing.assert_allclose(compute_pit(values, [1, 2, 3]), expected)


def test_missing_quantiles_propagate_nan_to_pit():
    values, observed = make_crossing_cases()
    pit = pr.pit(pr.Quantiles(values, LEVELS, axis=1), observed)
    np.testing.assert_array_equal(np.isnan(pit), np.arange(80) < 40)


def test_reports_and_dask_arrays_accept_crossing_quantiles():
    values, observed = make_crossing_cases()
    forecast = pr.Quantiles(values, LEVELS, axis=1)
    np.testing.assert_array_equal(
        compute_diagnostics(forecast, observed, rng=0).pit, compute_pit(values, observed)
    )
    assert pr.report(forecast, observed).verdict
    lazy = xr.DataArray(values, dims=["case", "level"]).chunk(case=30)
    forecast, observed = (
        pr.Quantiles(lazy, LEVELS, dim="level"),
        xr.DataArray(observed, dims="case"),
    )
    assert pr.pit(forecast, observed, nan_policy="omit").notnull().all()


def test_coverage_and_bias_do_not_sort_values():
    forecast = pr.Quantiles([5, 4, 8], [0.25, 0.5, 0.75])
    assert pr.coverage(forecast, [4.5, 6], level=0.5).tolist() == [0, 1]
    assert pr.bias(forecast, [3, 6]).tolist() == [1, -0.5]
