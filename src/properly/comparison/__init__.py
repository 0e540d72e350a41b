"""Rankings of models, with tests and confidence intervals for their score differences."""
