"""Scores work under `torch.export` with a dynamic batch size, and with JAX rank promotion off."""

import jax
import numpy as np
import pytest
import torch
from contracts.table import ROWS, as_array

import properly as pr


class ScoreModule(torch.nn.Module):
    def __init__(self, row):
        super().__init__()
        self.row = row

    def forward(self, arrays):
        result = self.row(arrays)
        return getattr(result, "score", result)


def draw_tensors(row, case_count):
    return {
        name: torch.tensor(array) for name, array in row.spec.draw_arrays(0, case_count).items()
    }


@pytest.mark.parametrize("name", ["crps: normal", "joint kernel: vectors", "pit: quantiles"])
@pytest.mark.slow
def test_torch_export_supports_dynamic_batch_size(name):
    row, batch = ROWS[name], torch.export.Dim("batch")
    example = draw_tensors(row, 11)
    dynamic_shapes = [{key: {0: batch} for key in example}]
    program = torch.export.export(ScoreModule(row), (example,), dynamic_shapes=dynamic_shapes)
    for case_count in 3, 7, 40:
        expected = as_array(row(row.spec.draw_arrays(0, case_count)))
        np.testing.assert_allclose(program.module()(draw_tensors(row, case_count)), expected, 1e-9)


@pytest.mark.parametrize(
    "name", ["wis: quantiles", "crps: quantiles", "energy: vectors", "rps: categorical"]
)
def test_scores_are_traceable_with_rank_promotion_disabled(name):
    row = ROWS[name]
    with jax.numpy_rank_promotion("raise"):
        result = jax.eval_shape(
            lambda arrays: row(arrays, nan_policy="omit"), row.spec.draw_arrays(0, 5)
        )
        assert jax.numpy_rank_promotion.value == "raise"
    assert result.shape == (5,)


def test_spread_skill_matches_numpy_with_rank_promotion_disabled():
    members, observed = np.arange(24.0).reshape(2, 4, 3), np.ones((2, 3))
    expected = pr.spread_skill(pr.Ensemble(members, axis=1), observed)
    forecast, weights = pr.Ensemble(jax.numpy.asarray(members), axis=1), jax.numpy.ones(3)
    with jax.numpy_rank_promotion("raise"):
        actual = pr.spread_skill(forecast, observed, weights=weights)
    np.testing.assert_allclose(actual.ratio, expected.ratio, rtol=1e-5)


def test_cdf_gradient_is_correct_with_rank_promotion_disabled():
    def compute_total(masses):
        return pr.Binned([0, 1, 3], masses, axis=1).cdf(2.0).sum()

    with jax.numpy_rank_promotion("raise"):
        gradient = jax.jit(jax.grad(compute_total))(np.array([[1.0, 3.0]]))
    # For the masses (a, b), the CDF at 2 is (a + b / 2) / (a + b).
    np.testing.assert_allclose(gradient, [[3 / 32, -1 / 32]])
