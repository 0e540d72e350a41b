"""Build forecasts from torchregress's arguments, with its parameter names in error messages."""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any, override

import numpy as np

from properly.arrays.libraries import Array, get_namespace, is_tensor
from properly.arrays.operands import promote_operands
from properly.arrays.random import Rng
from properly.arrays.shapes import Shape, can_broadcast_to
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.adapters.density_only import (
    DensityOnlyDistribution,
    sample_per_case,
)
from properly.forecasts.distributions.adapters.integrated import get_sources
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import NON_NEGATIVE, REAL
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.distributions.modifiers import to_univariate_distribution
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.external import as_density_only, as_forecast, is_external_distribution
from properly.forecasts.formulas import pinball
from properly.forecasts.levels import read_levels
from properly.forecasts.piecewise import Gridded
from properly.forecasts.quantiles import Quantiles
from properly.metrics import inputs
from properly.metrics.inputs import align_shapes, check_elements, check_shape, read_operands
from properly.metrics.outputs import try_import_torch
from properly.scores.crps import crps
from properly.scores.density import log_score

_MIN_UNSTACKED_CASES, _MAX_UNSTACKED_LEVELS = 1 << 16, 32


def build_normal(mean: Array, std: Array, std_name: str) -> Normal:
    """Return ``Normal(mean, std)``. An invalid `std` is reported under the name `std_name`."""
    try:
        return Normal(mean, std)
    except ValueError:
        requirement = "a standard deviation must be finite and not negative"
        check_elements((std < 0) | (std == math.inf), std, std_name, requirement)
        raise


class NormalByVariance(Distribution):
    """``Normal(mean, sqrt(max(var, floor)))``, with the square root fused into the score kernel."""

    domains = (("mean", REAL), ("var", NON_NEGATIVE), ("floor", NON_NEGATIVE))
    full_precision_operands = ("mean",)
    float32_safe_ranges = ()

    @staticmethod
    @override
    def build_impl(ops: Operations, mean: Value, var: Value, floor: Value) -> Any:
        return Normal.build_impl(ops, mean, ops.sqrt(ops.where(var < floor, floor, var)))

    @override
    def _check_arguments(self) -> None:
        var = self.parameters["var"]
        check_elements(var < 0, var, "var", "a variance cannot be negative")
        super()._check_arguments()


def read_quantiles(
    y_pred_quantiles: inputs.QuantileDict, y_true: Array, min_level_count: int
) -> tuple[list[float], dict[str, Array], Array]:
    """Return the sorted levels, the named quantile arrays and `y_true`, broadcast to one shape."""
    levels, named_values = inputs.read_quantile_dict(y_pred_quantiles, min_level_count)
    y_true, *values = inputs.align_rows(read_operands(y_true=y_true, **named_values))
    return levels, dict(zip(named_values, values, strict=True)), y_true


def compute_quantile_crps(levels: list[float], values: dict[str, Array], y_true: Array) -> Array:
    """Return the CRPS of each target, given one array of quantiles in `values` per level.

    Stacking large arrays takes longer than scoring them, so they are passed as separate operands.
    """
    if math.prod(y_true.shape) < _MIN_UNSTACKED_CASES or len(levels) > _MAX_UNSTACKED_LEVELS:
        stacked = get_namespace(y_true).stack([*values.values()])
        return crps(Quantiles(stacked, levels, axis=0), y_true)
    weights = [2 * weight for weight in pinball.compute_trapezoid_weights(read_levels(levels))]
    coefficients = pinball.compute_coefficients(levels, weights)
    formula = pinball.ColumnLossSum(tuple(coefficients["under"]), tuple(coefficients["over"]))
    columns = {f"value_{index}": column for index, column in enumerate(values.values())}
    operands = {"observed": y_true, **columns}
    return evaluate_formula(formula, promote_operands(operands, full_precision_operands=operands))


def build_vector_ensemble(y_samples: Array, y_true: Array) -> tuple[Ensemble, Array]:
    """Return the draws as an `Ensemble` of vectors, and `y_true` with a last axis of variables.

    1-D `y_true` holds one variable per target, unless `y_samples` has shape ``[S, 1,
    len(y_true)]``.
    """
    y_samples, y_true = read_operands(y_samples=y_samples, y_true=y_true).values()
    if y_true.ndim == 1 and y_samples.ndim == 3 and y_samples.shape[1:] == (1, len(y_true)):
        y_true = y_true[None]  # Draws of shape [S, 1, D] imply one target with D variables.
    elif y_true.ndim < 2:
        y_true = y_true.reshape(math.prod(y_true.shape), 1)
    return Ensemble(inputs.align_draws(y_samples, y_true, "y_samples"), axis=0), y_true


def build_gridded(support: Array, density: Array, y_true: Array) -> tuple[Gridded, Array]:
    """Return a `Gridded` forecast, and `y_true` flattened to one target per row of `density`."""
    arrays = read_operands(support=support, density=density, y_true=y_true)
    support, density, y_true = arrays.values()
    is_vector = len(inputs.squeeze_shape(support.shape)) == 1 and 0 not in support.shape
    check_shape(support, "support", is_vector, "2 or more points, 1-D")
    support = support if support.ndim == 1 else support.reshape(-1)
    shape = (math.prod(y_true.shape), len(support))
    expected_shape = f"shape {shape}, with a row per target and a column per point of support"
    check_shape(density, "density", density.shape == shape, expected_shape)
    inputs.check_finite({"support": support})
    return Gridded(support, density, axis=1), y_true.reshape(shape[0])


def is_distribution(value: object) -> bool:
    """Return whether `value` is a distribution or a dict of parameters, rather than draws."""
    return isinstance(value, (Mapping, Distribution)) or is_external_distribution(value)


def create_default_generator() -> Rng:
    """Return a `torch.Generator` with seed 0, or a NumPy generator if PyTorch is not installed."""
    torch = try_import_torch()
    return np.random.default_rng(0) if torch is None else torch.Generator().manual_seed(0)


def draw_seed(generator: Rng) -> int:
    """Draw an integer seed from `generator`.

    Sampling with `generator` directly could reproduce targets simulated from the same seed.
    """
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(1 << 62))
    torch = sys.modules["torch"]
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))


class TargetDistribution:
    """A distribution, paired with `y_true` reshaped to the `target_shape` that it expects."""

    def __init__(
        self, distribution: object, y_true: Array, target_shape: Shape, event_shape: Shape
    ) -> None:
        self._distribution, self._original_shape = distribution, tuple(y_true.shape)
        self._marginal = as_forecast(distribution)
        self.targets = y_true.reshape(target_shape)
        self.univariate = to_univariate_distribution(self._marginal)
        """The marginal forecast of each target, or None if the distribution has no CDF."""
        self.row_count = len(y_true) if len(target_shape) > len(event_shape) and y_true.ndim else 1
        """``len(y_true)``, or 1 if all of `y_true` is a single multivariate observation."""

    def compute_total_log_density(self) -> Array | None:
        """Return the log density summed over all targets, or None if there is no density."""
        joint = as_forecast(self._distribution, jointly=True)
        if isinstance(joint, (Bernoulli, Categorical)):  # `log_score` rejects an invalid category.
            joint = as_density_only(self._distribution)
        if not getattr(joint, "has_density", True):
            return None
        try:
            if isinstance(joint, DensityOnlyDistribution):
                return joint.evaluate_log_density(self.targets).sum()
        except NotImplementedError:
            return None
        return -log_score(joint, self.targets).sum()

    def sample(self, count: int, generator: Rng) -> Array | None:
        """Return draws of shape ``[count, *y_true.shape]``, or None if sampling is unsupported."""
        seed, shape = draw_seed(generator), tuple(self.targets.shape)
        # If a subclass overrides the CDF but inherits `sample`, the two methods may describe
        # different distributions. Such a subclass is sampled by inverting its CDF.
        inverts_cdf = any(source.inherits_sampler for source in get_sources(self._marginal))
        if is_external_distribution(self._distribution) and not inverts_cdf:
            adapter = as_density_only(self._distribution)
            case_shape = shape[: len(shape) - len(adapter.event_shape)]
            try:
                draws = adapter.sample_cases(count, case_shape, seed)
            except NotImplementedError:
                return None
        else:
            sample = functools.partial(self._marginal.sample, rng=seed)
            draws = sample_per_case(sample, self._marginal.shape, shape, count)
        return draws.reshape(count, *self._original_shape)


def read_distribution(value: Any, y_true: Array, name: str) -> tuple[TargetDistribution, Array]:
    """Wrap the distribution `value`, and convert `y_true` to its array library and device."""
    if isinstance(value, Mapping):
        value, y_true = _read_normal_dict(value, y_true, name)
    if not is_distribution(value):
        raise TypeError(
            f"{name} must be a distribution of properly, PyTorch or SciPy, or a dict of loc and "
            f"scale; got a {type(value).__name__}. Pass draws as samples="
        )
    forecast = as_density_only(value) if is_external_distribution(value) else value
    parameter = next((a for a in forecast.get_arguments().values() if is_tensor(a)), None)
    template = {} if parameter is None else {name: parameter}
    y_true = read_operands(y_true=y_true, **template)["y_true"]
    event_shape = getattr(forecast, "event_shape", ())
    distribution_shape, shape = (*forecast.shape, *event_shape), tuple(y_true.shape)
    if inputs.squeeze_shape(distribution_shape) == inputs.squeeze_shape(shape):
        target_shape = distribution_shape
    elif (
        can_broadcast_to(distribution_shape, shape)
        and shape[len(shape) - len(event_shape) :] == event_shape
    ):
        target_shape = shape
    elif can_broadcast_to(distribution_shape, (*shape, 1)) and math.prod(distribution_shape) == 1:
        target_shape = (*shape, 1)
    else:
        raise ValueError(
            f"{name} describes targets of shape {distribution_shape}, but y_true has shape "
            f"{shape}; pass one distribution for each target, or one for all"
        )
    return TargetDistribution(value, y_true, target_shape, event_shape), y_true


def _read_normal_dict(
    mapping: Mapping[str, Array], y_true: Array, name: str
) -> tuple[Normal, Array]:
    parameters = {}
    for keys in (("loc", "mean"), ("scale", "std")):
        key = next((key for key in keys if mapping.get(key) is not None), None)
        if key is None:
            raise ValueError(
                f"{name} has the keys {list(mapping)}; it must hold loc or mean, and scale or std"
            )
        parameters[f"{name}[{key!r}]"] = mapping[key]
    y_true, loc, scale = align_shapes(read_operands(y_true=y_true, **parameters))
    return build_normal(loc, scale, list(parameters)[1]), y_true
