"""Seeded simulations: calibrated forecasts pass each check, and miscalibrated ones fail."""

import numpy as np
import pytest
from scipy import stats

import properly as pr

CASES = 20_000
CRITICAL = 1.95 / np.sqrt(CASES)
"""The Kolmogorov-Smirnov distance of `CASES` uniform values exceeds this with probability 0.001."""
HUB_LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
GRID = np.linspace(-9, 9, 181)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def make_forecasts(loc, scale, rng):
    normal = stats.norm(loc[:, None], scale)
    return {
        "normal": pr.Normal(loc, scale),
        "2 members": pr.Ensemble(normal.rvs((CASES, 2), rng), axis=1),
        "11 members": pr.Ensemble(normal.rvs((CASES, 11), rng), axis=1),
        "3 levels": pr.Quantiles(normal.ppf([0.05, 0.5, 0.95]), [0.05, 0.5, 0.95], axis=1),
        "23 levels": pr.Quantiles(normal.ppf(HUB_LEVELS), HUB_LEVELS, axis=1),
        "bins": pr.Binned(GRID, np.diff(normal.cdf(GRID)), axis=1),
        "grid": pr.Gridded(GRID, normal.pdf(GRID), axis=1),
    }


@pytest.mark.slow
def test_calibrated_forecasts_of_every_type_have_uniform_pit(rng):
    loc = rng.normal(size=CASES)
    y = rng.normal(loc)
    for name, forecast in make_forecasts(loc, 1.0, rng).items():
        pit = pr.pit(forecast, y, rng=0)
        assert pr.ks_statistic(pit) < CRITICAL, name
        assert pr.cvm_statistic(pit) < 1.17, name
        assert pr.chi2_statistic(pit) < stats.chi2.isf(0.001, 9), name
        assert pr.coverage(forecast, y, level=0.9).mean() == pytest.approx(0.9, abs=0.007), name
        if name in ("normal", "bins", "grid"):
            assert pr.ks_statistic(pr.hpd_level(forecast, y, rng=0)) < CRITICAL, name


@pytest.mark.parametrize(("bias", "scale"), [(0.2, 1.0), (0.0, 0.75)])
@pytest.mark.slow
def test_pit_detects_bias_and_underdispersion(rng, bias, scale):
    loc = rng.normal(size=CASES)
    y = rng.normal(loc)
    for name, forecast in make_forecasts(loc + bias, scale, rng).items():
        assert pr.ks_statistic(pr.pit(forecast, y, rng=0)) > CRITICAL, name


@pytest.mark.parametrize("size", [1, 3, 20])
def test_calibrated_count_ensembles_with_ties_have_uniform_pit(rng, size):
    draws = rng.poisson(rng.uniform(0.1, 3, (CASES, 1)), (CASES, size + 1))
    forecast, y = pr.Ensemble(draws[:, 1:], axis=1), draws[:, 0]
    assert pr.ks_statistic(pr.pit(forecast, y, rng=0)) < CRITICAL
    assert pr.coverage(forecast, y, level=0.8).mean() == pytest.approx(0.8, abs=0.01)
    assert stats.chisquare(pr.rank_histogram(forecast, y)).pvalue > 0.001


@pytest.mark.parametrize("levels", [HUB_LEVELS, [0.1, 0.25, 0.5, 0.75, 0.9]], ids=["23", "5"])
@pytest.mark.parametrize("max_mean", [0.5, 3, 30])
@pytest.mark.slow
def test_poisson_quantiles_have_approximately_uniform_pit(rng, levels, max_mean):
    """Quantiles only bound the Poisson probabilities, so `pr.pit` is slightly non-uniform."""
    mean = rng.uniform(0.01, max_mean, CASES)
    forecast = pr.Quantiles(stats.poisson.ppf(levels, mean[:, None]), levels, axis=1)
    assert pr.ks_statistic(pr.pit(forecast, rng.poisson(mean), rng=0)) < (
        CRITICAL if len(levels) > 5 else 0.02
    )


def test_point_mass_pit_and_constant_density_hpd_level_are_uniform(rng):
    assert pr.ks_statistic(pr.pit(pr.Normal(2, 0), np.full(CASES, 2), rng=0)) < CRITICAL
    y = rng.choice(3, CASES, p=[0.4, 0.2, 0.4]) + rng.random(CASES)
    assert pr.ks_statistic(pr.hpd_level(pr.Binned([0, 1, 2, 3], [2, 1, 2]), y, rng=0)) < CRITICAL


def test_importance_weighted_ensemble_has_uniform_pit(rng):
    draws = rng.normal(0, 2, (CASES, 200))
    forecast = pr.Ensemble(draws, axis=1, weights=np.exp(-0.375 * draws**2))
    assert pr.ks_statistic(pr.pit(forecast, rng.normal(size=CASES), rng=0)) < CRITICAL


@pytest.mark.parametrize("size", [3, 50])
@pytest.mark.parametrize("correlation", [0.9, 0.0, -0.9])
def test_only_multivariate_diagnostics_detect_misspecified_correlation(rng, size, correlation):
    truth, model = (stats.multivariate_normal(cov=[[1, r], [r, 1]]) for r in (0.9, correlation))
    y, draws = truth.rvs(CASES, rng), model.rvs((CASES, size), rng)
    forecast, densities = pr.Ensemble(draws, axis=1), pr.Ensemble(model.logpdf(draws), axis=1)
    assert pr.ks_statistic(pr.pit(forecast, y, rng=0)[:, 0]) < CRITICAL
    result = pr.tarp(forecast, y, rng=0)
    hpd = pr.hpd_level(densities, model.logpdf(y), densities=True, rng=0)
    for distance in pr.ks_statistic(hpd), pr.ks_statistic(result.pit), result.error:
        assert (distance < CRITICAL) == (correlation == 0.9)


def test_tarp_error_is_below_critical_value_for_calibrated_tied_draws(rng):
    draws = rng.poisson(1.0, (CASES, 5, 2))
    assert pr.tarp(pr.Ensemble(draws[:, 1:], axis=1), draws[:, 0], rng=0).error < CRITICAL
