"""Benchmarks of the ensemble CRPS. Each entry of `_TABLES` defines one table of results."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import torch
import torchmetrics

import properly as pr
import properly.torchmetrics as replacement
from benchmarks import crps_peers as peers
from benchmarks.measure import (
    Benchmark,
    Call,
    Peer,
    Row,
    make_backward_call,
    make_memory_bound_call,
)

VALUE_COUNT = 10_000_000
HEADLINE = "Ensemble CRPS: NumPy, members last"


def _draw_members_and_observations(
    size: int, dtype: str, axis: int = 1, cases: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    cases, rng = cases or VALUE_COUNT // size, np.random.default_rng(size)
    shape = (cases, size) if axis else (size, cases)
    return rng.standard_normal(shape, dtype), rng.standard_normal(cases, dtype)


def _compute_crps(
    members: Any, observed: Any, axis: int = 1, weights: Any = None, **options: Any
) -> Any:
    return pr.crps(pr.Ensemble(members, axis=axis, weights=weights), observed, **options)


def _build_benchmark(
    score: Callable[..., Any], entries: peers.Entries, floor: Call | None = None
) -> Benchmark:
    """Return a benchmark of `score(fair=False)` against other libraries' calls in `entries`.

    Each entry is (name, fair, call), and `call()` must match `score(fair=fair)`.
    """
    compute_scores = cache(lambda fair: np.asarray(score(fair=fair)))

    def get_expected_result(name: str, fair: bool) -> np.ndarray:
        scores = compute_scores(fair)
        return scores.mean() if name == "torchmetrics" and scores.ndim == 1 else scores

    peer_list = [
        Peer(name, call, partial(get_expected_result, name, fair)) for name, fair, call in entries
    ]
    return Benchmark(partial(score, fair=False), peer_list, floor)


def _build_numpy_benchmark(size: int, dtype: str, axis: int = 1) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype, axis)
    return _build_benchmark(
        partial(_compute_crps, x, y, axis),
        peers.generate_forward_peers(x, y, axis),
        make_memory_bound_call(y, x, y),
    )


def _compute_gradient(x: np.ndarray, y: np.ndarray, *, fair: bool) -> torch.Tensor:
    return make_backward_call(partial(_compute_crps, fair=fair), x, y)()


def _build_backward_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    return _build_benchmark(
        partial(_compute_gradient, x, y),
        peers.generate_backward_peers(x, y, 1),
        make_memory_bound_call(x, x, y),
    )


def _build_compiled_benchmark(size: int, dtype: str, *, backward: bool) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    torch.compiler.reset()
    loss = torch.compile(
        partial(peers.compute_pairwise_crps, axis=1), fullgraph=True, dynamic=False
    )
    if backward:
        score, call = partial(_compute_gradient, x, y), make_backward_call(loss, x, y)
    else:
        tensors = torch.from_numpy(x), torch.from_numpy(y)
        score, call = partial(_compute_crps, *tensors), partial(loss, *tensors)
    return _build_benchmark(
        score,
        iter([("torch.compile", True, call)]),
        make_memory_bound_call(x if backward else y, x, y),
    )


def _build_missing_members_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    score = partial(_compute_crps, x, y, nan_policy="omit")
    return _build_benchmark(
        score, peers.generate_nan_aware_peers(x, y, 1), make_memory_bound_call(y, x, y)
    )


def _build_weighted_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    w = np.random.default_rng(0).dirichlet(np.full(size, 2.0), len(x)).astype(dtype)
    return _build_benchmark(
        partial(_compute_crps, x, y, weights=w),
        peers.generate_weighted_peers(x, y, w),
        make_memory_bound_call(y, x, y, w),
    )


def _build_climatology_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    score = partial(_compute_crps, x[0], y, axis=0)
    return _build_benchmark(
        score, peers.generate_nan_aware_peers(np.broadcast_to(x[0], x.shape), y, 1)
    )


def _build_jax_benchmark(size: int, dtype: str, *, jit: bool) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    arrays = jax.numpy.asarray(x), jax.numpy.asarray(y)
    score = jax.jit(_compute_crps, static_argnames="fair") if jit else _compute_crps
    return _build_benchmark(
        lambda fair: score(*arrays, fair=fair).block_until_ready(),
        peers.generate_jax_peers(x, y, 1),
    )


def _build_jax_gradient_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype)
    arrays = jax.numpy.asarray(x), jax.numpy.asarray(y)
    value_and_grad = jax.value_and_grad(lambda x, y, fair: _compute_crps(x, y, fair=fair).mean())
    step = jax.jit(value_and_grad, static_argnums=2)
    entries = (entry for entry in peers.generate_backward_peers(x, y, 1) if "JAX" in entry[0])
    return _build_benchmark(lambda fair: jax.block_until_ready(step(*arrays, fair))[1], entries)


def _build_small_numpy_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype, cases=32)
    return _build_benchmark(
        partial(_compute_crps, x, y), peers.generate_scoringrules_peers("numpy", x, y, m_axis=1)
    )


def _build_small_torch_benchmark(size: int, dtype: str) -> Benchmark:
    x, y = _draw_members_and_observations(size, dtype, cases=32)
    entries = (entry for entry in peers.generate_torch_peers(x, y, 1) if entry[0] == "torchmetrics")
    return _build_benchmark(
        partial(_compute_crps, torch.from_numpy(x), torch.from_numpy(y)), entries
    )


def _build_metric_update_benchmark(size: int, dtype: str, cases: int) -> Benchmark:
    batch = [
        torch.from_numpy(array)
        for array in _draw_members_and_observations(size, dtype, cases=cases)
    ]
    properly_metric, peer_metric = (
        library.ContinuousRankedProbabilityScore()
        for library in (replacement, torchmetrics.regression)
    )

    def update_metric(metric: torchmetrics.Metric) -> float:
        metric.update(*batch)
        return 1.0

    # `metric.update` returns None, so check agreement by calling both metrics on `batch` instead.
    torch.testing.assert_close(properly_metric(*batch), peer_metric(*batch).float())
    peer = Peer(
        "torchmetrics", partial(update_metric, peer_metric), partial(update_metric, properly_metric)
    )
    return Benchmark(peer.expected, [peer])


_FORWARD = dict.fromkeys((2, 4, 11, 20, 51, 64), (10, 6)) | {100: (4, 3), 250: (4, 3), 1000: (3, 2)}
_LONG = dict.fromkeys((10_000, 100_000, 10_000_000), (3, 2))
_BACKWARD = dict.fromkeys((4, 11, 51), (6, 4)) | dict.fromkeys((200, 1000, 100_000), (3, 2))

# Maps a table's title to (benchmark builder, {member count: target speed-ups in float32, float64}).
_TABLES: dict[str, tuple[Callable[[int, str], Benchmark], dict[int, tuple[float, float]]]] = {
    "NumPy, members last": (_build_numpy_benchmark, _FORWARD | _LONG),
    "NumPy, members first": (partial(_build_numpy_benchmark, axis=0), _FORWARD),
    "PyTorch, forward and backward": (_build_backward_benchmark, _BACKWARD),
    "PyTorch against torch.compile, forward": (
        partial(_build_compiled_benchmark, backward=False),
        dict.fromkeys((4, 8, 16, 32, 64), (3, 2)),
    ),
    "PyTorch against torch.compile, forward and backward": (
        partial(_build_compiled_benchmark, backward=True),
        dict.fromkeys((4, 8, 16, 32, 64), (2, 2)),
    ),
    "10% of members missing": (
        _build_missing_members_benchmark,
        dict.fromkeys((11, 51, 1000), (3, 3)),
    ),
    "member weights": (_build_weighted_benchmark, dict.fromkeys((4, 11, 51, 1000), (2, 2))),
    "one ensemble against all observations": (
        _build_climatology_benchmark,
        dict.fromkeys((51, 1000), (2, 2)),
    ),
    "JAX, eager": (partial(_build_jax_benchmark, jit=False), dict.fromkeys((4, 51), (1, 1))),
    "JAX, under jit": (
        partial(_build_jax_benchmark, jit=True),
        {m: _FORWARD[m] for m in (4, 11, 51, 1000)},
    ),
    "JAX, under jit and grad": (
        _build_jax_gradient_benchmark,
        {m: _BACKWARD[m] for m in (4, 51, 1000)},
    ),
    "32 cases, NumPy": (_build_small_numpy_benchmark, {20: (2, 2)}),
    "32 cases, PyTorch": (_build_small_torch_benchmark, {20: (1, 1)}),
    "Metric.update, 4,096 cases": (
        partial(_build_metric_update_benchmark, cases=4096),
        {50: (100, 100)},
    ),
    "Metric.update, 32 cases": (partial(_build_metric_update_benchmark, cases=32), {20: (1, 1)}),
}


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each table and member count in `_TABLES`, in both dtypes."""
    for table, (build, sizes) in _TABLES.items():
        for size, targets in sizes.items():
            for dtype, target in zip(("float32", "float64"), targets, strict=True):
                yield Row(
                    f"Ensemble CRPS: {table}",
                    "Members",
                    f"{size:,}",
                    dtype,
                    target,
                    partial(build, size, dtype),
                )
