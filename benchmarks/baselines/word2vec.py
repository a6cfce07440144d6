"""word2vec's own step: each pair has its own negatives, and each of them is a dot product and two row updates.

It is vectorised, and prefetches the next pair's rows. Rows are laid out as in `kernels.skipgram`.
"""

import numba
import numpy as np

from psembed.psserver.kernels.simd import LINE, add_row, prefetch

F = np.float32
DRAWS = 5


def pairs_of(walks: np.ndarray, window: int, random: np.random.Generator) -> np.ndarray:
    """(token, context) in the walks' order. As in word2vec, each token's window has a random width."""
    length, offsets = walks.shape[1], np.r_[-window:0, 1 : window + 1]
    places = np.arange(length)[:, None] + offsets
    within = (abs(offsets) <= random.integers(1, window + 1, (*walks.shape, 1))) & (places >= 0) & (places < length)
    walk, token, slot = np.nonzero(within)
    return np.c_[walks[walk, token], walks[walk, places[token, slot]]]


@numba.njit(nogil=True, fastmath=True, error_model="numpy")
def train(rows: np.ndarray, pairs: np.ndarray, rate: float) -> None:
    """A row of `pairs` is a token, its context, and its negatives."""
    width = rows.shape[2]
    step = np.empty(width, F)
    for pair in range(len(pairs)):
        u, ahead = rows[pairs[pair, 0], 0], min(pair + 1, len(pairs) - 1)
        step[:] = 0
        for k in range(1, pairs.shape[1]):
            for c in range(0, width, LINE):
                prefetch(rows, (np.int64(pairs[ahead, k]) * 2 + 1) * width + c)
            v, product = rows[pairs[pair, k], 1], F(0)
            for c in range(width):
                product += u[c] * v[c]
            error = (F(k == 1) - F(1) / (F(1) + np.exp(-product))) * F(rate)
            add_row(step, 0, error, v, 0, width)
            add_row(v, 0, error, u, 0, width)
        add_row(u, 0, F(1), step, 0, width)
