"""The `score_function` decorator, which converts and validates (forecast, observed) arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, cast

import numpy as np

from properly.arrays.jax_compat import allow_rank_promotion, is_rank_promotion_restricted
from properly.arrays.libraries import Array
from properly.arrays.operands import as_operand
from properly.arrays.validation import check_nan_policy, check_no_missing_values
from properly.forecasts.base import Forecast
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.external import as_forecast, is_external_distribution
from properly.forecasts.labelled import (
    Dims,
    LabelledForecastBase,
    check_no_dims,
    has_index,
    is_labelled,
    resolve_nan_policy,
)
from properly.forecasts.quantiles import Quantiles
from properly.labelled.conventions import MEMBERS, find_by_role
from properly.labelled.indexed import IndexedForecast, align_arguments

_CONSTRUCTOR_EXAMPLES: dict[type[Forecast], str] = {
    Ensemble: "pr.Ensemble(members, axis=...)",
    Quantiles: "pr.Quantiles(values, levels, axis=...)",
    Normal: "pr.Normal(loc, scale)",
    Bernoulli: "pr.Bernoulli(p)",
    Categorical: "pr.Categorical(probabilities, axis=...)",
}
_SCORE_FUNCTIONS: list[Callable[..., Any]] = []


def score_function[Function: Callable[..., Any]](
    *,
    forecast_type: type[Forecast] = Forecast,
    unit_exponent: float | Callable[[dict[str, Any]], float] = 0,
    joint: bool = False,
    array_options: tuple[str, ...] = (),
    reduces_cases: bool = False,
    lower_is_better: bool = True,
    example_type: type[Forecast] = Ensemble,
    public_name: str | None = None,
) -> Callable[[Function], Function]:
    """Decorate `function(forecast, observed, *, ...)`, so that it handles only unlabelled arrays.

    The wrapper aligns pandas objects, converts PyTorch and SciPy distributions, checks the type of
    the forecast, and calls the function on each chunk of xarray input. It also handles these
    options, if the function declares them:

    - `nan_policy` is validated. Under ``"raise"``, the wrapper reports the missing input if the
      result has a NaN, so the function implements only ``"omit"``.
    - `one_hot` observations are decoded to category indices.
    - `variable_dims` and `keep` are rejected without xarray input.

    Parameters
    ----------
    forecast_type
        The class of forecasts that the function accepts.
    unit_exponent
        The result's units are the data's units to this power. A callable is given the options dict.
    joint
        If True, a multivariate PyTorch or SciPy distribution becomes one joint forecast of vectors.
        If False, it becomes a marginal forecast of each variable.
    array_options
        The names of array-valued options that ``nan_policy="raise"`` also checks for NaN.
    reduces_cases
        True if the result is a summary over cases. The function then receives xarray input
        unchanged and a `nan_policy` that is never None, and must enforce ``"raise"`` itself.
    lower_is_better
        False for a diagnostic, such as `pit`, whose result does not rank forecasts.
    example_type
        The class that the wrong-type `TypeError` suggests, if `forecast_type` is a base class.
    public_name
        The function name to show in that `TypeError`, if the decorated function is internal.
    """

    def decorate_function(function: Function) -> Function:
        name = public_name or function.__name__
        parameters = inspect.signature(function).parameters
        dim_options = tuple(option for option in ("variable_dims", "keep") if option in parameters)
        has_one_hot = "one_hot" in parameters
        default_one_hot = parameters["one_hot"].default if has_one_hot else None

        @functools.wraps(function)
        def call_score(forecast: Any, observed: Array, **options: Any) -> Any:
            if is_rank_promotion_restricted():
                return allow_rank_promotion(call_score)(forecast, observed, **options)
            if reduces_cases:
                policy = options.get("nan_policy")
                options["nan_policy"] = resolve_nan_policy(policy, forecast, observed)
            is_native = isinstance(forecast, Forecast)
            if options or not is_native or type(observed) is not np.ndarray:
                check_nan_policy(options.get("nan_policy"))
                if _should_align_indexes(forecast, observed, options):
                    forecast, observed, options = align_arguments(forecast, observed, options)
                if not is_native:
                    categorical = forecast_type is Categorical or bool(options.get("one_hot"))
                    forecast = as_forecast(forecast, jointly=joint, categorical=categorical)
                if isinstance(forecast, LabelledForecastBase) or is_labelled(observed):
                    check_forecast_type(name, forecast, observed, forecast_type, example_type)
                    if reduces_cases:
                        return function(forecast, observed, **options)
                    from properly.labelled.apply import apply_per_case  # Imports xarray.

                    return apply_per_case(
                        call_score, forecast, observed, options, function.__name__, unit_exponent
                    )
                for option in dim_options:
                    check_no_dims(options.get(option), option)
            if not isinstance(forecast, forecast_type):  # Avoids a function call for valid input.
                check_forecast_type(name, forecast, observed, forecast_type, example_type)
            if has_one_hot:
                one_hot = options.get("one_hot", default_one_hot)
                forecast, observed = forecast.resolve_observed(observed, one_hot)
            result = function(forecast, observed, **options)
            if options and options.get("nan_policy") == "raise" and not reduces_cases:
                arrays = {option: options[option] for option in array_options if option in options}
                check_complete_input(result, forecast, observed, **arrays)
            return result

        if lower_is_better:
            _SCORE_FUNCTIONS.append(call_score)
        return cast("Function", call_score)

    return decorate_function


def is_score_function(function: object) -> bool:
    """Return whether `function` is one of this package's scores, for which lower is better.

    Diagnostics such as `pit`, and wrappers around a score, give False.
    """
    return any(function is score for score in _SCORE_FUNCTIONS)


def check_forecast_type(
    function_name: str,
    forecast: Any,
    observed: object,
    forecast_type: type[Forecast] = Forecast,
    example_type: type[Forecast] = Ensemble,
) -> None:
    """Raise a `TypeError` that shows a valid call, unless `forecast` is a `forecast_type`."""
    cls = forecast.forecast_type if isinstance(forecast, LabelledForecastBase) else type(forecast)
    if issubclass(cls, forecast_type):
        return
    if isinstance(forecast, IndexedForecast) and is_labelled(observed):
        raise TypeError(
            "observed is an xarray object, but the forecast is made from pandas objects; convert "
            "one with .to_pandas() or .to_xarray()"
        )
    if isinstance(observed, (Forecast, LabelledForecastBase)) or is_external_distribution(observed):
        raise TypeError(f"the forecast comes first; write pr.{function_name}(forecast, observed)")
    example = _CONSTRUCTOR_EXAMPLES.get(forecast_type, _CONSTRUCTOR_EXAMPLES[example_type])
    if issubclass(cls, Forecast):
        problem = f"{function_name} takes {forecast_type.__name__} forecasts, not {cls.__name__}"
    else:
        problem = f"forecast must be a forecast object, but it is a bare {cls.__name__}"
        is_xarray = is_labelled(forecast) and hasattr(forecast, "coords")
        if is_xarray and (dim := find_by_role(forecast, MEMBERS, forecast.dims)) is not None:
            example = f"pr.Ensemble(members, dim={dim!r})"
    raise TypeError(f"{problem}; write pr.{function_name}({example}, observed)")


def check_complete_input(
    result: Array | tuple[Array, ...], forecast: Forecast, observed: Array, **options: Array | None
) -> None:
    """Enforce ``nan_policy="raise"``: if `result` has a NaN, raise for the first missing input."""
    observed = as_operand(forecast.encode_observed(observed), "observed")[0]
    arguments = forecast.get_arguments() | {"observed": observed}
    # `options` is not merged into `arguments`, since both may have the keys "lower" and "upper".
    option_arrays = {
        name: float(value) if isinstance(value, Real) else as_operand(value, name)[0]
        for name, value in options.items()
        if value is not None
    }
    for array in result if isinstance(result, tuple) else (result,):
        check_no_missing_values(array, arguments)
        if option_arrays:
            check_no_missing_values(array, option_arrays)


def strip_labels(
    forecast: object, observed: Array, variable_dims: Dims = None
) -> tuple[Any, Array]:
    """Return `forecast` and `observed` aligned, in memory, and without pandas or xarray labels."""
    if not (isinstance(forecast, LabelledForecastBase) or is_labelled(observed)):
        check_no_dims(variable_dims, "variable_dims")
        forecast, observed, _ = align_arguments(forecast, observed, {})
        return as_forecast(forecast), observed
    from properly.labelled.apply import load_arrays  # Imports xarray.

    return load_arrays(as_forecast(forecast), observed, variable_dims)


def _should_align_indexes(
    forecast: object, observed: object, options: Mapping[str, object]
) -> bool:
    """Return whether an argument has a pandas index, and the call has no xarray input."""
    is_indexed = has_index(observed) or (not isinstance(forecast, Forecast) and has_index(forecast))
    for value in options.values():
        is_indexed = is_indexed or has_index(value)
    return is_indexed and not (is_labelled(forecast) or is_labelled(observed))
