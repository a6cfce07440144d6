"""Recall, NDCG and coverage against a worked case and an independent scorer, and the sparse product against NumPy."""

import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from psembed.learning.metrics import sparse_product
from psembed.learning.metrics.ranking import top_scores


def test_a_worked_case():
    """The first source has 2 test edges and finds one, at rank 2. The second has 5 and finds ranks 1 and 3."""
    hits = np.array([[0, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
    found = top_scores(hits, np.array([2, 5, 1]), np.array([7, 8, 9, 7, 8, 4]), candidates=10)
    assert found.recall == 0.3  # (1/2 + 2/5 + 0) / 3
    assert found.recall_error == 0.1247  # the root of (0.04 + 0.01 + 0.09) / 9
    assert found.ndcg == 0.3636  # (0.6309 / 1.6309 + 1.5 / 2.1309 + 0) / 3
    assert found.coverage == 0.4


@pytest.mark.parametrize("top", [1, 5, 20])
def test_recall_and_ndcg_agree_with_the_scorer_of_the_public_splits(data, top):
    score, rng = runpy.run_path(data.parent / "tools/score_top.py")["score"], np.random.default_rng(top)
    wanted = rng.random((200, 60)) < rng.random((200, 1)) ** 2
    wanted[:, 0] = True
    picks = np.argsort(rng.random(wanted.shape), axis=1)[:, :top]
    given = np.arange(top) < rng.integers(2 * top, size=(200, 1))  # some lists are short, and some empty
    source, place = np.nonzero(given)
    recommended = pd.DataFrame({"src": source, "rank": place + 1, "dst": picks[given]})
    expected = score(recommended, pd.DataFrame(np.argwhere(wanted), columns=["src", "dst"]), top)
    found = top_scores(np.take_along_axis(wanted, picks, 1) & given, wanted.sum(axis=1), picks[given], 60)
    assert (found.recall, found.ndcg) == (expected["recall"], expected["ndcg"])


@pytest.mark.parametrize("seed", range(5))
def test_the_top_of_a_sparse_product_is_that_of_the_dense_one(seed, monkeypatch):
    monkeypatch.setattr(sparse_product, "PATHS_AT_ONCE", 100)
    rng = np.random.default_rng(seed)
    keys, stored = np.sort(rng.integers(-(2**62), 2**62, 40)), rng.random((2, 40, 40)) < 0.15
    left, right = (rng.integers(3, size=stored.shape) * stored).astype(np.float32)  # with stored zeros, and ties

    def table(matrix, there):
        values = [row[own] for row, own in zip(matrix, there, strict=True)]
        return pa.table({"key": keys, "others": [keys[own] for own in there], "values": values})

    found = pa.Table.from_batches(sparse_product.top_product(table(left, stored[0]), table(right, stored[1]), 4))
    dense = np.where(stored[0] | np.eye(40, dtype=bool), 0, left @ right)
    best = [[column for column in np.argsort(-row, kind="stable")[:4] if row[column]] for row in dense]
    assert found["others"].to_pylist() == [keys[columns].tolist() for columns in best]
    assert found["values"].to_pylist() == [row[columns].tolist() for row, columns in zip(dense, best, strict=True)]
