"""`Primitive`, the base class of computations that run on any array library and device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self, override

import numpy as np
from numpy.typing import NDArray

from properly.arrays.libraries import Array, Namespace
from properly.arrays.shapes import Shape, get_broadcast_shape, get_score_shape

type Engine = Literal["reference", "numba", "triton"]

type HostArrays = Sequence[Any]
"""NumPy arrays, with None for optional operands that are absent."""

type HostResult = tuple[Sequence[NDArray[Any]], bool]
"""`(outputs, may_have_nan)`. The flag is False only if no output contains NaN."""

type ComputeFunction = Callable[[HostArrays], HostResult]

type Launch = Callable[[Sequence[NDArray[Any]]], bool | None]
"""A function that takes inputs and outputs in one list, and fills the outputs in place.

It may return True to report that it wrote a NaN.
"""

MIN_CALLBACK_COST = 1 << 13
"""The number of elements that JAX's compiled code processes in 20 µs, the cost of a kernel call."""

NO_CPU_KERNEL = "no CPU kernel supports this dtype or shape"
NO_GPU_KERNEL = "this score has no GPU kernel"

_operator_types: dict[tuple[Engine, str], type["Primitive"]] = {}


class Primitive(ABC):
    """A computation over independent cases, with a reference implementation and optional kernels.

    A *case* is one forecast with its observation. Subclasses are frozen dataclasses of options,
    because instances are cache keys. Arrays are passed as `operands`: a sequence in a fixed order,
    with None for an absent optional operand. Only `core_ndims` and `compute_reference` are
    required. To add kernels, override `get_unsupported_reason` and the `*_cpu_*` or `*_gpu_*`
    methods.
    """

    is_auxiliary: ClassVar[bool] = False
    """True for a preparatory step, such as sorting. `engine_of` prefers to report other steps."""

    supports_chunking: ClassVar[bool] = True
    """Whether a GPU may run `compute_reference` in chunks. Requires one output value per case."""

    operator_kinds: ClassVar[dict[Engine, str]] = {}
    """For each engine, the name that identifies this class to the PyTorch operator in `torch_ops`.

    Exported programs store these names. For an unlisted engine, `torch.compile` traces
    `compute_reference`.
    """

    def __init_subclass__(cls) -> None:
        for engine, kind in vars(cls).get("operator_kinds", {}).items():
            _operator_types[engine, kind] = cls

    @property
    @abstractmethod
    def core_ndims(self) -> tuple[int, ...]:
        """For each operand, the number of trailing axes that belong to one case, as in a gufunc."""

    @abstractmethod
    def compute_reference(self, xp: Namespace, operands: Sequence[Array]) -> Sequence[Array]:
        """Return the outputs using array API operations, which PyTorch and JAX differentiate."""

    def get_case_shape(self, operands: Sequence[Array]) -> Shape:
        """Return the operands' broadcast shape, excluding the last `core_ndims` axes of each."""
        pairs = zip(operands, self.core_ndims, strict=True)
        return get_broadcast_shape(
            [tuple(array.shape[: array.ndim - ndim]) for array, ndim in pairs if array is not None]
        )

    def estimate_case_elements(self, operands: Sequence[Array]) -> int:
        """Return the elements per case in the largest temporary array of `compute_reference`."""
        return int(math.prod(operands[0].shape[operands[0].ndim - self.core_ndims[0] :]))

    def estimate_cost(self, operands: Sequence[Array]) -> int:
        """Return the number of elements that `compute_reference` processes for all cases."""
        return math.prod(self.get_case_shape(operands)) * self.estimate_case_elements(operands)

    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        """Return why `engine` has no kernel for this call, or None if it has a kernel.

        `needs_grad[i]` is true if the gradient of operand i is required too. The result must not
        depend on the values in `operands`.
        """
        return NO_GPU_KERNEL if engine == "triton" else NO_CPU_KERNEL

    # Methods that run without a compiled kernel, on NumPy arrays or NumPy views of CPU tensors.

    def compute_with_numpy(self, operands: HostArrays) -> HostResult:
        """Return contiguous outputs of `compute_reference`, suppressing floating-point warnings."""
        with np.errstate(all="ignore"):
            outputs = self.compute_reference(np, operands)
        return [np.asarray(output, order="C") for output in outputs], True

    def fill_gradients_with_numpy(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> bool:
        """Fill each of `gradients` that is not None using NumPy, and return True.

        Return False if the call is unsupported; PyTorch then differentiates `compute_reference`.
        """
        return False

    # CPU kernels. The returned functions are cached by the dtypes, shapes and strides of the
    # arrays, so they must not keep a reference to those arrays.

    def prepare_cpu_kernel(self, operands: HostArrays) -> ComputeFunction:
        """Return a function that computes the outputs for arrays laid out like `operands`."""
        raise NotImplementedError

    def prepare_cpu_gradients(
        self, operands: HostArrays, grad_outputs: HostArrays, gradients: HostArrays
    ) -> Launch:
        """Return a function that fills `gradients` in place.

        Its argument is the list `[*operands, *grad_outputs, *gradients]` with the Nones removed.
        """
        raise NotImplementedError

    # The next two methods decide whether a traced JAX program calls the CPU kernel, or has XLA
    # (JAX's compiler) compile `compute_reference`.

    def should_inline_in_xla(self) -> bool:
        """Return whether `compute_reference` under XLA is as fast as a kernel at every size."""
        return False

    def is_faster_than_xla(self, operands: HostArrays, needs_grad: Sequence[bool]) -> bool:
        """Return whether calling the CPU kernel beats `compute_reference` compiled by XLA."""
        return self.estimate_cost(operands) > MIN_CALLBACK_COST

    # GPU kernels. They have one float32 output, and gradients for the first two operands only.
    # Residuals are the intermediate tensors that the forward pass saves for the backward pass.

    def get_gpu_residual_shapes(self, operands: Sequence[Array]) -> list[Shape]:
        """Return the shapes of the float32 tensors that are saved for the backward pass."""
        return []

    def fill_gpu_outputs(self, outputs: Sequence[Array], operands: Sequence[Array]) -> None:
        """Write the result to `outputs[0]`, and tensors for the backward pass to `outputs[1:]`."""
        raise NotImplementedError

    def fill_gpu_gradients(
        self,
        gradients: Sequence[Array],
        grad_output: Array,
        operands: Sequence[Array],
        residuals: Sequence[Array],
    ) -> None:
        """Fill the `gradients` that are not None. The caller sums them over broadcast case axes."""
        raise NotImplementedError

    # The next two methods encode an instance as arguments of a PyTorch custom operator, which
    # cannot take Python objects. They are needed only for the engines in `operator_kinds`.

    def serialise(self, engine: Engine) -> tuple[float, list[bool]]:
        """Return this instance's fields as the `(number, flags)` arguments of a PyTorch operator.

        For "numba", the last flag is true if the output is float32. For "triton", there is exactly
        one flag.
        """
        raise NotImplementedError

    @classmethod
    def deserialise(cls, number: float, flags: Sequence[bool]) -> Self:
        """Rebuild an instance from the result of `serialise`."""
        return cls(number, *flags)  # type: ignore[call-arg]


class EnsembleScore(Primitive):
    """A score with operands (members, observed, *weights). The first two set its output shape."""

    @override
    def get_case_shape(self, operands: Sequence[Array]) -> Shape:
        members, observed, ndims = operands[0], operands[1], self.core_ndims
        return get_score_shape(
            tuple(members.shape[: -ndims[0]]), tuple(observed.shape[: observed.ndim - ndims[1]])
        )

    @override
    def get_unsupported_reason(
        self, engine: Engine, operands: Sequence[Array], needs_grad: Sequence[bool] = ()
    ) -> str | None:
        for array in operands:
            if array is not None and array.itemsize > 8:  # Kernels do not support np.longdouble.
                return NO_CPU_KERNEL
        return None


def deserialise_primitive(
    engine: Engine, kind: str, number: float, flags: Sequence[bool]
) -> Primitive:
    """Return the primitive that the arguments of `engine`'s PyTorch operator describe."""
    return _operator_types[engine, kind].deserialise(number, flags)
