"""The benchmarks' graphs: public ones, with or without held-out edges, and generated ones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

HELD_OUT = 0.1
NON_EDGES_EACH = 10
ROWS_AT_ONCE = 1 << 20


class Graph(NamedTuple):
    """Undirected and unweighted. Each edge is listed once, as two positions in `ids`."""

    ids: np.ndarray
    edges: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Graph":
        table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False, usecols=[0, 1])
        ends, ids = pd.factorize(table.to_numpy().ravel(), sort=True)
        return cls(ids, np.unique(np.sort(ends.reshape(-1, 2), axis=1), axis=0))

    def write(self, path: Path, header: bool = True) -> Path:
        pd.DataFrame(self.ids[self.edges], columns=["src", "dst"]).to_csv(path, sep="\t", index=False, header=header)
        return path

    def arcs(self) -> np.ndarray:
        return np.r_[self.edges, self.edges[self.edges[:, 0] != self.edges[:, 1], ::-1]]

    def adjacency(self) -> csr_array:
        arcs = self.arcs()
        return csr_array((np.ones(len(arcs), bool), arcs.T), shape=(len(self.ids),) * 2)

    def by_degree(self) -> "Graph":
        """The same graph with its nodes numbered by descending degree, as psembed numbers them."""
        order = np.argsort(-np.bincount(self.edges.ravel()), kind="stable")
        return Graph(self.ids[order], np.argsort(order)[self.edges])


class Split(NamedTuple):
    kept: Graph
    held_out: np.ndarray
    non_edges: np.ndarray


def hold_out(graph: Graph) -> Split:
    """Hold out a tenth of the edges. A random spanning forest is kept, so connected nodes stay connected.

    The non-edges are the held-out edges' endpoints, shuffled. Their degrees match, so popularity gives no advantage.
    """
    random, nodes, (low, high) = np.random.default_rng(0), len(graph.ids), graph.edges.T
    ranks = random.permutation(len(low)) + 1
    forest = minimum_spanning_tree(csr_array((ranks, graph.edges.T.astype(np.int32)), shape=(nodes, nodes)))
    spare = np.flatnonzero(~np.isin(ranks, forest.data) & (low != high))
    hidden = random.permutation(spare)[: int(len(low) * HELD_OUT)]
    held_out = graph.edges[hidden]
    pairs = np.concatenate([np.c_[held_out[:, 0], random.permutation(held_out[:, 1])] for _ in range(NON_EDGES_EACH)])
    absent = ~graph.adjacency()[pairs[:, 0], pairs[:, 1]] & (pairs[:, 0] != pairs[:, 1])
    return Split(Graph(graph.ids, np.delete(graph.edges, hidden, axis=0)), held_out, pairs[absent])


def power_law_edges(nodes: int, numbers: np.ndarray) -> np.ndarray:
    """The sources take turns by the edges' numbers. The targets' degrees follow a power law of exponent 2.5."""
    far = (np.random.default_rng(numbers[0]).random(len(numbers)) ** 3 * nodes).astype(np.int32)
    return np.c_[numbers % nodes, far]


def power_law_graph(nodes: int, edges: int) -> Graph:
    ends = np.sort(power_law_edges(nodes, np.arange(edges)), axis=1).astype(np.int64)
    return Graph(np.arange(nodes).astype(str), np.c_[np.divmod(np.unique(ends @ [nodes, 1]), nodes)])


def write_power_law(folder: Path, nodes: int, edges: int) -> Path:
    """Write a generated graph as Parquet, with shuffled ids and rows, and a few repeats. It is written once."""
    path = folder / f"power-law-{nodes}-{edges}.parquet"
    if not path.exists():
        random = np.random.default_rng(1)
        ids, parts = random.permutation(nodes), -(-edges // ROWS_AT_ONCE)
        with pq.ParquetWriter(path.with_suffix(".partial"), pa.schema({"src": "int64", "dst": "int64"})) as writer:
            for part in range(parts):
                src, dst = ids[power_law_edges(nodes, np.arange(part, edges, parts))].T
                order = random.permutation(len(src))
                writer.write_table(pa.table({"src": src[order], "dst": dst[order]}))
        path.with_suffix(".partial").rename(path)
    return path
