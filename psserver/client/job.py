"""A job's lease on a tier, and the stores that live under it."""

import threading
import uuid
from contextlib import suppress
from typing import Self

from psembed.errors import TierError
from psembed.psserver.client.tier import COORDINATOR_TIMEOUT, Tier
from psembed.psserver.wire import tier_pb2 as pb


class Job:
    """Keeps its lease alive until closed. If this process dies, the tier frees its stores when the lease lapses."""

    def __init__(self, tier: Tier, label: str = "job", lease_seconds: float = 60.0) -> None:
        self.tier, self.name = tier, f"{label[:100]}-{uuid.uuid4().hex[:8]}"
        self._lease, self._closed = pb.Job(name=self.name, lease_seconds=lease_seconds), threading.Event()
        tier.coordinator("Coordinator/OpenJob", self._lease, pb.Empty)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def create_store(self, name: str, spec: pb.StoreSpec) -> str:
        """Returns the store's full name, by which any connection can reach it."""
        store = pb.Store(name=f"{self.name}/{name}", spec=spec)
        self.tier.adopt(self.tier.coordinator("Coordinator/CreateStore", store, pb.MapReply))
        return store.name

    def drop_store(self, store: str) -> None:
        self.tier.coordinator("Coordinator/DropStore", pb.Store(name=store), pb.Empty)

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        self._notify("Coordinator/CloseJob")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _renew(self) -> None:
        while not self._closed.wait(self._lease.lease_seconds / 6):
            self._notify("Coordinator/RenewJob")

    def _notify(self, rpc: str) -> None:
        """One try is enough: a later renewal makes up for a missed one, and the lease for a missed close."""
        with suppress(TierError):
            self.tier.peers.call(self.tier.address, rpc, self._lease, pb.Empty, COORDINATOR_TIMEOUT)
