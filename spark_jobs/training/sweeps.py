"""Work on every node of a graph that is on the tier, a block of indexes at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.engine.tasks import TierLink, run_tasks

# The values in a block's rows. Each block asks every partition of the graph, and small calls cost more than their work.
LEAST_VALUES, MOST_VALUES = 1 << 19, 1 << 22
BLOCKS = 4  # of a graph between those bounds. It does not follow the workers, since the result must not.


@dataclass(frozen=True)
class TaskSweep:
    """An `IndexSweep` as one Spark job. Blocks are dealt in turn, since the first indexes have the longest lists."""

    link: TierLink
    nodes: int
    dim: int
    workers: Callable[[], int]

    def __call__(self, work: Callable[[Tier, np.ndarray], Any]) -> Any:
        link, nodes = self.link, self.nodes
        size = min(max(-(-nodes // BLOCKS), LEAST_VALUES // self.dim), MOST_VALUES // self.dim)
        tasks = min(self.workers(), -(-nodes // size))

        def task(number: int) -> Any:
            with link.connect() as tier:
                firsts = range(number * size, nodes, tasks * size)
                return sum(work(tier, np.arange(k, min(k + size, nodes), dtype=np.int32)) for k in firsts)

        return sum(run_tasks(SparkSession.active(), tasks, task))
