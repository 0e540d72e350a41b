"""Forecasts that are parametric distributions, and adapters for those of PyTorch and SciPy."""
