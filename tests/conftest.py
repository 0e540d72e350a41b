import os
from pathlib import Path

import jax
import pytest
import torch
from hypothesis import HealthCheck, settings
from support.command_fixtures import (
    properly,  # noqa: F401
    write,  # noqa: F401
)

import properly as pr
from properly.engines.cpu import launch_cache, machine_code

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)  # pytest runs one worker per core, and idle OpenMP threads busy-wait.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_UNOPTIMISED_KERNELS = {}


def pytest_collection_modifyitems(items):
    """Mark the JAX variants of parametrised tests as slow, since XLA compiles them in every run."""
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in ("jax", "jax-jit") for value in values):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _skip_optimisation(request, monkeypatch):
    """Turn off LLVM and XLA optimisation in tests marked `unoptimised`, to halve compile time."""
    if request.config.getoption("--optimise") or not request.node.get_closest_marker("unoptimised"):
        yield
        return
    monkeypatch.setattr(machine_code, "OPTIMISATION_LEVEL", 0)
    monkeypatch.setattr(launch_cache, "_kernels", _UNOPTIMISED_KERNELS)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def launched_plans(monkeypatch):
    """Return a list that records the compile-time parameters of each CPU kernel that is called."""
    plans, get_kernel = [], launch_cache.get_kernel
    monkeypatch.setattr(
        launch_cache, "get_kernel", lambda plan: plans.append(plan) or get_kernel(plan)
    )
    return plans


@pytest.fixture
def set_threads():
    yield pr.set_num_threads
    pr.set_num_threads(None)


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("the published forecasts are not in ../shared/data")
    return directory
