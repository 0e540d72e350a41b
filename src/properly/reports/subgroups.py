"""Searching for groups of cases whose calibration fails, and differs from that of the rest."""

import math
from typing import Any, NamedTuple

import numpy as np

from properly.comparison.dates import DateGroups
from properly.comparison.inference import adjust_p_values
from properly.reports import findings, shapes
from properly.reports.evidence import Evidence, Flat
from properly.reports.findings import Finding

MOST_GROUPS, MOST_NAMED = 200, 6
_FEWEST_CASES, _FEW_VALUES, _SAMPLE = 30, 12, 20_000


def _thirds(name: str, values: Flat, sample: Flat) -> tuple[Flat, list[str]]:
    low, high = np.quantile(sample, [1 / 3, 2 / 3], method="lower")
    codes = (values > low).astype(np.intp) + (values > high)
    codes[values != values] = 3
    ends = [f"{end:.4g}" if values.dtype.kind in "fiu" else str(end) for end in (low, high)]
    return codes, [
        f"{name} <= {ends[0]}",
        f"{ends[0]} < {name} <= {ends[1]}",
        f"{name} > {ends[1]}",
    ]


def _groups(name: str, values: Flat) -> tuple[Flat, list[str]]:
    """Return each case's group, or their number if it has none, and the groups' descriptions."""
    if values.dtype.kind == "m":
        name, values = f"{name} in hours", values / np.timedelta64(1, "h")
    if values.dtype.kind in "fiuM":
        sample = (
            values if len(values) <= _SAMPLE else np.random.default_rng(0).choice(values, _SAMPLE)
        )
        if len(np.unique(sample := sample[sample == sample])) > _FEW_VALUES:
            return _thirds(
                name, values.astype("M8[s]") if values.dtype.kind == "M" else values, sample
            )
        labels = np.unique(sample)
        codes = labels.searchsorted(values)
        codes[np.append(labels, labels[:1])[codes] != values if len(labels) else slice(None)] = len(
            labels
        )
        return codes, [
            f"{name} = {x:.6g}" if values.dtype.kind == "f" else f"{name} = {x}" for x in labels
        ]
    labels, codes, counts = np.unique(values.astype(str), return_inverse=True, return_counts=True)
    largest = np.sort(np.argsort(-counts, kind="stable")[:MOST_GROUPS])
    renumbered = np.full(len(labels), len(largest))
    renumbered[largest] = np.arange(len(largest))
    return renumbered[codes], [f"{name} = {label}" for label in labels[largest]]


class _Test(NamedTuple):
    p_value: float
    component: int
    group: str
    codes: Flat
    code: int
    means: Any


def _tests(evidence: Evidence, dates: DateGroups, covariates: dict[str, Flat]) -> list[_Test]:
    parts, found = shapes.components(evidence.diagnosis.pit)[:2], []
    for name, values in covariates.items():
        codes, labels = _groups(name, values)
        counts = np.bincount(codes, minlength=len(labels))[: len(labels)]
        if not len(
            tested := np.flatnonzero(np.minimum(counts, len(codes) - counts) >= _FEWEST_CASES)
        ):
            continue
        sizes, *totals = (
            dates.sum_by_date(part, codes, len(labels) + 1) for part in (None, *parts)
        )
        shares = sizes.sum(1, keepdims=True) / sizes.sum()
        for component in range(1 + findings.has_spread(evidence)):
            excess = totals[component] - sizes * totals[component].sum() / sizes.sum()
            contrasts = excess - shares * excess.sum(0)
            for code in tested.tolist():
                means = [*(total[code].sum() / sizes[code].sum() for total in totals), 0]
                p_value = dates.run_mean_test(contrasts[code]).p_value
                found.append(_Test(p_value, component, labels[code], codes, code, means))
    return found


def search(evidence: Evidence, dates: DateGroups, *, is_flawed: bool) -> tuple[list[Finding], int]:
    """Return the clearest failing groups, and the number of groups that were tested."""
    covariates = dict(evidence.covariates)
    # Pooled with the outcome, these would only repeat a flaw that all cases have.
    if not (is_flawed and evidence.form.members):
        covariates = {
            "centre": evidence.diagnosis.centre,
            # A difference of quantiles varies by rounding, even if the scale does not.
            "spread": evidence.diagnosis.spread.astype(np.float32),
        } | covariates
    tests, found = _tests(evidence, dates, covariates), dict[str, Finding]()
    adjusted = adjust_p_values(np.array([test.p_value for test in tests]))
    for at in np.argsort([test.p_value for test in tests]):
        test = tests[at]
        if not adjusted[at] < findings.FALSE_ALARMS["subgroups"] or len(found) == MOST_NAMED:
            break
        means = np.array(test.means)
        fault = shapes.fit(evidence.form, means, scaled=shapes.shows_spread(evidence.form, means))
        cases = test.codes == test.code
        error = 3 / math.sqrt(cases.sum())  # A group that merely differs from a bad one is no flaw.
        least = max(2 * findings.TRIVIAL, error) + findings.blur(evidence, cases)
        least += findings.smear(evidence, fault[0], cases) * test.component
        if test.group not in found and abs(fault[test.component]) > least:
            size = math.exp(fault[1]) if test.component else float(fault[0])
            kind, words = (findings.spread_of if test.component else findings.bias_of)(
                evidence, size, cases
            )
            words = f"where {test.group}, {words}"
            found[test.group] = Finding(
                kind, abs(size), float(adjusted[at]), True, words, test.group
            )
    return list(found.values()), len({test.group for test in tests})
