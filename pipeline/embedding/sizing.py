"""What a job will need, worked out before anything is loaded: each server's memory, and the traffic."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from psembed.errors import InputError, require
from psembed.pipeline.cli.status import size
from psembed.psserver.specs import bytes_by_server, partition_bytes
from psembed.psserver.wire.tier_pb2 import StoreSpec, TierMap

# A server with no store: Python, gRPC, numba and the kernels, and its buffers for pushes and reads.
SERVER_BYTES = 220 << 20


@dataclass(frozen=True)
class Requirements:
    """What a job will ask of the tier."""

    stores: dict[str, StoreSpec]
    traffic: dict[str, float]  # expected bytes, by stage
    working_bytes: int = 0  # of a server, beyond its stores: the messages that it has in hand


@dataclass(frozen=True)
class Capacity:
    """The servers that a job can use, and the memory that the fullest of them has left."""

    servers: int
    each: int

    @classmethod
    def of_tier(cls, tier_map: TierMap) -> "Capacity":
        held: Counter[str] = bytes_by_server(tier_map.stores.values())
        free = [server.capacity - held[server.name] for server in tier_map.servers if not server.draining]
        require(free, "the tier has no server; start some with `psembed server`")
        return cls(len(free), min(free))


def server_bytes(needs: Requirements, servers: int) -> int:
    """The peak memory of the fullest server. Each rank of copies is dealt evenly, so it may get the odd one of each."""
    total = SERVER_BYTES + needs.working_bytes
    for spec in needs.stores.values():
        copies = min(spec.partitions, min(spec.replicas, servers) * -(-spec.partitions // servers))
        total += sum(sorted(partition_bytes(spec))[-copies:])
    return total


def require_fit(needs: Requirements, room: Capacity, replicas: int) -> None:
    require(replicas <= room.servers, f"--replicas {replicas} needs as many servers, and the tier has {room.servers}")
    needed = server_bytes(needs, room.servers)
    if needed > room.each:
        raise InputError(
            f"the job does not fit: each of the {room.servers} servers needs up to {size(needed)} and has "
            f"{size(max(0, room.each))}; lower --dim or --replicas, or use servers with more memory between them"
        )


def describe_input(facts: dict[str, Any]) -> list[str]:
    rows = facts["rows"]
    parts = [f"{rows['used']:,} used", *([f"{rows['merged']:,} merged"] if rows["merged"] else [])]
    parts += [f"{count:,} dropped ({reason.replace('_', ' ')})" for reason, count in rows["dropped"].items()]
    kinds = ", ".join(f"{count:,} {name}" for name, count in facts.get("node_types", {}).items())
    nodes = f"nodes: {facts['nodes']:,}" + (f" ({kinds})" if kinds else "")
    if facts.get("nodes_left_out"):
        nodes += f"; {facts['nodes_left_out']:,} more have no edge left and get no vector"
    lines = [f"rows: {rows['read']:,} read: {', '.join(parts)}", nodes]
    if "directed" in facts:
        manner = f"{'' if facts['directed'] else 'un'}directed, {'' if facts['weighted'] else 'un'}weighted"
        lines.append(f"edges: {facts['edges']:,}, {manner}")
    if facts.get("hubs"):
        names = (f"{hub.get('type', '')} {hub['id']!r} ({hub['neighbours']:,})".lstrip() for hub in facts["hubs"])
        lines += [f"hubs (neighbours): {', '.join(names)}", f"sinks: {facts['sinks']:,}"]
    return lines


def describe_needs(needs: Requirements, room: Capacity) -> list[str]:
    traffic = ", ".join(f"{stage} {size(count)}" for stage, count in needs.traffic.items())
    return [
        f"memory: up to {size(server_bytes(needs, room.servers))} on each of {room.servers} servers, "
        f"which have {size(room.each)}",
        f"traffic: about {size(sum(needs.traffic.values()))} ({traffic})",
    ]
