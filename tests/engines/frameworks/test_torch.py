"""Scores under PyTorch's autograd, `torch.func`, `torch.compile` and autocast."""

import numpy as np
import pytest
import torch
from support.engines import run_python
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import properly as pr


def draw_tensor(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return (
        (0.5 + torch.rand(shape, dtype=torch.float64, generator=generator))
        .to(dtype)
        .requires_grad_()
    )


def compute_crps(x, y, w=None, axis=-1):
    return pr.crps(pr.Ensemble(x, axis=axis, weights=w), y, fair=False)


def compute_pairwise_crps(x, y, w=None, axis=-1):
    x = x.movedim(axis, -1)
    w = torch.ones_like(x) if w is None else w if w.ndim == 1 else w.movedim(axis, -1)
    w = w / w.sum(-1, keepdim=True)
    spread = w[..., None] * w[..., None, :] * (x[..., None] - x[..., None, :]).abs()
    return (w * (x - y[..., None]).abs()).sum(-1) - spread.sum((-1, -2)) / 2


def assert_same_gradients(function, inputs, **options):
    actual, expected = function(*inputs, **options), compute_pairwise_crps(*inputs, **options)
    grad_output = draw_tensor(*expected.shape).detach()
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(scores, inputs, grad_output) for scores in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("engine", ["numba", "reference", None])
@pytest.mark.parametrize(
    "shapes", [[(9, 4), (9,)], [(9, 4), (9,), (9, 4)], [(9, 18), (), (18,)], [(4,), (9,)]]
)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_crps_passes_gradcheck_and_gradgradcheck(engine, shapes, launched_plans):
    def compute_score(x, y, w=None):
        return pr.crps(pr.Ensemble(x, axis=-1, weights=w), y, fair=0.7)

    inputs = [draw_tensor(*shape) for shape in shapes]
    if len(inputs) == 3:
        inputs[2] = (2 - inputs[2]).detach().requires_grad_()
    check = pr.use_engine(engine) if engine else lambda function: function
    assert check(gradcheck)(compute_score, inputs, check_forward_ad=True, check_batched_grad=True)
    assert check(gradgradcheck)(compute_score, inputs, fast_mode=True)
    assert any("grad_output" in dict(plan.layouts) for plan in launched_plans) == (
        engine == "numba"
    )


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(7, 200001), (200001,)], 0),
        ([(21, 60001), (60001,), (21, 60001)], 0),
        ([(301, 19, 53), (301, 53), (19,)], 1),
        ([(9001, 19, 3), (9001, 1)], 1),
        ([(19,), (20001,)], 0),
        ([(300, 1, 19), (300, 70), (300, 1, 19)], 2),
    ],
)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_gradients_match_reference_for_strided_and_broadcast_inputs(shapes, axis, launched_plans):
    assert_same_gradients(compute_crps, [draw_tensor(*shape) for shape in shapes], axis=axis)
    assert sum("grad_output" in dict(plan.layouts) for plan in launched_plans) > 1


@pytest.mark.parametrize("grad_index", range(3))
@pytest.mark.parametrize("cases", [2, 40])
@pytest.mark.unoptimised
def test_single_operand_gradient_matches_reference(grad_index, cases):
    inputs = [draw_tensor(cases, 5), draw_tensor(cases), 2 - draw_tensor(cases, 5)]
    inputs = [tensor.detach().requires_grad_(i == grad_index) for i, tensor in enumerate(inputs)]
    with pr.use_engine("numba"):
        actual, expected = (
            torch.autograd.grad(f(*inputs).sum(), inputs[grad_index])
            for f in (compute_crps, compute_pairwise_crps)
        )
    torch.testing.assert_close(actual, expected)


def test_broadcast_gradients_are_deterministic(set_threads):
    set_threads(5)
    x, y, w = (
        draw_tensor(100_000, 9, dtype=torch.float32),
        draw_tensor(100_000, dtype=torch.float32),
        draw_tensor(9, dtype=torch.float32),
    )
    first, *others = (torch.autograd.grad(compute_crps(x, y, w).sum(), w)[0] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gradients_are_rounded_once(dtype, launched_plans):
    x, y = draw_tensor(4000, 20, dtype=dtype), draw_tensor(4000, dtype=dtype)
    float32_inputs = [tensor.detach().float().requires_grad_() for tensor in (x, y)]
    actual, expected = (
        torch.autograd.grad(compute_crps(*inputs).sum(), inputs)
        for inputs in ([x, y], float32_inputs)
    )
    torch.testing.assert_close(
        actual, [gradient.to(dtype) for gradient in expected], rtol=0, atol=0
    )
    assert launched_plans


@pytest.mark.parametrize("cases", [8, 4000])
def test_crps_returns_float32_under_autocast(cases):
    layer, features, y = (
        torch.nn.Linear(3, 20),
        draw_tensor(cases, 3, dtype=torch.float32),
        torch.zeros(cases),
    )
    with torch.autocast("cpu", torch.bfloat16):
        x = layer(features)
        actual = compute_crps(x, y)
        actual.mean().backward()
    assert (x.dtype, actual.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(actual, compute_pairwise_crps(x.float(), y))
    assert layer.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("engine", ["numba", "reference"])
def test_second_derivatives_are_correct_for_dependent_operands(engine):
    def compute_second_derivative(function):
        x = draw_tensor(9, 4)
        with pr.use_engine(engine):
            [gradient] = torch.autograd.grad(
                function(x, x.mean(1), x**2).sum(), x, create_graph=True
            )
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    assert compute_second_derivative(compute_pairwise_crps).abs().min() > 0
    torch.testing.assert_close(
        compute_second_derivative(compute_crps), compute_second_derivative(compute_pairwise_crps)
    )


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        lambda f: torch.func.vmap(torch.func.grad(f, (0, 1, 2))),
        lambda f: torch.func.jacrev(f, (0, 1, 2)),
        lambda f: torch.func.jacfwd(f, (0, 1, 2)),
        lambda f: torch.func.hessian(f, (0, 2)),
        lambda f: torch.compile(
            torch.func.vmap(torch.func.grad(f)), fullgraph=True, backend="aot_eager"
        ),
    ],
)
@pytest.mark.slow
def test_crps_supports_torch_func_transforms(transform):
    inputs = draw_tensor(3, 4).detach(), draw_tensor(3).detach(), 2 - draw_tensor(3, 4).detach()
    torch.testing.assert_close(
        transform(compute_crps)(*inputs), transform(compute_pairwise_crps)(*inputs)
    )


def test_forward_mode_derivative_is_correct_for_large_input():
    x, y = draw_tensor(4000, 20).detach(), draw_tensor(4000).detach()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x**2)
        torch.testing.assert_close(
            *(
                forward_ad.unpack_dual(f(dual, y)).tangent
                for f in (compute_crps, compute_pairwise_crps)
            )
        )


@pytest.mark.parametrize(
    ("shapes", "axis"), [([(6, 400), (400,)], 0), ([(400, 6), (400,), (6,)], 1)]
)
@pytest.mark.slow
def test_torch_compile_launches_kernels(shapes, axis, launched_plans):
    torch.compiler.reset()
    compiled = torch.compile(compute_crps, fullgraph=True)
    for extra_cases in 0, 1, 2:  # `torch.compile` switches to dynamic shapes at the second size.
        inputs = [
            draw_tensor(*(length + extra_cases * (length == 400) for length in shape))
            for shape in shapes
        ]
        assert_same_gradients(compiled, inputs, axis=axis)
    assert len(launched_plans) == 6


@pytest.mark.slow
def test_torch_compile_accepts_python_scalars_in_new_process():
    assert (
        run_python("""
        import torch
        def compute_loss(x):
            forecast = pr.Ensemble(x, weights=[1.0, 2.0, 1.0])
            return pr.crps(forecast, 0.0, fair=False, nan_policy="raise")
        compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
        result = compiled(torch.tensor([-4.0, -1, 2]))
        print(result.item(), result.dtype)
    """)
        == "0.875 torch.float32"
    )


# `opcheck` causes this warning itself, by reading `.grad` of its clones of the inputs.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_operator_passes_opcheck():
    from properly.engines.frameworks.torch_ops import compute_score

    inputs = (
        draw_tensor(5, 9).T.detach().requires_grad_(),
        draw_tensor(9, dtype=torch.float32),
        draw_tensor(5),
        None,
        torch.tensor(0.5),
        "EnsembleCrps",
        [True, False],
    )
    assert set(torch.library.opcheck(compute_score, inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("bad", [-1, np.inf, 0])
@pytest.mark.parametrize(
    "trace", [torch.func.vmap, lambda f: torch.compile(f, fullgraph=True, backend="eager")]
)
@pytest.mark.slow
def test_invalid_weights_give_nan_under_tracing(bad, trace):
    w = torch.ones(20, 3)
    w[1] = torch.tensor([bad, bad != 0, 0])
    actual = trace(compute_crps)(torch.ones(20, 3), torch.ones(20), w)
    assert actual.isnan().nonzero().tolist() == [[1]]


def test_meta_device_uses_reference_without_reading_values():
    x = torch.empty(7, 100_000, device="meta", dtype=torch.float16, requires_grad=True)
    actual = pr.crps(pr.Ensemble(x, axis=0, weights=x), np.zeros(100_000, "f4"), fair=False)
    actual.sum().backward()
    assert (actual.device.type, actual.shape, actual.dtype) == ("meta", (100_000,), torch.float32)
    assert x.grad.shape == x.shape


def test_in_place_update_before_backward_raises():
    x = draw_tensor(4000, 20) + 0
    actual = compute_crps(x, draw_tensor(4000))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        actual.sum().backward()


def test_crps_supports_inference_mode_and_leaves_inputs_resizable():
    with torch.inference_mode():
        x = torch.ones(4000, 20)
        assert not compute_crps(x, torch.ones(4000)).any()
    assert x.untyped_storage().resizable()


@pytest.mark.parametrize("engine", ["numba", "reference"])
def test_empty_batch_has_zero_gradient(engine):
    x, w = draw_tensor(0, 5), draw_tensor(5)
    with pr.use_engine(engine):
        compute_crps(x, draw_tensor(0), w).sum().backward()
    assert x.grad.shape == (0, 5)
    assert not w.grad.any()


@pytest.mark.slow
def test_changing_python_numbers_do_not_recompile():
    x = draw_tensor(20, 3, dtype=torch.float32)
    forecast = pr.Ensemble(x, axis=1, weights=[1.0, 2, 3])

    def compute_score(observed, fair):
        return pr.crps(forecast, observed, fair=fair)

    torch.compiler.reset()
    compiled = torch.compile(compute_score, fullgraph=True)
    for step in range(1, 13):  # 12 steps exceed PyTorch's limit of 8 recompilations.
        numbers = step / 7, step / 13
        torch.testing.assert_close(compiled(*numbers), compute_score(*numbers))
    with torch.no_grad():  # A NumPy scalar causes a graph break, which warns in grad mode.
        torch.testing.assert_close(
            torch.compile(compute_score)(1, np.float64(0.9)), compute_score(1, 0.9)
        )


@pytest.mark.parametrize("cases", [10, 10_000])
def test_zero_tensor_grad_output_gives_zero_gradient(cases):
    members = torch.randn(cases, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    pr.crps(pr.Ensemble(members, axis=1), torch.zeros(cases)).sgn().sum().backward()
    assert not members.grad.any()
