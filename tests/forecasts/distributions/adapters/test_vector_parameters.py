"""SciPy distributions with a vector-valued shape parameter, such as `poisson_binom`."""

import functools

import numpy as np
import pytest
from scipy import stats

import properly as pr
from properly import metrics


def compute_masses(probabilities):
    return functools.reduce(np.convolve, [[1 - p, p] for p in probabilities])


def compute_crps(probabilities, y):
    masses = compute_masses(probabilities)
    k = np.arange(len(masses))
    return masses @ abs(k - y) - masses @ abs(k - k[:, None]) @ masses / 2


@pytest.mark.parametrize("trial_count", [1, 4, 90])
def test_single_parameter_vector_defines_one_case(trial_count):
    probabilities = np.random.default_rng(0).uniform(size=trial_count)
    dist, y = stats.poisson_binom(list(probabilities)), (trial_count + 1) // 2
    assert np.shape(pr.crps(dist, y)) == ()
    assert pr.crps(dist, y) == pytest.approx(compute_crps(probabilities, y), rel=1e-9)
    assert pr.log_score(dist, y) == pytest.approx(-np.log(compute_masses(probabilities)[y]))


def test_leading_parameter_axes_index_cases():
    loc = np.array([2, 0, -5])
    probabilities, counts = np.random.default_rng(1).uniform(size=(3, 3)), np.array([0, 2, 3])
    dist, y = stats.poisson_binom(p=probabilities, loc=loc), counts + loc
    expected = [*map(compute_crps, probabilities, counts, strict=True)]
    np.testing.assert_allclose(pr.crps(dist, y), expected, 1e-9)
    pit = pr.pit(dist, y, rng=0)
    assert ((dist.cdf(y - 1) <= pit) & (pit <= dist.cdf(y))).all()
    result = metrics.distribution_metrics_report(dist=dist, y_true=np.stack([y, y]))
    assert result["crps"] == pytest.approx(np.mean(expected))


def test_adapter_preserves_dtype_and_handles_missing_and_invalid_input():
    probabilities = np.float32([[0.2, 0.9], [0.5, np.nan]])
    scores = pr.crps(stats.poisson_binom(probabilities), np.float32([1, 1]))
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, [compute_crps([0.2, 0.9], 1), np.nan], 1e-6)
    with pytest.raises(ValueError, match=r"poisson_binom is not defined for p=\[0.2 1.5\]"):
        pr.crps(stats.poisson_binom([0.2, 1.5]), 1)
