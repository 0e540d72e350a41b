"""torchregress's coverage metrics for credible regions.

They use highest posterior density (HPD) regions, or tests of accuracy with random points (TARP).
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from properly.arrays.libraries import Array, get_device, get_namespace, is_tensor, stop_gradient
from properly.calibration.proportions import compute_proportions, count_values_below
from properly.calibration.tarp import compute_squared_distances
from properly.forecasts.ensemble import Ensemble
from properly.metrics import forecasts, inputs
from properly.metrics.inputs import check_elements, check_finite, check_shape, read_operands
from properly.metrics.outputs import call_without_gradients, to_tensor

_DEFAULT_TARP_ALPHAS = np.arange(101) / 100


def _read_masses(value: Array, name: str, levels: Array, *, allow_scalar: bool = False) -> Array:
    """Return `value` as a 1-D array of probabilities with the dtype and device of `levels`.

    With one dtype, an element of `levels` computed as 9/10 equals an element 0.9 of `value`.
    """
    masses = inputs.as_float64_array(value, name)
    masses = np.atleast_1d(masses) if allow_scalar else masses
    check_shape(masses, name, masses.ndim == 1 and masses.size > 0, "one or more masses, 1-D")
    check_elements(~((masses >= 0) & (masses <= 1)), masses, name, "a mass must lie from 0 to 1")
    xp = get_namespace(levels)
    return xp.asarray(masses.copy(), dtype=levels.dtype, device=get_device(levels))


def _compute_coverage(levels: Array, masses: Array) -> Array:
    """Return ``mean(levels <= mass)`` for each of `masses`."""
    return compute_proportions(count_values_below(levels, masses, inclusive=True), len(levels))


def _compute_grid_levels(support: Array, density: Array, y_true: Array) -> Array:
    grid, y_true = forecasts.build_gridded(support, density, y_true)
    return grid.compute_node_hpd_level(y_true)


def _compute_sample_levels(log_prob_target: Array, log_prob_samples: Array) -> Array:
    arrays = read_operands(log_prob_target=log_prob_target, log_prob_samples=log_prob_samples)
    target, samples = map(stop_gradient, arrays.values())
    check_shape(target, "log_prob_target", target.ndim == 1, "shape (N,)")
    is_valid = samples.ndim == 2 and len(samples) == len(target) and samples.shape[1] > 0
    expected_shape = f"shape ({len(target)}, S), with S >= 1 draws"
    check_shape(samples, "log_prob_samples", is_valid, expected_shape)
    check_finite(arrays)
    below, tied, total = Ensemble(samples, axis=1).count_ranks(target)
    return (total - below - tied / 2) / total


def highest_posterior_density_level(support: Array, density: Array, y_true: Array) -> Array:
    """Return the mass of the smallest highest-density region that contains each target.

    Parameters
    ----------
    support
        G strictly increasing grid points, 1-D.
    density
        ``[N, G]``, possibly unnormalised. It is linear between the `support` points and 0 outside.
    y_true
        N targets, in any shape.

    Returns
    -------
    Tensor
        ``[N]`` levels, which for a calibrated forecast are uniform from 0 to 1.

    Examples
    --------
    >>> highest_posterior_density_level([0, 1, 2], [[1, 3, 1], [1, 3, 1]], [1.0, 9.0])
    tensor([0.7500, 1.0000])
    """
    return to_tensor(_compute_grid_levels(support, density, y_true))


def highest_posterior_density_coverage(
    support: Array, density: Array, y_true: Array, alpha: float = 0.1
) -> float:
    """Return the fraction of targets inside their highest-density region of mass `alpha`.

    Parameters
    ----------
    support, density, y_true
        As in `highest_posterior_density_level`. A NaN makes the result NaN.
    alpha
        The mass of the region, not the miscoverage: pass 0.9 for a 90% region.

    Examples
    --------
    >>> highest_posterior_density_coverage([0, 1, 2], [[1, 3, 1], [1, 3, 1]], [1.0, 9.0], 0.9)
    0.5
    """
    levels = call_without_gradients(_compute_grid_levels, support, density, y_true)
    inputs.check_not_empty(levels, "y_true")
    coverage = float(_compute_coverage(levels, _read_masses([alpha], "alpha", levels))[0])
    return float("nan") if (levels != levels).any() else coverage


def sample_hpd_level(log_prob_target: Array, log_prob_samples: Array) -> Array:
    """Return the fraction of draws with a higher density than each target. Ties count as half.

    Parameters
    ----------
    log_prob_target, log_prob_samples
        Finite log densities of N targets, ``[N]``, and of S draws for each target, ``[N, S]``.

    Examples
    --------
    >>> sample_hpd_level([-2.0], [[-1.0, -2.0, -3.0, -4.0]])
    tensor([0.3750])
    """
    return to_tensor(_compute_sample_levels(log_prob_target, log_prob_samples))


def sample_hpd_coverage(
    log_prob_target: Array, log_prob_samples: Array, credibility: Array = (0.5, 0.68, 0.9, 0.95)
) -> Array:
    """Return the fraction of targets inside the highest-density region of each mass, as a tensor.

    Parameters
    ----------
    log_prob_target, log_prob_samples
        As in `sample_hpd_level`.
    credibility
        The mass of each region, from 0 to 1: a number or a sequence. The result is always 1-D.

    Examples
    --------
    >>> sample_hpd_coverage([-2.0], [[-1.0, -2.0, -3.0, -4.0]], (0.25, 0.5))
    tensor([0., 1.])
    """
    levels = _compute_sample_levels(log_prob_target, log_prob_samples)
    inputs.check_not_empty(levels, "log_prob_target")
    masses = _read_masses(credibility, "credibility", levels, allow_scalar=True)
    return to_tensor(get_namespace(levels).astype(_compute_coverage(levels, masses), levels.dtype))


def _should_pass_count_by_keyword(sample_method: Callable[..., Array]) -> bool:
    """Return whether `sample_method` has a keyword `n_samples`, or rejects a second positional."""
    try:
        signature = inspect.signature(sample_method)
    except (TypeError, ValueError):  # Extension types may have no signature.
        return False
    if parameter := signature.parameters.get("n_samples"):
        return parameter.kind is not parameter.POSITIONAL_ONLY
    try:
        signature.bind_partial(None, None)
    except TypeError:
        return True
    return False


def _draw_samples(model: Any, context: object, row_count: int, sample_count: int) -> Array:
    """Return draws of shape ``[row_count, sample_count, ...]``."""
    # torchregress's models drop the sample axis if n_samples is 1, so request at least 2 draws.
    requested_count = max(sample_count, 2)
    if _should_pass_count_by_keyword(model.sample):
        draws = model.sample(context, n_samples=requested_count)
    else:
        draws = model.sample(context, requested_count)
    is_valid = tuple(draws.shape[:2]) == (row_count, requested_count)
    expected_shape = f"shape ({row_count}, {requested_count}, D)"
    check_shape(draws, "model.sample(context, n_samples)", is_valid, expected_shape)
    return draws[:, :sample_count]


def _align_target(target: Array, draw: Array) -> Array:
    """Convert `target` to the shape and array library of `draw`, to pass to ``model.log_prob``."""
    if type(target) is not type(draw):
        if is_tensor(draw):
            target = read_operands(target=target, draw=draw)["target"]
        else:
            target = inputs.as_numpy_array(target, "target")
    is_valid = inputs.squeeze_shape(target.shape) == inputs.squeeze_shape(draw.shape)
    expected_shape = f"shape {tuple(draw.shape)}, that of one draw from model.sample"
    check_shape(target, "target", is_valid, expected_shape)
    return target.reshape(draw.shape)


def _evaluate_log_prob(model: Any, context: object, values: Array) -> Array:
    """Return ``model.log_prob(context, values)`` as a 1-D array of length ``len(values)``."""
    log_prob, shape = model.log_prob(context, values), (len(values),)
    is_valid = inputs.squeeze_shape(log_prob.shape) == inputs.squeeze_shape(shape)
    expected_shape = f"a model that returns shape {shape}, the joint log density of each row"
    check_shape(log_prob, "model.log_prob(context, target)", is_valid, expected_shape)
    return log_prob.reshape(shape)


def _compute_log_densities(
    model: Any, context: object, target: Array, sample_count: int
) -> tuple[Array, Array]:
    draws = _draw_samples(model, context, len(target), sample_count)
    target_log_prob = _evaluate_log_prob(model, context, _align_target(target, draws[:, 0]))
    columns = [_evaluate_log_prob(model, context, draws[:, i]) for i in range(sample_count)]
    return target_log_prob, get_namespace(target_log_prob).stack(columns, axis=1)


def _accept_aliases(function: Callable[..., Array]) -> Callable[..., Array]:
    """Let `function` take the keywords `x` for `context` and `y` for `target`."""

    @functools.wraps(function)
    def resolve_aliases(*args: object, **kwargs: object) -> Array:
        for alias, name in ("x", "context"), ("y", "target"):
            if alias in kwargs:
                if name in kwargs:
                    raise TypeError(f"{alias} is an alias of {name}; pass only one")
                kwargs[name] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return resolve_aliases


@_accept_aliases
def model_hpd_level(model: Any, context: object, target: Array, n_samples: int = 256) -> Array:
    """Return the `sample_hpd_level` of targets under a conditional model.

    Parameters
    ----------
    model
        An object with the methods ``sample(context, n_samples)``, which returns S draws of D
        variables for N rows as ``[N, S, D]``, and ``log_prob(context, target)``, which returns
        ``[N]``. Both are called without gradients. `n_samples` is passed by keyword, unless
        ``sample`` names it otherwise.
    context
        The N inputs, passed to the model unchanged. The keyword ``x`` is an alias.
    target
        Shape ``[N, D]``, or ``[N]`` if D is 1. The model receives it in the shape and array
        library of its own draws. The keyword ``y`` is an alias.
    n_samples
        The number of draws for each target.
    """
    count = inputs.as_positive_integer(n_samples, "n_samples")
    log_densities = call_without_gradients(_compute_log_densities, model, context, target, count)
    return sample_hpd_level(*log_densities)


def tarp_coverage(
    posterior_samples: Array, true_values: Array, reference_values: Array, *, alphas: Array = None
) -> dict[str, Any]:
    """Return how often a ball around a reference point contains the true value, for each alpha.

    The radius of the ball is the linearly interpolated alpha-quantile of the Euclidean distances
    from the reference point to the draws.

    Parameters
    ----------
    posterior_samples, true_values
        Finite arrays of shapes ``[N, S, D]`` and ``[N, D]``, for N rows, S >= 2 draws and D
        variables. For one row, ``[S, D]`` and ``[D]`` are also accepted.
    reference_values
        The centres of the balls: ``[N, D]``, or ``[1, D]`` or ``[D]`` to share one among all rows.
    alphas
        The quantile levels, 1-D from 0 to 1. By default, 101 evenly spaced levels.

    Returns
    -------
    dict
        Tensors ``alpha`` and ``coverage``; ``tarp_error``, their largest absolute difference;
        ``n_samples``, which is N; and ``n_posterior_samples``, which is S.

    Examples
    --------
    >>> tarp_coverage([[1.0], [3.0]], [2.0], [0.0], alphas=[0.25, 0.5])["coverage"]
    tensor([0., 1.])
    """
    arrays = read_operands(
        posterior_samples=posterior_samples,
        true_values=true_values,
        reference_values=reference_values,
    )
    draws, truths, centres = map(stop_gradient, arrays.values())
    is_valid = draws.ndim in (2, 3) and draws.shape[-2] > 1 and 0 not in draws.shape
    expected_shape = "shape (N, S, D) or (S, D), with S >= 2 draws"
    check_shape(draws, "posterior_samples", is_valid, expected_shape)
    draws = draws if draws.ndim == 3 else draws[None]
    row_count, draw_count, variable_count = draws.shape
    shapes = [(row_count, variable_count), (1, variable_count), (variable_count,)]
    is_valid = truths.shape in (shapes if row_count == 1 else shapes[:1])
    check_shape(truths, "true_values", is_valid, f"shape {shapes[0]}")
    expected_shape = f"shape {shapes[0]}, or {shapes[2]} for all rows"
    check_shape(centres, "reference_values", centres.shape in shapes, expected_shape)

    xp = get_namespace(draws)
    truths, centres = truths.reshape(shapes[0]), xp.broadcast_to(centres, shapes[0])
    draw_distances, truth_distances = compute_squared_distances(draws, truths, centres)
    if not (inputs.has_finite_sum(draw_distances) and inputs.has_finite_sum(truth_distances)):
        check_finite(arrays)
    draw_distances **= 0.5
    levels = Ensemble(draw_distances, axis=1).compute_inverse_quantile(truth_distances**0.5)
    masses = _read_masses(_DEFAULT_TARP_ALPHAS if alphas is None else alphas, "alphas", levels)
    coverage = _compute_coverage(levels, masses)
    return {
        "alpha": to_tensor(masses),
        "coverage": to_tensor(xp.astype(coverage, masses.dtype)),
        "tarp_error": float(abs(coverage - masses).max()),
        "n_samples": row_count,
        "n_posterior_samples": draw_count,
    }
