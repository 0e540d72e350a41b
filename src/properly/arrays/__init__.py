"""Array libraries, dtypes, shapes, input validation and random numbers."""
