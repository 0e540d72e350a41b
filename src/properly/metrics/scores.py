"""torchregress's scoring rules and Wasserstein distance. Draws are along axis 0.

The ``compute_*_cases`` functions validate their arguments and return unreduced scores, in the array
library of the input. The classes in `properly.metrics.classes` also call these functions.
"""

import math
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import Array, get_namespace
from properly.arrays.operands import get_score_dtype, is_pandas
from properly.arrays.pandas_alignment import align_operands, read_operand
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas import segments
from properly.forecasts.piecewise import Gridded
from properly.forecasts.quantiles import Quantiles
from properly.metrics import forecasts, inputs, outputs
from properly.metrics.inputs import align_shapes, check_elements, check_shape, read_operands
from properly.metrics.intervals import compute_widths
from properly.metrics.outputs import reduce_scores
from properly.scores import energy, variogram
from properly.scores.crps import crps
from properly.scores.density import cde_loss, log_score
from properly.scores.moments import dawid_sebastiani
from properly.scores.quantiles import quantile_score

_TINY_FLOAT32, _TINY_FLOAT64 = (float(np.finfo(t).smallest_normal) for t in (np.float32, float))
_CDF_DECREASE_TOLERANCE, _CDF_START_TOLERANCE, _CDF_END_TOLERANCE = 1e-12, 1e-8, 1e-5
_COVARIANCE_RELATIVE_TOLERANCE = 1e-4  # Allows for the rounding error of a float32 covariance.
_NEGATIVE_SCALE_MESSAGE = "a standard deviation cannot be negative"


def check_exponent(value: float, name: str) -> None:
    """Raise a ValueError unless `value` is in (0, 2], where the energy score is proper."""
    if not 0 < value <= 2:
        raise ValueError(f"{name} must be above 0 and at most 2; got {value!r}")


def _compute_gaussian_crps_cases(mean: Array, y_true: Array, std: Array) -> Array:
    y_true, mean, std = align_shapes(read_operands(y_true=y_true, mean=mean, std=std))
    return crps(forecasts.build_normal(mean, std, "std"), y_true)


def _compute_gaussian_nll_cases(
    mean: Array, y_true: Array, var: Array, min_variance: float | None
) -> Array:
    y_true, mean, var = align_shapes(read_operands(y_true=y_true, mean=mean, var=var))
    if min_variance is None:
        xp = get_namespace(var)
        is_float32 = get_score_dtype(xp, (y_true, mean, var)) == xp.float32
        min_variance = _TINY_FLOAT32 if is_float32 else _TINY_FLOAT64
    floor = float(min_variance)
    return log_score(forecasts.NormalByVariance(mean=mean, var=var, floor=floor), y_true)


def _compute_sample_crps_cases(y_samples: Array, y_true: Array) -> Array:
    y_samples, y_true = read_operands(y_samples=y_samples, y_true=y_true).values()
    may_be_one_draw = inputs.squeeze_shape(y_samples.shape) == inputs.squeeze_shape(y_true.shape)
    if may_be_one_draw and not inputs.has_draws_shape(y_samples, y_true):
        y_samples = y_samples[None]
    return crps(Ensemble(inputs.align_draws(y_samples, y_true, "y_samples"), axis=0), y_true)


def compute_quantile_crps_cases(y_pred_quantiles: inputs.QuantileDict, y_true: Array) -> Array:
    """Return the CRPS of each target in `y_true`, for ``{level: quantiles}`` forecasts."""
    levels, values, y_true = forecasts.read_quantiles(y_pred_quantiles, y_true, min_level_count=2)
    scores = forecasts.compute_quantile_crps(levels, values, y_true)
    if not inputs.has_finite_sum(scores):
        inputs.check_finite({"y_true": y_true, **values})
    return scores


def compute_energy_cases(y_samples: Array, y_true: Array, beta: float) -> Array:
    """Return the fair (unbiased for a finite number of draws) energy score of each `y_true` row."""
    check_exponent(beta, "beta")
    return energy.energy_score(*forecasts.build_vector_ensemble(y_samples, y_true), beta=beta)


def compute_vario_cases(y_samples: Array, y_true: Array, rho: float) -> Array:
    """Return `vario_score` for each target, which is minus its univariate energy score."""
    check_exponent(rho, "rho")
    y_samples, y_true = read_operands(y_samples=y_samples, y_true=y_true).values()
    draws = Ensemble(inputs.align_draws(y_samples, y_true, "y_samples")[..., None], axis=0)
    return -energy.energy_score(draws, y_true[..., None], beta=rho)


def compute_variogram_cases(y_samples: Array, y_true: Array, p: float) -> Array:
    """Return the variogram score of each row, counting each pair of variables once."""
    ensemble, y_true = forecasts.build_vector_ensemble(y_samples, y_true)
    scores = variogram.variogram_score(ensemble, y_true, p=p) / 2
    return scores.sum(tuple(range(1, scores.ndim))) if scores.ndim > 1 else scores


def compute_dss_cases(y_pred_mean: Array, y_pred_std: Array, y_true: Array) -> Array:
    """Return the Dawid-Sebastiani score of each target."""
    arrays = read_operands(y_true=y_true, y_pred_mean=y_pred_mean, y_pred_std=y_pred_std)
    y_true, mean, std = align_shapes(arrays)
    inputs.check_finite({"y_pred_mean": mean})
    is_valid = (std > 0) & (std < math.inf)
    check_elements(~is_valid, std, "y_pred_std", "a standard deviation must be finite and above 0")
    return dawid_sebastiani(Normal(mean, std), y_true)


def _compute_cde_cases(support: Array, density: Array, y_true: Array) -> Array:
    return cde_loss(*forecasts.build_gridded(support, density, y_true))


def crps_gaussian(mean: Array, y_true: Array, std: Array, reduction: str = "mean") -> Any:
    """Return the CRPS of normal forecasts, in closed form. Lower is better.

    Parameters
    ----------
    mean, y_true, std
        Arrays that broadcast to the shape of one of them. `std=0` gives the absolute error.
    reduction
        ``"mean"`` or ``"sum"`` for a float, or ``"none"`` for a tensor that carries gradients.

    Examples
    --------
    >>> round(crps_gaussian([0.0, 1.0], [0.0, 3.0], [1.0, 0.0]), 4)
    1.1168
    """
    return reduce_scores(reduction, _compute_gaussian_crps_cases, mean, y_true, std)


def gaussian_nll(
    mean: Array,
    y_true: Array,
    var: Array,
    reduction: str = "mean",
    min_variance: float | None = None,
) -> Any:
    """Return the negative log density of normal forecasts, including ln(2 pi) / 2. Lower is better.

    Parameters
    ----------
    mean, y_true, var
        Arrays that broadcast to the shape of one of them. `var` is the variance.
    reduction
        As in `crps_gaussian`.
    min_variance
        The lower bound to which `var` is clipped. The default is the dtype's ``smallest_normal``.

    Examples
    --------
    >>> round(gaussian_nll([0.0], [2.0], [4.0]), 4)
    2.1121
    """
    if min_variance is not None and not 0 <= min_variance < math.inf:
        raise ValueError(
            f"min_variance must be 0 or more and finite, or None; got {min_variance!r}"
        )
    return reduce_scores(reduction, _compute_gaussian_nll_cases, mean, y_true, var, min_variance)


def crps_from_samples(y_samples: Array, y_true: Array, reduction: str = "mean") -> Any:
    """Return the fair CRPS (unbiased for a finite number of draws). Lower is better.

    Parameters
    ----------
    y_samples
        Shape ``[S, *y_true.shape]``, or ``y_true.shape`` for a single draw per target.
    y_true
        The targets.
    reduction
        As in `crps_gaussian`.

    Examples
    --------
    >>> round(crps_from_samples([[0.0], [2.0], [7.0]], [3.0]), 4)
    0.3333
    """
    return reduce_scores(reduction, _compute_sample_crps_cases, y_samples, y_true)


def continuous_ranked_probability_score(
    y_pred_quantiles: inputs.QuantileDict, y_true: Array, reduction: str = "mean"
) -> Any:
    """Return the CRPS of quantile forecasts. Lower is better.

    This is twice the integral of the pinball loss over the levels, by the trapezoid rule.

    Parameters
    ----------
    y_pred_quantiles
        ``{level: array like y_true}`` with 2 or more levels. Crossed quantiles are not sorted.
    y_true
        The targets. Like the quantiles, they must be finite.
    reduction
        As in `crps_gaussian`.

    Examples
    --------
    >>> continuous_ranked_probability_score({0.25: [1.0], 0.75: [5.0]}, [2.0])
    0.75
    """
    return reduce_scores(reduction, compute_quantile_crps_cases, y_pred_quantiles, y_true)


def energy_score(
    y_samples: Array,
    y_true: Array,
    beta: float = 1.0,
    max_pairs: int | None = None,  # noqa: ARG001
    reduction: str = "mean",
) -> Any:
    """Return the fair (unbiased) energy score of draws of vectors. Lower is better.

    Parameters
    ----------
    y_samples, y_true
        S draws for N targets of D variables: shapes ``[S, N, D]`` and ``[N, D]``, or ``[S, N]``
        and ``[N]`` for one variable.
    beta
        The power of the Euclidean distances, above 0 and at most 2.
    max_pairs
        Has no effect: every pair of draws is used.
    reduction
        As in `crps_gaussian`; ``"none"`` gives shape ``[N]``.

    Examples
    --------
    >>> energy_score([[[3.0, 4.0]]], [[0.0, 0.0]])
    5.0
    """
    return reduce_scores(reduction, compute_energy_cases, y_samples, y_true, beta)


def vario_score(y_samples: Array, y_true: Array, rho: float = 1.0) -> float:
    """Return the mean of ``E|X - X'|^rho / 2 - E|X - y|^rho`` over the targets. Higher is better.

    Parameters
    ----------
    y_samples, y_true
        S draws per target (X and X'), in shape ``[S, *y_true.shape]``, and the targets (y).
    rho
        The exponent, above 0 and at most 2. At 1, the score is minus the fair CRPS.

    Examples
    --------
    >>> round(vario_score([[0.0], [2.0], [7.0]], [3.0]), 4)
    -0.3333
    """
    return float(reduce_scores("mean", compute_vario_cases, y_samples, y_true, rho))


def variogram_score(
    y_samples: Array, y_true: Array, p: float = 0.5, reduction: str = "mean"
) -> Any:
    """Return the variogram score over unordered pairs: half of `properly.variogram_score`.

    Parameters
    ----------
    y_samples, y_true
        S draws for N targets of D variables: shapes ``[S, N, D]`` and ``[N, D]``. Axes between N
        and D, as in ``[S, N, T, D]``, are scored separately and summed.
    p
        The power of the differences between variables.
    reduction
        As in `crps_gaussian`; ``"none"`` gives shape ``[N]``.

    Examples
    --------
    >>> round(variogram_score([[[0.0, 4.0]], [[1.0, 10.0]]], [[0.0, 1.0]]), 4)
    2.25
    """
    return reduce_scores(reduction, compute_variogram_cases, y_samples, y_true, p)


def dss_score(y_pred_mean: Array, y_pred_std: Array, y_true: Array) -> float:
    """Return the mean Dawid-Sebastiani score, ``((y - mean) / std)^2 + 2 ln(std)``.

    Lower is better.

    Parameters
    ----------
    y_pred_mean, y_pred_std, y_true
        Arrays that broadcast to the shape of one of them. The means must be finite, and the
        standard deviations finite and above 0.

    Examples
    --------
    >>> dss_score([0.0, 1.0], [1.0, 1.0], [2.0, 1.0])
    2.0
    """
    return float(reduce_scores("mean", compute_dss_cases, y_pred_mean, y_pred_std, y_true))


def conditional_density_estimation_loss(
    support: Array, density: Array, y_true: Array, reduction: str = "mean"
) -> Any:
    """Return ``∫ p(x)^2 dx - 2 p(y_true)``, integrated by the trapezoid rule. Lower is better.

    Parameters
    ----------
    support, density, y_true
        As in `highest_posterior_density_level`. Each row of `density` is normalised to give p.
    reduction
        As in `crps_gaussian`; ``"none"`` gives shape ``[N]``.

    Examples
    --------
    >>> round(conditional_density_estimation_loss([0, 1, 2], [[0, 1, 0]], [1.0]), 4)
    -1.0
    """
    return reduce_scores(reduction, _compute_cde_cases, support, density, y_true)


def compute_pinball_cases(quantiles: inputs.QuantileDict, y_true: Array, name: str) -> Array:
    """Return each target's mean pinball loss. `name` identifies `quantiles` in error messages."""
    levels, named_values = inputs.read_quantile_dict(quantiles, 1, name)
    y_true, *values = align_shapes(read_operands(y_true=y_true, **named_values))
    return quantile_score(Quantiles(get_namespace(y_true).stack(values), levels, axis=0), y_true)


def pinball_loss(level: float, quantile_value: Array, y_true: Array) -> Array:
    """Return the pinball loss of each target, as a tensor that carries gradients. Lower is better.

    Parameters
    ----------
    level
        The level of the quantile, from 0 to 1.
    quantile_value, y_true
        Arrays that broadcast to the shape of one of them.

    Examples
    --------
    >>> pinball_loss(0.75, [4.0, 4.0], [0.0, 8.0])
    tensor([1., 3.])
    """
    level = float(level)
    if not 0 <= level <= 1:
        raise ValueError(f"level must be from 0 to 1, such as 0.95 for 95%; got {level!r}")
    y_true, values = align_shapes(read_operands(y_true=y_true, quantile_value=quantile_value))
    return outputs.to_tensor(quantile_score(Quantiles(values[None], [level], axis=0), y_true))


def pinball_metric(quantiles_dict: inputs.QuantileDict, y_true: Array) -> float:
    """Return the mean of `pinball_loss` over the levels and the targets. Lower is better.

    Parameters
    ----------
    quantiles_dict
        ``{level: array like y_true}`` with 1 or more levels. Crossed quantiles are not sorted.
    y_true
        The targets.

    Examples
    --------
    >>> pinball_metric({0.25: [2.0], 0.75: [4.0]}, [8.0])
    2.25
    """
    mean = reduce_scores("mean", compute_pinball_cases, quantiles_dict, y_true, "quantiles_dict")
    return float(mean)


def binned_cdf(probabilities: Array) -> NDArray[np.float64]:
    """Return the CDF at the bin edges, from unnormalised masses with a column for each bin.

    Examples
    --------
    >>> binned_cdf([[1, 3]])
    array([[0.  , 0.25, 1.  ]])
    """
    masses = inputs.as_float64_array(probabilities, "probabilities")
    check_shape(masses, "probabilities", masses.ndim == 2 and masses.size > 0, "shape (N, K)")
    if not masses.min() >= 0:
        check_elements(~(masses >= 0), masses, "probabilities", "a mass must be non-negative")
    cdf = np.zeros((len(masses), masses.shape[1] + 1))
    with np.errstate(over="ignore"):
        np.cumsum(masses, axis=1, out=cdf[:, 1:])
    sums = cdf[:, -1].copy()
    requirement = "each row needs a finite, positive sum"
    check_elements((sums == 0) | (sums == np.inf), sums, "the sum of probabilities", requirement)
    cdf /= sums[:, None]
    return cdf


def crps_from_binned_cdf(
    bin_edges: Array, cdf: Array, target: Array, *, reduction: str = "mean"
) -> Any:
    """Return the exact CRPS of CDFs that are linear between bin edges. Lower is better.

    Parameters
    ----------
    bin_edges
        The ``K + 1`` strictly increasing edges of K bins.
    cdf
        ``[N, K + 1]`` non-decreasing values from 0 to 1, or 1-D for one target.
    target
        ``[N]`` finite values, which may be outside the edges.
    reduction
        ``"mean"`` or ``"sum"`` for a float, or ``"none"`` for a NumPy array.

    Examples
    --------
    >>> round(crps_from_binned_cdf([0, 1, 3], [0, 0.25, 1], [2]), 4)
    0.2708
    """
    outputs.check_reduction(reduction)
    arguments = inputs.align_by_label({"bin_edges": bin_edges, "cdf": cdf, "target": target})
    edges = inputs.as_float64_array(arguments["bin_edges"], "bin_edges")
    target = inputs.as_float64_array(arguments["target"], "target")
    check_shape(edges, "bin_edges", edges.ndim == 1 and edges.size > 1, "2 or more edges, 1-D")
    check_shape(target, "target", target.ndim == 1 and target.size > 0, "one or more values, 1-D")
    inputs.check_finite({"bin_edges": edges, "target": target})
    is_increasing = np.diff(edges, prepend=-np.inf) > 0
    check_elements(~is_increasing, edges, "bin_edges", "each edge must be above the one before")
    cdf = _read_cdf(arguments["cdf"], (len(target), len(edges)))
    scores = crps(_BinnedByCdf(edges, cdf, axis=1), target)
    if reduction == "none":
        return scores
    return outputs.compute_mean(scores) if reduction == "mean" else outputs.compute_sum(scores)


def _read_cdf(value: Array, shape: tuple[int, int]) -> NDArray[Any]:
    """Return `value` as an ndarray of `shape`, after checking that each row goes from 0 to 1."""
    cdf = inputs.as_numpy_array(value, "cdf")
    is_valid = shape in (cdf.shape, (1, *cdf.shape))
    check_shape(cdf, "cdf", is_valid, f"shape {shape}: a row per target and a column per edge")
    cdf = cdf.reshape(shape)
    start, end = cdf[:, 0].astype(float), cdf[:, -1].astype(float)
    check_elements(~(abs(start) <= _CDF_START_TOLERANCE), start, "the start of cdf", "it must be 0")
    check_elements(~(abs(end - 1) <= _CDF_END_TOLERANCE), end, "the end of cdf", "it must be 1")
    return cdf


def _compute_crps_from_cdf(
    ops: Operations, observed: Value, left: Value, right: Value, **edges: Value
) -> Value:
    increment = right - left
    is_rounding_error = (increment < 0) & (increment >= -_CDF_DECREASE_TOLERANCE)
    masses = ops.where(is_rounding_error, 0.0, increment)
    return segments.MaskedFormula(segments.compute_crps)(ops, observed, masses=masses, **edges)


class _BinnedByCdf(Gridded):
    """A `Gridded` that stores CDF values instead of densities, so the kernel derives the masses."""

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        return self.evaluate_formula(_compute_crps_from_cdf, observed)

    @override
    def _check_arguments(self) -> None:
        cdf = self._array.astype(float, copy=False)
        inputs.check_finite({"cdf": cdf})
        is_decreasing = np.diff(cdf, prepend=-np.inf) < -_CDF_DECREASE_TOLERANCE
        requirement = "it must not decrease along a row; convert masses with binned_cdf"
        check_elements(is_decreasing, cdf, "cdf", requirement)


def compute_target_distances(loc: Array, scale: Array, y_true: Array) -> Array:
    """Return the 2-Wasserstein distance from each normal forecast to a point mass at its target."""
    y_true, loc, scale = align_shapes(read_operands(y_true=y_true, loc=loc, scale=scale))
    check_elements(scale < 0, scale, "scale", _NEGATIVE_SCALE_MESSAGE)
    xp = get_namespace(loc)
    # Unlike hypot, vector_norm has a gradient of 0 at the origin.
    return xp.linalg.vector_norm(xp.stack([compute_widths(y_true, loc), scale], axis=-1), axis=-1)


def _compute_covariance_root(scale: Array, name: str, variable_count: int) -> NDArray[np.float64]:
    """Return the symmetric square root of the covariance matrix `scale`.

    If `scale` holds standard deviations instead, return them as a vector of `variable_count`.
    """
    values = inputs.as_float64_array(scale, name)
    inputs.check_finite({name: values})
    if values.shape in ((), (1,), (variable_count,)):
        check_elements(values < 0, values, name, _NEGATIVE_SCALE_MESSAGE)
        return np.broadcast_to(values, variable_count)
    shape = (variable_count, variable_count)
    expected_shape = f"standard deviations of shape {shape[:1]}, or a covariance of shape {shape}"
    check_shape(values, name, values.size == variable_count**2, expected_shape)
    covariance = values.reshape(shape)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    tolerance = _COVARIANCE_RELATIVE_TOLERANCE * abs(eigenvalues).max()
    is_asymmetric = abs(covariance - covariance.T) > tolerance
    check_elements(is_asymmetric, covariance, name, "a covariance must be symmetric")
    if eigenvalues[0] < -tolerance:
        raise ValueError(
            f"{name} has the eigenvalue {eigenvalues[0]:.6g}; "
            "a covariance must be positive semidefinite"
        )
    return np.asarray((eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T)


def _align_variables(arguments: dict[str, Array]) -> list[Array]:
    """Return the values of `arguments`, with pandas objects reordered to one order of variables."""
    if not any(map(is_pandas, arguments.values())):
        return [*arguments.values()]
    operands = [read_operand(name, value) for name, value in arguments.items()]
    variable_count = math.prod(operands[0].shape)
    for position, operand in enumerate(operands):
        axes = zip(operand.keys, operand.shape, strict=True)
        keys = tuple("variable" if size == variable_count else key for key, size in axes)
        operands[position] = operand._replace(keys=keys)
    return align_operands(operands)[0]


def wasserstein_gaussian_p2(loc1: Array, scale1: Array, loc2: Array, scale2: Array) -> float:
    """Return the 2-Wasserstein distance between two normal distributions of D variables.

    Parameters
    ----------
    loc1, loc2
        D finite means each. They are flattened.
    scale1, scale2
        One standard deviation, or ``[D]`` of them for independent variables, or a ``[D, D]``
        covariance matrix.

    Examples
    --------
    >>> wasserstein_gaussian_p2(0.0, 1.0, 3.0, 5.0)
    5.0
    """
    loc1, scale1, loc2, scale2 = _align_variables(
        {"loc1": loc1, "scale1": scale1, "loc2": loc2, "scale2": scale2}
    )
    loc1, loc2 = inputs.as_float64_array(loc1, "loc1"), inputs.as_float64_array(loc2, "loc2")
    inputs.check_not_empty(loc1, "loc1")
    check_shape(loc2, "loc2", loc1.size == loc2.size, f"{loc1.size} values, one for each in loc1")
    inputs.check_finite({"loc1": loc1, "loc2": loc2})
    root1 = _compute_covariance_root(scale1, "scale1", loc1.size)
    root2 = _compute_covariance_root(scale2, "scale2", loc1.size)
    if max(root1.ndim, root2.ndim) == 2:
        root1, root2 = (np.diag(root) if root.ndim == 1 else root for root in (root1, root2))
        # The covariance term is min |root1 - root2 U| over orthogonal U (orthogonal Procrustes).
        # The usual formula, a difference of traces, loses precision for nearly equal covariances.
        left_vectors, _, right_vectors = np.linalg.svd(root2 @ root1)
        root2 = root2 @ left_vectors @ right_vectors
    return math.hypot(np.linalg.norm(loc1.ravel() - loc2.ravel()), np.linalg.norm(root1 - root2))
