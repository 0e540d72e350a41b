"""Quantiles that decrease with their level. The PIT sorts them, so it cannot show this flaw."""

from typing import Any

import numpy as np

from properly import text
from properly.arrays.host import to_host
from properly.arrays.operands import as_array
from properly.forecasts.quantiles import Quantiles
from properly.reports.evidence import Evidence
from properly.reports.findings import Finding
from properly.scores.decorator import score_function


@score_function(forecast_type=Quantiles, lower_is_better=False)
def mark_crossings(forecast: Quantiles, observed: Any) -> Any:
    """Return 1 for each case that has a value below that of a lower level, and 0 for the others."""
    values = np.moveaxis(to_host(as_array(forecast.values, "values")), forecast.axis, -1)
    values = values[..., np.argsort(forecast.levels)]
    crossed = (values < np.fmax.accumulate(values, axis=-1)).any(-1)
    shape = np.broadcast_shapes(crossed.shape, tuple(as_array(observed, "observed").shape))
    return np.broadcast_to(crossed.astype(np.float32), shape)


def check_crossings(evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """Return a finding if the quantiles cross in most cases, and a note if they do in any."""
    if evidence.crossed is None or not (count := int(np.count_nonzero(evidence.crossed))):
        return [], []
    total = len(evidence.crossed)
    summary = f"the quantiles cross in {count:,} of {text.format_count(total, 'case')}"
    note = f"{summary.capitalize()}. The wis takes them as given; calibration is of sorted values."
    message = f"{summary}: check that the values are in the order of the levels"
    finding = Finding("crossing quantiles", count / total, 0.0, True, message)
    return [finding] * (2 * count > total), [note]
