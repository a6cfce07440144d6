"""Sums of the bytes that tasks have moved. Spark Connect has no accumulators by which a driver could learn them."""

import threading
from collections import Counter

from psembed.errors import require
from psembed.psserver.wire.tier_pb2 import Traffic

MAX_NAMES, MAX_BYTES = 1024, 4096


class TrafficTotals:
    """In memory only, and only for the names that were used last."""

    def __init__(self) -> None:
        self._totals: dict[str, Counter[str]] = {}
        self._lock = threading.Lock()

    def add(self, request: Traffic) -> Traffic:
        with self._lock:
            total = self._totals.get(request.name, Counter()) + Counter(dict(request.bytes))
            require(max(total.values(), default=0) < 2**63, "the count is too large")
            reply = Traffic(name=request.name, bytes=total)
            require(reply.ByteSize() <= MAX_BYTES, "the names are too long or too many")
            self._totals.pop(request.name, None)
            self._totals[request.name] = total
            if len(self._totals) > MAX_NAMES:
                del self._totals[next(iter(self._totals))]
        return reply
