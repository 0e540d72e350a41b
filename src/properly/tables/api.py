"""Scoring a table from Python."""

import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from properly import text
from properly.tables import frames, summary
from properly.tables.job import scored_cases
from properly.tables.options import column_names, read_options

Several = str | Iterable[str] | None


def score_table(
    forecasts: Any,
    observations: Any = None,
    *,
    by: Several = "model",
    where: Several = None,
    output_type: Several = None,
    scores: Several = None,
    per_case: bool = False,
    baseline: str | None = None,
    rank_by: str | None = None,
    scaled_loss: bool = False,
    levels: Iterable[float] | None = None,
    coverage: Iterable[float] | None = None,
    categories: Iterable[Any] | None = None,
    joint: Several = None,
    variogram_p: float = 0.5,
    fair: bool | float = True,
    transform: str | None = None,
    pool_targets: bool = False,
    columns: Mapping[str, str] | None = None,
    ignore: Several = None,
    date_order: str | None = None,
    hub_config: str | PathLike[str] | None = None,
) -> Any:
    """Score a table of forecasts, and return the mean scores of each group. Lower is better.

    The layout is recognised from the columns: those of hubverse, the older hubs, scoringutils and
    Nixtla, or a column for each quantile or member. Forecasts that are left out, such as those
    with no observation, are counted in a `LeftOutWarning`.

    Parameters
    ----------
    forecasts
        A CSV or Parquet file, a folder or a pattern; a pandas, Polars or Arrow frame; a list of
        those; or a dict from each model's name to one.
    observations
        The same, unless the forecasts have a column of observations.
    by
        The columns to group by. Output types and targets are always kept apart.
    where
        Conditions such as ``"horizon>=0"`` or ``"location!=US,72"``.
    output_type
        The kinds of forecast to keep, such as ``"quantile"``.
    scores
        The scores to find beside the main one of each output type, such as ``"bias,coverage"``,
        or ``"main"`` for no others. By default all of them.
    per_case
        Return a row for each forecast instead.
    baseline
        The model by which to scale the relative skill.
    rank_by
        The score behind the relative skill, if not the main one of each output type.
    scaled_loss
        Add each group's total WIS or CRPS over its total absolute observation.
    levels
        The quantile levels to compare on. By default the hub's, or else the commonest set.
    coverage
        The intervals whose coverage is given. By default 0.5, 0.9 and 0.95.
    categories
        The categories of pmf forecasts, in order. By default the hub's.
    joint, variogram_p
        Score sample paths along these columns by the energy score, and the variogram score of
        this order.
    fair
        As for `crps`.
    transform
        ``"log1p"`` or ``"sqrt"``, applied to forecasts and observations.
    pool_targets
        Average over different targets.
    columns
        Our names for your columns, such as ``{"observed": "sales", "location": "fips"}``.
    ignore
        Columns that do not identify a case.
    date_order
        ``"day-first"`` or ``"month-first"``, for dates such as 01/02/2026.
    hub_config
        A hub's folder or tasks.json, if it does not lie above the forecasts.

    Returns
    -------
    frame
        Of the kind given as `forecasts`. For files, a Polars frame.

    Examples
    --------
    >>> import polars as pl
    >>> table = pl.DataFrame({"day": [1, 2], "q25": 2, "q50": 4, "q75": 8, "y": [4, 10]})
    >>> pr.score_table(table).select("n", "wis", "coverage_50").row(0)
    (2, 2.6666666666666665, 0.5)
    """
    options = read_options(
        where=where,
        output_type=output_type,
        scores=scores,
        rank_by=rank_by,
        levels=levels,
        coverage=coverage,
        categories=categories,
        joint=joint,
        variogram_p=variogram_p,
        fair=fair,
        transform=transform,
        pool_targets=pool_targets,
        columns=columns,
        ignore=ignore,
        date_order=date_order,
        hub_config=hub_config,
    )
    with scored_cases(forecasts, observations, options) as scored:
        if per_case:
            result = summary.per_case(scored)
        else:
            result = summary.summarise(
                scored,
                column_names(by),
                baseline=baseline,
                rank_by=rank_by,
                scaled_loss=scaled_loss,
            )
    for note in scored.notes:
        if note.warning:
            warnings.warn(text.escape_control_characters(note.text), note.warning, stacklevel=2)
    return frames.like(result, forecasts)
