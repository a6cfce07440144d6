"""The server's RPCs for tables. A change is acknowledged only when every copy has it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from psembed.psserver.server.holdings import Holdings
from psembed.psserver.server.partition import Partition
from psembed.psserver.server.services import store_of
from psembed.psserver.serving import Methods
from psembed.psserver.stores.table import TableStore
from psembed.psserver.wire import tables_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Route

WAIT_SECONDS = 0.4  # for which one call of a reader that is too far ahead is held


@contextmanager
def _table(partition: Partition) -> Iterator[TableStore]:
    with partition.locked():
        yield store_of(partition, TableStore)


def table_methods(holdings: Holdings, long_calls: threading.Semaphore) -> Methods:
    """Readers wait only on `long_calls`, so that threads remain for the pushes that they are waiting for."""

    def changing(change: Callable[[TableStore, Any], pb.TableReply]) -> Callable[[Any], pb.TableReply]:
        def handle(request: Any) -> pb.TableReply:
            partition = holdings.primary(request.route)
            with _table(partition) as store:
                reply = change(store, request)
            partition.ship()  # after a repeated push too: its first shipment may be what failed
            return reply

        return handle

    def pull(request: pb.PullRequest) -> pb.TableReply:
        partition = holdings.primary(request.route)
        with _table(partition) as store:
            if not store.is_at(request.clock) and long_calls.acquire(blocking=False):
                try:
                    store.wait_for(request.clock, WAIT_SECONDS)
                finally:
                    long_calls.release()
                partition.require_primary()
            reply = store.pull(request)
        if request.confirm:
            partition.ship()
        return reply

    def read_clocks(route: Route) -> pb.VectorClock:
        partition = holdings.primary(route)
        with _table(partition) as store:
            clocks = store.clocks.summary()
        partition.ship()  # or a worker could resume from a position that a failover then takes back
        return clocks

    push, assign, excuse = changing(TableStore.push), changing(TableStore.assign), changing(TableStore.excuse)
    return {"Push": push, "Assign": assign, "Excuse": excuse, "Pull": pull, "ReadClocks": read_clocks}
