import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _write_example_files(request, tmp_path, monkeypatch):
    """Run the example script of a guide, whose Python examples read the files that it writes."""
    if name := {"weather": "grid", "hubs": "hub"}.get(request.path.stem):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["", name])
        runpy.run_path(str(EXAMPLES / f"make_{name}.py"))
