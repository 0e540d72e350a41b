"""User-defined CDFs whose flat intervals, narrow modes and kinks must be found numerically."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

import properly as pr
from properly.forecasts.external import as_forecast


def make_scipy_mixture(weights, locs, scales):
    """Return a normal mixture as a custom SciPy class, so that it is integrated numerically."""

    class Multimodal(stats.rv_continuous):
        def _cdf(self, x):
            return stats.norm.cdf(x[..., None], locs, scales) @ weights

        def _sf(self, x):
            return stats.norm.sf(x[..., None], locs, scales) @ weights

        def _pdf(self, x):
            return stats.norm.pdf(x[..., None], locs, scales) @ weights

    return Multimodal()()


MIXTURES = {
    "far apart": ([0.7, 0.3], [0, 100], [1, 1]),
    "very far apart": ([0.7, 0.3], [0, 1e6], [1, 1]),
    "median in the gap": ([0.5, 0.5], [0, 1000], [1, 0.01]),
    "spike and slab": ([0.9, 0.1], [0, 0], [1e-8, 1]),
    "rare outlier": ([0.98, 0.01, 0.01], [0, -300, 1e7], [1, 0.1, 2]),
}
OBSERVED = np.array([-3.0, 0.0, 14.0, 50.0, 999.0, 2e6])


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("score", [pr.crps, pr.dawid_sebastiani])
@pytest.mark.slow
def test_multimodal_cdf_matches_closed_form(name, score):
    weights, locs, scales = MIXTURES[name]
    expected = score(pr.Mixture(pr.Normal(locs, scales), weights), OBSERVED)
    np.testing.assert_allclose(score(make_scipy_mixture(*MIXTURES[name]), OBSERVED), expected, 1e-8)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.slow
def test_multimodal_quantiles_and_censored_scores_are_accurate(name):
    weights, locs, scales = MIXTURES[name]
    closed_form, dist = (
        pr.Mixture(pr.Normal(locs, scales), weights),
        make_scipy_mixture(*MIXTURES[name]),
    )
    for level in 0.005, 0.4, 0.8, 0.995:
        expected = closed_form.quantile(level)
        np.testing.assert_allclose(as_forecast(dist).quantile(level), expected, 1e-8, 1e-15)
    actual, expected = (
        pr.crps(pr.Censored(base, lower=9), OBSERVED) for base in (dist, closed_form)
    )
    np.testing.assert_allclose(actual, expected, 1e-8, 1e-15)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
def test_transformed_mixture_score_and_gradient_are_accurate(dtype, tolerance):
    locs = torch.tensor([0.0, 5.0], dtype=dtype, requires_grad=True)
    scales, weights, y = (torch.tensor(a, dtype=dtype) for a in ([0.05, 0.01], [0.7, 0.3], [1, 2]))
    log_dist = distributions.MixtureSameFamily(
        distributions.Categorical(weights), distributions.Normal(locs, scales)
    )
    dist = distributions.TransformedDistribution(log_dist, distributions.ExpTransform())
    actual, expected = (
        pr.crps(forecast, y) for forecast in (dist, pr.Mixture(pr.LogNormal(locs, scales), weights))
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
    gradients = [torch.autograd.grad(score.sum(), locs)[0] for score in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=100 * tolerance, atol=0)


@pytest.mark.parametrize("bins", [5, 30, 1000])
def test_histogram_cdf_is_integrated_accurately_across_bin_edges(bins):
    counts, edges = np.histogram(np.random.default_rng(0).standard_t(2, 2000), bins)
    expected = pr.crps(pr.Binned(edges, counts / counts.sum()), OBSERVED)
    actual = pr.crps(stats.rv_histogram((counts, edges), density=False), OBSERVED)
    np.testing.assert_allclose(actual, expected, 1e-6)


def test_crps_of_bimodal_discrete_distribution_is_accurate():
    class Multimodal(stats.rv_discrete):
        def _pmf(self, k):
            return 0.7 * stats.poisson.pmf(k, 3) + 0.3 * stats.poisson.pmf(k, 5000)

        def _cdf(self, k):
            return 0.7 * stats.poisson.cdf(k, 3) + 0.3 * stats.poisson.cdf(k, 5000)

    y, k = np.array([0, 40, 2500, 5050]), np.arange(7000)[:, None]
    expected = ((Multimodal().cdf(k) - (k >= y)) ** 2).sum(0)
    np.testing.assert_allclose(pr.crps(Multimodal()(), y), expected, 1e-5)
