"""Invalid input raises an error that names the argument, its value and the correction."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr

import properly as pr

X, Y = np.zeros((4, 3)), np.zeros(4)
FORECAST = pr.Ensemble(X, axis=1)


@pytest.mark.parametrize(
    ("members", "options", "error", "message"),
    [
        (X, {}, ValueError, r"axis is required .* \(4, 3\).* axis=0 if there are 4 members"),
        (X, {"axis": 2}, ValueError, "axis=2 is out of range .* from -2 to 1"),
        (X, {"axis": "member"}, TypeError, "axis must be one integer.*'member'"),
        (X, {"axis": True}, TypeError, "axis must be one integer"),
        (3.0, {}, ValueError, r"single number.*\[value\]"),
        (np.zeros((4, 0)), {"axis": 1}, ValueError, "ensemble is empty"),
        (
            np.broadcast_to(0.0, 2**24 + 1),
            {},
            ValueError,
            "16,777,217 members.*limit is 16,777,216",
        ),
        ([[1, 2], [3]], {"axis": 1}, ValueError, "differ in size, pad them with NaN"),
        ([1j, 2], {}, TypeError, "members must hold real numbers.*complex128"),
        (torch.tensor([1j]), {}, TypeError, "members must hold real numbers"),
        (["1", "2"], {}, TypeError, "members must hold real numbers"),
        ([1, None], {}, TypeError, "object.*NaN for missing values"),
        (xr.DataArray(X), {"axis": 1}, TypeError, "pass the name of"),
        (X, {"axis": 1, "weights": Y}, ValueError, r"weights has shape \(4,\).*\(3,\).*\(4, 3\)"),
        (X, {"axis": 1, "weights": [1, -2, 1]}, ValueError, "not negative, but one is -2.0"),
        (X, {"axis": 1, "weights": [np.nan, -2, 1]}, ValueError, "one is -2.0"),
        (X, {"axis": 1, "weights": torch.tensor([1, -2, 1]).bfloat16()}, ValueError, "one is -2.0"),
        (X, {"axis": 1, "weights": [1, np.inf, 1]}, ValueError, "must be finite.*one is inf"),
        (X, {"axis": 1, "weights": np.eye(4, 3)}, ValueError, "all 0 for at least one case"),
    ],
)
def test_invalid_ensemble_arguments_raise(members, options, error, message):
    with pytest.raises(error, match=message):
        pr.Ensemble(members, **options)


@pytest.mark.parametrize(
    ("forecast", "observed", "options", "error", "message"),
    [
        (X, Y, {}, TypeError, r"bare ndarray; write pr.crps\(pr.Ensemble\(members, axis="),
        (Y, FORECAST, {}, TypeError, "forecast comes first"),
        (FORECAST, Y[:, None], {}, ValueError, r"shape \(4, 1\).*observed.reshape\(\(4,\)\)"),
        (pr.Ensemble(X[:, None], axis=2), Y, {}, ValueError, r"observed.reshape\(\(4, 1\)\)"),
        (FORECAST, np.zeros(3), {}, ValueError, "if there are 4 members, pass axis=0"),
        (FORECAST, np.zeros(5), {}, ValueError, r"one observation for each case, in shape \(4,\)"),
        (FORECAST, None, {}, TypeError, "observed must hold real numbers"),
        (FORECAST, Y, {"fair": 1.5}, ValueError, "from 0 to 1; got 1.5"),
        (FORECAST, Y, {"fair": np.nan}, ValueError, "from 0 to 1; got nan"),
        (FORECAST, Y, {"fair": "1"}, TypeError, "from 0 to 1; got '1'"),
        (FORECAST, Y, {"nan_policy": "skip"}, ValueError, '"omit" or "raise"; got \'skip\''),
        (pr.Ensemble(X, axis=1, weights=X + 1), Y, {}, ValueError, "fair must be stated"),
        (pr.Ensemble(torch.zeros(3)), jnp.zeros(()), {}, TypeError, "different array libraries"),
        (pr.Ensemble(torch.zeros(3)), torch.zeros(2, device="meta"), {}, ValueError, "one device"),
    ],
)
def test_invalid_score_arguments_raise(forecast, observed, options, error, message):
    with pytest.raises(error, match=message):
        pr.crps(forecast, observed, **options)


@pytest.mark.parametrize("engine", ["numba", "reference"])
@pytest.mark.parametrize("convert", [np.asarray, np.ma.masked_invalid, torch.tensor, jnp.asarray])
@pytest.mark.parametrize(
    ("name", "index"), [("members", [2, 1]), ("observed", [1]), ("weights", [0, 2])]
)
def test_nan_policy_raise_reports_index_of_missing_value(engine, convert, name, index):
    arrays = {"members": np.ones((4, 3)), "observed": np.ones(3), "weights": np.ones((4, 3))}

    def compute_score():
        x, y, w = map(convert, arrays.values())
        with pr.use_engine(engine):
            return pr.crps(pr.Ensemble(x, axis=0, weights=w), y, fair=False, nan_policy="raise")

    np.testing.assert_array_equal(compute_score(), 0)
    arrays[name][tuple(index)] = np.nan
    with pytest.raises(ValueError, match=rf"{name} has a missing .* index \{index}.*\"omit\""):
        compute_score()


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)]
)
def test_invalid_thread_count_raises(count, error):
    with pytest.raises(error, match=f"got {count}"):
        pr.set_num_threads(count)


def test_unknown_engine_name_raises():
    with pytest.raises(ValueError, match="got 'gpu'"), pr.use_engine("gpu"):
        pass
