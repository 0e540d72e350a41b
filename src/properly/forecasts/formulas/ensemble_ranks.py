"""Formulas for the rank of an observation among the members of an ensemble.

A case gives NaN if fewer than `min_count` of its `members` are non-NaN. The PIT (probability
integral transform) is the observation's rank, randomised and scaled to [0, 1].
"""

import math
from typing import NamedTuple

from properly.engines.ir import Operations, Value


class RankCounts(NamedTuple):
    """The number of members below the observation, equal to it, and in total.

    With member weights w, each count is a sum of weights, divided by Σw² / Σw.
    """

    below: Value
    tied: Value
    total: Value


def count_non_nan_values(ops: Operations, values: Value) -> Value:
    """Return the number of `values` in each case that are not NaN."""
    return ops.sum(ops.to_float(~ops.isnan(values)))


def clamp_to_one(ops: Operations, probability: Value) -> Value:
    """Return min(`probability`, 1), keeping NaN. Rounding can push a probability above 1."""
    return ops.where(probability > 1, 1.0, probability)


def normalise_weights(
    ops: Operations, members: Value, weights: Value, min_count: Value
) -> tuple[Value, Value]:
    """Return the weights divided by their maximum, and a mask of the valid cases.

    A NaN member gets weight 0. If `weights` is None, each non-NaN member gets weight 1. A valid
    case has at least `min_count` non-NaN members, and finite weights >= 0 that are not all 0.
    """
    is_present = ~ops.isnan(members)
    if weights is None:
        return ops.to_float(is_present), ops.sum(ops.to_float(is_present)) >= min_count
    is_present = is_present & ~ops.isnan(weights)
    weights = ops.where(is_present, weights, 0.0)
    max_weight = ops.max(weights)
    is_valid = (ops.sum(ops.to_float(is_present)) >= min_count) & ops.all(weights >= 0)
    is_valid = is_valid & (max_weight > 0) & (max_weight < math.inf)
    return weights / ops.where(is_valid, max_weight, 1.0), is_valid


def select_member_with_gradient(ops: Operations, members: Value, value: Value) -> Value:
    """Return `value`, one of `members`, so that the members equal to it share its gradient."""
    return ops.max(ops.where(members <= value, members, -math.inf))


def count_ranks(
    ops: Operations, observed: Value, members: Value, min_count: Value, weights: Value = None
) -> RankCounts:
    """Count the members below `observed`, equal to it, and in total.

    With `weights` w, each count is a sum of weights divided by Σw² / Σw, the mean weight of a
    member drawn with probability w / Σw.
    """
    weight, is_valid = normalise_weights(ops, members, weights, min_count)
    masks, total = (members < observed, members == observed), ops.sum(weight)
    if weights is None:
        counts = [*(ops.sum(ops.to_float(mask)) for mask in masks), total]
    else:
        scale = total / ops.sum(weight * weight)
        counts = [*(ops.sum(ops.where(mask, weight, 0.0)) * scale for mask in masks), total * scale]
    return RankCounts(*(ops.where(is_valid & ~ops.isnan(observed), n, math.nan) for n in counts))


def randomise_rank(
    ops: Operations, uniform: Value, below: Value, tied: Value, total: Value
) -> Value:
    """Return the observation's rank, randomised by a `uniform` draw and scaled to [0, 1].

    `below`, `tied` and `total` count the members below the observation, equal to it, and overall.
    """
    return clamp_to_one(ops, (below + uniform * (tied + 1)) / (total + 1))


def compute_pit(ops: Operations, uniform: Value, **operands: Value) -> Value:
    """Return the rank of the observation among the members, randomised and scaled to [0, 1]."""
    return randomise_rank(ops, uniform, *count_ranks(ops, **operands))


def compute_coverage(ops: Operations, level: Value, **operands: Value) -> Value:
    """Return the probability that the central interval at `level` covers the observation.

    It is covered if its rank among the members, randomised and scaled to [0, 1], is within `level`
    / 2 of 0.5.
    """
    below, tied, total = count_ranks(ops, **operands)
    tail_count = 0.5 * (1 - level) * (total + 1)

    def compute_tail_probability(outer_count: Value) -> Value:
        fraction = (tail_count - outer_count) / (tied + 1)
        return ops.where(fraction < 0, 0.0, clamp_to_one(ops, fraction))

    coverage = 1 - compute_tail_probability(below) - compute_tail_probability(total - below - tied)
    return ops.where(coverage < 0, 0.0, coverage)


def compute_inverse_quantile(
    ops: Operations, observed: Value, members: Value, min_count: Value
) -> Value:
    """Return the lowest level whose quantile is at least `observed`, or infinity if none is."""
    below, _, total = count_ranks(ops, observed, members, min_count)
    low = ops.max(ops.where(members < observed, members, -math.inf))
    high = ops.min(ops.where(members >= observed, members, math.inf))
    level = (below - 1 + (observed - low) / (high - low)) / (total - 1)
    return ops.where(below == 0, 0.0, ops.where(below == total, math.inf, level))
