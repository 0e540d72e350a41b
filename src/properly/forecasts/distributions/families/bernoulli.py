"""The Bernoulli forecast: the probability of a binary event."""

import math
from collections.abc import Sequence
from typing import NoReturn, override

from properly.arrays.libraries import Array
from properly.arrays.random import Rng
from properly.arrays.validation import check_values
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions.constraints import PROBABILITY
from properly.forecasts.distributions.parametric import ParametricForecast


def _is_binary(observed: Value) -> Value:
    return (observed == 0) | (observed == 1)


def _compute_brier_score(ops: Operations, observed: Value, p: Value) -> Value:
    error = p - observed
    return ops.where(_is_binary(observed), error * error, math.nan)


def _compute_log_mass(ops: Operations, observed: Value, p: Value) -> Value:
    is_event = observed == 1
    mass = ops.where(is_event, p, 1 - p)
    is_positive = mass > 0
    mass = ops.mask_gradient(is_positive, mass)
    # For tiny p, log(1 - p) rounds to 0. Adding back the rounding error of 1 - p gives log1p(-p).
    rounding_error = ops.where(is_event | ~is_positive, 0.0, (1 - mass) - p)
    return ops.where(_is_binary(observed), ops.log(mass) + rounding_error, math.nan)


def _compute_log_score(ops: Operations, observed: Value, p: Value) -> Value:
    return 0 - _compute_log_mass(ops, observed, p)


def _compute_pit(ops: Operations, observed: Value, p: Value, uniform: Value = 1.0) -> Value:
    pit = ops.where(observed == 1, 1 - p * (1 - uniform), (1 - p) * uniform)
    return ops.where(_is_binary(observed), pit, math.nan)


class Bernoulli(ParametricForecast):
    """The probability of an event, for each case. Observations are 1 (True) or 0 (False).

    Parameters
    ----------
    p
        The probability, from 0 to 1. NaN marks a missing forecast.

    Examples
    --------
    >>> pr.brier_score(pr.Bernoulli([0.9, 0.3]), [True, False])
    array([0.01, 0.09])
    """

    domains = (("p", PROBABILITY),)

    def __init__(self, p: Array) -> None:
        super().__init__(p=p)

    def cdf(self, observed: Array) -> Array:
        """Return the probability of a value up to and including `observed`."""
        return self._apply_formula(_compute_pit, observed)

    def log_density(self, observed: Array) -> Array:
        """Return the natural logarithm of the probability of what was observed."""
        return self._apply_formula(_compute_log_mass, observed)

    @override
    def compute_log_score(self, observed: Array) -> Array:
        return self._apply_formula(_compute_log_score, observed)

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        return self.compute_brier_score(observed)

    def compute_brier_score(self, observed: Array) -> Array:
        """Return (p - observed)²."""
        return self._apply_formula(_compute_brier_score, observed)

    @override
    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        return self._apply_formula(_compute_pit, observed, uniform=self.draw_uniform(observed, rng))

    @override
    def compute_quantiles(self, levels: Sequence[float], origin: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("useful quantiles", "use pr.brier_score or pr.log_score")

    @override
    def _validate_inputs(self, observed: Array) -> None:
        self.check_values()
        check_values(
            observed,
            "observed",
            lambda values: ~_is_binary(values) & (values == values),
            "must be 0 or 1 for a Bernoulli forecast, but one is {value}; pass whether the event "
            "happened, such as `observed > threshold`",
        )
