"""Tests that fail if JAX renames its private trace classes or changes how traces are nested."""

import jax
import jax.numpy as jnp
import pytest

from properly.arrays.jax_compat import is_jax_reusing_constants

TRANSFORMS = {
    "eager": (lambda function: function, False),
    "grad": (jax.grad, False),
    "jvp": (lambda function: lambda x: jax.jvp(function, (x,), (x,)), False),
    "jit": (jax.jit, True),
    "vmap": (lambda function: lambda x: jax.vmap(function)(x[None]), True),
    "scan": (lambda function: lambda x: jax.lax.map(function, x[None]), True),
    "grad inside jit": (lambda function: jax.jit(jax.grad(function)), True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_is_jax_reusing_constants_detects_jit_vmap_and_scan(name):
    (transform, expected), results = TRANSFORMS[name], []

    def record_result(x):
        results.append(is_jax_reusing_constants())
        return x

    transform(record_result)(jnp.ones(()))
    assert results == [expected]
