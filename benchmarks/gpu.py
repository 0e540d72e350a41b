"""Time the GPU kernels against plain PyTorch implementations and the GPU's copy bandwidth.

Prints a Markdown table, and starts no new row after six minutes.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Import from the source tree, because a GPU host may have no network to install the package.
sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import properly as pr
from benchmarks import gpu_peers
from benchmarks.gpu_peers import Score
from properly.engines.gpu import device as devices

_START_DEADLINE_SECONDS = 360
_SECONDS_PER_ROUND, _ROUND_COUNT = 0.03, 3
_BANDWIDTH_BOUND_FRACTION = 0.7  # A call is bandwidth-bound at this fraction of the copy bandwidth.
_HEADINGS = (
    "Score",
    "Members",
    "Engine",
    "Forward, ms",
    "Of bandwidth",
    "With backward, ms",
    "Against eager",
    "Against compiled",
    "Against reference",
    "Peak memory",
    "Missed",
)


class Row(NamedTuple):
    """One benchmark: a score, and the shape, member axis and dtype of its ensemble array."""

    score: str
    shape: tuple[int, ...]
    axis: int = 1
    dtype: torch.dtype = torch.float32

    @property
    def label(self) -> str:
        """The shape, member axis and dtype as text, such as "4 x 9, axis 0, float32"."""
        shape, dtype_name = " x ".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")
        return f"{shape}, axis {self.axis}, {dtype_name}"


# Each shape must be large enough that the GPU time exceeds a call's CPU overhead, about 0.05 ms.
ROWS = [
    Row("crps", (4, 1 << 24), 0),
    Row("crps", (1 << 21, 51)),
    Row("energy", (8, 4, 1 << 22)),
    Row("energy", (1 << 16, 50, 3)),
    Row("variogram", (1 << 14, 50, 24)),
    Row("crps", (1 << 22, 16)),
    Row("crps", (64, 1 << 20), 0),
    Row("crps", (8, 1 << 24), 0, torch.bfloat16),
    Row("crps", (1 << 15, 1000)),
    Row("energy", (1 << 10, 50, 1000)),
    Row("energy", (64, 1000, 8)),
    Row("variogram", (64, 8, 1000)),
]
REHEARSAL = [
    Row("crps", (4, 9), 0, torch.bfloat16),
    Row("energy", (2, 3, 2)),
    Row("energy", (2, 2, 40)),
    Row("variogram", (2, 3, 4)),
]


def _get_score_function(row: Row) -> Score:
    """Return a function of (members, observed) that computes `row.score` with properly.

    The CRPS and energy score use the biased estimator (`fair=False`), as torchmetrics does.
    """
    if row.score == "variogram":
        return lambda x, y: pr.variogram_score(pr.Ensemble(x, axis=row.axis), y)
    score = pr.crps if row.score == "crps" else pr.energy_score
    return lambda x, y: score(pr.Ensemble(x, axis=row.axis), y, fair=False)


def _measure_mean_time(call: Callable[[], Any], repeats: int) -> float:
    """Return the mean wall time of `repeats` consecutive calls, including host overhead."""
    device = torch.get_device_module(devices.DEVICE_TYPE)
    device.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    device.synchronize()
    return (time.perf_counter() - start) / repeats


def _measure_median_times(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Return the median time of each of `calls`, which must already have been warmed up."""
    repeats = {
        name: 1 + int(_SECONDS_PER_ROUND / _measure_mean_time(call, 1))
        for name, call in calls.items()
    }
    rounds = [
        {name: _measure_mean_time(calls[name], repeats[name]) for name in calls}
        for _ in range(_ROUND_COUNT)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _measure_copy_bandwidth(length: int) -> float:
    """Return the bytes read plus written per second when copying `length` bytes."""
    source, copy = torch.zeros(2, length, dtype=torch.uint8, device=devices.DEVICE_TYPE)
    copy.copy_(source)
    return 2 * length / _measure_median_times({"": lambda: copy.copy_(source)})[""]


def _make_training_step(score: Score, x: Tensor, y: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    leaf = x.detach().requires_grad_()

    def run_step() -> tuple[Tensor, Tensor]:
        loss = score(leaf, y).mean()
        return loss.detach(), torch.autograd.grad(loss, leaf)[0]

    return run_step


def _measure_extra_memory(call: Callable[[], Any]) -> int:
    if not torch.cuda.is_available():
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _filter_runnable_peers(steps: dict[str, Any], loss: Tensor) -> dict[str, Any]:
    """Return the `steps` that run without `RuntimeError`; warn if a result differs from `loss`."""
    working = {}
    for name, step in steps.items():
        try:
            peer_loss = step()[0]
        except RuntimeError as error:
            print(f"{name} failed: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        if not torch.isclose(peer_loss, loss, rtol=2e-3, atol=0):
            print(f"{name} scores {peer_loss.item()} where we score {loss.item()}", file=sys.stderr)
        working[name] = step
    return working


def measure_row(row: Row, bandwidth: float, backend: str) -> list[str]:
    """Benchmark `row`, and return a text cell for each of `_HEADINGS`.

    `bandwidth` is the GPU's copy bandwidth in bytes per second, and `backend` is passed to
    `torch.compile`. Speed-ups are for the forward and backward passes together.
    """
    torch.manual_seed(0)
    torch.compiler.reset()
    x = torch.randn(row.shape, dtype=row.dtype, device=devices.DEVICE_TYPE)
    y = torch.randn(x.select(row.axis, 0).shape, device=x.device)
    properly_score, (eager, formulas) = (
        _get_score_function(row),
        gpu_peers.get_peers(row.score, x, row.axis),
    )
    step, scores = _make_training_step(properly_score, x, y), properly_score(x, y)
    peers = {f"eager {name}": score for name, score in eager.items()}
    peers |= {f"compiled {name}": torch.compile(f, backend=backend) for name, f in formulas.items()}
    steps = {name: _make_training_step(score, x, y) for name, score in peers.items()}
    steps["reference"] = pr.use_engine("reference")(step)
    times = _measure_median_times(
        {
            "forward": lambda: properly_score(x, y),
            "properly": step,
            **_filter_runnable_peers(steps, step()[0]),
        }
    )

    def compare_with_peers(prefix: str) -> tuple[float, str]:
        peer_times = [(time, name) for name, time in times.items() if name.startswith(prefix)]
        time, name = min(peer_times, default=(float("nan"), "none ran"))
        ratio = time / times["properly"]
        return ratio, f"{ratio:.1f}x {name.removeprefix(prefix).strip()}".strip()

    input_bytes = x.nbytes + y.nbytes
    bandwidth_fraction = (input_bytes + scores.nbytes) / times["forward"] / bandwidth
    memory = (input_bytes + _measure_extra_memory(step)) / (input_bytes + x.nbytes + scores.nbytes)
    (
        (eager_ratio, eager_cell),
        (compiled_ratio, compiled_cell),
        (reference_ratio, reference_cell),
    ) = map(compare_with_peers, ("eager", "compiled", "reference"))
    # Whether the fastest compiled alternative is bandwidth-bound. Its forward and backward passes
    # read the input twice, and write a gradient of the size of `x`.
    is_limited = (2 * input_bytes + x.nbytes) / (
        compiled_ratio * times["properly"]
    ) >= _BANDWIDTH_BOUND_FRACTION * bandwidth
    is_crps = row.score == "crps"
    missed = {
        "bandwidth": is_crps
        and row.shape[row.axis] <= 64
        and bandwidth_fraction < _BANDWIDTH_BOUND_FRACTION,
        "eager": eager_ratio < {"crps": 5, "energy": 3}.get(row.score, 1),
        "compiled": compiled_ratio < (2 if is_crps and not is_limited else 1),
        "reference": reference_ratio < 1,
        "memory": memory > 1.1,
    }
    return [
        *(row.score, row.label, pr.engine_of(properly_score, x, y).engine),
        *(
            f"{1e3 * times['forward']:.3f}",
            f"{bandwidth_fraction:.0%}",
            f"{1e3 * times['properly']:.3f}",
        ),
        *(eager_cell, compiled_cell, reference_cell, f"{memory:.2f}x"),
        ", ".join(target for target, is_missed in missed.items() if is_missed),
    ]


def _print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    """Run the GPU benchmarks that match the command-line pattern, and print a Markdown table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help='a regular expression, such as "energy"'
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny rows with no GPU; times mean nothing"
    )
    options, start = parser.parse_args(), time.monotonic()
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        devices.DEVICE_TYPE = "cpu"
    elif not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --rehearse tries the script without one")
    rows = REHEARSAL if options.rehearse else ROWS
    rows = [row for row in rows if re.search(options.only, f"{row.score} {row.label}")]
    if not rows:
        parser.error(f"no row matches {options.only!r}")
    bandwidth = _measure_copy_bandwidth(1 << (10 if options.rehearse else 30))
    device = "Triton's interpreter" if options.rehearse else torch.cuda.get_device_name()
    print(f"{device}, PyTorch {torch.__version__}, copying {bandwidth / 1e9:.0f} GB/s\n")
    _print_row(_HEADINGS)
    _print_row(["---"] * len(_HEADINGS))
    for row in rows:
        if time.monotonic() - start > _START_DEADLINE_SECONDS:
            print(f"out of time before {row.score} {row.label}", file=sys.stderr)
            continue
        _print_row(measure_row(row, bandwidth, "aot_eager" if options.rehearse else "inductor"))


if __name__ == "__main__":
    main()
