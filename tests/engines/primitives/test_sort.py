"""`sort_members` matches `np.sort` for any shape, layout and special values."""

import numpy as np
import pytest
import torch

import properly as pr
from properly.engines.primitives.sort.primitive import sort_members


def _draw_with_special_values(shape, dtype):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape).round(1).astype(dtype)
    is_special = rng.random(shape) < 0.2
    values[is_special] = rng.choice([np.nan, np.inf, -np.inf, -0.0], is_special.sum())
    values[0] = np.nan
    return values


@pytest.mark.parametrize("size", [1, 5, 17, 100, 1000])
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
def test_kernel_matches_numpy_sort(size, dtype, order, launched_plans):
    members = np.asarray(_draw_with_special_values((203, size), dtype), order=order)
    members.flags.writeable = False
    with pr.use_engine("numba"):
        np.testing.assert_array_equal(sort_members(members, None)[0], np.sort(members))
    assert launched_plans
    assert all("sorted" in dict(plan.layouts) for plan in launched_plans)


@pytest.mark.parametrize("shape", [(3, 20_000), (40, 5000), (50, 3, 40, 20), (0, 4), (70_000,)])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_sort_members_matches_numpy_for_any_shape(shape, convert):
    members = _draw_with_special_values(shape, "f4") if all(shape) else np.empty(shape, "f4")
    actual = sort_members(convert(members), None)[0]
    assert type(actual) is type(convert(members))
    np.testing.assert_array_equal(actual, np.sort(members))


def test_sort_members_accepts_broadcast_input():
    members = np.broadcast_to(_draw_with_special_values((2, 40), "f4")[1], (1000, 40))
    np.testing.assert_array_equal(sort_members(members, None)[0], np.sort(members))
