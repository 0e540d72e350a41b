"""Every CRPS implementation matches exact arithmetic, to 1e-5 in float32 and 1e-12 in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import crps_oracle
from support.engines import (
    CRPS_BOUND,
    CRPS_GRADIENT_PATHS,
    CRPS_PATHS,
    compute_crps_gradients,
    compute_crps_on_path,
)

import properly as pr

DTYPES = ["float32", "float64"]
SAMPLERS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "large offset": lambda rng, shape: 101325 + 5 * rng.standard_normal(shape),
    "zero-inflated": lambda rng, shape: np.maximum(rng.standard_normal(shape) - 0.5, 0),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape) ** 3,
    "constant": lambda _, shape: np.full(shape, 0.1),
    "tiny": lambda rng, shape: 1e-28 * rng.standard_normal(shape),
    "fill values": lambda rng, shape: 9.97e36 * rng.random(shape),
}


def assert_accurate(actual, x, y, w, fair):
    scale = np.average(
        np.abs(x.astype(float) - y[..., None]), -1, w if w is None else w.astype(float)
    )
    assert actual.dtype == x.dtype
    assert np.all(
        np.abs(actual - crps_oracle.integrate_crps(x, y, w, fair)) <= CRPS_BOUND[x.dtype] * scale
    )
    assert np.all(actual >= 0)


def test_exact_and_integral_oracles_agree():
    rng = np.random.default_rng(0)
    x, y, w = rng.standard_normal(9), 0.3, rng.random(9)
    for fair in 0, 0.4, 1:
        assert crps_oracle.integrate_crps(x, y, w, fair) == pytest.approx(
            crps_oracle.crps(x, y, w, fair)[0], 1e-14
        )


@pytest.mark.parametrize("path", [path for path in CRPS_PATHS if path != "jax"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [3, 16, 51, 70, 1500])
def test_crps_is_accurate_for_ill_conditioned_data(path, dtype, weighted, size):
    rng = np.random.default_rng(size)
    x = np.concatenate([sample(rng, (2, size)) for sample in SAMPLERS.values()]).astype(dtype)
    y = np.concatenate([sample(rng, 2) * [1, 30] for sample in SAMPLERS.values()]).astype(dtype)
    w = rng.choice([0.1, 0.3, 7], x.shape).astype(dtype) if weighted else None
    for fair in 0, 0.95, 1:
        assert_accurate(compute_crps_on_path(path, x, y, w, fair=fair), x, y, w, fair)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_kernels_sort_every_member_count(dtype, launched_plans):
    rng = np.random.default_rng(1)
    for size in [*range(1, 300), 511, 512, 513, 1025, 2047, 4100, 9000]:
        x, y = rng.standard_normal((19, size), dtype), rng.standard_normal(19, dtype)
        with pr.use_engine("numba"):
            assert_accurate(pr.crps(pr.Ensemble(x, axis=1), y), x, y, None, 1)
    assert not any(plan.is_presorted for plan in launched_plans)
    assert len(set(launched_plans)) == 27


@pytest.mark.parametrize("engine", ["numba", "reference"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weighted", [False, True])
def test_long_sums_do_not_accumulate_rounding_error(engine, dtype, weighted):
    x = np.tile(np.array([0.1, 0.7], dtype), (2, 100_000)).T.copy().T
    y, w = np.zeros(2, dtype), x.copy() if weighted else None
    with pr.use_engine(engine):
        actual = pr.crps(pr.Ensemble(x, axis=1, weights=w), y, fair=False)
    expected, scale = crps_oracle.crps(x[0, :2], 0, x[0, :2] if weighted else None, fair=False)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=CRPS_BOUND[x.dtype] * scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_crps_and_gradient_are_accurate_for_ten_million_members(dtype):
    size = 10**7
    x = torch.from_numpy(np.random.default_rng(2).permutation(size).astype(dtype)).requires_grad_()
    actual = pr.crps(pr.Ensemble(x), x.new_tensor(-1))
    actual.backward()
    # The members exceed the observation by 1, ..., size. The fair CRPS is then the mean, over
    # pairs of distinct members, of the smaller excess: (size + 1) / 3.
    assert actual.item() == pytest.approx((size + 1) / 3, rel=CRPS_BOUND[np.dtype(dtype)])
    expected = 2 * (size - 1 - x.detach().double()) / (size * (size - 1))
    assert (x.grad - expected).abs().max() <= CRPS_BOUND[np.dtype(dtype)] / size


@st.composite
def draw_case(draw, sizes, *, magnitude):
    width = draw(st.sampled_from([32, 64]))
    dtype, size = f"float{width}", draw(st.sampled_from(sizes))
    positive = st.floats(2.0**-magnitude, 2.0**magnitude, width=width)
    value = st.integers(-2, 2) | positive | positive.map(lambda number: -number)
    x = np.array(draw(st.lists(value | st.just(np.nan), min_size=size, max_size=size)), dtype)
    weights = st.lists(st.floats(2.0**-10, 8, width=32), min_size=size, max_size=size)
    w = draw(st.none() | weights.map(lambda values: np.array(values, dtype)))
    return x, np.array(draw(value), dtype)[()], w, draw(st.sampled_from([0, 0.25, 1]))


@settings(max_examples=150)
@given(
    draw_case([1, 2, 3, 5, 18], magnitude=90),
    st.sampled_from([p for p in CRPS_PATHS if p != "jax-jit"]),
)
@pytest.mark.slow
def test_crps_matches_definition_for_generated_cases(case, path):
    x, y, w, fair = case
    actual = compute_crps_on_path(path, x, y, w, fair=fair, nan_policy="omit")
    expected, scale = crps_oracle.crps(x, y, w, fair)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=np.nan_to_num(CRPS_BOUND[x.dtype] * scale)
    )
    assert not actual < 0


@pytest.mark.parametrize("path", CRPS_GRADIENT_PATHS)
@settings(max_examples=25)
@given(case=draw_case([1, 2, 5, 18], magnitude=10))
@pytest.mark.slow
def test_gradient_matches_definition_for_generated_cases(case, path):
    x, y, w, fair = case
    actual = compute_crps_gradients(path, x, y, w, fair=fair, nan_policy="omit")
    errors = np.nan_to_num(np.abs(x.astype(float) - y))
    scales = 1, 1, errors.max() / (1 if w is None else w.min())
    for gradient, exact, scale in zip(
        actual, crps_oracle.compute_gradients(x, y, w, fair), scales, strict=False
    ):
        np.testing.assert_allclose(
            gradient, exact, rtol=0, atol=CRPS_BOUND[x.dtype] * scale + 1e-40
        )


@pytest.mark.parametrize("path", CRPS_GRADIENT_PATHS)
@pytest.mark.parametrize("fair", [0, 1])
def test_gradients_are_accurate_with_zero_and_tiny_weights(path, fair):
    x, y = np.float32([3, -1, 3, 2, -1]), np.float32(0.5)
    w = np.float32([0, 2, 1, 0, 0])
    for gradient, exact in zip(
        compute_crps_gradients(path, x, y, w, fair=fair),
        crps_oracle.compute_gradients(x, y, w, fair),
        strict=True,
    ):
        np.testing.assert_allclose(gradient, exact, atol=1e-6)
    softmax = np.float32([1, 1e-25, 1e-26, 1e-30, 0])
    assert all(
        np.isfinite(gradient).all()
        for gradient in compute_crps_gradients(path, x, y, softmax, fair=fair)
    )


@pytest.mark.parametrize("path", ["tiles", "sorted"])
@pytest.mark.parametrize("size", [*range(1, 18), 33, 70, 300, 1100])
@pytest.mark.unoptimised
def test_kernel_gradients_match_automatic_differentiation(path, size):
    rng = np.random.default_rng(size)
    x, y = rng.integers(0, size, (3, size)).astype(float), rng.integers(0, size, 3).astype(float)
    x[rng.random(x.shape) < 0.1] = np.nan
    options = {"fair": 0.5, "nan_policy": "omit"}
    for w in None, rng.random(x.shape):
        expected = compute_crps_gradients("torch-reference", x, y, w, **options)
        for gradient, expected_gradient in zip(
            compute_crps_gradients(path, x, y, w, **options), expected, strict=True
        ):
            np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-10, atol=1e-12)
