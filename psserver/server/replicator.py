"""A primary's background work: fill joining copies, and ship the changes of stores that do so periodically."""

import logging
import threading
import time
import weakref

from psembed.errors import PsembedError
from psembed.psserver.server.holdings import Holdings
from psembed.psserver.server.partition import Partition

log = logging.getLogger(__name__)


class Replicator:
    """Runs at most one thread a partition, so that an unresponsive copy of one partition delays no other."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._threads: weakref.WeakKeyDictionary[Partition, threading.Thread] = weakref.WeakKeyDictionary()
        self._shipped_at: weakref.WeakKeyDictionary[Partition, float] = weakref.WeakKeyDictionary()

    def tick(self) -> None:
        for partition in self._holdings.partitions.values():
            if partition in self._threads and self._threads[partition].is_alive():
                continue
            if partition.unfilled() or self._due(partition):
                self._threads[partition] = threading.Thread(target=self._replicate, args=[partition], daemon=True)
                self._threads[partition].start()

    def _due(self, partition: Partition) -> bool:
        if not (partition.is_primary and partition.ship_seconds):
            return False
        return time.monotonic() - self._shipped_at.setdefault(partition, time.monotonic()) >= partition.ship_seconds

    def _replicate(self, partition: Partition) -> None:
        try:
            if self._due(partition):
                began = time.monotonic()
                partition.ship()
                self._shipped_at[partition] = began
            for copy in partition.unfilled():
                partition.fill(copy)
        except PsembedError as error:  # the next tick tries again, by the map as it then stands
            log.info("partition %d of %s: %s", partition.route.partition, partition.route.store, error)
