"""A few forecasts whose scores can be worked out on paper."""

import numpy as np
import pandas as pd

HEADER = "reference_date,target,horizon,target_end_date,location,output_type,output_type_id,value\n"
FORECASTS = HEADER + "".join(
    f"2026-01-10,flu,{horizon},{date},{location},quantile,{level},{value}\n"
    for horizon, date in [(0, "2026-01-10"), (1, "2026-01-17")]
    for location in ("01", "NA")
    for level, value in [(0.25, 2), (0.5, 4.5), (0.75, 8)]
)
TRUTH = """\
date,location,value
2026-01-10,01,4.5
2026-01-10,NA,11
2026-01-17,01,0
2026-01-17,NA,5
"""
WIS = np.array([3, 15.5, 11.5, 3.5]) / 3
"""Of each forecast, in order."""


def season(dates=14, models=("a", "b", "c"), kind="quantile", seed=0):
    """Return a long table with observations. Later models are more biased."""
    rng = np.random.default_rng(seed)
    ids = [0.1, 0.25, 0.5, 0.75, 0.9] if kind == "quantile" else range(6)
    levels = {
        "model": models,
        "reference_date": pd.date_range("2026-01-03", periods=dates, freq="7D").strftime("%F"),
        "location": ["01", "02", "US"],
        "horizon": [1, 2],
        "quantile_level" if kind == "quantile" else "sample_id": ids,
    }
    shape = [len(values) for values in levels.values()]
    table = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    bias = 0.7 * np.arange(len(models)).reshape(-1, 1, 1, 1, 1)
    draws = rng.normal(10 + bias, 1, shape)
    table["predicted"] = (np.sort(draws) if kind == "quantile" else draws).ravel()
    table["observed"] = np.broadcast_to(rng.normal(10, 1, (*shape[1:-1], 1)), shape).ravel()
    return table
