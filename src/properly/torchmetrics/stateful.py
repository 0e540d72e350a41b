"""The base classes of all metrics, and the only module that uses torchmetrics' private API.

tests/torchmetrics/test_private_api.py lists the private names used. Hot paths write attributes to
`__dict__` directly: `Module.__setattr__` takes as long as a tensor operation, and so would add
noticeably to the few operations that a small batch needs.
"""

import functools
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from properly.torchmetrics import states
from properly.torchmetrics.states import Count, Kept, State, Sum, sum_batch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_IDENTITY, _DEFERRED_PREFIX = "identity", "_deferred_"
_PYTHON_NUMBER_TYPES = (float, int, bool)
_MAX_TICK_COUNT = 12


def _first(stacked: Tensor) -> Tensor:  # Do not rename: pickled metrics refer to this function.
    return stacked[0]


def _detach_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _detach_tensors(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_detach_tensors(item) for item in value]
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


class StreamingMetric(Metric):
    """A metric whose states keep their dtype under casts such as `.half()`.

    A state accumulates over batches. Saved states can be loaded or merged only by a metric with
    the same settings, that is, the same `_checkpoint_name` and options.

    A subclass's ``update`` must validate and score the batch, and then call `_add_batch` once, so
    that the state is unchanged if `update` or `forward` raises an error.
    """

    is_differentiable: bool | None = False
    higher_is_better: bool | None = False
    full_state_update: bool | None = False

    _checkpoint_name: ClassVar[str]
    """The metric's name in saved settings. Changing it would invalidate existing checkpoints."""

    _option_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that affect the score, and are therefore saved in the settings."""

    _requires_settings: ClassVar[bool] = True
    """Whether `load_state_dict` rejects a state that has no settings."""

    def __init__(self, state_types: Mapping[str, State], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kinds = dict(state_types)  # Do not rename: pickled metrics store `_kinds`.
        for name, state_type in state_types.items():
            self.add_state(name, state_type.create_empty(self.device), state_type.reduction)
        self._add_identity()

    def _add_identity(self) -> None:
        # If two metrics have equal states after the first batch, `MetricCollection` assumes that
        # they are identical and updates only one. A random UUID, stored as a state, prevents that.
        identity = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device=self.device)
        self.add_state(_IDENTITY, identity, _first)

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_identity()

    def _add_batch(self, **batch: Any) -> None:
        """Add each value in `batch` to the metric state that its keyword names.

        Python numbers are accumulated without a tensor operation, which would dominate the time of
        a small batch. The state's attribute is replaced by ``_deferred_<name>``, which holds (state
        tensor, pending sum). `__getattr__` adds the pending sum when the state is next read.
        """
        attributes, may_defer = self.__dict__, not torch.compiler.is_compiling()
        for name, value in batch.items():
            if type(value) not in _PYTHON_NUMBER_TYPES and value.device != self._device:
                if not value.is_cpu:
                    raise RuntimeError(
                        f"the batch is on {value.device} but the metric is on {self._device}; "
                        f'move it with metric.to("{value.device}")'
                    )
                if not isinstance(self._kinds[name], Kept):
                    batch[name] = self._kinds[name].to_device(value, self._device)
        for name, value in batch.items():
            if may_defer and type(value) in _PYTHON_NUMBER_TYPES:
                key = _DEFERRED_PREFIX + name
                if name in attributes:
                    attributes[key] = attributes.pop(name), 0
                state, pending = attributes[key]
                attributes[key] = state, pending + value
            else:
                attributes[name] = self._kinds[name].add(getattr(self, name), value)

    @override
    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        if _DEFERRED_PREFIX + name not in attributes:
            return super().__getattr__(name)
        attributes[name] = self._kinds[name].add(*attributes.pop(_DEFERRED_PREFIX + name))
        return attributes[name]

    def _get_settings(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names}
        return {"metric": self._checkpoint_name, **options}

    def _move_options(self) -> None:
        """Move tensor-valued options to `self.device`. `_apply` calls this after moving states."""

    @override
    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> Self:
        """Apply `fn` (from `.to()`, `.half()`, etc.) to the states' device, but not their dtype."""
        super()._apply(fn, (*exclude_state, *self._kinds, _IDENTITY))
        for name, state_type in self._kinds.items():
            state = getattr(self, name)
            # Drop any (state tensor, pending sum) pair that `_add_batch` left, since it would keep
            # a tensor on the old device.
            self.__dict__.pop(_DEFERRED_PREFIX + name, None)
            self._defaults[name] = state_type.create_empty(self.device)
            if isinstance(state, Tensor) and state.is_meta:
                setattr(self, name, state_type.create_empty(self.device))
            else:
                setattr(self, name, state_type.to_device(state, self.device))
        self._add_identity()
        self._move_options()
        self._computed = None
        return self

    @override
    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # Every process must send the same dtype, even one that has seen no batch.
        for name, state_type in self._kinds.items():
            if isinstance(state_type, Kept):
                values = state_type.to_checkpoint(getattr(self, name))
                setattr(self, name, state_type.to_device([values], self.device))
        super()._sync_dist(*args, **kwargs)

    @override
    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        if len(self._defaults) > len(self._kinds) + 1:  # A subclass has added states of its own.
            super()._reduce_states(incoming_state)
            return
        for name, state_type in self._kinds.items():
            self.__dict__[name] = state_type.merge(incoming_state[name], getattr(self, name))

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of another metric with the same score and options.

        Parameters
        ----------
        incoming_state
            The other metric, or its ``state_dict()`` or ``metric_state``.
        """
        if isinstance(incoming_state, StreamingMetric):
            incoming_state = {**incoming_state.metric_state, **incoming_state._build_metadata()}
        if not isinstance(incoming_state, Mapping):
            raise ValueError(
                f"incoming_state is a {type(incoming_state).__module__}."
                f"{type(incoming_state).__name__}; pass another of properly's "
                f"{type(self).__name__} metrics, or a dict of its states"
            )
        loaded, updates = self._read_state(incoming_state)
        self._reduce_states({**incoming_state, **loaded, _IDENTITY: self.identity})
        self._update_count += updates
        self._computed = None

    def _build_metadata(self) -> dict[str, Tensor]:
        updates = torch.tensor(self._update_count, device="cpu")
        return {"settings": states.encode_settings(self._get_settings()), "updates": updates}

    def _read_state(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Validate `saved`, and return its states on this metric's device and its update count."""
        if "settings" in saved:
            states.check_settings_match(saved["settings"], self._get_settings())
        if missing := [name for name in self._kinds if name not in saved]:
            raise ValueError(
                f"the state has {sorted(saved)} but lacks {missing}; "
                f"pass the complete state of a {type(self).__name__} with the same options"
            )
        loaded = {
            name: state_type.from_checkpoint(saved[name], self.device)
            for name, state_type in self._kinds.items()
        }
        return loaded, int(saved.get("updates", 1))

    @override
    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the state as CPU tensors. It is empty unless ``persistent(True)`` was called."""
        destination = super().state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + _IDENTITY, None)
        if any(self._persistent[name] for name in self._kinds):
            for name, state_type in self._kinds.items():
                destination[prefix + name] = state_type.to_checkpoint(getattr(self, name))
            for name, value in self._build_metadata().items():
                destination[prefix + name] = value
        return destination

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = (*self._kinds, "settings", "updates")
        saved = {
            name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict
        }
        if saved:
            try:
                if self._requires_settings and "settings" not in saved:
                    raise ValueError(
                        "the state has no settings, so it may be of another score; load one saved "
                        f"by properly's {type(self).__name__}, or use merge_state, which accepts it"
                    )
                loaded, self._update_count = self._read_state(saved)
            except ValueError as error:
                error_messages = rest[-1]
                error_messages.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
                return
            self.__dict__.update(loaded)
            self._computed = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _cast_result(self, value: Tensor) -> Tensor:
        """Return a float32 copy of `value`, or a float64 copy if the metric's dtype is float64."""
        dtype = torch.float64 if self._dtype is torch.float64 else torch.float32
        return value.to(self._device, dtype, copy=True)

    def _emit_warnings(self) -> None:
        """Issue warnings after `compute`. This may block on the GPU: `forward` never calls it."""

    @override
    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def run_update(*args: object, **kwargs: object) -> None:
            attributes = self.__dict__
            with torch.set_grad_enabled(attributes["_enable_grad"]):
                update(*args, **kwargs)
            attributes["_computed"] = None
            attributes["_update_count"] += 1
            if self.compute_on_cpu:
                self._move_list_states_to_cpu()

        return run_update

    @override
    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        def compute_with_warning() -> Any:
            value = compute()
            self._emit_warnings()
            return value

        @functools.wraps(compute)
        def run_compute() -> object:
            # Every process must take part in the distributed reduction, so ignore the cached
            # `_computed` value. Otherwise the other processes would wait forever.
            if self._is_synced or (self._to_sync and self.distributed_available_fn()):
                return self._compute_across_processes(compute_with_warning)
            if not self.update_called:
                warnings.warn(
                    f"The ``compute`` method of metric {type(self).__name__} was called before "
                    "the ``update`` method, so there is nothing to score",
                    stacklevel=2,
                )
            value = compute_with_warning() if self._computed is None else self._computed
            self._computed = value if self.compute_with_cache else None
            return value

        return run_compute

    def _compute_across_processes(self, compute: Callable[[], object]) -> object:
        if self._is_synced:
            return compute()
        self.sync(self.dist_sync_fn)
        try:
            return compute()
        finally:
            self.unsync(self._is_synced)

    @override
    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch as `update` does, and return the metric of that batch, with gradients."""
        if self._is_synced:
            raise TorchMetricsUserError("the metric is synced; call unsync() before the next batch")
        attributes, previous, updates = self.__dict__, self.metric_state, self._update_count
        for name, empty in self._defaults.items():
            attributes[name] = empty.clone() if isinstance(empty, Tensor) else []
        attributes["_enable_grad"] = torch.is_grad_enabled()
        try:
            self.update(*args, **kwargs)
            compute = functools.partial(type(self).compute, self)
            value = self._compute_across_processes(compute) if self.dist_sync_on_step else compute()
            attributes.update(_detach_tensors(self.metric_state))
            self._reduce_states(previous)
        except BaseException:
            attributes.update(previous, _update_count=updates)
            raise
        finally:
            attributes["_enable_grad"] = False
        attributes["_forward_cache"] = _detach_tensors(value)
        return value

    @override
    def plot(self, val: Any = None, ax: "Axes | None" = None) -> "tuple[Figure, Axes]":
        """Plot one value as a point, or a list of values as a line.

        Parameters
        ----------
        val
            A result of `forward` or `compute`, or a list of them. By default, the running value.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        figure, axes

        Raises
        ------
        ModuleNotFoundError
            If matplotlib is not installed.
        """
        axes: Any = self._plot(val, ax)[1]
        if isinstance(val, Sequence) and len(val) > _MAX_TICK_COUNT:
            from matplotlib.ticker import MaxNLocator

            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return axes.figure, axes


class RunningMean(StreamingMetric):
    """The mean of all the values that ``update`` has passed to `_add_values`."""

    score: Tensor
    total: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__({"score": Sum(), "total": Count()}, **kwargs)

    def _add_values(self, values: Tensor) -> None:
        self._add_batch(score=sum_batch(values), total=values.numel())

    def compute(self) -> Tensor:
        """Return the mean over every case so far, or NaN if there has been none."""
        return self._cast_result(states.collapse_sum(self.score) / self.total)
