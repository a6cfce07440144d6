"""The product of a graph on the tier with the rows of a store of slices. Lists cross the network; rows do not."""

import numpy as np

from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient


def neighbour_means(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, u: float = 1.0, v: float = 1.0
) -> np.ndarray:
    """For each node, the mean of u * U + v * V over its list, by the edges' weights."""
    means = np.zeros((len(nodes), slices.dim), np.float32)
    for lists in graph.lists(nodes):
        means[lists.positions] += slices.multiply(lists.counts, lists.neighbours, lists.shares, u, v)
    return means
