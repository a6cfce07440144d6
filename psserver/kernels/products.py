"""Products of adjacency lists with a slice's rows, and writing rows back. The layout of `rows` is in `skipgram`."""

from typing import Any

import numpy as np

from psembed.psserver.kernels import inline, kernel
from psembed.psserver.kernels.simd import LINE, TILE, add_product, add_row, prefetch, product, set_row, squared_length
from psembed.psserver.kernels.skipgram import aligned_zeros

F = np.float32
at = np.uint64

AHEAD = 8  # entries, whose rows are on their way from memory
BLOCK = 32  # rows that meet a panel of the mixing while it is in the nearest cache
PANEL = 64


@inline
def _fetch(rows: Any, lists: Any, first: int, end: int) -> int:
    """Start loading the rows of the entries first .. end, and give the first entry that is still to load."""
    _, neighbours, _, u, v = lists
    width = rows.shape[2]
    for entry in range(first, min(end, len(neighbours))):
        start = np.int64(neighbours[at(entry)]) * 2 * width
        for c in range(0 if u != 0 else width, 2 * width if v != 0 else width, LINE):
            prefetch(rows, start + c)
    return max(first, end)


@kernel
def _add_lists(out: Any, rows: Any, lists: Any, first: int, end: int, entry: int, fetched: int) -> tuple[int, int]:
    """Add the sums of the lists first .. end, which begin at `entry`, to `out`. Gives `entry` and `fetched` after."""
    counts, neighbours, weights, u, v = lists
    width = rows.shape[2]
    for i in range(end - first):
        for _ in range(counts[at(first + i)]):
            fetched = _fetch(rows, lists, fetched, entry + AHEAD)
            start = np.int64(neighbours[at(entry)]) * 2 * width
            if u != 0:
                add_row(out, i * width, u * weights[at(entry)], rows, start, width)
            if v != 0:
                add_row(out, i * width, v * weights[at(entry)], rows, start + width, width)
            entry += 1
    return entry, fetched


def multiply(rows: np.ndarray, lists: tuple[Any, ...]) -> np.ndarray:
    """For each list, the sum of weight * (u * U[neighbour] + v * V[neighbour]). A factor of 0 skips its matrix.

    `lists` is (counts, neighbours, weights, u, v).
    """
    out = aligned_zeros(len(lists[0]), rows.shape[2])
    _add_lists(out, rows, lists, 0, len(out), 0, 0)
    return out


class Propagator:
    """A call gives the rows of `multiply` @ mixing, each scaled to length 1 unless it is zero, until the next call."""

    def __init__(self, rows: np.ndarray, mixing: np.ndarray) -> None:
        width = rows.shape[2]
        self._rows = rows
        self._columns = len(mixing)
        self._mixing = aligned_zeros(width, width)
        self._mixing[: len(mixing), : len(mixing)] = mixing
        self._sums = aligned_zeros(BLOCK, width)
        self._out = aligned_zeros(0, width)
        self._gram = np.zeros((width, width))

    def __call__(self, lists: tuple[Any, ...]) -> np.ndarray:
        count = len(lists[0])
        if len(self._out) < count + TILE:
            self._out = aligned_zeros(count + TILE, self._rows.shape[2])
        gram = aligned_zeros(*self._gram.shape)
        _propagate(self._rows, lists, self._mixing, self._sums, self._out, gram)
        self._gram += gram
        return self._out[:count]

    def gram(self) -> np.ndarray:
        """Of all the rows that it gave."""
        upper = self._gram[: self._columns, : self._columns]
        return np.where(np.tri(self._columns, dtype=np.bool_), upper.T, upper).astype(F)


@kernel
def _propagate(rows: Any, lists: Any, mixing: Any, sums: Any, out: Any, gram: Any) -> None:
    """Fills only the upper triangle of `gram`. A block's products are made while the next block's rows arrive."""
    count = len(lists[0])
    width = rows.shape[2]
    entry = fetched = np.int64(0)
    for first in range(0, count, BLOCK):
        n = min(BLOCK, count - first)
        start = first * width
        for r in range(BLOCK):
            for c in range(width):
                sums[at(r), at(c)] = 0
        entry, fetched = _add_lists(sums, rows, lists, first, first + n, entry, fetched)
        for c in range(0, width, PANEL):
            for r in range(0, n, TILE):
                fetched = _fetch(rows, lists, fetched, min(fetched + TILE, entry + AHEAD * BLOCK))
                columns = min(PANEL, width - c)
                product(out, start + r * width + c, width, sums, r * width, width, 1, mixing, c, width, width, columns)
        for row in range(start, start + n * width, width):
            set_row(out, row, F(1) / max(np.sqrt(squared_length(out, row, width)), F(1e-30)), out, row, width)
        for r in range(0, width, TILE):
            fetched = _fetch(rows, lists, fetched, min(fetched + TILE, entry + AHEAD * BLOCK))
            c = r // LINE * LINE
            add_product(gram, r * width + c, width, out, start + r, 1, width, out, start + c, width, n, width - c)


@kernel
def scatter(rows: np.ndarray, nodes: np.ndarray, first_matrix: int, values: np.ndarray) -> None:
    """rows[nodes, first_matrix:] = values, as far as `values` has matrices and columns."""
    _, matrices, columns = values.shape
    width = rows.shape[2]
    for i in range(len(nodes)):
        coming = (np.int64(nodes[at(min(i + AHEAD, len(nodes) - 1))]) * 2 + first_matrix) * width
        for c in range(0, matrices * width, LINE):
            prefetch(rows, coming + c)
        node = at(nodes[i])
        for m in range(matrices):
            for c in range(columns):
                rows[node, at(first_matrix + m), at(c)] = values[i, m, at(c)]
