"""Conversion of other libraries' distributions to forecasts, through registered adapters.

Adapters import the forecast classes, some of which accept external distributions and so need the
adapters. A registry, filled by `distributions/adapters/registration.py`, breaks that cycle.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from properly.forecasts.base import Forecast
    from properly.forecasts.distributions.adapters.density_only import DensityOnlyDistribution


class Adapter(Protocol):
    """The module that converts the distributions of one library."""

    def to_forecast(self, distribution: Any, /, *, jointly: bool, categorical: bool) -> "Forecast":
        """Convert `distribution` to a forecast. `as_forecast` describes the keyword arguments."""

    def to_density_only(self, distribution: Any, /) -> "DensityOnlyDistribution":
        """Wrap `distribution` as a forecast that uses only its density and its sampler."""


_ADAPTERS: list[tuple[Callable[[object], bool], Callable[[], Adapter]]] = []


def register_adapter(is_supported: Callable[[object], bool], load: Callable[[], Adapter]) -> None:
    """Use the adapter that `load` returns for the values that satisfy `is_supported`."""
    _ADAPTERS.append((is_supported, load))


def _find_adapter_loader(value: object) -> Callable[[], Adapter] | None:
    for is_supported, load in _ADAPTERS:
        if is_supported(value):
            return load
    return None


def is_external_distribution(value: object) -> bool:
    """Whether `value` is a PyTorch or SciPy distribution."""
    return _find_adapter_loader(value) is not None


def as_forecast(value: object, *, jointly: bool = False, categorical: bool = False) -> Any:
    """Convert a PyTorch or SciPy distribution to a forecast. Return any other `value` unchanged.

    A multivariate distribution becomes one forecast per variable, unless `jointly` is true. If
    `categorical` is true, a distribution of one-hot vectors becomes a `Categorical`.
    """
    if (load := _find_adapter_loader(value)) is None:
        return value
    return load().to_forecast(value, jointly=jointly, categorical=categorical)


def as_density_only(distribution: object) -> "DensityOnlyDistribution":
    """Wrap a PyTorch or SciPy distribution as a forecast that uses only its density and sampler."""
    if (load := _find_adapter_loader(distribution)) is None:
        raise TypeError(f"a {type(distribution).__name__} is not a PyTorch or SciPy distribution")
    return load().to_density_only(distribution)
