"""Batches and state helpers for the tests of the Metric classes."""

import torch

import properly as pr


def make_random_batch(seed, cases=16, members=5, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(cases, members + 1, generator=generator, dtype=dtype)
    return values[:, 1:].contiguous(), values[:, 0].contiguous()


def make_batch(*scores, dtype=torch.float32):
    """Return members of 0 and targets equal to `scores`, so each case's CRPS is abs(score)."""
    return torch.zeros(len(scores), 2, dtype=dtype), torch.tensor(scores, dtype=dtype)


def as_forecast(batch):
    return pr.Ensemble(batch[0], axis=1), batch[1]


def save_state(metric):
    metric.persistent(True)
    return metric.state_dict()


def save_state_as_lists(metric):
    return {name: value.tolist() for name, value in save_state(metric).items()}
