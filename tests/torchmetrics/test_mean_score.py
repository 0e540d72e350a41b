import functools

import numpy as np
import pytest
import torch
from support.metric_batches import (
    as_forecast,
    make_batch,
    make_random_batch,
    save_state,
    save_state_as_lists,
)
from torch.testing import assert_close

import properly as pr
from properly.torchmetrics import MeanScore

NAN = torch.nan
TIED = pr.Ensemble(torch.zeros(50, 3), axis=1), torch.zeros(50)
"""All members equal the observation, so each randomised PIT is a uniform random number."""


def make_ensemble(values):
    return pr.Ensemble(values, axis=1)


def make_normal(values):
    return pr.Normal(values[:, 0], values[:, 1].exp())


def make_quantiles(values):
    return pr.Quantiles(values.sort(1).values, [0.1, 0.25, 0.5, 0.75, 0.9], axis=1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("score", "options", "make_forecast"),
    [
        (pr.crps, {}, make_ensemble),
        (pr.crps, {"fair": 0.5}, make_ensemble),
        (pr.crps, {}, make_normal),
        (pr.log_score, {}, make_normal),
        (pr.wis, {}, make_quantiles),
        (pr.interval_score, {"level": 0.8}, make_quantiles),
        (pr.coverage, {"level": 0.5}, make_ensemble),
        (pr.energy_score, {"beta": 0.5}, make_ensemble),
        (
            pr.variogram_score,
            {"pair_weights": torch.rand(3, 3, generator=torch.Generator())},
            make_ensemble,
        ),
    ],
)
def test_streaming_result_equals_mean_of_all_scores(score, options, make_forecast, weighted):
    generator = torch.Generator().manual_seed(0)
    values, observed = (
        torch.randn(40, 5, 3, generator=generator),
        torch.randn(40, 3, generator=generator),
    )
    scores = score(make_forecast(values), observed, **options)
    weights = (
        torch.rand(scores.shape, generator=generator) if weighted else torch.ones(scores.shape)
    )
    metric = MeanScore(score, **options)
    for rows in (slice(0, 3), slice(3, 3), slice(3, 39), slice(39, 40)):
        metric.update(
            make_forecast(values[rows]), observed[rows], weights[rows] if weighted else None
        )
    assert_close(metric.compute(), (scores * weights).sum() / weights.sum())
    assert metric.total == scores.numel()


def test_weighted_mean_omits_missing_score():
    metric = MeanScore(pr.crps, nan_policy="omit")
    assert metric(*as_forecast(make_batch(1, NAN, 4)), weights=[1, 5, 2]) == 3
    with pytest.warns(pr.LeftOutWarning, match="1 of 3"):
        assert metric.compute() == 3
    assert (metric.total, metric.left_out, metric.weight) == (2, 1, 3)


@pytest.mark.parametrize("score", [pr.crps, lambda _, observed: observed])
@pytest.mark.parametrize(
    ("scores", "weights"), [((1, NAN, 5), None), ((1, 2, 5), torch.tensor([1, NAN, 1]))]
)
def test_nan_policy_applies_to_weights_and_to_scores_without_that_parameter(score, scores, weights):
    batch = *as_forecast(make_batch(*scores)), weights
    assert MeanScore(score)(*batch).isnan()
    assert MeanScore(score, nan_policy="omit")(*batch) == 3
    metric = MeanScore(score, nan_policy="raise")
    with pytest.raises(ValueError, match=r"missing .* at index \[1\]"):
        metric(*batch)
    assert save_state_as_lists(metric) == save_state_as_lists(MeanScore(score, nan_policy="raise"))


def test_nan_policy_is_passed_to_score():
    forecast = pr.Ensemble(torch.tensor([2, NAN, 5, 11]))
    assert_close(MeanScore(pr.crps, nan_policy="omit")(forecast, 4), torch.tensor(1 / 3))


def test_zero_total_weight_gives_nan():
    assert MeanScore(pr.crps, nan_policy="omit")(*as_forecast(make_batch(NAN))).isnan()
    assert MeanScore(pr.crps)(*as_forecast(make_batch(1)), [0]).isnan()


def test_zero_weight_masks_any_score():
    batch = as_forecast(make_batch(2, NAN, torch.inf))
    assert MeanScore(pr.crps)(*batch, torch.tensor([True, False, False])) == 2


def test_missing_score_has_zero_gradient():
    members, observed = make_batch(1, NAN, 4)
    metric = MeanScore(pr.crps, nan_policy="omit")
    metric(make_ensemble(members.requires_grad_()), observed, [1, 5, 3]).backward()
    assert_close(members.grad.sum(1), torch.tensor([-0.25, 0, -0.75]))


def test_weights_must_broadcast_to_score_shape():
    forecast, observed = pr.Ensemble(torch.zeros(2, 3, 2), axis=2), torch.tensor([[1.0], [5.0]])
    assert MeanScore(pr.crps)(forecast, observed, np.array([[3], [1]])) == 2
    with pytest.raises(ValueError, match=r"weights has shape \(2, 1\), but the scores .* \(2,\)"):
        MeanScore(pr.crps)(*as_forecast(make_batch(1, 5)), torch.ones(2, 1))


@pytest.mark.parametrize("weight", [-1.0, torch.inf])
def test_invalid_weights_raise_on_host_and_give_nan_on_device(weight, monkeypatch):
    batch = *as_forecast(make_batch(1, 5)), torch.tensor([3, weight])
    with pytest.raises(ValueError, match=f"not negative, but one is {weight}"):
        MeanScore(pr.crps)(*batch)
    monkeypatch.setattr("properly.torchmetrics.mean_score.is_on_host", lambda _: False)
    assert MeanScore(pr.crps, nan_policy="omit")(*batch).isnan()


def test_mean_score_accepts_numpy_input():
    members, observed = make_random_batch(0)
    expected = pr.crps(make_ensemble(members), observed).mean()
    assert_close(MeanScore(pr.crps)(make_ensemble(members.numpy()), observed.numpy()), expected)
    assert_close(MeanScore(pr.crps)(pr.Ensemble([0, 2, 7]), 3), torch.tensor(1 / 3))


def test_metric_settings_are_separated_from_score_options():
    metric = MeanScore(functools.partial(pr.crps, fair=False), sync_on_compute=False)
    assert not metric.sync_on_compute
    assert repr(metric) == "MeanScore(properly.crps, fair=False)"
    assert_close(metric(pr.Ensemble([0, 2, 7]), 3), torch.tensor(10 / 9))


def test_higher_is_better_is_set_only_for_scoring_rules():
    assert MeanScore(pr.crps).higher_is_better is False
    assert MeanScore(pr.coverage, level=0.9).higher_is_better is None


@pytest.mark.parametrize(("score", "expected"), [(pr.crps, False), (pr.pit, None)])
def test_wrapper_inherits_score_direction_and_settings(score, expected):
    wrapper = functools.wraps(score)(lambda *args, **kwargs: score(*args, **kwargs))
    for function in wrapper, functools.partial(score), functools.partial(wrapper):
        assert MeanScore(function).higher_is_better is expected
        assert save_state_as_lists(MeanScore(function)) == save_state_as_lists(MeanScore(score))


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"are invalid for properly\.crps: .* 'fiar'"):
        MeanScore(pr.crps, fiar=True)
    with pytest.raises(ValueError, match=r"missing .* 'level'"):
        MeanScore(pr.interval_score)
    with pytest.raises(ValueError, match="nan_policy must be"):
        MeanScore(pr.crps, nan_policy="skip")
    with pytest.raises(ValueError, match=r"rng must be .* got -1"):
        MeanScore(pr.pit, rng=-1)
    with pytest.raises(TypeError, match=r"score must be a function.* got 'crps'"):
        MeanScore("crps")
    with pytest.raises(TypeError, match=r"one number per case, but properly\.wis_parts"):
        MeanScore(pr.wis_parts).update(make_quantiles(torch.ones(2, 5)), torch.ones(2))


def draw_batch_means(metric, batches=3):
    return [float(metric(*TIED)) for _ in range(batches)]


def test_draws_differ_by_batch_are_reproducible_and_preserve_global_rng_state():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    metric = MeanScore(pr.pit)
    first = draw_batch_means(metric)
    assert len(set(first)) == 3
    metric.reset()
    assert draw_batch_means(metric) == first == draw_batch_means(MeanScore(pr.pit))
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])  # noqa: NPY002


@pytest.mark.parametrize("rng", [int, np.random.default_rng, torch.Generator().manual_seed])
def test_rng_option_makes_draws_reproducible(rng):
    runs = [draw_batch_means(MeanScore(pr.pit, rng=rng(seed))) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_draws_resume_after_rejected_batch_and_checkpoint():
    metric, resumed = MeanScore(pr.pit), MeanScore(pr.pit)
    metric.update(*TIED)
    with pytest.raises(ValueError, match="weights has shape"):
        metric(*TIED, [1, 2])
    resumed.load_state_dict(save_state(metric))
    assert draw_batch_means(resumed, 2) == draw_batch_means(MeanScore(pr.pit))[1:]
