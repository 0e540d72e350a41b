"""`Ensemble`, and the layouts of its members and weights for univariate and multivariate scores."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, override

import numpy as np

from properly.arrays import libraries, shapes
from properly.arrays.host import as_host_view, compute_min_max, to_float
from properly.arrays.libraries import Array, get_namespace, is_on_host, is_tensor, stop_gradient
from properly.arrays.operands import (
    PromotedOperands,
    as_array,
    as_operand,
    get_float_bits,
    get_operand_shape,
    is_python_data,
    promote_operands,
    to_common_namespace,
)
from properly.arrays.random import Rng
from properly.arrays.shapes import Shape, drop_axis, move_axis_last, normalise_axis
from properly.engines.ir import Value
from properly.engines.primitives.sort.primitive import has_derivatives, sort_members
from properly.forecasts.base import ArgumentSpec, ArgumentSpecs, ArrayForecast, CoreAxes, Operands
from properly.forecasts.formulas import ensemble_quantiles, ensemble_ranks, kde
from properly.forecasts.formulas.moments import MaskedFormula
from properly.forecasts.formulas.regions import should_use_exact_thresholds
from properly.forecasts.levels import Levels

MAX_MEMBER_COUNT = 1 << 24
"""The largest member count that float32 can reach exactly by adding ones."""

_CHUNK_ELEMENTS = 1 << 17


class Ensemble(ArrayForecast):
    """A forecast given as a set of members, or draws, for each case.

    The members are neither copied nor changed.

    Parameters
    ----------
    members
        A NumPy, PyTorch or JAX array of real numbers, or a nested list. A case may have from 1 to
        16,777,216 members. NaN, or a NumPy mask, marks a missing member.
    axis
        The axis along which the members lie. Required unless `members` is 1-D. A tuple of axes,
        such as chains and draws, is merged into one, which copies unless the strides allow a view.
    dim
        In place of `axis`, the name of that dimension, or a tuple of names, in a DataArray, a
        Dataset or a DataTree node.
    weights
        A weight of zero or more for each member, in the shape of `members` or 1-D along `axis`.
        For vectors they may lack the axis of the variables, as (N, m) for members (N, m, D).
        Only their ratios matter. A NaN weight makes its member missing.

    Examples
    --------
    >>> pr.Ensemble(np.zeros((100, 51)), axis=1)
    <Ensemble of 51 members for cases of shape (100,)>
    """

    __slots__ = "_ambiguous_shape", "members", "vector_weights", "weakly_typed_operands", "weights"

    full_precision_operands, main_argument, _item_noun = ("members",), "members", "member"
    argument_specs: ClassVar[ArgumentSpecs] = {
        "members": ArgumentSpec(CoreAxes.MEMBER, has_data_units=True),
        "weights": ArgumentSpec(CoreAxes.MEMBER),
    }

    def __init__(
        self,
        members: Array,
        *,
        axis: int | Sequence[int] | None = None,
        dim: Hashable | Sequence[Hashable] | None = None,
        weights: Array | None = None,
    ) -> None:
        members = as_array(members, "members")
        get_float_bits(members, "members")
        shape = tuple(members.shape)
        is_weakly_typed = weights is not None and is_python_data(weights)
        if weights is not None:
            weights = as_array(weights, "weights", members)
        if isinstance(axis, (tuple, list)):
            axes = normalise_axes(axis, shape)
            if weights is not None:
                weights = _merge_weight_axes(weights, shape, axes)
            members = _merge_axes(members, axes)
            shape, axis = tuple(members.shape), min(axes)
        self.members = self._array = members
        self.axis = normalise_axis(axis, shape)
        size = shape[self.axis]
        if size == 0:
            raise ValueError(
                f"members has shape {shape}, so with axis={self.axis} the ensemble is empty; "
                "pass at least one member, or another axis"
            )
        if size > MAX_MEMBER_COUNT:
            raise ValueError(
                f"members has {size:,} members along axis {self.axis}, and the limit is "
                f"{MAX_MEMBER_COUNT:,}; check the axis, or thin the draws"
            )
        self.weakly_typed_operands = ("weights",) if is_weakly_typed else ()
        """The names of arguments that were Python lists, and so do not set the float dtype."""
        self.weights: Array | None = None
        self.vector_weights: Array | None = None
        """Weights shared by a vector's variables, with length 1 on that axis, or else None."""
        self._ambiguous_shape: Shape | None = None
        if weights is not None:
            self._set_weights(weights, is_weakly_typed)

    def _set_weights(self, weights: Array, is_weakly_typed: bool) -> None:
        members, axis = self.members, self.axis
        get_float_bits(weights, "weights")
        shape, weight_shape = tuple(members.shape), tuple(weights.shape)
        if weight_shape == ((shape[axis],) if weights.ndim == 1 else shape):
            self.weights = _check_and_convert_weights(weights, members, axis, is_weakly_typed)
            return
        weights = _expand_vector_weights(weights, shape, axis)
        if weights is None:
            raise ValueError(
                f"weights has shape {weight_shape}; pass one weight for each member, in shape "
                f"{(shape[axis],)} or in the members' shape {shape}, which for vectors may lack "
                "the axis of the variables. To weight cases, take a weighted mean of the scores"
            )
        self.vector_weights = weights = _check_and_convert_weights(
            weights, members, axis, is_weakly_typed
        )
        self.weights = get_namespace(weights).broadcast_to(weights, shape)
        if _is_shared_axis_ambiguous(weight_shape, shape, axis):
            self._ambiguous_shape = weight_shape

    def get_members_and_weights(self) -> tuple[Array, Array | None]:
        """Return views of the members and the weights, with the members along the last axis."""
        weights = self.weights
        if weights is not None and weights.ndim > 1:
            if self._ambiguous_shape is not None:
                raise ValueError(
                    f"weights has shape {self._ambiguous_shape}, so for members of shape "
                    f"{tuple(self.members.shape)} a univariate score could broadcast it along "
                    "either of two axes; broadcast weights to the members' shape"
                )
            weights = move_axis_last(weights, self.axis)
        return move_axis_last(self.members, self.axis), weights

    def count_ranks(self, observed: Array, omit: bool = False) -> ensemble_ranks.RankCounts:
        """Count each case's members below `observed`, equal to it, and in total."""
        counts = self.evaluate_rank_formula(ensemble_ranks.count_ranks, observed, omit)
        return ensemble_ranks.RankCounts(*counts)

    def compute_inverse_quantile(self, observed: Array) -> Array:
        """Return the lowest level whose unweighted quantile is >= `observed`, or inf if none is."""
        return self.evaluate_rank_formula(ensemble_ranks.compute_inverse_quantile, observed, False)

    @override
    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        draws = self.draw_uniform(observed, rng)
        return self.evaluate_rank_formula(ensemble_ranks.compute_pit, observed, omit, uniform=draws)

    def compute_coverage(self, observed: Array, level: float, *, omit: bool) -> Array:
        """Return the probability that the central interval at `level` covers `observed`.

        It is covered if its rank among the members, randomised and scaled to [0, 1], is within
        `level` / 2 of 0.5.
        """
        formula = ensemble_ranks.compute_coverage
        return self.evaluate_rank_formula(formula, observed, omit, level=level)

    @override
    def compute_quantiles(self, levels: Levels, origin: Array, *, omit: bool) -> Sequence[Array]:
        members, weights = self.get_members_and_weights()
        if weights is not None:
            operands = self.as_operands(*sort_members(members, weights))
            formula = ensemble_quantiles.compute_weighted_quantile
            min_count = self.get_min_count(omit=omit)
            return [
                self.evaluate_formula(formula, origin, operands, min_count=min_count, level=level)
                for level in levels
            ]
        statistics = ensemble_quantiles.find_order_statistics(members, levels, omit=omit)
        # The formula needs `members` only for gradients, or if they are integers, which can promote
        # the result to float64.
        if has_derivatives(members) or not get_float_bits(members):
            operands = self.as_operands(members, None)
        else:
            operands = Operands({"low_0": statistics.pop("low_0")})
        interpolate = ensemble_quantiles.interpolate_quantiles
        quantiles = self.evaluate_formula(interpolate, origin, operands, **statistics)
        return quantiles if len(levels) > 1 else [quantiles]

    def evaluate_rank_formula(
        self, formula: Callable[..., Value], observed: Array, omit: bool, **numbers: Array
    ) -> Array:
        """Evaluate `formula` for each case, without gradients.

        It receives `ops`, `observed`, `members`, `min_count`, any `weights`, and `numbers`. If
        `omit` is true, NaN members are ignored; otherwise they make the result NaN.
        """
        operands = self.as_operands(*map(stop_gradient, self.get_members_and_weights()))
        min_count = self.get_min_count(omit=omit)
        return self.evaluate_formula(
            formula, stop_gradient(observed), operands, min_count=min_count, **numbers
        )

    def evaluate_member_formula(
        self, formula: Callable[..., Value], observed: Array, omit: bool, **options: Array
    ) -> Array:
        """Return `formula(members, observed, **options)`, where `members` is a `moments.Members`.

        Each option is a scalar or has one value per case. Missing input gives NaN, and infinite
        input gives infinity.
        """
        operands = self.get_operands().add_arguments(**options)
        masked = MaskedFormula(formula, omit)
        bounds = tuple([name for name in ("lower", "upper") if name in operands.arrays])
        min_count = self.get_min_count(omit=omit)
        return self.evaluate_formula(masked, observed, operands, bounds, min_count=min_count)

    def compute_default_bandwidth(self, observed: Array, *, omit: bool) -> Array:
        """Return each case's kernel density bandwidth. It can be 0 if many members are tied."""
        members, weights = self.get_members_and_weights()
        statistics, levels = {}, kde.QUARTILES
        if weights is not None:
            members, weights = sort_members(members, weights)
        elif selected := ensemble_quantiles.select_order_statistics(members, levels, omit=omit):
            statistics, omit = selected, False
        else:
            statistics = ensemble_quantiles.gather_order_statistics(members, levels, omit=omit)
        formula = MaskedFormula(kde.compute_bandwidth, omit)
        operands, min_count = self.as_operands(members, weights), self.get_min_count(omit=omit)
        return self.evaluate_formula(formula, observed, operands, min_count=min_count, **statistics)

    @override
    def get_operands(self) -> Operands:
        return self.as_operands(*self.get_members_and_weights())

    def as_operands(self, members: Array, weights: Array | None) -> Operands:
        """Wrap `members` and `weights`, whose member axis must be last, in `Operands`."""
        arrays = {"members": members}
        if weights is not None:
            arrays["weights"] = weights
        return Operands(arrays, tuple(arrays), self.weakly_typed_operands)

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {"members": self.members, "weights": self.weights}

    def __repr__(self) -> str:
        noun = "member" if self.weights is None else "weighted member"
        size = self.members.shape[self.axis]
        suffix = "" if size == 1 else "s"
        return f"<Ensemble of {size} {noun}{suffix} for cases of shape {self.shape}>"


def normalise_axes(axis: Sequence[int], shape: Shape) -> tuple[int, ...]:
    """Validate the entries of `axis` against `shape`, and return them as non-negative indices."""
    axes = tuple([normalise_axis(index, shape) for index in axis])
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis={axis!r} is empty or repeats an axis of members of shape {shape}; pass each "
            "member axis once"
        )
    return axes


def _reshape_array(array: Array, shape: Shape) -> Array:
    return array.reshape(shape) if is_tensor(array) else get_namespace(array).reshape(array, shape)


def _merge_axes(array: Array, axes: tuple[int, ...]) -> Array:
    """Merge `axes` into one axis at index `min(axes)`, as a view if the strides allow it."""
    shape, first = tuple(array.shape), min(axes)
    trailing = [axis for axis in range(first, len(shape)) if axis not in axes]
    order = (*range(first), *axes, *trailing)
    xp = get_namespace(array)
    array = array.permute(order) if is_tensor(array) else xp.permute_dims(array, order)
    size = math.prod([shape[axis] for axis in axes])
    return _reshape_array(array, (*shape[:first], size, *[shape[axis] for axis in trailing]))


def _merge_weight_axes(weights: Array, shape: Shape, axes: tuple[int, ...]) -> Array:
    """Merge the member `axes` of `weights`, to match members whose original shape was `shape`."""
    weight_shape, sizes = tuple(weights.shape), tuple([shape[axis] for axis in axes])
    if weight_shape == shape:
        return _merge_axes(weights, axes)
    if weight_shape in (sizes, (math.prod(sizes),)):
        return _reshape_array(weights, (math.prod(sizes),))
    case_axes = [axis for axis in range(len(shape)) if axis not in axes]
    if case_axes:
        variable_axis = case_axes[-1]
        before, after = shape[:variable_axis], shape[variable_axis + 1 :]
        if weight_shape in ((*before, *after), (*before, 1, *after)):
            return _merge_axes(_reshape_array(weights, (*before, 1, *after)), axes)
    raise ValueError(
        f"weights has shape {weight_shape}; with axis={axes}, pass one weight for each member, in "
        f"shape {sizes} or in the members' shape {shape}"
    )


def _get_variable_axis(ndim: int, axis: int) -> int:
    """Return the axis of the vector components: the last axis other than the member `axis`."""
    return ndim - 2 if axis == ndim - 1 else ndim - 1


def _expand_vector_weights(weights: Array, shape: Shape, axis: int) -> Array | None:
    """Insert an axis of length 1 into `weights`, to broadcast over the variables of each vector.

    The member axis of `weights` may be at `axis` or last. Return None if neither layout matches
    members of `shape`.
    """
    if len(shape) < 3:
        return None
    variable_axis, weight_shape = _get_variable_axis(len(shape), axis), tuple(weights.shape)
    expanded_shape = (*shape[:variable_axis], 1, *shape[variable_axis + 1 :])
    if libraries.is_masked(weights):  # Broadcasting would discard the mask.
        weights = to_float(weights, weights.dtype if weights.dtype.kind == "f" else np.dtype(float))
    if weight_shape == expanded_shape:
        return weights
    matches_members = weight_shape == drop_axis(shape, variable_axis)
    matches_members_last = weight_shape == (*drop_axis(shape, axis)[:-1], shape[axis])
    if matches_members_last and not matches_members:
        weights = get_namespace(weights).moveaxis(weights, -1, axis)
    elif not matches_members:
        return None
    elif matches_members_last and axis < len(shape) - 2 and shape[axis] > 1:
        raise ValueError(
            f"weights has shape {weight_shape}, so for members of shape {shape} its member axis "
            f"could be {axis} or the last; pass weights[..., None] if it is {axis}, and otherwise "
            f"moveaxis(weights, -1, {axis})[..., None]"
        )
    return _reshape_array(weights, expanded_shape)


def _is_shared_axis_ambiguous(weight_shape: Shape, shape: Shape, axis: int) -> bool:
    """Whether `weight_shape` equals `shape` without one of its batch axes of length > 1.

    Batch axes are all those other than the member `axis` and the axis of the vector components.
    """
    excluded = axis, _get_variable_axis(len(shape), axis)
    others = [other for other in range(len(shape)) if other not in excluded]
    return True in [drop_axis(shape, i) == weight_shape and shape[i] > 1 for i in others]


def _check_and_convert_weights(
    weights: Array, members: Array, axis: int, is_weakly_typed: bool
) -> Array:
    """Validate `weights`, and convert them to the array library of `members`."""
    axis = axis if weights.ndim > 1 else 0
    # Reading GPU or traced `weights` would force a device synchronisation, so they are not checked
    # here, and invalid values give NaN scores.
    if is_on_host(weights):
        _check_weight_values(as_host_view(weights), axis)
    if is_weakly_typed or (libraries.is_jax(members) and isinstance(weights, np.ndarray)):
        weights = _rescale_weights(weights, axis)
    if isinstance(members, np.ndarray):
        return weights
    return to_common_namespace({"members": members, "weights": weights})[1]["weights"]


def _rescale_weights(weights: Array, axis: int) -> Array:
    """Scale float64 `weights` to a maximum of 1, so a cast to float32 cannot give inf or all 0."""
    if get_float_bits(weights) < 64:
        return weights
    xp = get_namespace(weights)
    largest = xp.max(xp.where(xp.isfinite(weights), abs(weights), 0.0), axis=axis, keepdims=True)
    return weights / xp.where(largest > 0, largest, 1.0)


def _check_weight_values(weights: Array, axis: int) -> None:
    if not weights.size:
        return
    weights = move_axis_last(weights, axis)
    dtype = weights.dtype if weights.dtype.kind == "f" and weights.itemsize > 2 else np.dtype(float)
    cases_per_chunk = max(1, _CHUNK_ELEMENTS // weights.shape[-1])
    for chunk in shapes.split_into_chunks(weights.shape[:-1], cases_per_chunk):
        values = to_float(weights[chunk], dtype)
        min_weight, max_weight = compute_min_max(values)
        if min_weight > 0 and max_weight < np.inf:
            continue
        min_weight, max_weight = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if min_weight < 0 or max_weight == np.inf:
            invalid = min_weight if min_weight < 0 else max_weight
            raise ValueError(
                f"weights must be finite and not negative, but one is {invalid}; for log weights, "
                "pass their softmax"
            )
        if min_weight == 0 and not values.any(-1).all():
            raise ValueError(
                "weights are all 0 for at least one case; give some member a positive weight, "
                "or make the weights NaN to mark the case as missing"
            )


def _get_member_weights(weights: Array, axis: int) -> Array:
    """Return `weights` in shape (..., members), given the member `axis`.

    The axis of the vector components is dropped, so `weights` must be constant along it.
    """
    if weights.ndim == 1:
        return weights
    weights = move_axis_last(weights, axis)
    if weights.shape[-2] == 1:
        return weights[..., 0, :]
    first = weights[..., :1, :]
    is_equal = (weights == first) | ((weights != weights) & (first != first))
    # Raising would force a device synchronisation, so return -1 for weights that differ between
    # variables. A negative weight gives a NaN score.
    if not is_on_host(weights):
        xp = get_namespace(weights)
        return xp.where(xp.all(is_equal, axis=-2), first[..., 0, :], -1.0)
    if not is_equal.all():
        raise ValueError(
            "weights differ between the variables of one member, but a multivariate score weighs "
            "whole members; pass one weight for each, broadcast along the variables"
        )
    return first[..., 0, :]


def _promote_vector_operands(
    forecast: Ensemble, members: Array, weights: Array | None, others: dict[str, tuple[Array, bool]]
) -> PromotedOperands:
    operands, weakly_typed = {"members": members}, [*forecast.weakly_typed_operands]
    for name, (array, is_weakly_typed) in others.items():
        operands[name] = array
        if is_weakly_typed:
            weakly_typed.append(name)
    if weights is not None:
        operands["weights"] = weights
    full_precision: tuple[str, ...] = ("members", "observed")
    if ("lower" in others or "upper" in others) and should_use_exact_thresholds(
        operands, weakly_typed
    ):
        full_precision += ("lower", "upper")
    return promote_operands(operands, weakly_typed, full_precision)


def to_vector_operands(
    forecast: Ensemble, observed: Array, **options: tuple[Array, bool]
) -> tuple[PromotedOperands, Shape]:
    """Return the operands of a multivariate score, and the shape of its result.

    For m members and D variables, the operands are "members" (..., m, D), "observed" (..., D), any
    "weights" (..., m), and `options`, which are (array, is_weakly_typed) pairs from `as_operand`.
    """
    members, member_shape = forecast.members, tuple(forecast.members.shape)
    outcomes, is_weakly_typed = as_operand(observed, "observed", members)
    shape, case_shape = get_operand_shape(outcomes), forecast.shape
    has_same_variables = case_shape and shape and case_shape[-1] and case_shape[-1] == shape[-1]
    if not has_same_variables or not shapes.can_broadcast_together(case_shape, shape):
        raise ValueError(
            f"observed has shape {shape}, and members of shape {member_shape} with "
            f"axis={forecast.axis} have {case_shape} once that axis is removed; both must end in "
            "the same number of variables, at least one, and one must be broadcastable to the "
            "other. For a single variable, add an axis with [..., None]"
        )
    weights = forecast.weights if forecast.vector_weights is None else forecast.vector_weights
    weights = None if weights is None else _get_member_weights(weights, forecast.axis)
    options = {"observed": (outcomes, is_weakly_typed), **options}
    if forecast.axis != len(member_shape) - 2:
        members = move_axis_last(members, forecast.axis).mT
    promoted = _promote_vector_operands(forecast, members, weights, options)
    return promoted, shapes.get_score_shape(case_shape, shape)[:-1]


def to_single_variable_operands(
    forecast: Ensemble, observed: Array, **options: tuple[Array, bool]
) -> tuple[PromotedOperands, Shape]:
    """Return `to_vector_operands` for a univariate ensemble, with a variable axis of length 1."""
    outcomes, is_weakly_typed = as_operand(observed, "observed", forecast.members)
    shape = get_operand_shape(outcomes)
    forecast.check_observed_shape(shape)
    options = {"observed": (outcomes, is_weakly_typed), **options}
    promoted = _promote_vector_operands(forecast, *forecast.get_members_and_weights(), options)
    arrays = {name: a if name == "weights" else a[..., None] for name, a in promoted.arrays.items()}
    return promoted.with_arrays(arrays), shapes.get_score_shape(forecast.shape, shape)
