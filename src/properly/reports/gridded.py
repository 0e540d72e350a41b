"""Reports on the variables of gridded files."""

import itertools
from collections.abc import Sequence

import xarray as xr

from properly.grids.labels import by_plain_name
from properly.grids.results import Grids
from properly.reports.api import report
from properly.reports.results import MOST_SECTIONS, Reports, Section
from properly.tables.filters import check_columns


def report_on_grids(grids: Grids, by: Sequence[str] | None) -> Reports:
    """Return a section for each variable, level and model. `by` are the coordinates to search."""
    if sum(field.size_along(field.apart) for field in grids.fields.values()) > MOST_SECTIONS:
        raise ValueError(
            f"a report takes at most {MOST_SECTIONS} variables, levels and models; choose some "
            "with --variable or --where"
        )
    sections, notes = [], list(grids.notes)
    for name, field in grids.fields.items():
        known = {k: v for k, v in by_plain_name(field.main).items() if v not in field.apart}
        check_columns(by or (), [*known], "search by")
        weights = None if isinstance(field.weights, str) else xr.DataArray(field.weights)
        notes.append("Cases are weighted by area." if weights is not None else str(field.weights))
        for places in itertools.product(*(range(field.main.sizes[dim]) for dim in field.apart)):
            labels = dict(zip(field.apart, places, strict=True))
            result = report(
                *field.part(labels),
                by=None if by is None else [known[key] for key in by],
                weights=weights,
                fair=grids.choices.options.fair,
            )
            title = [name, *(f"{dim} {field.main[dim].values[at]}" for dim, at in labels.items())]
            sections.append(Section(", ".join(title), {"forecast": result}))
    return Reports(sections, list(filter(None, dict.fromkeys(notes))))
