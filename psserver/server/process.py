"""The server as a process: it joins the tier, serves, and drains when asked to stop."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from psembed.errors import TierError, require
from psembed.psserver.access import Access
from psembed.psserver.machine import free_memory, release, tune_malloc
from psembed.psserver.server import services
from psembed.psserver.server.holdings import Holdings
from psembed.psserver.server.replicator import Replicator
from psembed.psserver.server.tables import table_methods
from psembed.psserver.server.trainers import Trainer
from psembed.psserver.serving import Endpoint, Service
from psembed.psserver.stores.base import Store
from psembed.psserver.stores.graph import GraphStore
from psembed.psserver.stores.memory import CAN_SHARE
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.stores.table import TableStore
from psembed.psserver.wire.tier_pb2 import Server, StoreSpec

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
STORES: dict[str, Callable[[StoreSpec, int], Store]] = {"graph": GraphStore, "table": TableStore}


def make_store(spec: StoreSpec, index: int, shared: bool = False) -> Store:
    kind = str(spec.WhichOneof("kind"))
    return SliceStore(spec, index, shared) if kind == "slices" else STORES[kind](spec, index)


def run_server(
    endpoint: Endpoint,
    access: Access,
    coordinator: str,
    capacity: int | None,
    threads: int,
    stop: threading.Event,
    announce: Callable[[str], None],
    orphaned_after: float = math.inf,
    processes: int = 1,
) -> None:
    """Serve until `stop` is set and the partitions have been handed over, or there is no one to hand them to.

    It also ends after `orphaned_after` seconds without the coordinator. Training sessions are dealt among `processes`,
    of which this is the first. If its port is given, the others take those after it.
    """
    require(processes == 1 or CAN_SHARE, "a server of several processes needs Linux; pass --processes 1")
    require(endpoint.port + processes <= 2**16, f"--processes {processes} needs as many ports from --port on")
    tune_malloc()
    service = Service(endpoint, access, threads)
    me = Server(name=f"{service.address}/{uuid.uuid4().hex[:8]}", capacity=capacity or free_memory(), release=release())
    me.long_calls = threads * 3 // 4
    holdings = Holdings(me, coordinator, access, partial(make_store, shared=processes > 1))
    ends = (replace(endpoint, port=endpoint.port and endpoint.port + k, metrics_port=None) for k in range(1, processes))
    trainers = [Trainer(end, access, threads, me.long_calls, partial(services.led_slice, holdings)) for end in ends]
    me.trainers.extend(trainer.address.result() for trainer in trainers)
    service.metrics.gauge("partitions", "Copies of partitions held.", lambda: len(holdings.partitions))
    service.metrics.gauge("array_bytes", "Size of the stores' arrays.", holdings.array_bytes)
    service.metrics.gauge(
        "replication_lag_seconds", "How far the copies of any partition led here are behind.", holdings.lag
    )
    long_calls = threading.Semaphore(me.long_calls)
    service.start(
        Member={"Ping": lambda empty: empty},
        Graph=services.graph_methods(holdings),
        Slices=services.slice_methods(holdings, long_calls),
        Tables=table_methods(holdings, long_calls),
        Replication=services.replication_methods(holdings),
    )
    announce(service.address)
    replicator, unreachable_since = Replicator(holdings), None
    while True:
        me.draining = stop.is_set()
        try:
            holdings.heartbeat()
            unreachable_since = None
        except TierError as error:
            if unreachable_since is None:
                unreachable_since = time.monotonic()
                log.warning("cannot reach the coordinator; serving by the last map meanwhile (%s)", error)
            if time.monotonic() - unreachable_since > orphaned_after:
                break
        service.set_serving(unreachable_since is None and not me.draining)
        successors = [other for other in holdings.map.servers if not other.draining and other.name != me.name]
        if me.draining and not (holdings.partitions and successors):
            break
        replicator.tick()
        time.sleep(HEARTBEAT_SECONDS)
    service.stop()
    holdings.close()
