"""Runs the Triton kernels in the interpreter, and compiles them, in separate subprocesses."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux"),
    pytest.mark.slow,
]


def run_python(*arguments, include_stderr=False):
    process = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    return process.stdout + process.stderr * include_stderr


def test_kernel_checks_pass_under_interpreter():
    output = run_python("-m", "pytest", "tests/gpu/checks", "--interpret", "-q", "--tb=short")
    assert " passed" in output.splitlines()[-1]


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_within_register_and_shared_memory_limits(capability):
    compiled = [*map(json.loads, run_python("tests/gpu/compile_ahead.py", capability).splitlines())]
    defined = {
        f"{file.stem}.{line[4 : line.index('(')]}"
        for file in (ROOT / "src/properly/engines").rglob("triton*.py")
        for previous, line in itertools.pairwise(file.read_text().splitlines())
        if previous.startswith("@triton.jit")
        and line.startswith(("def fill_", "def _reduce_max_abs"))
    }
    assert {kernel["kernel"] for kernel in compiled} == defined
    for kernel in compiled:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= 48 * 1024, kernel
        assert kernel["registers"] * kernel["threads"] <= 1 << 16, kernel
        assert not kernel["forbidden"], "atomics are not deterministic; matrix units round to TF32"


def test_gpu_benchmark_completes():
    output = run_python("-m", "benchmarks.gpu", "--rehearse", include_stderr=True)
    assert output.count(" | triton | ") == 4
    assert "failed" not in output
    assert "where we score" not in output
