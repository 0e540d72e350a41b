"""Tests of the Triton kernels via the public API: on a GPU, or on the CPU with `--interpret`."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--interpret", action="store_true", help="use CPU tensors, and no GPU")


def pytest_configure(config):
    if config.getoption("--interpret"):
        import interpreter

        interpreter.enable_interpreter()
    elif not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch finds no GPU; --interpret checks the kernels without one")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--interpret"):
        for item in items:
            if item.get_closest_marker("hardware"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=[-1, 1], ids=["low", "high"])
def approximate_instructions(request, monkeypatch):
    """With `--interpret`, simulate a GPU's 2 ulp error in sqrt, rsqrt, exp2 and division."""
    if request.config.getoption("--interpret"):
        import interpreter

        interpreter.inject_relative_error(monkeypatch, request.param * 2.0**-22)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Return a list that receives "module.name" for each Triton kernel launched by the test."""
    from triton.runtime.jit import KernelInterface

    kernel_names, bind_grid = [], KernelInterface.__getitem__

    def record_launch(kernel, grid):
        if kernel.fn.__module__.startswith("properly."):
            assert len(grid) == 1
            assert 0 < grid[0] < 2**31
            kernel_names.append(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        return bind_grid(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record_launch)
    return kernel_names
