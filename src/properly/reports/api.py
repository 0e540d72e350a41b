"""One call for every form and container."""

import os
import warnings
from collections.abc import Hashable
from typing import Any

from properly.arrays.random import FIXED_SEED, Rng
from properly.arrays.validation import LeftOutWarning
from properly.forecasts.base import Forecast
from properly.forecasts.labelled import LabelledForecastBase, check_no_dims, is_labelled
from properly.labelled.indexed import align_forecasts
from properly.reports.arrays import named_covariates, report_on_arrays
from properly.reports.given import judged
from properly.reports.results import Report, Reports, Section
from properly.scores.decorator import check_forecast_type


def _is_table(given: Any) -> bool:
    if isinstance(given, (Forecast, LabelledForecastBase)) or is_labelled(given):
        return False
    if isinstance(given, (list, tuple)):
        return any(map(_is_table, given[:1]))
    return isinstance(given, (str, os.PathLike, dict)) or hasattr(type(given), "columns")


def _align_pandas(
    forecast: Any, observed: Any, by: Any, weights: Any, one_hot: bool | None
) -> tuple[Any, ...]:
    """Return the arguments in the forecast's order, and then the index of each case axis."""
    covariates = named_covariates(by)
    options = {f"by[{name!r}]": values for name, values in covariates.items()}
    [forecast], observed, options, indexes = align_forecasts(
        {"forecast": forecast},
        observed,
        options | {"weights": weights, "one_hot": one_hot},
        ("forecast", "observed"),
    )
    by = {name: options[f"by[{name!r}]"] for name in covariates}
    return forecast, observed, by, options["weights"], indexes


def _on_table(forecasts: Any, observations: Any, by: Any, options: dict[str, Any]) -> Reports:
    from properly.reports.hubs import report_on_table
    from properly.tables.job import scored_cases
    from properly.tables.options import column_names, read_options

    baseline = options.pop("baseline", None)
    with scored_cases(forecasts, observations, read_options(**options, diagnose=True)) as scored:
        return report_on_table(scored, None if by is None else column_names(by), baseline)


def _on_labelled(
    forecast: Any, observed: Any, options: dict[str, Any], notes: list[str]
) -> Report | Reports:
    from properly.labelled.alignment import split_variables
    from properly.reports.labelled import report_on_labelled

    found = {
        name: report_on_labelled(*pair, **options)
        for name, pair in split_variables(forecast, observed).items()
    }
    for one in found.values():
        one.notes += notes
    if None in found:
        return found[None]
    return Reports([Section(str(name), {"forecast": one}) for name, one in found.items()], [])


def report(
    forecast: Any,
    observed: Any = None,
    *,
    by: Any = None,
    time_axis: int | None = None,
    time_dim: Hashable | None = None,
    weights: Any = None,
    fair: bool | float | None = None,
    rng: Rng = None,
    one_hot: bool | None = None,
    **table_options: Any,
) -> Any:
    """Say what is wrong with a forecast, by how much, and how sure that is.

    Parameters
    ----------
    forecast, observed
        Any forecast, as for `crps`; a distribution with no CDF is sampled. Or tables, as for
        `score_table`, whose options then apply.
        Missing members are left out, and so are cases that cannot be scored, which are counted.
    by
        Covariates in which to search for groups whose calibration fails: an array, or a dict or
        frame of them, with a value for each case. For xarray objects and tables, the names of
        coordinates or columns. The forecast's own centre and spread are searched too.
    time_axis, time_dim
        As for `compare`. For xarray objects and tables, the dates are found by their usual names.
    weights
        A weight for each case, such as `area_weights`.
    fair, rng
        As for `crps` and `pit`, but the default `rng` is a fixed seed.
    one_hot
        For a `Categorical`, as for `rps`.

    Returns
    -------
    Report
        Or `Reports`, for a table or a Dataset. Both print, and have ``to_dict`` and ``save``.

    Examples
    --------
    >>> observed = np.random.default_rng(0).normal(0, 1.5, 5000)
    >>> pr.report(pr.Normal(0, 1), observed).verdict
    ['Too narrow: 90% intervals cover 73%; about 1.5x the spread would fix it.']
    """
    if _is_table(forecast):
        if any(option is not None for option in (time_axis, time_dim, weights, rng, one_hot)):
            raise TypeError("time_axis, time_dim, weights, rng and one_hot do not apply to tables")
        return _on_table(forecast, observed, by, table_options | {"fair": fair})
    if table_options or observed is None:
        problem = (
            f"{min(table_options)!r} applies only to tables"
            if table_options
            else "observed is missing"
        )
        raise TypeError(f"{problem}; write pr.report(forecast, observed)")
    indexes = ()
    if not (is_labelled(forecast) or is_labelled(observed)):
        forecast, observed, by, weights, indexes = _align_pandas(
            forecast, observed, by, weights, one_hot
        )
    rng = FIXED_SEED if rng is None else rng
    forecast, notes = judged(forecast, observed, rng, one_hot=one_hot)
    if not isinstance(forecast, LabelledForecastBase):
        check_forecast_type("report", forecast, observed)
    options = {"by": by, "weights": weights, "fair": fair, "rng": rng, "one_hot": one_hot}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # The report counts them itself.
        if isinstance(forecast, LabelledForecastBase) or is_labelled(observed):
            if time_axis is not None:
                raise TypeError('name the dates of xarray objects, as time_dim="time"')
            return _on_labelled(forecast, observed, options | {"time_dim": time_dim}, notes)
        check_no_dims(time_dim, "time_dim")
        found = report_on_arrays(
            forecast, observed, time_axis=time_axis, indexes=indexes, **options
        )
    found.notes += notes
    return found
