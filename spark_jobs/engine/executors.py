"""A cluster's executors: whether they can do the work, and servers started on their hosts."""

import fcntl
import logging
import os
import socket
import subprocess
import tempfile
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from psembed.errors import TierError, require
from psembed.psserver.client import Tier
from psembed.psserver.launcher import local_capacity, spawn, wait_until_joined
from psembed.psserver.machine import MACHINE, free_memory, is_private, release, total_memory
from psembed.psserver.serving import Endpoint
from psembed.psserver.specs import SERVER_THREADS
from psembed.psserver.transport import host_of
from psembed.psserver.wire.tier_pb2 import Empty, MapReply, MapRequest
from psembed.runs.storage import DiskLocation, Location
from psembed.spark_jobs.engine.internals import is_remote
from psembed.spark_jobs.engine.session import IDLE_TIMEOUT, KEEP_EXECUTORS, Grant, is_dynamic
from psembed.spark_jobs.engine.tasks import TierLink, run_tasks, runs_locally, slots

log = logging.getLogger(__name__)

GROWTH_SECONDS = 120.0
HOLD_SECONDS = 5.0
REACH_SECONDS = 15.0
ORPHANED_AFTER_SECONDS = 15.0  # long enough for the coordinator to be restarted
LAUNCH_ROUNDS = 5


def gather_executors(spark: SparkSession, workers: int | None, own_servers: bool) -> None:
    """Under dynamic allocation Spark adds executors only while tasks wait, and a round starts no more than can run."""
    setting = spark.sparkContext.getConf().get
    if not is_dynamic(setting):
        return
    if own_servers and setting(IDLE_TIMEOUT) != KEEP_EXECUTORS[IDLE_TIMEOUT]:
        log.warning(
            "dynamic allocation may remove idle executors, and any servers on them; set %s=30d, or pass --ps",
            IDLE_TIMEOUT,
        )
    if workers is None:
        log.info("dynamic allocation is on, and the job has %d task slots; --workers asks for more", slots(spark))
        return
    deadline = time.monotonic() + GROWTH_SECONDS
    while (count := slots(spark)) < workers:
        if time.monotonic() > deadline:
            log.warning("the cluster gave %d task slots of the %d that --workers asks for", count, workers)
            return
        run_tasks(spark, min(workers, 2 * count + 1), lambda _: time.sleep(HOLD_SECONDS))


def check_release(spark: SparkSession) -> None:
    """Refuse executors that do not run this psembed. It also waits for those that are still registering."""

    def installed(_: object) -> list[str]:  # refers to nothing of ours, which may not be there
        import platform
        from importlib import metadata

        return [platform.node(), next((found.version for found in metadata.distributions(name="psembed")), "none")]

    asked = 0
    while asked < (count := slots(spark)):
        ask = F.udf(installed, "array<string>", useArrow=False)  # nor may Arrow be
        for ((host, found),) in spark.range(0, count, 1, count).select(ask("id")).collect():
            require(
                found == release(),
                f"the driver runs psembed {release()}, and the executor on {host} has {found}; "
                "install the same there, or ship it with `make pack` and --archives",
            )
        asked = count


def check_reach(spark: SparkSession, link: TierLink) -> None:
    """Refuse a tier that some executor cannot call."""

    def reach(_: int) -> None:
        with link.connect() as tier:
            deadline = time.monotonic() + REACH_SECONDS
            while True:  # the map lists a server that has just ended for some seconds more
                try:
                    found = tier.peers.call(tier.address, "Coordinator/GetMap", MapRequest(), MapReply, REACH_SECONDS)
                    for server in found.map.servers:
                        tier.peers.call(server.name, "Member/Ping", Empty(), Empty, REACH_SECONDS)
                    return
                except TierError as error:
                    if time.monotonic() > deadline:
                        raise TierError(f"the executor on {MACHINE} cannot reach {error}") from None
                time.sleep(1)

    run_tasks(spark, slots(spark), reach)


def check_shared(spark: SparkSession, folder: Location) -> None:
    """Refuse a local folder that executors do not see: each would write its rows to its own disk, and lose them."""
    if runs_locally(spark) or not isinstance(folder, DiskLocation):
        return
    with tempfile.NamedTemporaryFile(dir=folder.path.absolute(), prefix=".seen-") as marker:
        path = marker.name
        seen = run_tasks(spark, slots(spark), lambda _: (MACHINE, os.path.exists(path)))
    blind = ", ".join(sorted({host for host, found in seen if not found}))
    require(
        not blind, f"{folder} is not shared with the executors on {blind}; give --out on storage that all hosts see"
    )


def driver_heap(spark: SparkSession) -> int:
    """The bytes that the driver's heap may grow to, which servers beside it must not count on."""
    assert spark._jvm
    return int(spark._jvm.java.lang.Runtime.getRuntime().maxMemory())


def capacity_for(spark: SparkSession, servers: int) -> int:
    """The memory that each of a job's own servers would have."""
    if runs_locally(spark):
        return local_capacity(servers, driver_heap(spark))
    require(not is_remote(spark), "through Spark Connect a job has no servers of its own; pass --ps")
    check_release(spark)
    grant = Grant.of(spark.sparkContext.getConf().get)
    found = dict(
        run_tasks(spark, slots(spark), lambda _: (Site(MACHINE, "", os.getcwd()), (free_memory(), total_memory())))
    )
    shares = deal_servers(dict.fromkeys(found, 0), servers)
    return min(_capacity(site, shares, grant, *found[site]) for site in +shares)


class Site(NamedTuple):
    """One executor's container, or its folder on a host."""

    host: str
    scratch: str
    folder: str

    def locks(self, name: str) -> Path:
        return Path(self.scratch, f"{name}-{zlib.crc32(os.fsencode(self.folder)):08x}")


def deal_servers(running: Mapping[Site, int], more: int) -> Counter[Site]:
    """How many each site should have: evenly over the containers, and among equals over the hosts."""
    shares = Counter(dict(sorted(running.items())))
    for _ in range(more):
        hosts = Counter(site.host for site in shares.elements())
        shares[min(shares, key=lambda site: (shares[site], hosts[site.host]))] += 1
    return shares


def _capacity(site: Site, shares: Counter[Site], grant: Grant, free: int, total: int) -> int:
    """Of each server at `site`, on a machine with so much memory."""
    if grant.spare is not None:
        return grant.spare // shares[site]
    beside = [count for other, count in shares.items() if other.host == site.host]
    return max(0, min(free, total - grant.heap * len(beside))) // sum(beside)


class ExecutorServers:
    """Servers that tasks start and leave running, so that they take no slot. They end with the coordinator."""

    def __init__(self, spark: SparkSession, link: TierLink, count: int) -> None:
        self._spark = spark
        self._link = link
        self._count = count
        self._name = f"psembed-servers-{uuid.uuid4().hex}"

    def ensure(self, tier: Tier) -> None:
        """Start servers until the tier has enough. Spark may not place a task on each executor."""
        spark = self._spark
        link = self._link
        name = self._name
        grant = Grant.of(spark.sparkContext.getConf().get)
        for _ in range(LAUNCH_ROUNDS):
            if (missing := self._count - len(tier.status().map.servers)) <= 0:
                return
            running = dict(run_tasks(spark, slots(spark), lambda _: (site := _site(link), _running(site.locks(name)))))
            run_tasks(spark, slots(spark), partial(_launch, link, name, deal_servers(running, missing), grant))
        if not tier.status().map.servers:
            raise TierError("no server could be started on the executors' hosts")


def _running(folder: Path) -> int:
    """By the locks that the servers hold. Shared locks, so that tasks which count at once do not count each other."""
    count = 0
    for path in folder.glob("server-*"):
        with path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                count += 1
    return count


def _site(link: TierLink) -> Site:
    """The host is this machine's address on the way to the coordinator. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host_of(link.address), 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return Site(probe.getsockname()[0], tempfile.gettempdir(), os.getcwd())
    except OSError as error:
        raise TierError(f"the executor on {MACHINE} cannot reach {link.address}: {error}") from None


def _launch(link: TierLink, name: str, shares: Counter[Site], grant: Grant, _: int) -> None:
    """Start those of this site's servers that are not running. Each holds a lock for as long as it lives."""
    site = _site(link)
    started = []
    folder = site.locks(name)
    for number in range(shares.get(site, 0)):
        folder.mkdir(0o700, exist_ok=True)
        require(is_private(folder.lstat()), f"{folder} on {MACHINE} is open to other users")
        with (folder / f"server-{number}").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            arguments = {
                "coordinator": link.address,
                "capacity": max(1, _capacity(site, shares, grant, free_memory(), total_memory())),
                "threads": SERVER_THREADS,
                "orphaned_after": ORPHANED_AFTER_SECONDS,
            }
            options = {"stdin": subprocess.DEVNULL, "pass_fds": [lock.fileno()]}
            started.append(spawn("server", Endpoint(site.host), link.access, folder, arguments, **options))
    with link.connect() as tier:
        wait_until_joined(tier, started, folder)
