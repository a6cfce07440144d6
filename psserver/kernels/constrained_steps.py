"""Steps along only a stretch of a node's list: its neighbours of one type, or its events after a time.

The layout and the randomness are those of `adjacency`. Where the stretch is empty, or at a sink, the answer is -1.
"""

from typing import Any

import numpy as np

from psembed.psserver.kernels.adjacency import _entry_at, _first_above, _weight_before
from psembed.psserver.kernels.hashing import STEPS, mix, uniform
from psembed.psserver.kernels.jit import inline, kernel


@inline
def _draw(cumulative: Any, low: int, first: int, end: int, bits: Any) -> int:
    """One of the entries first .. end of the row that starts at `low`, by weight."""
    before = _weight_before(cumulative, low, first)
    weight = before + uniform(bits) * (_weight_before(cumulative, low, end) - before)
    return _entry_at(cumulative, low, first, end - 1, weight)


@kernel
def sample_of_type(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    cumulative: np.ndarray,
    sinks: np.ndarray,
    stride: int,
    nodes: np.ndarray,
    types: np.ndarray,
    bounds: np.ndarray,
    walkers: np.ndarray,
    seed: int,
    first_walk: int,
    draw: int,
) -> np.ndarray:
    """A neighbour of each node, of the type asked for. Type t is the nodes bounds[t] .. bounds[t + 1]."""
    out, stream = np.full(len(nodes), -1, np.int32), mix(seed, STEPS)
    for i in range(len(nodes)):
        row, kind = np.uint32(nodes[i]) // np.uint32(stride), np.int64(types[i])
        low, high = offsets[row], offsets[row + 1]
        first = _first_above(neighbours, low, high, np.int64(bounds[kind]) - 1)
        end = _first_above(neighbours, first, high, np.int64(bounds[kind + 1]) - 1)
        if first < end and not sinks[row]:
            out[i] = neighbours[_draw(cumulative, low, first, end, mix(mix(stream, first_walk + walkers[i]), draw))]
    return out


@kernel
def sample_later(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    cumulative: np.ndarray,
    sinks: np.ndarray,
    stride: int,
    times: np.ndarray,
    nodes: np.ndarray,
    after: np.ndarray,
    walkers: np.ndarray,
    seed: int,
    first_walk: int,
    draw: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The neighbour and the time of one of each node's events that are strictly later than its `after`."""
    out, when, stream = np.full(len(nodes), -1, np.int32), np.zeros(len(nodes)), mix(seed, STEPS)
    for i in range(len(nodes)):
        row = np.uint32(nodes[i]) // np.uint32(stride)
        low, high = offsets[row], offsets[row + 1]
        first = _first_above(times, low, high, after[i])
        if first < high and not sinks[row]:
            entry = _draw(cumulative, low, first, high, mix(mix(stream, first_walk + walkers[i]), draw))
            out[i], when[i] = neighbours[entry], times[entry]
    return out, when


@kernel
def count_events(offsets: np.ndarray, neighbours: np.ndarray, times: np.ndarray) -> int:
    """The entries that were written (others are -1) and are no earlier than the one before them in their row."""
    count = 0
    for row in range(len(offsets) - 1):
        last = -np.inf
        for position in range(offsets[row], offsets[row + 1]):
            count += neighbours[position] >= 0 and times[position] >= last
            last = times[position]
    return count
