"""`Categorical`, and the decoding of its observations: labels, indices or one-hot vectors."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, KeysView, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NoReturn, override

import numpy as np
from numpy.typing import NDArray

from properly.arrays import pandas_alignment, shapes
from properly.arrays.host import to_host
from properly.arrays.libraries import Array, is_compiling, is_on_host, stop_gradient
from properly.arrays.operands import (
    as_array,
    as_operand,
    get_float_bits,
    get_operand_shape,
    promote_operands,
)
from properly.arrays.random import Rng
from properly.arrays.shapes import Shape, move_axis_last
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts import base
from properly.forecasts.base import ArgumentSpec, ArgumentSpecs, CoreAxes, Operands
from properly.forecasts.formulas.ensemble_ranks import clamp_to_one
from properly.forecasts.formulas.regions import compute_masked_log
from properly.forecasts.levels import Levels
from properly.forecasts.memoize import get_memoized_tables

SUM_TOLERANCE = 0.0101
"""The largest accepted |sum(probabilities) - 1|. Allows 3 * 0.33 and a half-precision softmax."""


def _compute_brier_score(ops: Operations, probabilities: Value, is_observed: Value) -> Value:
    error = probabilities - ops.to_float(is_observed)
    return ops.sum(error * error)


def _compute_rps(ops: Operations, probabilities: Value, is_observed: Value) -> Value:
    error = probabilities - ops.to_float(is_observed)
    cumulative_error = ops.exclusive_cumsum(error) + error
    return ops.sum(cumulative_error * cumulative_error)


def _compute_log_score(ops: Operations, probabilities: Value, is_observed: Value) -> Value:
    mass = ops.sum(ops.where(is_observed, probabilities, 0.0))
    return 0 - compute_masked_log(ops, mass)


def _compute_ranked_log_score(ops: Operations, probabilities: Value, is_observed: Value) -> Value:
    """Return the sum of -log(p) over the boundaries between adjacent categories.

    p is the total of `probabilities` on the side of the boundary that has the observed category.
    """
    is_above_observed = ops.exclusive_cumsum(ops.to_float(is_observed)) > 0
    has_boundary = ops.exclusive_cumsum(ops.to_float(is_observed | ~is_observed)) > 0
    upper_mass = ops.exclusive_cumsum_reversed(probabilities) + probabilities
    mass = ops.where(is_above_observed, ops.exclusive_cumsum(probabilities), upper_mass)
    mass = ops.where(has_boundary, mass, 1.0)
    is_positive = ops.all(mass > 0)
    return ops.where(is_positive, 0 - ops.sum(ops.log(ops.where(mass > 0, mass, 1.0))), math.inf)


def _compute_pit(
    ops: Operations, probabilities: Value, is_observed: Value, uniform: Value
) -> Value:
    pits = ops.exclusive_cumsum(probabilities) + uniform * probabilities
    return clamp_to_one(ops, ops.sum(ops.where(is_observed, pits, 0.0)))


@dataclass(frozen=True)
class _MaskedFormula:
    """Wraps a formula to give NaN, and no gradient, for missing or invalid input."""

    formula: Callable[..., Value]

    def __call__(
        self, ops: Operations, observed: Value, probabilities: Value, codes: Value, **numbers: Value
    ) -> Value:
        is_observed = codes == observed
        # `min` and `max` may ignore NaN, but a NaN probability fails the check of the sum below.
        is_valid = (ops.min(probabilities) >= 0) & (ops.max(probabilities) <= 1)
        is_valid = is_valid & ~ops.all(~is_observed)
        is_valid = is_valid & (abs(ops.sum(probabilities) - 1) <= SUM_TOLERANCE)
        probabilities = ops.mask_gradient(is_valid, probabilities)
        value = self.formula(ops, probabilities, is_observed, **numbers)
        return ops.where(is_valid, value, math.nan)


def _as_codes(labels: Sequence[float]) -> dict[str, list[float]]:
    return {"codes": [float(label) for label in labels]}


class InferredCategories(tuple[Hashable, ...]):
    """Categories that were taken from a pandas index because `categories=` was not passed."""

    __slots__ = ()


class Categorical(base.ArrayForecast, base.LazilyValidatedForecast):
    """A forecast given as the probability of each category.

    The categories have the order in which they lie along `axis`.

    Parameters
    ----------
    probabilities
        From 0 to 1, with a sum within 0.01 of 1 in each case. They are scored as they are given.
        A NaN makes its case missing.
    axis
        The axis along which the categories lie. Required unless `probabilities` is 1-D.
    dim
        In place of `axis`, the name of that dimension in a DataArray or Dataset.
    categories
        A distinct label for each category, such as a number or text, in the order of
        `probabilities`. Observations are these labels, or without them positions counted from 0.
        NaN or None marks a missing one. The labels default to the coordinate of `dim`, or to the
        pandas labels along `axis`. Scores take one-hot observations with ``one_hot=True``.

    Examples
    --------
    >>> forecast = pr.Categorical([0.5, 0.3, 0.2], categories=["low", "mid", "high"])
    >>> pr.rps(forecast, ["mid", "low"])
    array([0.29, 0.29])
    """

    main_argument, _item_noun = "probabilities", "outcome"
    argument_specs: ClassVar[ArgumentSpecs] = {
        "probabilities": ArgumentSpec(CoreAxes.MEMBER),
        "categories": ArgumentSpec(CoreAxes.SHARED, coordinate="categorical"),
    }

    def __init__(
        self,
        probabilities: Array,
        *,
        axis: int | None = None,
        dim: Hashable | None = None,
        categories: Iterable[Hashable] | None = None,
    ) -> None:
        self.probabilities = self._array = as_array(probabilities, "probabilities")
        get_float_bits(self.probabilities, "probabilities")
        shape = tuple(self.probabilities.shape)
        self.axis = shapes.normalise_axis(axis, shape, "probabilities", "outcome")
        size = shape[self.axis]
        labels: Sequence[Any] = (
            range(size) if categories is None else _normalise_categories(categories)
        )
        self.categories = labels
        if not size or len(labels) != size:
            raise ValueError(
                f"there are {len(labels)} categories, but probabilities of shape {shape} "
                f"has {size} along axis {self.axis}; pass one for each, at least one"
            )
        self._has_numeric_labels = categories is None or all(isinstance(x, Real) for x in labels)
        codes = labels if self._has_numeric_labels else range(size)
        # `codes` holds each category's label if all labels are numeric, and otherwise its index.
        self.codes = get_memoized_tables(_as_codes, codes)["codes"]
        self._inferred_categories = categories if isinstance(categories, InferredCategories) else ()
        self._check_values_if_small(math.prod(shape))

    def log_density(self, observed: Array, *, one_hot: bool | None = None) -> Array:
        """Return the log probability of the `observed` category. See `rps` for `one_hot`."""
        forecast, observed = self.resolve_observed(observed, one_hot)
        return -forecast.compute_log_score(observed)

    @override
    def resolve_observed(
        self, observed: Array, one_hot: bool | None
    ) -> tuple["Categorical", Array]:
        if one_hot is None:
            _check_not_one_hot(self, observed)
        elif not isinstance(one_hot, (bool, np.bool_)):
            raise TypeError(f"one_hot must be True, False or None; got {one_hot!r}")
        if not one_hot:
            return self, observed
        indexed = self
        if not isinstance(self.categories, range):
            indexed = Categorical(self.probabilities, axis=self.axis)
            indexed._inferred_categories = self._inferred_categories
        return indexed, _decode_one_hot(self, observed)

    def _is_positional(self, observed: Array) -> bool:
        """Whether `observed` holds indices: it is numeric, but the inferred categories are not."""
        inferred = self._inferred_categories
        if not inferred or any(isinstance(label, Real) for label in inferred):
            return False
        array = as_array(observed, "observed", self.probabilities)
        return not isinstance(array, np.ndarray) or array.dtype.kind in "biuf"

    @override
    def encode_observed(self, observed: Array) -> Array:
        if self._has_numeric_labels or self._is_positional(observed):
            return observed
        return _encode_labels(observed, self.categories)

    def _check_category_order(self) -> None:
        """Raise if numeric pandas labels are not monotonic, as after `value_counts`."""
        labels: list[Any] = [*self._inferred_categories]
        if not labels or not all(isinstance(label, Real) for label in labels):
            return
        if sorted(labels) not in (labels, labels[::-1]):
            raise ValueError(
                f"probabilities has the labels {_format_codes(labels)} along axis {self.axis}, "
                "which are not monotonic, but the result depends on the order of the categories; "
                f"call .sort_index(axis={self.axis}) on it, or pass their order as categories="
            )

    def _evaluate_score(self, formula: Callable[..., Value], observed: Array) -> Array:
        return self.evaluate_formula(_MaskedFormula(formula), self.encode_observed(observed))

    @override
    def compute_log_score(self, observed: Array) -> Array:
        return self._evaluate_score(_compute_log_score, observed)

    def compute_brier_score(self, observed: Array) -> Array:
        """Return the sum over categories of (probability - 1)² if observed, else probability²."""
        return self._evaluate_score(_compute_brier_score, observed)

    def compute_rps(self, observed: Array) -> Array:
        """Return the sum of squared differences between the forecast and observed CDFs."""
        self._check_category_order()
        return self._evaluate_score(_compute_rps, observed)

    def compute_ranked_log_score(self, observed: Array) -> Array:
        """Return the sum of the binary log scores at the boundaries between categories."""
        self._check_category_order()
        return self._evaluate_score(_compute_ranked_log_score, observed)

    @override
    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        self._check_category_order()
        observed = self.encode_observed(observed)
        uniform = self.draw_uniform(observed, rng)
        return self.evaluate_formula(_MaskedFormula(_compute_pit), observed, uniform=uniform)

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("CRPS", "use pr.rps for ordered categories, or pr.brier_score")

    @override
    def compute_quantiles(self, levels: Levels, origin: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("quantiles", "use pr.rps, pr.brier_score or pr.log_score")

    @override
    def get_operands(self) -> Operands:
        probabilities = move_axis_last(self.probabilities, self.axis)
        arrays = {"probabilities": probabilities, "codes": self.codes}
        return Operands(arrays, tuple(arrays), ("codes",))

    @override
    def _check_arguments(self) -> None:
        probabilities = move_axis_last(self.probabilities, self.axis)
        if not is_on_host(probabilities):
            return
        rows = to_host(probabilities)
        problem = "must be from 0 to 1, but one is {value}; for logits, pass their softmax"
        check_values(rows, "probabilities", lambda p: (p < 0) | (p > 1), problem)
        # For fewer than 64 categories, `einsum` is ten times as fast as `sum`.
        sums = np.asarray(np.einsum("...i->...", rows) if rows.shape[-1] < 64 else rows.sum(-1))
        problem = "must sum to 1, but one sum is {value:.6g}; check the axis, or normalise them"
        check_values(sums, "probabilities", lambda s: abs(s - 1) > SUM_TOLERANCE, problem)

    @override
    def _validate_inputs(self, observed: Array) -> None:
        self.check_values()
        if is_compiling():
            return
        check_values(
            observed,
            "observed",
            lambda y: ~np.isin(y, np.asarray(self.codes, y.dtype)) & (y == y),
            f"has {{value:.10g}}, which is not among the categories {_format_codes(self.codes)}"
            "; pass positions counted from 0, or name the labels with categories=",
        )

    def __repr__(self) -> str:
        return f"<Categorical over {len(self.codes)} categories for cases of shape {self.shape}>"


def _format_codes(codes: Sequence[float]) -> str:
    texts = [f"{code:.10g}" for code in codes]
    return ", ".join(texts if len(texts) <= 8 else [*texts[:3], "...", texts[-1]])


def _normalise_categories(categories: object) -> tuple[Hashable, ...]:
    """Return `categories` as a tuple of Python objects. Raise if unordered or not distinct."""
    is_unordered = isinstance(categories, Set) and not isinstance(categories, KeysView)
    if isinstance(categories, str) or is_unordered or not isinstance(categories, Iterable):
        raise TypeError(f"categories must be a list of labels, in their order; got {categories!r}")
    labels = tuple(categories.tolist() if hasattr(categories, "tolist") else categories)
    for label, count in Counter(labels).items():
        if count > 1:
            raise ValueError(f"categories has {label!r} twice; pass one label for each category")
    return labels


def _is_missing(label: object) -> bool:
    # pandas' NA is neither equal nor unequal to itself.
    return label is None or (label == label) is not True


def _encode_labels(observed: Array, categories: Sequence[Hashable]) -> NDArray[np.int32]:
    """Return the index in `categories` of each `observed` label, with missing labels masked.

    The indices are integers so that they do not affect the float dtype of the score.
    """
    array = observed if isinstance(observed, np.ndarray) else np.asarray(observed, object)
    labels = array.ravel().tolist()  # Masked labels become None.
    index_by_label = {label: index for index, label in enumerate(categories)}
    for label in dict.fromkeys(labels):
        if label not in index_by_label and not _is_missing(label):
            raise ValueError(
                f"observed has {label!r}, which is not among the categories "
                f"{reprlib.repr(list(categories))}; correct it, or pass None if it is missing"
            )
        index_by_label.setdefault(label, -1)
    positions = np.fromiter(map(index_by_label.__getitem__, labels), np.int32).reshape(array.shape)
    return np.ma.masked_less(positions, 0) if -1 in index_by_label.values() else positions


def get_category_axis(forecast: Categorical, ndim: int) -> int:
    """Return the category axis of a one-hot array with `ndim` axes, negative if `ndim` is too low.

    This is `forecast.axis` counted from the end, as in broadcasting, or 0 if `ndim` is 1.
    """
    return 0 if ndim == 1 else ndim + forecast.axis - len(forecast.probabilities.shape)


def _find_category_axis(forecast: Categorical, shape: Shape) -> int | None:
    """Return the category axis if `shape` is valid for one-hot observations, and else None."""
    axis = get_category_axis(forecast, len(shape))
    if not 0 <= axis < len(shape) or shape[axis] != len(forecast.categories):
        return None
    return (
        axis
        if shapes.can_broadcast_together(forecast.shape, shapes.drop_axis(shape, axis))
        else None
    )


def _compute_one_hot_index(ops: Operations, observed: Value, indices: Value) -> Value:
    is_valid = ops.all((observed == 0) | (observed == 1)) & (ops.sum(observed) == 1)
    return ops.where(is_valid, ops.sum(observed * indices), math.nan)


def _check_one_hot(vectors: Array) -> None:
    """Raise if any of `vectors` is neither one-hot nor missing. Only host arrays are checked."""
    if not is_on_host(vectors):
        return
    values = to_host(vectors)
    problem = "must be 0 or 1 with one_hot=True, but one is {value}; for labels, leave out one_hot"
    check_values(values, "observed", lambda y: (y != 0) & (y != 1) & (y == y), problem)
    problem = (
        "must have one 1 in each case with one_hot=True, but a case has {value:g}; check the axis, "
        "or mark a missing observation with NaN"
    )
    check_values(np.asarray(values.sum(-1)), "observed", lambda n: (n != 1) & (n == n), problem)


def _find_category_indices(forecast: Categorical, observed: Array, axis: int) -> list[int] | None:
    """Return the index of each of `forecast.categories` among `observed`'s labels on `axis`.

    Return None if `observed` has no usable pandas or Polars labels, and so is matched by position.
    """
    categories, index = forecast.categories, None
    if pandas_alignment.has_pandas_object(observed):
        index = pandas_alignment.read_operand("observed", observed).indexes[axis]
        labels = [] if index is None else index.tolist()
    elif axis == 1 and hasattr(observed, "columns"):  # `observed` is a Polars DataFrame.
        labels = [name for name in observed.columns if isinstance(name, str)]
    else:
        return None
    positions = {label: position for position, label in enumerate(labels)}
    is_match = positions.keys() == set(categories)
    if index is not None and not pandas_alignment.is_labelled_index(index):
        if not is_match or labels == [*categories]:
            return None
        cause = "a default RangeIndex may hold labels or only positions, so sort the categories"
    elif is_match:
        return [positions[category] for category in categories]
    elif index is None or isinstance(categories, range):
        return None
    else:
        cause = "rename the labels to match"
    raise ValueError(
        f"observed has the labels {reprlib.repr(labels)} along axis {axis}, but the categories are "
        f"{reprlib.repr([*categories])}; {cause}, or pass .to_numpy() to match by position"
    )


def _decode_one_hot(forecast: Categorical, observed: Array) -> Array:
    """Return the index of the 1 in each one-hot vector of `observed`, in `forecast`'s order.

    The result is NaN for a vector that is missing or is not one-hot.
    """
    categories = forecast.categories
    values = observed
    if pandas_alignment.has_pandas_object(observed):
        values = pandas_alignment.read_operand("observed", observed).value
    vectors, is_weakly_typed = as_operand(values, "observed", forecast.probabilities)
    shape = get_operand_shape(vectors)
    axis = _find_category_axis(forecast, shape)
    if axis is None:
        raise ValueError(
            f"observed has shape {shape}, but one_hot=True needs the {len(categories)} categories "
            f"along the same axis as in probabilities, of shape {(*forecast.probabilities.shape,)} "
            f"with axis={forecast.axis}; pass that shape, or for labels leave out one_hot"
        )
    vectors = move_axis_last(stop_gradient(vectors), axis)
    arguments = {"probabilities": forecast.probabilities, "observed": vectors}
    indices = [*range(len(categories))]
    if (positions := _find_category_indices(forecast, observed, axis)) is not None:
        indices.sort(key=positions.__getitem__)  # `vectors[..., i]` is category `indices[i]`.
    arguments["indices"] = [float(index) for index in indices]
    # "probabilities" is in `arguments` only to determine the dtype and the device.
    weakly_typed = ("indices", "observed") if is_weakly_typed else ("indices",)
    promoted = promote_operands(arguments, weakly_typed)
    names = "observed", "indices"
    promoted = promoted.with_arrays({name: promoted.arrays[name] for name in names})
    return evaluate_formula(
        _compute_one_hot_index, promoted, names, lambda: _check_one_hot(vectors)
    )


def _is_one_hot(values: Array, axis: int) -> bool:
    """Whether each vector along `axis` is one-hot or has a NaN, and at least one is one-hot."""
    sums, is_binary = np.sum(values, axis), (values == 0) | (values == 1) | np.isnan(values)
    return bool(is_binary.all() and (sums == 1).any() and ((sums == 1) | np.isnan(sums)).all())


def _check_not_one_hot(forecast: Categorical, observed: Array) -> None:
    """Raise if `observed` could be read both as labels and as one-hot vectors.

    Labels that broadcast to the shape of the cases are never ambiguous. On a GPU or under tracing,
    reading the values would force a sync, so only the shape is tested.
    """
    shape = pandas_alignment.get_nested_shape(observed)
    case_shape = forecast.shape
    if shape == case_shape or shapes.can_broadcast_to(shape, case_shape):
        return
    axis = _find_category_axis(forecast, shape)
    if axis is None:
        return
    labels = as_array(observed, "observed", forecast.probabilities)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "OSTU":
        return
    if not is_on_host(labels):
        raise ValueError(
            f"observed has shape {shape}, so it may be one-hot over the {shape[axis]} categories, "
            "and its values are not checked on a GPU or under tracing; pass one_hot=True if it "
            "is, or one_hot=False if these are labels, one for each case"
        )
    if _is_one_hot(to_host(labels), axis):
        raise ValueError(
            f"observed has shape {shape} and one 1 among 0s along axis {axis}, so it may be "
            f"one-hot over the {shape[axis]} categories; pass one_hot=True if it is, or "
            "one_hot=False if these are labels, one for each case"
        )


def check_category_orders(
    forecasts: Mapping[str, object], observed: Array, one_hot: bool | None
) -> None:
    """Raise if two `forecasts` order the same categories differently and `observed` has no labels.

    Indices or unlabelled one-hot vectors would then mean a different category for each forecast.
    """
    first_by_categories: dict[frozenset[Hashable], tuple[str, list[Hashable]]] = {}
    for name, forecast in forecasts.items():
        if not isinstance(forecast, Categorical) or isinstance(forecast.categories, range):
            continue
        if one_hot:
            axis = _find_category_axis(forecast, pandas_alignment.get_nested_shape(observed))
            if axis is None or _find_category_indices(forecast, observed, axis) is not None:
                continue
        elif not forecast._is_positional(observed):
            continue
        order = [*forecast.categories]
        first_name, first_order = first_by_categories.setdefault(frozenset(order), (name, order))
        if order != first_order:
            raise ValueError(
                f"the models {first_name!r} and {name!r} have their categories in different "
                "orders, and observed has no labels to say which it follows; name the categories "
                "in observed, or put them in one order"
            )
