"""Vectorised exponentials, logarithms and error functions.

LLVM's intrinsics would call the C library once per vector element. These polynomial approximations
are accurate to a few ulps (units in the last place), with coefficients computed at compile time.
Subnormal results become zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from properly.engines.cpu import simd
from properly.engines.cpu.simd import Operand, Value
from properly.engines.erfc_approximation import erfc_integral, fit_tail_polynomial

_LN2 = math.log(2)
# With c = `_ERFC_CENTRE`, (x + c) erfcx(x) is nearly polynomial in (x - c) / (x + c) for x >= 0.
_ERFC_CENTRE = 3.0


def _select_by_dtype(for_float32: int, for_float64: int) -> int:
    return for_float32 if simd.get_target().itemsize == 4 else for_float64


def _get_float_format() -> tuple[int, int]:
    """Return the number of mantissa bits and the exponent bias of the IEEE 754 format."""
    return _select_by_dtype(23, 52), _select_by_dtype(127, 1023)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return sum(coefficients[n] * x**n).

    The even and odd terms use Horner's method separately, which halves the latency.
    """
    square = x * x
    even, odd = (
        functools.reduce(lambda total, c: total * square + c, map(simd.as_vector, part[::-1]))
        for part in (coefficients[::2], coefficients[1::2])
    )
    return odd * x + even


def _split_exp2(high: Value, low: Operand = 0) -> tuple[Value, Value]:
    """Return 2**n and `high + low - n`, where n is the integer nearest to `high + low`."""
    mantissa_bits, bias = _get_float_format()
    # Adding `rounding_offset` rounds a float to its nearest integer n, and leaves n + bias in the
    # lowest mantissa bits of the sum.
    rounding_offset = 1.5 * 2**mantissa_bits + bias
    clamped = simd.maximum(simd.as_vector(-bias), high + low)
    clamped = simd.minimum(simd.as_vector(bias + 1), clamped)
    shifted = clamped + rounding_offset
    integer = shifted - rounding_offset
    fraction = clamped - integer
    if isinstance(low, Value):
        fraction = simd.maximum(simd.as_vector(-1), (high - integer) + low)
        fraction = simd.minimum(simd.as_vector(1), fraction)
    return simd.from_bits(simd.to_bits(shifted) << mantissa_bits), fraction


def _get_exp2_coefficients() -> list[float]:
    """Return the Taylor coefficients of 2**x at 0."""
    return [_LN2**n / math.factorial(n) for n in range(_select_by_dtype(8, 13))]


def _exp2(high: Value, low: Operand = 0) -> Value:
    """Return 2**(high + low), without the rounding error of the sum."""
    scale, fraction = _split_exp2(high, low)
    return _evaluate_polynomial(fraction, _get_exp2_coefficients()) * scale


def _split_normal_log2(x: Value, x_minus_one: Value | None = None) -> tuple[Value, Value]:
    """Return log2(x) as an integer and a fraction in [-1/2, 1/2], for positive, normal `x`.

    With x = m 2**n and √½ <= m < √2, the fraction is 2 atanh((m - 1) / (m + 1)) / ln 2.
    `x_minus_one` replaces m - 1 where n is 0, which avoids cancellation in `log1p`.
    """
    (mantissa_bits, bias), bits = _get_float_format(), simd.to_bits(x)
    one, sqrt_half = simd.to_bits(simd.as_vector(1)), simd.to_bits(simd.as_vector(math.sqrt(0.5)))
    exponent = (bits + (one - sqrt_half)) >> mantissa_bits
    mantissa = simd.from_bits(bits + one - (exponent << mantissa_bits))
    # `float(offset)` has an ulp of 1, so ORing an integer into its bits adds that integer.
    offset = 2**mantissa_bits
    integer = simd.from_bits(exponent | simd.to_bits(simd.as_vector(offset))) - (offset + bias)
    numerator = mantissa - 1
    if x_minus_one is not None:
        numerator = simd.where(integer.equals(0), x_minus_one, numerator)
    ratio = numerator / (mantissa + 1)
    coefficients = [2 / _LN2 / (2 * n + 1) for n in range(_select_by_dtype(5, 10))]
    return integer, ratio * _evaluate_polynomial(ratio * ratio, coefficients)


def _split_log2(x: Value) -> tuple[Value, Value]:
    """Return log2(x) as an integer and a fraction, for any positive `x`, including subnormals."""
    mantissa_bits, bias = _get_float_format()
    is_subnormal = x < 2.0 ** (1 - bias)
    integer, fraction = _split_normal_log2(simd.where(is_subnormal, x * 2.0**mantissa_bits, x))
    return simd.where(is_subnormal, integer - mantissa_bits, integer), fraction


def compute_safe_scale(max_magnitude: Value) -> Value:
    """Return a power of two that scales `max_magnitude` to about `finfo.max ** (1 / 3)`.

    Squares of the scaled values can then be summed without overflow, and rarely underflow.
    """
    mantissa_bits, bias = _get_float_format()
    power_of_two = simd.from_bits(simd.to_bits(max_magnitude) >> mantissa_bits << mantissa_bits)
    return simd.minimum(2.0 ** (bias // 3) / power_of_two, 2.0 ** (bias - 8))


def _is_positive_finite(x: Value) -> Value:
    return (x > 0) & (x < math.inf)


def exp(x: Value) -> Value:
    """Return e**x."""
    return _exp2(x * (1 / _LN2))


def expm1(x: Value) -> Value:
    """Return exp(x) - 1, accurately for small `x`."""
    scale, fraction = _split_exp2(x * (1 / _LN2))
    coefficients = _get_exp2_coefficients()[1:]
    result = fraction * _evaluate_polynomial(fraction, coefficients) * scale + (scale - 1)
    return simd.where(scale.equals(math.inf), scale, result)


def log1p(x: Value) -> Value:
    """Return log(1 + x), accurately for small `x`."""
    integer, fraction = _split_normal_log2(1 + x, x)
    non_finite = simd.where(x.equals(-1), -math.inf, simd.where(x > 0, x, math.nan))
    return simd.where(_is_positive_finite(1 + x), (integer + fraction) * _LN2, non_finite)


def log(x: Value) -> Value:
    """Return the natural logarithm."""
    integer, fraction = _split_normal_log2(x)
    result = simd.Variable((integer + fraction) * _LN2)
    is_special = ~((x >= 2.0 ** (1 - _get_float_format()[1])) & (x < math.inf))
    with simd.when(simd.has_true_lane(is_special)):
        integer, fraction = _split_log2(x)
        non_finite = simd.where(x.equals(0), -math.inf, simd.where(x > 0, x, math.nan))
        fallback = simd.where(_is_positive_finite(x), (integer + fraction) * _LN2, non_finite)
        result.value = simd.where(is_special, fallback, result.value)
    return result.value


def power(x: Value, exponent_high: Value, exponent_low: Value) -> Value:
    """Return x**(exponent_high + exponent_low), for x >= 0 and a positive exponent.

    `exponent_high` must have few significant bits, so that its product with the binary exponent of
    `x` is exact.
    """
    integer, fraction = _split_log2(x)
    high = exponent_high * integer
    result = _exp2(high, exponent_low * integer + (exponent_high + exponent_low) * fraction)
    return simd.where(_is_positive_finite(x), result, x)


@functools.cache
def _fit_erfcx_polynomial(degree: int) -> list[float]:
    import scipy.special

    def compute_scaled_erfcx(t: NDArray[np.float64]) -> Any:
        x = _ERFC_CENTRE * (1 + t) / (1 - t)
        return scipy.special.erfcx(x) * (x + _ERFC_CENTRE)

    chebyshev = np.polynomial.chebyshev
    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_scaled_erfcx, degree)))


def erfcx(x: Value) -> Value:
    """Return exp(x²) erfc(|x|)."""
    reciprocal = 1 / (abs(x) + _ERFC_CENTRE)
    coefficients = _fit_erfcx_polynomial(_select_by_dtype(10, 22))
    return reciprocal * _evaluate_polynomial(1 - 2 * _ERFC_CENTRE * reciprocal, coefficients)


def erfc(x: Value) -> Value:
    """Return the complementary error function."""
    tail = exp(-(x * x)) * erfcx(x)
    return simd.where(x < 0, 2 - tail, tail)


def _evaluate_tail(tail: Callable[[float], float], x: Value) -> Value:
    """Return `tail(|x|)` with a small absolute error, for a `tail` that decays like exp(-x²)."""
    x_max, squaring_count, coefficients = fit_tail_polynomial(tail, simd.get_target().itemsize)
    value = _evaluate_polynomial(simd.minimum(abs(x), x_max) * (2 / x_max) - 1, coefficients)
    for _ in range(squaring_count):
        value *= value
    return value


def erf(x: Value) -> Value:
    """Return the error function, with a small absolute (not relative) error."""
    return simd.sign(x) * (1 - _evaluate_tail(math.erfc, x))


def erf_integral(x: Value) -> Value:
    """Return x erf(x) + exp(-x²) / √π, an antiderivative of erf."""
    return abs(x) + _evaluate_tail(erfc_integral, x)
