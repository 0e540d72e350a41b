"""Select the backend that a scoringrules function uses."""

from collections.abc import Callable
from typing import Any

import scoringrules


def bind_backend(score: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Wrap the scoringrules function `score` so that it uses `backend`, "numpy" or "numba".

    For "torch" and "jax", return `score` itself: scoringrules infers these from the array types.
    """
    if backend not in ("numpy", "numba"):
        return score
    use_numba = backend == "numba"

    def call_score(*arrays: Any, **options: Any) -> Any:
        scoringrules.set_config(numba=use_numba)  # Faster than `scoringrules.config_context`.
        return score(*arrays, **options)

    return call_score
