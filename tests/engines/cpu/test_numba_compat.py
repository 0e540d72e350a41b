"""Tests that fail if Numba changes the private interfaces that `numba_compat` uses."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

import properly as pr
from properly.engines.cpu import numba_compat


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba_compat, "_find_cache_directory", lambda: tmp_path)
    return tmp_path


def test_only_numba_compat_imports_numba():
    pattern = re.compile(r"^\s*(from|import) numba\b", re.MULTILINE)
    paths = Path(pr.__file__).parent.rglob("*.py")
    importers = [path for path in paths if pattern.search(path.read_text("utf-8"))]
    assert importers == [Path(numba_compat.__file__)]


def test_target_is_accepted_by_llvm():
    triple, cpu, features = numba_compat.get_target()
    assert triple == binding.get_process_triple()
    assert binding.Target.from_triple(triple).create_target_machine(cpu, features).triple == triple


def test_cache_directory_exists():
    assert numba_compat._find_cache_directory().is_dir()


def test_checksummed_file_round_trips_and_rejects_renamed_file(cache_directory):
    numba_compat.ChecksummedFile("first").write_object({"key": b"value"})
    assert numba_compat.ChecksummedFile("first").read_object() == {"key": b"value"}
    (cache_directory / "first").rename(cache_directory / "second")
    assert numba_compat.ChecksummedFile("second").read_object() is None


def test_trampoline_passes_array_fields_when_compiled_and_when_loaded(cache_directory):
    calls = []
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 14)(lambda *fields: calls.append(fields))
    arrays = np.zeros((2, 3, 8))[..., ::2], np.zeros((2, 3, 4), order="F")
    expected = tuple(field for a in arrays for field in (a.ctypes.data, *a.shape, *a.strides))
    for hit_count in 0, 1:
        trampoline = numba_compat.get_trampoline.__wrapped__(8, 1, 1)
        trampoline(ctypes.cast(kernel, ctypes.c_void_p).value, arrays)
        assert calls.pop() == expected
        assert trampoline.stats.cache_hits.total() == hit_count
    assert [path.suffix for path in cache_directory.iterdir()] == [".nbc"]
