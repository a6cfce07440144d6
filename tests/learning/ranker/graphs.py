"""A dense adjacency matrix as the tables that Spark gives the ranker, and the path columns by matrix products."""

import numpy as np
import pyarrow as pa

from psembed.learning.ranker.features import COUNTS

ENTRY = pa.struct([("key", pa.int64()), *((name, pa.float32()) for name in ("degree", "age", "strength"))])
KEYS = pa.list_(pa.int64())


def random_graph(seed, shape, nodes=40):
    """Strengths, where row u has u's edges."""
    random = np.random.default_rng(seed)
    graph = (random.random((nodes, nodes)) < 0.3 * random.random(nodes)) * random.uniform(0.5, 2, (nodes, nodes))
    np.fill_diagonal(graph, 0)
    if shape == "two-sided":
        graph[nodes // 2 :], graph[:, : nodes // 2] = 0, 0
    return np.maximum(graph, graph.T) if shape == "undirected" else graph


def key_of(nodes):
    return (np.asarray(nodes, np.int64) + 1) * -0x61C8864680B583EB


def node_table(graph, offered=None, dim=6):
    """Each node's edges are in the order of their other ends, and the n-th is n days old."""
    into, nodes = (graph > 0).sum(axis=0), np.arange(len(graph))
    offered = into > 0 if offered is None else offered & (into > 0)
    keys, random = key_of(nodes), np.random.default_rng(0)
    outward = [
        [(keys[j], into[j] * offered[j], age, row[j]) for age, j in enumerate(np.flatnonzero(row))] for row in graph
    ]
    return pa.table(
        {
            "id": nodes,
            "type": pa.nulls(len(graph), pa.string()),
            "key": keys,
            "outward": pa.array(outward, pa.list_(ENTRY)),
            "inward": pa.array([keys[column > 0] for column in graph.T], KEYS),
            "seen": pa.array([keys[row > 0] for row in graph], KEYS),
            "near": pa.nulls(len(graph), KEYS),
            "in_degree": into.astype(np.float32),
            "out_degree": (graph > 0).sum(axis=1).astype(np.float32),
            "vector": list(random.normal(size=(len(graph), dim)).astype(np.float32)),
            "counts": list(random.random((len(graph), len(COUNTS))).astype(np.float32)),
            "offered": offered,
        }
    )


def steps(graph):
    """The weights of u's three-step and two-step paths to j through m, as arrays [u, m, j], and `share` [m, j]."""
    linked = (graph > 0) * 1.0
    into, out = (np.maximum(linked.sum(axis=axis), 1)[:, None] for axis in (0, 1))
    walk, share = linked.T / into @ (linked / out), linked.T / into @ linked
    np.fill_diagonal(walk, 0)
    np.fill_diagonal(share, 0)
    return linked[:, :, None] * walk, linked[:, :, None] * (linked / out), share


def path_columns(graph):
    """[u, j, column]"""
    linked, (three, two, share) = graph > 0, steps(graph)
    into, out = (np.maximum(linked.sum(axis=axis), 1)[:, None] for axis in (0, 1))
    recency, strength = 1 / np.maximum(linked.cumsum(axis=1), 1)[:, :, None], graph[:, :, None]
    cosine = linked[:, :, None] * share * np.sqrt(into)
    columns = [
        *(each.sum(axis=1) for each in (three, cosine, cosine**2, three * np.sqrt(into), three > 0)),
        three.max(axis=1),
        *(each.sum(axis=1) for each in (three * recency, three * strength, two, (two > 0) / np.log1p(out), two > 0)),
        two.max(axis=1),
        *(each.sum(axis=1) for each in (two * recency, two * strength)),
        linked.T,
    ]
    return np.stack(columns, axis=-1)
