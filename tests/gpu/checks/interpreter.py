"""Runs the Triton kernels on CPU tensors, through Triton's interpreter."""

import os

import numpy as np


def enable_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    from properly.arrays import libraries
    from properly.engines.gpu import device

    device.DEVICE_TYPE = "cpu"
    # Treat CPU tensors as GPU tensors, so that `properly` never reads their values on the host.
    libraries.is_dense_cpu_tensor = lambda _tensor: False
    _patch_for_speed()
    _patch_memory_access()


def inject_relative_error(monkeypatch, error):
    """Multiply by `1 + error` the results of operations that a GPU computes approximately."""
    from triton.runtime.interpreter import InterpreterBuilder

    def wrap_with_error(exact):
        def compute_with_error(self, *operands):
            result = exact(self, *operands)
            result.data = result.data * result.data.dtype.type(1 + error)
            return result

        return compute_with_error

    for name in "create_sqrt", "create_rsqrt", "create_exp2", "create_fdiv":
        monkeypatch.setattr(
            InterpreterBuilder, name, wrap_with_error(getattr(InterpreterBuilder, name))
        )


def _patch_for_speed():
    """Speed up Triton's interpreter: vectorise reductions and scans, and skip repeated set-up."""
    import triton.language as tl
    from triton.runtime import interpreter

    def call_nested_kernel(self, *arguments, **options):
        # Triton patches `triton.language` on every nested call. Once per module is enough.
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **options)

    def reset_patches_and_launch(self, *arguments, **constants):
        patched.clear()
        return launch(self, *arguments, **constants)

    patched, launch = set(), interpreter.GridExecutor.__call__
    interpreter.InterpretedFunction.__call__ = call_nested_kernel
    interpreter.GridExecutor.__call__ = reset_patches_and_launch
    reduce, scan = interpreter.ReduceOps.generic_reduce, interpreter.ScanOps.generic_scan

    def run_vectorised_reduction(self, inputs):
        if self.combine_fn is not tl.standard._xor_combine:
            return reduce(self, inputs)
        result = np.bitwise_xor.reduce(inputs[0].handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, inputs[0].dtype)

    def run_vectorised_scan(self, inputs):
        if self.combine_fn.fn.__name__ != "_select_maximum":
            return scan(self, inputs)
        result = np.maximum.accumulate(inputs[0].handle.data, self.axis)
        return [self.to_tensor(result, inputs[0].dtype)]

    interpreter.ReduceOps.generic_reduce = run_vectorised_reduction
    interpreter.ScanOps.generic_scan = run_vectorised_scan


def _patch_memory_access():
    """Make accesses outside a kernel's tensors fail, and masked-out loads return garbage."""
    from triton.runtime import interpreter

    builder, executor, spans = interpreter.InterpreterBuilder, interpreter.GridExecutor, []
    launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store

    def record_bounds_and_launch(self, *arguments, **constants):
        spans.clear()
        for argument in arguments:
            tensor = argument[0] if isinstance(argument, tuple) else argument
            if hasattr(tensor, "data_ptr"):
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize))
        return launch(self, *arguments, **constants)

    def check_bounds(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            assert any(start <= low and high <= end for start, end in spans), "out of bounds"

    def load_with_bounds_check(self, pointers, mask, other, *rest):
        check_bounds(pointers, mask)
        result = load(self, pointers, mask, other, *rest)
        if other is None and result.data.dtype.kind == "f":
            result.data = np.where(mask.data, result.data, result.data.dtype.type(12345))
        return result

    def store_with_bounds_check(self, pointers, value, mask, *rest):
        check_bounds(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    executor.__call__ = record_bounds_and_launch
    builder.create_masked_load, builder.create_masked_store = (
        load_with_bounds_check,
        store_with_bounds_check,
    )
