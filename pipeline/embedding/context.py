"""What a job's stages work with: Spark, the tier, the settings, and the record of stages."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from pyspark.sql import SparkSession
from rich.console import Console

from psembed.errors import PartitionLostError, require
from psembed.pipeline.cli.status import tier_status
from psembed.pipeline.embedding.sizing import Capacity
from psembed.pipeline.embedding.stages import Stages
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.client.session import tasks_by_server
from psembed.psserver.client.tier import Tier
from psembed.psserver.launcher import LocalTier
from psembed.psserver.machine import release
from psembed.psserver.serving import Endpoint
from psembed.psserver.transport import address_of
from psembed.psserver.wire.tier_pb2 import TierMap
from psembed.spark_jobs.engine.containers import gather_executors
from psembed.spark_jobs.engine.executors import ExecutorServers, check_reach, check_release, driver_heap
from psembed.spark_jobs.engine.tasks import TierLink, is_remote, runs_locally, slots

log = logging.getLogger(__name__)

MAX_RELOADS = 5


@dataclass(frozen=True)
class Context:
    spark: SparkSession
    settings: Settings
    link: TierLink  # for tasks
    tier: Tier  # the driver's own connection, whose traffic is not counted
    stage: Stages
    ensure_servers: Callable[[Tier], None]  # starts or replaces the job's own servers, and waits for them

    def workers(self, slices: str | None = None) -> int:
        """The tasks to run at once: as many as asked for, if Spark has the slots and the servers the threads now.

        `slices` names the store that the tasks will train, if any.
        """
        available = min([slots(self.spark), *tasks_by_server(self.tier.status().map, slices)])
        return min(self.settings.workers or available, available)

    def capacity(self) -> Capacity:
        self.ensure_servers(self.tier)
        return Capacity.of_tier(self.tier.status().map)

    def attempts(self, label: str) -> Iterator[AbstractContextManager[Job]]:
        """Use as `for attempt in ...: with attempt as lease:`. The block runs again if the tier loses a partition."""
        losses = 0

        @contextmanager
        def attempt() -> Iterator[Job]:
            nonlocal losses
            try:
                with Job(self.tier, label) as lease:
                    yield lease
            except PartitionLostError as error:
                if losses == MAX_RELOADS:
                    raise
                losses += 1
                log.warning("%s; loading again, from the last checkpoint if there is one", error)
                self.ensure_servers(self.tier)

        made = 0
        while made == losses:  # every attempt so far has lost a partition
            made += 1
            yield attempt()


@contextmanager
def open_context(spark: SparkSession, settings: Settings, terminal: Console | None = None) -> Iterator[Context]:
    """Connect to the standing tier, or start the job's own: beside the driver, or on a cluster's executors."""
    access, local = settings.access(), runs_locally(spark)
    require_tier(spark, settings)
    if not local:
        if not is_remote(spark):
            gather_executors(spark, settings.workers, own_servers=not settings.ps)
        check_release(spark)
    with ExitStack() as stack:
        ensure_servers: Callable[[Tier], None]
        if settings.ps:
            _check_servers(tier_status(settings.ps, access).map)
            link, ensure_servers = TierLink(settings.ps, settings.timeout, access), lambda _: None
        else:
            count, endpoint = (settings.servers, None) if local else (0, _beside_driver(spark))
            own = LocalTier(count, access=access.with_fresh_token(), endpoint=endpoint, reserved=driver_heap(spark))
            stack.enter_context(own)
            link = TierLink(own.address, settings.timeout, own.access)
            ensure_servers = own.ensure_servers if local else ExecutorServers(spark, link, settings.servers).ensure
        tier = stack.enter_context(Tier(link.address, settings.timeout, link.access))
        if not local:  # local servers go on loading while the input is read
            check_reach(spark, link)
            if not settings.ps:
                ensure_servers(tier)
                check_reach(spark, link)
        yield Context(spark, settings, link, tier, Stages(spark, partial(link.traffic, tier), terminal), ensure_servers)


def require_tier(spark: SparkSession, settings: Settings) -> None:
    require(
        settings.ps or not is_remote(spark),
        "through Spark Connect a job cannot start servers of its own; start a standing tier that this machine and the "
        "executors can reach, and pass --ps",
    )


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
