"""Queries on one partition of a graph, which holds every `stride`-th node.

Node n has the row r = n // stride. Its neighbours are neighbours[offsets[r]:offsets[r + 1]], in rising order, and
`cumulative` holds their running weight within the row, or nothing if all weigh the same. The row of a sink lists
the nodes that point to it.
"""

from typing import Any

import numpy as np

from psembed.psserver.kernels.hashing import STEPS, mix, uniform
from psembed.psserver.kernels.jit import inline, kernel


@inline
def _first_above(values: Any, low: int, high: int, value: Any) -> int:
    while low < high:
        middle = (low + high) >> 1
        if values[middle] > value:
            high = middle
        else:
            low = middle + 1
    return low


@inline
def _weight_before(cumulative: Any, low: int, position: int) -> float:
    """The weight of a row's entries low .. position."""
    if len(cumulative) == 0:
        return float(position - low)
    return cumulative[position - 1] if position > low else 0.0


@inline
def _entry_at(cumulative: Any, low: int, first: int, last: int, weight: float) -> int:
    """The entry of the row starting at `low` that covers `weight`, held to first .. last against rounding."""
    if len(cumulative) == 0:
        return max(first, min(last, low + int(weight)))
    return _first_above(cumulative, first, last, weight)


@kernel
def sample(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    cumulative: np.ndarray,
    sinks: np.ndarray,
    stride: int,
    nodes: np.ndarray,
    walkers: np.ndarray,
    seed: int,
    first_walk: int,
    draw: int,
) -> np.ndarray:
    """A neighbour of each node, drawn by weight; for a sink, the complement (~) of a node that points to it."""
    out, stream = np.empty(len(nodes), np.int32), mix(seed, STEPS)
    for i in range(len(nodes)):
        row = np.uint32(nodes[i]) // np.uint32(stride)
        low, high = offsets[row], offsets[row + 1]
        weight = uniform(mix(mix(stream, first_walk + walkers[i]), draw)) * _weight_before(cumulative, low, high)
        out[i] = neighbours[_entry_at(cumulative, low, low, high - 1, weight)] ^ -np.int32(sinks[row])
    return out


@kernel
def propose(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    cumulative: np.ndarray,
    sinks: np.ndarray,
    stride: int,
    nodes: np.ndarray,
    previous: np.ndarray,
    walkers: np.ndarray,
    draws: np.ndarray,
    seed: int,
    first_walk: int,
    p: float,
    q: float,
) -> tuple[np.ndarray, np.ndarray]:
    """One trial of node2vec's rejection sampling: a candidate, and whether it stands or needs `has_edges`.

    The edge back has a region of its own, of area weight / p, so p never causes a rejection. Every other edge has
    a box of its weight times max(1, 1/q), in which a point under min(1, 1/q) stands. One above it is kept if
    previous -> candidate is an edge (q > 1), or is not (q < 1). A sink answers -1.
    """
    out, unsure = np.empty(len(nodes), np.int32), np.zeros(len(nodes), np.bool_)
    stream, envelope, floor = mix(seed, STEPS), max(1.0, 1 / q), min(1.0, 1 / q)
    for i in range(len(nodes)):
        row = np.uint32(nodes[i]) // np.uint32(stride)
        if sinks[row]:
            out[i] = -1
            continue
        low, high = offsets[row], offsets[row + 1]
        after = _first_above(neighbours, low, high, previous[i])
        back = after - 1 if after > low and neighbours[after - 1] == previous[i] else after
        left, through = _weight_before(cumulative, low, back), _weight_before(cumulative, low, after)
        others = left + (_weight_before(cumulative, low, high) - through)
        bits = mix(mix(stream, first_walk + walkers[i]), draws[i])
        point = uniform(bits) * (others + (through - left) / p / envelope)
        if back < after and point >= others:
            out[i] = previous[i]
            continue
        if point < left or after == high:
            out[i] = neighbours[_entry_at(cumulative, low, low, max(low, back - 1), point)]
        else:
            out[i] = neighbours[_entry_at(cumulative, low, after, high - 1, point - left + through)]
        unsure[i] = uniform(mix(bits, 0)) * envelope >= floor
    return out, unsure


@kernel
def has_edges(
    offsets: np.ndarray, neighbours: np.ndarray, stride: int, sources: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Whether each target is in its source's row."""
    out = np.empty(len(sources), np.bool_)
    for i in range(len(sources)):
        row = np.uint32(sources[i]) // np.uint32(stride)
        after = _first_above(neighbours, offsets[row], offsets[row + 1], targets[i])
        out[i] = after > offsets[row] and neighbours[after - 1] == targets[i]
    return out


@kernel
def count_entries(offsets: np.ndarray, neighbours: np.ndarray) -> int:
    """The entries that were written (others are -1) and are greater than the one before them in their row."""
    count = 0
    for row in range(len(offsets) - 1):
        last = -1
        for position in range(offsets[row], offsets[row + 1]):
            count += neighbours[position] > last
            last = neighbours[position]
    return count


@kernel
def accumulate(offsets: np.ndarray, weights: np.ndarray) -> None:
    """Turn each row's weights into running shares of its heaviest, in place. Shares cannot overflow."""
    for row in range(len(offsets) - 1):
        heaviest, total = weights[offsets[row] : offsets[row + 1]].max(), 0.0
        for position in range(offsets[row], offsets[row + 1]):
            total += weights[position] / heaviest
            weights[position] = total


@kernel
def all_held(nodes: np.ndarray, node_count: int, stride: int, partition: int) -> bool:
    """Whether every node is one of the graph's, and belongs to `partition`."""
    for node in nodes:
        if node < 0 or node >= node_count or np.uint32(node) % np.uint32(stride) != partition:
            return False
    return True


@kernel
def group_by_partition(nodes: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort: order[bounds[k]:bounds[k + 1]] are the positions of partition k's nodes."""
    bounds, order = np.zeros(stride + 2, np.int64), np.empty(len(nodes), np.int64)
    for node in nodes:
        bounds[np.uint32(node) % np.uint32(stride) + 2] += 1
    bounds = np.cumsum(bounds)
    for i in range(len(nodes)):
        slot = np.uint32(nodes[i]) % np.uint32(stride) + 1
        order[bounds[slot]] = i
        bounds[slot] += 1
    return order, bounds[:-1]
