"""Conversion of `scipy.stats` distributions to forecasts.

A distribution is converted to this package's equivalent class (a "closed form") if one exists, and
is otherwise scored by integrating its CDF. A `family` is an object such as `stats.gamma`. An `rv`
is a frozen family, such as `stats.gamma(2)`, or a "random variable", such as `stats.Normal()`.
"""

import math
from collections.abc import Callable
from typing import Any, override

import numpy as np
from scipy import stats

from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.arrays.validation import check_values
from properly.engines.ir import Pair, Value
from properly.forecasts.base import Forecast
from properly.forecasts.distributions.adapters import affine, overrides, scipy_compat
from properly.forecasts.distributions.adapters.density_only import DensityOnlyDistribution
from properly.forecasts.distributions.adapters.integrated import (
    CdfSource,
    IntegratedDistribution,
    Operands,
)
from properly.forecasts.distributions.adapters.scipy_compat import (
    CDF_METHODS,
    Family,
    get_family_name,
)
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.families import discrete, extreme_value
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.bounded import Beta, Uniform
from properly.forecasts.distributions.families.gamma import Gamma
from properly.forecasts.distributions.families.laplace import Laplace
from properly.forecasts.distributions.families.logarithmic import LogLaplace, LogLogistic, LogNormal
from properly.forecasts.distributions.families.logistic import Logistic
from properly.forecasts.distributions.families.multivariate_normal import MultivariateNormal
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.families.student import StudentT
from properly.forecasts.distributions.families.two_piece import TwoPieceExponential
from properly.forecasts.distributions.mixture import MAX_COMPONENTS, Mixture
from properly.forecasts.distributions.modifiers import (
    Censored,
    Truncated,
    to_univariate_distribution,
)
from properly.forecasts.labelled import MAX_LISTED_COMPONENTS, is_labelled

# A value of 1 - CDF below this is rounding error, whose integral over an infinite tail diverges.
_MIN_SURVIVAL = 4e-16
_MAX_GATHERED_ELEMENTS = 1 << 22
_DENSITY_METHODS = scipy_compat.DENSITY_METHODS + scipy_compat.LOG_DENSITY_METHODS
_FAMILY_CLASSES = stats.rv_continuous, stats.rv_discrete

_LOCATION_SCALE_FAMILIES: dict[str, Callable[..., Distribution]] = {
    "norm": Normal,
    "logistic": Logistic,
    "laplace": Laplace,
    "t": StudentT,
    "cauchy": lambda loc, scale: StudentT(1.0, loc, scale),
    "expon": lambda loc, scale: extreme_value.Exponential(scale=scale, loc=loc),
    "gamma": lambda a, loc, scale: Gamma(a, scale=scale, loc=loc),
    "erlang": lambda a, loc, scale: Gamma(a, scale=scale, loc=loc),
    "chi2": lambda df, loc, scale: Gamma(df / 2, scale=2 * scale, loc=loc),
    "weibull_min": lambda c, loc, scale: extreme_value.Weibull(c, scale, loc=loc),
    "rayleigh": lambda loc, scale: extreme_value.Weibull(2.0, math.sqrt(2) * scale, loc=loc),
    "genextreme": lambda c, loc, scale: extreme_value.GEV(-c, loc, scale),
    "gumbel_r": lambda loc, scale: extreme_value.GEV(0.0, loc, scale),
    "genpareto": extreme_value.GeneralizedPareto,
    "lomax": lambda c, loc, scale: extreme_value.GeneralizedPareto(1 / c, loc, scale / c),
    "halfnorm": lambda loc, scale: Truncated(Normal(loc, scale), lower=loc),
    "halfcauchy": lambda loc, scale: Truncated(StudentT(1.0, loc, scale), lower=loc),
    "halflogistic": lambda loc, scale: Truncated(Logistic(loc, scale), lower=loc),
    "laplace_asymmetric": lambda k, loc, scale: TwoPieceExponential(loc, scale * k, scale / k),
}
_STANDARDISED_FAMILIES: dict[str, Callable[..., Distribution]] = {
    "uniform": lambda: Uniform(0.0, 1.0),
    "beta": Beta,
    "lognorm": lambda s: LogNormal(0.0, s),
    "fisk": lambda c: LogLogistic(0.0, 1 / c),
    "loglaplace": lambda c: LogLaplace(0.0, 1 / c),
    "pareto": lambda b: extreme_value.GeneralizedPareto(1 / b, 1.0, 1 / b),
    "truncnorm": lambda a, b: Truncated(Normal(0.0, 1.0), a, b),
    "truncexpon": lambda b: Truncated(extreme_value.Exponential(scale=1.0), upper=b),
    "gumbel_l": lambda: affine.Affine(extreme_value.GEV(0.0), 0.0, -1.0),
    "weibull_max": lambda c: affine.Affine(extreme_value.Weibull(c, 1.0), 0.0, -1.0),
}
_DISCRETE_FAMILIES: dict[str, Callable[..., Forecast]] = {
    "poisson": discrete.Poisson,
    "binom": discrete.Binomial,
    "bernoulli": Bernoulli,
    "nbinom": lambda n, p: discrete.NegativeBinomial(n, prob=p),
    "geom": lambda p: affine.Shifted(discrete.NegativeBinomial(1.0, prob=p), 1),
    "hypergeom": lambda total, marked, n: discrete.Hypergeometric(marked, total - marked, n),
}


def _get_formula_depth(instance: object, *methods: str) -> float:
    """Return the MRO index of the first class of `instance` that defines one of `methods`.

    Return infinity if only SciPy's generic fallback exists, and -1 for an instance attribute.
    """
    depth = overrides.get_override_depth(instance, *methods)
    if 0 <= depth < math.inf and scipy_compat.is_generic_class(type(instance).__mro__[int(depth)]):
        return math.inf
    return depth


def _has_custom_cdf_or_density(instance: object) -> bool:
    return overrides.is_user_defined(instance, "scipy", *CDF_METHODS, *_DENSITY_METHODS)


def _has_matching_log_density(instance: object) -> bool:
    """Return False if `instance` overrides its density but inherits its log density, else True."""
    log_depth = overrides.get_override_depth(instance, *scipy_compat.LOG_DENSITY_METHODS)
    return log_depth <= overrides.get_override_depth(instance, *scipy_compat.DENSITY_METHODS)


def _has_nested_custom_cdf(rv: object) -> bool:
    """Whether `rv`, or a random variable that it is built from, has a CDF from outside SciPy."""
    if _has_custom_cdf_or_density(rv) or scipy_compat.has_custom_cdf_formula(rv):
        return True
    base = scipy_compat.get_base_variable(rv)
    return any(
        map(_has_nested_custom_cdf, getattr(rv, "components", []) if base is None else [base])
    )


class _ScipySource(CdfSource):
    """A SciPy CDF. Its parameters are stored in `operands`, to be chunked with the observations."""

    _derives_sf = False  # Whether to compute the survival function as 1 - CDF.
    _has_log_density = True

    def _call_method(self, method: str, operands: Operands, *x: Value) -> Value:
        raise NotImplementedError

    def _evaluate_method(self, method: str, operands: Operands, *x: Value) -> Value:
        if not all(isinstance(a, (np.ndarray, np.generic, float)) for a in (*operands, *x)):
            raise TypeError(
                f"SciPy's {self.name} has no closed form in properly, and SciPy's CDF runs only on "
                "the CPU, without gradients or tracing; pass the other arguments as NumPy arrays"
            )
        with np.errstate(all="ignore"):
            return self._call_method(method, operands, *x)

    def _format_parameters(self, values: list[float]) -> str:
        return ", ".join(map("{}={}".format, self.operands, values))

    def _inspect_overrides(self, instance: object) -> None:
        """Set which of the log density, survival function and sampler of `instance` can be used.

        A method may be wrong if it is inherited while the CDF or density is overridden.
        """
        cdf_depth = _get_formula_depth(instance, *CDF_METHODS)
        self._has_log_density = _has_matching_log_density(instance)
        self._derives_sf = _get_formula_depth(instance, *scipy_compat.SURVIVAL_METHODS) > cdf_depth
        if overrides.is_user_defined(instance, "scipy", *CDF_METHODS):
            self.may_have_atoms = self.needs_cdf_check = not self.is_discrete
            density_depth = _get_formula_depth(instance, *_DENSITY_METHODS)
            # SciPy's fallback density is a finite difference of the CDF, which is wrong near jumps.
            self.derives_density = self.may_have_atoms and density_depth == math.inf
            self.has_density = not self.derives_density
            sampler_depth = overrides.get_override_depth(instance, *scipy_compat.SAMPLING_METHODS)
            self.inherits_sampler = sampler_depth > cdf_depth

    def check_parameters(self) -> None:
        """Raise a ValueError for invalid parameters, for which SciPy would return NaN."""
        operands = tuple(np.asarray(value, float) for value in self.operands.values())
        invalid = np.isnan(self.get_support(operands)[0])
        for value in operands:
            invalid = invalid & ~np.isnan(value)
        if invalid.any():
            values = [np.broadcast_to(value, invalid.shape)[invalid].flat[0] for value in operands]
            description = self._format_parameters(values)
            raise ValueError(f"SciPy's {self.name} is not defined for {description}; correct them")

    @override
    def get_support(self, operands: Operands) -> Pair:
        low, high = self._evaluate_method("support", operands)
        return np.asarray(low, float), np.asarray(high, float)

    @override
    def cdf(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        return self._evaluate_method("cdf", operands, x)

    @override
    @np.errstate(all="ignore")
    def log_density(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        method = "pmf" if self.is_discrete else "pdf"
        if self._has_log_density:
            return self._evaluate_method(f"log{method}", operands, x)
        return np.log(self._evaluate_method(method, operands, x))

    @override
    @np.errstate(all="ignore")
    def log_tail(self, operands: Operands, x: Value, is_upper: Value, safe_x: Value) -> Value:
        if self._derives_sf:
            cdf = self._evaluate_method("cdf", operands, x)
            sf = np.where(1 - cdf > _MIN_SURVIVAL, 1 - cdf, 0)
        else:  # SciPy skips NaN arguments, so each `x` costs one call of `cdf` or `sf`, not both.
            cdf = self._evaluate_method("cdf", operands, np.where(is_upper, np.nan, x))
            sf = self._evaluate_method("sf", operands, np.where(is_upper, x, np.nan))
        tail = np.where(is_upper, sf, cdf)
        return np.log(np.where(tail > 0, tail, 0))


class _FrozenSource(_ScipySource):
    def __init__(self, family: Family, parameters: dict[str, Array]) -> None:
        self._family, self.operands = family, parameters
        self.name, self.is_discrete = get_family_name(family), isinstance(family, stats.rv_discrete)
        self._inspect_overrides(family)
        cdf_depth = _get_formula_depth(family, *CDF_METHODS)
        inverse_depth = _get_formula_depth(family, *scipy_compat.QUANTILE_METHODS)
        self.is_slow = cdf_depth == math.inf
        self._derives_sf |= _get_formula_depth(family, *scipy_compat.SURVIVAL_METHODS) == math.inf
        self._has_inverse_cdf = inverse_depth < math.inf and inverse_depth <= cdf_depth
        if self.is_slow:
            self.trusted_radius = 1000 if self.is_discrete else 30

    @override
    def _call_method(self, method: str, operands: Operands, *x: Value) -> Value:
        return getattr(self._family, method)(*x, *operands)

    @override
    def get_location(self, operands: Operands) -> Value:
        return operands[[*self.operands].index("loc")]

    get_search_start = get_location

    @override
    def quantile(self, operands: Operands, level: float) -> Value | None:
        if not self._has_inverse_cdf:
            return None
        return np.asarray(self._evaluate_method("ppf", operands, level))


class _VectorFrozenSource(_FrozenSource):
    """A SciPy distribution with a vector-valued shape parameter, such as `stats.poisson_binom`.

    `operands` can hold only one scalar per forecast, so `operands["case"]` holds the index of the
    column of `_shapes` that stores the forecast's vector.
    """

    def __init__(self, family: Family, shapes: tuple[Any, ...], location: dict[str, Any]) -> None:
        stacked = np.stack(np.broadcast_arrays(*shapes))
        self._shapes = stacked.reshape(len(stacked), -1)
        case = np.arange(self._shapes.shape[1]).reshape(stacked.shape[1:])
        # The sum is an operand only so that the scores inherit the dtype and NaNs of `shapes`.
        operands = {f"sum({family.shapes})": stacked.sum(0), "case": case, **location}
        super().__init__(scipy_compat.copy_with_split_shapes(family, len(shapes)), operands)

    @override
    def _call_method(self, method: str, operands: Operands, *x: Value) -> Value:
        arrays = np.broadcast_arrays(*x, *operands[1:])
        columns, results, shape = [array.ravel() for array in arrays], [], arrays[0].shape
        chunk_size = max(1, _MAX_GATHERED_ELEMENTS // len(self._shapes))
        for start in range(0, max(arrays[0].size, 1), chunk_size):
            chunk = [column[start : start + chunk_size] for column in columns]
            case, *location = chunk[len(x) :]
            shapes = self._shapes[:, case.astype(np.intp)].astype(float)
            results.append(getattr(self._family, method)(*chunk[: len(x)], *shapes, *location))
        if method == "support":
            return [np.concatenate(bounds).reshape(shape) for bounds in zip(*results, strict=True)]
        return np.concatenate(results).reshape(shape)

    @override
    def _format_parameters(self, values: list[float]) -> str:
        return f"{self._family.shapes}={self._shapes[:, int(values[1])]}"


class _RandomVariableSource(_ScipySource):
    """An object such as `stats.Normal()`, or a frozen distribution with overridden methods."""

    def __init__(self, rv: Any, parameters: dict[str, Array], is_discrete: bool) -> None:
        self._rv, self.name, self.is_discrete = rv, type(rv).__name__, is_discrete
        self._names, self.operands = tuple(parameters), parameters or {"placeholder": 0.0}
        if _has_custom_cdf_or_density(rv):
            self._inspect_overrides(rv)
        self.may_have_atoms |= not is_discrete and _has_nested_custom_cdf(rv)

    @override
    def _call_method(self, method: str, operands: Operands, *x: Value) -> Value:
        rv = self._rv
        if self._names:
            parameters = dict(zip(self._names, operands, strict=True))
            rv = scipy_compat.copy_with_parameters(rv, parameters)
        # Classes such as `stats.Normal` name the survival function `ccdf` instead of `sf`.
        return getattr(rv, method if hasattr(rv, method) else "ccdf")(*x)


class _ScipyDensityOnly(DensityOnlyDistribution):
    def __init__(self, rv: Any) -> None:
        rv = _freeze_family(rv)
        if hasattr(rv, "cov"):
            super().__init__(rv, "multivariate_normal", (), (rv.dim,))
            return
        name, shapes = type(rv).__name__, [np.shape(rv.support()[0])]
        # With a vector-valued parameter, the result of `support()` lacks the batch axes.
        if hasattr(rv, "dist"):
            name = get_family_name(rv.dist)
            shapes += map(np.shape, scipy_compat.parse_shapes(rv.dist, *rv.args, **rv.kwds))
        super().__init__(rv, name, np.broadcast_shapes(*shapes), ())

    @override
    @np.errstate(all="ignore")
    def evaluate_log_density(self, observed: Array) -> Array:
        x, rv = to_host(as_array(observed, "observed")), self.distribution
        self.check_observed_shape(x.shape)
        family = getattr(rv, "dist", None)
        method = "pmf" if isinstance(family, stats.rv_discrete) else "pdf"
        if _has_matching_log_density(
            rv if family is None or _has_custom_cdf_or_density(rv) else family
        ):
            return getattr(rv, f"log{method}")(x)
        return np.log(getattr(rv, method)(x))

    @override
    def sample_with_seed(self, count: int, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        if hasattr(self.distribution, "rvs"):
            return self.distribution.rvs(size=(count, *self.shape), random_state=rng)
        return self.distribution.sample(count, rng=rng)


def _freeze_family(rv: Any) -> Any:
    """Return `rv()` if `rv` is an unfrozen SciPy distribution, such as an `rv_histogram`.

    Return any other `rv` unchanged. Raise a TypeError if `rv()` needs shape parameters.
    """
    if not isinstance(rv, _FAMILY_CLASSES):
        return rv
    if rv.numargs:
        name = get_family_name(rv)
        raise TypeError(f"{name} needs its parameters; write stats.{name}({rv.shapes})")
    return rv()


def _broadcast_parameters(parameters: dict[str, Array]) -> dict[str, Array]:
    if labelled := [name for name, value in parameters.items() if is_labelled(value)]:
        raise TypeError(
            f"{labelled[0]} is labelled, but SciPy matches its parameters by position; pass it to "
            "one of properly's families, such as pr.Normal, or pass its .values"
        )
    arrays = {n: as_array(a, n) for n, a in parameters.items() if type(a) not in (int, float)}
    shape = np.broadcast_shapes(*[array.shape for array in arrays.values()])
    for name, array in arrays.items():
        array = array.astype(float) if array.dtype.kind in "ub" else array
        arrays[name] = array if array.shape in ((), shape) else np.broadcast_to(array, shape)
    return {n: arrays[n] if n in arrays else float(a) for n, a in parameters.items()}


def _is_default_scalar(value: object, default: float) -> bool:
    return type(value) is float and value == default


def _shift_discrete_distribution(forecast: Forecast | None, loc: Array) -> Forecast | None:
    if _is_default_scalar(loc, 0) or (base := to_univariate_distribution(forecast)) is None:
        return forecast
    return affine.Shifted(base, loc)


def _get_closed_form(family: Family, parameters: dict[str, Array]) -> Forecast | None:
    name = get_family_name(family)
    builtin: Any = getattr(stats, name, None)
    if type(family) is not type(builtin) or (family.a, family.b) != (builtin.a, builtin.b):
        return None
    if _has_custom_cdf_or_density(family):
        return None
    if name in _DISCRETE_FAMILIES:
        *shapes, loc = parameters.values()
        return _shift_discrete_distribution(_DISCRETE_FAMILIES[name](*shapes), loc)
    if name not in _LOCATION_SCALE_FAMILIES and name not in _STANDARDISED_FAMILIES:
        return None
    *shapes, loc, scale = parameters.values()
    message = "must not be negative, but one is {value}"
    check_values(scale, "scale", lambda values: values < 0, message)
    if name in _LOCATION_SCALE_FAMILIES:
        return _LOCATION_SCALE_FAMILIES[name](*shapes, loc, scale)
    base = _STANDARDISED_FAMILIES[name](*shapes)
    is_standard = _is_default_scalar(loc, 0) and _is_default_scalar(scale, 1)
    return base if is_standard else affine.Affine(base, loc, scale)


def _build_forecast_from_cdf(
    source: _ScipySource, instance: object
) -> IntegratedDistribution | None:
    """Return the forecast of `source`, or None if an overridden density contradicts its CDF."""
    source.check_parameters()
    if not _has_custom_cdf_or_density(instance):
        return IntegratedDistribution(source)
    cdf_depth = _get_formula_depth(instance, *CDF_METHODS)
    density_depth = _get_formula_depth(instance, *_DENSITY_METHODS)
    # Depth infinity: SciPy derives the CDF from the density or vice versa, so they agree.
    if math.inf in (cdf_depth, density_depth):
        return IntegratedDistribution(source)
    return overrides.reconcile_cdf_and_density(source, cdf_depth, density_depth)


def _split_vector_shapes(family: Family, parameters: dict[str, Array]) -> tuple[Array, ...] | None:
    """Return the elements of the vector-valued shape parameters, or None if there are none."""
    if any(map(is_labelled, parameters.values())):
        return None
    shapes = scipy_compat.parse_shapes(family, **parameters)
    unsplit = [*parameters.values()][: family.numargs]
    return None if [*map(np.shape, shapes)] == [*map(np.shape, unsplit)] else shapes


def _convert_family(
    family: Family, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Forecast | None:
    is_discrete = isinstance(family, stats.rv_discrete)
    defaults = {"loc": 0} if is_discrete else {"loc": 0, "scale": 1}
    names = [*(family.shapes or "").replace(",", " ").split(), *defaults]
    arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
    parameters = {name: arguments[name] for name in names}
    # A discrete family is evaluated with loc = 0, and the result is shifted by `loc` at the end.
    unshifted = {"loc": 0.0} if is_discrete else {}
    source: _FrozenSource
    if shapes := _split_vector_shapes(family, parameters):
        arrays = _broadcast_parameters({name: parameters[name] for name in defaults})
        source = _VectorFrozenSource(family, shapes, arrays | unshifted)
    else:
        arrays = _broadcast_parameters(parameters)
        # `rv_discrete(values=(xk, pk))` is a mixture of point masses, not always at integers.
        if hasattr(family, "xk") and not _has_custom_cdf_or_density(family):
            if len(family.xk) > MAX_COMPONENTS:
                return None
            points = np.add.outer(arrays["loc"], family.xk.astype(float))
            return Mixture(Censored(Uniform(points, points), points, points), family.pk, axis=-1)
        is_circular = type(family) is type(stats.vonmises) and family.b == math.inf
        if (closed_form := _get_closed_form(family, arrays)) or is_circular:
            return closed_form
        source = _FrozenSource(family, arrays | unshifted)
    forecast = _build_forecast_from_cdf(source, family)
    return _shift_discrete_distribution(forecast, arrays["loc"]) if is_discrete else forecast


def _convert_mixture(rv: Any) -> Forecast | None:
    bases: list[Any] = [to_univariate_distribution(_convert_marginal(c)) for c in rv.components]
    if {type(base) for base in bases} == {Normal}:
        columns = [[base.parameters[name] for base in bases] for name in ("loc", "scale")]
        return Mixture(Normal(*map(np.array, columns)), rv.weights)
    is_supported = len(bases) <= MAX_LISTED_COMPONENTS and None not in bases
    return Mixture(bases, rv.weights) if is_supported else None


def _convert_random_variable(rv: Any) -> Forecast | None:
    """Return this package's equivalent of an `rv` such as `stats.Normal()`, or None."""
    if not type(rv).__module__.startswith("scipy.") or _has_custom_cdf_or_density(rv):
        return None
    match rv:
        case stats.Normal():
            return Normal(rv.mu, rv.sigma)
        case stats.Logistic():
            return Logistic(0.0, 1.0)
        case stats.Uniform():
            return Uniform(rv.a, rv.b)
        case stats.Binomial():
            return discrete.Binomial(rv.n, rv.p)
        case stats.Mixture():
            return _convert_mixture(rv)
    if isinstance(family := scipy_compat.get_wrapped_family(rv), _FAMILY_CLASSES):
        return _convert_family(family, (), scipy_compat.get_parameters(rv))
    base_rv = scipy_compat.get_base_variable(rv)
    if base_rv is None or (base := to_univariate_distribution(_convert_marginal(base_rv))) is None:
        return None
    if scipy_compat.is_affine_transform(rv):
        return affine.Affine(base, rv.loc, rv.scale)
    if scipy_compat.is_truncation(rv):
        return Truncated(base, rv.lb, rv.ub)
    return affine.exponentiate_distribution(base) if scipy_compat.is_exp_transform(rv) else None


def _convert_frozen_distribution(rv: Any) -> Forecast | None:
    if not _has_custom_cdf_or_density(rv):
        return _convert_family(rv.dist, rv.args, rv.kwds)
    if shape := _ScipyDensityOnly(rv).shape:
        raise TypeError(
            f"this frozen {get_family_name(rv.dist)} overrides its CDF or density and has "
            f"parameters of shape {shape}; pass scalar parameters, or override _cdf and _pdf in "
            "its family"
        )
    is_discrete = isinstance(rv.dist, stats.rv_discrete)
    return _build_forecast_from_cdf(_RandomVariableSource(rv, {}, is_discrete), rv)


def _convert_marginal(rv: Any) -> Forecast | None:
    """Convert `rv` to a forecast, one per variable, or return None if it has no usable CDF."""
    rv = _freeze_family(rv)
    if hasattr(rv, "dist"):
        return _convert_frozen_distribution(rv)
    if hasattr(rv, "cov"):
        return (
            None if _has_custom_cdf_or_density(rv) else Normal(rv.mean, np.sqrt(rv.cov.diagonal()))
        )
    if forecast := _convert_random_variable(rv):
        return forecast
    parameters = _broadcast_parameters(scipy_compat.get_parameters(rv))
    source = _RandomVariableSource(rv, parameters, scipy_compat.is_discrete_variable(rv))
    return _build_forecast_from_cdf(source, rv)


to_density_only = _ScipyDensityOnly


def to_forecast(rv: Any, *, jointly: bool, categorical: bool) -> Forecast:  # noqa: ARG001
    """Convert the SciPy distribution `rv` to a forecast. `categorical` is ignored.

    A multivariate normal becomes one forecast per variable, unless `jointly` is true.
    """
    if jointly and hasattr(rv, "cov") and rv.dim > 1 and not _has_custom_cdf_or_density(rv):
        return MultivariateNormal(rv.mean, rv.cov)
    return _convert_marginal(rv) or to_density_only(rv)
