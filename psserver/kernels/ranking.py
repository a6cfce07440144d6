"""A sampled softmax over cosines: each slice's partial cosines, the errors that a worker finds, and the update.

`rows` and `history` are as in `skipgram`. A batch is `nodes`: its sources, then `each` targets a source, then `count`
negatives a piece. `lengths` cuts the sources into pieces. Every node's row is in U.
A source has count + each slots: one for each of its piece's negatives, then one for each of its targets.

The kernels take a `span` of the batch: its first piece, the end of its pieces, and that first piece's first source.
"""

from typing import Any

import numpy as np

from psembed.psserver.kernels import inline, kernel, mix, uniform
from psembed.psserver.kernels.simd import (
    LANES,
    LINE,
    TILE,
    add_row,
    dot,
    draw_by_lane,
    exponentials,
    prefetch_near,
    product,
    set_row,
    squared_length,
    transpose8,
)
from psembed.psserver.kernels.skipgram import U, scratch
from psembed.psserver.specs import DRAWS

F = np.float32
at = np.uint64
wide: Any = np.int64

STEPS_PER_COSINE = 127
TINY = F(1e-30)  # added to a squared length, so that a row of zeros has the cosine 0
BLOCK = 32  # sources that meet a panel of negatives while it is in the nearest cache
PANEL = 64
AHEAD = 6  # rows between a prefetch and its use

LARGEST_ERROR = 255


@inline
def _start(rows: Any, node: Any) -> Any:
    return (np.int64(node) * 2 + U) * rows.shape[2]


@inline
def _prefetch(rows: Any, history: Any, nodes: Any, place: int) -> None:
    node = nodes[at(min(place + AHEAD, len(nodes) - 1))]
    prefetch_near(history, np.int64(node) * 2)
    for c in range(0, rows.shape[2], LINE):
        prefetch_near(rows, _start(rows, node) + c)


@inline
def _measure(rows: Any, history: Any, nodes: Any, place: int, squares: Any) -> Any:
    """Note a row's squared length. Gives where the row starts, and the inverse of its length."""
    _prefetch(rows, history, nodes, place)
    start = _start(rows, nodes[at(place)])
    squares[at(place)] = squared_length(rows, start, rows.shape[2]) + TINY
    return start, F(1) / np.sqrt(squares[at(place)])


@inline
def _byte(value: Any) -> Any:
    """Clipped, since another session may change a row between its length and its product."""
    return np.int8(np.int32(np.rint(min(F(STEPS_PER_COSINE), max(F(-STEPS_PER_COSINE), value)))))


def cosines(
    rows: np.ndarray, history: np.ndarray, nodes: np.ndarray, lengths: np.ndarray, each: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's cosine within this slice's columns, as int8, and the squared length there of each of `nodes`.

    Cosines need no scale, and a short row's are as exact as a long one's.
    """
    batch = nodes, lengths, int(lengths.sum()), each, count
    work, out, squares = _room_for_cosines(rows.shape[2], batch)
    _cosines(rows, history, batch, (0, len(lengths), 0), work, out, squares)
    return out, squares


def _room_for_cosines(width: int, batch: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    nodes, _, sources, each, count = batch
    work = scratch(BLOCK * width, LANES * width, width * (count + LINE), BLOCK * count)
    return tuple(work), np.empty(sources * (count + each), np.int8), np.empty(len(nodes), F)


@kernel
def _cosines(rows: Any, history: Any, batch: Any, span: Any, work: Any, out: Any, squares: Any) -> None:
    nodes, lengths, sources, each, count = batch
    u, noise, noise_t, part = work
    width = rows.shape[2]
    padded = count + LINE  # so that a column's lines share no set of the cache
    end = span[2]
    for piece in range(span[0], span[1]):
        first = end
        end = end + wide(lengths[piece])
        for k in range(0, count, LANES):
            for r in range(LANES):
                start, inverse = _measure(rows, history, nodes, sources * (1 + each) + piece * count + k + r, squares)
                set_row(noise, r * width, inverse, rows, start, width)
            for c in range(0, width, LANES):
                transpose8(noise_t, c * padded + k, padded, noise, c, width)
        for i in range(first, end, BLOCK):
            n = min(BLOCK, end - i)
            for r in range(n):
                start, inverse = _measure(rows, history, nodes, i + r, squares)
                set_row(u, r * width, inverse * F(STEPS_PER_COSINE), rows, start, width)
            # The targets' rows come from memory while the products are made.
            coming = sources + i * each
            for k in range(0, count, PANEL):
                for r in range(0, n, TILE):
                    for _ in range(TILE):
                        _prefetch(rows, history, nodes, coming)
                        coming += 1
                    columns = min(PANEL, count - k)
                    product(part, r * count + k, count, u, r * width, width, 1, noise_t, k, padded, width, columns)
            for r in range(n):
                slot = (i + r) * (count + each)
                for k in range(count):
                    out[at(slot + k)] = _byte(part[at(r * count + k)])
                for t in range(each):
                    start, inverse = _measure(rows, history, nodes, sources + (i + r) * each + t, squares)
                    out[at(slot + count + t)] = _byte(dot(u, r * width, rows, start, width) * inverse)


def errors(
    parts: np.ndarray, squares: np.ndarray, nodes: np.ndarray, lengths: np.ndarray, each: int, count: int,
    temperature: float,
) -> tuple[np.ndarray, np.ndarray, float]:  # fmt: skip
    """The `errors` and `factors` of `adjust`, and the sum of the sources' losses, from each slice's `cosines`.

    A target's error is 1. A negative's is -each * the softmax of cosine / temperature over the source's negatives,
    of which one that is the source itself takes no part. Most of those errors are tiny, so negative k is put in group
    k % DRAWS, and one of each group is drawn by its softmax to bear the whole group's error. That has the same mean.
    The loss is the cross-entropy of each source's first target among its negatives.
    """
    batch = nodes, lengths, int(lengths.sum()), each, count
    work, out, factors = _room_for_errors(len(parts), batch)
    loss = _errors(parts, squares, batch, (0, len(lengths), 0), F(1 / temperature), work, out, factors)
    return out, factors, loss


def _room_for_errors(slices: int, batch: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    nodes, _, sources, each, count = batch
    work = np.empty((slices, len(nodes)), F), np.empty(count + each, F), np.empty(count, F), np.empty(DRAWS, np.int32)
    return work, np.empty(sources * 2 * DRAWS, np.uint8), np.zeros((3, len(nodes)), F)


@kernel
def _share_out(squares: Any, first: int, end: int, shares: Any, inverses: Any) -> None:
    """For some of `nodes`: the inverse of the whole row's length, and each slice's length over the whole."""
    for place in range(first, end):
        whole = F(0)
        for s in range(len(squares)):
            whole += squares[s, place]
        inverses[place] = F(1) / np.sqrt(whole)
        for s in range(len(squares)):
            shares[s, place] = np.sqrt(squares[s, place]) * inverses[place]


@kernel
def _errors(
    parts: Any, squares: Any, batch: Any, span: Any, sharpness: Any, work: Any, out: Any, factors: Any
) -> float:
    nodes, lengths, sources, each, count = batch
    shares, cosines, sums, drawn = work
    inverses, radial, weights = factors[0], factors[1], factors[2]
    totals = count - DRAWS  # where the groups' running sums end
    loss = 0.0
    end = span[2]
    for piece in range(span[0], span[1]):
        first = end
        end = end + wide(lengths[piece])
        shared = sources * (1 + each) + piece * count
        _share_out(squares, first, end, shares, inverses)
        _share_out(squares, sources + first * each, sources + end * each, shares, inverses)
        _share_out(squares, shared, shared + count, shares, inverses)
        for i in range(first, end):
            slot = i * (count + each)
            targets = sources + i * each
            source = nodes[at(i)]
            for k in range(count + each):
                cosines[at(k)] = 0
            for s in range(len(parts)):
                own = shares[s, at(i)] * F(1 / STEPS_PER_COSINE)
                for k in range(count):
                    cosines[at(k)] += own * shares[s, at(shared + k)] * F(parts[s, at(slot + k)])
                for t in range(each):
                    cosines[at(count + t)] += own * shares[s, at(targets + t)] * F(parts[s, at(slot + count + t)])
            exponentials(sums, sharpness, cosines, count)
            for k in range(count):
                sums[at(k)] *= F(nodes[at(shared + k)] != source)
            point = F(uniform(mix(mix(nodes[at(shared)], source), i)))
            draw_by_lane(drawn, sums, count, point)
            top = F(2.0**-100)
            for j in range(DRAWS):
                top = max(top, sums[at(totals + j)])
            total = wide(0)
            for j in range(DRAWS):
                error = np.int32(sums[at(totals + j)] * (F(LARGEST_ERROR) / top) + F(0.5)) & LARGEST_ERROR
                out[at(2 * i * DRAWS + j)] = drawn[at(j)]
                out[at((2 * i + 1) * DRAWS + j)] = error
                total += error
            loss += np.log1p(top * (total / LARGEST_ERROR) * np.exp(-cosines[at(count)] * sharpness))
            weight = weights[at(i)] = F(each) / F(max(total, 1))
            along = F(0)
            for t in range(each):
                weights[at(targets + t)] = 1
                radial[at(targets + t)] = cosines[at(count + t)]
                along += cosines[at(count + t)]
            for j in range(DRAWS):
                k = drawn[at(j)] * DRAWS + j
                part = weight * F(out[at((2 * i + 1) * DRAWS + j)]) * cosines[at(k)]
                radial[at(shared + k)] -= part
                along -= part
            radial[at(i)] = along
    return loss


@inline
def _adagrad(rows: Any, history: Any, node: Any, steps: Any, steps_at: int, inverse: Any, rate: Any, gain: Any) -> None:
    width = rows.shape[2]
    total = history[at(node), U] + squared_length(steps, steps_at, width) * inverse * inverse * gain
    history[at(node), U] = total
    add_row(rows, _start(rows, node), rate * inverse / np.sqrt(total), steps, steps_at, width)


def adjust(
    rows: np.ndarray,
    history: np.ndarray,
    nodes: np.ndarray,
    lengths: np.ndarray,
    each: int,
    count: int,
    errors: np.ndarray,
    factors: np.ndarray,
    gain: np.float32,
    rate: np.float32,
) -> None:
    """One row-wise Adagrad step for each of `nodes`.

    `errors` is uint8 [source][2][DRAWS]: the position of the drawn negative within each group, and then its error, of
    which the largest is LARGEST_ERROR. `factors[:, place]` is three numbers for each of `nodes`, which need all the
    columns: the inverse of the row's length, the sum over its slots of error * cosine, and a weight. A target's error
    is its weight, and a drawn negative's is -its byte * the source's weight.

    With d = row * inverse, a row's gradient is (the sum of error * the other row's d, less that sum * d) * inverse,
    and its step is as in `skipgram.adjust`. A piece reads its negatives first and moves them last. In between, it
    reads each source, and then moves its targets and itself.
    """
    batch = nodes, lengths, int(lengths.sum()), each, count
    work = _room_for_steps(rows.shape[2], count)
    _adjust(rows, history, batch, (0, len(lengths), 0), errors, factors, gain, rate, work)


def _room_for_steps(width: int, count: int) -> Any:
    return tuple(scratch(width, width, width, count * width, count * width))


@kernel
def _adjust(
    rows: Any, history: Any, batch: Any, span: Any, errors: Any, factors: Any, gain: Any, rate: Any, work: Any
) -> None:
    nodes, lengths, sources, each, count = batch
    u, step_u, step_v, noise, step_noise = work
    inverses, radial, weights = factors[0], factors[1], factors[2]
    width = rows.shape[2]
    end = span[2]
    for piece in range(span[0], span[1]):
        first = end
        end = end + wide(lengths[piece])
        shared = sources * (1 + each) + piece * count
        for k in range(count):
            _prefetch(rows, history, nodes, shared + k)
            set_row(noise, k * width, inverses[at(shared + k)], rows, _start(rows, nodes[at(shared + k)]), width)
            set_row(step_noise, k * width, -radial[at(shared + k)], noise, k * width, width)
        for i in range(first, end):
            _prefetch(rows, history, nodes, i)
            set_row(u, 0, inverses[at(i)], rows, _start(rows, nodes[at(i)]), width)
            set_row(step_u, 0, -radial[at(i)], u, 0, width)
            for j in range(DRAWS):
                k = wide(errors[at(2 * i * DRAWS + j)]) * DRAWS + j
                error = -weights[at(i)] * F(errors[at((2 * i + 1) * DRAWS + j)])
                add_row(step_u, 0, error, noise, k * width, width)
                add_row(step_noise, k * width, error, u, 0, width)
            for place in range(sources + i * each, sources + (i + 1) * each):
                _prefetch(rows, history, nodes, place)
                node, inverse, weight = nodes[at(place)], inverses[at(place)], weights[at(place)]
                add_row(step_u, 0, weight * inverse, rows, _start(rows, node), width)
                set_row(step_v, 0, weight, u, 0, width)
                add_row(step_v, 0, -radial[at(place)] * inverse, rows, _start(rows, node), width)
                _adagrad(rows, history, node, step_v, 0, inverse, rate, gain)
            _adagrad(rows, history, nodes[at(i)], step_u, 0, inverses[at(i)], rate, gain)
        for k in range(count):
            node, inverse = nodes[at(shared + k)], inverses[at(shared + k)]
            _adagrad(rows, history, node, step_noise, k * width, inverse, rate, gain)


def train(
    rows: np.ndarray,
    history: np.ndarray,
    nodes: np.ndarray,
    lengths: np.ndarray,
    each: int,
    count: int,
    temperature: float,
    gain: np.float32,
    rate: np.float32,
) -> tuple[float, float]:
    """`cosines`, `errors` and `adjust` for each piece in turn, on a slice that has every column.

    Gives the sum of the losses, which is NaN if a row is not finite, and the number of sources.
    """
    batch = nodes, lengths, int(lengths.sum()), each, count
    *_, squares = measuring = _room_for_cosines(rows.shape[2], batch)
    rooms = measuring, _room_for_errors(1, batch), _room_for_steps(rows.shape[2], count)
    loss = _train(rows, history, batch, F(1 / temperature), gain, rate, *rooms)
    return loss if np.isfinite(squares).all() else np.nan, batch[2]


@kernel
def _train(
    rows: Any, history: Any, batch: Any, sharpness: Any, gain: Any, rate: Any, measured: Any, weighed: Any, moving: Any
) -> float:
    """One call for all pieces, since a server's threads would wait for the interpreter's lock after each."""
    measuring, parts, squares = measured
    weighing, found, factors = weighed
    loss = 0.0
    first = 0
    for piece, length in enumerate(batch[1]):
        span = piece, piece + 1, first
        _cosines(rows, history, batch, span, measuring, parts, squares)
        loss += _errors(parts[None], squares[None], batch, span, sharpness, weighing, found, factors)
        _adjust(rows, history, batch, span, found, factors, gain, rate, moving)
        first += wide(length)
    return loss
