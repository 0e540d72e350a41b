"""pandas objects in one call are aligned by label, or rejected."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import properly as pr
from properly import metrics, viz
from properly.arrays.pandas_alignment import rank_dates
from properly.torchmetrics import MeanScore

RNG = np.random.default_rng(11)
SITES = pd.Index([*"pqrstu"])
MEMBERS = pd.DataFrame(RNG.normal(size=(6, 4)), SITES, [*"abcd"])
WEIGHTS = pd.DataFrame(RNG.uniform(0.5, 2, (6, 4)), SITES, [*"abcd"])
LOC, OBSERVED, BOUND = (pd.Series(RNG.normal(size=6), SITES) for _ in range(3))
SCALE = pd.Series(RNG.uniform(0.5, 2, 6), SITES)


def rotate_axes(value, shift=1):
    """Roll each axis of `value` by `shift`. Unlike a reversal, a roll is not its own inverse."""
    positions = [np.roll(np.arange(size), shift) for size in value.shape]
    return value.iloc[positions[0]] if value.ndim == 1 else value.iloc[tuple(positions)]


def compute_normal_crps(loc, scale, observed):
    z = (observed - loc) / scale
    return scale * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)


def assert_close(actual, expected):
    actual, expected = (np.hstack(v) if isinstance(v, tuple) else v for v in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("family", [pr.Normal, stats.norm])
def test_results_preserve_forecast_index_order(family):
    scores = pr.crps(family(LOC, rotate_axes(SCALE)), rotate_axes(OBSERVED, 2))
    assert type(scores) is np.ndarray
    assert_close(scores, compute_normal_crps(LOC.values, SCALE.values, OBSERVED.values))


def test_forecast_methods_align_labels_after_copying():
    forecast = copy.deepcopy(pr.Normal(LOC, SCALE))
    assert_close(forecast.cdf(rotate_axes(OBSERVED)), stats.norm.cdf(OBSERVED, LOC, SCALE))
    assert_close(
        forecast.log_density(rotate_axes(OBSERVED)), stats.norm.logpdf(OBSERVED, LOC, SCALE)
    )
    assert_close(forecast.quantile(0.5), LOC)
    assert forecast.shape == (6,)


def compute_weighted_mean(score, forecast, observed, weights):
    metric = MeanScore(score)
    metric.update(forecast, observed, weights=weights)
    return metric.compute().item()


# Each value takes two functions, `first` and `other`. It applies `first` to the first pandas
# argument of the call under test, and `other` to the remaining pandas arguments.
CALLS = {
    "member weights": lambda first, other: pr.crps(
        pr.Ensemble(first(MEMBERS), axis=1, weights=other(WEIGHTS)), other(OBSERVED), fair=False
    ),
    "1-D weights": lambda first, other: pr.crps(
        pr.Ensemble(first(MEMBERS.T), axis=0, weights=other(WEIGHTS.iloc[0])),
        other(OBSERVED),
        fair=True,
    ),
    "list of Series": lambda first, other: pr.crps(
        pr.Ensemble([first(LOC), other(BOUND), other(SCALE)], axis=0), other(OBSERVED)
    ),
    "Series late in a list": lambda first, other: pr.crps(
        pr.Ensemble([*[BOUND.values] * 20, first(LOC)], axis=0), other(OBSERVED)
    ),
    "SciPy vector parameter": lambda first, other: pr.log_score(
        stats.poisson_binom(WEIGHTS.values / 2, loc=first(-SCALE.round())), other(SCALE.round())
    ),
    "MeanScore": lambda first, other: compute_weighted_mean(
        pr.crps, pr.Normal(first(LOC), 1), other(OBSERVED), other(SCALE)
    ),
    "MeanScore of vectors": lambda first, other: compute_weighted_mean(
        pr.energy_score, pr.Ensemble([first(MEMBERS)] * 2, axis=0), other(WEIGHTS), other(SCALE)
    ),
    "MeanScore of a custom score": lambda first, other: compute_weighted_mean(
        np.subtract, first(LOC), first(OBSERVED), other(SCALE)
    ),
    "Wasserstein": lambda first, other: metrics.wasserstein_gaussian_p2(
        first(MEMBERS.mean()), other(MEMBERS.cov()), other(WEIGHTS.mean()), other(WEIGHTS.std())
    ),
    "fan chart": lambda first, other: (
        viz.fan_chart(pr.Normal(first(LOC), 1), x=other(BOUND), ax=Figure().subplots())
        .lines[0]
        .get_xydata()
    ),
    "bounds": lambda first, other: pr.crps(
        pr.Ensemble(first(MEMBERS), axis=1), other(OBSERVED), lower=other(BOUND)
    ),
    "threshold, unlabelled forecast": lambda first, other: pr.brier_score(
        pr.Normal(LOC.values, 1), first(OBSERVED), threshold=other(BOUND)
    ),
    "censored": lambda first, other: pr.crps(
        pr.Censored(pr.Normal(first(LOC), 1), lower=other(BOUND)), other(OBSERVED)
    ),
    "listed mixture": lambda first, other: pr.log_score(
        pr.Mixture(
            [pr.Normal(first(LOC), 1), pr.Censored(pr.Normal(other(BOUND), other(SCALE)), -9)],
            [0.3, 0.7],
        ),
        other(OBSERVED),
    ),
    "mixture along an axis": lambda first, other: pr.log_score(
        pr.Mixture(pr.Normal(first(MEMBERS), 1), other(WEIGHTS), axis=1), other(OBSERVED)
    ),
    "binned": lambda first, other: pr.crps(
        pr.Binned([-3, -1, 0, 1, 3], first(WEIGHTS), axis=1), other(OBSERVED)
    ),
    "variables": lambda first, other: pr.variogram_score(
        pr.Ensemble(first(MEMBERS), axis=0),
        other(WEIGHTS.iloc[0]),
        pair_weights=other(WEIGHTS.T @ WEIGHTS),
    ),
    "vector weights": lambda first, other: pr.energy_score(
        pr.Ensemble(np.sin(np.arange(24.0)).reshape(6, 4, 1), axis=1, weights=first(WEIGHTS)),
        other(OBSERVED.to_frame()),
        fair=False,
    ),
    "covariance": lambda first, other: pr.log_score(
        pr.MultivariateNormal(first(MEMBERS.mean()), other(MEMBERS.cov())), other(WEIGHTS.iloc[0])
    ),
    "ranks": lambda first, other: pr.rank_histogram(
        pr.Ensemble(first(MEMBERS), axis=1), other(OBSERVED)
    ),
    "case weights": lambda first, other: pr.spread_skill(
        pr.Ensemble(first(MEMBERS), axis=1), other(OBSERVED), weights=other(SCALE)
    ),
    "decomposition": lambda first, other: pr.decomposition(
        pr.Normal(first(LOC), 1), other(OBSERVED), threshold=other(BOUND)
    ),
    "Monte Carlo error": lambda first, other: pr.monte_carlo_error(
        pr.Ensemble(first(MEMBERS), axis=1), other(OBSERVED)
    ),
    "paired bootstrap": lambda first, other: metrics.paired_bootstrap_ci(
        first(LOC), other(OBSERVED), n_boot=20, seed=0
    ),
    "metrics": lambda first, other: metrics.crps_from_samples(other(MEMBERS.T), first(OBSERVED)),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_invariant_to_label_order(name):
    def to_array(value):
        return value.to_numpy()

    assert_close(CALLS[name](lambda value: value, rotate_axes), CALLS[name](to_array, to_array))


def test_columns_are_matched_with_levels_and_categories():
    quantiles = pd.DataFrame({"0.9": [8.0], "0.1": [1.0], "0.5": [3.0]})
    expected = 2 * (0.1 * 3 + 0.5 * 1 + 0.1 * 4) / 3
    assert_close(pr.wis(pr.Quantiles(quantiles, [0.1, 0.5, 0.9], axis=1), 4), [expected])
    assert_close(pr.wis(pr.Quantiles(quantiles, axis=1), 4), [expected])
    frame = pd.DataFrame({"high": [0.1], "low": [0.6], "mid": [0.3]})
    forecast = pr.Categorical(frame, axis=1, categories=["low", "mid", "high"])
    assert_close(pr.rps(forecast, pd.Series(["low"])), [0.4**2 + 0.1**2])
    numbered = pr.Categorical(frame.set_axis([2, 0, 1], axis=1), axis=1)
    assert_close(pr.log_score(numbered, [0]), [-np.log(0.6)])


def test_one_hot_observations_are_aligned_with_cases_and_categories():
    frame = pd.DataFrame([[0.6, 0.3, 0.1]] * 3, [*"xyz"], ["low", "mid", "high"])
    observed = pd.get_dummies(pd.Series({"z": "high", "x": "low", "y": "mid"}))
    scores = pr.log_score(pr.Categorical(frame, axis=1), observed, one_hot=True)
    assert_close(scores, -np.log([0.6, 0.3, 0.1]))


@pytest.mark.parametrize("labels", [[True, False], [1.0, 0.0], [2.5, 0.5], ["wet", "dry"]])
def test_labels_are_default_categories(labels):
    common, rare = labels
    forecast = pr.Categorical(pd.Series([common] * 3 + [rare]).value_counts(normalize=True))
    for convert in list, pd.Series:
        scores = pr.log_score(forecast, convert([common, common, rare]), nan_policy="raise")
        assert_close(scores, -np.log([0.75, 0.75, 0.25]))


@pytest.mark.parametrize("labels", [["wet", "dry"], ["p", "p"]])
def test_numeric_observations_are_indices_for_string_categories(labels):
    forecast = pr.Categorical(pd.Series([0.75, 0.25], labels))
    assert_close(pr.log_score(forecast, [0, 1, np.nan]), -np.log([0.75, 0.25, np.nan]))


@pytest.mark.parametrize("score", [pr.rps, pr.ranked_log_score, pr.pit])
def test_ranked_scores_reject_inferred_categories_that_are_not_monotonic(score):
    probabilities = pd.Series([0.5, 0.3, 0.2], [1, 2, 0])
    for observed, one_hot in (2, None), ([0, 0, 1], True):
        with pytest.raises(ValueError, match=r"not monotonic.*sort_index"):
            score(pr.Categorical(probabilities), observed, one_hot=one_hot)
    assert np.isfinite(score(pr.Categorical(probabilities.sort_index()), 2))
    assert np.isfinite(score(pr.Categorical(probabilities, categories=[1, 2, 0]), 2))


def test_multiindex_levels_are_matched_by_name():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["site", "lead"])
    values = pd.Series([1.0, 2, 3, 4], index)
    assert not pr.crps(pr.Normal(values, 0), values.swaplevel().sort_index()).any()


@pytest.mark.parametrize(
    ("forecast_index", "observed_index"),
    [
        (None, [*"zyx"]),
        ([7, 2, 5], None),
        (None, pd.RangeIndex(80, 83)),
        ([*"aab"], [*"aab"]),
        (None, [0, 1, 0]),
        (None, pd.date_range("2020-01-01", periods=3)),
    ],
)
def test_default_and_identical_indexes_are_positional(forecast_index, observed_index):
    forecast = pr.Normal(pd.Series([1.0, 2, 4], forecast_index), 0)
    assert_close(pr.crps(forecast, pd.Series([0.0, 0, 1], observed_index)), [1, 2, 3])


@pytest.mark.parametrize(
    ("forecast_index", "observed_index", "message"),
    [
        ([*"abc"], [*"abd"], r"only one of them has \['c', 'd'\]"),
        ([*"aab"], [*"aba"], "duplicate labels"),
        (None, [2, 0, 1], r"sort_index\(\) on observed"),
        ([2, 0, 1], None, r"sort_index\(\) on forecast"),
        (pd.RangeIndex(1, 4), pd.RangeIndex(2, 5), "only one of them"),
        (pd.date_range("2020", periods=3), pd.date_range("2020", periods=3, tz="UTC"), "only one"),
    ],
)
def test_conflicting_indexes_are_rejected(forecast_index, observed_index, message):
    forecast = pr.Normal(pd.Series([1.0, 2, 4], forecast_index), 1)
    with pytest.raises(ValueError, match=message):
        pr.crps(forecast, pd.Series([0.0, 0, 1], observed_index))


def test_ambiguous_calls_are_rejected():
    with pytest.raises(ValueError, match="lower has no labels"):
        pr.crps(pr.Normal(LOC, 1), rotate_axes(OBSERVED), lower=BOUND.values)
    with pytest.raises(ValueError, match="broadcasting matches"):
        pr.crps(pr.Normal(pd.DataFrame(np.eye(6), SITES), 1), OBSERVED)
    with pytest.raises(TypeError, match="to_xarray"):
        pr.crps(pr.Normal(LOC, 1), xr.DataArray(OBSERVED))
    with pytest.raises(ValueError, match="axis is required"):
        pr.Ensemble(MEMBERS)


def test_error_messages_suggest_correct_usage():
    for series in LOC, LOC.reset_index(drop=True):
        with pytest.raises(ValueError, match=r'as a Series, such as df\["y"\]'):
            pr.crps(pr.Normal(series, 1), series.to_frame())
    with pytest.raises(TypeError, match=r"must be a forecast object.*bare DataFrame"):
        pr.crps(MEMBERS, OBSERVED)
    with pytest.raises(TypeError, match="the forecast comes first"):
        pr.crps(OBSERVED, pr.Normal(LOC, 1))
    with pytest.raises(TypeError, match=r"is a forecast, not a table.*pr\.compare"):
        pr.report({"a": pr.Normal(LOC, 1)}, OBSERVED)
    with pytest.raises(ValueError, match="members cannot be made into one array"):
        pr.Ensemble([np.zeros(2), LOC], axis=0)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.Index([2003, 1999, 2003, 2001], name="year"), [2, 0, 2, 1]),
        (["2020-10-01", "2020-9-30", "2020-10-01", "2021-01-01"], [1, 0, 1, 2]),
        (pd.CategoricalIndex(["2021-01", "2020-01", "2022-01", "2020-01"]), [1, 0, 2, 0]),
        ([(7, "2021-01-02"), (7, "2021-01-01"), (3, "2021-01-02"), (3, "2021-01-01")], [1, 0] * 2),
        ([("a", 2001), ("a", 2000), ("b", 2001), ("b", 2000)], [1, 0] * 2),
        ([("b", "x"), ("b", "y"), ("a", "x"), ("a", "y")], [0, 1, 2, 3]),
        (["one", "two", "three", "two"], [0, 1, 2, 1]),
    ],
)
def test_index_labels_determine_time_order(labels, expected):
    assert rank_dates([pd.Index(labels)], (4,), 0).tolist() == expected


def test_single_columns_match_regardless_of_header():
    forecast = pr.Normal(LOC.to_frame("mean"), rotate_axes(SCALE).to_frame("sd"))
    expected = compute_normal_crps(LOC.values, SCALE.values, OBSERVED.values)
    assert_close(pr.crps(forecast, OBSERVED.to_frame("y"))[:, 0], expected)


def test_compare_and_report_align_cases_and_order_dates():
    dates = pd.date_range("2021-03-01", periods=40)
    loc = pd.Series(RNG.normal(size=40), dates)
    observed, weights = loc + RNG.normal(size=40).cumsum() / 3, loc.abs()

    def shuffle_rows(series):
        return series.iloc[RNG.permutation(40)]

    def compute_p_values(convert):
        models = {"a": pr.Normal(convert(loc), 1), "b": pr.Normal(convert(loc / 2), 2)}
        [pair] = pr.compare(models, convert(observed), time_axis=0).pairs
        scores = {"a": convert(observed.abs()), "b": convert(weights)}
        return pair.p_value, pr.compare(scores, time_axis=0).pairs[0].p_value

    def compute_report_crps(convert):
        options = {"weights": convert(weights), "by": convert(loc > 0), "time_axis": 0}
        return pr.report(pr.Normal(convert(loc), 1), convert(observed), **options).figures["crps"]

    assert_close(compute_p_values(shuffle_rows), compute_p_values(np.asarray))
    assert_close(compute_report_crps(shuffle_rows), compute_report_crps(np.asarray))
    panel = observed.set_axis(dates[:20].repeat(2))
    assert pr.report(pr.Normal(0, 1), panel, time_axis=0).dates == 20


@pytest.mark.parametrize("row_numbers", [np.arange(40) * 7 % 40, np.arange(40) % 20])
def test_integer_row_index_is_not_treated_as_time(row_numbers):
    scores = pd.Series(np.random.default_rng(0).normal(size=40).cumsum(), row_numbers)
    labelled, positional = (
        pr.compare({"a": values, "b": 0 * values}, time_axis=0).pairs[0].p_value
        for values in (scores, scores.to_numpy())
    )
    assert labelled == positional


@pytest.mark.parametrize(
    "dtype", ["Float64", "Float32", "Int64", "double[pyarrow]", "int32[pyarrow]"]
)
def test_nullable_na_is_treated_as_missing(dtype):
    members = pd.DataFrame([[2, 5, 11], [1, None, 3], [0, 1, 2]]).astype(dtype)
    observed = pd.Series([4, 0, None]).astype(dtype)
    scores = pr.crps(pr.Ensemble(members, axis=1), observed, nan_policy="omit")
    np.testing.assert_allclose(scores, [1 / 3, 1, np.nan], rtol=1e-6)
    assert scores.dtype == (np.float32 if dtype == "Float32" else np.float64)
    assert np.isnan(pr.crps(pr.Ensemble(members, axis=1), observed.array)[1:]).all()


def test_mixed_dtype_frames_and_nullable_booleans_are_accepted():
    frame = pd.DataFrame({"a": pd.array([2, None], "Int8"), "b": [5.0, 1], "c": [11, 3]})
    assert_close(pr.crps(pr.Ensemble(frame, axis=1), [4, 0], nan_policy="omit"), [1 / 3, 1])
    events = pd.Series([True, None, False], dtype="boolean")
    assert_close(pr.brier_score(pr.Bernoulli(0.75), events), [1 / 16, np.nan, 9 / 16])


def test_scoring_arrays_does_not_import_pandas():
    code = "import sys, properly as pr; pr.crps(pr.Ensemble([1]), [1]); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"pandas" not in output.split()


def test_cholesky_factor_determines_variable_order():
    factor = pd.DataFrame([[1.0, 0.0], [0.5, 2.0]], index=["a", "b"], columns=["a", "b"])
    loc, observed = pd.Series({"b": 3.0, "a": 1.0}), pd.Series({"b": 2.0, "a": 0.5})
    actual = pr.log_score(pr.MultivariateNormal(loc, cholesky=factor), observed)
    expected = pr.log_score(pr.MultivariateNormal([1.0, 3.0], cholesky=factor.values), [0.5, 2.0])
    assert actual == expected
