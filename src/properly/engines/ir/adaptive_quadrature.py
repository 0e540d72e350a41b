"""Adaptive Clenshaw-Curtis quadrature on [0, 1], for integrands with unknown jumps or kinks.

Each integral has its own panels (subintervals), stored along a new first axis. Each round bisects
the panels with the largest error estimates. A panel's nodes include both endpoints, so a jump
cannot go undetected between two panels.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import Array, Namespace, get_device, stop_gradient

_INITIAL_PANEL_COUNT, _SPLITS_PER_ROUND, _MAX_ROUNDS = 32, 8, 48
# An error estimate is treated as rounding noise if it has not halved in `_STALL_ROUNDS` rounds and
# is below `_NOISE_FACTOR` times the tolerance.
_STALL_ROUNDS, _NOISE_FACTOR = 5, 1e4

_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2


def _compute_weights(nodes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return quadrature weights on [0, 1], exact for polynomials of degree below `len(nodes)`."""
    legendre_means = np.eye(len(nodes))[0]
    vandermonde = np.polynomial.legendre.legvander(2 * nodes - 1, len(nodes) - 1)
    return np.linalg.solve(vandermonde.T, legendre_means)


_WEIGHTS = _compute_weights(_NODES)
# The error estimate is the 17-node rule minus the 9-node rule on every second node.
_ERROR_WEIGHTS = _WEIGHTS.copy()
_ERROR_WEIGHTS[::2] -= _compute_weights(_NODES[::2])


def compute_adaptive_integral(
    xp: Namespace, integrand: Callable[[Array], Array], active: Array, like: Array, tolerance: float
) -> Array:
    """Integrate over [0, 1], refining to the relative `tolerance` where the mask `active` is true.

    `like` gives the shape, dtype and device of the result. `integrand` takes nodes of shape
    `(node_count, *like.shape)`.
    """

    def as_first_axis(values: NDArray[np.float64], extra_ndim: int) -> Array:
        array = xp.asarray(values, dtype=like.dtype, device=get_device(like))
        return xp.reshape(array, (-1, *[1] * (like.ndim + extra_ndim)))

    nodes, weights, error_weights = (
        as_first_axis(values, 1) for values in (_NODES, _WEIGHTS, _ERROR_WEIGHTS)
    )

    def integrate_panels(start: Array, width: Array) -> list[Array]:
        """Return [start, width, integral, error estimate] of each [start, start + width]."""
        points = start + width * nodes
        values = xp.reshape(integrand(xp.reshape(points, (-1, *like.shape))), points.shape)
        error = width * abs(xp.sum(error_weights * stop_gradient(values), axis=0))
        return [start, width, width * xp.sum(weights * values, axis=0), error]

    start = as_first_axis(np.arange(_INITIAL_PANEL_COUNT) / _INITIAL_PANEL_COUNT, 0)
    start = start + xp.zeros_like(like)
    panels = integrate_panels(start, xp.full_like(start, 1 / _INITIAL_PANEL_COUNT))
    integral, past_errors = xp.sum(panels[2], axis=0), [np.inf] * _STALL_ROUNDS
    for _ in range(_MAX_ROUNDS):
        error, max_error = xp.sum(panels[3], axis=0), tolerance * abs(stop_gradient(integral))
        is_noise = (error < _NOISE_FACTOR * max_error) & (2 * error > past_errors[-_STALL_ROUNDS])
        active = active & (error > max_error) & ~is_noise
        if not xp.any(active):
            break
        past_errors.append(error)
        order = xp.argsort(-panels[3], axis=0)
        panels = [xp.take_along_axis(field, order, axis=0) for field in panels]
        start, half = panels[0][:_SPLITS_PER_ROUND], panels[1][:_SPLITS_PER_ROUND] / 2
        halves = integrate_panels(xp.concat([start, start + half]), xp.concat([half, half]))
        panels = [
            xp.concat([new, old[_SPLITS_PER_ROUND:]])
            for new, old in zip(halves, panels, strict=True)
        ]
        integral = xp.where(active, xp.sum(panels[2], axis=0), integral)
    return integral
