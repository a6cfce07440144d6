"""The kernels that find a source's candidates through the related lists, and describe each to the network."""

from typing import NamedTuple

import numpy as np

from psembed.pipeline.ranges import Fetched, Lists
from psembed.pipeline.recommend import COUNTS, ONE, SHARE, SHARE_SQUARED, TRAITS, WEIGHTS, Columns
from psembed.pipeline.recommend.histories import ANY, Tastes
from psembed.pipeline.recommend.search import cell_of, highest, is_marked, key_of, node_of, table_size
from psembed.pipeline.recommend.targets import WEIGHT_OF
from psembed.psserver.kernels import inline, kernel
from psembed.psserver.kernels.simd import LINE, TILE, add_row, dot, prefetch, product, set_row

_WEIGHTS, _TRAITS, _COUNTS = len(WEIGHTS), len(TRAITS), len(COUNTS)
_BARRED, _REACHED = -2, -1  # in place of a row of the candidates
PATH_FLOOR, OWN_FLOOR, COUNT_FLOOR, SOURCE_FLOOR = 1e-6, 1e-3, 0.1, 0.01  # added under each logarithm
LOWEST_BELOW_BEST = -5


class Selectors(NamedTuple):
    """Two scores by which reached targets become candidates: each is a mix of the stored weights, by one emphasis."""

    mixes: np.ndarray  # [2, 4]
    emphases: np.ndarray
    counts: np.ndarray


class Candidates(NamedTuple):
    starts: np.ndarray
    targets: np.ndarray
    paths: np.ndarray  # [candidate, Columns.paths]
    own: np.ndarray  # its row of the tastes, or -1

    @property
    def lists(self) -> Lists:
        return Lists(self.starts, self.targets)


@inline
def _weight(packed: int, weight: int) -> float:
    return WEIGHT_OF[np.uint64(packed >> 8 * weight & 255)]


@inline
def _prefetch(fetched: Fetched, number: int) -> None:
    """Start loading a list, if there is one of that number."""
    if number < len(fetched.firsts):
        width = fetched.values.shape[1]
        line = 4 * LINE // fetched.values.itemsize
        for at in range(fetched.firsts[number] * width, fetched.stops[number] * width + line - 1, line):
            prefetch(fetched.values, at)


@kernel
def find(
    tastes: Tastes,
    related: Fetched,
    barred: Lists,
    allowed: np.ndarray,
    given: Lists,
    popular: np.ndarray,
    popular_count: int,
    least: int,
    selectors: Selectors,
    paths: np.ndarray,
) -> Candidates:
    """A source's candidates are its own targets, the best by each selector, those `given`, and `popular_count` of
    the `popular`, or more if it has under `least` then. None is `barred`, and all are in the bitmap `allowed`.
    """
    count = len(tastes.facts)
    most = selectors.counts[0] + selectors.counts[1] + max(popular_count, least)
    room = count * most + len(given.values) + len(tastes.targets)
    starts = np.zeros(count + 1, np.int64)
    targets = np.empty(room, np.int32)
    own = np.full(room, -1, np.int64)
    found = np.empty((room, len(paths)), np.float32)
    entries = np.zeros(count, np.int64)
    longest = widest = 0
    for u in range(count):
        for n in range(tastes.starts[u], tastes.starts[u + 1]):
            entries[u] += related.stops[n] - related.firsts[n]
        others = most + given.starts[u + 1] - given.starts[u] + tastes.starts[u + 1] - tastes.starts[u]
        widest = max(widest, others)
        entries[u] += others + barred.starts[u + 1] - barred.starts[u]
        longest = max(longest, entries[u])
    cells, rows = np.empty(table_size(longest), np.int32), np.empty(table_size(longest), np.int32)
    scores = np.empty((len(cells), 2), np.float32)
    reached = np.empty(longest + 1, np.uint32)
    visited = np.empty(longest, np.uint32)
    keys = np.empty(longest + 1, np.int64)
    sums = np.empty((widest, _WEIGHTS * LINE), np.float32)
    mixes = selectors.mixes
    records = related.values
    for u in range(count):
        first = tastes.starts[u]
        stop = tastes.starts[u + 1]
        size = table_size(entries[u])
        cells[:size] = -1
        for node in barred.values[barred.starts[u] : barred.starts[u + 1]]:
            cell = cell_of(cells, size, node)
            cells[cell] = node
            rows[cell] = _BARRED
        distinct = step = np.uint64(0)
        for n in range(first, stop):
            one, other = tastes.traits[n, selectors.emphases[0]], tastes.traits[n, selectors.emphases[1]]
            _prefetch(related, n + 1)
            for e in range(np.uint64(related.firsts[n]), np.uint64(related.stops[n])):
                cell = cell_of(cells, size, records[e, 0])
                if cells[cell] < 0:
                    cells[cell] = records[e, 0]
                    rows[cell] = _REACHED
                    scores[cell, 0] = scores[cell, 1] = 0
                    reached[distinct] = cell
                    distinct += np.uint64(1)
                visited[step] = cell
                step += np.uint64(1)
                walk, after, before = _weight(records[e, 1], 0), _weight(records[e, 1], 2), _weight(records[e, 1], 3)
                scores[cell, 0] += one * (mixes[0, 0] * walk + mixes[0, 2] * after + mixes[0, 3] * before)
                scores[cell, 1] += other * (mixes[1, 0] * walk + mixes[1, 2] * after + mixes[1, 3] * before)

        at = base = starts[u]
        for by in range(2):
            open_ = 0
            for cell in reached[: np.int64(distinct) if selectors.counts[by] else 0]:
                keys[open_] = key_of(scores[cell, by], cells[cell])
                open_ += (rows[cell] == _REACHED) & (scores[cell, by] > 0) & is_marked(allowed, cells[cell])
            for key in highest(keys[:open_], selectors.counts[by]):
                at = _offer(node_of(key), cells, rows, size, allowed, targets, at, base)
        for n in range(first, stop):
            at = _offer(tastes.targets[n], cells, rows, size, allowed, targets, at, base)
            row = rows[cell_of(cells, size, tastes.targets[n])]
            if row >= 0:
                own[base + row] = n
        for node in given.values[given.starts[u] : given.starts[u + 1]]:
            at = _offer(node, cells, rows, size, allowed, targets, at, base)
        enough = max(at + popular_count, base + least)
        for node in popular:
            if at == enough:
                break
            at = _offer(node, cells, rows, size, allowed, targets, at, base)
        starts[u + 1] = at

        sums[: at - base] = 0
        step = np.uint64(0)
        for n in range(first, stop):
            for e in range(np.uint64(related.firsts[n]), np.uint64(related.stops[n])):
                row = np.int64(rows[visited[step]])
                step += np.uint64(1)
                if row >= 0:
                    offset = row * _WEIGHTS * LINE
                    packed = records[e, 1]
                    for weight in range(4):
                        add_row(sums, offset + weight * LINE, _weight(packed, weight), tastes.traits, n * _TRAITS, LINE)
                    square = _weight(packed, SHARE) * _weight(packed, SHARE)
                    add_row(sums, offset + SHARE_SQUARED * LINE, square, tastes.traits, n * _TRAITS, LINE)
                    add_row(sums, offset + ONE * LINE, np.float32(1), tastes.traits, n * _TRAITS, LINE)
        for row in range(at - base):
            for column in range(len(paths)):
                found[base + row, column] = sums[row, np.uint64(paths[column])]
    return Candidates(starts, targets[: starts[-1]], found[: starts[-1]], own[: starts[-1]])


@inline
def _offer(
    node: int,
    cells: np.ndarray,
    rows: np.ndarray,
    size: int,
    allowed: np.ndarray,
    targets: np.ndarray,
    at: int,
    base: int,
) -> int:
    """Make a node the candidate `at` if it may be one and is none yet. Returns the next free position."""
    cell = cell_of(cells, size, node)
    if cells[cell] < 0:
        rows[cell] = _REACHED
    if rows[cell] == _REACHED and is_marked(allowed, node):
        cells[cell] = targets[at] = node
        rows[cell] = at - base
        at += 1
    return at


@inline
def _log(value: float) -> np.float32:
    """The natural logarithm to within 0.006, from a float's bits, which loops can take a vector at a time."""
    bits = np.float32(value).view(np.int32)
    rest = np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2**-23)
    whole = np.float32(np.int32((bits >> 23) - 127))
    return (whole + rest + np.float32(0.346) * rest * (np.float32(1) - rest)) * np.float32(0.6931472)


@inline
def _unpack(profiles: np.ndarray, row: int, space: int, bounds: np.ndarray, into: np.ndarray, at: int) -> None:
    """Write a profile's vector as a row of float32."""
    scale = profiles[row, 4 * (_COUNTS + space) : 4 * (_COUNTS + space + 1)].view(np.float32)[0]
    first = np.uint64(bounds[space])
    for k in range(np.uint64(bounds[space + 1] - bounds[space])):
        into[np.uint64(at), k] = scale * np.float32(profiles[np.uint64(row), first + k])


@kernel
def queries_of(
    tastes: Tastes, profiles: Fetched, bounds: np.ndarray, space: int, means: np.ndarray, compared: int
) -> np.ndarray:
    """[source, query, dim]: the unit `means` of each source's targets, and then the latest of those one by one.

    `profiles` are those of the tastes' targets, and then those of the sources themselves.
    """
    count = len(tastes.facts)
    dim = bounds[space + 1] - bounds[space]
    queries = np.zeros((count, len(means) + compared, dim), np.float32)
    vector = np.empty((1, dim), np.float32)
    for u in range(count):
        own = queries[u]
        single = len(means)
        for n in range(tastes.starts[u], tastes.starts[u + 1]):
            _unpack(profiles.values, profiles.firsts[n], space, bounds, vector, 0)
            for q in range(len(means)):
                if means[q] >= 0:
                    add_row(own, q * dim, tastes.traits[n, means[q]], vector, 0, dim)
            if single < len(own) and tastes.traits[n, ANY] > 0:
                set_row(own, single * dim, np.float32(1), vector, 0, dim)
                single += 1
        for q in range(len(means)):
            if means[q] < 0:
                _unpack(profiles.values, profiles.firsts[len(tastes.targets) + u], space, bounds, own, q)
            length = np.sqrt(dot(own, q * dim, own, q * dim, dim))
            set_row(own, q * dim, np.float32(1 / max(length, 1e-20)), own, q * dim, dim)
    return queries


@kernel
def compare(
    found: Candidates,
    profiles: Fetched,
    bounds: np.ndarray,
    space: int,
    queries: np.ndarray,
    means: int,
    features: np.ndarray,
    column: int,
) -> None:
    """From `column` on, write each candidate's cosine to the `means` first queries, and its two highest to the rest."""
    count, dim = queries.shape[1], queries.shape[2]
    width = (count + LINE - 1) // LINE * LINE
    turned = np.zeros((dim, width), np.float32)
    vectors = np.zeros((TILE, dim), np.float32)
    cosines = np.empty((TILE, width), np.float32)
    for u in range(len(queries)):
        for q in range(count):
            for k in range(dim):
                turned[k, q] = queries[u, q, k]
        for first in range(found.starts[u], found.starts[u + 1], TILE):
            rows = min(TILE, found.starts[u + 1] - first)
            for row in range(rows):
                _prefetch(profiles, first + row + 4 * TILE)
                _unpack(profiles.values, profiles.firsts[first + row], space, bounds, vectors, row)
            product(cosines, 0, width, vectors, 0, dim, 1, turned, 0, width, dim, count)
            for row in range(rows):
                for q in range(means):
                    features[first + row, column + q] = cosines[row, q]
                best = second = np.float32(0)
                for q in range(np.uint64(means), np.uint64(count)):
                    second = max(second, min(best, cosines[row, q]))
                    best = max(best, cosines[row, q])
                features[first + row, column + means] = best
                features[first + row, column + means + 1] = second


@kernel
def describe(
    found: Candidates, tastes: Tastes, profiles: Fetched, columns: Columns, pairs: int, features: np.ndarray
) -> None:
    """Fill in all but the cosines. `pairs` counts those and the paths.

    A source's best is that of the candidates which are not its own, so they have the same features with or without.
    """
    counts = profiles.values.view(np.float32)
    paths = len(columns.paths)
    own_at = 2 * pairs
    counts_at = own_at + len(columns.own)
    source_at = counts_at + len(columns.counts)
    best = np.empty(pairs, np.float32)
    for u in range(len(tastes.facts)):
        best[:] = -100
        for n in range(np.uint64(found.starts[u]), np.uint64(found.starts[u + 1])):
            for k in range(np.uint64(paths)):
                features[n, k] = _log(found.paths[n, k] + np.float32(PATH_FLOOR))
            for k in range(np.uint64(pairs if found.own[n] < 0 else 0)):
                best[k] = max(best[k], features[n, k])
        for n in range(np.uint64(found.starts[u]), np.uint64(found.starts[u + 1])):
            for k in range(np.uint64(pairs)):
                below = min(features[n, k] - best[k], np.float32(-LOWEST_BELOW_BEST))
                features[n, np.uint64(pairs) + k] = max(below, np.float32(LOWEST_BELOW_BEST))
            for k in range(len(columns.own)):
                trait = tastes.traits[found.own[n], columns.own[k]] if found.own[n] >= 0 else np.float32(0)
                features[n, own_at + k] = _log(trait + np.float32(OWN_FLOOR))
            for k in range(len(columns.counts)):
                features[n, counts_at + k] = _log(
                    counts[profiles.firsts[n], columns.counts[k]] + np.float32(COUNT_FLOOR)
                )
            for k in range(len(columns.source)):
                features[n, source_at + k] = _log(tastes.facts[u, columns.source[k]] + np.float32(SOURCE_FLOOR))


@kernel
def strongest(tastes: Tastes, related: Fetched, picks: Lists, mix: np.ndarray, emphasis: int) -> np.ndarray:
    """For each pick, the source's target whose related list gives it the most, or -1. One of its own gets itself."""
    reasons = np.full(len(picks.values), -1, np.int32)
    strengths = np.zeros(len(reasons), np.float32)
    cells = np.empty(table_size(len(reasons)), np.int32)
    positions = np.empty(len(cells), np.int64)
    for u in range(len(tastes.facts)):
        size = table_size(picks.starts[u + 1] - picks.starts[u])
        cells[:size] = -1
        for n in range(picks.starts[u], picks.starts[u + 1]):
            cell = cell_of(cells, size, picks.values[n])
            cells[cell] = picks.values[n]
            positions[cell] = n
        for n in range(tastes.starts[u], tastes.starts[u + 1]):
            cell = cell_of(cells, size, tastes.targets[n])
            if cells[cell] >= 0 and tastes.traits[n, ANY] > 0:
                reasons[positions[cell]] = tastes.targets[n]
                strengths[positions[cell]] = np.inf
            for e in range(related.firsts[n], related.stops[n]):
                cell = cell_of(cells, size, related.values[e, 0])
                packed = related.values[e, 1]
                if cells[cell] >= 0:
                    weight = mix[0] * _weight(packed, 0) + mix[2] * _weight(packed, 2) + mix[3] * _weight(packed, 3)
                    if weight * tastes.traits[n, emphasis] > strengths[positions[cell]]:
                        strengths[positions[cell]] = weight * tastes.traits[n, emphasis]
                        reasons[positions[cell]] = tastes.targets[n]
    return reasons
