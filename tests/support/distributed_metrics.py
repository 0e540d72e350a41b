"""Print the metric results of one of three distributed processes. Arguments: rank, store file."""

import datetime
import json
import sys
import warnings

import torch
from support.metric_batches import as_forecast, make_batch
from torchmetrics import MetricCollection

import properly as pr
from properly import metrics
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import MeanScore, states

SHARDS = [(1, 1, 1), (5,), None]


def update_metric_with_shard(metric, rank, convert=tuple, shards=SHARDS, dtype=torch.float32):
    if shards[rank] is not None:
        metric.update(*convert(make_batch(*shards[rank], dtype=dtype)))
    return metric


def compute_results(rank):
    for reduction in ("mean", "sum", "none"):
        metric = update_metric_with_shard(Crps(reduction), rank)
        yield reduction, metric.compute()
        yield (
            f"{reduction} again",
            update_metric_with_shard(metric, rank, shards=[None, (7,), None]).compute(),
        )
    yield (
        "mixed types",
        update_metric_with_shard(
            Crps("none"), rank, dtype=[torch.half, torch.double, None][rank]
        ).compute(),
    )
    yield (
        "first is empty",
        update_metric_with_shard(Crps("none"), rank, shards=[None, (), (4,)]).compute(),
    )
    yield "all are empty", Crps("none").compute()
    yield (
        "local",
        update_metric_with_shard(
            Crps(sync_on_compute=False), rank, shards=[(0,), (1,), (2,)]
        ).compute(),
    )
    yield (
        "collection",
        update_metric_with_shard(MetricCollection({"a": Crps(), "b": Crps("sum")}), rank).compute()[
            "b"
        ],
    )

    metric = Crps(dist_sync_on_step=True)
    yield "step", metric(*make_batch(*SHARDS[rank] or ()))
    yield "after step", metric.compute()
    with metric.sync_context():
        yield "synced", metric.compute()

    metric = update_metric_with_shard(
        MeanScore(pr.crps, nan_policy="omit"), rank, as_forecast, [(1, 3), (torch.nan,), None]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield "omit", metric.compute()
    yield "warning", [str(warning.message) for warning in caught]
    yield "draws", MeanScore(pr.pit)(*as_forecast(make_batch(0, 0, 0)))

    quantile, marginal = metrics.ExpectedCalibrationError(), metrics.MarginalCalibrationError(2)
    if SHARDS[rank]:
        targets = torch.tensor(SHARDS[rank], dtype=torch.float32)
        quantile.update({0.5: 0 * targets + 2}, targets)
        marginal.update(0 * targets[None], targets)
    yield "quantile error", quantile.compute()["maximum_calibration_error"]
    yield "marginal error", marginal.compute()["marginal_calibration_error"]

    states.get_widest_float, states._can_read_values = lambda *_: torch.float32, lambda _: False
    metric = update_metric_with_shard(Crps(), rank, shards=[(2**24,), (1,), (2,)])
    metric.persistent(True)
    with metric.sync_context():
        yield "compensated", metric.state_dict()["score"]


if __name__ == "__main__":
    rank = int(sys.argv[1])
    torch.distributed.init_process_group(
        "gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=90), world_size=3, rank=rank
    )
    print(json.dumps(dict(compute_results(rank)), default=torch.Tensor.tolist))
    torch.distributed.destroy_process_group()
