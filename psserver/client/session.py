"""A worker's training session: one stream to each slice, which keeps a batch until its logits come."""

import queue
import threading
import time
from collections import Counter
from typing import Self

from psembed.psserver.client.tier import Routes, Tier
from psembed.psserver.transport import POLL_SECONDS, answers_from
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Empty, TierMap


def tasks_by_server(tier_map: TierMap, slices: str | None = None) -> list[int]:
    """How many tasks each server has threads for, if each task has a session on the store `slices`.

    A session takes a thread for each slice that the server leads, and it may come to lead any that it holds. A task
    counts as two threads at least, which leaves some for its other calls.
    """
    placements = tier_map.stores[slices].partitions if slices else []
    held = Counter(copy.server for placement in placements for copy in (*placement.copies, *placement.joining))
    return [
        max(1, server.long_calls // max(2, held[server.name])) * (1 + len(server.trainers) if slices else 1)
        for server in tier_map.servers
    ]


class _Stream:
    def __init__(self, tier: Tier, server: str, lane: int) -> None:
        self.server, processes = server, tier.processes_of(server)
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        train = tier.peers.method(processes[lane % len(processes)], "Slices/Train", pb.TrainReply)
        self.replies = train(iter(self.outbox.get, None))


class Session:
    """After a TryAgainError, `connect` again and go on from the position that it gives."""

    def __init__(self, tier: Tier, opening: pb.OpenSession) -> None:
        self._tier, self._opening = tier, opening
        self._streams: list[_Stream] = []
        self._waiting: tuple[_Stream, float] | None = None
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._watchdog.start()

    def connect(self, routes: Routes) -> int:
        """Open the streams, and return the number of the lane's walks that every slice is past."""
        self._disconnect()
        requests = [pb.TrainRequest(open=self._opening) for _ in routes.store.partitions]
        for index, request in enumerate(requests):
            request.open.route.CopyFrom(routes.route(index))
            self._streams.append(_Stream(self._tier, routes.primary(index), self._opening.lane))
        return min(reply.position for reply in self._round_trip([one.SerializeToString() for one in requests]))

    def exchange(self, update: pb.Update | None, batch: pb.Batch | None) -> list[pb.TrainReply]:
        """Send the last batch's logits and the next batch, and return each slice's products for the latter."""
        return self._round_trip([pb.TrainRequest(update=update, batch=batch).SerializeToString()] * len(self._streams))

    def flush(self, routes: Routes) -> None:
        """Return once every replica holds what was trained since `connect(routes)`.

        It asks the primaries that did the training, and no successor of theirs, which might lack some of it.
        """
        calls = [(stream.server, routes.route(index)) for index, stream in enumerate(self._streams)]
        self._tier.gather("Replication/Flush", calls, Empty)

    def close(self) -> None:
        self._closed.set()
        self._disconnect()
        self._watchdog.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _round_trip(self, requests: list[bytes]) -> list[pb.TrainReply]:
        for stream, request in zip(self._streams, requests, strict=True):
            stream.outbox.put(request)
        replies = []
        try:
            for stream in self._streams:
                self._waiting = stream, time.monotonic()
                with answers_from(stream.server):
                    replies.append(next(stream.replies))
        except BaseException:
            self._disconnect()
            raise
        finally:
            self._waiting = None
        return replies

    def _disconnect(self) -> None:
        for stream in self._streams:
            stream.outbox.put(None)
            stream.replies.cancel()
        self._streams = []

    def _watch(self) -> None:
        """A read from a stream has no deadline of its own, so end the one that waits on a stalled server."""
        while not self._closed.wait(POLL_SECONDS):
            if waiting := self._waiting:
                stream, waited = waiting[0], time.monotonic() - waiting[1]
                if waited > self._tier.timeout or (
                    waited > POLL_SECONDS and not self._tier.still_serves(stream.server)
                ):
                    stream.replies.cancel()
