"""Scores of `Quantiles` match exact rational results on every compute engine."""

from fractions import Fraction

import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engines import (
    ENGINES,
    GRADIENT_ENGINES,
    SAMPLE_BOUND,
    assert_within,
    compute_gradients,
    run_on_engine,
    run_single_case,
)

import properly as pr

HUB_LEVELS = [0.01, 0.025, *(n / 20 for n in range(1, 20)), 0.975, 0.99]
QUARTILES = [0.25, 0.5, 0.75]


def bind_score(score, levels, axis=-1, **options):
    return lambda values, y: score(pr.Quantiles(values, levels, axis=axis), y, **options)


def compute_exact_scores(values, levels, y):
    """Return the weighted interval score and CRPS of one forecast, skipping missing `values`."""
    pairs = zip(levels, values.tolist(), strict=True)
    pairs, y = sorted((Fraction(t), Fraction(q)) for t, q in pairs if q == q), Fraction(float(y))
    losses = [2 * ((y < q) - t) * (q - y) for t, q in pairs]
    knots = [0, *(t for t, _ in pairs), 1]
    crps = sum(loss * (knots[n + 2] - knots[n]) / 2 for n, loss in enumerate(losses))
    return float(sum(losses) / len(losses)), float(crps)


def compute_exact_parts(values, y):
    """Return the overprediction, underprediction and dispersion of quantiles `values` at `y`.

    These are the components of the weighted interval score (Bracher et al., 2021).
    """
    values, y = [*map(Fraction, values.tolist())], Fraction(float(y))
    over, under, width = max(values[11] - y, 0) / 2, max(y - values[11], 0) / 2, 0
    for level, low, high in zip(HUB_LEVELS[:11], values, values[::-1], strict=False):
        over, under = over + max(low - y, 0), under + max(y - high, 0)
        width += Fraction(level) * (high - low)
    return [float(part) / 11.5 for part in (over, under, width)]


def draw_forecasts_and_observations(dtype, offset=0.0):
    rng = np.random.default_rng(0)
    values = np.sort(rng.normal(offset, 5, (37, 23)), axis=1).astype(dtype)
    y = rng.normal(offset, 9, 37).astype(dtype)
    y[:3] = values[0, 4], values[1, 11], offset + 1e7
    return values, y


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("has_missing", [False, True])
def test_wis_and_crps_accept_unsorted_levels(engine, dtype, has_missing):
    (values, y), order = (
        draw_forecasts_and_observations(dtype, 101325),
        np.random.default_rng(1).permutation(23),
    )
    values, levels = values[:, order], [HUB_LEVELS[index] for index in order]
    if has_missing:
        values[np.random.default_rng(2).random(values.shape) < 0.4] = np.nan
    expected = np.transpose(
        [compute_exact_scores(row, levels, outcome) for row, outcome in zip(values, y, strict=True)]
    )
    for score, expected_scores in zip((pr.wis, pr.crps), expected, strict=True):
        call = bind_score(score, levels, nan_policy="omit" if has_missing else "propagate")
        actual = run_on_engine(engine, call, values, y)
        assert actual.dtype == dtype
        assert_within(actual, expected_scores, SAMPLE_BOUND[dtype])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_wis_parts_match_definition(engine, dtype):
    values, y = draw_forecasts_and_observations(dtype, 101325)
    actual = run_on_engine(engine, bind_score(pr.wis_parts, HUB_LEVELS, axis=0), values.T.copy(), y)
    expected = np.transpose([compute_exact_parts(*case) for case in zip(values, y, strict=True)])
    assert_within(actual, expected, SAMPLE_BOUND[dtype])
    assert_within(
        actual.sum(0), pr.wis(pr.Quantiles(values, HUB_LEVELS, axis=1), y), SAMPLE_BOUND[dtype]
    )


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
def test_gradient_at_tie_averages_one_sided_derivatives(engine):
    values, y = draw_forecasts_and_observations("f8")
    y[5] = np.nan
    value_gradient, observed_gradient = compute_gradients(
        engine, bind_score(pr.wis, HUB_LEVELS), values, y
    )
    expected = np.nan_to_num(np.sign(values - y[:, None]) + 1 - 2 * np.array(HUB_LEVELS)) / 23
    np.testing.assert_allclose(value_gradient, expected, atol=1e-15)
    np.testing.assert_allclose(observed_gradient, -expected.sum(1), atol=1e-15)


@pytest.mark.parametrize("engine", ENGINES)
def test_crossed_missing_and_infinite_quantiles_give_expected_scores(engine):
    nan, inf = np.nan, np.inf
    values, y = [[5, 4, 8], [1, nan, 3], [nan] * 3, [1, 2, 3], [1, 2, inf]], [6, 2, 0, nan, 0]
    actual = run_single_case(engine, bind_score(pr.wis, QUARTILES), values, y)
    np.testing.assert_allclose(actual, [7 / 6, nan, nan, nan, inf])
    actual = run_single_case(engine, bind_score(pr.wis, QUARTILES, nan_policy="omit"), values, y)
    np.testing.assert_allclose(actual, [7 / 6, 0.5, nan, nan, inf])


@pytest.mark.parametrize(
    "levels",
    [
        [0.05 + 2 * 0.05, 0.5, 0.85],
        np.array([0.15, 0.5, 0.85], "f4"),
        torch.tensor([0.15, 0.5, 0.85]),
        ["0.15", "0.5", "0.850"],
    ],
)
def test_level_lookup_accepts_rounded_and_string_levels(levels):
    forecast = pr.Quantiles([1, 4, 9], levels)
    assert pr.coverage(forecast, 5, level=0.7) == 1
    assert pr.interval_score(forecast, 5, level=0.7) == pytest.approx(8)
    assert pr.wis(forecast, 5) == pytest.approx(17 / 15, rel=1e-14)


def test_interval_includes_endpoints():
    forecast = pr.Quantiles([0, 0], [0.05, 0.95])
    assert pr.coverage(forecast, 0, level=0.9) == 1
    assert pr.interval_score(forecast, 0, level=0.9) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pr.Quantiles([1, 2], [5, 95]), "divide percentages by 100"),
        (lambda: pr.Quantiles([1, 2], [0.5, 0.5]), "0.5 twice"),
        (lambda: pr.Quantiles([1, 2], [0.5]), "one level for each"),
        (lambda: pr.Quantiles([1, 2], ["low", "high"]), "sequence of numbers"),
        (lambda: pr.Quantiles(np.ones((2, 2)), [0.1, 0.9]), "axis"),
        (lambda: pr.wis_parts(pr.Quantiles([1, 2], [0.1, 0.5]), 0), "no symmetric level 0.9"),
        (lambda: pr.coverage(pr.Quantiles([1, 2], [0.1, 0.9]), 0, level=0.9), "level 0.05"),
        (lambda: pr.coverage(pr.Quantiles([1, 2], [0.05, 0.95]), 0, level=90), "level"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_scores_match_scoringrules():
    values, y = draw_forecasts_and_observations("f8")
    forecast, levels = pr.Quantiles(values, HUB_LEVELS, axis=1), np.array(HUB_LEVELS)
    expected = scoringrules.crps_quantile(y, values, levels)
    np.testing.assert_allclose(pr.wis(forecast, y), expected)
    np.testing.assert_allclose(pr.quantile_score(forecast, y), expected / 2)
    expected = scoringrules.interval_score(y, values[:, 2], values[:, -3], 0.1)
    np.testing.assert_allclose(pr.interval_score(forecast, y, level=0.9), expected)


def test_quantile_crps_converges_to_distribution_crps():
    levels, normal = (np.arange(1, 2000) / 2000).tolist(), pr.Normal(1, 2)
    forecast = pr.Quantiles([normal.quantile(level) for level in levels], levels)
    np.testing.assert_allclose(pr.crps(forecast, [-1, 4]), pr.crps(normal, [-1, 4]), rtol=1e-5)


@given(st.lists(st.integers(-9, 9), min_size=4, max_size=4))
def test_mirroring_swaps_over_and_underprediction(numbers):
    values, y = np.sort(numbers[:3]), numbers[3]
    over, under, width = pr.wis_parts(pr.Quantiles(values, QUARTILES), y)
    assert pr.wis_parts(pr.Quantiles(-values[::-1], QUARTILES), -y) == (under, over, width)
    assert min(over, under) == 0
