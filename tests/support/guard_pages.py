"""Run kernels on arrays next to guard pages, so that any out-of-bounds access is a segfault."""

import ctypes
import itertools
import mmap
import sys
from unittest import mock

import numpy as np
import torch
from support import crps_oracle

import properly as pr
from properly.engines.cpu import launch_cache
from properly.engines.frameworks import torch_autograd
from properly.engines.primitives import histogram
from properly.engines.primitives.crps import cpu
from properly.engines.primitives.crps.primitive import EnsembleCrps
from properly.engines.primitives.sort import cpu as sort_cpu
from properly.engines.primitives.sort.primitive import compute_order_statistics

_libc = ctypes.CDLL(None)


def copy_with_guard_page(values, at_end):
    """Return a copy of `values` with an inaccessible page just after it (`at_end`) or before it."""
    page = mmap.PAGESIZE
    length = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in 0, page + length:
        assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0)
    start = page + (length - values.nbytes if at_end else 0)
    order = "C" if values.flags.c_contiguous else "F"
    copy = np.ndarray(values.shape, values.dtype, memory, start, order=order)
    copy[...] = values
    return copy


def guard_allocations(at_end):
    """Place the scratch and output arrays that the engines allocate next to guard pages."""

    def allocate_guarded_array(shape, dtype):
        return copy_with_guard_page(np.zeros(shape, dtype), at_end)

    launch_cache._get_entry.cache_clear()  # Cached launches retain their scratch arrays.
    launch_cache.get_workspace_pool.cache_clear()
    mock.patch.object(launch_cache, "_MIN_ALIGNED_BYTES", 0).start()
    mock.patch.object(launch_cache, "allocate_aligned_array", allocate_guarded_array).start()
    for name, module in sys.modules.copy().items():
        if name.startswith("properly.engines.primitives.") and "allocate_aligned_array" in vars(
            module
        ):
            module.allocate_aligned_array = allocate_guarded_array


def check_crps(dtype, case_count, size, order, weighted, at_end):
    rng = np.random.default_rng(size)
    x, y = (
        rng.integers(0, 30, shape).astype(dtype, order=order)
        for shape in [(case_count, size), case_count]
    )
    w = 1 + x % 3 if weighted else None
    inputs = {"members": x, "observed": y} | ({"weights": w} if weighted else {})
    guard_allocations(at_end)

    def run_kernel(omit, **outputs):
        arrays = {
            name: copy_with_guard_page(array, at_end) for name, array in (inputs | outputs).items()
        }
        cpu.prepare_launch(arrays, (case_count,), np.dtype(dtype), 0.5, omit)([*arrays.values()])
        return arrays

    for omit in False, True:
        actual = run_kernel(omit, score=0 * y)["score"]
        np.testing.assert_allclose(
            actual, crps_oracle.integrate_crps(x, y, w, 0.5), rtol=1e-5, atol=1e-6
        )
    if case_count > 16 and size in (6, 61) and not weighted:
        pair = {
            "members": copy_with_guard_page(x, at_end)[None],
            "sorted": copy_with_guard_page(0 * x, at_end)[None],
        }
        sort_cpu.prepare_kernel_launch(pair, None)([*pair.values()])
        np.testing.assert_array_equal(pair["sorted"][0], np.sort(x))
    outputs = {"member_gradient": 0 * x, "observed_gradient": 0 * y} | (
        {"weight_gradient": 0 * x} if weighted else {}
    )
    actual = run_kernel(False, grad_output=y, **outputs)
    leaves = [None if a is None else torch.tensor(a, requires_grad=True) for a in (x, y, w)]
    with torch.no_grad():
        expected = torch_autograd.compute_reference_gradients(
            EnsembleCrps(0.5, False), leaves, [torch.tensor(y)], [True, True, weighted]
        )
    for name, gradient in zip(outputs, expected, strict=False):
        np.testing.assert_allclose(actual[name], gradient, rtol=1e-4, atol=1e-4)


def check_score(call, shapes, dtype, order, at_end):
    """Compare `call` and its gradients on the `numba` and `reference` engines, with guard pages."""
    guard_allocations(at_end)

    def allocate_like(like):
        return torch.from_numpy(copy_with_guard_page(like.detach().numpy(), at_end))

    mock.patch.object(torch_autograd, "_allocate_tensor_like", allocate_like).start()
    rng = np.random.default_rng(0)
    arrays = [
        copy_with_guard_page(rng.uniform(1, 2, shape).astype(dtype, order), at_end)
        for shape in shapes
    ]
    leaves, actual = [torch.from_numpy(array).requires_grad_() for array in arrays], []
    get_kernel = launch_cache.get_kernel
    for engine in "numba", "reference":
        with (
            pr.use_engine(engine),
            mock.patch.object(launch_cache, "get_kernel", wraps=get_kernel) as spy,
        ):
            score = call(*leaves)
            forward_count = spy.call_count
            actual.append([score, *torch.autograd.grad(score.sum(), leaves)])
        assert (0 < forward_count < spy.call_count) == (engine == "numba")
    torch.testing.assert_close(*actual, rtol=1e-3, atol=1e-3)


OTHER_SCORES = [
    (lambda m, s, y: pr.crps(pr.Normal(m, s), y), [37, 37, 37]),
    (lambda p, y: pr.crps(pr.Binned(np.linspace(0, 3, 20).tolist(), p, axis=1), y), [(37, 19), 37]),
    (lambda x, y: pr.dawid_sebastiani(pr.Ensemble(x, axis=1), y), [(1, 67), 1]),
    (lambda x, y: pr.interval_score(pr.Ensemble(x, axis=1), y, level=0.5), [(1, 67), 1]),
    (lambda x, y: pr.energy_score(pr.Ensemble(x, axis=1), y), [(19, 6, 11), (19, 11)]),
    (lambda x, y: pr.energy_score(pr.Ensemble(x, axis=1), y), [(2, 5, 301), (2, 301)]),
    (lambda x, y: pr.variogram_score(pr.Ensemble(x, axis=1), y, p=1), [(19, 6, 3), (19, 3)]),
    (lambda x, y: pr.variogram_score(pr.Ensemble(x, axis=1), y, p=1), [(2, 301, 5), (2, 5)]),
]


def _compute_mixture_crps(loc, scale, weights, y):
    return pr.crps(pr.Mixture(pr.Normal(loc, scale), weights, axis=1), y)


def _make_ensemble_score(score, **options):
    return lambda x, y: score(pr.Ensemble(x, axis=1), y, **options)


def _compute_bounded_crps(x, y, lower):
    return pr.crps(pr.Ensemble(x, axis=1), y, lower=lower)


# Each entry is (score function, shapes of its arguments). `a` is in [1, 2], so the Gamma shape
# `a**3` falls on both sides of 5, which covers both branches of the incomplete gamma function.
NESTED_SCORES = [
    (lambda a, s, y: pr.crps(pr.Gamma(a**3, scale=s), y), [19, 19, 19]),
    (lambda a, low, y: pr.crps(pr.Truncated(pr.Gamma(a**3, scale=1), low), y), [19, 19, 19]),
    *[(_compute_mixture_crps, [(19, size)] * 3 + [19]) for size in (1, 2, 5, 21)],
    (_compute_bounded_crps, [(19, 6), 19, 19]),
    (
        _make_ensemble_score(pr.crps, weight=torch.sqrt, weighting="outcome", fair=False),
        [(19, 6), 19],
    ),
    (_make_ensemble_score(pr.crps, weight=torch.sqrt, weighting="rescaled"), [(19, 6), 19]),
    (_make_ensemble_score(pr.energy_score, lower=1.1, weighting="rescaled"), [(19, 6, 3), (19, 3)]),
    (_make_ensemble_score(pr.kernel_score), [(19, 6), 19]),
    (_make_ensemble_score(pr.kernel_score, multivariate=True), [(2, 5, 301), (2, 301)]),
    (_make_ensemble_score(pr.log_score, bandwidth=0.5), [(19, 21), 19]),
    (_make_ensemble_score(pr.dawid_sebastiani, multivariate=True), [(19, 21, 3), (19, 3)]),
]


def check_nested_scores(dtype, order):
    """Check `NESTED_SCORES` with guard pages on each side, and return the number of checks."""
    runs = list(itertools.product(NESTED_SCORES, [False, True]))
    for (call, shapes), at_end in runs:
        check_score(call, shapes, dtype, order, at_end)
    return len(runs)


def check_selection(x, at_end):
    ranks = [0, x.shape[1] // 2, x.shape[1] - 1]
    actual = compute_order_statistics(copy_with_guard_page(x, at_end), ranks)
    np.testing.assert_array_equal(actual, np.sort(x).T[ranks])


def check_histogram(x, at_end):
    """Check the histogram kernel on `x` and on values far beyond the last bin.

    The values determine the index that the kernel writes to, so they could put it out of bounds.
    """
    values = np.append(x.ravel(), np.array([7, 8, 1e30, np.inf, np.nan], x.dtype))
    for scale, extrema in (1, []), (8, [np.zeros((1, 9, 2), x.dtype)]):
        counts = copy_with_guard_page(np.zeros(9, np.int64), at_end)
        arrays = [
            copy_with_guard_page(values / scale, at_end)[None, None],
            counts.view(x.dtype)[None, None],
        ]
        plan = histogram.HistogramPlan(x.itemsize, bool(extrema))
        launch_cache.get_kernel(plan)(
            (*arrays, *[copy_with_guard_page(array, at_end) for array in extrema])
        )
        np.testing.assert_array_equal(counts, np.bincount(np.fmin(values, 8).astype(int)))


def check_rank_kernels(dtype, order):
    """Check the selection and histogram kernels. Return the names of the kernels' subpackages."""
    for shape, at_end in itertools.product([(17, 2), (19, 21), (291, 133)], [False, True]):
        guard_allocations(at_end)
        x = np.random.default_rng(0).integers(0, 30, shape).astype(dtype, order)
        with pr.use_engine("numba"):
            check_selection(x, at_end)
        check_histogram(x, at_end)
    return sorted({type(plan).__module__.split(".")[3] for plan in launch_cache._kernels})


def check_main_kernels():
    """Check the CRPS kernels and `OTHER_SCORES`. Return the CRPS kernels' SIMD vector lengths."""
    variants = [("f4", "C", False), ("f8", "F", False), ("f8", "C", True), ("f4", "F", True)]
    for (dtype, order, weighted), size in itertools.product(variants, [3, 6, 17, 19, 61, 133]):
        for case_count, at_end in itertools.product([1, 17, 291], [False, True]):
            check_crps(dtype, case_count, size, order, weighted, at_end)
    lanes = sorted({plan.lanes for plan in launch_cache._kernels})
    for (call, shapes), (dtype, order, _) in itertools.product(OTHER_SCORES, variants[:2]):
        for at_end in False, True:
            check_score(call, shapes, dtype, order, at_end)
    return lanes
