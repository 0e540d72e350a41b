"""Benchmarks of the ensemble CRPS on in-memory xarray DataArrays."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import scores
import xarray as xr
import xskillscore

import properly as pr
from benchmarks.crps_rows import VALUE_COUNT
from benchmarks.measure import Benchmark, Peer, Row

_GRID = {"lat": np.linspace(90, -90, 121), "lon": np.arange(240) * 1.5}
_MEMBER_AXES = {"first": 0, "in the middle": 1, "last": 3}


def _build_benchmark(size: int, axis: int, dtype: str) -> Benchmark:
    times = np.arange(round(VALUE_COUNT / size / 121 / 240)).astype("M8[D]")
    coords, rng = {"time": times, **_GRID}, np.random.default_rng(size)
    y = xr.DataArray(rng.standard_normal((len(times), 121, 240), dtype), coords)
    shape, dims = [*y.shape], [*y.dims]
    shape.insert(axis, size)
    dims.insert(axis, "member")
    x = xr.DataArray(rng.standard_normal(shape, dtype), coords, dims)

    def call_properly_api() -> xr.DataArray:
        return pr.crps(pr.Ensemble(x, dim="member"), y, fair=False)

    calls = {
        "scores": partial(
            scores.probability.crps_for_ensemble, x, y, "member", preserve_dims="all"
        ),
        "xskillscore": partial(xskillscore.crps_ensemble, y, x, dim=[]),
    }
    peers = [Peer(name, call, cache(call_properly_api)) for name, call in calls.items()]
    members, observed = x.values, y.values
    return Benchmark(
        call_properly_api,
        peers,
        unlabelled=lambda: pr.crps(pr.Ensemble(members, axis=axis), observed, fair=False),
    )


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each member count, position of the member axis, and dtype."""
    for size in 10, 51:
        for position, axis in _MEMBER_AXES.items():
            for dtype in "float32", "float64":
                build = partial(_build_benchmark, size, axis, dtype)
                yield Row("xarray", "Members", f"{size}, {position}", dtype, 10, build)
