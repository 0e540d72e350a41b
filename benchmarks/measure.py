"""Time properly and other libraries ("peers"), check that they agree, and measure their memory."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

jax.config.update("jax_enable_x64", True)

Call = Callable[[], Any]

_ROUND_COUNT = 4
_SECONDS_PER_ROUND = 0.15
# An implementation this many times slower than the fastest is not timed in later rounds.
_MAX_PEER_SLOWDOWN = 3


@dataclass(frozen=True)
class Peer:
    """An implementation to time against properly. `call()` must match `expected()`."""

    name: str
    call: Call
    expected: Call


@dataclass(frozen=True)
class Benchmark:
    """A call of properly, and equivalent calls of other libraries (`peers`) on the same data."""

    call: Call
    peers: list[Peer]
    floor: Call | None = None
    """A lower bound on the time: a call that only reads the input and writes an output."""
    drop_in: Peer | None = None
    """A call that computes the same score with the module `properly.metrics`."""
    jitted: Sequence[Peer] = ()
    """Other libraries' calls under `jax.jit`. The target speed-up over these is only 1."""
    unlabelled: Call | None = None
    """If `call` takes xarray objects, the equivalent call on their underlying NumPy arrays."""


@dataclass(frozen=True)
class Row:
    """The definition of one benchmark, which is reported as one row of the table named `table`.

    `target` is the required speed-up over other libraries. `build` creates the data on demand, so
    that only one benchmark's data is in memory at a time.
    """

    table: str
    heading: str
    """The header of the column that holds `label`."""
    label: str
    dtype: str
    target: float
    build: Callable[[], Benchmark]


@dataclass(frozen=True)
class Result:
    """The measurements of the benchmark `row`. Times are in seconds and memory in bytes."""

    row: Row
    seconds: float
    peer_seconds: float
    peer_name: str
    floor: float | None
    drop_in: float | None
    jitted: float | None
    unlabelled: float | None
    memory: int | None
    peer_memory: int | None

    @property
    def ratio(self) -> float:
        """The time of the fastest other library divided by the time of properly."""
        return self.peer_seconds / self.seconds


def make_blocking_call(function: Callable[..., Any], *arrays: Any) -> Call:
    """Return a callable that runs the JAX `function` on `arrays` and waits for the result."""
    on_device = [jax.numpy.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(function(*on_device))


def make_backward_call(loss: Callable[..., Any], first: np.ndarray, *others: np.ndarray) -> Call:
    """Return a call that computes the gradient of the mean loss with respect to `first`."""
    leaf, rest = torch.from_numpy(first).requires_grad_(), [*map(torch.from_numpy, others)]
    return lambda: torch.autograd.grad(loss(leaf, *rest).mean(), leaf)[0]


def make_memory_bound_call(output: np.ndarray, *inputs: np.ndarray) -> Call:
    """Return a callable that only sums `inputs` and fills an array like `output`.

    Its time is a lower bound for any function that reads `inputs` and writes `output`.
    """
    tensors = [torch.from_numpy(array) for array in inputs]
    return lambda: (
        [tensor.sum() for tensor in tensors],
        torch.from_numpy(np.empty_like(output)).zero_(),
    )


def measure_min_time(call: Call) -> float:
    """Repeat `call` for `_SECONDS_PER_ROUND`, and return its shortest time.

    The first calls incur page faults, so a call that takes under 5 s runs at least twice, and one
    under 0.5 s at least three times.
    """
    times, deadline = [], time.perf_counter() + _SECONDS_PER_ROUND

    def should_repeat() -> bool:
        return len(times) < 3 and min(times) < (5 if len(times) == 1 else 0.5)

    while (start := time.perf_counter()) < deadline or should_repeat():
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peak_memory(call: Call) -> int | None:
    """Return the peak increase in resident memory during `call`, or None if not on Linux."""
    if sys.platform != "linux":
        return None

    def read_peak_memory() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    # Return freed heap memory to the OS, or `call` could reuse it without raising resident memory.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_peak_memory()
    call()
    return read_peak_memory() - before


def check_agreement(peer: Peer) -> None:
    """Raise `AssertionError` unless `peer.call()` matches `peer.expected()` to float32 accuracy."""
    actual, expected = (np.asarray(call(), np.float64) for call in (peer.call, peer.expected))
    if actual.shape != expected.shape:
        raise AssertionError(f"{peer.name} returns shape {actual.shape}, not {expected.shape}")
    error = np.linalg.norm(np.nan_to_num(actual - expected))
    relative_error = error / np.linalg.norm(np.nan_to_num(expected))
    if not (relative_error < 2e-3 and np.array_equal(np.isnan(actual), np.isnan(expected))):
        raise AssertionError(f"{peer.name} disagrees with properly by {relative_error:.1e}")


def measure_row(row: Row) -> Result:
    """Check, time and measure the memory of properly and the other libraries for `row`.

    The calls are interleaved, so that transient system load does not bias the speed-ups.
    """
    benchmark = row.build()
    drop_in = [benchmark.drop_in] if benchmark.drop_in else []
    for peer in [*benchmark.peers, *drop_in, *benchmark.jitted]:
        check_agreement(peer)
    groups = [
        {peer.name: peer.call for peer in group}
        for group in (benchmark.peers, drop_in, benchmark.jitted)
    ]
    groups += [
        {"": call} if call else {}
        for call in (benchmark.call, benchmark.floor, benchmark.unlabelled)
    ]
    timings = [dict.fromkeys(group, np.inf) for group in groups]
    for _ in range(_ROUND_COUNT):
        for calls, times in zip(groups, timings, strict=True):
            max_seconds = _MAX_PEER_SLOWDOWN * min(times.values(), default=0)
            for name in [name for name in calls if times[name] <= max_seconds]:
                times[name] = min(times[name], measure_min_time(calls[name]))
    fastest = min(timings[0], key=timings[0].__getitem__)
    peer, renamed, jitted, seconds, floor, unlabelled = (
        min(times.values(), default=None) for times in timings
    )
    memory = measure_peak_memory(benchmark.call), measure_peak_memory(groups[0][fastest])
    return Result(row, seconds, peer, fastest, floor, renamed, jitted, unlabelled, *memory)
