"""One-hot observations of a Categorical, and class labels that look like one-hot vectors."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from support.engines import CASE_COUNT, compute_gradients, run_on_engine

import properly as pr

RNG = np.random.default_rng(8)
PROBABILITIES = RNG.dirichlet(np.ones(4), CASE_COUNT)
LABELS = RNG.integers(4, size=CASE_COUNT)
VECTORS = np.eye(4)[LABELS]
NAMES = ["none", "light", "heavy", "extreme"]

CUMULATIVE, OBSERVED_CUMULATIVE = PROBABILITIES.cumsum(1)[:, :-1], VECTORS.cumsum(1)[:, :-1]
EXPECTED = {
    pr.rps: ((CUMULATIVE - OBSERVED_CUMULATIVE) ** 2).sum(1),
    pr.brier_score: ((PROBABILITIES - VECTORS) ** 2).sum(1),
    pr.log_score: -np.log((PROBABILITIES * VECTORS).sum(1)),
    pr.ranked_log_score: -np.log(np.where(OBSERVED_CUMULATIVE, CUMULATIVE, 1 - CUMULATIVE)).sum(1),
}
FUNCTIONS = [*EXPECTED, partial(pr.pit, rng=0), pr.report, pr.Categorical.log_density]


@pytest.mark.parametrize("score", EXPECTED)
def test_scores_match_definitions(score):
    for categories in None, NAMES, [7, 5, 1, 0]:
        for axis, transpose in (1, np.asarray), (0, np.transpose):
            forecast = pr.Categorical(transpose(PROBABILITIES), axis=axis, categories=categories)
            actual = score(forecast, transpose(VECTORS), one_hot=True)
            np.testing.assert_allclose(actual, EXPECTED[score], 1e-10)


def test_one_hot_results_match_label_results():
    forecast = pr.Categorical(PROBABILITIES, axis=1)
    np.testing.assert_array_equal(
        pr.pit(forecast, VECTORS, one_hot=True, rng=1), pr.pit(forecast, LABELS, rng=1)
    )
    assert str(pr.report(forecast, VECTORS, one_hot=True)) == str(pr.report(forecast, LABELS))
    forecasts = {"sharp": forecast, "uniform": pr.Categorical([0.25] * 4)}
    actual = pr.compare(forecasts, VECTORS, score=pr.rps, one_hot=True)
    assert actual.pairs == pr.compare(forecasts, LABELS, score=pr.rps).pairs


def compute_rps(probabilities, observed, one_hot=True):
    return pr.rps(pr.Categorical(probabilities, axis=-1), observed, one_hot=one_hot)


@pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])
def test_integer_vectors_adopt_dtype_of_forecast(engine):
    for dtype in bool, np.int64:
        actual = run_on_engine(
            engine, compute_rps, np.float32(PROBABILITIES), VECTORS.astype(dtype)
        )
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, EXPECTED[pr.rps], 1e-4)


def test_one_hot_supports_gradients_and_torch_distributions():
    def compute_brier(probabilities):
        return pr.brier_score(pr.Categorical(probabilities, axis=1), VECTORS, one_hot=True)

    [gradient] = compute_gradients("torch", compute_brier, PROBABILITIES)
    np.testing.assert_allclose(gradient, 2 * (PROBABILITIES - VECTORS))
    forecast = torch.distributions.Categorical(logits=torch.tensor(PROBABILITIES).log())
    actual = pr.log_score(forecast, VECTORS.tolist(), one_hot=True)
    np.testing.assert_allclose(actual, EXPECTED[pr.log_score])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_ambiguous_observations_raise(function):
    single, square = pr.Categorical([0.1, 0.6, 0.3]), pr.Categorical(np.eye(3), axis=1)
    for forecast, observed in [
        (single, [0, 1, 0]),
        (single, [[True, False, False], [False, False, True]]),
        (single, np.array([[0, 1, 0], [np.nan] * 3])),
        (square, torch.eye(3)),
        (pr.Categorical(PROBABILITIES, axis=1, categories=NAMES), VECTORS),
    ]:
        with pytest.raises(ValueError, match=r"one_hot=True.*one_hot=False"):
            function(forecast, observed)


def test_unambiguous_labels_need_no_option():
    single = pr.Categorical([0.1, 0.6, 0.3])
    by_label = np.array([0.9, 0.1, 0.5])
    for labels in [0, 1, 1], [0, 0, 0], [0, 2, 1], [0, 1], [0, 0, 1, 0], [[0, 1, 0], [1, 1, 0]]:
        np.testing.assert_allclose(pr.rps(single, labels), by_label[np.array(labels)])
    np.testing.assert_allclose(pr.rps(single, [0, 1, 0], one_hot=False), [0.9, 0.1, 0.9])
    three_cases = pr.Categorical([[0.1, 0.6, 0.3]] * 3, axis=1)
    np.testing.assert_allclose(pr.rps(three_cases, [0, 1, 0]), [0.9, 0.1, 0.9])
    assert pr.report(three_cases, [0, 1, 0]).verdict
    assert pr.report(single, [0, 1, 0], one_hot=False).verdict


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ([0.5, 0.5, 0], "must be 0 or 1 with one_hot=True, but one is 0.5"),
        ([2, -1, 0], "must be 0 or 1"),
        ([1, 1, 0], "a case has 2"),
        ([[1, 0, 0], [0, 0, 0]], "a case has 0"),
        ([0, 1], "needs the 3 categories"),
        (1, "needs the 3 categories"),
    ],
)
def test_invalid_one_hot_vectors_raise(observed, message):
    with pytest.raises(ValueError, match=message):
        compute_rps([0.1, 0.6, 0.3], observed)


def test_one_hot_option_is_validated():
    with pytest.raises(TypeError, match=r"one_hot=True needs a pr\.Categorical"):
        pr.log_score(pr.Normal(0, 1), [0, 1], one_hot=True)
    with pytest.raises(TypeError, match="one_hot must be True, False or None"):
        compute_rps([0.5, 0.5], [0, 1], one_hot="no")


def test_missing_one_hot_vectors_follow_nan_policy():
    forecast = pr.Categorical([0.1, 0.6, 0.3])
    observed = np.array([[0, 1, 0], [np.nan, 0, 0]])
    for vectors in observed, np.ma.array(np.eye(3, dtype=int)[[1, 0]], mask=np.isnan(observed)):
        np.testing.assert_allclose(pr.rps(forecast, vectors, one_hot=True), [0.1, np.nan])
        with pytest.raises(ValueError, match="observed"):
            pr.rps(forecast, vectors, one_hot=True, nan_policy="raise")


def test_invalid_vectors_score_nan_and_ambiguous_shapes_raise_under_tracing():
    probabilities = np.array([0.1, 0.6, 0.3])
    actual = jax.jit(compute_rps)(probabilities, np.array([[0, 1, 0], [0, 1, 1]]))
    np.testing.assert_allclose(actual, [0.1, np.nan])
    score_labels = jax.jit(partial(compute_rps, one_hot=None))
    for labels in [0, 1, 0], [0, 2, 1]:
        with pytest.raises(ValueError, match=r"under tracing.*one_hot=False"):
            score_labels(probabilities, np.array(labels))
    score_labels = jax.jit(partial(compute_rps, one_hot=False))
    np.testing.assert_allclose(score_labels(probabilities, np.array([0, 1, 0])), [0.9, 0.1, 0.9])


@pytest.mark.parametrize("categories", [None, NAMES, [7, 5, 1, 0]])
def test_one_hot_column_labels_are_aligned_with_categories(categories):
    frame = pd.DataFrame(VECTORS, columns=categories).iloc[:, [1, 2, 3, 0]]
    forecast = pr.Categorical(PROBABILITIES, axis=1, categories=categories)
    transposed = pr.Categorical(PROBABILITIES.T, axis=0, categories=categories)
    single = pr.Categorical(PROBABILITIES[0], categories=categories)
    expected = EXPECTED[pr.log_score]
    np.testing.assert_allclose(pr.log_score(forecast, frame, one_hot=True), expected)
    np.testing.assert_allclose(pr.log_score(forecast, [frame] * 2, one_hot=True), [expected] * 2)
    np.testing.assert_allclose(pr.log_score(transposed, frame.T, one_hot=True), expected)
    np.testing.assert_allclose(pr.log_score(single, frame.iloc[0], one_hot=True), expected[0])
    np.testing.assert_allclose(forecast.log_density(frame, one_hot=True), -expected)


def test_polars_headers_are_matched_and_conflicting_pandas_headers_rejected():
    forecast = pr.Categorical([0.3, 0.7], categories=["b", "a"])
    actual = pr.log_score(forecast, pl.DataFrame({"a": [1], "b": [0]}), one_hot=True)
    np.testing.assert_allclose(actual, -np.log([0.7]))
    with pytest.raises(ValueError, match="rename the labels"):
        pr.log_score(forecast, pd.DataFrame({"a": [1], "c": [0]}), one_hot=True)
    forecast = pr.Categorical([0.3, 0.7], categories=[1, 0])
    with pytest.raises(ValueError, match="default RangeIndex"):
        pr.log_score(forecast, pd.DataFrame([[1, 0]]), one_hot=True)


def test_compare_matches_columns_with_each_model():
    frame, vectors = (pd.DataFrame(array, columns=NAMES) for array in (PROBABILITIES, VECTORS))
    rotated = frame.iloc[:, [1, 2, 3, 0]]
    models = {
        "ordered": pr.Categorical(frame, axis=1),
        "rotated": pr.Categorical(rotated, axis=1),
        "array": pr.Categorical(rotated.to_numpy(), axis=1, categories=rotated.columns),
    }
    for result in [
        pr.compare(models, vectors, score=pr.brier_score, one_hot=True),
        pr.compare(models, vectors, score=partial(pr.brier_score, one_hot=True)),
        pr.compare(models, np.array(NAMES)[LABELS], score=pr.brier_score),
    ]:
        np.testing.assert_allclose([pair.difference for pair in result.pairs], 0, atol=1e-12)
    for observed, one_hot in (VECTORS, True), (LABELS, None):
        with pytest.raises(ValueError, match="categories in different orders"):
            pr.compare(models, observed, score=pr.brier_score, one_hot=one_hot)


def test_dataframe_rows_are_aligned_by_label():
    index = [f"day {day}" for day in range(CASE_COUNT)]
    forecast = pr.Categorical(pd.DataFrame(PROBABILITIES, index, NAMES), axis=1)
    observed = pd.DataFrame(VECTORS, index, NAMES).iloc[::-1, ::-1]
    np.testing.assert_allclose(pr.rps(forecast, observed, one_hot=True), EXPECTED[pr.rps])
    log_density = forecast.log_density(observed, one_hot=True)
    np.testing.assert_allclose(log_density, -EXPECTED[pr.log_score])
    expected = pr.report(pr.Categorical(PROBABILITIES, axis=1), LABELS)
    assert str(pr.report(forecast, observed, one_hot=True)) == str(expected)


def test_labelled_vectors_are_matched_by_coordinate():
    probabilities = xr.DataArray(PROBABILITIES, {"rain": NAMES}, ("case", "rain"))
    forecast = pr.Categorical(probabilities, dim="rain")
    observed = probabilities.copy(data=VECTORS).sortby("rain").T
    for vectors in observed, observed.chunk(rain=1, case=20):
        actual = pr.rps(forecast, vectors, one_hot=True)
        assert (actual.dims, bool(actual.chunks)) == (("case",), bool(vectors.chunks))
        np.testing.assert_allclose(actual, EXPECTED[pr.rps])
    log_density = forecast.log_density(observed, one_hot=True)
    np.testing.assert_allclose(log_density, -EXPECTED[pr.log_score])
    labels = xr.DataArray(np.array(NAMES)[LABELS], dims="case")
    assert str(pr.report(forecast, observed, one_hot=True)) == str(pr.report(forecast, labels))
    with pytest.raises(ValueError, match="one_hot=True"):
        pr.rps(forecast, observed)
    with pytest.raises(ValueError, match="needs \\['rain'\\]"):
        pr.rps(forecast, labels, one_hot=True)


def test_xarray_category_labels_are_unambiguous():
    forecast = pr.Categorical(xr.DataArray([0.1, 0.6, 0.3], dims="rain"), dim="rain")
    observed = xr.DataArray([0, 1, 0], dims="case")
    np.testing.assert_allclose(pr.rps(forecast, observed), [0.9, 0.1, 0.9])
    assert forecast.log_density(observed).dims == ("case",)
