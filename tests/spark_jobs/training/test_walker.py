"""Walks on real servers, against the exact transition probabilities."""

from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import chi2

from psembed.psserver.client.graph import GraphClient
from psembed.psserver.kernels import adjacency
from psembed.psserver.specs import MAX_MESSAGE_BYTES
from psembed.spark_jobs.training.walks import Walker
from tests.graphs import both_ways, communities, load_graph
from tests.processes import eventually


def walks_on(job, arcs, walker, count, weights=None, partitions=3, **options):
    made = walker.walk(GraphClient(job.tier, load_graph(job, arcs, weights, partitions)), 0, count, **options)
    return [walk.tolist() for walk in np.split(made.tokens, np.cumsum(made.lengths)[:-1])]


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 0.25), (4, 0.5), (0.5, 2), (3, 5), (0.02, 1), (0.2, 0.5)])
def test_transitions_have_node2vecs_probabilities(job, p, q, weighted, directed):
    random = np.random.default_rng([int(100 * p), int(100 * q), weighted, directed])
    matrix = (random.random((9, 9)) < 0.45) * (random.uniform(0.2, 5, (9, 9)) if weighted else 1.0)
    matrix[np.arange(8), np.arange(1, 9)] = 1
    matrix[8] = 0  # a sink, if directed
    matrix = matrix * (1 - np.eye(9)) if directed else np.triu(matrix, 1) + np.triu(matrix, 1).T
    arcs = np.argwhere(matrix)
    walks = walks_on(job, arcs, Walker(8, p, q, 5), 45_000, matrix[tuple(arcs.T)] if weighted else None)
    seen = defaultdict(Counter)
    for walk in walks:
        assert len(walk) == 8 or not matrix[walk[-1]].any()
        for previous, here, following in zip([None, *walk], walk, walk[1:], strict=False):
            seen[previous, here][following] += 1
    statistic = freedom = 0
    for (previous, here), counts in seen.items():
        bias = (
            1 if previous is None else np.where(np.arange(9) == previous, 1 / p, np.where(matrix[previous], 1, 1 / q))
        )
        exact, observed = matrix[here] * bias, np.array([counts[node] for node in range(9)])
        assert not observed[exact == 0].any()
        expected = exact[exact > 0] / exact.sum() * observed.sum()
        if expected.min() >= 5:
            statistic += ((observed[exact > 0] - expected) ** 2 / expected).sum()
            freedom += len(expected) - 1
    assert freedom > 30
    assert chi2.sf(statistic, freedom) > 1e-4


@pytest.mark.parametrize("q", [1, 0.5])
def test_a_walk_depends_on_its_seed_and_number_alone(job, q):
    arcs, walker = both_ways(communities(200)), Walker(12, 1, q, 3)
    whole = walks_on(job, arcs, walker, 600)
    assert walks_on(job, arcs, walker, 600, partitions=8) == whole
    assert walks_on(job, arcs, Walker(12, 1, q, 4), 600) != whole
    part = walker.walk(GraphClient(job.tier, load_graph(job, arcs, partitions=1)), 250, 100)
    assert part.tokens.reshape(100, 12).tolist() == whole[250:350]
    assert Counter(walk[0] for walk in whole) == dict.fromkeys(range(200), 3)


def test_several_steps_in_one_request_make_the_same_walks(job):
    random = np.random.default_rng(0)
    arcs = np.unique(np.r_[both_ways(communities(200)), np.c_[:10, 200:210]], axis=0)
    weights, walker = random.lognormal(size=len(arcs)), Walker(70, 1, 1, 3)
    one, several = (walks_on(job, arcs, walker, 20_000, weights, count, enter_sinks=True) for count in (1, 3))
    assert one == several
    assert {2, 35, 70} < set(map(len, one))


@pytest.mark.parametrize("q", [1, 2])
def test_walks_end_at_a_sink_and_can_be_made_to_enter_it(job, q):
    arcs, walker = np.array([[0, 1], [1, 2]]), Walker(5, 1, q, 0)
    assert sorted(walks_on(job, arcs, walker, 3)) == [[0, 1, 2], [1, 2], [2]]
    assert sorted(walks_on(job, arcs, walker, 3, enter_sinks=True)) == [[0, 1, 2], [1, 2], [1, 2]]


@pytest.mark.parametrize("p", [1, 0.5])
@pytest.mark.parametrize("weights", [(1e-30, 1e30), (1e30, 1e-30), (1e300, 1e-300)])
def test_weights_far_apart_give_only_real_steps(job, weights, p):
    walks = walks_on(job, both_ways(np.array([[0, 1], [0, 2]])), Walker(6, p, 1, 0), 3000, weights * 2)
    steps = {step for walk in walks for step in pairwise(walk)}
    assert steps == {(1, 0), (2, 0), (0, 1 + np.argmax(weights))}


@pytest.mark.parametrize("cumulative", [[], [1e-60, 1.0, 7.0], [1.0, 1.0, 7.0]])
def test_the_largest_draw_stays_within_its_row(cumulative):
    """The row is the first two entries. Rounding can carry the largest draw to the row's whole weight."""
    total = cumulative[1] if cumulative else 2.0
    assert adjacency._entry_at(np.array(cumulative), 0, 0, 1, total) == 1


def test_edges_are_found_in_lists_of_any_length():
    random = np.random.default_rng(0)
    matrix = (random.random((70, 300)) < random.random((70, 1)) ** 3) | np.eye(70, 300, dtype=bool)
    offsets, neighbours = np.r_[0, matrix.sum(axis=1).cumsum()], matrix.nonzero()[1].astype(np.int32)
    asked = random.permutation(np.argwhere(np.ones_like(matrix))).astype(np.int32)
    sources, targets = (np.frombuffer(column.tobytes(), np.int32) for column in asked.T)
    assert (adjacency.has_edges(offsets, neighbours, 1, sources, targets) == matrix[sources, targets]).all()


def test_a_hub_whose_list_spans_messages_keeps_every_leaf(job):
    leaves = 2_000_000
    arcs = both_ways(np.c_[np.zeros(leaves, int), np.arange(1, leaves + 1)])
    assert leaves * 12 > MAX_MESSAGE_BYTES
    walks = np.array(walks_on(job, arcs, Walker(5, 0.5, 2, 0), 20_000, np.ones(len(arcs))))
    walks = walks[walks[:, 0] > 0]
    assert not walks[:, 1::2].any()
    assert np.histogram(walks[:, 2::2], 10, (1, leaves))[0].min() > 3600
    held = eventually(
        lambda: (total := sum(u.array_bytes for u in job.tier.status().usage.values())) > 12 * len(arcs) and total
    )
    assert held < 18 * len(arcs)
