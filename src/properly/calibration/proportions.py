"""Cumulative counts of values, and calibration errors: actual minus expected proportions."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from properly.arrays.host import as_host_view, to_float
from properly.arrays.libraries import Array, get_device, get_namespace, is_on_host, stop_gradient
from properly.arrays.operands import get_widest_float
from properly.arrays.shapes import split_into_chunks
from properly.engines.cpu.threads import get_num_threads, run_tasks

_SORT_CHUNK_SIZE, _COMPARE_CHUNK_SIZE = 1 << 15, 1 << 17
_MAX_COMPARED_EDGES, _MIN_ELEMENTS_PER_EDGE = 24, 1 << 12


class CalibrationErrors(NamedTuple):
    """The differences between actual and expected proportions, in each bin or at each level.

    `absolute` is the 1-D array `abs(actual - expected)`. The first three fields are its mean, root
    mean square and maximum.
    """

    mean_absolute: Array
    root_mean_squared: Array
    maximum: Array
    absolute: Array
    actual: Array
    expected: Array


def count_values_below(values: Array, edges: Array, *, inclusive: bool = False) -> Array:
    """Return the number of `values` below each edge, or at or below it if `inclusive`.

    `edges` is a 1-D float array of the same library, and `values` are cast to its dtype. NaN is
    never counted. The counts are integers, so they can be summed exactly over batches.
    """
    xp = get_namespace(edges)
    side: Literal["left", "right"] = "right" if inclusive else "left"
    if not (is_on_host(values) and is_on_host(edges)):
        flat = xp.astype(xp.reshape(stop_gradient(values), (-1,)), edges.dtype)
        missing = xp.isnan(flat)
        positions = xp.searchsorted(xp.sort(xp.where(missing, xp.inf, flat)), edges, side=side)
        return xp.minimum(positions, xp.sum(xp.astype(~missing, positions.dtype)))
    view, host_edges = as_host_view(values), as_host_view(edges)
    edge_count = len(host_edges)
    counts = np.zeros(edge_count, np.int64)
    # With few `edges`, compare each chunk of `values` with every edge; otherwise sort the chunk.
    # Both are faster than a binary search of `edges` for each value.
    should_compare = edge_count <= min(_MAX_COMPARED_EDGES, view.size // _MIN_ELEMENTS_PER_EDGE)
    chunk_size = _COMPARE_CHUNK_SIZE if should_compare else max(_SORT_CHUNK_SIZE, edge_count)
    chunks = split_into_chunks(view.shape, chunk_size)
    compare = np.less_equal if inclusive else np.less

    def count_chunk(index: int) -> Array:
        chunk = to_float(view[chunks[index]] if view.ndim else view, host_edges.dtype)
        if should_compare:
            chunk = chunk.ravel("K")
            return [np.count_nonzero(compare(chunk, edge)) for edge in host_edges]
        return np.sort(chunk, None).searchsorted(host_edges, side)

    thread_count = get_num_threads() if len(chunks) > 2 else 1
    run_tasks(count_chunk, len(chunks), thread_count, counts.__iadd__)
    return xp.asarray(counts, device=get_device(edges))


def compute_proportions(counts: Array, total: Array) -> Array:
    """Return `counts / total` in the widest available float dtype."""
    xp = get_namespace(counts)
    return xp.astype(counts, get_widest_float(xp, counts)) / total


def _compute_calibration_errors(actual: Array, expected: Array) -> CalibrationErrors:
    xp = get_namespace(actual)
    errors = xp.abs(actual - expected)
    summaries = xp.mean(errors), xp.sqrt(xp.mean(errors * errors)), xp.max(errors)
    return CalibrationErrors(*summaries, errors, actual, expected)


def build_bin_edges(low: float, high: float, bins: int, dtype: object, like: Array) -> Array:
    """Return the edges of `bins` equal bins on [low, high], in the library and device of `like`."""
    # Halve the bounds first, because `high - low` can overflow.
    edges = [2 * (low / 2 + (high / 2 - low / 2) * (index / bins)) for index in range(bins)]
    return get_namespace(like).asarray([*edges, high], dtype=dtype, device=get_device(like))


def compute_marginal_errors(observed: Array, predicted: Array, edges: Array) -> CalibrationErrors:
    """Return the differences between the empirical CDFs of `observed` and `predicted`.

    The CDFs are evaluated at `edges[1:-1]` and at infinity.
    """
    xp = get_namespace(edges)
    upper_edges = xp.concat([edges[1:-1], xp.full_like(edges[:1], xp.inf)])
    histograms = (
        count_values_below(observed, upper_edges),
        count_values_below(predicted, upper_edges),
    )
    return _compute_calibration_errors(*(compute_proportions(n, n[-1]) for n in histograms))


def count_covered_cases(quantiles: Iterable[Array], observed: Array) -> Array:
    """Return `count_nonzero(observed <= values)` for each array `values` in `quantiles`."""
    xp = get_namespace(observed)
    return xp.stack([xp.asarray(xp.count_nonzero(observed <= values)) for values in quantiles])


def compute_quantile_errors(
    counts: Array, total: Array, levels: Sequence[float]
) -> CalibrationErrors:
    """Return the differences between the proportions `counts / total` and the quantile `levels`."""
    actual = compute_proportions(counts, total)
    expected = get_namespace(actual).asarray(levels, dtype=actual.dtype, device=get_device(actual))
    return _compute_calibration_errors(actual, expected)
