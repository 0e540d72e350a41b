"""`pr.compare` and its hypothesis tests match their definitions, SciPy and simulations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import properly as pr
from properly.comparison import inference


def draw_ar1_series(rng, *shape):
    """Return AR(1) series with coefficient 0.5, along the last axis."""
    noise = rng.normal(size=(*shape[:-1], shape[-1] + 30))
    return signal.lfilter([1], [1, -0.5], noise)[..., 30:]


@pytest.mark.parametrize(("dates", "df"), [(12, 2), (27, 3), (124, 9), (125, 10), (200, 13)])
def test_pairwise_t_statistic_matches_definition(dates, df):
    first, second = 5 + np.random.default_rng(0).normal(size=(2, 4, dates))
    [pair] = pr.compare({"a": first, "b": second}, time_axis=1, baseline="b", level=0.9).pairs
    series = (first - second).mean(0)
    cosine_basis = np.cos(np.pi * np.outer(np.arange(1, df + 1), np.arange(dates) + 0.5) / dates)
    error = np.sqrt(((cosine_basis @ series) ** 2 * 2 / dates).mean() / dates)
    assert (pair.n, pair.dates, pair.df) == (4 * dates, dates, df)
    assert pair.statistic == pytest.approx(series.mean() / error)
    assert pair.p_value == pytest.approx(2 * stats.t.sf(abs(pair.statistic), df))
    assert (pair.lower, pair.upper) == pytest.approx(
        stats.t.interval(0.9, df, series.mean(), error)
    )
    assert pair.skill == pytest.approx(1 - first.mean() / second.mean())


def test_compare_without_time_axis_uses_paired_t_test_and_adds_note():
    first, second = np.random.default_rng(0).poisson(4, (2, 80))
    result = pr.compare({"a": torch.tensor(first), "b": second.tolist()})
    assert result.pairs[0].p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)
    expected = stats.wilcoxon(first, second, correction=True, method="approx").pvalue
    assert result.pairs[0].p_wilcoxon == pytest.approx(expected)
    assert "taken as independent" in str(result)


@pytest.mark.parametrize("dates", [27, 200])
@pytest.mark.slow
def test_false_positive_rate_matches_significance_level(dates):
    """The simulated score differences are AR(1) in time; 5 locations share 80% of the variance."""
    rng, rejected, as_independent = np.random.default_rng(dates), [], []
    for _ in range(4000):
        differences = draw_ar1_series(rng, 1, dates) + 0.5 * draw_ar1_series(rng, 5, dates)
        rejected.append(
            inference.run_mean_test(differences.mean(0), 0.95, independent=False).p_value < 0.05
        )
        as_independent.append(
            inference.run_mean_test(differences.ravel(), 0.95, independent=True).p_value < 0.05
        )
    assert 0.03 < np.mean(rejected) < 0.08
    assert np.mean(as_independent) > 0.4


@pytest.mark.parametrize("dates", [27, 200])
@pytest.mark.slow
def test_model_confidence_set_has_nominal_coverage(dates):
    rng, df = (
        np.random.default_rng(dates),
        inference.get_degrees_of_freedom(dates, independent=False),
    )
    scales = np.array([[1], [1], [2], [3], [0.5]])
    result = [
        inference.compute_mcs_p_values(scales * draw_ar1_series(rng, 5, dates), df, rng)
        for _ in range(800)
    ]
    assert 0.03 < (np.min(result, axis=1) <= 0.05).mean() < 0.08


def test_confidence_set_excludes_inferior_models_and_includes_duplicates():
    scores = 5 + draw_ar1_series(np.random.default_rng(0), 3, 200) + [[0], [0], [2]]
    models = {"a": scores[0], "twin": scores[0], "b": scores[1], "bad": scores[2]}
    models["hopeless"] = np.append(scores[0, 1:], np.inf)
    result = {model.model: model for model in pr.compare(models, time_axis=0).models}
    assert {name for name, model in result.items() if model.in_confidence_set} == {"a", "twin", "b"}
    assert result["a"].mcs_p_value == result["twin"].mcs_p_value


@pytest.mark.parametrize("time_axis", [0, None])
def test_mcs_p_value_of_two_models_matches_pairwise_test(time_axis):
    first, second = 5 + draw_ar1_series(np.random.default_rng(1), 2, 60)
    result = pr.compare({"a": first, "b": second + 0.3}, time_axis=time_axis)
    assert result.models[1].mcs_p_value == pytest.approx(result.pairs[0].p_value, abs=0.015)


@given(st.lists(st.floats(0, 1) | st.just(np.nan), max_size=6))
def test_holm_adjustment_matches_stepwise_procedure(values):
    remaining, values = sorted(p for p in values if p == p), np.array(values, float)
    while remaining and remaining[0] * len(remaining) <= 0.2:
        remaining.pop(0)
    np.testing.assert_array_equal(
        inference.adjust_p_values(values) <= 0.2, values < min(remaining, default=2)
    )


def test_short_time_series_returns_difference_without_p_value():
    y = np.random.default_rng(0).normal(size=(11, 500))
    result = pr.compare({"right": pr.Normal(0, 1), "wide": pr.Normal(0, 3)}, y, time_axis=0)
    [pair] = result.pairs
    assert pair.difference < 0
    assert np.isnan([pair.lower, pair.p_value, pair.p_holm, pair.p_wilcoxon]).all()
    assert result.models[0].in_confidence_set is None
    assert "fewer than 12 shared dates" in str(result)


def test_pairwise_comparison_uses_only_shared_cases():
    result = pr.compare({"a": [1, 2, 30], "b": [2, 4, np.nan], "c": [np.nan] * 3})
    assert [model.model for model in result.models] == ["a", "b", "c"]
    assert (result.pairs[0].n, result.pairs[0].difference) == (2, -1.5)
    assert "relative skill" in str(result)


def test_notes_include_score_name_and_estimator():
    draws = np.random.default_rng(0).normal(size=(20, 6, 2))
    forecasts = {n: pr.Ensemble(n * draws[:, 1:], axis=1) for n in (1, 2)}
    result = pr.compare(forecasts, draws[:, 0], score=pr.energy_score, beta=0.5)
    assert result.notes[0] == "The score is energy_score(fair=True, beta=0.5)."
    expected = pr.energy_score(forecasts[1], draws[:, 0], beta=0.5).mean()
    assert result.models[0].score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([[1], [2]], {}, "must be a dict"),
        ({"a": [1]}, {}, "from 2 to"),
        ({"a": [1, 2], "b": [[1], [2]]}, {}, "same cases"),
        ({"a": pr.Normal(0, 1), "b": pr.Normal(0, 2)}, {}, "need their observations"),
        ({"a": [1], "b": [2]}, {"baseline": "c"}, "not among the models"),
        ({"a": [1], "b": [2]}, {"level": 95}, "level"),
        ({"a": [1], "b": [2]}, {"time_axis": 1}, "time_axis"),
    ],
)
def test_invalid_compare_arguments_raise_descriptive_errors(models, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pr.compare(models, **options)
