"""Reading a shift, a spread factor and heavy tails from PIT values.

Outcomes are modelled as normal about a normal forecast, with a shift and a scale. The model is
exact for every calibrated forecast, and gives approximate sizes for the others.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import bdtr, ndtr

from properly.reports.evidence import Form

Floats = NDArray[Any]

TAIL = 0.01
_EDGES = np.linspace(-8, 8, 1601)
_SMOOTH = 200  # Members past which ranks are as good as a CDF.
_STEP = 1e-3
_FARTHEST = 2.5


def components(pit: Floats) -> tuple[Floats, Floats, Floats]:
    """Return measures of shift, spread and tails, each of mean 0 for a uniform PIT."""
    shift = pit - 0.5
    return shift, shift * shift - 1 / 12, (abs(shift) > 0.5 - TAIL) - np.float32(2 * TAIL)


def _between(knots: Floats) -> Floats:
    """Return the mean of each component between neighbouring knots."""
    shift = knots - 0.5
    tails = np.minimum(knots, TAIL) + np.maximum(knots - (1 - TAIL), 0)
    integrals = np.array([shift**2 / 2, shift**3 / 3 - knots / 12, tails - 2 * TAIL * knots])
    return np.asarray(np.diff(integrals) / np.diff(knots))


@functools.lru_cache(32)
def _given_outcome(form: Form) -> Floats:
    """Return the components to be expected of an outcome at each standard normal value."""
    cdf = ndtr(np.concatenate([[-9], (_EDGES[1:] + _EDGES[:-1]) / 2, [9]]))
    if form.levels:
        knots = np.unique([0, *form.levels, 1])
        return _between(knots)[:, knots.searchsorted(cdf).clip(1, len(knots) - 1) - 1]
    if 0 < form.members <= _SMOOTH:
        chances = np.diff(
            bdtr(np.arange(form.members + 1)[:, None], form.members, cdf), axis=0, prepend=0
        )
        return np.asarray(_between(np.linspace(0, 1, form.members + 2)) @ chances)
    return np.array(components(cdf))


def expected(form: Form, fault: Floats) -> Floats:
    """Return the mean components under a fault: a shift, and the logarithm of a scale."""

    def masses(shift: float, scale: float) -> Floats:
        return np.asarray(np.diff(ndtr((_EDGES - shift) / scale), prepend=0, append=1))

    return np.asarray(_given_outcome(form) @ (masses(fault[0], np.exp(fault[1])) - masses(0, 1)))


def slopes(form: Form, fault: Floats) -> Floats:
    """Return the derivatives of `expected`, as (component, parameter)."""
    steps = _STEP * np.eye(2)
    rises = [expected(form, fault + step) - expected(form, fault - step) for step in steps]
    return np.asarray(np.transpose(rises) / (2 * _STEP))


def shows_spread(form: Form, means: Floats) -> bool:
    """Whether the PIT can: not once a bias has pushed nearly all outcomes to one end."""
    if form.members == 1 or len(form.levels) == 1:
        return False
    lowest, highest = (expected(form, np.array([side * _FARTHEST, 0]))[0] for side in (-1, 1))
    return bool(lowest < means[0] < highest)


def fit(form: Form, means: Floats, *, scaled: bool = True) -> Floats:
    """Return the fault that explains the mean components. Unless `scaled`, it is only a shift."""
    free = 1 + scaled

    def misses(values: Floats) -> Floats:
        return np.asarray(100 * (expected(form, np.append(values, 0)) - means)[:free])

    bounds = np.array([6.0, 3.0])[:free]
    return np.append(least_squares(misses, np.zeros(free), bounds=(-bounds, bounds)).x, 0)[:2]
