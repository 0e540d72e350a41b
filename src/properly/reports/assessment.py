"""From one model's cases to its report."""

import math

import numpy as np

from properly import text
from properly.calibration.uniformity import chi2_statistic, ks_statistic
from properly.comparison.dates import DateGroups, Estimate
from properly.comparison.inference import MIN_DATE_COUNT
from properly.reports import climatology, crossings, findings, subgroups
from properly.reports.evidence import Evidence, Flat
from properly.reports.results import Report
from properly.scores.dominance import dominant_cases

_DRAWN = 2000
_DOMINANT_SHARE, _FEWEST_FOR_DOMINANCE = 0.25, 200


def _skill(scores: Flat, reference: Flat, dates: DateGroups) -> Estimate:
    own, theirs = dates.to_series(scores), dates.to_series(reference)
    if not 0 < theirs.mean() < math.inf:
        return Estimate(math.nan, math.nan, math.nan)
    ratio = own.mean() / theirs.mean()
    return dates.estimate_mean(1 - ratio - (own - ratio * theirs) / theirs.mean())


def _add_dominance(report: Report, evidence: Evidence) -> None:
    found = dominant_cases(evidence.scores["log_score"])
    names = [evidence.name_of(at) for (at,) in found.cases]
    report.details["dominant_cases"] = found._asdict() | {"cases": names}
    listed = ", ".join(
        f"{name} ({score:.4g})" for name, score in zip(names, found.scores, strict=True)
    )
    if infinite := int((evidence.scores["log_score"] == math.inf).sum()):
        report.notes.append(
            f"The log score is infinite: {text.format_count(infinite, 'outcome')} had "
            "been ruled out. "
            f"The worst cases are {listed}."
        )
    elif found.share > _DOMINANT_SHARE and report.cases >= _FEWEST_FOR_DOMINANCE:
        report.notes.append(
            f"{len(names)} cases make {found.share:.0%} of the log score's excess over its median: "
            f"{listed}. Without them it is {found.mean_without:.4g}."
        )


def _assumption(cases: int, dates: DateGroups) -> str:
    if dates.independent:
        return f"{text.format_count(cases, 'case')}, taken as independent. Intervals hold 95%."
    counted = f"{text.format_count(cases, 'case')} on {text.format_count(len(dates.sizes), 'date')}"
    if len(dates.sizes) < MIN_DATE_COUNT:
        return f"{counted}. Intervals and tests need {MIN_DATE_COUNT} dates."
    return f"{counted}. Intervals hold 95%, and allow for correlation in time and space."


def _thinned(ordered: Flat, pit: Flat, weights: Flat | None) -> Flat:
    """Return evenly spaced quantiles of the PIT, which draw like the whole."""
    levels = (np.arange(_DRAWN) + 0.5) / _DRAWN
    if weights is not None:
        return np.asarray(np.quantile(pit, levels, weights=weights, method="inverted_cdf"))
    return ordered if len(pit) <= _DRAWN else ordered[(levels * len(pit)).astype(int)]


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def assess(given: Evidence) -> Report:
    """Return the report on the cases that can be scored."""
    evidence = given.complete()
    pit, form = evidence.diagnosis.pit, evidence.form
    if not len(pit):
        raise ValueError(
            "no case has both a forecast and an observation; there is nothing to report"
        )
    dates = DateGroups(len(pit), evidence.dates, evidence.weights)
    figures = {
        name: dates.estimate_mean(dates.to_series(values))
        for name, values in evidence.scores.items()
    }
    main, scores = next(iter(evidence.scores.items()))
    reference, basis = climatology.reference_scores(evidence)
    # The Brier score of one event is half that of its two categories.
    reference = reference / 2 if form.is_event else reference
    figures["skill"] = _skill(scores, reference, dates)
    checked = findings.check_all(evidence, dates)
    figures["mean_error"] = figures.pop("mean_error", checked.mean_error)
    for level in [] if form.categories else findings.central_levels(evidence):
        value, lower, upper = dates.estimate_mean(dates.to_series(abs(pit - 0.5) <= level / 2))
        figures[f"coverage_{100 * level:g}"] = Estimate(
            value, *np.clip([lower, upper], 0, 1).tolist()
        )
    groups, searched = subgroups.search(evidence, dates, is_flawed=bool(checked.findings))
    ordered = np.sort(pit)
    tests = {"ks": float(ks_statistic(ordered)), "chi2": float(chi2_statistic(ordered))}
    tests |= {f"p_{name}": p_value for name, p_value in checked.p_values.items()}
    shown = ", ".join(
        f"{name} {p:.2g}" for name, p in checked.p_values.items() if not math.isnan(p)
    )
    notes = [
        _assumption(len(pit), dates),
        f"Skill is of the {main} against climatology: {basis}.",
        f"The PIT's KS distance is {tests['ks']:.3f}."
        + f" P-values: {shown}; {text.format_count(searched, 'subgroup')} searched." * bool(shown),
    ]
    if left_out := len(given.diagnosis.pit) - len(pit):
        notes.append(
            f"Left out {text.format_count(left_out, 'case')} with no observation, "
            "forecast or weight."
        )
    if infinite := int(np.isinf(scores).sum()):
        notes.append(
            f"The {main} is infinite in {text.format_count(infinite, 'case')}; check the data."
        )
    count = None if dates.independent else len(dates.sizes)
    crossing_findings, crossing_notes = crossings.check_crossings(evidence)
    all_findings = [*crossing_findings, *checked.findings, *groups]
    report = Report(len(pit), count, figures, tests, all_findings, notes + crossing_notes)
    report.drawn |= {
        "pit": _thinned(ordered, pit, evidence.weights),
        "effective": dates.estimate_effective_size(pit),
    }
    if "log_score" in evidence.scores:
        _add_dominance(report, evidence)
    return report
