"""`psembed status`: a tier's servers, jobs, partitions and memory."""

from collections import Counter

from rich.table import Table

from psembed.errors import TierError
from psembed.psserver.access import Access
from psembed.psserver.client.tier import Tier
from psembed.psserver.specs import partition_bytes
from psembed.psserver.transport import address_of
from psembed.psserver.wire.tier_pb2 import Placement, StatusReply

FIRST_CONTACT_SECONDS = 10.0


def tier_status(address: str, access: Access) -> StatusReply:
    with Tier(address, FIRST_CONTACT_SECONDS, access) as tier:
        try:
            return tier.status()
        except TierError as error:
            advice = "check --ps and the TLS flags, or start `psembed coordinator`"
            raise TierError(f"no coordinator answers at {address}; {advice} ({error})") from None


def size(count: float) -> str:
    """Bytes, for people."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if count >= 100 or unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def status_tables(status: StatusReply) -> list[Table]:
    tier_map = status.map
    placements = [placement for store in tier_map.stores.values() for placement in store.partitions]
    primaries = Counter(placement.copies[0].server for placement in placements)
    others = Counter(copy.server for placement in placements for copy in (*placement.copies[1:], *placement.joining))
    servers = Table("server", "state", "pid", "primaries", "copies", "arrays", "resident", "peak", "capacity", box=None)
    for server in sorted(tier_map.servers, key=lambda server: server.name):
        usage, state = status.usage[server.name], "draining" if server.draining else "up"
        sizes = map(size, (usage.array_bytes, usage.resident_bytes, usage.peak_bytes, server.capacity))
        servers.add_row(
            address_of(server.name), state, *map(str, (usage.pid, primaries[server.name], others[server.name])), *sizes
        )
    jobs = Table("job", "lease", "stores", box=None)
    for job in tier_map.jobs:
        stores = sorted(name.partition("/")[2] for name in tier_map.stores if name.startswith(f"{job.name}/"))
        jobs.add_row(job.name, f"{job.lease_seconds:g} s", ", ".join(stores))
    partitions = Table("store", "partition", "size", "state", "servers, primary first", box=None)
    for name, store in sorted(tier_map.stores.items()):
        for index, (placement, held) in enumerate(zip(store.partitions, partition_bytes(store.spec), strict=True)):
            holders = [address_of(copy.server) for copy in placement.copies]
            holders += [f"({address_of(copy.server)})" for copy in placement.joining]
            partitions.add_row(name, str(index), size(held), _state(placement, store.spec.replicas), " ".join(holders))
    return [servers, jobs, partitions]


def _state(placement: Placement, replicas: int) -> str:
    if placement.lost:
        return "lost"
    if placement.joining:
        return "copying"
    return "whole" if len(placement.copies) >= replicas else "short of copies"
