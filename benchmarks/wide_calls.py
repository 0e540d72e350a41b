"""Build equivalent calls of properly and other libraries ("peers"), for each kind of input."""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import polars as pl
import torch
import xarray as xr

import properly as pr
from benchmarks.measure import Call, make_blocking_call
from benchmarks.scoringrules_backends import bind_backend
from benchmarks.wide_draws import Arrays, make_levels
from benchmarks.wide_scores import FORECAST_BUILDERS, Function, Score
from properly.cli import main

Calls = tuple[Call, dict[str, Call]]

FLOOR_KEY = "reading"
"""In a dict of calls to time, the key of the call that only reads the input file."""

_get_scratch_directory = cache(tempfile.TemporaryDirectory)


def _call_properly_api(score: Score, y: Any, *forecast: Any) -> Any:
    return score.function(FORECAST_BUILDERS[score.input_type](*forecast, axis=1), y)


def _bind_portable_peers(score: Score, backend: str) -> dict[str, Function]:
    return {f"{n}, {backend}": bind_backend(f, backend) for n, f in score.portable.items()}


def _get_array_peers(score: Score) -> dict[str, Function]:
    return (
        _bind_portable_peers(score, "numpy")
        | _bind_portable_peers(score, "numba")
        | dict(score.on_numpy)
    )


def _get_tensor_peers(score: Score) -> dict[str, Function]:
    return _bind_portable_peers(score, "torch") | dict(score.on_torch)


def _bind_peers(score: Score, arrays: Arrays) -> dict[str, Call]:
    tensors = [*map(torch.from_numpy, arrays)]
    peers = {name: partial(f, *arrays) for name, f in _get_array_peers(score).items()}
    return peers | {name: partial(f, *tensors) for name, f in _get_tensor_peers(score).items()}


def _build_numpy_calls(score: Score, arrays: Arrays) -> Calls:
    return partial(_call_properly_api, score, *arrays), _bind_peers(score, arrays)


def _build_torch_calls(score: Score, arrays: Arrays, drop_in: str = "") -> Calls:
    def call_with_numpy(function: Function) -> torch.Tensor:
        return torch.as_tensor(function(*[tensor.numpy() for tensor in tensors]))

    tensors = [*map(torch.from_numpy, arrays)]
    peers = {name: partial(call_with_numpy, f) for name, f in _get_array_peers(score).items()}
    peers |= {name: partial(f, *tensors) for name, f in _get_tensor_peers(score).items()}
    return partial(
        score.drop_in.get(drop_in) or partial(_call_properly_api, score), *tensors
    ), peers


def _build_gradient_calls(score: Score, arrays: Arrays) -> Calls:
    def compute_gradients(loss: Function) -> Any:
        return torch.autograd.grad(loss(y, *leaves).mean(), leaves)

    y, *leaves = map(torch.from_numpy, arrays)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    peers = {name: partial(compute_gradients, f) for name, f in _get_tensor_peers(score).items()}
    return partial(compute_gradients, partial(_call_properly_api, score)), peers


def _build_jax_calls(score: Score, arrays: Arrays) -> Calls:
    peers = {
        name: make_blocking_call(jax.jit(f), *arrays)
        for name, f in _bind_portable_peers(score, "jax").items()
    }
    return make_blocking_call(jax.jit(partial(_call_properly_api, score)), *arrays), peers


def _build_xarray_calls(score: Score, arrays: Arrays) -> Calls:
    def call_properly_api() -> Any:
        return score.function(FORECAST_BUILDERS[score.input_type](*forecast, dim="member"), y)

    coords = {"case": np.arange(len(arrays[0]))}
    y, *forecast = (xr.DataArray(a, coords, ("case", "member")[: a.ndim]) for a in arrays)
    cores = [array.dims[1:] for array in (y, *forecast)]
    applied = partial(xr.apply_ufunc, input_core_dims=cores)
    return call_properly_api, {
        n: partial(applied, f, y, *forecast) for n, f in _get_array_peers(score).items()
    }


def _build_table_calls(
    score: Score,
    arrays: Arrays,
    *,
    command: bool = False,
    shuffled: bool = False,
    scores: str | None = None,
) -> Calls:
    """Write `arrays` to a CSV file with one row per value, and return calls that score it.

    The result is (properly's call, {name: baseline call}). Baselines read the file with pandas and
    compute only `score`. With `command`, properly runs through its command-line entry point.
    """
    (y, x), is_quantile = arrays, score.input_type == "quantiles"
    cases, size = x.shape
    rows = pl.DataFrame(
        {
            "model": np.repeat(np.arange(cases) % 4, size),
            "location": np.repeat(np.arange(cases) // 4, size),
            "quantile_level" if is_quantile else "sample_id": np.tile(
                make_levels(size) if is_quantile else np.arange(size), cases
            ),
            "predicted": x.ravel().astype(float),
            "observed": np.repeat(y[np.arange(cases) // 4], size).astype(float),
        }
    )
    path = Path(_get_scratch_directory().name, f"{cases}x{size}.csv")
    rows.sample(fraction=1, shuffle=shuffled, seed=0).write_csv(path)

    def run_command() -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
            if main(["score", str(path)]):
                raise RuntimeError(errors.getvalue())

    def score_with_pandas(function: Function) -> pd.Series:
        table = pd.read_csv(path, engine="pyarrow")
        table = table.sort_values(rows.columns[:3]) if shuffled else table
        first_rows, values = table[::size], table.predicted.to_numpy().reshape(-1, size)
        case_scores = pd.Series(function(first_rows.observed.to_numpy(), values), first_rows.model)
        return case_scores.groupby("model").mean()

    peers = {
        f"pandas and {n}": partial(score_with_pandas, f) for n, f in _get_array_peers(score).items()
    }
    peers[FLOOR_KEY] = partial(pl.read_csv, path)
    return run_command if command else partial(pr.score_table, path, scores=scores), peers


def get_interfaces(name: str, score: Score) -> dict[str, Callable[[Score, Arrays], Calls]]:
    """Return {interface name, such as "xarray": function that builds the calls to time}.

    An interface is included only if another library can compute `score` through it.
    """
    builders = {"NumPy": _build_numpy_calls, "PyTorch": _build_torch_calls}
    if score.has_gradients and _get_tensor_peers(score):
        builders["PyTorch, gradients"] = _build_gradient_calls
    if score.has_gradients and score.portable:
        builders["JAX, jit"] = _build_jax_calls
    if score.has_gradients and score.input_type not in ("vectors", "bins"):
        builders["xarray"] = _build_xarray_calls
    builders |= {drop_in: partial(_build_torch_calls, drop_in=drop_in) for drop_in in score.drop_in}
    if name in ("crps", "wis"):
        builders["table"] = _build_table_calls
        builders["table, shuffled"] = partial(_build_table_calls, shuffled=True)
        builders["table, one score"] = partial(_build_table_calls, scores=name)
        builders["command"] = partial(_build_table_calls, command=True)
    return builders
