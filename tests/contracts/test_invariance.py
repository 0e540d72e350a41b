"""Invariance of scores under shifts, scaling, permutation, chunking and memory layout."""

import numpy as np
import pytest
from contracts.table import ROWS, as_array, scale_arrays, select_cases, shift_arrays
from support.engines import CASE_COUNT

SEEDS = [1, 2]


def parametrize_matching_rows(predicate):
    return pytest.mark.parametrize("name", [name for name, row in ROWS.items() if predicate(row)])


def assert_results_close(actual, expected):
    np.testing.assert_allclose(as_array(actual), as_array(expected), 1e-10, 1e-11, equal_nan=False)


@parametrize_matching_rows(lambda row: row.spec.is_shiftable)
def test_scores_are_shift_invariant(name):
    row = ROWS[name]
    for seed, amount in zip(SEEDS, [-3.0, 2.0**30], strict=True):
        arrays = row.spec.draw_arrays(seed)
        assert_results_close(row(shift_arrays(arrays, amount)), row(arrays))


@parametrize_matching_rows(lambda row: row.spec.is_scalable)
def test_scores_are_scale_equivariant(name):
    row = ROWS[name]
    for seed, amount in zip(SEEDS, [2.0**-40, 3.0 * 2**40], strict=True):
        arrays = row.spec.draw_arrays(seed)
        log_coefficient = row.score.log_coefficient
        # None marks the censored and conditional log scores. Their coefficient of ln(amount) is 1
        # if `observed >= threshold`, and 0 otherwise.
        if log_coefficient is None:
            log_coefficient = arrays["observed"] >= arrays["threshold"]
        arrays["observed"] += 2.0**-10  # Avoid observing a point mass exactly.
        arrays["threshold"] += 2.0**-11
        actual = as_array(
            row(scale_arrays(arrays, amount))
        ) / amount**row.score.unit_exponent - log_coefficient * np.log(amount)
        assert_results_close(actual, row(arrays))


@parametrize_matching_rows(
    lambda row: row.spec.permutable_names and "pairs" not in row.score.options
)
def test_scores_are_invariant_to_member_order(name):
    row = ROWS[name]
    for seed in SEEDS:
        arrays = row.spec.draw_arrays(seed)
        order = np.random.default_rng(seed).permutation(
            arrays[row.spec.permutable_names[0]].shape[1]
        )
        shuffled = arrays | {key: arrays[key][:, order] for key in row.spec.permutable_names}
        assert_results_close(row(shuffled), row(arrays))


@parametrize_matching_rows(lambda row: not row.score.is_random)
def test_scores_of_shuffled_chunks_match_single_batch(name):
    row = ROWS[name]
    arrays, order = row.spec.draw_arrays(3), np.random.default_rng(3).permutation(CASE_COUNT)
    chunks = [as_array(row(select_cases(arrays, cases))) for cases in np.split(order, [1, 12])]
    assert_results_close(np.concatenate(chunks), as_array(row(arrays))[order])


@parametrize_matching_rows(lambda row: row.score.is_random)
def test_seeded_scores_are_reproducible_and_preserve_global_rng_state(name):
    row = ROWS[name]
    arrays, before = row.spec.draw_arrays(3), np.random.get_state()  # noqa: NPY002
    np.testing.assert_array_equal(row(arrays), row(arrays))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize("name", ROWS)
def test_inputs_are_not_modified_and_may_be_read_only_or_strided(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(4)
    expected = row(arrays)
    np.testing.assert_equal(arrays, row.spec.draw_arrays(4))
    strided = {key: np.repeat(a[::-1], 2, axis=0).copy("F")[::-2] for key, a in arrays.items()}
    for array in strided.values():
        array.flags.writeable = False
    assert_results_close(row(strided), expected)
