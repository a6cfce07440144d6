"""Vectors for nodes that a run lacks, from their neighbours' vectors and their features.

A node's vectors are an array [column, dim], with the run's vector columns in the manifest's order, `vector` first.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from psembed.errors import InputError
from psembed.learning.features import WIDTH
from psembed.learning.features.predictor import Predictor
from psembed.learning.ranking.recipe import RankingRecipe
from psembed.learning.ranking.vectors import leaning, published, trust_in
from psembed.psserver.arrays import unit_rows

MOST_EDGES = 1000  # of a node, that are used: its heaviest
SAMPLED, MOST_SAMPLED = 2048, 16_384  # of the run's nodes: of each type, and of all together
COMMON_SHARE = 0.5  # of the run's mean vector, that is taken from a mean of neighbours, in which it has built up
STEPS, RATE = 10, 0.5  # of the softmax's gradient


def sample_size(types: int) -> int:
    """A type's sample is its nodes with the lowest CRC-32 of their ids, so that every caller draws the same."""
    return min(SAMPLED, MOST_SAMPLED // types)


class Ties(NamedTuple):
    """The edges of some new nodes, each of which has at least one."""

    weights: csr_array  # [new node, neighbour]
    neighbours: np.ndarray  # [neighbour, column, dim]
    inward: np.ndarray  # how many of each node's edges lead to it

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.weights.indptr)

    def mean(self, rows: np.ndarray, power: float = 1) -> np.ndarray:
        """Of a row for each neighbour, by this power of the weights. Where those are all 0, they count alike."""
        starts, degrees = self.weights.indptr, self.degrees
        heaviest = np.maximum.reduceat(self.weights.data, starts[:-1]).repeat(degrees)
        shares = np.divide(self.weights.data, heaviest, out=np.ones(len(heaviest)), where=heaviest > 0) ** power
        shares /= np.add.reduceat(shares, starts[:-1]).repeat(degrees)
        return csr_array((shares.astype(np.float32), self.weights.indices, starts), self.weights.shape) @ rows


@dataclass(frozen=True)
class Placer:
    method: str  # the manifest's `infers_by`
    columns: list[str]
    samples: dict[str | None, np.ndarray]  # of `vector`, by type
    predictors: dict[str | None, Predictor]  # by type
    two_sided: bool = False
    popularity: float = 0  # a ranking run's setting
    noise: float = 1  # the error of a predicted rating

    def from_features(self, node_type: str | None, codes: np.ndarray) -> np.ndarray:
        return self.predictors[node_type](codes).reshape(len(codes), len(self.columns), -1).astype(np.float32)

    def from_edges(self, node_type: str | None, ties: Ties, codes: np.ndarray | None = None) -> np.ndarray:
        """For nodes of one type. A code of zeros is that of a node with no features."""
        sample, count = self.samples[node_type], len(ties.inward)
        codes = np.zeros((count, WIDTH), np.float32) if codes is None else codes
        shift = np.zeros((count, sample.shape[1]), np.float32)  # of what the features predict, from the usual
        if (coded := codes.any(axis=1)).any():
            shift[coded] = self.predictors[node_type].expected(codes[coded])[:, : sample.shape[1]] - sample.mean(axis=0)
        match self.method:
            case "neighbours":
                return self._by_likeness(ties, shift, float(np.median(np.linalg.norm(sample, axis=1))))[:, None]
            case "mean":
                return ties.mean(ties.neighbours.reshape(len(ties.neighbours), -1)).reshape(
                    count, len(self.columns), -1
                )
            case "softmax":
                return self._by_softmax(ties, shift)
            case "ratings":
                return self._by_ratings(ties, sample.mean(axis=0) + shift, self._spreads[node_type])[:, None]
        raise InputError("this run's vectors describe roles, which a node's edges do not tell; give its features alone")

    @cached_property
    def _pooled(self) -> np.ndarray:
        return np.concatenate([self.samples[kind] for kind in sorted(self.samples, key=str)])

    @cached_property
    def _common(self) -> np.ndarray:
        return COMMON_SHARE * self._pooled.mean(axis=0)

    def _by_likeness(self, ties: Ties, shift: np.ndarray, length: float) -> np.ndarray:
        rows = ties.mean(ties.neighbours[:, 0]) - self._common
        return np.float32(length) * unit_rows(leaning(rows, shift / length, ties.degrees, RankingRecipe.feature_pull))

    @cached_property
    def _negatives(self) -> dict[bool, np.ndarray]:
        """Directions, by whether they are those of sources in a two-sided graph."""
        sides = {side: _directions(self._pooled[self._is_source(self._pooled) == side]) for side in (False, True)}
        return {side: rows[:: 1 + (len(rows) - 1) // SAMPLED] for side, rows in sides.items() if len(rows)}

    def _is_source(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray((vectors[:, -1] == 1) & self.two_sided)

    def _by_softmax(self, ties: Ties, shift: np.ndarray) -> np.ndarray:
        """Ranking's own objective against frozen rows: towards the neighbours, and away from others that score high."""
        recipe, theirs = RankingRecipe(), ties.neighbours[:, 0]
        wanted = ties.mean(_directions(theirs), recipe.weight_power)
        rows, is_target = unit_rows(wanted), ties.mean(self._is_source(theirs).astype(np.float32)) > 0.5
        for side, negatives in self._negatives.items():
            own = rows[is_target == side]
            for step in range(STEPS if len(own) else 0):
                slope = wanted[is_target == side] - softmax(own @ negatives.T / recipe.temperature, axis=1) @ negatives
                slope -= own * (own * slope).sum(axis=1, keepdims=True)
                own = unit_rows(own + RATE * (1 - step / STEPS) * slope)
            rows[is_target == side] = own
        shift[:, -1] = 0
        rows = leaning(rows, shift, ties.degrees, recipe.feature_pull)
        bias = self.popularity * np.log1p(ties.degrees if self.two_sided else ties.inward)
        vectors = published(rows, trust_in(ties.degrees, recipe.doubt), bias, is_target if self.two_sided else None)
        return np.stack([vectors[name] for name in self.columns], axis=1)

    @cached_property
    def _spreads(self) -> dict[str | None, np.ndarray]:
        """For each type, S such that S @ S.T is the covariance of its vectors."""
        centred = {
            kind: (rows - rows.mean(axis=0, dtype=float)) / len(rows) ** 0.5 for kind, rows in self.samples.items()
        }
        return {kind: np.transpose(np.linalg.qr(rows, mode="r")) for kind, rows in centred.items()}

    def _by_ratings(self, ties: Ties, priors: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The likeliest vector given the ratings, if vectors of its type are normally distributed."""
        rows, theirs, ratings = priors.copy(), ties.neighbours[:, 0], ties.weights
        for node, own in enumerate(map(slice, ratings.indptr[:-1], ratings.indptr[1:])):
            rated = theirs[ratings.indices[own]]
            seen, errors = rated @ spread, ratings.data[own] - rated @ priors[node]
            rows[node] += spread @ np.linalg.solve(
                seen.T @ seen + self.noise**2 * np.eye(seen.shape[1]), seen.T @ errors
            )
        return rows


def _directions(vectors: np.ndarray) -> np.ndarray:
    """Of a ranking run's vectors, whose last column is not a part of them."""
    return unit_rows(vectors * (np.arange(vectors.shape[1]) < vectors.shape[1] - 1))
