"""`pit`, `coverage` and `rank_histogram` match direct implementations of their definitions."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engines import ENGINES, run_on_engine

import properly as pr


def bind_ensemble(check, **options):
    return lambda x, y: check(pr.Ensemble(x, axis=1), y, **options)


def make_tied_draws(cases=200):
    draws = np.random.default_rng(0).integers(0, 6, (cases, 8)).astype(float)
    return draws[:, 1:].copy(), draws[:, 0].copy()


@pytest.mark.parametrize("engine", ENGINES)
def test_ensemble_pit_equals_randomised_rank(engine):
    x, y = make_tied_draws()
    x[::3, 2], y[1], x[2] = np.nan, np.nan, np.nan
    below, tied, size = (mask.sum(1) for mask in (x < y[:, None], x == y[:, None], x == x))
    result = run_on_engine(engine, bind_ensemble(pr.pit, nan_policy="omit", rng=0), x, y)
    assert np.flatnonzero(np.isnan(result)).tolist() == [1, 2]
    uniform = np.delete((result * (size + 1) - below) / (tied + 1), [1, 2])
    assert 0 <= uniform.min() < 0.05
    assert 0.95 < uniform.max() <= 1
    np.testing.assert_allclose(result, bind_ensemble(pr.pit, nan_policy="omit", rng=0)(x, y))
    assert np.isnan(run_on_engine(engine, bind_ensemble(pr.pit, rng=0), x, y)[::3]).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_quantile_pit_is_bounded_by_adjacent_levels(engine):
    def compute_pit(values, y):
        return pr.pit(pr.Quantiles(values, [0.9, 0.1, 0.4], axis=-1), y, rng=0)

    y = np.repeat([[-5.0], [1.5], [2.5], [7.0]], 500, axis=1)
    result = run_on_engine(engine, compute_pit, np.array([3.0, 1.0, 2.0]), y)
    np.testing.assert_allclose(result.min(1), [0, 0.1, 0.4, 0.9], atol=0.01)
    np.testing.assert_allclose(result.max(1), [0.1, 0.4, 0.9, 1], atol=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_coverage_is_probability_that_pit_is_in_interval(engine):
    x, y = make_tied_draws(40)
    pit = pr.pit(pr.Ensemble(x, axis=1), np.broadcast_to(y, (20_000, 40)), rng=0)
    result = run_on_engine(engine, bind_ensemble(pr.coverage, level=0.6), x, y)
    np.testing.assert_allclose(result, (abs(pit - 0.5) <= 0.3).mean(0), atol=0.015)


def test_ties_are_distributed_over_ranks():
    assert pr.rank_histogram(pr.Ensemble([0, 0, 0, 2]), 0).tolist() == [0.25] * 4 + [0]
    x, y = make_tied_draws()
    expected = np.zeros(8)
    for members, observed in zip(x, y, strict=True):
        below, tied = (members < observed).sum(), (members == observed).sum()
        expected[below : below + tied + 1] += 1 / (tied + 1)
    for convert in np.asarray, torch.tensor, jax.numpy.asarray:
        result = bind_ensemble(pr.rank_histogram)(convert(x), convert(y))
        assert type(result) is type(convert(y))
        np.testing.assert_allclose(result, expected)


def test_histogram_warns_about_omitted_cases():
    x, y = make_tied_draws()
    x[0, 1], y[1:3] = np.nan, np.nan
    assert np.isnan(bind_ensemble(pr.rank_histogram)(x, y)).all()
    with pytest.warns(pr.LeftOutWarning, match="2 of 200"):
        assert bind_ensemble(pr.rank_histogram, nan_policy="omit")(x, y).sum() == pytest.approx(198)


def test_draws_do_not_depend_on_threads_or_layout(set_threads, launched_plans):
    x, y = make_tied_draws(200_000)
    state = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    set_threads(1)
    expected = bind_ensemble(pr.pit, rng=0)(x, y)
    set_threads(3)
    np.testing.assert_array_equal(pr.pit(pr.Ensemble(x.T.copy(), axis=0), y, rng=0), expected)
    assert launched_plans
    assert (bind_ensemble(pr.pit, rng=1)(x, y) != expected).all()
    np.testing.assert_array_equal(np.random.get_state()[1], state[0])  # noqa: NPY002
    assert torch.get_rng_state().equal(state[1])


@pytest.mark.parametrize("make", [np.random.default_rng, torch.Generator().manual_seed])
def test_generator_state_advances(make):
    pit = bind_ensemble(pr.pit, rng=make(5))
    assert (pit(*make_tied_draws()) != pit(*make_tied_draws())).all()


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=9), st.floats(0, 1))
@pytest.mark.slow
def test_ensemble_quantiles_match_numpy(members, level):
    assert pr.Ensemble(members).quantile(level) == pytest.approx(np.quantile(members, level))


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=9))
def test_pit_with_equal_weights_matches_unweighted_pit(numbers):
    y, *members = numbers
    weighted = pr.Ensemble(members, weights=[0.3] * len(members))
    assert pr.pit(weighted, y, rng=0) == pytest.approx(pr.pit(pr.Ensemble(members), y, rng=0))


def test_ensemble_hpd_level_requires_densities_option():
    with pytest.raises(TypeError, match="densities=True"):
        pr.hpd_level(pr.Ensemble([1, 2]), 0)
