"""Hypothesis tests and confidence intervals for mean score differences.

The variance of the mean of an autocorrelated series is estimated from the lowest-frequency
coefficients of its discrete cosine transform (DCT). These are nearly independent and each has the
long-run variance of the series, so the mean divided by their root mean square has a t distribution
(Lazarus, Lewis, Stock and Watson 2018, https://doi.org/10.1080/07350015.2018.1506926).

SciPy is imported inside functions, so that the command-line tool starts faster.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.integer]

MIN_DATE_COUNT = 12
"""The fewest dates for which a t test is run. `get_degrees_of_freedom` gives 2 at this length."""

_ROTATION_COUNT = 9_999
_BOOTSTRAP_CHUNK_ELEMENTS = 1 << 15


class MeanTest(NamedTuple):
    """A confidence interval for a mean, and a two-sided t test of whether it is zero.

    The default values mean that no test was run, because the series is too short or not finite.
    """

    lower: float = math.nan
    upper: float = math.nan
    statistic: float = math.nan
    df: int | None = None
    p_value: float = math.nan


def get_degrees_of_freedom(length: int, *, independent: bool) -> int:
    """Return the degrees of freedom of a t test on `length` values, or 0 if they are too few."""
    if independent:
        return max(length - 1, 0)
    if length < MIN_DATE_COUNT:
        return 0
    # Compute floor(0.4 * length^(2/3)) exactly: in floats, length = 125 would give 9 instead of 10.
    df: int = round(0.4 * length ** (2 / 3))
    return df - 1 if 125 * df**3 > 8 * length**2 else df


def _compute_cosine_coefficients(series: Floats, df: int) -> Floats:
    """Return coefficients 0 to `df` of the orthonormal cosine transform along the last axis."""
    from scipy.fft import dct

    return np.asarray(dct(series, norm="ortho")[..., : df + 1])


def run_mean_test(series: Floats, level: float, *, independent: bool) -> MeanTest:
    """Test whether the 1-D `series` has mean zero, with a confidence interval at `level`.

    If `independent`, this is Student's t test. Otherwise the variance is estimated from the lowest
    frequencies of the discrete cosine transform, which allows for autocorrelation.
    """
    from scipy.special import stdtr, stdtrit

    df = get_degrees_of_freedom(len(series), independent=independent)
    if not df or not np.isfinite(series).all():
        return MeanTest()
    scale = float(abs(series).max()) or 1.0  # Prevents overflow and underflow in the squares.
    series = series / scale
    mean = float(series.mean())
    residuals = series - mean
    if not independent:
        residuals = _compute_cosine_coefficients(residuals, df)[1:]
    standard_error = math.sqrt(residuals @ residuals / df / len(series))
    if standard_error:
        statistic = mean / standard_error
    else:
        statistic = math.copysign(math.inf, mean) if mean else 0.0
    margin = float(stdtrit(df, (1 + level) / 2)) * standard_error
    p_value = 2 * float(stdtr(df, -abs(statistic)))
    return MeanTest((mean - margin) * scale, (mean + margin) * scale, statistic, df, p_value)


def compute_mcs_p_values(series: Floats, df: int, rng: np.random.Generator) -> Floats:
    """Return each model's p-value for the model confidence set (MCS), the set of best models.

    `series` holds finite scores of shape (models, dates). As in Hansen, Lunde and Nason (2011),
    https://doi.org/10.3982/ECTA5771, the worst model is eliminated while the largest pairwise t
    statistic is significant. Their block bootstrap of that statistic rejects too often, so it is
    replaced by a rotation test: for equally good models, the distribution of discrete cosine
    transform coefficients 0 to `df` is invariant under rotation, so coefficient 0 (the mean) is
    compared with projections onto random unit vectors.
    """
    series = series - series[0]
    coefficients = _compute_cosine_coefficients(series / (abs(series).max() or 1.0), df).T
    basis = np.asarray(np.linalg.qr(coefficients, mode="r"))
    # Draw only the components of each random vector that lie in the span of `coefficients`. The
    # orthogonal components affect only its squared norm, to which they add a chi-squared variate.
    in_span = rng.standard_normal((_ROTATION_COUNT, len(basis)))
    squared_norms = (in_span**2).sum(1)
    if orthogonal_ndim := len(coefficients) - len(basis):
        squared_norms += rng.chisquare(orthogonal_ndim, _ROTATION_COUNT)
    projections = (in_span / np.sqrt(squared_norms)[:, None] @ basis).T.copy()

    # The t statistic of two models increases with d[0] / norm(d), where d is the difference of
    # their columns in `coefficients`. `pair_statistics` holds that ratio.
    norms = np.array([np.linalg.norm(basis - column[:, None], axis=0) for column in basis.T])
    norms[norms < 1e-13] = np.inf  # Models with equal scores, up to rounding, get a statistic of 0.
    pair_statistics = (coefficients[0][:, None] - coefficients[0]) / norms
    remaining, eliminated = list(range(len(series))), []
    while len(remaining) > 1:
        max_statistics = pair_statistics[np.ix_(remaining, remaining)].max(1)
        eliminated.append((remaining.pop(int(max_statistics.argmax())), max_statistics.max()))

    # `null_maxima` is the largest pair statistic among `remaining`, for each random rotation.
    # Adding the models back in reverse order of elimination lets it be updated incrementally.
    p_values, null_maxima = np.ones(len(series)), np.zeros(_ROTATION_COUNT)
    for model, statistic in reversed(eliminated):
        for other in remaining:
            null_statistics = abs(projections[model] - projections[other]) / norms[model, other]
            np.maximum(null_maxima, null_statistics, out=null_maxima)
        p_values[model] = (1 + np.count_nonzero(null_maxima >= statistic)) / (1 + _ROTATION_COUNT)
        remaining.append(model)
    order = [model for model, _ in eliminated]
    p_values[order] = np.maximum.accumulate(p_values[order])
    return p_values


def compute_wilcoxon_p_value(differences: Floats) -> float:
    """Return the two-sided p-value of Wilcoxon's signed-rank test, for independent differences.

    This is the normal approximation, corrected for continuity and ties, with zeros dropped.
    """
    # scipy.stats.wilcoxon(correction=True, method="approx") gives the same result, but it doubles
    # the time of `compare` at 100 to 500,000 cases, and importing scipy.stats adds 0.7 s.
    if np.isnan(differences).any():
        return math.nan
    differences = differences[differences != 0]
    # Non-negative floats sort like their bit patterns. Storing each sign in the lowest bit of the
    # key means that one sort gives both ranks and signs, which is faster than argsort.
    keys = np.sort(abs(differences).view(np.uint64) << 1 | (differences > 0))
    if not (count := len(keys)):
        return 1.0
    tie_starts = np.flatnonzero(np.append(True, keys[1:] >> 1 != keys[:-1] >> 1))
    tie_sizes = np.diff(tie_starts, append=count).astype(float)
    positive_rank_sum = np.add.reduceat(keys & 1, tie_starts) @ (tie_starts + (tie_sizes + 1) / 2)
    variance = count * (count + 1) * (2 * count + 1) / 24 - (tie_sizes**3 - tie_sizes).sum() / 48
    excess = max(abs(positive_rank_sum - count * (count + 1) / 4) - 0.5, 0)
    return math.erfc(excess / math.sqrt(2 * variance))


def adjust_p_values(p_values: Floats) -> Floats:
    """Adjust p-values by Holm's method. NaN stays NaN, and does not count as a test."""
    test_count = np.count_nonzero(~np.isnan(p_values))
    order, adjusted = np.argsort(p_values)[:test_count], np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(test_count, 0, -1))
    return adjusted.clip(max=1)


def bootstrap_mean(
    values: Floats, *, level: float, replicate_count: int, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Return the mean of 1-D `values` and the bounds of its percentile bootstrap interval.

    Indices are drawn in chunks to bound memory. Chunking does not change NumPy's random stream, so
    each resample equals ``rng.integers(0, n, size=n)`` for ``n = len(values)``.
    """
    size = len(values)
    chunk_rows = max(1, _BOOTSTRAP_CHUNK_ELEMENTS // size)
    chunk_columns = min(size, _BOOTSTRAP_CHUNK_ELEMENTS)
    sums = np.zeros(replicate_count)
    for first_row in range(0, replicate_count, chunk_rows):
        chunk_sums = sums[first_row : first_row + chunk_rows]
        for start in range(0, size, chunk_columns):
            indices = rng.integers(0, size, (len(chunk_sums), min(chunk_columns, size - start)))
            chunk_sums += values.take(indices).sum(axis=1)
    lower, upper = np.quantile(sums / size, [(1 - level) / 2, (1 + level) / 2])
    return float(values.mean()), float(lower), float(upper)
