"""The subclasses of `Primitive`, each with its array API reference and its kernels."""
