"""One task of `recommend`: a shard of candidates, held whole, and the queries that stream past it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from psembed.learning.search.index import Index
from psembed.psserver.arrays import unit_rows

SAMPLE = 500  # queries that tune the index; as many others then measure its recall
COLUMNS = ["src", "src_type", "rank", "dst", "dst_type", "score"]


@dataclass(frozen=True)
class Search:
    """Rows have `id`, `type`, `key` (a hash of the two), `vector`, and for a query `seen`: the keys it may not get."""

    top: int
    cosine: bool
    recall: float  # 1 for exact search

    def __call__(self, rows: Iterable[pa.RecordBatch], measured: Callable[[float], None]) -> Iterator[pa.RecordBatch]:
        """The candidates come first, and then the queries in no particular order. `measured` is told the recall."""
        candidates, queries = _divide(iter(rows))
        if not candidates:
            return
        shard = pa.Table.from_batches(candidates).sort_by("key")
        candidates.clear()
        index, keys = Index(self._vectors(shard)), shard["key"].to_numpy()
        names = shard.select(["id", "type"])
        del shard
        for number, chunk in enumerate(_chunks(queries, max(2 * SAMPLE, 200_000 // self.top))):
            vectors, excluded = self._vectors(chunk), _excluded(chunk, keys)
            if number == 0 and self.recall < 1 and len(chunk) >= 2 * SAMPLE:
                index.tune(vectors[:SAMPLE], excluded[:SAMPLE], self.top, self.recall)
                if index.approximate:
                    others = vectors[-SAMPLE:], excluded[-SAMPLE:], self.top
                    measured(index.search(*others).recall(index.search(*others, exact=True)))
            found = index.search(vectors, excluded, self.top)
            query, place = np.nonzero(found.rows >= 0)
            sources, targets = chunk.select(["id", "type"]).take(query), names.take(found.rows[query, place])
            columns = [*sources.columns, (place + 1).astype(np.int32), *targets.columns, found.scores[query, place]]
            yield from pa.table(columns, COLUMNS).to_batches()

    def _vectors(self, rows: pa.Table) -> np.ndarray:
        vectors = np.concatenate([part.flatten() for part in rows["vector"].chunks]).reshape(len(rows), -1)
        return unit_rows(vectors) if self.cosine else vectors


def _divide(batches: Iterator[pa.RecordBatch]) -> tuple[list[pa.RecordBatch], Iterator[pa.RecordBatch]]:
    candidates = []
    for batch in batches:
        if count := batch["seen"].null_count:
            candidates.append(batch[:count])
        if count < len(batch):
            return candidates, chain([batch[count:]], batches)
    return candidates, batches


def _chunks(batches: Iterator[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for batch in batches:
        for first in range(0, len(batch), size):
            held.append(batch[first : first + size])
            if sum(map(len, held)) >= size:
                yield pa.Table.from_batches(held)
                held = []
    if held:
        yield pa.Table.from_batches(held)


def _excluded(queries: pa.Table, keys: np.ndarray) -> csr_array:
    """For each query, the places among the sorted `keys` of itself and of those that it has seen."""
    seen = queries["seen"].combine_chunks()
    owners = np.concatenate([np.arange(len(queries)), seen.value_parent_indices()])
    unwanted = np.concatenate([queries["key"].to_numpy(), seen.flatten().to_numpy()])
    places = np.minimum(np.searchsorted(keys, unwanted), len(keys) - 1)
    here = keys[places] == unwanted
    return csr_array((here[here], (owners[here], places[here])), (len(queries), len(keys)))
