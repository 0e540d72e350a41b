"""Edge cases of user-defined distribution classes.

These include mixed dtypes, invalid CDFs, parameters under `torch.vmap`, and no `batch_shape`.
"""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td

import properly as pr


class FromCdf(td.Distribution):
    def __init__(self, function, loc):
        self.function, self.loc = function, loc
        super().__init__(validate_args=False)

    def cdf(self, value):
        return self.function(value - self.loc)


class CensoredNormal(td.Distribution):
    def __init__(self, bound):
        self.bound, self.loc = bound, torch.zeros(2, dtype=torch.float64)
        super().__init__(self.loc.shape, validate_args=False)

    def cdf(self, value):
        return torch.where(value < self.bound, 0.0, torch.special.ndtr(value))

    def log_prob(self, value):
        return -(value**2 + math.log(2 * math.pi)) / 2


class EquivalentCdf(td.Normal):
    def cdf(self, value):
        return torch.special.ndtr((value - self.loc) / self.scale)


@pytest.mark.parametrize(
    ("bound", "dtype"), [(0.1, torch.float32), (0.7, torch.float32), (-0.3, torch.float16)]
)
def test_observation_equals_point_mass_in_original_dtype(bound, dtype):
    forecast, observed = CensoredNormal(bound), torch.tensor([bound, 1.5], dtype=dtype)
    exact = torch.tensor([bound, 1.5], dtype=torch.float64)
    torch.testing.assert_close(pr.pit(forecast, observed, rng=0), pr.pit(forecast, exact, rng=0))
    assert pr.log_score(forecast, observed)[0].item() == pytest.approx(-stats.norm.logcdf(bound))


def test_adjacent_float_is_not_point_mass():
    observed = torch.tensor(0.1).nextafter(torch.tensor([0.0, 1.0]))
    pit = pr.pit(CensoredNormal(0.1), observed, rng=0)
    assert pit.tolist() == pytest.approx([0, stats.norm.cdf(0.1)])


def test_coverage_and_mixtures_detect_rounded_point_mass():
    base, observed = CensoredNormal(0.1), torch.tensor(0.1)
    mass = stats.norm.cdf(0.1)
    assert pr.coverage(base, observed, level=0.5)[0].item() == pytest.approx(1 - 0.25 / mass)
    mixture = pr.Mixture(base, [0.5, 0.5], axis=0)
    assert pr.log_score(mixture, observed).item() == pytest.approx(-math.log(mass))


@pytest.mark.parametrize("score", [pr.crps, pr.pit])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.sigmoid(-x), "decreases from"),
        (lambda x: 0.7 * x.sigmoid(), r"tends to 0.7 at \+inf"),
        (lambda x: 0.2 + 0.8 * x.sigmoid(), "tends to 0.2 at -inf"),
    ],
)
def test_invalid_cdf_is_rejected(score, function, message):
    with pytest.raises(ValueError, match=message):
        score(FromCdf(function, torch.zeros(2)), torch.zeros(2))


def test_local_decrease_is_rejected():
    def cdf(x):
        return x.sigmoid() - 0.2 * torch.exp(-4 * x**2)

    with pytest.raises(ValueError, match="decreases from"):
        pr.crps(FromCdf(cdf, torch.tensor(100.0)), 100.0)


def test_invalid_scipy_cdf_is_rejected():
    class Unnormalised(stats.rv_continuous):
        def _cdf(self, x):
            return 0.7 * -np.expm1(-x)

    with pytest.raises(ValueError, match=r"tends to 0\.7"):
        pr.pit(Unnormalised(a=0)(loc=[0, 1]), [1.0, 2.0])


def test_cdf_that_overflows_is_accepted():
    forecast = FromCdf(lambda x: x.exp() / (1 + x.exp()), torch.tensor(-500.0))
    assert pr.pit(forecast, -500.0).item() == pytest.approx(0.5)


def test_undeclared_batch_shape_is_inferred():
    loc = torch.tensor([0.0, 1.0, 2.0])
    actual = pr.crps(FromCdf(torch.sigmoid, loc), torch.tensor(0.0))
    torch.testing.assert_close(actual, pr.crps(pr.Logistic(loc, 1.0), 0.0), rtol=1e-4, atol=0)


def test_overridden_cdf_with_traced_parameters_requires_explicit_family():
    def compute_score(loc):
        return pr.crps(EquivalentCdf(loc, 1.0, validate_args=False), 0.5)

    with pytest.raises(TypeError, match=r"pr\.Normal\(d\.loc, d\.scale\)"):
        torch.vmap(compute_score)(torch.zeros(2))
    gradient = torch.func.grad(compute_score)(torch.tensor(0.0))
    assert gradient.item() == pytest.approx(1 - 2 * stats.norm.cdf(0.5), rel=1e-4)


@pytest.mark.parametrize("family", [td.Normal, td.Gamma])
def test_hpd_level_uses_overridden_density(family):
    class Shifted(family):
        def log_prob(self, value):
            return super().log_prob(value) + self.shift

    forecast, observed = Shifted(2.0, 1.0), torch.tensor(3.0)
    forecast.shift = 0
    expected = pr.hpd_level(family(2.0, 1.0), observed, rng=0)
    assert pr.hpd_level(forecast, observed, rng=0) == expected
    forecast.shift = 1
    with pytest.raises(TypeError, match="no CDF"):
        pr.hpd_level(forecast, observed, rng=0)


def test_one_hot_categorical_accepts_one_hot_observations():
    probabilities, labels = torch.tensor([[0.2, 0.3, 0.5]] * 3), torch.tensor([0, 2, 1])
    forecast, vectors = td.OneHotCategorical(probabilities), torch.eye(3)[labels]
    for score in pr.log_score, pr.rps, pr.brier_score:
        expected = score(td.Categorical(probabilities), labels)
        torch.testing.assert_close(score(forecast, vectors, one_hot=True), expected)
    torch.testing.assert_close(pr.log_score(forecast, vectors), -forecast.log_prob(vectors))
    assert pr.report(forecast, vectors, one_hot=True).cases == 3
    with pytest.raises(ValueError, match="one-hot vectors for this OneHotCategorical"):
        pr.log_score(forecast, labels)
    with pytest.raises(TypeError, match="not a Dirichlet"):
        pr.log_score(td.Dirichlet(probabilities), probabilities, one_hot=True)
