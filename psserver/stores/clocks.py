"""The vector clock of one key range: how far each worker has come, and what a reader can be promised."""

import numpy as np

from psembed.errors import require
from psembed.psserver.arrays import unpack, unpack_indexes
from psembed.psserver.wire import tables_pb2 as pb

MAX_CLOCK = 2**62
_LONGEST_GAP = 3.0  # seconds between the calls of a waiting reader; after more, it or this server was paused


class Clocks:
    """`clock` is the least of the clocks of the workers that are waited for, and never falls.

    A worker that is excused, because it left or kept the others waiting too long, may go on pushing. It is waited
    for again as soon as it moves to a position at `clock` or later.
    """

    def __init__(self, workers: int, patience: float) -> None:
        self.clock, self._patience = 0, patience
        self._positions = np.zeros((workers, 3), np.int64)
        self._excused = np.zeros(workers, np.bool_)
        self._awaited_since = self._last_awaited = -np.inf

    def is_new(self, worker: int, position: pb.Position) -> bool:
        self._require_worker(worker)
        fields = _fields(position)
        require(all(0 <= field < MAX_CLOCK for field in fields), "the position is out of range")
        return fields > self._positions[worker].tolist()

    def move(self, worker: int, position: pb.Position) -> None:
        self._positions[worker] = _fields(position)
        self._excused[worker] = position.clock < self.clock
        self._settle()

    def excuse(self, worker: int) -> None:
        self._require_worker(worker)
        self._excused[worker] = True
        self._settle()

    def reach(self, clock: int, now: float) -> bool:
        """Whether a read that needs `clock` may go ahead. Waiting for too long excuses the slowest workers."""
        if clock <= self.clock:
            return True
        if now - self._last_awaited > _LONGEST_GAP:
            self._awaited_since = now
        self._last_awaited = now
        if now - self._awaited_since >= self._patience:
            self._excused |= self._positions[:, 0] <= self.clock
            self._settle()
        if self._excused.all():  # there is no one to wait for
            self.clock = clock
        return clock <= self.clock

    def summary(self) -> pb.VectorClock:
        return pb.VectorClock(clock=self.clock, positions=self._positions.tobytes(), excused=self._excused.tobytes())

    def restore(self, summary: pb.VectorClock) -> None:
        workers = len(self._excused)
        positions = unpack_indexes(summary.positions, np.int64, "positions", MAX_CLOCK, 3 * workers)
        excused = unpack(summary.excused, np.uint8, "excused", workers)
        require(0 <= summary.clock < MAX_CLOCK, "the clock is out of range")
        self.clock, self._positions[:], self._excused[:] = summary.clock, positions.reshape(-1, 3), excused != 0
        self._last_awaited = -np.inf

    def _settle(self) -> None:
        awaited = self._positions[~self._excused, 0]
        if len(awaited) and awaited.min() > self.clock:
            self.clock, self._last_awaited = int(awaited.min()), -np.inf

    def _require_worker(self, worker: int) -> None:
        require(0 <= worker < len(self._excused), f"the table's workers are numbered 0 to {len(self._excused) - 1}")


def _fields(position: pb.Position) -> list[int]:
    return [position.clock, position.push, position.piece]
