"""The private API of torchmetrics that `stateful.py` uses, and the names that pickles contain."""

import inspect
import io
import pickle
import re
from pathlib import Path

import pytest
import torchmetrics

import properly as pr
from properly import metrics
from properly.torchmetrics import ContinuousRankedProbabilityScore as Crps
from properly.torchmetrics import CRPSLoss, MeanScore

# Maps each private method of `torchmetrics.Metric` to its parameters after `self`.
METHODS = {
    "_apply": ["fn", "exclude_state"],
    "_load_from_state_dict": [
        *("state_dict", "prefix", "local_metadata", "strict"),
        *("missing_keys", "unexpected_keys", "error_msgs"),
    ],
    "_move_list_states_to_cpu": [],
    "_plot": ["val", "ax"],
    "_reduce_states": ["incoming_state"],
    "_sync_dist": ["dist_sync_fn", "process_group"],
    "_wrap_compute": ["compute"],
    "_wrap_update": ["update"],
}
ATTRIBUTES = {
    *("_computed", "_defaults", "_device", "_dtype", "_enable_grad", "_forward_cache"),
    *("_is_synced", "_persistent", "_to_sync", "_update_count"),
}


@pytest.mark.parametrize(("name", "parameters"), METHODS.items())
def test_private_method_signature_is_unchanged(name, parameters):
    signature = inspect.signature(getattr(torchmetrics.Metric, name))
    assert list(signature.parameters)[1:] == parameters


def test_private_attributes_exist():
    assert vars(torchmetrics.SumMetric()).keys() >= ATTRIBUTES


def test_only_one_module_uses_private_api():
    pattern = re.compile(rf"(?:self\.|super\(\)\.|def )(?:{'|'.join([*METHODS, *ATTRIBUTES])})\b")
    root = Path(pr.__file__).parent
    paths = [*(root / "torchmetrics").glob("*.py"), *(root / "metrics").glob("*.py")]
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["stateful.py"]


def test_pickles_refer_to_stable_names():
    """Renaming a pickled class or function would break saved checkpoints.

    `torch.save(model)` and Lightning's `save_hyperparameters` pickle whole `nn.Module` objects.
    """
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("properly."):
                names.add(f"{module.removeprefix('properly.')}.{name}")
            return super().find_class(module, name)

    modules = [Crps("none"), MeanScore(pr.crps), CRPSLoss(axis=1), metrics.Sharpness()]
    restored = RecordingUnpickler(io.BytesIO(pickle.dumps(modules))).load()
    assert "_kinds" in vars(restored[0])
    assert names == {
        "metrics.classes.Sharpness",
        "scores.crps.crps",
        "torchmetrics.crps.ContinuousRankedProbabilityScore",
        "torchmetrics.losses.CRPSLoss",
        "torchmetrics.mean_score.MeanScore",
        "torchmetrics.stateful._first",
        *(f"torchmetrics.states.{name}" for name in ("Count", "Kept", "Sum", "_add_all")),
    }
