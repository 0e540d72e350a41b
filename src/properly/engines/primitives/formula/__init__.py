"""Evaluates a function written with `engines.ir.ops`, on arrays or as one compiled kernel."""

from properly.engines.primitives.formula.primitive import compute_vector_states, evaluate_formula

__all__ = ["compute_vector_states", "evaluate_formula"]
