"""Lazy compilation of kernels, and their disk cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.engines import read_output, run_python, start_python

import properly as pr
from properly.engines.cpu.launch_cache import get_kernel
from properly.engines.cpu.numba_compat import compute_digest
from properly.engines.cpu.plans import load_source

pytestmark = pytest.mark.slow


def make_cache_check_script(size=5):
    """Return a script that checks a CRPS kernel, and prints "compiled" or "loaded"."""
    return f"""
        from unittest import mock
        from properly.engines.cpu import launch_cache, machine_code
        spy = machine_code.compile_object = mock.Mock(wraps=machine_code.compile_object)
        x = np.tile(np.arange({size}.0), (20_000, 1))
        assert np.allclose(pr.crps(pr.Ensemble(x, axis=1), x[:, 0] - 1), ({size} + 1) / 3)
        [kernel] = launch_cache._kernels.values()
        print("compiled" if spy.called else "loaded")
    """


@pytest.fixture
def package_copy(tmp_path):
    """Return a copy of the package, and environment variables that make a subprocess import it."""
    package = tmp_path / "properly"
    shutil.copytree(Path(pr.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    return package, {
        "PYTHONPATH": tmp_path,
        "NUMBA_CACHE_DIR": None,
        "HOME": tmp_path / "home",
        "XDG_CACHE_HOME": None,
    }


def test_import_and_small_calls_load_no_heavy_library():
    code = """
        import sys
        pr.crps(pr.Ensemble(np.ones((1000, 20)), axis=1), 0.0)
        pr.crps(pr.Ensemble([1, np.nan], weights=[1, 2]), 0, fair=False, nan_policy="omit")
        print({"numba", "llvmlite", "scipy", "torch", "jax", "xarray"} & set(sys.modules))
        import torch
        x = torch.ones(32, 20, requires_grad=True)
        pr.crps(pr.Ensemble(x, axis=1), x[:, 0]).sum().backward()
        pr.crps(pr.Ensemble(x, axis=1, weights=x), 0, fair=False).sum().backward()
        print({"numba", "torch._dynamo"} & set(sys.modules))
    """
    assert run_python(code).split() == ["set()", "set()"]


def test_cached_kernel_is_reused_until_llvm_ir_changes(package_copy):
    package, environment = package_copy
    assert run_python(make_cache_check_script(), **environment) == "compiled"
    simd = package / "engines/cpu/simd.py"
    simd.write_text(simd.read_text() + "UNUSED = 1\n")
    assert run_python(make_cache_check_script(), **environment) == "loaded"
    assert (
        run_python(make_cache_check_script(), **environment, NUMBA_CPU_NAME="generic") == "compiled"
    )
    simd.write_text(simd.read_text() + '_FLOAT_FLAGS = ("nsz",)\n')
    assert run_python(make_cache_check_script(), **environment) == "compiled"


def test_modified_kernel_source_invalidates_disk_cache(package_copy):
    package, environment = package_copy
    assert run_python(make_cache_check_script(), **environment) == "compiled"
    emitter = package / "engines/primitives/sort/cpu_kernel.py"
    emitter.write_text(emitter.read_text().replace("simd.minimum(b, a)", "simd.minimum(a, b)"))
    assert run_python(make_cache_check_script(), **environment) == "compiled"


def test_digest_distinguishes_argument_boundaries():
    assert compute_digest(2, 14) != compute_digest(21, 4)


def test_kernel_rejects_wrong_array_types(launched_plans):
    with pr.use_engine("numba"):
        pr.crps(pr.Ensemble(np.ones((40, 5)), axis=1), np.ones(40))
    _, inputs, outputs = load_source(launched_plans[0])
    read_only = np.broadcast_to(0.0, (1, 1, 1))
    for array in read_only, np.zeros((1, 1, 1), "f4"):
        with pytest.raises(TypeError, match="No matching definition"):
            get_kernel(launched_plans[0])((array,) * (len(inputs) + len(outputs)))


def test_cached_kernels_load_without_numba_compiler(tmp_path):
    code = """
        import sys
        x = np.random.default_rng(0).random((20_000, 3, 2))
        y, members = x[:, 0] + 1, pr.Ensemble(x, axis=1)
        print(pr.crps(members, y).sum(), pr.log_score(pr.Normal(x, x + 1), x / 2).sum())
        print(pr.energy_score(members, y, beta=0.7).sum(), pr.variogram_score(members, y).sum())
        print("numba.np.linalg" in sys.modules)
    """
    compiled, loaded = (run_python(code, NUMBA_CACHE_DIR=tmp_path).split() for _ in range(2))
    assert (compiled[-1], loaded) == ("True", [*compiled[:-1], "False"])


def test_read_only_installation_caches_in_home_directory_or_recompiles(package_copy):
    package, environment = package_copy
    # Block the cache directory with a regular file, because root ignores permissions.
    (package / "engines/cpu/__pycache__").touch()
    assert [run_python(make_cache_check_script(), **environment) for _ in range(2)] == [
        "compiled",
        "loaded",
    ]
    shutil.rmtree(environment["HOME"])
    environment["HOME"].touch()
    assert [run_python(make_cache_check_script(), **environment) for _ in range(2)] == [
        "compiled",
        "compiled",
    ]


def test_corrupt_cache_files_are_replaced(tmp_path):
    code = """
        import os, pathlib
        from unittest import mock
        from properly.engines.cpu import launch_cache, machine_code

        spy = machine_code.compile_object = mock.Mock(wraps=machine_code.compile_object)

        def is_cache_hit(size):
            launch_cache._kernels.clear()
            spy.reset_mock()
            x = np.tile(np.arange(size, dtype=float), (20_000, 1))
            assert np.allclose(pr.crps(pr.Ensemble(x, axis=1), x[:, 0] - 1), (size + 1) / 3)
            assert len(launch_cache._kernels) == 1
            return not spy.called

        def find_files(suffix):
            return set(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).glob(f"*/*.{suffix}"))

        is_cache_hit(3)
        [other], [other_index] = find_files("object"), find_files("index")
        is_cache_hit(2)
        [file], [index] = find_files("object") - {other}, find_files("index") - {other_index}
        valid_index = index.read_bytes()
        for corrupt in b"", valid_index[:-1], other_index.read_bytes():
            index.write_bytes(corrupt)
            assert is_cache_hit(2)
            assert index.read_bytes() == valid_index
        valid = file.read_bytes()
        code_offset = valid.index(b"\\x7fELF") + 200 if b"\\x7fELF" in valid else len(valid) // 4
        flipped = [valid[:i] + bytes([valid[i] ^ 1]) + valid[i + 1 :] for i in (0, 40, code_offset)]
        for corrupt in b"", valid[:-1], bytes(len(valid)), other.read_bytes(), *flipped:
            file.write_bytes(corrupt)
            assert [is_cache_hit(2), is_cache_hit(2)] == [False, True]
        file.unlink()
        file.mkdir()
        print(is_cache_hit(2))
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "False"


def test_full_disk_only_disables_caching(tmp_path):
    limit = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
    """
    assert (
        run_python(
            limit + make_cache_check_script(), NUMBA_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1
        )
        == "compiled"
    )
    assert not list(tmp_path.glob("*/*"))


def test_concurrent_processes_share_disk_cache(tmp_path):
    sizes = [2, 3, 4, 4]
    for process in [
        start_python(make_cache_check_script(size), NUMBA_CACHE_DIR=tmp_path) for size in sizes
    ]:
        read_output(process)
    assert {
        run_python(make_cache_check_script(size), NUMBA_CACHE_DIR=tmp_path) for size in set(sizes)
    } == {"loaded"}


def test_kernels_run_with_numba_jit_disabled(tmp_path):
    assert (
        run_python(make_cache_check_script(), NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1)
        == "compiled"
    )


def test_families_load_lazily_under_torch_compile():
    program = """
        import sys
        print([name for name in sys.modules if "families.gamma" in name or "laplace" in name])
        import torch
        def compute_loss(x):
            return pr.crps(pr.Laplace(x, 1.0), 0.5)
        x = torch.zeros(3)
        compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
        print(torch.allclose(compiled(x), compute_loss(x)))
    """
    assert run_python(program).split() == ["[]", "True"]
