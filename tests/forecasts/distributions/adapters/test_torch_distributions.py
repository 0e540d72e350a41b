"""PyTorch distributions as forecasts, compared with their `log_prob` and `cdf`."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

import properly as pr
from properly.forecasts.external import as_forecast
from properly.torchmetrics import MeanScore

Affine, Transformed = td.AffineTransform, td.TransformedDistribution


def as_float64(*values, **options):
    return torch.tensor(values, dtype=torch.float64, **options)


def make_mixture(a, components):
    return td.MixtureSameFamily(td.Categorical(logits=torch.stack([a, -a], -1)), components)


def stack_pair(a, b):
    return torch.stack([a, b], -1)


class Sech(td.Distribution):
    arg_constraints, support = {}, td.constraints.real

    def __init__(self, loc, scale):
        self.nested = {"loc": loc, "scale": scale}  # Tensors that are not direct attributes.
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def cdf(self, value):
        return ((value - self.nested["loc"]) / self.nested["scale"]).exp().atan() * (2 / math.pi)

    def log_prob(self, value):
        z = (value - self.nested["loc"]) / self.nested["scale"]
        return -(math.pi * self.nested["scale"] * z.cosh()).log()

    def sample(self, sample_shape=()):
        u = torch.rand((*sample_shape, *self.batch_shape), dtype=self.loc.dtype)
        return (self.nested["loc"] + self.nested["scale"] * (u * math.pi / 2).tan().log()).detach()


CLOSED_FORMS = {
    "Normal": lambda a, b: td.Normal(a, b),
    "StudentT": lambda a, b: td.StudentT(a + 2, a, b),
    "StudentT cauchy": lambda a, b: td.Cauchy(a, b),
    "Laplace": lambda a, b: td.Laplace(a, b),
    "Truncated normal": lambda a, b: td.HalfNormal(a * b),
    "Truncated cauchy": lambda a, b: td.HalfCauchy(a * b),
    "Gamma": lambda a, b: td.Gamma(a + 1, b),
    "Gamma chi2": lambda a, b: td.Chi2(a + b + 1),
    "Exponential": lambda a, b: td.Exponential(a * b),
    "Beta": lambda a, b: td.Beta(a + 1, b + 1),
    "Uniform": lambda a, b: td.Uniform(a, a + b),
    "GEV": lambda a, b: td.Gumbel(a, b),
    "GeneralizedPareto": lambda a, b: td.GeneralizedPareto(a, b, a / 8),
    "GeneralizedPareto pareto": lambda a, b: td.Pareto(a, b + 2),
    "Weibull": lambda a, b: td.Weibull(a, b + 1),
    "LogNormal": lambda a, b: td.LogNormal(a, b / 2),
    "LogLaplace": lambda a, b: Transformed(
        td.Laplace(a, b / 8), [Affine(0.5, -a / 2), td.ExpTransform()]
    ),
    "Affine": lambda a, b: Transformed(td.StudentT(a + 2), Affine(a, b)),
    "Affine mirrored": lambda a, b: Transformed(
        td.Gamma(a + 1, b), Affine(b, a.new_tensor([-2, 3, -1]))
    ),
    "Affine inverse": lambda a, b: Transformed(td.Exponential(a), Affine(a, -b).inv),
    "Affine mixture": lambda a, b: Transformed(
        make_mixture(a, td.Normal(stack_pair(a, -b), stack_pair(b, a))),
        td.ComposeTransform([Affine(a, -b)]),
    ),
    "Mixture": lambda a, b: make_mixture(a, td.Normal(stack_pair(a, -b), stack_pair(b, a))),
    "Mixture gamma": lambda a, b: make_mixture(a, td.Gamma(stack_pair(a, b) + 1, stack_pair(b, a))),
}
INTEGRATED = {
    "IntegratedDistribution own": Sech,
    "IntegratedDistribution inverse gamma": lambda a, b: td.InverseGamma(a + 2, b),
    "IntegratedDistribution kumaraswamy": lambda a, b: td.Kumaraswamy(a + 1, b + 1),
    "IntegratedDistribution bounded": lambda a, b: td.ContinuousBernoulli(logits=a + b),
    "IntegratedDistribution tanh": lambda a, b: Transformed(
        td.Normal(a / 4, b / 4), td.TanhTransform()
    ),
    "IntegratedDistribution exp": lambda a, b: Transformed(
        td.Beta(a + 1, b + 1), td.ExpTransform()
    ),
    "IntegratedDistribution fisher": lambda a, b: td.FisherSnedecor(a + 4, b + 6),
    "Mixture own": lambda a, b: make_mixture(a, Sech(stack_pair(a, -b), stack_pair(b, a))),
}
CONTINUOUS = CLOSED_FORMS | INTEGRATED
DISCRETE = {
    "Poisson": lambda a, b: td.Poisson(a * b),
    "Binomial": lambda a, b: td.Binomial(9, probs=a / (a + b)),
    "LogitBinomial": lambda a, b: td.Binomial(9, logits=a - b),
    "NegativeBinomial": lambda a, b: td.NegativeBinomial(b, probs=a / 4),
    "NegativeBinomial logits": lambda a, b: td.NegativeBinomial(b, logits=a - 1),
    "NegativeBinomial geometric": lambda a, b: td.Geometric(a / (a + b)),
    "NegativeBinomial geometric logits": lambda a, b: td.Geometric(logits=a - b),
    "Mixture counts": lambda a, b: make_mixture(a, td.Poisson(stack_pair(a, 4 * b))),
}
A, B = as_float64(0.6, 1.3, 2.1), as_float64(1.7, 0.8, 1.2)
DISTRIBUTIONS = CONTINUOUS | DISCRETE


@pytest.fixture(autouse=True)
def default_to_float64():
    """Make float64 the default dtype, the only one that PyTorch's `GeneralizedPareto` supports."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def draw_samples(dist, *shape):
    torch.manual_seed(1)
    return dist.sample(shape)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_density_and_cdf_match_pytorch(name):
    dist = DISTRIBUTIONS[name](A, B)
    y = draw_samples(dist, 6)
    assert type(as_forecast(dist)).__name__ == name.split()[0]
    torch.testing.assert_close(pr.log_score(dist, y), -dist.log_prob(y), rtol=1e-9, atol=1e-11)
    if name in DISCRETE:
        masses = dist.log_prob(torch.arange(10.0).double()[:, None]).exp()
        actual = as_forecast(dist).cdf(torch.arange(10.0).double()[:, None].expand(10, 3))
        torch.testing.assert_close(actual, masses.cumsum(0), rtol=1e-9, atol=0)
        return
    try:
        expected = dist.cdf(y)
    except NotImplementedError:  # Compare the derivative of the CDF with the density.
        steps = pr.pit(dist, y + 1e-6) - pr.pit(dist, y - 1e-6)
        torch.testing.assert_close(steps / 2e-6, dist.log_prob(y).exp(), rtol=1e-6, atol=1e-8)
    else:
        torch.testing.assert_close(pr.pit(dist, y), expected, rtol=1e-7, atol=1e-12)


def integrate_crps(forecast, y, lower=-math.inf, upper=math.inf):
    """Integrate (F(x) - 1{x >= y})² over x from `lower` to `upper`, where F is `forecast`'s CDF.

    Gauss-Legendre quadrature is applied between consecutive quantiles of `forecast`.
    """
    quantiles = [forecast.quantile(p) + 0 * y for p in (0.0, 0.1, 0.5, 0.9, 1.0)]
    edges = np.sort(np.stack([*quantiles, y]).clip(lower, upper), 0)

    def compute_integrand(x, outcome):
        cases = np.broadcast_to(np.moveaxis(x, 1, -1), (len(x), x.shape[-1], len(y)))
        below = np.moveaxis(forecast.cdf(torch.tensor(cases)).numpy(), -1, 1)
        return (below - (x >= outcome)) ** 2

    nodes, weights = np.polynomial.legendre.leggauss(100)
    t = (nodes + 1) * math.pi / 4
    u, du = np.sin(t) ** 2, np.sin(2 * t) * weights * math.pi / 4
    start, end = edges[:-1, :, None], edges[1:, :, None]
    with np.errstate(invalid="ignore"):
        x = np.where(np.isinf(end), start + u / (1 - u), start + (end - start) * u)
        x = np.where(np.isinf(start), end - u / (1 - u), x)
        jacobian = np.where(np.isinf(end - start), 1 / (1 - u) ** 2, end - start)
    return (compute_integrand(x, y.numpy()[:, None]) * jacobian * du).sum((0, 2))


@pytest.mark.parametrize("name", [name for name in CONTINUOUS if name[0] in "AIM"])
@pytest.mark.slow
def test_crps_matches_numerical_integration(name):
    dist = CONTINUOUS[name](A, B)
    y, forecast = draw_samples(dist), as_forecast(dist)
    np.testing.assert_allclose(pr.crps(dist, y), integrate_crps(forecast, y), rtol=1e-8)
    actual = pr.crps(dist, y, lower=0.4, upper=2.5)
    np.testing.assert_allclose(actual, integrate_crps(forecast, y, 0.4, 2.5), 1e-8, 1e-14)
    torch.testing.assert_close(forecast.cdf(forecast.quantile(0.3)), 0.3 + 0 * y)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.slow
def test_gradients_match_finite_differences(name):
    y, a, b = (
        draw_samples(DISTRIBUTIONS[name](A, B)),
        A.clone().requires_grad_(),
        B.clone().requires_grad_(),
    )
    for score in pr.crps, pr.log_score:
        gradients = torch.autograd.grad(score(DISTRIBUTIONS[name](a, b), y).sum(), [a, b])
        up, down = (score(DISTRIBUTIONS[name](A + h, B + 2 * h), y) for h in (1e-5, -1e-5))
        torch.testing.assert_close(
            gradients[0] + 2 * gradients[1], (up - down) / 2e-5, rtol=1e-5, atol=1e-7
        )


@pytest.mark.parametrize(
    "name",
    ["Gamma", "Affine mirrored", "IntegratedDistribution own", "IntegratedDistribution tanh"],
)
def test_float32_dtype_is_preserved(name):
    y = draw_samples(DISTRIBUTIONS[name](A, B))
    actual = pr.crps(DISTRIBUTIONS[name](A.float(), B.float()), y.float())
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(
        actual, pr.crps(DISTRIBUTIONS[name](A, B), y).float(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    "modify",
    [
        lambda base: pr.Censored(base, lower=0.5),
        lambda base: pr.Truncated(base, 0.0, 3.0),
        lambda base: pr.ZeroInflated(base, 0.3),
        lambda base: pr.Mixture([base, pr.Normal(0, 1)], [1, 2]),
        lambda base: pr.Mixture(base, [1, 2, 3]),
    ],
)
@pytest.mark.slow
def test_modifiers_and_mixtures_accept_torch_distributions(modify):
    class CustomNormal(Sech):
        def cdf(self, value):
            return td.Normal(*self.nested.values()).cdf(value)

        def log_prob(self, value):
            return td.Normal(*self.nested.values()).log_prob(value)

    a, y = A.clone().requires_grad_(), as_float64(0.5, 2.0, 1.0)
    for score in pr.crps, pr.log_score:
        for dist, reference in [
            (CustomNormal(a, B), pr.Normal(a, B)),
            (Transformed(td.Normal(-a / 2, B / 2), Affine(0.0, -2.0)), pr.Normal(a, B)),
        ]:
            actual, expected = score(modify(dist), y), score(modify(reference), y)
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=0)
            gradients = [
                torch.autograd.grad(result.sum(), a, retain_graph=True)
                for result in (actual, expected)
            ]
            torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-8)


def test_subclass_has_closed_form_unless_it_overrides_density():
    class Renamed(td.Normal):
        pass

    class Tempered(td.Normal):
        def log_prob(self, value):
            return td.Normal(self.loc, 2 * self.scale).log_prob(value)

    assert type(as_forecast(Renamed(A, B))) is pr.Normal
    torch.testing.assert_close(
        pr.log_score(Tempered(A, B), B), pr.log_score(pr.Normal(A, 2 * B), B)
    )
    with pytest.raises(TypeError, match=r"Tempered gives no CDF.*pr.Ensemble of its draws"):
        pr.crps(Tempered(A, B), B)
    with pytest.raises(TypeError, match=r"base must be a distribution.*no CDF"):
        pr.Censored(Tempered(A, B), lower=0)


VECTORS = {
    "independent": lambda: td.Independent(td.Normal(stack_pair(A, B), stack_pair(B, A)), 1),
    "twice": lambda: td.Independent(td.Independent(td.Gamma(stack_pair(A, B), 2.0), 1), 1),
    "normal": lambda: td.MultivariateNormal(stack_pair(A, B), as_float64([2, 1], [1, 3])),
    "low rank": lambda: td.LowRankMultivariateNormal(
        stack_pair(A, B), as_float64([2], [1]), as_float64(1, 3)
    ),
    "mixture": lambda: make_mixture(
        A, td.Independent(td.Normal(stack_pair(stack_pair(A, B), stack_pair(-B, A)), 1.0), 1)
    ),
    "affine": lambda: Transformed(VECTORS["normal"](), Affine(1.0, -2.0, event_dim=1)),
    "dirichlet": lambda: td.Dirichlet(torch.stack([A, B, A * B], -1)),
    "multinomial": lambda: td.Multinomial(7, logits=stack_pair(A, B)),
    "events": lambda: td.Independent(td.Bernoulli(logits=stack_pair(A, -B)), 1),
    "one hot": lambda: td.OneHotCategorical(logits=stack_pair(A, B)),
}


@pytest.mark.parametrize("name", VECTORS)
def test_multivariate_log_score_is_joint_and_pit_is_marginal(name):
    dist = VECTORS[name]()
    y = draw_samples(dist, 1500)
    torch.testing.assert_close(pr.log_score(dist, y[:5]), -dist.log_prob(y[:5]))
    assert pr.crps(dist, y[0]).shape == y[0].shape
    assert stats.kstest(pr.pit(dist, y, rng=0).reshape(1500, -1), "uniform").pvalue.min() > 1e-3


@pytest.mark.parametrize("name", ["independent", "normal", "low rank"])
def test_multivariate_normal_has_joint_moments_and_regions(name):
    dist = VECTORS[name]()
    y = draw_samples(dist, 4)
    distance = 2 * (dist.log_prob(dist.mean) - dist.log_prob(y))
    expected = -2 * dist.log_prob(y) - 2 * math.log(2 * math.pi)
    torch.testing.assert_close(pr.dawid_sebastiani(dist, y), expected)
    np.testing.assert_allclose(pr.hpd_level(dist, y), stats.chi2.cdf(distance, 2), rtol=1e-7)


def test_log_score_and_gradient_are_accurate_for_extreme_logits():
    logits = torch.tensor([[-200.0, 30.0], [40.0, -150.0]], requires_grad=True)
    for dist, y in [
        (td.Bernoulli(logits=logits), torch.tensor([[1.0, 0.0], [1.0, 1.0]])),
        (td.Categorical(logits=logits), torch.tensor([0, 0])),
    ]:
        actual, expected = pr.log_score(dist, y), -dist.log_prob(y)
        torch.testing.assert_close(actual, expected)
        gradients = [
            torch.autograd.grad(a.sum(), logits, retain_graph=True) for a in (actual, expected)
        ]
        torch.testing.assert_close(*gradients)
        assert "probs" not in vars(dist)
    actual = pr.log_score(td.Bernoulli(logits=logits[0]), [math.nan, 1])
    assert actual.isnan().tolist() == [True, False]
    assert torch.autograd.grad(actual.nansum(), logits)[0].isfinite().all()


def test_categorical_and_bernoulli_scores_match_expected_values():
    probabilities = torch.tensor([0.5, 0.3, 0.2])
    assert pr.rps(td.Categorical(probabilities), [0, 2]).tolist() == pytest.approx([0.29, 0.89])
    assert pr.brier_score(td.Bernoulli(probabilities), 1).tolist() == pytest.approx(
        [0.25, 0.49, 0.64]
    )
    assert pr.decomposition(td.Bernoulli(probabilities), [1, 0, 0]).score == pytest.approx(0.38 / 3)


@pytest.mark.parametrize(
    "name", ["Gamma", "IntegratedDistribution own", "IntegratedDistribution kumaraswamy"]
)
def test_gradients_are_finite_for_missing_and_outlying_observations(name):
    a = A.clone().requires_grad_()
    actual = pr.crps(DISTRIBUTIONS[name](a, B), as_float64(math.nan, -50.0, math.inf))
    assert actual[0].isnan()
    assert actual[1:].tolist() == pytest.approx([51, math.inf], abs=1.5)
    [gradient] = torch.autograd.grad(actual[1], a)
    assert gradient.isfinite().all()


def test_infinite_variance_is_detected_numerically():
    dist = td.InverseGamma(as_float64(0.4, 1.5, 5.0), 2.0)
    assert pr.crps(dist, 1.0).isinf().tolist() == [True, False, False]
    expected = [math.inf, math.inf, math.log(1 / 12) + 3]
    assert pr.dawid_sebastiani(dist, 1.0).tolist() == pytest.approx(expected)
    integral = integrate.quad(lambda x: (stats.invgamma.cdf(x, 1.5, scale=2) - 1) ** 2, 0, np.inf)[
        0
    ]
    assert pr.crps(dist, 0.0)[1] == pytest.approx(integral, rel=1e-8)


def test_mean_score_and_compare_accept_distributions():
    y, dist = draw_samples(td.Gamma(A, B), 40), td.Gamma(A, B)
    metric = MeanScore(pr.crps)
    metric.update(dist, y)
    assert metric.compute() == pytest.approx(pr.crps(pr.Gamma(A, rate=B), y).mean())
    actual = pr.compare({"wrong": td.Normal(A + 3, B), "right": dist}, y)
    assert actual.models[0].model == "right"
    with pytest.raises(TypeError, match="need their observations"):
        pr.compare({"a": dist, "b": dist})
    with pytest.raises(TypeError, match="the forecast comes first"):
        pr.crps(y, dist)
    with pytest.raises(TypeError, match="takes Ensemble forecasts, not Gamma"):
        pr.tarp(dist, y)


@pytest.mark.slow
def test_closed_form_compiles_into_one_graph():
    def compute_loss(a, b, y):
        dist = Transformed(td.Normal(a, b, False), Affine(1.0, -2.0), False)
        return pr.crps(td.Laplace(a, b, False), y) + pr.log_score(dist, y)

    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(A, B, A * B), compute_loss(A, B, A * B))
