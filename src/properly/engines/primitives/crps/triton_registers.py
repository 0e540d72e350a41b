"""Triton CRPS kernels for up to 64 members, and the formulas shared with `triton_sorted`.

Each thread holds whole cases (forecasts) in registers, so threads never synchronise. `values` is a
tuple with one tensor per member and one element per case, and loops over the tuple are unrolled.
"""

import triton
import triton.language as tl

from properly.engines.gpu.triton_addressing import get_lane_indices, get_stride, locate_cases

INFINITY = tl.constexpr(float("inf"))
STRIDED, UNIT_STRIDE, CONTIGUOUS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""`layout` values: any strides; a member stride of 1; a C-contiguous (case, member) array."""


@triton.jit
def compute_coefficients(count: tl.tensor, fair: tl.tensor) -> tl.tuple:
    """Return (pair, diagonal), as in `reference.CrpsCoefficients`, for `count` equal weights."""
    count = tl.maximum(count, 1.0)
    fair_fraction = tl.where(count > 1, fair, 0.0)
    diagonal = (1 - fair_fraction) / (count * count)
    return 2 * fair_fraction / tl.maximum(count * (count - 1), 1.0) + 2 * diagonal, diagonal


@triton.jit
def compute_half_term(
    member: tl.tensor,
    observation: tl.tensor,
    below: tl.tensor,
    above: tl.tensor,
    pair: tl.tensor,
    diagonal: tl.tensor,
) -> tl.tensor:
    """Return half of `member`'s term in the CRPS sum. Halving prevents overflow.

    `below` and `above` are the numbers of members before and after `member` in sorted order.
    """
    quarter_error = 0.25 * member - 0.25 * observation
    # `excess` and `deficit` split the error by sign without a comparison, because sorting already
    # saturates the GPU's comparison units.
    excess, deficit = (tl.abs(quarter_error) + quarter_error, tl.abs(quarter_error) - quarter_error)
    return excess * (pair * above + diagonal) + deficit * (pair * below + diagonal)


@triton.jit
def compute_member_gradient(
    error_sign: tl.tensor,
    signed_rank: tl.tensor,
    count: tl.tensor,
    pair: tl.tensor,
    diagonal: tl.tensor,
) -> tl.tensor:
    """Return the gradient of the CRPS with respect to one member.

    `signed_rank` is the number of strictly smaller members minus the number of strictly larger.
    """
    return 0.5 * pair * (error_sign * (count - 1) - signed_rank) + diagonal * error_sign


@triton.jit
def get_non_finite_score(
    count: tl.tensor, magnitude: tl.tensor, observation: tl.tensor, min_member_count: tl.tensor
) -> tl.tensor:
    """Return NaN if the CRPS is undefined, infinity if an input is infinite, and otherwise 0.

    `count` is the number of non-NaN members. `magnitude` is infinite if any member is.
    """
    is_infinite = (magnitude == INFINITY) | (tl.abs(observation) == INFINITY)
    is_defined = (count >= min_member_count) & (observation == observation)
    return tl.where(is_defined, tl.where(is_infinite, INFINITY, 0.0), float("nan"))


@triton.constexpr_function
def _ceil_log2(value: int) -> int:
    return (value - 1).bit_length()


@triton.constexpr_function
def _is_lower_comparator_index(
    index: int, member_count: int, run_length: int, distance: int
) -> bool:
    """Whether a stage of Batcher's odd-even merge compares `index` with `index + distance`."""
    start = distance % run_length
    is_same_merge = index // (2 * run_length) == (index + distance) // (2 * run_length)
    is_in_range = start <= index < member_count - distance
    return is_in_range and (index - start) % (2 * distance) < distance and is_same_merge


@triton.jit
def _apply_comparators(
    values: tl.tuple, run_length: tl.constexpr, distance: tl.constexpr
) -> tl.tuple:
    result = ()
    for index in tl.static_range(len(values)):
        if _is_lower_comparator_index(index, len(values), run_length, distance):
            result += (tl.minimum(values[index], values[index + distance]),)
        elif _is_lower_comparator_index(index - distance, len(values), run_length, distance):
            result += (tl.maximum(values[index - distance], values[index]),)
        else:
            result += (values[index],)
    return result


@triton.jit
def _sort_members(values: tl.tuple) -> tl.tuple:
    for level in tl.static_range(_ceil_log2(len(values))):
        for stage in tl.static_range(level + 1):
            values = _apply_comparators(values, 1 << level, 1 << (level - stage))
    return values


@triton.jit
def _locate_tile(
    operand: tl.tuple,
    shape: tl.tuple,
    case: tl.tensor,
    case_count: tl.tensor,
    member_count: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tuple:
    """Return pointers into `operand` with axes (member, forecast), and an in-bounds mask."""
    member = tl.arange(0, 1 << _ceil_log2(member_count))[:, None]
    # Offsets from `first`, this thread block's first forecast, fit in int32 and save registers.
    first = tl.program_id(0).to(tl.int64) * case.shape[0]
    index = tl.arange(0, case.shape[0])[None, :]
    if layout == CONTIGUOUS:
        pointers = operand[0] + first * member_count + (index * member_count + member)
    else:
        pointers = locate_cases(operand, shape, case)[None, :] + member * get_stride(operand, -1)
    remaining = tl.minimum(case_count - first, case.shape[0]).to(tl.int32)
    return pointers, (index < remaining) & (member < member_count)


@triton.jit
def _split_tiles(tiles: tl.tuple) -> tl.tuple:
    halves = ()
    for index in tl.static_range(len(tiles)):
        tile = tiles[index]
        first, second = tile.reshape(2, tile.shape[0] // 2, tile.shape[1]).permute(1, 2, 0).split()
        halves += (first, second)
    return halves


@triton.jit
def _join_tiles(tiles: tl.tuple) -> tl.tuple:
    pairs = ()
    for index in tl.static_range(0, len(tiles), 2):
        both = tl.join(tiles[index], tiles[index + 1]).permute(2, 0, 1)
        pairs += (both.reshape(2 * both.shape[1], both.shape[2]),)
    return pairs


@triton.jit
def _load_members(
    operand: tl.tuple,
    shape: tl.tuple,
    case: tl.tensor,
    case_count: tl.tensor,
    member_count: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tuple:
    values = ()
    if layout == STRIDED:
        start, stride = locate_cases(operand, shape, case), get_stride(operand, -1)
        for member in tl.static_range(member_count):
            values += (tl.load(start + stride * member, case < case_count).to(tl.float32),)
    else:
        # Load a tile with adjacent GPU threads reading adjacent addresses. Then transpose the tile,
        # so that each thread holds all the members of its cases.
        pointers, mask = _locate_tile(operand, shape, case, case_count, member_count, layout)
        tiles = (tl.load(pointers, mask).to(tl.float32),)
        for _ in tl.static_range(_ceil_log2(member_count)):
            tiles = _split_tiles(tiles)
        for member in tl.static_range(member_count):
            values += (tiles[member].reshape(case.shape[0]),)
    return values


@triton.jit
def _store_members(
    operand: tl.tuple,
    shape: tl.tuple,
    case: tl.tensor,
    case_count: tl.tensor,
    values: tl.tuple,
    layout: tl.constexpr,
) -> None:
    if layout == STRIDED:
        start, stride = locate_cases(operand, shape, case), get_stride(operand, -1)
        for member in tl.static_range(len(values)):
            tl.store(start + stride * member, values[member], case < case_count)
    else:
        tiles = ()
        for member in tl.static_range(1 << _ceil_log2(len(values))):
            tiles += (values[member % len(values)].reshape(1, case.shape[0]),)
        for _ in tl.static_range(_ceil_log2(len(values))):
            tiles = _join_tiles(tiles)
        pointers, mask = _locate_tile(operand, shape, case, case_count, len(values), layout)
        tl.store(pointers, tiles[0], mask)


@triton.jit
def _summarise_members(values: tl.tuple, omit: tl.constexpr) -> tl.tuple:
    """Return the member count, and a magnitude that is infinite only if a member is infinite.

    With `omit`, NaN members are not counted. Without it, one NaN makes the count 0.
    """
    # `magnitude` is a sum: a long chain of maxima crashes the LLVM vectoriser in Triton 3.6.
    count = tl.full(values[0].shape, 0, tl.float32)
    magnitude = count
    for member in tl.static_range(len(values)):
        value = values[member]
        if omit:
            count += tl.where(value == value, 1.0, 0.0)
            value = tl.where(value == value, value, 0.0)
        magnitude += tl.abs(value) * (0.5 / len(values))
    return count if omit else tl.where(magnitude == magnitude, 1.0 * len(values), 0.0), magnitude


@triton.jit
def fill_scores(
    members: tl.tuple,
    observed: tl.tuple,
    score: tl.tuple,
    shape: tl.tuple,
    case_count: tl.tensor,
    fair: tl.tensor,
    member_count: tl.constexpr,
    omit: tl.constexpr,
    layout: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `score` with the CRPS: sort each ensemble with a sorting network, and sum its terms."""
    case = get_lane_indices(block)
    in_bounds = case < case_count
    observation = tl.load(locate_cases(observed, shape, case), in_bounds).to(tl.float32)
    values = _load_members(members, shape, case, case_count, member_count, layout)
    count, magnitude = _summarise_members(values, omit)
    if omit:  # Replace NaN members by the observation: they add 0 and change no other term.
        values = [tl.where(value == value, value, observation) for value in values]
    values = _sort_members(values)
    pair, diagonal = compute_coefficients(count, fair)
    half_score = tl.full([block], 0, tl.float32)
    for rank in tl.static_range(member_count):
        half_score += compute_half_term(
            values[rank], observation, rank, member_count - 1 - rank, pair, diagonal
        )
    non_finite_score = get_non_finite_score(count, magnitude, observation, 1)
    result = tl.where(non_finite_score == 0, 2 * half_score, non_finite_score)
    tl.store(locate_cases(score, shape, case), result, in_bounds)


@triton.constexpr_function
def _select_rotation_length(member_count: int, is_tiled: bool) -> int:
    """Return how many members `_compute_signed_ranks` handles per loop iteration.

    The result minimises the padding of `member_count` to a multiple of the result. A larger result
    needs fewer register moves in total, but more live registers.
    """
    if member_count <= 16:
        return member_count
    # A result of 4 would make Triton 3.6 spill registers to memory.
    if member_count == 64 and is_tiled:
        return 8
    best = 4
    for length in range(5, 9 if member_count <= 40 else 6):
        if -member_count % length <= -member_count % best:
            best = length
    return best


@triton.jit
def _compare_with_half_ring(
    values: tl.tuple, signed_ranks: tl.tuple, member: tl.constexpr
) -> tl.tuple:
    """Return `signed_ranks` updated by comparing `member` with the next `len(values) // 2` members.

    Indices wrap around, as in a ring buffer. A comparison with NaN adds 0.
    """
    ring_size: tl.constexpr = len(values)
    value, signed_rank, result = values[member], signed_ranks[member], ()
    for other in tl.static_range(ring_size):
        other_rank = signed_ranks[other]
        if (other + ring_size - member - 1) % ring_size < ring_size // 2:
            sign = (value > values[other]).to(tl.float32) - (value < values[other]).to(tl.float32)
            signed_rank += sign
            # The loop visits a pair exactly `ring_size / 2` apart from both of its members, so
            # update only `member`'s rank each time.
            if 2 * ((other + ring_size - member) % ring_size) != ring_size:
                other_rank -= sign
        result += (other_rank,)
    return result[:member] + (signed_rank,) + result[member + 1 :]  # noqa: RUF005


@triton.jit
def _compute_signed_ranks(values: tl.tuple, layout: tl.constexpr) -> tl.tuple:
    """Return `values` padded with NaN, and per member the count of smaller minus larger members.

    Each iteration compares the first `rotation` members, then rotates the tuple by that many.
    Unrolling all pairs of 64 members would overflow both the registers and the instruction cache.
    """
    rotation: tl.constexpr = _select_rotation_length(len(values), layout != STRIDED)
    zero = tl.full(values[0].shape, 0, tl.float32)
    for _ in tl.static_range((rotation - len(values) % rotation) % rotation):
        values += (zero + float("nan"),)
    signed_ranks = (zero,) * len(values)
    for _first in range(len(values) // rotation):
        for member in tl.static_range(rotation):
            signed_ranks = _compare_with_half_ring(values, signed_ranks, member)
        values = values[rotation:] + values[:rotation]
        signed_ranks = signed_ranks[rotation:] + signed_ranks[:rotation]
    return values, signed_ranks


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
    member_count: tl.constexpr,
    omit: tl.constexpr,
    layout: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill the CRPS gradients, ranking members by pairwise comparison, which beats sorting."""
    case = get_lane_indices(block)
    in_bounds = case < case_count
    observation = tl.load(locate_cases(observed, shape, case), in_bounds).to(tl.float32)
    factor = tl.load(locate_cases(grad_output, shape, case), in_bounds)
    values = _load_members(members, shape, case, case_count, member_count, layout)
    # Rebinding `values` to the returned tuple avoids keeping a second copy in registers.
    values, signed_ranks = _compute_signed_ranks(values, layout)
    count, magnitude = _summarise_members(values[:member_count], omit)
    factor = tl.where(get_non_finite_score(count, magnitude, observation, 1) == 0, factor, 0.0)
    pair, diagonal = compute_coefficients(count, fair)
    sign_sum, gradients = tl.full([block], 0, tl.float32), ()
    for member in tl.static_range(member_count):
        value = values[member]
        error_sign = (value > observation).to(tl.float32) - (value < observation).to(tl.float32)
        sign_sum += error_sign
        gradient = factor * compute_member_gradient(
            error_sign, signed_ranks[member], count, pair, diagonal
        )
        gradients += (tl.where(value == value, gradient, 0.0) if omit else gradient,)
    if member_gradient is not None:
        _store_members(member_gradient, shape, case, case_count, gradients, layout)
    if observed_gradient is not None:
        gradient = -factor * compute_member_gradient(sign_sum, 0.0, count, pair, diagonal)
        tl.store(locate_cases(observed_gradient, shape, case), gradient, in_bounds)
