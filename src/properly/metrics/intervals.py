"""torchregress's interval metrics. `alpha` is the nominal miscoverage: 0.1 for a 90% interval.

The ``compute_*`` functions validate their arguments and return one value per case, in the array
library of the input. The classes in `properly.metrics.classes` also call these functions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from properly.arrays.libraries import Array, get_namespace
from properly.arrays.operands import get_score_dtype
from properly.arrays.random import Rng
from properly.comparison.inference import bootstrap_mean
from properly.metrics import inputs
from properly.metrics.inputs import align_shapes, check_elements, check_shape, read_operands
from properly.metrics.outputs import REDUCTIONS, check_reduction, compute_mean, to_tensor
from properly.scores.quantiles import indicate_coverage, score_interval


def check_alpha(alpha: float) -> None:
    """Raise a ValueError unless ``0 < alpha < 1``."""
    if not 0 < alpha < 1:
        raise ValueError(
            f"alpha must be above 0 and below 1, such as 0.1 for a 90% interval; got {alpha!r}"
        )


def _check_bound_order(lower: Array, upper: Array) -> None:
    requirement = "upper bounds must be greater than or equal to lower bounds, so check their order"
    check_elements(lower > upper, upper, "upper_bound", requirement)


def _subtract_bounds(lower: Array, upper: Array) -> Array:
    xp = get_namespace(lower)
    dtype = get_score_dtype(xp, (lower, upper))
    return xp.asarray(upper, dtype=dtype) - lower if xp is np else upper.to(dtype) - lower.to(dtype)


def compute_interval_scores(
    lower_bound: Array, upper_bound: Array, y_true: Array, alpha: float
) -> Array:
    """Return the interval score of each target. Raise for crossed or non-finite input."""
    check_alpha(alpha)
    arrays = read_operands(y_true=y_true, lower_bound=lower_bound, upper_bound=upper_bound)
    y_true, lower, upper = inputs.align_rows(arrays)
    _check_bound_order(lower, upper)
    scores = score_interval(lower, upper, y_true, level=1 - alpha)
    if not inputs.has_finite_sum(scores):
        inputs.check_finite(arrays)
    return scores


def compute_coverage_flags(lower_bound: Array, upper_bound: Array, y_true: Array) -> Array:
    """Return 1 where ``lower_bound <= y_true <= upper_bound``, NaN where any is NaN, else 0."""
    arrays = read_operands(y_true=y_true, lower_bound=lower_bound, upper_bound=upper_bound)
    y_true, lower, upper = align_shapes(arrays)
    return indicate_coverage(lower, upper, y_true)


def compute_widths(lower_bound: Array, upper_bound: Array) -> Array:
    """Return the width of each interval, which is negative if its bounds cross."""
    lower, upper = align_shapes(read_operands(lower_bound=lower_bound, upper_bound=upper_bound))
    return _subtract_bounds(lower, upper)


def compute_checked_widths(lower_bound: Array, upper_bound: Array) -> Array:
    """Return the width of each interval. Raise a ValueError if its bounds cross."""
    lower, upper = align_shapes(read_operands(lower_bound=lower_bound, upper_bound=upper_bound))
    _check_bound_order(lower, upper)
    return _subtract_bounds(lower, upper)


def _compute_fraction(flags: Array, dtype: Any = None) -> Array:
    """Return the mean of `flags` as a 0-d tensor. Boolean flags require `dtype`."""
    return to_tensor(flags).detach().mean(dtype=dtype)


def _compare_with_nominal_coverage(coverage: Array, alpha: float) -> dict[str, Array]:
    expected = coverage.new_tensor(1 - alpha)
    return {"expected_coverage": expected, "coverage_error": coverage - expected}


def interval_score(
    lower_bound: Array,
    upper_bound: Array,
    y_true: Array,
    alpha: float = 0.1,
    reduction: str = "mean",
) -> Any:
    """Return width + ``2 / alpha`` * the target's distance outside the bounds. Lower is better.

    Parameters
    ----------
    lower_bound, upper_bound, y_true
        Finite arrays with the same number of rows. The bounds must not cross.
    alpha
        The nominal miscoverage: 0.1 for a 90% interval.
    reduction
        ``"mean"``, ``"sum"`` or ``"none"`` for a tensor. ``"full"`` for a dict of tensors:
        ``score``, ``mean_width``, ``mean_coverage``, ``expected_coverage``, ``coverage_error``.

    Examples
    --------
    >>> interval_score([0.0, 0.0], [2.0, 2.0], [1.0, 3.0], alpha=0.5, reduction="none")
    tensor([2., 6.])
    """
    check_reduction(reduction, (*REDUCTIONS, "full"))
    scores = to_tensor(compute_interval_scores(lower_bound, upper_bound, y_true, alpha))
    if reduction == "none":
        return scores
    if reduction != "full":
        return scores.mean() if reduction == "mean" else scores.sum()
    coverage = _compute_fraction(compute_coverage_flags(lower_bound, upper_bound, y_true))
    return {
        "score": scores.mean(),
        "mean_width": to_tensor(compute_widths(lower_bound, upper_bound)).mean().to(scores.device),
        "mean_coverage": coverage,
        **_compare_with_nominal_coverage(coverage, alpha),
    }


def prediction_interval_coverage_probability(
    lower_bound: Array,
    upper_bound: Array,
    y_true: Array,
    alpha: float = 0.1,
    return_diagnostics: bool = False,
) -> Any:
    """Return the fraction of targets within their bounds, inclusive, as a 0-d tensor.

    Parameters
    ----------
    lower_bound, upper_bound, y_true
        Arrays that broadcast to the shape of one of them. A NaN makes the result NaN.
    alpha
        The nominal miscoverage: 0.1 for a 90% interval. Used only with `return_diagnostics`.
    return_diagnostics
        Return a dict of tensors: ``picp``, ``expected_coverage``, ``coverage_error`` (signed),
        ``mpiw`` (the mean width), ``miss_rate_low`` and ``miss_rate_high``.

    Examples
    --------
    >>> prediction_interval_coverage_probability([0.0, 0.0], [2.0, 2.0], [2.0, 3.0])
    tensor(0.5000)
    """
    arrays = read_operands(y_true=y_true, lower_bound=lower_bound, upper_bound=upper_bound)
    y_true, lower, upper = align_shapes(arrays)
    coverage = _compute_fraction(indicate_coverage(lower, upper, y_true))
    if not return_diagnostics:
        return coverage
    if alpha not in (0, 1):
        check_alpha(alpha)
    nan_if_missing = 0 * coverage  # NaN if any input is NaN, which `<` and `>` would ignore.
    return {
        "picp": coverage,
        **_compare_with_nominal_coverage(coverage, alpha),
        "mpiw": to_tensor(_subtract_bounds(lower, upper)).mean(),
        "miss_rate_low": _compute_fraction(y_true < lower, coverage.dtype) + nan_if_missing,
        "miss_rate_high": _compute_fraction(y_true > upper, coverage.dtype) + nan_if_missing,
    }


prediction_interval_coverage = prediction_interval_coverage_probability


def interval_metrics_report(
    predictions: Mapping[str, Mapping[str, Array]], y_true: Array, alpha: float = 0.1
) -> dict[str, dict[str, Array]]:
    """Return ``score``, ``picp`` and ``mpiw``, as 0-d tensors, for each model's intervals.

    Parameters
    ----------
    predictions
        ``{name: {"lower": array, "upper": array}}``.
    y_true, alpha
        As in `interval_score`.

    Examples
    --------
    >>> interval_metrics_report({"wide": {"lower": [0.0], "upper": [4.0]}}, [1.0])
    {'wide': {'score': tensor(4.), 'picp': tensor(1.), 'mpiw': tensor(4.)}}
    """
    report = {}
    for name, bounds in predictions.items():
        if "lower" not in bounds or "upper" not in bounds:
            raise ValueError(
                f'predictions[{name!r}] has the keys {list(bounds)}; pass "lower" and "upper"'
            )
        full = interval_score(bounds["lower"], bounds["upper"], y_true, alpha, "full")
        report[name] = {
            "score": full["score"],
            "picp": full["mean_coverage"],
            "mpiw": full["mean_width"],
        }
    return report


def sharpness(intervals: Array) -> float:
    """Return the mean width of `intervals`, whose shape is ``[..., 2]`` or else ``[2, ...]``.

    Examples
    --------
    >>> sharpness([[0.0, 1.0], [2.0, 5.0], [1.0, 3.0]])
    2.0
    """
    (intervals,) = read_operands(intervals=intervals).values()
    if intervals.shape[-1:] == (2,):
        return compute_mean(compute_checked_widths(intervals[..., 0], intervals[..., 1]))
    expected_shape = "the lower and upper bounds along a last or first axis of length 2"
    check_shape(intervals, "intervals", intervals.shape[:1] == (2,), expected_shape)
    return compute_mean(compute_checked_widths(intervals[0], intervals[1]))


def paired_bootstrap_ci(
    a: Array, b: Array, *, n_boot: int = 2000, alpha: float = 0.32, seed: Rng = None
) -> tuple[float, float, float]:
    """Return the mean of ``a - b``, and the bounds of its percentile bootstrap interval.

    Parameters
    ----------
    a, b
        Finite scores of the same independent cases. Both are flattened.
    n_boot
        The number of resamples.
    alpha
        The mass outside the interval. The default is a 68% interval; pass 0.05 for 95%.
    seed
        For `numpy.random.default_rng`. With None, the interval differs between calls.

    Examples
    --------
    >>> paired_bootstrap_ci([3.0, 5.0], [1.0, 1.0], seed=0)
    (3.0, 2.0, 4.0)
    """
    replicate_count = inputs.as_positive_integer(n_boot, "n_boot")
    check_alpha(alpha)
    a, b = inputs.align_by_label({"a": a, "b": b}).values()
    a, b = inputs.as_float64_array(a, "a"), inputs.as_float64_array(b, "b")
    inputs.check_not_empty(a, "a")
    check_shape(b, "b", a.size == b.size, f"{a.size} values, one for each in a")
    inputs.check_finite({"a": a, "b": b})
    differences, rng = a.ravel() - b.ravel(), np.random.default_rng(seed)
    return bootstrap_mean(differences, level=1 - alpha, replicate_count=replicate_count, rng=rng)
