"""Every array that a `properly.metrics` function returns has the float dtype of its input."""

import numpy as np
import pytest
import torch

from properly import metrics


def call_metric_functions(convert):
    rng = np.random.default_rng(2)
    y, lower, draws = (convert(rng.normal(size=shape)) for shape in (9, 9, (4, 9, 2)))
    support, density = convert(np.linspace(-4, 4, 5)), convert(rng.uniform(size=(9, 5)))
    upper, samples, pit = lower + 2, draws[..., 0], density[:, 0]
    quantiles = {0.1: lower, 0.9: upper}
    return {
        "gaussian_crps": metrics.crps_gaussian(lower, y, pit, "none"),
        "gaussian_nll": metrics.gaussian_nll(lower, y, pit, "none"),
        "sample_crps": metrics.crps_from_samples(samples, y, "none"),
        "quantile_crps": metrics.continuous_ranked_probability_score(quantiles, y, "none"),
        "energy": metrics.energy_score(draws, draws[0], reduction="none"),
        "variogram": metrics.variogram_score(draws, draws[0], reduction="none"),
        "pinball": metrics.pinball_loss(0.1, lower, y),
        "cde": metrics.conditional_density_estimation_loss(support, density, y, "none"),
        "ks": metrics.kolmogorov_smirnov_uniform_statistic(pit),
        "pit": metrics.probability_integral_transform(torch.sigmoid, y, return_histogram=True),
        "grid_hpd": metrics.highest_posterior_density_level(support, density, y),
        "sample_hpd": metrics.sample_hpd_level(y, samples.T),
        "hpd_coverage": metrics.sample_hpd_coverage(y, samples.T),
        "tarp": metrics.tarp_coverage(draws, draws[:, 0], draws[:, 1]),
        "interval": metrics.interval_score(lower, upper, y, reduction="full"),
        "picp": metrics.prediction_interval_coverage(lower, upper, y),
        "picp_diagnostics": metrics.prediction_interval_coverage(lower, upper, y, 0.2, True),
        "intervals": metrics.interval_metrics_report({"a": {"lower": lower, "upper": upper}}, y),
        "quantile_errors": metrics.expected_calibration_error(quantiles, y, True),
        "marginal_errors": metrics.marginal_calibration_error(samples, y, 3, True),
        "normal_report": metrics.distribution_metrics_report({"loc": lower, "scale": pit}, y),
        "sample_report": metrics.distribution_metrics_report(y_true=y, samples=samples),
        "quantile_report": metrics.distribution_metrics_report(None, y, quantiles),
        "grid_report": metrics.distribution_metrics_report(None, y, None, None, support, density),
    }


def collect_dtypes(result, path=""):
    if isinstance(result, dict):
        for key, value in result.items():
            yield from collect_dtypes(value, f"{path}/{key}")
    elif type(result) not in (float, int):
        yield path, str(result.dtype).removeprefix("torch.")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_results_have_dtype_of_input(convert, dtype):
    dtypes = dict(collect_dtypes(call_metric_functions(lambda array: convert(array.astype(dtype)))))
    assert dtypes == dict.fromkeys(dtypes, dtype)


def test_float64_fractions_are_not_rounded_to_float32():
    y, zeros = np.array([-1.0, 0.5, 2.0]), np.zeros(3, np.float32)
    coverage = metrics.prediction_interval_coverage(zeros, zeros + 1, y, 0.1, True)
    for key in ("picp", "miss_rate_low", "miss_rate_high"):
        assert coverage[key].item() == 1 / 3
    assert coverage["coverage_error"].item() == 1 / 3 - 0.9
    errors = metrics.expected_calibration_error({0.1: zeros}, y, True)
    assert errors["bin_errors"].tolist() == [1 / 3 - 0.1]
