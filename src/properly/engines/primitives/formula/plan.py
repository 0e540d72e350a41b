"""The compile-time parameters of a formula's CPU kernel."""

from dataclasses import dataclass

from properly.engines.cpu.plans import Layout
from properly.engines.ir.tracing import Program


@dataclass(frozen=True, eq=False)
class FormulaPlan:
    """A kernel's compile-time parameters. Instances are reused, so they hash by identity."""

    program: Program
    itemsize: int
    lanes: int
    layouts: tuple[tuple[str, Layout], ...]
    """The name and layout of each input, and then of each output."""
    packed_operands: tuple[str, ...]
    """The arrays that the kernel copies to a buffer if their stride causes cache conflicts."""
    vectorised_over_members: tuple[str, ...]
    """The arrays whose members are loaded across SIMD lanes. If empty, a lane is one forecast."""
    omit_cold_branches: bool
    """Whether to omit the seldom-needed `when_cold` bodies, which dominate the compile time."""
