"""Uniformity statistics of PIT values, in `properly` and in `properly.metrics`."""

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import properly as pr
from properly import metrics

PIT = np.random.default_rng(0).beta(1.1, 1.0, 40_000)
FUNCTIONS = {
    pr.ks_statistic: lambda pit: stats.kstest(pit, "uniform").statistic,
    pr.cvm_statistic: lambda pit: stats.cramervonmises(pit, "uniform").statistic,
    pr.chi2_statistic: lambda pit: stats.chisquare(np.histogram(pit, 10, (0, 1))[0]).statistic,
    pr.pit_histogram: lambda pit: np.histogram(pit, 10, (0, 1))[0],
}
each_function = pytest.mark.parametrize("function", FUNCTIONS)


@each_function
@pytest.mark.parametrize("library", [np, torch, jnp, array_api_strict])
@pytest.mark.parametrize("size", [6, 40_000])
def test_statistics_match_scipy_in_each_array_library(function, library, size):
    pit = library.asarray(PIT[:size].reshape(2, -1))
    result = function(pit)
    assert library is np or type(result) is type(pit)
    assert_allclose(np.from_dlpack(library.asarray(result)), FUNCTIONS[function](PIT[:size]), 1e-11)


@each_function
def test_float32_preserves_dtype_and_accuracy(function):
    pit = PIT.astype(np.float32)
    result = function(pit)
    assert result.dtype == (np.float64 if function is pr.pit_histogram else np.float32)
    assert_allclose(result, FUNCTIONS[function](pit.astype(float)), rtol=1e-6)
    assert_array_equal(pit, PIT.astype(np.float32))


@each_function
def test_missing_pit_values_follow_nan_policy(function):
    pit = np.r_[PIT[:30], np.nan]
    expected = FUNCTIONS[function](PIT[:30])
    assert np.isnan(function(pit)).all()
    for values_with_nan in (
        pit,
        np.ma.array(PIT[:31], mask=np.isnan(pit)),
        torch.tensor(pit).requires_grad_(),
    ):
        with pytest.warns(pr.LeftOutWarning, match="1 of 31"):
            assert_allclose(function(values_with_nan, nan_policy="omit").tolist(), expected)
    with pytest.warns(pr.LeftOutWarning):
        assert np.isnan(function(pit[-1:], nan_policy="omit")).all()
    with pytest.raises(ValueError, match=r"pit has a missing .* at index \[30\]"):
        function(pit, nan_policy="raise")


@each_function
@pytest.mark.slow
def test_invalid_pit_values_give_nan_under_jit(function):
    pit = jnp.r_[PIT[:30], np.nan]
    jitted_omit = jax.jit(lambda values: function(values, nan_policy="omit"))
    assert_allclose(jitted_omit(pit), FUNCTIONS[function](PIT[:30]))
    assert np.isnan(jitted_omit(pit.at[0].set(1.5))).all()
    assert np.isnan(jax.jit(function)(pit)).all()


def test_cramer_von_mises_is_differentiable():
    assert torch.autograd.gradcheck(pr.cvm_statistic, torch.tensor(PIT[:9], requires_grad=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_include_left_edge(dtype):
    edges = (np.arange(11) / 10).astype(dtype)
    assert pr.pit_histogram(edges).tolist() == [1] * 9 + [2]


@each_function
def test_invalid_pit_values_raise_value_error(function):
    with pytest.raises(ValueError, match=r"pit must lie from 0 to 1, but one is 1\.5"):
        function([0.5, np.nan, 1.5])
    with pytest.raises(ValueError, match="pit is empty"):
        function([])


@pytest.mark.parametrize("bins", [0, 2.5, True])
def test_invalid_bin_count_raises_value_error(bins):
    with pytest.raises(ValueError, match="bins must be a whole number of at least 1"):
        pr.chi2_statistic(PIT, bins=bins)


def test_pit_cvm_matches_integral_definition():
    pit = PIT[:50]
    grid = np.linspace(0, 1, 200_001)
    integral = np.mean((np.sort(pit).searchsorted(grid, "right") / 50 - grid) ** 2)
    assert metrics.pit_cvm(pit) == pytest.approx(integral, rel=1e-3)
    normalized = metrics.pit_cvm(torch.tensor(pit, requires_grad=True), normalized=True)
    assert normalized == pytest.approx(6 * stats.cramervonmises(pit, "uniform").statistic)


@pytest.mark.parametrize("pit", [[], [[0.5]], [0.5, np.nan], [-0.1]])
def test_pit_cvm_rejects_invalid_input(pit):
    with pytest.raises(ValueError, match=r"^pit (is|has)"):
        metrics.pit_cvm(pit)


def test_transform_passes_tensor_and_returns_array_type_of_targets():
    cdf = torch.distributions.Normal(torch.zeros((), requires_grad=True), 1.0).cdf
    y = np.array([-1.0, 0.5])
    transform = metrics.probability_integral_transform
    assert transform(cdf, torch.tensor(y)).requires_grad
    for result in (transform(cdf, y), transform(cdf, torch.tensor(y), as_numpy=True)):
        assert type(result) is np.ndarray
        assert_allclose(result, stats.norm.cdf(y))


@pytest.mark.parametrize("size", [3, 200])
def test_histogram_mode_returns_expected_fields(size):
    pit = PIT[:size]
    result = metrics.probability_integral_transform(lambda y: y, pit, 5, True)
    counts, edges = np.histogram(pit, 5, (0, 1))
    expected = {
        "pit_values": pit,
        "histogram_counts": counts,
        "bin_edges": edges,
        "uniformity_chi2": ((counts - size / 5) ** 2).sum() / max(size / 5, 1),
        "uniformity_ks": stats.kstest(pit, "uniform").statistic,
    }
    assert [type(value) for value in result.values()] == [np.ndarray] * 3 + [float] * 2
    tensors = metrics.probability_integral_transform(lambda y: y, pit.tolist(), 5, True)
    assert list(result) == list(tensors) == list(expected)
    for key, value in expected.items():
        assert_allclose(result[key], value)
        assert tensors[key].dtype == torch.float32
        assert_allclose(tensors[key], value, rtol=1e-5)


@pytest.mark.parametrize("y", [[0.5, np.nan], [1.01], []])
def test_histogram_mode_rejects_values_outside_bins(y):
    with pytest.raises(ValueError, match=r"cdf_fn\(y_true\) is"):
        metrics.probability_integral_transform(lambda y: y, y, return_histogram=True)


@pytest.mark.parametrize(("forecasts", "targets"), [((4, 1), (4,)), ((4,), (4, 1))])
def test_transform_rejects_outer_broadcasting(forecasts, targets):
    cdf = torch.distributions.Normal(torch.zeros(forecasts), 1.0).cdf
    with pytest.raises(ValueError, match=r"has shape \(4, 4\), which pairs every target"):
        metrics.probability_integral_transform(cdf, torch.zeros(targets))
