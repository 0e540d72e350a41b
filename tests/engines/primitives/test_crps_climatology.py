"""The CRPS of one large ensemble for many observations, which sorts the members only once."""

import numpy as np
import pytest
from support import crps_oracle
from support.engines import CRPS_BOUND

import properly as pr


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("fair", [0, 0.9, 1])
@pytest.mark.slow
def test_crps_matches_definition_without_sorting_per_observation(
    dtype, weighted, fair, launched_plans
):
    rng = np.random.default_rng(0)
    x = (101325 + rng.integers(-200, 200, 3000) / 8).astype(dtype)
    y = np.concatenate([x[:50], 101325 + 30 * rng.standard_normal(50), [0, 1e9]]).astype(dtype)
    w = rng.choice([0, 0.1, 5], 3000).astype(dtype) if weighted else None
    actual = pr.crps(pr.Ensemble(x, weights=w), y, fair=fair)
    expected = crps_oracle.integrate_crps(np.broadcast_to(x, (len(y), 3000)), y, w, fair)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=CRPS_BOUND[x.dtype])
    assert not launched_plans


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.slow
def test_missing_and_infinite_values_match_reference(nan_policy, weighted, launched_plans):
    rng = np.random.default_rng(1)
    x, y, w = rng.random((6, 1, 600)), rng.random((2, 6, 250)), rng.random((6, 1, 600))
    x[1, 0, 3], x[2], x[3, 0, 5], x[4, 0, 1:], w[5, 0, 7] = np.nan, np.nan, np.inf, np.nan, np.nan
    y[..., 0], y[..., 1] = np.nan, -np.inf
    forecast = pr.Ensemble(
        np.ma.array(x, mask=np.isnan(x)), axis=2, weights=w if weighted else None
    )
    actual = pr.crps(forecast, y, fair=True, nan_policy=nan_policy)
    assert not launched_plans
    with pr.use_engine("reference"):
        expected = pr.crps(forecast, y, fair=True, nan_policy=nan_policy)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_crps_is_accurate_for_million_members_and_observations():
    size = 10**6
    values = np.arange(size)
    # CRPS = E|X - y| - E|X - X'| / 2 for observation y and distinct random members X and X'.
    # The first term is `distance`, and the second is (size + 1) / 6.
    distance = (values * (values + 1) + (size - values) * (size - 1 - values)) / (2 * size)
    np.testing.assert_allclose(
        pr.crps(pr.Ensemble(values), values), distance - (size + 1) / 6, rtol=1e-12
    )


def test_integers_too_large_for_lookup_are_scored_exactly():
    x, y = np.arange(3000), np.arange(100)
    np.testing.assert_allclose(
        pr.crps(pr.Ensemble(x + 2**62), y + 2**62), pr.crps(pr.Ensemble(x), y), rtol=1e-12
    )
