"""Checks of whether observations behave like draws from their forecasts."""
