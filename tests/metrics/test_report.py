"""`distribution_metrics_report`, for each representation of a forecast."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

import properly as pr
from properly import metrics
from properly.metrics import distribution_metrics_report as report

N = 3000
SAMPLE_KEYS = {"crps", "coverage_90", "interval_width_90", "pit_chi2", "pit_ks"}
DENSITY_KEYS = {"log_prob", "nll"}


class SampleOnlyDistribution(td.Distribution):
    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def sample(self, sample_shape=()):
        return self.loc + torch.randn((*sample_shape, *self.loc.shape))


def make_mixture(components):
    return td.MixtureSameFamily(td.Categorical(torch.tensor([0.3, 0.7]).expand(N, 2)), components)


def stack_pair(first, second):
    return torch.stack([first, second], 1)


FAMILIES = {
    "normal": lambda m: td.Normal(m, 2.0),
    "column": lambda m: td.Normal(m[:, None], 2.0),
    "laplace": lambda m: td.Laplace(m, 2.0),
    "lognormal": lambda m: td.LogNormal(m, 0.5),
    "gamma, no inverse": lambda m: td.Gamma(m.exp() + 1, 2.0),
    "student, no cdf": lambda m: td.StudentT(5.0, m, 2.0),
    "poisson": lambda m: td.Poisson(m.exp()),
    "bernoulli": lambda m: td.Bernoulli(logits=m),
    "categorical": lambda m: td.Categorical(logits=stack_pair(m, -m)),
    "mixture": lambda m: make_mixture(td.Normal(stack_pair(m, m + 4), 1.0)),
    "disjoint mixture": lambda m: make_mixture(
        td.Uniform(stack_pair(m, m + 4), stack_pair(m + 1, m + 6))
    ),
    "independent": lambda m: td.Independent(td.Laplace(stack_pair(m, -m), 1.0), 1),
    "multivariate": lambda m: td.MultivariateNormal(
        stack_pair(m, -m), torch.tensor([[1, 0.3], [0.3, 2]])
    ),
    "vector mixture": lambda m: make_mixture(
        td.Independent(td.Normal(stack_pair(stack_pair(m, m), stack_pair(m + 3, -m)), 1.0), 1)
    ),
    "dirichlet": lambda m: td.Dirichlet(stack_pair(m, -m).exp() + 1),
}


@pytest.fixture
def means():
    torch.manual_seed(0)
    return torch.randn(N)


def assert_calibrated(result):
    assert result["pit_ks"] < 1.95 / math.sqrt(N)
    assert result["pit_chi2"] < 35
    assert result["coverage_90"] == pytest.approx(0.9, abs=0.018)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_report_confirms_calibration_and_preserves_global_rng_state(family, means):
    dist = FAMILIES[family](means)
    y = dist.sample()
    state = torch.get_rng_state()
    result = report(dist, y, n_samples=20)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(result) == SAMPLE_KEYS | DENSITY_KEYS | ({"energy_score"} if y.ndim > 1 else set())
    assert_calibrated(result)
    for key, value in result.items():
        assert type(value) is (torch.Tensor if key.startswith("pit") else float)
    if family != "disjoint mixture":
        assert result["log_prob"] == pytest.approx(dist.log_prob(y).sum().item() / N, rel=1e-5)
    assert result["nll"] == -result["log_prob"] < math.inf


@pytest.mark.parametrize("family", ["normal", "gamma, no inverse", "poisson", "vector mixture"])
def test_biased_distribution_has_large_ks_statistic(family, means):
    result = report(FAMILIES[family](means), FAMILIES[family](means + 1).sample(), n_samples=20)
    assert result["pit_ks"] > 0.1


def make_representations(means):
    support = torch.linspace(-9, 9, 301)
    return {
        "samples": {"samples": means + torch.randn(4, N)},
        "quantiles": {
            "y_pred_quantiles": {p: means + stats.norm.ppf(p) for p in (0.95, 0.05, 0.5)}
        },
        "grid": {
            "support": support,
            "density": 7 * torch.exp(-((support - means[:, None]) ** 2) / 2),
        },
        "dict": {"dist": {"mean": means, "std": 1.0}},
        "draws": {"dist": SampleOnlyDistribution(means)},
    }


@pytest.mark.parametrize(
    ("representation", "extra_keys"),
    [
        ("samples", set()),
        ("quantiles", set()),
        ("grid", DENSITY_KEYS | {"cde_loss"}),
        ("dict", DENSITY_KEYS),
        ("draws", set()),
    ],
)
def test_report_detects_underdispersion_in_each_representation(representation, extra_keys, means):
    arguments, noise = make_representations(means)[representation], torch.randn(N)
    result = report(y_true=means + noise, **arguments)
    assert set(result) == SAMPLE_KEYS | extra_keys
    assert_calibrated(result)
    column = report(y_true=(means + noise).numpy()[:, None], **arguments)
    assert [float(column[key]) for key in result] == pytest.approx([*map(float, result.values())])
    narrow = report(y_true=means + 2 * noise, **arguments)
    assert narrow["pit_ks"] > 0.1
    assert narrow["coverage_90"] < 0.86  # Loose, as the "samples" forecast has only 4 draws.


def test_targets_that_share_distribution_get_independent_draws(means):
    assert_calibrated(report(SampleOnlyDistribution(torch.zeros(())), means, n_samples=10))
    shared = td.StudentT(torch.full((1,), 5.0))
    assert_calibrated(report(shared, shared.sample((N,))[:, 0], n_samples=10))


def test_normal_distribution_takes_precedence_over_other_representations(means):
    y, misleading = means + torch.randn(N), make_representations(means + 3)
    others = misleading["samples"] | misleading["quantiles"] | misleading["grid"]
    result = report(td.Normal(means, 1.0), y, **others)
    assert result["crps"] == metrics.crps_gaussian(means, y, 1.0)
    assert result["nll"] == pytest.approx(metrics.gaussian_nll(means, y, 1.0))
    assert result["interval_width_90"] == pytest.approx(2 * stats.norm.ppf(0.95))
    assert result["coverage_90"] == pytest.approx(np.mean(abs(y - means).numpy() <= 1.6448536))
    assert result["pit_ks"] == pytest.approx(stats.kstest(y - means, "norm").statistic, abs=1e-6)


@pytest.mark.parametrize(
    "dist", [td.StudentT(5.0, 1.0, 2.0), stats.t(5, 1, 2), pr.StudentT(5, 1, 2)]
)
def test_family_metrics_are_exact_without_library_cdf(dist):
    y, oracle = np.array([[-4.0, 0.5], [2.0, 9.0], [1.5, 3.0]]), stats.t(5, 1, 2)
    result = report(dist, y, n_samples=2000)
    assert result["crps"] == pytest.approx(pr.crps(pr.StudentT(5, 1, 2), y).mean())
    assert result["log_prob"] == pytest.approx(oracle.logpdf(y).sum(1).mean())
    assert result["interval_width_90"] == pytest.approx(np.ptp(oracle.interval(0.9)))
    assert result["pit_ks"] == pytest.approx(stats.kstest(y.ravel(), oracle.cdf).statistic)
    draws = oracle.rvs((4000, *y.shape), random_state=0)
    assert result["energy_score"] == pytest.approx(metrics.energy_score(draws, y), rel=0.03)


def test_discrete_distribution_metrics_are_exact():
    result, k = report(td.Poisson(torch.tensor(2.0).double()), [0.0, 2.0]), np.arange(40)[:, None]
    assert result["crps"] == pytest.approx(
        ((stats.poisson.cdf(k, 2) - (k >= [0, 2])) ** 2).sum() / 2
    )
    assert result["interval_width_90"] == 5
    assert result["coverage_90"] == pytest.approx((2 - 0.05 * math.exp(2)) / 2)


def test_crps_uses_samples_and_interval_uses_quantiles(means):
    y, arguments = means + torch.randn(N), make_representations(means)
    result = report(y_true=y, **arguments["samples"], **arguments["quantiles"])
    assert result["crps"] == metrics.crps_from_samples(arguments["samples"]["samples"], y)
    assert result["interval_width_90"] == pytest.approx(2 * stats.norm.ppf(0.95))
    quartiles = {0.25: means - 1, 0.75: means + 1}
    result = report(y_true=y, y_pred_quantiles=quartiles)
    assert set(result) == {"crps", "pit_chi2", "pit_ks"}
    assert result["crps"] == metrics.continuous_ranked_probability_score(quartiles, y)


def test_report_supports_multivariate_samples():
    rng = np.random.default_rng(0)
    samples, y = rng.normal(size=(9, 20, 3)), rng.normal(size=(20, 3))
    result = report(y_true=y, samples=samples)
    assert result["energy_score"] == pytest.approx(metrics.energy_score(samples, y))
    width = np.diff(np.quantile(samples, [0.05, 0.95], axis=0), axis=0).mean()
    assert result["interval_width_90"] == pytest.approx(width)


def test_quantiles_of_family_without_inverse_cdf_are_exact():
    shapes = np.geomspace(0.5, 500, 200)
    result = report(td.Gamma(torch.tensor(shapes), 1e6), shapes / 1e6, n_samples=2)
    lower, upper = stats.gamma.interval(0.9, shapes, scale=1e-6)
    assert result["interval_width_90"] == pytest.approx((upper - lower).mean(), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantiles_near_zero_are_accurate(dtype):
    y = stats.gamma.ppf([0.049, 0.051, 0.2, 0.949], 0.05)
    assert report(td.Gamma(torch.tensor(0.05, dtype=dtype), 1.0), y)["coverage_90"] == 0.75


@pytest.mark.parametrize(
    ("family", "oracle"), [(td.Normal, stats.norm), (td.Laplace, stats.laplace)]
)
def test_half_precision_distribution_is_promoted_to_float32(family, oracle):
    y = 4096 + torch.linspace(-40, 40, 4000)
    result = report(family(torch.tensor(4096.0).half(), 1.0), y, n_samples=2)
    assert result["log_prob"] == pytest.approx(oracle.logpdf(y.double(), 4096).mean(), rel=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_nll_is_infinite_away_from_point_mass(convert):
    assert report({"loc": convert([0.0]), "scale": 0.0}, [1.0])["nll"] == math.inf


def test_grid_density_is_normalised_without_floor():
    support = np.linspace(-12, 12, 4801)
    density, y = 1e-20 * np.tile(stats.norm.pdf(support), (2, 1)), np.array([0.5, 9.0])
    result = report(y_true=y, support=support, density=density)
    squared = integrate.quad(lambda z: stats.norm.pdf(z) ** 2, -12, 12)[0]
    assert result["log_prob"] == pytest.approx(stats.norm.logpdf(y).mean())
    assert result["cde_loss"] == pytest.approx(squared - 2 * stats.norm.pdf(y).mean())
    assert result["crps"] == pytest.approx(metrics.crps_gaussian(0, y, 1), rel=1e-5)
    assert result["interval_width_90"] == pytest.approx(2 * stats.norm.ppf(0.95), rel=1e-5)


SHIFTED = td.TransformedDistribution(td.Uniform(4.0, 5.0), td.AffineTransform(-4.0, 1.0))


@pytest.mark.parametrize(
    "dist",
    [
        td.Uniform(0.0, 1.0),
        SHIFTED,
        td.Independent(SHIFTED.expand([4]), 1),
        td.TransformedDistribution(
            td.Normal(0.0, 1.0), [td.TanhTransform(), td.AffineTransform(0.5, 0.5)]
        ),
    ],
)
def test_target_outside_support_is_scored(dist):
    result = report(dist, [-1.0, 0.5, 3.0, 3.0])
    assert (result["nll"], result["coverage_90"], result["pit_ks"]) == (math.inf, 0.25, 0.5)


def test_gumbel_far_tails_are_scored():
    y = [-5.0, 0.0, 30.0, 40.0]
    result = report(td.Gumbel(0.0, 1.0), y)
    assert result["log_prob"] == pytest.approx(stats.gumbel_r.logpdf(y).mean())
    assert result["pit_ks"] == 0.5


@pytest.mark.parametrize("dist", [td.Normal(0.0, 1.0), td.Gamma(1.0, 1.0), td.Poisson(1.0)])
def test_missing_target_propagates_nan(dist):
    result = report(dist, [1.0, math.nan])
    assert {key for key, value in result.items() if not math.isnan(value)} == {"interval_width_90"}


def test_generator_determines_draws(means):
    dist = SampleOnlyDistribution(means.requires_grad_())
    y = dist.sample()
    default, zero, one = (
        report(
            dist,
            y,
            n_samples=5,
            generator=seed if seed is None else torch.Generator().manual_seed(seed),
        )
        for seed in (None, 0, 1)
    )
    assert default == zero
    assert zero["crps"] != one["crps"]


def test_default_draws_differ_from_targets_seeded_with_zero():
    torch.manual_seed(0)
    dist = SampleOnlyDistribution(torch.zeros(N))
    assert report(dist, dist.sample(), n_samples=1)["crps"] > 1


def test_crossed_quantiles_warn_and_are_repaired_only_for_pit():
    crossed, y = {0.25: [5.0], 0.5: [4.0], 0.75: [8.0]}, [4.5]
    with pytest.warns(RuntimeWarning, match="running maximum") as caught:
        result = report(y_true=y, y_pred_quantiles=crossed)
    assert caught[0].filename == __file__
    assert result["crps"] == metrics.continuous_ranked_probability_score(crossed, y)
    assert result["pit_ks"] == report(y_true=y, y_pred_quantiles=crossed | {0.5: [5.0]})["pit_ks"]


def test_levels_match_despite_rounding_error():
    quantiles = {np.float32(0.05): [1.0], 1 - 0.1 / 2 + 1e-12: [9.0]}
    assert report(y_true=[9.0], y_pred_quantiles=quantiles)["coverage_90"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y_true": None}, "y_true must be provided"),
        ({"y_true": []}, "y_true is empty"),
        ({"dist": {"loc": 0.0}}, "must hold loc or mean, and scale or std"),
        ({"dist": {"loc": 0.0, "std": -1.0}}, r"dist\['std'\] is -1"),
        ({"dist": td.Normal(torch.zeros(3, 2), 1.0)}, r"dist describes targets of shape \(3, 2\)"),
        ({"samples": np.ones((3, 50))}, r"samples has shape \(3, 50\)"),
        ({"y_pred_quantiles": {0.5: np.ones((3, 3))}}, "y_true has shape"),
        ({"support": [0, 1]}, "density is None"),
        ({"dist": td.Poisson(1.0), "n_samples": 0}, "n_samples must be an integer"),
    ],
)
def test_invalid_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        report(**{"y_true": np.ones(3)} | arguments)


def test_generator_accepts_seed():
    first, repeated, other = (
        report({"loc": 0.0, "scale": 1.0}, [[0.0, 1.0]], generator=seed) for seed in (1, 1, 2)
    )
    assert first["energy_score"] == repeated["energy_score"] != other["energy_score"]
