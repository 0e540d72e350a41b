"""Benchmarks of the public API against other libraries, called peers. Run `make bench`."""
