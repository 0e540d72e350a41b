"""torchregress's helpers for binned forecasts, and its paired bootstrap."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate

from properly import metrics

EDGES = np.array([-1.0, 0.0, 0.5, 3.0])


def test_cdf_is_float64_numpy_from_any_tensor():
    for dtype in (torch.float32, torch.bfloat16):
        cdf = metrics.binned_cdf(torch.tensor([[2, 0, 6]], dtype=dtype, requires_grad=True))
        assert (type(cdf), cdf.dtype, cdf.tolist()) == (np.ndarray, float, [[0, 0.25, 0.25, 1]])


def test_crps_matches_integral_inside_and_outside_bin_range():
    y = np.array([-4.0, -1.0, 0.2, 0.5, 2.0, 7.0])
    cdf = metrics.binned_cdf(np.random.default_rng(0).uniform(size=(6, 3)))
    expected = [
        integrate.quad(
            lambda z, row=row, target=target: (np.interp(z, EDGES, row) - (z >= target)) ** 2,
            -5,
            8,
            points=[*EDGES, target],
        )[0]
        for row, target in zip(cdf, y, strict=True)
    ]
    result = metrics.crps_from_binned_cdf(EDGES, torch.tensor(cdf), y, reduction="none")
    assert type(result) is np.ndarray
    assert_allclose(result, expected)
    tiled_arguments = EDGES, np.tile(cdf, (20_000, 1)), np.tile(y, 20_000)
    assert_allclose(
        metrics.crps_from_binned_cdf(*tiled_arguments, reduction="none"), np.tile(result, 20_000)
    )
    assert metrics.crps_from_binned_cdf(*tiled_arguments) == pytest.approx(result.mean())
    assert metrics.crps_from_binned_cdf(EDGES, cdf, y, reduction="sum") == pytest.approx(
        result.sum()
    )


def test_crps_accepts_non_uniform_bins_and_rounded_cdf():
    assert metrics.crps_from_binned_cdf([0, 1, 3], [0, 0.25, 1], [2]) == pytest.approx(13 / 48)
    rounded = metrics.crps_from_binned_cdf([0, 1, 3, 4], [1e-9, 0.25, 1 + 1e-13, 1], [2])
    assert rounded == pytest.approx(13 / 48)


@pytest.mark.parametrize("masses", [[1, 2], [[]], [[1, -1]], [[0, 0]], [[1, np.nan]], [[np.inf]]])
def test_invalid_probabilities_raise_value_error(masses):
    with pytest.raises(ValueError, match=r"probabilities (is|has)"):
        metrics.binned_cdf(masses)


@pytest.mark.parametrize(
    ("edges", "cdf", "target", "message"),
    [
        ([0], [1], [0], "bin_edges has shape"),
        ([0, 0], [0, 1], [0], "each edge must be above the one before"),
        ([0, np.inf], [0, 1], [0], "bin_edges is inf"),
        ([0, 1], [0, 1], 0, "target has shape"),
        ([0, 1], [0, 1], [np.nan], "target is nan"),
        ([0, 1], [0, 1], [0, 0], r"pass shape \(2, 2\)"),
        ([0, 1], [1e-7, 1], [0], "the start of cdf"),
        ([0, 1], [0, 0.9999], [0], "the end of cdf"),
        (EDGES, [0, 0.5, 0.5 - 1e-10, 1], [0], r"at index \[0, 2\]; it must not decrease"),
        (EDGES, [0, np.nan, 0.5, 1], [0], "cdf is nan"),
        (EDGES, [0, np.inf, 0.5, 1], [0], "cdf is inf"),
    ],
)
def test_invalid_cdf_raises_value_error(edges, cdf, target, message):
    with pytest.raises(ValueError, match=message):
        metrics.crps_from_binned_cdf(edges, cdf, target)


def test_invalid_reduction_raises_value_error():
    with pytest.raises(ValueError, match="reduction must be one of"):
        metrics.crps_from_binned_cdf([0, 1], [0, 1], [0], reduction="max")


@pytest.mark.parametrize(("size", "replicates"), [(1, 5), (7, 2000), (1001, 99), (70_001, 5)])
def test_bootstrap_calls_rng_integers_once_per_replicate(size, replicates):
    a, b = np.random.default_rng(0).normal(size=(2, size))
    rng = np.random.default_rng(5)
    means = [(a - b)[rng.integers(0, size, size=size)].mean() for _ in range(replicates)]
    tensor = torch.tensor(a[:, None], requires_grad=True)
    result = metrics.paired_bootstrap_ci(tensor, b, n_boot=replicates, seed=5)
    assert (type(result), {type(value) for value in result}) == (tuple, {float})
    assert_allclose(result, [(a - b).mean(), *np.quantile(means, [0.16, 0.84])], rtol=1e-10)


def test_bootstrap_does_not_store_all_resamples():
    a = np.arange(5000.0)
    tracemalloc.start()
    metrics.paired_bootstrap_ci(a, 2 * a, n_boot=1000, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6  # Storing the indices of all 1000 resamples would take 40 MB.


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ([], [], {}, "a is empty"),
        ([1], [1, 2], {}, "b has shape"),
        ([1], [np.inf], {}, "b is inf"),
        ([1], [1], {"n_boot": 0}, "n_boot must be an integer"),
        ([1], [1], {"n_boot": 10.0}, "n_boot must be an integer"),
        ([1], [1], {"alpha": 1}, "alpha must be above 0 and below 1"),
    ],
)
def test_invalid_bootstrap_arguments_raise_value_error(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.paired_bootstrap_ci(a, b, **options)
