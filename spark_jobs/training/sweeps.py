"""Work on every node of a graph that is on the tier, a block of indexes at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.engine.tasks import TierLink, run_tasks

BLOCK_VALUES = 1 << 20  # of the rows that a sweep works on at once
# A graph's partitions take nodes in turn too, so a stride that shares a factor with their number asks fewer of them.
STRIDE_FACTOR = 8


def stride_for(nodes: int, dim: int) -> int:
    """The number of blocks. It does not follow the workers, since the result must not."""
    count = math.ceil(nodes * dim / BLOCK_VALUES)
    factor = STRIDE_FACTOR if count > STRIDE_FACTOR // 2 else 1
    return math.ceil(count / factor) * factor


@dataclass(frozen=True)
class TaskSweep:
    """An `IndexSweep` as one Spark job. Blocks take nodes in turn, since the first indexes have the longest lists."""

    link: TierLink
    nodes: int
    dim: int
    workers: Callable[[], int]

    def __call__(self, work: Callable[[Tier, np.ndarray], Any]) -> Any:
        link, nodes, stride = self.link, self.nodes, stride_for(self.nodes, self.dim)
        tasks = min(self.workers(), stride)

        def task(number: int) -> Any:
            with link.connect() as tier:
                firsts = range(number, stride, tasks)
                return sum(work(tier, np.arange(first, nodes, stride, dtype=np.int32)) for first in firsts)

        return sum(run_tasks(SparkSession.active(), tasks, task))
