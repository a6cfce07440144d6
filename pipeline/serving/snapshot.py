"""One run in memory. It never changes once it is made, so any number of threads may read it."""

import heapq
import zlib
from collections.abc import Collection, Container, Hashable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from psembed.errors import InputError, require
from psembed.learning.features.encoder import Cells
from psembed.learning.inference import MOST_EDGES, Ties, sample_size
from psembed.pipeline.serving.new_nodes import feature_model, placer_for
from psembed.pipeline.serving.shelves import TUNING_QUERIES, Marked, Shelf
from psembed.runs.layout import NAMES
from psembed.runs.reader import LocalVectors

Edges = Mapping[Any, float] | Iterable[Any]  # a node's neighbours, by id or by (id, type), perhaps with weights


def listed(nodes: Any, role: str) -> Iterable[Any]:
    """Refuses a text or a table, whose characters or columns would be taken for ids."""
    if not isinstance(nodes, Iterable) or isinstance(nodes, str | bytes) or hasattr(nodes, "columns"):
        raise InputError(f"`{role}` is a {type(nodes).__name__}; give a list of ids")
    return nodes


def _text(node: Hashable) -> str:
    """pandas turns a column of integers into floats once it has held a null."""
    return str(int(node) if isinstance(node, float | np.floating) and float(node).is_integer() else node)


class Snapshot:
    """Nodes are rows, in the order of their types. `ids`, `types` and `names` are lists by row."""

    def __init__(self, run: LocalVectors, recall: float) -> None:
        self.run, self.columns = run, list(run.manifest.vectors)
        keys = run.read("embeddings", columns=run.keys)
        order = pc.sort_indices(keys["type"]).to_numpy() if run.typed else np.arange(len(keys))
        self.keys = keys = keys.take(order)
        counts = {row["values"]: row["counts"] for row in keys["type"].value_counts().to_pylist()} if run.typed else {}
        bounds = np.cumsum([0, *(counts.values() or [len(keys)])]).tolist()
        self.spans = dict(zip(counts or [None], map(range, bounds, bounds[1:]), strict=True))
        texts = keys["id"].cast(pa.string()).to_pylist()
        self.ids = texts if keys["id"].type == pa.string() else keys["id"].to_pylist()
        self.types = [kind for kind, span in self.spans.items() for _ in span]
        self._rows = {kind: dict(zip(texts[s.start : s.stop], s, strict=True)) for kind, s in self.spans.items()}
        self.names: list[str | None] = [None] * len(keys)
        if run.manifest.holds(NAMES):
            named = run.read(NAMES)
            for row, name in zip(self.rows_of(named).tolist(), named["name"].to_pylist(), strict=True):
                self.names[row] = name
        self.retained = frozenset(self._rows[kind][node] for node, kind in run.retained())
        self.shelves: dict[tuple[str, str | None], Shelf] = {}
        self._vectors: dict[tuple[str, str | None], np.ndarray] = {}
        self._shelve(np.argsort(order), recall)
        self._sources = run.sides(self._vectors["vector", None]) if run.mixes_sides else None
        self._targets = None if self._sources is None else ~self._sources
        self._model, size = feature_model(run), sample_size(len(self.spans))
        drawn = {
            kind: heapq.nsmallest(size, span, lambda row: (zlib.crc32(texts[row].encode()), texts[row]))
            for kind, span in self.spans.items()
        }
        self._placer = placer_for(run, self._model, {kind: self.take(rows)[:, 0] for kind, rows in drawn.items()})

    def find(self, node: Hashable, node_type: str | None = None) -> int | None:
        """The row of an id, of a pair (id, type), or of a `Match`."""
        if isinstance(node, tuple):
            require(len(node) > 1 and isinstance(node[1], str | None), f"{node!r:.60} is neither an id nor (id, type)")
            node, node_type = node[:2]
        node = _text(node)
        if node_type is not None or not self.run.typed:
            if node_type not in self._rows:
                self.run.check_type(node_type, self.spans)
            return self._rows[node_type].get(node)
        found = {kind: rows[node] for kind, rows in self._rows.items() if node in rows}
        if len(found) > 1:
            raise InputError(f"{node!r} is an id of the types {', '.join(map(str, found))}; give its `type`")
        return next(iter(found.values()), None)

    def rows_of(self, table: pa.Table, id_column: str = "id", type_column: str = "type") -> np.ndarray:
        """For each row of one of the run's other tables, that of its node, or -1."""
        rows = np.full(len(table), -1)
        for kind, span in self.spans.items():
            own = pc.index_in(table[id_column], value_set=self.keys["id"][span.start : span.stop].combine_chunks())
            own = own.fill_null(-1).to_numpy()
            found = (own >= 0) & (pc.equal(table[type_column], kind).to_numpy() if kind is not None else True)
            rows[found] = span.start + own[found]
        return rows

    def vector(self, row: int, column: str) -> np.ndarray:
        """A view of the stored values."""
        return self._vectors[column, self.types[row]][row - self.spans[self.types[row]].start]

    def take(self, rows: Collection[int] | np.ndarray, columns: list[str] | None = None) -> np.ndarray:
        """[row, column, dim]"""
        at, columns = np.asarray(rows, np.int64), columns or self.columns
        result = np.empty((len(at), len(columns), self.run.dim), np.float32)
        for kind, span in self.spans.items():
            own = (at >= span.start) & (at < span.stop)
            for position, column in enumerate(columns):
                result[own, position] = self._vectors[column, kind][at[own] - span.start]
        return result

    def best(
        self, query: np.ndarray, column: str, types: Iterable[str | None], top: int, *barred: Container[int]
    ) -> list[tuple[int, float]]:
        """Among the nodes of these types that are still in the graph."""
        parts = [self.shelves[column, kind].best(query, top, self.retained, *barred) for kind in types]
        return parts[0] if len(parts) == 1 else heapq.nlargest(top, (x for part in parts for x in part), lambda x: x[1])

    def other_side(self, vector: np.ndarray) -> Container[int]:
        """Where no type tells sources from destinations, the rows that are not on this vector's side."""
        rows = self._targets if self._sources is None or self.run.sides(vector) else self._sources
        return () if rows is None else Marked(rows)

    def neighbours(self, edges: Edges, node_type: str | None) -> dict[int, float]:
        """The rows of those that the run has, with their weights. Of several types, a bare id has another."""
        weighted, method = isinstance(edges, Mapping), self.run.manifest.infers_by
        require(weighted or method != "ratings", f"{self.run.name} predicts ratings, so give `edges` as {{id: rating}}")
        found: dict[int, float] = {}
        for node, weight in (
            edges.items() if isinstance(edges, Mapping) else ((node, 1) for node in listed(edges, "edges"))
        ):
            require(
                isinstance(weight, Real | Decimal) and 0 <= float(weight) < np.inf,
                f"the edge to {node!r} has the weight {weight}; give a number from 0 up",
            )
            row = self._find_beside(node, node_type)
            if row is not None and (weight or method in ("softmax", "ratings")):
                found[row] = found.get(row, 0) + float(weight)
        return found

    def code(self, features: Mapping[str, Any], node_type: str | None) -> np.ndarray:
        """Zeros if the run knows none of the features."""
        whose = "" if node_type is None else f" for the type {node_type}"
        require(node_type in self._model, f"{self.run.name} was made without features{whose}, so it cannot use any")
        encoder = self._model[node_type].encoder
        codes, faults = encoder(Cells.of_one(features, [column.name for column in encoder.columns]))
        for fault in faults.values():
            raise InputError(f"`features` cannot be read: {fault}")
        return codes[0]

    def place(self, node_type: str | None, edges: dict[int, float], code: np.ndarray | None) -> np.ndarray | None:
        """[column, dim] for a new node, if its `neighbours` or its code tell anything."""
        codes = None if code is None else code[None]
        if not edges:
            return self._placer.from_features(node_type, codes)[0] if codes is not None and codes.any() else None
        rows = heapq.nlargest(MOST_EDGES, edges, edges.__getitem__)
        weights = csr_array((np.array([edges[row] for row in rows]), np.arange(len(rows)), [0, len(rows)]))
        inward = np.array([0 if self.run.report.directed else len(rows)])
        return self._placer.from_edges(node_type, Ties(weights, self.take(rows), inward), codes)[0]

    def _find_beside(self, node: Hashable, node_type: str | None) -> int | None:
        if isinstance(node, tuple) or len(self.spans) == 1:
            return self.find(node)
        others = [kind for kind, rows in self._rows.items() if kind != node_type and _text(node) in rows]
        require(len(others) < 2, f"{node!r} is an id of the types {', '.join(map(str, others))}; give it as (id, type)")
        return self.find(node, others[0]) if others else None

    def _shelve(self, rows: np.ndarray, recall: float) -> None:
        """`rows` has the row of each node, in the order of the files. Columns that are searched get an index."""
        run, random = self.run, np.random.default_rng(0)
        for column in self.columns:
            matrix, done = np.empty((len(rows), run.dim), np.float32), 0
            for _, _, block in run.blocks(column=column):
                matrix[rows[done : done + len(block)]], done = block, done + len(block)
            if column in ("vector", run.pair[0]):
                queries = matrix[random.integers(len(matrix), size=TUNING_QUERIES)]
            for kind, span in self.spans.items():
                own = matrix[span.start : span.stop]
                if column in ("vector", run.pair[1]):
                    self.shelves[column, kind] = shelf = Shelf(own, span.start, run.metric == "cosine", queries, recall)
                    own = shelf.vectors
                self._vectors[column, kind] = own
