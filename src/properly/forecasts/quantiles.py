"""A forecast given as values at quantile levels."""

from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, override

import numpy as np

from properly.arrays import libraries
from properly.arrays.host import to_float
from properly.arrays.libraries import Array, is_on_host
from properly.arrays.operands import as_array, get_float_bits
from properly.arrays.random import Rng
from properly.arrays.shapes import move_axis_last, normalise_axis
from properly.arrays.validation import is_known_nan_free
from properly.engines.ir import Operations, Value
from properly.engines.primitives.sort.primitive import sort_members
from properly.forecasts.base import ArgumentSpec, ArgumentSpecs, ArrayForecast, CoreAxes, Operands
from properly.forecasts.formulas import pinball
from properly.forecasts.levels import Levels, argsort_levels, find_level, read_levels
from properly.forecasts.memoize import get_memoized_tables


def _subtract_origin(_: Operations, observed: Value, values: Value) -> Value:
    return values - observed


def _build_level_table(levels: Levels) -> dict[str, Sequence[float]]:
    return {"levels": levels}


class Quantiles(ArrayForecast):
    """A forecast given as the values below which the outcome falls with set probabilities.

    Values that cross are scored as they are given; only `pit` and `report` sort them. Nothing is
    assumed between or beyond the levels.

    Parameters
    ----------
    values
        An array with one value for each level along `axis`. NaN marks a missing value.
    levels
        Distinct probabilities from 0 to 1, in the order of `values`, which may be any order. They
        may be text. Levels within 1e-7 of each other count as the same. With `dim` they default to
        its coordinate.
    axis
        The axis along which the levels lie. Required unless `values` is 1-D.
    dim
        In place of `axis`, the name of that dimension in a DataArray or Dataset.

    Examples
    --------
    >>> forecast = pr.Quantiles([[1, 4, 9], [0, 2, 3]], [0.15, 0.5, 0.85], axis=1)
    >>> pr.wis(forecast, [5, 2])
    array([1.13333333, 0.3       ])
    """

    full_precision_operands, main_argument, _item_noun = ("values",), "values", "level"
    argument_specs: ClassVar[ArgumentSpecs] = {
        "values": ArgumentSpec(CoreAxes.MEMBER, has_data_units=True),
        "levels": ArgumentSpec(CoreAxes.SHARED, coordinate="numeric"),
    }

    def __init__(
        self,
        values: Array,
        levels: Array = None,
        *,
        axis: int | None = None,
        dim: Hashable | None = None,
    ) -> None:
        self.values = self._array = as_array(values, "values")
        get_float_bits(self.values, "values")
        shape = tuple(self.values.shape)
        self.axis = normalise_axis(axis, shape, "values", "level")
        self.levels = read_levels(levels)
        if not self.levels or len(self.levels) != shape[self.axis]:
            raise ValueError(
                f"levels has {len(self.levels)} entries, but values of shape {shape} has "
                f"{shape[self.axis]} along axis {self.axis}; pass one level for each, at least one"
            )

    def has_level(self, level: float) -> bool:
        """Whether `level` is one of `self.levels`, up to rounding."""
        return find_level(level, self.levels) is not None

    @override
    def get_operands(self, **per_level: Array) -> Operands:
        arrays = {"values": move_axis_last(self.values, self.axis), **per_level}
        return Operands(arrays, tuple(arrays), tuple(per_level))

    @override
    def compute_quantiles(self, levels: Levels, origin: Array, *, omit: bool) -> Sequence[Array]:
        quantiles = []
        for level in levels:
            position = find_level(level, self.levels)
            if position is None:
                raise ValueError(
                    f"this needs the quantile at level {level:.10g}, but the forecast has levels "
                    f"{', '.join(f'{level:.10g}' for level in sorted(self.levels))}; "
                    "choose another level"
                )
            operands = Operands({"values": move_axis_last(self.values, self.axis)[..., position]})
            quantiles.append(self.evaluate_formula(_subtract_origin, origin, operands))
        return quantiles

    def compute_mean_loss(self, observed: Array, factor: float, *, omit: bool) -> Array:
        """Return `factor` times the mean over the levels of the pinball loss."""
        tables = get_memoized_tables(pinball.compute_uniform_coefficients, self.levels, factor)
        return self._evaluate_with_tables(pinball.average_losses, observed, tables, omit)

    def compute_wis_parts(self, observed: Array, *, omit: bool) -> tuple[Array, Array, Array]:
        """Return the weighted interval score's overprediction, underprediction and dispersion."""
        tables = get_memoized_tables(pinball.compute_wis_part_coefficients, self.levels)
        return self._evaluate_with_tables(pinball.compute_wis_parts, observed, tables, omit)  # type: ignore[no-any-return]

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        if omit and not is_known_nan_free(self.values):
            values = move_axis_last(self.values, self.axis)
            tables = pinball.compute_case_crps_coefficients(values, self.levels)
        else:
            tables = get_memoized_tables(pinball.compute_crps_coefficients, self.levels)
        return self._evaluate_with_tables(pinball.sum_losses, observed, tables, omit)

    def sort_values(self) -> "Quantiles":
        """Return a forecast whose values increase with the level. A NaN stays at its own level."""
        values = libraries.stop_gradient(move_axis_last(self.values, self.axis))
        if libraries.is_masked(values):
            values = to_float(values, values.dtype if get_float_bits(values) else np.dtype(float))
        xp, order = libraries.get_namespace(values), argsort_levels(self.levels)
        ordered = sort_members(values, None)[0]
        missing = xp.isnan(values)
        if not is_on_host(missing) or xp.any(missing):
            # NaN sorts last, so the n-th level that has a value takes the n-th sorted value.
            order_array = xp.asarray(order, device=libraries.get_device(values))
            missing = xp.take(missing, order_array, axis=-1)
            counts = xp.cumsum(~missing, axis=-1)
            indices = xp.where(missing, len(order) - 1, counts - 1)
            ordered = libraries.take_along_axis(xp, ordered, indices, axis=-1)
        return Quantiles(ordered, [self.levels[index] for index in order], axis=-1)

    def _evaluate_with_tables(
        self, formula: Callable[..., Value], observed: Array, tables: dict[str, Array], omit: bool
    ) -> Array:
        """Evaluate `formula` with the extra operands `tables`, which have one entry per level."""
        operands, min_count = self.get_operands(**tables), self.get_min_count(omit=omit)
        return self.evaluate_formula(formula, observed, operands, min_count=min_count)

    def _evaluate_with_levels(
        self, formula: Callable[..., Value], observed: Array, **numbers: Array
    ) -> Array:
        operands = self.get_operands(**get_memoized_tables(_build_level_table, self.levels))
        return self.evaluate_formula(formula, observed, operands, **numbers)

    @override
    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        numbers = {"uniform": self.draw_uniform(observed, rng)}
        numbers["min_count"] = self.get_min_count(omit=omit)
        if is_on_host(self.values):
            # Try without sorting first. Quantiles that are out of order around `observed` give a
            # NaN `pit`, and only then are the values sorted.
            pit = self._evaluate_with_levels(pinball.compute_pit, observed, **numbers)
            if is_on_host(pit) and not (
                (pit != pit).any()
                and self._evaluate_with_levels(pinball.is_crossed, observed).any()
            ):
                return pit
        return self.sort_values()._evaluate_with_levels(pinball.compute_pit, observed, **numbers)

    def __repr__(self) -> str:
        return f"<Quantiles at {len(self.levels)} levels for cases of shape {self.shape}>"
