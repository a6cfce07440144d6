"""The coordinator as a process: its saved state, its service and its clock."""

import threading
from collections.abc import Callable
from pathlib import Path

from google.protobuf import json_format

from psembed.errors import InputError, require
from psembed.psserver.access import Access
from psembed.psserver.coordinator.registry import Registry
from psembed.psserver.files import replace_text
from psembed.psserver.serving import Endpoint, Service
from psembed.psserver.wire.tier_pb2 import TierMap

STATE_FORMAT = 1
THREADS = 64


def load_state(path: Path) -> TierMap:
    if not path.exists():
        return TierMap(format=STATE_FORMAT, version=1)
    try:
        tier_map = json_format.Parse(path.read_bytes(), TierMap(), ignore_unknown_fields=True)
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a coordinator's state: {error}") from None
    require(tier_map.format == STATE_FORMAT, f"{path} has format {tier_map.format}; this psembed reads {STATE_FORMAT}")
    return tier_map


def run_coordinator(
    endpoint: Endpoint,
    access: Access,
    state: Path,
    dead_after: float,
    stop: threading.Event,
    announce: Callable[[str], None],
) -> None:
    """Serve until `stop` is set. `announce` gets the address once calls can be made."""

    def save(tier_map: TierMap) -> None:
        replace_text(state, json_format.MessageToJson(tier_map))

    service = Service(endpoint, access, THREADS)
    tier_map = load_state(state)
    state.parent.mkdir(parents=True, exist_ok=True)
    save(tier_map)
    registry = Registry(tier_map, save, dead_after)
    service.metrics.gauge("servers", "Live servers.", lambda: len(registry.map.servers))
    service.metrics.gauge("jobs", "Open jobs.", lambda: len(registry.map.jobs))
    service.metrics.gauge("partitions_short", "Partitions that are lost or short of copies.", registry.short_partitions)
    service.start(
        Coordinator={
            "Heartbeat": registry.heartbeat,
            "GetMap": registry.get_map,
            "Status": registry.status,
            "OpenJob": registry.open_job,
            "RenewJob": registry.renew_job,
            "CloseJob": registry.close_job,
            "CreateStore": registry.create_store,
            "DropStore": registry.drop_store,
        },
    )
    service.set_serving(True)
    announce(service.address)
    while not stop.wait(min(0.25, dead_after / 8)):
        registry.expire()
    service.stop()
