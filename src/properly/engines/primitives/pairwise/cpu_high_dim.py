"""CPU energy, Gaussian kernel and variogram scores, for points with many coordinates.

A kernel sums over the coordinates of each pair of points, and NumPy turns the sums into the score.
In the backward pass, NumPy computes the cotangents (the derivatives of the score with respect to
the sums), and a kernel propagates them to the points.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from properly.arrays.host import allocate_aligned_array
from properly.engines.cpu import launch_cache
from properly.engines.cpu.plans import get_layout
from properly.engines.cpu.scheduler import Arrays
from properly.engines.cpu.threads import run_tasks
from properly.engines.primitives.pairwise.plan import (
    REGISTER_BLOCK,
    PairwisePlan,
    PairwiseSpec,
    is_output,
)

type _Floats = NDArray[np.floating]

_SEGMENT_VECTORS = 128  # SIMD vectors copied per point at a time, so four points fit in L1 cache.
# A kernel call sums in the input dtype, so limit it to this many segments (of `_SEGMENT_VECTORS`
# SIMD vectors each) to bound the rounding error.
_MAX_SEGMENTS_PER_CALL = 32
_MAX_TASK_WORK = 1 << 26  # Limits pairs * coordinates per kernel call, to keep Ctrl-C responsive.


def _launch_kernel(spec: PairwiseSpec, arrays: Arrays, split: int) -> None:
    points, matrix = arrays["points"], arrays.get("cotangents", arrays.get("sums"))
    case_count, point_count, coordinate_count = points.shape
    lanes = launch_cache.get_vector_bytes() // points.itemsize
    matrix_size = point_count + ("origin" in arrays)
    shapes = {"points": (point_count, coordinate_count), "scales": (1, 2)}
    shapes |= dict.fromkeys(("sums", "cotangents"), (matrix_size, matrix_size))
    row_shape = 1, coordinate_count
    launch_cache.check_kernel_arguments(
        (coordinate_count >= lanes and split < matrix_size and not split % REGISTER_BLOCK)
        and (matrix is not None and matrix.flags.c_contiguous)
        and all(
            array.shape == (case_count, *shapes.get(name.removesuffix("_gradient"), row_shape))
            and array.dtype == points.dtype
            for name, array in arrays.items()
        )
    )
    names = sorted(arrays, key=is_output)
    layouts = tuple((name, get_layout(arrays[name], case_axis=2, member_axis=1)) for name in names)
    exponent = 1 if spec.is_energy else spec.static_exponent
    plan = PairwisePlan(True, points.itemsize, lanes, spec.is_energy, exponent, None, layouts)
    pitch = min(_SEGMENT_VECTORS, -(-coordinate_count // lanes) + 1 & ~1) + 1
    plane_count = 2 if "cotangents" in arrays else 1
    scratch = allocate_aligned_array((plane_count, matrix_size + 1, pitch * lanes), points.dtype)
    options = spec.pack_options(points.dtype, split)
    launch_cache.get_kernel(plan)((options, *(arrays[name] for name in names), scratch))


def _map_coordinate_ranges[Result](
    arrays: Arrays,
    thread_count: int,
    task: Callable[[Arrays], Result],
    collect: Callable[[Result], None],
) -> None:
    """Call `collect(task(slices))` for consecutive slices of the last axis of `arrays`."""
    case_count, point_count, coordinate_count = arrays["points"].shape
    segment_length = _SEGMENT_VECTORS * launch_cache.get_vector_bytes() // arrays["points"].itemsize
    max_length = max(segment_length, _MAX_TASK_WORK // (case_count * point_count * point_count))
    max_length = min(max_length, _MAX_SEGMENTS_PER_CALL * segment_length)
    task_count = -(-coordinate_count // max_length)
    if task_count == 1:
        collect(task(arrays))
        return
    bounds = [coordinate_count * index // task_count for index in range(task_count + 1)]

    def run_task(index: int) -> Result:
        return task({name: a[..., slice(*bounds[index : index + 2])] for name, a in arrays.items()})

    run_tasks(run_task, task_count, thread_count, collect)


class _PointSets:
    """A chunk of forecasts, viewed with the axes (forecast, point, coordinate).

    Points are members and coordinates are variables, or the reverse in the variogram score.
    """

    def __init__(self, spec: PairwiseSpec, arrays: Arrays, split: int, thread_count: int) -> None:
        self._spec, self._split, self._thread_count = spec, split, thread_count
        self.dtype = arrays["members"].dtype
        self._inputs = self._to_point_major(arrays, "")
        self.scale = np.ones((len(arrays["members"]), 1, 1))

    def _to_point_major(self, arrays: Arrays, suffix: str) -> Arrays:
        is_energy = self._spec.is_energy
        names = {"points": "members"}
        names |= {"origin": "observed"} if is_energy else {"factors": "weights"}
        result = {new + suffix: arrays.get(old + suffix) for new, old in names.items()}
        return {name: a if is_energy else a.mT for name, a in result.items() if a is not None}

    def _pack_scales(self, factor: _Floats) -> _Floats:
        return np.concatenate(np.broadcast_arrays(self.scale, factor), axis=2, dtype=self.dtype)

    def compute_pair_sums(self) -> _Floats:
        """Return a lower triangular matrix per forecast, with an entry per pair of points.

        The entry sums d² (energy) or weight * |d|^exponent (variogram) over the pair's coordinate
        differences d, after multiplying the points by `scale`.
        """
        case_count, point_count, _ = self._inputs["points"].shape
        matrix_size, scales = point_count + self._spec.is_energy, self._pack_scales(self.scale)
        total: list[_Floats] = []

        def sum_range(arrays: Arrays) -> _Floats:
            sums = np.zeros((case_count, matrix_size, matrix_size), self.dtype)
            _launch_kernel(self._spec, arrays | {"scales": scales, "sums": sums}, self._split)
            return sums

        def add_sums(sums: _Floats) -> None:
            total[:] = [np.add(total[0], sums, dtype=float) if total else sums]

        _map_coordinate_ranges(self._inputs, self._thread_count, sum_range, add_sums)
        return total[0]

    def select_scale(self) -> None:
        """Set `scale` to a power of two per forecast, so squares neither overflow nor underflow."""
        extremes = [f.reduce(a, (1, 2)) for a in self._inputs.values() for f in (np.fmin, np.fmax)]
        info, (_, exponent) = np.finfo(self.dtype), np.frexp(np.fmax.reduce(np.abs(extremes)))
        scale_exponent = np.minimum(info.maxexp // 3 - exponent, info.maxexp - 8)
        self.scale = np.ldexp(1.0, scale_exponent)[:, None, None]

    def fill_gradients(self, arrays: Arrays, cotangents: _Floats, factor: _Floats) -> None:
        """Store in `arrays` the gradients of `factor * sum(cotangents * compute_pair_sums())`."""
        cotangents = np.ascontiguousarray(cotangents, self.dtype)
        shared = {"scales": self._pack_scales(factor), "cotangents": cotangents}

        def fill_range(range_arrays: Arrays) -> None:
            _launch_kernel(self._spec, range_arrays | shared, self._split)

        if outputs := self._to_point_major(arrays, "_gradient"):
            operands = self._inputs | outputs
            _map_coordinate_ranges(operands, self._thread_count, fill_range, lambda _: None)


def _fill_energy_outputs(
    points: _PointSets, arrays: Arrays, spec: PairwiseSpec, split: int
) -> None:
    pair_weights_sqrt, error_weights = arrays["weights"][..., 0], arrays["error_weights"][..., 0]

    def compute_squared_distances() -> _Floats:
        result = points.compute_pair_sums()
        if not pair_weights_sqrt.all():
            has_zero_weight = np.pad(pair_weights_sqrt == 0, ((0, 0), (0, 1)))
            result[np.isnan(result) & (has_zero_weight[:, None] | has_zero_weight[:, :, None])] = 0
        return result

    sums, info = compute_squared_distances(), np.finfo(points.dtype)
    max_sum = sums.max((1, 2))
    if ((max_sum < info.smallest_normal**0.5) | (max_sum > info.max / 4)).any():
        points.select_scale()
        sums = compute_squared_distances()
    # The score is multiplied by `scale_root` twice to undo `points.scale`, because `scale_root**2`
    # alone could overflow.
    chain_factor: _Floats | float
    if spec.bandwidth is None:
        scale_root, chain_factor = points.scale**-spec.exponent, spec.exponent
        values = sums**spec.exponent
    else:
        scale_root, chain_factor = np.ones(1), 0.5 / (spec.bandwidth * points.scale) ** 2
        # Adding `0 * sums` gives NaN for an infinite distance.
        values = -np.expm1(sums * -np.minimum(chain_factor, info.max).astype(sums.dtype)) + 0 * sums
    errors, pair_values = values[:, -1, :-1] * (not split), values[:, :-1, :-1]
    row_sums = np.vecdot(pair_values, pair_weights_sqrt[:, None])
    if "score" in arrays:
        score = (errors * error_weights - row_sums * pair_weights_sqrt).sum(-1, float)
        arrays["score"][...] = score[:, None, None] * scale_root * scale_root
        return
    grad_output = arrays["grad_output"]
    is_unused = grad_output == 0

    def apply_grad_output(gradient: _Floats) -> _Floats:
        return np.where(is_unused, 0, gradient * scale_root * scale_root * grad_output)

    if spec.bandwidth is None:
        has_gradient = (sums > info.tiny) & ~is_unused
        cotangents = np.divide(values, sums, out=np.zeros_like(sums), where=has_gradient)
    else:
        cotangents = np.where((sums > 0) & ~is_unused, 1 - values, 0)
    cotangents[:, -1, :-1] *= error_weights * (not split)
    cotangents[:, :-1, :-1] *= -pair_weights_sqrt[:, None] * pair_weights_sqrt[:, :, None]
    points.fill_gradients(arrays, cotangents, apply_grad_output(chain_factor * points.scale))
    if "error_weights_gradient" in arrays:
        arrays["error_weights_gradient"][...] = apply_grad_output(errors[..., None])
    if "weights_gradient" in arrays:
        column_sums = np.vecdot(pair_values.mT, pair_weights_sqrt[:, None])
        arrays["weights_gradient"][...] = apply_grad_output(-(row_sums + column_sums)[..., None])


def _fill_variogram_outputs(
    points: _PointSets, arrays: Arrays, spec: PairwiseSpec, split: int
) -> None:
    observed, exponent = arrays["observed"], spec.exponent
    differences, variable_count = observed.mT - observed, observed.shape[2]
    is_included = np.tri(variable_count, k=-1, dtype=bool)
    if split:
        is_included[:split], is_included[:, split:] = False, False
    terms = np.abs(differences) ** exponent
    residuals = np.where(is_included, points.compute_pair_sums() - terms, 0)
    pair_weights = arrays.get("pair_weights")
    weighted = residuals * (2 if pair_weights is None else pair_weights + pair_weights.mT)
    if "score" in arrays:
        score = (weighted * residuals).sum((1, 2), float)
        # The term multiplied by 0 makes the score NaN if the first observed variable is not finite.
        arrays["score"][:, 0, 0] = score + 0 * differences[:, 0, 0]
        return
    grad_output = arrays["grad_output"]
    cotangents = np.where(grad_output == 0, 0, 2 * weighted)
    points.fill_gradients(arrays, cotangents, grad_output)
    if "observed_gradient" in arrays:
        has_gradient = (cotangents != 0) & (differences != 0)
        pair_gradients = np.where(has_gradient, cotangents * exponent * terms / differences, 0)
        gradient = pair_gradients.sum(1) - pair_gradients.sum(2)
        arrays["observed_gradient"][...] = gradient[:, None] * grad_output


@np.errstate(all="ignore")
def run_high_dim_kernel(
    spec: PairwiseSpec, arrays: Arrays, split: int = 0, thread_count: int = 1
) -> None:
    """Fill the outputs in `arrays`, vectorising over the coordinates of each pair of points.

    If `split > 0`, sum only over the pairs of points (i, j) with i < split <= j.
    """
    fill_outputs = _fill_energy_outputs if spec.is_energy else _fill_variogram_outputs
    fill_outputs(_PointSets(spec, arrays, split, thread_count), arrays, spec, split)
