"""The adjacency product on one column slice, whose rows are laid out as in `skipgram`."""

import numpy as np

from psembed.psserver.kernels.jit import kernel
from psembed.psserver.kernels.simd import LINE, add_row, prefetch

AHEAD = 8  # entries, whose rows are on their way from memory


@kernel
def multiply(
    rows: np.ndarray, counts: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, u: np.float32, v: np.float32
) -> np.ndarray:
    """For each list, the sum of weight * (u * U[neighbour] + v * V[neighbour]). A factor of 0 skips its matrix."""
    width, entry = rows.shape[2], 0
    out = np.zeros((len(counts), width), np.float32)
    for i in range(len(counts)):
        for _ in range(counts[i]):
            if entry + AHEAD < len(neighbours):
                coming = np.int64(neighbours[entry + AHEAD]) * 2 * width
                for c in range(0 if u != 0 else width, 2 * width if v != 0 else width, LINE):
                    prefetch(rows, coming + c)
            first = np.int64(neighbours[entry]) * 2 * width
            if u != 0:
                add_row(out, i * width, u * weights[entry], rows, first, width)
            if v != 0:
                add_row(out, i * width, v * weights[entry], rows, first + width, width)
            entry += 1
    return out
