"""A new operation, defined by subclassing `Primitive`, runs on NumPy, PyTorch and JAX arrays.

The subclass needs no registration.
"""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch

import properly as pr
from properly.arrays.libraries import get_namespace
from properly.engines import dispatch
from properly.engines.gpu import chunking, device
from properly.engines.primitive import Primitive

X = np.random.default_rng(0).normal(size=(50, 4))
EXPECTED_VALUES, EXPECTED_GRADIENT = 3 * (X**2).sum(-1), 6 * X


@dataclass(frozen=True)
class SumOfSquares(Primitive):
    """An operation with no compiled kernels: it defines only `Primitive`'s abstract members."""

    factor: float

    core_ndims = (1,)

    def compute_reference(self, xp, operands):
        return [self.factor * xp.sum(operands[0] ** 2, axis=-1)]


@pytest.fixture
def kernel_calls():
    return []


@pytest.fixture(params=["reference", "numba"])
def engine(request):
    return request.param


@pytest.fixture
def compute_sum(engine, kernel_calls):
    """Yield a function that runs `SumOfSquares`, with fake CPU kernels if `engine` is "numba"."""

    class WithKernels(SumOfSquares):
        def get_unsupported_reason(self, engine, _operands, _needs_grad=()):
            return None if engine == "numba" else "no GPU kernel"

        def prepare_cpu_kernel(self, _operands):
            def compute_outputs(operands):
                kernel_calls.append("forward")
                return [self.factor * np.vecdot(operands[0], operands[0])], True

            return compute_outputs

        def prepare_cpu_gradients(self, *_arrays):
            def fill_gradient(arrays):
                kernel_calls.append("backward")
                values, grad_output, gradient = arrays
                gradient[...] = 2 * self.factor * values * grad_output[..., None]

            return fill_gradient

    primitive = (WithKernels if engine == "numba" else SumOfSquares)(3.0)
    with pr.use_engine("numba"):
        yield lambda x: dispatch.run_primitive(primitive, get_namespace(x), [x])[0]


def test_custom_primitive_accepts_numpy_input(compute_sum, engine, kernel_calls):
    np.testing.assert_allclose(compute_sum(X), EXPECTED_VALUES)
    assert kernel_calls == (["forward"] if engine == "numba" else [])
    assert pr.engine_of(compute_sum, X).engine == engine


def test_custom_primitive_supports_torch_autograd(compute_sum, engine, kernel_calls):
    x = torch.tensor(X, requires_grad=True)
    values = compute_sum(x)
    values.sum().backward()
    np.testing.assert_allclose(values.detach(), EXPECTED_VALUES)
    np.testing.assert_allclose(x.grad, EXPECTED_GRADIENT)
    assert kernel_calls == (["forward", "backward"] if engine == "numba" else [])


def test_torch_device_uses_chunked_reference(compute_sum, kernel_calls, monkeypatch):
    monkeypatch.setattr(device, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(chunking, "_CHUNK_ELEMENTS", 40)
    x = torch.tensor(X, requires_grad=True)
    values = compute_sum(x)
    assert "Primitive" in values.grad_fn.name()
    np.testing.assert_allclose(values.detach(), EXPECTED_VALUES)
    np.testing.assert_allclose(torch.autograd.grad(values.sum(), x)[0], EXPECTED_GRADIENT)
    assert not kernel_calls


def test_custom_primitive_supports_jax_jit_grad_and_vmap(compute_sum, engine, kernel_calls):
    np.testing.assert_allclose(jax.jit(compute_sum)(X), EXPECTED_VALUES)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(compute_sum)))(X), EXPECTED_GRADIENT)
    assert kernel_calls == (["forward", "backward"] if engine == "numba" else [])
