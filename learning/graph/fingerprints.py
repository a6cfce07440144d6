"""The hash of a list's entry. It equals Spark's `xxhash64` of the three values, which stored states were made with."""

import numpy as np

_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5], np.uint64
)
_SEED = 42
_BLOCK = 1 << 14  # values that stay in the cache through all the steps


def entry_hashes(others: np.ndarray, outward: np.ndarray, inward: np.ndarray) -> np.ndarray:
    """XXH64 of the neighbour's int64 key, and then of each weight as a float32, with each result as the next seed."""
    hashes = np.empty(len(others), np.uint64)
    with np.errstate(over="ignore"):
        words = [weights.astype(np.float32).view(np.uint32) for weights in (outward, inward)]
    for first in range(0, len(others), _BLOCK):
        block = slice(first, first + _BLOCK)
        state = _rotated(others[block].view(np.uint64) * _P2, 31) * _P1 ^ _P5 + np.uint64(_SEED + 8)
        state = _avalanche(_rotated(state, 27) * _P1 + _P4)
        for word in words:
            state = (state + (_P5 + np.uint64(4))) ^ word[block].astype(np.uint64) * _P1
            state = _avalanche(_rotated(state, 23) * _P2 + _P3)
        hashes[block] = state
    return hashes.view(np.int64)


def _rotated(values: np.ndarray, bits: int) -> np.ndarray:
    return values << np.uint64(bits) | values >> np.uint64(64 - bits)


def _avalanche(state: np.ndarray) -> np.ndarray:
    state = (state ^ state >> np.uint64(33)) * _P2
    state = (state ^ state >> np.uint64(29)) * _P3
    return state ^ state >> np.uint64(32)
