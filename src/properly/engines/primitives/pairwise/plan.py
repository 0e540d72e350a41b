"""The compile-time parameters of the energy, Gaussian kernel and variogram score kernels."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.engines.cpu.plans import Layout

REGISTER_BLOCK = 4
"""The number of points that a kernel pairs with other points at once, summing in registers."""


class PairwiseSpec(NamedTuple):
    """Selects the energy, Gaussian kernel or variogram score, and holds its parameter."""

    is_energy: bool
    """True for the energy and Gaussian kernel scores; False for the variogram score."""
    exponent: float
    """The power of the squared distance (energy), or of the absolute difference (variogram)."""
    bandwidth: float | None = None
    """If set, compute the Gaussian kernel score. `exponent` must then be 1."""

    @property
    def point_axis(self) -> int:
        """The axis of a (case, member, variable) array over whose pairs the score sums."""
        return 1 if self.is_energy else 2

    @property
    def static_exponent(self) -> float | None:
        """`exponent` if the kernels are specialised for it, and otherwise None."""
        return self.exponent if self.exponent in (0.5, 1, 2) else None

    def estimate_pair_work(self, coordinate_count: int) -> int:
        """Return the cost of a pair of points. A squared difference costs 1, a square root 10."""
        return coordinate_count + 10 if self.is_energy else 10 * coordinate_count

    def pack_options(self, dtype: np.dtype[np.floating], split: int = 0) -> NDArray[np.floating]:
        """Return the kernel's "options" array: two parameters of the score, then `split`.

        The parameters are `exponent` rounded to a multiple of 1/256 and the remainder, for
        `special.power`. With a `bandwidth` h they are a power of two s and a rate r, such that
        exp(-d² / 2h²) = 2^(-r (s d)²) for any distance d.
        """
        if self.bandwidth is not None:
            mantissa, power = math.frexp(self.bandwidth)
            rate = 0.5 / math.log(2) / mantissa**2
            return np.array([[[2.0**-power, rate, split]]], dtype)
        high = round(self.exponent * 256) / 256
        return np.array([[[high, self.exponent - high, split]]], dtype)


class PairwisePlan(NamedTuple):
    """The compile-time parameters of a kernel."""

    is_high_dim: bool
    """Whether the SIMD lanes hold the coordinates of one forecast, instead of one forecast each."""
    itemsize: int
    lanes: int
    is_energy: bool
    static_exponent: float | None
    unrolled_coordinate_count: int | None
    layouts: tuple[tuple[str, Layout], ...]
    """The name and layout of each input, and then of each output."""
    is_gaussian: bool = False


def is_output(name: str) -> bool:
    """Whether the kernels write to the array called `name`."""
    return name.endswith(("score", "sums", "_gradient"))
