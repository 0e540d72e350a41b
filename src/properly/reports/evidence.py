"""One model's cases as flat arrays, whatever container they came in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.calibration.pit import CaseDiagnostics

Flat = NDArray[Any]


class Form(NamedTuple):
    """What sets how finely a PIT can place an outcome."""

    members: int = 0
    levels: tuple[float, ...] = ()
    categories: int = 0
    is_event: bool = False


@dataclass(frozen=True)
class Evidence:
    """Each array has a value for each case."""

    form: Form
    scores: dict[str, Flat]
    """The main one first."""
    diagnosis: CaseDiagnostics
    name_of: Callable[[int], str]
    """Says which case lies at a position."""
    covariates: dict[str, Flat] = field(default_factory=dict)
    dates: Flat | None = None
    """Counted from 0, in order."""
    places: Flat | None = None
    """Counted from 0. Each has a climatology of its own."""
    weights: Flat | None = None
    units: str = ""
    crossed: Flat | None = None
    """For quantiles, whether a value is below that of a lower level."""

    def complete(self) -> Evidence:
        """Return the cases that have a score and a PIT."""
        kept = ~(np.isnan(next(iter(self.scores.values()))) | np.isnan(self.diagnosis.pit))
        if self.weights is not None:
            kept &= self.weights > 0
        if kept.all():
            return self
        at = np.flatnonzero(kept)
        return replace(
            self,
            scores={name: values[at] for name, values in self.scores.items()},
            diagnosis=CaseDiagnostics(*(values[at] for values in self.diagnosis)),
            name_of=lambda position: self.name_of(int(at[position])),
            covariates={name: values[at] for name, values in self.covariates.items()},
            dates=None if self.dates is None else self.dates[at],
            places=None if self.places is None else self.places[at],
            weights=None if self.weights is None else self.weights[at],
            crossed=None if self.crossed is None else self.crossed[at],
        )
