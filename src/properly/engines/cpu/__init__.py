"""Infrastructure for CPU kernels: the SIMD language, the compiler and the scheduler."""
