"""The Poisson, binomial, negative binomial and hypergeometric families."""

import math
from collections.abc import Callable
from typing import NamedTuple, override

import numpy as np

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Pair, Value, mask_gradients, sum_over_nodes, while_loop
from properly.forecasts.distributions import constraints, special
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import COUNT, NON_NEGATIVE, PROBABILITY, Domain
from properly.forecasts.distributions.impl.discrete import DiscreteImpl
from properly.forecasts.distributions.impl.quadrature import LOG_CUTOFF
from properly.forecasts.distributions.parametric import require_exactly_one_option
from properly.forecasts.distributions.special import clamp, clamp_max, clamp_min, swap_where

_ANGLES = (np.arange(20) + 0.5) * (math.pi / 40)
_SEMICIRCLE_NODES = special.make_node_table(np.sin(_ANGLES), np.cos(_ANGLES) / 10)


def _compute_semicircle_mean(
    ops: Operations, rate: Value, log_factor: Callable[..., Value], *parameters: Value
) -> Pair:
    """Return m = E[f(W²)] and 1 - m, where W has the density (2 / π) √(1 - w²) on [-1, 1].

    `log_factor(ops, w², *parameters)` returns log f(w²), which must be at most -`rate` w². The
    Fourier integral for E|X - X'| of a Poisson or binomial distribution reduces to such a mean.
    """
    # The integrand is negligible for |w| > `radius`. Integrate over w = radius * sin(θ), with the
    # midpoint rule in θ.
    radius = ops.sqrt(clamp_max(ops, LOG_CUTOFF / clamp_min(ops, rate, 1.0), 1.0))
    radius = ops.stop_gradient(radius)

    def evaluate_node(
        ops: Operations, sine: Value, weight: Value, radius: Value, *parameters: Value
    ) -> Pair:
        square = (radius * sine) * (radius * sine)
        weight = weight * ops.sqrt(1 - square)
        return weight, weight * ops.expm1(log_factor(ops, square, *parameters))

    total_weight, deviation = sum_over_nodes(
        ops, _SEMICIRCLE_NODES, evaluate_node, radius, *parameters, result_count=2
    )
    mean = radius * (total_weight + deviation)
    return mean, ops.where(radius < 1, 1 - mean, -deviation)


class PoissonImpl(DiscreteImpl):
    """The Poisson distribution: P(X = k) = mean^k exp(-mean) / k!."""

    mean: Value

    @override
    def support(self, ops: Operations) -> Pair:
        return 0.0, ops.where(self.mean > 0, math.inf, 0.0)

    @override
    def interior_log_cdf_and_sf(self, ops: Operations, k: Value) -> Pair:
        return special.log_incomplete_gamma(ops, k + 1, self.mean)[::-1]

    @override
    def interior_log_mass(self, ops: Operations, k: Value) -> Value:
        is_positive, at_zero = k > 0, -self.mean
        mean = ops.mask_gradient(is_positive, self.mean)
        return ops.where(is_positive, special.log_gamma_kernel(ops, k, mean) - ops.log(k), at_zero)

    @override
    def compute_shortfall_ratio(self, ops: Operations, k: Value) -> Value:
        return self.mean

    @override
    def compute_gini_terms(self, ops: Operations) -> Pair:
        """Return g = E|X - X'| / 2 for independent draws X and X', and mean - g.

        g = mean E[exp(-4 mean W²)], where W has the density (2 / π) √(1 - w²) on [-1, 1].
        """
        rate = 4 * self.mean
        ratio, complement = _compute_semicircle_mean(
            ops, rate, lambda _, square, rate: -rate * square, rate
        )
        return self.mean * ratio, self.mean * complement

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        return self.mean - origin, self.mean


class Poisson(Distribution):
    """A Poisson distribution for each case. Time and memory do not depend on the mean.

    Parameters
    ----------
    mean
        The expected count, which must be non-negative.

    Examples
    --------
    >>> print(pr.crps(pr.Poisson(500), 520).round(6))
    12.000577
    """

    domains = (("mean", NON_NEGATIVE),)
    is_discrete = True

    def __init__(self, mean: Array) -> None:
        super().__init__(mean=mean)

    @staticmethod
    @override
    def build_impl(_ops: Operations, mean: Value) -> PoissonImpl:
        return PoissonImpl(False, mean)


def _compute_log_factor(ops: Operations, square: Value, power: Value, amplitude: Value) -> Value:
    return power * ops.log1p(-amplitude * square)


class BinomialImpl(DiscreteImpl):
    """The binomial distribution. `failure_prob` is 1 - `prob`, stored to avoid cancellation."""

    trials: Value
    prob: Value
    failure_prob: Value

    @override
    def support(self, ops: Operations) -> Pair:
        low = ops.where(self.failure_prob > 0, 0.0, self.trials)
        return low, ops.where(self.prob > 0, self.trials, 0.0)

    @override
    def interior_log_cdf_and_sf(self, ops: Operations, k: Value) -> Pair:
        a, b = k + 1, self.trials - k
        return special.log_incomplete_beta(ops, a, b, self.prob, self.failure_prob)[::-1]

    @override
    def interior_log_mass(self, ops: Operations, k: Value) -> Value:
        n, inside = self.trials, (k > 0) & (k < self.trials)
        p, q = mask_gradients(ops, inside, (self.prob, self.failure_prob))
        interior = special.log_beta_kernel(ops, k, n - k, p, q) + ops.log(1 / k + 1 / (n - k))
        p, q = swap_where(ops, k == 0, self.prob, self.failure_prob)
        at_end = special.multiply_no_nan(ops, n, special.log_probability(ops, p, q))
        return ops.where(inside, interior, at_end)

    @override
    def compute_shortfall_ratio(self, ops: Operations, k: Value) -> Value:
        return (self.trials - k) * self.prob

    @override
    def compute_gini_terms(self, ops: Operations) -> Pair:
        """Return g = E|X - X'| / 2 for independent draws X and X', and mean - g.

        g = n p q E[(1 - 4 p q W²)^(n - 1)], where n is `trials`, p is `prob`, q is `failure_prob`,
        and W has the density (2 / π) √(1 - w²) on [-1, 1].
        """
        mean, amplitude = self.trials * self.prob, 4 * self.prob * self.failure_prob
        power = clamp_min(ops, self.trials - 1, 0.0)
        ratio, complement = _compute_semicircle_mean(
            ops, power * amplitude, _compute_log_factor, power, amplitude
        )
        return mean * self.failure_prob * ratio, mean * (self.prob + self.failure_prob * complement)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS at `y`.

        If `prob` > 1/2, score the failure count, since a mean near `trials` causes cancellation.
        """
        mirrored = self.prob > 0.5
        prob, failure_prob = swap_where(ops, mirrored, self.prob, self.failure_prob)
        impl = BinomialImpl(False, self.trials, prob, failure_prob)
        return DiscreteImpl.crps(impl, ops, ops.where(mirrored, self.trials - y, y))

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        mean = self.trials * self.prob
        return mean - origin, mean * self.failure_prob


class Binomial(Distribution):
    """A binomial distribution for each case: the number of successes in independent trials.

    Parameters
    ----------
    trials
        The number of trials, a non-negative integer.
    prob
        The probability of a success.

    Examples
    --------
    >>> print(pr.crps(pr.Binomial(2, 0.5), 1).round(4))
    0.125
    """

    domains = (("trials", COUNT), ("prob", PROBABILITY))
    is_discrete = True

    def __init__(self, trials: Array, prob: Array) -> None:
        super().__init__(trials=trials, prob=prob)

    @staticmethod
    @override
    def build_impl(ops: Operations, trials: Value, prob: Value) -> BinomialImpl:
        return BinomialImpl(False, ops.stop_gradient(trials), prob, 1 - prob)


_NODES, _WEIGHTS = special.compute_gauss_legendre(52)
# Nodes x and weights for an integral over [0, 1] with a square-root singularity at x = 1. They are
# Gauss-Legendre in u, where x = 1 - u², which removes the singularity.
_GINI_NODES = special.make_node_table(1 - _NODES**2, 2 * _NODES * _WEIGHTS)


def _evaluate_gini_node(
    ops: Operations, node: Value, weight: Value, size: Value, upper_v: Value, limit: Value
) -> Pair:
    expm1_v = ops.expm1(upper_v * node)
    sinh = 0.5 * expm1_v * (expm1_v + 2) / (expm1_v + 1)
    square = sinh * sinh
    weight = weight * ops.sqrt(clamp_min(ops, 1 - square / limit, 1e-30) / (1 + square))
    return weight, weight * ops.expm1(-size * ops.log1p(square))


class NegativeBinomialImpl(DiscreteImpl):
    """The number of failures before `size` successes. `failure_prob` is 1 - `prob`."""

    size: Value
    prob: Value
    failure_prob: Value

    @override
    def support(self, ops: Operations) -> Pair:
        return 0.0, ops.where(self.failure_prob > 0, math.inf, 0.0)

    @override
    def interior_log_cdf_and_sf(self, ops: Operations, k: Value) -> Pair:
        return special.log_incomplete_beta(ops, self.size, k + 1, self.prob, self.failure_prob)

    @override
    def interior_log_mass(self, ops: Operations, k: Value) -> Value:
        at_zero = self.size * special.log_probability(ops, self.prob, self.failure_prob)
        size, p, q = mask_gradients(ops, k > 0, (self.size, self.prob, self.failure_prob))
        return ops.where(k > 0, special.log_beta_kernel(ops, size, k, p, q) - ops.log(k), at_zero)

    @override
    def compute_shortfall_ratio(self, ops: Operations, k: Value) -> Value:
        return (self.size + k) * self.failure_prob / self.prob

    @override
    def compute_gini_terms(self, ops: Operations) -> Pair:
        """Return g = E|X - X'| / 2 for independent draws X and X', and mean - g.

        g = (2 * mean / (π √q)) * ∫ √(1 - sinh²(v) / limit) cosh(v)^(-2 size - 1) dv, from v = 0 to
        asinh(√min(limit, cutoff)), where q = `failure_prob` and limit = 4 q / prob². The integrand
        is negligible where sinh²(v) > `cutoff`.
        """
        has_spread = self.failure_prob > 0
        impl = mask_gradients(ops, has_spread, self)
        size, prob, failure_prob = impl.size, impl.prob, impl.failure_prob
        limit = 4 * failure_prob / (prob * prob)
        cutoff = ops.stop_gradient(ops.expm1(LOG_CUTOFF / (size + 0.5)))
        square = clamp_max(ops, limit, cutoff)  # `upper_v` is asinh(√square).
        upper_v = ops.log1p(ops.sqrt(square) + square / (1 + ops.sqrt(1 + square)))
        total_weight, deviation = sum_over_nodes(
            ops, _GINI_NODES, _evaluate_gini_node, size, upper_v, limit, result_count=2
        )
        factor, mean = (2 / math.pi) * upper_v / ops.sqrt(failure_prob), size * failure_prob / prob
        ratio = factor * (total_weight + deviation)
        complement = ops.where(limit > cutoff, 1 - ratio, -factor * deviation)
        half_gini = ops.where(has_spread, mean * ratio, self.get_centre(ops))
        return half_gini, ops.where(has_spread, mean * complement, 0.0)

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        mean = self.size * self.failure_prob / self.prob
        return mean - origin, mean / self.prob


def _is_positive_probability(prob: Value) -> Value:
    return (prob > 0) & (prob <= 1)


class NegativeBinomial(Distribution):
    """A negative binomial distribution for each case: counts with the variance mean + mean² / size.

    Parameters
    ----------
    size
        Any positive number. As `size` grows at a fixed mean, the distribution tends to a Poisson.
    prob, mean
        Pass exactly one. The count is of the failures before `size` successes, each of probability
        `prob`, as in SciPy and R. PyTorch's ``probs`` is 1 - `prob`.

    Examples
    --------
    >>> print(pr.crps(pr.NegativeBinomial(1, mean=1), 0).round(4))
    0.3333
    """

    domains = (
        ("size", constraints.POSITIVE),
        ("prob", Domain(_is_positive_probability, "positive and at most 1")),
        ("mean", NON_NEGATIVE),
    )
    is_discrete = True

    def __init__(self, size: Array, *, prob: Array = None, mean: Array = None) -> None:
        super().__init__(
            size=size, **require_exactly_one_option("NegativeBinomial", prob=prob, mean=mean)
        )

    @staticmethod
    @override
    def build_impl(
        _ops: Operations, size: Value, prob: Value = None, mean: Value = None
    ) -> NegativeBinomialImpl:
        if mean is None:
            return NegativeBinomialImpl(False, size, prob, 1 - prob)
        return NegativeBinomialImpl(False, size, size / (size + mean), mean / (size + mean))


_MAX_DRAWS = 10**8
_MAX_TERMS = 100_000  # 20 times the largest standard deviation that `_MAX_DRAWS` allows.


class _Sums(NamedTuple):
    """Running sums over hypergeometric probabilities, from a starting count in one direction.

    Each term, `mass`, is P(X is `steps` away from the starting count) / P(X = starting count).
    `threshold` is an argument of `_add_next_term`.
    """

    steps: Value
    mass: Value  # The next term to add: the relative probability of the count `steps` away.
    total: Value = 0.0  # The sum of `mass` over the terms added so far.
    moment: Value = 0.0  # The sum of `steps * mass` over the terms added so far.
    pairs: Value = 0.0  # The sum of `mass_i * mass_j * (j - i)` over all steps i < j.
    total_past: Value = 0.0  # The part of `total` from more than `threshold` steps away.
    moment_past: Value = 0.0  # The part of `moment` from more than `threshold` steps away.


def _add_next_term(
    ops: Operations, sums: _Sums, threshold: Value, *cells: Value
) -> tuple[Value, _Sums]:
    """Add the term `sums.mass`. Return whether the next term is significant, and the new sums.

    `cells` is the 2 x 2 contingency table at the starting count. Each step adds 1 to `cells[:2]`
    and subtracts 1 from `cells[2:]`, which gives the ratio of consecutive probabilities.
    """
    j, mass = sums.steps, sums.mass
    ratio = clamp_min(ops, (cells[2] - j) * (cells[3] - j), 0.0)
    next_mass = mass * ratio / ((cells[0] + j + 1) * (cells[1] + j + 1))
    mass_past = ops.where(j > threshold, mass, 0.0)
    total = sums.total + mass
    smallest_sum = clamp_max(ops, total, sums.moment + mass * j)
    return next_mass > ops.select_by_dtype(1e-10, 1e-19) * smallest_sum, _Sums(
        j + 1,
        next_mass,
        total,
        sums.moment + mass * j,
        sums.pairs + mass * (j * sums.total - sums.moment),
        sums.total_past + mass_past,
        sums.moment_past + mass_past * j,
    )


class HypergeometricImpl(DiscreteImpl):
    """The hypergeometric distribution. Its CDF and CRPS are explicit sums of probabilities."""

    successes: Value
    failures: Value
    draws: Value

    @override
    def support(self, ops: Operations) -> Pair:
        low = clamp_min(ops, self.draws - self.failures, 0.0)
        return low, clamp_max(ops, self.draws, self.successes)

    def _sum_masses(self, ops: Operations, k: Value, upwards: Value, threshold: Value) -> _Sums:
        """Sum P(X = j) / P(X = k) from j = `k`, up or down, until the terms are negligible."""
        rising = k, self.failures - self.draws + k
        falling = self.successes - k, self.draws - k
        first, second = (swap_where(ops, ~upwards, rising[i], falling[i]) for i in (0, 1))
        cells = first[0], second[0], first[1], second[1]
        inputs = _Sums(0.0, 1.0), threshold, *cells
        sums: _Sums = while_loop(ops, _add_next_term, *inputs, max_iterations=_MAX_TERMS)
        return sums

    @override
    def interior_log_mass(self, ops: Operations, k: Value) -> Value:
        """Return log P(X = k), as log(B(k; successes) B(draws - k; failures) / B(draws; total)).

        B(j; n) is the binomial probability of j in n trials with prob = draws / total, and total =
        successes + failures.
        """
        population = clamp_min(ops, self.successes + self.failures, 1.0)
        prob, complement = self.draws / population, (population - self.draws) / population

        def compute_binomial_log_mass(trials: Value, count: Value) -> Value:
            return BinomialImpl(False, trials, prob, complement).interior_log_mass(ops, count)

        log_joint = compute_binomial_log_mass(self.successes, k) + compute_binomial_log_mass(
            self.failures, self.draws - k
        )
        return log_joint - compute_binomial_log_mass(self.successes + self.failures, self.draws)

    @override
    def interior_log_cdf_and_sf(self, ops: Operations, k: Value) -> Pair:
        upwards = k + 0.5 >= self.get_centre(ops)
        start = clamp_max(ops, ops.where(upwards, k + 1, k), self.support(ops)[1])
        log_mass = self.interior_log_mass(ops, start)
        log_tail = log_mass + ops.log(self._sum_masses(ops, start, upwards, k).total)
        return swap_where(ops, ~upwards, special.log1mexp(ops, log_tail), log_tail)

    @override
    def crps(self, ops: Operations, y: Value) -> Value:
        """Return the CRPS at `y`, as CRPS(mode) + d - 2 E[min(max(J, 0), d)].

        d = |y - mode|, and J is the signed distance of a draw from the mode, positive towards `y`.
        """
        mode = (self.draws + 1) * (self.successes + 1) / (self.successes + self.failures + 2)
        mode = clamp(ops, ops.floor(mode), *self.support(ops))
        side = ops.where(y < mode, -1.0, 1.0)
        distance = side * (y - mode)
        towards, away = (self._sum_masses(ops, mode, sign > 0, distance) for sign in (side, -side))
        # `towards` and `away` both include the mode's term, 1. That term is cancelled analytically
        # in `at_mode` (the CRPS at the mode), since it may be far larger than the other terms.
        total, moment = towards.total + away.total - 1, towards.moment + away.moment
        cross_pairs = towards.moment * (away.total - 1) + away.moment * (towards.total - 1)
        at_mode = (moment * total - (towards.pairs + away.pairs + cross_pairs)) / (total * total)
        clipped_moment = towards.moment - towards.moment_past + distance * towards.total_past
        return at_mode + distance - 2 * clipped_moment / total

    @override
    def moments(self, ops: Operations, origin: Value) -> Pair:
        population = clamp_min(ops, self.successes + self.failures, 1.0)
        mean = self.draws * self.successes / population
        correction = (population - self.draws) / clamp_min(ops, population - 1, 1.0)
        return mean - origin, mean * self.failures / population * correction


def _is_supported_draw_count(draws: Value) -> Value:
    return (draws >= 0) & (draws <= _MAX_DRAWS)


def _is_within_population(draws: Value, successes: Value, failures: Value) -> Value:
    return draws <= successes + failures


_DRAW_COUNT = Domain(_is_supported_draw_count, "an integer up to 100 million", is_integer=True)


class Hypergeometric(Distribution):
    """A hypergeometric distribution for each case: the successes in draws without replacement.

    The cost of scoring it grows with its standard deviation.

    Parameters
    ----------
    successes, failures
        The numbers of successes and of failures in the population.
    draws
        The number of draws, at most 100 million.

    Examples
    --------
    >>> print(pr.crps(pr.Hypergeometric(5, 10, 4), 2).round(4))
    0.3817
    """

    domains = (("successes", COUNT), ("failures", COUNT), ("draws", _DRAW_COUNT))
    joint_constraints = (
        constraints.JointConstraint(
            ("draws", "successes", "failures"),
            _is_within_population,
            "draws must not exceed successes + failures",
        ),
    )
    is_discrete = True

    def __init__(self, successes: Array, failures: Array, draws: Array) -> None:
        super().__init__(successes=successes, failures=failures, draws=draws)

    @staticmethod
    @override
    def build_impl(ops: Operations, **counts: Value) -> HypergeometricImpl:
        return HypergeometricImpl(False, **{k: ops.stop_gradient(a) for k, a in counts.items()})
