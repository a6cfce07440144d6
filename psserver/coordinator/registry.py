"""The coordinator's state: live servers, jobs and their leases, and the versioned map of partitions.

A ring says which servers should hold a partition, by consistent hashing with bounded load. Copies then move there,
and none is given up before its replacement is filled.
"""

import bisect
import hashlib
import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from psembed.errors import TierError, TryAgainError, require
from psembed.psserver.specs import bytes_by_server, partition_bytes
from psembed.psserver.transport import host_of
from psembed.psserver.wire import tier_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Copy, Filled, Placement, Store

log = logging.getLogger(__name__)

POINTS_PER_SERVER = 64

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SERVER_NAME = re.compile(r"[\w.:\[\]-]{1,255}:\d{1,5}/\w{1,32}", re.ASCII)


def _point(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _apart(order: list[str], owners: list[str]) -> list[str]:
    """The servers that may have one more copy: those on other hosts than `owners`, or else any others."""
    hosts = set(map(host_of, owners))
    others = [name for name in order if name not in owners]
    return [name for name in others if host_of(name) not in hosts] or others


class Ring:
    def __init__(self, servers: Iterable[str]) -> None:
        self.servers = sorted(servers)
        self._points = sorted((_point(f"{name}#{k}"), name) for name in self.servers for k in range(POINTS_PER_SERVER))

    def clockwise(self, key: str) -> list[str]:
        """Every server, in the order in which the ring meets them from `key`."""
        start = bisect.bisect(self._points, (_point(key), ""))
        return list(dict.fromkeys(name for _, name in self._points[start:] + self._points[:start]))

    def owners(self, store: str, holders: Sequence[Sequence[str]], replicas: int) -> list[list[str]]:
        """For each partition, the servers that should hold it, the primary first.

        Copies are dealt a rank at a time, primaries first. At each rank no server gets more than one partition
        above any other, as far as keeping copies on different hosts allows.
        Within that bound a partition stays with its
        `holders`, so that little moves; otherwise it goes to the next server of the ring with room.
        """
        orders = [self.clockwise(f"{store}#{index}") for index in range(len(holders))]
        owners: list[list[str]] = [[] for _ in holders]
        for _ in range(min(replicas, len(self.servers))):
            free = [_apart(order, own) for order, own in zip(orders, owners, strict=True)]
            held = [[name for name in had if name in able] for had, able in zip(holders, free, strict=True)]
            for index, name in self._deal([[names[:1] for names in held], held, free]).items():
                owners[index].append(name)
        return owners

    def _deal(self, preferences: list[list[list[str]]]) -> dict[int, str]:
        """Give each partition the first server with room in its list, trying each set of lists in turn."""
        held, allowed = preferences[-2:]
        share, extra = divmod(len(allowed), len(self.servers))
        load: Counter[str] = Counter()
        dealt: dict[int, str] = {}

        def with_room(names: list[str]) -> str | None:
            spare = sum(count > share for count in load.values()) < extra
            return next((name for name in names if load[name] < share + spare), None)

        for lists in preferences:
            for index, names in enumerate(lists):
                if index not in dealt and (name := with_room(names)):
                    dealt[index] = name
                    load[name] += 1
        for index in sorted(set(range(len(allowed))) - set(dealt)):
            # No server with room may have this one, so it takes the place of one that can go there.
            other = next((k for k in dealt if dealt[k] in allowed[index] and with_room(allowed[k])), index)
            name = with_room(allowed[other]) or (held[index] or [min(allowed[index], key=load.__getitem__)])[0]
            dealt[index] = dealt.get(other, name)
            dealt[other] = name
            load[name] += 1
        return dealt


def _ring_key(store: Store) -> str:
    """A job's graphs and slices of one partition go to the same server, which can then multiply them."""
    together = store.spec.partitions == 1 and not store.spec.HasField("table")
    return store.name.partition("/")[0] if together else store.name


def place_store(store: Store, ring: Ring, serial: Callable[[], int]) -> None:
    """Place a new store. All its copies start out alike, so none needs filling."""
    for owners in ring.owners(_ring_key(store), [[]] * store.spec.partitions, store.spec.replicas):
        store.partitions.add(epoch=1, copies=[Copy(server=name, serial=serial()) for name in owners])


def accept_filled(placement: Placement, filled: Filled) -> None:
    if filled.epoch == placement.epoch and filled.copy in placement.joining:
        placement.joining.remove(filled.copy)
        placement.copies.append(filled.copy)


def reconcile(store: Store, room: dict[str, int], ring: Ring, serial: Callable[[], int]) -> None:
    """Take the next step for each partition.

    `room` has the free bytes of each live server, and `ring` those that are not draining. A copy that does not fit
    is not made: a partition that is short of copies is better than a server that runs out of memory.
    """
    for placement in store.partitions:
        living = [copy for copy in placement.copies if copy.server in room]
        placement.lost = not living  # its copies stay listed, since a paused server may come back with the data
        joining = [copy for copy in placement.joining if copy.server in room]
        _assign(placement, living or list(placement.copies), joining)
    if not ring.servers:
        return
    holders = [[copy.server for copy in (*placement.copies, *placement.joining)] for placement in store.partitions]
    wanted = ring.owners(_ring_key(store), holders, store.spec.replicas)
    for placement, owners, size in zip(store.partitions, wanted, partition_bytes(store.spec), strict=True):
        if placement.lost:
            continue
        whole = {copy.server: copy for copy in placement.copies}
        missing = [name for name in owners if name not in whole]
        joining = [copy for copy in placement.joining if copy.server in missing]
        for name in missing:
            if room[name] >= size and all(copy.server != name for copy in joining):
                room[name] -= size
                joining.append(Copy(server=name, serial=serial()))
        _assign(placement, list(placement.copies) if missing else [whole[name] for name in owners], joining)


def _assign(placement: Placement, copies: list[Copy], joining: list[Copy]) -> None:
    epoch = placement.epoch + (copies[0] != placement.copies[0])
    placement.CopyFrom(Placement(epoch=epoch, copies=copies, joining=joining, lost=placement.lost))


class Registry:
    """Most methods answer the RPC of their name. `save` sees each map before any caller does."""

    def __init__(
        self,
        tier_map: pb.TierMap,
        save: Callable[[pb.TierMap], None],
        dead_after: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.map = tier_map
        self._save = save
        self._dead_after = dead_after
        self._clock = clock
        self._lock = threading.RLock()
        self._usage: dict[str, pb.Usage] = {}
        self._last_number = tier_map.version
        self._last_expiry = clock()
        # When each server and job was last heard from. A restart gives them all a fresh start.
        self._heard = {server.name: clock() for server in tier_map.servers} | {
            job.name: clock() for job in tier_map.jobs
        }

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.MapReply:
        server = request.server
        require(_SERVER_NAME.fullmatch(server.name), "a server's name is HOST:PORT/INCARNATION")
        with self._lock:
            self._heard[server.name] = self._clock()
            self._usage[server.name] = request.usage
            if server not in self.map.servers or request.filled:
                with self._changing() as draft:
                    if server not in draft.servers:
                        log.info("server %s is %s", server.name, "draining" if server.draining else "up")
                        _keep(draft.servers, lambda other: other.name != server.name)
                        draft.servers.append(server)
                    for filled in request.filled:
                        partitions = draft.stores.get(filled.store, pb.Store()).partitions
                        if 0 <= filled.partition < len(partitions):
                            accept_filled(partitions[filled.partition], filled)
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
                place_store(store, ring, self._next_number)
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
            held = bytes_by_server(draft.stores.values())
            ring = _ring(draft)
            room = {server.name: server.capacity - held[server.name] for server in draft.servers}
            for store in draft.stores.values():
                reconcile(store, room, ring, self._next_number)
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
