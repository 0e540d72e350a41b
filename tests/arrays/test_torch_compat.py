"""One test per use of PyTorch's private API, to detect a release that changes that API."""

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from properly.arrays import torch_compat

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def run_in_forward_ad(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


def run_in_dispatch_mode(function, x):
    with FlopCounterMode(display=False):
        function(x)


def run_in_backward(function, x, **options):
    """Run a backward pass through `2 * x`, with `function` registered as its gradient hook."""
    result = x.requires_grad_() * 2
    result.register_hook(function)
    torch.autograd.grad(
        result, x, torch.eye(2) if options.get("is_grads_batched") else x, **options
    )


CONTEXTS = {
    "eager": lambda function, x: function(x),
    "meta": lambda function, x: function(x.to("meta")),
    "vmap": lambda function, x: torch.vmap(function)(x),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "dual": run_in_forward_ad,
    "batched gradient": lambda function, x: run_in_backward(function, x, is_grads_batched=True),
    "dispatch mode": run_in_dispatch_mode,
    "make_fx": lambda function, x: make_fx(function)(x),
    "jit.trace": lambda function, x: torch.jit._get_trace_graph(function, x),
}


def evaluate_in_context(run, predicate):
    results = []

    def record_result(x):
        results.append(predicate(x))
        return x + 1

    run(record_result, torch.ones(2))
    [result] = results
    return result


def find_contexts_satisfying_predicate(predicate):
    return {name for name, run in CONTEXTS.items() if evaluate_in_context(run, predicate)}


def test_is_functorch_active_detects_vmap_and_grad():
    assert find_contexts_satisfying_predicate(lambda _: torch_compat.is_functorch_active()) == {
        "vmap",
        "grad",
    }


def test_is_functorch_or_forward_ad_active_detects_vmap_grad_and_dual():
    actual = find_contexts_satisfying_predicate(
        lambda _: torch_compat.is_functorch_or_forward_ad_active()
    )
    assert actual == {"vmap", "grad", "dual"}


def test_is_traced_tensor_is_false_only_for_eager_and_dual_tensors():
    assert find_contexts_satisfying_predicate(torch_compat.is_traced_tensor) == CONTEXTS.keys() - {
        "eager",
        "dual",
    }


def test_is_batched_or_dual_detects_batched_gradients_and_dual_tensors():
    assert find_contexts_satisfying_predicate(torch_compat.is_batched_or_dual) == {
        "batched gradient",
        "dual",
    }


def test_is_torch_reusing_constants_detects_vmap_and_graph_tracing():
    actual = find_contexts_satisfying_predicate(lambda _: torch_compat.is_torch_reusing_constants())
    assert actual == {"vmap", "make_fx", "jit.trace"}


@pytest.mark.parametrize("retain_graph", [False, True])
def test_is_graph_retained_matches_retain_graph_argument(retain_graph):
    def run_backward(function, x):
        run_in_backward(function, x, retain_graph=retain_graph)

    is_retained = evaluate_in_context(run_backward, lambda _: torch_compat.is_graph_retained())
    assert is_retained == retain_graph


@pytest.mark.slow
def test_break_graph_raises_only_under_fullgraph():
    def add_one(x):
        if torch_compat.is_dynamo_compiling():
            torch_compat.break_graph("the custom message")
        return x + 1

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="the custom message"):
        torch.compile(add_one, fullgraph=True, backend="eager")(torch.zeros(()))
    assert torch.compile(add_one, backend="eager")(torch.zeros(())) == 1


def test_materialise_tensor_resolves_negated_and_zero_tensors():
    ordinary, negated = torch.ones(2), torch.tensor([1j, 2j]).conj().imag
    assert torch_compat.materialise_tensor(ordinary) is ordinary
    for tensor, expected in (negated, [-1, -2]), (torch._efficientzerotensor(2), [0, 0]):
        view = torch_compat.to_numpy_view(torch_compat.materialise_tensor(tensor))
        np.testing.assert_array_equal(view, expected)


def test_to_numpy_view_is_writable_and_leaves_tensor_resizable():
    tensor = torch.zeros(2, 3)
    torch_compat.to_numpy_view(tensor.T)[2, 1] = 5
    assert tensor[1, 2] == 5
    assert tensor.resize_(1000).shape == (1000,)


def test_get_inner_categorical_preserves_logits():
    logits = torch.tensor([0.25, 0.75]).log()
    for distribution in td.OneHotCategorical(logits=logits), td.Multinomial(3, logits=logits):
        categorical = torch_compat.get_inner_categorical(distribution)
        assert next(iter(vars(categorical))) == "logits"
        torch.testing.assert_close(categorical.logits, logits)


def test_get_unbroadcast_cholesky_omits_batch_axes():
    distribution = td.MultivariateNormal(torch.zeros(5, 2), 4 * torch.eye(2))
    torch.testing.assert_close(
        torch_compat.get_unbroadcast_cholesky(distribution), 2 * torch.eye(2)
    )


def test_transform_method_names_override_forward_and_inverse():
    forward, inverse = torch_compat.TRANSFORM_METHODS
    methods = {forward: lambda _, x: x + 1, inverse: lambda _, y: y - 1}
    transform = type("Increment", (td.Transform,), methods)()
    assert (transform(torch.zeros(())), transform.inv(torch.zeros(()))) == (1, -1)
