"""Reading a published run's vectors without Spark, a block at a time, and finding those most like one."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from psembed.errors import InputError, require
from psembed.runs.layout import Run
from psembed.runs.storage.places import LocalPlace

log = logging.getLogger(__name__)

BLOCK_FLOATS = 4_000_000


class Neighbour(NamedTuple):
    id: str
    type: str | None
    score: float


class Vectors:
    def __init__(self, out: str, run_id: str | None) -> None:
        run = Run.published(LocalPlace.of(out), run_id)
        manifest = run.manifest().as_dict()
        assert manifest
        self.run, self.typed, self.dim, self.metric = run, manifest["typed"], manifest["dim"], manifest["metric"]
        self._folder = LocalPlace.of(run.folder.uri).path
        self._files = sorted((self._folder / "embeddings").glob("*.parquet"))
        try:
            found = sum(pq.read_metadata(file).num_rows for file in self._files)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{run.folder} has a damaged file: {error}") from None
        require(found >= manifest["nodes"], f"{run.folder} has {found:,} of its {manifest['nodes']:,} vectors")

    def blocks(self, node_type: str | None = None) -> Iterator[tuple[pa.Array, pa.Array, np.ndarray]]:
        """Ids as text, types (null if untyped) and vectors, of one type of node or of all."""
        require(self.typed or node_type is None, f"the nodes of run {self.run.id} have no types")
        types_seen, wanted_seen = set(), False
        for file in self._files:
            for batch in pq.ParquetFile(file).iter_batches(max(1, BLOCK_FLOATS // self.dim)):
                if node_type is not None:
                    types_seen.update(batch["type"].unique().to_pylist())
                    batch = batch.filter(pc.equal(batch["type"], node_type))
                if len(batch):
                    wanted_seen = True
                    types = batch["type"] if self.typed else pa.nulls(len(batch))
                    yield (
                        batch["id"].cast(pa.string()),
                        types,
                        batch["vector"].flatten().to_numpy().reshape(-1, self.dim),
                    )
        require(wanted_seen, f"no node has the type {node_type!r}; the types are {', '.join(sorted(types_seen))}")

    def find(self, node_id: str, node_type: str | None) -> tuple[str | None, np.ndarray]:
        """The type and vector of the one node with this id."""
        found = {}
        for ids, types, matrix in self.blocks(node_type):
            for row in pc.indices_nonzero(pc.equal(ids, node_id)).to_pylist():
                found[types[row].as_py()] = matrix[row].copy()
        require(found, f"run {self.run.id} has no {node_type or 'node'} with the id {node_id!r}")
        require(len(found) == 1, f"{node_id!r} is an id of the types {', '.join(sorted(map(str, found)))}; pass --type")
        return found.popitem()

    def similar(self, node_id: str, node_type: str | None, among: str | None, top: int) -> list[Neighbour]:
        """The graph's nodes of the type `among`, or else of the node's own, that score highest by the run's metric."""
        own_type, query = self.find(node_id, node_type)
        barred = self._retained()
        if (node_id, own_type) in barred:
            log.warning("%r has left the graph, and run %s only retains its last vector", node_id, self.run.id)
        barred.add((node_id, own_type))
        best: list[Neighbour] = []
        for ids, types, matrix in self.blocks(among or own_type):
            scores = matrix @ query
            if self.metric == "cosine":
                scores /= np.maximum(np.linalg.norm(matrix, axis=1) * np.linalg.norm(query), 1e-30)
            rows = np.argsort(-scores, kind="stable")
            ranked = (Neighbour(ids[row].as_py(), types[row].as_py(), float(scores[row])) for row in rows)
            best += islice((node for node in ranked if node[:2] not in barred), min(top, len(rows)))
            best = sorted(best, key=lambda node: -node.score)[:top]
        return best

    def _retained(self) -> set[tuple[str, str | None]]:
        """The id and type of each node that has left the graph."""
        keys, found = ["id", "type"] if self.typed else ["id"], set[tuple[str, str | None]]()
        for file in (self._folder / "state").glob("*.parquet"):
            try:
                if "absent" in pq.read_schema(file).names:
                    rows = pq.read_table(file, columns=keys, filters=pc.field("absent") > 0)
                    found.update((str(row["id"]), row.get("type")) for row in rows.to_pylist())
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{self.run.folder} has a damaged file: {error}") from None
        return found
