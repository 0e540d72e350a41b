import pickle

import pytest
import torch
from support.metric_batches import save_state, save_state_as_lists
from torch.testing import assert_close
from torchmetrics import MetricCollection

from properly import metrics

GENERATOR = torch.Generator().manual_seed(0)
# Rounding to 0.1 puts many values on bin edges, and the trend makes the range grow between batches.
TREND = torch.linspace(0, 3, 60)[:, None]
DRAWS = (torch.randn(6, 60, 3, generator=GENERATOR) + TREND).round(decimals=1)
TARGETS = (1.5 * torch.randn(60, 3, generator=GENERATOR) + TREND).round(decimals=1)
BATCH_SLICES = [slice(0, 7), slice(7, 7), slice(7, 59), slice(59, 60)]


def get_draws(rows):
    return DRAWS[:, rows], TARGETS[rows]


def get_quantiles(rows):
    return {level: DRAWS.quantile(level, 0)[rows] for level in (0.9, 0.1, 0.5)}, TARGETS[rows]


def get_bounds(rows):
    return DRAWS[:, rows].amin(0), DRAWS[:, rows].amax(0)


def get_intervals(rows):
    return *get_bounds(rows), TARGETS[rows]


def compute_mean_width(lower, upper):
    return metrics.sharpness(torch.stack([lower, upper], -1))


def get_moments(rows):
    return DRAWS.mean(0)[rows], DRAWS.std(0)[rows], TARGETS[rows]


def compute_mean_distance(loc, scale, y_true):
    return ((loc - y_true) ** 2 + scale**2).sqrt().mean()


CLASSES = [
    (
        "ContinuousRankedProbabilityScore",
        metrics.continuous_ranked_probability_score,
        get_quantiles,
        {},
    ),
    ("EnergyScore", metrics.energy_score, get_draws, {"beta": 0.5}),
    ("VarioScore", metrics.vario_score, get_draws, {"rho": 1.5}),
    ("VariogramScore", metrics.variogram_score, get_draws, {"p": 1.0}),
    ("DawidSebastianiScore", metrics.dss_score, get_moments, {}),
    ("PinballMetric", metrics.pinball_metric, get_quantiles, {}),
    ("WassersteinGaussian", compute_mean_distance, get_moments, {}),
    ("IntervalScore", metrics.interval_score, get_intervals, {"alpha": 0.3}),
    (
        "PredictionIntervalCoverageProbability",
        metrics.prediction_interval_coverage,
        get_intervals,
        {},
    ),
    ("MeanPredictionIntervalWidth", compute_mean_width, get_bounds, {}),
    ("Sharpness", compute_mean_width, get_bounds, {}),
    ("ExpectedCalibrationError", metrics.expected_calibration_error, get_quantiles, {}),
    ("MarginalCalibrationError", metrics.marginal_calibration_error, get_draws, {"n_bins": 7}),
]
each_class = pytest.mark.parametrize(
    ("name", "function", "get_batch", "options"), CLASSES, ids=[row[0] for row in CLASSES]
)


def to_tensors(result):
    if isinstance(result, dict):
        return {key: torch.as_tensor(value) for key, value in result.items()}
    return torch.as_tensor(result)


def as_numpy(argument):
    if isinstance(argument, dict):
        return {level: values.numpy() for level, values in argument.items()}
    return argument.numpy()


@each_class
def test_streaming_result_matches_function_on_full_data(name, function, get_batch, options):
    metric, resumed = (getattr(metrics, name)(**options) for _ in range(2))
    assert_close(
        metric(*get_batch(BATCH_SLICES[0])),
        to_tensors(function(*get_batch(BATCH_SLICES[0]), **options)),
    )
    metric.update(*get_batch(BATCH_SLICES[1]))
    resumed.load_state_dict(save_state(metric.set_dtype(torch.float16)))
    resumed.update(*map(as_numpy, get_batch(BATCH_SLICES[2])))
    last = getattr(metrics, name)(**options)
    last.update(*get_batch(BATCH_SLICES[3]))
    resumed.merge_state(pickle.loads(pickle.dumps(last)))
    assert_close(resumed.compute(), to_tensors(function(*get_batch(slice(None)), **options)))


@pytest.mark.parametrize(("name", "get_batch"), [(row[0], row[2]) for row in CLASSES])
def test_empty_metric_is_nan_and_invalid_batch_leaves_state_unchanged(name, get_batch):
    metric = getattr(metrics, name)()
    with pytest.warns(UserWarning, match="called before"):
        result = metric.compute()
    assert all(v.isnan() for v in (result.values() if isinstance(result, dict) else [result]))
    metric.update(*get_batch(BATCH_SLICES[0]))
    before = save_state_as_lists(metric)
    *forecast, last = get_batch(BATCH_SLICES[0])
    invalid = last * torch.nan if name == "MarginalCalibrationError" else last[:2]
    for method in (metric.update, metric):
        with pytest.raises(ValueError, match=r"shape|finite"):
            method(*forecast, invalid)
    assert save_state_as_lists(metric) == before


def test_metric_classes_declare_expected_flags():
    def get_classes_with_flag(flag):
        return [name for name, *_ in CLASSES if getattr(getattr(metrics, name), flag) is not False]

    assert get_classes_with_flag("higher_is_better") == [
        "VarioScore",
        "PredictionIntervalCoverageProbability",
    ]
    assert get_classes_with_flag("is_differentiable") == ["MeanPredictionIntervalWidth"]
    assert get_classes_with_flag("full_state_update") == []


def test_batch_interval_width_is_differentiable():
    upper = torch.ones(4, requires_grad=True)
    metrics.MeanPredictionIntervalWidth()(torch.zeros(4), upper).backward()
    assert upper.grad.tolist() == [0.25] * 4


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("EnergyScore", "beta"),
        ("VarioScore", "rho"),
        ("VariogramScore", "p"),
        ("IntervalScore", "alpha"),
        ("MarginalCalibrationError", "n_bins"),
    ],
)
def test_invalid_options_and_states_with_other_options_are_rejected(name, option):
    metric_class = getattr(metrics, name)
    with pytest.raises(ValueError, match=f"{option} must .* got 0"):
        metric_class(**{option: 0})
    with pytest.raises(ValueError, match="same score and options"):
        metric_class().merge_state(metric_class(**{option: 5 if option == "n_bins" else 0.25}))


def test_interval_scores_that_agree_on_first_batch_are_not_merged():
    collection = MetricCollection(
        {"a": metrics.IntervalScore(0.5), "b": metrics.IntervalScore(0.25)}
    )
    collection.update([0.0], [2.0], [1.0])
    collection.update([0.0], [2.0], [3.0])
    assert collection.compute() == {"a": 4, "b": 6}


def test_distance_to_target_has_finite_gradient_at_zero_and_checks_scale():
    loc, scale = torch.tensor([[1.0, 3.0], [0.0, 4.0]], requires_grad=True)
    metric = metrics.WassersteinGaussian()
    distance = metric(loc=loc, scale=scale, y_true=[[1.0], [0.0]])
    assert distance == 2.5
    assert_close(
        torch.stack(torch.autograd.grad(distance, (loc, scale))), torch.tensor([[0, 0.3], [0, 0.4]])
    )
    with pytest.raises(ValueError, match=r"scale is -1.0 at index \[0\]"):
        metric.update([0.0], [-1.0], [0.0])


def test_each_level_uses_only_batches_that_contain_it():
    metric = metrics.ExpectedCalibrationError()
    metric.update({0.25: [1.0], 0.5: [1.0]}, [0.0])
    metric.update({0.5: [1.0]}, [2.0])
    assert metric.compute()["mean_absolute_calibration_error"] == (0.75 + 0) / 2


def test_stored_values_are_copied_and_checkpoint_preserves_bins():
    samples, targets = torch.tensor([[0.0, 1.0]]), torch.arange(11) / 10
    expected = to_tensors(metrics.marginal_calibration_error(samples, targets, 10))
    metric, restored = (metrics.MarginalCalibrationError(10) for _ in range(2))
    metric.update(samples, targets)
    targets.zero_()
    restored.load_state_dict(save_state(metric))
    assert_close(restored.compute(), expected)


MEAN = {"score": 0.0, "total": 0}
LAYOUTS = {
    "ContinuousRankedProbabilityScore": ('{"metric": "quantile_crps"}', MEAN),
    "EnergyScore": ('{"beta": 1.0, "metric": "energy_score"}', MEAN),
    "VarioScore": ('{"metric": "vario_score", "rho": 1.0}', MEAN),
    "VariogramScore": ('{"metric": "variogram_score", "p": 0.5}', MEAN),
    "DawidSebastianiScore": ('{"metric": "dawid_sebastiani"}', MEAN),
    "PinballMetric": ('{"metric": "pinball_loss"}', MEAN),
    "WassersteinGaussian": ('{"metric": "wasserstein_gaussian"}', MEAN),
    "IntervalScore": ('{"alpha": 0.1, "metric": "interval_score"}', MEAN),
    "PredictionIntervalCoverageProbability": ('{"metric": "interval_coverage"}', MEAN),
    "MeanPredictionIntervalWidth": ('{"metric": "interval_width"}', MEAN),
    "Sharpness": ('{"metric": "sharpness"}', MEAN),
    "ExpectedCalibrationError": (
        '{"metric": "expected_calibration_error"}',
        {"levels": [0.1, 0.5], "covered": [1, 2], "totals": [2, 2], "updates": 1},
        ({0.5: [3.0, 3.0], 0.1: [1.0, 1.0]}, [0.0, 2.0]),
    ),
    "MarginalCalibrationError": (
        '{"metric": "marginal_calibration_error", "n_bins": 20}',
        {"draws": [1, 3], "targets": [2], "wide_batches": 0, "updates": 1},
        ([[1.0], [3.0]], [2.0]),
    ),
}
"""Existing checkpoints depend on these layouts. Add entries, but never change one."""


@pytest.mark.parametrize("name", LAYOUTS)
def test_state_dict_has_expected_keys_and_values(name):
    settings, states, *batches = LAYOUTS[name]
    metric = getattr(metrics, name)()
    for batch in batches:
        metric.update(*batch)
    assert (
        save_state_as_lists(metric) == {"settings": list(settings.encode()), "updates": 0} | states
    )
