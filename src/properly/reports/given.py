"""Distributions that a report cannot judge as they are: those of vectors, or with no CDF."""

from typing import Any

import numpy as np

from properly.arrays.host import to_host
from properly.arrays.operands import as_array
from properly.arrays.random import Rng
from properly.forecasts.distributions.adapters.density_only import DensityOnlyDistribution
from properly.forecasts.distributions.families.multivariate_normal import MultivariateNormal
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.external import as_density_only, as_forecast, is_external_distribution
from properly.forecasts.labelled import LabelledForecastBase, is_labelled

MOST_DRAWS, FEWEST_DRAWS, _VALUES = 200, 20, 20_000_000
_BY_VARIABLE = "Each variable is judged on its own, as a case."


def _marginals(given: dict[str, Any]) -> Normal:
    matrix = to_host(given.get("covariance", given.get("cholesky")))
    variance = (matrix**2).sum(-1) if "cholesky" in given else np.diagonal(matrix, 0, -2, -1)
    return Normal(*np.broadcast_arrays(to_host(given["loc"]), np.sqrt(variance)))


def _labelled_marginals(forecast: Any) -> Any:
    import xarray as xr

    from properly.labelled.alignment import align_array
    from properly.labelled.operands import align_matrix

    given, dim = forecast.arguments, forecast.dim
    name = "covariance" if given.get("cholesky") is None else "cholesky"
    if not isinstance(matrix := given[name], xr.DataArray):
        raise TypeError(f"a report needs {name} as a DataArray; select one variable")
    # This puts the columns in the order of `loc`, and then the rows.
    matrix = align_array(given["loc"], align_matrix(given["loc"], matrix, dim, name), name)
    columns = matrix.dims[-1]
    if name == "cholesky":
        variance = (matrix**2).sum([columns], skipna=False)
    else:
        diagonal = xr.Variable((dim,), np.arange(matrix.sizes[dim]))
        variance = matrix.drop_vars([columns], errors="ignore").isel({columns: diagonal})
    return Normal(given["loc"], (variance**0.5).drop_attrs(deep=False))


def judged(
    forecast: Any, observed: Any, rng: Rng, *, one_hot: bool | None = None
) -> tuple[Any, list[str]]:
    """Return a forecast that has a PIT for each value observed, and notes on how it was made."""
    if one_hot:
        return as_forecast(forecast, categorical=True), []
    if isinstance(forecast, MultivariateNormal):
        forecast.check_values()
        return _marginals(forecast.get_arguments()), [_BY_VARIABLE]
    if isinstance(forecast, LabelledForecastBase) and forecast.forecast_type is MultivariateNormal:
        return _labelled_marginals(forecast), [_BY_VARIABLE]
    if not is_external_distribution(forecast):
        return forecast, []
    notes, found = (
        [_BY_VARIABLE] * bool(as_density_only(forecast).event_shape),
        as_forecast(forecast),
    )
    if not isinstance(found, DensityOnlyDistribution):
        return found, notes
    if is_labelled(observed):
        raise TypeError(f"this {found.name} has no CDF, so it is sampled; pass observed.values")
    shape = tuple(as_array(observed, "observed").shape)
    count = min(max(_VALUES // max(found.get_draw_size(shape), 1), FEWEST_DRAWS), MOST_DRAWS)
    note = f"This {found.name} has no CDF, so it is judged by {count} draws for each case."
    return Ensemble(found.sample_for_observations(shape, count, rng), axis=0), [*notes, note]
