"""Random draws that do not use or change any library's global generator."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from properly.arrays.host import create_generator, to_host
from properly.arrays.jax_compat import is_jax_reusing_constants
from properly.arrays.libraries import Array, is_jax, is_tensor, is_traced
from properly.arrays.shapes import Shape
from properly.arrays.torch_compat import is_torch_reusing_constants

type Rng = Any
"""None for fresh entropy, an integer seed, a NumPy or PyTorch generator, or a JAX key."""

FIXED_SEED = 0
"""The default seed of reports, comparisons and figures, so that they are reproducible."""

_SEED_LIMIT = 1 << 63


def _check_draws_not_constant(rng: Rng) -> None:
    if is_jax_reusing_constants():
        transforms = "jax.jit, scan or vmap"
        advice = "pass a JAX key as an argument of the transformed function, and use it as rng=key"
    elif (rng is None or isinstance(rng, np.random.Generator)) and is_torch_reusing_constants():
        transforms = "torch.vmap, export or make_fx"
        advice = "call this outside the transformation, or pass an integer seed to accept that"
    else:
        return
    value = "None" if rng is None else "a generator"
    raise ValueError(
        f"rng is {value}, which under {transforms} would draw once, at trace time, and repeat "
        f"those draws in every batch; {advice}"
    )


def as_generator(rng: Rng) -> Rng:
    """Return a new NumPy generator if `rng` is None or a seed, and otherwise `rng` itself."""
    if rng is None:
        _check_draws_not_constant(rng)
        return create_generator(None)
    if isinstance(rng, (int, np.integer)) and rng >= 0:
        return create_generator(int(rng))
    if isinstance(rng, (np.random.Generator, getattr(sys.modules.get("torch"), "Generator", ()))):
        _check_draws_not_constant(rng)
        return rng
    if is_jax(rng):
        return rng
    raise TypeError(
        "rng must be a seed of 0 or more, a numpy.random.Generator, a torch.Generator or a JAX "
        f"key; got {rng!r}"
    )


def as_stateless_rng(rng: Rng) -> Rng:
    """Return `rng` if it is a seed or a JAX key, and otherwise a seed drawn from `rng`."""
    if isinstance(rng, (int, np.integer)) or is_jax(rng):
        return rng
    return int(as_numpy_generator(rng).integers(_SEED_LIMIT))


def check_rng_for_loss(rng: Rng, name: str, *arrays: Array) -> None:
    """Raise if `rng` is None and one of `arrays` is traced by JAX or requires a gradient."""
    if rng is None and any([a.requires_grad if is_tensor(a) else is_traced(a) for a in arrays]):  # noqa: C419
        raise ValueError(
            f"as a loss, {name} needs rng=, so that training is reproducible; pass a generator "
            "that you keep, such as numpy.random.default_rng(0), or a new JAX key at each step"
        )


def draw_uniform(rng: Rng, shape: Shape, operands: Iterable[Array] = ()) -> Array:
    """Draw float32 values from [0, 1). Each value depends only on the seed and its flat index.

    `operands` are the arrays being scored. If PyTorch is tracing them, as in `torch.compile`, the
    draw is recorded as a custom operator, so that the traced program draws again on every run
    instead of reusing constants.
    """
    if isinstance(rng, CounterBasedRng):
        return rng.draw_uniform(shape)
    if rng is None or (type(rng) is int and 0 <= rng < _SEED_LIMIT):
        tensors = [operand for operand in operands if is_tensor(operand)]
        if tensors and is_traced(tensors[0]):
            import properly.arrays.random_operator as random_operator

            return random_operator.draw_traced_uniform(rng, shape, tensors)
    generator = as_generator(rng)
    if isinstance(generator, np.random.Generator):
        return np.asarray(generator.random(shape, np.float32))
    if is_jax(generator):
        return sys.modules["jax"].random.uniform(generator, shape, np.float32)
    torch = sys.modules["torch"]
    return torch.rand(shape, generator=generator, dtype=torch.float32, device=generator.device)


def as_numpy_generator(rng: Rng) -> "np.random.Generator":
    """Return `rng` as a NumPy generator. A PyTorch generator or JAX key seeds a new generator."""
    if isinstance(rng, CounterBasedRng):
        return np.random.default_rng(rng.seed)
    generator = as_generator(rng)
    if isinstance(generator, np.random.Generator):
        return generator
    return np.random.default_rng(to_host(draw_uniform(generator, (4,))).view(np.uint32))


class CounterBasedRng:
    """A generator whose draws depend only on `seed` and `positions`, and so not on chunking.

    `positions` holds the flat index of each element of a chunk within the whole array.
    """

    def __init__(self, seed: int, positions: Array) -> None:
        self.seed, self.positions = seed, positions

    @np.errstate(over="ignore")
    def draw_uniform(self, shape: Shape) -> Array:
        """Return float32 values from [0, 1), by the SplitMix64 generator."""
        bits = self.positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self.seed)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        draws = (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
        return np.broadcast_to(draws, shape)
