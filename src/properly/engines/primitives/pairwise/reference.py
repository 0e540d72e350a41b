"""The energy, Gaussian kernel and variogram scores in the array API, for any device.

The classes in `primitive.py` list the `operands`. Pairwise differences are computed in slices and
recomputed in the backward pass, so memory stays within a small multiple of the input's size.
"""

import math
import sys
from collections.abc import Callable, Sequence

from properly.arrays.libraries import (
    Array,
    Namespace,
    is_jax,
    is_tensor,
    should_unroll,
    stop_gradient,
    sum_last_axis,
)
from properly.arrays.shapes import estimate_size
from properly.arrays.torch_compat import is_functorch_active

_CHUNK_ELEMENTS = 1 << 22

type Slicer = Callable[[Array], Array]
"""A function that returns one slice of axis -2 of an array."""


def _compute_power(xp: Namespace, base: Array, exponent: float) -> Array:
    """Return `base ** exponent` for `base >= 0`, with a gradient of 0 where `base` is 0."""
    if exponent == 1:
        return base
    if not (is_tensor(base) or is_jax(base)):
        return base**exponent
    is_positive = base > 0
    base = xp.where(is_positive, base, 1.0)
    return xp.where(is_positive, xp.sqrt(base) if exponent == 0.5 else base**exponent, 0.0)


def _compute_one_minus_exp(xp: Namespace, values: Array) -> Array:
    """Return 1 - exp(-values). For JAX, use a Taylor series near 0: 30 times as fast as `expm1`."""
    if not is_jax(values):
        return -xp.expm1(-values)
    is_small = values < 1 / 16
    small, series = xp.where(is_small, values, 0.0), 1.0
    for order in range(8, 1, -1):
        series = 1 - small * (1 / order) * series
    return xp.where(is_small, small * series, 1 - xp.exp(-values))


def _compute_squared_norm(xp: Namespace, vectors: Array) -> Array:
    return sum_last_axis(xp, vectors * vectors, unrolled=should_unroll(vectors))[..., 0]


def _sum_last_axis(xp: Namespace, values: Array) -> Array:
    return sum_last_axis(xp, values, unrolled=False)[..., 0]


def _sum_over_slices(
    sum_slice: Callable[[Slicer], Array], points: Array, elements_per_point: int
) -> Array:
    """Sum `sum_slice` over slices of axis -2 of `points`, with Kahan summation except in JAX.

    Each point in a slice adds `elements_per_point` elements to the intermediate arrays.
    """
    point_count = points.shape[-2]
    slice_length = max(1, _CHUNK_ELEMENTS // max(estimate_size(elements_per_point), 1))
    if slice_length >= point_count:
        return sum_slice(lambda array: array)

    def sum_static_slice(start: int) -> Array:
        return sum_slice(lambda array: array[..., start : start + slice_length, :])

    if is_jax(points):
        jax, remainder_start = sys.modules["jax"], point_count // slice_length * slice_length

        def sum_dynamic_slice(start: Array) -> Array:
            return sum_slice(
                lambda a: jax.lax.dynamic_slice_in_dim(a, start, slice_length, a.ndim - 2)
            )

        starts = jax.numpy.arange(0, remainder_start, slice_length)
        partial_sums = jax.lax.map(jax.checkpoint(sum_dynamic_slice), starts)
        return partial_sums.sum(0) + sum_static_slice(remainder_start)
    compute_term = sum_static_slice
    if is_tensor(points) and not is_functorch_active():
        from torch.utils.checkpoint import checkpoint

        def compute_term(start: int) -> Array:
            return checkpoint(
                sum_static_slice, start, use_reentrant=False, preserve_rng_state=False
            )

    total = compensation = 0.0
    for start in range(0, point_count, slice_length):
        term = compute_term(start) + compensation
        total, previous = total + term, total
        compensation = stop_gradient(term - (total - previous))
    return total


def _replace_non_finite_values(
    xp: Namespace, operands: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """Return `members` and `observed` with non-finite values replaced, and a validity mask.

    A forecast is valid if its members and observation are finite, ignoring members of weight 0.
    """
    members, observed, weights = operands[:3]
    is_member_finite, is_observed_finite = xp.isfinite(members), xp.isfinite(observed)
    is_member_valid = xp.all(is_member_finite, axis=-1) | (weights == 0)
    is_valid = xp.all(is_member_valid, axis=-1) & xp.all(is_observed_finite, axis=-1)
    observed = xp.where(is_observed_finite, observed, 0.0)[..., None, :]
    return xp.where(is_member_finite, members, stop_gradient(observed)), observed, is_valid


def _compute_kernel_form(
    xp: Namespace,
    members: Array,
    errors: Array,
    weights: Sequence[Array],
    compute_distances: Callable[[Array], Array],
) -> Array:
    """Return Σ_i a_i d(x_i, y) - Σ_{i<j} b_i b_j d(x_i, x_j), where `weights` is (a, b).

    x is `members`, and `errors` is x - y. `compute_distances` evaluates d from differences of shape
    (..., point, other point, variable).
    """
    error_weights, pair_weights_sqrt = weights

    def sum_pair_terms(take_slice: Slicer) -> Array:
        distances = compute_distances(take_slice(members)[..., None, :] - members[..., None, :, :])
        row_sums = _sum_last_axis(xp, distances * pair_weights_sqrt[..., None, :])
        return _sum_last_axis(xp, row_sums * take_slice(pair_weights_sqrt[..., None])[..., 0])

    pair_sum = _sum_over_slices(sum_pair_terms, members, math.prod(members.shape))
    error_terms = compute_distances(errors[..., None, :])[..., 0] * error_weights
    return _sum_last_axis(xp, error_terms) - 0.5 * pair_sum


def compute_gaussian_score(xp: Namespace, operands: Sequence[Array], bandwidth: float) -> Array:
    """Return `_compute_kernel_form` with d(x, y) = 1 - exp(-‖x - y‖² / (2 bandwidth²))."""
    members, observed, is_valid = _replace_non_finite_values(xp, operands)

    def compute_distances(differences: Array) -> Array:
        scaled = differences * (math.sqrt(0.5) / bandwidth)
        return _compute_one_minus_exp(xp, _compute_squared_norm(xp, scaled))

    score = _compute_kernel_form(xp, members, members - observed, operands[2:], compute_distances)
    return xp.where(is_valid, score, math.nan)


def compute_energy_score(xp: Namespace, operands: Sequence[Array], beta: float) -> Array:
    """Return the energy score: `_compute_kernel_form` with d(x, y) = ‖x - y‖^beta."""
    members, observed, is_valid = _replace_non_finite_values(xp, operands)
    errors = members - observed
    # Dividing by the largest error keeps the squares from overflowing or underflowing.
    scale = xp.max(abs(stop_gradient(errors)), axis=(-2, -1), keepdims=True)
    scale = xp.where(scale >= xp.finfo(scale.dtype).smallest_normal, scale, 1.0)
    inverse_scale = 1 / scale[..., None]

    def compute_distances(differences: Array) -> Array:
        return _compute_power(xp, _compute_squared_norm(xp, differences * inverse_scale), beta / 2)

    scale_root = scale[..., 0, 0] ** (beta / 2)
    score = _compute_kernel_form(xp, members, errors, operands[2:], compute_distances)
    score = score * scale_root * scale_root  # `scale ** beta` alone could overflow.
    if beta <= 1:  # The score cannot be negative, except through rounding.
        score = score - stop_gradient(xp.where(score < 0, score, 0.0))
    return xp.where(is_valid, score, math.nan)


def compute_variogram_score(xp: Namespace, operands: Sequence[Array], p: float) -> Array:
    """Return Σ_ij pair_weights_ij (E|X_i - X_j|^p - |y_i - y_j|^p)², over the variables i, j."""
    members, observed, is_valid = _replace_non_finite_values(xp, operands)
    normalised_weights, pair_weights = operands[2:]
    points, observed_points = members.mT, observed.mT

    def compute_terms(take_slice: Slicer, values: Array) -> Array:
        differences = take_slice(values)[..., None, :] - values[..., None, :, :]
        return differences * differences if p == 2 else _compute_power(xp, abs(differences), p)

    def sum_slice(take_slice: Slicer) -> Array:
        weights = normalised_weights[..., None, None, :]
        expected = _sum_last_axis(xp, compute_terms(take_slice, points) * weights)
        residuals = expected - compute_terms(take_slice, observed_points)[..., 0]
        squares = residuals * residuals
        if pair_weights is not None:
            squares = squares * take_slice(pair_weights)
        return _sum_last_axis(xp, _sum_last_axis(xp, squares))

    score = _sum_over_slices(sum_slice, points, math.prod(members.shape))
    return xp.where(is_valid, score, math.nan)
