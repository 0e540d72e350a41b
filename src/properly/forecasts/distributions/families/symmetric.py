"""The base class of the symmetric location-scale families."""

from typing import ClassVar, override

from properly.arrays.host import as_host_view
from properly.arrays.libraries import Array, is_on_host
from properly.arrays.random import Rng
from properly.engines.ir import Operations, Value
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import LOC_AND_SCALE
from properly.forecasts.distributions.impl.location_scale import SymmetricImpl
from properly.forecasts.distributions.parametric import ParameterRanges


def _compute_hpd_level(ops: Operations, impl: SymmetricImpl, y: Value, draw: Value = 1.0) -> Value:
    return ops.where((impl.scale == 0) & (y == impl.loc), draw, impl.hpd_level(ops, y))


class SymmetricFamily(Distribution):
    """A symmetric unimodal family, whose highest-density level (`hpd_level`) has a closed form."""

    domains = LOC_AND_SCALE
    full_precision_operands: ClassVar[tuple[str, ...]] = ("loc",)
    float32_safe_ranges: ParameterRanges = ()

    @override
    def _can_have_atoms(self) -> bool:
        scale = self.parameters["scale"]
        if isinstance(scale, (float, int)):
            return scale == 0
        return not (is_on_host(scale) and scale.itemsize > 2 and bool(as_host_view(scale).all()))

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        draws = {"draw": self._draw_tie_breakers(observed, rng)} if self._can_have_atoms() else {}
        return self.evaluate_impl(_compute_hpd_level, observed, **draws)
