"""The base class of forecasts that are defined by parameter arrays."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, override

from properly.arrays.libraries import Array, is_tensor
from properly.arrays.operands import as_operand, get_operand_shape
from properly.arrays.shapes import (
    Shape,
    can_broadcast_together,
    format_reshape_advice,
    get_score_shape,
)
from properly.engines.ir import Operations, Value
from properly.forecasts.base import ArgumentSpec, LazilyValidatedForecast, Operands
from properly.forecasts.distributions import constraints
from properly.forecasts.distributions.constraints import Constraints, Domain, JointConstraint

type ParameterRanges = tuple[tuple[str, float, float], ...] | None

_LOCATION_NAMES = ("loc", "shift", "mean", "low", "high", "lower", "upper")


@dataclass(frozen=True)
class MaskedFormula:
    """Evaluates `function(ops, observed, **operands)`, with NaN for missing or invalid input.

    The gradient is 0 where an input is missing or invalid, or `observed` or the result is infinite.
    """

    function: Callable[..., Value]
    constraints: Constraints
    has_members: bool

    def __call__(self, ops: Operations, observed: Value, **operands: Value) -> Value:
        """Return the value of `function` for each case."""
        is_defined, observed, operands = self._mask_inputs(ops, observed, operands)
        return self._mask_result(ops, is_defined, self.function(ops, observed, **operands))

    def _mask_inputs(
        self, ops: Operations, observed: Value, operands: dict[str, Value]
    ) -> tuple[Value, Value, dict[str, Value]]:
        """Return a mask of the valid cases, then `observed` and `operands` with masked gradients.

        Gradients are 0 where the case is invalid or `observed` is infinite.
        """
        is_defined = self.constraints.restrict_mask(ops, operands, ~ops.isnan(observed))
        is_defined = ops.all(is_defined) if self.has_members else is_defined
        is_differentiable = is_defined & (abs(observed) < math.inf)
        masked = {
            name: ops.mask_gradient(is_differentiable, operands[name])
            for name, _ in self.constraints.domains
        }
        return is_defined, ops.mask_gradient(is_differentiable, observed), {**operands, **masked}

    def _mask_result(self, ops: Operations, is_defined: Value, value: Value) -> Value:
        return ops.where(is_defined, ops.mask_gradient(abs(value) < math.inf, value), math.nan)


class ParametricForecast(LazilyValidatedForecast):
    """A forecast for each case, defined by parameters that broadcast together.

    A subclass lists its parameters in `domains`, and passes the user's values to `__init__` by
    keyword. Its formulas may assume that the parameters are valid.
    """

    domains: tuple[tuple[str, Domain], ...]
    joint_constraints: tuple[JointConstraint, ...] = ()
    float32_safe_ranges: ParameterRanges = ()
    """(parameter, low, high) ranges outside which float32 input is computed in float64.

    None means always compute in float64, and an empty tuple means never.
    """

    argument_specs: ClassVar[Mapping[str, ArgumentSpec]] = dict.fromkeys(
        (*_LOCATION_NAMES, "scale", "scale_below", "scale_above"), ArgumentSpec(has_data_units=True)
    )
    """Marks location, bound and scale parameters, by name, as having the observations' units."""

    _per_member_names: tuple[str, ...] = ()
    _shape: Shape = ()

    def __init__(self, **arguments: Array) -> None:
        self._set_parameters(arguments)
        self._check_values_if_small(math.prod(self._shape))

    def _set_parameters(self, arguments: dict[str, Array], like: Array = None) -> None:
        self.parameters: dict[str, Array] = {}
        self._weakly_typed: tuple[str, ...] = ()
        for value in arguments.values():
            like = value if is_tensor(value) else like
        domains = []
        for name, domain in self.domains:
            if name not in arguments:
                continue
            parameter, is_weakly_typed = as_operand(arguments[name], name, like)
            shape = get_operand_shape(parameter)
            if not can_broadcast_together(self._shape, shape):
                others = " and ".join(self.parameters) or "the distribution"
                raise ValueError(
                    f"{name} has shape {shape}, but {others} has shape {self._shape}, and one must "
                    f"broadcast to the other; {format_reshape_advice(name, shape, self._shape)}"
                )
            self.parameters[name], self._shape = parameter, get_score_shape(self._shape, shape)
            if is_weakly_typed:
                self._weakly_typed += (name,)
            domains.append((name, domain))
        joint = [
            constraint
            for constraint in self.joint_constraints
            if all([name in arguments for name in constraint.names])  # noqa: C419
        ]
        self._constraints = self._direct_constraints = Constraints(tuple(domains), tuple(joint))

    @property
    @override
    def shape(self) -> Shape:
        return self._shape

    def _should_use_float64(self, function: Callable[..., Value]) -> bool:
        """Whether float32 is too inaccurate for `function` at these parameter values."""
        for name, low, high in self.float32_safe_ranges or ():
            if not constraints.is_in_range(self.parameters[name], low, high):
                return True
        return self.float32_safe_ranges is None

    def _apply_formula(
        self, function: Callable[..., Value], observed: Array, **extras: Array
    ) -> Array:
        """Return `function(ops, observed, **parameters, **extras)`, with NaN for invalid cases."""
        formula = MaskedFormula(function, self._constraints, bool(self._per_member_names))
        needs_float64 = self._should_use_float64(function)
        return self.evaluate_formula(formula, observed, needs_float64=needs_float64, **extras)

    @override
    def get_arguments(self) -> dict[str, Array]:
        return self.parameters

    @override
    def get_operands(self) -> Operands:
        return Operands(self.parameters, self._per_member_names, self._weakly_typed)

    @override
    def _check_arguments(self) -> None:
        for name, domain in self._direct_constraints.domains:
            constraints.check_domain(self.parameters[name], name, domain)
        for constraint in self._direct_constraints.joint_constraints:
            constraints.check_joint_constraint(self.parameters, constraint)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} forecast for cases of shape {self.shape}>"


def drop_none_values(**options: Array) -> dict[str, Array]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def require_exactly_one_option(family: str, **options: Array) -> dict[str, Array]:
    """Return the only option that is not None, or raise a TypeError that names `family`."""
    arguments = drop_none_values(**options)
    if len(arguments) != 1:
        raise TypeError(f"{family} needs exactly one of {'= and '.join(options)}=")
    return arguments
