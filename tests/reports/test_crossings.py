"""What a report says about quantiles that cross."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import properly as pr

LEVELS = [0.5, 0.1, 0.9]
OBSERVED = np.random.default_rng(0).normal(size=60)


def make_values(reversed_count):
    values = np.tile(stats.norm.ppf(LEVELS), (60, 1))
    values[:reversed_count] *= -1
    return values


@pytest.mark.parametrize("count", [0, 3, 50])
@pytest.mark.parametrize("is_labelled", [False, True])
def test_report_counts_crossings(count, is_labelled):
    values, observed, options = make_values(count), OBSERVED, {"axis": 1}
    if is_labelled:
        values, options = xr.DataArray(values, dims=["case", "level"]).chunk(), {"dim": "level"}
        observed = xr.DataArray(observed, dims="case")
    report = pr.report(pr.Quantiles(values, LEVELS, **options), observed)
    assert (f"cross in {count} of 60 cases" in str(report)) == (count > 0)
    assert ("No flaw found" in str(report)) == (count < 30)
    assert report.flagged == (count > 30)


def test_table_report_flags_crossings():
    table = pd.DataFrame(
        {
            "location": np.arange(60).repeat(3),
            "quantile_level": LEVELS * 60,
            "predicted": make_values(60).ravel(),
            "observed": OBSERVED.repeat(3),
        }
    )
    table.loc[:74, "predicted"] *= -1
    assert "cross in 35 of 60 cases" in pr.report(table).sections[0].verdict[0]
