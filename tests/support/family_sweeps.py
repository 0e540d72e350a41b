"""Parameters and observations over many orders of magnitude, for each family."""

import numpy as np

import properly as pr


def _draw_parameters(rng, n):
    def draw_log_uniform(low, high):
        return 10 ** rng.uniform(low, high, n)

    def draw_signed_values(low, high):
        return rng.choice([-1, 1], n) * draw_log_uniform(low, high)

    def choose_values(*choices):
        return np.choose(rng.integers(len(choices), size=n), choices)

    def draw_values_near(*poles):
        return rng.choice(poles, n) + choose_values(np.zeros(n), draw_signed_values(-14, -1))

    def draw_integers(low, high):
        return np.floor(draw_log_uniform(low, high))

    location_scale = {"loc": draw_signed_values(-3, 6), "scale": draw_log_uniform(-4, 6)}
    two_piece = {
        "loc": location_scale["loc"],
        "scale_below": draw_log_uniform(-4, 4),
        "scale_above": draw_log_uniform(-4, 4),
    }
    extreme = {
        "shape": choose_values(
            draw_values_near(0, 1, -0.5, -1, 0.5),
            rng.uniform(-4, 2.2, n),
            2 - draw_log_uniform(-4, 0),
        )
    }
    log_scale = choose_values(
        draw_log_uniform(-4, 0.4), draw_values_near(1.0), 2 - draw_log_uniform(-3, 0)
    )
    successes, failures = draw_integers(0, 7), draw_integers(0, 7)
    return {
        "Normal": location_scale,
        "Logistic": location_scale,
        "Laplace": location_scale,
        "StudentT": {
            "df": choose_values(
                draw_log_uniform(-1, 12), draw_values_near(1.0, 2.0), 0.5 + draw_log_uniform(-4, 0)
            ),
            **location_scale,
        },
        "TwoPieceNormal": two_piece,
        "TwoPieceExponential": two_piece,
        "Exponential": location_scale,
        "GeneralizedPareto": extreme | location_scale,
        "GEV": extreme | location_scale,
        "Gamma": {"shape": draw_log_uniform(-8, 6), "scale": draw_log_uniform(-6, 6)},
        "Weibull": {"shape": draw_log_uniform(-1.3, 3), "scale": draw_log_uniform(-6, 6)},
        "Beta": {"a": draw_log_uniform(-4, 5), "b": draw_log_uniform(-4, 5)},
        "Uniform": {
            "low": location_scale["loc"],
            "high": location_scale["loc"]
            + abs(location_scale["loc"]) * 1e-5
            + location_scale["scale"],
        },
        "LogNormal": {"loc": draw_signed_values(-2, 1.5), "scale": draw_log_uniform(-4, 1.5)},
        "LogLogistic": {"loc": draw_signed_values(-2, 1.5), "scale": log_scale},
        "LogLaplace": {"loc": draw_signed_values(-2, 1.5), "scale": log_scale},
        "Poisson": {"mean": draw_log_uniform(-9, 6)},
        "NegativeBinomial": {"size": draw_log_uniform(-5, 3), "mean": draw_log_uniform(-6, 5)},
        "Binomial": {
            "trials": draw_integers(0, 2.7),
            "prob": choose_values(draw_log_uniform(-9, 0), 1 - draw_log_uniform(-9, 0)),
        },
        "Hypergeometric": {
            "successes": successes,
            "failures": failures,
            "draws": np.minimum(draw_integers(0, 2.4), successes + failures),
        },
    }


FAMILY_NAMES = list(_draw_parameters(np.random.default_rng(0), 1))


def draw_sweep(name, cases, seed=0, dtype="f8"):
    """Draw parameters of family `name`, and central, far-tail and out-of-support observations."""
    rng = np.random.default_rng([seed, FAMILY_NAMES.index(name)])
    parameters = {
        key: values.astype(dtype) for key, values in _draw_parameters(rng, cases)[name].items()
    }
    forecast = getattr(pr, name)(**parameters)
    with pr.use_engine("reference"):
        first, second = np.clip(forecast.sample(2, rng=rng), -1e30, 1e30)
    factor = rng.choice([-1, 1], cases) * 10 ** rng.uniform(-3, 4, cases)
    observed = np.where(rng.random(cases) < 0.5, first, first + factor * (second - first + 1e-3))
    if forecast.is_discrete:
        observed = np.where(rng.random(cases) < 0.8, np.round(observed), observed)
    return parameters, observed.astype(dtype)
