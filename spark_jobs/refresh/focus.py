"""The walks of a refresh: a share of a cold run's, and short ones from the nodes that changed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from pyspark import TaskContext

from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.refresh.warm import Changes
from psembed.spark_jobs.tasks import Batches, run_on_partitions
from psembed.spark_jobs.training.corpus import GraphWalks
from psembed.spark_jobs.training.lane import Lane, LaneResult, Pieces
from psembed.spark_jobs.training.profile import Profile
from psembed.spark_jobs.training.recipe import cut_into_pieces
from psembed.spark_jobs.walks.walker import Walks

LEAST_SHARE = 0.14  # of a cold run's walks; the nodes' mean change adds to it
SHORT_SHARE = 0.25  # of a walk's length


@dataclass(frozen=True)
class Focus:
    """A node starts as many short walks as it would start walks in a cold run, times its change."""

    cold: GraphWalks
    mean_change: float

    @property
    def ordinary(self) -> int:
        return math.ceil(self.cold.total * min(1, LEAST_SHARE + self.mean_change))

    @property
    def short_length(self) -> int:
        return max(2, round(self.cold.walker.length * SHORT_SHARE))

    @property
    def share(self) -> float:
        """Of a cold run's tokens."""
        return self.ordinary / self.cold.total + self.mean_change * self.short_length / self.cold.walker.length

    def train_lane(self, tier: Tier, lane: Lane, nodes: np.ndarray, change: np.ndarray) -> LaneResult:
        """`nodes` are this lane's part of those that changed, the same in every round."""
        cold, graph, walker = self.cold, GraphClient(tier, self.cold.store), self.cold.walker
        share, short = lane.round * lane.lanes + lane.number, replace(walker, length=self.short_length)
        first, end = (self.ordinary * k // (lane.rounds * lane.lanes) for k in (share, share + 1))
        random, order = np.random.default_rng([walker.seed, lane.number]), np.argsort(nodes)
        counts = (change[order] * (cold.total / graph.nodes) + random.random(len(nodes))).astype(int)
        starts = random.permutation(np.repeat(nodes[order], counts))[lane.round :: lane.rounds]
        parts = max(1, math.ceil((end - first + len(starts)) / walker.chunk))
        stride = (math.ceil((end - first) / parts) + math.ceil(len(starts) / parts)) * cold.pieces_each(lane)

        def feed(position: int) -> Iterator[Pieces]:
            for part in range(position // stride, parts) if stride else ():
                low, high = (first + (end - first) * k // parts for k in (part, part + 1))
                made = [walker.walk(graph, low, high - low, enter_sinks=True)] if high > low else []
                if len(own := starts[part::parts]):
                    number = cold.total + (share << 32) + part * stride
                    made.append(short.walk(graph, number, len(own), enter_sinks=True, starts=own))
                walks = mixed(made, np.random.default_rng([walker.seed, share, part]))
                yield Pieces(part * stride, walks.tokens, cut_into_pieces(walks.lengths, lane.recipe.window))

        return lane.train(tier, feed, parts * stride)


def mixed(sets: list[Walks], random: np.random.Generator) -> Walks:
    """All the walks, in a random order."""
    tokens, lengths = (np.concatenate(arrays) for arrays in zip(*sets, strict=True))
    order = random.permutation(len(lengths))
    moves = np.cumsum(lengths)[order] - np.cumsum(lengths[order])
    return Walks(tokens[np.arange(len(tokens)) + np.repeat(moves, lengths[order])], lengths[order])


@dataclass(frozen=True)
class FocusedWalks:
    focus: Focus
    changes: Changes
    elastic: bool = True

    def profile(self) -> Profile:
        """A cold run's, so that negatives and batches are those that the rows were trained with."""
        return self.focus.cold.profile()

    def positions(self, lane: Lane) -> int:
        walks = self.focus.ordinary + int(self.focus.cold.total * self.changes.mean)
        return walks * self.focus.cold.pieces_each(lane) // lane.rounds

    def train_round(self, lane: Lane) -> list[LaneResult]:
        focus = self.focus

        def work(batches: Batches) -> LaneResult:
            rows, context = [[column.to_numpy() for column in batch.columns] for batch in batches], TaskContext.get()
            assert context
            nodes, change = map(np.concatenate, zip([np.zeros(0, np.int32), np.zeros(0)], *rows, strict=True))
            with focus.cold.link.connect() as tier:
                return focus.train_lane(tier, replace(lane, number=context.partitionId()), nodes, change)

        table = self.changes.table
        # A row of no change, because Spark runs no task at all on a table that it finds empty.
        padded = table.union(table.sparkSession.range(0, 1, 1, 1).selectExpr("int(id)", "float(0)"))
        return run_on_partitions(padded.repartition(lane.lanes, "index"), work)
