import numpy as np
import pytest
from scipy.sparse import csr_array

from psembed.learning.search.index import Index


def clustered(count, dim, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(50, dim))[rng.integers(50, size=count)] + rng.normal(size=(count, dim))).astype(np.float32)


def full_sort(queries, vectors, barred, top):
    scores = np.where(barred, -np.inf, queries @ vectors.T)
    rows = np.argsort(-scores, axis=1)[:, :top]
    return np.where(np.take_along_axis(barred, rows, axis=1), -1, rows)


@pytest.mark.parametrize("seed", range(5))
def test_exact_search_is_a_full_sort_however_much_is_excluded(seed):
    rng = np.random.default_rng(seed)
    vectors = clustered(rng.integers(8, 300), rng.integers(2, 12), seed)
    barred = rng.random((len(vectors), len(vectors))) < rng.choice([0, 0.5, 0.97, 1], (len(vectors), 1))
    found = Index(vectors).search(vectors, csr_array(barred), 7)
    assert np.array_equal(found.rows, full_sort(vectors, vectors, barred, 7))


def test_a_tuned_index_keeps_its_recall_on_other_queries():
    vectors = clustered(6000, 31)
    queries = vectors[:1000]
    barred = queries @ vectors.T > 45  # the nearest, as a node's edges are
    index = Index(vectors)
    index.tune(queries[:500], csr_array(barred[:500]), 10, 0.97)
    found, exact = index.search(queries[500:], csr_array(barred[500:]), 10), full_sort(queries, vectors, barred, 10)
    assert index.approximate
    assert 0.95 <= (found.rows[:, :, None] == exact[500:, None]).any(axis=2).mean() < 1
    assert not np.take_along_axis(barred[500:], found.rows, axis=1).any()
