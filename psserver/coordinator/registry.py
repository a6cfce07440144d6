"""The coordinator's state: live servers, jobs and their leases, and the versioned map of partitions."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from psembed.errors import TierError, TryAgainError, require
from psembed.psserver.coordinator import placement
from psembed.psserver.coordinator.ring import Ring
from psembed.psserver.specs import bytes_by_server, partition_bytes
from psembed.psserver.wire import tier_pb2 as pb

log = logging.getLogger(__name__)

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SERVER_NAME = re.compile(r"[\w.:\[\]-]{1,255}:\d{1,5}/\w{1,32}", re.ASCII)


class Registry:
    """Most methods answer the RPC of their name. `save` sees each map before any caller does."""

    def __init__(
        self,
        tier_map: pb.TierMap,
        save: Callable[[pb.TierMap], None],
        dead_after: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.map, self._save, self._dead_after, self._clock = tier_map, save, dead_after, clock
        self._lock = threading.RLock()
        self._usage: dict[str, pb.Usage] = {}
        self._last_number, self._last_expiry = tier_map.version, clock()
        # When each server and job was last heard from. A restart gives them all a fresh start.
        self._heard = {server.name: clock() for server in tier_map.servers} | {
            job.name: clock() for job in tier_map.jobs
        }

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.MapReply:
        server = request.server
        require(_SERVER_NAME.fullmatch(server.name), "a server's name is HOST:PORT/INCARNATION")
        with self._lock:
            self._heard[server.name], self._usage[server.name] = self._clock(), request.usage
            if server not in self.map.servers or request.filled:
                with self._changing() as draft:
                    if server not in draft.servers:
                        log.info("server %s is %s", server.name, "draining" if server.draining else "up")
                        _keep(draft.servers, lambda other: other.name != server.name)
                        draft.servers.append(server)
                    for filled in request.filled:
                        partitions = draft.stores.get(filled.store, pb.Store()).partitions
                        if 0 <= filled.partition < len(partitions):
                            placement.accept_filled(partitions[filled.partition], filled)
            return self.get_map(pb.MapRequest(known_version=request.known_version))

    def get_map(self, request: pb.MapRequest) -> pb.MapReply:
        current = self.map
        return pb.MapReply(map=None if current.version == request.known_version else current)

    def status(self, _: pb.Empty) -> pb.StatusReply:
        with self._lock:
            return pb.StatusReply(map=self.map, usage=self._usage)

    def open_job(self, job: pb.Job) -> pb.Empty:
        require(_NAME.fullmatch(job.name), "a job's name is up to 128 letters, digits, dots, dashes and underscores")
        require(0 < job.lease_seconds <= 86400, "a lease lasts up to a day")
        with self._changing() as draft:
            self._heard[job.name] = self._clock()
            _keep(draft.jobs, lambda other: other.name != job.name)
            draft.jobs.append(job)
        return pb.Empty()

    def renew_job(self, job: pb.Job) -> pb.Empty:
        with self._lock:
            self._require_job(job.name)
            self._heard[job.name] = self._clock()
        return pb.Empty()

    def close_job(self, job: pb.Job) -> pb.Empty:
        with self._changing() as draft:
            _keep(draft.jobs, lambda other: other.name != job.name)
        return pb.Empty()

    def create_store(self, request: pb.Store) -> pb.MapReply:
        job, _, name = request.name.partition("/")
        require(_NAME.fullmatch(name), "a store's name is JOB/NAME, of letters, digits, dots, dashes and underscores")
        sizes = partition_bytes(request.spec)
        with self._changing() as draft:
            self._require_job(job)
            if request.name in draft.stores:
                require(draft.stores[request.name].spec == request.spec, f"{request.name} exists with other settings")
            else:
                ring = _ring(draft)
                if not ring.servers:
                    raise TryAgainError("the tier has no server")
                store = draft.stores[request.name]
                store.CopyFrom(pb.Store(name=request.name, spec=request.spec))
                placement.place(store, ring, self._next_number)
                _require_capacity(draft, f"{request.name} ({sum(sizes) / 2**20:,.0f} MiB a copy)")
        return pb.MapReply(map=self.map)

    def drop_store(self, request: pb.Store) -> pb.Empty:
        with self._changing() as draft:
            if request.name in draft.stores:
                del draft.stores[request.name]
        return pb.Empty()

    def short_partitions(self) -> int:
        stores = self.map.stores.values()
        return sum(p.lost or len(p.copies) < store.spec.replicas for store in stores for p in store.partitions)

    def expire(self) -> None:
        """Give up on silent servers and lapsed leases. Call it several times within `dead_after`."""
        with self._lock:
            now = self._clock()
            if now - self._last_expiry > self._dead_after / 2:  # this process itself was paused
                self._heard = dict.fromkeys(self._heard, now)
            self._last_expiry = now
            allowed = {server.name: self._dead_after for server in self.map.servers}
            allowed |= {job.name: job.lease_seconds for job in self.map.jobs}
            silent = {name for name, seconds in allowed.items() if now - self._heard[name] > seconds}
            if silent:
                log.warning("gave up on %s after too long a silence", ", ".join(sorted(silent)))
                with self._changing() as draft:
                    _keep(draft.servers, lambda server: server.name not in silent)
                    _keep(draft.jobs, lambda job: job.name not in silent)
            self._heard = {name: when for name, when in self._heard.items() if name in allowed.keys() - silent}
            self._usage = {name: usage for name, usage in self._usage.items() if name in self._heard}

    @contextmanager
    def _changing(self) -> Iterator[pb.TierMap]:
        """Edit a copy of the map. Unless that raises, what follows from the edit is worked out and published."""
        with self._lock:
            draft = pb.TierMap()
            draft.CopyFrom(self.map)
            yield draft
            jobs = {job.name for job in draft.jobs}
            for name in [name for name in draft.stores if name.partition("/")[0] not in jobs]:
                del draft.stores[name]
            held, ring = bytes_by_server(draft.stores.values()), _ring(draft)
            room = {server.name: server.capacity - held[server.name] for server in draft.servers}
            for store in draft.stores.values():
                placement.reconcile(store, room, ring, self._next_number)
            if draft != self.map:
                draft.version = self._next_number()
                self._save(draft)
                self.map = draft

    def _next_number(self) -> int:
        """Versions and serials follow the wall clock, so that they rise even if the saved state was lost."""
        self._last_number = max(self._last_number + 1, time.time_ns() // 1000)
        return self._last_number

    def _require_job(self, name: str) -> None:
        if all(job.name != name for job in self.map.jobs):
            raise TierError(f"job {name[:128]} is not open: it ended, or its lease lapsed")


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for item in [item for item in items if not wanted(item)]:
        items.remove(item)


def _ring(tier_map: pb.TierMap) -> Ring:
    return Ring(server.name for server in tier_map.servers if not server.draining)


def _require_capacity(tier_map: pb.TierMap, newcomer: str) -> None:
    held = bytes_by_server(tier_map.stores.values())
    for server in tier_map.servers:
        require(
            held[server.name] <= server.capacity,
            f"{newcomer} does not fit: server {server.name} would hold {held[server.name] / 2**20:,.0f} MiB "
            f"and has room for {server.capacity / 2**20:,.0f}; add servers or give them more memory",
        )
