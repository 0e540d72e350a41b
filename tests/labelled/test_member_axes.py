"""Ensembles with several member axes, with DataTree input, or with weights for vector members."""

import itertools

import dask
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr

import properly as pr

RNG = np.random.default_rng(3)
DRAWS, WEIGHTS = RNG.normal(size=(2, 5, 3)), RNG.uniform(0.2, 2, (2, 5, 3))
OBSERVED = RNG.normal(size=5)
COORDS = {"chain": [0, 1], "site": [*"vwxyz"], "draw": [0, 1, 2]}
X, W = xr.DataArray(DRAWS, COORDS, name="y"), xr.DataArray(WEIGHTS, COORDS, name="y")
Y = xr.DataArray(OBSERVED, {"site": COORDS["site"]}, name="y")
DIMS = ("chain", "draw")


def compute_energy(members, observed, weights):
    """Return the weighted empirical energy score of one case, from its definition."""
    pairs = list(zip(members, weights / weights.sum(), strict=True))
    error = sum(w * np.linalg.norm(x - observed) for x, w in pairs)
    products = itertools.product(pairs, pairs)
    return error - sum(v * w * np.linalg.norm(a - b) for (a, v), (b, w) in products) / 2


def compute_expected_score(weights):
    weights = np.broadcast_to(weights, DRAWS.shape)
    return [
        compute_energy(DRAWS[:, case].ravel(), OBSERVED[case], weights[:, case].ravel())
        for case in range(5)
    ]


@pytest.mark.parametrize("convert", [np.asarray, np.ma.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize(
    ("axis", "weights", "broadcast_weights"),
    [
        ((0, 2), None, 1.0),
        ([-1, 0], WEIGHTS, WEIGHTS),
        ((0, 2), WEIGHTS[:, 0], WEIGHTS[:, :1]),
        ((2, 0), WEIGHTS[:, 0].T, WEIGHTS[:, :1]),
    ],
)
def test_tuple_of_axes_is_merged(convert, axis, weights, broadcast_weights):
    forecast = pr.Ensemble(convert(DRAWS), axis=axis, weights=weights)
    scores = pr.crps(forecast, OBSERVED, fair=False)
    np.testing.assert_allclose(scores, compute_expected_score(broadcast_weights), rtol=1e-5)


def test_adjacent_axes_are_merged_without_copy():
    assert np.shares_memory(pr.Ensemble(DRAWS, axis=(0, 1)).members, DRAWS)


@pytest.mark.parametrize("axis", [(), (0, 0), (0, -3), (0, 3)])
def test_invalid_tuples_are_rejected(axis):
    with pytest.raises(ValueError, match="axis="):
        pr.Ensemble(DRAWS, axis=axis)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("weights", "broadcast_weights"),
    [
        (None, 1.0),
        (W.roll(draw=1, site=2, roll_coords=True).T, WEIGHTS),
        (W.isel(site=0, draw=0, drop=True)[::-1], WEIGHTS[:, :1, :1]),
        (WEIGHTS[:, 0], WEIGHTS[:, :1]),
    ],
)
def test_tuple_of_dimensions_is_merged(lazy, weights, broadcast_weights):
    def fail_on_compute(*_, **__):
        raise AssertionError("the members were computed")

    members = X.chunk(chain=1, draw=2, site=3) if lazy else X
    with dask.config.set(scheduler=fail_on_compute):
        scores = pr.crps(pr.Ensemble(members, dim=DIMS, weights=weights), Y[::-1], fair=False)
    assert (scores.dims, [*scores.coords], scores.chunks is not None) == (("site",), ["site"], lazy)
    np.testing.assert_allclose(scores, compute_expected_score(broadcast_weights))


def test_observed_with_merged_dimension_raises():
    with pytest.raises(ValueError, match="own dimension 'chain'"):
        pr.crps(pr.Ensemble(X, dim=DIMS), X.isel(draw=0, drop=True))
    with pytest.raises(TypeError, match=r"dim=\('chain', 'draw'\)"):
        pr.Ensemble(X)


def test_datatree_nodes_are_scored_as_datasets():
    groups = {"posterior_predictive": X, "observed_data": Y, "weights": W}
    tree = xr.DataTree.from_dict({name: array.to_dataset() for name, array in groups.items()})
    draws, observed = tree["posterior_predictive"], tree["observed_data"]
    weighted = pr.Ensemble(draws, dim=DIMS, weights=tree["weights"])
    scores = pr.crps(weighted, observed, fair=False)
    np.testing.assert_allclose(scores["y"], compute_expected_score(WEIGHTS))
    forecast, mean = pr.Ensemble(draws, dim=DIMS), np.mean(compute_expected_score(1.0))
    assert pr.rank_histogram(forecast, observed)["y"].sizes == {"rank": 7}
    assert pr.crps_decomposition(forecast, observed, fair=False).score == pytest.approx(mean)
    assert pr.decomposition(forecast, observed, threshold=Y - 1).uncertainty == 0
    assert "y" in str(pr.report(forecast, observed))
    assert not pr.crps(pr.Normal(observed, 0), observed)["y"].any()
    with pytest.raises(ValueError, match=r"tree\['posterior_predictive'\]"):
        pr.Ensemble(tree, dim=DIMS)


VECTORS, TARGETS = RNG.normal(size=(4, 6, 2)), RNG.normal(size=(4, 2))
MEMBER_WEIGHTS = RNG.integers(1, 4, (4, 6))


@pytest.mark.parametrize(
    ("members", "axis", "weights"),
    [
        (VECTORS, 1, MEMBER_WEIGHTS),
        (VECTORS, 1, MEMBER_WEIGHTS[..., None]),
        (VECTORS.swapaxes(0, 1), 0, MEMBER_WEIGHTS.T),
        (VECTORS.swapaxes(0, 1), 0, MEMBER_WEIGHTS.tolist()),
        (VECTORS.swapaxes(1, 2), -1, MEMBER_WEIGHTS),
        (VECTORS.reshape(4, 2, 3, 2), (1, 2), MEMBER_WEIGHTS.reshape(4, 2, 3)),
        (torch.tensor(VECTORS), 1, torch.tensor(MEMBER_WEIGHTS)),
    ],
)
def test_vector_member_weights_are_accepted_in_each_layout(members, axis, weights):
    scores = pr.energy_score(pr.Ensemble(members, axis=axis, weights=weights), TARGETS, fair=False)
    np.testing.assert_allclose(
        scores, [*map(compute_energy, VECTORS, TARGETS, MEMBER_WEIGHTS, strict=True)]
    )


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (pr.variogram_score, {}),
        (pr.energy_score, {"fair": False, "lower": 0.0}),
        (pr.kernel_score, {"fair": False, "multivariate": True}),
        (pr.dawid_sebastiani, {"ddof": 0, "multivariate": True}),
        (lambda *arguments: pr.tarp(*arguments, references=[0, 0]).credibility, {}),
        (pr.crps, {"fair": False}),
    ],
)
def test_integer_vector_weights_equal_repeated_members(function, options):
    expected = [
        function(pr.Ensemble(members.repeat(counts, 0), axis=0), target, **options)
        for members, target, counts in zip(VECTORS, TARGETS, MEMBER_WEIGHTS, strict=True)
    ]
    forecast = pr.Ensemble(VECTORS, axis=1, weights=MEMBER_WEIGHTS)
    np.testing.assert_allclose(function(forecast, TARGETS, **options), expected)


def test_masked_vector_weight_omits_member():
    weights = np.ma.masked_array(MEMBER_WEIGHTS, np.eye(4, 6))
    forecast = pr.Ensemble(VECTORS, axis=1, weights=weights)
    scores = pr.energy_score(forecast, TARGETS, fair=False, nan_policy="omit")
    np.testing.assert_allclose(
        scores, [*map(compute_energy, VECTORS, TARGETS, weights.filled(0), strict=True)]
    )


def test_only_ambiguous_vector_weights_are_rejected():
    cube, weights = RNG.normal(size=(3, 3, 3)), RNG.uniform(size=(3, 3))
    with pytest.raises(ValueError, match=r"weights\[\.\.\., None\]"):
        pr.Ensemble(cube, axis=0, weights=weights)
    forecast = pr.Ensemble(cube, axis=1, weights=weights)
    expected = [*map(compute_energy, cube, np.eye(3), weights, strict=True)]
    np.testing.assert_allclose(pr.energy_score(forecast, np.eye(3), fair=False), expected)
    with pytest.raises(ValueError, match="either of two axes"):
        pr.crps(forecast, np.eye(3), fair=False)
