"""Plain PyTorch scores, as GPU baselines. `axis` (0 or 1) indexes the ensemble members."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchmetrics.functional.regression import continuous_ranked_probability_score

Score = Callable[[Tensor, Tensor], Tensor]

# The maximum size of one tensor of pairwise differences. Autograd stores several such tensors.
_MAX_PAIRWISE_BYTES = 6 << 30


def compute_pairwise_crps(members: Tensor, observed: Tensor, axis: int) -> Tensor:
    """Return the empirical CRPS from all pairs of members."""
    members = members.float()
    error = (members - observed.unsqueeze(axis)).abs().mean(axis)
    distances = (members.unsqueeze(axis) - members.unsqueeze(axis + 1)).abs()
    return error - 0.5 * distances.mean((axis, axis + 1))


def compute_sorted_crps(members: Tensor, observed: Tensor, axis: int) -> Tensor:
    """Return the empirical CRPS as a weighted sum of the sorted members."""
    size = members.shape[axis]
    errors = (members.float() - observed.unsqueeze(axis)).sort(axis).values
    signed_rank_weight = (
        torch.arange(1 - size, size, 2, device=members.device).unsqueeze(1 - axis) / size
    )
    return (errors.abs() - signed_rank_weight * errors).mean(axis)


def compute_pairwise_energy_score(members: Tensor, observed: Tensor) -> Tensor:
    """Return the energy score of `members` (cases, members, variables) by pairwise differences."""
    error = torch.linalg.vector_norm(members - observed[:, None], dim=-1).mean(1)
    distances = torch.linalg.vector_norm(members[:, None] - members[:, :, None], dim=-1)
    return error - 0.5 * distances.mean((1, 2))


def compute_cdist_energy_score(members: Tensor, observed: Tensor, mode: str) -> Tensor:
    """Return the energy score of `members`, using `torch.cdist` with `compute_mode=mode`."""
    error = torch.linalg.vector_norm(members - observed[:, None], dim=-1).mean(1)
    return error - 0.5 * torch.cdist(members, members, compute_mode=mode).mean((1, 2))


def compute_pairwise_variogram(members: Tensor, observed: Tensor) -> Tensor:
    """Return the variogram score of order 0.5, clamping differences to keep the gradient finite."""

    def compute_root_differences(values: Tensor) -> Tensor:
        return (values[..., None] - values[..., None, :]).abs().clamp_min(1e-30).sqrt()

    return (
        (compute_root_differences(members).mean(1) - compute_root_differences(observed))
        .square()
        .sum((1, 2))
    )


def get_peers(name: str, members: Tensor, axis: int) -> tuple[dict[str, Score], dict[str, Score]]:
    """Return two dicts of implementations of the score `name`: to run eagerly, and to compile."""
    points = members.shape[-1 if name == "variogram" else axis]
    fits_in_memory = 4 * members.numel() * points <= _MAX_PAIRWISE_BYTES
    eager: dict[str, Score] = {}
    if name == "crps":
        formulas = {"pairwise": partial(compute_pairwise_crps, axis=axis)}
        eager["sorted"] = formulas["sorted"] = partial(compute_sorted_crps, axis=axis)
        if fits_in_memory:
            eager["torchmetrics"] = lambda x, y: continuous_ranked_probability_score(
                x.movedim(axis, 1).float(), y
            )
    elif name == "energy":
        formulas = {"pairwise": compute_pairwise_energy_score}
        eager["cdist by product"] = partial(
            compute_cdist_energy_score, mode="use_mm_for_euclid_dist"
        )
        # Without matrix multiplication, the backward pass of `torch.cdist` stores all differences.
        if fits_in_memory:
            eager["cdist"] = partial(
                compute_cdist_energy_score, mode="donot_use_mm_for_euclid_dist"
            )
    else:
        formulas = {"pairwise": compute_pairwise_variogram}
    return eager | ({"pairwise": formulas["pairwise"]} if fits_in_memory else {}), formulas
