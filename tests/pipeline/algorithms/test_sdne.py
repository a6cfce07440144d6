"""SDNE's loss against a plain one, its gradient against finite differences, and its training on real servers."""

import uuid

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import expit

from psembed.pipeline.algorithms.sdne import Autoencoder, RowBatch, SdneRecipe, gradient, hidden_width, table_keys
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient, U
from psembed.psserver.client.tables import Table
from psembed.spark_jobs.training.weights import lane_worker, weights_spec
from tests.graphs import agreement, both_ways, communities, load_graph, new_slices

RECIPE, DIM, WIDTH = SdneRecipe(), 3, 4


def small_case(seed):
    random = np.random.default_rng(seed)
    rows, zeros = random.random((5, 9)) * (random.random((5, 9)) < 0.4), np.array([0, 3, 4, 8])
    batch = RowBatch(csr_array(rows), zeros, rows[:, zeros] == 0, random.normal(size=(5, DIM)))
    return random.normal(size=(9, 2 * WIDTH)), random.normal(size=(DIM + 2, 2 * WIDTH)), batch


def plain_codes(rows, first, dense, dim):
    width = first.shape[1]
    return unit_rows(np.tanh(rows @ first + dense[dim, :width]) @ dense[:dim, :width].T + dense[dim + 1, :dim])


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_that_of_a_dense_autoencoder(seed):
    nodes, dense, batch = small_case(seed)
    rows = batch.ones.toarray()
    codes = plain_codes(rows, nodes[:, :WIDTH], dense, DIM)
    top = np.tanh(RECIPE.gain * codes @ dense[:DIM, WIDTH:] + dense[DIM, WIDTH:])
    outputs = expit(top[:, :-1] @ nodes[:, WIDTH:-1].T + nodes[:, -1])
    zeros = (np.log(1 - outputs) * (rows == 0))[:, batch.zeros].mean(axis=1) @ rows.sum(axis=1)
    expected = -(rows * np.log(outputs)).sum() - zeros + 0.7 * np.square(codes - batch.near).sum()
    assert gradient(nodes, dense, batch, 0.7, RECIPE)[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_every_gradient_matches_finite_differences(seed):
    nodes, dense, batch = small_case(seed)
    _, *slopes, _ = gradient(nodes, dense, batch, 0.7, RECIPE)
    for weights, slope in zip((nodes, dense), slopes, strict=True):
        for place in np.ndindex(weights.shape):
            losses = []
            for step in 1e-6, -2e-6, 1e-6:
                weights[place] += step
                losses.append(gradient(nodes, dense, batch, 0.7, RECIPE)[0])
            assert slope[place] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-5)


def on_tier(job, edges, dim, recipe=RECIPE, weights=None):
    nodes, width = edges.max() + 1, 2 * hidden_width(dim)
    spec = weights_spec(table_keys(nodes, dim), 1, 2, 1, 1, recipe.rate, width, recipe.first_history)
    stores = load_graph(job, both_ways(edges), weights), job.create_store(uuid.uuid4().hex, spec)
    model = Autoencoder(*stores, new_slices(job, nodes, dim).store, nodes, dim, 0.5, 0, recipe)
    model.start_dense(job.tier)
    model.start_nodes(job.tier, np.arange(nodes))
    return model


def test_training_finds_the_communities_and_the_codes_are_those_of_whole_rows(job):
    edges, nodes = communities(400, outside=0.1), np.arange(400)
    model, rows = (
        on_tier(job, edges, 16, weights=(weights := np.tile(1 + edges.sum(axis=1) % 3, 2))),
        np.zeros((400, 400)),
    )
    with lane_worker(table := Table(job.tier, model.table), 0, 0) as worker:
        first, last = (np.divide(*model.train(job.tier, worker, steps)) for steps in (range(20), range(20, 150)))
    model.encode(job.tier, nodes)
    codes, stored = SlicesClient(job.tier, model.codes).read_matrix(nodes, U), table.read(range(table.keys))
    assert last < 0.8 * first
    assert agreement(nodes, codes) > 0.9
    rows[tuple(both_ways(edges).T)] = weights
    expected = plain_codes(unit_rows(rows), stored[model._keys(nodes), :32], RECIPE.dense_scale * stored[-18:], 16)
    np.testing.assert_allclose(codes, expected, atol=1e-4)


def test_a_hubs_row_is_thinned_without_bias_and_none_of_its_edges_is_a_zero(job):
    model = on_tier(job, np.c_[np.zeros(2500, int), 1:2501], 2, SdneRecipe(most_entries=100))
    clients = GraphClient(job.tier, model.graph), SlicesClient(job.tier, model.codes)
    batches = [model.batch(*clients, np.array([0, 7]), np.random.default_rng(seed))[1] for seed in range(20)]
    assert np.mean([batch.ones[[0]].nnz for batch in batches]) == pytest.approx(100, rel=0.1)
    assert np.mean([batch.ones[[0]].sum() for batch in batches]) == pytest.approx(2500**0.5, rel=0.1)
    assert not any(batch.are_zero[0].any() for batch in batches)
    assert all(batch.are_zero[1].mean() > 0.99 for batch in batches)
