"""docs/scoringrules.md maps every scoringrules function to a call that gives the same result."""

import copy
import inspect

import numpy as np
import pytest
import scoringrules as sr
from scipy import stats
from support.manual_pages import find_code_spans, read_table_rows

import properly as pr

PAGE, CASES = "docs/scoringrules.md", 12
_RNG = np.random.default_rng(0)


def draw_uniform(low, high, *shape):
    return _RNG.uniform(low, high, (CASES, *shape))


def _draw_parameters(names, low, high):
    return {name: draw_uniform(low, high) for name in names.split()}


_PROBABILITIES, _Q = _RNG.dirichlet(np.ones(4), CASES), np.sort(draw_uniform(-2, 2, 5))
_X, _VECTORS, _PAIRS = (
    draw_uniform(-2, 2, 9) ** 3,
    draw_uniform(-2, 2, 9, 3),
    draw_uniform(0, 1, 3, 3),
)
VARIABLES = {
    "Distributions": {
        **_draw_parameters("loc lower", -1, -0.1),
        **_draw_parameters("scale below above rate shift shape prob", 0.3, 0.7),
        **_draw_parameters("mass lmass umass", 0.05, 0.3),
        **_draw_parameters("df upper a b mean", 3.5, 6),
        **{name: draw_uniform(6, 9).round() for name in "mn"},
        "k": draw_uniform(3, 6).round(),
        "y": draw_uniform(1, 3).round(),
        "locs": draw_uniform(-1, 3, 4),
        "scales": draw_uniform(0.5, 2, 4),
        "shares": _PROBABILITIES,
    },
    "Ensembles": {
        "y": draw_uniform(-2, 2),
        "x": _X,
        "forecast": pr.Ensemble(_X, axis=-1),
        "w": draw_uniform(0.5, 2, 9),
        "h": draw_uniform(0.5, 2),
        "a": -1.0,
        "b": 1.5,
        "chain": np.tanh,
    },
    "Vectors": {
        "y": draw_uniform(-2, 2, 3),
        "x": _VECTORS,
        "forecast": pr.Ensemble(_VECTORS, axis=-2),
        "w": _PAIRS + _PAIRS.mT,
        "p": 0.7,
        "chain": np.tanh,
        "weight": lambda vector: 1 / (1 + np.exp(vector.sum(-1))),
    },
    "Quantiles": {
        "y": draw_uniform(-3, 3),
        "q": _Q,
        "levels": np.array([0.1, 0.25, 0.5, 0.75, 0.9]),
        "alphas": np.array([0.2, 0.5]),
        "median": _Q[:, 2],
        "lowers": _Q[:, :2],
        "uppers": _Q[:, [4, 3]],
        "lower": _Q[:, 0],
        "upper": _Q[:, 4],
    },
    "Events and categories": {
        "y": draw_uniform(0, 1).round(),
        "p": draw_uniform(0, 1),
        "k": _RNG.integers(1, 5, CASES),
        "shares": _PROBABILITIES,
    },
}


def _read_call_pairs(heading):
    for row in read_table_rows(PAGE, heading):
        cells = [find_code_spans(cell) for cell in row.values()]
        for peer_call in cells[0]:
            if heading == "Distributions":
                score = "crps" if peer_call.startswith("crps") else "log_score"
                yield heading, f"{peer_call}(y, {cells[1][0]})", f"pr.{score}({cells[2][0]}, y)"
            else:
                yield heading, peer_call, cells[1][0]


PAIRS = [pair for heading in VARIABLES for pair in _read_call_pairs(heading)]


@pytest.mark.parametrize(("heading", "peer_call", "call"), PAIRS, ids=[pair[1] for pair in PAIRS])
def test_documented_call_matches_scoringrules(heading, peer_call, call):
    names = {"pr": pr, "sr": sr} | copy.deepcopy(VARIABLES[heading])
    if peer_call.startswith("error_spread_score"):
        names["x"] = np.hstack([_X, -_X])
        names["forecast"] = pr.Ensemble(names["x"], axis=-1)
    actual = eval(call, names)
    needs_numba = peer_call.startswith("weighted_interval_score")
    with np.errstate(all="ignore"), sr.config_context(numba=needs_numba):
        expected = eval(f"sr.{peer_call}", names)
    assert np.isfinite(expected).sum() > CASES / 2
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-12)


def test_every_scoringrules_function_is_documented():
    public = {
        inspect.unwrap(value).__name__
        for name, value in vars(sr).items()
        if callable(value) and name[0] != "_" and value.__module__.startswith("scoringrules")
    }
    settings = {"register_backend", "get_config", "set_config", "config_context"}
    assert (
        public - settings
        == public & {peer_call.split("(")[0] for _, peer_call, _ in PAIRS}
        != set()
    )


def test_scoringrules_divides_skewness_by_member_count():
    y, size = VARIABLES["Ensembles"]["y"], _X.shape[1]
    spread, error = _X.std(-1, ddof=1), _X.mean(-1) - y
    skew = (((_X.T - _X.mean(-1)) / spread) ** 3).sum(0) * size / ((size - 1) * (size - 2))
    score, peer_score = (
        pr.error_spread_score(pr.Ensemble(_X, axis=1), y),
        sr.error_spread_score(y, _X),
    )
    for actual, skewness in (score, skew), (peer_score, skew / size):
        np.testing.assert_allclose(actual, (spread**2 - error**2 - error * spread * skewness) ** 2)


def test_scoringrules_hypergeometric_differs_when_draws_exceed_failures():
    counts = np.arange(10)
    exact = ((stats.hypergeom(15, 9, 8).cdf(counts) - (counts >= 3)) ** 2).sum()
    assert pr.crps(pr.Hypergeometric(9, 6, 8), 3) == pytest.approx(exact, rel=1e-12)
    assert sr.crps_hypergeometric(3, 9, 6, 8) != pytest.approx(exact, rel=1e-6)
