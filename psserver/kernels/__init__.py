"""The compiled loops of servers and workers. This module has how they are compiled, and their randomness.

A draw is a hash of what it is for, so retries and partitioning do not change it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

inline = numba.njit(inline="always", error_model="numpy")

U64 = np.uint64

# One stream for each use of the seed.
STARTS, STEPS, NEGATIVES, ROWS = 1, 2, 3, 4


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first call, serial and without the GIL, and keep the machine code on disk.

    numba checks only the kernel's own file for edits: `make clean` after changing `simd` or `hashing`.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no writable folder, as in a read-only image: each process compiles for itself
        compiled.enable_caching()
    return compiled


def prepare() -> None:
    """Spend now the second that numba takes before a process's first kernel."""
    cpu_target.target_context.refresh()


@inline
def mix(state: Any, counter: Any) -> Any:
    """Output number `counter` of the SplitMix64 sequence that starts at `state`."""
    z = U64(state) + (U64(counter) + U64(1)) * U64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return z ^ (z >> U64(31))


@inline
def uniform(bits: Any) -> Any:
    """A float64 in [0, 1)."""
    return np.int64(bits >> U64(11)) * 2.0**-53


@kernel
def shuffled(seed: int, first: int, count: int, size: int) -> np.ndarray:
    """Entries first .. first + count of an endless list that is a new permutation of range(size) every `size` entries.

    A four-round Feistel network permutes the next power of four, and is applied until it lands below `size`.
    """
    half = U64(1)
    while U64(1) << (half + half) < U64(size):
        half += U64(1)
    mask = (U64(1) << half) - U64(1)
    out = np.empty(count, np.int32)
    for i in range(count):
        key = mix(mix(seed, STARTS), (first + i) // size)
        value = U64((first + i) % size)
        while True:
            left = value >> half
            right = value & mask
            for turn in range(4):
                left, right = right, left ^ (mix(key + U64(turn), right) & mask)
            value = left << half | right
            if value < U64(size):
                break
        out[i] = value
    return out


@kernel
def uniform_rows(seed: int, keys: np.ndarray, columns: int) -> np.ndarray:
    """A row from -1 to 1 for each 64-bit key."""
    out = np.empty((len(keys), columns), np.float32)
    for i in range(len(keys)):
        key = mix(mix(seed, ROWS), keys[i])
        for c in range(columns):
            out[i, c] = 2 * uniform(mix(key, c)) - 1
    return out
