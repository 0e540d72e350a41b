"""Threshold, outcome and rescaled weighting of the ensemble CRPS and multivariate scores."""

import numpy as np
import pytest
import scoringrules as sr
import support.weighted_oracle as oracle
import torch
import xarray as xr
from support.engines import ENGINES, assert_within, compute_gradients, run_on_engine
from support.vector_oracle import broadcast_over_variables, draw_vectors

import properly as pr

# Maps each name to (score function, variable count or 0 if univariate, distance function of the
# oracle, keyword arguments, centre for rescaled weighting).
SCORES = {
    "crps": (pr.crps, 0, oracle.compute_euclidean_distance, {}, 0.0),
    "energy": (pr.energy_score, 3, oracle.compute_euclidean_distance, {}, 0.0),
    "variogram": (pr.variogram_score, 3, oracle.compute_variogram_distance, {}, 0.0),
    "kernel": (pr.kernel_score, 0, oracle.make_gaussian_distance(2), {"bandwidth": 2}, None),
    "kernels": (pr.kernel_score, 3, oracle.make_gaussian_distance(1), {"multivariate": True}, None),
}
METHODS = ["threshold", "outcome", "rescaled"]
LOWER, UPPER = -2.5, 4.0


def compute_weight(values):
    return 1 / (1 + 0.1 * values * values)


def make_outcome_function(method, use_function):
    """Return a transform of outcomes if `method` is "threshold", else a weight function of them.

    It is smooth if `use_function`; otherwise it clips to, or indicates, [`LOWER`, `UPPER`].
    """
    if method == "threshold":
        return (lambda v: v * abs(v)) if use_function else (lambda v: v.clip(LOWER, UPPER))
    if use_function:
        return lambda v: compute_weight(v.sum(-1))
    return lambda v: 1.0 * ((v >= LOWER) & (v <= UPPER)).all(-1)


def make_scorer(name, method, use_function=False, **options):
    score, variables, _, fixed, _ = SCORES[name]
    if use_function:
        function = (
            make_outcome_function(method, True)
            if variables or method == "threshold"
            else compute_weight
        )
        options["chain" if method == "threshold" else "weight"] = function
    else:
        options = {"lower": LOWER, "upper": UPPER} | options

    def run_score(x, y, w=None):
        if not variables:
            x, y = x[..., 0], y[..., 0]
        elif w is not None:
            w = broadcast_over_variables(w, x)
        forecast = pr.Ensemble(x, axis=-2 if variables else -1, weights=w)
        return score(forecast, y, weighting=method, **fixed, **options)

    return run_score


def make_inputs(name, dtype="f8"):
    x, y = draw_vectors(37, 7, SCORES[name][1] or 1, dtype)
    return x, y, np.random.default_rng(1).uniform(0.5, 2, x.shape[:2]).astype(dtype)


def compute_expected_score(name, method, use_function, fair, *arrays):
    _, _, distance, _, centre = SCORES[name]
    function = make_outcome_function(method, use_function)
    return oracle.compute_scores(
        distance, *arrays, fair=fair, method=method, function=function, centre=centre
    )


def assert_scores_close(result, expected_scores, bound=1e-12):
    assert_within(result, expected_scores, bound, np.nanmax(abs(expected_scores)))


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("use_function", [False, True])
class TestAgainstTheDefinition:
    @pytest.mark.parametrize("fair", [0.0, 1.0])
    def test_scores_match_oracle_without_missing_members(self, name, method, use_function, fair):
        x, y, _ = make_inputs(name)
        result = run_on_engine("numpy", make_scorer(name, method, use_function, fair=fair), x, y)
        assert_scores_close(result, compute_expected_score(name, method, use_function, fair, x, y))

    @pytest.mark.parametrize("engine", ["numpy", "numba", "torch"])
    def test_scores_match_oracle_with_weights_and_missing_values(
        self, name, method, use_function, engine
    ):
        x, y, w = make_inputs(name)
        x[::3, 4, -1], y[1, 0], w[:, 3] = np.nan, np.nan, 0
        run_score = make_scorer(name, method, use_function, fair=0.7, nan_policy="omit")
        assert_scores_close(
            run_on_engine(engine, run_score, x, y, w),
            compute_expected_score(name, method, use_function, 0.7, x, y, w),
        )

    def test_missing_value_propagates(self, name, method, use_function):
        x, y, w = make_inputs(name, "f4")
        expected_scores = compute_expected_score(name, method, use_function, 0.0, x, y, w)
        x[::3, 4, -1], y[1, 0], w[2, 2] = np.nan, np.nan, np.nan
        expected_scores[::3] = expected_scores[1:3] = np.nan
        result = make_scorer(name, method, use_function, fair=False)(x, y, w)
        assert result.dtype == "f4"
        assert_scores_close(result, expected_scores, 1e-5)

    def test_weighted_score_gradients_are_correct(self, name, method, use_function):
        x, y, w = make_inputs(name)
        x, w = x[:, 2:], w[:, 2:]
        x[0, 2, 0], y[1, 0] = np.nan, np.nan
        run_score = make_scorer(name, method, use_function, fair=0.5, nan_policy="omit")
        result, rng = compute_gradients("torch", run_score, x, y, w), np.random.default_rng(0)
        assert not result[0][0, 2].any()
        assert not result[0][1].any()
        steps = [1e-7 * rng.normal(size=array.shape) for array in (x, y, w)]
        forward, backward = (
            run_score(*(a + sign * step for a, step in zip((x, y, w), steps, strict=True)))
            for sign in (1, -1)
        )
        change = sum(
            (g * step).reshape(37, -1).sum(1) for g, step in zip(result, steps, strict=True)
        )
        np.testing.assert_allclose(change, np.nan_to_num(forward - backward) / 2, 1e-4, 1e-12)


@pytest.mark.parametrize("engine", ["numba", "jax"])
@pytest.mark.parametrize(
    ("name", "method", "use_function"),
    [
        ("crps", "threshold", False),
        ("crps", "outcome", False),
        ("energy", "rescaled", False),
        ("variogram", "outcome", True),
        ("kernels", "rescaled", True),
    ],
)
@pytest.mark.unoptimised
def test_other_engines_match_values_and_gradients(engine, name, method, use_function):
    x, y, _ = make_inputs(name)
    x[0, 4, 0], y[1, 0] = np.nan, np.nan
    run_score = make_scorer(name, method, use_function, fair=True, nan_policy="omit")
    assert_scores_close(
        run_on_engine(engine, run_score, x, y),
        compute_expected_score(name, method, use_function, 1.0, x, y),
    )
    for value, reference in zip(
        *(compute_gradients(e, run_score, x, y) for e in (engine, "torch")), strict=True
    ):
        np.testing.assert_allclose(
            value, reference, atol=1e-9 * abs(reference).max(), equal_nan=False
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["crps", "energy"])
@pytest.mark.slow
def test_weighted_scores_compile_with_fullgraph(name, method):
    x, y = map(torch.tensor, make_inputs(name)[:2])
    run_score = make_scorer(name, method)
    compiled = torch.compile(run_score, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, y), run_score(x, y), equal_nan=True)
    torch.compiler.reset()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("name", "scoringrules_name"),
    list(zip(SCORES, ["crps", "es", "vs", "gksuv", "gksmv"], strict=True)),
)
def test_scores_match_scoringrules(name, scoringrules_name, method):
    x, y, _ = make_inputs(name)
    function = getattr(
        sr, {"t": "tw", "o": "ow", "r": "vr"}[method[0]] + scoringrules_name + "_ensemble"
    )
    option = {"v_func" if method == "threshold" else "w_func": make_outcome_function(method, True)}
    if not SCORES[name][1]:
        unit = SCORES[name][3].get("bandwidth", 1)
        inner = option.get("v_func", compute_weight)
        scaled = lambda v: inner(v * unit) / (unit if method == "threshold" else 1)  # noqa: E731
        expected_scores = function(
            y[:, 0] / unit, x[..., 0] / unit, **dict.fromkeys(option, scaled)
        )
    else:
        expected_scores = function(y, x, **option)
    np.testing.assert_allclose(
        make_scorer(name, method, True, fair=False)(x, y), expected_scores, 1e-9
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_fair_variogram_score_matches_scoringrules(engine):
    x, y, _ = make_inputs("variogram")
    result = run_on_engine(
        engine, lambda x, y: pr.variogram_score(pr.Ensemble(x, axis=1), y, fair=True), x, y
    )
    assert_scores_close(result, sr.vs_ensemble(y, x, estimator="fair"))


@pytest.mark.parametrize("engine", ["numpy", "numba", "torch"])
def test_pair_weights_may_differ_by_case(engine):
    (x, y, _), w = make_inputs("variogram"), np.random.default_rng(0).uniform(size=(37, 3, 3))
    weight = make_outcome_function("rescaled", True)
    expected_scores = sr.vrvs_ensemble(y, x, weight, w)
    run_score = lambda x, y, w: make_scorer("variogram", "rescaled", True, pair_weights=w)(x, y)  # noqa: E731
    assert_scores_close(run_on_engine(engine, run_score, x, y, w), expected_scores)


def test_rescaling_centred_on_threshold_equals_threshold_weighting():
    x, y, _ = make_inputs("crps")
    forecast, y = pr.Ensemble(x[..., 0], axis=1), y[:, 0]
    for region in {"lower": 1}, {"weight": lambda v: v >= 1}:
        result = pr.crps(forecast, y, weighting="rescaled", centre=1, **region)
        np.testing.assert_allclose(result, pr.crps(forecast, y, lower=1), atol=1e-14)


def test_complementary_regions_sum_to_total_with_large_offset():
    x, y = draw_vectors(37, 51, 1, "f4", offset=101325)
    forecast, y, cut = pr.Ensemble(x[..., 0].T.copy(), axis=0), y[:, 0], x[:, 9, 0]
    parts = pr.crps(forecast, y, lower=cut) + pr.crps(forecast, y, upper=cut)
    assert parts.dtype == "f4"
    np.testing.assert_allclose(parts, pr.crps(forecast, y), 1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("score", [pr.crps, pr.kernel_score])
def test_bounds_may_have_more_cases_than_forecast(score, method):
    forecast, bounds = pr.Ensemble([0, 2, 7], weights=[1, 2, 1]), [-1, 1, 2.5, np.nan]
    result = score(forecast, 3, lower=bounds, weighting=method, fair=False)
    each = [score(forecast, 3, lower=value, weighting=method, fair=False) for value in bounds]
    np.testing.assert_allclose(result, each)
    assert np.isnan(result).tolist() == [False, False, False, True]
    assert isinstance(each[0], np.float64)


@pytest.mark.parametrize("method", METHODS)
def test_bounds_may_differ_by_variable(method):
    x, y, _ = make_inputs("energy")
    lower, upper = np.array([-np.inf, -1, -3]), np.full((37, 1), 5.0)
    result = make_scorer("energy", method, lower=lower, upper=upper)(x, y)
    function = {"threshold": lambda v: v.clip(lower, 5)}.get(
        method, lambda v: 1.0 * ((v >= lower) & (v <= 5)).all(-1)
    )
    assert_scores_close(
        result,
        oracle.compute_scores(
            oracle.compute_euclidean_distance, x, y, fair=1, method=method, function=function
        ),
    )


def test_bound_gradient_equals_brier_score():
    forecast = pr.Ensemble(torch.tensor([0.0, 2.0, 7.0]))
    upper = torch.tensor([1.0, 2.5, 5.0], requires_grad=True)
    pr.crps(forecast, 3, upper=upper, fair=False).sum().backward()
    torch.testing.assert_close(upper.grad, pr.brier_score(forecast, 3, threshold=upper.detach()))


def test_weighted_crps_handles_dtypes_masks_and_infinities():
    single = pr.Ensemble(np.float32([2**24, 2**24 + 2]))
    result = pr.crps(single, 2.0**24 + 1, lower=0, fair=False)
    assert (result, result.dtype) == (0.5, "f4")
    assert pr.crps(pr.Ensemble(np.uint8([10, 200])), 100, upper=150.5, fair=False) == 35.125
    masked = pr.Ensemble(np.ma.masked_equal([0, 9, 2], 9))
    for option in {"lower": 1}, {"chain": lambda v: np.where(v > 1, v, 1)}:
        assert np.isnan(pr.crps(masked, 3, **option))
        assert pr.crps(masked, 3, **option, nan_policy="omit") == 1
    assert pr.crps(pr.Ensemble([-np.inf, 2]), 3, lower=1) == 1
    half = torch.tensor([0, 2], dtype=torch.bfloat16)
    assert pr.crps(pr.Ensemble(half), 3, lower=1, weighting="outcome").dtype == torch.float32


def test_outcome_weighted_score_is_nan_without_members_in_region():
    result = pr.crps(pr.Ensemble([0, 2]), [1, 9], lower=5, weighting="outcome")
    np.testing.assert_equal(result, [0, np.nan])


def test_chain_may_change_variable_count():
    x, y, _ = make_inputs("energy")
    result = pr.energy_score(pr.Ensemble(x, axis=1), y, chain=lambda v: v.max(-1, keepdims=True))
    np.testing.assert_allclose(result, pr.crps(pr.Ensemble(x.max(-1), axis=1), y.max(-1)))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_labelled_bounds_are_matched_by_label(method, lazy):
    x, y, _ = make_inputs("energy")
    sites, lower = {"site": ["a", "b", "c"]}, np.array([-3.0, -2, -1])
    members = xr.DataArray(x, sites, ("time", "member", "site"), attrs={"units": "K"})
    forecast = pr.Ensemble(members.chunk(time=10) if lazy else members, dim="member")
    observed, array_forecast = xr.DataArray(y, sites, ("time", "site")), pr.Ensemble(x, axis=1)
    upper = np.linspace(2, 9, 37)
    labelled_bounds = {
        "lower": xr.DataArray(lower, sites)[::-1],
        "upper": xr.DataArray(upper, dims="time"),
    }
    array_options = {"lower": lower, "upper": np.tile(upper[:, None], 3), "weighting": method}
    joint = {"variable_dims": "site"}
    for score, named, unnamed in [
        (pr.crps, {}, {}),
        (pr.kernel_score, {}, {}),
        (pr.kernel_score, joint, {"multivariate": True}),
        (pr.energy_score, joint, {}),
        (pr.variogram_score, joint, {}),
    ]:
        result = score(forecast, observed, weighting=method, **labelled_bounds, **named)
        assert (result.name, result.chunks is not None) == (score.__name__, lazy)
        np.testing.assert_allclose(result, score(array_forecast, y, **array_options, **unnamed))
    assert "units" not in pr.crps(forecast, observed, chain=np.exp).attrs
    with pytest.raises(ValueError, match="units"):
        pr.crps(forecast, observed, lower=labelled_bounds["lower"].assign_attrs(units="degC"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 2, "upper": [3, 1]}, "at most upper, but one is 2 where upper is 1"),
        ({"lower": np.inf}, "leaves no outcome"),
        ({"lower": [[0], [1]]}, "lower has shape"),
        ({"lower": np.nan, "nan_policy": "raise"}, "lower has a missing"),
        ({"lower": 0, "chain": abs}, "not both"),
        ({"weight": abs}, "its integral as chain"),
        ({"weighting": "outcome"}, "needs lower="),
        ({"weighting": "vertical", "lower": 0}, "weighting must be"),
        ({"weighting": "outcome", "chain": abs}, "not chain"),
        ({"weighting": "outcome", "weight": abs}, "fair must be stated"),
        ({"weighting": "rescaled", "weight": [1, 2]}, "pr.Ensemble"),
        ({"weighting": "rescaled", "weight": lambda v: -v}, "not negative"),
        ({"centre": 1, "lower": 0}, "centre requires"),
        ({"chain": np.sum}, "a number for each value"),
        ({"chain": lambda v: np.exp(v, out=v)}, "read-only"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pr.crps(pr.Ensemble([[0.0, 2, 7], [1, 3, 5]], axis=1), [3.0, 4], **options)
