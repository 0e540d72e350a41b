"""Dispatch of public calls on a GPU: to the Triton kernels, or to the `reference` engine."""

import math
import sys
import weakref
from functools import partial

import array_api_compat.torch as xp
import pytest
import torch
from assertions import (
    DEVICE,
    assert_matches_reference,
    compute_with_gradients,
    draw_tensor,
    make_scorer,
)
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import properly as pr
from properly.engines import dispatch
from properly.engines.gpu import chunking, device, launch
from properly.engines.primitive import Primitive
from properly.engines.primitives.crps.primitive import EnsembleCrps
from properly.engines.primitives.pairwise.primitive import Energy
from properly.torchmetrics import ContinuousRankedProbabilityScore, CRPSLoss, EnergyLoss, MeanScore

CALLS = {
    "crps": (pr.crps, (4,)),
    "sorted crps": (pr.crps, (65,)),
    "energy": (pr.energy_score, (3, 2)),
    "high-dim energy": (pr.energy_score, (2, 200)),
    "variogram": (pr.variogram_score, (3, 2)),
    "high-dim variogram": (pr.variogram_score, (33, 2)),
}
parametrize_kernel = pytest.mark.parametrize("name", CALLS)
parametrize_score = pytest.mark.parametrize("name", ["crps", "energy", "variogram"])


def make_call_and_tensors(name, cases=3, dtype=torch.float32, **options):
    score, shape = CALLS[name]
    tensors = draw_tensor(cases, *shape, dtype=dtype), draw_tensor(cases, *shape[1:], dtype=dtype)
    return make_scorer(score, 1, **options), tensors


def make_metric_call(score, **options):
    metric = MeanScore(score, **options).to(DEVICE)
    return lambda x, y: metric(pr.Ensemble(x, axis=1), y, weights=x[:, 0].detach().abs())


def make_weighted_energy_loss():
    loss = EnergyLoss(axis=1, fair=True, nan_policy="omit")
    return lambda x, y: loss(x, y, member_weights=x[0, :, 0].detach().abs())


WRAPPED = {
    "crps loss": lambda: CRPSLoss(axis=1, nan_policy="omit"),
    "energy loss": make_weighted_energy_loss,
    "crps metric": lambda: ContinuousRankedProbabilityScore().to(DEVICE),
    "crps mean": lambda: make_metric_call(pr.crps, nan_policy="omit"),
}
parametrize_public_call = pytest.mark.parametrize("name", [*CALLS, *WRAPPED])


def make_public_call(name):
    if name in CALLS:
        return make_call_and_tensors(name, nan_policy="omit")
    return WRAPPED[name](), make_call_and_tensors(name.split()[0])[1]


def filter_gradient_launches(launches):
    return [kernel for kernel in launches if "gradient" in kernel]


@parametrize_score
def test_engine_of_reports_triton_unless_reference_is_forced(name, launches):
    call, tensors = make_call_and_tensors(name)
    with pr.use_engine("reference"):
        assert pr.engine_of(call, *tensors) == ("reference", "use_engine asks for it")
        expected = compute_with_gradients(call, tensors)
    assert not launches
    with pr.use_engine("numba"):
        assert pr.engine_of(call, *tensors).engine == "triton"
    assert_close(compute_with_gradients(call, tensors), expected)
    assert filter_gradient_launches(launches)


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("float32", lambda x: pr.crps(pr.Ensemble(x, axis=1), x[:, 0].double())),
        ("float32", lambda x: pr.crps(pr.Ensemble(x, axis=1), x[:, 0].long())),
        ("no member weights", lambda x: pr.crps(pr.Ensemble(x[0], weights=x[1]), x[0, 0], fair=0)),
        ("4,096", lambda x: pr.crps(pr.Ensemble(x.flatten().repeat(342)), x[0, 0])),
        ("share", lambda x: pr.crps(pr.Ensemble(x[0]), x[1])),
        ("no GPU kernel", lambda x: pr.crps(pr.Normal(x, x), x)),
        (
            "by weights",
            lambda x: pr.variogram_score(pr.Ensemble(x, axis=1), x.T, pair_weights=x @ x.T),
        ),
        ("traced", torch.func.vmap(lambda x: pr.crps(pr.Ensemble(x), x[0]))),
    ],
)
def test_unsupported_calls_report_reason(reason, call, launches):
    choice = pr.engine_of(call, draw_tensor(3, 4).abs().requires_grad_())
    assert choice.engine == "reference"
    assert reason in choice.reason
    assert set(launches) <= {"triton_max_abs._reduce_max_abs"}


@pytest.mark.parametrize(
    ("score", "options"),
    [
        (pr.crps, {"lower": 0.25}),
        (pr.crps, {"lower": -0.5, "weighting": "outcome", "fair": False}),
        (pr.energy_score, {"upper": 0.5}),
        (pr.energy_score, {"lower": -2.0, "weighting": "outcome", "fair": False}),
        (pr.energy_score, {"weight": lambda x: x.mean(-1).sigmoid(), "weighting": "rescaled"}),
        (pr.variogram_score, {"fair": True}),
        (pr.kernel_score, {}),
        (pr.scale_invariant_crps, {}),
    ],
)
def test_composite_scores_match_reference(score, options):
    call, tensors = make_scorer(score, 1, **options), [draw_tensor(6, 5, 3), draw_tensor(6, 3)]
    with pr.use_engine("reference"):
        expected = compute_with_gradients(call, tensors)
    assert expected[1].any()
    assert_close(compute_with_gradients(call, tensors), expected, equal_nan=True)


def test_primitive_without_gpu_kernel_uses_reference(launches):
    class Doubled(Primitive):
        core_ndims = (1, 0, 1)

        def compute_reference(self, xp, operands):
            return [2 * EnsembleCrps(1.0, False).compute_reference(xp, operands)[0]]

    call, (x, y) = make_call_and_tensors("crps")
    [actual] = dispatch.run_primitive(Doubled(), xp, [x, y, None])
    assert not launches
    assert_close(actual, 2 * call(x, y))
    assert launch.get_unsupported_reason(Energy(1.0), [x] * 5)


def test_reference_is_used_without_triton(monkeypatch, launches):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(device, "get_unsupported_reason", device.get_unsupported_reason.__wrapped__)
    call, tensors = make_call_and_tensors("crps")
    assert pr.engine_of(call, *tensors) == ("reference", "Triton is not installed")
    assert_matches_reference(call, *tensors)
    assert not launches


def compute_weighted_crps(x, y, w):
    return pr.crps(pr.Ensemble(x, axis=-1, weights=w.abs()), y, fair=False)


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (compute_weighted_crps, [(5, 7, 4), (7,), (4,)]),
        (compute_weighted_crps, [(5, 1, 4), (5, 7), (5, 1, 4)]),
        (make_scorer(pr.energy_score, 0), [(3, 11, 2), (2,)]),
        (make_scorer(pr.variogram_score, 1, nan_policy="omit"), [(11, 3, 2), (11, 2)]),
        (make_scorer(pr.kernel_score, 1), [(11, 3, 2), (11, 2)]),
        (lambda loc, y: pr.crps(pr.Normal(loc, 2.0), y), [(9,), (8, 9)]),
    ],
)
def test_reference_processes_large_input_in_chunks(call, shapes, monkeypatch):
    tensors, saved = [draw_tensor(*shape, dtype=torch.float64) for shape in shapes], []
    expected = compute_with_gradients(call, tensors, range(len(shapes)))
    monkeypatch.setattr(chunking, "_CHUNK_ELEMENTS", 20)
    slice_operands = chunking._slice_operands
    monkeypatch.setattr(
        chunking, "_slice_operands", lambda *args: saved.append(slice_operands(*args)) or saved[-1]
    )
    assert_close(compute_with_gradients(call, tensors, range(len(shapes))), expected)
    assert len(saved) > 5
    assert max(chunk[0].numel() for chunk in saved) <= 20


def test_broadcast_half_precision_gradient_is_rounded_once(monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_ELEMENTS", 4)
    x, y = draw_tensor(4, dtype=torch.bfloat16), draw_tensor(600).abs() + 9
    actual, expected = (
        torch.autograd.grad(pr.crps(pr.Ensemble(leaf.requires_grad_()), y).sum(), leaf)[0]
        for leaf in (x, x.double())
    )
    assert_close(actual, expected.bfloat16())


@pytest.mark.parametrize(
    ("score", "shape"),
    [
        (pr.crps, (528, 4)),
        (pr.crps, (144, 32)),
        (pr.crps, (3, 4, 176)),
        (pr.crps, (16, 128)),
        (pr.energy_score, (16, 4, 16)),
        (pr.energy_score, (2, 2, 2064)),
        (pr.variogram_score, (2, 48, 16)),
    ],
)
def test_vectorised_loads_match_reference(score, shape):
    term = None if score is pr.crps else shape[-1] ** (2 if score is pr.variogram_score else 0.5)
    assert_matches_reference(
        make_scorer(score, 1), draw_tensor(*shape), draw_tensor(shape[0], *shape[2:]), term=term
    )


@parametrize_kernel
def test_empty_batch_gives_empty_scores_and_zero_gradient(name, launches):
    call, (x, y) = make_call_and_tensors(name)
    score, member_gradient, observed_gradient = compute_with_gradients(call, [x[:0], y[0]])
    assert (score.shape, score.dtype, member_gradient.shape) == ((0,), torch.float32, x[:0].shape)
    assert not observed_gradient.any()
    assert set(launches) <= {"triton_max_abs._reduce_max_abs"}


@parametrize_public_call
def test_no_value_is_copied_to_host(name):
    call, tensors = make_public_call(name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compute_with_gradients(call, tensors)
    used = {event.name for event in profile.events()}
    assert "aten::empty_like" in used
    assert not used & {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}
    assert "aten::lift_fresh" not in used, "a tensor made from host values is copied to the device"


@parametrize_kernel
def test_kernels_support_offsets_above_int32_max(name):
    call, (x, y) = make_call_and_tensors(name, dtype=torch.float16)
    # This allocation is cheap on a CPU: only the few pages that are written use physical memory.
    memory = torch.empty(2**31 + 2**27, dtype=torch.float16, device=DEVICE)
    for axis in range(x.ndim):
        strides = list(x.stride())
        strides[axis] = 2**31 // (x.shape[axis] - 1) + 1
        strided_members = memory.as_strided(x.shape, strides).copy_(x)
        assert_close(
            compute_with_gradients(call, [strided_members, y]), compute_with_gradients(call, [x, y])
        )


@parametrize_kernel
def test_torch_compile_launches_kernels(name, launches):
    torch.compiler.reset()
    call, _ = make_call_and_tensors(name, nan_policy="omit")
    backend = "inductor" if DEVICE == "cuda" or name == "crps" else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    # From the second batch size on, `torch.compile` treats the batch size as dynamic.
    for cases in (2, 3, 4) if name in ("crps", "high-dim energy") else (2,):
        x, y = make_call_and_tensors(name, cases)[1]
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
        x[0, 0] = math.nan
        expected = compute_with_gradients(call, [x, y])
        eager = sorted(launches)
        launches.clear()
        assert_close(compute_with_gradients(compiled, [x, y]), expected)
        assert sorted(launches) == eager
        launches.clear()


def test_compile_traces_reference_for_unsupported_calls(launches):
    torch.compiler.reset()
    compiled = torch.compile(compute_weighted_crps, fullgraph=True, backend="aot_eager")
    tensors = draw_tensor(3, 4), draw_tensor(3), draw_tensor(4)
    assert_close(
        compute_with_gradients(compiled, tensors),
        compute_with_gradients(compute_weighted_crps, tensors),
    )
    assert not launches


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("crps", [(3, 4), (3,)]),
        ("energy", [(2, 2, 200), (200,), (2,), (2,)]),
        ("variogram", [(2, 3, 2), (2, 2), (3,)]),
    ],
)
def test_operator_passes_opcheck(kind, shapes):
    from properly.engines.frameworks.torch_ops import compute_gpu_score

    tensors = [
        draw_tensor(*shape).abs().requires_grad_(index < 2) for index, shape in enumerate(shapes)
    ]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    arguments = *[*tensors, None, None][:4], kind, 1.0, False
    assert set(torch.library.opcheck(compute_gpu_score, arguments, test_utils=checks).values()) == {
        "SUCCESS"
    }


@parametrize_score
def test_batched_forward_and_second_derivatives_match_reference(name):
    def compute_derivatives(dtype):
        call, (x, y) = make_call_and_tensors(name, dtype=dtype)
        scores = call(x.requires_grad_(), y)
        rows = torch.eye(3).to(scores)
        [batched] = torch.autograd.grad(scores, x, rows, is_grads_batched=True, retain_graph=True)
        [first] = torch.autograd.grad(scores.square().sum(), x, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(x, x), y)).tangent
        return batched, tangent, *torch.autograd.grad(first.square().sum(), x)

    actual, expected = compute_derivatives(torch.float32), compute_derivatives(torch.float64)
    assert expected[-1].any()
    assert_close(actual, expected, check_dtype=False, rtol=1e-3, atol=1e-4)


@parametrize_score
def test_gradients_support_checkpointing_and_repeated_backward(name):
    call, (x, y) = make_call_and_tensors("high-dim energy" if name == "energy" else name)
    x.requires_grad_()
    total = call(x, y).sum()
    expected = torch.autograd.grad(total, x, retain_graph=True)
    assert_close(torch.autograd.grad(total, x), expected, rtol=0, atol=0)
    with pr.use_engine("reference"):
        total = checkpoint(call, x, y, use_reentrant=False).sum()
    assert_close(torch.autograd.grad(total, x), expected)


def test_backward_releases_residuals(monkeypatch):
    call, (x, y) = make_call_and_tensors("high-dim energy")
    compute_outputs, residuals = launch.compute_outputs, []

    def record_residuals(*arguments):
        actual = compute_outputs(*arguments)
        residuals.extend(map(weakref.ref, actual[1:]))
        return actual

    monkeypatch.setattr(launch, "compute_outputs", record_residuals)
    total = call(x.requires_grad_(), y).sum()
    assert residuals[0]().numel()
    total.backward()
    assert [tensor() for tensor in residuals] == [None, None]


def test_zero_tensor_grad_output_gives_zero_gradient():
    call, (x, y) = make_call_and_tensors("crps")
    # The gradient of `sgn` is a ZeroTensor, whose data pointer is null.
    assert not torch.autograd.grad(call(x.requires_grad_(), y).sgn().sum(), x)[0].any()


def test_in_place_update_before_backward_raises():
    call, (x, y) = make_call_and_tensors("crps")
    x = x.requires_grad_() + 0
    scores = call(x, y)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()


@pytest.mark.parametrize("loss_type", [CRPSLoss, EnergyLoss])
def test_losses_return_float32_under_autocast(loss_type, launches):
    loss, layer = loss_type(axis=1, nan_policy="omit"), partial(torch.matmul, draw_tensor(5, 4, 3))
    weights, y = draw_tensor(3, 2).requires_grad_(), draw_tensor(5, 2)
    y[0] = math.nan
    with torch.autocast(DEVICE, torch.bfloat16):
        x = layer(weights)
        actual = loss(x, y)
    assert (x.dtype, actual.dtype) == (torch.bfloat16, torch.float32)
    assert_close(actual, loss(x.double(), y).float())
    assert torch.autograd.grad(actual, weights)[0].abs().min() > 0
    assert len(filter_gradient_launches(launches)) == 1


def test_metric_classes_launch_triton_kernels(launches):
    x, y = draw_tensor(6, 4), draw_tensor(6)
    expected = pr.crps(pr.Ensemble(x.double(), axis=1), y, fair=False).mean().float()
    named, general = ContinuousRankedProbabilityScore(), MeanScore(pr.crps, fair=False)
    for part in slice(2), slice(2, 2), slice(2, 6):
        named.to(DEVICE).update(x[part], y[part])
        with torch.inference_mode():
            general.to(DEVICE).update(pr.Ensemble(x[part], axis=1), y[part])
    assert_close([named.compute(), general.compute()], [expected] * 2)
    assert launches == ["triton_registers.fill_scores"] * 4
