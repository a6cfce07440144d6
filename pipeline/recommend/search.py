"""The highest dot products of a batch of queries, exactly or by an index, and the tools by which kernels keep the best.

The tools are a small hash table of node indexes and a heap. Neither has an array as long as the graph. A score and its
node share one int64, so ties fall the same way everywhere.

Every score comes from one kernel, whose sums do not depend on the batch. So one query gets the list, ties included,
that it would get among thousands.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from psembed.pipeline.ranges import Lists, starts_of
from psembed.psserver.kernels import inline, kernel
from psembed.psserver.kernels.simd import LANES, TILE, product, transpose8
from psembed.runs.storage import in_threads

_MIX, _UNMIX = 0x9E3779B1, 0x0E8B2F51  # inverses modulo 2**32
_LOW = 0xFFFFFFFF
NOTHING = -(2**63)  # the key below all others

EVERY_NODE = np.zeros(0, np.uint8)  # as a bitmap
PANEL = 64  # vectors that are scored at once
QUERIES_AT_ONCE = 256
INDEXED_ROWS = 50_000  # from which an index repays the time to build it
TUNING_QUERIES = 500
ROWS_A_CENTROID = 40  # that k-means trains on
MOST_LISTED = 4096  # by the index, for one query


@inline
def table_size(entries: int) -> int:
    size = 64
    while size < 2 * entries:
        size *= 2
    return size


@inline
def cell_of(nodes: np.ndarray, size: int, node: int) -> np.uint64:
    """Among the first `size` cells, the one that holds the node, or the free one (-1) where it belongs."""
    cell = np.uint64((np.int64(node) * _MIX & _LOW) * size >> 32)
    while nodes[cell] != node and nodes[cell] >= 0:
        cell = (cell + np.uint64(1)) & np.uint64(size - 1)
    return cell


@inline
def key_of(score: float, node: int) -> np.int64:
    """Keys are in the order of their scores. Ties go by a hash, since an index tells of a node's held-out edges."""
    bits = np.int64(np.float32(np.float32(score) + np.float32(0)).view(np.int32))
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | (np.int64(node) * _MIX & _LOW)


@inline
def node_of(key: int) -> int:
    return (key & _LOW) * _UNMIX & _LOW


@inline
def score_of(key: int) -> np.float32:
    bits = key >> 32
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)


@inline
def is_marked(bitmap: np.ndarray, node: int) -> bool:
    """An empty bitmap marks every node."""
    return len(bitmap) == 0 or (node >> 3 < len(bitmap) and bitmap[node >> 3] >> (node & 7) & 1 == 1)


def bitmap_of(nodes: np.ndarray) -> np.ndarray:
    marks = np.zeros(nodes.max(initial=0) + 1, bool)
    marks[nodes] = True
    return np.packbits(marks, bitorder="little")


def scrambled(nodes: np.ndarray) -> np.ndarray:
    """Among equal scores, the node with the highest of these comes first."""
    return nodes.astype(np.int64) * _MIX & _LOW


@kernel
def highest(keys: np.ndarray, count: int) -> np.ndarray:
    """The `count` highest of distinct keys, in no order, by quickselect. The array is rearranged."""
    low = np.int64(0)
    high = np.int64(len(keys))
    while low < count < high:
        first = keys[low]
        middle = keys[(low + high) // 2]
        last = keys[high - 1]
        pivot = max(min(first, middle), min(max(first, middle), last))
        if high - low == 2:
            pivot = min(first, last)
        split = np.uint64(low)
        for n in range(np.uint64(low), np.uint64(high)):  # without a branch, which would be mispredicted half the time
            key = keys[n]
            keys[n] = keys[split]
            keys[split] = key
            split += np.uint64(key > pivot)
        if np.int64(split) <= count:
            low = np.int64(split)
        else:
            high = np.int64(split)
    return keys[:count]


@kernel
def push(heap: np.ndarray, key: np.int64) -> None:
    """Put a key in the place of the lowest, which is first in the heap."""
    at = 0
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= key:
            break
        heap[at] = heap[child]
        at = child
    heap[at] = key


def decoded(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and the scores of some keys."""
    bits = (keys >> 32).astype(np.int32)
    return ((keys & _LOW) * _UNMIX & _LOW).astype(np.int32), (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)


class Picks(NamedTuple):
    """Source n has `targets[starts[n] : starts[n + 1]]`, the best first."""

    starts: np.ndarray
    targets: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray) -> "Picks":
        """From a row of keys for each source, in any order."""
        keys = np.sort(keys, axis=1)[:, ::-1]
        found = keys != NOTHING
        return cls(starts_of(found.sum(axis=1)), *decoded(keys[found]))

    @classmethod
    def none(cls, sources: int) -> "Picks":
        return cls.of(no_keys(sources, 0))

    @property
    def lists(self) -> Lists:
        return Lists(self.starts, self.targets)

    def where(self, kept: np.ndarray) -> "Picks":
        return Picks(*self.lists.where(kept), self.scores[kept])

    def take(self, sources: np.ndarray) -> "Picks":
        starts, positions = self.lists.holding(np.arange(len(self.targets))).take(sources)
        return Picks(starts, self.targets[positions], self.scores[positions])


def no_keys(queries: int, top: int) -> np.ndarray:
    return np.full((queries, top), NOTHING)


def sorted_lists(lists: Lists) -> Lists:
    keys = lists.owners << 32 | lists.values
    keys.sort()
    return lists.holding(keys.astype(np.int32))


class Vectors(NamedTuple):
    """Node `nodes[n]` has the vector `scales[n] * values[rows[n]]`."""

    nodes: np.ndarray
    rows: np.ndarray
    scales: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, nodes: np.ndarray, values: np.ndarray, rows: np.ndarray | None = None, unit: bool = False) -> "Vectors":
        rows = np.arange(len(nodes)) if rows is None else rows
        scales = np.ones(len(nodes), np.float32)
        if unit and len(nodes):
            spanned = values[rows.min() : rows.max() + 1]
            scales /= np.sqrt(np.einsum("ij,ij->i", spanned, spanned))[rows - rows.min()].clip(1e-30)
        values = np.ascontiguousarray(values, np.float32).view()
        values.flags.writeable = False  # numba compiles a kernel for each case
        return cls(nodes.astype(np.int32), rows.astype(np.int64), scales, values)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self.values[self.rows[positions]] * self.scales[positions, None]


class Index:
    """Exact until it is tuned."""

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self._lists: Any = None
        self._spare = 1  # times as many as are wanted, that the index lists

    @property
    def approximate(self) -> bool:
        return self._lists is not None

    def add_best(
        self, heaps: np.ndarray, queries: np.ndarray, barred: Lists, allowed: np.ndarray = EVERY_NODE, threads: int = 1
    ) -> None:
        """To each query's heap of keys, from the `allowed` nodes that are not in its sorted `barred` list."""
        queries = np.require(queries, np.float32, ["C", "W"])

        def search(first: int) -> None:
            own = slice(first, first + QUERIES_AT_ONCE)
            self._add_best(heaps[own], queries[own], barred.part(own.start, own.stop), allowed)

        in_threads(search, range(0, len(queries), QUERIES_AT_ONCE), threads)

    def tune(self, queries: np.ndarray, barred: Lists, top: int, recall: float) -> None:
        """Spend more on a search until these queries reach `recall`. If nothing does, stay exact.

        The index scans the four-bit codes in the nearest inverted lists.
        """
        if recall == 1 or 8 * top > MOST_LISTED or len(self.vectors.nodes) < INDEXED_ROWS:
            return
        exact = self._best(queries, barred, top)
        self._lists = lists = self._build()

        def reached(effort: tuple[int, int]) -> float:
            lists.nprobe, self._spare = effort
            return _share_found(self._best(queries, barred, top), exact)

        effort = 4, 4
        while reached(effort) < recall:
            probes, spare = effort
            steps = {(min(probes * 3 // 2, lists.nlist), spare), (probes, min(2 * spare, MOST_LISTED // top))} - {
                effort
            }
            if not steps:
                self._lists = None
                return
            effort = max(sorted(steps), key=reached)

    def recall(self, queries: np.ndarray, barred: Lists, top: int) -> float:
        return _share_found(self._best(queries, barred, top), Index(self.vectors)._best(queries, barred, top))

    def _best(self, queries: np.ndarray, barred: Lists, top: int) -> np.ndarray:
        heaps = no_keys(len(queries), top)
        self.add_best(heaps, queries, barred)
        return heaps

    def _add_best(self, heaps: np.ndarray, queries: np.ndarray, barred: Lists, allowed: np.ndarray) -> None:
        """A query for which the index lists too few is searched exactly."""
        count = self._spare * max(heaps.shape[1], 10)
        if self._lists is None or count > MOST_LISTED:
            _scan(queries, self.vectors, _EVERY_POSITION, barred, allowed, heaps)
            return
        before = heaps.copy()
        listed = self._lists.search(_even(queries), count)[1]
        short = np.flatnonzero(_rescore(queries, self.vectors, listed, barred, allowed, heaps) < 2 * heaps.shape[1])
        if len(short):
            own = before[short]
            _scan(queries[short], self.vectors, _EVERY_POSITION, barred.take(short), allowed, own)
            heaps[short] = own

    def _build(self) -> Any:
        import faiss

        size = len(self.vectors.nodes)
        dim = _even(self.vectors.values[:1]).shape[1]
        count = min(math.isqrt(size), size // ROWS_A_CENTROID)
        lists = faiss.index_factory(dim, f"IVF{count},PQ{dim // 2}x4fsr", faiss.METRIC_INNER_PRODUCT)
        lists.train(_even(self.vectors.take(np.random.default_rng(0).permutation(size)[: ROWS_A_CENTROID * count])))
        for positions in np.array_split(np.arange(size), size // 65536 + 1):
            lists.add(_even(self.vectors.take(positions)))
        return lists


_EVERY_POSITION = np.full(1, -1)


def _share_found(found: np.ndarray, exact: np.ndarray) -> float:
    """One that ties with the last of the exact neighbours is as good."""
    wanted = exact != NOTHING
    last = np.where(wanted, exact, np.iinfo(np.int64).max).min(axis=1, keepdims=True)
    return float((found >> 32 >= last >> 32).sum() / wanted.sum()) if wanted.any() else 1.0


def _even(vectors: np.ndarray) -> np.ndarray:
    """A code covers two dimensions."""
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors


def in_order(nodes: np.ndarray, barred: Lists, top: int) -> Picks:
    """For each sorted `barred` list, the first of the nodes that are not in it. They have no scores."""
    nodes = nodes[: top + barred.sizes.max(initial=0)]
    heaps = no_keys(len(barred.sizes), top)
    ranks = -np.arange(len(nodes), dtype=np.float32)[:, None]
    Index(Vectors.of(nodes, ranks)).add_best(heaps, np.ones((len(heaps), 1), np.float32), barred)
    picks = Picks.of(heaps)
    return picks._replace(scores=np.full_like(picks.scores, np.nan))


@kernel
def _rescore(
    queries: np.ndarray, vectors: Vectors, listed: np.ndarray, barred: Lists, allowed: np.ndarray, heaps: np.ndarray
) -> np.ndarray:
    """Returns, for each query, how many of its `listed` positions it may get, at least."""
    counts = np.zeros(len(queries), np.int64)
    for q in range(len(queries)):
        own = Lists(barred.starts[q : q + 2], barred.values)
        found = 0
        while found < listed.shape[1] and listed[q, found] >= 0:
            node = vectors.nodes[listed[q, found]]
            counts[q] += is_marked(allowed, node) and not _is_barred(own, 0, node)
            found += 1
        _scan(queries[q : q + 1], vectors, listed[q, :found], own, allowed, heaps[q : q + 1])
    return counts


@kernel
def _scan(
    queries: np.ndarray, vectors: Vectors, positions: np.ndarray, barred: Lists, allowed: np.ndarray, heaps: np.ndarray
) -> None:
    """Over the vectors at `positions`, or all if that is [-1]."""
    every = len(positions) == 1 and positions[0] < 0
    count = len(vectors.nodes) if every else len(positions)
    dim = queries.shape[1]
    padded = np.zeros(((len(queries) + TILE - 1) // TILE * TILE, dim), np.float32)
    least = np.empty(len(queries), np.float32)
    for q in range(len(queries)):
        least[q] = -np.inf if heaps[q, 0] == NOTHING else score_of(heaps[q, 0])
        for k in range(dim):
            padded[q, k] = queries[q, k]
    block = np.zeros((PANEL, dim + LANES), np.float32)
    panel = np.zeros((dim + LANES, PANEL), np.float32)
    scores = np.empty((TILE, PANEL), np.float32)
    nodes, scales = np.empty(PANEL, np.int32), np.empty(PANEL, np.float32)
    n = 0
    while n < count:
        filled = 0
        while n < count and filled < PANEL:
            position = n if every else positions[n]
            n += 1
            if is_marked(allowed, vectors.nodes[position]):
                nodes[filled], scales[filled] = vectors.nodes[position], vectors.scales[position]
                row = np.uint64(vectors.rows[position])
                for k in range(np.uint64(dim)):
                    block[np.uint64(filled), k] = vectors.values[row, k]
                filled += 1
        for first in range(0, filled, LANES):
            for k in range(0, dim, LANES):
                transpose8(panel, k * PANEL + first, PANEL, block, first * (dim + LANES) + k, dim + LANES)
        for first in range(0, len(queries), TILE):
            product(scores, 0, PANEL, padded, first * dim, dim, 1, panel, 0, PANEL, dim, filled)
            for q in range(first, min(first + TILE, len(queries))):
                high = 0
                own = np.uint64(q - first)
                bar = least[q]
                for k in range(np.uint64(filled)):
                    high += scores[own, k] * scales[k] >= bar
                for k in range(filled if high else 0):
                    score = scores[own, k] * scales[k]
                    if (
                        score >= least[q]
                        and key_of(score, nodes[k]) > heaps[q, 0]
                        and not _is_barred(barred, q, nodes[k])
                    ):
                        push(heaps[q], key_of(score, nodes[k]))
                        least[q] = -np.inf if heaps[q, 0] == NOTHING else score_of(heaps[q, 0])


@kernel
def _is_barred(barred: Lists, query: int, node: int) -> bool:
    low = barred.starts[query]
    high = barred.starts[query + 1]
    while low < high and barred.values[(low + high) // 2] != node:
        if barred.values[(low + high) // 2] < node:
            low = (low + high) // 2 + 1
        else:
            high = (low + high) // 2
    return low < high
