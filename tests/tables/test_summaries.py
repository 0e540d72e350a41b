"""What is averaged together, what is left out, and how models are ranked."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.small_hub import FORECASTS, TRUTH, WIS, season

import properly as pr
from properly.tables import grouping, job, relative, sources, spill

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_what_is_left_out_is_counted(properly, write):
    lines = FORECASTS.splitlines(True)
    lines[4], lines[7] = "", lines[7].replace(",2\n", ",5\n")
    truth = write("y.csv", TRUTH.replace("NA,5", "NA,NA"))
    found = properly("score", write("f.csv", "".join(lines)), truth, "--per-case")
    np.testing.assert_allclose(found.wis, [WIS[0], WIS[2] + 1.5])
    assert "1 of 4 forecasts: no observation. The first is at f.csv row 10" in properly.err
    assert "1 of 4 forecasts: some of the levels" in properly.err
    assert "1 of 4 forecasts whose quantiles or CDF values cross" in properly.err
    with pytest.warns(pr.LeftOutWarning, match="no observation"):
        pr.score_table("f.csv", truth)


def test_models_are_compared_on_one_set_of_levels():
    table = season()
    inner = table.quantile_level.between(0.2, 0.8)
    expected = pr.score_table(table[inner])
    pd.testing.assert_frame_equal(pr.score_table(table[inner | (table.model == "a")]), expected)
    fewer = table[inner | (table.model != "a")]
    with pytest.warns(pr.LeftOutWarning, match="Nothing is left of 'a'"):
        assert pr.score_table(fewer).model.tolist() == ["b", "c"]
    pd.testing.assert_frame_equal(pr.score_table(fewer, levels=[0.75, 0.5, 0.25]), expected)


def test_targets_are_pooled_only_on_request():
    table = pd.concat([season(seed=n).assign(target=name) for n, name in enumerate("xy")])
    apart, pooled = pr.score_table(table), pr.score_table(table, pool_targets=True)
    assert apart.target.tolist() == [*"xxxyyy"]
    np.testing.assert_allclose(pooled.wis, apart.groupby("model").wis.mean())


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([[], ["horizon"], ["location", "reference_date"]]))
@pytest.mark.slow
def test_relative_skill_is_its_definition(seed, others):
    table = season(dates=3, models=[*"abcd"])
    table = table[np.repeat(np.random.default_rng(seed).random(len(table) // 5) < 0.6, 5)]
    found = pr.score_table(table, by=["model", *others]).set_index(["model", *others])
    cases = pr.score_table(table, per_case=True)
    wide = cases.pivot(
        index=["reference_date", "location", "horizon"], columns="model", values="wis"
    )
    for key, group in wide.groupby(others) if others else [((), wide)]:
        group = group.dropna(axis=1, how="all")
        for model in group:
            pairs = [group[[model, rival]].dropna().to_numpy() for rival in group]
            ratios = [pair[:, 0].sum() / pair[:, 1].sum() for pair in pairs if len(pair)]
            alone = len(ratios) == 1 < group.shape[1]
            expected = np.nan if alone else np.exp(np.log(ratios).mean())
            skill = found.relative_skill[(model, *key) if key else model]
            assert skill == pytest.approx(expected, nan_ok=True)


def test_a_model_cannot_win_by_skipping_hard_cases():
    table = season(models=["steady", "choosy"])
    table.loc[table.location == "US", ["predicted", "observed"]] *= 100
    with pytest.warns(UserWarning, match="ranked by relative skill"):
        found = pr.score_table(
            table.query("model == 'steady' or location != 'US'"), baseline="choosy"
        )
    assert found.model.tolist() == ["steady", "choosy"]
    assert found.wis[0] > found.wis[1]
    assert found.scaled_relative_skill[0] < found.scaled_relative_skill[1] == 1


@pytest.mark.parametrize(
    ("condition", "query"),
    [
        ("horizon > 1", "horizon > 1"),
        ("Location=01,US", "location != '02'"),
        ("location!='US'", "location != 'US'"),
        ("reference_date<=17 Jan 2026", "reference_date <= '2026-01-17'"),
        ("model_id==b", "model == 'b'"),
    ],
)
def test_conditions(condition, query):
    expected = pr.score_table(season().query(query))
    pd.testing.assert_frame_equal(pr.score_table(season(), where=condition), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "horizon"}, "put quotes around it"),
        ({"where": "lead=1"}, "cannot filter on 'lead'"),
        ({"where": "location!=us"}, "as the table does: 'US'"),
        ({"where": "location>1"}, "cannot be applied to the location 'US'"),
        ({"where": "model=x' OR '1'='1"}, "met the values 'a', 'b', 'c'"),
        ({"by": "^.*$"}, "cannot group by"),
        ({"baseline": "d"}, "not among the models 'a', 'b', 'c'"),
        ({"rank_by": "bias"}, "cannot rank by 'bias'"),
        ({"scores": "wsi"}, "must be among wis, crps"),
        ({"output_type": "quantiles"}, "must be one of"),
        ({"coverage": [90]}, "divide percentages by 100"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pr.score_table(season(), **options)


@pytest.mark.parametrize(("kind", "main"), [("quantile", "wis"), ("sample", "crps")])
def test_chosen_scores_come_with_the_main_one(properly, write, monkeypatch, kind, main):
    table = season(kind=kind)
    whole = pr.score_table(table)
    for score in "dispersion", "bias", "ae_median", "coverage", *["log_score"] * (kind == "sample"):
        wanted = whole.filter(regex=f"^(model|n|{main}|{score}.*|relative_skill)$")
        pd.testing.assert_frame_equal(pr.score_table(table, scores=score), wanted)
    for unwanted in "wis_parts", "crps_parts", "bias", "coverage", "quantile_score", "log_score":
        monkeypatch.setattr(pr, unwanted, None)
    found = properly("score", write("f.csv", table.to_csv()), f"--scores={main},rps")
    pd.testing.assert_frame_equal(found, whole[["model", "n", main, "relative_skill"]])
    assert "have no 'rps'" in properly.err


def test_the_score_to_rank_by_is_among_those_found(properly, write):
    path = write("f.csv", season().to_csv())
    whole = pr.score_table(season(), rank_by="ae_median")
    wanted = whole[["model", "n", "wis", "ae_median", "relative_skill"]]
    found = pr.score_table(season(), scores="main", rank_by="ae_median")
    pd.testing.assert_frame_equal(found, wanted)
    found = properly("score", path, "--scores=main", "--rank-by=ae_median")
    pd.testing.assert_frame_equal(found, wanted)


@given(
    st.lists(st.integers(0, 40) | st.integers(2**64 - 40, 2**64 - 1) | st.integers(0, 2**64 - 1))
)
def test_the_quick_order_is_the_stable_one(labels):
    order = grouping.stable_order(np.array(labels, np.uint64))
    assert order.tolist() == sorted(range(len(labels)), key=labels.__getitem__)


@pytest.mark.parametrize("column", ["location", "sample_id"])
def test_a_column_of_lists_is_refused(column):
    table = pl.from_pandas(season(kind="sample")).with_columns(pl.concat_list(column))
    with pytest.raises(ValueError, match="holds List"):
        pr.score_table(table)


def test_rows_that_share_a_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(pl.DataFrame, "hash_rows", lambda _: pl.Series([0] * 5, dtype=pl.UInt64))
    rows = pl.DataFrame({"key": ["a", None, "b", "a", None]})
    assert grouping.first_alike(rows).tolist() == [0, 1, 2, 0, 1]


@pytest.fixture
def passes(monkeypatch):
    """Makes batches tiny, so that small tables take the paths of huge ones, and counts passes."""

    def shrink():
        seen, run = [], job._Job._pass
        monkeypatch.setattr(sources, "CHUNK_BYTES", 3000)
        monkeypatch.setattr(spill, "HELD_BYTES", 9000)
        monkeypatch.setattr(job, "_BATCHES_A_PART", 4)
        monkeypatch.setattr(relative, "_AT_ONCE", 20)
        monkeypatch.setattr(job._Job, "_pass", lambda *a, **k: seen.append(1) or run(*a, **k))
        return seen

    return shrink


@pytest.mark.parametrize(
    ("kind", "options"),
    [("quantile", {"by": "model,horizon"}), ("sample", {}), ("sample", {"joint": "horizon"})],
)
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("files", [1, 42])
@pytest.mark.slow
def test_batches_do_not_change_the_result(write, passes, kind, options, shuffled, files):
    table = season(kind=kind)
    expected, seen = pr.score_table(pl.from_pandas(table), **options), passes()
    table = table.sample(frac=1, random_state=0) if shuffled else table
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        write(f"hub/{number:02}.csv", table.iloc[rows].to_csv(index=False))
    pd.testing.assert_frame_equal(
        pr.score_table("hub", **options).to_pandas(), expected.to_pandas()
    )
    if "joint" not in options:
        assert len(seen) == 1 + (shuffled and files > 1)


@pytest.mark.slow
def test_the_commonest_levels_need_not_come_first(write, passes):
    table = season().query("model != 'a' or 0.2 < quantile_level < 0.8")
    expected, seen = pr.score_table(table), passes()
    pd.testing.assert_frame_equal(
        pr.score_table(write("f.csv", table.to_csv())).to_pandas(), expected
    )
    assert len(seen) == 2


@pytest.mark.slow
def test_text_late_in_a_large_file_is_read_or_named(write, passes):
    table = season().astype({"predicted": object})
    table.loc[table.index[-2], "predicted"] = None
    expected, _ = pr.score_table(write("f.csv", table.to_csv())), passes()
    table.loc[table.index[-2], "predicted"] = "#N/A"
    found = pr.score_table(write("f.csv", table.to_csv()))
    pd.testing.assert_frame_equal(found.to_pandas(), expected.to_pandas())
    table.loc[table.index[-2], "predicted"] = "many"
    with pytest.raises(ValueError, match=f"row {len(table)} has 'many'"):
        pr.score_table(write("f.csv", table.to_csv()))


@pytest.mark.parametrize("gap", [5, 200_000])
def test_a_gap_in_a_large_file_moves_no_row(tmp_path, monkeypatch, gap):
    """The file must span several of the blocks that Polars parses side by side."""
    monkeypatch.setattr(sources, "CHUNK_BYTES", 1 << 20)
    numbers = pl.int_range(1_000_000, eager=True).cast(pl.String)
    table = pl.DataFrame({"case": numbers, "value": numbers.clone().scatter(gap, "NA")})
    table.write_csv(tmp_path / "f.csv")
    [source] = sources.sources_of(tmp_path / "f.csv", "forecasts")
    assert pl.concat(rows["C0"] for _, rows in source.chunks({1: None})).equals(numbers)


def test_duplicates_are_found_across_batches(write, passes):
    table, _ = season(), passes()
    path = write("f.csv", pd.concat([table, table[3:4]]).to_csv(index=False))
    with pytest.raises(ValueError, match=r"f\.csv row 5 and f\.csv row 1262 are duplicates"):
        pr.score_table(path)
