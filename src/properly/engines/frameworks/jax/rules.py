"""Three JAX primitives that postpone the choice between a CPU kernel and XLA until lowering.

The platform, the devices and the sizes under `vmap` are known only when a program is lowered.

- `RESULTS(*arrays)` computes the outputs.
- `TANGENTS(*arrays, *tangents)` is the JVP of `RESULTS`. The mask `wrt` marks arrays with tangents.
- `GRADIENTS(*arrays, *cotangents)` is the transpose of `TANGENTS`, with one cotangent per output.

`RESULTS` and `GRADIENTS` can lower to kernels. All other derivatives use `compute_reference`.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from properly.arrays.libraries import Array
from properly.engines.frameworks import scatter_by_mask, select_by_mask
from properly.engines.frameworks.jax.lowering import register_lowering
from properly.engines.frameworks.jax.params import Mask, PrimitiveParams

type _Function = Callable[..., Any]

RESULTS, TANGENTS, GRADIENTS = (
    Primitive(f"properly_{name}") for name in ("results", "tangents", "gradients")
)


def _bind_unmasked_arrays(function: _Function, arrays: Sequence[Array], mask: Mask) -> _Function:
    """Return `function` with its arguments fixed to `arrays` wherever `mask` is false.

    JAX does not differentiate a fixed argument. Passing a zero tangent for it instead would give
    NaN if its derivative is infinite.
    """
    return lambda *masked: function(*scatter_by_mask(masked, mask, arrays))


def _compute_results(*arrays: Array, params: PrimitiveParams) -> Sequence[Array]:
    return params.compute_reference(*arrays)


def _compute_tangents(*arguments: Array, params: PrimitiveParams, wrt: Mask) -> Any:
    arrays, tangents = arguments[: len(wrt)], arguments[len(wrt) :]
    function = _bind_unmasked_arrays(params.compute_reference, arrays, wrt)
    # Unlike `jvp`, `linearize` isolates the linear operations, which JAX can then transpose.
    return jax.linearize(function, *select_by_mask(arrays, wrt))[1](*tangents)


def _compute_gradients(*arguments: Array, params: PrimitiveParams, wrt: Mask) -> list[Array]:
    arrays, cotangents = arguments[: len(wrt)], arguments[len(wrt) :]
    function = _bind_unmasked_arrays(params.compute_reference, arrays, wrt)
    return list(jax.vjp(function, *select_by_mask(arrays, wrt))[1](list(cotangents)))


def _get_nonzero_mask(tangents: Sequence[Array]) -> Mask:
    return tuple(type(tangent) is not ad.Zero for tangent in tangents)


def _differentiate_results(
    arrays: Sequence[Array], tangents: Sequence[Array], params: PrimitiveParams
) -> tuple[Sequence[Array], Sequence[Array]]:
    wrt = _get_nonzero_mask(tangents)
    output_tangents = TANGENTS.bind(*arrays, *select_by_mask(tangents, wrt), params=params, wrt=wrt)
    return RESULTS.bind(*arrays, params=params), output_tangents


def _differentiate_reference(
    reference: _Function, arguments: Sequence[Array], tangents: Sequence[Array], **static: object
) -> tuple[Array, ...]:
    mask = _get_nonzero_mask(tangents)
    function = _bind_unmasked_arrays(partial(reference, **static), arguments, mask)
    return jax.jvp(function, select_by_mask(arguments, mask), select_by_mask(tangents, mask))


def _expand_taylor_series(
    reference: _Function,
    arguments: Sequence[Array],
    series: Sequence[Sequence[Array]],
    **static: object,
) -> object:
    return jet.jet(partial(reference, **static), arguments, series, factorial_scaled=False)


def _transpose_tangents(
    cotangents: Sequence[Array], *arguments: Array, params: PrimitiveParams, wrt: Mask
) -> list[Array]:
    arrays, tangents = arguments[: len(wrt)], arguments[len(wrt) :]
    is_linear = tuple(map(ad.is_undefined_primal, tangents))
    needs_grad = tuple(map(bool, scatter_by_mask(is_linear, wrt)))
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    gradients = GRADIENTS.bind(*arrays, *cotangents, params=params, wrt=needs_grad)
    return [None] * len(arrays) + scatter_by_mask(gradients, is_linear)


def _transpose_gradients(
    tangents: Sequence[Array], *arguments: Array, params: PrimitiveParams, wrt: Mask
) -> list[Array]:
    arrays, cotangents = arguments[: len(wrt)], arguments[len(wrt) :]
    outputs = TANGENTS.bind(*arrays, *map(ad.instantiate_zeros, tangents), params=params, wrt=wrt)
    is_linear = tuple(map(ad.is_undefined_primal, cotangents))
    return [None] * len(arrays) + scatter_by_mask(select_by_mask(outputs, is_linear), is_linear)


def _batch_primitive(
    primitive: Primitive,
    arguments: Sequence[Array],
    axes: Sequence[Any],
    params: PrimitiveParams,
    **static: Mask,
) -> tuple[Sequence[Array], list[int]]:
    """Implement `jax.vmap` for `primitive`, by moving axis `axes[i]` of argument i to the front.

    The output gradients, and the operands selected by the mask `static["wrt"]`, are broadcast along
    the new axis if they lack it.
    """
    pairs, array_count = list(zip(arguments, axes, strict=True)), sum(params.is_present)
    length = next(array.shape[axis] for array, axis in pairs if axis is not None)
    needs_axis = [*static.get("wrt", [False] * array_count), *[True] * (len(pairs) - array_count)]
    mask = tuple(axis is not None or need for axis, need in zip(axes, needs_axis, strict=True))
    batched = [batching.bdim_at_front(a, axis, length) for a, axis in select_by_mask(pairs, mask)]
    params = params.add_batch_axis(length, mask[:array_count])
    outputs = primitive.bind(*scatter_by_mask(batched, mask, arguments), params=params, **static)
    return outputs, [0] * len(outputs)


def _batch_tangents(
    arguments: Sequence[Array], axes: Sequence[int | None], **static: Any
) -> tuple[Sequence[Array], list[int]]:
    outputs = jax.vmap(partial(_compute_tangents, **static), tuple(axes))(*arguments)
    return outputs, [0] * len(outputs)


_REFERENCES: dict[Primitive, _Function] = {
    RESULTS: _compute_results,
    TANGENTS: _compute_tangents,
    GRADIENTS: _compute_gradients,
}
for _primitive, _reference in _REFERENCES.items():
    _primitive.multiple_results = True
    _primitive.def_impl(partial(xla.apply_primitive, _primitive))
    jet.jet_rules[_primitive] = partial(_expand_taylor_series, _reference)
    register_lowering(_primitive, _reference, has_kernel=_primitive is not TANGENTS)

RESULTS.def_abstract_eval(lambda *_, params: params.get_result_types())
TANGENTS.def_abstract_eval(lambda *_, params, **__: params.get_result_types())
GRADIENTS.def_abstract_eval(lambda *avals, wrt, **_: select_by_mask(avals[: len(wrt)], wrt))
ad.primitive_jvps[RESULTS] = _differentiate_results
ad.primitive_jvps[TANGENTS] = partial(_differentiate_reference, _compute_tangents)
ad.primitive_jvps[GRADIENTS] = partial(_differentiate_reference, _compute_gradients)
ad.primitive_transposes[TANGENTS] = _transpose_tangents
ad.primitive_transposes[GRADIENTS] = _transpose_gradients
batching.primitive_batchers[RESULTS] = partial(_batch_primitive, RESULTS)
batching.primitive_batchers[TANGENTS] = _batch_tangents
batching.primitive_batchers[GRADIENTS] = partial(_batch_primitive, GRADIENTS)
