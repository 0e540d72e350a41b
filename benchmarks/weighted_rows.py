"""Benchmarks of weighted, kernel and moment-based scores, and of the multivariate normal."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scoringrules as sr
import torch
from scipy import stats

import properly as pr
from benchmarks.measure import Benchmark, Peer, Row, make_blocking_call, make_memory_bound_call
from benchmarks.scoringrules_backends import bind_backend

Size = tuple[int, ...]

_BOUND = -1.0
_REGION = {"lower": _BOUND, "fair": False}


def _clip_to_lower_bound(values: Any) -> Any:
    return values.clip(min=_BOUND)


def _is_above_lower_bound(vector: Any) -> Any:
    return (vector >= _BOUND).all()


def _compute_weight(values: Any) -> Any:
    return 1 / (1 + values * values)


class _ScoreSpec(NamedTuple):
    """A score of properly with its options, and the equivalent scoringrules functions."""

    function: Callable[..., Any]
    options: dict[str, Any]
    peer_functions: list[Callable[..., Any]]
    backends: tuple[str, ...] = ("numba", "torch")
    supports_jit: bool = True
    float32_backends: tuple[str, ...] = ()
    """The scoringrules backends to time in float32. If empty, `backends` is used instead."""


def _build_weighting_specs(
    score: Callable[..., Any], name: str, vectors: bool, **extra_options: Any
) -> dict[str, _ScoreSpec]:
    """Return a `_ScoreSpec` for each way of weighting `score` towards values above `_BOUND`.

    `name` is scoringrules' abbreviation for the score, such as "es", and `vectors` is whether the
    score is multivariate. Only scoringrules' threshold weighting works under `jax.jit`.
    """
    chain = {"v_func": _clip_to_lower_bound} if vectors else {"a": _BOUND}
    weight = {"w_func": _is_above_lower_bound} if vectors else {"a": _BOUND}
    estimators = ("qd", "nrg") if name == "crps" else ("nrg",)
    threshold = getattr(sr, f"tw{name}_ensemble")
    calls = [partial(threshold, estimator=estimator, **chain) for estimator in estimators]
    specs = {"threshold": _ScoreSpec(score, _REGION | extra_options, calls)}
    for weighting, prefix in ("outcome", "ow"), ("rescaled", "vr"):
        call = partial(getattr(sr, f"{prefix}{name}_ensemble"), **weight)
        specs[weighting] = _ScoreSpec(
            score, _REGION | extra_options | {"weighting": weighting}, [call], supports_jit=False
        )
        if name == "crps":
            options = {"weight": _compute_weight, "weighting": weighting, "fair": False}
            call = partial(call.func, w_func=_compute_weight)
            specs[f"{weighting} by a function"] = _ScoreSpec(
                score, options, [call], supports_jit=False
            )
    return specs


def _build_ensemble_benchmark(spec: _ScoreSpec, size: Size, dtype: str) -> Benchmark:
    rng = np.random.default_rng(size)
    x, y = rng.standard_normal(size, dtype), rng.standard_normal((size[0], *size[2:]), dtype)
    x[:, 0] = abs(x[:, 0])  # Give every forecast a member above `_BOUND`, with nonzero weight.
    # Make each ensemble symmetric: scoringrules computes the skewness correctly only if it is 0.
    if spec.function is pr.error_spread_score:
        x = x - x[:, ::-1]
    if spec.function in (pr.log_score, pr.censored_log_score):
        y *= 0.1  # scoringrules overflows for observations far from the members.

    def call_properly_api() -> np.ndarray:
        return spec.function(pr.Ensemble(x, axis=1), y, **spec.options)

    expected, peers, jitted = cache(call_properly_api), [], []
    for peer_function in spec.peer_functions:
        estimator = getattr(peer_function, "keywords", {}).get("estimator", "")
        for backend in (
            spec.backends if dtype == "float64" else spec.float32_backends or spec.backends
        ):
            arrays = map(torch.from_numpy, (y, x)) if backend == "torch" else (y, x)
            call = partial(bind_backend(peer_function, backend), *arrays)
            peers.append(Peer(f"scoringrules, {backend} {estimator}".strip(), call, expected))
        if spec.supports_jit:
            call = make_blocking_call(jax.jit(peer_function), y, x)
            jitted.append(Peer(f"scoringrules {estimator}".strip(), call, expected))
    return Benchmark(
        call_properly_api,
        peers,
        make_memory_bound_call(x[:, 0].reshape(len(x), -1)[:, 0], x, y),
        jitted=jitted,
    )


def _build_multivariate_normal_benchmark(shared: bool, size: Size, dtype: str) -> Benchmark:
    rng, (cases, variables) = np.random.default_rng(size), size
    loc, y = rng.standard_normal((2, *size), dtype)
    roots = rng.standard_normal((1 if shared else cases, variables, 2 * variables), dtype)
    covariance = (roots @ roots.mT)[0 if shared else ...]
    loc = loc[0] if shared else loc
    tensors = [torch.from_numpy(array) for array in (loc, covariance, y)]

    def call_properly_api() -> np.ndarray:
        return pr.log_score(pr.MultivariateNormal(loc, covariance), y)

    def compute_torch_log_score() -> torch.Tensor:
        normal = torch.distributions.MultivariateNormal(*tensors[:2], validate_args=False)
        return -normal.log_prob(tensors[2])

    calls: dict[str, Callable[[], Any]] = {"torch.distributions": compute_torch_log_score}
    if shared:
        calls["SciPy"] = lambda: -stats.multivariate_normal.logpdf(y, loc, covariance)
    expected = cache(call_properly_api)
    peers = [Peer(name, call, expected) for name, call in calls.items()]
    return Benchmark(call_properly_api, peers, make_memory_bound_call(y[:, 0], loc, covariance, y))


def _build_ranked_log_benchmark(size: Size, dtype: str) -> Benchmark:
    rng = np.random.default_rng(size)
    p = rng.dirichlet(np.full(size[1], 3), size[0]).astype(dtype)
    y = rng.integers(0, size[1], size[0])

    def call_properly_api() -> np.ndarray:
        return pr.ranked_log_score(pr.Categorical(p, axis=1), y)

    tensors, expected = [*map(torch.from_numpy, (y + 1, p))], cache(call_properly_api)
    calls = {
        "scoringrules, numpy": partial(bind_backend(sr.rls_score, "numpy"), y + 1, p),
        "scoringrules, torch": partial(sr.rls_score, *tensors),
    }
    peers = [Peer(name, call, expected) for name, call in calls.items()]
    return Benchmark(call_properly_api, peers, make_memory_bound_call(p[:, 0], p, y))


_UNIVARIATE_SIZES, _MULTIVARIATE_SIZES = (
    [(200_000, 11), (40_000, 51)],
    [(50_000, 10, 2), (4000, 50, 3)],
)
_EMPIRICAL, _JOINT = {"fair": False}, {"multivariate": True}
_ARRAY_BACKENDS = ("numpy", "torch")
# The speed-up is lowest for small ensembles, so most scores are timed only at the smallest size.
_WEIGHTED = {
    "CRPS": (_build_weighting_specs(pr.crps, "crps", False), _UNIVARIATE_SIZES),
    "Energy": (_build_weighting_specs(pr.energy_score, "es", True), _MULTIVARIATE_SIZES[:1]),
    "Variogram": (_build_weighting_specs(pr.variogram_score, "vs", True), _MULTIVARIATE_SIZES[:1]),
    "Kernel": (_build_weighting_specs(pr.kernel_score, "gksuv", False), _UNIVARIATE_SIZES[:1]),
    "Kernel of vectors": (
        _build_weighting_specs(pr.kernel_score, "gksmv", True, **_JOINT),
        _MULTIVARIATE_SIZES[:1],
    ),
}
_KERNELS = {
    "Numbers": (_ScoreSpec(pr.kernel_score, _EMPIRICAL, [sr.gksuv_ensemble]), _UNIVARIATE_SIZES),
    "Vectors": (
        _ScoreSpec(pr.kernel_score, _EMPIRICAL | _JOINT, [sr.gksmv_ensemble]),
        [*_MULTIVARIATE_SIZES, (300, 50, 24), (100, 20, 1000)],
    ),
}
_OTHERS = {
    "Dawid-Sebastiani": (
        _ScoreSpec(pr.dawid_sebastiani, {}, [sr.dssuv_ensemble], ("numba", *_ARRAY_BACKENDS)),
        _UNIVARIATE_SIZES,
    ),
    "Dawid-Sebastiani of vectors": (
        _ScoreSpec(pr.dawid_sebastiani, _JOINT, [sr.dssmv_ensemble], ("numba",), False, ("numpy",)),
        [*_MULTIVARIATE_SIZES, (1000, 100, 24)],
    ),
    "Error-spread score": (
        _ScoreSpec(pr.error_spread_score, {}, [sr.error_spread_score], _ARRAY_BACKENDS),
        _UNIVARIATE_SIZES,
    ),
    "Log score": (
        _ScoreSpec(pr.log_score, {}, [sr.logs_ensemble], _ARRAY_BACKENDS),
        _UNIVARIATE_SIZES,
    ),
    "Censored log score": (
        _ScoreSpec(
            pr.censored_log_score,
            {"lower": _BOUND},
            [partial(sr.clogs_ensemble, a=_BOUND)],
            _ARRAY_BACKENDS,
        ),
        _UNIVARIATE_SIZES,
    ),
}


def _generate_benchmarks() -> Iterator[
    tuple[str, str, float, Callable[..., Benchmark], list[Size]]
]:
    """Yield (table title, score name, target speed-up, benchmark builder, input shapes)."""
    for name, (specs, sizes) in _WEIGHTED.items():
        for weighting, spec in specs.items():
            yield (
                "Weighted scores",
                f"{name}, {weighting}",
                5,
                partial(_build_ensemble_benchmark, spec),
                sizes,
            )
    for table, target, scores in ("Kernel score", 5, _KERNELS), ("Other scores", 2, _OTHERS):
        for name, (spec, sizes) in scores.items():
            yield table, name, target, partial(_build_ensemble_benchmark, spec), sizes
    yield "Other scores", "Ranked log score", 2, _build_ranked_log_benchmark, [(1_000_000, 5)]
    for name, shared, sizes in [
        ("A covariance for each case", False, [(200_000, 3), (2000, 24)]),
        ("One covariance", True, [(1_000_000, 3), (50_000, 24)]),
    ]:
        yield (
            "Multivariate normal",
            name,
            2,
            partial(_build_multivariate_normal_benchmark, shared),
            sizes,
        )


def generate_rows() -> Iterator[Row]:
    """Yield a benchmark `Row` for each score and input shape, in float32 and float64."""
    for table, name, target, build, sizes in _generate_benchmarks():
        for size in sizes:
            label = f"{name}: " + " x ".join(f"{length:,}" for length in size)
            for dtype in "float32", "float64":
                yield Row(
                    table, "Score and size", label, dtype, target, partial(build, size, dtype)
                )
