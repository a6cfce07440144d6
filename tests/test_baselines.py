"""The benchmark's baselines compute what the product does, so that their bytes and times can be compared."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.baselines import float32, joins, row_server, slices, word2vec
from benchmarks.baselines.rows import Rows
from benchmarks.graphs import Graph
from benchmarks.workload import Workload
from tests.graphs import communities

WORKLOAD = Workload.on(Graph(np.arange(400), communities(400)).by_degree(), 12, dim=32, lanes=1)


def trained(job, workload, count):
    """The product's rows and histories before and after training, and its bytes."""
    own, nodes = workload.new_slices(job, count), np.arange(workload.nodes)
    before, moved = own.read(nodes), workload.train_slices(own, workload.schedule())
    return before, own.read(nodes), moved


def test_pulling_and_pushing_rows_trains_the_same_rows(job):
    before, after, _ = trained(job, WORKLOAD, 1)
    start, end = (np.dstack(state).reshape(800, 33) for state in (before, after))
    servers, keys = [row_server.serve(400, 32) for _ in range(2)], np.arange(800)
    with closing(Rows([server.address for server in servers], 32)) as rows:
        rows.push(keys, start - rows.pull(keys))
        rows.train(WORKLOAD, WORKLOAD.schedule())
        found = rows.pull(keys)
    for server in servers:
        server.stop()
    assert abs(end - start)[:, :-1].max() > 0.1
    np.testing.assert_allclose(found, end, atol=1e-3, rtol=1e-3)


def test_resending_the_batch_trains_the_same_rows_with_more_bytes(job):
    _, (expected, _), ours = trained(job, WORKLOAD, 2)
    found, theirs = slices.train(slices.Resending, WORKLOAD, 2)
    np.testing.assert_array_equal(found, expected)
    assert ours < theirs < 1.05 * ours


def test_float32_differs_only_by_rounding(job, monkeypatch):
    for name in ("dots", "adjust", "_gather", "_adagrad"):  # compiling takes longer than these few walks
        monkeypatch.setattr(float32, name, getattr(float32, name).py_func)
    workload = replace(WORKLOAD, walks=WORKLOAD.walks[:8])
    (before, _), (expected, _), ours = trained(job, workload, 2)
    found, theirs = slices.train(slices.Float32, workload, 2)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected - before)
    assert 3.5 * ours < theirs < 4 * ours


def test_word2vec_takes_a_step_for_each_pair():
    random = np.random.default_rng(0)
    pairs = word2vec.pairs_of(np.arange(400).reshape(2, 200), 3, random)
    assert np.bincount(abs(pairs[:, 0] - pairs[:, 1])) / 800 == pytest.approx([0, 1, 2 / 3, 1 / 3], abs=0.06)
    pairs = np.c_[pairs, random.integers(400, size=(len(pairs), word2vec.DRAWS))]
    rows = random.normal(0, 0.3, (400, 2, 16)).astype(np.float32)
    u, v = rows.astype(float).transpose(1, 0, 2)
    for token, *others in pairs:
        step = 0
        for place, other in enumerate(others):
            error = 0.025 * ((place == 0) - 1 / (1 + np.exp(-u[token] @ v[other])))
            step, v[other] = step + error * v[other], v[other] + error * u[token]
        u[token] += step
    word2vec.train(rows, pairs, 0.025)
    np.testing.assert_allclose(rows, np.stack([u, v], axis=1), atol=1e-4)


def test_joins_make_node2vec_walks(spark):
    """From 0 to 1, a walker can go back, to their common neighbour 2, or outward to 3."""
    arcs = Graph(np.arange(4), np.array([[0, 1], [0, 2], [1, 2], [1, 3]])).arcs()
    walks, moved = joins.walk(spark, arcs, 16000, 3, p=0.8, q=0.8)
    assert set(map(tuple, np.r_[walks[:, :2], walks[:, 1:]])) == set(map(tuple, arcs))
    ends = walks[(walks[:, :2] == [0, 1]).all(axis=1), 2]
    assert np.bincount(ends) / len(ends) == pytest.approx(np.array([1.25, 0, 1, 1.25]) / 3.5, abs=0.025)
    assert min(moved.values()) > 0
