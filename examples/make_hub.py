"""Write a small simulated forecast hub: `python examples/make_hub.py DIRECTORY`."""

import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import ndtri

LEVELS = np.array([0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975])
LOCATIONS = {"01": 300, "06": 1500, "25": 500, "48": 1200}
WEEKS, HORIZONS, NOISE = 30, 3, 0.15

output_directory, rng = Path(sys.argv[1]), np.random.default_rng(0)
days = [date(2025, 10, 4) + timedelta(weeks=week) for week in range(WEEKS + HORIZONS)]
wave = 0.1 + np.exp(-(((np.arange(len(days)) - 15) / 6) ** 2))
expected = np.outer(wave, list(LOCATIONS.values()))
observed = (expected * rng.lognormal(0, NOISE, expected.shape)).round()

# Model: (its median for a week and horizon, its spread on the log scale).
models = {
    "calibrated": (lambda week, horizon: expected[week + horizon], NOISE),
    "overconfident": (lambda week, horizon: expected[week + horizon], NOISE / 4),
    "too-high": (lambda week, horizon: 1.3 * expected[week + horizon], NOISE),
    "baseline": (lambda week, _: observed[week], 3 * NOISE),
}
for model, (median, spread) in models.items():
    (model_directory := output_directory / "model-output" / model).mkdir(
        parents=True, exist_ok=True
    )
    for week, day in enumerate(days[:WEEKS]):
        rows = [
            {
                "reference_date": day,
                "horizon": horizon,
                "target_end_date": days[week + horizon],
                "location": location,
                "output_type": "quantile",
                "output_type_id": level,
                "value": round(middle * np.exp(spread * ndtri(level)), 1),
            }
            for horizon in range(1, HORIZONS + 1)
            for location, middle in zip(LOCATIONS, median(week, horizon), strict=True)
            for level in LEVELS
        ]
        pl.DataFrame(rows).write_csv(model_directory / f"{day}-{model}.csv")

cases = pl.DataFrame({"date": days}).join(pl.DataFrame({"location": [*LOCATIONS]}), how="cross")
cases.sort("date", "location").with_columns(value=observed.ravel()).write_csv(
    output_directory / "target-data.csv"
)
