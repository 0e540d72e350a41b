"""Scores of categorical and binary forecasts match their definitions on every compute engine."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from support.engines import ENGINES, GRADIENT_ENGINES, compute_gradients, run_on_engine

import properly as pr


def draw_forecasts_and_observations():
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(5), 37), rng.integers(0, 5, 37).astype(float)


def compute_all_scores(probabilities, y):
    forecast = pr.Categorical(probabilities, axis=1)
    return pr.brier_score(forecast, y), pr.rps(forecast, y), pr.log_score(forecast, y)


@pytest.mark.parametrize("engine", ENGINES)
def test_categorical_scores_match_definition(engine):
    p, y = draw_forecasts_and_observations()
    is_observed = y[:, None] == np.arange(5)
    expected = np.array(
        [
            ((p - is_observed) ** 2).sum(1),
            ((p - is_observed).cumsum(1) ** 2).sum(1),
            -np.log(p[is_observed]),
        ]
    )
    y[0], p[1, 2], expected[:, :2] = np.nan, np.nan, np.nan
    np.testing.assert_allclose(
        run_on_engine(engine, compute_all_scores, p, y), expected, rtol=1e-12
    )


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
def test_categorical_gradients_match_closed_form(engine):
    p, y = draw_forecasts_and_observations()
    [actual] = compute_gradients(engine, lambda p: compute_all_scores(p, y)[1], p)
    errors = (p - (y[:, None] == np.arange(5))).cumsum(1)
    np.testing.assert_allclose(actual, 2 * errors[:, ::-1].cumsum(1)[:, ::-1], atol=1e-14)


@pytest.mark.parametrize("engine", ENGINES)
def test_binary_scores_match_definition(engine):
    p, y = np.tile([[1e-30, 0.2, 0.2, 0, 1], [0, 1, 0, 1, 1]], 8)

    def compute_scores(p, y):
        return pr.brier_score(pr.Bernoulli(p), y), pr.log_score(pr.Bernoulli(p), y)

    expected = [(p - y) ** 2, -stats.bernoulli.logpmf(y, p)]
    expected[1][::5] = 1e-30
    np.testing.assert_allclose(run_on_engine(engine, compute_scores, p, y), expected, rtol=1e-12)


def test_category_order_is_preserved():
    forecast = pr.Categorical(torch.tensor([0.5, 0.3, 0.2]), categories=["low", "mid", "high"])
    np.testing.assert_allclose(pr.rps(forecast, ["mid", None]), [0.29, np.nan], rtol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_ensemble_threshold_scores_match_definition(engine):
    draws = np.random.default_rng(0).integers(0, 4, (37, 7)).astype(float)
    is_misclassified = (draws[:, 1:] > 1) != (draws[:, :1] > 1)
    pairs = np.mean(
        [
            is_misclassified[:, a] & is_misclassified[:, b]
            for a, b in itertools.combinations(range(6), 2)
        ],
        0,
    )

    def compute_scores(x, y):
        forecast = pr.Ensemble(x, axis=1)
        return tuple(pr.brier_score(forecast, y, threshold=1, fair=fair) for fair in (False, True))

    actual = run_on_engine(engine, compute_scores, draws[:, 1:], draws[:, 0])
    np.testing.assert_allclose(actual, [is_misclassified.mean(1) ** 2, pairs], atol=1e-14)


def test_distribution_threshold_scores_match_definition():
    actual = pr.brier_score(pr.Normal(0, 2), [0.5, 3], threshold=1)
    np.testing.assert_allclose(actual, [stats.norm.sf(0.5) ** 2, stats.norm.cdf(0.5) ** 2])


def test_pit_of_calibrated_categories_is_uniform():
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(3), 20_000)
    y = rng.multinomial(1, p).argmax(1)
    assert pr.ks_statistic(pr.pit(pr.Categorical(p, axis=1), y, rng=0)) < 0.0138
    assert pr.ks_statistic(pr.pit(pr.Bernoulli(p[:, 0]), y == 0, rng=0)) < 0.0138


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pr.Categorical([0.5, 0.6]), "must sum to 1"),
        (lambda: pr.Categorical([2, -1]), "pass their softmax"),
        (lambda: pr.Categorical([0.5, 0.5], categories={"a", "b"}), "in their order"),
        (lambda: pr.rps(pr.Categorical([0.5, 0.5]), 2), "not among the categories"),
        (lambda: pr.rps(pr.Categorical([1], categories=["a"]), "A"), "not among the categories"),
        (lambda: pr.Bernoulli(80), "from 0 to 1"),
        (lambda: pr.brier_score(pr.Bernoulli(0.5), 2), "must be 0 or 1"),
        (lambda: pr.brier_score(pr.Ensemble([1, 2]), 2), "needs an event"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
