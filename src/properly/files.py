"""Atomic file writes."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def write_atomically(name: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces the file `name` if the block succeeds.

    Raises a ValueError if `name` is one of `inputs`.
    """
    path = Path(os.path.realpath(name))
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"{name} is one of the inputs; write the result to another file")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {name}: it is a folder, a pipe or a device")
    try:
        # Create the file inside a temporary directory, since `mkstemp` would give it mode 0o600.
        with tempfile.TemporaryDirectory(prefix=".properly-", dir=path.parent) as directory:
            yield (temporary_path := Path(directory, "result"))
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        # Report `name`, not the temporary path.
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(name)) from None
