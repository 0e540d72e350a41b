"""PyTorch and SciPy distributions that have no usable CDF, only a density or a sampler."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, override

from properly.arrays.libraries import Array
from properly.arrays.random import Rng, as_numpy_generator
from properly.arrays.shapes import Shape, can_broadcast_together, get_score_shape
from properly.forecasts.base import Forecast


def sample_per_case(
    sample: Callable[[int], Array],
    batch_shape: Shape,
    case_shape: Shape,
    count: int,
    event_shape: Shape = (),
) -> Array:
    """Return independent draws of shape (count, *case_shape, *event_shape).

    `sample(n)` must return draws of shape (n, *batch_shape, *event_shape). `batch_shape` must be
    broadcastable to `case_shape`; draws are not repeated along the broadcast axes.
    """
    extra_ndim = len(case_shape) - len(batch_shape)
    broadcast_axes = [
        axis for axis, size in enumerate(batch_shape, extra_ndim) if size != case_shape[axis]
    ]
    leading = (count, *case_shape[:extra_ndim], *[case_shape[axis] for axis in broadcast_axes])
    draws = sample(math.prod(leading)).reshape(*leading, *batch_shape, *event_shape)
    # Swap each batch axis of size 1 with the leading axis that holds its extra draws.
    for index, axis in enumerate(broadcast_axes):
        draws = draws.swapaxes(1 + extra_ndim + index, 1 + len(broadcast_axes) + axis)
    return draws.reshape(count, *case_shape, *event_shape)


class DensityOnlyDistribution(Forecast):
    """A distribution without a CDF. Subclasses call the density and sampler of their library."""

    def __init__(self, distribution: Any, name: str, shape: Shape, event_shape: Shape) -> None:
        self.distribution, self.name = distribution, name
        self._shape, self.event_shape = shape, event_shape

    @property
    @override
    def shape(self) -> Shape:
        return self._shape

    def evaluate_log_density(self, observed: Array) -> Array:
        """Return the log density of `self.distribution`, or raise NotImplementedError."""
        raise NotImplementedError

    def sample_with_seed(self, count: int, seed: int) -> Array:
        """Return `count` draws along a new first axis, or raise NotImplementedError."""
        raise NotImplementedError

    def sample_cases(self, count: int, case_shape: Shape, seed: int) -> Array:
        """Return draws of shape (count, *case_shape, *event_shape)."""
        sample = functools.partial(self.sample_with_seed, seed=seed)
        return sample_per_case(sample, self.shape, case_shape, count, self.event_shape)

    @override
    def log_density(self, observed: Array) -> Array:
        try:
            return self.evaluate_log_density(observed)
        except NotImplementedError:
            self._raise_unsupported("density")

    @override
    def sample(self, count: int, *, rng: Rng = None) -> Array:
        return self.sample_for_observations((*self.shape, *self.event_shape), count, rng)

    def sample_for_observations(self, observed: Shape, count: int, rng: Rng) -> Array:
        """Return `count` draws per observation, where `observed` is the observations' shape.

        Sharing draws between observations would correlate the observations' ranks among the draws.
        """
        self.check_observed_shape(observed)
        case_shape = get_score_shape(self.shape, observed[: len(observed) - len(self.event_shape)])
        seed = int(as_numpy_generator(rng).integers(1 << 62))
        try:
            return self.sample_cases(operator.index(count), case_shape, seed)
        except NotImplementedError:
            raise TypeError(f"this {self.name} has neither a CDF nor a sampler") from None

    def get_draw_size(self, observed: Shape) -> int:
        """Return the element count of one draw for observations of shape `observed`."""
        return max(math.prod(observed), math.prod((*self.shape, *self.event_shape)))

    @override
    def check_observed_shape(self, observed: Shape) -> None:
        case_ndim = len(observed) - len(self.event_shape)
        has_event_shape = case_ndim >= 0 and observed[case_ndim:] == self.event_shape
        if not (has_event_shape and can_broadcast_together(self.shape, observed[:case_ndim])):
            raise ValueError(
                f"observed has shape {observed}, but this {self.name} has outcomes of shape "
                f"{(*self.shape, *self.event_shape)}; pass observations in that shape"
            )

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("CDF")

    @override
    def compute_quantiles(self, levels: Sequence[float], origin: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("CDF")

    @override
    def resolve_observed(self, observed: Array, one_hot: bool | None) -> tuple[Self, Array]:
        if one_hot:
            raise TypeError(
                f"one_hot=True needs a pr.Categorical forecast, not a {self.name}; leave it out"
            )
        return self, observed

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {}

    @override
    def _raise_unsupported(self, quantity: str, advice: str = "") -> NoReturn:
        raise TypeError(
            f"this {self.name} gives no {quantity} that can be used here; score a pr.Ensemble of "
            "its draws instead, as pr.report does"
        )

    def __repr__(self) -> str:
        return f"<{self.name} forecast for cases of shape {self.shape}>"
