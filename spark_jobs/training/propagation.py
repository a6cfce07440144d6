"""Sweeps over the adjacency matrix, and random rows averaged over their neighbours again and again on the tier.

Each step takes every node's mean of its neighbours' rows, whitens the means, and scales them to length 1. Whitening
keeps the rows from collapsing onto the graph's few strongest directions. It needs all the rows, so a step leaves it to
the next one, whose means are linear in the rows. A step never reads the rows that it writes, so a task may run twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from psembed.psserver.arrays import unit_rows
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.psserver.specs import mixes_rows
from psembed.psserver.wire.tier_pb2 import StoreSpec

RIDGE = 1e-3  # of the mean eigenvalue, added to each: a small graph has fewer directions than columns
JITTER = 0.02  # the length of the noise in a finished row, since no gradient parts rows that are exactly equal
GRAM_UNIT = 2.0**-20  # multiples of it add up exactly, and so in any order, for as many rows as a graph may have

# Calls a function on blocks of indexes that hold every node once, and adds up its results.
IndexSweep = Callable[[Callable[[Tier, np.ndarray], Any]], Any]


class Adjacency(NamedTuple):
    """Some nodes, and their neighbours in either direction end to end. A weight is 0 where there is no such edge."""

    nodes: np.ndarray
    counts: np.ndarray
    neighbours: np.ndarray
    outward: np.ndarray
    inward: np.ndarray

    def rows(self, transposed: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes' rows of the adjacency matrix, as `SlicesClient.multiply` takes them."""
        weights = self.inward if transposed else self.outward
        counts = np.diff(np.r_[0, np.cumsum(weights > 0)][np.r_[0, np.cumsum(self.counts)]])
        return counts, self.neighbours[weights > 0], weights[weights > 0]


# Calls a function on blocks that hold every node once, and adds up its results. A block may be worked on twice.
Sweep = Callable[[Callable[[Tier, Adjacency], Any]], Any]


def sweep_bytes(vectors: StoreSpec, entries: int) -> int:
    """The traffic of reading every list, multiplying the slices by it, and writing a row for each node."""
    return entries * 8 * (1 + vectors.partitions) + 8 * vectors.slices.nodes * vectors.slices.dim


def step_bytes(vectors: StoreSpec, entries: int, servers: int) -> int:
    """Of `Propagation.step` on every node, in a job that is laid out for so many servers."""
    return 12 * vectors.slices.nodes if servers == 1 and mixes_rows(vectors) else sweep_bytes(vectors, entries)


def gram_of(rows: np.ndarray) -> np.ndarray:
    return _rounded(rows.T @ rows)


def _rounded(gram: np.ndarray) -> np.ndarray:
    """Of rows of length 1, so that the sum over blocks is the same however they are dealt to workers."""
    return np.rint(gram.astype(np.float64) / GRAM_UNIT) * GRAM_UNIT


@threadpool_limits.wrap(limits=1)  # further threads would spin through the next step
def whitening(gram: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
    """The symmetric matrix that evens the spread of rows with this Gram matrix: wholly, if `ridge` is small."""
    values, vectors = np.linalg.eigh(gram / max(np.trace(gram), 1e-30) * len(gram))
    return ((vectors / np.sqrt(values.clip(0) + ridge)) @ vectors.T).astype(np.float32)


@dataclass(frozen=True)
class Propagation:
    """Works on the first `columns` columns of `store`, and writes zeros in the rest."""

    graph: str
    store: str
    columns: int
    history: float = 1  # that the rows get

    def step(self, read: int, written: int, pending: np.ndarray, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        """Write the unit means of the matrix `read`, whose whitening is `pending`. Returns their Gram matrix."""
        slices = SlicesClient(tier, self.store)
        mixing = np.pad(pending, (0, slices.dim - self.columns))
        gram = slices.propagate(self.graph, nodes, read, mixing, written, self.history)
        if gram is not None:
            return _rounded(gram[: self.columns, : self.columns])
        rows = unit_rows(self.means(slices, nodes, read) @ pending)
        self.write(slices, nodes, written, rows)
        return gram_of(rows)

    def means(self, slices: SlicesClient, nodes: np.ndarray, matrix: int) -> np.ndarray:
        graph = GraphClient(slices.tier, self.graph)
        return neighbour_means(graph, slices, nodes, matrix == U, matrix == V)[:, : self.columns]

    def own(self, slices: SlicesClient, nodes: np.ndarray, matrix: int) -> np.ndarray:
        return slices.read_matrix(nodes, matrix)[:, : self.columns]

    def write(self, slices: SlicesClient, nodes: np.ndarray, matrix: int, rows: np.ndarray) -> None:
        spare = slices.dim - self.columns
        slices.write_matrix(nodes, matrix, np.pad(rows, ((0, 0), (0, spare))) if spare else rows, self.history)


@dataclass(frozen=True)
class PropagatedStart:
    """Fills U with rows of length 1, for training to go on from."""

    rows: Propagation
    seed: int

    def from_random(self, sweep: IndexSweep, steps: int, side_of: Callable[[np.ndarray], np.ndarray] | None) -> None:
        """From a new store's rows. If every edge joins side 0 to side 1, `side_of` lets the sides take turns.

        They must: or each side would hold the other's rows of the step before, which no step relates to its own.
        """
        latest = np.eye(self.rows.columns, dtype=np.float32)
        whitenings = [latest, latest]
        for step in range(steps):
            side = step % 2
            written = V if side_of or (steps - step) % 2 else U
            work = partial(self.rows.step, V if side_of else 1 - written, written, latest)
            latest = whitenings[side] = whitening(sweep(partial(_on_side, work, side_of, side) if side_of else work))
        sweep(partial(self._finish, side_of, whitenings if side_of else [latest]))

    def from_known(self, sweep: IndexSweep, pull: float) -> None:
        """From rows that are loaded already, and are zero for a new node. Each gains `pull` times its neighbours' mean.

        Nothing is whitened, so the rows stay in their space.
        """
        sweep(partial(self._blend, pull))
        sweep(partial(self._finish, None, [np.eye(self.rows.columns, dtype=np.float32)]))

    def _blend(self, pull: float, tier: Tier, nodes: np.ndarray) -> int:
        rows = self.rows
        slices = SlicesClient(tier, self.rows.store)
        rows.write(slices, nodes, V, unit_rows(rows.own(slices, nodes, U)) + pull * rows.means(slices, nodes, U))
        return len(nodes)

    def _finish(self, side_of: Any, whitenings: list[np.ndarray], tier: Tier, nodes: np.ndarray) -> int:
        slices = SlicesClient(tier, self.rows.store)
        v = self.rows.own(slices, nodes, V)
        noise = np.random.default_rng([self.seed, nodes[0]]).standard_normal(v.shape, np.float32)
        rows = JITTER * unit_rows(noise)
        sides = side_of(nodes) if side_of else np.zeros(len(nodes))
        for side, matrix in enumerate(whitenings):
            rows[sides == side] += unit_rows(v[sides == side] @ matrix)
        self.rows.write(slices, nodes, U, unit_rows(rows))
        return len(nodes)


def _on_side(work: Callable[[Tier, np.ndarray], Any], side_of: Any, side: int, tier: Tier, nodes: np.ndarray) -> Any:
    return work(tier, nodes[side_of(nodes) == side])
