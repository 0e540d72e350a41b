"""Quantiles of an ensemble with member weights."""

import numpy as np
import pytest
from support.engines import ENGINES, run_on_engine

import properly as pr


def compute_expected_quantile(members, weights, level):
    members, weights = members[weights > 0], weights[weights > 0]
    shared = np.array([weights[members == value].mean() for value in np.sort(members)])
    if len(shared) == 1:
        return members[0]
    return np.interp(level, (shared.cumsum() - shared) / (shared.sum() - shared), np.sort(members))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("level", [0, 0.07, 0.3, 0.5, 0.9, 1])
def test_tied_members_split_weight_equally(engine, level):
    rng = np.random.default_rng(0)
    members = rng.integers(0, 5, (300, 6)).astype(float)
    weights = rng.choice([0, 0.1, 1, 5], members.shape)
    weights[:, 0] += 0.5

    def compute_quantile(members, weights):
        return pr.Ensemble(members, axis=1, weights=weights).quantile(level)

    expected = [
        compute_expected_quantile(*case, level) for case in zip(members, weights, strict=True)
    ]
    np.testing.assert_allclose(
        run_on_engine(engine, compute_quantile, members, weights), expected, atol=1e-12
    )
