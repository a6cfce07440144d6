"""Where the walks to train on come from, and the kind that `run` uses: made on the tier as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from pyspark.sql import SparkSession

from psembed.learning.lanes import LossCurve, Pieces
from psembed.learning.skipgram.lane import Lane
from psembed.learning.skipgram.profile import Profile
from psembed.learning.skipgram.schedule import cut_into_pieces, piece_counts
from psembed.learning.walks import budget
from psembed.learning.walks.walker import Walker
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.engine.tasks import TierLink, run_tasks

SAMPLE_SHARE, SMALLEST_SAMPLE = 0.05, 4096


class LaneWork(Protocol):
    """What the lanes of a round train on."""

    @property
    def elastic(self) -> bool:
        """Whether the number of lanes may change from round to round."""

    def positions(self, lane: Any) -> int:
        """The sum of the positions at which the lanes of this lane's round end."""

    def train_round(self, lane: Any) -> list[LossCurve]:
        """Run every lane of this lane's round, as one Spark job."""


class Corpus(LaneWork, Protocol):
    def profile(self) -> Profile: ...


@dataclass(frozen=True)
class GraphWalks:
    """Walks 0 .. `total` on the graph in `store`, streamed into training and never kept."""

    link: TierLink
    store: str
    walker: Walker
    total: int
    type_sizes: list[int]
    elastic: bool = True

    def profile(self) -> Profile:
        """From a task: the sample grows with the graph, and a worker has to load the walks' kernels anyway."""
        count = min(self.total, self.walker.chunk, max(SMALLEST_SAMPLE, int(self.total * SAMPLE_SHARE)))

        def work(_: int) -> Profile:
            with self.link.connect() as tier:
                sample = self.walker.walk(GraphClient(tier, self.store), 0, count, enter_sinks=True)
            return Profile.from_sample(*sample, self.total, self.type_sizes)

        (profile,) = run_tasks(SparkSession.active(), 1, work)
        return replace(profile, longest=self.walker.length)

    def excess_returns(self) -> float:
        def work(_: int) -> float:
            with self.link.connect() as tier:
                return budget.excess_returns(budget.PROBE.walk(GraphClient(tier, self.store), 0, budget.PROBE_WALKS))

        return run_tasks(SparkSession.active(), 1, work)[0]

    def positions(self, lane: Lane) -> int:
        return self.total * self.pieces_each(lane) // lane.rounds

    def train_round(self, lane: Lane) -> list[LossCurve]:
        def work(number: int) -> LossCurve:
            with self.link.connect() as tier:
                return self.train_lane(tier, replace(lane, number=number))

        return run_tasks(SparkSession.active(), lane.lanes, work)

    def train_lane(self, tier: Tier, lane: Lane) -> LossCurve:
        graph, each, chunk = GraphClient(tier, self.store), self.pieces_each(lane), self.walker.chunk
        share = lane.round * lane.lanes + lane.number
        first, end = (self.total * k // (lane.rounds * lane.lanes) for k in (share, share + 1))

        def feed(position: int) -> Iterator[Pieces]:
            for start in range(first + position // each // chunk * chunk, end, chunk):
                walks = self.walker.walk(graph, start, min(chunk, end - start), enter_sinks=True)
                yield Pieces((start - first) * each, walks.tokens, cut_into_pieces(walks.lengths, lane.schedule.window))

        return lane.train(tier, feed, (end - first) * each)

    def pieces_each(self, lane: Lane) -> int:
        """The positions set aside for a walk."""
        return int(piece_counts(np.array(self.walker.length), lane.schedule.window))
