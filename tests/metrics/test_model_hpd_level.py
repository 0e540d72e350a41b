"""How `model_hpd_level` calls a conditional model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from properly import metrics

ROW_COUNT, SAMPLE_COUNT = 300, 40
_RNG = np.random.default_rng(4)
CONTEXT = _RNG.normal(0, 5, (ROW_COUNT, 1))
TARGET = CONTEXT[:, 0] + _RNG.normal(size=ROW_COUNT)


class ColumnModel:
    """A normal model with mean `context` and unit variance, for targets of shape (rows, 1).

    `sample` is deterministic: it returns `context` plus half-normal quantiles.
    """

    def sample(self, context, n_samples=1):
        offsets = stats.halfnorm.ppf((np.arange(n_samples) + 0.5) / n_samples)
        draws = context[:, None] + torch.tensor(offsets)[:, None]
        return draws.squeeze(1) if n_samples == 1 else draws

    def log_prob(self, context, target):
        assert not torch.is_grad_enabled()
        return torch.distributions.Normal(context, 1.0).log_prob(target).sum(-1)


class KeywordOnlyModel(ColumnModel):
    def sample(self, context, *, n_samples):
        return super().sample(context, n_samples)


class ThirdParameterModel(ColumnModel):
    def sample(self, context, temperature=1.0, n_samples=1):
        assert temperature == 1
        return super().sample(context, n_samples)


class VariadicKeywordModel(ColumnModel):
    def sample(self, context, **options):
        return super().sample(context, **options)


class OtherNameModel(ColumnModel):
    def sample(self, x, count=1, **_options):
        return super().sample(x, count)


class PositionalOnlyModel(ColumnModel):
    def sample(self, context, n_samples, /):
        return super().sample(context, n_samples)


class ElementwiseModel(ColumnModel):
    def log_prob(self, context, target):
        return torch.distributions.Normal(context, 1.0).log_prob(target)


class NumPyScalarModel:
    def sample(self, context, n_samples):
        return ColumnModel().sample(context, n_samples)[..., 0].numpy()

    def log_prob(self, context, target):
        assert type(target) is np.ndarray
        return stats.norm.logpdf(target, context.numpy()[:, 0])


def assert_expected_hpd_levels(levels):
    assert (levels.shape, levels.dtype) == ((ROW_COUNT,), torch.float64)
    expected = stats.halfnorm.cdf(abs(TARGET - CONTEXT[:, 0]))
    assert_allclose(levels, expected, rtol=0, atol=0.5 / SAMPLE_COUNT + 1e-9)


@pytest.mark.parametrize("shape", [(ROW_COUNT,), (ROW_COUNT, 1)])
@pytest.mark.parametrize("convert", [torch.tensor, np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize("model_class", [ColumnModel, ElementwiseModel, NumPyScalarModel])
def test_target_is_aligned_with_draws(model_class, convert, shape):
    target = convert(TARGET.reshape(shape))
    assert_expected_hpd_levels(
        metrics.model_hpd_level(model_class(), torch.tensor(CONTEXT), target, SAMPLE_COUNT)
    )


@pytest.mark.parametrize(
    "model_class",
    [
        KeywordOnlyModel,
        ThirdParameterModel,
        VariadicKeywordModel,
        OtherNameModel,
        PositionalOnlyModel,
    ],
)
def test_sample_count_argument_matches_model_signature(model_class):
    assert_expected_hpd_levels(
        metrics.model_hpd_level(model_class(), torch.tensor(CONTEXT), TARGET, SAMPLE_COUNT)
    )


def test_single_draw_without_sample_axis_is_accepted():
    levels = metrics.model_hpd_level(ColumnModel(), torch.tensor(CONTEXT), TARGET, n_samples=1)
    expected = abs(TARGET - CONTEXT[:, 0]) > stats.halfnorm.ppf(0.25)
    assert levels.tolist() == expected.tolist()


def test_keyword_aliases_are_accepted_and_duplicates_raise():
    model, context = ColumnModel(), torch.tensor(CONTEXT)
    assert_expected_hpd_levels(
        metrics.model_hpd_level(model, context=context, target=TARGET, n_samples=SAMPLE_COUNT)
    )
    assert_expected_hpd_levels(
        metrics.model_hpd_level(model=model, x=context, y=TARGET, n_samples=SAMPLE_COUNT)
    )
    with pytest.raises(TypeError, match="y is an alias of target"):
        metrics.model_hpd_level(model, context, target=TARGET, y=TARGET)


@pytest.mark.parametrize(
    ("model_class", "context_shape", "target_shape", "message"),
    [
        (ColumnModel, (5, 2), (5,), r"target has shape \(5,\); pass shape \(5, 2\)"),
        (ColumnModel, (2, 2), (2,), r"target has shape \(2,\); pass shape \(2, 2\)"),
        (ColumnModel, (5, 1), (5, 3), r"target has shape \(5, 3\); pass shape \(5, 1\)"),
        (ColumnModel, (5, 1), (4, 1), r"model.sample\(.*\) has shape \(5, 3, 1\)"),
        (ElementwiseModel, (5, 2), (5, 2), r"model.log_prob\(.*\) has shape \(5, 2\)"),
    ],
)
def test_mismatched_shapes_raise(model_class, context_shape, target_shape, message):
    context, target = torch.zeros(context_shape), torch.zeros(target_shape)
    with pytest.raises(ValueError, match=message):
        metrics.model_hpd_level(model_class(), context, target, 3)
