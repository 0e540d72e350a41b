"""CPU kernels are correct, and stay within array bounds, at every SIMD vector width."""

import itertools
import os
import platform

import pytest
from support.engines import run_python

from properly.engines.primitives.sort.cpu_kernel import (
    generate_bitonic_network,
    generate_sorting_network,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
GUARD_PAGE_SCRIPT = "from support import guard_pages; print(guard_pages.check_main_kernels())"


@posix_only
@pytest.mark.unoptimised
@pytest.mark.slow
def test_generic_cpu_kernels_stay_within_array_bounds():
    assert (
        run_python(GUARD_PAGE_SCRIPT, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
        == "[1, 2, 4]"
    )


@posix_only
@pytest.mark.parametrize(("width", "lanes"), [(32, "[1, 4, 8]"), (64, "[1, 8, 16]")])
@pytest.mark.unoptimised
@pytest.mark.slow
def test_wide_simd_kernels_stay_within_array_bounds(width, lanes):
    """LLVM splits SIMD vectors that exceed the CPU's registers, so any `width` runs on any CPU."""
    setup = "from properly.engines.cpu import launch_cache\n"
    setup += f"launch_cache.get_vector_bytes = lambda: {width}\n"
    assert run_python(setup + GUARD_PAGE_SCRIPT) == lanes


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("haswell", "+avx,+avx2,+fma", "ymm"), ("skylake-avx512", "+avx,+avx2,+avx512f", "zmm")],
)
@pytest.mark.slow
def test_comparators_compile_to_full_width_simd_instructions(cpu, features, register):
    code = """
        import re
        from properly.engines.cpu import compiler, machine_code
        from properly.engines.primitives.crps import cpu, cpu_plan
        x = np.ones((1, 16, 100), "f4")
        arrays = dict(members=x, observed=x[..., :1].copy(), score=x[..., :1].copy())
        ir_text = compiler.emit_ir(cpu.build_plan(arrays, cpu_plan.LaneMode.CASES))
        machine = machine_code.create_target_machine()
        assembly = machine.emit_assembly(machine_code.optimise_module(ir_text, machine))
        print(*set(re.findall(r"vm(?:in|ax)ps.*%(.mm)", assembly)))
    """
    assert run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == register


def apply_network(network, values):
    values = list(values)
    for low, high in network:
        values[low], values[high] = sorted((values[low], values[high]))
    return values


@pytest.mark.parametrize("size", range(1, 13))
def test_sorting_network_sorts_all_binary_sequences(size):
    """By the zero-one principle, a network that sorts all binary sequences sorts any sequence."""
    network = list(generate_sorting_network(size))
    assert all(
        apply_network(network, bits) == sorted(bits)
        for bits in itertools.product((0, 1), repeat=size)
    )


def test_mirrored_network_merges_sorted_halves():
    for first, second in itertools.product(range(5), repeat=2):
        bits = [int(i >= first) for i in range(4)] + [int(i >= second) for i in range(4)]
        assert apply_network(generate_bitonic_network(range(8), mirrored=True), bits) == sorted(
            bits
        )
