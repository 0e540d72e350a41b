"""Missing and infinite values, empty input, dtypes and shapes, for every score and forecast."""

import numpy as np
import pytest
from contracts.table import ENSEMBLES, FORECASTS, ROWS, as_array, replace_entries, select_cases
from support.engines import CASE_COUNT

parametrize_rows = pytest.mark.parametrize("name", ROWS)
ENSEMBLE_SPECS = [FORECASTS[name] for name in [*ENSEMBLES, "vectors"]]
CLASS_SPECS = [FORECASTS["bernoulli"], FORECASTS["categorical"]]


def assert_only_first_case_is_nan(actual, expected):
    assert np.isnan(as_array(actual)[0]).all()
    np.testing.assert_allclose(as_array(actual)[1:], as_array(expected)[1:], 1e-10, 1e-12)


@parametrize_rows
def test_missing_observation_follows_nan_policy(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(5)
    with_missing, expected = (
        replace_entries(arrays, observed=(0, np.nan)),
        row(arrays, nan_policy="raise"),
    )
    mask = np.isnan(with_missing["observed"])
    masked = arrays | {"observed": np.ma.array(arrays["observed"], mask=mask)}
    assert_only_first_case_is_nan(row(with_missing), expected)
    assert_only_first_case_is_nan(row(with_missing, nan_policy="omit"), expected)
    assert_only_first_case_is_nan(row(masked), expected)
    for inputs in with_missing, masked:
        with pytest.raises(ValueError, match="observed"):
            row(inputs, nan_policy="raise")
    with pytest.raises(ValueError, match="nan_policy"):
        row(arrays, nan_policy="skip")


@parametrize_rows
def test_missing_forecast_value_follows_nan_policy(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(6)
    expected = row(arrays)
    for key in row.spec.names:
        with_missing = replace_entries(arrays, **{key: (0, np.nan)})
        if row.spec is FORECASTS["quantiles"] and "level" in row.score.options:
            # With `level`, the score reads only some quantiles, so set all of them to NaN.
            with_missing[key][0] = np.nan
        assert_only_first_case_is_nan(row(with_missing), expected)
        with pytest.raises(ValueError, match="nan_policy"):
            row(with_missing, nan_policy="raise")
    if row.spec not in [*ENSEMBLE_SPECS, FORECASTS["quantiles"]]:
        assert_only_first_case_is_nan(row(with_missing, nan_policy="omit"), expected)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, row in ROWS.items()
        if row.spec in ENSEMBLE_SPECS and "pairs" not in row.score.options
    ],
)
def test_omitted_members_equal_removed_members(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(7)
    without_first_member = arrays | {key: arrays[key][:, 1:] for key in row.spec.names}
    for key in row.spec.names:
        with_missing = replace_entries(arrays, **{key: (slice(None), np.nan)})
        with_missing[key][0] = np.nan
        assert_only_first_case_is_nan(
            row(with_missing, nan_policy="omit"), row(without_first_member)
        )


@pytest.mark.parametrize("name", [n for n, row in ROWS.items() if row.spec not in CLASS_SPECS])
def test_infinite_observation_scores_infinity_unless_score_is_bounded(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(8)
    expected = as_array(row(arrays))
    for value in [np.inf] if "lower" in row.score.options else [np.inf, -np.inf]:
        actual = as_array(row(replace_entries(arrays, observed=(0, value)), nan_policy="raise"))
        np.testing.assert_allclose(actual[1:], expected[1:], 1e-10, 1e-12)
        if row.score.is_unbounded:
            assert actual[0].sum() == np.inf
        else:
            assert abs(actual[0]) <= 1


@pytest.mark.parametrize("name", [n for n, row in ROWS.items() if row.spec in ENSEMBLE_SPECS])
def test_infinite_member_is_not_treated_as_missing(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(8)
    actual = as_array(row(replace_entries(arrays, members=(0, np.inf)), nan_policy="raise"))
    np.testing.assert_allclose(actual[1:], as_array(row(arrays))[1:], 1e-10, 1e-12)
    assert not np.isnan(actual[0]).any()


@parametrize_rows
def test_empty_input_returns_empty_float64_array(name):
    row = ROWS[name]
    actual = as_array(row(row.spec.draw_arrays(9, 0)))
    assert (len(actual), actual.dtype) == (0, np.float64)


@parametrize_rows
def test_result_dtype_follows_promotion_rules(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(10)
    arrays["observed"] = np.round(arrays["observed"])
    exact = as_array(row(arrays))
    for forecast_dtype, observed, result in [
        ("f4", "f4", "f4"),
        ("f4", "i8", "f4"),
        ("f4", "f8", "f8"),
        ("f2", "f2", "f4"),
    ]:
        typed = {
            key: a.astype(observed if key == "observed" else forecast_dtype)
            for key, a in arrays.items()
        }
        actual = as_array(row(typed))
        assert (forecast_dtype, observed, actual.dtype) == (
            forecast_dtype,
            observed,
            np.dtype(result),
        )
        if forecast_dtype == "f4":
            np.testing.assert_allclose(actual, exact, 1e-4, 1e-5)


@parametrize_rows
def test_incompatible_shapes_raise(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(11)
    observed = arrays["observed"]
    for mismatched in observed[:, None], observed[1:]:
        with pytest.raises(ValueError, match="shape"):
            row(arrays | {"observed": mismatched})
    with pytest.raises(TypeError, match=r"pr\.\w+\("):
        row.score(arrays[row.spec.names[0]], arrays)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if not row.score.is_random])
def test_forecast_or_observed_can_be_broadcast(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(12)
    single, repeated = select_cases(arrays, [0]), select_cases(arrays, [0] * CASE_COUNT)
    for forecast_arrays, observed_arrays in [(single, arrays), (arrays, single)]:
        actual = row(forecast_arrays | {"observed": observed_arrays["observed"]})
        full = [
            repeated if side is single else arrays for side in (forecast_arrays, observed_arrays)
        ]
        expected = row(full[0] | {"observed": full[1]["observed"]})
        np.testing.assert_allclose(as_array(actual), as_array(expected), 1e-10, 1e-12)
