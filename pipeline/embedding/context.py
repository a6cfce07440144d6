"""What a job's stages work with: Spark, the tier, the settings, and the record of stages."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from pyspark.sql import SparkSession
from rich.console import Console

from psembed.errors import PartitionLostError, require
from psembed.pipeline.cli.status import tier_status
from psembed.pipeline.embedding.sizing import Capacity
from psembed.pipeline.embedding.stages import Stages
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.client.tier import Tier
from psembed.psserver.launcher import LocalTier
from psembed.psserver.machine import release
from psembed.psserver.serving import Endpoint
from psembed.psserver.transport import address_of
from psembed.psserver.wire.tier_pb2 import TierMap
from psembed.spark_jobs.engine.executors import ExecutorServers, check_reach, check_release
from psembed.spark_jobs.engine.tasks import TierLink, runs_locally, slots
from psembed.spark_jobs.refresh.warm import Previous
from psembed.spark_jobs.sources.edges import EdgeTable

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_RELOADS = 5


class Context:
    """`ensure_servers` brings the job's own servers up to strength; it is given the driver's connection."""

    def __init__(
        self,
        spark: SparkSession,
        settings: Settings,
        link: TierLink,
        ensure_servers: Callable[[Tier], None],
        terminal: Console | None,
    ) -> None:
        self.spark, self.settings, self.link, self._muster = spark, settings, link, ensure_servers
        self.tier = Tier(link.address, settings.timeout, link.access)  # the driver's own; its traffic is not counted
        self.stage = Stages(spark, lambda: link.traffic, terminal)
        self.reloads = 0
        # A refresh sets these: what to do to the edges before an algorithm sees them, and the state to start from.
        self.sift: Callable[[EdgeTable], EdgeTable] = lambda table: table
        self.previous: Previous | None = None

    def workers(self) -> int:
        """The tasks to run at once: as many as asked for, if Spark has the slots and the servers the threads now."""
        # Half of those, since a server may come to lead two slices.
        threads = [server.long_calls // 2 for server in self.tier.status().map.servers]
        available = min([slots(self.spark), *threads])
        return min(self.settings.workers or available, available)

    def room(self) -> Capacity:
        self._muster(self.tier)
        return Capacity.of_tier(self.tier.status().map)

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
            self._muster(self.tier)


@contextmanager
def open_context(spark: SparkSession, settings: Settings, terminal: Console | None = None) -> Iterator[Context]:
    """Connect to the standing tier, or start the job's own: beside the driver, or on a cluster's executors."""
    access, local = settings.access(), runs_locally(spark)
    if not local:
        check_release(spark)
    with ExitStack() as stack:
        ensure_servers: Callable[[Tier], None]
        if settings.ps:
            _check_servers(tier_status(settings.ps, access).map)
            link, ensure_servers = TierLink(spark, settings.ps, settings.timeout, access), lambda _: None
        else:
            count, endpoint = (settings.servers, None) if local else (0, _beside_driver(spark))
            own = stack.enter_context(LocalTier(count, access=access.with_fresh_token(), endpoint=endpoint))
            link = TierLink(spark, own.address, settings.timeout, own.access)
            ensure_servers = own.ensure_servers if local else ExecutorServers(spark, link, settings.servers).ensure
        context = Context(spark, settings, link, ensure_servers, terminal)
        stack.enter_context(context.tier)
        if not local:  # local servers go on loading while the input is read
            check_reach(spark, link)
            if not settings.ps:
                ensure_servers(context.tier)
                check_reach(spark, link)
        yield context


def _beside_driver(spark: SparkSession) -> Endpoint:
    """Executors reach the driver, so they can reach a coordinator that listens where it does."""
    config = spark.sparkContext.getConf()
    host = str(config.get("spark.driver.host"))
    return Endpoint(config.get("spark.driver.bindAddress") or host, advertise=host)


def _check_servers(tier_map: TierMap) -> None:
    for server in tier_map.servers:
        require(
            server.release == release(),
            f"the driver runs psembed {release()}, and server {address_of(server.name)} runs {server.release}",
        )
