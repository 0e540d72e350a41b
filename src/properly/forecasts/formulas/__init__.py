"""Per-case formulas of the forecast types, which `properly.engines` evaluates or compiles."""
