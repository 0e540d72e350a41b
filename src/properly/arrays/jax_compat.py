"""Queries of JAX's tracing state and configuration. JAX is used only if it is already loaded.

This is the only module that depends on JAX's internals: the class names of the `Trace` objects that
implement transformations such as `jax.grad`, and their `parent_trace` attribute.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from properly.arrays.torch_compat import is_dynamo_compiling

# The class names of JAX's `Trace` objects for eager evaluation and differentiation. If only these
# are active, JAX reruns the Python code on every call, unlike under `jax.jit`.
_EAGER_TRACE_NAMES = frozenset({"EvalTrace", "JVPTrace", "LinearizeTrace", "JaxprTrace"})


def is_jax_reusing_constants() -> bool:
    """Whether the caller runs under a JAX transformation such as `jit`, `scan` or `vmap`.

    These run the Python code once, so a NumPy random draw would be reused as a constant.
    """
    if "jax" not in sys.modules or is_dynamo_compiling():
        return False
    import jax.extend.core

    trace = jax.extend.core.find_top_trace(())  # type: ignore[no-untyped-call]
    while trace is not None:
        if type(trace).__name__ not in _EAGER_TRACE_NAMES:
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def is_rank_promotion_restricted() -> bool:
    """Whether `jax_numpy_rank_promotion` is "warn" or "raise"."""
    setting = getattr(sys.modules.get("jax"), "numpy_rank_promotion", None)
    return setting is not None and not is_dynamo_compiling() and setting.value != "allow"


def allow_rank_promotion[Function: Callable[..., Any]](function: Function) -> Function:
    """Wrap `function` so that it runs with `jax_numpy_rank_promotion` set to "allow".

    This package validates shapes itself, and then broadcasts arrays of different `ndim`.
    """

    @functools.wraps(function)
    def call_with_rank_promotion(*args: object, **kwargs: object) -> object:
        if not is_rank_promotion_restricted():
            return function(*args, **kwargs)
        with sys.modules["jax"].numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return cast("Function", call_with_rank_promotion)
