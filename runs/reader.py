"""Reads a run's tables without Spark, and exports its vectors in word2vec's formats."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from psembed.errors import BusyError, InputError, require
from psembed.psserver.arrays import unit_rows
from psembed.psserver.machine import replacing
from psembed.runs.erased import Erased
from psembed.runs.layout import NAMES, RANKER, REPORT, Run, require_whole
from psembed.runs.report import Report
from psembed.runs.storage import Location
from psembed.runs.storage.objects import open_location

log = logging.getLogger(__name__)

BLOCK_FLOATS = 4_000_000
ABSENT = "absent"  # the column of `state` that is above 0 for a node which has left the graph, and is only retained

_UNSAFE = re.compile(r"[\s%\x00-\x1f]")


class RunReader:
    """Where a published run's tables are, and what their columns mean."""

    def __init__(self, run: Run) -> None:
        manifest = run.manifest()
        self.erased = Erased.of(run.out)
        self.erased.require_finished(run, manifest)
        self.run = run
        self.manifest = manifest
        self.name = f"run {run.id}"
        self.typed = manifest.typed
        self.dim = manifest.dim
        self.metric = manifest.metric
        self.keys = ["id", "type"] if self.typed else ["id"]
        columns = {role: column for column, role in manifest.vectors.items()}
        self.pair = columns.get("source", "vector"), columns.get("target", "vector")  # for an edge's two ends
        self._checked: set[str] = set()
        self.directed = self.pair[0] != self.pair[1]

    def table_folder(self, table: str) -> Location:
        """A folder or a file of the run, once it is known to be whole. Every reader of a run's files asks here."""
        if table not in self._checked:
            require_whole(self.run, self.manifest, table)
            self._checked.add(table)
        return self.run.folder / table

    @cached_property
    def report(self) -> Report:
        return Report.load(self.table_folder(REPORT))

    @cached_property
    def mixes_sides(self) -> bool:
        """Whether it is a ranking run of a two-sided graph that has no types."""
        return not self.typed and self.manifest.infers_by == "softmax" and self.report.training.two_sided

    @property
    def has_unlisted_edges(self) -> bool:
        """Whether a warm start has taught it edges of which an older release kept no record."""
        if self.manifest.graph:
            return self.manifest.unlisted_edges
        return bool(self.manifest.previous and self.report.refresh and self.report.refresh.start == "warm")

    @property
    def counts_zeros(self) -> bool:
        """Whether a row of weight 0 is an edge."""
        layout = self.manifest.graph
        method = self.manifest.infers_by
        return method == "ratings" or (layout.weighting.zero is not None if layout else method == "softmax")

    @staticmethod
    def sides(vectors: np.ndarray) -> np.ndarray:
        """In such a run, which of the rows of `vector` are those of sources: their last column is 1."""
        return np.abs(vectors[..., -1] - 1) < 1e-3

    def check_kinds(self, kinds: Iterable[str], given: str, advice: str) -> None:
        """A ranker would take an event of a kind that it has not seen for one to predict."""
        if self.manifest.graph and self.manifest.holds(RANKER):
            known = self.manifest.graph.weighting.roles
            for kind in sorted(set(kinds) - known.keys()):
                has = f"only {', '.join(known)}" if known else f"no kinds; {advice} to count all events alike"
                raise InputError(f"{given} has events of the kind {kind!r}, and {self.name} has {has}")

    def check_type(self, node_type: str | None, types: Collection[str | None]) -> None:
        if node_type is not None:
            require(self.typed, f"the nodes of {self.name} have no types")
            listed = ", ".join(sorted(map(str, types)))
            require(node_type in types, f"no node has the type {node_type!r}; the types are {listed}")

    def read(self, table: str, columns: list[str] | None = None, filters: pc.Expression | None = None) -> pa.Table:
        """One of the run's tables. With `filters`, a file that lacks one of the `columns` gives no rows."""
        parts = []
        for file in self.table_folder(table).parquet_files():
            with self._open(file) as parquet:
                if set(columns or ()) <= set(parquet.schema_arrow.names) or filters is None:
                    rows = parquet.read(columns)
                    parts.append(rows if filters is None else rows.filter(filters))
        return pa.concat_tables(parts, promote_options="default") if parts else pa.table({})

    def retained(self) -> pa.Table:
        """The `keys` of the nodes that have left the graph."""
        return self.read("state", [*self.keys, ABSENT], pc.field(ABSENT) > 0)

    @contextmanager
    def _open(self, file: Location) -> Iterator[pq.ParquetFile]:
        try:
            with file.reading_parquet() as parquet:
                yield parquet
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.run.folder} has a damaged file: {error}") from None


class Neighbour(NamedTuple):
    id: str
    type: str | None
    score: float
    name: str | None = None


class LocalVectors(RunReader):
    """A run on a disk or an object store, read by this process a block at a time."""

    def __init__(self, out: str, run_id: str | None) -> None:
        super().__init__(Run.published(open_location(out), run_id))

    def blocks(
        self, node_type: str | None = None, column: str = "vector"
    ) -> Iterator[tuple[pa.Array, pa.Array, np.ndarray]]:
        """Ids as text, types (null if untyped) and vectors, of one type of node or of all."""
        seen = set()
        for file in self.table_folder("embeddings").parquet_files():
            with self._open(file) as parquet:
                for batch in parquet.iter_batches(max(1, BLOCK_FLOATS // self.dim), columns=[*self.keys, column]):
                    types = batch["type"] if self.typed else pa.nulls(len(batch), pa.string())
                    seen.update(types.unique().to_pylist())
                    if node_type is not None:
                        batch, types = (rows.filter(pc.equal(types, node_type)) for rows in (batch, types))
                    matrix = batch[column].flatten().to_numpy().reshape(-1, self.dim)
                    yield batch["id"].cast(pa.string()), types, matrix
        self.check_type(node_type, seen)

    def find(self, node_id: str, node_type: str | None) -> tuple[str | None, np.ndarray]:
        """The type and vector of the one node with this id."""
        found = {}
        for ids, types, matrix in self.blocks(node_type):
            for row in pc.indices_nonzero(pc.equal(ids, node_id)).to_pylist():
                found[types[row].as_py()] = matrix[row].copy()
        require(found, f"{self.name} has no {node_type or 'node'} with the id {node_id!r}")
        require(len(found) == 1, f"{node_id!r} is an id of the types {', '.join(sorted(map(str, found)))}; pass --type")
        return found.popitem()

    def similar(self, node_id: str, node_type: str | None, among: str | None, top: int) -> list[Neighbour]:
        """The graph's nodes of the type `among`, or else of the node's own, that score highest by the run's metric."""
        own_type, query = self.find(node_id, node_type)
        excluded = {(str(row["id"]), row.get("type")) for row in self.retained().to_pylist()}
        if (node_id, own_type) in excluded:
            log.warning("%r has left the graph, and %s only retains its last vector", node_id, self.name)
        excluded.add((node_id, own_type))
        best: list[Neighbour] = []
        for ids, types, matrix in self.blocks(among or own_type):
            scores = unit_rows(matrix) @ unit_rows(query) if self.metric == "cosine" else matrix @ query
            rows = np.argsort(-scores, kind="stable")
            if self.mixes_sides:
                rows = rows[self.sides(matrix)[rows] == self.sides(query)]
            ranked = (Neighbour(ids[row].as_py(), types[row].as_py(), float(scores[row])) for row in rows)
            best += islice((node for node in ranked if node[:2] not in excluded), min(top, len(rows)))
            best = sorted(best, key=lambda node: -node.score)[:top]
        if not self.manifest.holds(NAMES):
            return best
        rows = self.read(NAMES, filters=pc.field("id").cast("string").isin([node.id for node in best] or [node_id]))
        names = {(str(row["id"]), row.get("type")): row["name"] for row in rows.to_pylist()}
        return [node._replace(name=names.get(node[:2])) for node in best]


def key(node_id: str, node_type: str | None) -> str:
    """`id`, or `type:id`, with white space and % escaped as in a URL, which `urllib.parse.unquote` reverses."""

    def escape(text: str) -> str:
        return _UNSAFE.sub(lambda match: quote(match[0]), text)

    return escape(node_id) if node_type is None else f"{escape(node_type).replace(':', '%3A')}:{escape(node_id)}"


def export_word2vec(vectors: LocalVectors, path: Path, node_type: str | None, binary: bool) -> tuple[int, int]:
    """Write one type of node, under bare ids, or all. Returns how many vectors, and how many keys were escaped.

    The vectors stream through, where gensim's writer would need them all in memory.
    """
    count = sum(len(ids) for ids, _, _ in vectors.blocks(node_type))
    written = 0
    escaped = 0
    numbers = " ".join(["%.9g"] * vectors.dim)
    is_stream = path.exists() and not path.is_file()  # a pipe or a device, which cannot be replaced
    try:
        with nullcontext(path) if is_stream else replacing(path.resolve()) as draft, draft.open("wb") as file:
            file.write(f"{count} {vectors.dim}\n".encode())
            for ids, types, matrix in vectors.blocks(node_type):
                for node_id, kind, row in zip(ids.to_pylist(), types.to_pylist(), matrix, strict=True):
                    name = key(node_id, None if node_type else kind)
                    escaped += "%" in name
                    values = row.tobytes() if binary else (numbers % tuple(row.tolist())).encode()
                    file.write(name.encode() + b" " + values + b"\n")
                written += len(ids)
            if written != count:
                raise BusyError(f"{vectors.name} was changed while it was being read; try again")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return count, escaped
