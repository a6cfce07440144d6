"""The server's RPCs for graphs, slices and replication. Each finds its partition and hands the request over."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from psembed.errors import InputError, require
from psembed.psserver.server.holdings import Holdings
from psembed.psserver.server.partition import Partition
from psembed.psserver.server.sessions import train_method
from psembed.psserver.serving import Methods
from psembed.psserver.specs import MAX_SHIPMENT_BYTES
from psembed.psserver.stores.base import Store
from psembed.psserver.stores.graph import GraphStore
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire import graph_pb2, replication_pb2, slices_pb2
from psembed.psserver.wire.tier_pb2 import Empty, Route

S = TypeVar("S", bound=Store)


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

    return {"Train": train, "ReadRows": read_rows, "WriteRows": write_rows, "Progress": progress, "Multiply": multiply}


def replication_methods(holdings: Holdings) -> Methods:
    def ship(messages: Iterator[replication_pb2.Shipment]) -> Empty:
        sender = next(messages, replication_pb2.Shipment()).sender
        require(sender.HasField("route"), "a shipment begins with its sender")
        partition, parts, size = holdings.copy(sender.route), [], 0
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
