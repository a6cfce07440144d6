"""Kernels that count short paths over bounded lists. Nodes are numbered within one block; -1 is a node not in it.

A source u reaches a candidate j in two steps, u -> m -> j, or in three, u -> m <- x -> j. The three-step paths from
each middle node m are summed once, and only its best ends are kept: they are its related nodes.
"""

from typing import NamedTuple

import numpy as np

from psembed.learning.ranker.lists import Lists
from psembed.psserver.kernels.jit import kernel

HUB_DISCOUNT = 0.3  # paths are cut by their weight over this power of their end's degree

# What `follow` gives for a candidate. d is a degree; `walk` and `share` are as `relate` defines them.
COLUMNS = (
    "three_walk",  # sum over m of walk
    "three_cosine",  # sum of share * sqrt(d(m))
    "three_sharp",  # sum of share^2 * d(m)
    "three_flat",  # sum of walk * sqrt(d(m))
    "three_count",  # the number of m
    "three_best",  # the largest walk
    "three_recent",  # sum of walk * the recency of u -> m
    "three_heavy",  # sum of walk * the strength of u -> m
    "two_walk",  # sum over m of 1 / d(m)
    "two_log",  # sum of 1 / log(1 + d(m))
    "two_count",
    "two_best",  # the largest 1 / d(m)
    "two_recent",
    "two_heavy",
    "inbound",  # 1 if j -> u
)
WIDTH = len(COLUMNS)
THREE, THREE_BEST, TWO, TWO_BEST, INBOUND = map(
    COLUMNS.index, ("three_walk", "three_best", "two_walk", "two_best", "inbound")
)


class Surroundings(NamedTuple):
    """A row for each middle node."""

    related: Lists
    weights: np.ndarray  # (walk, share) of each related node
    outward: Lists
    degrees: np.ndarray  # (inward, outward)


def discounts_of(degrees: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """What a node's paths are multiplied by before the cut. Its key breaks ties, so that no block's numbering does."""
    return degrees.astype(np.float64) ** -HUB_DISCOUNT * (1 + (keys & 0xFFFFF) * 1e-13)


@kernel
def _best(nodes: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """The nodes with the highest scores, in no order, by quickselect. Both arrays are rearranged."""
    low, high = 0, len(nodes)
    while low < count < high:
        pivot, split = scores[(low + high) // 2], low
        for n in range(low, high):  # without a branch, which would be mispredicted half the time
            score, node = scores[n], nodes[n]
            scores[n], nodes[n] = scores[split], nodes[split]
            scores[split], nodes[split] = score, node
            split += score > pivot
        if split == low:  # the pivot is the highest: set it and its equals aside
            for n in range(low, high):
                if scores[n] == pivot:
                    scores[n], scores[split], nodes[n], nodes[split] = scores[split], scores[n], nodes[split], nodes[n]
                    split += 1
            low = split
        elif split < count:
            low = split
        else:
            high = split
    return nodes[:count]


@kernel
def relate(
    selves: np.ndarray, inward: Lists, outward: Lists, degrees: np.ndarray, discounts: np.ndarray, keep: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each middle node, its `keep` best ends: the starts of the lists, the ends, and their (walk, share).

    `inward` lists, for each middle node, rows of `outward` and of `degrees`. Over those rows x, an end's `share` is
    the mean of [x -> end], and its `walk` the mean of [x -> end] / d(x). The best have the most walk * discount.
    """
    starts, size = np.zeros(len(selves) + 1, np.int64), len(discounts)
    ends, values = np.empty(len(selves) * keep, np.int32), np.empty((len(selves) * keep, 2), np.float32)
    sums, touched = np.zeros((size, 2), np.float32), np.empty(size + 1, np.int32)
    nodes, scores = np.empty(size, np.int32), np.empty(size)
    for m in range(len(selves)):
        count, rows = 0, inward.values[inward.starts[m] : inward.starts[m + 1]]
        for x in rows:
            step = np.float32(1 / degrees[x])
            for j in outward.values[outward.starts[x] : outward.starts[x + 1]]:
                touched[count] = j
                count += sums[j, 1] == 0
                sums[j, 0] += step
                sums[j, 1] += 1
        others, at = 0, starts[m]
        for j in touched[:count]:
            nodes[others], scores[others] = j, sums[j, 0] * discounts[j]
            others += j != selves[m]
        for j in _best(nodes[:others], scores, keep):
            ends[at], values[at, 0], values[at, 1] = j, sums[j, 0] / len(rows), sums[j, 1] / len(rows)
            at += 1
        starts[m + 1] = at
        for j in touched[:count]:
            sums[j, 0] = sums[j, 1] = 0
    return starts, ends[: starts[-1]], values[: starts[-1]]


@kernel
def follow(
    history: Lists,
    barred: Lists,
    given: Lists,
    inbound: Lists,
    emphasis: np.ndarray,
    popular: Lists,
    around: Surroundings,
    discounts: np.ndarray,
    counts: tuple[int, int, int],
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each source's candidates: the starts of the lists, the candidates, their COLUMNS, and their reasons.

    For each source, `history` lists middle nodes, with (recency, strength) in `emphasis`.
    Candidates are the best by three steps, the best by two, and the first of each `popular` list, as many as
    `counts` say, and all that are `given`; but none that is `barred`. A reason is the middle node of the strongest
    two-step path, or else of the strongest three-step one, or -1.
    """
    related, weights, outward, degrees = around
    sources, size = len(history.starts) - 1, len(discounts)
    room = sources * (counts[0] + counts[1] + counts[2] * (len(popular.starts) - 1)) + len(given.values)
    starts, found, reasons = np.zeros(sources + 1, np.int64), np.empty(room, np.int32), np.full(room, -1, np.int32)
    columns = np.zeros((room, WIDTH), np.float32)
    sums, touched = np.zeros((size, 2), np.float32), np.empty(size + 1, np.int32)
    nodes, scores = np.empty(size, np.int32), np.empty(size)
    slot = np.full(size, -1, np.int64)  # of a candidate of this source in the results; -2 if it is barred
    for u in range(sources):
        first, stop, count = history.starts[u], history.starts[u + 1], 0
        for m in history.values[first:stop]:
            for n in range(related.starts[m], related.starts[m + 1]):
                j = related.values[n]
                touched[count] = j
                count += sums[j, 0] + sums[j, 1] == 0
                sums[j, 0] += weights[n, 0]
            for j in outward.values[outward.starts[m] : outward.starts[m + 1]]:
                touched[count] = j
                count += sums[j, 0] + sums[j, 1] == 0
                sums[j, 1] += 1 / degrees[m, 1]
        closed = barred.values[barred.starts[u] : barred.starts[u + 1]]
        for j in closed:
            slot[j], sums[j, 0], sums[j, 1] = -2, 0, 0
        at = starts[u]
        for kind in range(2):
            reached = 0
            for j in touched[:count]:
                nodes[reached], scores[reached] = j, (sums[j, 0] + 1e-9) * discounts[j] + kind * sums[j, 1]
                reached += sums[j, kind] > 0
            at = _offer(_best(nodes[:reached], scores, counts[kind]), slot, found, at, size)
        for j in touched[:count]:
            sums[j, 0] = sums[j, 1] = 0
        at = _offer(given.values[given.starts[u] : given.starts[u + 1]], slot, found, at, size)
        for n in range(len(popular.starts) - 1):
            at = _offer(popular.values[popular.starts[n] : popular.starts[n + 1]], slot, found, at, counts[2])
        starts[u + 1] = at
        for n in range(first, stop):
            _add_three(history.values[n], emphasis[n], around, slot, columns, reasons)
        for n in range(first, stop):
            _add_two(history.values[n], emphasis[n], around, slot, columns, reasons)
        for j in inbound.values[inbound.starts[u] : inbound.starts[u + 1]]:
            if slot[j] >= 0:
                columns[slot[j], INBOUND] = 1
        for j in closed:
            slot[j] = -1
        for j in found[starts[u] : at]:
            slot[j] = -1
    return starts, found[: starts[-1]], columns[: starts[-1]], reasons[: starts[-1]]


@kernel
def _offer(nodes: np.ndarray, slot: np.ndarray, found: np.ndarray, at: int, count: int) -> int:
    """Make candidates of the first `count` nodes that are not barred. Returns the next free slot."""
    for j in nodes:
        if count == 0:
            break
        count -= slot[j] != -2
        if slot[j] == -1:
            slot[j], found[at] = at, j
            at += 1
    return at


@kernel
def _add_three(
    m: int, emphasis: np.ndarray, around: Surroundings, slot: np.ndarray, columns: np.ndarray, reasons: np.ndarray
) -> None:
    related, weights, _, degrees = around
    root = np.sqrt(degrees[m, 0])
    for n in range(related.starts[m], related.starts[m + 1]):
        at = slot[related.values[n]]
        if at >= 0:
            walk, cosine = weights[n, 0], weights[n, 1] * root
            columns[at, THREE] += walk
            columns[at, THREE + 1] += cosine
            columns[at, THREE + 2] += cosine * cosine
            columns[at, THREE + 3] += walk * root
            columns[at, THREE + 4] += 1
            columns[at, THREE + 6] += walk * emphasis[0]
            columns[at, THREE + 7] += walk * emphasis[1]
            if walk > columns[at, THREE_BEST]:
                columns[at, THREE_BEST], reasons[at] = walk, m


@kernel
def _add_two(
    m: int, emphasis: np.ndarray, around: Surroundings, slot: np.ndarray, columns: np.ndarray, reasons: np.ndarray
) -> None:
    _, _, outward, degrees = around
    walk, gentle = np.float32(1 / degrees[m, 1]), 1 / np.log1p(degrees[m, 1])
    for j in outward.values[outward.starts[m] : outward.starts[m + 1]]:
        at = slot[j]
        if at >= 0:
            columns[at, TWO] += walk
            columns[at, TWO + 1] += gentle
            columns[at, TWO + 2] += 1
            columns[at, TWO + 4] += walk * emphasis[0]
            columns[at, TWO + 5] += walk * emphasis[1]
            if walk > columns[at, TWO_BEST]:
                columns[at, TWO_BEST], reasons[at] = walk, m
