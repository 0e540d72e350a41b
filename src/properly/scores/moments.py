"""Scores of a forecast's moments: the Dawid-Sebastiani and error-spread scores."""

import contextlib
import math
from functools import partial

import numpy as np

from properly.arrays.libraries import Array, Namespace, is_on_host, stop_gradient, take_along_axis
from properly.arrays.operands import PromotedOperands, create_full_array, get_float_dtype
from properly.arrays.validation import NanPolicy, as_number
from properly.engines import dispatch
from properly.engines.cpu.scheduler import Arrays, ChunkWorker, run_in_chunks
from properly.engines.ir import Operations, Value
from properly.engines.primitives.cholesky.primitive import QuadraticForm
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.base import Forecast
from properly.forecasts.ensemble import Ensemble, to_vector_operands
from properly.forecasts.formulas.moments import compute_dawid_sebastiani, compute_error_spread
from properly.forecasts.labelled import Dims
from properly.scores import vectors
from properly.scores.decorator import score_function

# For vectors with more variables than this, one matmul per covariance matrix is faster than one
# compiled loop that accumulates all its entries.
_MAX_FUSED_VARIABLES = 5


@score_function(joint=True)
def dawid_sebastiani(
    forecast: Forecast,
    observed: Array,
    *,
    ddof: float = 1,
    multivariate: bool = False,
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the Dawid-Sebastiani score of each case. Lower is better.

    The score is :math:`(y - \mu)^2 / \sigma^2 + \ln \sigma^2`, and for vectors
    :math:`(y - \mu)^T \Sigma^{-1} (y - \mu) + \ln \det \Sigma`. Zero variance scores minus infinity
    if :math:`y = \mu`, and infinity otherwise. A singular covariance scores infinity.

    Parameters
    ----------
    forecast
        An `Ensemble`, `Binned` or `Gridded`, a distribution, or a `MultivariateNormal`.
    ddof
        The variance of m members has the divisor m - `ddof`. 1 is unbiased, and 0 gives the
        members' own variance. Member weights count as in `numpy.cov`'s ``aweights``.
    multivariate
        If True, score an ensemble of vectors, laid out as in `energy_score`. Implied by
        `variable_dims`. There must be more members than variables.
    observed, variable_dims, nan_policy
        As for `crps` and `energy_score`.

    References
    ----------
    Dawid and Sebastiani (1999), https://doi.org/10.1214/aos/1018031101.

    Examples
    --------
    >>> pr.dawid_sebastiani(pr.Ensemble([-1, 0, 1]), [0, 2])
    array([0., 4.])
    """
    omit = nan_policy == "omit"
    ddof = _as_ddof(ddof)
    if isinstance(forecast, Ensemble):
        if multivariate:
            promoted, _ = to_vector_operands(forecast, observed)
            compute_score = partial(_score_vectors, promoted, ddof)
            return vectors.score_with_missing(promoted, omit, compute_score)
        return forecast.evaluate_member_formula(compute_dawid_sebastiani, observed, omit, ddof=ddof)
    if multivariate and not forecast.is_multivariate:
        raise TypeError(
            f"a {type(forecast).__name__} forecast has no covariance; leave out multivariate, or "
            "use a pr.Ensemble or pr.MultivariateNormal"
        )
    return forecast.compute_dawid_sebastiani(observed)


@score_function(forecast_type=Ensemble, unit_exponent=4)
def error_spread_score(
    forecast: Ensemble, observed: Array, *, ddof: float = 1, nan_policy: NanPolicy = None
) -> Array:
    r"""Return the error-spread score of each case. Lower is better.

    The score is :math:`(s^2 - e^2 - e s g)^2`, where :math:`s` is the members' standard deviation,
    :math:`g` is their skewness, and :math:`e` is their mean minus the observation.

    Parameters
    ----------
    forecast
        An `Ensemble`.
    ddof
        1 uses unbiased estimates of the second and third moments, and 0 the empirical moments.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Christensen, Moroz and Palmer (2015), https://doi.org/10.1002/qj.2375.

    Examples
    --------
    >>> pr.error_spread_score(pr.Ensemble([-1, 0, 1]), [1, 2])
    array([0., 9.])
    """
    omit = nan_policy == "omit"
    ddof = _as_ddof(ddof)
    return forecast.evaluate_member_formula(compute_error_spread, observed, omit, ddof=ddof)


def _as_ddof(ddof: float) -> float:
    return as_number(ddof, "ddof", lambda value: 0 <= value <= 1, "a number from 0 to 1")


def _score_vectors(promoted: PromotedOperands, ddof: float, weights: Array | None) -> Array:
    """Return the multivariate Dawid-Sebastiani score of the ensemble in `promoted`.

    The member `weights` sum to 1, or are None if equal.
    """
    xp, members = promoted.xp, vectors.to_compute_dtype(promoted, promoted.arrays["members"])
    member_count, variable_count = members.shape[-2:]
    if member_count <= variable_count:
        raise ValueError(
            f"the covariance of {variable_count:,} variables needs more members than that, but "
            f"there are {member_count:,}; check the axis, or use pr.energy_score"
        )
    is_unweighted = weights is None
    if weights is None:
        weights = create_full_array(promoted, (member_count,), 1 / member_count)
    with np.errstate(all="ignore") if xp is np else contextlib.nullcontext():
        if variable_count <= _MAX_FUSED_VARIABLES and is_on_host(members):
            origin, mean, products = _compute_moments_fused(promoted, members, weights)
        else:
            compute_moments = _compute_moments_chunked if xp is np else _compute_moments_by_matmul
            origin, mean, products = compute_moments(xp, members, weights, is_unweighted)
        divisor = 1 - ddof * xp.vecdot(weights, weights)
        covariance = products / xp.where(divisor > 0, divisor, 1.0)[..., None, None]
        observed = vectors.to_compute_dtype(promoted, promoted.arrays["observed"])
        # `origin` is one member's vector, and `mean` is relative to it, which avoids cancellation.
        error = (observed - origin) - mean  # `origin` is NaN if any member is not finite.
    operands = [error, create_full_array(promoted, (variable_count,), 0.0), covariance]
    distance, log_determinant = dispatch.run_primitive(QuadraticForm(False), xp, operands)
    return xp.astype(distance + log_determinant, get_float_dtype(xp, promoted.result_bits))


def _compute_moments_fused(
    promoted: PromotedOperands, members: Array, weights: Array
) -> tuple[Array, Array, Array]:
    xp, d = promoted.xp, members.shape[-1]
    arrays = {f"column_{n}": column for n, column in enumerate(xp.unstack(members, axis=-1))}
    operands = vectors.as_intermediate(promoted, weights=weights, **arrays)
    moments = evaluate_formula(_compute_column_moments, operands, ("weights", *arrays))
    # Stacking on axis 0 keeps each moment contiguous in memory, so later operations vectorise.
    moments = xp.moveaxis(xp.stack(moments), 0, -1)
    products = xp.reshape(moments[..., 2 * d :], (*moments.shape[:-1], d, d))
    return moments[..., :d], moments[..., d : 2 * d], products


def _compute_column_moments(ops: Operations, weights: Value, **columns: Value) -> tuple[Value, ...]:
    """Return D origins, D values of mean - origin, and D * D central second moments.

    `columns` holds the members' values of each of D variables. A variable's origin is its value in
    a member of maximum weight, and is subtracted first to avoid cancellation.
    """
    origins, means, deviations = [], [], []
    for column in columns.values():
        is_finite = abs(column) < math.inf
        origin = ops.max(ops.where(weights == ops.max(weights), column, -math.inf))
        origin = ops.stop_gradient(origin)
        offsets = ops.where(is_finite & (abs(origin) < math.inf), column - origin, 0.0)
        origins.append(ops.where(ops.all(is_finite | (weights == 0)), origin, math.nan))
        means.append(ops.sum(weights * offsets))
        deviations.append(offsets - means[-1])
    pairs = [sorted((a, b)) for a in range(len(deviations)) for b in range(len(deviations))]
    return *origins, *means, *(ops.sum(weights * deviations[a] * deviations[b]) for a, b in pairs)


def _compute_moments_chunked(
    xp: Namespace, members: Array, weights: Array, is_unweighted: bool
) -> tuple[Array, Array, Array]:
    """Run `_compute_moments_by_matmul` in parallel, on chunks whose temporaries fit in cache."""
    case_shape, d = members.shape[:-2], members.shape[-1]
    row_counts = {"origin": 1, "mean": 1, "products": d}
    moments = {key: np.empty((*case_shape, n, d), members.dtype) for key, n in row_counts.items()}

    def process_chunk(chunk: Arrays) -> None:
        chunk_weights = chunk["weights"][..., 0]
        parts = _compute_moments_by_matmul(xp, chunk["members"], chunk_weights, is_unweighted)
        chunk["origin"][:, 0], chunk["mean"][:, 0], chunk["products"][...] = parts

    arrays = {"members": members, "weights": weights[..., None], **moments}
    worker = ChunkWorker(process_chunk, core_ndim=2, copy_count=2)
    run_in_chunks(arrays, moments, case_shape, members.dtype, worker)
    return moments["origin"][..., 0, :], moments["mean"][..., 0, :], moments["products"]


def _compute_moments_by_matmul(
    xp: Namespace, members: Array, weights: Array, is_unweighted: bool
) -> tuple[Array, Array, Array]:
    """Return `origin` (the member of maximum weight), mean - origin, and the biased covariance."""
    is_valid = None
    if not vectors.is_finite_on_host(members):
        is_finite = xp.isfinite(members)
        is_valid = xp.all(xp.all(is_finite, axis=-1) | (weights == 0), axis=-1)
        members = xp.where(is_finite, members, 0.0)
    index = xp.broadcast_to(xp.argmax(weights, axis=-1), members.shape[:-2])
    origin = take_along_axis(xp, stop_gradient(members), index[..., None, None], axis=-2)
    deviations = members - origin
    mean = weights[..., None, :] @ deviations
    deviations = np.subtract(deviations, mean, out=deviations) if xp is np else deviations - mean
    if is_unweighted:
        products = deviations.mT @ deviations / deviations.shape[-2]
    else:
        products = (deviations * weights[..., None]).mT @ deviations
    origin = origin[..., 0, :]
    origin = origin if is_valid is None else xp.where(is_valid[..., None], origin, math.nan)
    return origin, mean[..., 0, :], products
