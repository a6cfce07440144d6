"""`spectral` on real servers, against plain NumPy, and on graphs of every shape."""

import numpy as np
import pytest

from psembed.pipeline.algorithms.spectral import STEPS, SpectralRecipe, SpectralSteps
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.slices import U
from psembed.psserver.kernels import uniform_rows
from psembed.spark_jobs.training.propagation import Propagation, whitening
from tests.graphs import agreement, both_ways, communities, load_graph, mixture, nearest, new_slices

RECIPE = SpectralRecipe()
EDGES = communities(400, outside=0.1)


class Case:
    def __init__(self, job, edges, steps, dim=12, slices=3):
        arcs, self.tier, self.nodes = both_ways(edges), job.tier, np.arange(edges.max() + 1)
        self.means = np.zeros((len(self.nodes),) * 2)
        self.means[tuple(arcs.T)] = weights = np.random.default_rng(0).uniform(1, 3, len(arcs))
        self.means /= self.means.sum(axis=1, keepdims=True)
        self.store, self.start = new_slices(job, len(self.nodes), dim, slices), uniform_rows(0, self.nodes, dim)
        self.store.write(self.nodes, np.stack([self.start] * 2, axis=1), np.ones((len(self.nodes), 2)))
        graph = load_graph(job, arcs, weights, partitions=slices)
        self.spectral = SpectralSteps(Propagation(graph, self.store.store, dim), steps, RECIPE)

    def run(self, order=(0, 1, 2), **progress):
        """Every block is worked on twice, as by a task that is retried."""
        parts = np.array_split(self.nodes, len(order))
        self.spectral.run(lambda work: sum([work(self.tier, parts[k]) for _ in range(2)][1] for k in order), **progress)
        rows = self.store.read_matrix(self.nodes, U)
        return rows + self.means @ rows


@pytest.mark.parametrize(("steps", "slices"), [(1, 1), (6, 1), (6, 3), (7, 2)])
def test_it_is_whitened_means_of_neighbours_smoothed_twice(job, steps, slices):
    case = Case(job, EDGES, steps, slices=slices)
    rows, smoothing = case.start, np.eye(400) + case.means
    for _ in range(steps):
        rows = unit_rows(case.means @ rows)
        rows = rows @ whitening(rows.T @ rows, RECIPE.ridge)
    np.testing.assert_allclose(case.run(), smoothing @ smoothing @ rows, atol=1e-4)


@pytest.mark.parametrize("slices", [1, 3])
def test_the_order_of_the_blocks_changes_no_bit(job, slices):
    rows = (Case(job, EDGES, 6, slices=slices).run(order) for order in ([0, 1, 2], [2, 1, 0]))
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize("done", [2, 5])
def test_it_goes_on_from_saved_rows_to_the_same_bits(job, done):
    first, second, saved = Case(job, EDGES, 5), Case(job, EDGES, 5, slices=2), {}
    whole = first.run(after=lambda step: saved.update({step: first.store.read(first.nodes)}))
    second.store.write(second.nodes, *saved[done])
    np.testing.assert_array_equal(second.run(done=done), whole)


def test_both_sides_of_a_two_sided_graph_are_in_one_space(job):
    """Users and items have the same groups."""
    edges = both_ways(EDGES) + np.array([0, 400])
    users, items = np.split(unit_rows(Case(job, edges, 8, dim=24).run([0])), 2)
    assert agreement(range(400), users) > 0.9
    assert np.mean((users @ items.T).argmax(axis=1) % 8 == np.arange(400) % 8) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_with_many_small_components_a_node_is_nearest_to_one_of_its_own(job, seed):
    edges, components = mixture(seed, nodes=1000)
    rows = unit_rows(Case(job, edges, STEPS, dim=128, slices=1).run([0]))
    assert np.mean(components[nearest(rows)] == components) > 0.99
    assert np.abs(rows @ rows.T)[components[:, None] != components].mean() < 0.2


def test_a_starting_row_follows_from_the_seed_and_the_key_alone():
    keys = np.array([-(2**63), -1, 0, 7, 2**63 - 1])
    rows = uniform_rows(1, keys, 2000)
    np.testing.assert_array_equal(uniform_rows(1, keys[::-1].copy(), 2000), rows[::-1])
    np.testing.assert_allclose(np.cov(np.r_[rows, uniform_rows(2, keys, 2000)]), np.eye(10) / 3, atol=0.03)
