"""The functions that `benchmarks.wide` times, with other libraries' equivalents ("peers").

Every peer takes the observations, followed by the forecast's arrays.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import properscoring
import scoringrules as sr
import torch_crps
from scipy import optimize, stats

import properly as pr
from benchmarks import calibration_rows, families, forecast_rows, vector_rows
from benchmarks.scoringrules_backends import bind_backend
from benchmarks.wide_draws import make_levels
from properly import metrics
from properly.torchmetrics import continuous_ranked_probability_score

Function = Callable[..., Any]

_interval_score = bind_backend(sr.interval_score, "numba")
_quantile_score = bind_backend(sr.quantile_score, "numba")
_get_levels = cache(make_levels)
_get_edges = cache(lambda size, dtype: np.linspace(-3, 3, size + 1, dtype=dtype))


def _build_binned_forecast(x: Any, **axis: Any) -> pr.Binned:
    return pr.Binned(_get_edges(x.shape[1], f"f{x.dtype.itemsize}"), x, **axis)


def _get_support(x: Any) -> np.ndarray:
    return _get_edges(x.shape[1] - 1, f"f{x.dtype.itemsize}")


FORECAST_BUILDERS: dict[str, Function] = {
    "members": pr.Ensemble,
    "vectors": pr.Ensemble,
    "quantiles": lambda x, **axis: pr.Quantiles(x, _get_levels(x.shape[1]), **axis),
    "bins": _build_binned_forecast,
    "grid": lambda x, **axis: pr.Gridded(_get_support(x), x, **axis),
    "weighted": lambda x, weights, **axis: pr.Ensemble(x, weights=weights, **axis),
    "categories": pr.Categorical,
    "normal": lambda loc, scale, **_: pr.Normal(loc, scale),
    "binary": lambda p, **_: pr.Bernoulli(p),
    "pit": lambda pit, **_: pit,
} | {
    f"family {name}": lambda *parameters, build=build, **_: build(*parameters)
    for name, (build, _) in families.FAMILIES.items()
}


class Score(NamedTuple):
    """A function of properly for one `input_type`, and its equivalents in other libraries."""

    input_type: str
    function: Function
    portable: Mapping[str, Function] = {}
    """scoringrules functions by name, each timed on the NumPy, Numba, PyTorch and JAX backends."""
    on_numpy: Mapping[str, Function] = {}
    on_torch: Mapping[str, Function] = {}
    drop_in: Mapping[str, Function] = {}
    """Equivalent calls through `properly.metrics` or `properly.torchmetrics`, by interface name."""
    is_quadratic: bool = False
    """Whether the run time is quadratic in the number of ensemble members or of variables."""
    has_gradients: bool = True
    """Whether `function` returns a differentiable score for each forecast."""


def _make_scoringrules_peer(score: Function, **options: Any) -> dict[str, Function]:
    return {"scoringrules": partial(score, **options)}


def _make_estimator_peers(score: Function, **options: Any) -> dict[str, Function]:
    """Return {name: function} for three estimators of the scoringrules function `score`.

    `benchmarks.wide` skips names that contain "pairs" on large input.
    """
    names = {"pwm": "pwm", "qd": "qd", "fair": "all pairs"}
    return {
        f"scoringrules, {label}": partial(score, estimator=e, **options)
        for e, label in names.items()
    }


def _make_numpy_peer(function: Function) -> dict[str, Function]:
    return {"plain NumPy": function}


def _compute_ranks(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.count_nonzero(x < y[:, None], axis=1)


def _compute_interval_score(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _interval_score(y, *np.quantile(x, [0.05, 0.95], axis=1), 0.1)


def _compute_quantile_score(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _quantile_score(y, np.quantile(x, 0.9, axis=1), 0.9)


def _compute_numpy_crps_decomposition(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Do only the costly steps of Hersbach's CRPS decomposition: two sorts and two means."""
    errors = np.sort(x) - y[:, None]
    return np.diff(errors.clip(max=0).mean(0)), np.diff(errors.clip(0).mean(0)), np.sort(y)


def _compute_pinball_loss(y: Any, x: Any) -> Any:
    levels = _get_levels(x.shape[1]).astype(f"f{x.dtype.itemsize}")
    if isinstance(x, jax.Array):  # `jax.jit` cannot trace scoringrules' validation of `levels`.
        return forecast_rows._compute_mean_pinball_loss(y, x, levels)
    return sr.crps_quantile(y, x, levels)


def _compute_numpy_binned_crps(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    cdf = np.cumulative_sum(x, axis=1, include_initial=True)
    return forecast_rows._compute_numpy_binned_crps(_get_edges(x.shape[1], x.dtype), cdf, y)


def _compute_numpy_brier_score(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.vecdot(x, x) + 1 - 2 * x[np.arange(len(y)), y]


def _compute_numpy_tarp(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    low, high = x.min(0).min(0), x.max(0).max(0)
    sides = np.where(high > low, high - low, 1)
    centres = low + sides * np.random.default_rng(0).random(y.shape, y.dtype)
    draw_offsets, truth_offsets = (x - centres[:, None]) / sides, (y - centres) / sides
    return np.histogram(
        _compute_ranks(
            np.vecdot(truth_offsets, truth_offsets), np.vecdot(draw_offsets, draw_offsets)
        ),
        100,
    )[0]


def _compute_isotonic_decomposition(y: np.ndarray, p: np.ndarray) -> tuple[float, ...]:
    _, groups, counts = np.unique(p, return_inverse=True, return_counts=True)
    best = optimize.isotonic_regression(np.bincount(groups, y) / counts, weights=counts).x[groups]
    return np.square(p - y).mean(), np.square(best - y).mean(), y.var()


def _make_one_based_category_peer(score: Function) -> dict[str, Function]:
    return {"scoringrules": lambda y, x: score(y + 1, x)}


def _make_metrics_interface(function: Function) -> dict[str, Function]:
    return {"metrics": lambda y, x: function(x.swapaxes(0, 1), y)}


_PIT = _make_numpy_peer(lambda y, x: calibration_rows._compute_numpy_pit(x, y))
_CDIST = {f"{n}, pairs": lambda y, x, f=f: f(x, y) for n, f in vector_rows._CDIST.items()}
_TORCH_CRPS = {"torch-crps": lambda y, x: torch_crps.crps_ensemble(x, y)}
_PROPERSCORING = {"properscoring": properscoring.crps_ensemble}
_CRPS_ALONE = {"properscoring, the CRPS alone": properscoring.crps_ensemble}
_make_forward_only_score = partial(Score, has_gradients=False)

SCORES = {
    "crps": Score(
        "members",
        pr.crps,
        _make_estimator_peers(sr.crps_ensemble),
        _PROPERSCORING,
        _TORCH_CRPS,
        _make_metrics_interface(metrics.crps_from_samples)
        | {"torchmetrics": lambda y, x: continuous_ranked_probability_score(x, y)},
    ),
    "crps, omit": Score("members", partial(pr.crps, nan_policy="omit"), {}, _PROPERSCORING),
    "crps, lower": Score(
        "members", partial(pr.crps, lower=0.5), _make_estimator_peers(sr.twcrps_ensemble, a=0.5)
    ),
    "crps, weights": Score(
        "weighted",
        partial(pr.crps, fair=False),
        {},
        {"properscoring": lambda y, x, w: properscoring.crps_ensemble(y, x, weights=w)},
    ),
    "crps, by outcome": Score(
        "members",
        partial(pr.crps, lower=-0.5, weighting="outcome", fair=False),
        {"scoringrules, all pairs": partial(sr.owcrps_ensemble, a=-0.5)},
    ),
    "crps_decomposition": _make_forward_only_score(
        "members", pr.crps_decomposition, {}, _make_numpy_peer(_compute_numpy_crps_decomposition)
    ),
    "crps_parts": _make_forward_only_score("members", pr.crps_parts, {}, _CRPS_ALONE),
    "scale_invariant_crps": Score("members", pr.scale_invariant_crps, {}, _CRPS_ALONE),
    "log_score, members": Score("members", pr.log_score, _make_scoringrules_peer(sr.logs_ensemble)),
    "censored_log_score, members": Score(
        "members",
        partial(pr.censored_log_score, lower=0.5),
        _make_scoringrules_peer(sr.clogs_ensemble, a=0.5),
    ),
    "conditional_log_score, members": Score(
        "members",
        partial(pr.conditional_log_score, lower=0.5),
        _make_scoringrules_peer(sr.clogs_ensemble, a=0.5, cens=False),
    ),
    "dawid_sebastiani": Score(
        "members", pr.dawid_sebastiani, _make_scoringrules_peer(sr.dssuv_ensemble)
    ),
    "error_spread_score": Score(
        "members", pr.error_spread_score, _make_scoringrules_peer(sr.error_spread_score)
    ),
    "kernel_score": Score(
        "members", pr.kernel_score, {"scoringrules, pairs": sr.gksuv_ensemble}, is_quadratic=True
    ),
    "interval_score": Score(
        "members",
        partial(pr.interval_score, level=0.9),
        {},
        {"scoringrules": _compute_interval_score},
    ),
    "quantile_score": Score(
        "members",
        partial(pr.quantile_score, level=0.9),
        {},
        {"scoringrules": _compute_quantile_score},
    ),
    "brier_score, members": _make_forward_only_score(
        "members",
        partial(pr.brier_score, threshold=0.5),
        {},
        {"properscoring": partial(properscoring.threshold_brier_score, threshold=0.5)},
    ),
    "pit": _make_forward_only_score("members", pr.pit, {}, _PIT),
    "coverage": _make_forward_only_score("members", partial(pr.coverage, level=0.9), {}, _PIT),
    "bias": _make_forward_only_score("members", pr.bias, {}, _PIT),
    "rank_histogram": _make_forward_only_score(
        "members",
        pr.rank_histogram,
        {},
        _make_numpy_peer(lambda y, x: np.bincount(_compute_ranks(y, x))),
    ),
    "spread_skill": _make_forward_only_score(
        "members",
        pr.spread_skill,
        {},
        _make_numpy_peer(lambda y, x: x.var(1, ddof=1).mean() / np.square(x.mean(1) - y).mean()),
    ),
    "energy_score": Score(
        "vectors",
        pr.energy_score,
        {"scoringrules, pairs": partial(sr.es_ensemble, estimator="fair")},
        {},
        _CDIST,
        _make_metrics_interface(metrics.energy_score),
        is_quadratic=True,
    ),
    "variogram_score": Score(
        "vectors",
        pr.variogram_score,
        {"scoringrules, pairs": sr.vs_ensemble},
        drop_in=_make_metrics_interface(metrics.variogram_score),
        is_quadratic=True,
    ),
    "kernel_score, vectors": Score(
        "vectors",
        partial(pr.kernel_score, multivariate=True),
        {"scoringrules, pairs": sr.gksmv_ensemble},
        is_quadratic=True,
    ),
    "tarp": _make_forward_only_score("vectors", pr.tarp, {}, _make_numpy_peer(_compute_numpy_tarp)),
    "wis": Score("quantiles", pr.wis, _make_scoringrules_peer(_compute_pinball_loss)),
    "crps, quantiles": Score("quantiles", pr.crps, _make_scoringrules_peer(_compute_pinball_loss)),
    "wis_parts": _make_forward_only_score(
        "quantiles", pr.wis_parts, {"scoringrules, the WIS alone": _compute_pinball_loss}
    ),
    "hpd_level": _make_forward_only_score(
        "grid",
        pr.hpd_level,
        {},
        _make_numpy_peer(lambda y, x: calibration_rows._compute_numpy_hpd(_get_support(x), x, y)),
    ),
    "crps, bins": Score("bins", pr.crps, {}, _make_numpy_peer(_compute_numpy_binned_crps)),
    "rps": Score("categories", pr.rps, _make_one_based_category_peer(sr.rps_score)),
    "ranked_log_score": Score(
        "categories", pr.ranked_log_score, _make_one_based_category_peer(sr.rls_score)
    ),
    "brier_score, categories": Score(
        "categories", pr.brier_score, {}, _make_numpy_peer(_compute_numpy_brier_score)
    ),
    "brier_score": Score("binary", pr.brier_score, _make_scoringrules_peer(sr.brier_score)),
    "decomposition": _make_forward_only_score(
        "binary", pr.decomposition, {}, {"NumPy and SciPy": _compute_isotonic_decomposition}
    ),
    "log_score, binary": Score("binary", pr.log_score, _make_scoringrules_peer(sr.log_score)),
    "crps, normal": Score(
        "normal",
        pr.crps,
        _make_scoringrules_peer(sr.crps_normal),
        {"properscoring": properscoring.crps_gaussian},
        drop_in={"metrics": lambda y, loc, scale: metrics.crps_gaussian(loc, y, scale)},
    ),
    "log_score, normal": Score("normal", pr.log_score, _make_scoringrules_peer(sr.logs_normal)),
    "ks_statistic": _make_forward_only_score(
        "pit",
        lambda pit, _: pr.ks_statistic(pit),
        {},
        {"SciPy": lambda _, pit: stats.ks_1samp(pit, lambda u: u, method="asymp")},
    ),
    "cvm_statistic": _make_forward_only_score(
        "pit",
        lambda pit, _: pr.cvm_statistic(pit),
        {},
        {"SciPy": lambda _, pit: stats.cramervonmises(pit, lambda u: u)},
    ),
    "chi2_statistic": _make_forward_only_score(
        "pit",
        lambda pit, _: pr.chi2_statistic(pit),
        {},
        _make_numpy_peer(lambda _, pit: np.histogram(pit, 10, (0, 1))[0].var()),
    ),
    "pit_histogram": _make_forward_only_score(
        "pit",
        lambda pit, _: pr.pit_histogram(pit, bins=10),
        {},
        _make_numpy_peer(lambda _, pit: np.histogram(pit, 10, (0, 1))),
    ),
}

FAMILY_SCORES = {
    f"{function.__name__}, {name}": Score(
        f"family {name}", function, _make_scoringrules_peer(pair[1])
    )
    for name in families.FAMILIES
    for score, function in families.SCORES.items()
    if name not in ("normal", "mixnorm") and (pair := families.get_score_functions(score, name))
}
"""Scores of parametric distributions. Compiling is slow, so each run times a random subset."""
SCORES |= FAMILY_SCORES
