"""Whatever our parsers are given, they return a result or a clear error, and soon."""

import bz2
import datetime
import dis
import gzip
import io
import lzma
import operator
import os

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.small_hub import FORECASTS, TRUTH, WIS

import properly as pr
from properly.forecasts.levels import find_level, read_levels
from properly.tables import dates
from properly.tables.filters import Filter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 300))
NUMBERS = [
    "0",
    "1",
    "5",
    "05",
    "10",
    "12",
    "31",
    "50",
    "90",
    "100",
    "025",
    "2026",
    "9" * 30,
    "\u0663",
]
MARKS = [*"-./,:_ %+\"'\n\0{}^$*\\\u00b2\u0130\udcff", "e", "nan", "inf", "NA"]
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def spelt_from(*words, most=6):
    pieces = st.sampled_from(NUMBERS) | st.sampled_from(MARKS) | st.sampled_from(words)
    return st.lists(pieces | st.text(max_size=2), max_size=most).map("".join)


def result_of(call, *arguments, **options):
    """Return the result, or None for an error that we worded."""
    try:
        return call(*arguments, **options)
    except ValueError as error:
        trace = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        code, at = trace.tb_frame.f_code, trace.tb_lasti
        is_ours = trace.tb_frame.f_globals["__name__"].startswith("properly.")
        if not (is_ours and dis.opname[code.co_code[at]] == "RAISE_VARARGS"):
            raise
    return None


KEYS = pl.DataFrame(
    {
        "horizon": ["-1", "0", "10", None],
        "date": ["2026-01-05", "2026-01-10 06:00:00", "2026-12-31", None],
        "issued": ["2026-01-05", "2026-01-10", "2026-10-01", "2026-11-01"],
        "week": ["2026-W2", "2026-W9", "2026-W10", "2026-W11"],
        "height": ["2", "10.5", "NaN", "-inf"],
        "location": ["01", "NA", "US", "a,b"],
    }
)


def kept(condition):
    one = Filter(condition, KEYS.columns)
    rows = one.apply(KEYS.with_row_index())
    one.unused(), one.summary()
    return rows["index"].to_list()


@settings(max_examples=4 * EXAMPLES)
@given(
    st.sampled_from(KEYS.columns) | spelt_from("horizon", "=", most=2),
    st.sampled_from([*ORDERS, "=", "==", "!=", "=>", "<>", ""]),
    spelt_from("US", "W", "2026-", "2026-01-", "T", "march"),
)
@pytest.mark.slow
def test_any_condition(column, symbol, value):
    if (found := result_of(kept, column + symbol + value)) is not None and symbol == "=":
        others = result_of(kept, f"{column}!={value}")
        assert "=" in column + value or sorted(found + others) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("week>=2026-W9", [1, 2, 3]),
        ("week<2026-W10", [0, 1]),
        ("issued>=2026-1-10", [1, 2, 3]),
        ("issued=2026/1/5", [0]),
        ("date>=2026-2", [2]),
        ("date<2026-02-30", [0, 1]),
        ("height>5", [1]),
        ("height<nan", None),
        ("date<2026-31-01", None),
        ("issued>01/02/2026", None),
    ],
)
def test_conditions_go_by_value_and_not_by_spelling(condition, expected):
    assert result_of(kept, condition) == expected


@settings(max_examples=4 * EXAMPLES)
@given(
    st.sampled_from(["", "2026-01-10", "0001-01-01 ", "31/12/9999 23:", "5 March "]),
    spelt_from("T", "Z", "PM", "UTC", "jan", "Sept", "0:00", "+23:59", most=8),
)
@pytest.mark.slow
def test_any_date(start, rest):
    for iso in dates.readings(start + rest).values():
        assert dates.readings(iso) == {None: iso}


@given(
    st.datetimes(datetime.datetime(1969, 1, 1), datetime.datetime(2068, 12, 31)),
    st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%A, %B %d, %Y"]),
    st.sampled_from(["", "T%H:%M:%S", " %I:%M %p", " %H:%M:%S.%f"]),
)
def test_a_date_reads_as_it_was_written(moment, day, clock):
    written = moment.strftime(day + clock)
    meant = str(datetime.datetime.strptime(written, day + clock)).removesuffix(" 00:00:00")
    order = {"%d/": "day-first", "%m/": "month-first"}.get(day[:3])
    found = dates.readings(written)
    assert found.get(None, found.get(order)) == meant


@settings(max_examples=EXAMPLES)
@given(
    st.recursive(
        st.floats() | st.floats(0, 1) | st.integers() | st.none() | spelt_from("0.", most=3),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just(0.5), inner),
        max_leaves=5,
    )
)
def test_any_levels(levels):
    if found := result_of(read_levels, levels):
        assert all(0 <= level <= 1 for level in found)
        assert [find_level(level, found) for level in found] == [*range(len(levels))]


@pytest.mark.parametrize("order", [np.sort, np.flip, np.random.default_rng(0).permutation])
def test_a_level_is_found_among_many(order):
    levels = read_levels(order(np.arange(2001) / 2000))
    for at in 0, 1, 1000, 2000:
        assert find_level(levels[at] + 5e-8, levels) == find_level(levels[at] - 5e-8, levels) == at
    assert find_level(1e-4, levels) is find_level(2, levels) is None


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["", "q", "p", "quantile_", "member_", "0.", "a-lo-", "a-hi-", "a-ql0."]),
    st.lists(st.sampled_from(NUMBERS) | spelt_from("median", most=2), min_size=1, max_size=4),
    st.lists(spelt_from("q", "y", "model", "value", "a-median", "wis", most=2), max_size=2),
)
@pytest.mark.slow
def test_any_header(prefix, endings, others):
    names = [prefix + ending for ending in endings] + others
    table = {name.encode(errors="replace").decode(): [3.0] for name in names} | {"observed": [1.0]}
    if (found := result_of(pr.score_table, pl.DataFrame(table))) is not None:
        # Every quantile, member or point is 2 above the observation.
        assert (found["n"] == 1).all()
        assert "crps" not in found or found["crps"][0] == pytest.approx(2)


def as_parquet(data):
    pl.read_csv(data, infer_schema=False).write_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("f.csv", bytes),
        ("f.csv.gz", lambda data: gzip.compress(data, mtime=0)),
        ("f.csv.bz2", bz2.compress),
        ("f.csv.xz", lzma.compress),
        ("f.parquet", as_parquet),
    ],
)
@pytest.mark.slow
def test_any_damage_to_a_file(write, name, encode):
    rng, truth = np.random.default_rng(0), write("y.csv", TRUTH)
    # Enough rows that reading the header does not reach the end.
    more = "".join(f"2026-01-10,flu,0,2026-01-10,{n}x,median,,{rng.random()}\n" for n in range(600))
    good = encode((FORECASTS + more).encode())

    def scored(data):
        return pr.score_table(write(name, bytes(data)), truth, output_type="quantile")["wis"][0]

    assert (expected := scored(good)) == pytest.approx(WIS.mean())
    for _ in range(EXAMPLES // 10):
        data, at = bytearray(good), int(len(good) * rng.beta(0.3, 0.3)) % len(good)
        data[at : None if rng.random() < 0.2 else at + 1] = rng.bytes(1)
        found = result_of(scored, data)
        assert found in (None, expected) or name in ("f.csv", "f.parquet")  # No checksums there.


def test_a_folder_that_holds_itself_is_refused(properly, write):
    write("hub/a/f.csv", FORECASTS)
    for link in "hub/a/up", "hub/a/again":
        os.symlink("..", link)
    assert "links back" in properly.refused("score", "hub", write("y.csv", TRUTH))
