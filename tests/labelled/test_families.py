"""Distributions with DataArray parameters, including mixtures and censored distributions."""

import pickle

import dask
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import properly as pr

rng = np.random.default_rng(0)
COORDS = {"time": np.arange(6), "site": ["a", "b", "c"], "part": [10, 20]}


def draw_field(*dims, **attrs):
    shape = [len(COORDS[dim]) for dim in dims]
    return xr.DataArray(rng.uniform(0.2, 0.9, shape), {d: COORDS[d] for d in dims}, attrs=attrs)


ARRAYS = {"a": draw_field("time", "site"), "b": draw_field("site"), "c": draw_field("time")}
Y = (4 * draw_field("time", "site")).round().assign_attrs(units="mm")
CONSTRUCTORS = {
    "normal": lambda a, b, _c: pr.Normal(a, b),
    "logistic": lambda a, b, _c: pr.Logistic(b, a),
    "laplace": lambda a, _b, _c: pr.Laplace(a, 2),
    "student": lambda a, b, c: pr.StudentT(b + 2, c, a),
    "two normals": lambda a, b, c: pr.TwoPieceNormal(c, b, a),
    "two exponentials": lambda a, b, c: pr.TwoPieceExponential(a, b, c),
    "exponential": lambda a, b, _c: pr.Exponential(rate=a, mass=b),
    "gamma": lambda a, b, _c: pr.Gamma(a, scale=b),
    "rain": lambda a, b, c: pr.CensoredShiftedGamma(a, rate=b, shift=c),
    "log-normal": lambda a, b, _c: pr.LogNormal(a, b),
    "log-logistic": lambda a, b, _c: pr.LogLogistic(a, b),
    "log-Laplace": lambda a, b, _c: pr.LogLaplace(a, b),
    "beta": lambda a, b, c: pr.Beta(a, b, high=c + 4),
    "uniform": lambda a, b, _c: pr.Uniform(a, b + 3),
    "gev": lambda a, b, _c: pr.GEV(b, a),
    "pareto": lambda a, _b, c: pr.GeneralizedPareto(a, scale=c),
    "weibull": lambda a, b, _c: pr.Weibull(a, b),
    "poisson": lambda a, _b, _c: pr.Poisson(a),
    "negative binomial": lambda a, b, _c: pr.NegativeBinomial(b, mean=a),
    "binomial": lambda a, _b, _c: pr.Binomial(5, a),
    "hypergeometric": lambda a, _b, _c: pr.Hypergeometric((10 * a).round(), 7, 5),
    "censored": lambda a, b, c: pr.Censored(pr.Logistic(a, b), lower=1, upper=c + 3),
    "unlabelled base": lambda a, _b, _c: pr.Censored(stats.norm(1, 2), a),
    "truncated": lambda a, b, c: pr.Truncated(pr.Normal(b, 2), c, upper=a + 4),
    "hurdle": lambda a, b, _c: pr.ZeroInflated(pr.Truncated(pr.Poisson(a), lower=1), b),
    "list": lambda a, b, _c: pr.Mixture([pr.Normal(a, b), pr.Laplace(0, 1)], [1, 3]),
}


def to_numpy(array, *dims):
    return array.broadcast_like(Y).transpose("time", "site", *dims).values


def fail_on_compute(*_, **__):
    raise AssertionError("a lazy result was computed")


@pytest.mark.parametrize("name", CONSTRUCTORS)
@pytest.mark.slow
def test_each_family_matches_unlabelled_arrays(name):
    expected = CONSTRUCTORS[name](*map(to_numpy, ARRAYS.values()))
    a, b, c = ARRAYS.values()
    with dask.config.set(scheduler=fail_on_compute):
        lazy = pr.crps(CONSTRUCTORS[name](a.chunk(time=4), b[::-1], c), Y.T)
    assert (lazy.units, lazy.chunks is not None) == ("mm", True)
    np.testing.assert_allclose(to_numpy(lazy.sel(site=Y.site)), pr.crps(expected, Y.values))
    forecast = CONSTRUCTORS[name](a, b, c)
    np.testing.assert_allclose(pr.log_score(forecast, Y), pr.log_score(expected, Y.values))
    np.testing.assert_allclose(forecast.quantile(0.8), expected.quantile(0.8))


def test_mixture_along_named_dimension_matches_unlabelled_arrays():
    loc, scale, weights = (
        draw_field("part", "time", "site"),
        draw_field("site"),
        draw_field("time", "part"),
    )
    components = pr.Normal(to_numpy(loc, "part"), to_numpy(scale)[..., None])
    expected = pr.Censored(pr.Mixture(components, to_numpy(weights, "part"), axis=-1), lower=1)
    mixed = pr.Mixture(pr.Normal(loc.chunk(part=1, time=3), scale), weights[:, ::-1], dim="part")
    # `crps` and `Censored` both have an argument named `lower`; the two must stay separate.
    actual = pr.crps(pr.Censored(mixed, lower=1), Y, lower=1.5)
    assert pickle.loads(pickle.dumps(actual)).dims == ("time", "site")
    np.testing.assert_allclose(actual, pr.crps(expected, Y.values, lower=1.5))
    for unlabelled_weights in None, [1, 3]:
        actual = pr.crps(pr.Mixture(pr.Normal(loc, scale), unlabelled_weights, dim="part"), Y)
        np.testing.assert_allclose(
            actual, pr.crps(pr.Mixture(components, unlabelled_weights, axis=-1), Y.values)
        )
    component_list = [pr.Normal(0, 1), pr.Logistic(ARRAYS["a"], 1)]
    actual = pr.log_score(pr.Mixture(component_list, weights, dim="part"), Y)
    component_list[1] = pr.Logistic(ARRAYS["a"].values, 1)
    expected = pr.Mixture(component_list, to_numpy(weights, "part"), axis=-1)
    np.testing.assert_allclose(actual, pr.log_score(expected, Y.values))


def test_datasets_are_scored_by_variable():
    loc, observed = xr.Dataset({"u": ARRAYS["a"], "v": -ARRAYS["a"]}), xr.Dataset({"u": Y, "v": Y})
    actual = pr.crps(pr.Censored(pr.Normal(loc, 1), lower=0), observed)
    xr.testing.assert_allclose(actual.v, pr.crps(pr.Censored(pr.Normal(loc.v, 1), lower=0), Y))
    assert pr.Censored(pr.Normal(loc, 1), lower=0).sample(2).u.dims == ("sample", "time", "site")


def test_units_are_checked_only_for_parameters_in_data_units():
    other, same = (
        draw_field("time", "site", units="log(mm)"),
        draw_field("time", "site", units="mm"),
    )
    for valid in pr.LogNormal(other, other), pr.Gamma(other, scale=same), pr.Gamma(2, rate=other):
        assert pr.crps(pr.Censored(valid, upper=same + 3), Y).units == "mm"
    assert "units" not in pr.LogNormal(other, 1).quantile(0.5).attrs
    for invalid, name in [
        (pr.Uniform(0, other), "high"),
        (pr.Truncated(pr.Normal(other, 1), lower=0), r"Truncated\.base\.loc"),
        (pr.Censored(pr.LogNormal(other, 1), other), r"Censored\.lower"),
    ]:
        with pytest.raises(ValueError, match=rf"{name} has units 'log\(mm\)'"):
            pr.crps(invalid, Y)


def test_draws_follow_distribution_and_are_invariant_to_chunks():
    loc = draw_field("time", "site", units="K")
    draws = pr.Normal(loc, 2).sample(500, rng=3, dim="member")
    assert (draws.dims, draws.units) == (("member", "time", "site"), "K")
    assert stats.kstest(np.ravel(draws - loc), stats.norm(0, 2).cdf).pvalue > 0.01
    assert len(np.unique(draws - loc)) == draws.size
    with dask.config.set(scheduler=fail_on_compute):
        lazy = pr.Normal(loc.T.chunk(time=4), 2).sample(500, rng=3, dim="member")
    xr.testing.assert_allclose(lazy.transpose(*draws.dims), draws)
    with pytest.raises(ValueError, match="already have a dimension 'time'"):
        pr.Normal(loc, 2).sample(3, dim="time")


def test_unalignable_arguments_raise():
    parts = pr.Normal(draw_field("part", "time", "site"), 1)
    for build, error, message in [
        (lambda: stats.norm(Y), TypeError, "SciPy matches its parameters by position"),
        (lambda: pr.Mixture(parts), TypeError, "pass the name of its component dimension"),
        (lambda: pr.Mixture(parts, dim="kind"), ValueError, "dim has 'kind'"),
        (lambda: pr.Censored(pr.Normal([0, 1], 1), Y), TypeError, "has no named dimensions"),
        (lambda: pr.Censored(parts, np.zeros(3)), TypeError, "has no named dimensions"),
        (lambda: pr.Censored(pr.Ensemble(Y, dim="site"), 0), TypeError, "must be a distribution"),
        (lambda: pr.Mixture([pr.Mixture(parts, dim="part")]), TypeError, "itself a mixture"),
        (
            lambda: pr.Censored(pr.Mixture(parts, dim="part"), draw_field("part")),
            ValueError,
            "the mixture's own dimension",
        ),
        (
            lambda: pr.Mixture(parts, draw_field("part").assign_coords(part=[10, 30]), dim="part"),
            ValueError,
            "along 'part'",
        ),
    ]:
        with pytest.raises(error, match=message):
            pr.crps(build(), Y)
