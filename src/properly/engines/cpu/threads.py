"""A thread pool for CPU kernels. Numba's pools are unsafe after a fork or in concurrent calls."""

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 1024
_thread_count: int | None = None
_is_threading_disabled = ContextVar("is_threading_disabled", default=False)


def set_num_threads(count: int | None) -> None:
    """Set how many threads one call may use, for the whole process.

    Parameters
    ----------
    count
        At least 1, or None for the default: the CPUs that this process may run on, or
        ``OMP_NUM_THREADS`` if that is fewer. Scores do not depend on the thread count.

    Examples
    --------
    >>> pr.set_num_threads(1)
    >>> pr.get_num_threads()
    1
    >>> pr.set_num_threads(None)
    """
    global _thread_count
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"count must be an integer, or None for the default; got {count!r}")
        count = operator.index(count)
        if not 1 <= count <= _MAX_THREADS:
            raise ValueError(
                f"count must be from 1 to {_MAX_THREADS}, or None for the default; got {count}"
            )
    _thread_count = count


def get_num_threads() -> int:
    """Return how many threads one call may use. See `set_num_threads`."""
    if _is_threading_disabled.get():
        return 1
    if _thread_count is not None:
        return _thread_count
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # OMP_NUM_THREADS may list a count per nesting level of parallelism, as in "4,2". Use the first.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpu_count, int(limit)) if limit.isdecimal() and int(limit) else cpu_count


@contextlib.contextmanager
def override_context_variable[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Set `variable` to `value` in the current thread, for the duration of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def disable_threading() -> contextlib.AbstractContextManager[None]:
    """Return a context in which `get_num_threads` returns 1."""
    return override_context_variable(_is_threading_disabled, True)


@functools.cache
def _get_thread_pool() -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    # The executor starts threads on demand, so a large maximum has no cost.
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="properly")


def wait_for_workers() -> None:
    """Wait for all running tasks to finish, which `run_tasks` does not do when it raises."""
    pool = _get_thread_pool()
    _get_thread_pool.cache_clear()
    pool.shutdown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def run_with_deferred_interrupts[Result](function: Callable[[], Result]) -> Result:
    """Call `function` off the main thread, so that Ctrl-C is raised only after it returns."""
    if threading.current_thread() is threading.main_thread():
        # Starting a thread raises RuntimeError during interpreter shutdown. In that case `future`
        # stays None, and `function` runs on this thread.
        future = None
        with contextlib.suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(1, thread_name_prefix="properly") as executor:
                future = executor.submit(function)
                future.exception()
        if future is not None:
            return future.result()
    return function()


def run_tasks[Result](
    task: Callable[[int], Result],
    task_count: int,
    thread_count: int,
    collect: Callable[[Result], object] = lambda _: None,
) -> None:
    """Run `task(i)` for each i in `range(task_count)`, and pass the results to `collect` in order.

    The calling thread runs tasks too, and handles Ctrl-C between tasks. After any exception, the
    other threads finish their current task and stop.
    """
    if min(thread_count, task_count) < 2:
        for index in range(task_count):
            collect(task(index))
        return
    lock, pending = threading.Lock(), list(reversed(range(task_count)))
    results: dict[int, Result] = {}
    next_index = 0

    def run_pending_tasks() -> None:
        nonlocal next_index
        try:
            while True:
                with lock:
                    if not pending:
                        return
                    index = pending.pop()
                result = task(index)
                with lock:
                    results[index] = result
                    while next_index in results:
                        collect(results.pop(next_index))
                        next_index += 1
        finally:
            with lock:
                pending.clear()

    futures = []
    try:
        # During interpreter shutdown `submit` raises RuntimeError, so this thread runs all tasks.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(thread_count, task_count) - 1):
                futures.append(_get_thread_pool().submit(run_pending_tasks))
        run_pending_tasks()
    finally:
        with lock:
            pending.clear()
    for future in futures:
        if not future.cancel():
            future.result()
