"""A connection to a tier: the cached map, and calls that follow a partition wherever it goes."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from psembed.errors import PartitionLostError, TierError, TryAgainError
from psembed.psserver.access import OPEN, Access
from psembed.psserver.transport import Peers, address_of, await_reply
from psembed.psserver.wire import tier_pb2 as pb

T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0
COORDINATOR_TIMEOUT = 5.0


@dataclass(frozen=True)
class Layout:
    """Where one store's partitions were at one version of the map."""

    store: pb.Store
    version: int

    def route(self, partition: int) -> pb.Route:
        return pb.Route(store=self.store.name, partition=partition, version=self.version)

    def primary(self, partition: int) -> str:
        return self.store.partitions[partition].copies[0].server


class Tier:
    """A connection to the tier whose coordinator is at `address`. Open it inside a task, never before a fork.

    An operation is retried for `timeout` seconds, through failovers and overload, and then raises TierError.
    """

    def __init__(self, address: str, timeout: float = DEFAULT_TIMEOUT, access: Access = OPEN) -> None:
        self.address, self.timeout = address, timeout
        self.peers = Peers(access)
        self._map = pb.TierMap()

    def close(self) -> None:
        self.peers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def coordinator(self, method: str, request: Any) -> Any:
        return self._persist(lambda: self.peers.call(self.address, method, request, COORDINATOR_TIMEOUT))

    def status(self) -> pb.StatusReply:
        return self.coordinator("Status", pb.Empty())

    def layout(self, store: str) -> Layout:
        """By the cached map, unless that does not know the store."""
        if store not in self._map.stores:
            self.adopt(self.coordinator("GetMap", pb.MapRequest(known_version=self._map.version)))
        tier_map = self._map
        if store not in tier_map.stores:
            raise TierError(f"the tier has no store {store}: its job ended, or the job's lease lapsed")
        return Layout(tier_map.stores[store], tier_map.version)

    def refresh(self) -> None:
        """Fetch the map if the coordinator is up. Work goes on by the old one if it is not."""
        request = pb.MapRequest(known_version=self._map.version)
        with suppress(TryAgainError):
            self.adopt(self.peers.call(self.address, "GetMap", request, COORDINATOR_TIMEOUT))

    def retrying(self, store: str, attempt: Callable[[Layout], T]) -> T:
        """Repeat `attempt`, by a fresh layout each time, for as long as it raises TryAgainError."""

        def once() -> T:
            layout = self.layout(store)
            try:
                for index, placement in enumerate(layout.store.partitions):
                    if placement.lost:
                        raise PartitionLostError(
                            f"server {address_of(layout.primary(index))} stopped answering, "
                            f"and held the only copy of partition {index} of {store}"
                        )
                return attempt(layout)
            except (TryAgainError, PartitionLostError):
                self.refresh()
                raise

        return self._persist(once)

    def gather(self, method: str, calls: Sequence[tuple[str, Any]]) -> list[Any]:
        """Make (server, request) calls at once, and return their replies. For use within `retrying`."""
        futures = [self.peers.method(server, method).future(request, timeout=self.timeout) for server, request in calls]
        try:
            return [
                await_reply(server, future, partial(self.still_serves, server))
                for (server, _), future in zip(calls, futures, strict=True)
            ]
        finally:
            for future in futures:
                future.cancel()

    def on_primaries(self, store: str, method: str, requests: Mapping[int, Callable[..., Any]]) -> list[Any]:
        """Send each of these partitions' primaries the request that its function makes for `route=`."""

        def attempt(layout: Layout) -> list[Any]:
            calls = [(layout.primary(index), make(route=layout.route(index))) for index, make in requests.items()]
            return self.gather(method, calls)

        return self.retrying(store, attempt)

    def still_serves(self, server: str) -> bool:
        """Whether the coordinator has not given up on a server."""
        self.refresh()
        return any(known.name == server for known in self._map.servers)

    def adopt(self, reply: pb.MapReply) -> None:
        if reply.map.version > self._map.version:
            self._map = reply.map

    def _persist(self, attempt: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + self.timeout, 0.02
        while True:
            try:
                return attempt()
            except TryAgainError as error:
                if time.monotonic() + pause > deadline:
                    raise TierError(f"gave up after {self.timeout:g} s: {error}") from None
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 0.5)
