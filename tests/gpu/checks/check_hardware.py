import pytest
import torch
from assertions import (
    DEVICE,
    assert_matches_reference,
    compute_with_gradients,
    draw_tensor,
    make_scorer,
)
from check_calls import (
    make_call_and_tensors,
    make_public_call,
    parametrize_kernel,
    parametrize_public_call,
)
from torch.testing import assert_close

import properly as pr

pytestmark = pytest.mark.hardware


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("score", "shape"),
    [
        (pr.crps, (100_003, 8)),
        (pr.crps, (20_000, 64)),
        (pr.crps, (3001, 200)),
        (pr.energy_score, (1001, 50, 3)),
        (pr.energy_score, (3, 4, 2_000_003)),
        (pr.energy_score, (33, 50, 1000)),
        (pr.energy_score, (1, 3000, 40)),
        (pr.variogram_score, (301, 50, 24)),
        (pr.variogram_score, (5, 8, 1001)),
    ],
)
def test_large_input_is_accurate_and_deterministic(score, shape):
    call, tensors = make_scorer(score, 1), (draw_tensor(*shape), draw_tensor(shape[0], *shape[2:]))
    # The energy and variogram scores subtract terms of size `term`, so their errors scale with it.
    term = {pr.energy_score: (2 * shape[-1]) ** 0.5, pr.variogram_score: shape[-1] ** 2}.get(score)
    actual = assert_matches_reference(call, *tensors, term=term)
    assert_equal(compute_with_gradients(call, tensors), actual)


@parametrize_public_call
def test_no_call_synchronises_device(name):
    call, tensors = make_public_call(name)
    compute_with_gradients(call, tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_with_gradients(call, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual[0].isfinite().all()


@parametrize_kernel
def test_cuda_graph_replay_uses_updated_inputs(name):
    call, (x, y) = make_call_and_tensors(name)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_with_gradients(call, [x, y])
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        actual = compute_with_gradients(call, [x, y])
    x.mul_(-2)
    graph.replay()
    assert_equal(actual, compute_with_gradients(call, [x, y]))


def test_torch_compile_supports_cuda_graphs():
    torch.compiler.reset()
    call, (x, y) = make_call_and_tensors("crps")
    compiled = torch.compile(call, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(
            compute_with_gradients(compiled, [x + step, y]),
            compute_with_gradients(call, [x + step, y]),
        )


@parametrize_kernel
def test_kernels_run_on_current_stream(name):
    call, (x, y) = make_call_and_tensors(name)
    expected, delayed_input = compute_with_gradients(call, [x, y]), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        actual = compute_with_gradients(call, [delayed_input.copy_(x), y])
    torch.cuda.synchronize()
    assert_equal(actual, expected)


@parametrize_kernel
def test_kernels_run_on_non_current_device(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call, tensors = make_call_and_tensors(name)
    actual = compute_with_gradients(call, [tensor.to("cuda:1") for tensor in tensors])
    assert {tensor.device.index for tensor in actual} == {1}
    assert_close(actual, compute_with_gradients(call, tensors), check_device=False)


@pytest.mark.parametrize("axis", [0, 1])
def test_kernels_support_element_count_above_int32_max(axis):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free memory")
    cases = 2**28 + 5
    x = torch.randn((8, cases) if axis == 0 else (cases, 8), dtype=torch.float16, device=DEVICE)
    y, call = draw_tensor(dtype=torch.float16), make_scorer(pr.crps, axis)
    tail = x.narrow(1 - axis, cases - 99, 99).clone().requires_grad_()
    scores, expected = call(x.requires_grad_(), y), call(tail, y)
    [actual], [expected_gradient] = (
        torch.autograd.grad(scores.sum(), x),
        torch.autograd.grad(expected.sum(), tail),
    )
    assert_close(
        [scores[-99:], actual.narrow(1 - axis, cases - 99, 99)], [expected, expected_gradient]
    )


@pytest.mark.parametrize(
    ("score", "shape", "dtype", "overhead"),
    [
        (pr.crps, (2**21, 64), torch.float32, 0.1),
        (pr.energy_score, (8, 4, 2**22), torch.float32, 0.1),
        (pr.energy_score, (2**11, 50, 1000), torch.float32, 0.1),
        (pr.crps, (2**21, 64), torch.float64, 0.25),
    ],
)
def test_peak_memory_is_within_overhead_limit(score, shape, dtype, overhead):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)
    y = torch.randn(shape[0], *shape[2:], dtype=dtype, device=DEVICE)
    scores = make_scorer(score, 1)(x, y)
    scores.sum().backward()
    required_bytes = 2 * x.nbytes + y.nbytes + scores.nbytes
    assert torch.cuda.max_memory_allocated() - before <= (1 + overhead) * required_bytes
