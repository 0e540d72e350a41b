"""Each layout and output type, against scores worked out on paper or by the core."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.small_hub import FORECASTS, HEADER, TRUTH, WIS, season

import properly as pr

quiet = pytest.mark.filterwarnings("ignore::UserWarning")


def test_every_column_of_a_quantile_forecast(properly, write):
    found = properly("score", write("2026-01-10-team-a.csv", FORECASTS), write("y.csv", TRUTH))
    expected = {
        "model": "team-a",
        "n": 4,
        "wis": WIS.mean(),
        "overprediction": 8.5 / 12,
        "underprediction": 13 / 12,
        "dispersion": 1,
        "bias": (0 - 1 + 1 - 0.5) / 4,
        "ae_median": 11.5 / 4,
        "coverage_50": 0.5,
    }
    assert list(found) == list(expected)
    assert found.iloc[0].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    "header",
    ["0.25,0.5,0.75", "q25,q50,q75", "Q0.25,Q0.5,Q0.75", "p25,median,p75", "25%,50%,75%",
     "quantile_0.25,quantile_0.5,quantile_0.75", "q250,q500,q750", "M-lo-50,M-median,M-hi-50"],
)  # fmt: skip
def test_a_column_for_each_quantile(properly, write, header):
    table = f"unique_id,ds,{header},y\na,2026-01-10,2,4.5,8,4.5\na,2026-01-17,2,4.5,8,11\n"
    np.testing.assert_allclose(properly("score", write("f.csv", table), "--per-case").wis, WIS[:2])


@pytest.mark.parametrize("header", ["fc.1,fc.2,fc.3", "member_01,member_02,member_03", "0,1,2"])
def test_a_column_for_each_member(properly, write, header):
    path = write("f.csv", f"day,{header},obs\n1,0,2,7,3\n2,1,,3,0\n")
    np.testing.assert_allclose(properly("score", path, "--per-case").crps, [1 / 3, 1])
    assert "1 of 2 forecasts with missing draws" in properly.err
    assert properly("score", path, "--no-fair").crps[0] == pytest.approx((10 / 9 + 1.5) / 2)


def test_nixtla_models_keep_points_and_intervals_apart(properly, write):
    table = "unique_id,ds,cutoff,y,ETS,ETS-lo-50,ETS-hi-50,Naive\na,2,1,11,4,2,8,9\n"
    found = properly("score", write("cv.csv", table)).set_index(["output_type", "model"])
    assert found.ae_point["point"].to_dict() == {"Naive": 2, "ETS": 7}
    assert found.wis["quantile"].to_dict() == {"ETS": 4.5}


def test_autogluon_and_chronos_frames():
    index = pd.MultiIndex.from_product(
        [[7], pd.date_range("2026-01-10 23:00", periods=2, freq="h")],
        names=["item_id", "timestamp"],
    )
    truth = pd.DataFrame({"target": [4.5, 11], "price": [1.0, 2.0]}, index)
    autogluon = pd.DataFrame({"mean": [3.3, 4.4], "0.25": 2.0, "0.5": 4.5, "0.75": 8.0}, index)
    chronos = autogluon.rename(columns={"mean": "predictions"}).assign(target_name="target")
    for frame in autogluon, chronos.reset_index():
        found = pr.score_table(frame, truth, per_case=True)
        np.testing.assert_allclose(found.wis, WIS[:2])
        assert list(zip(found.item_id, found.timestamp, strict=True)) == list(index)


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (lambda table: table, pd.DataFrame),
        (lambda table: table.convert_dtypes().astype({"model": "category"}), pd.DataFrame),
        (pl.from_pandas, pl.DataFrame),
        (lambda table: pl.from_pandas(table).lazy(), pl.LazyFrame),
        (pa.Table.from_pandas, pa.Table),
    ],
)
def test_frames_come_back_as_they_went_in(convert, kind):
    table = season().astype({"quantile_level": "f4"})
    found = pr.score_table(convert(table))
    assert isinstance(found, kind)
    values, y = (table[name].to_numpy().reshape(3, -1, 5) for name in ("predicted", "observed"))
    expected = pr.wis(pr.Quantiles(values, [0.1, 0.25, 0.5, 0.75, 0.9], axis=2), y[..., 0]).mean(1)
    found = pl.DataFrame(found.collect() if kind is pl.LazyFrame else found)
    assert found["model"].to_list() == ["a", "b", "c"]
    np.testing.assert_allclose(found["wis"], expected, rtol=1e-13)


def test_models_from_a_dict_folders_and_patterns(write):
    parts = {name: part.drop(columns="model") for name, part in season().groupby("model")}
    expected = pr.score_table(season())
    pd.testing.assert_frame_equal(pr.score_table(parts), expected)
    for name, part in parts.items():
        write(f"hive/model_id={name}/part-0.parquet", part.to_parquet())
        write(f"hub/{name}/2026-01-03-{name}.csv", part.to_csv(index=False))
        write(f"hub/{name}/README.md", "Notes")
        write(f"flat[1]/{name}.tsv", part.to_csv(sep="\t"))
    for given in "hive", "hub", "hub/*/*", "flat[1]", ["hub/a", "hub/b", "hive/model_id=c"]:
        np.testing.assert_allclose(pr.score_table(given)["wis"], expected.wis)


def test_columns_can_be_named_and_ignored():
    table = season().rename(columns={"observed": "Sales", "model": "team", "quantile_level": "tau"})
    table["run"] = range(len(table))
    columns = {"observed": "sales", "model": "team", "quantile_level": "tau"}
    found = pr.score_table(table, columns=columns, ignore="run")
    pd.testing.assert_frame_equal(found, pr.score_table(season()))


def test_categories_take_their_order_from_the_hub_or_an_option(properly, write):
    rows = [("mid", 0.3), ("high", 0.2), ("low", 0.5)]
    table = "".join(f"2026-01-10,trend,0,2026-01-10,01,pmf,{name},{p}\n" for name, p in rows)
    files = (
        write("out/m/2026-01-10-m.csv", HEADER + table),
        write("y.csv", "location,value\n01,mid\n"),
    )
    found = properly("score", *files)
    assert "rps" not in found
    assert "--categories" in properly.err
    assert (found.log_score[0], found.brier[0]) == pytest.approx((-np.log(0.3), 0.78))
    assert properly("score", *files, "--categories=low,mid,high").rps[0] == pytest.approx(0.29)
    assert "row 3 has the category 'high'" in properly.refused(
        "score", *files, "--categories=low,mid"
    )
    task = {
        "output_type": {"pmf": {"output_type_id": {"required": ["low", "mid", "high"]}}},
        "target_metadata": [{"target_keys": {"target": "trend"}, "target_type": "ordinal"}],
    }
    write("hub-config/tasks.json", json.dumps({"rounds": [{"model_tasks": [task]}]}))
    assert properly("score", *files).rps[0] == pytest.approx(0.29)


def test_targets_with_and_without_an_order_are_all_ranked(properly, write):
    kinds = {"trend": "ordinal", "strain": "nominal"}
    task = {
        "output_type": {"pmf": {"output_type_id": {"required": ["a", "b"]}}},
        "target_metadata": [
            {"target_keys": {"target": target}, "target_type": kind}
            for target, kind in kinds.items()
        ],
    }
    write("hub-config/tasks.json", json.dumps({"rounds": [{"model_tasks": [task]}]}))
    cases = [f"{target},L{place}" for target in kinds for place in range(4)]
    table = "model,target,location,output_type,output_type_id,value\n" + "".join(
        f"{model},{case},pmf,a,{p}\n{model},{case},pmf,b,{1 - p}\n"
        for model, p in [("good", 0.75), ("poor", 0.25)]
        for case in cases
    )
    truth = "target,location,value\n" + "".join(f"{case},a\n" for case in cases)
    files = write("f.csv", table), write("y.csv", truth)
    found = properly("score", *files, "--scores=main")
    assert found.brier.tolist() == [0.125, 1.125] * 2
    assert "rps" not in found
    assert {*properly("compare", *files).target} == {*kinds}
    assert "brier" not in properly("score", *files, "--scores=main", "--where=target=trend")


@pytest.mark.parametrize(
    "truth",
    [
        "location,value\n01,10\n",
        "location,output_type,output_type_id,oracle_value\n01,cdf,5,0\n01,cdf,10,1\n01,cdf,20,1\n",
    ],
)
def test_cdf_forecasts(properly, write, truth):
    table = "location,output_type,output_type_id,value\n01,cdf,10,0.6\n01,cdf,5,0.1\n01,cdf,20,1\n"
    found = properly("score", write("f.csv", table), write("y.csv", truth))
    assert found.rps[0] == pytest.approx(0.1**2 + 0.4**2)


def test_binary_point_and_nominal_tables(properly, write):
    path = write("f.csv", "day,predicted,observed\n1,0.9,TRUE\n2,0.3,FALSE\n")
    assert properly("score", path).brier[0] == pytest.approx(0.05)
    assert properly("score", path, "--output-type=point").ae_point[0] == pytest.approx(0.2)
    path = write("f.csv", "day,predicted,observed\n1,0.5,1\n2,0.5,3\n")
    assert properly("score", path).se_point[0] == pytest.approx(3.25)
    path = write("f.csv", "day,predicted_label,predicted,observed\n1,rain,0.8,sun\n1,sun,0.2,sun\n")
    assert properly("score", path).log_score[0] == pytest.approx(-np.log(0.2))


def test_the_older_format_splits_its_targets(properly, write):
    table = "forecast_date,target,target_end_date,location,type,quantile,value\n" + "".join(
        f"2026-01-05,{target} inc death,2026-01-10,01,point,NA,5\n"
        for target in ("1 wk ahead", "5 day ahead")
    )
    truth = "date,target,value\n2026-01-10,inc death,9\n2026-01-10,daily inc death,6\n"
    found = properly("score", write("f.csv", table), write("y.csv", truth), "--by=target,horizon")
    assert found.iloc[:, :4].values.tolist() == [
        ["daily inc death", 5, 1, 1],
        ["inc death", 1, 1, 4],
    ]


def test_the_latest_version_of_an_observation_counts(properly, write):
    lines = TRUTH.splitlines()
    truth = [
        f"{lines[0]},as_of",
        *(f"{line},2026-02-01" for line in lines[1:]),
        "2026-01-10,01,99,2026-01-11",
    ]
    found = properly("score", write("f.csv", FORECASTS), write("y.csv", "\n".join(truth)))
    assert found.wis[0] == pytest.approx(WIS.mean())


@quiet
def test_sample_paths_are_matched_by_id_in_any_order():
    table = season(kind="sample", models=["a"])
    draws, y = (table[name].to_numpy().reshape(-1, 2, 6) for name in ("predicted", "observed"))
    forecast = pr.Ensemble(draws[1:], axis=2)
    table = table[6:].astype({"sample_id": str}).sample(frac=1, random_state=0)
    with pytest.warns(pr.LeftOutWarning, match="1 of 42 forecasts: other components"):
        found = pr.score_table(table, joint="horizon")
    assert found.energy_score[0] == pytest.approx(pr.energy_score(forecast, y[1:, :, 0]).mean())
    assert found.variogram_score[0] == pytest.approx(
        pr.variogram_score(forecast, y[1:, :, 0]).mean()
    )
    table["sample_id"] += table.horizon.astype(str)
    with pytest.raises(ValueError, match="sample ids that differ within a path"):
        pr.score_table(table[table.location == "US"], joint="horizon")


@pytest.mark.parametrize("transform", ["log1p", "sqrt"])
def test_transforms_apply_to_both_sides(transform):
    table, change = season(), getattr(np, transform)
    changed = table.assign(predicted=change(table.predicted), observed=change(table.observed))
    pd.testing.assert_frame_equal(
        pr.score_table(table, transform=transform), pr.score_table(changed)
    )
    table.loc[7, "predicted"] = -1
    with pytest.raises(ValueError, match=f"row 7 has the value -1.0, which has no {transform}"):
        pr.score_table(table, transform=transform)


def test_a_series_of_zeros_spoils_no_other_scaled_loss(properly, write):
    path = write("f.csv", "id,t,0.5,y\na,1,-3,-4\na,2,2,4\nb,1,1,0\n")
    found = properly("score", path, "--by=id", "--scaled-loss")
    np.testing.assert_allclose(found.scaled_quantile_loss, [3 / 8, np.nan])
    assert "1 group whose observations are all 0" in properly.err


@pytest.mark.parametrize(
    "header", ["y_q10,y_q50,y_q80", "X0.1,X0.2,X0.3", "pred_10,pred_50,pred_90", "predicted,x1,x2"]
)
def test_not_all_numbered_columns_are_members(properly, write, header):
    assert "members" in properly.refused("score", write("f.csv", f"id,y,{header}\na,3,1,2,5\n"))


def test_a_date_of_issue_is_not_the_date_observed(properly, write):
    forecasts = write("f.csv", "date,target_end_date,q50\n2026-01-03,2026-01-10,1\n")
    observations = write("y.csv", "date,value\n2026-01-03,3\n2026-01-10,8\n")
    assert properly("score", forecasts, observations).wis[0] == 7


def test_one_date_does_not_serve_all_horizons(properly, write):
    rows = "location,reference_date,horizon,q50\na,2026-01-03,1,1\na,2026-01-03,2,1\n"
    observations = write("y.csv", "location,date,value\na,2026-01-10,3\n")
    assert "more than one horizon" in properly.refused("score", write("f.csv", rows), observations)


def test_a_coordinate_is_not_the_observation(properly, write):
    files = write("f.csv", "x,y,q50\n1,50,1\n"), write("y.csv", "x,y,rain\n1,50,3\n")
    assert properly("score", *files).wis[0] == 2
    write("f.csv", "x,q50\n1,1\n")
    assert "--column observed=" in properly.refused("score", *files)
    assert properly("score", *files, "--column=observed=rain").wis[0] == 2


def test_a_named_column_is_used_or_missed(properly, write):
    files = write("f.csv", "id,q50\na,1\n"), write("y.csv", "id,oracle_value,rate\na,3,9\n")
    assert properly("score", *files, "--column=observed=rate").wis[0] == 8
    assert "no table has the column 'rat'" in properly.refused(
        "score", *files, "--column=observed=rat"
    )


def test_durations_match_between_libraries():
    table = pd.DataFrame({"step": pd.to_timedelta([6, 30], "h"), "q50": 1})
    observations = pl.from_pandas(table[["step"]].assign(y=[2, 5]))
    found = pr.score_table(table, observations, by="step")
    assert dict(zip(found.step, found.wis, strict=True)) == {"6h": 1, "1d 6h": 4}


@pytest.mark.parametrize("cell", [[1.0, 2.0], b"\xff"])
@pytest.mark.parametrize("column", ["id", "predicted", "y"])
def test_cells_that_are_neither_text_nor_numbers(column, cell):
    table = pl.DataFrame({"id": ["a"], "predicted": [2], "y": [3]} | {column: [cell]})
    with pytest.raises(ValueError, match=f"the column '{column}' holds"):
        pr.score_table(table)


def test_q5_may_be_the_median(properly, write):
    path = write("f.csv", "id,q025,q5,q975,y\na,1,2,3,2\n")
    assert "does not say their levels" in properly.refused("score", path)
    assert properly("score", write("f.csv", "id,q5,q50,q95,y\na,1,2,3,2\n")).coverage_90[0] == 1


def test_a_category_not_yet_observed_is_left_out(properly, write):
    rows = "id,predicted_label,predicted,observed\na,x,1,NA\nb,x,1,x\n"
    assert properly("score", write("f.csv", rows)).n[0] == 1
    assert "no observation" in properly.err
