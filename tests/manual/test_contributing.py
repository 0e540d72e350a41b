"""The example distribution and the example score in CONTRIBUTING.md give correct results."""

import importlib.util
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from support.manual_pages import read_code_blocks

import properly as pr

OBSERVED = np.array([-1.0, 0.5, 2.0, 9.0])


@pytest.fixture
def example_module(tmp_path, monkeypatch):
    path = tmp_path / "added.py"
    path.write_text("\n".join(read_code_blocks("CONTRIBUTING.md", "python")), "utf-8")
    spec = importlib.util.spec_from_file_location("added", path)
    monkeypatch.setitem(sys.modules, "added", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def assert_matches_reference(function, reference, values):
    """Check `function` against `reference` on NumPy and xarray input, and check its gradient."""
    expected = reference(values, OBSERVED)
    np.testing.assert_allclose(function(values, OBSERVED), expected, rtol=1e-8)
    labelled = xr.DataArray(values), xr.DataArray(OBSERVED)
    np.testing.assert_allclose(function(*labelled).values, expected, rtol=1e-8)
    tensor = torch.tensor(values, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda parameter: function(parameter, OBSERVED), tensor, fast_mode=True
    )


@pytest.mark.parametrize("score", [pr.crps, pr.dawid_sebastiani])
def test_example_family_matches_weibull(example_module, score):
    assert_matches_reference(
        lambda scale, y: score(example_module.Rayleigh(-2, scale), y),
        lambda scale, y: score(pr.Weibull(2, scale * 2**0.5, loc=-2), y),
        np.array([0.5, 1, 2, 3]),
    )


def test_example_score_matches_definition(example_module):
    def compute_score(members, y):
        axis_option = {"dim": "dim_1"} if isinstance(members, xr.DataArray) else {"axis": 1}
        return example_module.squared_error(pr.Ensemble(members, **axis_option), y)

    assert_matches_reference(
        compute_score,
        lambda x, y: (x.mean(1) - y) ** 2,
        np.random.default_rng(0).normal(size=(4, 5)),
    )
