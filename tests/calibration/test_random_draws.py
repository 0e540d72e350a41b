"""Without a seed, random draws differ between calls, forked processes and `vmap` elements."""

import functools
import hashlib
import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

import properly as pr

VECTORS = np.random.default_rng(0).normal(size=(12, 30, 2))
ZEROS = np.zeros(8)
RANDOMISED_CALLS = {
    "pit of counts": lambda **rng: pr.pit(pr.Poisson(0.3), ZEROS, **rng),
    "pit of members": lambda **rng: pr.pit(pr.Ensemble([-1, 0, 1]), ZEROS, **rng),
    "pit of quantiles": lambda **rng: pr.pit(pr.Quantiles([-1, 1], [0.2, 0.8]), ZEROS, **rng),
    "hpd_level": lambda **rng: pr.hpd_level(pr.Binned([-1, 1], [1]), ZEROS, **rng),
    "tarp": lambda **rng: pr.tarp(pr.Ensemble(VECTORS, axis=1), VECTORS[:, 0] + 1, **rng).pit,
    "pairs": lambda **rng: pr.energy_score(pr.Ensemble(VECTORS, axis=1), [0, 0], pairs=9, **rng),
    "sample": lambda **rng: pr.Normal(0, 1).sample(8, **rng),
    "sample of vectors": lambda **rng: pr.MultivariateNormal([0, 0], np.eye(2)).sample(4, **rng),
    "labelled pit": lambda **rng: pr.pit(pr.Normal(0, 0), xr.DataArray(ZEROS), **rng),
    "labelled sample": lambda **rng: pr.Normal(xr.DataArray(ZEROS), 1).sample(2, **rng),
}


@pytest.fixture(autouse=True)
def _make_entropy_reproducible(monkeypatch):
    counter = itertools.count()
    monkeypatch.setattr(
        os, "urandom", lambda size: hashlib.shake_128(b"%d" % next(counter)).digest(size)
    )


def compute_rank_pit(members, observed, rng=None):
    return pr.pit(pr.Ensemble(members, axis=-1), observed, rng=rng)


@pytest.mark.parametrize("name", RANDOMISED_CALLS)
def test_random_draws_repeat_only_with_explicit_seed(name):
    call = RANDOMISED_CALLS[name]
    numpy_state, torch_state = np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
    assert (call() != call()).all()
    np.testing.assert_array_equal(call(rng=3), call(rng=3))
    np.testing.assert_equal(np.random.get_state(), numpy_state)  # noqa: NPY002
    assert torch.get_rng_state().equal(torch_state)


def test_seeded_random_stream_is_stable():
    expected = np.random.default_rng([int.from_bytes(b"properly"), 7]).random(8, np.float32)
    np.testing.assert_allclose(pr.pit(pr.Normal(0, 0), ZEROS, rng=7), expected)


def test_unseeded_pit_is_uniform_across_small_batches():
    batches = np.random.default_rng(1).binomial(1, 0.1, (300, 4))
    pit = np.concatenate([pr.pit(pr.Bernoulli(0.1), batch) for batch in batches])
    # If every call reused the same random numbers, the p-value would be about 1e-150.
    assert stats.kstest(pit, "uniform").pvalue > 1e-8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_forked_workers_do_not_share_draws():
    script = """
import os, properly as pr
forecast = pr.Bernoulli(0.5)
pr.pit(forecast, 0)
for _ in range(2):
    if not os.fork():
        print(pr.pit(forecast, [0, 0, 0]), flush=True)
        os._exit(0)
    os.wait()
"""
    first, second = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    assert first != second


@pytest.mark.parametrize("make_rng", [lambda: None, functools.partial(np.random.default_rng, 0)])
def test_lazy_result_is_reproducible(make_rng):
    members = xr.DataArray(VECTORS, dims=["case", "member", "variable"]).chunk(case=5)
    forecast, observed = pr.Ensemble(members, dim="member"), members.mean("member")
    rng = make_rng()
    for call in (
        lambda: pr.pit(forecast, observed, rng=rng),
        lambda: pr.tarp(forecast, observed, variable_dims="variable", rng=rng).pit,
        lambda: pr.energy_score(forecast, observed, variable_dims="variable", pairs=9, rng=rng),
        lambda: pr.Normal(observed, 1).sample(2, rng=rng),
    ):
        result = call()
        np.testing.assert_array_equal(result.values, result.values)
        assert (result != call()).all()


def test_reports_and_comparisons_default_to_seed_zero():
    forecast, observed = pr.Ensemble(VECTORS[..., 0].T.round(), axis=1), VECTORS[0, :, 1].round()
    models = {"members": forecast, "normal": pr.Normal(0, 1), "shifted": pr.Normal(0.1, 1)}
    reports = [pr.report(forecast, observed, **options).to_dict() for options in ({}, {"rng": 0})]
    np.testing.assert_equal(*reports)
    assert str(pr.compare(models, observed)) == str(pr.compare(models, observed, rng=0))


JAX_TRANSFORMS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "scan": lambda function: functools.partial(jax.lax.map, function),
}


@pytest.mark.parametrize("transform", JAX_TRANSFORMS)
@pytest.mark.parametrize("rng", [None, np.random.default_rng(0), torch.Generator()])
def test_jax_transforms_require_prng_key(transform, rng):
    for call in (
        lambda y: compute_rank_pit(ZEROS, y, rng),
        lambda y: pr.pit(pr.Poisson(2), y, rng=rng),
        lambda y: pr.pit(pr.Censored(pr.Normal(0, 1), lower=0), y, rng=rng),
        lambda y: pr.pit(pr.Mixture(pr.Poisson([1, 2]), [1, 1], axis=0), y, rng=rng),
        lambda y: pr.hpd_level(pr.Binned([0, 1], [1]), y, rng=rng),
        lambda y: pr.hpd_level(pr.Uniform(0, 1), y, rng=rng),
        lambda y: y + pr.Normal(0, 1).sample(8, rng=rng),
    ):
        with pytest.raises(ValueError, match="pass a JAX key"):
            JAX_TRANSFORMS[transform](call)(ZEROS)


@pytest.mark.unoptimised
@pytest.mark.slow
def test_traced_prng_key_matches_eager_draws():
    def compute_randomised_diagnostics(key):
        vectors = pr.Ensemble(jnp.asarray(VECTORS), axis=1)
        return (
            compute_rank_pit(jnp.zeros((8, 3)), ZEROS, key),
            pr.energy_score(vectors, np.zeros(2), pairs=9, rng=key),
            pr.Logistic(0, 1).sample(3, rng=key),
            pr.MultivariateNormal([0, 0], np.eye(2)).sample(3, rng=key),
        )

    compiled, keys = jax.jit(compute_randomised_diagnostics), jax.random.split(jax.random.key(0))
    for first, second, eager in zip(
        *map(compiled, keys), compute_randomised_diagnostics(keys[0]), strict=True
    ):
        assert (first != second).all()
        np.testing.assert_allclose(first, eager, 1e-10)


def test_eager_jax_gradients_do_not_require_prng_key():
    gradient = jax.grad(lambda p: pr.pit(pr.Bernoulli(p), 0))
    assert gradient(0.5) != gradient(0.5)


def test_jit_without_prng_key_returns_nan_only_for_ties():
    @jax.jit
    def compute_levels(scale, y):
        normal, plateau = pr.Normal(0, scale), pr.Gridded([-1, 1, 3, 4], [1, 1, 0, 0])
        return pr.pit(normal, y), pr.hpd_level(normal, y), pr.hpd_level(plateau, y)

    pit, level, grid_level = compute_levels(np.array([2.0, 0, 0]), np.array([2, 0, 3.5]))
    np.testing.assert_allclose(pit, [stats.norm.cdf(1), np.nan, 1])
    np.testing.assert_allclose(level, [2 * stats.norm.cdf(1) - 1, np.nan, 1])
    np.testing.assert_allclose(grid_level, [2.75 / 3, np.nan, 1])


@pytest.mark.slow
def test_jit_hpd_level_without_prng_key_is_nan_only_for_constant_density():
    level = jax.jit(lambda shape: pr.hpd_level(pr.GeneralizedPareto(shape, 0, 1), 0.5))
    np.testing.assert_allclose(level(np.array([0.0, -1])), [stats.expon.cdf(0.5), np.nan])


def test_torch_vmap_draws_independently_per_element():
    members, observed = torch.zeros(3, 4, 5), torch.zeros(3, 4)
    assert torch.vmap(torch.vmap(compute_rank_pit))(members, observed).unique().numel() == 12
    seeded = functools.partial(compute_rank_pit, rng=2)
    torch.testing.assert_close(
        torch.vmap(seeded)(members, observed)[1], seeded(members[1], observed[1])
    )
    with pytest.raises(ValueError, match="repeat those draws"):
        torch.vmap(functools.partial(seeded, rng=np.random.default_rng(0)))(members, observed)


@pytest.mark.slow
def test_torch_compile_draws_new_random_values_per_call():
    def compute_pits(members, observed):
        return [compute_rank_pit(members, observed, rng) for rng in (None, None, 4)]

    compiled = torch.compile(compute_pits, backend="aot_eager", fullgraph=True)
    inputs = torch.zeros(6, 3), torch.zeros(6)
    first, second = compiled(*inputs), compiled(*inputs)
    assert torch.stack([*first[:2], *second[:2]]).unique().numel() == 24
    torch.testing.assert_close(first[2], compute_rank_pit(*inputs, 4))
