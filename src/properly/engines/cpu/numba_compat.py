"""All uses of Numba, including its private API: the target CPU, the disk cache and kernel calls.

Numba's own cache files have no checksum, so Numba would run machine code that is corrupt or belongs
to another function. This module keeps Numba's cache directory and serialisation, and replaces the
file format. `tests/engines/cpu/test_numba_compat.py` tests each private interface.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic

from properly.files import write_atomically

ARRAY_FIELDS = [ir.IntType(8).as_pointer(), *[ir.IntType(64)] * 6]
"""The LLVM arguments of a kernel for each array: its address, 3 lengths and 3 strides."""

USE_MEMORY_MANAGER = config.USE_LLVMLITE_MEMORY_MANAGER
"""Numba's choice of whether LLVM's linker should use llvmlite's memory manager on this platform."""

_CHECKSUM_BYTES = 32


@functools.cache
def get_target() -> tuple[str, str, str]:
    """Return the LLVM triple, CPU name and features, after overrides such as `NUMBA_CPU_NAME`."""
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu, features


def compute_digest(*parts: object) -> str:
    """Hash `parts` for use in a file name. A part that is not `bytes` is hashed by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        encoded = part if isinstance(part, bytes) else repr(part).encode()
        # Without the length prefix, (2, 14) and (21, 4) would collide.
        digest.update(b"%d:%b" % (len(encoded), encoded))
    return digest.hexdigest()[:24]


@functools.cache
def _find_cache_directory() -> Path | None:
    """Return Numba's cache directory for this package, or None if no candidate is writable."""
    try:
        return Path(FunctionCache(compute_digest).cache_path)
    except RuntimeError:
        return None


class ChecksummedFile:
    """A pickled object in the cache directory, prefixed by a SHA-256 of its name and contents."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _compute_checksum(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + contents).digest()

    def read_object(self) -> Any:
        """Return the unpickled contents of the file, or None if it is missing or corrupt."""
        if (directory := _find_cache_directory()) is None:
            return None
        try:
            stored = (directory / self._name).read_bytes()
        except OSError:
            return None
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(contents) if checksum == self._compute_checksum(contents) else None

    def write_object(self, value: object) -> None:
        """Pickle `value` to the file. I/O errors are ignored: they only cause a recompilation."""
        if (directory := _find_cache_directory()) is None:
            return
        contents = dumps(value)
        with contextlib.suppress(OSError), write_atomically(directory / self._name) as path:
            path.write_bytes(self._compute_checksum(contents) + contents)


class _FunctionCache(FunctionCache):  # type: ignore[misc]
    """Disk cache for a single-signature Numba function, stored as `ChecksummedFile(file_name)`."""

    def __init__(self, function: Callable[..., None], file_name: str) -> None:
        super().__init__(function)
        self._file = ChecksummedFile(file_name)

    def load_overload(self, _signature: object, context: BaseContext) -> CompileResult | None:
        """Return the compiled function from the cache file, or None if it is missing or corrupt.

        Unlike the base method, this does not import Numba's compiler, which is slow to load.
        """
        if (serialised := self._file.read_object()) is None:
            return None
        rtsys.initialize(context)
        return self._impl.rebuild(context, serialised)

    def save_overload(self, _signature: object, compiled: CompileResult) -> None:
        self._file.write_object(self._impl.reduce(compiled))


def get_kernel_type(array_count: int) -> ir.FunctionType:
    """Return the LLVM type of a kernel that takes `array_count` arrays."""
    return ir.FunctionType(ir.VoidType(), ARRAY_FIELDS * array_count)


@intrinsic  # type: ignore[untyped-decorator]
def _call_address(_: object, address: object, arrays: Sequence[object]) -> tuple[object, object]:
    def emit_call(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> None:
        fields, nodes = [], cgutils.unpack_tuple(builder, arguments[1])
        for array_type, node in zip(arrays, nodes, strict=True):
            array = context.make_array(array_type)(context, builder, node)
            fields.append(builder.bitcast(array.data, ARRAY_FIELDS[0]))
            fields += cgutils.unpack_tuple(builder, array.shape)
            fields += cgutils.unpack_tuple(builder, array.strides)
        pointer_type = get_kernel_type(len(arrays)).as_pointer()
        builder.call(builder.inttoptr(arguments[0], pointer_type), fields)

    return numba.void(address, arrays), emit_call


@functools.cache
def get_trampoline(itemsize: int, input_count: int, output_count: int) -> CPUDispatcher:
    """Return a Numba function that type-checks arrays, releases the GIL and calls a kernel.

    Its arguments are the kernel's address and a tuple of 3-D float arrays: the inputs, then the
    outputs.
    """

    def call_kernel(address: int, arrays: tuple[object, ...]) -> None:
        _call_address(address, arrays)

    toolchain = sys.version, numba.__version__, get_target(), Path(__file__).read_bytes()
    # Numba derives symbol names from `__qualname__`, and `call_kernel` is cached on disk. So each
    # signature needs its own name, even if different processes compile the signatures.
    name = f"trampoline_{compute_digest(itemsize, input_count, output_count, *toolchain)}"
    call_kernel.__qualname__ = name
    # Under NUMBA_DISABLE_JIT, `numba.njit` would return plain Python, which cannot run intrinsics.
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True}
    dispatcher = CPUDispatcher(call_kernel, targetoptions=options)
    with contextlib.suppress(RuntimeError):  # Raised if no cache directory is writable.
        dispatcher._cache = _FunctionCache(call_kernel, f"{name}.nbc")
    output_type = numba.types.Array(numba.float32 if itemsize == 4 else numba.float64, 3, "A")
    array_types = [output_type.copy(readonly=True)] * input_count + [output_type] * output_count
    dispatcher.compile((numba.int64, numba.types.Tuple(array_types)))
    dispatcher.disable_compile()
    return dispatcher
