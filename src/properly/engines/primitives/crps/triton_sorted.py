"""Triton CRPS kernels for over 64 members, which are padded to a power of two and sorted."""

import triton
import triton.language as tl

from properly.engines.gpu.triton_addressing import get_lane_indices, locate_cases, locate_elements
from properly.engines.primitives.crps.triton_registers import (
    compute_coefficients,
    compute_half_term,
    compute_member_gradient,
    get_non_finite_score,
)

_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _load_tile(
    members: tl.tuple,
    shape: tl.tuple,
    case: tl.tensor,
    in_bounds: tl.tensor,
    member_count: tl.tensor,
    width: tl.constexpr,
) -> tl.tuple:
    """Load `members` with axes (forecast, member), padded to `width` members.

    Return the values, their non-NaN mask, and each forecast's non-NaN count and largest magnitude.
    """
    member = tl.arange(0, width)[None, :]
    mask = in_bounds & (member < member_count)
    values = tl.load(locate_elements(members, shape, case, member), mask).to(tl.float32)
    is_present = mask & (values == values)
    count = tl.sum(is_present.to(tl.float32), 1, keep_dims=True)
    max_magnitude = tl.max(tl.where(is_present, tl.abs(values), 0.0), 1, keep_dims=True)
    return values, is_present, count, max_magnitude


@triton.jit
def fill_scores(
    members: tl.tuple,
    observed: tl.tuple,
    score: tl.tuple,
    shape: tl.tuple,
    case_count: tl.tensor,
    fair: tl.tensor,
    member_count: tl.tensor,
    min_member_count: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `score` with the CRPS, by sorting each ensemble and summing one term per member."""
    case = get_lane_indices(block)[:, None]
    in_bounds = case < case_count
    observation = tl.load(locate_cases(observed, shape, case), in_bounds).to(tl.float32)
    values, is_present, count, max_magnitude = _load_tile(
        members, shape, case, in_bounds, member_count, width
    )
    # `tl.sort` mishandles NaN. A member replaced by the observation adds 0 to the score.
    values = tl.sort(tl.where(is_present, values, observation))
    pair, diagonal = compute_coefficients(count, fair)
    rank = tl.arange(0, width)[None, :].to(tl.float32)
    half_terms = compute_half_term(values, observation, rank, width - 1 - rank, pair, diagonal)
    half_score = tl.sum(half_terms, 1, keep_dims=True)
    non_finite_score = get_non_finite_score(count, max_magnitude, observation, min_member_count)
    result = tl.where(non_finite_score == 0, 2 * half_score, non_finite_score)
    tl.store(locate_cases(score, shape, case), result, in_bounds)


@triton.jit
def _to_sort_key(values: tl.tensor) -> tl.tensor:
    """Map floats to int32 keys in the same order. 0.0 and -0.0 get the same key."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _INT32_MAX), bits)


@triton.jit
def _select_maximum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _count_smaller_keys(keys: tl.tensor) -> tl.tensor:
    """Return for each of the sorted `keys` the index of the first key that equals it."""
    reversed_indices = tl.arange(0, keys.shape[1])[None, :] ^ _INT32_MAX
    first = tl.associative_scan((keys.to(tl.int64) << 32) | reversed_indices, 1, _select_maximum)
    return first.to(tl.int32) ^ _INT32_MAX


@triton.jit
def fill_gradients(
    members: tl.tuple,
    observed: tl.tuple,
    grad_output: tl.tuple,
    member_gradient: tl.tuple,
    observed_gradient: tl.tuple,
    shape: tl.tuple,
    case_count: tl.tensor,
    fair: tl.tensor,
    member_count: tl.tensor,
    min_member_count: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill the CRPS gradients: sort members with their indices, then scatter to those indices."""
    case = get_lane_indices(block)[:, None]
    in_bounds = case < case_count
    observation = tl.load(locate_cases(observed, shape, case), in_bounds).to(tl.float32)
    factor = tl.load(locate_cases(grad_output, shape, case), in_bounds)
    values, is_present, count, max_magnitude = _load_tile(
        members, shape, case, in_bounds, member_count, width
    )
    non_finite_score = get_non_finite_score(count, max_magnitude, observation, min_member_count)
    factor = tl.where(non_finite_score == 0, factor, 0.0)
    pair, diagonal = compute_coefficients(count, fair)
    if observed_gradient is not None:
        signs = (values > observation).to(tl.float32) - (values < observation).to(tl.float32)
        sign_sum = tl.sum(tl.where(is_present, signs, 0.0), 1, keep_dims=True)
        total = -factor * compute_member_gradient(sign_sum, 0.0, count, pair, diagonal)
        tl.store(locate_cases(observed_gradient, shape, case), total, in_bounds)
    if member_gradient is not None:
        keys = tl.where(is_present, _to_sort_key(values), _INT32_MAX)
        ordered = tl.sort((keys.to(tl.int64) << 32) | tl.arange(0, width)[None, :])
        keys, member = (ordered >> 32).to(tl.int32), ordered.to(tl.int32)
        # Missing members and padding, `width - count` in all, sort last and must not be counted.
        above = tl.flip(_count_smaller_keys(-tl.flip(keys, 1)), 1) - (width - count)
        observed_key = _to_sort_key(observation)
        error_sign = (keys > observed_key).to(tl.float32) - (keys < observed_key).to(tl.float32)
        signed_rank = _count_smaller_keys(keys) - above
        gradient = factor * compute_member_gradient(error_sign, signed_rank, count, pair, diagonal)
        pointers = locate_elements(member_gradient, shape, case, member)
        mask = in_bounds & (member < member_count)
        tl.store(pointers, tl.where(keys == _INT32_MAX, 0.0, gradient), mask)
