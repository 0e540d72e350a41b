"""Properties that hold for every function that aggregates over many observations."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr
from contracts.table import (
    PIT_STATISTICS,
    SUMMARY_ROWS,
    replace_entries,
    scale_arrays,
    select_cases,
    shift_arrays,
)
from support.engines import CASE_COUNT, force_engine

import properly as pr

parametrize_rows = pytest.mark.parametrize("name", SUMMARY_ROWS)
parametrize_pit_statistics = pytest.mark.parametrize("function", PIT_STATISTICS)


def get_main_statistic(result):
    result = getattr(result, "coverage", result)
    return np.asarray(result[0] if isinstance(result, tuple) else result)


def assert_results_close(actual, expected):
    np.testing.assert_allclose(
        get_main_statistic(actual), get_main_statistic(expected), 1e-10, equal_nan=False
    )


@pytest.mark.parametrize(
    "name", [name for name, row in SUMMARY_ROWS.items() if row.spec.is_shiftable]
)
def test_summaries_are_shift_invariant_and_scale_equivariant(name):
    row = SUMMARY_ROWS[name]
    arrays, factor = row.spec.draw_arrays(1), 2.0**-40
    assert_results_close(row(shift_arrays(arrays, 2.0**30)), row(arrays))
    assert_results_close(
        get_main_statistic(row(scale_arrays(arrays, factor))) / factor**row.score.unit_exponent,
        row(arrays),
    )


@pytest.mark.parametrize(
    "name", [name for name, row in SUMMARY_ROWS.items() if not row.score.is_random]
)
def test_summaries_are_invariant_to_case_order(name):
    row = SUMMARY_ROWS[name]
    arrays, order = row.spec.draw_arrays(2), np.random.default_rng(2).permutation(CASE_COUNT)
    assert_results_close(row(select_cases(arrays, order)), row(arrays))


@parametrize_rows
def test_summaries_match_across_engines_and_leave_input_unchanged(name):
    row = SUMMARY_ROWS[name]
    arrays = row.spec.draw_arrays(3)
    expected = row(arrays)
    for convert in torch.from_numpy, jnp.asarray:
        assert_results_close(row({key: convert(array) for key, array in arrays.items()}), expected)
    np.testing.assert_equal(arrays, row.spec.draw_arrays(3))
    for array in arrays.values():
        array.flags.writeable = False
    with force_engine("numba"):
        assert_results_close(row(arrays), expected)


@parametrize_rows
def test_summaries_apply_nan_policy_and_report_omitted_count(name):
    row = SUMMARY_ROWS[name]
    arrays = row.spec.draw_arrays(4)
    with_missing = replace_entries(arrays, observed=(-1, np.nan))
    assert np.isnan(get_main_statistic(row(with_missing))).all()
    with pytest.warns(pr.LeftOutWarning, match=f"1 of {CASE_COUNT}"):
        actual = row(with_missing, nan_policy="omit")
    if not row.score.is_random:
        assert_results_close(actual, row(select_cases(arrays, slice(-1))))
    with pytest.raises(ValueError, match="observed"):
        row(with_missing, nan_policy="raise")


@parametrize_rows
def test_invalid_input_raises(name):
    row = SUMMARY_ROWS[name]
    arrays = row.spec.draw_arrays(5)
    with pytest.raises(ValueError, match="shape"):
        row(arrays | {"observed": arrays["observed"][:, None]})
    with pytest.raises(TypeError, match=r"pr\.\w+\("):
        row.score(arrays[row.spec.names[0]], arrays)


@pytest.mark.parametrize("name", SUMMARY_ROWS)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray])
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_empty_input_raises(name, convert, policy):
    row = SUMMARY_ROWS[name]
    arrays = {key: convert(array) for key, array in row.spec.draw_arrays(5, 0).items()}
    with pytest.raises(ValueError, match=r"no case|empty"):
        row(arrays, nan_policy=policy)


@parametrize_pit_statistics
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray, xr.DataArray])
def test_empty_pit_values_raise(function, convert):
    with pytest.raises(ValueError, match="no cases to pool"):
        function(convert(np.zeros((3, 0))), nan_policy="omit")


@pytest.mark.parametrize("function", [pr.rank_histogram, pr.spread_skill])
def test_empty_labelled_input_raises(function):
    members = xr.DataArray(np.zeros((0, 3)), dims=("case", "member"))
    with pytest.raises(ValueError, match="no cases to pool"):
        function(pr.Ensemble(members, dim="member"), members.sum("member"))


@parametrize_pit_statistics
def test_pit_statistics_are_independent_of_order_shape_and_library(function):
    values = np.random.default_rng(6).random(60)
    values.flags.writeable = False
    for pit_values in (
        values[::-1],
        values.reshape(5, 12).T,
        torch.tensor(values),
        jnp.asarray(values),
    ):
        assert_results_close(function(pit_values), function(values))
    assert isinstance(function(torch.tensor(values)), torch.Tensor)


@parametrize_pit_statistics
def test_pit_statistics_apply_nan_policy_and_reject_invalid_values(function):
    values = np.random.default_rng(7).random(60)
    with_missing = np.append(values, np.nan)
    assert np.isnan(function(with_missing)).all()
    with pytest.warns(pr.LeftOutWarning, match="1 of 61"):
        assert_results_close(function(with_missing, nan_policy="omit"), function(values))
    for invalid in with_missing, np.append(values, np.inf), np.append(values, -0.1), values[:0]:
        with pytest.raises(ValueError, match="pit"):
            function(invalid, nan_policy="raise")
