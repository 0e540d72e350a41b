"""The `score_function` decorator, applied to functions defined outside the package."""

import functools
import inspect
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import properly as pr
from properly.scores.decorator import is_score_function, score_function


@score_function(forecast_type=pr.Ensemble, unit_exponent=2, array_options=("offset",))
def squared_error(forecast, observed, *, offset=0.0, nan_policy=None):  # noqa: ARG001
    """Return the squared error of the mean."""
    return (forecast.members.mean(forecast.axis) + offset - observed) ** 2


def test_signature_and_docstring_are_preserved():
    assert [*inspect.signature(squared_error).parameters][2:] == ["offset", "nan_policy"]
    assert squared_error.__doc__ == "Return the squared error of the mean."


def test_xarray_result_has_name_and_units():
    members = xr.DataArray([[0.0, 2], [4, 6]], dims=["case", "member"], attrs={"units": "m"})
    forecast, observed = pr.Ensemble(members, dim="member"), members.isel(member=0)
    result = squared_error(forecast, observed)
    assert (result.name, result.values.tolist()) == ("squared_error", [1, 1])
    assert (
        result.units
        == pr.energy_score(
            pr.Ensemble(members.expand_dims(v=1), dim="member"),
            observed.expand_dims(v=1),
            beta=2,
            variable_dims="v",
        ).units
    )


def test_pandas_arguments_are_aligned():
    forecast = pr.Ensemble(pd.DataFrame([[0.0, 2], [4, 6]], index=["a", "b"]), axis=1)
    observed, offset = (pd.Series(values, ["b", "a"]) for values in ([5.0, 0], [2.0, 0]))
    assert squared_error(forecast, observed, offset=offset).tolist() == [1, 4]


@pytest.mark.parametrize("convert", [float, xr.DataArray])
def test_wrong_forecast_type_raises(convert):
    with pytest.raises(TypeError, match="squared_error takes Ensemble forecasts, not Normal"):
        squared_error(pr.Normal(convert(0.0), 1), convert(0.0))


def test_nan_policy_is_validated_and_enforced():
    forecast, observed = pr.Ensemble(np.zeros((2, 3)), axis=1), np.zeros(2)
    with pytest.raises(ValueError, match="nan_policy must be"):
        squared_error(forecast, observed, nan_policy="skip")
    with pytest.raises(ValueError, match=r"offset has a missing .* index \[1\]"):
        squared_error(forecast, observed, offset=np.array([0, np.nan]), nan_policy="raise")
    assert not pr.kernel_score(forecast, observed, bandwidth=Fraction(1), nan_policy="raise").any()


@pytest.mark.parametrize(("joint", "expected_shape"), [(True, ()), (False, (2,))])
def test_joint_selects_conversion_of_multivariate_distributions(joint, expected_shape):
    @score_function(joint=joint)
    def compute_density(forecast, observed):
        return forecast.log_density(observed)

    distribution = torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))
    assert compute_density(distribution, torch.zeros(2)).shape == expected_shape


def test_is_score_function_excludes_diagnostics_and_wrappers():
    negated = functools.wraps(pr.crps)(lambda *arguments: -pr.crps(*arguments))
    assert all(map(is_score_function, [pr.crps, pr.kernel_score, squared_error]))
    assert not any(map(is_score_function, [pr.pit, pr.coverage, pr.bias, negated, abs, []]))
