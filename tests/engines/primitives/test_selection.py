"""Order statistics, bin counts and the statistics built on them match NumPy and SciPy."""

from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats
from support.engines import (
    GRADIENT_ENGINES,
    compute_gradients,
    force_engine,
    repeat_cases,
    run_on_engine,
)

import properly as pr
from properly.engines.primitives import histogram
from properly.engines.primitives.sort import cpu, cpu_numpy
from properly.engines.primitives.sort.cpu_plan import SortPlan
from properly.engines.primitives.sort.primitive import compute_order_statistics


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 61, 300])
def test_selection_kernel_matches_numpy_sort(dtype, order, size):
    rng = np.random.default_rng(size)
    x = rng.integers(-size, size, (3, 37, size)).astype(dtype, order=order)
    x[0, 0, 0], x[0, 1, -1], x[0, 2, 0], x[0, 3, -1] = np.nan, np.nan, np.inf, -np.inf
    ranks = [size - 1, 0, size // 3, size // 3]
    expected = np.where(np.isnan(x).any(-1, keepdims=True), np.nan, np.sort(x)[..., ranks])
    with force_engine("numba") as plans:
        actual = compute_order_statistics(x, ranks)
    assert {(type(plan), plan.is_selection) for plan in plans} == {(SortPlan, True)}
    np.testing.assert_array_equal(np.stack(actual, -1), expected, strict=True)


@pytest.mark.parametrize("ranks", [[0, 1, 4998, 4999], [2500, 2500], [1250, 1249, 3750, 3749]])
def test_order_statistics_of_large_ensembles_match_numpy_sort(ranks, monkeypatch):
    x = np.random.default_rng(0).integers(0, 3000, (7, 5000)).astype("f4")
    x[1, 7], x[2, :2000], x[2, -9:], x[3], x[4] = np.nan, np.inf, -np.inf, 1, x[4] > 2250
    # `_select_ranks_by_sampling` reads every 31st value. Make that sample unrepresentative.
    x[5, ::31], x[6, ::31] = -1, 5000
    expected = np.sort(x)[:, ranks]
    expected[1] = np.nan
    monkeypatch.setattr(cpu, "_MAX_TILE_BYTES", 0)
    with mock.patch.object(
        cpu_numpy, "_make_rank_selector", wraps=cpu_numpy._make_rank_selector
    ) as selector_spy:
        actual = compute_order_statistics(torch.from_numpy(x), ranks)
    assert selector_spy.called
    np.testing.assert_array_equal(torch.stack(actual, -1), expected)


@pytest.mark.parametrize("ranks", [[0, 1, 19_998, 19_999], [7, 7], [501, 500, 9000]])
def test_order_statistics_of_large_untied_ensembles_are_exact(ranks, monkeypatch):
    monkeypatch.setattr(cpu_numpy, "_select_ranks_by_sampling", None)
    x = np.random.default_rng(1).permuted(np.ones((3, 1)) * range(20_000), axis=1)
    x[1, 7] = np.nan
    actual = np.stack(compute_order_statistics(x, ranks), -1)
    np.testing.assert_array_equal(actual, [ranks, np.full(len(ranks), np.nan), ranks])


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
@pytest.mark.parametrize(("policy", "extra_members"), [("propagate", []), ("omit", [np.nan])])
def test_quantile_gradient_is_split_among_tied_members(engine, policy, extra_members):
    def compute_loss(x, y):
        return pr.quantile_score(pr.Ensemble(x, axis=1), y, level=0.375, nan_policy=policy)

    member_gradient, _ = compute_gradients(
        engine, compute_loss, *repeat_cases([2, 0, 2, 9, 2, *extra_members], 1)
    )
    np.testing.assert_allclose(member_gradient[0, :5], np.array([1, 0, 1, 0, 1]) * 0.625 / 3)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_quantile_propagates_forward_mode_tangents():
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        x = ad.make_dual(torch.tensor([4.0, 0.0, 2.0]), torch.tensor([1.0, 10.0, 100.0]))
        actual = pr.quantile_score(pr.Ensemble(x), 0, level=0.75), pr.Ensemble(x).quantile(0.75)
        assert [float(ad.unpack_dual(dual).tangent) for dual in actual] == [50.5 / 4, 50.5]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_count_bins_returns_expected_counts(dtype):
    values = np.random.default_rng(1).integers(0, 9, 600_001).astype(dtype)
    expected = np.bincount(values[3:].clip(max=7).astype(int))
    expected[7] += 3
    values[:3] = np.nan, np.inf, 1e30
    with force_engine("numba") as plans:
        np.testing.assert_array_equal(histogram.count_bins(values, 7), expected)
    assert {type(plan) for plan in plans} == {histogram.HistogramPlan}
    with force_engine("numpy"):
        np.testing.assert_array_equal(histogram.count_bins(values, 7), expected)


@pytest.mark.parametrize(("case_count", "size"), [(20_000, 4), (900, 40), (9, 4095), (9, 4096)])
def test_ties_are_split_among_tied_ranks(case_count, size):
    values = np.random.default_rng(size).poisson(0.3, (case_count, size + 1)).astype("f4")
    values[0] = 1
    x, y = values[:, 1:], values[:, :1]
    first, last = (x < y).sum(1, keepdims=True), (x <= y).sum(1, keepdims=True)
    fractions = ((first <= np.arange(size + 1)) & (np.arange(size + 1) <= last)) / (
        last - first + 1
    )
    actual = pr.rank_histogram(pr.Ensemble(x, axis=1), y[:, 0])
    np.testing.assert_allclose(actual, fractions.sum(0), 1e-12, 1e-9)
    actual = pr.rank_histogram(pr.Ensemble(x, axis=1, weights=np.ones(size)), y[:, 0])
    np.testing.assert_allclose(actual, fractions.sum(0), 1e-12, 1e-9)


@pytest.mark.parametrize("size", [32_769, 600_003])
def test_ks_statistic_is_accurate_for_large_input(size):
    u = np.random.default_rng(size).random(size)
    even = (np.arange(size) + 0.5) / size
    tied = u.round(2), -0.0 * u, 0 * u + 1, np.where(u < 0.3, 0, u**9), np.minimum(even, 0.999)
    for values in u, u**1.1, u**0.9, 0.5 + 1e-9 * u, even, u.astype("f4"), *tied:
        expected = stats.ks_1samp(values.astype(float), lambda x: x, method="asymp").statistic
        with force_engine("numba"):
            actual = pr.ks_statistic(values)
        np.testing.assert_allclose(actual, expected, np.finfo(actual.dtype).eps, 1e-15)


@pytest.mark.parametrize("bins", [1, 8, 64])
def test_pit_histogram_is_exact_for_large_input(bins):
    values = np.random.default_rng(bins).integers(0, 129, (700, 600)).T / 128
    expected = np.histogram(values, bins, (0, 1))[0]
    np.testing.assert_array_equal(pr.pit_histogram(values, bins=bins), expected)


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
@pytest.mark.parametrize("size", [1, 4, 7])
def test_crps_parts_match_sorting_path(engine, size):
    rng = np.random.default_rng(size)
    x, y = rng.integers(0, 5, (37, size)) * 1.0, rng.integers(-2, 7, 37) * 1.0
    x[0, 0], x[1, 0], x[2], y[3], y[4], y[5] = np.nan, np.inf, -np.inf, np.nan, np.inf, -np.inf
    padded = np.column_stack([x, np.full(37, np.nan)])
    padded[0] = np.nan

    def compute_parts(x, y):
        policy = "omit" if x.shape[1] > size else "propagate"
        return pr.crps_parts(pr.Ensemble(x, axis=1), y, nan_policy=policy)

    def combine_parts(x, y):
        return sum(
            weight * part for weight, part in zip((1, 3, 7), compute_parts(x, y), strict=True)
        )

    np.testing.assert_allclose(
        run_on_engine(engine, compute_parts, x, y), compute_parts(padded, y), 1e-13, 1e-14
    )
    actual, expected = (
        compute_gradients(engine, combine_parts, x, y),
        compute_gradients("torch", combine_parts, padded, y),
    )
    finite = np.isfinite(combine_parts(x, y))
    assert all(np.isfinite(gradient).all() for gradient in actual)
    np.testing.assert_allclose(actual[0][finite], expected[0][finite, :-1], 1e-12, 1e-13)
    np.testing.assert_allclose(actual[1], expected[1], 1e-12, 1e-13)
