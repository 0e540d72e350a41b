"""The base classes of univariate distributions.

A `Distribution` holds and validates parameter arrays. Its mathematics is in a `DistributionImpl`
("impl"), which `build_impl` constructs from the parameters while a formula is being evaluated.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from properly.arrays import libraries
from properly.arrays.libraries import Array, is_tensor, stop_gradient
from properly.arrays.operands import get_float_bits
from properly.arrays.random import Rng, check_rng_for_loss, draw_uniform
from properly.engines.ir import ArrayEvaluator, Value
from properly.forecasts.distributions import constraints, formulas, parametric
from properly.forecasts.distributions.constraints import BOUND_NAMES
from properly.forecasts.distributions.formulas import DistributionFormula, DistributionSpec
from properly.forecasts.distributions.impl.base import DistributionImpl
from properly.forecasts.distributions.impl.cdf_probe import SnappedToAtoms
from properly.forecasts.distributions.parametric import ParametricForecast, drop_none_values

type ImplFunction = Callable[..., Value]
"""A function `(ops, impl: DistributionImpl, observed, *extras)` that computes a value per case."""


def _get_unit_roundoff(value: Array) -> float:
    """Return the largest relative rounding error of a 16- or 32-bit float array, or else 0."""
    if not hasattr(value, "dtype") or get_float_bits(value, "observed") not in (16, 32):
        return 0.0
    return 2.0 ** -(24 if value.dtype.itemsize == 4 else 8 if "bfloat" in str(value.dtype) else 11)


def _to_log_levels(level: float) -> dict[str, Array]:
    log_p = -math.inf if level == 0 else math.log(level)
    return {"log_p": log_p, "log_q": -math.inf if level == 1 else math.log1p(-level)}


class Distribution(ParametricForecast):
    """A univariate distribution for each case.

    A subclass lists its parameters in `domains`, and sets `build_impl(ops, **parameters)` to a
    function that returns its `DistributionImpl`, usually that class's `from_parameters`.
    """

    build_impl: Callable[..., DistributionImpl | formulas.BoundedRegion]
    float32_safe_ranges: parametric.ParameterRanges = None
    is_discrete = False
    """Whether the distribution is integer-valued."""
    has_density = True
    jump_parameters: tuple[str, ...] = ()
    """The names of the parameters at whose values the CDF or the density may jump."""

    _bases: tuple["Distribution", ...] = ()
    _atom_resolution = math.inf
    """The relative precision of the positions of a user-defined CDF's jumps; ∞ for a built-in."""

    @override
    def _set_parameters(self, arguments: dict[str, Array], like: Array = None) -> None:
        super()._set_parameters(arguments, like)
        names = tuple([(name, name) for name in self.parameters])
        self._spec = DistributionSpec(type(self).build_impl, names)

    @property
    @override
    def full_precision_operands(self) -> tuple[str, ...]:  # type: ignore[override]
        # List every parameter and the log quantile levels, so that none given as a Python float is
        # rounded to float32. A subclass may list fewer.
        return (*self.parameters, "log_p", "log_q")

    def evaluate_impl(
        self,
        function: ImplFunction,
        observed: Array,
        *,
        spec: DistributionSpec | None = None,
        snap_tolerances: tuple[tuple[str, float], ...] = (),
        with_indicator: bool = False,
        thresholds: tuple[str, ...] = (),
        **extras: Array,
    ) -> Array:
        """Return `function(ops, impl, observed, *extras.values())` for each case.

        `impl` is the `DistributionImpl` built from `spec`, by default that of this distribution.
        `snap_tolerances` holds (parameter name, relative tolerance) pairs: `observed` is replaced
        by that parameter if it is within the tolerance. `with_indicator` passes one more argument,
        which is 1 if lower <= observed <= upper, else 0. See `evaluate_formula` for `thresholds`.
        """
        formula = DistributionFormula(
            function,
            self._constraints,
            bool(self._per_member_names),
            self._spec if spec is None else spec,
            tuple(extras),
            snap_tolerances,
            with_indicator,
        )
        needs_float64 = self._should_use_float64(function)
        return self.evaluate_formula(
            formula, observed, thresholds=thresholds, needs_float64=needs_float64, **extras
        )

    def _evaluate_impl_with_rounding(
        self, function: ImplFunction, observed: Array, **extras: Array
    ) -> Array:
        """Call `evaluate_impl`, treating `observed` as equal to a CDF jump within rounding error.

        For example, the float32 observation 0.1 counts as equal to the float64 bound 0.1.
        """
        if self._bases:
            function = self._add_rounding_to_jumps(function, observed)
        tolerances = self._get_snap_tolerances(observed)
        return self.evaluate_impl(function, observed, snap_tolerances=tolerances, **extras)

    def _get_snap_tolerances(self, observed: Array) -> tuple[tuple[str, float], ...]:
        """Return (name, relative tolerance) for comparing `observed` with the `jump_parameters`.

        Only parameters whose float precision differs from that of `observed` are listed. The
        tolerance is the unit roundoff of the less precise dtype.
        """
        tolerances = []
        for name in self.jump_parameters:
            if name in self.parameters and name not in self._per_member_names:
                roundoffs = _get_unit_roundoff(self.parameters[name]), _get_unit_roundoff(observed)
                if roundoffs[0] != roundoffs[1]:
                    tolerances.append((name, max(roundoffs)))
        return tuple(tolerances)

    def _add_rounding_to_jumps(self, function: ImplFunction, observed: Array) -> ImplFunction:
        """Return `function`, wrapped to round `observed` to the jumps of a user-defined CDF.

        That is needed only if `observed`'s dtype is less precise than `_atom_resolution`.
        """
        resolution = self._atom_resolution
        if resolution == math.inf or (roundoff := _get_unit_roundoff(observed)) <= resolution:
            return function
        return SnappedToAtoms(function, roundoff)

    def _check_density(self) -> None:
        for base in self._bases:
            base._check_density()

    def _can_have_atoms(self) -> bool:
        """Whether a single value may have a positive probability in some case."""
        return True

    @override
    def _has_structural_ties(self) -> bool:
        # `has_atoms` does not depend on the parameter values, so pass 1 for every parameter.
        ones = np.ones(1)
        ops, operands = ArrayEvaluator(np, ones), dict.fromkeys(self.parameters, ones)
        with np.errstate(all="ignore"):
            return bool(self._spec.build_impl(ops, operands, []).has_atoms)

    @override
    def _get_compared_operands(self) -> dict[str, str | None]:
        compared: dict[str, str | None] = {}
        for name in self.parameters:
            if name.endswith("loc") and (scale := name[:-3] + "scale") in self.parameters:
                compared[name] = scale
        return compared | dict.fromkeys(("observed", *self.jump_parameters))

    @override
    def cdf(self, observed: Array) -> Array:
        """Return the probability of a value up to and including `observed`."""
        return self._evaluate_impl_with_rounding(formulas.compute_cdf, observed)

    @override
    def log_density(self, observed: Array) -> Array:
        """Return the log density at `observed`, or the log probability if it is a point mass."""
        self._check_density()
        return self._evaluate_impl_with_rounding(formulas.compute_log_likelihood, observed)

    @override
    def sample(self, count: int, *, rng: Rng = None) -> Array:
        """Return `count` draws for each case, along a new first axis.

        The draws are quantiles at random levels, so they are differentiable. `rng` is a seed or
        generator, as for `pit`. It is required if the parameters need gradients or are traced.
        """
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more; got {count}")
        check_rng_for_loss(rng, "sample", *self.parameters.values())
        draws = draw_uniform(rng, (2, count, *self.shape), self.parameters.values())
        # Traced JAX draws must be processed by JAX even if the parameters are NumPy arrays. A JAX
        # `origin` forces that, and its integer dtype does not affect the result's dtype.
        is_jax_trace = libraries.is_jax(draws) and libraries.is_traced(draws)
        origin = libraries.get_namespace(draws).zeros((), "int8") if is_jax_trace else 0.0
        return self.evaluate_impl(formulas.draw_sample, origin, coarse=draws[0], fine=draws[1])

    @override
    def compute_cdf_at_threshold(self, threshold: Array) -> Array:
        cls = type(self)
        is_overridden = (
            cls.cdf is not Distribution.cdf
            or cls._evaluate_impl_with_rounding is not Distribution._evaluate_impl_with_rounding
        )
        if self.jump_parameters or is_overridden:
            return self.cdf(threshold)
        return self.evaluate_impl(formulas.compute_cdf, threshold, thresholds=("observed",))

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        return self.evaluate_impl(formulas.compute_crps, observed)

    @override
    def compute_log_score(self, observed: Array) -> Array:
        self._check_density()
        return self._evaluate_impl_with_rounding(formulas.compute_log_score, observed)

    @override
    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        return self.evaluate_impl(formulas.compute_dawid_sebastiani, observed)

    @override
    def compute_mean_difference(self, observed: Array) -> Array:
        return self.evaluate_impl(formulas.compute_mean_difference, observed)

    @override
    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        if not self._can_have_atoms():
            return self.cdf(observed)
        draw = self._draw_tie_breakers(observed, rng)
        return self._evaluate_impl_with_rounding(formulas.compute_pit, observed, draw=draw)

    def compute_coverage(self, observed: Array, level: float) -> Array:
        """Return the probability that `observed` is in the central interval of coverage `level`.

        The result is 0 or 1 except at a point mass, where it is the probability that the randomised
        probability integral transform is within `level` / 2 of 0.5.
        """
        tail = (1 - level) / 2
        function = self._add_rounding_to_jumps(formulas.compute_coverage, observed)
        return stop_gradient(self.evaluate_impl(function, observed, **_to_log_levels(tail)))

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        self._raise_unsupported(
            "exact HPD level",
            "use pr.pit, or pass the densities of its draws and of the observation as an Ensemble",
        )

    @override
    def compute_quantiles(
        self, levels: Sequence[float], origin: Array, *, omit: bool
    ) -> Sequence[Array]:
        function = formulas.compute_quantile
        return [self.evaluate_impl(function, origin, **_to_log_levels(level)) for level in levels]

    @override
    def compute_crps_between(self, observed: Array, lower: Array, upper: Array) -> Array:
        region = _RegionWeighted(self, lower, upper)
        return region.evaluate_impl(formulas.compute_crps_between, observed, thresholds=BOUND_NAMES)

    @override
    def compute_censored_log_score(self, observed: Array, lower: Array, upper: Array) -> Array:
        return self._compute_weighted_score(
            formulas.compute_censored_log_score, observed, lower, upper
        )

    @override
    def compute_conditional_log_score(self, observed: Array, lower: Array, upper: Array) -> Array:
        return self._compute_weighted_score(
            formulas.compute_conditional_log_score, observed, lower, upper
        )

    def _compute_weighted_score(
        self, function: ImplFunction, observed: Array, *bounds: Array
    ) -> Array:
        self._check_density()
        return _RegionWeighted(self, *bounds)._evaluate_impl_with_rounding(
            function, observed, with_indicator=True, thresholds=BOUND_NAMES
        )


class DerivedDistribution(Distribution):
    """A distribution built from other distributions, `_bases`.

    `build_impl` receives `ops`, then the `DistributionImpl` of each base, then the parameters.
    """

    def _init_from_base(self, base: Distribution, **arguments: Array) -> None:
        self._shape = base.shape
        like = next((value for value in base.parameters.values() if is_tensor(value)), None)
        self._set_parameters(arguments, like)
        self._add_base(base, "base_")
        self._check_values_if_small(math.prod(self._shape))

    def _add_base(self, base: Distribution, prefix: str) -> None:
        """Add the parameters and constraints of `base`, with `prefix` before each name."""
        self._bases += (base,)
        self.is_discrete, self.has_density = base.is_discrete, self.has_density and base.has_density
        self._atom_resolution = min(self._atom_resolution, base._atom_resolution)
        self.parameters = self.parameters | {prefix + n: a for n, a in base.parameters.items()}
        self.jump_parameters += tuple([prefix + name for name in base.jump_parameters])
        self._weakly_typed += tuple([prefix + name for name in base._weakly_typed])
        self._per_member_names += tuple([prefix + name for name in base._per_member_names])
        self._constraints = self._constraints.extend(base._constraints, prefix)
        build, arguments, bases = self._spec
        self._spec = DistributionSpec(build, arguments, (*bases, base._spec.add_prefix(prefix)))

    @override
    def get_arguments(self) -> dict[str, Array]:
        arguments = {name: self.parameters[name] for name, _ in self._direct_constraints.domains}
        for base in self._bases:
            family = type(base).__name__
            arguments |= {f"{family}'s {name}": a for name, a in base.get_arguments().items()}
        return arguments

    @override
    def _check_arguments(self) -> None:
        for base in self._bases:
            base.check_values()
        super()._check_arguments()

    @override
    def _validate_inputs(self, observed: Array) -> None:
        self.check_values()
        for base in self._bases:
            base._validate_inputs(observed)


class _RegionWeighted(DerivedDistribution):
    """The distribution `base`, with the interval [`lower`, `upper`] that a score is restricted to.

    Either bound may be None, for an unbounded interval.
    """

    domains, joint_constraints = constraints.BOUND_DOMAINS, constraints.BOUND_CONSTRAINTS
    build_impl = staticmethod(formulas.build_region)

    def __init__(self, base: Distribution, lower: Array, upper: Array) -> None:
        self._init_from_base(base, **drop_none_values(lower=lower, upper=upper))
