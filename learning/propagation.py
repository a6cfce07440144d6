"""A start for training: random rows averaged over their neighbours again and again, by products on the tier.

Each step takes every node's mean of its neighbours' rows, whitens the means, and scales them to length 1. Whitening
keeps the rows from collapsing onto the graph's few strongest directions. It needs all the rows, so a step leaves it to
the next one, whose means are linear in the rows. A step never reads the rows that it writes, so a task may run twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.product import neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.client.tier import Tier

U, V = 0, 1
RIDGE = 1e-3  # of the mean eigenvalue, added to each: a small graph has fewer directions than columns
JITTER = 0.02  # the length of the noise in a finished row, since no gradient parts rows that are exactly equal

# Calls a function on blocks of indexes that hold every node once, and adds up its results.
IndexSweep = Callable[[Callable[[Tier, np.ndarray], Any]], Any]


def whitening(gram: np.ndarray) -> np.ndarray:
    """The symmetric matrix that gives rows with this Gram matrix the same spread in every direction."""
    values, vectors = np.linalg.eigh(gram / max(np.trace(gram), 1e-30) * len(gram))
    return ((vectors / np.sqrt(values.clip(0) + RIDGE)) @ vectors.T).astype(np.float32)


@dataclass(frozen=True)
class Propagation:
    """Fills the first `columns` columns of U in `store` with rows of length 1, and the rest with zeros."""

    graph: str
    store: str
    columns: int
    history: float  # that the rows get
    seed: int

    def from_random(self, sweep: IndexSweep, steps: int, side_of: Callable[[np.ndarray], np.ndarray] | None) -> None:
        """From a new store's rows. If every edge joins side 0 to side 1, `side_of` lets the sides take turns.

        They must: or each side would hold the other's rows of the step before, which no step relates to its own.
        """
        latest = np.eye(self.columns, dtype=np.float32)
        whitenings = [latest, latest]
        for step in range(steps):
            side, written = step % 2, V if side_of or (steps - step) % 2 else U
            read = V if side_of else 1 - written
            latest = whitenings[side] = whitening(sweep(partial(self._step, side_of, side, read, written, latest)))
        sweep(partial(self._finish, side_of, whitenings if side_of else [latest]))

    def from_known(self, sweep: IndexSweep, pull: float) -> None:
        """From rows that are loaded already, and are zero for a new node. Each gains `pull` times its neighbours' mean.

        Nothing is whitened, so the rows stay in their space.
        """
        sweep(partial(self._blend, pull))
        sweep(partial(self._finish, None, [np.eye(self.columns, dtype=np.float32)]))

    def _step(
        self, side_of: Any, side: int, read: int, written: int, pending: np.ndarray, tier: Tier, nodes: np.ndarray
    ) -> np.ndarray:
        nodes, slices = nodes[side_of(nodes) == side] if side_of else nodes, SlicesClient(tier, self.store)
        means = neighbour_means(GraphClient(tier, self.graph), slices, nodes, read == U, read == V)
        rows = unit_rows(means[:, : self.columns] @ pending)
        self._write(slices, nodes, rows, None if written == V else slices.read(nodes)[0][:, V])
        return (rows.T @ rows).astype(np.float64)

    def _blend(self, pull: float, tier: Tier, nodes: np.ndarray) -> int:
        slices = SlicesClient(tier, self.store)
        means = neighbour_means(GraphClient(tier, self.graph), slices, nodes, 1, 0)
        self._write(slices, nodes, (unit_rows(slices.read(nodes)[0][:, U]) + pull * means)[:, : self.columns])
        return len(nodes)

    def _finish(self, side_of: Any, whitenings: list[np.ndarray], tier: Tier, nodes: np.ndarray) -> int:
        slices = SlicesClient(tier, self.store)
        v = slices.read(nodes)[0][:, V]
        noise = np.random.default_rng([self.seed, nodes[0]]).standard_normal((len(nodes), self.columns), np.float32)
        rows, sides = JITTER * unit_rows(noise), side_of(nodes) if side_of else np.zeros(len(nodes))
        for side, matrix in enumerate(whitenings):
            rows[sides == side] += unit_rows(v[sides == side, : self.columns] @ matrix)
        self._write(slices, nodes, unit_rows(rows), v)
        return len(nodes)

    def _write(self, slices: SlicesClient, nodes: np.ndarray, rows: np.ndarray, v: np.ndarray | None = None) -> None:
        """Into V, or else into U with `v` as it is."""
        rows = np.pad(rows, ((0, 0), (0, slices.dim - self.columns)))
        values = rows[:, None] if v is None else np.stack([rows, v], axis=1)
        slices.write(nodes, values, np.full((len(nodes), 2), self.history))
