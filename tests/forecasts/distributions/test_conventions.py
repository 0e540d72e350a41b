"""How every distribution handles point masses, missing or invalid input, shapes and dtypes."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from scipy import special
from support.engines import ENGINES, compute_gradients, run_on_engine, run_single_case
from support.family_cases import CASES, OBSERVED, stack_components

import properly as pr
from properly.forecasts.distributions.base import Distribution


@pytest.mark.parametrize(
    ("forecast", "observed", "crps"),
    [
        (pr.Poisson(500), 520, 12.00057668813),
        (pr.StudentT(1000, 0, 1), 60, 59.43531618134),
        (pr.StudentT(np.inf, 0, 1), 0, 0.2336949772551),
        (pr.StudentT(1, 0, 1), 0, 2 * np.log(2) / np.pi),
        (pr.StudentT(0.5, 0, 1), 0, np.inf),
        (pr.Censored(pr.Normal(0, 3), lower=0, upper=4), 1, 0.4760500258134),
        (pr.Censored(pr.Normal(0, 3), lower=[0, 0], upper=np.array([4, 4])), 1, 0.4760500258134),
        (pr.Uniform(0, 1), 3, 7 / 3),
    ],
)
def test_crps_is_accurate_for_ill_conditioned_inputs(forecast, observed, crps):
    np.testing.assert_allclose(pr.crps(forecast, observed), crps, rtol=1e-12)


POINT_MASSES = [
    lambda loc: pr.Logistic(loc, 0),
    lambda loc: pr.Laplace(loc, 0),
    lambda loc: pr.StudentT(0.3, loc, 0),
    lambda loc: pr.TwoPieceNormal(loc, 0, 0),
    lambda loc: pr.Exponential(scale=0, loc=loc),
    lambda loc: pr.Gamma(2, scale=0, loc=loc),
    lambda loc: pr.GEV(3, loc, 0),
    lambda loc: pr.Weibull(2, 0, loc=loc),
    lambda loc: pr.Uniform(loc, loc),
    lambda loc: pr.Beta(2, 3, low=loc, high=loc),
    lambda loc: pr.LogNormal(loc - 1, 0),
    lambda loc: pr.Binomial(1, loc),
    lambda loc: pr.Hypergeometric(loc, 0, 1),
    lambda loc: pr.Censored(pr.Normal(loc - 3, 0), lower=1),
    lambda loc: pr.Censored(pr.Gamma(2, scale=loc), lower=1, upper=1),
    lambda loc: pr.Censored(pr.Poisson(loc - 1), lower=1),
    lambda loc: pr.Censored(pr.NegativeBinomial(2, prob=loc), lower=1),
    lambda loc: pr.Truncated(pr.Normal(loc, 0), lower=1),
    lambda loc: pr.Truncated(pr.Laplace(loc, 0), 0, 2),
    lambda loc: pr.Truncated(pr.Poisson(loc), 1, 1),
    lambda loc: pr.Mixture(pr.Normal(stack_components(loc, loc), 0), [1, 2], axis=-1),
    lambda loc: pr.Mixture(pr.Logistic(stack_components(loc, loc), 0), [1, 2], axis=-1),
]


@pytest.mark.parametrize("make", POINT_MASSES)
@pytest.mark.slow
def test_degenerate_distribution_is_scored_as_point_mass(make):
    loc, observed = np.ones(3), np.array([-1.0, 1, 4])
    np.testing.assert_allclose(pr.crps(make(loc), observed), [2, 0, 3], atol=1e-15)
    np.testing.assert_allclose(make(loc).cdf(observed), [0, 1, 1])
    for level in 0, 0.3, 1:
        np.testing.assert_allclose(make(loc).quantile(level), 1)
    scores = pr.log_score(make(loc), observed)
    assert scores[0] == scores[2] == np.inf
    assert scores[1] <= 1e-14
    pits = pr.pit(make(np.ones(500)), 1.0, rng=0)
    assert 0.45 < pits.mean() < 0.55
    assert pits.std() > 0.25
    derivatives = compute_gradients("torch", lambda y, loc: pr.crps(make(loc), y), observed, loc)
    np.testing.assert_allclose(derivatives[0][[0, 2]], [-1, 1])
    assert np.isfinite(derivatives).all()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_non_finite_input_does_not_affect_other_cases(name):
    case, observed = CASES[name], np.array([1, np.nan, np.inf, -np.inf, 1])
    values = [np.full(5, value, float) for value in case.values]
    values[0][4] = np.nan
    for score in pr.crps, pr.log_score:

        def compute_score(y, *parameters, score=score):
            return score(case.build(*parameters), y)

        expected = [score(case.build_forecast(), 1.0), np.nan, np.inf, np.inf, np.nan]
        np.testing.assert_allclose(
            run_on_engine("numpy", compute_score, observed, *values), expected
        )
        if name != "hypergeometric":
            derivatives = np.array(compute_gradients("torch", compute_score, observed, *values))
            assert np.isfinite(derivatives).all()
            assert not derivatives[:, 1:].any()
    np.testing.assert_array_equal(case.build_forecast().cdf(observed[1:4]), [np.nan, 1, 0])
    with pytest.raises(ValueError, match="observed"):
        pr.crps(case.build_forecast(), observed, nan_policy="raise")


@pytest.mark.parametrize("name", CASES)
def test_crps_preserves_dtype_and_accepts_empty_input(name):
    case = CASES[name]
    result = pr.crps(
        case.build_forecast(lambda x: torch.tensor(x).float()), torch.tensor(OBSERVED).half()
    )
    assert result.dtype == torch.float32
    np.testing.assert_allclose(
        result, pr.crps(case.build_forecast(), OBSERVED.astype("f2")), rtol=1e-4
    )
    assert pr.crps(case.build_forecast(), np.empty((0, 3))).shape == (0, 3)
    assert case.build_forecast(lambda x: np.full(2, x, float)).sample(0).shape == (0, 2)


@pytest.mark.parametrize("name", CASES)
def test_pickled_forecast_gives_identical_scores(name):
    forecast = CASES[name].build_forecast()
    restored = pickle.loads(pickle.dumps(forecast))
    assert type(restored) is type(forecast)
    np.testing.assert_array_equal(
        pr.log_score(restored, OBSERVED), pr.log_score(forecast, OBSERVED)
    )


def test_families_are_exported_but_loaded_on_first_use():
    script = (
        "import sys, properly as pr; module = 'properly.forecasts.distributions.families.gamma'; "
        "assert 'Gamma' in pr.__all__ and module not in sys.modules; "
        "assert pr.Gamma is sys.modules[module].Gamma"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_distribution_has_test_case():
    exported = [getattr(pr, name) for name in pr.__all__]
    families = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, Distribution)}
    assert families == {type(case.build_forecast()) for case in CASES.values()}


@pytest.mark.parametrize(
    ("forecast", "observed"),
    [(pr.Bernoulli(0.3), 1), (pr.MultivariateNormal([0.0, 1.0], np.eye(2)), [0.5, 0.5])],
)
def test_other_parametric_forecasts_can_be_pickled(forecast, observed):
    restored = pickle.loads(pickle.dumps(forecast))
    assert pr.log_score(restored, observed) == pr.log_score(forecast, observed)


@pytest.mark.parametrize("name", ["t", "gamma", "poisson", "censored normal", "truncated gamma"])
@pytest.mark.slow
def test_jax_scores_are_accurate_with_x64_disabled(name):
    expected = pr.crps(CASES[name].build_forecast(), OBSERVED)
    with jax.enable_x64(False):
        result = jax.jit(lambda y: pr.crps(CASES[name].build_forecast(), y))(OBSERVED.astype("f4"))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "bound"), [("f4", 1e-5), ("f8", 1e-12)])
def test_normal_tail_is_accurate_on_jax(dtype, bound):
    lower = np.linspace(0, 45, 2000, dtype=dtype)
    result = run_on_engine(
        "jax", lambda a: pr.log_score(pr.Truncated(pr.Normal(0, 1), lower=a), a), lower
    )
    expected = np.log(special.erfcx(lower.astype("f8") / np.sqrt(2)) * np.sqrt(np.pi / 2))
    np.testing.assert_allclose(result, expected, atol=bound)


@pytest.mark.parametrize("name", ["logistic", "gamma", "truncated normal", "normal mixture"])
@pytest.mark.slow
def test_scores_support_torch_transforms(name):
    case, observed = CASES[name], torch.tensor(OBSERVED)

    def compute_loss(first, y):
        return pr.crps(case.build(first, *[first * 0 + x for x in case.values[1:]]), y)

    first = torch.full_like(observed, case.values[0], requires_grad=True)
    [expected] = torch.autograd.grad(compute_loss(first, observed).sum(), first)
    torch.testing.assert_close(
        torch.func.vmap(torch.func.grad(compute_loss))(first, observed), expected
    )
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(first, observed).sum(), first)[0], expected
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pr.Gamma(0, scale=1), "shape must be finite and positive, but one is 0.0"),
        (lambda: pr.StudentT([3, -1]), "df must be positive, but one is -1.0"),
        (lambda: pr.Binomial(2.5, 0.5), "trials must be a non-negative integer"),
        (lambda: pr.NegativeBinomial(2, prob=0), "prob must be positive and at most 1"),
        (lambda: pr.Hypergeometric(2, 3, 6), "draws must not exceed.*draws is 6.0"),
        (lambda: pr.Hypergeometric(1e9, 1e9, 1e9), "up to 100 million"),
        (lambda: pr.Uniform(2, 1), "low must not exceed high, but in one case low is 2.0"),
        (lambda: pr.Uniform(0, 1, low_mass=0.6, high_mass=0.6), "must not add up to more than 1"),
        (lambda: pr.Censored(pr.Normal(0, 1), 2, [3, 1]), "lower must not exceed upper"),
        (lambda: pr.Censored(pr.Normal([0, 1], 1), np.zeros((2, 1))), "lower has shape"),
        (lambda: pr.Truncated(pr.Normal(0, 1), -np.inf, lower_mass=0.1), "needs a finite lower"),
        (lambda: pr.crps(pr.Truncated(pr.Gamma(2, scale=1), upper=-1), 0), "no probability"),
        (lambda: pr.crps(pr.Truncated(pr.Normal(0, 1), 1, 1), 0), "no probability"),
        (lambda: pr.crps(pr.Truncated(pr.Normal(0, 0), 1), 0), "no probability"),
        (lambda: pr.log_score(pr.Truncated(pr.Poisson(2), 0.2, 0.8), 0), "no probability"),
        (lambda: pr.Mixture(pr.Normal([0, 1], 1), [1, -1]), "weights must be finite and not neg"),
        (lambda: pr.Mixture(pr.Normal([0, 1], 1), [0, 0]), "weights are all 0"),
        (lambda: pr.Mixture(pr.Normal([0, 1], 1), [1, 1, 1]), "one weight for each component"),
        (lambda: pr.Mixture(pr.Normal(np.zeros(10_001), 1)), "1 to 10,000 components"),
        (lambda: pr.Normal(0, 1).sample(-1), "count must be 0 or more"),
    ],
)
def test_invalid_values_raise_value_error(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pr.Gamma(2), "exactly one of scale= and rate="),
        (lambda: pr.NegativeBinomial(2, prob=0.5, mean=1), "exactly one of prob= and mean="),
        (lambda: pr.Censored(pr.Ensemble([1, 2]), 0), "must be a distribution"),
        (lambda: pr.Truncated(pr.Normal(0, 1)), "needs lower=, upper= or both"),
        (lambda: pr.Mixture(pr.Normal(np.zeros((2, 2)), 1), [1, 1]), "which axis"),
        (lambda: pr.Mixture([pr.Poisson(1), pr.Normal(0, 1)]), "mixes discrete and continuous"),
    ],
)
def test_invalid_calls_raise_type_error(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_score_validates_large_input_lazily():
    shape = np.full(100_000, 2.0)
    shape[77_777] = -1
    with pytest.raises(ValueError, match=r"shape must be finite and positive, but one is -1\.0"):
        pr.log_score(pr.Censored(pr.Gamma(shape, scale=1), upper=5), 1.0)
    assert np.isnan(jax.jit(lambda a: pr.log_score(pr.Gamma(a, scale=1), 1.0))(-1.0))


def test_float32_observation_matches_rounded_bound():
    forecast = pr.Censored(pr.Normal(np.zeros(1, "f4"), 1), lower=0.1)
    result = pr.log_score(forecast, np.full(1, 0.1, "f4"))
    np.testing.assert_allclose(result, -np.log(pr.Normal(0, 1).cdf(0.1)), rtol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("components", [1, 3, 21])
def test_mixture_of_point_masses_is_weighted_ensemble(engine, components):
    rng = np.random.default_rng(components)
    members, weights = rng.normal(size=components), rng.random(components)

    def compute_score(members, weights, y):
        return pr.crps(pr.Mixture(pr.Normal(members.T, 0), weights.T, axis=0), y)

    expected = pr.crps(pr.Ensemble(members, weights=weights), 0.3, fair=False)
    np.testing.assert_allclose(
        run_single_case(engine, compute_score, members, weights, 0.3), expected, rtol=1e-12
    )


def test_mixture_accepts_any_axis_and_broadcast_parameters():
    rng = np.random.default_rng(0)
    loc, scale, weights = rng.normal(size=(4, 3, 5)), rng.random((4, 1, 5)) + 0.5, rng.random(3)
    observed = rng.normal(size=(4, 5))
    result = pr.crps(pr.Mixture(pr.Normal(loc, scale), weights, axis=1), observed)
    single_case = pr.Mixture([pr.Normal(loc[2, k, 1], scale[2, 0, 1]) for k in range(3)], weights)
    assert result.shape == (4, 5)
    np.testing.assert_allclose(result[2, 1], pr.crps(single_case, observed[2, 1]), rtol=1e-9)


@pytest.mark.parametrize("gap", [1e-3, 30, 1e9])
def test_quadrature_resolves_separated_components(gap):
    components, observed = (
        pr.Normal(1e6 + np.array([0, gap]), [1e-2, 5]),
        1e6 + np.array([-3, gap / 2]),
    )
    general = pr.crps(pr.Censored(pr.Mixture(components, [0.9, 0.1]), lower=-np.inf), observed)
    np.testing.assert_allclose(general, pr.crps(pr.Mixture(components, [0.9, 0.1]), observed), 1e-9)


def test_truncated_mixture_supports_empty_component():
    components = pr.Uniform([0.0, 5.0], [2.0, 6.0])
    forecast, equivalent = pr.Truncated(pr.Mixture(components), upper=1), pr.Uniform(0, 1)
    for score in pr.crps, pr.log_score, pr.dawid_sebastiani:
        np.testing.assert_allclose(
            score(forecast, [0.2, 3]), score(equivalent, [0.2, 3]), rtol=1e-9
        )
    np.testing.assert_allclose(forecast.quantile(0.3), 0.3)


def test_samples_are_reproducible_and_differentiable():
    scale = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    draws = pr.Gamma(3.0, scale=scale).sample(50, rng=4)
    assert draws.shape == (50, 2)
    with pytest.raises(ValueError, match="sample needs rng="):
        pr.Gamma(3.0, scale=scale).sample(50)
    np.testing.assert_allclose(draws.detach(), pr.Gamma(3, scale=[1, 2]).sample(50, rng=4))
    assert not np.allclose(draws.detach(), pr.Gamma(3, scale=[1, 2]).sample(50, rng=5))
    torch.testing.assert_close(torch.autograd.grad(draws.sum(), scale)[0], (draws / scale).sum(0))


EMPTY = {
    "gamma": lambda low: pr.Truncated(pr.Gamma(2, scale=1), low - 3, low),
    "normal": lambda low: pr.Truncated(pr.Normal(0, 1), -1, low),
    "point": lambda low: pr.Truncated(pr.Logistic(0, 0), upper=low),
    "counts": lambda low: pr.Truncated(pr.Poisson(2), upper=low),
    "masses": lambda low: pr.Truncated(pr.Uniform(0, 2), -2, low, lower_mass=0.2),
    "mixture": lambda low: pr.Truncated(pr.Mixture(pr.Uniform([0, 2], [2, 3])), upper=low),
    "component": lambda low: pr.Mixture([pr.Normal(0, 1), EMPTY["normal"](low)]),
    "censored": lambda low: pr.Censored(EMPTY["normal"](low), upper=0.5),
}


@pytest.mark.parametrize("name", EMPTY)
@pytest.mark.parametrize("engine", ["reference", "numba"])
@pytest.mark.unoptimised
def test_empty_truncation_raises_on_every_engine(name, engine):
    bounds = np.ones(20)
    with pr.use_engine(engine):
        assert not np.isnan(pr.log_score(EMPTY[name](bounds), 0.0)).any()
        bounds[7] = -1
        with pytest.raises(ValueError, match="no probability"):
            pr.log_score(EMPTY[name](bounds), 0.0)


@pytest.mark.parametrize("name", EMPTY)
def test_empty_truncation_is_nan_under_tracing(name):
    bounds = torch.tensor([1.0, -1.0], dtype=torch.float64)
    result = torch.vmap(lambda low: EMPTY[name](low).cdf(5.0))(bounds)
    assert result.isnan().tolist() == [False, True]


@pytest.mark.parametrize("score", [pr.dawid_sebastiani, lambda forecast, _: forecast.quantile(0.3)])
def test_all_zero_weights_raise_for_large_input(score):
    weights = np.ones((40_000, 2))
    weights[7] = 0
    forecast = pr.Mixture(pr.Normal([0.0, 1.0], 1), weights, axis=-1)
    with pytest.raises(ValueError, match="weights are all 0"):
        score(forecast, 0.0)
