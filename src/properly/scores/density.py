"""Scores of the predictive density: log scores, and the conditional density estimation loss."""

import math
from collections.abc import Callable

from properly.arrays.libraries import Array, get_namespace, is_compiling
from properly.arrays.operands import as_operand, get_operand_shape
from properly.arrays.validation import NanPolicy, check_values
from properly.engines.ir import Value
from properly.forecasts.base import Forecast
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.formulas import kde, regions
from properly.forecasts.piecewise import Gridded
from properly.scores.decorator import score_function


@score_function(joint=True, array_options=("bandwidth",), example_type=Normal)
def log_score(
    forecast: Forecast,
    observed: Array,
    *,
    bandwidth: Array | None = None,
    counts: bool = False,
    one_hot: bool | None = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return :math:`-\ln p(y)`, the negative log-likelihood of each case. Lower is better.

    The score is infinite where the forecast's density is 0, and minus infinity on a point mass.

    Parameters
    ----------
    forecast
        A distribution, a `Binned` or `Gridded`, a `Categorical` or `Bernoulli`, or an `Ensemble`,
        which is smoothed by a Gaussian kernel.
    bandwidth
        The Gaussian kernel's standard deviation: a number, or one per case. For m members the
        default is 1.06 min(standard deviation, interquartile range / 1.34) m^(-1/5), and an error
        is raised if tied members make that 0.
    counts
        For an ensemble of discrete values: score the fraction of members equal to the observation.
    one_hot
        For a `Categorical`, as for `rps`.
    observed, nan_policy
        As for `crps`.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.

    Examples
    --------
    >>> pr.log_score(pr.Normal(0, 1), [0, 50]).round(4).tolist()
    [0.9189, 1250.9189]
    >>> print(pr.log_score(pr.Ensemble([0, 0, 0, 0, 3]), 0, counts=True).round(4))
    0.2231
    """
    if bandwidth is None and not counts and not isinstance(forecast, Ensemble):
        return forecast.compute_log_score(observed)
    return _compute_log_score(forecast, observed, None, {}, bandwidth, counts, nan_policy)


@score_function(array_options=("bandwidth", "lower", "upper"), example_type=Normal)
def censored_log_score(
    forecast: Forecast,
    observed: Array,
    *,
    lower: Array | None = None,
    upper: Array | None = None,
    bandwidth: Array | None = None,
    counts: bool = False,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the censored likelihood score of each case. Lower is better.

    The score is :math:`-\ln p(y)` for an observation from `lower` to `upper`. For any other
    observation, it is minus the logarithm of the forecast's probability outside that region.

    Parameters
    ----------
    forecast, observed, bandwidth, counts, nan_policy
        As for `log_score`, except that the forecast must not be categorical.
    lower, upper
        The region's inclusive bounds: numbers, or one per case. At least one bound is required.

    References
    ----------
    Diks, Panchenko and van Dijk (2011), https://doi.org/10.1016/j.jeconom.2011.04.001.

    Examples
    --------
    >>> pr.censored_log_score(pr.Binned([0, 1, 3], [1, 3]), [0.2, 2], lower=1).round(4)
    array([1.3863, 0.9808])
    """
    formula, bounds = regions.compute_censored_score, {"lower": lower, "upper": upper}
    return _compute_log_score(forecast, observed, formula, bounds, bandwidth, counts, nan_policy)


@score_function(array_options=("bandwidth", "lower", "upper"), example_type=Normal)
def conditional_log_score(
    forecast: Forecast,
    observed: Array,
    *,
    lower: Array | None = None,
    upper: Array | None = None,
    bandwidth: Array | None = None,
    counts: bool = False,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the conditional likelihood score of each case. Lower is better.

    The score is :math:`-\ln(p(y) / P(A))` for an observation in the region :math:`A` from `lower`
    to `upper`, and otherwise 0. It assesses the density's shape within :math:`A`, not :math:`P(A)`.

    Parameters
    ----------
    forecast, observed, lower, upper, bandwidth, counts, nan_policy
        As for `censored_log_score`.

    References
    ----------
    Diks, Panchenko and van Dijk (2011), https://doi.org/10.1016/j.jeconom.2011.04.001.

    Examples
    --------
    >>> pr.conditional_log_score(pr.Binned([0, 1, 3], [1, 3]), [0.2, 2], lower=1).round(4)
    array([0.    , 0.6931])
    """
    formula, bounds = regions.compute_conditional_score, {"lower": lower, "upper": upper}
    return _compute_log_score(forecast, observed, formula, bounds, bandwidth, counts, nan_policy)


def cde_loss(forecast: Gridded, observed: Array) -> Array:
    r"""Return :math:`\int p^2 - 2 p(y)` for each case. Lower is better.

    This is the integrated squared error of the density :math:`p`, minus a term that does not depend
    on the forecast. The integral uses the trapezoid rule.
    """
    log_density = forecast.log_density(observed)
    return forecast.compute_squared_norm() - 2 * get_namespace(log_density).exp(log_density)


def check_bandwidth(bandwidth: Array) -> None:
    """Raise if a value of `bandwidth` is zero, negative or infinite."""
    if is_compiling():
        return
    problem = "must be positive and finite, but one is {value}"
    values = as_operand(bandwidth, "bandwidth")[0]
    check_values(values, "bandwidth", lambda h: (h <= 0) | (h == math.inf), problem)


def _compute_log_score(
    forecast: Forecast,
    observed: Array,
    restriction: Callable[..., Value] | None,
    bounds: dict[str, Array | None],
    bandwidth: Array | None,
    counts: bool,
    nan_policy: NanPolicy,
) -> Array:
    """Return the log score, or its censored or conditional form on the interval `bounds`.

    `restriction` is None, `regions.compute_censored_score` or `regions.compute_conditional_score`.
    `bounds` is empty if `restriction` is None, and otherwise has the keys "lower" and "upper".
    """
    if (bandwidth is not None or counts) and not isinstance(forecast, Ensemble):
        raise TypeError(
            f"bandwidth and counts are for an Ensemble, not a {type(forecast).__name__}; leave "
            "them out"
        )
    if bandwidth is not None and counts:
        raise TypeError("counts=True does not smooth the members; leave out bandwidth or counts")
    is_censored, omit = restriction is regions.compute_censored_score, nan_policy == "omit"
    if bounds:
        if all(bound is None for bound in bounds.values()):
            name = "censored_log_score" if is_censored else "conditional_log_score"
            raise TypeError(f"{name} needs a region of interest; pass lower=, upper= or both")
        forecast.check_observed_shape(get_operand_shape(as_operand(observed, "observed")[0]))
        regions.check_option_shapes(forecast.shape, observed, **bounds)
        regions.check_bounds(*bounds.values())
    if not isinstance(forecast, Ensemble):
        if is_censored:
            return forecast.compute_censored_log_score(observed, *bounds.values())
        return forecast.compute_conditional_log_score(observed, *bounds.values())
    if bandwidth is not None:
        regions.check_option_shapes(forecast.shape, observed, bandwidth=bandwidth, **bounds)
        check_bandwidth(bandwidth)
    elif not counts:
        bandwidth = forecast.compute_default_bandwidth(observed, omit=omit)
        problem = (
            "of some case are mostly equal, so its kernel density has a bandwidth of {value}; pass "
            "counts=True for discrete values, or set bandwidth="
        )
        check_values(as_operand(bandwidth, "bandwidth")[0], "members", lambda h: h <= 0, problem)
    formula = kde.LogScore(restriction)
    return forecast.evaluate_member_formula(formula, observed, omit, bandwidth=bandwidth, **bounds)
