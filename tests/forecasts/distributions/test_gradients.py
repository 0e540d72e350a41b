"""Distribution scores, and their derivatives for each continuous parameter, on every engine."""

import numpy as np
import pytest
import torch
from support.engines import compute_gradients, run_on_engine
from support.family_cases import CASES

import properly as pr

pytestmark = [pytest.mark.unoptimised, pytest.mark.slow]

# These observations avoid non-differentiable points, where finite differences are wrong. There are
# 19 so that they fill at least one SIMD vector.
OBSERVED = np.linspace(-0.93, 5.91, 19)
SCORES = {
    "crps": pr.crps,
    "log": pr.log_score,
    "cdf": lambda forecast, observed: forecast.cdf(observed),
    "quantile": lambda forecast, observed: forecast.quantile(0.83) + 0 * observed,
}


def prepare_call(name, score):
    case, observed = CASES[name], OBSERVED
    if score == "log" and case.build_forecast().is_discrete:
        observed = np.floor(OBSERVED)
    values = [np.full(observed.shape, value, float) for value in case.values]
    return (lambda y, *parameters: SCORES[score](case.build(*parameters), y)), [observed, *values]


def compute_finite_differences(compute_score, arrays, step=1e-5):
    def evaluate_perturbed_score(index, offset):
        with pr.use_engine("reference"):
            return compute_score(*[a + offset * (n == index) for n, a in enumerate(arrays)])

    with np.errstate(invalid="ignore"):
        quotients = [
            (evaluate_perturbed_score(n, step) - evaluate_perturbed_score(n, -step)) / (2 * step)
            for n in range(len(arrays))
        ]
    return np.nan_to_num(quotients, nan=0)


def check_values_and_gradients(name, score, engine):
    compute_score, arrays = prepare_call(name, score)
    np.testing.assert_allclose(
        run_on_engine(engine, compute_score, *arrays),
        run_on_engine("numpy", compute_score, *arrays),
        1e-9,
        1e-14,
    )
    if name == "hypergeometric" and score != "crps":
        return  # The other hypergeometric scores have no differentiable input.
    result = compute_gradients(engine, compute_score, *arrays)
    np.testing.assert_allclose(
        result, compute_finite_differences(compute_score, arrays), rtol=2e-6, atol=1e-7
    )


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", CASES)
def test_torch_gradients_match_finite_differences(name, score):
    check_values_and_gradients(name, score, "torch")


@pytest.mark.parametrize("score", ["crps", "log"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_gradients_match_finite_differences(name, score):
    check_values_and_gradients(name, score, "numba")


@pytest.mark.parametrize("name", ["t", "truncated gamma", "poisson", "hypergeometric"])
def test_quantile_kernel_gradients_match_finite_differences(name):
    check_values_and_gradients(name, "quantile", "numba")


@pytest.mark.parametrize(
    "name",
    [
        "laplace",
        "t",
        "gamma",
        "gev",
        "poisson",
        "hypergeometric",
        "censored normal",
        "normal mixture",
        "censored weibull",
        "censored poisson",
    ],
)
def test_jax_gradients_match_finite_differences(name):
    """Test only enough families to cover each loop and branch type, as XLA compiles slowly."""
    check_values_and_gradients(name, "crps", "jax")


@pytest.mark.parametrize("name", ["gamma", "normal mixture", "negative binomial"])
@pytest.mark.parametrize("score", ["log", "quantile"])
def test_jax_gradients_of_other_functions_match_finite_differences(name, score):
    check_values_and_gradients(name, score, "jax")


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_match_finite_differences(name):
    compute_score, arrays = prepare_call(name, "crps")
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    [gradient] = torch.autograd.grad(
        compute_score(*leaves).sum(), leaves[1], create_graph=True, materialize_grads=True
    )
    result = torch.autograd.grad((gradient + 0 * leaves[0]).sum(), leaves, materialize_grads=True)
    expected = compute_finite_differences(
        lambda *inputs: compute_gradients("torch", compute_score, *inputs)[1], arrays
    )
    np.testing.assert_allclose(torch.stack(result), expected, rtol=1e-4, atol=1e-6)
