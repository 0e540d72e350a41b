"""Helpers that run a call on a chosen engine or in a subprocess, and assert which kernels ran."""

import contextlib
import os
import subprocess
import sys
import textwrap
from functools import lru_cache, partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch

import properly as pr
from properly.engines.cpu import launch_cache, machine_code
from properly.engines.primitives.crps import cpu

ENGINES = ["numpy", "numba", "torch", "jax"]
GRADIENT_ENGINES = ["numba", "torch", "jax"]
SAMPLE_BOUND = {"f4": 1e-5, "f8": 1e-12}
CLOSED_BOUND = {"f4": 1e-4, "f8": 1e-9}
CASE_COUNT = 37
"""More cases than any kernel has SIMD lanes, and not a multiple of the lane count."""


def isolate_launch_cache(max_entries=None):
    """Return a context that swaps in an empty cache of kernel launches, and yields that cache."""
    cache = lru_cache(max_entries)(launch_cache._get_entry.__wrapped__)
    return mock.patch.object(launch_cache, "_get_entry", cache)


@contextlib.contextmanager
def force_engine(engine):
    """Force the `numba` engine if `engine` is "numba", else `reference`; assert that it was used.

    Yield a list that records the compile-time parameters (plan) of each kernel launched.
    """
    plans, get_kernel = [], launch_cache.get_kernel
    with (
        pr.use_engine("numba" if engine == "numba" else "reference"),
        mock.patch.object(
            launch_cache, "get_kernel", lambda plan: plans.append(plan) or get_kernel(plan)
        ),
    ):
        yield plans
    assert bool(plans) == (engine == "numba")


def run_on_engine(engine, call, *arrays):
    """Return `call(*arrays)` on one of `ENGINES` as a NumPy array, stacking multiple results."""
    convert = {"torch": torch.tensor, "jax": jax.numpy.asarray}.get(engine, np.asarray)
    with force_engine(engine):
        actual = (jax.jit(call) if engine == "jax" else call)(*map(convert, arrays))
    outputs = actual if isinstance(actual, tuple) else [actual]
    array_type = {"torch": torch.Tensor, "jax": jax.Array}.get(engine, (np.ndarray, np.generic))
    assert all(isinstance(output, array_type) for output in outputs)
    return np.stack(outputs) if isinstance(actual, tuple) else np.asarray(actual)


def compute_gradients(engine, call, *arrays, grad_output=1.0):
    """Return the gradient of `(call(*arrays) * grad_output).sum()` with respect to each array."""
    if engine == "jax":
        total = jax.grad(lambda inputs: (call(*inputs) * grad_output).sum())
        with force_engine(engine):
            return [np.asarray(gradient) for gradient in jax.jit(total)(arrays)]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    with force_engine(engine) as plans:
        total = (call(*leaves) * torch.tensor(grad_output)).sum()
        plans.clear()  # `force_engine` then checks that the backward pass launches a kernel.
        actual = torch.autograd.grad(total, leaves, materialize_grads=True)
    return [gradient.numpy() for gradient in actual]


def repeat_cases(*arrays, dtype="f8"):
    """Stack `CASE_COUNT` copies of each array on a new first axis, to fill the SIMD lanes."""
    return [np.stack([np.asarray(array, dtype)] * CASE_COUNT) for array in arrays]


def run_single_case(engine, call, *arrays, dtype="f8"):
    """Score `CASE_COUNT` copies of one case, assert equal results, and return the first."""
    actual = run_on_engine(engine, call, *repeat_cases(*arrays, dtype=dtype))
    np.testing.assert_array_equal(actual, np.broadcast_to(actual[0], actual.shape))
    return actual[0]


def assert_within(actual, expected, bound, term=None, labels=None):
    """Assert `abs(actual - expected) <= bound * abs(term)`, where `term` defaults to `expected`.

    Non-finite values must match exactly. Errors below the smallest normal number of `actual.dtype`
    are ignored. `labels` name the entries of the first axis in the failure message.
    """
    actual, expected = np.asarray(actual), np.asarray(expected, np.longdouble)
    assert actual.shape == expected.shape
    tolerance = bound * np.abs(expected if term is None else term) + np.finfo(actual.dtype).tiny
    with np.errstate(invalid="ignore"):
        is_close = np.isfinite(expected) & (np.abs(actual - expected) <= tolerance)
    is_match = is_close | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    mismatches = [
        f"{labels[index[0]] if labels else ''} {[*map(int, index)]}: "
        f"{actual[index]}, expected {expected[index]:.15g}"
        for index in map(tuple, np.argwhere(~is_match)[:6])
    ]
    assert not mismatches, (
        f"{np.count_nonzero(~is_match)} of {is_match.size} values differ: " + "; ".join(mismatches)
    )


CRPS_BOUND = {np.dtype("f4"): 1e-5, np.dtype("f8"): 1e-12}
CRPS_PATHS = ["numpy", "tiles", "sorted", "torch", "torch-reference", "jax", "jax-jit"]
CRPS_GRADIENT_PATHS = ["tiles", "sorted", "torch", "torch-reference", "jax-jit"]
_TILE_COPY_COUNT = 17  # Exceeds every SIMD vector length, and is a multiple of none.


@contextlib.contextmanager
def _force_crps_path(path):
    """Force the CRPS implementation `path`, and assert on exit that no other kernel ran.

    "tiles" is the kernel that sorts one ensemble per SIMD lane. "sorted" is the kernel that takes
    presorted members. Any other `path` must launch no kernel.
    """
    engine = {"tiles": "numba", "sorted": "numba"}.get(path)
    engine = "reference" if path in ("torch-reference", "jax-jit") else engine
    with (
        pr.use_engine(engine) if engine else contextlib.nullcontext(),
        mock.patch.object(cpu, "_MAX_TILE_BYTES", 0 if path == "sorted" else cpu._MAX_TILE_BYTES),
        isolate_launch_cache(),
        mock.patch.object(launch_cache, "get_kernel", wraps=launch_cache.get_kernel) as spy,
    ):
        yield
    launched = {"sorted" if call.args[0].is_presorted else "tiles" for call in spy.call_args_list}
    assert launched == ({path} if engine == "numba" else set())


def _compute_crps(x, y, w, **options):
    return pr.crps(pr.Ensemble(x, axis=-1, weights=w), y, **options)


def _prepare_arrays(path, x, y, w):
    x, y, w = (None if a is None else np.asarray(a) for a in (x, y, w))
    if path == "tiles":
        shape = np.broadcast_shapes(x.shape[:-1], y.shape)
        x = np.stack([np.broadcast_to(x, (*shape, x.shape[-1]))] * _TILE_COPY_COUNT)
        y = np.stack([np.broadcast_to(y, shape)] * _TILE_COPY_COUNT)
        w = None if w is None else np.broadcast_to(w, x.shape).copy()
    return x, y, w


def _get_first_copy(path, result):
    result = np.asarray(result)
    if path != "tiles":
        return result
    np.testing.assert_array_equal(result, np.broadcast_to(result[0], result.shape))
    return result[0]


def compute_crps_on_path(path, x, y, w=None, **options):
    """Return the CRPS of members `x` (last axis) with weights `w` and observations `y`."""
    convert = {"torch": torch.tensor, "jax": jax.numpy.asarray}.get(
        path.partition("-")[0], np.asarray
    )
    arrays = [None if a is None else convert(a) for a in _prepare_arrays(path, x, y, w)]
    call = partial(_compute_crps, **options)
    with _force_crps_path(path):
        return _get_first_copy(path, (jax.jit(call) if path == "jax-jit" else call)(*arrays))


def compute_crps_gradients(path, x, y, w=None, **options):
    """Return the gradients of the summed CRPS with respect to `x`, `y` and, if given, `w`."""
    arrays = _prepare_arrays(path, x, y, w)
    with _force_crps_path(path):
        if path == "jax-jit":
            actual = jax.jit(jax.grad(lambda a: _compute_crps(*a, **options).sum()))(arrays)
        else:
            leaves = [None if a is None else torch.tensor(a, requires_grad=True) for a in arrays]
            _compute_crps(*leaves, **options).sum().backward()
            actual = [None if leaf is None else leaf.grad for leaf in leaves]
    return [_get_first_copy(path, gradient) for gradient in actual if gradient is not None]


def start_python(code, **environment):
    """Start `code` in a new process, with `np` and `pr` imported and `support` importable."""
    program = "import numpy as np, properly as pr\n" + textwrap.dedent(code)
    if not machine_code.OPTIMISATION_LEVEL:  # The test is marked `unoptimised`.
        program = f"import {machine_code.__name__} as m; m.OPTIMISATION_LEVEL = 0\n{program}"
    directories = os.pathsep.join(
        map(str, [Path(__file__).parents[1], Path(pr.__file__).parents[1]])
    )
    variables = {**os.environ, "PYTHONPATH": directories, **environment}
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def read_output(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(code, **environment):
    return read_output(start_python(code, **environment))
