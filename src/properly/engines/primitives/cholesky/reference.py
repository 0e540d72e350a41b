"""The Mahalanobis distance and log determinant, from each array library's linear algebra."""

import math
from functools import partial

import numpy as np

from properly.arrays import libraries
from properly.arrays.libraries import Array, Namespace, get_device, is_tensor, stop_gradient
from properly.arrays.shapes import estimate_size

SYMMETRY_TOLERANCE = 1e-4
"""The largest relative asymmetry |Σᵢⱼ - Σⱼᵢ| / √(Σᵢᵢ Σⱼⱼ) allowed in a covariance matrix Σ."""


def get_min_relative_pivot(variable_count: int, bits: int) -> float:
    """Return the threshold for treating a covariance Σ = L Lᵀ as numerically singular.

    Σ is singular if any Lᵢᵢ² / Σᵢᵢ is at most this value. `bits` is the float width, 32 or 64.
    """
    return 2.0 * variable_count * (2.0**-23 if bits == 32 else 2.0**-52)


def _compute_cholesky_or_nan(xp: Namespace, matrices: Array) -> Array:
    """Return the Cholesky factors, with NaN for matrices that are not positive definite."""
    if is_tensor(matrices):
        factors, error_codes = xp.linalg.cholesky_ex(matrices)
        return xp.where(error_codes[..., None, None] == 0, factors, math.nan)
    try:
        return xp.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:  # NumPy does not report which matrix failed, so retry each.
        if matrices.ndim == 2:
            return xp.full_like(matrices, math.nan)
        return xp.stack([_compute_cholesky_or_nan(xp, part) for part in xp.unstack(matrices)])


def _replace_invalid_matrices(xp: Namespace, matrices: Array, is_valid: Array) -> Array:
    if libraries.is_on_host(is_valid) and xp.all(is_valid):
        return matrices
    identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=get_device(matrices))
    return xp.where(is_valid[..., None, None], matrices, identity)


def is_symmetric(xp: Namespace, matrices: Array) -> Array:
    """Return a mask of the matrices that are finite, and symmetric within `SYMMETRY_TOLERANCE`."""
    deviations = xp.sqrt(abs(xp.linalg.diagonal(matrices)))
    tolerance = (SYMMETRY_TOLERANCE * deviations)[..., None] * deviations[..., None, :]
    return xp.all(abs(matrices - matrices.mT) <= tolerance, axis=(-2, -1))


def compute_factors(xp: Namespace, matrices: Array, *, is_factor: bool) -> tuple[Array, Array]:
    """Return the Cholesky factors (the identity for invalid `matrices`) and a validity mask."""
    detached = stop_gradient(matrices)
    if is_factor:
        is_valid = xp.all(xp.isfinite(detached) & (detached == xp.tril(detached)), axis=(-2, -1))
        is_valid = is_valid & xp.all(xp.linalg.diagonal(detached) > 0, axis=-1)
        return xp.tril(_replace_invalid_matrices(xp, matrices, is_valid)), is_valid
    is_valid = is_symmetric(xp, detached)
    matrices = _replace_invalid_matrices(xp, matrices, is_valid)
    factors = _compute_cholesky_or_nan(xp, matrices)
    threshold = get_min_relative_pivot(detached.shape[-1], xp.finfo(detached.dtype).bits)
    pivots = xp.linalg.diagonal(stop_gradient(factors)) ** 2
    is_valid = is_valid & xp.all(pivots > threshold * xp.linalg.diagonal(detached), axis=-1)
    valid_matrices = _replace_invalid_matrices(xp, matrices, is_valid)
    return factors if valid_matrices is matrices else _compute_cholesky_or_nan(
        xp, valid_matrices
    ), is_valid


def _solve_triangular(xp: Namespace, lower: Array, errors: Array) -> Array:
    """Solve `lower @ z = e` for each vector e along the last axis of `errors`."""
    size = errors.shape[-1]
    if lower.ndim == 2 and estimate_size(math.prod(errors.shape[:-1])) > size:
        identity = xp.eye(size, dtype=errors.dtype, device=get_device(errors))
        return errors @ _solve_triangular(xp, lower, identity)
    if is_tensor(lower):
        return xp.linalg.solve_triangular(lower, errors[..., None], upper=False)[..., 0]
    if libraries.is_jax(lower):
        from jax.scipy.linalg import solve_triangular

        solve = partial(solve_triangular, lower=True)
        return xp.vectorize(solve, signature="(n,n),(n)->(n)")(lower, errors)
    solution = errors + xp.zeros_like(lower[..., 0])
    for row in range(size):
        partial_sum = xp.vecdot(lower[..., row, :row], solution[..., :row])
        solution[..., row] = (solution[..., row] - partial_sum) / lower[..., row, row]
    return solution


def compute_quadratic_form(
    xp: Namespace, observed: Array, loc: Array, matrix: Array, *, is_factor: bool
) -> tuple[Array, Array]:
    """Return the squared Mahalanobis distance and the log determinant of the covariance."""
    lower, is_valid = compute_factors(xp, matrix, is_factor=is_factor)
    is_valid = is_valid & xp.all(xp.isfinite(loc), axis=-1) & ~xp.any(xp.isnan(observed), axis=-1)
    errors = observed - loc
    is_finite = xp.isfinite(errors)
    whitened = _solve_triangular(xp, lower, xp.where(is_finite, errors, 0.0))
    distance = xp.sum(whitened * whitened, axis=-1)
    has_gradient = is_valid & xp.all(is_finite, axis=-1) & (distance < math.inf)
    log_determinant = 2 * xp.sum(xp.log(xp.linalg.diagonal(lower)), axis=-1)
    distance = xp.where(is_valid, xp.where(has_gradient, distance, math.inf), math.nan)
    return distance, xp.where(has_gradient, log_determinant, 0.0)
