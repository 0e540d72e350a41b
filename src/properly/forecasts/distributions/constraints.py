"""Constraints on the parameters of a forecast.

Each `check` is used twice: on NumPy arrays to raise an error, and inside formulas to make invalid
cases NaN. It must be a module-level function, because forecasts that hold it must be picklable.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from properly.arrays.host import as_host_view, compute_min_max, to_float
from properly.arrays.libraries import Array, is_compiling, is_on_host
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions.special import is_finite


class Domain(NamedTuple):
    """The valid values of one parameter. `description` completes "<name> must be ..."."""

    check: Callable[[Value], Value]
    description: str
    is_integer: bool = False
    """Whether a valid value must also be an integer."""
    is_interval: bool = False
    """Whether the domain is an interval, so that checking the minimum and maximum suffices."""


class JointConstraint(NamedTuple):
    """A condition on the parameters in `names`. It is skipped if any of them is omitted."""

    names: tuple[str, ...]
    check: Callable[..., Value]
    description: str


class Constraints(NamedTuple):
    """All the constraints on the operands of one forecast."""

    domains: tuple[tuple[str, Domain], ...]
    joint_constraints: tuple[JointConstraint, ...] = ()

    def restrict_mask(self, ops: Operations, operands: dict[str, Value], mask: Value) -> Value:
        """Return `mask`, set to false wherever an operand is NaN or violates a constraint."""
        for name, domain in self.domains:
            mask = mask & domain.check(operands[name])
            if domain.is_integer:
                mask = mask & (ops.floor(operands[name]) == operands[name])
        for constraint in self.joint_constraints:
            mask = mask & constraint.check(*[operands[name] for name in constraint.names])
        return mask

    def extend(self, other: "Constraints", prefix: str) -> "Constraints":
        """Return these constraints plus `other`, with `prefix` before each name in `other`."""
        domains = [(prefix + name, domain) for name, domain in other.domains]
        joint = [
            JointConstraint(tuple([prefix + name for name in names]), check, description)
            for names, check, description in other.joint_constraints
        ]
        return Constraints((*self.domains, *domains), (*self.joint_constraints, *joint))


def _is_number(value: Value) -> Value:
    return value == value


def _is_positive(value: Value) -> Value:
    return (value > 0) & (value < math.inf)


def _is_non_negative(value: Value) -> Value:
    return (value >= 0) & (value < math.inf)


def _is_probability(value: Value) -> Value:
    return (value >= 0) & (value <= 1)


def _is_below_infinity(value: Value) -> Value:
    return value < math.inf


def _is_above_minus_infinity(value: Value) -> Value:
    return value > -math.inf


def _is_sum_at_most_one(first: Value, second: Value) -> Value:
    return first + second <= 1


def _is_massless_or_finite(mass: Value, bound: Value) -> Value:
    return (mass == 0) | (abs(bound) < math.inf)


REAL = Domain(is_finite, "finite", is_interval=True)
BOUND = Domain(_is_number, "a number", is_interval=True)
POSITIVE = Domain(_is_positive, "finite and positive", is_interval=True)
NON_NEGATIVE = Domain(_is_non_negative, "finite and not negative", is_interval=True)
PROBABILITY = Domain(_is_probability, "from 0 to 1", is_interval=True)
COUNT = Domain(_is_non_negative, "a non-negative integer", is_integer=True)

LOC_AND_SCALE: tuple[tuple[str, Domain], ...] = (("loc", REAL), ("scale", NON_NEGATIVE))
SCALE_OR_RATE = (("scale", NON_NEGATIVE), ("rate", POSITIVE))
BOUND_NAMES: tuple[str, ...] = ("lower", "upper")
BOUND_DOMAINS = (("lower", BOUND), ("upper", BOUND))
BOUND_CONSTRAINTS = (
    JointConstraint(BOUND_NAMES, operator.le, "lower must not exceed upper"),
    JointConstraint(("lower",), _is_below_infinity, "lower must be below infinity"),
    JointConstraint(("upper",), _is_above_minus_infinity, "upper must be above minus infinity"),
)


def make_mass_constraints(low: str, high: str) -> tuple[JointConstraint, ...]:
    """Return the constraints on the point masses at the bounds that are named `low` and `high`."""
    masses = f"{low}_mass", f"{high}_mass"
    finite_bounds = [
        JointConstraint((mass, bound), _is_massless_or_finite, f"{mass} needs a finite {bound}")
        for mass, bound in zip(masses, (low, high), strict=True)
    ]
    description = f"{masses[0]} and {masses[1]} must not add up to more than 1"
    return JointConstraint(masses, _is_sum_at_most_one, description), *finite_bounds


def is_readable(operand: Array) -> bool:
    """Whether `operand` can be read without waiting for a GPU or breaking JIT compilation."""
    return not is_compiling() if isinstance(operand, (float, int)) else is_on_host(operand)


def is_in_range(operand: Array, low: float, high: float) -> bool:
    """Whether `operand` is a number or a float32 host array, with all values in [`low`, `high`]."""
    if not is_readable(operand):
        return False
    if isinstance(operand, (float, int)):
        return low <= operand <= high
    values = as_host_view(operand)
    if values.dtype != np.float32 or not values.size:
        return False
    return bool(low <= values.min() and values.max() <= high)


def _get_min_and_max(values: Array) -> tuple[float, ...]:
    """Return the minimum and maximum of a float or a NumPy float array, or () for other types."""
    if type(values) is np.ndarray and values.dtype.kind == "f" and values.size:
        return compute_min_max(values)
    return (values,) if type(values) is float else ()


def check_domain(values: Array, name: str, domain: Domain) -> None:
    """Raise a ValueError if a non-NaN element of `values` is outside `domain`.

    Values that are on a GPU or are being traced are not checked.
    """
    if not is_readable(values):
        return
    values = values if isinstance(values, (float, int)) else as_host_view(values)
    if (
        domain.is_interval
        and (bounds := _get_min_and_max(values))
        and all(map(domain.check, bounds))
    ):
        return

    def is_invalid(values: Array) -> Array:
        is_valid = domain.check(values)
        if domain.is_integer:
            is_valid = is_valid & (np.floor(values) == values)
        return ~is_valid & (values == values)

    advice = "correct it, or make it NaN to mark the case as missing"
    message = f"must be {domain.description}, but one is {{value}}; {advice}"
    check_values(values, name, is_invalid, message)


def check_joint_constraint(parameters: dict[str, Array], constraint: JointConstraint) -> None:
    """Raise a ValueError if a case without NaN violates `constraint`. Check only host arrays."""
    values = [parameters[name] for name in constraint.names]
    if not all([is_readable(value) for value in values]):  # noqa: C419
        return
    arrays = [np.asarray(a, float) if isinstance(a, (float, int)) else a for a in values]
    arrays = [*np.broadcast_arrays(*[to_float(as_host_view(a), np.dtype(float)) for a in arrays])]
    with np.errstate(all="ignore"):
        invalid = ~constraint.check(*arrays) & ~np.isnan(arrays).any(0)
    if invalid.any():
        named = zip(constraint.names, arrays, strict=True)
        example = " and ".join([f"{name} is {array[invalid].flat[0]}" for name, array in named])
        raise ValueError(f"{constraint.description}, but in one case {example}")
