"""Monte Carlo errors, sampled pairs and decompositions, against simulation and brute force."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engines import ENGINES, run_on_engine
from support.vector_oracle import draw_vectors

import properly as pr
from properly.scores import decompositions


@pytest.mark.parametrize("score", [pr.crps, pr.energy_score])
@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.slow
def test_the_monte_carlo_error_is_the_spread_of_repeated_draws(score, shared):
    rng = np.random.default_rng(0)
    y = rng.normal(0.5, 1, (10, 2))
    draws = rng.normal(size=(150, 40, 10, 2)) + shared * rng.normal(size=(150, 40, 1, 1))
    found = [pr.monte_carlo_error(pr.Ensemble(x, axis=0), y, score=score) for x in draws]
    scores, errors, _ = np.transpose(found)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(scores.std(), rel=0.2)
    assert found[0].members_needed(errors[0] / 3) in (360, 361)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.slow
def test_sampled_pairs_are_unbiased_and_know_their_error(weighted):
    (x, y), rng = draw_vectors(2, 30, 3, offset=1e5), np.random.default_rng(0)
    x[0, 5] = np.nan
    forecast = pr.Ensemble(x, axis=1, weights=np.arange(1, 31) if weighted else None)
    options = {"beta": 1.5, "fair": 0.5, "nan_policy": "omit"}
    runs = [pr.sampled_energy_score(forecast, y, pairs=200, rng=rng, **options) for _ in range(500)]
    scores, errors = np.transpose(runs, (1, 0, 2))
    assert (
        abs(scores.mean(0) - pr.energy_score(forecast, y, **options))
        < 3 * errors.mean(0) / 500**0.5
    ).all()
    np.testing.assert_allclose(errors.mean(0), scores.std(0), rtol=0.1)


@pytest.mark.parametrize("engine", ENGINES)
def test_sampled_pairs_are_the_same_on_every_engine(engine):
    def score(x, y):
        return pr.energy_score(pr.Ensemble(x, axis=1), y, pairs=50, rng=1)

    x, y = draw_vectors(4, 9, 3)
    x[0, 0, 0], y[1, 0] = np.nan, np.inf
    found = run_on_engine(engine, score, x, y)
    np.testing.assert_allclose(found, [np.nan, np.inf, *score(x[2:], y[2:])])


def test_sampled_pairs_as_a_loss():
    x, y = (torch.tensor(a, requires_grad=True) for a in draw_vectors(2, 3, 2))
    assert torch.autograd.gradcheck(
        lambda x, y: pr.energy_score(pr.Ensemble(x, axis=1), y, pairs=9, rng=0), (x, y)
    )
    with pytest.raises(ValueError, match="needs rng="):
        pr.energy_score(pr.Ensemble(x, axis=1), y, pairs=9)


@pytest.mark.slow
def test_50_000_members_to_within_a_percent():
    x, y = draw_vectors(1, 50_000, 8, "f4")
    forecast = pr.Ensemble(x, axis=1)
    assert pr.energy_score(forecast, y, pairs=20_000, rng=0) == pytest.approx(
        pr.energy_score(forecast, y), rel=0.01
    )


@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([True, False, 0.9]))
def test_hersbachs_parts_sum_to_the_score(seed, size, fair):
    draws = np.random.default_rng(seed).integers(0, 5, (12, size + 1))
    forecast, y = pr.Ensemble(draws[:, 1:], axis=1), draws[:, 0]
    found = pr.crps_decomposition(forecast, y, fair=fair)
    assert found[1] - found[2] + found[3] + found[4] == pytest.approx(
        pr.crps(forecast, y, fair=fair).mean()
    )
    assert found.uncertainty == pytest.approx(abs(y - y[:, None]).mean() / 2)
    assert found.reliability >= 0


def test_hersbachs_parts_over_many_blocks_and_with_gaps():
    rng = np.random.default_rng(0)
    x, y = rng.normal(1e5, 1, (7, 3, 9000)), rng.normal(1e5, 2, (3, 9000))
    x[2, 1, 5], y[2, 8000] = np.nan, np.nan
    assert np.isnan(pr.crps_decomposition(pr.Ensemble(x, axis=0), y)).all()
    with pytest.warns(pr.LeftOutWarning):
        found = pr.crps_decomposition(pr.Ensemble(x, axis=0), y, nan_policy="omit")
    expected = np.nanmean(pr.crps(pr.Ensemble(x, axis=0), y))
    assert found.score == pytest.approx(expected, rel=1e-12)
    assert found[1] - found[2] + found[3] + found[4] == pytest.approx(expected, rel=1e-12)


@given(
    st.lists(st.tuples(st.sampled_from([-0.0, 0, 1e-300, 0.2, 0.5, 1]), st.booleans()), min_size=1)
)
def test_the_best_brier_score_is_that_of_the_regression_on_distinct_forecasts(pairs):
    stated, y = np.array(pairs, float).T
    found = pr.decomposition(pr.Bernoulli(stated), y)
    best = ((decompositions.fit_isotonic_means(stated, y) - y) ** 2).mean()
    assert found.score - found.miscalibration == pytest.approx(best)
    assert found.uncertainty == pytest.approx(y.var())


def test_reliability_is_zero_for_quantiles_that_are_right_and_grows_with_bias():
    rng = np.random.default_rng(0)
    centre = rng.normal(0, 3, (20_000, 1))
    draws = rng.normal(centre, 1, (20_000, 51))
    good, bad = (
        pr.crps_decomposition(pr.Ensemble(draws[:, 1:] + b, axis=1), draws[:, 0]) for b in (0, 1)
    )
    assert good.reliability < 0.002 < 0.2 < bad.reliability
    assert good.resolution == pytest.approx(good.uncertainty - np.pi**-0.5, abs=0.02)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=9),
    st.sampled_from([0.1, 0.25, 0.5, 0.9]),
)
def test_isotonic_quantiles_are_the_best_rising_function(pairs, level):
    stated, y = np.array(pairs, float).T

    def loss(fitted):
        return ((y < fitted) - level) @ (fitted - y)

    best = min(
        loss(np.array(f)[stated.astype(int)])
        for f in itertools.combinations_with_replacement(range(5), 4)
    )
    fitted = decompositions.fit_isotonic_quantiles(stated, y, level)
    assert loss(fitted) == pytest.approx(best)
    assert (np.diff(fitted[np.argsort(stated)]) >= 0).all()


@pytest.mark.parametrize(
    ("score", "options"),
    [(pr.brier_score, {"threshold": 0.5, "fair": True}), (pr.quantile_score, {"level": 0.8})],
)
def test_isotonic_parts_sum_to_the_score_and_find_a_bias(score, options):
    rng = np.random.default_rng(0)
    draws = rng.normal(rng.normal(size=(5000, 1)), 1, (5000, 31))
    forecasts, y = [pr.Ensemble(draws[:, 1:] + bias, axis=1) for bias in (0, 1)], draws[:, 0]
    good, bad = (pr.decomposition(forecast, y, **options) for forecast in forecasts)
    assert good[1] - good[2] + good[3] + good[4] == pytest.approx(
        score(forecasts[0], y, **options).mean()
    )
    assert 0 < 8 * good.miscalibration < bad.miscalibration
    assert bad.discrimination == pytest.approx(good.discrimination, rel=0.1)
    assert (good.ensemble_size < 0) == ("fair" in options)
    constant = (
        (y > 0.5).var()
        if "fair" in options
        else pr.quantile_score(pr.Ensemble(y), y, level=0.8).mean()
    )
    assert good.uncertainty == pytest.approx(constant, rel=1e-6)
