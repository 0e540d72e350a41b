import csv

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import properly as pr
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import CRPSLoss, MeanScore

# Lightning warns about data loaders and logging intervals, and uses deprecated parts of PyTorch.
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.members = torch.nn.Parameter(torch.linspace(-1, 1, 8))
        self.loss, self.train_crps = CRPSLoss(axis=1), Crps()
        self.scores = MetricCollection(
            {"fair": MeanScore(pr.crps), "empirical": MeanScore(pr.crps, fair=False)}
        )
        self.train_crps.persistent(True)
        self.batch_scores = []

    def training_step(self, batch):
        members = batch[0][:, None] + self.members
        self.train_crps(members, batch[1])
        self.log("train", self.train_crps, on_step=True, on_epoch=True)
        self.batch_scores.append(
            pr.crps(pr.Ensemble(members.detach(), axis=1), batch[1], fair=False)
        )
        return self.loss(members, batch[1])

    def validation_step(self, batch):
        self.scores.update(pr.Ensemble(batch[0][:, None] + self.members, axis=1), batch[1])
        self.log_dict(self.scores)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2.0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_metrics_are_logged_from_training_run(tmp_path, precision):
    x, noise = torch.randn(2, 50, generator=torch.Generator().manual_seed(0))
    y = x + 3 + noise
    loader = DataLoader(TensorDataset(x, y), batch_size=16)  # The last batch is smaller.
    model, logger = Model(), CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=3,
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader, loader)

    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    logged = {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}
    assert logged["train_step"] == pytest.approx(
        [float(s.mean()) for s in model.batch_scores], rel=1e-5
    )
    epochs = torch.cat(model.batch_scores).view(3, 50).mean(1).tolist()
    assert logged["train_epoch"] == pytest.approx(epochs, rel=1e-5)
    forecast = pr.Ensemble(x[:, None] + model.members.detach(), axis=1)
    for name, fair in (("fair", True), ("empirical", False)):
        assert logged[name][-1] == pytest.approx(
            float(pr.crps(forecast, y, fair=fair).mean()), 1e-5
        )
    assert logged["fair"][-1] < logged["fair"][0] / 2
    restored = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(restored.members, model.members)
