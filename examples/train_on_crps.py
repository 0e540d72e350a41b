"""Train a network that turns noise into ensemble members, on the fair and the empirical CRPS."""

import torch
from torchmetrics import MetricCollection

import properly as pr
from properly.torchmetrics import CRPSLoss, MeanScore

TRAINING_MEMBERS, TEST_MEMBERS = 3, 50


def simulate_data(cases: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return inputs, and targets whose spread grows with the input."""
    x = torch.rand(cases) * 2 - 1
    return x, 2 * x + (0.6 + 0.4 * x) * torch.randn(cases)


def predict_members(network: torch.nn.Module, x: torch.Tensor, members: int) -> torch.Tensor:
    """Return `members` draws for each input, along axis 1."""
    noise = torch.randn(len(x), members)
    return network(torch.stack([x[:, None].expand_as(noise), noise], dim=-1))[..., 0]


def train(fair: bool) -> torch.nn.Module:
    """Return a network trained on one estimator of the CRPS."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 400)
    loss = CRPSLoss(axis=1, fair=fair)
    for _ in range(schedule.T_max):
        x, y = simulate_data(256)
        optimiser.zero_grad()
        loss(predict_members(network, x, TRAINING_MEMBERS), y).backward()
        optimiser.step()
        schedule.step()
    return network


@torch.no_grad()
def evaluate(network: torch.nn.Module) -> dict[str, float]:
    """Return the scores of a network on new data, a batch at a time."""
    metrics = MetricCollection(
        {"CRPS": MeanScore(pr.crps), "80% coverage": MeanScore(pr.coverage, level=0.8)}
    )
    for _ in range(20):
        x, y = simulate_data(500)
        metrics.update(pr.Ensemble(predict_members(network, x, TEST_MEMBERS), axis=1), y)
    return {name: float(value) for name, value in metrics.compute().items()}


if __name__ == "__main__":
    print(f"Trained with {TRAINING_MEMBERS} members, tested with {TEST_MEMBERS}\n")
    for fair in (True, False):
        scores = evaluate(train(fair))
        print(f"  fair={fair!s:<6} CRPS {scores['CRPS']:.3f}", end="   ")
        print(f"80% intervals cover {scores['80% coverage']:.0%}")
