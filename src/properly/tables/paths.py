"""Sample paths: cases that form one vector, whose draws are matched by their ids."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from properly.forecasts.ensemble import Ensemble
from properly.scores.energy import energy_score
from properly.scores.variogram import variogram_score
from properly.tables import names
from properly.tables.filters import check_columns
from properly.tables.names import COMPONENTS, FILE, GAPS, LEFT_OUT, MODEL, ROW, START, TYPE
from properly.tables.scoring import EMPTY, UNMATCHED_SAMPLES, UNOBSERVED, Scorer


def path_keys(keys: Sequence[str], joint: Sequence[str]) -> list[str]:
    """Return the keys of a path: not the joint ones, nor those that change along with them."""
    check_columns(joint, [key for key in keys if key not in (MODEL, TYPE)], "join along")
    along = {*joint}
    if along & {*names.HORIZONS, *names.VALID_DATES}:
        along |= {*names.HORIZONS, *names.VALID_DATES}
        if (
            not {*keys} & {*names.ORIGINS}
            and {*keys} & {*names.HORIZONS}
            and {*keys} & {*names.VALID_DATES}
        ):
            raise ValueError(
                "a path over horizons needs the date on which it was made; add a column such as "
                "reference_date"
            )
    if along & {"location", "location_name"}:
        along |= {"location", "location_name"}
    return [key for key in keys if key not in along]


def scored_paths(scorer: Scorer, keys: Sequence[str]) -> pl.DataFrame:
    """Return a row for each path, with its energy and variogram scores."""
    rows, options = scorer.cases.rows.with_row_index("CASE"), scorer.options
    steps = names.first_of(names.HORIZONS, rows.columns)
    # Paths made on different dates have the same horizons, but not the same dates.
    joint = [steps if steps and name in names.VALID_DATES else name for name in options.joint]
    component = pl.concat_str(pl.col(*dict.fromkeys(joint)).fill_null(""), separator="/")
    paths = rows.group_by(keys, maintain_order=True).agg(
        pl.col(FILE, ROW).first(),
        pl.col("CASE").alias(START),
        component.sort().str.join(", ").alias(COMPONENTS),
    )
    widths, cases = paths[START].list.len().to_numpy(), paths[START].explode().to_numpy()
    starts, observed = widths.cumsum(dtype=int) - widths, scorer.observed()
    energy, variogram = np.full((2, len(paths)), np.nan)
    gaps, left_out = np.zeros(len(paths), bool), np.full(len(paths), UNMATCHED_SAMPLES, np.int8)
    for own, ids, values in scorer.samples():
        ids, places = np.broadcast_to(ids, values.shape), np.full(len(rows), -1)
        places[own] = np.arange(len(own))
        for width in np.unique(widths):
            at = np.flatnonzero(widths == width)
            members = cases[starts[at, None] + np.arange(width)]
            whole = (places[members] >= 0).all(1)
            at, members = at[whole], members[whole]
            matched = (ids[places[members]] == ids[places[members[:, :1]]]).all((1, 2))
            at, draws, y = at[matched], values[places[members[matched]]], observed[members[matched]]
            if len(at):
                forecast, gaps[at] = Ensemble(draws, axis=2), np.isnan(draws).any((1, 2))
                energy[at] = energy_score(forecast, y, fair=options.fair, nan_policy="omit")
                if options.wants("VARIOGRAM_SCORE"):
                    variogram[at] = variogram_score(
                        forecast, y, p=options.variogram_p, nan_policy="omit"
                    )
                left_out[at] = np.where(
                    np.isnan(y).any(1), UNOBSERVED, EMPTY * np.isnan(energy[at])
                )
    scores = {"ENERGY_SCORE": energy, "VARIOGRAM_SCORE": variogram, GAPS: gaps, LEFT_OUT: left_out}
    return paths.hstack(pl.DataFrame(scores))
