"""Divides an ego's neighbours into circles, by their vectors and by Louvain's method (Blondel et al., 2008)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psembed.psserver.arrays import blocks, unit_rows
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient, U
from psembed.psserver.kernels import kernel

MOST_PASSES = 30

MOST_DIVIDED = 1200  # neighbours among which ties are looked for. Each other one goes with the most like of those.
WITNESSES = 32  # of those, with which each of the others is checked for a tie
BATCH_PAIRS, BATCH_FLOATS = 1_000_000, 4_000_000  # of the egos that are fetched together
RESOLUTION = 1.2
LEAST_LIKENESS = 0.02  # of a tie between unlike vectors, which may be all that a node has
DENSE = 0.6  # the share of pairs between two groups that are tied, from which on they are one
LOOSE = 0.25  # of its group's median number of ties within the group: a node with fewer does not belong
NO_CIRCLE = -1


@kernel
def _move_nodes(weights: np.ndarray, resolution: float) -> np.ndarray:
    """Move each node in turn to the group with the largest (weight into it) - resolution * (the expected weight)."""
    count = len(weights)
    strengths = weights.sum(axis=1)
    group = np.arange(count)
    into = np.zeros(count)
    totals = strengths.copy()
    scale = resolution / max(strengths.sum(), 1e-300)
    for _ in range(MOST_PASSES):
        moved = False
        for node in range(count):
            own = best = group[node]
            into[:] = 0
            for other in range(count):
                into[group[other]] += weights[node, other]
            into[own] -= weights[node, node]
            totals[own] -= strengths[node]
            expected = scale * strengths[node]
            most = into[own] - expected * totals[own]
            for other in range(count):
                gain = into[other] - expected * totals[other]
                if into[other] > 0 and gain > most + 1e-12:
                    best = other
                    most = gain
            totals[best] += strengths[node]
            group[node] = best
            moved = moved or best != own
        if not moved:
            break
    return group


@kernel
def communities(weights: np.ndarray, resolution: float) -> np.ndarray:
    """Each node's community, numbered from 0. `weights` is a symmetric matrix of float64."""
    found = np.arange(len(weights))
    while True:
        group = _move_nodes(weights, resolution)
        numbers = np.full(len(weights), -1)
        count = 0
        for node in range(len(weights)):
            if numbers[group[node]] < 0:
                numbers[group[node]] = count
                count = count + 1
            group[node] = numbers[group[node]]
        if count == len(weights):
            return found
        merged = np.zeros((count, count))
        for node in range(len(weights)):
            for other in range(len(weights)):
                merged[group[node], group[other]] += weights[node, other]
        for node in range(len(found)):
            found[node] = group[found[node]]
        weights = merged


class Circles(NamedTuple):
    """A row for each of an ego's neighbours."""

    ego: np.ndarray
    circle: np.ndarray
    node: np.ndarray
    strength: np.ndarray


def divide(ties: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each neighbour's group. `ties` is symmetric, and `vectors` are centred on the ego's neighbours, with length 1.

    A tie weighs (1 + shared friends) * cosine / (the product of its ends' numbers of ties). Dividing lets a small,
    sparse circle hold together beside a large, dense one.
    """
    counts = ties.sum(axis=1).clip(1)
    weights = ties * (1 + ties @ ties) * (vectors @ vectors.T).clip(LEAST_LIKENESS) / np.outer(counts, counts)
    groups = _rejoined(communities(weights.astype(np.float64), RESOLUTION), ties)
    for pair in np.flatnonzero(np.bincount(groups) == 2):  # one that has ties to another group joins that
        members = groups == pair
        pulls = np.bincount(groups, weights[members].sum(axis=0) * ~members)
        if members.sum() == 2 and pulls.any():
            groups[members] = pulls.argmax()
    within = (ties * (groups[:, None] == groups)).sum(axis=1)
    sizes = np.bincount(groups)
    medians = within[np.lexsort([within, groups])][(np.cumsum(sizes) - (sizes + 1) // 2).clip(max=len(groups) - 1)]
    alone = len(sizes) + np.arange(len(groups))
    return np.unique(np.where(within < LOOSE * medians[groups], alone, groups), return_inverse=True)[1]


def _rejoined(groups: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Modularity finds communities even in a clique, if that is all there is."""
    sizes = np.bincount(groups)
    (first, second) = groups[np.stack(ties.nonzero())]
    between = np.bincount(first * len(sizes) + second, minlength=len(sizes) ** 2).reshape(len(sizes), -1)
    while True:
        np.fill_diagonal(between, 0)
        kept, joined = divmod((density := between / np.outer(sizes, sizes)).argmax(), len(sizes))
        if density[kept, joined] < DENSE:
            return groups
        groups[groups == joined] = kept
        sizes[kept] += sizes[joined]
        between[kept] = between[:, kept] = between[kept] + between[joined]
        between[joined] = between[:, joined] = 0


@dataclass(frozen=True)
class CircleFinder:
    graph: GraphClient
    vectors: SlicesClient  # U has them, with length 1
    least: int
    seed: int
    most_divided: int = MOST_DIVIDED

    def find(self, egos: np.ndarray, degrees: np.ndarray) -> Iterator[Circles]:
        divided = np.minimum(degrees, self.most_divided)
        load = np.cumsum(divided**2 / 2 / BATCH_PAIRS + degrees * self.vectors.dim / BATCH_FLOATS).astype(int)
        for batch in np.split(egos, np.flatnonzero(np.diff(load)) + 1):
            yield Circles(*map(np.concatenate, zip(*self._of_batch(batch), strict=True)))

    def _of_batch(self, egos: np.ndarray) -> Iterator[Circles]:
        """No neighbour's list is read, so a hub among the neighbours costs no more than any other node."""
        lists = [self._sampled(ego, own) for ego, own in zip(egos, self.graph.neighbours(egos), strict=True)]
        pairs = [np.triu_indices(len(divided), 1) for divided, _ in lists]
        ends = (np.concatenate([own[pair[end]] for (own, _), pair in zip(lists, pairs, strict=True)]) for end in (0, 1))
        exist = np.split(self.graph.has_edges(*ends), np.cumsum([len(first) for first, _ in pairs]))
        distinct = np.unique(np.concatenate([egos, *(divided for divided, _ in lists)]))
        rows = self.vectors.read_matrix(distinct, U)
        for ego, (divided, others), pair, found in zip(egos, lists, pairs, exist, strict=False):
            ties = np.zeros((len(divided), len(divided)), np.float32)
            ties[pair] = ties[pair[::-1]] = found
            own = rows[np.searchsorted(distinct, ego)]
            vectors = rows[np.searchsorted(distinct, divided)]
            groups = divide(ties, unit_rows(vectors - vectors.mean(axis=0)))
            groups = np.where(np.bincount(groups)[groups] >= self.least, groups, NO_CIRCLE)
            strengths = _strength(ties.sum(axis=1) / max(1, len(divided) - 1), vectors @ own)
            if len(others):
                nearest, more = self._others(others, divided, vectors, own)
                groups = np.r_[groups, groups[nearest]]
                strengths = np.r_[strengths, more]
            yield Circles(np.full(len(groups), ego), _by_size(groups), np.r_[divided, others], strengths)

    def _sampled(self, ego: int, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those to divide, and the others."""
        if len(neighbours) > self.most_divided:
            neighbours = np.random.default_rng([self.seed, ego]).permutation(neighbours)
        return neighbours[: self.most_divided], neighbours[self.most_divided :]

    def _others(
        self, others: np.ndarray, divided: np.ndarray, theirs: np.ndarray, ego: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each, the place of the divided neighbour whose vector is nearest, and its own strength."""
        nearest = []
        strengths = []
        witnesses = divided[:WITNESSES]
        for block in blocks(len(others), max(self.vectors.dim, len(divided))):
            nodes = others[block]
            vectors = self.vectors.read_matrix(others[block], U)
            tied = self.graph.has_edges(np.repeat(nodes, len(witnesses)), np.tile(witnesses, len(nodes)))
            nearest.append((vectors @ theirs.T).argmax(axis=1))
            strengths.append(_strength(tied.reshape(len(nodes), -1).mean(axis=1), vectors @ ego))
        return np.concatenate(nearest), np.concatenate(strengths)


def _by_size(groups: np.ndarray) -> np.ndarray:
    """Numbered from 0, the largest first."""
    sizes = np.bincount(groups[groups != NO_CIRCLE])
    return np.append(np.argsort(np.argsort(-sizes, kind="stable")), NO_CIRCLE)[groups]


def _strength(shared: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """The mean of the share of the ego's other neighbours that a node is tied to, and its likeness to the ego."""
    return ((shared + cosines.clip(0, 1)) / 2).astype(np.float32)
