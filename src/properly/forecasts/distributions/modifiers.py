"""Censored, truncated and zero-inflated versions of any distribution."""

import math
from typing import override

from properly.arrays.libraries import Array
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions import constraints, formulas
from properly.forecasts.distributions.base import DerivedDistribution, Distribution, ImplFunction
from properly.forecasts.distributions.constraints import BOUND_DOMAINS, BOUND_NAMES, PROBABILITY
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.discrete import Binomial
from properly.forecasts.distributions.families.logistic import Logistic
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.modifiers import (
    CensoredImpl,
    add_atoms,
    truncate_distribution,
)
from properly.forecasts.distributions.parametric import drop_none_values
from properly.forecasts.external import as_forecast, is_external_distribution

_MASS_CONSTRAINTS = constraints.make_mass_constraints("lower", "upper")
_INTEGER_BOUND = constraints.Domain(
    constraints.BOUND.check, "an integer, since base is discrete", is_integer=True
)


def to_univariate_distribution(forecast: object) -> Distribution | None:
    """Return `forecast` as a `Distribution`, or None if it is not a univariate distribution."""
    if isinstance(forecast, Bernoulli):
        return Binomial(1, forecast.parameters["p"])
    return forecast if isinstance(forecast, Distribution) else None


def as_distribution(value: object, name: str) -> Distribution:
    """Convert the argument `name` to a `Distribution`, or raise a TypeError."""
    if isinstance(value, Distribution):
        return value
    if (distribution := to_univariate_distribution(as_forecast(value))) is not None:
        return distribution
    is_external = is_external_distribution(value)
    reason = "no CDF of a single variable" if is_external else f"the type {type(value).__name__}"
    raise TypeError(
        f"{name} must be a distribution, such as pr.Normal(loc, scale), but it has {reason}"
    )


class Censored(DerivedDistribution):
    """A distribution whose values are clipped to [lower, upper], such as rainfall clipped at 0.

    The log score at a bound is minus the log of the point mass there, as in a Tobit model.

    Parameters
    ----------
    base
        Any distribution.
    lower, upper
        Numbers or arrays, which may be infinite. They must be integers if `base` is discrete.
        Either may be omitted.

    Examples
    --------
    >>> print(pr.crps(pr.Censored(pr.Normal(0, 3), lower=0, upper=4), 1).round(6))
    0.47605
    """

    domains, joint_constraints = BOUND_DOMAINS, constraints.BOUND_CONSTRAINTS
    jump_parameters = BOUND_NAMES

    def __init__(self, base: Distribution, lower: Array = None, upper: Array = None) -> None:
        base = as_distribution(base, "base")
        if base.is_discrete:
            self.domains = (("lower", _INTEGER_BOUND), ("upper", _INTEGER_BOUND))
        self._init_from_base(base, **drop_none_values(lower=lower, upper=upper))

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, base: DistributionImpl, lower: Value = None, upper: Value = None
    ) -> DistributionImpl:
        return base.map_components(lambda impl: CensoredImpl(impl, lower, upper))


def _compute_log_retained_mass(ops: Operations, region: formulas.BoundedRegion, _: Value) -> Value:
    return truncate_distribution(ops, *region).log_retained_mass


class Truncated(DerivedDistribution):
    """A distribution conditioned on its value being between two bounds, inclusive.

    Parameters
    ----------
    base
        Any distribution. It must have a positive probability between the bounds.
    lower, upper
        Numbers or arrays, which may be infinite. One of them may be omitted.
    lower_mass, upper_mass
        Point masses at the bounds. The truncated distribution has the remaining probability.

    Examples
    --------
    >>> print(pr.crps(pr.Truncated(pr.Normal(0, 1), lower=40), 40).round(6))
    0.012488
    """

    domains = (*BOUND_DOMAINS, ("lower_mass", PROBABILITY), ("upper_mass", PROBABILITY))
    joint_constraints = constraints.BOUND_CONSTRAINTS + _MASS_CONSTRAINTS
    jump_parameters = BOUND_NAMES
    _is_mass_checked = False

    def __init__(
        self,
        base: Distribution,
        lower: Array = None,
        upper: Array = None,
        *,
        lower_mass: Array = None,
        upper_mass: Array = None,
    ) -> None:
        options = drop_none_values(
            lower=lower, upper=upper, lower_mass=lower_mass, upper_mass=upper_mass
        )
        for bound in BOUND_NAMES:
            if f"{bound}_mass" in options and bound not in options:
                raise TypeError(f"{bound}_mass is the point mass at {bound}, so pass {bound}= too")
        if not options:
            raise TypeError("Truncated needs lower=, upper= or both")
        self._init_from_base(as_distribution(base, "base"), **options)

    @staticmethod
    @override
    def build_impl(
        ops: Operations, base: DistributionImpl, **parameters: Value
    ) -> DistributionImpl:
        truncated = truncate_distribution(
            ops, base, parameters.get("lower"), parameters.get("upper")
        )
        masses = parameters.get("lower_mass"), parameters.get("upper_mass")
        return truncated.map_components(lambda impl: impl.add_bound_masses(*masses))

    @override
    def _should_use_float64(self, function: ImplFunction) -> bool:
        # The closed forms for the normal and the logistic are accurate in float32 for any bounds.
        is_closed_form = type(self._bases[0]) in (Normal, Logistic)
        return not (is_closed_form and function in formulas.CRPS_AND_LOG_SCORE)

    @override
    def _validate_inputs(self, observed: Array) -> None:
        super()._validate_inputs(observed)
        operands = self.parameters.values()
        if self._is_mass_checked or not all([constraints.is_readable(a) for a in operands]):  # noqa: C419
            return
        spec = self._spec._replace(build=formulas.build_region)
        # Set the flag first: `evaluate_impl` calls `_validate_inputs` again on a NaN result.
        self._is_mass_checked = True
        log_mass = self.evaluate_impl(_compute_log_retained_mass, 0.0, spec=spec)
        self._is_mass_checked = False
        advice = "widen the bounds, or make one NaN to mark the case as missing"
        problem = f"has no probability between lower and upper in some case; {advice}"
        check_values(log_mass, "base", lambda values: values == -math.inf, problem)
        self._is_mass_checked = True


class ZeroInflated(DerivedDistribution):
    """A mixture of a point mass at zero and another distribution.

    Parameters
    ----------
    base
        Any distribution. For a hurdle model, pass ``Truncated(count_distribution, lower=1)``.
    mass
        The weight of the point mass. `base` has the weight 1 - `mass`.

    Examples
    --------
    >>> print(pr.ZeroInflated(pr.Poisson(2), 0.5).cdf(0).round(4))
    0.5677
    """

    domains = (("mass", PROBABILITY),)

    def __init__(self, base: Distribution, mass: Array) -> None:
        self._init_from_base(as_distribution(base, "base"), mass=mass)

    @staticmethod
    @override
    def build_impl(ops: Operations, base: DistributionImpl, mass: Value) -> DistributionImpl:
        return add_atoms(base, (ops.constant(0), mass))
