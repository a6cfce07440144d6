"""What a job on the tier works with: the memory that it will need, its stages and their progress, and its `Context`."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from psembed.errors import PartitionLostError, PsembedError, require
from psembed.pipeline import show_bytes
from psembed.pipeline.settings import Settings
from psembed.psserver.client import Job, Tier, tier_status
from psembed.psserver.client.slices import tasks_by_server
from psembed.psserver.machine import release
from psembed.psserver.specs import bytes_by_server, partition_bytes
from psembed.psserver.transport import address_of, host_of
from psembed.psserver.wire.tier_pb2 import StoreSpec, TierMap
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import is_remote
from psembed.spark_jobs.engine.tasks import TierLink, runs_locally, slots

# A task that runs an algorithm's code imports this module too, so what only the driver needs is imported on use.
if TYPE_CHECKING:
    from rich.console import Console

    from psembed.psserver.serving import Endpoint

log = logging.getLogger(__name__)

# A server with no store: Python, gRPC, numba and the kernels, and its buffers for pushes and reads.
SERVER_BYTES = 220 << 20

POLL_SECONDS = 0.5
FIRST_LINE_SECONDS, LONGEST_LINE_SECONDS = 2.0, 60.0  # lines come less often as a stage goes on

MAX_RELOADS = 5
STANDING_SHARE = 0.25  # of a standing server's room, since other jobs are sized by the fullest server


@dataclass(frozen=True)
class Requirements:
    """What a job will ask of the tier."""

    stores: dict[str, StoreSpec]
    traffic: dict[str, float]  # expected bytes, by stage
    working_bytes: int = 0  # of a server, beyond its stores: the messages that it has in hand

    def __or__(self, other: "Requirements") -> "Requirements":
        working = self.working_bytes + other.working_bytes
        return Requirements(self.stores | other.stores, self.traffic | other.traffic, working)


@dataclass(frozen=True)
class Capacity:
    """The servers that a job can use, and the memory that the fullest of them has left."""

    servers: int
    each: int
    whole: int = 0  # that a job may put on a single one, in place of spreading over them

    @classmethod
    def of_tier(cls, tier_map: TierMap) -> "Capacity":
        held: Counter[str] = bytes_by_server(tier_map.stores.values())
        free = [server.capacity - held[server.name] for server in tier_map.servers if not server.draining]
        require(free, "the tier has no server; start some with `psembed server`")
        one_host = len({host_of(server.name) for server in tier_map.servers}) == 1
        return cls(len(free), min(free), int(min(free) * STANDING_SHARE) * one_host)

    def owned(self, local: bool) -> "Capacity":
        """As that of the job's own servers, which are `local` or on a cluster's executors."""
        return replace(self, whole=self.each * local)


def server_bytes(needs: Requirements, servers: int) -> int:
    """The peak memory of the fullest server. Replicas are spread evenly, so it holds its share, rounded up."""
    total = SERVER_BYTES + needs.working_bytes
    for spec in needs.stores.values():
        copies = min(spec.partitions, min(spec.replicas, servers) * -(-spec.partitions // servers))
        total += sum(sorted(partition_bytes(spec))[-copies:])
    return total


def laid_out(requirements: Callable[[int], Requirements], capacity: Capacity, settings: Settings) -> Requirements:
    """A job's `requirements` for the number of servers that suits it.

    Within one host, slices share no work out and only add messages, so a job that fits one server is laid out for one.
    Tables stay spread, since Python's lock limits the work that one server can do on them.
    """
    whole = requirements(1)
    has_tables = any(spec.HasField("table") for spec in whole.stores.values())
    spread = has_tables or settings.replicas > 1 or (settings.slices or 1) > 1
    if not spread and server_bytes(whole, 1) <= capacity.whole:
        return whole
    return requirements(capacity.servers)


def check_fit(needs: Requirements, capacity: Capacity, replicas: int, say: Callable[[str], None]) -> None:
    """Say what the job needs, and then refuse it if the servers lack that."""
    servers = capacity.servers
    needed = server_bytes(needs, capacity.servers)
    traffic = ", ".join(f"{stage} {show_bytes(count)}" for stage, count in needs.traffic.items())
    say(f"memory: up to {show_bytes(needed)} on each of {servers} servers, which have {show_bytes(capacity.each)}")
    say(f"traffic: about {show_bytes(sum(needs.traffic.values()))} ({traffic})")
    require(replicas <= servers, f"--replicas {replicas} needs as many servers, and the tier has {servers}")
    require(
        needed <= capacity.each,
        f"the job does not fit: each of the {servers} servers needs up to {show_bytes(needed)} and has "
        f"{show_bytes(max(0, capacity.each))}; lower --dim or --replicas, or use servers with more memory between them",
    )


class Reading(NamedTuple):
    share: float  # of the stage that is done
    done: float  # in `unit`
    unit: str
    note: str = ""


Gauge = Callable[[], Reading | None]


def describe(reading: Reading, first: Reading, seconds: float) -> str:
    """Rate and time left, from the progress since a first reading `seconds` ago."""
    gained = reading.share - first.share
    if gained <= 0:
        return reading.note
    left = timedelta(seconds=round(seconds * (1 - reading.share) / gained))
    rate = (reading.done - first.done) / seconds
    speed = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}"
    return ", ".join(filter(None, [f"{speed} {reading.unit}/s", f"{left} left", reading.note]))


@contextmanager
def showing(stage: str, gauge: Gauge, terminal: "Console | None") -> Iterator[None]:
    """Read `gauge` from another thread while the block runs."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    finished = threading.Event()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, TextColumn("{task.fields[text]}"), console=terminal, transient=True, refresh_per_second=2)
    task = bar.add_task(stage, total=None, text="")

    def watch() -> None:
        began = last_line = time.monotonic()
        first: tuple[Reading, float] | None = None
        while not finished.wait(POLL_SECONDS):
            now = time.monotonic()
            reading = None
            with suppress(PsembedError):  # the stage itself reports a tier in trouble
                reading = gauge()
            if reading is None or finished.is_set():
                continue
            # The rate counts from the first progress, so that getting going does not drag it down.
            if first is None or not 0 < first[0].share <= reading.share:
                first = reading, now
            text = describe(reading, first[0], now - first[1])
            bar.update(task, total=1, completed=reading.share, text=text)
            pause = min(LONGEST_LINE_SECONDS, max(FIRST_LINE_SECONDS, (now - began) / 4))
            if not terminal and reading.share > first[0].share and now - last_line >= pause:
                log.info("%s: %.0f%%, %s", stage, 100 * reading.share, text)
                last_line = now

    threading.Thread(target=watch, daemon=True).start()
    try:
        with bar if terminal else nullcontext():
            yield
    finally:
        finished.set()


class Stages:
    def __init__(self, spark: SparkSession, traffic: Callable[[], Counter[str]], terminal: "Console | None") -> None:
        self._tracker = None if is_remote(spark) else spark.sparkContext.statusTracker()
        self._traffic = traffic
        self._terminal = terminal
        self.figures: dict[str, dict[str, Any]] = {}

    @contextmanager
    def __call__(self, name: str, gauge: Gauge | None = None) -> Iterator[None]:
        """Run a stage. One that runs again, after a fault, adds to its figures."""
        began = time.perf_counter()
        before = self._traffic()
        try:
            with showing(name, gauge or self._spark_tasks, self._terminal), task_errors():
                yield
        finally:
            seconds = time.perf_counter() - began
            so_far = self.figures.get(name, {"seconds": 0, "bytes_by_call": {}})
            moved = self._traffic() - before + Counter(so_far["bytes_by_call"])
            total = round(so_far["seconds"] + seconds, 3)
            self.figures[name] = {
                "seconds": total,
                "bytes": moved.total(),
                "bytes_by_call": dict(sorted(moved.items())),
            }
        log.info("%s: done in %.1f s", name, seconds)

    def _spark_tasks(self) -> Reading | None:
        """The progress of the step that Spark is at; how many follow is not known."""
        if self._tracker is None:
            return None
        try:
            steps = [info for step in self._tracker.getActiveStageIds() if (info := self._tracker.getStageInfo(step))]
        except Py4JError:
            return None
        total, done = sum(step.numTasks for step in steps), sum(step.numCompletedTasks for step in steps)
        return Reading(done / total, done, "tasks", f"Spark stage {steps[0].stageId}") if total else None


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
        capacity = Capacity.of_tier(self.tier.status().map)
        return capacity if self.settings.ps else capacity.owned(runs_locally(self.spark))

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
def open_context(spark: SparkSession, settings: Settings, terminal: "Console | None" = None) -> Iterator[Context]:
    """Connect to the standing tier, or start the job's own: beside the driver, or on a cluster's executors."""
    from psembed.psserver.launcher import LocalTier
    from psembed.spark_jobs.engine.executors import (
        ExecutorServers,
        check_reach,
        check_release,
        driver_heap,
        gather_executors,
    )

    access = settings.access()
    local = runs_locally(spark)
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


def _beside_driver(spark: SparkSession) -> "Endpoint":
    """Executors reach the driver, so they can reach a coordinator that listens where it does."""
    from psembed.psserver.serving import Endpoint

    config = spark.sparkContext.getConf()
    host = str(config.get("spark.driver.host"))
    return Endpoint(config.get("spark.driver.bindAddress") or host, advertise=host)


def _check_servers(tier_map: TierMap) -> None:
    for server in tier_map.servers:
        require(
            server.release == release(),
            f"the driver runs psembed {release()}, and server {address_of(server.name)} runs {server.release}",
        )
