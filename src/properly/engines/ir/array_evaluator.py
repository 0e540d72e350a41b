"""Evaluates formulas on NumPy, PyTorch and JAX arrays. Kernels must match these results."""

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import override

import numpy as np

from properly.arrays import libraries
from properly.arrays.libraries import Array, Namespace, get_device, is_jax, stop_gradient
from properly.engines.erfc_approximation import erfc_integral, fit_tail_polynomial
from properly.engines.ir.adaptive_quadrature import compute_adaptive_integral
from properly.engines.ir.control_flow import RELATIVE_TOLERANCE
from properly.engines.ir.ops import FlatBody, NodeTable, Operations, RegionOptions

# The maximum size of a temporary array, chosen to fit in the CPU's cache or a GPU's memory.
_HOST_CHUNK_ELEMENTS, _DEVICE_CHUNK_ELEMENTS = 1 << 16, 1 << 24
# Under a tracer such as `jax.jit`, convergence cannot be tested, so these fixed counts are used.
_TRACED_NODE_COUNT, _TRACED_ITERATION_COUNT = 256, 200
_MAX_TRAPEZOID_NODES = 512  # If more nodes are needed, switch to `compute_adaptive_integral`.


@functools.cache
def _build_jax_erfcx() -> Callable[[Array], Array]:
    """Return a replacement for JAX's erfcx(x), which wrongly gives 0 where erfc(x) underflows.

    Large x use the asymptotic series (1 - 1/(2x²) + 3/(2x²)² - ...) / (x √π).
    """
    import jax
    import jax.numpy as jnp

    @jax.custom_jvp
    def erfcx(x: Array) -> Array:
        series, ratio = 1.0, 0.5 / (x * x)
        for odd in range(27, 0, -2):
            series = 1 - odd * ratio * series
        direct = jax.lax.erfc(x) * jnp.exp(x * x)
        is_small = x < (4 if x.dtype == jnp.float32 else 8)
        return jnp.where(is_small, direct, series / (x * math.sqrt(math.pi)))

    erfcx.defjvps(lambda tangent, result, x: tangent * (2 * x * result - 2 / math.sqrt(math.pi)))
    return jax.jit(erfcx)


@functools.cache
def _build_jax_erf_integral() -> Callable[[Array], Array]:
    """Return a float32 polynomial approximation of x erf(x) + exp(-x²) / √π.

    In JAX it is twice as fast as evaluating that expression.
    """
    import jax
    import jax.numpy as jnp

    x_max, squaring_count, coefficients = fit_tail_polynomial(erfc_integral, itemsize=4)

    @jax.custom_jvp
    def erf_integral(x: Array) -> Array:
        root, t = jnp.zeros_like(x), jnp.minimum(abs(x), x_max) * (2 / x_max) - 1
        for coefficient in reversed(coefficients):
            root = root * t + coefficient
        return abs(x) + root ** (2**squaring_count)

    erf_integral.defjvps(lambda tangent, _, x: tangent * jax.lax.erf(x))
    return erf_integral


@functools.cache
def _build_jax_extremum(*, is_max: bool) -> Callable[[Array], Array]:
    """Return a JAX max (or min) over the last axis, unrolled into elementwise operations.

    Tied elements share the gradient equally.
    """
    import jax
    import jax.numpy as jnp

    reduce = functools.partial(jnp.max if is_max else jnp.min, axis=-1, keepdims=True)
    combine = jnp.maximum if is_max else jnp.minimum

    @jax.custom_jvp
    def compute_unrolled_extremum(x: Array) -> Array:
        return functools.reduce(combine, jnp.unstack(x, axis=-1))[..., None]

    compute_unrolled_extremum.defjvps(lambda tangent, _, x: jax.jvp(reduce, [x], [tangent])[1])
    return compute_unrolled_extremum


def _is_concrete(mask: Array) -> bool:
    """Whether the values of `mask` can be read on the host, possibly after a device sync."""
    if libraries.is_on_host(mask):
        return True
    if libraries.is_traced(mask):
        return False
    is_cuda = getattr(mask, "is_cuda", False)
    return not (is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing())


def _broadcast_shapes(arrays: Sequence[Array]) -> tuple[int, ...]:
    ndim = max([array.ndim for array in arrays])
    shapes = [(1,) * (ndim - array.ndim) + tuple(array.shape) for array in arrays]
    return tuple([max(lengths) if min(lengths) else 0 for lengths in zip(*shapes, strict=True)])


def _split_range(like: Array, row_elements: int, start: int, stop: int) -> Iterator[slice]:
    """Split `range(start, stop)` into slices that bound the size of temporary arrays.

    Each index needs `row_elements` elements. The bound depends on the device of the array `like`,
    and does not apply if `like` is traced.
    """
    max_elements = _HOST_CHUNK_ELEMENTS if libraries.is_on_host(like) else _DEVICE_CHUNK_ELEMENTS
    step = max(1, stop if libraries.is_traced(like) else max_elements // max(1, row_elements))
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))


def _wrap_array_function(name: str) -> Callable[..., Array]:
    return lambda self, values: getattr(self.xp, name)(values)


class ArrayEvaluator(Operations):
    """Evaluates a formula on arrays whose last axis holds the ensemble members.

    Constants take the dtype and device of `template`. With `may_unroll`, JAX reductions over a few
    members become elementwise operations, which JAX's compiler can fuse. A sum over quadrature
    nodes evaluates many nodes at once, along a new first axis.
    """

    def __init__(self, xp: Namespace, template: Array, *, may_unroll: bool = False) -> None:
        self.xp, self.template, self._dtype = xp, template, template.dtype
        self._is_torch, self._is_jax = libraries.is_tensor(template), is_jax(template)
        self._may_unroll = may_unroll

    @property
    def _bits(self) -> int:
        return 32 if self._dtype == self.xp.float32 else 64

    isnan = _wrap_array_function("isnan")
    exp = _wrap_array_function("exp")
    log = _wrap_array_function("log")
    expm1 = _wrap_array_function("expm1")
    log1p = _wrap_array_function("log1p")
    sqrt = _wrap_array_function("sqrt")

    def _call_special_function(self, name: str, values: Array) -> Array:
        if self._is_torch:
            return getattr(self.xp.special, name)(values)
        module = importlib.import_module("jax.scipy.special" if self._is_jax else "scipy.special")
        return self.xp.asarray(getattr(module, name)(values))

    @override
    def where(self, mask: Array, if_true: Array, if_false: Array) -> Array:
        if isinstance(if_true, (float, int)) and isinstance(if_false, (float, int)):
            if_true = self.constant(if_true)
        if self._is_torch:  # Avoid the slow type promotion in array_api_compat's `where`.
            if isinstance(if_true, (float, int)):
                return if_false.where(~mask, if_true)
            return if_true.where(mask, if_false)
        return self.xp.where(mask, if_true, if_false)

    @override
    def to_float(self, mask: Array) -> Array:
        return self.xp.astype(mask, self._dtype)

    @override
    def mask_gradient(self, mask: Array, values: Array) -> Array:
        if isinstance(values, (float, int)) or not (self._is_torch or self._is_jax):
            return values
        if self._is_torch and not values.is_floating_point():
            return values
        return self.where(mask, values, stop_gradient(values))

    @override
    def stop_gradient(self, values: Array) -> Array:
        return self.constant(values) if isinstance(values, (float, int)) else stop_gradient(values)

    @override
    def constant(self, number: float) -> Array:
        return self.xp.full((), number, dtype=self._dtype, device=get_device(self.template))

    @override
    def select_by_dtype(self, for_float32: float, for_float64: float) -> Array:
        return self.constant(for_float32 if self._bits == 32 else for_float64)

    @override
    def floor(self, values: Array) -> Array:
        return self.xp.floor(stop_gradient(values))

    @override
    def sign(self, values: Array) -> Array:
        # array_api_compat's `sign` indexes with a boolean mask, which `torch.vmap` rejects.
        values = stop_gradient(values)
        return values.sign() if self._is_torch else self.xp.sign(values)

    @override
    def erf(self, values: Array) -> Array:
        return self._call_special_function("erf", values)

    @override
    def erf_integral(self, values: Array) -> Array:
        if self._is_jax and self._bits == 32:
            return _build_jax_erf_integral()(values)
        return values * self.erf(values) + self.exp(-(values * values)) / math.sqrt(math.pi)

    @override
    def erfc(self, values: Array) -> Array:
        return self._call_special_function("erfc", values)

    @override
    def erfcx(self, values: Array) -> Array:
        if self._is_jax:
            return _build_jax_erfcx()(values)
        return self._call_special_function("erfcx", values)

    @override
    def sum(self, values: Array) -> Array:
        if self.xp is np:
            return np.add.reduce(np.ascontiguousarray(values), -1, keepdims=True)
        is_unrolled = self._may_unroll and libraries.should_unroll(values)
        return libraries.sum_last_axis(self.xp, values, is_unrolled)

    @override
    def max(self, values: Array) -> Array:
        if self._may_unroll and libraries.should_unroll(values):
            return _build_jax_extremum(is_max=True)(values)
        return self.xp.max(values, axis=-1, keepdims=True)

    @override
    def min(self, values: Array) -> Array:
        if self._may_unroll and libraries.should_unroll(values):
            return _build_jax_extremum(is_max=False)(values)
        return self.xp.min(values, axis=-1, keepdims=True)

    @override
    def all(self, mask: Array) -> Array:
        if self._may_unroll and libraries.should_unroll(mask):
            return functools.reduce(operator.and_, self.xp.unstack(mask, axis=-1))[..., None]
        return self.xp.all(mask, axis=-1, keepdims=True)

    @override
    def materialise(self, values: Array) -> Array:
        return values

    @override
    def exclusive_cumsum(self, values: Array) -> Array:
        return libraries.exclusive_cumsum(self.xp, values)

    @override
    def exclusive_cumsum_reversed(self, values: Array) -> Array:
        return libraries.exclusive_cumsum_reversed(self.xp, values)

    def _sum_rows(
        self, table: NodeTable, body: FlatBody, invariants: Sequence[Array], start: int, stop: int
    ) -> list[Array]:
        xp, shape = self.xp, _broadcast_shapes(invariants)
        sums: list[Array] = []
        for rows in _split_range(self.template, math.prod(shape), start, stop):
            columns = [
                xp.asarray(column[rows], dtype=self._dtype, device=get_device(self.template))
                for column in table.columns
            ]
            nodes = [xp.reshape(column, (-1, *[1] * len(shape))) for column in columns]
            terms = [xp.sum(values, axis=0) for values in body(self, nodes, invariants)]
            sums = [a + b for a, b in zip(sums, terms, strict=True)] if sums else terms
        return sums

    def _integrate_body(
        self, active: Array, table: NodeTable, body: FlatBody, invariants: Sequence[Array]
    ) -> Array:
        """Integrate `body` over [0, 1] where `active`, by the trapezoid rule on the nodes `table`.

        Fall back to adaptive quadrature if `_MAX_TRAPEZOID_NODES` nodes do not suffice.
        """
        if not _is_concrete(active):
            [total] = self._sum_rows(table, body, invariants, 0, _TRACED_NODE_COUNT)
            return total / _TRACED_NODE_COUNT
        count, tolerance = table.initial_count, RELATIVE_TOLERANCE[self._bits]
        [total] = self._sum_rows(table, body, invariants, 0, count)
        estimate = total / count
        active = active & (abs(estimate) > 0)
        while count < _MAX_TRAPEZOID_NODES and self.xp.any(active):
            total = total + self._sum_rows(table, body, invariants, count, 2 * count)[0]
            count *= 2
            refined = total / count
            has_changed = abs(refined - estimate) > tolerance * abs(refined)
            estimate, active = self.where(active, refined, estimate), active & has_changed
        if not self.xp.any(active):
            return estimate

        def evaluate_integrand(nodes: Array) -> Array:
            chunks = _split_range(self.template, math.prod(estimate.shape), 0, len(nodes))
            return self.xp.concat([body(self, [nodes[rows]], invariants)[0] for rows in chunks])

        # Adaptive quadrature converges more slowly than the trapezoid rule, so tighten the
        # tolerance.
        tolerance = min(tolerance, 1e-5)
        integral = compute_adaptive_integral(
            self.xp, evaluate_integrand, active, estimate, tolerance
        )
        return self.where(active, integral, estimate)

    @override
    def run_region(
        self, mask: Array, options: RegionOptions, body: FlatBody, invariants: Sequence[Array]
    ) -> Sequence[Array]:
        table = options.table

        def run_body(*invariants: Array) -> list[Array]:
            if table is None:
                results = body(self, [], invariants)
            elif table.initial_count:
                results = [self._integrate_body(mask, table, body, invariants)]
            else:
                results = self._sum_rows(table, body, invariants, 0, len(table.columns[0]))
            return [a if mask is None else self.where(mask, a, 0.0) for a in results]

        if mask is None:
            return run_body(*invariants)
        invariants = [self.mask_gradient(mask, value) for value in invariants]
        if options.is_expensive and is_jax(mask) and libraries.is_traced(mask):
            zeros = self.xp.zeros(_broadcast_shapes([mask, *invariants]), dtype=self._dtype)
            return sys.modules["jax"].lax.cond(  # type: ignore[no-any-return]
                mask.any(),
                lambda *values: [zeros + result for result in run_body(*values)],
                lambda *_: [zeros] * options.result_count,
                *invariants,
            )
        can_test_mask = _is_concrete(mask) if options.is_expensive else libraries.is_on_host(mask)
        if can_test_mask and not self.xp.any(mask):
            return [self.to_float(mask)] * options.result_count
        return run_body(*invariants)

    @override
    def run_while_loop(
        self, limit: int, body: FlatBody, state: Sequence[Array], invariants: Sequence[Array]
    ) -> Sequence[Array]:
        def run_iteration(active: Array, state: Sequence[Array]) -> tuple[Array, list[Array]]:
            continues, *updates = body(self, state, invariants)
            state = [self.where(active, new, old) for new, old in zip(updates, state, strict=True)]
            return active & (continues > 0), state

        active, state = run_iteration(self.constant(0) == 0, state)
        if is_jax(active):
            active, *state = self.xp.broadcast_arrays(active, *state)
            _, active, state = sys.modules["jax"].lax.while_loop(
                lambda carry: carry[1].any() & (carry[0] < limit),
                lambda carry: (carry[0] + 1, *run_iteration(*carry[1:])),
                (1, active, state),
            )
        else:
            is_concrete = _is_concrete(active)
            for _ in range(limit - 1 if is_concrete else min(limit - 1, _TRACED_ITERATION_COUNT)):
                if is_concrete and not self.xp.any(active):
                    break
                active, state = run_iteration(active, state)
        return [self.where(active, math.nan, values) for values in state]

    @override
    def run_pair_sum(self, body: FlatBody, values: Sequence[Array]) -> Array:
        xp, shape = self.xp, _broadcast_shapes(values)

        def take_members(array: Array, indices: Array) -> Array:
            if not array.ndim or array.shape[-1] == 1:
                return array
            indices = xp.asarray(indices, device=get_device(array))
            return xp.take(array, indices, axis=array.ndim - 1)

        total, pair_count = self.constant(0), shape[-1] * (shape[-1] - 1) // 2
        for chunk in _split_range(self.template, math.prod(shape[:-1]), 0, pair_count):
            # Recover the member indices i < j from the flat pair index k = j (j - 1) / 2 + i.
            k = np.arange(chunk.start, chunk.stop)
            j = ((1 + np.sqrt(1.0 + 8 * k)) / 2).astype(np.int64)
            i = k - j * (j - 1) // 2
            pairs = [take_members(array, indices) for indices in (i, j) for array in values]
            total = xp.add(total, self.sum(body(self, [], pairs)[0]))
        return total
