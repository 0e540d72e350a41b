"""Scores of (forecast, observed) pairs, called cases: one number per case, and lower is better."""
