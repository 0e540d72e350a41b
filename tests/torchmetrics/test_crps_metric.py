import doctest
import io
import subprocess
import sys

import matplotlib
import pytest
import torch
import torchmetrics.functional.regression
import torchmetrics.regression
import torchmetrics.utilities.plot
from support.metric_batches import make_batch, make_random_batch, save_state_as_lists
from torch.testing import assert_close

from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import continuous_ranked_probability_score as crps

ReferenceCrps = torchmetrics.regression.ContinuousRankedProbabilityScore
reference_crps = torchmetrics.functional.regression.continuous_ranked_probability_score


@pytest.fixture
def pyplot():
    matplotlib.use("Agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("cases", "members"), [(1, 2), (32, 20), (1000, 50)])
def test_function_and_gradients_match_torchmetrics(cases, members, dtype):
    batch = [part.requires_grad_() for part in make_random_batch(0, cases, members, dtype)]
    actual, reference = crps(*batch), reference_crps(*batch)
    assert_close(actual, reference)
    assert_close(torch.autograd.grad(actual, batch), torch.autograd.grad(reference, batch))


def test_integer_input_result_dtype_matches_torchmetrics():
    batch = torch.tensor([[0, 1, 3]]), torch.tensor([2])
    assert_close(crps(*batch), torch.tensor(2 / 3))
    assert_close(crps(*batch), reference_crps(*batch))


def test_half_precision_does_not_overflow():
    preds, target = torch.tensor([[0, 60000]]).half().repeat(10, 1), torch.zeros(10).half()
    assert_close(crps(preds, target), torch.tensor(15000.0))
    assert_close(Crps().half()(preds, target), torch.tensor(15000.0))


def test_metric_matches_torchmetrics_through_updates_calls_and_resets():
    actual, reference = Crps(), ReferenceCrps()
    for seed, cases in enumerate([7, 1, 30, 4, 9, 2]):
        batch = make_random_batch(seed, cases)
        if seed % 2:
            assert_close(actual(*batch), reference(*batch))
        else:
            actual.update(*batch), reference.update(*batch)
        assert_close(actual.compute(), reference.compute())
        assert actual.update_count == reference.update_count
        if seed == 2:
            actual.reset(), reference.reset()
    for flag in ("is_differentiable", "higher_is_better", "full_state_update", "plot_lower_bound"):
        assert getattr(actual, flag) == getattr(reference, flag)


def test_forward_is_differentiable_and_state_is_detached():
    preds, target = make_random_batch(0)
    preds.requires_grad_()
    for reduction in ("sum", "none"):
        metric = Crps(reduction)
        gradient = torch.autograd.grad(metric(preds, target).sum(), preds)
        assert_close(gradient, torch.autograd.grad(16 * reference_crps(preds, target), preds))
        metric.update(preds, target)
        assert not metric.clone().compute().requires_grad


@pytest.mark.parametrize(
    ("reduction", "batch", "overall"),
    [("mean", 6.0, 3.0), ("sum", 6.0, 9.0), ("none", [6.0], [1.0, 2.0, 6.0])],
)
def test_each_reduction_gives_expected_batch_and_total_values(reduction, batch, overall):
    metric = Crps(reduction=reduction)
    metric.update(*make_batch(1, 2))
    metric.update(*make_batch())
    assert_close(metric(*make_batch(6)), torch.tensor(batch))
    assert_close(metric.compute(), torch.tensor(overall))


def test_column_of_targets_is_aligned():
    preds, target = make_random_batch(0)
    assert_close(crps(preds, target[:, None]), reference_crps(preds, target))


def test_compute_before_update_warns_and_returns_nan():
    with pytest.warns(UserWarning, match="called before the ``update`` method"):
        assert Crps().compute().isnan()


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
@pytest.mark.parametrize(
    ("preds", "target"), [((4, 3), (5,)), ((4, 3), (1,)), ((4, 3), (4, 3)), ((4,), (4,))]
)
def test_shape_mismatch_raises_torchmetrics_error(preds, target, error):
    with pytest.raises(error, match="Predictions and targets are expected to have the same shape"):
        crps(torch.zeros(preds), torch.zeros(target))


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"at least 2 ensemble members, but .* \(4, 1\)"):
        crps(torch.zeros(4, 1), torch.zeros(4))
    with pytest.raises(TypeError, match="must be tensors, but are list and Tensor"):
        crps([[0.0, 1.0]], torch.zeros(1))
    with pytest.raises(ValueError, match=r"reduction must be .* got 'average'"):
        Crps(reduction="average")
    with pytest.raises(ValueError, match="Unexpected keyword arguments: `fair`"):
        Crps(fair=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("sync_on_step", [False, True])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_invalid_batch_leaves_state_unchanged(method, sync_on_step, reduction):
    metric = Crps(reduction, dist_sync_on_step=sync_on_step)
    metric(*make_batch(1, 2))
    before = save_state_as_lists(metric)
    with pytest.raises(ValueError, match="same shape"):
        getattr(metric, method)(torch.zeros(4, 3), torch.zeros(5))
    assert save_state_as_lists(metric) == before
    assert metric.update_count == 1
    preds, target = make_batch(6)
    metric.update(preds.requires_grad_(), target)
    assert metric.compute().mean() == 3
    assert not metric.compute().requires_grad


def test_subclass_can_override_update_and_compute_and_add_states():
    class Scaled(Crps):
        def __init__(self):
            super().__init__()
            self.add_state("scale", torch.tensor(0.0), "sum")

        def update(self, preds, target):
            super().update(2 * preds, 2 * target)
            self.scale += target.sum()

        def compute(self):
            return super().compute() + self.scale

    metric = Scaled()
    assert [metric(*make_batch(1, 2)), metric(*make_batch(6)), metric.compute()] == [6, 18, 15]


def test_plot_draws_metric_values(pyplot):
    metric = Crps()
    values = [metric(*make_batch(score)) for score in (1, 2, 6)]
    figure, axes = metric.plot()
    assert axes.figure is figure
    assert axes.lines[0].get_ydata().tolist() == [3]
    figure, axes = pyplot.subplots()
    assert metric.plot(values, ax=axes) == (figure, axes)
    assert axes.lines[0].get_ydata().tolist() == [1, 2, 6]


@pytest.mark.usefixtures("pyplot")
def test_unreduced_scores_plot_as_one_line_with_few_ticks():
    metric = Crps("none")
    values = [metric(*make_batch(*range(60))), metric(*make_batch(*range(60, 100)))]
    for val in (None, values):
        figure, axes = metric.plot(val)
        figure.savefig(io.BytesIO())
        assert [line.get_ydata().tolist() for line in axes.lines] == [list(range(100))]
        assert axes.get_xlabel() == "Case"
        assert len(axes.get_xticks()) < 15


def test_plot_raises_without_matplotlib(monkeypatch):
    monkeypatch.setattr(torchmetrics.utilities.plot, "_MATPLOTLIB_AVAILABLE", False)
    with pytest.raises(ModuleNotFoundError, match="matplotlib"):
        Crps().plot(torch.tensor(1.0))


@pytest.mark.usefixtures("pyplot")
def test_torchmetrics_examples_run_with_replaced_import(shared_data):
    page = (shared_data.parent / "pages" / "torchmetrics-crps.txt").read_text()
    for module in ("torchmetrics.regression", "torchmetrics.functional.regression"):
        page = page.replace(f"from {module} import", "from properly.torchmetrics import")
    examples = [block for block in page.split("\n\n") if block.startswith(">>>")]
    assert len(examples) == 4
    for example in examples:
        assert "from properly.torchmetrics import" in example
        test = doctest.DocTestParser().get_doctest(example, {}, "example", None, 0)
        with torch.random.fork_rng():
            torch.manual_seed(42)  # The seed that gives the outputs in torchmetrics' examples.
            assert not doctest.DocTestRunner().run(test).failed


def test_missing_dependency_error_names_package_extra():
    code = "import sys; sys.modules['torch'] = None; import properly.torchmetrics"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith('run pip install ".[torch]" in a clone of properly')
