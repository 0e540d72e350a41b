"""The engine that `pr.engine_of` reports on the CPU, and GPU support checks without a GPU."""

import jax
import numpy as np
import pytest
import torch
import xarray as xr

import properly as pr
from properly.engines.cpu import launch_cache
from properly.torchmetrics import CRPSLoss


def compute_crps(x, y=0.0):
    return pr.crps(pr.Ensemble(x, axis=-1), y)


LARGE = np.zeros((10_000, 8))


@pytest.mark.parametrize(
    ("call", "arguments", "engine", "reason"),
    [
        (compute_crps, [LARGE[:9]], "reference", "too small"),
        (compute_crps, [LARGE], "numba", "large"),
        (compute_crps, [torch.tensor(LARGE)], "numba", "large"),
        (compute_crps, [jax.numpy.asarray(LARGE)], "numba", "large"),
        (CRPSLoss(axis=1), [torch.tensor(LARGE), torch.tensor(0.0)], "numba", "large"),
        (compute_crps, [np.arange(300.0), np.zeros(1000)], "numpy", "sorted once"),
        (jax.vmap(compute_crps), [jax.numpy.asarray(LARGE[:9])], "reference", "traced"),
        (jax.vmap(compute_crps), [jax.numpy.asarray(LARGE)], "numba", "traced"),
        (jax.jit(compute_crps), [LARGE], "numba", "traced"),
        (torch.func.vmap(compute_crps), [torch.tensor(LARGE)], "reference", "traced"),
        (pr.crps, [pr.Ensemble(np.zeros(50_000, np.longdouble)), 0.0], "reference", "no CPU"),
    ],
)
def test_reported_engine_matches_launched_kernels(call, arguments, engine, reason, launched_plans):
    get_kernel = launch_cache.get_kernel
    route = pr.engine_of(call, *arguments)
    assert route.engine == engine
    assert reason in route.reason
    assert bool(launched_plans) == (engine == "numba")
    assert launch_cache.get_kernel is get_kernel


@pytest.mark.parametrize("engine", ["numba", "reference"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_forced_engine_is_reported(engine, convert):
    with pr.use_engine(engine):
        for x in LARGE[:99], LARGE:
            assert pr.engine_of(compute_crps, convert(x)) == (engine, "use_engine asks for it")


def test_auxiliary_primitives_are_not_reported():
    x = np.zeros((20, 40, 2))
    x[0, 0] = np.nan
    forecast, y = pr.Ensemble(x, axis=1), np.zeros(2)
    assert pr.engine_of(pr.energy_score, forecast, y, nan_policy="omit").engine == "numba"


def test_calls_without_dispatch_raise():
    lazy = xr.DataArray(LARGE, dims=("case", "member")).chunk()
    with pytest.raises(ValueError, match="lazy, compiled or not a score"):
        pr.engine_of(pr.crps, pr.Ensemble(lazy, dim="member"), 0.0)
    with pytest.raises(TypeError, match=r"write pr.engine_of\(pr.crps"):
        pr.engine_of(pr.Ensemble([0.0]), 0.0)


def test_unsupported_triton_devices_report_reason(monkeypatch):
    triton = pytest.importorskip("triton")
    from properly.engines.gpu import device

    def raise_missing_compiler():
        raise RuntimeError("no C compiler")

    get_reason, gpu = device.get_unsupported_reason.__wrapped__, torch.device("cuda", 0)
    assert "NVIDIA" in get_reason(torch.device("mps"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (7, 5))
    assert "capability 8.0" in get_reason(gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (9, 0))
    monkeypatch.setattr(
        type(triton.runtime.driver), "active", property(lambda _: raise_missing_compiler())
    )
    with pytest.warns(UserWarning, match="no C compiler.*slower reference"):
        assert "cannot start" in get_reason(gpu)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    assert "Triton 3.6" in get_reason(gpu)


@pytest.mark.parametrize("score", [pr.crps, pr.energy_score, pr.variogram_score])
@pytest.mark.parametrize("unsupported_reason", [None, "Triton is not installed"])
@pytest.mark.slow
def test_exported_device_graph_has_operator_and_no_host_tensors(
    score, unsupported_reason, monkeypatch
):
    pytest.importorskip("triton")
    from properly.engines.gpu import device

    class Loss(torch.nn.Module):
        def forward(self, x, y):
            return score(pr.Ensemble(x, axis=1), y, nan_policy="omit")

    monkeypatch.setattr(device, "get_unsupported_reason", lambda _device: unsupported_reason)
    x, y = (torch.empty(shape, device="meta").half() for shape in [(9, 4, 3), (9, 3)])
    nodes = torch.export.export(Loss(), (x, y), strict=True).graph.nodes
    assert any("gpu_score" in str(node.target) for node in nodes) == (unsupported_reason is None)
    values = [node.meta["val"] for node in nodes if torch.is_tensor(node.meta.get("val"))]
    assert all(value.is_meta for value in values)
    assert values[-1].dtype == torch.float32
