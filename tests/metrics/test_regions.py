"""torchregress's coverage of highest-density regions, and of balls around reference points."""

import numpy as np
import pytest
import tarp
import torch
from numpy.testing import assert_allclose
from torch.distributions import MultivariateNormal

from properly import metrics


def make_correlated_normal(rho):
    return MultivariateNormal(torch.zeros(2), torch.tensor([[1, rho], [rho, 1.0]]))


@pytest.mark.parametrize("rows", [8, 3000])
@pytest.mark.parametrize("scale", [1, 1e-30])
def test_grid_level_matches_definition_on_any_scale(rows, scale):
    rng = np.random.default_rng(0)
    support, density = np.cumsum(rng.uniform(0.1, 1, 20)), rng.uniform(size=(rows, 20))
    y = rng.uniform(support[0], support[-1], rows)
    widths = np.diff(support, prepend=support[0]) / 2 + np.diff(support, append=support[-1]) / 2
    at_y = np.array(
        [np.interp(target, support, row) for target, row in zip(y, density, strict=True)]
    )
    expected = (density * (density >= at_y[:, None])) @ widths / (density @ widths)
    result = metrics.highest_posterior_density_level(support, density * scale, y[:, None])
    assert type(result) is torch.Tensor
    assert_allclose(result, expected, atol=1e-12)
    coverage = metrics.highest_posterior_density_coverage(support, density, y, 0.7)
    assert coverage == np.mean(expected <= 0.7)


def test_target_outside_grid_has_level_one():
    result = metrics.highest_posterior_density_level([0, 1, 2], [[6, 1, 0]] * 2, [-5, 0])
    assert result.tolist() == [1, 0.75]


def test_grid_coverage_is_nan_for_missing_target():
    assert np.isnan(metrics.highest_posterior_density_coverage([0, 1], [[1, 2]], [np.nan]))


def test_sample_level_counts_ties_as_half():
    rng = np.random.default_rng(0)
    target, samples = rng.integers(-5, 0, (50, 1)) * 1.0, rng.integers(-5, 0, (50, 10)) * 1.0
    expected = ((samples > target).sum(1) + (samples == target).sum(1) / 2) / 10
    assert_allclose(metrics.sample_hpd_level(target[:, 0], samples), expected)
    for dtype in (torch.float32, torch.float64):
        arguments = torch.tensor(target[:, 0], dtype=dtype), torch.tensor(samples, dtype=dtype)
        masses = [0.9, 0.1, 0.7]
        result = metrics.sample_hpd_coverage(*arguments, masses)
        assert result.dtype == dtype
        assert_allclose(result, (expected[:, None] <= masses).mean(0), rtol=1e-6)
        assert metrics.sample_hpd_coverage(*arguments, 0.9).tolist() == [result[0]]


class ShiftedModel:
    def __init__(self, rho):
        self.noise, self.weight = make_correlated_normal(rho), torch.ones((), requires_grad=True)

    def sample(self, x, n_samples):
        return self.weight * x[:, None] + self.noise.sample((len(x), n_samples))

    def log_prob(self, x, y):
        return self.noise.log_prob(y - self.weight * x)


def test_model_level_accepts_true_model_and_detects_wrong_correlation():
    torch.manual_seed(0)
    x = 10 * torch.randn(1500, 2)
    y = x + make_correlated_normal(0.8).sample((1500,))
    right, wrong = (metrics.model_hpd_level(ShiftedModel(rho), x, y, 100) for rho in (0.8, -0.8))
    assert right.shape == (1500,)
    assert (
        metrics.pit_cvm(right, normalized=True) < 4 < 100 < metrics.pit_cvm(wrong, normalized=True)
    )


@pytest.mark.parametrize("rows", [40, 1500])
@pytest.mark.parametrize("select_references", [lambda r: r, lambda r: r[:1], lambda r: r[0]])
def test_tarp_matches_definition(rows, select_references):
    rng = np.random.default_rng(0)
    draws, (truths, references) = rng.normal(size=(rows, 12, 3)), rng.normal(size=(2, rows, 3))
    references, alphas = select_references(references), np.linspace(0, 1, 101)
    radii = np.quantile(np.linalg.norm(draws - references[..., None, :], axis=2), alphas, axis=1)
    expected = (np.linalg.norm(truths - references, axis=1) <= radii).mean(1)
    result = metrics.tarp_coverage(draws, truths, references)
    assert_allclose(result.pop("alpha").numpy(), alphas)
    assert_allclose(result.pop("coverage").numpy(), expected)
    error = pytest.approx(abs(expected - alphas).max())
    assert result == {"tarp_error": error, "n_samples": rows, "n_posterior_samples": 12}


def test_tarp_matches_tarp_package_within_one_draw():
    rng = np.random.default_rng(0)
    draws, (truths, references) = rng.normal(0, 0.5, (300, 200, 2)), rng.normal(size=(2, 300, 2))
    expected, alphas = tarp.get_tarp_coverage(draws.swapaxes(0, 1), truths, references, norm=False)
    lower, upper = (
        metrics.tarp_coverage(draws, truths, references, alphas=np.clip(alphas + step, 0, 1))
        for step in (-0.01, 0.01)
    )
    # Skip the first and last levels, where the tarp package hard-codes a coverage of 0 and 1.
    assert (lower["coverage"].numpy() <= expected + 1e-9)[1:-1].all()
    assert (upper["coverage"].numpy() >= expected - 1e-9)[1:-1].all()
    assert upper["tarp_error"] > 0.15


def test_tarp_supports_single_row_and_large_offset():
    draws = np.float32([[100], [104], [106], [120]])
    result = metrics.tarp_coverage(
        [draws, draws], [[103], [113]], [105], alphas=[0.3, 0.5, 0.75, 0.8]
    )
    assert result["coverage"].tolist() == [0, 0.5, 0.5, 1]
    assert metrics.tarp_coverage(draws, [104], [105], alphas=[0])["coverage"].tolist() == [1]


LEVEL, COVERAGE = metrics.highest_posterior_density_level, metrics.sample_hpd_coverage
DRAWS, POINTS = np.ones((3, 4, 2)), np.ones((3, 2))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (LEVEL, ([0], [[1]], [0]), "support has shape"),
        (LEVEL, ([0, 0], [[1, 1]], [0]), "support"),
        (LEVEL, ([0, 1], [1, 1], [0]), r"density has shape \(2,\); pass shape \(1, 2\)"),
        (LEVEL, ([0, 1], [[1, 1]], [0, 1]), r"pass shape \(2, 2\)"),
        (metrics.highest_posterior_density_coverage, ([0, 1], [[1, 1]], [0], 90), "alpha is 90"),
        (COVERAGE, ([[0]], [[0]]), "log_prob_target has shape"),
        (COVERAGE, ([0], [[0], [0]]), "log_prob_samples has shape"),
        (COVERAGE, ([0], np.ones((1, 0))), "S >= 1"),
        (COVERAGE, ([0], [[-np.inf]]), "log_prob_samples is -inf"),
        (COVERAGE, ([np.nan], [[0]]), "log_prob_target is nan"),
        (COVERAGE, ([0], [[0]], 1.5), "credibility is 1.5"),
        (metrics.tarp_coverage, (DRAWS[:, :1], POINTS, POINTS), "S >= 2"),
        (metrics.tarp_coverage, (DRAWS, POINTS[0], POINTS), "true_values has shape"),
        (metrics.tarp_coverage, (DRAWS, POINTS, POINTS[:2]), "reference_values has shape"),
        (metrics.tarp_coverage, (DRAWS * np.inf, POINTS, POINTS), "posterior_samples is inf"),
        (metrics.tarp_coverage, (DRAWS, POINTS * np.nan, POINTS), "true_values is nan"),
    ],
)
def test_invalid_input_raises_value_error(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


@pytest.mark.parametrize("alphas", [[], 0.5, [[0.5]], [1.1], [np.nan]])
def test_invalid_alphas_raise_value_error(alphas):
    with pytest.raises(ValueError, match=r"^alphas (is|has)"):
        metrics.tarp_coverage(DRAWS, POINTS, POINTS, alphas=alphas)
