"""The server as a process: it joins the tier, serves, and drains when asked to stop.

Each RPC finds its partition and hands the request to its store. A change to a table is acknowledged only when every
copy has it.
"""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from psembed.errors import InputError, TierError, require
from psembed.psserver import kernels
from psembed.psserver.access import Access
from psembed.psserver.machine import free_memory, release, tune_malloc
from psembed.psserver.server.partition import Holdings, Partition, Replicator
from psembed.psserver.server.trainer import Trainer, train_method
from psembed.psserver.serving import Endpoint, Methods, Service
from psembed.psserver.specs import MAX_SHIPMENT_BYTES
from psembed.psserver.stores import CAN_SHARE, Store
from psembed.psserver.stores.graph import GraphStore
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.stores.table import TableStore
from psembed.psserver.wire import graph_pb2, replication_pb2, slices_pb2
from psembed.psserver.wire import tables_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Empty, Route, Server, StoreSpec

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Store)

WAIT_SECONDS = 0.4  # for which one call of a reader that is too far ahead is held

HEARTBEAT_SECONDS = 0.25
STORES: dict[str, Callable[[StoreSpec, int], Store]] = {"graph": GraphStore, "table": TableStore}


def store_of(partition: Partition, kind: type[S]) -> S:
    store = partition.store
    if not isinstance(store, kind):
        raise InputError(f"{partition.route.store} is another kind of store")
    return store


def graph_methods(holdings: Holdings) -> Methods:
    def push_degrees(request: graph_pb2.Degrees) -> Empty:
        store_of(holdings.copy(request.route), GraphStore).push_degrees(request)
        return Empty()

    def push_entries(request: graph_pb2.Entries) -> Empty:
        store_of(holdings.copy(request.route), GraphStore).push_entries(request)
        return Empty()

    def seal(route: Route) -> graph_pb2.GraphCount:
        return store_of(holdings.copy(route), GraphStore).seal()

    def step(request: graph_pb2.StepRequest) -> graph_pb2.StepReply:
        answers = [store_of(holdings.primary(q.route), GraphStore).answer(request, q) for q in request.queries]
        return graph_pb2.StepReply(answers=answers)

    def lists(request: graph_pb2.ListsRequest) -> graph_pb2.Lists:
        return store_of(holdings.primary(request.route), GraphStore).lists(request)

    return {"PushDegrees": push_degrees, "PushEntries": push_entries, "Seal": seal, "Step": step, "ReadLists": lists}


def led_slice(holdings: Holdings, route: Route) -> SliceStore:
    return store_of(holdings.primary(route), SliceStore)


def slice_methods(holdings: Holdings, long_calls: threading.Semaphore) -> Methods:
    train = train_method(partial(led_slice, holdings), long_calls)

    def read_rows(request: slices_pb2.RowsRequest) -> slices_pb2.Rows:
        return led_slice(holdings, request.route).read(request)

    def write_rows(request: slices_pb2.Rows) -> Empty:
        partition = holdings.primary(request.route)
        store_of(partition, SliceStore).write(request)
        partition.ship()
        return Empty()

    def progress(route: Route) -> slices_pb2.SliceProgress:
        return led_slice(holdings, route).progress()

    def multiply(request: slices_pb2.Product) -> slices_pb2.Sums:
        return led_slice(holdings, request.route).multiply(request)

    def propagate(request: slices_pb2.Propagation) -> slices_pb2.Sums:
        partition = holdings.primary(request.route)
        gram = store_of(partition, SliceStore).propagate(request, store_of(holdings.primary(request.graph), GraphStore))
        partition.ship()
        return gram

    changing: Methods = {"Train": train, "WriteRows": write_rows, "Propagate": propagate}
    return {"ReadRows": read_rows, "Progress": progress, "Multiply": multiply, **changing}


def replication_methods(holdings: Holdings) -> Methods:
    def ship(messages: Iterator[replication_pb2.Shipment]) -> Empty:
        sender = next(messages, replication_pb2.Shipment()).sender
        require(sender.HasField("route"), "a shipment begins with its sender")
        partition = holdings.copy(sender.route)
        parts = []
        size = 0
        for part in messages:
            parts.append(part)
            size += part.ByteSize() + 64
            require(size <= MAX_SHIPMENT_BYTES, "the shipment is too large")
        # gRPC can end a cancelled stream as if it were complete.
        require(len(parts) == sender.parts, "the shipment was cut short")
        partition.receive(sender, parts)
        return Empty()

    def take_over(sender: replication_pb2.Sender) -> list[replication_pb2.Block]:
        return holdings.copy(sender.route).take_over(sender)

    def flush(route: Route) -> Empty:
        holdings.primary(route).ship()
        return Empty()

    return {"Ship": ship, "TakeOver": take_over, "Flush": flush}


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
    kernels.prepare()
    service = Service(endpoint, access, threads)
    me = Server(name=f"{service.address}/{uuid.uuid4().hex[:8]}", capacity=capacity or free_memory(), release=release())
    me.long_calls = threads * 3 // 4
    holdings = Holdings(me, coordinator, access, partial(make_store, shared=processes > 1))
    ends = (replace(endpoint, port=endpoint.port and endpoint.port + k, metrics_port=None) for k in range(1, processes))
    trainers = [Trainer(end, access, threads, me.long_calls, partial(led_slice, holdings)) for end in ends]
    me.trainers.extend(trainer.address.result() for trainer in trainers)
    service.metrics.gauge("partitions", "Copies of partitions held.", lambda: len(holdings.partitions))
    service.metrics.gauge("array_bytes", "Size of the stores' arrays.", holdings.array_bytes)
    service.metrics.gauge(
        "replication_lag_seconds", "How far the copies of any partition led here are behind.", holdings.lag
    )
    long_calls = threading.Semaphore(me.long_calls)
    service.start(
        Member={"Ping": lambda empty: empty},
        Graph=graph_methods(holdings),
        Slices=slice_methods(holdings, long_calls),
        Tables=table_methods(holdings, long_calls),
        Replication=replication_methods(holdings),
    )
    announce(service.address)
    replicator = Replicator(holdings)
    unreachable_since = None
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
