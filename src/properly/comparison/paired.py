"""Rank models and test their differences, from a (models, cases) matrix with NaN if missing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from properly import text
from properly.comparison import inference
from properly.comparison.inference import Floats, Integers
from properly.comparison.results import Comparison, Model, Pair

MAX_MODEL_COUNT = 500


def compute_pairwise_sums(scores: Floats) -> tuple[Floats, Floats]:
    """Return (sums, counts) of shape (..., models, models), from `scores` (..., models, cases).

    ``sums[i, j]`` is the sum of model i's scores over the ``counts[i, j]`` cases where the scores
    of models i and j are both not NaN. `sums` and `counts` can be added across chunks of cases.
    """
    scores = np.asarray(scores, float)
    is_present = (~np.isnan(scores)).astype(float)
    partners = is_present.swapaxes(-1, -2)
    # Add infinite scores separately: in the matrix product, inf * 0 would give NaN wherever the
    # other model has no score.
    sums = np.where(np.isfinite(scores), scores, 0) @ partners
    for infinity in np.inf, -np.inf:
        if (mask := scores == infinity).any():
            with np.errstate(invalid="ignore"):
                sums += np.where(mask @ partners > 0, infinity, 0)
    return sums, is_present @ partners


def compute_relative_skill(sums: Floats, counts: Floats) -> Floats:
    """Return, for each model i, the geometric mean of ``sums[i, j] / sums[j, i]`` over all j.

    The arguments come from `compute_pairwise_sums`. The mean includes j = i, and omits pairs that
    share no case. Lower is better. The result is NaN for a model with no cases, or if a ratio has a
    negative or infinite sum. 0 / 0 counts as 1. See Cramer et al. (2022),
    https://doi.org/10.1073/pnas.2113561119.

    Examples
    --------
    >>> scores = np.array([[1.0, 2.0, 9.0], [4.0, 8.0, np.nan]])
    >>> compute_relative_skill(*compute_pairwise_sums(scores))
    array([0.5, 2. ])
    """
    sums, shared = np.asarray(sums, float), np.asarray(counts) > 0
    partner_sums = sums.swapaxes(-1, -2)
    is_defined = (np.minimum(sums, partner_sums) >= 0) & (np.maximum(sums, partner_sums) < np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.where(sums == partner_sums, 0, np.log(sums / partner_sums))
        logs = np.where(is_defined, logs, np.nan)
        return np.asarray(np.exp(np.where(shared, logs, 0).sum(-1) / shared.sum(-1)))


def check_models(names: Sequence[str], baseline: str | None) -> None:
    """Raise a ValueError if the number of models or the `baseline` is invalid."""
    if not 2 <= len(names) <= MAX_MODEL_COUNT:
        raise ValueError(
            f"a comparison takes from 2 to {MAX_MODEL_COUNT} models, but got {len(names):,}: "
            f"{text.format_list(names)}"
        )
    check_baseline(names, baseline)


def check_baseline(names: Sequence[str], baseline: str | None) -> None:
    """Raise a ValueError unless `baseline` is None or in `names`."""
    if baseline is not None and baseline not in names:
        raise ValueError(
            f"the baseline {baseline!r} is not among the models {text.format_list(names)}"
        )


def _average_by_date(scores: Floats, dates: Integers | None) -> Floats:
    """Return the mean score of each date that has cases, or `scores` itself if `dates` is None."""
    if dates is None:
        return scores
    counts = np.bincount(dates)
    return np.bincount(dates, scores)[counts > 0] / counts[counts > 0]


def _compare_pair(
    names: tuple[str, str], first: Floats, second: Floats, dates: Integers | None, level: float
) -> Pair:
    if not (shared := ~(np.isnan(first) | np.isnan(second))).all():
        first, second = first[shared], second[shared]
        dates = None if dates is None else dates[shared]
    differences = first - second
    series, reference = _average_by_date(differences, dates), _average_by_date(second, dates)
    test = inference.run_mean_test(series, level, independent=dates is None)
    skill = -series.sum() / reference.sum() if reference.sum() > 0 else math.nan
    return Pair(
        *names,
        n=len(differences),
        dates=None if dates is None else len(series),
        difference=float(series.sum() / np.float64(len(series))),
        skill=float(skill) + 0.0,  # Turns -0.0 into 0.0.
        p_holm=math.nan,
        p_wilcoxon=inference.compute_wilcoxon_p_value(differences) if test.df else math.nan,
        **test._asdict(),
    )


def _compute_confidence_set(
    scores: Floats, dates: Integers | None, level: float, rng: np.random.Generator
) -> tuple[Floats, str]:
    """Return each model's p-value for being among the best, and a sentence for the report.

    Only the columns of `scores` without NaN are used. The sentence states their number, or why the
    p-values are NaN.
    """
    shared = ~np.isnan(scores).any(0)
    dates = None if dates is None else dates[shared]
    series = np.array([_average_by_date(row[shared], dates) for row in scores])
    df = inference.get_degrees_of_freedom(series.shape[1], independent=dates is None)
    cases = text.format_count(int(shared.sum()), "case")
    is_finite = np.isfinite(series).all(1)
    if not df or not is_finite.any() or (series == -np.inf).any():
        on_dates = "" if dates is None else f" on {text.format_count(series.shape[1], 'date')}"
        reason = "their scores are infinite" if df else f"they all share only {cases}{on_dates}"
        return np.full(len(scores), np.nan), f"The models have no confidence set: {reason}."
    p_values = np.zeros(len(scores))
    p_values[is_finite] = inference.compute_mcs_p_values(series[is_finite], df, rng)
    note = f"The {100 * level:g}% confidence set rests on the {cases} that all models share."
    return p_values, note


def _describe_assumptions(pairs: list[Pair], level: float) -> list[str]:
    notes = [f"A negative difference favours `model`; lower and upper hold {100 * level:g}%."]
    if pairs[0].dates is None:
        return [*notes, "Cases were taken as independent. If they are not, p-values are too small."]
    notes.append(
        "Intervals, p_value and p_holm rest on the mean difference of each date, and allow for "
        "correlation in time and space. p_wilcoxon does not."
    )
    if untested_count := sum((pair.dates or 0) < inference.MIN_DATE_COUNT for pair in pairs):
        notes.append(
            f"No test for {text.format_count(untested_count, 'pair')} with fewer than "
            f"{inference.MIN_DATE_COUNT} shared dates."
        )
    return notes


@np.errstate(invalid="ignore", divide="ignore")
def compare_scores(
    names: Sequence[str],
    scores: Floats,
    dates: Integers | None,
    *,
    baseline: str | None,
    level: float,
    rng: np.random.Generator,
) -> Comparison:
    """Rank and test the models from `scores` of shape (models, cases), with NaN where missing.

    `dates` holds each case's chronological date index from 0, or is None for independent cases.
    """
    sums, counts = compute_pairwise_sums(scores)
    skill, case_counts = compute_relative_skill(sums, counts), counts.diagonal()
    means = sums.diagonal() / case_counts
    sort_keys = (means, skill) if np.isfinite(skill[case_counts > 0]).all() else (means,)
    order = np.lexsort(sort_keys).tolist()
    mcs_p_values, mcs_note = _compute_confidence_set(scores, dates, level, rng)
    models = []
    for i, p_value in zip(order, mcs_p_values[order].tolist(), strict=True):
        is_in_set = None if math.isnan(p_value) else p_value > 1 - level
        summary = int(case_counts[i]), float(means[i]), float(skill[i])
        models.append(Model(names[i], *summary, p_value, is_in_set))
    if baseline is None:
        indices = list(itertools.combinations(order, 2))
    else:
        indices = [(i, names.index(baseline)) for i in order if names[i] != baseline]
    pairs = [
        _compare_pair((names[i], names[j]), scores[i], scores[j], dates, level) for i, j in indices
    ]
    adjusted = inference.adjust_p_values(np.array([pair.p_value for pair in pairs])).tolist()
    pairs = [pair._replace(p_holm=p) for pair, p in zip(pairs, adjusted, strict=True)]
    notes = [*_describe_assumptions(pairs, level), mcs_note]
    if counts.min() < scores.shape[1]:
        notes.append(
            f"Some models lack a score for some of the {scores.shape[1]:,} cases, so the ranking "
            "uses relative skill, and each pair the cases that both have."
        )
    return Comparison(models, pairs, notes)
