"""Finding the separator and the header of a text table."""

import bz2
import csv
import gzip
import itertools
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error)
"""What reading through one of the `OPENERS` may raise."""

_SEPARATORS = ",;\t|"
_LINES = 30
_LONGEST_LINE = 1 << 22


class Dialect(NamedTuple):
    """How a file is laid out."""

    header: tuple[str, ...]
    header_line: int
    """Counted from 1."""
    separator: str
    line_end: str


def _lines(path: Path) -> Iterator[str]:
    with OPENERS.get(path.suffix.lower(), open)(
        path, "rt", encoding="utf-8-sig", newline=""
    ) as file:
        try:
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"{path} has a line of over 4 MB; check that it is a table")
                yield line
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or not compressed as its name says: {error}"
            ) from None


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Split each line on its own, so that a stray quote in a title spoils no other."""
    try:
        rows = [next(csv.reader([line], delimiter=separator), []) for line in lines]
    except csv.Error:
        return []
    return [[cell.strip() for cell in row] for row in rows]


def _commonest_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return how many rows have the commonest number of cells, and that number."""
    widths = Counter(len(row) for row in rows if len(row) > 1 and not row[0].startswith("#"))
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _is_header(row: list[str], below: list[list[str]], width: int) -> bool:
    named = [cell for cell in row if cell]
    if len(named) <= max(1, width // 2) or (row[0].startswith("#") and len(row) != width):
        return False
    following = next(filter(None, ([cell for cell in other if cell] for other in below)), [])
    is_title = len(following) > len(named) and not any(cell[0].isdigit() for cell in following)
    return not is_title


def sniff(path: Path) -> Dialect:
    """Return the dialect. The header is the first line that names most of the columns."""
    lines = list(itertools.islice(_lines(path), _LINES))
    splits = {mark: _split(lines, mark) for mark in _SEPARATORS if mark in "".join(lines)}
    separator = max(splits, key=lambda mark: _commonest_width(splits[mark]), default=",")
    rows = splits.get(separator, [])
    _, width = _commonest_width(rows)
    for number, row in enumerate(rows, 1):
        if _is_header(row, rows[number:], width):
            # Rows may end in spare separators, but values without a name are a fault.
            spare = (
                0 if any(any(other[len(row) :]) for other in rows[number:]) else width - len(row)
            )
            line_end = "\r" if lines[number - 1].endswith("\r") else "\n"
            return Dialect((*row, *[""] * spare), number, separator, line_end)
    raise ValueError(
        f"{path} has no header in its first {_LINES} lines; a table needs a row of column names, "
        "separated by commas, semicolons, tabs or bars"
    )


def find_fault(path: Path, dialect: Dialect) -> str | None:
    """Describe the first row that is malformed, which Polars' own errors do not name."""
    body = itertools.islice(_lines(path), dialect.header_line, None)
    row = dialect.header_line
    try:
        for cells in csv.reader(body, delimiter=dialect.separator, strict=True):
            row += 1
            if len(cells) > len(dialect.header):
                return (
                    f"{path} row {row} has {len(cells)} cells, but the header has "
                    f"{len(dialect.header)}; quote any text that holds {dialect.separator!r}"
                )
    except csv.Error as error:
        return f"{path} row {row + 1} has a quote that is not closed or not doubled ({error})"
    return None
