"""What a hubverse hub's tasks.json says about its targets."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from properly.tables import names
from properly.tables.sources import Source

_CONFIG = Path("hub-config", "tasks.json")
_LEVELS_UP = 3  # From model-output/<model>/<file> to the hub.


class _Entry(NamedTuple):
    target: dict[str, str]
    output_type: str
    ids: tuple[Any, ...]
    ordered: bool


def _entries(task: dict[str, Any]) -> list[_Entry]:
    found = []
    for metadata in task["target_metadata"]:
        target = {names.plain(k): str(v) for k, v in (metadata["target_keys"] or {}).items()}
        for kind in {"quantile", "pmf", "cdf"} & task["output_type"].keys():
            # Before version 4 of the schema, identifiers could be optional.
            ids = task["output_type"][kind]["output_type_id"]
            required, optional = ids.get("required") or [], ids.get("optional") or []
            ordered = metadata["target_type"] != "nominal" and not (required and optional)
            listed = required + optional if kind == "pmf" else required
            found.append(_Entry(target, kind, tuple(listed), ordered))
    return found


class Hub:
    """A hub's configuration, which is empty if there is none."""

    def __init__(self, given: str | PathLike[str] | None, sources: Sequence[Source]) -> None:
        self._entries: list[_Entry] = []
        if given is not None:
            options = [Path(given) / _CONFIG, Path(given) / _CONFIG.name, Path(given)]
        else:
            first = sources[0].path
            options = (
                [up / _CONFIG for up in first.absolute().parents[:_LEVELS_UP]] if first else []
            )
        path = next((option for option in options if option.is_file()), None)
        if path is None:
            if given is not None:
                raise FileNotFoundError(f"there is no hub configuration (tasks.json) at {given}")
            return
        try:
            rounds = json.loads(path.read_bytes())["rounds"]
            self._entries = [e for r in rounds for task in r["model_tasks"] for e in _entries(task)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a hubverse tasks.json: {error!r}") from None

    @property
    def target_keys(self) -> set[str]:
        """The columns that say what is forecast."""
        return {name for entry in self._entries for name in entry.target}

    def ids(self, output_type: str, target: Mapping[str, Any]) -> tuple[tuple[Any, ...], bool]:
        """Return a target's levels, thresholds or categories, and whether they have an order.

        There are none if rounds, or the targets that `target` leaves open, disagree about them.
        """
        found = {
            (entry.ids, entry.ordered)
            for entry in self._entries
            if entry.output_type == output_type
            and all(target.get(name, value) == value for name, value in entry.target.items())
        }
        return found.pop() if len(found) == 1 else ((), False)
