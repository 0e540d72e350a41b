"""The non-array parameters of a call traced by JAX, including the `vmap`s applied to it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun

from properly.arrays.libraries import Array
from properly.engines.frameworks import scatter_by_mask, select_by_mask
from properly.engines.primitive import Engine, HostArrays, Primitive

type Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class PrimitiveParams:
    """The non-array parameters of a call to `primitive` that JAX traces.

    The array arguments of that call are the operands that are not None.
    """

    primitive: Primitive
    is_present: Mask
    """For each operand, whether it is not None."""
    jaxpr: Jaxpr = dataclasses.field(repr=False)
    """JAX's trace of `primitive.compute_reference`.

    It is traced at call time, because the caller's JAX configuration may not apply at compile time.
    """
    enable_x64: bool
    forced_engine: Engine | None
    batch_axes: tuple[tuple[int, Mask], ...] = ()
    """For each `vmap`, outermost first: the axis length, and which arguments have that axis."""

    def add_batch_axis(self, length: int, is_batched: Mask) -> Self:
        """Return the parameters of the call inside one more `vmap`."""
        return dataclasses.replace(self, batch_axes=((length, is_batched), *self.batch_axes))

    def get_result_types(self) -> list[jax.core.ShapedArray]:
        """Return the shape and dtype of each output, with the `vmap` axes first."""
        lengths = [length for length, _ in self.batch_axes]
        return [
            jax.core.ShapedArray((*lengths, *aval.shape), aval.dtype, aval.weak_type)
            for aval in self.jaxpr.out_avals
        ]

    def compute_reference(self, *arrays: Array) -> list[Array]:
        """Evaluate the traced `self.jaxpr` on `arrays`, with one `jax.vmap` per batch axis."""
        function: Callable[..., Sequence[Array]] = jaxpr_as_fun(self.jaxpr)
        for _, is_batched in reversed(self.batch_axes):
            function = jax.vmap(function, tuple(0 if flag else None for flag in is_batched))
        return list(function(*arrays))

    def align_batch_axes(self, arrays: HostArrays) -> HostArrays:
        """Insert length-1 axes so that `arrays` broadcast along their `vmap` and forecast axes.

        The result has one item per operand, with None for an absent operand.
        """
        if not self.batch_axes:
            return scatter_by_mask(arrays, self.is_present)
        core_ndims = select_by_mask(self.primitive.core_ndims, self.is_present)
        case_ndims = [a.ndim - n for a, n in zip(self.jaxpr.in_avals, core_ndims, strict=True)]
        views = []
        for index, array in enumerate(arrays):
            batch = [slice(None) if mask[index] else None for _, mask in self.batch_axes]
            padding = [None] * (max(case_ndims) - case_ndims[index])
            views.append(None if array is None else array[*batch, *padding, ...])
        return scatter_by_mask(views, self.is_present)

    def build_operands(self, arrays: HostArrays) -> HostArrays:
        """Return `arrays` as operands of `primitive`, with `vmap` axes as leading forecast axes.

        The case shape is the shape of the axes that index forecasts. A `Primitive` requires one
        operand's case shape to broadcast to the other's, but nested `vmap`s can give shapes like
        (n, 1) and (1, m). So each operand gets either the full case shape or none of its axes.
        """
        if not self.batch_axes:
            return scatter_by_mask(arrays, self.is_present)
        views = select_by_mask(self.align_batch_axes(arrays), self.is_present)
        ndim = views[0].ndim - self.primitive.core_ndims[0]
        case_shape = np.broadcast_shapes(*[view.shape[:ndim] for view in views])
        has_cases = [math.prod(view.shape[:ndim]) != 1 for view in views]
        # An `EnsembleScore` computes `case_shape` from the first two operands only. So broadcast
        # the first if a later operand (the weights) varies along `case_shape`, or if no operand
        # does.
        has_cases[0] = has_cases[0] or any(has_cases[2:]) or not any(has_cases)
        operands = [
            np.broadcast_to(a, case_shape + a.shape[ndim:]) if flag else a[*[0] * ndim, ...]
            for a, flag in zip(views, has_cases, strict=True)
        ]
        return scatter_by_mask(operands, self.is_present)
