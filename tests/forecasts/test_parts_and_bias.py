"""The components of the ensemble CRPS, and the bias score, match their definitions."""

import numpy as np
import pytest
from support import crps_oracle
from support.engines import ENGINES, run_on_engine

import properly as pr


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fair", [0.0, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_crps_parts_match_definition(engine, fair, weighted):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 9, (37, 6)).astype(float), rng.normal(4, 3, 37)
    w = rng.uniform(0.1, 1, x.shape) if weighted else None

    def compute_parts(x, y):
        return pr.crps_parts(pr.Ensemble(x, axis=1, weights=w), y, fair=fair)

    over, under, dispersion = run_on_engine(engine, compute_parts, x, y)
    at_members = np.array([crps_oracle.integrate_crps(x, member, w, fair) for member in x.T], float)
    best = x[np.arange(37), at_members.argmin(0)]
    excess = crps_oracle.integrate_crps(x, y, w, fair).astype(float) - at_members.min(0)
    np.testing.assert_allclose(dispersion, at_members.min(0), atol=1e-12)
    np.testing.assert_allclose(
        [over, under], [excess * (y < best), excess * (y > best)], atol=1e-12
    )


def test_crps_parts_follow_nan_policy():
    forecast = pr.Ensemble([[0, np.nan, 2, 7, 9], [np.nan] * 5], axis=1)
    assert np.isnan(pr.crps_parts(forecast, 1)).all()
    actual = pr.crps_parts(forecast, 1, fair=False, nan_policy="omit")
    np.testing.assert_allclose(actual, [[0.5, np.nan], [0, np.nan], [1.5, np.nan]])


@pytest.mark.parametrize("engine", ENGINES)
def test_bias_matches_definition(engine):
    def compute_biases(values, y):
        quantiles = pr.Quantiles(values, [0.9, 0.1, 0.5], axis=0)
        return pr.bias(quantiles, y), pr.bias(pr.Ensemble(values), y)

    actual = run_on_engine(
        engine, compute_biases, np.array([8.0, 2, 4]), np.tile([1, 2, 3, 4, 8, 9, np.nan], 5)
    )
    expected = [[1, 0.8, 0.8, 0, -0.8, -1, np.nan], [1, 2 / 3, 1 / 3, 0, -2 / 3, -1, np.nan]]
    np.testing.assert_allclose(actual[:, :7], expected)
