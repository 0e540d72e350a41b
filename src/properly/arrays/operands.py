"""Conversion of a function's arguments (operands) to one array library, and dtype promotion.

Python numbers and lists of numbers are "weakly typed": they take the other operands' float dtype.
"""

import contextlib
import math
import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from properly.arrays.host import BFLOAT16, as_host_view, compute_min_max, to_float
from properly.arrays.libraries import (
    Array,
    Namespace,
    get_device,
    get_namespace,
    is_compiling,
    is_jax,
    is_masked,
    is_on_host,
    is_tensor,
)

if TYPE_CHECKING:
    import pandas as pd

_NUMBER_TYPES, _SEQUENCE_TYPES = (float, int, bool), (list, tuple, range)
_NUMBER_TYPE_SET = frozenset(_NUMBER_TYPES)
# Longer lists are not fully searched for tensors, since that takes as long as `np.asarray`.
_MAX_SEARCHED_ITEMS = 64
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def get_float_bits(array: Array, name: str = "the array") -> int:
    """Return the bit width of the float dtype of `array`, or 0 for integers and booleans."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        if dtype.kind == "f":
            return 8 * dtype.itemsize
        if dtype.kind in "biu":
            return 0
        if dtype == BFLOAT16 or dtype.name.startswith(("bfloat", "float")):
            return 8 * dtype.itemsize
    elif is_tensor(array):
        if dtype.is_floating_point:
            return 8 * dtype.itemsize  # type: ignore[no-any-return]
        if not dtype.is_complex:
            return 0
    else:
        xp = get_namespace(array)
        if xp.isdtype(dtype, ("bool", "integral")):
            return 0
        if xp.isdtype(dtype, "real floating"):
            return int(xp.finfo(dtype).bits)
    raise TypeError(
        f"{name} must hold real numbers, but its dtype is {dtype}; "
        "convert it to floats, with NaN for missing values"
    )


def get_widest_float(xp: Namespace, like: Array) -> Any:
    """Return the widest float dtype that `xp` supports on the device of `like`."""
    if is_tensor(like):
        return xp.float32 if like.device.type == "mps" else xp.float64
    return xp.__array_namespace_info__().default_dtypes(device=get_device(like))["real floating"]


def get_float_dtype(xp: Namespace, bits: int) -> Any:
    """Return the narrowest float dtype of `xp` with at least `bits` bits, and at least 32."""
    return xp.float32 if bits <= 32 else xp.float64 if bits == 64 else xp.longdouble


def get_score_dtype(xp: Namespace, arrays: Iterable[Array]) -> Any:
    """Return the widest float dtype among `arrays`, at least float32. None items are skipped."""
    arrays = [array for array in arrays if array is not None]
    bits = max([get_float_bits(array) for array in arrays])
    return get_float_dtype(xp, bits) if bits else get_widest_float(xp, arrays[0])


def can_lose_precision(xp: Namespace, array: Array, dtype: Any) -> bool:
    """Whether `array` has an integer dtype that the float `dtype` cannot always represent."""
    if get_float_bits(array) or array.dtype == xp.bool:
        return False
    if xp is np:
        return bool(array.itemsize >= np.dtype(dtype).itemsize)
    return bool(xp.iinfo(array.dtype).bits >= xp.finfo(dtype).bits)


def loses_precision(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether the NumPy `array` holds integers too large to be always exact in float `dtype`."""
    if not can_lose_precision(np, array, dtype):
        return False
    (minimum, maximum), limit = compute_min_max(np.asarray(array)), 2 << np.finfo(dtype).nmant
    return bool(maximum > limit or minimum < -limit)


def _split_into_float_pair(xp: Namespace, array: Array, dtype: Any) -> tuple[Array, Array]:
    """Return floats (high, low): `array` rounded to `dtype`, and the rounding error."""
    high = xp.astype(array, dtype)
    if not can_lose_precision(xp, array, dtype):
        return high, xp.zeros_like(high)
    # Cap `high`: integers near the maximum of `array.dtype` round up to a float that would overflow
    # when converted back.
    max_float = float(xp.iinfo(array.dtype).max) * (1 - float(xp.finfo(dtype).eps))
    high = xp.where(high > max_float, max_float, high)
    # Large unsigned values wrap around in the dtype `signed`, but `array - high` is still exact.
    signed = xp.int64 if xp.iinfo(array.dtype).bits == 64 else xp.int32
    high_integers = xp.astype(xp.astype(high, array.dtype), signed)
    return high, xp.astype(xp.astype(array, signed) - high_integers, dtype)


def to_shifted_floats(
    xp: Namespace, members: Array, observed: Array, dtype: Any
) -> tuple[Array, Array]:
    """Convert `members` and `observed` to `dtype`, keeping their differences accurate.

    If `dtype` could round large integers, `observed` is first subtracted from both arrays.
    `observed` must have length 1 along the axis on which `members` holds the ensemble members.
    """
    if not (can_lose_precision(xp, members, dtype) or can_lose_precision(xp, observed, dtype)):
        return xp.astype(members, dtype, copy=False), xp.astype(observed, dtype, copy=False)
    members_high, members_low = _split_into_float_pair(xp, members, dtype)
    high, low = _split_into_float_pair(xp, observed, dtype)
    # Subtracting `shift` can round distinct floats to one value, so if `members` are floats, shift
    # only where `dtype` rounds `observed` (`low != 0`).
    shift = xp.where(low != 0 if get_float_bits(members) else xp.isfinite(high), high, 0.0)
    return (members_high - shift) + members_low, (high - shift) + low


def _find_framework_arrays(value: object) -> list[Array]:
    """Return the PyTorch and JAX arrays in the nested list `value`.

    Of a list longer than `_MAX_SEARCHED_ITEMS`, only the first item is searched.
    """
    if not isinstance(value, (list, tuple)):
        return [value] if is_tensor(value) or is_jax(value) else []
    if len(value) > _MAX_SEARCHED_ITEMS:
        return _find_framework_arrays(value[0])
    if _NUMBER_TYPE_SET.issuperset(map(type, value)):
        return []
    return [array for item in value for array in _find_framework_arrays(item)]


def is_python_data(value: Any) -> bool:
    """Whether `value` is a Python number or a nested list of them, and so has no dtype."""
    first = value
    while type(first) in _SEQUENCE_TYPES and len(first):
        first = first[0]
    return type(first) in _NUMBER_TYPES and (first is value or not _find_framework_arrays(value))


def _stack_nested_list(value: object, arrays: list[Array]) -> Array:
    """Stack the nested list `value` into one array. `arrays` are its PyTorch or JAX items.

    Python numbers in `value` take the float dtype of `arrays`.
    """
    xp = get_namespace(arrays[0])
    dtype = get_score_dtype(xp, arrays) if any(map(get_float_bits, arrays)) else None

    def stack_item(item: Any) -> Array:
        if is_tensor(item) or is_jax(item):
            return item
        if _find_framework_arrays(item):
            return xp.stack([stack_item(part) for part in item])
        values = as_array(item, "an item", arrays[0])
        values = to_float(values, np.dtype(float)) if is_masked(values) else values
        item_dtype = dtype if is_python_data(item) else None
        return xp.asarray(values, dtype=item_dtype, device=get_device(arrays[0]))

    return stack_item(value)


def _stack_masked_arrays(value: object) -> Any:
    """Stack a nested list that contains masked arrays, whose masks `np.asarray` would drop."""
    if not isinstance(value, (list, tuple)) or not value or type(value[0]) in _NUMBER_TYPES:
        return value
    items = [_stack_masked_arrays(item) for item in value]
    return np.ma.stack(items) if any(is_masked(item) for item in items) else value


def _to_traced_tensor(value: object, like: Array) -> Array:
    torch = sys.modules["torch"]
    if isinstance(value, (float, int)):
        # Unlike `as_tensor`, multiplying does not make `torch.compile` recompile for each `value`.
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        return torch.ones((), dtype=dtype, device=like.device) * value
    if arrays := _find_framework_arrays(value):
        return _stack_nested_list(value, arrays)
    return torch.as_tensor(np.asarray(value), device=like.device)


def is_pandas(value: object) -> bool:
    """Whether `value` is a pandas Series or DataFrame. This does not import pandas."""
    if not hasattr(type(value), "iloc"):
        return False
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))


def from_pandas(value: "pd.Series | pd.DataFrame") -> Array:
    """Return `value` as a NumPy array, with NaN in place of `pd.NA` in numeric columns."""
    dtypes = set(value.dtypes) if value.ndim == 2 else {value.dtype}
    numpy_dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes]
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "fbiu" for dtype in numpy_dtypes)
    if not is_numeric or (len(dtypes) <= 1 and all(isinstance(d, np.dtype) for d in dtypes)):
        return np.asarray(value)
    dtype = np.result_type(*numpy_dtypes)
    if dtype.kind != "f" and not np.asarray(value.isna()).any():
        return value.to_numpy(dtype=dtype)
    return value.to_numpy(dtype=dtype if dtype.kind == "f" else float, na_value=np.nan)


def as_array(value: object, name: str, like: Array = None) -> Array:
    """Convert a number, list or pandas object to an array, and return an array unchanged.

    `torch.compile` cannot inspect NumPy arrays, so while it traces and `like` is a tensor, the
    result is always a tensor. `name` identifies `value` in error messages.
    """
    is_numpy = type(value) is np.ndarray
    if (like is None or type(like) is np.ndarray) if is_numpy else is_tensor(value):
        return value
    if is_tensor(like) and is_compiling():
        return _to_traced_tensor(value, like)
    if is_numpy or is_jax(value):
        return value
    try:
        if arrays := _find_framework_arrays(value):
            return _stack_nested_list(value, arrays)
        value = _stack_masked_arrays(value)
        if is_masked(value):
            return value
        is_numpy_subtype = isinstance(value, (np.ndarray, np.generic))
        if hasattr(value, "__array_namespace__") and not is_numpy_subtype:
            return value
        library = type(value).__module__.partition(".")[0]
        # `isna` also matches a pandas Index or extension array, which `is_pandas` does not.
        if is_pandas(value) or (library == "pandas" and hasattr(value, "isna")):
            return from_pandas(value)
        if library not in ("xarray", "dask"):
            return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        advice = "give its items one shape and one library"
        if name == "members":
            advice += ". If the ensembles differ in size, pad them with NaN and pass "
            advice += 'nan_policy="omit"'
        raise ValueError(f"{name} cannot be made into one array ({error}); {advice}") from error
    # `np.asarray` would drop xarray's dimension names, or load a whole dask array into memory.
    raise TypeError(
        f"{name} is of type {library}.{type(value).__name__}, which this call cannot take; pass "
        f"DataArrays throughout, with dim=, or plain arrays such as numpy.asarray({name})"
    )


def as_operand(value: object, name: str, like: Array = None) -> tuple[Any, bool]:
    """Return (`value` as a Python number or real array, whether it had only Python numbers).

    `name` and `like` are passed to `as_array`.
    """
    if type(value) in _NUMBER_TYPES:
        return value, True
    is_numpy_call = like is None or type(like) is np.ndarray
    if type(value) is np.ndarray and is_numpy_call and value.dtype.kind in "fbiu":
        return value, False
    array = as_array(value, name, like)
    get_float_bits(array, name)
    return array, array is not value and is_python_data(value)


def get_operand_shape(operand: Array | float) -> tuple[int, ...]:
    """Return the shape of an array or of a Python number."""
    return () if isinstance(operand, (float, int)) else tuple(operand.shape)


def _from_numpy(xp: Namespace, array: Array, like: Array) -> Array:
    if is_masked(array):
        array = to_float(array, array.dtype if array.dtype.kind == "f" else np.dtype(float))
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if get_float_bits(array) and array.dtype not in (np.float16, np.float32, np.float64):
        array = array.astype(np.float32 if array.itemsize < 4 else np.float64)
    if is_tensor(like):
        # `from_dlpack` shares even read-only memory, if the strides are non-negative multiples of
        # `array.itemsize`.
        is_shareable = all(step >= 0 and not step % array.itemsize for step in array.strides)
        tensor = xp.from_dlpack(array if is_shareable else array.copy())
        dtype = get_widest_float(xp, like) if tensor.dtype == xp.float64 else tensor.dtype
        return tensor.to(like.device, dtype)
    is_jax_integer = is_jax(like) and not get_float_bits(array)
    if is_jax_integer and (array.astype(xp.result_type(array)) != array).any():
        array = array.astype(float)  # Without `jax_enable_x64`, these integers would overflow.
    return xp.asarray(array, device=get_device(like))


def to_common_namespace(arrays: dict[str, Array]) -> tuple[Namespace, dict[str, Array]]:
    """Return the array API namespace of `arrays`, and `arrays` converted to that namespace.

    Only NumPy arrays are converted, and None is kept. All others must share a library and a device.
    """
    template_name, template, has_numpy = "", None, False
    for name, array in arrays.items():
        if isinstance(array, np.ndarray):
            has_numpy = True
        elif template is None:
            template_name, template = name, array
        elif array is not None:
            cls, template_cls = type(array), type(template)
            if cls is not template_cls and get_namespace(array) is not get_namespace(template):
                raise TypeError(
                    f"{template_name} ({template_cls.__module__}) and {name} ({cls.__module__}) "
                    "come from different array libraries; convert one of them"
                )
            if not is_jax(template) and array.device != template.device:
                raise ValueError(
                    f"{template_name} is on {template.device} but {name} is on {array.device}; "
                    "move them to one device"
                )
    if template is None:
        return np, arrays
    xp = get_namespace(template)
    if not has_numpy:
        return xp, arrays
    return xp, {
        name: _from_numpy(xp, array, template) if isinstance(array, np.ndarray) else array
        for name, array in arrays.items()
    }


def promote_weak_scalars(
    xp: Namespace, operands: dict[str, Array], weakly_typed: Collection[str]
) -> Any:
    """Cast the `operands` named in `weakly_typed` to the others' dtype, and return that dtype.

    `weakly_typed` names the operands that were passed as Python numbers. `operands` is updated in
    place. Its entry "observed" is cast only if no value is rounded.
    """
    dtype = get_score_dtype(xp, [operands[name] for name in operands if name not in weakly_typed])
    for name in weakly_typed:
        operand = operands[name]
        with np.errstate(over="ignore") if xp is np else contextlib.nullcontext():
            converted = xp.astype(operand, dtype)
        if name != "observed" or (
            get_float_bits(operand) and is_on_host(operand) and xp.all(converted == operand)
        ):
            operands[name] = converted
    return dtype


class PromotedOperands(NamedTuple):
    """Arrays of the library `xp`, and the float bit widths for computation and for the result."""

    xp: Namespace
    arrays: dict[str, Array]
    compute_bits: int
    result_bits: int

    @property
    def template(self) -> Array:
        """The array that gives results their library and device; a non-NumPy one if possible."""
        for array in self.arrays.values():
            if type(array) is not np.ndarray:
                return array
        return array

    def with_arrays(self, arrays: dict[str, Array]) -> "PromotedOperands":
        """Return a copy that holds `arrays` instead of `self.arrays`."""
        return PromotedOperands(self.xp, arrays, self.compute_bits, self.result_bits)


def is_inexact_in_float32(value: Array | float) -> bool:
    """Whether converting `value` (a Python number or an array) to float32 may round it."""
    if isinstance(value, (float, int)):
        if is_compiling():
            return True  # Testing `value` would make `torch.compile` recompile for each number.
        return value == value and (
            _FLOAT32_MAX < abs(value) < math.inf or float(np.float32(value)) != value
        )
    if not is_on_host(value):
        xp = get_namespace(value)
        return bool(get_float_bits(value)) or can_lose_precision(xp, value, xp.float32)
    value = as_host_view(value)
    if not get_float_bits(value):
        return bool(value.size) and loses_precision(value, np.dtype(np.float32))
    with np.errstate(over="ignore"):
        return bool(((value.astype(np.float32) != value) & (value == value)).any())


def _convert_weak_operand(xp: Namespace, value: Array | float, like: Array, dtype: Any) -> Array:
    if not is_tensor(like):
        return xp.asarray(value, dtype=dtype, device=get_device(like))
    if isinstance(value, (float, int)):
        if xp.compiler.is_compiling():
            value = as_array(value, "", like)
        # `scalar_tensor` is faster than `as_tensor`, and does not synchronise a GPU.
        elif not abs(value) > _FLOAT32_MAX:
            return xp.scalar_tensor(float(value), dtype=dtype, device=like.device)
    return xp.as_tensor(value, dtype=dtype, device=like.device)


def _is_in_float32_range(value: object) -> bool:
    """Whether `value` is a number or NumPy array that converts to float32 without overflow."""
    if isinstance(value, (float, int)):
        return not abs(value) > _FLOAT32_MAX
    if type(value) is not np.ndarray or not value.size:
        return False
    return value.itemsize <= 4 or max(map(abs, compute_min_max(value))) <= _FLOAT32_MAX


def promote_operands(
    operands: dict[str, Array],
    weakly_typed: Collection[str] = (),
    full_precision_operands: Collection[str] = (),
    *,
    for_engine: bool = False,
) -> PromotedOperands:
    """Convert `operands` to one array library, and choose the compute and result dtypes.

    `weakly_typed` names the operands that were passed as Python numbers, which take the float dtype
    of the other operands. If float32 would round an operand named in `full_precision_operands`, the
    compute dtype is the widest float. If `for_engine` is true and the other operands are CPU
    tensors, Python numbers become NumPy arrays, not tensors, since the code that computes scores on
    the CPU reads NumPy views.
    """
    typed_operands = dict(operands)
    for name in weakly_typed:
        typed_operands.pop(name, None)
    xp, arrays = to_common_namespace(typed_operands)
    template, result_bits, float_names = None, 0, []
    for name, array in arrays.items():
        template = array if template is None else template
        if bits := get_float_bits(array):
            result_bits = max(result_bits, bits)
            float_names.append(name)
    if not result_bits:
        result_bits = 64 if xp is np else int(xp.finfo(get_widest_float(xp, template)).bits)
    compute_bits = result_bits = max(result_bits, 32)
    if len(float_names) == len(operands):
        return PromotedOperands(xp, arrays, compute_bits, result_bits)
    for name in full_precision_operands if result_bits == 32 else ():
        if name not in float_names and name in operands and is_inexact_in_float32(operands[name]):
            compute_bits = int(xp.finfo(get_widest_float(xp, template)).bits)
    arrays = {**operands, **arrays}
    keep_numpy = xp is np or (for_engine and is_tensor(template) and is_on_host(template))
    for name, value in operands.items():
        if name in typed_operands:
            continue
        if xp is np or (keep_numpy and _is_in_float32_range(value)):
            arrays[name] = np.asarray(value, np.float32 if compute_bits == 32 else np.float64)
        else:
            dtype = xp.float32 if compute_bits == 32 else xp.float64
            arrays[name] = _convert_weak_operand(xp, value, template, dtype)
    return PromotedOperands(xp, arrays, compute_bits, result_bits)


def create_full_array(operands: PromotedOperands, shape: tuple[int, ...], value: float) -> Array:
    """Return an array filled with `value`, with the compute dtype and device of `operands`."""
    xp, dtype = operands.xp, get_float_dtype(operands.xp, operands.compute_bits)
    if xp is np:
        (array := np.empty(shape, dtype)).fill(value)
        return array
    template = operands.template
    if is_tensor(template) and not xp.compiler.is_compiling():
        return sys.modules["torch"].full(shape, value, dtype=dtype, device=template.device)
    return xp.ones(shape, dtype=dtype, device=get_device(template)) * value
