"""The highest dot products among one shard of vectors, by FAISS: exact, or tuned to find most of the exact results."""

import math
from typing import NamedTuple

import faiss
import numpy as np
from scipy.sparse import csr_array

RESULTS_AT_ONCE = 2_000_000  # queries times the neighbours fetched for each
ROWS_A_CENTROID = 40  # that k-means trains on
MAX_APPROXIMATE_FETCH = 1024
MAX_RESCORED = 64  # times the neighbours fetched


class Found(NamedTuple):
    """For each query, the best scores in falling order and their rows. Where too few are left, -inf and -1."""

    scores: np.ndarray
    rows: np.ndarray

    def recall(self, exact: "Found") -> float:
        """The share of the exact neighbours that was found. One that ties with the last of them is as good."""
        wanted = exact.rows >= 0
        last = np.where(wanted, exact.scores, np.inf).min(axis=1, keepdims=True)
        hits = self.scores >= last - 1e-6 * np.abs(np.where(np.isfinite(last), last, 0))
        return float(hits.sum() / wanted.sum()) if wanted.any() else 1.0


class Index:
    """Exact until it is tuned. `excluded` has a row for each query, with an entry at each row that it may not get."""

    def __init__(self, vectors: np.ndarray) -> None:
        self._exact = faiss.IndexFlatIP(_even(vectors[:1]).shape[1])
        self._exact.add(_even(vectors))
        self._coded: faiss.IndexRefine | None = None

    @property
    def approximate(self) -> bool:
        return self._coded is not None

    @property
    def vectors(self) -> np.ndarray:
        """A view of its own copy, valid while it lives. An odd width has a column of zeros added."""
        size, dim = self._exact.ntotal, self._exact.d
        return faiss.rev_swig_ptr(self._exact.get_xb(), size * dim).reshape(size, dim)

    def nearest(self, query: np.ndarray, count: int) -> Found:
        """For one query, with little overhead. It is exact where the inverted lists are too short."""
        queries, size = _even(query[None]), self._exact.ntotal
        if self._coded is not None and count <= min(size - 1, MAX_APPROXIMATE_FETCH):
            scores, rows = self._coded.search(queries, count)
            if rows[0, -1] >= 0:
                return Found(scores[0], rows[0])
        # FAISS and BLAS would share this among threads, which is several times slower once the cores are busy.
        scores = np.einsum("ij,j->i", self.vectors, queries[0])
        rows = np.argpartition(-scores, count)[:count] if count < size else np.arange(size)
        rows = rows[np.lexsort((rows, -scores[rows]))]
        return Found(scores[rows], rows)

    def tune(self, queries: np.ndarray, excluded: csr_array, top: int, recall: float) -> None:
        """Spend more on a search until these queries reach `recall`. If nothing does, stay exact.

        A search scans the four-bit codes in the nearest inverted lists, and scores the best of them again exactly.
        """
        if 2 * top > MAX_APPROXIMATE_FETCH:
            return
        exact, lists = self.search(queries, excluded, top), self._build_lists()
        self._coded = coded = faiss.IndexRefine(lists, self._exact)

        def reached(probes: int, rescored: int) -> float:
            lists.nprobe, coded.k_factor = probes, rescored
            return self.search(queries, excluded, top).recall(exact)

        effort = min(4, lists.nlist), 2
        while reached(*effort) < recall:
            probes, rescored = effort
            steps = {(min(probes * 3 // 2, lists.nlist), rescored), (probes, min(2 * rescored, MAX_RESCORED))}
            if steps == {effort}:
                self._coded = None
                return
            effort = max(sorted(steps - {effort}), key=lambda step: reached(*step))

    def search(self, queries: np.ndarray, excluded: csr_array, top: int, exact: bool = False) -> Found:
        """Queries whose neighbours were mostly excluded are asked again, for more."""
        queries, size = _even(queries), self._exact.ntotal
        found = Found(np.full((len(queries), top), -np.inf, np.float32), np.full((len(queries), top), -1))
        wanted = np.minimum(top, size - np.diff(excluded.indptr))
        pending, fetch = np.flatnonzero(wanted), 2 * top
        while len(pending):
            coded = None if exact or fetch > min(size - 1, MAX_APPROXIMATE_FETCH) else self._coded
            index, scored = (coded, fetch * int(coded.k_factor)) if coded else (self._exact, fetch)
            step = max(1, RESULTS_AT_ONCE // scored)
            for part in np.array_split(pending, range(step, len(pending), step)):
                _keep_allowed(found, part, Found(*index.search(queries[part], min(fetch, size))), excluded[part])
            if fetch >= size:
                break
            pending, fetch = pending[(found.rows[pending] >= 0).sum(axis=1) < wanted[pending]], 4 * fetch
        return found

    def _build_lists(self) -> faiss.IndexIVF:
        size, dim = (vectors := self.vectors).shape
        count = max(1, min(math.isqrt(size), size // ROWS_A_CENTROID))
        lists = faiss.index_factory(dim, f"IVF{count},PQ{dim // 2}x4fsr", faiss.METRIC_INNER_PRODUCT)
        lists.train(vectors[np.random.default_rng(0).permutation(size)[: ROWS_A_CENTROID * max(count, 16)]])
        lists.add(vectors)
        assert isinstance(lists, faiss.IndexIVF)
        return lists


def _keep_allowed(found: Found, queries: np.ndarray, fetched: Found, excluded: csr_array) -> None:
    """Put the first of the `fetched` rows that are not excluded into `found`."""
    size, numbers = excluded.shape[1], np.arange(len(queries))
    unwanted = np.repeat(numbers, np.diff(excluded.indptr)) * size + excluded.indices
    allowed = (fetched.rows >= 0) & ~np.isin(numbers[:, None] * size + fetched.rows, unwanted)
    rank = allowed.cumsum(axis=1) - 1
    query, place = np.nonzero(allowed & (rank < found.rows.shape[1]))
    for kept, given in zip(found, fetched, strict=True):
        kept[queries[query], rank[query, place]] = given[query, place]


def _even(vectors: np.ndarray) -> np.ndarray:
    """A code covers two dimensions."""
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors
