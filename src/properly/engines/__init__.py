"""The computations behind the scores, and their execution on each array library and device.

A `Primitive` describes one computation. `run_primitive` runs it on the *engine* that
`select_engine` chooses: "reference" (a formula in array API operations), "numba" (a CPU kernel) or
"triton" (a GPU kernel).
"""
