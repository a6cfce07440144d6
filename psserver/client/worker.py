"""A worker of a table: asynchronous pushes and pulls under its own clock."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from psembed.errors import TierError, require
from psembed.psserver.client.key_range import KeyRange, checked_keys, checked_rows
from psembed.psserver.client.range_view import Filter, RangeView

T = TypeVar("T")

MAX_PENDING = 32  # calls; a further one waits, so that a fast worker cannot queue pushes without bound
_POLL_SECONDS = 0.1


class Worker:
    """Made by `Table.worker`, for one thread. Calls take effect in order on each key range, and ranges work at once.

    A call waits for the futures in `after`. Once a call has failed, all later ones fail with the same error.
    """

    def __init__(
        self, ranges: Sequence[KeyRange], number: int, clock: int, cache: bool, significant: Filter | None, stay: bool
    ) -> None:
        self._table, self._number, self._stay, self._filtered = ranges[0].table, number, stay, significant is not None
        self._clock, self._pushes, self._closed = clock, 0, False
        self._stopped, self._pending_slots = threading.Event(), threading.Semaphore(MAX_PENDING)
        self._failure: BaseException | None = None
        self._threads = {
            RangeView(part, number, cache, significant, self._stopped): ThreadPoolExecutor(1) for part in ranges
        }
        self._start(lambda view: view.begin(clock), None)

    @property
    def clock(self) -> int:
        return self._clock

    def pull(self, keys: ArrayLike, *, after: Iterable[Future] = ()) -> Future[np.ndarray]:
        """Rows that hold every update up to clock - staleness - 1, and all of this worker's."""
        wanted, clock = checked_keys(keys, self._table.keys), self._clock
        rows = np.empty((len(wanted), self._table.width), np.float32)
        return self._start(lambda view: view.pull(wanted, clock, rows), rows, after)

    def push(self, keys: ArrayLike, rows: ArrayLike, *, after: Iterable[Future] = ()) -> Future[None]:
        """Hand `rows` to the table's update function, once. Done when every copy has the result."""
        wanted = checked_keys(keys, self._table.keys)
        update = checked_rows(rows, len(wanted), self._table.width)
        self._pushes += 1
        clock, number = self._clock, self._pushes
        return self._start(lambda view: view.push(wanted, update, clock, number), None, after)

    def tick(self) -> Future[None]:
        """End this clock. Done when all the calls before it are."""
        self._clock, self._pushes = self._clock + 1, 0
        clock = self._clock
        return self._start(lambda view: view.begin(clock), None)

    def close(self) -> None:
        """Send what was held back, end the clock if it has pushes, and leave. Raises the error of any failed call."""
        if self._closed:
            return
        try:
            if self._filtered:
                self._pushes += 1
                clock, number = self._clock, self._pushes
                self._start(lambda view: view.flush(clock, number), None)
            if self._pushes:
                self.tick()
            # No range is left before all have every push: a worker that failed is waited for, since it may be retried.
            self._start(lambda view: None, None).result()
            if not self._stay:
                self._start(lambda view: view.range.excuse(self._number), None).result()
        finally:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stop()

    def _stop(self) -> None:
        self._closed = True
        self._stopped.set()
        for thread in self._threads.values():
            thread.shutdown(wait=False)

    def _start(self, work: Callable[[RangeView], None], result: T, after: Iterable[Future] = ()) -> Future[T]:
        """Queue `work` on every range. The future gives `result` when all have done it."""
        require(not self._closed, f"worker {self._number} is closed")
        if self._failure:
            raise self._failure
        earlier, whole, lock = list(after), Future[T](), threading.Lock()
        whole.set_running_or_notify_cancel()  # it cannot be cancelled
        left, failed = len(self._threads), False

        def part_done(part: Future[Any]) -> None:
            nonlocal left, failed
            with lock:
                left, failed = left - 1, failed or part.exception() is not None
                if left:
                    return
            self._pending_slots.release()
            if failed:
                whole.set_exception(self._failure)
            else:
                whole.set_result(result)

        self._pending_slots.acquire()
        for view, thread in self._threads.items():
            thread.submit(self._run, work, view, earlier).add_done_callback(part_done)
        return whole

    def _run(self, work: Callable[[RangeView], None], view: RangeView, earlier: list[Future]) -> None:
        try:
            while earlier and wait(earlier, _POLL_SECONDS).not_done and not self._stopped.is_set():
                pass
            if self._stopped.is_set():
                raise TierError(f"worker {self._number} stopped before this call was made")
            for future in earlier:
                future.result()
            work(view)
        except BaseException as error:
            self._failure = self._failure or error
            self._stopped.set()
            raise
