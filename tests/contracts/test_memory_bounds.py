"""Compiled kernels access no memory outside their arrays, which adjoin unreadable guard pages."""

import os

import pytest
from support.engines import run_python

pytestmark = [pytest.mark.unoptimised, pytest.mark.slow]


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
def test_nested_score_kernels_stay_within_array_bounds(dtype, order):
    code = (
        f"from support import guard_pages as g; print(g.check_nested_scores({dtype!r}, {order!r}))"
    )
    assert run_python(code) == "28"


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F")])
def test_sort_and_histogram_kernels_stay_within_array_bounds(dtype, order):
    code = (
        f"from support import guard_pages as g; print(*g.check_rank_kernels({dtype!r}, {order!r}))"
    )
    assert run_python(code) == "histogram sort"
