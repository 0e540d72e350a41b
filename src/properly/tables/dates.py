"""Reading dates however they are spelt, and never guessing between day and month."""

import contextlib
import functools
import re
from datetime import UTC, datetime, time

_LONGEST = 64
_TIME = re.compile(
    r"(.*?)[ T]+(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?([AP]M)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?", re.I
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|((?:19|20)\d\d)(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_MONTHS = "january february march april may june july august september october november december"


def _year(digits: str) -> int:
    return int(digits) if len(digits) > 2 else int(digits) + (2000 if int(digits) < 69 else 1900)


def _days(text: str) -> dict[str | None, tuple[int, int, int]]:
    """Return (year, month, day) under None, or under each order of day and month."""
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = map(int, filter(None, match.groups()))
        return {None: (year, month, day)}
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = int(match[1]), int(match[3]), _year(match[4])
        if match[2] == "." or first == second:
            return {None: (year, second, first)}
        return {"day-first": (year, second, first), "month-first": (year, first, second)}
    digits, words = re.findall(r"\d+", text), re.findall("[a-z]{3,}", text.lower())
    months = [n for n, name in enumerate(_MONTHS.split(), 1) if any(map(name.startswith, words))]
    if len(digits) != 2 or len(months) != 1 or len(max(digits, key=len)) not in (2, 4):
        return {}
    day_digits, year_digits = digits[::-1] if len(digits[0]) == 4 else digits
    return {None: (_year(year_digits), months[0], int(day_digits))}


@functools.lru_cache(1 << 14)
def readings(text: str) -> dict[str | None, str]:
    """Return each date that a text could be, as in `_days`, in ISO form and in UTC."""
    if len(text) > _LONGEST:
        return {}
    found, match = {}, _TIME.fullmatch(text)
    for order, (year, month, day) in _days(match[1].rstrip(",") if match else text).items():
        with contextlib.suppress(ValueError, OverflowError):
            clock = "00:00"
            if match:
                hour, half, zone = int(match[2]), (match[4] or "").upper(), (match[5] or "").upper()
                hour = hour % 12 + 12 * (half == "PM") if half else hour
                clock = f"{hour:02}{match[3]}{zone.replace('UTC', 'Z')}"
            moment = datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{clock}")
            moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            found[order] = str(moment.date() if moment.time() == time() else moment)
    return found
