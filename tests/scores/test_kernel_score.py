"""The Gaussian kernel score's values and gradients in each array library and Numba kernel."""

import numpy as np
import pytest
import support.weighted_oracle as oracle
import torch
from support.engines import (
    ENGINES,
    SAMPLE_BOUND,
    assert_within,
    compute_gradients,
    force_engine,
    run_on_engine,
)
from support.vector_oracle import broadcast_over_variables, draw_vectors

import properly as pr

SIZES = [(19, 7, 3), (3, 6, 301), (2, 603, 3)]


def make_scorer(**options):
    def run_score(x, y, w=None):
        forecast = pr.Ensemble(
            x, axis=1, weights=None if w is None else broadcast_over_variables(w, x)
        )
        return pr.kernel_score(forecast, y, multivariate=True, **options)

    return run_score


def assert_matches_oracle(result, x, y, bandwidth):
    distance = oracle.make_gaussian_distance(np.longdouble(bandwidth))
    error_scale = distance(x.astype(np.longdouble), y[:, None]).mean(1)
    expected = oracle.compute_scores(distance, x, y, fair=1)
    assert_within(result, expected, SAMPLE_BOUND[result.dtype.str[1:]], error_scale)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_score_is_accurate_with_large_offset(engine, dtype, size):
    x, y = draw_vectors(*size, dtype, offset=1e5)
    bandwidth = 2.3 * size[2] ** 0.5
    assert_matches_oracle(
        run_on_engine(engine, make_scorer(bandwidth=bandwidth), x, y), x, y, bandwidth
    )


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("size", SIZES[:2])
@pytest.mark.parametrize(
    ("scale", "bandwidth"), [(1, 1e6), (1, 1e-9), (1e-25, 3e-24), (1e25, 3e26)]
)
def test_score_is_accurate_at_extreme_scales(engine, size, scale, bandwidth):
    x, y = (array * scale for array in draw_vectors(*size, "f4"))
    assert_matches_oracle(
        run_on_engine(engine, make_scorer(bandwidth=bandwidth), x, y), x, y, bandwidth
    )


@pytest.mark.parametrize(("size", "is_high_dim"), [(SIZES[0], False), (SIZES[1], True)])
def test_non_finite_values_do_not_affect_other_cases(size, is_high_dim):
    x, y = draw_vectors(5, *size[1:])
    expected = make_scorer()(x, y)
    x[0, 2, 1], y[1, 0], x[2, 0, 0], y[3, 1] = np.nan, np.nan, np.inf, -np.inf
    expected[:4] = np.nan, np.nan, np.inf, np.inf
    with force_engine("numba") as plans:
        np.testing.assert_allclose(make_scorer()(x, y), expected)
        assert np.isinf(make_scorer()(x[2:4], y[2:4])).all()
    assert plans[0].is_high_dim == is_high_dim


@pytest.mark.parametrize("size", SIZES)
def test_gradients_match_reference(size):
    (x, y), rng = draw_vectors(*size, offset=1e5), np.random.default_rng(0)
    x[0, 4, 1], w = np.nan, rng.uniform(0.5, 2, size[:2])
    run_score = make_scorer(bandwidth=3 * size[2] ** 0.5, fair=0.5, nan_policy="omit")
    for actual, expected in zip(
        *(compute_gradients(e, run_score, x, y, w) for e in ("numba", "torch")), strict=True
    ):
        np.testing.assert_allclose(
            actual, expected, atol=1e-11 * abs(expected).max(), equal_nan=False
        )


def test_per_variable_bandwidth_matches_oracle_and_is_differentiable():
    (x, y), bandwidths = draw_vectors(19, 7, 3, "f4", offset=1e5), [1.1, 3.3, 9.9]
    assert_matches_oracle(make_scorer(bandwidth=bandwidths)(x, y), x, y, bandwidths)
    leaves = [
        torch.tensor(a, requires_grad=True) for a in (*draw_vectors(2, 3, 3), np.array(bandwidths))
    ]
    assert torch.autograd.gradcheck(lambda x, y, h: make_scorer(bandwidth=h)(x, y), leaves)
    assert torch.autograd.gradgradcheck(lambda x, y, h: make_scorer(bandwidth=h)(x, y), leaves)


@pytest.mark.parametrize("bandwidth", [0, -1.0, np.inf, [1, 0, 1]])
def test_bandwidth_must_be_positive(bandwidth):
    with pytest.raises(ValueError, match="bandwidth must be"):
        make_scorer(bandwidth=bandwidth)(*draw_vectors(2, 3, 3))
