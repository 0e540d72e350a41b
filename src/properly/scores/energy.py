"""The energy score: exact, or with E||X - X'|| estimated from random pairs of members X, X'."""

import math
import operator
import sys
from functools import partial
from typing import NamedTuple

import numpy as np

from properly.arrays.libraries import Array, get_device, is_jax, stop_gradient
from properly.arrays.operands import PromotedOperands
from properly.arrays.random import Rng, as_numpy_generator, check_rng_for_loss
from properly.arrays.shapes import estimate_size
from properly.arrays.validation import NanPolicy, as_number
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.engines.primitives.pairwise.primitive import Energy
from properly.forecasts.ensemble import Ensemble, to_vector_operands
from properly.forecasts.labelled import Dims
from properly.scores import vectors
from properly.scores.crps import score_crps_operands
from properly.scores.decorator import score_function
from properly.scores.estimators import resolve_fair_fraction
from properly.scores.weighting import WEIGHTING_ARRAYS, OutcomeFunction, Weighting, WeightingMethod

_MAX_PAIRS = 1 << 27
_CHUNK_ELEMENTS = 1 << 22


class Sampled(NamedTuple):
    """The result of `sampled_energy_score`."""

    score: Array
    standard_error: Array
    """The standard error of `score` as an estimate of the score over all pairs of members."""


@score_function(
    forecast_type=Ensemble,
    unit_exponent=lambda options: options.get("beta", 1),
    array_options=WEIGHTING_ARRAYS,
)
def energy_score(
    forecast: Ensemble,
    observed: Array,
    *,
    beta: float = 1.0,
    fair: bool | float | None = None,
    lower: Array | None = None,
    upper: Array | None = None,
    chain: OutcomeFunction | None = None,
    weight: OutcomeFunction | None = None,
    weighting: WeightingMethod = "threshold",
    centre: Array | None = None,
    pairs: int | None = None,
    rng: Rng = None,
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the energy score of each case: the CRPS for vectors. Lower is better.

    For members :math:`x_1, \dots, x_m` and Euclidean distances, the fair score is

    .. math::
        \frac{1}{m} \sum_i \|x_i - y\|^\beta
        - \frac{1}{2m(m - 1)} \sum_{i \ne j} \|x_i - x_j\|^\beta.

    With ``fair=False`` the second divisor is :math:`2m^2`. The fair score can be negative when
    `beta` is above 1. Scale the variables to comparable units before scoring.

    Parameters
    ----------
    forecast
        An `Ensemble` of at most 1,000,000 members. Once its member axis is removed, the last axis
        holds the variables. Any weights must be the same for all variables of a member.
    observed
        One vector for each case, along the last axis.
    beta
        The exponent of the distances, in (0, 2]. At 2, only the mean of the members matters.
    fair
        As for `crps`.
    lower, upper, chain, weight, weighting, centre
        As for `crps`. Bounds may differ by variable, and a vector is in the region if all its
        variables are within their bounds. Given vectors along the last axis, `chain` must return
        one vector per input vector, and `weight` one number per input vector.
    pairs, rng
        Estimate the second sum from `pairs` random pairs of members: see `sampled_energy_score`.
    variable_dims
        For xarray objects, the dimensions that hold the variables.
    nan_policy
        As for `crps`. A member or an observation is missing if any of its variables is NaN.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.

    Examples
    --------
    >>> forecast = pr.Ensemble([[0.0, 0.0], [3.0, 4.0]], axis=0)
    >>> print(pr.energy_score(forecast, [0.0, 0.0], fair=False).round(6))
    1.25
    """
    options = Weighting(lower, upper, chain, weight, weighting, centre, multivariate=True)
    if pairs is not None:
        if options.is_active():
            raise TypeError("pairs cannot be combined with a weighted score; leave it out")
        return sampled_energy_score(
            forecast, observed, pairs=pairs, beta=beta, fair=fair, rng=rng, nan_policy=nan_policy
        ).score
    base_score = partial(_score_operands, as_beta(beta))
    return options.compute_score(base_score, forecast, observed, fair, nan_policy == "omit")


@score_function(forecast_type=Ensemble, unit_exponent=lambda options: options.get("beta", 1))
def sampled_energy_score(
    forecast: Ensemble,
    observed: Array,
    *,
    pairs: int,
    beta: float = 1.0,
    fair: bool | float | None = None,
    rng: Rng = None,
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
) -> Sampled:
    """Return an unbiased, differentiable estimate of the `energy_score`, and its standard error.

    Distances to the observation are all computed, but distances between members are averaged over
    random pairs, so the time is O(members + `pairs`). The estimate can be negative.

    Parameters
    ----------
    pairs
        The number of pairs, shared by all cases. 10,000 give a relative error of about 0.3%.
    rng
        As for `pit`. Required if the members carry gradients or are traced, as under ``jax.jit``.
    forecast, observed, beta, fair, variable_dims, nan_policy
        As for `energy_score`, with any number of members.

    Examples
    --------
    >>> draws = pr.Ensemble(np.random.default_rng(0).normal(size=(5000, 3)), axis=0)
    >>> score, error = pr.sampled_energy_score(draws, np.ones(3), pairs=10_000, rng=0)
    >>> bool(abs(score - pr.energy_score(draws, np.ones(3))) < 3 * error < 0.02)
    True
    """
    beta = as_beta(beta)
    fair = resolve_fair_fraction(fair, weighted=forecast.weights is not None)
    promoted, _ = to_vector_operands(forecast, observed)
    pair_indices = _draw_pairs(pairs, promoted.arrays["members"], rng)
    standard_errors = []

    def compute_score(weights: Array | None) -> Array:
        score, error = _estimate_energy_score(promoted, weights, fair, beta, pair_indices)
        standard_errors.append(stop_gradient(error))
        return score

    score = vectors.score_with_missing(promoted, nan_policy == "omit", compute_score)
    error = promoted.xp.where(promoted.xp.isfinite(score), standard_errors[-1], math.nan)
    return Sampled(score, error[()] if isinstance(score, np.generic) else error)


def as_beta(beta: float) -> float:
    """Validate the exponent of the energy score, and return it as a Python float."""
    return as_number(beta, "beta", lambda value: 0 < value <= 2, "over 0 and at most 2")


def _score_operands(beta: float, promoted: PromotedOperands, fair: float, omit: bool) -> Array:
    member_count, variable_count = promoted.arrays["members"].shape[-2:]
    if variable_count == 1 and beta == 1:
        return score_crps_operands(promoted, fair, omit)
    vectors.check_point_count(member_count, "members", "energy score")
    primitive = Energy(beta, promoted.result_bits == 32)
    compute_score = partial(vectors.run_pairwise, primitive, promoted, fair)
    return vectors.score_with_missing(promoted, omit, compute_score)


def _draw_pairs(pairs: int, members: Array, rng: Rng) -> list[Array]:
    """Return two index arrays of length `pairs`, which select random pairs of distinct members."""
    is_integer = hasattr(pairs, "__index__") and not isinstance(pairs, bool)
    if not is_integer or not 2 <= pairs <= _MAX_PAIRS:
        raise ValueError(f"pairs must be a whole number from 2 to {_MAX_PAIRS:,}; got {pairs!r}")
    check_rng_for_loss(rng, "pairs", members)
    member_count, pair_count = members.shape[-2], operator.index(pairs)
    # Under `jax.jit`, the JAX key `rng` is traced, so it cannot seed a NumPy generator.
    if is_jax(rng) and is_jax(members):
        random = sys.modules["jax"].random
        first_key, offset_key = random.split(rng)
        first = random.randint(first_key, (pair_count,), 0, member_count)
        offset = random.randint(offset_key, (pair_count,), 1, max(member_count, 2))
    else:
        generator = as_numpy_generator(rng)
        first = generator.integers(0, member_count, pair_count)
        offset = generator.integers(1, max(member_count, 2), pair_count)
    return [first, (first + offset) % member_count]


@np.errstate(invalid="ignore", over="ignore")
def _estimate_energy_score(
    promoted: PromotedOperands, weights: Array | None, fair: float, beta: float, pairs: list[Array]
) -> tuple[Array, Array]:
    """Return the energy score estimated from random pairs of members, and its standard error.

    `pairs` holds two arrays of member indices. The member `weights` sum to 1, or are None if equal.
    """
    error_weights, pair_weights_sqrt = vectors.compute_pair_weights(promoted, weights, fair)
    xp, members, pair_count = promoted.xp, promoted.arrays["members"], len(pairs[0])
    member_count = members.shape[-2]
    exponent = xp.asarray(beta / 2, dtype=error_weights.dtype, device=get_device(error_weights))

    def compute_distances(first: Array, second: Array, factor: Array) -> Array:
        arrays = {"first": first, "second": second, "factor": factor, "exponent": exponent}
        operands = promoted.with_arrays(arrays)
        return evaluate_formula(_compute_weighted_distance, operands, ("first", "second"))

    element_count = max(estimate_size(math.prod(members.shape)), 1)
    chunk_size, chunks = max(1, _CHUNK_ELEMENTS * member_count // element_count), []
    for start in range(0, pair_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        indices = [xp.asarray(index[chunk], device=get_device(members)) for index in pairs]
        first, second = (xp.take(members, index, axis=-2) for index in indices)
        first_weight, second_weight = (xp.take(pair_weights_sqrt, i, axis=-1) for i in indices)
        chunks.append(compute_distances(first, second, first_weight * second_weight))
    spread = xp.concat(chunks, axis=-1) * (member_count * (member_count - 1) / 2)
    errors = compute_distances(members, promoted.arrays["observed"][..., None, :], error_weights)
    standard_error = xp.std(spread, axis=-1, correction=1) / math.sqrt(pair_count)
    return xp.sum(errors, axis=-1) - xp.mean(spread, axis=-1), standard_error


def _compute_weighted_distance(
    ops: Operations, first: Value, second: Value, factor: Value, exponent: Value
) -> Value:
    """Return factor * ||first - second|| ** (2 * exponent), or 0 wherever `factor` is 0."""
    difference = first - second
    difference = ops.mask_gradient(abs(difference) < math.inf, difference)
    difference = ops.where(factor > 0, difference, 0.0)
    squared = ops.sum(difference * difference)
    is_smooth = (squared > 0) & (squared < math.inf)
    power = ops.exp(exponent * ops.log(ops.where(is_smooth, squared, 1.0)))
    return factor * ops.where(is_smooth, power, ops.mask_gradient(is_smooth, squared))
