"""Conversion of `torch.distributions` objects to forecasts.

A distribution `dist` is converted to this package's equivalent class (a "closed form") if one
exists. Otherwise it is wrapped by a class in `torch_sources`, which calls its methods.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution as TorchDistribution
from torch.distributions import Transform, transforms

from properly.arrays.libraries import Array, is_on_host
from properly.arrays.random import Rng
from properly.arrays.torch_compat import (
    TRANSFORM_METHODS,
    break_graph,
    get_inner_categorical,
    get_unbroadcast_cholesky,
    is_dynamo_compiling,
    is_torch_reusing_constants,
)
from properly.engines.ir import Operations, Value
from properly.forecasts.base import Forecast
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.adapters import overrides
from properly.forecasts.distributions.adapters.affine import Affine, exponentiate_distribution
from properly.forecasts.distributions.adapters.integrated import IntegratedDistribution
from properly.forecasts.distributions.adapters.torch_sources import (
    MonotoneTransformSource,
    TorchCdfSource,
    TorchDensityOnly,
    is_family,
    is_implemented,
    make_template,
    promote_to_float32,
)
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import PROBABILITY
from properly.forecasts.distributions.families import extreme_value
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.bounded import Beta, Uniform
from properly.forecasts.distributions.families.discrete import (
    Binomial,
    BinomialImpl,
    NegativeBinomial,
    Poisson,
)
from properly.forecasts.distributions.families.gamma import Gamma
from properly.forecasts.distributions.families.laplace import Laplace
from properly.forecasts.distributions.families.multivariate_normal import MultivariateNormal
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.families.student import StudentT
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.mixture import Mixture
from properly.forecasts.distributions.modifiers import Truncated, to_univariate_distribution
from properly.forecasts.distributions.unimodal_hpd import compute_unimodal_hpd_level

_KNOT_LEVELS = (1e-6, 1e-3, 0.05, 0.25, 0.5, 0.75, 0.95, 1 - 1e-3, 1 - 1e-6)
"""An overridden CDF is tested at the quantiles of these levels, and 7 points between each pair."""


def _get_logits(dist: Any) -> Tensor | None:
    """Return the logits if `dist` was constructed from logits, and otherwise None.

    Of "probs" and "logits", `vars(dist)` lists the constructor's argument first. PyTorch derives
    the other on demand, with clipping that loses extreme values.
    """
    first = next(name for name in vars(dist) if name in ("probs", "logits"))
    return promote_to_float32(dist.logits) if first == "logits" else None


def _get_probabilities(categorical: Any) -> Tensor:
    logits = _get_logits(categorical)
    return categorical.probs if logits is None else logits.softmax(-1)


def _align_observed(score: Tensor, observed: Array) -> Tensor:
    """Return `observed` with the shape, dtype and device of `score`, and 0 where `score` is NaN."""
    tensor = observed if isinstance(observed, Tensor) else torch.tensor(observed)
    return tensor.to(score).masked_fill(score.isnan(), 0)


class LogitBernoulli(Bernoulli):
    """A `Bernoulli` whose log score stays finite where the probability rounds to 0 or 1."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.sigmoid())
        self._logits = logits

    @override
    def compute_log_score(self, observed: Array) -> Array:
        score = super().compute_log_score(observed)
        sign = 2 * _align_observed(score, observed) - 1
        log_odds = torch.where(score.isnan(), 0, self._logits) * sign
        return -torch.nn.functional.logsigmoid(log_odds).masked_fill(score.isnan(), math.nan)


class LogitCategorical(Categorical):
    """A `Categorical` whose log score stays finite where a probability underflows."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.softmax(-1), axis=-1)
        self._logits = logits

    @override
    def compute_log_score(self, observed: Array) -> Array:
        score = super().compute_log_score(observed)
        log_probabilities = self._logits.to(score).log_softmax(-1).expand(*score.shape, -1)
        indices = _align_observed(score, observed).long()[..., None]
        return -log_probabilities.gather(-1, indices)[..., 0].masked_fill(score.isnan(), math.nan)


class LogitBinomial(Distribution):
    """A binomial that computes both p and 1 - p from `logits`, to avoid cancellation."""

    domains, is_discrete = (*Binomial.domains, ("complement", PROBABILITY)), True

    def __init__(self, trials: Array, logits: Tensor) -> None:
        super().__init__(trials=trials, prob=logits.sigmoid(), complement=(-logits).sigmoid())

    @staticmethod
    @override
    def build_impl(ops: Operations, trials: Value, prob: Value, complement: Value) -> BinomialImpl:
        return BinomialImpl(False, ops.stop_gradient(trials), prob, complement)


def _convert_bernoulli(dist: distributions.Bernoulli) -> Forecast:
    logits = _get_logits(dist)
    return Bernoulli(dist.probs) if logits is None else LogitBernoulli(logits)


def _convert_categorical(dist: distributions.Categorical) -> Forecast:
    logits = _get_logits(dist)
    return Categorical(dist.probs, axis=-1) if logits is None else LogitCategorical(logits)


def _convert_binomial(dist: distributions.Binomial) -> Forecast:
    trials, logits = dist.total_count, _get_logits(dist)
    return Binomial(trials, dist.probs) if logits is None else LogitBinomial(trials, logits)


def _convert_negative_binomial(dist: distributions.NegativeBinomial) -> Forecast:
    size, logits = dist.total_count, _get_logits(dist)
    if logits is None:
        probs = promote_to_float32(dist.probs)
        odds = probs / (1 - probs)
    else:
        odds = logits.exp()
    # `pr.NegativeBinomial` rejects `size` 0. That is a point mass at 0, as is `size` 1 with mean 0.
    return NegativeBinomial(size + (size == 0), mean=size * odds)


def _convert_geometric(dist: distributions.Geometric) -> Forecast:
    logits = _get_logits(dist)
    if logits is None:
        return NegativeBinomial(1.0, prob=dist.probs)
    return NegativeBinomial(1.0, mean=(-logits).exp())


def _convert_dirichlet(dist: distributions.Dirichlet) -> Forecast:
    shapes = promote_to_float32(dist.concentration)
    before, after = shapes.cumsum(-1), shapes.flip(-1).cumsum(-1).flip(-1)
    # Marginal i is Beta(shapes[i], sum of the other shapes). Add `before` and `after` for that sum,
    # since `shapes.sum(-1) - shapes[i]` would suffer cancellation.
    pad = torch.nn.functional.pad
    return Beta(shapes, pad(before[..., :-1], (1, 0)) + pad(after[..., 1:], (0, 1)))


def _convert_fisher_snedecor(dist: distributions.FisherSnedecor) -> Forecast:
    """Express the F distribution as (df2 / df1) * (1 / B - 1), with B ~ Beta(df2 / 2, df1 / 2)."""
    template, ratio = make_template(dist), promote_to_float32(dist.df2) / dist.df1
    steps = [transforms.PowerTransform(template - 1), transforms.AffineTransform(-ratio, ratio)]
    base = Beta(dist.df2 / 2, dist.df1 / 2)
    return IntegratedDistribution(MonotoneTransformSource("FisherSnedecor", base, steps, template))


def _convert_mixture(dist: distributions.MixtureSameFamily) -> Forecast | None:
    components = to_univariate_distribution(_convert_marginal(dist.component_distribution))
    event_ndim = len(dist.event_shape)
    if components is None or components._per_member_names:
        return None
    weights = _get_probabilities(dist.mixture_distribution)[(..., *[None] * event_ndim)]
    return Mixture(components, weights.expand(components.shape), axis=-1 - event_ndim)


def _flatten_transforms(chain: list[Transform]) -> list[Transform]:
    flattened = []
    for transform in chain:
        if type(transform) is transforms.ComposeTransform:
            flattened += _flatten_transforms(transform.parts)
        elif type(transform) is transforms.IndependentTransform:
            flattened += _flatten_transforms([transform.base_transform])
        elif type(transform) is transforms.AffineTransform:
            flattened.append(transforms.AffineTransform(transform.loc, transform.scale))
        elif type(transform.inv) is transforms.AffineTransform:
            loc, scale = transform.inv.loc, transform.inv.scale
            flattened.append(transforms.AffineTransform(-loc / scale, 1 / scale))
        else:
            flattened.append(transform)
    return flattened


def _is_monotone(transform: Transform) -> bool:
    try:
        return bool(transform.bijective and not transform.event_dim) and transform.sign is not None
    except (NotImplementedError, ValueError):
        return False


def _convert_transformed_distribution(
    dist: distributions.TransformedDistribution,
) -> Forecast | None:
    if type(dist) is distributions.Weibull:
        return extreme_value.Weibull(dist.concentration, dist.scale)
    if type(dist) is distributions.Pareto:
        shape = 1 / promote_to_float32(dist.alpha)
        return extreme_value.GeneralizedPareto(shape, dist.scale, dist.scale * shape)
    base = to_univariate_distribution(_convert_marginal(dist.base_dist))
    steps = _flatten_transforms(dist.transforms)
    if base is None or base.is_discrete or not all([_is_monotone(step) for step in steps]):  # noqa: C419
        return None
    for index, step in enumerate(steps):
        if type(step) is transforms.AffineTransform:
            base = Affine(base, step.loc, step.scale)
        elif type(step) is transforms.ExpTransform and (result := exponentiate_distribution(base)):
            base = result
        else:
            name, remaining = type(dist).__name__, steps[index:]
            source = MonotoneTransformSource(name, base, remaining, make_template(dist))
            if source.has_density and any([_has_inherited_jacobian(step) for step in remaining]):  # noqa: C419
                return overrides.reconcile_cdf_and_density(source, cdf_depth=0, density_depth=1)
            return IntegratedDistribution(source)
    return base


def _has_inherited_jacobian(transform: Transform) -> bool:
    mapping_depth = overrides.get_override_depth(transform, *TRANSFORM_METHODS)
    jacobian_depth = overrides.get_override_depth(transform, "log_abs_det_jacobian")
    is_stub = type(transform).log_abs_det_jacobian is Transform.log_abs_det_jacobian
    return not is_stub and mapping_depth < jacobian_depth


_CONVERTERS: dict[str, Callable[[Any], Forecast | None]] = {
    "Normal": lambda d: Normal(d.loc, d.scale),
    "StudentT": lambda d: StudentT(d.df, d.loc, d.scale),
    "Laplace": lambda d: Laplace(d.loc, d.scale),
    "Cauchy": lambda d: StudentT(1.0, d.loc, d.scale),
    "HalfNormal": lambda d: Truncated(Normal(0.0, d.scale), lower=0.0),
    "HalfCauchy": lambda d: Truncated(StudentT(1.0, 0.0, d.scale), lower=0.0),
    "Gamma": lambda d: Gamma(d.concentration, rate=d.rate),
    "Exponential": lambda d: extreme_value.Exponential(rate=d.rate),
    "Beta": lambda d: Beta(d.concentration1, d.concentration0),
    "Uniform": lambda d: Uniform(d.low, d.high),
    "Gumbel": lambda d: extreme_value.GEV(0.0, d.loc, d.scale),
    "GeneralizedPareto": lambda d: extreme_value.GeneralizedPareto(d.concentration, d.loc, d.scale),
    "FisherSnedecor": _convert_fisher_snedecor,
    "Poisson": lambda d: Poisson(d.rate),
    "Binomial": _convert_binomial,
    "NegativeBinomial": _convert_negative_binomial,
    "Geometric": _convert_geometric,
    "Bernoulli": _convert_bernoulli,
    "Categorical": _convert_categorical,
    "TransformedDistribution": _convert_transformed_distribution,
    "MixtureSameFamily": _convert_mixture,
    "Independent": lambda d: _convert_marginal(d.base_dist),
    "MultivariateNormal": lambda d: Normal(d.loc, d.stddev),
    "LowRankMultivariateNormal": lambda d: Normal(d.loc, d.stddev),
    "Dirichlet": _convert_dirichlet,
    "Multinomial": lambda d: Binomial(d.total_count, _get_probabilities(get_inner_categorical(d))),
    "OneHotCategorical": lambda d: Bernoulli(_get_probabilities(get_inner_categorical(d))),
}


def _convert_family(dist: TorchDistribution, method: str) -> Forecast | None:
    """Convert `dist` as the class that defines its `method`; None if `_CONVERTERS` lacks it."""
    family = next(cls for cls in type(dist).__mro__ if method in vars(cls))
    name = family.__name__
    is_builtin = name in _CONVERTERS and family is getattr(distributions, name)
    return _CONVERTERS[name](dist) if is_builtin else None


@torch.no_grad()
def _is_cdf_unchanged(dist: TorchDistribution, closed_form: Forecast) -> bool:
    template = make_template(dist)
    if isinstance(closed_form, Categorical):
        expected = _get_probabilities(dist).cumsum(-1).movedim(-1, 0)
        indices = torch.arange(len(expected)).to(template).reshape(-1, *[1] * (expected.ndim - 1))
        actual = dist.cdf(indices.expand_as(expected)).to(expected)
        return torch.allclose(actual, expected, atol=1e-6)
    forecast: Any = to_univariate_distribution(closed_form)
    knots = [torch.as_tensor(forecast.quantile(level)) for level in _KNOT_LEVELS]
    points = [a + (b - a) * (step / 8) for a, b in itertools.pairwise(knots) for step in range(8)]
    x = torch.stack([*points, knots[-1]])
    x = (x // 1 if forecast.is_discrete else x).to(template)
    tolerance = 1e-8 if template.itemsize == 8 else 3e-5
    return not (abs(TorchCdfSource(dist)._cdf(x) - forecast.cdf(x)) > tolerance).any()


@torch.no_grad()
def _is_icdf_unchanged(dist: TorchDistribution, forecast: Distribution) -> bool:
    for level in 0.001, 0.1, 0.5, 0.9, 0.999:
        quantile = dist.icdf(make_template(dist).new_full(dist.batch_shape, level))
        lower, upper = (forecast.quantile(level + offset) for offset in (-5e-4, 5e-4))
        margin = 4 * torch.finfo(lower.dtype).eps * abs(lower)
        if ((quantile < lower - margin) | (quantile > upper + margin)).any():
            return False
    return True


def _has_only_density_override(dist: TorchDistribution) -> bool:
    """Whether `dist` overrides `log_prob` but inherits a `cdf` written for another density."""
    cdf_depth, mro = overrides.get_override_depth(dist, "cdf"), type(dist).__mro__
    if overrides.get_override_depth(dist, "log_prob") >= cdf_depth:
        return False
    inherited = getattr(mro[int(cdf_depth)], "log_prob", distributions.Distribution.log_prob)
    return inherited is not distributions.Distribution.log_prob


def _run_function_eagerly[Result](
    function: Callable[..., Result], dist: TorchDistribution, *arguments: object
) -> Result:
    """Call `function(dist, *arguments)` outside `torch.compile`, since it branches on values."""
    message = (
        f"this {type(dist).__name__} has methods that must be checked numerically, which is not "
        "possible while its parameters are traced, as by vmap, export or fullgraph=True; pass the "
        "family itself, such as pr.Normal(d.loc, d.scale)"
    )
    if is_dynamo_compiling():
        break_graph(message)
        return torch.compiler.disable(function)(dist, *arguments)  # type: ignore[no-any-return]
    try:
        return function(dist, *arguments)
    except RuntimeError as error:
        if not is_torch_reusing_constants():
            raise
        raise TypeError(message) from error


def _has_custom_method(dist: TorchDistribution, method: str) -> bool:
    return overrides.is_user_defined(dist, "torch", method) and is_implemented(dist, method)


def _convert_marginal(dist: TorchDistribution) -> Forecast | None:
    """Convert `dist` to a forecast, one per variable, or return None if it has no usable CDF."""
    closed_form = None if "log_prob" in vars(dist) else _convert_family(dist, "log_prob")
    if dist.event_shape:
        return closed_form
    has_custom_cdf = _has_custom_method(dist, "cdf")
    if closed_form is not None and not has_custom_cdf:
        forecast = to_univariate_distribution(closed_form)
        if forecast and _has_custom_method(dist, "icdf"):
            return (
                closed_form if _run_function_eagerly(_is_icdf_unchanged, dist, forecast) else None
            )
        return closed_form
    if closed_form is not None and _run_function_eagerly(_is_cdf_unchanged, dist, closed_form):
        return closed_form
    # The built-in `cdf` of these wrappers calls the wrapped distribution's, which may not exist.
    wrappers = distributions.TransformedDistribution, distributions.MixtureSameFamily
    if not is_implemented(dist, "cdf") or (isinstance(dist, wrappers) and not has_custom_cdf):
        return None
    return _run_function_eagerly(_build_forecast_from_cdf, dist)


def _build_forecast_from_cdf(dist: TorchDistribution) -> Forecast | None:
    """Return the forecast of `dist.cdf`, or None if an overridden density contradicts it."""
    source, cdf_depth = TorchCdfSource(dist), overrides.get_override_depth(dist, "cdf")
    density_depth = overrides.get_override_depth(dist, "log_prob")
    if source.has_density and (cdf_depth < density_depth or _has_only_density_override(dist)):
        return overrides.reconcile_cdf_and_density(source, cdf_depth, density_depth)
    return IntegratedDistribution(source)


class OverriddenDensity(TorchDensityOnly):
    """A distribution that overrides `log_prob`. Its inherited `cdf` is verified before each use."""

    def _get_verified_forecast(self) -> Forecast:
        return _convert_marginal(self.distribution) or self._raise_unsupported("CDF")

    @override
    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        return self._get_verified_forecast().compute_dawid_sebastiani(observed)

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        verified = self._get_verified_forecast()
        forecast = _convert_family(self.distribution, "cdf") or verified
        if isinstance(forecast, Distribution) and not isinstance(forecast, SymmetricFamily):
            return compute_unimodal_hpd_level(forecast, observed, rng)
        return forecast.compute_hpd_level(observed, rng)

    @override
    def compute_censored_log_score(self, observed: Array, lower: Array, upper: Array) -> Array:
        return self._get_verified_forecast().compute_censored_log_score(observed, lower, upper)

    @override
    def compute_conditional_log_score(self, observed: Array, lower: Array, upper: Array) -> Array:
        return self._get_verified_forecast().compute_conditional_log_score(observed, lower, upper)


class VectorDistribution(TorchDensityOnly):
    """A multivariate PyTorch distribution, scored jointly over the variables in `event_shape`."""

    @property
    def has_density(self) -> bool:
        """Whether the distribution has a density, which a user-defined class may omit."""
        return getattr(_convert_marginal(self.distribution), "has_density", True)

    def _sum_event_axes(self, score: Tensor) -> Tensor:
        return score[..., None].flatten(-1 - self.distribution.reinterpreted_batch_ndims).sum(-1)

    def _to_full_rank(self) -> MultivariateNormal:
        return MultivariateNormal(self.distribution.loc, cholesky=self.distribution.scale_tril)

    @override
    def evaluate_log_density(self, observed: Array) -> Array:
        dist, x = self.distribution, self._convert_observed(observed)
        if is_family(dist, distributions.Independent):
            return -self._sum_event_axes(
                _convert_joint_distribution(dist.base_dist).compute_log_score(x)
            )
        if not is_family(dist, distributions.MixtureSameFamily):
            return super().evaluate_log_density(x)
        x = x.unsqueeze(-1 - len(self.event_shape))
        components = _convert_joint_distribution(dist.component_distribution)
        shape = torch.broadcast_shapes(x.shape, (*components.shape, *self.event_shape))
        weights = promote_to_float32(dist.mixture_distribution.logits).log_softmax(-1)
        return torch.logsumexp(weights - components.compute_log_score(x.expand(shape)), -1)

    @override
    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        if is_family(self.distribution, distributions.LowRankMultivariateNormal):
            return self._to_full_rank().compute_dawid_sebastiani(observed)
        if not is_family(self.distribution, distributions.Independent):
            self._raise_unsupported("covariance")
        base, x = (
            _convert_joint_distribution(self.distribution.base_dist),
            self._convert_observed(observed),
        )
        return self._sum_event_axes(base.compute_dawid_sebastiani(x))

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        if is_family(self.distribution, distributions.LowRankMultivariateNormal):
            return self._to_full_rank().compute_hpd_level(observed, rng)
        is_independent = is_family(self.distribution, distributions.Independent)
        components = (
            _convert_joint_distribution(self.distribution.base_dist) if is_independent else None
        )
        if not isinstance(components, Normal):
            self._raise_unsupported("exact HPD level")
        loc, scale = components.parameters["loc"], components.parameters["scale"]
        # The squared Mahalanobis distance is chi-squared, with one degree of freedom per variable.
        square = self._sum_event_axes(((self._convert_observed(observed) - loc) / scale) ** 2)
        gamma_shape = square.new_tensor(math.prod(self.event_shape) / 2)
        return torch.special.gammainc(gamma_shape, square / 2)


class OneHotDistribution(VectorDistribution):
    """A `OneHotCategorical` that raises, instead of scoring infinity, for a non-one-hot vector."""

    @override
    def evaluate_log_density(self, observed: Array) -> Array:
        x = self._convert_observed(observed)
        if is_on_host(x):
            is_one_hot = ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1)
            if (is_invalid := ~is_one_hot & ~x.isnan().any(-1)).any():
                raise ValueError(
                    f"observed must hold one-hot vectors for this {self.name}, but one is "
                    f"{x[is_invalid][0].tolist()}; for labels, use a Categorical"
                )
        return super().evaluate_log_density(observed)


def _convert_joint_distribution(dist: TorchDistribution) -> Forecast:
    if not dist.event_shape:
        if overrides.is_user_defined(dist, "torch", "log_prob") and _has_only_density_override(
            dist
        ):
            return OverriddenDensity(dist)
        return _convert_marginal(dist) or TorchDensityOnly(dist)
    if is_family(dist, distributions.MultivariateNormal):
        return MultivariateNormal(dist.loc, cholesky=get_unbroadcast_cholesky(dist))
    is_one_hot = is_family(dist, distributions.OneHotCategorical)
    return OneHotDistribution(dist) if is_one_hot else VectorDistribution(dist)


to_density_only = TorchDensityOnly


def to_forecast(dist: TorchDistribution, *, jointly: bool, categorical: bool) -> Forecast:
    """Convert `dist` to a forecast: one per variable, unless `jointly` is true.

    If `categorical` is true, a `OneHotCategorical` becomes a `Categorical`.
    """
    if categorical and is_family(dist, distributions.OneHotCategorical):
        return _convert_categorical(get_inner_categorical(dist))
    return (
        _convert_joint_distribution(dist)
        if jointly
        else (_convert_marginal(dist) or TorchDensityOnly(dist))
    )
