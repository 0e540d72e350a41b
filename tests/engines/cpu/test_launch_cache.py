"""A cached kernel call is reused for new values, but never for other dtypes, shapes or strides."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.engines import (
    assert_within,
    compute_gradients,
    force_engine,
    isolate_launch_cache,
    run_on_engine,
)

import properly as pr
from properly.engines.cpu import launch_cache, scheduler

CALLS = {
    "crps": lambda x, y: pr.crps(pr.Ensemble(x, axis=-1), y),
    "bounded": lambda x, y: pr.crps(pr.Ensemble(x, axis=-1), y, lower=0.3),
    "moments": lambda x, y: pr.dawid_sebastiani(pr.Ensemble(x, axis=-1), y),
    "energy": lambda x, y: pr.energy_score(pr.Ensemble(x, axis=-1), y),
}
SHAPE = (70, 3, 20)


def draw_arrays(seed, shape=SHAPE):
    rng = np.random.default_rng(seed)
    return rng.random(shape), rng.random(shape[:-1])


@pytest.mark.parametrize("name", CALLS)
def test_launch_cache_distinguishes_strides_and_dtypes(name):
    transforms = [
        lambda x, y: (x, y),
        lambda x, y: (x[::-1], y[::-1]),
        lambda x, y: (x, y > 0.5),
        lambda x, y: (x, (3 * y).astype("i4")),
        lambda x, y: (x, y.astype("f4")),
        lambda x, y: (x, np.broadcast_to(y[0, 0], y.shape)),
        lambda x, y: (x, np.asfortranarray(y)),
        lambda x, y: (x, y[0].astype("f4")),
        lambda x, y: (np.ma.array(x, mask=x > 0.999), y),
    ]
    for seed, transform in enumerate(2 * transforms):
        arrays = transform(*draw_arrays(seed))
        with force_engine("numba"):
            actual = CALLS[name](*arrays)
        with force_engine("numpy"):
            assert_within(actual, CALLS[name](*arrays), 1e-12, 10)


@pytest.mark.parametrize("cases", [67, 300])
def test_interior_member_axis_matches_numpy(cases, set_threads, monkeypatch):
    x, y = draw_arrays(0, (5, cases, 7))
    strided_members = np.ascontiguousarray(x.mT).mT
    set_threads(3)
    for min_cost in 1 << 18, 1:
        monkeypatch.setattr(scheduler, "_MIN_THREADED_CHUNK_COST", min_cost)
        monkeypatch.setattr(scheduler, "_MIN_CHUNK_COST", min_cost)
        for call in CALLS["crps"], CALLS["moments"]:
            assert_within(
                run_on_engine("numba", call, strided_members, y),
                run_on_engine("numpy", call, x, y),
                1e-12,
                10,
            )


def test_cached_launch_detects_invalid_values():
    p, y = np.full(100, 0.5), np.ones(100)
    with force_engine("numba"):
        for _ in range(2):
            np.testing.assert_array_equal(pr.brier_score(pr.Bernoulli(p), y), 0.25)
            with pytest.raises(ValueError, match="must be 0 or 1"):
                pr.brier_score(pr.Bernoulli(p), 2 * y)


@pytest.mark.parametrize("name", CALLS)
def test_concurrent_cached_calls_match_serial_results(name):
    def compute_score(seed):
        with pr.use_engine("numba"):
            return CALLS[name](*draw_arrays(seed, (400, 3, 60)))

    with ThreadPoolExecutor(8) as callers:
        actual = list(callers.map(compute_score, range(64)))
    np.testing.assert_array_equal(actual, [compute_score(seed) for seed in range(64)])


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_cache_retains_no_arrays(name):
    arrays = draw_arrays(0)
    leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
    with force_engine("numba"), isolate_launch_cache() as cache:
        score = CALLS[name](*arrays)
        CALLS[name](*leaves).sum().backward()
    references = [weakref.ref(item) for item in (*arrays, *leaves, score)]
    del arrays, leaves, score
    gc.collect()
    assert cache.cache_info().currsize
    assert all(ref() is None for ref in references)


def test_cache_size_is_bounded():
    assert launch_cache._get_entry.cache_info().maxsize == launch_cache._MAX_ENTRIES
    x, y = draw_arrays(0, (100, 5))
    expected = run_on_engine("numpy", CALLS["crps"], x, y)
    with isolate_launch_cache(max_entries=8) as cache:
        for cases in range(40, 100):
            actual = run_on_engine("numba", CALLS["crps"], x[:cases], y[:cases])
            assert_within(actual, expected[:cases], 1e-12)
    assert cache.cache_info().currsize == 8


@pytest.mark.parametrize("name", ["bounded", "energy"])
def test_scores_do_not_depend_on_requires_grad(name):
    x, y = map(torch.tensor, draw_arrays(0))
    x[0, 0, 0] = torch.nan
    for pair in (x, y), (x[1].float(), y[1].float()):
        expected = CALLS[name](pair[0].clone().requires_grad_(), pair[1])
        torch.testing.assert_close(CALLS[name](*pair), expected.detach(), equal_nan=True)


def test_second_derivatives_with_numpy_constants_pass_gradgradcheck():
    def compute_score(values):
        forecast = pr.Quantiles(values, [0.1, 0.5, 0.9], axis=1)
        return pr.wis(forecast, 0.25) * pr.crps(pr.Normal(0.1, values[:, 2]), 0.3)

    values = torch.tensor(draw_arrays(0, (4, 3))[0], requires_grad=True)
    assert torch.autograd.gradgradcheck(compute_score, [values])


@pytest.mark.parametrize(("cases", "size"), [(100, 2), (3, 2), (3, 100), (40, 70_000)])
def test_gradient_kernel_without_inputs_returns_zeros(cases, size):
    forecast = pr.Categorical(np.full(size, 1 / size))
    [actual] = compute_gradients("numba", lambda y: pr.log_score(forecast, y), np.ones(cases))
    np.testing.assert_array_equal(actual, np.zeros(cases))
