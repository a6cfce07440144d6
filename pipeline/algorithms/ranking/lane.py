"""A lane of `ranking`. Its tokens are a source and then some of its targets, over and over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psembed.pipeline.algorithms.ranking import RankingSchedule
from psembed.psserver.arrays import pack
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.kernels import ranking
from psembed.psserver.specs import MAX_WALKERS
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.graph_pb2 import StepRequest
from psembed.spark_jobs.training.lanes import BaseLane, LossCurve, LossWatch, Pieces, diverged
from psembed.spark_jobs.training.walks import EdgeWalker


@dataclass(frozen=True)
class Targets:
    """Type t is the indexes bounds[t] .. bounds[t + 1], of which the first counts[t] are targets."""

    bounds: np.ndarray
    counts: np.ndarray

    def types(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds, nodes, "right") - 1

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        types = self.types(nodes)
        return np.asarray(nodes - self.bounds[types] < self.counts[types])

    def draw_like(self, nodes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
        """For each of some targets, `count` of its type, uniformly and with replacement."""
        types = self.types(nodes)[:, None]
        return np.asarray(self.bounds[types] + random.integers(self.counts[types], size=(len(nodes), count)))


@dataclass(frozen=True)
class RankingLane(BaseLane[RankingSchedule]):
    """The lanes of all rounds share out `pieces` pieces, whose sources `walker` draws, a piece a walk."""

    graph: str
    walker: EdgeWalker
    targets: Targets
    pieces: int

    @property
    def chunk(self) -> int:
        """The pieces to draw at once."""
        return MAX_WALKERS // (self.schedule.recipe.piece * self.schedule.recipe.targets)

    @property
    def stride(self) -> int:
        """The positions set aside for a chunk, in which each type of target may leave one short piece."""
        return self.chunk + int(np.count_nonzero(self.targets.counts)) - 1

    def run(self, tier: Tier) -> LossCurve:
        graph = GraphClient(tier, self.graph)
        share = self.round * self.lanes + self.number
        first, end = (self.pieces * k // (self.rounds * self.lanes) for k in (share, share + 1))

        def feed(position: int) -> Iterator[Pieces]:
            for start in range(first + position // self.stride * self.chunk, end, self.chunk):
                tokens, lengths = self.draw(graph, start, min(self.chunk, end - start))
                yield Pieces((start - first) // self.chunk * self.stride, tokens, lengths)

        chunks, rest = divmod(end - first, self.chunk)
        return self.train(tier, feed, chunks * self.stride + (rest and rest + self.stride - self.chunk))

    def draw(self, graph: GraphClient, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and lengths of pieces first .. first + count. Every edge is drawn by its weight.

        All the targets of a piece have one type, from which its negatives then come.
        """
        recipe = self.schedule.recipe
        each = recipe.targets
        header = StepRequest(seed=self.walker.seed, first_walk=first * recipe.piece * each, draw=1)
        header.type_bounds = pack(self.targets.bounds, np.int32)
        sources = self.walker.draw_sources(graph, first, count)
        found = graph.step(header, {"nodes": sources, "walkers": np.arange(len(sources))}).nodes
        sources, found = sources[found >= 0], found[found >= 0]
        header.draw = 2
        types = self.targets.types(found)
        moves = {"nodes": np.repeat(sources, each - 1), "types": np.repeat(types, each - 1)}
        others = graph.step(header, moves | {"walkers": np.arange(len(moves["nodes"]))}).nodes
        groups = np.column_stack([sources, found, others.reshape(len(sources), each - 1)])
        by_type = (groups[types == kind] for kind in np.unique(types))
        pieces = [piece for own in by_type for piece in np.array_split(own, math.ceil(len(own) / recipe.piece))]
        pieces = [pieces[k] for k in np.random.default_rng([self.walker.seed, first]).permutation(len(pieces))]
        return np.concatenate(pieces).ravel(), np.array([piece.size for piece in pieces])

    def _opening(self) -> pb.OpenSession:
        return pb.OpenSession(round=self.round, lane=self.number, window=1, range_size=1)

    def _watch(self) -> LossWatch:
        """Cosines are bounded, and so is the loss. Where it starts depends on the graph and the dimension."""
        return LossWatch(tolerated=math.inf)

    def _nodes(self, batch: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """The batch as `kernels.ranking` lays it out, with negatives that are the same in every attempt."""
        recipe = self.schedule.recipe
        groups = batch.tokens.reshape(-1, 1 + recipe.targets)
        lengths = batch.lengths // (1 + recipe.targets)
        random = np.random.default_rng([self.schedule.seed, self.round, self.number, batch.position])
        negatives = self.targets.draw_like(groups[np.cumsum(lengths) - 1, 1], recipe.negatives, random)
        return np.concatenate([groups[:, 0], groups[:, 1:].ravel(), negatives.ravel()], dtype=np.int32), lengths

    def _message(self, batch: Pieces) -> pb.Batch:
        nodes, lengths = self._nodes(batch)
        recipe = self.schedule.recipe
        shape = pb.Softmax(targets=recipe.targets, negatives=recipe.negatives, temperature=recipe.temperature)
        return pb.Batch(
            position=batch.position, tokens=nodes.tobytes(), lengths=pack(lengths, np.uint16), softmax=shape
        )

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        nodes, lengths = self._nodes(batch)
        recipe = self.schedule.recipe
        sources = int(lengths.sum())
        each = recipe.targets
        count = recipe.negatives
        parts = np.stack([np.frombuffer(reply.dots, np.int8, sources * (count + each)) for reply in replies])
        squares = np.stack([np.frombuffer(reply.squares, np.float32, len(nodes)) for reply in replies])
        if not np.isfinite(squares.sum(axis=0)).all():
            raise diverged("the lengths of rows are no longer finite")
        errors, factors, loss = ranking.errors(parts, squares, nodes, lengths, each, count, recipe.temperature)
        loss = watch.add(progress, loss, sources)
        rate = self.schedule.rate_at(progress)
        return pb.Update(errors=errors.tobytes(), factors=factors.tobytes(), rate=rate, loss=loss)
