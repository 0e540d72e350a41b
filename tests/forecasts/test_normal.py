"""Scores of `Normal` forecasts match 50-digit mpmath results on every compute engine."""

import itertools

import mpmath as mp
import numpy as np
import properscoring
import pytest
import scoringrules
import torch
from support.engines import (
    CLOSED_BOUND,
    ENGINES,
    GRADIENT_ENGINES,
    assert_within,
    compute_gradients,
    run_on_engine,
    run_single_case,
)

import properly as pr

mp.mp.dps = 50
Z = [-300, -37, -12, -5.5, -3, -1, -0.3, -1e-6, 0, 1e-3, 0.7, 2, 4.1, 9, 50, 1e6]


def compute_exact_crps(loc, scale, y):
    z = (y - loc) / scale
    return scale * (z * mp.erf(z / mp.sqrt(2)) + 2 * mp.npdf(z) - 1 / mp.sqrt(mp.pi))


def compute_exact_log_score(loc, scale, y):
    return -mp.log(mp.npdf(y, loc, scale))


EXACT = {
    pr.crps: compute_exact_crps,
    pr.log_score: compute_exact_log_score,
    pr.pit: lambda loc, scale, y: mp.ncdf(y, loc, scale),
}


def bind_score(score, **options):
    return lambda loc, scale, y: score(pr.Normal(loc, scale), y, **options)


def evaluate_exactly(function, *arrays):
    rows = zip(*(map(mp.mpf, array.tolist()) for array in arrays), strict=True)
    return np.array([float(function(*row)) for row in rows])


def build_extreme_cases(dtype):
    parameters = [(0, 1), (101325, 5), (-3e-20, 1e-21), (4e20, 3e19), (1, 1e-3)]
    rows = [(loc, scale, loc + z * scale) for (loc, scale), z in itertools.product(parameters, Z)]
    return np.array(rows, dtype).T.copy()


@pytest.mark.parametrize("y", [-2.5, 0.4, 7])
def test_oracle_matches_crps_integral(y):
    below = mp.quad(lambda x: mp.ncdf(x, 1, 2) ** 2, [-60, y])
    above = mp.quad(lambda x: (1 - mp.ncdf(x, 1, 2)) ** 2, [y, 60])
    assert abs(below + above - compute_exact_crps(1, mp.mpf(2), y)) < 1e-25


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("score", EXACT)
def test_scores_are_accurate_with_large_offset_and_in_tails(engine, dtype, score):
    arrays = build_extreme_cases(dtype)
    actual = run_on_engine(engine, bind_score(score), *arrays)
    assert actual.dtype == dtype
    assert_within(actual, evaluate_exactly(EXACT[score], *arrays), CLOSED_BOUND[dtype])


@pytest.mark.parametrize(("dtype", "bound"), [("f4", 2e-6), ("f8", 1e-13)])
@pytest.mark.parametrize("score", [pr.crps, pr.log_score])
def test_kernel_is_accurate_on_dense_grid(dtype, bound, score):
    y = np.linspace(-9, 9, 2001, dtype=dtype)
    arrays = 0 * y, np.linspace(0.9, 2.1, len(y), dtype=dtype), y
    assert_within(
        run_on_engine("numba", bind_score(score), *arrays),
        evaluate_exactly(EXACT[score], *arrays),
        bound,
    )


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("score", [pr.crps, pr.log_score])
def test_gradients_match_oracle(engine, dtype, score):
    rows = [(3, scale, 3 + z * scale) for scale in (0.5, 1, 30) for z in Z[:-1]]
    arrays = np.array(rows, dtype).T.copy()
    for index, actual in enumerate(compute_gradients(engine, bind_score(score), *arrays)):
        order = [int(index == other) for other in range(3)]
        expected = evaluate_exactly(
            lambda *point, order=order: mp.diff(EXACT[score], point, order), *arrays
        )
        assert_within(actual, expected, CLOSED_BOUND[dtype], np.maximum(abs(expected), 0.1))


@pytest.mark.parametrize("score", [pr.crps, pr.log_score, pr.pit])
def test_scores_pass_gradgradcheck(score):
    leaves = torch.tensor([[0.0, 1, 2], [1, 0.5, 3], [0, 2, -1]], dtype=torch.float64)
    assert torch.autograd.gradgradcheck(bind_score(score), [a.requires_grad_() for a in leaves])


@pytest.mark.parametrize("engine", ENGINES)
def test_point_masses_and_non_finite_values_give_expected_scores(engine):
    nan, inf = np.nan, np.inf
    loc, scale, y = [1, 1, nan, 1, 1, 1, 1], [0, 0, 1, nan, 1, 1, 0], [3, 1, 0, 0, nan, -inf, inf]
    actual = run_single_case(engine, bind_score(pr.crps), loc, scale, y)
    np.testing.assert_array_equal(actual, [2, 0, nan, nan, nan, inf, inf])
    actual = run_single_case(engine, bind_score(pr.log_score), loc, scale, y)
    np.testing.assert_array_equal(actual, [inf, -inf, nan, nan, nan, inf, inf])


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
def test_point_masses_and_missing_values_give_expected_gradients(engine):
    arrays = np.tile([[1, 1, 1, np.nan], [0, 1, 1, 1], [3, np.nan, np.inf, 0]], 10)
    loc_gradient, scale_gradient, observed_gradient = compute_gradients(
        engine, bind_score(pr.crps), *arrays
    )
    np.testing.assert_array_equal(
        [loc_gradient[:4], observed_gradient[:4]], [[-1, 0, 0, 0], [1, 0, 0, 0]]
    )
    np.testing.assert_allclose(scale_gradient[:4], [-1 / np.sqrt(np.pi), 0, 0, 0])


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
def test_broadcast_parameter_accumulates_gradients(engine):
    y = np.random.default_rng(0).normal(size=(5, 40))
    shared = compute_gradients(engine, bind_score(pr.crps), y[0], np.array(2.0), y)
    per_case = compute_gradients(engine, bind_score(pr.crps), y[0] + 0 * y, 2 + 0 * y, y)
    np.testing.assert_allclose(shared[0], per_case[0].sum(0), atol=1e-12)
    np.testing.assert_allclose(shared[1], per_case[1].sum())


@pytest.mark.parametrize("cases", [3, 100_000])
@pytest.mark.parametrize("score", [pr.crps, pr.log_score, pr.pit])
def test_negative_scale_raises_at_any_size(cases, score):
    scale = np.ones(cases)
    scale[-1] = -2
    with pytest.raises(ValueError, match=r"scale must be finite and not negative, but one is -2"):
        score(pr.Normal(0, scale), 0.5)


def test_negative_scale_gives_nan_under_tracing():
    actual = run_on_engine("jax", bind_score(pr.crps), [0.0, 0.0], [-1.0, 0.0], [2.0, 2.0])
    np.testing.assert_array_equal(actual, [np.nan, 2])


def test_mutual_broadcasting_raises():
    with pytest.raises(ValueError, match=r"one must .*broadcast"):
        pr.Normal(np.zeros((3, 1)), np.ones(3))
    with pytest.raises(ValueError, match=r"one must .*broadcast"):
        pr.crps(pr.Normal(np.zeros(3), 1), np.zeros((3, 1)))


def test_nan_policy_raise_rejects_missing_values():
    with pytest.raises(ValueError, match="loc"):
        pr.crps(pr.Normal([0, np.nan], 1), 0, nan_policy="raise")


@pytest.mark.slow
def test_crps_compiles_without_graph_breaks():
    leaves = [torch.tensor(a, requires_grad=True) for a in ([0.0, 1.0], [1.0, 0.0], [0.5, 3.0])]
    compiled = torch.compile(bind_score(pr.crps), fullgraph=True, backend="aot_eager")
    actual, expected = (
        (value := call(*leaves), *torch.autograd.grad(value.sum(), leaves))
        for call in (compiled, bind_score(pr.crps))
    )
    torch.testing.assert_close(actual, expected)


def test_scores_match_other_libraries(launched_plans):
    rng = np.random.default_rng(0)
    (loc, y), scale = rng.normal(size=(2, 50_000)), rng.uniform(0.5, 2, 50_000)
    forecast = pr.Normal(loc, scale)
    np.testing.assert_allclose(pr.crps(forecast, y), properscoring.crps_gaussian(y, loc, scale))
    expected = scoringrules.logs_normal(y, loc, scale)
    np.testing.assert_allclose(pr.log_score(forecast, y), expected)
    assert launched_plans


@pytest.mark.parametrize("engine", ENGINES)
def test_interval_and_quantile_scores_match_closed_form(engine):
    z = float(mp.sqrt(2) * mp.erfinv(0.9))
    arguments = [10, 10], [2, 2], [11, 20]
    actual = run_single_case(engine, bind_score(pr.interval_score, level=0.9), *arguments)
    np.testing.assert_allclose(actual, [4 * z, 4 * z + 20 * (10 - 2 * z)])
    actual = run_single_case(engine, bind_score(pr.quantile_score, level=0.95), *arguments)
    np.testing.assert_allclose(actual, [0.05 * (2 * z - 1), 0.95 * (10 - 2 * z)])
    assert run_single_case(engine, bind_score(pr.coverage, level=0.9), *arguments).tolist() == [
        1,
        0,
    ]
