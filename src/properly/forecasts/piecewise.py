"""Forecasts given as a histogram, or as a density on a grid."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, override

import numpy as np

from properly.arrays.libraries import Array
from properly.arrays.operands import as_array, get_float_bits, is_python_data
from properly.arrays.random import Rng
from properly.arrays.shapes import move_axis_last, normalise_axis
from properly.arrays.validation import check_values
from properly.engines.ir import Value
from properly.forecasts import base
from properly.forecasts.base import ArgumentSpec, ArgumentSpecs, CoreAxes, Operands
from properly.forecasts.formulas import segments
from properly.forecasts.formulas.regions import Bound
from properly.forecasts.levels import Levels

_ENDPOINT_OPERANDS = ("lower", "upper", "bottom", "top")


class _Piecewise(base.ArrayForecast, base.LazilyValidatedForecast):
    """A density with `values` between increasing `points` (`Binned`) or at them (`Gridded`)."""

    full_precision_operands = _ENDPOINT_OPERANDS
    _points_name: ClassVar[str]

    def __init__(self, points: Array, values: Array, axis: int | None, extra_points: int) -> None:
        points_name, values_name, noun = self._points_name, self.main_argument, self._item_noun
        self._weakly_typed = _ENDPOINT_OPERANDS if is_python_data(points) else ()
        self._array = values = as_array(values, values_name)
        self._points = points = as_array(points, points_name, values)
        get_float_bits(values, values_name)
        get_float_bits(points, points_name)
        shape = tuple(values.shape)
        self.axis = axis = normalise_axis(axis, shape, values_name, noun)
        count = shape[axis] + extra_points
        if count < 2:
            raise ValueError(
                f"{values_name} has shape {shape}, so with axis={axis} it spans no interval; "
                f"pass more {noun}s, or another axis"
            )
        per_case_shape = (*shape[:axis], count, *shape[axis + 1 :])
        if tuple(points.shape) != ((count,) if points.ndim == 1 else per_case_shape):
            raise ValueError(
                f"{points_name} has shape {tuple(points.shape)}, but {values_name} of shape "
                f"{shape} with axis={axis} needs shape {(count,)}, or {per_case_shape} if the "
                "cases differ"
            )
        self._check_values_if_small(math.prod(shape))

    def cdf(self, observed: Array) -> Array:
        """Return the probability of a value up to and including `observed`."""
        return self._evaluate_segments(segments.compute_cdf, observed)

    def log_density(self, observed: Array) -> Array:
        """Return the natural logarithm of the probability density at `observed`."""
        return self._evaluate_segments(segments.compute_log_density, observed)

    @override
    def compute_log_score(self, observed: Array) -> Array:
        return self._evaluate_segments(segments.compute_log_score, observed)

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        return self._evaluate_segments(segments.compute_crps, observed)

    @override
    def compute_crps_between(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        return self._evaluate_region(segments.compute_crps_between, observed, lower, upper)

    @override
    def compute_censored_log_score(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        return self._evaluate_region(segments.compute_censored_log_score, observed, lower, upper)

    @override
    def compute_conditional_log_score(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        return self._evaluate_region(segments.compute_conditional_log_score, observed, lower, upper)

    def _evaluate_region(
        self, formula: Callable[..., Value], observed: Array, lower: Bound, upper: Bound
    ) -> Array:
        operands = self.get_operands().add_arguments(
            region_lower=-math.inf if lower is None else lower,
            region_upper=math.inf if upper is None else upper,
        )
        return self.evaluate_formula(
            segments.MaskedFormula(formula), observed, operands, ("region_lower", "region_upper")
        )

    @override
    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        return self._evaluate_segments(segments.compute_dawid_sebastiani, observed)

    @override
    def compute_mean_difference(self, observed: Array) -> Array:
        return self._evaluate_segments(segments.compute_mean_difference, observed)

    @override
    def compute_quantiles(self, levels: Levels, origin: Array, *, omit: bool) -> Sequence[Array]:
        return [
            self._evaluate_segments(segments.compute_quantile, origin, probability=level)
            for level in levels
        ]

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        uniform = self._draw_tie_breakers(observed, rng)
        return self._evaluate_segments(segments.compute_hpd_level, observed, probability=uniform)

    @override
    def _has_structural_ties(self) -> bool:
        return isinstance(self, Binned)

    def _evaluate_segments(
        self, formula: Callable[..., Value], observed: Array, **numbers: Array
    ) -> Array:
        return self.evaluate_formula(segments.MaskedFormula(formula), observed, **numbers)

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {self._points_name: self._points, self.main_argument: self._array}

    def _get_points(self) -> Array:
        return move_axis_last(self._points, self.axis) if self._points.ndim > 1 else self._points

    def _build_operands(self, **values: Array) -> Operands:
        points = self._get_points()
        endpoints = points[..., :-1], points[..., 1:], points[..., 0], points[..., -1]
        arrays = {**values, **dict(zip(_ENDPOINT_OPERANDS, endpoints, strict=True))}
        return Operands(arrays, (*values, "lower", "upper"), self._weakly_typed)

    @override
    def _check_arguments(self) -> None:
        points, points_name = self._get_points(), self._points_name
        values, name = move_axis_last(self._array, self.axis), self.main_argument
        problem = "must be finite, but one is {value}; give open ends a finite bound"
        check_values(points, points_name, np.isinf, problem)
        problem = "must be strictly increasing, but the value after {value} is not larger"
        check_values(points, points_name, lambda x: x[..., 1:] <= x[..., :-1], problem, by_row=True)
        problem = "must be finite and not negative, but one is {value}; for logits, pass a softmax"
        check_values(values, name, lambda x: (x < 0) | (x == math.inf), problem)
        problem = "must not be all 0 in any case; make them NaN to mark the case as missing"
        check_values(values, name, lambda x: ~x.any(-1, keepdims=True), problem, by_row=True)

    def __repr__(self) -> str:
        count, noun = self._array.shape[self.axis], self._item_noun
        return f"<{type(self).__name__} with {count} {noun}s for cases of shape {self.shape}>"


class Binned(_Piecewise):
    """A forecast given as a histogram: a density that is constant within each bin.

    A bin includes its lower edge, and the last includes both. Scores are exact for that density.

    Parameters
    ----------
    edges
        Finite and strictly increasing: one more than the bins. 1-D, or shaped like `masses`.
    masses
        The probability or count of each bin, along `axis`. Only the ratios matter. A NaN makes
        its case missing.
    axis
        The axis along which the bins lie. Required unless `masses` is 1-D.
    dim
        In place of `axis`, the name of that dimension in a DataArray or Dataset.

    Examples
    --------
    >>> print(pr.pit(pr.Binned([0, 1, 3], [0.25, 0.75]), 2))
    0.625
    """

    _points_name, main_argument, _item_noun = "edges", "masses", "bin"
    argument_specs: ClassVar[ArgumentSpecs] = {
        "edges": ArgumentSpec(CoreAxes.EDGE, has_data_units=True),
        "masses": ArgumentSpec(CoreAxes.MEMBER),
    }

    def __init__(
        self, edges: Array, masses: Array, *, axis: int | None = None, dim: Hashable | None = None
    ) -> None:
        super().__init__(edges, masses, axis, extra_points=1)
        self.edges, self.masses = self._points, self._array

    @override
    def get_operands(self) -> Operands:
        return self._build_operands(masses=move_axis_last(self.masses, self.axis))


class Gridded(_Piecewise):
    """A forecast given as a density at the nodes of a grid, linear between them and 0 outside.

    Scores are exact for that density.

    Parameters
    ----------
    support
        The nodes: finite and strictly increasing. 1-D, or in the shape of `density`.
    density
        The density at each node, along `axis`, on any scale: each case is normalised. A NaN makes
        its case missing.
    axis
        The axis along which the nodes lie. Required unless `density` is 1-D.
    dim
        In place of `axis`, the name of that dimension in a DataArray or Dataset.

    Examples
    --------
    >>> print(pr.hpd_level(pr.Gridded([-1, 0, 1], [0, 5, 0]), 0.5))
    0.75
    """

    _points_name, main_argument, _item_noun = "support", "density", "node"
    argument_specs: ClassVar[ArgumentSpecs] = {
        "support": ArgumentSpec(CoreAxes.MEMBER, has_data_units=True, coordinate="numeric"),
        "density": ArgumentSpec(CoreAxes.MEMBER),
    }

    def __init__(
        self,
        support: Array,
        density: Array,
        *,
        axis: int | None = None,
        dim: Hashable | None = None,
    ) -> None:
        super().__init__(support, density, axis, extra_points=0)
        self.support, self.density = self._points, self._array

    def compute_node_hpd_level(self, observed: Array) -> Array:
        """Sum the trapezoid-rule masses of the nodes with density >= the density at `observed`."""
        return self._evaluate_segments(segments.compute_node_hpd_level, observed)

    def compute_squared_norm(self) -> Array:
        """Return the integral of each case's squared density, by the trapezoid rule."""
        return self._evaluate_segments(segments.compute_squared_norm, 0.0)

    @override
    def get_operands(self) -> Operands:
        density = move_axis_last(self.density, self.axis)
        return self._build_operands(left=density[..., :-1], right=density[..., 1:])
