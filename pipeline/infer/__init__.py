"""Placing new nodes among a run's by their neighbours and features, for `infer`, `recommend` and `load`.

A node's vectors are an array [column, dim], with the run's vector columns in the manifest's order, `vector` first.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.special import softmax

from psembed.errors import InputError, require
from psembed.pipeline.algorithms.ranking import RankingRecipe, leaning, published, trust_in
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.model import FeatureModel, Predictor, from_json
from psembed.pipeline.ranges import Lists, Lookup, LookupSizes, RowFormat, Rows
from psembed.pipeline.ranges.workers import Census, Need, Part, Scope, Workers
from psembed.psserver.arrays import unit_rows
from psembed.runs.graph import EMBEDDINGS, NODES
from psembed.runs.layout import FEATURE_MODEL
from psembed.runs.reader import RunReader

log = logging.getLogger(__name__)

MOST_EDGES = 1000  # of a node, that are used: its heaviest
SAMPLED = 2048  # of the run's nodes of each type,
MOST_SAMPLED = 16_384  # and of all together
COMMON_SHARE = 0.5  # of the run's mean vector, that is taken from a mean of neighbours, in which it has built up
STEPS = 10  # along the softmax's gradient
RATE = 0.5

ROUNDS = 3  # of `infer`, each of which places the nodes that have an edge to one that the last round placed
TIES_AT_ONCE = 20_000
_NEED = Need((NODES, EMBEDDINGS))
_Sample = dict[str | None, list[tuple[int, str, bytes]]]  # by type: the checksum of an id, the id and its vector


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
        starts = self.weights.indptr
        degrees = self.degrees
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

    @property
    def dim(self) -> int:
        return next(iter(self.samples.values())).shape[1]

    def from_features(self, node_type: str | None, codes: np.ndarray) -> np.ndarray:
        return self.predictors[node_type](codes).reshape(len(codes), len(self.columns), -1).astype(np.float32)

    def from_edges(self, node_type: str | None, ties: Ties, codes: np.ndarray | None = None) -> np.ndarray:
        """For nodes of one type. A code of zeros is that of a node with no features."""
        sample = self.samples[node_type]
        count = len(ties.inward)
        codes = np.zeros((count, WIDTH), np.float32) if codes is None else codes
        shift = np.zeros((count, self.dim), np.float32)  # of what the features predict, from the usual
        if (coded := codes.any(axis=1)).any():
            shift[coded] = self.predictors[node_type].expected(codes[coded])[:, : self.dim] - sample.mean(axis=0)
        match self.method:
            case "neighbours":
                return self._by_likeness(ties, shift, float(np.median(np.linalg.norm(sample, axis=1))))[:, None]
            case "mean":
                side_by_side = ties.neighbours.reshape(len(ties.neighbours), -1)
                return ties.mean(side_by_side).reshape(count, len(self.columns), -1)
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
        recipe = RankingRecipe()
        theirs = ties.neighbours[:, 0]
        wanted = ties.mean(_directions(theirs), recipe.weight_power)
        rows = unit_rows(wanted)
        is_target = ties.mean(self._is_source(theirs).astype(np.float32)) > 0.5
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
        rows = priors.copy()
        theirs = ties.neighbours[:, 0]
        ratings = ties.weights
        for node, own in enumerate(map(slice, ratings.indptr[:-1], ratings.indptr[1:])):
            rated = theirs[ratings.indices[own]]
            seen = rated @ spread
            errors = ratings.data[own] - rated @ priors[node]
            rows[node] += spread @ np.linalg.solve(
                seen.T @ seen + self.noise**2 * np.eye(seen.shape[1]), seen.T @ errors
            )
        return rows


def _directions(vectors: np.ndarray) -> np.ndarray:
    """Of a ranking run's vectors, whose last column is not a part of them."""
    return unit_rows(vectors * (np.arange(vectors.shape[1]) < vectors.shape[1] - 1))


def feature_model(run: RunReader) -> FeatureModel:
    """Empty if the run was made without features."""
    if not run.manifest.holds(FEATURE_MODEL):
        return {}
    file = run.table_folder(FEATURE_MODEL)
    return from_json(file.read(), str(file))


def placer_for(workers: Workers, run: RunReader, census: Census) -> Placer:
    """A type's sample is its nodes with the lowest CRC-32 of their ids, so that every caller draws the same."""
    size = min(SAMPLED, MOST_SAMPLED // len(census.nodes))
    manifest = run.manifest
    report = run.report

    def sample(part: Part) -> _Sample:
        ids = part.nodes["id"].cast(pa.string()).to_pylist()
        types = census.type_numbers(part.indexes)
        checksums = np.array([zlib.crc32(text.encode()) for text in ids])
        vectors = part.vectors("vector")
        found = {}
        for number, kind in enumerate(census.nodes):
            own = np.flatnonzero(types == number)
            own = own[checksums[own] <= np.sort(checksums[own])[:size].max(initial=0)]
            found[kind] = sorted((checksums[row], ids[row], vectors[row].tobytes()) for row in own)[:size]
        return found

    samples = workers.fold(
        sample, lambda one, other: {kind: sorted(one[kind] + other[kind])[:size] for kind in one}, _NEED
    )
    deviation = (report.ratings or {}).get("deviation", 1)
    return Placer(
        manifest.infers_by,
        list(manifest.vectors),
        {kind: np.stack([np.frombuffer(row[2], np.float32) for row in rows]) for kind, rows in samples.items()},
        {kind: one.predictor for kind, one in feature_model(run).items()},
        report.training.two_sided,
        manifest.config.get("popularity", 0),
        max(report.training.held_out_rmse or deviation, deviation / 100),
    )


@dataclass(frozen=True)
class NewNodes:
    placer: Placer
    types: list[str | None]
    source: int  # the place of the sources' column among the vectors
    repeats: str  # how the weights of a repeated edge merge
    directed: bool
    vectors: Sequence[Lookup] = ()  # a table for each of the run's vector columns

    @classmethod
    def of(cls, workers: Workers, run: RunReader, census: Census) -> Self:
        """Without the run's vectors."""
        placer = placer_for(workers, run, census)
        repeats = "mean" if placer.method == "ratings" else str(run.manifest.config.get("repeats", "sum"))
        return cls(placer, census.types, placer.columns.index(run.pair[0]), repeats, bool(run.report.directed))

    @classmethod
    def shared(cls, workers: Workers, run: RunReader, census: Census) -> Callable[[Scope], Self]:
        new_nodes = cls.of(workers, run, census)
        columns = new_nodes.placer.columns
        sizes = [LookupSizes(RowFormat(np.float32, run.dim), [size.nodes for size in census.sizes])] * len(columns)
        shared = workers.share(lambda part: [Rows.single(part.indexes, part.vectors(c)) for c in columns], sizes, _NEED)
        return lambda scope: replace(new_nodes, vectors=scope.open(shared))

    def type_numbers(self, types: pa.Array) -> np.ndarray:
        """-1 for one that the run lacks."""
        return pc.index_in(types, pa.array(self.types, pa.string())).fill_null(-1).to_numpy()

    def place(
        self,
        types: np.ndarray,
        owners: np.ndarray,
        others: np.ndarray,
        weights: np.ndarray,
        codes: np.ndarray | None = None,
        inward: np.ndarray | None = None,
        fetch: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """[node, column, dim], from the numbers of the nodes' types and their edges, of which some lead `inward`.

        A node that has neither an edge nor a code gets zeros. `fetch` gives the vectors of some `others`.
        """
        pairs, places = np.unique(owners.astype(np.int64) << 32 | others, return_inverse=True)
        merged = np.zeros(len(pairs))
        (np.maximum if self.repeats == "max" else np.add).at(merged, places, weights)
        merged = (merged / np.bincount(places) if self.repeats == "mean" else merged).clip(0, 1e300)
        leading_in = np.bincount(places, inward, len(pairs)) > 0 if inward is not None else np.zeros(len(pairs), bool)
        ties = Lists.grouped(pairs >> 32, np.arange(len(pairs)), len(types))
        ties = ties.holding(np.lexsort((-merged, ties.owners))).where(ties.positions < MOST_EDGES)
        arriving = np.bincount(ties.owners, leading_in[ties.values] | (not self.directed), len(types))
        result = np.zeros((len(types), len(self.placer.columns), self.placer.dim), np.float32)
        coded = np.zeros(len(types), bool) if codes is None else codes.any(axis=1)
        for number in np.unique(types):
            kind = self.types[number]
            if codes is not None and len(own := np.flatnonzero((types == number) & coded & (ties.sizes == 0))):
                result[own] = self.placer.from_features(kind, codes[own])
            tied = np.flatnonzero((types == number) & (ties.sizes > 0))
            for own in np.split(tied, np.flatnonzero(np.diff((ties.sizes[tied] + 10).cumsum() // TIES_AT_ONCE)) + 1):
                if len(own):
                    starts, chosen = ties.take(own)
                    matrix = csr_array((merged[chosen], np.arange(len(chosen)), starts))
                    found = Ties(matrix, (fetch or self.fetch)(pairs[chosen].astype(np.int32)), arriving[own])
                    result[own] = self.placer.from_edges(kind, found, None if codes is None else codes[own])
        return result

    def fetch(self, nodes: np.ndarray) -> np.ndarray:
        return np.stack([column.fetch(nodes).matrix() for column in self.vectors], axis=1)

    def as_sources(
        self, types: np.ndarray, owners: np.ndarray, others: np.ndarray, weights: np.ndarray, codes: np.ndarray | None
    ) -> np.ndarray:
        """Where the run's vectors describe roles, edges tell nothing."""
        used = slice(0 if self.placer.method == "none" else None)
        return self.place(types, owners[used], others[used], weights[used], codes)[:, self.source]


def report_placed(run: RunReader, count: int, lost: int, example: str | None) -> None:
    shown = repr(str(example)[:60])
    require(
        count or not lost,
        f"none of the {lost:,} nodes that {run.name} lacks can be placed: none has an edge to one of its nodes, or a "
        f"feature that it knows (one is {shown}); check the columns, the types and the spelling of ids",
    )
    log.info("%s nodes are new to %s, and %s of them are placed", f"{count + lost:,}", run.name, f"{count:,}")
    if lost:
        message = (
            "%s nodes, such as %s, get no vector: they have no short path to the run's nodes, and no known feature"
        )
        log.warning(message, f"{lost:,}", shown)
