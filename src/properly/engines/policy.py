"""Engine selection: `select_engine`, the options that override it, and a log of its decisions."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Literal, NamedTuple

from properly.arrays.libraries import Array
from properly.engines.cpu import launch_cache
from properly.engines.cpu.launch_cache import LaunchCacheEntry
from properly.engines.cpu.threads import override_context_variable
from properly.engines.primitive import Engine, Primitive

JIT_MIN_ELEMENTS = 1 << 15
"""CPU calls on more elements than this use a kernel at once. NumPy takes 1 ms at this size."""

JIT_WARMUP_ELEMENTS = 1 << 22
"""Warm-up threshold: repeated small calls switch to a kernel after this many elements in total.

Calls are counted separately per primitive, dtype and shape. By this total, NumPy has taken about as
long as loading a kernel does.
"""

# Each call adds at least this many elements to its total, to account for NumPy's fixed overhead. A
# kernel is used once the total reaches `JIT_WARMUP_ELEMENTS`.
_MIN_ELEMENTS_PER_CALL = 1 << 12
_MAX_WARMUP_KEYS = 4096

SMALL_CALL_REASON = "the call is too small to be worth a kernel"
_FORCED_REASON = "use_engine asks for it"


class DispatchRecord(NamedTuple):
    """The engine that one primitive used, and the reason."""

    priority: tuple[bool, int]
    """The primitive's `(not is_auxiliary, estimated cost)`. `engine_of` reports the maximum."""
    engine: str
    reason: str


_forced_engine: ContextVar[Engine | None] = ContextVar("forced_engine", default=None)
_is_compilation_deferred = ContextVar("is_compilation_deferred", default=False)
_processed_elements: dict[int, int] = {}
dispatch_log: ContextVar[list[DispatchRecord] | None] = ContextVar("dispatch_log", default=None)

get_forced_engine = _forced_engine.get


@contextlib.contextmanager
def use_engine(engine: Literal["numba", "reference"]) -> Iterator[None]:
    """Score with one engine, whatever the size of the arrays.

    By default, CPU calls on over 32,768 values use compiled kernels. Smaller calls use the array
    API formula until they have been repeated 128 to 1,024 times, depending on their size. The
    setting applies to the current thread, and `engine_of` shows its effect. A JAX function keeps
    the setting under which it was first traced, and code that PyTorch traces ignores the setting.

    Parameters
    ----------
    engine
        ``"numba"`` for the CPU kernels (GPU tensors still use the GPU kernels), or ``"reference"``
        for the array API formula on any device.

    Examples
    --------
    >>> with pr.use_engine("numba"):
    ...     print(pr.crps(pr.Ensemble([0.0, 2.0, 6.0, 8.0]), 3.0, fair=False))
    1.25
    """
    if engine not in ("numba", "reference"):
        raise ValueError(f'engine must be "numba" or "reference"; got {engine!r}')
    with restore_forced_engine(engine):
        yield


def restore_forced_engine(engine: Engine | None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `get_forced_engine` returns `engine`, which may be None."""
    return override_context_variable(_forced_engine, engine)


def defer_compilation(is_enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Return a context that makes large calls, like small ones, use NumPy at first.

    They switch to a compiled kernel after `JIT_WARMUP_ELEMENTS` elements in total.

    This saves a short job the time to import Numba. The context has no effect if `is_enabled` is
    false or a kernel is already loaded.
    """
    is_deferred = is_enabled and not launch_cache.has_loaded_kernel()
    return override_context_variable(_is_compilation_deferred, is_deferred)


def select_engine(
    primitive: Primitive,
    operands: Sequence[Array],
    backend: Literal["host", "gpu", "jax"],
    unsupported_reason: str | None = None,
    entry: LaunchCacheEntry | None = None,
    needs_grad: Sequence[bool] | None = None,
) -> tuple[Engine, str]:
    """Return the engine for a call and the reason for it, and record both for `engine_of`.

    Parameters
    ----------
    unsupported_reason
        Why the array library or device cannot run a kernel for `primitive`, if it cannot.
    entry
        For the "host" backend, the result of `get_launch_cache_entry`, if the caller has it.
    needs_grad
        For the "jax" backend, whether the call computes each operand's gradient. None during
        tracing, when a result of "numba" is provisional: JAX lowering calls this function again.
    """
    engine: Engine
    if (forced := _forced_engine.get()) == "reference":
        engine, reason = "reference", _FORCED_REASON
    elif unsupported_reason:
        engine, reason = "reference", unsupported_reason
    elif backend == "gpu":
        engine, reason = "triton", "the GPU kernels cover the call"
    elif forced:
        engine, reason = "numba", _FORCED_REASON
    elif backend == "jax":
        engine, reason = _compare_with_xla(primitive, operands, needs_grad)
    else:
        entry = entry or launch_cache.get_launch_cache_entry(primitive, operands)
        engine, reason = _compare_with_numpy(primitive, operands, entry)
    # `get_unsupported_reason` can import Numba, so call it only after choosing a kernel. If
    # `entry.launch` holds a cached kernel launcher, an earlier call has already passed this check.
    is_unchecked = backend == "host" and engine == "numba" and not (entry and entry.launch)
    if is_unchecked and (limitation := primitive.get_unsupported_reason("numba", operands)):
        engine, reason = "reference", limitation
    if dispatch_log.get() is not None:
        record_dispatch(primitive, operands, engine, reason)
    return engine, reason


def _compare_with_xla(
    primitive: Primitive, operands: Sequence[Array], needs_grad: Sequence[bool] | None
) -> tuple[Engine, str]:
    if primitive.should_inline_in_xla():
        return "reference", "the JAX arrays are traced, and XLA fuses so short a formula"
    if needs_grad is None or primitive.is_faster_than_xla(operands, needs_grad):
        return "numba", "the traced JAX call is large, and runs on one CPU device"
    return "reference", "the traced JAX call is too small to be worth a kernel"


def _compare_with_numpy(
    primitive: Primitive, operands: Sequence[Array], entry: LaunchCacheEntry
) -> tuple[Engine, str]:
    """Return "numba" and a reason if the call is large or often repeated, else "reference"."""
    if entry.cost is None:
        # The key of the element counter omits the first axis, so that batches of any length share a
        # counter. It is hashed once because `primitive` can be slow to compare. A hash collision
        # only loads a kernel earlier.
        dtype, shape = operands[0].dtype, operands[0].shape[1:]
        entry.warmup_key = hash((type(primitive), primitive, dtype, shape))
        entry.cost = primitive.estimate_cost(operands)
    if entry.cost > JIT_MIN_ELEMENTS and not _is_compilation_deferred.get():
        return "numba", "the call is large, and in host memory"
    if _processed_elements.get(entry.warmup_key, 0) >= JIT_WARMUP_ELEMENTS:
        return "numba", "the call is small, but has been repeated often"
    _add_processed_elements(entry.warmup_key, entry.cost)
    return "reference", SMALL_CALL_REASON


def _add_processed_elements(key: int, cost: int) -> None:
    total = _processed_elements.get(key, 0)
    if not total and len(_processed_elements) >= _MAX_WARMUP_KEYS:
        # An option whose value changes on every call creates many keys. Evict the keys with small
        # totals or, if there are none, all keys.
        totals = _processed_elements.copy()  # Other threads may write during iteration.
        for old_key in [old for old in totals if totals[old] <= JIT_MIN_ELEMENTS] or totals:
            _processed_elements.pop(old_key, None)
    _processed_elements[key] = total + max(cost, _MIN_ELEMENTS_PER_CALL)


def record_dispatch(
    primitive: Primitive, operands: Sequence[Array], engine: str, reason: str
) -> None:
    """Append to `dispatch_log`, if `engine_of` has set it. A call's last record is reported."""
    if (log := dispatch_log.get()) is not None:
        priority = not primitive.is_auxiliary, primitive.estimate_cost(operands)
        log.append(DispatchRecord(priority, engine, reason))
