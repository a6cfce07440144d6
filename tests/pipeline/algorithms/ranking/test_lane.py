"""The start and the training of ranking vectors on real servers, with threads in place of Spark's tasks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from psembed.errors import DivergedError
from psembed.pipeline.algorithms.ranking import RankingRecipe, RankingSchedule
from psembed.pipeline.algorithms.ranking.lane import RankingLane, Targets
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.wire.tier_pb2 import GraphSpec, StoreSpec
from psembed.spark_jobs.training.lanes import LossWatch, mean_losses
from psembed.spark_jobs.training.propagation import PropagatedStart, Propagation
from psembed.spark_jobs.training.walks import EdgeWalker
from tests.graphs import agreement, both_ways, communities, load_graph, new_slices

RECIPE = RankingRecipe()


def load_strengths(job, graph, strengths):
    """All the nodes in one group."""
    count = len(strengths)
    shape = GraphSpec(nodes=1, entries=count, weighted=True, listed=count)
    store = job.create_store(f"sources{graph[-8:]}", StoreSpec(partitions=1, replicas=1, graph=shape))
    client = GraphClient(job.tier, store)
    client.push_degrees(np.array([0]), np.array([count]), np.array([False]))
    client.push_lists(np.array([0]), np.array([count]), np.arange(count), strengths.clip(1e-300))
    client.seal()
    return store


class Trainer:
    def __init__(self, job, arcs, weights=None, targets=None, dim=32, slices=2, pieces=60, lanes=1, rate=RECIPE.rate):
        self.tier, self.nodes, self.lanes = job.tier, int(arcs.max()) + 1, lanes
        graph, self.slices = load_graph(job, arcs, weights), new_slices(job, self.nodes, dim, slices)
        sources = load_strengths(job, graph, np.bincount(arcs[:, 0], weights, self.nodes).astype(float))
        walker = EdgeWalker(2 * RECIPE.piece, 1, 1, 0, sources, (1.0,))
        targets = targets or Targets(np.array([0, self.nodes]), np.array([self.nodes]))
        schedule = RankingSchedule(RECIPE, rate, 0, lanes * RECIPE.piece_tokens)
        self.first = RankingLane(self.slices.store, schedule, 0, 1, 0, lanes, graph, walker, targets, pieces)
        self.graph = GraphClient(job.tier, graph)
        self.start = PropagatedStart(Propagation(graph, self.slices.store, dim - 1, 1e-3), 0)

    def lane(self, number=0):
        return replace(self.first, number=number).run(self.tier)

    def run(self, steps=RECIPE.propagation_steps):
        self.start.from_random(lambda work: work(self.tier, np.arange(self.nodes)), steps, None)
        with ThreadPoolExecutor(self.lanes) as pool:
            self.curves = list(pool.map(self.lane, range(self.lanes)))
        return self.vectors()

    def vectors(self):
        return unit_rows(self.slices.read(np.arange(self.nodes))[0][:, 0])


ARCS = both_ways(communities(800, outside=0.15))


@pytest.mark.parametrize(("dim", "slices", "lanes"), [(32, 1, 2), (32, 2, 1), (17, 2, 3), (13, 5, 8)])
def test_any_shape_learns_the_communities_and_leaves_the_last_column_free(job, dim, slices, lanes):
    trainer = Trainer(job, ARCS, dim=dim, slices=slices, lanes=lanes, pieces=120)
    vectors = trainer.run(steps=1)
    assert agreement(range(800), vectors) > 0.9
    assert not vectors[:, -1].any()
    assert trainer.slices.progress().tokens == 120 * RECIPE.piece_tokens
    losses = mean_losses(sum(trainer.curves))
    assert losses[-1] < 0.9 * losses[0]


def test_edges_are_drawn_by_weight_and_meet_negatives_of_their_targets_type(job):
    arcs, weights = np.array([[3, 0], [3, 1], [3, 5], [4, 2], [4, 5], [4, 6], [7, 0]]), np.arange(1.0, 8)
    targets = Targets(np.array([0, 5, 8]), np.array([3, 2]))
    trainer = Trainer(job, arcs, weights, targets)
    lane, counts = trainer.first, np.zeros((8, 8))
    tokens, lengths = lane.draw(trainer.graph, 0, lane.chunk)
    assert lane.chunk < len(lengths) <= lane.stride
    for piece in np.split(tokens, np.cumsum(lengths)[:-1]):
        groups = piece.reshape(-1, 1 + RECIPE.targets)
        np.add.at(counts, (groups[:, :1], groups[:, 1:]), 1)
        negatives = targets.draw_like(groups[:1, 1], 256, np.random.default_rng(0))
        assert set(groups[:, 1:].ravel()) <= set(negatives.ravel()) in ({0, 1, 2}, {5, 6})
    np.testing.assert_allclose(counts[tuple(arcs.T)] / counts.sum(), weights / weights.sum(), atol=0.01)


@pytest.mark.parametrize(("types", "slices"), [(1, 2), (3, 2), (3, 1)])
def test_a_task_that_dies_and_is_retried_trains_each_batch_once(job, monkeypatch, types, slices):
    bounds = np.r_[[0, 10, 500][:types], 800]
    targets = Targets(bounds, np.diff(bounds))
    whole, cut = (Trainer(job, ARCS, targets=targets, slices=slices, pieces=90) for _ in range(2))
    expected, add = whole.run(steps=1), LossWatch.add

    def die_late(watch, progress, *sums):
        if progress > 0.8:
            raise KeyboardInterrupt
        return add(watch, progress, *sums)

    with monkeypatch.context() as patch:
        patch.setattr(LossWatch, "add", die_late)
        with pytest.raises(KeyboardInterrupt):
            cut.run(steps=1)
    for _ in range(2):
        cut.lane()
        np.testing.assert_array_equal(cut.vectors(), expected)


GRAPHS = {
    "pairs": [[n, n + 1] for n in range(0, 12, 2)],
    "stars": [[hub, hub + leaf] for hub in (0, 40, 80) for leaf in range(1, 40)],
    "cliques": [[first + a, first + b] for first in (0, 5) for b in range(5) for a in range(b)],
    "ring": [[n, (n + 1) % 30] for n in range(30)],
}


@pytest.mark.parametrize(("lanes", "slices"), [(1, 1), (8, 2)])
@pytest.mark.parametrize("shape", GRAPHS)
def test_on_a_tiny_graph_a_nodes_neighbours_come_before_nodes_three_edges_away(job, shape, lanes, slices):
    arcs = both_ways(np.array(GRAPHS[shape]))
    vectors, adjacent = Trainer(job, arcs, slices=slices, lanes=lanes).run(), np.zeros((arcs.max() + 1,) * 2)
    adjacent[tuple(arcs.T)] = 1
    cosines, far = vectors @ vectors.T, adjacent + adjacent @ adjacent == 0
    assert (np.where(adjacent, cosines, 1).min(axis=1) > np.where(far, cosines, -1).max(axis=1)).all()


@pytest.mark.parametrize("dim", [2, 3, 200])
def test_a_single_edge_trains_at_any_dimension(job, dim):
    vectors = Trainer(job, np.array([[0, 1], [1, 0]]), dim=dim, pieces=10).run()
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("slices", [1, 2])
def test_a_rate_that_overflows_the_rows_stops_training(job, slices):
    with pytest.raises(DivergedError, match="no longer finite"):
        Trainer(job, ARCS, slices=slices, rate=1e30).run(steps=1)


def test_the_budget_in_flight_follows_the_run_and_is_shared_by_the_workers():
    def batches(pieces, workers):
        schedule = RankingSchedule.derive(RECIPE, pieces, 0.02, 0, workers)
        return schedule.lanes(workers), schedule.batch_tokens(schedule.lanes(workers)) // RECIPE.piece_tokens

    assert batches(10, 8) == (1, 1)
    assert batches(10**7, 8) == (8, RECIPE.batch_pieces)
    lanes, each = batches(10**4, 8)
    assert lanes == 8
    assert lanes * each <= 10**4 * RECIPE.in_flight_share
