"""Printing a result, or writing it to a file."""

import io
import itertools
import json
import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from properly import text
from properly.files import write_atomically
from properly.tables.names import PARTS, SCORES, TYPE

_FORMATS = ("csv", "json", "parquet", "nc")
_FORMULA, _NUMBER = r"^\s*[=+\-@]", r"^[+-]?\d+(\.\d+)?$"
_USUAL_WIDTH = 100  # For a pipe or a file.


def format_of(path: str | None, asked: str | None, allowed: Sequence[str] = _FORMATS) -> str:
    """Return the format to write. Refuse a file that cannot be written before any work is done."""
    if path is None:
        return asked or "table"
    found = Path(path).suffix.lower().removeprefix(".")
    if found not in allowed or asked not in (None, found):
        endings = ", ".join(f".{ending}" for ending in allowed)
        raise ValueError(
            f"the output file must end in {endings}, and suit any --format; got {path}"
        )
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise ValueError(
            f"cannot write {path}: its folder does not exist, or it is a folder itself"
        )
    return found


def _as_plain_text(column: pl.Series) -> pl.Series:
    """Keep text from being run by a spreadsheet, or obeyed by a terminal."""
    if column.dtype != pl.String:
        return column
    values = column.unique().drop_nulls()
    safe = pl.Series([text.escape_control_characters(value) for value in values], dtype=pl.String)
    safe = ("'" + safe).zip_with(safe.str.contains(_FORMULA) & ~safe.str.contains(_NUMBER), safe)
    return column if safe.equals(values) else column.replace(values, safe)


def _for_json(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, and null would hide the worst score of all."""
    spelt = {math.inf: "Infinity", -math.inf: "-Infinity"}
    return {name: spelt.get(value, value) for name, value in row.items()}


def _encoded(result: pl.DataFrame, kind: str) -> Iterator[bytes]:
    """Python does the writing: Polars has errors of its own for a full disk or a closed pipe."""
    if kind == "parquet":
        result.write_parquet(buffer := io.BytesIO())
        yield buffer.getvalue()
    elif kind == "csv":
        safe = pl.DataFrame([_as_plain_text(column) for column in result])
        for number, rows in enumerate(safe.iter_slices()):
            yield rows.write_csv(include_header=not number, datetime_format="%F %T%.f").encode()
    else:
        yield b"["
        for number, row in enumerate(result.iter_rows(named=True)):
            yield f"{',' * bool(number)}\n{json.dumps(_for_json(row), default=str)}".encode()
        yield b"\n]\n"


def _family(column: str) -> str:
    return "parts" if column.upper() in PARTS else column.rstrip("0123456789.")


def _as_table(rows: pl.DataFrame) -> str:
    """If it must be folded, the main score and the skill that ranks the rows come first."""
    columns = {c.name: c.to_list() for c in rows if c.null_count() < len(c)}
    named = {c.name for c in rows if c.name.upper() in SCORES and c.dtype.is_float()}
    labels = [*itertools.takewhile(lambda name: name not in named, columns)]
    scores = [*columns][len(labels) :]
    scores[1:] = sorted(scores[1:], key=lambda name: not name.endswith("relative_skill"))
    blocks = [[*block] for _, block in itertools.groupby(scores, _family)]
    if labels[-1:] == ["n"]:
        blocks.insert(0, [labels.pop()])
    width = shutil.get_terminal_size((_USUAL_WIDTH, 0)).columns
    return text.format_folded_table(columns, labels, blocks, width)


def _as_tables(result: pl.DataFrame) -> str:
    """Each output type has its own scores, and so its own table."""
    return "\n\n".join(map(_as_table, result.partition_by(TYPE) if TYPE in result else [result]))


def save(pieces: Iterable[bytes], name: str, inputs: Iterable[Path]) -> None:
    """Write a whole file, or none."""
    with write_atomically(name, inputs) as draft, draft.open("wb") as file:
        file.writelines(pieces)


def deliver(result: pl.DataFrame, kind: str, name: str | None, inputs: Iterable[Path]) -> None:
    """Write a result to a file, or else print it."""
    if name is not None:
        save(_encoded(result, kind), name, inputs)
    elif kind == "table":
        print(_as_tables(result), flush=True)
    else:
        for piece in _encoded(result, kind):
            while piece:  # An unbuffered stream may take only part.
                piece = piece[sys.stdout.buffer.write(piece) :]
        sys.stdout.buffer.flush()


def deliver_report(reports: Any, name: str, inputs: Iterable[Path]) -> list[str]:
    """Write the page, print its verdicts, and return the notes."""
    try:
        page = reports.html()
    except ModuleNotFoundError as error:
        raise ValueError(
            f"a report needs {error.name}; {text.format_install_hint('plot')}"
        ) from None
    save([page.encode()], name, inputs)
    for section in reports.sections:
        print(
            *map(text.escape_control_characters, filter(None, [section.title, *section.verdict])),
            sep="\n  ",
        )
    sys.stdout.flush()
    return [*reports.notes, f"Wrote {name}."]
