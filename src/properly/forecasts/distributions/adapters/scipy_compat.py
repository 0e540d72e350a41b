"""The only module that uses SciPy's private API, where no public equivalent exists.

A family is an `rv_continuous` or `rv_discrete`, such as `stats.gamma`. A random variable is an
object of SciPy's newer interface, such as `stats.Normal()`. SciPy is not imported at run time.
"""

import copy
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from properly.arrays.libraries import Array

if TYPE_CHECKING:
    from scipy import stats

type Family = stats.rv_continuous | stats.rv_discrete

# The names, public and private, under which a SciPy subclass can override each function.
CDF_METHODS = ("cdf", "_cdf", "_cdf_formula")
DENSITY_METHODS = ("pdf", "_pdf", "_pdf_formula", "pmf", "_pmf", "_pmf_formula")
LOG_DENSITY_METHODS = tuple(name.replace("p", "logp", 1) for name in DENSITY_METHODS)
SURVIVAL_METHODS = ("sf", "_sf", "ccdf", "_ccdf_formula")
QUANTILE_METHODS = ("ppf", "_ppf")
SAMPLING_METHODS = ("rvs", "_rvs", "sample", "_sample_formula")

_ROOT_CLASS_NAMES = frozenset(
    {"rv_frozen", "rv_generic", "_ProbabilityDistribution", "multivariate_normal_frozen"}
)
_GENERIC_CLASS_NAMES = frozenset(
    {"rv_continuous", "rv_discrete", "ContinuousDistribution", "UnivariateDistribution"}
)


def is_scipy_distribution(value: object) -> bool:
    """Whether `value` is a SciPy distribution, like `stats.t`, `stats.t(2)` or `stats.Normal()`."""
    for cls in type(value).__mro__ if "scipy.stats" in sys.modules else ():
        if cls.__name__ in _ROOT_CLASS_NAMES and cls.__module__.startswith("scipy."):
            return True
    return False


def is_generic_class(cls: type) -> bool:
    """Whether `cls` is a SciPy base class, whose methods are generic numerical fallbacks."""
    return cls.__name__ in _GENERIC_CLASS_NAMES


def get_family_name(family: Family) -> str:
    """Return the name of `family` in `scipy.stats`, or the name of its class."""
    return type(family).__name__.removesuffix("_gen")


def parse_shapes(family: Family, /, *args: Array, **kwargs: Array) -> tuple[Array, ...]:
    """Return the shape parameters in `args` and `kwargs`, with each vector split into elements."""
    return tuple(family._parse_args(*args, **kwargs)[0])


def copy_with_split_shapes(family: Family, count: int) -> Family:
    """Return a copy of `family` whose methods take a vector parameter as `count` arguments."""
    family = copy.copy(family)
    family._parse_args = lambda *args: (args[:count], *args[count:], 1.0)[:3]
    return family


def get_parameters(variable: object) -> dict[str, Array]:
    """Return the constructor arguments of a SciPy random variable, such as `stats.Normal()`."""
    return getattr(variable, "_original_parameters", {})


def copy_with_parameters(variable: Any, parameters: dict[str, Array]) -> Any:
    """Return a copy of the random variable `variable` with its parameters set to `parameters`."""
    # `copy.copy` would call `Normal.__new__`, which returns a `StandardNormal`.
    result = object.__new__(type(variable))
    vars(result).update(vars(variable))
    result._update_parameters(**parameters)
    return result


def is_discrete_variable(variable: object) -> bool:
    """Whether a random variable is integer-valued."""
    return any(cls.__name__ == "DiscreteDistribution" for cls in type(variable).__mro__)


def has_custom_cdf_formula(variable: object) -> bool:
    """Whether the CDF formula of a random variable is a function from outside SciPy."""
    formula = getattr(variable, "_cdf_formula", None)
    return not getattr(formula, "__module__", "scipy.").startswith("scipy.")


def get_wrapped_family(variable: object) -> Any:
    """Return `family` if `variable` is of the class `stats.make_distribution(family)`, or None."""
    if type(variable).__name__ != "CustomDistribution":
        return None
    method = "_pmf_formula" if is_discrete_variable(variable) else "_pdf_formula"
    return getattr(getattr(type(variable), method, None), "__self__", None)


def get_base_variable(variable: object) -> Any:
    """Return the random variable that `variable` transforms, or None."""
    return getattr(variable, "_dist", None)


def is_affine_transform(variable: object) -> bool:
    """Whether `variable` is `variable.loc + variable.scale * get_base_variable(variable)`."""
    return type(variable).__name__ == "ShiftedScaledDistribution"


def is_truncation(variable: object) -> bool:
    """Whether `variable` is another random variable truncated to [`variable.lb`, `variable.ub`]."""
    return type(variable).__name__ == "TruncatedDistribution"


def is_exp_transform(variable: object) -> bool:
    """Whether `variable` is the exponential of another random variable."""
    return getattr(variable, "_g", None) is np.exp
