"""The propagated start on real servers, against plain NumPy."""

import numpy as np
import pytest
from scipy import sparse

from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.slices import U, V
from psembed.psserver.specs import BLOCK_ENTRIES
from psembed.spark_jobs.training.propagation import JITTER, PropagatedStart, Propagation, whitening
from tests.graphs import agreement, both_ways, communities, load_graph, new_slices

NODES, DIM = 400, 12
EDGES = communities(NODES, outside=0.1)
TWO_SIDED = np.unique(np.c_[EDGES[:, 1] % 200 + 200, EDGES[:, 0] % 200], axis=0)


def prepared(job, arcs, slices=3):
    weights, store = np.random.default_rng(0).uniform(1, 3, len(arcs)), new_slices(job, NODES, DIM, slices)
    means = np.zeros((NODES, NODES))
    means[tuple(arcs.T)] = weights
    sinks = ~means.any(axis=1)
    means[sinks] = means.T[sinks]
    start = PropagatedStart(Propagation(load_graph(job, arcs, weights), store.store, DIM - 1, 0.5), 0)

    def sweep(work):
        """Every block is worked on twice, as by a task that is retried."""
        parts = np.array_split(np.arange(NODES), 3)
        return sum([work(job.tier, part) for _ in range(2)][1] for part in parts)

    return start, sweep, store, means / means.sum(axis=1, keepdims=True)


def check(store, expected):
    values, history = store.read(np.arange(NODES))
    assert np.linalg.norm(values[:, 0, :-1] - expected, axis=1).max() < 1.1 * JITTER
    assert not values[:, :, -1].any()
    np.testing.assert_allclose(history, 0.5)
    return values[:, 0]


@pytest.mark.parametrize(("two_sided", "steps", "slices"), [(False, 8, 3), (False, 3, 1), (True, 8, 3), (True, 8, 1)])
def test_it_is_whitened_means_of_neighbours_over_and_over(job, two_sided, steps, slices):
    start, sweep, store, means = prepared(job, TWO_SIDED if two_sided else both_ways(EDGES), slices)
    rows = store.read(np.arange(NODES))[0][:, 0, :-1].astype(float)
    for step in range(steps):
        own = slice(None) if not two_sided else slice(200) if step % 2 else slice(200, None)
        found = unit_rows(means[own] @ rows)
        rows[own] = found @ whitening(found.T @ found)
    start.from_random(sweep, steps, (lambda nodes: nodes < 200) if two_sided else None)
    assert agreement(range(NODES), check(store, unit_rows(rows))) > 0.7


def test_one_slice_takes_a_step_without_sending_rows_or_lists(job):
    nodes = np.arange(BLOCK_ENTRIES + 5000)
    arcs = both_ways(np.r_[np.c_[0 * nodes, nodes][1:], np.c_[0 * nodes + 3, nodes][4:]])
    graph, store = load_graph(job, arcs, partitions=1), new_slices(job, len(nodes), 8, slices=1)
    mixing = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    adjacency = sparse.csr_matrix((np.ones(len(arcs)), arcs.T))
    expected = unit_rows(adjacency @ store.read_matrix(nodes, U) @ mixing)
    before = job.tier.peers.traffic.copy()
    gram = Propagation(graph, store.store, 8).step(U, V, mixing, job.tier, nodes)
    assert set(job.tier.peers.traffic - before) == {"Propagate"}
    np.testing.assert_allclose(store.read_matrix(nodes, V), expected, atol=1e-3)
    np.testing.assert_allclose(gram, expected.T @ expected, rtol=1e-3)


def test_known_rows_stay_in_their_space_and_new_ones_join_their_neighbours(job):
    start, sweep, store, means = prepared(job, both_ways(EDGES))
    rows = np.pad(unit_rows(np.random.default_rng(1).normal(size=(NODES, DIM - 1))), ((0, 0), (0, 1)))
    rows[-20:] = 0
    store.write(np.arange(NODES), np.stack([rows, rows], axis=1), np.ones((NODES, 2)))
    start.from_known(sweep, 1.5)
    check(store, unit_rows(rows + 1.5 * means @ rows)[:, :-1])


def test_whitening_evens_the_spread_and_bears_too_few_rows():
    rows = np.random.default_rng(2).normal(size=(500, 6)) * [1, 1, 2, 2, 3, 3]
    white = rows @ whitening(rows.T @ rows)
    np.testing.assert_allclose(white.T @ white / (white**2).sum() * 6, np.eye(6), atol=0.01)
    assert all(np.isfinite(whitening(few.T @ few)).all() for few in (rows[:1], rows[:0]))
