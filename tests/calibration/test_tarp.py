"""`pr.tarp` matches its definition, and the `tarp` package by the method's authors."""

import numpy as np
import pytest
import tarp
import torch
import xarray as xr
from support.engines import force_engine
from support.vector_oracle import draw_vectors

import properly as pr
from properly.metrics import tarp_coverage


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_credibility_equals_fraction_of_members_closer_to_reference(engine, convert):
    x, y = draw_vectors(37, 20, 3, "f4", offset=1e5)
    references = y[::-1] + 1
    distances, observed_distances = (
        ((a - references[:, None]) ** 2).sum(-1) for a in (x, y[:, None])
    )
    with force_engine(engine):
        result = pr.tarp(pr.Ensemble(convert(x), axis=1), y, references=references).credibility
    assert type(result) is type(convert(x))
    np.testing.assert_allclose(result, (distances < observed_distances).mean(1), rtol=1e-6)


def test_coverage_matches_tarp_package():
    x, y = draw_vectors(500, 40, 2)
    references = np.random.default_rng(0).normal(size=y.shape)
    expected, edges = tarp.get_tarp_coverage(x.swapaxes(0, 1), y, references, num_alpha_bins=7)
    result = pr.tarp(pr.Ensemble(x, axis=1), y, references=references).credibility
    np.testing.assert_allclose(np.histogram(result, edges)[0].cumsum() / 500, expected[1:])


@pytest.mark.parametrize("normalise", [False, True])
def test_normalise_scales_references_and_members_equally(normalise):
    draws = pr.Ensemble([[100], [104], [106], [120]], axis=0)
    result = pr.tarp(draws, [[103], [113]], references=[105], normalise=normalise)
    assert result.credibility.tolist() == [0.5, 0.75]


def test_random_references_are_scale_invariant():
    x, y = draw_vectors(100, 20, 2)
    unscaled, scaled = (
        pr.tarp(pr.Ensemble(x * unit, axis=1), y * unit, rng=0) for unit in (1, [1, 1024])
    )
    np.testing.assert_array_equal(scaled.pit, unscaled.pit)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("unit", [2.0**-90, 2.0**90])
def test_tarp_avoids_float32_overflow_and_underflow(convert, unit):
    def compute_curves(x, y):
        x, y = convert(x), convert(y)
        core = pr.tarp(pr.Ensemble(x, axis=1), y, references=y[0] * 0)
        return core.coverage, tarp_coverage(x, y, y[0] * 0)["coverage"]

    x, y = draw_vectors(100, 20, 2, "f4")
    for result, expected in zip(
        compute_curves(x * unit, 3 * y * unit), compute_curves(x, 3 * y), strict=True
    ):
        np.testing.assert_array_equal(result, expected)


def test_tarp_propagates_or_omits_missing_observations():
    x, y = draw_vectors(100, 20, 2)
    y[0, 1] = np.nan
    assert np.isnan(pr.tarp(pr.Ensemble(x, axis=1), y).error)
    with pytest.warns(pr.LeftOutWarning, match="1 of 100"):
        result = pr.tarp(pr.Ensemble(x, axis=1), y, references=[0, 0], nan_policy="omit")
    expected = pr.tarp(pr.Ensemble(x[1:], axis=1), y[1:], references=[0, 0])
    np.testing.assert_allclose(result.coverage, expected.coverage)


def test_invalid_references_shape_raises():
    x, y = draw_vectors(4, 5, 2)
    with pytest.raises(ValueError, match=r"references has shape \(4,\)"):
        pr.tarp(pr.Ensemble(x, axis=1), y, references=y[:, 0])


def test_tarp_error_is_computed_per_dataset_variable():
    draws = np.random.default_rng(0).normal(size=(8, 2, 3, 2))
    dataset = xr.Dataset({"a": (("case", "chain", "draw", "k"), draws)})

    def compute_error(data):
        forecast = pr.Ensemble(data, dim=("chain", "draw"))
        return pr.tarp(forecast, data.mean(["chain", "draw"]), variable_dims="k", rng=0).error

    assert compute_error(dataset)["a"] == compute_error(dataset["a"])
