"""Skip-gram with negative sampling on one column slice: partial dot products, and the update from their sums.

`rows[node]` is the node's U row and then its V row, each padded with zeros to whole cache lines; `history[node]`
is their two Adagrad sums. A batch is `tokens`, the walks end to end, with their `lengths`, and `negatives[walk]`.
A walk of n tokens has n * NEGATIVES slots of u[token] . v[negative], then n * 2 * window slots of
u[token] . v[context], far left to far right. A context beyond the walk's end has the product 0 and no effect.
"""

from typing import Any

import numpy as np

from psembed.psserver.kernels.hashing import ROWS, mix, uniform
from psembed.psserver.kernels.jit import inline, kernel
from psembed.psserver.kernels.simd import (
    LANES,
    LINE,
    TILE,
    add_product16,
    add_row,
    prefetch,
    product16,
    product24,
    set_row,
    squared_length,
    transpose8,
)
from psembed.psserver.specs import NEGATIVES, STEPS_PER_LOGIT

F = np.float32
at = np.uint64  # an unsigned index spares numba's test for a negative one, which stops loops from vectorising
wide: Any = np.int64
U, V = 0, 1
GUARD = TILE - 1  # zeros on each side of a token's band, so that a tile's rows can share one range of contexts

SIGMOID = (1 / (1 + np.exp(-np.arange(256).astype(np.int8) / STEPS_PER_LOGIT))).astype(F)


@kernel
def initialise(rows: np.ndarray, seed: int, first_column: int, columns: int, bound: float) -> None:
    """U is uniform in +-bound by a hash of (seed, node, column), whatever the slicing, and V is its copy."""
    for node in range(len(rows)):
        key = mix(mix(seed, ROWS), node)
        for c in range(columns):
            rows[node, U, c] = rows[node, V, c] = (2 * uniform(mix(key, first_column + c)) - 1) * bound


@inline
def _scratch(size: int) -> Any:
    """Zeros that start on a cache line."""
    space = np.zeros(size + LINE, F)
    skip = -(np.int64(space.ctypes.data) // 4) % LINE
    return space[skip : skip + size]


@inline
def _gather(out: Any, first: int, rows: Any, nodes: Any, start: int, count: int, matrix: int, zeros: int) -> None:
    """Copy one matrix's rows for `count` nodes to rows `first` on of `out`, and clear `zeros` rows after them."""
    width = rows.shape[2]
    for i in range(count):
        set_row(out, (first + i) * width, F(1), rows, (np.int64(nodes[at(start + i)]) * 2 + matrix) * width, width)
    for t in range((first + count) * width, (first + count + zeros) * width):
        out[at(t)] = 0


@inline
def _transpose(out: Any, out_row: int, a: Any, count: int, width: int) -> None:
    for i in range(0, count, LANES):
        for c in range(0, width, LANES):
            transpose8(out, c * out_row + i, out_row, a, i * width + c, width)


@inline
def _prefetch_rows(rows: Any, history: Any, nodes: Any, start: int, count: int, matrix: int) -> None:
    """Start loading what the next walk needs, from `matrix` on, while this one computes."""
    width = rows.shape[2]
    for i in range(start, min(start + count, len(nodes))):
        node = np.int64(nodes[at(i)])
        prefetch(history, node * 2)
        for c in range(matrix * width, 2 * width, LINE):
            prefetch(rows, node * 2 * width + c)


@kernel
def dots(
    rows: np.ndarray, history: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, negatives: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """This slice's part of every slot's dot product, as int8 multiples of one scale a walk."""
    width, slots, noise_nodes = rows.shape[2], NEGATIVES + 2 * window, negatives.ravel()
    longest = lengths.max() + TILE
    span = (2 * window + TILE + 23) // 24 * 24  # contexts that a tile's products cover
    padded = (longest + span) // LINE * LINE + LINE
    u, v, v_t = _scratch(longest * width), _scratch(padded * width), _scratch(width * padded)
    noise, noise_t = _scratch(NEGATIVES * width), _scratch(width * NEGATIVES)
    band, part = _scratch(TILE * span), _scratch(longest * slots)
    bits = part.view(np.int32)
    out, scales = np.empty(len(tokens) * slots, np.int8), np.empty(len(lengths), F)
    start = 0
    for walk in range(len(lengths)):
        n = wide(lengths[walk])
        _gather(u, 0, rows, tokens, start, n, U, 0)
        _gather(v, window, rows, tokens, start, n, V, window)
        _gather(noise, 0, rows, noise_nodes, walk * NEGATIVES, NEGATIVES, V, 0)
        _transpose(v_t, padded, v, n + 2 * window, width)
        _transpose(noise_t, NEGATIVES, noise, NEGATIVES, width)
        for i in range(0, n, TILE):
            _prefetch_rows(rows, history, tokens, start + n + i, TILE, U)
            for k in range(0, NEGATIVES, 16):
                product16(part, i * NEGATIVES + k, NEGATIVES, u, i * width, width, 1, noise_t, k, NEGATIVES, width)
        for i in range(0, n, TILE):
            if i < NEGATIVES:
                _prefetch_rows(rows, history, noise_nodes, (walk + 1) * NEGATIVES + i, TILE, V)
            for j in range(0, span, 24):
                product24(band, j, span, u, i * width, width, 1, v_t, i + j, padded, width)
            for r in range(TILE):
                source, target = r * span + r, n * NEGATIVES + (i + r) * 2 * window
                for j in range(window):
                    part[at(target + j)] = band[at(source + j)]
                    part[at(target + window + j)] = band[at(source + window + 1 + j)]
        top = np.int32(0)  # the largest magnitude, found on the bits: that vectorises, and a NaN wins
        for t in range(n * slots):
            top = np.int32(max(top, np.int32(bits[at(t)] & 0x7FFFFFFF)))
        scales[walk] = (np.int32(top).view(F) + F(1e-20)) / F(127)
        inverse, first = F(1) / scales[walk], start * slots
        for t in range(n * slots):
            out[at(first + t)] = np.int8(np.int32(np.rint(part[at(t)] * inverse)))
        start += n
    return out, scales


@inline
def _adagrad(rows: Any, history: Any, node: Any, matrix: int, steps: Any, row: int, rate: Any, gain: Any) -> None:
    width = rows.shape[2]
    total = history[at(node), matrix] + squared_length(steps, row * width, width) * gain
    history[at(node), matrix] = total
    add_row(rows, (np.int64(node) * 2 + matrix) * width, rate / np.sqrt(total), steps, row * width, width)


@kernel
def adjust(
    rows: np.ndarray,
    history: np.ndarray,
    tokens: np.ndarray,
    lengths: np.ndarray,
    negatives: np.ndarray,
    window: int,
    logits: np.ndarray,
    gain: np.float32,
    rate: np.float32,
    decay: np.float32,
) -> None:
    """One row-wise Adagrad step for each token's U and V rows and each negative's V row, a walk at a time.

    A context at distance d has the error (1 - sigmoid) / d. With w the sum of 1 / d over a token's contexts, each
    negative has the error -sigmoid * w / NEGATIVES. A row's gradient g is the sum of error * the other row, less
    decay * w * itself for a token; then history += gain * sum(g ** 2), and row += rate * g / sqrt(history).
    `logits` holds the summed dot products as int8, viewed as uint8.
    """
    width, slots, noise_nodes = rows.shape[2], NEGATIVES + 2 * window, negatives.ravel()
    longest, span = lengths.max() + TILE, 2 * window + TILE
    # u, v and the errors g have `window` rows of zeros before the walk. A row of g: negatives, guard, band, guard.
    band, stride = NEGATIVES + GUARD, NEGATIVES + 2 * window + 1 + 2 * GUARD
    u, v, g = (
        _scratch((longest + span) * width),
        _scratch((longest + span) * width),
        _scratch((longest + span) * stride),
    )
    noise, step_u, step_v = _scratch(NEGATIVES * width), _scratch(TILE * width), _scratch(TILE * width)
    near, reach = np.zeros(window + 1, F), np.zeros(window + 1, F)
    for d in range(1, window + 1):
        near[d] = F(1) / F(d)
        reach[d] = reach[d - 1] + near[d]
    start = 0
    for walk in range(len(lengths)):
        n = wide(lengths[walk])
        _gather(u, window, rows, tokens, start, n, U, window + TILE)
        _gather(v, window, rows, tokens, start, n, V, window + TILE)
        _gather(noise, 0, rows, noise_nodes, walk * NEGATIVES, NEGATIVES, V, 0)
        for i in range(n):
            share = -(reach[min(i, window)] + reach[min(n - 1 - i, window)]) / F(NEGATIVES)
            source, target = start * slots + i * NEGATIVES, (i + window) * stride
            for k in range(NEGATIVES):
                g[at(target + k)] = share * SIGMOID[logits[at(source + k)]]
            source, target = start * slots + n * NEGATIVES + (2 * i + 1) * window, target + band + window
            for d in range(1, window + 1):
                g[at(target - d)] = near[at(d)] * (F(1) - SIGMOID[logits[at(source - d)]])
                g[at(target + d)] = near[at(d)] * (F(1) - SIGMOID[logits[at(source + d - 1)]])
        for i in range(0, n, TILE):
            _prefetch_rows(rows, history, tokens, start + n + i, TILE, U)
            own = (i + window) * stride
            for c in range(0, width, 16):
                product16(step_u, c, width, g, own, stride, 1, noise, c, width, NEGATIVES)
                add_product16(step_u, c, width, g, own + band, stride - 1, 1, v, i * width + c, width, span)
                product16(
                    step_v, c, width, g, i * stride + band + 2 * window, 1, stride - 1, u, i * width + c, width, span
                )
            for r in range(min(TILE, n - i)):
                shrink = -decay * (reach[min(i + r, window)] + reach[min(n - 1 - i - r, window)])
                add_row(step_u, r * width, shrink, u, (i + r + window) * width, width)
                add_row(step_v, r * width, shrink, v, (i + r + window) * width, width)
            for r in range(min(TILE, n - i)):
                _adagrad(rows, history, tokens[at(start + i + r)], U, step_u, r, rate, gain)
                _adagrad(rows, history, tokens[at(start + i + r)], V, step_v, r, rate, gain)
        for k in range(0, NEGATIVES, TILE):
            _prefetch_rows(rows, history, noise_nodes, (walk + 1) * NEGATIVES + k, TILE, V)
            for c in range(0, width, 16):
                product16(step_v, c, width, g, window * stride + k, 1, stride, u, window * width + c, width, n)
            for r in range(TILE):
                _adagrad(rows, history, noise_nodes[at(walk * NEGATIVES + k + r)], V, step_v, r, rate, gain)
        start += n
