"""Random benchmark input: shapes, memory layouts, dtypes and edge-case value distributions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from benchmarks import families

Arrays = tuple[np.ndarray, ...]

_DATA: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda x: x,
    "mostly ties": lambda x: (x - 1).clip(0).round(),
    "sorted": lambda x: np.sort(x, axis=min(1, x.ndim - 1)),
    "constant": np.ones_like,
    "heavy tails": lambda x: x * np.exp(x * x),
    "far from zero": lambda x: x + 101_325,
}


def _make_strided_array(x: np.ndarray) -> np.ndarray:
    return np.repeat(x, 2, axis=0)[::2]


def _to_member_major_layout(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1) if x.ndim > 1 else x


_LAYOUTS = {
    "cases first": lambda x: x,
    "members first": _to_member_major_layout,
    "every other case": _make_strided_array,
}


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    """Return an integer whose logarithm is uniform between ``log(low)`` and ``log(high)``."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def make_levels(size: int) -> np.ndarray:
    """Return the quantile levels i / (size + 1) for i = 1, ..., `size`."""
    return np.arange(1, size + 1) / (size + 1)


class InputSpec(NamedTuple):
    """Describes a benchmark input, except for its total size. `data` is a key of `_DATA`."""

    input_type: str
    size: int
    """The number of members, levels, bins or categories per forecast; 0 for one huge ensemble."""
    variables: int
    dtype: str
    layout: str
    data: str

    def get_shape(self, values: int) -> tuple[int, ...]:
        """Return the shape of a forecast with about `values` elements."""
        if self.input_type.split()[0] in ("normal", "binary", "pit", "family"):
            return (values,)
        cases = max(1, values // (self.size * self.variables)) if self.size else 1
        shape = cases, self.size or values
        return (*shape, self.variables) if self.input_type == "vectors" else shape

    def generate_arrays(self, values: int) -> Arrays:
        """Return (observations, *forecast arrays), for a forecast of about `values` elements."""
        if self.input_type.startswith("family"):
            y, *parameters = families.draw_observations_and_parameters(
                self.input_type.split()[1], values, self.dtype
            )
            return y, *map(_LAYOUTS[self.layout], parameters)
        shape, rng = self.get_shape(values), np.random.default_rng(values)
        x, y = (
            _DATA[self.data](rng.standard_normal(array_shape, self.dtype))
            for array_shape in (shape, (shape[0], *shape[2:]))
        )
        rest = ()
        if self.input_type in ("normal", "weighted"):
            rest = (0.5 + rng.random(shape, self.dtype),)
        elif self.input_type == "quantiles":
            x = x[:, :1] + ndtri(make_levels(shape[1])).astype(self.dtype)
        elif self.input_type in ("binary", "pit"):
            x, y = (1 + abs(x)) / (3 + abs(x)), (y > 0).astype(self.dtype)
        elif self.input_type in ("categories", "bins", "grid"):
            x = (abs(x) + 1) / (abs(x) + 1).sum(1, keepdims=True)
            is_class = self.input_type == "categories"
            y = rng.integers(shape[1], size=shape[0]) if is_class else y
        return y, *map(_LAYOUTS[self.layout], (x, *rest))


def draw_input_spec(rng: np.random.Generator, input_type: str, *, is_quadratic: bool) -> InputSpec:
    """Draw a random `InputSpec`. If the score `is_quadratic` in ensemble size, keep that small."""
    size = draw_log_uniform(rng, 3, 200 if is_quadratic or input_type != "members" else 3000)
    # Favour powers of two, because properly switches between compiled kernels at those sizes.
    size = rng.choice([size, 2 ** round(math.log2(size)), 2, 0], p=[0.55, 0.25, 0.1, 0.1])
    size = int(size if input_type == "members" and not is_quadratic else size or 2)
    variables = draw_log_uniform(rng, 2, 60) if input_type == "vectors" else 1
    dtype, layout = rng.choice(["float32", "float64"]), rng.choice([*_LAYOUTS], p=[0.5, 0.35, 0.15])
    data = "its own draws" if input_type.startswith("family") else str(rng.choice([*_DATA]))
    return InputSpec(input_type, size, variables, str(dtype), str(layout), data)
