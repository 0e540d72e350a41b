"""Scores are correct whether or not a kernel copies strided members to avoid cache conflicts."""

import numpy as np
import pytest
import torch
from support.engines import force_engine

import properly as pr


@pytest.mark.parametrize("score", [pr.crps, pr.dawid_sebastiani])
@pytest.mark.parametrize("case_count", [291, 1024, 1025])
@pytest.mark.parametrize("member_count", [19, 133])
def test_leading_member_axis_matches_torch_for_all_strides(score, case_count, member_count):
    rng = np.random.default_rng(member_count)
    x, y = (
        torch.tensor(rng.normal(size=(member_count, case_count))),
        torch.tensor(rng.normal(size=case_count)),
    )
    results = []
    for engine in "numba", "torch":
        with force_engine(engine):
            scores = score(pr.Ensemble(x.requires_grad_(), axis=0), y)
            results.append([scores, *torch.autograd.grad(scores, x, y)])
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-12)
    with force_engine("numba"):
        reversed_scores = score(pr.Ensemble(x.detach().numpy()[::-1], axis=0), y.numpy())
    np.testing.assert_allclose(reversed_scores, scores.detach(), 1e-11, 1e-12)
