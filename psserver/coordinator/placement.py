"""How a store's copies get from where they are to where the ring wants them, with none given up too early."""

from collections.abc import Callable

from psembed.psserver.coordinator.ring import Ring
from psembed.psserver.specs import partition_bytes
from psembed.psserver.wire.tier_pb2 import Copy, Filled, Placement, Store


def place(store: Store, ring: Ring, serial: Callable[[], int]) -> None:
    """Place a new store. All its copies start out alike, so none needs filling."""
    for owners in ring.owners(store.name, [[]] * store.spec.partitions, store.spec.replicas):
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
    wanted = ring.owners(store.name, holders, store.spec.replicas)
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
