"""Seeded simulations of propriety: the true distribution has the lowest mean score."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import properly as pr

CASES = 100_000
LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]
GRID = np.linspace(-8, 8, 161)
ALTERNATIVES = [(0.15, 1), (-0.15, 1), (0, 0.85), (0, 1.15)]


def make_ensemble(loc, scale):
    return pr.Ensemble(loc + scale * np.random.default_rng(1).normal(size=(CASES, 3)), axis=1)


def make_quantiles(loc, scale):
    return pr.Quantiles(stats.norm.ppf(LEVELS, loc, scale), LEVELS)


def make_binned_forecast(loc, scale):
    return pr.Binned(GRID, np.diff(stats.norm.cdf(GRID, loc, scale)))


def make_gridded_forecast(loc, scale):
    return pr.Gridded(GRID, stats.norm.pdf(GRID, loc, scale))


def is_significantly_worse(scores, best):
    return (scores - best).mean() > 3 * stats.sem(scores - best)


@pytest.mark.parametrize(
    ("make_forecast", "score"),
    [
        *(
            (make_forecast, pr.crps)
            for make_forecast in (
                make_ensemble,
                pr.Normal,
                make_quantiles,
                make_binned_forecast,
                make_gridded_forecast,
            )
        ),
        *(
            (make_forecast, pr.log_score)
            for make_forecast in (pr.Normal, make_binned_forecast, make_gridded_forecast)
        ),
        (make_quantiles, pr.wis),
        (make_quantiles, partial(pr.interval_score, level=0.9)),
        (pr.Normal, partial(pr.quantile_score, level=0.9)),
    ],
)
@pytest.mark.slow
def test_true_distribution_scores_better_than_shifted_and_rescaled(make_forecast, score):
    y = np.random.default_rng(0).normal(size=CASES)
    best = score(make_forecast(0, 1), y)
    assert all(
        is_significantly_worse(score(make_forecast(*parameters), y), best)
        for parameters in ALTERNATIVES
    )


def test_empirical_crps_favours_underdispersed_ensemble():
    y = np.random.default_rng(0).normal(size=CASES)
    assert is_significantly_worse(
        *(pr.crps(make_ensemble(0, scale), y, fair=False) for scale in (1, 0.85))
    )


@pytest.mark.parametrize(
    ("score", "size"),
    [(pr.energy_score, 3), (partial(pr.energy_score, beta=0.5), 3), (pr.variogram_score, 40)],
)
@pytest.mark.slow
def test_true_distribution_scores_better_than_other_scales_and_correlations(score, size):
    noise = np.random.default_rng(0).normal(size=(CASES, size + 1, 3))

    def draw_samples(scale, correlation):
        return scale * noise @ np.linalg.cholesky(correlation + (1 - correlation) * np.eye(3)).T

    y = draw_samples(1, 0.6)[:, 0]
    best, *others = (
        score(pr.Ensemble(draw_samples(*model)[:, 1:], axis=1), y)
        for model in [(1, 0.6), (0.8, 0.6), (1.2, 0.6), (1, 0.2), (1, 0.9)]
    )
    assert all(is_significantly_worse(scores, best) for scores in others)
