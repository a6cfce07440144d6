"""How a store's copies get from where they are to where the ring wants them, with none given up too early."""

from collections.abc import Callable, Collection

from psembed.psserver.coordinator.ring import Ring
from psembed.psserver.wire.tier_pb2 import Copy, Filled, Placement, Store


def place(store: Store, ring: Ring, serial: Callable[[], int]) -> None:
    """Place a new store. All its copies start out alike, so none needs filling."""
    for owners in ring.owners(store.name, [[]] * store.spec.partitions, store.spec.replicas):
        store.partitions.add(epoch=1, copies=[Copy(server=name, serial=serial()) for name in owners])


def accept_filled(placement: Placement, filled: Filled) -> None:
    if filled.epoch == placement.epoch and filled.copy in placement.joining:
        placement.joining.remove(filled.copy)
        placement.copies.append(filled.copy)


def reconcile(store: Store, alive: Collection[str], ring: Ring, serial: Callable[[], int]) -> None:
    """Take the next step for each partition. `ring` holds the live servers that are not draining."""
    for placement in store.partitions:
        living = [copy for copy in placement.copies if copy.server in alive]
        placement.lost = not living  # its copies stay listed, since a paused server may come back with the data
        joining = [copy for copy in placement.joining if copy.server in alive]
        _assign(placement, living or list(placement.copies), joining)
    if not ring.servers:
        return
    holders = [[copy.server for copy in (*placement.copies, *placement.joining)] for placement in store.partitions]
    for placement, owners in zip(store.partitions, ring.owners(store.name, holders, store.spec.replicas), strict=True):
        if placement.lost:
            continue
        whole = {copy.server: copy for copy in placement.copies}
        filling = {copy.server: copy for copy in placement.joining}
        joining = [filling.get(name) or Copy(server=name, serial=serial()) for name in owners if name not in whole]
        _assign(placement, list(placement.copies) if joining else [whole[name] for name in owners], joining)


def _assign(placement: Placement, copies: list[Copy], joining: list[Copy]) -> None:
    epoch = placement.epoch + (copies[0] != placement.copies[0])
    placement.CopyFrom(Placement(epoch=epoch, copies=copies, joining=joining, lost=placement.lost))
