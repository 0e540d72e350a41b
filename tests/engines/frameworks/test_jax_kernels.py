"""JAX programs give the same results whether they call the CPU kernels or use only XLA."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet
from support import crps_oracle
from support.engines import run_python

import properly as pr
from properly.engines.primitives.sort.primitive import sort_members

rng = np.random.default_rng(0)
X, Y, W = rng.normal(size=(40, 3)), rng.normal(size=40), 1 + rng.random((40, 3))
VECTORS, OUTCOMES = rng.normal(size=(40, 5, 2)), rng.normal(size=(40, 2))
LARGE = rng.normal(size=(20_000, 3))


def compute_crps(x, y=0.25, w=None, axis=-1):
    return pr.crps(pr.Ensemble(x, axis=axis, weights=w), y, fair=0.5)


def compute_loss(x, y=Y):
    return (compute_crps(x, y) ** 2).sum()


def make_ensemble_scorer(score, **options):
    return lambda x, y: score(pr.Ensemble(x, axis=1), y, **options)


def add_gradients(function):
    def compute_value_and_vjp(*arrays):
        result, compute_vjp = jax.vjp(function, *arrays)
        return result, compute_vjp(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    return compute_value_and_vjp


@pytest.fixture
def assert_engines_agree(launched_plans):
    """Return a check that a jitted function gives the same result with and without CPU kernels.

    With kernels, the lowered program must contain exactly as many kernel calls as the check's
    `callback_count` argument.
    """

    def assert_agreement(function, *arrays, callback_count, rtol=1e-10):
        result = {}
        for engine, expected in ("reference", 0), ("numba", callback_count):
            with pr.use_engine(engine):
                lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*arrays)
            assert lowered.as_text().count("python_cpu_callback") == expected
            result[engine] = jax.block_until_ready(lowered.compile()(*arrays))
            assert bool(launched_plans) == bool(expected)
        launched_plans.clear()
        assert_close = partial(np.testing.assert_allclose, rtol=rtol, atol=rtol, strict=True)
        jax.tree.map(assert_close, result["numba"], result["reference"])

    return assert_agreement


@pytest.mark.slow
def test_input_size_determines_engine(launched_plans):
    for cases, engine in (40, "reference"), (20_000, "numba"):
        for function in compute_crps, jax.vmap(compute_crps):
            x = LARGE[:cases]
            assert pr.engine_of(jax.jit(function), x).engine == engine
            expected = crps_oracle.integrate_crps(x, 0.25, None, 0.5)
            np.testing.assert_allclose(jax.jit(function)(x), expected, rtol=1e-12)
        assert pr.engine_of(jax.grad(compute_loss), LARGE[:cases], 0.0).engine == engine
        assert bool(launched_plans) == (engine == "numba")
    with pr.use_engine("reference"):
        assert pr.engine_of(jax.jit(partial(compute_crps)), LARGE).engine == "reference"


def test_short_formulas_use_xla():
    brier = jax.jit(lambda p: pr.brier_score(pr.Bernoulli(p), 1.0))
    assert "XLA fuses" in pr.engine_of(brier, np.full(100_000, 0.5)).reason


def compute_normal_log_score(loc, root, y):
    return pr.log_score(pr.MultivariateNormal(loc, covariance=root.mT @ root), y)


def compute_weighted_variogram(x, y, pairs):
    return pr.variogram_score(pr.Ensemble(x, axis=1), y, pair_weights=pairs + pairs.T)


SCORES = {
    "weighted CRPS": (compute_crps, [X, Y, W], 2),
    "energy": (make_ensemble_scorer(pr.energy_score), [VECTORS, OUTCOMES], 4),
    "kernel": (make_ensemble_scorer(pr.kernel_score, multivariate=True), [VECTORS, OUTCOMES], 4),
    "variogram": (make_ensemble_scorer(pr.variogram_score, p=1), [VECTORS, OUTCOMES], 4),
    "pair weights, whose gradient has no kernel": (
        compute_weighted_variogram,
        [VECTORS, OUTCOMES, W[:2, :2]],
        3,
    ),
    "formula": (make_ensemble_scorer(pr.error_spread_score), [X, Y], 2),
    "quadratic form": (compute_normal_log_score, [OUTCOMES[::-1], VECTORS, OUTCOMES], 2),
}


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_primitive_values_and_gradients_match_reference(name, assert_engines_agree):
    function, arrays, callback_count = SCORES[name]
    assert_engines_agree(add_gradients(function), *arrays, callback_count=callback_count)
    stacked = [np.stack([arrays[0], arrays[0][::-1]]), *arrays[1:]]
    mapped = jax.vmap(function, (0, *[None] * (len(arrays) - 1)))
    assert_engines_agree(add_gradients(mapped), *stacked, callback_count=callback_count)


def test_sort_kernel_matches_reference_under_jit(assert_engines_agree):
    def sort_last_axis(x):
        return sort_members(x, None)[0]

    assert_engines_agree(add_gradients(sort_last_axis), X, callback_count=2)
    assert_engines_agree(
        add_gradients(jax.vmap(sort_last_axis, 1)), np.where(X > 2, np.nan, X).T, callback_count=2
    )


def run_scan(x):
    return jax.lax.scan(lambda x, y: (x + compute_crps(x, y)[:, None], 0), x, Y[:3])[0].sum()


def run_while_loop(x):
    return jax.lax.while_loop(lambda x: compute_loss(x) < 300, lambda x: 2 * x, x)


def compute_tangent(x, tangents):
    return jax.jvp(compute_crps, [x], [tangents])[1]


# Each value is (function, expected number of kernel callbacks). JAX caches traces by function
# identity, so some entries use `partial` to create a new function for each engine.
TRANSFORMED = {
    "jvp": (lambda x: jax.jvp(compute_crps, [x], [W]), 1),
    "jacfwd": (jax.jacfwd(compute_crps), 0),
    "jacrev": (jax.jacrev(compute_crps), 1),
    "hessian": (jax.hessian(compute_loss), 0),
    "third": (
        jax.grad(lambda x: jax.jvp(jax.grad(lambda x: compute_loss(x * x)), [x], [W])[1].sum()),
        1,
    ),
    "grad of grad": (jax.grad(lambda x: jax.grad(compute_loss)(x).var()), 2),
    "transposed vjp": (lambda x: jax.linear_transpose(jax.vjp(compute_crps, x)[1], Y)((W,)), 0),
    "transposed vmap": (
        lambda x: jax.linear_transpose(jax.vmap(partial(compute_tangent, x)), W[None])(Y[None]),
        0,
    ),
    "taylor": (lambda x: jet.jet(compute_loss, [x], [[W, W]]), 0),
    "scan": (jax.grad(run_scan), 2),
    "while": (run_while_loop, 1),
    "cond": (jax.grad(lambda x: jax.lax.cond(x[0, 0] < 9, partial(compute_loss), jnp.sum, x)), 2),
    "checkpoint": (lambda x: jax.grad(jax.checkpoint(partial(compute_loss)))(x), 2),
    "inner jit": (lambda x: jax.grad(jax.jit(partial(compute_loss)))(x), 2),
    "checkify": (lambda x: checkify.checkify(compute_crps)(x)[1], 1),
    "vmap of grad": (lambda x: jax.vmap(jax.grad(compute_crps, (0, 1)))(x, Y), 1),
    "vmap of grad of a broadcast operand": (
        lambda x: jax.vmap(jax.grad(compute_crps), (None, 0))(x[0], Y),
        1,
    ),
    "vmap over weights": (lambda x: jax.vmap(partial(compute_crps, x[0], 0.0))(W), 1),
    "crossed vmaps": (
        jax.grad(
            lambda x: jax.vmap(jax.vmap(compute_crps, (1, None)), (None, 0))(x.T, Y[:2]).var()
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMED)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_jax_transformations_match_reference(name, assert_engines_agree):
    function, callback_count = TRANSFORMED[name]
    assert_engines_agree(function, X, callback_count=callback_count)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.int32, jnp.bool_])
@pytest.mark.slow
def test_engines_agree_for_each_input_dtype(dtype, assert_engines_agree):
    assert_engines_agree(
        compute_crps, jnp.asarray(4 * X, dtype), Y.astype("f4"), callback_count=1, rtol=1e-5
    )


def test_engines_agree_on_missing_values_and_empty_input(assert_engines_agree):
    x, y = X.copy(), Y.copy()
    x[0, 0], x[1, 1], y[2] = np.nan, np.inf, np.nan
    assert_engines_agree(add_gradients(compute_crps), x, y, callback_count=2)
    assert_engines_agree(add_gradients(compute_crps), x[:0], y[:0], callback_count=0)


def test_lowering_uses_x64_setting_from_tracing(assert_engines_agree):
    def compute_float64_gradient(x):
        with jax.enable_x64():
            return jax.grad(lambda x: compute_loss(x.astype(float)))(x)

    with jax.enable_x64(False):
        assert_engines_agree(compute_float64_gradient, X.astype("f4"), callback_count=2, rtol=1e-6)


def test_transposed_members_and_gradients_are_not_copied():
    x = np.ascontiguousarray(LARGE.T)
    gradient = jax.jit(jax.grad(lambda x: compute_crps(x, axis=0).sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < x.nbytes / 10
    with pr.use_engine("reference"):
        expected = jax.grad(lambda x: compute_crps(x).sum())(LARGE)
    np.testing.assert_allclose(gradient(x), expected.T, atol=1e-14)


def test_engines_agree_on_transposed_reshaped_and_broadcast_operands(assert_engines_agree):
    def score_views(x):
        transposed = x.transpose(2, 0, 1)[:, None].reshape(1, 50, 30, 3)
        return compute_crps(jnp.broadcast_to(transposed, (2, 50, 30, 3)).swapaxes(0, 2))

    assert_engines_agree(add_gradients(score_views), rng.normal(size=(30, 3, 50)), callback_count=2)
    assert_engines_agree(lambda x: compute_crps(x.T.reshape(-1, 3)), LARGE, callback_count=1)


def test_kernels_support_jax_debugging_modes():
    with jax.disable_jit():
        np.testing.assert_allclose(jax.vmap(compute_crps)(LARGE), compute_crps(LARGE), rtol=1e-12)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.jit(compute_crps)(np.full_like(LARGE, np.nan))


@pytest.mark.slow
def test_exported_and_non_cpu_programs_contain_no_callback(launched_plans):
    program = jax.jit(jax.value_and_grad(partial(compute_loss, y=0.0)))
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("cases, 3"), float)
    for arguments in LARGE, any_size:
        result = jax.export.export(program, platforms=["cpu"])(arguments).call(LARGE)
    for platform in "cuda", "tpu":
        lowered = program.trace(LARGE).lower(lowering_platforms=(platform,))
        assert "callback" not in lowered.as_text()
    assert not launched_plans
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-12), result, program(LARGE))
    assert launched_plans


@pytest.mark.slow
def test_multiple_devices_use_reference():
    code = """
        import jax
        x = np.random.default_rng(0).random((40_000, 3), "f4")
        score = lambda x: pr.crps(pr.Ensemble(x, axis=-1), 0.5)
        both = lambda x: score(x) + jax.grad(lambda x: score(x).sum())(x)[:, 0]
        expected, cases = jax.jit(both)(x), jax.P("cases")
        auto, explicit = jax.sharding.Mesh(jax.devices(), "cases"), jax.make_mesh((2,), ("cases",))
        for program, argument in [
            (jax.jit(both, in_shardings=jax.NamedSharding(auto, cases)), x),
            (jax.jit(both), jax.device_put(x, jax.NamedSharding(auto, cases))),
            (jax.jit(jax.shard_map(both, mesh=auto, in_specs=cases, out_specs=cases)), x),
            (jax.pmap(both), x.reshape(2, -1, 3)),
            (jax.jit(jax.vmap(score)), jax.device_put(x, jax.NamedSharding(explicit, cases))),
        ]:
            result = program(argument)
            assert "callback" not in program.lower(argument).as_text()
            reference = score(x) if result.sharding.mesh == explicit else expected
            print(len(result.devices()), np.allclose(np.ravel(result), reference, atol=1e-6))
        second = jax.device_put(x, jax.devices()[1])
        assert "callback" in jax.jit(both).lower(second).as_text()
        assert jax.jit(both)(second).devices() == second.devices()
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=2).split() == ["2", "True"] * 5


@pytest.mark.slow
def test_concurrent_callers_on_one_core_preserve_subnormals():
    code = """
        import os
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax
        from concurrent.futures import ThreadPoolExecutor
        pr.set_num_threads(4)
        score = lambda x: pr.crps(pr.Ensemble(x, axis=1), 0.0)
        program = jax.jit(lambda x: score(x * x) + score(x + 1))
        x = jax.numpy.ones((500_000, 3))
        with ThreadPoolExecutor(4) as callers:
            results = callers.map(lambda _: program(x + 0), range(20))
            print({float(result[-1]) for result in results})
        print(score(np.full(x.shape, 1e-40, "f4")).astype(float).min())
    """
    scores, minimum = run_python(code).split()
    assert scores == "{3.0}"
    assert math.isclose(float(minimum), 1e-40, rel_tol=1e-3)


@pytest.mark.slow
def test_failed_callback_waits_for_worker_threads():
    code = """
        import threading, time, jax
        from properly.engines.cpu import launch_cache
        pr.set_num_threads(2)
        x = jax.numpy.ones((500_000, 3))
        program = jax.jit(lambda x: pr.crps(pr.Ensemble(x, axis=1), 0.0))
        get_kernel, has_started, events = launch_cache.get_kernel, threading.Event(), []
        def fail_on_caller(plan):
            if not threading.current_thread().name.startswith("properly"):
                has_started.wait(60)
                raise MemoryError
            has_started.set()
            time.sleep(0.2)
            events.append("finished")
            return get_kernel(plan)
        launch_cache.get_kernel = fail_on_caller
        try:
            program(x).block_until_ready()
        except Exception as error:
            print(*events[:1], "MemoryError" in str(error))
        launch_cache.get_kernel = get_kernel
        print(program(x).min())
    """
    assert run_python(code).split() == ["finished", "True", "1.0"]


def test_interval_score_sorts_with_kernel(assert_engines_agree):
    assert_engines_agree(
        add_gradients(make_ensemble_scorer(pr.interval_score, level=0.5)),
        VECTORS[..., 0],
        Y,
        callback_count=5,
    )
