"""NumPy arrays: as little-endian bytes for the wire, in blocks of bounded size, and scaled to unit rows."""

import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from psembed.errors import InputError
from psembed.psserver.specs import BLOCK_BYTES

if sys.byteorder != "little":
    raise ImportError("psembed needs a little-endian machine")


def pack(values: np.ndarray, dtype: DTypeLike) -> bytes:
    return np.asarray(values, dtype).tobytes()


def unpack(data: bytes, dtype: DTypeLike, name: str, count: int | None = None) -> np.ndarray:
    """A read-only view of `data`, which must hold whole values, and `count` of them if that is given."""
    size = np.dtype(dtype).itemsize
    if len(data) % size or count not in (None, len(data) // size):
        wanted = "whole" if count is None else count
        raise InputError(f"`{name}` has {len(data)} bytes, which is not {wanted} values of {np.dtype(dtype)}")
    return np.frombuffer(data, dtype)


def unpack_indexes(data: bytes, dtype: DTypeLike, name: str, end: int, count: int | None = None) -> np.ndarray:
    """Like `unpack`, for values in range(end)."""
    values = unpack(data, dtype, name, count)
    if len(values) and (values.min() < 0 or values.max() >= end):
        raise InputError(f"`{name}` has a value outside 0 to {end - 1}")
    return values


def blocks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Cut `rows` rows into pieces that each fit a message."""
    size = max(1, BLOCK_BYTES // row_bytes)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


def unit_rows(matrix: np.ndarray) -> np.ndarray:
    """Each row (the last axis) scaled to length 1. A row of zeros stays zero."""
    return matrix / np.linalg.norm(matrix, axis=-1, keepdims=True).clip(1e-30)
