"""torchregress's quantile and marginal calibration errors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from properly import metrics

RNG = np.random.default_rng(0)
Y, DRAWS = RNG.normal(size=(400, 2)), RNG.normal(0.3, 1.5, (30, 400, 2))
QUANTILES = {level: np.quantile(DRAWS, level, axis=0) for level in (0.9, 0.1, 0.5)}


def summarise_errors(errors):
    return [abs(errors).mean(), np.sqrt((errors**2).mean()), abs(errors).max()]


def assert_result_matches(result, expected, array_type):
    assert list(result) == list(expected)
    assert [type(value) for value in result.values()] == [float] * 3 + [array_type] * (
        len(result) - 3
    )
    for key, value in expected.items():
        assert_allclose(result[key], value, rtol=1e-6, err_msg=key)


LIBRARIES = pytest.mark.parametrize(
    ("y", "as_numpy", "array_type"),
    [
        (Y, False, np.ndarray),
        (torch.tensor(Y, requires_grad=True), False, torch.Tensor),
        (torch.tensor(Y, requires_grad=True), True, np.ndarray),
    ],
)


@LIBRARIES
def test_quantile_errors_match_definition(y, as_numpy, array_type):
    levels = np.array([0.1, 0.5, 0.9])
    proportions = np.array([np.mean(QUANTILES[level] >= Y) for level in levels])
    names = [
        f"{name}_calibration_error" for name in ("mean_absolute", "root_mean_squared", "maximum")
    ]
    expected = dict(zip(names, summarise_errors(proportions - levels), strict=True))
    assert_result_matches(metrics.expected_calibration_error(QUANTILES, y), expected, array_type)
    expected |= {
        "bin_errors": abs(proportions - levels),
        "expected_proportions": levels,
        "actual_proportions": proportions,
    }
    assert_result_matches(
        metrics.expected_calibration_error(QUANTILES, y, True, as_numpy), expected, array_type
    )


@LIBRARIES
def test_marginal_errors_match_definition(y, as_numpy, array_type):
    edges = np.histogram_bin_edges(np.r_[Y.ravel(), DRAWS.ravel()], 7)
    observed, predicted = (np.histogram(x, edges)[0].cumsum() / x.size for x in (Y, DRAWS))
    mean, root, largest = summarise_errors(observed - predicted)
    expected = {
        "marginal_calibration_error": mean,
        "root_mean_squared_mce": root,
        "maximum_marginal_calibration_error": largest,
        "bin_centers": (edges[1:] + edges[:-1]) / 2,
        "observed_cdf": observed,
        "predicted_cdf": predicted,
        "abs_errors": abs(observed - predicted),
    }
    assert_result_matches(
        metrics.marginal_calibration_error(DRAWS, y, 7, True, as_numpy), expected, array_type
    )


def test_ties_count_as_covered_and_columns_are_aligned():
    result = metrics.expected_calibration_error({0.5: [[1], [2], [3], [4]]}, [1, 2, 3, 5])
    assert result["maximum_calibration_error"] == 0.25


def test_marginal_errors_do_not_depend_on_units():
    assert set(metrics.marginal_calibration_error(np.ones((3, 2), int), [1, 1]).values()) == {0}
    expected = pytest.approx(metrics.marginal_calibration_error(DRAWS, Y))
    assert metrics.marginal_calibration_error(1e6 + DRAWS / 10, 1e6 + Y / 10) == expected


def test_gaussian_score_equals_calibration_error_of_normal_quantiles():
    mean, std = DRAWS[0], 1 + DRAWS[1] ** 2
    quantiles = {level / 20: stats.norm.ppf(level / 20, mean, std) for level in range(1, 20)}
    expected = metrics.expected_calibration_error(quantiles, Y)
    assert metrics.calibration_score(Y, torch.tensor(mean), std) == pytest.approx(expected)


def test_bias_returns_mean_signed_error():
    assert metrics.bias(np.uint8([[1], [2]]), np.uint8([3, 5])) == -2.5
    assert metrics.bias(torch.ones(2, requires_grad=True), [0, 1], as_numpy=True) == 0.5


def test_report_merges_quantile_and_marginal_errors():
    quantile = metrics.expected_calibration_error(QUANTILES, Y)
    marginal = metrics.marginal_calibration_error(DRAWS, Y, 5)
    assert metrics.calibration_metrics_report(DRAWS, Y, QUANTILES, 5) == quantile | marginal
    assert metrics.calibration_metrics_report(None, Y, QUANTILES) == quantile


@pytest.mark.parametrize("make", [torch.distributions.Normal, lambda m, s: {"mean": m, "std": s}])
def test_report_draws_from_distribution_with_fixed_seed(make):
    state = torch.get_rng_state()
    calibrated, repeated, wide = (
        metrics.calibration_metrics_report(make(0.0, s), Y) for s in (1.0, 1.0, 3.0)
    )
    assert calibrated == repeated
    assert (
        calibrated["marginal_calibration_error"] < 0.01 < 0.05 < wide["marginal_calibration_error"]
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (metrics.expected_calibration_error, ({}, [1]), "pass at least 1"),
        (metrics.expected_calibration_error, ({0.5: []}, []), "y_true is empty"),
        (metrics.expected_calibration_error, ({0.5: [np.nan]}, [1]), r"\[0.5\] is nan"),
        (metrics.marginal_calibration_error, ([1, 2], [1, 2]), "y_pred_samples has shape"),
        (metrics.marginal_calibration_error, ([[1]], [np.inf]), "y_true is inf"),
        (metrics.marginal_calibration_error, ([[1]], [1], 0), "n_bins must be an integer"),
        (metrics.calibration_score, ([1], [1], [-1]), "pred_std is -1"),
        (metrics.calibration_score, ([1], [np.nan], [1]), "pred_mean is nan"),
        (metrics.calibration_metrics_report, ({"loc": 0}, [1]), "must hold loc or mean, and scale"),
    ],
)
def test_invalid_input_raises_value_error(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
