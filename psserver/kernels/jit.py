"""How kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

inline = numba.njit(inline="always", error_model="numpy")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first call, serial and without the GIL, and keep the machine code on disk.

    numba checks only the kernel's own file for edits: `make clean` after changing `simd` or `hashing`.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no writable folder, as in a read-only image: each process compiles for itself
        compiled.enable_caching()
    return compiled
