"""Detection of xarray ("labelled") and pandas ("indexed") input, without importing either."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from properly.arrays.libraries import Array
from properly.arrays.operands import is_pandas
from properly.arrays.pandas_alignment import should_scan_items
from properly.arrays.validation import NanPolicy

if TYPE_CHECKING:
    from properly.forecasts.base import Forecast

type Dims = Hashable | Iterable[Hashable] | None

MAX_LISTED_COMPONENTS = 16
"""The maximum length of a Python list of distributions passed as the components of a mixture."""

_UNINDEXED_TYPES = (np.ndarray, float, int, bool, str, type(None))


class IndexedForecastBase:
    """The base class of `IndexedForecast`, for `isinstance` checks without an import cycle."""


class LabelledForecastBase:
    """The attributes of `labelled.forecast.LabelledForecast`, for use without importing xarray."""

    forecast_type: "type[Forecast]"
    arguments: dict[str, Any]
    """The arguments of `forecast_type` by name. Its `main_argument`, if any, comes first."""
    dim: Hashable | None
    """The dimension of members, levels or categories, or None for a distribution."""
    spec: Any
    """The `ForecastSpec` that builds a distribution from `arguments`. None for other forecasts."""
    stacked_dims: tuple[Hashable, ...]
    """The member dimensions, such as chain and draw, that were stacked into `dim`. May be empty."""


def is_labelled(value: Any) -> bool:
    """Whether `value` is an xarray object, a `LabelledForecast`, or a list with such a forecast."""
    cls = type(value)
    if cls is list or cls is tuple:
        items = value[:MAX_LISTED_COMPONENTS]
        return True in [isinstance(item, LabelledForecastBase) for item in items]
    return issubclass(cls, LabelledForecastBase) or hasattr(cls, "xindexes")


def has_index(value: Any) -> bool:
    """Whether `value` is a pandas object, or a forecast or list that contains a pandas object."""
    cls = type(value)
    if cls in _UNINDEXED_TYPES:
        return False
    if cls is list or cls is tuple:
        return should_scan_items(value) and True in [has_index(item) for item in value]
    if hasattr(cls, "expect") and hasattr(value, "kwds"):  # A frozen SciPy distribution.
        return True in [is_pandas(item) for item in (*value.args, *value.kwds.values())]
    return issubclass(cls, IndexedForecastBase) or is_pandas(value)


def resolve_nan_policy(nan_policy: NanPolicy, *inputs: object) -> NanPolicy:
    """Return `nan_policy`. None becomes "omit" if any of `inputs` uses xarray, else "propagate".

    xarray's reductions skip NaN, so a propagated NaN would silently drop its case from a mean.
    """
    if nan_policy is not None:
        return nan_policy
    for value in inputs:
        if is_labelled(value):
            return "omit"
    return "propagate"


def check_no_dims(dims: Dims, name: str) -> None:
    """Raise if `dims`, the value of the xarray-only option `name`, is not None."""
    if dims is not None:
        raise TypeError(f"{name} names dimensions, so it needs xarray objects; leave it out")


def check_has_cases(values: Array, name: str) -> None:
    """Raise if `values`, an array or xarray object that is to be reduced over cases, is empty."""
    shape = tuple(values.sizes.values() if is_labelled(values) else values.shape)
    if 0 in shape:
        raise ValueError(
            f"{name} is empty, with shape {shape}, so there are no cases to pool; pass at least one"
        )


def get_member_count(forecast: Any) -> int:
    """Return the number of members of an `Ensemble`, which may be built from xarray objects."""
    if isinstance(forecast, LabelledForecastBase):
        return int(forecast.arguments["members"].sizes[forecast.dim])
    return int(forecast.members.shape[forecast.axis])
