"""Compile the kernels of common calls without a GPU, and print their resource usage as JSON.

Usage: compile_ahead.py CAPABILITY [all]. CAPABILITY is a CUDA compute capability, such as 90, and
`all` adds `OTHER_CALLS`. Triton's own launcher specialises each kernel exactly as on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import properly as pr
from properly.engines.gpu import device

HALF = torch.bfloat16
OMIT = {"nan_policy": "omit"}

# Each row is (score function, members' shape, member axis, members' dtype, keyword arguments).
COMMON_CALLS = [
    (pr.crps, (4, 4096), 0, HALF, {}),
    (pr.crps, (4096, 51), 1, torch.float32, {}),
    (pr.crps, (4096, 64), 1, torch.float32, OMIT),
    (pr.crps, (64, 1000), 1, torch.float32, {}),
    (pr.energy_score, (64, 50, 32), 1, torch.float32, {}),
    (pr.energy_score, (2, 16, 1 << 16), 1, HALF, {}),
    (pr.variogram_score, (64, 32, 24), 1, torch.float32, {}),
    (pr.variogram_score, (64, 50, 24), 1, torch.float32, {}),
]
OTHER_CALLS = [
    *[(pr.crps, (8, size, 5, 8), 1, HALF, OMIT) for size in (1, 2, 11, 16, 32, 50, 64, 100)],
    *[(pr.crps, (999, size), 1, torch.float16, {}) for size in (3, 8, 20, 40, 57, 63, 200, 4096)],
    (pr.crps, (51, 4096), 0, torch.float32, {}),
    (pr.crps, (5,), 0, torch.float32, {}),
    *[(pr.energy_score, (1, size, 1 << 20), 1, torch.float32, OMIT) for size in (1, 2, 8)],
    (pr.energy_score, (1, 2), 0, torch.float32, {}),
    (pr.energy_score, (1000, 9, 3), 0, torch.float16, {"beta": 1.5}),
    (pr.energy_score, (9, 3000, 40), 1, torch.float32, {"beta": 0.5}),
    (pr.energy_score, (64, 50, 1000), 1, torch.float32, OMIT),
    (pr.variogram_score, (1, 1), 0, torch.float32, {"p": 2}),
    *[(pr.variogram_score, (size, 9, 1), 0, HALF, {"p": 1}) for size in (8, 40)],
    *[
        (
            pr.variogram_score,
            (9, size, 100),
            1,
            HALF,
            {"p": 0.7, "pair_weights": torch.ones(100, 100)},
        )
        for size in (16, 32, 51)
    ],
]


class CompileOnlyDriver:
    """The part of a driver's interface that Triton needs for compilation."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def get_resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": f"{kernel.src.fn.fn.__module__.rpartition('.')[2]}.{kernel.name}",
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "threads": 32 * kernel.metadata.num_warps,
        "forbidden": re.findall(r"\b(?:atom|red|w?g?mma)\.", kernel.asm["ptx"]),
    }


def main(capability, extent="common"):
    device.DEVICE_TYPE = "cpu"
    triton.runtime.driver.set_active(CompileOnlyDriver(int(capability)))
    run, compiled = JITFunction.run, {}

    def compile_kernel(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        if kernel.hash not in compiled:
            compiled[kernel.hash] = kernel
            print(
                json.dumps({"call": f"{shape} {dtype}", **get_resource_usage(kernel)}), flush=True
            )

    JITFunction.run = compile_kernel
    for score, shape, axis, dtype, options in COMMON_CALLS + (
        OTHER_CALLS if extent == "all" else []
    ):
        x = torch.zeros(shape, dtype=dtype, requires_grad=True)
        y = torch.zeros(shape[:axis] + shape[axis + 1 :], requires_grad=True)
        score(pr.Ensemble(x, axis=axis), y, **options).mean().backward()


if __name__ == "__main__":
    main(*sys.argv[1:])
