"""Queries on one partition of a graph, which holds every `stride`-th node, and what walkers do with the answers.

Node n has the row r = n // stride. Its neighbours are neighbours[offsets[r]:offsets[r + 1]], in rising order, and
`cumulative` holds their running weight within the row, or nothing if all weigh the same. The row of a sink lists
the nodes that point to it.

A constrained step takes only a stretch of a list: the neighbours of one type, or the events after a time. Where that
is empty, or at a sink, the answer is -1.
"""

from typing import Any

import numpy as np

from psembed.psserver.kernels import STEPS, inline, kernel, mix, uniform

at = np.uint64  # an unsigned index spares numba's test for a negative one
INTERLEAVED = 32  # searches that advance together

# The columns of a walker's state. CANDIDATE is negative unless the walker waits for the check of one.
WALKER, STEP, PREVIOUS, HERE, DRAW, CANDIDATE = range(6)


@inline
def _first_above(values: Any, low: int, high: int, value: Any) -> int:
    while low < high:
        middle = (low + high) >> 1
        if values[middle] > value:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def _search_each(values: Any, places: Any, sizes: Any, wanted: Any) -> None:
    """Move each of `places` to the first of its `sizes` values that is above the wanted one, or just past them all.

    One binary search waits on each load and mispredicts each turn, so a group of them take their steps together.
    No size is 0.
    """
    for first in range(0, len(places), INTERLEAVED):
        end = min(first + INTERLEAVED, len(places))
        widest = 0
        for i in range(first, end):
            widest = max(widest, sizes[at(i)])
        while widest > 1:
            for i in range(first, end):
                half = sizes[at(i)] >> 1
                places[at(i)] += half * (values[at(places[at(i)] + half)] <= wanted[at(i)])
                sizes[at(i)] -= half
            widest -= widest >> 1
        for i in range(first, end):
            places[at(i)] += values[at(places[at(i)])] <= wanted[at(i)]


@kernel
def _lists_of(offsets: Any, stride: int, nodes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each node's list starts, and its length."""
    lows, sizes = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for i in range(len(nodes)):
        row = np.uint32(nodes[i]) // np.uint32(stride)
        lows[i] = offsets[row]
        sizes[i] = offsets[row + 1] - offsets[row]
    return lows, sizes


@kernel
def _entries_at(cumulative: Any, lows: Any, sizes: Any, points: Any) -> np.ndarray:
    """`_entry_at` for many whole lists."""
    places, left = np.empty(len(lows), np.int64), np.empty(len(lows), np.int64)
    for i in range(len(lows)):
        places[i], left[i] = lows[i] + (0 if len(cumulative) else int(min(points[i], sizes[i]))), sizes[i]
    if len(cumulative):
        _search_each(cumulative, places, left, points)
    for i in range(len(lows)):
        places[i] = min(places[i], lows[i] + sizes[i] - 1)
    return places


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
    out = np.empty(len(nodes), np.int32)
    points = np.empty(len(nodes), np.float64)
    stream = mix(seed, STEPS)
    lows, sizes = _lists_of(offsets, stride, nodes)
    for i in range(len(nodes)):
        whole = _weight_before(cumulative, lows[i], lows[i] + sizes[i])
        points[i] = uniform(mix(mix(stream, first_walk + walkers[i]), draw)) * whole
    places = _entries_at(cumulative, lows, sizes, points)
    for i in range(len(nodes)):
        out[i] = neighbours[at(places[i])] ^ -np.int32(sinks[np.uint32(nodes[i]) // np.uint32(stride)])
    return out


@kernel
def sample_steps(graph: Any, nodes: np.ndarray, walkers: np.ndarray, key: Any, draw: int, steps: int) -> np.ndarray:
    """`sample`, again and again from its own answers, as [step, walker]. `graph` and `key` are its arguments."""
    out = np.empty((steps, len(nodes)), np.int32)
    here = nodes.copy()
    for step in range(steps):
        found = sample(*graph, here, walkers, *key, draw + step)
        for i in range(len(nodes)):
            out[step, i] = -1 if step and out[step - 1, i] < 0 else found[i]
            here[i] = max(0, found[i])
    return out


@inline
def _draw_around(neighbours: Any, cumulative: Any, low: int, high: int, previous: int, bias: float, bits: Any) -> Any:
    """Draw from a list in which the edge to `previous` weighs `bias` times as much. Also gives that edge's weight."""
    after = _first_above(neighbours, low, high, previous)
    back = after - 1 if after > low and neighbours[after - 1] == previous else after
    left, through = _weight_before(cumulative, low, back), _weight_before(cumulative, low, after)
    others = left + (_weight_before(cumulative, low, high) - through)
    point = uniform(bits) * (others + (through - left) * bias)
    if back < after and point >= others:
        place = back
    elif point < left or after == high:
        place = _entry_at(cumulative, low, low, max(low, back - 1), point)
    else:
        place = _entry_at(cumulative, low, after, high - 1, point - left + through)
    return neighbours[place], through - left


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

    An edge has a box of its weight times max(1, 1/q), in which a point under min(1, 1/q) stands. One above it is kept
    if previous -> candidate is an edge (q > 1), or is not (q < 1). The edge back has an area of weight / p, all of
    which stands, so p never causes a rejection. A sink answers -1.

    Finding the edge back takes a search, which few draws need. The first point falls on the plain list, and on a
    margin with room for what 1/p may add to the heaviest edge. One that hits no edge's area is drawn again, exactly.
    """
    out, unsure = np.empty(len(nodes), np.int32), np.empty(len(nodes), np.bool_)
    keys, points = np.empty(len(nodes), np.uint64), np.empty(len(nodes), np.float64)
    stream = mix(seed, STEPS)
    envelope = max(1.0, 1 / q)
    floor = min(1.0, 1 / q)
    bias = 1 / p / envelope
    (lows, sizes) = _lists_of(offsets, stride, nodes)
    margin = max(0.0, bias - 1)
    for i in range(len(nodes)):
        keys[i] = mix(mix(stream, first_walk + walkers[i]), draws[i])
        points[i] = uniform(keys[i]) * (_weight_before(cumulative, lows[i], lows[i] + sizes[i]) + margin)
    places = _entries_at(cumulative, lows, sizes, points)
    for i in range(len(nodes)):
        low = lows[i]
        high = lows[i] + sizes[i]
        height = uniform(mix(keys[i], 0))
        found = neighbours[at(places[i])]
        beyond = points[i] - _weight_before(cumulative, low, high)
        if beyond >= 0 or (found == previous[i] and uniform(mix(keys[i], 1)) >= bias):
            found, back = _draw_around(neighbours, cumulative, low, high, previous[i], bias, mix(keys[i], 2))
            if 0 <= beyond < margin * back:
                found = previous[i]
        sink = sinks[np.uint32(nodes[i]) // np.uint32(stride)]
        out[i], unsure[i] = -1 if sink else found, (height * envelope >= floor) & (found != previous[i]) & ~sink
    return out, unsure


@kernel
def has_edges(
    offsets: np.ndarray, neighbours: np.ndarray, stride: int, sources: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Whether each target is in its source's row."""
    out = np.empty(len(sources), np.bool_)
    (places, sizes) = _lists_of(offsets, stride, sources)
    lows = places.copy()
    _search_each(neighbours, places, sizes, targets)
    for i in range(len(sources)):
        out[i] = neighbours[at(max(lows[i], places[i] - 1))] == targets[i]
    return out


@kernel
def read_lists(
    offsets: np.ndarray, neighbours: np.ndarray, cumulative: np.ndarray, rows: np.ndarray, first: int, end: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries first .. end of the rows' lists: how many each row has, their neighbours, and their shares."""
    counts = np.empty(len(rows), np.int32)
    found, shares = np.empty(end - first, np.int32), np.empty(end - first, np.float32)
    passed = filled = 0
    for i in range(len(rows)):
        low = offsets[rows[i]]
        high = offsets[rows[i] + 1]
        start = low + max(0, first - passed)
        counts[i] = max(0, min(high, low + end - passed) - start)
        whole = _weight_before(cumulative, low, high)
        for place in range(start, start + counts[i]):
            found[at(filled)] = neighbours[at(place)]
            weight = _weight_before(cumulative, low, place + 1) - _weight_before(cumulative, low, place)
            shares[at(filled)] = weight / whole
            filled += 1
        passed += high - low
    return counts, found, shares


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
        heaviest = weights[offsets[row] : offsets[row + 1]].max()
        total = 0.0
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
    bounds = np.zeros(stride + 2, np.int64)
    order = np.empty(len(nodes), np.int64)
    for node in nodes:
        bounds[np.uint32(node) % np.uint32(stride) + 2] += 1
    for k in range(stride + 1):
        bounds[k + 1] += bounds[k]
    for i in range(len(nodes)):
        slot = np.uint32(nodes[i]) % np.uint32(stride) + 1
        order[bounds[slot]] = i
        bounds[slot] += 1
    return order, bounds[:-1]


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
    out = np.empty(len(nodes), np.int32)
    points = np.empty(len(nodes), np.float64)
    stream = mix(seed, STEPS)
    firsts, sizes = _lists_of(offsets, stride, nodes)
    for i in range(len(nodes)):
        kind = np.int64(types[i])
        first = low = firsts[i]
        end = low + sizes[i]
        if neighbours[first] < bounds[kind]:  # most lists are of one type, and need no search
            first = _first_above(neighbours, first, end, np.int64(bounds[kind]) - 1)
        if neighbours[end - 1] >= bounds[kind + 1]:
            end = _first_above(neighbours, first, end, np.int64(bounds[kind + 1]) - 1)
        out[i] = -np.int32(first == end or sinks[np.uint32(nodes[i]) // np.uint32(stride)])
        before = _weight_before(cumulative, low, first)
        point = uniform(mix(mix(stream, first_walk + walkers[i]), draw))
        points[i] = point * (_weight_before(cumulative, low, end) - before) + (before if len(cumulative) else 0)
        if first < end:
            firsts[i] = first
            sizes[i] = end - first
    places = _entries_at(cumulative, firsts, sizes, points)
    for i in range(len(nodes)):
        out[i] |= neighbours[at(places[i])]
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
    out = np.full(len(nodes), -1, np.int32)
    when = np.zeros(len(nodes))
    stream = mix(seed, STEPS)
    for i in range(len(nodes)):
        row = np.uint32(nodes[i]) // np.uint32(stride)
        low = offsets[row]
        high = offsets[row + 1]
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


@kernel
def settle(state: np.ndarray, steps: np.ndarray, found: np.ndarray, unsure: np.ndarray, kept: np.ndarray) -> int:
    """Apply the answers to `questions`, and write steps[step, walker]. Returns how many go on, first in `state`."""
    moves = checks = left = 0
    for i in range(len(state)):
        walker, step, previous, here, draw, node = (
            state[i, WALKER], state[i, STEP], state[i, PREVIOUS], state[i, HERE], state[i, DRAW], state[i, CANDIDATE]
        )  # fmt: skip
        if node >= 0:
            stands = kept[at(checks)]
            waits = False
            checks += 1
        else:
            node, waits = found[at(moves)], unsure[at(moves)]
            stands = not waits
            moves = moves + 1
            draw = draw + 1
        if stands:
            step = step + 1
            previous = here
            here = node
            steps[at(step), at(walker)] = node
        row: Any = at(left)
        state[row, WALKER] = walker
        state[row, STEP] = step
        state[row, PREVIOUS] = previous
        state[row, HERE] = here
        state[row, DRAW] = draw
        state[row, CANDIDATE] = node if waits else -1
        left += (here >= 0) & (step + 1 < len(steps))
    return left


@kernel
def questions(state: np.ndarray, moves: np.ndarray, checks: np.ndarray) -> tuple[int, int]:
    """Fill `moves` with (node, previous, walker, draw) and `checks` with (source, target), and count each's columns."""
    moving = checking = 0
    for i in range(len(state)):  # each is written to both lists, and stays in one: there is no branch to mispredict
        m, c = at(moving), at(checking)
        moves[0, m], moves[1, m] = state[i, HERE], state[i, PREVIOUS]
        moves[2, m], moves[3, m] = state[i, WALKER], state[i, DRAW]
        checks[0, c], checks[1, c] = state[i, PREVIOUS], state[i, CANDIDATE]
        moving += state[i, CANDIDATE] < 0
        checking += state[i, CANDIDATE] >= 0
    return moving, checking
