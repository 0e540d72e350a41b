"""The Laplace distribution."""

from typing import override

from properly.arrays.libraries import Array
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions.families.symmetric import SymmetricFamily
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl
from properly.forecasts.distributions.special import LOG_2


class LaplaceImpl(SymmetricImpl):
    """`loc + scale * Z`, where Z has the density exp(-|z|) / 2."""

    standard_variance = 2.0
    half_gini = 0.75

    @override
    def log_sf(self, ops: Operations, a: Value) -> Value:
        return -a - LOG_2

    @override
    def standard_log_density(self, ops: Operations, z: Value) -> Value:
        return -abs(z) - LOG_2

    @override
    def twice_expected_excess(self, ops: Operations, a: Value) -> Value:
        return ops.exp(-a)

    @override
    def invert_log_sf(self, ops: Operations, log_tail: Value) -> Value:
        return -log_tail - LOG_2


class Laplace(SymmetricFamily):
    r"""A Laplace distribution for each case, with the density :math:`e^{-|z|} / (2\, scale)`.

    Parameters
    ----------
    loc, scale
        The location and scale, with :math:`z = (y - loc) / scale`.

    Examples
    --------
    >>> print(pr.crps(pr.Laplace(0, 1), 0))
    0.25
    """

    build_impl = LaplaceImpl.from_parameters

    def __init__(self, loc: Array, scale: Array) -> None:
        super().__init__(loc=loc, scale=scale)
