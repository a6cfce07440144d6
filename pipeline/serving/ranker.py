"""A run's ranker for one source at a time, by the same passes as `recommend`."""

from collections.abc import Collection
from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa

from psembed.learning.ranker.candidates import BY_VECTORS
from psembed.learning.ranker.features import CONTENT, names
from psembed.learning.ranker.lists import Lists
from psembed.learning.ranker.network import Network
from psembed.learning.ranker.ordering import Ordering
from psembed.learning.ranker.resident import Offer, ResidentGraph
from psembed.pipeline.serving.shelves import Marked
from psembed.pipeline.serving.snapshot import Snapshot
from psembed.runs.layout import CODES
from psembed.runs.ranker import EDGES, read_ranker


class LocalRanker:
    def __init__(self, nodes: Snapshot) -> None:
        run, size = nodes.run, len(nodes.ids)
        stored, edges = read_ranker(run, names(run.manifest.holds(CODES))), run.read(EDGES)
        self._nodes, self._network, self._shape = nodes, Network(*stored.arrays()), stored.shape
        src, dst = (nodes.rows_of(edges, end, f"{end}_type") for end in ("src", "dst"))
        weights, times = (edges[name].to_numpy().astype(float) for name in ("weight", "time"))
        self._graph = ResidentGraph(size, src, dst, weights, times, stored.shape == "undirected")
        self._content = None
        if run.manifest.holds(CODES):
            codes, self._content = run.read(CODES), np.zeros(size + 1, CONTENT)
            self._content[nodes.rows_of(codes)] = Lists.unpack(codes["content"], CONTENT).values
            self._content[-1] = 0  # a new node's row, in which the codes of nodes with no vector have landed
        self._offer = cache(self._make_offer)
        self.two_sided = stored.shape == "two-sided"
        self.sources_only = Marked((self._graph.counts[:, 1] > 0) & self.two_sided)
        # The types that edges lead to, and from.
        self.target_types, self.source_types = (
            [kind for kind, span in nodes.spans.items() if self._graph.counts[span.start : span.stop, end].any()]
            for end in (0, 1)
        )
        for row in np.flatnonzero(self._graph.counts[:, 1])[:1].tolist():  # so that no caller waits for the kernels
            among = tuple(self.target_types) if self.two_sided else (nodes.types[row],)
            self.top(row, {}, None, nodes.vector(row, run.pair[0]), among, 1, set())

    def seen(self, row: int) -> np.ndarray:
        """The rows that an edge joins it to: both ways round, except for a directed edge within one type."""
        inward, span = self._inward(row), self._nodes.spans[self._nodes.types[row]]
        return np.r_[self._graph.links(row).others, inward[(inward < span.start) | (inward >= span.stop)]]

    def serves(
        self, row: int | None, node_type: str | None, edges: Collection[int], lost: bool, among: tuple[str | None, ...]
    ) -> bool:
        """In a two-sided graph it recommends only destinations, and only to sources or to a node that is `lost`.

        A node's edges tell its side, or else its type.
        """
        inward, outward = (
            self._graph.counts[row, :2] if row is not None else self._graph.counts[list(edges), 1::-1].sum(axis=0)
        )
        by_type = node_type in self.source_types and node_type not in self.target_types
        is_source = (
            outward > inward if inward or outward else by_type or (lost and node_type in (None, *self.source_types))
        )
        return not self.two_sided or (bool(is_source) and set(among) <= set(self.target_types))

    def popular(self, among: tuple[str | None, ...], top: int, barred: Collection[int]) -> list[int]:
        """With times, those that are popular lately."""
        return list(islice((int(row) for row in self._offer(among).leading[-1] if row not in barred), top))

    def top(
        self,
        row: int | None,
        edges: dict[int, float],
        code: np.ndarray | None,
        query: np.ndarray,
        among: tuple[str | None, ...],
        top: int,
        barred: set[int],
    ) -> list[tuple[int, float]]:
        """For the node in `row`, or else for a new one that has these `edges` and this `code`."""
        nodes, offer, column = self._nodes, self._offer(among), self._nodes.run.pair[1]
        if row is None:
            row, links = len(nodes.ids), self._graph.new_links(edges)
            inward = links.others[: None if self._shape == "undirected" else 0]
        else:
            links, inward = self._graph.links(row), self._inward(row)
        near = nodes.best(query, column, among, max(top, BY_VECTORS), barred, Marked(offer.withheld))
        source = offer.candidates(row, links, inward, np.array(list(barred)), np.array([one for one, _ in near]))
        rows = np.union1d(*(Lists.of(source[name]).values for name in ("candidates", "compared"))) - 1
        own = self._described(np.array([row]), query[None], code)
        theirs = self._described(rows, nodes.take(rows, [column])[:, 0], None)
        theirs |= {"key": rows + 1, "counts": _lists(self._graph.counts[rows]), "offered": offer.offered[rows]}
        found = Ordering(self._network, top)(
            pa.table(dict(zip(source.column_names, source.columns, strict=True)) | own), pa.table(theirs)
        )
        return list(zip(found["dst"].to_pylist(), found["score"].to_pylist(), strict=True))

    def _described(self, rows: np.ndarray, vectors: np.ndarray, code: np.ndarray | None) -> dict[str, pa.Array]:
        """A node's `id` here is its row."""
        columns = {"id": rows, "type": pa.nulls(len(rows)), "vector": _lists(vectors)}
        if self._content is not None:
            content = self._content[rows] if code is None else code[None].astype("<f2")
            columns["content"] = Lists(np.arange(len(rows) + 1), content).pack()
        return columns

    def _inward(self, row: int) -> np.ndarray:
        return self._graph.inward.part(row, row + 1).values

    def _make_offer(self, among: tuple[str | None, ...]) -> Offer:
        offered, counts = np.zeros(len(self._nodes.ids), bool), self._graph.counts
        for span in map(self._nodes.spans.__getitem__, among):
            offered[span.start : span.stop] = True
        return Offer(self._graph, offered & ((counts[:, 0] > 0) | ((counts[:, 1] > 0) & (not self.two_sided))))


def _lists(matrix: np.ndarray) -> pa.Array:
    return Lists(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel()).column()
