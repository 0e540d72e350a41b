"""Compiles LLVM IR to object code for the CPU that Numba targets, and loads that code.

It uses llvmlite directly, because Numba would optimise each kernel twice more and compile a wrapper
for it. A hash of this file is part of every object file's cache key.
"""

import functools

import llvmlite
from llvmlite import binding

from properly.engines.cpu.numba_compat import USE_MEMORY_MANAGER, get_target

OPTIMISATION_LEVEL = 3


def get_toolchain() -> tuple[object, ...]:
    """Return the target CPU, llvmlite version and optimisation level, for use in cache keys."""
    return *get_target(), llvmlite.__version__, OPTIMISATION_LEVEL


def create_target_machine() -> binding.TargetMachine:
    """Return an LLVM code generator for Numba's target CPU. Its code can load at any address."""
    triple, cpu, features = get_target()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=OPTIMISATION_LEVEL, jit=True)


def optimise_module(ir_text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Parse and verify `ir_text`, and return the module optimised for `machine`."""
    module = binding.parse_assembly(ir_text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(OPTIMISATION_LEVEL)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def compile_object(ir_text: str) -> bytes:
    """Compile an LLVM module, and return the contents of the object file."""
    machine = create_target_machine()
    return bytes(machine.emit_object(optimise_module(ir_text, machine)))


@functools.cache
def _get_execution_engine() -> binding.ExecutionEngine:
    module, machine = binding.parse_assembly(""), create_target_machine()
    return binding.create_mcjit_compiler(module, machine, USE_MEMORY_MANAGER)


def load_function(object_code: bytes, symbol: str) -> int:
    """Link `object_code` into this process permanently, and return the address of `symbol`."""
    engine = _get_execution_engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    if not (address := engine.get_function_address(symbol)):
        raise RuntimeError(f"the object code does not define {symbol}; this is a bug in properly")
    return int(address)
