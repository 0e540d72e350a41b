"""Recognising from its header how a table holds its forecasts."""

from collections.abc import Sequence
from typing import NamedTuple

from properly import text
from properly.tables import names
from properly.tables.blocks import Block, of_type, wide_blocks
from properly.tables.names import MODEL, TYPE
from properly.tables.options import Options
from properly.tables.sources import Source

MOST_KEYS = 1000

_IDS = {
    "quantile_level": "quantile",
    "quantile": "quantile",
    "sample_id": "sample",
    "sample": "sample",
    "member": "sample",
    "predicted_label": "pmf",
}
_VALUES = ("predicted", "prediction", "value")
_SUMMARIES = ("mean", "median", "predictions", "prediction", "point")


class Layout(NamedTuple):
    """Columns by their position."""

    name: str
    keys: dict[str, int]
    blocks: tuple[Block, ...]
    id: int | None = None
    observed: int | None = None


def _long(columns: dict[str, int], options: Options) -> Layout | None:
    if (value := names.first_of(_VALUES, columns)) is None:
        return None
    for name, kind, id_ in ("hubverse", TYPE, "output_type_id"), ("older hub", "type", "quantile"):
        if kind in columns and id_ in columns:
            blocks, position = (Block((columns.pop(value),)),), columns.pop(id_)
            columns[TYPE] = columns.pop(kind)
            return Layout(name, columns, blocks, position)
    if found := names.first_of(_IDS, columns):
        return Layout(
            "long", columns, of_type(_IDS[found], [columns.pop(value)]), columns.pop(found)
        )
    if value == "value" or TYPE in columns:
        return None
    kind = "binary" if "binary" in options.output_type else "point"
    return Layout("point", columns, of_type(kind, [columns.pop(value)]))


def _wide(source: Source, usable: list[str]) -> Layout | None:
    if not (blocks := wide_blocks(source, usable)):
        return None
    taken = {at for block in blocks for at in block.values}
    rest = ["" if at in taken or name in _SUMMARIES else name for at, name in enumerate(usable)]
    return Layout("wide", positions(rest, source), blocks)


def positions(usable: Sequence[str], source: Source) -> dict[str, int]:
    """Return where each name is."""
    columns: dict[str, int] = {}
    for at, name in enumerate(usable):
        if name and columns.setdefault(name, at) != at:
            raise ValueError(f"{source.name} has two columns named {name!r}; rename or remove one")
    return columns


def recognise(source: Source, options: Options) -> Layout:
    """Return a source's layout. The model and the output type are keys, unless they are fixed."""
    usable = names.usable(source.header, options.columns, options.ignore)
    is_long = names.first_of([*_IDS, "output_type_id"], usable)
    layout = None if is_long else _wide(source, usable)
    if (layout := layout or _long(positions(usable, source), options)) is None:
        raise ValueError(
            f"{source.name} has the columns {text.format_list(source.header)}, which hold "
            "no forecast "
            "that properly knows; it needs output_type, output_type_id and value, or predicted "
            "with quantile_level or sample_id, or a column for each quantile (0.1, q10) or member "
            "(member_1). Name other columns with --column, such as predicted=my_forecast"
        )
    if len(columns := layout.keys) > MOST_KEYS:
        raise ValueError(
            f"{source.name} has {len(columns):,} columns that are not forecasts, and the limit is "
            f"{MOST_KEYS:,}; name quantiles as 0.1 or q10, and members as member_1"
        )
    if model := names.first_of(names.MODELS, columns):
        columns[MODEL] = columns.pop(model)
    is_coordinate = "x" in columns and "unique_id" not in columns
    observed = names.first_of([n for n in names.OUTCOMES if n != "y" or not is_coordinate], columns)
    return layout._replace(observed=columns.pop(observed) if observed else None)
