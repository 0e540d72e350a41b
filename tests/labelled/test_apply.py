"""Scores and diagnostics of xarray input, eager or chunked, match those of NumPy input."""

from functools import partial

import dask
import numpy as np
import pytest
import scores
import xarray as xr
import xskillscore
from hypothesis import given, settings
from hypothesis import strategies as st
from support.small_grid import forecast, verifying

import properly as pr
from properly.engines.cpu import scheduler, threads

LEVELS = [0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95]
POINTS = np.linspace(270, 290, 8)
X, Y = forecast(), verifying()


def normalise_members(x, **axis_options):
    return x / (x.sum(axis_options["dim"]) if "dim" in axis_options else x.sum(1, keepdims=True))


def select_first_member(x, **axis_options):
    return x.isel(member=0, drop=True) if "dim" in axis_options else x[:, 0]


CONSTRUCTORS = {
    "ensemble": pr.Ensemble,
    "weighted": lambda x, **axis_options: pr.Ensemble(x, weights=abs(x - 280), **axis_options),
    "shared weights": lambda x, **axis_options: pr.Ensemble(
        x, weights=[1, 2, 3, 4, 5, 6, 7], **axis_options
    ),
    "quantiles": lambda x, **axis_options: pr.Quantiles(x, LEVELS, **axis_options),
    "binned": lambda x, **axis_options: pr.Binned(POINTS, x, **axis_options),
    "gridded": lambda x, **axis_options: pr.Gridded(POINTS[1:], x, **axis_options),
    "normal": lambda x, **axis_options: pr.Normal(select_first_member(x, **axis_options), 2),
    "bernoulli": lambda x, **axis_options: pr.Bernoulli(
        select_first_member(normalise_members(x, **axis_options), **axis_options)
    ),
    "categorical": lambda x, **axis_options: pr.Categorical(
        normalise_members(x, **axis_options), **axis_options
    ),
}
CALLS = [
    *((forecast_name, pr.crps, {"fair": False}) for forecast_name in list(CONSTRUCTORS)[:7]),
    *((forecast_name, pr.log_score, {}) for forecast_name in list(CONSTRUCTORS)[4:]),
    ("ensemble", pr.crps_parts, {}),
    ("ensemble", pr.bias, {}),
    ("ensemble", pr.coverage, {"level": 0.5}),
    ("ensemble", pr.brier_score, {"threshold": 280}),
    ("quantiles", pr.wis, {}),
    ("quantiles", pr.wis_parts, {}),
    ("quantiles", pr.interval_score, {"level": 0.9}),
    ("normal", pr.quantile_score, {"level": 0.9}),
    ("normal", pr.pit, {}),
    ("normal", pr.hpd_level, {}),
    ("categorical", pr.rps, {}),
    ("binned", lambda f, y: f.cdf(y), {}),
    ("gridded", lambda f, _: f.quantile(0.3), {}),
]


def forbid_compute():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed too early"))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("forecast_name", "score", "options"), CALLS)
def test_results_match_unlabelled_arrays(lazy, forecast_name, score, options):
    y = Y > 280 if forecast_name in ("bernoulli", "categorical") else Y
    expected = score(CONSTRUCTORS[forecast_name](X.values, axis=1), y.values, **options)
    x, y = (X.chunk(member=3, init=2), y.chunk(lat=2)) if lazy else (X, y)
    with forbid_compute():
        actual = score(CONSTRUCTORS[forecast_name](x, dim="member"), y.T, **options)
    for part, values in zip(
        *((r if isinstance(r, tuple) else [r]) for r in (actual, expected)), strict=True
    ):
        assert (part.chunks is not None) == lazy
        xr.testing.assert_allclose(part, Y.copy(data=values), rtol=1e-12)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("score", [pr.energy_score, pr.variogram_score])
def test_multivariate_scores_match_unlabelled_arrays(lazy, score):
    x, weights = X.chunk(lat=1, member=2) if lazy else X, 1.0 + X.member
    options = {"fair": False} if score is pr.energy_score else {}
    unlabelled = pr.Ensemble(X.values.reshape(5, 7, 2, 12), axis=1, weights=weights.values)
    actual = score(
        pr.Ensemble(x, dim="member", weights=weights[::-1]),
        Y,
        variable_dims=["lat", "lon"],
        **options,
    )
    assert actual.dims == ("init", "lead")
    np.testing.assert_allclose(actual, score(unlabelled, Y.values.reshape(5, 2, 12), **options))
    with pytest.raises(TypeError, match="variable_dims="):
        score(pr.Ensemble(x, dim="member"), Y)


def test_result_has_score_name_and_units():
    members = pr.Ensemble(X, dim="member")
    for actual, name, units in [
        (pr.crps(members, Y), "crps", "K"),
        (pr.crps_parts(members, Y).dispersion, "dispersion", "K"),
        (pr.pit(members, Y), "pit", "1"),
        (pr.energy_score(members, Y, beta=0.5, variable_dims="lat"), "energy_score", "(K)^0.5"),
        (pr.variogram_score(members, Y, p=1, variable_dims="lat"), "variogram_score", "(K)^2"),
        (pr.spread_skill(members, Y).rmse, "rmse", "K"),
        (pr.spread_skill(members, Y).ratio, "spread_skill", "1"),
    ]:
        assert (actual.name, actual.attrs) == (name, {"long_name": name, "units": units})


def test_levels_and_categories_are_read_from_coordinate():
    values = xr.DataArray([9, 1, 4], {"quantile": [0.85, 0.15, 0.5]})
    assert pr.wis(pr.Quantiles(values), 5) == pytest.approx(17 / 15)
    probabilities = xr.DataArray([0.5, 0.3, 0.2], {"class": ["low", "mid", "high"]})
    actual = pr.rps(
        pr.Categorical(probabilities), xr.DataArray(["mid", "high"], dims="day").chunk(1)
    )
    np.testing.assert_allclose(actual, [0.29, 0.89])


def test_edges_and_thresholds_accept_data_arrays():
    edges = xr.DataArray(POINTS, dims="edge") + 0 * X.lat
    expected = pr.crps(pr.Binned(POINTS, X, dim="member"), Y)
    xr.testing.assert_allclose(pr.crps(pr.Binned(edges, X, dim="member"), Y), expected)
    threshold = Y.mean(["init", "lead"])
    actual = pr.brier_score(pr.Ensemble(X, dim="member"), Y, threshold=threshold[::-1])
    xr.testing.assert_allclose(
        actual, ((threshold < X).mean("member") - (threshold < Y)).transpose(*Y.dims) ** 2
    )


def test_datasets_are_scored_by_variable():
    x, y = xr.Dataset({"a": X, "b": 2 * X, "crs": 0}), xr.Dataset({"b": 2 * Y, "a": Y, "c": Y})
    members = pr.Ensemble(x, dim="member")
    actual = pr.crps(members, y)
    assert list(actual) == ["a", "b"]
    np.testing.assert_allclose(actual.b, 2 * pr.crps(pr.Ensemble(X, dim="member"), Y))
    pit = pr.pit(members, y, rng=0)
    assert (pit.a != pit.b).all()
    for result in (
        pr.ks_statistic(pit),
        pr.pit_histogram(pit),
        pr.rank_histogram(members, y, nan_policy="omit"),
        pr.spread_skill(members, y).ratio,
        pr.crps_parts(members, y)[0],
        pr.tarp(members, y, variable_dims="lon").coverage,
    ):
        assert list(result) == ["a", "b"]
    with pytest.raises(ValueError, match="members has 'b', but observed has only 'a', 'c'"):
        pr.crps(members, y[["a", "c"]])
    with pytest.raises(ValueError, match="observations of each"):
        pr.crps(members, Y)


def test_single_member_chunks_are_scored_lazily():
    with forbid_compute():
        actual = pr.crps(
            pr.Ensemble(xr.DataArray([0, 2, 7], dims="member").chunk(1)), 3, fair=False
        )
        with pytest.raises(ValueError, match="fair"):
            pr.crps(pr.Ensemble(X.chunk(), dim="member"), Y, fair=2)
    assert actual.compute() == pytest.approx(10 / 9)


chunkings = st.fixed_dictionaries({dim: st.integers(1, size) for dim, size in X.sizes.items()})


@settings(max_examples=10)
@given(chunkings, chunkings, st.permutations(X.dims))
@pytest.mark.slow
def test_results_are_invariant_to_chunks_and_dimension_order(chunks, others, order):
    x, y = X.round().where(X < 284), Y.round()
    del others["member"]
    in_memory, chunked = (
        pr.Ensemble(x, dim="member"),
        pr.Ensemble(x.transpose(*order).chunk(chunks), dim="member"),
    )
    for call in pr.crps, partial(pr.pit, rng=0), pr.rank_histogram:
        actual, expected = (
            call(chunked, y.chunk(others), nan_policy="omit"),
            call(in_memory, y, nan_policy="omit"),
        )
        xr.testing.assert_allclose(actual.transpose(*expected.dims), expected, rtol=1e-9)


def test_labelled_draws_are_uniform_and_reproducible():
    y = xr.DataArray(np.zeros((300, 200)), dims=["a", "b"])
    pit, other = (pr.pit(pr.Normal(0, 0), y, rng=seed) for seed in (0, 1))
    assert pr.ks_statistic(pit) < 1.95 / np.sqrt(y.size)
    for first, second in (pit, other), (pit[1:], pit[:-1]), (pit[:, 1:], pit[:, :-1]):
        assert abs(xr.corr(first, second)) < 0.015


def test_kernels_run_serially_inside_tasks(monkeypatch, launched_plans):
    thread_counts = []
    monkeypatch.setattr(threads, "_thread_count", 4)
    monkeypatch.setattr(
        scheduler,
        "run_tasks",
        lambda *arguments: thread_counts.append(arguments[2]) or threads.run_tasks(*arguments),
    )
    x = xr.DataArray(np.ones((200_000, 11), "f4"), dims=["case", "member"])
    assert pr.crps(pr.Ensemble(x.chunk(case=100_000), dim="member"), 0).compute().dtype == "f4"
    assert launched_plans
    assert thread_counts == [1, 1]
    pr.crps(pr.Ensemble(x, dim="member"), 0)
    assert thread_counts[2] == 4


@pytest.mark.parametrize("lazy", [False, True])
def test_diagnostics_reduce_over_dimensions_not_in_keep(lazy):
    members = pr.Ensemble(X.chunk(init=2, lead=1) if lazy else X, dim="member")
    unlabelled = pr.Ensemble(X.values[:, :, 1], axis=1), Y.values[:, 1]
    with forbid_compute():
        pit = pr.pit(members, Y, rng=0)
        ranks, spread = (
            pr.rank_histogram(members, Y, keep="lead"),
            pr.spread_skill(members, Y, keep="lead"),
        )
        statistics = {
            f: f(pit, keep="lead")
            for f in (pr.ks_statistic, pr.cvm_statistic, pr.chi2_statistic, pr.pit_histogram)
        }
        tarp = pr.tarp(members, Y, variable_dims="lon", rng=0)
    np.testing.assert_allclose(ranks[1], pr.rank_histogram(*unlabelled))
    np.testing.assert_allclose([part[1] for part in spread], pr.spread_skill(*unlabelled))
    for function, actual in statistics.items():
        np.testing.assert_allclose(actual[1], function(pit.values[:, 1]))
    for actual, expected in zip(
        tarp, pr.tarp(pr.Ensemble(X.values, axis=1), Y.values, rng=0), strict=True
    ):
        np.testing.assert_allclose(actual, expected)


def test_reductions_count_omitted_cases():
    members, y = pr.Ensemble(X, dim="member"), Y.where((Y.lead != Y.lead[0]) | (Y.lat > 0))
    for call in (
        pr.rank_histogram,
        lambda *arguments, **options: pr.spread_skill(*arguments, **options).rmse,
    ):
        propagated = call(members, y, keep="lead", nan_policy="propagate")
        assert propagated.isnull().values.reshape(2, -1).all(1).tolist() == [True, False]
        with pytest.warns(pr.LeftOutWarning, match="20 of 120"):
            eager = call(members, y, keep="lead", nan_policy="omit")
        assert eager.left_out.values.tolist() == [20, 0]
        xr.testing.assert_allclose(
            call(members, y.chunk(lat=1), keep="lead", nan_policy="omit"), eager
        )


def test_compare_accepts_time_dim():
    models = {
        "a": pr.Ensemble(X, dim="member"),
        "b": pr.Ensemble(forecast(seed=1).T[::-1], dim="member"),
    }
    unlabelled = {
        "a": pr.Ensemble(X.values, axis=1),
        "b": pr.Ensemble(forecast(seed=1).values, axis=1),
    }
    assert str(pr.compare(models, Y, time_dim="init")) == str(
        pr.compare(unlabelled, Y.values, time_axis=0)
    )


def test_scores_match_other_libraries():
    members = pr.Ensemble(X, dim="member")
    for method in "fair", "ecdf":
        expected = scores.probability.crps_for_ensemble(
            X, Y, "member", method=method, preserve_dims="all"
        )
        xr.testing.assert_allclose(pr.crps(members, Y, fair=method == "fair"), expected)
    xr.testing.assert_allclose(
        pr.crps(members, Y, fair=False), xskillscore.crps_ensemble(Y, X, dim=[])
    )
    np.testing.assert_allclose(pr.rank_histogram(members, Y), xskillscore.rank_histogram(Y, X))
