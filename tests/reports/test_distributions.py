"""Reports and figures for families, and for the distributions of other libraries."""

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats
from torch import distributions as td

import properly as pr
from properly import viz

M = np.random.default_rng(0).uniform(1, 3, 1500)
FORMS = {
    "gamma": lambda m: pr.Gamma(0.7, scale=m),
    "cauchy": lambda m: pr.StudentT(1, m, 0.5),
    "log-normal": lambda m: pr.LogNormal(m, 1),
    "pareto": lambda m: pr.GeneralizedPareto(0.4, scale=m),
    "rare counts": lambda m: pr.Poisson(m / 10),
    "counts": lambda m: pr.NegativeBinomial(2, mean=3 * m),
    "extra zeros": lambda m: pr.ZeroInflated(pr.Poisson(m), 0.4),
    "rain": lambda m: pr.CensoredShiftedGamma(1.5, scale=m, shift=2.5),
    "tobit": lambda m: pr.Censored(pr.Logistic(m, 1), 1.5, 3),
    "mixture": lambda m: pr.Mixture(pr.Normal(np.stack([m, m + 4], 1), 1), axis=1),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_a_perfect_forecast_passes_and_a_low_one_does_not(name):
    forecast = FORMS[name](M)
    y = forecast.sample(1, rng=5)[0]
    found = pr.report(forecast, y)
    assert not found.findings
    assert found.figures["coverage_90"].value == pytest.approx(0.9, abs=0.025)
    assert found.figures["mean_error"].lower < 0 < found.figures["mean_error"].upper
    wrong = pr.report(forecast, FORMS[name](M * 1.6).sample(1, rng=5)[0])
    assert wrong.findings[0].kind == "too low"
    assert wrong.figures["mean_error"].upper < 0 or name == "cauchy"


def test_a_censored_forecast_that_is_only_biased_has_only_that_flaw():
    right, high = (pr.Censored(pr.Normal(M - shift, 1), lower=0) for shift in (2, 1.5))
    found = pr.report(high, right.sample(1, rng=0)[0])
    assert [finding.kind for finding in found.findings] == ["too high"]
    assert found.verdict[0].startswith("Too high: by about 0.")
    assert found.figures["mean_error"].value == pytest.approx(0.29, abs=0.05)


def test_a_distribution_without_a_cdf_is_sampled_and_the_report_says_so():
    torch.manual_seed(0)
    dist = td.VonMises(torch.zeros(3, 1), 4.0)
    y, state = dist.expand((3, 50)).sample(), torch.get_rng_state()
    found = pr.report(dist, y)
    assert torch.equal(torch.get_rng_state(), state)
    assert not found.findings
    assert "This VonMises has no CDF, so it is judged by 200 draws for each case." in found.notes
    assert pr.report(dist, y / 2).findings[0].kind == "too wide"
    assert pr.report(stats.vonmises(4), y.numpy()).cases == 150


@pytest.mark.parametrize(
    "build",
    [
        lambda m: td.StudentT(4.0, m.requires_grad_()),
        lambda m: td.Bernoulli(logits=m - 2),
        lambda m: td.Categorical(logits=torch.stack([m, -m, 0 * m], 1) / 3),
        lambda m: td.Kumaraswamy(m, 2.0),
        lambda m: td.Independent(td.Poisson(torch.stack([m, 2 * m], 1)), 1),
    ],
)
def test_torch_distributions_are_judged_exactly(build):
    torch.manual_seed(0)
    dist = build(torch.tensor(M[:600]))
    found = pr.report(dist, dist.sample())
    assert not found.findings
    assert "log_score" in found.figures
    assert not any("draws" in note for note in found.notes)


def test_a_multivariate_normal_is_judged_by_variable():
    matrix = np.array([[2.0, 1.0], [1.0, 3.0]])
    y = pr.MultivariateNormal([0, 1], matrix).sample(400, rng=0)
    expected = pr.report(pr.Normal([0, 1], np.sqrt([2, 3])), y).figures["crps"]
    labels = {"kind": ["u", "v"]}
    loc, square = xr.DataArray([0, 1], labels), xr.DataArray(matrix, labels | {"to": ["u", "v"]})
    for forecast, observed in [
        (pr.MultivariateNormal([0, 1], cholesky=np.linalg.cholesky(matrix)), y),
        (stats.multivariate_normal([0, 1], matrix), y),
        (
            pr.MultivariateNormal(loc, square[::-1], dim="kind"),
            xr.DataArray(y, labels, ("case", "kind")),
        ),
    ]:
        found = pr.report(forecast, observed)
        assert found.figures["crps"] == pytest.approx(expected)
        assert "Each variable is judged on its own, as a case." in found.notes


def test_a_labelled_censored_forecast_has_a_report_and_a_comparison():
    loc = xr.DataArray(M.reshape(50, 30), dims=("time", "site"), attrs={"units": "mm"})
    right, high = (pr.Censored(pr.Logistic(loc + bias, 1), lower=2) for bias in (0, 1))
    y = right.sample(1, rng=0).squeeze("sample")
    assert not pr.report(right, y).findings
    assert " mm" in pr.report(high, y).verdict[0]
    assert pr.compare({"high": high, "right": right}, y, time_dim="time").models[0].model == "right"


@pytest.mark.parametrize("name", ["counts", "tobit", "scipy"])
def test_figures_and_decompositions(name):
    forecast = stats.invgauss(M[:300]) if name == "scipy" else FORMS[name](M[:300])
    y = forecast.rvs(random_state=0) if name == "scipy" else forecast.sample(1, rng=0)[0]
    median = forecast.median() if name == "scipy" else forecast.quantile(0.5)
    drawn = viz.fan_chart(forecast, y, ax=Figure().subplots()).lines[0].get_ydata()
    np.testing.assert_allclose(drawn, median)
    for option in {"threshold": 2.0}, {"level": 0.8}:
        parts = pr.decomposition(forecast, y, **option)
        assert 0 <= parts.miscalibration < parts.score / 10
        assert viz.reliability_diagram(forecast, y, **option, ax=Figure().subplots()).lines
        assert viz.murphy_diagram({"own": forecast}, y, **option, ax=Figure().subplots()).lines
