"""Detection of overridden methods, and numerical checks of the methods that a subclass inherits.

A subclass of a distribution may override the CDF and inherit a density that no longer matches, or
override the density and inherit the CDF.
"""

import math

from properly.engines.ir import ArrayEvaluator, Value
from properly.forecasts.distributions.adapters.integrated import (
    CdfSource,
    CdfSourceImpl,
    IntegratedDistribution,
)
from properly.forecasts.distributions.impl.cdf_probe import FLOAT32, FLOAT64, as_column

_DENSITY_LEVELS = (0.01, 0.1, 0.3, 0.45, 0.7, 0.9, 0.99)
_LOG_DENSITY_TOLERANCES = {FLOAT32: 2e-2, FLOAT64: 1e-4}


def get_override_depth(instance: object, *methods: str) -> float:
    """Return the index in the MRO of the first class of `instance` to define one of `methods`.

    Return -1 if `instance` itself holds one of `methods`, and infinity if no class defines any.
    """
    namespaces = [vars(instance), *[vars(cls) for cls in type(instance).__mro__]]
    for depth, namespace in enumerate(namespaces, -1):
        for method in methods:
            if method in namespace:
                return depth
    return math.inf


def is_user_defined(instance: object, library: str, *methods: str) -> bool:
    """Whether one of the `methods` of `instance` is defined outside the package `library`."""
    if any([method in vars(instance) for method in methods]):  # noqa: C419
        return True
    mro, prefix = type(instance).__mro__, f"{library}."
    if mro[0].__module__.startswith(prefix):
        return False
    depths = [get_override_depth(instance, method) for method in methods]
    owners = [mro[int(depth)] for depth in depths if depth < math.inf]
    return not all([cls.__module__.startswith(prefix) for cls in owners])  # noqa: C419


def _count_density_mismatches(ops: ArrayEvaluator, impl: CdfSourceImpl, origin: Value) -> Value:
    levels = as_column(ops, _DENSITY_LEVELS, impl.median)
    x = ops.stop_gradient(impl.quantile(ops, ops.log(levels), ops.log1p(-levels), origin))
    error = abs(impl.evaluate_log_density(ops, x) - impl.estimate_log_density(ops, x))
    is_comparable = impl.is_discrete | (impl.log_mass(ops, x) == -math.inf)
    is_mismatch = is_comparable & (error > _LOG_DENSITY_TOLERANCES[impl.source.precision])
    return ops.xp.sum(ops.to_float(is_mismatch), axis=0)


def reconcile_cdf_and_density(
    source: CdfSource, cdf_depth: float, density_depth: float
) -> IntegratedDistribution | None:
    """Return the forecast of `source`, or None if an inherited CDF contradicts its density.

    `cdf_depth` and `density_depth` are the MRO indices of the classes that define the two methods;
    the one with the larger index is inherited. If an inherited density contradicts the CDF,
    `source.has_density` is set to False.
    """
    if cdf_depth != density_depth:
        source.has_density = False  # The quantile search must not use the density under test.
        mismatches = IntegratedDistribution(source).evaluate_impl(_count_density_mismatches, 0.0)
        source.has_density = not (mismatches > 0).any()
        source.inherits_density = cdf_depth < density_depth
    has_valid_cdf = source.has_density or cdf_depth < density_depth
    return IntegratedDistribution(source) if has_valid_cdf else None
