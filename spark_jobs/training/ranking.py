"""The Spark jobs that train a ranking run's vectors: the warm start, and the rounds' lanes."""

from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from psembed.learning.lanes import LossCurve
from psembed.learning.ranking.lane import RankingLane
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions, run_tasks
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.refresh.retention import text_key
from psembed.spark_jobs.vectors.columns import binary_matrix


def load_rows(previous: DataFrame, nodes: Nodes, link: TierLink, store: str) -> int:
    """Put the previous run's rows in U by id, and zeros for new nodes. Returns the number of nodes that are not new."""

    def load(batches: Batches) -> int:
        count = 0
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                values = np.zeros((len(batch), 2, slices.dim), np.float32)
                if (known := batch["u"].is_valid().to_numpy(zero_copy_only=False)).any():
                    values[known, 0] = unit_rows(binary_matrix(batch["u"].drop_null()))
                slices.write(batch["index"].to_numpy(), values, np.ones((len(batch), 2)))
                count += int(known.sum())
        return count

    own = nodes.table.select(*nodes.key_columns, "index")
    both = own.select(text_key(own), "index").join(previous.select(text_key(previous), "u"), "text_key", "left")
    return sum(run_on_partitions(both.select("index", "u"), load))


@dataclass(frozen=True)
class RankingWork:
    """The `LaneWork` of lanes that draw their own samples."""

    link: TierLink
    elastic: bool = True

    def positions(self, lane: RankingLane) -> int:
        return lane.pieces * lane.stride // (lane.chunk * lane.rounds)

    def train_round(self, lane: RankingLane) -> list[LossCurve]:
        def work(number: int) -> LossCurve:
            with self.link.connect() as tier:
                return replace(lane, number=number).run(tier)

        return run_tasks(SparkSession.active(), lane.lanes, work)
