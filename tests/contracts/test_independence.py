"""A forecast's score does not depend on missing, infinite or tied values elsewhere in its batch."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from contracts.table import FORECASTS, ROWS, as_array, select_cases
from support.engines import compute_gradients, run_on_engine

import properly as pr

SAMPLED_SPECS = [FORECASTS[name] for name in ("ensemble", "weighted", "vectors", "quantiles")]
CASE_COUNT = 12


def draw_tied_and_non_finite_cases(spec, seed):
    """Draw the arrays of forecast type `spec`, with ties, infinities and (in later rows) NaN."""
    arrays, rng = spec.draw_arrays(seed, CASE_COUNT), np.random.default_rng(seed)
    values = arrays[spec.names[0]]
    values[::3] = np.round(values[::3])
    values[1::4, 0], values[2::5, -1] = -np.inf, np.inf
    arrays["observed"][::4] = values[::4, 2]
    arrays["observed"][[5, 10]] = [[np.inf], [np.nan]] if values.ndim == 3 else [np.inf, np.nan]
    second_half = values[CASE_COUNT // 2 :]
    second_half[rng.random(second_half.shape) < 0.2] = np.nan
    values[-1] = np.nan
    return arrays


@pytest.mark.parametrize(
    "name",
    [name for name, row in ROWS.items() if row.spec in SAMPLED_SPECS and not row.score.is_random],
)
def test_batched_scores_equal_single_case_scores(name):
    row = ROWS[name]
    arrays = draw_tied_and_non_finite_cases(row.spec, 11)
    with pr.use_engine("reference"):
        for nan_policy in "omit", "propagate":
            batched = as_array(row(arrays, nan_policy=nan_policy))
            separate = [
                as_array(row(select_cases(arrays, [case]), nan_policy=nan_policy))
                for case in range(CASE_COUNT)
            ]
            np.testing.assert_allclose(batched, np.concatenate(separate), 1e-11, 1e-12)


def compute_exact_quantile(members, level):
    ordered = sorted(value for value in members.tolist() if value == value)
    index, fraction = divmod(level * (len(ordered) - 1), 1)
    if not fraction:
        return ordered[index]
    return (1 - fraction) * ordered[index] + fraction * ordered[index + 1]


def make_ragged_members(dtype):
    """Return NaN-padded ensembles, half with infinities next to the 0.1 and 0.9 quantiles."""
    rng = np.random.default_rng(2)
    members = rng.normal(size=(40, 13)).astype(dtype)
    members[:, 11:], members[::2, :2] = np.nan, [-np.inf, np.inf]
    members[1::4, 7:] = np.nan
    return rng.permuted(members, axis=1)


def score_interval(members):
    return pr.interval_score(pr.Ensemble(members, axis=1), 0.0, level=0.8, nan_policy="omit")


def compute_exact_scores(members):
    low, high = (
        np.array([compute_exact_quantile(case, Fraction(tenths, 10)) for case in members])
        for tenths in (1, 9)
    )
    return high - low + 10 * (low.clip(min=0) - high.clip(max=0))


@pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])
def test_quantile_at_integer_rank_ignores_adjacent_infinite_member(engine):
    members = make_ragged_members(np.float64)
    actual = run_on_engine(engine, score_interval, members)
    np.testing.assert_allclose(actual, compute_exact_scores(members), 1e-12)


def test_interval_score_is_exact_when_some_cases_have_missing_members():
    members = np.random.default_rng(4).normal(size=(20, 11))
    members[::2, 0], members[[3, 7], 5:] = -np.inf, np.nan
    actual = run_on_engine("numpy", score_interval, members)
    np.testing.assert_allclose(actual, compute_exact_scores(members), 1e-12)


def test_quantile_ranks_are_exact_without_float64():
    members = make_ragged_members(np.float32)
    with jax.enable_x64(False):
        actual = run_on_engine("jax", score_interval, members)
    np.testing.assert_allclose(actual, compute_exact_scores(members), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_weights_match_unweighted_quantile(dtype):
    members = make_ragged_members(dtype)
    forecast = pr.Ensemble(members, axis=1, weights=np.full(13, 0.3, dtype))
    with pr.use_engine("reference"):
        actual = pr.interval_score(forecast, 0.0, level=0.8, nan_policy="omit")
    np.testing.assert_allclose(actual, compute_exact_scores(members), 1e-5)


def test_gradients_are_independent_of_missing_members_in_other_cases():
    complete = np.array([[-2.0, 1, 1, 3, 3], [0, 1, 2, 3, 4]])
    ragged = np.where(complete == 4, np.nan, complete)
    for members in complete, ragged:
        [gradient] = compute_gradients("torch", score_interval, members)
        np.testing.assert_allclose(gradient[0], [-0.6, -0.2, -0.2, 0.5, 0.5])
