"""The running mean of any score."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from properly.arrays.libraries import Array, is_on_host
from properly.arrays.operands import as_array, get_float_bits, to_common_namespace
from properly.arrays.shapes import can_broadcast_to
from properly.arrays.validation import (
    NanPolicy,
    check_nan_policy,
    check_no_missing_values,
    warn_omitted_cases,
)
from properly.forecasts.labelled import has_index, is_labelled, resolve_nan_policy
from properly.labelled.indexed import align_case_weights
from properly.scores.decorator import is_score_function
from properly.torchmetrics import states
from properly.torchmetrics.stateful import StreamingMetric
from properly.torchmetrics.states import Count, Sum, get_function_name, sum_batch

_METRIC_SETTINGS = (
    "compute_on_cpu",
    "compute_with_cache",
    "dist_sync_fn",
    "dist_sync_on_step",
    "distributed_available_fn",
    "process_group",
    "sync_on_compute",
)


class MeanScore(StreamingMetric):
    """The mean of a score over a stream of batches, with optional case weights.

    Parameters
    ----------
    score
        A function of ``(forecast, observed)`` that returns one number per case, such as
        `properly.crps` or `properly.coverage`.
    **options
        The options of `score`, and the keyword arguments of `torchmetrics.Metric`. Under
        ``nan_policy="omit"``, cases with a NaN score or weight are left out, and `compute` warns
        with their count. If `score` takes ``rng``, that option seeds a separate random stream for
        each batch and process.

    Attributes
    ----------
    total, left_out
        The numbers of cases that this process has used and left out.

    Examples
    --------
    >>> metric = MeanScore(pr.crps, fair=False)
    >>> forecast = pr.Ensemble(torch.tensor([[0.0, 2.0], [1.0, 5.0]]), axis=1)
    >>> metric.update(forecast, torch.tensor([1.0, 6.0]), weights=torch.tensor([2.0, 1.0]))
    >>> metric.compute()
    tensor(1.)
    """

    _checkpoint_name = "mean_score"

    score: Tensor
    weight: Tensor
    total: Tensor
    left_out: Tensor

    def __init__(self, score: Callable[..., Array], **options: Any) -> None:
        kwargs = {name: options.pop(name) for name in _METRIC_SETTINGS if name in options}
        super().__init__(
            {"score": Sum(), "weight": Sum(), "total": Count(), "left_out": Count()}, **kwargs
        )
        if not callable(score):
            raise TypeError(f"score must be a function, such as properly.crps; got {score!r}")
        if isinstance(score, functools.partial) and not score.args:
            options, score = score.keywords | options, score.func
        self.function = score
        self.nan_policy: NanPolicy = resolve_nan_policy(options.pop("nan_policy", None))
        check_nan_policy(self.nan_policy)

        signature = inspect.signature(score)
        parameters = signature.parameters
        self._seed = _derive_seed(options.pop("rng", None)) if "rng" in parameters else None
        self._passes_policy = "nan_policy" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        self.options = options
        try:
            signature.bind("forecast", "observed", **self._build_score_options())
        except TypeError as error:
            raise ValueError(
                f"the options {sorted(options)} are invalid for {get_function_name(score)}: "
                f"{error}; its parameters are {', '.join(parameters)}"
            ) from None
        if not is_score_function(inspect.unwrap(score, stop=is_score_function)):
            self.__dict__["higher_is_better"] = None  # `Metric.__setattr__` rejects this attribute.

    def _build_score_options(self) -> dict[str, object]:
        arguments = dict(self.options)
        if self._passes_policy:
            arguments["nan_policy"] = self.nan_policy
        if self._seed is not None:
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if is_distributed else 0
            # Seeding from the update count keeps the draws reproducible after a rejected batch,
            # a reset or a checkpoint load, with no generator state to restore.
            arguments["rng"] = np.random.default_rng([self._seed, rank, self.update_count])
        return arguments

    def update(self, forecast: object, observed: Array, weights: Array = None) -> None:
        """Add a batch.

        Parameters
        ----------
        forecast, observed
            The arguments of `score`, built from PyTorch tensors or NumPy arrays.
        weights
            A non-negative weight per case, broadcastable to the shape of the scores. A case of
            weight 0 is ignored even if its score is not finite. NaN marks a missing case. pandas
            objects are aligned by label.
        """
        scores = self.function(forecast, observed, **self._build_score_options())
        if (
            weights is not None
            and (has_index(weights) or has_index(observed))
            and not is_labelled(scores)
        ):
            weights = align_case_weights(forecast, observed, self.options, weights, scores)
        if not isinstance(scores, Tensor):
            if not (hasattr(scores, "__array__") or isinstance(scores, (int, float))):
                raise TypeError(
                    f"score must return one number per case, but {get_function_name(self.function)}"
                    f" returned a {type(scores).__name__}; wrap it to select one field"
                )
            scores = torch.from_numpy(np.array(scores, np.float64))
        self._add_batch(**_sum_weighted_scores(scores, weights, self.nan_policy))

    def compute(self) -> Tensor:
        """Return the weighted mean over every case so far, or NaN if the total weight is 0."""
        return self._cast_result(states.collapse_sum(self.score) / states.collapse_sum(self.weight))

    @override
    def _emit_warnings(self) -> None:
        if self.nan_policy == "omit" and (left_out := int(self.left_out)):
            warn_omitted_cases(
                left_out, left_out + int(self.total), "their score or weight is missing"
            )

    @override
    def _get_settings(self) -> dict[str, Any]:
        # Omit options that equal their default, so that old checkpoints still match if the score
        # function gains an option.
        parameters = inspect.signature(self.function).parameters
        options = {
            name: value
            for name, value in self.options.items()
            if not (name in parameters and _is_default(value, parameters[name].default))
        }
        if self.nan_policy != "propagate":
            options["nan_policy"] = self.nan_policy
        score_name = get_function_name(self.function)
        return {**super()._get_settings(), "score": score_name, "options": options}

    @override
    def _move_options(self) -> None:
        for name, value in self.options.items():
            if isinstance(value, Tensor):
                self.options[name] = value.to(self.device)

    @override
    def extra_repr(self) -> str:
        """Return the score's name and options, for the module's repr."""
        options = [f"{name}={value!r}" for name, value in self._get_settings()["options"].items()]
        return ", ".join([get_function_name(self.function), *options])


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, (int, float, str)) and value == default)


def _derive_seed(rng: object) -> int:
    if isinstance(rng, torch.Generator):
        return int(torch.randint(1 << 62, (), generator=rng, device=rng.device))
    if isinstance(rng, np.random.Generator):
        return int(rng.integers(1 << 62))
    if rng is None or (isinstance(rng, (int, np.integer)) and rng >= 0):
        return int(rng or 0)
    raise ValueError(
        f"rng must be a seed of 0 or more, or a NumPy or PyTorch generator; got {rng!r}"
    )


def _sum_weighted_scores(
    scores: Tensor, weights: Array, nan_policy: NanPolicy
) -> dict[str, Tensor | float]:
    """Return the increments of the `MeanScore` states for one batch, by state name."""
    case_count = scores.numel()
    if weights is None:
        score = sum_batch(scores)
        if nan_policy == "propagate" or _is_finite_number(score):
            return {"score": score, "weight": float(case_count), "total": case_count}
        one = scores.new_ones((), dtype=states.get_widest_dtype(scores.device))
        return _sum_scores_with_missing(scores, one.expand(scores.shape), nan_policy)
    weights = _read_weights(weights, scores).expand(scores.shape)
    if is_on_host(weights) and _is_finite_number(score := sum_batch(scores * weights)):
        return {"score": score, "weight": sum_batch(weights), "total": case_count}
    return _sum_scores_with_missing(scores, weights, nan_policy)


def _is_finite_number(total: Tensor | float) -> bool:
    """Return whether the sum `total` is a finite Python float, so that no summand is NaN or inf."""
    return isinstance(total, float) and math.isfinite(total)


def _sum_scores_with_missing(
    scores: Tensor, weights: Tensor, nan_policy: NanPolicy
) -> dict[str, Tensor | float]:
    # A weight of 0 must also exclude an infinite or NaN score, whose product with 0 is NaN.
    scores = torch.where(weights == 0, 0.0, scores)
    left_out: Tensor | int = 0
    if nan_policy == "raise":
        check_no_missing_values(scores * weights, {"weights": weights, "the score": scores})
    elif nan_policy == "omit":
        is_missing = scores.isnan() | weights.isnan()
        scores, weights = scores.masked_fill(is_missing, 0), weights.masked_fill(is_missing, 0)
        left_out = is_missing.sum()
    checked_weights = weights.masked_fill(_is_invalid_weight(weights), torch.nan)
    return {
        "score": states.sum_to_tensor(scores * checked_weights),
        "weight": states.sum_to_tensor(weights),
        "total": scores.numel() - left_out,
        "left_out": left_out,
    }


def _is_invalid_weight(weights: Tensor) -> Tensor:
    return (weights < 0) | (weights == torch.inf)


def _read_weights(value: object, scores: Tensor) -> Tensor:
    weights = as_array(value, "weights")
    get_float_bits(weights, "weights")  # Raises for a dtype that is not real-valued.
    if not can_broadcast_to(tuple(weights.shape), tuple(scores.shape)):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but the scores have shape "
            f"{tuple(scores.shape)}; pass one weight per case, or a shape that broadcasts to it"
        )
    _, arrays = to_common_namespace({"the score": scores, "weights": weights})
    tensor: Tensor = arrays["weights"].to(states.get_widest_dtype(scores.device))
    # Checking weights on a GPU would force a device synchronisation, so they are returned
    # unchecked, and `_sum_scores_with_missing` turns invalid ones into NaN.
    if not is_on_host(tensor) or not tensor.numel():
        return tensor
    low, high = tensor.aminmax()
    if (
        not 0 <= low.item() <= high.item() < math.inf
        and (invalid := tensor[_is_invalid_weight(tensor)]).numel()
    ):
        raise ValueError(
            f"weights must be finite and not negative, but one is {invalid[0].item()}; "
            "give a case the weight 0 to leave it out"
        )
    return tensor
