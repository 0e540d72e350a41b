"""Scores of real forecasts match the values published by other scoring packages."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.engines import ENGINES, run_on_engine

import properly as pr


@pytest.fixture(params=["float32", "float64"])
def empirical_crps(request, launched_plans):
    def compute_crps(members, observed, axis):
        with pr.use_engine("numba"):
            forecast = pr.Ensemble(np.asarray(members, request.param), axis=axis)
            scores = pr.crps(forecast, np.asarray(observed, request.param), fair=False)
        assert launched_plans
        assert not any(plan.is_presorted for plan in launched_plans)
        return scores.astype(float)

    return compute_crps


def load_variable(path, name):
    return xr.load_dataset(path, decode_times=False)[name].astype(float)


def load_cesm(shared_data):
    """Return forecast and observed temperature anomalies, and a mask of the years 1964 to 2015."""
    hindcast = load_variable(shared_data / "cesm_sst/CESM-DP-LE.SST.global.nc", "SST")
    analysis = load_variable(shared_data / "cesm_sst/ERSSTv4.global.mean.nc", "SST")
    hindcast = hindcast - hindcast.sel(init=slice(1964, 2014)).mean("init")
    analysis = analysis - analysis.sel(time=slice(1964, 2014)).mean()
    year = (hindcast.init + hindcast.lead).astype(int)
    observed = analysis.reindex(time=np.arange(1955, 2028)).sel(time=year)
    return hindcast, observed, (year >= 1964) & (year <= 2015)


def load_covid(shared_data, table_name, column):
    """Return a table with one row per forecast and one column per value of `column`."""
    table = pd.read_csv(shared_data / f"scoringutils/example_{table_name}.csv.gz").dropna(
        subset="model"
    )
    keys = ["model", "target_type", "location", "target_end_date", "horizon", "observed"]
    return table.pivot(index=keys, columns=column, values="predicted")


def test_cesm_hindcast_crps_matches_climpred(shared_data, empirical_crps):
    """The expected values are from the documentation of climpred (Brady and Spring 2021)."""
    hindcast, observed, verified = load_cesm(shared_data)
    scores = observed.copy(data=empirical_crps(hindcast, observed, hindcast.get_axis_num("member")))

    def round_to_four_digits(values):
        return [float(f"{value:.4g}") for value in values.values]

    by_lead = scores.where(verified).mean("init")
    assert round_to_four_digits(by_lead.sel(lead=[1, 2, 3, 9, 10])) == [
        0.05208,
        0.05009,
        0.05489,
        0.1083,
        0.1176,
    ]
    assert round_to_four_digits(scores.sel(lead=1, init=[1954, 1955])) == [0.1722, 0.1202]
    assert round_to_four_digits(scores.sel(lead=10, init=[2004, 2005])) == [0.05428, 0.1638]


def test_european_covid_sample_scores_match_scoringutils(shared_data, empirical_crps):
    """The expected values are from the website of scoringutils (Bosse and others 2022)."""
    published = {
        ("EuroCOVIDhub-ensemble", "Cases"): 19703.05522,
        ("EuroCOVIDhub-baseline", "Cases"): 30453.58346,
        ("epiforecasts-EpiNow2", "Cases"): 22896.51608,
        ("EuroCOVIDhub-ensemble", "Deaths"): 50.86249,
        ("EuroCOVIDhub-baseline", "Deaths"): 165.78907,
        ("UMass-MechBayes", "Deaths"): 60.19018,
        ("epiforecasts-EpiNow2", "Deaths"): 74.79013,
    }
    draws = load_covid(shared_data, "sample_continuous", "sample_id")
    assert draws.shape == (887, 40)
    scores = pd.Series(
        empirical_crps(draws, draws.index.get_level_values("observed"), 1), draws.index
    )
    means = scores.groupby(["model", "target_type"]).mean().to_dict()
    assert means == pytest.approx(published, rel=1e-7, abs=5e-6)


def test_seas5_temperature_crps_matches_numpy_values(shared_data, empirical_crps):
    """These data have no published score. The expected values were computed with plain NumPy."""
    forecast = load_variable(shared_data / "seas5_era5/seas5_tas_forecast.nc", "tas")
    analysis = load_variable(shared_data / "seas5_era5/era5_tas_analysis.nc", "tas")
    scores = analysis.copy(data=empirical_crps(forecast, analysis, forecast.get_axis_num("member")))
    assert float(scores.mean()) == pytest.approx(1.1810413, abs=2e-7)
    np.testing.assert_allclose(
        scores.mean(["init", "lat", "lon"]), [1.0516607, 1.3212223, 1.1702411], rtol=0, atol=2e-7
    )


def test_cesm_rank_histograms_match_climpred(shared_data):
    """The expected values are from the documentation of climpred (Brady and Spring 2021)."""
    hindcast, observed, verified = load_cesm(shared_data)

    def compute_histogram(lead):
        members, outcomes = (
            a.sel(lead=lead)[verified.sel(lead=lead)] for a in (hindcast, observed)
        )
        return pr.rank_histogram(pr.Ensemble(members.values, axis=1), outcomes.values).tolist()

    assert compute_histogram(1)[:10] == [12, 3, 2, 1, 1, 3, 1, 2, 6, 5]
    assert compute_histogram(10)[2:] == [1, 0, 0, 3, 0, 2, 6, 6, 34]


@pytest.mark.parametrize("engine", ENGINES)
def test_european_covid_quantile_scores_match_scoringutils(shared_data, engine):
    """The expected `wis`, `wis_parts`, and 50% and 90% coverage are from scoringutils' website."""
    published = {
        ("EuroCOVIDhub-baseline", "Cases"): [
            28483.57465,
            14096.100883,
            10284.972826,
            4102.50094,
            0.3281250,
            0.8203125,
        ],
        ("EuroCOVIDhub-ensemble", "Cases"): [
            17943.82383,
            10043.121943,
            4237.177310,
            3663.52458,
            0.3906250,
            0.8046875,
        ],
        ("UMass-MechBayes", "Deaths"): [
            52.65195,
            8.978601,
            16.800951,
            26.87239,
            0.4609375,
            0.8750000,
        ],
        ("epiforecasts-EpiNow2", "Deaths"): [
            66.64282,
            18.892583,
            15.893314,
            31.85692,
            0.4201681,
            0.9075630,
        ],
    }
    table = load_covid(shared_data, "quantile", "quantile_level")

    def compute_scores(values, y):
        forecast = pr.Quantiles(values, table.columns, axis=1)
        covered = (pr.coverage(forecast, y, level=level) for level in (0.5, 0.9))
        return pr.wis(forecast, y), *pr.wis_parts(forecast, y), *covered

    y = table.index.get_level_values("observed").to_numpy(float)
    result = pd.DataFrame(
        run_on_engine(engine, compute_scores, table.to_numpy(float), y).T, table.index
    )
    means = result.groupby(["model", "target_type"]).mean()
    np.testing.assert_allclose(means.loc[list(published)], list(published.values()), rtol=2e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_european_covid_multivariate_scores_match_scoringutils(shared_data, engine):
    """The expected values are from scoringutils' website. Four countries form one vector."""
    table = load_covid(shared_data, "sample_continuous", "sample_id").query(
        "model == 'EuroCOVIDhub-ensemble' and target_type == 'Cases' and horizon == 2 "
        "and target_end_date == '2021-05-15'"
    )

    def compute_scores(draws, y):
        forecast = pr.Ensemble(draws, axis=2)
        variograms = (pr.variogram_score(forecast, y, p=p) for p in (0.5, 1))
        return pr.energy_score(forecast, y, fair=False), *variograms

    y = table.index.get_level_values("observed").to_numpy(float)
    result = run_on_engine(engine, compute_scores, table.to_numpy()[None], y[None])[:, 0]
    np.testing.assert_allclose(result, [54795.73, 68523.93, 20111809605], rtol=1e-7)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("Flusight-baseline", [772.7608, 1524.474]),
        ("MOBS-GLEAM_FLUH", [811.4625, 1695.037]),
        ("PSI-DICE", [571.0879, 1264.238]),
    ],
)
def test_hubverse_sample_path_scores_match_hubevals(shared_data, launched_plans, model, published):
    """`published` is from the README of hubEvals. Four forecast horizons form one vector."""
    forecasts, outcomes = (
        pd.read_csv(path, dtype={"location": str, "output_type_id": str}).query(
            "output_type == 'sample'"
        )
        for name in ("outputs", "oracle_output")
        for path in shared_data.glob(f"hubexamples/forecast_{name}.csv*")
    )
    table = forecasts[forecasts.model_id == model].merge(
        outcomes[["location", "target_end_date", "oracle_value"]]
    )
    table = table.sort_values(["reference_date", "location", "output_type_id", "horizon"])
    draws, y = (table[name].to_numpy().reshape(4, -1, 4) for name in ("value", "oracle_value"))
    forecast = pr.Ensemble(draws, axis=1)
    with pr.use_engine("numba"):
        result = (
            pr.energy_score(forecast, y[:, 0], fair=False),
            pr.variogram_score(forecast, y[:, 0]),
        )
    assert launched_plans
    np.testing.assert_allclose(np.mean(result, axis=1), published, rtol=4e-7)
