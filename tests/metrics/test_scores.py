"""torchregress's scoring rules: values, argument conventions, return types and edge cases."""

import inspect
import itertools
import math

import numpy as np
import properscoring
import pytest
import scoringrules
import torch
from numpy.testing import assert_allclose
from scipy import stats

import properly as pr
from properly import metrics, viz

LEVELS = [0.5, 0.05, 0.9, 0.3]


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def make_arguments(convert=np.asarray, y_shape=(7,)):
    """Return {function name: arguments for 7 targets} for the metrics that take `reduction`."""
    y, mean, spread = (
        convert(draw_normal(7).reshape(y_shape)),
        draw_normal(7, seed=1),
        1 + draw_normal(7) ** 2,
    )
    mean, spread, draws = convert(mean), convert(spread), convert(draw_normal(5, 7))
    quantiles = {0.25: mean - spread, 0.75: mean + spread}
    return {
        "crps_gaussian": (mean, y, spread),
        "gaussian_nll": (mean, y, spread),
        "crps_from_samples": (draws, y),
        "continuous_ranked_probability_score": (quantiles, y),
        "energy_score": (draws, y),
        "variogram_score": (convert(draw_normal(5, 7, 3)), convert(draw_normal(7, 3))),
    }


def compute_reference_energy(draws, y, beta):
    size = len(draws)
    spread = (np.linalg.norm(draws[:, None] - draws, axis=-1) ** beta).sum((0, 1))
    return (np.linalg.norm(draws - y, axis=-1) ** beta).mean(0) - spread / (2 * size * (size - 1))


@pytest.mark.parametrize("size", [9, 50_000])
def test_gaussian_scores_match_other_libraries(size):
    mean, y, std = draw_normal(size), draw_normal(size, seed=1), np.exp(draw_normal(size, seed=2))
    crps = metrics.crps_gaussian(mean, y, std, "none")
    assert_allclose(crps, scoringrules.crps_normal(y, mean, std), rtol=1e-9)
    assert_allclose(crps, properscoring.crps_gaussian(y, mean, std), rtol=1e-9)
    nll = metrics.gaussian_nll(mean, y, std**2, "none")
    assert_allclose(nll, -stats.norm.logpdf(y, mean, std), rtol=1e-9, atol=1e-12)


def test_sample_crps_uses_fair_estimator_over_first_axis():
    draws, y = draw_normal(6, 4, 3), draw_normal(4, 3)
    expected = scoringrules.crps_ensemble(y, draws, m_axis=0, estimator="fair")
    assert_allclose(metrics.crps_from_samples(draws, y, "none"), expected, atol=1e-14)


def test_quantile_crps_uses_trapezoid_weights_and_preserves_crossings():
    y, values = draw_normal(8), draw_normal(4, 8)
    weights = {0.05: 0.15, 0.3: 0.225, 0.5: 0.3, 0.9: 0.25}
    quantiles = dict(zip(LEVELS, values, strict=True))
    expected = sum(
        2 * weights[level] * scoringrules.quantile_score(y, quantiles[level], level)
        for level in LEVELS
    )
    assert_allclose(metrics.continuous_ranked_probability_score(quantiles, y, "none"), expected)


@pytest.mark.parametrize("beta", [0.5, 1.0, 2.0])
def test_energy_score_and_vario_score_match_definitions(beta):
    draws, y = draw_normal(6, 4, 3), draw_normal(4, 3)
    scores = metrics.energy_score(draws, y, beta, reduction="none")
    assert_allclose(scores, compute_reference_energy(draws, y, beta), atol=1e-13)
    values = compute_reference_energy(draws[..., None], y[..., None], beta)
    assert metrics.vario_score(draws, y, beta) == pytest.approx(-values.mean())


def test_energy_and_variogram_scores_match_scoringrules():
    draws, y = draw_normal(6, 4, 3), draw_normal(4, 3)
    members = draws.transpose(1, 0, 2)
    energy = scoringrules.es_ensemble(y, members, estimator="fair")
    assert_allclose(metrics.energy_score(draws, y, reduction="none"), energy)
    for p in (0.5, 1.0):
        both_orders = scoringrules.vs_ensemble(y, members, p=p)
        assert_allclose(metrics.variogram_score(draws, y, p, "none"), both_orders / 2)


@pytest.mark.parametrize("name", make_arguments())
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_reductions_give_floats_or_tensor(name, convert):
    score, arguments = getattr(metrics, name), make_arguments(convert)[name]
    values = score(*arguments, reduction="none")
    assert (type(values), values.shape, values.dtype) == (torch.Tensor, (7,), torch.float64)
    for reduction, result in [
        ("mean", score(*arguments)),
        ("sum", score(*arguments, reduction="sum")),
    ]:
        assert type(result) is float
        assert result == pytest.approx(getattr(values, reduction)().item())
    with pytest.raises(ValueError, match=r"reduction must be one of .* got 'avg'"):
        score(*arguments, reduction="avg")


@pytest.mark.parametrize("name", make_arguments())
def test_unreduced_scores_are_differentiable(name):
    score = getattr(metrics, name)
    first, *rest = make_arguments(torch.tensor)[name]
    if isinstance(first, dict):
        leaf, wrap = first[0.25], lambda values: {**first, 0.25: values}
    else:
        leaf, wrap = first, lambda values: values
    leaf.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: score(wrap(x), *rest, reduction="none"), leaf)
    assert type(score(wrap(leaf), *rest)) is float


@pytest.mark.parametrize("name", make_arguments())
def test_column_of_targets_is_aligned(name):
    score = getattr(metrics, name)
    assert score(*make_arguments(y_shape=(7, 1))[name]) == pytest.approx(
        score(*make_arguments()[name])
    )


def test_columns_of_forecasts_are_aligned():
    mean, y, draws = draw_normal(7), draw_normal(7, seed=1), draw_normal(5, 7)
    expected = metrics.crps_gaussian(mean, y, 2.0, "none")
    assert_allclose(metrics.crps_gaussian(mean[:, None], y, np.full(7, 2.0), "none"), expected)
    crps = pytest.approx(metrics.crps_from_samples(draws, y))
    assert metrics.crps_from_samples(draws[..., None], y) == crps
    assert metrics.energy_score(draws[..., None], y) == crps
    assert -metrics.vario_score(draws[..., None], y) == crps


def test_parameters_broadcast_to_square_targets_without_transposition():
    mean, std, y = draw_normal(3, 1), np.array([1.0, 2.0, 3.0]), draw_normal(3, 3)
    expected = properscoring.crps_gaussian(y, mean, std)
    assert_allclose(metrics.crps_gaussian(mean, y, std, "none"), expected)


@pytest.mark.parametrize("name", make_arguments())
def test_integers_are_promoted(name):
    integers = make_arguments(lambda values: torch.tensor(np.rint(values * 5).astype(np.int32)))[
        name
    ]
    floats = make_arguments(lambda values: np.rint(values * 5))[name]
    assert getattr(metrics, name)(*integers) == pytest.approx(getattr(metrics, name)(*floats))


def test_lists_are_float32_unless_another_operand_is_float64():
    assert metrics.crps_gaussian([0], [1], 1, "none").dtype == torch.float32
    assert metrics.crps_gaussian(torch.zeros(1), [1.0], 1.0, "none").dtype == torch.float32
    assert metrics.crps_gaussian(np.zeros(1), [0.1], 0.0, "none").item() == 0.1


def test_masked_values_are_treated_as_nan():
    y = np.ma.array([1.0, 2.0], mask=[False, True])
    assert_allclose(metrics.crps_gaussian(0.0, y, 0.0, "none"), [1, np.nan])


def test_scores_match_known_values():
    assert metrics.crps_gaussian(1.0, [3.0, 1.0], 0.0, "none").tolist() == [2, 0]
    tiny = metrics.crps_gaussian(np.zeros(1), 0.0, 1e-12)
    assert tiny == pytest.approx(0.2336949772551e-12, rel=1e-9, abs=0)
    assert metrics.gaussian_nll(np.zeros(1), 50.0, 1.0) == pytest.approx(1250.9189385, rel=1e-10)
    assert metrics.crps_from_samples([0, 2, 7], 3) == pytest.approx(1 / 3)
    assert metrics.crps_from_samples([[4]], [1]) == 3
    assert metrics.crps_from_samples([0, 2, 7], [3, 3, 3], "none").tolist() == [3, 1, 4]
    assert metrics.crps_from_samples(np.uint8([[10], [200]]), np.uint8([100])) == 0
    far = np.float32(2**24) + np.float32([[0], [2], [4], [6]])
    assert metrics.crps_from_samples(far, far[1]) == pytest.approx(1 / 3)
    assert metrics.energy_score([[[3, 4]]], [[0, 0]]) == 5
    assert metrics.vario_score([[4]], [1], 2) == pytest.approx(-9)
    assert metrics.variogram_score([[[0, 4]], [[1, 10]]], [[0, 1]]) == pytest.approx(2.25)


@pytest.mark.parametrize("size", [1, 40_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_variance_is_floored(dtype, size):
    zeros = np.zeros(size, dtype)
    by_default = 0.5 * math.log(2 * math.pi * float(np.finfo(dtype).smallest_normal))
    assert metrics.gaussian_nll(zeros, zeros, zeros) == pytest.approx(by_default, rel=1e-5)
    floored = metrics.gaussian_nll(zeros, zeros + 1, zeros + 0.1, min_variance=4)
    assert floored == pytest.approx(-stats.norm.logpdf(1, 0, 2), rel=1e-5)
    assert math.isnan(metrics.gaussian_nll(zeros, zeros, zeros + np.nan))
    with pytest.raises(ValueError, match=r"var is -1.0 at index \[0\]"):
        metrics.gaussian_nll(zeros, zeros, zeros - 1, min_variance=4)


def test_draw_equal_to_target_has_finite_gradient():
    draws = torch.tensor([[[0.0, 0.0]], [[3.0, 4.0]]], requires_grad=True)
    metrics.energy_score(draws, torch.zeros(1, 2), reduction="none").sum().backward()
    assert_allclose(draws.grad[:, 0], [[0.3, 0.4], [0, 0]], atol=1e-6)


def test_max_pairs_affects_neither_result_nor_rng_state():
    draws, y, state = draw_normal(30, 4, 2), draw_normal(4, 2), torch.get_rng_state()
    assert metrics.energy_score(draws, y, max_pairs=3) == metrics.energy_score(draws, y)
    assert torch.equal(torch.get_rng_state(), state)


QUANTILE_CRPS = metrics.continuous_ranked_probability_score


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        (metrics.crps_gaussian, ([0, 0], [0, 0], [1, -2]), r"std is -2.0 at index \[1\]"),
        (metrics.crps_gaussian, (np.ones((3, 1)), np.ones(4), 1), r"mean has shape \(3, 1\)"),
        (metrics.gaussian_nll, (0, 0, 1, "mean", -1), "min_variance must be 0 or more"),
        (metrics.crps_from_samples, (np.ones((4, 9)), np.ones(4)), r"pass shape \(S, 4\)"),
        (metrics.crps_from_samples, (np.ones((0, 4)), np.ones(4)), "S >= 1"),
        (metrics.vario_score, (np.ones(4), np.ones(4)), r"pass shape \(S, 4\)"),
        (metrics.energy_score, (np.ones((5, 4, 2)), np.ones((2, 4))), r"pass shape \(S, 2, 4\)"),
        (QUANTILE_CRPS, ({0.5: [1]}, [1]), "pass at least 2"),
        (QUANTILE_CRPS, ({0.5: [1], 95: [2]}, [1]), "has the level 95.0"),
        (QUANTILE_CRPS, ({0.5: [1], "0.5": [2]}, [1]), "repeats a level"),
        (QUANTILE_CRPS, ({0.1: [1], 0.9: [np.inf]}, [1]), r"quantiles\[0.9\] is inf at index"),
        (QUANTILE_CRPS, ({0.1: [1], 0.9: [2]}, [np.nan]), "y_true is nan at index"),
        (QUANTILE_CRPS, ({0.1: 1, 0.9: 2}, 1), "y_true is a single number"),
        (QUANTILE_CRPS, ({0.1: [1], 0.9: [2]}, [1, 2]), "the same number of rows"),
        (QUANTILE_CRPS, ({0.1: [[1, 2]], 0.9: [[1, 2, 3]]}, [[1, 2]]), "one value of each"),
    ],
)
def test_invalid_input_raises_value_error(score, arguments, message):
    with pytest.raises(ValueError, match=message):
        score(*arguments)


def test_invalid_exponents_raise():
    scores = [(metrics.energy_score, "beta"), (metrics.vario_score, "rho")]
    for (score, name), value in itertools.product(scores, [0, 2.5, math.nan]):
        with pytest.raises(ValueError, match=f"{name} must be above 0 and at most 2"):
            score(np.ones((2, 3)), np.ones(3), value)


SIGNATURES = """
crps_gaussian(mean, y_true, std, reduction='mean')
gaussian_nll(mean, y_true, var, reduction='mean', min_variance=None)
crps_from_samples(y_samples, y_true, reduction='mean')
continuous_ranked_probability_score(y_pred_quantiles, y_true, reduction='mean')
energy_score(y_samples, y_true, beta=1.0, max_pairs=None, reduction='mean')
vario_score(y_samples, y_true, rho=1.0)
variogram_score(y_samples, y_true, p=0.5, reduction='mean')
probability_integral_transform(cdf_fn, y_true, n_bins=10, return_histogram=False, as_numpy=False)
highest_posterior_density_level(support, density, y_true)
highest_posterior_density_coverage(support, density, y_true, alpha=0.1)
sample_hpd_coverage(log_prob_target, log_prob_samples, credibility=(0.5, 0.68, 0.9, 0.95))
model_hpd_level(model, context, target, n_samples=256)
dss_score(y_pred_mean, y_pred_std, y_true)
pinball_loss(level, quantile_value, y_true)
pinball_metric(quantiles_dict, y_true)
conditional_density_estimation_loss(support, density, y_true, reduction='mean')
kolmogorov_smirnov_uniform_statistic(pit_values)
wasserstein_gaussian_p2(loc1, scale1, loc2, scale2)
tarp_coverage(posterior_samples, true_values, reference_values, *, alphas=None)
distribution_metrics_report(dist=None, y_true=None, y_pred_quantiles=None, samples=None, \
support=None, density=None, n_samples=100, generator=None)
crps_from_binned_cdf(bin_edges, cdf, target, *, reduction='mean')
pit_cvm(pit, *, normalized=False)
paired_bootstrap_ci(a, b, *, n_boot=2000, alpha=0.32, seed=None)
prediction_interval_coverage(lower_bound, upper_bound, y_true, alpha=0.1, return_diagnostics=False)
interval_score(lower_bound, upper_bound, y_true, alpha=0.1, reduction='mean')
interval_metrics_report(predictions, y_true, alpha=0.1)
expected_calibration_error(y_pred_quantiles, y_true, return_diagnostics=False, as_numpy=False)
marginal_calibration_error(y_pred_samples, y_true, n_bins=20, return_diagnostics=False, \
as_numpy=False)
calibration_score(y_true, pred_mean, pred_std, n_levels=19, as_numpy=False)
bias(y_pred, y_true, as_numpy=False)
calibration_metrics_report(dist_or_samples, y_true, y_pred_quantiles=None, n_bins=20, n_samples=100)
plot_pit_histogram(y_pred, y_pred_std, y_true, n_bins=20, figsize=(8, 5), title='PIT Histogram', \
color='steelblue', return_figure=False, ax=None)
"""


def test_signatures_match_torchregress():
    for line in SIGNATURES.strip().splitlines():
        name = line.partition("(")[0]
        signature = inspect.signature(getattr(viz if name.startswith("plot") else metrics, name))
        unannotated = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
        ]
        assert f"{name}{inspect.Signature(unannotated)}" == line


def test_large_quantile_columns_are_scored_without_stacking(launched_plans):
    rng, levels = np.random.default_rng(0), [0.1, 0.4, 0.95]
    leaf, y = (
        torch.tensor(rng.integers(0, 5, (3, 70_000)) * 1.0, requires_grad=True),
        rng.integers(0, 5, 70_000),
    )
    result = metrics.continuous_ranked_probability_score(
        dict(zip(levels, leaf, strict=True)), y, "none"
    )
    assert {name for name, _ in launched_plans[0].layouts} >= {"value_0", "value_2"}
    expected = pr.crps(pr.Quantiles(leaf, levels, axis=0), y)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(scores.sum(), leaf) for scores in (result, expected))
    )
    leaf.data[1, 5] = np.nan
    with pytest.raises(ValueError, match=r"y_pred_quantiles\[0.4\] is nan at index \[5\]"):
        metrics.continuous_ranked_probability_score(dict(zip(levels, leaf, strict=True)), y)
