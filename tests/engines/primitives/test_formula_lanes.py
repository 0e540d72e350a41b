"""Formula kernels on batches of few forecasts, and on forecasts with very many members.

Such input cannot use the usual vectorisation, which assigns one forecast to each SIMD lane.
"""

import numpy as np
import pytest
from support.engines import assert_within, compute_gradients, run_on_engine

import properly as pr


def _compute_pit(x, y):
    return pr.pit(pr.Ensemble(x, axis=1), y, nan_policy="omit", rng=0)


def _compute_dawid_sebastiani(x, y):
    return pr.dawid_sebastiani(pr.Ensemble(x, axis=1), y, nan_policy="omit")


def _compute_interval_score(x, y):
    return pr.interval_score(pr.Ensemble(x, axis=1), y, level=0.8, nan_policy="omit")


def _make_inputs(shape, dtype, order):
    rng = np.random.default_rng(shape)
    x = (1000 + rng.standard_normal(shape)).astype(dtype, order)
    x[rng.random(shape) < 0.1] = np.nan
    x[-1, -1] = 1005  # An outlier in the last SIMD vector, which overlaps the previous vector.
    return x, (1000 + rng.standard_normal(shape[0])).astype(dtype)


@pytest.mark.parametrize(
    "function", [_compute_pit, _compute_dawid_sebastiani, _compute_interval_score]
)
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
@pytest.mark.parametrize("shape", [(1, 64), (3, 79), (2, 70_001), (1, 9), (3, 63)])
def test_scores_match_reference(function, dtype, order, shape, launched_plans):
    x, y = _make_inputs(shape, dtype, order)
    expected = run_on_engine("numpy", function, x.astype("f8"), y.astype("f8"))
    assert_within(
        run_on_engine("numba", function, x, y), expected, 1e-5 if dtype == "f4" else 1e-12, 10
    )
    assert any(getattr(plan, "vectorised_over_members", ()) for plan in launched_plans)


@pytest.mark.parametrize("shape", [(2, 79), (40, 1027), (3, 9)])
def test_gradients_match_reference(shape, launched_plans):
    arrays = _make_inputs(shape, "f8", "C")
    actual, expected = (
        compute_gradients(engine, _compute_dawid_sebastiani, *arrays)
        for engine in ("numba", "torch")
    )
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-9, atol=1e-13)
    assert all(plan.vectorised_over_members for plan in launched_plans)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3)])
@pytest.mark.parametrize("family", [pr.Normal, lambda a, s: pr.Gamma(a, scale=s)])
def test_small_parametric_batch_uses_one_simd_lane(family, shape, launched_plans):
    def compute_crps(first, second, y):
        return pr.crps(family(first, second), y)

    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(0.5, 9, size)) for size in (shape, (), shape)]
    assert_within(
        run_on_engine("numba", compute_crps, *arrays),
        run_on_engine("numpy", compute_crps, *arrays),
        1e-12,
    )
    actual, expected = (
        compute_gradients(engine, compute_crps, *arrays) for engine in ("numba", "torch")
    )
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-9)
    assert {plan.lanes for plan in launched_plans} == {1}


def test_rank_counts_are_exact_for_million_members():
    x = np.arange(1_000_003, dtype="f4")
    assert tuple(pr.Ensemble(x).count_ranks(1_000_001)) == (1_000_001, 1, 1_000_003)


def test_invalid_value_among_many_members_raises():
    masses = np.full(100_000, 1e-5)
    masses[-1] = -1e-5
    with pytest.raises(ValueError, match="from 0 to 1"):
        pr.brier_score(pr.Categorical(masses), 3)
