"""Write sample metric checkpoints and command outputs, such as those in `v1/`, by the public API.

`python tests/stored_formats/samples.py DIRECTORY` writes the samples for a new format version.
The files in `v1/` were written by commit a656410, and must never be regenerated.
"""

import contextlib
import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr

import properly as pr
from properly import metrics, torchmetrics
from properly.cli import main

LEVELS = [0.1, 0.5, 0.9]


def make_values(seed, *shape):
    """Return pseudo-random values without NumPy's or PyTorch's RNG, whose streams may change."""
    index = np.arange(np.prod(shape)).reshape(shape) + 1000 * seed
    return (index * index * 7919 + index * 104729) % 1009 / 128 - 4


def make_tensor(seed, *shape):
    return torch.from_numpy(make_values(seed, *shape))


def make_ensemble_batch(seed):
    return make_tensor(seed, 6, 5), make_tensor(seed + 10, 6)


def make_quantile_batch(seed):
    quantiles = make_tensor(seed, 3, 6).sort(0).values
    return dict(zip(LEVELS, quantiles, strict=True)), make_tensor(seed + 10, 6)


def make_vector_batch(seed):
    return make_tensor(seed, 5, 6, 3), make_tensor(seed + 10, 6, 3)


def make_bounds(seed):
    return tuple(make_tensor(seed, 2, 6).sort(0).values)


def make_interval_batch(seed):
    return *make_bounds(seed), make_tensor(seed + 10, 6)


def make_forecast_batch(seed):
    members, observed = make_ensemble_batch(seed)
    return pr.Ensemble(members, axis=1), observed


def make_weighted_batch_with_nan(seed):
    forecast, observed = make_forecast_batch(seed)
    observed[0] = torch.nan
    return forecast, observed, make_tensor(seed + 20, 6).abs()


def make_vector_forecast_batch(seed):
    members, observed = make_vector_batch(seed)
    return pr.Ensemble(members, axis=0), observed


_Crps, _MeanScore = torchmetrics.ContinuousRankedProbabilityScore, torchmetrics.MeanScore

# Maps each sample name to (metric constructor, function that makes an input batch).
METRICS = {
    "ensemble_crps": (_Crps, make_ensemble_batch),
    "ensemble_crps_sum": (functools.partial(_Crps, "sum"), make_ensemble_batch),
    "ensemble_crps_none": (functools.partial(_Crps, "none"), make_ensemble_batch),
    "mean_score": (functools.partial(_MeanScore, pr.crps), make_forecast_batch),
    "mean_score_omit": (
        functools.partial(_MeanScore, pr.crps, fair=False, nan_policy="omit"),
        make_weighted_batch_with_nan,
    ),
    "mean_score_randomised": (functools.partial(_MeanScore, pr.pit), make_forecast_batch),
    "mean_score_array_option": (
        functools.partial(_MeanScore, pr.variogram_score, pair_weights=1 - np.eye(3)),
        make_vector_forecast_batch,
    ),
    "quantile_crps": (metrics.ContinuousRankedProbabilityScore, make_quantile_batch),
    "energy_score": (functools.partial(metrics.EnergyScore, beta=0.5), make_vector_batch),
    "vario_score": (metrics.VarioScore, make_vector_batch),
    "variogram_score": (metrics.VariogramScore, make_vector_batch),
    "interval_score": (metrics.IntervalScore, make_interval_batch),
    "interval_coverage": (metrics.PredictionIntervalCoverageProbability, make_interval_batch),
    "interval_width": (metrics.MeanPredictionIntervalWidth, make_bounds),
    "sharpness": (metrics.Sharpness, make_bounds),
    "expected_calibration_error": (metrics.ExpectedCalibrationError, make_quantile_batch),
    "marginal_calibration_error": (metrics.MarginalCalibrationError, make_vector_batch),
}

_TABLE_COMMANDS = {
    "summary": "score quantiles.csv --by model --baseline a",
    "per_case": "score samples.csv --per-case",
    "pairs": "compare quantiles.csv",
    "models": "compare quantiles.csv --models",
    "grid_summary": "score forecast.nc analysis.nc --by lead",
}

# Maps each output file name to the command that writes it, without the `-o` option.
COMMANDS = {
    **{
        f"{name}.{extension}": command
        for name, command in _TABLE_COMMANDS.items()
        for extension in ("csv", "json", "parquet")
    },
    "maps.nc": "score forecast.nc analysis.nc --by lead,lat,lon",
    "report.html": "report quantiles.csv --where model=a",
}


def make_metric(name, batch_count):
    constructor, make_batch = METRICS[name]
    metric = constructor().set_dtype(torch.float64)
    metric.persistent(True)
    for seed in range(batch_count):
        metric.update(*make_batch(seed))
    return metric


def write_table(path, id_column, ids, date_count):
    keys = {
        "model": ["a", "b"],
        "reference_date": pd.date_range("2026-01-03", periods=date_count, freq="7D"),
        "location": ["01", "US"],
        id_column: ids,
    }
    shape = [len(values) for values in keys.values()]
    table = pd.MultiIndex.from_product(keys.values(), names=keys).to_frame(index=False)
    table["predicted"] = np.sort(make_values(1, *shape)).ravel()
    table["observed"] = np.broadcast_to(make_values(2, *shape[1:-1], 1), shape).ravel()
    table.to_csv(path, index=False)


def write_grid(path, seed, **coords):
    coords |= {"lat": [-60.0, 30.0], "lon": [0.0, 120.0, 240.0]}
    values = 280 + make_values(seed, *map(len, coords.values()))
    field = xr.DataArray(values, coords, tuple(coords), "tas", {"units": "K"})
    field.to_netcdf(path, engine="h5netcdf")


def write_inputs(directory):
    write_table(directory / "quantiles.csv", "quantile_level", LEVELS, date_count=14)
    write_table(directory / "samples.csv", "sample_id", range(5), date_count=2)
    dates, leads = pd.date_range("2026-01-01", periods=5), pd.to_timedelta([1, 2], "D")
    write_grid(directory / "forecast.nc", 3, init=dates[:3], member=range(4), lead=leads)
    write_grid(directory / "analysis.nc", 4, time=dates)


def write_result(name, input_directory, output_directory):
    with contextlib.chdir(input_directory):
        assert main([*COMMANDS[name].split(), "-o", str(output_directory / name)]) == 0


def write_samples(directory):
    for part in "inputs", "results", "states":
        (directory / part).mkdir(parents=True)
    write_inputs(directory / "inputs")
    for name in COMMANDS:
        write_result(name, directory / "inputs", directory / "results")
    for name in METRICS:
        metric = make_metric(name, batch_count=2)
        sample = {"state_dict": metric.state_dict(), "value": metric.compute()}
        torch.save(sample, directory / "states" / f"{name}.pt")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).resolve())
