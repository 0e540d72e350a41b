"""The ensemble CRPS of small edge cases with exact expected values."""

import numpy as np
import pytest
import torch
from numpy import inf, nan
from support.engines import (
    CRPS_GRADIENT_PATHS,
    CRPS_PATHS,
    compute_crps_gradients,
    compute_crps_on_path,
)

import properly as pr

f2, f4, u1 = np.float16, np.float32, np.uint8
OMIT = {"nan_policy": "omit"}
HUGE = float(np.finfo(f4).max)

# Maps each name to (members, observed, weights, options, fair score, empirical score).
CASES = {
    "estimator": ([0.0, 2, 7], 3.0, None, {}, 1 / 3, 10 / 9),
    "one member": ([4.0], 1.0, None, {}, 3, 3),
    "missing member": ([2, nan, 5, 11], 4.0, None, OMIT, 1 / 3, 4 / 3),
    "missing member far from zero": ([1002, nan, 1005, 1011], 1004.0, None, OMIT, 1 / 3, 4 / 3),
    "missing member propagates": ([2, nan, 5, 11], 4.0, None, {}, nan, nan),
    "one member left": ([nan, 4, nan], 1.0, None, OMIT, 3, 3),
    "no members": ([nan, nan], 1.0, None, {}, nan, nan),
    "no members, omit": ([nan, nan], 1.0, None, OMIT, nan, nan),
    "no observation": ([0.0, 2], nan, None, {}, nan, nan),
    "no observation, omit": ([0.0, 2], nan, None, OMIT, nan, nan),
    "equal shapes": ([0.0, 2, 7], [3.0, 3, 3], None, {}, [1 / 3] * 3, [10 / 9] * 3),
    "unsigned integers": (u1([10, 200]), u1(100), None, {}, 0, 47.5),
    "booleans": ([True, False, True], False, None, {}, 1 / 3, 4 / 9),
    "float32 far from zero": (f4(2**24) + f4([0, 2, 4, 6]), f4(2**24 + 2), None, {}, 1 / 3, 3 / 4),
    "int64 past float64": (
        2**62 + np.array([0, 2, 7]),
        np.int64(2**62 + 3),
        None,
        {},
        1 / 3,
        10 / 9,
    ),
    "largest int64": (
        2**63 - 8 + np.array([0, 2, 7]),
        np.int64(2**63 - 5),
        None,
        {},
        1 / 3,
        10 / 9,
    ),
    "int32 past float32": (
        np.int32([0, 2, 7]) + 2**30 + 125,
        f4(2**30 + 128),
        None,
        {},
        1 / 3,
        10 / 9,
    ),
    "int32 observation past float32": (f4([2**30, 2**30]), np.int32(2**30 + 3), None, {}, 3, 3),
    "float16 overflow": (f2([0, 60000]), f2(0), None, {}, 0, 15000),
    "error past float32": (f4([-HUGE, HUGE]), f4(-HUGE), None, {}, 0, HUGE / 2),
    "member weights": ([-4.0, -1, 2], 0.0, [1.0, 2, 1], {}, 2 / 5, 7 / 8),
    "uneven member weights": ([0.0, 1000], 0.0, [0.9, 0.1], {}, 0, 10),
    "tiny weights": (f4([-4, -1, 2]), f4(0), f4([1e-30, 2e-30, 1e-30]), {}, 2 / 5, 7 / 8),
    "huge weights": (f4([-4, -1, 2]), f4(0), f4([1e38, 2e38, 1e38]), {}, 2 / 5, 7 / 8),
    "one dominant weight": (f4([5, 1, 2]), f4(0), f4([1, 1e-20, 1e-20]), {}, 3 / 2, 5),
    "one positive weight": ([4.0, 9, -3], 1.0, [2.0, 0, 0], {}, 3, 3),
    "missing weight": ([2.0, inf, 5, 11], 4.0, [1, nan, 1, 1], OMIT, 1 / 3, 4 / 3),
    "missing weight propagates": ([2.0, 3, 5, 11], 4.0, [1, nan, 1, 1], {}, nan, nan),
    "no weight left": ([nan, 3], 4.0, [1.0, 0], OMIT, nan, nan),
    "infinite member": ([0, 2, inf], 1.0, None, {}, inf, inf),
    "infinite member below": ([0, 2, -inf, nan], 1.0, None, OMIT, inf, inf),
    "infinite observation": ([0.0, 2], -inf, None, {}, inf, inf),
    "both infinite": ([inf, inf], inf, None, {}, inf, inf),
    "missing beats infinite": ([inf, nan], 0.0, None, {}, nan, nan),
}


@pytest.mark.parametrize("path", CRPS_PATHS)
@pytest.mark.parametrize("case", CASES)
def test_crps_matches_exact_value(case, path):
    x, y, w, options, unbiased, empirical = CASES[case]
    for fair, expected in (True, unbiased), (False, empirical):
        result = compute_crps_on_path(path, x, y, w, fair=fair, **options)
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=8 * np.finfo(result.dtype).eps)


@pytest.mark.parametrize("path", CRPS_PATHS)
def test_fair_is_default_and_fraction_interpolates(path):
    assert compute_crps_on_path(path, [0.0, 2, 7], 3.0) == pytest.approx(1 / 3)
    assert compute_crps_on_path(path, [0.0, 2, 7], 3.0, fair=0.95) == pytest.approx(
        0.95 / 3 + 0.05 * 10 / 9
    )


@pytest.mark.parametrize("path", CRPS_GRADIENT_PATHS)
def test_tied_members_have_equal_gradients(path):
    member_gradient, observed_gradient = compute_crps_gradients(path, [1.0, 1.0], 0.0)
    np.testing.assert_allclose(member_gradient, [1 / 2, 1 / 2])
    assert observed_gradient == pytest.approx(-1)


@pytest.mark.parametrize("path", CRPS_GRADIENT_PATHS)
def test_ranks_do_not_depend_on_rounded_errors(path):
    member_gradient, _ = compute_crps_gradients(path, f4([1e-9, 2e-9]), f4(1))
    np.testing.assert_allclose(member_gradient, [0, -1])


@pytest.mark.parametrize("path", CRPS_GRADIENT_PATHS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_non_finite_scores_have_zero_gradient(path, weighted, nan_policy):
    x, y = [[0, 2], [nan, nan], [1, inf], [1, 5], [1, 5]], [1, 1, 1, nan, inf]
    w = np.ones((5, 2)) if weighted else None
    result = compute_crps_gradients(path, x, y, w, fair=False, nan_policy=nan_policy)
    np.testing.assert_allclose(result[0][0], [-1 / 4, 1 / 4])
    for gradient in result:
        np.testing.assert_array_equal(gradient[1:], 0)


@pytest.mark.parametrize("engine", ["numba", "reference"])
def test_loss_omits_missing_target(engine):
    x = torch.tensor([[0.0, 2], [1, 5]], requires_grad=True)
    with pr.use_engine(engine):
        loss = pr.crps(pr.Ensemble(x, axis=1), torch.tensor([1, nan]), fair=False, **OMIT).nanmean()
    loss.backward()
    assert loss.item() == 1 / 2
    assert x.grad.tolist() == [[-1 / 4, 1 / 4], [0, 0]]
