"""The reports on one model and on several, and how they print."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from properly import text
from properly.arrays.random import FIXED_SEED, as_numpy_generator
from properly.comparison.dates import Estimate
from properly.comparison.paired import compare_scores
from properly.files import write_atomically
from properly.reports.findings import Finding

_AMPLE_CASES, _AMPLE_DATES = 200, 50


def plain_data(value: Any) -> Any:
    """Return nested results as what `json` takes, with None for NaN and text for infinity."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def sentence(words: str) -> str:
    """Begin with a capital, and end with a stop."""
    return f"{words[:1].upper()}{words[1:]}."


@dataclass(repr=False)
class Report:
    """The result of `report`. Print it, show it in a notebook, or `save` it."""

    cases: int
    dates: int | None
    figures: dict[str, Estimate]
    """Mean scores, skill against climatology, mean error and coverage, with 95% intervals."""
    tests: dict[str, float]
    """Statistics of the PIT, and the p-values of the tests for bias, spread and tails."""
    findings: list[Finding]
    notes: list[str]
    """Further findings, what was assumed, and what was left out."""
    details: dict[str, Any] = field(default_factory=dict)
    """As they apply: the Monte Carlo error, the decomposition, and the dominant cases."""
    drawn: dict[str, Any] = field(default_factory=dict)
    """The little that its figures need."""

    @property
    def flagged(self) -> bool:
        """Whether some flaw is established."""
        return any(finding.established for finding in self.findings)

    @property
    def verdict(self) -> list[str]:
        """A sentence for each finding, or one that says that there is none."""
        can_test = not math.isnan(self.tests["p_bias"])
        basis = text.format_count(*((self.dates, "date") if self.dates else (self.cases, "case")))
        doubt = f"{basis} cannot rule out chance" if can_test else f"no test with only {basis}"
        found = [
            sentence(one.text if one.established else f"apparently {one.text} ({doubt})")
            for one in self.findings
        ]
        if not found and not can_test:
            return ["No large flaw shows, but there is too little to test."]
        is_weak = self.cases < _AMPLE_CASES or (self.dates or _AMPLE_DATES) < _AMPLE_DATES
        caution = f", though {basis} show only large ones" * is_weak
        tested = [k for k in ("bias", "spread", "tails") if not math.isnan(self.tests[f"p_{k}"])]
        return found or [f"No flaw found in {', '.join(tested)} or subgroups{caution}."]

    @property
    def columns(self) -> dict[str, list[Any]]:
        """The figures as a table."""
        values = zip(*self.figures.values(), strict=True)
        return {
            "": [*self.figures],
            **dict(zip(("value", "lower", "upper"), map(list, values), strict=True)),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the drawings, as plain data for JSON."""
        names = (
            "verdict",
            "flagged",
            "cases",
            "dates",
            "figures",
            "tests",
            "findings",
            "details",
            "notes",
        )
        return {name: plain_data(getattr(self, name)) for name in names}

    def _as_collection(self) -> Reports:

        return Reports([Section("", {"forecast": self})], [])

    def save(self, path: str | PathLike[str]) -> None:
        """Write one HTML page that needs no network. This needs Matplotlib."""
        self._as_collection().save(path)

    def _repr_html_(self) -> str:
        return self._as_collection()._repr_html_()

    def __repr__(self) -> str:
        lines = [
            *map(text.escape_control_characters, self.verdict),
            "",
            text.format_table(self.columns),
            "",
        ]
        return "\n".join([*lines, *map(text.escape_control_characters, self.notes)])


MOST_SECTIONS = 50


@dataclass
class Section:
    """The models of one target, best first."""

    title: str
    reports: dict[str, Report]
    score: str = ""
    board: dict[str, list[Any]] = field(default_factory=dict)
    """The leaderboard's columns, if the forecasts came in a table."""
    lead: str = ""
    """Who leads, and how surely."""
    ratios: Any = None
    by_lead: dict[str, tuple[list[Any], list[float]]] = field(default_factory=dict)

    def note_lead(self, models: list[str], scores: Any, dates: Any) -> None:
        """Say whether the first model's lead over the others is established."""
        first = str(self.board["model"][0])
        found = compare_scores(
            models, scores, dates, baseline=first, level=0.95, rng=as_numpy_generator(FIXED_SEED)
        )
        tested = [pair for pair in found.pairs if not math.isnan(pair.p_holm)]
        beaten = sum(pair.p_holm < 0.05 and pair.difference > 0 for pair in tested)
        own, total = self.board["n"][0], scores.shape[1]
        cases = "" if own == total else f", from {own:,} of the {total:,} cases"
        self.lead = f"{first} ranks first of {len(models):,} models by {self.score}{cases}. "
        if not tested:
            self.lead += "A test needs more shared dates, and finite scores."
        elif beaten:
            self.lead += f"Its lead is clear over {beaten:,} of the {len(tested):,} tested."
        else:
            self.lead += "Its lead over each of the others could be chance."

    @property
    def verdict(self) -> list[str]:
        """What a reader should know first."""
        if len(self.reports) == 1:
            return next(iter(self.reports.values())).verdict
        lines = [self.lead] * bool(self.lead)
        flawed: dict[str, dict[str, None]] = defaultdict(dict)
        for name, report in self.reports.items():
            for one in filter(lambda one: one.established, report.findings):
                flawed["off in a subgroup" if one.group else one.kind][name] = None
        lines += [sentence(f"{kind}: {text.format_list(names)}") for kind, names in flawed.items()]
        if unsure := sum(bool(r.findings) and not r.flagged for r in self.reports.values()):
            lines.append(
                f"{text.format_count(unsure, 'model')} may have a flaw, marked with ? below."
            )
        if self.reports and not any(report.findings for report in self.reports.values()):
            lines.append("No flaw found in any model's calibration.")
        return lines or ["These forecasts have scores, but no calibration to check."]

    @property
    def columns(self) -> dict[str, list[Any]]:
        """The leaderboard, with each model's flaws in brief."""
        if not self.board or not self.reports:
            return self.board
        flaws = [
            ", ".join(
                dict.fromkeys(
                    "subgroups" if f.group else f.kind + "?" * (not f.established)
                    for f in report.findings
                )
            )
            or "none found"
            for report in self.reports.values()
        ]
        first = [
            name
            for name in ("model", "n", "relative_skill", "scaled_relative_skill", self.score)
            if name in self.board
        ]
        return {name: self.board[name] for name in first} | {"flaws": flaws} | self.board


@dataclass(repr=False)
class Reports:
    """The result of `report` for a table or a Dataset. It has the same methods as a `Report`."""

    sections: Sequence[Section]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the drawings, as plain data for JSON."""
        sections = [
            {
                "title": one.title,
                "verdict": one.verdict,
                "leaderboard": plain_data(one.columns),
                "reports": {name: report.to_dict() for name, report in one.reports.items()},
            }
            for one in self.sections
        ]
        return {"sections": sections, "notes": self.notes}

    def html(self) -> str:
        """Return the page."""
        from properly.reports.page import render_page

        return render_page(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one HTML page that needs no network. This needs Matplotlib."""
        with write_atomically(path) as draft:
            draft.write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        from properly.reports.page import render_summary

        return render_summary(self)

    def __repr__(self) -> str:
        parts = []
        for one in self.sections:
            body = (
                repr(next(iter(one.reports.values())))
                if len(one.reports) == 1
                else "\n".join(map(text.escape_control_characters, one.verdict))
            )
            table = [text.format_table(one.columns)] if len(one.reports) != 1 and one.board else []
            parts.append(
                "\n\n".join(filter(None, [text.escape_control_characters(one.title), body, *table]))
            )
        return "\n\n".join(
            filter(None, [*parts, "\n".join(map(text.escape_control_characters, self.notes))])
        )
