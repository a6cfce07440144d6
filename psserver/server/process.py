"""The server as a process: it joins the tier, serves, and drains when asked to stop."""

import logging
import threading
import time
import uuid
from collections.abc import Callable

import psutil

from psembed.psserver import transport
from psembed.psserver.errors import TierError
from psembed.psserver.server import services
from psembed.psserver.server.holdings import Holdings
from psembed.psserver.server.tables import table_methods
from psembed.psserver.server.upkeep import Upkeep
from psembed.psserver.stores.base import Store
from psembed.psserver.stores.graph import GraphStore
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.stores.table import TableStore
from psembed.psserver.wire.tier_pb2 import Server, StoreSpec

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
STORES: dict[str, Callable[[StoreSpec, int], Store]] = {"graph": GraphStore, "slices": SliceStore, "table": TableStore}


def make_store(spec: StoreSpec, index: int) -> Store:
    return STORES[str(spec.WhichOneof("kind"))](spec, index)


def run_server(
    coordinator: str,
    port: int,
    capacity: int | None,
    threads: int,
    stop: threading.Event,
    announce: Callable[[str], None],
) -> None:
    """Serve until `stop` is set and the partitions have been handed over, or there is no one to hand them to."""
    server, address = transport.listen(port, threads)
    me = Server(name=f"{address}/{uuid.uuid4().hex[:8]}", capacity=capacity or psutil.virtual_memory().available)
    holdings = Holdings(me, coordinator, make_store)
    long_calls = threading.Semaphore(threads * 3 // 4)
    transport.start(
        server,
        services.graph_methods(holdings)
        | services.slice_methods(holdings, long_calls)
        | table_methods(holdings, long_calls)
        | services.replication_methods(holdings),
    )
    announce(address)
    upkeep, in_touch = Upkeep(holdings), True
    while True:
        me.draining = stop.is_set()
        try:
            holdings.heartbeat()
            in_touch = True
        except TierError as error:
            if in_touch:
                log.warning("cannot reach the coordinator; serving by the last map meanwhile (%s)", error)
            in_touch = False
        takers = [other for other in holdings.map.servers if not other.draining and other.name != me.name]
        if me.draining and not (holdings.partitions and takers):
            break
        upkeep.tick()
        time.sleep(HEARTBEAT_SECONDS)
    server.stop(grace=1).wait()
    holdings.close()
