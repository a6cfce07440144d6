"""One column of one type's vectors, ready to be searched for a single query."""

from collections.abc import Container

import numpy as np
from scipy.sparse import csr_array

from psembed.learning.search.index import Index
from psembed.psserver.arrays import unit_rows

INDEXED_ROWS = 50_000  # from which an approximate index repays the time to build it
TUNING_QUERIES, TUNED_TOP = 500, 10


class Marked:
    """The rows that an array of booleans marks, for `in`."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __contains__(self, row: object) -> bool:
        return bool(self._values[row])  # type: ignore[call-overload]


class Shelf:
    """Rows are numbered from `first`. `queries` are like those to come. A `recall` of 1 searches exactly."""

    def __init__(self, vectors: np.ndarray, first: int, cosine: bool, queries: np.ndarray, recall: float) -> None:
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) if cosine else np.ones(1)
        # Where dot products give the order, the index's copy of the vectors is the only one that is kept.
        shared = np.ptp(lengths) < 1e-5 * lengths.max()
        self._index = Index(vectors if shared else unit_rows(vectors))
        self.vectors = self._index.vectors[:, : vectors.shape[1]] if shared else vectors
        self._first, self._cosine, self._scale = first, cosine, 1 / float(lengths.mean()) if shared else 1.0
        if len(vectors) > INDEXED_ROWS and recall < 1:
            self._index.tune(queries, csr_array((len(queries), len(vectors))), TUNED_TOP, recall)

    def best(self, query: np.ndarray, top: int, *barred: Container[int]) -> list[tuple[int, float]]:
        """Rows and their scores, best first, without the rows in any of `barred`."""
        scale = self._scale / (float(query @ query) ** 0.5 or 1) if self._cosine else 1
        fetch, first = 2 * max(top, TUNED_TOP), self._first
        while True:
            scores, rows = self._index.nearest(query, fetch)
            found = [(row + first, score * scale) for row, score in zip(rows.tolist(), scores.tolist(), strict=True)]
            for rows_of in barred:
                found = [pair for pair in found if pair[0] not in rows_of] if rows_of else found
            if len(found) >= top or fetch >= len(self.vectors):
                return found[:top]
            fetch *= 4
