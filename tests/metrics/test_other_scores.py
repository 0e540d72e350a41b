"""Dawid-Sebastiani, pinball, density loss, Kolmogorov-Smirnov and Wasserstein metrics."""

import math

import numpy as np
import pytest
import scoringrules
import torch
from numpy.testing import assert_allclose
from scipy import linalg, stats

from properly import metrics

_RNG = np.random.default_rng(3)
Y, MEAN, STD = _RNG.normal(size=11), _RNG.normal(size=11), _RNG.uniform(0.5, 2, 11)
each_library = pytest.mark.parametrize("convert", [np.asarray, torch.tensor])


@each_library
@pytest.mark.parametrize("unit", [1, 1e-20])
def test_dss_matches_normal_log_density_in_any_unit(convert, unit):
    y, mean, std = Y * unit, MEAN * unit, STD * unit
    expected = -2 * stats.norm.logpdf(y, mean, std).mean() - math.log(2 * math.pi)
    score = metrics.dss_score(convert(mean), convert(std), convert(y[:, None]))
    assert type(score) is float
    assert score == pytest.approx(expected, rel=1e-12)


@each_library
def test_pinball_matches_scoringrules(convert):
    quantiles = {0.8: MEAN, 0.3: MEAN + STD}
    expected = [scoringrules.quantile_score(Y, q, level) for level, q in quantiles.items()]
    assert_allclose(metrics.pinball_loss(0.8, convert(MEAN[:, None]), convert(Y)), expected[0])
    score = metrics.pinball_metric({k: convert(q) for k, q in quantiles.items()}, convert(Y))
    assert type(score) is float
    assert score == pytest.approx(np.mean(expected), rel=1e-12)


def test_pinball_supports_gradients_boundary_levels_and_scalars():
    values = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    metrics.pinball_loss(torch.tensor(0.75), values, 1.0).sum().backward()
    assert values.grad.tolist() == [-0.75, -0.25, 0.25]
    assert metrics.pinball_loss(0, values, 1.0).tolist() == [0, 0, 1]
    assert metrics.pinball_loss(1, values, 1.0).tolist() == [1, 0, 0]
    assert metrics.pinball_loss(0.5, 1.0, 3.0).tolist() == 1
    assert metrics.pinball_metric({0.5: 0.0}, [2.0, -6.0]) == 2


@each_library
@pytest.mark.parametrize("support_shape", [(30,), (1, 30), (30, 1)])
def test_cde_loss_matches_definition(convert, support_shape):
    support, y = np.linspace(-2, 2, 30) ** 3, np.r_[Y[1:], 9]
    weights = np.exp(-abs(support - MEAN[:, None]))
    density = weights / np.trapezoid(weights, support)[:, None]
    at_y = [np.interp(value, support, row, 0, 0) for value, row in zip(y, density, strict=True)]
    expected = np.trapezoid(density**2, support) - 2 * np.array(at_y)
    arguments = convert(support.reshape(support_shape)), convert(weights), convert(y)
    loss = metrics.conditional_density_estimation_loss
    assert_allclose(loss(*arguments, "none"), expected)
    assert loss(*arguments) == pytest.approx(expected.mean())
    assert loss(*arguments, reduction="sum") == pytest.approx(expected.sum())


@each_library
def test_ks_statistic_matches_scipy_and_clips(convert):
    statistic = metrics.kolmogorov_smirnov_uniform_statistic
    values = np.random.default_rng(0).uniform(-0.3, 1.1, (6, 5))
    result = statistic(convert(values))
    assert (type(result), result.shape) == (torch.Tensor, ())
    assert result.item() == pytest.approx(stats.kstest(values.ravel(), "uniform").statistic)
    assert statistic(convert([0.5, np.nan])).isnan()
    assert statistic(convert(0.25)) == 0.75


@each_library
def test_variogram_score_sums_axes_between_rows_and_variables(convert):
    draws = np.random.default_rng(0).normal(size=(6, 5, 4, 3))
    draws, y = draws[1:], draws[0]
    expected = sum(
        (abs(y[..., a] - y[..., b]) ** 0.5 - (abs(draws[..., a] - draws[..., b]) ** 0.5).mean(0))
        ** 2
        for a, b in [(0, 1), (0, 2), (1, 2)]
    ).sum(1)
    assert_allclose(metrics.variogram_score(convert(draws), convert(y), reduction="none"), expected)
    assert metrics.variogram_score(convert(draws), convert(y)) == pytest.approx(expected.mean())


@each_library
def test_wasserstein_matches_trace_formula(convert):
    factors = np.random.default_rng(0).normal(size=(2, 11, 20))
    first, second = factors @ factors.mT

    def compute_expected_score(a, b):
        trace = np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
        return pytest.approx(math.sqrt(((Y - MEAN) ** 2).sum() + trace), rel=1e-9)

    def compute_distance(a, b):
        return metrics.wasserstein_gaussian_p2(*map(convert, (Y, a, MEAN, b)))

    assert compute_distance(first, second) == compute_expected_score(first, second)
    assert compute_distance(STD, second) == compute_expected_score(np.diag(STD**2), second)
    assert compute_distance(STD, 2.0) == compute_expected_score(np.diag(STD**2), 4 * np.eye(11))
    assert metrics.wasserstein_gaussian_p2(Y, first, Y, first) < 1e-12


def test_wasserstein_accepts_singular_covariances():
    first, second = np.outer([3, 4], [3, 4]), np.outer([4, -3], [4, -3])
    distance = metrics.wasserstein_gaussian_p2([0, 0], first, [0, 0], second)
    assert distance == pytest.approx(math.sqrt(50))


WASSERSTEIN, ORIGIN = metrics.wasserstein_gaussian_p2, [0, 0]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (metrics.dss_score, ([np.nan], [1], [0]), "y_pred_mean is nan"),
        (metrics.dss_score, ([0], [0], [0]), "y_pred_std is 0"),
        (metrics.dss_score, ([0], [-1], [0]), "y_pred_std is -1"),
        (metrics.dss_score, ([0], [np.nan], [0]), "y_pred_std is nan"),
        (metrics.dss_score, ([0], [np.inf], [0]), "y_pred_std is inf"),
        (metrics.pinball_loss, (90, [0], [0]), "level must be from 0 to 1"),
        (metrics.pinball_loss, (0.5, [0, 1], [0, 1, 2]), r"quantile_value has shape \(2,\)"),
        (metrics.pinball_metric, ({}, [0]), "quantiles_dict has the levels"),
        (metrics.kolmogorov_smirnov_uniform_statistic, ([],), "pit_values is empty"),
        (metrics.conditional_density_estimation_loss, ([], [[]], [0]), "support has shape"),
        (metrics.conditional_density_estimation_loss, ([0, 1], [[1, -1]], [0]), "density"),
        (WASSERSTEIN, (ORIGIN, 1, [0], 1), "loc2 has shape"),
        (WASSERSTEIN, (np.nan, 1, 0, 1), "loc1 is nan"),
        (WASSERSTEIN, (0, -1, 0, 1), "scale1 is -1"),
        (WASSERSTEIN, (ORIGIN, [1, 1, 1], ORIGIN, 1), "scale1 has shape"),
        (WASSERSTEIN, (ORIGIN, 1, ORIGIN, [[1, 0], [0.5, 1]]), "scale2 .* must be symmetric"),
        (WASSERSTEIN, (ORIGIN, 1, ORIGIN, [[1, 2], [2, 1]]), "scale2 has the eigenvalue -1"),
    ],
)
def test_invalid_input_raises_value_error(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_missing_target_gives_nan_mean():
    y = [0.0, np.nan]
    assert math.isnan(metrics.dss_score(0, 1, y))
    assert math.isnan(metrics.pinball_metric({0.5: 0}, y))
    assert math.isnan(metrics.conditional_density_estimation_loss([0, 1], np.ones((2, 2)), y))
