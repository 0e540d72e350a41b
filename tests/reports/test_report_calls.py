"""The report on each form and container, and its figures."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats
from support.small_grid import analysis, forecast
from support.small_hub import season

import properly as pr

RNG = np.random.default_rng(0)
Y, DRAWS = RNG.normal(0.6, 1, 600), RNG.normal(size=(600, 12))
GRID, LEVELS = np.linspace(-7, 7, 71), [0.1, 0.5, 0.9]
CHANCES = np.diff(stats.norm.cdf([-np.inf, -0.5, 0.5, np.inf]))
FORMS = {
    "ensemble": (pr.Ensemble(DRAWS, axis=1), Y, pr.crps),
    "tensors": (
        pr.Ensemble(torch.tensor(DRAWS, requires_grad=True), axis=1),
        torch.tensor(Y),
        pr.crps,
    ),
    "jax": (pr.Normal(jax.numpy.zeros(600), 1), Y, pr.crps),
    "weighted": (
        pr.Ensemble(DRAWS, axis=1, weights=np.arange(1, 13)),
        Y,
        lambda *a: pr.crps(*a, fair=False),
    ),
    "quantiles": (pr.Quantiles(stats.norm.ppf(LEVELS), LEVELS), Y, pr.wis),
    "binned": (pr.Binned(GRID, np.diff(stats.norm.cdf(GRID))), Y, pr.crps),
    "gridded": (pr.Gridded(GRID, stats.norm.pdf(GRID)), Y, pr.crps),
    "bernoulli": (pr.Bernoulli(0.5), Y > 0, pr.brier_score),
    "categorical": (
        pr.Categorical(CHANCES, categories=[*"lmh"]),
        np.array([*"lmh"])[np.digitize(Y, [-0.5, 0.5])],
        pr.brier_score,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form(form):
    *arguments, score = FORMS[form]
    found = pr.report(*arguments, fair=False if form == "weighted" else None)
    main = next(iter(found.figures.values()))
    assert main.lower <= main.value == pytest.approx(score(*arguments).mean().item())
    assert found.figures["skill"].value < 0.05
    assert found.findings[0].kind == "too low"
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["verdict"] == found.verdict
    assert str(found).startswith("Too low")
    assert "<table>" in found._repr_html_()


def test_intervals_are_those_of_compare():
    scores = pr.crps(pr.Normal(0, 1), Y.reshape(30, 20))
    [pair] = pr.compare({"a": scores, "b": 0 * scores}, time_axis=0, baseline="b").pairs
    found = pr.report(pr.Normal(0, 1), Y.reshape(30, 20), time_axis=0).figures["crps"]
    assert found == pytest.approx((pair.difference, pair.lower, pair.upper))


def test_climatology_is_each_places_other_dates():
    y = Y.reshape(30, 20) + 10 * np.arange(20)
    others = [pr.crps(pr.Ensemble(np.delete(y, at, 0), axis=0), y[at]) for at in range(30)]
    normal = pr.Normal(10 * np.arange(20), 1)
    expected = 1 - pr.crps(normal, y).mean() / np.mean(others)
    assert pr.report(normal, y, time_axis=0).figures["skill"].value == pytest.approx(expected)


def test_missing_and_dominant_cases_are_named():
    y = Y.reshape(20, 30) - 0.6
    y[0, :3], y[4, 7] = np.nan, 40
    found = pr.report(pr.Normal(0, 1), y)
    assert "Left out 3 cases" in str(found)
    assert found.details["dominant_cases"]["cases"][0] == "[4, 7]"
    assert "excess over its median: [4, 7] (800.9)" in str(found)
    assert "The crps is infinite in 1 case" in str(pr.report(pr.Normal(0, 1), np.append(Y, np.inf)))
    assert "1 outcome had been ruled out" in str(pr.report(pr.Binned([-9, 9], [1]), y))


def test_labelled_arrays_and_datasets():
    members, y = forecast() - 2, analysis()
    weights = pr.area_weights(y)
    found = pr.report(
        pr.Ensemble(members.chunk(init=2), dim="member"), y, weights=weights, by="lead"
    )
    expected = pr.crps(pr.Ensemble(members, dim="member"), y).weighted(weights).mean()
    assert (found.dates, found.figures["crps"].value) == (6, pytest.approx(expected.item()))
    assert "too cold" in found.verdict[0]
    both = pr.report(pr.Normal(xr.Dataset({"a": y, "b": y + 1}), 1), xr.Dataset({"a": y, "b": y}))
    assert [one.title for one in both.sections] == ["a", "b"]


@pytest.mark.parametrize("kind", ["quantile", "sample"])
def test_tables(kind):
    table = season(dates=40, kind=kind)
    [section] = pr.report(table).sections
    scores = pr.score_table(table).iloc[:, 2]
    np.testing.assert_allclose(
        [next(iter(r.figures.values())).value for r in section.reports.values()], scores
    )
    assert "too high" in section.columns["flaws"][2]
    assert section.verdict[0].startswith("a ranks first of 3 models")


def test_covariates_of_any_type():
    by = pd.DataFrame(
        {
            "day": pd.date_range("2026", periods=600),
            "wet": Y > 9,
            "gappy": np.nan,
            "lead": pd.to_timedelta(np.arange(600) % 2, "D"),
        }
    )
    found = pr.report(pr.Normal(0.6, 1), Y + 1.5 * (np.arange(600) % 2), by=by)
    assert "lead in hours = 24" in {one.group for one in found.findings}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pr.report(DRAWS, Y), "bare ndarray"),
        (lambda: pr.report(forecast(), analysis()), "write pr.report"),
        (lambda: pr.report(pr.Normal(0, 1), np.nan * Y), "nothing to report"),
        (lambda: pr.report(pr.Normal(0, 1), Y, by=Y[:5]), "a value for each case"),
        (lambda: pr.report(pr.Normal(0, 1), Y, weights=Y), "not negative"),
        (lambda: pr.report(pr.Normal(0, 1), Y, where="x"), "only to tables"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
