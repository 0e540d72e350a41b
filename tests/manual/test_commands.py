"""The commands in the documentation succeed, and print the output that it shows."""

import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

import polars as pl
import pytest
import xarray as xr
from support.manual_pages import PAGES, ROOT, read_code_blocks

from properly.cli.arguments import parser

pytestmark = pytest.mark.slow

COMMANDS = {
    line: shlex.split(line, comments=True)[1:]
    for page in PAGES
    for block in read_code_blocks(page, "sh")
    for line in re.findall(r"(?m)^properly .*", re.sub(r" *\\\n *", " ", block))
}
TRANSCRIPTS = {page.stem: "".join(read_code_blocks(page, "console")) for page in PAGES}


def run_example(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script))


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    for script in "examples/make_hub.py", "examples/make_grid.py":
        run_example(script, str(directory))
    for path in directory.glob("model-output/*/*.csv"):
        rows = pl.read_csv(path, infer_schema=False).with_columns(target=pl.lit("wk inc flu hosp"))
        path.unlink()
        rows.write_csv(path.with_name(path.name.replace("baseline", "FluSight-baseline")))
    (directory / "model-output/baseline").rename(directory / "model-output/FluSight-baseline")
    (directory / "target-data").mkdir()
    (directory / "target-data.csv").rename(directory / "target-data/oracle-output.csv")
    xr.load_dataset(directory / "forecast.nc").to_zarr(directory / "forecast.zarr", zarr_format=2)
    (directory / "analysis").mkdir()
    for month, days in xr.load_dataset(directory / "analysis.nc").groupby("time.month"):
        days.to_netcdf(directory / f"analysis/{month}.nc")
    return directory


@pytest.mark.parametrize("line", COMMANDS)
def test_documented_command_succeeds(line, example_directory, properly, monkeypatch):
    monkeypatch.chdir(example_directory)
    args = parser().parse_args(COMMANDS[line])
    if "--scheduler" in line:  # The command needs a dask cluster, so it is only parsed.
        assert args.scheduler
        return
    assert properly.run(*COMMANDS[line]) == 0, properly.err
    assert Path(args.output).stat().st_size if args.output else properly.out


@pytest.mark.parametrize("page", [name for name, session in TRANSCRIPTS.items() if session])
def test_output_matches_transcript(page, properly, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line, expected in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", TRANSCRIPTS[page]):
        program, *arguments = shlex.split(line)
        if program == "python":
            run_example(*arguments)
            continue
        assert properly.run(*arguments) == 0, properly.err
        output = properly.out + properly.err
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output
        if "score" in arguments:
            for option in re.findall(r"(?m)\| `(-.*)` \|$", _read_page(page)):
                assert properly.run(*arguments, *shlex.split(option)) == 0, properly.err


def _read_page(name):
    return next(page for page in PAGES if page.stem == name).read_text("utf-8")
