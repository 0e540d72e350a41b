"""Region-weighted and moment-based scores of `Binned`, `Gridded`, `Quantiles` and `Normal`."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from support.engines import CLOSED_BOUND, assert_within, run_on_engine

import properly as pr

POINTS = np.array([-2.0, -1, 0.5, 1, 4])
MASSES = {pr.Binned: np.array([1.0, 0, 3, 2]), pr.Gridded: np.array([1.0, 0, 3, 2, 0.5])}
OBSERVED = np.linspace(-3, 6, 37)


def integrate_piecewise(function, start, stop, *breaks):
    """Integrate exactly a function that is polynomial between `POINTS` and `breaks`."""
    edges = np.unique(np.clip([-9, 9, *POINTS, *breaks], start, stop))
    nodes, weights = np.polynomial.legendre.leggauss(4)
    half = np.diff(edges)[:, None] / 2
    return (function(edges[:-1, None] + half * (nodes + 1)) * weights * half).sum()


@pytest.mark.parametrize("forecast_type", MASSES)
@pytest.mark.parametrize(("engine", "dtype"), [("numpy", "f8"), ("numba", "f4"), ("jax", "f8")])
def test_scores_match_integrals_with_large_offset(forecast_type, engine, dtype):
    exact, rng = forecast_type(POINTS, MASSES[forecast_type]), np.random.default_rng(0)
    lower = rng.integers(-16, 20, 37) / 4
    upper = lower + rng.integers(1, 24, 37) / 4
    lower[::5], upper[::7] = -np.inf, np.inf

    def compute_density(z):
        return np.exp(exact.log_density(z))

    mean = integrate_piecewise(lambda z: z * compute_density(z), -9, 9)
    variance = integrate_piecewise(lambda z: (z - mean) ** 2 * compute_density(z), -9, 9)
    spread, expected = (
        2 * integrate_piecewise(lambda z: exact.cdf(z) * (1 - exact.cdf(z)), -9, 9),
        [],
    )
    for y, a, b in zip(OBSERVED, lower, upper, strict=True):
        inside, mass, log_score = a <= y <= b, exact.cdf(b) - exact.cdf(a), pr.log_score(exact, y)
        with np.errstate(divide="ignore"):
            censored = log_score if inside else -np.log(1 - mass)
            conditional = (
                0 if not inside else log_score + np.log(mass) if log_score < np.inf else log_score
            )
        error = integrate_piecewise(lambda z, y=y: abs(z - y) * compute_density(z), -9, 9, y)
        expected.append(
            [
                integrate_piecewise(lambda z, y=y: (exact.cdf(z) - (y <= z)) ** 2, a, b, y),
                censored,
                conditional,
                (y - mean) ** 2 / variance + np.log(variance),
                error / spread + np.log(spread) / 2,
            ]
        )

    def run_score(points, masses, y, a, b):
        forecast, region_scores = (
            forecast_type(points, masses),
            (pr.censored_log_score, pr.conditional_log_score),
        )
        result = [score(forecast, y, lower=a, upper=b) for score in (pr.crps, *region_scores)]
        return *result, pr.dawid_sebastiani(forecast, y), pr.scale_invariant_crps(forecast, y)

    arrays = [POINTS + 1e5, MASSES[forecast_type], OBSERVED + 1e5, lower + 1e5, upper + 1e5]
    result, expected = (
        run_on_engine(engine, run_score, *(a.astype(dtype) for a in arrays)),
        np.transpose(expected),
    )
    assert_within(result, expected, CLOSED_BOUND[dtype], np.maximum(abs(expected), 0.01))


@pytest.mark.parametrize("forecast_type", MASSES)
@pytest.mark.parametrize("score", [pr.crps, pr.censored_log_score, pr.conditional_log_score])
def test_gradients_of_all_inputs_pass_gradcheck(forecast_type, score):
    arrays = POINTS, MASSES[forecast_type] + 1, [-1.7, 0.7, 3.0], [-1.5, 0.2, -9.0], 3.5
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]

    def run_score(points, masses, y, a, b):
        return score(forecast_type(points, masses), y, lower=a, upper=b)

    assert torch.autograd.gradcheck(run_score, leaves)


def test_distribution_matches_scipy():
    forecast, exact, y = pr.Normal(1, 2), stats.norm(1, 2), np.array([-1.0, 2.5])
    parts = [
        integrate.quad(lambda z, y=y: (exact.cdf(z) - (y <= z)) ** 2, 0, 4, points=[2.5]) for y in y
    ]
    np.testing.assert_allclose(pr.crps(forecast, y, lower=0, upper=4), np.array(parts)[:, 0])
    result = pr.censored_log_score(forecast, y, lower=0)
    np.testing.assert_allclose(result, [-exact.logcdf(0), -exact.logpdf(2.5)])
    result = pr.conditional_log_score(forecast, y, lower=0)
    np.testing.assert_allclose(result, [0, exact.logsf(0) - exact.logpdf(2.5)])
    np.testing.assert_allclose(pr.dawid_sebastiani(forecast, y), (y - 1) ** 2 / 4 + np.log(4))


def test_quantile_scores_of_complementary_regions_sum_to_total():
    values = np.float32([[1, 4, 9], [0, np.nan, 3]])
    forecast, y = pr.Quantiles(values, [0.1, 0.5, 0.8], axis=1), [5.1, 2]
    low, high, total = (
        pr.crps(forecast, y, nan_policy="omit", **bound)
        for bound in ({"upper": [4.5, 1]}, {"lower": [4.5, 1]}, {})
    )
    assert low.dtype == "f4"
    assert low.all()
    np.testing.assert_allclose(low + high, total, 1e-6)
    logged = pr.crps(pr.Quantiles(np.log1p(values), forecast.levels, axis=1), np.log1p(y))
    np.testing.assert_allclose(pr.crps(forecast, y, chain=np.log1p), logged, 1e-6)


@pytest.mark.parametrize("options", [{"chain": np.exp}, {"weighting": "outcome", "lower": 0}])
def test_binned_supports_only_bounds(options):
    with pytest.raises(TypeError, match="does not apply to a Binned"):
        pr.crps(pr.Binned([0, 1], [1]), 0, **options)
