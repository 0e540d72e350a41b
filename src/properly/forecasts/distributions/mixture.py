"""Mixtures of distributions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, override

import numpy as np

from properly.arrays.libraries import Array, get_namespace, is_tensor
from properly.arrays.operands import as_operand, get_operand_shape
from properly.arrays.shapes import Shape, can_broadcast_together, get_score_shape
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value
from properly.forecasts.base import ArgumentSpec, CoreAxes
from properly.forecasts.distributions.base import DerivedDistribution, Distribution, ImplFunction
from properly.forecasts.distributions.constraints import NON_NEGATIVE, REAL
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.formulas import CRPS_AND_LOG_SCORE
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.mixture import ComponentSwitch, MixtureImpl
from properly.forecasts.distributions.modifiers import as_distribution
from properly.forecasts.labelled import MAX_LISTED_COMPONENTS

MAX_COMPONENTS = 10_000


def _move_component_axis(value: Array, axis: int) -> tuple[Array, bool]:
    """Move `axis` (< 0) last, or drop it if its size is 1. Also return whether the axis is kept."""
    if len(get_operand_shape(value)) < -axis:
        return value, False
    if value.shape[axis] == 1:
        return value[(..., 0, *[slice(None)] * (-1 - axis))], False
    return get_namespace(value).moveaxis(value, axis, -1), True


def _to_negative_axis(axis: int | None, shape: Shape, name: str) -> int:
    if axis is None and len(shape) != 1:
        raise TypeError(
            f"{name} has shape {shape}; pass axis= to say which axis has the components"
        )
    if not -len(shape) <= (axis or 0) < len(shape):
        raise ValueError(f"axis is {axis}, but {name} has shape {shape}")
    return (axis or 0) % len(shape) - len(shape)


class Mixture(DerivedDistribution):
    """A weighted mixture of distributions, such as the output of a mixture density network.

    The CRPS is in closed form for normal components, and is otherwise integrated numerically for
    each pair. In both cases its cost is quadratic in the number of components.

    Parameters
    ----------
    components
        One distribution whose parameters have an axis of up to 10,000 components, or a list of up
        to 16 distributions of any families. They must be all discrete or all continuous.
    weights
        Non-negative, and normalised to sum to 1 in each case. An array with the component axis, or
        1-D with one weight for each component. By default the weights are equal.
    axis
        The axis of the components. It is required if there is more than one axis.
    dim
        For xarray objects, the dimension of the components.

    Examples
    --------
    >>> two_peaks = pr.Mixture(pr.Normal([-1, 2], [1, 0.5]), [0.25, 0.75])
    >>> print(pr.crps(two_peaks, 0).round(4))
    1.0348
    >>> heavy = pr.Mixture([pr.Gamma(2, scale=1), pr.GeneralizedPareto(0.3, 4, 2)], [0.9, 0.1])
    >>> print(heavy.quantile(0.99).round(2))
    10.73
    """

    domains = (("weights", NON_NEGATIVE), ("position", REAL))
    argument_specs: ClassVar[Mapping[str, ArgumentSpec]] = {
        "components": ArgumentSpec(CoreAxes.COMPONENT),
        "weights": ArgumentSpec(CoreAxes.MEMBER),
    }

    def __init__(
        self,
        components: Distribution | Sequence[Distribution],
        weights: Array = None,
        *,
        axis: int | None = None,
        dim: Hashable | None = None,
    ) -> None:
        is_list = isinstance(components, (list, tuple))
        listed: Any = components if is_list else [components]
        bases = [as_distribution(base, "a component") for base in listed]
        self._check_components(bases)
        like = next((a for base in bases for a in base.parameters.values() if is_tensor(a)), None)
        shape = bases[0].shape
        if is_list:
            weights = [1.0] * len(bases) if weights is None else weights
        elif weights is None:
            weights = [1.0] * shape[_to_negative_axis(axis, shape, "components")]
        weights, is_weakly_typed = as_operand(weights, "weights", like)
        if is_list:
            self._init_from_list(bases, weights, axis, like)
        else:
            self._init_from_axis(bases[0], weights, axis)
        if is_weakly_typed:
            self._weakly_typed += ("weights",)
        self._per_member_names += ("weights",)
        self._check_values_if_small(math.prod(self._shape))

    @staticmethod
    def _check_components(bases: list[Distribution]) -> None:
        if not 0 < len(bases) <= MAX_LISTED_COMPONENTS:
            raise ValueError(
                f"components lists {len(bases)} distributions, but must list 1 to "
                f"{MAX_LISTED_COMPONENTS}; stack the parameters of those in one family along an "
                "axis"
            )
        if any([base._per_member_names for base in bases]):  # noqa: C419
            raise TypeError("a component is itself a mixture; mix all their components at once")
        if len({base.is_discrete for base in bases}) > 1:
            raise TypeError(
                "components mixes discrete and continuous distributions; for a point mass, use "
                "pr.ZeroInflated, pr.Censored or a scale of 0"
            )

    def _init_from_axis(self, base: Distribution, weights: Array, axis: int | None) -> None:
        base_shape, shape = base.shape, get_operand_shape(weights)
        longer = base_shape if len(base_shape) >= len(shape) else shape
        axis = _to_negative_axis(axis, longer, "components")
        if len(shape) == 1:
            weights, shape = weights[(..., *[None] * (-1 - axis))], shape + (1,) * (-1 - axis)
        has_axis = can_broadcast_together(base_shape, shape) and len(shape) >= -axis
        if not has_axis or shape[axis] != get_score_shape(base_shape, shape)[axis]:
            raise ValueError(
                f"weights has shape {shape}, but components has shape {base_shape}; give the "
                "weights that shape, or one weight for each component"
            )
        if not 0 < (count := shape[axis]) <= MAX_COMPONENTS:
            raise ValueError(f"a mixture has 1 to {MAX_COMPONENTS:,} components; got {count:,}")
        self._set_parameters({"weights": get_namespace(weights).moveaxis(weights, axis, -1)})
        self._add_base(base, "base_")
        for name, value in base.parameters.items():
            self.parameters[f"base_{name}"], is_per_member = _move_component_axis(value, axis)
            if is_per_member:
                self._per_member_names += (f"base_{name}",)
        case_shape = list(get_score_shape(base_shape, shape))
        del case_shape[axis]
        self._shape = tuple(case_shape)

    def _init_from_list(
        self, bases: list[Distribution], weights: Array, axis: int | None, like: Array
    ) -> None:
        axis = _to_negative_axis(axis, get_operand_shape(weights), "weights")
        if weights.shape[axis] != len(bases):
            raise ValueError(
                f"weights has {weights.shape[axis]} values along its axis, but components lists "
                f"{len(bases)} distributions"
            )
        weights = get_namespace(weights).moveaxis(weights, axis, -1)
        self._set_parameters({"weights": weights, "position": list(range(len(bases)))}, like)
        self._shape, self._per_member_names = tuple(weights.shape[:-1]), ("position",)
        for index, base in enumerate(bases):
            if not can_broadcast_together(self._shape, base.shape):
                raise ValueError(
                    f"component {index} has cases of shape {base.shape}, but the weights and the "
                    f"components before it have {self._shape}, and one must broadcast to the other"
                )
            self._shape = get_score_shape(self._shape, base.shape)
            self._add_base(base, f"base{index}_")

    @staticmethod
    @override
    def build_impl(
        ops: Operations, *bases: DistributionImpl, weights: Value, position: Value = None
    ) -> DistributionImpl:
        component = bases[-1]
        for index in reversed(range(len(bases) - 1)):
            component = ComponentSwitch(position, index, bases[index], component)
        return MixtureImpl(component, weights / ops.sum(weights))

    @override
    def _should_use_float64(self, function: ImplFunction) -> bool:
        is_normal = [type(base) for base in self._bases] == [Normal]
        return not (is_normal and function in CRPS_AND_LOG_SCORE)

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_values(
            self.parameters["weights"],
            "weights",
            lambda rows: np.all(rows == 0, axis=-1, keepdims=True),
            "are all 0 in some case; give some component a weight, or make them NaN",
            by_row=True,
        )

    @override
    def _validate_inputs(self, observed: Array) -> None:
        self.check_values()
        for base in self._bases:
            base._validate_inputs(0.0)
