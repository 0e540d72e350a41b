"""torchregress's Metric classes.

Each ``update`` takes the data arguments of the corresponding function, and ``compute`` returns that
function's result on the concatenation of all batches. ``**kwargs`` go to `torchmetrics.Metric`.
"""

from collections.abc import Sequence
from typing import Any

from properly.arrays.libraries import Array
from properly.arrays.operands import get_score_dtype
from properly.calibration.proportions import compute_quantile_errors
from properly.metrics import calibration, intervals, scores
from properly.metrics.inputs import QuantileDict, as_positive_integer
from properly.metrics.outputs import to_tensor
from properly.torchmetrics.stateful import RunningMean, StreamingMetric
from properly.torchmetrics.states import Count, Kept, concatenate_values

# isort: split
# Imported last: without PyTorch, `properly.torchmetrics` raises an error with install instructions.
import torch
from torch import Tensor


class ContinuousRankedProbabilityScore(RunningMean):
    """The mean `continuous_ranked_probability_score` over all batches. Lower is better."""

    plot_lower_bound = 0.0
    _checkpoint_name = "quantile_crps"

    def update(self, y_pred_quantiles: QuantileDict, y_true: Array) -> None:
        """Accumulate a batch of quantiles, ``{level: array like y_true}``, and targets."""
        self._add_values(to_tensor(scores.compute_quantile_crps_cases(y_pred_quantiles, y_true)))


class EnergyScore(RunningMean):
    """The mean `energy_score` over all batches. Lower is better, and `max_pairs` has no effect."""

    _checkpoint_name, _option_names = "energy_score", ("beta",)

    def __init__(self, beta: float = 1.0, max_pairs: int | None = None, **kwargs: Any) -> None:
        scores.check_exponent(beta, "beta")
        super().__init__(**kwargs)
        self.beta, self.max_pairs = beta, max_pairs

    def update(self, y_samples: Array, y_true: Array) -> None:
        """Accumulate a batch of S draws for N targets of D variables: ``[S, N, D]``, ``[N, D]``."""
        self._add_values(to_tensor(scores.compute_energy_cases(y_samples, y_true, self.beta)))


class VarioScore(RunningMean):
    """The mean `vario_score` over all batches. Higher is better."""

    higher_is_better = True
    _checkpoint_name, _option_names = "vario_score", ("rho",)

    def __init__(self, rho: float = 1.0, **kwargs: Any) -> None:
        scores.check_exponent(rho, "rho")
        super().__init__(**kwargs)
        self.rho = rho

    def update(self, y_samples: Array, y_true: Array) -> None:
        """Accumulate a batch of S draws per target, shaped ``[S, *y_true.shape]``, and targets."""
        self._add_values(to_tensor(scores.compute_vario_cases(y_samples, y_true, self.rho)))


class VariogramScore(RunningMean):
    """The mean `variogram_score` over all batches. Lower is better.

    Each pair of variables is counted once.
    """

    plot_lower_bound = 0.0
    _checkpoint_name, _option_names = "variogram_score", ("p",)

    def __init__(self, p: float = 0.5, **kwargs: Any) -> None:
        scores.compute_variogram_cases([[[0.0]]], [[0.0]], p)  # Validates `p` at construction.
        super().__init__(**kwargs)
        self.p = p

    def update(self, y_samples: Array, y_true: Array) -> None:
        """Accumulate a batch of S draws for N targets of D variables: ``[S, N, D]``, ``[N, D]``."""
        self._add_values(to_tensor(scores.compute_variogram_cases(y_samples, y_true, self.p)))


class DawidSebastianiScore(RunningMean):
    """The mean `dss_score` over all batches. Lower is better."""

    _checkpoint_name = "dawid_sebastiani"

    def update(self, y_pred_mean: Array, y_pred_std: Array, y_true: Array) -> None:
        """Accumulate a batch. `y_pred_mean` must be finite, and `y_pred_std` finite and above 0."""
        self._add_values(to_tensor(scores.compute_dss_cases(y_pred_mean, y_pred_std, y_true)))


class PinballMetric(RunningMean):
    """The mean pinball loss over the quantile levels and all batches. Lower is better."""

    plot_lower_bound = 0.0
    _checkpoint_name = "pinball_loss"

    def update(self, y_pred_quantiles: QuantileDict, y_true: Array) -> None:
        """Accumulate a batch of quantiles, ``{level: array like y_true}``, and targets."""
        losses = scores.compute_pinball_cases(y_pred_quantiles, y_true, "y_pred_quantiles")
        self._add_values(to_tensor(losses))


class WassersteinGaussian(RunningMean):
    """The running mean of ``sqrt((loc - y_true)^2 + scale^2)``. Lower is better.

    This is the 2-Wasserstein distance from each normal forecast to a point mass at its target. It
    is not a proper score: a `scale` of 0 always minimises it.
    """

    plot_lower_bound = 0.0
    _checkpoint_name = "wasserstein_gaussian"

    def update(self, loc: Array, scale: Array, y_true: Array) -> None:
        """Accumulate a batch of means `loc`, standard deviations `scale` >= 0 and targets."""
        self._add_values(to_tensor(scores.compute_target_distances(loc, scale, y_true)))


class IntervalScore(RunningMean):
    """The mean `interval_score` over all batches. Lower is better.

    `alpha` is the nominal miscoverage: 0.1 for a 90% interval.
    """

    plot_lower_bound = 0.0
    _checkpoint_name, _option_names = "interval_score", ("alpha",)

    def __init__(self, alpha: float = 0.1, **kwargs: Any) -> None:
        intervals.check_alpha(alpha)
        super().__init__(**kwargs)
        self.alpha = alpha

    def update(self, lower_bound: Array, upper_bound: Array, y_true: Array) -> None:
        """Accumulate a batch of finite values, which must have ``lower_bound <= upper_bound``."""
        values = intervals.compute_interval_scores(lower_bound, upper_bound, y_true, self.alpha)
        self._add_values(to_tensor(values))


class PredictionIntervalCoverageProbability(RunningMean):
    """The fraction of targets with ``lower_bound <= y_true <= upper_bound``, over all batches."""

    higher_is_better = True
    _checkpoint_name = "interval_coverage"

    def update(self, lower_bound: Array, upper_bound: Array, y_true: Array) -> None:
        """Accumulate a batch of prediction interval bounds and targets."""
        flags = intervals.compute_coverage_flags(lower_bound, upper_bound, y_true)
        self._add_values(to_tensor(flags))


class MeanPredictionIntervalWidth(RunningMean):
    """The running mean of ``upper_bound - lower_bound``."""

    is_differentiable = True
    _checkpoint_name = "interval_width"

    def update(self, lower_bound: Array, upper_bound: Array) -> None:
        """Accumulate the widths ``upper_bound - lower_bound`` of a batch, even if negative."""
        self._add_values(to_tensor(intervals.compute_widths(lower_bound, upper_bound)))


class Sharpness(RunningMean):
    """The mean width of prediction intervals over all batches."""

    plot_lower_bound = 0.0
    _checkpoint_name = "sharpness"

    def update(self, lower_bound: Array, upper_bound: Array) -> None:
        """Accumulate a batch of interval widths. Raise if any ``lower_bound > upper_bound``."""
        self._add_values(to_tensor(intervals.compute_checked_widths(lower_bound, upper_bound)))


class _CalibrationError(StreamingMetric):
    plot_lower_bound = 0.0

    def _to_dict(self, keys: tuple[str, ...], errors: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        """Pair `keys` with the leading `errors`, or with NaN if there are none."""
        errors = errors or [torch.tensor(torch.nan)] * len(keys)
        return {key: self._cast_result(error) for key, error in zip(keys, errors, strict=False)}


class ExpectedCalibrationError(_CalibrationError):
    """The three errors of `expected_calibration_error` over all batches, as a dict of tensors.

    The counts are stored per batch instead of summed per level, because a process that has seen no
    batch does not know the levels. Each level's error uses the batches that contain that level.
    """

    _checkpoint_name = "expected_calibration_error"

    levels: list[Tensor]
    covered: list[Tensor]
    totals: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        counts = Kept(torch.int64)
        states = {"levels": Kept(torch.float64), "covered": counts, "totals": counts}
        super().__init__(states, **kwargs)

    def update(self, y_pred_quantiles: QuantileDict, y_true: Array) -> None:
        """Accumulate a batch of quantiles, ``{level: array like y_true}``, and targets."""
        counts, total, levels, _ = calibration.count_covered_targets(y_pred_quantiles, y_true)
        if total:
            covered = to_tensor(counts)
            self._add_batch(
                levels=torch.tensor(levels, dtype=torch.float64, device="cpu"),
                covered=covered,
                totals=torch.full_like(covered, total),
            )

    def compute(self) -> dict[str, Tensor]:
        """Return the mean absolute, RMS and maximum of (observed coverage - quantile level)."""
        levels, indices = concatenate_values(self.levels).cpu().unique(return_inverse=True)
        if not len(levels):
            return self._to_dict(calibration.QUANTILE_KEYS)
        covered, totals = (
            indices.new_zeros(len(levels)).index_add(0, indices, concatenate_values(counts).cpu())
            for counts in (self.covered, self.totals)
        )
        errors = compute_quantile_errors(covered, totals, levels.tolist())
        return self._to_dict(calibration.QUANTILE_KEYS, errors)


class MarginalCalibrationError(_CalibrationError):
    """The three errors of `marginal_calibration_error` over all batches, as a dict of tensors.

    Every draw and target is stored, because the bin edges depend on their overall range.
    """

    _checkpoint_name, _option_names = "marginal_calibration_error", ("n_bins",)

    draws: list[Tensor]
    targets: list[Tensor]
    wide_batches: Tensor  # The number of float64 batches.

    def __init__(self, n_bins: int = 20, **kwargs: Any) -> None:
        values = Kept(torch.float64)
        super().__init__({"draws": values, "targets": values, "wide_batches": Count()}, **kwargs)
        self.n_bins = as_positive_integer(n_bins, "n_bins")

    def update(self, y_pred_samples: Array, y_true: Array) -> None:
        """Store a batch of finite draws, shaped ``[draw count, row count, ...]``, and targets."""
        draws, targets = map(to_tensor, calibration.read_marginal_operands(y_pred_samples, y_true))
        dtype = get_score_dtype(torch, (draws, targets))
        self._add_batch(
            draws=draws.to(dtype), targets=targets.to(dtype), wide_batches=dtype is torch.float64
        )

    def compute(self) -> dict[str, Tensor]:
        """Return the mean absolute, RMS and maximum difference of the draws' and targets' CDFs."""
        # Saving and syncing cast the states to float64. Restoring the input dtype gives the same
        # bin edges as `marginal_calibration_error`, so values on an edge stay in the same bin.
        dtype = torch.float64 if self.wide_batches else torch.float32
        draws, targets = (concatenate_values(x).to(dtype) for x in (self.draws, self.targets))
        if not len(targets):
            return self._to_dict(calibration.MARGINAL_KEYS)
        errors, _ = calibration.compute_pooled_errors(draws, targets, self.n_bins)
        return self._to_dict(calibration.MARGINAL_KEYS, errors)
