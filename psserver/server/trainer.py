"""The RPC `Train`, and the trainers: further processes of a server, which offer it on the server's own slices.

The server starts them, and replaces one that dies. A trainer asks it for a slice's memory over a private socket.
All else, replication included, stays with the server.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from psembed.errors import InputError, PsembedError, TierError, TryAgainError, require
from psembed.psserver.access import Access
from psembed.psserver.machine import tune_malloc
from psembed.psserver.serving import Endpoint, Service
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire.slices_pb2 import TrainReply, TrainRequest
from psembed.psserver.wire.tier_pb2 import Route, StoreSpec

log = logging.getLogger(__name__)

Train = Callable[[Iterator[TrainRequest]], Iterator[TrainReply]]

RESTART_SECONDS = 0.5

FORGET_SECONDS = 1.0


def train_method(find: Callable[[Route], SliceStore], long_calls: threading.Semaphore) -> Train:
    """A session holds a thread for minutes, so it must take one of `long_calls`, which leave threads for the rest."""

    def session(requests: Iterator[TrainRequest]) -> Iterator[TrainReply]:
        opening = next(requests, TrainRequest()).open
        require(opening.HasField("route"), "a session begins with `open`")
        store = find(opening.route)
        kept = None
        with store.session(opening) as position:
            yield TrainReply(position=position)
            for request in requests:
                if not store.leading:
                    raise TryAgainError(f"partition {opening.route.partition} of {opening.route.store} has moved")
                if request.HasField("update"):
                    if kept is None:
                        raise InputError("logits came with no batch kept")
                    store.adjust(opening, kept, request.update)
                kept = None
                reply = TrainReply()
                if request.batch.HasField("rate"):
                    reply = store.train(opening, request.batch)
                elif request.HasField("batch"):
                    kept, reply = store.dots(opening, request.batch)
                yield reply

    def train(requests: Iterator[TrainRequest]) -> Iterator[TrainReply]:
        if not long_calls.acquire(blocking=False):
            raise TryAgainError("the server has no thread free for another session; raise its --threads")
        try:
            yield from session(requests)
        finally:
            long_calls.release()

    return train


class Trainer:
    """`address` is ready once the process listens. A replacement has the same one, so each lane keeps its process."""

    def __init__(
        self, endpoint: Endpoint, access: Access, threads: int, long_calls: int, find: Callable[[Route], SliceStore]
    ) -> None:
        self._endpoint = endpoint
        self._rest = (access, threads, long_calls)
        self._find = find
        self.address = Future[str]()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def _keep_running(self) -> None:
        while True:
            try:
                failure = self._run_once()
            except (EOFError, OSError) as error:
                failure = TierError(str(error) or "it ended")
            if not self.address.done():
                self.address.set_exception(type(failure)(f"a training process did not start: {failure}"))
                return
            log.warning("the training process at %s: %s; starting another", self.address.result(), failure)
            time.sleep(RESTART_SECONDS)

    def _run_once(self) -> PsembedError:
        ours, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "psembed.psserver.server.trainer", str(theirs.fileno())]
        options: dict[str, Any] = {"env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}, "start_new_session": True}
        with ours:
            with theirs:
                process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], **options)
            with process:
                return self._serve(ours, process.pid)

    def _serve(self, trainer: Connection, pid: int) -> PsembedError:
        """Returns only if the process cannot listen."""
        trainer.send((self._endpoint, *self._rest))
        if isinstance(address := trainer.recv(), PsembedError):
            return address
        if not self.address.done():
            self._endpoint = replace(self._endpoint, port=int(address.rpartition(":")[2]))
            self.address.set_result(address)
        while True:
            self._lend(Route.FromString(trainer.recv_bytes()), trainer, pid)

    def _lend(self, route: Route, trainer: Connection, pid: int) -> None:
        try:
            store = self._find(route)
        except (PsembedError, MemoryError) as error:
            trainer.send(error if isinstance(error, PsembedError) else TierError("the server is out of memory"))
        else:
            assert store.memory.descriptor is not None
            trainer.send(store.spec.SerializeToString())
            send_handle(trainer, store.memory.descriptor, pid)


class Borrowed:
    """The slices that this process has mapped. It keeps them between sessions, since mapping costs a fault a page."""

    def __init__(self, server: Connection) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._stores: dict[int, SliceStore] = {}  # by the inode of their memory

    def find(self, route: Route) -> SliceStore:
        with self._lock:
            self._server.send_bytes(route.SerializeToString())
            if isinstance(answer := self._server.recv(), PsembedError):
                raise answer
            inode = os.fstat(descriptor := recv_handle(self._server)).st_ino
            if inode in self._stores:
                os.close(descriptor)
            else:
                self._stores[inode] = SliceStore(StoreSpec.FromString(answer), route.partition, descriptor=descriptor)
            return self._stores[inode]

    def forget_moved(self) -> None:
        with self._lock:
            self._stores = {inode: store for inode, store in self._stores.items() if store.leading}


def main(server: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # sent to all of a service's processes, while the server drains
    tune_malloc()
    endpoint, access, threads, long_calls = server.recv()
    slices = Borrowed(server)
    try:
        service = Service(endpoint, access, threads)
    except PsembedError as error:
        server.send(error)
        return
    server.send(service.address)
    service.start(Slices={"Train": train_method(slices.find, threading.Semaphore(long_calls))})
    service.set_serving(True)
    while not select.select([sys.stdin], [], [], FORGET_SECONDS)[0]:  # the kernel closes it however the server ends
        slices.forget_moved()
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
