"""Metric states and result files written by a released version load with the same values."""

import json
import re
from pathlib import Path

import polars as pl
import pytest
import torch
import xarray as xr
from polars.testing import assert_frame_equal
from stored_formats.samples import COMMANDS, METRICS, make_metric, write_result
from torch.testing import assert_close

V1 = Path(__file__).parent / "v1"
TABLE_READERS = {
    ".csv": pl.read_csv,
    ".json": lambda path: pl.DataFrame(json.loads(path.read_text())),
    ".parquet": pl.read_parquet,
}

every_metric = pytest.mark.parametrize("name", METRICS)
pytestmark = pytest.mark.filterwarnings("ignore::properly.LeftOutWarning")


def load_sample(name):
    return torch.load(V1 / "states" / f"{name}.pt", weights_only=True)


def test_every_stored_sample_is_tested():
    assert {path.stem for path in (V1 / "states").iterdir()} == set(METRICS)
    assert {path.name for path in (V1 / "results").iterdir()} == set(COMMANDS)


@every_metric
@pytest.mark.parametrize("method", ["load_state_dict", "merge_state"])
def test_stored_state_reproduces_stored_result(name, method):
    sample, metric = load_sample(name), make_metric(name, batch_count=0)
    getattr(metric, method)(sample["state_dict"])
    assert_close(metric.compute(), sample["value"], rtol=1e-12, atol=0)
    assert metric.update_count == 2


@every_metric
def test_stored_state_resumes_like_uninterrupted_run(name):
    resumed = make_metric(name, batch_count=0)
    resumed.load_state_dict(load_sample(name)["state_dict"])
    resumed.update(*METRICS[name][1](2))
    assert_close(resumed.compute(), make_metric(name, batch_count=3).compute(), rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", [name for name in COMMANDS if Path(name).suffix in TABLE_READERS])
def test_new_table_has_stored_columns_types_and_values(name, tmp_path):
    write_result(name, V1 / "inputs", tmp_path)
    read_table = TABLE_READERS[Path(name).suffix]
    stored = read_table(V1 / "results" / name)
    assert_frame_equal(read_table(tmp_path / name)[stored.columns], stored, rel_tol=1e-9)


def test_new_maps_have_stored_variables_attributes_and_values(tmp_path):
    write_result("maps.nc", V1 / "inputs", tmp_path)
    stored, new = (xr.load_dataset(path / "maps.nc") for path in (V1 / "results", tmp_path))
    xr.testing.assert_allclose(new[list(stored)], stored, rtol=1e-9)
    for name, variable in stored.variables.items():
        assert variable.attrs.items() <= new[name].attrs.items()


def test_stored_report_is_self_contained():
    page = (V1 / "results" / "report.html").read_text()
    assert "</html>" in page
    assert not re.findall(r"""(?:src|href)=["'](?!#|data:)""", page)
