"""Adapters that convert PyTorch and SciPy distributions to forecasts."""
