"""The Dawid-Sebastiani and error-spread scores, and the scale-invariant CRPS, of ensembles."""

import numpy as np
import pytest
import scoringrules as sr
import torch
import xarray as xr
from scipy import stats
from support.engines import ENGINES, SAMPLE_BOUND, assert_within, compute_gradients, run_on_engine
from support.vector_oracle import broadcast_over_variables, draw_vectors

import properly as pr


def compute_dawid_sebastiani_terms(x, y, ddof):
    variance = x.var(1, ddof=ddof)
    return (y - x.mean(1)) ** 2 / variance, np.log(variance)


def compute_error_spread_terms(x, y, ddof):
    deviation, error = x.std(1, ddof=ddof), x.mean(1) - y
    skewness = stats.skew(x, axis=1, bias=not ddof)
    terms = deviation**2, -(error**2), -error * deviation * skewness
    return [first * second for first in terms for second in terms]


def compute_scaled_crps_terms(x, y, fair):
    spread = abs(x[:, None] - x[..., None]).sum((1, 2)) / (x.shape[1] * (x.shape[1] - fair))
    return abs(x - y[:, None]).mean(1) / spread, np.log(spread) / 2


SCORES = {
    pr.dawid_sebastiani: (compute_dawid_sebastiani_terms, "ddof"),
    pr.error_spread_score: (compute_error_spread_terms, "ddof"),
    pr.scale_invariant_crps: (compute_scaled_crps_terms, "fair"),
}


def make_scorer(score, unbiased=1, **options):
    options[SCORES[score][1]] = unbiased
    return lambda x, y, w=None: score(pr.Ensemble(x, axis=1, weights=w), y, **options)


def make_inputs(dtype="f8", offset=0.0):
    x, y = draw_vectors(37, 9, 1, dtype, offset)
    return x[..., 0], y[:, 0]


@pytest.mark.parametrize("score", SCORES)
class TestUnivariate:
    @pytest.mark.parametrize("engine", ENGINES)
    @pytest.mark.parametrize(("dtype", "unbiased"), [("f4", 1), ("f8", 0)])
    def test_score_is_accurate_with_large_offset(self, score, engine, dtype, unbiased):
        x, y = make_inputs(dtype, 1e5)
        y[0] = 0
        centred = (array.astype(np.longdouble) - 1e5 for array in (x, y))
        terms = np.array(SCORES[score][0](*centred, unbiased))
        result = run_on_engine(engine, make_scorer(score, unbiased), x, y)
        assert result.dtype == dtype
        assert_within(result, terms.sum(0), SAMPLE_BOUND[dtype], abs(terms).max(0))

    def test_weights_equal_repeated_members_and_missing_members_are_omitted(self, score):
        (x, y), w = make_inputs(), np.array([2, 1, 0, 1, 3, 1, 1, 1, 1])
        repeated = make_scorer(score, 0)(np.repeat(x, w, axis=1), y)
        np.testing.assert_allclose(make_scorer(score, 0)(x, y, w), repeated, 1e-11)
        padded = np.insert(x, 3, np.nan, axis=1)
        for weights in None, np.full(10, 7.0):
            result = make_scorer(score, nan_policy="omit")(padded, y, weights)
            np.testing.assert_allclose(result, make_scorer(score)(x, y), 1e-11)
        assert np.isnan(make_scorer(score)(padded, y)).all()

    @pytest.mark.slow
    def test_univariate_gradients_are_correct(self, score):
        x, y = make_inputs()
        leaves = [torch.tensor(a, requires_grad=True) for a in (x[:2, 3:], y[:2], abs(x[2:4, 3:]))]
        assert torch.autograd.gradcheck(make_scorer(score), leaves)
        assert torch.autograd.gradgradcheck(make_scorer(score), leaves)
        x[0, 4], y[1], x[2, 0], x[3] = np.nan, np.nan, np.inf, 1
        run_score = make_scorer(score, nan_policy="omit")
        assert run_score(x, y)[2] == np.inf
        for first, second in zip(
            *(compute_gradients(e, run_score, x, y) for e in ("numba", "torch")), strict=True
        ):
            np.testing.assert_allclose(
                first, second, atol=1e-11 * abs(second).max(), equal_nan=False
            )
            assert not first[1:3].any()


def test_zero_spread_gives_limiting_scores():
    forecast = pr.Ensemble([0.1, 0.1, 0.1])
    for score in pr.dawid_sebastiani, pr.scale_invariant_crps:
        assert score(forecast, [0.1, 2.1]).tolist() == [-np.inf, np.inf]
    assert pr.error_spread_score(forecast, [0.1, 2.1]).tolist() == [0, 16]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_rescaling_shifts_score_by_constant(scale):
    x, y = make_inputs("f4")
    for score, power in (pr.dawid_sebastiani, 2), (pr.scale_invariant_crps, 0.5):
        expected = make_scorer(score)(x, y) + power * np.log(scale)
        np.testing.assert_allclose(make_scorer(score)(x * scale, y * scale), expected, 1e-5)


def make_multivariate_scorer(**options):
    def run_score(x, y, w=None):
        forecast = pr.Ensemble(
            x, axis=1, weights=None if w is None else broadcast_over_variables(w, x)
        )
        return pr.dawid_sebastiani(forecast, y, multivariate=True, **options)

    return run_score


@pytest.mark.parametrize(("engine", "variables"), [*((e, 3) for e in ENGINES), ("numpy", 8)])
@pytest.mark.unoptimised
def test_multivariate_score_supports_weights_and_missing_values(engine, variables):
    x, y = draw_vectors(37, 20, variables, offset=1e5)
    w, expected = np.random.default_rng(0).uniform(0.5, 2, (37, 20)), []
    for members, observed, weights in zip(x[:, 1:] - 1e5, y - 1e5, w[:, 1:], strict=True):
        covariance = np.cov(members.T, aweights=weights)
        error = observed - np.average(members, 0, weights)
        expected.append(
            error @ np.linalg.solve(covariance, error) + np.linalg.slogdet(covariance)[1]
        )
    x[:, 0, 1], y[0, 0], x[1, 2, 0], x[2, :, 2] = np.nan, np.nan, np.inf, 0.1
    x[3, :, 2], expected[:4] = 2 * x[3, :, 0], (np.nan, np.inf, np.inf, np.inf)
    run_score = make_multivariate_scorer(nan_policy="omit")
    assert_within(run_on_engine(engine, run_score, x, y, w), expected, 1e-12)
    result = compute_gradients("torch" if engine == "numpy" else engine, run_score, x, y, w)
    assert all(np.isfinite(gradient).all() and not gradient[:4].any() for gradient in result)


@pytest.mark.parametrize("variables", [2, 7])
@pytest.mark.slow
def test_multivariate_score_passes_gradcheck(variables):
    x, y = draw_vectors(1, 12, variables)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, y, 1 + abs(x[..., 0]))]
    assert torch.autograd.gradcheck(make_multivariate_scorer(), leaves)


@pytest.mark.parametrize("ddof", [0, 1])
def test_scores_match_scoringrules(ddof):
    (x, y), options = draw_vectors(5, 9, 3), {"bias": not ddof}
    np.testing.assert_allclose(
        make_multivariate_scorer(ddof=ddof)(x, y), sr.dssmv_ensemble(y, x, **options)
    )
    expected = sr.dssuv_ensemble(y, x, m_axis=1, **options)
    np.testing.assert_allclose(make_scorer(pr.dawid_sebastiani, ddof)(x, y), expected)


def test_labelled_scores_match_unlabelled_arrays():
    x, y = draw_vectors(5, 9, 3)
    forecast = pr.Ensemble(xr.DataArray(x, dims=("t", "member", "v")).chunk(t=2), dim="member")
    observed = xr.DataArray(y, dims=("t", "v"))
    result = pr.dawid_sebastiani(forecast, observed, variable_dims="v")
    np.testing.assert_allclose(result, make_multivariate_scorer()(x, y))
    for score in *SCORES, pr.log_score:
        np.testing.assert_allclose(score(forecast, observed), score(pr.Ensemble(x, axis=1), y))
    with pytest.raises(TypeError, match="variable_dims"):
        pr.dawid_sebastiani(forecast, observed, multivariate=True)


def test_too_few_members_for_covariance_raises():
    with pytest.raises(ValueError, match="more members"):
        make_multivariate_scorer()(*draw_vectors(2, 3, 3))
