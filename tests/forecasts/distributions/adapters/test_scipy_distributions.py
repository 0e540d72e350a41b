"""SciPy distributions as forecasts, compared with SciPy's density and CDF."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import properly as pr
from properly.forecasts.distributions.adapters import scipy_adapter
from properly.forecasts.external import as_forecast

A, B = np.array([0.6, 1.3, 2.1]), np.array([1.7, 0.8, 1.2])
SHAPES = {
    "beta": (A, B),
    "erlang": ([1, 2, 5],),
    "genextreme": (A - 1.5,),
    "genpareto": (A / 2 - 0.5,),
    "truncnorm": (-A, B),
    "poisson": (A,),
    "binom": (9, A / 3),
    "bernoulli": (A / 3,),
    "nbinom": (B, A / 3),
    "geom": (A / 3,),
    "hypergeom": (20, np.array([5, 7, 12]), 9),
}


def freeze_family(name, **location_and_scale):
    family = getattr(stats, name)
    return family(*SHAPES.get(name, [A + 1] * family.numargs), **location_and_scale)


def assert_matches_scipy(dist, y, density):
    np.testing.assert_allclose(pr.log_score(dist, y), -getattr(dist, density)(y), 1e-9, 1e-11)
    np.testing.assert_allclose(as_forecast(dist).cdf(y), dist.cdf(y), 1e-9)


@pytest.mark.parametrize(
    "name", [*scipy_adapter._LOCATION_SCALE_FAMILIES, *scipy_adapter._STANDARDISED_FAMILIES]
)
def test_continuous_families_match_scipy(name):
    for dist in freeze_family(name), freeze_family(name, loc=-A, scale=B):
        assert type(as_forecast(dist)).__name__ != "IntegratedDistribution"
        assert_matches_scipy(dist, dist.rvs((5, 3), random_state=0), "logpdf")
        np.testing.assert_allclose(as_forecast(dist).quantile(0.3), dist.ppf(0.3), 1e-9)


@pytest.mark.parametrize(
    "name", [*scipy_adapter._DISCRETE_FAMILIES, "skellam", "betabinom", "dlaplace"]
)
@pytest.mark.parametrize("loc", [0, [-3, 0, 40]])
@pytest.mark.slow
def test_discrete_families_match_scipy(name, loc):
    integrated_shapes = {
        "skellam": (300 * A, 200 * B),
        "betabinom": (12, A, B),
        "dlaplace": (A / 20,),
    }
    dist = getattr(stats, name)(*(integrated_shapes | SHAPES)[name], loc=loc)
    y, k = dist.rvs((2, 3), random_state=0), np.arange(-1500, 1500)[:, None, None]
    assert_matches_scipy(dist, y, "logpmf")
    expected = ((dist.pmf(k).cumsum(0) - (k >= y)) ** 2).sum(0)
    np.testing.assert_allclose(
        pr.crps(dist, y), expected, 1e-5 if name in integrated_shapes else 1e-9
    )


def integrate_crps(cdf, y, breakpoints):
    edges = np.sort(np.broadcast_arrays(*breakpoints, y), 0)
    parts = [
        integrate.tanhsinh(lambda x: (cdf(x.T).T - (y <= x.T).T) ** 2, a, b, preserve_shape=True)
        for a, b in zip(edges, edges[1:], strict=False)  # noqa: RUF007
    ]
    return sum(part.integral for part in parts)


@pytest.mark.parametrize(
    "name", ["exponnorm", "invgauss", "invgamma", "johnsonsb", "gennorm", "lognorm", "weibull_max"]
)
@pytest.mark.slow
def test_crps_and_moments_are_computed_from_cdf(name):
    dist = getattr(stats, name)(*[A + 2] * getattr(stats, name).numargs, loc=100 * A, scale=B)
    y = dist.ppf([0.02, 0.6, 0.97])
    expected = integrate_crps(dist.cdf, y, [dist.ppf(p) for p in (0, 0.5, 1)])
    np.testing.assert_allclose(pr.crps(dist, y), expected, 1e-8)
    moments = np.log(dist.var()) + (y - dist.mean()) ** 2 / dist.var()
    np.testing.assert_allclose(pr.dawid_sebastiani(dist, y), moments, 1e-6)


RANDOM_VARIABLES = {
    "Normal": lambda: stats.Normal(mu=A, sigma=B),
    "Normal standard": lambda: stats.Normal(),
    "Uniform": lambda: stats.Uniform(a=A, b=A + B),
    "Affine": lambda: stats.Logistic() * -B + A,
    "Truncated": lambda: stats.truncate(stats.Normal(mu=A, sigma=B), lb=0),
    "LogNormal": lambda: stats.exp(stats.Normal() * B + A),
    "Gamma": lambda: stats.make_distribution(stats.gamma)(a=A),
    "Mixture": lambda: stats.Mixture([stats.Normal(), stats.Normal(mu=3)], weights=[0.3, 0.7]),
    "Mixture mixed": lambda: stats.Mixture([stats.Logistic(), 2 * stats.Normal() + 3]),
    "IntegratedDistribution": lambda: stats.abs(stats.Normal(mu=A, sigma=B)),
    "IntegratedDistribution maximum": lambda: stats.order_statistic(stats.Normal(mu=A), r=3, n=3),
}


@pytest.mark.parametrize("name", RANDOM_VARIABLES)
def test_continuous_random_variables_match_scipy(name):
    dist = RANDOM_VARIABLES[name]()
    y = dist.icdf(np.array([0.1, 0.6, 0.97]))
    assert type(as_forecast(dist)).__name__ == name.split()[0]
    assert_matches_scipy(dist, y, "logpdf")
    # The CDF of SciPy's truncated variable is itself an integral, and inaccurate in the tails.
    cdf = stats.truncnorm(-A / B, math.inf, A, B).cdf if name == "Truncated" else dist.cdf
    expected = integrate_crps(cdf, y, [*dist.support(), dist.median()])
    np.testing.assert_allclose(pr.crps(dist, y), expected, 1e-8)


def test_discrete_random_variable_matches_scipy():
    assert_matches_scipy(stats.Binomial(n=9, p=A / 3), np.array([0.0, 4, 9]), "logpmf")


def test_subclass_uses_overridden_methods():
    class Wider(type(stats.norm)):
        def _pdf(self, x):
            return stats.norm.pdf(x, scale=2)

    class WiderWithCdf(Wider):
        def _cdf(self, x):
            return stats.norm.cdf(x, scale=2)

    for score in pr.crps, pr.log_score:
        np.testing.assert_allclose(score(WiderWithCdf()(A), B), score(pr.Normal(A, 2), B), 1e-9)
    np.testing.assert_allclose(pr.log_score(Wider()(A), B), pr.log_score(pr.Normal(A, 2), B))
    with pytest.raises(TypeError, match="Wider gives no CDF"):
        pr.crps(Wider()(A), B)


def test_crps_is_computed_from_density_without_cdf():
    class Ramp(stats.rv_continuous):
        def _pdf(self, x):
            return 2 * x

    assert pr.crps(Ramp(a=0, b=1), 0.5) == pytest.approx(pr.crps(pr.Beta(2, 1), 0.5), rel=1e-8)


def test_rv_discrete_and_rv_histogram_match_native_forecasts():
    discrete = stats.rv_discrete(values=([0.5, 2, 7], [0.2, 0.3, 0.5]))
    members = pr.Ensemble([0.5, 2, 7], weights=[0.2, 0.3, 0.5])
    np.testing.assert_allclose(pr.crps(discrete, [2, 3]), pr.crps(members, [2, 3], fair=False))
    np.testing.assert_allclose(pr.log_score(discrete(loc=1), [3, 4]), [-math.log(0.3), math.inf])
    histogram = stats.rv_histogram(([1, 3, 2], [0, 1, 3, 4]), density=False)
    binned = pr.Binned([0, 1, 3, 4], np.array([1, 3, 2]) / 6)
    np.testing.assert_allclose(pr.crps(histogram, B), pr.crps(binned, B), 1e-7)


def test_multivariate_normal_matches_scipy():
    dist = stats.multivariate_normal([1, 2], [[2, 1], [1, 3]])
    y = dist.rvs(4, random_state=0)
    np.testing.assert_allclose(pr.log_score(dist, y), -dist.logpdf(y))
    np.testing.assert_allclose(pr.pit(dist, y), stats.norm([1, 2], np.sqrt([2, 3])).cdf(y))


def test_numerically_integrated_base_is_accurate_across_chunks():
    loc = np.random.default_rng(0).normal(size=40_000)
    actual = pr.log_score(pr.Censored(stats.powernorm(1, loc, 2), lower=0), loc.clip(0))
    np.testing.assert_allclose(actual, pr.log_score(pr.Censored(pr.Normal(loc, 2), 0), loc.clip(0)))
    for modify in lambda base: pr.Mixture(base, [1, 2, 3]), lambda base: pr.Truncated(base, 0, 3):
        actual, expected = (modify(base) for base in (stats.powernorm(1, A, B), pr.Normal(A, B)))
        np.testing.assert_allclose(pr.crps(actual, B), pr.crps(expected, B), 1e-9)


@pytest.mark.slow
def test_adapter_preserves_dtype_and_handles_missing_and_invalid_input():
    a32 = A.astype(np.float32)
    assert pr.crps(stats.norm(a32, 2), a32).dtype == np.float32
    assert pr.crps(stats.skewnorm(a32), a32).dtype == np.float32
    assert pr.crps(stats.norm(A[:, None], B), 0).shape == (3, 3)
    actual = pr.crps(stats.skewnorm([1, np.nan, 1]), [np.nan, 0, 0])
    assert np.isnan(actual).tolist() == [True, True, False]
    with pytest.raises(ValueError, match=r"invgauss is not defined for mu=-1\.0"):
        pr.crps(stats.invgauss([1, -1]), 0)
    with pytest.raises(ValueError, match="scale must not be negative"):
        pr.crps(stats.uniform(0, -1), 0)
    with pytest.raises(TypeError, match=r"write stats.gamma\(a\)"):
        pr.crps(stats.gamma, 1)
    y = torch.tensor(B, requires_grad=True)
    pr.crps(stats.gamma(A), y).sum().backward()
    np.testing.assert_allclose(y.grad, 2 * stats.gamma.cdf(B, A) - 1)
    with pytest.raises(TypeError, match="without gradients"):
        pr.crps(stats.skewnorm(A), y).sum().backward()
