"""The adjacency product on real servers, against SciPy."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import U, V
from psembed.psserver.specs import BLOCK_ENTRIES
from tests.graphs import both_ways, communities, load_graph, new_slices


@pytest.mark.parametrize(("seed", "dim", "slices"), [(0, 1, 1), (1, 37, 3), (2, 128, 2), (3, 5, 5)])
def test_neighbour_means_match_a_sparse_product(job, seed, dim, slices):
    random, arcs = np.random.default_rng(seed), both_ways(communities(200, seed=seed))
    weights = random.lognormal(0, 2, len(arcs)) if seed % 2 else None
    graph, rows = GraphClient(job.tier, load_graph(job, arcs, weights)), new_slices(job, 200, dim, slices)
    values, nodes = random.normal(size=(200, 2, dim)), random.integers(200, size=300)
    rows.write(np.arange(200), values, np.ones((200, 2)))
    matrix = csr_array((np.ones(len(arcs)) if weights is None else weights, tuple(arcs.T)))
    for u, v in (1, 1), (0, -2), (0.5, 0):
        expected = matrix @ (u * values[:, 0] + v * values[:, 1]) / matrix.sum(axis=1)[:, None]
        np.testing.assert_allclose(neighbour_means(graph, rows, nodes, u, v), expected[nodes], atol=1e-4)


def test_a_list_longer_than_a_message_is_summed_whole(job):
    nodes = BLOCK_ENTRIES + 1000
    arcs = both_ways(np.c_[np.zeros(nodes - 1, int), np.arange(1, nodes)])
    graph, rows = GraphClient(job.tier, load_graph(job, arcs)), new_slices(job, nodes, 2, 1)
    values = np.zeros((nodes, 2, 2))
    values[-2000:, 0, 0], values[0, 1, 1] = 1, 3
    rows.write(np.arange(nodes), values, np.ones((nodes, 2)))
    means = neighbour_means(graph, rows, np.arange(nodes))
    np.testing.assert_allclose(means[0], [2000 / (nodes - 1), 0], rtol=1e-3)
    assert (means[1:] == [0, 3]).all()
    sums = rows.multiply(np.array([0, nodes, 0, 1]), np.r_[:nodes, 0], np.ones(nodes + 1))
    assert sums.tolist() == [[0, 0], [2000, 3], [0, 0], [0, 3]]


@pytest.mark.parametrize(("dim", "count"), [(2, 1), (37, 70), (128, 2500), (200, 64)])
def test_a_slice_beside_a_whole_graph_propagates_as_numpy_does(job, dim, count):
    random, arcs, every = np.random.default_rng(dim), both_ways(communities(3000)), np.arange(3000)
    weights, rows = random.lognormal(0, 2, len(arcs)), new_slices(job, 3000, dim, 1)
    values, mixing = random.normal(size=(3000, 2, dim)), random.normal(size=(dim, dim))
    rows.write(every, values, np.ones((3000, 2)))
    nodes = random.permutation(3000)[:count]
    assert rows.propagate(load_graph(job, arcs, weights), nodes, V, mixing, U, 2) is None
    gram = rows.propagate(load_graph(job, arcs, weights, partitions=1), nodes, U, mixing, V, 2)
    values[nodes, V] = expected = unit_rows(csr_array((weights, tuple(arcs.T)))[nodes] @ values[:, U] @ mixing)
    found, history = rows.read(every)
    np.testing.assert_allclose(found, values, atol=1e-4)
    np.testing.assert_allclose(gram, expected.T @ expected, atol=1e-3)
    assert (history == 1 + np.isin(every, nodes)[:, None]).all()
