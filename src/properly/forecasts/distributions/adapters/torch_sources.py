"""Wrappers that call the methods of a PyTorch distribution with no equivalent in this package."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, override

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution as TorchDistribution

from properly.arrays.libraries import Array
from properly.arrays.operands import as_array, promote_operands
from properly.arrays.shapes import Shape
from properly.engines.ir import Pair, Value
from properly.forecasts.distributions.adapters.density_only import DensityOnlyDistribution
from properly.forecasts.distributions.adapters.integrated import CdfSource, Operands, get_sources
from properly.forecasts.distributions.adapters.overrides import get_override_depth, is_user_defined
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.impl.cdf_probe import FLOAT32, FLOAT64

type _Function = Callable[[Tensor], Tensor]

_MIN_CDF = 1e-30
_DISTANCES = [0.0, *[4.0**exponent for exponent in range(-8, 21)]]
"""How far beyond a declared support bound to test the CDF, in units of 1 + abs(bound)."""
_DRAW_COUNT = 256


def _find_float_parameter(dist: TorchDistribution) -> Tensor | None:
    """Return any float tensor among the attributes of `dist` or of the distributions it wraps."""
    for value in vars(dist).values():
        if isinstance(value, TorchDistribution):
            value = _find_float_parameter(value)
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    return None


def is_family[T: TorchDistribution](dist: TorchDistribution, family: type[T]) -> TypeGuard[T]:
    """Whether `dist` uses the `log_prob` of `family`, without overriding it."""
    return "log_prob" not in vars(dist) and type(dist).log_prob is family.log_prob


def is_implemented(dist: TorchDistribution, method: str) -> bool:
    """Whether the class of `dist` defines `method` to do more than raise NotImplementedError."""
    base_depth = type(dist).__mro__.index(TorchDistribution)
    if get_override_depth(dist, method) >= base_depth:
        return False
    code = getattr(getattr(dist, method), "__code__", None)
    return code is None or code.co_names[:1] != ("NotImplementedError",)


def _has_discrete_support(dist: Any) -> bool:
    try:
        return bool(dist.support.is_discrete)
    except (NotImplementedError, AttributeError):
        return False


def _is_in_support(dist: Any, x: Tensor) -> Tensor:
    """Return a mask of the elements of `x` that are in the support of `dist`.

    `TransformedDistribution.support` reflects only the last transform, so all are checked here.
    """
    inside: Tensor = dist.support.check(x)
    if not is_family(dist, distributions.TransformedDistribution):
        return inside
    checks, base = [], dist.base_dist
    for transform in reversed(dist.transforms):
        checks.append(transform.codomain.check(x))
        x = transform.inv(x)
    # Skip the check of `base` if it is discrete, since `inv` does not return exact integers, or if
    # it is a mixture, whose `support` is only the intersection of its components' supports.
    if not (_has_discrete_support(base) or is_family(base, distributions.MixtureSameFamily)):
        checks.append(_is_in_support(base, x))
    for check in checks:
        if check.ndim > inside.ndim:
            check = check.flatten(inside.ndim).all(-1)
        inside = inside & check
    return inside


def _evaluate_log_prob(dist: TorchDistribution, x: Tensor) -> Tensor:
    """Return `dist.log_prob(x)`, but -inf outside the support and NaN for NaN, without raising."""
    if is_family(dist, distributions.Independent):
        log_probs = _evaluate_log_prob(dist.base_dist, x)
        return log_probs[..., None].flatten(-1 - dist.reinterpreted_batch_ndims).sum(-1)
    if is_family(dist, distributions.MixtureSameFamily):
        # `dist.log_prob` would reject an `x` outside the support of any one component.
        padded = x.unsqueeze(-1 - len(dist.event_shape))
        log_probs = _evaluate_log_prob(dist.component_distribution, padded)
        return torch.logsumexp(dist.mixture_distribution.logits.log_softmax(-1) + log_probs, -1)
    try:
        inside = _is_in_support(dist, x)
    except (NotImplementedError, AttributeError):
        return dist.log_prob(x)
    if inside.all():
        return dist.log_prob(x)
    placeholder, missing = _draw_samples(dist, (), 0, x.device).to(x.dtype), x.isnan()
    for _ in dist.event_shape:
        missing = missing.any(-1)
    keep = inside.reshape(inside.shape + (1,) * (x.ndim - inside.ndim))
    values = dist.log_prob(torch.where(keep, x, placeholder))
    return torch.where(inside, values, -torch.inf).masked_fill(missing, torch.nan)


def _draw_samples(dist: TorchDistribution, shape: Shape, seed: int, device: torch.device) -> Tensor:
    """Return `dist.sample(shape)` for `seed`, restoring PyTorch's global generator afterwards."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).set_rng_state(state, device)
        return dist.sample(torch.Size(shape))


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` in a float dtype of at least 32 bits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def make_template(dist: TorchDistribution) -> Tensor:
    """Return a 0-d tensor with the device and dtype (at least float32) of `dist`'s parameters."""
    parameter = _find_float_parameter(dist)
    return torch.zeros(()) if parameter is None else promote_to_float32(parameter.new_zeros(()))


class TorchDensityOnly(DensityOnlyDistribution):
    """A PyTorch distribution of which only `log_prob` and `sample` are used."""

    def __init__(self, dist: TorchDistribution) -> None:
        batch_shape, event_shape = tuple(dist.batch_shape), tuple(dist.event_shape)
        super().__init__(dist, type(dist).__name__, batch_shape, event_shape)

    @override
    def get_arguments(self) -> dict[str, Array]:
        return {"template": make_template(self.distribution)}

    def _convert_observed(self, observed: Array) -> Tensor:
        template = make_template(self.distribution)
        array = as_array(observed, "observed", template)
        self.check_observed_shape(tuple(array.shape))
        x: Tensor = promote_operands({"template": template, "observed": array}).arrays["observed"]
        is_weakly_typed = not hasattr(observed, "dtype")
        dtype = template.dtype if is_weakly_typed else torch.promote_types(template.dtype, x.dtype)
        return x.to(dtype)

    @override
    def evaluate_log_density(self, observed: Array) -> Array:
        x = self._convert_observed(observed)
        shape = torch.broadcast_shapes(x.shape, (*self.shape, *self.event_shape))
        return _evaluate_log_prob(self.distribution, x.expand(shape))

    @override
    def sample_with_seed(self, count: int, seed: int) -> Array:
        device = make_template(self.distribution).device
        return _draw_samples(self.distribution, (count,), seed, device)


def _compute_tail_probability(dist: TorchDistribution, x: Tensor, side: int) -> Tensor:
    return dist.cdf(x) if side < 0 else 1 - dist.cdf(x)


def _is_censoring_bound(dist: TorchDistribution, bound: Tensor, tail: Tensor, side: int) -> bool:
    """Whether the probability `tail` beyond `bound` is in fact a point mass at `bound`.

    `side` is -1 for a lower bound and 1 for an upper. The test uses draws from `dist`, or, if they
    are inconclusive, compares `dist.log_prob(bound)` with `tail`.
    """
    with contextlib.suppress(NotImplementedError):
        excess = side * (_draw_samples(dist, (_DRAW_COUNT,), 0, bound.device) - bound)
        if (excess >= 0).any():
            return not (excess > 0).any()
    with contextlib.suppress(NotImplementedError):
        return torch.allclose(dist.log_prob(bound).exp(), tail, rtol=1e-3, atol=1e-6)
    return False


@torch.no_grad()
def _is_bound_contradicted(
    dist: TorchDistribution, bound: Tensor | float, side: int, template: Tensor
) -> bool:
    """Whether `dist.cdf` puts probability beyond the lower (`side` = -1) or upper (1) `bound`.

    Many CDF formulas are meaningless outside the support, so the result is True only if the tail
    probability falls monotonically to 0 beyond `bound`. Otherwise that probability is taken to be a
    point mass at `bound`. `template` has the batch shape, dtype and device of `dist`.
    """
    bound = torch.as_tensor(bound).to(template).expand(template.shape)
    if not bound.isfinite().any():
        return False
    tolerance = 16 * torch.finfo(template.dtype).eps
    distances = template.new_tensor(_DISTANCES).reshape(-1, *[1] * bound.ndim)
    try:
        tail = _compute_tail_probability(dist, bound, side)
        if not (has_mass := tail > tolerance).any():
            return False
        tails = _compute_tail_probability(dist, bound + side * distances * (1 + bound.abs()), side)
    except (ValueError, RuntimeError):  # The CDF validates its argument against the support.
        return False
    is_valid = (tails.diff(dim=0) <= tolerance).all(0) & (tails[-1].abs() <= tolerance)
    if not (has_mass & is_valid & (tails[1] > tolerance)).any():
        return False
    return not _is_censoring_bound(dist, bound, tail, side)


class _TorchOnlyTensor(Tensor):
    """A tensor subclass, which makes scoring use PyTorch operations instead of compiled kernels.

    Autograd then reaches every tensor that the distribution uses, not only those in `operands`.
    """

    # Operations on this subclass return ordinary tensors, as operations on a `Parameter` do.
    __torch_function__ = torch.nn.Parameter.__torch_function__


def _zero_nonfinite_gradient(gradient: Tensor | None) -> Tensor | None:
    """Replace non-finite values in `gradient`, which unselected `where` branches cause, by 0."""
    return None if gradient is None else torch.where(gradient.isfinite(), gradient, 0.0)


class _TorchSource(CdfSource):
    """The CDF, density and support of a batch of PyTorch distributions.

    `operands["case"]` holds each distribution's flat index in the batch, so that it can be found
    after the operands have been broadcast or transposed.
    """

    _bounds: Sequence[Tensor | float]

    def __init__(self, name: str, shape: Shape, template: Tensor, dtype: torch.dtype) -> None:
        self.name, self._shape = name, tuple(shape)
        self._template, self._compute_dtype = template, dtype
        case = torch.arange(math.prod(shape), device=template.device).reshape(self._shape)
        self.operands = {"case": case, "template": template.as_subclass(_TorchOnlyTensor)}
        self.needs_float64 = dtype.itemsize == 8
        self.precision = FLOAT64 if self.needs_float64 else FLOAT32

    def _cdf(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_prob(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _icdf(self, level: float) -> Tensor | None:
        raise NotImplementedError

    def _gather_case_values(self, case: Tensor, values: Tensor | float) -> Tensor:
        tensor = values if isinstance(values, Tensor) else case.new_tensor(values)
        return tensor.to(case).expand(self._shape).reshape(-1)[case.long()]

    def _call_in_batch_order(self, function: _Function, case: Tensor, x: Tensor) -> Tensor:
        """Return `function(x)`, where `x[i]` belongs to the batch element of flat index `case[i]`.

        `function` needs the batch axes last and in their original order, so `x` may be rearranged.
        """
        x, _ = torch.broadcast_tensors(x, case)
        if not x.numel():
            return x
        batch_shape = case.shape[max(case.ndim - len(self._shape), 0) :]
        if batch_shape == self._shape and (case == self.operands["case"]).all():
            return function(x.to(self._compute_dtype)).to(x.dtype)
        # `case` is not in batch order, as when a mixture has moved its axes. Scatter `x` into a
        # table with one column per batch element, padded with points in the support.
        columns = case.expand(x.shape).reshape(-1).long()
        ordered, order = columns.sort(stable=True)
        rows = torch.empty_like(order)
        column_starts = torch.searchsorted(ordered, ordered)
        rows[order] = torch.arange(len(order), device=x.device) - column_starts
        padding = self._get_support_point().to(x).expand(self._shape).reshape(-1)
        table = padding.expand(int(rows.max()) + 1, -1).index_put((rows, columns), x.reshape(-1))
        result = function(table.reshape(len(table), *self._shape).to(self._compute_dtype))
        return result.reshape(table.shape)[rows, columns].reshape(x.shape).to(x.dtype)

    def _get_support_point(self) -> Tensor:
        low, high = (torch.as_tensor(bound).detach().to(self._template) for bound in self._bounds)
        return torch.where((high - low).isfinite(), (low + high) / 2, 0.0).clamp(low, high)

    def _call_with_finite_grad(self, function: _Function, x: Tensor, safe_x: Tensor) -> Tensor:
        """Return `function(x)`, detaching non-finite results, which would give NaN gradients."""
        result = function(x)
        if not result.requires_grad:
            return result
        if not (is_finite := result.isfinite()).all():
            finite_result = function(torch.where(is_finite, x, safe_x))
            result = torch.where(is_finite, finite_result, result.detach())
        result.register_hook(_zero_nonfinite_gradient)
        return result

    @override
    def get_support(self, operands: Operands) -> Pair:
        low, high = (self._gather_case_values(operands[0], bound) for bound in self._bounds)
        return low, high

    @override
    def cdf(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        evaluate = functools.partial(self._call_in_batch_order, self._cdf, operands[0])
        return self._call_with_finite_grad(evaluate, x, safe_x)

    @override
    def log_tail(self, operands: Operands, x: Value, is_upper: Value, safe_x: Value) -> Value:
        # A value of 1 - CDF below this is rounding error, whose integral to infinity diverges.
        min_survival = 2 * torch.finfo(self._compute_dtype).eps
        floor = torch.where(is_upper, min_survival, x.new_tensor(_MIN_CDF))

        def log_tail(x: Tensor) -> Tensor:
            below = self._call_in_batch_order(self._cdf, operands[0], x)
            tail = torch.where(is_upper, 1 - below, below)
            return torch.where(tail > floor, tail.clamp(floor).log(), -math.inf)

        return self._call_with_finite_grad(log_tail, x, safe_x)

    @override
    def log_density(self, operands: Operands, x: Value, safe_x: Value) -> Value:
        evaluate = functools.partial(self._call_in_batch_order, self._log_prob, operands[0])
        return self._call_with_finite_grad(evaluate, x, safe_x)

    @override
    def quantile(self, operands: Operands, level: float) -> Value | None:
        with torch.no_grad():
            result = self._icdf(level)
        return None if result is None else self._gather_case_values(operands[0], result)


@torch.no_grad()
def _infer_batch_shape(
    dist: TorchDistribution, bounds: Sequence[Tensor | float], template: Tensor
) -> torch.Size:
    """Return the shape of `dist.cdf` at one point, for a class that leaves `batch_shape` empty."""
    low, high = (torch.as_tensor(bound).to(template) for bound in bounds)
    x = torch.where(low.isfinite(), low + 1 + low.abs(), (high - 1 - high.abs()).clamp(max=0))
    x = torch.where((high - low).isfinite(), (low + high) / 2, x)
    x = x.floor() if _has_discrete_support(dist) else x
    try:
        return torch.Size(torch.broadcast_shapes(x.shape, dist.cdf(x).shape))
    except ValueError:  # `dist.cdf` rejects the NaN in `x` that a NaN bound causes.
        return x.shape


class TorchCdfSource(_TorchSource):
    """A PyTorch distribution that implements `cdf`."""

    def __init__(self, dist: TorchDistribution) -> None:
        try:
            self._support = dist.support
        except NotImplementedError:
            self._support = None
        bounds = [
            getattr(self._support, "lower_bound", -math.inf),
            getattr(self._support, "upper_bound", math.inf),
        ]
        template, shape = make_template(dist), dist.batch_shape
        has_custom_cdf = is_user_defined(dist, "torch", "cdf")
        if has_custom_cdf and not shape:
            shape = _infer_batch_shape(dist, bounds, template)
        super().__init__(type(dist).__name__, shape, template, template.dtype)
        self._dist, self.is_discrete = dist, _has_discrete_support(dist)
        cdf_depth = get_override_depth(dist, "cdf")
        self.has_density = is_implemented(dist, "log_prob")
        self.inherits_sampler = get_override_depth(dist, "sample", "rsample") > cdf_depth
        self._has_inverse_cdf = get_override_depth(dist, "icdf") == cdf_depth
        if has_custom_cdf:
            self.may_have_atoms = self.needs_cdf_check = not self.is_discrete
            for index, side in enumerate((-1, 1)):
                if _is_bound_contradicted(dist, bounds[index], side, template.expand(shape)):
                    bounds[index], self._support = side * math.inf, None
        self._bounds = bounds
        self._is_missing = self._find_missing_cases()
        if self._is_missing is not None:  # A NaN operand makes that batch element's score NaN.
            self.operands["parameters"] = torch.where(self._is_missing, math.nan, template)

    @torch.no_grad()
    def _find_missing_cases(self) -> Tensor | None:
        """Return a mask of the batch elements whose CDF is NaN, or None if no parameter is NaN."""
        has_nan = torch.zeros_like(self.operands["case"], dtype=torch.bool)
        for value in vars(self._dist).values():
            if isinstance(value, Tensor) and value.shape in ((), self._shape):
                has_nan |= value.isnan().to(has_nan.device)
        if not has_nan.any():
            return None
        low, high = (torch.as_tensor(bound).to(self._template) for bound in self._bounds)
        centre = self._get_support_point()
        points = [(centre + offset).clamp(low, high) for offset in (-1e6, 0.0, 1e6)]
        values = [
            self._dist.cdf(self._clamp_argument_to_support(x.expand(self._shape))) for x in points
        ]
        return has_nan & torch.stack(values).isnan().any(0)

    @override
    def get_location(self, operands: Operands) -> Value:
        loc = getattr(self._dist, "loc", None)
        is_per_case = isinstance(loc, Tensor) and loc.shape in ((), self._shape)
        return self._gather_case_values(operands[0], loc) if is_per_case else 0.0  # type: ignore[arg-type]

    def _clamp_argument_to_support(self, x: Tensor) -> Tensor:
        """Move any `x` on an open support bound, which PyTorch rejects, one ulp inwards."""
        if self._support is None:
            return x
        x = x.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max)
        if (inside := self._support.check(x)).all():
            return x
        middle = self._get_support_point()
        towards = torch.where(x == middle, torch.inf, middle).to(x)
        return torch.where(inside, x, x.detach().nextafter(towards))

    @override
    def _cdf(self, x: Tensor) -> Tensor:
        values = self._dist.cdf(self._clamp_argument_to_support(x))
        if self._is_missing is None:
            return values
        # Where parameters are NaN, use a smooth placeholder CDF, so that quadrature converges.
        return torch.where(self._is_missing, x.sigmoid(), values)

    @override
    def _log_prob(self, x: Tensor) -> Tensor:
        return self._dist.log_prob(self._clamp_argument_to_support(x))

    @override
    def _icdf(self, level: float) -> Tensor | None:
        if self._has_inverse_cdf:
            with contextlib.suppress(NotImplementedError):
                return self._dist.icdf(self._template.new_full(self._shape, level))
        return None


class MonotoneTransformSource(_TorchSource):
    """The distribution `base` after elementwise, strictly monotone `transforms`."""

    def __init__(
        self,
        name: str,
        base: Distribution,
        transforms: list[distributions.Transform],
        template: Tensor,
    ) -> None:
        # PyTorch's own transforms accept float64. Custom ones may hold weights of a fixed dtype.
        is_builtin = all(type(step).__module__.startswith("torch.") for step in transforms)
        supports_float64 = is_builtin and template.device.type != "mps"
        compute_dtype = torch.float64 if supports_float64 else template.dtype
        super().__init__(name, base.shape, template, compute_dtype)
        self._base, self._transforms = base, transforms
        sign: Any = math.prod([step.sign for step in transforms], start=template + 1)
        self._is_increasing = sign > 0
        self.has_density = base.has_density
        for source in get_sources(base):
            self.may_have_atoms |= source.may_have_atoms
            self.inherits_sampler |= source.inherits_sampler
            self.precision = max(self.precision, source.precision)
        if not is_builtin:
            self._verify_transforms()
        self._bounds = self._transform_bounds()

    @torch.no_grad()
    def _verify_transforms(self) -> None:
        """Set `_is_increasing` by evaluating the transforms. Raise if their inverse is wrong."""
        first, last = (self._base.quantile(level).to(self._compute_dtype) for level in (0.2, 0.8))
        start, stop = self._apply_transforms(first), self._apply_transforms(last)
        self._is_increasing = torch.where(start == stop, self._is_increasing, start < stop)
        for y in start.clone(), stop.clone():  # A copy bypasses the transforms' caches.
            error = abs(self._apply_transforms(self._invert_transforms(y)[0].clone()) - y)
            if (error > 1e-3 * abs(stop - start) + 1e-5 * abs(y)).any():
                names = ", ".join(type(transform).__name__ for transform in self._transforms)
                raise TypeError(
                    f"the transforms of this {self.name} ({names}) have an _inverse that does not "
                    "invert their _call; override both methods"
                )

    def _apply_transforms(self, x: Tensor) -> Tensor:
        x = x.to(self._compute_dtype)
        for transform in self._transforms:
            x = transform(x)
        return x

    def _invert_transforms(self, x: Tensor) -> list[Tensor]:
        steps = [x]
        for transform in reversed(self._transforms):
            steps.append(transform.inv(steps[-1]))
        return steps[::-1]

    @override
    def _cdf(self, x: Tensor) -> Tensor:
        below: Tensor = self._base.cdf(self._invert_transforms(x)[0])
        return torch.where(self._is_increasing, below, 1 - below)

    @override
    def _log_prob(self, x: Tensor) -> Tensor:
        steps = self._invert_transforms(x)
        result: Tensor = self._base.log_density(steps[0])
        for transform, before, after in zip(self._transforms, steps, steps[1:], strict=False):
            result = result - transform.log_abs_det_jacobian(before, after)
        return result

    @torch.no_grad()
    def _transform_bounds(self) -> Sequence[Tensor]:
        bounds = []
        for level, infinity in (0.0, -math.inf), (1.0, math.inf):
            bound = self._apply_transforms(self._base.quantile(level))
            default = torch.where(self._is_increasing, infinity, -infinity)
            bounds.append(torch.where(bound.isnan(), default, bound))
        return torch.minimum(*bounds), torch.maximum(*bounds)

    @override
    def _icdf(self, level: float) -> Tensor | None:
        quantile, mirrored = self._base.quantile(level), self._base.quantile(1 - level)
        return self._apply_transforms(torch.where(self._is_increasing, quantile, mirrored))
