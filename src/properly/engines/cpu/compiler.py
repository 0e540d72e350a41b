"""Compiles a kernel to a cached function that releases the GIL.

An *emitter* is a function that generates a kernel's LLVM IR with `simd`, and a *plan* holds the
kernel's compile-time parameters. Object code is cached under a hash of its IR, so an edit or an
upgrade recompiles only the kernels whose IR changes. Generating IR is slow too, so an index file
maps the plan and a hash of the emitters' source code to the hash of the IR.
"""

import functools
import itertools
from pathlib import Path

from llvmlite import ir

from properly.engines.cpu import machine_code, numba_compat, simd
from properly.engines.cpu.numba_compat import ChecksummedFile, compute_digest
from properly.engines.cpu.plans import Kernel, KernelPlan, load_source

_ENTRY_POINT = "properly_kernel"


def detect_vector_bytes() -> int:
    """Return the size in bytes of the SIMD registers of the CPU that Numba targets."""
    features = numba_compat.get_target()[2].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


@functools.cache
def _compute_source_digests() -> tuple[str, str]:
    """Return two source hashes: of all of `properly.engines`, and of `machine_code.py` alone."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    emitter_digest = compute_digest(*[file.read_bytes() for file in files])
    return emitter_digest, compute_digest(Path(machine_code.__file__).read_bytes())


def emit_ir(plan: KernelPlan) -> str:
    """Return the LLVM IR text of the kernel whose compile-time parameters are `plan`."""
    emit, inputs, outputs = load_source(plan)
    names, module = [*inputs, *outputs], ir.Module()
    function = ir.Function(module, numba_compat.get_kernel_type(len(names)), _ENTRY_POINT)
    builder, arrays = ir.IRBuilder(function.append_basic_block()), {}
    with simd.use_target(simd.Target(builder, plan.itemsize, plan.lanes)):
        fields = itertools.batched(function.args, len(numba_compat.ARRAY_FIELDS))
        for name, (address, *sizes) in zip(names, fields, strict=True):
            values = [simd.Value(size) for size in sizes]
            arrays[name] = simd.Array(simd.Address(address), values[:3], values[3:])
        emit(**arrays)
    builder.ret_void()
    return str(module)


def compile_kernel(plan: KernelPlan) -> Kernel:
    """Compile the kernel with the compile-time parameters `plan`, or load it from disk."""
    emitter_digest, backend_digest = _compute_source_digests()
    toolchain, get_ir = machine_code.get_toolchain(), functools.cache(lambda: emit_ir(plan))
    index = ChecksummedFile(f"plan_{compute_digest(plan, emitter_digest, toolchain)}.index")
    if (key := index.read_object()) is None:
        index.write_object(key := compute_digest(get_ir(), backend_digest, toolchain))
    # All kernels are linked into one symbol table, so the hash `key` makes each name unique.
    symbol = f"{_ENTRY_POINT}_{key}"
    object_file = ChecksummedFile(f"kernel_{key}.object")
    if (object_code := object_file.read_object()) is None:
        object_code = machine_code.compile_object(get_ir().replace(_ENTRY_POINT, symbol))
        object_file.write_object(object_code)
    _, inputs, outputs = load_source(plan)
    trampoline = numba_compat.get_trampoline(plan.itemsize, len(inputs), len(outputs))
    return functools.partial(trampoline, machine_code.load_function(object_code, symbol))
