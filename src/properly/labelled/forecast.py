"""`LabelledForecast`, which forecast constructors return for xarray arguments."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from properly.arrays.libraries import Array
from properly.arrays.random import Rng
from properly.arrays.validation import as_level
from properly.forecasts.base import ArgumentSpec, CoreAxes, Forecast
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.base import DerivedDistribution
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.external import as_forecast
from properly.forecasts.labelled import LabelledForecastBase, is_labelled
from properly.labelled import conventions
from properly.labelled.alignment import Arguments, align_array, from_datatree
from properly.labelled.apply import apply_per_case, sample_forecast
from properly.labelled.chunks import Dims

type ArgumentTree = str | ForecastSpec | tuple[ArgumentTree, ...]
"""A constructor argument: a key of the flattened arguments, a nested call, or a tuple of these."""


class ForecastSpec(NamedTuple):
    """The nested constructor calls that build a distribution from a flat dict of arguments.

    The dict's keys are paths such as "Censored.base.loc". This class stores no arrays, only keys.
    """

    forecast_type: type[Forecast]
    arguments: dict[str, ArgumentTree]
    argument_specs: dict[str, ArgumentSpec]
    """The declared `ArgumentSpec` of each argument, keyed by a path such as "Censored.lower"."""
    component_arguments: tuple[str, ...]
    """The dotted paths of the arguments whose last axis indexes mixture components."""
    dim: Hashable | None
    """The dimension of the mixture components."""
    prefix: str = ""
    """The prefix of a nested distribution's argument paths, such as "Censored.base."."""

    def __call__(self, **values: Array) -> Forecast:
        """Build the forecast from `values`, keyed by argument paths such as "Censored.base.loc"."""
        shapes = {
            name: value.shape[: value.ndim - (name in self.component_arguments)]
            for name, value in values.items()
            if isinstance(value, np.ndarray) and value.ndim
        }
        if len(shapes) > 2:  # Constructors reject pairs of shapes such as (n, 1) and (1, m).
            full_shape = np.broadcast_shapes(*shapes.values())
            for name, shape in shapes.items():
                if shape != full_shape and (name in self.component_arguments or np.prod(shape) > 1):
                    core_shape = values[name].shape[len(shape) :]
                    values[name] = np.broadcast_to(values[name], full_shape + core_shape)
        return self._build_forecast(values, "")

    def _build_forecast(self, values: Arguments, prefix: str) -> Forecast:
        def build_argument(tree: ArgumentTree) -> object:
            if isinstance(tree, ForecastSpec):
                return tree._build_forecast(values, prefix + tree.prefix)
            return values[prefix + tree] if isinstance(tree, str) else [*map(build_argument, tree)]

        arguments = {name: build_argument(tree) for name, tree in self.arguments.items()}
        if self.forecast_type.get_argument_names(CoreAxes.COMPONENT):
            arguments["axis"] = -1
        return self.forecast_type(**arguments)  # type: ignore[no-any-return]


def _get_component_dim(
    arrays: list[xr.DataArray | xr.Dataset], dim: Hashable | None, axis: int | None
) -> Hashable:
    dims = tuple(dict.fromkeys(name for array in arrays for name in array.dims))
    if axis is not None or (dim is None and len(dims) != 1):
        raise TypeError(
            f"the mixture has the dimensions {dims}; pass the name of its component dimension, as "
            "dim=..."
        )
    return conventions.as_dims(dims if dim is None else [dim], dims, "dim")[0]


def _flatten_arguments(
    forecast_type: type[Forecast], arguments: Arguments, dim: Hashable | None, axis: int | None
) -> tuple[Arguments, ForecastSpec]:
    """Flatten nested distributions in `arguments` into a dict with keys like "Censored.base.loc".

    Return that dict, and the `ForecastSpec` that rebuilds the distribution from it.
    """
    # The prefix keeps `lower` of a `Censored` distinct from a score's option `lower`.
    prefix = f"{forecast_type.__name__}." if issubclass(forecast_type, DerivedDistribution) else ""
    components = [prefix + name for name in forecast_type.get_argument_names(CoreAxes.COMPONENT)]
    declared = forecast_type.argument_specs
    specs = {prefix + name: declared[name] for name in arguments if name in declared}
    flat: Arguments = {}
    bases: list[ForecastSpec] = []

    def flatten_argument(name: str, value: object) -> ArgumentTree:
        if isinstance(value, LabelledForecastBase):
            if value.spec is None:
                type_name = value.forecast_type.__name__
                raise TypeError(f"{name} must be a distribution, not a {type_name} forecast")
            flat.update({f"{name}.{key}": array for key, array in value.arguments.items()})
            specs.update({f"{name}.{key}": spec for key, spec in value.spec.argument_specs.items()})
            bases.append(value.spec._replace(prefix=f"{name}."))
            return bases[-1]
        if name in components and isinstance(value, (list, tuple)):
            return tuple(flatten_argument(f"{name}[{i}]", item) for i, item in enumerate(value))
        if isinstance(forecast := as_forecast(value), Forecast) and forecast.shape:
            raise TypeError(
                f"{name} has no named dimensions, so it cannot be matched with the labelled "
                "arguments; make it from DataArrays"
            )
        flat[name] = value
        return name

    trees = {name: flatten_argument(prefix + name, value) for name, value in arguments.items()}
    names = tuple(base.prefix + name for base in bases for name in base.component_arguments)
    if not components:
        dim = next((base.dim for base in bases if base.dim is not None), None)
        return flat, ForecastSpec(forecast_type, trees, specs, names, dim)
    if names or any(base.forecast_type is forecast_type for base in bases):
        raise TypeError("a component is itself a mixture; mix all their components at once")
    weights = [prefix + name for name in forecast_type.get_argument_names(CoreAxes.MEMBER)]
    # If the components are passed as a list, only the weights have a component dimension.
    is_list = isinstance(arguments[components[0].removeprefix(prefix)], (list, tuple))
    names = tuple(name for name in (weights if is_list else flat) if is_labelled(flat.get(name)))
    dim = _get_component_dim([flat[n] for n in names], dim, axis) if names or not is_list else None
    return flat, ForecastSpec(forecast_type, trees, specs, names, dim)


def _stack_dims(array: Any, dims: Dims, stacked_dim: str) -> Any:
    coordinates = array.coords.variables
    dropped = [name for name in coordinates if not {*dims}.isdisjoint(coordinates[name].dims)]
    return array.drop_vars(dropped).stack({stacked_dim: dims}, create_index=False)


def _broadcast_weights(weights: xr.DataArray, template: xr.DataArray) -> xr.DataArray:
    """Return `weights` aligned with `template` and broadcast to all of its dimensions."""
    if {*template.dims}.isdisjoint(weights.dims):
        raise ValueError(
            f"weights has the dimensions {weights.dims}, and needs one of {template.dims} too"
        )
    weights = align_array(template, weights, "weights")
    sizes = {dim: size for dim, size in template.sizes.items() if dim not in weights.dims}
    return weights.drop_vars([*sizes], errors="ignore").expand_dims(sizes)


def _stack_members(members: Any, weights: Any, dims: Dims) -> tuple[Any, Any, str]:
    """Stack `dims`, such as chain and draw, into one. Return (members, weights, its name)."""
    stacked_dim, shape = " x ".join(map(str, dims)), tuple(members.sizes[dim] for dim in dims)
    if is_labelled(weights):
        labels = {dim: members[dim].values for dim in dims if dim in members.coords}
        template = xr.DataArray(np.broadcast_to(0, shape), labels, dims)
        if isinstance(weights, xr.Dataset):
            weights = weights.map(_broadcast_weights, args=(template,))
        else:
            weights = _broadcast_weights(weights, template)
        weights = _stack_dims(weights, dims, stacked_dim)
    elif np.shape(weights) == shape:
        weights = np.ravel(weights)
    if isinstance(members, xr.Dataset):
        dropped = [name for name, a in members.data_vars.items() if not {*dims} <= {*a.dims}]
        members = members.drop_vars(dropped)
        if not members.data_vars:
            raise ValueError(f"no variable of members has all of dim={dims!r}; pass other names")
    return _stack_dims(members, dims, stacked_dim), weights, stacked_dim


@functools.lru_cache
def _get_argument_positions(
    forecast_type: type[Forecast], count: int, keywords: tuple[str, ...]
) -> dict[str, int]:
    """Map each parameter name to its index among `count` positional values, then `keywords`."""
    keyword_indices = {name: index for index, name in enumerate(keywords, count)}
    signature = inspect.signature(forecast_type.__init__)
    try:
        _, *bound = signature.bind(None, *range(count), **keyword_indices).arguments.items()
    except TypeError as error:
        needs_dim = "dim" in signature.parameters and "dim" not in keywords
        advice = "; name the dimension as dim=..." if needs_dim else ""
        raise TypeError(f"{forecast_type.__name__}(): {error}{advice}") from None
    return dict(bound)


def _read_labels(labels: Any, name: str, main: Any, main_name: str, dim: Hashable) -> Any:
    """Return `labels` (levels or categories) ordered like `main[dim]`, or `main[dim]` if None."""
    if labels is None and dim in main.coords:
        return main.coords.variables[dim].values
    if is_labelled(labels) and dim in labels.xindexes and dim in main.xindexes:
        if not (is_known := main.indexes[dim].isin(labels.indexes[dim])).all():
            missing = main.indexes[dim][~is_known].tolist()
            raise ValueError(f"along {dim!r}, {name} lacks {missing}, which {main_name} has")
        labels = labels.sel({dim: main[dim]})
    return labels.values if is_labelled(labels) else labels


def _get_member_dims(
    forecast_type: type[Forecast],
    name: str,
    main: Any,
    dim: Hashable | Sequence[Hashable],
    axis: int | None,
) -> Dims:
    if not is_labelled(main):
        raise TypeError(
            f"{name} is a {type(main).__name__}, which has no named dimensions; pass a DataArray, "
            "or use axis= and unlabelled arrays throughout"
        )
    dims = tuple(main.dims)
    if axis is not None or (dim is None and len(dims) != 1):
        guess = conventions.find_by_role(main, conventions.MEMBERS, dims) or "..."
        if guess == "draw" and "chain" in dims:
            guess = ("chain", "draw")
        raise TypeError(
            f"{name} has the dimensions {dims}; pass the name of the one that holds each "
            f"forecast, as dim={guess!r}"
        )
    if not isinstance(dim, (list, tuple)) or dim in dims:
        return conventions.as_dims(dims if dim is None else [dim], dims, "dim")
    names = conventions.as_dims(dim, dims, "dim")
    if not names or len(names) < len(dim):
        raise ValueError(f"dim={dim!r} is empty or repeats a name; pass each dimension once")
    if len(names) > 1 and not issubclass(forecast_type, Ensemble):
        raise TypeError(
            f"dim must be one name for {forecast_type.__name__}, but is {dim!r}; join the "
            f"dimensions first, as .stack(pooled={[*dim]!r})"
        )
    return names


class LabelledForecast(LabelledForecastBase):
    """A forecast type and its xarray arguments, from which a forecast is built for each chunk."""

    def __init__(
        self, cls: type[Forecast], positional: Sequence[object], keywords: Arguments
    ) -> None:
        values = (*positional, *keywords.values())
        indices = _get_argument_positions(cls, len(positional), (*keywords,))  # type: ignore[arg-type]
        arguments = {name: from_datatree(values[index], name) for name, index in indices.items()}
        dim, axis = arguments.pop("dim", None), arguments.pop("axis", None)
        self.forecast_type, self.dim, self.spec, self.stacked_dims = cls, None, None, ()
        if (main_name := cls.main_argument) is None:
            self.arguments, self.spec = _flatten_arguments(cls, arguments, dim, axis)
            return
        main = arguments[main_name]
        dims = _get_member_dims(cls, main_name, main, dim, axis)
        if len(dims) > 1:
            members, weights, self.dim = _stack_members(main, arguments.get("weights"), dims)
            self.arguments, self.stacked_dims = {"members": members, "weights": weights}, dims
            return
        for name in cls.get_argument_names(CoreAxes.SHARED):
            arguments[name] = _read_labels(arguments.get(name), name, main, main_name, dims[0])
        self.arguments, self.dim = {main_name: main} | arguments, dims[0]

    def cdf(self, observed: Array) -> Any:
        """Return the probability of a value up to and including `observed`."""
        return apply_per_case(_compute_cdf, self, observed, {}, "cdf", 0)

    def log_density(self, observed: Array, *, one_hot: bool | None = None) -> Any:
        """Return the natural logarithm of the probability density at `observed`."""
        options = {"one_hot": one_hot}
        return apply_per_case(_compute_log_density, self, observed, options, "log_density", 0)

    def quantile(self, level: float) -> Any:
        """Return each case's quantile at one level, from 0 to 1. Missing members are omitted."""
        return apply_per_case(_compute_quantile, self, 0, {"level": level}, "quantile", 1)

    def sample(self, count: int, *, rng: Rng = None, dim: Hashable = "sample") -> Any:
        """Return `count` draws for each case, along a new first dimension `dim`."""
        return sample_forecast(self, count, rng, dim)

    def __repr__(self) -> str:
        arrays = [value for value in self.arguments.values() if is_labelled(value)]
        main = max(arrays, key=lambda array: len(array.sizes)) if self.dim is None else arrays[0]
        dim_text = "" if self.dim is None else f" along {self.dim!r}"
        return f"<{self.forecast_type.__name__}{dim_text} with dimensions {dict(main.sizes)}>"


def _compute_cdf(forecast: Forecast, observed: Array) -> Array:
    return forecast.cdf(observed)


def _compute_log_density(forecast: Forecast, observed: Array, one_hot: bool) -> Array:
    if isinstance(forecast, Categorical):
        return forecast.log_density(observed, one_hot=one_hot)
    forecast, observed = forecast.resolve_observed(observed, one_hot)
    return forecast.log_density(observed)


def _compute_quantile(forecast: Forecast, _: Array, level: float) -> Array:
    return forecast.compute_quantiles([as_level(level)], 0.0, omit=True)[0]
