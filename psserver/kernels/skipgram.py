"""Skip-gram with negative sampling on column slices, and the worker's share of its step.

`rows[node]` is the node's U row and then its V row, each padded with zeros to whole cache lines; `history[node]`
is their two Adagrad sums. A batch is `tokens`, the walks end to end, with their `lengths`, and `negatives[walk]`.
A walk of n tokens has n * NEGATIVES slots of u[token] . v[negative], then n * 2 * window slots of
u[token] . v[context], far left to far right. A context beyond the walk's end has the product 0 and no effect.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from psembed.psserver import kernels
from psembed.psserver.kernels import ROWS, inline, kernel, mix, uniform
from psembed.psserver.kernels.simd import (
    LANES,
    LINE,
    TILE,
    add_product,
    add_row,
    copy_lines,
    prefetch,
    product,
    squared_length,
    transpose8,
    weighed_sigmoids,
)
from psembed.psserver.machine import usable_cores
from psembed.psserver.specs import NEGATIVES, STEPS_PER_LOGIT, whole_lines

F = np.float32
at = np.uint64  # an unsigned index spares numba's test for a negative one, which stops loops from vectorising
wide: Any = np.int64
U, V = 0, 1
GUARD = TILE - 1  # zeros on each side of a token's band, so that a tile's rows can share one range of contexts
UNIT = F(1 / STEPS_PER_LOGIT)
HASH_BITS = 12  # of the table that finds a walk's repeated nodes, which the longest walk fills to a quarter

_LOGIT = np.arange(256).astype(np.int8) / STEPS_PER_LOGIT
POSITIVE_LOSS = np.logaddexp(0, -_LOGIT)
NEGATIVE_LOSS = np.logaddexp(0, _LOGIT)

LOSS_SAMPLE = 16  # the loss is measured on one walk in this many


def initialise(rows: np.ndarray, seed: int, first_column: int, columns: int, bound: float) -> None:
    """U is uniform in +-bound by a hash of (seed, node, column), whatever the slicing, and V is its copy.

    Every core takes a part, since most of the time goes to the first touch of each page.
    """
    cores = usable_cores()
    parts = pairwise(len(rows) * k // cores for k in range(cores + 1))
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(lambda part: _initialise(rows, *part, seed, first_column, columns, bound), parts))


@kernel
def _initialise(rows: Any, first: int, end: int, seed: int, first_column: int, columns: int, bound: float) -> None:
    for node in range(first, end):
        key = mix(mix(seed, ROWS), node)
        for c in range(columns):
            rows[node, U, c] = rows[node, V, c] = (2 * uniform(mix(key, first_column + c)) - 1) * bound


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float32 zeros that start on a cache line."""
    size = math.prod(shape)
    space = np.zeros(size + LINE, F)
    skip = -space.ctypes.data // 4 % LINE
    return space[skip : skip + size].reshape(shape)


def scratch(*sizes: int) -> list[np.ndarray]:
    """Made outside the kernels, since numba takes longer to compile NumPy's functions than the loops."""
    ends = list(accumulate((whole_lines(size) + LINE for size in sizes), initial=0))
    space = aligned_zeros(ends[-1])
    return [space[first:end] for first, end in pairwise(ends)]


@inline
def _gather(out: Any, first: int, rows: Any, nodes: Any, start: int, count: int, matrix: int, zeros: int) -> None:
    """Copy one matrix's rows for `count` nodes to rows `first` on of `out`, and clear `zeros` rows after them."""
    width = rows.shape[2]
    for i in range(count):
        copy_lines(out, (first + i) * width, rows, (np.int64(nodes[at(start + i)]) * 2 + matrix) * width, width)
    for t in range((first + count) * width, (first + count + zeros) * width):
        out[at(t)] = 0


@inline
def _transpose(out: Any, out_row: int, a: Any, count: int, width: int) -> None:
    for i in range(0, count, LANES):
        for c in range(0, width, LANES):
            transpose8(out, c * out_row + i, out_row, a, i * width + c, width)


@inline
def _prefetch(rows: Any, history: Any, nodes: Any, first: int, matrix: int) -> None:
    """Start loading one matrix's rows for two nodes of the next walk. With more at a time, the processor stalls."""
    width = rows.shape[2]
    for place in range(first, min(first + 2, len(nodes))):
        node = np.int64(nodes[at(place)])
        prefetch(history, node * 2)
        for c in range(0, width, LINE):
            prefetch(rows, (node * 2 + matrix) * width + c)


def _room_for_copies(width: int, lengths: np.ndarray, window: int) -> tuple[np.ndarray, ...]:
    """For a walk's U and V rows, which have `window` rows of zeros before them, and its negatives' V rows."""
    padded = int(lengths.max()) + 2 * window + 2 * TILE
    return tuple(scratch(padded * width, padded * width, NEGATIVES * width))


@kernel
def _copy_rows(rows: Any, batch: Any, walk: int, start: int, copies: Any) -> None:
    tokens, lengths, negatives, window = batch
    u, v, noise = copies
    _gather(u, window, rows, tokens, start, wide(lengths[walk]), U, window + TILE)
    _gather(v, window, rows, tokens, start, wide(lengths[walk]), V, window + TILE)
    _gather(noise, 0, rows, negatives, walk * NEGATIVES, NEGATIVES, V, 0)


def dots(
    rows: np.ndarray, history: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, negatives: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """This slice's part of every slot's dot product, as int8 multiples of one scale a walk."""
    shape = rows.shape[2], lengths, window
    out = np.empty(len(tokens) * (NEGATIVES + 2 * window), np.int8)
    scales = np.empty(len(lengths), F)
    batch = tokens, lengths, negatives.ravel(), window
    _dots(rows, history, batch, _room_for_copies(*shape), _room_for_dots(*shape), out, scales)
    return out, scales


def _room_for_dots(width: int, lengths: np.ndarray, window: int) -> tuple[Any, ...]:
    slots = NEGATIVES + 2 * window
    longest = int(lengths.max()) + TILE
    span = whole_lines(2 * window + TILE)  # room for the contexts that a tile's products cover
    padded = whole_lines(longest + span) | LINE  # an odd number of lines, so that a column's share no set of the cache
    v_t, noise_t, band, part = scratch(width * padded, width * NEGATIVES, TILE * span, longest * slots)
    return span, padded, v_t, noise_t, band, part, part.view(np.int32)


@kernel
def _dots(rows: Any, history: Any, batch: Any, copies: Any, work: Any, out: Any, scales: Any) -> None:
    _, lengths, _, window = batch
    part, bits = work[-2:]
    slots = NEGATIVES + 2 * window
    start = wide(0)
    for walk in range(len(lengths)):
        n = wide(lengths[walk])
        _copy_rows(rows, batch, walk, start, copies)
        _multiply(rows, history, batch, walk, start, copies, work, wide(2))
        scales[walk] = (_largest(bits, n * slots) + F(1e-20)) / F(127)
        inverse = F(1) / scales[walk]
        for t in range(n * slots):
            out[at(start * slots + t)] = np.int8(np.int32(np.rint(part[at(t)] * inverse)))
        start += n


@inline
def _largest(bits: Any, count: int) -> Any:
    """The largest magnitude, found on the floats' bits: that vectorises, and a NaN wins."""
    top = np.int32(0)
    for t in range(count):
        top = np.int32(max(top, np.int32(bits[at(t)] & 0x7FFFFFFF)))
    return np.int32(top).view(F)


@kernel
def _multiply(
    rows: Any, history: Any, batch: Any, walk: int, start: int, copies: Any, work: Any, matrices: int
) -> None:
    """Fill `part` with one walk's products, and prefetch the next walk's rows of the first `matrices`."""
    tokens, lengths, negatives, window = batch
    u, v, noise = copies
    span, padded, v_t, noise_t, band, part, _ = work
    width = rows.shape[2]
    n = wide(lengths[walk])
    _transpose(v_t, padded, v, n + 2 * window, width)
    _transpose(noise_t, NEGATIVES, noise, NEGATIVES, width)
    for i in range(0, n, TILE):
        own = (i + window) * width
        for matrix in range(matrices):
            _prefetch(rows, history, tokens, start + n + i, matrix)
        if i < 2 * NEGATIVES and matrices > 1:
            _prefetch(rows, history, negatives, (walk + 1) * NEGATIVES + i // 2, V)
        product(part, i * NEGATIVES, NEGATIVES, u, own, width, 1, noise_t, 0, NEGATIVES, width, NEGATIVES)
    for i in range(0, n, TILE):
        own = (i + window) * width
        for matrix in range(matrices):
            _prefetch(rows, history, tokens, start + n + i + 2, matrix)
        product(band, 0, span, u, own, width, 1, v_t, i, padded, width, 2 * window + TILE)
        for r in range(TILE):
            source = r * span + r
            target = n * NEGATIVES + (i + r) * 2 * window
            copy_lines(part, target, band, source, window)
            copy_lines(part, target + window, band, source + window + 1, window)


@inline
def _adagrad(rows: Any, history: Any, node: Any, matrix: int, steps: Any, row: int, rate: Any, gain: Any) -> None:
    width = rows.shape[2]
    total = history[at(node), matrix] + squared_length(steps, row * width, width) * gain
    history[at(node), matrix] = total
    add_row(rows, (np.int64(node) * 2 + matrix) * width, rate / np.sqrt(total), steps, row * width, width)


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
    """For each walk, one row-wise Adagrad step for each of its nodes' U and V rows and each negative's V row.

    A context at distance d has the error (1 - sigmoid) / d. With w the sum of 1 / d over a token's contexts, each
    negative has the error -sigmoid * w / NEGATIVES. A row's gradient g is the sum of error * the other row, less
    decay * w * itself for a token; then history += gain * sum(g ** 2), and row += rate * g / sqrt(history).
    A node that occurs several times in the walk takes one step, by the sum of its tokens' gradients. They all come
    from the same old values, so a step for each would overshoot. No step is longer than rate / sqrt(gain).
    `logits` holds the summed dot products as int8, viewed as uint8.
    """
    batch = tokens, lengths, negatives.ravel(), window
    copies = _room_for_copies(rows.shape[2], lengths, window)
    work, repeats = _room_for_steps(rows.shape[2], tokens, lengths, window)
    _adjust(rows, history, batch, copies, work, repeats, logits.view(np.int8), (gain, rate, decay))


def _room_for_steps(width: int, tokens: np.ndarray, lengths: np.ndarray, window: int) -> tuple[Any, Any]:
    longest = int(lengths.max()) + TILE
    # The errors g have `window` rows of zeros before the walk. A row of g: negatives, guard, band, guard.
    stride = NEGATIVES + 2 * window + 1 + 2 * GUARD
    g, step_u, step_v = scratch((longest + 2 * window + TILE) * stride, TILE * width, TILE * width)
    logits = np.empty(longest * (NEGATIVES + 2 * window) + LINE, np.int8)  # one walk's, and room to read past them
    work = logits, g, step_u, step_v, np.ones(NEGATIVES, F), *_context_weights(window)
    return work, (*_find_repeats(tokens, lengths), aligned_zeros(longest * 2 * width))


def _find_repeats(tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token, its node's previous place in the walk or -1, and whether this is the node's last place."""
    previous = np.full(len(tokens), -1, np.int32)
    last = np.ones(len(tokens), np.bool_)
    _link_repeats(tokens, lengths, np.full(1 << HASH_BITS, -1, np.int32), previous, last)
    return previous, last


@kernel
def _link_repeats(tokens: Any, lengths: Any, table: Any, previous: Any, last: Any) -> None:
    """`table` holds places in the batch, by linear probing. Those before the current walk count as empty."""
    start = 0
    for length in lengths:
        for place in range(start, start + wide(length)):
            node = tokens[at(place)]
            slot = (wide(node) * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - HASH_BITS)
            seen = table[at(slot)]
            while seen >= start and tokens[at(seen)] != node:
                slot = (slot + 1) & ((1 << HASH_BITS) - 1)
                seen = table[at(slot)]
            if seen >= start:
                previous[at(place)] = seen - start
                last[at(seen)] = False
            table[at(slot)] = place
        start += wide(length)


@cache
def _context_weights(window: int) -> list[np.ndarray]:
    """The weights of the left and of the right contexts, each followed by zeros, and the sums of the nearest."""
    near = 1 / np.arange(1, window + 1)
    zeros = np.zeros(LINE)
    return [weights.astype(F) for weights in (np.r_[near[::-1], zeros], np.r_[near, zeros], np.r_[0, near.cumsum()])]


@kernel
def _adjust(rows: Any, history: Any, batch: Any, copies: Any, work: Any, repeats: Any, logits: Any, pace: Any) -> None:
    _, lengths, _, window = batch
    own = work[0]
    slots = NEGATIVES + 2 * window
    start = wide(0)
    for walk in range(len(lengths)):
        _copy_rows(rows, batch, walk, start, copies)
        for t in range(wide(lengths[walk]) * slots):
            own[at(t)] = logits[at(start * slots + t)]
        _step(rows, history, batch, walk, start, copies, work, repeats, pace, wide(2))
        start += wide(lengths[walk])


@kernel
def _step(
    rows: Any, history: Any, batch: Any, walk: int, start: int,
    copies: Any, work: Any, repeats: Any, pace: Any, matrices: int,
) -> None:  # fmt: skip
    """Move one walk's rows by its logits, and prefetch the next walk's rows of the last `matrices`."""
    tokens, lengths, negatives, window = batch
    u, v, noise = copies
    logits, g, step_u, step_v, even, left, right, reach = work
    previous, last, sums = repeats  # `sums` has the U and V gradients so far, at each place that is not the last
    gain, rate, decay = pace
    width = rows.shape[2]
    span = 2 * window + TILE
    band = NEGATIVES + GUARD
    stride = NEGATIVES + 2 * window + 1 + 2 * GUARD
    n = wide(lengths[walk])
    for i in range(n):
        share = -(reach[at(min(i, window))] + reach[at(min(n - 1 - i, window))]) / F(NEGATIVES)
        source = n * NEGATIVES + 2 * i * window
        target = (i + window) * stride
        weighed_sigmoids(g, target, share, even, logits, i * NEGATIVES, UNIT, NEGATIVES)
        weighed_sigmoids(g, target + band, F(1), left, logits, source, -UNIT, window)
        weighed_sigmoids(g, target + band + window + 1, F(1), right, logits, source + window, -UNIT, window)
    ahead = start + n
    for i in range(0, n, TILE):
        own = (i + window) * stride
        seen = i * stride + band + 2 * window
        for matrix in range(2 - matrices, 2):
            _prefetch(rows, history, tokens, ahead + i, matrix)
        product(step_u, 0, width, g, own, stride, 1, noise, 0, width, NEGATIVES, width)
        add_product(step_u, 0, width, g, own + band, stride - 1, 1, v, i * width, width, span, width)
        for matrix in range(2 - matrices, 2):
            _prefetch(rows, history, tokens, ahead + i + 2, matrix)
        product(step_v, 0, width, g, seen, 1, stride - 1, u, i * width, width, span, width)
        for r in range(min(TILE, n - i)):
            shrink = -decay * (reach[at(min(i + r, window))] + reach[at(min(n - 1 - i - r, window))])
            add_row(step_u, r * width, shrink, u, (i + r + window) * width, width)
            add_row(step_v, r * width, shrink, v, (i + r + window) * width, width)
        for r in range(min(TILE, n - i)):
            place = at(start + i + r)
            earlier = wide(previous[place])
            if earlier >= 0:
                add_row(step_u, r * width, F(1), sums, (earlier * 2 + U) * width, width)
                add_row(step_v, r * width, F(1), sums, (earlier * 2 + V) * width, width)
            if last[place]:
                _adagrad(rows, history, tokens[place], U, step_u, r, rate, gain)
                _adagrad(rows, history, tokens[place], V, step_v, r, rate, gain)
            else:
                copy_lines(sums, ((i + r) * 2 + U) * width, step_u, r * width, width)
                copy_lines(sums, ((i + r) * 2 + V) * width, step_v, r * width, width)
    for k in range(0, NEGATIVES, TILE):
        product(step_v, 0, width, g, window * stride + k, 1, stride, u, window * width, width, n, width)
        for r in range(TILE):
            if r % 2 == 0:
                _prefetch(rows, history, negatives, (walk + 1) * NEGATIVES + k + r, V)
            _adagrad(rows, history, negatives[at(walk * NEGATIVES + k + r)], V, step_v, r, rate, gain)


@kernel
def draw_ranges(seed: int, first: int, count: int, size: int, bounds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The first rows of the NEGATIVES / size ranges of each of the draws first .. first + count.

    Bucket b holds the rows bounds[b] .. bounds[b + 1], and `shares` is the buckets' cumulative probability.
    A row is drawn, and stands for the aligned range that holds it.
    """
    out = np.empty((count, NEGATIVES // size), np.int32)
    for walk in range(count):
        key = mix(mix(seed, kernels.NEGATIVES), first + walk)
        for k in range(out.shape[1]):
            bucket = min(np.searchsorted(shares, uniform(mix(key, 2 * k)), "right"), len(shares) - 1)
            row = bounds[bucket] + np.int64(uniform(mix(key, 2 * k + 1)) * (bounds[bucket + 1] - bounds[bucket]))
            out[walk, k] = row // size * size
    return out


def sum_parts(parts: Sequence[tuple[np.ndarray, np.ndarray]], lengths: np.ndarray, slots: int) -> np.ndarray:
    """Each slice's int8 products and their scales, added up to one-byte logits: int8, viewed as uint8."""
    dots, scales = map(np.stack, zip(*parts, strict=True))
    logits = np.empty(dots.shape[1], np.int8)
    _sum_parts(dots, scales, lengths, slots, np.empty(int(lengths.max()) * slots, F), logits)
    return logits.view(np.uint8)


@kernel
def _sum_parts(dots: Any, scales: Any, lengths: Any, slots: int, total: Any, logits: Any) -> None:
    """A walk at a time, so that the float sums stay in the cache."""
    start = wide(0)
    for walk in range(len(lengths)):
        size = wide(lengths[walk]) * slots
        for t in range(size):
            total[at(t)] = 0
        for k in range(len(dots)):
            part = dots[k]
            factor = scales[k, walk] * F(STEPS_PER_LOGIT)
            for t in range(size):
                total[at(t)] += factor * F(part[at(start + t)])
        for t in range(size):
            logits[at(start + t)] = _one_byte(total[at(t)])
        start += size


@inline
def _one_byte(steps: Any) -> Any:
    return np.int8(np.int32(np.rint(min(F(127), max(F(-127), steps)))))


def train(
    rows: np.ndarray,
    history: np.ndarray,
    tokens: np.ndarray,
    lengths: np.ndarray,
    negatives: np.ndarray,
    window: int,
    gain: np.float32,
    rate: np.float32,
    decay: np.float32,
) -> tuple[float, float]:
    """The products and `adjust` for each walk in turn, on a slice that has every column.

    So a walk's rows are copied once, and its products rounded once. The `loss` is NaN if a product is not finite.
    """
    batch = tokens, lengths, negatives.ravel(), window
    shape = rows.shape[2], lengths, window
    room = _room_for_copies(*shape), _room_for_dots(*shape), *_room_for_steps(rows.shape[2], tokens, lengths, window)
    logits = np.empty(len(tokens) * (NEGATIVES + 2 * window), np.int8)
    finite = _train(rows, history, batch, *room, logits, (gain, rate, decay))
    return loss(logits.view(np.uint8), lengths, window, LOSS_SAMPLE) if finite else (np.nan, 1)


@kernel
def _train(
    rows: Any, history: Any, batch: Any, copies: Any, measuring: Any, moving: Any, repeats: Any, logits: Any, pace: Any
) -> bool:
    """Keeps in `logits` only those of the walks that the loss samples."""
    _, lengths, _, window = batch
    part, bits = measuring[-2:]
    own = moving[0]
    slots = NEGATIVES + 2 * window
    start = wide(0)
    for walk in range(len(lengths)):
        size = wide(lengths[walk]) * slots
        _copy_rows(rows, batch, walk, start, copies)
        _multiply(rows, history, batch, walk, start, copies, measuring, wide(1))
        if not np.isfinite(_largest(bits, size)):
            return False
        for t in range(size):
            own[at(t)] = _one_byte(part[at(t)] * F(STEPS_PER_LOGIT))
        for t in range(size if walk % LOSS_SAMPLE == 0 else 0):
            logits[at(start * slots + t)] = own[at(t)]
        _step(rows, history, batch, walk, start, copies, moving, repeats, pace, wide(1))
        start += wide(lengths[walk])
    return True


@kernel
def loss(logits: np.ndarray, lengths: np.ndarray, window: int, every: int) -> tuple[float, float]:
    """The weighted sum of the pairs' log losses, and the sum of their weights, over one walk in `every`.

    Pairs weigh what they do in `skipgram.adjust`. `logits` is int8 viewed as uint8.
    """
    total = 0.0
    weight = 0.0
    start = 0
    for walk in range(len(lengths)):
        n = wide(lengths[walk])
        for i in range(n if walk % every == 0 else 0):
            centre = start + n * NEGATIVES + (2 * i + 1) * window
            reach = 0.0
            noise = 0.0
            for d in range(1, min(i, window) + 1):
                total += POSITIVE_LOSS[logits[centre - d]] / d
                reach += 1 / d
            for d in range(1, min(n - 1 - i, window) + 1):
                total += POSITIVE_LOSS[logits[centre + d - 1]] / d
                reach += 1 / d
            for k in range(NEGATIVES):
                noise += NEGATIVE_LOSS[logits[start + i * NEGATIVES + k]]
            total += noise * reach / NEGATIVES
            weight += 2 * reach
        start += n * (NEGATIVES + 2 * window)
    return total, weight
