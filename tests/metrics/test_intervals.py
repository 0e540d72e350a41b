"""torchregress's metrics of prediction intervals."""

import numpy as np
import pytest
import scoringrules
import torch
from numpy.testing import assert_allclose

from properly import metrics

LOWER, UPPER, Y = [0.0, 0.0, 1.0, 1.0, 2.0], [0.0, 2.0, 4.0, 2.0, 6.0], [0.0, 2.0, 0.0, 5.0, 1.0]


def to_floats(tensors):
    assert all(type(value) is torch.Tensor and not value.ndim for value in tensors.values())
    return {key: value.item() for key, value in tensors.items()}


@pytest.mark.parametrize("size", [9, 40_000])
def test_interval_score_matches_scoringrules(size):
    lower, width, y = np.random.default_rng(0).normal(size=(3, size))
    upper = lower + width**2
    expected = scoringrules.interval_score(y, lower, upper, 0.2)
    assert_allclose(metrics.interval_score(lower, upper, y, 0.2, "none"), expected)
    assert_allclose(metrics.interval_score(lower, upper, y[:, None], 0.2), expected.mean())
    assert_allclose(metrics.interval_score(lower[:, None], upper, y, 0.2, "sum"), expected.sum())


def test_interval_score_full_reduction_returns_components():
    assert to_floats(metrics.interval_score(LOWER, UPPER, Y, 0.5, "full")) == pytest.approx(
        {
            "score": 6,
            "mean_width": 2,
            "mean_coverage": 0.4,
            "expected_coverage": 0.5,
            "coverage_error": -0.1,
        }
    )


def test_interval_score_is_differentiable():
    lower = torch.tensor([0.0, 2.0], requires_grad=True)
    metrics.interval_score(lower, [3.0, 3.0], [1.0, 1.0], 0.5, "sum").backward()
    assert lower.grad.tolist() == [-1, 3]


def test_coverage_bounds_are_inclusive():
    assert metrics.interval_score([0], [0], [0]) == 0
    result = metrics.prediction_interval_coverage(LOWER, UPPER, np.c_[Y], return_diagnostics=True)
    assert to_floats(result) == pytest.approx(
        {
            "picp": 0.4,
            "expected_coverage": 0.9,
            "coverage_error": -0.5,
            "mpiw": 2,
            "miss_rate_low": 0.4,
            "miss_rate_high": 0.2,
        }
    )


def test_coverage_accepts_infinite_and_crossed_bounds_and_propagates_nan():
    coverage = metrics.prediction_interval_coverage_probability
    assert coverage([-np.inf, 2.0], [np.inf, 0.0], [1.0, 1.0]) == 0.5
    assert coverage([0.0, 0.0], [2.0, 2.0], [1.0, np.nan]).isnan()


def test_interval_report_has_entry_per_model():
    models = {"a": {"lower": LOWER, "upper": UPPER}, "b": {"lower": Y, "upper": Y}}
    report = metrics.interval_metrics_report(models, Y, 0.5)
    assert to_floats(report["a"]) == pytest.approx({"score": 6, "picp": 0.4, "mpiw": 2})
    assert to_floats(report["b"]) == {"score": 0, "picp": 1, "mpiw": 0}


def test_sharpness_reads_bounds_from_last_axis_if_ambiguous():
    assert metrics.sharpness(np.array([LOWER, UPPER])) == 2
    assert metrics.sharpness(torch.tensor([LOWER, UPPER], requires_grad=True).T) == 2
    assert metrics.sharpness([[0, 1], [5, 8]]) == 2
    assert metrics.sharpness(np.int8([[-100, 100]])) == 200


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (metrics.interval_score, (UPPER, LOWER, Y), r"upper_bound is 0.0 at index \[1\]"),
        (metrics.interval_score, ([0], [np.inf], [1]), "upper_bound is inf"),
        (metrics.interval_score, ([0], [1], [np.nan]), "y_true is nan"),
        (metrics.interval_score, ([0], [1], [1, 1]), "the same number of rows"),
        (metrics.interval_score, (LOWER, UPPER, Y, 90), "alpha must be above 0 and below 1"),
        (metrics.interval_score, (LOWER, UPPER, Y, 0.1, "all"), "reduction must be one of"),
        (metrics.interval_metrics_report, ({"a": {"low": LOWER}}, Y), 'pass "lower" and "upper"'),
        (metrics.sharpness, ([UPPER, LOWER],), "greater than or equal to lower bounds"),
        (metrics.sharpness, (np.ones((3, 3)),), r"intervals has shape \(3, 3\)"),
    ],
)
def test_invalid_input_raises_value_error(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_diagnostics_propagate_nan_and_reject_percentage():
    arguments = [0.0, 0.0], [2.0, 2.0], [3.0, np.nan]
    result = to_floats(metrics.prediction_interval_coverage(*arguments, return_diagnostics=True))
    assert np.isnan([result["picp"], result["miss_rate_low"], result["miss_rate_high"]]).all()
    with pytest.raises(ValueError, match="alpha must be"):
        metrics.prediction_interval_coverage(*arguments, alpha=90, return_diagnostics=True)
