"""`properly.metrics` works on NumPy input when PyTorch is not installed."""

import subprocess
import sys

import pytest

from properly import metrics

SCRIPT = """
import sys

class NoTorch:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("torch", "torchmetrics"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, NoTorch())
import numpy as np
import properly.viz
from properly.metrics import *

assert "matplotlib" not in sys.modules
rng = np.random.default_rng(0)
y, draws, grid = rng.normal(size=50), rng.normal(size=(8, 50, 2)), np.linspace(-5, 5, 21)
flat, pairs, density = draws[..., 0], draws[0], np.tile(np.exp(-grid**2 / 2), (50, 1))
quantiles, normal = {0.05: y - 1, 0.95: y + 1}, {"loc": 0.0, "scale": 1.0}
results = [
    crps_gaussian(0, y, 1), gaussian_nll(0, y, 1), crps_from_samples(flat, y),
    continuous_ranked_probability_score(quantiles, y), energy_score(draws, pairs),
    vario_score(flat, y), variogram_score(draws, pairs), sharpness(np.sort(pairs)), bias(y, y),
    highest_posterior_density_coverage(grid, density, y), pit_cvm(rng.uniform(size=9)),
    crps_from_binned_cdf(grid, binned_cdf(density[:, 1:]), y), *paired_bootstrap_ci(y, -y),
    dss_score(0, 1, y), pinball_metric(quantiles, y), wasserstein_gaussian_p2(y, 1, -y, 2),
    conditional_density_estimation_loss(grid, density, y),
]
for report in [
    probability_integral_transform(lambda y: 1 / (1 + np.exp(-y)), y, return_histogram=True),
    expected_calibration_error(quantiles, y, True), marginal_calibration_error(flat, y, 5, True),
    calibration_score(y, 0, 1), calibration_metrics_report(normal, y, quantiles),
    distribution_metrics_report(normal, pairs), distribution_metrics_report(None, y, quantiles),
    distribution_metrics_report(y_true=y, samples=flat),
    distribution_metrics_report(y_true=y, support=grid, density=density),
]:
    results += report.values()
assert {type(result) for result in results} == {float, np.ndarray}
assert all(np.isfinite(result).all() for result in results)
try:
    crps_gaussian(0, y, 1, "none")
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.slow
def test_functions_that_return_floats_or_arrays_need_no_torch():
    run = subprocess.run([sys.executable, "-Werror", "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 'needs PyTorch; run pip install ".[torch]"' in run.stdout


def test_classes_are_imported_lazily():
    classes = [name for name in dir(metrics) if name[0].isupper() and name not in vars(metrics)]
    assert [getattr(metrics, name).__name__ for name in classes] == classes
    assert len(classes) == 13
    with pytest.raises(AttributeError, match="has no attribute 'Crps'"):
        metrics.Crps  # noqa: B018
