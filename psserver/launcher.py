"""A tier of real processes that lives as long as the process that started it."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from psembed.errors import TierError
from psembed.psserver.access import OPEN, Access
from psembed.psserver.client import Tier
from psembed.psserver.machine import MACHINE, free_memory, usable_cores
from psembed.psserver.serving import Endpoint
from psembed.psserver.specs import DEAD_AFTER_SECONDS, SERVER_THREADS
from psembed.psserver.stores import CAN_SHARE

log = logging.getLogger(__name__)

START_SECONDS = 120.0
MAX_RESTARTS = 8
CORES_PER_PROCESS = 4  # see "A slice's processes" in docs/performance.md


def local_capacity(servers: int, reserved: int = 0) -> int:
    """The memory for each server of a tier that this machine starts now, beside a JVM whose heap is `reserved`."""
    return free_memory(reserved) // max(1, servers)


def default_processes(servers: int = 1) -> int:
    """For each of so many servers on this machine."""
    return max(1, usable_cores() // (CORES_PER_PROCESS * servers)) if CAN_SHARE else 1


def spawn(
    role: str, endpoint: Endpoint, access: Access, folder: Path, arguments: dict[str, Any], **options: Any
) -> subprocess.Popen:
    """Start a coordinator or a server as a fresh process. `folder` is private, and holds its token and its log."""
    arguments = {**arguments, "endpoint": vars(endpoint), "access": access.for_child(folder), "folder": str(folder)}
    with (folder / "log").open("a") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "psembed.psserver", role, json.dumps(arguments)],
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # or BLAS would start threads that it never uses
            start_new_session=True,  # Ctrl-C is for the parent, which then stops these in order
            **{"stdout": errors, "stderr": errors, **options},
        )


def wait_until_joined(tier: Tier, servers: list[subprocess.Popen], folder: Path) -> None:
    """Return once the coordinator has heard from each of these that is still running."""
    deadline = time.monotonic() + START_SECONDS
    while servers:
        running = {server.pid for server in servers if server.poll() is None}
        if running and running <= {usage.pid for usage in tier.status().usage.values() if usage.machine == MACHINE}:
            return
        if not running or time.monotonic() > deadline:
            raise TierError(f"the servers on {MACHINE} did not start: {_log_tail(folder)}")
        time.sleep(0.05)


def _log_tail(folder: Path) -> str:
    return ((folder / "log").read_text(errors="replace").strip().splitlines() or ["it said nothing"])[-1]


class LocalTier:
    """Starts a coordinator and servers. With `restart`, a process that dies is replaced; one that drains is not."""

    def __init__(
        self,
        servers: int,
        *,
        access: Access = OPEN,
        endpoint: Endpoint | None = None,
        restart: bool = True,
        dead_after: float = DEAD_AFTER_SECONDS,
        threads: int = SERVER_THREADS,
        reserved: int = 0,
        processes: int | None = None,
    ) -> None:
        self._processes = processes or default_processes(max(1, servers))
        self._folder = tempfile.TemporaryDirectory(prefix="psembed-tier-", ignore_cleanup_errors=True)
        self.access = access
        self._endpoint = endpoint or Endpoint()
        self._dead_after = dead_after
        self._threads = threads
        self._capacity = local_capacity(servers, reserved)
        self._closing, self._lock = threading.Event(), threading.Lock()
        self.address = ":0"
        self.servers: list[subprocess.Popen] = []
        self.coordinator: subprocess.Popen | None = None
        self._joined: list[subprocess.Popen] = []
        try:
            self.start_coordinator()
            for _ in range(servers):
                self.add_server()
        except BaseException:
            self.close()
            raise
        if restart:
            threading.Thread(target=self._supervise, daemon=True).start()

    def start_coordinator(self) -> None:
        """Start it, or restart it on its old port from its saved state."""
        port = int(self.address.rpartition(":")[2])
        state = str(Path(self._folder.name, "coordinator.json"))
        self.coordinator = self._spawn("coordinator", port=port, state=state, dead_after=self._dead_after)
        assert self.coordinator.stdout
        with self.coordinator.stdout as output:
            address = output.readline().strip()
        if not address:
            raise TierError(f"the coordinator did not start: {_log_tail(Path(self._folder.name))}")
        self.address = address

    def add_server(self) -> subprocess.Popen:
        limits = {"capacity": self._capacity, "threads": self._threads, "processes": self._processes}
        server = self._spawn("server", coordinator=self.address, port=0, **limits)
        self.servers.append(server)
        return server

    def wait_until_ready(self) -> None:
        """Return once every running server has joined."""
        with Tier(self.address, access=self.access) as tier:
            wait_until_joined(tier, self.servers, Path(self._folder.name))

    def ensure_servers(self, tier: Tier) -> None:
        """Replace the servers that the coordinator has given up on since the last call, and wait for all."""
        with self._lock:
            heard = {usage.pid for usage in tier.status().usage.values()}
            for server in [s for s in self._joined if s.pid not in heard and s.poll() is None]:
                server.kill()
                server.wait()
                self.servers.remove(server)
                self.add_server()
        self.wait_until_ready()
        self._joined = list(self.servers)

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            for process in filter(None, [*self.servers, self.coordinator]):
                process.kill()
                process.wait()
                assert process.stdin
                process.stdin.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self, role: str, port: int, **arguments: Any) -> subprocess.Popen:
        output = {"stdout": subprocess.PIPE} if role == "coordinator" else {}
        endpoint = replace(self._endpoint, port=port)
        folder = Path(self._folder.name)
        return spawn(role, endpoint, self.access, folder, arguments, stdin=subprocess.PIPE, **output)

    def _supervise(self) -> None:
        restarts = 0
        while restarts < MAX_RESTARTS and not self._closing.wait(0.2):
            with self._lock:
                if self._closing.is_set():
                    return
                if self.coordinator and self.coordinator.poll() is not None:
                    log.warning("the coordinator ended; restarting it")
                    restarts += 1
                    self.start_coordinator()
                for server in [server for server in self.servers if server.poll()]:
                    log.warning(
                        "server process %d ended with status %d; starting another", server.pid, server.returncode
                    )
                    restarts += 1
                    self.servers.remove(server)
                    self.add_server()
