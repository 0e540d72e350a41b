"""Blocks of columns that hold a forecast, and finding them from names such as q10 or member_1."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from properly import text
from properly.tables import names
from properly.tables.names import MODEL, TYPE
from properly.tables.sources import Source

_LEVEL = re.compile(
    r"(?:(?:quantile|q|p)[-_ ]?(?=\d)|(?=[01]?[.,]\d|.*%))(\d+|\d*[.,]\d+) ?(%?)", re.I
)
_MEMBER = re.compile(r"(.*?)_?(?<!\d)(\d+)")
_LEVEL_PREFIX = re.compile(r"(^|_)(q|quantile|percentile|lo|hi|lower|upper)$|(?<!\d)0$")
_INTERVAL = re.compile(r"(.+?)-(?:(lo|hi)-(\d+(?:\.\d+)?)|(median)|ql(0?\.\d+))", re.I)


class Block(NamedTuple):
    """Columns that hold one forecast in each row. In a long table, one value of a forecast."""

    values: tuple[int, ...]
    ids: tuple[float, ...] = ()
    """The level or member of each column."""
    fixed: tuple[tuple[str, str], ...] = ()
    """Keys that the header stands for."""


def of_type(kind: str, values: Sequence[int], ids: Sequence[float] = ()) -> tuple[Block]:
    """Return the one block of a table that has one output type."""
    return (Block(tuple(values), tuple(ids), ((TYPE, kind),)),)


def _are_unclear(digits: list[str]) -> bool:
    """Whether these may only count the columns, or "5" may be the median, as in q25, q5, q75."""
    if all(len(number) == 1 for number in digits) or sorted(map(float, digits)) == [*range(1, 11)]:
        return True
    decimals = sorted(float(number.ljust(4, "0")) for number in digits if number.isdecimal())
    return (
        "5" in digits
        and decimals == [10_000 - number for number in reversed(decimals)]
        and ("50" not in digits and len(decimals) == len(digits))
    )


def _levels(spellings: list[tuple[str, str]], source: Source) -> list[float]:
    """Read "0.1", "10%", "10" and "025", in the light of each other."""
    digits = [number.replace(",", ".") for number, _ in spellings]
    if any(percent for _, percent in spellings):
        return [float(number) / 100 for number in digits]
    if all(float(number) <= 1 for number in digits) and any("." in number for number in digits):
        return [float(number) for number in digits]
    if _are_unclear(digits):
        raise ValueError(
            f"{source.name} numbers its quantile columns {', '.join(digits)}, which does not say "
            "their levels; name them as 0.1 or q10"
        )
    per_mille = all(len(number) == 3 and number.isdecimal() for number in digits)
    return [
        float(n) / (1000 if per_mille or (len(n) == 3 and n.isdecimal() and n != "100") else 100)
        for n in digits
    ]


def _quantile_columns(source: Source, usable: list[str]) -> tuple[Block] | None:
    matches = {
        at: _LEVEL.fullmatch(raw.strip()) for at, raw in enumerate(source.header) if usable[at]
    }
    found = {at: (match[1], match[2]) for at, match in matches.items() if match}
    if not found:
        return None
    levels = dict(zip(found, _levels([*found.values()], source), strict=True))
    if "median" in usable and 0.5 not in levels.values():
        levels[usable.index("median")] = 0.5
    return of_type("quantile", [*levels], [*levels.values()])


def _look_like_levels(prefix: str, numbers: list[float]) -> bool:
    """Whether numbered columns are like y_q10, X0.1, lower_80, or pred_10, pred_50 and pred_90."""
    has_gaps = max(numbers) - min(numbers) >= len(numbers)
    is_central = {*numbers} == {100 - number for number in numbers}
    return bool(_LEVEL_PREFIX.search(prefix)) or (has_gaps and is_central)


def _member_columns(source: Source, usable: list[str]) -> tuple[Block] | None:
    families: dict[str, dict[int, float]] = defaultdict(dict)
    for at, name in enumerate(usable):
        if match := _MEMBER.fullmatch(name):
            families[match[1]][at] = float(match[2])
    found = {prefix: members for prefix, members in families.items() if len(members) > 1}
    if len(found) > 1:
        raise ValueError(
            f"{source.name} has numbered columns that start {text.format_list(found)}, "
            "and each set "
            "could be the members; keep one, and name the others in --ignore"
        )
    if not found:
        return None
    [(prefix, members)] = found.items()
    shown = f"{source.name} has the columns {text.format_list(source.header[at] for at in members)}"
    if "predicted" in usable:
        raise ValueError(
            f"{shown}, which could be members, and a column of predictions too; name in --ignore "
            "whichever is not the forecast"
        )
    if _look_like_levels(prefix, [*members.values()]):
        raise ValueError(
            f"{shown}, which look more like quantiles than members; name quantiles as 0.1 or q10, "
            "and members as member_1"
        )
    return of_type("sample", [*members], [*members.values()])


def _nixtla(source: Source, usable: list[str]) -> tuple[Block, ...] | None:
    levels: dict[str, dict[int, float]] = defaultdict(dict)
    for at, raw in enumerate(source.header):
        if usable[at] and (match := _INTERVAL.fullmatch(raw.strip())):
            model, side, mass, median, level = match.groups()
            sign = -1 if side and side.lower() == "lo" else 1
            levels[model][at] = 0.5 if median else float(level or 0.5 + sign * float(mass) / 200)
    if not levels:
        return None
    known = (*names.SERIES, *names.VALID_DATES, *names.ORIGINS, *names.HORIZONS, *names.OUTCOMES)
    taken = {at for found in levels.values() for at in found}
    intervals = [
        Block((*found,), (*found.values(),), ((TYPE, "quantile"), (MODEL, model)))
        for model, found in levels.items()
    ]
    points = [
        Block((at,), (0,), ((TYPE, "point"), (MODEL, source.header[at].strip())))
        for at, name in enumerate(usable)
        if name and at not in taken and name not in known
    ]
    return (*intervals, *points)


def wide_blocks(source: Source, usable: list[str]) -> tuple[Block, ...] | None:
    """Return the blocks if the header names quantiles, members or models."""
    return (
        _nixtla(source, usable)
        or _quantile_columns(source, usable)
        or _member_columns(source, usable)
    )
