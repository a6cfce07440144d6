"""What a job's stages work with: Spark, the tier, the settings, and the record of stages."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from pyspark.sql import SparkSession
from rich.console import Console

from psembed.pipeline.config import Settings
from psembed.pipeline.report import Stages
from psembed.pipeline.status import tier_status
from psembed.psserver.client.job import Job
from psembed.psserver.client.tier import Tier
from psembed.psserver.errors import PartitionLostError, require
from psembed.psserver.launcher import LocalTier
from psembed.spark_jobs.tasks import TierLink, runs_locally

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_RELOADS = 5


class Context:
    def __init__(self, spark: SparkSession, settings: Settings, address: str, terminal: Console | None) -> None:
        self.spark, self.settings = spark, settings
        self.link = TierLink(spark, address, settings.timeout)
        self.tier = Tier(address, settings.timeout)  # the driver's own connection; its traffic is not counted
        self.stage = Stages(spark, lambda: self.link.traffic, terminal)
        self.reloads = 0

    def workers(self) -> int:
        """The tasks to run at once: as many as asked for, if Spark has the slots now."""
        context = self.spark.sparkContext
        slots = max(1, context.defaultParallelism // int(context.getConf().get("spark.task.cpus") or 1))
        return min(self.settings.workers or slots, slots)

    def with_reloads(self, label: str, work: Callable[[Job], T]) -> T:
        """Do `work` under a job's lease, and again under a new one if the tier loses a partition of it."""
        while True:
            with Job(self.tier, label) as job:
                try:
                    return work(job)
                except PartitionLostError as error:
                    if self.reloads == MAX_RELOADS:
                        raise
                    self.reloads += 1
                    log.warning("%s; loading again, from the last checkpoint if there is one", error)


@contextmanager
def open_context(
    settings: Settings, spark: Callable[[], SparkSession], terminal: Console | None = None
) -> Iterator[Context]:
    """Start the job's own servers, unless it has a standing tier. They load while `spark` starts."""
    with ExitStack() as stack:
        own = None if settings.ps else stack.enter_context(LocalTier(settings.servers))
        if settings.ps:
            tier_status(settings.ps)
        session = spark()
        require(
            runs_locally(session),
            f"the Spark master is {session.sparkContext.master}, but the servers listen on loopback only, "
            "so the executors must be on this machine; use a local or local-cluster master",
        )
        if own:
            own.wait_until_ready()
        context = Context(session, settings, own.address if own else str(settings.ps), terminal)
        stack.enter_context(context.tier)
        yield context
