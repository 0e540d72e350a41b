"""The default `nan_policy` is "omit" for xarray input, and "propagate" for other arrays."""

import inspect
import itertools

import numpy as np
import pytest
import xarray as xr

import properly as pr

RNG = np.random.default_rng(5)
MEMBERS, OBSERVED = RNG.normal(size=(6, 7)), RNG.normal(size=6)
MEMBERS[1, 2] = MEMBERS[4, 0] = MEMBERS[4, 5] = np.nan
X, Y = xr.DataArray(MEMBERS, dims=("site", "member")), xr.DataArray(OBSERVED, dims="site")
FORECAST = pr.Ensemble(X, dim="member")


def compute_fair_crps(members, observed):
    members = members[~np.isnan(members)]
    distances = [abs(a - b) for a, b in itertools.combinations(members, 2)]
    return np.mean(abs(members - observed)) - np.mean(distances) / 2


EXPECTED = np.array([*map(compute_fair_crps, MEMBERS, OBSERVED, strict=True)])


@pytest.mark.parametrize("lazy", [False, True])
def test_mean_score_includes_cases_with_missing_members(lazy):
    members = X.chunk(site=2) if lazy else X
    scores = pr.crps(pr.Ensemble(members, dim="member"), Y)
    assert (scores.chunks is not None) == lazy
    assert float(scores.mean()) == pytest.approx(EXPECTED.mean())
    by_variable = pr.crps(pr.Ensemble(members.to_dataset(name="t"), dim="member"), Y.rename("t"))
    np.testing.assert_allclose(by_variable["t"], EXPECTED)


def test_explicit_policy_applies_and_unlabelled_arrays_propagate():
    is_incomplete = np.isnan(MEMBERS).any(1)
    for scores in (
        pr.crps(FORECAST, Y, nan_policy="propagate"),
        pr.crps(pr.Ensemble(MEMBERS, axis=1), OBSERVED),
        pr.crps(pr.Ensemble(MEMBERS, axis=1), OBSERVED, nan_policy=None),
    ):
        np.testing.assert_array_equal(np.isnan(scores), is_incomplete)
    with pytest.raises(ValueError, match="missing"):
        pr.crps(FORECAST, Y, nan_policy="raise")
    assert np.isnan(pr.rank_histogram(FORECAST, Y, nan_policy="propagate")).all()
    assert np.isnan(pr.spread_skill(pr.Ensemble(MEMBERS, axis=1), OBSERVED).rmse)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (pr.brier_score, {"threshold": 0.2}),
        (pr.coverage, {"level": 0.5}),
        (pr.interval_score, {"level": 0.5}),
        (pr.quantile_score, {"level": 0.3}),
        (pr.crps, {"lower": 0.0}),
        (pr.log_score, {}),
        (pr.dawid_sebastiani, {}),
        (pr.kernel_score, {}),
        (pr.bias, {}),
    ],
)
def test_each_case_is_scored_on_remaining_members(function, options):
    expected = [
        function(pr.Ensemble(row[~np.isnan(row)]), value, **options)
        for row, value in zip(MEMBERS, OBSERVED, strict=True)
    ]
    np.testing.assert_allclose(function(FORECAST, Y, **options), expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore::properly.LeftOutWarning")
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (pr.pit, {"rng": 0}),
        (pr.rank_histogram, {}),
        (pr.spread_skill, {}),
        (pr.monte_carlo_error, {}),
        (pr.crps_decomposition, {}),
        (pr.decomposition, {"threshold": 0.0}),
        (pr.energy_score, {"variable_dims": "site"}),
        (pr.tarp, {"variable_dims": "site", "rng": 0}),
    ],
)
def test_default_nan_policy_equals_omit(function, options):
    results = function(FORECAST, Y, **options), function(FORECAST, Y, nan_policy="omit", **options)
    actual, expected = (np.hstack(r if isinstance(r, tuple) else [r]) for r in results)
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "function", [pr.ks_statistic, pr.cvm_statistic, pr.chi2_statistic, pr.pit_histogram]
)
def test_pit_statistics_omit_and_count_missing_values(function):
    with pytest.warns(pr.LeftOutWarning, match="1 of 4"):
        actual = function(xr.DataArray([0.15, np.nan, 0.4, 0.95], dims="site"))
    np.testing.assert_allclose(actual, function([0.15, 0.4, 0.95]))
    assert np.isnan(function([0.15, np.nan])).all()


def test_compare_report_and_quantile_use_every_case():
    comparison = pr.compare({"a": FORECAST, "b": pr.Ensemble(X + 9, dim="member")}, Y)
    assert comparison.models[0].score == pytest.approx(EXPECTED.mean())
    assert pr.report(FORECAST, Y).figures["crps"].value == pytest.approx(EXPECTED.mean())
    np.testing.assert_allclose(FORECAST.quantile(0.5), np.nanmedian(MEMBERS, 1))


def test_nan_policy_defaults_to_none_in_signatures():
    for name in pr.__all__:
        if inspect.isfunction(function := getattr(pr, name)):
            parameter = inspect.signature(function).parameters.get("nan_policy")
            assert parameter is None or parameter.default is None, name
