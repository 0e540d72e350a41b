"""The Monte Carlo standard error of an ensemble's mean score."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from properly.arrays.host import to_host
from properly.arrays.libraries import Array
from properly.arrays.operands import as_array
from properly.arrays.random import as_stateless_rng
from properly.arrays.validation import NanPolicy, as_number, warn_omitted_cases
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import Dims
from properly.scores.crps import crps
from properly.scores.decorator import score_function, strip_labels

_MAX_GROUP_COUNT = 20


class MonteCarloError(NamedTuple):
    """The result of `monte_carlo_error`."""

    score: float
    standard_error: float
    members: int

    def members_needed(self, standard_error: float) -> int:
        """Return the approximate number of members needed to reach `standard_error`."""
        target = as_number(standard_error, "standard_error", lambda x: x > 0, "positive")
        return max(2, math.ceil(self.members * (self.standard_error / target) ** 2))


@score_function(forecast_type=Ensemble, reduces_cases=True)
def monte_carlo_error(
    forecast: Ensemble,
    observed: Array,
    *,
    score: Callable[..., Array] = crps,
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
    **options: object,
) -> MonteCarloError:
    """Return the mean score, and its standard error due to the random sampling of the members.

    The error is a jackknife estimate over up to 20 groups of members, so the score is computed once
    more per group. The estimate remains valid if a member's draws are correlated across cases, and
    has a relative uncertainty of about 1/6.

    Parameters
    ----------
    forecast
        An `Ensemble` of 3 or more independent draws.
    score
        `crps` or `energy_score`. It is called with `**options`.
    observed, variable_dims, nan_policy
        As for `score`.

    Examples
    --------
    >>> draws = np.random.default_rng(0).normal(size=(100, 40))
    >>> result = pr.monte_carlo_error(pr.Ensemble(draws, axis=1), np.ones(100))
    >>> round(result.standard_error, 2), result.members_needed(0.001) > 1000
    (0.01, True)
    """
    forecast, observed = strip_labels(forecast, observed, variable_dims)
    members, axis = to_host(forecast.members), forecast.axis
    y = to_host(as_array(observed, "observed"))
    weights = None if forecast.weights is None else to_host(forecast.weights)
    weight_axis = axis if weights is not None and weights.ndim > 1 else 0
    if (member_count := members.shape[axis]) < 3:
        raise ValueError(f"the Monte Carlo error needs 3 or more members; got {member_count}")
    if options.get("pairs") is not None and options.get("rng") is None:
        # Fix one seed, so that every call of `score_subset` draws its random pairs from the same
        # stream.
        options["rng"] = as_stateless_rng(None)

    def score_subset(indices: Array) -> Array:
        subset_weights = None if weights is None else weights.take(indices, weight_axis)
        subset = Ensemble(members.take(indices, axis), axis=axis, weights=subset_weights)
        return np.ravel(score(subset, y, nan_policy=nan_policy, **options))

    group_count = min(member_count, _MAX_GROUP_COUNT)
    full_scores = score_subset(np.arange(member_count))
    is_valid = ~np.isnan(full_scores) if nan_policy == "omit" else np.ones(len(full_scores), bool)
    warn_omitted_cases(
        int((~is_valid).sum()), is_valid.size, "they have no observation or no members"
    )
    if not is_valid.any():
        raise ValueError("there is no case to score")
    means = []
    for group in range(group_count):
        scores = score_subset(np.flatnonzero(np.arange(member_count) % group_count != group))
        means.append(np.where(np.isnan(scores), full_scores, scores)[is_valid].mean(dtype=float))
    error = math.sqrt((group_count - 1) * np.var(means))
    return MonteCarloError(float(full_scores[is_valid].mean(dtype=float)), error, member_count)
