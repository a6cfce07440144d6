"""Lists of varying length, end to end in one array, and how they travel in Arrow columns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Lists(NamedTuple):
    """List n is `values[starts[n] : starts[n + 1]]`."""

    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, column: pa.ChunkedArray, field: str | None = None) -> "Lists":
        """From a column of lists, or from one field of a column of lists of structs. A null is an empty list."""
        values = pc.list_flatten(column)
        values = pc.struct_field(values, field) if field else values
        return cls(starts_of(pc.list_value_length(column).fill_null(0).to_numpy()), writable(values))

    @classmethod
    def unpack(cls, column: pa.ChunkedArray, dtype: np.dtype) -> "Lists":
        """From a column that `pack` made."""
        whole = column.fill_null(b"").cast(pa.large_binary()).combine_chunks()
        _, offsets, content = whole.buffers()
        starts = np.frombuffer(offsets, np.int64, len(whole) + 1, 8 * whole.offset)
        return cls(
            (starts - starts[0]) // dtype.itemsize, np.frombuffer((content or b"")[starts[0] : starts[-1]], dtype)
        )

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """For each value, the number of its list."""
        return np.repeat(np.arange(len(self.starts) - 1), self.sizes)

    @property
    def positions(self) -> np.ndarray:
        """For each value, its place in its list."""
        return np.arange(len(self.values)) - self.starts[:-1].repeat(self.sizes)

    def part(self, first: int, stop: int) -> "Lists":
        starts = self.starts[first : stop + 1]
        return Lists(starts - starts[0], self.values[starts[0] : starts[-1]])

    def where(self, kept: np.ndarray) -> "Lists":
        return Lists(starts_of(kept)[self.starts], self.values[kept])

    def holding(self, values: np.ndarray) -> "Lists":
        return Lists(self.starts, values)

    def column(self) -> pa.Array:
        return pa.ListArray.from_arrays(self.starts.astype(np.int32), self.values)

    def pack(self) -> pa.Array:
        """Each list as bytes, which Spark copies whole, where it would convert an array value by value."""
        values = np.ascontiguousarray(self.values)
        offsets = self.starts * (values.itemsize * int(np.prod(values.shape[1:])))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values.reshape(-1).view(np.uint8))]
        return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).cast(pa.binary())


def writable(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Arrow's arrays are read-only or not as their chunks fall, and numba would compile a kernel for each case."""
    return np.require(column.to_numpy(zero_copy_only=False), requirements="W")


def starts_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def places(keys: np.ndarray, among: np.ndarray | pa.ChunkedArray) -> np.ndarray:
    """Where each key is among the others, or -1."""
    return writable(pc.index_in(pa.array(keys), value_set=pa.array(np.asarray(among))).fill_null(-1))


def renumber(*keys: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct keys, and each array as places among them."""
    coded = pa.array(np.concatenate(keys, dtype=np.int64)).dictionary_encode()
    return writable(coded.dictionary), np.split(writable(coded.indices), np.cumsum([len(part) for part in keys[:-1]]))
