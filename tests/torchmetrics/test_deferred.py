"""Increments that `_add_batch` defers as Python numbers are included whenever a state is read."""

import copy
import pickle

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from support.metric_batches import as_forecast, make_batch, save_state
from torch.autograd import forward_ad

import properly as pr
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import MeanScore, states

COPIES = {
    "copy": copy.copy,
    "clone": Crps.clone,
    "pickle": lambda metric: pickle.loads(pickle.dumps(metric)),
}
STEPS = [*COPIES, "update", "long", "forward", "gradient", "fail", "reset", "set", "load", "move"]


def make_updated_metric(*values):
    metric = Crps()
    metric.update(*make_batch(*values))
    return metric


@given(st.lists(st.sampled_from([*STEPS, "merge", "read", "update", "update"]), max_size=8))
def test_sums_are_correct_after_any_sequence_of_steps(steps):
    metric, score, total = make_updated_metric(1, 2), 3, 2
    for step in steps:
        if step in COPIES:
            metric, old = COPIES[step](metric), metric
            old.update(*make_batch(1000))
        elif step in ("update", "long", "forward", "gradient"):
            count = 200 if step == "long" else 2
            preds, target = make_batch(*[4] * count)
            preds.requires_grad_(step == "gradient")
            (metric.update if step in ("update", "long") else metric)(preds, target)
            score, total = score + 4 * count, total + count
        elif step == "fail":
            with pytest.raises(ValueError, match="same shape"):
                metric.update(torch.zeros(2, 3), torch.zeros(5))
            assert torch.is_grad_enabled()
        elif step == "reset":
            metric.reset()
            score = total = 0
        elif step == "set":
            metric.total, total = torch.tensor(7), 7
        elif step == "load":
            metric.load_state_dict(save_state(make_updated_metric(9)))
            score, total = 9, 1
        elif step == "merge":
            metric.merge_state(make_updated_metric(5))
            score, total = score + 5, total + 1
        elif step == "move":
            metric.to("cpu")
        else:
            assert metric.score == score
    assert (metric.score.item(), metric.total.item()) == (score, total)
    assert (metric.score.dtype, metric.total.dtype) == (torch.float64, torch.int64)


@pytest.mark.slow
def test_compiled_step_accumulates_after_eager_updates():
    metric = make_updated_metric(1, 2)
    step = torch.compile(
        lambda preds, target: metric.update(2 * preds, 2 * target), backend="eager"
    )
    for _ in range(3):
        step(*make_batch(1, 2))
        metric.update(*make_batch(1, 2))
    assert (metric.score, metric.total) == (30, 14)


def test_explicit_compute_group_shares_sums():
    group = torchmetrics.MetricCollection({"a": Crps(), "b": Crps()}, compute_groups=[["a", "b"]])
    for value in 1, 2, 6:
        group.update(*make_batch(value))
    assert group.compute() == {"a": 3, "b": 3}


def test_python_numbers_are_added_to_compensated_sum(monkeypatch):
    monkeypatch.setattr(states, "get_widest_float", lambda *_: torch.float32)
    metric = make_updated_metric(2**24)
    metric.update(*make_batch(1))
    assert metric.score.tolist() == [2**24, 1]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16])
def test_weights_accept_mask(dtype):
    metric = MeanScore(pr.crps)
    metric.update(*as_forecast(make_batch(1, 8, 3)), torch.tensor([1, 0, 1], dtype=dtype))
    assert metric.compute() == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_propagates_tangent():
    preds, target = torch.tensor([[0.0, 2.0, 7.0]]), torch.tensor([3.0])
    with forward_ad.dual_level():
        value = Crps()(forward_ad.make_dual(preds, torch.ones_like(preds)), target)
        assert forward_ad.unpack_dual(value).tangent == pytest.approx(-1 / 3)


def test_forward_runs_under_vmap():
    preds, target = torch.tensor([[[0.0, 2.0]], [[4.0, 4.0]]]), torch.tensor([1.0])
    assert torch.vmap(lambda members: Crps()(members, target))(preds).tolist() == [0.5, 3]
