"""`psembed serve` in a process of its own, calls to it, and a soak. The tests use these too."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count, cycle
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.commands import in_process, published
from psembed.runs.manifest import Manifest
from psembed.runs.storage import DiskLocation

TOKEN = "a-token-for-benchmarks-and-tests"
CALLERS = 8
IN_STOCK = {"where": [{"column": "in_stock", "one_of": [True]}]}


class Service(NamedTuple):
    process: psutil.Popen
    url: str
    log: Path

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def workers(self) -> list[psutil.Process]:
        """Forked, they have its command line, unlike the process that reads a run."""
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * (child.cmdline() == self.process.cmdline())
        return found

    def mebibytes(self) -> float:
        """Of its processes together, with each shared page counted once."""
        return round(sum(one.memory_full_info().pss for one in (self.process, *self.workers())) / 2**20, 1)

    def connect(self) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


@contextmanager
def served(out: Path, folder: Path, *flags: object, own_token: bool = False) -> Iterator[Service]:
    (folder / "token").write_text(TOKEN)
    flags += () if own_token else ("--token-file", folder / "token")
    command = [sys.executable, "-m", "psembed", "serve", *map(str, [out, "--port", 0, *flags])]
    with (folder / "serve.log").open("w") as log:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
    with process:
        try:
            announced = re.fullmatch(r"listening on (\S+)\n", process.stdout.readline())
            assert announced, (folder / "serve.log").read_text()
            yield Service(process, announced[1], folder / "serve.log")
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


def post(connection: HTTPConnection, path: str, body: Any) -> Any:
    connection.request("POST", path, json.dumps(body).encode(), {"authorization": f"Bearer {TOKEN}"})
    response = connection.getresponse()
    answer = json.loads(response.read())
    if response.status != 200:
        raise HTTPException(f"{response.status}: {answer}")
    return answer


def until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the service never caught up"
        time.sleep(0.02)


def write_stock(file: Path, items: Sequence[str], turn: int) -> set[str]:
    """Every other item is in stock, and the others at the next `turn`. Returns those that are."""
    rows = (f"{item},{(number + turn) % 2},{number % 100}\n" for number, item in enumerate(items))
    file.with_suffix(".draft").write_text("id,in_stock,hundredth\n" + "".join(rows))
    file.with_suffix(".draft").replace(file)
    return set(items[(turn + 1) % 2 :: 2])


def publish_copy(out: Path, name: str) -> None:
    """To a service, this is a refresh."""
    shutil.copytree(published(out), out / "runs" / name)
    file = DiskLocation(out / "runs" / name / "manifest.json")
    Manifest.load(file).model_copy(update={"run_id": name}).save(file)
    DiskLocation(out / "LATEST").replace(f"{name}\n")


class _Caller(threading.Thread):
    """It calls on one connection, and opens another only if that fails."""

    def __init__(self, service: Service, calls: Sequence[dict[str, Any]], pause: float, erased: set[str]) -> None:
        super().__init__(daemon=True)
        self.service = service
        self.calls = calls
        self.pause = pause
        self.erased = erased
        self.stopping = False
        self.answered = 0
        self.run_id = None
        self.listed: list[str] = []
        self.failures: list[tuple[int, str]] = []  # with the connection's own port
        self.leaks = 0  # answers that named a node which `erase` had removed when the call began

    def run(self) -> None:
        connection = None
        for call in cycle(self.calls):
            if self.stopping:
                break
            gone = set(self.erased)
            port = 0
            try:
                connection = connection or self.service.connect()
                port = connection.sock.getsockname()[1]
                answer = post(connection, "/recommend", call)
            except (OSError, HTTPException) as error:
                self.failures.append((port, repr(error)))
                connection = connection and connection.close()
                continue
            self.answered += 1
            self.run_id = answer["run_id"]
            self.listed = [item["id"] for item in answer["items"]]
            self.leaks += not gone.isdisjoint(self.listed + [(one["reason"] or one)["id"] for one in answer["items"]])
            time.sleep(self.pause)
        if connection:
            connection.close()


def soak(
    out: Path, folder: Path, calls: Sequence[dict[str, Any]], items: Sequence[str], seconds: float, pause: float = 0
) -> dict[str, Any]:
    """Two workers under load, through rounds of every kind of change, for `seconds` and at least once. It erases items
    from `out`. Each step waits until every caller is answered accordingly.
    """
    stock = folder / "stock.csv"
    write_stock(stock, items, 0)
    first = published(out).name
    erased: set[str] = set()
    doomed: set[int] = set()  # the ports of the connections that a killed worker had
    memory = []
    with served(out, folder, "--workers", 2, "--catalogue", stock, "--follow", 0.2) as service:
        calls = [call | {"rules": IN_STOCK, "reasons": True} for call in calls]
        callers = [_Caller(service, calls[number::CALLERS], pause, erased) for number in range(CALLERS)]

        def all_see(condition: Callable[[_Caller], object]) -> None:
            before = [caller.answered for caller in callers]
            until(lambda: all(one.answered > n + 1 and condition(one) for one, n in zip(callers, before, strict=True)))

        for caller in callers:
            caller.start()
        began = time.monotonic()
        try:
            for turn in count(1):
                publish_copy(out, name := f"soak-{turn}")
                all_see(lambda caller, name=name: caller.run_id == name)
                in_stock = write_stock(stock, items, turn)
                all_see(lambda caller, in_stock=in_stock: caller.listed and in_stock.issuperset(caller.listed))
                in_process("rollback", out, "--to", first)
                all_see(lambda caller: caller.run_id == first)
                shutil.rmtree(out / "runs" / name)

                nodes = _nodes(service)
                (folder / "erased").write_text(item := callers[0].listed[0])
                in_process("erase", out, "--ids", folder / "erased")
                erased.add(item)
                until(lambda nodes=nodes: _nodes(service) < nodes)
                all_see(lambda caller: caller.listed)

                victim = max(service.workers(), key=lambda worker: len(worker.net_connections()))
                victim.suspend()
                doomed |= {one.raddr.port for one in victim.net_connections() if one.raddr}
                victim.kill()
                until(lambda victim=victim: len(set(service.workers()) - {victim}) == 2)
                all_see(lambda caller: caller.listed)
                memory.append(service.mebibytes())
                if time.monotonic() > began + seconds:
                    break
        finally:
            for caller in callers:
                caller.stopping = True
            for caller in callers:
                caller.join()
    failures = [failure for caller in callers for failure in caller.failures]
    return {
        "seconds": round(time.monotonic() - began),
        "rounds": turn,
        "answered": sum(caller.answered for caller in callers),
        "lost with a killed worker": sum(port in doomed for port, _ in failures),
        "lost otherwise": [error for port, error in failures if port not in doomed][:10],
        "named an erased node": sum(caller.leaks for caller in callers),
        "MiB after each round": memory,
    }


def _nodes(service: Service) -> int:
    connection = service.connect()
    try:
        connection.request("GET", "/run", headers={"authorization": f"Bearer {TOKEN}"})
        return json.load(connection.getresponse())["nodes"]
    finally:
        connection.close()
