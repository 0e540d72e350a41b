import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from support.metric_batches import (
    as_forecast,
    make_batch,
    make_random_batch,
    save_state,
    save_state_as_lists,
)
from torch.testing import assert_close

import properly as pr
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import MeanScore, states

CASTS = {
    "nothing": lambda metric: metric,
    "half": lambda metric: metric.half(),
    "to": lambda metric: metric.to(torch.bfloat16),
    "set_dtype": lambda metric: metric.set_dtype(torch.float16),
    "parent half": lambda metric: torch.nn.Sequential(metric).half(),
    "parent to": lambda metric: torch.nn.Sequential(metric).to("cpu", torch.float16),
    "parent type": lambda metric: torch.nn.Sequential(metric).type(torch.float32),
    "collection": lambda metric: torchmetrics.MetricCollection(metric).set_dtype(torch.float16),
}


def encode_text(settings):
    return torch.tensor(list(settings.encode()), dtype=torch.uint8)


def to_float64_tensor(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.fixture
def disable_float64(monkeypatch):
    """Simulate a device without float64, such as Apple's MPS, on the CPU."""
    monkeypatch.setattr(states, "get_widest_float", lambda *_: torch.float32)
    monkeypatch.setattr(states, "_can_read_values", lambda _: False)


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("has_float64", [True, False])
def test_long_accumulation_preserves_precision(cast, has_float64, request):
    if not has_float64:
        request.getfixturevalue("disable_float64")
    metric = Crps()
    metric.load_state_dict({"score": torch.tensor([2.0**24]), "total": torch.tensor([2.0**24])})
    cast(metric)
    for step in range(10):
        (metric if step % 2 else metric.update)(*make_batch(5))
    cast(metric)
    assert metric.score.dtype == (torch.float64 if has_float64 else torch.float32)
    assert (save_state_as_lists(metric)["score"], save_state_as_lists(metric)["total"]) == (
        2**24 + 50,
        2**24 + 10,
    )
    assert_close(metric.compute(), torch.tensor(1 + 40 / 2**24), rtol=2e-7, atol=0)
    metric.reset()
    assert_close(metric(*make_batch(70001)), torch.tensor(70001.0), rtol=0, atol=0)
    assert metric.total.dtype == torch.int64


@pytest.mark.usefixtures("disable_float64")
def test_compensated_sums_preserve_precision_through_checkpoint_and_merge():
    values = torch.rand(500, generator=torch.Generator().manual_seed(0)) * 1e3
    first, second = MeanScore(pr.crps), MeanScore(pr.crps)
    for value in values.tolist():
        first.update(*as_forecast(make_batch(value)))
    second.load_state_dict(save_state(first))
    second.merge_state(first)
    assert second.score.shape == (2,)
    assert_close(save_state(second)["score"], 2 * values.double().sum(), rtol=1e-12, atol=0)
    second.update(*as_forecast(make_batch(torch.inf)))
    second.load_state_dict(save_state(second))
    assert second.compute() == torch.inf


def test_cast_preserves_stored_scores_and_never_narrows_result():
    metric = Crps("none")
    metric.update(*make_batch(70000.1, dtype=torch.float64))
    assert_close(metric.set_dtype(torch.float16).compute(), torch.tensor([70000.1]))
    assert metric.set_dtype(torch.float64).compute().tolist() == [70000.1]


def test_results_do_not_alias_state():
    metric = Crps("sum", compute_with_cache=False).set_dtype(torch.float64)
    metric.update(*make_batch(1, 2))
    metric.compute().zero_()
    save_state(metric)["score"].zero_()
    assert metric.compute() == 3


LAYOUTS = {
    "mean": (
        Crps,
        {
            "score": to_float64_tensor(9.0),
            "total": torch.tensor(3),
            "settings": encode_text('{"metric": "ensemble_crps", "reduction": "mean"}'),
            "updates": torch.tensor(2),
        },
        3.0,
    ),
    "none": (
        lambda: Crps("none"),
        {
            "scores": to_float64_tensor([1.0, 2.0, 6.0]),
            "settings": encode_text('{"metric": "ensemble_crps", "reduction": "none"}'),
            "updates": torch.tensor(2),
        },
        [1.0, 2.0, 6.0],
    ),
    "any score": (
        lambda: MeanScore(pr.crps, fair=False, nan_policy="omit"),
        {
            "score": to_float64_tensor(9.0),
            "weight": to_float64_tensor(3.0),
            "total": torch.tensor(3),
            "left_out": torch.tensor(0),
            "settings": encode_text(
                '{"metric": "mean_score", "options": {"fair": false, "nan_policy": "omit"}, '
                '"score": "properly.crps"}'
            ),
            "updates": torch.tensor(2),
        },
        3.0,
    ),
}
"""Existing checkpoints depend on these layouts. Add entries, but never change one."""


@pytest.mark.parametrize(("build", "layout", "value"), LAYOUTS.values(), ids=LAYOUTS)
def test_state_dict_has_expected_keys_and_values(build, layout, value):
    metric, restored = build(), build()
    for batch in (make_batch(1, 2), make_batch(6)):
        metric.update(*(as_forecast(batch) if isinstance(metric, MeanScore) else batch))
    assert metric.state_dict() == {}
    assert_close(dict(save_state(metric)), layout, rtol=0, atol=0)
    restored.load_state_dict(layout)
    assert restored.compute().tolist() == value
    assert restored.update_count == 2


def test_array_options_are_saved_as_digest_of_values():
    def get_settings(pair_weights):
        state = save_state(MeanScore(pr.variogram_score, pair_weights=pair_weights))
        return bytes(state["settings"].tolist()).decode()

    assert get_settings(np.eye(2)) == get_settings(torch.eye(2)) != get_settings(2 * np.eye(2))
    assert '{"pair_weights": {"sha256": "7b38b86d9a7e6237", "shape": [2, 2]}}' in get_settings(
        np.eye(2)
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_metric_resumes_from_parent_module_checkpoint(reduction):
    def build_model():
        model = torch.nn.ModuleDict({"layer": torch.nn.Linear(1, 1), "crps": Crps(reduction)})
        model.crps.persistent(True)
        return model

    model, resumed, file = build_model(), build_model(), io.BytesIO()
    model.crps.update(*make_batch(1, 2))
    torch.save(model.state_dict(), file)
    file.seek(0)
    resumed.crps.update(*make_batch(100))
    resumed.crps.compute()
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert resumed.crps.compute().mean() == 1.5
    resumed.crps.update(*make_batch(6))
    assert resumed.crps.compute().mean() == 3


def test_torchmetrics_state_dict_is_loadable():
    reference, metric = torchmetrics.regression.ContinuousRankedProbabilityScore(), Crps()
    reference.update(*make_random_batch(0))
    metric.load_state_dict(save_state(reference))
    assert_close(metric.compute(), reference.compute())
    reference.update(*make_random_batch(1)), metric.update(*make_random_batch(1))
    assert_close(metric.compute(), reference.compute())


@pytest.mark.parametrize(
    "other",
    [
        MeanScore(pr.crps, fair=False),
        MeanScore(pr.crps, nan_policy="omit"),
        MeanScore(pr.pit),
        Crps(),
    ],
    ids=repr,
)
def test_state_with_different_settings_is_rejected(other):
    metric = MeanScore(pr.crps)
    metric.update(*as_forecast(make_batch(1, 2)))
    before = save_state_as_lists(metric)
    with pytest.raises(RuntimeError, match=r"has the settings .* but this metric has"):
        metric.load_state_dict(save_state(other), strict=False)
    for incoming in (other, save_state(other)):
        with pytest.raises(ValueError, match="same score and options"):
            metric.merge_state(incoming)
    assert save_state_as_lists(metric) == before


def test_equivalent_options_give_equal_settings():
    metric = MeanScore(pr.energy_score, beta=1, nan_policy="propagate", sync_on_compute=False)
    assert save_state_as_lists(metric) == save_state_as_lists(MeanScore(pr.energy_score))
    assert save_state_as_lists(MeanScore(pr.pit, rng=1)) == save_state_as_lists(
        MeanScore(pr.pit, rng=2)
    )


def test_state_with_missing_entries_is_rejected():
    with pytest.raises(RuntimeError, match=r"lacks \['total'\]"):
        Crps().load_state_dict({"score": torch.ones(1)})
    with pytest.raises(RuntimeError, match="has no settings"):
        MeanScore(pr.crps).load_state_dict({"score": torch.ones(1), "total": torch.ones(1)})
    with pytest.raises(ValueError, match="incoming_state is a torchmetrics"):
        Crps().merge_state(torchmetrics.SumMetric())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "convert", [lambda metric: metric, lambda metric: metric.metric_state, save_state]
)
def test_merge_state_matches_combined_updates(convert, reduction):
    first, second, combined = Crps(reduction), Crps(reduction), Crps(reduction)
    (
        first.update(*make_batch(1, 2)),
        second.update(*make_batch(6)),
        combined.update(*make_batch(1, 2, 6)),
    )
    second.compute()
    second.merge_state(convert(first))
    first.reset()
    assert_close(second.compute(), combined.compute())
    assert second.update_count == 2


@pytest.mark.parametrize(
    "duplicate", [Crps.clone, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))]
)
def test_copies_are_independent(duplicate):
    for metric, convert in (
        (Crps(), tuple),
        (Crps("none"), tuple),
        (MeanScore(pr.crps), as_forecast),
    ):
        metric(*convert(make_batch(1, 2)))
        copied = duplicate(metric)
        copied.update(*convert(make_batch(6)))
        assert (metric.compute().mean(), copied.compute().mean()) == (1.5, 3)


def test_inference_mode_state_can_be_updated_in_normal_mode():
    metric = Crps()
    with torch.inference_mode():
        metric.reset()
        metric.update(*make_batch(1, 2))
    metric.update(*make_batch(6))
    preds, target = make_batch(3)
    metric(preds.requires_grad_(), target).backward()
    assert metric.compute() == 3


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_update_does_not_synchronise_device(nan_policy):
    # Meta tensors hold no values, so any operation that would synchronise a GPU raises.
    batch = [part.to("meta") for part in make_random_batch(0)]
    for metric in (Crps().to("meta"), Crps("none").to("meta")):
        metric.update(*batch)
        assert metric(*batch).is_meta
    metric = MeanScore(pr.crps, nan_policy=nan_policy).to("meta")
    for weights in (None, batch[1]):
        metric.update(*as_forecast(batch), weights)
        assert metric(*as_forecast(batch), weights).is_meta
    assert all(state.is_meta for state in metric.metric_state.values())


def test_batch_on_another_device_is_rejected():
    metric = Crps()
    with pytest.raises(RuntimeError, match=r'metric.to\("meta"\)'):
        metric.update(*[part.to("meta") for part in make_random_batch(0)])
    assert metric(*make_batch(1, 2)) == metric.compute() == 1.5


def test_meta_device_model_has_empty_metric_states():
    with torch.device("meta"):
        model = torch.nn.Sequential(Crps())
    model.to_empty(device="cpu")
    assert model[0](*make_batch(1, 2)) == model[0].compute() == 1.5
