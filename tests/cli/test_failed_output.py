"""A full disk, a closed pipe or Ctrl-C leaves each file whole, and the exit code says which."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.small_grid import analysis, forecast
from support.small_hub import season

import properly as pr
from properly.tables import spill

resource = pytest.importorskip("resource")

TABLES, GRIDS = ["f.csv"], ["f.nc", "a.nc"]
FILES = [
    *(
        (*command, "-o", f"r.{ending}")
        for command in [("score", *TABLES), ("compare", *TABLES), ("score", *GRIDS)]
        for ending in ("csv", "json", "parquet")
    ),
    ("score", *GRIDS, "-o", "r.nc"),
    ("report", *TABLES, "--where=model=a", "-o", "r.html"),
    ("report", *GRIDS, "-o", "r.html"),
]
PRINTED = [
    *(("score", *TABLES, f"--format={form}") for form in ("table", "csv", "json")),
    ("compare", *TABLES),
]


@pytest.fixture(autouse=True)
def _inputs(write):
    write("f.csv", season().to_csv(index=False))
    forecast().to_netcdf("f.nc")
    analysis().to_netcdf("a.nc")


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def everything():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("arguments", FILES, ids=" ".join)
@pytest.mark.slow
def test_the_old_file_outlives_a_full_disk_and_ctrl_c(properly, write, arguments, monkeypatch):
    assert properly.run(*arguments) == 0
    size = Path(arguments[-1]).stat().st_size
    write(arguments[-1], "old")
    before = everything()
    with room_for(size * 9 // 10):
        said = properly.refused(*arguments)
    assert f"File too large: '{arguments[-1]}'" in said
    assert everything() == before

    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert (properly.run(*arguments), properly.out, properly.err) == (130, "", "")
    assert everything() == before


def test_a_full_temporary_folder_is_named(properly, monkeypatch):
    monkeypatch.setattr(spill, "HELD_BYTES", 1)
    with room_for(100):
        said = properly.refused("score", *TABLES)
    assert "set TMPDIR" in said


def test_a_named_pipe_is_not_replaced_by_a_file():
    os.mkfifo("pipe.html")
    with pytest.raises(OSError, match="a pipe or a device"):
        pr.report(pr.Normal(0, 1), [0.0, 1.0]).save("pipe.html")
    assert Path("pipe.html").is_fifo()


def start(*arguments, before="", buffered=True, **options):
    code = f"from properly.cli import main\n{before}\nraise SystemExit(main())"
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        env=os.environ | {"PYTHONUNBUFFERED": "" if buffered else "1"},
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


@pytest.mark.parametrize("buffered", [True, False])
@pytest.mark.parametrize("arguments", PRINTED, ids=" ".join)
@pytest.mark.slow
def test_a_full_disk_behind_stdout_is_an_error(arguments, buffered):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    with open("out", "wb") as out:
        process = start(*arguments, before=limit, buffered=buffered, stdout=out)
    assert process.communicate()[1] == "properly: error: [Errno 27] File too large\n"
    assert process.returncode == 2


@pytest.mark.parametrize("arguments", [*PRINTED, ("score", *GRIDS), FILES[-2]], ids=" ".join)
@pytest.mark.slow
def test_a_closed_pipe_is_no_error(arguments):
    read, written = os.pipe()
    os.close(read)
    process = start(*arguments, stdout=written)
    os.close(written)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert "-o" not in arguments or Path("r.html").read_text("utf-8").endswith("</html>\n")


@pytest.mark.parametrize("inputs", [TABLES, GRIDS], ids=" ".join)
@pytest.mark.slow
def test_ctrl_c_while_scoring(inputs):
    # The signal comes from the first score, which for grids is on one of dask's threads.
    interrupt = """
import os, signal, time
from properly.forecasts.base import Forecast
signal.signal(signal.SIGINT, signal.default_int_handler)
evaluate = Forecast.evaluate_formula
def interrupted(*arguments, **options):
    Forecast.evaluate_formula = evaluate
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)
    return evaluate(*arguments, **options)
Forecast.evaluate_formula = interrupted
"""
    before = everything()
    process = start("score", *inputs, "-o", "r.csv", before=interrupt, stdout=subprocess.PIPE)
    assert (*process.communicate(), process.returncode) == ("", "", 130)
    assert everything() == before
