"""The CRPS of an ensemble."""
