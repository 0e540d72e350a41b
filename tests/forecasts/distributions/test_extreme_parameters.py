"""Compare scores with mpmath, for parameters and observations over many orders of magnitude."""

import mpmath as mp
import numpy as np
import pytest
from support import family_oracle
from support.engines import (
    CLOSED_BOUND,
    assert_within,
    compute_gradients,
    isolate_launch_cache,
    run_on_engine,
)
from support.family_sweeps import FAMILY_NAMES, draw_sweep

import properly as pr
from properly.engines.primitives.formula import cpu as formula_cpu
from properly.forecasts.distributions.impl import root_finding

CASE_COUNT = 120


@pytest.fixture(autouse=True)
def _use_high_precision():
    with mp.workdps(90):
        yield


def evaluate_oracle(name, method, parameters, observed):
    def evaluate_case(index):
        oracle = family_oracle.ORACLE_FACTORIES[name](
            **{k: mp.mpf(float(v[index])) for k, v in parameters.items()}
        )
        return float(getattr(oracle, method)(mp.mpf(float(observed[index]))))

    return np.array([evaluate_case(index) for index in range(len(observed))])


def make_array_function(name, parameters, score):
    def compute_score(observed, *values):
        return score(getattr(pr, name)(**dict(zip(parameters, values, strict=True))), observed)

    return compute_score


SCORES = {
    "crps": pr.crps,
    "cdf": lambda forecast, observed: forecast.cdf(observed),
    "log_pdf": lambda forecast, observed: forecast.log_density(observed),
}


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.slow
def test_parameter_sweep_matches_oracle(name, dtype):
    parameters, observed = draw_sweep(name, CASE_COUNT, dtype=dtype)
    for method, score in SCORES.items():
        expected = evaluate_oracle(name, method, parameters, observed)
        error_scale = np.maximum(abs(expected), 1) if method == "log_pdf" else None
        expected = np.where(
            abs(expected) > np.finfo(dtype).max, np.copysign(np.inf, expected), expected
        )
        for engine in "numpy", "numba":
            with np.errstate(over="ignore"):
                result = run_on_engine(
                    engine,
                    make_array_function(name, parameters, score),
                    observed,
                    *parameters.values(),
                )
            assert result.dtype == dtype
            assert_within(result, expected, CLOSED_BOUND[dtype], error_scale)


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.slow
def test_finite_scores_have_finite_gradients(name):
    parameters, observed = draw_sweep(name, 400, seed=1)
    for score in (pr.crps, pr.log_score)[: 1 if name == "Hypergeometric" else 2]:
        compute_score, arrays = (
            make_array_function(name, parameters, score),
            (observed, *parameters.values()),
        )
        finite = abs(run_on_engine("numpy", compute_score, *arrays)) < 1e150
        for engine in "torch", "numba":
            result = np.array(compute_gradients(engine, compute_score, *arrays))
            assert not np.isnan(
                result[:, finite | ~np.isfinite(run_on_engine("numpy", compute_score, *arrays))]
            ).any()
            assert np.isfinite(result[:, finite]).all()


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.slow
def test_quadrature_agrees_with_closed_form(name):
    """Truncation at minus infinity leaves the score unchanged, but forces quadrature."""
    parameters, observed = draw_sweep(name, 150, seed=2)
    forecast = getattr(pr, name)(**parameters)
    with pr.use_engine("reference"):
        general = pr.Truncated(pr.Censored(forecast), lower=-np.inf)
        closed = pr.crps(forecast, observed)
        # Beta needs an absolute tolerance: quadrature nodes within 1e-16 of the upper bound of its
        # support all round to the same float.
        assert_within(pr.crps(general, observed), closed, 1e-9, closed + 1e-6 * (name == "Beta"))


@pytest.mark.parametrize("level", [1e-12, 0.01, 0.5, 0.93, 1 - 1e-12])
@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.slow
def test_quantiles_invert_cdf(name, level):
    forecast = getattr(pr, name)(**draw_sweep(name, 150, seed=3)[0])
    with pr.use_engine("reference"):
        result = forecast.quantile(level)
        step = 1e-9 * (abs(np.nan_to_num(result)) + abs(forecast.quantile(0.5))) + 1e-290
        tolerance = 1e-9 * min(level, 1 - level) + 2e-16 * (level > 0.5)
        with np.errstate(over="ignore"):
            assert (forecast.cdf(result + step) >= level - tolerance).all()
            assert (forecast.cdf(np.nan_to_num(result) - step) <= level + tolerance).all()


def _integrate_interval_crps(tail, density, observed, lower, upper, truncated):
    """Return the CRPS of a distribution truncated (else censored) to [`lower`, `upper`].

    `tail` is the original survival function. The quadrature uses extra breakpoints near 0 and
    near the lower limit of each integral.
    """
    observed, lower, upper = map(mp.mpf, (observed, lower, upper))
    first, last = (tail(lower), tail(upper)) if truncated else (1, 0)
    inside = min(max(observed, lower), upper)
    unit = min(tail(max(lower, 0)) / density(max(lower, 0)), upper - lower)

    def integrate_segment(integrand, start, end):
        breakpoints = [
            x + side * unit * 8**k for x in (start, 0) for side in (-1, 1) for k in range(-1, 9)
        ]
        points = [start, *sorted(x for x in breakpoints if start < x < end), end]
        return mp.quad(integrand, points, maxdegree=5) if start < end else 0

    def compute_sf(x):
        return (tail(x) - last) / (first - last)

    scale = compute_sf(inside) ** 2 or 1
    upper_part = scale * integrate_segment(lambda x: compute_sf(x) ** 2 / scale, inside, upper)
    return (
        abs(observed - inside)
        + integrate_segment(lambda x: (1 - compute_sf(x)) ** 2, lower, inside)
        + upper_part
    )


def _make_student_functions(df):
    oracle = family_oracle.make_student_t_oracle(mp.mpf(df), 0, 1)
    return (lambda x: oracle.cdf(-x) if x < mp.inf else 0), lambda x: mp.exp(oracle.log_pdf(x))


_NORMAL = pr.Normal(0, 1), (lambda x: mp.ncdf(-x), mp.npdf)
_LOGISTIC = pr.Logistic(0, 1), (lambda x: 1 / (1 + mp.exp(x)), lambda x: mp.sech(x / 2) ** 2 / 4)
_GAMMA = (
    pr.Gamma(3, scale=1),
    (
        lambda x: mp.exp(-x) * (1 + x + x * x / 2) if x < mp.inf else 0,
        lambda x: mp.exp(-x) * x * x / 2,
    ),
)
INTERVALS = [
    (_NORMAL, 8.1, 8, np.inf),
    (_NORMAL, 40.01, 40, np.inf),
    (_NORMAL, 60, 60, 60.02),
    (_NORMAL, 1e5 + 1e-5, 1e5, np.inf),
    (_NORMAL, 3e-10, -1e-9, 1e-9),
    (_NORMAL, 2 + 2e-8, 2, 2 + 1e-7),
    (_NORMAL, 0.55, 0.5, 0.6),
    (_NORMAL, 1e7, -1, 1e300),
    (_LOGISTIC, 901, 900, 1000),
    (_LOGISTIC, 0, -1e-3, 1e-3),
    ((pr.StudentT(3), _make_student_functions(3)), 2e4, 1e4, 1e5),
    ((pr.StudentT(1.02), _make_student_functions(1.02)), 3, 1, 50),
    ((pr.StudentT(0.3), _make_student_functions(0.3)), 3, -100, 1e4),
    ((pr.StudentT(1e6), _make_student_functions(1e6)), 30.01, 30, 31),
    (_GAMMA, 900.5, 900, np.inf),
    (_GAMMA, 1 + 3e-6, 1, 1 + 1e-5),
]


@pytest.mark.parametrize(("base", "observed", "lower", "upper"), INTERVALS)
@pytest.mark.slow
def test_scores_are_accurate_on_narrow_and_far_tail_intervals(base, observed, lower, upper):
    forecast, (tail, density) = base
    with mp.workdps(30):
        truncated = _integrate_interval_crps(tail, density, observed, lower, min(upper, 1e8), True)
        censored = _integrate_interval_crps(tail, density, observed, lower, min(upper, 1e8), False)
        log_score = -mp.log(
            density(mp.mpf(observed)) / (tail(mp.mpf(lower)) - tail(mp.mpf(min(upper, 1e8))))
        )
    flipped = [(1, lower, upper), (-1, -upper, -lower)][: 1 if base is _GAMMA else 2]
    for side, *bounds in flipped:
        result = pr.crps(pr.Truncated(forecast, *bounds), side * observed)
        assert_within(result, float(truncated), 1e-9)
        result = pr.log_score(pr.Truncated(forecast, *bounds), side * observed)
        assert_within(result, float(log_score), 1e-9)
        # The censored CRPS is a difference of terms, so its error scales with `tail(lower)`.
        result = pr.crps(pr.Censored(forecast, *bounds), side * observed)
        assert_within(
            result, float(censored), 1e-9, max(float(censored), 1e-5 * float(tail(mp.mpf(lower))))
        )


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("family", [pr.Normal, pr.Logistic])
@pytest.mark.slow
def test_truncation_is_accurate_in_float32(family, engine):
    rng, size = np.random.default_rng(0), 20_000
    loc, scale = rng.normal(size=size) * 100, 10 ** rng.uniform(-1, 2, size)
    lower = loc + scale * rng.choice([-1, 1], size) * 10 ** rng.uniform(-2, 2, size)
    upper = lower + scale * 10 ** rng.uniform(-2.5, 1.5, size)
    arrays = np.array([loc, scale, lower, upper, *rng.random((2, size)) ** 4 / 2], "f4")
    observed = pr.Truncated(family(*arrays[:2]), *arrays[2:4]).sample(1, rng=0)[0]
    for score, with_masses in (pr.crps, True), (pr.crps, False), (pr.log_score, False):

        def compute_score(y, *values, score=score, with_masses=with_masses):
            masses = {"lower_mass": values[4], "upper_mass": values[5]} if with_masses else {}
            return score(pr.Truncated(family(*values[:2]), *values[2:4], **masses), y)

        expected = run_on_engine(
            "numpy", compute_score, observed.astype("f8"), *arrays.astype("f8")
        )
        error_scale = expected if score is pr.crps else np.maximum(abs(expected), 1)
        assert_within(
            run_on_engine(engine, compute_score, observed, *arrays), expected, 1e-4, error_scale
        )


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("name", ["Gamma", "LogNormal", "LogLogistic", "LogLaplace"])
def test_float32_is_accurate_in_safe_ranges(name, engine):
    rng, ranges = np.random.default_rng(0), getattr(pr, name).float32_safe_ranges
    parameters = {key: rng.uniform(0.5, 2, 5000).astype("f4") for key in draw_sweep(name, 1)[0]}
    for key, low, high in ranges:
        if key in parameters:
            parameters[key] = (low + (high - low) * (0.001 + 0.99 * rng.random(5000) ** 3)).astype(
                "f4"
            )
    observed = getattr(pr, name)(**parameters).sample(1, rng=0)[0] * rng.choice(
        [0.5, 1, 1, 3], 5000
    )
    arrays = np.array([observed, *parameters.values()], "f4")
    for method, score in SCORES.items():
        compute_score = make_array_function(name, parameters, score)
        expected = run_on_engine("numpy", compute_score, *arrays.astype("f8"))
        error_scale = np.maximum(abs(expected), 1) if method == "log_pdf" else expected
        assert_within(run_on_engine(engine, compute_score, *arrays), expected, 1e-4, error_scale)


@pytest.mark.parametrize("df", [0.501, 0.6, 1])
def test_quadrature_converges_for_barely_integrable_tail(df):
    """Truncating Student's t at 0 doubles its survival function, and its CRPS at observation 0."""
    half = pr.crps(pr.Truncated(pr.StudentT(df), lower=0), 0)
    assert_within(
        half, 2 * float(family_oracle.make_student_t_oracle(mp.mpf(df), 0, 1).crps(0)), 1e-9
    )
    assert pr.crps(pr.Truncated(pr.StudentT(0.5), lower=0), 0) == np.inf


@pytest.mark.parametrize("mean", [30.0, 3e3, 3e6, 3e12])
def test_discrete_summation_is_accurate_for_any_mean(mean):
    observed = np.round(mean + np.sqrt(mean) * np.array([-4, 0.3, 2]))
    general = pr.crps(pr.Mixture(pr.Poisson([mean, mean]), [0.3, 0.7]), observed)
    assert_within(general, pr.crps(pr.Poisson(mean), observed), 1e-9)


@pytest.mark.parametrize("engine", ["numpy", "numba"])
@pytest.mark.parametrize("family", [lambda shape: pr.Gamma(shape, scale=1.0), pr.Poisson])
@pytest.mark.unoptimised
def test_unconverged_quantile_is_nan(engine, family, monkeypatch):
    monkeypatch.setattr(root_finding, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(formula_cpu, "trace_formula", formula_cpu.trace_formula.__wrapped__)
    with isolate_launch_cache():
        quantiles = run_on_engine(engine, lambda a: family(a).quantile(0.01), np.arange(20.0, 60))
    assert np.isnan(quantiles).all()
