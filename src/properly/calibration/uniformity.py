"""Tests of whether probability integral transform (PIT) values are uniform on [0, 1]."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from properly.arrays.host import as_host_view, to_float
from properly.arrays.libraries import Array, get_device, get_namespace, is_on_host
from properly.arrays.operands import as_array, get_float_bits, get_score_dtype, get_widest_float
from properly.arrays.shapes import split_into_chunks
from properly.arrays.validation import (
    NanPolicy,
    check_nan_policy,
    check_no_missing_values,
    warn_omitted_cases,
)
from properly.calibration.proportions import build_bin_edges, count_values_below
from properly.calibration.ranks import Floats
from properly.engines.cpu.threads import get_num_threads, run_tasks
from properly.engines.policy import JIT_MIN_ELEMENTS
from properly.engines.primitives.histogram import compute_bin_statistics
from properly.forecasts import labelled
from properly.forecasts.labelled import Dims, check_has_cases, is_labelled

_CHUNK_ELEMENTS, _MAX_BIN_COUNT = 1 << 16, 1 << 16
_EXCLUSION_REASON = "their PIT is missing"


def ks_statistic(pit: Array, *, keep: Dims = None, nan_policy: NanPolicy = None) -> Array:
    r"""Return the Kolmogorov-Smirnov distance :math:`\sup_u |F_n(u) - u|` of PIT values.

    :math:`F_n` is the empirical CDF of the n values. For independent cases of a calibrated
    forecast, the distance exceeds about :math:`1.36 / \sqrt{n}` with probability 0.05.

    Parameters
    ----------
    pit
        Values from 0 to 1 in any shape, such as those of `pit` or `hpd_level`. All are pooled.
    keep
        For xarray objects, the dimensions to keep in the result. All others are reduced.
    nan_policy
        ``"propagate"`` gives NaN if any value is missing. ``"omit"`` drops missing values, with a
        `LeftOutWarning`. ``"raise"`` raises an error. The default is ``"omit"`` for xarray objects,
        and ``"propagate"`` for other input.

    Returns
    -------
    array
        One number, with the array library and float dtype of `pit`.

    Examples
    --------
    >>> print(pr.ks_statistic([0.125, 0.25, 0.5, 0.5]))
    0.5
    """
    if is_labelled(pit):
        return _reduce_labelled_pit(ks_statistic, pit, keep, nan_policy)
    sample = _PitSample(pit, nan_policy, keep)
    offsets, count = sample.compute_ecdf_offsets(extremes_only=True)
    xp = get_namespace(offsets)
    return sample.convert_result(xp.maximum(xp.max(offsets), -xp.min(offsets)) + 0.5 / count)


def cvm_statistic(pit: Array, *, keep: Dims = None, nan_policy: NanPolicy = None) -> Array:
    r"""Return the Cramér-von Mises statistic :math:`n \int_0^1 (F_n(u) - u)^2 du` of PIT values.

    For independent cases of a calibrated forecast, the statistic has mean 1/6 and exceeds 0.461
    with probability 0.05. It equals the statistic of `scipy.stats.cramervonmises`.

    Parameters
    ----------
    pit, keep, nan_policy
        As in `ks_statistic`.

    Examples
    --------
    >>> print(pr.cvm_statistic([0.25, 0.75]).round(4))
    0.0417
    """
    if is_labelled(pit):
        return _reduce_labelled_pit(cvm_statistic, pit, keep, nan_policy)
    sample = _PitSample(pit, nan_policy, keep)
    offsets, count = sample.compute_ecdf_offsets()
    return sample.convert_result(offsets @ offsets + 1 / (12 * count))


def chi2_statistic(
    pit: Array, *, bins: int = 10, keep: Dims = None, nan_policy: NanPolicy = None
) -> Array:
    """Return Pearson's chi-squared statistic of the `pit_histogram` against equal counts.

    For independent cases of a calibrated forecast it has ``bins - 1`` degrees of freedom.

    Parameters
    ----------
    pit, bins, keep, nan_policy
        As in `pit_histogram`.

    Examples
    --------
    >>> print(pr.chi2_statistic([0.1, 0.2, 0.3, 0.9], bins=2))
    1.0
    """
    if is_labelled(pit):
        return _reduce_labelled_pit(chi2_statistic, pit, keep, nan_policy, bins=bins)
    sample = _PitSample(pit, nan_policy, keep)
    return sample.convert_result(compute_chi2(sample.count_bins(bins)))


def pit_histogram(
    pit: Array, *, bins: int = 10, keep: Dims = None, nan_policy: NanPolicy = None
) -> Array:
    """Return the number of PIT values in each of `bins` equal-width bins from 0 to 1.

    Too narrow forecasts give a U shape, too wide ones a central peak, and biased ones a slope.

    Parameters
    ----------
    pit, keep, nan_policy
        As in `ks_statistic`.
    bins
        The number of bins. Each includes its lower edge, and the last includes 1.

    Returns
    -------
    array
        The counts, in the widest float dtype of the array library of `pit`, so that they are exact.

    Examples
    --------
    >>> pr.pit_histogram([0.0, 0.25, 0.3, 1.0], bins=4)
    array([1., 2., 0., 1.])
    """
    if is_labelled(pit):
        return _reduce_labelled_pit(pit_histogram, pit, keep, nan_policy, bins=bins)
    sample = _PitSample(pit, nan_policy, keep)
    return sample.convert_result(sample.count_bins(bins), use_input_dtype=False)


def _reduce_labelled_pit(
    function: Callable[..., Array], pit: Array, keep: Dims, nan_policy: NanPolicy, **options: int
) -> Array:
    """Apply `function`, such as `ks_statistic`, to an xarray `pit`, reducing all but `keep`."""
    from properly.labelled.reductions import compute_histogram, compute_statistic

    check_has_cases(pit, "pit")
    nan_policy = labelled.resolve_nan_policy(nan_policy, pit)
    reduce = functools.partial(function, **options, nan_policy=nan_policy)
    if function is not pit_histogram:
        return compute_statistic(reduce, pit, keep, function.__name__)
    # Call `reduce` on a dummy value, to validate `options["bins"]` before it is used.
    midpoints = (np.arange(len(reduce([0.0]))) + 0.5) / options["bins"]
    reason = _EXCLUSION_REASON if nan_policy == "omit" else None
    strict = nan_policy == "raise"
    return compute_histogram(reduce, [pit], keep, ("pit", midpoints), reason, strict=strict)


def compute_chi2(counts: Array) -> Array:
    """Return Pearson's chi-squared of 1-D `counts` against equal counts, or NaN if all are 0."""
    xp = get_namespace(counts)
    expected = xp.mean(counts)
    return xp.sum((counts - expected) ** 2) / xp.where(expected > 0, expected, xp.nan)


class _PitSample:
    """Validated probability integral transform values. CPU arrays use NumPy, which sorts faster."""

    def __init__(self, pit: Array, nan_policy: NanPolicy, keep: Dims) -> None:
        labelled.check_no_dims(keep, "keep")
        check_nan_policy(nan_policy)
        self.pit = pit = as_array(pit, "pit")
        get_float_bits(pit, "pit")
        check_has_cases(pit, "pit")
        if is_on_host(pit):
            view = as_host_view(pit)
            values = to_float(view, np.dtype(get_score_dtype(np, [view])))
            self.values, self.is_valid = _validate_numpy_pit(values, nan_policy)
            if not getattr(pit, "requires_grad", False):
                return
        xp = get_namespace(pit)
        self.values = values = xp.astype(xp.reshape(pit, (-1,)), get_score_dtype(xp, [pit]))
        missing = xp.isnan(values)
        if nan_policy == "raise":
            check_no_missing_values(values, {"pit": pit})
        # Raising an error would synchronise a GPU or break tracing, so record `is_valid` instead.
        # The statistic is NaN if it is false.
        is_undefined = xp.all(missing) if nan_policy == "omit" else xp.any(missing)
        self.is_valid = ~(is_undefined | xp.any((values < 0) | (values > 1)))

    def compute_ecdf_offsets(self, *, extremes_only: bool = False) -> tuple[Array, Array]:
        """Return u_i - (i + 0.5) / n for the sorted values u_0, ..., u_{n-1}, and n.

        With `extremes_only`, offsets that cannot have the largest magnitude may be omitted.
        """
        values, xp = self.values, get_namespace(self.values)
        size = math.prod(values.shape)
        if xp is np:
            should_filter = extremes_only and size > JIT_MIN_ELEMENTS
            if should_filter and (candidates := _find_ks_candidates(values)):
                return candidates[0] - (candidates[1] + 0.5) / size, size
            midpoints = np.arange(0.5, size)
            midpoints /= size
            return np.subtract(np.sort(values, None), midpoints, out=midpoints), size
        dtype = get_widest_float(xp, values)
        midpoints = xp.arange(0.5, size, dtype=dtype, device=get_device(values))
        missing = xp.isnan(values)
        count = xp.sum(xp.astype(~missing, dtype))
        ordered = xp.astype(xp.sort(xp.where(missing, 2.0, values)), dtype)
        return xp.where(midpoints < count, ordered - midpoints / count, 0.0), count

    def count_bins(self, bins: int) -> Array:
        """Count `self.values` in `bins` equal bins on [0, 1], in the widest float dtype."""
        if isinstance(bins, bool) or not hasattr(bins, "__index__") or bins < 1:
            raise ValueError(f"bins must be a whole number of at least 1; got {bins!r}")
        values, xp = self.values, get_namespace(self.values)
        edges = build_bin_edges(0.0, 1.0, operator.index(bins), values.dtype, values)
        below = count_values_below(values, xp.concat([edges[:-1], edges[-1:] + 1]))
        return xp.astype(below[1:] - below[:-1], get_widest_float(xp, values))

    def convert_result(self, result: Array, *, use_input_dtype: bool = True) -> Array:
        """Return `result` in the array library of `self.pit`, or NaN unless `self.is_valid`."""
        pit, xp = self.pit, get_namespace(self.pit)
        dtype = get_score_dtype(xp, [pit]) if use_input_dtype else get_widest_float(xp, pit)
        result = get_namespace(self.values).where(self.is_valid, result, math.nan)
        if isinstance(self.values, np.ndarray):
            result = xp.asarray(result.astype(float), dtype=dtype, device=get_device(pit))
        return result[()] if xp is np else xp.astype(result, dtype)


def _validate_numpy_pit(values: Array, nan_policy: NanPolicy) -> tuple[Array, bool]:
    """Check that `values` are in [0, 1], apply `nan_policy`, and return (1-D values, is_valid).

    `is_valid` is False if a NaN must propagate to the result, or if all `values` are NaN.
    """
    # `ravel` may copy, but that is faster than `min` and `max` of a strided array.
    flat = values.ravel("K")
    if flat.min() >= 0 and flat.max() <= 1:
        return flat, True
    if (outside := values[(values < 0) | (values > 1)]).size:
        raise ValueError(f"pit must lie from 0 to 1, but one is {outside[0]}; pass CDF values")
    if nan_policy == "raise":
        check_no_missing_values(values, {"pit": values})
    if nan_policy == "omit":
        present = values[~np.isnan(values)]
        warn_omitted_cases(values.size - present.size, values.size, _EXCLUSION_REASON)
        if present.size:
            return present, True
    return np.zeros(1, values.dtype), False


def _find_ks_candidates(values: Floats) -> tuple[Floats, Floats] | None:
    """Return the `values` at which the Kolmogorov-Smirnov distance may peak, and their ranks.

    The minimum, maximum and count of each histogram bin bound the distance within that bin, so
    usually only a few bins need sorting. Return None if over half of the bins need sorting, or if
    `compute_bin_statistics` returns None.
    """
    values, size = values.ravel("K"), values.size
    # The Kolmogorov-Smirnov distance is rarely below 0.5 / sqrt(size), so use bins several times
    # narrower than that.
    bins = min(1 << (8 * math.isqrt(size)).bit_length(), _MAX_BIN_COUNT)
    if (statistics := compute_bin_statistics(values, bins)) is None:
        return None
    [occupied] = np.nonzero(statistics[0])
    counts, lows, highs = (array[occupied] for array in statistics)
    stops = np.cumsum(counts)
    first, last = (stops - counts + 0.5) / size, (stops - 0.5) / size
    lower_bound = max(abs(lows - first).max(), abs(highs - last).max())
    needs_sort = (lows < highs) & (np.maximum(highs - first, last - lows) > lower_bound)
    if 2 * np.count_nonzero(needs_sort) > bins:
        return None
    # Do not select values equal to their bin's minimum, since NumPy sorts many ties slowly.
    thresholds = np.full(bins + 1, np.inf, values.dtype)
    thresholds[occupied[needs_sort]] = lows[needs_sort]
    selected = np.sort(_select_values_above(values, thresholds)) if needs_sort.any() else values[:0]
    selected_counts = np.diff(selected.searchsorted(highs, "right"), prepend=0)
    offsets = np.repeat(stops - np.cumsum(selected_counts), selected_counts)
    last_low = np.where(needs_sort, stops - selected_counts - 1, stops - counts)
    ranks = [stops - counts, last_low, stops - 1, np.arange(len(selected)) + offsets]
    return np.concatenate([lows, lows, highs, selected]), np.concatenate(ranks)


def _select_values_above(values: Floats, thresholds: Floats) -> Floats:
    """Return each of `values` that exceeds `thresholds[int(value * (len(thresholds) - 1))]`."""
    bins, chunks = len(thresholds) - 1, split_into_chunks(values.shape, _CHUNK_ELEMENTS)
    [selected_bins] = np.nonzero(thresholds < np.inf)
    low, high = selected_bins[0] / bins, (selected_bins[-1] + 1) / bins

    def filter_chunk(index: int) -> Floats:
        chunk = values[chunks[index]]
        if 8 * (high - low) < 1:
            chunk = chunk[(chunk >= low) & (chunk < high)]
        return chunk[chunk > thresholds.take((chunk * bins).astype(np.intp))]

    parts: list[Floats] = []
    run_tasks(filter_chunk, len(chunks), get_num_threads() if len(chunks) > 4 else 1, parts.append)
    return np.concatenate(parts)
