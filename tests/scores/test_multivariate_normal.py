"""Scores of `MultivariateNormal`, computed by the compiled Cholesky kernel or by LAPACK."""

import jax
import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats
from support.engines import CLOSED_BOUND, ENGINES, assert_within, compute_gradients, run_on_engine

import properly as pr

PATHS = [*((engine, 3) for engine in ENGINES), ("numba", 9)]


def make_inputs(variables, name="covariance", dtype="f8", cases=37):
    rng = np.random.default_rng(variables)
    loc, y = rng.normal(1e4, 1, (2, cases, variables))
    roots = rng.normal(size=(cases, variables, 3 * variables))
    covariance = roots @ roots.mT
    matrix = covariance if name == "covariance" else np.linalg.cholesky(covariance)
    return [array.astype(dtype) for array in (loc, matrix, y)]


def make_scorer(name, *scores):
    def run_score(loc, matrix, y):
        result = tuple(score(pr.MultivariateNormal(loc, **{name: matrix}), y) for score in scores)
        return result if len(result) > 1 else result[0]

    return run_score


@pytest.mark.parametrize(("engine", "variables"), PATHS)
@pytest.mark.parametrize(("name", "dtype"), [("covariance", "f8"), ("cholesky", "f4")])
def test_scores_match_scipy(engine, variables, name, dtype):
    loc, matrix, y = make_inputs(variables, name, dtype)
    matrix64 = matrix.astype(float)
    expected = []
    for mean, covariance, observed in zip(
        loc, matrix64 @ matrix64.mT if dtype == "f4" else matrix64, y, strict=True
    ):
        exact = stats.multivariate_normal(mean.astype(float), covariance)
        score, minimum = -exact.logpdf(observed.astype(float)), -exact.logpdf(exact.mean)
        level = stats.chi2.cdf(2 * (score - minimum), variables)
        expected.append([score, 2 * score - variables * np.log(2 * np.pi), level])
    y[0, 1], loc[1, 0], matrix[2, 0, 1], y[3, 0] = np.nan, np.nan, np.nan, np.inf
    expected[:4] = *[[np.nan] * 3] * 3, [np.inf, np.inf, 1]
    run_score = make_scorer(name, pr.log_score, pr.dawid_sebastiani, pr.hpd_level)
    result = run_on_engine(engine, run_score, loc, matrix, y)
    assert result.dtype == dtype
    assert_within(result, np.transpose(expected), CLOSED_BOUND[dtype])


@pytest.mark.parametrize(("engine", "variables"), [("numba", 6), ("jax", 3), ("torch", 3)])
@pytest.mark.parametrize("name", ["covariance", "cholesky"])
def test_gradients_match_pytorch(engine, variables, name):
    def compute_torch_score(loc, matrix, y):
        arguments = (
            {"covariance_matrix": matrix} if name == "covariance" else {"scale_tril": matrix.tril()}
        )
        return -torch.distributions.MultivariateNormal(loc, **arguments).log_prob(y)

    loc, matrix, y = make_inputs(variables, name)
    expected = compute_gradients("torch", compute_torch_score, loc, matrix, y)
    y[0, 1], loc[1, 0], matrix[2, 0, 1], y[3, 0] = np.nan, np.nan, np.nan, np.inf
    result = compute_gradients(engine, make_scorer(name, pr.log_score), loc, matrix, y)
    for gradient, expected_gradient in zip(result, expected, strict=True):
        expected_gradient[:4] = 0
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-12)


@pytest.mark.parametrize("cases", [3, 37])
def test_shared_matrix_accumulates_gradients(cases):
    loc, matrix, y = make_inputs(5, cases=cases)
    run_score = make_scorer("covariance", pr.log_score)
    result, expected = (
        compute_gradients(e, run_score, loc[0], matrix[0], y) for e in ("numba", "torch")
    )
    for gradient, expected_gradient in zip(result, expected, strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-12)


@pytest.mark.parametrize(("engine", "variables"), [("numpy", 1), ("numpy", 8), ("numba", 8)])
def test_matrix_broadcasts_over_cases(engine, variables):
    loc, matrix, y = make_inputs(variables)
    expected = stats.multivariate_normal(loc[0], matrix[0]).logpdf(y)
    forecast = pr.MultivariateNormal(loc[0], matrix[0])
    np.testing.assert_allclose(run_on_engine(engine, forecast.log_density, y), expected)
    assert forecast.log_density(y[0].tolist()) == pytest.approx(expected[0])
    assert pr.hpd_level(forecast, loc[0]) == 0


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
@pytest.mark.slow
def test_samples_are_calibrated(convert):
    loc, matrix, _ = make_inputs(3, cases=2)
    forecast = pr.MultivariateNormal(convert(loc), convert(matrix[0]))
    draws = forecast.sample(4000, rng=jax.random.key(0) if convert is jax.numpy.asarray else 0)
    assert (type(draws), draws.shape) == (type(forecast.loc), (4000, 2, 3))
    np.testing.assert_allclose(np.cov(np.asarray(draws)[:, 1].T), matrix[0], atol=0.6)
    assert stats.kstest(np.asarray(pr.hpd_level(forecast, draws)).ravel(), "uniform").pvalue > 0.01


def test_samples_and_hpd_levels_are_differentiable():
    leaves = [torch.tensor(a, requires_grad=True) for a in make_inputs(2, cases=1)]

    def run_score(loc, root, y):
        forecast = pr.MultivariateNormal(loc, root @ root.mT)
        return forecast.sample(2, rng=1), pr.hpd_level(forecast, y)

    assert torch.autograd.gradcheck(run_score, leaves, atol=1e-4)


@pytest.mark.parametrize("columns", [None, ["c", "b", "a"]])
def test_labelled_variables_are_matched_by_label(columns):
    loc, matrix, y = make_inputs(3)
    labels, reversed_labels = {"v": ["a", "b", "c"]}, {"v": ["c", "b", "a"]}
    covariance = xr.DataArray(matrix[:, ::-1, ::-1], reversed_labels, ("t", "v", "w"))
    covariance = (
        covariance.assign_coords(w=columns).roll(w=1, roll_coords=True) if columns else covariance
    )
    means = xr.DataArray(loc.T, labels, ("v", "t")).chunk(t=10)
    forecast = pr.MultivariateNormal(means, covariance, dim="v")
    for score in pr.log_score, pr.dawid_sebastiani, pr.hpd_level:
        result = score(forecast, xr.DataArray(y[:, ::-1], reversed_labels, ("t", "v")))
        np.testing.assert_allclose(result, make_scorer("covariance", score)(loc, matrix, y))


@pytest.mark.parametrize("cases", [4, 4000])
@pytest.mark.parametrize(
    ("name", "entry", "value", "message"),
    [
        ("covariance", (0, 1), 99, r"covariance\[2\] must be symmetric"),
        ("covariance", (1, 1), 0, "positive definite"),
        ("covariance", (1, 1), np.inf, "finite"),
        ("cholesky", (0, 1), 1, "lower triangular"),
        ("cholesky", (1, 1), -1, "positive diagonal"),
    ],
)
def test_invalid_matrices_raise(cases, name, entry, value, message):
    loc, matrix, y = make_inputs(3, name, cases=cases)
    matrix[(2, *entry)] = value
    with pytest.raises(ValueError, match=message):
        make_scorer(name, pr.log_score)(loc, matrix, y)


def test_invalid_matrix_gives_nan_under_tracing():
    loc, matrix, y = make_inputs(3, cases=2)
    matrix[0] = 1
    assert np.isnan(
        run_on_engine("jax", make_scorer("covariance", pr.log_score), loc, matrix, y)
    ).tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("run_score", "message"),
    [
        (lambda: pr.MultivariateNormal([0, 0]), "either covariance"),
        (lambda: pr.MultivariateNormal([0, 0], [1, 1]), "pass shapes"),
        (lambda: pr.log_score(pr.MultivariateNormal([0, 0], np.eye(2)), 1), "2 variables"),
        (lambda: pr.crps(pr.MultivariateNormal([0], [[1]]), [1]), "energy_score"),
    ],
)
def test_invalid_arguments_raise(run_score, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_score()
