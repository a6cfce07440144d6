"""The two steps of `kernels.skipgram` without quantisation: float32 dot products, and the update from their sums.

A token has a row of slots: its negatives, then its contexts from far left to far right.
"""

import numba
import numpy as np

from psembed.psserver.specs import NEGATIVES

F = np.float32
kernel = numba.njit(nogil=True, fastmath=True, error_model="numpy")


@kernel
def dots(rows: np.ndarray, walks: np.ndarray, negatives: np.ndarray, window: int) -> np.ndarray:
    n = walks.shape[1]
    out = np.zeros((len(walks), n, NEGATIVES + 2 * window), F)
    own, others = np.empty((n, rows.shape[2]), F), np.empty((NEGATIVES + n, rows.shape[2]), F)
    for walk in range(len(walks)):
        _gather(own, others, rows, walks[walk], negatives[walk])
        products = own @ others.T
        for i in range(n):
            for k in range(NEGATIVES):
                out[walk, i, k] = products[i, k]
            for j in range(max(0, i - window), min(n, i + window + 1)):
                if j != i:
                    out[walk, i, NEGATIVES + window + j - i - (j > i)] = products[i, NEGATIVES + j]
    return out


@kernel
def adjust(
    rows: np.ndarray, history: np.ndarray, walks: np.ndarray, negatives: np.ndarray, window: int,
    sigmoids: np.ndarray, gain: float, rate: float, decay: float,
) -> None:  # fmt: skip
    n = walks.shape[1]
    own, others = np.empty((n, rows.shape[2]), F), np.empty((NEGATIVES + n, rows.shape[2]), F)
    errors, weights = np.zeros((n, NEGATIVES + n), F), np.empty(n, F)
    for walk in range(len(walks)):
        _gather(own, others, rows, walks[walk], negatives[walk])
        for i in range(n):
            weights[i] = 0
            for j in range(max(0, i - window), min(n, i + window + 1)):
                if j != i:
                    near, slot = F(1) / F(abs(j - i)), NEGATIVES + window + j - i - (j > i)
                    errors[i, NEGATIVES + j] = (F(1) - sigmoids[walk, i, slot]) * near
                    weights[i] += near
            for k in range(NEGATIVES):
                errors[i, k] = -sigmoids[walk, i, k] * weights[i] / F(NEGATIVES)
        steps, other_steps = errors @ others, errors.T @ own
        for i in range(n):
            shrink, k = F(decay) * weights[i], NEGATIVES + i
            later = i + 1
            while later < n and walks[walk, later] != walks[walk, i]:
                later += 1
            if later < n:  # a node takes one step, at its last place in the walk
                steps[later] += steps[i]
                other_steps[NEGATIVES + later] += other_steps[k]
                weights[later] += weights[i]
            else:
                _adagrad(rows, history, walks[walk, i], 0, steps[i], shrink, own[i], gain, rate)
                _adagrad(rows, history, walks[walk, i], 1, other_steps[k], shrink, others[k], gain, rate)
        for k in range(NEGATIVES):
            _adagrad(rows, history, negatives[walk, k], 1, other_steps[k], F(0), others[k], gain, rate)


@kernel
def _gather(own: np.ndarray, others: np.ndarray, rows: np.ndarray, tokens: np.ndarray, negatives: np.ndarray) -> None:
    for k in range(NEGATIVES):
        for c in range(rows.shape[2]):
            others[k, c] = rows[negatives[k], 1, c]
    for i in range(len(tokens)):
        for c in range(rows.shape[2]):
            own[i, c], others[NEGATIVES + i, c] = rows[tokens[i], 0, c], rows[tokens[i], 1, c]


@kernel
def _adagrad(
    rows: np.ndarray, history: np.ndarray, node: int, matrix: int,
    step: np.ndarray, shrink: float, before: np.ndarray, gain: float, rate: float,
) -> None:  # fmt: skip
    squares = F(0)
    for c in range(len(step)):
        step[c] -= shrink * before[c]
        squares += step[c] * step[c]
    history[node, matrix] += squares * gain
    row, factor = rows[node, matrix], F(rate / np.sqrt(history[node, matrix]))
    for c in range(len(step)):
        row[c] += factor * step[c]
