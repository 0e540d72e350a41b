"""Registration of the PyTorch and SciPy adapters, each of which is imported on first use."""

import sys

from properly.forecasts.distributions.adapters.scipy_compat import is_scipy_distribution
from properly.forecasts.external import Adapter, register_adapter


def _is_torch_distribution(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.distributions.Distribution)


def _load_torch_adapter() -> Adapter:
    import properly.forecasts.distributions.adapters.torch_adapter as torch_adapter

    return torch_adapter


def _load_scipy_adapter() -> Adapter:
    import properly.forecasts.distributions.adapters.scipy_adapter as scipy_adapter

    return scipy_adapter


def register_builtin_adapters() -> None:
    """Register the adapters for PyTorch and SciPy."""
    register_adapter(_is_torch_distribution, _load_torch_adapter)
    register_adapter(is_scipy_distribution, _load_scipy_adapter)
