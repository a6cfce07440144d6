"""A trainer: a further process of a server, which serves training sessions on the server's own slices.

It asks the server for a slice's memory over a private socket. All else, replication included, stays with the server.
"""

import os
import select
import signal
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from psembed.errors import PsembedError
from psembed.psserver.machine import tune_malloc
from psembed.psserver.server.sessions import train_method
from psembed.psserver.serving import Service
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire.tier_pb2 import Route, StoreSpec

FORGET_SECONDS = 1.0


class Borrowed:
    """The slices that this process has mapped. It keeps them between sessions, since mapping costs a fault a page."""

    def __init__(self, server: Connection) -> None:
        self._server, self._lock = server, threading.Lock()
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
    (endpoint, access, threads, long_calls), slices = server.recv(), Borrowed(server)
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
