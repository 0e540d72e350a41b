"""Subclasses that override some methods and inherit others, and classes with only a CDF."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import distributions as td

import properly as pr
from properly import metrics
from properly.forecasts.external import as_forecast

LOC = torch.tensor([-0.4, 0.3, 2.0], dtype=torch.float64)
OBSERVED = torch.tensor([0.5, -1.0, 2.2], dtype=torch.float64)
NO_DENSITY = "defines a CDF but no density"


def compute_logistic_crps(loc=LOC, y=OBSERVED):
    z = np.asarray(y - loc)
    return z - 2 * special.log_expit(z) - 1


class LogisticCdf(td.Distribution):
    arg_constraints = {}  # noqa: RUF012

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def cdf(self, value):
        return torch.sigmoid(value - self.loc)


class AbstractLogistic(LogisticCdf):
    def log_prob(self, value):
        raise NotImplementedError


class LogisticDensity:
    def log_prob(self, value):
        return self.loc - value - 2 * torch.log1p(torch.exp(self.loc - value))


class NormalWithLogisticCdf(td.Normal):
    def __init__(self, loc):
        super().__init__(loc, 1.0)

    def cdf(self, value):
        return torch.sigmoid(value - self.loc)


@pytest.mark.parametrize("base", [LogisticCdf, AbstractLogistic, NormalWithLogisticCdf])
def test_subclass_defining_density_uses_inherited_cdf(base):
    dist = type("Logistic", (LogisticDensity, base), {})(LOC)
    np.testing.assert_allclose(pr.crps(dist, OBSERVED), compute_logistic_crps(), 1e-8)
    np.testing.assert_allclose(pr.log_score(dist, OBSERVED), -stats.logistic.logpdf(OBSERVED, LOC))
    expected = math.log(math.pi**2 / 3) + 3 * ((OBSERVED - LOC) / math.pi) ** 2
    np.testing.assert_allclose(pr.dawid_sebastiani(dist, OBSERVED), expected, 1e-8)


@pytest.mark.parametrize("cls", [LogisticCdf, AbstractLogistic, NormalWithLogisticCdf])
@pytest.mark.slow
def test_only_log_scores_require_density(cls):
    loc = LOC.clone().requires_grad_()
    dist, reference = cls(loc), stats.logistic(LOC)
    np.testing.assert_allclose(pr.crps(dist, OBSERVED).detach(), compute_logistic_crps(), 1e-8)
    np.testing.assert_allclose(pr.pit(dist, OBSERVED, rng=0).detach(), reference.cdf(OBSERVED))
    quantiles = as_forecast(dist).quantile(0.9)
    np.testing.assert_allclose(quantiles.detach(), reference.ppf(0.9), 1e-9)
    np.testing.assert_allclose(torch.autograd.grad(quantiles.sum(), loc)[0], 1, 1e-7)
    for forecast in dist, pr.Censored(dist, lower=0), td.Independent(dist, 1):
        with pytest.raises(TypeError, match=NO_DENSITY):
            pr.log_score(forecast, OBSERVED)


def test_report_omits_log_score_for_cdf_only_distribution():
    dist = td.TransformedDistribution(NormalWithLogisticCdf(LOC), td.AffineTransform(0.0, 1.0))
    assert "log_score" not in pr.report(dist, OBSERVED, rng=0).figures
    vectors = td.Independent(NormalWithLogisticCdf(LOC[:, None]), 1)
    result = metrics.distribution_metrics_report(
        dist=vectors, y_true=OBSERVED[:, None], n_samples=500
    )
    assert "nll" not in result
    assert result["crps"] == pytest.approx(compute_logistic_crps().mean())
    # Sampling with the inherited `Normal.sample` would give an energy score of 0.55.
    assert result["energy_score"] == pytest.approx(result["crps"], abs=0.04)


def test_missing_parameter_gives_missing_score():
    dist = LogisticCdf(LOC * torch.tensor([1, math.nan, 1]))
    np.testing.assert_allclose(pr.crps(dist, OBSERVED), compute_logistic_crps(dist.loc), 1e-8)
    assert pr.pit(dist, OBSERVED, rng=0).isnan().tolist() == [False, True, False]


def test_infinite_variance_is_detected_from_cdf():
    class Cauchy(LogisticCdf):
        def cdf(self, value):
            return 0.5 + torch.atan(value - self.loc) / math.pi

    assert pr.dawid_sebastiani(Cauchy(LOC), OBSERVED).isinf().all()
    np.testing.assert_allclose(pr.crps(Cauchy(LOC), LOC), math.log(4) / math.pi, 1e-7)


def test_log_score_is_derived_from_discrete_cdf():
    class Geometric(LogisticCdf):
        support = td.constraints.nonnegative_integer

        def cdf(self, value):
            return 1 - self.loc ** (value + 1)

    y = torch.tensor([0.0, 3, 8]).double()
    scores = pr.log_score(Geometric(torch.tensor(0.7, dtype=y.dtype)), y)
    np.testing.assert_allclose(scores, -stats.geom.logpmf(y + 1, 0.3), 1e-9)


def test_equivalent_cdf_override_uses_closed_form():
    class StudentT(td.StudentT):
        def cdf(self, value):
            return torch.tensor(stats.t.cdf(value, self.df, self.loc, self.scale))

    class Poisson(td.Poisson):
        def cdf(self, value):
            return torch.special.gammaincc(value + 1, self.rate)

    assert type(as_forecast(StudentT(LOC + 3, LOC, 2.0))) is pr.StudentT
    assert type(as_forecast(Poisson(LOC.exp()))) is pr.Poisson


def test_instance_level_cdf_override_is_used():
    dist = td.Normal(LOC, 1.0)
    dist.cdf = LogisticCdf(LOC).cdf
    np.testing.assert_allclose(pr.crps(dist, OBSERVED), compute_logistic_crps(), 1e-8)


def test_censored_cdf_uses_inherited_density_within_support():
    class Censored(td.Normal):
        def cdf(self, value):
            return torch.where(value < 0, 0.0, super().cdf(value))

    scores = pr.log_score(Censored(LOC, 1.0), torch.tensor([0.0, -1.0, 2.2], dtype=LOC.dtype))
    np.testing.assert_allclose(scores, [-stats.norm.logcdf(0.4), math.inf, -stats.norm.logpdf(0.2)])


def test_icdf_inconsistent_with_cdf_raises():
    class Shifted(td.Normal):
        def icdf(self, value):
            return super().icdf(value) + 1

    with pytest.raises(TypeError, match="Shifted gives no CDF"):
        pr.crps(Shifted(LOC, 1.0), OBSERVED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cdf_overrides_support_declared_in_standard_units(dtype):
    class TruncatedLogistic(LogisticCdf):
        support = td.constraints.interval(-1.0, 2.0)

        def cdf(self, value):
            values = torch.sigmoid((value - self.loc).clamp(-1, 2))
            return (values - special.expit(-1)) / (special.expit(2) - special.expit(-1))

        def log_prob(self, value):
            return LogisticDensity.log_prob(self, value) - math.log(
                special.expit(2) - special.expit(-1)
            )

    def compute_integrand(z):
        cdf = (special.expit(z) - special.expit(-1)) / (special.expit(2) - special.expit(-1))
        return (cdf - (z >= 0.5)) ** 2

    loc = torch.tensor([-6.0, 0.0, 0.75, 9.0], dtype=dtype)
    dist, expected = (
        TruncatedLogistic(loc),
        integrate.quad(compute_integrand, -1, 2, points=[0.5])[0],
    )
    np.testing.assert_allclose(
        pr.crps(dist, loc + 0.5), expected, max(1e-8, 100 * torch.finfo(dtype).eps)
    )
    torch.testing.assert_close(pr.log_score(dist, loc + 0.5), -dist.log_prob(loc + 0.5))


def test_declared_support_applies_if_cdf_is_invalid_or_censored_outside():
    class ZeroInflated(LogisticCdf):
        support = td.constraints.nonnegative

        def cdf(self, value):
            return 1 - 0.6 * torch.exp(-value)

    class Censored(LogisticCdf):
        support = td.constraints.nonnegative

        def sample(self, sample_shape=()):
            return (self.loc + torch.rand(*sample_shape, 3).logit()).clamp(0)

    np.testing.assert_allclose(pr.crps(ZeroInflated(LOC), 0.0), 0.6**2 / 2, 1e-8)
    expected = np.logaddexp(0, LOC.numpy()) - special.expit(LOC.numpy())
    np.testing.assert_allclose(pr.crps(Censored(LOC), 0.0), expected, 1e-8)


def test_transform_subclasses_use_overridden_methods():
    class HalfOverridden(td.AffineTransform):
        def _call(self, x):
            return -2 * x

    class Mirrored(HalfOverridden):
        def _inverse(self, y):
            return -y / 2

    dist = td.TransformedDistribution(td.Normal(LOC, 1.0), Mirrored(0.0, 1.0))
    np.testing.assert_allclose(pr.pit(dist, OBSERVED, rng=0), stats.norm.cdf(OBSERVED, -2 * LOC, 2))
    with pytest.raises(TypeError, match=NO_DENSITY):
        pr.log_score(dist, OBSERVED)
    with pytest.raises(TypeError, match=r"HalfOverridden.*does not invert"):
        pr.crps(td.TransformedDistribution(dist.base_dist, HalfOverridden(0.0, 1.0)), OBSERVED)


def make_scipy_override(name):
    if name == "private":
        return type("Custom", (type(stats.norm),), {"_cdf": lambda _, x: special.expit(x)})()(0.3)
    if name == "public":
        methods = {"cdf": lambda _, x, loc, scale: special.expit((x - loc) / scale)}
        return type("Custom", (type(stats.norm),), methods)()(0.3)
    if name == "variable":
        methods = {"_cdf_formula": lambda _, x, *, mu, **__: special.expit(x - mu)}
        return type("Custom", (stats.Normal,), methods)(mu=0.3, sigma=1.0)
    frozen = stats.norm(0.3)
    frozen.cdf = stats.logistic(0.3).cdf
    return frozen


@pytest.mark.parametrize("name", ["private", "public", "variable", "frozen"])
def test_scipy_subclass_is_scored_with_overridden_cdf(name):
    dist, y = make_scipy_override(name), OBSERVED.numpy()
    np.testing.assert_allclose(pr.crps(dist, y), compute_logistic_crps(0.3, y), 1e-8)
    with pytest.raises(TypeError, match=NO_DENSITY):
        pr.log_score(dist, y)


def test_scipy_subclass_logpdf_override_is_detected():
    class Wider(type(stats.norm)):
        def _logpdf(self, x):
            return stats.norm.logpdf(x, scale=2)

    assert pr.log_score(Wider()(), 1.0) == pytest.approx(-stats.norm.logpdf(1, scale=2))
    with pytest.raises(TypeError, match="Wider gives no CDF"):
        pr.crps(Wider()(), 1.0)
