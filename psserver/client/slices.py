"""The column slices of U and V: reading and writing whole rows, and a worker's training session with them."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np

from psembed.psserver.arrays import blocks, pack
from psembed.psserver.client import MakeRequest, Routes, Tier
from psembed.psserver.specs import BLOCK_ENTRIES, mixes_rows, slice_columns, whole_lines
from psembed.psserver.transport import POLL_SECONDS, Reply, answers_from
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Empty, TierMap

U, V = 0, 1


class SlicesClient:
    """Values are float32 [node, (U, V), column], and histories [node, (U, V)]."""

    def __init__(self, tier: Tier, store: str) -> None:
        self.tier = tier
        self.store = store
        spec = tier.routes(store).store.spec
        self.nodes = spec.slices.nodes
        self.dim = spec.slices.dim
        self._columns = [slice_columns(self.dim, spec.partitions, index) for index in range(spec.partitions)]
        self._row_bytes = 8 * (len(max(self._columns, key=len)) + 2)

    def read(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes' values, and their histories as the mean over all columns, which no slicing changes."""
        values = np.empty((len(nodes), 2, self.dim), np.float32)
        history = np.zeros((len(nodes), 2))
        for block in blocks(len(nodes), self._row_bytes):
            request = partial(pb.RowsRequest, nodes=pack(nodes[block], np.int32))
            for columns, rows in zip(self._columns, self._on_each("Slices/ReadRows", request, pb.Rows), strict=True):
                part = np.frombuffer(rows.values, np.float32).reshape(-1, 2, len(columns))
                values[block, :, columns.start : columns.stop] = part
                history[block] += np.frombuffer(rows.history, np.float32).reshape(-1, 2) * (len(columns) / self.dim)
        return values, history.astype(np.float32)

    def read_matrix(self, nodes: np.ndarray, matrix: int) -> np.ndarray:
        """The nodes' rows of U or of V, for half the traffic of both: a product with lists of one."""
        ones = np.ones(len(nodes), np.int32)
        return self.multiply(ones, nodes, ones, matrix == U, matrix == V)

    def write_matrix(self, nodes: np.ndarray, matrix: int, rows: np.ndarray, history: float = 1) -> None:
        """Overwrite the nodes' rows of U or of V, and both their histories."""
        self.write(nodes, rows[:, None], np.full((len(nodes), 2), history), only_u=matrix == U, only_v=matrix == V)

    def write(self, nodes: np.ndarray, values: np.ndarray | None, history: np.ndarray, **only: bool) -> None:
        """Overwrite the nodes' histories, and their values too unless those are None."""
        self.tier.written.add(self.store)
        for block in blocks(len(nodes), 12 if values is None else self._row_bytes * values.shape[1] // 2):
            shared: dict[str, Any] = {
                "nodes": pack(nodes[block], np.int32),
                "history": pack(history[block], np.float32),
                "stage": self.tier.stage,
                **only,
            }
            requests = {}
            for index, columns in enumerate(self._columns):
                part = b"" if values is None else pack(values[block, :, columns.start : columns.stop], np.float32)
                requests[index] = partial(pb.Rows, values=part, **shared)
            self.tier.on_primaries(self.store, "Slices/WriteRows", requests, Empty)

    def close_stage(self, stage: int) -> None:
        """From now on, the slices refuse the writes of this stage and of earlier ones."""
        self._on_each("Slices/WriteRows", partial(pb.Rows, closes=stage), Empty)

    @contextmanager
    def next_stage(self) -> Iterator[None]:
        """Once the block ends, a write of it that was sent twice cannot land again."""
        self.tier.stage = self.progress().closed + 1
        yield
        self.close_stage(self.tier.stage)

    def multiply(
        self, counts: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, u: float = 1.0, v: float = 1.0
    ) -> np.ndarray:
        """For each list, the sum of weight * (u * U[neighbour] + v * V[neighbour]). The lists lie end to end."""
        sums = np.zeros((len(counts), self.dim), np.float32)
        bounds = np.r_[0, np.cumsum(counts, dtype=np.int64)]
        for block in blocks(len(counts), 4 * whole_lines(max(map(len, self._columns)))):
            for first in range(bounds[block.start], bounds[block.stop], BLOCK_ENTRIES):
                end = min(first + BLOCK_ENTRIES, bounds[block.stop])
                within = np.diff(bounds[block.start : block.stop + 1].clip(first, end))
                present = np.flatnonzero(within)
                request = partial(
                    pb.Product,
                    counts=pack(within[present], np.int32),
                    neighbours=pack(neighbours[first:end], np.int32),
                    weights=pack(weights[first:end], np.float32),
                    u=u,
                    v=v,
                )
                replies = self._on_each("Slices/Multiply", request, pb.Sums)
                # Only the first list may have begun in an earlier request.
                rows = block.start + present
                begun = sums[rows[0]].copy()
                for columns, reply in zip(self._columns, replies, strict=True):
                    part = np.frombuffer(reply.values, np.float32).reshape(len(present), -1)
                    sums[rows, columns.start : columns.stop] = part
                sums[rows[0]] += begun
        return sums

    def can_propagate(self, graph: str) -> bool:
        """Whether one server leads the whole of this store and of a graph, and can mix the rows."""
        own, lists = self.tier.routes(self.store), self.tier.routes(graph)
        return mixes_rows(own.store.spec) and lists.store.spec.partitions == 1 and own.primary(0) == lists.primary(0)

    def propagate(
        self, graph: str, nodes: np.ndarray, read: int, mixing: np.ndarray, written: int, history: float
    ) -> np.ndarray | None:
        """`write_matrix` of the unit rows of the nodes' neighbours' means @ mixing, all at the slice.

        Gives their Gram matrix, or None unless it `can_propagate`. The nodes must fit a message.
        """

        def attempt(routes: Routes) -> np.ndarray | None:
            if not self.can_propagate(graph):
                return None
            self.tier.written.add(self.store)
            rows = pb.Rows(nodes=pack(nodes, np.int32), history=pack(np.full(2 * len(nodes), history), np.float32))
            rows.only_u, rows.only_v = written == U, written == V
            rows.stage = self.tier.stage
            request = pb.Propagation(route=routes.route(0), graph=self.tier.routes(graph).route(0), rows=rows)
            request.mixing = pack(mixing, np.float32)
            request.reads_v = read == V
            (gram,) = self.tier.gather("Slices/Propagate", [(routes.primary(0), request)], pb.Sums)
            return np.frombuffer(gram.values, np.float32).reshape(self.dim, -1)

        return self.tier.retrying(self.store, attempt)

    def progress(self) -> pb.SliceProgress:
        return self.tier.on_primaries(self.store, "Slices/Progress", {0: lambda route: route}, pb.SliceProgress)[0]

    def _on_each(self, rpc: str, make: MakeRequest, reply: type[Reply]) -> list[Reply]:
        return self.tier.on_primaries(self.store, rpc, dict.fromkeys(range(len(self._columns)), make), reply)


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
        self.server = server
        processes = tier.processes_of(server)
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        train = tier.peers.method(processes[lane % len(processes)], "Slices/Train", pb.TrainReply)
        self.replies = train(iter(self.outbox.get, None))


class Session:
    """After a TryAgainError, `connect` again and go on from the position that it gives."""

    def __init__(self, tier: Tier, opening: pb.OpenSession) -> None:
        self._tier = tier
        self._opening = opening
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
                stream = waiting[0]
                waited = time.monotonic() - waiting[1]
                if waited > self._tier.timeout or (
                    waited > POLL_SECONDS and not self._tier.still_serves(stream.server)
                ):
                    stream.replies.cancel()
