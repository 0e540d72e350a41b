import gc
import os

import numpy as np
import pytest

import properly as pr
from properly.engines import policy

# Collect garbage less often: compiling allocates many objects, and each full collection traverses
# all of PyTorch's and JAX's objects.
gc.set_threshold(100_000)
# scoringrules caches Numba gufuncs on disk, which crash when parallel workers write them at once.
os.environ["SCORINGRULES_NUMBA"] = "0"


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="ignore the marker `unoptimised`")


@pytest.fixture(autouse=True)
def _add_doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, pr=pr)


@pytest.fixture(autouse=True)
def _reset_warm_up_counts():
    """Reset the counters that switch repeated small calls to a kernel, to isolate each test."""
    policy._processed_elements.clear()
