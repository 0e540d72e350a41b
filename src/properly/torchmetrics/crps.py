"""The ensemble CRPS under the names and conventions of torchmetrics."""

from typing import TYPE_CHECKING, Any, override

import torch
from torch import Tensor

from properly.forecasts.ensemble import Ensemble
from properly.scores.crps import crps
from properly.torchmetrics import states
from properly.torchmetrics.losses import Reduction, check_reduction
from properly.torchmetrics.stateful import StreamingMetric

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class ShapeError(ValueError, RuntimeError):
    """A shape mismatch. torchmetrics documents a ValueError for this, but raises a RuntimeError."""


def _compute_scores(preds: Tensor, target: Tensor) -> Tensor:
    if not (isinstance(preds, Tensor) and isinstance(target, Tensor)):
        raise TypeError(
            f"preds and target must be tensors, but are {type(preds).__name__} and "
            f"{type(target).__name__}; convert them with torch.as_tensor, or call properly.crps"
        )
    shape, target_shape = preds.shape, target.shape
    if len(shape) != 2 or (target_shape != (shape[0],) and target_shape != (shape[0], 1)):
        raise ShapeError(
            "Predictions and targets are expected to have the same shape, apart from the members, "
            f"but preds has shape {tuple(shape)} and target has shape {tuple(target_shape)}; "
            "pass preds as [cases, members] and target as [cases] or [cases, 1]"
        )
    if shape[1] < 2:
        raise ValueError(
            f"CRPS requires at least 2 ensemble members, but preds has shape {tuple(shape)}; "
            "put the members on the last axis, or score a single member with properly.crps"
        )
    observed = target if len(target_shape) == 1 else target[:, 0]
    scores: Tensor = crps(Ensemble(preds, axis=1), observed, fair=False)
    return scores


def continuous_ranked_probability_score(preds: Tensor, target: Tensor) -> Tensor:
    """Return the mean CRPS of a batch of ensembles. Lower is better.

    This is `properly.crps` with ``fair=False``, which favours ensembles that are too narrow.
    To train a model, use `CRPSLoss`.

    Parameters
    ----------
    preds
        The members, of shape ``[cases, members]``. There must be at least two.
    target
        The observations, of shape ``[cases]`` or ``[cases, 1]``.

    Returns
    -------
    Tensor
        0-d and differentiable.

    Examples
    --------
    >>> continuous_ranked_probability_score(torch.tensor([[0.0, 2.0, 7.0]]), torch.tensor([3.0]))
    tensor(1.1111)
    """
    mean = _compute_scores(preds, target).mean()
    if preds.is_floating_point() or target.is_floating_point():
        return mean
    return mean.to(torch.get_default_dtype())


class ContinuousRankedProbabilityScore(StreamingMetric):
    """The `continuous_ranked_probability_score` of a stream of batches. Lower is better.

    Parameters
    ----------
    reduction
        ``"mean"`` or ``"sum"`` over all cases, or ``"none"`` for the score of each.
    **kwargs
        The settings of `torchmetrics.Metric`.

    Examples
    --------
    >>> metric = ContinuousRankedProbabilityScore()
    >>> metric(torch.tensor([[0.0, 2.0], [1.0, 5.0]]), torch.tensor([1.0, 6.0]))
    tensor(1.2500)
    >>> metric.update(torch.tensor([[4.0, 4.0]]), torch.tensor([0.5]))
    >>> metric.compute()
    tensor(2.)
    """

    plot_lower_bound = 0.0
    _checkpoint_name = "ensemble_crps"
    _option_names = ("reduction",)
    _requires_settings = False  # Also load torchmetrics' checkpoints, which store no "settings".

    score: Tensor
    total: Tensor
    scores: list[Tensor]

    def __init__(self, reduction: Reduction = "mean", **kwargs: Any) -> None:
        check_reduction(reduction)
        if reduction == "none":
            super().__init__({"scores": states.Kept(torch.float64)}, **kwargs)
        else:
            super().__init__({"score": states.Sum(), "total": states.Count()}, **kwargs)
        self.reduction = reduction

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Accumulate the CRPS of `preds` [cases, members] for `target` [cases] or [cases, 1]."""
        scores = _compute_scores(preds, target)
        if self.reduction == "none":
            self._add_batch(scores=scores)
        else:
            self._add_batch(score=states.sum_batch(scores), total=scores.numel())

    def compute(self) -> Tensor:
        """Return the mean, sum or per-case scores of all batches, as `self.reduction` selects."""
        if self.reduction == "none":
            return self._cast_result(states.concatenate_values(self.scores))
        score = states.collapse_sum(self.score)
        return self._cast_result(score / self.total if self.reduction == "mean" else score)

    @override
    def plot(self, val: Any = None, ax: "Axes | None" = None) -> "tuple[Figure, Axes]":
        """Plot `val` on `ax`: a scalar as a point, and a sequence of scores as a line."""
        if self.reduction != "none":
            return super().plot(val, ax)
        scores = states.concatenate_values(self.compute() if val is None else val)
        figure, axes = super().plot(list(scores), ax)
        axes.set_xlabel("Case")
        return figure, axes
