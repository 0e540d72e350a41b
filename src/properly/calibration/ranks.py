"""Histograms of the rank of each observation among its ensemble's members."""

import functools

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import from_host, to_host
from properly.arrays.libraries import Array
from properly.arrays.validation import NanPolicy, warn_omitted_cases
from properly.engines.ir import Operations, Value
from properly.engines.primitives.histogram import count_bins
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas.ensemble_ranks import RankCounts, count_ranks
from properly.forecasts.labelled import Dims, check_has_cases, get_member_count, is_labelled
from properly.scores.decorator import score_function

type Floats = NDArray[np.floating]

_EXCLUSION_REASON = "they have no observation or no members"
_MAX_KEYED_MEMBERS = 1 << 12  # With fewer members, `_encode_rank` returns exact float32 integers.


def compute_expected_counts(rank_counts: RankCounts, bins: int, *, omit: bool) -> Floats:
    """Return a histogram with `bins` bins of the observations' ranks among ensemble members.

    An observation that is tied with members is divided equally among its possible ranks. If a rank
    is NaN, it is dropped with a warning if `omit`, and otherwise all counts are NaN.
    """
    below, tied, total = (to_host(part).reshape(-1) for part in rank_counts)
    missing = np.isnan(total)
    if missing_count := int(np.count_nonzero(missing)):
        if not omit:
            return np.full(bins, np.nan)
        warn_omitted_cases(missing_count, missing.size, _EXCLUSION_REASON)
        below, tied, total = below[~missing], tied[~missing], total[~missing]
    has_constant_total = total.size and total.min() == total.max() < _MAX_KEYED_MEMBERS
    if has_constant_total and all((n == np.floor(n)).all() for n in (below, tied, total[0])):
        counts = _count_rank_keys(below + tied * (total[0] + 1), int(total[0]), bins)
        assert counts is not None
        return counts
    return _distribute_ranks(below, tied, total, np.ones(len(total)), bins)


def _distribute_ranks(below: Array, tied: Array, total: Array, repeats: Array, bins: int) -> Floats:
    """Return the expected rank histogram, where case i is counted `repeats[i]` times.

    Of a case's `total` members, `below` are less than the observation and `tied` are equal to it.
    Its normalised rank is uniform on [below, below + tied + 1] / (total + 1).
    """
    # A case with `bins - 1` members, no ties and an integer rank falls entirely in bin `below`.
    is_exact = (tied == 0) & (total == bins - 1) & (below == np.floor(below))
    counts = np.bincount(below[is_exact].astype(np.intp), repeats[is_exact], bins).astype(float)
    parts = below, tied, total, repeats
    below, tied, total, repeats = (part[~is_exact].astype(float) for part in parts)
    low, high = (np.minimum(end * bins / (total + 1), bins) for end in (below, below + tied + 1))
    height = repeats / (high - low)

    def compute_increments(start: Floats) -> Floats:
        """Return per-bin increments whose cumulative sum steps up by `height` at each `start`.

        `start` is in units of bins, so a fractional step is split between two adjacent bins.
        """
        first = start.astype(np.intp)
        carry = (start - first) * height
        size = bins + 2
        return np.bincount(first, height - carry, size) + np.bincount(first + 1, carry, size)

    return _add_increments(counts, compute_increments(low) - compute_increments(high))


def _add_increments(counts: Floats, increments: Floats) -> Floats:
    # Round, so that the floating-point error of the cumulative sum leaves empty bins at 0.
    counts += np.maximum(np.cumsum(increments[: len(counts)]).round(10), 0)
    return counts


def _encode_rank(ops: Operations, **operands: Value) -> Value:
    """Return the numbers of members `below` and `tied` with the observation, as one integer."""
    below, tied, total = count_ranks(ops, **operands)
    return below + tied * (total + 1)


def _count_rank_keys(keys: Floats, member_count: int, bins: int) -> Floats | None:
    """Return the rank histogram for `keys`, or None if a key is NaN.

    Each key is `below + tied * (member_count + 1)`, from the numbers of members below and equal to
    an observation. Equal keys are first counted in `table`, so that each distinct key is
    distributed over the bins only once. Keys too large for `table` are distributed individually.
    """
    base = member_count + 1
    table = count_bins(keys, base * base if base * base <= keys.size else base)
    if bins == base and table[:bins].sum() == keys.size:
        return table[:bins].astype(float)
    overflow_keys = keys[~(keys < len(table) - 1)] if table[-1] else np.empty(0)
    if np.isnan(overflow_keys).any():
        return None
    [unique_keys] = np.nonzero(table[:-1])
    tied, below = np.divmod(np.concatenate([unique_keys, overflow_keys.astype(np.intp)]), base)
    repeats = np.concatenate([table[unique_keys], np.ones(len(overflow_keys))])
    if bins != base:
        return _distribute_ranks(below, tied, np.full(len(tied), member_count), repeats, bins)
    heights = np.where(tied > 0, repeats / (tied + 1), 0)
    stop = below + tied + 1
    increments = np.bincount(below, heights, bins + 1) - np.bincount(stop, heights, bins + 1)
    return _add_increments(table[:bins].astype(float), increments)


@score_function(forecast_type=Ensemble, public_name="rank_histogram", lower_is_better=False)
def _count_ranks(forecast: Ensemble, observed: Array, *, nan_policy: NanPolicy) -> RankCounts:
    return forecast.count_ranks(observed, nan_policy == "omit")


def _compute_chunk_histogram(bins: int, *rank_counts: Array) -> Floats:
    return compute_expected_counts(RankCounts(*rank_counts), bins, omit=False)


@score_function(forecast_type=Ensemble, reduces_cases=True, lower_is_better=False)
def rank_histogram(
    forecast: Ensemble, observed: Array, *, keep: Dims = None, nan_policy: NanPolicy = None
) -> Array:
    """Return how many observations have each rank among the m members, in m + 1 counts.

    The histogram is flat for a calibrated ensemble, U-shaped for a narrow one and sloped for a
    biased one. A case with ties is shared among its possible ranks, so counts may be fractions.

    Parameters
    ----------
    forecast
        An `Ensemble`.
    observed
        As for `crps`.
    keep
        For xarray objects, the dimensions to keep in the result. All others are reduced.
    nan_policy
        ``"propagate"`` makes all counts NaN if any value is missing. ``"omit"`` rescales the rank
        of a case with missing members, and drops a case with no members or no observation, with a
        `LeftOutWarning`. ``"raise"`` raises an error. The default is as for `crps`.

    References
    ----------
    Hamill (2001), https://doi.org/10.1175/1520-0493(2001)129<0550:IORHFV>2.0.CO;2.

    Examples
    --------
    >>> pr.rank_histogram(pr.Ensemble([0, 0, 0, 2]), [0, 5])
    array([0.25, 0.25, 0.25, 0.25, 1.  ])
    """
    member_count = get_member_count(forecast)
    is_unlabelled = isinstance(forecast, Ensemble) and not is_labelled(observed)
    if is_unlabelled and forecast.weights is None and member_count < _MAX_KEYED_MEMBERS:
        keys = forecast.evaluate_rank_formula(_encode_rank, observed, omit=False)
        check_has_cases(keys, "the input")
        if (counts := _count_rank_keys(to_host(keys), member_count, member_count + 1)) is not None:
            return from_host(counts, keys)
    rank_counts = _count_ranks(forecast, observed, nan_policy=nan_policy)
    omit = nan_policy == "omit"
    check_has_cases(rank_counts.total, "the input")
    if is_labelled(rank_counts.total):
        from properly.labelled.reductions import compute_histogram

        labels = np.arange(1, member_count + 2)
        counter = functools.partial(_compute_chunk_histogram, len(labels))
        reason = _EXCLUSION_REASON if omit else None
        return compute_histogram(counter, rank_counts, keep, ("rank", labels), reason)
    counts = compute_expected_counts(rank_counts, member_count + 1, omit=omit)
    return from_host(counts, rank_counts.total)
