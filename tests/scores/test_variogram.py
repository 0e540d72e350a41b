"""The variogram score's values and gradients in NumPy, PyTorch, JAX and each Numba kernel."""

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
    SAMPLE_BOUND,
    assert_within,
    compute_gradients,
    force_engine,
    run_on_engine,
    run_single_case,
)

import properly as pr

SIZES = [(19, 7, 6), (3, 301, 5), (3, 5, 603)]


def make_variogram_scorer(**options):
    def run_score(members, observed, weights=None, pairs=None):
        weights = None if weights is None else oracle.broadcast_over_variables(weights, members)
        forecast = pr.Ensemble(members, axis=-2, weights=weights)
        return pr.variogram_score(forecast, observed, pair_weights=pairs, **options)

    return run_score


def assert_matches_oracle(actual, expected):
    assert_within(actual, expected[0], SAMPLE_BOUND[actual.dtype.str[1:]], expected[1])


def draw_weighted_inputs(size, dtype):
    rng = np.random.default_rng(0)
    x, y = oracle.draw_vectors(*size, dtype)
    x[::2, 4, -1] = np.nan
    return x, y, *(rng.uniform(0.1, 2, shape).astype(dtype) for shape in (size[:2], size[2:] * 2))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("size", [*SIZES, (19, 1, 2)])
@pytest.mark.slow
def test_score_is_accurate_with_large_offset(engine, dtype, size):
    x, y = oracle.draw_vectors(*size, dtype, offset=1e5)
    actual = run_on_engine(engine, make_variogram_scorer(), x, y)
    assert actual.dtype == dtype
    assert_matches_oracle(actual, oracle.compute_variogram_score(x, y))


@pytest.mark.parametrize(("size", "is_high_dim"), [(SIZES[0], False), (SIZES[1], True)])
def test_kernel_is_selected_by_shape(size, is_high_dim):
    with force_engine("numba") as plans:
        make_variogram_scorer()(*oracle.draw_vectors(*size))
    assert {plan.is_high_dim for plan in plans} == {is_high_dim}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("p", [0.3, 1, 2])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_score_matches_oracle_with_orders_weights_and_missing_members(engine, size, p):
    x, y, w, pairs = draw_weighted_inputs(size, "f4")
    actual = run_on_engine(engine, make_variogram_scorer(p=p, nan_policy="omit"), x, y, w, pairs)
    assert_matches_oracle(actual, oracle.compute_variogram_score(x, y, w, p, pairs))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_non_finite_values_do_not_affect_other_cases(engine, size):
    x, y = oracle.draw_vectors(5, *size[1:])
    expected = oracle.compute_variogram_score(x, y)[0].astype(float)
    x[0, 2, -1], y[1, 0], x[2, 0, 0], y[3, -1] = np.nan, np.nan, np.inf, -np.inf
    expected[:4] = np.nan, np.nan, np.inf, np.inf
    np.testing.assert_allclose(run_on_engine(engine, make_variogram_scorer(), x, y), expected)


def test_single_variable_scores_zero_unless_missing():
    x, y = oracle.draw_vectors(50_000, 2, 1)
    x[1, 0], y[2] = np.nan, np.nan
    np.testing.assert_array_equal(make_variogram_scorer()(x, y)[:4], [0, np.nan, np.nan, 0])


@pytest.mark.parametrize("engine", ENGINES)
def test_score_sums_over_ordered_variable_pairs(engine):
    assert run_single_case(
        engine, make_variogram_scorer(), [[0, 4], [1, 10]], [0, 1]
    ) == pytest.approx(4.5)


def test_reference_engine_has_first_and_second_derivatives():
    x, y = oracle.draw_vectors(2, 3, 3)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, y, abs(x[..., 0]), abs(x[0]))]
    assert torch.autograd.gradcheck(make_variogram_scorer(), leaves)
    assert torch.autograd.gradgradcheck(make_variogram_scorer(), leaves)


@pytest.mark.parametrize("engine", ["numba", "jax"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("p", [0.5, 1.3])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_gradients_match_reference(engine, size, p):
    *inputs, pairs = draw_weighted_inputs(size, "f8")
    inputs[0][:, 0, 1], inputs[1][1:2, 0] = inputs[0][:, 0, 0], np.nan

    def run_score(*arrays):
        return make_variogram_scorer(p=p, nan_policy="omit")(*arrays, pairs)

    actual, expected = (
        compute_gradients(gradient, run_score, *inputs) for gradient in (engine, "torch")
    )
    assert not actual[0][0, 4].any()
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            gradient, expected_gradient, atol=1e-11 * abs(expected_gradient).max(), equal_nan=False
        )


@pytest.mark.parametrize("p", [0.5, 1])
def test_scores_match_scoringrules(p):
    x, y = oracle.draw_vectors(19, 7, 6)
    expected = scoringrules.vs_ensemble(y, x, p=p)
    np.testing.assert_allclose(make_variogram_scorer(p=p)(x, y), expected)


@given(arrays(float, (4, 5), elements=st.integers(-9, 9)), st.permutations(range(5)))
def test_score_is_invariant_to_member_offsets_and_variable_order(points, order):
    moved = (points + np.arange(4)[:, None])[:, order]
    assert make_variogram_scorer()(moved[1:], moved[0]) == pytest.approx(
        make_variogram_scorer()(points[1:], points[0])
    )


@pytest.mark.parametrize(
    ("p", "pairs", "message"),
    [(0, None, "p must"), (1, np.ones(3), r"in shape \(3, 3\)"), (1, -np.eye(3), "not negative")],
)
def test_invalid_input_raises_descriptive_error(p, pairs, message):
    with pytest.raises(ValueError, match=message):
        make_variogram_scorer(p=p)(*oracle.draw_vectors(4, 7, 3), None, pairs)
