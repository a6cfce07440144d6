"""The partitions that one server holds, kept in step with the coordinator's map by heartbeats."""

import os
import threading
from collections.abc import Callable
from functools import partial

import psutil

from psembed.errors import TryAgainError
from psembed.psserver.access import Access
from psembed.psserver.machine import MACHINE, peak_memory
from psembed.psserver.server.partition import Partition
from psembed.psserver.stores.base import Store
from psembed.psserver.transport import Peers
from psembed.psserver.wire import tier_pb2 as pb

HEARTBEAT_TIMEOUT = 2.0


class Holdings:
    def __init__(
        self, me: pb.Server, coordinator: str, access: Access, make_store: Callable[[pb.StoreSpec, int], Store]
    ) -> None:
        self.me, self._coordinator, self._make_store = me, coordinator, make_store
        self.map = pb.TierMap()
        self.partitions: dict[tuple[str, int], Partition] = {}  # replaced whole, so readers need no lock
        self._peers, self._heartbeat_lock = Peers(access), threading.RLock()

    def copy(self, route: pb.Route) -> Partition:
        """This server's copy of a partition, by a map at least as new as the caller's."""
        if route.version > self.map.version:
            with self._heartbeat_lock:
                if route.version > self.map.version:
                    self.heartbeat()
        partition = self.partitions.get((route.store, route.partition))
        if partition is None or route.version > self.map.version:
            raise TryAgainError(f"this server does not hold partition {route.partition} of {route.store[:260]}")
        return partition

    def primary(self, route: pb.Route) -> Partition:
        partition = self.copy(route)
        partition.require_primary()
        return partition

    def array_bytes(self) -> int:
        return sum(partition.nbytes for partition in self.partitions.values())

    def lag(self) -> float:
        return max((partition.lag for partition in self.partitions.values()), default=0)

    def heartbeat(self) -> None:
        with self._heartbeat_lock:
            held = self.partitions.values()
            usage = pb.Usage(
                pid=os.getpid(),
                machine=MACHINE,
                array_bytes=self.array_bytes(),
                resident_bytes=psutil.Process().memory_info().rss,
                peak_bytes=peak_memory(),
            )
            filled = [done for partition in held for done in partition.filled()]
            request = pb.HeartbeatRequest(server=self.me, known_version=self.map.version, filled=filled, usage=usage)
            reply = self._peers.call(
                self._coordinator, "Coordinator/Heartbeat", request, pb.MapReply, HEARTBEAT_TIMEOUT
            )
            if reply.HasField("map"):
                self._adopt(reply.map)

    def _adopt(self, tier_map: pb.TierMap) -> None:
        partitions = {}
        for store in tier_map.stores.values():
            for index, placement in enumerate(store.partitions):
                mine = next((c for c in (*placement.copies, *placement.joining) if c.server == self.me.name), None)
                if mine is None:
                    continue
                route = pb.Route(store=store.name, partition=index, version=tier_map.version)
                partition = self.partitions.get((store.name, index))
                if partition is None or partition.copy != mine:
                    make = partial(self._make_store, store.spec, index)
                    partition = Partition(route, mine, placement, make, self._peers)
                partition.route = route
                partition.place(placement)
                partitions[store.name, index] = partition
        for key, partition in self.partitions.items():
            if partitions.get(key) is not partition:
                partition.place(pb.Placement())  # ends the sessions and waits that still refer to it
        self.partitions, self.map = partitions, tier_map

    def close(self) -> None:
        self._peers.close()
