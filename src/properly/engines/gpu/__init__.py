"""Computes on PyTorch GPU tensors, with Triton kernels or with array API calls in chunks."""
