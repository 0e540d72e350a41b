"""Benchmarks of `pr.report`, and of the energy score estimated from random pairs of members."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import properscoring

import properly as pr
from benchmarks.measure import Benchmark, Peer, Row


def _build_report_benchmark(dtype: str) -> Benchmark:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((1_000_000, 50), dtype), rng.standard_normal(1_000_000, dtype)

    def call_properly_api() -> float:
        return pr.report(pr.Ensemble(x, axis=1), y, fair=False).figures["crps"].value

    peer = Peer(
        "properscoring, the CRPS alone",
        lambda: properscoring.crps_ensemble(y, x).mean(),
        call_properly_api,
    )
    return Benchmark(call_properly_api, [peer])


def _build_sampled_pairs_benchmark(dtype: str) -> Benchmark:
    rng = np.random.default_rng(0)
    forecast = pr.Ensemble(rng.standard_normal((50_000, 8), dtype), axis=0)
    exact = partial(pr.energy_score, forecast, rng.standard_normal(8, dtype))
    call_properly_api = partial(exact, pairs=100_000)
    return Benchmark(call_properly_api, [Peer("our exact kernel", exact, call_properly_api)])


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for `pr.report` and for the sampled energy score, in both dtypes."""
    for label, target, build in (
        ("report, 1,000,000 cases x 50 members", 0.33, _build_report_benchmark),
        (
            "energy score from 100,000 pairs of 50,000 members x 8",
            20,
            _build_sampled_pairs_benchmark,
        ),
    ):
        for dtype in "float32", "float64":
            yield Row("Reports", "Work", label, dtype, target, partial(build, dtype))
