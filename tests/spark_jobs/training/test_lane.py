"""Training on real servers, with threads in place of Spark's tasks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from psembed.errors import DivergedError
from psembed.psserver.client.graph import GraphClient
from psembed.spark_jobs.training.corpus import GraphWalks
from psembed.spark_jobs.training.lanes import (
    UNTRAINED,
    Lane,
    LossWatch,
    Profile,
    Schedule,
    SkipGramRecipe,
    cut_into_pieces,
    mean_losses,
)
from psembed.spark_jobs.training.walks import Walker
from tests.graphs import agreement, both_ways, communities, load_graph, new_slices


class Trainer:
    def __init__(self, job, arcs, workers=1, dim=32, slices=2, length=20, window=5, rate=0.2, walks=10):
        self.tier, self.nodes = job.tier, arcs.max() + 1
        store, walker = load_graph(job, arcs), Walker(length, 1, 1, 0)
        self.corpus = GraphWalks(None, store, walker, int(walks * self.nodes), [self.nodes])
        sample = walker.walk(GraphClient(job.tier, store), 0, min(self.corpus.total, 4000), enter_sinks=True)
        profile = Profile.from_sample(*sample, self.corpus.total, [self.nodes])
        self.schedule = replace(
            Schedule.derive(SkipGramRecipe(), profile, window, rate, 0, workers), in_flight=max(2 * self.nodes, length)
        )
        self.lanes, self.slices = self.schedule.lanes(workers), new_slices(job, self.nodes, dim, slices)
        hubs, history = profile.damping(self.schedule.in_flight)
        self.slices.write(hubs, None, history)

    def lane(self, number=0):
        return self.corpus.train_lane(self.tier, Lane(self.slices.store, self.schedule, 0, 1, number, self.lanes))

    def run(self):
        with ThreadPoolExecutor(self.lanes) as pool:
            self.curves = list(pool.map(self.lane, range(self.lanes)))
        return self.vectors()

    def vectors(self):
        return self.slices.read(np.arange(self.nodes))[0].sum(axis=1)


ARCS = both_ways(communities(800, outside=0.15))


@pytest.mark.parametrize(
    ("dim", "slices", "length", "window"), [(32, 2, 20, 5), (13, 3, 7, 1), (100, 5, 21, 30), (300, 1, 301, 4)]
)
def test_any_shape_learns_the_communities(job, dim, slices, length, window):
    trainer = Trainer(job, ARCS, 2, dim, slices, length, window, walks=max(1, 250 // length))
    assert agreement(range(800), trainer.run()) > 0.9
    assert trainer.slices.progress().tokens == trainer.corpus.total * length
    losses = mean_losses(sum(trainer.curves))
    assert losses[-1] < 0.9 * UNTRAINED


def test_sixteen_workers_match_one_on_a_graph_with_hubs(job):
    edges = communities(2400, outside=0.4)
    arcs = both_ways(np.unique(np.r_[edges, [[hub, n] for hub in (0, 1) for n in range(2 + hub, 2400, 2)]], axis=0))
    one, many = Trainer(job, arcs, 1), Trainer(job, arcs, 16)
    alone, together = (agreement(range(2400), trainer.run()) for trainer in (one, many))
    assert many.slices.progress().peak_sessions == 16
    assert alone > 0.7
    assert together > alone - 0.02


@pytest.mark.parametrize("slices", [1, 2])
def test_one_worker_with_one_seed_is_bit_exact(job, slices):
    np.testing.assert_array_equal(*(Trainer(job, ARCS, slices=slices, walks=2).run() for _ in range(2)))


@pytest.mark.parametrize("slices", [1, 2])
def test_a_task_that_dies_and_is_retried_trains_each_batch_once(job, monkeypatch, slices):
    whole, trainer = (Trainer(job, ARCS, slices=slices, walks=2) for _ in range(2))
    expected, add = whole.run(), LossWatch.add

    def die_halfway(watch, progress, *sums):
        if progress > 0.5:
            raise KeyboardInterrupt
        return add(watch, progress, *sums)

    with monkeypatch.context() as patch:
        patch.setattr(LossWatch, "add", die_halfway)
        with pytest.raises(KeyboardInterrupt):
            trainer.lane()
    trainer.lane()
    np.testing.assert_array_equal(trainer.vectors(), expected)
    trainer.lane()
    np.testing.assert_array_equal(trainer.vectors(), expected)


@pytest.mark.parametrize(("rate", "cause"), [(1e30, "no longer finite"), (100, "loss stays")])
@pytest.mark.parametrize(("slices", "walks"), [(1, 400), (2, 100)])
def test_divergence_stops_training_early(job, rate, cause, slices, walks):
    trainer = Trainer(job, ARCS, slices=slices, rate=rate, walks=walks)
    with pytest.raises(DivergedError, match=cause):
        trainer.run()
    assert trainer.slices.progress().positions[0] < trainer.corpus.total / 10


@pytest.mark.parametrize("dim", [1, 2, 128, 1024])
@pytest.mark.parametrize("shape", ["edge", "star", "clique"])
def test_a_graph_with_nothing_to_learn_is_not_taken_for_divergence(job, shape, dim):
    edges = {
        "edge": [[0, 1]],
        "star": [[0, leaf] for leaf in range(1, 40)],
        "clique": [[a, b] for b in range(12) for a in range(b)],
    }
    vectors = Trainer(job, both_ways(np.array(edges[shape])), dim=dim, slices=1, length=80, window=10).run()
    assert np.isfinite(vectors).all()


def test_every_sink_is_trained_however_rarely_walks_reach_it(job):
    trainer = Trainer(job, np.array([[0, leaf] for leaf in range(1, 500)]), walks=1)
    before = trainer.vectors()
    assert (trainer.run() != before).any(axis=1).all()


def test_starting_rows_do_not_depend_on_the_slicing(job):
    whole, cut = (new_slices(job, 50, 40, slices).read(np.arange(50)) for slices in (1, 7))
    np.testing.assert_array_equal(whole[0], cut[0])
    np.testing.assert_allclose(whole[1], cut[1], rtol=1e-6)


def test_long_walks_are_cut_into_even_pieces():
    assert cut_into_pieces(np.array([2, 128, 129, 385]), 10).tolist() == [2, 128, 65, 64, 97, 96, 96, 96]


def test_the_budget_is_shared_by_the_workers_and_a_batch_fits_a_message():
    def schedule(tokens, workers):
        profile = Profile(tokens, 80, np.array([0, 1]), np.ones(1), np.zeros(0), np.zeros(0))
        return Schedule.derive(SkipGramRecipe(), profile, 10, 0.2, 0, workers)

    assert [schedule(8e6, workers).batch_tokens(workers) for workers in (1, 16)] == [8000, 500]
    assert schedule(8e4, 16).lanes(16) == 1
    assert schedule(8e11, 1000).batch_tokens(1000) * 52 <= 2 << 20


def test_the_loss_of_billions_of_pairs_is_still_their_mean():
    watch = LossWatch()
    watch.add(0, 0.5 * 2**40, 2**40)
    for _ in range(2**14):
        watch.add(0, 0.25 * 2**14, 2**14)  # each too small for a float32 sum to notice
    assert mean_losses(watch.curve) == [round((0.5 * 2**40 + 0.25 * 2**28) / (2**40 + 2**28), 5)] != [0.5]
