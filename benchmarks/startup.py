"""Time `import properly`, and first calls that trigger Numba compilation, in new processes."""

import os
import subprocess
import sys
import tempfile

_PEERS = ("properscoring", "scoringrules", "torch_crps", "torchmetrics", "scores")
_TIMED = "import time\n{}\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
_DATA = "import numpy as np, properly as pr; x = np.ones((10_000, 51), 'f4'); y = x[:, 0]"
_TENSORS = f"{_DATA}; import torch; x = torch.tensor(x, requires_grad=True)"
_FIRST_CALLS = {
    "CRPS of 51 members": (_DATA, "pr.crps(pr.Ensemble(x, axis=1), y)"),
    "the same with gradients": (_TENSORS, "pr.crps(pr.Ensemble(x, axis=1), y).sum().backward()"),
    "and with learned weights": (
        _TENSORS,
        "pr.crps(pr.Ensemble(x, axis=1, weights=x), y, fair=False).sum().backward()",
    ),
    "CRPS of a normal": (_DATA, "pr.crps(pr.Normal(x, x), x)"),
    "energy score with gradients": (
        _TENSORS,
        "pr.energy_score(pr.Ensemble(x.view(-1, 17, 3), axis=1), x[:, :3]).sum().backward()",
    ),
}


def _time_in_subprocess(setup: str, statement: str, **environment: str) -> float:
    command = [sys.executable, "-c", _TIMED.format(setup, statement)]
    return float(subprocess.check_output(command, env=os.environ | environment))


def measure_import_times() -> dict[str, float]:
    """Return the shortest of five import times, for properly and each library in `_PEERS`."""
    modules = ("properly", *_PEERS)
    return {
        name: min(_time_in_subprocess("", f"import {name}") for _ in range(5)) for name in modules
    }


def measure_first_call_times() -> dict[str, tuple[float, float]]:
    """Time each of `_FIRST_CALLS` in two new processes: with an empty, then a warm, disk cache."""
    times = {}
    for name, code in _FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (_time_in_subprocess(*code, NUMBA_CACHE_DIR=cache) for _ in range(2))
        times[name] = cold, cached
    return times
