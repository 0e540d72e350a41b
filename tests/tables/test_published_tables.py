"""Real submissions through the command, against the scores that their publishers printed."""

import numpy as np
import pandas as pd
import pytest

FLUSIGHT_NAMES = {"interval_coverage_50": "coverage_50", "interval_coverage_95": "coverage_95"}
FLUSIGHT_SCORES = ["wis", "ae_median", "coverage_50", "coverage_95"]
BASELINE, ENSEMBLE = "EuroCOVIDhub-baseline", "EuroCOVIDhub-ensemble"
MECH, EPINOW = "UMass-MechBayes", "epiforecasts-EpiNow2"
COVID_ROWS = [
    *((model, "Cases") for model in (ENSEMBLE, BASELINE, EPINOW)),
    *((model, "Deaths") for model in (ENSEMBLE, BASELINE, MECH, EPINOW)),
]
HUB_MODELS = ["Flusight-baseline", "MOBS-GLEAM_FLUH", "PSI-DICE"]


def assert_printed(found, printed):
    """Assert that values round to the digits that were printed."""
    for value, text in zip(np.ravel(found), printed.split(), strict=True):
        assert abs(value - float(text)) <= 0.50001 * 10 ** -len(text.partition(".")[2]), text


def dashboard(shared_data, name):
    table = pd.read_csv(shared_data / f"flusight/published-scores/2025-26_{name}.csv")
    return table.rename(columns=FLUSIGHT_NAMES | {"model_id": "model"})


@pytest.mark.parametrize("truth", ["oracle-output.csv", "target-hospital-admissions.csv"])
def test_a_week_of_flusight_submissions(properly, shared_data, truth):
    """Figures from the Reich Lab's FluSight dashboard."""
    hub = shared_data / "flusight"
    conditions = ["target=wk inc flu hosp", "horizon>=0", "location!=US"]
    options = [*(f"--where={one}" for one in conditions), "--output-type=quantile", "--by=model"]
    found = properly("score", hub / "model-output", hub / "target-data" / truth, *options)
    published = dashboard(shared_data, "state_by_reference_date")
    published = published[published.reference_date == "2026-01-10"].set_index("model")
    columns = ["n", *FLUSIGHT_SCORES]
    assert len(found) == 7
    np.testing.assert_allclose(found[columns], published.loc[found.model, columns], rtol=1e-12)
    assert "different cases" in properly.err
    assert "23 levels from 0.01 to 0.99 (the hub's)" in properly.err


@pytest.mark.parametrize("score", ["wis", "ae_median"])
@pytest.mark.parametrize(("by", "rows"), [([], 54), (["horizon"], 212), (["reference_date"], 1276)])
def test_the_national_flusight_season(properly, shared_data, score, by, rows):
    """Figures from the Reich Lab's FluSight dashboard."""
    hub, groups = shared_data / "flusight", ["model", *by]
    found = properly(
        "score",
        hub / "us_national_2025-26_all_models.csv.gz",
        hub / "target-data/oracle-output.csv",
        *("--by", ",".join(groups), "--baseline", "FluSight-baseline", "--rank-by", score),
    ).set_index(groups)
    published = dashboard(shared_data, f"national_by_{by[0]}" if by else "national_overall")
    published = published.set_index(groups).loc[found.index]
    assert len(found) == rows
    np.testing.assert_allclose(
        found[[*FLUSIGHT_SCORES, "scaled_relative_skill"]],
        published[[*FLUSIGHT_SCORES, f"{score}_scaled_relative_skill"]],
        rtol=1e-12,
    )
    assert "no observation" in properly.err


def test_the_older_hub_format(properly, shared_data, tmp_path):
    """Figures from the README of hubEvals, whose examples are these forecasts rounded."""
    hub = shared_data / "flusight_legacy"
    for path in hub.glob("data-forecasts/*/*.csv"):
        table = pd.read_csv(path, dtype={"location": str})
        table.assign(value=table.value.round()).to_csv(tmp_path / path.name, index=False)
    options = ["--where=location=25,48", "--levels=0.05,0.1,0.25,0.5,0.75,0.9,0.95"]
    options += ["--output-type=quantile", "--coverage=0.8,0.9", "--by=model,target"]
    found = properly("score", tmp_path, hub / "data-truth", *options).set_index("model")
    assert set(found.target) == {"inc flu hosp"}
    assert_printed(
        found.loc[HUB_MODELS[::2], ["wis", "ae_median", "coverage_80", "coverage_90"]],
        "329.4545 401.875 0.0000 0.1250   227.9527 277.000 0.5000 0.5000",
    )
    unrounded = properly("score", hub / "data-forecasts", hub / "data-truth", *options)
    assert_printed(unrounded.wis[0], "227.9317")


def test_scoringutils_quantiles(properly, shared_data):
    """Figures from the website of scoringutils (Bosse and others 2022)."""
    path = shared_data / "scoringutils/example_quantile.csv.gz"
    found = properly("score", path).set_index(["model", "target_type"]).loc[COVID_ROWS]
    assert found.n.sum() == 887
    assert_printed(
        found.drop(columns=["n", "coverage_95"]),
        """
        17943.82383 10043.121943 4237.177310 3663.52458 -0.05640625 24101.07031 0.3906250 0.8046875
        0.8156514
        28483.57465 14096.100883 10284.972826 4102.50094 0.09796875 38473.60156 0.3281250 0.8203125
        1.2947445
        20831.55662 11906.823030 3260.355639 5664.37795 -0.07890625 27923.81250 0.4687500 0.7890625
        0.9469157
        41.42249 7.138247 4.103261 30.18099 0.07265625 53.13281 0.8750000 1.0000000 0.5966310
        159.40387 65.899117 2.098505 91.40625 0.33906250 233.25781 0.6640625 1.0000000 2.2958723
        52.65195 8.978601 16.800951 26.87239 -0.02234375 78.47656 0.4609375 0.8750000 0.7475873
        66.64282 18.892583 15.893314 31.85692 -0.00512605 104.74790 0.4201681 0.9075630 0.9765276
        """,
    )
    pooled = properly("score", path, "--pool-targets").set_index("model").relative_skill
    assert_printed(
        pooled[[BASELINE, ENSEMBLE, MECH, EPINOW]], "1.6032604 0.8074916 0.7475873 1.0332277"
    )


@pytest.mark.parametrize(
    ("model", "against", "ratio", "p_value"),
    [
        (BASELINE, ENSEMBLE, 1.5925819, 2.608666e-32),
        (BASELINE, MECH, 3.0275019, 2.627464e-20),
        (BASELINE, EPINOW, 1.3703452, 9.164893e-18),
        (ENSEMBLE, MECH, 0.7867229, 1.244731e-04),
        (ENSEMBLE, EPINOW, 0.8606607, 1.881520e-02),
        (MECH, EPINOW, 0.7439673, 7.253878e-03),
    ],
)
def test_scoringutils_pairs(properly, shared_data, model, against, ratio, p_value):
    """Figures from the website of scoringutils."""
    path = shared_data / "scoringutils/example_quantile.csv.gz"
    found = properly("compare", path, "--pool-targets", "--independent", "--baseline", against)
    pair = found.set_index("model").loc[model]
    assert (1 - pair.skill, pair.p_wilcoxon) == pytest.approx((ratio, p_value), rel=5e-7, abs=0)


def test_scoringutils_samples(properly, shared_data):
    """Figures from the website of scoringutils."""
    path = shared_data / "scoringutils/example_sample_continuous.csv.gz"
    found = properly("score", path, "--no-fair").set_index(["model", "target_type"])
    assert_printed(
        found.loc[COVID_ROWS, ["crps", "overprediction", "underprediction", "dispersion", "bias"]],
        """
        19703.05522 10552.97603 4861.015121 4289.06407 -0.04648437
        30453.58346 13346.03509 11727.330575 5380.21780 0.03671875
        22896.51608 13462.90822 3346.583024 6087.02483 -0.03867188
        50.86249 10.66088 5.395380 34.80623 0.06601562
        165.78907 57.64179 1.742401 106.40489 0.31875000
        60.19018 11.20505 19.281946 29.70318 -0.02695313
        74.79013 19.58555 13.849095 41.35549 -0.01008403
        """,
    )
    assert "empirical estimator" in properly.err
    assert_printed(
        found.loc[[COVID_ROWS[0], *COVID_ROWS[3:]], ["dawid_sebastiani", "log_score"]],
        """
        22.89997 15.633420   9.90995 5.862203   12.99360 6.977391   10.08582 5.941622
        10.20807 6.024092
        """,
    )
    assert_printed(found.dawid_sebastiani[EPINOW, "Cases"], "40.87716")
    # The published value is infinite only because a density underflowed.
    assert np.isfinite(found.log_score[EPINOW, "Cases"])
    assert found.loc[(BASELINE, "Cases"), ["dawid_sebastiani", "log_score"]].isna().all()
    assert "draws are mostly equal" in properly.err


def test_scoringutils_vectors(properly, shared_data):
    """Figures from the website of scoringutils."""
    conditions = [
        f"model={ENSEMBLE}",
        "target_type=Cases",
        "target_end_date=2021-05-15",
        "horizon=2",
    ]
    options = [*(f"--where={one}" for one in conditions), "--joint=location", "--no-fair"]
    samples = shared_data / "scoringutils/example_sample_continuous.csv.gz"
    found = properly("score", samples, *options)
    assert_printed(found[["energy_score", "variogram_score"]], "54795.73 68523.93")
    found = properly("score", samples, *options, "--variogram-p=1")
    assert_printed(found.variogram_score, "20111809605")
    found = properly("score", shared_data / "scoringutils/example_point.csv", *options)
    assert_printed(found.variogram_score, "51406.03")


def test_hubverse_examples(properly, shared_data):
    """Figures from the README of hubEvals."""
    files = [
        shared_data / "hubexamples" / name
        for name in ("forecast_outputs.csv", "forecast_oracle_output.csv.gz")
    ]
    found = properly("score", *files, "--no-fair", "--coverage=0.8,0.9")
    assert set(found.output_type) == {"quantile", "sample", "pmf", "cdf", "mean", "median"}
    found = found.set_index(["output_type", "model"])
    assert_printed(
        found.loc["quantile"].loc[
            HUB_MODELS, ["wis", "coverage_80", "coverage_90", "relative_skill"]
        ],
        """
        329.4545 0.0000 0.1250 1.1473659
        315.2393 0.5000 0.5625 1.0978597
        227.9527 0.5000 0.5000 0.7938733
        """,
    )
    assert_printed(found.loc["median"].ae_median[HUB_MODELS], "401.875 416.375 277.000")
    assert_printed(found.loc["sample"].crps[HUB_MODELS], "351.5887 347.1502 247.3640")

    found = properly("score", *files, "--no-fair", "--joint=horizon").set_index("model")
    assert_printed(
        found.loc[HUB_MODELS, ["energy_score", "variogram_score"]],
        "772.7608 1524.474   811.4625 1695.037   571.0879 1264.238",
    )

    options = [
        "--output-type=pmf",
        "--categories=low,moderate,high,very high",
        "--by=model,horizon",
    ]
    found = properly("score", *files, *options, "--where=location=25")
    found = found.query("model == 'Flusight-baseline'")
    assert_printed(found.log_score[:3], "0.0210761 6.6965238 17.7331320")
    assert found.log_score.iloc[3] == "Infinity"
    assert_printed(found.rps, "0.0008531 0.5029240 1.0057356 1.8665127")
