"""Compiles (lowers) a JAX primitive to XLA operations or to a callback that runs a CPU kernel.

This is the only module that uses JAX's undocumented lowering context and the values of MLIR, its
compiler representation. They are tested in tests/engines/frameworks/test_jax_lowering.py.

The callback uses `buffer_callback`, which passes XLA's own buffers and calls no JAX function.
`pure_callback` would convert its arguments to JAX arrays, which can deadlock on the thread that
runs the callback.
"""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.interpreters.mlir import ir
from numpy.typing import NDArray

from properly.arrays.libraries import Array
from properly.arrays.shapes import Shape
from properly.engines.cpu import launch_cache, threads
from properly.engines.explain import run_in_trace_context
from properly.engines.frameworks import scatter_by_mask, select_by_mask
from properly.engines.frameworks.jax.params import Mask, PrimitiveParams
from properly.engines.policy import record_dispatch, restore_forced_engine, select_engine
from properly.engines.primitive import Engine, HostArrays

type _Value = ir.Value[Any]

_MIN_VIEW_ELEMENTS = 1 << 12  # For smaller arrays, a contiguous copy is faster than a strided view.

_LIBC = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None)
_FloatEnvironment = ctypes.c_uint64 * 64  # Larger than C's `fenv_t` struct on any platform.
_DEFAULT_FLOAT_ENVIRONMENT = _FloatEnvironment()
_LIBC.fegetenv(_DEFAULT_FLOAT_ENVIRONMENT)


class StridedView(NamedTuple):
    """An array expressed as a transposed or broadcast view of a contiguous source buffer."""

    shape: Shape
    axes: tuple[int | None, ...]
    """For each axis, the matching axis of the source, or None if it is broadcast."""

    def view_buffer(self, source: NDArray[Any]) -> NDArray[Any]:
        """Return the array as a view of `source`."""
        strides = [0 if axis is None else source.strides[axis] for axis in self.axes]
        return np.ndarray(self.shape, source.dtype, source, 0, strides)

    def get_memory_order(self) -> list[int]:
        """Return the axes sorted from the outermost in memory to the innermost."""
        return sorted(range(len(self.axes)), key=lambda axis: (self.axes[axis] or 0, axis))


def _get_shape(value: _Value) -> Shape:
    return tuple(ir.RankedTensorType(value.type).shape)


def _get_non_unit_axes(value: _Value) -> list[int]:
    return [axis for axis, length in enumerate(_get_shape(value)) if length != 1]


def _map_axes_to_operand(value: _Value) -> dict[int, int] | None:
    """Return {axis of `value`: axis of the input of the operation that produced `value`}.

    Return None unless that operation is a transpose, a broadcast, or a reshape that only adds or
    removes length-1 axes.
    """
    if not isinstance(value, ir.OpResult):
        return None
    operation = value.owner.operation
    if operation.name == "stablehlo.transpose":
        return dict(enumerate(ir.DenseI64ArrayAttr(operation.attributes["permutation"])))
    if operation.name == "stablehlo.broadcast_in_dim":
        targets = ir.DenseI64ArrayAttr(operation.attributes["broadcast_dimensions"])
        return {targets[axis]: axis for axis in _get_non_unit_axes(operation.operands[0])}
    if operation.name == "stablehlo.reshape":
        pair = value, operation.operands[0]
        new_lengths, old_lengths = ([n for n in _get_shape(one) if n != 1] for one in pair)
        if new_lengths == old_lengths:
            return dict(zip(*map(_get_non_unit_axes, pair), strict=True))
    return None


def find_source_buffer(value: _Value) -> tuple[_Value, StridedView]:
    """Follow transposes, broadcasts and length-1 reshapes from `value` back to their input.

    Return `(source, view)`, where `source` is that input and `view` rebuilds `value` from it.
    Passing `source` to a kernel avoids the copy that XLA would make of `value`.
    """
    shape = _get_shape(value)
    axes: list[Any] = list(range(len(shape)))
    is_large = math.prod(shape) >= _MIN_VIEW_ELEMENTS
    while is_large and (mapping := _map_axes_to_operand(value)) is not None:
        value = value.owner.operands[0]  # type: ignore[union-attr]
        axes = [mapping.get(axis) for axis in axes]
    return value, StridedView(shape, tuple(axes))


def supports_callback(context: Any) -> bool:
    """Return whether the program runs on one CPU device, is not exported and has no empty input."""
    module = context.module_context
    return (
        isinstance(module.axis_context, mlir.ShardingContext)
        and module.axis_context.num_devices == 1
        and [*module.platforms] == ["cpu"]
        and not module.lowering_parameters.for_export
        and all(aval.size for aval in context.avals_in)
    )


def _select_engine_from_avals(
    params: PrimitiveParams, avals: Sequence[jax.core.ShapedArray], wrt: Mask | None
) -> tuple[Engine, str]:
    """Call `select_engine` on stride-0 arrays with the shapes and dtypes in `avals`.

    `wrt` marks the arrays that need a gradient, and is None in the forward pass.
    """
    placeholders = [np.broadcast_to(np.zeros((), aval.dtype), aval.shape) for aval in avals]
    operands = params.build_operands(placeholders[: sum(params.is_present)])
    needs_grad = () if wrt is None else scatter_by_mask(wrt, params.is_present)
    reason = params.primitive.get_unsupported_reason("numba", operands, needs_grad)
    return select_engine(params.primitive, operands, "jax", reason, needs_grad=needs_grad)


def register_lowering(
    primitive: Primitive, reference: Callable[..., Sequence[Array]], has_kernel: bool
) -> None:
    """Make JAX compile `primitive` to the JAX function `reference` or to a CPU kernel call.

    The kernel is considered only if `has_kernel` is true.
    """

    def lower_call(context: Any, *values: _Value, params: PrimitiveParams, **static: Mask) -> Any:
        with jax.enable_x64(params.enable_x64), restore_forced_engine(params.forced_engine):
            if has_kernel and supports_callback(context):
                wrt = static.get("wrt")
                engine, reason = _select_engine_from_avals(params, context.avals_in, wrt)
                if engine == "numba":
                    fill = partial(_fill_outputs, params, wrt, reason)
                    return _lower_to_callback(context, values, wrt, fill)
            return mlir.lower_fun(partial(reference, params=params, **static))(context, *values)

    # With `cacheable=True`, JAX would wrap the operation in a function. That would hide the
    # transposes and broadcasts of its inputs from `find_source_buffer`.
    mlir.register_lowering(primitive, lower_call, cacheable=False)


def _fill_outputs(
    params: PrimitiveParams, wrt: Mask | None, reason: str, inputs: HostArrays, outputs: HostArrays
) -> None:
    """Run the CPU kernel, and fill `outputs` with its results if `wrt` is None.

    Otherwise `inputs` ends with the gradients of the results, and `outputs` receives the gradients
    of the operands selected by the mask `wrt`.
    """
    primitive, array_count = params.primitive, sum(params.is_present)
    operands = params.build_operands(inputs[:array_count])
    # Record the kernel call for `engine_of` at run time, since a cached JAX program is not
    # recompiled.
    record_dispatch(primitive, operands, "numba", reason)
    if wrt is None:
        with restore_forced_engine(params.forced_engine):
            results, _ = launch_cache.run_cpu_kernel(primitive, operands)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
    else:
        gradients = params.align_batch_axes(scatter_by_mask(outputs, wrt))
        launch_cache.check_kernel_arguments(
            launch_cache.run_cpu_gradients(primitive, operands, inputs[array_count:], gradients)
        )


def _run_callback_body(function: Callable[[], None]) -> None:
    # XLA's threads flush subnormal numbers to zero, and any thread that they start inherits that
    # mode permanently. So run `function` in the default floating-point environment.
    xla_environment = _FloatEnvironment()
    _LIBC.fegetenv(xla_environment)
    try:
        _LIBC.fesetenv(_DEFAULT_FLOAT_ENVIRONMENT)
        run_in_trace_context(function)
    except BaseException:  # XLA will free its buffers, which worker threads may still be using.
        threads.wait_for_workers()
        raise
    finally:
        _LIBC.fesetenv(xla_environment)


def _lower_to_callback(
    context: Any,
    values: Sequence[_Value],
    wrt: Mask | None,
    fill: Callable[[HostArrays, HostArrays], None],
) -> Any:
    """Emit a callback that calls `fill(inputs, outputs)` with NumPy views of XLA's buffers."""
    sources, views = zip(*map(find_source_buffer, values), strict=True)
    # Store each gradient in the memory order of its operand, and each forward result in that of the
    # first operand. Use C order if an output's shape differs from that operand's.
    avals = context.avals_out
    templates = views[:1] * len(avals) if wrt is None else select_by_mask(views[: len(wrt)], wrt)
    orders = [
        view.get_memory_order() if view.shape == aval.shape else list(range(aval.ndim))
        for view, aval in zip(templates, avals, strict=True)
    ]
    buffer_types = [
        jax.core.ShapedArray([aval.shape[axis] for axis in order], aval.dtype)
        for aval, order in zip(avals, orders, strict=True)
    ]
    inverse_orders = [np.argsort(order).tolist() for order in orders]

    def restore_axes(buffers: Sequence[Array]) -> list[Array]:
        return [a.transpose(order) for a, order in zip(buffers, inverse_orders, strict=True)]

    def run_callback(_: object, output_buffers: Sequence[Buffer], *buffers: Buffer) -> None:
        inputs = [view.view_buffer(np.asarray(a)) for view, a in zip(views, buffers, strict=True)]
        _run_callback_body(partial(fill, inputs, restore_axes([*map(np.asarray, output_buffers)])))

    def call_kernel(*arrays: Array) -> list[Array]:
        return restore_axes(buffer_callback(run_callback, buffer_types)(*arrays))

    source_types = [
        jax.core.ShapedArray(_get_shape(source), aval.dtype)
        for source, aval in zip(sources, context.avals_in, strict=True)
    ]
    return mlir.lower_fun(call_kernel)(context.replace(avals_in=source_types), *sources)
