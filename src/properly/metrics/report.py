"""`distribution_metrics_report`, which computes each metric from the most accurate input given."""

import functools
import math
import os
import warnings
from typing import Any

from properly.arrays.libraries import Array, cumulative_max, get_namespace, is_tensor
from properly.arrays.random import Rng, as_generator
from properly.arrays.shapes import move_axis_last
from properly.calibration.pit import coverage, pit
from properly.calibration.uniformity import ks_statistic, pit_histogram
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.quantiles import Quantiles
from properly.metrics import forecasts, inputs, outputs
from properly.metrics.calibration import compute_floored_chi2
from properly.metrics.inputs import QuantileDict, read_operands, read_quantile_dict
from properly.metrics.intervals import compute_coverage_flags, compute_widths
from properly.scores.crps import crps
from properly.scores.density import cde_loss, log_score
from properly.scores.energy import energy_score

_INTERVAL_LEVEL, _BOUND_LEVELS, _PIT_BIN_COUNT = 0.9, (0.05, 0.95), 10


def distribution_metrics_report(
    dist: object = None,
    y_true: Array = None,
    y_pred_quantiles: QuantileDict | None = None,
    samples: Array = None,
    support: Array = None,
    density: Array = None,
    n_samples: int = 100,
    generator: Rng = None,
) -> dict[str, Any]:
    """Return the scores and calibration of a forecast given in one or more representations.

    Parameters
    ----------
    dist
        A distribution of PyTorch, SciPy or properly, or a dict of ``loc`` (or ``mean``) and
        ``scale`` (or ``std``) for a normal one.
    y_true
        The targets, with a row for each case. Required.
    y_pred_quantiles
        ``{level: array like y_true}``.
    samples
        S draws per target, in shape ``[S, *y_true.shape]``.
    support, density
        G increasing grid points, and a density ``[len(y_true), G]`` that need not be normalised.
    n_samples
        The number of draws from `dist`, for metrics that need draws when `samples` is None.
    generator
        A `torch.Generator` or a seed, for draws from `dist` and for randomised probability integral
        transforms (PITs). The default is a generator with seed 0.

    Returns
    -------
    dict
        The floats ``log_prob``, ``nll``, ``crps``, ``coverage_90``, ``interval_width_90``,
        ``energy_score`` and ``cde_loss``, and the 0-d tensors ``pit_chi2`` and ``pit_ks`` (floats
        if PyTorch is not installed). A metric that the arguments do not determine is omitted.

    Examples
    --------
    >>> report = distribution_metrics_report({"mean": 0.0, "std": 1.0}, [0.0, 2.0])
    >>> {key: round(report[key], 3) for key in ("nll", "crps", "coverage_90")}
    {'nll': 1.919, 'crps': 0.843, 'coverage_90': 0.5}
    """
    if y_true is None:
        raise ValueError("y_true must be provided; pass the targets as y_true=...")
    if (support is None) != (density is None):
        missing_name = "support" if support is None else "density"
        raise ValueError(f"{missing_name} is None; a grid needs both support and density")
    count = inputs.as_positive_integer(n_samples, "n_samples")
    rng = forecasts.create_default_generator() if generator is None else as_generator(generator)

    def compute_report() -> dict[str, Any]:
        forecast = _ForecastRepresentations(
            dist, y_true, y_pred_quantiles, samples, support, density, count, rng
        )
        return (
            forecast.compute_density_metrics()
            | forecast.compute_scores()
            | forecast.compute_interval_metrics()
            | forecast.compute_uniformity_metrics()
        )

    return dict(outputs.call_without_gradients(compute_report))


class _ForecastRepresentations:
    """One forecast as `dist`, `samples`, `quantiles` and `grid`, each of which may be None."""

    def __init__(
        self,
        dist: object,
        y_true: Array,
        y_pred_quantiles: QuantileDict | None,
        samples: Array,
        support: Array,
        density: Array,
        n_samples: int,
        generator: Rng,
    ) -> None:
        named = {} if y_pred_quantiles is None else read_quantile_dict(y_pred_quantiles, 1)[1]
        named |= {"samples": samples, "support": support, "density": density}
        # Converting the arguments together makes `y_true` a tensor if any other one is a tensor.
        arrays = read_operands(y_true=y_true, **{k: v for k, v in named.items() if v is not None})
        y_true = arrays["y_true"] if arrays["y_true"].ndim else arrays["y_true"][None]
        inputs.check_not_empty(y_true, "y_true")
        self.dist: forecasts.TargetDistribution | None = None
        if dist is not None:
            self.dist, y_true = forecasts.read_distribution(dist, y_true, "dist")
        self.univariate = None if self.dist is None else self.dist.univariate
        self.targets = y_true if self.dist is None else self.dist.targets
        self.y_true, self.n_samples, self.generator = y_true, n_samples, generator
        self.samples = self.quantiles = self.grid = None
        if samples is not None:
            self.samples = inputs.align_draws(arrays["samples"], y_true, "samples")
        if y_pred_quantiles is not None:
            self.levels, values, targets = forecasts.read_quantiles(y_pred_quantiles, y_true, 1)
            expected_shape = f"the shape of its quantiles, {tuple(targets.shape)}"
            inputs.check_shape(y_true, "y_true", targets.shape == y_true.shape, expected_shape)
            self.values = get_namespace(targets).stack([*values.values()])
            self.quantiles = Quantiles(self.values, self.levels, axis=0)
        if support is not None:
            self.grid, self.flat_targets = forecasts.build_gridded(support, density, y_true)

    @functools.cached_property
    def draws(self) -> Array | None:
        """The `samples` argument, or else draws from `dist`, which are made on first access."""
        if self.samples is None and self.dist is not None:
            return self.dist.sample(self.n_samples, self.generator)
        return self.samples

    @functools.cached_property
    def ensemble(self) -> Ensemble | None:
        return None if self.draws is None else Ensemble(self.draws, axis=0)

    def compute_density_metrics(self) -> dict[str, float]:
        joint = None if self.dist is None else self.dist.compute_total_log_density()
        if joint is None and self.grid is not None:
            joint = -log_score(self.grid, self.flat_targets)
        if joint is None:
            return {}
        row_count = self.dist.row_count if self.dist else len(self.y_true)
        log_prob = outputs.compute_sum(joint) / row_count
        return {"log_prob": log_prob, "nll": -log_prob}

    def compute_scores(self) -> dict[str, float]:
        y_true, scores = self.y_true, {}
        if self.univariate is not None:
            scores["crps"] = crps(self.univariate, self.targets)
        elif self.ensemble is not None:
            scores["crps"] = crps(self.ensemble, y_true)
        elif self.grid is not None:
            scores["crps"] = crps(self.grid, self.flat_targets)
        elif self.quantiles is not None and len(self.levels) > 1:
            scores["crps"] = crps(self.quantiles, y_true)
        if y_true.ndim > 1 and self.draws is not None:
            shape = len(y_true), math.prod(y_true.shape[1:])
            vectors = Ensemble(self.draws.reshape(len(self.draws), *shape), axis=0)
            scores["energy_score"] = energy_score(vectors, y_true.reshape(shape))
        if self.grid is not None:
            scores["cde_loss"] = cde_loss(self.grid, self.flat_targets)
        return {key: outputs.compute_mean(values) for key, values in scores.items()}

    def compute_interval_metrics(self) -> dict[str, float]:
        if self.univariate is not None:
            lower, upper = map(self.univariate.quantile, _BOUND_LEVELS)
            # A target equal to a bound that has a point mass counts as partly covered.
            covered = self.univariate.compute_coverage(self.targets, _INTERVAL_LEVEL)
        elif self.quantiles is not None and all(map(self.quantiles.has_level, _BOUND_LEVELS)):
            lower, upper = map(self.quantiles.quantile, _BOUND_LEVELS)
            covered = compute_coverage_flags(lower, upper, self.y_true)
        elif self.grid is not None:
            lower, upper = map(self.grid.quantile, _BOUND_LEVELS)
            covered = compute_coverage_flags(lower, upper, self.flat_targets)
        elif self.ensemble is not None:
            lower, upper = map(self.ensemble.quantile, _BOUND_LEVELS)
            # Use the rank of `y_true` among the draws, because the interpolated 90% interval
            # [lower, upper] of 100 calibrated draws covers only 88% of targets.
            covered = coverage(self.ensemble, self.y_true, level=_INTERVAL_LEVEL)
        else:
            return {}
        return {
            "coverage_90": outputs.compute_mean(covered),
            "interval_width_90": outputs.compute_mean(compute_widths(lower, upper)),
        }

    def compute_uniformity_metrics(self) -> dict[str, Array]:
        values = self._compute_pit()
        if values is None:
            return {}
        statistics = {
            "pit_chi2": compute_floored_chi2(pit_histogram(values, bins=_PIT_BIN_COUNT), values),
            "pit_ks": ks_statistic(values),
        }
        convert = outputs.to_tensor if is_tensor(values) or outputs.try_import_torch() else float
        return {key: convert(value) for key, value in statistics.items()}

    def _compute_pit(self) -> Array | None:
        y_true, rng = self.y_true, self.generator
        if self.univariate is not None:
            return pit(self.univariate, self.targets, rng=forecasts.draw_seed(rng))
        if self.grid is not None:
            return pit(self.grid, self.flat_targets, rng=rng)
        if self.ensemble is not None:
            return pit(self.ensemble, y_true, rng=rng)
        if self.quantiles is not None:
            return pit(self._repair_crossed_quantiles(self.quantiles), y_true, rng=rng)
        return None

    def _repair_crossed_quantiles(self, quantiles: Quantiles) -> Quantiles:
        if not (self.values[1:] < self.values[:-1]).any():
            return quantiles
        warnings.warn(
            "y_pred_quantiles cross, so the PIT uses their running maximum; "
            "the other metrics score them as given",
            RuntimeWarning,
            skip_file_prefixes=(os.path.dirname(__file__),),
        )
        repaired = cumulative_max(get_namespace(self.values), move_axis_last(self.values, 0))
        return Quantiles(repaired, self.levels, axis=-1)
