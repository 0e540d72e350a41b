"""`engine_of`, which reports whether a call ran a CPU kernel, a GPU kernel or array API calls."""

import contextvars
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from properly.engines.cpu.threads import disable_threading, override_context_variable
from properly.engines.policy import DispatchRecord, dispatch_log

_trace_lock = threading.RLock()
_active_traces: list[contextvars.Context] = []


class Route(NamedTuple):
    """The result of `engine_of`."""

    engine: str
    """``"triton"`` (GPU kernel), ``"numba"`` (CPU kernel) or ``"reference"`` (array API formula).

    ``"numpy"`` means that one ensemble was sorted once and searched for many observations.
    """
    reason: str


def run_in_trace_context(function: Callable[[], None]) -> None:
    """Call `function` in the context of the active `engine_of` call, if there is one.

    JAX runs callbacks on its own threads, which do not inherit the caller's context variables.
    """
    innermost = _active_traces[-1:]
    return innermost[0].copy().run(function) if innermost else function()


def engine_of(function: Callable[..., object], /, *arguments: object, **options: object) -> Route:
    """Call `function`, and return which engine did its main work, and why.

    The call runs to completion on one CPU thread. The answer can depend on the sizes and dtypes of
    the arrays, and on which tensors require gradients.

    Parameters
    ----------
    function
        A score, a loss, or any function that calls one. It must not be lazy, or compiled by
        PyTorch. Under `jax.jit`, ``"reference"`` is reported only by the first call, which traces
        the function, and kernels run by concurrent JAX programs on other threads are counted too.
    *arguments, **options
        Passed to `function`.

    Examples
    --------
    >>> pr.engine_of(pr.crps, pr.Ensemble([0.0, 2.0, 7.0]), 3.0)
    Route(engine='reference', reason='the call is too small to be worth a kernel')
    >>> pr.engine_of(pr.crps, pr.Ensemble(np.zeros((10_000, 8)), axis=1), 0.0).engine
    'numba'
    """
    if not callable(function):
        raise TypeError(
            f"engine_of takes a function and then its arguments, but got {type(function).__name__} "
            "first; write pr.engine_of(pr.crps, forecast, observed)"
        )
    log: list[DispatchRecord] = []
    with _trace_lock, disable_threading(), override_context_variable(dispatch_log, log):
        _active_traces.append(contextvars.copy_context())
        try:
            result = function(*arguments, **options)
            if jax := sys.modules.get("jax"):
                jax.block_until_ready(result)
        finally:
            _active_traces.pop()
    # A lazy dask result has a `chunks` attribute. `log` then describes only the trial run that
    # inferred the result's dtype, not the real computation.
    outputs = result if isinstance(result, tuple) else [result]
    if not log or any(getattr(output, "chunks", None) for output in outputs):
        raise ValueError(
            "no engine scored the input, so the call is lazy, compiled or not a score; ask about "
            "the uncompiled function, or about one chunk of a lazy array after loading it"
        )
    main = max(reversed(log), key=lambda record: record.priority)  # On a tie, take the last record.
    return Route(main.engine, main.reason)
