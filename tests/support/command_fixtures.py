import json

import pandas as pd
import pytest

from properly.cli import main


class Command:
    """Runs `properly` in this process."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, *arguments):
        code = main([*map(str, arguments)])
        self.out, self.err = self._capture.readouterr()
        return code

    def __call__(self, *arguments):
        assert self.run(*arguments, "--format", "json") == 0, self.err
        return pd.DataFrame(json.loads(self.out))

    def refused(self, *arguments):
        assert self.run(*arguments) == 2
        assert not self.out
        assert self.err.count("\n") == 1
        return self.err


@pytest.fixture
def properly(capsys):
    return Command(capsys)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a working folder of the test's own."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write
