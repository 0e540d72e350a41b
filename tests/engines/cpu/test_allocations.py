"""Scores copy no large input in full, as measured by tracemalloc, which tracks NumPy arrays."""

import tracemalloc

import numpy as np
import pytest
import torch

import properly as pr

MAX_OVERHEAD_BYTES = 64e6


def measure_peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


MEMBER_VARIANTS = {
    "members first": lambda x: x,
    "strided": lambda x: x[:, ::-2],
    "short runs": lambda x: np.moveaxis(x.reshape(-1, 40, 2), 1, 0),
    "float16": lambda x: x.astype("f2"),
    "integers": lambda x: np.full(x.shape, 2**60),
    "masked": lambda x: np.ma.array(x, mask=x < 0),
    "long": lambda x: x.reshape(-1, 320),
}


@pytest.mark.parametrize("thread_count", [2, 64])
@pytest.mark.parametrize("variant", MEMBER_VARIANTS)
@pytest.mark.slow
def test_members_are_not_copied(variant, thread_count, set_threads):
    x = MEMBER_VARIANTS[variant](np.ones((40, 2**20), "f4"))
    set_threads(thread_count)
    assert (
        measure_peak_bytes(lambda: pr.crps(pr.Ensemble(x, axis=0), x[0]))
        <= 8 * x[0].size + MAX_OVERHEAD_BYTES
    )


@pytest.mark.parametrize("observed", [0.1, torch.zeros(())])
def test_read_only_members_and_scalar_observation_are_not_copied(observed):
    x = np.ones((20_000_000, 2), "f4")
    x.flags.writeable = False
    assert (
        measure_peak_bytes(lambda: pr.crps(pr.Ensemble(x, axis=1), observed))
        <= 4 * len(x) + MAX_OVERHEAD_BYTES
    )


@pytest.mark.parametrize(("dtype", "observed"), [(torch.bfloat16, 1), (torch.float32, 2)])
@pytest.mark.slow
def test_backward_pass_allocates_only_gradients_and_scores(dtype, observed):
    x = torch.ones(2**21, 1, 16, dtype=dtype, requires_grad=True)
    y, w = torch.ones(2**21, observed), torch.ones(16, requires_grad=True)

    def run_backward():
        scores = pr.crps(pr.Ensemble(x, axis=2, weights=w), y, fair=False)
        torch.autograd.grad(scores, [x, w], y)

    assert x.nbytes < measure_peak_bytes(run_backward) <= x.nbytes + y.nbytes + MAX_OVERHEAD_BYTES


def test_missing_value_search_uses_bounded_memory():
    x = np.ones((2_000_000, 50), "f4")
    x[1_999_000, 7] = np.nan

    def check_error():
        with pytest.raises(ValueError, match=r"index \[1999000, 7\]"):
            pr.crps(pr.Ensemble(x, axis=1), 0, nan_policy="raise")

    assert measure_peak_bytes(check_error) <= 4 * len(x) + MAX_OVERHEAD_BYTES
