"""Install the last commit as users would, and compute scores with each installation.

Usage: check_installation.py NEWEST_PYTHON

The running interpreter installs the package from a git URL. The interpreter NEWEST_PYTHON runs
`make demo` and installs the wheel, first alone and then with the plot and torch extras.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CORE_CHECK = """
import importlib.resources, importlib.util, sys
import numpy as np, properly as pr
assert pr.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
assert importlib.resources.files(pr).joinpath("py.typed").is_file()
scores = pr.crps(pr.Ensemble(np.tile([0.0, 2, 7], (50_000, 1)), axis=1), 3)
assert np.allclose(scores, 1 / 3) and "numba" in sys.modules
print("The core package works on Python", sys.version.split()[0])
"""
TORCH_CHECK = """
import torch
from properly.torchmetrics import ContinuousRankedProbabilityScore, CRPSLoss
members = torch.tensor([0.0, 2, 7]).repeat(50_000, 1).requires_grad_()
observed = torch.full([50_000], 3.0)
CRPSLoss(axis=1, reduction="sum")(members, observed).backward()
torch.testing.assert_close(members.grad[-1], torch.tensor([0, -1 / 3, 0]))
mean = ContinuousRankedProbabilityScore()(members, observed)
torch.testing.assert_close(mean, torch.tensor(10 / 9))
"""
HUB = "hub/model-output", "hub/target-data.csv"


def check_installations(directory, newest_python):
    def run_command(*command):
        subprocess.run(command, cwd=directory, check=True)

    def install_core(interpreter, name, requirement):
        run_command(interpreter, "-m", "venv", name)
        python = directory / name / "bin/python"
        run_command(python, "-m", "pip", "install", "--quiet", requirement)
        run_command(python, "-I", "-c", CORE_CHECK)
        run_command(python, "-I", CHECKOUT / "examples/make_hub.py", "hub")
        run_command(python.with_name("properly"), "score", *HUB)
        return python

    run_command("git", "clone", "--quiet", CHECKOUT, "source")
    run_command(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", "source")
    [wheel] = directory.glob("dist/*.whl")
    install_core(sys.executable, "git", f"git+{CHECKOUT.as_uri()}")
    python = install_core(newest_python, "wheel", wheel)
    run_command("make", "--directory", "source", "demo", f"PYTHON={python}")
    run_command(python, "-m", "pip", "install", "--quiet", "--no-compile", f"{wheel}[plot,torch]")
    run_command(python, "-I", "-c", TORCH_CHECK)
    run_command(python.with_name("properly"), "report", *HUB, "-o", "report.html")
    assert "<img" in (directory / "report.html").read_text()
    print(f"`make demo` and the torch and plot extras work on {newest_python}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check_installations(Path(name).resolve(), sys.argv[1])
