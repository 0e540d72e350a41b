"""Benchmarks of parametric distributions against scoringrules, in NumPy, PyTorch and JAX."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scoringrules
import torch

import properly as pr
from benchmarks.measure import Call, Peer, check_agreement, make_blocking_call, measure_min_time

CASE_COUNT = 1_000_000
SCORES = {"crps": pr.crps, "logs": pr.log_score}
_COMPONENT_COUNT = 5
_PROBE_CASE_COUNTS, _MAX_PROBE_SECONDS = (1000, 100_000), 0.025

_RANGES = {
    "loc": (-1, 1),
    "scale": (0.5, 2),
    "shape": (0.6, 12),
    "df": (2.5, 30),
    "tail": (-0.4, 0.4),
    "small": (0.2, 0.8),
    "lower": (-2, -0.5),
    "upper": (0.5, 3),
    "mass": (0, 0.3),
    "mean": (0.5, 30),
    "count": (15, 40),
    "draws": (3, 15),
}


def _add_bounds(wrapper: Any, family: Any) -> Callable[..., Any]:
    return lambda *parameters: wrapper(family(*parameters[:-2]), *parameters[-2:])


def _add_boundary_masses(family: Any) -> Callable[..., Any]:
    return lambda *parameters: pr.Truncated(
        family(*parameters[:-4]),
        *parameters[-4:-2],
        lower_mass=parameters[-2],
        upper_mass=parameters[-1],
    )


_BASES = {
    "normal": (pr.Normal, "loc scale"),
    "logistic": (pr.Logistic, "loc scale"),
    "t": (pr.StudentT, "df loc scale"),
}

# Maps the suffix of a scoringrules function, such as "normal" in `crps_normal`, to a pair: a
# function that builds properly's distribution from scoringrules' parameters, and the
# space-separated keys in `_RANGES` of the intervals from which those parameters are drawn.
FAMILIES: dict[str, tuple[Callable[..., Any], str]] = {
    **_BASES,
    "laplace": (pr.Laplace, "loc scale"),
    "2pnormal": (lambda a, b, loc: pr.TwoPieceNormal(loc, a, b), "scale scale loc"),
    "2pexponential": (lambda a, b, loc: pr.TwoPieceExponential(loc, a, b), "scale scale loc"),
    "exponential": (lambda rate: pr.Exponential(rate=rate), "scale"),
    "exponential2": (lambda loc, scale: pr.Exponential(scale=scale, loc=loc), "loc scale"),
    "exponentialM": (lambda m, loc, s: pr.Exponential(scale=s, loc=loc, mass=m), "mass loc scale"),
    "gamma": (lambda shape, rate: pr.Gamma(shape, rate=rate), "shape scale"),
    "csg0": (
        lambda a, rate, c: pr.CensoredShiftedGamma(a, rate=rate, shift=c),
        "shape scale scale",
    ),
    "lognormal": (pr.LogNormal, "loc small"),
    "loglogistic": (pr.LogLogistic, "loc small"),
    "loglaplace": (pr.LogLaplace, "loc small"),
    "beta": (pr.Beta, "shape shape"),
    "uniform": (pr.Uniform, "lower upper"),
    "gev": (pr.GEV, "tail loc scale"),
    "gpd": (pr.GeneralizedPareto, "tail loc scale"),
    "poisson": (pr.Poisson, "mean"),
    "negbinom": (lambda size, prob: pr.NegativeBinomial(size, prob=prob), "shape small"),
    "binomial": (pr.Binomial, "count small"),
    "hypergeometric": (pr.Hypergeometric, "count count draws"),
    **{f"c{n}": (_add_bounds(pr.Censored, f), f"{p} lower upper") for n, (f, p) in _BASES.items()},
    **{f"t{n}": (_add_bounds(pr.Truncated, f), f"{p} lower upper") for n, (f, p) in _BASES.items()},
    **{
        f"gtc{n}": (_add_boundary_masses(f), f"{p} lower upper mass mass")
        for n, (f, p) in _BASES.items()
    },
    "mixnorm": (lambda loc, s, w: pr.Mixture(pr.Normal(loc, s), w, axis=-1), "loc scale small"),
}


def draw_observations_and_parameters(name: str, cases: int, dtype: str) -> list[np.ndarray]:
    """Return random observations, followed by the parameter arrays of the distribution `name`."""
    build, range_names = FAMILIES[name]
    rng, shape = np.random.default_rng(cases), (cases, _COMPONENT_COUNT)[: 1 + (name == "mixnorm")]
    parameters = []
    for range_name in range_names.split():
        values = rng.uniform(*_RANGES[range_name], shape).astype(dtype)
        parameters.append(np.floor(values) if range_name in ("count", "draws") else values)
    if name == "mixnorm":
        parameters[-1] /= parameters[-1].sum(-1, keepdims=True)
        return [rng.standard_normal(cases, dtype), *parameters]
    return [build(*parameters).sample(1)[0], *parameters]


def get_score_functions(
    score: str, name: str
) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return properly's and scoringrules' versions of `score` for the distribution `name`.

    `score` is "crps" or "logs". Return None if scoringrules lacks that combination.
    """
    peer_function = getattr(scoringrules, f"{score}_{name}", None)
    if peer_function is None:
        return None

    def call_properly_api(observed: Any, *parameters: Any) -> Any:
        return SCORES[score](FAMILIES[name][0](*parameters), observed)

    def call_with_shift_keyword(
        observed: Any, shape: Any, rate: Any, shift: Any, **options: Any
    ) -> Any:
        return peer_function(observed, shape, rate, shift=shift, **options)

    def call_with_copied_observations(observed: Any, *parameters: Any, **options: Any) -> Any:
        """Call `peer_function` on a copy of `observed`, because it modifies that argument."""
        return peer_function(observed + 0, *parameters, **options)

    wrappers = {
        "csg0": call_with_shift_keyword,
        "exponential2": call_with_copied_observations,
        "exponentialM": call_with_copied_observations,
    }
    return call_properly_api, wrappers.get(name, peer_function)


class Ratios(NamedTuple):
    """The time of properly on NumPy arrays, and its speed-up over each backend of scoringrules."""

    seconds: float
    numpy: float | None
    torch: float | None
    jitted: float | None


def _measure_peer_time(
    bind: Callable[..., Call], arrays: list[np.ndarray], expected: Any
) -> float | None:
    """Return the time of `bind(*arrays)()`, or None if it raises or differs from `expected`.

    The call is timed on growing prefixes of `arrays`. Once it exceeds `_MAX_PROBE_SECONDS`, its
    time is extrapolated linearly to the full length, which may underestimate cache misses.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            for cases in (*_PROBE_CASE_COUNTS, len(expected)):
                call, expected_subset = bind(*[array[:cases] for array in arrays]), expected[:cases]
                check_agreement(Peer("scoringrules", call, expected_subset.view))
                if (seconds := measure_min_time(call)) > _MAX_PROBE_SECONDS:
                    break
    except Exception:
        return None
    return seconds * len(expected) / cases


def measure_speedups(score: str, name: str, dtype: str) -> Ratios | None:
    """Return properly's time and speed-ups over scoringrules, or None if that lacks the score.

    `score` is "crps" or "logs", and `name` a key of `FAMILIES`. properly is timed on tensors for
    the comparison with PyTorch, and on NumPy arrays for the comparisons with NumPy and JAX.
    """
    if not (pair := get_score_functions(score, name)):
        return None
    (function, peer_function), arrays = (
        pair,
        draw_observations_and_parameters(name, CASE_COUNT, dtype),
    )
    binders = [
        lambda *parameters: partial(peer_function, *parameters),
        lambda *parameters: partial(peer_function, *map(torch.from_numpy, parameters)),
        lambda *parameters: make_blocking_call(jax.jit(peer_function), *parameters),
    ]
    expected, tensors = function(*arrays), [*map(torch.from_numpy, arrays)]
    peers = [_measure_peer_time(bind, arrays, expected) for bind in binders]
    on_numpy, on_torch = (
        measure_min_time(partial(function, *inputs)) for inputs in (arrays, tensors)
    )
    parameters = on_numpy, on_torch, on_numpy
    return Ratios(
        on_numpy,
        *[peer and peer / seconds for peer, seconds in zip(peers, parameters, strict=True)],
    )


def _format_cells(results: list[Ratios | None]) -> Iterator[str]:
    single, double = results
    if single is None or double is None:
        yield from [""] * 4
        return
    yield f"{1e3 * single.seconds:.3g}, {1e3 * double.seconds:.3g}"
    for pair in zip(single[1:], double[1:], strict=True):
        yield ", ".join(f"{ratio:.{int(ratio < 10)}f}x" if ratio else "-" for ratio in pair)


def measure_distribution(name: str) -> str:
    """Time the distribution `name`, and return its row of the Markdown table."""
    cells = [f"`{name}`"]
    for score in SCORES:
        cells += _format_cells(
            [measure_speedups(score, name, dtype) for dtype in ("float32", "float64")]
        )
    return f"| {' | '.join(cells)} |"


_HEADER = (
    "| Family | CRPS, ms | NumPy | PyTorch | Jitted | Log score, ms | NumPy | PyTorch | Jitted |\n"
    "| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"
)


def measure_all_rows() -> str:
    """Time every distribution and return the Markdown table, printing each row as it completes."""
    lines = [_HEADER]
    for name in FAMILIES:
        lines.append(measure_distribution(name))
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"
