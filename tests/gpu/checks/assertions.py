"""Random inputs on the device under test, and comparison with float64 reference results."""

import torch

import properly as pr
from properly.engines.gpu import device

DEVICE = device.DEVICE_TYPE
RELATIVE_TOLERANCE = 1e-5


def draw_tensor(*shape, dtype=torch.float32, offset=0.0, scale=1.0, ties=False):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (offset + scale * ((2 * values).round() if ties else values)).to(DEVICE, dtype)


def make_scorer(score, axis, **options):
    return lambda x, y: score(pr.Ensemble(x, axis=axis), y, **options)


def compute_with_gradients(call, tensors, grad_indices=(0, 1)):
    """Return the scores, then their weighted sum's gradient for each tensor in `grad_indices`."""
    leaves = [a.detach().requires_grad_(index in grad_indices) for index, a in enumerate(tensors)]
    scores = call(*leaves)
    if not grad_indices:
        return [scores]
    grad_output = torch.arange(scores.numel(), device=scores.device).view(scores.shape) % 5 - 1.5
    gradients = torch.autograd.grad(
        scores, [leaves[index] for index in grad_indices], grad_output.to(scores)
    )
    return [scores.detach(), *gradients]


def assert_within_tolerance(actual, expected, tolerance):
    actual, finite = actual.double(), expected.isfinite()
    assert actual.shape == expected.shape
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    excess = ((actual - expected).abs() - tolerance)[finite]
    assert (excess <= 0).all(), f"error exceeds tolerance by {excess.max().item():.3g}"


def assert_matches_reference(call, *tensors, grad_indices=(0, 1), term=None):
    """Assert that the scores and gradients of `call` match the `reference` engine in float64.

    The score tolerance is relative to `term`, or to the expected score if `term` is None.
    """
    score, *gradients = compute_with_gradients(call, tensors, grad_indices)
    with pr.use_engine("reference"):
        expected_score, *expected_gradients = compute_with_gradients(
            call, [tensor.double() for tensor in tensors], grad_indices
        )
    assert (score.dtype, score.device) == (torch.float32, tensors[0].device)
    assert_within_tolerance(
        score, expected_score, RELATIVE_TOLERANCE * (expected_score.abs() if term is None else term)
    )
    for index, gradient, expected in zip(grad_indices, gradients, expected_gradients, strict=True):
        info = torch.finfo(tensors[index].dtype)
        assert gradient.dtype == tensors[index].dtype
        assert gradient.isfinite().all()
        rounding = info.eps * (expected.abs() + info.smallest_normal)
        assert_within_tolerance(
            gradient, expected, RELATIVE_TOLERANCE * expected.abs().max() + rounding
        )
    return score, *gradients
