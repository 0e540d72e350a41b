"""torchregress's distributional, interval and calibration metrics, under the same names.

The functions need PyTorch only where they return tensors. The classes need torchmetrics.
"""

import sys
from typing import TYPE_CHECKING, Any

from properly.metrics.calibration import (
    bias,
    calibration_metrics_report,
    calibration_score,
    expected_calibration_error,
    kolmogorov_smirnov_uniform_statistic,
    marginal_calibration_error,
    pit_cvm,
    probability_integral_transform,
)
from properly.metrics.intervals import (
    interval_metrics_report,
    interval_score,
    paired_bootstrap_ci,
    prediction_interval_coverage,
    prediction_interval_coverage_probability,
    sharpness,
)
from properly.metrics.regions import (
    highest_posterior_density_coverage,
    highest_posterior_density_level,
    model_hpd_level,
    sample_hpd_coverage,
    sample_hpd_level,
    tarp_coverage,
)
from properly.metrics.report import distribution_metrics_report
from properly.metrics.scores import (
    binned_cdf,
    conditional_density_estimation_loss,
    continuous_ranked_probability_score,
    crps_from_binned_cdf,
    crps_from_samples,
    crps_gaussian,
    dss_score,
    energy_score,
    gaussian_nll,
    pinball_loss,
    pinball_metric,
    vario_score,
    variogram_score,
    wasserstein_gaussian_p2,
)

if TYPE_CHECKING:
    from properly.metrics.classes import *  # noqa: F403

_CLASSES = (
    "ContinuousRankedProbabilityScore",
    "DawidSebastianiScore",
    "EnergyScore",
    "ExpectedCalibrationError",
    "IntervalScore",
    "MarginalCalibrationError",
    "MeanPredictionIntervalWidth",
    "PinballMetric",
    "PredictionIntervalCoverageProbability",
    "Sharpness",
    "VarioScore",
    "VariogramScore",
    "WassersteinGaussian",
)

# `__all__` omits `_CLASSES`, which are imported lazily, so that `import *` works without PyTorch.
__all__ = [
    "bias",
    "binned_cdf",
    "calibration_metrics_report",
    "calibration_score",
    "conditional_density_estimation_loss",
    "continuous_ranked_probability_score",
    "crps_from_binned_cdf",
    "crps_from_samples",
    "crps_gaussian",
    "distribution_metrics_report",
    "dss_score",
    "energy_score",
    "expected_calibration_error",
    "gaussian_nll",
    "highest_posterior_density_coverage",
    "highest_posterior_density_level",
    "interval_metrics_report",
    "interval_score",
    "kolmogorov_smirnov_uniform_statistic",
    "marginal_calibration_error",
    "model_hpd_level",
    "paired_bootstrap_ci",
    "pinball_loss",
    "pinball_metric",
    "pit_cvm",
    "prediction_interval_coverage",
    "prediction_interval_coverage_probability",
    "probability_integral_transform",
    "sample_hpd_coverage",
    "sample_hpd_level",
    "sharpness",
    "tarp_coverage",
    "vario_score",
    "variogram_score",
    "wasserstein_gaussian_p2",
]

# Pickled checkpoints can refer to a function by one of these modules, which used to define it.
for _name in "binned", "bootstrap", "hpd", "models", "pinball", "pit", "tarp", "wasserstein":
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import properly.metrics.classes as classes

    return getattr(classes, name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_CLASSES])
