"""Benchmarks of the energy and variogram scores against other libraries ("peers")."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import scoringrules
import torch

import properly as pr
from benchmarks.measure import (
    Benchmark,
    Peer,
    Row,
    make_backward_call,
    make_blocking_call,
    make_memory_bound_call,
)
from benchmarks.scoringrules_backends import bind_backend
from properly import metrics

Size = tuple[int, int, int]

# Above this many pairwise differences, an implementation that stores them all is never fastest.
_MAX_PAIRWISE_ELEMENTS = 1 << 26


def _draw_members_and_observations(size: Size, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(size)
    return rng.standard_normal(size, dtype), rng.standard_normal(size[::2], dtype)


def _move_member_axis_first(members: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(members.swapaxes(0, 1))


def _compute_energy_score(members: Any, observed: Any) -> Any:
    return pr.energy_score(pr.Ensemble(members, axis=1), observed)


def _compute_cdist_energy_score(
    members: torch.Tensor, observed: torch.Tensor, mode: str
) -> torch.Tensor:
    size = members.shape[1]
    error = torch.linalg.vector_norm(members - observed[:, None], dim=-1).mean(-1)
    spread = torch.cdist(members, members, compute_mode=mode).sum((1, 2))
    return error - spread / (2 * size * (size - 1))


_CDIST = {
    "cdist, matrix product": partial(_compute_cdist_energy_score, mode="use_mm_for_euclid_dist"),
    "cdist, direct": partial(_compute_cdist_energy_score, mode="donot_use_mm_for_euclid_dist"),
}


def _build_energy_forward_benchmark(size: Size, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    call_properly_api = partial(_compute_energy_score, x, y)
    expected, peer_function = (
        cache(call_properly_api),
        partial(scoringrules.es_ensemble, estimator="fair"),
    )
    calls = {name: partial(f, *map(torch.from_numpy, (x, y))) for name, f in _CDIST.items()}
    calls["scoringrules, numba"] = partial(bind_backend(peer_function, "numba"), y, x)
    jitted = []
    if x.size * size[1] <= _MAX_PAIRWISE_ELEMENTS:
        call = make_blocking_call(jax.jit(peer_function), y, x)
        jitted.append(Peer("scoringrules", call, expected))
    drop_in = partial(metrics.energy_score, _move_member_axis_first(x), y, reduction="none")
    peers = [Peer(name, call, expected) for name, call in calls.items()]
    return Benchmark(
        call_properly_api,
        peers,
        make_memory_bound_call(y[:, 0], x, y),
        Peer("properly.metrics", drop_in, expected),
        jitted,
    )


def _build_energy_backward_benchmark(size: Size, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    call_properly_api = make_backward_call(_compute_energy_score, x, y)
    expected = cache(call_properly_api)
    peers = [Peer(name, make_backward_call(loss, x, y), expected) for name, loss in _CDIST.items()]
    drop_in = make_backward_call(
        partial(metrics.energy_score, reduction="none"), _move_member_axis_first(x), y
    )
    drop_in_peer = Peer("properly.metrics", drop_in, lambda: expected().swapaxes(0, 1))
    return Benchmark(call_properly_api, peers, make_memory_bound_call(x, x, y), drop_in_peer)


def _compute_torch_variogram(members: torch.Tensor, observed: torch.Tensor) -> torch.Tensor:
    first, second = torch.triu_indices(*members.shape[-1:] * 2, offset=1)
    predicted = (members[..., first] - members[..., second]).abs_().sqrt_().mean(1)
    actual = (observed[:, first] - observed[:, second]).abs_().sqrt_()
    return 2 * (predicted - actual).square_().sum(-1)


def _build_variogram_benchmark(size: Size, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)

    def call_properly_api() -> np.ndarray:
        return pr.variogram_score(pr.Ensemble(x, axis=1), y)

    expected, peer_function = cache(call_properly_api), scoringrules.vs_ensemble
    calls = {
        f"scoringrules, {backend}": partial(bind_backend(peer_function, backend), y, x)
        for backend in ("numba", "numpy")
    }
    calls["plain PyTorch"] = partial(_compute_torch_variogram, *map(torch.from_numpy, (x, y)))
    drop_in = partial(metrics.variogram_score, _move_member_axis_first(x), y, reduction="none")
    return Benchmark(
        call_properly_api,
        [Peer(name, call, expected) for name, call in calls.items()],
        make_memory_bound_call(y[:, 0], x, y),
        Peer("properly.metrics", drop_in, lambda: expected() / 2),
        [Peer("scoringrules", make_blocking_call(jax.jit(peer_function), y, x), expected)],
    )


_ENERGY = {
    (100_000, 10, 2): 12,
    (8000, 50, 3): 12,
    (16, 1000, 8): 5,
    (1, 20_000, 8): 5,
    (2000, 50, 24): 5,
    (1000, 30, 100): 5,
    (200, 50, 1000): 4,
    (16, 8, 100_000): 4,
    (2, 8, 1_000_000): 4,
}
_TABLES: dict[str, tuple[Callable[[Size, str], Benchmark], dict[Size, float]]] = {
    "Energy score": (_build_energy_forward_benchmark, _ENERGY),
    "Energy score, forward and backward": (_build_energy_backward_benchmark, _ENERGY),
    "Variogram score": (_build_variogram_benchmark, {(512, 50, 24): 10, (8, 20, 500): 10}),
}


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each table and input shape in `_TABLES`, in both dtypes."""
    for table, (build, sizes) in _TABLES.items():
        for size, target in sizes.items():
            label = " x ".join(f"{length:,}" for length in size)
            for dtype in "float32", "float64":
                heading = "Cases x members x variables"
                yield Row(table, heading, label, dtype, target, partial(build, size, dtype))
