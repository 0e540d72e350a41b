"""Extreme, coarse and tiny input: the verdict names the flaw that is there, and no other."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import properly as pr

RNG = np.random.default_rng(0)
Y, DRAWS, CHANCE = RNG.normal(size=2000), RNG.normal(size=(2000, 20)), RNG.random(5000)
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
FORMS = {
    "normal": lambda scale: pr.Normal(0, scale),
    "ensemble": lambda scale: pr.Ensemble(scale * DRAWS, axis=1),
    "quantiles": lambda scale: pr.Quantiles(scale * stats.norm.ppf(LEVELS), LEVELS),
}


def kinds(*arguments):
    return [one.kind for one in pr.report(*arguments).findings]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bias", [3, 5, 100])
def test_a_huge_bias_is_only_a_bias(form, bias):
    assert kinds(FORMS[form](1), Y + bias) == ["too low"]


@pytest.mark.parametrize("form", FORMS)
def test_no_spread_is_only_too_narrow(form):
    assert kinds(FORMS[form](0), Y) == ["too narrow"]


def test_heavy_tails_do_not_hide_a_wide_middle():
    assert kinds(pr.Normal(0, 5), stats.cauchy.ppf(CHANCE)) == ["too wide", "heavy tails"]


@pytest.mark.parametrize(
    ("stated", "true", "expected"),
    [
        (0.002, 0.02, ["too low"]),
        (0.05, 0.015, ["too high"]),
        (0.5, 0.8, ["too low"]),
        (2e-4, 0, []),
    ],
)
def test_an_events_bias(stated, true, expected):
    assert kinds(pr.Bernoulli(stated), true > CHANCE) == expected


@pytest.mark.parametrize("levels", [np.array([0.1, 0.5, 0.9]), LEVELS])
@pytest.mark.slow
def test_few_quantiles_of_counts(levels):
    rng, flagged = np.random.default_rng(1), 0
    for _ in range(30):
        mean = rng.uniform(0.2, 4, 2000)
        forecast = pr.Quantiles(stats.poisson.ppf(levels, mean[:, None]), levels, axis=1)
        flagged += pr.report(forecast, rng.poisson(mean)).flagged
    assert flagged <= 2
    assert kinds(forecast, rng.poisson(1.5 * mean))[0] == "too low"


def test_a_group_that_recurs_at_a_round_period_is_named():
    y = Y.reshape(100, 20) + 9 * (np.arange(20) == 3)
    found = pr.report(pr.Normal(0, 1), y, by=np.arange(20).astype(str)).findings
    assert [(one.group, one.kind) for one in found if one.group] == [("group = 3", "too low")]


def test_the_verdict_claims_only_what_was_tested():
    assert kinds(pr.Normal(0, 1), 0.3) == []
    verdict = pr.report(pr.Ensemble(DRAWS[:, :1], axis=1), Y).verdict
    assert verdict == ["No flaw found in bias or subgroups."]


def test_a_labelled_threshold_is_matched_by_name():
    members, y = DRAWS[:400].reshape(20, 20, 20), Y[:400].reshape(20, 20)
    labelled = pr.Ensemble(xr.DataArray(members, dims=[*"xtm"]), dim="m")
    found = pr.decomposition(
        labelled, xr.DataArray(y.T, dims=[*"tx"]), threshold=xr.DataArray(Y[:20], dims="x")
    )
    expected = pr.decomposition(pr.Ensemble(members, axis=2), y, threshold=Y[:20, None])
    assert found == pytest.approx(expected)
