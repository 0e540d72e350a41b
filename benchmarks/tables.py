"""Time `properly score` on the CDC's FluSight influenza forecasts and on simulated files."""

import io
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import ndtri

from benchmarks.processes import Run, measure_commands

_FLUSIGHT = Path(__file__).parents[2] / "shared" / "data" / "flusight"
_PEERS = str(Path(__file__).with_name("table_peers.py"))
_LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
_MODELS, _LOCATIONS, _HORIZONS = 20, 544, 4  # Each file has 544 x 4 x 23 levels = 50,048 rows.


def write_simulated_forecasts(directory: Path, weeks: int) -> tuple[Path, Path]:
    """Write simulated quantile forecasts, as one CSV file per model and week, and observations.

    Return the paths of the forecast directory and of the observation file.
    """
    rng = np.random.default_rng(0)
    days = [date(2020, 1, 4) + timedelta(weeks=week) for week in range(weeks + _HORIZONS)]
    locations = pl.DataFrame({"location": [f"L{n:04}" for n in range(_LOCATIONS)]})
    truth = pl.DataFrame({"target_end_date": days}).join(locations, how="cross")
    truth = truth.with_columns(oracle_value=rng.poisson(500, len(truth)))
    truth.write_csv(directory / "oracle-output.csv")
    rows = locations.join(pl.DataFrame({"horizon": range(_HORIZONS)}), how="cross")
    rows = rows.join(pl.DataFrame({"output_type_id": _LEVELS}), how="cross")
    for model in range(_MODELS):
        (model_directory := directory / "model-output" / f"team-{model}").mkdir(parents=True)
        for day in days[:weeks]:
            values = rng.normal(500, 1 + model, (_LOCATIONS * _HORIZONS, 1)) + 22 * ndtri(_LEVELS)
            rows.with_columns(
                reference_date=day,
                target=pl.lit("wk inc flu hosp"),
                target_end_date=day + pl.duration(weeks="horizon"),
                output_type=pl.lit("quantile"),
                value=values.ravel().round(2),
            ).write_csv(model_directory / f"{day}-team-{model}.csv")
    return directory / "model-output", directory / "oracle-output.csv"


def _measure_simulated_forecasts(weeks: int) -> dict[str, Run]:
    with tempfile.TemporaryDirectory() as directory:
        files = write_simulated_forecasts(Path(directory), weeks)
        commands = {
            "properly score": ["properly", "score", *files, "--format=csv"],
            "properly score, only the WIS": ["properly", "score", *files, "--scores=wis"],
            "Polars, only reading and grouping": [_PEERS, "read_and_group_files", *files],
            "pandas and scoringrules, only the WIS": [_PEERS, "score_with_pandas", *files],
        }
        properly_run, *_, peer_run = (runs := measure_commands(commands, 3)).values()
    actual, expected = (
        pl.read_csv(io.StringIO(run.stdout.strip())).sort("model")["wis"]
        for run in (properly_run, peer_run)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    return runs


def measure_all_rows() -> dict[str, dict[str, Run]]:
    """Time `properly score` and its baselines on each data set. Needs 4 GB of temporary disk."""
    results = {}
    if _FLUSIGHT.is_dir():
        files = _FLUSIGHT / "model-output", _FLUSIGHT / "target-data" / "oracle-output.csv"
        where = [
            f"--where={condition}"
            for condition in ("target=wk inc flu hosp", "horizon>=0", "location!=US")
        ]
        commands = {
            "properly score": ["properly", "score", *files, *where, "--output-type=quantile"],
            "Polars, only importing and reading": [_PEERS, "read_files", *files],
        }
        results["8 FluSight submissions"] = measure_commands(commands, 10)
    for weeks in 5, 50:
        results[f"{weeks} million rows in {weeks * _MODELS:,} files"] = (
            _measure_simulated_forecasts(weeks)
        )
    return results
