"""What the command prints and writes."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support.small_hub import FORECASTS, TRUTH, season

import properly as pr


@pytest.fixture
def table(write):
    return write("f.csv", season().to_csv(index=False))


def test_the_table_is_aligned_and_notes_go_to_stderr(properly, write):
    files = write("f.csv", FORECASTS), write("y.csv", TRUTH)
    assert properly.run("score", *files, "--by=location", "--levels=0.25") == 0
    assert properly.out.splitlines() == [
        "location  n   wis",
        "--------  -  ----",
        "01        2  2.12",
        "NA        2  3.00",
    ]
    assert "joined on target_end_date, location" in properly.err


@pytest.mark.parametrize("width", [60, 100])
def test_a_wide_table_is_folded_and_loses_nothing(properly, table, monkeypatch, width):
    def panels(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert properly.run("score", table, "--baseline=a") == 0
        return [pd.read_fwf(io.StringIO(p), skiprows=[1]) for p in properly.out.split("\n\n")]

    [whole], folded = panels(500), panels(width)
    assert max(map(len, properly.out.splitlines())) <= width
    assert [*folded[0]][:4] == ["model", "n", "wis", "relative_skill"]
    joined = pd.concat([panel.set_index("model") for panel in folded], axis=1)
    pd.testing.assert_frame_equal(joined, whole.set_index("model"), check_like=True)


def test_a_key_named_like_a_score_is_in_every_fold(properly, write, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    path = write("f.csv", season().rename(columns={"location": "coverage"}).to_csv())
    assert properly.run("score", path, "--by=model,coverage") == 0
    first, second, *_ = (panel.split()[:2] for panel in properly.out.split("\n\n"))
    assert first == second == ["model", "coverage"]


@pytest.mark.parametrize("command", ["score", "compare"])
def test_every_format_holds_the_same_values(properly, table, command):
    expected = properly(command, table)
    assert properly.run(command, table, "--format=csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(properly.out)), expected)
    for name, read in (
        ("r.csv", pd.read_csv),
        ("r.json", pd.read_json),
        ("r.parquet", pd.read_parquet),
    ):
        assert (properly.run(command, table, "-o", name), properly.out) == (0, "")
        pd.testing.assert_frame_equal(read(name), expected, check_dtype=False)


def test_files_that_cannot_be_written_are_refused(properly, table):
    assert "one of the inputs" in properly.refused("score", table, "-o", table)
    assert "must end in .csv" in properly.refused("score", table, "-o", "r.xlsx")
    assert "does not exist" in properly.refused("score", table, "-o", "nowhere/r.csv")


def test_names_stay_text(properly, write):
    names = ["=1+1", "@SUM(A1)", "\x1b[2Jred", "-1", "^.*$"]
    path = write(
        "f.csv", season(models=names).rename(columns={"horizon": "=h"}).to_csv(index=False)
    )
    assert properly("score", path, "--baseline=^.*$").model.tolist() == names
    for command in "score", "compare":
        assert properly.run(command, path, "--by=model,=h") == 0
        assert "\x1b" not in properly.out + properly.err
    properly.run("score", path, "--format=csv")
    found = pd.read_csv(io.StringIO(properly.out)).model.tolist()
    assert found == ["'=1+1", "'@SUM(A1)", r"\x1b[2Jred", "-1", "^.*$"]
    assert "\x1b" not in properly.refused("score", "\x1b[2J.csv")


def test_compare_is_the_function_on_each_dates_scores(properly, table):
    scores = pr.score_table(season(), per_case=True).wis.to_numpy().reshape(3, 14, -1)
    expected = pr.compare(dict(zip("abc", scores, strict=True)), time_axis=0)
    pd.testing.assert_frame_equal(properly("compare", table), pd.DataFrame(expected.pairs))
    assert "the date is reference_date" in properly.err
    pd.testing.assert_frame_equal(
        properly("compare", table, "--models"), pd.DataFrame(expected.models)
    )


def test_compare_by_group_and_with_few_dates(properly, table):
    options = "--where=reference_date<2026-02-01", "--by=horizon", "--baseline=a"
    found = properly("compare", table, *options)
    assert found[["horizon", "model", "dates"]].values.tolist() == [
        [horizon, model, 5] for horizon in (1, 2) for model in "bc"
    ]
    assert found.p_value.isna().all()
    assert np.isfinite(found.difference).all()
    assert "fewer than 12 shared dates" in properly.err
    assert "from 2 to" in properly.refused("compare", table, "--where=model=a")


def run_alone(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "properly", *arguments], text=True, **options)


def test_help_and_bad_usage():
    shown = run_alone("score", "--help", capture_output=True)
    assert (shown.returncode, "examples:" in shown.stdout) == (0, True)
    refused = run_alone("score", "f.csv", "--column", "x", capture_output=True)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)


def test_a_terminal_gets_a_progress_bar(properly, table, monkeypatch):
    monkeypatch.setattr("properly.cli.progress._PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    properly("score", table)
    assert "Scoring" in properly.err


def test_weeks_are_compared_in_the_order_of_time(properly, write):
    def compared(week):
        rows = [f"{k},2026-W{n:{week}},{n * k},0\n" for n in range(1, 15) for k in (1, 2)]
        return properly("compare", write("f.csv", "model,week,q50,y\n" + "".join(rows))).p_value[0]

    assert compared("") == compared("02")


def test_a_result_does_not_overwrite_a_group(properly, write):
    path = write("f.csv", "model,n,q50,y\na,7,2,1\nb,7,3,1\n")
    assert "has the name of a result" in properly.refused("compare", path, "--by=n")


def test_an_infinite_score_is_said_to_spoil_relative_skill(properly, write):
    path = write("f.csv", "model,id,predicted,y\na,1,0,1\nb,1,0.2,1\n")
    assert list(properly("score", path, "--rank-by=log_score").model) == ["b", "a"]
    assert "infinite log_score have no relative skill" in properly.err
