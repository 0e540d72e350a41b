"""Measure the wall time and peak memory of subprocesses. Requires Linux."""

import subprocess
import sys
import time
from typing import NamedTuple

# Runs a module or script, then prints its peak resident memory (VmHWM). `ru_maxrss` is unsuitable
# because it includes the parent's memory at the time of the fork.
_LAUNCHER_SCRIPT = """
import atexit, pathlib, runpy, sys
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(status.read_text().split("VmHWM:")[1].split()[0], file=sys.stderr))
sys.argv.pop(0)
(runpy.run_path if "." in sys.argv[0] else runpy.run_module)(sys.argv[0], run_name="__main__")
"""


class Run(NamedTuple):
    """The wall time, peak memory in bytes, and output of one process."""

    seconds: float
    memory: int
    stdout: str


def _run_process(arguments: list[object]) -> Run:
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return Run(time.perf_counter() - start, 1024 * int(process.stderr.split()[-1]), process.stdout)


def measure_commands(commands: dict[str, list[object]], rounds: int) -> dict[str, Run]:
    """Return each command's fastest of `rounds` runs. A command is [module or script, *args]."""
    runs = [[_run_process(arguments) for arguments in commands.values()] for _ in range(rounds)]
    return dict(zip(commands, map(min, zip(*runs, strict=True)), strict=True))
