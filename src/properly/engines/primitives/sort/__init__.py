"""Sorting ensemble members along the last axis, and selecting their order statistics."""
