"""`Forecast`, the base class that declares the operations which scores call."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, override

import numpy as np

from properly.arrays import shapes
from properly.arrays.jax_compat import is_jax_reusing_constants
from properly.arrays.libraries import Array, is_compiling, is_tensor
from properly.arrays.operands import as_operand, get_operand_shape, promote_operands
from properly.arrays.random import Rng, draw_uniform
from properly.arrays.shapes import Shape
from properly.arrays.validation import as_level
from properly.engines.ir import Value
from properly.engines.policy import JIT_MIN_ELEMENTS
from properly.engines.primitives.formula import evaluate_formula
from properly.forecasts.formulas.regions import (
    Bound,
    should_use_exact_thresholds,
    snap_to_thresholds,
)
from properly.forecasts.labelled import has_index, is_labelled
from properly.forecasts.levels import Levels

_UNLABELLED_TYPES = (np.ndarray, int, float)
_DENSITY_ADVICE = "use a pr.Ensemble, pr.Binned or pr.Gridded, or a family such as pr.Normal"


def _find_tensor(arrays: dict[str, Array]) -> Array | None:
    for array in arrays.values():
        if type(array) is not np.ndarray and is_tensor(array):
            return array
    return None


class CoreAxes(Enum):
    """The axes that a constructor argument has within one case, as in a generalised ufunc.

    A case is one forecast and its observation. The member axis is the axis that `axis=` or `dim=`
    selects, which holds members, levels, categories, bins, components or variables.
    """

    NONE = auto()
    """No core axis: the argument has one value for each case."""
    MEMBER = auto()
    """The axis that `axis=` or `dim=` selects, as for the members of an ensemble."""
    SHARED = auto()
    """One axis and no case axes: a 1-D sequence that all cases share, such as category labels."""
    EDGE = auto()
    """An axis with n + 1 elements, such as the edges of n bins."""
    MATRIX = auto()
    """Two axes of equal length, such as the rows and columns of a covariance matrix."""
    COMPONENT = auto()
    """Mixture components: a distribution with an extra parameter axis, or a list of them."""


class ArgumentSpec(NamedTuple):
    """The metadata that `properly.labelled` uses to align one constructor argument by label."""

    core_axes: CoreAxes = CoreAxes.NONE
    has_data_units: bool = False
    """Whether the argument must have the same units as the observations."""
    coordinate: Literal["numeric", "categorical"] | None = None
    """The type of the values if they label the axis at `axis=`, as quantile levels do, or None."""
    can_reorder: bool = True
    """If False, this argument keeps its order, and other pandas arguments are aligned to it."""


type ArgumentSpecs = Mapping[str, ArgumentSpec]


class Operands(NamedTuple):
    """The input arrays of `Forecast.evaluate_formula`, keyed by the formula's parameter names."""

    arrays: dict[str, Array]
    per_member: tuple[str, ...] = ()
    """The keys of the `arrays` with an extra last axis, such as members or categories."""
    weakly_typed: tuple[str, ...] = ()
    """The keys of the `arrays` that came from Python numbers, and so do not set the float dtype."""

    def add_arguments(self, **arguments: Array | None) -> "Operands":
        """Return a copy with `arguments` added to `arrays`, skipping any argument that is None."""
        arrays, weakly_typed, like = dict(self.arrays), self.weakly_typed, _find_tensor(self.arrays)
        for name, value in arguments.items():
            if value is not None:
                arrays[name], is_weakly_typed = as_operand(value, name, like)
                if is_weakly_typed:
                    weakly_typed += (name,)
        return Operands(arrays, self.per_member, weakly_typed)


class Forecast:
    """A probabilistic forecast for each of an array of cases.

    `shape`, `quantile`, `cdf`, `log_density` and `sample` are for users. The other methods without
    a leading underscore are the interface that scores call, and are left out of the manual:

    - Each `compute_*` method returns a quantity for each case. A subclass overrides those that it
      supports, and most defaults raise a TypeError. `omit=True` ignores a case's missing members.
    - `evaluate_formula` runs any formula on the arrays from `get_operands`.
    - The remaining methods validate and convert input.
    """

    __slots__ = ()

    full_precision_operands: ClassVar[tuple[str, ...]] = ()
    """The names of operands in the observations' units, not to be rounded to a narrower dtype."""
    main_argument: ClassVar[str | None] = None
    """The name of the argument that `axis=` and `dim=` refer to, or None for a distribution."""
    argument_specs: ClassVar[ArgumentSpecs] = {}
    """How to align each constructor argument by label. Unlisted ones use `ArgumentSpec()`."""
    is_multivariate: ClassVar[bool] = False
    """Whether each observation is a vector, whose variables lie along the forecast's `axis`."""

    def __new__(cls, *arguments: object, **options: object) -> Any:
        """Return an instance, or for xarray or pandas arguments a wrapper that keeps the labels."""
        is_indexed = False
        for value in (*arguments, *options.values()):
            if type(value) not in _UNLABELLED_TYPES:
                if is_labelled(value):
                    from properly.labelled.forecast import LabelledForecast  # Imports xarray.

                    return LabelledForecast(cls, arguments, options)
                is_indexed = is_indexed or has_index(value)
        if options.get("dim") is not None:
            raise TypeError("dim names a dimension, so it needs xarray objects; use axis=")
        if is_indexed:
            from properly.labelled.indexed import build_forecast

            return build_forecast(cls, arguments, options)
        return object.__new__(cls)

    @classmethod
    def get_argument_names(cls, core_axes: CoreAxes) -> list[str]:
        """Return the names in `argument_specs` that are declared with `core_axes`."""
        return [name for name, spec in cls.argument_specs.items() if spec.core_axes is core_axes]

    @property
    def shape(self) -> Shape:
        """The shape of the cases."""
        raise NotImplementedError

    def quantile(self, level: float) -> Array:
        """Return each case's quantile at one level, from 0 to 1."""
        return self.compute_quantiles([as_level(level)], 0.0, omit=False)[0]

    def cdf(self, observed: Array) -> Array:
        """Return the probability of a value up to and including `observed`."""
        self._raise_unsupported(
            "CDF", "describe the forecast as a distribution, pr.Binned or pr.Gridded"
        )

    def log_density(self, observed: Array) -> Array:
        """Return the natural logarithm of the probability density at `observed`."""
        self._raise_unsupported(
            "density", "use pr.crps, or a pr.Normal, pr.Binned or pr.Gridded forecast"
        )

    def sample(self, count: int, *, rng: Rng = None) -> Array:
        """Return `count` draws for each case, along a new first axis."""
        self._raise_unsupported("sampler", "use a family of distributions, such as pr.Normal")

    def compute_cdf_at_threshold(self, threshold: Array) -> Array:
        """Return P(X <= threshold) for X drawn from the forecast.

        A point mass counts as equal to `threshold` if they differ only by rounding to its dtype.
        """
        return self.cdf(threshold)

    def compute_log_score(self, observed: Array) -> Array:
        """Return minus the log density at `observed`."""
        return -self.log_density(observed)

    def compute_crps(self, observed: Array, *, omit: bool) -> Array:
        """Return the CRPS. `Ensemble` does not implement this: `pr.crps` has kernels for it."""
        raise NotImplementedError

    def compute_crps_between(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        """Return the part of the CRPS integral from `lower` to `upper`. None means no bound."""
        self._raise_unsupported("threshold-weighted CRPS", "leave out lower and upper")

    def compute_censored_log_score(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        """Return the log score, with all outcomes outside [lower, upper] merged into one."""
        self._raise_unsupported("censored log score", _DENSITY_ADVICE)

    def compute_conditional_log_score(self, observed: Array, lower: Bound, upper: Bound) -> Array:
        """Return the log score given an outcome in [lower, upper], or 0 for any other outcome."""
        self._raise_unsupported("conditional log score", _DENSITY_ADVICE)

    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        """Return (observed - mean)² / variance + log(variance)."""
        self._raise_unsupported("mean and variance", _DENSITY_ADVICE)

    def compute_mean_difference(self, observed: Array) -> Array:
        """Return E|X - X'| for independent draws X and X' from the forecast.

        `observed` determines only the shape and dtype of the result.
        """
        self._raise_unsupported("scale-invariant CRPS", "use a pr.Ensemble of draws, or pr.crps")

    def compute_quantiles(self, levels: Levels, origin: Array, *, omit: bool) -> Sequence[Array]:
        """Return the forecast's quantile minus `origin`, for each of `levels`.

        Subtracting here lets a subclass avoid cancellation when `origin` is large.
        """
        raise NotImplementedError

    def compute_pit(self, observed: Array, rng: Rng, *, omit: bool) -> Array:
        """Return the probability integral transform, randomised with `rng` at a point mass."""
        return self.cdf(observed)

    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        """Return the highest predictive density (HPD) level, P(f(X) > f(observed)).

        f is the forecast's density, and X a draw from it. `rng` breaks ties of equal density.
        """
        self._raise_unsupported(
            "density", "use pr.pit, or a pr.Normal, pr.Binned or pr.Gridded forecast"
        )

    def get_arguments(self) -> dict[str, Array]:
        """Return the constructor's array arguments by name, for callers that check them for NaN."""
        raise NotImplementedError

    def get_operands(self) -> Operands:
        """Return the input arrays of `evaluate_formula`, with any axis that `axis=` chose last."""
        raise NotImplementedError

    def check_values(self) -> None:
        """Raise a ValueError if a constructor argument has an invalid value."""

    def resolve_observed(self, observed: Array, one_hot: bool | None) -> tuple["Forecast", Array]:
        """Return the forecast and the observations to score, with one-hot vectors decoded."""
        if one_hot:
            raise TypeError(
                f"one_hot=True needs a pr.Categorical forecast, not a {type(self).__name__}; "
                "leave it out"
            )
        return self, observed

    def encode_observed(self, observed: Array) -> Array:
        """Return `observed` as numbers. `Categorical` converts labels to indices here."""
        return observed

    def check_observed_shape(self, observed: Shape) -> None:
        """Raise unless the shape `observed` broadcasts to or from the shape of the cases."""
        if not shapes.can_broadcast_together(self.shape, observed):
            raise ValueError(
                f"observed.shape is {observed} and forecast.shape is {self.shape}; one must be "
                "broadcastable to the other; "
                f"{shapes.format_reshape_advice('observed', observed, self.shape)}"
            )

    def draw_uniform(self, observed: Array, rng: Rng) -> Array:
        """Return a uniform draw for each case, after broadcasting with `observed`."""
        shape = get_operand_shape(as_operand(observed, "observed")[0])
        arrays = observed, *self.get_arguments().values()
        return draw_uniform(rng, shapes.get_score_shape(self.shape, shape), arrays)

    def evaluate_formula(
        self,
        formula: Callable[..., Value],
        observed: Array,
        operands: Operands | None = None,
        thresholds: tuple[str, ...] = (),
        needs_float64: bool = False,
        **numbers: Array,
    ) -> Array:
        """Return `formula(ops, observed=observed, **operands.arrays, **numbers)` for each case.

        `ops` is an `ir.Operations`, and `operands` defaults to `get_operands()`. `numbers` do not
        affect the result's dtype. `thresholds` names the operands that are rounded to the dtype of
        each value they are compared with. `needs_float64` computes float32 input in float64.
        """
        arrays, per_member, weakly_typed = operands or self.get_operands()
        observed, is_weakly_typed = as_operand(observed, "observed", _find_tensor(arrays))
        self.check_observed_shape(get_operand_shape(observed))
        arguments = {**arrays, "observed": observed, **numbers}
        weakly_typed += (*numbers, "observed") if is_weakly_typed else (*numbers,)
        exact = (
            thresholds
            if thresholds and should_use_exact_thresholds(arguments, weakly_typed)
            else ()
        )
        full_precision = ("observed", *self.full_precision_operands, *exact)
        promoted = promote_operands(arguments, weakly_typed, full_precision, for_engine=True)
        if thresholds:
            compared = self._get_compared_operands()
            formula, promoted = snap_to_thresholds(formula, promoted, thresholds, compared)
        return evaluate_formula(
            formula, promoted, per_member, lambda: self._validate_inputs(observed), needs_float64
        )

    def _get_compared_operands(self) -> dict[str, str | None]:
        """Return the names of the operands that a formula compares with thresholds, as dict keys.

        The value for a location parameter is the name of its scale parameter, and otherwise None.
        """
        return dict.fromkeys(("observed", *self.full_precision_operands))

    def _validate_inputs(self, observed: Array) -> None:
        """Raise if the forecast or `observed` is invalid. Called only after a result has a NaN."""
        self.check_values()

    def _raise_unsupported(self, quantity: str, advice: str) -> NoReturn:
        raise TypeError(f"a forecast of type {type(self).__name__} has no {quantity}; {advice}")

    def _draw_tie_breakers(self, observed: Array, rng: Rng) -> Array:
        """Return one uniform draw per case, which formulas must use only to break ties.

        Traced JAX code cannot draw without `rng`. There, return NaN instead of raising if this
        forecast has ties only for degenerate parameters, such as a scale of 0.
        """
        if rng is None and is_jax_reusing_constants() and not self._has_structural_ties():
            return math.nan
        return self.draw_uniform(observed, rng)

    def _has_structural_ties(self) -> bool:
        """Whether ties need random breaking for typical parameters, not only for a scale of 0."""
        return True


class ArrayForecast(Forecast):
    """A forecast held in one array, with its members, levels or categories along `axis`."""

    __slots__ = ("_array", "axis")

    _array: Array
    axis: int
    main_argument: ClassVar[str]
    _item_noun: ClassVar[str]
    """What error messages call one entry along `axis`, such as "member" or "level"."""

    @property
    def shape(self) -> Shape:
        """The shape of the cases."""
        shape = tuple(self._array.shape)
        return shape[: self.axis] + shape[self.axis + 1 :]

    def get_min_count(self, *, omit: bool) -> float:
        """Return the number of non-missing entries along `axis` that a case needs to be scored."""
        return 1.0 if omit else 1.0 * self._array.shape[self.axis]

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {self.main_argument: self._array}

    @override
    def check_observed_shape(self, observed: Shape) -> None:
        shape = tuple(self._array.shape)
        shapes.check_observed_shape(shape, self.axis, observed, self.main_argument, self._item_noun)


class LazilyValidatedForecast(Forecast):
    """A forecast that validates large arguments only if a computed result contains NaN.

    Its formulas must return NaN for invalid values, so valid input needs no validation pass.
    """

    _is_validated = False

    def _check_values_if_small(self, size: int) -> None:
        # Test `is_compiling()` first: under torch.export, comparing a symbolic `size` would add a
        # constraint on the shape. `check_values` is safe there, since it skips traced arrays.
        if is_compiling() or size <= JIT_MIN_ELEMENTS:
            self.check_values()

    @override
    def check_values(self) -> None:
        if not self._is_validated:
            self._check_arguments()
            self._is_validated = True

    def _check_arguments(self) -> None:
        raise NotImplementedError
