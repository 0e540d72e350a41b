"""NumPy, Numba, PyTorch and JAX agree on finite, missing, infinite and empty input."""

import jax
import numpy as np
import pytest
import torch
from contracts.table import ENGINE_ROW_NAMES, ROWS, as_array, replace_entries
from support.engines import GRADIENT_ENGINES, compute_gradients, force_engine, run_on_engine

from properly.engines.cpu import scheduler

# The hypergeometric log score has only integer arguments, and so no gradient.
DIFFERENTIABLE = [
    n for n, row in ROWS.items() if row.score.is_unbounded and n != "log: hypergeometric"
]


def draw_nonfinite_arrays(row):
    arrays = replace_entries(
        row.spec.draw_arrays(13), observed=(0, np.nan), **{row.spec.names[0]: (1, np.nan)}
    )
    return replace_entries(arrays, observed=(2, np.inf)) if row.spec.is_shiftable else arrays


def make_positional_call(row, arrays, **options):
    return lambda *args: row(dict(zip(arrays, args, strict=True)), **options)


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, "torch") for name in ROWS]
    + [(name, engine) for name in ENGINE_ROW_NAMES for engine in ("numba", "jax")],
)
@pytest.mark.slow
def test_engine_scores_match_numpy(name, engine):
    row = ROWS[name]
    arrays = draw_nonfinite_arrays(row)
    for policy in ["omit"] if engine == "jax" else ["propagate", "omit"]:
        call = make_positional_call(row, arrays, nan_policy=policy)
        actual, expected = (
            run_on_engine(engine_name, call, *arrays.values()) for engine_name in (engine, "numpy")
        )
        np.testing.assert_allclose(actual, expected, 1e-10, 1e-12, strict=True)
    np.testing.assert_equal(arrays, draw_nonfinite_arrays(row))


@pytest.mark.parametrize("engine", GRADIENT_ENGINES)
@pytest.mark.parametrize("name", [n for n in ENGINE_ROW_NAMES if n in DIFFERENTIABLE][::2])
def test_gradients_match_torch_and_are_zero_for_non_finite_scores(name, engine):
    row = ROWS[name]
    arrays = draw_nonfinite_arrays(row)
    call = make_positional_call(row, arrays)
    is_finite = np.isfinite(row(arrays))
    actual = compute_gradients(engine, call, *arrays.values())
    for gradient in actual:
        assert np.isfinite(gradient).all()
        assert not gradient[~is_finite].any()
    if engine != "torch":
        for gradient, expected in zip(
            actual, compute_gradients("torch", call, *arrays.values()), strict=True
        ):
            np.testing.assert_allclose(gradient, expected, 1e-8, 1e-10)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_finite_with_missing_values(name):
    row = ROWS[name]
    arrays = draw_nonfinite_arrays(row)

    def compute_total(*args):
        actual = make_positional_call(row, arrays, nan_policy="omit")(*args)
        return sum(actual) if isinstance(actual, tuple) else actual

    for gradient in compute_gradients("torch", compute_total, *arrays.values()):
        assert np.isfinite(gradient).all()
        assert not gradient[0].any()


@pytest.mark.parametrize("name", ENGINE_ROW_NAMES)
def test_empty_torch_and_jax_inputs_return_empty_float32_scores(name):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(0, 0)
    call = make_positional_call(row, arrays)
    actual = call(*[torch.tensor(array).float() for array in arrays.values()])
    assert (actual.shape, actual.dtype) == ((0,), torch.float32)
    actual = jax.eval_shape(call, *[array.astype("f4") for array in arrays.values()])
    assert (actual.shape, actual.dtype) == ((0,), np.float32)


@pytest.mark.parametrize("name", ENGINE_ROW_NAMES)
def test_results_are_independent_of_threads_and_chunks(name, set_threads, monkeypatch):
    row = ROWS[name]
    arrays = row.spec.draw_arrays(14, 1001)
    with force_engine("numba"):
        set_threads(1)
        expected = as_array(row(arrays))
    thread_counts, run_tasks = [], scheduler.run_tasks
    monkeypatch.setattr(scheduler, "_MIN_CHUNK_COST", 1)
    monkeypatch.setattr(scheduler, "_MIN_THREADED_CHUNK_COST", 1)
    monkeypatch.setattr(
        scheduler, "run_tasks", lambda *a: thread_counts.append(min(a[1:3])) or run_tasks(*a)
    )
    for count in 2, 5:
        set_threads(count)
        with force_engine("numba"):
            np.testing.assert_allclose(row(arrays), expected, 1e-12, 1e-14)
        assert max(thread_counts) == count
