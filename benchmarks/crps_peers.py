"""The ensemble CRPS of other libraries ("peers"), each at every setting that might be fastest.

The generators yield (name, fair, call). `fair` is whether `call` computes the fair (unbiased) CRPS.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import properscoring
import scores
import scoringrules
import torch
import torch_crps
import xarray as xr
from torchmetrics.functional.regression import continuous_ranked_probability_score

from benchmarks.measure import Call, make_backward_call, make_blocking_call
from benchmarks.scoringrules_backends import bind_backend

Entries = Iterator[tuple[str, bool, Call]]
Loss = Callable[[Any, Any], Any]

# Above these ensemble sizes, a CRPS estimator that visits (first limit) or stores (second limit)
# all pairs of members takes minutes or gigabytes, and is never fastest.
_MAX_PAIRWISE_MEMBERS = 64
_MAX_MATERIALISED_PAIRWISE_MEMBERS = 20


def _get_estimators(size: int, max_pairwise_members: int) -> dict[str, bool]:
    """Return {scoringrules estimator name: whether it is unbiased} for `size` ensemble members.

    The O(size²) estimators are included only if `size <= max_pairwise_members`.
    """
    return {"pwm": True, "qd": False} | (
        {"fair": True, "nrg": False} if size <= max_pairwise_members else {}
    )


def _generate_jax_losses(size: int, axis: int) -> Iterator[tuple[str, bool, Loss]]:
    for estimator, fair in _get_estimators(size, _MAX_MATERIALISED_PAIRWISE_MEMBERS).items():
        options = {"m_axis": axis, "estimator": estimator}
        score = partial(scoringrules.crps_ensemble, **options)
        yield f"scoringrules, jitted JAX, {estimator}", fair, lambda x, y, score=score: score(y, x)


def _generate_torch_losses(size: int, axis: int) -> Iterator[tuple[str, bool, Loss]]:
    yield "torch-crps", True, lambda x, y: torch_crps.crps_ensemble(x.movedim(axis, -1), y)
    if size <= _MAX_MATERIALISED_PAIRWISE_MEMBERS:
        yield (
            "torch-crps, naive",
            True,
            lambda x, y: torch_crps.crps_ensemble_naive(x.movedim(axis, -1), y),
        )
        yield (
            "torchmetrics",
            False,
            lambda x, y: continuous_ranked_probability_score(x.movedim(axis, -1), y),
        )


def compute_pairwise_crps(members: torch.Tensor, observed: torch.Tensor, axis: int) -> torch.Tensor:
    """Return the unbiased CRPS from all pairs of members along `axis`, in plain PyTorch."""
    size = members.shape[axis]
    error = (members - observed.unsqueeze(axis)).abs().mean(axis)
    distances = (members.unsqueeze(axis) - members.unsqueeze(axis + 1)).abs()
    return error - distances.sum((axis, axis + 1)) / (2 * size * (size - 1))


def generate_nan_aware_peers(members: np.ndarray, observed: np.ndarray, axis: int) -> Entries:
    """Yield (name, is unbiased, call) for other libraries' CRPS functions that skip NaN members."""
    yield "properscoring", False, partial(properscoring.crps_ensemble, observed, members, axis=axis)
    if members.shape[axis] <= _MAX_MATERIALISED_PAIRWISE_MEMBERS:
        dims = ("member", "case") if axis == 0 else ("case", "member")
        labelled = xr.DataArray(members, dims=dims), xr.DataArray(observed, dims="case")
        call = partial(
            scores.probability.crps_for_ensemble, *labelled, "member", preserve_dims=["case"]
        )
        yield "scores", False, call


def generate_scoringrules_peers(
    backend: str, members: np.ndarray, observed: np.ndarray, **options: Any
) -> Entries:
    """Yield (name, is unbiased, call) for scoringrules' CRPS on `backend`, "numpy" or "numba"."""
    for estimator, fair in _get_estimators(
        members.shape[options["m_axis"]], _MAX_PAIRWISE_MEMBERS
    ).items():
        call = partial(
            bind_backend(scoringrules.crps_ensemble, backend),
            observed,
            members,
            estimator=estimator,
            **options,
        )
        yield f"scoringrules, {backend}, {estimator}", fair, call


def generate_jax_peers(members: np.ndarray, observed: np.ndarray, axis: int) -> Entries:
    """Yield (name, is unbiased, call) for each scoringrules CRPS estimator under `jax.jit`."""
    for name, fair, loss in _generate_jax_losses(members.shape[axis], axis):
        yield name, fair, make_blocking_call(jax.jit(loss), members, observed)


def generate_torch_peers(members: np.ndarray, observed: np.ndarray, axis: int) -> Entries:
    """Yield (name, is unbiased, call) for the CRPS of torch-crps and torchmetrics, uncompiled."""
    for name, fair, loss in _generate_torch_losses(members.shape[axis], axis):
        yield name, fair, partial(loss, torch.from_numpy(members), torch.from_numpy(observed))


def generate_forward_peers(members: np.ndarray, observed: np.ndarray, axis: int) -> Entries:
    """Yield (name, is unbiased, call) for every other library's CRPS, without gradients."""
    yield from generate_nan_aware_peers(members, observed, axis)
    yield from generate_scoringrules_peers("numba", members, observed, m_axis=axis)
    yield from generate_jax_peers(members, observed, axis)
    yield from generate_torch_peers(members, observed, axis)


def generate_backward_peers(members: np.ndarray, observed: np.ndarray, axis: int) -> Entries:
    """Yield (name, is unbiased, call), where `call()` returns d mean(CRPS) / d `members`."""
    for name, fair, loss in _generate_torch_losses(members.shape[axis], axis):
        yield name, fair, make_backward_call(loss, members, observed)
    for name, fair, loss in _generate_jax_losses(members.shape[axis], axis):
        value_and_grad = jax.jit(jax.value_and_grad(lambda x, y, loss=loss: loss(x, y).mean()))
        call = make_blocking_call(value_and_grad, members, observed)
        yield name, fair, lambda call=call: call()[1]


def generate_weighted_peers(
    members: np.ndarray, observed: np.ndarray, weights: np.ndarray
) -> Entries:
    """Yield (name, is unbiased, call) for other libraries' CRPS with member `weights`.

    scoringrules' JAX backend is omitted, because it does not accept weights under `jax.jit`.
    """
    yield "properscoring", False, partial(properscoring.crps_ensemble, observed, members, weights)
    on_numba = generate_scoringrules_peers("numba", members, observed, m_axis=1, ens_w=weights)
    yield from (entry for entry in on_numba if not entry[1])
