"""A server's side of its trainers: starting them, lending them its slices, and replacing one that dies."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from psembed.errors import PsembedError, TierError
from psembed.psserver.access import Access
from psembed.psserver.serving import Endpoint
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire.tier_pb2 import Route

log = logging.getLogger(__name__)

RESTART_SECONDS = 0.5


class Trainer:
    """`address` is ready once the process listens. A replacement has the same one, so each lane keeps its process."""

    def __init__(
        self, endpoint: Endpoint, access: Access, threads: int, long_calls: int, find: Callable[[Route], SliceStore]
    ) -> None:
        self._endpoint, self._rest, self._find = endpoint, (access, threads, long_calls), find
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
