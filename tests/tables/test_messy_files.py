"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import gzip
import lzma
import re

import numpy as np
import pytest
from support.small_hub import FORECASTS, HEADER, TRUTH, WIS


def in_header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def dates_as(pattern):
    return lambda text: re.sub(r"(\d{4})-(\d\d)-(\d\d)", pattern, text)


HARMLESS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", ", "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "byte-order mark": lambda text: "\ufeff" + text,
    "Windows lines": lambda text: text.replace("\n", "\r\n"),
    "old Mac lines": lambda text: text.replace("\n", "\r"),
    "header case": in_header(lambda header: header.title().replace("_", " ")),
    "title": lambda text: "Forecasts, week 2\n\n" + text,
    "padded title": lambda text: (
        "Forecasts" + "," * text.partition("\n")[0].count(",") + "\n" + text
    ),
    "comments": lambda text: "# made on 10 January, by a script\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "blank rows": lambda text: text.replace("\n", "\n\n"),
    "empty rows": lambda text: text.replace("\n", "\n,,\n", 2),
    "footnote": lambda text: text + "\nSource: our hub\n",
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "row numbers": lambda text: "".join(
        f"{n or ''},{s}" for n, s in enumerate(text.splitlines(True))
    ),
    "month first": dates_as(r"\2/\3/\1"),
    "day first": dates_as(r"\3/\2/\1"),
    "dotted dates": dates_as(r"\3.\2.\1"),
    "compact dates": dates_as(r"\1\2\3"),
    "month names": dates_as(r"\3-Jan-26"),
    "midnights": dates_as(r"\1-\2-\3T00:00:00Z"),
    "float horizons": lambda text: re.sub(r"flu,(\d)", r"flu,\1.0", text),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.slow
def test_harmless_changes(properly, write, change):
    clean = properly("score", write("f.csv", FORECASTS), write("y.csv", TRUTH), "--per-case")
    np.testing.assert_allclose(clean.wis, WIS)
    assert clean.location.tolist() == ["01", "NA"] * 2
    notes, changed = properly.err, HARMLESS[change]
    for forecasts, truth in (changed(FORECASTS), TRUTH), (FORECASTS, changed(TRUTH)):
        found = properly("score", write("f.csv", forecasts), write("y.csv", truth), "--per-case")
        assert found.equals(clean)
        assert properly.err == notes


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compression(properly, write, suffix, module):
    data, truth = module.compress(FORECASTS.encode()), write("y.csv", TRUTH)
    assert properly("score", write(f"f.csv.{suffix}", data), truth).wis[0] == pytest.approx(
        WIS.mean()
    )
    assert f"f.csv.{suffix}" in properly.refused(
        "score", write(f"f.csv.{suffix}", data[:-20]), truth
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"1,234.5"', '"2,000"'], [1234.5, 2000]),
        (['"1.234,5"', "2.000"], [1234.5, 2000]),
        (["1 234", "\u22122"], [1234, 2]),
        (["1.234", "1e3"], [1.234, 1000]),
    ],
)
def test_grouped_digits(properly, write, cells, expected):
    table = "t,0.5,y\n" + "".join(f"{t},0,{cell}\n" for t, cell in enumerate(cells))
    assert properly("score", write("f.csv", table), "--per-case").ae_median.tolist() == expected


FIRST = FORECASTS.splitlines(True)[1]
BAD_FORECASTS = {
    "f.csv row 3 has 'high' in the number column 'value'": FORECASTS.replace("4.5", "high", 1),
    "f.csv row 5 has 'x'": "Title\n\n" + FORECASTS.replace("4.5", "x", 1),
    "f.csv row 4 has 'y'": FORECASTS.replace("\n", "\n\n", 1).replace("4.5", "y", 1),
    "f.csv row 3 has '4,500'": FORECASTS.replace("4.5", '"4,500"'),
    "f.csv row 2 and f.csv row 14 are duplicates": FORECASTS + FIRST,
    "f.csv row 2 and f.csv row 3 are duplicates": FORECASTS.replace("0.5", "0.250", 1),
    "f.csv row 3 has the quantile level '50'": FORECASTS.replace("0.5", "50"),
    "f.csv row 2 has the output type 'quantiles'": FORECASTS.replace("quantile", "quantiles"),
    "f.csv row 3 has 9 cells": FORECASTS.replace("4.5", "4,5"),
    "has a quote that is not closed": FORECASTS.replace("4.5", '"4.5', 1),
    "'01/10/2026', which could be 2026-10-01 or 2026-01-10": HEADER
    + HARMLESS["month first"](FIRST),
    "row 2 has reference_date '46032', which is not a date": FORECASTS.replace(
        "2026-01-10", "46032"
    ),
    "row 2 has the location '1', but y.csv writes it '01'": FORECASTS.replace(",01,", ",1,"),
    "more than one target ('flu', 'rsv')": FORECASTS + FIRST.replace("flu", "rsv"),
    "no forecast can be scored": FORECASTS.replace("2026", "2027"),
    "two columns named 'value'": FORECASTS.replace("horizon", "Value"),
    "which hold no forecast": FORECASTS.replace("output_type_id", "tau"),
    "holds no forecasts": HEADER,
    "has no header": "",
    "is not UTF-8": FORECASTS.encode("utf-16"),
    "f.csv is not UTF-8": (FORECASTS * 200 + FIRST.replace("flu", "grippé")).encode("latin-1"),
}
BAD_TRUTHS = {
    "y.csv row 3 has 'many' in the number column 'value'": TRUTH.replace("11", "many"),
    "y.csv row 2 and y.csv row 6 are duplicate rows": TRUTH + "2026-01-10,01,4.5\n",
    "y.csv row 2 and y.csv row 6 give different observations": TRUTH + "2026-01-10,01,5\n",
    "they differ in 'age'": "date,location,age,value\n2026-01-10,01,0,1\n2026-01-10,01,65,2\n",
    "more than one location": "date,value\n2026-01-10,1\n",
    "more than one horizon": "reference_date,location,value\n2026-01-10,01,1\n",
    "more than one target_end_date": "location,value\n01,1\n",
    "shares no column": "week,value\n1,1\n",
    "--column observed=NAME": "date,location,cases,deaths\n2026-01-10,01,1,2\n",
}


@pytest.mark.parametrize("message", [*BAD_FORECASTS, *BAD_TRUTHS])
def test_errors_name_the_cause(properly, write, message):
    forecasts = write("f.csv", BAD_FORECASTS.get(message, FORECASTS))
    truth = write("y.csv", BAD_TRUTHS.get(message, TRUTH))
    assert message in properly.refused("score", forecasts, truth)


def test_the_order_of_day_and_month_can_be_given(properly, write):
    path = write("f.csv", "date,0.5,y\n1/2/26,0,1\n")
    for order, date in ("day-first", "2026-02-01"), ("month-first", "2026-01-02"):
        assert properly("score", path, "--per-case", "--date-order", order).date[0] == date


def test_faults_between_files(properly, write):
    truth, _ = write("y.csv", TRUTH), write("hub/2026-01-10-m.csv", FORECASTS)
    write("hub/2026-01-11-m.csv", HEADER + FIRST)
    assert "10-m.csv row 2 and hub/2026-01-11-m.csv row 2" in properly.refused(
        "score", "hub", truth
    )
    write("hub/2026-01-11-m.csv", FORECASTS.replace("location", "loc"))
    assert "differ in the columns 'loc', 'location'" in properly.refused("score", "hub", truth)
    assert "cannot be read" in properly.refused("score", write("f.parquet", FORECASTS), truth)
    assert "matches nowhere" in properly.refused("score", "nowhere", truth)


def test_one_forecast_cannot_have_two_observations(properly, write):
    path = write("f.csv", "t,quantile_level,predicted,observed\n1,0.1,0,5\n1,0.9,1,6\n")
    assert "row 2 and f.csv row 3 give different observations" in properly.refused("score", path)


def test_accents_match_however_they_are_encoded(properly, write):
    files = (
        write("f.csv", FORECASTS.replace("NA", "\xe9")),
        write("y.csv", TRUTH.replace("NA", "e\u0301")),
    )
    assert properly("score", *files).n[0] == 4


def test_a_row_of_totals_is_no_case(properly, write):
    path = write("f.csv", "id,day,q10,q90,y\ntotal,1,0,2,1\nb,1,0,2,1\nTotal,,0,4,2\n")
    assert "f.csv row 4 is a row of totals" in properly.refused("score", path)


def test_rows_that_are_filtered_out_may_hold_text(properly, write):
    forecasts = write("f.csv", FORECASTS + "2026-01-10,peak week,,,01,median,NA,2026-02-07\n")
    found = properly("score", forecasts, write("y.csv", TRUTH), "--where=target=flu")
    assert found.wis[0] == pytest.approx(WIS.mean())


def test_observations_that_are_all_blank(properly, write):
    forecasts = write("f.csv", "id,q50\na,1\n")
    assert "no observations" in properly.refused("score", forecasts, write("y.csv", "id,y\n,\n"))


def test_a_whole_hub_is_not_a_table(properly, write):
    write("hub/hub-config/tasks.json", "{}")
    write("hub/model-output/a.csv", "id,q50\na,1\n")
    assert "is a whole hub" in properly.refused("score", "hub")


def test_stations_do_not_share_their_countrys_observation(properly, write):
    truth = write("y.csv", "country,value\nDE,1\nFR,2\n")
    assert (
        properly("score", write("f.csv", "country,station,q50\nDE,a,1\nFR,b,1\n"), truth).n[0] == 2
    )
    forecasts = write("f.csv", "country,station,q50\nDE,a,1\nDE,b,1\n")
    assert "more than one station" in properly.refused("score", forecasts, truth)


def test_a_coordinate_is_no_observation(properly, write):
    forecasts = write("f.csv", "x,y,q50\n0,5,1\n0,6,1\n")
    assert "no column of observations" in properly.refused("score", forecasts)
    truth = write("y.csv", "x,y,rain\n0,5,1\n0,6,3\n")
    assert properly("score", forecasts, truth, "--coverage=0.8").ae_median[0] == 1
    assert "lack the intervals for the coverage of 0.8" in properly.err
