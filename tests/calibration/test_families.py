"""`pr.coverage` and `pr.hpd_level` are correct for skewed distributions and point masses."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import properly as pr

DISTRIBUTIONS = [
    pr.Poisson(0.2),
    pr.NegativeBinomial(2, mean=6),
    pr.ZeroInflated(pr.Poisson(2), 0.4),
    pr.CensoredShiftedGamma(1.5, scale=2, shift=2.5),
    pr.Censored(pr.Logistic(2, 1), 1.5, 3),
    pr.Weibull(0.7, 2),
]


@pytest.mark.parametrize("forecast", DISTRIBUTIONS, ids=repr)
def test_mean_coverage_of_calibrated_forecast_equals_level(forecast):
    y = forecast.sample(4000, rng=0)
    for level in 0.0, 0.5, 0.9, 1.0:
        assert pr.coverage(forecast, y, level=level).mean() == pytest.approx(level, abs=0.025)


def test_coverage_is_fractional_at_interval_bounds():
    # The outcome 0 has probability 0.25, of which 0.1 is below the central 80% interval, so its
    # coverage is 0.15 / 0.25 = 0.6.
    result = pr.coverage(pr.Binomial(2, 0.5), [0, 1, 2, 3, -1, np.nan], level=0.8)
    np.testing.assert_allclose(result, [0.6, 1, 0.6, 0, 0, np.nan])


@pytest.mark.parametrize(
    ("dist", "extremum", "sign"),
    [
        (stats.gamma(3, 100), 102, 1),
        (stats.lognorm(1), np.exp(-1), 1),
        (stats.gumbel_l(0, 2), 0, 1),
        (stats.beta(0.5, 0.8), 5 / 7, -1),
    ],
)
def test_hpd_level_equals_mass_between_equal_density_points(dist, extremum, sign):
    for y in dist.ppf([0.02, 0.1, 0.9, 0.97]):
        end = dist.ppf(1 - 1e-12 if y < extremum else 1e-12)
        other = optimize.brentq(lambda x, y=y: dist.logpdf(x) - dist.logpdf(y), extremum, end)
        mass = abs(dist.cdf(other) - dist.cdf(y))
        assert pr.hpd_level(dist, y) == pytest.approx(mass if sign > 0 else 1 - mass, abs=1e-7)


def test_hpd_level_of_decreasing_density_equals_cdf():
    y = np.array([-1, 0, 1e-9, 0.5, np.inf, np.nan])
    result = pr.hpd_level(pr.Gamma(0.05, scale=1), y)
    np.testing.assert_allclose(result, [1, *stats.gamma.cdf(y[1:], 0.05)], atol=1e-9)


@pytest.mark.parametrize("dist", [stats.poisson(3), stats.binom(8, 0.5), stats.geom(0.2)])
def test_hpd_level_is_randomised_over_equal_masses(dist):
    masses, y = dist.pmf(np.arange(400)), np.arange(1, 9)
    result = pr.hpd_level(dist, np.tile(y, (300, 1)), rng=0)
    for bound, factor in (result.min(0), 1 + 1e-9), (result.max(0), 1 - 1e-9):
        expected = [masses[masses > masses[k] * factor].sum() for k in y]
        np.testing.assert_allclose(bound, expected, atol=0.01)


@pytest.mark.parametrize(
    "forecast",
    [
        pr.Uniform(1, 3),
        pr.Truncated(pr.Normal(0, 1), -0.5, 2),
        pr.GEV(torch.tensor(0.6)),
        pr.TwoPieceNormal(0, 1, 3),
    ],
    ids=repr,
)
def test_calibrated_forecast_has_uniform_hpd_levels(forecast):
    result = pr.hpd_level(forecast, forecast.sample(1000, rng=0), rng=1)
    assert stats.kstest(np.asarray(result), "uniform").pvalue > 0.01


def test_hpd_level_rejects_multimodal_distributions():
    for forecast in pr.Mixture(pr.Normal([0, 5], 1)), DISTRIBUTIONS[2], DISTRIBUTIONS[3]:
        with pytest.raises(TypeError, match="no exact HPD level"):
            pr.hpd_level(forecast, 1.0)


def test_numba_hpd_level_and_coverage_match_reference_engine():
    forecast = pr.Weibull(np.linspace(0.3, 4, 64), 2)
    y, counts = forecast.sample(1, rng=0)[0], pr.Poisson(np.linspace(0.1, 30, 64))
    result = {}
    for engine in "numba", "reference":
        with pr.use_engine(engine):
            result[engine] = (
                pr.hpd_level(forecast, y, rng=0),
                pr.coverage(counts, y.round(), level=0.8),
            )
    np.testing.assert_allclose(result["numba"], result["reference"], atol=1e-9)
