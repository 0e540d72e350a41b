"""The mathematics of distributions, as formulas over their parameters. Start at `base.py`."""
