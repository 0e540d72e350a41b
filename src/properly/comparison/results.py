"""The result types of `compare`, and their text representation."""

from dataclasses import dataclass
from typing import NamedTuple

from properly import text


class Model(NamedTuple):
    """One model's row in the ranking."""

    model: str
    n: int
    """The number of cases for which the model has a score."""
    score: float
    """The model's mean score over the `n` cases for which it has a score."""
    relative_skill: float
    """The geometric mean, over all models j, of this model's mean score divided by that of j.

    Each ratio uses only the cases that both models have scored.
    """
    mcs_p_value: float
    """The significance level at which the model leaves the confidence set of best models."""
    in_confidence_set: bool | None


class Pair(NamedTuple):
    """A test of the score difference between `model` and `against`, on the `n` cases of both.

    If the cases have dates, each date has equal weight.
    """

    model: str
    against: str
    n: int
    dates: int | None
    difference: float
    """The mean score of `model` minus that of `against`: negative if `model` is better."""
    lower: float
    upper: float
    skill: float
    """1 minus the ratio of the mean score of `model` to that of `against`."""
    statistic: float
    """The Diebold-Mariano statistic, which has a t distribution with `df` degrees of freedom."""
    df: int | None
    p_value: float
    p_holm: float
    """`p_value`, adjusted for the number of pairs by Holm's method."""
    p_wilcoxon: float
    """The p-value of Wilcoxon's signed-rank test, which assumes that the cases are independent."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Print it, or pass `models` or `pairs` to `pandas.DataFrame`."""

    models: list[Model]
    """The models, sorted from best to worst."""
    pairs: list[Pair]
    notes: list[str]
    """Sentences that state the assumptions of the tests and any omitted cases."""

    def tables(self) -> str:
        """Return `models` and `pairs` as two text tables."""
        models = dict(zip(Model._fields, zip(*self.models, strict=True), strict=True))
        pairs = dict(zip(Pair._fields, zip(*self.pairs, strict=True), strict=True))
        del pairs["statistic"], pairs["df"]
        if self.pairs[0].dates is None:
            del pairs["dates"]
        return f"{text.format_table(models)}\n\n{text.format_table(pairs)}"

    def __repr__(self) -> str:
        return "\n".join([self.tables(), "", *map(text.escape_control_characters, self.notes)])
