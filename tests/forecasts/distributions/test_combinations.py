"""Edge cases that combine truncation, censoring, mixtures, dtypes and gradients."""

import numpy as np
import pytest
import torch
from scipy import stats
from support.engines import compute_gradients

import properly as pr


@pytest.mark.parametrize("separation", [14, 16, 20, 60, 100, 1e12])
def test_mixture_quantile_is_accurate_for_separated_components(separation):
    result = pr.Mixture(pr.Normal([0, separation], 1)).quantile(0.3)
    np.testing.assert_allclose(result, stats.norm.ppf(0.6), rtol=1e-9)


def test_mixture_density_network_quantile_inverts_cdf():
    rng = np.random.default_rng(0)
    components = pr.Normal(rng.normal(size=(500, 3)), np.exp(rng.normal(-2, 1, (500, 3))))
    forecast = pr.Mixture(components, axis=1)
    np.testing.assert_allclose(forecast.cdf(forecast.quantile(0.3)), 0.3, rtol=1e-7)


def test_mixture_quantile_equals_point_mass():
    forecast = pr.ZeroInflated(pr.Mixture(pr.Normal([1, 2], 1)), 0.4)
    assert forecast.quantile(0.25) == 0
    assert 0.35 < (forecast.sample(2000, rng=0) == 0).mean() < 0.45


def test_mixture_quantile_avoids_cancellation_at_large_loc():
    near, far = (
        pr.quantile_score(pr.Mixture(pr.Normal([value, value + 1], 0.01)), value + 1, level=0.9)
        for value in (0.0, 2.0**30)
    )
    np.testing.assert_allclose(far, near, rtol=1e-9)


@pytest.mark.parametrize(("weight", "dtype"), [(1e-23, "f4"), (1e20, "f4"), (1e-170, "f8")])
def test_mixture_is_invariant_to_weight_scale(weight, dtype):
    components = pr.Normal(np.array([0, 1], dtype), 1)
    result = pr.crps(pr.Mixture(components, np.full(2, weight, dtype)), 1)
    np.testing.assert_allclose(result, pr.crps(pr.Mixture(components), 1), rtol=1e-5)


def test_zero_scale_component_is_point_mass():
    result = pr.log_score(pr.Mixture(pr.Normal([0, 1], [0, 2]), [0.3, 0.7]), 0)
    np.testing.assert_allclose(result, -np.log(0.3))


def test_repeated_truncation_supports_empty_component():
    once = pr.Truncated(pr.Mixture(pr.Uniform([0, 5], [1, 6])), 2)
    np.testing.assert_allclose(pr.conditional_log_score(once, 5.5, lower=3), 0, atol=1e-12)
    np.testing.assert_allclose(pr.crps(pr.Truncated(once, 3), 5.5), 1 / 12)


def test_discrete_censoring_needs_integer_bounds_but_thresholds_do_not():
    with pytest.raises(ValueError, match="lower must be an integer"):
        pr.Censored(pr.Poisson(2), 0.5, 3)
    result = pr.crps(pr.Poisson(2), 0, lower=0.5, upper=1.25)
    np.testing.assert_allclose(result, [0.5, 0.25] @ stats.poisson(2).sf([0, 1]) ** 2)


def test_flat_cdf_does_not_trigger_narrow_interval_rule():
    result = pr.log_score(pr.Truncated(pr.Beta(1e-6, 1e-6), 0.1, 0.9), 0.5)
    np.testing.assert_allclose(result, np.log(np.log(81) / 4), atol=1e-5)


def test_conditional_log_score_equals_truncated_log_score_in_far_tail():
    result = pr.conditional_log_score(pr.Normal(0, 1), 1e9, lower=1e9)
    np.testing.assert_allclose(result, -np.log(1e9))


def test_list_bounds_are_rounded_like_scalar_bounds():
    base, observed = pr.Normal(np.zeros(1, "f4"), 1), np.full(1, 0.1, "f4")
    result, expected = (pr.log_score(pr.Censored(base, value), observed) for value in ([0.1], 0.1))
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_python_observation_matches_float32_bound():
    forecast = pr.Censored(pr.Normal(0, 1), torch.tensor(0.1))
    np.testing.assert_allclose(pr.log_score(forecast, 0.1), -stats.norm.logcdf(0.1), rtol=1e-6)


def test_bounds_are_not_rounded_in_float64_score():
    forecast = pr.Normal(np.full(1, 101325.0), 0.01)
    result, expected = (
        pr.crps(forecast, np.full(1, 101325, dtype), lower=101325.003) for dtype in ("f4", "f8")
    )
    np.testing.assert_allclose(result, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("compute_score", "value"),
    [
        (lambda a: pr.crps(pr.GEV(-0.5, a, 1), 2.0), 0.0),
        (lambda a: pr.crps(pr.Censored(pr.Gamma(2, scale=1), 0), a), 0.0),
        (lambda a: pr.crps(pr.Censored(pr.Gamma(2, scale=1), a), -1.0), 0.0),
        (lambda a: pr.dawid_sebastiani(pr.Censored(pr.Normal(0, 1), a), 1.0), 0.5),
        (lambda a: pr.log_score(pr.ZeroInflated(pr.Poisson(2), a), 0.0), 0.0),
        (lambda a: pr.ZeroInflated(pr.Poisson(2), a).cdf(0.0), 0.0),
        (lambda a: pr.log_score(pr.Mixture(pr.Normal([0, 1], 1), torch.stack([a, a**0])), 0), 0.0),
        (lambda a: pr.crps(pr.NegativeBinomial(1, mean=a), 1.0), 0.0),
    ],
)
def test_gradient_matches_one_sided_difference(compute_score, value):
    [result] = compute_gradients("torch", compute_score, np.array(value))
    before, after = (compute_score(torch.tensor(np.array(value + step))) for step in (0, 1e-7))
    np.testing.assert_allclose(result, (after - before) / 1e-7, rtol=1e-4)
