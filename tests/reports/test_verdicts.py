"""By seeded simulation: few false alarms, and each flaw named with its size."""

import numpy as np
import pytest
from scipy import signal, stats

import properly as pr

LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])


def of_draws(draws, **options):
    return pr.report(pr.Ensemble(draws[..., 1:], axis=-1), draws[..., 0], **options)


def continuous(rng):
    loc, scale = rng.normal(size=500), rng.uniform(0.5, 2, 500)
    by = {"noise": rng.normal(size=500), "site": rng.choice([*"abcde"], 500)}
    return pr.report(pr.Normal(loc, scale), rng.normal(loc, scale), by=by)


def correlated(rng):
    """Each date's errors are mostly shared by all places, and follow an AR(1)."""
    shared = signal.lfilter([0.75**0.5], [1, -0.5], rng.normal(size=90))[30:, None]
    y = 0.8 * shared + 0.6 * rng.normal(size=(60, 40))
    return pr.report(pr.Normal(0, 1), y, time_axis=0, by=np.arange(40))


CALIBRATED = {
    "continuous": continuous,
    "counts": lambda rng: of_draws(rng.poisson(rng.uniform(0.2, 8, (500, 1)), (500, 21))),
    "dry days": lambda rng: of_draws(
        rng.normal(rng.normal(size=(500, 1)), 1, (500, 21)).clip(0) ** 2
    ),
    "5 members": lambda rng: of_draws(
        rng.normal(rng.normal(size=(500, 1)), rng.uniform(1, 3, (500, 1)), (500, 6))
    ),
    "correlated": correlated,
}


@pytest.fixture(autouse=True)
def _without_details(monkeypatch):
    monkeypatch.setattr("properly.reports.arrays.add_details", lambda *_: None)


@pytest.mark.parametrize("kind", CALIBRATED)
@pytest.mark.slow
def test_calibrated_forecasts_are_rarely_flagged(kind):
    rng = np.random.default_rng(0)
    assert np.mean([CALIBRATED[kind](rng).flagged for _ in range(400)]) <= 0.07


def standard(form, rng):
    if form == "ensemble":
        return pr.Ensemble(rng.normal(size=(2000, 50)), axis=1)
    return pr.Normal(0, 1) if form == "normal" else pr.Quantiles(stats.norm.ppf(LEVELS), LEVELS)


@pytest.mark.parametrize("form", ["normal", "ensemble", "quantiles"])
@pytest.mark.parametrize(
    ("kind", "size", "outcomes"),
    [
        ("too low", 0.3, lambda rng: rng.normal(0.3, 1, 2000)),
        ("too high", 0.3, lambda rng: rng.normal(-0.3, 1, 2000)),
        ("too narrow", 1.3, lambda rng: rng.normal(0, 1.3, 2000)),
        ("too wide", 1 / 1.3, lambda rng: rng.normal(0, 1 / 1.3, 2000)),
        ("heavy tails", None, lambda rng: rng.standard_t(4, 2000) / 2**0.5),
    ],
)
@pytest.mark.slow
def test_a_flaw_is_named_alone_and_sized(form, kind, size, outcomes):
    rng = np.random.default_rng(1)
    runs = [pr.report(standard(form, rng), outcomes(rng)).findings for _ in range(40)]
    right = [found[0].size for found in runs if [one.kind for one in found] == [kind]]
    assert len(right) >= 36
    assert size is None or np.mean(right) == pytest.approx(size, abs=0.02)


@pytest.mark.parametrize("form", ["normal", "ensemble"])
@pytest.mark.slow
def test_subgroups_whose_errors_cancel_are_named(form):
    rng, site, named = np.random.default_rng(2), np.repeat(["north", "south"], 1000), 0
    for _ in range(40):
        y = rng.normal(np.where(site == "north", 0.3, -0.3))
        found = pr.report(standard(form, rng), y, by={"site": site}).findings
        groups = {one.group: one.kind for one in found if one.group and "site" in one.group}
        named += groups == {"site = north": "too low", "site = south": "too high"}
    assert named >= 36


def test_the_forecasts_own_spread_is_always_searched():
    rng = np.random.default_rng(3)
    found = pr.report(pr.Normal(0, rng.uniform(0.6, 1.6, 4000)), rng.normal(size=4000)).findings
    assert {(one.group[:8], one.kind) for one in found if one.group} >= {
        ("spread <", "too narrow"),
        ("spread >", "too wide"),
    }


def test_many_correlated_points_do_not_make_a_trifle_significant():
    rng = np.random.default_rng(4)
    dates = rng.normal(size=(40, 1))
    y = 0.7 * (dates - dates.mean()) / dates.std() + 0.51**0.5 * rng.normal(size=(40, 5000)) + 0.08
    assert pr.report(pr.Normal(0, 1), y).flagged
    assert not pr.report(pr.Normal(0, 1), y, time_axis=0).flagged


def test_few_dates_give_sizes_but_no_certainty():
    found = pr.report(pr.Normal(0, 1), np.random.default_rng(5).normal(1, 1, (6, 500)), time_axis=0)
    assert not found.flagged
    assert found.verdict[0].startswith("Apparently too low: by about 1.0")
    assert np.isnan(found.figures["crps"].lower)
