"""The choices that say how to read and score tables."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np

from properly import text
from properly.arrays.validation import as_level
from properly.forecasts.levels import read_levels
from properly.scores.estimators import resolve_fair_fraction
from properly.tables import names

OUTPUT_TYPES = ("quantile", "sample", "pmf", "cdf", "mean", "median", "point", "binary")
TRANSFORMS: dict[str, Callable[..., Any]] = {"log1p": np.log1p, "sqrt": np.sqrt}
DATE_ORDERS = ("day-first", "month-first")
MAIN = "main"
"""Among the scores, the one that ranks each output type. It is always found."""


@dataclasses.dataclass(frozen=True)
class Options:
    """See `score_table`."""

    where: tuple[str, ...] = ()
    output_type: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    rank_by: str | None = None
    levels: tuple[float, ...] = ()
    coverage: tuple[float, ...] = (0.5, 0.9, 0.95)
    categories: tuple[str, ...] = ()
    joint: tuple[str, ...] = ()
    variogram_p: float = 0.5
    fair: bool | float = True
    transform: str | None = None
    pool_targets: bool = False
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    date_order: str | None = None
    hub_config: str | PathLike[str] | None = None
    diagnose: bool = False
    """Keep what a report needs of each case."""

    def wants(self, *scores: str) -> bool:
        """Whether any of these, as `names.SCORES` has them, was asked for."""
        asked = (*self.scores, self.rank_by)
        return not self.scores or any(score.lower() in asked for score in scores)


def items(given: Any) -> tuple[Any, ...]:
    """Return None, one value, text with commas, or several values, as a tuple."""
    if isinstance(given, str):
        return tuple(item.strip() for item in given.split(","))
    return () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)


def column_names(given: Any) -> tuple[str, ...]:
    """Return distinct names as tables have them here."""
    plain = [names.plain(str(name)) for name in items(given)]
    return tuple(dict.fromkeys(names.MODEL if name in names.MODELS else name for name in plain))


def _check_choice(value: Any, name: str, allowed: Iterable[str]) -> None:
    if value is not None and value not in tuple(allowed):
        raise ValueError(f"{name} must be one of {text.format_list(allowed)}; got {value!r}")


def read_options(**given: Any) -> Options:
    """Check options as users give them. None stands for the default."""
    raw = Options(**{name: value for name, value in given.items() if value is not None})
    options = dataclasses.replace(
        raw,
        where=(raw.where,) if isinstance(raw.where, str) else tuple(raw.where),
        output_type=tuple(str(kind).lower() for kind in items(raw.output_type)),
        scores=column_names(raw.scores),
        levels=tuple(sorted(read_levels(items(raw.levels)))),
        coverage=tuple(map(as_level, read_levels(items(raw.coverage)))),
        categories=tuple(map(str, items(raw.categories))),
        joint=column_names(raw.joint),
        ignore=tuple(map(str, items(raw.ignore))),
    )
    resolve_fair_fraction(options.fair, weighted=False)
    for kind in options.output_type:
        _check_choice(kind, "the output type", OUTPUT_TYPES)
    for score in options.scores:
        if score.upper() not in names.SCORES and score != MAIN:
            known = ", ".join(names.SCORES).lower()
            raise ValueError(f"the scores must be among {known} and {MAIN}; got {score!r}")
    _check_choice(options.transform, "transform", TRANSFORMS)
    _check_choice(options.date_order, "the date order", DATE_ORDERS)
    if options.joint and {*options.output_type} & {"quantile", "pmf", "cdf", "binary"}:
        raise ValueError("joint scores need samples or point forecasts; choose such an output type")
    return options
