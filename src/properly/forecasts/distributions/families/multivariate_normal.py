"""The multivariate normal distribution."""

import importlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, NoReturn, override

import numpy as np

from properly.arrays import operands
from properly.arrays.host import from_host, to_float, to_host
from properly.arrays.libraries import Array, Namespace, get_namespace, is_jax, is_on_host, is_tensor
from properly.arrays.operands import PromotedOperands, as_array, as_operand, get_float_bits
from properly.arrays.random import Rng, as_numpy_generator, check_rng_for_loss
from properly.arrays.shapes import Shape, can_broadcast_together, get_score_shape
from properly.arrays.validation import check_values
from properly.engines import dispatch
from properly.engines.primitives.cholesky import reference
from properly.engines.primitives.cholesky.primitive import QuadraticForm
from properly.forecasts.base import ArgumentSpec, CoreAxes, LazilyValidatedForecast


def _gammainc(xp: Namespace, shape: Array, values: Array) -> Array:
    if is_tensor(values):
        return shape.igamma(values)
    module = importlib.import_module("jax.scipy.special" if is_jax(values) else "scipy.special")
    return xp.asarray(module.gammainc(shape, values))


class MultivariateNormal(LazilyValidatedForecast):
    """A normal distribution of a vector, for each case.

    It supports `log_score`, `dawid_sebastiani` and `hpd_level`. Observations have the variables on
    their last axis. A NaN in any argument makes its case missing.

    Parameters
    ----------
    loc
        The means, of shape (..., D).
    covariance
        Symmetric and positive definite, of shape (..., D, D). Its leading shape must broadcast to
        that of `loc`, or the reverse.
    cholesky
        In place of `covariance`, its lower triangular factor, with a positive diagonal.
    dim
        For xarray objects, the dimension of the variables. `covariance` or `cholesky` has `dim`
        for its rows, and one more dimension for its columns.

    Examples
    --------
    >>> forecast = pr.MultivariateNormal([0.0, 0.0], [[2.0, 1.0], [1.0, 2.0]])
    >>> pr.log_score(forecast, [[0.0, 0.0], [1.0, -1.0]]).round(4)
    array([2.3872, 3.3872])
    """

    main_argument, is_multivariate = "loc", True
    argument_specs: ClassVar[Mapping[str, ArgumentSpec]] = {
        "loc": ArgumentSpec(CoreAxes.MEMBER, has_data_units=True),
        "covariance": ArgumentSpec(CoreAxes.MATRIX),
        # Reordering the variables would make `cholesky` non-triangular.
        "cholesky": ArgumentSpec(CoreAxes.MATRIX, can_reorder=False),
    }

    def __init__(
        self,
        loc: Array,
        covariance: Array | None = None,
        *,
        cholesky: Array | None = None,
        dim: Hashable | None = None,
    ) -> None:
        if (covariance is None) == (cholesky is None):
            raise TypeError("pass either covariance, or its lower triangular factor as cholesky=")
        self._matrix_name = "covariance" if cholesky is None else "cholesky"
        matrix = covariance if cholesky is None else cholesky
        named = ("loc", loc), ("matrix", matrix)
        self._weakly_typed = tuple([name for name, a in named if operands.is_python_data(a)])
        self.loc = as_array(loc, "loc", matrix)
        self._matrix = as_array(matrix, self._matrix_name, loc)
        get_float_bits(self.loc, "loc")
        get_float_bits(self._matrix, self._matrix_name)
        loc_shape, matrix_shape = tuple(self.loc.shape), tuple(self._matrix.shape)
        size = loc_shape[-1] if loc_shape else 0
        is_square = size > 0 and matrix_shape[-2:] == (size, size)
        if not is_square or not can_broadcast_together(loc_shape[:-1], matrix_shape[:-2]):
            raise ValueError(
                f"loc has shape {loc_shape} and {self._matrix_name} {matrix_shape}; for D >= 1 "
                "variables, pass shapes (..., D) and (..., D, D), where one leading shape "
                "broadcasts to the other"
            )
        self._shape = get_score_shape(loc_shape[:-1], matrix_shape[:-2])
        self._check_values_if_small(math.prod(loc_shape) + math.prod(matrix_shape))

    @property
    @override
    def shape(self) -> Shape:
        """The batch shape: the leading axes of `loc` and the covariance matrix, broadcast."""
        return self._shape

    @override
    def log_density(self, observed: Array) -> Array:
        """Return the natural logarithm of the probability density at `observed`."""
        return -self.compute_log_score(observed)

    @override
    def sample(self, count: int, *, rng: Rng = None) -> Array:
        """Return `count` draws for each case, along a new first axis. They are differentiable."""
        if isinstance(count, bool) or not isinstance(count, (int, np.integer)) or count < 1:
            raise ValueError(f"count must be an integer of 1 or more; got {count!r}")
        check_rng_for_loss(rng, "sample", self.loc, self._matrix)
        self.check_values()
        promoted = self._promote_operands()
        xp, loc = promoted.xp, promoted.arrays["loc"]
        lower, is_valid = self._compute_cholesky(xp, promoted.arrays["matrix"])
        shape = (*self.shape, int(count), loc.shape[-1])
        if is_jax(rng):
            noise = importlib.import_module("jax.random").normal(rng, shape, loc.dtype)
        else:
            dtype = np.float32 if promoted.compute_bits == 32 else np.float64
            noise = from_host(as_numpy_generator(rng).standard_normal(shape, dtype), loc)
        draws = xp.where(is_valid[..., None], loc, math.nan)[..., None, :] + noise @ lower.mT
        xp = get_namespace(draws)  # JAX if `rng` is a JAX key, even for NumPy parameters.
        return self._cast_result(promoted._replace(xp=xp), xp.moveaxis(draws, -2, 0))

    @override
    def compute_log_score(self, observed: Array) -> Array:
        offset = self.loc.shape[-1] * math.log(2 * math.pi)
        return 0.5 * (self.compute_dawid_sebastiani(observed) + offset)

    @override
    def compute_dawid_sebastiani(self, observed: Array) -> Array:
        promoted, distance, log_determinant = self._compute_quadratic_form(observed)
        return self._cast_result(promoted, distance + log_determinant)

    @override
    def compute_hpd_level(self, observed: Array, rng: Rng) -> Array:
        """Return the χ² CDF of the squared Mahalanobis distance of `observed` from `loc`.

        The number of degrees of freedom is the number of variables.
        """
        promoted, distance, _ = self._compute_quadratic_form(observed)
        xp, is_regular = promoted.xp, (distance > 0) & (distance < math.inf)
        half = 0.5 * xp.where(is_regular, distance, 1.0)
        level = _gammainc(xp, xp.full_like(half, self.loc.shape[-1] / 2), half)
        limits = xp.where(xp.isnan(distance), math.nan, xp.astype(distance > 0, half.dtype))
        return self._cast_result(promoted, xp.where(is_regular, level, limits))

    def _promote_operands(self, observed: Array | None = None) -> PromotedOperands:
        """Convert `loc`, the covariance or its factor, and `observed` to one library and dtype."""
        arguments, weakly_typed = {"loc": self.loc, "matrix": self._matrix}, self._weakly_typed
        if observed is not None:
            arguments["observed"], is_weakly_typed = as_operand(observed, "observed", self.loc)
            self.check_observed_shape(operands.get_operand_shape(arguments["observed"]))
            if is_weakly_typed:
                weakly_typed += ("observed",)
        promoted = operands.promote_operands(arguments, weakly_typed, ("observed", "loc"))
        xp, bits = promoted.xp, min(promoted.compute_bits, 64)
        dtype = operands.get_float_dtype(xp, bits)
        arrays = {
            name: to_float(a, np.dtype(dtype)) if xp is np else xp.astype(a, dtype, copy=False)
            for name, a in promoted.arrays.items()
        }
        return promoted._replace(arrays=arrays, compute_bits=bits)

    def _compute_quadratic_form(self, observed: Array) -> tuple[PromotedOperands, Array, Array]:
        """Return the operands, the squared Mahalanobis distance and log det(covariance)."""
        promoted, is_factor = self._promote_operands(observed), self._matrix_name == "cholesky"
        xp, arrays = promoted.xp, [promoted.arrays[name] for name in ("observed", "loc", "matrix")]
        distance, log_determinant = dispatch.run_primitive(QuadraticForm(is_factor), xp, arrays)
        if is_on_host(distance) and xp.any(xp.isnan(distance)):
            self.check_values()
        return promoted, distance, log_determinant

    def _compute_cholesky(self, xp: Namespace, matrix: Array) -> tuple[Array, Array]:
        return reference.compute_factors(xp, matrix, is_factor=self._matrix_name == "cholesky")

    @staticmethod
    def _cast_result(promoted: PromotedOperands, values: Array) -> Array:
        xp = promoted.xp
        values = xp.astype(values, operands.get_float_dtype(xp, promoted.result_bits), copy=False)
        return values[()] if xp is np else values

    @override
    def check_observed_shape(self, observed: Shape) -> None:
        variables = self.loc.shape[-1]
        if observed[-1:] != (variables,) or not can_broadcast_together(self.shape, observed[:-1]):
            raise ValueError(
                f"observed has shape {observed}, but the forecast has {variables} variables and "
                f"cases of shape {self.shape}; pass shape {(*self.shape, variables)}"
            )

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {"loc": self.loc, self._matrix_name: self._matrix}

    @override
    def _check_arguments(self) -> None:
        for name, array in self.get_arguments().items():
            message = "must be finite, but one is {value}; make it NaN to mark the case as missing"
            check_values(array, name, np.isinf, message)
        if is_on_host(self._matrix):
            self._check_matrix(to_host(self._matrix))

    @np.errstate(all="ignore")
    def _check_matrix(self, matrix: Array) -> None:
        matrix = matrix.astype(float) if matrix.itemsize > 8 else matrix
        invalid = ~self._compute_cholesky(np, matrix)[1] & ~np.isnan(matrix).any((-2, -1))
        if invalid.any():
            index = tuple(map(int, np.unravel_index(invalid.argmax(), invalid.shape)))
            if self._matrix_name == "cholesky":
                advice = "lower triangular with a positive diagonal; transpose an upper factor"
            elif reference.is_symmetric(np, matrix[index]):
                advice = "positive definite; drop variables that others fix, or add to the diagonal"
            else:
                advice = "symmetric; for a factor of it, pass cholesky="
            raise ValueError(f"{self._matrix_name}{list(index) or ''} must be {advice}")

    @override
    def cdf(self, observed: Array) -> NoReturn:
        """Raise a TypeError: a multivariate CDF cannot be used to test calibration.

        Its value at the observation is not uniformly distributed, even for a calibrated forecast.
        """
        self._raise_unsupported("CDF", "use pr.hpd_level, or a pr.Normal for each variable")

    @override
    def compute_crps(self, observed: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported(
            "CRPS", "use pr.log_score, or pr.energy_score of a pr.Ensemble of its samples"
        )

    @override
    def compute_quantiles(self, levels: Sequence[float], origin: Array, *, omit: bool) -> NoReturn:
        self._raise_unsupported("quantiles", "use pr.hpd_level, or a pr.Normal for each variable")

    def __repr__(self) -> str:
        variables = self.loc.shape[-1]
        return f"<MultivariateNormal of {variables} variables for cases of shape {self.shape}>"
