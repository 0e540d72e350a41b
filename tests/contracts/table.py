"""The forecast types and scores on which every test in this directory is parametrized."""

import inspect
from typing import NamedTuple

import numpy as np
from support.engines import CASE_COUNT

import properly as pr

MEMBER_COUNT, VARIABLE_COUNT = 7, 3
LEVELS = [0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95]

# The names of the arrays that `shift_arrays` translates. It leaves all other arrays unchanged.
LOCATION_ARRAYS = {
    "members",
    "values",
    "edges",
    "loc",
    "low",
    "high",
    "lower",
    "observed",
    "threshold",
}
UNIT_EXPONENTS = dict.fromkeys(
    [*LOCATION_ARRAYS, "scale", "other_scale", "offset", "bandwidth"], 1
) | {"covariance": 2}


def _make_sampler(low, high, *shape):
    """Return a function of (rng, count) that draws values in [`low`, `high`].

    The values are multiples of 1/256, so they are exact in float32 and after `shift_arrays`.
    """
    return lambda rng, count: np.round(rng.uniform(low, high, (count, *shape)) * 256) / 256


def _make_int_sampler(low, high):
    return lambda rng, count: rng.integers(low, high + 1, count).astype(float)


def _draw_increasing_values(rng, count, size=MEMBER_COUNT):
    return np.cumsum(_make_sampler(0.5, 1, size)(rng, count), axis=1) - 2.5


def _draw_members(rng, count):
    """Draw `count` ensembles of distinct members, of which at least two exceed 1.

    Thresholds are at most 1, and ``weighting="outcome"`` needs two members above the threshold.
    """
    values = (
        np.arange(MEMBER_COUNT) + _make_sampler(0, 0.9, MEMBER_COUNT)(rng, count)
    ) * 0.75 - 2.5
    return rng.permuted(np.round(values * 256) / 256, axis=1)


def _draw_edges(rng, count):
    return 2 * _draw_increasing_values(rng, count, MEMBER_COUNT + 1)


def _draw_probabilities(rng, count):
    return (rng.multinomial(60, [0.25] * 4, count) + 1) / 64


def _draw_covariances(rng, count):
    roots = _make_sampler(-1, 1, VARIABLE_COUNT, VARIABLE_COUNT)(rng, count)
    return roots @ roots.mT + np.eye(VARIABLE_COUNT)


_LOCATION, _POSITIVE, _PROBABILITY = (
    _make_sampler(-1, 1),
    _make_sampler(0.5, 2),
    _make_sampler(0.1, 0.4),
)
_WEIGHTS, _VECTOR = _make_sampler(0.5, 2, MEMBER_COUNT), _make_sampler(-1, 1, VARIABLE_COUNT)
_VECTORS = _make_sampler(-2, 2, MEMBER_COUNT, VARIABLE_COUNT)
_DEFAULT_SAMPLERS = {
    **dict.fromkeys(["loc", "threshold", "log_loc"], _LOCATION),
    **dict.fromkeys(["scale", "other_scale", "offset", "bandwidth", "a", "b"], _POSITIVE),
    **dict.fromkeys(["p", "tail"], _PROBABILITY),
    **dict.fromkeys(["weights", "masses"], _WEIGHTS),
    "members": _draw_members,
    "observed": _make_sampler(-1.5, 3),
    "low": _make_sampler(-3, -2),
    "lower": _make_sampler(-1, -0.5),
    "high": _make_sampler(3.5, 4),
}


class ForecastCase(NamedTuple):
    build: object
    """A function that constructs the forecast. Its parameter names select the arrays to draw."""
    samplers: dict = {}  # noqa: RUF012
    """Maps array names to functions of (rng, count) that override or extend `_DEFAULT_SAMPLERS`."""
    is_shiftable: bool = True
    is_scalable: bool = True
    permutable_names: tuple = ()
    """The arrays whose axis 1 can be permuted together without changing the forecast."""

    @property
    def names(self):
        return list(inspect.signature(self.build).parameters)

    def draw_arrays(self, seed, count=CASE_COUNT):
        """Return random arrays by name: `self.names`, `observed`, `threshold` and `bandwidth`."""
        rng, all_samplers = np.random.default_rng(seed), _DEFAULT_SAMPLERS | self.samplers
        return {
            name: all_samplers[name](rng, count)
            for name in [*self.names, "observed", "threshold", "bandwidth"]
        }

    def build_forecast(self, arrays):
        return self.build(*[arrays[name] for name in self.names])


def _make_unitless_case(build, **samplers):
    return ForecastCase(build, samplers, is_shiftable=False, is_scalable=False)


def _make_discrete_case(build, **samplers):
    return _make_unitless_case(
        build, observed=_make_int_sampler(0, 4), threshold=_make_int_sampler(1, 2), **samplers
    )


_VECTOR_SAMPLERS = {
    "observed": _VECTOR,
    "threshold": _make_sampler(-2, 0, VARIABLE_COUNT),
    "bandwidth": _make_sampler(1, 2, VARIABLE_COUNT),
}

FORECASTS = {
    "ensemble": ForecastCase(
        lambda members: pr.Ensemble(members, axis=1), permutable_names=("members",)
    ),
    "weighted": ForecastCase(
        lambda members, weights: pr.Ensemble(members, axis=1, weights=weights),
        permutable_names=("members", "weights"),
    ),
    "vectors": ForecastCase(
        lambda members: pr.Ensemble(members, axis=1),
        _VECTOR_SAMPLERS | {"members": _VECTORS},
        permutable_names=("members",),
    ),
    "quantiles": ForecastCase(
        lambda values: pr.Quantiles(values, LEVELS, axis=1), {"values": _draw_increasing_values}
    ),
    "binned": ForecastCase(
        lambda edges, masses: pr.Binned(edges, masses, axis=1), {"edges": _draw_edges}
    ),
    "gridded": ForecastCase(
        lambda edges, masses: pr.Gridded(edges, masses, axis=1),
        {"edges": _draw_edges, "masses": _make_sampler(0.5, 2, MEMBER_COUNT + 1)},
    ),
    "bernoulli": _make_unitless_case(lambda p: pr.Bernoulli(p), observed=_make_int_sampler(0, 1)),
    "categorical": _make_unitless_case(
        lambda p: pr.Categorical(p, axis=1), p=_draw_probabilities, observed=_make_int_sampler(0, 3)
    ),
    "multivariate normal": ForecastCase(
        lambda loc, covariance: pr.MultivariateNormal(loc, covariance),
        _VECTOR_SAMPLERS | {"loc": _VECTOR, "covariance": _draw_covariances},
    ),
    "normal": ForecastCase(lambda loc, scale: pr.Normal(loc, scale)),
    "gamma": ForecastCase(lambda a, scale, low: pr.Gamma(a, scale=scale, loc=low)),
    "poisson": _make_discrete_case(lambda a: pr.Poisson(a)),
    "censored": ForecastCase(lambda loc, scale, lower: pr.Censored(pr.Logistic(loc, scale), lower)),
    "mixture": ForecastCase(
        lambda loc, scale, weights: pr.Mixture(pr.Normal(loc, scale), weights, axis=1),
        {
            "loc": _make_sampler(-2, 2, 3),
            "scale": _make_sampler(0.5, 2, 3),
            "weights": _make_sampler(0.5, 2, 3),
        },
        permutable_names=("loc", "scale", "weights"),
    ),
}

# These distributions share most of their code with those in `FORECASTS`, so only a few scores are
# tested on them.
MORE_DISTRIBUTIONS = {
    "logistic": ForecastCase(lambda loc, scale: pr.Logistic(loc, scale)),
    "laplace": ForecastCase(lambda loc, scale: pr.Laplace(loc, scale)),
    "t": ForecastCase(lambda a, loc, scale: pr.StudentT(a, loc, scale), {"a": _make_sampler(3, 9)}),
    "two-piece normal": ForecastCase(
        lambda loc, scale, other_scale: pr.TwoPieceNormal(loc, scale, other_scale)
    ),
    "two-piece exponential": ForecastCase(
        lambda loc, scale, other_scale: pr.TwoPieceExponential(loc, scale, other_scale)
    ),
    "exponential": ForecastCase(lambda scale, low: pr.Exponential(scale=scale, loc=low)),
    "censored shifted gamma": ForecastCase(
        lambda a, scale, offset: pr.CensoredShiftedGamma(a, scale=scale, shift=offset),
        is_shiftable=False,
    ),
    "log-normal": _make_unitless_case(lambda log_loc, tail: pr.LogNormal(log_loc, tail)),
    "log-logistic": _make_unitless_case(lambda log_loc, tail: pr.LogLogistic(log_loc, tail)),
    "log-laplace": _make_unitless_case(lambda log_loc, tail: pr.LogLaplace(log_loc, tail)),
    "beta": ForecastCase(lambda a, b, low, high: pr.Beta(a, b, low=low, high=high)),
    "uniform": ForecastCase(lambda low, high: pr.Uniform(low, high)),
    "gev": ForecastCase(
        lambda tail, loc, scale: pr.GEV(tail, loc, scale), {"scale": _make_sampler(1.5, 2)}
    ),
    "pareto": ForecastCase(lambda tail, low, scale: pr.GeneralizedPareto(tail, low, scale)),
    "weibull": ForecastCase(lambda a, scale, low: pr.Weibull(a, scale, loc=low)),
    "negative binomial": _make_discrete_case(lambda a, p: pr.NegativeBinomial(a, prob=p)),
    "binomial": _make_discrete_case(lambda a, p: pr.Binomial(a, p), a=_make_int_sampler(4, 9)),
    "hypergeometric": _make_discrete_case(
        lambda a, b: pr.Hypergeometric(a, b, 4),
        a=_make_int_sampler(4, 9),
        b=_make_int_sampler(4, 9),
    ),
    "truncated": ForecastCase(
        lambda loc, scale, low, high: pr.Truncated(pr.Normal(loc, scale), low, high)
    ),
    "zero-inflated": _make_discrete_case(lambda a, p: pr.ZeroInflated(pr.Poisson(a), p)),
}

ENSEMBLES = ["ensemble", "weighted"]
HISTOGRAMS = ["binned", "gridded"]
DISTRIBUTIONS = ["normal", "gamma", "poisson", "censored", "mixture"]
WITH_DENSITY = [*ENSEMBLES, *HISTOGRAMS, *DISTRIBUTIONS]
UNIVARIATE = [*WITH_DENSITY, "quantiles"]
FORECASTS |= MORE_DISTRIBUTIONS


class Score(NamedTuple):
    """A score function S, with its options and the properties that the tests assert.

    Scaling the forecast F and the observation y by a factor c must give `S(c F, c y) =
    c**unit_exponent * S(F, y) + log_coefficient * ln c`.
    """

    function: object
    forecast_names: list
    unit_exponent: float = 0
    log_coefficient: float | None = 0
    """Scaling the data by c adds this times ln c. None if it depends on the observation."""
    options: dict = {}  # noqa: RUF012
    """Keywords for `function`. A value "threshold" or "bandwidth" is replaced by that array."""
    is_unbounded: bool = True
    """Whether the score is infinite for an infinite observation."""
    is_random: bool = False

    def __call__(self, forecast, arrays, **overrides):
        options = {
            name: arrays.get(value, value) if isinstance(value, str) else value
            for name, value in self.options.items()
        }
        has_fair = "fair" in inspect.signature(self.function).parameters
        if has_fair and isinstance(forecast, pr.Ensemble) and forecast.weights is not None:
            options["fair"] = False
        return self.function(forecast, arrays["observed"], **options, **overrides)


def _make_bounded_score(function, forecast_names, is_random=False, **options):
    options |= {"rng": 0} if is_random else {}
    return Score(function, forecast_names, options=options, is_unbounded=False, is_random=is_random)


_ABOVE = {"lower": "threshold"}
_RESCALED = _ABOVE | {"weighting": "rescaled", "centre": "threshold"}
_OUTCOME = _ABOVE | {"weighting": "outcome"}
_JOINT = {"multivariate": True}

SCORES = {
    "crps": Score(pr.crps, [*UNIVARIATE, *MORE_DISTRIBUTIONS], 1),
    "almost fair crps": Score(pr.crps, ["ensemble"], 1, options={"fair": 0.95}),
    "threshold crps": Score(pr.crps, UNIVARIATE, 1, options=_ABOVE),
    "outcome crps": Score(pr.crps, ENSEMBLES, 1, options=_OUTCOME),
    "rescaled crps": Score(pr.crps, ENSEMBLES, 1, options=_RESCALED),
    "crps parts": Score(pr.crps_parts, ENSEMBLES, 1),
    "scale-invariant crps": Score(pr.scale_invariant_crps, WITH_DENSITY, log_coefficient=0.5),
    "log": Score(pr.log_score, [*WITH_DENSITY, *MORE_DISTRIBUTIONS], log_coefficient=1),
    "log of classes": Score(pr.log_score, ["bernoulli", "categorical"]),
    "log of vectors": Score(pr.log_score, ["multivariate normal"], log_coefficient=VARIABLE_COUNT),
    "log with a bandwidth": Score(
        pr.log_score, ENSEMBLES, log_coefficient=1, options={"bandwidth": "bandwidth"}
    ),
    "censored log": Score(
        pr.censored_log_score, WITH_DENSITY, log_coefficient=None, options=_ABOVE
    ),
    "conditional log": Score(
        pr.conditional_log_score, WITH_DENSITY, log_coefficient=None, options=_ABOVE
    ),
    "dawid-sebastiani": Score(pr.dawid_sebastiani, WITH_DENSITY, log_coefficient=2),
    "joint dawid-sebastiani": Score(
        pr.dawid_sebastiani,
        ["vectors", "multivariate normal"],
        log_coefficient=2 * VARIABLE_COUNT,
        options=_JOINT,
    ),
    "error-spread": Score(pr.error_spread_score, ENSEMBLES, 4),
    "kernel": Score(pr.kernel_score, ENSEMBLES, options={"bandwidth": "bandwidth"}),
    "joint kernel": Score(
        pr.kernel_score, ["vectors"], options=_JOINT | {"bandwidth": "bandwidth"}
    ),
    "energy": Score(pr.energy_score, ["vectors"], 1),
    "energy of roots": Score(pr.energy_score, ["vectors"], 0.5, options={"beta": 0.5}),
    "threshold energy": Score(pr.energy_score, ["vectors"], 1, options=_ABOVE),
    "rescaled energy": Score(pr.energy_score, ["vectors"], 1, options=_RESCALED),
    "sampled energy": Score(
        pr.sampled_energy_score, ["vectors"], 1, options={"pairs": 5, "rng": 0}, is_random=True
    ),
    "variogram": Score(pr.variogram_score, ["vectors"], 1),
    "threshold variogram": Score(pr.variogram_score, ["vectors"], 2, options=_ABOVE | {"p": 1}),
    "quantile": Score(pr.quantile_score, UNIVARIATE, 1, options={"level": 0.9}),
    "interval": Score(pr.interval_score, UNIVARIATE, 1, options={"level": 0.8}),
    "wis": Score(pr.wis, ["quantiles"], 1),
    "wis parts": Score(pr.wis_parts, ["quantiles"], 1),
    "brier": Score(pr.brier_score, ["bernoulli", "categorical"]),
    "threshold brier": _make_bounded_score(pr.brier_score, WITH_DENSITY, threshold="threshold"),
    "rps": Score(pr.rps, ["categorical"]),
    "ranked log": Score(pr.ranked_log_score, ["categorical"]),
    "bias": _make_bounded_score(pr.bias, [*ENSEMBLES, "quantiles"]),
    "pit": _make_bounded_score(pr.pit, [*UNIVARIATE, *MORE_DISTRIBUTIONS], is_random=True),
    "coverage": _make_bounded_score(pr.coverage, UNIVARIATE, level=0.8),
    "hpd level": _make_bounded_score(
        pr.hpd_level, ["normal", *HISTOGRAMS, "multivariate normal"], is_random=True
    ),
    "hpd level of densities": _make_bounded_score(
        pr.hpd_level, ENSEMBLES, is_random=True, densities=True
    ),
}

# These functions aggregate over observations. Each `Score.unit_exponent` here applies to the first
# field of the function's result.
SUMMARIES = {
    "rank histogram": Score(pr.rank_histogram, ["ensemble"]),
    "spread and skill": Score(pr.spread_skill, ["ensemble"], 1),
    "hersbach": Score(pr.crps_decomposition, ["ensemble"], 1),
    "brier decomposition": Score(pr.decomposition, ["bernoulli"]),
    "quantile decomposition": Score(
        pr.decomposition, ["ensemble", "quantiles", "normal"], 1, options={"level": 0.9}
    ),
    "monte carlo error": Score(pr.monte_carlo_error, ["ensemble"], 1),
    "tarp": Score(pr.tarp, ["vectors"], options={"rng": 0}, is_random=True),
}
PIT_STATISTICS = [pr.ks_statistic, pr.cvm_statistic, pr.chi2_statistic, pr.pit_histogram]

NOT_SCORES = {
    *("LeftOutWarning", "area_weights", "compare", "dominant_cases", "engine_of", "report"),
    *("score_table", "get_num_threads", "set_num_threads", "use_engine"),
}


class Row(NamedTuple):
    score: Score
    spec: ForecastCase

    def __call__(self, arrays, **overrides):
        return self.score(self.spec.build_forecast(arrays), arrays, **overrides)


def _make_rows(scores):
    return {
        f"{name}: {spec}": Row(score, FORECASTS[spec])
        for name, score in scores.items()
        for spec in score.forecast_names
    }


ROWS, SUMMARY_ROWS = _make_rows(SCORES), _make_rows(SUMMARIES)

# Compiling a kernel takes about a second, so tests of compiled code use only these keys of `ROWS`:
# one for each type of kernel.
ENGINE_ROW_NAMES = [
    *("crps: ensemble", "crps: weighted", "crps: quantiles", "crps: binned", "crps: normal"),
    *("crps: gamma", "crps: mixture", "threshold crps: ensemble", "outcome crps: ensemble"),
    *("log: ensemble", "log: censored", "log of vectors: multivariate normal", "rps: categorical"),
    *("dawid-sebastiani: ensemble", "kernel: ensemble", "energy: vectors", "variogram: vectors"),
    *("interval: ensemble", "pit: ensemble", "coverage: normal"),
]


def as_array(result):
    """Return `result` as a NumPy array, with the fields of a tuple along a last axis."""
    # Keep only `result.score`, since the standard error of an infinite score is NaN.
    result = getattr(result, "score", result)
    return np.stack(result, axis=-1) if isinstance(result, tuple) else np.asarray(result)


def select_cases(arrays, cases):
    return {name: array[cases] for name, array in arrays.items()}


def replace_entries(arrays, **changes):
    """Copy `arrays`. For each `name=(case, value)`, set `arrays[name][case, 0, ...] = value`."""
    arrays = {name: array.copy() for name, array in arrays.items()}
    for name, (case, value) in changes.items():
        arrays[name][(case, *[0] * (arrays[name].ndim - 1))] = value
    return arrays


def shift_arrays(arrays, amount):
    return {name: array + amount * (name in LOCATION_ARRAYS) for name, array in arrays.items()}


def scale_arrays(arrays, amount):
    return {name: array * amount ** UNIT_EXPONENTS.get(name, 0) for name, array in arrays.items()}
