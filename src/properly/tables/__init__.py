"""Scoring tables of forecasts. Polars reads, joins and groups; the core does the mathematics."""

from properly.tables.api import score_table

__all__ = ["score_table"]
