"""Giving each forecast its observation, and refusing a join that could be wrong."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from properly import text
from properly.tables import keys, names
from properly.tables.names import LABEL, OBSERVED, OBSERVED_BITS, TYPE
from properly.tables.notes import Note
from properly.tables.observations import VERSION, Observations
from properly.tables.sources import Source

_IDENTITIES = ((*names.PLACES, *names.SERIES), names.TARGETS)


class Join:
    """Observations, and what has been seen of the forecasts' keys that they lack."""

    def __init__(self, observations: Observations, forecast_keys: Sequence[str]) -> None:
        self._observations, self._forecast_keys = observations, forecast_keys
        self.keys, self.name, self.sources = (
            observations.keys,
            observations.name,
            observations.sources,
        )
        self._known = {key: observations.rows[key].unique() for key in self.keys}
        self._lookups: dict[str, pl.DataFrame] = {}
        self._unmatched: dict[str, set[str | None]] = defaultdict(set)

    def _is_needed(self, key: str, cases: pl.DataFrame) -> bool:
        """Whether forecasts that differ in a key that is not joined cannot share an observation."""
        on_origin = bool({*self.keys} & {*names.ORIGINS})
        has_date = bool({*self.keys} & {*names.VALID_DATES}) or (
            on_origin and bool({*self.keys} & {*names.HORIZONS})
        )
        if key in names.VALID_DATES or key in names.HORIZONS:
            is_dated = bool({*self._observations.rows.columns} & {*names.VALID_DATES})
            return not has_date and (on_origin or is_dated or key in names.VALID_DATES)
        family = next((family for family in _IDENTITIES if key in family), ())
        if joined := [name for name in self.keys if name in family]:
            # A country's name follows from its code, but its stations do not.
            is_name = key.endswith("_name")
            return not is_name and cases.n_unique([*joined, key]) > cases.n_unique(joined)
        return bool(family)

    def _check_told_apart(self, cases: pl.DataFrame) -> None:
        for key in self._forecast_keys:
            if key not in self.keys:
                if len(seen := self._unmatched[key]) < 2:
                    seen.update(keys.distinct(cases[key]).head(9))
                if len(seen) > 1 and self._is_needed(key, cases):
                    raise ValueError(
                        f"the forecasts have more than one {key} "
                        f"({text.format_list(sorted(seen, key=str))}), but {self.name} has no such "
                        "column to tell their observations apart; "
                        f'keep one with --where "{key}=...", or match it with --column {key}=NAME'
                    )

    def _check_spelling(self, cases: pl.DataFrame, sources: Sequence[Source]) -> None:
        for key, known in self._known.items():
            values = cases[key].unique()
            values = values.filter(~values.is_in(known.implode()))
            if len(values) and len(
                near := values.filter(keys.folded(values).is_in(keys.folded(known).implode()))
            ):
                odd = cases.filter(cases[key].is_in(near.implode()))
                theirs = known.filter(keys.folded(known) == keys.folded(odd[key])[0])[0]
                raise ValueError(
                    f"{keys.place(odd, sources)} has the {key} {odd[key][0]!r}, but {self.name} "
                    f"writes it {theirs!r}; spell it one way, and read such codes as text"
                )

    def joined(self, cases: pl.DataFrame, sources: Sequence[Source]) -> pl.DataFrame:
        """Return cases of one output type and target, with their OBSERVED number or LABEL."""
        self._check_told_apart(cases)
        kind = cases[TYPE][0]
        scope = repr([kind, *(cases[key][0] for key in self.keys if key in names.TARGETS)])
        if scope not in self._lookups:
            self._lookups[scope] = self._observations.lookup(kind, cases)
        found = cases.drop(OBSERVED, OBSERVED_BITS, LABEL, strict=False).join(
            self._lookups[scope], on=self.keys, how="left", nulls_equal=True, maintain_order="left"
        )
        if (lacking := found.to_series(-1).is_null()).any():
            self._check_spelling(found.filter(lacking), sources)
        return found

    def example(self) -> str:
        """Show the keys of one observation."""
        return f"{self.name} has, for example, {keys.described(self._observations.rows, self.keys)}"

    def notes(self) -> list[Note]:
        """Say how the tables were joined."""
        usual = (
            names.MODEL,
            TYPE,
            *names.ORIGINS,
            *names.HORIZONS,
            *names.VALID_DATES,
            *names.PLACES,
        )
        latest = f", at the latest {VERSION}" * (VERSION in self._observations.rows)
        notes = [Note(f"Observations were joined on {', '.join(self.keys)}{latest}.")]
        for key, seen in self._unmatched.items():
            if key in names.TARGETS and len(seen) == 1:
                notes.append(
                    Note(f"They name no {key}, and were taken to be of {text.format_list(seen)}.")
                )
            elif len(seen) > 1 and key not in usual:
                notes.append(
                    Note(f"They have no {key}, so each serves all its values.", UserWarning)
                )
        return notes
