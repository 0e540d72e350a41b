import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import properly as pr
from properly.torchmetrics import CRPSLoss, EnergyLoss

NAN = torch.nan
LOSSES = [CRPSLoss, EnergyLoss]


def make_batch():
    """Return members and targets for 6 cases of 3 variables, with 4 members along axis 1."""
    generator = torch.Generator().manual_seed(0)
    members = torch.randn(6, 4, 3, generator=generator, requires_grad=True)
    return members, torch.randn(6, 3, generator=generator)


def compute_pairwise_reference(members, observed, distance, pairs):
    skill = distance(members - observed[:, None]).mean(1)
    i, j = torch.triu_indices(4, 4, 1)
    return skill - distance(members[:, i] - members[:, j]).sum(1) / pairs


@pytest.mark.parametrize(("options", "pairs"), [({}, 12), ({"fair": False}, 16)])
@pytest.mark.parametrize(
    ("reduction", "reduce"), [("mean", torch.mean), ("sum", torch.sum), ("none", torch.clone)]
)
@pytest.mark.parametrize(
    ("loss_class", "loss_options", "distance"),
    [
        (CRPSLoss, {}, torch.abs),
        (EnergyLoss, {}, lambda difference: difference.norm(dim=-1)),
        (EnergyLoss, {"beta": 0.5}, lambda difference: difference.norm(dim=-1) ** 0.5),
    ],
)
def test_values_and_gradients_match_definition(
    loss_class, loss_options, distance, reduction, reduce, options, pairs
):
    members, observed = make_batch()
    actual = loss_class(axis=0, reduction=reduction, **loss_options, **options)(
        members.transpose(0, 1), observed
    )
    expected = reduce(compute_pairwise_reference(members, observed, distance, pairs))
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss.sum(), members) for loss in (actual, expected)))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss_class", LOSSES)
def test_missing_target_is_omitted(loss_class, reduction):
    members = torch.tensor([[0.0, 2.0], [1.0, 5.0]], requires_grad=True)
    inputs = members[..., None], torch.tensor([[1], [NAN]])
    loss = loss_class(axis=1, fair=False, nan_policy="omit", reduction=reduction)
    value = loss(*inputs)
    value.backward()
    assert (value, loss.left_out) == (0.5, 1)
    assert members.grad.tolist() == [[-0.25, 0.25], [0, 0]]
    assert loss_class(axis=1, reduction=reduction)(*inputs).isnan()
    with pytest.raises(ValueError, match="observed has a missing"):
        loss_class(axis=1, nan_policy="raise")(*inputs)


@pytest.mark.parametrize("loss_class", LOSSES)
def test_all_missing_targets_give_nan_with_zero_gradient(loss_class):
    members, observed = make_batch()
    value = loss_class(axis=1, nan_policy="omit")(members, observed * NAN)
    value.backward()
    assert value.isnan()
    assert not members.grad.any()


def test_member_weights_require_explicit_estimator():
    members, weights = torch.tensor([[-4.0, -1, 2]]), torch.tensor([1.0, 2, 1])
    assert CRPSLoss(axis=1, fair=False)(members, torch.zeros(1), member_weights=weights) == 7 / 8
    with pytest.raises(ValueError, match="fair must be stated"):
        CRPSLoss(axis=1)(members, torch.zeros(1), member_weights=weights)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
@pytest.mark.parametrize("loss_class", LOSSES)
@pytest.mark.slow
def test_loss_compiles_into_one_graph(loss_class, nan_policy):
    members, observed = make_batch()
    if nan_policy == "omit":
        observed[0] = NAN
    eager, loss = (loss_class(axis=1, nan_policy=nan_policy) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    values = compiled(members, observed), eager(members, observed)
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, members) for value in values))
    assert loss.left_out == eager.left_out
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(members, observed)


@pytest.mark.parametrize("loss_class", LOSSES)
def test_loss_returns_float32_under_autocast(loss_class):
    members, observed = make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = members @ torch.eye(3)
        value = loss_class(axis=1)(rounded, observed)
    assert (rounded.dtype, value.dtype) == (torch.bfloat16, torch.float32)
    expected = loss_class(axis=1)(rounded.float(), observed)
    assert_close(value, expected)
    gradients = [torch.autograd.grad(loss, rounded) for loss in (value, expected)]
    assert_close(*gradients)


@pytest.mark.parametrize("loss_class", LOSSES)
def test_vmap_computes_per_case_gradients(loss_class):
    members, observed = make_batch()
    loss = loss_class(axis=0, nan_policy="omit")
    gradients = torch.func.vmap(torch.func.grad(loss))(members, observed)
    assert_close(
        gradients, torch.autograd.grad(6 * loss_class(axis=1)(members, observed), members)[0]
    )
    assert loss.left_out == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "'axis'"),
        ({"axis": None}, TypeError, "axis must be .* got None"),
        ({"axis": 1, "reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"axis": 1, "fair": 2}, ValueError, "fair must be"),
        ({"axis": 1, "nan_policy": "skip"}, ValueError, "nan_policy must be"),
        ({"axis": 1, "beta": 3}, ValueError, "beta"),
    ],
)
def test_invalid_options_are_rejected_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        EnergyLoss(**options)


@pytest.mark.slow
def test_training_example_recovers_true_spread_only_with_fair_score():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_on_crps.py"))
    fair, empirical = (example["evaluate"](example["train"](fair)) for fair in (True, False))
    assert fair["80% coverage"] == pytest.approx(0.8, abs=0.04)
    assert empirical["80% coverage"] < 0.7
    assert fair["CRPS"] < empirical["CRPS"]


def test_forecast_passed_as_members_is_rejected():
    with pytest.raises(TypeError, match="not a forecast"):
        CRPSLoss(axis=1)(pr.Ensemble(torch.zeros(3, 2), axis=1), torch.zeros(3))
