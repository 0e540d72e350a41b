"""Forecasts built from pandas objects, and alignment of a score's arguments with those forecasts.

Each axis of each argument gets a key, and `arrays.pandas_alignment` aligns axes with equal keys.
Case axes, which index separate forecasts, have the keys ..., -2, -1, as in broadcasting.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from properly.arrays import pandas_alignment
from properly.arrays.libraries import Array
from properly.arrays.operands import is_pandas
from properly.arrays.pandas_alignment import Index, Operand, get_case_keys, read_operand
from properly.arrays.shapes import Shape, drop_axis, normalise_axis
from properly.forecasts.base import ArgumentSpecs, CoreAxes, Forecast
from properly.forecasts.categorical import Categorical, InferredCategories, get_category_axis
from properly.forecasts.ensemble import normalise_axes
from properly.forecasts.external import as_forecast, is_external_distribution
from properly.forecasts.labelled import IndexedForecastBase, has_index

type NamedOperands = dict[str, Operand]
type Options = dict[str, Any]
type _Axis = int | Sequence[int] | None

_MEMBER_KEY = "member"
"""The key that matches the member, level, category, bin or component axes of pandas arguments."""

_LEVEL_DECIMALS = 7
_NON_OPERAND_OPTIONS = ("rng", "keep", "variable_dims")

_get_signature = functools.cache(inspect.signature)


def _get_axis_keys(shape: Shape, axis: _Axis, name: str = "members") -> tuple[Hashable, ...]:
    """Return a key for each axis of `shape`. Axes with equal keys are aligned by pandas label.

    The member axis or axes, `axis`, get `_MEMBER_KEY`. The others get ..., -2, -1.
    """
    if isinstance(axis, (tuple, list)):
        axes = normalise_axes(axis, shape)
    else:
        axes = (normalise_axis(axis, shape, name, "member" if name == "members" else "value"),)
    keys: list[Hashable] = [*get_case_keys(len(shape) - len(axes))]
    for index in sorted(axes):
        keys.insert(index, _MEMBER_KEY if len(axes) == 1 else (_MEMBER_KEY, index))
    return tuple(keys)


def _get_axis(operands: NamedOperands) -> Any:
    return operands["axis"].value if "axis" in operands else None


def _find_value_order(labels: Index, values: Array, is_numeric: bool) -> NDArray[np.intp] | None:
    """Return the index in `labels` of each of `values`, or None if the two sets differ."""
    make_index = sys.modules["pandas"].Index
    try:
        if not is_numeric:
            target = make_index(list(values), tupleize_cols=False)
            return pandas_alignment.find_permutation(labels, target)
        numbers = [np.asarray(array, float) for array in (labels, values)]  # Labels may be str.
        scale = np.abs(numbers[1]).max() or 1.0
        rounded = [make_index((array / scale).round(_LEVEL_DECIMALS)) for array in numbers]
        positions = pandas_alignment.find_permutation(*map(make_index, numbers))
        return pandas_alignment.find_permutation(*rounded) if positions is None else positions
    except (TypeError, ValueError, RuntimeError):
        return None


def _match_axis_values(forecast_type: type[Forecast], operands: NamedOperands) -> NamedOperands:
    """Align `levels`, `categories` or `support` with the pandas labels along the member axis.

    If the labels are a permutation of that argument, `forecast_type.main_argument` is reordered to
    match. If `levels` or `categories` is not passed, it defaults to the labels.
    """
    specs = forecast_type.argument_specs
    name = next((name for name, spec in specs.items() if spec.coordinate), None)
    if name is None or forecast_type.main_argument is None:
        return operands
    main, values = operands[forecast_type.main_argument], operands.get(name)
    axis = normalise_axis(_get_axis(operands), main.shape, main.name, "value")
    if not pandas_alignment.is_labelled_index(labels := main.indexes[axis]):
        return operands
    is_numeric = specs[name].coordinate == "numeric"
    if values is None or values.value is None:
        is_valid = is_numeric or labels.is_unique or labels.dtype.kind in "biuf"
        if specs[name].core_axes is not CoreAxes.SHARED or not is_valid:
            return operands
        default = labels.tolist() if is_numeric else InferredCategories(labels.tolist())
        return operands | {name: Operand(name, default, (), (), ())}
    if any(map(pandas_alignment.is_labelled_index, values.indexes)) or len(values.shape) != 1:
        return operands
    if (positions := _find_value_order(labels, values.value, is_numeric)) is None:
        return operands
    if (positions != np.arange(len(positions))).any():
        indexes = (*main.indexes[:axis], labels[positions], *main.indexes[axis + 1 :])
        value = pandas_alignment.apply_indexers(main.value, {axis: positions})
        main = main._replace(value=value, indexes=indexes)
    return operands | {main.name: main, name: values._replace(indexes=(None,))}


def _get_secondary_argument_keys(
    operand: Operand, main: Operand, is_edge: bool
) -> tuple[Hashable, ...]:
    """Return a key for each axis of `operand`, such as ensemble weights or bin edges.

    An axis gets its key from `main.keys` if it must be aligned by label with that axis of `main`.
    """
    ndim, keys = len(operand.shape), main.keys
    if ndim == 1:
        keys = (_MEMBER_KEY,)
    elif ndim == len(keys) - 1 and -1 in keys:  # Multivariate weights lack the variable axis, -1.
        axis = keys.index(-1)
        keys = keys[:axis] + keys[axis + 1 :]
        if operand.shape != drop_axis(main.shape, axis):
            keys = tuple(sorted(keys, key=lambda key: not isinstance(key, int)))
    if len(keys) != ndim:
        return tuple((operand.name, axis) for axis in range(ndim))
    if is_edge:  # There is one more edge than bins, so edges cannot be aligned with bins.
        return tuple("edge" if key == _MEMBER_KEY else key for key in keys)
    return keys


def _assign_matrix_keys(operand: Operand) -> Operand:
    """Mark the rows and columns of a matrix for label alignment with the variable axis (key -1)."""
    ndim = len(operand.shape)
    return operand._replace(keys=(*get_case_keys(ndim - 1), -1)) if ndim > 1 else operand


def _assign_mixture_keys(operands: NamedOperands, specs: ArgumentSpecs, axis: _Axis) -> None:
    names = [name for name in specs if name in operands]
    shape = max([operands[name].shape for name in names], key=len, default=())
    if not shape or (axis is None and len(shape) > 1):  # The constructor validates `axis`.
        return
    keys = _get_axis_keys(shape, axis, "components")
    for name in names:
        ndim = len(operands[name].shape)
        is_shared = specs[name].core_axes is CoreAxes.MEMBER and ndim == 1
        operand_keys = (_MEMBER_KEY,) if is_shared else keys[len(keys) - ndim :]
        operands[name] = operands[name]._replace(keys=operand_keys)


def _assign_axis_keys(forecast_type: type[Forecast], operands: NamedOperands) -> list[Operand]:
    """Return `operands` with `keys` set, so that axes with equal keys are aligned by label.

    The first operand in the result determines the order of the labels.
    """
    operands, axis, specs = dict(operands), _get_axis(operands), forecast_type.argument_specs
    if axis is not None:
        operands["axis"] = Operand("axis", axis, (), (), ())
    if forecast_type.is_multivariate:
        for name in operands.keys() & forecast_type.get_argument_names(CoreAxes.MATRIX):
            operands[name] = _assign_matrix_keys(operands[name])
        fixed = [name for name, spec in specs.items() if not spec.can_reorder]
        return sorted(operands.values(), key=lambda operand: operand.name not in fixed)
    if forecast_type.get_argument_names(CoreAxes.COMPONENT):
        _assign_mixture_keys(operands, specs, axis)
    if forecast_type.main_argument is None:
        return [*operands.values()]
    main = operands.pop(forecast_type.main_argument)
    main = main._replace(keys=_get_axis_keys(main.shape, axis, main.name))
    edge_names = forecast_type.get_argument_names(CoreAxes.EDGE)
    companions = [
        operand._replace(keys=_get_secondary_argument_keys(operand, main, name in edge_names))
        for name, operand in operands.items()
    ]
    return [main, *companions]


class IndexedForecast(IndexedForecastBase):
    """A forecast built from pandas objects, stored with their indexes for later alignment.

    Forecast constructors return this class for pandas input. Undefined attributes are looked up on
    `self.forecast`, which holds plain arrays.
    """

    def __init__(self, forecast_type: Callable[..., Any], operands: Sequence[Operand]) -> None:
        indexers, self.indexes = pandas_alignment.find_indexers(operands)
        self.forecast_type = forecast_type
        self._arguments = [*starmap(_reorder_operand, zip(operands, indexers, strict=True))]
        arguments: Options = {}
        for operand in self._arguments:
            name, is_list_item, _ = operand.name.partition("[")
            value = _unwrap_forecast(operand.value)
            arguments[name] = [*arguments.get(name, []), value] if is_list_item else value
        self.forecast = forecast_type(**arguments)

    def cdf(self, observed: Array) -> Array:
        """Return the probability of a value up to and including `observed`."""
        forecast, observed, _ = align_arguments(self, observed, {})
        return forecast.cdf(observed)

    def log_density(self, observed: Array, **options: object) -> Array:
        """Return the natural logarithm of the probability density at `observed`."""
        forecast, observed, options = align_arguments(self, observed, options)
        return forecast.log_density(observed, **options)

    def compute_node_hpd_level(self, observed: Array) -> Array:
        """Call `Gridded.compute_node_hpd_level` after aligning `observed` by pandas label."""
        forecast, observed, _ = align_arguments(self, observed, {})
        return forecast.compute_node_hpd_level(observed)

    def _as_operand(self, name: str) -> Operand:
        sizes: dict[int, int] = {}
        for operand in self._arguments:
            for key, size in zip(operand.keys, operand.shape, strict=True):
                if isinstance(key, int):
                    sizes[key] = max(size, sizes.get(key, 0))
        keys = get_case_keys(-min(sizes, default=0))
        shape = tuple(sizes.get(key, 1) for key in keys)
        return Operand(name, self, shape, tuple(map(self.indexes.get, keys)), keys)

    def _reorder_cases(self, indexers: Mapping[Hashable, NDArray[np.intp]]) -> "IndexedForecast":
        """Return a copy with reordered cases. `indexers` maps negative axes to permutations."""
        operands = []
        for operand in self._arguments:
            axes = [(axis, key) for axis, key in enumerate(operand.keys) if operand.shape[axis] > 1]
            by_axis = {axis: indexers[key] for axis, key in axes if key in indexers}
            operands.append(_reorder_operand(operand, by_axis))
        return IndexedForecast(self.forecast_type, operands)

    def __getattr__(self, name: str) -> Any:
        if name == "forecast" or name.startswith("__"):  # Avoid recursion while unpickling.
            raise AttributeError(name)
        return getattr(self.forecast, name)

    def __repr__(self) -> str:
        return repr(self.forecast)


def is_forecast(value: object) -> bool:
    """Whether `value` is a `Forecast`, an `IndexedForecast`, or a PyTorch or SciPy distribution."""
    return isinstance(value, (Forecast, IndexedForecast)) or is_external_distribution(value)


def _unwrap_forecast(value: Any) -> Any:
    return value.forecast if isinstance(value, IndexedForecast) else value


def _reorder_operand(operand: Operand, indexers: pandas_alignment.Indexers) -> Operand:
    """Reorder each axis of `operand.value` by the positions `indexers[axis]`. Drop its labels."""
    value, ndim = operand.value, len(operand.shape)
    if indexers and isinstance(value, IndexedForecast):
        value = value._reorder_cases({axis - ndim: order for axis, order in indexers.items()})
    elif indexers and is_forecast(value):
        raise ValueError(
            f"the cases must be reordered to match by label, but {operand.name} has no labels; "
            "make it from pandas objects, or put all arguments in one order with .reindex"
        )
    else:
        value = pandas_alignment.apply_indexers(value, indexers)
    return operand._replace(value=value, indexes=(None,) * ndim)


def _read_frozen_distribution(frozen: Any) -> IndexedForecast:
    """Rebuild a frozen SciPy distribution with its pandas parameters aligned."""
    names = [*(frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    parameters = dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    operands = {name: read_operand(name, value) for name, value in parameters.items()}
    if frozen.dist.name == "poisson_binom":  # The last axis of `p` indexes trials, not cases.
        operands["p"] = operands["p"]._replace(keys=_get_axis_keys(operands["p"].shape, -1))
    return IndexedForecast(frozen.dist, [*operands.values()])


def _read_argument(name: str, value: object) -> Operand:
    if is_external_distribution(value) and has_index(value):
        value = _read_frozen_distribution(value)
    if isinstance(value, IndexedForecast):
        return value._as_operand(name)
    if not is_forecast(value):
        return read_operand(name, value)
    forecast = as_forecast(value)
    shape = (*forecast.shape, *(forecast.loc.shape[-1:] if forecast.is_multivariate else ()))
    return Operand(name, value, shape, (None,) * len(shape), get_case_keys(len(shape)))


def build_forecast(
    forecast_type: type[Forecast], arguments: Sequence[object], options: Options
) -> IndexedForecast:
    """Call the constructor of `forecast_type` with arguments that include pandas objects."""
    signature = _get_signature(forecast_type.__init__)
    try:
        _, *bound = signature.bind(None, *arguments, **options).arguments.items()
    except TypeError as error:
        raise TypeError(f"{forecast_type.__name__}(): {error}") from None
    operands: NamedOperands = {}
    component_names = forecast_type.get_argument_names(CoreAxes.COMPONENT)
    for name, value in bound:
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            items = value
        elif name in component_names and isinstance(value, (list, tuple)):
            items = {f"{name}[{position}]": item for position, item in enumerate(value)}
        else:
            items = {name: value}
        operands |= {key: _read_argument(key, item) for key, item in items.items()}
    operands = _match_axis_values(forecast_type, operands)
    return IndexedForecast(forecast_type, _assign_axis_keys(forecast_type, operands))


class AlignedArguments(NamedTuple):
    """The arguments of a score, converted from pandas to arrays with their cases in one order."""

    forecasts: list[Any]
    observed: Array
    options: Options
    indexes: tuple[Index, ...]
    """The pandas index of each case axis, or None for an axis without labels."""


def _assign_one_hot_keys(forecasts: Sequence[Operand], observed: Operand) -> Operand:
    """Return the one-hot `observed` with `keys` marking which axis indexes the categories."""
    ndim = len(observed.shape)
    models = [as_forecast(_unwrap_forecast(forecast.value)) for forecast in forecasts]
    axes = {get_category_axis(model, ndim) for model in models if isinstance(model, Categorical)}
    if len(axes) > 1:
        raise ValueError(
            f"the models have their categories along different axes of observed, {sorted(axes)}; "
            "transpose their probabilities to one layout"
        )
    axis = max(axes, default=-1)  # An out-of-range axis is reported later, by the score function.
    return observed._replace(keys=_get_axis_keys(observed.shape, max(axis, -1)))


def _restore_category_labels(vectors: Array, index: Index, axis: int) -> object:
    """Convert the one-hot `vectors` to pandas, labelling the negative `axis` with `index`."""
    pandas = sys.modules["pandas"]
    if vectors.ndim > 2:
        return [_restore_category_labels(item, index, axis) for item in vectors]
    if vectors.ndim == 1:
        return pandas.Series(vectors, index)
    return pandas.DataFrame(vectors, **{"columns" if axis == -1 else "index": index})


def _check_not_single_column(forecast: Operand, observed: Operand) -> None:
    """Raise if `observed` is an (n, 1) DataFrame for n cases, which would broadcast to (n, n)."""
    is_column = observed.keys == (-2, -1) and observed.indexes[0] is not None
    if is_column and observed.shape == (*forecast.shape, 1) and observed.shape[0] > 1:
        raise ValueError(
            f"observed is a DataFrame of shape {observed.shape}, but {forecast.name} has cases of "
            f'shape {forecast.shape}; pass its column as a Series, such as df["y"]'
        )


def _read_score_operands(
    forecasts: Mapping[str, object], observed: Array, options: Options
) -> list[Operand]:
    """Return `forecasts`, `observed` and `options`, in that order, as a list of `Operand`."""
    operands = [_read_argument(name, forecast) for name, forecast in forecasts.items()]
    outcomes = read_operand("observed", observed)
    if options.get("one_hot") and outcomes.shape:
        outcomes = _assign_one_hot_keys(operands, outcomes)
    for forecast in operands:
        _check_not_single_column(forecast, outcomes)
    operands.append(outcomes)
    for name, value in options.items():
        if name not in _NON_OPERAND_OPTIONS:
            option = read_operand(name, value)
            operands.append(_assign_matrix_keys(option) if name == "pair_weights" else option)
    return operands


def _count_case_axes(operands: Sequence[Operand]) -> int:
    return max(sum(isinstance(key, int) for key in operand.keys) for operand in operands)


def align_forecasts(
    forecasts: Mapping[str, object],
    observed: Array,
    options: Options,
    positional: Collection[str] = (),
) -> AlignedArguments:
    """Reorder the cases of all arguments to match the first argument that has pandas labels.

    One-hot `observed` keeps its category labels, since each forecast may order them differently.
    """
    if not any(map(has_index, (*forecasts.values(), observed, *options.values()))):
        return AlignedArguments([*forecasts.values()], observed, options, ())
    operands, count = _read_score_operands(forecasts, observed, options), len(forecasts)
    indexers, indexes = pandas_alignment.find_indexers(operands, positional)
    reordered = starmap(_reorder_operand, zip(operands, indexers, strict=True))
    values = [_unwrap_forecast(operand.value) for operand in reordered]
    if _MEMBER_KEY in indexes:
        keys = operands[count].keys
        axis = keys.index(_MEMBER_KEY) - len(keys)
        values[count] = _restore_category_labels(values[count], indexes[_MEMBER_KEY], axis)
    options = options | {operands[i].name: values[i] for i in range(count + 1, len(operands))}
    case_indexes = map(indexes.get, get_case_keys(_count_case_axes(operands[: count + 1])))
    return AlignedArguments(values[:count], values[count], options, tuple(case_indexes))


def align_arguments(
    forecast: object, observed: Array, options: Options
) -> tuple[Any, Array, Options]:
    """Return the arguments of a score with their cases in the forecast's order."""
    if not is_forecast(forecast):  # Skip alignment: the score function will raise a TypeError.
        return forecast, _unwrap_forecast(observed), options
    aligned = align_forecasts({"forecast": forecast}, observed, options, ("forecast", "observed"))
    return aligned.forecasts[0], aligned.observed, aligned.options


def align_case_weights(
    forecast: object, observed: Array, options: Options, weights: Array, scores: Array
) -> Array:
    """Reorder `weights` to match `scores`, the result of scoring `forecast` against `observed`."""
    if is_pandas(scores):  # A user-defined score may return a pandas object.
        operands = _read_score_operands({}, scores, {})
    elif is_forecast(forecast):
        operands = _read_score_operands({"forecast": forecast}, observed, options)
    else:
        operands = _read_score_operands({}, observed, {})
    arguments = [operand for operand in operands if operand.name in ("forecast", "observed")]
    # A multivariate score removes the trailing axis of variables.
    removed_axis_count = max(_count_case_axes(arguments) - np.ndim(scores), 0)
    operand = read_operand("weights", weights)
    keys = get_case_keys(len(operand.shape) + removed_axis_count)[: len(operand.shape)]
    operands.append(operand._replace(keys=keys))
    indexers, _ = pandas_alignment.find_indexers(operands, ("forecast", "observed"))
    return pandas_alignment.apply_indexers(operand.value, indexers[-1])
