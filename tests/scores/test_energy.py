"""The energy score's values and gradients in NumPy, PyTorch, JAX and each Numba kernel."""

import numpy as np
import pytest
import scoringrules
import support.vector_oracle as oracle
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.engines import (
    ENGINES,
    GRADIENT_ENGINES,
    SAMPLE_BOUND,
    assert_within,
    compute_gradients,
    force_engine,
    repeat_cases,
    run_on_engine,
    run_single_case,
)

import properly as pr

SIZES = [(19, 1, 3), (19, 7, 3), (19, 10, 21), (3, 6, 301), (3, 603, 3)]


def make_energy_scorer(axis=-2, **options):
    def run_score(members, observed, weights=None):
        if weights is not None:
            weights = oracle.broadcast_over_variables(weights, members)
        return pr.energy_score(
            pr.Ensemble(members, axis=axis, weights=weights), observed, **options
        )

    return run_score


def assert_matches_oracle(actual, expected):
    assert_within(actual, expected[0], SAMPLE_BOUND[actual.dtype.str[1:]], expected[1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_score_is_accurate_with_large_offset(engine, dtype, size):
    x, y = oracle.draw_vectors(*size, dtype, offset=1e5)
    actual = run_on_engine(engine, make_energy_scorer(), x, y)
    assert actual.dtype == dtype
    assert_matches_oracle(actual, oracle.compute_energy_score(x, y))


@pytest.mark.parametrize(
    ("size", "is_high_dim"),
    [
        ((19, 7, 3), False),
        ((1, 2050, 3), False),
        ((2, 5, 70_001), True),
        ((1, 1030, 257), True),
    ],
)
@pytest.mark.slow
def test_kernel_is_selected_by_shape(size, is_high_dim):
    x, y = oracle.draw_vectors(*size, "f4")
    with force_engine("numba") as plans:
        actual = make_energy_scorer(axis=0)(x.swapaxes(0, 1).copy(), y)
    assert {plan.is_high_dim for plan in plans} == {is_high_dim}
    assert_matches_oracle(actual, oracle.compute_energy_score(x, y))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", SIZES[2:])
@pytest.mark.parametrize(("beta", "fair"), [(0.1, 0.0), (1.5, 0.95), (2, 1.0)])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_score_matches_oracle_with_exponents_weights_and_missing_members(engine, size, beta, fair):
    (x, y), rng = oracle.draw_vectors(*size, "f4"), np.random.default_rng(0)
    w = rng.integers(1, 9, size[:2]).astype("f4")
    w[:, 3], x[::2, 4, -1] = 0, np.nan
    actual = run_on_engine(
        engine, make_energy_scorer(beta=beta, fair=fair, nan_policy="omit"), x, y, w
    )
    assert_matches_oracle(actual, oracle.compute_energy_score(x, y, w, beta, fair))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", [SIZES[1], SIZES[3]])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squared_distances_do_not_overflow_or_underflow(engine, size, scale):
    x, y = (array * scale for array in oracle.draw_vectors(*size, "f4"))
    assert_matches_oracle(
        run_on_engine(engine, make_energy_scorer(), x, y), oracle.compute_energy_score(x, y)
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.slow
def test_non_finite_values_do_not_affect_other_cases(engine, size):
    x, y = oracle.draw_vectors(6, *size[1:])
    expected = oracle.compute_energy_score(x, y)[0].astype(float)
    x[0, 2, 1], y[1, 0], x[2, 0, 0], y[3, 1], x[4] = np.nan, np.nan, np.inf, -np.inf, np.nan
    expected[:5] = np.nan, np.nan, np.inf, np.inf, np.nan
    np.testing.assert_allclose(run_on_engine(engine, make_energy_scorer(), x, y), expected)
    expected[0] = oracle.compute_energy_score(x[:1], y[:1])[0, 0]
    np.testing.assert_allclose(
        run_on_engine(engine, make_energy_scorer(nan_policy="omit"), x, y), expected
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_score_supports_single_member_and_zero_distances(engine):
    for fair in True, False:
        assert run_single_case(
            engine, make_energy_scorer(fair=fair), [[3, 4]], [0, 0]
        ) == pytest.approx(5)
    assert run_single_case(
        engine, make_energy_scorer(fair=False), [[0, 0], [3, 4]], [0, 0]
    ) == pytest.approx(5 / 4)


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
def test_zero_distance_has_zero_gradient(engine):
    actual, _ = compute_gradients(
        engine, make_energy_scorer(fair=False), *repeat_cases([[0, 0], [3, 4]], [0, 0])
    )
    np.testing.assert_allclose(actual[0], [[0.15, 0.2], [0.15, 0.2]])


@pytest.mark.parametrize("beta", [0.7, 1])
@pytest.mark.slow
def test_reference_engine_has_first_and_second_derivatives(beta):
    x, y = oracle.draw_vectors(2, 3, 2)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, y, 1 + abs(x[..., 0]))]
    run_score = make_energy_scorer(beta=beta, fair=0.5)
    assert torch.autograd.gradcheck(run_score, leaves)
    assert torch.autograd.gradgradcheck(run_score, leaves)


@pytest.mark.parametrize("engine", ["numba", "jax"])
@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.parametrize(("beta", "weighted"), [(1, False), (1.3, True)])
@pytest.mark.unoptimised
def test_gradients_match_reference(engine, size, beta, weighted):
    (x, y), rng = oracle.draw_vectors(*size, offset=1e5), np.random.default_rng(0)
    x[0, 4, 1], y[1:2, 0] = np.nan, np.nan
    inputs = (x, y, rng.uniform(0.5, 2, size[:2])) if weighted else (x, y)
    run_score = make_energy_scorer(beta=beta, fair=0.5, nan_policy="omit")
    grad_output = rng.normal(size=size[0])
    actual, expected = (
        compute_gradients(e, run_score, *inputs, grad_output=grad_output) for e in (engine, "torch")
    )
    assert not actual[0][0, 4].any()
    assert not actual[0][1:2].any()
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            gradient, expected_gradient, atol=1e-11 * abs(expected_gradient).max(), equal_nan=False
        )


@pytest.mark.parametrize("size", SIZES[1:])
def test_float32_gradients_are_accurate_with_large_offset(size):
    x, y = oracle.draw_vectors(*size, "f4", offset=1e5)
    expected = compute_gradients("torch", make_energy_scorer(), x.astype(float), y.astype(float))
    for gradient, expected_gradient in zip(
        compute_gradients("numba", make_energy_scorer(), x, y), expected, strict=True
    ):
        np.testing.assert_allclose(
            gradient, expected_gradient, atol=1e-5 * abs(expected_gradient).max()
        )


def test_single_ensemble_broadcasts_over_observations():
    x, y = oracle.draw_vectors(19, 7, 3)
    assert_matches_oracle(
        run_on_engine("numba", make_energy_scorer(), x[0], y),
        oracle.compute_energy_score(np.broadcast_to(x[0], x.shape), y),
    )
    actual, expected = (
        compute_gradients(e, make_energy_scorer(), x[0], y)[0] for e in ("numba", "torch")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_score_is_invariant_to_thread_count(set_threads):
    x, y = oracle.draw_vectors(1, 2050, 3, "f4")
    set_threads(1)
    single_threaded = make_energy_scorer()(x, y)
    set_threads(4)
    assert make_energy_scorer()(x, y) == single_threaded


@pytest.mark.slow
def test_torch_compile_fullgraph_uses_kernels(launched_plans):
    leaves = [torch.tensor(a, requires_grad=True) for a in oracle.draw_vectors(19, 7, 3)]
    compiled = torch.compile(make_energy_scorer(), fullgraph=True, backend="aot_eager")
    actual, expected = (
        (value := run_score(*leaves), *torch.autograd.grad(value.sum(), leaves))
        for run_score in (compiled, make_energy_scorer())
    )
    torch.testing.assert_close(actual, expected)
    assert any(getattr(plan, "is_energy", False) for plan in launched_plans)


@pytest.mark.parametrize(("fair", "estimator"), [(True, "fair"), (False, "nrg")])
def test_scores_match_scoringrules(fair, estimator):
    x, y = oracle.draw_vectors(19, 7, 3)
    expected = scoringrules.es_ensemble(y, x, estimator=estimator)
    np.testing.assert_allclose(make_energy_scorer(fair=fair)(x, y), expected)


@given(arrays(float, (6, 1), elements=st.integers(-9, 9)), st.floats(0, 7))
def test_energy_score_equals_crps_for_collinear_points(points, angle):
    vectors = points * [np.cos(angle), np.sin(angle)]
    expected = pr.crps(pr.Ensemble(points[1:, 0]), points[0, 0])
    actual = make_energy_scorer()(vectors[1:], vectors[0])
    assert actual >= 0
    assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("run_score", "message"),
    [
        (lambda x, y: make_energy_scorer(beta=2.5)(x, y), "beta"),
        (lambda x, y: make_energy_scorer(beta=0)(x, y), "beta"),
        (lambda x, y: make_energy_scorer(axis=2)(x, y), "same number of variables"),
        (lambda x, y: make_energy_scorer()(x, y, abs(x[..., 0])), "fair"),
        (lambda x, y: make_energy_scorer(nan_policy="raise")(x, y * np.nan), "observed"),
        (
            lambda _, y: make_energy_scorer()(np.broadcast_to(y[0], (10**6 + 1, 3)), y[0]),
            "at most 1,000,000",
        ),
        (
            lambda x, y: pr.energy_score(pr.Ensemble(x, axis=1, weights=abs(x)), y, fair=False),
            "weights differ between the variables",
        ),
    ],
)
def test_invalid_input_raises_descriptive_error(run_score, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_score(*oracle.draw_vectors(4, 7, 3))
