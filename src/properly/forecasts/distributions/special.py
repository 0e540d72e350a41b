"""Elementary and special functions for formulas, which avoid cancellation and NaN gradients.

The gamma and beta densities use Stirling's error and the deviance, as in Loader (2000), "Fast and
accurate computation of binomial probabilities".

The incomplete gamma and beta functions are sums of a fixed length, so their cost does not depend on
the parameters, and they are differentiable with respect to the shapes a and b. For x near 0, the
singular factor x^(a - 1) is integrated exactly. Elsewhere, Gauss-Legendre quadrature integrates the
tail beyond x in the variable log x or logit x, in which the density is log-concave.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from properly.engines import ir
from properly.engines.ir import Operations, Pair, Value, cond, mask_gradients, sum_over_nodes

LOG_2 = math.log(2)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def apply_where(
    ops: Operations, mask: Value, function: Callable[..., Value], *args: object, otherwise: Value
) -> Value:
    """Return `function(*args)` where `mask` is true, and `otherwise` elsewhere.

    A NaN that `function` gives where `mask` is false does not reach the gradients of `args`.
    """
    return ops.where(mask, function(*mask_gradients(ops, mask, args)), otherwise)


def is_finite(x: Value) -> Value:
    """Return a mask of the values that are neither infinite nor NaN."""
    return abs(x) < math.inf


def clamp_min(ops: Operations, x: Value, bound: Value) -> Value:
    """Return max(x, bound). A tie, a NaN or a `bound` of None gives `x`."""
    return x if bound is None else ops.where(x < bound, bound, x)


def clamp_max(ops: Operations, x: Value, bound: Value) -> Value:
    """Return min(x, bound). A tie, a NaN or a `bound` of None gives `x`."""
    return x if bound is None else ops.where(x > bound, bound, x)


def clamp(ops: Operations, x: Value, lower: Value, upper: Value) -> Value:
    """Clip `x` to [lower, upper]. A bound of None is ignored."""
    return clamp_max(ops, clamp_min(ops, x, lower), upper)


def safe_abs(ops: Operations, x: Value) -> Value:
    """Return |x|, with a derivative of 0 at 0 in every array library."""
    return abs(ops.mask_gradient(abs(x) > 0, x))


def abs_difference(ops: Operations, x: Value, y: Value) -> Value:
    """Return |x - y|. The result and its gradient are 0 where x == y, even if both are ∞."""
    return apply_where(ops, ~(x == y), lambda x, y: abs(x - y), x, y, otherwise=0.0)


def multiply_no_nan(ops: Operations, weight: Value, value: Value) -> Value:
    """Return `weight * value`, which is 0 where `weight` is 0 even if `value` is not finite."""
    is_regular = is_finite(value)
    limit = ops.where(weight == 0, 0.0, ops.stop_gradient(weight * value))
    return apply_where(ops, is_regular, lambda a, b: a * b, weight, value, otherwise=limit)


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return the sum of `coefficients[k] * x**k`, by Horner's rule."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def _apply_series_near_zero(
    ops: Operations, x: Value, radius: float, series: Sequence[float], direct: Callable[..., Value]
) -> Value:
    is_small = abs(x) < radius
    polynomial = evaluate_polynomial(ops.mask_gradient(is_small, x), series)
    return apply_where(ops, ~is_small, direct, x, otherwise=polynomial)


def expm1_ratio(ops: Operations, x: Value) -> Value:
    """Return (exp(x) - 1) / x, which is 1 at x = 0."""
    series = [1 / math.factorial(n + 1) for n in range(9)]
    return _apply_series_near_zero(ops, x, 0.05, series, lambda x: ops.expm1(x) / x)


def log1p_ratio(ops: Operations, x: Value) -> Value:
    """Return log(1 + x) / x, which is 1 at x = 0."""
    series = [(-1) ** n / (n + 1) for n in range(9)]
    return _apply_series_near_zero(ops, x, 0.015, series, lambda x: ops.log1p(x) / x)


def safe_log(ops: Operations, x: Value) -> Value:
    """Return log(x), with a derivative of 0 at x = 0."""
    return ops.log(ops.mask_gradient(x > 0, x))


def log_probability(ops: Operations, p: Value, q: Value) -> Value:
    """Return log(p), given q = 1 - p. For p near 1 it is log1p(-q), which is more accurate."""
    is_near_one = q < 0.5
    direct = safe_log(ops, ops.mask_gradient(~is_near_one, p))
    return apply_where(ops, is_near_one, lambda q: ops.log1p(-q), q, otherwise=direct)


def log1mexp(ops: Operations, log_p: Value) -> Value:
    """Return log(1 - p) from log(p)."""
    log_p = clamp_max(ops, log_p, 0.0)
    return log_probability(ops, -ops.expm1(log_p), ops.exp(log_p))


def log_quotient(ops: Operations, log_a: Value, log_b: Value) -> Value:
    """Return log(a / b) from log(a) and log(b), or -∞ where b is 0 or infinite."""
    return apply_where(ops, is_finite(log_b), operator.sub, log_a, log_b, otherwise=-math.inf)


def logaddexp(ops: Operations, log_a: Value, log_b: Value) -> Value:
    """Return log(a + b) from log(a) and log(b)."""
    is_a_larger = log_a >= log_b
    large, small = ops.where(is_a_larger, log_a, log_b), ops.where(is_a_larger, log_b, log_a)
    return large + ops.log1p(ops.exp(log_quotient(ops, small, large)))


def swap_where(ops: Operations, mask: Value, first: Value, second: Value) -> Pair:
    """Return `(first, second)`, exchanged where `mask` is true."""
    return ops.where(mask, second, first), ops.where(mask, first, second)


def log_density_at_zero(ops: Operations, power: Value, log_if_flat: Value) -> Value:
    """Return the limit at x = 0 of the log of a density proportional to x^(power - 1).

    It is ∞ if `power` < 1, -∞ if `power` > 1, and `log_if_flat` if `power` is 1.
    """
    return ops.where(power == 1, log_if_flat, ops.where(power < 1, math.inf, -math.inf))


def compute_gauss_legendre(count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def make_node_table(*columns: Iterable[float]) -> ir.NodeTable:
    """Return a table of equal-length `columns`, for `sum_over_nodes` to iterate over by row."""
    return ir.NodeTable(tuple(tuple(map(float, column)) for column in columns))


_STIRLING_SHIFT = 8  # `_STIRLING_SERIES` has float64 accuracy for arguments of at least this.
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def stirling_error(ops: Operations, a: Value) -> Value:
    """Return log Γ(a) - ((a - 1/2) log a - a + log √(2π)).

    For a < 8, it uses Γ(a) = Γ(a + 8) / (a (a + 1) ... (a + 7)) and the series at a + 8.
    """
    is_small = a < _STIRLING_SHIFT
    small_a = ops.mask_gradient(is_small, a)
    # (a + k) (a + 7 - k) = a (a + 7) + k (7 - k), so the eight factors form four pairs.
    first_pair = small_a * (small_a + (_STIRLING_SHIFT - 1))
    other_pairs = [first_pair + k * (_STIRLING_SHIFT - 1 - k) for k in (1, 2, 3)]
    rising_factorial = functools.reduce(operator.mul, other_pairs, first_pair)
    shifted = small_a + _STIRLING_SHIFT
    log_powers = (shifted - 0.5) * ops.log(shifted) - (small_a - 0.5) * ops.log(small_a)
    correction = log_powers - ops.log(rising_factorial) - _STIRLING_SHIFT
    inverse = 1 / ops.where(is_small, shifted, a)
    series = inverse * evaluate_polynomial(inverse * inverse, _STIRLING_SERIES)
    return series + ops.where(is_small, correction, 0.0)


def log_gamma_slope(ops: Operations, a: Value, step: Value) -> Value:
    """Return (log Γ(a + step) - log Γ(a)) / step, which is the digamma function at step = 0.

    It uses Stirling's series at a + 8, and cancels the division by `step` analytically.
    """
    # After iteration k, 1 + step * product_rate = Π (1 + step / (a + j)) over j = 0, ..., k.
    product_rate = 1 / a
    for k in range(1, _STIRLING_SHIFT):
        product_rate = product_rate + (1 + step * product_rate) / (a + k)
    start, end = a + _STIRLING_SHIFT, a + step + _STIRLING_SHIFT
    u, v = 1 / start, 1 / end
    value, difference = _STIRLING_SERIES[-1], 0.0
    for coefficient in _STIRLING_SERIES[-2::-1]:
        value, difference = value * (v * v) + coefficient, difference * (u * u) + value
    series = u * v * (value + u * (u + v) * difference)
    leading = ops.log(end) + (1 - 0.5 * u) * log1p_ratio(ops, step * u) - 1
    return leading - series - product_rate * log1p_ratio(ops, step * product_rate)


def log_factorial(ops: Operations, x: Value) -> Value:
    """Return log Γ(1 + x), to a small relative error near x = 0."""
    return x * log_gamma_slope(ops, ops.constant(1), x)


def _compute_deviance(ops: Operations, count: Value, mean: Value) -> Value:
    """Return count log(count / mean) + mean - count."""
    ratio = mean / count
    ratio = clamp(ops, ratio, ops.select_by_dtype(1e-37, 1e-307), ops.select_by_dtype(1e37, 1e307))
    # For `ratio` near 1, `excess` uses the rounded `ratio` too, so the rounding errors cancel.
    excess = ops.where(ratio < 2, count * (ratio - 1), mean - count)
    return excess - count * ops.log(ratio)


def log_gamma_kernel(ops: Operations, a: Value, x: Value) -> Value:
    """Return log(x^a exp(-x) / Γ(a)), for x > 0."""
    return 0.5 * ops.log(a) - LOG_SQRT_2PI - stirling_error(ops, a) - _compute_deviance(ops, a, x)


def log_beta_kernel(ops: Operations, a: Value, b: Value, x: Value, complement: Value) -> Value:
    """Return log(x^a (1 - x)^b / B(a, b)), for 0 < x < 1 and `complement` = 1 - x."""
    n = a + b
    errors = stirling_error(ops, n) - stirling_error(ops, a) - stirling_error(ops, b)
    deviance = _compute_deviance(ops, a, n * x) + _compute_deviance(ops, b, n * complement)
    return 0.5 * (ops.log(a) + ops.log(b) - ops.log(n)) - LOG_SQRT_2PI + errors - deviance


# `log_incomplete_gamma` and `log_incomplete_beta` use their expansions at x = 0 where the shape a <
# `_SMALL_SHAPE`, and x (for the beta function, b * x) < `_SMALL_MEAN`.
_SMALL_SHAPE, _SMALL_MEAN = 5.0, 3.0
_TAIL_LOG_CUTOFF = 34.0  # A tail is cut off where its log density has decreased by this much.
_SERIES_TERMS = 27

_NODES, _WEIGHTS = compute_gauss_legendre(28)
_TAIL_NODES = make_node_table(_NODES, _WEIGHTS)
# Quadrature nodes v on [0, 1] for integrands with a factor v^(a - 1), a > 0. Taking fifth powers of
# the Gauss-Legendre nodes smooths its singularity at 0. Columns: v, log v, weight / v.
_ORIGIN_NODES = make_node_table(_NODES**5, 5 * np.log(_NODES), 5 * _WEIGHTS / _NODES)

type _Exponent = Callable[..., Pair]


def _compute_gamma_exponent(ops: Operations, s: Value, a: Value, x: Value) -> Pair:
    """Return g(s) - g(0) and g'(s), where g(s) = log(t^a exp(-t)) at t = x exp(s)."""
    increment = x * ops.expm1(s)
    return a * s - increment, (a - x) - increment


def _compute_beta_exponent(ops: Operations, s: Value, a: Value, n: Value, x: Value) -> Pair:
    """Return g(s) - g(0) and g'(s), for g(s) = log(t^a (1 - t)^(n - a)), logit t = logit x + s."""
    increment = x * ops.expm1(s)
    return a * s - n * ops.log1p(increment), a - n * (x + increment) / (1 + increment)


def _integrate_tail(
    ops: Operations, exponent: _Exponent, slope: Value, curvature: Value, *parameters: Value
) -> Value:
    """Integrate exp(g(s) - g(0)) from s = 0 in the direction in which the concave g decreases.

    `exponent(ops, s, *parameters)` returns g(s) - g(0) and g'(s). `slope` is g'(0), and `curvature`
    is -g''(0). Newton's method finds the limit at which g has decreased by `_TAIL_LOG_CUTOFF`.
    """
    direction = ops.where(slope > 0, -1.0, 1.0)
    constants = [ops.stop_gradient(parameter) for parameter in parameters]
    rate = abs(slope) / _TAIL_LOG_CUTOFF + ops.sqrt(curvature / (2 * _TAIL_LOG_CUTOFF))
    limit = direction / ops.stop_gradient(rate)
    for _ in range(3):
        log_ratio, gradient = exponent(ops, limit, *constants)
        limit = limit - (log_ratio + _TAIL_LOG_CUTOFF) / gradient

    def evaluate_node(ops: Operations, t: Value, weight: Value, end: Value, *rest: Value) -> Value:
        return weight * ops.exp(exponent(ops, t * end, *rest)[0])

    return abs(limit) * sum_over_nodes(ops, _TAIL_NODES, evaluate_node, limit, *parameters)


def _to_log_cdf_and_sf(ops: Operations, log_tail: Value, is_upper: Value) -> Pair:
    return swap_where(ops, is_upper, log_tail, log1mexp(ops, log_tail))


def scaled_incomplete_gamma(ops: Operations, a: Value, x: Value) -> Value:
    """Return Γ(a, x) / (x^a exp(-x)) if x >= a, or the same ratio for the lower incomplete gamma.

    `a` may be any real number, provided that x >= 2 or a >= 3.
    """
    return _integrate_tail(ops, _compute_gamma_exponent, a - x, x, a, x)


def _sum_gamma_series(ops: Operations, a: Value, x: Value, log_x: Value) -> Value:
    """Return log P(a, x), the log of the regularised lower incomplete gamma function.

    It is log(x^a / Γ(1 + a)) + log(1 + a Σ (-x)^k / (k! (a + k))), summed over k >= 1. The terms
    are added from the last to the first, over a common denominator.
    """
    numerator, denominator = 0.0, 1.0
    for k in range(_SERIES_TERMS, 0, -1):
        factor = a * (1 / k) + 1
        numerator = x * (denominator * ((-1) ** k / k / math.factorial(k)) + numerator * factor)
        denominator = denominator * factor
    log_leading = a * (log_x - log_gamma_slope(ops, ops.constant(1), a))
    return log_leading + ops.log1p(a * numerator / denominator)


def _integrate_gamma_tail(ops: Operations, a: Value, x: Value, _: Value) -> Value:
    return log_gamma_kernel(ops, a, x) + ops.log(scaled_incomplete_gamma(ops, a, x))


def log_incomplete_gamma(ops: Operations, a: Value, x: Value, log_x: Value = None) -> Pair:
    """Return log P(a, x) and log Q(a, x), the regularised lower and upper incomplete gammas.

    `x` must be finite and positive. Pass `log_x` if `x` may have underflowed.
    """
    use_series = (a < _SMALL_SHAPE) & (x < _SMALL_MEAN)
    log_x = ops.log(x) if log_x is None else log_x
    log_tail = cond(ops, use_series, _sum_gamma_series, _integrate_gamma_tail, a, x, log_x)
    return _to_log_cdf_and_sf(ops, log_tail, ~use_series & (x >= a))


def _evaluate_beta_node(
    ops: Operations, v: Value, log_v: Value, weight: Value, a: Value, b: Value, x: Value
) -> Value:
    return weight * ops.exp(a * log_v) * ops.expm1((b - 1) * ops.log1p(-(x * v)))


def _integrate_beta_from_origin(ops: Operations, a: Value, b: Value, x: Value, _: Value) -> Value:
    """Return the log CDF of Beta(a, b) at `x`, by quadrature from 0.

    The CDF is x^a E[(1 - x V)^(b - 1)] / (a B(a, b)), for V ~ Beta(a, 1) and the beta function B.
    """
    log_gamma_rate = log_gamma_slope(ops, b, a) - log_gamma_slope(ops, ops.constant(1), a)
    mean_minus_one = a * sum_over_nodes(ops, _ORIGIN_NODES, _evaluate_beta_node, a, b, x)
    return a * (ops.log(x) + log_gamma_rate) + ops.log1p(mean_minus_one)


def _integrate_beta_tail(ops: Operations, a: Value, b: Value, x: Value, complement: Value) -> Value:
    n = a + b
    ratio = _integrate_tail(ops, _compute_beta_exponent, a - n * x, n * x * complement, a, n, x)
    return log_beta_kernel(ops, a, b, x, complement) + ops.log(ratio)


def log_incomplete_beta(ops: Operations, a: Value, b: Value, x: Value, complement: Value) -> Pair:
    """Return the log CDF and log(1 - CDF) of Beta(a, b) at 0 < x < 1. `complement` is 1 - x."""
    mirrored = x > complement
    # The CDF of Beta(a, b) at x is 1 minus the CDF of Beta(b, a) at 1 - x.
    a, b = swap_where(ops, mirrored, a, b)
    x, complement = swap_where(ops, mirrored, x, complement)
    is_near_origin = (a < _SMALL_SHAPE) & (b * x < _SMALL_MEAN)
    branches = _integrate_beta_from_origin, _integrate_beta_tail
    log_tail = cond(ops, is_near_origin, *branches, a, b, x, complement)
    is_lower = is_near_origin | (a - (a + b) * x > 0)
    return _to_log_cdf_and_sf(ops, log_tail, (is_lower & mirrored) | ~(is_lower | mirrored))
