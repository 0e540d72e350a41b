"""The undocumented JAX interfaces that `frameworks/jax/lowering.py` relies on.

If a JAX upgrade breaks the kernel callbacks, these tests show which assumption failed.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from properly.engines.frameworks.jax import lowering

X = np.arange(6000.0).reshape(30, 200)


def make_probe(inspect):
    """Return a JAX identity function and a list.

    Each time JAX lowers the function to MLIR, `inspect(context, value)` is appended to the list.
    """
    probe, results = Primitive("probe"), []
    probe.def_abstract_eval(lambda aval: aval)

    def lower_probe(context, value):
        results.append(inspect(context, value))
        return [value]

    mlir.register_lowering(probe, lower_probe, cacheable=False)
    return probe.bind, results


def test_context_distinguishes_programs_that_support_callbacks():
    probe, results = make_probe(lambda context, _: lowering.supports_callback(context))
    program = jax.jit(probe)
    program.lower(X)
    program.lower(X[:0])
    program.trace(X).lower(lowering_platforms=("cuda",))
    jax.export.export(program, platforms=["cpu"])(X)
    assert results == [True, False, False, False]


@pytest.mark.parametrize(
    ("transform", "axes"),
    [
        (lambda x: x, (0, 1)),
        (lambda x: x.T, (1, 0)),
        (lambda x: x.reshape(30, 1, 200), (0, None, 1)),
        (lambda x: jnp.broadcast_to(x.T, (2, 200, 30)), (None, 1, 0)),
    ],
)
def test_find_source_buffer_follows_views_to_program_input(transform, axes):
    probe, views = make_probe(lambda _, value: lowering.find_source_buffer(value)[1])
    jax.jit(lambda x: probe(transform(x))).lower(X)
    assert views[0].axes == axes
    np.testing.assert_array_equal(views[0].view_buffer(X), transform(X))


def test_buffer_callback_passes_writable_contiguous_buffers():
    def double_input(_, outputs, buffer):
        assert np.asarray(buffer).flags.c_contiguous
        np.multiply(np.asarray(buffer), 2, out=np.asarray(outputs[0]))

    call = buffer_callback(double_input, [jax.core.ShapedArray(X.T.shape, X.dtype)])
    np.testing.assert_array_equal(jax.jit(lambda x: call(x.T)[0])(X), 2 * X.T)
