import math

import pytest
import torch
from assertions import (
    DEVICE,
    assert_matches_reference,
    compute_with_gradients,
    draw_tensor,
    make_scorer,
)
from support import crps_oracle

import properly as pr

IN_REGISTERS = ["triton_registers.fill_scores", "triton_registers.fill_gradients"]
SORTED = ["triton_sorted.fill_scores", "triton_sorted.fill_gradients"]


@pytest.mark.parametrize(
    ("size", "axis"),
    [
        (1, 1),
        (2, 0),
        (3, 1),
        (8, 1),
        (16, 0),
        (17, 0),
        (33, 1),
        (51, 0),
        (64, 1),
        (65, 1),
        (1000, 0),
    ],
)
def test_partial_tiles_and_ties_match_reference(size, axis, launches):
    cases = 131 if size < 17 else 9 if size < 100 else 2
    x = draw_tensor(cases, size, ties=size % 2).movedim(1, axis).contiguous()
    assert_matches_reference(make_scorer(pr.crps, axis, fair=0.7), x, draw_tensor(cases, ties=True))
    assert launches == (IN_REGISTERS if size <= 64 else SORTED)


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize("fair", [True, False])
def test_crps_matches_definition_with_large_offset(size, fair):
    x, y = draw_tensor(2, size, offset=101325, ties=True), draw_tensor(2, offset=101325)
    x[1, 0] = math.nan
    call = make_scorer(pr.crps, 1, fair=fair, nan_policy="omit")
    scores = call(x.requires_grad_(), y)
    for case in range(2):
        exact, _ = crps_oracle.crps(x[case].tolist(), y[case].item(), fair=fair)
        assert scores[case].item() == pytest.approx(exact, rel=1e-6)
    if size < 10:
        expected_gradients = crps_oracle.compute_gradients(x[1].tolist(), y[1].item(), fair=fair)[0]
        assert torch.autograd.grad(scores[1], x)[0][1].tolist() == pytest.approx(
            expected_gradients, abs=1e-7
        )


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_missing_and_infinite_values_match_reference(size, policy):
    x, y = draw_tensor(10, size, ties=True), draw_tensor(10)
    x[0, 1] = x[1] = x[2, 1:] = y[3] = x[6, 0] = x[7, 0] = math.nan
    x[4, 2] = x[6, 1] = math.inf
    y[5] = y[7] = -math.inf
    x[8, :2] = torch.tensor([0.0, -0.0])
    score, member_gradient, _ = assert_matches_reference(
        make_scorer(pr.crps, 1, nan_policy=policy), x, y
    )
    assert score.isfinite().sum() == (4 if policy == "omit" else 2)
    assert not member_gradient[x.isnan() | ~score.isfinite()[:, None]].any()


@pytest.mark.parametrize("size", [5, 70])
def test_crps_is_finite_for_extreme_magnitudes(size):
    scales = torch.tensor([1e-33, 1, 1e37], device=DEVICE)
    x, y = draw_tensor(4, size), draw_tensor(4)
    x[:3] *= scales[:, None]
    y[:3] *= scales
    x[3], x[3, 0], y[3] = -2e38, 3e38, -3e38
    assert assert_matches_reference(make_scorer(pr.crps, 1), x, y)[0].isfinite().all()


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize(
    "dtypes", [(torch.float16,) * 2, (torch.bfloat16, torch.float32)], ids=["float16", "bfloat16"]
)
def test_half_precision_crps_matches_reference(size, dtypes):
    x, y = draw_tensor(7, size, dtype=dtypes[0], scale=1e4), draw_tensor(7, dtype=dtypes[1])
    assert_matches_reference(make_scorer(pr.crps, 1), x, y)


@pytest.mark.parametrize("size", [3, 66])
@pytest.mark.parametrize(
    "make_inputs",
    [
        lambda m: (draw_tensor(2, m, 3, 2), 1, draw_tensor(2, 3, 2)),
        lambda m: (draw_tensor(2, 3, m, 2).permute(3, 2, 0, 1), 1, draw_tensor(2, 2, 3)),
        lambda m: (draw_tensor(5, 2 * m + 1)[::2, 1 : m + 1], 1, draw_tensor(7)[1::2]),
        lambda m: (draw_tensor(2, 3, m), 2, draw_tensor(3)),
        lambda m: (draw_tensor(1, m).expand(3, m), 1, draw_tensor()),
        lambda m: (torch._neg_view(draw_tensor(m)), 0, draw_tensor()),
    ],
    ids=["middle", "permuted", "sliced", "shared observations", "expanded", "one negated case"],
)
def test_crps_matches_reference_for_any_memory_layout(size, make_inputs, launches):
    x, axis, y = make_inputs(size)
    assert_matches_reference(make_scorer(pr.crps, axis), x, y)
    assert len(launches) == 2


@pytest.mark.parametrize("size", [3, 66])
def test_single_ensemble_broadcasts_over_observations(size, launches):
    assert_matches_reference(
        make_scorer(pr.crps, 0), draw_tensor(size), draw_tensor(2, 3), grad_indices=(1,)
    )
    assert len(launches) == 2


def test_sorted_kernel_matches_reference_at_max_ensemble_size(launches):
    assert_matches_reference(
        make_scorer(pr.crps, 0), draw_tensor(4096, scale=100).round(), draw_tensor()
    )
    assert launches == SORTED


def test_perfect_forecast_scores_exactly_zero():
    for size in 5, 70:
        y = draw_tensor(3)
        actual = compute_with_gradients(make_scorer(pr.crps, 1), [y[:, None].repeat(1, size), y])
        assert not any(tensor.any() for tensor in actual)
