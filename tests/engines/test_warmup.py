"""Small calls use NumPy at first, and switch to a compiled kernel after enough repetitions."""

import numpy as np
import pytest
import torch
from support.engines import run_python

import properly as pr
from properly.engines import policy
from properly.engines.cpu import launch_cache

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((300, 8)), RNG.standard_normal(300)


@pytest.fixture(autouse=True)
def _shorten_warmup_to_three_calls(monkeypatch):
    monkeypatch.setattr(policy, "JIT_WARMUP_ELEMENTS", 3 * 4096)


def _compute_crps(x=X, y=Y, **options):
    return pr.crps(pr.Ensemble(x, axis=1), y, **options)


def _compute_gradient():
    leaf = torch.tensor(X, requires_grad=True)
    return torch.autograd.grad(_compute_crps(leaf, torch.tensor(Y)).sum(), leaf)[0]


@pytest.mark.parametrize(
    "call",
    [
        _compute_crps,
        _compute_gradient,
        lambda: pr.crps(pr.Normal(X[:, 0], abs(X[:, 1])), Y),
        lambda: pr.energy_score(pr.Ensemble(X[:40].reshape(40, 4, 2), axis=1), X[:40, :2]),
    ],
)
def test_kernel_matches_reference_after_warmup(call, launched_plans):
    first = [call() for _ in range(3)][-1]
    assert not launched_plans
    np.testing.assert_allclose(call(), first, rtol=1e-9, atol=1e-15)
    assert launched_plans


def test_batch_lengths_share_warmup_counter():
    for length in 300, 299, 298:
        _compute_crps(X[:length], Y[:length])
    route = pr.engine_of(_compute_crps, X[:200], Y[:200])
    assert route == ("numba", "the call is small, but has been repeated often")


def test_sizes_dtypes_and_options_have_separate_counters(launched_plans):
    for _ in range(3):
        _compute_crps()
    _compute_crps(X[:, :7])
    _compute_crps(X.astype("f4"), Y.astype("f4"))
    _compute_crps(fair=False)
    assert not launched_plans


def test_forced_calls_do_not_advance_warmup(launched_plans):
    with pr.use_engine("reference"):
        for _ in range(5):
            _compute_crps()
    _compute_crps()
    assert not launched_plans


def test_tiny_calls_use_fast_path_after_warmup(launched_plans):
    for _ in range(5):
        _compute_crps(X[:32], Y[:32])
    assert pr.engine_of(_compute_crps, X[:32], Y[:32]).engine == "reference"
    assert not launched_plans


def test_changing_option_evicts_only_cold_counters(monkeypatch):
    monkeypatch.setattr(policy, "_MAX_WARMUP_KEYS", 8)
    monkeypatch.setattr(policy, "JIT_WARMUP_ELEMENTS", 10 * 4096)
    for _ in range(10):
        _compute_crps()
    for step in range(50):
        _compute_crps(fair=step / 100)
    assert len(policy._processed_elements) <= 8
    assert pr.engine_of(_compute_crps).engine == "numba"


def test_deferred_compilation_applies_warmup_to_large_calls(launched_plans, monkeypatch):
    monkeypatch.setattr(launch_cache, "has_loaded_kernel", lambda: False)
    x, y = np.tile(X, (20, 1)), np.tile(Y, 20)
    with policy.defer_compilation():
        _compute_crps(x, y)
        assert not launched_plans
        _compute_crps(x, y)
    assert launched_plans


def test_compilation_is_not_deferred_once_kernel_is_loaded():
    x, y = np.tile(X, (20, 1)), np.tile(Y, 20)
    _compute_crps(x, y)
    with policy.defer_compilation():
        assert pr.engine_of(_compute_crps, x, y).engine == "numba"


@pytest.mark.parametrize(("cases", "calls"), [(512, 1024), (4096, 128)])
@pytest.mark.slow
def test_warmup_call_counts_match_documentation(cases, calls):
    program = f"""
        import sys
        forecast, y = pr.Ensemble(np.ones(({cases}, 8)), axis=1), np.ones({cases})
        for _ in range({calls}):
            pr.crps(forecast, y)
        print("numba" in sys.modules, pr.engine_of(pr.crps, forecast, y).engine)
    """
    assert run_python(program) == "False numba"
