"""Input that exceeds a limit in docs/limits.md raises an error quickly and with little memory."""

import sys

import pytest
from support.engines import run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits"),
    pytest.mark.slow,
]

# Polars reserves much more virtual memory than it uses, so RLIMIT_DATA is set to 4 GiB, and
# `run_with_limits` checks the peak resident size separately.
SCRIPT_HEADER = """
        import contextlib, io, os, resource, warnings
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        pr.set_num_threads(2)

        def assert_raises(message, call, *arguments, **options):
            try:
                call(*arguments, **options)
            except ValueError as error:
                assert message in str(error), error
            else:
                raise AssertionError(f"no error about {message}")

        def run_command(*arguments):
            from properly.cli import main
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                if main(arguments) == 2:
                    raise ValueError(stderr.getvalue())
"""
PRINT_PEAK_MEMORY = """
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.fixture
def run_with_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_script(code):
        environment = {"POLARS_MAX_THREADS": 2, "OPENBLAS_NUM_THREADS": 1}
        assert int(run_python(SCRIPT_HEADER + code + PRINT_PEAK_MEMORY, **environment)) < 800_000

    return run_script


def test_oversized_arrays_raise_within_resource_limits(run_with_limits):
    run_with_limits("""
        make_zeros = lambda *shape: np.broadcast_to(np.float32(0), shape)
        assert_raises("16,777,216", pr.Ensemble, make_zeros(1000, 2**24 + 1), axis=1)
        many = pr.Ensemble(make_zeros(1000, 10**6 + 1, 3), axis=1)
        assert_raises("1,000,000", pr.energy_score, many, make_zeros(1000, 3))
        assert_raises("134,217,728", pr.energy_score, many, make_zeros(1000, 3), pairs=2**27 + 1)
        assert_raises("1,000,000", pr.kernel_score, many, make_zeros(1000, 3))
        wide = pr.Ensemble(make_zeros(1000, 3, 10**6 + 1), axis=1)
        assert_raises("1,000,000", pr.variogram_score, wide, make_zeros(1000, 10**6 + 1))
        assert_raises("1024", pr.set_num_threads, 1025)
        models = dict.fromkeys(map(str, range(501)), make_zeros(10**9))
        assert_raises("500 models", pr.compare, models)
    """)


def test_oversized_tables_raise_within_resource_limits(run_with_limits):
    run_with_limits("""
        import gzip, polars as pl

        def write_wide_csv(*names):
            with open("f.csv", "w") as file:
                print("y", *names, sep=",", file=file)
                print(*[1] * (len(names) + 1), sep=",", file=file)
            return "f.csv"

        def write_long_csv(**columns):
            pl.DataFrame({"q50": 1, "y": 0} | columns).write_csv("f.csv")
            return "f.csv"

        path = write_wide_csv(*(f"m_{n}" for n in range(100_000)))
        assert_raises("100,000", pr.score_table, path)
        path = write_wide_csv("q50", *(f"k{n}x" for n in range(1001)))
        assert_raises("1,000", pr.score_table, path)
        with gzip.open("line.csv.gz", "wb", 1) as file:
            file.write(bytes(50 << 20))
        assert_raises("4 MB", pr.score_table, "line.csv.gz")
        labels = {"id": 1, "predicted_label": np.arange(10_001), "predicted": 0, "observed": 0}
        assert_raises("10,000", pr.score_table, pl.DataFrame(labels))

        n = np.arange(540_000)
        assert_raises("268,435,456", run_command, "compare", write_long_csv(model=n % 500, id=n))
        n = n[:12_000]
        assert_raises("500 models", run_command, "compare", write_long_csv(model=n % 501, id=n))
        assert_raises("500 models", run_command, "report", "f.csv")
        path = write_long_csv(model=n % 2, id=n // 2)
        assert_raises("1,000 groups", run_command, "compare", path, "--by=id")
        assert_raises("50 targets", run_command, "report", write_long_csv(target=n % 51, id=n))
        with warnings.catch_warnings(record=True) as caught:
            assert "relative_skill" not in pr.score_table(write_long_csv(model=n % 5793, id=n))
        assert "No relative skill" in str(caught[0].message)
    """)


def test_long_strings_and_many_levels_are_parsed_in_subquadratic_time(run_with_limits):
    run_with_limits("""
        import polars as pl
        for text in "1" * 10**6 + "x", "q" + "1" * 10**6 + "x", "1" + " " * 10**6 + "x":
            table = pl.DataFrame({"date": [text], text: 1, "member_1": 1, "member_2": 2, "y": 0})
            assert pr.score_table(table, where=f"date={text}")["n"][0] == 1
        levels = (np.arange(100_000) + 0.5) / 100_000
        table = pl.DataFrame({"id": 1, "quantile_level": levels, "predicted": levels, "y": 0})
        assert "dispersion" in pr.score_table(table)
    """)


def test_oversized_grids_raise_within_resource_limits(run_with_limits):
    run_with_limits("""
        import dask.array, xarray as xr
        sizes = {"time": 2000, "lat": 500, "lon": 501}
        observed = xr.DataArray(dask.array.zeros([*sizes.values()], dtype="f4"), dims=[*sizes])
        members = observed.expand_dims(member=2)
        assert_raises("50,000,000", pr.report, pr.Ensemble(members, dim="member"), observed)

        for name, array in ("f.zarr", members), ("a.zarr", observed):
            array.rename("tas").to_zarr(name, compute=False, consolidated=False)
        arguments = "score", "f.zarr", "a.zarr", "--per-case"
        assert_raises("20,000,000", run_command, *arguments)
        assert_raises("500,000,000", run_command, *arguments, "-o", "r.nc")
        assert_raises("50,000,000", run_command, "report", "f.zarr", "a.zarr")
        assert sorted(os.listdir()) == ["a.zarr", "f.zarr"]
    """)
