"""Compare every distribution with SciPy and with the integrals that define the scores."""

import numpy as np
import pytest
from scipy import stats
from support.family_cases import CASES, OBSERVED

import properly as pr

pytestmark = [pytest.mark.parametrize("name", CASES), pytest.mark.slow]


def map_observed(function):
    with np.errstate(all="ignore"):
        return np.array([function(y) for y in OBSERVED])


def test_crps_matches_integral_definition(name):
    result = pr.crps(CASES[name].build_forecast(), OBSERVED)
    np.testing.assert_allclose(result, map_observed(CASES[name].reference.crps), rtol=1e-9)


def test_threshold_weighted_crps_matches_integral_definition(name):
    result = pr.crps(CASES[name].build_forecast(), OBSERVED, lower=0.25, upper=4.5)
    expected = map_observed(lambda y: CASES[name].reference.crps(y, 0.25, 4.5))
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-14)


def test_cdf_and_log_score_match_scipy(name):
    forecast, reference = CASES[name].build_forecast(), CASES[name].reference
    np.testing.assert_allclose(
        forecast.cdf(OBSERVED), map_observed(reference.cdf), rtol=1e-10, atol=1e-15
    )
    expected = map_observed(lambda y: -np.log(reference.likelihood(y)))
    np.testing.assert_allclose(pr.log_score(forecast, OBSERVED), expected, rtol=1e-10, atol=1e-12)


def test_region_weighted_log_scores_match_definition(name):
    forecast, reference = CASES[name].build_forecast(), CASES[name].reference
    region_mass = reference.cdf(1.01) - reference.cdf(0) + reference.mass(0)
    inside, unweighted = (OBSERVED >= 0) & (OBSERVED <= 1.01), pr.log_score(forecast, OBSERVED)
    censored = pr.censored_log_score(forecast, OBSERVED, lower=0, upper=1.01)
    np.testing.assert_allclose(
        censored, np.where(inside, unweighted, -np.log1p(-region_mass)), rtol=1e-9
    )
    conditional = pr.conditional_log_score(forecast, OBSERVED, lower=0, upper=1.01)
    np.testing.assert_allclose(
        conditional, np.where(inside, unweighted + np.log(region_mass), 0), atol=1e-9
    )


def test_quantile_is_generalised_inverse_of_cdf(name):
    forecast, cdf = CASES[name].build_forecast(), CASES[name].reference.cdf
    levels = [1e-4, 0.1, 0.28, 0.5, 0.8, 0.9999]
    with np.errstate(all="ignore"):
        for level in levels:
            result = forecast.quantile(level)
            assert cdf(result - 1e-9) <= level <= cdf(result + 1e-9), level
    assert forecast.quantile(0) <= forecast.quantile(1e-4)
    assert forecast.quantile(1) >= forecast.quantile(0.9999)


def test_dawid_sebastiani_matches_definition(name):
    with np.errstate(all="ignore"):
        mean, variance = CASES[name].reference.moments()
    expected = np.log(variance) + (OBSERVED - mean) ** 2 / variance
    np.testing.assert_allclose(
        pr.dawid_sebastiani(CASES[name].build_forecast(), OBSERVED), expected, rtol=1e-6
    )


def test_samples_have_uniform_pit(name):
    forecast = CASES[name].build_forecast()
    with pr.use_engine("reference"):
        draws = forecast.sample(2000, rng=1)
        assert np.isfinite(pr.log_score(forecast, draws)).all()
        assert stats.kstest(pr.pit(forecast, draws, rng=2), "uniform").pvalue > 1e-3


def test_scale_invariant_crps_matches_definition(name):
    forecast, reference = CASES[name].build_forecast(), CASES[name].reference
    with np.errstate(all="ignore"):
        half_gini = reference.integrate_piecewise(
            lambda x: reference.cdf(x) * (1 - reference.cdf(x)), -np.inf, np.inf
        )
    expected = (pr.crps(forecast, OBSERVED) + half_gini) / (2 * half_gini) + np.log(
        2 * half_gini
    ) / 2
    np.testing.assert_allclose(pr.scale_invariant_crps(forecast, OBSERVED), expected, 1e-7, 1e-7)
