"""Benchmarks of `pr.pit`, `pr.hpd_level` and `pr.tarp` against other implementations."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import tarp

import properly as pr
from benchmarks.measure import Benchmark, Peer, Row, make_memory_bound_call
from properly import metrics


def _compute_numpy_pit(members: np.ndarray, observed: np.ndarray) -> np.ndarray:
    below = np.count_nonzero(members < observed[:, None], axis=1)
    tied = np.count_nonzero(members == observed[:, None], axis=1)
    uniform = np.random.default_rng(0).random(len(observed), np.float32)
    return (below + uniform * (tied + 1)) / (members.shape[1] + 1)


def _build_pit_benchmark(dtype: str) -> Benchmark:
    rng = np.random.default_rng(1)
    x, y = rng.standard_normal((200_000, 50), dtype), rng.standard_normal(200_000, dtype)

    def call_properly_api() -> np.ndarray:
        return pr.pit(pr.Ensemble(x, axis=1), y, rng=np.random.default_rng(0))

    return Benchmark(
        call_properly_api,
        [Peer("plain NumPy", partial(_compute_numpy_pit, x, y), call_properly_api)],
        make_memory_bound_call(y, x, y),
    )


def _compute_numpy_hpd(
    support: np.ndarray, density: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Return the probability of the region where `density` is at least its value at `observed`."""
    widths = np.gradient(support)
    widths[[0, -1]] /= 2
    right = np.searchsorted(support, observed).clip(1, len(support) - 1)
    fraction = (observed - support[right - 1]) / (support[right] - support[right - 1])
    low, high = (density[np.arange(len(observed)), index] for index in (right - 1, right))
    observed_density = low + fraction * (high - low)
    return (density * (density >= observed_density[:, None])) @ widths / (density @ widths)


def _build_grid_hpd_benchmark(dtype: str) -> Benchmark:
    rng, support = np.random.default_rng(2), np.linspace(-8, 8, 200, dtype=dtype)
    loc, y = rng.standard_normal((2, 50_000), dtype)
    density = np.exp(-abs(support - loc[:, None]))
    drop_in = partial(metrics.highest_posterior_density_level, support, density, y)
    peer = Peer("plain NumPy", partial(_compute_numpy_hpd, support, density, y), cache(drop_in))
    return Benchmark(
        lambda: pr.hpd_level(pr.Gridded(support, density, axis=1), y),
        [peer],
        make_memory_bound_call(y, density, y),
        Peer("properly.metrics", drop_in, peer.call),
    )


def _build_tarp_benchmark(size: tuple[int, int, int], dtype: str) -> Benchmark:
    rng = np.random.default_rng(3)
    x = rng.standard_normal(size, dtype)
    y, references = rng.standard_normal((2, *size[::2]), dtype)
    draws_first = np.ascontiguousarray(x.swapaxes(0, 1))

    def call_properly_api() -> pr.calibration.tarp.Tarp:
        return pr.tarp(pr.Ensemble(x, axis=1), y, references=references)

    def run_tarp_package() -> np.ndarray:
        return tarp.get_tarp_coverage(draws_first, y, references, num_alpha_bins=100)[0]

    def compute_binned_coverage() -> np.ndarray:
        # Round `credibility` to a multiple of 1 / member count in float64, because in float32 a
        # value that equals a histogram edge can fall into the wrong bin.
        fractions = np.round(call_properly_api().credibility.astype(float) * size[1]) / size[1]
        return np.append(0, np.histogram(fractions, 100)[0].cumsum() / len(y))

    def run_metrics_tarp_coverage() -> np.ndarray:
        return metrics.tarp_coverage(x, y, references)["coverage"][25:-25]

    def compute_quantile_coverage() -> np.ndarray:
        distances = np.linalg.norm(x - references[:, None], axis=-1)
        radii = np.quantile(distances, np.arange(25, 76) / 100, axis=1)
        return (np.linalg.norm(y - references, axis=-1) <= radii).mean(1)

    peers = [Peer("tarp", run_tarp_package, compute_binned_coverage)]
    return Benchmark(
        call_properly_api,
        peers,
        make_memory_bound_call(y[:, 0], x, y),
        Peer("properly.metrics", run_metrics_tarp_coverage, compute_quantile_coverage),
    )


_ROWS: dict[str, Callable[[str], Benchmark]] = {
    "PIT, 200,000 cases x 50 members": _build_pit_benchmark,
    "HPD level, 50,000 cases x 200 nodes": _build_grid_hpd_benchmark,
    "TARP, 5,000 cases x 1,000 draws x 2": partial(_build_tarp_benchmark, (5000, 1000, 2)),
    "TARP, 2,000 cases x 200 draws x 25": partial(_build_tarp_benchmark, (2000, 200, 25)),
}


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each entry of `_ROWS`, in float32 and float64."""
    for label, build in _ROWS.items():
        for dtype in "float32", "float64":
            yield Row("Calibration", "Check", label, dtype, 3, partial(build, dtype))
