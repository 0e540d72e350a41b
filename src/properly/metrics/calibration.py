"""torchregress's calibration errors and its probability integral transform (PIT) statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from properly.arrays.libraries import Array, get_namespace, stop_gradient
from properly.arrays.operands import get_score_dtype
from properly.calibration import proportions
from properly.calibration.uniformity import compute_chi2, cvm_statistic, ks_statistic, pit_histogram
from properly.metrics import forecasts, inputs
from properly.metrics.inputs import align_shapes, check_elements, check_shape, read_operands
from properly.metrics.intervals import compute_widths
from properly.metrics.outputs import compute_mean, to_numpy_or_float, to_tensor, try_import_torch

QUANTILE_KEYS = (
    "mean_absolute_calibration_error",
    "root_mean_squared_calibration_error",
    "maximum_calibration_error",
)
MARGINAL_KEYS = (
    "marginal_calibration_error",
    "root_mean_squared_mce",
    "maximum_marginal_calibration_error",
)


def count_covered_targets(
    y_pred_quantiles: inputs.QuantileDict, y_true: Array
) -> tuple[Array, int, list[float], object]:
    """Return the count of targets <= each quantile, ``y_true.size``, the levels and score dtype."""
    levels, values, y_true = forecasts.read_quantiles(y_pred_quantiles, y_true, min_level_count=1)
    inputs.check_not_nan({"y_true": y_true, **values})
    dtype = get_score_dtype(get_namespace(y_true), (y_true, *values.values()))
    counts = proportions.count_covered_cases(values.values(), y_true)
    return counts, math.prod(y_true.shape), levels, dtype


def read_marginal_operands(y_pred_samples: Array, y_true: Array) -> tuple[Array, Array]:
    """Return the draws and targets detached from autograd, after checking that they are finite."""
    arrays = read_operands(y_pred_samples=y_pred_samples, y_true=y_true)
    draws, y_true = arrays.values()
    check_shape(draws, "y_pred_samples", draws.ndim > 1, "shape (S, N, ...), with the draws first")
    inputs.check_finite(arrays)
    return stop_gradient(draws), stop_gradient(y_true)


def compute_pooled_errors(
    draws: Array, y_true: Array, n_bins: int
) -> tuple[proportions.CalibrationErrors, Array]:
    """Return the errors between the empirical CDFs of `y_true` and `draws`, and the bin edges."""
    inputs.check_not_empty(y_true, "y_true")
    inputs.check_not_empty(draws, "y_pred_samples")
    low = min(float(draws.min()), float(y_true.min()))
    high = max(float(draws.max()), float(y_true.max()))
    dtype = get_score_dtype(get_namespace(draws), (draws, y_true))
    bin_count = inputs.as_positive_integer(n_bins, "n_bins")
    edges = proportions.build_bin_edges(low, high, bin_count, dtype, draws)
    return proportions.compute_marginal_errors(y_true, draws, edges), edges


def _build_error_dict(keys: tuple[str, ...], errors: tuple[Array, ...]) -> dict[str, Array]:
    return {key: float(value) for key, value in zip(keys, errors, strict=False)}


def _convert_diagnostics(
    arrays: dict[str, Array], dtype: object, y_true: Array, as_numpy: bool
) -> dict[str, Array]:
    convert = to_numpy_or_float if as_numpy or isinstance(y_true, np.ndarray) else to_tensor
    return {
        key: convert(get_namespace(array).astype(array, dtype)) for key, array in arrays.items()
    }


def expected_calibration_error(
    y_pred_quantiles: inputs.QuantileDict,
    y_true: Array,
    return_diagnostics: bool = False,
    as_numpy: bool = False,
) -> dict[str, Any]:
    """Compare the fraction of targets at or below each quantile with its level.

    Parameters
    ----------
    y_pred_quantiles, y_true
        ``{level: array like y_true}``, and the targets. NaN raises a ValueError.
    return_diagnostics
        Add ``bin_errors``, ``expected_proportions`` and ``actual_proportions``, sorted by level.
    as_numpy
        Return the diagnostics as NumPy arrays, not tensors. Implied if `y_true` is an ndarray.

    Returns
    -------
    dict
        ``mean_absolute_calibration_error``, ``root_mean_squared_calibration_error`` and
        ``maximum_calibration_error``.

    Examples
    --------
    >>> expected_calibration_error({0.25: [1.0, 1.0]}, [0.0, 2.0])["maximum_calibration_error"]
    0.25
    """
    counts, total, levels, dtype = count_covered_targets(y_pred_quantiles, y_true)
    if not total:
        raise ValueError("y_true is empty; pass some values")
    errors = proportions.compute_quantile_errors(counts, total, levels)
    result = _build_error_dict(QUANTILE_KEYS, errors)
    if return_diagnostics:
        arrays = {
            "bin_errors": errors.absolute,
            "expected_proportions": errors.expected,
            "actual_proportions": errors.actual,
        }
        result |= _convert_diagnostics(arrays, dtype, y_true, as_numpy)
    return result


def marginal_calibration_error(
    y_pred_samples: Array,
    y_true: Array,
    n_bins: int = 20,
    return_diagnostics: bool = False,
    as_numpy: bool = False,
) -> dict[str, Any]:
    """Compare the CDF of all draws, pooled, with the CDF of all targets.

    Parameters
    ----------
    y_pred_samples, y_true
        S finite draws for N rows, in shape ``[S, N, ...]``, and finite targets.
    n_bins
        The number of equal bins over the range of all values. CDFs are compared at the upper edges.
    return_diagnostics
        Add ``bin_centers``, ``observed_cdf``, ``predicted_cdf`` and ``abs_errors``.
    as_numpy
        As in `expected_calibration_error`.

    Returns
    -------
    dict
        ``marginal_calibration_error``, ``root_mean_squared_mce`` and
        ``maximum_marginal_calibration_error``.

    Examples
    --------
    >>> marginal_calibration_error([[0.0, 1.0]], [0.0, 4.0], 2)["marginal_calibration_error"]
    0.25
    """
    errors, edges = compute_pooled_errors(*read_marginal_operands(y_pred_samples, y_true), n_bins)
    result = _build_error_dict(MARGINAL_KEYS, errors)
    if return_diagnostics:
        arrays = {
            "bin_centers": edges[:-1] / 2 + edges[1:] / 2,
            "observed_cdf": errors.actual,
            "predicted_cdf": errors.expected,
            "abs_errors": errors.absolute,
        }
        result |= _convert_diagnostics(arrays, edges.dtype, y_true, as_numpy)
    return result


def calibration_score(
    y_true: Array,
    pred_mean: Array,
    pred_std: Array,
    n_levels: int = 19,
    as_numpy: bool = False,  # noqa: ARG001
) -> dict[str, float]:
    """Return the errors of `expected_calibration_error` for normal forecasts.

    Parameters
    ----------
    y_true, pred_mean, pred_std
        Arrays that broadcast to the shape of one of them. NaN raises a ValueError.
    n_levels
        How many evenly spaced levels from 0.05 to 0.95 to check.
    as_numpy
        Has no effect, since every result is a float.

    Examples
    --------
    >>> round(calibration_score([-1.0, 1.0], 0.0, 1.0, 3)["maximum_calibration_error"], 4)
    0.05
    """
    arrays = read_operands(y_true=y_true, pred_mean=pred_mean, pred_std=pred_std)
    y_true, mean, std = map(stop_gradient, align_shapes(arrays))
    inputs.check_not_empty(y_true, "y_true")
    inputs.check_not_nan(arrays)
    forecast = forecasts.build_normal(mean, std, "pred_std")
    levels = np.linspace(0.05, 0.95, inputs.as_positive_integer(n_levels, "n_levels")).tolist()
    counts = proportions.count_covered_cases(map(forecast.quantile, levels), y_true)
    errors = proportions.compute_quantile_errors(counts, math.prod(y_true.shape), levels)
    return _build_error_dict(QUANTILE_KEYS, errors)


def bias(y_pred: Array, y_true: Array, as_numpy: bool = False) -> float:  # noqa: ARG001
    """Return the mean of ``y_pred - y_true`` as a float. `as_numpy` has no effect.

    Examples
    --------
    >>> bias([1.0, 4.0], [2.0, 2.0])
    0.5
    """
    return compute_mean(compute_widths(*align_shapes(read_operands(y_true=y_true, y_pred=y_pred))))


def calibration_metrics_report(
    dist_or_samples: object,
    y_true: Array,
    y_pred_quantiles: inputs.QuantileDict | None = None,
    n_bins: int = 20,
    n_samples: int = 100,
) -> dict[str, float]:
    """Return `expected_calibration_error` and `marginal_calibration_error`, merged in one dict.

    Parameters
    ----------
    dist_or_samples
        Draws, or a distribution (as in `distribution_metrics_report`) that is sampled with a fixed
        seed. If None, the keys of `marginal_calibration_error` are omitted.
    y_true
        The targets.
    y_pred_quantiles
        ``{level: array like y_true}``. None omits the keys of `expected_calibration_error`.
    n_bins, n_samples
        The number of histogram bins, and the number of draws per target from a distribution.
    """
    report: dict[str, float] = {}
    if y_pred_quantiles is not None:
        report |= expected_calibration_error(y_pred_quantiles, y_true)
    if forecasts.is_distribution(dist_or_samples):
        dist, y_true = forecasts.read_distribution(dist_or_samples, y_true, "dist_or_samples")
        count = inputs.as_positive_integer(n_samples, "n_samples")
        dist_or_samples = dist.sample(count, forecasts.create_default_generator())
    if dist_or_samples is not None:
        report |= marginal_calibration_error(dist_or_samples, y_true, n_bins)
    return report


def compute_floored_chi2(counts: Array, pit: Array) -> Array:
    """Return ``sum((counts - e)**2) / max(e, 1)``, where ``e = pit.size / len(counts)``."""
    xp = get_namespace(counts)
    statistic = compute_chi2(counts) * min(math.prod(pit.shape) / len(counts), 1)
    return xp.astype(xp.asarray(statistic), get_score_dtype(xp, [pit]))


def _check_unit_interval(pit: Array, name: str) -> None:
    inputs.check_not_empty(pit, name)
    if not (pit.min() >= 0 and pit.max() <= 1):
        check_elements(~((pit >= 0) & (pit <= 1)), pit, name, "a PIT value must lie from 0 to 1")


def probability_integral_transform(
    cdf_fn: Callable[[Array], Array],
    y_true: Array,
    n_bins: int = 10,
    return_histogram: bool = False,
    as_numpy: bool = False,
) -> Any:
    """Return ``cdf_fn(y_true)``, which is uniform from 0 to 1 for a calibrated forecast.

    Parameters
    ----------
    cdf_fn
        Takes the targets as a tensor, or as a NumPy array where PyTorch is not installed.
    y_true
        The targets.
    n_bins
        The number of equal bins of the histogram.
    return_histogram
        Return a dict: ``pit_values``, ``histogram_counts``, ``bin_edges``, ``uniformity_chi2`` and
        ``uniformity_ks``. Values that are NaN or outside [0, 1] then raise a ValueError.
    as_numpy
        Return NumPy arrays and floats instead of tensors. Implied if `y_true` is an ndarray.

    Examples
    --------
    >>> probability_integral_transform(lambda y: y / 4, np.array([1.0, 3.0]))
    array([0.25, 0.75])
    """
    convert = to_numpy_or_float if as_numpy or isinstance(y_true, np.ndarray) else to_tensor
    (targets,) = read_operands(y_true=y_true).values()
    name = "cdf_fn(y_true)"
    cdf_values = cdf_fn(to_tensor(targets) if try_import_torch() else targets)
    pit = read_operands(**{name: cdf_values})[name]
    size = math.prod(targets.shape)
    is_vector = size > 1 and inputs.squeeze_shape(targets.shape) == (size,)
    if is_vector and inputs.squeeze_shape(pit.shape) == (size, size):
        raise ValueError(
            f"{name} has shape {tuple(pit.shape)}, which pairs every target with every forecast; "
            f"y_true has shape {tuple(targets.shape)}, so give the forecast that shape"
        )
    if not return_histogram:
        return convert(pit)
    values, xp = stop_gradient(pit), get_namespace(pit)
    _check_unit_interval(values, name)
    counts = pit_histogram(values, bins=inputs.as_positive_integer(n_bins, "n_bins"))
    dtype = get_score_dtype(xp, [values])
    result = {
        "pit_values": pit,
        "histogram_counts": xp.astype(counts, dtype),
        "bin_edges": proportions.build_bin_edges(0.0, 1.0, len(counts), dtype, values),
        "uniformity_chi2": compute_floored_chi2(counts, values),
        "uniformity_ks": ks_statistic(values),
    }
    return {key: convert(value) for key, value in result.items()}


def kolmogorov_smirnov_uniform_statistic(pit_values: Array) -> Array:
    """Return the Kolmogorov-Smirnov distance of `pit_values` from uniformity, as a 0-d tensor.

    Parameters
    ----------
    pit_values
        One or more values in any shape. They are clipped to [0, 1], and a NaN makes the result NaN.

    Examples
    --------
    >>> kolmogorov_smirnov_uniform_statistic([0.125, 0.25, 0.5, 0.5])
    tensor(0.5000)
    """
    (values,) = read_operands(pit_values=pit_values).values()
    inputs.check_not_empty(values, "pit_values")
    return to_tensor(ks_statistic(values.clip(0, 1)))


def pit_cvm(pit: Array, *, normalized: bool = False) -> float:
    """Return the integrated squared distance between the empirical CDF of `pit` and a uniform CDF.

    Parameters
    ----------
    pit
        1-D values from 0 to 1.
    normalized
        Multiply by ``6 * len(pit)``, so that a calibrated forecast averages 1.

    Examples
    --------
    >>> round(pit_cvm([0.25, 0.75], normalized=True), 4)
    0.25
    """
    values = inputs.as_float64_array(pit, "pit")
    check_shape(values, "pit", values.ndim == 1, "a 1-D array")
    _check_unit_interval(values, "pit")
    statistic = float(cvm_statistic(values))
    return 6 * statistic if normalized else statistic / len(values)
