"""Testing for each kind of flaw, and saying in words what was found."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, ndtri

from properly.comparison.dates import DateGroups, Estimate
from properly.reports import shapes
from properly.reports.evidence import Evidence, Flat, Form

FALSE_ALARMS = {"bias": 0.0125, "spread": 0.01, "tails": 0.0075, "subgroups": 0.01}
"""The size of each test: 4% in all, which leaves room for correlated dates."""

TRIVIAL = 0.05
"""A smaller shift, in spreads, or change of spread is never a finding."""
_WORTH_A_MENTION = 0.25
_FEWEST_FOR_SPREAD = 10
_WIDEST_FIT, _NARROWEST_MIDDLE = 10, 0.6
_TEMPERATURES = ("k", "kelvin", "degc", "degf", "°c", "°f", "celsius", "deg_c", "degrees_c")


class Finding(NamedTuple):
    """One flaw."""

    kind: str
    """"too high", "too low", "too narrow", "too wide", "heavy tails" or "crossing quantiles"."""
    size: float
    """The shift in spreads; the factor that the spread needs; the excess share in the tails; or
    the share of cases that cross."""
    p_value: float
    established: bool
    """Else it is large, but could be chance, or there are too few dates to tell."""
    text: str
    group: str | None = None
    """The subgroup that has it, if not all cases do."""


def amount(value: float) -> str:
    """Write two significant digits, without an exponent if that is practical."""
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.2g}"
    decimals = 1 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def _typical(errors: Flat, weights: Flat | None, *, by_mean: bool) -> float:
    """Return the mean error of a mean, or else the median error of a median."""
    return float(np.average(errors, weights=weights) if by_mean else np.median(errors))


def bias_of(evidence: Evidence, shift: float, cases: Flat | slice = slice(None)) -> tuple[str, str]:
    """Return the kind and the words of a bias. The outcomes lie `shift` spreads too high."""
    kind, form = "too low" if shift > 0 else "too high", evidence.form
    weights = None if evidence.weights is None else evidence.weights[cases]
    by_mean = bool(form.members or form.categories)
    error = _typical(evidence.diagnosis.error[cases], weights, by_mean=by_mean)
    if "mean_error" in evidence.scores:  # The median of a count, or of rain, hardly ever moves.
        own = _typical(evidence.scores["mean_error"][cases], weights, by_mean=True)
        error = own if math.isfinite(own) else error
    if form.categories == 2:
        gap = f"{amount(100 * abs(error))} points {'below' if error < 0 else 'above'}"
        return kind, f"{kind}: the probability averages {gap} the frequency"
    if form.categories:
        side = "earlier" if shift > 0 else "later"
        return kind, f"{kind}: it favours the {side} categories, by {amount(abs(error))} on average"
    word = (
        ("too cold" if shift > 0 else "too warm")
        if evidence.units.lower() in _TEMPERATURES
        else kind
    )
    spreads = (
        f"{amount(abs(shift))} times its spread"
        if abs(shift) < 3
        else "more than 3 times its spread"
    )
    if not (math.isfinite(error) and error * shift < 0):
        return kind, f"{word}: by about {spreads}"
    return (
        kind,
        f"{word}: by about {amount(abs(error))}{f' {evidence.units}'.rstrip()}, or {spreads}",
    )


def central_levels(evidence: Evidence) -> list[float]:
    """Return the intervals to report: for quantiles, those that they have."""
    levels = np.array(evidence.form.levels)
    if not len(levels):
        return [0.5, 0.9]
    own = [
        round(1 - 2 * t, 7)
        for t in levels
        if 0 < t < 0.5 and np.isclose(levels, 1 - t, 0, 1e-7).any()
    ]
    return (
        sorted({min(own, key=lambda level: abs(level - wanted)) for wanted in (0.5, 0.9)})
        if own
        else []
    )


def spread_of(
    evidence: Evidence, scale: float, cases: Flat | slice = slice(None)
) -> tuple[str, str]:
    """Return the kind and the words of a wrong spread."""
    kind = "too narrow" if scale > 1 else "too wide"
    if evidence.form.categories:
        return kind, f"{kind}: the probabilities are too {'confident' if scale > 1 else 'cautious'}"
    factor = "under 0.1x" if scale < 1 / _WIDEST_FIT else f"about {amount(scale)}x"
    factor = "over 10x" if scale > _WIDEST_FIT else factor
    covered = ""
    for level in central_levels(evidence)[-1:]:
        inside = abs(evidence.diagnosis.pit[cases] - 0.5) <= level / 2
        share = np.average(
            inside, weights=None if evidence.weights is None else evidence.weights[cases]
        )
        covered = f"{100 * level:g}% intervals cover {share:.0%}; "
    return kind, f"{kind}: {covered}{factor} the spread would fix it"


def has_spread(evidence: Evidence) -> bool:
    """Whether the form is fine enough to show a wrong spread."""
    return evidence.form.members != 1 and len(evidence.form.levels) != 1


def blur(evidence: Evidence, cases: Flat | slice = slice(None)) -> float:
    """Return how large an effect ties alone could feign.

    Quantiles do not show where a point mass ends between two levels, so its PIT is not uniform.
    """
    if not evidence.form.levels:
        return 0.0
    tied = np.mean(evidence.diagnosis.error[cases] == 0)
    return float(2 * tied * np.diff([0, *evidence.form.levels, 1]).max())


def smear(evidence: Evidence, shift: float, cases: Flat | slice = slice(None)) -> float:
    """Return how large a change of spread a bias could feign, if a distribution has point masses.

    The PIT is drawn evenly across a mass, so a shift does not slope it there.
    """
    if evidence.form != Form():
        return 0.0
    outcomes = evidence.diagnosis.outcome[cases]
    _, counts = np.unique(outcomes[:: 1 + len(outcomes) // 2000], return_counts=True)
    return float(2 * abs(shift) * (counts.max() - 1) / counts.sum())


def _count_events(evidence: Evidence, dates: DateGroups) -> tuple[float, float]:
    """Return a p-value and a shift from the frequency of an event. The PIT drowns rare ones."""
    diagnosis, cases = evidence.diagnosis, len(evidence.diagnosis.pit)
    seen, stated = (
        min(float(np.average(values.astype(float), weights=evidence.weights)), 1.0)
        for values in (diagnosis.outcome, diagnosis.centre)
    )
    events = round(seen * cases)
    # The t test allows for dependence, but not for the skew of a few events.
    exact = 2 * min(bdtr(events, cases, stated), bdtr(cases - events, cases, 1 - stated))
    p_value = np.maximum(dates.run_mean_test(dates.to_series(diagnosis.error)).p_value, exact)
    low, high = ndtri(np.clip([stated, seen], 0.5 / cases, 1 - 0.5 / cases))
    return float(p_value), float(high - low)


class Checked(NamedTuple):
    """The tests of all cases together."""

    findings: list[Finding]
    p_values: dict[str, float]
    shift: float
    scale: float
    mean_error: Estimate


def check_all(evidence: Evidence, dates: DateGroups) -> Checked:
    """Test for a bias, for a wrong spread given the bias, and for heavy tails given both."""
    form = evidence.form
    series = np.array([dates.to_series(part) for part in shapes.components(evidence.diagnosis.pit)])
    means, swings = series.mean(1), series - series.mean(1, keepdims=True)

    def residual(component: int, fault: Flat) -> Flat:
        """Return a component's series, less what the fault that fits the earlier ones explains."""
        slopes = shapes.slopes(form, fault)[:, :component]
        explained = (
            slopes[component] @ np.linalg.pinv(slopes[:component], 1e-6) @ swings[:component]
        )
        return np.asarray(series[component] - shapes.expected(form, fault)[component] - explained)

    shifted = shapes.fit(form, means, scaled=False)
    cases = len(evidence.diagnosis.pit)
    shows_spread = cases >= _FEWEST_FOR_SPREAD and shapes.shows_spread(form, means)
    fault = shapes.fit(form, means) if shows_spread else shifted
    shift, scale, tails = float(fault[0]), math.exp(fault[1]), residual(2, fault)
    p_values = {
        "bias": dates.run_mean_test(series[0]).p_value,
        "spread": math.nan,
        "tails": math.nan,
    }
    if form.categories == 2:
        p_value, gap = _count_events(evidence, dates)
        shift = gap if p_value < p_values["bias"] else shift
        p_values["bias"] = float(np.minimum(2 * np.minimum(p_value, p_values["bias"]), 1))
        # A biased probability has no spread of its own to judge. The search by centre goes on.
        shows_spread &= not p_values["bias"] < FALSE_ALARMS["bias"]
    if shows_spread:
        p_values["spread"] = dates.run_mean_test(residual(1, shifted)).p_value
    if shows_spread and not form.categories:
        two_sided = dates.run_mean_test(tails).p_value
        p_values["tails"] = two_sided / 2 if tails.mean() > 0 else 1 - two_sided / 2

    findings = []
    outside, excess = means[2] + 2 * shapes.TAIL, float(tails.mean())
    ties = blur(evidence)
    is_heavy = p_values["tails"] < FALSE_ALARMS["tails"] and scale <= _WIDEST_FIT
    is_heavy &= excess > 0.003 + shapes.TAIL * ties
    candidates = [
        ("bias", abs(shift), abs(shift), bias_of(evidence, shift)),
        ("spread", abs(fault[1]) * shows_spread, scale, spread_of(evidence, scale)),
    ]
    for test, effect, size, (kind, words) in sorted(candidates, key=lambda one: -one[1]):
        established = p_values[test] < FALSE_ALARMS[test]
        least = max(_WORTH_A_MENTION * (2 if p_values[test] > 0.05 else 1), 2 / math.sqrt(cases))
        # Chance shifts grow with the outcomes' own spread.
        is_likely = effect > least * (max(scale, 1) if test == "bias" else 1)
        # Heavy tails with the right variance have a narrow middle, which is no second flaw.
        if (
            effect > TRIVIAL + ties + smear(evidence, shift) * (test == "spread")
            and (established or is_likely)
            and not (is_heavy and kind == "too wide" and scale > _NARROWEST_MIDDLE)
        ):
            findings.append(Finding(kind, size, p_values[test], established, words))
    if is_heavy:
        words = (
            f"heavy tails: {outside:.1%} of outcomes lie outside the 98% intervals, where the fit "
            f"of the others would leave {max(outside - excess, 0):.1%}"
        )
        findings.append(Finding("heavy tails", excess, p_values["tails"], True, words))
    return Checked(
        findings,
        p_values,
        shift,
        scale,
        dates.estimate_mean(dates.to_series(evidence.diagnosis.error)),
    )
