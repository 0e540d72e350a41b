"""Reports: what is wrong with a forecast, by how much, and how sure that is."""

from properly.reports.api import report

__all__ = ["report"]
