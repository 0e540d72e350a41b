"""Scores under `jit`, `vmap`, `grad` and sharding. Each score's own tests also run on JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import crps_oracle
from support.engines import run_python

import properly as pr
from properly.engines.ir import ArrayEvaluator

rng = np.random.default_rng(0)


def compute_crps(x, y, w=None):
    return pr.crps(pr.Ensemble(x, axis=0, weights=w), y, fair=0.5)


@pytest.mark.parametrize("size", [3, 130])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_crps_supports_vmap_jit_and_second_derivatives(size):
    x, y, w = (
        rng.permutation(3 * size).reshape(3, size) / size,
        rng.random(3),
        1 + rng.random((3, size)),
    )
    mapped = jax.jit(jax.vmap(compute_crps))
    np.testing.assert_allclose(
        mapped(x, y, w), crps_oracle.integrate_crps(x, y, w, 0.5), rtol=1e-12
    )
    check_grads(mapped, (x, y, w), order=2, eps=1e-6)


def test_large_concrete_arrays_use_kernels(launched_plans):
    x, y = rng.random((20, 4000), "f4"), rng.random(4000, "f4")
    actual = compute_crps(jnp.asarray(x), jnp.asarray(y))
    assert isinstance(actual, jax.Array)
    assert launched_plans
    np.testing.assert_allclose(actual, crps_oracle.integrate_crps(x.T, y, None, 0.5), rtol=1e-5)


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.inf, 1], [0, 0, 0]])
def test_invalid_weights_raise_or_give_nan_under_jit(weights):
    arrays = jnp.ones(3), 0.0, jnp.asarray(weights)
    assert jnp.isnan(jax.jit(compute_crps)(*arrays))
    with pytest.raises(ValueError, match="weights"):
        compute_crps(*arrays)


@pytest.mark.slow
def test_scores_run_with_x64_disabled():
    assert run_python("""
        import warnings, jax
        warnings.simplefilter("error")
        score = lambda x, y: pr.crps(pr.Ensemble(x), y, fair=False)
        x = jax.numpy.asarray([0, 2, 7]) + 2**30
        for call in score, jax.jit(score):
            result = call(x, x[1] + 1)
            print(result.dtype, round(9 * float(result), 4))
        print(float(score(jax.numpy.zeros(2), np.int64(2**40))) == 2**40)
    """).split() == ["float32", "10.0", "float32", "10.0", "True"]


@pytest.mark.slow
def test_scores_accept_sharded_cases_and_numpy_likelihoods():
    code = """
        import jax
        from support.crps_oracle import integrate_crps
        mesh = jax.make_mesh((2,), ("cases",))
        for size, w in (3, np.exp([-200.0, -201, -202])), (20, None), (129, None):
            x = np.random.default_rng(0).random((4, size), "f4")
            sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("cases")))
            score = jax.jit(lambda x: pr.crps(pr.Ensemble(x, axis=1, weights=w), 0.5, fair=False))
            print(np.allclose(score(sharded), integrate_crps(x, 0.5, w, False)))
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=2).split() == ["True"] * 3


def test_weight_gradients_allocate_no_pair_array():
    def measure_temporary_copies(size):
        x = jnp.ones((size, 1000), "f4")
        gradient = jax.jit(jax.grad(lambda *arrays: compute_crps(*arrays).sum(), (0, 2)))
        return gradient.lower(x, x[0], x).compile().memory_analysis().temp_size_in_bytes / x.nbytes

    assert measure_temporary_copies(128) < 1.5 * measure_temporary_copies(32)


@pytest.mark.parametrize(
    ("name", "expected_gradient"), [("max", [0, 1, 1, 1, 0]), ("min", [3, 0, 0, 0, 0])]
)
@pytest.mark.slow
def test_unrolled_extremum_splits_gradient_among_ties(name, expected_gradient):
    x = jnp.asarray([0.0, 2, 2, 2, 1])
    extreme = getattr(ArrayEvaluator(jnp, x, may_unroll=True), name)
    assert extreme(x) == getattr(x, name)()
    assert jnp.isnan(extreme(x.at[2].set(np.nan)))
    np.testing.assert_allclose(jax.grad(lambda x: 3 * extreme(x)[0])(x), expected_gradient)


def test_primitives_with_equal_options_have_distinct_jit_cache_keys():
    x, y = rng.random((4, 3, 2)), rng.random((4, 2))
    for call in pr.energy_score, partial(pr.kernel_score, multivariate=True):
        actual = jax.jit(lambda x, call=call: call(pr.Ensemble(x, axis=1), y))(x)
        np.testing.assert_allclose(actual, call(pr.Ensemble(x, axis=1), y), atol=1e-12)
