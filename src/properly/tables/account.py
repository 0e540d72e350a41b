"""Counting the forecasts that are left out, or scored despite a flaw."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import polars as pl

from properly import text
from properly.arrays.validation import LeftOutWarning
from properly.tables import keys
from properly.tables.joining import Join
from properly.tables.names import CROSSED, FILE, GAPS, LEFT_OUT, MODEL, ROW, SIZE, TIED
from properly.tables.notes import Note
from properly.tables.scoring import INCOMPLETE, REASONS, UNOBSERVED
from properly.tables.sources import Source

FLAGS = {
    CROSSED: "Scored as given: {} whose quantiles or CDF values cross",
    GAPS: "Scored on their other draws: {} with missing draws",
    TIED: "Empty log_score, and if all are equal dawid_sebastiani: {} whose draws are mostly equal",
}


class Account:
    """For each reason or flag, the number of forecasts of each model, and the first of them."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources, self.count = sources, 0
        self._models, self._scored_models = set[str](), set[str]()
        self._odd: dict[int | str, tuple[Counter[str], pl.DataFrame]] = {}

    def tally(self, why: int | str, rows: pl.DataFrame) -> None:
        """Count some forecasts under a reason or a flag."""
        if len(rows):
            counts, first = self._odd.setdefault(why, (Counter(), rows[:1]))
            counts.update(dict(sorted(rows[MODEL].value_counts(name=SIZE).iter_rows())))
            if (rows[FILE][0], rows[ROW][0]) < (first[FILE][0], first[ROW][0]):
                self._odd[why] = counts, rows[:1]

    def add(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Count scored forecasts, and return those that are not left out."""
        self.count += len(rows)
        self._models.update(models := keys.distinct(rows[MODEL]))
        if rows[LEFT_OUT].max():
            for part in rows.filter(pl.col(LEFT_OUT) > 0).partition_by(LEFT_OUT):
                self.tally(part[LEFT_OUT][0], part)
            rows = rows.filter(pl.col(LEFT_OUT) == 0)
            models = keys.distinct(rows[MODEL])
        for flag in FLAGS.keys() & {*rows.columns}:
            if rows[flag].any():
                self.tally(flag, rows[[MODEL, FILE, ROW]].filter(rows[flag]))
        self._scored_models.update(models)
        return rows

    def _described(self, why: int | str) -> str:
        counts, first = self._odd[why]
        amount = f"{counts.total():,} of {text.format_count(self.count, 'forecast')}"
        example = f"The first is at {keys.place(first, self.sources)}"
        if why != UNOBSERVED and len(self._models) > 1:
            most = ", ".join(f"{model} ({count:,})" for model, count in counts.most_common(5))
            example = f"By model: {most}{', ...' * (len(counts) > 5)}. {example}"
        if isinstance(why, str):
            return f"{FLAGS[why].format(amount)}. {example}."
        fix = " --levels chooses fewer." * (why == INCOMPLETE)
        return f"Left out {amount}: {REASONS[why]}. {example}.{fix}"

    def refuse(self, join: Join | None) -> NoReturn:
        """Say why no forecast is left."""
        why = " ".join(self._described(why) for why in self._odd)
        if join is not None and UNOBSERVED in self._odd:
            first = self._odd[UNOBSERVED][1]
            case = keys.described(first, [key for key in join.keys if key in first])
            why += f" It has {case}; {join.example()}."
        raise ValueError(f"no forecast can be scored. {why}")

    def notes(self) -> list[Note]:
        """Return a note for each reason and flag that was met."""
        # Ties are usual in counts, and leave the main scores whole.
        kinds: dict[Any, Any] = {**dict.fromkeys(FLAGS, UserWarning), TIED: None}
        notes = [Note(self._described(why), kinds.get(why, LeftOutWarning)) for why in self._odd]
        if absent := self._models - self._scored_models:
            notes.append(
                Note(f"Nothing is left of {text.format_list(sorted(absent))}.", LeftOutWarning)
            )
        return notes
