"""A custom PyTorch operator for uniform draws, so that compiled graphs redraw on every call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from properly.arrays.host import create_generator
from properly.arrays.shapes import Shape

# The tag `cudagraph_unsafe` excludes the operator from CUDA graphs, whose replay would repeat the
# same random draws.
_TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe


@torch.library.custom_op("properly::uniform", mutates_args=(), tags=_TAGS)
def _draw_uniform(template: Tensor, operands: list[Tensor], seed: int | None) -> Tensor:  # noqa: ARG001
    """Return uniform draws with the shape and device of `template`.

    `operands` is not read. It is passed because `torch.vmap` batches only calls with batched input.
    """
    draws = create_generator(seed).random(tuple(template.shape), np.float32)
    return torch.as_tensor(draws, device=template.device)


@_draw_uniform.register_fake
def _allocate_result(template: Tensor, *_: object) -> Tensor:
    return template.new_empty(template.shape)


@_draw_uniform.register_vmap
def _draw_batch(
    info: Any, _axes: object, template: Tensor, operands: list[Tensor], seed: int | None
) -> tuple[Tensor, int | None]:
    if seed is not None:
        return _draw_uniform(template, operands, seed), None
    return _draw_uniform(template.new_empty((info.batch_size, *template.shape)), operands, None), 0


def draw_traced_uniform(seed: int | None, shape: Shape, operands: Sequence[Tensor]) -> Tensor:
    """Return uniform draws on the device of `operands`, in a form that PyTorch can trace.

    For an integer `seed`, they equal the draws of the NumPy generator `create_generator(seed)`.
    """
    # `torch.compile` merges calls with identical arguments. A new `template` for each call of
    # `_draw_uniform` prevents that.
    template = torch.empty(shape, dtype=torch.float32, device=operands[0].device)
    draws: Tensor = _draw_uniform(template, [operand.detach() for operand in operands], seed)
    return draws
