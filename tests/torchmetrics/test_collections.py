import pytest
import torch
from support.metric_batches import as_forecast, make_batch, make_random_batch
from torch.testing import assert_close
from torchmetrics import MetricCollection
from torchmetrics.wrappers import BootStrapper, MetricTracker, MinMaxMetric, Running

import properly as pr
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import MeanScore


def make_metric_and_altered_clone():
    first = MeanScore(pr.crps)
    second = first.clone()
    second.options["fair"] = False
    return first, second


PAIRS = {
    "options": lambda: (MeanScore(pr.crps), MeanScore(pr.crps, fair=False)),
    "scores": lambda: (MeanScore(pr.crps), MeanScore(pr.interval_score, level=0.5)),
    "lambdas": lambda: (MeanScore(lambda _, y: y.abs()), MeanScore(lambda _, y: y * y)),
    "clones": make_metric_and_altered_clone,
}


@pytest.mark.parametrize("build", PAIRS.values(), ids=PAIRS)
def test_metrics_that_agree_on_first_batch_are_not_merged(build):
    grouped, standalone = (dict(zip("ab", build(), strict=True)) for _ in range(2))
    collection = MetricCollection(grouped)
    for batch in (make_batch(0, 0), make_random_batch(0)):
        collection.update(*as_forecast(batch))
        for metric in standalone.values():
            metric.update(*as_forecast(batch))
    expected = {name: metric.compute() for name, metric in standalone.items()}
    assert expected["a"] != expected["b"]
    assert_close(collection.compute(), expected)


def test_collection_and_clone_support_different_reductions():
    collection = MetricCollection({name: Crps(name) for name in ("mean", "sum", "none")})
    collection.update(*make_batch(1, 2))
    clone = collection.clone(prefix="val_")
    assert clone(preds=make_batch(6)[0], target=make_batch(6)[1])["val_sum"] == 6
    results = {name: value.tolist() for name, value in clone.compute().items()}
    assert results == {"val_mean": 3, "val_sum": 9, "val_none": [1, 2, 6]}
    assert collection.compute()["sum"] == 3


def test_metrics_support_torchmetrics_wrappers_and_arithmetic():
    running, extremes, tracker, doubled = (
        Running(Crps(), window=2),
        MinMaxMetric(Crps()),
        MetricTracker(Crps()),
        2 * Crps(),
    )
    for score in (4, 2, 6):
        tracker.increment()
        for metric in (running, extremes, tracker, doubled):
            metric.update(*make_batch(score))
        extremes.compute()
    assert running.compute() == 4
    assert extremes.compute()["min"] == 3
    assert tracker.best_metric() == 2
    assert doubled.compute() == 8
    with torch.random.fork_rng():
        bootstrap = BootStrapper(Crps(), num_bootstraps=3, sampling_strategy="multinomial")
        bootstrap.update(*make_batch(5, 5, 5))
    assert bootstrap.compute()["mean"] == 5


def test_compiled_step_accumulates_state():
    metric = Crps()
    step = torch.compile(lambda preds, target: metric(2 * preds, 2 * target), backend="eager")
    assert [step(*make_batch(1, 2)), step(*make_batch(4, 5)), metric.compute()] == [3, 9, 6]
