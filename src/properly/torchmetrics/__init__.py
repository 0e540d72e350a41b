"""PyTorch losses, and streaming scores as `torchmetrics.Metric` classes.

The CRPS class and function are drop-in replacements for those in `torchmetrics.regression` and
`torchmetrics.functional.regression`.
"""

from properly.text import format_install_hint

try:
    import torch  # noqa: F401
    import torchmetrics  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"properly's Metric classes and losses need PyTorch and torchmetrics ({error}); "
        + format_install_hint("torch"),
        name=error.name,
    ) from error

from properly.torchmetrics.crps import (
    ContinuousRankedProbabilityScore,
    continuous_ranked_probability_score,
)
from properly.torchmetrics.losses import CRPSLoss, EnergyLoss
from properly.torchmetrics.mean_score import MeanScore

__all__ = [
    "CRPSLoss",
    "ContinuousRankedProbabilityScore",
    "EnergyLoss",
    "MeanScore",
    "continuous_ranked_probability_score",
]
