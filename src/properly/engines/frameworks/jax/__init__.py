"""Runs a computation (`Primitive`) on JAX arrays that are traced or on an accelerator."""

import functools
from collections.abc import Sequence

import jax

from properly.arrays.jax_compat import allow_rank_promotion
from properly.arrays.libraries import Array, Namespace
from properly.arrays.operands import get_float_bits
from properly.engines.policy import get_forced_engine, record_dispatch
from properly.engines.primitive import Primitive


@functools.partial(jax.jit, static_argnums=(0, 1))
@allow_rank_promotion
def run_reference(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array]
) -> Sequence[Array]:
    """Run `compute_reference` under `jit`, so that JAX compiles all its operations together."""
    return primitive.compute_reference(xp, operands)


def get_unsupported_reason(arrays: Sequence[Array]) -> str | None:
    """Return why a program on `arrays` cannot call the CPU kernels, or None if it may."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    if jax.default_backend() != "cpu" or not all(mesh.empty for mesh in meshes):
        return "the JAX arrays are sharded, or JAX runs on an accelerator"
    return None


def bind_primitive(
    primitive: Primitive, xp: Namespace, operands: Sequence[Array]
) -> Sequence[Array]:
    """Add `primitive` to JAX's trace as one operation, and return its outputs.

    When JAX compiles the trace, that operation becomes either a CPU kernel call or XLA operations.
    """
    # Import here, because these modules load JAX's compiler interfaces, which no other call needs.
    from properly.engines.frameworks.jax.params import PrimitiveParams
    from properly.engines.frameworks.jax.rules import RESULTS

    # Log a default for `engine_of` to report. If the compiled program can call a CPU kernel, a
    # later record overrides this one.
    reason = "the traced JAX call is small, or its program cannot call a kernel"
    record_dispatch(primitive, operands, "reference", reason)
    operands = [
        xp.astype(a, xp.float32) if a is not None and 0 < get_float_bits(a) < 32 else a
        for a in operands
    ]
    is_present = tuple(operand is not None for operand in operands)
    jaxpr = run_reference.trace(primitive, xp, operands).jaxpr
    params = PrimitiveParams(
        primitive, is_present, jaxpr, jax.enable_x64.value, get_forced_engine()
    )
    return RESULTS.bind(*[a for a in operands if a is not None], params=params)  # type: ignore[no-any-return, no-untyped-call]
