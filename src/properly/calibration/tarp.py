"""TARP (tests of accuracy with random points): multivariate calibration from samples."""

import math
from typing import Any, NamedTuple

import numpy as np

from properly.arrays.host import from_host, to_host
from properly.arrays.libraries import Array, get_namespace, is_on_host, stop_gradient
from properly.arrays.operands import as_operand, get_operand_shape, promote_operands
from properly.arrays.random import Rng, as_generator, draw_uniform
from properly.arrays.shapes import can_broadcast_to
from properly.arrays.validation import NanPolicy
from properly.calibration.ranks import compute_expected_counts
from properly.engines.ir import Operations, Value
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.ensemble import Ensemble, to_vector_operands
from properly.forecasts.formulas.ensemble_ranks import randomise_rank
from properly.forecasts.labelled import Dims, check_has_cases, is_labelled
from properly.scores.decorator import check_complete_input, score_function

_STEP_COUNT, _TARGET_ROW_LENGTH = 100, 1024
_SAFE_SQUARED_DISTANCES = 1e-20, 1e20  # Far from float32's underflow and overflow limits.


class Tarp(NamedTuple):
    """The result of `tarp`, a calibration test that ranks distances from reference points."""

    credibility: Array
    """Each ensemble's fraction of members closer than the outcome to the reference point."""
    pit: Array
    """The outcome's rank by distance, randomised within [0, 1]. It is uniform if calibrated."""
    levels: Array
    """The credibility levels 0, 0.01, ..., 1."""
    coverage: Array
    """For each of `levels`, the expected fraction of cases whose `pit` is at most that level."""

    @property
    def error(self) -> Any:
        """The maximum of ``abs(coverage - levels)``: a float, or a Dataset for Dataset input."""
        error = abs(self.coverage - self.levels).max()
        return error if hasattr(error, "data_vars") else float(error)


def _sum_squared_differences(
    ops: Operations, points: Value, origin: Value, scale: Value = None
) -> Value:
    difference = points - origin if scale is None else (points - origin) * scale
    total = ops.sum(difference * difference)
    return ops.where(ops.all(~ops.isnan(difference)) & ops.isnan(total), math.inf, total)


def _evaluate_squared_distances(points: Array, origin: Array, scale: Array = None) -> Array:
    """Return the squared distances of `points` (..., n, d) from `origin` (..., d), as (..., n)."""
    operands = {"points": stop_gradient(points), "origin": stop_gradient(origin)[..., None, :]}
    operands |= {} if scale is None else {"scale": scale}
    promoted = promote_operands(operands, ("scale",), ("points", "origin"))
    return evaluate_formula(_sum_squared_differences, promoted, tuple(operands))


def compute_squared_distances(
    members: Array, outcomes: Array, origin: Array, scale: Array = None
) -> tuple[Array, Array]:
    """Return the squared Euclidean distances of `members` and of `outcomes` from `origin`.

    `members` has shape (..., members, variables), and the others (..., variables). Differences are
    multiplied by `scale`. It defaults to 1, or to a power of two if every outcome's squared
    distance is outside `_SAFE_SQUARED_DISTANCES`.
    """
    outcomes = outcomes[..., None, :]
    observed_distances = _evaluate_squared_distances(outcomes, origin, scale)
    low, high = _SAFE_SQUARED_DISTANCES
    if scale is None and not ((observed_distances > low) & (observed_distances < high)).any():
        # Distances that all overflow or underflow are tied, so any forecast would seem calibrated.
        extremes = np.abs([_find_finite_range(members), _find_finite_range(outcomes)], dtype=float)
        exponent = math.frexp(extremes.max(initial=0, where=np.isfinite(extremes)))[1]
        limit = np.finfo(f"f{min(observed_distances.itemsize, 8)}").maxexp - 2
        scale = np.full(members.shape[-1], 2.0 ** min(max(-exponent, -limit), limit))
        observed_distances = _evaluate_squared_distances(outcomes, origin, scale)
    return _evaluate_squared_distances(members, origin, scale), observed_distances[..., 0]


def _find_finite_range(array: Array) -> tuple[Array, Array]:
    """Return NumPy arrays of the finite minimum and maximum over all but the last axis."""
    if not is_on_host(array):
        xp, axes = get_namespace(array), tuple(range(array.ndim - 1))
        low = xp.min(xp.where(xp.isfinite(array), array, math.inf), axis=axes)
        high = xp.max(xp.where(xp.isfinite(array), array, -math.inf), axis=axes)
        return to_host(low), to_host(high)
    values = to_host(array)
    order = sorted(range(values.ndim - 1), key=lambda axis: -abs(values.strides[axis]))
    values = values.transpose(*order, -1)
    low, high = _reduce_leading_axes(np.fmin, values), _reduce_leading_axes(np.fmax, values)
    if np.isinf(low).any() or np.isinf(high).any():
        return _find_finite_range(np.where(np.isinf(values), np.nan, values))
    return low, high


def _reduce_leading_axes(ufunc: np.ufunc, values: Array) -> Array:
    """Reduce all axes of `values` but the last with `ufunc`.

    NumPy reduces short rows slowly, so they are grouped into about `_TARGET_ROW_LENGTH` elements.
    """
    while values.ndim > 1:
        group_size = _TARGET_ROW_LENGTH // values[0].size
        if 1 < group_size <= len(values) // 4:
            stop = len(values) // group_size * group_size
            partial_result = ufunc.reduce(values[:stop].reshape(-1, group_size, *values.shape[1:]))
            values = np.concatenate([partial_result, values[stop:]])
        values = ufunc.reduce(values)
    return values


def _compute_bounding_box(members: Array, observed: Array) -> tuple[Array, Array]:
    """Return the lower corner and side lengths of the bounding box of members and observations.

    A box around the observations alone would treat them differently from members, biasing ranks.
    """
    low, high = _find_finite_range(members)
    other_low, other_high = _find_finite_range(observed)
    low, high = np.fmin(low, other_low).astype(float), np.fmax(high, other_high).astype(float)
    return low, np.where(high > low, high - low, 1.0)


@score_function(forecast_type=Ensemble, reduces_cases=True, lower_is_better=False)
def tarp(
    forecast: Ensemble,
    observed: Array,
    *,
    references: Array | None = None,
    normalise: bool | None = None,
    variable_dims: Dims = None,
    rng: Rng = None,
    nan_policy: NanPolicy = None,
) -> Tarp:
    """Test a multivariate ensemble by ranking each outcome's distance from a reference point.

    For a calibrated forecast `coverage` equals `levels`, for any number of members and with ties.

    Parameters
    ----------
    forecast, observed, variable_dims
        As for `energy_score`.
    references
        One reference point per case, or one for all cases. The points must not depend on the
        outcome. If they depend on the model's inputs, the test can detect a forecast that ignores
        those inputs. By default they are drawn from the bounding box of all members and outcomes.
    normalise
        Whether to divide each variable by its side length in the bounding box. The default is True
        if `references` is None, and False otherwise.
    rng
        As for `pit`.
    nan_policy
        As for `rank_histogram`. A member or outcome is missing if any of its variables is NaN.

    References
    ----------
    Lemos, Coogan, Hezaveh and Perreault-Levasseur (2023), https://arxiv.org/abs/2302.03026.

    Examples
    --------
    >>> draws = pr.Ensemble([[100.0], [104.0], [106.0], [120.0]], axis=0)
    >>> pr.tarp(draws, [[103.0], [113.0]], references=[105.0]).credibility
    array([0.5 , 0.75])
    """
    levels = np.linspace(0, 1, _STEP_COUNT + 1)
    if is_labelled(forecast) or is_labelled(observed):
        from properly.labelled.apply import apply_tarp  # Imports xarray.

        options = {"references": references, "normalise": normalise, "variable_dims": variable_dims}
        return apply_tarp(  # type: ignore[no-any-return]
            tarp, Tarp, levels, forecast, observed, **options, rng=rng, nan_policy=nan_policy
        )
    omit = nan_policy == "omit"
    promoted, case_shape = to_vector_operands(forecast, observed)
    members = stop_gradient(promoted.arrays["members"])
    outcomes = stop_gradient(promoted.arrays["observed"])
    full_shape, generator = (*case_shape, members.shape[-1]), as_generator(rng)
    check_has_cases(members, "members")
    check_has_cases(outcomes, "observed")
    normalise = references is None if normalise is None else normalise
    if normalise or references is None:
        low, side_lengths = _compute_bounding_box(members, outcomes)
    if references is None:
        origin = to_host(draw_uniform(generator, full_shape)).astype(float)
        origin *= side_lengths
        origin += low
        dtype = f"f{min(promoted.compute_bits, 64) // 8}"
        origin = from_host(origin.astype(dtype, copy=False), members)
    else:
        origin = as_operand(references, "references", members)[0]
        shape = get_operand_shape(origin)
        if shape[-1:] != full_shape[-1:] or not can_broadcast_to(shape, full_shape):
            raise ValueError(
                f"references has shape {shape}; pass one point for each case, in shape "
                f"{full_shape}, or one for all, in shape {full_shape[-1:]}"
            )
    scale = 1 / side_lengths if normalise else None
    distances, observed_distances = compute_squared_distances(members, outcomes, origin, scale)
    weights = promoted.arrays.get("weights")
    if weights is not None and weights.ndim > 1:
        weights = get_namespace(weights).broadcast_to(weights, distances.shape)
    ranked = Ensemble(distances, axis=-1, weights=weights)
    rank_counts = ranked.count_ranks(observed_distances, omit)
    if nan_policy == "raise":
        check_complete_input(rank_counts.total, forecast, observed)
    covered = np.append(0, np.cumsum(compute_expected_counts(rank_counts, _STEP_COUNT, omit=omit)))
    with np.errstate(invalid="ignore"):
        coverage = from_host(covered / covered[-1], rank_counts.total)
    uniform = ranked.draw_uniform(observed_distances, generator)
    operands = promote_operands(rank_counts._asdict() | {"uniform": uniform}, ("uniform",))
    pit = evaluate_formula(randomise_rank, operands)
    return Tarp(rank_counts.below / rank_counts.total, pit, from_host(levels, coverage), coverage)
