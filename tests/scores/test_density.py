"""The log scores of ensembles, and the ranked log score."""

import mpmath as mp
import numpy as np
import pytest
import scoringrules as sr
import torch
from support.engines import CLOSED_BOUND, ENGINES, assert_within, compute_gradients, run_on_engine
from support.vector_oracle import draw_vectors

import properly as pr

REGION_SCORES = [pr.censored_log_score, pr.conditional_log_score]


def make_inputs(dtype="f8", offset=0.0):
    x, y = draw_vectors(37, 9, 1, dtype, offset)
    return x[..., 0], y[:, 0]


def compute_default_bandwidth(x):
    x = x.astype(np.longdouble) - x[..., :1]
    low, high = np.quantile(x, [0.25, 0.75], axis=-1)
    return 1.06 * np.minimum(x.std(-1, ddof=1), (high - low) / 1.34) * x.shape[-1] ** -0.2


@mp.workdps(40)
def compute_exact_score(score, x, y, h, lower=-np.inf, upper=np.inf):
    x, y, h = [mp.mpf(float(member)) for member in x], float(y), float(h)
    density = mp.fsum(mp.npdf(y, member, h) for member in x) / len(x)

    def compute_sf(point):
        return [mp.ncdf((member - point) / h) for member in x]

    def compute_cdf(point):
        return [mp.ncdf((point - member) / h) for member in x]

    if not lower <= y <= upper:
        outside = mp.fsum(compute_cdf(lower) + compute_sf(upper)) / len(x)
        return float(-mp.log(outside)) if score is pr.censored_log_score else 0.0
    ends = (
        (compute_sf(lower), compute_sf(upper))
        if lower > min(x)
        else (compute_cdf(upper), compute_cdf(lower))
    )
    inside = (mp.fsum(ends[0]) - mp.fsum(ends[1])) / len(x)
    return float(-mp.log(density / inside if score is pr.conditional_log_score else density))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_kernel_density_is_accurate_with_large_offset_and_in_tails(engine, dtype):
    x, y = make_inputs(dtype, 1e5)
    y[:3] += 50, 500, -5000
    result = run_on_engine(engine, lambda x, y: pr.log_score(pr.Ensemble(x, axis=1), y), x, y)
    expected = [
        compute_exact_score(pr.log_score, *case)
        for case in zip(x, y, compute_default_bandwidth(x), strict=True)
    ]
    assert_within(result, expected, {"f4": 1e-5, "f8": 1e-12}[dtype])


@pytest.mark.parametrize(("engine", "dtype"), [("numpy", "f8"), ("numba", "f4"), ("jax", "f8")])
@pytest.mark.parametrize("score", REGION_SCORES)
def test_region_log_scores_are_accurate_in_centre_and_tails(engine, dtype, score):
    x, y = make_inputs(dtype)
    lower, upper = np.full((2, 37), [[-1], [3]], dtype)
    lower[:5], upper[:5], y[:5] = (
        (20, 60, -90, -np.inf, 0),
        (21, np.inf, -80, 70, 1),
        (20, 61, -81, 71, 9),
    )
    run_score = lambda x, y, a, b: score(pr.Ensemble(x, axis=1), y, lower=a, upper=b, bandwidth=1.5)  # noqa: E731
    cases = list(zip(x, y, [1.5] * 37, lower.tolist(), upper.tolist(), strict=True))
    expected = np.array([compute_exact_score(score, *case) for case in cases])
    error_scale = [1 + compute_exact_score(pr.log_score, *case[:3]) for case in cases]
    assert_within(
        run_on_engine(engine, run_score, x, y, lower, upper),
        expected,
        CLOSED_BOUND[dtype] / 10,
        error_scale,
    )
    result = compute_gradients(
        "numba" if engine == "numba" else "torch", run_score, x, y, lower, upper
    )
    assert all(np.isfinite(gradient).all() for gradient in result)


@pytest.mark.parametrize("score", REGION_SCORES)
@pytest.mark.parametrize(("keyword", "scoringrules_keyword"), [("lower", "a"), ("upper", "b")])
def test_scores_match_scoringrules(score, keyword, scoringrules_keyword):
    x, y = make_inputs()
    expected = sr.clogs_ensemble(
        y, x, **{scoringrules_keyword: 1.0}, cens=score is REGION_SCORES[0]
    )
    np.testing.assert_allclose(score(pr.Ensemble(x, axis=1), y, **{keyword: 1}), expected, 1e-7)


@pytest.mark.parametrize("score", [pr.log_score, *REGION_SCORES])
@pytest.mark.slow
def test_member_and_weight_gradients_pass_gradcheck(score):
    x, y = make_inputs()
    options = {} if score is pr.log_score else {"lower": -1, "upper": 3}
    leaves = [torch.tensor(a, requires_grad=True) for a in (x[:4, 2:], y[:4], 1 + abs(x[4:8, 2:]))]
    run_score = lambda x, y, w: score(pr.Ensemble(x, axis=1, weights=w), y, **options)  # noqa: E731
    assert torch.autograd.gradcheck(run_score, leaves)


@pytest.mark.parametrize("engine", ["numpy", "numba"])
def test_score_is_invariant_to_missing_members_and_equal_weights(engine):
    x, y = make_inputs()
    expected, padded = pr.log_score(pr.Ensemble(x, axis=1), y), np.insert(x, 3, np.nan, axis=1)
    forecast = pr.Ensemble(padded, axis=1, weights=np.full(10, 3.0))
    result = run_on_engine(engine, lambda y: pr.log_score(forecast, y, nan_policy="omit"), y)
    np.testing.assert_allclose(result, expected, 1e-12)
    assert np.isnan(pr.log_score(forecast, y)).all()


def test_log_score_with_counts_uses_relative_frequencies():
    forecast = pr.Ensemble([0, 0, 0, 0, 3])
    np.testing.assert_allclose(pr.log_score(forecast, [0, 1], counts=True), [-np.log(0.8), np.inf])
    with pytest.raises(ValueError, match="counts=True"):
        pr.log_score(forecast, 0)
    result = [score(forecast, [0, 3, -1], lower=1, counts=True) for score in REGION_SCORES]
    np.testing.assert_allclose(result, [-np.log([0.8, 0.2, 0.8]), [0, 0, 0]])


@pytest.mark.parametrize(
    ("run_score", "message"),
    [
        (lambda f: pr.log_score(f, 0, bandwidth=0), "positive"),
        (lambda f: pr.log_score(f, 0, bandwidth=1, counts=True), "leave out"),
        (lambda _: pr.log_score(pr.Normal(0, 1), 0, counts=True), "for an Ensemble"),
        (lambda f: pr.censored_log_score(f, 0), "needs a region"),
        (lambda f: pr.conditional_log_score(f, 0, lower=1, upper=0), "at most upper"),
        (lambda _: pr.censored_log_score(pr.Quantiles([1], [0.5]), 0, lower=1), "Quantiles has no"),
    ],
)
def test_invalid_options_raise(run_score, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_score(pr.Ensemble([0, 2, 7]))


@pytest.mark.parametrize("engine", ENGINES)
def test_ranked_log_score_matches_definition(engine):
    rng = np.random.default_rng(0)
    p, y = rng.dirichlet(np.ones(4), 37), rng.integers(0, 4, 37).astype(float)
    expected = sr.rls_score(y + 1, p)
    p[:3], y[:3] = ([0.5, 0.5, 1e-30, 1e-30], [0, 1, 0, 0], [0, 1, 0, 0]), (3, 1, 0)
    expected[:3] = -np.log(0.5 * 2e-60), 0, np.inf
    run_score = lambda p, y: pr.ranked_log_score(pr.Categorical(p, axis=1), y)  # noqa: E731
    assert_within(run_on_engine(engine, run_score, p, y), expected, 1e-12)
    assert np.isfinite(
        compute_gradients("torch" if engine == "numpy" else engine, run_score, p, y)[0]
    ).all()
