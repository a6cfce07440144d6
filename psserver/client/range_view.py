"""What one worker sees of one key range: the server's rows, its cache of them, and the updates that it holds back."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from psembed.errors import TierError, require
from psembed.psserver.client.key_range import KeyRange
from psembed.psserver.client.row_map import RowMap
from psembed.psserver.rows import pack_matrix, unpack_matrix
from psembed.psserver.wire import tables_pb2 as pb

# From keys and their pending updates to a mask of what to send now, by row or by entry.
Filter = Callable[[np.ndarray, np.ndarray], np.ndarray]

ASK_AGAIN_SECONDS = 0.01


class RangeView:
    """One thread calls it, in the worker's order. That order is what lets a server spot a repeat by its position."""

    def __init__(
        self, key_range: KeyRange, worker: int, cache: bool, significant: Filter | None, stopped: threading.Event
    ) -> None:
        self.range, self._worker, self._caching = key_range, worker, cache
        self._significant, self._stopped = significant, stopped
        table = key_range.table
        self._staleness = table.staleness if table.HasField("staleness") else None
        self._sums = table.update == "sum"  # the one update whose result a worker can work out for itself
        self._cache = RowMap([("values", np.float32, (table.width,)), ("last_clock", np.int64)])
        self._held = RowMap((np.float32, (table.width,)))

    def pull(self, keys: np.ndarray, clock: int, out: np.ndarray) -> None:
        """Fill this range's share of `out`."""
        share = self.range.share(keys)
        keys, out = keys[share], out[share]
        cached, places = self._cache.find(keys)
        out[cached] = self._cache.rows["values"][places]
        missing = np.flatnonzero(~cached)
        for piece in self.range.pieces(keys[missing]):
            out[missing[piece]] = self._fetch(keys[missing[piece]], clock)
        if self._sums:
            held, places = self._held.find(keys)
            out[held] += self._held.rows[places]

    def push(self, keys: np.ndarray, rows: np.ndarray, clock: int, number: int) -> None:
        """Send this range's share of the `number`th push of a clock."""
        for count, piece in enumerate(self.range.pieces(keys)):
            position = pb.Position(clock=clock, push=number, piece=count)
            self._send(keys[piece], self._filter(keys[piece], rows[piece]), position)

    def flush(self, clock: int, number: int) -> None:
        """Send all that was held back, as a push."""
        self._significant = None
        keys, rows = self._held.keys, self._held.rows
        self._held.remove(np.arange(len(keys)))
        self.push(keys, rows, clock, number)

    def begin(self, clock: int) -> None:
        """Tell the server that the earlier clocks are over, and forget the rows that are too old for this one."""
        self.range.call("Push", partial(pb.PushRequest, worker=self._worker, position=pb.Position(clock=clock)))
        self._cache.remove(np.flatnonzero(self._cache.rows["last_clock"] < clock))

    def _fetch(self, keys: np.ndarray, clock: int) -> np.ndarray:
        needed = 0 if self._staleness is None else max(0, clock - self._staleness)
        while (reply := self.range.call_with_keys("Pull", partial(pb.PullRequest, clock=needed), keys)).clock < needed:
            if self._stopped.wait(ASK_AGAIN_SECONDS):
                raise TierError(f"worker {self._worker} stopped while it waited for the others")
        rows = unpack_matrix(reply.rows, len(keys), self.range.table.width)
        if self._caching:
            places = self._cache.places(keys)
            self._cache.rows["values"][places] = rows
            # With no bound a row could be kept for ever, and the worker would never learn from the others.
            last_clock = clock if self._staleness is None else min(reply.clock + self._staleness, 2**62)
            self._cache.rows["last_clock"][places] = last_clock
        return rows

    def _filter(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """What to send now, of these updates and those held back for the same keys.

        The rest goes as zeros, which cost a bit each. Leaving out whole rows would make each list of keys a new one.
        """
        if self._significant is None:
            return rows
        places = self._held.places(keys)
        pending = self._held.rows[places] + rows
        chosen = np.asarray(self._significant(keys, pending))
        require(
            chosen.dtype == np.bool_ and chosen.shape in (pending.shape, keys.shape),
            "a filter returns a boolean for each row, or for each entry",
        )
        sent = np.where(chosen.reshape(len(keys), -1), pending, np.float32(0))
        self._held.rows[places] = rest = pending - sent
        self._held.remove(places[~rest.any(axis=1)])
        return sent

    def _send(self, keys: np.ndarray, rows: np.ndarray, position: pb.Position) -> None:
        request = partial(pb.PushRequest, worker=self._worker, position=position, update=pack_matrix(rows))
        reply = self.range.call_with_keys("Push", request, keys)
        cached, places = self._cache.find(keys)
        if self._sums and not reply.repeated:  # the cached rows may hold a repeated push already
            self._cache.rows["values"][places] += rows[cached]
        else:
            self._cache.remove(places)
