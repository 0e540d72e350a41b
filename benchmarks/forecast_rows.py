"""Benchmarks of normal, quantile and binned forecasts against other libraries ("peers")."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import properscoring
import scoringrules
import torch
import torch_crps
from scipy.special import ndtri

import properly as pr
from benchmarks.measure import (
    Benchmark,
    Call,
    Peer,
    Row,
    make_backward_call,
    make_blocking_call,
    make_memory_bound_call,
)
from benchmarks.scoringrules_backends import bind_backend
from properly import metrics

_LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
_unchecked_normal = partial(torch.distributions.Normal, validate_args=False)


def _build_peers(calls: dict[str, Call], expected: Call) -> list[Peer]:
    return [Peer(name, call, expected) for name, call in calls.items()]


def _bind_all_backends(score: Callable[..., Any], *arrays: np.ndarray) -> dict[str, Call]:
    calls = {
        f"scoringrules, {backend}": partial(bind_backend(score, backend), *arrays)
        for backend in ("numpy", "numba")
    }
    tensors = map(torch.from_numpy, arrays)
    return calls | {"scoringrules, torch": partial(score, *tensors)}


def _build_jitted_peers(
    score: Callable[..., Any], expected: Call, *arrays: np.ndarray
) -> list[Peer]:
    return [Peer("scoringrules", make_blocking_call(jax.jit(score), *arrays), expected)]


def _draw_normal_data(cases: int, dtype: str) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(cases)
    y, loc = rng.standard_normal((2, cases), dtype)
    return y, loc, 0.5 + rng.random(cases, dtype)


def _build_normal_crps_benchmark(cases: int, dtype: str) -> Benchmark:
    y, loc, scale = arrays = _draw_normal_data(cases, dtype)
    expected = cache(call_properly_api := lambda: pr.crps(pr.Normal(loc, scale), y))
    target, *parameters = map(torch.from_numpy, arrays)
    calls = _bind_all_backends(scoringrules.crps_normal, *arrays) | {
        "properscoring": partial(properscoring.crps_gaussian, *arrays),
        "torch-crps": lambda: torch_crps.crps_analytical_normal(
            _unchecked_normal(*parameters), target
        ),
    }
    drop_in = Peer(
        "properly.metrics", partial(metrics.crps_gaussian, loc, y, scale, "none"), expected
    )
    jitted = _build_jitted_peers(scoringrules.crps_normal, expected, *arrays)
    return Benchmark(
        call_properly_api,
        _build_peers(calls, expected),
        make_memory_bound_call(y, *arrays),
        drop_in,
        jitted,
    )


def _build_normal_backward_benchmark(cases: int, dtype: str) -> Benchmark:
    y, loc, scale = _draw_normal_data(cases, dtype)
    losses = {
        "properly": lambda s, m, y: pr.crps(pr.Normal(m, s), y),
        "drop-in": lambda s, m, y: metrics.crps_gaussian(m, y, s, "none"),
        "scoringrules, torch": lambda s, m, y: scoringrules.crps_normal(y, m, s),
        "torch-crps": lambda s, m, y: torch_crps.crps_analytical_normal(_unchecked_normal(m, s), y),
    }
    calls = {name: make_backward_call(loss, scale, loc, y) for name, loss in losses.items()}
    expected = cache(call_properly_api := calls.pop("properly"))
    drop_in = Peer("properly.metrics", calls.pop("drop-in"), expected)
    return Benchmark(call_properly_api, _build_peers(calls, expected), None, drop_in)


def _build_normal_log_score_benchmark(cases: int, dtype: str) -> Benchmark:
    y, loc, scale = arrays = _draw_normal_data(cases, dtype)
    expected = cache(call_properly_api := lambda: pr.log_score(pr.Normal(loc, scale), y))
    target, *parameters = map(torch.from_numpy, arrays)
    calls = _bind_all_backends(scoringrules.logs_normal, *arrays)
    calls["plain PyTorch"] = lambda: _unchecked_normal(*parameters).log_prob(target).neg_()
    drop_in = Peer(
        "properly.metrics", partial(metrics.gaussian_nll, loc, y, scale**2, "none"), expected
    )
    jitted = _build_jitted_peers(scoringrules.logs_normal, expected, *arrays)
    return Benchmark(
        call_properly_api,
        _build_peers(calls, expected),
        make_memory_bound_call(y, *arrays),
        drop_in,
        jitted,
    )


def _draw_quantile_data(cases: int, dtype: str) -> tuple[np.ndarray, ...]:
    y, loc, scale = _draw_normal_data(cases, dtype)
    values = loc[:, None] + scale[:, None] * ndtri(_LEVELS).astype(dtype)
    return y, values, _LEVELS.astype(dtype)


def _compute_mean_pinball_loss(y: Any, values: Any, levels: Any) -> Any:
    """Return twice the mean pinball (quantile) loss of `values`, the quantiles at `levels`.

    This equals `pr.wis` and `scoringrules.crps_quantile`.
    """
    error = y[:, None] - values
    return 2 * (error * levels - error.clip(max=0)).mean(-1)


def _build_quantile_peers(arrays: tuple[np.ndarray, ...]) -> tuple[list[Peer], list[Peer]]:
    y, values, levels = arrays
    expected = cache(lambda: pr.wis(pr.Quantiles(values, _LEVELS, axis=1), y))
    calls = _bind_all_backends(scoringrules.crps_quantile, *arrays)
    calls["plain PyTorch"] = partial(_compute_mean_pinball_loss, *map(torch.from_numpy, arrays))
    median_and_bounds = values[:, 11], values[:, :11], values[:, :11:-1]
    calls["scoringrules, numba, WIS"] = partial(
        bind_backend(scoringrules.weighted_interval_score, "numba"),
        y,
        *map(np.ascontiguousarray, median_and_bounds),
        2 * levels[:11],
    )
    # `jax.jit` cannot trace scoringrules' validation of `levels`, so time
    # `_compute_mean_pinball_loss` instead.
    jitted = Peer(
        "plain JAX", make_blocking_call(jax.jit(_compute_mean_pinball_loss), *arrays), expected
    )
    return _build_peers(calls, expected), [jitted]


def _build_quantiles_benchmark(score: Callable[..., Any], cases: int, dtype: str) -> Benchmark:
    y, values, _ = arrays = _draw_quantile_data(cases, dtype)
    peers, jitted = _build_quantile_peers(arrays)

    def call_properly_api() -> np.ndarray:
        return score(pr.Quantiles(values, _LEVELS, axis=1), y)

    by_level = {level: values[:, index].copy() for index, level in enumerate(_LEVELS)}
    call = partial(metrics.continuous_ranked_probability_score, by_level, y, "none")
    drop_in = Peer("properly.metrics", call, call_properly_api) if score is pr.crps else None
    return Benchmark(
        call_properly_api, peers, make_memory_bound_call(y, values, y), drop_in, jitted
    )


def _compute_numpy_binned_crps(edges: np.ndarray, cdf: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the CRPS at `y` of a piecewise linear CDF, whose values at `edges` are `cdf`."""
    low, high, width = cdf[:, :-1], cdf[:, 1:], np.diff(edges)
    below = np.clip((y[:, None] - edges[:-1]) / width, 0, 1)
    square = (low * low + low * high + high * high) / 3
    above = (1 - below) * (1 - low - high - below * (high - low))
    return (square + above) @ width + abs(y - np.clip(y, edges[0], edges[-1]))


def _build_binned_benchmark(cases: int, dtype: str) -> Benchmark:
    y, rng = _draw_normal_data(cases, dtype)[0], np.random.default_rng(0)
    edges, masses = np.linspace(-3, 3, 51, dtype=dtype), rng.random((cases, 50), dtype)
    expected = cache(call_properly_api := lambda: pr.crps(pr.Binned(edges, masses, axis=1), y))
    cdf = metrics.binned_cdf(masses).astype(dtype)
    peer = Peer("plain NumPy", partial(_compute_numpy_binned_crps, edges, cdf, y), expected)
    drop_in = partial(metrics.crps_from_binned_cdf, edges, cdf, y, reduction="none")
    return Benchmark(
        call_properly_api,
        [peer],
        make_memory_bound_call(y, masses, y),
        Peer("properly.metrics", drop_in, expected),
    )


# Maps a row's label to (benchmark builder, forecast count, target speed-ups in float32, float64).
_ROWS: dict[str, tuple[Callable[[int, str], Benchmark], int, float, float]] = {
    "normal CRPS": (_build_normal_crps_benchmark, 4_000_000, 20, 8),
    "the same, forward and backward": (_build_normal_backward_benchmark, 4_000_000, 2, 2),
    "normal log score": (_build_normal_log_score_benchmark, 4_000_000, 3, 3),
    "CRPS of 23 quantiles": (partial(_build_quantiles_benchmark, pr.crps), 400_000, 2.5, 2.5),
    "WIS of 23 quantiles": (partial(_build_quantiles_benchmark, pr.wis), 400_000, 2.5, 2.5),
    "CRPS of 50 bins": (_build_binned_benchmark, 200_000, 3, 3),
}


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each entry of `_ROWS`, in float32 and float64."""
    for label, (build, cases, *targets) in _ROWS.items():
        for dtype, target in zip(("float32", "float64"), targets, strict=True):
            build_benchmark = partial(build, cases, dtype)
            yield Row(
                "Other forms", "Score, cases", f"{label}, {cases:,}", dtype, target, build_benchmark
            )
