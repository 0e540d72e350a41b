"""Ensemble scores as PyTorch loss modules."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, override

import torch
from torch import Tensor

from properly.arrays.torch_compat import is_functorch_active
from properly.arrays.validation import NanPolicy, check_nan_policy
from properly.forecasts.base import Forecast
from properly.forecasts.ensemble import Ensemble
from properly.scores.crps import crps
from properly.scores.energy import as_beta, energy_score
from properly.scores.estimators import resolve_fair_fraction

type Reduction = Literal["mean", "sum", "none"]


def check_reduction(reduction: object) -> None:
    """Raise a ValueError unless `reduction` is "mean", "sum" or "none"."""
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none"; got {reduction!r}')


class _EnsembleLoss(torch.nn.Module):
    _score: ClassVar[Callable[..., Tensor]]

    def __init__(self, axis: int, reduction: Reduction, **options: Any) -> None:
        super().__init__()
        check_reduction(reduction)
        if not isinstance(axis, int) or isinstance(axis, bool):
            raise TypeError(f"axis must be the position of the member axis, an int; got {axis!r}")
        # Validate the options at construction rather than at the first training step.
        resolve_fair_fraction(options["fair"], weighted=False)
        check_nan_policy(options["nan_policy"])
        self.axis, self.reduction, self.options = axis, reduction, options
        self.left_out: Tensor | int = 0

    def forward(
        self, members: Tensor, observed: Tensor, *, member_weights: Tensor | None = None
    ) -> Tensor:
        """Return the loss, in float32 or wider.

        Parameters
        ----------
        members
            The ensembles, with their members along the loss's `axis`.
        observed
            The targets, in the shape of `members` without that axis.
        member_weights
            The `weights` of `properly.Ensemble`. If given, `fair` must be set in the constructor.
        """
        if isinstance(members, Forecast):
            raise TypeError(
                f"members must be a tensor, not a forecast ({type(members).__name__}); pass its "
                "members, or train on the mean of a score such as properly.crps"
            )
        forecast = Ensemble(members, axis=self.axis, weights=member_weights)
        scores: Tensor = type(self)._score(forecast, observed, **self.options)
        if self.reduction == "none":
            return scores
        if self.options["nan_policy"] != "omit":
            return scores.mean() if self.reduction == "mean" else scores.sum()
        is_missing = scores.isnan()
        left_out = is_missing.sum()
        # A tensor created inside a `torch.func` transform is invalid after the transform returns.
        if not is_functorch_active():
            self.left_out = left_out
        # Unlike `nanmean`, this masked sum has a zero gradient when every target is missing.
        total = torch.where(is_missing, 0.0, scores).sum()
        return total / (scores.numel() - left_out) if self.reduction == "mean" else total

    @override
    def extra_repr(self) -> str:
        """Return the options, for the module's repr."""
        options = {"axis": self.axis, **self.options, "reduction": self.reduction}
        return ", ".join(
            f"{name}={value!r}" for name, value in options.items() if value is not None
        )


class CRPSLoss(_EnsembleLoss):
    """The CRPS of ensembles as a loss. See `properly.crps`.

    Parameters
    ----------
    axis
        The member axis.
    fair
        With True, the default, the true distribution minimises the loss at any ensemble size. False
        favours ensembles that are too narrow. A number from 0 to 1 interpolates between the two.
    reduction
        ``"mean"`` or ``"sum"`` over the cases, or ``"none"`` for the score of each.
    nan_policy
        ``"omit"`` scores each case on its non-NaN members, and leaves cases with no target out of
        the mean or sum. ``"propagate"`` gives NaN, and ``"raise"`` raises an error.

    Attributes
    ----------
    left_out
        How many cases ``"omit"`` left out of the last mean or sum.

    Examples
    --------
    >>> loss = CRPSLoss(axis=1, nan_policy="omit")
    >>> loss(torch.tensor([[0.0, 2.0, 7.0], [1.0, 5.0, 6.0]]), torch.tensor([3.0, torch.nan]))
    tensor(0.3333)
    >>> loss.left_out
    tensor(1)
    """

    _score = crps

    def __init__(
        self,
        *,
        axis: int,
        fair: bool | float | None = None,
        reduction: Reduction = "mean",
        nan_policy: NanPolicy = "propagate",
    ) -> None:
        super().__init__(axis, reduction, fair=fair, nan_policy=nan_policy)


class EnergyLoss(_EnsembleLoss):
    """The energy score of multivariate ensembles as a loss. See `properly.energy_score`.

    The variables are the last axis of the targets, and of the members once `axis` is removed.

    Parameters
    ----------
    axis, fair, reduction, nan_policy
        As in `CRPSLoss`.
    beta
        The power of the distances, above 0 and at most 2.

    Examples
    --------
    >>> members = torch.tensor([[[0.0, 0.0], [3.0, 4.0]]])  # 1 case, 2 members, 2 variables
    >>> EnergyLoss(axis=1, fair=False)(members, torch.zeros(1, 2))
    tensor(1.2500)
    """

    _score = energy_score

    def __init__(
        self,
        *,
        axis: int,
        beta: float = 1.0,
        fair: bool | float | None = None,
        reduction: Reduction = "mean",
        nan_policy: NanPolicy = "propagate",
    ) -> None:
        as_beta(beta)
        super().__init__(axis, reduction, beta=beta, fair=fair, nan_policy=nan_policy)
