"""The product of a graph on the tier with the rows of a store of slices. Lists cross the network; rows do not."""

from collections.abc import Sequence

import numpy as np

from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient


def neighbour_means(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, u: float = 1.0, v: float = 1.0
) -> np.ndarray:
    """For each node, the mean of u * U + v * V over its list, by the edges' weights."""
    return neighbour_means_of_each(graph, slices, nodes, [(u, v)])[0]


def neighbour_means_of_each(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, factors: Sequence[tuple[float, float]]
) -> list[np.ndarray]:
    """The same for several pairs of u and v, with one reading of the lists."""
    means = [np.zeros((len(nodes), slices.dim), np.float32) for _ in factors]
    for lists in (lists for lists in graph.lists(nodes) if len(lists.positions)):
        for mean, (u, v) in zip(means, factors, strict=True):
            begun = mean[lists.positions[0]].copy()  # only the first list may have begun in an earlier message
            mean[lists.positions] = slices.multiply(lists.counts, lists.neighbours, lists.shares, u, v)
            mean[lists.positions[0]] += begun
    return means
