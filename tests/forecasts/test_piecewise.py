"""Scores of `Binned` and `Gridded` match exact rational results on every compute engine."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engines import (
    CLOSED_BOUND,
    ENGINES,
    GRADIENT_ENGINES,
    assert_within,
    compute_gradients,
    run_on_engine,
    run_single_case,
)

import properly as pr

FORECAST_TYPES = [pr.Binned, pr.Gridded]


class ExactDensity:
    """A reference piecewise linear density for one forecast, in exact rational arithmetic."""

    def __init__(self, forecast_type, points, values):
        self.points, values = ([*map(Fraction, a.tolist())] for a in (points, values))
        spans = list(pairwise(self.points))
        densities = list(pairwise(values))
        if forecast_type is pr.Binned:
            densities = [(mass / (b - a),) * 2 for mass, (a, b) in zip(values, spans, strict=True)]
        self.segments = [(*span, *ends) for span, ends in zip(spans, densities, strict=True)]
        self.total = sum((b - a) * (p + q) / 2 for a, b, p, q in self.segments)

    def density(self, x):
        actual = [p + (q - p) * (x - a) / (b - a) for a, b, p, q in self.segments if a <= x <= b]
        return actual[-1] / self.total if actual else 0

    def cdf(self, x):
        spans = [(min(x, b) - a, b - a, p, q) for a, b, p, q in self.segments if x > a]
        return sum(t * p + (q - p) * t * t / (2 * w) for t, w, p, q in spans) / self.total

    def crps(self, y):
        """Return the CRPS by Boole's rule, which is exact for the piecewise quartic integrand."""
        return sum(
            (b - a) * weight / 90 * (self.cdf(a + (b - a) * n / 4) - (a >= y)) ** 2
            for a, b in pairwise(sorted({*self.points, y}))
            for n, weight in enumerate((7, 32, 12, 32, 7))
        )


def bind_score(score, forecast_type, axis=-1, **options):
    return lambda points, values, y: score(forecast_type(points, values, axis=axis), y, **options)


def draw_forecasts_and_observations(forecast_type, dtype, offset=0.0):
    rng = np.random.default_rng(0)
    points = (offset + rng.uniform(0.2, 2, 10).cumsum()).astype(dtype)
    shape = (37, 10 - (forecast_type is pr.Binned))
    values = rng.random(shape) * (rng.random(shape) < 0.8) * 10.0 ** rng.integers(-15, 15, (37, 1))
    y = rng.uniform(offset - 1, offset + 13, 37).astype(dtype)
    y[:4] = *points[[0, 3, -1]], offset + 1e6
    return points, values.astype(dtype), y


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("forecast_type", FORECAST_TYPES)
@pytest.mark.slow
def test_scores_are_accurate_for_any_offset_and_scale(engine, dtype, forecast_type):
    points, values, y = arrays = draw_forecasts_and_observations(forecast_type, dtype, 101325)
    cases = [
        (ExactDensity(forecast_type, points, row), Fraction(float(value)))
        for row, value in zip(values, y, strict=True)
    ]
    crps, cdf, density = (
        np.array([float(method(*case)) for case in cases])
        for method in (ExactDensity.crps, ExactDensity.cdf, ExactDensity.density)
    )
    bound = CLOSED_BOUND[dtype]
    assert_within(run_on_engine(engine, bind_score(pr.crps, forecast_type), *arrays), crps, bound)
    assert_within(run_on_engine(engine, bind_score(pr.pit, forecast_type), *arrays), cdf, bound)
    assert_within(
        np.exp(-run_on_engine(engine, bind_score(pr.log_score, forecast_type), *arrays)),
        density,
        bound,
    )


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("forecast_type", FORECAST_TYPES)
def test_grid_points_can_differ_between_cases(engine, forecast_type):
    points, values, y = draw_forecasts_and_observations(forecast_type, "f8")
    scale = np.arange(1.0, 38)
    case_points = np.outer(points, scale)
    actual = run_on_engine(
        engine, bind_score(pr.crps, forecast_type, axis=0), case_points, values.T.copy(), y * scale
    )
    np.testing.assert_allclose(
        actual, scale * bind_score(pr.crps, forecast_type)(points, values, y)
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("forecast_type", FORECAST_TYPES)
def test_quantiles_invert_cdf(engine, forecast_type):
    points, values, _ = draw_forecasts_and_observations(forecast_type, "f8")
    for level in 1e-3, 0.3, 0.975:
        actual = run_on_engine(
            engine,
            lambda *a, level=level: forecast_type(*a, axis=1).quantile(level),
            points,
            values,
        )
        pairs = zip(values, actual.tolist(), strict=True)
        probabilities = [
            float(ExactDensity(forecast_type, points, row).cdf(Fraction(value)))
            for row, value in pairs
        ]
        np.testing.assert_allclose(probabilities, level, rtol=1e-9)


@pytest.mark.parametrize("engine", ENGINES)
def test_non_uniform_bins_give_expected_scores(engine):
    def compute_scores(masses, y):
        forecast = pr.Binned([0, 1, 3], masses, axis=-1)
        return pr.crps(forecast, y), pr.log_score(forecast, y), pr.pit(forecast, y)

    actual = run_on_engine(engine, compute_scores, np.tile([0.25, 0.75], (20, 1)), np.full(20, 2.0))
    np.testing.assert_allclose(actual[:, 0], [13 / 48, -np.log(3 / 8), 5 / 8])


@pytest.mark.parametrize("engine", ENGINES)
def test_crps_handles_out_of_support_and_missing_observations(engine):
    def compute_crps(masses, y):
        return pr.crps(pr.Binned([0, 1], masses, axis=-1), y)

    actual = run_single_case(
        engine, compute_crps, [[1], [1], [1], [np.nan]], [3, -np.inf, np.nan, 0]
    )
    np.testing.assert_allclose(actual, [7 / 3, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("engine", ENGINES)
def test_hpd_level_equals_mass_of_higher_density(engine):
    points, values, y = draw_forecasts_and_observations(pr.Gridded, "f8")
    values += 0.1 * values.max(1, keepdims=True) * np.random.default_rng(0).random(values.shape)
    fine, expected = np.linspace(points[0], points[-1], 200_001), []
    for row, value in zip(values, y, strict=True):
        density = np.interp(fine, points, row)
        expected.append(
            density[density > np.interp(value, points, row, 0, 0)].sum() / density.sum()
        )
    actual = run_on_engine(engine, bind_score(pr.hpd_level, pr.Gridded), points, values, y)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("forecast_type", FORECAST_TYPES)
@pytest.mark.parametrize("score", [pr.crps, pr.log_score])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_scores_pass_gradcheck_and_gradgradcheck(forecast_type, score):
    points, values, _ = draw_forecasts_and_observations(forecast_type, "f8")
    values = 0.1 + values / values.max(1, keepdims=True)
    y = np.random.default_rng(0).uniform(points[0], points[-1], 37)
    call = bind_score(score, forecast_type)
    leaves = [torch.tensor(a, requires_grad=True) for a in (points, values[:3], y[:3])]
    assert torch.autograd.gradcheck(call, leaves)
    assert torch.autograd.gradgradcheck(call, leaves)
    y[7], values[8, 2] = np.nan, np.nan
    first, *others = (
        compute_gradients(engine, call, points, values, y) for engine in GRADIENT_ENGINES
    )
    assert not first[1][7:9].any()
    for other in others:
        for actual, expected in zip(first, other, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("cases", [2, 20_000])
@pytest.mark.parametrize(
    ("edges", "last", "message"),
    [
        ([0, 1, 1], [1, 1], "edges must be strictly increasing"),
        ([0, 1, np.inf], [1, 1], "edges must be finite"),
        ([0, 1, 2], [3, -1], "masses must be finite and not negative, but one is -1"),
        ([0, 1, 2], [0, 0], "masses must not be all 0"),
        ([0, 1], [1, 1], r"needs shape \(3,\)"),
    ],
)
def test_invalid_input_raises_descriptive_error_at_any_size(cases, edges, last, message):
    masses = np.ones((cases, 2))
    masses[-1] = last
    with pytest.raises(ValueError, match=message):
        pr.crps(pr.Binned(edges, masses, axis=1), 0.5)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any), st.integers(-8, 32))
def test_scores_are_invariant_to_bin_refinement(masses, quarters):
    coarse = pr.Binned(np.arange(len(masses) + 1), masses)
    fine = pr.Binned(np.arange(2 * len(masses) + 1) / 2, np.repeat(masses, 2))
    for score in pr.crps, pr.log_score, pr.pit:
        assert score(fine, quarters / 4) == pytest.approx(score(coarse, quarters / 4))
