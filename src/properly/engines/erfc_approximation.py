"""Polynomial fits of functions that decay like exp(-x²), shared by the CPU kernels and JAX.

The fourth or eighth root of such a function is close to a polynomial. Evaluating that polynomial
and squaring it repeatedly needs neither a division nor an exponential.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class TailPolynomial(NamedTuple):
    """A polynomial p that approximates a decaying function f on [0, x_max].

    f(x) ≈ p(2 x / x_max - 1) ** (2 ** squaring_count). `coefficients` starts with the constant
    term.
    """

    x_max: int
    squaring_count: int
    coefficients: list[float]


@functools.cache
def fit_tail_polynomial(tail: Callable[[float], float], itemsize: int) -> TailPolynomial:
    """Fit a polynomial to `tail(x) ** (1 / 2**squaring_count)`, for floats of `itemsize` bytes.

    The least-squares weights minimise the absolute error of `tail`, rather than that of its root.
    """
    x_max, squaring_count, degree = (4, 2, 9) if itemsize == 4 else (6, 3, 21)
    chebyshev, exponent = np.polynomial.chebyshev, 2**squaring_count
    t = chebyshev.chebpts2(400)
    roots = np.array([tail(x) for x in (t + 1) * x_max / 2]) ** (1 / exponent)
    weights = np.maximum(roots ** (exponent - 1), roots[-1] ** (exponent / 2))
    coefficients = chebyshev.cheb2poly(chebyshev.chebfit(t, roots, degree, w=weights))
    return TailPolynomial(x_max, squaring_count, coefficients.tolist())


def erfc_integral(x: float) -> float:
    """Return the integral of erfc from `x` to infinity."""
    return math.exp(-x * x) / math.sqrt(math.pi) - x * math.erfc(x)
