"""Support for xarray and pandas input: align it by label, then score unlabelled arrays."""
